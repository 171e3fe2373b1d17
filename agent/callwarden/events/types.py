"""The event types, and their registry."""

from dataclasses import dataclass, field
from typing import ClassVar, TypeVar


class Event:
    """Something that happened to a thread. A subclass is a dataclass, whose fields are its JSON keys in a recording."""

    __slots__ = ()
    type_name: ClassVar[str]  # its `is` key in a recording
    # If False, the event is discarded when its process is not in the process table.
    creates_process: ClassVar[bool] = True

    def get_policy_subject(self, program: str | None) -> str | None:
        """Returns the program whose allow rule covers this event. `program` is the process's."""
        return program


EventType = type[Event]
_EventT = TypeVar("_EventT", bound=Event)

EVENT_TYPES: dict[str, EventType] = {}


def register_event_type(event_type: type[_EventT]) -> type[_EventT]:
    """A class decorator. Events of an unregistered type are skipped and counted."""
    EVENT_TYPES[event_type.type_name] = event_type
    return event_type


def is_registered(event_type: EventType) -> bool:
    return event_type in EVENT_TYPES.values()


class Call(Event):
    """Stands for calls in a consumer's `event_types`. Calls travel as arrays of ids, never as instances."""


@register_event_type
@dataclass(frozen=True, slots=True)
class Fork(Event):
    """The thread is the first of a new process."""

    type_name = "fork"
    parent: int | None


@register_event_type
@dataclass(frozen=True, slots=True)
class ThreadStart(Event):
    """The thread is a new thread of the running process `pid`."""

    type_name = "join"
    pid: int


@register_event_type
@dataclass(frozen=True, slots=True)
class Exec(Event):
    """The thread's process now runs `program`."""

    type_name = "exec"
    program: str
    user: int | None = None
    parent: int | None = None
    invoked_as: str | None = None  # the path that was passed to exec, if it differs
    digest: str | None = field(default=None, compare=False)  # the SHA-256 of the script, or else of the executable
    service: str | None = None  # only in a baseline sample, which has no ancestors to derive it from
    command_line: str | None = field(default=None, compare=False, repr=False, metadata={"is_recorded": False})


@register_event_type
@dataclass(frozen=True, slots=True)
class Exit(Event):
    """The thread has exited."""

    type_name = "exit"


# Each counter, and whether it is a rate per second rather than a level. CPU time is in seconds.
COUNTERS = {
    "user_cpu": True,
    "system_cpu": True,
    "voluntary_switches": True,
    "forced_switches": True,
    "minor_faults": True,
    "major_faults": True,
    "reads": True,
    "writes": True,
    "bytes_read": True,
    "bytes_written": True,
    "resident_bytes": False,
    "virtual_bytes": False,
    "threads": False,
}


@register_event_type
@dataclass(frozen=True, slots=True)
class CounterSample(Event):
    """One sample of the COUNTERS of the thread's process."""

    type_name = "usage"
    creates_process = False  # sampling races with the process's exit
    values: list[float]

    def __post_init__(self) -> None:
        if len(self.values) != len(COUNTERS):
            raise ValueError(f"a counter sample has {len(self.values)} values, expected {len(COUNTERS)}")
