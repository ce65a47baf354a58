"""The charts of a log report: each run's score over time, and each blamed sensor around its alarm."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import StrMethodFormatter

from inlier._data.indexing import as_table
from inlier._utils.typing import FloatArray
from inlier.evaluation import Trace
from inlier.monitoring import Alarm
from inlier.monitoring.clock import split_time_column
from inlier.plots.curves import (
    compute_time_coordinates,
    configure_time_axis,
    draw_scores,
    format_time_labels,
    get_trace_times,
    select_extreme_indices,
)
from inlier.plots.style import (
    AXIS_COLOR,
    FOREGROUND_COLOR,
    GRID_COLOR,
    NORMAL_COLOR,
    prepare_axes,
    sanitize_label,
)
from inlier.report.controls import (
    Chart,
    DynamicText,
    add_legend_above,
    build_dynamic_text,
    build_span_path,
    make_horizontal_line_overlay,
    render_chart,
)
from inlier.report.page import ReportDataset
from inlier.report.sensor_series import SensorSeries, compute_sensor_series

type RunSweep = Sequence[Trace]
"""One run's trace at each slider stop."""

MAX_SENSOR_CHARTS = 24
_MAX_LANES = 6
_SCORE_HEIGHT = 2.7  # inches, with the axis labels
_LANE_HEIGHT = 0.17
_LANE_TO_SCORE_RATIO = _LANE_HEIGHT / 2.1
_WIDTH_AND_LABEL_LENGTH_BY_LAYOUT = {"wide": (10.4, 28), "narrow": (4.2, 16)}
_SENSOR_CHART_SIZE = 4.6, 2.2
_MIN_CONTEXT_ROWS = 60  # on each side of an alarm
_SENSOR_BUCKET_COUNT = 300
_MAX_CATEGORY_TICKS = 8
_MAX_MAGNITUDE = 1e150  # Matplotlib overflows on larger values


class SensorWindow(NamedTuple):
    """The rows of one run that a sensor chart shows."""

    run_index: int
    sensor: str | int
    start: int
    stop: int
    alarm_start: int


def get_sensor_name(dataset: ReportDataset, sensor: str | int) -> str:
    """Return the name of a column that an alarm gives by name or by index."""
    if isinstance(sensor, str):
        return sensor
    names = dataset.feature_names
    return str(names[sensor]) if names is not None and sensor < len(names) else f"x{sensor}"


def get_run_labels(trace: Trace) -> dict[str, str]:
    """Return the labels of the trace's machine and run by their headers, omitting those that it lacks."""
    labels = {"Machine": trace.machine, "Run": trace.run}
    return {header: str(label) for header, label in labels.items() if label is not None}


def format_cause(alarm: Alarm) -> str:
    return alarm.cause + ", lasting" * alarm.is_lasting_change


def abbreviate_names(names: Sequence[str], max_length: int) -> list[str]:
    """Shorten `names` to distinct chart labels, keeping the part in which each differs from the others."""
    labels = []
    for index, name in enumerate(names):
        pairs = ([name, other] for other_index, other in enumerate(names) if other_index != index)
        prefix_length = max(map(len, map(os.path.commonprefix, pairs)), default=0)
        if len(name) > max_length and prefix_length >= max_length - 1:
            name = "…" + name[min(prefix_length - max_length // 3, len(name) - max_length + 1) :]
        labels.append(sanitize_label(name, max_length))
    if len({label.strip() for label in labels}) < len(labels):
        return [f"{number}. {label}" for number, label in enumerate(labels, start=1)]
    return labels


def render_score_charts(run: RunSweep, dataset: ReportDataset, time_column: str | None) -> list[Chart]:
    """Render a run's score, under one lane for the faults and one per blamed sensor, in both layouts."""
    first = run[0]
    coordinates = compute_time_coordinates(first)
    thresholds = [trace.threshold for trace in run]
    alarm_counts = Counter(sensor for trace in run for alarm in trace.alarms for sensor in alarm.sensors)
    sensors = [sensor for sensor, _ in alarm_counts.most_common(_MAX_LANES)]
    names = [get_sensor_name(dataset, sensor) for sensor in sensors]
    fault_labels = ["Labeled fault"] if first.faults else []

    def build_lane_path(ax: Axes, lane: int, spans: Sequence[Any]) -> str:
        intervals = (coordinates[[span.start, span.end]] for span in spans)
        return build_span_path(ax.figure.axes[1], intervals, (lane + 0.35, lane - 0.35))

    def build_alarm_overlay(ax: Axes) -> tuple[str, DynamicText]:
        return "band", build_dynamic_text(_build_alarm_path(ax, coordinates, trace.alarms) for trace in run)

    def build_blame_overlay(ax: Axes) -> tuple[str, DynamicText]:
        return "blame", build_dynamic_text(
            "".join(
                build_lane_path(ax, lane, [alarm for alarm in trace.alarms if sensor in alarm.sensors])
                for lane, sensor in enumerate(sensors, len(fault_labels))
            )
            for trace in run
        )

    def build_fault_overlay(ax: Axes) -> tuple[str, DynamicText]:
        return "fault", build_lane_path(ax, 0, first.faults) if first.faults else ""

    def render_layout(layout: str, width: float, max_label_length: int) -> Chart:
        lane_labels = fault_labels + abbreviate_names(names, max_label_length)

        def draw_chart(ax: Axes) -> None:
            draw_scores(ax, first, time_column, thresholds)
            if lane_labels:
                _add_lane_axes(ax, lane_labels)

        note = "Rows under the dashed line are flagged. Shaded periods are alarms, and the bars above them "
        note += "name the blamed sensors"
        if len(alarm_counts) > len(sensors):
            note += f": the {len(sensors)} blamed most"
        if any(len(name) > max_label_length for name in names):
            note += f". From the top: {'; '.join(names)}"
        return render_chart(
            ", ".join(["Score over time", *get_run_labels(first).values()]),
            note + ".",
            draw_chart,
            build_alarm_overlay,
            build_blame_overlay,
            build_fault_overlay,
            make_horizontal_line_overlay(np.array(thresholds)),
            size=(width, _SCORE_HEIGHT + len(lane_labels) * _LANE_HEIGHT),
            layout=layout,
        )

    return [render_layout(layout, *sizes) for layout, sizes in _WIDTH_AND_LABEL_LENGTH_BY_LAYOUT.items()]


def _build_alarm_path(ax: Axes, coordinates: FloatArray, alarms: Sequence[Alarm]) -> str:
    return build_span_path(ax, (coordinates[[alarm.start, alarm.end]] for alarm in alarms), ax.get_ylim())


def _add_lane_axes(ax: Axes, labels: Sequence[str]) -> None:
    grid = ax.figure.add_gridspec(2, height_ratios=(len(labels) * _LANE_TO_SCORE_RATIO, 1), hspace=0)
    ax.set_subplotspec(grid[1])
    lanes = ax.figure.add_subplot(grid[0], sharex=ax)
    lanes.set_yticks(range(len(labels)), labels)
    lanes.set_ylim(len(labels) - 0.5, -0.5)
    lanes.tick_params(left=False, bottom=False, labelbottom=False)
    lanes.spines[:].set_visible(False)
    lanes.grid(axis="y", color=GRID_COLOR)


def select_sensor_windows(runs: Sequence[RunSweep], initial_stop: int) -> list[SensorWindow]:
    """Return windows that cover each alarm's blamed sensors, up to one more than `MAX_SENSOR_CHARTS`.

    They are ordered by the stop's distance from `initial_stop`, the sensor's rank, and the alarm's score.
    """
    candidates = [
        ((abs(stop - initial_stop), rank, alarm.score), run_index, sensor, alarm)
        for run_index, run in enumerate(runs)
        for stop, trace in enumerate(run)
        for alarm in trace.alarms
        for rank, sensor in enumerate(alarm.sensors)
    ]
    windows: list[SensorWindow] = []
    for _, run_index, sensor, alarm in sorted(candidates, key=lambda candidate: candidate[0]):
        if len(windows) > MAX_SENSOR_CHARTS:
            break
        if not any(
            (window.run_index, window.sensor) == (run_index, sensor)
            and window.start <= alarm.raised < window.stop
            for window in windows
        ):
            context = max(_MIN_CONTEXT_ROWS, (alarm.end - alarm.start) // 2)
            stop = min(alarm.end + context + 1, len(runs[run_index][0].rows))
            windows.append(SensorWindow(run_index, sensor, max(alarm.start - context, 0), stop, alarm.start))
    return windows


def render_sensor_charts(
    runs: Sequence[RunSweep], windows: Sequence[SensorWindow], dataset: ReportDataset
) -> list[Chart]:
    """Render `windows` in time order. The style sheet hides a chart at the stops where it has no alarm."""
    X = as_table(split_time_column(dataset.table, None)[0])

    @cache
    def get_series(run_index: int, sensor: str | int) -> SensorSeries:
        return compute_sensor_series(runs[run_index][0], X, sensor)

    def format_sensor_label(sensor: str | int) -> str:
        name = get_sensor_name(dataset, sensor)
        return f"{name} ({unit})" if (unit := dataset.units.get(name)) else name

    return [
        _render_sensor_chart(
            runs[window.run_index],
            window,
            get_series(window.run_index, window.sensor),
            format_sensor_label(window.sensor),
        )
        for window in sorted(windows, key=lambda window: (window.run_index, window.alarm_start))
    ]


def _render_sensor_chart(run: RunSweep, window: SensorWindow, series: SensorSeries, name: str) -> Chart:
    times = get_trace_times(run[0])
    coordinates = compute_time_coordinates(run[0])
    alarms_by_stop = [
        [
            alarm
            for alarm in trace.alarms
            if window.sensor in alarm.sensors and alarm.start < window.stop and alarm.end >= window.start
        ]
        for trace in run
    ]

    def draw_chart(ax: Axes) -> None:
        x_label = "Row number" if run[0].times is None else ""
        prepare_axes(ax, x_label, "Change per row" if series.is_counter else "")
        _draw_series(ax, coordinates, series, slice(window.start, window.stop))
        configure_time_axis(ax, times.dtype.kind == "M")

    def build_alarm_overlay(ax: Axes) -> tuple[str, DynamicText]:
        paths = (_build_alarm_path(ax, coordinates, alarms) for alarms in alarms_by_stop)
        return "alarm-span", build_dynamic_text(paths)

    def describe_alarms(alarms: list[Alarm]) -> str:
        starts = format_time_labels(times[[alarm.start for alarm in alarms[:3]]], times)
        prefix = "row " if run[0].times is None else ""
        sentences = [
            f"Alarm from {prefix}{start}, cause: {format_cause(alarm)}."
            for start, alarm in zip(starts, alarms, strict=False)
        ]
        remaining_count = len(alarms) - len(sentences)
        return " ".join(sentences) + f" And {remaining_count:,} more." * bool(remaining_count)

    return render_chart(
        ", ".join([name, *get_run_labels(run[0]).values()]),
        build_dynamic_text(map(describe_alarms, alarms_by_stop)),
        draw_chart,
        build_alarm_overlay,
        size=_SENSOR_CHART_SIZE,
        layout="sensor",
    )


def _draw_series(ax: Axes, coordinates: FloatArray, series: SensorSeries, rows: slice) -> None:
    """Draw the `rows` of `series` over its normal range, with the hard limits that are in view."""
    x = coordinates[rows]
    values = series.values[rows].clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    lower, upper = series.normal_range[:, rows]
    if not np.isnan(lower).all():
        indices = select_extreme_indices(lower, _SENSOR_BUCKET_COUNT)
        # The edge keeps the range of a constant sensor visible.
        style: Any = {"color": AXIS_COLOR, "alpha": 0.45, "linewidth": 1, "label": "Normal range"}
        indices = np.union1d(indices, [0, len(x) - 1])
        ax.fill_between(x[indices], lower[indices], upper[indices], **style)
    indices = select_extreme_indices(values, _SENSOR_BUCKET_COUNT)
    drawstyle = "default" if series.categories is None else "steps-post"
    ax.plot(x[indices], values[indices], color=NORMAL_COLOR, linewidth=1, drawstyle=drawstyle)
    if x[0] < x[-1]:
        ax.set_xlim(x[0], x[-1])
    if series.categories is not None:
        names = [*map(str, series.categories), "(new)"]
        codes = np.unique(values[~np.isnan(values)]).astype(np.intp)[-_MAX_CATEGORY_TICKS:]
        ax.set_yticks(codes, abbreviate_names([names[min(code, len(names) - 1)] for code in codes], 16))
        return
    ax.yaxis.set_major_formatter(StrMethodFormatter("{x:,.8g}"))
    bottom, top = ax.get_ylim()
    for index, limit in enumerate(limit for limit in series.limits if bottom <= limit <= top):
        ax.axhline(
            limit, color=FOREGROUND_COLOR, linewidth=1, linestyle=":", label=None if index else "Limit"
        )
    if ax.get_legend_handles_labels()[0]:
        add_legend_above(ax)
