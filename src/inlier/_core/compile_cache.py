"""The disk cache of compiled functions, which replaces Numba's.

Numba's cache misses edits to a callee in another file, races between processes, and is ignored in a
read-only directory. This one has one checksummed file per function, signature, source and processor.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite.binding import get_host_cpu_features
from numba import config

# x86 processors have had these since 2013. Any other processor gets its architecture's generic target.
_PORTABLE_X86_FEATURES = ("avx", "avx2", "bmi", "bmi2", "fma")
_PORTABLE_MARKER_NAME = "portable"
_CHECKSUM_SIZE = 8

_CORE_DIGEST = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
).hexdigest()


@functools.cache
def find_cache_directories() -> tuple[tuple[Path, ...], Path | None]:
    """Return the directories to read, and the last of them if it is writable."""
    from numba.misc.appdirs import AppDirs

    parents = [
        *([config.CACHE_DIR] if config.CACHE_DIR else []),
        Path(__file__).parent.parent / "__pycache__",
        AppDirs(appname="numba", appauthor=False).user_cache_dir,
    ]
    directories = [Path(parent) / "inlier" for parent in parents]
    for index, directory in enumerate(directories):
        with contextlib.suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
            return tuple(directories[: index + 1]), directory
    return tuple(directories), None


def get_portable_marker(directory: Path) -> Path:
    """Return the file whose presence makes every process that reads `directory` use the portable target."""
    return directory / _PORTABLE_MARKER_NAME


def select_target() -> None:
    """Select the portable target if the cache was filled for it, unless Numba's target is already fixed."""
    from numba.core.registry import cpu_target

    if config.CPU_NAME or "_toplevel_target_context" in vars(cpu_target):
        return
    if any(os.access(get_portable_marker(path), os.F_OK) for path in find_cache_directories()[0]):
        host_features = get_host_cpu_features()
        is_x86_v3 = all(host_features.get(name) for name in _PORTABLE_X86_FEATURES)
        config.CPU_NAME = "x86-64-v3" if is_x86_v3 else "generic"
        config.CPU_FEATURES = ",".join(f"+{name}" for name in _PORTABLE_X86_FEATURES if is_x86_v3)
        # Numba rereads its settings from the environment, which child processes also inherit.
        os.environ.update(NUMBA_CPU_NAME=config.CPU_NAME, NUMBA_CPU_FEATURES=config.CPU_FEATURES)


@functools.cache
def _get_build_name() -> str:
    """Return the name of the subdirectory for this source, toolchain and target processor."""
    from numba.core.registry import cpu_target

    target = cpu_target.target_context.codegen().magic_tuple()
    identity = (_CORE_DIGEST, target, sys.implementation.cache_tag, numba.__version__, config.BOUNDSCHECK)
    return _compute_checksum(repr(identity).encode()).hex()


def is_cache_empty() -> bool:
    """Return whether nothing is cached for this build, in a cache that can be written."""
    select_target()
    directories, writable_directory = find_cache_directories()
    is_filled = any(os.access(directory / _get_build_name(), os.F_OK) for directory in directories)
    return writable_directory is not None and not is_filled


class FunctionCache:
    """The cache of one function, with the interface that Numba's dispatcher calls.

    Any error counts as a miss: that interface is private to Numba, and a write can fail on a full disk.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @property
    def cache_path(self) -> str:
        return str(find_cache_directories()[1])

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Return the cached compilation result, or None."""
        for directory in find_cache_directories()[0]:
            with contextlib.suppress(Exception):
                from numba.core.compiler import CompileResult
                from numba.core.runtime import rtsys

                entry = self._get_path(directory, signature).read_bytes()
                content = entry[_CHECKSUM_SIZE:]
                if entry[:_CHECKSUM_SIZE] == _compute_checksum(content):
                    # Machine code needs only the runtime, not the far slower import of Numba's typing rules.
                    rtsys.initialize(target_context)
                    return CompileResult._rebuild(target_context, *pickle.loads(content))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        directory = find_cache_directories()[1]
        with contextlib.suppress(Exception):
            from numba.core.serialize import dumps

            if directory is None or result.library.has_dynamic_globals:
                return
            content = dumps(result._replace(type_annotation="")._reduce())
            path = self._get_path(directory, signature)
            path.parent.mkdir(exist_ok=True)
            temporary_path = path.with_suffix(f".{os.urandom(8).hex()}")
            try:
                temporary_path.write_bytes(_compute_checksum(content) + content)
                temporary_path.replace(path)
            finally:
                temporary_path.unlink(missing_ok=True)

    def _get_path(self, directory: Path, signature: Any) -> Path:
        code = self._function.__code__
        identity = repr((self._function.__module__, signature, _compute_file_digest(code.co_filename)))
        return (
            directory / _get_build_name() / f"{code.co_name}.{_compute_checksum(identity.encode()).hex()}.nbc"
        )


def _compute_checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:_CHECKSUM_SIZE]


@functools.cache
def _compute_file_digest(path: str) -> bytes:
    """Hash a source file, to invalidate loops outside `_core` when a callee in their file changes."""
    return _compute_checksum(Path(path).read_bytes())
