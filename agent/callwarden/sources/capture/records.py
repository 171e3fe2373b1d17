"""Decodes the probe's variable-length records: accesses and execs. It mirrors struct record in record.h."""

import re
import struct
from functools import lru_cache

from callwarden.events.accesses import Detail, Operation, format_endpoint
from callwarden.events.paths import get_path_key, normalize_path
from callwarden.events.types import Exec
from callwarden.sources import access_calls
from callwarden.sources.access_calls import ACCESS_CALLS, AccessCall, Shape
from callwarden.sources.capture.access_config import CALL_NAMES
from callwarden.sources.capture.executables import describe_exec, prefix_root
from callwarden.sources.capture.procfs import describe_process

# A record starts with the header of a call and a time. Its body is the rest: these fields, and then the data.
_BODY = struct.Struct("HBBHH12sI")
_VALUES = struct.Struct("iii")
_SOCKET_FIELDS = struct.Struct("HH2s2x16s16s")
_AF_INET = 2
_SLASH = ord("/")
_FOREIGN_PID = -1
_PROTOCOLS = {b"TCP": "tcp", b"MPTCP": "tcp", b"UDP": "udp", b"UDP-Lite": "udp", b"PING": "icmp", b"RAW": "raw"}
# Marks a path whose first components were beyond the probe's limit on depth.
_TRUNCATED_PREFIX = "/..."
# These spellings are no name of the file: `..` may follow a symbolic link, and the others depend on the process.
_INDIRECT_SPELLING = re.compile(r"/\.\./|^/+(dev/(fd/|std(in|out|err)$)|proc/.*/((cwd|fd|map_files)/|exe$))")

# The arguments of Access, up to its time.
AccessFields = tuple[str, str, int, str]


def decode_exec(body: bytes, pid: int) -> tuple[Exec, int]:
    """Returns the event, and the id that the thread had before."""
    directory_end, _, _, text_end, executable_end, values, length = _BODY.unpack_from(body)
    data = body[_BODY.size : _BODY.size + length]
    user, old_tid, inode = struct.unpack("III", values)
    invoked_path, *arguments = data[: text_end - 1].decode(errors="replace").split("\0")
    executable = _decode_path(data[text_end:executable_end])
    # The invoked path is empty on a kernel that randomizes the layout of its structures.
    if not (path := invoked_path or executable):
        return describe_process(pid) or Exec("unknown", user), old_tid
    directory = _decode_path(data[executable_end:directory_end])
    root = _decode_path(data[directory_end:]) if invoked_path else None
    event = describe_exec(
        path, arguments, directory=directory, root=root, executable=executable, inode=inode, user=user
    )
    return event, old_tid


class AccessDecoder:
    def __init__(self, architecture: str) -> None:
        self._architecture = architecture
        # Each new process repeats the accesses of its dynamic loader.
        self._decode_cached = lru_cache(512)(self._decode_body)
        self._classify_open_cached = lru_cache(256)(self._classify_open)
        self._value_call_indexes = {
            CALL_NAMES.index(name) for name, call in ACCESS_CALLS.items() if call.shape is Shape.VALUES
        }

    def decode(self, body: bytes, pid: int) -> tuple[AccessFields, ...]:
        """Returns none for a call that turns out to make no access, and two for an open through a symbolic link."""
        if body[2] in self._value_call_indexes:
            return _decode_values(body, pid)
        # A relative path is mostly one of a directory walk, which never repeats it.
        return self._decode_cached(body) if body[_BODY.size : _BODY.size + 1] == b"/" else self._decode_body(body)

    def _decode_body(self, body: bytes) -> tuple[AccessFields, ...]:
        error, index, is_source, text_end, directory_end, values, length = _BODY.unpack_from(body)
        data = body[_BODY.size : _BODY.size + length]
        directory = _decode_path(data[text_end:directory_end]) if directory_end > text_end else None
        name = CALL_NAMES[index]
        if open_kind := self._classify_open_cached(name, values):
            operation, detail = open_kind
            opened_path = _decode_path(data[directory_end:])
            if opened_path and data[0] != _SLASH:
                return ((operation, opened_path, error, detail),)
            targets = _list_opened_paths(data[: text_end - 1].decode(errors="replace"), directory, opened_path)
            return tuple([(operation, target, error, detail) for target in targets])

        call = ACCESS_CALLS[name]
        text = data[:text_end]
        detail = call.detail
        target: str | None
        if call.shape is Shape.STRING:
            target = text[:-1].decode(errors="replace")
        elif call.shape < Shape.STRING:
            target = _resolve_text(text[:-1].decode(errors="replace"), directory)
            detail = Detail.SOURCE if is_source else _classify_path_call(call, _VALUES.unpack(values)[0])
        elif call.shape is Shape.RAW_SOCKET:
            target = access_calls.describe_raw_socket(*_VALUES.unpack(values))
        elif call.shape <= Shape.MESSAGE:
            target = access_calls.decode_socket_address(text, _decode_protocol(values))
            if target and directory:
                target = _resolve_text(target, directory)
            if target and name == "bind" and not access_calls.is_listening_bind(target):
                return ()
        else:
            target, detail = _decode_socket(call.operation, text, _decode_protocol(values))
        return ((call.operation.value, target, access_calls.normalize_error(error), str(detail)),) if target else ()

    def _classify_open(self, name: str, values: bytes) -> tuple[str, str] | None:
        """Returns the operation and the detail, or None if `name` is not a call that opens a file."""
        call = ACCESS_CALLS[name]
        if call.shape > Shape.OPEN_HOW:
            return None
        by_flags = access_calls.classify_open(_VALUES.unpack(values)[0], self._architecture) if call.values else None
        operation, detail = by_flags or (call.operation, call.detail)
        return operation.value, str(detail)


def _decode_values(body: bytes, pid: int) -> tuple[AccessFields, ...]:
    """The third value is what `find_target_pid` in probe.c returned, or 0."""
    error, index, *_, values, _ = _BODY.unpack_from(body)
    name = CALL_NAMES[index]
    operation = ACCESS_CALLS[name].operation.value
    first_value, second_value, target_pid = _VALUES.unpack(values)
    # Unlike a pid or a pidfd, a process group keeps its number, unless that is of another pid namespace.
    if target_pid > 0 and (first_value > 0 or name == "pidfd_send_signal"):
        first_value = target_pid
        name = "kill" if name == "pidfd_send_signal" else name
    is_foreign = target_pid == _FOREIGN_PID
    if not (described := access_calls.describe_values(name, (first_value, second_value), 0 if is_foreign else pid)):
        return ()
    target, detail = described
    return ((operation, f"ns:{target}" if is_foreign and target else target, error, detail),)


def _decode_path(components: bytes) -> str | None:
    """Returns None for a file without a name, such as a pipe."""
    if components == b"\0":
        return "/"
    names = components.decode(errors="replace").split("\0")[-2::-1]
    if not names or names[-1] in ("", "/"):
        return None
    return f"{_TRUNCATED_PREFIX}/{'/'.join(names)}" if names[0] else "/".join(names)


def _resolve_text(text: str, directory: str | None) -> str:
    """`directory` is the process's root if the path is absolute. A link's relative contents precede its path."""
    contents, separator, link_path = text.partition("\0")
    if separator:
        return normalize_path(contents, normalize_path("..", _resolve_text(link_path, directory)))
    return normalize_path(prefix_root(text, directory), directory)


def _list_opened_paths(spelling: str, directory: str | None, opened_path: str | None) -> tuple[str, ...]:
    """Returns the real file, after the name that led to it: a device's /etc/shadow may be a link into /data."""
    if spelling == opened_path:
        return (spelling,)
    named_path = _resolve_text(spelling, directory)
    if not opened_path:
        return (named_path,) if named_path else ()
    if _INDIRECT_SPELLING.search(spelling):
        return (opened_path,)
    # /proc/self and /proc/net lead to the caller's own pid, which would make every process's path new.
    is_within_proc = named_path.startswith("/proc/") and opened_path.startswith("/proc/")
    if is_within_proc or opened_path.startswith(_TRUNCATED_PREFIX) or get_path_key(named_path) == opened_path:
        return (named_path,)
    return (named_path,) if named_path == opened_path else (named_path, opened_path)


def _classify_path_call(call: AccessCall, value: int) -> str:
    if not call.values:
        return call.detail
    return (
        access_calls.classify_mode(value) if call.operation == Operation.CHMOD else access_calls.classify_unlink(value)
    )


def _decode_protocol(name: bytes) -> str:
    return _PROTOCOLS.get(name.partition(b"\0")[0].removesuffix(b"v6"), "ip")


def _decode_socket(operation: Operation, fields: bytes, protocol: str) -> tuple[str, str]:
    """Returns the target and the detail."""
    family, local_port, peer_port, peer_address, local_address = _SOCKET_FIELDS.unpack(fields)
    address_bytes = 4 if family == _AF_INET else 16
    if operation == Operation.LISTEN:
        return format_endpoint(protocol, access_calls.format_ip_address(local_address[:address_bytes]), local_port), ""
    address = access_calls.format_ip_address(peer_address[:address_bytes])
    target = format_endpoint(protocol, address, int.from_bytes(peer_port, "big"))
    return target, str(local_port) if operation == Operation.ACCEPT else ""
