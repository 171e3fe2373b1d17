"""Reads calls from files, directories and standard input."""

import gzip
import io
import logging
import os
import re
import select
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import cast

from callwarden import limits
from callwarden.errors import InputError, raise_error
from callwarden.events.batch import Batch
from callwarden.sources.parsers import NoCallsError, read_input
from callwarden.sources.parsers.base import Chunks, ParserOptions

log = logging.getLogger(__name__)

# The read timeout of every source. Wake-ups dominate an idle daemon's CPU use, so this is the longest interval
# that still reports a finding within a quarter of a second.
TICK_SECONDS = 0.2
# Parsing a block has a fixed cost, and its memory grows with its size. No chunk may hold a line that is over the limit.
_READ_BYTES = limits.LINE_BYTES // 2


def decompress_if_gzip(file: io.BufferedReader) -> io.BufferedIOBase:
    return gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file


def _read_chunks(file: io.BufferedReader) -> Chunks:
    def has_timed_out() -> bool:
        return not file.seekable() and not select.select([file], [], [], TICK_SECONDS)[0]

    while has_timed_out():
        yield b""
    content = decompress_if_gzip(file)
    while chunk := content.read1(_READ_BYTES):
        yield chunk
        while content is file and has_timed_out():
            yield b""


def format_path(path: Path) -> str:
    """Returns `path` as text, even if its bytes are not UTF-8."""
    return os.fsencode(path).decode(errors="replace")


def walk_files(directory: Path) -> Iterator[Path]:
    """Yields files recursively, in natural sort order. Hidden files and symlinks to directories are skipped."""

    def get_natural_sort_key(entry: os.DirEntry[str]) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), entry.name)

    try:
        entries = sorted(os.scandir(directory), key=get_natural_sort_key)
    except OSError as error:
        raise InputError(f"{directory}: {error.strerror}") from error
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from walk_files(Path(entry.path))
        elif entry.is_file():
            yield Path(entry.path)


@contextmanager
def open_input(path: Path) -> Iterator[io.BufferedReader]:
    """The path `-` is standard input. A failure to read or decompress it becomes an InputError."""
    name = format_path(path)
    try:
        with nullcontext(cast(io.BufferedReader, sys.stdin.buffer)) if name == "-" else path.open("rb") as file:
            yield file
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{name} is a damaged gzip file: {error}") from error
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from error


def read_file(path: Path, options: ParserOptions) -> Iterator[Batch]:
    with open_input(path) as file:
        yield from read_input(format_path(path), _read_chunks(file), options)


def _read_directory(directory: Path, options: ParserOptions, on_error: Callable[[InputError], None]) -> Iterator[Batch]:
    """Files without calls are skipped with a warning, unless no file has calls."""
    file_count = 0
    skipped: list[NoCallsError] = []
    for path in walk_files(directory):
        file_count += 1
        try:
            yield from read_file(path, options)
        except NoCallsError as error:
            skipped.append(error)
        except InputError as error:
            on_error(error)
    if len(skipped) == file_count:
        raise NoCallsError(f"no file in {directory} has calls" + (f" ({skipped[0]})" if skipped else ""))
    for skip_error in skipped:
        log.warning("skipped: %s", skip_error)


def read_inputs(
    paths: Iterable[Path], options: ParserOptions, on_error: Callable[[InputError], None] = raise_error
) -> Iterator[Batch]:
    """Yields the batches of each input in turn. If `on_error` returns, reading continues with the next file."""
    for path in paths:
        try:
            yield from (_read_directory(path, options, on_error) if path.is_dir() else read_file(path, options))
        except InputError as error:
            on_error(error)
