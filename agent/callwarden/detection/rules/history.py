"""What the rules remember of earlier accesses. Everything here is bounded."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from callwarden.bounded_dict import set_bounded
from callwarden.detection.patterns import PatternSet, ProgramPatternSet, list_program_files
from callwarden.events.accesses import Access, Detail, Operation
from callwarden.events.grouped import ProcessEvent
from callwarden.events.process import Process, is_server
from callwarden.events.roles import Role, get_role

_MAX_FILES = 2048
# It takes an access and the path key of its target.
Recorder = Callable[[ProcessEvent[Access], str], None]


@dataclass(slots=True)
class SocketUse:
    """Of one process. It outlives the process in the records of the files that it wrote."""

    has_connected: bool = False
    has_socket_stdio: bool = False
    shares_socket_stdio: bool = False  # with its children, unlike a server that passes each child a connection


@dataclass(slots=True)
class WrittenFile:
    writer: SocketUse
    is_dropped: bool  # it is in a scratch directory, or a network service wrote it


class AccessHistory:
    def __init__(self) -> None:
        self._socket_uses: dict[int, SocketUse] = {}  # by the serial of a running process
        self._written_files: OrderedDict[str, WrittenFile] = OrderedDict()  # by path key, oldest first
        self._archived_logs: OrderedDict[str, int] = OrderedDict()  # the tree that copied or moved each
        self._rename_source: WrittenFile | None = None
        self._scratch_paths = PatternSet(["@scratch_paths"])
        self._builders = ProgramPatternSet(["@build_tools", "@updaters"])
        self._copiers = ProgramPatternSet(["@archivers", "@compressors", "cp", "cat", "tail"])

    def select_recorder(self, access: Access, key: str) -> Recorder | None:
        """Returns the method that adds such an access, or None if it leaves no history. `key` is its path key."""
        match access.operation:
            case Operation.READ:
                return self._add_log_read if key.startswith("/var/log/") and not access.error else None
            case Operation.WRITE if not (access.error or access.detail == Detail.DIRECTORY):
                return self._add_write
            case Operation.RENAME if not access.error:
                return self._add_rename
            case Operation.CONNECT | Operation.SEND if key.startswith(("tcp://", "ip://")) or key.endswith(":69"):
                return self._add_connection
            case Operation.REDIRECT_STDIO if not access.error:
                return self._add_redirection
        return None

    def find_written_files(self, program: str | None) -> list[WrittenFile]:
        """Returns the records of its executable and its script, where they were written during this run."""
        return [self._written_files[key] for key in list_program_files(program) if key in self._written_files]

    def has_socket_stdio(self, event: ProcessEvent[Access]) -> bool:
        if (own := self._socket_uses.get(event.process.serial)) and own.has_socket_stdio:
            return True
        parents = (self._socket_uses.get(ancestor.serial) for ancestor in event.lineage.ancestry[:1])
        return any(use and use.shares_socket_stdio for use in parents)

    def is_archived(self, event: ProcessEvent[Access], key: str) -> bool:
        return self._archived_logs.get(key) == event.lineage.tree.root_serial

    def release_processes(self, processes: Sequence[Process]) -> None:
        for process in processes:
            self._socket_uses.pop(process.serial, None)

    def _get_socket_use(self, process: Process) -> SocketUse:
        return self._socket_uses.get(process.serial) or self._socket_uses.setdefault(process.serial, SocketUse())

    def _add_log_read(self, event: ProcessEvent[Access], key: str) -> None:
        if self._copiers.matches(event.program):
            set_bounded(self._archived_logs, key, event.lineage.tree.root_serial, _MAX_FILES)

    def _add_connection(self, event: ProcessEvent[Access], key: str) -> None:
        self._get_socket_use(event.process).has_connected = True

    def _add_redirection(self, event: ProcessEvent[Access], key: str) -> None:
        use = self._get_socket_use(event.process)
        use.has_socket_stdio = True
        use.shares_socket_stdio = get_role(event.program) in (Role.TOOL, Role.SERVICE)

    def _add_write(self, event: ProcessEvent[Access], key: str) -> None:
        if self._builders.matches(event.program):
            self._written_files.pop(key, None)
            return
        lineage = event.lineage
        is_exposed = bool(lineage.server) or is_server(event.process.pid, event.program, lineage)
        is_dropped = is_exposed or self._scratch_paths.matches(key)
        set_bounded(self._written_files, key, WrittenFile(self._get_socket_use(event.process), is_dropped), _MAX_FILES)

    def _add_rename(self, event: ProcessEvent[Access], key: str) -> None:
        """The access to the old name comes just before that to the new one."""
        if event.event.detail == Detail.SOURCE:
            self._rename_source = self._written_files.pop(key, None)
            if key.startswith("/var/log/"):
                set_bounded(self._archived_logs, key, event.lineage.tree.root_serial, _MAX_FILES)
        elif self._rename_source and self._scratch_paths.matches(key):
            set_bounded(self._written_files, key, self._rename_source, _MAX_FILES)
        else:
            self._add_write(event, key)
