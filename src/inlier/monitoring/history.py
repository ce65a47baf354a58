"""A stream's recent rows, to recognize resent ones and to warm up another monitor; and its released state."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from inlier._utils.typing import Array, FloatArray
from inlier.monitoring.alarms import CAUSES
from inlier.monitoring.baseline_v1 import CHART_CAUSES, split_sensor_state
from inlier.monitoring.snapshot import MonitorSnapshot, TimestampedRows

_MAX_DIGEST_COUNT = 2048
_MAX_PENDING_ROWS = 64


def read_state_array(state: Mapping[str, Any], name: str, template: Array) -> Array:
    """Copy `state[name]`, which must have the shape of `template`: the compiled kernels check no bounds."""
    shape = np.shape(state[name]) if name in state else None
    if shape != template.shape and not (shape == (0,) and not template.size):
        raise ValueError(
            f"The stream's state is damaged: {name!r} has shape {shape}; expected {template.shape}."
        )
    return np.array(state[name], template.dtype, order="C").reshape(template.shape)


@functools.cache
def _get_hash_multipliers(column_count: int) -> Array:
    return (2 * np.arange(column_count, dtype=np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)


def _compute_digests(rows: TimestampedRows) -> Array:
    """Return a 64-bit hash of each row's time and values."""
    bits = np.ascontiguousarray(np.fmax(rows.codes, -np.inf)).view(np.uint64)  # any NaN becomes -inf
    mixed = (bits ^ (bits >> 32)) * _get_hash_multipliers(bits.shape[1])
    return np.asarray(mixed.sum(axis=1).view(np.int64) ^ rows.seconds.view(np.int64))


def _concatenate_rows(parts: list[TimestampedRows]) -> TimestampedRows:
    return TimestampedRows(*map(np.concatenate, zip(*parts, strict=True)))


class StreamHistory:
    """The last `max_row_count` rows, and the times and digests of the last 2,048."""

    def __init__(self, column_count: int, max_row_count: int) -> None:
        self.max_row_count = max_row_count
        self._rows = TimestampedRows(np.empty((0, column_count)), np.empty(0), np.empty(0))
        self._pending: list[TimestampedRows] = []
        self._first_time = math.inf
        self._digest_times: FloatArray = np.empty(0)
        self._digests: Array = np.empty(0, np.int64)

    def get_rows(self) -> TimestampedRows:
        self._merge_pending_rows()
        return self._rows

    def clear_rows(self) -> None:
        self._rows = self.get_rows().take(slice(0))

    def append_rows(self, rows: TimestampedRows) -> None:
        """Record rows whose times do not decrease. Single rows are merged in batches, which is faster."""
        if len(rows.codes) == 1 and len(self._pending) < _MAX_PENDING_ROWS:
            self._pending.append(rows._replace(codes=rows.codes.copy()))
        else:
            self._pending.append(rows)
            self._merge_pending_rows()

    def _merge_pending_rows(self) -> None:
        if not self._pending:
            return
        self._first_time = np.fmin.reduce(
            np.concatenate([rows.seconds[:1] for rows in self._pending]), initial=self._first_time
        )
        kept = slice(-max(self.max_row_count, _MAX_DIGEST_COUNT), None)
        added = _concatenate_rows([rows.take(kept) for rows in self._pending])
        self._pending.clear()
        self._rows = _concatenate_rows([self._rows, added]).take(slice(-self.max_row_count, None))
        added = added.take(np.flatnonzero(~np.isnan(added.seconds)))
        self._digest_times = np.concatenate([self._digest_times, added.seconds])[-_MAX_DIGEST_COUNT:]
        self._digests = np.concatenate([self._digests, _compute_digests(added)])[-_MAX_DIGEST_COUNT:]

    def count_resent_rows(self, rows: TimestampedRows, last_time: float) -> int:
        """Return how many leading `rows`, whose times do not decrease, have been received before.

        A recent row must match in its values too, since a clock that is set back repeats times. An older row
        is recognized by its time alone.
        """
        self._merge_pending_rows()
        candidates = rows.take(slice(rows.seconds.searchsorted(last_time, side="right")))
        oldest_time = self._digest_times[0] if len(self._digest_times) else math.inf
        is_resent = np.isin(_compute_digests(candidates), self._digests)
        is_resent |= (self._first_time <= candidates.seconds) & (candidates.seconds < oldest_time)
        return int(np.append(is_resent, False).argmin())

    def to_state(self) -> dict[str, Array]:
        self._merge_pending_rows()
        return {
            "first_time": np.array(self._first_time),
            "digest_times": self._digest_times.copy(),
            "digests": self._digests.copy(),
            "history_codes": self._rows.codes.copy(),
            "history_times": self._rows.seconds.copy(),
            "history_utc_offsets": self._rows.utc_offsets.copy(),
        }

    def restore_state(self, state: Mapping[str, Any]) -> None:
        times = np.empty(np.size(state.get("history_times", ())))
        digests = np.empty(np.size(state.get("digests", ())), np.int64)
        self._first_time = float(read_state_array(state, "first_time", np.array(0.0)))
        self._digest_times = read_state_array(state, "digest_times", np.empty(len(digests)))
        self._digests = read_state_array(state, "digests", digests)
        self._rows = TimestampedRows(
            read_state_array(state, "history_codes", np.empty((len(times), self._rows.codes.shape[1]))),
            read_state_array(state, "history_times", times),
            read_state_array(state, "history_utc_offsets", times),
        ).take(slice(-self.max_row_count, None))


def upgrade_released_state(
    state: Mapping[str, Any], snapshot: MonitorSnapshot, empty_state: Mapping[str, Array]
) -> dict[str, Any]:
    """Convert a state of release 0.2, which has no history, and counts its alarm by sensor and by chart.

    It does not identify its columns, so only their number is checked.
    """
    sensor_count = len(snapshot.baseline.is_nonstationary)
    if np.shape(state["sensors"]) != (9, sensor_count):
        return {}

    def sum_by_column(name: str, shape: tuple[int, ...]) -> Array:
        per_sensor = np.atleast_2d(read_state_array(state, name, np.empty(shape)))
        return snapshot.extractor.aggregate_contributions(per_sensor).reshape(*shape[:-1], -1)

    chart_counts = read_state_array(state, "alarm_causes", np.empty(len(CHART_CAUSES)))
    return {
        **empty_state,
        **state,
        **split_sensor_state(np.asarray(state["sensors"], np.float64)),
        "first_time": np.array(-math.inf),  # every earlier row counts as resent
        "alarm_blame": sum_by_column("alarm_blame", (sensor_count,)),
        "alarm_windows": sum_by_column("alarm_windows", (3, sensor_count)),
        "alarm_causes": np.bincount(list(map(CAUSES.index, CHART_CAUSES)), chart_counts, len(CAUSES)),
    }
