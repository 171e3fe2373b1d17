"""Adds a thread model to a detector of calls: see callwarden.detection.sequence.thread_scorer.

These models are not trained by gradient descent and are not searched, so they are not Tasks.
"""

from collections.abc import Sequence
from itertools import batched
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.class_weight import compute_sample_weight

from callwarden.detection.sequence.bigrams import unpack_tokens
from callwarden.detection.sequence.ngrams import MAX_COUNTED_WINDOWS, NgramCounter
from callwarden.events.arrays import Indexes
from callwarden.events.vocabulary import FIRST_TOKEN
from callwarden.limits import MAX_NGRAM_LENGTH
from callwarden.model.manifest import (
    BaselineDetectorSpec,
    LabelledDetectorSpec,
    ThreadModelSpec,
    WeightedThreadModelSpec,
    WindowShape,
)
from callwarden_trainer.data.benign_threads import BenignThreads
from callwarden_trainer.data.ngrams import decode_ngram, encode_ngrams
from callwarden_trainer.data.trace_dataset import TraceDataset
from callwarden_trainer.data.traces import Calls
from callwarden_trainer.data.windows import Tokenizer, cut_windows, sample_prefix_length
from callwarden_trainer.export.detector import ExportedDetector
from callwarden_trainer.export.model import FloatModel
from callwarden_trainer.export.tflite import convert_to_tflite
from callwarden_trainer.networks.bernoulli_mixture import BernoulliMixtures
from callwarden_trainer.networks.tree_ensemble import TREE_DEPTH, TreeEnsemble

# Fewer threads would overfit, and more would only cost time.
_MIN_THREAD_COUNT = 200
_MAX_THREAD_COUNT = 10_000
_MIN_SINGLE_THREADED_SHARE = 0.9
# The agent keeps two bytes per thread for each n-gram.
_NGRAM_COUNT = 511
# The n-grams are selected from this many of the most frequent ones, in this many threads.
_CANDIDATE_COUNT = 4095
_SELECTION_THREAD_COUNT = 3000
# The sample weight of a benign thread that is truncated or repeated to another length.
_RESIZED_THREAD_WEIGHT = 0.1
# The mixtures also see this many prefixes of threads, such as the end of a log or of the daemon leaves.
_PREFIX_COUNT = 2000
_BINARY_TREE_COUNT = 300
# The trees' share of the log-odds. In a mean of probabilities their confidence would not count, since label smoothing
# bounds the network's.
_TREE_WEIGHT = 0.5
# Threads that are counted at a time, which bounds the memory.
_CHUNK_SIZE = 128
# Threads per call of the interpreter. Under a light load they end one at a time.
_DEVICE_BATCH_SIZE = 4
# In nats. An alert takes several.
_MAX_QUANTIZATION_ERROR = 0.05


def add_tree_model(detector: ExportedDetector, data: TraceDataset, seed: int) -> ExportedDetector:
    """Adds boosted trees over 1- to 3-grams, or returns `detector` itself if `data` does not suit them.

    Only single-threaded traces are used, since the label of a process need not hold for each of its threads.
    """
    spec = detector.spec
    assert isinstance(spec, LabelledDetectorSpec)
    rng = np.random.default_rng(seed)
    single_threaded = data.with_traces(trace for trace in data.traces if len(trace.threads) == 1)
    train = single_threaded.select(rng.permutation(len(single_threaded))[:_MAX_THREAD_COUNT])
    has_enough_threads = len(single_threaded) >= max(_MIN_THREAD_COUNT, _MIN_SINGLE_THREADED_SHARE * len(data))
    if not has_enough_threads or train.labels != spec.labels or data.sampled:
        return detector
    threads, labels, weights = _create_tree_samples(train, spec, rng)

    def fit_trees(ngrams: list[list[int]], column_share: float, sample_count: int) -> Any:
        counts = _count_ngrams(threads[:sample_count], ngrams, spec.window)
        trees = _create_trees(len(spec.labels), column_share, seed)
        return trees.fit(counts, labels[:sample_count], weights[:sample_count])

    selection_count = min(len(train), _SELECTION_THREAD_COUNT)
    candidates = _find_frequent_ngrams(threads[:selection_count])
    # Column 0 counts the unlisted n-grams.
    gains = fit_trees(candidates, 0.05, selection_count).feature_importances_[1:]
    ngrams = [candidates[index] for index in np.argsort(-gains, kind="stable")[:_NGRAM_COUNT]]
    model = TreeEnsemble(fit_trees(ngrams, 0.15, len(threads)).booster_)

    column_count = 1 + len(ngrams)
    content = convert_to_tflite(model, (_DEVICE_BATCH_SIZE, column_count), "float32")
    exported = FloatModel("trees", {}, content, rng.integers(3, size=(2, column_count))).export("float32")
    # The label threshold was selected for the network alone, so it returns to even odds.
    review = WeightedThreadModelSpec(exported.spec, ngrams, _TREE_WEIGHT)
    return detector.with_fields(review=review, label_threshold=float(spec.has_benign_label)).with_files(exported.files)


def add_mixture_model(detector: ExportedDetector, data: BenignThreads, seed: int) -> ExportedDetector:
    """Adds a model of which calls occur together, or returns `detector` itself if `data` does not suit it.

    Where programs have names, each program's bigrams are more specific than this model.
    """
    spec = detector.spec
    assert isinstance(spec, BaselineDetectorSpec)
    if len(data.threads) < _MIN_THREAD_COUNT or data.sampled or data.programs != [""]:
        return detector
    rng = np.random.default_rng(seed)
    threads = [unpack_tokens(data.threads[index]) for index in rng.permutation(len(data.threads))[:_MAX_THREAD_COUNT]]
    sources = [threads[index] for index in rng.integers(len(threads), size=_PREFIX_COUNT)]
    prefixes = [thread[: sample_prefix_length(len(thread), rng)] for thread in sources]
    prefix_weight = _RESIZED_THREAD_WEIGHT * len(threads) / _PREFIX_COUNT
    weights = np.append(np.ones(len(threads)), np.full(_PREFIX_COUNT, prefix_weight))
    unigrams = [[FIRST_TOKEN + index] for index in range(min(len(data.call_names), _NGRAM_COUNT))]
    counts = _count_ngrams(threads + prefixes, unigrams, spec.window)
    model = BernoulliMixtures(counts > 0, weights, rng)

    column_count = counts.shape[1]
    content = convert_to_tflite(model, (_DEVICE_BATCH_SIZE, column_count), "float32")
    float_model = FloatModel("mixtures", {}, content, rng.integers(2, size=(2, column_count)))
    sample = counts[:256]
    float_model.check_conversion(model, sample)
    exported = float_model.export_within_error(sample, _MAX_QUANTIZATION_ERROR)
    return detector.with_fields(review=ThreadModelSpec(exported.spec, unigrams)).with_files(exported.files)


def _create_trees(label_count: int, column_share: float, seed: int) -> Any:
    from lightgbm import LGBMClassifier  # a machine that only runs trials may lack it

    # With more than two labels, each round adds a tree for each label.
    round_count = _BINARY_TREE_COUNT if label_count == 2 else max(2 * _BINARY_TREE_COUNT // label_count, 20)
    return LGBMClassifier(
        n_estimators=round_count,
        max_depth=TREE_DEPTH,
        min_child_samples=5,
        colsample_bytree=column_share,
        importance_type="gain",
        random_state=seed,
        verbose=-1,
        n_jobs=1,
    )


def _create_tree_samples(
    data: TraceDataset, spec: LabelledDetectorSpec, rng: np.random.Generator
) -> tuple[list[Calls], Indexes, NDArray[np.float64]]:
    """Returns threads, labels and weights. Resized benign threads are appended, so that length alone cannot alert."""
    max_length = MAX_COUNTED_WINDOWS * spec.window.stride
    tokenizer = Tokenizer(data.vocabulary, spec.calls)
    # The copy frees the rest of a long thread.
    threads = [tokenizer.tokenize(trace.threads[0].calls)[:max_length].copy() for trace in data.traces]
    labels = data.label_indexes
    resized_count = len(labels) // 2 if spec.has_benign_label else 0
    sources = rng.choice(np.flatnonzero(labels == 0), resized_count)
    threads += [np.resize(threads[index], sample_prefix_length(max_length, rng)) for index in sources]
    weights = np.append(compute_sample_weight("balanced", labels), np.full(resized_count, _RESIZED_THREAD_WEIGHT))
    return threads, np.append(labels, labels[sources]), weights


def _find_frequent_ngrams(threads: Sequence[Calls]) -> list[list[int]]:
    """Returns the _CANDIDATE_COUNT n-grams that occur in the most threads."""
    lengths = range(1, MAX_NGRAM_LENGTH + 1)
    codes = np.empty(0, np.uint64)
    thread_counts = np.empty(0)
    for chunk in batched(threads, _CHUNK_SIZE, strict=False):
        new_codes = np.concatenate([np.unique(encode_ngrams(thread, lengths)) for thread in chunk])
        codes, inverse = np.unique(np.append(codes, new_codes), return_inverse=True)
        thread_counts = np.bincount(inverse, np.append(thread_counts, np.ones(len(new_codes))))
    frequent_codes = codes[np.argsort(-thread_counts, kind="stable")[:_CANDIDATE_COUNT]]
    return list(map(decode_ngram, frequent_codes.tolist()))


def _count_ngrams(threads: Sequence[Calls], ngrams: list[list[int]], window: WindowShape) -> NDArray[np.float32]:
    """Returns [threads, 1 + ngrams], counted by the agent's code."""
    counter = NgramCounter(ngrams)
    prefixes = (thread[: MAX_COUNTED_WINDOWS * window.stride] for thread in threads)
    chunks = batched(prefixes, _CHUNK_SIZE, strict=False)
    return np.concatenate([counter.count(cut_windows(chunk, window))[1] for chunk in chunks], dtype=np.float32)
