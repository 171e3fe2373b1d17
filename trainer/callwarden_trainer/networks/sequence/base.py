"""The base class of the networks for labelled calls."""

from collections.abc import Callable
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from optuna.distributions import CategoricalDistribution, FloatDistribution

from callwarden.model.manifest import WindowShape
from callwarden_trainer.backend import Tensor, keras
from callwarden_trainer.hyperparameters import Hyperparameters, Ranges, SearchSpace

TRAINING_RANGES: Ranges = {
    "learning_rate": FloatDistribution(5e-4, 2e-2, log=True),
    "batch_size": CategoricalDistribution([16, 32, 64]),
    "dropout": FloatDistribution(0.0, 0.5),
}


class SequenceNetwork(keras.Model):
    """Maps windows of tokens [windows, length] to features [windows, features]."""

    window: ClassVar[WindowShape]
    search_space: ClassVar[SearchSpace]
    optimizer_name: ClassVar[Literal["adam", "muon"]] = "adam"
    # Windows per call of the interpreter. Larger batches are hardly faster, and need more padding under a light load.
    # The bundle has a variant for each size, and the agent times them on its device.
    device_batch_sizes: ClassVar[tuple[int, ...]] = (16,)

    def __init__(self, token_count: int, hyperparameters: Hyperparameters) -> None:
        super().__init__()

    def pretrain(self, windows: NDArray[np.int32], rng: np.random.Generator) -> None:
        """Called with unlabelled windows, before supervised training."""

    def create_device_function(self) -> Callable[[Tensor], Tensor]:
        """Returns the equivalent of `call` for a static batch size, in the form that TFLite runs fastest."""
        return lambda windows: self(windows, training=False)
