"""The speed and memory of reading logs: `python -m benchmarks.logs`. Needs strace and GNU time.

`--python .venv-tflite/bin/python` selects another runtime. `--reference PYTHON` also times the Callwarden of that
interpreter, which then trains the model so that both can read it. `aureport -s` is timed if it is installed.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.log_samples import (
    TEMPLATES,
    TRACED_COMMANDS,
    write_distinct_targets,
    write_synthetic_log,
    write_traced_log,
)
from benchmarks.publishing import publish_table
from benchmarks.sample_data import TFLITE_PYTHON, write_sample_data

# Its time grows faster than the log: ten million calls take many minutes.
MAX_AUREPORT_CALLS = 1_000_000
MEMORY_TARGET_COUNTS = (100_000, 1_000_000)
CALL_COUNTS = [100_000, 1_000_000]
RUN_COUNT = 2
ALL_LOGS = [*TEMPLATES, *TRACED_COMMANDS]
MAIN_LOGS = ["strace", "jsonl", "sysdig", "audit"]
# The --python, --calls and --logs with which each table of times is published, given --reference and aureport.
PUBLISHED_OPTIONS = {
    "logs-speed": (sys.executable, CALL_COUNTS, ALL_LOGS),
    "logs-large": (sys.executable, [10_000_000], MAIN_LOGS),
    "logs-tflite": (str(TFLITE_PYTHON), CALL_COUNTS, MAIN_LOGS),
}


def measure_command(command):
    """Returns the CPU seconds and the peak resident MiB."""
    timer = ["/usr/bin/time", "-f", "%U %S %M"]
    with tempfile.TemporaryFile() as output:
        result = subprocess.run([*timer, *command], stdout=subprocess.DEVNULL, stderr=output, cwd="/")
        output.seek(max(output.tell() - 2000, 0))
        messages = output.read()
    assert result.returncode in (0, 1) and b"Traceback" not in messages, messages
    user_seconds, system_seconds, peak_kib = map(float, messages.split()[-3:])
    return user_seconds + system_seconds, peak_kib / 1024


def measure_commands(commands, run_count):
    """Alternates between the commands, so that a busy machine slows each alike. Returns the fastest run of each."""
    rounds = [[measure_command(command) for command in commands.values()] for _ in range(run_count)]
    return dict(zip(commands, map(min, zip(*rounds, strict=True)), strict=True))


def train_model(python, data_directory, model):
    command = [python, "-m", "callwarden", "train", data_directory, "-o", model, "--epochs", "4"]
    subprocess.run(command, check=True, capture_output=True, cwd="/")
    return model


def find_table_name(arguments):
    """Returns None if docs/benchmarks.md has no table of times for these options."""
    if not arguments.reference or arguments.runs != RUN_COUNT or not shutil.which("aureport"):
        return None
    options = (arguments.python, arguments.calls, arguments.logs)
    return next((name for name, expected in PUBLISHED_OPTIONS.items() if options == expected), None)


def measure_speed(arguments, directory):
    trainer = arguments.trainer or arguments.reference or sys.executable
    model = arguments.model or train_model(trainer, write_sample_data(directory / "data"), directory / "model.cwb")
    log = directory / "log"
    scan = ["-m", "callwarden", "scan", log, "--model", model]
    rows = []
    for log_name in arguments.logs:
        commands = {"scan": [arguments.python, *scan]}
        if log_name == "audit" and (aureport := shutil.which("aureport")):
            commands["aureport -s"] = [aureport, "-s", "-if", log]
        if arguments.reference:
            commands["reference"] = [arguments.reference, *scan]
        write_log = write_synthetic_log if log_name in TEMPLATES else write_traced_log
        write_log(log, log_name, 100)
        measure_commands(commands, 1)  # fills the bytecode cache
        cells = {title: [] for title in commands}
        for call_count in sorted(arguments.calls):
            if call_count > MAX_AUREPORT_CALLS:
                commands.pop("aureport -s", None)
            write_log(log, log_name, call_count)
            results = measure_commands(commands, arguments.runs if call_count <= 1_000_000 else 1)
            for title, (seconds, _) in results.items():
                cells[title].append(
                    f"{seconds:.2f}" + (f" ({seconds / results['scan'][0]:.2f}x)" if title != "scan" else "")
                )
        for title, times in cells.items():
            padding = [""] * (len(arguments.calls) - len(times))
            peak = f"{results[title][1]:.0f}" if title in results else ""
            rows.append([log_name if title == "scan" else "", title, *times, *padding, peak])
    headers = ["Log", "Command", *(f"{count:,} calls" for count in sorted(arguments.calls)), "Peak MiB"]
    name = find_table_name(arguments)
    publish_table(name or "logs-speed", headers, rows, is_complete=bool(name), is_timed=True)


def measure_memory(arguments, directory):
    (directory / "benign").mkdir()
    for index in range(4):
        write_distinct_targets(directory / "benign" / str(index), 200 + index)
    baseline = ["--model", train_model(sys.executable, directory / "benign", directory / "baseline.cwb")]
    log = directory / "log"
    state_directory = directory / "state"
    commands = {
        "`scan`, with a baseline": ["scan", log, *baseline],
        "`run`, learning": ["run", log, "--state-dir", state_directory],
        "`run`, with a baseline": ["run", log, *baseline, "--state-dir", state_directory],
    }
    rows = [[title] for title in commands]
    for target_count in MEMORY_TARGET_COUNTS:
        write_distinct_targets(log, target_count)
        for row, command in zip(rows, commands.values(), strict=True):
            shutil.rmtree(state_directory, ignore_errors=True)
            seconds, peak_mib = measure_command([arguments.python, "-m", "callwarden", *command])
            row.append(f"{peak_mib:.0f} MiB, {seconds:.0f} s")
    headers = ["Command", *(f"{count:,} paths and as many peers" for count in MEMORY_TARGET_COUNTS)]
    publish_table("logs-memory", headers, rows, is_complete=arguments.python == sys.executable, is_timed=True)


MEASUREMENTS = {"speed": measure_speed, "memory": measure_memory}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=MEASUREMENTS, default=list(MEASUREMENTS))
    parser.add_argument("--calls", type=int, nargs="+", default=CALL_COUNTS)
    parser.add_argument("--python", default=sys.executable, type=os.path.abspath)
    parser.add_argument("--reference", type=os.path.abspath)
    parser.add_argument("--trainer", type=os.path.abspath, help="trains the model, if --reference has no TensorFlow")
    parser.add_argument("--model", type=os.path.abspath)
    parser.add_argument("--runs", type=int, default=RUN_COUNT, help="of each log of up to a million calls")
    parser.add_argument("--logs", nargs="+", choices=ALL_LOGS, default=ALL_LOGS)
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as directory:
        # An installed package has bytecode, which a checkout may lack.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ.setdefault("PYTHONPYCACHEPREFIX", f"{directory}/bytecode")
        for name in arguments.tables:
            MEASUREMENTS[name](arguments, Path(directory))


if __name__ == "__main__":
    main()
