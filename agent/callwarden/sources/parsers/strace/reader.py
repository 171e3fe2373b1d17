"""Follows the threads of an strace log, which shows only their ids."""

import re
from collections.abc import Iterator

from callwarden.events.batch import pack_thread_key
from callwarden.sources.parsers.base import Input, ParserOptions
from callwarden.sources.parsers.strace import MESSAGE, NAME, PREFIX
from callwarden.sources.parsers.strace import arguments as strace_arguments
from callwarden.sources.parsers.trace_reader import NO_THREAD, Parent, TraceReader
from callwarden.sources.parsers.tracking.calls import CLONE_CALLS, Endpoint, LoggedCall, annotate_descriptor
from callwarden.sources.parsers.tracking.constants import CLONE_THREAD
from callwarden.sources.parsers.tracking.processes import insert_bounded
from callwarden.text_cache import TextCache

_LINE = re.compile(PREFIX + rb"(?:(?P<resumed><\.\.\. )?" + NAME + rb"(?(resumed) resumed>|\()|\+\+\+ )")
_OTHER_LINE = re.compile(PREFIX + rb"(?P<text>.*)")
# Valid lines that are not calls: messages, signals, resumed calls, stack traces, dumps, the summary, and the
# unnamed call of a thread that was killed as it entered the kernel.
_IGNORED_LINE = re.compile(
    rb"\s*$|<|---|\+\+\+|\S*trace[\w.-]*: |Process \d|\[ Process |[),>|*=]|\.\.\.|% time|System call usage|total\s*$"
    rb"|\?\?\?|.*\) += "
)
_ANNOTATION_ENDS = (b">", b">(deleted)")
_BACKSLASH = ord("\\")  # bytes finds an integer several times as fast as bytes
_IPV4_PEER_HEAD = re.compile(rb"(.*sin_port=htons\()(\d{1,5})\), sin_addr=inet_addr\(")
_EMPTY_PEER_HEAD = b"0), sin_addr=inet_addr("
_PLACEHOLDERS = ("", Endpoint("", 0))
_UNFINISHED = b" <unfinished ...>"
_INTERRUPTION = re.compile(rb" ?<(?:no return|detached|pid changed to \d+) \.\.\.>$|" + MESSAGE + rb'[^"]*$')
_CLONE_RESULT = re.compile(
    rb" resumed>(?:(?<=clone resumed>)|(?<=clone3 resumed>)|(?<=fork resumed>)).*(?:= |/\* )(\d{1,7})\b"
)
_CLONE_NAMES = tuple(name.encode() for name in CLONE_CALLS)
_MAX_LOOKAHEAD_BYTES = 1 << 16
_MAX_HEAD_BYTES = 256
_ENDED_CHILD = re.compile(rb"--- SIGCHLD \{.*si_code=CLD_(?:EXITED|KILLED|DUMPED), si_pid=(?:\S+ /\* )?(\d{1,7})\b")
_ATTACHED = re.compile(rb"Process (\d{1,7}) attached")
_SUPERSEDED = re.compile(rb"superseded by execve in pid (\d{1,7})")
_OWN_PID = re.compile(rb"\b(?:set_tid_address|getpid)\(\w*\) += (\d{1,7})\b")

# A call, and the index and the value of the argument that stands for its path or its peer.
_Template = tuple[LoggedCall | None, int, str | Endpoint | None]


def _find_initial_pid(source: Input) -> int:
    """Returns the pid of the lines that have none, or 0 if the sample does not show it."""
    if own_pid := _OWN_PID.search(source.sample.partition(b"[pid ")[0]):
        return int(own_pid[1])
    if suffix := re.search(r"\.(\d{2,7})(\.gz)?$", source.name):  # strace -ff
        return int(suffix[1])
    child_pids = {int(pid) for pid in re.findall(rb"(?:Process |\) += )(\d{1,7})\b", source.sample)}
    pids = (int(pid) for pid in re.findall(rb"\[pid +(\d{1,7})", source.sample))
    return next((pid for pid in pids if pid not in child_pids), 0)


def _pack_tid(tid: int) -> int:
    return pack_thread_key(tid, tid)


class StraceReader(TraceReader):
    def __init__(self, source: Input, options: ParserOptions) -> None:
        super().__init__(_LINE, b" ...>", source.sample, options)
        self._initial_key = _pack_tid(_find_initial_pid(source))
        self._initial_key_alias = -1  # the printed key of the first thread, if it was assigned 0
        self._unseen_children: dict[int, Parent] = {}  # from their clone's return until their first call
        self._attached_keys: dict[int, None] = {}
        self._adopted_children: dict[int, int] = {}  # by pid, the last child that was seen before its clone returned
        self._clone_serials: dict[int, int] = {}  # by thread, the tracker's serial when its unfinished clone began
        self._templates = TextCache[bytes, _Template]()

    def decode_call(self, text: bytes) -> LoggedCall | None:
        """Most calls differ from an earlier one only in a path or an IPv4 peer, so the rest is decoded once."""
        annotation = None
        if text.endswith(_ANNOTATION_ENDS):
            text, annotation = strace_arguments.split_result_annotation(text)
        parts = text.split(b'"')
        call = None
        if len(parts) == 3 and _BACKSLASH not in (string := parts.pop(1)):
            value: str | Endpoint = string.decode("utf-8", "replace")
            if parts[0].endswith(b"(") and (peer := _IPV4_PEER_HEAD.fullmatch(parts[0])):
                parts[0] = peer[1] + _EMPTY_PEER_HEAD
                value = Endpoint(str(value), int(peer[2]))
            template_text = b'""'.join(parts)
            template, index, placeholder = self._templates.get(template_text) or self._add_template(template_text)
            if template and type(placeholder) is type(value):
                call = template
                call.arguments[index] = value
        if call is None:
            call, index, placeholder = self._templates.get(text) or self._add_template(text)
            if call and placeholder is not None:
                call.arguments[index] = placeholder
        if annotation is not None and call and call.result is not None:
            return LoggedCall(call.name, call.arguments, annotate_descriptor(call.result, annotation))
        return call

    def join_resumed_call(self, start: bytes, end: bytes) -> bytes:
        name, _, rest = end.partition(b" resumed>")
        if not start.startswith(name):
            return b""
        head = start[: -len(_UNFINISHED)] if start.endswith(_UNFINISHED) else _INTERRUPTION.sub(b"", start)
        return head + rest.removeprefix(_UNFINISHED)

    def find_thread(self, printed_key: int, is_call: bool) -> int:
        live_keys = self.tracker.processes
        key = printed_key
        if printed_key == NO_THREAD:  # strace omits the id while it traces a single thread
            seen_keys = (each for each in live_keys if each not in self._unseen_children)
            key = self._initial_key if self._initial_key in live_keys else next(seen_keys, self._initial_key)
        elif printed_key == self._initial_key_alias:
            key = NO_THREAD
        elif self._is_initial_thread(printed_key):
            self._initial_key_alias = printed_key
            key = NO_THREAD
        if is_call:
            self._unseen_children.pop(key, None)
            if key not in live_keys:
                self._start_thread(key)
            self.tracker.get_process(key)
        return key

    def start_lifecycle_call(self, key: int, text: bytes) -> None:
        """If a clone is going to return the id of a live thread, the log has omitted that thread's exit."""
        if text.startswith(_CLONE_NAMES):
            insert_bounded(self._clone_serials, key, self.tracker.allocate_serial())
            child_id = next((result for caller, result in self._find_later_clone_results() if caller == key), None)
            if child_id and _pack_tid(child_id) != key:
                self._end_reused_id(_pack_tid(child_id))

    def apply_lifecycle_call(self, key: int, call: LoggedCall, time: float | None) -> None:
        if call.name not in CLONE_CALLS:
            self.interpreter.apply_call(key, call, time)
        elif call.result and call.result > 0:
            parent = self.tracker.get_process(key)
            is_thread = bool(call.arguments[0] & CLONE_THREAD)
            child_key = _pack_tid(call.result)
            is_new_id = child_key not in self.tracker.processes
            # In a pid namespace, the result is not the id that the child's lines have.
            if self._adopted_children.pop(parent.pid, child_key) != child_key and is_new_id:
                return
            previous = self.tracker.processes.get(child_key)
            start_serial = self._clone_serials.pop(key, None)
            if not self.tracker.apply_clone_result(parent, call.result, is_thread):
                return
            if previous is None:
                insert_bounded(self._unseen_children, child_key, (parent, is_thread))
            elif start_serial is not None and previous.serial > start_serial and not is_thread:
                # The child's exec was taken for one of the previous owner of its id.
                self.tracker.apply_exec(child_key, self.tracker.get_process(child_key), previous.image, None)

    def apply_other_line(self, line: bytes) -> bool:
        match = _OTHER_LINE.match(line)
        assert match
        text = match["text"]
        printed_key = _pack_tid(int(match["tid"] or NO_THREAD))
        if text.startswith(b"+++"):
            key = self.find_thread(printed_key, is_call=False)
            self.unfinished_lines.pop(key, None)
            if not (superseded := _SUPERSEDED.search(text)):
                self.interpreter.end_thread(key)
            elif (caller_key := _pack_tid(int(superseded[1]))) in self.unfinished_lines:
                self.unfinished_lines[key] = self.unfinished_lines.pop(caller_key)
                self.interpreter.end_thread(caller_key)
        elif ended_child := _ENDED_CHILD.match(text):
            parent = self.tracker.processes.get(self.find_thread(printed_key, is_call=False))
            child_key = _pack_tid(int(ended_child[1]))
            if parent and (child := self.tracker.processes.get(child_key)) and child.parent in (None, parent.pid):
                self._end_reused_id(child_key)
        elif attached := _ATTACHED.search(text):
            insert_bounded(self._attached_keys, _pack_tid(int(attached[1])), None)
        elif printed_key == NO_THREAD and (b") " in text or text.endswith(b" ...>")):
            self._continue_interrupted_line(line)
        return bool(_IGNORED_LINE.match(text)) or text.strip().decode(errors="replace") in self.options.vocabulary

    def _end_reused_id(self, key: int) -> None:
        if process := self.tracker.processes.get(key):
            self._unseen_children.pop(key, None)
            self.unfinished_lines.pop(key, None)
            (self.interpreter.end_process if process.pid == key >> 32 else self.interpreter.end_thread)(key)

    def _continue_interrupted_line(self, line: bytes) -> None:
        """A message in the middle of a call moves the rest of it to a `line` without an id."""
        for key, (start, time) in reversed(self.unfinished_lines.items()):
            if start.endswith(b" ...>"):
                continue
            if line.endswith(b" ...>"):
                self.unfinished_lines[key] = _INTERRUPTION.sub(b"", start) + _UNFINISHED, time
            else:
                self.resume_call(key, b" resumed>" + line)
            return

    def _add_template(self, text: bytes) -> _Template:
        name, _, arguments = text.partition(b"(")
        call = strace_arguments.decode_call(name.partition(b"@")[0].decode(), arguments)
        placeholder = next((each for each in _PLACEHOLDERS if call and each in call.arguments), None)
        index = call.arguments.index(placeholder) if call and placeholder is not None else -1
        return self._templates.add(text, (call, index, placeholder), len(text))

    def _is_initial_thread(self, printed_key: int) -> bool:
        """Returns whether this is the first line that has the id of the thread that was assigned 0."""
        is_child = printed_key in self.tracker.processes or printed_key in self._attached_keys
        return NO_THREAD in self.tracker.processes and self._initial_key_alias < 0 and not is_child

    def _start_thread(self, key: int) -> None:
        """A child's first call often precedes the return of its parent's clone."""
        parents_by_thread = self.list_pending_parents()
        parents = set(parents_by_thread.values())
        if len(parents) > 1:
            parents = self._find_parent_in_later_lines(key, parents_by_thread)
            if not parents:
                self.tracker.expect_clone_result(key, None)
        elif not parents and len(unseen_parents := set(self._unseen_children.values())) == 1:
            # That clone has returned the child's id in another pid namespace.
            unseen_key = next(iter(self._unseen_children))
            del self._unseen_children[unseen_key]
            self.tracker.end_thread(unseen_key)
            parent, is_thread = unseen_parents.pop()
            self.tracker.apply_clone_result(parent, key >> 32, is_thread)
        for parent, is_thread in parents:
            self.tracker.start_child(key, parent, is_thread)
            insert_bounded(self._adopted_children, parent.pid, key)

    def _find_parent_in_later_lines(self, key: int, parents_by_thread: dict[int, Parent]) -> set[Parent]:
        """Looks for the line on which one of these clones returns the id of `key`."""
        caller = next((caller for caller, result in self._find_later_clone_results() if result == key >> 32), -1)
        return {parents_by_thread[caller]} if caller in parents_by_thread else set()

    def _find_later_clone_results(self) -> Iterator[tuple[int, int]]:
        """Yields the printed key and the result of each resumed clone in the next lines of the block."""
        text = self.remaining_text[:_MAX_LOOKAHEAD_BYTES]
        for result in _CLONE_RESULT.finditer(text):
            head = bytes(text[max(result.start() - _MAX_HEAD_BYTES, 0) : result.start()]).rpartition(b"\n")[2]
            if (match := _LINE.match(head + b" resumed>")) and match["resumed"]:
                yield _pack_tid(int(match["tid"] or NO_THREAD)), int(result[1])
