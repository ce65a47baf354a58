"""Scores the consecutive blocks of a log, with one stream for each machine and run."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from inlier._data.indexing import take_table_rows
from inlier._data.timestamps import Timestamps
from inlier._io.options import quote_text
from inlier._io.table import Table
from inlier._utils.typing import Array, FloatArray
from inlier.monitoring import Stream, Verdicts
from inlier.monitoring.alarms import ALARM_CLEARED, ALARM_LASTING_CHANGE, ALARM_ON, ALARM_RAISED
from inlier.tables.columns import FeatureValues
from inlier.tables.log_events import EVENT_CAUSE
from inlier.tables.log_samples import MAX_RUN_COUNT, RunKey, format_timestamp
from inlier.tables.model import EXCLUDED_LABEL, build_detector_columns, prepend_id_column
from inlier.tables.reasons import format_reasons
from inlier.tables.samples import read_row_ids

UNKNOWN_MACHINE_CAUSE = "unknown machine"
_DESCRIPTION_BY_CAUSE = {
    "level": "wrong level",
    "step": "sudden step",
    "shift": "persistent shift",
    "noise": "more noise",
    "quiet": "less noise",
    "state": "unknown state",
    "frozen": "frozen sensor",
    "dead": "dead sensor",
    "limit": "outside its limits",
    "shape": "unusual shape",
}


def _get_alarm_status(stream: Stream | None) -> str:
    alarm = stream and stream.alarm
    return "" if not alarm else ALARM_LASTING_CHANGE if alarm.is_lasting_change else ALARM_ON


class LogScorer:
    """Computes the columns that `inlier predict` writes. A block that raises an error changes no stream.

    Parameters
    ----------
    model : the `LogModel`, whose module imports this one.
    explain : whether to add the column "reasons".
    id : the id column, if it differs from the one used in training.
    sort_by_time : whether to score each block in time order. It must be False if block sizes are arbitrary.

    Attributes
    ----------
    streams : each run's stream, with the most recently used last.
    """

    def __init__(
        self, model: Any, explain: bool = False, id: str | None = None, *, sort_by_time: bool = True
    ) -> None:
        self._model = model
        self._explain = explain
        self._id = id
        self._sort_by_time = sort_by_time
        self._has_warned_of_late_rows = False
        self.streams: dict[RunKey, Stream] = {}

    def __call__(self, table: Table) -> dict[str, Array]:
        model = self._model
        table = model.columns.align_table(model.pivot_table(table))
        id_name = (
            model.columns.find_by_role("id") if self._id is None else table.resolve_column(self._id, "--id")
        )
        values = model.columns.read_features(table)
        times = model.read_timestamps(table)
        is_event = model.compute_event_mask(table, values)
        is_excluded = model.compute_exclusion_mask(times, len(table)) | is_event
        scores, p_values = np.full((2, len(table)), np.nan)
        is_accepted = np.zeros(len(table), bool)
        alarms, causes, sensors, reasons = np.full((4, len(table)), "", object)
        for key, run_indices in model.group_rows_by_run(table).items():
            if times is not None and self._sort_by_time:
                run_indices = run_indices[times.values[run_indices].argsort(kind="stable")]
            indices = run_indices[~is_excluded[run_indices]]
            if key.machine not in model.monitors:
                causes[indices] = UNKNOWN_MACHINE_CAUSE
                reasons[indices] = "the model has no monitor for this machine"
                continue
            has_excluded_rows = len(indices) < len(run_indices)
            initial_status = _get_alarm_status(self.streams.get(key)) if has_excluded_rows else ""
            if len(indices):
                verdicts = self._extend_stream(
                    key, take_table_rows(values, indices), times and times[indices]
                )
                scores[indices] = verdicts.score
                p_values[indices] = verdicts.p_value
                is_accepted[indices] = ~verdicts.is_anomaly
                alarms[indices] = verdicts.alarm
                causes[indices] = verdicts.cause
                flagged = indices[verdicts.is_anomaly]
                sensors[flagged] = [
                    "; ".join(map(str, names)) for names in verdicts.sensors[verdicts.is_anomaly]
                ]
                if self._explain:
                    blame = verdicts.blame[verdicts.is_anomaly]
                    flagged_values = take_table_rows(values, flagged)
                    reasons[flagged] = self._format_reasons(key, flagged_values, blame, causes[flagged])
            if has_excluded_rows:
                alarms[run_indices] = _fill_statuses(
                    initial_status, alarms[indices], is_excluded[run_indices]
                )
        results = dict(build_detector_columns(is_accepted, scores, p_values))
        results["prediction"][is_excluded] = EXCLUDED_LABEL
        causes[is_event] = EVENT_CAUSE
        key_columns = [
            (name, read_row_ids(table, name))
            for role in ("subject", "group", "time")
            for name in model.columns.select_by_role(role)
            if name in table.columns and name != id_name
        ]
        details = [("alarm", alarms), ("cause", causes), ("sensors", sensors)]
        details += [("reasons", reasons)] * self._explain
        return prepend_id_column(table, id_name, [*results.items(), *key_columns, *details])

    def _extend_stream(self, key: RunKey, values: FeatureValues, times: Timestamps | None) -> Verdicts:
        """Score the run's next rows, and warn of late rows and of a new lasting change."""
        stream = self.streams.pop(key, None) or self._model.monitors[key.machine].stream()
        self.streams[key] = stream
        if len(self.streams) > MAX_RUN_COUNT:
            del self.streams[next(iter(self.streams))]
        previous_status = _get_alarm_status(stream)
        previous_late_rows = stream.late_rows
        verdicts = stream.extend(values, times)
        machine_text = "" if key.machine is None else f" of {quote_text(key.machine)}"
        if stream.late_rows > previous_late_rows and not self._has_warned_of_late_rows:
            self._has_warned_of_late_rows = True
            warnings.warn(
                f"The time{machine_text} goes back. A row that was already received changes no alarm, and "
                "any other is scored as after a pause. Sort the log by time, or if it holds several runs "
                "or machines, fit with --group or --by.",
                stacklevel=2,
            )
        alarm = stream.alarm
        if alarm and alarm.is_lasting_change and previous_status != ALARM_LASTING_CHANGE:
            since = "" if alarm.start_time is None else f" since {format_timestamp(alarm.start_time)}"
            warnings.warn(
                f"Lasting change{machine_text}: {', '.join(map(str, alarm.sensors))} at a stable new "
                f"level{since}. If that is healthy, accept it with "
                "'inlier update MODEL ROWS_SINCE --keep N'.",
                stacklevel=2,
            )
        return verdicts

    def _format_reasons(
        self, key: RunKey, values: Mapping[str, Array], blame: FloatArray, causes: Array
    ) -> Array:
        """Describe flagged rows; only a wrong level gets a range. blame : (n_flagged, n_features)."""
        model = self._model
        reasons = np.empty(len(causes), object)
        for cause in set(causes):
            has_cause = causes == cause
            texts = format_reasons(
                blame[has_cause],
                take_table_rows(values, has_cause),
                model.encoding,
                model.ranges.get(key.machine) if cause in ("level", "state") else None,
                model.columns.select_by_role("days"),
                units=model.columns.units,
            )
            reasons[has_cause] = [
                f"{_DESCRIPTION_BY_CAUSE[cause]}: {text}".removesuffix(": ") for text in texts
            ]
        return reasons


def _fill_statuses(initial_status: str, scored_statuses: Array, is_excluded: Array) -> Array:
    """Return a run's alarm statuses, where an excluded row shows the alarm as its predecessor left it."""
    statuses: Array = np.array([initial_status, *scored_statuses], object)[np.cumsum(~is_excluded)]
    statuses[is_excluded & (statuses == ALARM_RAISED)] = ALARM_ON
    statuses[is_excluded & (statuses == ALARM_CLEARED)] = ""
    return statuses
