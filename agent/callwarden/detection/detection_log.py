"""Turns the detections of accesses into scores. The rules and the access baseline share it."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from callwarden.detection.detector import DetectorContext
from callwarden.detection.score import Explanation, ProcessScore
from callwarden.detection.severity import SEVERITY_EVIDENCE
from callwarden.events.accesses import Access
from callwarden.events.grouped import ProcessEvent
from callwarden.events.process import Process
from callwarden.protocol.detections import OMITTED, RULES, Detection, Severity

MAX_DETECTIONS_PER_PROCESS = 32


def describe_access(
    event: ProcessEvent[Access], detector: str, rule: str, summary: str, severity: Severity, attack: list[str]
) -> Detection:
    access = event.event
    return Detection(
        detector,
        rule,
        access.operation,
        access.subject or None,
        attack=attack,
        summary=summary,
        severity=severity.value,
        program=event.program,
        pid=event.process.pid,
        service=event.lineage.service or None,
        parent=event.lineage.parent_program,
        time=access.time,
    )


def _get_evidence(detection: Detection) -> float:
    return SEVERITY_EVIDENCE[detection.severity or Severity.INFORMATIONAL]


@dataclass(slots=True)
class _ProcessLog:
    detections: dict[Hashable, Detection] = field(default_factory=dict)  # oldest first
    counts: Counter[Hashable] = field(default_factory=Counter)
    rule_sizes: Counter[str] = field(default_factory=Counter)  # the number of `detections` of each rule
    evidence: float = 0.0
    alert_count: int = 0
    event_count: int = 0
    omitted_count: int = 0
    unreported: list[Explanation] = field(default_factory=list)
    omitted_kind: tuple[str, int | None] | None = None  # a rule and a severity for which `detections` has no room

    def insert(self, detection: Detection) -> None:
        """Past the limit, omits the newest of the least severe detections of the rule that has the most."""
        if (kind := (detection.rule, detection.severity)) == self.omitted_kind:
            self.omitted_count += 1
            return
        self.detections[detection.key] = detection
        self.counts[detection.key] = 1
        self.rule_sizes[detection.rule] += 1
        if len(self.detections) > MAX_DETECTIONS_PER_PROCESS:
            sizes = self.rule_sizes
            omitted = min(reversed(self.detections.values()), key=lambda each: (each.severity, -sizes[each.rule]))
            del self.detections[omitted.key]
            self.omitted_count += self.counts.pop(omitted.key)
            sizes[omitted.rule] -= 1
            self.omitted_kind = kind if omitted is detection else None


class DetectionLog:
    def __init__(self, detector: str, context: DetectorContext) -> None:
        self._detector = detector
        self._context = context
        self._logs: dict[Process, _ProcessLog] = {}
        self._changed: dict[Process, _ProcessLog] = {}

    def add(self, event: ProcessEvent[Access], detection: Detection) -> None:
        event.detections += (detection,)
        process = event.process
        log = self._changed[process] = self._logs.get(process) or self._logs.setdefault(process, _ProcessLog())
        evidence = _get_evidence(detection)
        is_alert = evidence >= self._context.threshold
        log.evidence = max(log.evidence, evidence)
        log.alert_count += is_alert
        log.event_count += 1
        previous = log.detections.get(detection.key)
        if previous is None:
            log.insert(detection)
        else:
            log.counts[detection.key] += 1
            if evidence <= _get_evidence(previous):
                return
            log.detections[detection.key] = detection
        if is_alert:
            log.unreported.append(Explanation(evidence, [detection].copy))

    def collect_scores(self) -> list[ProcessScore]:
        changed, self._changed = self._changed, {}
        return [self._build_score(process, log) for process, log in changed.items()]

    def release_processes(self, processes: Sequence[Process]) -> None:
        for process in processes if self._logs else ():
            self._logs.pop(process, None)

    def _build_score(self, process: Process, log: _ProcessLog) -> ProcessScore:
        detections = log.detections.copy()
        counts = log.counts.copy()
        omitted = [Detection(self._detector, OMITTED, count=log.omitted_count)] if log.omitted_count else []

        def list_detections() -> list[Detection]:
            counted = [replace(detection, count=counts[key]) for key, detection in detections.items()]
            return sorted(counted, key=_get_evidence, reverse=True) + omitted

        unreported, log.unreported = log.unreported, []
        explanation = Explanation(log.evidence, list_detections)
        is_from_rules = self._detector == RULES
        return ProcessScore(
            process, log.evidence, log.alert_count, explanation, log.event_count, (), unreported, is_from_rules
        )
