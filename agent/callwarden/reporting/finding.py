"""One finding: the alerts that have been merged into it, within the limits of a message."""

import math
import uuid
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from callwarden.detection.verdict import Verdict
from callwarden.events.process import RecentAccess
from callwarden.protocol.detections import Detection
from callwarden.protocol.ocsf import Severity, Subject

MAX_PROGRAMS = 16
MAX_DETECTIONS = 32
# A flood of targets, such as a scan, fills at most so many findings in this time. The rest are counted.
_MAX_CHAIN_LENGTH = 8
_CHAIN_SECONDS = 60.0


@dataclass(eq=False)
class Finding:
    subject: Subject
    verdict: Verdict  # the latest of its highest-scoring process
    last_alert_time: float
    uid: str = field(default_factory=lambda: str(uuid.uuid4()))
    previous_uid: str | None = None  # of the finding that reached a limit, which this one continues
    severity: Severity = Severity.INFORMATIONAL  # the highest so far
    parent_pid: int | None = None  # of a burst
    alert_count: int = 0
    process_count: int = 0
    programs: Counter[str] = field(default_factory=Counter)
    detections: dict[Hashable, Detection] = field(default_factory=dict)  # the first of each key, oldest first
    omitted_detection_count: int = 0
    successor: "Finding | None" = None
    first_alert_time: float = field(init=False)
    predecessor_times: tuple[float, ...] = ()  # when the last few findings that this one continues began
    accesses: tuple[RecentAccess, ...] = ()  # of the process tree of `verdict`, when it last alerted
    # The state of its delivery.
    revision: int = 0  # how often it has been sent
    sent_time: float = -math.inf
    due_time: float | None = None

    def __post_init__(self) -> None:
        self.first_alert_time = self.last_alert_time

    @property
    def is_retracted(self) -> bool:
        """A notice of relocated programs stands without an alert."""
        return not self.verdict.alert and self.subject is not Subject.RELOCATION

    def can_list_program(self, program: str) -> bool:
        return program in self.programs or len(self.programs) < MAX_PROGRAMS

    def has_detection(self, detection: Detection) -> bool:
        listed = self.detections.get(detection.key)
        return listed is not None and (listed.severity or 0) >= (detection.severity or 0)

    def add_detection(self, detection: Detection) -> bool:
        """Returns False, and changes nothing, if `detection` needs a successor because there is no room for it.

        A detection that names no alerting access, such as an n-gram of calls, gives way and is then counted.
        """
        if detection.key not in self.detections and len(self.detections) >= MAX_DETECTIONS:
            evicted_key = next((key for key, each in self.detections.items() if is_minor(each)), None)
            if evicted_key is None:
                is_omitted = is_minor(detection) or self._is_flooded_by(detection)
                self.omitted_detection_count += is_omitted
                return is_omitted
            del self.detections[evicted_key]
            self.omitted_detection_count += 1
        self.detections[detection.key] = detection
        return True

    def create_successor(self, verdict: Verdict, now: float) -> "Finding":
        self.successor = Finding(self.subject, verdict, now, previous_uid=self.uid, parent_pid=self.parent_pid)
        self.successor.predecessor_times = (*self.predecessor_times, self.first_alert_time)[1 - _MAX_CHAIN_LENGTH :]
        return self.successor

    def _is_flooded_by(self, detection: Detection) -> bool:
        times = self.predecessor_times
        if len(times) < _MAX_CHAIN_LENGTH - 1 or self.last_alert_time - times[0] > _CHAIN_SECONDS:
            return False
        similar = (each for each in self.detections.values() if each.rule == detection.rule)
        return any(each.program == detection.program and each.severity == detection.severity for each in similar)


def is_minor(detection: Detection) -> bool:
    return detection.operation is None or (detection.severity or Severity.MEDIUM) < Severity.MEDIUM
