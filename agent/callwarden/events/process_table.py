"""The process table: which thread made each call, and which process it belongs to.

Each live thread has a slot, a small integer that indexes the arrays of every later stage.
"""

import errno
from collections import OrderedDict
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from callwarden import limits
from callwarden.events.accesses import OWN_SERVICE, Access, Operation
from callwarden.events.arrays import Indexes, compute_run_lengths, mark_run_starts
from callwarden.events.batch import EVENT, Batch, pack_thread_key
from callwarden.events.grouped import GroupedEvents, ProcessEvent, ThreadCalls
from callwarden.events.process import Process
from callwarden.events.programs import normalize_program_name
from callwarden.events.types import Event, EventType, Exec, Exit, Fork, ThreadStart

_MAX_PREVIOUS_PROGRAMS = 3
_LIFECYCLE_EVENT_TYPES = frozenset({Fork, ThreadStart, Exec, Exit})
# These change the process, or name another one.
_PROCESS_OPERATIONS = frozenset(
    {Operation.LISTEN, Operation.ACCEPT, Operation.SET_UID, Operation.SIGNAL, Operation.PTRACE}
)
_READ = Operation.READ.value
# Every process reads these, so they would displace the telling accesses from its tree's history.
_ROUTINE_READ_PREFIXES = ("/lib", "/usr/lib", "/usr/local/lib", "/usr/share/", "/etc/ld.so.", "/etc/localtime")


def _sort_by_thread(threads: NDArray[np.uint64]) -> tuple[Indexes, NDArray[np.bool_]]:
    """Returns a stable order that makes each thread's records contiguous, and a mask of where each thread starts."""
    # numpy sorts 16-bit keys by radix, five times as fast, and the low bits of tids seldom collide.
    short_keys = threads.astype(np.uint16)
    order = short_keys.argsort(kind="stable")
    is_start = mark_run_starts(threads.take(order))
    if not mark_run_starts(short_keys.take(order[is_start])).all():
        order = threads.argsort(kind="stable")
        is_start = mark_run_starts(threads.take(order))
    return order, is_start


def _is_main_thread(key: int) -> bool:
    return key >> 32 == key & 0xFFFFFFFF


def _is_id(text: str) -> bool:
    return text.isdecimal() and len(text) <= 10


class ProcessTable:
    def __init__(self, *, keeps_command_lines: bool = False) -> None:
        self.keeps_command_lines = keeps_command_lines
        self.input_name = ""
        self.owners: list[Process] = []  # by slot
        self.ended_slots: list[int] = []  # until they are released
        self._slots: dict[int, int] = {}  # by thread key
        self._keys: list[int] = []  # by slot
        self._processes: dict[int, Process] = {}  # by pid
        self._free_slots: list[int] = []
        self._serials = count()
        # An evicted thread gets its identity back at its next event. These two are oldest first.
        self._evicted_processes: OrderedDict[int, Process] = OrderedDict()  # by pid
        self._evicted_threads: OrderedDict[int, int] = OrderedDict()  # the pid, by the keys that do not contain it

    def __len__(self) -> int:
        return len(self._slots)

    def get_live_slots(self) -> Indexes:
        return np.fromiter(self._slots.values(), np.intp, len(self._slots))

    def get_tid(self, slot: int) -> int:
        return self._keys[slot] & 0xFFFFFFFF

    def group(self, batch: Batch) -> GroupedEvents:
        """Applies the lifecycle events, and groups calls by thread. Python code runs per thread, not per call."""
        order, is_start = _sort_by_thread(batch.threads)
        calls = batch.calls.take(order)
        if not batch.events:
            starts = is_start.nonzero()[0]
            known_slots = [self._slots.get(key, -1) for key in batch.threads.take(order.take(starts)).tolist()]
            if -1 not in known_slots:  # the table is unchanged, as in most drains
                counts = compute_run_lengths(starts, len(calls))
                names = [self.owners[slot].program for slot in known_slots]
                return GroupedEvents(ThreadCalls(np.array(known_slots, np.intp), counts, calls, names, counts))
        # A segment is the calls of one thread between its lifecycle events.
        event_positions = (batch.calls == EVENT).nonzero()[0]
        is_call = calls != EVENT
        call_order = order[is_call]
        if _LIFECYCLE_EVENT_TYPES.isdisjoint(map(type, batch.events)):
            segment_ids = batch.threads.take(call_order)
        else:
            is_lifecycle_event = np.zeros(len(calls), np.bool_)
            is_lifecycle_event[event_positions] = [type(event) in _LIFECYCLE_EVENT_TYPES for event in batch.events]
            segment_ids = (is_start | is_lifecycle_event.take(order)).cumsum(dtype=np.uint64)[is_call]
        starts = mark_run_starts(segment_ids).nonzero()[0]
        slots, programs, by_type = self._replay_records(batch, call_order.take(starts), event_positions)
        segment_lengths = compute_run_lengths(starts, len(call_order))
        thread_starts = mark_run_starts(slots).nonzero()[0]
        counts = np.add.reduceat(segment_lengths, thread_starts)
        return GroupedEvents(
            ThreadCalls(slots[thread_starts], counts, calls[is_call], programs, segment_lengths), by_type
        )

    def end_thread(self, slot: int) -> None:
        process = self.owners[slot]
        del self._slots[self._keys[slot]]
        self.ended_slots.append(slot)
        process.live_thread_count -= 1
        if not process.live_thread_count and self._processes.get(process.pid) is process:
            del self._processes[process.pid]

    def evict_thread(self, slot: int) -> None:
        """Ends a thread that is still running, and remembers its process and program."""
        process = self.owners[slot]
        key = self._keys[slot]
        is_current = self._processes.get(process.pid) is process
        self.end_thread(slot)
        if key >> 32 != process.pid:
            self._evicted_threads[key] = process.pid
        if is_current and (key == pack_thread_key(process.pid, process.pid) or not process.live_thread_count):
            self._evicted_processes[process.pid] = process
        for evicted in (self._evicted_threads, self._evicted_processes):
            if len(evicted) > limits.LIVE_THREADS:
                evicted.popitem(last=False)

    def end_all_threads(self) -> None:
        self._evicted_threads.clear()
        self._evicted_processes.clear()
        for slot in list(self._slots.values()):
            self.end_thread(slot)

    def release_ended_threads(self) -> list[Process]:
        """Frees their slots. Returns the processes that have no thread left, in the order of their ends."""
        ended = set(self.ended_slots)
        affected = dict.fromkeys(self.owners[slot] for slot in reversed(self.ended_slots))
        for process in affected:
            process.slots = [slot for slot in process.slots if slot not in ended]
        self._free_slots += self.ended_slots
        self.ended_slots = []
        return [process for process in reversed(affected) if not process.slots]

    def _replay_records(
        self, batch: Batch, call_positions: Indexes, event_positions: Indexes
    ) -> tuple[Indexes, list[str | None], dict[EventType, list[ProcessEvent[Any]]]]:
        """Visits the records at these positions in the order of time.

        Returns the slot and the program of each of the calls, and the events for consumers.
        """
        positions = np.concatenate((call_positions, event_positions))
        time_order = positions.argsort(kind="stable")
        call_count = len(call_positions)
        slots = [0] * call_count
        programs: list[str | None] = [None] * call_count
        accesses: list[ProcessEvent[Access]] = []
        by_type: dict[EventType, list[ProcessEvent[Any]]] = {}
        events = batch.events
        owners = self.owners
        get_slot = self._slots.get
        for index, key in zip(time_order.tolist(), batch.threads[positions[time_order]].tolist(), strict=True):
            slot = get_slot(key)
            if index < call_count:
                slots[index] = slot = self._add_thread(key) if slot is None else slot
                programs[index] = owners[slot].program
                continue
            event = events[index - call_count]
            if type(event) is Access:
                process = owners[self._add_thread(key) if slot is None else slot]
                accesses.append(grouped := ProcessEvent(process, event, process.program, process.lineage, process.user))
                if event.operation == _READ:
                    if event.error == errno.ENOENT or event.target.startswith(_ROUTINE_READ_PREFIXES):
                        continue
                elif event.operation in _PROCESS_OPERATIONS:
                    grouped.event = event = self._apply_access(process, event)
                process.lineage.tree.add_access(process.pid, process.program, event)
            elif type(event) in _LIFECYCLE_EVENT_TYPES:
                self._apply_lifecycle_event(key, event)
            elif owner := self._find_process(key, event):
                other = ProcessEvent(owner, event, owner.program, owner.lineage, owner.user)
                by_type.setdefault(type(event), []).append(other)
        return np.array(slots, np.intp), programs, by_type | {Access: accesses} if accesses else by_type

    def _find_process(self, key: int, event: Event) -> Process | None:
        if key in self._slots:
            return self.owners[self._slots[key]]
        if event.creates_process or key >> 32 in self._evicted_processes:
            return self.owners[self._add_thread(key)]
        return self._processes.get(key >> 32)

    def _apply_lifecycle_event(self, key: int, event: Event) -> None:
        match event:
            case Exec():
                self._apply_exec(self.owners[self._slots[key] if key in self._slots else self._add_thread(key)], event)
            case Exit():
                self._end_thread_if_live(key)
            case ThreadStart(pid):
                self._end_thread_if_live(key)  # its id has been reused
                self._add_thread(key, pid)
            case Fork(parent):
                self._end_thread_if_live(key)
                self._apply_fork(key, parent)

    def _apply_access(self, process: Process, access: Access) -> Access:
        """Takes one of _PROCESS_OPERATIONS. Returns `access`, with the program of the process that it names."""
        operation = access.operation
        if operation in (Operation.LISTEN, Operation.ACCEPT):
            if not access.error and access.target.startswith(("tcp://", "ip://")):
                process.mark_listening()
        elif operation == Operation.SET_UID and not access.error and _is_id(access.target):
            process.user = int(access.target)
        elif operation in (Operation.SIGNAL, Operation.PTRACE) and access.target_program is None:
            access = replace(access, target_program=self._find_target_program(process, access.target))
        return access

    def _find_target_program(self, actor: Process, pid_text: str) -> str | None:
        if not _is_id(pid_text := pid_text.removeprefix("-")):  # a negative pid is a group and its leader
            return None
        if (target := self._processes.get(int(pid_text)) or self._evicted_processes.get(int(pid_text))) is None:
            return None
        is_descendant = any(ancestor.serial == actor.serial for ancestor in target.lineage.ancestry)
        return OWN_SERVICE if is_descendant or target.lineage.service == actor.lineage.service else target.program

    def _end_thread_if_live(self, key: int) -> None:
        if key in self._slots:
            self.end_thread(self._slots[key])
        elif self._evicted_threads.pop(key, None) is None and _is_main_thread(key):
            self._evicted_processes.pop(key >> 32, None)

    def _apply_exec(self, process: Process, event: Exec) -> None:
        previous = process.program
        process.program = normalize_program_name(event.program[: limits.PROGRAM_CHARACTERS])
        process.invoked_as = event.invoked_as
        process.digest = event.digest
        process.command_line = event.command_line if self.keeps_command_lines else None
        if previous and previous != process.program:
            others = (name for name in process.previous_programs if name not in (previous, process.program))
            process.previous_programs = (*others, previous)[-_MAX_PREVIOUS_PROGRAMS:]
        if event.user is not None:
            process.user = event.user
        if event.parent is not None:
            process.parent = event.parent
            if not process.lineage.ancestry and (parent := self._processes.get(event.parent)) not in (None, process):
                process.inherit_lineage(parent)
        process.update_service(event.service)

    def _apply_fork(self, key: int, parent_pid: int | None) -> None:
        self._processes.pop(key >> 32, None)
        child = self.owners[self._add_thread(key)]
        child.parent = parent_pid
        if parent_pid is None:
            return
        if parent := self._processes.get(parent_pid) or self._evicted_processes.get(parent_pid):
            child.program = parent.program
            child.user = parent.user
            child.digest = parent.digest
            child.command_line = parent.command_line
            child.inherit_lineage(parent)

    def _add_thread(self, key: int, pid: int | None = None) -> int:
        if pid is None:
            pid = self._evicted_threads.pop(key, key >> 32)
        process = self._processes.get(pid) or self._add_process(pid)
        if key == pack_thread_key(pid, pid):
            self._evicted_processes.pop(pid, None)
        return self._allocate_slot(key, process)

    def _add_process(self, pid: int) -> Process:
        if evicted := self._evicted_processes.pop(pid, None):
            process = replace(evicted, serial=next(self._serials), slots=[], has_final_verdict=False)
            process.lineage = evicted.lineage
        else:
            process = Process(next(self._serials), self.input_name, pid)
        self._processes[pid] = process
        # The main thread may never make a call, yet the process lives as long as it does.
        self._allocate_slot(pack_thread_key(pid, pid), process)
        return process

    def _allocate_slot(self, key: int, process: Process) -> int:
        if key in self._slots:
            return self._slots[key]
        if self._free_slots:
            slot = self._free_slots.pop()
            self.owners[slot] = process
            self._keys[slot] = key
        else:
            slot = len(self.owners)
            self.owners.append(process)
            self._keys.append(key)
        self._slots[key] = slot
        process.slots.append(slot)
        process.live_thread_count += 1
        return slot
