"""The rules and the detectors of one bundle, and the latest score that each has given to each process."""

import heapq
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from callwarden.detection.access.detector import AccessDetector
from callwarden.detection.detector import DetectorContext
from callwarden.detection.memo import MemoTable
from callwarden.detection.policy import Policy
from callwarden.detection.registry import create_detectors
from callwarden.detection.relocation.matching import KnownPrograms
from callwarden.detection.relocation.tracker import RelocationTracker
from callwarden.detection.rules.detector import RuleDetector
from callwarden.detection.score import ProcessScore
from callwarden.events.accesses import Access
from callwarden.events.grouped import GroupedEvents
from callwarden.events.process import Lineage, Process
from callwarden.events.vocabulary import TokenEncoder
from callwarden.model.bundle import Bundle

# `scan` asks for no interim verdicts, so a process's new explanations would otherwise accumulate until it ends.
_MAX_UNREPORTED = 256


class DetectorSet:
    def __init__(self, bundle: Bundle | None, rules: RuleDetector, context: DetectorContext) -> None:
        """Raises BundleError if a detector cannot run on this device."""
        self.bundle = bundle
        detectors = create_detectors(bundle, context) if bundle else []
        kinds = [spec.kind for spec in bundle.manifest.detectors] if bundle else []
        self._kinds = dict(zip(map(id, detectors), kinds, strict=True))
        self.detectors = [*detectors, rules]
        self.access_detector = next((each for each in self.detectors if isinstance(each, AccessDetector)), None)
        # It goes first, so that the others know which services have just started.
        self.detectors.sort(key=lambda detector: detector is not self.access_detector)
        known_programs = KnownPrograms(bundle) if bundle else None
        self.relocations = RelocationTracker(known_programs, context) if known_programs else None
        if self.relocations:
            self.detectors.insert(0, self.relocations)
        self._context = context
        self._encoder = TokenEncoder(context.vocabulary, bundle.calls) if bundle and bundle.calls else None
        self._scores: list[dict[Process, ProcessScore]] = [{} for _ in self.detectors]
        self._changed: dict[Process, None] = {}  # an ordered set
        self._memo_table: MemoTable | None = None
        self._memo_policy: Policy | None = None

    def find_out_of_vocabulary(self, calls: NDArray[np.uint16]) -> NDArray[np.bool_] | None:
        """Returns a mask, or None if no call is out of the bundle's vocabulary."""
        if self._encoder and (mask := self._encoder.find_out_of_vocabulary(calls)).any():
            return mask
        return None

    def dispatch(self, events: GroupedEvents, now: float) -> None:
        """Delivers the events that the policy does not exempt. A detector of accesses applies the scoped exceptions."""
        policy = self._context.policy
        if policy.allow:
            events = events.exclude_programs(policy.allows)
        if accesses := events.get_events(Access):
            self._context.access_memos = self._get_memo_table(policy).find_memos(accesses)
        for detector in self.detectors:
            if not events.has_any(detector.event_types):
                continue
            delivered = events
            if policy.scoped_exceptions and Access not in detector.event_types:
                is_exempt = partial(_is_exempt, policy, self._kinds[id(detector)])
                delivered = events.exclude_processes(is_exempt, self._context.process_table.owners)
            if self.relocations and Access not in detector.event_types:
                delivered = self.relocations.translate_programs(delivered)
            detector.process_events(delivered, now)
        self._context.access_memos = ()

    def collect_scores(self, now: float) -> None:
        for detector, scores in zip(self.detectors, self._scores, strict=True):
            for score in detector.collect_scores(now):
                previous = scores.get(score.process)
                if self._context.report_all_scores or _has_new_alert(score, previous):
                    self._changed[score.process] = None
                if previous and previous.new_explanations:
                    unreported = heapq.nlargest(_MAX_UNREPORTED, [*previous.new_explanations, *score.new_explanations])
                    score = replace(score, new_explanations=unreported)
                scores[score.process] = score

    def read_scores(self, process: Process) -> list[ProcessScore]:
        """Returns each detector's latest score. Its new explanations are returned only once."""
        latest = []
        for scores in self._scores:
            if score := scores.get(process):
                latest.append(score)
                if score.new_explanations:
                    scores[process] = replace(score, new_explanations=())
        return latest

    def pop_changed_processes(self) -> list[Process]:
        """Returns the processes that are due an interim verdict."""
        processes = list(self._changed)
        self._changed.clear()
        return processes

    def release_processes(self, processes: Sequence[Process]) -> None:
        for process in processes:
            self._changed.pop(process, None)
            for scores in self._scores:
                scores.pop(process, None)
        for detector in self.detectors:
            detector.release_processes(processes)

    def _get_memo_table(self, policy: Policy) -> MemoTable:
        if self._memo_table is None or policy is not self._memo_policy:
            self._memo_policy = policy
            baseline = self.access_detector
            is_directory_known = baseline.is_directory_known if baseline else lambda service, directory: True
            self._memo_table = MemoTable(policy.list_rules(), is_directory_known)
        return self._memo_table


def _is_exempt(policy: Policy, kind: str, program: str | None, lineage: Lineage) -> bool:
    return policy.allows_process(kind, program, lineage.service, lineage.parent_program)


def _has_new_alert(score: ProcessScore, previous: ProcessScore | None) -> bool:
    if not score.alert_count:
        return False
    if not previous or score.new_explanations:
        return True
    return (score.alert_count, score.explanation) != (previous.alert_count, previous.explanation)
