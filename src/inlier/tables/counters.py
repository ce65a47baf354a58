"""Distinguish counter and identifier columns from measurements.

A counter used as a feature makes every later row anomalous, since its values never recur. An excluded
measurement hides its faults, so the column name alone never decides.
"""

import numpy as np
from numpy.typing import NDArray

from inlier._utils.typing import FloatArray

_MIN_STEP_COUNT = 4
_MIN_IRREGULAR_STEP_COUNT = 11  # twelve random measurements are sorted with probability 1 in 479 million
# Measurements tie half as often as they differ by one, so twenty such pairs with no tie is 1 in 3,000.
_MIN_ADJACENT_COUNT = 20
_MIN_LONG_NUMBER = 10_000


class SequenceAnalyzer:
    """Tests on a column's first differences, computed within each subject if there are subjects."""

    def __init__(self, n_rows: int, subjects: NDArray[np.object_] | None) -> None:
        codes = (
            np.zeros(n_rows) if subjects is None else np.unique(subjects.astype(str), return_inverse=True)[1]
        )
        self._order = np.argsort(codes, kind="stable")
        self._same_subject = np.diff(codes[self._order]) == 0
        self._has_subjects = not self._same_subject.all()

    def compute_steps(self, values: FloatArray) -> FloatArray:
        """Return the differences between consecutive rows of the same subject. values : (n_rows,)."""
        with np.errstate(over="ignore", invalid="ignore"):
            if not self._has_subjects:
                return np.diff(values)
            return np.compress(self._same_subject, np.diff(values[self._order]))

    def is_nearly_monotonic(self, values: FloatArray) -> bool:
        """Return whether at least 95% of the nonzero steps have the same sign."""
        steps = self.compute_steps(values)
        increase_count = np.count_nonzero(steps > 0)
        decrease_count = np.count_nonzero(steps < 0)
        return bool(
            increase_count + decrease_count >= _MIN_STEP_COUNT
            and max(increase_count, decrease_count) >= 0.95 * (increase_count + decrease_count)
        )

    def is_cumulative(self, values: FloatArray) -> bool:
        """Return whether the values are monotonic at a steady rate, over enough rows to be significant."""
        return (
            len(self.compute_steps(values)) >= _MIN_IRREGULAR_STEP_COUNT
            and self.is_nearly_monotonic(values)
            and is_roughly_uniform(values)
        )

    def has_unit_steps(self, values: FloatArray) -> bool:
        """Return whether at least 80% of the steps are +1, or at least 80% are -1."""
        steps = self.compute_steps(values)
        return len(steps) >= _MIN_STEP_COUNT and bool(max(np.mean(steps == 1), np.mean(steps == -1)) >= 0.8)

    def is_counter(self, values: FloatArray, has_counter_name: bool) -> bool:
        """Return whether integers count rows or batches. `has_counter_name` lowers the required evidence."""
        steps = self.compute_steps(values)
        low = np.nanmin(values)
        is_reset = (steps < 0) & (values[self._order][1:][self._same_subject] <= low)
        is_sequential = bool(np.all((steps == 0) | (steps == 1) | is_reset))
        if has_counter_name:
            is_count = not len(steps) or (is_sequential and bool(np.mean(steps == -1) < 0.1))
            return (
                is_count
                or self.has_unit_steps(values)
                or (self.is_nearly_monotonic(values) and is_roughly_uniform(values))
            )
        if low not in (0, 1):  # 1 to 5 is a counter, but 20 to 24 may be a measurement
            return len(values) > _MIN_IRREGULAR_STEP_COUNT and bool(
                np.all(np.abs(np.diff(values)) == 1) and np.ptp(values) == len(values) - 1
            )
        if not np.any(steps < 0):
            return self.has_unit_steps(values) or (
                self._has_subjects and is_sequential and bool(steps.sum() >= 4)
            )
        # A gear or an hour of the day wraps at a fixed maximum; an engine's cycle count does not.
        peaks = values[self._order][:-1][self._same_subject][steps < 0]
        return self.has_unit_steps(values) and bool(
            peaks.max() >= _MIN_ADJACENT_COUNT and peaks.min() < np.nanmax(values)
        )

    def is_outer_counter(self, values: FloatArray, counter: FloatArray) -> bool:
        """Return whether `values` increment exactly where `counter` resets, as a session number does."""
        steps = self.compute_steps(values)
        is_reset = self.compute_steps(counter) < 0
        if not is_reset.any() or not np.array_equal(steps != 0, is_reset):
            return False
        return bool(np.mean(steps[is_reset] == 1) >= 0.5)


def is_roughly_uniform(values: FloatArray) -> bool:
    """Return whether the values fill their range evenly. Measurements have sparse tails, even if sorted."""
    low, lower, upper, high = np.nanquantile(values, [0, 0.25, 0.75, 1])
    return bool(upper - lower >= 0.4 * (high - low))


def is_enumeration(values: FloatArray, has_counter_name: bool) -> bool:
    """Return whether integers are dense without ties, or with `has_counter_name`, recur equally often."""
    distinct, counts = np.unique(values, return_counts=True)
    adjacent_count = np.count_nonzero(np.diff(distinct) == 1)
    tie_count = len(values) - len(distinct)
    if adjacent_count >= _MIN_ADJACENT_COUNT + 20 * tie_count:
        return True
    if not has_counter_name or np.ptp(distinct) >= 1.1 * len(distinct):
        return False
    return not tie_count or (distinct[0] in (0, 1) and bool(counts.max() <= 2 * counts.min()))


def is_serial_number_column(values: FloatArray) -> bool:
    """Return whether integers resemble serial numbers: long, of similar magnitude, uniform and unique."""
    low = values.min()
    high = values.max()
    is_long = low >= 10 * _MIN_LONG_NUMBER and high < 10 * low
    return bool(
        is_long
        and len(values) > _MIN_IRREGULAR_STEP_COUNT
        and len(np.unique(values)) == len(values)
        and is_roughly_uniform(values)
    )


def is_identifier_column(values: FloatArray, hint_level: str) -> bool:
    """Return whether integers confirm a column name that suggests an identifier.

    `hint_level` is "sure" for a name such as machine_id, "likely" for Id or user, "possible" for No or code.
    """
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) == 1:
        return hint_level == "sure"
    steps = np.diff(values)
    spacing = np.diff(distinct)
    span = np.ptp(distinct)
    is_long = bool(np.median(values) >= _MIN_LONG_NUMBER)
    is_sorted = bool(np.all(steps >= 0) or np.all(steps <= 0))
    if len(distinct) >= 0.9 * len(values):
        is_random_id = hint_level == "likely" and counts.max() == 1 and is_roughly_uniform(values)
        return hint_level == "sure" or is_long or is_sorted or is_random_id
    if hint_level == "possible":
        return False
    occur_in_runs = is_sorted or (counts.mean() >= 2 and np.count_nonzero(steps) < 1.5 * len(distinct))
    have_similar_counts = counts.min() >= 2 and counts.max() <= 2 * counts.min()
    are_sparse_repeats = (
        counts.mean() >= 2 and np.median(spacing) > 2 and np.gcd.reduce(spacing.astype(np.int64)) == 1
    )
    if occur_in_runs or have_similar_counts or are_sparse_repeats or is_long:
        return True
    if hint_level == "sure":  # unless they concentrate at the center, as a pipe's inner diameter (ID) does
        return (
            distinct[0] in (0, 1)
            or is_roughly_uniform(values)
            or bool(abs(np.median(values) - distinct[0] - span / 2) > span / 4)
        )
    return bool(distinct[0] in (0, 1) and span < len(distinct) < 100 and is_roughly_uniform(values))
