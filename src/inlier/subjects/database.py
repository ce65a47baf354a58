"""A store's SQLite file: the connection pool, transactions, erasure and idempotency records."""

import logging
import os
import sqlite3
import time
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from inlier._schema.archive import ModelFileError
from inlier._utils.files import locked, open_connection, serialize_writes
from inlier.subjects.model import PerSubject
from inlier.subjects.stored_records import RECORD_PADDING, SQLiteRecordRepository, hash_key

_APPLICATION_ID = int.from_bytes(b"inlr")
_VERSION = 1
_LOCK_TIMEOUT_SECONDS = 3600  # another writer may be refitting a million subjects
_IDLE_CONNECTION_TIMEOUT_SECONDS = 5
_REQUEST_RETENTION_SECONDS = 24 * 3600
_STORE_SCHEMA = (
    # `generation` changes with `model`, and `changes` with every transaction that writes.
    "CREATE TABLE IF NOT EXISTS counters (generation INT, changes INT, subjects INT, repeated INT) STRICT",
    "CREATE TABLE IF NOT EXISTS parts (name TEXT PRIMARY KEY, content BLOB NOT NULL) STRICT",
    """CREATE TABLE IF NOT EXISTS subjects (
        id INTEGER PRIMARY KEY, key BLOB NOT NULL UNIQUE, loose_key BLOB NOT NULL,
        rows INTEGER NOT NULL, record BLOB NOT NULL
    ) STRICT""",
    "CREATE INDEX IF NOT EXISTS by_loose_key ON subjects (loose_key)",
    # The triggers maintain the counts, since COUNT(*) would scan the table.
    """CREATE TRIGGER IF NOT EXISTS enrolled AFTER INSERT ON subjects BEGIN
        UPDATE counters SET subjects = subjects + 1, repeated = repeated + (new.rows > 1); END""",
    """CREATE TRIGGER IF NOT EXISTS updated AFTER UPDATE ON subjects BEGIN
        UPDATE counters SET repeated = repeated + (new.rows > 1) - (old.rows > 1); END""",
    """CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON subjects BEGIN
        UPDATE counters SET subjects = subjects - 1, repeated = repeated - (old.rows > 1); END""",
    "INSERT INTO counters SELECT 0, 0, 0, 0 WHERE NOT EXISTS (SELECT * FROM counters)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {_VERSION}",
)
# Created on first use, so the file stays valid at its schema version.
_REQUESTS_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS requests (
        key BLOB NOT NULL UNIQUE, time REAL NOT NULL, status INTEGER NOT NULL, details BLOB
    ) STRICT""",
    "CREATE INDEX IF NOT EXISTS requests_by_time ON requests (time)",
    "CREATE INDEX IF NOT EXISTS requests_with_details ON requests (time) WHERE details IS NOT NULL",
)
_LOGGER = logging.getLogger("inlier.subjects")
_DATABASES: weakref.WeakSet[Database] = weakref.WeakSet()


class StoreReplacedError(OSError):
    """The store's file was deleted or replaced while it was open."""


def is_store(path: str | os.PathLike[str]) -> bool:
    """Check whether a file is a subject store.

    Parameters
    ----------
    path : str or path-like
        The file.

    Returns
    -------
    bool
        Whether it exists and is a store.

    Examples
    --------
    >>> from inlier.subjects import is_store
    >>> is_store("no such file")
    False
    """
    # Read through SQLite: closing any other descriptor of the file would release this process's POSIX locks.
    if not Path(path).is_file():
        return False
    # In a read-only directory SQLite cannot create the WAL index, but an immutable connection needs none.
    for parameters in "mode=rw", "immutable=1":
        uri = f"{Path(path).resolve().as_uri()}?{parameters}"
        with (
            suppress(sqlite3.Error),
            closing(sqlite3.connect(uri, timeout=_LOCK_TIMEOUT_SECONDS, uri=True)) as connection,
        ):
            return bool(connection.execute("PRAGMA application_id").fetchone()[0] == _APPLICATION_ID)
    return False


class Database:
    """A pool of connections, from which each transaction takes one exclusively."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).resolve()
        self._idle_connections: list[sqlite3.Connection] = []
        self._is_open = False
        self.is_erasure_pending = False
        self._needs_vacuum = False
        _DATABASES.add(self)
        weakref.finalize(self, _close_connections, self._idle_connections)
        with suppress(FileExistsError):  # SQLite gives its WAL files the same permissions
            self.path.touch(0o600, exist_ok=False)
        self._file_stat = self.path.stat()
        with self.begin_transaction() as connection:
            application_id, version, schema_version = (
                connection.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("application_id", "user_version", "schema_version")
            )
        if not (application_id or version or schema_version):
            self._create_schema()
        elif application_id != _APPLICATION_ID:
            raise ModelFileError(f"{path} is not a subject store.")
        elif version != _VERSION:
            raise ModelFileError(
                f"{path} is a subject store of a newer release (version {version}; expected {_VERSION}): "
                "upgrade inlier."
            )
        self._wal_file_stats = {
            wal_path: _stat_if_exists(wal_path)
            for wal_path in map(Path, (f"{self.path}-wal", f"{self.path}-shm"))
        }

    @property
    def is_replaced(self) -> bool:
        """Whether the opened file has been deleted, or another file renamed to its path."""
        return not _is_same_file(self.path, self._file_stat)

    def _check_not_replaced(self) -> None:
        if self.is_replaced:
            raise StoreReplacedError(f"{self.path} was deleted or replaced while it was open. Open it again.")

    def unlink_wal_files(self) -> None:
        """Unlink a replaced file's WAL, which SQLite would apply to the new file. Reads still succeed."""
        if not self._wal_file_stats:
            return
        self.checkpoint_wal()  # a file that was moved away keeps every change
        with locked(self.path):  # or another process could unlink the new file's log
            for wal_path, status in self._wal_file_stats.items():
                if _is_same_file(wal_path, status):
                    wal_path.unlink()
            self._wal_file_stats = {}

    def _acquire_connection(self) -> sqlite3.Connection:
        """Take an idle connection, or open one. After a replacement that would open the new file, so wait."""
        deadline = time.monotonic() + _IDLE_CONNECTION_TIMEOUT_SECONDS
        while True:
            with suppress(IndexError):
                return self._idle_connections.pop()
            if not (self.is_replaced and self._is_open and time.monotonic() < deadline):
                break
            time.sleep(0.002)
        self._check_not_replaced()
        connection = open_connection(self.path, timeout=_LOCK_TIMEOUT_SECONDS)
        self._is_open = True
        return connection

    def _create_schema(self) -> None:
        self.path.chmod(0o600)
        with self._borrow_connection() as connection:
            connection.execute("PRAGMA page_size = 512")
            _execute_until(
                connection, "PRAGMA journal_mode = WAL", "wal"
            )  # checks then never wait for a change
        with self.begin_transaction(is_write=True) as connection:
            for statement in _STORE_SCHEMA:
                connection.execute(statement)

    @contextmanager
    def _borrow_connection(self) -> Iterator[sqlite3.Connection]:
        try:
            connection = self._acquire_connection()
            try:
                yield connection
            finally:
                if connection.in_transaction:
                    connection.execute("ROLLBACK")
                self._idle_connections.append(connection)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN):
                raise PermissionError(
                    f"{self.path}: {error}. A subject store needs write access to the file and to its "
                    f"directory, {self.path.parent}, even for reading. For read-only use, convert it to a "
                    "model file with 'inlier update STORE -o MODEL.inlier'."
                ) from error
            raise OSError(f"{self.path}: {error}") from error
        except sqlite3.DatabaseError as error:
            raise ModelFileError(f"{self.path} is not a subject store, or is damaged: {error}.") from error

    @contextmanager
    def begin_transaction(self, *, is_write: bool = False) -> Iterator[sqlite3.Connection]:
        guard = serialize_writes(self.path, timeout=_LOCK_TIMEOUT_SECONDS) if is_write else nullcontext()
        with guard, self._borrow_connection() as connection:
            connection.execute("BEGIN IMMEDIATE" if is_write else "BEGIN")
            yield connection
            if is_write:  # the change would be acknowledged, and lost with the old file
                self._check_not_replaced()
            connection.execute("COMMIT")

    def checkpoint_wal(self) -> None:
        """Checkpoint and truncate the WAL, after waiting for the readers of older snapshots."""
        with (
            serialize_writes(self.path, timeout=_LOCK_TIMEOUT_SECONDS),
            self._borrow_connection() as connection,
        ):
            _execute_until(connection, "PRAGMA wal_checkpoint(TRUNCATE)", 0)

    def finish_erasure(self, *, vacuum: bool) -> None:
        """Purge superseded pages after a commit. With `vacuum`, also rebuild the file without free pages.

        The change has taken effect, so a failure is logged, not raised, and sets `is_erasure_pending`.
        """
        self._needs_vacuum |= vacuum
        try:
            self.checkpoint_wal()  # first, since it needs less free space than VACUUM
            if self._needs_vacuum:
                with (
                    serialize_writes(self.path, timeout=_LOCK_TIMEOUT_SECONDS),
                    self._borrow_connection() as connection,
                ):
                    connection.execute("VACUUM")
                self.checkpoint_wal()
        except (OSError, ModelFileError) as error:
            self.is_erasure_pending = True
            _LOGGER.warning(
                "The change is committed, but erased data may remain on disk until the next change (%s).",
                error,
            )
        else:
            self.is_erasure_pending = False
            self._needs_vacuum = False

    def close(self) -> None:
        self._is_open = False
        _close_connections(self._idle_connections)


def _stat_if_exists(path: Path) -> os.stat_result | None:
    with suppress(FileNotFoundError):
        return path.stat()
    return None


def _is_same_file(path: Path, expected: os.stat_result | None) -> bool:
    actual = _stat_if_exists(path)
    return actual is not None and expected is not None and os.path.samestat(actual, expected)


def _execute_until(connection: sqlite3.Connection, statement: str, expected: object) -> None:
    """Run a statement that ignores the busy timeout until its first value equals `expected`."""
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        try:
            if connection.execute(statement).fetchall()[0][0] == expected:
                return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                raise
        time.sleep(0.002)
    raise TimeoutError(f"Another process kept the store locked for {_LOCK_TIMEOUT_SECONDS} seconds.")


def _close_connections(connections: list[sqlite3.Connection]) -> None:
    with suppress(IndexError):
        while True:
            connections.pop().close()


def _close_databases() -> None:
    for database in list(_DATABASES):
        database.close()


if hasattr(os, "register_at_fork"):
    # A child that inherits a connection would assume that it holds its parent's locks.
    os.register_at_fork(before=_close_databases)


class RequestRecord(NamedTuple):
    """The outcome recorded for an idempotency key. `details` is None once any rows have been erased."""

    status: int
    details: bytes | None


@dataclass
class StoreTransaction:
    """The handle that `SubjectStore.transaction` yields. It records idempotency keys with the change."""

    _model: PerSubject
    _records: SQLiteRecordRepository
    _initial_counts: tuple[int, int]

    @property
    def has_relearned(self) -> bool:
        """Whether this transaction has refitted the shared statistics."""
        return self._records.was_cleared or self._model._registry.fitted_counts != self._initial_counts

    def find_request(self, key: str) -> RequestRecord | None:
        """Return what was recorded for `key` within the last 24 hours, if anything."""
        if not self._records.has_table("requests"):
            return None
        rows = self._records.connection.execute(
            "SELECT status, details FROM requests WHERE key = ? AND time > ?",
            [hash_key(key), time.time() - _REQUEST_RETENTION_SECONDS],
        ).fetchall()
        if not rows:
            return None
        status, details = rows[0]
        return RequestRecord(status, details and details[len(RECORD_PADDING) :])

    def record_request(self, key: str, status: int, details: bytes = b"") -> None:
        """Record the outcome for `key`. Call it after the change, since an erasure clears all `details`."""
        connection = self._records.connection
        for statement in _REQUESTS_SCHEMA:
            connection.execute(statement)
        now = time.time()
        connection.execute("DELETE FROM requests WHERE time <= ?", [now - _REQUEST_RETENTION_SECONDS])
        connection.execute(
            "REPLACE INTO requests VALUES (?, ?, ?, ?)",
            [hash_key(key), now, status, RECORD_PADDING + details],
        )
