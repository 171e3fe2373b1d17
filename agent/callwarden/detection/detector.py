"""The interfaces between the pipeline and whatever consumes its events."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from callwarden.detection.memo import AccessMemo
from callwarden.detection.policy import Policy
from callwarden.detection.score import ProcessScore
from callwarden.detection.verdict import Verdict
from callwarden.events.grouped import GroupedEvents
from callwarden.events.process import Lineage, Process
from callwarden.events.process_table import ProcessTable
from callwarden.events.types import EventType
from callwarden.events.vocabulary import Vocabulary


class CallAccounting(Protocol):
    """What a consumer of calls reports for the pipeline's call counts."""

    accepted_call_count: int  # in total, after its own filtering

    def count_waiting_calls(self) -> int:
        """Returns how many of the accepted calls it has yet to finish with."""


class EventConsumer(Protocol):
    event_types: frozenset[EventType]

    @property
    def call_accounting(self) -> CallAccounting | None:
        return None

    def process_events(self, events: GroupedEvents, now: float) -> None:
        """Called for each drain of the buffer that has one of `event_types`, and before each scoring round.

        `now` is in seconds of a monotonic clock. Slots in `events.ended_slots` are reused after that round.
        """

    def observe_verdicts(self, verdicts: Sequence[Verdict], now: float) -> None:
        """Called on a consumer that is no detector, with each interim and final verdict."""
        return

    def release_processes(self, processes: Sequence[Process]) -> None:
        """Called after the last scoring round of these processes, so that their state can be freed."""
        return


class Detector(EventConsumer, Protocol):
    def collect_scores(self, now: float) -> Iterable[ProcessScore]:
        """Called once per scoring round. A returned score replaces this detector's earlier one for the process.

        It must include each process whose alerts have changed, and the final score of each whose last thread has
        ended. With `DetectorContext.report_all_scores`, it must include each process that was scored.
        """


@dataclass
class DetectorContext:
    """What the pipeline shares with its consumers. Only the pipeline changes it."""

    vocabulary: Vocabulary
    process_table: ProcessTable
    policy: Policy = field(default_factory=Policy)
    threshold: float = 1.0  # the evidence that alerts, by the policy
    report_all_scores: bool = False
    access_memos: Sequence[AccessMemo] = ()  # one for each access that is being delivered to the detectors
    # Set while an access baseline is in use and the input has targets. See `AccessDetector.is_calls_exempt`.
    is_calls_exempt: Callable[[Process, str | None], bool] | None = None
    # Gives a relocated service the name that the baseline has.
    translate_lineage: Callable[[Lineage], Lineage] = lambda lineage: lineage
    # For `explain`: sequence detectors call it with their model, each scored batch of windows and its evidence.
    window_observer: Callable[[Any, Any, Any], None] | None = None
