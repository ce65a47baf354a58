"""`inlier evaluate --time`: the forward evaluation of a monitor."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from inlier._data.timestamps import SECONDS_PER_DAY
from inlier._io.options import ColumnOptions, TableError, format_count
from inlier._utils.progress import show_progress_bar
from inlier._utils.typing import Array
from inlier.cli.descriptions import format_duration, format_two_significant_digits
from inlier.cli.files import build_options, build_recipe, check_report_output, print_json, read_input_log
from inlier.cli.terminal import (
    format_percent,
    format_text_table,
    print_diagnostic,
    print_result,
)
from inlier.evaluation.logs import LogEvaluation, evaluate_monitor
from inlier.tables.columns import prepare_training_table
from inlier.tables.log_model import add_compass_angles, build_monitor
from inlier.tables.log_samples import format_timestamp, include_meter_columns, read_log_samples
from inlier.tables.samples import infer_column_schema

_MAX_PRINTED_ALARMS = 20
_UNSUPPORTED_OPTIONS = "rounds", "order", "prevalence", "dask"


def run_log_evaluation(arguments: Namespace) -> None:
    for name in _UNSUPPORTED_OPTIONS:
        if getattr(arguments, name, None):
            raise TableError(f"--{name} is not for a log, which is tested once, forward in time.")
    options = build_options(ColumnOptions, arguments)
    recipe = build_recipe(arguments, None)
    build_monitor(recipe)  # validates the options before the table is read
    check_report_output(arguments.report, arguments.data)
    table, options = read_input_log(arguments, options)
    table = prepare_training_table(table, options)
    columns = include_meter_columns(infer_column_schema(table, options, assume_normal=options.label is None))
    log = read_log_samples(table, columns, options, recipe)
    evaluation = evaluate_monitor(
        build_monitor(add_compass_angles(recipe, log), columns),
        log.values,
        log.labels != 1,
        times=log.timestamps,
        groups=log.groups,
        machines=log.subjects,
        train_first=arguments.train_first,
    )
    summary = evaluation.summary()
    alarms = _list_alarms(evaluation, log.row_numbers)
    if arguments.json:
        print_json(summary | {"alarm_list": alarms})
    else:
        print_result(
            *_format_healthy_metrics(summary),
            *_format_fault_metrics(summary, has_labels=options.label is not None),
            *_format_alarm_table(alarms),
        )
    if arguments.report:
        from inlier.cli.report_commands import build_evaluation_commands
        from inlier.report.files import write_log_report
        from inlier.report.logs import get_slider_parameter

        with show_progress_bar("Drawing"):
            commands = build_evaluation_commands(arguments, get_slider_parameter(evaluation))
            write_log_report(arguments.report, table.source, evaluation, log, columns, commands)
        print_diagnostic(f"Wrote {arguments.report}")


def _list_alarms(evaluation: LogEvaluation, row_numbers: Array) -> list[dict[str, Any]]:
    """Return a record for each alarm, with its indices replaced by the file's `row_numbers`."""
    records = []
    for trace in evaluation.traces:
        false_alarms = set(trace.false_alarms)
        for alarm in trace.alarms:
            record = {"machine": trace.machine, "run": trace.run, "is_false": alarm in false_alarms}
            record |= asdict(alarm)
            for key in ("start", "raised", "peak", "end"):
                record[key] = row_numbers[trace.rows[record[key]]]
            records.append(record)
    return records


def _format_healthy_metrics(summary: Mapping[str, Any]) -> list[str]:
    false_alarms = f"{summary['false_alarms']:,}"
    if days := summary["healthy_days"]:
        measured = format_two_significant_digits(summary["false_alarms_per_day"])
        expected = format_two_significant_digits(summary["expected_false_alarms_per_day"])
        false_alarms += (
            f" in {format_duration(days * SECONDS_PER_DAY)} of healthy operation, "
            f"or {measured} a day (expected: {expected})"
        )
    return [
        f"Learned from the first {format_count(summary['training_rows'], 'healthy row')}, "
        f"and tested on the {summary['tested_rows']:,} after them.",
        f"Healthy rows flagged: {format_percent(summary['healthy_flagged'])}",
        f"Healthy time in alarm: {format_percent(summary['healthy_time_in_alarm'])}",
        f"False alarms: {false_alarms}",
    ]


def _format_fault_metrics(summary: Mapping[str, Any], *, has_labels: bool) -> list[str]:
    if not summary["faults"]:
        hint = "" if has_labels else " To measure that, mark some with --label COL --normal VALUE."
        return [f"The tested rows hold no fault to find.{hint}"]
    lines = [f"Faults found: {summary['faults_found']:,} of {summary['faults']:,}"]
    if summary["faults_masked"]:
        lines[0] += f" ({summary['faults_masked']:,} not found began while an earlier alarm was on)"
    if summary["faults_found"]:
        seconds = summary["median_delay_seconds"]
        duration = "" if seconds is None else f" ({format_duration(seconds)})"
        lines.append(f"Median delay: {summary['median_delay_rows']:,.10g} rows{duration}")
    lines.append(f"Fault rows flagged: {format_percent(summary['fault_rows_found'])}; F1 {summary['f1']:.3f}")
    return lines


def _format_alarm_table(alarms: list[dict[str, Any]]) -> list[str]:
    if not alarms:
        return []
    run_keys = [key for key in ("machine", "run") if alarms[0][key] is not None]
    header = [*run_keys, "from", "to", "alarm", "cause", "sensors"]
    rows = [
        [
            *(str(alarm[key]) for key in run_keys),
            format_timestamp(alarm["start_time"]),
            "still on" if alarm["is_open"] else format_timestamp(alarm["end_time"]),
            "false" if alarm["is_false"] else "true",
            alarm["cause"] + ", lasting" * alarm["is_lasting_change"],
            ", ".join(alarm["sensors"]),
        ]
        for alarm in alarms[:_MAX_PRINTED_ALARMS]
    ]
    lines = ["", *format_text_table(header, rows, len(header))]
    if omitted_count := len(alarms) - len(rows):
        lines.append(f"  and {omitted_count:,} more (--json lists all)")
    return lines
