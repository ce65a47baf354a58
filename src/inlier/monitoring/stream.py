"""One run of a log, scored as its rows arrive. The batch methods feed all their rows to a new stream."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from inlier._utils.typing import Array, FloatArray
from inlier.monitoring.alarms import (
    ALARM_CLEARED,
    ALARM_RAISED,
    CAUSES,
    Alarm,
    AlarmEpisode,
    FlaggedRow,
    should_raise_alarm,
)
from inlier.monitoring.baseline import ScoredRows
from inlier.monitoring.history import StreamHistory, read_state_array, upgrade_released_state
from inlier.monitoring.snapshot import MonitorSnapshot, TimestampedRows

_CELL_BATCH_SIZE = 16_384
_CAUSE_NAMES = np.array(CAUSES, object)
# The anomaly score of a row that lacks most of its values: finite, so that it can be ranked and plotted.
_INCOMPLETE_ROW_SCORE = 1e6
# Runs of repeated and missing values can be longer than the history, so they are copied to another monitor.
_RUN_STATE_NAMES = "last_values", "repeat_counts", "missing_counts"


class Verdict(NamedTuple):
    """A stream's result for one row.

    Parameters
    ----------
    score, p_value : float
        As `Monitor.score_samples` and `Monitor.p_values` give them.
    is_anomaly : bool
        Whether the row is flagged.
    alarm : str
        "raised", "on", "lasting change" or "cleared"; empty if there is no alarm.
    cause : str
        For a flagged row, the kind of fault, as in `Alarm`; else empty.
    sensors : tuple of str or int
        For a flagged row, the columns that contribute most.

    Examples
    --------
    >>> import numpy as np
    >>> from inlier import Monitor
    >>> verdict = Monitor().fit(np.random.default_rng(0).normal(size=(500, 2))).stream().push([0, 40])
    >>> verdict.is_anomaly, verdict.cause, verdict.sensors
    (True, 'level', (1,))
    """

    score: float
    p_value: float
    is_anomaly: bool
    alarm: str
    cause: str
    sensors: tuple[str | int, ...]


class Verdicts(NamedTuple):
    """A stream's results for several rows: the fields of `Verdict` as arrays, and two more.

    Parameters
    ----------
    score, p_value, is_anomaly, alarm, cause, sensors : ndarray of shape (n_samples,)
        As in `Verdict`.
    blame : ndarray of shape (n_samples, n_features)
        As `Monitor.explain` gives it.
    cleared : list of Alarm
        The alarms that these rows cleared. Their indices count from the stream's first row.

    Examples
    --------
    >>> import numpy as np
    >>> from inlier import Monitor
    >>> stream = Monitor().fit(np.random.default_rng(0).normal(size=(500, 2))).stream()
    >>> stream.extend([[0, 20], [1, 21], [-1, 19], [0.5, 20]]).alarm.tolist()
    ['', '', 'raised', 'on']
    """

    score: FloatArray
    p_value: FloatArray
    is_anomaly: Array
    alarm: Array
    cause: Array
    sensors: Array
    blame: FloatArray
    cleared: list[Alarm]


class Stream:
    """One run of a log, scored as its rows arrive. `Monitor.stream` creates one.

    Its results equal those of the batch methods on the same rows in time order, and its memory is bounded.
    A row that is earlier than its predecessor is scored as after a pause. If the stream has already received
    that row, as in a resent batch, the row changes neither the stream's state nor its alarm.

    Parameters
    ----------
    fitted : object
        The fitted monitor's snapshot.
    state : mapping of str to ndarray, optional
        The result of `state`, to resume from.

    Attributes
    ----------
    rows : int
        The number of rows received, not counting resent ones.
    late_rows : int
        The number of rows that were earlier than their predecessor, including resent ones.

    Examples
    --------
    >>> import numpy as np
    >>> from inlier import Monitor
    >>> monitor = Monitor().fit(np.random.default_rng(0).normal(size=(500, 2)))
    >>> stream = monitor.stream()
    >>> [stream.push([0, value]).alarm for value in (0.1, 20, 21)]
    ['', '', '']
    >>> monitor.stream(stream.state()).push([0.5, 22]).alarm
    'raised'
    """

    def __init__(self, fitted: MonitorSnapshot, state: Mapping[str, Any] | None = None) -> None:
        self._snapshot = fitted
        self._scoring_state = fitted.baseline.create_state()
        self._history = StreamHistory(len(fitted.column_names), fitted.baseline.history_row_count)
        self._episode: AlarmEpisode | None = None
        self._last_time = math.nan
        self._warm_up_end = 0  # before this row, an alarm inherited from another monitor cannot clear
        self.rows = 0
        self.late_rows = 0
        if state is not None:
            self._restore_state(state)

    def push(self, row: Any, time: Any = None) -> Verdict:
        """Score the next row.

        Parameters
        ----------
        row : sequence, mapping or pandas.Series
            A value for each column, in their order or by name. None or NaN is a missing value.
        time : datetime, numpy.datetime64, str or float, optional
            The row's time, unless the row holds it. It is required if the monitor has a daily profile.

        Returns
        -------
        Verdict
            The row's score and p-value, and the state of the alarm.
        """
        score, p_value, is_anomaly, alarm, cause, sensors, *_ = self._process_rows(
            self._snapshot.read_row(row, time)
        )
        return Verdict(score.item(), p_value.item(), is_anomaly.item(), alarm[0], cause[0], sensors[0])

    def extend(self, X: Any, times: Any = None) -> Verdicts:
        """Score the next rows, in the order given. It equals `push` on each, but is far faster.

        Parameters
        ----------
        X : array-like, data frame or dict of shape (n_samples, n_features)
            The rows.
        times : array-like of shape (n_samples,), optional
            Their times, unless X holds them.

        Returns
        -------
        Verdicts
            Arrays with an entry for each row.
        """
        return self._process_rows(self._snapshot.read_rows(X, times))

    @property
    def alarm(self) -> Alarm | None:
        """The open alarm, if there is one."""
        episode = self._episode
        return self._build_alarm(episode, is_open=True) if episode and episode.raised >= 0 else None

    def state(self) -> dict[str, Array]:
        """Export the stream's state: up to 33 kB, plus 2.5 kB for each sensor, or more with adaptation.

        Returns
        -------
        dict of str to ndarray
            Numeric copies, for `Monitor.stream`. `numpy.savez` can store them.
        """
        episode = self._episode or AlarmEpisode.from_first_row(-1, math.nan, len(self._snapshot.column_names))
        return {
            **self._snapshot.compute_checksums(),
            "rows": np.array([self.rows, self.late_rows]),
            "last_time": np.array(self._last_time),
            "warm_up_end": np.array(self._warm_up_end),
            **self._history.to_state(),
            **episode.to_state(),
            **{name: array.copy() for name, array in self._scoring_state.items()},
        }

    def _restore_state(self, state: Mapping[str, Any]) -> None:
        """Resume this monitor's stream exactly, or another monitor's by replaying its recent rows."""
        empty = self.state()
        state = upgrade_released_state(state, self._snapshot, empty) if "sensors" in state else state

        def has_same(name: str) -> bool:
            return np.array_equal(state.get(name, -1), empty[name])

        def read_array(name: str) -> Array:
            return read_state_array(state, name, empty[name])

        if not has_same("columns"):
            raise ValueError(
                "This is not the state of a stream of a monitor with the same columns. Start a new stream."
            )
        self.rows, self.late_rows = read_array("rows").tolist()
        self._warm_up_end = int(read_array("warm_up_end"))
        episode = AlarmEpisode.from_state({name: read_array(name) for name in empty if name[:6] == "alarm_"})
        self._episode = episode if episode.start >= 0 else None
        self._history.restore_state(state)
        if has_same("model"):
            self._scoring_state = {name: read_array(name) for name in self._scoring_state}
        else:
            rows = self._history.get_rows()
            if not has_same("categories") or (self._snapshot.is_seasonal and np.isnan(rows.seconds).any()):
                self._history.clear_rows()
            for _ in self._iterate_scores(self._history.get_rows()):
                pass
            if has_same("categories"):
                self._scoring_state |= {name: read_array(name) for name in _RUN_STATE_NAMES}
            missing_count = min(self.rows, self._history.max_row_count) - len(self._history.get_rows().codes)
            self._warm_up_end = self.rows + missing_count
        self._last_time = float(read_array("last_time"))

    def _iterate_scores(self, rows: TimestampedRows) -> Iterator[tuple[FloatArray, ScoredRows]]:
        """Advance the scoring state over `rows`. Yield the times and results of batches that fit in cache."""
        snapshot = self._snapshot
        batch_size = max(_CELL_BATCH_SIZE // rows.codes.shape[1], self._history.max_row_count)
        for start in range(0, len(rows.codes), batch_size):
            codes, seconds, utc_offsets = rows.take(slice(start, start + batch_size))
            interval_ratios = np.ones(len(codes))
            if snapshot.clock is not None:
                intervals = seconds - np.concatenate([[self._last_time], seconds[:-1]])
                interval_ratios = snapshot.clock.compute_interval_ratios(intervals)
                self._last_time = float(seconds[-1])
            is_unseen = snapshot.find_unseen_categories(codes)
            values = snapshot.extractor.transform_codes(
                codes if is_unseen is None else np.where(is_unseen, np.nan, codes)
            )
            scored = snapshot.baseline.score_rows(
                values, seconds + utc_offsets, interval_ratios, self._scoring_state
            )
            if is_unseen is not None:
                self._flag_unseen_categories(scored, is_unseen)
            if np.isnan(codes).any():
                is_incomplete = snapshot.completeness.has_too_few_values(codes)
                scored.anomaly_scores[is_incomplete] = _INCOMPLETE_ROW_SCORE
                scored.cause_indices[is_incomplete] = CAUSES.index("dead")
                scored.contributions[is_incomplete] = np.isnan(values[is_incomplete])
            yield seconds, scored

    def _flag_unseen_categories(self, scored: ScoredRows, is_unseen: Array) -> None:
        """Flag the rows of `is_unseen` (n_rows, n_columns). The charts took those cells as missing."""
        score = self._snapshot.baseline.unseen_category_score
        encoding = self._snapshot.extractor.encoding
        assert score is not None and encoding is not None
        is_flagged = is_unseen.any(axis=1) & (scored.anomaly_scores <= score)
        scored.anomaly_scores[is_flagged] = score
        scored.cause_indices[is_flagged] = CAUSES.index("state")
        scored.contributions[is_flagged] = is_unseen[is_flagged][:, encoding.source_column_indices]

    def _unwrap_times(self, rows: TimestampedRows) -> TimestampedRows:
        clock = self._snapshot.clock
        if clock is None or not clock.is_time_of_day:
            return rows
        return rows._replace(seconds=clock.unwrap_times(self._last_time, rows.seconds))

    def _process_rows(self, rows: TimestampedRows) -> Verdicts:
        """Split `rows` at each step back in time, and score every segment as new or as resent."""
        rows = self._unwrap_times(rows)
        row_count = len(rows.codes)
        step_back_indices: list[int] = []
        if row_count > 1:
            step_back_indices = (np.flatnonzero(rows.seconds[1:] < rows.seconds[:-1]) + 1).tolist()
        parts: list[Verdicts] = []
        start = 0
        for stop in [*step_back_indices, row_count]:
            segment = rows.take(slice(start, stop))
            start = stop
            if segment.seconds[0] < self._last_time:
                resent_count = self._history.count_resent_rows(segment, self._last_time)
                self.late_rows += max(resent_count, 1)
                if resent_count:
                    resent = Stream(self._snapshot)._process_rows(segment.take(slice(resent_count)))
                    resent.alarm[:] = self._episode.status if self._episode else ""
                    parts.append(resent._replace(cleared=[]))
                    segment = segment.take(slice(resent_count, None))
                    self.late_rows += int((segment.seconds[:1] < self._last_time).sum())
            parts.extend(self._build_verdicts(*batch) for batch in self._iterate_scores(segment))
            self._history.append_rows(segment)
        if len(parts) == 1:
            return parts[0]
        *arrays, cleared_lists = zip(*parts, strict=True)
        columns: list[Any] = [np.concatenate(column) for column in arrays]
        return Verdicts(*columns, cleared=[alarm for alarms in cleared_lists for alarm in alarms])  # type: ignore[misc]

    def _build_verdicts(self, seconds: FloatArray, scored: ScoredRows) -> Verdicts:
        """Attribute the scores to columns, and advance the alarm."""
        snapshot = self._snapshot
        scores = -scored.anomaly_scores
        is_anomaly = scores < snapshot.threshold.score
        fractions = snapshot.extractor.aggregate_contributions(scored.contributions)
        fractions = fractions / np.maximum(fractions.sum(axis=1, keepdims=True), 1e-300)
        statuses = np.empty(len(scores), object)
        causes = np.empty(len(scores), object)
        sensors = np.empty(len(scores), object)
        statuses.fill("")
        causes.fill("")
        sensors.fill(())
        cleared: list[Alarm] = []
        if self._episode or is_anomaly.any():
            levels = snapshot.extractor.aggregate_contributions(scored.levels)
            causes[is_anomaly] = _CAUSE_NAMES[scored.cause_indices[is_anomaly]]
            for index, is_flagged in enumerate(is_anomaly.tolist()):
                if is_flagged:
                    sensors[index] = snapshot.get_top_columns(fractions[index])
                    row = float(seconds[index]), float(scores[index]), int(scored.cause_indices[index])
                    flagged = FlaggedRow(self.rows + index, *row, fractions[index], levels[index])
                    statuses[index] = self._add_flagged_row(flagged)
                elif self._episode:
                    statuses[index] = self._add_normal_row(self._episode, self.rows + index, cleared)
        self.rows += len(scores)
        blame = fractions * np.maximum(scored.anomaly_scores, 0)[:, None]
        p_values = snapshot.compute_p_values(scores)
        return Verdicts(scores, p_values, is_anomaly, statuses, causes, sensors, blame, cleared)

    def _add_flagged_row(self, row: FlaggedRow) -> str:
        episode = self._episode or AlarmEpisode.from_first_row(row.row_index, row.time, len(row.levels))
        self._episode = episode
        episode.add_flagged_row(row)
        is_strong = episode.score < self._snapshot.alarm_threshold
        if episode.raised < 0 and should_raise_alarm(row.row_index - episode.start + 1, is_strong):
            episode.raised = row.row_index
            return ALARM_RAISED
        return episode.status

    def _add_normal_row(self, episode: AlarmEpisode, row_index: int, cleared: list[Alarm]) -> str:
        if episode.raised >= 0 and not episode.should_clear(row_index, self._warm_up_end):
            return episode.status
        self._episode = None
        if episode.raised < 0:
            return ""
        cleared.append(self._build_alarm(episode, is_open=False))
        return ALARM_CLEARED

    def _build_alarm(self, episode: AlarmEpisode, *, is_open: bool) -> Alarm:
        clock = self._snapshot.clock
        start_time, peak_time, end_time = (
            clock.to_timestamp(time) if clock else None
            for time in (episode.start_time, episode.peak_time, episode.end_time)
        )
        return Alarm(
            start=episode.start,
            raised=episode.raised,
            peak=episode.peak,
            end=episode.end,
            start_time=start_time,
            peak_time=peak_time,
            end_time=end_time,
            score=episode.score,
            sensors=self._snapshot.get_top_columns(episode.blame),
            cause=CAUSES[int(episode.causes.argmax())],
            is_open=is_open,
            is_lasting_change=is_open and episode.is_lasting_change,
        )


def compute_run_scores(snapshot: MonitorSnapshot, rows: TimestampedRows) -> FloatArray:
    """Return a new stream's scores, without the attribution and the alarms."""
    stream = Stream(snapshot)
    batches = stream._iterate_scores(stream._unwrap_times(rows))
    return -np.concatenate([scored.anomaly_scores for _, scored in batches])


def compute_run_verdicts(snapshot: MonitorSnapshot, rows: TimestampedRows) -> tuple[Verdicts, list[Alarm]]:
    """Return a new stream's verdicts, and all its alarms."""
    stream = Stream(snapshot)
    verdicts = stream._process_rows(rows)
    return verdicts, [*verdicts.cleared, *filter(None, [stream.alarm])]
