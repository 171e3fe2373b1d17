"""Live capture beside bpftrace and strace: `sudo python -m benchmarks.capture [tracers] [daemon] [floods]`.

Needs bpftrace, strace, gcc and Mosquitto. Only the workload's own cgroup, or its own processes, are traced.
"""

import re
import resource
import statistics
import subprocess
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.capture_load import compile_program, measure_daemon, train_on_job
from benchmarks.publishing import has_default_options, publish_table
from benchmarks.sample_data import CALLWARDEN, train_sample_model
from callwarden.sources.counters import read_cpu_time_ns
from callwarden_trainer.demo.broker import find_free_port, subscribe
from tests.support.cgroups import WITH_TRACEFS, build_cgroup_command, create_cgroup
from tests.support.helpers import run_mosquitto, start_process, wait_for_message, wait_until

PARTS = ("tracers", "daemon", "floods")
FILE_COUNT = 13_000
TRACER_HEADERS = [
    *("Tracer", "The job's seconds", "Slowdown", "In CPU time", "The tracer's CPU seconds"),
    *("Calls handled", "Most calls lost", "Most accesses lost"),
]
OVERLOAD_PROCESS_COUNT = 6
OVERLOAD_CALLS_PER_PROCESS = 4_000_000
FIND_AND_TAR = "for _ in 1 2 3; do find tree -ls > /dev/null; tar -cf /dev/zero tree; done"

# Makes COUNT calls at RATE per second, never the same twice in a row, so that none is compressed as a repeat.
FLOOD = r"""
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
static double now(void) { struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t); return t.tv_sec + t.tv_nsec / 1e9; }
int main(int argc, char **argv) {
    long calls[] = {SYS_getpid, SYS_close, SYS_lseek, SYS_read};
    long count = atol(argv[1]), rate = atol(argv[2]), index = 0;
    double start = now();
    for (long call_number = 0; call_number < count; call_number++) {
        syscall(calls[index = (index + 1 + rand() % 3) % 4], -1, 0, 0);
        while (call_number % 1000 == 0 && now() < start + (double)call_number / rate) {}
    }
}
"""


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float  # of the job, which includes the time in a tracer's kernel programs
    tracer_cpu_seconds: float = 0
    handled_calls: int = 0
    lost_calls: int = 0
    lost_accesses: int = 0


class CaptureBenchmark:
    def __init__(self, directory, cgroup, port):
        self._directory = directory
        self._cgroup = cgroup
        self._port = port
        self._model = None
        for number in range(FILE_COUNT):
            path = directory / f"tree/{number % 300}/{number}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"x" * (number % 3000))
        compile_program(FLOOD, directory / "flood")

    def time_job(self, job, tracer=()):
        start_time = time.perf_counter()
        start_cpu_seconds = read_children_cpu_seconds()
        subprocess.run(build_cgroup_command(self._cgroup, *tracer, "sh", "-c", job), cwd=self._directory, check=True)
        return Run(time.perf_counter() - start_time, read_children_cpu_seconds() - start_cpu_seconds)

    def time_traced_job(self, job, tracer_pid):
        start_cpu_ns = read_cpu_time_ns(tracer_pid)
        run = self.time_job(job)
        time.sleep(1)  # the tracer drains its ring
        return run._replace(tracer_cpu_seconds=(read_cpu_time_ns(tracer_pid) - start_cpu_ns) / 1e9)

    @contextmanager
    def run_agent(self, source, *flags):
        """Yields a dictionary, which has its pid, and on exit gets the final counts and every final verdict."""
        command = [*WITH_TRACEFS, *CALLWARDEN, "run", "--model", self._model, "--source", source]
        command += ["--cgroup", self._cgroup, "--broker", f"127.0.0.1:{self._port}", *flags]
        result = {"verdicts": []}
        with subscribe(self._port) as messages, start_process(*command, stderr=subprocess.DEVNULL) as agent:
            wait_for_message(messages, "health", lambda health: health["state"] not in ("stopped", "lost"))
            result["pid"] = agent.pid
            yield result
            agent.terminate()
            while (message := messages.get(timeout=30)[1]).get("state") != "stopped":
                if message.get("final"):
                    result["verdicts"].append(message)
            result |= message["calls"] | {"dropped_accesses": message["dropped_accesses"]}
            agent.wait()

    def run_with_callwarden(self, source, job=FIND_AND_TAR):
        with self.run_agent(source) as result:
            run = self.time_traced_job(job, result["pid"])
        return Run(*run[:3], result["scored"] + result["filtered"], result["dropped"], result["dropped_accesses"])

    def run_with_bpftrace(self, job=FIND_AND_TAR):
        """It prints each call, and the path that each openat was given. Lost lines of both kinds count as calls."""
        scope = f"/cgroup == {self._cgroup.stat().st_ino}/"
        script = rf"""BEGIN {{ printf("ready\n") }}
            tracepoint:raw_syscalls:sys_enter {scope} {{ printf("%d %d\n", tid, args->id) }}
            tracepoint:syscalls:sys_enter_openat {scope} {{ printf("%d open %s\n", tid, str(args->filename)) }}"""
        command = [*WITH_TRACEFS, "bpftrace", "-e", script]
        log = self._directory / "bpftrace.log"
        with log.open("w") as output, start_process(*command, stdout=output, stderr=output) as tracer:
            wait_until(lambda: "ready" in log.read_text(), 60)
            time.sleep(1)  # BEGIN runs before the other probes are attached
            run = self.time_traced_job(job, tracer.pid)
            tracer.terminate()
            tracer.wait()
        text = log.read_text()
        lost_count = sum(map(int, re.findall(r"Lost (\d+)", text)))
        return Run(*run[:3], len(re.findall(r"^\d+ \d+$", text, re.M)), lost_count)

    def run_with_strace(self):
        run = self.time_job(FIND_AND_TAR, ["strace", "-f", "-o", "strace.log"])
        log = (self._directory / "strace.log").read_text()
        return run._replace(handled_calls=len(re.findall(r"^\d+ +\w+\(", log, re.M)))

    def compare_tracers(self, round_count):
        """Each round runs the job under each tracer in turn. A ratio is the median of those within a round."""
        tracers = {
            "None": partial(self.time_job, FIND_AND_TAR),
            "Callwarden, `ebpf`": partial(self.run_with_callwarden, "ebpf"),
            "Callwarden, `perf`": partial(self.run_with_callwarden, "perf"),
            "bpftrace": self.run_with_bpftrace,
        }
        self._model = train_on_job(self._directory, self._cgroup, "archive", tracers["None"])
        rounds = [{name: run_job() for name, run_job in tracers.items()} for _ in range(round_count)]
        pairs = {name: [(runs[name], runs["None"]) for runs in rounds] for name in tracers}
        pairs["`strace -f`"] = [(self.run_with_strace(), rounds[-1]["None"])]
        rows = [(name, *format_runs(pairs[name])) for name in pairs]
        publish_table("capture-tracers", TRACER_HEADERS, rows, is_complete=has_default_options("parts"), is_timed=True)

    def measure_floods(self):
        self._model = train_sample_model(self._directory)
        unpaced_job = "./flood 3000000 1000000000"
        runs = {
            "One process, paced at 1.1 million a second": self.run_with_callwarden("ebpf", "./flood 11000000 1100000"),
            "One process, at full speed": self.run_with_callwarden("ebpf", unpaced_job),
            "The same, under bpftrace": self.run_with_bpftrace(unpaced_job),
        }
        runs[f"{OVERLOAD_PROCESS_COUNT} processes, at full speed"] = self.run_overload()
        rows = [
            (title, f"{run.handled_calls:,}", f"{run.handled_calls / run.seconds:,.0f}", f"{run.lost_calls:,}")
            for title, run in runs.items()
        ]
        publish_table("capture-floods", ["Flood", "Calls handled", "Per second", "Calls lost"], rows, is_timed=True)

    def run_overload(self):
        """Also publishes whether every call is counted, and whether the quiet processes lose any."""
        with self.run_agent("ebpf", "--all-verdicts") as startup_only:
            self.time_job(build_overload_job(0))
        with self.run_agent("ebpf", "--all-verdicts") as result:
            run = self.time_job(build_overload_job(OVERLOAD_CALLS_PER_PROCESS))
        startup_count = sum(list_call_counts("/flood", startup_only))
        total = sum(list_call_counts("/flood", result)) + result["dropped"] - startup_count
        quiet_counts = [sum(list_call_counts("/bin/uname", counts)) for counts in (startup_only, result)]
        rows = [
            ("The flooding processes", f"{OVERLOAD_PROCESS_COUNT * OVERLOAD_CALLS_PER_PROCESS:,}", f"{total:,}"),
            ("Five quiet processes beside them, none counted as lost", *(f"{count:,}" for count in quiet_counts)),
        ]
        publish_table("capture-accounting", ["Under that overload", "Calls made", "Calls accounted for"], rows)
        return run._replace(handled_calls=result["scored"] + result["filtered"], lost_calls=result["dropped"])


def read_children_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def compute_ratio(pairs, field):
    """`pairs` has a traced and an untraced run for each round."""
    return statistics.median(getattr(traced, field) / getattr(untraced, field) for traced, untraced in pairs)


def format_runs(pairs):
    """Returns medians, and the worst losses."""
    runs = [traced for traced, _ in pairs]
    return (
        f"{statistics.median(run.seconds for run in runs):.2f}",
        *(f"{compute_ratio(pairs, field):.2f}x" for field in ("seconds", "cpu_seconds")),
        f"{statistics.median(run.tracer_cpu_seconds for run in runs):.2f}",
        f"{statistics.median(run.handled_calls for run in runs):,.0f}",
        f"{max(run.lost_calls for run in runs):,}",
        f"{max(run.lost_accesses for run in runs):,}",
    )


def list_call_counts(program_suffix, result):
    return [verdict["calls"] for verdict in result["verdicts"] if str(verdict["program"]).endswith(program_suffix)]


def build_overload_job(calls_per_process):
    floods = " ".join(f"./flood {calls_per_process} 1000000000 &" for _ in range(OVERLOAD_PROCESS_COUNT))
    return f"{floods} for _ in 1 2 3 4 5; do sleep 0.5; /bin/uname > /dev/null; done; wait"


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--rounds", default=3, help="How many times each tracer and each load is measured.")
def main(parts, rounds):
    parts = parts or PARTS
    port = find_free_port()
    with (
        create_cgroup("benchmark") as cgroup,
        tempfile.TemporaryDirectory() as directory,
        run_mosquitto(Path(directory), port),
    ):
        benchmark = CaptureBenchmark(Path(directory), cgroup, port)
        if "tracers" in parts:
            benchmark.compare_tracers(rounds)
        if "daemon" in parts:
            measure_daemon(Path(directory), cgroup, rounds)
        if "floods" in parts:
            benchmark.measure_floods()


if __name__ == "__main__":
    main()
