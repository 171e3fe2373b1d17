"""The accesses of a baseline sample: one example of each template, and whether it needs a review."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from callwarden.detection.access.generalization import can_generalize
from callwarden.detection.access.templates import get_program_template, get_template, is_ignored
from callwarden.events.accesses import Access, AccessNote, Operation
from callwarden.events.batch import Batch, BatchBuilder, pack_thread_key
from callwarden.events.grouped import ProcessEvent
from callwarden.events.process import Process, ProcessTree
from callwarden.events.types import Event, Exec, Exit
from callwarden.protocol.detections import RULES, Detection, Severity

# These bound a device's sample to about 6 MiB of memory.
MAX_ACCESSES = 8192
_MAX_GROUP_SIZE = 72  # enough for a directory or a port to become a pattern
_MAX_DIGESTS = 4
# What a process tree does within this long of an alert belongs to that alert.
ALERT_SECONDS = 600.0
_MAX_ENTRIES_PER_TREE = 256


class AccessKey(NamedTuple):
    """All but the operation are templates."""

    service: str
    program: str
    operation: str
    target: str


class AlertKey(NamedTuple):
    service: str
    rule: str
    target: str


@dataclass(slots=True)
class SampledAccess:
    service: str
    program: str | None
    access: Access  # the first with its key
    last_time: float
    rules: tuple[str, ...] = ()  # that it matched, at any severity
    alert: AlertKey | None = None  # that it belongs to; None if it needs no review
    is_alert: bool = False  # it raised that alert
    digests: tuple[str, ...] = ()

    @property
    def key(self) -> AccessKey:
        return _get_key(self.service, self.program, self.access)


@dataclass(slots=True)
class _TreeActivity:
    entries: deque[SampledAccess] = field(default_factory=lambda: deque(maxlen=_MAX_ENTRIES_PER_TREE))
    alert: AlertKey | None = None
    alert_time: float = 0.0


class AccessSample:
    """When it is full, the service with the most entries gives up its newest, so that no service is crowded out."""

    def __init__(self, max_accesses: int = MAX_ACCESSES) -> None:
        self.entries: dict[AccessKey, SampledAccess] = {}
        self.change_count = 0
        self.dropped_count = 0
        self._max_accesses = max_accesses
        self._group_sizes: Counter[tuple[str, ...]] = Counter()
        self._service_keys: dict[str, list[AccessKey]] = {}
        self._trees: WeakKeyDictionary[ProcessTree, _TreeActivity] = WeakKeyDictionary()
        self._access_count = 0  # the clock of a source that has no times
        self._time = 0.0  # of the latest access

    def add_event(self, event: ProcessEvent[Access]) -> None:
        access = event.event
        self._access_count += 1
        if is_ignored(access):
            return
        time = access.time or float(self._access_count)
        self._time = time
        key = _get_key(event.lineage.service, event.program, access)
        if (entry := self.entries.get(key)) is None:
            example = replace(access, time=time, command_line=None)
            if entry := self._add_entry(key, SampledAccess(event.lineage.service, event.program, example, time)):
                activity = self._get_activity(event.lineage.tree)
                activity.entries.append(entry)
                entry.alert = activity.alert if abs(time - activity.alert_time) < ALERT_SECONDS else None
        if entry:
            entry.last_time = time
            if event.silenced_rules:  # the next baseline must silence them too
                entry.rules = tuple(sorted({*entry.rules, *event.silenced_rules}))
            if access.operation == Operation.EXEC and access.detail and access.detail not in entry.digests:
                entry.digests = (*entry.digests, access.detail)[:_MAX_DIGESTS]
                self.change_count += 1
        if event.detections:
            self._add_detections(event, key, entry, time)

    def add_alert(self, process: Process, rule: str) -> AlertKey:
        """Marks the accesses of a process's tree after any detector's alert. Returns the alert that they belong to."""
        activity = self._get_activity(process.lineage.tree)
        if not activity.alert or abs(self._time - activity.alert_time) >= ALERT_SECONDS:
            service = get_program_template(process.lineage.service)
            activity.alert = AlertKey(service, rule, get_program_template(process.program))
        self._mark_recent_entries(activity, self._time)
        return activity.alert

    def import_events(self, batch: Batch) -> None:
        """Adds what `export_entries` has written."""
        start = Exec("")
        access = None
        for event in batch.events:
            if isinstance(event, Exec):
                start = event
            elif isinstance(event, Access):
                access = event
            elif isinstance(event, AccessNote) and access:
                service = start.service or ""
                entry = SampledAccess(service, start.program or None, access, event.last_time, tuple(event.rules))
                entry.alert = AlertKey(*event.alert) if event.alert else None
                entry.is_alert = event.is_alert
                entry.digests = tuple(event.digests)
                self._add_entry(_get_key(service, start.program, access), entry)

    def _get_activity(self, tree: ProcessTree) -> _TreeActivity:
        return self._trees.get(tree) or self._trees.setdefault(tree, _TreeActivity())

    def _add_detections(
        self, event: ProcessEvent[Access], key: AccessKey, entry: SampledAccess | None, time: float
    ) -> None:
        detections: tuple[Detection, ...] = event.detections
        if entry:
            entry.rules = tuple(sorted({*entry.rules, *(each.rule for each in detections if each.detector == RULES)}))
        strongest = max(detections, key=lambda detection: detection.severity or 0)
        if (strongest.severity or 0) < Severity.MEDIUM:
            return
        activity = self._get_activity(event.lineage.tree)
        # Generated names differ at each run, so a path is identified by its directory.
        subject = key.target.rpartition("/")[0] if key.target.startswith("/tmp/") else key.target
        activity.alert = AlertKey(key.service, strongest.rule, subject)
        if entry and not entry.is_alert:
            entry.alert = activity.alert
            entry.is_alert = True
            self.change_count += 1
        self._mark_recent_entries(activity, time)

    def _mark_recent_entries(self, activity: _TreeActivity, time: float) -> None:
        activity.alert_time = time
        while activity.entries:
            earlier = activity.entries.pop()
            if not earlier.alert and abs(time - (earlier.access.time or 0)) < ALERT_SECONDS:
                earlier.alert = activity.alert
                self.change_count += 1

    def _add_entry(self, key: AccessKey, entry: SampledAccess) -> SampledAccess | None:
        is_group_full = self._group_sizes[get_group_key(key)] >= _MAX_GROUP_SIZE
        if key in self.entries or (is_group_full and can_generalize(key.operation, key.target)):
            return None
        keys = self._service_keys.get(key.service, [])
        if len(self.entries) >= self._max_accesses:
            self.dropped_count += 1
            largest = max(self._service_keys.values(), key=len)
            if len(largest) <= len(keys) + 1:
                return None
            self._remove_entry(largest.pop())
        self._service_keys.setdefault(key.service, keys).append(key)
        self._group_sizes[get_group_key(key)] += 1
        self.entries[key] = entry
        self.change_count += 1
        return entry

    def _remove_entry(self, key: AccessKey) -> None:
        del self.entries[key]
        group_key = get_group_key(key)
        self._group_sizes[group_key] -= 1
        if not self._group_sizes[group_key]:
            del self._group_sizes[group_key]


def export_entries(entries: Iterable[SampledAccess], batch: BatchBuilder, first_pid: int) -> None:
    """Adds one process for each service and program."""
    processes: dict[tuple[str, str | None], list[Event]] = {}
    for entry in entries:
        start: list[Event] = [Exec(entry.program or "", service=entry.service)]
        alert = list(entry.alert or ())
        note = AccessNote(entry.last_time, list(entry.rules), alert, entry.is_alert, list(entry.digests))
        processes.setdefault((entry.service, entry.program), start).extend((entry.access, note))
    for pid, events in enumerate(processes.values(), first_pid):
        for event in (*events, Exit()):
            batch.add_event(pack_thread_key(pid, pid), event)


def _get_key(service: str, program: str | None, access: Access) -> AccessKey:
    return AccessKey(
        get_program_template(service), get_program_template(program), access.operation, get_template(access)
    )


def get_group_key(key: AccessKey) -> tuple[str, ...]:
    """Paths are grouped by their directory, and endpoints by their port."""
    group = key.target.rpartition("/")[0] if "/" in key.target else key.target.rpartition(":")[2]
    return *key[:3], group
