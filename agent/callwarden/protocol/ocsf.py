"""The message on the topic `finding`: an OCSF 1.7.0 Detection Finding. Field names are the JSON keys."""

import enum
from dataclasses import asdict, dataclass, field
from typing import Any

from callwarden import __version__
from callwarden.protocol import limits
from callwarden.protocol.detections import ATTACK_VERSION, AccessRecord, Detection
from callwarden.protocol.detections import Severity as Severity
from callwarden.protocol.limits import Json
from callwarden.protocol.verdicts import VerdictMessage

CLASS_UID = 2004


class Activity(enum.IntEnum):
    CREATE = 1
    UPDATE = 2
    CLOSE = 3


class Status(enum.IntEnum):
    NEW = 1
    SUPPRESSED = 3


class Subject(enum.StrEnum):
    """What a finding aggregates."""

    PROCESS = "process"
    CHILDREN = "children"
    BASELINE = "baseline"  # it no longer matches the device
    MAINTENANCE = "maintenance"
    RELOCATION = "relocation"  # programs of the baseline run from new paths


class AnalyticType(enum.IntEnum):
    RULE = 1
    BEHAVIORAL = 2
    LEARNING = 4


class Direction(enum.IntEnum):
    UNKNOWN = 0
    INBOUND = 1
    OUTBOUND = 2


class ScriptType(enum.IntEnum):
    UNKNOWN = 0
    PYTHON = 3
    UNIX_SHELL = 6


@dataclass(frozen=True)
class Product:
    name: str = "Callwarden"
    vendor_name: str = "Callwarden"
    version: str = __version__


@dataclass(frozen=True)
class Metadata:
    version: str = "1.7.0"
    product: Product = Product()
    # The outbox sets these two: its stream's id, and the message's number in that stream.
    log_name: str | None = None
    sequence: int | None = None
    is_truncated: bool | None = None
    untruncated_size: int | None = None  # in kilobytes; set if the whole finding is sent on `reply/finding`


@dataclass(frozen=True)
class Analytic:
    type_id: int = AnalyticType.LEARNING.value
    uid: str | None = None  # the bundle's id, or "rules" if there is none
    name: str | None = None  # the rule of the most severe detection


@dataclass(frozen=True)
class Technique:
    uid: str


@dataclass(frozen=True)
class Attack:
    technique: Technique
    sub_technique: Technique | None = None
    version: str = ATTACK_VERSION


@dataclass(frozen=True)
class FindingInfo:
    uid: str
    title: str = ""
    desc: str = ""
    types: list[str] = field(default_factory=list)
    analytic: Analytic = Analytic()
    attacks: list[Attack] | None = None


@dataclass(frozen=True)
class Group:
    name: str


@dataclass(frozen=True)
class DeviceInfo:
    type_id: int = 7  # IOT
    uid: str | None = None
    groups: list[Group] = field(default_factory=list)


@dataclass(frozen=True)
class User:
    uid: str
    name: str | None = None


@dataclass(frozen=True)
class Fingerprint:
    value: str
    algorithm_id: int = 3
    algorithm: str = "SHA-256"


@dataclass(frozen=True)
class File:
    name: str
    path: str
    type_id: int = 0  # Unknown
    hashes: list[Fingerprint] | None = None


@dataclass(frozen=True)
class LongString:
    value: str = ""
    is_truncated: bool = True


@dataclass(frozen=True)
class Script:
    type_id: int
    file: File
    script_content: LongString = LongString()  # OCSF requires it, but contents never leave the device


@dataclass(frozen=True)
class Endpoint:
    ip: str
    port: int | None = None


@dataclass(frozen=True)
class Connection:
    direction_id: int
    protocol_name: str | None = None


@dataclass(frozen=True)
class ProcessEntity:
    pid: int
    name: str | None = None
    path: str | None = None


@dataclass(frozen=True)
class ProcessInfo(ProcessEntity):
    parent_process: "ProcessInfo | None" = None
    user: User | None = None
    file: File | None = None  # its script, or else its executable
    cmd_line: str | None = None
    ancestry: list[ProcessEntity] | None = None  # the parent first


@dataclass
class Evidence:
    process: ProcessInfo | None = None
    script: Script | None = None
    file: File | None = None
    src_endpoint: Endpoint | None = None
    dst_endpoint: Endpoint | None = None
    connection_info: Connection | None = None


@dataclass(frozen=True, kw_only=True)
class FindingDetails(VerdictMessage):
    """The verdict on the finding's highest-scoring process, and what has been merged into the finding."""

    revision: int = 1
    subject: str = Subject.PROCESS.value
    processes: int = 1
    programs: dict[str, int] = field(default_factory=dict)  # the number of processes of each
    # Each distinct detection as it was first seen, so that an entry is the same in every revision.
    all_reasons: list[str] = field(default_factory=list)
    all_detections: list[Detection] = field(default_factory=list)
    omitted_detections: int = 0  # that gave way to others of no lower severity
    continues: str | None = None  # the uid of the finding that reached a limit before this one
    window: list[str] = field(default_factory=list)
    accesses: list[AccessRecord] = field(default_factory=list)  # the process tree's last, oldest first


@dataclass(frozen=True, kw_only=True)
class FindingMessage:
    category_uid: int = 2
    class_uid: int = CLASS_UID
    class_name: str = "Detection Finding"
    activity_id: int = Activity.CREATE.value
    activity_name: str = ""
    type_uid: int = 0
    time: int  # milliseconds since 1970, by the device's clock
    start_time: int | None = None  # of its first alert
    end_time: int | None = None  # of its latest alert
    severity_id: int = Severity.HIGH.value
    count: int = 1
    status_id: int = Status.NEW.value
    is_alert: bool
    confidence_score: int = 0
    metadata: Metadata = Metadata()
    finding_info: FindingInfo
    device: DeviceInfo = DeviceInfo()
    evidences: list[Evidence] = field(default_factory=list)
    unmapped: FindingDetails

    def to_json(self) -> Json:
        """OCSF omits an attribute that has no value. `unmapped` keeps its nulls, as a verdict does."""
        return asdict(self, dict_factory=_omit_nulls) | {"unmapped": asdict(self.unmapped)}

    @property
    def needs_triage(self) -> bool:
        """False for a finding that its agent has retracted."""
        return self.is_alert or self.unmapped.subject == Subject.RELOCATION

    def check_limits(self) -> None:
        """Raises ValueError. A receiver calls this before it stores any field."""
        details = self.unmapped
        if self.metadata.log_name is None or self.metadata.sequence is None:
            raise ValueError("a finding needs metadata.log_name and metadata.sequence")
        names = self.metadata.log_name, self.finding_info.uid, details.label, details.subject
        limits.check_lengths(limits.NAME_CHARACTERS, *names, *details.window)
        texts = self.finding_info.title, details.program, *details.programs, *details.reasons, *details.all_reasons
        limits.check_lengths(limits.TEXT_CHARACTERS, *texts)
        counts = self.metadata.sequence, self.count, details.pid, details.revision, *details.programs.values()
        limits.check_counts(*counts)


def _omit_nulls(items: list[tuple[str, Any]]) -> Json:
    return {key: value for key, value in items if value is not None}
