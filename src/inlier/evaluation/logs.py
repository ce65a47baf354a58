"""Forward evaluation of a monitor: fit on the start of a log, and test on the rest in time order."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
from sklearn.base import clone

from inlier import metrics
from inlier._data.indexing import (
    as_table,
    check_per_row_values,
    count_rows,
    group_indices_by_label,
    take_table_rows,
)
from inlier._data.timestamps import SECONDS_PER_DAY, Timestamps
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.evaluation.display import render_metrics
from inlier.monitoring import Alarm, Monitor
from inlier.monitoring.alarms import CLEAR_ROW_COUNT
from inlier.monitoring.baseline import MIN_TRAINING_ROWS
from inlier.monitoring.clock import check_times, split_time_column


@dataclass(frozen=True)
class Fault:
    """A maximal sequence of consecutive rows that are labeled as anomalous.

    Parameters
    ----------
    start, end : int
        The indices of its first and last rows in its `Trace`.
    delay_rows : int or None
        The number of rows from `start` to the first alarm raised within the fault; None if none was.
    delay_seconds : float or None
        That delay in seconds, if the log has dates.
    is_masked : bool, default=False
        Whether it was not found and an earlier alarm was still on at `start`.

    Examples
    --------
    >>> from inlier.evaluation import Fault
    >>> Fault(100, 180, 4, 240.0).delay_rows
    4
    """

    start: int
    end: int
    delay_rows: int | None
    delay_seconds: float | None
    is_masked: bool = False


@dataclass(frozen=True)
class Trace:
    """The tested rows of one run, in time order.

    Parameters
    ----------
    machine, run : object
        Their labels, or None.
    rows : ndarray of shape (n_tested,)
        The indices of the rows in the log.
    times : ndarray of shape (n_tested,) or None
        Their times; in UTC, if they had a zone.
    scores, p_values, flagged : ndarray of shape (n_tested,)
        The monitor's results.
    is_anomaly : ndarray of shape (n_tested,)
        The labels.
    sensors : ndarray of shape (n_tested,)
        For each flagged row, a tuple of the columns that contribute most.
    threshold : float
        The score below which a row is flagged.
    alarms : list of Alarm
        Their indices refer to this trace.
    faults : list of Fault
        The labeled faults.
    days_per_row : float or None
        The mean sampling interval in training, if the log has dates.
    monitor : Monitor
        The fitted monitor that scored the rows.
    offsets : ndarray of shape (n_tested,) or None
        The UTC offsets of `times` in seconds, if they had a zone.
    training_log : object, optional
        The indices, times and runs of the training rows, for the normal ranges in a report.

    Examples
    --------
    >>> import numpy as np
    >>> from inlier import Monitor
    >>> from inlier.evaluation import evaluate_monitor
    >>> (trace,) = evaluate_monitor(Monitor(), np.random.default_rng(0).normal(size=(600, 2))).traces
    >>> int(trace.rows[0]), len(trace.scores)
    (300, 300)
    """

    machine: Any
    run: Any
    rows: IndexArray
    times: Array | None
    scores: FloatArray
    p_values: FloatArray
    flagged: Array
    is_anomaly: Array
    sensors: Array
    threshold: float
    alarms: list[Alarm]
    faults: list[Fault]
    days_per_row: float | None
    monitor: Monitor = field(repr=False)
    offsets: FloatArray | None = field(default=None, repr=False)
    training_log: tuple[LogRun, ...] = field(default=(), repr=False)

    @property
    def false_alarms(self) -> list[Alarm]:
        """The alarms that were raised by healthy rows only."""
        return [alarm for alarm in self.alarms if not self.is_anomaly[alarm.start : alarm.raised + 1].any()]

    @property
    def is_in_alarm(self) -> Array:
        """For each row, whether an alarm has been raised and not yet cleared."""
        mask = np.zeros(len(self.rows), bool)
        for alarm in self.alarms:
            mask[alarm.raised : alarm.end + CLEAR_ROW_COUNT] = True
        return mask


@dataclass(frozen=True)
class LogRun:
    """The indices of one run's rows in the log, in time order, and their times."""

    indices: IndexArray
    times: Timestamps | None

    @classmethod
    def from_trace(cls, trace: Trace) -> LogRun:
        return cls(trace.rows, None if trace.times is None else Timestamps(trace.times, trace.offsets))


@dataclass(frozen=True)
class LogEvaluation:
    """A monitor's results on the later part of a log.

    Parameters
    ----------
    traces : list of Trace
        The scores, alarms and faults of each tested run.
    training_rows : int
        The number of training rows, over all machines.

    Examples
    --------
    >>> import numpy as np
    >>> from inlier import Monitor
    >>> from inlier.evaluation import evaluate_monitor
    >>> evaluate_monitor(Monitor(), np.random.default_rng(0).normal(size=(600, 2))).summary()["tested_rows"]
    300
    """

    traces: list[Trace]
    training_rows: int

    def _repr_html_(self) -> str:
        return render_metrics("Monitor", self.summary())

    def with_reject_rate(self, rate: float, X: Any) -> LogEvaluation:
        """Score the tested rows again at another threshold, without refitting.

        Parameters
        ----------
        rate : float
            The fraction of healthy rows to flag.
        X : array-like, data frame or dict of shape (n_samples, n_features)
            The log that was evaluated.

        Returns
        -------
        LogEvaluation
            The result for a monitor with that `reject_rate`.
        """
        return self._replay_traces(lambda monitor: monitor.with_reject_rate(rate), X)

    def with_alarms_per_day(self, count: float, X: Any) -> LogEvaluation:
        """Score the tested rows again at another threshold, without refitting. It requires dates.

        Parameters
        ----------
        count : float
            The expected number of false alarms per day, for each machine.
        X : array-like, data frame or dict of shape (n_samples, n_features)
            The log that was evaluated.

        Returns
        -------
        LogEvaluation
            The result for a monitor with that `alarms_per_day`.
        """
        return self._replay_traces(lambda monitor: monitor.with_alarms_per_day(count), X)

    def _replay_traces(self, set_threshold: Callable[[Monitor], Monitor], X: Any) -> LogEvaluation:
        X = as_table(split_time_column(X, None)[0])
        get_monitor = cache(set_threshold)  # the runs of a machine share a monitor
        traces = [
            replace(
                _build_trace(get_monitor(trace.monitor), X, LogRun.from_trace(trace), trace.is_anomaly),
                machine=trace.machine,
                run=trace.run,
                training_log=trace.training_log,
            )
            for trace in self.traces
        ]
        return LogEvaluation(traces, self.training_rows)

    def summary(self) -> dict[str, Any]:
        """Pool the runs. Row metrics are pointwise: finding a fault gives no credit for its other rows.

        Returns
        -------
        dict
            The fractions `healthy_flagged` and `fault_rows_found` of rows, `f1`, and the runs' `mean_auc`;
            the counts of `alarms` and `false_alarms`; the fraction `healthy_time_in_alarm`; `healthy_days`,
            `false_alarms_per_day` of those, and `expected_false_alarms_per_day` from the training rows; the
            counts of `faults`, `faults_found` and `faults_masked`; and the median delay in rows and in
            seconds. An undefined value is None.
        """
        traces = self.traces
        flagged = np.concatenate([trace.flagged for trace in traces])
        is_anomaly = np.concatenate([trace.is_anomaly for trace in traces])
        faults = [fault for trace in traces for fault in trace.faults]
        row_delays = [fault.delay_rows for fault in faults if fault.delay_rows is not None]
        second_delays = [fault.delay_seconds for fault in faults if fault.delay_seconds is not None]
        aucs = [
            metrics.roc_auc(trace.is_anomaly, trace.scores, normal=False)
            for trace in traces
            if 0 < trace.is_anomaly.mean() < 1
        ]
        true_positive_count = np.sum(flagged & is_anomaly)
        return {
            "training_rows": self.training_rows,
            "tested_rows": len(flagged),
            "healthy_flagged": _reduce_or_none(np.mean, flagged[~is_anomaly]),
            "fault_rows_found": _reduce_or_none(np.mean, flagged[is_anomaly]),
            "f1": float(2 * true_positive_count / (flagged.sum() + is_anomaly.sum())) if faults else None,
            "mean_auc": _reduce_or_none(np.mean, aucs),
            "alarms": sum(len(trace.alarms) for trace in traces),
            **_summarize_healthy_time(traces),
            "faults": len(faults),
            "faults_found": len(row_delays),
            "faults_masked": sum(fault.is_masked for fault in faults),
            "median_delay_rows": _reduce_or_none(np.median, row_delays),
            "median_delay_seconds": _reduce_or_none(np.median, second_delays),
        }


def _reduce_or_none(reduce: Callable[[Any], Any], values: Any) -> float | None:
    return float(reduce(values)) if len(values) else None


def _compute_row_durations(trace: Trace) -> FloatArray:
    """Return the time from each row to the next, or 1 without times. A pause counts as a mean interval."""
    clock = trace.monitor.clock_
    if clock is None or trace.times is None:
        return np.ones(len(trace.rows))
    intervals = np.diff(clock.to_seconds(trace.times), append=np.inf)
    return np.where(np.isinf(clock.compute_interval_ratios(intervals)), clock.mean_interval, intervals)


def _summarize_healthy_time(traces: list[Trace]) -> dict[str, Any]:
    """Return the entries of the summary on false alarms, and on the time that healthy rows cover."""
    get_expected_rate = cache(Monitor.expected_alarms_per_day)
    healthy_time = 0.0
    alarm_time = 0.0
    days = 0.0
    expected_count = 0.0
    for trace in traces:
        durations = _compute_row_durations(trace) * ~trace.is_anomaly
        healthy_time += float(durations.sum())
        alarm_time += float(durations[trace.is_in_alarm].sum())
        if (expected_rate := get_expected_rate(trace.monitor)) is not None:
            trace_days = float(durations.sum()) / SECONDS_PER_DAY
            days += trace_days
            expected_count += expected_rate * trace_days
    false_alarm_count = sum(len(trace.false_alarms) for trace in traces)
    return {
        "false_alarms": false_alarm_count,
        "healthy_time_in_alarm": alarm_time / healthy_time if healthy_time else None,
        "healthy_days": days or None,
        "false_alarms_per_day": false_alarm_count / days if days else None,
        "expected_false_alarms_per_day": expected_count / days if days else None,
    }


def evaluate_monitor(
    monitor: Monitor,
    X: Any,
    is_anomaly: Any = None,
    *,
    times: Any = None,
    groups: Any = None,
    machines: Any = None,
    train_first: int | None = None,
) -> LogEvaluation:
    """Fit a monitor to the start of a log, and test it on the rest.

    A fault is found if an alarm is raised within it. An alarm that was already on finds nothing.

    Parameters
    ----------
    monitor : Monitor
        It is cloned, and not modified.
    X : array-like, data frame or dict of shape (n_samples, n_features)
        The log.
    is_anomaly : array-like of shape (n_samples,), optional
        True or 1 for a row of a fault. By default all rows are healthy.
    times : array-like of shape (n_samples,), optional
        As in `Monitor.fit`.
    groups : array-like of shape (n_samples,), optional
        Each row's run. Runs are ordered by their first time, and then by first occurrence.
    machines : array-like of shape (n_samples,), optional
        Each row's machine. Each is fitted and tested separately.
    train_first : int, optional
        The number of healthy training rows of each machine. By default the first half of its rows, or those
        before its first fault if that is earlier; complete runs, if that keeps at least half of those rows.

    Returns
    -------
    LogEvaluation
        The scores, alarms and faults of each tested run.

    Examples
    --------
    >>> import numpy as np
    >>> from inlier import Monitor
    >>> from inlier.evaluation import evaluate_monitor
    >>> log, is_fault = np.random.default_rng(0).normal(size=(1000, 3)), np.arange(1000) >= 900
    >>> log[is_fault, 0] += 8
    >>> summary = evaluate_monitor(Monitor(), log, is_fault).summary()
    >>> summary["faults_found"], summary["median_delay_rows"]
    (1, 2.0)
    """
    X, column_times, _ = split_time_column(X, None)
    X = as_table(X)
    row_count = count_rows(X)
    times = column_times if times is None else times
    times = None if times is None else check_times(times, row_count)
    is_fault = _check_fault_labels(is_anomaly, row_count)
    run_labels, machine_labels = (
        np.full(row_count, None) if labels is None else check_per_row_values(name, labels, row_count)
        for name, labels in (("groups", groups), ("machines", machines))
    )

    def split_runs(indices: IndexArray) -> dict[Any, LogRun]:
        return {
            label: LogRun(indices[positions], None if times is None else times[indices[positions]])
            for label, positions in group_indices_by_label(run_labels[indices]).items()
        }

    traces = []
    training_row_count = 0
    for machine, indices in group_indices_by_label(machine_labels).items():
        order = _sort_by_run_and_time(indices, run_labels, None if times is None else times.values)
        split_index = _find_split_index(is_fault[order], run_labels[order], train_first)
        train = order[:split_index][~is_fault[order[:split_index]]]
        test = order[split_index:]
        if len(train) < MIN_TRAINING_ROWS or not len(test):
            raise ValueError(
                f"{'The log' if machine is None else repr(machine)} has {len(train):,} healthy training rows "
                f"and {len(test):,} later ones to test; expected at least {MIN_TRAINING_ROWS} and 1."
            )
        fitted = clone(monitor).fit(
            take_table_rows(X, train),
            None if groups is None else run_labels[train],
            times=None if times is None else times[train],
        )
        training_row_count += len(train)
        training_log = tuple(split_runs(train).values())
        for label, run in split_runs(test).items():
            trace = _build_trace(fitted, X, run, is_fault[run.indices])
            traces.append(replace(trace, machine=machine, run=label, training_log=training_log))
    return LogEvaluation(traces, training_row_count)


def _check_fault_labels(is_anomaly: Any, row_count: int) -> Array:
    if is_anomaly is None:
        return np.zeros(row_count, bool)
    labels = check_per_row_values("is_anomaly", is_anomaly, row_count)
    if not (is_valid := np.isin(labels, (0, 1))).all():
        raise ValueError(
            "is_anomaly must hold True or 1 for a row of a fault, and False or 0 for any other; "
            f"got {labels[~is_valid].tolist()[0]!r}."
        )
    return labels.astype(bool)


def _sort_by_run_and_time(indices: IndexArray, run_labels: Array, times: Array | None) -> IndexArray:
    """Return `indices` run by run. `run_labels` and `times` have shape (n_samples,)."""
    runs = [indices[positions] for positions in group_indices_by_label(run_labels[indices]).values()]
    if times is not None:
        runs = sorted((run[times[run].argsort(kind="stable")] for run in runs), key=lambda run: times[run[0]])
    return np.concatenate(runs)


def _find_split_index(is_fault: Array, run_labels: Array, train_first: int | None) -> int:
    """Return the index of the first test row among one machine's sorted rows."""
    if train_first is not None:
        healthy_indices = np.flatnonzero(~is_fault)[:train_first]
        return int(healthy_indices[-1]) + 1 if len(healthy_indices) else 0
    index = len(is_fault) // 2
    if MIN_TRAINING_ROWS <= (first_fault_index := int(is_fault.argmax())) < index:
        index = first_fault_index
    run_starts = 1 + np.flatnonzero(run_labels[:index] != run_labels[1 : index + 1])
    if len(run_starts) and run_starts[-1] >= max(index / 2, MIN_TRAINING_ROWS):
        return int(run_starts[-1])
    return index


def _build_trace(monitor: Monitor, X: Any, run: LogRun, is_anomaly: Array) -> Trace:
    """Score `run` with a new stream. The caller sets the labels of the machine and of the run."""
    stream = monitor.stream()
    verdicts = stream.extend(take_table_rows(X, run.indices), run.times)
    clock = monitor.clock_
    trace = Trace(
        machine=None,
        run=None,
        rows=run.indices,
        times=None if run.times is None else run.times.values,
        scores=verdicts.score,
        p_values=verdicts.p_value,
        flagged=verdicts.is_anomaly,
        is_anomaly=is_anomaly,
        sensors=verdicts.sensors,
        threshold=monitor.offset_,
        alarms=[*verdicts.cleared, *filter(None, [stream.alarm])],
        faults=[],
        days_per_row=clock.mean_interval / SECONDS_PER_DAY if clock and clock.has_dates else None,
        monitor=monitor,
        offsets=None if run.times is None else run.times.utc_offsets,
    )
    return replace(trace, faults=_match_faults(trace))


def _match_faults(trace: Trace) -> list[Fault]:
    """Find the labeled faults, and the first alarm that is raised within each."""
    clock = trace.monitor.clock_
    seconds = clock.to_seconds(trace.times) if clock and clock.has_dates and trace.times is not None else None
    raised_indices = np.array([*(alarm.raised for alarm in trace.alarms), len(trace.rows)])
    is_in_alarm = trace.is_in_alarm
    boundaries = np.flatnonzero(np.diff(trace.is_anomaly, prepend=False, append=False))
    faults = []
    for start, stop in boundaries.reshape(-1, 2).tolist():
        raised = int(raised_indices[raised_indices.searchsorted(start)])
        if raised < stop:
            delay_seconds = None if seconds is None else float(seconds[raised] - seconds[start])
            faults.append(Fault(start, stop - 1, raised - start, delay_seconds))
        else:
            faults.append(Fault(start, stop - 1, None, None, bool(is_in_alarm[start])))
    return faults
