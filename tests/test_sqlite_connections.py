import sqlite3
from contextlib import closing

import pytest

from inlier._utils.files import has_wal_reset_bug, open_connection, serialize_writes
from inlier.subjects import SubjectStore, database


def test_connection_is_durable_and_erases(tmp_path):
    path = tmp_path / "a?b#c.db"
    path.touch()
    with closing(open_connection(path, timeout=1)) as connection:
        for name, expected in {"fullfsync": 1, "synchronous": 2, "secure_delete": 1, "temp_store": 2}.items():
            assert connection.execute(f"PRAGMA {name}").fetchall() == [(expected,)]


def test_wal_reset_bug_versions():
    assert all(map(has_wal_reset_bug, [(3, 44, 5), (3, 45, 0), (3, 50, 6), (3, 51, 0), (3, 51, 2)]))
    assert not any(map(has_wal_reset_bug, [(3, 44, 6), (3, 50, 7), (3, 51, 3), (3, 53, 0)]))


def test_affected_version_serializes_writes_and_checkpoints_but_not_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 46, 1))
    monkeypatch.setattr(database, "_LOCK_TIMEOUT_SECONDS", 0.02)
    with SubjectStore(tmp_path / "people.db") as store:
        with serialize_writes(store.path, timeout=1):
            assert store.subjects_ == []
            with pytest.raises(TimeoutError), store.transaction():
                pass
            with pytest.raises(TimeoutError):
                store._database.checkpoint_wal()
        store._database.checkpoint_wal()
