"""A long run of the real daemon, in a fleet, on a log of very many short processes. It fails if anything leaks.

Each process also reads a file of its own and contacts a peer. Meanwhile pids are reused, the log is rotated in each of
logrotate's ways, a labelled and a benign-only model alternate, and the broker is restarted.
"""

import gzip
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import chain, cycle, zip_longest
from pathlib import Path

import click
import orjson
import psutil

from benchmarks.publishing import has_default_options, publish_table
from benchmarks.sample_data import CALLWARDEN, train_sample_model
from callwarden.system.memory import read_memory_usage
from callwarden_fleet.registry import gaps, releases, rollout_targets
from callwarden_fleet.registry.health import get_last_report
from callwarden_trainer.demo import samples
from tests.support.fleet_environment import open_fleet_environment
from tests.support.helpers import wait_until

_TICK_SECONDS = 0.1
# Above any real pid, since the agent filters out the calls of its own children.
_PIDS = range(5_000_000, 5_032_768)
_UNKNOWN_PROGRAM_INTERVAL = 500
# In a run of any length. They have no common factor, so each coincides with the others at every phase.
_ACTION_COUNTS = {"rotations": 105, "swaps": 62, "restarts": 29}
_KEPT_LOGS = 3
# The first part warms up: it loads both models, and fills SQLite's cache.
_PARTS = 6
_MAX_GROWTH_MIB = 1.0


def _format_process_lines(pid, program, calls, serial):
    return [
        f'{{"pid":{pid},"operation":"exec","target":"{program}"}}\n',
        f'{{"pid":{pid},"operation":"read","target":"/var/spool/readings/{serial:08}.csv"}}\n',
        f'{{"pid":{pid},"operation":"connect","target":"tcp://10.0.0.1:8883"}}\n',
        *(f'{{"pid":{pid},"call":"{call}"}}\n' for call in calls),
        f'{{"pid":{pid},"exit":true}}\n',
    ]


def train_baseline_model(directory):
    (benign := directory / "ordinary" / "benign").mkdir(parents=True)
    for name in samples.BENIGN_PROGRAMS:
        for number, calls in enumerate(samples.load_recorded_runs(name)):
            lines = _format_process_lines(_PIDS[0], f"/bin/{name}", calls, number)
            (benign / f"{name}-{number}.jsonl").write_text("".join(lines))
    command = [*CALLWARDEN, "train", benign.parent, "-o", directory / "baseline.cwb", "--epochs", "4"]
    subprocess.run(command, check=True, capture_output=True)
    return directory / "baseline.cwb"


class LogWriter:
    """Writes short processes. A few are unknown programs, each with its own path."""

    def __init__(self, path, rng):
        self.path = path
        self.process_count = 0
        self.call_count = 0
        self._rng = rng
        self._runs = {name: samples.load_recorded_runs(name)[0][-400:] for name in (*samples.BENIGN_PROGRAMS, "sweep")}
        self._pids = cycle(_PIDS)
        self._rotation_methods = cycle(("rename", "copy and truncate", "compress"))
        self._rotation_count = 0
        path.touch()

    def write_processes(self, count):
        """Their lines are interleaved."""
        lines_by_process = [self._generate_process() for _ in range(count)]
        with self.path.open("a") as file:
            file.write("".join(chain.from_iterable(zip_longest(*lines_by_process, fillvalue=""))))

    def rotate(self):
        self._rotation_count += 1
        method = next(self._rotation_methods)
        rotated_path = Path(f"{self.path}-{self._rotation_count}")
        if method == "copy and truncate":
            shutil.copy(self.path, rotated_path)
        else:
            self.path.rename(rotated_path)
        self.path.write_text("")
        if method == "compress":
            Path(f"{rotated_path}.gz").write_bytes(gzip.compress(rotated_path.read_bytes(), 1))
            rotated_path.unlink()
        for suffix in ("", ".gz"):
            Path(f"{self.path}-{self._rotation_count - _KEPT_LOGS}{suffix}").unlink(missing_ok=True)

    def _generate_process(self):
        self.process_count += 1
        if self.process_count % _UNKNOWN_PROGRAM_INTERVAL:
            name = self._rng.choice(list(samples.BENIGN_PROGRAMS))
            program = f"/bin/{name}"
            calls = self._runs[name][-self._rng.randint(5, 40) :]
        else:
            program = f"/tmp/unknown-{self.process_count}"
            calls = self._runs["sweep"]
        self.call_count += len(calls)
        return _format_process_lines(next(self._pids), program, calls, self.process_count)


class SoakTest:
    def __init__(self, environment, models, seed):
        self._environment = environment
        self._models = cycle(models)
        self._rng = random.Random(seed)
        self.log = LogWriter(environment.root / "calls.jsonl", self._rng)
        self.action_counts = Counter()
        self.memory_samples = []  # one per second
        self.descriptor_counts = []
        (config,) = environment.enroll_devices("meter-1")
        environment.start_console()
        settings = ["--config", config, "--state-dir", environment.root / "state", "--health-seconds", 5]
        settings += ["--follow", self.log.path, "--model", next(self._models)]
        self._agent = environment.create_process("agent", *CALLWARDEN, "run", *settings).start()
        wait_until(lambda: self._read_health().get("model"))

    def run(self, seconds, processes):
        """Returns the agent's share of a core."""
        actions = {"rotations": self.log.rotate, "swaps": self._push_model, "restarts": self._restart_broker}
        agent = psutil.Process(self._agent.popen.pid)
        start_time = time.monotonic()
        agent.cpu_percent()
        for tick in range(1, (ticks := round(seconds / _TICK_SECONDS)) + 1):
            time.sleep(max(0, (elapsed := tick * _TICK_SECONDS) - (time.monotonic() - start_time)))
            self.log.write_processes(processes * tick // ticks - self.log.process_count)
            for name, run_action in actions.items():
                if _ACTION_COUNTS[name] * tick / ticks > self.action_counts[name] + 0.5:
                    run_action()
                    self.action_counts[name] += 1
            if elapsed >= len(self.memory_samples):
                self.memory_samples.append(read_memory_usage(agent.pid))
                self.descriptor_counts.append(agent.num_fds())
        return agent.cpu_percent()

    def finish(self):
        """Returns the agent's last report, and how many releases it installed."""
        database = self._environment.database

        def has_caught_up():
            health = self._read_health()
            is_behind = health["calls"]["read"] < self.log.call_count or health["outbox"]["waiting"]
            is_rolling = any(release.state == "rolling" for release in releases.list_releases(database))
            return not (is_behind or is_rolling or gaps.find_incomplete_streams(database))

        try:
            wait_until(has_caught_up, 120)
        except TimeoutError:
            print("the agent did not catch up")
        self._agent.stop()
        wait_until(lambda: self._read_health()["state"] == "stopped")
        counts = [
            rollout_targets.count_by_state(database, release.number) for release in releases.list_releases(database)
        ]
        return self._read_health(), sum(count["active"] for count in counts)

    def _read_health(self):
        return orjson.loads(get_last_report(self._environment.database, "meter-1") or b"{}")

    def _push_model(self):
        self._environment.push_file(next(self._models), canary_seconds=0, max_findings=10**9)

    def _restart_broker(self):
        self._rng.choice((self._environment.broker.kill, self._environment.broker.stop))()
        self._environment.start_broker()


def compute_part_medians(values):
    size = len(values) // _PARTS
    return [statistics.median(values[part * size : (part + 1) * size]) for part in range(_PARTS)]


@click.command()
@click.option("--minutes", type=click.FloatRange(5), default=30.0)
@click.option("--processes", default=500_000)
@click.option("--seed", default=0)
@click.option("--model", "models", type=click.Path(path_type=Path), multiple=True, help="Give two or more.")
def main(minutes, processes, seed, models):
    with tempfile.TemporaryDirectory() as directory, open_fleet_environment(Path(directory)) as environment:
        soak_test = SoakTest(
            environment, models or (train_sample_model(environment.root), train_baseline_model(environment.root)), seed
        )
        cpu_percent = soak_test.run(60 * minutes, processes)
        health, installed_count = soak_test.finish()
        received = environment.get_status("meter-1").findings
    log = soak_test.log
    calls = health["calls"]
    verdicts = sum(health["verdicts"].values())
    anonymous = compute_part_medians([sample.anonymous_mib for sample in soak_test.memory_samples])
    resident = compute_part_medians([sample.resident_mib for sample in soak_test.memory_samples])
    descriptors = compute_part_medians(soak_test.descriptor_counts)
    final_verdict_count = verdicts - health["judged_again"]
    print(f"actions: {dict(soak_test.action_counts)}; calls: {calls}")
    rows = [
        ("Calls read", f"{calls['read']:,} of {log.call_count:,}"),
        ("Processes with a final verdict", f"{final_verdict_count:,} of {log.process_count:,}"),
        ("Findings that arrive", f"{received:,} of {health['findings']:,}"),
        ("Models installed", f"{installed_count} of {soak_test.action_counts['swaps']}"),
        ("CPU, % of a core", f"{cpu_percent:.1f}"),
        ("Median anonymous MiB in each sixth of the run", ", ".join(f"{mib:.1f}" for mib in anonymous)),
        ("Median resident MiB", ", ".join(f"{mib:.1f}" for mib in resident)),
        ("Median descriptors", ", ".join(f"{count:g}" for count in descriptors)),
        ("Peak resident MiB", f"{soak_test.memory_samples[-1].peak_resident_mib:.1f}"),
    ]
    checks = {
        "every call is read once": calls["read"] == log.call_count and not health["malformed"],
        "the counts add up": calls["read"] == calls["scored"] + calls["filtered"],
        "each process has one final verdict from each model": final_verdict_count == log.process_count,
        "every finding arrives": received == health["findings"],
        "anonymous memory stays flat": anonymous[-1] - anonymous[1] <= _MAX_GROWTH_MIB,
        "resident memory stays flat": resident[-1] - resident[1] <= _MAX_GROWTH_MIB,
        "descriptors stay flat": descriptors[-1] <= descriptors[1],
    }
    failures = "; ".join(name for name, has_passed in checks.items() if not has_passed)
    rows.append(("Checks that failed", failures or "None"))
    publish_table("endurance", ["The daemon", "Result"], rows, is_complete=has_default_options(), is_timed=True)
    if failures:
        sys.exit(f"failed: {failures}")


if __name__ == "__main__":
    main()
