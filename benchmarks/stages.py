"""`callwarden bench` on both runtimes, side by side: `python -m benchmarks.stages --reference PYTHON`.

Needs the environment `.venv-tflite`, which `make test` creates. Capture is timed only as root.
"""

import subprocess
import sys
import tempfile
from dataclasses import fields
from pathlib import Path

import click

from benchmarks.publishing import publish_table
from benchmarks.sample_data import TFLITE_PYTHON
from callwarden.diagnostics.bench.results import Results, build_table_rows

# The fields that the reference measures in the same way. Its strace log, for one, is different.
COMPARABLE_FIELDS = {"runtime", "model", "grouping_calls_per_s", "interpreter_calls_per_s", "pipeline_calls_per_s"}


def run_bench(python):
    """Returns the title of the column, and the results."""
    command = [python, "-m", "callwarden"]
    version = subprocess.check_output([*command, "--version"], text=True).split()[-1]
    with tempfile.NamedTemporaryFile() as output:
        subprocess.run([*command, "bench", "--json"], stdout=output, check=True)
        return f"Version {version}", Results.load(Path(output.name))


@click.command()
@click.option("--reference", metavar="PYTHON", help="The interpreter of another version of Callwarden.")
def main(reference):
    pythons = [sys.executable, TFLITE_PYTHON, *([reference] if reference else [])]
    headers, runs = zip(*map(run_bench, pythons), strict=True)
    rows = [
        [title.replace("  if", "The same, if"), *(values if field.name in COMPARABLE_FIELDS else values[:2])]
        for field, (title, *values, _) in zip(fields(Results)[1:], build_table_rows(runs), strict=True)
        if set(values) != {"not available"}
    ]
    publish_table("stages", ["", *headers], rows, is_complete=bool(reference), is_timed=True)


if __name__ == "__main__":
    main()
