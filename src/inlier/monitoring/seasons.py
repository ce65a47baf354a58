"""Daily and weekly profiles: each sensor's mean by time of day and weekday, chosen by cross-validation."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from inlier import _schema as s
from inlier._data.timestamps import SECONDS_PER_DAY
from inlier._utils.typing import FloatArray, IndexArray

_SLOTS_PER_DAY = 96
SLOTS_PER_WEEK = 7 * _SLOTS_PER_DAY
_EPOCH_WEEKDAY = 3  # 1 January 1970 was a Thursday
# A profile must reduce the held-out squared error to this fraction of that of the overall mean, and a finer
# binning to the second fraction of a coarser one's.
_MAX_PROFILE_ERROR_RATIO = 0.8
_MAX_REFINEMENT_ERROR_RATIO = 0.95
_MIN_REVISITED_FRACTION = 0.9

PROFILE_CODEC = s.floats("slots", "sensors").with_constraint(
    lambda profile: len(profile) in (1, SLOTS_PER_WEEK), "have one row or cover a week"
)


class SeasonalBinning(NamedTuple):
    """The bin of each quarter hour of the week. `daily_bins` is the fallback for an unseen weekday."""

    weekly_bins: IndexArray
    daily_bins: IndexArray


def _build_binning(day_types: tuple[int, ...], slots_per_bin: int) -> SeasonalBinning:
    daily_bins = np.arange(SLOTS_PER_WEEK) % _SLOTS_PER_DAY // slots_per_bin
    return SeasonalBinning(np.repeat(day_types, _SLOTS_PER_DAY) * _SLOTS_PER_DAY + daily_bins, daily_bins)


_SINGLE_BIN = _build_binning((0,) * 7, _SLOTS_PER_DAY)
_BINNINGS = [
    _build_binning(*choice)
    for choice in itertools.product([(0,) * 7, (0, 0, 0, 0, 0, 1, 1), tuple(range(7))], [4, 2, 1])
]


def compute_week_slots(seconds: FloatArray) -> IndexArray:
    """Return the quarter hour of the week, counted from Monday 00:00."""
    slots = (seconds + _EPOCH_WEEKDAY * SECONDS_PER_DAY) // (SECONDS_PER_DAY / _SLOTS_PER_DAY)
    return (slots % SLOTS_PER_WEEK).astype(np.intp)


def _compute_slot_moments(column: FloatArray, slots: IndexArray) -> FloatArray:
    """Return the count, sum and sum of squares of the known values, with shape (3, SLOTS_PER_WEEK)."""
    is_known = ~np.isnan(column)
    return np.array(
        [np.bincount(slots[is_known], column[is_known] ** power, SLOTS_PER_WEEK) for power in range(3)]
    )


def _compute_slot_means(moments: FloatArray, binning: SeasonalBinning) -> FloatArray:
    """Return each slot's mean over the finest bin that has values."""
    means = np.zeros(SLOTS_PER_WEEK)
    for bins in (_SINGLE_BIN.daily_bins, binning.daily_bins, binning.weekly_bins):
        counts, sums = (np.bincount(bins, moment)[bins] for moment in moments[:2])
        np.divide(sums, counts, out=means, where=counts > 0)
    return means


def _find_supported_binnings(seconds: FloatArray, has_weekdays: bool) -> list[SeasonalBinning]:
    """Return the binnings in which nearly every row's bin is also visited on another day."""
    slots = compute_week_slots(seconds)
    days = (seconds // SECONDS_PER_DAY).astype(np.int64)

    def is_supported(bins: IndexArray) -> bool:
        visit_counts = np.bincount(np.unique(days * SLOTS_PER_WEEK + bins) % SLOTS_PER_WEEK)
        return bool(np.mean(visit_counts[bins] > 1) > _MIN_REVISITED_FRACTION)

    candidates = [binning for binning in _BINNINGS if has_weekdays or np.array_equal(*binning)]
    return [binning for binning in candidates if is_supported(binning.weekly_bins[slots])]


def _select_binning(
    column: FloatArray, slots: IndexArray, folds: Sequence[slice], candidates: list[SeasonalBinning]
) -> SeasonalBinning | None:
    """Return the coarsest binning with about the least cross-validated error, or None if none helps."""
    centered = column - np.nanmean(column) if not np.isnan(column).all() else column
    fold_moments = [_compute_slot_moments(centered[fold], slots[fold]) for fold in folds]
    total_moments = np.sum(fold_moments, axis=0)

    def compute_error(binning: SeasonalBinning) -> float:
        error = 0.0
        for moments in fold_moments:
            counts, sums, squares = moments
            means = _compute_slot_means(total_moments - moments, binning)
            error += (squares - 2 * means * sums + means**2 * counts).sum()
        return error

    selected = None
    max_error = _MAX_PROFILE_ERROR_RATIO * compute_error(_SINGLE_BIN)
    for binning in candidates:
        if (error := compute_error(binning)) < max_error:
            selected = binning
            max_error = _MAX_REFINEMENT_ERROR_RATIO * error
    return selected


def _fit_profile(
    values: FloatArray, slots: IndexArray, binnings: Mapping[int, SeasonalBinning]
) -> FloatArray:
    profile = np.zeros((SLOTS_PER_WEEK, values.shape[1]))
    for sensor, binning in binnings.items():
        profile[:, sensor] = _compute_slot_means(_compute_slot_moments(values[:, sensor], slots), binning)
    return profile


def fit_seasonal_profile(
    values: FloatArray,
    seconds: FloatArray | None,
    has_weekdays: bool,
    folds: Sequence[slice],
    sensor_indices: IndexArray,
) -> tuple[FloatArray, FloatArray]:
    """Fit a profile for those of `sensor_indices` that gain from one.

    values : (n_rows, n_sensors). seconds : (n_rows,) on the local clock, or None for no profile.

    Returns the profile, of shape (SLOTS_PER_WEEK, n_sensors) or a single row of zeros, and each fold's
    deviations from a profile of the other folds.
    """
    no_profile = np.zeros((1, values.shape[1]))
    if seconds is None or not (candidates := _find_supported_binnings(seconds, has_weekdays)):
        return no_profile, values
    slots = compute_week_slots(seconds)
    binnings = {
        sensor: binning
        for sensor in sensor_indices.tolist()
        if (binning := _select_binning(values[:, sensor], slots, folds, candidates))
    }
    if not binnings:
        return no_profile, values
    deviations = values.copy()
    for fold in folds:
        profile = _fit_profile(np.delete(values, fold, axis=0), np.delete(slots, fold), binnings)
        deviations[fold] -= profile[slots[fold]]
    return _fit_profile(values, slots, binnings), deviations


def subtract_profile(profile: FloatArray, values: FloatArray, seconds: FloatArray) -> FloatArray:
    """Return the deviations of `values` (n_rows, n_sensors) from the profile at those local times."""
    return values if len(profile) == 1 else values - profile[compute_week_slots(seconds)]
