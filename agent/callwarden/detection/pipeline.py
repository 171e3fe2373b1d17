"""The path from a source's batches to verdicts, which `scan`, `run`, `bench` and the trainer all use."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from callwarden import limits
from callwarden.detection.activity import ActivityTracker
from callwarden.detection.coverage import CoverageTracker
from callwarden.detection.detector import CallAccounting, DetectorContext, EventConsumer
from callwarden.detection.detector_set import DetectorSet
from callwarden.detection.policy import Policy
from callwarden.detection.rules.detector import RuleDetector
from callwarden.detection.sequence.queue import PARTIAL_WINDOW_TIMEOUT_SECONDS
from callwarden.detection.statistics import PipelineStatistics
from callwarden.detection.verdict import CallTotals, Verdict, build_verdict
from callwarden.errors import InputError
from callwarden.events.arrays import Indexes
from callwarden.events.batch import Batch
from callwarden.events.buffer import RingBuffer
from callwarden.events.grouped import GroupedEvents
from callwarden.events.process import Process
from callwarden.events.process_table import ProcessTable
from callwarden.events.types import EventType, is_registered
from callwarden.events.vocabulary import Vocabulary
from callwarden.model.bundle import Bundle
from callwarden.model.scores import score_to_evidence
from callwarden.protocol.call_counts import CallCounts

# A drain's arrays stay within the processor's cache, and numpy's overhead per operation is amortized.
BUFFER_RECORDS = 32_768
# Under load, the daemon calls `score_pending` at this interval, so that the interpreter's batches fill.
SCORING_INTERVAL_SECONDS = 0.05
# A scoring round also runs after a full buffer's worth of calls, or this many ended threads and other events.
_EVENTS_PER_ROUND = 256


class Pipeline:
    """Buffers events, groups them by process, and delivers them to a bundle's detectors and to other consumers.

    Methods return the final verdicts that they reach. `score_pending` adds the interim verdicts that have a new
    alert, or with `report_all_verdicts` every interim verdict. The rules apply with or without a bundle.
    """

    def __init__(
        self,
        bundle: Bundle | None,
        vocabulary: Vocabulary,
        *,
        consumers: Sequence[EventConsumer] = (),
        policy: Policy | None = None,
        report_all_verdicts: bool = False,
        buffer_records: int = BUFFER_RECORDS,
        max_threads: int = limits.LIVE_THREADS,
        window_observer: Callable[[Any, Any, Any], None] | None = None,
    ) -> None:
        self.policy = policy or Policy()
        self.report_all_verdicts = report_all_verdicts
        self.statistics = PipelineStatistics()
        self.process_table = ProcessTable()
        self._max_threads = max_threads
        self._buffer = RingBuffer(buffer_records)
        self._activity = ActivityTracker(self.process_table)
        self._context = DetectorContext(vocabulary, self.process_table, window_observer=window_observer)
        self._rules = RuleDetector(self._context)
        self._activate_detectors(DetectorSet(bundle, self._rules, self._context))
        self._coverage = CoverageTracker(vocabulary)
        self._consumers = consumers
        self._last_input_time = 0.0
        self._is_idle = False  # every buffered record has been scored
        self._unscored_calls = 0
        self._unscored_events = 0
        self._calls_scored_by_previous_models = 0

    @property
    def bundle(self) -> Bundle | None:
        return self._detector_set.bundle

    @property
    def event_types(self) -> set[EventType]:
        """The types that a detector or another consumer takes."""
        return {event_type for consumer in self._list_consumers() for event_type in consumer.event_types}

    def scan(self, batches: Iterable[Batch]) -> Iterator[Verdict]:
        """Yields the final verdict of every process in a finite source."""
        for batch in batches:
            yield from self.feed(batch)
        yield from self.finish()

    def feed(self, batch: Batch, now: float = 0.0) -> list[Verdict]:
        """Buffers `batch`. Processing is deferred until the buffer is full, or until `score_pending`."""
        verdicts: list[Verdict] = []
        if batch.new_input_name is not None:
            verdicts += self._drain_buffer()
            self.process_table.end_all_threads()
            self.process_table.input_name = batch.new_input_name
        if len(batch.calls) or batch.new_input_name is not None:
            self._last_input_time = now
            self._is_idle = False
        self.statistics.read_calls += batch.call_count + batch.dropped
        self.statistics.dropped_calls += batch.dropped
        self.statistics.dropped_accesses += batch.dropped_accesses
        self.statistics.dropped_lifecycle_events += batch.dropped_lifecycle_events
        self.statistics.malformed_lines += batch.malformed
        self.statistics.log_gaps += batch.log_gaps
        self.statistics.unknown_events += batch.unknown_events
        remainder = self._buffer.write(batch) if len(batch.calls) else None
        while remainder is not None:
            verdicts += self._drain_buffer()
            remainder = self._buffer.write(remainder)
        return verdicts

    def score_pending(self, now: float = 0.0) -> list[Verdict]:
        """Scores every complete window, and the partial ones whose timeout has expired."""
        if self._is_idle:
            return []
        self._is_idle = now >= self._last_input_time + PARTIAL_WINDOW_TIMEOUT_SECONDS
        self._deliver_buffer()
        verdicts = self._run_scoring_round(now)
        processes = self._detector_set.pop_changed_processes()
        return verdicts + self._build_verdicts(processes, self._activity.get_totals, final=False)

    def finish(self) -> list[Verdict]:
        verdicts = self._drain_buffer()
        self.process_table.end_all_threads()
        return verdicts + self._run_scoring_round()

    def replace_model(self, bundle: Bundle | None, consumers: Sequence[EventConsumer] = ()) -> list[Verdict]:
        """Gives every process a final verdict on its events so far, and delivers later ones to the new consumers.

        Raises BundleError, and changes nothing, if `bundle` cannot run on this device.
        """
        detector_set = DetectorSet(bundle, self._rules, self._context)
        verdicts = self._drain_buffer() + self._run_scoring_round()
        live_slots = self.process_table.get_live_slots()
        self._collect_scores(live_slots, self._last_input_time)
        processes = list(dict.fromkeys(self.process_table.owners[slot] for slot in live_slots.tolist()))
        for verdict in self._finalize_processes(processes):
            verdict.process.has_final_verdict = True
            verdicts.append(verdict)
        if accounting := self._find_call_accounting():
            self._calls_scored_by_previous_models += accounting.accepted_call_count
        self._activate_detectors(detector_set)
        self._consumers = consumers
        return verdicts

    def replace_consumers(self, consumers: Sequence[EventConsumer]) -> list[Verdict]:
        """Delivers later events to the new consumers. The detectors keep their state."""
        verdicts = self._drain_buffer() + self._run_scoring_round()
        accounting = self._find_call_accounting()
        self._consumers = consumers
        if accounting and accounting is not self._find_call_accounting():
            self._calls_scored_by_previous_models += accounting.accepted_call_count
        return verdicts

    def pop_relocation_notices(self) -> list[Verdict]:
        relocations = self._detector_set.relocations
        return relocations.pop_notices() if relocations else []

    def check_vocabulary_coverage(self) -> None:
        """Raises InputError if most of the calls so far are out of the model's vocabulary."""
        if self.bundle and self.statistics.is_mostly_out_of_vocabulary:
            share = self.statistics.out_of_vocabulary_calls / self.statistics.read_calls
            examples = ", ".join(self.bundle.calls[:3])
            raise InputError(f"the model does not know {share:.0%} of these calls; it knows ones like {examples}")

    def list_inputs_without_targets(self) -> list[str]:
        """Returns the inputs so far whose lack of accesses leaves the access baseline, or the rules alone, blind."""
        baseline = self._detector_set.access_detector
        needs_targets = baseline.has_targets if baseline else not self.bundle
        return [name for name, coverage in self._coverage.inputs.items() if needs_targets and coverage.is_blind]

    def check_targets(self) -> None:
        """Raises InputError if `list_inputs_without_targets` has any."""
        if names := self.list_inputs_without_targets():
            others = f" and {len(names) - 1} other inputs" if len(names) > 1 else ""
            outcome = "so the access baseline was not applied" if self.bundle else "which the rules need: give --model"
            raise InputError(f"{names[0]}{others}: no paths or addresses were read, {outcome}")

    def count_calls(self) -> CallCounts:
        """The counts follow the first consumer of calls."""
        accounting = self._find_call_accounting()
        accepted = self._calls_scored_by_previous_models + (accounting.accepted_call_count if accounting else 0)
        queued = accounting.count_waiting_calls() if accounting else 0
        buffered = self._buffer.call_count
        read = self.statistics.read_calls
        dropped = self.statistics.dropped_calls
        return CallCounts(read, accepted - queued, read - dropped - buffered - accepted, dropped, buffered + queued)

    def _activate_detectors(self, detector_set: DetectorSet) -> None:
        self._detector_set = detector_set
        relocations = detector_set.relocations
        self._context.translate_lineage = relocations.translate_lineage if relocations else lambda lineage: lineage
        self._rules.is_silenced = detector_set.access_detector.is_silenced if detector_set.access_detector else None

    def _list_consumers(self) -> list[EventConsumer]:
        return [*self._detector_set.detectors, *self._consumers]

    def _find_call_accounting(self) -> CallAccounting | None:
        return next(filter(None, (consumer.call_accounting for consumer in self._list_consumers())), None)

    def _drain_buffer(self) -> list[Verdict]:
        """Also runs a scoring round if enough calls or events are unscored."""
        if not len(self._buffer):
            return []
        self._deliver_buffer()
        event_count = self._unscored_events + len(self.process_table.ended_slots)
        if self._unscored_calls >= self._buffer.capacity or event_count >= _EVENTS_PER_ROUND:
            return self._run_scoring_round()
        return []

    def _deliver_buffer(self) -> None:
        if len(self._buffer):
            events = self.process_table.group(self._buffer.read())
            self._count_events(events)
            self._dispatch(events)
            self._evict_threads()

    def _count_events(self, events: GroupedEvents) -> None:
        self._activity.reserve(len(self.process_table.owners))
        if len(events.calls.slots):
            is_out_of_vocabulary = self._detector_set.find_out_of_vocabulary(events.calls.calls)
            self._activity.add_calls(events.calls, is_out_of_vocabulary)
            self._unscored_calls += len(events.calls.calls)
            if is_out_of_vocabulary is not None:
                self.statistics.out_of_vocabulary_calls += int(is_out_of_vocabulary.sum())
        for event_type, typed_events in list(events.by_type.items()):
            if is_registered(event_type):
                self.statistics.events += len(typed_events)
                self._unscored_events += len(typed_events)
            else:
                self.statistics.unknown_events += len(events.by_type.pop(event_type))

    def _dispatch(self, events: GroupedEvents) -> None:
        """The policy's allow rules apply to detectors, and not to other consumers."""
        self._context.policy = self.policy = self.policy.remove_expired(time.time())
        coverage = self._coverage.add_events(self.process_table.input_name, events)
        baseline = self._detector_set.access_detector
        has_targets = baseline and baseline.has_targets and coverage.has_targets
        self._context.is_calls_exempt = baseline.is_calls_exempt if baseline and has_targets else None
        self._context.threshold = score_to_evidence(self.policy.threshold)
        self._detector_set.dispatch(events, self._last_input_time)
        for consumer in self._consumers:
            if events.has_any(consumer.event_types):
                consumer.process_events(replace(events, owners=self.process_table.owners), self._last_input_time)

    def _evict_threads(self) -> None:
        """Past `max_threads`, frees the state of some threads. A process without any gets its verdict early."""
        if len(self.process_table) > self._max_threads:
            excess = len(self.process_table) - self._max_threads * 7 // 8  # with headroom, so that eviction is rare
            for slot in self._activity.select_slots_to_evict(excess):
                self.process_table.evict_thread(slot)
            self.statistics.evicted_threads += excess

    def _run_scoring_round(self, now: float = 0.0) -> list[Verdict]:
        self._collect_scores(np.array(self.process_table.ended_slots, np.intp), now)
        if not self.process_table.ended_slots:
            return []
        return self._finalize_processes(self.process_table.release_ended_threads())

    def _collect_scores(self, ended_slots: Indexes, now: float) -> None:
        self._unscored_calls = self._unscored_events = 0
        self._context.threshold = score_to_evidence(self.policy.threshold)
        self._context.report_all_scores = self.report_all_verdicts
        events = GroupedEvents(ended_slots=ended_slots, owners=self.process_table.owners)
        for consumer in self._list_consumers():
            consumer.process_events(events, now)
        self._detector_set.collect_scores(now)
        if len(ended_slots):
            self._activity.end_threads(ended_slots)

    def _finalize_processes(self, processes: list[Process]) -> list[Verdict]:
        verdicts = self._build_verdicts(processes, self._activity.pop_totals, final=True)
        self.statistics.repeated_verdicts += sum(verdict.process.has_final_verdict for verdict in verdicts)
        self._detector_set.release_processes(processes)
        for consumer in self._consumers:
            consumer.release_processes(processes)
        return verdicts

    def _build_verdicts(
        self, processes: list[Process], get_totals: Callable[[Process], CallTotals], *, final: bool
    ) -> list[Verdict]:
        """A process gets no verdict if no detector has had anything to score."""
        bundle = self.bundle
        classifier = bundle.classifier if bundle else None
        verdicts = []
        for process in processes:
            calls = get_totals(process)
            scores = self._detector_set.read_scores(process)
            is_covered = bundle or not self._coverage.inputs[process.input_name].is_blind
            if (is_covered and calls.total) or any(score.event_count for score in scores):
                verdicts.append(build_verdict(process, calls, scores, classifier, self.policy, final=final))
        for consumer in self._consumers:
            consumer.observe_verdicts(verdicts, self._last_input_time)
        return verdicts
