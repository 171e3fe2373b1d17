"""The default network for calls: a pooled convolution under a small LSTM."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
from optuna.distributions import FloatDistribution, IntDistribution

from callwarden.model.manifest import WindowShape
from callwarden_trainer.backend import Tensor, keras, layers, ops
from callwarden_trainer.hyperparameters import Hyperparameters, SearchSpace
from callwarden_trainer.networks.convolution import Convolution, pool_maxima
from callwarden_trainer.networks.sequence.base import TRAINING_RANGES, SequenceNetwork
from callwarden_trainer.networks.sequence.unrolled import apply_lstm_cell

# The LSTM takes one step per pool, which is why this network is fast.
_POOL_SIZE = 16
_STEP_COUNT = 8
_KERNEL_SIZE = 3


class Edge(SequenceNetwork):
    window = WindowShape(length=_STEP_COUNT * _POOL_SIZE + _KERNEL_SIZE - 1, stride=122, span=16)
    device_batch_sizes = (16, 4)  # the smaller fits a small processor's cache
    optimizer_name = "muon"
    search_space = SearchSpace(
        defaults={"embedding": 12, "filters": 64, "units": 16, "learning_rate": 1e-2, "batch_size": 32, "dropout": 0.2},
        ranges={
            "embedding": IntDistribution(12, 32, step=4),
            "filters": IntDistribution(48, 128, step=16),
            "units": IntDistribution(8, 48, step=8),
            **TRAINING_RANGES,
            "learning_rate": FloatDistribution(3e-3, 3e-2, log=True),
            "dropout": FloatDistribution(0.0, 0.4),
        },
    )

    def __init__(self, token_count: int, hyperparameters: Hyperparameters) -> None:
        super().__init__(token_count, hyperparameters)
        # Keras's default initializer is so near zero that separating the embeddings would take the first epochs.
        initializer = keras.initializers.RandomUniform(-1, 1)
        self.embedding = layers.Embedding(token_count, hyperparameters["embedding"], initializer)
        self.convolution = Convolution(hyperparameters["filters"], _KERNEL_SIZE, use_bias=False)
        self.bias = self.add_weight(shape=(hyperparameters["filters"],), initializer="zeros")
        self.lstm = layers.LSTM(hyperparameters["units"], return_sequences=True)

    def call(self, windows: Tensor) -> Tensor:
        features = self._convolve(windows)
        return ops.concatenate([ops.max(features, axis=1), ops.max(self.lstm(features), axis=1)], axis=1)

    def create_device_function(self) -> Callable[[Tensor], Tensor]:
        return partial(self._call_unrolled, self.lstm.get_weights())

    def _convolve(self, windows: Tensor) -> Tensor:
        """Returns [windows, steps, filters]. Bias and ReLU commute with max pooling, and are cheaper after it."""
        return ops.relu(pool_maxima(self.convolution(self.embedding(windows)), _POOL_SIZE) + self.bias)

    def _call_unrolled(self, lstm_weights: list[Tensor], windows: Tensor) -> Tensor:
        kernel, recurrent_kernel, bias = lstm_weights
        # [steps * windows, filters]
        features = ops.reshape(ops.transpose(self._convolve(windows), (1, 0, 2)), (-1, len(kernel)))
        inputs_by_gate = [
            ops.split(ops.matmul(features, gate_kernel) + gate_bias, _STEP_COUNT)
            for gate_kernel, gate_bias in zip(np.split(kernel, 4, axis=1), np.split(bias, 4), strict=True)
        ]
        state = None
        outputs = []
        for gate_inputs in zip(*inputs_by_gate, strict=True):
            state = apply_lstm_cell(gate_inputs, recurrent_kernel, state)
            outputs.append(state[0])
        max_features = reduce(ops.maximum, ops.split(features, _STEP_COUNT))
        return ops.concatenate([max_features, reduce(ops.maximum, outputs)], axis=1)
