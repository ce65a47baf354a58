import os
import stat

import pytest

from inlier._utils.files import locked, write_atomically
from inlier.subjects import SubjectStore

requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")


def replace_file(path):
    with locked(path), write_atomically(path) as temporary_path:
        temporary_path.write_text("new")


@pytest.fixture
def service_file(tmp_path):
    path = tmp_path / "model"
    path.touch()
    path.chmod(0o640)
    os.chown(path, 1234, 5678)
    return path


@requires_root
def test_replacement_and_lock_file_keep_owner_and_group(service_file):
    replace_file(service_file)
    assert [(path.stat().st_uid, path.stat().st_gid) for path in service_file.parent.iterdir()] == [
        (1234, 5678)
    ] * 2
    assert stat.S_IMODE(service_file.stat().st_mode) == 0o640


@requires_root
def test_different_group_gains_no_access(service_file, monkeypatch):
    def deny_chown(*_, **__):
        raise PermissionError

    monkeypatch.setattr(os, "chown", deny_chown)
    replace_file(service_file)
    assert stat.S_IMODE(service_file.stat().st_mode) == 0o600


def test_directory_is_synced_after_rename(tmp_path, monkeypatch):
    path = tmp_path / "model"
    calls = []
    monkeypatch.setattr(os, "fsync", lambda fd: calls.append((os.fstat(fd).st_ino, path.exists())))
    replace_file(path)
    assert calls == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


@pytest.mark.parametrize("name", ["模" * 81 + ".inlier", "a" + "模" * 84, "a" * 255], ids=["81", "84", "255"])
def test_long_legal_name_can_be_written(tmp_path, name):
    replace_file(tmp_path / name)
    assert (tmp_path / name).read_text() == "new"


def test_store_accepts_name_of_81_chinese_characters(tmp_path):
    with SubjectStore(tmp_path / ("模" * 81 + ".db")) as store:
        assert store.subjects_ == []
