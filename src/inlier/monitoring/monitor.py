"""The detector for sensor logs."""

import copy
import dataclasses
import datetime
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator

from inlier._data.encoding import TableEncoding, check_and_encode_rows
from inlier._data.indexing import check_per_row_values, group_indices_by_label
from inlier._data.output import FrameOutputMixin, support_frame_output
from inlier._data.timestamps import Timestamps
from inlier._data.validation import CompletenessRule, check_fitted, check_number, fit_completeness_rule
from inlier._features.one_hot import OneHotExtractor
from inlier._utils.docstrings import substitute_docstring
from inlier._utils.tags import EstimatorTags, TaggedEstimator
from inlier._utils.typing import Array, FloatArray
from inlier.calibration.distribution import ScoreDistribution, Threshold
from inlier.monitoring.alarms import Alarm, compute_alarm_curve
from inlier.monitoring.baseline import MIN_TRAINING_ROWS, Baseline, MonitorBaseline, TrainingLog, fit_baseline
from inlier.monitoring.clock import SamplingClock, check_times, split_time_column
from inlier.monitoring.options import resolve_options
from inlier.monitoring.snapshot import MonitorSnapshot
from inlier.monitoring.stream import Stream, compute_run_scores, compute_run_verdicts

_TIMES_DOCSTRING = """
    times : array-like of shape (n_samples,), optional
        Each row's time, as dates, ISO 8601 text or numbers. By default, X's one column of dates or its index
        of dates, if it has such. Rows are taken in the order of their times, and ties in the order given.
        With a zone, the hour and the weekday are those of the local clock.
"""
_fill_run_docstring = substitute_docstring(
    X="""
        X : array-like, data frame or dict of shape (n_samples, n_features)
            One run of the log, with the columns seen in `fit`; in time order, if it has no times.
    """,
    times=_TIMES_DOCSTRING,
)


class Monitor(FrameOutputMixin, TaggedEstimator, BaseEstimator):  # type: ignore[misc]
    """Condition monitor for a sensor log: scores each row given the rows before it, and raises alarms.

    It detects a level outside the training range, a sensor that is wrong given the others, a wrong step, a
    small persistent shift, more or less noise, values between the known operating modes, and a frozen or dead
    sensor; in a log of one or two sensors, also a distorted cycle. Given dates, it allows for the hour and
    the weekday. A sensor that drifted in training gets wider limits, and a counter is scored by its
    increments. It takes missing values and categories.

    Parameters
    ----------
    reject_rate : float, default=0.01
        The fraction of healthy rows to flag, between 0 and 1. Held-out blocks of time set the threshold.
    alarms_per_day : float, optional
        Set the threshold for this many false alarms a day, instead of by `reject_rate`. It requires dates.
    adaptation_window : int, timedelta or str, optional
        Subtract from each sensor its median over this many preceding rows, or over a duration such as "6h",
        which requires dates. A change then becomes normal after half the window, unless it breaks `limits`.
    directions : mapping of column to {"high", "low"}, optional
        Flag only deviations in this direction. A column is a name or an index.
    angle_columns : sequence of column, optional
        The columns in degrees, for which 359 is next to 0.
    limits : mapping of column to (float or None, float or None), optional
        A value below the first limit or above the second is always flagged, with the cause "limit".

    Attributes
    ----------
    offset_ : float
        The threshold: a row whose `score_samples` is lower is flagged.
    reject_rate_ : float
        The rate for which `offset_` was set.
    training_scores_ : ndarray of shape (n_samples,)
        The held-out score of each training row, run by run in time order; NaN if it lacks most of its values.
    wandering_ : list of str or int
        The non-stationary columns: counters, and those whose drift in training widens their limits.
    seasonal_ : list of str or int
        The columns that have a daily or weekly profile.
    n_features_in_ : int
        The number of columns seen in `fit`, excluding the times.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if they had any.

    Examples
    --------
    >>> import numpy as np
    >>> from inlier import Monitor
    >>> heat, flow = np.random.default_rng(0).normal(50, 2, (2, 1300))
    >>> monitor = Monitor().fit({"heat": heat[:1000], "flow": flow[:1000]})
    >>> flow[1200:] = flow[1199]
    >>> alarm = monitor.alarms({"heat": heat[1000:], "flow": flow[1000:]})[-1]
    >>> alarm.sensors, alarm.cause
    (('flow',), 'frozen')
    """

    _estimator_tags = EstimatorTags("monitor", supports_categorical=True)

    encoding_: TableEncoding | None
    time_column_: str | None
    clock_: SamplingClock | None
    completeness_: CompletenessRule
    baseline_: Baseline
    distribution_: ScoreDistribution
    training_scores_: FloatArray
    offset_: float
    reject_rate_: float

    def __init__(
        self,
        reject_rate: float = 0.01,
        *,
        alarms_per_day: float | None = None,
        adaptation_window: int | datetime.timedelta | str | None = None,
        directions: Mapping[str | int, str] | None = None,
        angle_columns: Iterable[str | int] | None = None,
        limits: Mapping[str | int, tuple[float | None, float | None]] | None = None,
    ) -> None:
        self.reject_rate = reject_rate
        self.alarms_per_day = alarms_per_day
        self.adaptation_window = adaptation_window
        self.directions = directions
        self.angle_columns = angle_columns
        self.limits = limits

    @substitute_docstring(times=_TIMES_DOCSTRING)
    def fit(self, X: Any, groups: Any = None, *, times: Any = None) -> Self:
        """Fit to a healthy log.

        Parameters
        ----------
        X : array-like, data frame or dict of shape (n_samples, n_features)
            At least 50 rows, and better many hundreds that cover every operating mode.
        groups : array-like of shape (n_samples,), optional
            Each row's run. No step is measured from one run to the next, and runs are held out whole.
        $times

        Returns
        -------
        Monitor
            This monitor, fitted.
        """
        # Fit a copy, so that a failed or interrupted refit leaves this monitor unchanged.
        model = type(self)(**self.get_params())
        X, column_times, model.time_column_ = split_time_column(X, None)
        codes = check_and_encode_rows(model, X, reset=True)
        times = column_times if times is None else times
        model.completeness_ = fit_completeness_rule(codes)
        row_count = np.count_nonzero(~model.completeness_.has_too_few_values(codes))
        if row_count < MIN_TRAINING_ROWS:
            raise ValueError(
                f"A monitor needs at least {MIN_TRAINING_ROWS} rows with values; got {row_count}."
            )
        log = model._build_log(codes, groups, None if times is None else check_times(times, len(codes)))
        options = resolve_options(model)
        rows_per_day = model.clock_ and model.clock_.rows_per_day
        if not rows_per_day or 0 < options.adaptation_row_count < rows_per_day:
            log = log._replace(seconds=None)  # a baseline that adapts within a day replaces the daily profile
        model.baseline_, model.training_scores_, model.distribution_ = fit_baseline(log, options)
        model._set_threshold()
        self.__dict__ = dict(vars(model))
        return self

    def _build_log(self, codes: FloatArray, groups: Any, times: Timestamps | None) -> TrainingLog:
        """Sort `codes` (n_rows, n_columns) by run and time, and set `clock_`."""
        run_ids = np.zeros(len(codes), np.intp)
        if groups is not None:
            indices_by_label = group_indices_by_label(check_per_row_values("groups", groups, len(codes)))
            for run_id, indices in enumerate(indices_by_label.values()):
                run_ids[indices] = run_id
        order = run_ids.argsort(kind="stable") if times is None else np.lexsort((times.values, run_ids))
        codes = codes[order]
        run_ids = run_ids[order]
        is_run_start = np.diff(run_ids, prepend=-1) != 0
        if is_run_start.mean() > 0.5:
            raise ValueError(
                f"groups has {is_run_start.sum()} labels for {len(codes)} rows, so most hold a single row. "
                "Expected one label for each run of consecutive rows."
            )
        self.clock_ = None
        local_seconds = None
        interval_ratios = np.ones(len(codes))
        if times is not None:
            self.clock_ = SamplingClock.from_times(times[order], is_run_start)
            seconds = self.clock_.to_seconds(times.values[order])
            interval_ratios = self.clock_.compute_interval_ratios(np.diff(seconds, prepend=np.nan))
            local_seconds = seconds + self.clock_.compute_utc_offsets(times[order])
        return TrainingLog(
            OneHotExtractor(self.encoding_).transform_codes(codes),
            local_seconds,
            np.where(is_run_start, np.inf, interval_ratios),
            run_ids,
            ~self.completeness_.has_too_few_values(codes),
            self.clock_ is not None and not self.clock_.is_time_of_day,
        )

    def _set_threshold(self) -> None:
        if self.alarms_per_day is None:
            self.reject_rate_ = check_number("reject_rate", self.reject_rate, 0, 1)
        elif self.clock_ is None or self.clock_.rows_per_day is None:
            raise ValueError("alarms_per_day needs times that are dates or Unix times.")
        else:
            alarms_per_row = check_number("alarms_per_day", self.alarms_per_day, 0) / self.clock_.rows_per_day
            reject_rates, alarm_rates = compute_alarm_curve(self.training_scores_, self.distribution_)
            self.reject_rate_ = float(np.interp(alarms_per_row, alarm_rates, reject_rates))
            if alarms_per_row > alarm_rates[-1]:
                maximum = alarm_rates[-1] * self.clock_.rows_per_day
                warnings.warn(
                    f"alarms_per_day={self.alarms_per_day:g} exceeds {maximum:.2g}, the most that any "
                    "threshold gives on this log, since alarms merge as more rows are flagged. The threshold "
                    f"is set for that, and flags {self.reject_rate_:.1%} of healthy rows.",
                    stacklevel=3,
                )
        self.offset_ = self.distribution_.compute_threshold(self.reject_rate_)

    def reject_rate_interval(self, confidence: float = 0.9) -> tuple[float, float]:
        """Return an interval for the fraction of new healthy rows that this monitor flags.

        It reflects the number of independent held-out scores. It assumes that training was typical.

        Parameters
        ----------
        confidence : float, default=0.9
            The probability that the interval contains that fraction.

        Returns
        -------
        low : float
            The lower end.
        high : float
            The upper end.
        """
        check_fitted(self)
        confidence = check_number("confidence", confidence, 0, 1)
        return self.distribution_.compute_rate_interval(self.reject_rate_, confidence)

    def expected_alarms_per_day(self) -> float | None:
        """Estimate how many false alarms the threshold gives, from the held-out blocks of the log.

        Returns
        -------
        float or None
            Alarms per day of healthy operation; None if the log had no dates.
        """
        check_fitted(self)
        if self.clock_ is None or self.clock_.rows_per_day is None:
            return None
        alarms_per_row = np.interp(
            self.reject_rate_, *compute_alarm_curve(self.training_scores_, self.distribution_)
        )
        return float(alarms_per_row * self.clock_.rows_per_day)

    def with_reject_rate(self, rate: float) -> Self:
        """Return a copy with another threshold, without refitting.

        Parameters
        ----------
        rate : float
            The fraction of healthy rows to flag.

        Returns
        -------
        Monitor
            The copy.
        """
        return self._with_threshold(reject_rate=rate, alarms_per_day=None)

    def with_alarms_per_day(self, count: float) -> Self:
        """Return a copy with another threshold, without refitting.

        Parameters
        ----------
        count : float
            The expected number of false alarms per day of operation.

        Returns
        -------
        Monitor
            The copy.
        """
        return self._with_threshold(alarms_per_day=count)

    def _with_threshold(self, **parameters: float | None) -> Self:
        check_fitted(self)
        other = copy.copy(self)
        other.set_params(**parameters)._set_threshold()
        return other

    @property
    def wandering_(self) -> list[str | int]:
        """The non-stationary columns."""
        return self._find_columns(self.baseline_.is_nonstationary)

    @property
    def seasonal_(self) -> list[str | int]:
        """The columns that have a daily or weekly profile."""
        return self._find_columns(self.baseline_.seasonal_profile.any(axis=0))

    def _find_columns(self, sensor_mask: Array) -> list[str | int]:
        snapshot = self._create_snapshot()
        counts = snapshot.extractor.aggregate_contributions(sensor_mask[None].astype(np.float64))
        return [snapshot.column_names[index] for index in np.flatnonzero(counts)]

    def _create_snapshot(self) -> MonitorSnapshot:
        check_fitted(self)
        return MonitorSnapshot(
            copy.copy(self),
            OneHotExtractor(self.encoding_),
            self.time_column_,
            self.clock_,
            self.completeness_,
            self.baseline_,
            self.distribution_,
            Threshold(self.offset_, self.reject_rate_),
        )

    def stream(self, state: Mapping[str, Any] | None = None) -> Stream:
        """Create a stream, which scores a run row by row.

        Parameters
        ----------
        state : mapping of str to ndarray, optional
            The result of `Stream.state`, to resume from. If it comes from another monitor of the same
            columns, as before a refit, its recent rows are replayed and its alarm stays open.

        Returns
        -------
        Stream
            Its `push` takes each row.
        """
        return Stream(self._create_snapshot(), state)

    @_fill_run_docstring
    def score_samples(self, X: Any, times: Any = None) -> FloatArray:
        """Score each row, from it and the rows before it.

        Parameters
        ----------
        $X
        $times

        Returns
        -------
        ndarray of shape (n_samples,)
            Higher is more normal.
        """
        snapshot = self._create_snapshot()
        rows, order = snapshot.read_sorted_rows(X, times)
        return compute_run_scores(snapshot, rows)[order.argsort(kind="stable")]

    @_fill_run_docstring
    def decision_function(self, X: Any, times: Any = None) -> FloatArray:
        """Return each row's score minus the threshold.

        Parameters
        ----------
        $X
        $times

        Returns
        -------
        ndarray of shape (n_samples,)
            Below 0 for a flagged row.
        """
        return self.score_samples(X, times) - self.offset_

    @_fill_run_docstring
    def predict(self, X: Any, times: Any = None) -> Array:
        """Flag rows.

        Parameters
        ----------
        $X
        $times

        Returns
        -------
        ndarray of shape (n_samples,)
            +1 for a normal row, -1 for a flagged one.
        """
        return np.where(self.score_samples(X, times) >= self.offset_, 1, -1)

    @_fill_run_docstring
    def p_values(self, X: Any, times: Any = None) -> FloatArray:
        """Return each row's p-value.

        Parameters
        ----------
        $X
        $times

        Returns
        -------
        ndarray of shape (n_samples,)
            The fraction of healthy rows expected to score no higher.
        """
        return self._create_snapshot().compute_p_values(self.score_samples(X, times))

    @support_frame_output
    @_fill_run_docstring
    def explain(self, X: Any, times: Any = None) -> FloatArray:
        """Attribute each row's anomaly score to the columns.

        Parameters
        ----------
        $X
        $times

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            Each row sums to minus the row's score, or to 0 if the score is above 0.
        """
        snapshot = self._create_snapshot()
        rows, order = snapshot.read_sorted_rows(X, times)
        return compute_run_verdicts(snapshot, rows)[0].blame[order.argsort(kind="stable")]

    @_fill_run_docstring
    def alarms(self, X: Any, times: Any = None) -> list[Alarm]:
        """Find the episodes of flagged rows.

        An alarm is raised by 3 consecutive flagged rows, one of them with a p-value under a third of the
        reject rate, or by 30 weaker ones. It is cleared by 30 consecutive rows without a flag.

        Parameters
        ----------
        $X
        $times

        Returns
        -------
        list of Alarm
            In time order. The last may still be open.
        """
        snapshot = self._create_snapshot()
        rows, order = snapshot.read_sorted_rows(X, times)
        alarms = compute_run_verdicts(snapshot, rows)[1]
        input_indices: list[dict[str, Any]] = [
            {name: int(order[getattr(alarm, name)]) for name in ("start", "raised", "peak", "end")}
            for alarm in alarms
        ]
        return [
            dataclasses.replace(alarm, **indices)
            for alarm, indices in zip(alarms, input_indices, strict=True)
        ]


def allow_gaps(monitor: Monitor, row_counts: FloatArray) -> None:
    """Let each column of a fitted monitor repeat or be missing for `row_counts` (n_features,) rows."""
    baseline = monitor.baseline_
    assert isinstance(baseline, MonitorBaseline)
    if monitor.encoding_ is not None:
        row_counts = row_counts[monitor.encoding_.source_column_indices]
    limits = baseline.run_length_limits
    limits = dataclasses.replace(
        limits,
        max_repeat_counts=np.maximum(limits.max_repeat_counts, row_counts + 1),
        max_missing_counts=np.maximum(limits.max_missing_counts, row_counts),
    )
    monitor.baseline_ = dataclasses.replace(baseline, run_length_limits=limits)
