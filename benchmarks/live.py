"""False alerts and drills on real programs: `sudo python -m benchmarks.live [STAGE...] [--directory DIR]`.

Needs Mosquitto and mbpoll, and takes 45 minutes. Only the programs' own cgroup is traced. The stages are
`learn`, `quiet` and `drills`. Each has its own loads, and the first sees no drill.
"""

import argparse
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks.publishing import publish_table
from benchmarks.sample_data import CALLWARDEN
from benchmarks.terminal import Terminal
from callwarden.diagnostics import drill
from callwarden_trainer.demo.broker import find_free_port, subscribe
from tests.support.cgroups import create_cgroup
from tests.support.helpers import run_mosquitto, start_process, wait_for_message

LEARNING_LOADS = 16
LEARNING_SECONDS = 25
QUIET_LOADS = 15
QUIET_MINUTES = 30
SLOWER_RATES = (50, 10, 2, 0.5)
REPEATING_DRILLS = ("sweep", "flood", "scramble", "children", "spin")
FINDING_TIMEOUT_SECONDS = 10


class LiveBenchmark:
    def __init__(self, directory, cgroup, port, seeds, *, is_complete):
        self.model = directory / "model.cwb"
        self._directory = directory
        self._cgroup = cgroup
        self._port = port
        self._seeds = seeds
        self._is_complete = is_complete

    @contextmanager
    def run_terminal(self):
        with (
            tempfile.TemporaryDirectory() as temporary_directory,
            Terminal(Path(temporary_directory), self._cgroup, next(self._seeds)).run_programs() as terminal,
        ):
            yield terminal

    @contextmanager
    def run_agent(self):
        command = [*CALLWARDEN, "run", "-m", self.model, "--cgroup", self._cgroup]
        command += ["--broker", f"127.0.0.1:{self._port}"]
        with subscribe(self._port) as messages, start_process(*command) as agent:
            wait_for_message(messages, "health", lambda health: health["state"] not in ("stopped", "lost"))
            yield agent, messages
            agent.terminate()
            agent.wait()

    def train_baseline(self):
        record = [*CALLWARDEN, "record", "-o", self._directory / "data/benign", "--cgroup", self._cgroup]
        for _ in range(LEARNING_LOADS):
            with start_process(*record, stderr=subprocess.PIPE) as recorder:
                recorder.stderr.readline()
                with self.run_terminal():
                    time.sleep(LEARNING_SECONDS)
                recorder.terminate()
                recorder.wait()
        subprocess.run([*CALLWARDEN, "train", self._directory / "data", "-o", self.model], check=True)

    def count_false_alerts(self, minutes):
        findings = {}
        with self.run_agent() as (agent, messages):
            for _ in range(QUIET_LOADS):
                with self.run_terminal():
                    time.sleep(60 * minutes / QUIET_LOADS)
            agent.terminate()
            while (message := messages.get(timeout=30)[1]).get("state") != "stopped":
                if "finding_info" in message:
                    findings[message["finding_info"]["uid"]] = message["unmapped"]
        calls = message["calls"]
        row = [f"{minutes:g}", QUIET_LOADS, f"{calls['read']:,}", f"{calls['dropped']:,}", len(findings)]
        headers = ["Minutes", "New loads", "Calls", "Calls lost", "Findings"]
        publish_table("live-quiet", headers, [row], is_complete=self._is_complete)
        for finding in findings.values():
            print(f"  {finding['score']:.2f}", finding["programs"], finding["all_reasons"])

    def time_drills(self):
        rows = []
        for name in drill.DRILLS:
            alone, inside = (self._measure_delay(name, drill.DEFAULT_RATE, inside=inside) for inside in (False, True))
            slower_delays = []
            for rate in SLOWER_RATES if name in REPEATING_DRILLS else ():
                slower_delays.append(self._measure_delay(name, rate, inside=True))
                if slower_delays[-1] == "missed":
                    break
            rows.append([f"`{name}`", alone, inside, *slower_delays])
        headers = ["Seconds to the alert", "Alone", "Inside the web server"]
        headers += [f"Inside, {rate} steps/s" for rate in SLOWER_RATES]
        publish_table("live-drills", headers, rows, is_complete=self._is_complete, is_timed=True)

    def _measure_delay(self, name, rate, *, inside):
        expected_program = "web_service.py" if inside else "drill.py"
        with self.run_agent() as (_, messages), self.run_terminal() as terminal:
            time.sleep(3)
            start_time = time.monotonic()
            if inside:
                path = f"/drill/{name}/{FINDING_TIMEOUT_SECONDS}/{rate}"
                threading.Thread(target=terminal.send_request, args=[path], daemon=True).start()
            else:
                terminal.start_program(sys.executable, "-IS", drill.__file__, name, FINDING_TIMEOUT_SECONDS, rate)
            with suppress(queue.Empty):
                while True:
                    _, message = messages.get(timeout=max(start_time + FINDING_TIMEOUT_SECONDS - time.monotonic(), 0))
                    if message.get("is_alert") and expected_program in str(message):
                        return f"{time.monotonic() - start_time:.2f}"
        return "missed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", default=["learn", "quiet", "drills"])
    parser.add_argument("--directory", type=Path, help="keeps the recordings and the model between stages")
    parser.add_argument("--minutes", type=float, default=QUIET_MINUTES)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not shutil.which("mbpoll"):  # the shell loop that runs it would hide that
        parser.error("mbpoll is not installed")
    port = find_free_port()
    with (
        create_cgroup("live") as cgroup,
        tempfile.TemporaryDirectory() as temporary_directory,
        run_mosquitto(Path(temporary_directory), port),
    ):
        for stage in arguments.stages:
            seeds = (f"{stage} {arguments.seed} {number}" for number in count())
            directory = arguments.directory or Path(temporary_directory)
            is_complete = (arguments.seed, arguments.minutes) == (0, QUIET_MINUTES)
            benchmark = LiveBenchmark(directory, cgroup, port, seeds, is_complete=is_complete)
            run_stage = {
                "learn": benchmark.train_baseline,
                "quiet": partial(benchmark.count_false_alerts, arguments.minutes),
                "drills": benchmark.time_drills,
            }[stage]
            run_stage()


if __name__ == "__main__":
    main()
