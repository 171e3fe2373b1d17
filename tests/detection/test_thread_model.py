"""The model that scores a thread by its n-gram counts."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from lightgbm import LGBMClassifier

from callwarden.detection.pipeline import Pipeline
from callwarden.detection.policy import Policy
from callwarden.detection.sequence.classifier import SequenceClassifier
from callwarden.detection.sequence.ngrams import MAX_COUNTED_WINDOWS, NgramCounter
from callwarden.events.batch import Batch, pack_thread_keys
from callwarden.events.vocabulary import Vocabulary
from callwarden.model.bundle import Bundle
from callwarden.model.interpreter import Interpreter
from callwarden.model.manifest import ThreadModelSpec, WindowShape
from callwarden_trainer.data.trace_dataset import TraceDataset, scan_traces
from callwarden_trainer.data.traces import Thread, Trace
from callwarden_trainer.data.windows import cut_windows
from callwarden_trainer.evaluation.metrics import evaluate_bundle
from callwarden_trainer.export.detector import ExportedDetector, create_bundle
from callwarden_trainer.export.tflite import convert_to_tflite
from callwarden_trainer.networks.tree_ensemble import TREE_DEPTH, TreeEnsemble
from callwarden_trainer.progress import Progress
from callwarden_trainer.training import Plan, build_bundle, train
from callwarden_trainer.tuning import train_task
from tests.support import prerequisites
from tests.support.helpers import format_jsonl, parse_json_lines, run_cli
from tests.support.pipeline import PipelineHarness

FILES, NETWORK = ["read", "write", "close", "open"], ["read", "write", "poll", "connect"]
COPYING = ["read", "write", "fsync", "close", "rename", "stat", "open", "lseek"]
SERVING = ["read", "sendto", "shutdown", "poll", "accept", "getpeername", "setsockopt", "recvfrom"]


def create_dataset(labelled_calls):
    vocabulary = Vocabulary()
    traces = [
        Trace(label, str(n), [Thread(vocabulary.get_ids(calls))]) for n, (label, calls) in enumerate(labelled_calls)
    ]
    return TraceDataset(vocabulary, traces)


def generate_count_dependent_traces(count, seed):
    """Any one window of an attack could be benign. Only the number of its renames tells."""
    rng = random.Random(seed)
    for label in rng.choices(["benign", "locker"], k=count):
        parts = [[*rng.choices(FILES, k=60), "rename"] for _ in range(4 if label == "benign" else 8)]
        yield label, [call for part in parts for call in part] + rng.choices(FILES, k=rng.randrange(400))


@pytest.fixture(scope="module")
def tree_bundle():
    return train(create_dataset(generate_count_dependent_traces(400, 0)), Plan(epochs=2)).bundle


@pytest.fixture(scope="module")
def two_program_data():
    rng = random.Random(0)
    return create_dataset(("benign", (rng.choice([COPYING, SERVING]) * 99)[: 100 + size]) for size in range(400))


@pytest.fixture(scope="module")
def mixture_bundle(two_program_data):
    return train(two_program_data, Plan(epochs=4)).bundle


def test_ngrams_of_the_first_windows_are_counted_once():
    shape, ngrams = WindowShape(10, 8, 4), [[2], [3, 2], [2, 2, 4], [5, 5, 5]]
    threads = [np.random.default_rng(size).integers(2, 5, size, np.uint16) for size in (1, 8, 9, 300, 9000)]
    slots, counts = NgramCounter(ngrams).count(cut_windows(threads, shape))
    for thread, row in zip(threads, counts[slots], strict=True):
        calls = thread[: MAX_COUNTED_WINDOWS * shape.stride].tolist()
        expected = Counter(
            tuple(calls[offset : offset + size]) for size in (1, 2, 3) for offset in range(len(calls) - size + 1)
        )
        assert row[1:].tolist() == [expected[tuple(pattern)] for pattern in ngrams]
        assert row.sum() == 3 * len(calls)


@pytest.mark.parametrize("labels", [2, 3])
def test_the_graph_of_a_forest_gives_what_lightgbm_gives(labels):
    counts = np.random.default_rng(0).poisson(2, (300, 6)).astype(np.float32)
    trees = LGBMClassifier(n_estimators=10, max_depth=TREE_DEPTH, verbose=-1).fit(
        counts, counts[:, :2].sum(axis=1) % labels
    )
    graph = Interpreter(convert_to_tflite(TreeEnsemble(trees.booster_), (4, 6), "float32"))
    assert graph.predict(counts) == pytest.approx(
        trees.booster_.predict(counts) if labels > 2 else trees.predict_proba(counts), abs=1e-5
    )


def test_thread_model_detects_what_no_window_shows(tree_bundle):
    held_out, window_only = (
        create_dataset(generate_count_dependent_traces(200, 1)),
        ExportedDetector(tree_bundle.labelled, tree_bundle.models).with_fields(review=None),
    )
    assert (
        evaluate_bundle(create_bundle([window_only]), held_out).macro_f1
        < 0.9
        < evaluate_bundle(tree_bundle, held_out).macro_f1
    )
    reasons = [verdict.reasons[0] for verdict in scan_traces(tree_bundle, held_out) if verdict.alert]
    assert any(reason.startswith("over its life: ") and "rename" in reason for reason in reasons)


def test_a_length_that_only_attacks_had_does_not_alert():
    rng = random.Random(0)
    kinds = [("benign", FILES, 300), ("short", NETWORK, 40), ("long", NETWORK, 1500)] * 120
    data = create_dataset((label, rng.choices(calls, k=size + rng.randrange(20))) for label, calls, size in kinds)
    bundle = train(data, Plan(epochs=3)).bundle
    verdicts = scan_traces(
        bundle, create_dataset(("benign", rng.choices(FILES, k=size)) for size in (10, 50, 1510, 9000))
    )
    assert bundle.labelled.review
    assert max(verdict.score for verdict in verdicts) < 0.2


def test_thread_model_is_omitted_over_the_size_budget(tree_bundle):
    max_kib, quiet = 0.8 * len(tree_bundle.to_bytes()) / 1024, Progress(quiet=True)
    outcome = build_bundle(
        create_dataset(generate_count_dependent_traces(400, 0)),
        Plan(epochs=2),
        lambda task: train_task(task, {}, epochs=2, seed=0, progress=quiet),
        quiet,
        max_kib,
    )
    assert outcome.bundle.labelled.review is None
    assert len(outcome.bundle.to_bytes()) / 1024 < max_kib


def test_thread_model_never_retracts_an_alert(tree_bundle):
    data = create_dataset(generate_count_dependent_traces(40, 2)).benign
    window_only = create_bundle([ExportedDetector(tree_bundle.labelled, tree_bundle.models).with_fields(review=None)])
    before = np.array([verdict.score for verdict in scan_traces(window_only, data)])

    def compute_scores(threshold):
        pipeline = Pipeline(tree_bundle, data.vocabulary, policy=Policy(threshold=threshold))
        scores = {verdict.process.pid: verdict.score for verdict in pipeline.scan(data.generate_batches())}
        return np.array([scores[pid] for pid in range(len(data))])

    assert (compute_scores(before.max() * 1.01) < before).all()
    assert compute_scores(before.min() * 0.99) == pytest.approx(before)


def test_scores_do_not_depend_on_chunking(tree_bundle):
    vocabulary, rng = Vocabulary(), np.random.default_rng(0)
    pids = rng.choice([1, 2, 3], 20_000, p=[0.01, 0.09, 0.9])
    threads, calls = pack_thread_keys(pids, pids), rng.choice(vocabulary.get_ids([*FILES, "rename"]), len(pids))

    def compute_scores(size):
        pipeline = Pipeline(tree_bundle, vocabulary)
        for offset in range(0, len(calls), size):
            pipeline.feed(Batch(threads[offset : offset + size], calls[offset : offset + size]), offset)
            pipeline.score_pending(offset + 5)
        return {verdict.process.pid: verdict.score for verdict in pipeline.finish()}

    assert compute_scores(37) == compute_scores(20_000)


@pytest.mark.parametrize("kind", ["tree_bundle", "mixture_bundle"])
def test_bundle_round_trips_and_both_runtimes_agree(kind, request, tmp_path):
    (bundle := request.getfixturevalue(kind)).save(path := tmp_path / "model.cwb")
    assert Bundle.load(path) == bundle
    log = "".join(format_jsonl(calls, pid) for pid, (_, calls) in enumerate(generate_count_dependent_traces(6, 3)))
    new, old = (
        [
            verdict["score"]
            for verdict in parse_json_lines(run_cli("scan", "-", "-m", path, "--json", input=log, **options).stdout)
        ]
        for options in ({}, {"command": [prerequisites.require_tflite_python(), "-m", "callwarden"]})
    )
    assert (len(old), old) == (6, pytest.approx(new, abs=1e-3))


def test_ngram_with_an_unknown_token_is_refused(tree_bundle):
    with pytest.raises(ValueError, match="patterns of 1 to 3 tokens"):
        replace(tree_bundle.labelled, review=replace(tree_bundle.labelled.review, patterns=[[2, 999]]))


@pytest.mark.parametrize(("weight", "expected_odds", "expected_format"), [(None, 3, 1), (0.5, 100, 2), (0.25, 10, 2)])
def test_review_is_blended_by_its_weight(tree_bundle, weight, expected_odds, expected_format):
    """The windows give even odds, and the review 10,000 to 1."""
    review = tree_bundle.labelled.review
    review = replace(review, weight=weight) if weight else ThreadModelSpec(review.model, review.patterns)
    spec = replace(tree_bundle.labelled, review=review, threshold=1.0)
    model = SequenceClassifier(spec, Interpreter.from_bundle(tree_bundle, spec.model), Vocabulary())
    (odds,), _ = model.combine_scores(np.ones(1), np.array([[5, 5]]), np.array([[1e-4, 1 - 1e-4]], np.float32))
    assert odds == pytest.approx(expected_odds, rel=1e-3)
    assert spec.min_format == expected_format


@pytest.mark.parametrize("weight", [0.0, 1.0, float("nan")])
def test_weight_outside_its_range_is_refused(tree_bundle, weight):
    with pytest.raises(ValueError, match="between 0 and 1"):
        replace(tree_bundle.labelled.review, weight=weight)


def test_a_baseline_notices_known_calls_that_never_went_together(mixture_bundle):
    verdicts = scan_traces(
        mixture_bundle,
        create_dataset(("benign", item) for item in (COPYING * 70, SERVING * 70, COPYING * 70 + SERVING * 70)),
    )
    assert [verdict.alert for verdict in verdicts] == [False, False, True]
    assert verdicts[2].reasons[0].startswith("over its life: ")
    assert not any(
        item.alert
        for item in scan_traces(mixture_bundle, create_dataset(("benign", SERVING[:calls]) for calls in range(1, 8)))
    )


def test_sampled_windows_train_no_thread_model(two_program_data):
    assert train(replace(two_program_data, sampled=True), Plan(epochs=1)).bundle.manifest.detectors[0].review is None


def test_thread_that_never_exits_alerts_when_idle_as_it_does_at_exit(tree_bundle):
    traces = list(generate_count_dependent_traces(60, 4))
    harness = PipelineHarness(tree_bundle)
    interim = [verdict for pid, (_, calls) in enumerate(traces) for verdict in harness.feed(calls, pid)]
    interim += harness.pipeline.score_pending(1.0)
    expected = {verdict.process.pid for verdict in harness.pipeline.finish() if verdict.alert}
    assert any(verdict.reasons[0].startswith("over its life: ") for verdict in interim)
    assert {verdict.process.pid for verdict in interim} >= expected != set()


def test_busy_thread_alerts_at_a_checkpoint_without_going_idle(mixture_bundle):
    (verdict,) = PipelineHarness(mixture_bundle).feed(COPYING * 70 + SERVING * 70)
    assert (verdict.alert, verdict.final) == (True, False)
    assert verdict.reasons[0].startswith("over its life: ")
