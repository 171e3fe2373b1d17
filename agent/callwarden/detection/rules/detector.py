"""Applies the rules in force to every access."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from callwarden.detection.detection_log import DetectionLog, describe_access
from callwarden.detection.detector import Detector, DetectorContext
from callwarden.detection.policy import Policy
from callwarden.detection.rules.definition import WEAK_SIGNALS
from callwarden.detection.rules.history import AccessHistory
from callwarden.detection.rules.matcher import Case, RuleMatcher
from callwarden.detection.rules.predicates import Subject
from callwarden.detection.rules.trees import TreeState
from callwarden.detection.score import ProcessScore
from callwarden.events.accesses import Access
from callwarden.events.grouped import GroupedEvents, ProcessEvent
from callwarden.events.paths import get_path_key
from callwarden.events.process import Process
from callwarden.events.types import EventType
from callwarden.protocol.detections import RULES, Detection, Severity


class RuleDetector(Detector):
    """One instance serves every model of a pipeline, so that a model swap loses no history."""

    event_types = frozenset[EventType]({Access})

    def __init__(self, context: DetectorContext) -> None:
        # Takes a built-in rule's id, and returns whether the access baseline silences it for an access.
        self.is_silenced: Callable[[str, ProcessEvent[Access]], bool] | None = None
        self._context = context
        self._log = DetectionLog(RULES, context)
        self._history: AccessHistory | None = None  # created at the first access, like the matcher
        self._policy: Policy | None = None
        self._matcher = RuleMatcher([])
        self._adds_weak_signals = True

    def process_events(self, events: GroupedEvents, now: float) -> None:
        if not (accesses := events.get_events(Access)):
            return
        if self._context.policy is not self._policy:
            self._compile_rules(self._context.policy)
        history = self._history = self._history or AccessHistory()
        has_baseline = self.is_silenced is not None
        for event, memo in zip(accesses, self._context.access_memos, strict=True):
            cases = memo.rule_cases
            if cases is None or cases or memo.record_access:
                key = get_path_key(event.event.target)
                if cases is None:
                    cases = memo.rule_cases = self._matcher.find_candidates(event.event, key)
                    memo.record_access = history.select_recorder(event.event, key)
                if cases:
                    self._apply_cases(cases, Subject(event, key, history, has_baseline), now)
                if memo.record_access:
                    memo.record_access(event, key)

    def collect_scores(self, now: float) -> list[ProcessScore]:
        return self._log.collect_scores()

    def release_processes(self, processes: Sequence[Process]) -> None:
        self._log.release_processes(processes)
        if self._history:
            self._history.release_processes([process for process in processes if not process.slots])

    def _compile_rules(self, policy: Policy) -> None:
        self._policy = policy
        self._matcher = RuleMatcher(policy.list_rules())
        self._adds_weak_signals = not policy.disables(WEAK_SIGNALS)

    def _apply_cases(self, cases: list[Case], subject: Subject, now: float) -> None:
        event = subject.event
        time = event.event.time or now
        policy = self._context.policy
        matched_rules: list[str] = []
        for case in cases:
            rule = case.rule
            if rule.id in matched_rules or not case.matches_process(subject):
                continue
            if self.is_silenced and rule not in policy.rule and self.is_silenced(rule.id, event):
                event.silenced_rules += (rule.id,)
                continue
            if policy.scoped_exceptions and policy.allows_detection(_describe_match(event, case)):
                continue
            tree: TreeState | None = event.lineage.tree.rule_state
            if tree is None or tree.policy is not policy:
                tree = event.lineage.tree.rule_state = TreeState(policy)
            if case.threshold and not tree.reaches_threshold(case.threshold, subject.key, time):
                continue
            self._log.add(event, detection := _describe_match(event, case))
            # One access is one signal, however many rules it matches.
            if not matched_rules and self._adds_weak_signals and case.severity >= Severity.LOW:
                self._add_signal(tree, event, detection, time)
            matched_rules.append(rule.id)

    def _add_signal(self, tree: TreeState, event: ProcessEvent[Access], detection: Detection, time: float) -> None:
        if not (result := tree.add_signal(detection, time)):
            return
        severity, signals = result
        if severity <= (detection.severity or 0):
            return
        summary = f"is in a process tree that matched {len(signals)} rules"
        techniques = list(dict.fromkeys(technique for signal in signals for technique in signal.attack))
        total = replace(detection, rule=WEAK_SIGNALS, summary=summary, severity=severity.value, attack=techniques)
        if self._context.policy.allows_detection(total):
            return
        for each in (total, *(signal for signal in signals if signal is not detection)):
            self._log.add(event, each)


def _describe_match(event: ProcessEvent[Access], case: Case) -> Detection:
    return describe_access(event, RULES, case.rule.id, case.rule.summary, case.severity, case.rule.attack)
