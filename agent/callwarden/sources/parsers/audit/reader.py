"""Assembles the records of each audit event."""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from callwarden.errors import InputError
from callwarden.events.arrays import Indexes
from callwarden.events.batch import Batch, pack_thread_key, pack_thread_keys
from callwarden.events.vocabulary import INVALID
from callwarden.sources.parsers.audit import records as audit_records
from callwarden.sources.parsers.audit.arguments import (
    ADDRESS_CALLS,
    build_call,
    find_architecture,
    resolve_call_name,
    resolve_socketcall,
)
from callwarden.sources.parsers.audit.records import Identity
from callwarden.sources.parsers.base import ParserOptions
from callwarden.sources.parsers.lines import Bytes, LineMatcher, Lines, Mask, Matches, SpanDecoder, mark_thread_changes
from callwarden.sources.parsers.reader import LogReader
from callwarden.sources.parsers.tracking.calls import EXEC_CALLS, LIFECYCLE_CALLS
from callwarden.text_cache import TextCache

# The kernel log has numbers for types.
_TYPE_NUMBERS = {
    "SYSCALL": 1300,
    "PATH": 1302,
    "SOCKETCALL": 1304,
    "SOCKADDR": 1306,
    "CWD": 1307,
    "EXECVE": 1309,
    "FD_PAIR": 1317,
    "EOE": 1320,
    "PROCTITLE": 1327,
    "OPENAT2": 1337,
}
_TYPE_NAMES = {number: name for name, number in _TYPE_NUMBERS.items()}
_LAST_TYPES = ("PROCTITLE", "EOE")  # of an event's records
# A record starts at a line's first `type=`, since a user's message may quote another. The journal prints neither
# that nor the stamp, which is the event's time and serial number.
_RECORD_HEAD = re.compile(
    rb"(?:(?P<tag>(?>[^\n]*?type=))|[^\n\]]*+\]: |[^\n=]*? audit: |\0type=)?(?P<type>[A-Z_\d]++)"
    rb"(?(tag) (?:msg=)?audit\((?P<stamp>[^)\n]{0,60}+)\) ?:|(?= (?:[a-z]++\d?=|\n)))"
)
_JOINED_RECORDS = re.compile(rb"(msg=audit\([\d.:]++\))(.*?) (?=type=SYSCALL \1)")
_CALL = re.compile(rb"arch=(\w++) syscall=(\S++)")
_ITEMS = re.compile(rb"items=(\d{1,9})")
_SECONDS = re.compile(rb"\d{1,10}(?:\.\d{1,9})?(?=:)")
_CALL_WINDOW_BYTES = 64
# An event's records may be this many events apart. Until then, it waits at the end of a block for the missing ones.
_MAX_INTERLEAVED_EVENTS = 16
_MAX_RECORDS_PER_EVENT = 256
# Flags of a call.
_TRACKED = 1
_LIFECYCLE = 2
_SOCKETCALL = 4


class _Event(NamedTuple):
    number: int  # among the input's SYSCALL records
    name: str
    stamp: bytes
    fields: bytes  # of its SYSCALL record, from arch to items
    identity: Identity
    records: list[tuple[str, bytes]]

    def is_complete(self) -> bool:
        types = [record_type for record_type, _ in self.records]
        if any(record_type in _LAST_TYPES for record_type in types):
            return True
        items = _ITEMS.search(self.fields)
        lacks_address = self.name in ADDRESS_CALLS and "SOCKADDR" not in types
        return not lacks_address and types.count("PATH") >= (int(items[1]) if items else 0)


def _mark_head_ends(text: Bytes) -> Mask:
    """Marks the colon after a stamp."""
    is_end = text == ord(":")
    is_end[2:] &= (text[1:-1] == ord(")")) | (text[:-2] == ord(")"))
    return is_end


def _decode_type(text: bytes) -> list[int]:
    number = int(text) if text.isdigit() and len(text) == 4 else _TYPE_NUMBERS.get(text.decode(), 0)
    return [number if number in _TYPE_NAMES else 0]


def _decode_identity(text: bytes) -> list[int]:
    """Returns the pid or -1, and a number that changes with the text."""
    return [audit_records.parse_pid(text), hash(text)]


def _measure_call_fields(lines: Lines, starts: Indexes) -> Indexes:
    """Returns the lengths of the two fields at `starts`, which are arch and syscall."""
    is_space = lines.read_windows(starts, _CALL_WINDOW_BYTES) <= ord(" ")
    is_space[np.arange(len(starts)), is_space.argmax(axis=1)] = False
    return is_space.argmax(axis=1)


class AuditReader(LogReader):
    def __init__(self, options: ParserOptions) -> None:
        super().__init__(options, has_process_ids=True)
        self._matcher: LineMatcher | None = None
        self._type_decoder = SpanDecoder(_decode_type)
        self._call_decoder = SpanDecoder(self._decode_call, 2)
        self._identity_decoder = SpanDecoder(_decode_identity, 2)
        self._identities = TextCache[bytes, Identity]()
        self._records_by_stamp: dict[bytes, list[tuple[str, bytes]]] = {}
        self._waiting_events: dict[int, _Event] = {}  # by pid
        self._has_calls = False
        self._unknown_architecture: str | None = None

    def parse_block(self, block: bytes) -> Batch:
        matches, types = self._match_records(block)
        lines = matches.lines
        rows = np.flatnonzero(types == _TYPE_NUMBERS["SYSCALL"])
        self._file_details(matches, types, rows)
        starts = np.minimum(matches.get_match_ends()[rows] + 1, lines.ends[rows])
        calls, kinds = self._call_decoder.decode_spans(lines, starts, _measure_call_fields(lines, starts))
        identity_starts = lines.find_text(b"ppid=", rows)
        ends = lines.find_text(b"\x1d", rows) if b"\x1d" in block else lines.ends[rows]  # enriched fields follow it
        ends = np.maximum(ends, identity_starts)
        pids, identity_hashes = self._identity_decoder.decode_spans(lines, identity_starts, ends - identity_starts)
        is_valid = (calls != INVALID) & (pids >= 0)
        self._has_calls = self._has_calls or bool(is_valid.any())
        if self._unknown_architecture and not self._has_calls:
            raise InputError(f"its records have arch={self._unknown_architecture}, which has no table of calls")
        threads = pack_thread_keys(pids * is_valid, pids * is_valid)  # audit records have no thread id
        calls = np.where(is_valid, calls, INVALID)

        # After any clone, the pid of the next record may have been reused.
        is_boundary = kinds & _LIFECYCLE != 0
        is_unresolved = mark_thread_changes(threads, is_boundary, identity_hashes, is_boundary.cumsum())
        indexes = np.flatnonzero((is_unresolved | (kinds != 0)) & is_valid)
        stamp_starts = matches.get_starts("stamp")[rows]
        stamp_ends = stamp_starts + matches.get_lengths("stamp")[rows]
        columns = threads, kinds, is_unresolved, stamp_starts, stamp_ends, starts, identity_starts, ends
        self._apply_records(block, calls, indexes.tolist(), *(column[indexes].tolist() for column in columns))
        recent_stamps = list(self._records_by_stamp)[-4 * _MAX_INTERLEAVED_EVENTS :]
        self._records_by_stamp = {stamp: self._records_by_stamp[stamp] for stamp in recent_stamps}
        self._records_by_stamp |= {event.stamp: event.records for event in self._waiting_events.values()}
        return self.tracker.build_batch(threads, calls, len(rows) - int(is_valid.sum()))

    def flush(self) -> Batch:
        self._apply_waiting_events(*self._waiting_events)
        return super().flush()

    def _match_records(self, block: bytes) -> tuple[Matches, NDArray[np.int64]]:
        if self._matcher is None:
            head_ends = [match.end() for line in block[:16384].splitlines() if (match := _RECORD_HEAD.match(line))]
            window_bytes = min(max([48, *head_ends]) // 8 * 8 + 16, 192)
            self._matcher = LineMatcher(_RECORD_HEAD, _mark_head_ends, window_bytes)
        matches = self._matcher.match_lines(block)
        (types,) = self._type_decoder.decode_group(matches, "type")
        # A log that was pasted together may lack the line break between two records of one event.
        lines = matches.lines
        other_rows = np.flatnonzero(types == 0).tolist()
        is_joined = any(block.find(b" type=SYSCALL ", lines.starts[row], lines.ends[row]) >= 0 for row in other_rows)
        if is_joined and (split_block := _JOINED_RECORDS.sub(rb"\1\2\n", block)) != block:
            return self._match_records(split_block)
        return matches, types

    def _get_stamp(self, text: bytes, number: int) -> bytes:
        """A record without a stamp belongs to the last SYSCALL record, which has `number`."""
        return text or b"#%d" % (self.tracker.block_position + number)

    def _file_details(self, matches: Matches, types: NDArray[np.int64], call_rows: Indexes) -> None:
        """Adds the other records to their events. Only the end of a block needs to know that an event is over."""
        is_filed = (types != 0) & (types != _TYPE_NUMBERS["SYSCALL"])
        tail_row = call_rows[-_MAX_INTERLEAVED_EVENTS - 1] if len(call_rows) > _MAX_INTERLEAVED_EVENTS else 0
        for name in _LAST_TYPES:
            is_filed[:tail_row] &= types[:tail_row] != _TYPE_NUMBERS[name]
        rows = np.flatnonzero(is_filed)
        block = matches.lines.block
        columns = types, matches.get_starts("stamp"), matches.get_lengths("stamp"), matches.get_match_ends()
        values = [column[rows].tolist() for column in (*columns, matches.lines.ends)]
        numbers = (call_rows.searchsorted(rows) - 1).tolist()
        for number, record_type, stamp_start, stamp_length, start, end in zip(numbers, *values, strict=True):
            stamp = self._get_stamp(block[stamp_start : stamp_start + stamp_length], number)
            records = self._records_by_stamp.setdefault(stamp, [])
            if len(records) < _MAX_RECORDS_PER_EVENT:
                records.append((_TYPE_NAMES[record_type], block[start:end]))

    def _decode_call(self, text: bytes) -> list[int]:
        if not (match := _CALL.match(text)):
            return [INVALID, 0]
        arch = match[1].decode()
        name = resolve_call_name(arch, match[2].decode(errors="replace"))
        if not name and find_architecture(arch) is None:
            self._unknown_architecture = arch
        return [self.options.vocabulary[name], _SOCKETCALL if name == "socketcall" else self._classify_call(name)]

    def _classify_call(self, name: str) -> int:
        if name not in self.interpreter.tracked_names or name == "exit":  # which ends only one of the threads
            return 0
        return _LIFECYCLE if name in LIFECYCLE_CALLS else _TRACKED

    def _apply_records(self, block: bytes, calls: NDArray[np.int64], *columns: list[int]) -> None:
        tracker = self.tracker
        names = self.options.vocabulary.names
        waiting_events = self._waiting_events
        first_number = tracker.block_position
        last_number = first_number + len(calls)
        for pid, event in list(waiting_events.items()):
            if event.is_complete() or last_number - event.number > _MAX_INTERLEAVED_EVENTS:
                self._apply_event(waiting_events.pop(pid))
        call_ids = calls.tolist()
        for index, key, kind, is_unresolved, stamp_start, stamp_end, start, identity_start, end in zip(
            *columns, strict=True
        ):
            name = names[call_ids[index]]
            fields = block[start:identity_start]
            if name == "close" and kind and not (is_unresolved or waiting_events):
                self.interpreter.close_descriptor(key, audit_records.parse_first_register(fields))
                continue
            tracker.position = index
            if kind == _SOCKETCALL:
                name = resolve_socketcall(audit_records.parse_first_register(fields))
                calls[index] = self.options.vocabulary[name]
                kind = self._classify_call(name)
            identity = self._get_identity(block[identity_start:end], fields)
            if waiting_events:
                self._apply_waiting_events(identity.parent, identity.pid)
            if is_unresolved:
                # After an exec that has succeeded, the record already has the new executable.
                is_exec = name in EXEC_CALLS and b"success=no" not in fields
                tracker.apply_identity(key, identity.parent, identity.user, None if is_exec else identity.executable)
            if kind:
                tracker.position += 1
                stamp = self._get_stamp(block[stamp_start:stamp_end], index)
                records = self._records_by_stamp.setdefault(stamp, [])
                event = _Event(first_number + index, name, stamp, fields, identity, records)
                if last_number - event.number <= _MAX_INTERLEAVED_EVENTS and not event.is_complete():
                    waiting_events[identity.pid] = event
                else:
                    self._apply_event(event)

    def _get_identity(self, text: bytes, fields: bytes) -> Identity:
        return self._identities.get(text) or self._identities.add(
            text, audit_records.parse_identity(text, audit_records.is_interpreted(fields)), len(text)
        )

    def _apply_waiting_events(self, *pids: int) -> None:
        for pid in pids:
            if event := self._waiting_events.pop(pid, None):
                self._apply_event(event)

    def _apply_event(self, event: _Event) -> None:
        _, name, stamp, fields, identity, records = event
        arch, result, error, registers, is_interpreted = audit_records.parse_call_fields(fields, name)
        details = audit_records.parse_details(records, is_interpreted)
        call = build_call(name, registers, result, error, details, arch, is_interpreted)
        key = pack_thread_key(identity.pid, identity.pid)
        if details.directory:
            (self.tracker.processes.get(key) or self.tracker.get_process(key)).files.directory = details.directory
        if name in EXEC_CALLS:
            call.executable = identity.executable
        seconds = _SECONDS.match(stamp)
        self.interpreter.apply_call(key, call, float(seconds[0]) if seconds else None)
