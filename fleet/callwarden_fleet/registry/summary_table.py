"""The table `summaries` as arrays in memory, in which any combination of filters takes one pass.

No set of SQL indexes answers all of them in order of severity without reading most rows of a large registry.
"""

import threading

import msgspec
import numpy as np
from numpy.typing import NDArray

from callwarden_fleet.registry.database import Database, detect_corruption, query_rows, read_snapshot

type Rows = NDArray[np.intp]

_NUMBER_TYPES = {
    "finding": np.int64,
    "kind": np.intp,
    "severity": np.int8,
    "updated": np.float64,
    "signature": np.int64,
}
_TEXT_COLUMNS = ("status", "device", "programs", "targets", "keywords")
_COLUMN_TYPES = _NUMBER_TYPES | dict.fromkeys(_TEXT_COLUMNS, np.int32)
_BATCH_SIZE = 50_000
# One JSON array for each column is faster to fetch than one tuple for each row.
_BATCH_QUERY = f"""
    SELECT max(version), {", ".join(f"json_group_array({name})" for name in _COLUMN_TYPES)}
    FROM (SELECT * FROM summaries WHERE version > ? ORDER BY version LIMIT ?)
"""
_MIN_RELOAD_VERSION_COUNT = 100_000


class TextCodes(dict[str, int]):
    """Numbers the distinct texts of a column."""

    def __init__(self) -> None:
        super().__init__()
        self.texts: list[str] = []  # by code

    def __missing__(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"{text!r} is not text")
        self[text] = len(self.texts)
        self.texts.append(text)
        return self[text]


class SummaryTable:
    """Rows are in the order of their findings' ids and never move, so other threads may read during an update."""

    def __init__(self) -> None:
        self.codes = {name: TextCodes() for name in _TEXT_COLUMNS}
        self._columns = {name: np.empty(0, dtype) for name, dtype in _COLUMN_TYPES.items()}
        self._is_present = np.empty(0, bool)  # False once the finding has been evicted
        self._evictions: set[tuple[str, int]] = set()
        self._version = 0
        self._loaded_version_count = 0

    @property
    def has_much_garbage(self) -> bool:
        """Evicted rows and replaced texts stay in memory."""
        return self._loaded_version_count > 2 * int(np.count_nonzero(self._is_present)) + _MIN_RELOAD_VERSION_COUNT

    def list_rows(self) -> Rows:
        return np.flatnonzero(self._is_present)

    def read_column(self, name: str, rows: Rows) -> NDArray[np.generic]:
        """A text column has the codes of `self.codes[name]`."""
        return self._columns[name].take(rows)

    def update(self, database: Database) -> None:
        """Reads the rows that have changed since the last call."""
        version = self._version
        batches = []
        with read_snapshot(database), detect_corruption("summaries"):
            while (row := database.execute(_BATCH_QUERY, [version, _BATCH_SIZE]).fetchone())[0] is not None:
                if row[0] <= version:
                    raise ValueError(f"version {row[0]} follows version {version}")
                version, *json_arrays = row
                batches.append(self._encode_columns(json_arrays))
        if batches:
            self._store_rows({name: np.concatenate([batch[name] for batch in batches]) for name in _COLUMN_TYPES})
            self._version = version
        self._apply_evictions(database)

    def _encode_columns(self, json_arrays: list[str]) -> dict[str, NDArray[np.generic]]:
        columns = map(msgspec.json.decode, json_arrays)
        return {
            name: np.fromiter(map(self.codes[name].__getitem__, values) if name in self.codes else values, dtype)
            for (name, dtype), values in zip(_COLUMN_TYPES.items(), columns, strict=True)
        }

    def _store_rows(self, changed: dict[str, NDArray[np.generic]]) -> None:
        """A new finding has a higher id than every stored one."""
        row_count = len(self._is_present)
        order = np.argsort(changed["finding"], kind="stable")
        rows = np.searchsorted(self._columns["finding"][:row_count], changed["finding"][order])
        is_new = rows == row_count
        new_count = int(np.count_nonzero(is_new))
        rows[is_new] += np.arange(new_count)
        for name, column in self._columns.items():
            if len(column) < row_count + new_count:
                column = self._columns[name] = np.pad(column, (0, new_count + (row_count + new_count) // 4))
            column[rows] = changed[name][order]
        self._is_present = np.pad(self._is_present, (0, new_count), constant_values=True)
        self._loaded_version_count += len(rows)

    def _apply_evictions(self, database: Database) -> None:
        evictions = set(query_rows(database, tuple[str, int], "SELECT device, finding FROM evictions"))
        row_count = len(self._is_present)
        for device_id, finding_id in evictions - self._evictions:
            is_of_device = self._columns["device"][:row_count] == self.codes["device"][device_id]
            self._is_present[is_of_device & (self._columns["finding"][:row_count] <= finding_id)] = False
        self._evictions = evictions


class SummaryCache:
    """Keeps one table up to date for several threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._table = SummaryTable()

    def read_table(self, database: Database) -> SummaryTable:
        with self._lock:
            if self._table.has_much_garbage:
                self._table = SummaryTable()
            self._table.update(database)
            return self._table
