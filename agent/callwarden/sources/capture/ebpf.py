"""Calls from the eBPF probe, drained from its ring buffer by numpy."""

import mmap
import os
import select
import struct
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from callwarden.errors import CaptureError
from callwarden.events.batch import Batch
from callwarden.events.vocabulary import Vocabulary
from callwarden.sources.capture.access_config import pack_access_config
from callwarden.sources.capture.codes import memory_barrier
from callwarden.sources.capture.kernel_memory import LayoutError
from callwarden.sources.capture.layout import KernelLayout, find_kernel_layout
from callwarden.sources.capture.libbpf import BpfObject
from callwarden.sources.capture.ring_decoder import SLOT, SLOT_BYTES, RingDecoder, find_record_starts
from callwarden.sources.capture.running_processes import describe_running_processes
from callwarden.sources.capture.scope import Scope
from callwarden.system.machine import COMPAT_ARCHITECTURES, get_kernel_architecture, get_kernel_version

# These mirror probe.c.
_SCOPE_DEVICE = 0
_SCOPE_CGROUP = 1
_SCOPE_COMMAND = 2
_SETTINGS = struct.Struct("QQIIIIII")
_CALIBRATION = struct.Struct(f"{_SETTINGS.size}xII")
_MAX_CPUS = 256
_SHARED_BYTES = 64 + 64 * _MAX_CPUS
_MAX_RECORD_BYTES = 8192 + 64
# Each starts with its program for exec.
_CALL_PROGRAMS = ("on_exec_without_paths", "on_call")
_ACCESS_PROGRAMS = ("on_exec", "on_signal", "on_call_exit", "on_call")

# A drain's arrays stay within the processor's cache.
_MAX_SLOTS_PER_DRAIN = 1 << 16
# After this many drains in which the ring was empty and calls were dropped, it will not recover.
_MAX_STALLED_DRAINS = 20
_JIT_SYSCTL = Path("/proc/sys/net/core/bpf_jit_enable")


def _get_compat_flag() -> tuple[int, int]:
    """Returns the offset and the mask of the flag, in a task's thread_info, that marks a 32-bit call."""
    return {
        # TS_COMPAT in `status`, which also covers int 0x80. Linux 5.11 put `syscall_work` before it.
        "x86_64": (16 if get_kernel_version() >= (5, 11) else 8, 2),
        "aarch64": (0, 1 << 22),  # TIF_32BIT in `flags`
    }.get(get_kernel_architecture(), (0, 0))


def _check_jit() -> None:
    """These kernels implement two of the probe's helpers in the JIT. Without it, some load the probe and panic."""
    needs_jit = get_kernel_architecture() == "aarch64" and get_kernel_version() >= (6, 10)
    if needs_jit and _JIT_SYSCTL.exists() and int(_JIT_SYSCTL.read_text()) == 0:
        raise CaptureError("on arm64, Linux 6.10 and later need the eBPF JIT: set net.core.bpf_jit_enable to 1")


class EbpfCapture:
    def __init__(self, scope: Scope, vocabulary: Vocabulary, ring_bytes: int) -> None:
        _check_jit()
        self._decoder = RingDecoder(vocabulary)
        self._ring_bytes = ring_bytes
        self._word_bytes = 8 if get_kernel_architecture() in COMPAT_ARCHITECTURES else 4
        self._read_position = 0
        self._stalled_drain_count = 0
        self._reported_drops = np.zeros((_MAX_CPUS, 3), np.uint32)  # calls, accesses and lifecycle events
        self.limitation: str | None = None
        try:
            self._load_probe(scope)
            self._map_ring()
            self._attach_probe(scope)
        except PermissionError as error:
            self._probe.close()
            raise CaptureError("not permitted: run as root, or with CAP_BPF and CAP_PERFMON") from error
        except OSError as error:
            self._probe.close()
            requirements = "Linux 5.8 or later, with CONFIG_BPF_EVENTS"
            raise CaptureError(f"the kernel refuses the probe ({error.strerror}): it needs {requirements}") from error

    def _load_probe(self, scope: Scope) -> None:
        """Falls back to calls alone, since verifiers differ in the complexity that they accept."""
        try:
            self._load_programs(scope, _ACCESS_PROGRAMS)
        except OSError as error:
            self._probe.close()
            self._load_programs(scope, _CALL_PROGRAMS)
            self.limitation = f"the kernel refuses the part of the probe that reads accesses ({error.strerror})"
        if scope.cgroup:
            cgroup_descriptor = os.open(scope.cgroup, os.O_RDONLY)
            try:
                self._probe.update_map("cgroup", 0, cgroup_descriptor)
            finally:
                os.close(cgroup_descriptor)

    def _load_programs(self, scope: Scope, program_names: Sequence[str]) -> None:
        try:
            self._probe = BpfObject(Path(__file__).with_name("probe.o"))
        except OSError as error:
            raise CaptureError(f"libbpf 1 does not load ({error}): install libbpf1") from error
        self._program_names = program_names
        for name in {*_CALL_PROGRAMS, *_ACCESS_PROGRAMS}.difference(program_names):
            self._probe.exclude_program(name)
        self._probe.resize_map("ring", self._ring_bytes)
        if not scope.command:
            self._probe.resize_map("command_threads", 1)
        self._probe.load()

    def _map_ring(self) -> None:
        ring = self._probe.get_map_descriptor("ring")
        page_bytes = mmap.PAGESIZE
        self._consumer_position = np.frombuffer(mmap.mmap(ring, page_bytes), f"u{self._word_bytes}", 1)
        # The kernel maps the data twice in a row, so a record that wraps is contiguous.
        overlap_bytes = -(-_MAX_RECORD_BYTES // page_bytes) * page_bytes
        memory = mmap.mmap(ring, page_bytes + self._ring_bytes + overlap_bytes, prot=mmap.PROT_READ, offset=page_bytes)
        self._producer_position = np.frombuffer(memory, np.uint32, 1)
        self._slots = np.frombuffer(memory, SLOT, offset=page_bytes)
        self._poller = select.epoll()
        self._poller.register(ring, select.EPOLLIN | select.EPOLLET)

    def _attach_probe(self, scope: Scope) -> None:
        # Memory-mapped, because older kernels refuse every bpf() call once the capabilities are dropped.
        shared = mmap.mmap(self._probe.get_map_descriptor("shared"), _SHARED_BYTES)
        self._drop_counters = np.frombuffer(shared, np.uint32, offset=64).reshape(-1, 16)[:, :3]
        namespace = Path("/proc/self/ns/pid").stat()
        device = os.major(namespace.st_dev) << 20 | os.minor(namespace.st_dev)  # the kernel's encoding of dev_t
        scope_code = _SCOPE_COMMAND if scope.command else _SCOPE_CGROUP if scope.cgroup else _SCOPE_DEVICE
        settings = device, namespace.st_ino, os.getpid(), scope_code, self._word_bytes, *_get_compat_flag()
        _SETTINGS.pack_into(shared, 0, *settings, get_kernel_architecture() == "armv7")
        for program in ("on_task_exit", "on_fork"):
            self._probe.attach_program(program)
        _trigger_calibration()
        agent_pid, _ = _CALIBRATION.unpack_from(shared)
        if not agent_pid:
            raise OSError(0, "its task_struct has an unknown layout")
        uses_local_pids = agent_pid == os.getpid()  # and so those of /proc
        if not self.limitation:
            self._configure_accesses(agent_pid)
        exec_program, *other_programs = self._program_names
        self._probe.attach_program(exec_program)
        # A fork that was recorded without its exec would override what /proc says of the child.
        self._drain_ring(0)
        # Before any call is captured, so that a process that exits meanwhile leaves no calls without a program.
        self.initial_batch = describe_running_processes(scope) if uses_local_pids else Batch()
        for program in other_programs:
            self._probe.attach_program(program)

    def _configure_accesses(self, agent_pid: int) -> None:
        try:
            layout = find_kernel_layout(agent_pid, self._word_bytes)
        except (LayoutError, OSError) as error:
            layout = KernelLayout(word_bytes=self._word_bytes)
            self.limitation = (
                f"the layout of the kernel's structures is unknown ({error}): relative paths and links are not "
                "resolved, and sockets have no protocol, listener or accepted peer"
            )
        config = pack_access_config(get_kernel_architecture(), layout)
        with mmap.mmap(self._probe.get_map_descriptor("access_config"), len(config)) as memory:
            memory[:] = config

    def read_batch(self, timeout: float) -> Batch:
        batch = self._drain_ring(timeout)
        if miss_count := self._probe.miss_counter.count_new_misses_if_due():
            return replace(batch, dropped=batch.dropped + miss_count)
        return batch

    def _drain_ring(self, timeout: float) -> Batch:
        if self._count_unread_bytes() < self._ring_bytes // 8:
            self._poller.poll(timeout)
        if not self._count_unread_bytes() and not self._has_new_drops():
            return Batch()  # decoding an empty ring would be half of an idle agent's CPU time
        start = self._read_position % self._ring_bytes // SLOT_BYTES
        slots = self._slots[start : start + min(self._count_unread_bytes() // SLOT_BYTES, _MAX_SLOTS_PER_DRAIN)]
        memory_barrier()
        is_start = find_record_starts(slots["length"])
        slot_count = len(is_start)
        memory_barrier()
        content = slots[:slot_count].tobytes()
        memory_barrier()
        self._read_position += slot_count * SLOT_BYTES
        self._consumer_position[0] = self._read_position % (1 << 8 * self._word_bytes)

        calls, accesses, lifecycle_events = self._count_new_drops()
        self._check_for_stall(slot_count, calls)
        batch = self._decoder.decode(content, is_start, calls)
        if accesses or lifecycle_events:
            return replace(batch, dropped_accesses=accesses, dropped_lifecycle_events=lifecycle_events)
        return batch

    def stop(self) -> list[Batch]:
        self._probe.detach_programs()
        time.sleep(0.001)  # another CPU may have reserved a record and not yet submitted it
        batches = [self.read_batch(0)]
        while self._count_unread_bytes():
            batches.append(self.read_batch(0))
        batches.append(Batch(dropped=self._probe.miss_counter.count_new_misses()))
        self._probe.close()
        return batches

    def _has_new_drops(self) -> bool:
        return self._drop_counters.tobytes() != self._reported_drops.tobytes()

    def _count_new_drops(self) -> list[int]:
        """Returns those of calls, of accesses and of lifecycle events."""
        if not self._has_new_drops():
            return [0, 0, 0]
        previous_drops = self._reported_drops
        self._reported_drops = self._drop_counters.copy()
        return list((self._reported_drops - previous_drops).sum(axis=0).tolist())

    def _check_for_stall(self, slot_count: int, dropped: int) -> None:
        """A 32-bit kernel's ring positions wrap every 4 GiB. If its ring fails then, only a restart recovers."""
        self._stalled_drain_count = 0 if slot_count else self._stalled_drain_count + bool(dropped)
        if self._stalled_drain_count >= _MAX_STALLED_DRAINS:
            raise CaptureError("the kernel's ring buffer accepts no more calls: restart, or use the perf source")

    def _count_unread_bytes(self) -> int:
        # The low 32 bits of the positions are enough, and a 32-bit kernel has no more.
        return (int(self._producer_position[0]) - self._read_position) % (1 << 32)


def _trigger_calibration() -> None:
    """Starts a thread from a second thread, which `calibrate` in probe.c waits for."""

    def run_in_new_thread(target: Callable[[], object]) -> None:
        thread = threading.Thread(target=target)
        thread.start()
        thread.join()

    run_in_new_thread(lambda: run_in_new_thread(int))
