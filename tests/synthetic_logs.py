"""Synthetic sensor logs."""

import numpy as np
from scipy.signal import lfilter

START = np.datetime64("2026-03-02T00:00", "us")  # a Monday


def make_plant_log(row_count, sensor_count=5, seed=0, autocorrelation=0.6):
    """Correlated sensors around 50, each with a standard deviation of about 1."""
    mixing = np.eye(sensor_count) + np.random.default_rng(sensor_count).normal(
        size=(sensor_count, sensor_count)
    ) / (2 * sensor_count**0.5)
    noise = np.random.default_rng(seed).normal(size=(row_count + 50, sensor_count)) @ (
        mixing / np.linalg.norm(mixing, axis=0)
    )
    return 50 + lfilter([(1 - autocorrelation**2) ** 0.5], [1, -autocorrelation], noise, axis=0)[50:]


def make_waterworks_log(row_count, seed=0):
    """Three pumps that fill tanks, switched by their levels: (level, status, flow, pressure) for each.

    Each pressure is tied to its tank's level to within a millimeter, which rounding breaks.
    """
    rng = np.random.default_rng(seed)
    columns = []
    for rate in (0.11, 0.07, 0.05):
        levels = np.empty(row_count)
        statuses = np.empty(row_count)
        level = 3.0
        is_on = False
        for row, demand in enumerate(rng.normal(rate, rate / 3, row_count)):
            is_on = level < 2 or (is_on and level < 4)
            level += 2.2 * rate * is_on - demand
            levels[row] = level
            statuses[row] = is_on
        flows = statuses * (40 - 2 * levels + rng.normal(0, 0.2, row_count))
        columns += [levels, statuses, flows, 2.9 + levels / 50 + rng.normal(0, 1e-4, row_count)]
    return np.column_stack(columns)


def make_times(minutes, row_count):
    return START + np.arange(row_count) * np.timedelta64(minutes, "m")


def make_office_log(times, seed):
    """Two sensors, of which the first is 12 higher from 08:00 to 18:00 on weekdays."""
    hours = (times - START) / np.timedelta64(1, "h")
    log = make_plant_log(len(times), 2, seed)
    log[:, 0] += 12 * ((hours % 24 >= 8) & (hours % 24 < 18) & (hours // 24 % 7 < 5))
    return log


def flag_rows(monitor, X, times=None):
    return monitor.predict(X, times) < 0
