"""The compiled programs that train and validate a cohort: a fixed number of members with one sequence of batches."""

from collections.abc import Hashable, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from callwarden_trainer.backend import Tensor, keras
from callwarden_trainer.compiled_model import Batch
from callwarden_trainer.hyperparameters import Hyperparameters
from callwarden_trainer.optimizers import create_optimizer
from callwarden_trainer.population.layout import PaddedLayout, Shape, Widths
from callwarden_trainer.task import Task

# The memory of a step, as a multiple of the activations that its backward pass reads.
_MEMORY_FACTOR = 2


class MemberState(NamedTuple):
    """In a cohort, every array has a first axis of members."""

    variables: list[Tensor]  # the model's, padded
    masks: list[Tensor]  # of the variables, false for padding
    optimizer_variables: list[Tensor]
    rates: dict[str, Tensor]  # the hyperparameters that are not integers


class PaddedNetwork:
    """The widest network of a search, as pure functions of a member's state."""

    def __init__(self, task: Task, hyperparameters: Hyperparameters, max_widths: Widths) -> None:
        self._task = task
        self._model = _build_abstract_model(task, {**hyperparameters, **max_widths})
        self._model.compile(create_optimizer(task.settings), task.settings.loss)
        self._optimizer = self._model.optimizer
        jax.eval_shape(partial(self._optimizer.build, self._model.trainable_variables))
        self._learning_rate = self._optimizer.learning_rate
        _disable_cudnn(self._model)

        def compute_shapes(widths: Widths) -> list[Shape]:
            model = _build_abstract_model(task, {**hyperparameters, **widths})
            return [variable.shape for variable in list_variables(model)]

        self._layout = PaddedLayout(max_widths, compute_shapes)
        self._variables = list_variables(self._model)
        self._trainable_count = len(self._model.trainable_variables)
        self._predict = jax.jit(jax.vmap(self._predict_member, (0, None)))
        self._predictors: dict[Hashable, Future[Any]] = {}  # by the shapes of their arguments
        self.train_epoch = jax.jit(self._train_epoch, donate_argnums=0)

    def create_state(self, values: Sequence[NDArray[Any]], hyperparameters: Hyperparameters) -> MemberState:
        """`values` are those of `list_variables`, for a network of the member's own size."""
        return MemberState(
            self._layout.pad(values, hyperparameters),
            self._layout.pad([np.ones(value.shape, np.bool_) for value in values], hyperparameters),
            [np.zeros(variable.shape, variable.dtype) for variable in self._optimizer.variables],
            {name: np.float32(value) for name, value in hyperparameters.items() if isinstance(value, float)},
        )

    def extract_weights(self, values: Sequence[NDArray[Any]], hyperparameters: Hyperparameters) -> list[NDArray[Any]]:
        """Returns what `set_weights` takes for a network of the member's own size."""
        values_by_id = dict(zip(map(id, self._variables), self._layout.crop(values, hyperparameters), strict=True))
        return [values_by_id[id(weight)] for weight in self._model.weights]

    def compile_predictor(self, variables: list[Tensor], inputs: Any, compiler: Executor) -> Future[Any]:
        """The result maps a cohort's variables and one batch of inputs to each member's outputs."""
        key = tuple(array.shape for array in jax.tree.leaves((variables, inputs)))
        if key not in self._predictors:
            self._predictors[key] = compiler.submit(self._predict.lower(variables, inputs).compile)
        return self._predictors[key]

    def estimate_member_bytes(self, state: MemberState, batch: Batch, lookup_tables: Sequence[Tensor]) -> int:
        def compute_activations(state: MemberState, batch: Batch, lookup_tables: Sequence[Tensor]) -> Any:
            compute_loss = partial(self._compute_loss, state=state, batch=batch, lookup_tables=lookup_tables)
            return state, jax.vjp(compute_loss, state.variables[: self._trainable_count], has_aux=True)[1]

        arrays = jax.tree.leaves(jax.eval_shape(compute_activations, state, batch, lookup_tables))
        return _MEMORY_FACTOR * sum(array.size * array.dtype.itemsize for array in arrays)

    def _train_epoch(
        self, states: MemberState, batches: Batch, rate_factors: Tensor, lookup_tables: Sequence[Tensor]
    ) -> MemberState:
        """`batches` and `rate_factors` have a first axis of steps."""

        def run_step(states: MemberState, step: tuple[Batch, Tensor]) -> tuple[MemberState, None]:
            return jax.vmap(lambda state: self._train_member(state, *step, lookup_tables))(states), None

        return jax.lax.scan(run_step, states, (batches, rate_factors))[0]

    def _train_member(
        self, state: MemberState, batch: Batch, rate_factor: Tensor, lookup_tables: Sequence[Tensor]
    ) -> MemberState:
        weights = state.variables[: self._trainable_count]
        gradients, other_values = jax.grad(self._compute_loss, has_aux=True)(weights, state, batch, lookup_tables)
        gradients = [jax.numpy.where(mask, gradient, 0) for gradient, mask in zip(gradients, state.masks, strict=False)]
        optimizer_values = [
            rate_factor * state.rates["learning_rate"] if variable is self._learning_rate else value
            for variable, value in zip(self._optimizer.variables, state.optimizer_variables, strict=True)
        ]
        weights, optimizer_values = self._optimizer.stateless_apply(optimizer_values, gradients, weights)
        return state._replace(variables=[*weights, *other_values], optimizer_variables=optimizer_values)

    def _compute_loss(
        self, weights: list[Tensor], state: MemberState, batch: Batch, lookup_tables: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the loss, and the next values of the variables that are not trainable."""
        values = [*weights, *state.variables[self._trainable_count :]]
        batch = self._task.complete_batch(batch, lookup_tables, state.rates)
        inputs, targets, sample_weights = keras.utils.unpack_x_y_sample_weight(batch)
        with keras.StatelessScope(list(zip(self._variables, values, strict=True))) as scope:
            self._task.configure_model(self._model, state.rates)
            loss = self._model.compute_loss(inputs, targets, self._model(inputs, training=True), sample_weights)
        return loss, [scope.get_current_value(variable) for variable in self._model.non_trainable_variables]

    def _predict_member(self, values: list[Tensor], inputs: Any) -> Tensor:
        with keras.StatelessScope(list(zip(self._variables, values, strict=True))):
            return self._model(inputs)


def list_variables(model: keras.Model) -> list[keras.Variable]:
    """Unlike the weights, they include the state of random generators."""
    return [*model.trainable_variables, *model.non_trainable_variables]


def _build_abstract_model(task: Task, hyperparameters: Hyperparameters) -> keras.Model:
    """Its variables have shapes and no values, so that nothing is compiled."""
    models = []
    jax.eval_shape(lambda: models.append(task.build_model(hyperparameters)))
    return models[0]


def _disable_cudnn(model: keras.Model) -> None:
    """JAX cannot vectorize cuDNN's recurrent layers over their weights."""
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            _disable_cudnn(layer)
        elif isinstance(layer, keras.layers.RNN):
            layer.use_cudnn = False
