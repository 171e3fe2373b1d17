"""An access: one operation on one target, with its result and time."""

import enum
from dataclasses import dataclass, field
from functools import lru_cache

from callwarden.events.types import Event, Exec, register_event_type


class Operation(enum.StrEnum):
    EXEC = "exec"  # the target is the program's canonical name
    # The target is a normalized path, which is absolute unless the source lacks the working directory.
    READ = "read"
    WRITE = "write"
    TRUNCATE = "truncate"
    DELETE = "delete"
    RENAME = "rename"
    LINK = "link"
    CHMOD = "chmod"
    MOUNT = "mount"
    # The target is PROTOCOL://ADDRESS:PORT, or a Unix socket's path. That of `accept` is the peer.
    CONNECT = "connect"
    SEND = "send"
    LISTEN = "listen"
    ACCEPT = "accept"
    REDIRECT_STDIO = "redirect_stdio"  # of an IP socket
    # The target is what the call names, if anything.
    RAW_SOCKET = "raw_socket"
    SET_NAME = "set_name"
    SET_UID = "set_uid"
    PTRACE = "ptrace"
    SIGNAL = "signal"
    LOAD_MODULE = "load_module"
    BPF = "bpf"
    IO_URING = "io_uring"


class Detail(enum.StrEnum):
    """Values of `Access.detail`. That of `exec` is a SHA-256, of `accept` the local port, and of `signal` its name."""

    DIRECTORY = "directory"  # read, write, delete: the target is one
    TRUNCATE = "truncate"  # write: the old contents are discarded
    SOURCE = "source"  # rename, link: the target is the existing name, and another access has the new one
    EXECUTABLE = "executable"  # chmod
    SETUID = "setuid"  # chmod: also setgid
    OWNER = "owner"  # chmod: a change of owner
    REMOVE = "remove"  # mount, load_module: the inverse operation


MODIFYING_OPERATIONS = frozenset(
    {Operation.WRITE, Operation.TRUNCATE, Operation.DELETE, Operation.RENAME, Operation.LINK, Operation.CHMOD}
)
FILE_OPERATIONS = MODIFYING_OPERATIONS | {Operation.READ, Operation.MOUNT}
NETWORK_OPERATIONS = frozenset(
    {Operation.CONNECT, Operation.SEND, Operation.LISTEN, Operation.ACCEPT, Operation.REDIRECT_STDIO}
)
# The `target_program` of a process in the actor's own service.
OWN_SERVICE = "(own service)"


@register_event_type
@dataclass(slots=True, unsafe_hash=True)  # never modified, but a frozen one takes five times as long to create
class Access(Event):
    """A successful `exec` comes just before its Exec event, so its actor is still the old program."""

    type_name = "access"
    operation: str
    target: str = ""
    error: int = 0  # errno; a connection in progress counts as 0
    detail: str = ""
    time: float | None = None  # seconds since 1970, if the source has it
    target_program: str | None = None  # of `signal` and `ptrace`, whose target is a pid; the process table sets it
    command_line: str | None = field(default=None, compare=False, repr=False, metadata={"is_recorded": False})

    @property
    def subject(self) -> str:
        """The target as detections name it: a process by its program, if that is known."""
        return self.target_program or self.target

    def get_policy_subject(self, program: str | None) -> str | None:
        return self.target if self.operation == Operation.EXEC else program


@register_event_type
@dataclass(frozen=True, slots=True)
class AccessNote(Event):
    """In a baseline sample, it follows each access with what the agent observed about it. See `SampledAccess`."""

    type_name = "access_note"
    last_time: float
    rules: list[str]
    alert: list[str]  # its service, rule and target, or nothing
    is_alert: bool
    digests: list[str]

    def __post_init__(self) -> None:
        if len(self.alert) not in (0, 3):
            raise ValueError(f"an access note's alert has {len(self.alert)} values, expected 0 or 3")


@register_event_type
@dataclass(frozen=True, slots=True)
class WindowNote(Event):
    """In a baseline sample, it marks its process as a window that was made around an alert."""

    type_name = "window_note"
    service: str
    rule: str
    target: str


def create_exec_access(event: Exec, time: float | None) -> Access:
    return Access(Operation.EXEC.value, event.program, 0, event.digest or "", time, None, event.command_line)


def format_endpoint(protocol: str, address: str, port: int | str) -> str:
    """`protocol` is tcp, udp, or ip if the source does not tell. An IPv4-mapped address is written as IPv4."""
    if address.startswith("::ffff:") and "." in address:
        address = address.removeprefix("::ffff:")
    return f"{protocol}://[{address}]:{port}" if ":" in address else f"{protocol}://{address}:{port}"


@lru_cache(64)
def split_endpoint(target: str) -> tuple[str, str, str] | None:
    """Returns the protocol, address and port, or None for a Unix socket."""
    protocol, separator, rest = target.partition("://")
    if not (separator and protocol.isalnum()):
        return None
    address, _, port = rest.rpartition(":")
    return protocol, address.strip("[]"), port
