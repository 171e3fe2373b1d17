"""Finds the dialect of a log, or else the keys of an application's own objects."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

import orjson

from callwarden.errors import InputError
from callwarden.sources.parsers.jsonl.dialects import DIALECTS, FIELDS, Dialect
from callwarden.sources.parsers.jsonl.records import FieldReader, KeyPath, Record, get_value, open_envelopes, split_key

GENERIC = Dialect("JSON Lines", (), {})
# The usual keys of each field, in order of preference, in lower case and without underscores and dots.
_USUAL_KEYS = {name: (name,) for name in FIELDS} | {
    "call": ("call", "eventname", "syscall", "syscallname", "api", "apiname", "function", "name"),
    "pid": ("pid", "hostprocessid", "processid", "processpid", "procpid", "tgid"),
    "tid": ("tid", "hostthreadid", "threadid"),
    "program": ("program", "exe", "executable"),
    "parent": ("parent", "ppid"),
    "user": ("user", "uid"),
    "directory": ("directory", "cwd"),
    "time": ("time", "timestamp"),
    "arguments": ("arguments", "args"),
    "result": ("result", "ret", "returnvalue"),
}
_NESTED_FIELDS = ("call", "pid", "tid", "program")
_OTHER_PROCESS = re.compile(r"parent|ancestor|target|child|arg|data")
_PROCESS_KEY = re.compile(r"pid|proc|task\.")
# An application's log of messages has one of these. Its `name` is that of the logger.
_MESSAGE_KEYS = ("msg", "message", "level")
_MAX_DEPTH = 4
# The keys under which Docker, log shippers, Elasticsearch and Splunk store another program's line.
_WRAPPER_KEYS = ("log", "message", "_source", "_raw")


def select_dialect(records: list[Record], overrides: Mapping[str, str]) -> tuple[Dialect, FieldReader]:
    """`overrides` are the values of --field."""
    dialect, records = _find_dialect(records)
    if dialect is GENERIC and not overrides:
        _check_wrapper_keys(records)
    paths = {name: split_key(key, dialect) for name, key in dialect.keys.items()}
    sample_paths = {".".join(path): path for record in records for path in _list_paths(record)}
    paths |= {name: [sample_paths.get(key, (key,)), tuple(key.split("."))] for name, key in overrides.items()}
    if dialect is GENERIC:
        paths = _find_usual_keys(sample_paths, paths)
    fields = FieldReader(paths)
    if dialect.call_advice and all(fields.get(record, "call") is None for record in records):
        raise InputError(f"no key holds the call: {dialect.call_advice}")
    if records and "pid" in paths and all(fields.get(record, "pid") is None for record in records):
        advice = dialect.pid_advice
        if dialect is GENERIC and "pid" not in overrides and not _has_process_key(sample_paths):
            advice += ", or if the log is of one process, name only its calls with --field call=KEY"
        raise InputError(f"no key holds the pid (found {_list_examples(sample_paths)}): {advice}")
    return dialect, fields


def _find_dialect(records: list[Record]) -> tuple[Dialect, list[Record]]:
    """Also returns the records with that dialect's envelopes opened."""
    for dialect in DIALECTS:
        opened_records = open_envelopes([record.copy() for record in records], dialect)
        if any(_has_signature(record, dialect) for record in opened_records):
            return dialect, opened_records
    return GENERIC, records


def _check_wrapper_keys(records: list[Record]) -> None:
    """Raises InputError if the records wrap those of a dialect, of which the usual keys would find only a part."""
    for key in _WRAPPER_KEYS:
        contents = [_parse_content(record[key]) for record in records if key in record]
        dialect, _ = _find_dialect([content for content in contents if type(content) is dict])
        if dialect is not GENERIC:
            raise InputError(
                f"its key {key} wraps the output of {dialect.name}: give the output of `jq -rc .{key} FILE`"
            )


def _parse_content(value: object) -> object:
    if type(value) is str:
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(value)
    return value


def _has_signature(record: Record, dialect: Dialect) -> bool:
    return all(
        any(get_value(record, path) is not None for path in split_key(key, dialect)) for key in dialect.signature
    )


def _list_paths(record: Record, prefix: KeyPath = ()) -> Iterator[KeyPath]:
    """Yields the paths of the values that are not objects."""
    for key, value in record.items():
        if type(value) is not dict:
            yield (*prefix, key)
        elif len(prefix) < _MAX_DEPTH:
            yield from _list_paths(value, (*prefix, key))


def _list_examples(sample_paths: Mapping[str, KeyPath]) -> str:
    return ", ".join(key[:40] for key in list(sample_paths)[:8]) or "no keys"


def _simplify_key(key: str) -> str:
    return key.lower().replace("_", "").replace(".", "")


def _find_usual_keys(sample_paths: Mapping[str, KeyPath], given: dict[str, list[KeyPath]]) -> dict[str, list[KeyPath]]:
    found = {name: path for name in FIELDS if name not in given and (path := _find_key(name, sample_paths))}
    if "pid" not in found and "pid" not in given and "tid" in found:
        found["pid"] = found["tid"]
    has_pid = "pid" in found or "pid" in given
    call_key = _simplify_key(".".join(found.get("call", ())))
    # Any JSON may have a key `name`.
    if call_key == "name" and (not has_pid or any(key in sample_paths for key in _MESSAGE_KEYS)):
        del found["call"]
    if sample_paths and {"call", "program", "operation"}.isdisjoint([*found, *given]):
        examples = _list_examples(sample_paths)
        raise InputError(f"no usual key holds the call (found {examples}): if one does, name it with --field call=KEY")
    paths = {name: [found.get(name, (name,))] for name in FIELDS} | given
    is_flat = all(len(path) == 1 or path[0] in _USUAL_KEYS["arguments"] for path in sample_paths.values())
    if not (has_pid or _has_process_key(sample_paths)) and (is_flat or call_key == "call" or "call" in given):
        del paths["pid"]  # the log is of a single process
    return paths


def _has_process_key(sample_paths: Mapping[str, KeyPath]) -> bool:
    """An argument may name another process."""
    own_keys = (key for key, path in sample_paths.items() if path[0] not in _USUAL_KEYS["arguments"])
    return any(_PROCESS_KEY.search(key.lower()) for key in own_keys)


def _find_key(field_name: str, sample_paths: Mapping[str, KeyPath]) -> KeyPath | None:
    """A key at the top is preferred. A nested one is taken only if it is the only match."""
    usual_keys = _USUAL_KEYS[field_name]
    by_whole_key = {_simplify_key(key): path for key, path in sample_paths.items()}
    whole_key = next((key for key in usual_keys if key in by_whole_key), None)
    if (whole_key and whole_key != "name") or field_name not in _NESTED_FIELDS:
        return by_whole_key[whole_key] if whole_key else None
    nested_paths = [
        path
        for key, path in sample_paths.items()
        if len(path) > 1 and _simplify_key(path[-1]) in usual_keys and path[-1].lower() != "name"
        if not _OTHER_PROCESS.search(key.lower().rpartition(".")[0]) or field_name == "call"
    ]
    if len(nested_paths) == 1:
        return nested_paths[0]
    return by_whole_key[whole_key] if whole_key and not nested_paths else None
