"""The predicates that a rule's `when` and `unless` name."""

from collections.abc import Callable
from dataclasses import dataclass

from callwarden.detection.patterns import get_command_name, list_program_files
from callwarden.detection.rules.history import AccessHistory
from callwarden.events.accesses import Access
from callwarden.events.grouped import ProcessEvent
from callwarden.events.process import is_server
from callwarden.events.programs import split_program_name
from callwarden.events.roles import Role, get_role

_MAX_SYSTEM_USER = 499
_NOBODY = 65534


@dataclass(slots=True)
class Subject:
    """What a condition is evaluated on."""

    event: ProcessEvent[Access]
    key: str  # the access's target, as `get_path_key` spells it
    history: AccessHistory
    has_baseline: bool


def _is_server(subject: Subject) -> bool:
    event = subject.event
    return is_server(event.process.pid, event.program, event.lineage)


def _is_dropped_program(subject: Subject) -> bool:
    return any(file.is_dropped for file in subject.history.find_written_files(subject.event.program))


def _is_exposed(subject: Subject) -> bool:
    lineage = subject.event.lineage
    return bool(lineage.server) or lineage.is_listening or _is_dropped_program(subject)


def _is_own_file(subject: Subject) -> bool:
    event = subject.event
    files = list_program_files(event.program)
    for ancestor in event.lineage.ancestry[:2]:
        files += list_program_files(ancestor.program)
    return subject.key in files


def _is_own_name(subject: Subject) -> bool:
    program = subject.event.program or ""
    name = subject.key.strip("()[]")
    return get_command_name(program).startswith(name) or split_program_name(program).command.startswith(name)


def _is_system_user(subject: Subject) -> bool:
    user = subject.event.user or 0
    return 0 < user <= _MAX_SYSTEM_USER or user == _NOBODY


PREDICATES: dict[str, Callable[[Subject], object]] = {
    "failed": lambda subject: subject.event.event.error,
    "has_baseline": lambda subject: subject.has_baseline,
    # Of the process.
    "unprivileged": lambda subject: subject.event.user,
    "system_user": _is_system_user,
    "login": lambda subject: subject.event.lineage.is_login,
    "tool": lambda subject: subject.event.program and get_role(subject.event.program) is Role.TOOL,
    "server": _is_server,
    "listening": lambda subject: subject.event.lineage.is_listening,
    "under_server": lambda subject: subject.event.lineage.server,
    "server_fork": lambda subject: subject.event.program and subject.event.lineage.server == subject.event.program,
    "dropped_program": _is_dropped_program,
    "exposed": _is_exposed,
    "socket_stdio": lambda subject: subject.history.has_socket_stdio(subject.event),
    # Of the target.
    "own_file": _is_own_file,
    "own_name": _is_own_name,
    "archived": lambda subject: subject.history.is_archived(subject.event, subject.key),
    "dropped": lambda subject: any(file.is_dropped for file in subject.history.find_written_files(subject.key)),
    "downloaded": lambda subject: any(
        file.writer.has_connected for file in subject.history.find_written_files(subject.key)
    ),
}
