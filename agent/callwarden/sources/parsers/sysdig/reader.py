"""Pairs the enter line and the exit line of each call."""

from collections.abc import Iterator, Mapping

import numpy as np

from callwarden.events.batch import Batch, pack_thread_key, pack_thread_keys
from callwarden.events.vocabulary import INVALID, is_syscall_name, normalize_call_name
from callwarden.sources.parsers.base import ParserOptions
from callwarden.sources.parsers.lines import Bytes, LineMatcher, Mask, Matches, SpanDecoder, mark_thread_changes
from callwarden.sources.parsers.reader import LogReader
from callwarden.sources.parsers.sysdig import arguments as sysdig_arguments
from callwarden.sources.parsers.sysdig import compile_layouts, match_sample
from callwarden.sources.parsers.sysdig.arguments import decode_number, parse_fields
from callwarden.sources.parsers.times import parse_time
from callwarden.sources.parsers.tracking.calls import CLONE_CALLS, EXEC_CALLS, LoggedCall
from callwarden.sources.parsers.tracking.processes import insert_bounded
from callwarden.text_cache import TextCache

_NO_ID = -1
_DESCRIPTOR_FIELD = b" fd="
# The kinds of events.
_TRACKED = 1
_CLOSE = 2  # which needs only one of its lines
_LIFECYCLE = 3
_THREAD_EXIT = 4


def _is_call(name: str) -> bool:
    return is_syscall_name(normalize_call_name(name))


def _mark_head_ends(text: Bytes) -> Mask:
    return text == ord("=")


def _decode_id(text: bytes) -> list[int]:
    return [max(int(text or _NO_ID), _NO_ID)]


class SysdigReader(LogReader):
    def __init__(self, sample: bytes, options: ParserOptions) -> None:
        matches = match_sample(sample[:65536])
        super().__init__(options, has_process_ids=any(match["pid"] for match in matches))
        # A call has an enter line and an exit line, but newer versions print the exit alone.
        directions = [match["direction"] for match in matches if _is_call(match["name"].decode())]
        self._counts_enter_lines = 2 * directions.count(b">") >= directions.count(b"<")
        self._has_exit_lines = b"<" in directions
        self._has_executables = 2 * sum(b" exepath=" in match.string for match in matches) > len(matches)
        window_bytes = min(max([match.end() for match in matches], default=64) // 8 * 8 + 16, 128)
        self._matcher = LineMatcher(matches[0].re if matches else compile_layouts()[0], _mark_head_ends, window_bytes)
        self._pid_decoder = SpanDecoder(_decode_id)
        self._tid_decoder = SpanDecoder(_decode_id)
        self._name_decoder = SpanDecoder(self._decode_name, 2)
        self._enter_texts: dict[int, tuple[bytes, bytes]] = {}  # the name and the arguments, by thread
        self._decoded_calls = TextCache[tuple[bytes, bytes, bytes], LoggedCall]()  # by the name and both texts

    def parse_block(self, block: bytes) -> Batch:
        matches = self._matcher.match_lines(block)
        lines = matches.lines
        (tids,) = self._tid_decoder.decode_group(matches, "tid")
        pids = self._pid_decoder.decode_group(matches, "pid")[0] if matches.get_lengths("pid").any() else tids
        name_ids, kinds = self._name_decoder.decode_group(matches, "name")
        has_thread = tids != _NO_ID  # the scheduler and container events have none
        threads = pack_thread_keys(np.where(pids == _NO_ID, tids, pids) * has_thread, tids * has_thread)
        is_enter = np.frombuffer(block, np.uint8)[matches.get_starts("direction")] == ord(">")
        is_call = has_thread & (name_ids != INVALID)
        self._has_exit_lines = self._has_exit_lines or bool((is_call & ~is_enter).any())
        is_counted = is_call & (is_enter == self._counts_enter_lines)

        is_applied = has_thread & (kinds != 0) & ((kinds != _CLOSE) | is_counted)
        rows = np.flatnonzero(is_counted | is_applied)
        is_unresolved = np.zeros_like(is_call)
        is_unresolved[rows] = self._has_executables or mark_thread_changes(threads[rows], kinds[rows] >= _LIFECYCLE)
        # Most lines of a close need no decoding. They have the complement of the descriptor for their kind.
        argument_starts = matches.get_match_ends()
        rows = np.flatnonzero(is_applied & (kinds == _CLOSE) & ~is_unresolved)
        rows = rows[lines.mark_prefixes(argument_starts[rows], _DESCRIPTOR_FIELD)]
        descriptors = lines.parse_numbers(argument_starts[rows] + len(_DESCRIPTOR_FIELD))
        kinds[rows[descriptors >= 0]] = ~descriptors[descriptors >= 0]
        rows = np.flatnonzero(is_applied | is_unresolved)
        name_starts = matches.get_starts("name")
        columns = (
            threads,
            kinds,
            is_enter,
            is_unresolved,
            name_starts,
            name_starts + matches.get_lengths("name"),
            argument_starts,
            lines.ends,
            matches.get_starts("time"),
            matches.get_starts("time") + matches.get_lengths("time"),
        )
        self._apply_lines(matches, zip(rows.tolist(), *(column[rows].tolist() for column in columns), strict=True))
        other_rows = np.flatnonzero(~matches.is_match).tolist()
        malformed_count = sum(bool(block[lines.starts[row] : lines.ends[row]].strip()) for row in other_rows)
        return self.tracker.build_batch(threads, np.where(is_counted, name_ids, INVALID), malformed_count)

    def _decode_name(self, text: bytes) -> list[int]:
        name = text.decode()
        if not _is_call(name):
            return [INVALID, _THREAD_EXIT if name == "procexit" else 0]
        kind = _TRACKED if name in self.interpreter.tracked_names and not name.startswith("exit") else 0
        if kind and name == "close":
            kind = _CLOSE
        return [self.options.vocabulary[name], _LIFECYCLE if name in CLONE_CALLS | EXEC_CALLS else kind]

    def _apply_lines(self, matches: Matches, rows: Iterator[tuple[int, ...]]) -> None:
        block = matches.lines.block
        tracker = self.tracker
        enter_texts = self._enter_texts
        for row, key, kind, is_enter, is_unresolved, name_start, name_end, start, end, time_start, time_end in rows:
            if kind < 0:
                self.interpreter.close_descriptor(key, ~kind)
                continue
            tracker.position = row
            if kind == _THREAD_EXIT:
                tracker.get_process(key)
                self.interpreter.end_thread(key)
                enter_texts.pop(key, None)
                continue
            name = block[name_start:name_end]
            text = block[start:end]
            is_child_line = kind == _LIFECYCLE and not is_enter
            if is_unresolved and not is_child_line:
                self._resolve_thread(key, text, matches, row)
            if not kind:
                continue
            if kind == _CLOSE:
                texts = name, text.partition(b"(")[0], b""  # without the annotation, more lines are equal
                self.interpreter.apply_call(key, self._decoded_calls.get(texts) or self._decode_call(texts), None)
                continue
            if is_enter and self._has_exit_lines:
                insert_bounded(enter_texts, key, (name, text))
                continue
            enter_name, enter_text = (name, text) if is_enter else enter_texts.pop(key, (name, b""))
            texts = name, enter_text if enter_name == name else b"", b"" if is_enter else text
            time = (
                parse_time(block[time_start:time_end]) if time_end - time_start > len(b"00:00:00.000000000") else None
            )
            if kind == _LIFECYCLE:
                self._apply_lifecycle_call(key, *texts, time)
            else:
                tracker.position = row + 1
                self.interpreter.apply_call(key, self._decoded_calls.get(texts) or self._decode_call(texts), time)

    def _resolve_thread(self, key: int, text: bytes, matches: Matches, row: int) -> None:
        process = self.tracker.get_process(key)
        if self._has_executables:
            executable = text.rpartition(b" exepath=")[2].rstrip().decode(errors="replace")
            if executable != process.executable and executable.startswith("/"):
                self.tracker.apply_identity(key, None, None, executable)
        elif (command := matches.get_text("command", row)) not in (b"", b"<NA>"):
            self.tracker.apply_command_name(key, command.decode(errors="replace"))

    def _decode_call(self, texts: tuple[bytes, bytes, bytes]) -> LoggedCall:
        name = texts[0].decode()
        exit_text = texts[2].decode(errors="replace")
        if call := sysdig_arguments.decode_open(name, exit_text):
            return call
        enter_text = texts[1].decode(errors="replace")
        call = sysdig_arguments.decode_call(name, parse_fields(enter_text), parse_fields(exit_text))
        return self._decoded_calls.add(texts, call, len(enter_text) + len(exit_text))

    def _apply_lifecycle_call(
        self, key: int, name: bytes, enter_text: bytes, exit_text: bytes, time: float | None
    ) -> None:
        exit_fields = parse_fields(exit_text.decode(errors="replace"))
        is_exec = name.decode() in EXEC_CALLS
        if is_exec and not enter_text and (process := self.tracker.processes.get(key)):
            # Whichever thread calls exec returns from it as the main thread.
            entries = [self._enter_texts.get(other_key, (b"", b"")) for other_key in process.threads]
            enter_text = next((text for enter_name, text in entries if enter_name == name), b"")
        enter_fields = parse_fields(enter_text.decode(errors="replace"))
        call = sysdig_arguments.decode_call(name.decode(), enter_fields, exit_fields)
        if exit_text and (is_exec or call.result == 0):
            self._apply_ancestry(key, exit_fields, is_new=not is_exec)
        if not is_exec and exit_fields.get("vtid", "").partition("(")[0] not in ("", str(key & 0xFFFFFFFF)):
            return  # the result is an id in another pid namespace
        self.tracker.position += 1
        self.interpreter.apply_call(key, call, time)

    def _apply_ancestry(self, key: int, fields: Mapping[str, str], is_new: bool) -> None:
        """The exit line of an exec, and that of a clone in the child, describe the process."""
        tracker = self.tracker
        pid, parent_tid, user = (decode_number(fields.get(name, "")) for name in ("pid", "ptid", "uid"))
        tid = key & 0xFFFFFFFF
        known = tracker.processes.get(key)
        if pid and pid > 0 and pid != tid:
            if not (known and known.pid == pid) and not tracker.has_process_ids:
                tracker.start_child(key, tracker.get_process(pack_thread_key(pid, pid)), is_thread=True)
        elif parent_tid and parent_tid > 0 and (is_new or not (known and known.parent)):
            if is_new and known and known.has_records:  # its pid has been reused
                self.interpreter.end_process(key)
            parent = tracker.find_process_by_tid(parent_tid)
            tracker.apply_identity(key, parent.pid if parent else parent_tid, None, None)
        process = tracker.get_process(key)
        if user is not None and not is_new:
            process.user = user & 0xFFFFFFFF
        if (directory := fields.get("cwd", "").rstrip()).startswith("/"):
            process.files.directory = directory.rstrip("/") or "/"
