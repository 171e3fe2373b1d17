"""The interface between the training loop and one network with its data."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from callwarden.errors import SettingError
from callwarden_trainer.backend import Tensor, keras
from callwarden_trainer.compiled_model import Batch, Loss
from callwarden_trainer.cost import Cost
from callwarden_trainer.export.detector import ExportedDetector
from callwarden_trainer.hyperparameters import TRAINING_HYPERPARAMETERS, Hyperparameters, SearchSpace


@dataclass(frozen=True)
class TrainingSettings:
    """The settings that no search changes. The learning rate follows a cosine schedule."""

    loss: Loss
    optimizer: Literal["adam", "muon"] = "adam"
    weight_decay: float | None = None
    max_gradient_norm: float | None = None
    patience: float = math.inf  # the number of epochs without a new best one after which training stops


@dataclass(frozen=True)
class ValidationScore:
    """Higher is better in both."""

    fitness: float  # compares trainings; NaN if the model has diverged
    checkpoint_metric: float  # selects the epoch whose weights are kept, which is the last of equal ones


class Task(Protocol):
    """A network with its training and validation data, prepared once for any number of trainings.

    A task holds no trained state and no test data, and can be pickled for a search's workers.
    """

    network_name: str
    search_space: SearchSpace  # it includes `learning_rate`
    settings: TrainingSettings

    @property
    def width_names(self) -> Sequence[str]:
        """The layer sizes that zero weights can pad without changing the outputs, in the order of concatenation."""
        return [name for name in self.search_space.ranges if name not in TRAINING_HYPERPARAMETERS]

    @property
    def lookup_tables(self) -> Sequence[NDArray[Any]]:
        """The arrays that `complete_batch` reads."""
        return ()

    @property
    def validation_inputs(self) -> Sequence[Any]:
        """Batches of the model's inputs."""

    def build_model(self, hyperparameters: Hyperparameters) -> keras.Model:
        """Returns an untrained model whose weights exist."""

    def get_graph_key(self, hyperparameters: Hyperparameters) -> Hashable | None:
        """Trainings with equal keys can share one compiled model. None means that it cannot be shared."""
        return None

    def configure_model(self, model: keras.Model, hyperparameters: Hyperparameters) -> None:
        """Applies the rates that the model reads, such as that of dropout. In a population they are JAX tracers."""
        return

    def pretrain_model(self, model: keras.Model, rng: np.random.Generator) -> None:
        """Called before the first step. What it draws from `rng` must not depend on the model's size."""
        return

    def count_epoch_steps(self, hyperparameters: Hyperparameters) -> int:
        """Returns the number of batches between two validations."""

    def generate_batches(
        self, hyperparameters: Hyperparameters, step_count: int, rng: np.random.Generator
    ) -> Iterator[Batch]:
        """Yields at least `step_count` batches of numpy arrays, which depend on no width and no rate.

        Under JAX they all have one shape.
        """

    def complete_batch(self, batch: Batch, lookup_tables: Sequence[Tensor], hyperparameters: Hyperparameters) -> Batch:
        """Applies the rates that change a batch. In a population, all arguments are JAX tracers."""
        return batch

    def score_outputs(self, outputs: Sequence[NDArray[np.float32]]) -> ValidationScore:
        """Called after each epoch, with the model's outputs for `validation_inputs`."""

    def create_folds(self, fold_count: int, seed: int) -> Sequence[Task]:
        """Returns this task, and `fold_count - 1` others that each validate on a part of its training data."""
        raise SettingError(f"the network {self.network_name} has no cross-validation: folds need labelled data")

    def estimate_cost(self, model: keras.Model) -> Cost:
        """The model need not be trained."""

    def export(self, model: keras.Model, hyperparameters: Hyperparameters) -> ExportedDetector:
        """Converts and quantizes a trained model. The detector's alert threshold is not yet calibrated."""
