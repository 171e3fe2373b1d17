"""A new access, with what its grading needs to know about the process."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from callwarden.detection.access.index import AccessIndex, TargetSet, get_operation_class
from callwarden.detection.patterns import get_patterns, get_program_patterns
from callwarden.events.accesses import Access
from callwarden.events.grouped import ProcessEvent
from callwarden.protocol.detections import Severity


class Actor(enum.Enum):
    """How much is expected of the baseline for a process."""

    EXPOSED = enum.auto()  # it serves the network, or descends from a process that does
    SERVICE = enum.auto()  # any other service, which does the same on every run
    # A login session, init, or an installed job or start-up that training did not see. Most of what it does is new.
    MAINTENANCE = enum.auto()


class Grade(NamedTuple):
    severity: Severity
    summary: str = ""
    attack: tuple[str, ...] = ()


ROUTINE = Grade(Severity.INFORMATIONAL)


@dataclass(slots=True)
class Novelty:
    event: ProcessEvent[Access]
    access: Access
    key: str  # the target, as `get_path_key` spells it
    template: str
    service: str  # its template
    actor: Actor
    index: AccessIndex

    def get_service_targets(self, operation: str | None = None) -> TargetSet:
        return self.index.get_service_targets(self.service, get_operation_class(operation or self.access.operation))

    def get_program_targets(self) -> TargetSet:
        return self.index.get_program_targets(self.event.program, get_operation_class(self.access.operation))

    def get_device_targets(self, operation: str | None = None) -> TargetSet:
        return self.index.get_device_targets(get_operation_class(operation or self.access.operation))

    def is_in(self, *patterns: str) -> bool:
        return get_patterns(*patterns).matches(self.key)

    def is_by(self, *patterns: str) -> bool:
        return get_program_patterns(*patterns).matches(self.event.program)

    def select(self, *, exposed: Severity, service: Severity, maintenance: Severity) -> Severity:
        return exposed if self.actor is Actor.EXPOSED else service if self.actor is Actor.SERVICE else maintenance
