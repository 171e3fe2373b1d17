"""Scores windows with a network that was trained on labelled traces."""

from collections import Counter
from dataclasses import replace

import numpy as np

from callwarden.detection.detector import DetectorContext
from callwarden.detection.sequence.detector import SequenceDetector
from callwarden.detection.sequence.window_model import Array, Evidence, Votes
from callwarden.detection.sequence.windows import RepeatCompressor, Windows
from callwarden.errors import BundleError
from callwarden.events.grouped import ThreadCalls
from callwarden.events.slots import SlotArrays
from callwarden.events.vocabulary import FIRST_TOKEN, PADDING, UNKNOWN, TokenEncoder, Vocabulary
from callwarden.model.bundle import Bundle
from callwarden.model.cache import CachedInterpreter
from callwarden.model.interpreter import Interpreter
from callwarden.model.manifest import LabelledDetectorSpec, WeightedThreadModelSpec
from callwarden.protocol.detections import Detection

_VOTES_PER_WINDOW = 1 << 30
_MAX_OCCLUDED_TOKENS = 31
# Keeps the log-odds of a blend finite.
_MIN_PROBABILITY = 1e-6


def create_classifier_detector(
    spec: LabelledDetectorSpec, bundle: Bundle, context: DetectorContext
) -> SequenceDetector:
    model = SequenceClassifier(spec, Interpreter.from_bundle(bundle, spec.model), context.vocabulary)
    return SequenceDetector(model, bundle, context)


class SequenceClassifier:
    token_dtype: type[np.unsignedinteger] = np.uint16
    pool: np.ufunc = np.maximum
    unpooled_columns = slice(0)

    def __init__(self, spec: LabelledDetectorSpec, interpreter: Interpreter, vocabulary: Vocabulary) -> None:
        self._weights = np.array(spec.head.weights)
        self._bias = np.array(spec.head.bias)
        if self._weights.shape[1] != interpreter.output_size:
            raise BundleError(
                f"the bundle's head takes {self._weights.shape[1]} features, and its model gives "
                f"{interpreter.output_size}"
            )
        interpreter.check_input_range(FIRST_TOKEN + len(spec.calls) - 1, spec.window.length)
        self._interpreter = interpreter
        self._cached_interpreter = CachedInterpreter(interpreter)
        self._encoder = TokenEncoder(vocabulary, spec.calls)
        self._compressor = RepeatCompressor()
        self.spec = spec
        self.label_count = len(spec.labels)
        self.thread_state: SlotArrays | None = self._compressor
        self.empty_features: Array = np.zeros(interpreter.output_size, np.float32)

    def encode_calls(self, calls: ThreadCalls) -> ThreadCalls:
        return self._compressor.compress(replace(calls, calls=self._encoder.encode(calls.calls)))

    def extract_features(self, windows: Windows) -> Array:
        return self._cached_interpreter.predict(windows.tokens)

    def compute_scores(self, pooled_features: Array) -> tuple[Evidence, Votes]:
        # Unlike BLAS, einsum sums a row in the same order however many rows there are.
        logits = np.einsum("wf,lf->wl", pooled_features.astype(np.float64), self._weights) + self._bias
        probabilities = np.exp(np.maximum(logits - logits.max(axis=1, keepdims=True), -100))
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        if self.spec.has_benign_label:
            odds = probabilities[:, 1:].sum(axis=1) / probabilities[:, 0]
        else:  # every window alerts, and the score grows with the confidence in its family
            odds = probabilities.max(axis=1) * self.label_count
        return odds / self.spec.threshold, (probabilities * _VOTES_PER_WINDOW).astype(np.int64)

    def combine_scores(self, evidence: Evidence, votes: Votes, predictions: Array) -> tuple[Evidence, Votes]:
        probabilities = self._blend(votes / np.maximum(votes.sum(axis=1, keepdims=True), 1), predictions)
        votes = (probabilities * _VOTES_PER_WINDOW).astype(np.int64)
        if not self.spec.has_benign_label:
            return evidence, votes
        odds = evidence * self.spec.threshold
        benign, malicious = self._blend(
            np.stack([np.ones_like(odds), odds], axis=1) / (1 + odds[:, None]),
            np.stack([predictions[:, 0], predictions[:, 1:].sum(axis=1)], axis=1),
        ).T
        return malicious / benign / self.spec.threshold, votes

    def _blend(self, window_probabilities: Array, thread_probabilities: Array) -> Array:
        """All arrays are [threads, labels]."""
        review = self.spec.review
        if not isinstance(review, WeightedThreadModelSpec):
            return (window_probabilities + thread_probabilities) / 2
        products = np.maximum(window_probabilities, _MIN_PROBABILITY) ** (1 - review.weight)
        products *= np.maximum(thread_probabilities, _MIN_PROBABILITY, dtype=np.float64) ** review.weight
        return products / products.sum(axis=1, keepdims=True)

    def explain_window(self, window: Array) -> list[Detection]:
        """Occludes each distinct token in turn, and returns trigrams around those that lower the evidence most."""
        tokens = window[window != PADDING].tolist()
        candidates = [token for token, _ in Counter(tokens).most_common(_MAX_OCCLUDED_TOKENS)]
        occluded = np.array([np.where(window == token, UNKNOWN, window) for token in candidates])
        evidence, _ = self.compute_scores(self._interpreter.predict(occluded))
        trigrams = Counter(zip(tokens, tokens[1:], tokens[2:], strict=False)) or Counter([tuple(tokens)])
        selected: dict[tuple[int, ...], int] = {}
        for token in (candidates[index] for index in evidence.argsort(kind="stable")[:3]):
            if not any(token in trigram for trigram in selected):
                trigram, count = next(entry for entry in trigrams.most_common() if token in entry[0])
                selected[trigram] = count
        return [
            Detection(self.spec.kind, "window_ngram", None, " > ".join(self.decode_window(np.array(trigram))), count)
            for trigram, count in selected.items()
        ]

    def decode_window(self, window: Array) -> list[str]:
        return self._encoder.decode(window)
