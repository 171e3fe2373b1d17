"""A process, as far as the events describe it, and its position among its ancestors."""

from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from callwarden.events.accesses import Access
from callwarden.events.roles import Role, get_role

LOGIN_SESSION = "login session"
_MAX_ANCESTORS = 8
_MAX_RECENT_ACCESSES = 16
_LAUNCHER_ROLES = (Role.LAUNCHER, Role.LOGIN_SERVER)


class Ancestor(NamedTuple):
    serial: int
    pid: int
    program: str | None  # when it forked


class RecentAccess(NamedTuple):
    pid: int
    program: str | None
    access: Access


@dataclass(eq=False, slots=True, weakref_slot=True)
class ProcessTree:
    """One job, request or session: a child of a launcher, an init script or a server, and all its descendants."""

    root_serial: int
    rule_state: Any = None  # what the rules have counted in it
    _recent_accesses: deque[tuple[int, str | None, Access]] | None = None  # most trees never need one

    def add_access(self, pid: int, program: str | None, access: Access) -> None:
        if self._recent_accesses is None:
            self._recent_accesses = deque(maxlen=_MAX_RECENT_ACCESSES)
        self._recent_accesses.append((pid, program, access))

    def list_recent_accesses(self) -> tuple[RecentAccess, ...]:
        """The oldest comes first."""
        return tuple(map(RecentAccess._make, self._recent_accesses or ()))


@dataclass(frozen=True, slots=True)
class Lineage:
    tree: ProcessTree
    ancestry: tuple[Ancestor, ...] = ()  # the parent first
    # The process or nearest ancestor that is no general-purpose tool: a daemon, a script or LOGIN_SESSION.
    service: str = ""
    server: str | None = None  # the nearest ancestor that serves network peers, unless a launcher lies between
    is_login: bool = False
    is_listening: bool = False  # the process itself, on a TCP port

    @property
    def parent_program(self) -> str | None:
        return self.ancestry[0].program if self.ancestry else None


def is_server(pid: int, program: str | None, lineage: Lineage) -> bool:
    return lineage.is_listening or (pid != 1 and get_role(program) is Role.NETWORK_SERVER)


@dataclass(eq=False, slots=True)
class Process:
    serial: int  # distinguishes processes that have the same pid
    input_name: str
    pid: int
    parent: int | None = None
    program: str | None = None
    user: int | None = None
    previous_programs: tuple[str, ...] = ()  # the last few, oldest first
    invoked_as: str | None = None  # the path that was passed to exec, if it is not the canonical one
    digest: str | None = None  # the SHA-256 of its script, or else of its executable
    command_line: str | None = None
    lineage: Lineage = field(init=False)
    slots: list[int] = field(default_factory=list)  # of its threads, until they are released
    live_thread_count: int = 0
    has_final_verdict: bool = False  # from a model that has since been replaced

    def __post_init__(self) -> None:
        self.lineage = Lineage(ProcessTree(self.serial))

    def mark_listening(self) -> None:
        if not (self.lineage.is_listening or self.pid == 1 or get_role(self.program) in _LAUNCHER_ROLES):
            self.lineage = replace(self.lineage, is_listening=True)

    def inherit_lineage(self, parent: "Process") -> None:
        inherited = parent.lineage
        ancestry = (Ancestor(parent.serial, parent.pid, parent.program), *inherited.ancestry[: _MAX_ANCESTORS - 1])
        role = get_role(parent.program)
        if is_server(parent.pid, parent.program, inherited):
            self.lineage = Lineage(ProcessTree(self.serial), ancestry, inherited.service, parent.program or "unknown")
        elif parent.pid == 1 or role in _LAUNCHER_ROLES or role is Role.INIT_SCRIPT:
            is_login = role is Role.LOGIN_SERVER
            self.lineage = Lineage(ProcessTree(self.serial), ancestry, inherited.service, None, is_login)
        else:
            self.lineage = Lineage(inherited.tree, ancestry, inherited.service, inherited.server, inherited.is_login)

    def update_service(self, service: str | None = None) -> None:
        """Called after `program` has changed. `service` is given by a source that records it."""
        lineage = self.lineage
        is_login = lineage.is_login or get_role(lineage.service) is Role.LOGIN_SERVER
        if service is None:
            if get_role(self.program) is not Role.TOOL or not lineage.service:
                service = self.program or ""
            elif get_role(lineage.service) is Role.LOGIN_SERVER:
                service = LOGIN_SESSION
            else:
                service = lineage.service
        if service != lineage.service:
            self.lineage = replace(lineage, service=service, is_login=is_login or service == LOGIN_SESSION)
