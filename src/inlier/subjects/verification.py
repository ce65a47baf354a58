"""The verification methods that `PerSubject` and `SubjectStore` share."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from inlier._data.indexing import count_rows, group_indices_by_label
from inlier._data.output import FrameOutputMixin, support_frame_output
from inlier._utils.docstrings import substitute_docstring
from inlier._utils.tags import EstimatorTags, TaggedEstimator
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.subjects.identification import NO_MATCH_REASON, Identification, find_candidates
from inlier.subjects.per_detector import DetectorVerifier
from inlier.subjects.records import (
    ENROLLMENT_TOO_SMALL_REASON,
    MISSING_VALUES_REASON,
    NOT_ENROLLED_REASON,
    Enrolment,
    SubjectRecord,
    Verdicts,
    assess_enrollment,
)
from inlier.subjects.registry import SubjectRegistry
from inlier.subjects.samples import (
    SubjectRows,
    broadcast_subjects,
    format_subject_name,
    is_scalar_value,
    read_subject_rows,
    to_python_scalar,
    wrap_single_row,
)

_MAX_NAMED_COLUMNS = 3
_fill_claims_docstring = substitute_docstring(
    claims="""
    X : array-like, data frame or dict
        The claims' rows. One row may be a list, or a dict from column names to values.
    subjects : array-like of shape (n_samples,), or one subject
        The subject that each row claims.
    """
)


class SubjectModel(Protocol):
    """The in-memory model that a transaction yields. `PerSubject` implements it."""

    _registry: SubjectRegistry
    detector: Any
    accept_rate: float | None
    n_jobs: int | None
    encoding_: Any

    def _get_record(self, subject: Any) -> SubjectRecord: ...


class VerificationMixin(FrameOutputMixin, TaggedEstimator):
    _estimator_tags = EstimatorTags("subjects", supports_categorical=True)

    def _begin_read(self) -> AbstractContextManager[SubjectModel]:
        raise NotImplementedError

    def begin_read(self) -> AbstractContextManager[Any]:
        """Open a read transaction. On a store, this thread's calls within it all see one snapshot.

        Returns
        -------
        context manager
            Yields the `PerSubject` to read from, which is valid within the block and must not be modified.
        """
        return self._begin_read()

    @support_frame_output
    @_fill_claims_docstring
    def check(self, X: Any, subjects: Any) -> Verdicts:
        """Verify each row against the subject that it claims.

        Parameters
        ----------
        $claims

        Returns
        -------
        Verdicts
            Scores, p-values and verdicts, and the reason for each claim that was rejected unscored.
        """
        return self._verify_claims(X, subjects)[0]

    def _verify_claims(self, X: Any, subjects: Any) -> tuple[Verdicts, FloatArray]:
        """Return the verdicts and each row's threshold, of shape (n_samples,)."""
        with self._begin_read() as model:
            rows, claims = _group_claims(model, X, subjects)
        row_count = len(rows)
        scores = np.full(row_count, -np.inf)
        thresholds = np.zeros(row_count)
        reasons = np.full(row_count, NOT_ENROLLED_REASON, object)
        p_values = np.zeros(row_count)
        is_enrolled = np.zeros(row_count, np.bool_)
        for record, indices in claims:
            is_enrolled[indices] = True
            indices, claim_scores = _score_claims(model, record, rows, indices, reasons)
            if len(indices):
                scores[indices] = claim_scores
                p_values[indices] = record.verifier.compute_p_values(claim_scores)
                thresholds[indices] = record.verifier.threshold
        return Verdicts(scores, p_values, scores >= thresholds, is_enrolled, reasons), thresholds

    @support_frame_output
    def identify(self, X: Any) -> Identification:
        """Search all enrolled subjects for the one that each row belongs to, which may be none.

        The model's `accept_rate`, or 5% if it has none, bounds the fraction of strangers' rows that are
        identified as anyone. An identified row would also pass `check` as a claim of that subject.

        Parameters
        ----------
        X : array-like, data frame or dict
            The rows. One row may be a list, or a dict from column names to values.

        Returns
        -------
        Identification
            Each row's subject or None, and whether it was accepted.
        """
        with self._begin_read() as model:
            rows = _read_query_rows(model, X)
            row_count = len(rows)
            subjects = np.full(row_count, None, object)
            is_accepted = np.zeros(row_count, np.bool_)
            ranks = np.full(row_count, -np.inf)
            scores = np.full(row_count, -np.inf)
            p_values = np.zeros(row_count)
            reasons = np.full(row_count, NO_MATCH_REASON, object)
            for candidate in find_candidates(model._registry, rows):
                record = candidate.record
                indices, new_scores = _score_claims(model, record, rows, candidate.row_indices, reasons)
                if not len(indices):
                    continue
                new_p_values = record.verifier.compute_p_values(new_scores)
                new_ranks = candidate.compute_ranks(new_scores, new_p_values)
                passes = candidate.accept_rows(rows.values[indices], new_scores)
                is_better = np.where(passes == is_accepted[indices], new_ranks > ranks[indices], passes)
                updated = indices[is_better]
                subjects[updated] = record.subject
                is_accepted[updated] = passes[is_better]
                ranks[updated] = new_ranks[is_better]
                scores[updated] = new_scores[is_better]
                p_values[updated] = new_p_values[is_better]
        reasons[ranks > -np.inf] = NO_MATCH_REASON
        reasons[is_accepted] = ""
        identified = np.where(is_accepted, subjects, np.array(None))
        return Identification(identified, is_accepted, subjects, scores, p_values, reasons)

    @_fill_claims_docstring
    def predict(self, X: Any, subjects: Any) -> Array:
        """Accept or reject each claim.

        Parameters
        ----------
        $claims

        Returns
        -------
        ndarray of shape (n_samples,)
            +1 for an accepted claim and -1 for a rejected one.
        """
        return np.where(self._verify_claims(X, subjects)[0].accepted, 1, -1)

    @_fill_claims_docstring
    def score_samples(self, X: Any, subjects: Any) -> FloatArray:
        """Score each claim. Thresholds differ between subjects; `p_values` is comparable across them.

        Parameters
        ----------
        $claims

        Returns
        -------
        ndarray of shape (n_samples,)
            Higher is more similar to the subject; -inf for a claim that is rejected unscored.
        """
        return self._verify_claims(X, subjects)[0].scores

    @_fill_claims_docstring
    def p_values(self, X: Any, subjects: Any) -> FloatArray:
        """Compute each row's p-value under the claimed subject's distribution of scores.

        Parameters
        ----------
        $claims

        Returns
        -------
        ndarray of shape (n_samples,)
            The fraction of the claimed subject's rows that are expected to score no higher.
        """
        return self._verify_claims(X, subjects)[0].p_values

    @_fill_claims_docstring
    def decision_function(self, X: Any, subjects: Any) -> FloatArray:
        """Compute each claim's margin over its subject's threshold.

        Parameters
        ----------
        $claims

        Returns
        -------
        ndarray of shape (n_samples,)
            The score minus the threshold. Negative values are rejected.
        """
        verdicts, thresholds = self._verify_claims(X, subjects)
        return verdicts.scores - thresholds

    @support_frame_output
    @_fill_claims_docstring
    def explain(self, X: Any, subjects: Any) -> FloatArray:
        """Compute each column's contribution to a row's distance from the claimed subject.

        Parameters
        ----------
        $claims

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            The contributions; NaN for an unknown subject, or a claim with missing values.
        """
        with self._begin_read() as model:
            rows, claims = _group_claims(model, X, subjects)
        contributions = np.full(rows.values.shape, np.nan)
        for record, indices in claims:
            indices = indices[
                ~np.isnan(rows.values[indices][:, record.rows.compute_required_mask()]).any(axis=1)
            ]
            if len(indices):
                contributions[indices] = record.verifier.explain(rows.take(indices), model.encoding_)
        return contributions

    def _get_record(self, subject: Any) -> SubjectRecord:
        with self._begin_read() as model:
            record = model._registry.find_record(to_python_scalar(subject))
        if record is None:
            raise KeyError(subject)
        return record

    def find_similar_subject(self, subject: Any) -> Any:
        """Find an enrolled subject whose name differs at most in case, character width or number format.

        Parameters
        ----------
        subject : str, number or UUID
            The name to look up.

        Returns
        -------
        str, number, UUID or None
            The enrolled subject, or None if there is no match.
        """
        with self._begin_read() as model:
            return model._registry.records.find_similar_subject(format_subject_name(subject))

    @property
    def subjects_(self) -> list[Any]:
        """The subjects, in the order of their enrollment."""
        with self._begin_read() as model:
            return model._registry.records.list_subjects()

    @property
    def enrolments_(self) -> Mapping[Any, Enrolment]:
        """Each subject's `Enrolment`, with its estimated error rates."""
        with self._begin_read() as model:
            has_accept_rate = model._registry.has_accept_rate_bound
        return _SubjectMapping(self, lambda record: assess_enrollment(record, has_accept_rate))

    @property
    def detectors_(self) -> Mapping[Any, Any]:
        """Each subject's detector; under cohort scoring, an object with a detector's scoring methods."""
        with self._begin_read() as model:
            names = getattr(model, "feature_names_in_", None)

        def get_detector(record: SubjectRecord) -> Any:
            verifier = record.verifier
            if not isinstance(verifier, DetectorVerifier):
                return SubjectDetector(self, record.subject)
            detector = verifier.detector
            if names is not None and verifier.one_hot is None:  # so that it accepts the user's data frames
                detector = copy.copy(detector)
                detector.feature_names_in_ = names
            return detector

        return _SubjectMapping(self, get_detector)

    @property
    def can_authenticate_(self) -> bool | None:
        """Whether the subjects are distinguishable; None if that was not measured."""
        with self._begin_read() as model:
            return model._registry.can_authenticate

    @property
    def weak_subjects_(self) -> list[Any]:
        """The subjects whose enrollment is weak, worst first."""
        return rank_weak_subjects(self.enrolments_)


def rank_weak_subjects(enrolments: Mapping[Any, Enrolment]) -> list[Any]:
    total_errors = {
        subject: np.nansum([enrolment.far, enrolment.reject_rate])
        for subject, enrolment in enrolments.items()
        if enrolment.weak
    }
    return sorted(total_errors, key=total_errors.__getitem__, reverse=True)


def _read_query_rows(model: SubjectModel, X: Any) -> SubjectRows:
    if model._registry.learned_subjects or hasattr(model, "n_features_in_"):
        return read_subject_rows(model, X)
    table = wrap_single_row(X, ())  # a new store has no subjects or columns
    return SubjectRows(np.empty((count_rows(table) if isinstance(table, Mapping) else len(table), 0)))


def _score_claims(
    model: SubjectModel, record: SubjectRecord, rows: SubjectRows, indices: IndexArray, reasons: Array
) -> tuple[IndexArray, FloatArray]:
    """Return those of the row `indices` that `record` can score, and their scores.

    `reasons`, of shape (n_samples,), is set at `indices`: empty for a scored row, and the cause otherwise.
    """
    if not record.has_threshold:
        reasons[indices] = ENROLLMENT_TOO_SMALL_REASON
        return indices[:0], np.empty(0)
    reasons[indices] = ""
    is_missing = np.isnan(rows.values[indices])
    if is_missing.any():
        is_missing &= record.rows.compute_required_mask()
        is_incomplete = is_missing.any(axis=1)
        reasons[indices[is_incomplete]] = [
            _format_missing_reason(model, row_mask) for row_mask in is_missing[is_incomplete]
        ]
        indices = indices[~is_incomplete]
    if not len(indices):
        return indices, np.empty(0)
    return indices, record.verifier.score(rows if len(indices) == len(rows) else rows.take(indices))


def _group_claims(
    model: SubjectModel, X: Any, subjects: Any
) -> tuple[SubjectRows, list[tuple[SubjectRecord, IndexArray]]]:
    """Return the rows, and each claimed, enrolled subject's record with the indices of its claims."""
    registry = model._registry
    rows = _read_query_rows(model, X)
    if is_scalar_value(subjects):
        indices_by_subject = {to_python_scalar(subjects): np.arange(len(rows))}
    else:
        indices_by_subject = group_indices_by_label(
            broadcast_subjects(subjects, len(rows), allow_missing=True)
        )
    candidates = (
        (registry.find_record(to_python_scalar(subject)), indices)
        for subject, indices in indices_by_subject.items()
    )
    return rows, [(record, indices) for record, indices in candidates if record is not None]


def _format_missing_reason(model: SubjectModel, is_missing: Array) -> str:
    """Name the columns in which `is_missing`, of shape (n_features,), is true."""
    indices = np.flatnonzero(is_missing)
    names = (
        model.feature_names_in_[indices]
        if hasattr(model, "feature_names_in_")
        else [f"column {index}" for index in indices]
    )
    omitted_count = len(names) - _MAX_NAMED_COLUMNS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return f"{MISSING_VALUES_REASON}: {', '.join(names[:_MAX_NAMED_COLUMNS])}{suffix}"


class _SubjectMapping[Value](Mapping[Any, Value]):
    """A lazy mapping from subjects to values, since there may be millions of subjects."""

    def __init__(self, owner: VerificationMixin, get_value: Callable[[SubjectRecord], Value]) -> None:
        self._owner = owner
        self._get_value = get_value

    def __getitem__(self, subject: Any) -> Value:
        return self._get_value(self._owner._get_record(subject))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._owner.subjects_)

    def __len__(self) -> int:
        with self._owner._begin_read() as model:
            return len(model._registry.records)

    def __repr__(self) -> str:
        return repr(dict(self))


@dataclass(frozen=True)
class SubjectDetector:
    """A view of one subject of a model, with the scoring methods of a detector."""

    model: VerificationMixin
    subject: Any

    @property
    def offset_(self) -> float:
        return self.model._get_record(self.subject).verifier.threshold

    @property
    def reject_rate_(self) -> float:
        return self.model._get_record(self.subject).verifier.reject_rate

    def reject_rate_interval(self, confidence: float = 0.9) -> tuple[float, float]:
        return self.model._get_record(self.subject).verifier.compute_reject_rate_interval(confidence)

    def p_values_of_scores(self, scores: Any) -> FloatArray:
        return self.model._get_record(self.subject).verifier.compute_p_values(np.asarray(scores, np.float64))

    def score_samples(self, X: Any) -> FloatArray:
        return self.model.score_samples(X, self.subject)

    def decision_function(self, X: Any) -> FloatArray:
        return self.model.decision_function(X, self.subject)

    def predict(self, X: Any) -> Array:
        return self.model.predict(X, self.subject)

    def p_values(self, X: Any) -> FloatArray:
        return self.model.p_values(X, self.subject)

    def explain(self, X: Any) -> FloatArray:
        return self.model.explain(X, self.subject)
