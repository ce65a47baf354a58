"""The enrollment and removal methods that `PerSubject` and `SubjectStore` share."""

import secrets
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import clone
from sklearn.utils import get_tags

from inlier._data.indexing import group_indices_by_label
from inlier._data.validation import check_count, check_number, check_values
from inlier._schema.estimators import get_training_record, record_training
from inlier._utils.docstrings import substitute_docstring
from inlier._utils.parallel import JobProgressCallback
from inlier._utils.tags import get_final_estimator
from inlier._utils.typing import Array
from inlier.subjects.records import CANNOT_AUTHENTICATE_MESSAGE, discards_rows
from inlier.subjects.registry import EnrollmentEntry, SubjectFitOptions, SubjectRegistry
from inlier.subjects.samples import (
    MIN_SUBJECTS,
    broadcast_subjects,
    check_subject_type,
    concatenate_subject_rows,
    format_subject_name,
    get_columns_if_categorical,
    read_subject_rows,
    to_python_scalar,
)
from inlier.subjects.verification import SubjectModel, VerificationMixin

_fill_rows_docstring = substitute_docstring(
    rows="""
    X : array-like, data frame or dict
        The rows, each subject's in the order in which they were recorded. One row may be a list or a dict.
    subjects : array-like of shape (n_samples,), or one subject
        The subject of each row: a string, a number or a UUID.
    progress : callable, optional
        Called with the number of subjects done and their total.
    groups : array-like of shape (n_samples,), optional
        A subject's rows with the same value, such as a session, are held out together.
    row_names : array-like of shape (n_samples,), optional
        The label of each row, which the command line reports for a claim's nearest rows.
    """,
    returns="""
    self
        This object. The change is atomic.
    """,
)


class RelearnedWarning(UserWarning):
    """Warns that a change refitted the shared statistics, which may alter any subject's verdicts.

    Examples
    --------
    >>> import warnings
    >>> from inlier.subjects import RelearnedWarning
    >>> with warnings.catch_warnings(action="ignore", category=RelearnedWarning):
    ...     pass
    """


class EnrollmentMixin(VerificationMixin):
    def _begin_write(self, *, reset: bool = False) -> AbstractContextManager[SubjectModel]:
        """Yield a model whose changes are committed on exit. With `reset`, it starts with no subjects."""
        raise NotImplementedError

    @_fill_rows_docstring
    def fit(
        self,
        X: Any,
        subjects: Any,
        progress: JobProgressCallback = None,
        *,
        groups: Any = None,
        row_names: Any = None,
    ) -> Self:
        """Enrol every subject from its rows, discarding all earlier subjects.

        Parameters
        ----------
        $rows

        Returns
        -------
        $returns
        """
        with self._begin_write(reset=True) as model:
            entries = _build_entries(model, X, subjects, groups, row_names)
            check_subject_count(model.accept_rate, len(entries))
            model._registry = model._registry.fit_entries(entries, _build_fit_options(model, progress))
        _warn_if_indistinguishable(model._registry)
        return self

    @_fill_rows_docstring
    def partial_fit(
        self,
        X: Any,
        subjects: Any,
        progress: JobProgressCallback = None,
        *,
        groups: Any = None,
        row_names: Any = None,
        keep: int | None = None,
    ) -> Self:
        """Add confirmed rows, and enroll any new subject. The other subjects' verdicts are unchanged.

        The exception is a change that triples the number of subjects or takes it past 1,000, which is
        followed by `relearn` and raises a `RelearnedWarning`.

        Parameters
        ----------
        $rows
        keep : int, optional
            Keep only this many of the newest rows of each of these subjects. Older rows are erased as by
            `remove`.

        Returns
        -------
        $returns
        """
        newest_slice = slice(None if keep is None else -check_count("keep", keep), None)

        def append_rows(registry: SubjectRegistry, entry: EnrollmentEntry) -> EnrollmentEntry:
            previous = registry.find_record(entry.subject)
            rows = concatenate_subject_rows([previous.rows, entry.rows] if previous else [entry.rows])
            retained_rows = rows.take(newest_slice)
            return EnrollmentEntry(
                entry.subject,
                retained_rows,
                max(previous.fitted_row_count - len(rows) + len(retained_rows), 0) if previous else 0,
            )

        return self._update_subjects(append_rows, progress, X, subjects, groups, row_names)

    @_fill_rows_docstring
    def replace(
        self,
        X: Any,
        subjects: Any,
        progress: JobProgressCallback = None,
        *,
        groups: Any = None,
        row_names: Any = None,
    ) -> Self:
        """Enrol these subjects from these rows only, and erase their earlier rows as `remove` does.

        Parameters
        ----------
        $rows

        Returns
        -------
        $returns
        """
        return self._update_subjects(lambda _, entry: entry, progress, X, subjects, groups, row_names)

    def _update_subjects(
        self,
        merge_entry: Callable[[SubjectRegistry, EnrollmentEntry], EnrollmentEntry],
        progress: JobProgressCallback,
        *inputs: Any,
    ) -> Self:
        """Enrol `inputs`: (X, subjects, groups, row_names). `merge_entry` adds any rows to retain."""
        with self._begin_write() as model:
            registry = model._registry
            entries = [merge_entry(registry, entry) for entry in _build_entries(model, *inputs)]
            had_verdicts = any(record.has_threshold for record in registry.records.values())
            erases = any(
                (record := registry.find_record(entry.subject)) and discards_rows(record.rows, entry.rows)
                for entry in entries
            )
            model._registry = updated_registry = registry.update_entries(
                entries, _build_fit_options(model, progress), erases=erases
            )
            if erases:
                _reset_digest(model)
        _warn_if_indistinguishable(updated_registry, registry)
        if had_verdicts and not erases and updated_registry.fitted_counts != registry.fitted_counts:
            warnings.warn(
                f"The population has grown to {updated_registry.learned_subjects:,} subjects, so the shared "
                "statistics were refitted. Any subject's verdicts may have changed.",
                RelearnedWarning,
                stacklevel=3,
            )
        return self

    @_fill_rows_docstring
    def remove(self, subject: Any, *others: Any) -> Self:
        """Erase a subject and its rows.

        If at most 1,000 subjects remain, they are refitted as by `relearn`, so their verdicts may change. A
        `RelearnedWarning` is issued if that leaves some without a threshold. In a larger population the
        shared statistics are masked with noise, and the other subjects' verdicts are unchanged.

        Parameters
        ----------
        subject : str, number or UUID
            An enrolled subject.
        *others : str, number or UUID
            Further subjects to erase in the same transaction.

        Returns
        -------
        $returns
        """
        subjects = [to_python_scalar(name) for name in (subject, *others)]
        with self._begin_read():  # raises NotFittedError for an unfitted model
            pass
        with self._begin_write() as model:
            for name in subjects:
                if model._registry.find_record(name) is None:
                    similar = model._registry.records.find_similar_subject(format_subject_name(name))
                    hint = "" if similar is None else f", but {similar!r} is"
                    raise ValueError(f"The subject {name!r} is not enrolled{hint}.")
            previous_registry = model._registry
            usable_names = _find_usable_names(model._registry) - set(map(format_subject_name, subjects))
            model._registry = registry = model._registry.remove_subjects(
                subjects, _build_fit_options(model, None)
            )
            _reset_digest(model)
            disabled_count = 0 if registry.is_masked else len(usable_names - _find_usable_names(registry))
        _warn_if_indistinguishable(registry, previous_registry)
        if disabled_count:
            warnings.warn(
                f"After refitting without the removed rows, {disabled_count:,} of the remaining subjects "
                "have no threshold and reject every claim. Add rows to them, or enroll more subjects.",
                RelearnedWarning,
                stacklevel=2,
            )
        return self

    @_fill_rows_docstring
    def relearn(self, progress: JobProgressCallback = None) -> Self:
        """Refit the shared statistics. The result is that of `fit` on the stored rows.

        Parameters
        ----------
        progress : callable, optional
            Called with the number of subjects done and their total.

        Returns
        -------
        $returns
        """
        with self._begin_read():
            pass
        with self._begin_write() as model:
            previous_registry = model._registry
            if entries := list(model._registry.collect_entries().values()):
                model._registry = model._registry.fit_entries(entries, _build_fit_options(model, progress))
        _warn_if_indistinguishable(model._registry, previous_registry)
        return self


def _warn_if_indistinguishable(
    registry: SubjectRegistry, previous_registry: SubjectRegistry | None = None
) -> None:
    """Warn when `can_authenticate` becomes False."""
    if registry.can_authenticate is False and not (
        previous_registry and previous_registry.can_authenticate is False
    ):
        warnings.warn(
            f"{CANNOT_AUTHENTICATE_MESSAGE} For fault detection, set a reject rate to silence this warning.",
            skip_file_prefixes=(str(Path(__file__).parents[1]),),
        )


def check_subject_count(accept_rate: float | None, subject_count: int) -> None:
    if accept_rate is not None and subject_count < MIN_SUBJECTS:
        raise ValueError(
            "accept_rate requires at least three subjects, so that impostors can be held out; "
            f"got {subject_count}. Use a reject rate."
        )


def check_error_rates(reject_rate: Any, accept_rate: Any) -> tuple[float | None, float | None]:
    if reject_rate is not None and accept_rate is not None:
        raise ValueError(
            "reject_rate and accept_rate both set the threshold: give one of them. Got "
            f"reject_rate={reject_rate!r} and accept_rate={accept_rate!r}."
        )
    return (
        None if reject_rate is None else check_number("reject_rate", reject_rate, 0, 1),
        None if accept_rate is None else check_number("accept_rate", accept_rate, 0, 1),
    )


def _build_entries(
    model: SubjectModel, X: Any, subjects: Any, groups: Any, row_names: Any
) -> list[EnrollmentEntry]:
    """Validate the rows and group them by subject. A model without columns takes them from `X`."""
    previous_digest = _get_digest(model)
    rows = read_subject_rows(
        model, X, reset=not hasattr(model, "n_features_in_"), groups=groups, names=row_names
    )
    record_training(model, *previous_digest, rows.values)
    detector = get_final_estimator(model.detector)
    if detector is not None and not get_tags(detector).input_tags.allow_nan:
        validator = clone(detector)  # so that the error names the detector, and the row's index in X
        validator.feature_names_in_ = getattr(model, "feature_names_in_", None)
        check_values(validator, rows.values, allow_missing=False)
    entries: dict[str, EnrollmentEntry] = {}
    for subject, indices in group_indices_by_label(broadcast_subjects(subjects, len(rows))).items():
        name = format_subject_name(subject := to_python_scalar(subject))
        if previous := entries.get(name) or model._registry.records.get(name):
            check_subject_type(previous.subject, subject)
        entries[name] = EnrollmentEntry(previous.subject if previous else subject, rows.take(indices))
    return list(entries.values())


def _get_digest(model: SubjectModel) -> list[Array]:
    """Return the current training digest, if any. Digests are chained, so a change reads only new rows."""
    training = get_training_record(model)
    return [] if training is None else [np.array(training.digest)]


def _find_usable_names(registry: SubjectRegistry) -> set[str]:
    """Return the names that have a threshold. A masked registry is too large to scan, and gives none."""
    records = () if registry.is_masked else registry.records.values()
    return {format_subject_name(record.subject) for record in records if record.has_threshold}


def _reset_digest(model: SubjectModel) -> None:
    """Replace the chained training digest, which could confirm a guess of the erased rows."""
    registry = model._registry
    if registry.is_masked:  # hashing the remaining rows would scan every record
        record_training(model, np.array(secrets.token_hex()))
    else:
        record_training(model, *(record.rows.values for record in registry.records.values()))


def _build_fit_options(model: SubjectModel, progress: JobProgressCallback) -> SubjectFitOptions:
    return SubjectFitOptions(model.detector, get_columns_if_categorical(model), model.n_jobs, progress)
