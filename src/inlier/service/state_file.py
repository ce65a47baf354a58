"""The SQLite file in which workers share and persist stream states and rejection counts."""

import math
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from inlier._utils.files import locked, open_connection, serialize_writes
from inlier._utils.records import encode_array_record

SCHEMA_VERSION = 1
_LOCK_TIMEOUT_SECONDS = 30
_PROBE_INTERVAL_SECONDS = 1
# Larger than a typical transaction, so that the probe is the first write to fail as a disk fills.
_PROBE_BYTES = 64 * 2**10
_SCHEMA = """
CREATE TABLE IF NOT EXISTS streams (name TEXT PRIMARY KEY, state BLOB NOT NULL, summary BLOB NOT NULL) STRICT;
CREATE TABLE IF NOT EXISTS rejections (
    subject BLOB PRIMARY KEY, count INTEGER NOT NULL, time REAL NOT NULL
) STRICT;
CREATE INDEX IF NOT EXISTS by_time ON rejections (time);
CREATE TABLE last_pushes (
    name TEXT PRIMARY KEY, key TEXT NOT NULL, fingerprint BLOB NOT NULL, response BLOB NOT NULL
) STRICT;
CREATE TRIGGER stream_deleted AFTER DELETE ON streams BEGIN
    DELETE FROM last_pushes WHERE name = old.name;
END;
CREATE TABLE write_probe (content BLOB NOT NULL) STRICT;
"""


def _create_version_0_dtype(sensor_count: int) -> np.dtype[np.void]:
    """The layout of schema version 0: unnamed arrays in native byte order. This list must never change."""
    return np.dtype(
        [
            ("model", "i8"),
            ("rows", "i8", (2,)),
            ("last_time", "f8"),
            ("sensors", "f8", (9, sensor_count)),
            ("charts", "f8", (14, sensor_count)),
            ("alarm_start", "i8"),
            ("alarm_start_time", "f8"),
            ("alarm_blame", "f8", (sensor_count,)),
            ("alarm_windows", "f8", (3, sensor_count)),
            ("alarm_causes", "f8", (10,)),
            ("alarm_raised", "i8"),
            ("alarm_peak", "i8"),
            ("alarm_peak_time", "f8"),
            ("alarm_score", "f8"),
            ("alarm_end", "i8"),
            ("alarm_end_time", "f8"),
            ("alarm_window_rows", "i8"),
            ("alarm_stable_windows", "i8"),
        ]
    )


def migrate_version_0_state(content: bytes) -> bytes:
    """Convert a version 0 state to named fields. Content of an impossible length is returned unchanged."""
    fixed_size = _create_version_0_dtype(0).itemsize
    sensor_size = _create_version_0_dtype(1).itemsize - fixed_size
    sensor_count, remainder = divmod(len(content) - fixed_size, sensor_size)
    if sensor_count < 1 or remainder:
        return content
    record = np.frombuffer(content, _create_version_0_dtype(sensor_count))[0]
    return encode_array_record({name: record[name] for name in record.dtype.names})


class StateFileError(OSError):
    """A transaction on the state file failed and was rolled back. The message holds no request data."""


class StateFile:
    """One connection to the state file, which is created on first use."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).absolute()
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._last_probe_time = -math.inf  # of the last successful probe, unless a write has failed since

    def _connect(self) -> sqlite3.Connection:
        with suppress(FileExistsError):
            self._path.touch(0o600, exist_ok=False)
        with locked(self._path):  # two workers cannot switch the journal mode concurrently
            connection = open_connection(self._path, timeout=_LOCK_TIMEOUT_SECONDS, synchronous="NORMAL")
            try:
                connection.execute("PRAGMA journal_mode = WAL")
                with self._begin_transaction(connection):
                    _migrate_schema(connection)
            except BaseException:
                connection.close()
                raise
        return connection

    @contextmanager
    def _begin_transaction(self, connection: sqlite3.Connection) -> Iterator[None]:
        with serialize_writes(self._path, timeout=_LOCK_TIMEOUT_SECONDS):
            connection.execute("BEGIN IMMEDIATE")
            try:
                yield
                connection.execute("COMMIT")
            finally:
                if connection.in_transaction:
                    connection.execute("ROLLBACK")

    @contextmanager
    def begin_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield the connection within a write transaction, which excludes other threads and workers."""
        with self._lock:
            try:
                self._connection = self._connection or self._connect()
                with self._begin_transaction(self._connection):
                    yield self._connection
            except (OSError, sqlite3.Error) as error:
                self._last_probe_time = -math.inf
                raise StateFileError(
                    f"The service cannot keep its state in {self._path} ({error}). Pass --state FILE."
                ) from None

    def check_writable(self) -> None:
        """Raise `StateFileError` unless a write succeeds. A success is cached for a second."""
        if time.monotonic() - self._last_probe_time < _PROBE_INTERVAL_SECONDS:
            return
        with self.begin_transaction() as connection:
            connection.execute("INSERT INTO write_probe VALUES (zeroblob(?))", [_PROBE_BYTES])
            connection.execute("DELETE FROM write_probe")
        self._last_probe_time = time.monotonic()

    def close(self) -> None:
        with self._lock:
            if self._connection is not None:
                self._connection.close()
            self._connection = None


def _migrate_schema(connection: sqlite3.Connection) -> None:
    """Bring a new or version 0 file to `SCHEMA_VERSION`, within the caller's transaction."""
    ((version,),) = connection.execute("PRAGMA user_version").fetchall()
    if version > SCHEMA_VERSION:
        raise OSError(f"its schema version is {version}; expected at most {SCHEMA_VERSION}: upgrade inlier")
    if version == 0:
        connection.executescript(_SCHEMA)
        connection.create_function("migrate_state", 1, migrate_version_0_state)
        connection.execute("UPDATE streams SET state = migrate_state(state)")
        connection.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
