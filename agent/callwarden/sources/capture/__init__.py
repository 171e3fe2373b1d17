"""Captures live calls with the first backend, in the profile's order, that works on this kernel."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from callwarden.errors import CaptureError, SettingError
from callwarden.events.batch import Batch
from callwarden.events.vocabulary import Vocabulary
from callwarden.sources.capture.ebpf import EbpfCapture
from callwarden.sources.capture.perf import PerfCapture
from callwarden.sources.capture.scope import ChildCommand, Scope
from callwarden.sources.files import TICK_SECONDS

# Above this many calls in half a tick, the fixed cost of a scoring round no longer matters.
_MAX_DEFERRED_CALLS = 4096
# A batch with this many events is part of a steady stream, which would run a scoring round at every half tick.
BUSY_EVENT_COUNT = 32


class Capture(Protocol):
    initial_batch: Batch  # the processes that ran at its start
    limitation: str | None  # why it lacks accesses, or None if it has them

    def read_batch(self, timeout: float) -> Batch:
        """Blocks for `timeout` seconds, or until the kernel's ring reaches its wake-up threshold."""

    def stop(self) -> list[Batch]:
        """Ends the capture, and returns the remaining records."""


CAPTURES: dict[str, Callable[[Scope, Vocabulary, int], Capture]] = {"ebpf": EbpfCapture, "perf": PerfCapture}


def describe_missing_accesses(reason: str) -> str:
    """Returns the sentence for the start-up log, health reports and `doctor`."""
    return f"accesses are missing, so rules and the access baseline cannot detect what processes touch, since {reason}"


def read_next_batch(capture: Capture, previous_event_count: int = 0) -> Batch:
    """Each batch has a fixed cost, so records wait for up to a tick. An occasional event waits for half of one."""
    if previous_event_count >= BUSY_EVENT_COUNT:
        return capture.read_batch(TICK_SECONDS)
    first = capture.read_batch(TICK_SECONDS / 2)
    has_losses = first.dropped or first.dropped_accesses or first.dropped_lifecycle_events
    if first.events or has_losses or len(first.calls) > _MAX_DEFERRED_CALLS:
        return first
    second = capture.read_batch(TICK_SECONDS / 2)
    if not len(first.calls):
        return second
    threads = np.concatenate((first.threads, second.threads))
    return replace(second, threads=threads, calls=np.concatenate((first.calls, second.calls)))


class LiveSource:
    """The constructor needs privileges. Reading does not."""

    def __init__(self, scope: Scope, vocabulary: Vocabulary, capture_names: Sequence[str], ring_bytes: int) -> None:
        self.scope = scope
        self.failure_reasons: dict[str, str] = {}  # by the name of each capture that was tried and failed
        for name in capture_names:
            if name not in CAPTURES:
                raise SettingError(f"unknown source {name!r}: choose from {', '.join(CAPTURES)}")
            try:
                self._capture = CAPTURES[name](scope, vocabulary, ring_bytes)
            except CaptureError as error:
                self.failure_reasons[name] = str(error)
            else:
                self.name = name
                break
        else:
            reasons = ". ".join(f"{name}: {reason}" for name, reason in self.failure_reasons.items())
            raise CaptureError(f"no live capture works. {reasons}")
        self.limitation = self._capture.limitation
        self.command = ChildCommand(scope.command) if scope.command else None

    def read_batches(self, should_stop: Callable[[], bool]) -> Iterator[Batch]:
        """Yields until `should_stop()` or the command's exit. Every earlier call is delivered or counted as dropped."""
        yield replace(self._capture.initial_batch, new_input_name=self.name)
        if self.command:
            self.command.start()
        batch = Batch()
        while not should_stop() and not (self.command and self.command.has_exited()):
            batch = read_next_batch(self._capture, len(batch.events))
            yield batch
        yield from self._capture.stop()
