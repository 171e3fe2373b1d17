"""`run --follow` on processes that never exit, beside `scan` of the same log: `python -m benchmarks.resident SET`.

Needs CALLWARDEN_DATA. The log has every trace of the set that training did not fit on, each as one process.
"""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import click

from benchmarks.publishing import has_default_options, publish_table
from callwarden.model.manifest import BENIGN
from callwarden_trainer.data.layouts import load
from callwarden_trainer.training import Plan, train
from tests.support.helpers import COMMAND, format_jsonl, parse_json_lines, run_cli, start_process

# Above any real pid, since the agent filters out the calls of its own children.
_FIRST_PID = 5_000_000
_FOLLOW_SECONDS = 20
_SET_TITLES = {"malbehavd": "MalbehavD", "adfa": "ADFA-LD"}
_HEADERS = [
    *("Set", "Attacks", "`scan` alerts", "Of those, `run` alerts"),
    *("Benign traces", "`scan` alerts", "`run` alerts"),
]


def collect_follow_alerts(log_path, model_path):
    """The agent is killed, so that it gives no final verdicts."""
    command = [*COMMAND, "run", "--follow", log_path, "--model", model_path]
    with tempfile.TemporaryFile("w+") as output:
        with start_process(*command, stdout=output, stderr=subprocess.DEVNULL):
            time.sleep(_FOLLOW_SECONDS)
        output.seek(0)
        return {finding["unmapped"]["pid"] for finding in parse_json_lines(output.read()) if finding["is_alert"]}


def collect_scan_alerts(log_path, model_path):
    verdicts = parse_json_lines(run_cli("scan", log_path, "--model", model_path, "--json").stdout)
    return {verdict["pid"] for verdict in verdicts if verdict["alert"]}


@click.command()
@click.argument("set_names", nargs=-1, type=click.Choice(_SET_TITLES))
@click.option("--model", type=click.Path(path_type=Path), help="A bundle that was trained on the one set, with seed 0.")
def main(set_names, model):
    rows = []
    for name in set_names or _SET_TITLES:
        data = load(Path(os.environ["CALLWARDEN_DATA"], name))
        split = data.split(0)
        traces = dict(enumerate(split.validation.concatenate(split.test).traces, _FIRST_PID))
        malicious_pids = {pid for pid, trace in traces.items() if trace.label != BENIGN}
        with tempfile.TemporaryDirectory() as directory:
            log_path = Path(directory, "calls.jsonl")
            with log_path.open("w") as log:
                for pid, trace in traces.items():
                    log.write(format_jsonl([data.vocabulary.names[call] for call in trace.threads[0].calls], pid))
            model_path = model or Path(directory, "model.cwb")
            if not model:
                train(data, Plan()).bundle.save(model_path)
            scanned = collect_scan_alerts(log_path, model_path)
            followed = collect_follow_alerts(log_path, model_path)
        attack_counts = [len(pids & malicious_pids) for pids in (malicious_pids, scanned, scanned & followed)]
        false_counts = [len(pids - malicious_pids) for pids in (set(traces), scanned, followed)]
        rows.append([_SET_TITLES[name], *attack_counts, *false_counts])
    publish_table("resident", _HEADERS, rows, is_complete=has_default_options())


if __name__ == "__main__":
    main()
