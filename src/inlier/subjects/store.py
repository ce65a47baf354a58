"""`SubjectStore`: the subjects of a `PerSubject` in an SQLite file, for concurrent processes."""

import io
import json
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

from inlier import _schema as s
from inlier._data.validation import check_fitted
from inlier._schema.archive import from_bytes, read_archive, to_bytes, write_archive
from inlier._schema.estimators import TrainingRecord, get_training_record, set_training_record
from inlier.subjects.database import Database, StoreTransaction
from inlier.subjects.enrollment import EnrollmentMixin
from inlier.subjects.model import PerSubject, fill_subjects_docstring
from inlier.subjects.records import InMemoryRecordRepository, RecordRepository
from inlier.subjects.samples import format_subject_name
from inlier.subjects.stored_records import IndexHistory, RecordCache, SQLiteRecordRepository

_RESERVED_METADATA_NAMES = ("model", "training", "table")


class _SharedModel(NamedTuple):
    """The hyperparameters and shared statistics, without records, as of one generation of the file."""

    generation: int
    model: PerSubject


@fill_subjects_docstring
class SubjectStore(EnrollmentMixin):
    """A `PerSubject` in an SQLite file, from which only the requested subjects are read.

    Any number of threads and processes on one machine may use the file at once. A change is on disk when its
    method returns, and the next check in every process sees it. Removed and replaced rows are overwritten.

    Parameters
    ----------
    path : str or path-like
        The file. If it does not exist, an empty store is created with mode 0600. The other parameters
        apply to a new store; for one that has subjects, they must match the stored ones or be omitted.
    $settings

    Attributes
    ----------
    $attributes
    changes_ : int
        The number of committed changes.

    Examples
    --------
    >>> import numpy as np
    >>> from inlier.subjects import SubjectStore
    >>> random = np.random.default_rng(0)
    >>> people = random.normal(size=(12, 32))
    >>> X = people.repeat(3, axis=0) + 0.3 * random.normal(size=(36, 32))
    >>> with SubjectStore("people.db", accept_rate=0.001) as store:
    ...     store.fit(X, np.arange(12).repeat(3)).remove(1).check(people[[0, 1]], [0, 1]).accepted
    array([ True, False])
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        detector: Any = None,
        *,
        reject_rate: float | None = None,
        accept_rate: float | None = None,
        n_jobs: int | None = None,
    ) -> None:
        initial_model = PerSubject(detector, reject_rate=reject_rate, accept_rate=accept_rate)._clone_empty()
        self._initial_model = initial_model
        self._n_jobs = n_jobs
        self._database = Database(path)
        self._shared = _SharedModel(-1, initial_model)
        self._cache = RecordCache(-1, {})
        self._index_history = IndexHistory()
        self._thread = threading.local()
        with self._begin_read() as stored_model:
            requested, stored = (
                s.hyperparameter.encode_value(model._clone_empty().set_params(n_jobs=None))
                for model in (initial_model, stored_model)
            )
        if (detector, reject_rate, accept_rate) != (None, None, None) and repr(requested) != repr(stored):
            raise ValueError(
                f"{path} was made as {stored_model._clone_empty()!r}; got {initial_model!r}. Open it without "
                "parameters, or change them through `to_model` and `from_model`."
            )

    @property
    def path(self) -> Path:
        """The store's file."""
        return self._database.path

    @property
    def changes_(self) -> int:
        """The number of committed changes."""
        with self._begin_read() as model:
            return int(
                _get_records(model).connection.execute("SELECT changes FROM counters").fetchall()[0][0]
            )

    @property
    def is_erasure_pending(self) -> bool:
        """Whether erased rows may remain on disk, as after a full disk. The next change retries the purge."""
        return self._database.is_erasure_pending

    @property
    def generation(self) -> int:
        """The number of changes to the shared statistics, as of the latest read."""
        return self._shared.generation

    @classmethod
    def from_model(cls, model: Any, path: str | os.PathLike[str]) -> Self:
        """Write a model to a store, with the same verdicts.

        Parameters
        ----------
        model : PerSubject or TableModel
            A fitted model of subjects, such as `inlier.load` returns.
        path : str or path-like
            The store. If it exists, its content is replaced in one transaction.

        Returns
        -------
        SubjectStore
            The open store.
        """
        is_table_model = hasattr(model, "serialize_schema")  # `tables` is a higher layer, so no isinstance
        estimator = model.estimator if is_table_model else model
        if isinstance(estimator, SubjectStore):
            estimator = estimator.to_model()
        if not isinstance(estimator, PerSubject):
            actual = type(getattr(estimator, "estimator", estimator)).__name__
            raise TypeError(f"A store holds a PerSubject; got {actual}.")
        check_fitted(estimator)
        store = cls(path)
        with store._begin_write(reset=True) as draft:
            records = draft._registry.records.apply_changes(
                {
                    format_subject_name(record.subject): record
                    for record in estimator._registry.records.values()
                }
            )
            draft.__dict__.update(vars(_copy_with_records(estimator, records)))
            if is_table_model:
                store._save_part("table", model.serialize_schema())
        return store

    @contextmanager
    def transaction(self) -> Iterator[StoreTransaction]:
        """Group this thread's calls into one atomic change, which an exception rolls back.

        Yields
        ------
        StoreTransaction
            Its `record_request(key, status, details)` stores an idempotency key with the change for 24 hours,
            and `find_request(key)` returns that `status` and `details`, or None.
        """
        with self._begin_write() as model:
            yield StoreTransaction(model, _get_records(model), model._registry.fitted_counts)

    def get_metadata(self, name: str) -> bytes | None:
        """Read a metadata entry.

        Parameters
        ----------
        name : str
            The entry's name.

        Returns
        -------
        bytes or None
            Its content, or None if there is no such entry.
        """
        with self._begin_read() as model:
            return _read_part(_get_records(model).connection, name)

    def set_metadata(self, name: str, content: bytes) -> None:
        """Write a metadata entry, within this thread's transaction if one is open.

        `fit` and `from_model` delete all entries, but `remove` does not: keep subjects' data out of them.

        Parameters
        ----------
        name : str
            The entry's name. "model", "training" and "table" are reserved.
        content : bytes
            Its new content.
        """
        if name in _RESERVED_METADATA_NAMES:
            raise ValueError(f"name={name!r} is reserved; expected none of {_RESERVED_METADATA_NAMES}.")
        self._save_part(name, content)

    def detach_if_replaced(self) -> bool:
        """Unlink the write-ahead log if the file has been deleted or replaced since it was opened.

        SQLite would otherwise apply that log to the new file. This object still reads the old one.

        Returns
        -------
        bool
            Whether the file has been deleted or replaced.
        """
        if is_replaced := self._database.is_replaced:
            self._database.unlink_wal_files()
        return is_replaced

    def to_model(self) -> PerSubject:
        """Read the whole store into memory.

        Returns
        -------
        PerSubject
            A model with the same verdicts, which `inlier.save` writes as a model file.
        """
        with self._begin_read() as model:
            check_fitted(model)
            return self._attach_training_record(
                _copy_with_records(
                    model, InMemoryRecordRepository.from_records(model._registry.records.values())
                )
            )

    def get_identity_source(self) -> PerSubject:
        """Return the model that `inlier.persistence.identity` hashes, without reading the subjects.

        Returns
        -------
        PerSubject
            The shared statistics and a digest of all changes, with no subjects.
        """
        with self._begin_read() as model:
            return self._attach_training_record(
                _copy_with_records(model, InMemoryRecordRepository.from_records([]))
            )

    def close(self) -> None:
        """Close the connections to the file. They are opened again if the store is used."""
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"SubjectStore({os.fspath(self.path)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen_store, (self.path, self._shared.model._clone_empty(), self._n_jobs)

    def _attach_training_record(self, model: PerSubject) -> PerSubject:
        """Attach the training record, which is stored separately because it changes more often."""
        if (training := self.get_metadata("training")) is not None:
            set_training_record(model, TrainingRecord(*json.loads(training)))
        return model

    def _save_part(self, name: str, content: bytes) -> None:
        with self._begin_write() as model:
            _get_records(model).connection.execute("REPLACE INTO parts VALUES (?, ?)", [name, content])

    @contextmanager
    def _begin_transaction(self, *, is_write: bool) -> Iterator[PerSubject]:
        """Yield a snapshot of the file's model, which this thread's calls within the block also use."""
        with self._database.begin_transaction(is_write=is_write) as connection:
            ((generation, change_count),) = connection.execute(
                "SELECT generation, changes FROM counters"
            ).fetchall()
            cached_generation, shared = self._shared
            if generation != cached_generation:
                content = _read_part(connection, "model")
                shared = (
                    from_bytes(content, s.fitted_estimator(PerSubject), os.fspath(self.path))
                    if content
                    else self._initial_model
                )
                self._shared = _SharedModel(generation, shared)
            if (cache := self._cache).change_count != change_count:
                cache = self._cache = RecordCache(change_count, {})
            records = SQLiteRecordRepository(
                connection, os.fspath(self.path), shared, self._index_history, None if is_write else cache
            )
            self._thread.model = _copy_with_records(shared, records)
            try:
                yield self._thread.model
            finally:
                self._thread.model = None

    @contextmanager
    def _begin_read(self) -> Iterator[PerSubject]:
        if (model := getattr(self._thread, "model", None)) is not None:
            yield model
        else:
            with self._begin_transaction(is_write=False) as model:
                yield model

    @contextmanager
    def _begin_write(self, *, reset: bool = False) -> Iterator[PerSubject]:
        if (outer := getattr(self._thread, "model", None)) is not None:
            with _hold_savepoint(outer):
                if reset:
                    self._reset_model(outer)
                yield outer
            _get_records(outer).model = _copy_with_records(outer, InMemoryRecordRepository.from_records([]))
            return
        with self._begin_transaction(is_write=True) as model:
            records = _get_records(model)
            initial_fields = vars(model._registry)
            initial_write_count = records.connection.total_changes
            self._attach_training_record(model).n_jobs = self._n_jobs
            if reset:
                self._reset_model(model)
            yield model
            has_changed = records.was_cleared or any(
                value is not initial_fields[name] for name, value in vars(model._registry).items()
            )
            if records.connection.total_changes != initial_write_count:
                self._write_shared_parts(model, has_changed=has_changed)
        if records.has_erased or has_changed or self.is_erasure_pending:
            is_small = not model._registry.is_masked
            self._database.finish_erasure(vacuum=records.was_cleared and is_small)

    def _reset_model(self, model: PerSubject) -> None:
        """Delete every subject and part within the open transaction, keeping only the settings."""
        records = _get_records(model).clear()
        records.connection.execute("DELETE FROM parts")
        model.__dict__ = dict(vars(_copy_with_records(model._clone_empty(), records)))
        model.n_jobs = self._n_jobs

    def _write_shared_parts(self, model: PerSubject, *, has_changed: bool) -> None:
        """Write the training record and the counters, and with `has_changed` the shared statistics."""
        if (training := get_training_record(model)) is not None:
            self._save_part("training", json.dumps(astuple(training)).encode())
        if has_changed:
            shared = _copy_with_records(model, InMemoryRecordRepository.from_records([]))
            set_training_record(shared, None)  # a copy of the digest here would outlive a removal
            self._save_part("model", to_bytes(shared))
            if (schema := self.get_metadata("table")) is not None:
                self._save_part("table", _drop_column_profile(schema))
        _get_records(model).connection.execute(
            "UPDATE counters SET generation = generation + ?, changes = changes + 1", [has_changed]
        )
        _get_records(model).write_change_log()


def _get_records(model: PerSubject) -> SQLiteRecordRepository:
    """Return the records of a model that a store's transaction yielded."""
    return cast("SQLiteRecordRepository", model._registry.records)


@contextmanager
def _hold_savepoint(model: PerSubject) -> Iterator[None]:
    """Undo a nested change to `model` and to its file if the block raises."""
    connection = _get_records(model).connection
    if not connection.in_transaction:  # SQLite rolls back by itself on some errors, such as a full disk
        raise OSError(f"{_get_records(model).source}: an earlier error rolled back this transaction.")
    attributes = dict(vars(model))
    connection.execute("SAVEPOINT nested")
    try:
        yield
    except BaseException:
        model.__dict__ = attributes
        if connection.in_transaction:
            connection.execute("ROLLBACK TO nested")
        raise
    finally:
        if connection.in_transaction:
            connection.execute("RELEASE nested")


def _drop_column_profile(schema: bytes) -> bytes:
    """Migrate a table schema from a release that saved column ranges, which include exact training values."""
    description = read_archive(io.BytesIO(schema), "The stored table schema")[1]
    description["profile"]["columns"] = {"keys": [], "values": []}
    output = io.BytesIO()
    write_archive(output, description)
    return output.getvalue()


def _copy_with_records(model: PerSubject, records: RecordRepository) -> PerSubject:
    copied: PerSubject = object.__new__(PerSubject)  # several times faster than copy.copy
    copied.__dict__ = {**vars(model), "_registry": replace(model._registry, records=records)}
    return copied


def _read_part(connection: sqlite3.Connection, name: str) -> bytes | None:
    rows = connection.execute("SELECT content FROM parts WHERE name = ?", [name]).fetchall()
    return rows[0][0] if rows else None


def _reopen_store(path: Path, initial_model: PerSubject, n_jobs: int | None) -> SubjectStore:
    if not path.exists():
        raise FileNotFoundError(f"The pickled store's file {path} does not exist on this machine.")
    store = SubjectStore(path, n_jobs=n_jobs)
    store._initial_model = initial_model
    store._shared = _SharedModel(-1, initial_model)
    return store
