"""Samples each process's resource counters. They need no privilege, and show CPU use that makes no calls."""

import os
import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

from callwarden.events.batch import Batch, BatchBuilder, pack_thread_key
from callwarden.events.types import COUNTERS, CounterSample, Exit, Fork
from callwarden.sources.capture import procfs
from callwarden.sources.capture.scope import ChildCommand, Scope
from callwarden.sources.files import TICK_SECONDS

# Short enough that a busy loop is reported within two seconds, although it must last for two samples.
PERIOD_SECONDS = 3 * TICK_SECONDS
_CLOCK_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_NS_PER_TICK = 10**9 // _CLOCK_TICKS_PER_SECOND


@dataclass(frozen=True, slots=True)
class _ProcessStat:
    """Fields of /proc/PID/stat. Times are in clock ticks."""

    name: bytes  # changes at exec
    start_time: int
    user_time: int
    system_time: int
    minor_faults: int
    major_faults: int


@dataclass(slots=True)
class _ProcessState:
    start_time: int
    name: bytes
    cpu_ticks: int | None = None  # at the last sample
    totals: Sequence[float] | None = None
    totals_time: float = 0.0
    cpu_time_ns: int = 0  # when its stat was last read

    def is_current(self, cpu_time_ns: int, *, with_lifecycle: bool) -> bool:
        """Returns whether a new stat would give no sample, or `with_lifecycle` no event."""
        if self.cpu_ticks is None:
            return False
        # The stat's times are parts of this clock, rounded down to ticks. An exec may take less than a tick.
        max_ns = self.cpu_time_ns if with_lifecycle else max(self.cpu_time_ns, (self.cpu_ticks + 1) * _NS_PER_TICK - 1)
        return self.cpu_time_ns <= cpu_time_ns <= max_ns


def read_cpu_time_ns(pid: int) -> int:
    """Reads the clock that clock_getcpuclockid(3) names, which is 30 times as fast as reading /proc."""
    return time.clock_gettime_ns(~pid << 3 | 2)


def _read_stat(pid: int) -> _ProcessStat:
    """psutil takes ten times as long, and reports no page faults on Linux."""
    descriptor = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
    try:
        name, _, remainder = os.read(descriptor, 1024).rpartition(b")")
    finally:
        os.close(descriptor)
    fields = remainder.split(None, 20)
    return _ProcessStat(
        name=name,
        start_time=int(fields[19]),
        user_time=int(fields[11]),
        system_time=int(fields[12]),
        minor_faults=int(fields[7]),
        major_faults=int(fields[9]),
    )


def _read_io_totals(process: psutil.Process) -> list[int]:
    """Returns zeros for another user's process, and on a kernel without I/O accounting."""
    try:
        counters = process.io_counters()
    except (psutil.AccessDenied, AttributeError):
        return [0] * 4
    return [counters.read_count, counters.write_count, counters.read_chars, counters.write_chars]


def _read_totals(pid: int, stat: _ProcessStat) -> list[float]:
    """Returns cumulative values in the order of COUNTERS."""
    process = psutil.Process(pid)
    with process.oneshot():
        memory = process.memory_info()
        return [
            stat.user_time / _CLOCK_TICKS_PER_SECOND,
            stat.system_time / _CLOCK_TICKS_PER_SECOND,
            *process.num_ctx_switches(),
            stat.minor_faults,
            stat.major_faults,
            *_read_io_totals(process),
            memory.rss,
            memory.vms,
            process.num_threads(),
        ]


def _update_rates(pid: int, stat: _ProcessStat, state: _ProcessState, now: float) -> list[float] | None:
    """Stores new totals in `state`. Returns None at the first poll, and if the process has used no CPU time."""
    cpu_ticks = stat.user_time + stat.system_time
    if state.cpu_ticks == cpu_ticks:
        return None
    previous_totals = state.totals
    elapsed = now - state.totals_time
    state.totals = array("d", _read_totals(pid, stat))
    state.totals_time = now
    if previous_totals is None:
        return None
    state.cpu_ticks = cpu_ticks
    columns = zip(state.totals, previous_totals, COUNTERS.values(), strict=True)
    return [round((total - previous) / elapsed, 3) if is_rate else float(total) for total, previous, is_rate in columns]


class CounterSource:
    """A process gets a sample at the end of its first period, and then of each in which it used CPU time."""

    def __init__(self, scope: Scope) -> None:
        self.enabled = True  # applies to `interleave_samples`; sampling costs CPU time even on an idle device
        self._scope = scope
        self._states: dict[int, _ProcessState] = {}  # by pid
        self._next_sample_time = 0.0

    def read_batches(self, command: ChildCommand | None, should_stop: Callable[[], bool]) -> Iterator[Batch]:
        """Yields counters without calls, and so adds its own fork, exec and exit events."""
        yield Batch(new_input_name="counters")
        if command:
            command.start()
        while not should_stop() and not (command and command.has_exited()):
            time.sleep(TICK_SECONDS)
            yield self.sample_if_due(time.monotonic(), with_lifecycle=True)

    def interleave_samples(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yields the batches of a live capture, with counter samples between them."""
        has_same_pids = procfs.is_initial_pid_namespace()
        for batch in batches:
            yield batch
            if (now := time.monotonic()) >= self._next_sample_time and has_same_pids and self.enabled:
                yield self.sample_if_due(now, with_lifecycle=False)

    def sample_if_due(self, now: float, *, with_lifecycle: bool) -> Batch:
        if now < self._next_sample_time:
            return Batch()
        self._next_sample_time = now + PERIOD_SECONDS - TICK_SECONDS / 2
        batch = BatchBuilder()
        unvisited = self._states
        self._states = {}
        for pid in self._scope.list_pids():
            with suppress(psutil.Error, OSError, IndexError):
                cpu_time_ns = read_cpu_time_ns(pid)
                state = unvisited.get(pid)
                if state and state.is_current(cpu_time_ns, with_lifecycle=with_lifecycle):
                    self._states[pid] = unvisited.pop(pid)
                    continue
                stat = _read_stat(pid)
                thread = pack_thread_key(pid, pid)
                unvisited.pop(pid, None)
                if state is None or (state.start_time, state.name) != (stat.start_time, stat.name):
                    if with_lifecycle and (exec_event := procfs.describe_process(pid)):
                        if state and state.start_time != stat.start_time:
                            batch.add_event(thread, Fork(exec_event.parent))
                        batch.add_event(thread, exec_event)
                    state = _ProcessState(stat.start_time, stat.name)
                state.cpu_time_ns = cpu_time_ns
                self._states[pid] = state
                if rates := _update_rates(pid, stat, state, now):
                    batch.add_event(thread, CounterSample(rates))
        if with_lifecycle:
            for pid in unvisited:
                batch.add_event(pack_thread_key(pid, pid), Exit())
        return batch.build()
