"""The report page of a monitor's forward evaluation: its slider, readouts and tables."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from inlier._data.indexing import select_evenly_spaced
from inlier.evaluation import Fault, LogEvaluation
from inlier.plots.curves import format_time_labels, get_trace_times
from inlier.report.controls import (
    CommandTemplate,
    DynamicText,
    Slider,
    build_dynamic_text,
    build_visibility_flags,
    format_dynamic_count,
    format_dynamic_percent,
    format_percent,
    render_commands,
)
from inlier.report.log_charts import (
    MAX_SENSOR_CHARTS,
    format_cause,
    get_run_labels,
    get_sensor_name,
    render_score_charts,
    render_sensor_charts,
    select_sensor_windows,
)
from inlier.report.page import (
    MethodPanel,
    OutcomeCounts,
    ReportDataset,
    ReportMetadata,
    ReportPage,
    ReportTable,
    build_csv_columns,
)

type EvaluationSweep = Sequence[LogEvaluation]
"""The evaluation at each slider stop."""

# Each stop replays the log, so there are few.
_REJECT_RATES = 0.0001, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05
_MAX_ALARM_RATE_STOPS = 7
_DAYS_PER_WEEK = 7
_MIN_DAILY_RATE = 0.49  # lower rates are displayed per week
_ROUND_NUMBERS = [float(f"{digit}e{exponent}") for exponent in range(-4, 7) for digit in (1, 2, 5)]
# Alarms per day that are round numbers in the displayed unit.
_ALARM_RATES = [
    *(float(f"{number / _DAYS_PER_WEEK:.3g}") for number in _ROUND_NUMBERS if number <= 2),
    *(number for number in _ROUND_NUMBERS if number >= _MIN_DAILY_RATE),
]
_MAX_SCORE_CHARTS = 8

_GLOSSARY = {
    "Reject rate": "The fraction of healthy rows that the threshold is set to flag.",
    "Score": "How well a row fits, given the rows before it. Higher is more normal.",
    "Alarm": "An episode of flagged rows. A few consecutive ones raise it, and 30 rows without one clear it.",
    "False alarm": "An alarm that only healthy rows raised. Rates are for one machine's healthy operation.",
    "Expected": "The false alarms that the held-out training rows predict. A short test cannot confirm them.",
    "Time in alarm": "From the row that raises an alarm to the row that clears it.",
    "Fault": (
        "Consecutive rows that are labeled as not normal. It is found if an alarm is raised within it, and "
        "masked if it is not found and an earlier alarm was still on when it began."
    ),
    "Delay": "From a fault's first row to the row that raised the alarm.",
    "Cause": (
        "What was wrong most often: the level, a step, a persistent shift, more noise (noise), less noise "
        "(quiet), the combination of values (state), the pattern of recent values (shape), a frozen or dead "
        "sensor, or a hard limit."
    ),
    "Normal range": (
        "The central 98% of a sensor's training values, around its daily or weekly profile and its adapting "
        "baseline if it has them. A sensor inside it can still be wrong given the others or its last values."
    ),
}


@dataclass(frozen=True)
class _AlarmRateSlider(Slider):
    """A slider whose stops are false alarms per day."""

    @property
    def stop_labels(self) -> DynamicText:
        return build_dynamic_text(
            self.unset_label if rate is None else _format_alarm_rate(rate, rate) for rate in self.stops
        )


def get_slider_parameter(evaluation: LogEvaluation) -> str:
    """Return the monitor's parameter that the report's slider sets."""
    return "alarms_per_day" if all(trace.days_per_row for trace in evaluation.traces) else "reject_rate"


def build_log_page(metadata: ReportMetadata, evaluation: LogEvaluation, dataset: ReportDataset) -> ReportPage:
    reject_rate = evaluation.traces[0].monitor.reject_rate
    replay_log: Callable[[float, Any], LogEvaluation]
    if get_slider_parameter(evaluation) == "alarms_per_day":
        slider = _build_alarm_rate_slider(evaluation)
        replay_log = evaluation.with_alarms_per_day
    else:
        slider = Slider.from_values("Reject rate", "reject_rate", _REJECT_RATES, reject_rate)
        replay_log = evaluation.with_reject_rate
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "alarms_per_day=")  # the page shows each stop's expected rate
        sweep = [
            evaluation if value is None or stop == slider.initial_stop else replay_log(value, dataset.table)
            for stop, value in enumerate(slider.stops)
        ]
    summaries = [result.summary() for result in sweep]
    runs = list(zip(*(result.traces for result in sweep), strict=True))
    charted_runs = sorted(runs, key=lambda run: -len(run[slider.initial_stop].alarms))[:_MAX_SCORE_CHARTS]
    windows = select_sensor_windows(runs, slider.initial_stop)
    notes = []
    if len(runs) > _MAX_SCORE_CHARTS:
        notes.append(f"Of the {len(runs):,} tested runs, the {_MAX_SCORE_CHARTS} with most alarms are drawn.")
    if len(windows) > MAX_SENSOR_CHARTS:
        notes.append(
            f"At most {MAX_SENSOR_CHARTS} sensor charts are drawn, beginning with the most blamed sensors of "
            "the worst alarms at the slider's initial setting. The table lists every alarm."
        )
    protocol = (
        f"Learned from the first {evaluation.training_rows:,} healthy rows, "
        f"and tested on the {summaries[0]['tested_rows']:,} after them."
    )
    if not summaries[0]["faults"]:
        protocol += " No fault is labeled there, so every alarm counts as false."
    panel = MethodPanel(
        "monitor",
        build_dynamic_text(map(_format_headline, summaries)),
        protocol,
        _build_readouts(summaries),
        _count_outcomes(sweep),
        " ".join(notes),
        render_commands(metadata.commands.get("") or _build_setting_commands(slider, reject_rate), slider),
        [
            *(
                chart
                for run in charted_runs
                for chart in render_score_charts(run, dataset, metadata.time_column)
            ),
            *render_sensor_charts(runs, windows[:MAX_SENSOR_CHARTS], dataset),
        ],
        [
            _build_alarm_table(sweep, dataset),
            *([_build_fault_table(sweep)] if summaries[0]["faults"] else []),
            _build_sensor_table(sweep, slider.initial_stop, dataset),
        ],
        csv_columns=build_csv_columns(
            "monitor", slider.parameter, slider.stops, ("reject_rate", str(reject_rate))
        ),
    )
    tables = metadata.build_excluded_column_tables()
    return ReportPage(metadata.title, slider, [panel], _GLOSSARY, tables=tables, notes=metadata.notes)


def _build_alarm_rate_slider(evaluation: LogEvaluation) -> Slider:
    """Choose round rates that the monitors can attain. An evaluated reject rate becomes the None stop."""
    monitors = list(dict.fromkeys(trace.monitor for trace in evaluation.traces))
    requested_rate = monitors[0].alarms_per_day
    initial_rate = (
        requested_rate
        or evaluation.summary()["expected_false_alarms_per_day"]
        or float(np.mean([monitor.expected_alarms_per_day() or 0 for monitor in monitors]))
    )

    def compute_max_rate(reject_rate: float) -> float:
        return max(
            monitor.with_reject_rate(reject_rate).expected_alarms_per_day() or 0 for monitor in monitors
        )

    # Alarms merge at high reject rates, so their rate saturates.
    max_rate = min(max(compute_max_rate(max(_REJECT_RATES)), 3 * initial_rate), compute_max_rate(0.5))
    min_rate = min(max_rate / 100, initial_rate / 3)
    # A rate with the label of the initial one would be a duplicate stop.
    initial_label = _format_alarm_rate(initial_rate, initial_rate)
    candidates = [
        rate
        for rate in _ALARM_RATES
        if min_rate <= rate <= max_rate and _format_alarm_rate(rate, rate) != initial_label
    ]
    indices = select_evenly_spaced(np.arange(len(candidates)), _MAX_ALARM_RATE_STOPS)
    stops: list[float | None] = [candidates[index] for index in indices]
    initial_stop = sum(candidates[index] < initial_rate for index in indices)
    stops.insert(initial_stop, requested_rate)
    return _AlarmRateSlider("False alarms", "alarms_per_day", stops, initial_stop, initial_label)


def _build_setting_commands(slider: Slider, reject_rate: float) -> list[CommandTemplate]:
    """A report from Python has no file to name, so it shows the threshold setting alone."""
    option = "--" + slider.parameter.replace("_", "-")
    return [
        CommandTemplate("In Python", [], [f"{slider.parameter}={{}}"], [f"reject_rate={reject_rate}"]),
        CommandTemplate("On the command line", [], [option, "{}"], ["--reject-rate", str(reject_rate)]),
    ]


def _format_significant(number: float) -> str:
    return f"{float(f'{number:.2g}'):,.10g}"


def _format_alarm_rate(rate: float, reference_rate: float) -> str:
    """Format alarms per day, in the unit that suits `reference_rate`."""
    if reference_rate >= _MIN_DAILY_RATE:
        return f"{_format_significant(rate)} a day"
    return f"{_format_significant(rate * _DAYS_PER_WEEK)} a week"


def _format_days(days: float) -> str:
    text = f"{days:,.0f}" if days >= 10 else _format_significant(days)
    return f"{text} day{'s' * (text != '1')}"


def _format_delay(delay: float | None) -> str:
    return "n/a" if delay is None else f"{round(delay, 2):,.10g}"


def _format_headline(summary: dict[str, Any]) -> str:
    text = "The monitor "
    if summary["faults"]:
        text += f"found {summary['faults_found']:,} of {summary['faults']:,} faults, and "
    text += f"raised {summary['false_alarms']:,} false alarm{'s' * (summary['false_alarms'] != 1)}"
    if days := summary["healthy_days"]:
        expected_count = _format_significant(days * summary["expected_false_alarms_per_day"])
        text += f" in {_format_days(days)} of healthy operation (expected: {expected_count})"
    return text + "."


def _build_readouts(summaries: list[dict[str, Any]]) -> dict[str, DynamicText]:
    """The first two readouts are pinned beside the slider."""

    def get_values(key: str) -> list[Any]:
        return [summary[key] for summary in summaries]

    first = summaries[0]
    readouts = {}
    if days := first["healthy_days"]:
        expected_rates = get_values("expected_false_alarms_per_day")
        for name, rates in (
            ("Expected false alarms", expected_rates),
            (f"Measured in {_format_days(days)}", get_values("false_alarms_per_day")),
        ):
            readouts[name] = build_dynamic_text(map(_format_alarm_rate, rates, expected_rates, strict=True))
    else:
        readouts["False alarms"] = format_dynamic_count(get_values("false_alarms"))
    if first["faults"]:
        readouts["Faults found"] = build_dynamic_text(
            f"{count:,} of {first['faults']:,}" for count in get_values("faults_found")
        )
    readouts["Healthy time in alarm"] = format_dynamic_percent(get_values("healthy_time_in_alarm"))
    readouts["Healthy rows flagged"] = format_dynamic_percent(get_values("healthy_flagged"))
    if first["faults"]:
        readouts["Fault rows flagged"] = format_dynamic_percent(get_values("fault_rows_found"))
        readouts["Median delay, in rows"] = build_dynamic_text(
            map(_format_delay, get_values("median_delay_rows"))
        )
    return readouts


def _count_outcomes(sweep: EvaluationSweep) -> OutcomeCounts:
    counts = np.array(
        [
            sum(np.bincount(2 * trace.is_anomaly + trace.flagged, minlength=4) for trace in result.traces)
            for result in sweep
        ]
    )
    rows = [
        (name, format_dynamic_count(passed), format_dynamic_count(flagged))
        for name, (passed, flagged) in zip(
            ("Healthy rows", "Fault rows"), counts.T.reshape(2, 2, -1), strict=True
        )
        if passed.any() or flagged.any()
    ]
    return OutcomeCounts(("Passed", "Flagged"), rows)


def _build_alarm_table(sweep: EvaluationSweep, dataset: ReportDataset) -> ReportTable:
    """An alarm that is identical at several stops is one row."""
    stops_by_row: dict[tuple[int, int, tuple[str, ...]], set[int]] = {}
    for stop, evaluation in enumerate(sweep):
        for run_index, trace in enumerate(evaluation.traces):
            false_alarms = set(trace.false_alarms)
            times = get_trace_times(trace)
            for alarm in trace.alarms:
                start, peak, end = format_time_labels(times[[alarm.start, alarm.peak, alarm.end]], times)
                cells = (
                    *get_run_labels(trace).values(),
                    *(start, peak, "still on" if alarm.is_open else end),
                    "False alarm" if alarm in false_alarms else "Fault",
                    format_cause(alarm),
                    ", ".join(get_sensor_name(dataset, sensor) for sensor in alarm.sensors),
                )
                stops_by_row.setdefault((run_index, alarm.start, cells), set()).add(stop)
    keys = sorted(stops_by_row)
    run_headers = list(get_run_labels(sweep[0].traces[0]))
    return ReportTable(
        "Alarms",
        "The alarms at the slider's threshold. The most blamed sensor comes first.",
        [*run_headers, "From", "Worst at", "To", "Raised by", "Cause", "Sensors"],
        "l" * len(run_headers) + "tttvlw",
        [cells for *_, cells in keys],
        [build_visibility_flags(stop in stops_by_row[key] for stop in range(len(sweep))) for key in keys],
    )


def _format_fault_verdict(fault: Fault) -> str:
    return "Found" if fault.delay_rows is not None else "Masked" if fault.is_masked else "Missed"


def _build_fault_table(sweep: EvaluationSweep) -> ReportTable:
    rows: list[list[DynamicText]] = []
    has_dates = all(trace.days_per_row for trace in sweep[0].traces)
    for run in zip(*(result.traces for result in sweep), strict=True):
        times = get_trace_times(run[0])
        for faults in zip(*(trace.faults for trace in run), strict=True):
            minutes = (fault.delay_seconds and fault.delay_seconds / 60 for fault in faults)
            rows.append(
                [
                    *get_run_labels(run[0]).values(),
                    *format_time_labels(times[[faults[0].start, faults[0].end]], times),
                    build_dynamic_text(map(_format_fault_verdict, faults)),
                    build_dynamic_text(_format_delay(fault.delay_rows) for fault in faults),
                    *[build_dynamic_text(map(_format_delay, minutes))] * has_dates,
                ]
            )
    run_headers = list(get_run_labels(sweep[0].traces[0]))
    return ReportTable(
        "Faults",
        "The labeled faults. A masked one began while an earlier alarm was on, and does not count as found.",
        [*run_headers, "From", "To", "Verdict", "Delay, in rows", *["Delay, in minutes"] * has_dates],
        "l" * len(run_headers) + "ttvr" + "r" * has_dates,
        rows,
    )


def _build_sensor_table(sweep: EvaluationSweep, initial_stop: int, dataset: ReportDataset) -> ReportTable:
    alarms_by_stop = [[alarm for trace in result.traces for alarm in trace.alarms] for result in sweep]
    false_alarms_by_stop = [
        [alarm for trace in result.traces for alarm in trace.false_alarms] for result in sweep
    ]
    counts_by_stop, false_counts_by_stop = (
        [Counter(sensor for alarm in alarms for sensor in alarm.sensors) for alarms in by_stop]
        for by_stop in (alarms_by_stop, false_alarms_by_stop)
    )
    sensors = sorted(
        dict.fromkeys(sensor for counts in counts_by_stop for sensor in counts),
        key=lambda sensor: -counts_by_stop[initial_stop][sensor],
    )
    rows = [
        [
            get_sensor_name(dataset, sensor),
            format_dynamic_count(counts[sensor] for counts in counts_by_stop),
            build_dynamic_text(
                format_percent(counts[sensor] / max(len(alarms), 1))
                for counts, alarms in zip(counts_by_stop, alarms_by_stop, strict=True)
            ),
            format_dynamic_count(counts[sensor] for counts in false_counts_by_stop),
        ]
        for sensor in sensors
    ]
    return ReportTable(
        "Blamed sensors",
        "An alarm may blame several.",
        ("Sensor", "Alarms", "Share of all alarms", "False alarms"),
        "lrrr",
        rows,
        [build_visibility_flags(counts[sensor] for counts in counts_by_stop) for sensor in sensors],
        sort_column=1,
    )
