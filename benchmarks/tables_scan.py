"""`scan` of a million rows beside pandas and Keras's `predict`: `python -m benchmarks.tables_scan`.

Both run the default network with the same weights, and are timed in CPU seconds on one core. The rows are a
public set's, repeated. `scan` is charged for its whole process, with a line of JSON for each row. The stock path
writes nothing, and is timed both whole and without its start-up.
"""

import json
import logging
import os
import pickle
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import click
import numpy as np
import psutil

from benchmarks.publishing import has_default_options, publish_table
from benchmarks.tables import TABLE_TITLES, get_children_cpu_seconds
from callwarden_trainer.data.table_loader import load_table_if_present
from callwarden_trainer.export.detector import create_bundle
from callwarden_trainer.fit import fit
from callwarden_trainer.networks.tabular import DEFAULT_TABULAR_NETWORK
from callwarden_trainer.preprocessing.pipeline import create_tabular_task

ROWS = 1_000_000
HEADERS = [
    *("Rows of", "File, MB", "`scan`, s", "Stock path, s", "Stock path after its start-up, s"),
    *("`scan`, MiB", "Stock path, MiB", "Equal verdicts"),
]


def prepare_files(source, directory):
    split = load_table_if_present(source).split(0)
    task = create_tabular_task(DEFAULT_TABULAR_NETWORK, None, split.train, split.validation, seed=0)
    hyperparameters = task.search_space.defaults
    model = fit(task, hyperparameters, epochs=3, seed=0).model
    create_bundle([task.export(model, hyperparameters)]).save(directory / "model.cwb")
    # Without the teacher's rows, which would count as the stock path's memory.
    task.data = replace(task.data, distillation=None)
    (directory / "keras.pickle").write_bytes(pickle.dumps((task, hyperparameters, model.get_weights())))
    header, *lines = next(source.glob("*.csv")).read_bytes().splitlines()
    with (directory / "rows.csv").open("wb") as file:
        file.writelines(line + b"\n" for line in [header, *islice(cycle(lines), ROWS)])


def measure_process(command, output):
    """Returns the CPU seconds and the peak resident MiB of a process."""
    start_seconds = get_children_cpu_seconds()
    peak_memory = 0
    with output.open("wb") as file, psutil.Popen(command, stdout=file, stderr=subprocess.DEVNULL) as process:
        process.cpu_affinity(process.cpu_affinity()[-1:])
        while process.poll() is None:
            with suppress(psutil.Error):
                peak_memory = max(peak_memory, process.memory_info().rss)
            time.sleep(0.02)
    return get_children_cpu_seconds() - start_seconds, peak_memory / 2**20


def compare_paths(directory, round_count):
    """Returns the cells of HEADERS after the first."""
    table = directory / "rows.csv"
    verdicts = directory / "verdicts.jsonl"
    stock_output = directory / "stock.out"
    scan = [sys.executable, "-m", "callwarden", "scan", table, "--model", directory / "model.cwb", "--json"]
    stock = [sys.executable, "-c", "from benchmarks.tables_stock import main; main()"]
    stock += [directory / "keras.pickle", table, directory / "labels.npy"]
    rounds = [  # interleaved, so that a slow period of the machine affects both
        (*measure_process(scan, verdicts), *measure_process(stock, stock_output), float(stock_output.read_text()))
        for _ in range(round_count)
    ]
    scan_seconds, scan_mib, stock_seconds, stock_mib, warm_stock_seconds = np.median(rounds, axis=0)
    with verdicts.open("rb") as lines:
        agreement = np.mean([json.loads(line)["alert"] for line in lines] == np.load(directory / "labels.npy"))
    return [
        f"{table.stat().st_size / 1e6:.0f}",
        f"{scan_seconds:.1f}",
        *(f"{seconds:.1f} ({seconds / scan_seconds:.1f}x)" for seconds in (stock_seconds, warm_stock_seconds)),
        f"{scan_mib:,.0f}",
        f"{stock_mib:,.0f}",
        f"{agreement:.2%}",
    ]


@click.command()
@click.argument("set_names", nargs=-1, type=click.Choice(TABLE_TITLES))
@click.option("--rounds", "round_count", default=1, help="Each figure is the median of this many runs.")
def main(set_names, round_count):
    if "CALLWARDEN_DATA" not in os.environ:
        print("Skipped: this needs the public sets unpacked in $CALLWARDEN_DATA. docs/papers.md says where they are.")
        return
    logging.getLogger("callwarden").setLevel(logging.ERROR)
    rows = []
    for name in set_names or TABLE_TITLES:
        with tempfile.TemporaryDirectory() as directory:
            prepare_files(Path(os.environ["CALLWARDEN_DATA"], name), Path(directory))
            rows.append([TABLE_TITLES[name], *compare_paths(Path(directory), round_count)])
    publish_table("tables-scan", HEADERS, rows, is_complete=has_default_options(), is_timed=True)


if __name__ == "__main__":
    main()
