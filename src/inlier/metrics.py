"""Error rates of detectors.

In `y_true` and `y_pred`, +1 is a normal row and -1 an anomaly, as `predict` returns; a higher score is more
normal. For other labels in `y_true`, pass the normal label as `normal=`. A rate over zero rows is NaN.
"""

from typing import Any, NamedTuple

import numpy as np
from sklearn import metrics as sk

from inlier._data.indexing import as_column
from inlier._utils.docstrings import substitute_docstring
from inlier._utils.typing import Array, FloatArray

__all__ = [
    "ErrorTable",
    "average_precision",
    "balanced_loss",
    "eer",
    "error_table",
    "f_beta",
    "far",
    "frr",
    "g_mean",
    "roc_auc",
]


NORMAL_PARAMETER_DOC = """
    normal : label, default=None
        The label of the normal rows, if the labels are not +1 and -1. Any other label is an anomaly.
"""


class ErrorTable(NamedTuple):
    """The error rates when rows that score at least `threshold` are accepted.

    Parameters
    ----------
    threshold : ndarray of shape (n_thresholds,)
        The thresholds on the score.
    far : ndarray of shape (n_thresholds,)
        The fraction of anomalies accepted at each threshold.
    frr : ndarray of shape (n_thresholds,)
        The fraction of normal rows rejected at each threshold.

    Examples
    --------
    >>> from inlier.metrics import error_table
    >>> threshold, far, frr = error_table([1, 1, -1, -1], [0.9, 0.4, 0.6, 0.1])
    >>> far.tolist()
    [1.0, 0.5, 0.5, 0.0, 0.0]
    """

    threshold: FloatArray
    far: FloatArray
    frr: FloatArray


_expand_docstring = substitute_docstring(
    y_true="""
        y_true : array-like of shape (n_samples,) or (n_samples, 1)
            True labels: +1 for a normal row and -1 for an anomaly, or any labels if `normal` is given.
    """,
    y_pred="""
        y_pred : array-like of shape (n_samples,) or (n_samples, 1)
            The output of `predict`: +1 for accepted and -1 for rejected.
    """,
    scores="""
        scores : array-like of shape (n_samples,) or (n_samples, 1)
            The output of `score_samples`: higher is more normal.
    """,
    normal=NORMAL_PARAMETER_DOC,
)


def _make_normal_mask(
    labels: Any, normal: Any, name: str = "Labels", hint: str = "or name the normal one with normal="
) -> Array:
    """Return a mask of the normal rows. `name` and `hint` are used in the error messages."""
    labels = as_column(labels)
    if labels.ndim != 1 or not len(labels):
        raise ValueError(f"{name} must be a list of one or more values; got shape {labels.shape}.")
    # Other libraries use 0 for normal and 1 for an anomaly, so inferring the convention could swap the rates.
    if normal is None and (labels.dtype.kind not in "if" or not (np.abs(labels) == 1).all()):
        raise ValueError(f"{name} must be +1 (normal) or -1 (anomaly), {hint}.")
    return np.asarray(labels == (1 if normal is None else normal))


def _check_predictions(y_true: Any, y_pred: Any, normal: Any) -> tuple[Array, Array]:
    """Return the masks of the normal rows and of the accepted rows."""
    is_normal = _make_normal_mask(y_true, normal)
    is_accepted = _make_normal_mask(y_pred, None, "Predictions", "as predict returns")
    if len(is_normal) != len(is_accepted):
        raise ValueError(
            f"There are {len(is_normal)} labels but {len(is_accepted)} predictions; expected equally many."
        )
    return is_normal, is_accepted


def _compute_fraction(mask: Array) -> float:
    return float(mask.mean()) if len(mask) else np.nan


@_expand_docstring
def far(y_true: Any, y_pred: Any, *, normal: Any = None) -> float:
    """False acceptance rate: the fraction of anomalies accepted.

    Parameters
    ----------
    $y_true
    $y_pred
    $normal

    Returns
    -------
    float
        From 0 to 1; NaN if there are no anomalies.

    Examples
    --------
    >>> from inlier.metrics import far
    >>> far([1, 1, 1, 1, -1, -1], [1, 1, 1, -1, 1, -1])
    0.5
    """
    is_normal, is_accepted = _check_predictions(y_true, y_pred, normal)
    return _compute_fraction(is_accepted[~is_normal])


@_expand_docstring
def frr(y_true: Any, y_pred: Any, *, normal: Any = None) -> float:
    """False rejection rate: the fraction of normal rows rejected.

    Parameters
    ----------
    $y_true
    $y_pred
    $normal

    Returns
    -------
    float
        From 0 to 1; NaN if there are no normal rows.

    Examples
    --------
    >>> from inlier.metrics import frr
    >>> frr(["ok", "ok", "fault"], [1, -1, -1], normal="ok")
    0.5
    """
    is_normal, is_accepted = _check_predictions(y_true, y_pred, normal)
    return _compute_fraction(~is_accepted[is_normal])


@_expand_docstring
def balanced_loss(y_true: Any, y_pred: Any, *, normal: Any = None) -> float:
    """The mean of FAR and FRR.

    Parameters
    ----------
    $y_true
    $y_pred
    $normal

    Returns
    -------
    float
        From 0 (best) to 1; NaN unless both classes are present.

    Examples
    --------
    >>> from inlier.metrics import balanced_loss
    >>> balanced_loss([1, 1, 1, 1, -1, -1], [1, 1, 1, -1, 1, -1])
    0.375
    """
    return (far(y_true, y_pred, normal=normal) + frr(y_true, y_pred, normal=normal)) / 2


@_expand_docstring
def g_mean(y_true: Any, y_pred: Any, *, normal: Any = None) -> float:
    """The geometric mean of 1 - FAR and 1 - FRR.

    Parameters
    ----------
    $y_true
    $y_pred
    $normal

    Returns
    -------
    float
        From 0 to 1 (best); NaN unless both classes are present.

    Examples
    --------
    >>> from inlier.metrics import g_mean
    >>> round(g_mean([1, 1, 1, 1, -1, -1], [1, 1, 1, -1, 1, -1]), 3)
    0.612
    """
    return float(np.sqrt((1 - far(y_true, y_pred, normal=normal)) * (1 - frr(y_true, y_pred, normal=normal))))


@_expand_docstring
def f_beta(y_true: Any, y_pred: Any, beta: float = 1.0, *, normal: Any = None) -> float:
    """F-beta score, with the anomalies as the positive class.

    Parameters
    ----------
    $y_true
    $y_pred
    beta : float, default=1.0
        The weight of recall relative to precision.
    $normal

    Returns
    -------
    float
        From 0 to 1 (best); NaN if there are no true or predicted anomalies.

    Examples
    --------
    >>> from inlier.metrics import f_beta
    >>> f_beta([1, 1, 1, 1, -1, -1], [1, 1, 1, -1, 1, -1])
    0.5
    """
    is_normal, is_accepted = _check_predictions(y_true, y_pred, normal)
    return float(sk.fbeta_score(~is_normal, ~is_accepted, beta=beta, zero_division=np.nan))


def _check_scores(y_true: Any, scores: Any, normal: Any) -> tuple[Array, FloatArray]:
    """Return the mask of the normal rows, and the scores clipped to finite values."""
    is_normal = _make_normal_mask(y_true, normal)
    scores = as_column(scores).astype(np.float64, copy=False)
    if scores.shape != is_normal.shape or np.isnan(scores).any():
        raise ValueError(
            f"There must be one score, not NaN, for each of the {len(is_normal)} labels; "
            f"got shape {scores.shape} with {np.isnan(scores).sum()} NaN."
        )
    return is_normal, np.clip(scores, -1e300, 1e300)


@_expand_docstring
def error_table(y_true: Any, scores: Any, thresholds: Any = None, *, normal: Any = None) -> ErrorTable:
    """FAR and FRR at a range of thresholds.

    Parameters
    ----------
    $y_true
    $scores
    thresholds : array-like, default=None
        Rows that score at least a threshold are accepted. None uses every distinct score, and infinity.
    $normal

    Returns
    -------
    ErrorTable
        The thresholds, with the two rates at each.

    Examples
    --------
    >>> from inlier.metrics import error_table
    >>> error_table([1, 1, -1, -1], [0.9, 0.4, 0.6, 0.1], [0.2, 0.5]).frr.tolist()
    [0.0, 0.5]
    """
    is_normal, scores = _check_scores(y_true, scores, normal)
    cutoffs = (
        np.append(np.unique(scores), np.inf) if thresholds is None else np.asarray(thresholds, np.float64)
    )

    def compute_reject_rates(class_scores: FloatArray) -> FloatArray:
        return np.sort(class_scores).searchsorted(cutoffs) / (len(class_scores) or np.nan)

    return ErrorTable(
        cutoffs, 1 - compute_reject_rates(scores[~is_normal]), compute_reject_rates(scores[is_normal])
    )


@_expand_docstring
def eer(y_true: Any, scores: Any, *, normal: Any = None) -> float:
    """Equal error rate: where the FAR and FRR curves cross, interpolated.

    Parameters
    ----------
    $y_true
    $scores
    $normal

    Returns
    -------
    float
        From 0 (best) to 1; NaN unless both classes are present.

    Examples
    --------
    >>> from inlier.metrics import eer
    >>> eer([1, 1, -1, -1], [0.9, 0.4, 0.6, 0.1])
    0.5
    """
    table = error_table(y_true, scores, normal=normal)
    excess = table.frr - table.far
    return np.nan if np.isnan(excess[0]) else float(np.interp(0, excess, table.frr))


@_expand_docstring
def roc_auc(y_true: Any, scores: Any, *, normal: Any = None) -> float:
    """The area under the ROC curve: the probability that a normal row scores higher than an anomaly.

    Parameters
    ----------
    $y_true
    $scores
    $normal

    Returns
    -------
    float
        From 0 to 1 (best); NaN unless both classes are present.

    Examples
    --------
    >>> from inlier.metrics import roc_auc
    >>> roc_auc([1, 1, -1, -1], [0.9, 0.4, 0.6, 0.1])
    0.75
    """
    table = error_table(y_true, scores, normal=normal)
    return float(np.trapezoid(1 - table.far, table.frr))


@_expand_docstring
def average_precision(y_true: Any, scores: Any, *, normal: Any = None) -> float:
    """Average precision, with the anomalies as the positive class.

    Parameters
    ----------
    $y_true
    $scores
    $normal

    Returns
    -------
    float
        From 0 to 1 (best); NaN if there are no anomalies.

    Examples
    --------
    >>> from inlier.metrics import average_precision
    >>> round(average_precision([1, 1, -1, -1], [0.9, 0.4, 0.6, 0.1]), 3)
    0.833
    """
    is_normal, scores = _check_scores(y_true, scores, normal)
    return np.nan if is_normal.all() else float(sk.average_precision_score(~is_normal, -scores))
