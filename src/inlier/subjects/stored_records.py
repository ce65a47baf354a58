"""A `RecordRepository` over an SQLite table, valid within one transaction."""

import hashlib
import json
import sqlite3
import threading
import zlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from inlier import _schema as s
from inlier._data.text import normalize_label
from inlier._schema.archive import from_bytes, to_bytes, translate_decode_errors
from inlier._utils.typing import Array
from inlier.subjects.cohort import CohortVerifier
from inlier.subjects.cohort_transform import CohortTransform
from inlier.subjects.gallery import GalleryIndex
from inlier.subjects.model import (
    DETECTOR_VERIFIER_CODEC,
    PerSubject,
    bind_model_columns,
    downcast_losslessly,
    parse_subject_statistics,
)
from inlier.subjects.records import GalleryCache, SubjectRecord, discards_rows, select_indices
from inlier.subjects.samples import SubjectRows, format_subject_name

# SQLite keeps up to 477 bytes of a value in a B-tree page, where rebalancing may leave stale copies. The rest
# is in overflow pages, which are zeroed when freed. A record therefore starts with zero padding.
RECORD_PADDING = bytes(480)
_MAX_CACHED_BYTES = 20_000_000
# The row ids that each recent change wrote or deleted, from which a process updates its gallery index.
# Created on first use, so the file stays valid at its schema version. A gap makes readers rebuild the index.
_CHANGE_LOG_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS change_log (change INTEGER PRIMARY KEY, ids TEXT NOT NULL) STRICT"
)
_MAX_LOGGED_CHANGES = 10_000
_MAX_LOGGED_IDS = 1000  # for one change
_MAX_INDEX_VERSIONS = 8


def hash_key(name: str) -> bytes:
    """Hash a name for use as a key, so that no index retains the name of a removed subject."""
    return hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=16).digest()


def _serialize_record(record: SubjectRecord) -> bytes:
    """Serialize as padding, a CRC-32, a JSON header line, the values, and any detector as a model file."""
    rows = record.rows
    verifier = record.verifier
    values = downcast_losslessly(rows.values)
    statistics = verifier.statistics if isinstance(verifier, CohortVerifier) else None
    header = [
        s.plain.encode_value(record.subject),
        record.fitted_row_count,
        values.itemsize,
        len(rows),
        [None if part is None else part.tolist() for part in rows.arrays[1:]],
        statistics,
    ]
    content = b"".join(
        [
            json.dumps(header, separators=(",", ":")).encode(),
            b"\n",
            values.astype(f"<f{values.itemsize}", copy=False).tobytes(),
            to_bytes(verifier, DETECTOR_VERIFIER_CODEC) if statistics is None else b"",
        ]
    )
    return RECORD_PADDING + zlib.crc32(content).to_bytes(4) + content


class _ParsedRecord(NamedTuple):
    subject: Any
    rows: SubjectRows
    fitted_row_count: float
    verifier_data: list[float] | bytes  # the cohort statistics, or a serialized detector


@dataclass
class RecordCache:
    """The records read since the last change, which retain their verifiers' cached properties."""

    change_count: int
    records: dict[str | int, SubjectRecord]  # by name or by row id
    byte_count: int = 0
    gallery_cache: GalleryCache = field(default_factory=GalleryCache)


@dataclass
class IndexHistory:
    """A store's gallery index by change count. Several versions are kept for readers of older snapshots."""

    versions: dict[int, GalleryIndex] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)  # so that concurrent readers build one index

    def find_version(self, change_count: int, transform: CohortTransform) -> int | None:
        """Return the latest version for `transform` that is not newer than `change_count`."""
        versions = (version for version, index in self.versions.items() if index.transform is transform)
        return max((version for version in versions if version <= change_count), default=None)

    def add_version(self, change_count: int, index: GalleryIndex) -> None:
        """Add `index`, and drop the versions that have another main segment, or are not among the latest."""
        versions = sorted((self.versions | {change_count: index}).items(), key=lambda item: item[0])
        self.versions = {
            version: other
            for version, other in versions[-_MAX_INDEX_VERSIONS:]
            if other.main_segment is index.main_segment
        }


@dataclass
class SQLiteRecordRepository:
    connection: sqlite3.Connection
    source: str
    model: PerSubject  # supplies the hyperparameters, the columns and the cohort
    index_history: IndexHistory
    cache: RecordCache | None = None  # for read transactions
    changed_ids: set[int] = field(default_factory=set)  # in this transaction
    has_erased: bool = False
    was_cleared: bool = False

    def _fetch_scalar(self, query: str, *values: Any) -> Any:
        rows = self.connection.execute(query, values).fetchall()
        return rows[0][0] if rows else None

    def _parse_record(self, blob: bytes) -> _ParsedRecord:
        """Invert `_serialize_record`, except for building the verifier."""
        checksum = blob[len(RECORD_PADDING) :][:4]
        content = blob[len(RECORD_PADDING) + 4 :]
        if zlib.crc32(content) != int.from_bytes(checksum):
            raise ValueError("a subject's record is damaged: its checksum does not match")
        header, _, payload = content.partition(b"\n")
        subject, fitted_row_count, itemsize, row_count, texts, statistics = json.loads(header)
        values: Array = np.frombuffer(payload, f"<f{itemsize}", row_count * self.model.n_features_in_)
        texts = [None if part is None else np.array(part, object) for part in texts]
        rows = SubjectRows(values.astype(np.float64).reshape(row_count, -1), *texts)
        return _ParsedRecord(
            s.plain.decode_value(subject, {}), rows, fitted_row_count, statistics or payload[values.nbytes :]
        )

    def _deserialize_record(self, blob: bytes) -> SubjectRecord:
        with translate_decode_errors(self.source):
            subject, rows, fitted_row_count, verifier_data = self._parse_record(blob)
            if isinstance(verifier_data, bytes):
                verifier = from_bytes(verifier_data, DETECTOR_VERIFIER_CODEC, self.source)
            else:
                verifier = self.model._registry.create_cohort_verifier(
                    rows, parse_subject_statistics(verifier_data)
                )
            return bind_model_columns(self.model, SubjectRecord(subject, rows, fitted_row_count, verifier))

    def _fetch_subject_rows(self, query: str, *values: Any) -> Iterator[tuple[Any, SubjectRows]]:
        for (blob,) in self.connection.execute(query, values):
            with translate_decode_errors(self.source):
                parsed = self._parse_record(blob)
            yield parsed.subject, parsed.rows

    def __len__(self) -> int:
        return int(self._fetch_scalar("SELECT subjects FROM counters"))

    @property
    def multi_row_subject_count(self) -> int:
        return int(self._fetch_scalar("SELECT repeated FROM counters"))

    def get(self, name: str) -> SubjectRecord | None:
        return self._fetch_record(name, "SELECT record FROM subjects WHERE key = ?", hash_key(name))

    def get_by_key(self, key: int) -> SubjectRecord:
        record = self._fetch_record(key, "SELECT record FROM subjects WHERE id = ?", key)
        assert record
        return record

    def _fetch_record(self, cache_key: str | int, query: str, value: Any) -> SubjectRecord | None:
        if self.cache and (record := self.cache.records.get(cache_key)):
            return record
        if (blob := self._fetch_scalar(query, value)) is None:
            return None
        record = self._deserialize_record(blob)
        if cache := self.cache:
            if cache.byte_count > _MAX_CACHED_BYTES:
                cache.records = {}
                cache.byte_count = 0
            cache.records[cache_key] = record
            cache.byte_count += len(blob)
        return record

    def values(self) -> Iterator[SubjectRecord]:
        return (
            self._deserialize_record(blob)
            for (blob,) in self.connection.execute("SELECT record FROM subjects ORDER BY id")
        )

    def list_subjects(self) -> list[Any]:
        return [subject for subject, _ in self._fetch_subject_rows("SELECT record FROM subjects ORDER BY id")]

    def list_keys(self) -> list[int]:
        return [row_id for (row_id,) in self.connection.execute("SELECT id FROM subjects ORDER BY id")]

    @property
    def gallery_cache(self) -> GalleryCache:
        return self.cache.gallery_cache if self.cache else GalleryCache()

    def get_gallery_index(self, transform: CohortTransform) -> GalleryIndex:
        change_count = self._fetch_scalar("SELECT changes FROM counters")
        history = self.index_history
        with history.lock:
            version = history.find_version(change_count, transform)
            logged_ids = None if version is None else self._read_change_log(version, change_count)
            if version is None or logged_ids is None:
                subjects = self._fetch_subject_rows("SELECT record FROM subjects ORDER BY id")
                rows = (subject_rows for _, subject_rows in subjects)
                index = GalleryIndex.from_subjects(zip(self.list_keys(), rows, strict=True), transform)
            else:
                index = history.versions[version].apply_changes(
                    self._fetch_rows_by_id(logged_ids | self.changed_ids)
                )
            if self.cache:  # a write transaction may be rolled back
                history.add_version(change_count, index)
        return index

    def _fetch_rows_by_id(self, ids: set[int]) -> dict[Hashable, SubjectRows | None]:
        """Return the rows of the subject with each row id, or None if it has been deleted."""
        query = "SELECT record FROM subjects WHERE id = ?"
        return dict.fromkeys(ids) | {
            row_id: rows for row_id in ids for _, rows in self._fetch_subject_rows(query, row_id)
        }

    def _read_change_log(self, start: int, stop: int) -> set[int] | None:
        """Return the row ids written by the changes in (`start`, `stop`], or None if one is not logged."""
        entries = []
        if start < stop and self.has_table("change_log"):
            entries = self.connection.execute(
                "SELECT ids FROM change_log WHERE change > ?", [start]
            ).fetchall()
        if len(entries) != stop - start:
            return None
        return {row_id for (ids,) in entries for row_id in json.loads(ids)}

    def write_change_log(self) -> None:
        """Log this transaction's row ids under the current change count, and drop the oldest entries."""
        self.connection.execute(_CHANGE_LOG_SCHEMA)
        change_count = self._fetch_scalar("SELECT changes FROM counters")
        is_logged = not self.was_cleared and len(self.changed_ids) <= _MAX_LOGGED_IDS
        self.connection.execute(
            "DELETE FROM change_log WHERE change <= ?", [change_count - _MAX_LOGGED_CHANGES * is_logged]
        )
        if is_logged:
            self.connection.execute(
                "INSERT INTO change_log VALUES (?, ?)", [change_count, json.dumps(sorted(self.changed_ids))]
            )

    def sample_subjects(
        self, sample_size: int, rng: np.random.Generator | None = None
    ) -> dict[str, SubjectRows]:
        ids = [
            row_id
            for (row_id,) in self.connection.execute(
                "SELECT id FROM subjects ORDER BY id LIMIT ?", [sample_size + 1]
            )
        ]
        if len(ids) > sample_size:  # sample the id range, since seeking to an offset would scan the table
            id_count = self._fetch_scalar("SELECT max(id) FROM subjects") + 1 - ids[0]
            ids = (ids[0] + select_indices(id_count, sample_size, rng)).tolist()
        query = "SELECT record FROM subjects WHERE id >= ? ORDER BY id LIMIT 1"
        return {
            format_subject_name(subject): rows
            for min_id in ids
            for subject, rows in self._fetch_subject_rows(query, min_id)
        }

    def find_similar_subject(self, name: str) -> Any:
        matches = list(
            self._fetch_subject_rows(
                "SELECT record FROM subjects WHERE loose_key = ? LIMIT 1", hash_key(normalize_label(name))
            )
        )
        return matches[0][0] if matches else None

    def apply_changes(self, records: Mapping[str, SubjectRecord | None]) -> Self:
        for name, record in records.items():
            key = hash_key(name)
            if not self.has_erased:
                for _, previous_rows in list(
                    self._fetch_subject_rows("SELECT record FROM subjects WHERE key = ?", key)
                ):
                    if record is None or discards_rows(previous_rows, record.rows):
                        self._mark_erased()
            if record is None:
                row_id = self._fetch_scalar("DELETE FROM subjects WHERE key = ? RETURNING id", key)
            else:
                row_id = self._fetch_scalar(
                    "INSERT INTO subjects (key, loose_key, rows, record) VALUES (?, ?, ?, ?) "
                    "ON CONFLICT (key) DO UPDATE SET rows = excluded.rows, record = excluded.record "
                    "RETURNING id",
                    key,
                    hash_key(normalize_label(name)),
                    len(record.rows),
                    _serialize_record(record),
                )
            if row_id is not None:
                self.changed_ids.add(row_id)
        return self

    def clear(self) -> Self:
        self.connection.execute("DELETE FROM subjects")
        self._mark_erased()
        self.was_cleared = True
        return self

    def has_table(self, name: str) -> bool:
        return bool(self._fetch_scalar("SELECT 1 FROM sqlite_schema WHERE name = ?", name))

    def _mark_erased(self) -> None:
        """Also clear the details of recorded requests, which may derive from the erased rows."""
        self.has_erased = True
        if self.has_table("requests"):
            self.connection.execute("UPDATE requests SET details = NULL WHERE details IS NOT NULL")
