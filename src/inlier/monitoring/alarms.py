"""From flagged rows to alarms: episodes that are raised and cleared with hysteresis."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.calibration.distribution import ScoreDistribution

RAISE_ROW_COUNT = 3
CLEAR_ROW_COUNT = 30
ALARM_RAISED = "raised"
ALARM_ON = "on"
ALARM_LASTING_CHANGE = "lasting change"
ALARM_CLEARED = "cleared"
# Stream states count the causes in this order.
CAUSES = ("level", "step", "noise", "shift", "state", "quiet", "frozen", "dead", "limit", "shape")

# An average that hovers at the threshold flags many consecutive rows, so an alarm needs a lower p-value.
_ALARM_RATE_DIVISOR = 3
# A change is lasting when this many consecutive windows of flagged rows have the level of the first.
_LEVEL_WINDOW = 50
_MIN_STABLE_WINDOWS = 4
_MAX_CONTRIBUTORS = 5
_MIN_CONTRIBUTION_RATIO = 0.25
# Fewer held-out alarms than this, or than a third of a short log's maximum, give no usable alarm rate.
_MIN_ALARM_COUNT = 20
# The fields of `AlarmEpisode` by their keys in a stream's state.
_EPISODE_FIELD_BY_KEY = {
    "alarm_start": "start",
    "alarm_start_time": "start_time",
    "alarm_blame": "blame",
    "alarm_windows": "windows",
    "alarm_causes": "causes",
    "alarm_raised": "raised",
    "alarm_peak": "peak",
    "alarm_peak_time": "peak_time",
    "alarm_score": "score",
    "alarm_end": "end",
    "alarm_end_time": "end_time",
    "alarm_window_rows": "window_rows",
    "alarm_stable_windows": "stable_windows",
}


@dataclass(frozen=True)
class Alarm:
    """An episode of anomalous rows.

    Parameters
    ----------
    start, raised, peak, end : int
        The indices of its first flagged row, of the row that raised it, of its worst row, and of its last
        flagged row.
    start_time, peak_time, end_time : numpy.datetime64, float or None
        The times of those rows, if they had any.
    score : float
        The score of the worst row.
    sensors : tuple of str or int
        The columns that contribute most, in descending order: their names, or indices if they have none.
    cause : str
        The most frequent cause of its rows: "level", "step", "shift", "noise", "quiet", "state", "frozen",
        "dead", "limit" or "shape".
    is_open : bool
        Whether it has not been cleared yet.
    is_lasting_change : bool
        Whether those sensors have settled at a new level. If that level is healthy, fit again on it.

    Examples
    --------
    >>> import numpy as np
    >>> from inlier import Monitor
    >>> log = np.random.default_rng(0).normal(size=(1500, 3))
    >>> log[1100:, 2] += 8
    >>> alarm = Monitor(0.001).fit(log[:1000]).alarms(log[1000:])[-1]
    >>> alarm.start, alarm.sensors, alarm.is_open, alarm.is_lasting_change
    (100, (2,), True, True)
    """

    start: int
    raised: int
    peak: int
    end: int
    start_time: np.datetime64 | float | None
    peak_time: np.datetime64 | float | None
    end_time: np.datetime64 | float | None
    score: float
    sensors: tuple[str | int, ...]
    cause: str
    is_open: bool
    is_lasting_change: bool


def find_top_contributors(contributions: FloatArray) -> IndexArray:
    """Return the few indices whose contribution is comparable with the greatest, in descending order."""
    order = np.argsort(-contributions, kind="stable")[:_MAX_CONTRIBUTORS]
    return np.asarray(order[contributions[order] >= _MIN_CONTRIBUTION_RATIO * contributions[order[0]]])


class FlaggedRow(NamedTuple):
    row_index: int
    time: float
    score: float
    cause_index: int
    fractions: FloatArray  # (n_columns,): each column's fraction of the anomaly score
    levels: FloatArray  # (n_columns,), in standard deviations


@dataclass
class AlarmEpisode:
    """Flagged rows that are an alarm, or may become one. Times are in seconds, and NaN if unknown."""

    start: int
    start_time: float
    blame: FloatArray  # (n_columns,): the sum of the rows' fractions
    windows: FloatArray  # (3, n_columns): this window's sum of levels and of squares, and the stable level
    causes: FloatArray = field(default_factory=lambda: np.zeros(len(CAUSES)))
    raised: int = -1
    peak: int = -1
    peak_time: float = math.nan
    score: float = math.inf
    end: int = -1
    end_time: float = math.nan
    window_rows: int = 0
    stable_windows: int = 0

    @classmethod
    def from_first_row(cls, row_index: int, time: float, column_count: int) -> Self:
        return cls(row_index, time, np.zeros(column_count), np.zeros((3, column_count)))

    def to_state(self) -> dict[str, Array]:
        return {key: np.array(getattr(self, name)) for key, name in _EPISODE_FIELD_BY_KEY.items()}

    @classmethod
    def from_state(cls, state: dict[str, Array]) -> Self:
        values: dict[str, Any] = {
            name: state[key] if state[key].ndim else state[key].item()
            for key, name in _EPISODE_FIELD_BY_KEY.items()
        }
        return cls(**values)

    @property
    def is_lasting_change(self) -> bool:
        return self.stable_windows >= _MIN_STABLE_WINDOWS

    @property
    def status(self) -> str:
        """The value of `Verdict.alarm` for a row that neither raises nor clears the alarm."""
        if self.raised < 0:
            return ""
        return ALARM_LASTING_CHANGE if self.is_lasting_change else ALARM_ON

    def add_flagged_row(self, row: FlaggedRow) -> None:
        self.end = row.row_index
        self.end_time = row.time
        if row.score < self.score:
            self.peak = row.row_index
            self.peak_time = row.time
            self.score = row.score
        self.blame += row.fractions
        self.causes[row.cause_index] += 1
        sums, squares, _ = self.windows
        sums += row.levels
        squares += row.levels**2
        self.window_rows += 1
        if self.window_rows == _LEVEL_WINDOW:
            self._close_window(CAUSES[row.cause_index])

    def _close_window(self, cause: str) -> None:
        """Count a window as stable if its level is within 1 standard deviation, or a tenth of the change."""
        sums, squares, stable_levels = self.windows
        top = find_top_contributors(self.blame)
        means = sums[top] / _LEVEL_WINDOW
        variances = squares[top] / _LEVEL_WINDOW - means**2
        is_sensor_fault = cause in ("quiet", "frozen", "dead", "limit")
        is_new_level = not is_sensor_fault and np.abs(means).max() > 1 and variances.max() < 2**2
        is_stable = (np.abs(means - stable_levels[top]) <= np.maximum(np.abs(means) / 10, 1)).all()
        if is_new_level and is_stable and self.stable_windows:
            self.stable_windows += 1
        else:
            self.stable_windows = int(is_new_level)
            stable_levels[:] = sums / _LEVEL_WINDOW
        sums[:] = 0
        squares[:] = 0
        self.window_rows = 0

    def should_clear(self, row_index: int, warm_up_end: int) -> bool:
        """Return whether this row, which is not flagged, clears the raised alarm."""
        return row_index - self.end >= CLEAR_ROW_COUNT and row_index >= warm_up_end


def compute_alarm_threshold(distribution: ScoreDistribution, reject_rate: float) -> float:
    """Return the score below which a flagged row is strong enough to raise an alarm."""
    return distribution.compute_threshold(reject_rate / _ALARM_RATE_DIVISOR)


def should_raise_alarm(run_length: Any, is_strong: Any) -> Any:
    """Return whether consecutive flagged rows raise an alarm, given whether one of them is strong."""
    return (run_length >= CLEAR_ROW_COUNT) | (is_strong & (run_length >= RAISE_ROW_COUNT))


def count_alarms(scores: FloatArray, distribution: ScoreDistribution, reject_rate: float) -> int:
    """Return the number of alarms that a stream raises on `scores`, by array operations."""
    is_flagged = scores < distribution.compute_threshold(reject_rate)
    boundaries = np.flatnonzero(np.diff(is_flagged, prepend=False, append=False))
    starts = boundaries[::2]
    stops = boundaries[1::2]
    strong_counts = np.append(0, np.cumsum(scores < compute_alarm_threshold(distribution, reject_rate)))
    episode_ids = np.cumsum(starts - np.roll(stops, 1) >= CLEAR_ROW_COUNT)
    is_raised = should_raise_alarm(stops - starts, strong_counts[stops] > strong_counts[starts])
    return len(np.unique(episode_ids[is_raised]))


def compute_alarm_curve(scores: FloatArray, distribution: ScoreDistribution) -> tuple[FloatArray, FloatArray]:
    """Return ascending reject rates, and the false alarms per row at each, from held-out `scores`.

    At rates too low for the log to count alarms, these are taken as proportional to the flagged rows. At high
    rates alarms merge, so the curve ends where their count stops growing.
    """
    rates = np.geomspace(1 / len(scores), 0.25, 40)
    counts = np.maximum.accumulate([count_alarms(scores, distribution, rate) for rate in rates])
    is_kept = (counts >= min(_MIN_ALARM_COUNT, counts[-1] / 3)) & (np.diff(counts, prepend=0) > 0)
    if not is_kept.any():
        return np.array([0, rates[-1]]), np.array([0, 1 / len(scores)])
    return np.append(0, rates[is_kept]), np.append(0, counts[is_kept] / len(scores))
