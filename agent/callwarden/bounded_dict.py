"""Limits the size of a dict whose keys are in the order in which they were last set."""

from collections import OrderedDict
from typing import TypeVar

_KeyT = TypeVar("_KeyT")
_ValueT = TypeVar("_ValueT")


def set_bounded(entries: OrderedDict[_KeyT, _ValueT], key: _KeyT, value: _ValueT, max_size: int) -> None:
    """Past `max_size`, evicts the key that was set least recently."""
    entries[key] = value
    entries.move_to_end(key)
    if len(entries) > max_size:
        entries.popitem(last=False)
