"""Subject records, the `Verifier` and `RecordRepository` interfaces, and the public result types."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

from inlier._data.encoding import TableEncoding
from inlier._data.indexing import select_evenly_spaced
from inlier._data.text import normalize_label
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.detectors.base import Detector
from inlier.subjects.cohort_transform import CohortTransform
from inlier.subjects.gallery import GalleryIndex
from inlier.subjects.per_detector import DetectorVerifier
from inlier.subjects.samples import MIN_DISTINCT_ROWS, SubjectRows, format_subject_name

MAX_STRONG_ERROR_RATE = 0.2
"""An enrollment with a higher error rate is weak."""

NOT_ENROLLED_REASON = "subject is not enrolled"
ENROLLMENT_TOO_SMALL_REASON = "enrolment is too small to back a threshold"
MISSING_VALUES_REASON = "claim lacks values that the enrolment had"
CANNOT_AUTHENTICATE_MESSAGE = (
    "This model cannot authenticate: its subjects cannot be told apart, so it accepts most impostors."
)


class Verifier(Protocol):
    """Scores claims against one subject. `CohortVerifier` and `DetectorVerifier` implement it."""

    @property
    def threshold(self) -> float:
        """The lowest accepted score; infinite if the enrollment is too small to calibrate one."""

    @property
    def far(self) -> float:
        """The estimated false accept rate, or NaN."""

    @property
    def reject_rate(self) -> float:
        """The estimated false rejection rate, or NaN."""

    @property
    def detector(self) -> Detector | None:
        """The subject's fitted detector; None under cohort scoring."""

    @property
    def excluded_row_indices(self) -> IndexArray:
        """The indices of the enrolled rows that the fit excluded as contamination."""

    def score(self, rows: SubjectRows) -> FloatArray:
        """Return the scores, of shape (n_claims,). Higher is more similar to the subject."""

    def compute_p_values(self, scores: FloatArray) -> FloatArray:
        """Return the fraction of genuine scores that are expected at or below each of `scores`."""

    def compute_reject_rate_interval(self, confidence: float = 0.9) -> tuple[float, float]:
        """Return a confidence interval for `reject_rate`."""

    def explain(self, rows: SubjectRows, encoding: TableEncoding | None) -> FloatArray:
        """Return each column's contribution, of shape (n_claims, n_features)."""

    def find_nearest_rows(self, rows: SubjectRows) -> IndexArray:
        """Return the indices of the k nearest enrolled rows, of shape (n_claims, k). k may be 0."""


@dataclass(frozen=True, slots=True)
class SubjectRecord:
    subject: Any
    rows: SubjectRows
    fitted_row_count: float  # the number of these rows that the cohort transform was fitted to
    verifier: Verifier

    @property
    def has_threshold(self) -> bool:
        return self.verifier.threshold < np.inf and bool(self.rows.compute_required_mask().any())


@dataclass
class GalleryCache:
    """What identification derives from one state of the records."""

    index: GalleryIndex | None = None
    distance_limit: float | None = None
    detector_thresholds: list[tuple[SubjectRecord, float]] | None = None


class RecordRepository(Protocol):
    """Records keyed by subject name, in enrollment order."""

    def __len__(self) -> int: ...

    @property
    def multi_row_subject_count(self) -> int:
        """The number of subjects with more than one row."""

    def get(self, name: str) -> SubjectRecord | None: ...

    def values(self) -> Iterator[SubjectRecord]: ...

    def list_subjects(self) -> list[Any]: ...

    def list_keys(self) -> list[Any]:
        """Return each record's key, as the gallery index holds it."""

    def get_by_key(self, key: Any) -> SubjectRecord: ...

    @property
    def gallery_cache(self) -> GalleryCache: ...

    def get_gallery_index(self, transform: CohortTransform) -> GalleryIndex:
        """Return the index of the current records. It is built on first use, and updated thereafter."""

    def sample_subjects(
        self, sample_size: int, rng: np.random.Generator | None = None
    ) -> dict[str, SubjectRows]:
        """Return the rows of at most `count` subjects: evenly spaced, or drawn at random with `rng`."""

    def find_similar_subject(self, name: str) -> Any:
        """Return a subject whose name differs at most in case, character width or number format, or None."""

    def clear(self) -> Self:
        """Return the records with every subject deleted."""

    def apply_changes(self, records: Mapping[str, SubjectRecord | None]) -> Self:
        """Return the repository with `records` inserted or replaced. A value of None deletes its key."""


@exclude_caches_from_pickle
@dataclass(frozen=True)
class InMemoryRecordRepository:
    """Copy-on-write records, so that a model's copies and concurrent readers never see a partial change."""

    records_by_name: dict[str, SubjectRecord]
    multi_row_subject_count: int

    @classmethod
    def from_records(cls, records: Iterable[SubjectRecord]) -> InMemoryRecordRepository:
        return cls({}, 0).apply_changes({format_subject_name(record.subject): record for record in records})

    def __len__(self) -> int:
        return len(self.records_by_name)

    def get(self, name: str) -> SubjectRecord | None:
        return self.records_by_name.get(name)

    def values(self) -> Iterator[SubjectRecord]:
        return iter(self.records_by_name.values())

    def list_subjects(self) -> list[Any]:
        return [record.subject for record in self.values()]

    def list_keys(self) -> list[str]:
        return list(self.records_by_name)

    def get_by_key(self, key: str) -> SubjectRecord:
        return self.records_by_name[key]

    @cached_property
    def gallery_cache(self) -> GalleryCache:
        return GalleryCache()

    def get_gallery_index(self, transform: CohortTransform) -> GalleryIndex:
        index = self.gallery_cache.index
        if index is None or index.transform is not transform:
            index = self.gallery_cache.index = GalleryIndex.from_subjects(
                ((name, record.rows) for name, record in self.records_by_name.items()), transform
            )
        return index

    def sample_subjects(
        self, sample_size: int, rng: np.random.Generator | None = None
    ) -> dict[str, SubjectRows]:
        names = list(self.records_by_name)
        return {
            names[index]: self.records_by_name[names[index]].rows
            for index in select_indices(len(names), sample_size, rng)
        }

    @cached_property
    def _subjects_by_normalized_name(self) -> dict[str, Any]:
        return {
            normalize_label(name): record.subject for name, record in reversed(self.records_by_name.items())
        }

    def find_similar_subject(self, name: str) -> Any:
        return self._subjects_by_normalized_name.get(normalize_label(name))

    def clear(self) -> InMemoryRecordRepository:
        return InMemoryRecordRepository({}, 0)

    def apply_changes(self, records: Mapping[str, SubjectRecord | None]) -> InMemoryRecordRepository:
        records_by_name = self.records_by_name.copy()
        multi_row_count = self.multi_row_subject_count
        for name, record in records.items():
            multi_row_count += _has_multiple_rows(record) - _has_multiple_rows(records_by_name.get(name))
            if record is None:
                del records_by_name[name]
            else:
                records_by_name[name] = record
        repository = InMemoryRecordRepository(records_by_name, multi_row_count)
        if index := self.gallery_cache.index:
            changed_rows: dict[Hashable, SubjectRows | None] = {
                name: None if record is None else record.rows
                for name, record in records.items()
                if not (record and (previous := self.get(name)) and previous.rows is record.rows)
            }
            repository.gallery_cache.index = index.apply_changes(changed_rows)
        return repository


def select_indices(total: int, sample_size: int, rng: np.random.Generator | None) -> IndexArray:
    """Return at most `count` distinct indices below `total`: evenly spaced, or drawn at random with `rng`."""
    if rng is None:
        return select_evenly_spaced(np.arange(total), sample_size)
    return rng.choice(total, min(sample_size, total), replace=False)


def discards_rows(old_rows: SubjectRows, new_rows: SubjectRows) -> bool:
    """Return whether `new_rows` omits or alters any of `old_rows`, as opposed to appending to them."""
    prefix = new_rows.take(slice(len(old_rows)))
    return not (
        np.array_equal(old_rows.values, prefix.values, equal_nan=True)
        and np.array_equal(np.asarray(old_rows.categories), np.asarray(prefix.categories))
    )


def _has_multiple_rows(record: SubjectRecord | None) -> bool:
    return record is not None and len(record.rows) > 1


@dataclass(frozen=True)
class Verdicts:
    """The outcome of `check`, with one value for each row in every field.

    It has no truth value, so that `if model.check(...)` cannot accept every claim. Test `accepted`.

    Parameters
    ----------
    scores : ndarray of float
        Higher is more similar to the subject; -inf for a claim that was rejected unscored.
    p_values : ndarray of float
        The fraction of the subject's rows expected to score no higher; 0 for a claim that was rejected
        unscored. While no subjects have repeated rows, it is 1 if accepted and 0 otherwise.
    accepted : ndarray of bool
        The verdicts.
    known : ndarray of bool
        Whether the subject is enrolled.
    reasons : ndarray of str
        Why a claim was rejected unscored: an unknown subject, too small an enrollment, or missing values.
        Empty for a claim that was scored.

    Examples
    --------
    >>> import inlier
    >>> model = inlier.PerSubject().fit([[1.0], [1.5], [1.2], [0.9], [1.3]], "ann")
    >>> model.check([[1.1], [1.1]], ["ann", "bob"]).reasons.tolist()
    ['', 'subject is not enrolled']
    """

    scores: FloatArray
    p_values: FloatArray
    accepted: Array
    known: Array
    reasons: Array

    def __bool__(self) -> bool:
        raise TypeError("The truth value of Verdicts is ambiguous. Test `.accepted`.")


@dataclass(frozen=True)
class Enrolment:
    """One subject's estimated error rates.

    Parameters
    ----------
    rows : int
        The number of enrolled rows.
    far : float
        The estimated false accept rate; NaN if there are no other subjects.
    reject_rate : float
        The estimated false rejection rate, including rows with missing values; NaN while no subject has
        repeated rows.
    reject_rate_interval : tuple of (float, float)
        A 90% confidence interval for `reject_rate`.
    weak : bool
        Whether it has no threshold, or an error rate that was not set as a parameter is above 20% or unknown.
    has_threshold : bool, default=True
        False if it has too few rows to calibrate a threshold, and so rejects every claim.

    Examples
    --------
    >>> import inlier
    >>> inlier.PerSubject().fit([[1.0], [1.5]], "ann").enrolments_["ann"].has_threshold
    False
    """

    rows: int
    far: float
    reject_rate: float
    reject_rate_interval: tuple[float, float]
    weak: bool
    has_threshold: bool = True


def assess_enrollment(record: SubjectRecord, has_accept_rate: bool) -> Enrolment:
    rows = record.rows
    verifier = record.verifier
    if not record.has_threshold:
        return Enrolment(len(rows), 0.0, 1.0, (1.0, 1.0), True, False)
    incomplete_fraction = float(np.isnan(rows.values[:, rows.compute_required_mask()]).any(axis=1).mean())
    rates = verifier.reject_rate, *verifier.compute_reject_rate_interval()
    reject_rate, low, high = (rate + incomplete_fraction * (1 - rate) for rate in rates)
    far = verifier.far
    has_high_error = (
        not reject_rate <= MAX_STRONG_ERROR_RATE
        if has_accept_rate
        else math.isnan(reject_rate) or far > MAX_STRONG_ERROR_RATE
    )
    has_few_rows = isinstance(verifier, DetectorVerifier) and verifier.distinct_rows < MIN_DISTINCT_ROWS
    return Enrolment(
        len(rows),
        far,
        reject_rate,
        (low, high),
        has_high_error or has_few_rows or incomplete_fraction > MAX_STRONG_ERROR_RATE,
    )
