"""The memory of a long search and its worker: `python -m benchmarks.search_memory`.

Trials are random, so that nearly each compiles a graph of a new shape, and last one epoch on the demo's recordings.
"""

import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.publishing import publish_table
from benchmarks.sample_data import CALLWARDEN, write_sample_data
from callwarden.limits import MIB

TRIAL_COUNT = 200
TRIALS_PER_ROW = 50


def measure_peak_memory(search):
    """Samples the memory of the search's processes after each trial. Yields the rows of the table."""
    parent = psutil.Process(search.pid)
    peak_bytes = 0
    trial_lines = (line for line in search.stderr if line.startswith("Trial"))
    for number, _ in enumerate(trial_lines, 1):
        with suppress(psutil.NoSuchProcess):  # a worker that is being replaced
            peak_bytes = max(peak_bytes, sum(process.memory_info().rss for process in [parent, *parent.children()]))
        if number % TRIALS_PER_ROW == 0:
            yield f"{number - TRIALS_PER_ROW + 1} to {number}", f"{peak_bytes / MIB:,.0f}"
            peak_bytes = 0


def main():
    with tempfile.TemporaryDirectory() as directory:
        command = [*CALLWARDEN, "search", write_sample_data(Path(directory, "data")), "-o", f"{directory}/model.cwb"]
        command += ["--optimizer", "random", "--trials", str(TRIAL_COUNT), "--epochs", "1"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as search:
            rows = list(measure_peak_memory(search))
    if search.returncode:
        raise subprocess.CalledProcessError(search.returncode, command)
    publish_table("search-memory", ["Trials", "Peak resident MiB"], rows)


if __name__ == "__main__":
    main()
