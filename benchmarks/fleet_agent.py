"""The resource use and the latency of an enrolled agent, with a pushed model and TLS. Needs root."""

import os
import random
import socket
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import click
import orjson
import psutil

from benchmarks.publishing import has_default_options, publish_table
from benchmarks.sample_data import train_sample_model
from callwarden.config import Settings
from callwarden.limits import MIB
from callwarden.mqtt.client import KEEPALIVE_SECONDS, ClientOptions
from callwarden.mqtt.connection import Connection, Message
from callwarden.sources.files import TICK_SECONDS
from tests.support.fleet_environment import open_fleet_environment
from tests.support.fleet_samples import format_attack_log
from tests.support.helpers import COMMAND, wait_until
from tests.support.relay import TcpRelay

_IDLE_ARGUMENTS = ["--source", "ebpf", "--", "sleep", "600"]
# IPv4 and TCP with timestamps, for a segment and for its acknowledgement.
_HEADER_BYTES = 2 * 52
# Two bytes in each direction, in a TLS 1.3 record.
_PING_BYTES = 2 * (2 + 22 + _HEADER_BYTES)


def start_agent(environment, config_path, *arguments):
    """Returns the agent's process, and the seconds until it notified systemd that it was ready."""
    socket_path = environment.root / "notify"
    socket_path.unlink(missing_ok=True)
    command = [*COMMAND, "run", "--config", config_path, "--state-dir", environment.root / "state", *arguments]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind(str(socket_path))
        notify_socket.settimeout(30)
        start_time = time.monotonic()
        agent = environment.create_process("agent", *command)
        agent.start(env=os.environ | {"NOTIFY_SOCKET": str(socket_path)})
        notify_socket.recv(1024)
        return agent, time.monotonic() - start_time


def measure_idle_cost(environment, config_path, model_path, idle_seconds):
    agent, _ = start_agent(environment, config_path, *_IDLE_ARGUMENTS)
    push = environment.start_command("push", model_path, "--probation", "1s")
    if push.wait_for_exit():
        raise click.ClickException(push.read_log())
    resident_mib = psutil.Process(agent.popen.pid).memory_info().rss / MIB
    agent.stop()

    agent, _ = start_agent(environment, config_path, *_IDLE_ARGUMENTS)
    time.sleep(3)
    process = psutil.Process(agent.popen.pid)
    initial_write_bytes = process.io_counters().write_bytes
    time.sleep(idle_seconds)
    written_bytes = process.io_counters().write_bytes - initial_write_bytes
    agent.stop()
    return [
        ("Resident memory after learning and then an update", f"{resident_mib:.0f} MiB"),
        (f"Written to disk in {idle_seconds} idle seconds", f"{written_bytes:,} bytes"),
    ]


def receive_messages(subscriber, topic_suffix):
    """Waits for at least one."""

    def poll_messages():
        return [
            event for event in subscriber.poll() if isinstance(event, Message) and event.topic.endswith(topic_suffix)
        ]

    return wait_until(poll_messages, between_checks=lambda: subscriber.wait_readable(0.05))


def measure_traffic(environment, config_path, subscriber):
    with closing(TcpRelay(environment.config.address.port)) as relay:
        options = ["--broker", f"mqtts://127.0.0.1:{relay.port}", "--health-seconds", 1.5]
        agent, _ = start_agent(environment, config_path, *options, *_IDLE_ARGUMENTS)
        totals = []
        for _ in range(8):
            receive_messages(subscriber, "health")
            time.sleep(0.3)
            totals.append(relay.byte_count + _HEADER_BYTES * relay.packet_count)
        agent.stop()
    report_bytes = (totals[-1] - totals[-4]) / 3
    daily_bytes = 86400 * (report_bytes / Settings.health_seconds + _PING_BYTES / KEEPALIVE_SECONDS)
    return [
        ("Traffic of one health report", f"{report_bytes:,.0f} bytes"),
        ("Traffic of an idle day, computed from that and the pings", f"{daily_bytes / 1e6:.2f} MB"),
    ]


def measure_latency(environment, config_path, subscriber):
    log_path = environment.root / "calls.jsonl"
    log_path.write_text(format_attack_log(99))
    start_agent(environment, config_path, "--follow", log_path)
    receive_messages(subscriber, "finding")
    rng = random.Random(0)
    latencies = []
    for pid in range(100, 200):
        time.sleep(rng.uniform(0, TICK_SECONDS))
        with log_path.open("a") as log:
            log.write(format_attack_log(pid))
        start_time = time.monotonic()
        received_pids = set()
        while pid not in received_pids:
            messages = receive_messages(subscriber, "finding")
            received_pids = {orjson.loads(message.payload)["unmapped"]["pid"] for message in messages}
        latencies.append(1000 * (time.monotonic() - start_time))
    return [
        ("From a line in a followed log to a subscriber, median", f"{statistics.median(latencies):.0f} ms"),
        (f"The same, worst of {len(latencies)}", f"{max(latencies):.0f} ms"),
    ]


@click.command()
@click.option("--seconds", "idle_seconds", default=60, help="How long the agent idles.")
@click.option("--model", type=click.Path(path_type=Path), help="A bundle that was trained on the demo's recordings.")
def main(idle_seconds, model):
    with tempfile.TemporaryDirectory() as directory, open_fleet_environment(Path(directory)) as environment:
        (config_path,) = environment.enroll_devices("meter-1")
        rows = measure_idle_cost(environment, config_path, model or train_sample_model(environment.root), idle_seconds)
        with closing(Connection(environment.config, ClientOptions("subscriber"))) as subscriber:
            wait_until(subscriber.poll)
            subscriber.subscribe(environment.config.build_topic("+", "+"))
            rows += measure_traffic(environment, config_path, subscriber)
            rows += measure_latency(environment, config_path, subscriber)
    headers = ["An enrolled device", "Result"]
    publish_table("enrolled-device", headers, rows, is_complete=has_default_options("model"), is_timed=True)


if __name__ == "__main__":
    main()
