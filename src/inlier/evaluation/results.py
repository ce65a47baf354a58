"""The result classes of a detector evaluation, and the aggregation of trials into them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from inlier import metrics
from inlier._data.validation import check_option
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.evaluation.display import render_metrics, render_records
from inlier.evaluation.summaries import Screening, Spread, fill_evaluation_docstring, screening
from inlier.evaluation.trials import Trial

REJECT_RATES = (0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3)
_MAX_DISTINCT_PERIODS = 12
_N_QUANTILE_PERIODS = 5


@fill_evaluation_docstring
@dataclass(frozen=True)
class Rates:
    """The metrics of `inlier.metrics`; each is NaN without the anomalies or decisions that it requires.

    Parameters
    ----------
    far : Spread
        The fraction of anomalies accepted.
    frr : Spread
        The fraction of normal rows rejected.
    eer : Spread
        The equal error rate, at the threshold where FAR equals FRR.
    roc_auc : Spread
        The probability that a normal row scores higher than an anomaly.
    average_precision : Spread
        Average precision, with the anomalies as the positive class.
    balanced_loss : Spread
        The mean of FAR and FRR.
    g_mean : Spread
        The geometric mean of 1 - FAR and 1 - FRR.

    Examples
    --------
    $rows
    >>> result = inlier.evaluation.evaluate_detector(inlier.OneClassKNN(), X, y)
    >>> f"{result.rates.far:.0%}"
    '0% ± 0%'
    """

    far: Spread
    frr: Spread
    eer: Spread
    roc_auc: Spread
    average_precision: Spread
    balanced_loss: Spread
    g_mean: Spread

    def _repr_html_(self) -> str:
        return render_metrics("Rates", vars(self))


@fill_evaluation_docstring
@dataclass(frozen=True)
class ThresholdRates:
    """The error rates measured at one setting of `reject_rate`.

    Parameters
    ----------
    reject_rate : float
        The setting.
    far : float
        The fraction of anomalies accepted.
    frr : float
        The fraction of normal rows rejected.

    Examples
    --------
    $rows
    >>> result = inlier.evaluation.evaluate_detector(inlier.OneClassKNN(), X, y)
    >>> result.dial([0.2])
    [ThresholdRates(reject_rate=0.2, far=0.0, frr=0...)]
    """

    reject_rate: float
    far: float
    frr: float


@fill_evaluation_docstring
@dataclass(frozen=True)
class Period:
    """The error rates in one period of a chronological split.

    Parameters
    ----------
    first, last : object
        The period's first and last value of `order`; without `order`, row numbers from 1.
    normal_rows, anomalies : int
        The numbers of normal rows and of anomalies tested in the period.
    far, frr, eer : float
        The false-acceptance, false-rejection and equal error rates.

    Examples
    --------
    $rows
    >>> result = inlier.evaluation.evaluate_detector(inlier.OneClassKNN(), X, y, train_first=100)
    >>> [(period.first, period.last) for period in result.periods[:2]]
    [(101, 120), (121, 140)]
    """

    first: Any
    last: Any
    normal_rows: int
    anomalies: int
    far: float
    frr: float
    eer: float


@fill_evaluation_docstring
@dataclass(frozen=True)
class DetectorEvaluation:
    """A detector's results.

    Parameters
    ----------
    protocol : str
        A description of the splits.
    rates : Rates
        Means and standard deviations over the rounds, or over the subjects if there are any.
    subjects : dict of subject to Rates
        Each subject's rates over the rounds.
    skipped : tuple
        Subjects with too few rows to split; they are still used as impostors.
    periods : tuple of Period
        The rates in each period, for a chronological split.
    trials : tuple of Trial
        Every fit, with the scores of its test rows.
    period_unit : str, default="row number"
        A description of the unit of the periods' `first` and `last`.

    Examples
    --------
    $rows
    >>> result = inlier.evaluation.evaluate_detector(inlier.OneClassKNN(), X, y)
    >>> result.screening(prevalence=0.01).missed_per_1000
    0.0
    """

    protocol: str
    rates: Rates
    subjects: dict[Any, Rates]
    skipped: tuple[Any, ...]
    periods: tuple[Period, ...]
    trials: tuple[Trial, ...] = field(repr=False, compare=False)
    period_unit: str = "row number"

    def _repr_html_(self) -> str:
        periods = ((f"{period.first} to {period.last}", period) for period in self.periods)
        return (
            render_metrics(self.protocol, vars(self.rates))
            + render_records("Subjects", "subject", self.subjects.items())
            + render_records("Periods", self.period_unit, periods, "first", "last")
        )

    @property
    def known_anomaly_count(self) -> int:
        """The largest number of labeled anomalies that any trial was fitted on."""
        return max(len(trial.known_anomalies) for trial in self.trials)

    def dial(self, rates: Sequence[float] | FloatArray = REJECT_RATES) -> list[ThresholdRates]:
        """Compute FAR and FRR at other settings of `reject_rate`, without refitting.

        Parameters
        ----------
        rates : sequence of float, default=nine from 0.001 to 0.3
            The settings.

        Returns
        -------
        list of ThresholdRates
            The mean rates over the trials, at each setting.
        """
        tables = [
            metrics.error_table(trial.is_normal, trial.p_values, rates, normal=True) for trial in self.trials
        ]
        far = _compute_column_means([table.far for table in tables])
        frr = _compute_column_means([table.frr for table in tables])
        return [ThresholdRates(*map(float, row)) for row in zip(rates, far, frr, strict=True)]

    @fill_evaluation_docstring
    def screening(self, prevalence: float) -> Screening:
        """Compute the precision and alarm counts at a given prevalence of anomalies.

        Parameters
        ----------
        $prevalence
        """
        return screening(1 - self.rates.far.mean, self.rates.frr.mean, prevalence)

    def worst_subjects(self, count: int = 5, *, by: str = "eer") -> list[Any]:
        """Return the subjects with the highest error rate, or the highest FRR if there are no anomalies.

        Parameters
        ----------
        count : int, default=5
            The maximum number of subjects.
        by : {"eer", "balanced_loss", "far", "frr"}, default="eer"
            The error rate to sort by. All except "eer" are measured at the detector's threshold.

        Returns
        -------
        list
            The subjects, worst first.
        """
        check_option("by", by, ("eer", "balanced_loss", "far", "frr"))

        def get_sort_key(subject: Any) -> list[float]:
            rates = self.subjects[subject]
            return list(np.nan_to_num([getattr(rates, by).mean, rates.frr.mean], nan=-1))

        return sorted(self.subjects, key=get_sort_key, reverse=True)[:count]


class _Metrics(NamedTuple):
    """One value for each field of `Rates`, in the same order."""

    far: float
    frr: float
    eer: float
    roc_auc: float
    average_precision: float
    balanced_loss: float
    g_mean: float


def _compute_column_means(values: Any) -> FloatArray:
    """Return the column means of `values` (n_rows, n_columns), ignoring NaN."""
    return np.array([Spread.of(column).mean for column in np.transpose(values)])


def _compute_trial_metrics(trial: Trial, selection: Array | slice = slice(None)) -> _Metrics:
    """Return the metrics of the test rows of `trial` in `selection`, a mask or a slice."""
    y_true = np.where(trial.is_normal[selection], 1, -1)
    scores = trial.scores[selection]
    y_pred = None if trial.accepted is None else np.where(trial.accepted[selection], 1, -1)
    return _Metrics(
        far=math.nan if y_pred is None else metrics.far(y_true, y_pred),
        frr=math.nan if y_pred is None else metrics.frr(y_true, y_pred),
        eer=metrics.eer(y_true, scores),
        roc_auc=metrics.roc_auc(y_true, scores),
        average_precision=metrics.average_precision(y_true, scores),
        balanced_loss=math.nan if y_pred is None else metrics.balanced_loss(y_true, y_pred),
        g_mean=math.nan if y_pred is None else metrics.g_mean(y_true, y_pred),
    )


def _summarize_metrics(values: Any) -> Rates:
    """Return the mean and standard deviation of each metric. values : (n_rows, len(_Metrics._fields))."""
    return Rates(*map(Spread.of, np.transpose(values)))


def summarize_trials(trials: Sequence[Trial]) -> tuple[Rates, dict[Any, Rates]]:
    """Return the overall rates, and the rates of each subject."""
    by_subject: dict[Any, list[_Metrics]] = {}
    for trial in trials:
        by_subject.setdefault(trial.subject, []).append(_compute_trial_metrics(trial))
    if None in by_subject:
        return _summarize_metrics(by_subject[None]), {}
    overall = _summarize_metrics([_compute_column_means(rounds) for rounds in by_subject.values()])
    return overall, {subject: _summarize_metrics(rounds) for subject, rounds in by_subject.items()}


def compute_period_rates(
    trials: Sequence[Trial], timestamps: Array, time_ranks: IndexArray
) -> tuple[Period, ...]:
    """Return the rates per period: one per distinct time if there are few, else periods of equal row count.

    An anomaly before the first normal test row, or after the last, is counted in the nearest period.

    timestamps : (n_times,), sorted and distinct; time_ranks : (n_samples,), indices into `timestamps`
    """
    test_ranks = np.sort(np.concatenate([time_ranks[trial.rows[trial.is_normal]] for trial in trials]))
    starts = np.unique(test_ranks)
    if len(starts) > _MAX_DISTINCT_PERIODS:
        starts = np.unique(
            test_ranks[np.arange(_N_QUANTILE_PERIODS) * len(test_ranks) // _N_QUANTILE_PERIODS]
        )
    ends = np.append(test_ranks[test_ranks.searchsorted(starts[1:]) - 1], test_ranks[-1])
    trial_period_ids = [starts[1:].searchsorted(time_ranks[trial.rows], "right") for trial in trials]
    periods = []
    for period, bounds in enumerate(zip(starts, ends, strict=True)):
        selections = [
            (trial, period_ids == period)
            for trial, period_ids in zip(trials, trial_period_ids, strict=True)
            if period in period_ids
        ]
        is_normal = np.concatenate([trial.is_normal[mask] for trial, mask in selections])
        means = _Metrics(
            *map(
                float,
                _compute_column_means([_compute_trial_metrics(trial, mask) for trial, mask in selections]),
            )
        )
        first, last = (
            timestamps[rank] if timestamps.dtype.kind in "OMm" else timestamps[rank].item() for rank in bounds
        )
        n_normal = int(is_normal.sum())
        periods.append(
            Period(first, last, n_normal, len(is_normal) - n_normal, means.far, means.frr, means.eer)
        )
    return tuple(periods)
