"""Detects that a log's feed, or one machine in it, has stopped sending rows."""

import math
from collections.abc import Iterable

import numpy as np

from inlier.monitoring.clock import MAX_INTERVAL_RATIO
from inlier.tables.log_model import LogModel
from inlier.tables.log_periods import is_excluded_now
from inlier.tables.log_samples import group_rows_by_machine

# Loggers buffer their output, so a fast feed can be quiet for many sampling intervals.
_MIN_TIMEOUT_SECONDS = 60
_CHECK_INTERVAL_SECONDS = 0.1


def compute_silence_timeouts(model: LogModel) -> dict[str | None, float]:
    """Return each machine's default timeout in seconds, which is infinite if its times are not dates.

    It is the length of a pause, or if the training log had recurring longer gaps, such as nights, twice the
    second-longest: a single outage in training does not raise it.
    """
    history = model.history
    indices_by_machine = {} if history is None else group_rows_by_machine(history)
    timeouts = dict.fromkeys(model.monitors, math.inf)
    for machine, monitor in model.monitors.items():
        if (clock := monitor.clock_) is not None and clock.has_dates:
            timeouts[machine] = max(_MIN_TIMEOUT_SECONDS, MAX_INTERVAL_RATIO * clock.p90_interval)
            if history is not None:
                seconds = clock.to_seconds(history.timestamps.values[indices_by_machine[machine]])
                timeouts[machine] = max(timeouts[machine], 2 * np.sort(np.diff(np.sort(seconds)))[-2])
    return timeouts


class SilenceDetector:
    """Times each machine from its last row. The key None is the whole feed, until a machine has sent a row.

    Attributes
    ----------
    silent_machines : the machines with an open silence alarm.
    """

    def __init__(
        self,
        model: LogModel,
        max_silence_seconds: float | None,
        machines: Iterable[str | None],
        silent_machines: Iterable[str | None],
        now: float,
    ) -> None:
        self._max_silence_seconds = max_silence_seconds
        self._last_row_times = dict.fromkeys(machines, now) or {None: now}
        self._last_check_time = now
        self.silent_machines = list(silent_machines)
        self.set_model(model)

    def set_model(self, model: LogModel) -> None:
        self._recipe = model.recipe
        self._timeouts = compute_silence_timeouts(model)
        self._timeouts.setdefault(None, min(self._timeouts.values()))
        if self._max_silence_seconds is not None:
            self._timeouts = dict.fromkeys(self._timeouts, self._max_silence_seconds)

    def record_rows(self, machines: Iterable[str | None], now: float) -> list[str | None]:
        """Restart the timers of `machines`. Return those whose silence alarm this clears."""
        arrival_times = {machine: now for machine in machines if machine in self._timeouts}
        if not arrival_times:
            return []
        self._last_row_times.pop(None, None)
        self._last_row_times |= arrival_times
        cleared = [machine for machine in self.silent_machines if machine is None or machine in arrival_times]
        self.silent_machines = [machine for machine in self.silent_machines if machine not in cleared]
        return cleared

    def detect_silence(self, now: float) -> dict[str | None, float]:
        """Return the timeouts of the machines that newly exceed them, outside excluded periods."""
        if now - self._last_check_time < _CHECK_INTERVAL_SECONDS:
            return {}
        self._last_check_time = now
        recipe = self._recipe
        if recipe.excluded_periods and is_excluded_now(recipe.excluded_periods, recipe.time_zone):
            self._last_row_times = dict.fromkeys(self._last_row_times, now)
        silent_machines = set(self.silent_machines)
        timed_out = {
            machine: self._timeouts[machine]
            for machine, last_row_time in self._last_row_times.items()
            if now - last_row_time > self._timeouts.get(machine, math.inf) and machine not in silent_machines
        }
        self.silent_machines += timed_out
        return timed_out
