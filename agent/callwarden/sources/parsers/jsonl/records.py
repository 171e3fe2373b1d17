"""Parses lines of JSON, and reads the fields of the objects."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any

import orjson

from callwarden.sources.parsers.jsonl.dialects import ENVELOPE_KEY, Dialect
from callwarden.text_cache import TextCache

Record = dict[str, Any]
KeyPath = tuple[str, ...]

# Finding the keys that a block has is faster than looking for absent ones, if its objects are this small.
_MAX_KEYS_TO_COLLECT = 8
_EMPTY_RECORD: Record = {}
_PREFIXED_OBJECT = re.compile(rb'(?:[^{"]{1,256}:|\d{4}-\d\d-\d\dT\S{8,32}(?: std(?:out|err) F)?) \{')


def parse_records(block: bytes) -> tuple[list[Record], int]:
    """Returns the objects, and the count of other lines that are not blank."""
    # One array parses faster than its lines. A line break is not valid inside a string, so none is joined.
    with suppress(orjson.JSONDecodeError):
        elements = block.replace(b"\n", b"\n,")
        values = orjson.loads(b"[%s]" % memoryview(elements)[:-1])
        if len(values) == len(elements) - len(block):  # the count of lines
            return _select_objects(values)
    return _select_objects([_parse_line(line) for line in block.split(b"\n")[:-1] if line.strip()])


def _select_objects(values: list[Any]) -> tuple[list[Record], int]:
    if set(map(type, values)) <= {dict}:
        return values, 0
    records = [value for value in values if type(value) is dict]
    return records, len(values) - len(records)


class ContextCache:
    """Parses lines that start with their time and end with their arguments. What lies between is their context.

    A thread repeats its contexts. If `is_sufficient` holds for a context and its line, later lines with that context
    are not parsed.
    """

    def __init__(self, arguments_marker: bytes, is_sufficient: Callable[[Record, Record], bool]) -> None:
        self._marker = arguments_marker
        self._is_sufficient = is_sufficient
        self._contexts = TextCache[bytes, Record]()  # an empty record means that the line is needed

    def parse_records(self, block: bytes) -> tuple[list[Record], int]:
        marker = self._marker
        get_context = self._contexts.get
        values = []
        for line in block.split(b"\n"):
            text = line[line.find(b",") + 1 : line.rfind(marker)]
            if context := get_context(text):
                values.append(context)
            elif line and not line.isspace():
                values.append(record := _parse_line(line))
                if context is None and type(record) is dict and marker in line:
                    context = _parse_line(b"{%s}" % text)
                    is_usable = context is not None and self._is_sufficient(context, record)
                    self._contexts.add(text, context if is_usable else _EMPTY_RECORD, len(text) // 2)
        return _select_objects(values)


def _parse_line(line: bytes) -> Any:
    """The object may follow a syslog header, a tag such as `@cee: `, or a container runtime's time and stream."""
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        prefix = _PREFIXED_OBJECT.match(line)
        return _parse_line(line[prefix.end() - 1 :]) if prefix else None


def open_envelopes(records: list[Record], dialect: Dialect) -> list[Record]:
    for record in records if dialect.envelopes else ():
        for name in dialect.envelopes:
            if type(content := record.get(name)) is dict:
                record.update(content)
                record[ENVELOPE_KEY] = name
                break
    return records


def get_value(value: Any, path: KeyPath) -> Any:
    """A step that is a number indexes an array."""
    for step in path:
        if type(value) is dict:
            value = value.get(step)
        elif type(value) is list and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value


def split_key(key: str, dialect: Dialect) -> list[KeyPath]:
    """Returns the path of each alternative."""
    return [(each,) if dialect.has_flat_keys else tuple(each.split(".")) for each in key.split("|")]


class FieldReader:
    def __init__(self, paths_by_field: dict[str, list[KeyPath]]) -> None:
        self.paths_by_field = paths_by_field
        self._plain_keys = {name: paths[0][0] for name, paths in paths_by_field.items() if len(sum(paths, ())) == 1}

    def get(self, record: Record, field_name: str) -> Any:
        if key := self._plain_keys.get(field_name):
            return record.get(key)
        for path in self.paths_by_field.get(field_name, ()):
            if (value := record.get(path[0]) if len(path) == 1 else get_value(record, path)) is not None:
                return value
        return None

    def build_getter(self, *field_names: str) -> Callable[[Record], Iterable[Any]]:
        """Returns a function from a record to the values of these fields."""
        if all(name in self._plain_keys for name in field_names):
            keys = [self._plain_keys[name] for name in field_names]
            return lambda record: map(record.get, keys)
        return lambda record: [self.get(record, name) for name in field_names]

    def get_columns(self, records: Sequence[Record], field_names: Iterable[str]) -> dict[str, list[Any]]:
        """Leaves out a field that no record has."""
        is_small = bool(records) and len(records[0]) <= _MAX_KEYS_TO_COLLECT
        present_keys = set[str]().union(*records) if is_small else None
        columns = {}
        for name in field_names:
            paths = self.paths_by_field.get(name, [])
            paths = [path for path in paths if present_keys is None or path[0] in present_keys]
            column = _get_column(records, paths[0]) if paths else []
            for path in paths[1:]:
                if None in column:
                    pairs = zip(column, _get_column(records, path), strict=True)
                    column = [other if value is None else value for value, other in pairs]
            if column and (column[0] is not None or column.count(None) < len(column)):
                columns[name] = column
        return columns


def _get_column(records: Sequence[Record], path: KeyPath) -> list[Any]:
    values: Iterable[Any] = records
    for step in path[:-1]:
        values = map(dict.get, values, repeat(step), repeat(_EMPTY_RECORD))
    try:
        return list(map(dict.get, values, repeat(path[-1])))
    except TypeError:  # a step leads to something other than an object
        return [get_value(record, path) for record in records]
