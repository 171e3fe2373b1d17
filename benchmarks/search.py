"""The search beside its alternatives, on public data: `python -m benchmarks.search [script] [paper] [optimizers]`.

Needs CALLWARDEN_DATA, and for all parts about three hours of one core. Every method trains `edge` on the same split,
over the same ranges, for the same maximum of epochs. A score is macro-F1 on the validation traces, less a hundredth of
the loss. Times are CPU times, including the start-up of a worker.
"""

import os
import time
from contextlib import closing
from functools import cache
from pathlib import Path

import click
import numpy as np
import optuna
import psutil
from sklearn.metrics import log_loss

from benchmarks.publishing import publish_table
from callwarden.events.vocabulary import FIRST_TOKEN, TokenEncoder
from callwarden_trainer.backend import keras, layers
from callwarden_trainer.data.layouts import load
from callwarden_trainer.evaluation.metrics import compute_macro_f1
from callwarden_trainer.fit import fit
from callwarden_trainer.networks.sequence.edge import Edge
from callwarden_trainer.progress import Progress
from callwarden_trainer.search import OPTIMIZERS
from callwarden_trainer.search.config import PAPER_FOLD_COUNT, PAPER_TIME_PENALTY, SearchBudget, SearchConfig
from callwarden_trainer.search.ipso import IpsoSampler
from callwarden_trainer.search.runner import run_search
from callwarden_trainer.search.worker_pool import WorkerPool
from callwarden_trainer.task_objective import TaskObjective
from callwarden_trainer.tasks.sequence_classifier import SequenceClassifierTask

SEEDS = range(3)
EPOCHS = 10
TRIAL_COUNT = 15
PARTICLE_COUNT = 4
ITERATION_COUNT = 3  # the paper has 30
MAX_SEQUENCE_LENGTH = 500
DEFAULT_OPTIMIZER = "ipso"
DATASETS = {"malbehavd": "MalbehavD", "adfa": "ADFA-LD"}


def get_cpu_seconds():
    """Returns the CPU time of this process and of its children, running or ended."""
    processes = [psutil.Process(), *psutil.Process().children()]
    return sum(sum(process.cpu_times()[:4]) for process in processes)


class TimelineRecorder(Progress):
    def __init__(self):
        super().__init__(quiet=True)
        self._start_seconds = get_cpu_seconds()
        self.timeline = []  # the CPU seconds and the score of each new best trial

    def print_best_trial(self, number, hyperparameters, fitness):
        self.timeline.append((get_cpu_seconds() - self._start_seconds, fitness))


def run_callwarden_search(task, seed, optimizer):
    """Returns the timeline of its best scores."""
    recorder = TimelineRecorder()
    objective = TaskObjective(task, EPOCHS, seed)
    with closing(WorkerPool(objective, worker_count=1)) as pool:
        run_search(objective, pool, SearchConfig(optimizer, SearchBudget(TRIAL_COUNT)), recorder)
    return recorder.timeline


def run_paper_protocol(task, seed):
    """Trains every particle in full on each fold. Returns the winner's score on the first fold."""
    folds = task.create_folds(PAPER_FOLD_COUNT, seed)
    trial_count = PARTICLE_COUNT * ITERATION_COUNT
    study = optuna.create_study(direction="maximize", sampler=IpsoSampler(trial_count, PARTICLE_COUNT, seed))
    for _ in range(trial_count):
        trial = study.ask(task.search_space.ranges)
        start_seconds = time.process_time()
        scores = [fit(fold, trial.params, epochs=EPOCHS, seed=seed).fitness for fold in folds]
        seconds_per_fold = (time.process_time() - start_seconds) / len(folds)
        trial.set_user_attr("score", scores[0])
        study.tell(trial, np.mean(scores) - PAPER_TIME_PENALTY * seconds_per_fold)
    return study.best_trial.user_attrs["score"]


def run_keras_script(task, seed):
    """Padded arrays, `model.fit`, TPE and a median pruner. Returns the best score."""
    encoder = TokenEncoder(task.train.vocabulary, task.call_names)
    length = min(max(map(len, task.train.traces)), MAX_SEQUENCE_LENGTH)
    x_train, x_validation = (
        keras.utils.pad_sequences([encoder.encode(trace.threads[0].calls) for trace in data.traces], length)
        for data in (task.train, task.validation)
    )
    y_validation = task.validation.label_indexes

    def train_trial(trial):
        """Returns the score of each epoch."""
        hyperparameters = trial.params
        keras.backend.clear_session()
        keras.utils.set_random_seed(seed)
        head = layers.Dense(len(task.labels), activation="softmax")
        network = Edge(FIRST_TOKEN + len(task.call_names), hyperparameters)
        model = keras.Sequential([network, layers.Dropout(hyperparameters["dropout"]), head])
        model.compile(keras.optimizers.Adam(hyperparameters["learning_rate"]), "sparse_categorical_crossentropy")
        scores = []

        def validate_epoch(epoch, logs):
            probabilities = model.predict_on_batch(x_validation)
            macro_f1 = compute_macro_f1(y_validation, probabilities.argmax(axis=1))
            scores.append(macro_f1 - log_loss(y_validation, probabilities) / 100)
            trial.report(max(scores), epoch)
            model.stop_training = trial.should_prune()

        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=validate_epoch)]
        batch_size = hyperparameters["batch_size"]
        model.fit(x_train, task.train.label_indexes, batch_size, EPOCHS, verbose=0, callbacks=callbacks)
        return scores

    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=optuna.pruners.MedianPruner())
    best_score = -np.inf
    for _ in range(TRIAL_COUNT):
        trial = study.ask(task.search_space.ranges)
        scores = train_trial(trial)
        if len(scores) < EPOCHS:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        else:
            study.tell(trial, max(scores))
        best_score = max(best_score, *scores)
    return best_score


@cache
def run_each_seed(method, dataset_name, *arguments):
    """Returns the method's result for each seed, and its mean CPU seconds."""
    data = load(Path(os.environ["CALLWARDEN_DATA"], dataset_name))
    tasks = [SequenceClassifierTask("edge", split.train, split.validation) for split in map(data.split, SEEDS)]
    start_seconds = get_cpu_seconds()
    results = [method(task, seed, *arguments) for seed, task in zip(SEEDS, tasks, strict=True)]
    click.echo(f"{dataset_name}, {method.__name__}{arguments}: {results}", err=True)
    return results, (get_cpu_seconds() - start_seconds) / len(tasks)


def find_seconds_to_reach(timelines, target_score):
    """Returns when the mean of the timelines' best scores reaches the target, or None."""
    for limit in sorted(seconds for timeline in timelines for seconds, _ in timeline):
        bests = [max((score for seconds, score in timeline if seconds <= limit), default=0) for timeline in timelines]
        if np.mean(bests) >= target_score:
            return limit
    return None


def get_final_scores(timelines):
    return [timeline[-1][1] for timeline in timelines]


def format_scores(scores):
    return f"{np.mean(scores):.4f} ± {np.std(scores, ddof=1):.4f}"


def compare_with_default_search(method, title):
    """Returns the headers and the rows."""
    columns = []
    for dataset_name in DATASETS:
        timelines, default_seconds = run_each_seed(run_callwarden_search, dataset_name, DEFAULT_OPTIMIZER)
        scores, method_seconds = run_each_seed(method, dataset_name)
        seconds = find_seconds_to_reach(timelines, np.mean(scores))
        columns.append(
            [
                f"{format_scores(get_final_scores(timelines))} in {default_seconds:.0f} s",
                f"{format_scores(scores)} in {method_seconds:.0f} s",
                f"After {seconds / method_seconds:.2f} of its time" if seconds else "No",
            ]
        )
    titles = ["The default search", title, "The default search reaches that"]
    return ["Method", *DATASETS.values()], list(zip(titles, *columns, strict=True))


def rank_optimizers():
    """Returns the headers and the rows, by descending mean score."""
    scores = {
        optimizer: [get_final_scores(run_each_seed(run_callwarden_search, name, optimizer)[0]) for name in DATASETS]
        for optimizer in OPTIMIZERS
    }
    ranking = sorted(scores, key=lambda optimizer: -np.mean(scores[optimizer]))
    return ["Optimizer", *DATASETS.values()], [[f"`{name}`", *map(format_scores, scores[name])] for name in ranking]


PARTS = {
    "script": lambda: compare_with_default_search(run_keras_script, "The plain script"),
    "paper": lambda: compare_with_default_search(run_paper_protocol, "The paper's protocol"),
    "optimizers": rank_optimizers,
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(parts):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for part in parts or PARTS:
        publish_table(f"search-{part}", *PARTS[part]())


if __name__ == "__main__":
    main()
