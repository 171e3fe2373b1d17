"""Remembers what has been derived from a text, since logs repeat their lines and processes their paths."""

from typing import TypeVar

_KeyT = TypeVar("_KeyT")
_ValueT = TypeVar("_ValueT")
_MAX_ENTRIES = 2048
_MAX_TEXT_BYTES = 1024


class TextCache(dict[_KeyT, _ValueT]):
    """Read it as a dict. A full one is cleared, which costs less than keeping the order of use."""

    def add(self, key: _KeyT, value: _ValueT, text_length: int) -> _ValueT:
        if text_length <= _MAX_TEXT_BYTES:
            if len(self) >= _MAX_ENTRIES:
                self.clear()
            self[key] = value
        return value
