"""Listing and following directories in which each file is one sample, such as a recording or an image."""

import os
import re
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import compress
from pathlib import Path

from inlier._io.options import format_quoted_list

_POLL_INTERVAL_SECONDS = 0.25
# A file is complete once its size and modification time have been constant for this long.
_SETTLE_SECONDS = 1.0


def iter_visible_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory`, skipping hidden ones, such as the ._ files that macOS adds."""
    for parent, subdirectories, names in directory.walk(on_error=_raise_unless_deleted):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        yield from (parent / name for name in names if not name.startswith("."))


def _raise_unless_deleted(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _build_sort_key(path: Path) -> list[str | int]:
    """Sort numbers by value, so that 9.wav precedes 10.wav."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))]


def _find_sample_files(directory: Path, suffixes: Collection[str]) -> list[Path]:
    paths = (path for path in iter_visible_files(directory) if path.suffix.lower() in suffixes)
    return sorted(filter(Path.is_file, paths), key=_build_sort_key)


def list_sample_files(source: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the file `source`, or the files with one of `suffixes` under that directory, by name."""
    if not source.is_dir():
        source.stat()  # raises an error that names a missing file
        return [source]
    if not (paths := _find_sample_files(source, suffixes)):
        raise ValueError(f"{source} has 0 files ending in {', '.join(suffixes)}; expected at least 1.")
    return paths


def get_sample_name(path: Path, source: Path) -> str:
    """Return `path` relative to the directory `source`, as valid Unicode."""
    name = path.name if path == source else path.relative_to(source).as_posix()
    return os.fsencode(name).decode(errors="backslashreplace")


def get_sample_labels(paths: Sequence[Path], source: Path) -> list[str]:
    """Return the top-level subdirectory of `source` that holds each path, or "." for none."""
    return [get_sample_name(path, source).rpartition("/")[0].partition("/")[0] or "." for path in paths]


def find_normal_samples(paths: Sequence[Path], source: Path, patterns: Sequence[str]) -> list[bool]:
    """Return whether each path is normal: whether its subdirectory of `source` matches one of `patterns`."""
    labels = get_sample_labels(paths, source)
    distinct_labels = list(dict.fromkeys(labels))
    if not patterns and len(distinct_labels) > 1:
        raise ValueError(
            f"{source} has samples in {format_quoted_list(distinct_labels)}. Name the subdirectories of "
            "normal samples with --normal, or pass --normal '*' for all."
        )
    normal_labels = set() if patterns else set(labels)
    for pattern in patterns:
        if not (
            matches := {label for label in distinct_labels if label == pattern or fnmatchcase(label, pattern)}
        ):
            raise ValueError(
                f"--normal {pattern} matches no subdirectory of {source}; expected one of "
                f"{format_quoted_list(distinct_labels)}."
            )
        normal_labels |= matches
    return [label in normal_labels for label in labels]


@dataclass(frozen=True)
class SampleSplit:
    """The files of a data set that has the layout train/good and test/KIND."""

    training_paths: list[Path]
    test_paths: list[Path]
    is_normal: list[bool]  # of `test_paths`


def find_sample_split(source: Path, suffixes: Collection[str], patterns: Sequence[str]) -> SampleSplit | None:
    """Return the split if `source` has the subdirectories train and test. Others, such as masks, are ignored.

    `patterns` match the normal subdirectories. By default, that is the one in train, or else "good".
    """
    train = source / "train"
    test = source / "test"
    if not (train.is_dir() and test.is_dir()):
        return None
    training_paths = list_sample_files(train, suffixes)
    training_labels = set(get_sample_labels(training_paths, train))
    if training_labels != {"."}:
        training_paths = list(compress(training_paths, find_normal_samples(training_paths, train, patterns)))
    patterns = patterns or list(training_labels - {"."}) or ["good"]
    test_paths = list_sample_files(test, suffixes)
    return SampleSplit(training_paths, test_paths, find_normal_samples(test_paths, test, patterns))


def follow_sample_files(directory: Path, suffixes: Collection[str], *, skip_existing: bool) -> Iterator[Path]:
    """Yield each file when it has stopped changing, and again if it is rewritten. It never returns."""
    yielded_versions = _stat_sample_files(directory, suffixes) if skip_existing else {}
    first_seen_times: dict[tuple[Path, tuple[int, int]], float] = {}
    while True:
        versions = _stat_sample_files(directory, suffixes)
        now = time.monotonic()
        yielded_versions = {path: version for path, version in yielded_versions.items() if path in versions}
        first_seen_times = {
            (path, version): first_seen_times.get((path, version), now)
            for path, version in versions.items()
            if yielded_versions.get(path) != version
        }
        for (path, version), first_seen_time in first_seen_times.items():
            if now - first_seen_time >= _SETTLE_SECONDS:
                yielded_versions[path] = version
                yield path
        time.sleep(_POLL_INTERVAL_SECONDS)


def _stat_sample_files(directory: Path, suffixes: Collection[str]) -> dict[Path, tuple[int, int]]:
    """Return the size and modification time of each file, in order of name."""
    versions = {}
    for path in _find_sample_files(directory, suffixes):
        try:
            status = path.stat()
        except FileNotFoundError:
            continue
        versions[path] = status.st_size, status.st_mtime_ns
    return versions
