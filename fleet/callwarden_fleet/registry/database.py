"""Opens the registry."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from callwarden.errors import StorageError
from callwarden_fleet.registry.migrations import upgrade_schema

FILE_NAME = "registry.db"
_BUSY_TIMEOUT_SECONDS = 30
# Errors that are caused by the disk or by another process, and not by the file's content.
_ENVIRONMENT_ERROR_CODES = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_CANTOPEN)


class Database(sqlite3.Connection):
    def __init__(self, path: Path) -> None:
        if not path.exists():
            path.touch(0o600)
        super().__init__(path, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level="IMMEDIATE")
        self.row_factory = sqlite3.Row
        self.path = path
        self._inode = path.stat().st_ino

    def execute(self, query: str, values: Any = (), /) -> sqlite3.Cursor:
        try:
            return super().execute(query, values)
        except UnicodeDecodeError as error:  # SQLite's message quotes the damaged bytes
            raise sqlite3.DatabaseError("its schema is malformed") from error

    def check_file_identity(self) -> None:
        """A process that kept writing to a deleted or replaced file would lose all that it receives."""
        if not self.path.exists() or self.path.stat().st_ino != self._inode:
            raise StorageError(f"{self.path} has been deleted or replaced: start this command again")


@contextmanager
def open_registry(fleet_directory: Path) -> Iterator[Database]:
    """Several processes may have it open. Callers make their changes inside `with database:`."""
    try:
        with closing(Database(fleet_directory / FILE_NAME)) as database:
            with detect_corruption("sqlite_schema"):
                upgrade_schema(database)
            yield database
    except sqlite3.Error as error:
        raise StorageError(describe_error(fleet_directory, error)) from error


def describe_error(fleet_directory: Path, error: sqlite3.Error) -> str:
    message = f"cannot use the registry {fleet_directory / FILE_NAME}: {error}"
    if getattr(error, "sqlite_errorcode", None) in _ENVIRONMENT_ERROR_CODES:
        return message
    return f"{message}; if it is damaged, run `callwarden fleet repair`"


@contextmanager
def detect_corruption(source: str) -> Iterator[None]:
    """Converts the errors that come from decoding a damaged row."""
    try:
        yield
    except (IndexError, TypeError, ValueError) as error:
        raise sqlite3.DatabaseError(f"a row of {source} is invalid: {error}") from error


def query_rows[R](database: Database, row_type: type[R], query: str, *values: object) -> list[R]:
    """Returns the rows as `row_type`. SQLite itself does not notice a value whose type is damaged."""
    with detect_corruption(f"the result of `{query}`"):
        return [msgspec.convert(tuple(row), row_type) for row in database.execute(query, values)]


@contextmanager
def read_snapshot(database: Database) -> Iterator[None]:
    """The queries of the block see one state of the registry. It may be inside a transaction."""
    database.execute("SAVEPOINT snapshot")
    try:
        yield
    finally:
        database.execute("RELEASE snapshot")


@contextmanager
def lock_for_update(database: Database) -> Iterator[None]:
    """A transaction that holds the write lock from its start, so that what it reads cannot change."""
    with database:
        database.execute("BEGIN IMMEDIATE")
        yield
