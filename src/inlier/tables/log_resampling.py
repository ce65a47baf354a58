"""Aligns the records of one run to time steps, incrementally. Times and durations are in microseconds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from inlier._io.options import TableError
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.monitoring.clock import MAX_INTERVAL_RATIO

_MIN_TIME = -(2**62)
_MAX_BLOCK_CELL_COUNT = 100_000_000


class Records(NamedTuple):
    """Readings of one tag each. All arrays have shape (n_records,)."""

    times: Array
    utc_offsets: FloatArray  # in seconds; NaN for a naive time
    row_numbers: Array
    tag_indices: IndexArray
    values: FloatArray
    texts: Array  # None unless the cell is text
    sums: FloatArray  # of the known values that were merged into this record
    counts: FloatArray

    @classmethod
    def from_columns(cls, *columns: Any) -> Records:
        """Create unmerged records from the first six fields."""
        is_known = ~np.isnan(values := columns[4])
        return cls._make([*columns, np.where(is_known, values, 0.0), is_known.astype(np.float64)])

    @classmethod
    def from_lists(cls, columns: Sequence[Sequence[Any]]) -> Records:
        dtypes = np.int64, float, np.int64, np.intp, float, object, float, float
        return cls._make(map(np.array, columns, dtypes, strict=True))

    def take(self, indices: Any) -> Records:
        return Records._make(column[indices] for column in self)


class Steps(NamedTuple):
    """Time steps. `values` and `texts` have shape (n_steps, n_tags), and the others (n_steps,)."""

    times: Array
    utc_offsets: FloatArray
    row_numbers: Array  # of the last input row that each step depends on
    values: FloatArray
    texts: Array


@dataclass(frozen=True)
class StepRules:
    """How records become time steps. Arrays have shape (n_tags,).

    Attributes
    ----------
    interval : the length of a step; if `is_synchronous`, the typical distance between steps.
    shift : the step named t covers [t - shift, t - shift + interval).
    is_synchronous : whether each distinct time is a step, which takes the first record of each tag.
    max_ages : a step without a record of a tag repeats the last one, if that is at most this old at its end.
    is_averaged : whether a tag takes the mean of its records in a step, rather than the last.
    has_label : whether the last tag is a label, whose records have the value 1 for an anomaly. Those win.
    """

    interval: int
    shift: int
    is_synchronous: bool
    max_ages: FloatArray
    is_averaged: Array
    has_label: bool = False

    def compute_step_times(self, times: Array) -> Array:
        return times if self.is_synchronous else (times + self.shift) // self.interval * self.interval


class RunResampler:
    """Resamples one run. For records in time order, the result does not depend on the block boundaries.

    Attributes
    ----------
    pending : for each tag, its merged record in the open step and its last record before that step.
    closed_time : the time of the last step returned.
    last_pause : the time range of the most recent pause, in which no record was received.
    late_count : the number of records that arrived after their step was returned, or repeated a time.
    """

    def __init__(self, rules: StepRules) -> None:
        self._rules = rules
        self.late_count = 0
        self._reset_state()

    def _reset_state(self) -> None:
        self.pending = Records.from_lists([[]] * len(Records._fields))
        self.closed_time = _MIN_TIME
        self.last_pause = 0, 0

    def push_records(self, records: Records, *, is_final: bool = False) -> Steps:
        """Add `records`, and return the steps that are complete. With `is_final`, all steps are."""
        rules = self._rules
        records = self._drop_stale_records(records.take(records.times.argsort(kind="stable")))
        cells = self._merge_records(
            Records._make(map(np.concatenate, zip(self.pending, records, strict=True)))
        )
        cell_steps = rules.compute_step_times(cells.times)
        occupied_steps = np.unique(cell_steps[cell_steps > self.closed_time])
        step_times = self._insert_empty_steps(occupied_steps)
        if len(step_times) and not is_final:
            is_complete = rules.is_synchronous and np.sum(cell_steps == step_times[-1]) == len(rules.max_ages)
            step_times = step_times if is_complete else step_times[:-1]
        # Row 0 has each tag's last cell before the new steps. Cells are sorted, so a later one is greater.
        closed_time = int(step_times[-1]) if len(step_times) else self.closed_time
        closed_count = int(cell_steps.searchsorted(closed_time, "right"))
        cell_indices = np.full((len(step_times) + 1, len(rules.max_ages)), -1)
        positions = step_times.searchsorted(cell_steps[:closed_count], "right")
        np.maximum.at(cell_indices, (positions, cells.tag_indices[:closed_count]), np.arange(closed_count))
        np.maximum.accumulate(cell_indices, axis=0, out=cell_indices)
        held_indices = np.sort(cell_indices[-1, cell_indices[-1] >= 0])
        self.pending = cells.take(np.concatenate([held_indices, np.arange(closed_count, len(cell_steps))]))
        self.closed_time = closed_time
        return self._build_steps(step_times, cells, cell_steps, cell_indices[1:])

    def _drop_stale_records(self, records: Records) -> Records:
        """Drop the sorted `records` that precede their tag's last one, and count the late ones."""
        if not len(records.times):
            return records
        # Records within a pause show that the time after it was wrong, or that the pause is being backfilled.
        if self.last_pause[0] < records.times[0] and records.times[-1] < self.last_pause[1]:
            self._reset_state()
        rules = self._rules
        last_times = np.full(len(rules.max_ages), _MIN_TIME)
        np.maximum.at(last_times, self.pending.tag_indices, self.pending.times)
        is_late = rules.compute_step_times(records.times) <= self.closed_time
        is_stale = records.times < last_times[records.tag_indices] + is_late
        self.late_count += int(np.count_nonzero(is_late | is_stale))
        latest_time = last_times.max() if len(self.pending.times) else records.times[0]
        times = np.maximum(np.append(latest_time, records.times), latest_time)
        margin = MAX_INTERVAL_RATIO * rules.interval
        for index in np.flatnonzero(np.diff(times) > margin)[-1:]:
            self.last_pause = int(times[index]), int(times[index + 1]) - margin
        return records.take(~is_stale) if is_stale.any() else records

    def _merge_records(self, records: Records) -> Records:
        """Return one record for each step and tag, sorted by those. `records` are in arrival order."""
        rules = self._rules
        if not len(records.times):
            return records
        step_times = rules.compute_step_times(records.times)
        order = np.lexsort((records.tag_indices, step_times))
        tag_indices = records.tag_indices[order]
        is_first = np.append(True, (np.diff(step_times[order]) != 0) | (np.diff(tag_indices) != 0))
        if is_first.all():
            return records.take(order)
        cell_ids = is_first.cumsum() - 1
        selected = np.flatnonzero(is_first if rules.is_synchronous else np.append(is_first[1:], True))
        is_label = (tag_indices == len(rules.max_ages) - 1) & rules.has_label
        anomaly_indices = np.flatnonzero(is_label & (records.values[order] == 1))
        selected[cell_ids[anomaly_indices]] = anomaly_indices
        if rules.is_synchronous:
            is_repeat = ~is_first & ~is_label & (step_times[order] > self.closed_time)
            self.late_count += int(np.count_nonzero(is_repeat))
        # `bincount` adds sequentially, so a sum that continues in the next block is the same to the last bit.
        return records.take(order[selected])._replace(
            sums=np.bincount(cell_ids, records.sums[order]),
            counts=np.bincount(cell_ids, records.counts[order]),
        )

    def _insert_empty_steps(self, step_times: Array) -> Array:
        """Add the steps without records, in each gap across which every tag can be carried."""
        rules = self._rules
        gaps = np.diff(step_times, prepend=self.closed_time)
        is_filled = (gaps <= rules.max_ages.min()) & (not rules.is_synchronous)
        step_counts = np.where(is_filled, gaps // rules.interval, 1)
        if (cell_count := int(step_counts.sum()) * len(rules.max_ages)) > _MAX_BLOCK_CELL_COUNT:
            raise TableError(
                f"One block of records gives {cell_count:,} cells; the limit is {_MAX_BLOCK_CELL_COUNT:,}. "
                "Fit with a longer --resample."
            )
        remaining_counts = step_counts.cumsum().repeat(step_counts) - np.arange(1, step_counts.sum() + 1)
        return np.asarray(step_times.repeat(step_counts) - rules.interval * remaining_counts)

    def _build_steps(
        self, step_times: Array, cells: Records, cell_steps: Array, indices: IndexArray
    ) -> Steps:
        """indices : (n_steps, n_tags), each tag's latest entry of `cells` at each step, or -1 for none."""
        rules = self._rules
        has_cell = indices >= 0
        is_current = has_cell & (cell_steps[indices] == step_times[:, None])
        step_ends = step_times + (0 if rules.is_synchronous else rules.interval - rules.shift)
        is_valid = is_current | (has_cell & (step_ends[:, None] - cells.times[indices] <= rules.max_ages))
        values = cells.values[indices]
        if rules.is_averaged.any():
            means = cells.sums / np.where(cells.counts > 0, cells.counts, np.nan)
            values = np.where(is_current & rules.is_averaged, means[indices], values)
        texts = cells.texts[indices]
        texts[~is_valid] = None
        return Steps(
            step_times,
            cells.utc_offsets[indices.max(axis=1)],
            np.where(has_cell, cells.row_numbers[indices], 0).max(axis=1),
            np.where(is_valid, values, np.nan),
            texts,
        )
