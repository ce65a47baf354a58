"""Tests on a batch of scores: false discovery rate control and drift detection."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy  # imports its slow `stats` subpackage on first use

from inlier._data.validation import check_number
from inlier._utils.typing import Array, FloatArray
from inlier.calibration.held_out import Calibration

# CUSUM increments for a rejected row, an accepted row under the median held-out score, and a row above it.
# Their mean is -0.21 on normal rows at reject_rate=0.05, and is negative with up to 58% scattered anomalies.
_REJECTED_INCREMENT = 0.15
_LOWER_HALF_INCREMENT = 0.3
_UPPER_HALF_INCREMENT = -0.7
# On independent normal rows, the CUSUM exceeds this with probability about exp(-1.7 * 10) per row.
_CUSUM_THRESHOLD = 10.0


def flag_discoveries(p_values: Any, fdr: float) -> Array:
    """Flag rows by the Benjamini-Hochberg procedure.

    `reject_rate` bounds the fraction of normal rows that are flagged, whereas `fdr` bounds the fraction of
    flagged rows that are normal. A flag therefore depends on the batch, and a normal batch rarely has any.

    Parameters
    ----------
    p_values : array-like of shape (n_samples,)
        A detector's `p_values` for one entire batch.
    fdr : float
        The false discovery rate: the expected fraction of flagged rows that are normal, in (0, 1).

    Returns
    -------
    ndarray of shape (n_samples,)
        True for a flagged row.

    References
    ----------
    Y. Benjamini and Y. Hochberg, "Controlling the false discovery rate", Journal of the Royal Statistical
    Society B 57(1), 1995.

    Examples
    --------
    >>> from inlier.calibration.discoveries import flag_discoveries
    >>> flag_discoveries([0.001, 0.8, 0.09, 0.02], fdr=0.1).tolist()
    [True, False, False, True]
    """
    fdr = check_number("fdr", fdr, 0, 1)
    p_values = np.asarray(p_values, np.float64)
    if p_values.ndim != 1:
        raise ValueError(f"p_values must have shape (n_samples,); got {p_values.shape}.")
    if not (is_valid := (p_values >= 0) & (p_values <= 1)).all():
        raise ValueError(f"p_values must be from 0 to 1; got {p_values[~is_valid][0]}.")
    return np.asarray(scipy.stats.false_discovery_control(p_values) <= fdr)


class DriftWarning(UserWarning):
    """A batch is not distributed like the training rows, so `reject_rate` does not apply to it.

    Examples
    --------
    >>> import warnings
    >>> import inlier
    >>> with warnings.catch_warnings(action="ignore", category=inlier.DriftWarning):
    ...     inlier.OneClassKNN().fit([[0.0], [1.0], [2.0]]).predict([[1.0]])
    array([1])
    """


@dataclass(frozen=True)
class Drift:
    """The range `start:stop` of a batch in which the scores have shifted, and the fraction rejected there."""

    start: int
    stop: int
    rejected_fraction: float
    reject_rate: float

    def to_warning(self, row_offset: int = 0) -> DriftWarning:
        """Build the warning. Rows are numbered from 1, after `row_offset` rows of earlier batches."""
        return DriftWarning(
            f"Drift: rows {row_offset + self.start + 1:,} to {row_offset + self.stop:,} are not distributed "
            f"like the training rows: {self.rejected_fraction:.0%} are rejected, at a reject rate of "
            f"{100 * self.reject_rate:.3g}%. If they are normal, add such rows to the training data."
        )


def detect_drift(
    scores: FloatArray, offset: float, reject_rate: float, calibration: Calibration
) -> Drift | None:
    """Return the range of consecutive `scores` with the strongest evidence of drift, or None.

    The batch as a whole must exceed both twice `reject_rate` and what the calibration's error explains.
    """
    is_rejected = scores < offset
    if np.count_nonzero(is_rejected) <= 2 * reject_rate * len(scores):
        return None
    distribution = calibration.distribution
    # `effective_size` is capped for a short series, which would hide even a large drift.
    uncapped = replace(distribution, effective_size=max(distribution.effective_size, len(distribution.knots)))
    if is_rejected.mean() <= uncapped.compute_rate_interval(reject_rate, 0.99)[1]:
        return None
    is_upper_half = scores >= distribution.compute_threshold(0.5)
    increments = np.select(
        [is_rejected, is_upper_half], [_REJECTED_INCREMENT, _UPPER_HALF_INCREMENT], _LOWER_HALF_INCREMENT
    )
    start, stop = _find_maximum_subarray(increments)
    if increments[start:stop].sum() < _CUSUM_THRESHOLD:
        return None
    rejected_fraction = is_rejected[start:stop].mean()
    if rejected_fraction <= 2 * reject_rate:
        return None
    # Trim the ends of the range where scores are low but hardly any row is rejected.
    first, last = _find_maximum_subarray(is_rejected[start:stop] - rejected_fraction / 2)
    if last - first < 2 * calibration.dependence.window:  # a serially dependent series has such excursions
        return None
    rejected_fraction = is_rejected[start + first : start + last].mean()
    return Drift(start + first, start + last, float(rejected_fraction), reject_rate)


def _find_maximum_subarray(values: FloatArray) -> tuple[int, int]:
    """Return the `start` and `stop` that maximize `values[start:stop].sum()`."""
    sums = np.append(0, values.cumsum())
    stop = int((sums - np.minimum.accumulate(sums)).argmax())
    return int(sums[: stop + 1].argmin()), stop
