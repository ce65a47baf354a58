"""The enrolled subjects and their shared statistics, with incremental updates and erasure."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any

import numpy as np

from inlier._data.encoding import ColumnEncoding
from inlier._utils.parallel import JobProgressCallback, run_jobs
from inlier._utils.typing import FloatArray, IndexArray
from inlier.subjects.cohort import Cohort, CohortVerifier, SubjectStatistics
from inlier.subjects.cohort_calibration import fit_cohort
from inlier.subjects.cohort_transform import MAX_REFITTED_SUBJECTS
from inlier.subjects.per_detector import (
    DetectorVerifier,
    can_authenticate,
    fit_detector_verifier,
    has_default_reject_rate,
)
from inlier.subjects.records import RecordRepository, SubjectRecord, Verifier, select_indices
from inlier.subjects.samples import (
    DEFAULT_ACCEPT_RATE,
    DETECTOR_SAMPLE_SIZE,
    MIN_SUBJECTS,
    SubjectRows,
    calibrate_accept_rate,
    format_subject_name,
    sample_impostors,
)
from inlier.subjects.template import ClaimBatch

REFIT_GROWTH_FACTOR = 3
"""The shared statistics are refitted once the subject count is this multiple of the fitted count."""

ENROLLMENT_BATCH_SIZE = 16
"""The number of enrollments that are scored against one secret sample of impostors."""

IMPOSTOR_ROUNDING_STEP = 1 / 32
"""The precision of an enrollment's impostor statistics, in standard deviations of the impostor scores."""


def create_masking_generator(subject_count: int) -> np.random.Generator | None:
    """Return a generator seeded by the operating system, or None if `subject_count` needs no masking."""
    return np.random.default_rng() if subject_count > MAX_REFITTED_SUBJECTS else None


@dataclass(frozen=True)
class EnrollmentEntry:
    """A subject's rows, before they are fitted."""

    subject: Any
    rows: SubjectRows
    fitted_row_count: float = 0.0


@dataclass(frozen=True)
class SubjectFitOptions:
    """The settings for fitting one detector per subject."""

    detector: Any
    columns: tuple[ColumnEncoding, ...] | None
    n_jobs: int | None
    progress: JobProgressCallback


@dataclass(frozen=True)
class SubjectRegistry:
    """An immutable set of subjects with their shared statistics. Its methods return a new registry."""

    records: RecordRepository
    reject_rate: float | None
    accept_rate: float | None
    cohort: Cohort | None = None
    tightened_rate: float | None = None  # without a cohort: the accept rate among the enrolled impostors
    learned_subjects: int = 0  # the subject count at the latest full fit
    learned_repeated: int = 0  # of those, the subjects with more than one row
    # Measured only under the default rates. If true, `DEFAULT_ACCEPT_RATE` bounds every threshold.
    can_authenticate: bool | None = None

    @property
    def has_accept_rate_bound(self) -> bool:
        """Whether the thresholds limit false accepts, at the requested rate or the default one."""
        return self.accept_rate is not None or bool(self.can_authenticate)

    @property
    def fitted_counts(self) -> tuple[int, int]:
        """The subject counts at the latest full fit, which change when growth triggers a refit."""
        return self.learned_subjects, self.learned_repeated

    @property
    def is_masked(self) -> bool:
        """Whether the shared statistics may be kept when a subject's rows are erased."""
        is_large = self.learned_subjects > MAX_REFITTED_SUBJECTS
        return is_large and (self.cohort is None or self.cohort.transform.is_masked)

    def find_record(self, subject: Any) -> SubjectRecord | None:
        record = self.records.get(format_subject_name(subject))
        # The text "nan" or "None" is no match for a missing subject.
        return record if record is not None and (record.subject == subject) is True else None

    def create_cohort_verifier(self, rows: SubjectRows, statistics: SubjectStatistics) -> CohortVerifier:
        assert self.cohort
        return CohortVerifier(
            self.cohort, rows, statistics, self.reject_rate, self.accept_rate, bool(self.can_authenticate)
        )

    def fit_entries(self, entries: Sequence[EnrollmentEntry], options: SubjectFitOptions) -> SubjectRegistry:
        """Refit the shared statistics and every verifier. `entries` must contain every subject."""
        tables = [entry.rows for entry in entries]
        rng = create_masking_generator(len(tables))
        cohort, fitted_row_counts = (
            fit_cohort(tables, rng) if options.detector is None else (None, np.zeros(len(tables)))
        )
        entries = [
            EnrollmentEntry(entry.subject, entry.rows, float(fitted_row_count))
            for entry, fitted_row_count in zip(entries, fitted_row_counts, strict=True)
        ]
        multi_row_count = sum(len(rows) > 1 for rows in tables)
        registry = SubjectRegistry(
            self.records, self.reject_rate, self.accept_rate, cohort, None, len(tables), multi_row_count
        )
        rows_by_name = {format_subject_name(entry.subject): entry.rows for entry in entries}
        is_default = not (self.reject_rate or self.accept_rate) and has_default_reject_rate(options.detector)
        if cohort:
            registry = replace(registry, can_authenticate=cohort.can_authenticate() if is_default else None)
            return registry._enroll_with_cohort(entries, rows_by_name, options.progress)
        return registry._enroll_with_detectors(
            entries,
            _fit_detector_verifiers(entries, options),
            rows_by_name,
            tighten=True,
            is_default=is_default,
        )

    def update_entries(
        self, entries: Sequence[EnrollmentEntry], options: SubjectFitOptions, *, erases: bool = False
    ) -> SubjectRegistry:
        """Fit only `entries`, unless the shared statistics are outdated or depend on erased rows."""
        changes = {format_subject_name(entry.subject): entry for entry in entries}
        if erases and self._needs_refit_to_erase():
            return self._rebuild_records(self.collect_entries() | changes, options)
        if self._is_outgrown(changes):
            return self.fit_entries(list((self.collect_entries() | changes).values()), options)
        sample_size = (self.cohort.impostor_sample_size if self.cohort else DETECTOR_SAMPLE_SIZE)[0]
        if self.is_masked:
            sample_size *= math.ceil(len(entries) / ENROLLMENT_BATCH_SIZE)
        rng = create_masking_generator(len(self.records)) if self.is_masked else None
        rows_by_name = self.records.sample_subjects(sample_size, rng)
        rows_by_name |= {name: entry.rows for name, entry in changes.items()}
        if self.cohort:
            return self._enroll_with_cohort(entries, rows_by_name, options.progress)
        return self._enroll_with_detectors(
            entries, _fit_detector_verifiers(entries, options), rows_by_name, tighten=False
        )

    def remove_subjects(self, subjects: Sequence[Any], options: SubjectFitOptions) -> SubjectRegistry:
        """Delete `subjects`, and refit unless the shared statistics are masked and remain so."""
        registry = replace(
            self, records=self.records.apply_changes(dict.fromkeys(map(format_subject_name, subjects)))
        )
        return (
            registry._rebuild_records(registry.collect_entries(), options)
            if registry._needs_refit_to_erase()
            else registry
        )

    def _needs_refit_to_erase(self) -> bool:
        return not self.is_masked or len(self.records) <= MAX_REFITTED_SUBJECTS

    def _rebuild_records(
        self, entries: Mapping[str, EnrollmentEntry], options: SubjectFitOptions
    ) -> SubjectRegistry:
        """Fit `entries` into emptied records, so that nothing of the earlier fit is retained."""
        registry = SubjectRegistry(self.records.clear(), self.reject_rate, self.accept_rate)
        return registry.fit_entries(list(entries.values()), options) if entries else registry

    def with_rates(self, reject_rate: float | None, accept_rate: float | None) -> SubjectRegistry:
        registry = replace(self, reject_rate=reject_rate, accept_rate=accept_rate, can_authenticate=None)
        records = list(self.records.values())
        entries = self.collect_entries()
        verifiers = list[Any](record.verifier for record in records)
        if self.cohort:
            return registry._store_records(
                list(entries.values()),
                [
                    registry.create_cohort_verifier(verifier.rows, verifier.statistics)
                    for verifier in verifiers
                ],
            )
        rows_by_name = {name: entry.rows for name, entry in entries.items()}
        return registry._enroll_with_detectors(list(entries.values()), verifiers, rows_by_name, tighten=True)

    def collect_entries(self) -> dict[str, EnrollmentEntry]:
        return {
            format_subject_name(record.subject): EnrollmentEntry(
                record.subject, record.rows, record.fitted_row_count
            )
            for record in self.records.values()
        }

    def _is_outgrown(self, changes: Mapping[str, EnrollmentEntry]) -> bool:
        subject_count = len(self.records)
        multi_row_count = self.records.multi_row_subject_count
        for name, entry in changes.items():
            previous = self.records.get(name)
            subject_count += previous is None
            multi_row_count += (len(entry.rows) > 1) - (previous is not None and len(previous.rows) > 1)
        # Within-subject variance is estimated from multi-row subjects, so their growth counts once most are.
        has_grown = subject_count >= REFIT_GROWTH_FACTOR * self.learned_subjects or (
            multi_row_count >= max(REFIT_GROWTH_FACTOR * self.learned_repeated, MIN_SUBJECTS)
            and 2 * multi_row_count >= subject_count
        )
        needs_masking = self.learned_subjects <= MAX_REFITTED_SUBJECTS < subject_count
        return has_grown or needs_masking or not any(record.has_threshold for record in self.records.values())

    def _sample_impostor_batches(
        self,
        entries: Sequence[EnrollmentEntry],
        rows_by_name: Mapping[str, SubjectRows],
        sample_size: tuple[int, int],
    ) -> Iterator[tuple[SubjectRows, IndexArray, dict[int, int]]]:
        """Yield impostor rows, the owner index of each, and a batch that maps entry indices to owner indices.

        A masked registry draws a secret sample for each batch. With a common one, the enrollments' impostor
        statistics would locate a sampled subject by trilateration.
        """
        tables = list(rows_by_name.values())
        indices = {name: index for index, name in enumerate(rows_by_name)}
        entry_owners = [
            (index, indices[format_subject_name(entry.subject)]) for index, entry in enumerate(entries)
        ]
        rng = create_masking_generator(self.learned_subjects) if self.is_masked else None
        if rng is None:
            yield *sample_impostors(tables, *sample_size), dict(entry_owners)
            return
        for batch in batched(entry_owners, ENROLLMENT_BATCH_SIZE, strict=False):
            selected = select_indices(len(tables), sample_size[0], rng)
            rows, owners = sample_impostors([tables[index] for index in selected], *sample_size)
            yield rows, selected[owners], dict(batch)

    def _enroll_with_cohort(
        self,
        entries: Sequence[EnrollmentEntry],
        rows_by_name: Mapping[str, SubjectRows],
        progress: JobProgressCallback,
    ) -> SubjectRegistry:
        assert self.cohort
        verifiers = []
        for rows, owners, batch in self._sample_impostor_batches(
            entries, rows_by_name, self.cohort.impostor_sample_size
        ):
            claims = ClaimBatch.from_rows(rows, self.cohort.transform)
            owner_count = len(set(owners.tolist()))
            for index, owner in batch.items():
                entry = entries[index]
                is_other = owners != owner
                impostor_count = owner_count - (not is_other.all())
                fitted_fraction = entry.fitted_row_count / len(entry.rows)
                statistics = self.cohort.compute_subject_statistics(
                    entry.rows, claims, is_other, impostor_count, fitted_fraction
                )
                if self.is_masked:
                    statistics = _round_impostor_statistics(statistics, self.cohort)
                verifiers.append(self.create_cohort_verifier(entry.rows, statistics))
                if progress:
                    progress(index + 1, len(entries))
        return self._store_records(entries, verifiers)

    def _score_impostors(
        self,
        entries: Sequence[EnrollmentEntry],
        verifiers: Sequence[DetectorVerifier],
        rows_by_name: Mapping[str, SubjectRows],
    ) -> list[tuple[FloatArray, IndexArray]]:
        """Return each verifier's scores of the other subjects' rows, and the owner index of each row."""
        impostors = []
        for rows, owners, batch in self._sample_impostor_batches(entries, rows_by_name, DETECTOR_SAMPLE_SIZE):
            for index, owner in batch.items():
                verifier = verifiers[index]
                # An incomplete row is rejected unscored, so it carries no information about the threshold.
                is_impostor = (owners != owner) & ~verifier.find_incomplete_rows(rows)
                scores = verifier.score(rows.take(is_impostor)) if is_impostor.any() else np.empty(0)
                impostors.append((scores, owners[is_impostor]))
        return impostors

    def compute_detector_thresholds(self, rate: float) -> list[tuple[SubjectRecord, float]]:
        """Without a cohort, return each record with its threshold, raised to accept `rate` of impostors."""
        records = list(self.records.values())
        verifiers = list[Any](record.verifier for record in records)
        entries = [EnrollmentEntry(record.subject, record.rows) for record in records]
        rows_by_name = {format_subject_name(record.subject): record.rows for record in records}
        impostors = self._score_impostors(entries, verifiers, rows_by_name)
        tightened_rate = calibrate_accept_rate(rate, impostors) or rate
        thresholds = []
        for verifier, (scores, _) in zip(verifiers, impostors, strict=True):
            threshold = verifier.threshold
            if len(scores):
                detector = verifier.detector.with_accept_rate_of_scores(tightened_rate, scores)
                threshold = max(threshold, detector.offset_)
            thresholds.append(threshold)
        return list(zip(records, thresholds, strict=True))

    def _enroll_with_detectors(
        self,
        entries: Sequence[EnrollmentEntry],
        verifiers: Sequence[DetectorVerifier],
        rows_by_name: Mapping[str, SubjectRows],
        *,
        tighten: bool,
        is_default: bool = False,
    ) -> SubjectRegistry:
        """`tighten` recalibrates `tightened_rate`; `is_default` says that the user set no rate."""
        impostors = self._score_impostors(entries, verifiers, rows_by_name)
        tightened_rate = self.tightened_rate
        is_separable = self.can_authenticate
        if is_default:
            is_separable = can_authenticate(verifiers, [scores for scores, _ in impostors])
        if tighten and is_separable:  # with two subjects no impostor can be held out
            tightened_rate = calibrate_accept_rate(DEFAULT_ACCEPT_RATE, impostors) or DEFAULT_ACCEPT_RATE
        elif tighten:
            tightened_rate = calibrate_accept_rate(self.accept_rate, impostors) if self.accept_rate else None
        calibrated_verifiers = [
            verifier.with_threshold(scores, self.reject_rate, self.accept_rate, tightened_rate)
            for verifier, (scores, _) in zip(verifiers, impostors, strict=True)
        ]
        return replace(self, tightened_rate=tightened_rate, can_authenticate=is_separable)._store_records(
            entries, calibrated_verifiers
        )

    def _store_records(
        self, entries: Sequence[EnrollmentEntry], verifiers: Sequence[Verifier]
    ) -> SubjectRegistry:
        records = {
            format_subject_name(entry.subject): SubjectRecord(
                entry.subject, entry.rows, entry.fitted_row_count, verifier
            )
            for entry, verifier in zip(entries, verifiers, strict=True)
        }
        return replace(self, records=self.records.apply_changes(records))


def _round_impostor_statistics(statistics: SubjectStatistics, cohort: Cohort) -> SubjectStatistics:
    """Round the offsets from the cohort's values, so that they do not identify the secret impostor sample."""
    step = IMPOSTOR_ROUNDING_STEP * cohort.impostor_std
    mean_steps = round((statistics.impostor_mean - cohort.impostor_mean) / step)
    std_steps = round((statistics.impostor_std - cohort.impostor_std) / step)
    return statistics._replace(
        impostor_mean=cohort.impostor_mean + step * mean_steps,
        impostor_std=cohort.impostor_std + step * std_steps,
    )


def _fit_detector_verifiers(
    entries: Sequence[EnrollmentEntry], options: SubjectFitOptions
) -> list[DetectorVerifier]:
    jobs = ((options.detector, entry.subject, entry.rows, options.columns) for entry in entries)
    return run_jobs(fit_detector_verifier, jobs, len(entries), options.n_jobs, options.progress)
