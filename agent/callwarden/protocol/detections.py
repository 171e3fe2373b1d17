"""The reasons for an alert, as data. Their text is produced here for output, and is never parsed."""

import enum
import errno
from collections.abc import Sequence
from dataclasses import dataclass, field

from callwarden.events.accesses import Access, Operation

# The MITRE ATT&CK release that the ids in `Detection.attack` are from.
ATTACK_VERSION = "20.1"
# The `detector` of a rule's detection, and the model id of a finding that was made without a bundle.
RULES = "rules"
# The `rule` of a detection that counts those past a limit.
OMITTED = "omitted"

# The text of the detections that have no summary.
_TEMPLATES = {
    "unknown_program": "the program has never been seen",
    "previous_program": "before, the process ran {target}",
    "unseen_call": "never before: the sensitive call {target} (x{count})",
    "unseen_bigram": "never before: {target} (x{count})",
    "unlikely_bigram": "unusual here: {target}",
    "window_ngram": "{target} (x{count})",
    "thread_ngram": "over its life: {target} (x{count})",
    "excess_cpu": "CPU time that its other activity does not explain ({value:.0%})",
    "counter_value": "{target}: {value:,.10g}",
    OMITTED: "and {count} more of no higher severity",
}


class Severity(enum.IntEnum):
    """OCSF's severity_id."""

    INFORMATIONAL = 1
    LOW = 2
    MEDIUM = 3
    HIGH = 4
    CRITICAL = 5


@dataclass(frozen=True)
class Detection:
    detector: str  # the `kind` of the detector that found it
    rule: str  # what was found
    operation: str | None = None
    target: str | None = None
    count: int = 1
    value: float | None = None  # a measurement
    attack: list[str] = field(default_factory=list)  # MITRE ATT&CK technique ids
    # The rest describe a detection of an access.
    summary: str | None = None  # a verb phrase whose subject is `program`
    severity: int | None = None  # OCSF's severity_id
    program: str | None = None  # at the time of the access
    pid: int | None = None
    service: str | None = None
    parent: str | None = None  # the parent's program
    time: float | None = None  # of the first access, in seconds since 1970

    @property
    def key(self) -> tuple[str | None, ...]:
        """Detections that differ only in their count, value or time have the same key."""
        return self.detector, self.rule, self.operation, self.target, self.program


def format_detection(detection: Detection) -> str:
    if not detection.summary and (template := _TEMPLATES.get(detection.rule)):
        return template.format(target=detection.target, count=detection.count, value=detection.value or 0)
    subject = " ".join(filter(None, (detection.operation, detection.target)))
    text = ": ".join(filter(None, (detection.summary or detection.rule, subject)))
    return f"{text} (x{detection.count})" if detection.count > 1 else text


@dataclass(frozen=True)
class AccessRecord:
    """An access, as a finding and `explain` list it."""

    time: float | None  # seconds since 1970
    pid: int
    program: str | None
    operation: str
    target: str | None
    detail: str | None = None
    error: str | None = None  # the name of its errno
    # Of its detections, if it has any.
    severity: int | None = None
    reasons: list[str] = field(default_factory=list)


def build_access_record(
    pid: int, program: str | None, access: Access, detections: Sequence[Detection] = ()
) -> AccessRecord:
    return AccessRecord(
        access.time,
        pid,
        program,
        access.operation,
        access.subject or None,
        None if access.operation == Operation.EXEC else access.detail or None,
        errno.errorcode.get(access.error, str(access.error)) if access.error else None,
        max((detection.severity or 0 for detection in detections), default=None),
        [detection.summary or detection.rule for detection in detections],
    )
