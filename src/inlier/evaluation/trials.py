"""One trial of a detector: a fit on the training rows of a split, and the scores of its test rows."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

from inlier._data.indexing import count_rows, take_table_rows
from inlier._utils.tags import get_estimator_tags, get_final_estimator
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.calibration.discoveries import DriftWarning
from inlier.detectors.auto.variants import fit_variants, score_variants
from inlier.evaluation.summaries import fill_evaluation_docstring


@dataclass(frozen=True)
class TrialSplit:
    """The row indices of one trial, into the input table."""

    subject: Any
    round_index: int
    train_indices: IndexArray
    known_anomaly_indices: IndexArray
    test_normal_indices: IndexArray
    test_anomaly_indices: IndexArray

    @property
    def test_indices(self) -> IndexArray:
        return np.concatenate([self.test_normal_indices, self.test_anomaly_indices])


@fill_evaluation_docstring
@dataclass(frozen=True, eq=False)
class Trial:
    """One fit of a detector, and its results on the test rows.

    Parameters
    ----------
    subject : object
        The subject of the model, or None.
    round : int
        The index of the repetition, from 0.
    train : ndarray of shape (n_trained,)
        The indices in X of the normal training rows.
    rows : ndarray of shape (n_tested,)
        The indices in X of the test rows.
    is_normal, scores : ndarray of shape (n_tested,)
        The true labels and the scores of the test rows.
    accepted : ndarray of shape (n_tested,) or None
        The decisions, or None if the estimator provides only scores.
    p_values : ndarray of shape (n_tested,)
        The detector's p-values if `calibrated`; else the empirical CDF of the normal test rows' scores.
    calibrated : bool
        Whether the detector provides p-values.
    model : estimator or None
        The fitted detector in the first round, and None in the others.
    known_anomalies : ndarray of shape (n_known,), default=none
        The indices in X of the anomalies that were passed to `fit`.

    Examples
    --------
    $rows
    >>> result = inlier.evaluation.evaluate_detector(inlier.OneClassKNN(), X, y)
    >>> len(result.trials[0].train), len(result.trials[0].rows)
    (160, 60)
    """

    subject: Any
    round: int
    train: IndexArray
    rows: IndexArray
    is_normal: Array
    scores: FloatArray
    accepted: Array | None
    p_values: FloatArray
    calibrated: bool
    model: Any = field(repr=False)
    known_anomalies: IndexArray = field(default_factory=lambda: np.empty(0, np.intp))


def merge_test_indices(splits: list[TrialSplit]) -> IndexArray:
    """Return the indices of the rows that any of `splits` tests; for one split, in its own order."""
    if len(splits) == 1:
        return splits[0].test_indices
    return np.unique(np.concatenate([split.test_indices for split in splits]))


def run_trials(
    detector: Any, splits: list[TrialSplit], train: Any, test: Any, fit_arguments: list[dict[str, Any]]
) -> list[Trial]:
    """Fit one clone of `detector` on `train` per split, with the corresponding `fit_arguments`, and test it.

    `splits` differ only in their anomalies. `test` holds the rows of `merge_test_indices(splits)`.
    """
    if len(splits) == 1:
        return [_run_trial(detector, splits[0], train, test, fit_arguments[0])]
    merged_indices = merge_test_indices(splits)
    test_positions = [merged_indices.searchsorted(split.test_indices) for split in splits]
    anomaly_tables = [arguments.get("anomalies") for arguments in fit_arguments]
    with _annotate_fit_errors(splits[0]):
        models = fit_variants(detector, train, fit_arguments[0].get("groups"), anomaly_tables)
    if models is None:
        return [
            _run_trial(detector, split, train, take_table_rows(test, positions), arguments)
            for split, positions, arguments in zip(splits, test_positions, fit_arguments, strict=True)
        ]
    return [
        _build_trial(model, split, take_table_rows(test, positions), scores[positions])
        for model, split, positions, scores in zip(
            models, splits, test_positions, score_variants(models, test), strict=True
        )
    ]


@contextmanager
def _annotate_fit_errors(split: TrialSplit) -> Iterator[None]:
    """Prefix the message of a `ValueError` with the training size and the subject of `split`."""
    try:
        yield
    except ValueError as error:
        subject_suffix = "" if split.subject is None else f" of subject {split.subject!r}"
        raise ValueError(
            f"Learning from {len(split.train_indices):,} training rows{subject_suffix} failed: {error}"
        ) from error


def _run_trial(
    detector: Any, split: TrialSplit, train: Any, test: Any, fit_arguments: dict[str, Any]
) -> Trial:
    """Fit a clone of `detector` on `train`, and score `test`, whose normal rows come first."""
    model = clone(detector)
    with _annotate_fit_errors(split):
        model.fit(train, **fit_arguments)
    compute_scores = model.score_samples if hasattr(model, "score_samples") else model.decision_function
    return _build_trial(model, split, test, np.asarray(compute_scores(test), np.float64))


def _build_trial(model: Any, split: TrialSplit, test: Any, scores: FloatArray) -> Trial:
    """Derive the decisions and p-values from the fitted `model`'s `scores` of `test`."""
    is_normal = np.arange(count_rows(test)) < len(split.test_normal_indices)
    inner = unwrap_estimator(model)
    if calibrated := get_estimator_tags(inner).is_calibrated:
        accepted = scores >= inner.offset_
        p_values = inner.p_values_of_scores(scores)
    else:
        accepted = _predict_accepted(model, test)
        p_values = np.sort(scores[is_normal]).searchsorted(scores, "right") / len(split.test_normal_indices)
    retained_model = model if split.round_index == 0 else None
    return Trial(
        split.subject,
        split.round_index,
        split.train_indices,
        split.test_indices,
        is_normal,
        scores,
        accepted,
        p_values,
        calibrated,
        retained_model,
        split.known_anomaly_indices,
    )


def build_groups_kwargs(estimator: Any, groups: IndexArray | None) -> dict[str, Any]:
    """Return `{"groups": groups}` if `groups` is not None and `estimator.fit` accepts it, else `{}`."""
    return {"groups": groups} if groups is not None and has_fit_parameter(estimator, "groups") else {}


def unwrap_estimator(model: Any) -> Any:
    """Return the estimator that computes the scores, inside any pipeline, feature extractor or search."""
    final = get_final_estimator(model)
    return unwrap_estimator(final[-1]) if isinstance(final, Pipeline) else final


def _predict_accepted(model: Any, rows: Any) -> Array | None:
    """Return a mask of the accepted `rows`, or None if `model` makes no such decision."""
    # A mixture's `predict` returns a component index, not a decision.
    estimator_type = get_tags(model).estimator_type if hasattr(model, "__sklearn_tags__") else None
    if not hasattr(model, "predict") or estimator_type in ("density_estimator", "clusterer"):
        return None
    # The test rows include the anomalies, often in one block, which would be reported as drift.
    with warnings.catch_warnings(action="ignore", category=DriftWarning):
        predictions = np.asarray(model.predict(rows))
    if not np.isin(predictions, (1, -1)).all():
        raise ValueError(
            f"{type(model).__name__}.predict must give +1 for normal and -1 for an anomaly, with higher "
            f"scores more normal, as in scikit-learn; got {np.unique(predictions)[:5].tolist()}."
        )
    return np.asarray(predictions == 1)
