"""Training's memory on data as large as the full Mal-API-2019: `python -m benchmarks.large_data`.

Writes 2.2 GB of synthetic traces in that release's layout into a temporary directory. As in the release, most traces
are short, a few reach 1.5 million calls, and calls often repeat.
"""

import resource
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.publishing import publish_table
from benchmarks.sample_data import CALLWARDEN

TRACE_COUNT = 7107
FAMILY_COUNT = 8
TOTAL_BYTES = 2.2e9
CALL_NAMES = np.array([f"ntapicall{index:06} ".encode() for index in range(280)])


def write_traces(directory):
    """Returns the number of calls."""
    rng = np.random.default_rng(0)
    weights = rng.lognormal(0, 2.2, TRACE_COUNT).clip(max=700)
    lengths = (weights / weights.sum() * TOTAL_BYTES / CALL_NAMES.itemsize).astype(int) + 10
    with (directory / "all_analysis_data.txt").open("wb") as file:
        for index, length in enumerate(lengths):
            calls = (rng.zipf(1.3, length) + 7 * (index % FAMILY_COUNT)) % len(CALL_NAMES)
            file.write(CALL_NAMES[calls.repeat(rng.geometric(0.5, length))[:length]].tobytes() + b"\n")
    (directory / "labels.csv").write_text("".join(f"family{index % FAMILY_COUNT}\n" for index in range(TRACE_COUNT)))
    return lengths.sum()


def main():
    with tempfile.TemporaryDirectory() as directory:
        call_count = write_traces(Path(directory))
        command = [*CALLWARDEN, "train", directory, "-o", f"{directory}/model.cwb", "--epochs", "2"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = usage.ru_utime + usage.ru_stime
    row = [f"{TRACE_COUNT:,}", f"{call_count:,}", f"{usage.ru_maxrss / 2**20:.2f}", f"{cpu_seconds:.0f}"]
    publish_table("large-data", ["Traces", "Calls", "Peak resident GiB", "CPU seconds"], [row], is_timed=True)


if __name__ == "__main__":
    main()
