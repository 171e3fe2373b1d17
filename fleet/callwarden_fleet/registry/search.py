"""Filters, orders, groups and counts findings."""

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import compress, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from callwarden.errors import SettingError
from callwarden.protocol.ocsf import Severity
from callwarden_fleet.registry import audit, devices, findings
from callwarden_fleet.registry.database import Database
from callwarden_fleet.registry.summaries import SEPARATOR, normalize_value
from callwarden_fleet.registry.summary_table import Rows, SummaryTable

_MAX_SEARCH_WORDS = 8
_SEARCHED_COLUMNS = ("keywords", "programs", "device", "targets")
_UID_LENGTH = 36
_SEVERITY_SLOT_COUNT = max(Severity) + 1
# More than any time, so that severity and time make one sort key.
_SEVERITY_WEIGHT = 1e10


@dataclass(frozen=True)
class FindingQuery:
    """A finding must meet every condition. A text matches any part of a value, or in double quotes a whole one."""

    device: str | None = None
    group: str | None = None  # of devices
    program: str | None = None
    target: str | None = None
    text: str | None = None  # words, each of which must occur in some field
    statuses: tuple[str, ...] = ()  # empty for all
    min_severity: int | None = None
    since: float | None = None  # of the latest activity
    until: float | None = None
    group_id: int | None = None  # of a FindingGroup
    audit_entry_id: int | None = None

    def __post_init__(self) -> None:
        split_words(self.text or "")


@dataclass(frozen=True)
class GroupCounts:
    """Of the selected findings in one FindingGroup."""

    group_id: int
    finding_count: int
    device_count: int
    severity: Severity  # the highest
    updated_time: float  # the latest
    top_finding_id: int  # the latest of the highest severity


class DeviceCounts(NamedTuple):
    severity: int  # the highest
    finding_count: int


class Selection:
    """Some findings. Listings have the highest severity first, and within it the latest activity."""

    def __init__(self, table: SummaryTable, rows: Rows | None = None) -> None:
        self._table = table
        self._rows = table.list_rows() if rows is None else rows

    def __len__(self) -> int:
        return len(self._rows)

    def apply_query(self, database: Database, query: FindingQuery) -> Selection:
        """Texts are compared last, since they cost the most."""
        selection = self
        if query.device:
            selection = selection.filter_values("device", [query.device])
        if query.group:
            selection = selection.filter_values("device", devices.list_group_members(database, query.group))
        if query.group_id:
            selection = selection._filter(selection._read("kind") == query.group_id)
        if query.audit_entry_id:
            selection = selection.filter_ids(audit.list_entry_findings(database, query.audit_entry_id))
        if query.statuses:
            selection = selection.filter_values("status", query.statuses)
        if query.min_severity:
            selection = selection._filter(selection._read("severity") >= query.min_severity)
        if query.since is not None:
            selection = selection._filter(selection._read("updated") >= query.since)
        if query.until is not None:
            selection = selection._filter(selection._read("updated") < query.until)
        if query.program:
            selection = selection.filter_text("programs", query.program)
        if query.target:
            selection = selection.filter_text("targets", query.target)
        for word in split_words(query.text or ""):
            selection = selection._filter_word(database, word.rstrip(":;,") or word)  # as in a pasted reason
        return selection

    def filter_values(self, column: str, values: Iterable[str]) -> Selection:
        codes = self._read(column)
        known = self._table.codes[column]
        matching_codes = [known[value] for value in values if value in known]
        is_match = np.zeros(len(known), bool)
        is_match[matching_codes] = True
        return self._filter(is_match.take(codes))

    def filter_ids(self, finding_ids: list[int]) -> Selection:
        return self._filter(self._match_ids(finding_ids))

    def filter_text(self, column: str, text: str) -> Selection:
        return self._filter(self._match_text(column, text))

    def exclude_device(self, device_id: str) -> Selection:
        return self._filter(self._read("device") != self._table.codes["device"].get(device_id, -1))

    def filter_signatures(self, signatures: Iterable[int]) -> Selection:
        return self._filter(np.isin(self._read("signature"), np.fromiter(signatures, np.int64)))

    def filter_any(self, subsets: Iterable[Selection]) -> Selection:
        """Returns the union of `subsets`, each of which was filtered from this selection."""
        is_selected = np.zeros(self._rows.max(initial=0) + 1, bool)
        for subset in subsets:
            is_selected[subset._rows] = True
        return Selection(self._table, np.flatnonzero(is_selected))

    def list_ids(self, offset: int = 0, limit: int | None = None) -> list[int]:
        end = len(self) if limit is None else min(offset + limit, len(self))
        if offset >= end:
            return []
        keys = -self._compute_sort_keys()
        first_key, last_key = (np.partition(keys, index)[index] for index in (offset, end - 1))
        indexes = np.flatnonzero((keys >= first_key) & (keys <= last_key))
        ordered = indexes[np.lexsort((-indexes, keys[indexes]))]
        start = offset - np.count_nonzero(keys < first_key)
        return self._table.read_column("finding", self._rows[ordered[start : start + end - offset]]).tolist()

    def list_newest_ids(self, limit: int) -> list[int]:
        return self._table.read_column("finding", self._rows[::-1][:limit]).tolist()

    def sample_signatures(self, limit: int) -> tuple[dict[int, int], bool]:
        """Returns one finding's id for each signature, the newest first, and whether there are more than `limit`."""
        samples: dict[int, int] = {}
        remaining = self
        while len(remaining) and len(samples) < limit:
            newest = Selection(self._table, remaining._rows[: -4 * limit - 1 : -1])
            for signature, finding_id in zip(
                *(newest._read(name).tolist() for name in ("signature", "finding")), strict=True
            ):
                if len(samples) < limit:
                    samples.setdefault(signature, finding_id)
            remaining = remaining._filter(~np.isin(remaining._read("signature"), list(samples)))
        return samples, bool(len(remaining))

    def count_by_severity(self) -> dict[Severity, int]:
        """Returns the highest first."""
        counts = np.bincount(self._read("severity"), minlength=_SEVERITY_SLOT_COUNT)
        return {severity: int(counts[severity]) for severity in reversed(Severity)}

    def count_devices(self) -> int:
        return int(np.count_nonzero(np.bincount(self._read("device"))))

    def count_groups(self) -> int:
        return int(np.count_nonzero(np.bincount(self._read("kind"))))

    def count_by_device(self) -> dict[str, DeviceCounts]:
        codes = self._read("device")
        counts = np.bincount(codes)
        severities = _find_maximums(codes, self._read("severity"), len(counts))
        present = np.flatnonzero(counts)
        device_ids = self._table.codes["device"].texts
        entries = zip(present.tolist(), severities[present].tolist(), counts[present].tolist(), strict=True)
        return {device_ids[code]: DeviceCounts(severity, count) for code, severity, count in entries}

    def count_by_time(self, start: float, step: float, step_count: int) -> list[dict[Severity, int]]:
        """Returns the counts by severity for each interval of the latest activity."""
        times = self._read("updated")
        indexes = np.flatnonzero((times >= start) & (times < start + step * step_count))
        steps = np.minimum(((times[indexes] - start) / step).astype(np.intp), step_count - 1)
        severities = self._table.read_column("severity", self._rows[indexes])
        counts = np.bincount(steps * _SEVERITY_SLOT_COUNT + severities, minlength=step_count * _SEVERITY_SLOT_COUNT)
        return [{severity: row[severity] for severity in Severity} for row in counts.reshape(step_count, -1).tolist()]

    def list_groups(self, offset: int, limit: int) -> list[GroupCounts]:
        group_ids = self._read("kind")
        counts = np.bincount(group_ids)
        keys = self._compute_sort_keys()
        top_keys = _find_maximums(group_ids, keys, len(counts))
        severities = np.rint(top_keys / _SEVERITY_WEIGHT - 0.4).astype(int)
        times = _find_maximums(group_ids, self._read("updated"), len(counts))
        present = np.flatnonzero(counts)
        page = present[np.lexsort((-present, -times[present], -severities[present]))][offset : offset + limit]

        top_ids = np.zeros(len(counts), np.int64)
        top_indexes = np.flatnonzero(keys == top_keys.take(group_ids))
        top_ids[group_ids[top_indexes]] = self._table.read_column("finding", self._rows[top_indexes])
        positions = np.full(len(counts), len(page))  # the last row of `has_device` takes the other groups
        positions[page] = np.arange(len(page))
        device_codes = self._read("device")
        has_device = np.zeros((len(page) + 1, len(self._table.codes["device"])), bool)
        has_device[positions.take(group_ids), device_codes] = True
        device_counts = np.count_nonzero(has_device, axis=1).tolist()
        return [
            GroupCounts(
                each, int(counts[each]), device_count, Severity(severities[each]), times[each], int(top_ids[each])
            )
            for each, device_count in zip(page.tolist(), device_counts, strict=False)
        ]

    def _read(self, column: str) -> NDArray[Any]:
        return self._table.read_column(column, self._rows)

    def _filter(self, is_kept: NDArray[np.bool_]) -> Selection:
        return Selection(self._table, self._rows[is_kept])

    def _compute_sort_keys(self) -> NDArray[np.float64]:
        return self._read("severity") * _SEVERITY_WEIGHT + self._read("updated")

    def _match_ids(self, finding_ids: list[int]) -> NDArray[np.bool_]:
        return np.isin(self._read("finding"), finding_ids)

    def _filter_word(self, database: Database, word: str) -> Selection:
        is_match = np.zeros(len(self), bool)
        if len(word) == _UID_LENGTH:
            is_match = self._match_ids(findings.find_ids_by_uid(database, word))
        for column in _SEARCHED_COLUMNS:
            if is_match.any():
                is_match[~is_match] = self._filter(~is_match)._match_text(column, word)
            else:
                is_match = self._match_text(column, word)
        return self._filter(is_match)

    def _match_text(self, column: str, text: str) -> NDArray[np.bool_]:
        """Compares each distinct value among these findings once."""
        is_quoted = len(text) > 2 and text[0] == text[-1] == '"'
        needle = f"{SEPARATOR}{normalize_value(text[1:-1])}{SEPARATOR}" if is_quoted else normalize_value(text)
        codes = self._read(column)
        texts = self._table.codes[column].texts
        is_match = np.zeros(len(texts), bool)
        is_match[codes] = True
        values: Iterator[str] = compress(texts, is_match.tobytes())
        if column == "device":  # the only column that is not stored in the form for comparison
            values = map(f"{SEPARATOR}{{}}{SEPARATOR}".format, map(str.casefold, values))
        is_match[np.flatnonzero(is_match)] = np.fromiter(map(operator.contains, values, repeat(needle)), bool)
        return is_match.take(codes)


def split_words(text: str) -> list[str]:
    if len(words := text.split()) > _MAX_SEARCH_WORDS:
        raise SettingError(f"a search may have at most {_MAX_SEARCH_WORDS} words, not {len(words)}")
    return words


def select_findings(database: Database, query: FindingQuery) -> Selection:
    """Reads every summary first, so a process that searches repeatedly keeps a SummaryCache instead."""
    table = SummaryTable()
    table.update(database)
    return Selection(table).apply_query(database, query)


def _find_maximums(indexes: NDArray[Any], values: NDArray[Any], size: int) -> NDArray[Any]:
    maximums = np.zeros(size, values.dtype)
    np.maximum.at(maximums, indexes, values)
    return maximums
