"""Scores windows by how much they differ from benign traces.

A call's loss has two parts. A network, shared by all programs, gives its negative log-likelihood among its
neighbours. A bigram filter adds a penalty if this program has never made it after the preceding call.
An unknown program, and a known program's first sensitive call, alert whatever the loss.
"""

import base64
from collections import Counter, defaultdict
from functools import partial
from itertools import compress, pairwise

import numpy as np
from numpy.typing import NDArray

from callwarden.detection.detector import DetectorContext
from callwarden.detection.sequence.bigrams import BigramFilter, PackedTokens, count_distinct_bigrams, unpack_tokens
from callwarden.detection.sequence.detector import SequenceDetector
from callwarden.detection.sequence.short_threads import ShortThreadAggregator
from callwarden.detection.sequence.unseen_calls import (
    MUTATING_CALLS,
    SENSITIVE_CALLS_WITH_TARGETS,
    SENSITIVE_CALLS_WITHOUT_TARGETS,
    UnseenCallFilter,
)
from callwarden.detection.sequence.window_model import Array, Evidence, Votes
from callwarden.detection.sequence.windows import Windows
from callwarden.detection.severity import SEVERITY_EVIDENCE
from callwarden.errors import BundleError
from callwarden.events.grouped import ThreadCalls
from callwarden.events.program_matching import ProgramIndex
from callwarden.events.slots import SlotArrays
from callwarden.events.vocabulary import (
    FIRST_TOKEN,
    NORMALIZED_SYSCALL_NAMES,
    PADDING,
    UNKNOWN,
    TokenEncoder,
    Vocabulary,
)
from callwarden.model.bundle import Bundle
from callwarden.model.cache import CachedInterpreter
from callwarden.model.interpreter import Interpreter
from callwarden.model.manifest import BaselineDetectorSpec
from callwarden.protocol.detections import Detection, Severity

# In nats. A window of known bigrams can never score higher than one in which a third are unseen.
MAX_CALL_LOSS = 3
UNSEEN_BIGRAM_LOSS = 9
# The mean loss has a prior of this many calls with zero loss, so that a short error path does not alert.
_PRIOR_CALL_COUNT = 60
# Losses are summed in fixed point, which is exact in any order.
_UNITS_PER_NAT = 4096
_UNKNOWN_PROGRAM_ID = 0xFFFF
# Beside an access baseline, a span that may be a repeated error path stays at low severity. A window is no error path
# if it has this many distinct unseen bigrams, or an unseen one of MUTATING_CALLS.
_MIN_DISTINCT_BIGRAMS = 20
# The columns of the features. The last three count windows.
_LOSS, _CALL_COUNT, _UNKNOWN_PROGRAM_WINDOWS, _NON_ERROR_WINDOWS, _SENSITIVE_WINDOWS = range(5)


def encode_bigrams(bigrams: NDArray[np.uint16]) -> str:
    return base64.b64encode(bigrams.astype("<u2").tobytes()).decode()


def create_anomaly_detector(spec: BaselineDetectorSpec, bundle: Bundle, context: DetectorContext) -> SequenceDetector:
    model = SequenceAnomalyModel(spec, Interpreter.from_bundle(bundle, spec.model), context.vocabulary)
    model.context = context
    return SequenceDetector(model, bundle, context, ShortThreadAggregator(model, context.process_table))


class SequenceAnomalyModel:
    token_dtype: type[np.unsignedinteger] = np.uint32
    pool: np.ufunc = np.add
    unpooled_columns = slice(_SENSITIVE_WINDOWS, None)
    label_count = 0
    thread_state: SlotArrays | None = None
    context: DetectorContext | None = None  # None in training

    def __init__(self, spec: BaselineDetectorSpec, interpreter: Interpreter, vocabulary: Vocabulary) -> None:
        self.spec = spec
        self.empty_features: Array = np.zeros(5, np.int64)
        # Detections must name the calls that training never saw, so those keep their own tokens until they are scored.
        unseen_calls = sorted(NORMALIZED_SYSCALL_NAMES - set(spec.calls))
        self._encoder = TokenEncoder(vocabulary, [*spec.calls, *unseen_calls], spec.ignored)
        self._first_unseen_token = FIRST_TOKEN + len(spec.calls)
        interpreter.check_input_range(self._first_unseen_token - 1, spec.window.length)
        self._interpreter = CachedInterpreter(interpreter)
        self._program_ids = {name: index for index, name in enumerate(sorted(spec.pairs))}
        self._program_index = ProgramIndex(spec.pairs)
        # If the training traces named no programs, no program can be unknown.
        self._default_program_id = _UNKNOWN_PROGRAM_ID if len(self._program_ids) > 1 else 0
        try:
            if interpreter.output_size != spec.window.stride:
                raise ValueError(f"its model has {interpreter.output_size} outputs, expected {spec.window.stride}")
            bigrams = self._decode_bigrams()
        except ValueError as error:
            raise BundleError(f"the bundle's baseline is damaged: {error}") from error
        self._bigrams = BigramFilter()
        self._bigrams.add(bigrams)
        token_names = self._encoder.decode(np.arange(self._first_unseen_token + len(unseen_calls)), "padding")
        create_filter = partial(UnseenCallFilter, token_names=token_names, known_tokens=bigrams[:, 1])
        self._sensitive_calls = create_filter(SENSITIVE_CALLS_WITH_TARGETS | SENSITIVE_CALLS_WITHOUT_TARGETS)
        self._sensitive_calls_without_targets = create_filter(SENSITIVE_CALLS_WITHOUT_TARGETS)
        self._mutating_calls = create_filter(MUTATING_CALLS)

    @property
    def _has_access_baseline(self) -> bool:
        return bool(self.context and self.context.is_calls_exempt)

    def encode_calls(self, calls: ThreadCalls) -> ThreadCalls:
        program_ids = [self._find_program_id(program) for program in calls.programs]
        tokens = self._encoder.encode(calls.calls)
        if self.context and (is_exempt := self.context.is_calls_exempt):
            processes = map(self.context.process_table.owners.__getitem__, calls.segment_slots.tolist())
            if any(exempt_segments := list(map(is_exempt, processes, calls.programs))):
                tokens = np.where(np.repeat(exempt_segments, calls.segment_lengths), np.uint16(PADDING), tokens)
        return calls.pack_tokens(tokens, program_ids)

    def extract_features(self, windows: Windows) -> Array:
        stride = self.spec.window.stride
        tokens = self._mask_unseen_tokens(windows.tokens)
        losses = (self._compute_losses(tokens) * _UNITS_PER_NAT).astype(np.int32)
        is_unseen = self._bigrams.find_unseen(tokens[:, -stride - 1 :])
        losses += is_unseen * np.int32(UNSEEN_BIGRAM_LOSS * _UNITS_PER_NAT)
        for row in np.flatnonzero(windows.new_token_counts < stride).tolist():
            losses[row, : stride - windows.new_token_counts[row]] = 0  # counted in the previous window
        is_unknown_program = tokens.max(axis=1) >> 16 == _UNKNOWN_PROGRAM_ID
        is_sensitive = np.zeros_like(is_unknown_program)
        is_non_error = is_unknown_program | (not self._has_access_baseline)
        if len(rows := np.flatnonzero(is_unseen.any(axis=1) & ~is_unknown_program)):
            unmasked = windows.tokens[rows, -stride - 1 :]
            is_sensitive[rows] = self._find_sensitive_calls(unmasked[:, 1:]).any(axis=1)
            if self._has_access_baseline:
                is_diverse = count_distinct_bigrams(unmasked, is_unseen[rows]) >= _MIN_DISTINCT_BIGRAMS
                is_non_error[rows] = is_diverse | self._mutating_calls.find_unseen(unmasked[:, 1:]).any(axis=1)
        columns = [losses.sum(axis=1), windows.new_token_counts, is_unknown_program, is_non_error, is_sensitive]
        return np.stack(columns, axis=1)

    def compute_scores(self, pooled_features: Array) -> tuple[Evidence, Votes]:
        mean_loss = pooled_features[:, _LOSS] / _UNITS_PER_NAT / (pooled_features[:, _CALL_COUNT] + _PRIOR_CALL_COUNT)
        max_evidence = np.where(pooled_features[:, _NON_ERROR_WINDOWS], np.inf, SEVERITY_EVIDENCE[Severity.LOW])
        evidence = np.minimum(mean_loss / self.spec.threshold, max_evidence)
        evidence += pooled_features[:, _UNKNOWN_PROGRAM_WINDOWS] + pooled_features[:, _SENSITIVE_WINDOWS] > 0
        return evidence, np.empty((len(pooled_features), 0), np.int64)

    def combine_scores(self, evidence: Evidence, votes: Votes, predictions: Array) -> tuple[Evidence, Votes]:
        return (evidence + predictions[:, 0].clip(0) / self.spec.threshold) / 2, votes

    def explain_window(self, window: Array) -> list[Detection]:
        names = self._encoder.decode(unpack_tokens(window), padding_name="start")
        bigrams = [f"{first} > {second}" for first, second in pairwise(names)]
        if window.max() >> 16 == _UNKNOWN_PROGRAM_ID:
            detections = [Detection(self.spec.kind, "unknown_program")]
        else:
            counts = Counter(compress(names, self._find_sensitive_calls(window))).items()
            detections = [Detection(self.spec.kind, "unseen_call", target=name, count=count) for name, count in counts]
        window = self._mask_unseen_tokens(window)
        for bigram, count in Counter(compress(bigrams, self._bigrams.find_unseen(window))).most_common(3):
            detections.append(Detection(self.spec.kind, "unseen_bigram", target=bigram, count=count))
        return detections or self._find_unlikely_bigrams(window, bigrams)

    def decode_window(self, window: Array) -> list[str]:
        return self._encoder.decode(unpack_tokens(window))

    def _find_program_id(self, program: str | None) -> int:
        name = self._program_index.find(program) if program else ""
        return self._default_program_id if name is None else self._program_ids[name]

    def _find_sensitive_calls(self, tokens: PackedTokens) -> NDArray[np.bool_]:
        calls = self._sensitive_calls_without_targets if self._has_access_baseline else self._sensitive_calls
        return calls.find_unseen(tokens)

    def _decode_bigrams(self) -> PackedTokens:
        """Returns [bigrams, 2]."""
        if self._program_ids.get("") != 0:
            raise ValueError("it has no pairs for the program ''")
        packed = []
        for name, encoded in self.spec.pairs.items():
            bigrams = np.frombuffer(base64.b64decode(encoded), "<u2").reshape(-1, 2).astype(np.uint32)
            program_ids = [self._program_ids[name]] if name else [0, _UNKNOWN_PROGRAM_ID]
            packed += [bigrams | np.uint32(program_id << 16) for program_id in program_ids]
        return np.concatenate(packed)

    def _find_unlikely_bigrams(self, window: PackedTokens, bigrams: list[str]) -> list[Detection]:
        context_length = (self.spec.window.length - self.spec.window.stride) // 2
        losses = self._compute_losses(window[None])[0].tolist()
        totals: dict[str, float] = defaultdict(float)
        for bigram, loss in zip(bigrams[context_length - 1 :], losses, strict=False):
            totals[bigram] += loss
        highest = sorted(totals, key=lambda bigram: -totals[bigram])[:3]
        return [Detection(self.spec.kind, "unlikely_bigram", target=bigram) for bigram in highest]

    def _mask_unseen_tokens(self, tokens: PackedTokens) -> PackedTokens:
        is_unseen = unpack_tokens(tokens) >= self._first_unseen_token
        if not is_unseen.any():
            return tokens
        return np.where(is_unseen, tokens & np.uint32(0xFFFF0000) | np.uint32(UNKNOWN), tokens)

    def _compute_losses(self, tokens: PackedTokens) -> NDArray[np.float32]:
        """Returns [windows, stride]. The network reads a few calls to each side, so its outputs lag by that many."""
        probabilities = self._interpreter.predict(unpack_tokens(tokens))
        return -np.log(probabilities.clip(np.exp(-MAX_CALL_LOSS), 1))
