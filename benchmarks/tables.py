"""The tabular networks on the public sets in $CALLWARDEN_DATA: `python -m benchmarks.tables`.

Each score is a quantized bundle's, through the agent's code, on the test rows that `train` holds out.
LightGBM has its defaults, and the same training rows.
"""

import argparse
import logging
import os
import resource
import time
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from benchmarks.publishing import publish_table
from callwarden_trainer.data.table_loader import load_table_if_present
from callwarden_trainer.evaluation.manifest_scores import decode_quantization_scores
from callwarden_trainer.evaluation.metrics import compute_metrics
from callwarden_trainer.evaluation.reference_models import TABLE_CLASSIFIERS
from callwarden_trainer.networks.tabular import TABULAR_NETWORKS

TABLE_TITLES = {"pdfmal": "PDFMal2022", "contagio": "Contagio", "drebin": "Drebin"}
TABLES = tuple(TABLE_TITLES)
# The options with which the table of several seeds is published.
COMPARED_NETWORKS = ["mlp", "dbn"]
COMPARED_SEEDS = [0, 1, 2, 3, 4]


class Result(NamedTuple):
    validation_macro_f1: float
    macro_f1: float
    reference_macro_f1: float
    model_kib: float
    cpu_seconds: float


def get_children_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_network(table, network, seed, reference_macro_f1):
    from callwarden_trainer.training import Plan, train  # the benchmarks that import this module need no Keras

    start_seconds = time.process_time()
    bundle = train(table, Plan(network, seed=seed)).bundle
    quantization = bundle.table.model.variants[0].quantization
    return Result(
        validation_macro_f1=decode_quantization_scores(bundle.manifest.scores)[quantization],
        macro_f1=bundle.manifest.scores["macro_f1"],
        reference_macro_f1=reference_macro_f1,
        model_kib=sum(map(len, bundle.models.values())) / 1024,
        cpu_seconds=time.process_time() - start_seconds,
    )


def format_range(values):
    return f"{min(values):.0f} to {max(values):.0f}"


def publish_single_seed(results, networks, *, is_complete):
    references = [results[networks[0], name][0].reference_macro_f1 for name in TABLES]
    rows = [["LightGBM", *(f"{macro_f1:.4f}" for macro_f1 in references)]]
    for network in networks:
        _, scores, _, sizes, durations = zip(*(results[network, name][0] for name in TABLES), strict=True)
        rows.append([f"`{network}`", *(f"{score:.4f}" for score in scores), *map(format_range, (sizes, durations))])
    headers = ["Network", *TABLE_TITLES.values(), "Model, KiB", "Training, CPU seconds"]
    publish_table("tables-accuracy", headers, rows, is_complete=is_complete, is_timed=True)


def publish_several_seeds(results, networks, *, is_complete):
    rows = []
    for network in networks:
        differences = [[run.macro_f1 - run.reference_macro_f1 for run in results[network, name]] for name in TABLES]
        validation_score = mean(run.validation_macro_f1 for name in TABLES for run in results[network, name])
        cells = [f"{mean(values):+.4f} ({min(values):+.4f})" for values in differences]
        rows.append([f"`{network}`", *cells, f"{validation_score:.4f}"])
    headers = ["Network", *TABLE_TITLES.values(), "Mean validation macro-F1"]
    publish_table("tables-seeds", headers, rows, is_complete=is_complete)


def compare_networks(data_directory, networks, seeds):
    logging.getLogger("callwarden").setLevel(logging.ERROR)
    results = defaultdict(list)
    for name, seed in product(TABLES, seeds):
        table = load_table_if_present(data_directory / name)
        split = table.split(seed)
        reference = compute_metrics(TABLE_CLASSIFIERS["LightGBM"].fit_and_predict(split.train, split.test))
        for network in networks:
            result = measure_network(table, network, seed, reference.macro_f1)
            results[network, name].append(result)
            print(f"{name}, seed {seed}, {network}: macro-F1 {result.macro_f1:.4f}", flush=True)
    if len(seeds) == 1:
        publish_single_seed(results, networks, is_complete=(networks, seeds) == (list(TABULAR_NETWORKS), [0]))
    else:
        publish_several_seeds(results, networks, is_complete=(networks, seeds) == (COMPARED_NETWORKS, COMPARED_SEEDS))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=TABULAR_NETWORKS, default=list(TABULAR_NETWORKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="of the networks; all have one test split")
    arguments = parser.parse_args()
    if "CALLWARDEN_DATA" not in os.environ:
        print("Skipped: this needs the public sets unpacked in $CALLWARDEN_DATA. docs/papers.md says where they are.")
        return
    compare_networks(Path(os.environ["CALLWARDEN_DATA"]), arguments.networks, arguments.seeds)


if __name__ == "__main__":
    main()
