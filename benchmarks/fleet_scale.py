"""Rolls out a good and then a noisy model to many simulated devices, through a real console and Mosquitto with TLS."""

import logging
import resource
import tempfile
import time
from pathlib import Path

import click

from benchmarks.publishing import has_default_options, publish_table
from benchmarks.sample_data import train_sample_model
from callwarden.model.bundle import Bundle
from callwarden.sources.files import TICK_SECONDS
from callwarden_fleet.registry import releases, rollout_targets
from tests.support.fleet_environment import open_fleet_environment
from tests.support.fleet_samples import create_bundle_variant
from tests.support.helpers import wait_until
from tests.support.simulated_device import SimulatedDevice

_TIMEOUT_SECONDS = 600
_HEADERS = ["Model", "KiB", "Rollout", "Seconds", "Devices, by state", "Devices that run it at the end"]


def measure_time_until(condition, devices):
    """Polls the devices at the agent's rate. Returns seconds."""

    def poll_devices():
        next_poll_time = time.monotonic() + TICK_SECONDS
        for device in devices:
            device.poll()
        time.sleep(max(0, next_poll_time - time.monotonic()))

    start_time = time.monotonic()
    wait_until(condition, _TIMEOUT_SECONDS, poll_devices)
    return time.monotonic() - start_time


def measure_rollout(environment, devices, bundle, canary_seconds):
    """Returns the cells of _HEADERS after the first."""
    path = environment.root / "next.cwb"
    bundle.save(path)
    push = environment.start_command("push", path, "--probation", f"{canary_seconds}s")
    seconds = measure_time_until(lambda: not push.is_running, devices)
    release = releases.list_releases(environment.database)[0]
    state_counts = rollout_targets.count_by_state(environment.database, release.number)
    states = ", ".join(f"{count:,} {state}" for state, count in state_counts.items() if count)
    running_count = sum(device.model_id == bundle.id for device in devices)
    if release.cause:
        print(f"Release {release.number}: {release.cause}")
    return f"{path.stat().st_size / 1024:.0f}", release.state, f"{seconds:.1f}", states, f"{running_count:,}"


@click.command()
@click.option("--devices", "device_count", default=1000)
@click.option("--probation", "canary_seconds", default=2, help="In seconds. Each of the four waves waits for it.")
@click.option("--model", type=click.Path(path_type=Path), help="A bundle that was trained on the demo's recordings.")
def main(device_count, canary_seconds, model):
    logging.disable()
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    with tempfile.TemporaryDirectory() as directory, open_fleet_environment(Path(directory)) as environment:
        bundle = Bundle.load(model or train_sample_model(environment.root))
        environment.start_console()
        config_paths = environment.enroll_devices(*(f"meter-{index}" for index in range(device_count)))
        devices = [SimulatedDevice(path) for path in config_paths]
        seconds = measure_time_until(lambda: all(status.connected for status in environment.list_statuses()), devices)
        print(f"{device_count} devices connected in {seconds:.1f} s")
        variants = {
            "A good model": create_bundle_variant(bundle, 1),
            "A model that floods": create_bundle_variant(bundle, 2, noisy=True),
        }
        rows = [
            [title, *measure_rollout(environment, devices, variant, canary_seconds)]
            for title, variant in variants.items()
        ]
        publish_table("rollouts", _HEADERS, rows, is_complete=has_default_options("model"), is_timed=True)


if __name__ == "__main__":
    main()
