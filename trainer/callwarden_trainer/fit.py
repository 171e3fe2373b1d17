"""The training loop, which fits any Task with one set of hyperparameters."""

import math
import statistics
import time
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from callwarden_trainer.backend import keras
from callwarden_trainer.compiled_model import CompiledModel, compile_model
from callwarden_trainer.errors import DivergenceError
from callwarden_trainer.hyperparameters import Hyperparameters
from callwarden_trainer.optimizers import create_optimizer
from callwarden_trainer.progress import EpochCallback
from callwarden_trainer.task import Task, ValidationScore

_MAX_CACHED_MODELS = 12


@dataclass(frozen=True)
class FitResult:
    model: keras.Model
    fitness: float  # on validation data; higher is better


class BestEpoch:
    """Selects the epoch whose weights are kept, and stops training early."""

    def __init__(self, patience: float) -> None:
        self.fitness = -math.inf
        self._patience = patience
        self._checkpoint_metric = -math.inf
        self._epoch = 0

    def update(self, epoch: int, score: ValidationScore) -> bool:
        """Returns whether `epoch` is now the best."""
        if score.checkpoint_metric >= self._checkpoint_metric:
            self.fitness = score.fitness
            self._checkpoint_metric = score.checkpoint_metric
            self._epoch = epoch
        return self._epoch == epoch

    def has_plateaued(self, epoch: int) -> bool:
        return epoch - self._epoch >= self._patience


class ModelCache:
    """Keeps the most recently used compiled models. A later training overwrites the weights of an earlier one."""

    def __init__(self) -> None:
        self._models: dict[Hashable, CompiledModel] = {}

    def get_untrained_model(self, task: Task, hyperparameters: Hyperparameters, seed: int) -> CompiledModel:
        graph_key = task.get_graph_key(hyperparameters)
        if graph_key is None:
            return _build_and_compile(task, hyperparameters, seed)
        key = (graph_key, seed)
        compiled = self._models.pop(key, None) or _build_and_compile(task, hyperparameters, seed)
        compiled.reset()
        self._models[key] = compiled
        if len(self._models) > _MAX_CACHED_MODELS:
            del self._models[next(iter(self._models))]
        return compiled


def _ignore_epoch(epoch: int, fitness: float) -> None:
    pass


def fit(
    task: Task,
    hyperparameters: Hyperparameters,
    *,
    epochs: int,
    seed: int,
    deadline: float = math.inf,
    on_epoch: EpochCallback = _ignore_epoch,
    cache: ModelCache | None = None,
) -> FitResult:
    """Returns the model with the weights of its best epoch.

    `deadline` is a time of the monotonic clock. It ends the current epoch, which is still validated.
    """
    compiled = (cache or ModelCache()).get_untrained_model(task, hyperparameters, seed)
    rng = np.random.default_rng(seed)
    task.configure_model(compiled.model, hyperparameters)
    task.pretrain_model(compiled.model, rng)

    steps_per_epoch = task.count_epoch_steps(hyperparameters)
    step_count = epochs * steps_per_epoch
    learning_rates = compute_cosine_schedule(hyperparameters["learning_rate"], step_count)
    batches = (
        task.complete_batch(batch, task.lookup_tables, hyperparameters)
        for batch in task.generate_batches(hyperparameters, step_count, rng)
    )
    steps = zip(learning_rates, batches, strict=False)

    best_epoch = BestEpoch(task.settings.patience)
    best_weights = None
    for epoch in range(1, epochs + 1):
        compiled.train(_take_until_deadline(islice(steps, steps_per_epoch), deadline))
        score = task.score_outputs([compiled.predict(inputs) for inputs in task.validation_inputs])
        if not math.isfinite(score.fitness):
            break
        if best_epoch.update(epoch, score):
            best_weights = compiled.model.get_weights()
        on_epoch(epoch, best_epoch.fitness)
        if best_epoch.has_plateaued(epoch) or time.monotonic() > deadline:
            break
    if best_weights is None:
        raise DivergenceError(describe_divergence(hyperparameters))
    compiled.model.set_weights(best_weights)
    return FitResult(compiled.model, best_epoch.fitness)


def cross_validate(
    folds: Sequence[Task],
    hyperparameters: Hyperparameters,
    *,
    epochs: int,
    seed: int,
    deadline: float = math.inf,
    on_epoch: EpochCallback = _ignore_epoch,
    cache: ModelCache | None = None,
) -> FitResult:
    """Returns the first fold's model with the mean fitness of all folds. Epochs are numbered across the folds."""
    results: list[FitResult] = []

    def report_epoch(epoch: int, fitness: float) -> None:
        mean_fitness = statistics.mean([*(result.fitness for result in results), fitness])
        on_epoch(len(results) * epochs + epoch, mean_fitness)

    for task in folds:
        results.append(
            fit(task, hyperparameters, epochs=epochs, seed=seed, deadline=deadline, on_epoch=report_epoch, cache=cache)
        )
        if len(results) == 1:
            first_weights = results[0].model.get_weights()
        if time.monotonic() > deadline:
            break
    results[0].model.set_weights(first_weights)  # a later fold may have reused the model
    return replace(results[0], fitness=statistics.mean(result.fitness for result in results))


def compute_cosine_schedule(learning_rate: float, step_count: int) -> list[float]:
    """Returns the rate of each step, from `learning_rate` down to 2% of it."""
    return (learning_rate * (0.51 + 0.49 * np.cos(np.linspace(0, np.pi, step_count)))).tolist()


def describe_divergence(hyperparameters: Hyperparameters) -> str:
    return (
        f"training diverged in its first epoch with learning_rate={hyperparameters['learning_rate']:g}: "
        "try a lower one, or for a table the step z-score"
    )


def create_initial_model(task: Task, hyperparameters: Hyperparameters, seed: int) -> keras.Model:
    keras.utils.set_random_seed(seed)
    return task.build_model(hyperparameters)


def _build_and_compile(task: Task, hyperparameters: Hyperparameters, seed: int) -> CompiledModel:
    model = create_initial_model(task, hyperparameters, seed)
    return compile_model(model, create_optimizer(task.settings), task.settings.loss)


def _take_until_deadline[T](items: Iterable[T], deadline: float) -> Iterator[T]:
    """Yields at least one item."""
    for item in items:
        yield item
        if time.monotonic() > deadline:
            return
