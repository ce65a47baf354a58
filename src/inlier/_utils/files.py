"""Atomic file replacement, inter-process file locks and SQLite connection settings."""

import os
import secrets
import sqlite3
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Literal

# File systems allow 255 bytes in a name; the remainder is for the prefix and suffix of a sibling file.
_MAX_STEM_BYTES = 230


@contextmanager
def write_atomically(path: str | os.PathLike[str], *, private: bool = False) -> Iterator[Path]:
    """Yield a temporary file in the directory of `path`, which replaces `path` if the block succeeds.

    It inherits the mode and, where permitted, the owner and group of the replaced file. With `private`, a
    new file is readable only by its owner.
    """
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a directory; expected a file.")
    if target.exists() and not target.is_file():
        raise OSError(f"{path} is not a regular file.")
    temporary_path = _get_hidden_sibling(target, f"{secrets.token_hex(4)}.tmp")
    with _report_errors_as(path):
        temporary_path.touch(0o600 if private or target.exists() else 0o666, exist_ok=False)
    try:
        yield temporary_path
        with temporary_path.open("rb+") as written:
            if target.exists():
                _copy_permissions(target, temporary_path)
            os.fsync(written.fileno())
        temporary_path.replace(target)
        _sync_directory(target.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def locked(path: str | os.PathLike[str]) -> Iterator[None]:
    """Hold an exclusive lock, across processes and threads, for a read-modify-write of a file.

    It blocks until the lock is free and is not reentrant. Readers need no lock.

    Parameters
    ----------
    path : str or path-like
        The file, which need not exist. The lock is a hidden, empty file in the same directory.

    Yields
    ------
    None
        While the lock is held.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from inlier.persistence import locked
    >>> with tempfile.TemporaryDirectory() as directory, locked(pathlib.Path(directory, "model.inlier")):
    ...     pass  # load, update and save
    """
    with hold_file_lock(path, "lock"):
        yield


@contextmanager
def hold_file_lock(path: str | os.PathLike[str], suffix: str, *, timeout: float = -1) -> Iterator[None]:
    """Lock the hidden file `.NAME.suffix` beside `path`. `timeout=-1` is unlimited."""
    from filelock import FileLock

    target = Path(path).resolve()
    lock_path = _get_hidden_sibling(target, suffix)
    lock = FileLock(lock_path)
    with _report_errors_as(path):
        target.parent.stat()  # FileLock would create a missing directory
        is_new = not lock_path.exists()
        lock.acquire(timeout, poll_interval=0.005)
    try:
        if is_new and target.exists():  # a lock file created by root must stay usable by the target's owner
            _copy_ownership(target, lock_path)
        yield
    finally:
        lock.release()


def _copy_ownership(source: Path, destination: Path) -> bool:
    """Copy the group and the owner where permitted. Return whether the groups are then equal."""
    status = source.stat()
    if hasattr(os, "chown"):
        # Separate calls, because a group member may set the group but only root may set the owner.
        for user_id, group_id in (-1, status.st_gid), (status.st_uid, -1):
            with suppress(OSError):
                os.chown(destination, user_id, group_id, follow_symlinks=False)
    return destination.stat().st_gid == status.st_gid


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the mode and ownership. A different group gets only the access that other users have."""
    mode = stat.S_IMODE(source.stat().st_mode)
    if not _copy_ownership(source, destination):
        mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    destination.chmod(mode)


def _sync_directory(directory: Path) -> None:
    """Make a rename durable. Errors are ignored: it has taken effect, and Windows cannot open a directory."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _get_hidden_sibling(target: Path, suffix: str) -> Path:
    stem = os.fsencode(target.name[:100])[:_MAX_STEM_BYTES].decode(errors="ignore")
    return target.with_name(f".{stem}.{suffix}")


@contextmanager
def _report_errors_as(path: str | os.PathLike[str]) -> Iterator[None]:
    """Report an OSError against `path` instead of its hidden sibling file."""
    try:
        yield
    except OSError as error:
        if error.errno is None:  # a lock timeout
            raise
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None


def open_connection(
    path: Path, *, timeout: float, synchronous: Literal["FULL", "NORMAL"] = "FULL"
) -> sqlite3.Connection:
    """Open the existing database at the absolute `path` in autocommit mode, for use from any thread."""
    connection = sqlite3.connect(
        f"{path.as_uri()}?mode=rw", timeout=timeout, uri=True, autocommit=True, check_same_thread=False
    )
    try:
        connection.executescript(f"""
            PRAGMA synchronous = {synchronous};
            PRAGMA fullfsync = ON;  -- fsync on macOS does not flush the drive's cache
            PRAGMA secure_delete = ON;
            PRAGMA temp_store = MEMORY;  -- VACUUM would otherwise copy the rows to a temporary file
            PRAGMA journal_size_limit = 1000000;
        """)
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def has_wal_reset_bug(version: tuple[int, int, int]) -> bool:
    """Return whether this SQLite `version` has the race in https://sqlite.org/wal.html#walresetbug."""
    has_backport = (3, 44, 6) <= version < (3, 45, 0) or (3, 50, 7) <= version < (3, 51, 0)
    return version < (3, 51, 3) and not has_backport


def serialize_writes(path: Path, *, timeout: float) -> AbstractContextManager[None]:
    """Return a non-reentrant guard to hold around every write transaction and checkpoint on `path`.

    An affected SQLite can lose committed pages when one connection checkpoints while another resets the WAL.
    Automatic checkpoints run inside COMMIT, after SQLite's own write lock is released, so only an external
    lock excludes that overlap. Raises `TimeoutError` after `timeout` seconds.
    """
    if has_wal_reset_bug(sqlite3.sqlite_version_info):
        return hold_file_lock(path, "writer.lock", timeout=timeout)
    return nullcontext()
