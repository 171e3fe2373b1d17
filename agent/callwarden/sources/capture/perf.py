"""Calls from perf_event_open, for kernels without the BPF ring buffer.

Each CPU has its own rings, so records are sorted by their timestamps.
"""

import errno
import os
import select
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from callwarden.errors import CaptureError
from callwarden.events.batch import Batch, pack_thread_key, pack_thread_keys
from callwarden.events.types import Event, Exit, Fork
from callwarden.events.vocabulary import Vocabulary
from callwarden.sources.capture import codes, procfs
from callwarden.sources.capture.perf_exec import ExecDescriber
from callwarden.sources.capture.perf_ring import ABI_32, EXIT, FORK, LOST, SAMPLE, PerfRing, RingContent, Tracepoint
from callwarden.sources.capture.running_processes import describe_running_processes
from callwarden.sources.capture.scope import Scope
from callwarden.system import machine

# A record is timestamped just before it is written, so an older one may still arrive within this interval.
_REORDER_WINDOW_NS = 2_000_000
_TASK_RING_BYTES = 1 << 17
_STACK_RING_BYTES = 1 << 18
_HEADER = struct.Struct("I2xH")
_CALL = np.dtype([("time", "u8"), ("thread", "u8"), ("call", "u2")], align=True)


def _get_required_capability() -> str:
    # Level 3 comes from a Debian patch, which does not accept CAP_PERFMON.
    is_restricted = False
    with suppress(OSError):
        is_restricted = int(Path("/proc/sys/kernel/perf_event_paranoid").read_text()) >= 3
    return "CAP_SYS_ADMIN" if is_restricted or machine.get_kernel_version() < (5, 8) else "CAP_PERFMON"


def _split_records(records: bytes) -> Iterator[tuple[int, bytes]]:
    """Yields the type and the bytes of each."""
    offset = 0
    while offset < len(records):
        record_type, size = _HEADER.unpack_from(records, offset)
        yield record_type, records[offset : offset + size]
        offset += size


class PerfCapture:
    limitation: str | None = "perf cannot read the arguments of calls"

    def __init__(self, scope: Scope, vocabulary: Vocabulary, ring_bytes: int) -> None:
        self._call_ids = codes.build_call_id_table(vocabulary)
        self._has_compat = machine.get_kernel_architecture() in machine.COMPAT_ARCHITECTURES
        self._call_rings: list[PerfRing] = []
        self._task_rings: list[PerfRing] = []
        self._stack_rings: list[PerfRing] = []
        self._exec_describer = ExecDescriber()
        self._pending_execs: list[tuple[int, int, str]] = []  # timestamp, thread key and path
        self._lost_task_record_count = 0
        self._pending_calls = np.empty(0, _CALL)
        self._pending_events: list[tuple[int, int, Event]] = []  # timestamp, thread key and event
        self._accounted_call_count = 0  # read, or reported as lost
        self._poller = select.poll()
        try:
            self._open_rings(scope, ring_bytes)
        except OSError as error:
            self._close_rings()
            if isinstance(error, PermissionError):
                capability = _get_required_capability()
                raise CaptureError(f"not permitted: run as root, or with {capability} and access to tracefs") from error
            raise CaptureError(f"the kernel refuses perf_event_open: {error.strerror}") from error
        self.initial_batch = describe_running_processes(scope)

    def _open_rings(self, scope: Scope, ring_bytes: int) -> None:
        self._enter_tracepoint = Tracepoint.load("raw_syscalls/sys_enter")
        self._exec_tracepoint = Tracepoint.load("sched/sched_process_exec")
        for cpu in range(os.sysconf("SC_NPROCESSORS_CONF")):
            try:
                task_ring = PerfRing(self._exec_tracepoint, scope, cpu, _TASK_RING_BYTES, RingContent.TASKS)
            except OSError as error:
                if error.errno == errno.ENODEV:  # the CPU is offline
                    continue
                raise
            self._task_rings.append(task_ring)
            self._stack_rings.append(PerfRing(self._exec_tracepoint, scope, cpu, _STACK_RING_BYTES, RingContent.STACKS))
            self._call_rings.append(PerfRing(self._enter_tracepoint, scope, cpu, ring_bytes, RingContent.CALLS))
            if procfs.is_initial_pid_namespace():
                self._call_rings[-1].exclude_thread(os.getpid())
        for ring in self._call_rings + self._task_rings + self._stack_rings:
            self._poller.register(ring.descriptor, select.POLLIN)

    def read_batch(self, timeout: float) -> Batch:
        self._poller.poll(timeout * 1000)
        return self._drain_rings(time.monotonic_ns() - _REORDER_WINDOW_NS)

    def stop(self) -> list[Batch]:
        total_call_count = sum(ring.stop() for ring in self._call_rings)
        last_batch = self._drain_rings(time.monotonic_ns())
        self._close_rings()
        # The kernel reports lost records only when it next writes a record.
        return [last_batch, Batch(dropped=max(total_call_count - self._accounted_call_count, 0))]

    def _close_rings(self) -> None:
        for ring in self._call_rings + self._task_rings + self._stack_rings:
            ring.close()

    def _drain_rings(self, end_time_ns: int) -> Batch:
        """Returns the records before `end_time_ns` in time order, and keeps the later ones pending."""
        call_arrays = [self._pending_calls]
        dropped = 0
        for ring in self._call_rings:
            dropped += self._parse_call_records(ring.read_records(), call_arrays)
        for ring in self._task_rings:
            self._parse_task_records(ring.read_records())
        for ring in self._stack_rings:
            for record_type, record in _split_records(ring.read_records()):
                self._exec_describer.add_record(record_type, record)
        self._describe_execs(end_time_ns)
        self._accounted_call_count += dropped
        calls = np.concatenate(call_arrays)
        calls = calls[calls["time"].argsort(kind="stable")]
        self._pending_events.sort(key=lambda event: event[0])

        ready_count = calls["time"].searchsorted(np.uint64(end_time_ns))
        self._pending_calls = calls[ready_count:]
        calls = calls[:ready_count]
        events = [event for event in self._pending_events if event[0] < end_time_ns]
        del self._pending_events[: len(events)]
        indexes = calls["time"].searchsorted(np.array([timestamp for timestamp, _, _ in events], np.uint64)).tolist()
        indexed_events = [(index, thread, event) for index, (_, thread, event) in zip(indexes, events, strict=True)]
        batch = codes.build_batch(calls["thread"], calls["call"], indexed_events, dropped)
        lost_count, self._lost_task_record_count = self._lost_task_record_count, 0
        return replace(batch, dropped_lifecycle_events=lost_count) if lost_count else batch

    def _describe_execs(self, end_time_ns: int) -> None:
        """A later exec waits, since its stack may not have arrived yet."""
        clock_offset = time.time() - time.monotonic()
        for timestamp, thread, path in sorted(self._pending_execs):
            if timestamp < end_time_ns:
                exec_event = self._exec_describer.describe(thread >> 32, path, timestamp)
                events = codes.list_exec_events(exec_event, clock_offset + timestamp / 1e9)
                self._pending_events += [(timestamp, thread, event) for event in events]
        self._pending_execs = [pending for pending in self._pending_execs if pending[0] >= end_time_ns]

    def _parse_call_records(self, records: bytes, call_arrays: list[NDArray[np.void]]) -> int:
        """Appends to `call_arrays`, and returns the number of lost records.

        Samples have one size, so each run of them is read as an array.
        """
        offset = 0
        lost_count = 0
        while offset < len(records):
            record_type, size = _HEADER.unpack_from(records, offset)
            if record_type != SAMPLE:
                if record_type == LOST:
                    lost_count += struct.unpack_from("Q", records, offset + 16)[0]
                offset += size
                continue
            words = np.frombuffer(records, np.uint32, (len(records) - offset) // size * size // 4, offset)
            rows = words.reshape(-1, size // 4)
            is_sample = (rows[:, 0] == SAMPLE) & (rows[:, 1] >> 16 == size)
            rows = rows if is_sample.all() else rows[: is_sample.argmin()]
            call_arrays.append(self._decode_calls(rows))
            self._accounted_call_count += len(rows)
            offset += rows.nbytes
        return lost_count

    def _decode_calls(self, rows: NDArray[np.uint32]) -> NDArray[np.void]:
        numbers = rows[:, self._enter_tracepoint.offsets["id"] // 4]
        is_arm_private = numbers >> 8 == codes.ARM_PRIVATE_BASE >> 8
        special_codes = np.where(is_arm_private, codes.ARM_PRIVATE + (numbers & 0xFF), codes.NO_SUCH_CALL)
        call_codes = np.where(numbers < codes.ARM_PRIVATE, numbers, special_codes)
        if self._has_compat:  # a sample ends with the ABI and one register
            call_codes = call_codes + codes.COMPAT * (rows[:, -4] == ABI_32)
        calls = np.empty(len(rows), _CALL)
        calls["time"] = rows.view(np.uint64)[:, 2]
        calls["thread"] = pack_thread_keys(rows[:, 2], rows[:, 3])
        calls["call"] = self._call_ids[call_codes]
        # Every process outside this pid namespace has the pid 0.
        return calls[(rows[:, 2] != os.getpid()) & (rows[:, 2] != 0)]

    def _parse_task_records(self, records: bytes) -> None:
        for record_type, record in _split_records(records):
            if record_type in (FORK, EXIT):
                pid, parent, tid, _, timestamp = struct.unpack_from("IIIIQ", record, 8)
                if record_type == EXIT or pid == tid:
                    event = Exit() if record_type == EXIT else Fork(parent)
                    self._pending_events.append((timestamp, pack_thread_key(pid, tid), event))
            elif record_type == SAMPLE:
                self._parse_exec_record(record)
            elif record_type == LOST:
                self._lost_task_record_count += struct.unpack_from("Q", record, 16)[0]

    def _parse_exec_record(self, record: bytes) -> None:
        offsets = self._exec_tracepoint.offsets
        pid, tid, timestamp = struct.unpack_from("IIQ", record, 8)
        path_offset = offsets["common_type"] + struct.unpack_from("H", record, offsets["filename"])[0]
        path = procfs.decode_c_string(record[path_offset:])
        self._pending_execs.append((timestamp, pack_thread_key(pid, tid), path))
        new_tid, old_tid = (struct.unpack_from("I", record, offsets[name])[0] for name in ("pid", "old_pid"))
        if old_tid != new_tid:  # exec gives a thread its process's id
            self._pending_events.append((timestamp, pack_thread_key(pid, old_tid), Exit()))
