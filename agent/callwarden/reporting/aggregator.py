"""Aggregates alerts into findings: one per episode, with a count.

Merging never lowers a severity, except in the policy's maintenance period, and never drops a program or an access.
A finding that reaches a limit is continued by a new one. The work per alert is constant.
"""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from callwarden.bounded_dict import set_bounded
from callwarden.detection.verdict import ANOMALY, Verdict
from callwarden.events.process import Process
from callwarden.events.roles import Role, get_role
from callwarden.protocol.ocsf import Activity, Severity, Subject
from callwarden.reporting.finding import Finding, is_minor
from callwarden.reporting.scheduler import FindingScheduler

# An episode ends after this long without an alert.
_EPISODE_TIMEOUT_SECONDS = 600.0
# Related processes that alert within this interval are one burst.
_BURST_SECONDS = 10.0
# When this many programs, each with another parent, are anomalous within an episode, the baseline may be outdated.
_BASELINE_MISMATCH_PROGRAM_COUNT = 4
# Of each index of open findings, which take about 13 KiB each. An alert whose key was evicted starts a new finding.
MAX_INDEX_KEYS = 256


@dataclass(slots=True)
class _Membership:
    finding: Finding
    program: str
    alert_count: int  # of the process, as merged so far
    detection_keys: set[Hashable]  # of its latest verdict, each with its severity


class FindingAggregator:
    def __init__(self) -> None:
        self.firmware_changed = False
        self.in_maintenance = False
        self._scheduler = FindingScheduler()
        self.reset()

    @property
    def finding_count(self) -> int:
        return self._scheduler.created_count

    def reset(self) -> None:
        """Ends every episode, as when the model changes."""
        self._memberships: dict[int, _Membership] = {}  # by the serial of a running process
        self._bursts = OrderedDict[Hashable, Finding]()  # by input, and the pid of a member or of its parent
        self._by_program = OrderedDict[str, Finding]()  # while the baseline does not match
        self._maintenance: Finding | None = None
        self._baseline_notice: Finding | None = None
        self._relocation_notice: Finding | None = None
        self._recent_anomalies: list[tuple[str, Hashable, float]] = []  # program, parent and time
        self._next_expiry_time = 0.0

    def add_verdict(self, verdict: Verdict, now: float) -> None:
        self._expire_indexes(now)
        process = verdict.process
        membership = self._memberships.get(process.serial)
        if verdict.alert and (not membership or _has_new_alert(verdict, membership)):
            self._merge_alert(verdict, membership, now)
        elif verdict.final and membership:
            self._apply_final_verdict(verdict, membership.finding, now)
        if verdict.final:
            self._memberships.pop(process.serial, None)

    def add_relocation(self, verdict: Verdict, now: float) -> None:
        """All relocations under one model share one finding, which no alert is merged into."""
        notice = self._relocation_notice = self._relocation_notice or Finding(Subject.RELOCATION, verdict, now)
        notice.last_alert_time = now
        notice.process_count += 1
        notice.alert_count += 1
        for detection in verdict.detections:
            notice.add_detection(detection)
            if detection.program and notice.can_list_program(detection.program):
                notice.programs[detection.program] += 1
        self._scheduler.schedule(notice, urgent=False)

    def pop_due_findings(self, now: float) -> list[tuple[Activity, Finding]]:
        """With `now` at infinity, returns every unsent change."""
        return self._scheduler.pop_due_findings(now)

    def _merge_alert(self, verdict: Verdict, membership: _Membership | None, now: float) -> None:
        program = _get_program(verdict.process)
        new_alert_count = max(verdict.alert_count - (membership.alert_count if membership else 0), 0)
        if not (membership and self._can_continue(membership.finding, now)):
            membership = None
        finding = membership.finding if membership else self._select_finding(verdict, now)
        finding = _find_latest(finding)
        if not finding.can_list_program(program):
            finding = finding.create_successor(verdict, now)
        finding.alert_count += new_alert_count
        is_member = membership is not None and membership.finding is finding
        is_listed = is_member and membership is not None and membership.program == program
        self._update_finding(finding, verdict, now, adds_process=not is_member, adds_program=not is_listed)

        # A finding that continues another for the same process does not repeat what that one lists.
        merged_keys = membership.detection_keys if membership else set()
        detections = verdict.detections
        for detection in [*detections, *verdict.new_detections]:
            if finding.has_detection(detection) or (detection.key, detection.severity) in merged_keys:
                continue
            if not finding.add_detection(detection):
                finding = finding.create_successor(verdict, now)
                finding.add_detection(detection)
                self._update_finding(finding, verdict, now, adds_process=True, adds_program=True)
            is_detection_listed = detection.key in finding.detections
            if is_detection_listed and not is_minor(detection):
                self._scheduler.schedule_immediately(finding, now)
            else:
                self._scheduler.schedule(finding, urgent=is_detection_listed)
        keys: set[Hashable] = {(detection.key, detection.severity) for detection in detections}
        self._memberships[verdict.process.serial] = _Membership(finding, program, verdict.alert_count, keys)

    def _update_finding(
        self, finding: Finding, verdict: Verdict, now: float, *, adds_process: bool, adds_program: bool
    ) -> None:
        program = _get_program(verdict.process)
        severity = Severity.LOW if finding.subject is Subject.MAINTENANCE else verdict.severity
        is_only_process_done = verdict.final and finding.process_count + adds_process == 1
        is_urgent = program not in finding.programs or severity > finding.severity or is_only_process_done
        finding.severity = max(finding.severity, severity)
        finding.last_alert_time = now
        finding.process_count += adds_process
        finding.programs[program] += adds_program
        shown = finding.verdict
        if verdict.process is shown.process or verdict.score > shown.score or not shown.alert:
            finding.verdict = verdict
            finding.accesses = verdict.process.lineage.tree.list_recent_accesses()
        self._scheduler.schedule(finding, urgent=is_urgent)

    def _apply_final_verdict(self, verdict: Verdict, finding: Finding, now: float) -> None:
        """Updates a finding of this process alone. It is closed if its alert was provisional and has been retracted."""
        previous = finding.verdict
        if finding.subject is not Subject.PROCESS or finding.process_count > 1 or not _is_open(finding, now):
            return
        finding.verdict = verdict
        if (previous.call_count, previous.label, previous.score) != (verdict.call_count, verdict.label, verdict.score):
            self._scheduler.schedule(finding, urgent=True)

    def _can_continue(self, finding: Finding, now: float) -> bool:
        return _is_open(finding, now) and (self.in_maintenance or finding.subject is not Subject.MAINTENANCE)

    def _select_finding(self, verdict: Verdict, now: float) -> Finding:
        """Returns the finding for a process that has none."""
        if self.in_maintenance:
            if not (self._maintenance and _is_open(_find_latest(self._maintenance), now)):
                self._maintenance = Finding(Subject.MAINTENANCE, verdict, now)
            self._maintenance = _find_latest(self._maintenance)
            return self._maintenance
        process = verdict.process
        keys = [(process.input_name, pid) for pid in (process.pid, _get_shared_parent(process)) if pid and pid > 1]
        is_mismatch = verdict.label == ANOMALY and bool(process.program) and self._track_anomaly(verdict, now)
        finding = self._find_burst(process, keys, now)
        if finding is None and is_mismatch:
            finding = self._find_program_finding(verdict, now)
        finding = finding or Finding(Subject.PROCESS, verdict, now)
        for key in keys:
            set_bounded(self._bursts, key, finding, MAX_INDEX_KEYS)
        return finding

    def _find_burst(self, process: Process, keys: list[tuple[str, int]], now: float) -> Finding | None:
        bursts = (_find_latest(self._bursts[key]) for key in keys if key in self._bursts)
        finding = next((burst for burst in bursts if now - burst.last_alert_time < _BURST_SECONDS), None)
        if finding and finding.subject is Subject.PROCESS:
            first = finding.verdict.process
            if first.pid == process.pid:  # the pid has been reused
                return None
            finding.subject = Subject.CHILDREN
            finding.parent_pid = process.pid if first.parent == process.pid else process.parent
        return finding

    def _find_program_finding(self, verdict: Verdict, now: float) -> Finding:
        """An outdated baseline makes a program alert at every run, so its runs share a finding."""
        program = _get_program(verdict.process)
        finding = _find_latest(self._by_program[program]) if program in self._by_program else None
        if not (finding and _is_open(finding, now)):
            finding = Finding(Subject.PROCESS, verdict, now)
        set_bounded(self._by_program, program, finding, MAX_INDEX_KEYS)
        return finding

    def _track_anomaly(self, verdict: Verdict, now: float) -> bool:
        """Returns whether the baseline does not match the device, and reports that once, in a finding of its own."""
        process = verdict.process
        program = _get_program(process)
        parent = (process.input_name, process.parent) if _get_shared_parent(process) else process.serial
        unrelated = [
            anomaly
            for anomaly in self._recent_anomalies[1 - _BASELINE_MISMATCH_PROGRAM_COUNT :]
            if anomaly[0] != program and anomaly[1] != parent and now - anomaly[2] < _EPISODE_TIMEOUT_SECONDS
        ]
        self._recent_anomalies = [*unrelated, (program, parent, now)]
        if self._baseline_notice and _is_open(self._baseline_notice, now):
            self._baseline_notice.last_alert_time = now
            return True
        if not self.firmware_changed and len(self._recent_anomalies) < _BASELINE_MISMATCH_PROGRAM_COUNT:
            return False
        notice = self._baseline_notice = Finding(Subject.BASELINE, verdict, now, severity=Severity.MEDIUM)
        notice.programs.update(anomaly[0] for anomaly in self._recent_anomalies)
        notice.process_count = notice.alert_count = len(self._recent_anomalies)
        self._scheduler.schedule(notice, urgent=True)
        return True

    def _expire_indexes(self, now: float) -> None:
        if now < self._next_expiry_time:
            return
        self._next_expiry_time = now + _BURST_SECONDS
        bursts = ((key, _find_latest(finding)) for key, finding in self._bursts.items())
        self._bursts = OrderedDict((key, each) for key, each in bursts if now - each.last_alert_time < _BURST_SECONDS)
        self._by_program = OrderedDict((name, each) for name, each in self._by_program.items() if _is_open(each, now))


def _get_program(process: Process) -> str:
    return process.program or "unknown"


def _get_shared_parent(process: Process) -> int | None:
    """Returns the parent's pid, unless it is init or another launcher, whose children are unrelated."""
    is_launcher = process.parent == 1 or get_role(process.lineage.parent_program) is Role.LAUNCHER
    return None if is_launcher else process.parent


def _has_new_alert(verdict: Verdict, membership: _Membership) -> bool:
    finding = membership.finding
    return (
        verdict.alert_count > membership.alert_count
        or bool(verdict.new_explanations)
        or _get_program(verdict.process) != membership.program
        or (verdict.severity > finding.severity and finding.subject is not Subject.MAINTENANCE)
    )


def _is_open(finding: Finding, now: float) -> bool:
    return now - finding.last_alert_time < _EPISODE_TIMEOUT_SECONDS


def _find_latest(finding: Finding) -> Finding:
    while finding.successor:
        finding = finding.successor
    return finding
