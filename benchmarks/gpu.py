"""The search on a GPU: `python -m benchmarks.gpu [throughput] [optimizers] [paper] [--baseline COMMAND]`.

Needs CALLWARDEN_DATA and `pip install '.[gpu]'`. `--baseline` is the `callwarden` of another version, with JAX
installed, whose throughput is measured in the same way.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean, stdev

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState

from benchmarks.publishing import publish_table

DATASET_NAME = "malbehavd"
SEEDS = [0, 1, 2]
# The default for the default time limit of 10 minutes.
POPULATION = 96
# By network.
GENERATION_COUNTS = {"edge": 3, "dbn": 3, "lstm": 1}
BASELINE_TRIAL_COUNT = 20  # enough for its later trials to reuse compiled graphs
RANKING_TRIAL_COUNT = 200
RANKING_POPULATION = 40  # the default for that many trials
RANKING_EPOCHS = 10


def get_data_path(name):
    return Path(os.environ["CALLWARDEN_DATA"], name)


def measure_throughput(command, network, seed, *flags):
    """Returns the unpruned trainings per minute, by the study's clock, which includes start-up and compilation."""
    with tempfile.TemporaryDirectory() as directory:
        arguments = ["search", get_data_path(DATASET_NAME), "-o", f"{directory}/model", "--network", network]
        arguments += ["--backend", "jax", "--no-pruning", "--seed", seed, *flags]
        # Without TensorFlow the command ends with an error, after the search.
        process = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True)
        storage = JournalStorage(JournalFileBackend(f"{directory}/model.study"))
        trials = optuna.load_study(study_name=None, storage=storage).get_trials(states=[TrialState.COMPLETE])
    trained = [trial for trial in trials if "copy_of" not in trial.user_attrs]
    if not trained:
        sys.exit(process.stderr)
    seconds = max(trial.user_attrs["ended"] for trial in trained)
    best_value = max(trial.value for trial in trained)
    print(f"{command[-1]} {network}, seed {seed}: {len(trained)} trials in {seconds:.1f} s, best {best_value:.4f}")
    return 60 * len(trained) / seconds


def compare_throughput(options):
    rows = []
    for network in options.networks:
        flags = ["--population", POPULATION, "--trials", GENERATION_COUNTS[network] * POPULATION]
        rates = [measure_throughput([options.command], network, seed, *flags) for seed in options.seeds]
        baseline_rates = [math.nan]
        if options.baseline:
            flags = ["--trials", BASELINE_TRIAL_COUNT]
            baseline_rates = [measure_throughput([options.baseline], network, seed, *flags) for seed in options.seeds]
        figures = (mean(rates), mean(baseline_rates), mean(rates) / mean(baseline_rates))
        rows.append([network, *(f"{figure:.1f}" for figure in figures)])
    is_complete = bool(options.baseline) and options.seeds == SEEDS and len(rows) == len(GENERATION_COUNTS)
    headers = ["Trials a minute", "This version", "Baseline", "Ratio"]
    publish_table("gpu-throughput", headers, rows, is_complete=is_complete)


def search_in_process(objective, config):
    """Unlike a worker, the objective keeps its compiled programs from one search to the next."""
    from callwarden_trainer.progress import Progress
    from callwarden_trainer.search.executor import InProcessExecutor
    from callwarden_trainer.search.runner import run_search

    return run_search(objective, InProcessExecutor(objective), config, Progress(quiet=True)).best_trials[0]


def score_on_test_data(task, trial, test):
    """Returns the macro-F1 of the trial's network alone, before quantization."""
    import numpy as np

    from callwarden_trainer.evaluation.metrics import compute_macro_f1
    from callwarden_trainer.search import attributes
    from callwarden_trainer.tasks.sequence_classifier import SequenceClassifierTask

    model = task.build_model(trial.params)
    model.set_weights(attributes.decode_weights(trial.user_attrs[attributes.WEIGHTS]))
    test_inputs = SequenceClassifierTask(task.network_name, task.train, test).validation_inputs
    outputs = np.concatenate([model.predict_on_batch(inputs) for inputs in test_inputs])[: len(test)]
    return compute_macro_f1(test.label_indexes, outputs.argmax(axis=1))


def rank_optimizers(options):
    from callwarden_trainer.data.layouts import load
    from callwarden_trainer.population.objective import PopulationObjective
    from callwarden_trainer.search import OPTIMIZERS
    from callwarden_trainer.search.config import SearchBudget, SearchConfig
    from callwarden_trainer.tasks.sequence_classifier import SequenceClassifierTask

    data = load(get_data_path(options.dataset))
    scores = {optimizer: [] for optimizer in OPTIMIZERS}
    for seed in options.seeds:
        split = data.split(seed)
        task = SequenceClassifierTask("edge", split.train, split.validation)
        objective = PopulationObjective(task, RANKING_EPOCHS, seed)
        for optimizer in OPTIMIZERS:
            config = SearchConfig(optimizer, SearchBudget(RANKING_TRIAL_COUNT), population=RANKING_POPULATION)
            trial = search_in_process(objective, config)
            scores[optimizer].append((trial.value, score_on_test_data(task, trial, split.test)))
            print(f"{options.dataset}, {optimizer}, seed {seed}: {scores[optimizer][-1]}")
    rows = [[name, *map(format_spread, zip(*pairs, strict=True))] for name, pairs in scores.items()]
    rows.sort(key=lambda row: row[1], reverse=True)
    publish_table("gpu-optimizers", [options.dataset, "Validation", "Test"], rows, is_complete=options.seeds == SEEDS)


def format_spread(values):
    return f"{mean(values):.4f} ± {stdev(values):.4f}" if len(values) > 1 else f"{values[0]:.4f}"


def run_paper_search(options):
    """The first arm of `reproduce ipso-lstm --full`, with each generation trained as a population."""
    from callwarden_trainer.data.layouts import load
    from callwarden_trainer.networks.sequence import format_network_name
    from callwarden_trainer.population.objective import PopulationObjective
    from callwarden_trainer.recipes.experiment import keep_last_calls
    from callwarden_trainer.recipes.papers import RECIPES
    from callwarden_trainer.search.config import SearchBudget, SearchConfig
    from callwarden_trainer.tasks.sequence_classifier import SequenceClassifierTask

    recipe = RECIPES["ipso-lstm"]
    arm = recipe.arms[0]
    full = recipe.full
    data = keep_last_calls(load(get_data_path("malapi")), full.last_call_count)
    network_name = format_network_name(arm.network, [*arm.steps, f"window{full.last_call_count}"])
    for seed in options.seeds:
        split = data.split(seed)
        task = SequenceClassifierTask(network_name, split.train, split.validation)
        objective = PopulationObjective(task, full.epochs, seed, options.folds or full.fold_count)
        budget = SearchBudget(options.trials or full.trials)
        population = budget.select_population(math.inf)
        trial = search_in_process(objective, SearchConfig(arm.optimizer, budget, population=population, pruning=False))
        macro_f1 = score_on_test_data(task, trial, split.test)
        print(f"{arm.title}, seed {seed}: fitness {trial.value:.4f}, test macro-F1 {macro_f1:.4f}, {trial.params}")


PARTS = {"throughput": compare_throughput, "optimizers": rank_optimizers, "paper": run_paper_search}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--networks", nargs="+", choices=GENERATION_COUNTS, default=list(GENERATION_COUNTS))
    parser.add_argument("--command", default=str(Path(sys.executable).with_name("callwarden")))
    parser.add_argument("--baseline")
    parser.add_argument("--dataset", default=DATASET_NAME, help="on which the optimizers are ranked")
    parser.add_argument("--trials", type=int, help="of the paper's search")
    parser.add_argument("--folds", type=int, help="of the paper's search")
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    os.environ["KERAS_BACKEND"] = "jax"  # before the trainer is imported
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for part in options.parts or PARTS:
        PARTS[part](options)


if __name__ == "__main__":
    main()
