"""Runs the thread model, which scores a thread by its n-gram counts."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from callwarden.detection.score import Explanation
from callwarden.detection.sequence.ngrams import MAX_COUNTED_WINDOWS, NgramCounter
from callwarden.detection.sequence.window_model import Array, WindowModel
from callwarden.detection.sequence.windows import WindowCutter, Windows
from callwarden.errors import BundleError
from callwarden.events.arrays import Indexes
from callwarden.events.slots import SlotArrays
from callwarden.model.bundle import Bundle
from callwarden.model.interpreter import Interpreter
from callwarden.model.manifest import ThreadModelSpec
from callwarden.protocol.detections import Detection

# Counting is deferred up to this many windows, which lowers the CPU use under a light load.
_MAX_UNCOUNTED_WINDOWS = 128
# A running thread is scored after 1, 2, 4, 8 and then every this many windows.
_CHECKPOINT_INTERVAL = 16


class ThreadScorer(SlotArrays):
    def __init__(self, spec: ThreadModelSpec, bundle: Bundle, window_model: WindowModel) -> None:
        self._ngrams = spec.patterns
        self._counter = NgramCounter(spec.patterns)
        self._window_model = window_model
        self._interpreter = Interpreter.from_bundle(bundle, spec.model)
        actual_shape = self._interpreter.input_size, self._interpreter.output_size
        expected_shape = self._counter.column_count, window_model.label_count or 1
        if actual_shape != expected_shape:
            raise BundleError(f"the bundle's review has the shape {actual_shape}, expected {expected_shape}")
        self._counts = np.zeros((0, self._counter.column_count), np.uint16)
        self._uncounted: list[Windows] = []
        # Past the counted windows a thread's prediction is constant, so it is kept.
        self._is_saturated = np.zeros(0, np.bool_)
        self._saturated_predictions = np.zeros((0, self._interpreter.output_size), np.float32)

    @staticmethod
    def find_checkpoints(windows: Windows) -> Indexes:
        """Returns the slots that one of these complete windows takes to a call count at which they are scored."""
        ordinals = windows.numbers + 1
        return windows.slots[(ordinals & windows.numbers == 0) | (ordinals % _CHECKPOINT_INTERVAL == 0)]

    def add_windows(self, windows: Windows) -> None:
        """Takes complete windows."""
        if len(windows := windows[windows.numbers < MAX_COUNTED_WINDOWS]):
            self._uncounted.append(windows)
            if sum(map(len, self._uncounted)) > _MAX_UNCOUNTED_WINDOWS:
                self._count_ngrams()

    def predict(self, slots: Indexes, cutter: WindowCutter) -> tuple[Indexes, Array]:
        """Returns those of the distinct `slots` that have made calls, and the model's outputs for them."""
        slots = slots[cutter.count_tokens(slots) > 0]
        predictions = self._saturated_predictions[slots]
        if len(rows := np.flatnonzero(~self._is_saturated[slots])):
            stale_slots = slots[rows]
            predictions[rows] = self._interpreter.predict(self._get_counts(stale_slots, cutter))
            self._saturated_predictions[stale_slots] = predictions[rows]
            max_token_count = MAX_COUNTED_WINDOWS * self._window_model.spec.window.stride
            self._is_saturated[stale_slots] = cutter.count_tokens(stale_slots) >= max_token_count
        return slots, predictions

    def create_explanation(self, slot: int, evidence: float, cutter: WindowCutter) -> Explanation:
        (counts,) = self._get_counts(np.array([slot]), cutter)
        return Explanation(evidence, partial(self._explain_counts, counts), tie_breaker=counts.tobytes())

    def _get_counts(self, slots: Indexes, cutter: WindowCutter) -> NDArray[np.uint16]:
        """Includes each thread's partial window, without consuming it."""
        self._count_ngrams()
        counts = self._counts[slots]
        partial_windows = cutter.get_partial_windows(slots)
        rows = np.flatnonzero(cutter.count_pending_tokens(slots))
        counted_rows, partial_counts = self._counter.count(replace(partial_windows, slots=rows))
        counts[counted_rows] += partial_counts
        return counts

    def _count_ngrams(self) -> None:
        if self._uncounted:
            slots, counts = self._counter.count(Windows.concatenate(self._uncounted))
            self._counts[slots] += counts
            self._uncounted = []

    def _explain_counts(self, counts: NDArray[np.uint16]) -> list[Detection]:
        """Occludes each n-gram in turn, and returns the three whose removal lowers the evidence most."""
        model = self._window_model
        columns = np.flatnonzero(counts)
        occluded = np.where(np.arange(len(counts)) == columns[:, None], 0, counts)
        no_votes = np.zeros((len(columns), model.label_count), np.int64)
        evidence, _ = model.combine_scores(np.ones(len(columns)), no_votes, self._interpreter.predict(occluded))
        return [
            Detection(model.spec.kind, "thread_ngram", target=self._describe_column(column), count=int(counts[column]))
            for column in columns[evidence.argsort(kind="stable")[:3]].tolist()
        ]

    def _describe_column(self, column: int) -> str:
        if not column:
            return "rarer calls"
        model = self._window_model
        return " > ".join(model.decode_window(np.array(self._ngrams[column - 1], model.token_dtype)))
