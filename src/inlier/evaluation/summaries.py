"""Summary statistics and docstring fragments common to the detector and classifier evaluations."""

import math
from dataclasses import dataclass
from decimal import Context
from typing import Any, Self

import numpy as np

from inlier._data.validation import check_number
from inlier._utils.docstrings import substitute_docstring
from inlier.metrics import NORMAL_PARAMETER_DOC

fill_evaluation_docstring = substitute_docstring(
    X="""
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows. A log must be in time order.
    """,
    normal=NORMAL_PARAMETER_DOC,
    groups="""
        groups : array-like of shape (n_samples,), default=None
            A group label for each row, such as the patient. Rows of one group stay on one side of each split,
            and `groups` is passed to `fit` if it accepts it. Serial dependence and near-duplicates are
            detected without it.
    """,
    order="""
        order : array-like of shape (n_samples,), default=None
            The time of each row, as sortable values. If given, a single chronological split is used.
    """,
    running="""
        random_state : int or None, default=0
            The seed of the splits.
        n_jobs : int, default=None
            The number of parallel fits; None follows `joblib.parallel_config`.
        progress : callable, default=None
            Called with the number of completed fits and the total.
    """,
    prevalence="""
        prevalence : float
            The fraction of positive rows, between 0 and 1.

        Returns
        -------
        Screening
            The precision, and the alarms and misses per 1,000 rows.
    """,
    table="""
        >>> import numpy as np
        >>> import inlier
        >>> state = np.repeat(["ok", "fault"], [100, 10])
        >>> heat = np.random.default_rng(0).normal(size=110) + 9 * (state == "fault")
        >>> table = {"heat": heat, "state": state}
        >>> columns = inlier.tables.ColumnOptions(label="state", normal=("ok",))
    """,
    rows="""
        >>> import numpy as np
        >>> import inlier
        >>> y = np.repeat([1, -1], [200, 20])
        >>> X = np.random.default_rng(0).normal(size=(220, 3)) + 6 * (y[:, None] == -1)
    """,
)


@dataclass(frozen=True)
class Spread:
    """The mean and standard deviation of a metric; each is NaN if there are too few values.

    Parameters
    ----------
    mean : float
        The mean.
    std : float
        The sample standard deviation.

    Examples
    --------
    >>> from inlier.evaluation import Spread
    >>> f"{Spread.of([0.1, 0.2, 0.3]):.0%}"
    '20% ± 10%'
    """

    mean: float
    std: float

    @classmethod
    def of(cls, values: Any) -> Self:
        """Compute the mean and standard deviation of `values`.

        Parameters
        ----------
        values : array-like
            The values; NaN is ignored.

        Returns
        -------
        Spread
            Their mean and standard deviation.
        """
        observed = np.asarray(values, np.float64)
        observed = observed[~np.isnan(observed)]
        mean = float(observed.mean()) if len(observed) else math.nan
        return cls(mean, float(observed.std(ddof=1)) if len(observed) > 1 else math.nan)

    def __format__(self, format_spec: str) -> str:
        if math.isnan(self.mean):
            return "n/a"
        return " ± ".join(
            format(value, format_spec or ".3f") for value in (self.mean, self.std) if value == value
        )

    def __str__(self) -> str:
        return format(self)


@dataclass(frozen=True)
class Screening:
    """The precision and alarm counts that a recall and a false-alarm rate imply at a given prevalence.

    Parameters
    ----------
    prevalence : float
        The fraction of positive rows.
    recall : float
        The fraction of positive rows that are flagged.
    precision : float
        The fraction of flagged rows that are positive.
    alarms_per_1000, false_alarms_per_1000, missed_per_1000 : float
        The expected numbers of alarms, false positives and false negatives per 1,000 rows.

    Examples
    --------
    >>> from inlier.evaluation import screening
    >>> result = screening(recall=0.9, false_alarm_rate=0.05, prevalence=0.01)
    >>> round(result.alarms_per_1000, 1), round(result.missed_per_1000, 1)
    (58.5, 1.0)
    """

    prevalence: float
    recall: float
    precision: float
    alarms_per_1000: float
    false_alarms_per_1000: float
    missed_per_1000: float


def format_per_1000(count: float) -> str:
    """Format `count` with one decimal, or two significant digits below 1, so that only 0 prints as 0."""
    if math.isnan(count):
        return "n/a"
    if count >= 1:
        return f"{count:.1f}"
    return f"{Context(prec=2).create_decimal(str(count)).normalize():f}"


@fill_evaluation_docstring
def screening(recall: float, false_alarm_rate: float, prevalence: float) -> Screening:
    """Compute the precision and the alarms per 1,000 rows from a recall and a false-alarm rate.

    Parameters
    ----------
    recall : float
        The fraction of positive rows that are flagged.
    false_alarm_rate : float
        The fraction of negative rows that are flagged.
    $prevalence

    Examples
    --------
    >>> from inlier.evaluation import screening
    >>> result = screening(recall=0.9, false_alarm_rate=0.05, prevalence=0.01)
    >>> round(result.precision, 2)
    0.15
    """
    prevalence = check_number("prevalence", prevalence, 0, 1)
    true_positives = 1000 * prevalence * recall
    false_positives = 1000 * (1 - prevalence) * false_alarm_rate
    precision = (
        true_positives / (true_positives + false_positives) if true_positives + false_positives else math.nan
    )
    return Screening(
        prevalence,
        recall,
        precision,
        true_positives + false_positives,
        false_positives,
        1000 * prevalence - true_positives,
    )
