"""The daemon's CPU and memory under a steady load of calls and accesses. benchmarks/capture.py runs it."""

import statistics
import subprocess
import time
from functools import partial

from benchmarks.fleet_agent import start_agent
from benchmarks.footprint import MEASURED_SECONDS, WARMUP_SECONDS, measure_agent
from benchmarks.publishing import has_default_options, publish_table
from benchmarks.sample_data import CALLWARDEN
from tests.support.cgroups import build_cgroup_command
from tests.support.fleet_environment import open_fleet_environment
from tests.support.helpers import parse_json_lines, run_cli

# 50 processes make 20 calls each every 0.2 s. OPENS of the 20 open a file of the tree that none has opened before.
LOAD = r"""
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>
int main(int argc, char **argv) {
    long calls[] = {SYS_getppid, SYS_getuid, SYS_getgid, SYS_geteuid, SYS_getegid, SYS_getpid};
    int cycles = 5 * atoi(argv[1]), opens = atoi(argv[2]);
    for (int process = 0; process < 50; process++) {
        if (fork())
            continue;
        srand(getpid());
        usleep(process * 4000);
        for (int cycle = 0, number = process; cycle < cycles; cycle++) {
            for (int index = 0; index < opens; index++, number += 50) {
                char path[64];
                snprintf(path, sizeof path, "tree/%d/%d", number % 300, number);
                close(open(path, O_RDONLY));
            }
            for (int index = 2 * opens; index < 19; index++)
                syscall(calls[rand() % 6]);
            usleep(200000);
        }
        return 0;
    }
    while (wait(NULL) > 0) {}
}
"""
OPENS_BY_LOAD = {"5,000 calls a second": 0, "The same, with 500 opens of distinct files": 2}


def compile_program(source, path):
    subprocess.run(["gcc", "-O2", "-static", "-x", "c", "-", "-o", path], input=source.encode(), check=True)


def train_on_job(directory, cgroup, name, run_job):
    """Returns a benign-only bundle, which has every detector, from three recordings of the job."""
    for _ in range(3):
        record = [*CALLWARDEN, "record", "-o", directory / name / "benign", "--cgroup", cgroup]
        with subprocess.Popen(record, stderr=subprocess.PIPE) as recorder:
            recorder.stderr.readline()
            run_job()
            recorder.terminate()
            recorder.communicate()
    model = directory / name / "model.cwb"
    subprocess.run([*CALLWARDEN, "train", directory / name / "benign", "-o", model], capture_output=True, check=True)
    return model


def measure_daemon(directory, cgroup, round_count):
    """`directory` has the tree of files. The agent is enrolled, and reports over TLS."""

    def build_command(open_count):
        return build_cgroup_command(cgroup, directory / "load", WARMUP_SECONDS + MEASURED_SECONDS + 1, open_count)

    def measure_load(open_count):
        agent, _ = start_agent(environment, config, "-m", model, "--source", "ebpf", "--cgroup", cgroup)
        with subprocess.Popen(build_command(open_count), cwd=directory):
            time.sleep(WARMUP_SECONDS)
            cpu_percent, anonymous_mib, *_ = measure_agent(agent.popen.pid)
        agent.stop()
        return float(cpu_percent), float(anonymous_mib)

    compile_program(LOAD, directory / "load")
    run_job = partial(subprocess.run, build_command(max(OPENS_BY_LOAD.values())), cwd=directory, check=True)
    model = train_on_job(directory, cgroup, "steady", run_job)
    (directory / "fleet").mkdir()
    with open_fleet_environment(directory / "fleet") as environment:
        (config,) = environment.enroll_devices("meter-1")
        rounds = [{title: measure_load(count) for title, count in OPENS_BY_LOAD.items()} for _ in range(round_count)]
        status = run_cli("fleet", "status", "--json", "--dir", environment.config.directory)
    finding_count = parse_json_lines(status.stdout)[0]["devices"][0]["findings"]
    print(f"Findings, whose reporting is part of the CPU time: {finding_count}")
    rows = []
    for title in OPENS_BY_LOAD:
        cpu, memory = zip(*(results[title] for results in rounds), strict=True)
        rows.append((title, f"{statistics.median(cpu):.2f}", f"{min(cpu):.2f} to {max(cpu):.2f}", f"{max(memory):.1f}"))
    headers = ["Load", "CPU, % of a core", "Range", "Anonymous MiB"]
    publish_table("capture-daemon", headers, rows, is_complete=has_default_options("parts"), is_timed=True)
