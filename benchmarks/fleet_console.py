"""The response times of a real console over HTTP, with a large registry, while its devices report and alert."""

import logging
import statistics
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import click
import orjson
import psutil

from benchmarks.fleet_registry import create_health, populate_registry
from benchmarks.publishing import has_default_options, publish_table
from callwarden.mqtt.client import ClientOptions
from callwarden.mqtt.connection import Connection
from callwarden.protocol.commands import Command
from callwarden.sources.files import TICK_SECONDS
from callwarden_fleet.registry import findings, releases, rollout_targets
from callwarden_fleet.registry.database import FILE_NAME, open_registry
from callwarden_fleet.registry.releases import IMMEDIATE_ROLLOUT
from callwarden_fleet.releases import exceptions, operations, policies
from tests.support.fleet_environment import FLEET_NAME, fetch_page, open_fleet_environment
from tests.support.helpers import wait_until
from tests.support.registry_messages import create_access_finding, ingest_message
from tests.support.simulated_device import SimulatedDevice

_REQUESTS_PER_PAGE = 20
_RELEASE_COUNT = 10
_HEALTH_PERIOD_SECONDS = 300  # the agent's default
_FINDINGS_PER_SECOND = 5
_TIMEOUT_SECONDS = 900
_SLOW_RESPONSE_MS = 200
_PATHS = """
    / /?range=30d /?page=20
    /findings /findings?status=all /findings?page=9000 /findings?status=resolved /findings?severity=critical
    /findings?device=meter-7 /findings?group=region-3 /findings?since=24h /findings?kind=1 /findings?entry=1&status=all
    /findings?program=backup /findings?program=job-42 /findings?target=shadow /findings?target=10.20.
    /findings?target=absent /findings?program=backup&target=upload /findings?q=T1105 /findings?q=absent
    /findings?q=lighttpd+wrote+upload-ab /findings?group=region-3&program=job&target=tcp&severity=high&since=7d
    /findings/1 /findings/{peer_id} /findings/1/exception /findings/{peer_id}/exception
    /devices /devices?page=200 /devices?q=region-3 /devices?q=absent /devices?findings=open /devices/meter-7
    /rollouts /rollouts/{model_number} /exceptions /audit /metrics
"""


class FleetTraffic(threading.Thread):
    """Publishes the messages of all devices over one connection."""

    def __init__(self, environment, device_count, installed):
        super().__init__(daemon=True)
        self.report_count = 0
        self.burst_count = 0  # further reports to send at once
        self.is_stopped = False
        self._config = environment.config
        self._device_count = device_count
        self._installed = installed

    def run(self):
        start_time = time.monotonic()
        finding_count = 0
        with closing(Connection(self._config, ClientOptions("traffic"))) as connection:
            while not self.is_stopped:
                connection.wait_readable(0.01)
                connection.poll()
                elapsed = time.monotonic() - start_time
                due_count = self.burst_count + elapsed * self._device_count / _HEALTH_PERIOD_SECONDS
                while connection.can_publish and self.report_count < due_count:
                    beat, index = divmod(self.report_count, self._device_count)
                    self._publish(connection, index, "health", create_health(index, beat + 3, self._installed))
                    self.report_count += 1
                while connection.can_publish and finding_count < elapsed * _FINDINGS_PER_SECOND:
                    self._publish(connection, finding_count % self._device_count, "finding", create_access_finding(1))
                    finding_count += 1

    def _publish(self, connection, index, topic_suffix, message):
        connection.publish(self._config.build_topic(f"meter-{index}", topic_suffix), orjson.dumps(message))


def add_finished_releases(database, device_count):
    """Models and policies in turn, each of which every device has reported on. Returns the newest of each kind."""
    with database:
        for kind in ("model", "policy") * (_RELEASE_COUNT // 2):
            body = f"threshold = 0.{50 + len(releases.list_releases(database))}".encode()
            number = operations.add_release(database, Command(kind, 0, FLEET_NAME), body, IMMEDIATE_ROLLOUT)
            rollout_targets.add_targets(database, number, (f"meter-{index}" for index in range(device_count)))
        database.execute("UPDATE members SET state = 'active'")
        database.execute("UPDATE releases SET state = 'done', targets = ?", [device_count])
        installed = releases.list_releases(database)[:2]
        for index in range(device_count):
            ingest_message(database, "health", create_health(index, 2, installed), f"meter-{index}", time.time())
    return installed


def allow_operator_to_publish_as_devices(environment):
    with environment.config.acl_path.open("a") as acl:
        acl.write("\npattern readwrite #\n")
    settings = environment.config.mosquitto_config_path
    settings.write_text(settings.read_text().replace("use_username_as_clientid true", ""))
    environment.restart_broker()


def count_stored_reports(database, device_count):
    return database.execute("SELECT sum(beat) FROM sessions").fetchone()[0] - 2 * device_count


def read_cpu_time(process):
    times = process.cpu_times()
    return times.user + times.system


@contextmanager
def record_duration(rows, description, process):
    """Appends a row with the elapsed time of the block, and the CPU time of `process`."""
    start_time = time.monotonic()
    start_cpu_time = read_cpu_time(process)
    yield
    cpu_time = read_cpu_time(process) - start_cpu_time
    rows.append((description, f"{time.monotonic() - start_time:.1f} s, with {cpu_time:.1f} s of CPU time"))


def measure_page(server, console_url, path):
    """Returns the milliseconds of each request."""
    start_cpu_time = read_cpu_time(server)
    durations = []
    for _ in range(_REQUESTS_PER_PAGE):
        start_time = time.monotonic()
        fetch_page(console_url, path[1:])
        durations.append(1000 * (time.monotonic() - start_time))
    cpu_time = 1000 * (read_cpu_time(server) - start_cpu_time) / _REQUESTS_PER_PAGE
    print(f"{cpu_time:6.0f} {statistics.median(durations):6.0f} {max(durations):6.0f}  {path}", flush=True)
    return durations


def summarize_pages(durations_by_path):
    medians = sorted((statistics.median(durations), path) for path, durations in durations_by_path.items())
    maxima = sorted((max(durations), path) for path, durations in durations_by_path.items())
    extremes = {"Fastest median": medians[0], "Slowest median": medians[-1], "Slowest response": maxima[-1]}
    slow_count = sum(duration > _SLOW_RESPONSE_MS for duration, _ in maxima)
    return [
        *((title, f"{duration:.0f} ms, for `{path}`") for title, (duration, path) in extremes.items()),
        (f"Pages with a response over {_SLOW_RESPONSE_MS} ms", f"{slow_count} of {len(maxima)}"),
    ]


def measure_exception(rows, environment, controller):
    """Its device is the last to which the release is published."""
    (config_path,) = environment.enroll_devices("terminal-1")
    device = SimulatedDevice(config_path)

    def poll_device():
        device.poll()
        time.sleep(TICK_SECONDS)

    wait_until(lambda: environment.get_status("terminal-1").policy, _TIMEOUT_SECONDS, poll_device)
    rules = exceptions.derive_exception(findings.get_finding(environment.database, 1).message, "a benchmark", None)
    with record_duration(rows, "An exception, until it is active on the last device", controller):
        policies.add_exceptions(environment.database, FLEET_NAME, rules, finding_id=1)
        wait_until(lambda: device.policy.allow, _TIMEOUT_SECONDS, poll_device)


def create_registry(directory, device_count, finding_count):
    directory.mkdir(parents=True, exist_ok=True)
    with open_registry(directory) as database:
        start_time = time.process_time()
        populate_registry(database, device_count, finding_count)
        print(f"{finding_count / (time.process_time() - start_time):,.0f} findings made and stored per CPU second")


def measure_console(environment, device_count):
    """Returns the rows of the table."""
    database = environment.database
    rows = [("The registry's size", f"{database.path.stat().st_size / 1e9:.1f} GB")]
    installed = add_finished_releases(database, device_count)
    allow_operator_to_publish_as_devices(environment)
    (peer_id,) = database.execute("SELECT finding FROM summaries WHERE targets LIKE '%tcp:%'").fetchone()
    console, console_url = environment.start_console()
    controller = psutil.Process(console.popen.pid)
    (server,) = controller.children()
    with record_duration(rows, "The first page after a start", server):
        fetch_page(console_url, "")

    traffic = FleetTraffic(environment, device_count, installed)
    traffic.start()
    wait_until(lambda: count_stored_reports(database, device_count), _TIMEOUT_SECONDS)
    print("   CPU median    max  (ms)")
    paths = _PATHS.format(peer_id=peer_id, model_number=installed[1].number).split()
    rows += summarize_pages({path: measure_page(server, console_url, path) for path in paths})
    backlog = traffic.report_count - count_stored_reports(database, device_count)
    rows.append(("Health reports still in flight after the last page", f"{backlog:,} of {traffic.report_count:,}"))

    expected_count = traffic.report_count + device_count
    with record_duration(rows, "A health report from every device at once", controller):
        traffic.burst_count = device_count
        while count_stored_reports(database, device_count) < expected_count and console.is_running:
            time.sleep(0.2)
    measure_exception(rows, environment, controller)
    resident_bytes = sum(process.memory_info().rss for process in (controller, server))
    traffic.is_stopped = True
    traffic.join()
    return [*rows, ("Resident memory at the end", f"{resident_bytes / 2**20:.0f} MiB")]


@click.command()
@click.option("--devices", "device_count", default=20_000)
@click.option("--findings", "finding_count", default=1_000_000)
@click.option("--cache", type=click.Path(path_type=Path), help="A directory that keeps the registry for the next run.")
def main(device_count, finding_count, cache):
    logging.disable()  # the simulated device refuses the made-up models
    with tempfile.TemporaryDirectory() as directory, open_fleet_environment(Path(directory)) as environment:
        cache = cache or Path(directory, "cache")
        if not (cache / FILE_NAME).exists():
            create_registry(cache, device_count, finding_count)
        with open_registry(cache) as source:
            source.backup(environment.database)
        environment.database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        rows = measure_console(environment, device_count)
        publish_table(
            "console", ["The console", "Result"], rows, is_complete=has_default_options("cache"), is_timed=True
        )


if __name__ == "__main__":
    main()
