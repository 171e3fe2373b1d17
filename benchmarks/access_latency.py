"""The time from an access to a subscriber: eBPF, the rules and a model, the outbox, TLS and Mosquitto. Needs root.

The agent traces one child, which reads made-up password files in a temporary directory.
"""

import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import click
import orjson

from benchmarks.fleet_agent import receive_messages, start_agent
from benchmarks.publishing import has_default_options, publish_table
from callwarden.diagnostics.bench.results import SAMPLE_MODEL
from callwarden.mqtt.client import ClientOptions
from callwarden.mqtt.connection import Connection
from tests.support.fleet_environment import open_fleet_environment
from tests.support.helpers import wait_until

# It logs the time before each access. A reader has a parent of its own, so that no two share a finding.
_WORKLOAD = """
import os, random, signal, sys, threading, time
root, mode, access_count, calls_per_second = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
log = os.open(f"{root}/times", os.O_WRONLY | os.O_APPEND)
signal.signal(signal.SIGCHLD, signal.SIG_IGN)

def make_calls():
    while True:
        for _ in range(calls_per_second // 100):
            os.getppid()
        time.sleep(0.01)

def read_secret(index):
    start_time = time.monotonic()
    os.close(os.open(f"{root}/{index}/etc/shadow", os.O_RDONLY))
    os.write(log, f"{index} {start_time}\\n".encode())

if calls_per_second:
    threading.Thread(target=make_calls, daemon=True).start()
rng = random.Random(0)
time.sleep(3)
for index in range(access_count):
    time.sleep(rng.uniform(0, 0.4))
    if mode == "grown":
        read_secret(index)
    elif not os.fork():
        if not os.fork():
            read_secret(index)
            time.sleep(2)  # its exit must not be what reports it
        os._exit(0)
time.sleep(5)
"""
# Past 256 targets of one kind in a minute, findings count the rest and do not name them.
_MAX_ACCESSES = 200
_CASES = {
    "A new finding, on an idle device": ("new", 0),
    "A new finding, beside 5,000 calls a second": ("new", 5000),
    "A further target in an open finding": ("grown", 0),
}


def measure_latencies(environment, config_path, subscriber, access_count, mode, calls_per_second):
    """Returns each access's milliseconds until a finding that names its target has arrived."""
    root = Path(tempfile.mkdtemp(dir=environment.root))
    (root / "times").touch()
    indexes = {f"{root}/{index}/etc/shadow": index for index in range(access_count)}
    for path in map(Path, indexes):
        path.parent.mkdir(parents=True)
        path.touch()
    workload = [sys.executable, "-IS", "-Wignore", "-c", _WORKLOAD, root, mode, access_count, calls_per_second]
    agent, _ = start_agent(environment, config_path, "--model", SAMPLE_MODEL, "--source", "ebpf", "--", *workload)
    arrival_times = {}
    while len(arrival_times) < access_count:
        messages = receive_messages(subscriber, "finding")
        now = time.monotonic()
        for message in messages:
            for detection in orjson.loads(message.payload)["unmapped"]["all_detections"]:
                if detection["target"] in indexes:
                    arrival_times.setdefault(indexes[detection["target"]], now)
    agent.wait_for_exit()
    rows = map(str.split, (root / "times").read_text().splitlines())
    return [1000 * (arrival_times[int(index)] - float(start_time)) for index, start_time in rows]


@click.command()
@click.option(
    "--count",
    "access_count",
    type=click.IntRange(2, _MAX_ACCESSES),
    default=_MAX_ACCESSES,
    help="Accesses in each case.",
)
def main(access_count):
    with tempfile.TemporaryDirectory() as directory, open_fleet_environment(Path(directory)) as environment:
        (config_path,) = environment.enroll_devices("meter-1")
        with closing(Connection(environment.config, ClientOptions("subscriber"))) as subscriber:
            wait_until(subscriber.poll)
            subscriber.subscribe(environment.config.build_topic("+", "finding"))
            rows = []
            for title, case in _CASES.items():
                latencies = measure_latencies(environment, config_path, subscriber, access_count, *case)
                percentiles = statistics.quantiles(latencies, n=100, method="inclusive")
                rows.append([title, *(f"{ms:.0f}" for ms in (percentiles[49], percentiles[98], max(latencies)))])
    headers = ["From an access to a subscriber, ms", "Median", "99th percentile", "Worst"]
    publish_table("access-latency", headers, rows, is_complete=has_default_options(), is_timed=True)


if __name__ == "__main__":
    main()
