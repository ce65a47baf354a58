"""Reads lines as they arrive from a pipe or from a file that grows, is rotated or is rewritten."""

import os
import queue
import stat
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from inlier._io.options import MAX_LINE_LENGTH

_READ_SIZE_BYTES = 256 * 1024
_CONTEXT_BYTES = 4096
_POLL_SECONDS = 0.02
_MAX_HEADER_LINES = 100


class FilePosition(NamedTuple):
    """The end of a line in a file."""

    inode: int
    offset: int
    context: bytes  # up to `_CONTEXT_BYTES` before `offset`, which identify the content


class LineBatch(NamedTuple):
    """Complete lines. While no data arrives, empty batches let the caller do periodic work."""

    lines: list[bytes]
    position: FilePosition | None = None  # after `lines`; None for a pipe or an empty batch
    is_new: bool = True  # False for the first lines of a skipped part, which are given for their header
    fragment: bytes = b""  # the unterminated last line of the previous file
    starts_file: bool = False


def read_line_batches(
    path: str,
    *,
    follow: bool,
    skip_existing: bool = False,
    position: FilePosition | None = None,
    skip_partial_line: bool = False,
) -> Iterator[LineBatch]:
    """Yield the lines of `path`, or of standard input if it is "-".

    Parameters
    ----------
    follow : whether to wait at the end of a file, and to continue with a file that replaces it.
    skip_existing : whether to start after the file's last complete line.
    position : where an earlier call stopped. The lines before it are skipped if the file still has them.
    skip_partial_line : without `follow`, whether to leave a file's unterminated last line to a later call.
    """
    follow = follow and path != "-"
    renamed_path = None if skip_existing or position is None else _find_renamed_file(path, position)
    fragment = b""
    while True:
        while follow and position and not (renamed_path or skip_existing or _has_content(path)):
            yield LineBatch([])
            time.sleep(_POLL_SECONDS)
        with (
            FileIO(sys.stdin.fileno(), closefd=False) if path == "-" else FileIO(renamed_path or path) as file
        ):
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                yield from _read_pipe_batches(file)
                return
            start = _find_last_line_end(file) if skip_existing else _find_resume_offset(file, position)
            has_moved = skip_existing or (position is not None and start not in (0, position.offset))
            fragment = b"" if start else fragment
            head = _read_range(file, 0, min(start, _READ_SIZE_BYTES))
            position = FilePosition(status.st_ino, start, _read_range(file, start - _CONTEXT_BYTES, start))
            if has_moved:
                yield LineBatch(
                    _split_lines(head)[0][:_MAX_HEADER_LINES], position, is_new=False, starts_file=True
                )
            pending = b""
            read_chunk = partial(file.read, _READ_SIZE_BYTES)
            for chunk in _follow_file(file, path, position.context) if follow else iter(read_chunk, b""):
                content = _join_pending(pending, chunk)
                lines, pending = _split_lines(content)
                if not lines:
                    yield LineBatch([])
                    continue
                context = (position.context + content.removesuffix(pending))[-_CONTEXT_BYTES:]
                starts_file = position.offset == 0
                position = FilePosition(status.st_ino, file.tell() - len(pending), context)
                yield LineBatch(lines, position, fragment=fragment, starts_file=starts_file)
                fragment = b""
        if not (follow or renamed_path):
            yield LineBatch([] if skip_partial_line else pending.splitlines())
            return
        fragment += pending
        renamed_path = None
        skip_existing = False


def _join_pending(pending: bytes, chunk: bytes) -> bytes:
    """Append `chunk`, keeping just enough of an overlong unterminated line to reject it."""
    return pending[: MAX_LINE_LENGTH + 1] + chunk


def _split_lines(content: bytes) -> tuple[list[bytes], bytes]:
    """Return the complete lines of `content`, and its unterminated remainder."""
    end = max(content.rfind(b"\n"), content.rfind(b"\r")) + 1
    return content[:end].splitlines(), content[end:]


def _read_range(file: FileIO, start: int, stop: int) -> bytes:
    return file.read(stop - file.seek(max(start, 0)))


def _has_content(path: str) -> bool:
    try:
        return Path(path).stat().st_size > 0
    except FileNotFoundError:
        return False


def _has_context(file: FileIO, position: FilePosition) -> bool:
    return _read_range(file, position.offset - len(position.context), position.offset) == position.context


def _find_last_line_end(file: FileIO) -> int:
    size = os.fstat(file.fileno()).st_size
    return size - len(_split_lines(_read_range(file, size - _READ_SIZE_BYTES, size))[1])


def _find_renamed_file(path: str, position: FilePosition) -> Path | None:
    """Return the file of `position` if it has been rotated to another name in the directory of `path`."""
    with suppress(OSError), os.scandir(Path(path).parent) as entries:
        for entry in entries:
            if entry.inode() == position.inode and entry.name != Path(path).name and entry.is_file():
                with FileIO(entry.path) as file:
                    return Path(entry.path) if position.context and _has_context(file, position) else None
    return None


def _find_resume_offset(file: FileIO, position: FilePosition | None) -> int:
    """Return the offset in `file` after the lines that precede `position`, or 0 if it lacks them.

    A rewritten file may have dropped its oldest rows. It matches where its lines so far, other than the
    first, which may be a header, end as `position.context` does.
    """
    if position is None:
        return file.tell()
    if _has_context(file, position):
        return position.offset
    old_lines = position.context.splitlines()[1:]  # the first may be incomplete, or a header
    if not old_lines:
        return 0
    file.seek(0)
    with open(file.fileno(), "rb", closefd=False) as reader:
        offset = len(reader.readline(MAX_LINE_LENGTH))
        recent_lines = deque[bytes](maxlen=len(old_lines))
        for line in iter(partial(reader.readline, MAX_LINE_LENGTH), b""):
            offset += len(line)
            recent_lines.append(line.rstrip(b"\r\n"))
            if recent_lines[-1] == old_lines[-1] and list(recent_lines) == old_lines[-len(recent_lines) :]:
                return offset
    return 0


def _follow_file(file: FileIO, path: str, context: bytes) -> Iterator[bytes]:
    """Yield the bytes appended after `context`, or b"" if idle, until the file is rewritten or replaced."""
    while True:
        is_replaced = _is_replaced(file, path)
        # The size cannot show a rewrite, since the file may already have grown past the offset.
        file.seek(-len(context), os.SEEK_CUR)
        if not (content := file.read(len(context) + _READ_SIZE_BYTES)).startswith(context):
            return
        chunk = content[len(context) :]
        context = content[-_CONTEXT_BYTES:]
        if is_replaced and not chunk:
            return
        yield chunk
        if not chunk:
            time.sleep(_POLL_SECONDS)


def _is_replaced(file: FileIO, path: str) -> bool:
    """Return whether `path` is another file, with content. Until then the logger may write to the old one."""
    try:
        status = Path(path).stat()
    except FileNotFoundError:
        return False
    return status.st_size > 0 and not os.path.samestat(status, os.fstat(file.fileno()))


def _read_pipe_batches(file: FileIO) -> Iterator[LineBatch]:
    """Yield a pipe's lines. A thread does the blocking reads, since Windows cannot poll a pipe."""
    chunks = queue.Queue[bytes | Exception](maxsize=2)

    def read_chunks() -> None:
        try:
            for chunk in iter(partial(file.read, _READ_SIZE_BYTES), b""):
                chunks.put(chunk)
            chunks.put(b"")
        except (OSError, ValueError) as error:
            chunks.put(error)

    threading.Thread(target=read_chunks, daemon=True).start()
    pending = b""
    while True:
        try:
            chunk = chunks.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            yield LineBatch([])
            continue
        if isinstance(chunk, Exception):
            raise chunk
        if not chunk:
            yield LineBatch(pending.splitlines())
            return
        lines, pending = _split_lines(_join_pending(pending, chunk))
        yield LineBatch(lines)
