"""What all detectors together conclude about a process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from callwarden.detection.policy import Policy
from callwarden.detection.score import Explanation, ProcessScore
from callwarden.detection.severity import compute_severity
from callwarden.events.process import Process
from callwarden.model.manifest import BENIGN, ClassifierSpec
from callwarden.model.scores import evidence_to_score, score_to_evidence
from callwarden.protocol.detections import OMITTED, Detection, Severity, format_detection
from callwarden.protocol.limits import Json
from callwarden.protocol.verdicts import VerdictMessage

ANOMALY = "anomaly"
# The label of a process whose strongest evidence is a rule's.
SUSPICIOUS = "suspicious"
ALLOWED = "allowed"
# The label of a process whose calls are mostly out of the model's vocabulary. It is neither clean nor an alert.
UNKNOWN_CALLS = "unknown-calls"


@dataclass(frozen=True, slots=True)
class Verdict:
    process: Process
    call_count: int
    label: str
    score: float
    alert: bool
    final: bool  # the process, its input or the model's use has ended
    alert_count: int = 0  # windows and events that alerted
    explanations: Sequence[Explanation] = ()  # one per detector that has any, the highest evidence first
    severity: Severity = Severity.INFORMATIONAL
    new_explanations: Sequence[Explanation] = ()  # since the previous verdict on the process

    @property
    def new_detections(self) -> list[Detection]:
        return [detection for explanation in self.new_explanations for detection in explanation.detections]

    @property
    def detections(self) -> list[Detection]:
        """A window of calls may stem from a previous program of the process, so those are listed too."""
        detections = [detection for explanation in self.explanations for detection in explanation.detections]
        has_window = any(detection.summary is None and detection.rule != OMITTED for detection in detections)
        previous_programs = self.process.previous_programs if has_window else ()
        return detections + [Detection("process", "previous_program", "exec", name) for name in previous_programs]

    @property
    def reasons(self) -> list[str]:
        return [format_detection(detection) for detection in self.detections]

    @property
    def window(self) -> list[str]:
        """The calls of the window with the highest evidence."""
        return next(filter(None, (explanation.decode_window() for explanation in self.explanations)), [])

    def to_message(self, filter_detections: Callable[[list[Detection]], list[Detection]] = list) -> VerdictMessage:
        process = self.process
        detections = filter_detections(self.detections)
        return VerdictMessage(
            file=process.input_name,
            pid=process.pid,
            calls=self.call_count,
            label=self.label,
            score=self.score,
            severity=self.severity.value,
            alert=self.alert,
            final=self.final,
            program=process.program,
            invoked_as=process.invoked_as,
            service=process.lineage.service or None,
            parent=process.parent,
            user=process.user,
            reasons=[format_detection(detection) for detection in detections],
            detections=detections,
        )

    def to_json(self) -> Json:
        return self.to_message().to_json()


@dataclass(slots=True)
class CallTotals:
    """How many calls a process has made."""

    total: int = 0
    out_of_vocabulary: int = 0


def build_verdict(
    process: Process,
    calls: CallTotals,
    scores: Sequence[ProcessScore],
    classifier: ClassifierSpec | None,
    policy: Policy,
    *,
    final: bool,
) -> Verdict:
    """`scores` has at most one score per detector."""
    is_out_of_vocabulary = 2 * calls.out_of_vocabulary > calls.total
    if is_out_of_vocabulary:
        scores = [score for score in scores if score.event_count]
    evidence = max([score.evidence for score in scores], default=0.0)
    overall_score = evidence_to_score(evidence)
    severity = compute_severity(evidence, score_to_evidence(policy.threshold))
    alert = severity >= Severity.MEDIUM
    if is_out_of_vocabulary and not alert:
        return Verdict(process, calls.total, UNKNOWN_CALLS, overall_score, False, final)
    if not alert and policy.allows(process.program):  # none of that program's calls were scored
        return Verdict(process, calls.total, ALLOWED, overall_score, False, final)
    is_rule_alert = alert and any(score.is_from_rules and score.evidence == evidence for score in scores)
    default_label = SUSPICIOUS if is_rule_alert else ANOMALY if alert else BENIGN
    label = (classifier and _predict_family(classifier, scores)) or default_label
    alert_count = sum([score.alert_count for score in scores])
    # Among equals a rule comes first, since it names the technique.
    ordered = sorted(scores, key=lambda score: not score.is_from_rules) if len(scores) > 1 else scores
    explanations = sorted([score.explanation for score in ordered if score.explanation], reverse=True)
    new_explanations = [explanation for score in scores for explanation in score.new_explanations]
    return Verdict(
        process, calls.total, label, overall_score, alert, final, alert_count, explanations, severity, new_explanations
    )


def _predict_family(classifier: ClassifierSpec, scores: Sequence[ProcessScore]) -> str | None:
    for score in scores:
        if score.votes and score.evidence * classifier.threshold >= classifier.label_threshold:
            families = range(classifier.has_benign_label, len(score.votes))
            return classifier.labels[max(families, key=score.votes.__getitem__)]
    return None
