"""Bundles beside the reference models, on public data: `python -m benchmarks.accuracy [split] [folds] [benign]`.

Needs CALLWARDEN_DATA. Every method is trained on the same training and validation traces, and is scored on the same
test traces. Bundles are quantized, and run through the agent's code. Each figure is the mean of 3 seeds. In `folds`,
each seed is searched, and is tested on another third of the data.
"""

import os
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.publishing import publish_table
from callwarden.model.manifest import BENIGN
from callwarden_trainer.data.layouts import load
from callwarden_trainer.evaluation.metrics import compute_metrics, evaluate_bundle
from callwarden_trainer.evaluation.reference_models import REFERENCE_ANOMALY_SCORERS, TRACE_CLASSIFIERS
from callwarden_trainer.search.config import SearchBudget, SearchConfig
from callwarden_trainer.training import Plan, search, train

SEEDS = range(3)
# Change it after any choice that was made with its results in view.
FOLD_SEED = 200
FOLD_SEARCH = SearchConfig("ipso", SearchBudget(trials=10))
FALSE_POSITIVE_RATE = 0.001
REFERENCE_NAMES = ("TF-IDF, logistic regression", "TF-IDF, extra trees", "TF-IDF, LightGBM")
LABELLED_DATASETS = {"malbehavd": "MalbehavD", "adfa": "ADFA-LD", "malapi": "Mal-API subset"}
BENIGN_DATASETS = {"adfa": "ADFA-LD", "plaid": "PLAID"}


def measure_classifiers(data, seed, test=None, create_bundle=train):
    """Yields the figure, the method and the value. `test` replaces the test part of `data`."""
    split = data.split(seed)
    test = test or split.test
    evaluation = evaluate_bundle(create_bundle(data, Plan(seed=seed)).bundle, test)
    yield "Macro-F1", "Callwarden", evaluation.macro_f1
    for name in REFERENCE_NAMES:
        predictions = TRACE_CLASSIFIERS[name].fit_and_predict(split.train.concatenate(split.validation), test, seed)
        yield "Macro-F1", name, compute_metrics(predictions).macro_f1
    if evaluation.auc is not None:
        benign_count = evaluation.classes[BENIGN].sample_count
        malicious_count = evaluation.sample_count - benign_count
        yield "Share of attacks that alert", "Callwarden", evaluation.true_alert_count / malicious_count
        yield "Share of benign traces that alert", "Callwarden", evaluation.false_alert_count / benign_count


def measure_classifiers_on_fold(data, seed):
    """Every trace is tested once over the seeds, so the mean varies far less than that of one test part."""
    data = data.deduplicate()
    fold = data.partition([1] * len(SEEDS), FOLD_SEED)[seed]
    return measure_classifiers(data.remove_overlap(fold), seed, fold, partial(search, config=FOLD_SEARCH))


def measure_anomaly_detectors(data, seed):
    """Yields the figure, the method and the value. Training sees no attack, so every attack run is a test run.

    Benign traces are held out individually. A directory of PLAID is a whole application, which a baseline must include.
    """
    data = data.with_traces(
        replace(trace, run=str(index)) if trace.label == BENIGN else trace for index, trace in enumerate(data.traces)
    )
    test_part = data.split(seed).test
    benign = data.remove_overlap(test_part).benign
    test = test_part.benign.concatenate(data.malicious)
    predictions = test.collect_predictions(train(benign, Plan(seed=seed)).bundle)
    scores_by_method = {"Callwarden": predictions.scores}
    scores_by_method |= {name: scorer(benign, test) for name, scorer in REFERENCE_ANOMALY_SCORERS.items()}

    is_malicious = predictions.is_malicious
    runs = np.array(predictions.groups)
    distinct_traces = set(data.deduplicate().traces)
    is_distinct = np.array([trace in distinct_traces for trace in test.traces])
    false_alert_count = int(FALSE_POSITIVE_RATE * (~is_malicious).sum())
    for name, scores in scores_by_method.items():
        yield "AUC", name, roc_auc_score(is_malicious[is_distinct], scores[is_distinct])
        threshold = np.sort(scores[~is_malicious])[-1 - false_alert_count]
        detected_count = len(set(runs[is_malicious & (scores > threshold)]))
        run_count = len(set(runs[is_malicious]))
        yield f"Share of {run_count} attack runs detected", name, detected_count / run_count


PARTS = {
    "split": (measure_classifiers, LABELLED_DATASETS),
    "folds": (measure_classifiers_on_fold, LABELLED_DATASETS),
    "benign": (measure_anomaly_detectors, BENIGN_DATASETS),
}


def format_mean_and_range(values):
    return f"{np.mean(values):.3f} ({min(values):.3f} to {max(values):.3f})" if values else None


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(parts):
    for part in parts or PARTS:
        measure, datasets = PARTS[part]
        values = defaultdict(lambda: defaultdict(list))  # by dataset and figure, and then by method
        for directory_name, title in datasets.items():
            data = load(Path(os.environ["CALLWARDEN_DATA"], directory_name))
            for seed in SEEDS:
                for figure, method, value in measure(data, seed):
                    values[title, figure][method].append(value)
                    click.echo(f"{title}, seed {seed}, {figure}, {method}: {value:.4f}", err=True)
        methods = list(dict.fromkeys(method for by_method in values.values() for method in by_method))
        rows = [[*key, *(format_mean_and_range(row[method]) for method in methods)] for key, row in values.items()]
        publish_table(f"accuracy-{part}", ["Data", "Figure", *methods], rows)


if __name__ == "__main__":
    main()
