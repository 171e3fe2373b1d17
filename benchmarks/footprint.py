"""The daemon's memory and CPU under load, with eBPF and TLS: `sudo python -m benchmarks.footprint`.

It watches a cgroup of its own, with each default bundle. The baseline is trained on recordings of the same load.
"""

import compileall
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks.fleet_agent import start_agent
from benchmarks.publishing import publish_table
from benchmarks.sample_data import CALLWARDEN, train_sample_model
from callwarden.sources.counters import read_cpu_time_ns
from callwarden.system.memory import read_memory_usage
from callwarden.system.profile import find_profile
from tests.support.cgroups import build_cgroup_command, create_cgroup, wait_until_empty
from tests.support.fleet_environment import open_fleet_environment

WARMUP_SECONDS = 5
MEASURED_SECONDS = 10
# Starts sleeping processes, and threads that each make 100 calls a second, in an order that does not repeat.
LOAD = """
import os, random, subprocess, sys, threading, time
seconds, processes, threads = map(int, sys.argv[1:])
end = time.monotonic() + seconds
def make_calls():
    while time.monotonic() < end:
        for call in random.choices([os.getppid, os.getuid, os.getgid, os.getcwd, os.uname, os.getpgrp], k=19):
            call()
        time.sleep(0.2)
sleepers = [subprocess.Popen(["sleep", str(seconds)]) for _ in range(processes)]
for _ in range(threads):
    threading.Timer(random.random() / 5, make_calls).start()
time.sleep(seconds)
"""
LOADS = {"Idle": (0, 0), "5,000 calls a second from 50 threads": (0, 50), "1,000 sleeping processes": (1000, 0)}
HEADERS = [
    *("Model", "Load", "CPU, % of a core"),
    *("Anonymous MiB", "With the ring", "Resident MiB", "Peak resident MiB"),
    *("Bytes written", "Seconds to ready"),
]


@contextmanager
def run_load(directory, cgroup, seconds, process_count, thread_count):
    (script := directory / "load.py").write_text(LOAD)
    command = build_cgroup_command(cgroup, sys.executable, "-IS", script, seconds, process_count, thread_count)
    with subprocess.Popen(command):
        yield
    wait_until_empty(cgroup)


def train_baseline_model(directory, cgroup):
    for _ in range(3):
        record = [*CALLWARDEN, "record", "-o", directory / "benign", "--cgroup", cgroup, "--time", "4s"]
        with subprocess.Popen(record, stderr=subprocess.PIPE) as recorder:
            recorder.stderr.readline()
            with run_load(directory, cgroup, 3, 5, 50):
                recorder.communicate()
    model = directory / "baseline.cwb"
    subprocess.run([*CALLWARDEN, "train", directory / "benign", "-o", model], capture_output=True, check=True)
    return model


def measure_agent(pid):
    """Returns the cells of HEADERS from the CPU share to the bytes written."""
    process = psutil.Process(pid)
    start_bytes = process.io_counters().write_bytes
    start_cpu_ns = read_cpu_time_ns(pid)
    time.sleep(MEASURED_SECONDS)
    cpu_percent = (read_cpu_time_ns(pid) - start_cpu_ns) / MEASURED_SECONDS / 1e7
    memory = read_memory_usage(pid)
    budgeted_mib = find_profile(None).compute_budgeted_memory(memory.anonymous_mib)
    sizes = memory.anonymous_mib, budgeted_mib, memory.resident_mib, memory.peak_resident_mib
    return f"{cpu_percent:.2f}", *(f"{mib:.1f}" for mib in sizes), process.io_counters().write_bytes - start_bytes


def measure_each_load(environment, cgroup):
    (config,) = environment.enroll_devices("meter-1")
    models = {
        "Labelled": train_sample_model(environment.root),
        "Baseline": train_baseline_model(environment.root, cgroup),
    }
    for name, model in models.items():
        for title, counts in LOADS.items():
            agent, ready_seconds = start_agent(environment, config, "-m", model, "--source", "ebpf", "--cgroup", cgroup)
            with run_load(environment.root, cgroup, WARMUP_SECONDS + MEASURED_SECONDS + 1, *counts):
                time.sleep(WARMUP_SECONDS)
                yield name, title, *measure_agent(agent.popen.pid), f"{ready_seconds:.2f}"
                agent.stop()


def main():
    for package in ("agent", "fleet", "trainer"):  # an installed copy has its bytecode
        compileall.compile_dir(Path(__file__).parent.parent / package, quiet=1)
    help_timer = timeit.Timer(lambda: subprocess.run([*CALLWARDEN, "--help"], stdout=subprocess.DEVNULL))
    print(f"--help: {min(help_timer.repeat(10, 1)):.3f} s")
    with (
        create_cgroup("footprint") as cgroup,
        tempfile.TemporaryDirectory() as directory,
        open_fleet_environment(Path(directory)) as environment,
    ):
        publish_table("footprint", HEADERS, measure_each_load(environment, cgroup), is_timed=True)


if __name__ == "__main__":
    main()
