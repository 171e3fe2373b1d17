"""Trains the `labelled` detector on traces of calls."""

import copy
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from callwarden.events.vocabulary import FIRST_TOKEN
from callwarden.model.manifest import BENIGN, LabelledDetectorSpec, LinearHead
from callwarden_trainer.backend import USES_JAX, Tensor, keras, ops
from callwarden_trainer.compiled_model import Batch
from callwarden_trainer.cost import Cost
from callwarden_trainer.data.sequence_examples import SequenceExamples, TraceBatch
from callwarden_trainer.data.trace_dataset import TraceDataset
from callwarden_trainer.evaluation.calibration import select_label_threshold
from callwarden_trainer.evaluation.metrics import compute_macro_f1, evaluate_bundle
from callwarden_trainer.export.detector import ExportedDetector, create_bundle, select_quantization
from callwarden_trainer.export.model import ExportedModel, FloatModel
from callwarden_trainer.export.tflite import convert_to_tflite
from callwarden_trainer.hyperparameters import Hyperparameters, select_shape_hyperparameters
from callwarden_trainer.networks.cost_model import count_multiplications, estimate_size_kib
from callwarden_trainer.networks.sequence import get_sequence_network
from callwarden_trainer.networks.sequence.classifier import TraceClassifier
from callwarden_trainer.task import Task, TrainingSettings, ValidationScore

# An epoch is one pass over the traces, within these bounds.
_MIN_EPOCH_STEPS = 20
_MAX_EPOCH_STEPS = 200
_PRETRAINING_TRACE_COUNT = 2048
# Bounds the loss of a mislabelled trace.
_LABEL_SMOOTHING = 0.1
# What quantization may cost on validation data.
_MAX_MACRO_F1_DROP = 0.005


def _compute_smoothed_loss(labels: Tensor, log_probabilities: Tensor) -> Tensor:
    label_indexes = ops.cast(ops.reshape(labels, (-1, 1)), "int32")
    log_likelihoods = ops.take_along_axis(log_probabilities, label_indexes, axis=1)[:, 0]
    return -(1 - _LABEL_SMOOTHING) * log_likelihoods - _LABEL_SMOOTHING * ops.mean(log_probabilities, axis=1)


class SequenceClassifierTask(Task):
    def __init__(self, network_name: str, train: TraceDataset, validation: TraceDataset) -> None:
        network_type = get_sequence_network(network_name)
        self.network_name = network_name
        self.search_space = network_type.search_space
        self.settings = TrainingSettings(
            _compute_smoothed_loss, network_type.optimizer_name, weight_decay=0.05, max_gradient_norm=1.0, patience=12
        )
        self.train = train
        self.validation = validation
        self.labels = train.labels
        self.call_names = train.list_frequent_calls()
        self._window = network_type.window

    @cached_property
    def validation_inputs(self) -> Sequence[Any]:
        batches = list(self._validation_examples.generate_ordered_batches())
        return [batch.inputs for batch in (_pad_to_common_shape(batches) if USES_JAX else batches)]

    @cached_property
    def _train_examples(self) -> SequenceExamples:
        return SequenceExamples(self.train, self.call_names, self.labels, self._window)

    @cached_property
    def _validation_examples(self) -> SequenceExamples:
        return SequenceExamples(self.validation, self.call_names, self.labels, self._window)

    @cached_property
    def _class_weights(self) -> Tensor:
        """Halfway to balanced classes, so that rare ones count without causing many false alerts."""
        label_indexes = self._train_examples.label_indexes
        weights = np.bincount(label_indexes) ** -0.5
        return (weights / weights[label_indexes].mean()).astype(np.float32)

    def build_model(self, hyperparameters: Hyperparameters) -> keras.Model:
        network = get_sequence_network(self.network_name)(FIRST_TOKEN + len(self.call_names), hyperparameters)
        model = TraceClassifier(network, self.labels)
        input_shapes = [(1, self._window.length), (1,), (1, 1)]
        model(tuple(np.zeros(shape, np.int32) for shape in input_shapes))
        return model

    def get_graph_key(self, hyperparameters: Hyperparameters) -> Hashable:
        shape = select_shape_hyperparameters(hyperparameters)
        return self.network_name, len(self.call_names), tuple(self.labels), shape

    def configure_model(self, model: keras.Model, hyperparameters: Hyperparameters) -> None:
        model.dropout_rate.assign(hyperparameters["dropout"])

    def pretrain_model(self, model: keras.Model, rng: np.random.Generator) -> None:
        batch = next(self._train_examples.generate_augmented_batches(_PRETRAINING_TRACE_COUNT, rng))
        model.network.pretrain(batch.windows, copy.deepcopy(rng))

    def count_epoch_steps(self, hyperparameters: Hyperparameters) -> int:
        return min(max(len(self._train_examples) // hyperparameters["batch_size"], _MIN_EPOCH_STEPS), _MAX_EPOCH_STEPS)

    def generate_batches(
        self, hyperparameters: Hyperparameters, step_count: int, rng: np.random.Generator
    ) -> Iterator[Batch]:
        batches = self._train_examples.generate_augmented_batches(hyperparameters["batch_size"], rng)
        for batch in _pad_to_common_shape(list(islice(batches, step_count))) if USES_JAX else batches:
            yield batch.inputs, batch.labels, self._class_weights[batch.labels]

    def score_outputs(self, outputs: Sequence[Tensor]) -> ValidationScore:
        """The fitness is macro-F1 less a hundredth of the loss, which breaks ties between trainings."""
        y_true = self._validation_examples.label_indexes
        log_probabilities = np.concatenate(outputs)[: len(y_true)]
        if not np.isfinite(log_probabilities).all():
            return ValidationScore(math.nan, math.nan)
        loss = -np.mean(log_probabilities[np.arange(len(y_true)), y_true] * self._class_weights[y_true])
        macro_f1 = compute_macro_f1(y_true, log_probabilities.argmax(axis=1))
        # The loss does not select the epoch. Of those with equal F1 the last is best, since it has seen more attacks
        # mixed with benign calls, which the validation data lacks.
        return ValidationScore(macro_f1 - float(loss) / 100, checkpoint_metric=macro_f1)

    def create_folds(self, fold_count: int, seed: int) -> Sequence[Task]:
        parts = self.train.partition([1] * (fold_count - 1), seed) if fold_count > 2 else [self.train]
        data = self.train.concatenate(self.validation)
        return [self, *(SequenceClassifierTask(self.network_name, data.remove_overlap(part), part) for part in parts)]

    def estimate_cost(self, model: keras.Model) -> Cost:
        size_kib = len(model.network.device_batch_sizes) * estimate_size_kib(model)
        return Cost(size_kib, round(count_multiplications(model.network) / self._window.stride))

    def export(self, model: keras.Model, hyperparameters: Hyperparameters) -> ExportedDetector:
        first_batch_size, *other_batch_sizes = model.network.device_batch_sizes
        float_model = self.convert_network(model, hyperparameters, first_batch_size)
        sample = next(self._validation_examples.generate_ordered_batches(batch_size=16))
        float_model.check_conversion(model.network, sample.windows)

        def export_and_score(quantization: str) -> tuple[ExportedDetector, float]:
            detector = self.create_detector(model, float_model.export(quantization))
            if self.validation.labels[0] == BENIGN:
                threshold = select_label_threshold(detector, self.validation)
                detector = detector.with_fields(threshold=threshold, label_threshold=threshold)
            return detector, evaluate_bundle(create_bundle([detector]), self.validation).macro_f1

        detector = select_quantization(export_and_score, _MAX_MACRO_F1_DROP)
        exported = ExportedModel(detector.spec.model, detector.files)
        for batch_size in other_batch_sizes:
            variant = self.convert_network(model, hyperparameters, batch_size).export(detector.quantization)
            exported = exported.add_variants(variant)
        return replace(detector.with_fields(model=exported.spec), files=exported.files)

    def convert_network(self, model: keras.Model, hyperparameters: Hyperparameters, batch_size: int) -> FloatModel:
        """Converts the model without its head, which the agent applies after pooling."""
        length = self._window.length
        content = convert_to_tflite(model.network.create_device_function(), (batch_size, length), "int32")
        self_test_inputs = np.random.default_rng(0).integers(len(self.call_names), size=(2, length))
        return FloatModel(self.network_name, hyperparameters, content, self_test_inputs)

    def create_detector(self, model: keras.Model, exported: ExportedModel) -> ExportedDetector:
        """Both thresholds are at even odds."""
        kernel, bias = model.head.get_weights()
        spec = LabelledDetectorSpec(
            model=exported.spec,
            threshold=1.0,
            label_threshold=1.0 if self.labels[0] == BENIGN else 0.0,
            calls=self.call_names,
            window=self._window,
            labels=self.labels,
            head=LinearHead(kernel.T.tolist(), bias.tolist()),
        )
        return ExportedDetector(spec, exported.files)


def _pad_to_common_shape(batches: list[TraceBatch]) -> Iterator[TraceBatch]:
    """JAX compiles each shape. Only the last batch may have fewer traces, so all added traces come last."""
    window_count = max(len(batch.windows) for batch in batches)
    return (batch.pad(window_count, len(batches[0].labels)) for batch in batches)
