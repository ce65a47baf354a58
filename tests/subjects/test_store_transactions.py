"""A store's transactions: atomicity, disk failures, idempotency keys and metadata."""

import os
import resource
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from synthetic_subjects import flatten_subjects, make_subjects

from inlier.subjects import PerSubject, SubjectStore, database, is_store

PEOPLE = make_subjects(7, 3, separation=3)
NOBODY_USER_ID = 65534


@pytest.fixture
def store(tmp_path):
    with SubjectStore(tmp_path / "people.db") as store:
        yield store.fit(*flatten_subjects(PEOPLE[:6]))


@contextmanager
def limit_file_size(max_bytes):
    """Make writes past `max_bytes` in any file fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_request_is_recorded_atomically_with_its_change(store):
    with pytest.raises(KeyError), store.transaction() as transaction:
        store.partial_fit(PEOPLE[6], 6)
        transaction.record_request("key", 201, b"body")
        raise KeyError
    with store.transaction() as transaction:
        assert transaction.find_request("key") is None
    assert 6 not in store.subjects_
    assert store.changes_ == 1
    with store.transaction() as transaction:
        store.partial_fit(PEOPLE[6], 6)
        transaction.record_request("key", 201, b"body")
    with SubjectStore(store.path) as other, other.transaction() as transaction:
        assert transaction.find_request("key") == (201, b"body")
        assert 6 in other.subjects_


def test_request_loses_details_on_erasure_and_expires_after_a_day(store, monkeypatch):
    monkeypatch.setattr(database, "time", clock := SimpleNamespace(time=lambda: 0, monotonic=time.monotonic))
    with store.transaction() as transaction:
        transaction.record_request("key", 200, b"secret details")
    store.remove(0).close()
    assert b"secret details" not in store.path.read_bytes()
    with store.transaction() as transaction:
        assert transaction.find_request("key") == (200, None)
        clock.time = lambda: 24 * 3600
        assert transaction.find_request("key") is None


def test_failed_nested_change_is_rolled_back_and_nested_fit_resets(store):
    def raise_error(*_):
        raise KeyError

    with store.transaction():
        with pytest.raises(KeyError):
            store.replace(PEOPLE[6], 0, raise_error)
        assert store.subjects_ == list(range(6))
        store.fit(*flatten_subjects(PEOPLE[:4]))
    assert store.subjects_ == list(range(4))


def test_metadata_is_transactional_and_cleared_by_fit(store):
    store.set_metadata("offset", b"1")
    with pytest.raises(KeyError), store.transaction():
        store.set_metadata("offset", b"2")
        raise KeyError
    with SubjectStore(store.path) as other:
        assert other.get_metadata("offset") == b"1"
    assert store.fit(*flatten_subjects(PEOPLE)).get_metadata("offset") is None


@pytest.mark.parametrize("name", ["model", "training", "table"])
def test_reserved_metadata_name_raises(store, name):
    with pytest.raises(ValueError, match="reserved"):
        store.set_metadata(name, b"")


def test_read_transaction_sees_one_snapshot(store):
    with SubjectStore(store.path) as other, store.begin_read() as model:
        other.partial_fit(PEOPLE[6], 6)
        assert isinstance(model, PerSubject)
        assert store.subjects_ == model.subjects_ == list(range(6))
    assert store.subjects_ == list(range(7))


def test_exception_on_a_full_disk_means_that_nothing_changed(store):
    with limit_file_size(1000), pytest.raises(OSError):
        store.remove(0)
    assert store.subjects_ == list(range(6))


def test_failed_checkpoint_does_not_fail_the_commit_and_is_retried(store, caplog):
    with store.transaction() as transaction:  # make the file much larger than the next change's WAL
        transaction.record_request("key", 200, bytes(500_000))
        store.relearn()
    with limit_file_size(200_000), store.transaction():
        store.partial_fit(PEOPLE[6], 6).relearn()
    assert 6 in store.subjects_
    assert store.is_erasure_pending
    assert "committed" in caplog.text
    store.partial_fit(PEOPLE[6] * 1.1, 6)
    assert not store.is_erasure_pending
    assert Path(f"{store.path}-wal").stat().st_size == 0


def test_store_in_read_only_directory_raises_permission_error():
    user_id = os.geteuid()
    with tempfile.TemporaryDirectory() as directory:  # unlike tmp_path, its parent is open to every user
        path = Path(directory, "people.db")
        SubjectStore(path).close()
        path.chmod(0o666)
        path.parent.chmod(0o555)
        os.seteuid(user_id or NOBODY_USER_ID)
        try:
            assert is_store(path)
            with pytest.raises(PermissionError, match="write access to the file and to its directory"):
                SubjectStore(path)
        finally:
            os.seteuid(user_id)
