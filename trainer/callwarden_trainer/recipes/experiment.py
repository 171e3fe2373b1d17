"""Runs a recipe's arms, with the same code as `train` and `search`."""

import math
import time
from collections.abc import Callable, Hashable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import numpy as np
from optuna.trial import TrialState

from callwarden.model.bundle import Bundle
from callwarden_trainer.data.dataset import Dataset
from callwarden_trainer.data.split import Split
from callwarden_trainer.data.trace_dataset import TraceDataset
from callwarden_trainer.data.traces import Thread
from callwarden_trainer.device import Device, select_search_device
from callwarden_trainer.evaluation.metrics import Evaluation, compute_metrics
from callwarden_trainer.evaluation.reference_models import REFERENCE_CLASSIFIERS
from callwarden_trainer.export.detector import ExportedDetector
from callwarden_trainer.hyperparameters import Hyperparameters
from callwarden_trainer.progress import EpochCallback, Progress
from callwarden_trainer.recipes.recipe import Arm, ExperimentConfig, Recipe
from callwarden_trainer.search.config import SearchBudget, SearchConfig
from callwarden_trainer.search.executor import Executor, InProcessExecutor
from callwarden_trainer.search.objective import TrialResult
from callwarden_trainer.search.runner import run_search
from callwarden_trainer.search.worker_pool import WorkerPool
from callwarden_trainer.task import Task
from callwarden_trainer.task_objective import TaskObjective
from callwarden_trainer.training import Plan, build_bundle
from callwarden_trainer.tuning import export_trial, export_weights

# Subsampling keeps at least this many samples of each label.
_MIN_LABEL_SAMPLE_COUNT = 30

# By the arm's network and steps, the number of folds and the hyperparameters.
type TrialCache = dict[Hashable, TrialResult]


@dataclass(frozen=True)
class ExperimentResult:
    """The dictionaries are keyed by the title of an arm or a reference model."""

    split: Split[Any]  # of the first repeat
    evaluations: dict[str, list[Evaluation]] = field(default_factory=dict)  # on test data, one for each repeat
    bundles: dict[str, Bundle] = field(default_factory=dict)  # of the first repeat
    fitness_histories: dict[str, list[float]] = field(default_factory=dict)  # of the first repeat's complete trials


def run_experiment(
    recipe: Recipe, data: Dataset, config: ExperimentConfig, seed: int, progress: Progress
) -> ExperimentResult:
    """`data` must be of the recipe's kind."""
    device = select_search_device(None)
    progress.print_message(device.describe())
    if config.sample_size and len(data) > config.sample_size:
        progress.print_message(
            f"The quick setting takes about {config.sample_size:,} of the {len(data):,} {data.sample_unit}, "
            "and --full takes all"
        )
        data = subsample(data, config.sample_size)
    arms = recipe.arms
    if recipe.dataset_kind == "calls":
        data = keep_last_calls(cast(TraceDataset, data), config.last_call_count)
        arms = tuple(replace(arm, steps=(*(arm.steps or ()), f"window{config.last_call_count}")) for arm in arms)

    result = ExperimentResult(data.split(seed))
    for repeat in range(config.repeat_count):
        repeat_seed = seed + repeat
        runner = _ArmRunner(config, repeat_seed, device, progress)
        title_suffix = f", repeat {repeat + 1} of {config.repeat_count}" if config.repeat_count > 1 else ""
        for arm in arms:
            progress.print_message(arm.title + title_suffix)
            plan = Plan(network=arm.network, steps=arm.steps, epochs=config.epochs, seed=repeat_seed)
            training = build_bundle(data, plan, partial(runner.tune, arm), progress)
            assert training.test_evaluation
            result.evaluations.setdefault(arm.title, []).append(training.test_evaluation)
            result.bundles.setdefault(arm.title, training.bundle)
        if repeat == 0:
            result.fitness_histories.update(runner.fitness_histories)
        split = data.split(repeat_seed)
        for name in recipe.reference_models:
            predictions = REFERENCE_CLASSIFIERS[name].fit_and_predict(split.train, split.test)
            result.evaluations.setdefault(name, []).append(compute_metrics(predictions))
    return result


def subsample(data: Dataset, sample_size: int) -> Dataset:
    """Returns a stratified sample, which is the same each time."""
    rng = np.random.default_rng(0)
    samples = []
    for label_index in np.unique(data.label_indexes):
        indexes = rng.permutation(np.flatnonzero(data.label_indexes == label_index))
        samples.append(indexes[: max(len(indexes) * sample_size // len(data), _MIN_LABEL_SAMPLE_COUNT)])
    return data.select(np.sort(np.concatenate(samples)))


def keep_last_calls(data: TraceDataset, call_count: int) -> TraceDataset:
    def truncate(thread: Thread) -> Thread:
        return thread.slice_calls(max(len(thread.calls) - call_count, 0), len(thread.calls))

    return data.with_traces(replace(trace, threads=list(map(truncate, trace.threads))) for trace in data.traces)


class _CachedObjective(TaskObjective):
    """Its seconds are per fold, by `read_clock`."""

    def __init__(
        self,
        task: Task,
        epochs: int,
        seed: int,
        fold_count: int,
        arm: Arm,
        results: TrialCache,
        read_clock: Callable[[], float],
    ) -> None:
        super().__init__(task, epochs, seed, fold_count)
        self._read_clock = read_clock
        self._fold_count = fold_count
        self._arm = arm
        self._results = results

    def run_trial(self, hyperparameters: Hyperparameters, deadline: float, on_epoch: EpochCallback) -> TrialResult:
        key = (self._arm.network, self._arm.steps, self._fold_count, *sorted(hyperparameters.items()))
        if key not in self._results:
            start_seconds = self._read_clock()
            result = super().run_trial(hyperparameters, deadline, on_epoch)
            self._results[key] = replace(result, seconds=(self._read_clock() - start_seconds) / self._fold_count)
        return self._results[key]


class _ArmRunner:
    """Trains the arms of one repeat. On a CPU they share trials, since one seed gives all the same first points."""

    def __init__(self, config: ExperimentConfig, seed: int, device: Device, progress: Progress) -> None:
        self.fitness_histories: dict[str, list[float]] = {}
        self._config = config
        self._seed = seed
        self._device = device
        self._progress = progress
        self._results: TrialCache = {}

    def tune(self, arm: Arm, task: Task) -> ExportedDetector:
        config = self._config
        fold_count = config.fold_count if arm.optimizer else 1
        # CPU time keeps other load on the machine out of a trial's penalty, but omits the work of a GPU.
        read_clock = time.monotonic if self._device.gpu_names else time.process_time
        objective = _CachedObjective(task, config.epochs, self._seed, fold_count, arm, self._results, read_clock)
        if arm.optimizer is None:
            hyperparameters = task.search_space.override_defaults(config.paper_hyperparameters)
            with self._progress.show_epoch_bar(config.epochs) as on_epoch:
                weights = objective.run_trial(hyperparameters, math.inf, on_epoch).weights
            return export_weights(task, hyperparameters, weights)
        # As in the papers, every trial is trained to its end, and only the first is not sampled.
        search_config = SearchConfig(
            optimizer=arm.optimizer,
            budget=SearchBudget(min(arm.max_trials or config.trials, config.trials)),
            max_initial_points=1,
            pruning=False,
            fold_count=fold_count,
            time_penalty=arm.time_penalty,
        )
        with ExitStack() as stack:
            search = run_search(objective, self._create_executor(objective, stack), search_config, self._progress)
        if search.was_interrupted:  # a shortened search would misrepresent the optimizer
            raise KeyboardInterrupt
        complete_trials = [trial for trial in search.trials if trial.state == TrialState.COMPLETE]
        self.fitness_histories[arm.title] = [trial.values[0] for trial in complete_trials]
        return export_trial(task, search.best_trials[0])

    def _create_executor(self, objective: TaskObjective, stack: ExitStack) -> Executor:
        """A GPU trains single trials, since the members of a population have no training time of their own."""
        if gpu_count := len(self._device.gpu_names):
            return stack.enter_context(closing(WorkerPool(objective, gpu_count, gpu_count, self._device.backend)))
        return InProcessExecutor(objective)
