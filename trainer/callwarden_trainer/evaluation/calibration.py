"""Sets detectors' thresholds on validation traces."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_curve

from callwarden.detection.sequence.anomaly import MAX_CALL_LOSS
from callwarden.model.manifest import BaselineDetectorSpec, LabelledDetectorSpec
from callwarden_trainer.data.trace_dataset import TraceDataset, scan_traces
from callwarden_trainer.data.traces import Trace
from callwarden_trainer.data.windows import sample_prefix_length
from callwarden_trainer.evaluation.false_alerts import Calibration, FalseAlertBudget
from callwarden_trainer.export.detector import ExportedDetector, create_bundle

# If the budget allows less than one alert in the data, the threshold is extrapolated beyond the highest benign
# evidence, to at most this multiple of it.
_MAX_EXTRAPOLATION_FACTOR = 1.5
# The number of highest evidence values to which the power law is fitted.
_TAIL_SIZE = 10
# At this threshold every window alerts, so a thread model can only raise the evidence.
_PROBE_THRESHOLD = 1e-3
_MAX_PREFIX_LENGTH = 2000
# A difference in macro-F1 below this is a trace or two, and so is noise.
_MACRO_F1_TOLERANCE = 0.01
# By the detector's kind. Above its range a detector would detect nothing, whatever the budget: for a baseline, a third
# of the calls are then new to their program, and for counters, CPU time is 4 times the prediction.
THRESHOLD_RANGES = {"baseline": (0.5, MAX_CALL_LOSS + 1.5), "counters": (1.0, 2.0), "table": (1.0, 1e6)}


def select_label_threshold(detector: ExportedDetector, validation: TraceDataset) -> float:
    """Returns the odds nearest to 1 that separate benign from malicious traces with nearly the best macro-F1."""
    predictions = validation.collect_predictions(create_bundle([detector]))
    is_malicious = predictions.is_malicious
    malicious_count = is_malicious.sum()
    benign_count = len(is_malicious) - malicious_count
    false_rates, true_rates, thresholds = roc_curve(is_malicious, predictions.scores, drop_intermediate=False)
    true_positives = true_rates * malicious_count
    false_positives = false_rates * benign_count
    true_negatives = benign_count - false_positives
    errors = malicious_count - true_positives + false_positives
    macro_f1 = true_positives / (2 * true_positives + errors) + true_negatives / (2 * true_negatives + errors)
    # Every score threshold in (lower, upper] gives the same verdicts. The margin keeps it away from both ends.
    upper = np.minimum(thresholds, 1)
    lower = np.append(thresholds[1:], 0)
    margin = (upper - lower) / 4
    candidates = np.clip(0.5, lower + margin, upper - margin)[macro_f1 >= macro_f1.max() - _MACRO_F1_TOLERANCE]
    score = float(candidates[np.abs(candidates - 0.5).argmin()].clip(1e-6, 1 - 1e-6))
    return score / (1 - score)


def calibrate_thresholds(
    detectors: Sequence[ExportedDetector], benign: TraceDataset, malicious: TraceDataset, budget: FalseAlertBudget
) -> tuple[dict[str, float], Calibration]:
    """Returns an alert threshold by kind. The detectors share the budget, and the first gets what the others leave."""
    # An unknown program alerts at any threshold, and the final baseline is trained on these programs too.
    baselines = [detector.spec for detector in detectors if isinstance(detector.spec, BaselineDetectorSpec)]
    known = benign.with_traces(
        trace for trace in benign.traces if all(trace.programs <= baseline.pairs.keys() for baseline in baselines)
    )
    thresholds: dict[str, float] = {}
    alerts = np.zeros(len(known), np.bool_)
    for remaining_count, detector in reversed(list(enumerate(detectors, 1))):
        evidence = _compute_max_evidence(detector, known)
        allowed_count = max(budget.compute_allowed_count(benign) - alerts.sum(), 0) / remaining_count
        threshold = _select_alert_threshold(detector, evidence, allowed_count, malicious)
        thresholds[detector.spec.kind] = threshold
        alerts |= evidence >= threshold
    return thresholds, Calibration(budget, len(known), benign.hours, int(alerts.sum()), len(benign) - len(known))


def estimate_tail_threshold(evidence: NDArray[np.float64], allowed_count: float) -> float:
    """Returns the evidence that `allowed_count` traces are expected to exceed, by Hill's power-law estimator."""
    log_tail = np.log(np.sort(evidence[evidence > 0])[-_TAIL_SIZE - 1 :])
    if len(log_tail) < 2:
        return math.inf
    log_excesses = log_tail[1:] - log_tail[0]
    log_threshold = log_tail[0] + log_excesses.mean() * math.log(len(log_excesses) / max(allowed_count, 1e-12))
    return math.exp(min(log_threshold, 30))


def _select_alert_threshold(
    detector: ExportedDetector, evidence: NDArray[np.float64], allowed_count: float, malicious: TraceDataset
) -> float:
    # The highest evidence that must not alert.
    max_silent = np.sort(np.append(0.0, evidence))[-1 - min(int(allowed_count), len(evidence))]
    if isinstance(detector.spec, LabelledDetectorSpec):
        minimum = detector.spec.label_threshold
        maximum = math.inf
        # Odds have no natural scale. If benign traces are misclassified, extrapolation may silence half of the attacks.
        max_extrapolated = np.median(_compute_max_evidence(detector, malicious)) if max_silent > minimum else minimum
    else:
        minimum, maximum = THRESHOLD_RANGES[detector.spec.kind]
        if not len(evidence):
            return maximum
        max_extrapolated = max_silent * _MAX_EXTRAPOLATION_FACTOR
    threshold = max_silent * 1.001
    if allowed_count < 1:
        threshold = max(threshold, min(estimate_tail_threshold(evidence, allowed_count), max_extrapolated))
    return float(np.clip(threshold, minimum, maximum))


def _compute_max_evidence(detector: ExportedDetector, data: TraceDataset) -> NDArray[np.float64]:
    """Returns each trace's highest raw output: after its end, or at a random point while it is running."""
    rng = np.random.default_rng(0)
    prefixes = data.with_traces(_truncate_randomly(trace, rng) for trace in data.traces)
    bundle = create_bundle([detector.with_fields(threshold=_PROBE_THRESHOLD)])
    final_scores = [verdict.score for verdict in scan_traces(bundle, data)]
    interim_scores = [verdict.score for verdict in scan_traces(bundle, prefixes)]
    scores = np.maximum(final_scores, interim_scores).clip(max=1 - 1e-12)
    return _PROBE_THRESHOLD * scores / (1 - scores)


def _truncate_randomly(trace: Trace, rng: np.random.Generator) -> Trace:
    threads = [
        thread.slice_calls(0, sample_prefix_length(min(len(thread.calls), _MAX_PREFIX_LENGTH), rng))
        for thread in trace.threads
    ]
    return replace(trace, threads=threads)
