"""`inlier evaluate --method subsequence` and `inlier scan --time`."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from inlier._io.options import ColumnOptions, TableError, format_count, quote_text
from inlier._io.table import Table
from inlier._utils.progress import show_progress_bar
from inlier.cli.descriptions import describe_columns
from inlier.cli.files import (
    build_options,
    build_recipe,
    check_table_output,
    print_json,
    read_input_log,
    write_results,
)
from inlier.cli.terminal import (
    format_percent,
    format_text_table,
    print_diagnostic,
    print_result,
)
from inlier.tables.recipe import Recipe
from inlier.tables.series_analysis import evaluate_series, scan_series
from inlier.tables.series_model import METHOD_NAME, SeriesModel, check_series_options

_DEFAULT_STRETCH_COUNT = 10
_MAX_PRINTED_STRETCHES = 20


def _read_inputs(arguments: Namespace) -> tuple[Table, ColumnOptions, Recipe]:
    """Validate the options, and then read DATA."""
    for name in ("rounds", "order", "prevalence", "dask", "report"):
        if getattr(arguments, name, None):
            raise TableError(f"--{name} is not supported with the method {METHOD_NAME}.")
    options = build_options(ColumnOptions, arguments)
    recipe = build_recipe(arguments, METHOD_NAME)
    check_series_options(options)
    SeriesModel.check_recipe(recipe)
    return *read_input_log(arguments, options), recipe


def run_series_evaluation(arguments: Namespace, method_names: list[str]) -> None:
    """Fit to the start of DATA, and print the results on the rest."""
    if len(method_names) > 1:
        raise TableError(f"--method {METHOD_NAME} is evaluated alone; got {len(method_names)} methods.")
    with_labels = arguments.label is not None
    inputs = _read_inputs(arguments)
    with show_progress_bar("Evaluating"):
        summary = evaluate_series(*inputs, arguments.train_first)
    if arguments.json:
        print_json(summary)
    else:
        print_result(*_format_summary(summary, with_labels), *_format_stretches(summary["stretches"]))


def _format_summary(summary: Mapping[str, Any], with_labels: bool) -> list[str]:
    lines = [
        f"Trained on the first {format_count(summary['training_rows'], 'healthy row')}, "
        f"and tested on the {summary['tested_rows']:,} after them.",
        f"Healthy rows flagged: {format_percent(summary['healthy_flagged'])}"
        + (", including those next to a fault" if summary["faults"] else ""),
        f"False alarms: {summary['false_alarms']:,}",
    ]
    if not summary["faults"]:
        hint = "" if with_labels else " To measure detection, pass --label COL --normal VALUE."
        return [*lines, f"The tested rows contain no fault.{hint}"]
    return [
        *lines,
        f"Faults found: {summary['faults_found']:,} of {summary['faults']:,}",
        f"Fault rows flagged: {format_percent(summary['fault_rows_found'])}; VUS-PR {summary['vus_pr']:.3f}",
    ]


def _format_stretches(stretches: list[dict[str, Any]]) -> list[str]:
    rows = [
        [
            str(stretch["first_row"]),
            stretch["start"],
            stretch["end"],
            "false" if stretch["is_false"] else "true",
            stretch["reason"],
        ]
        for stretch in stretches[:_MAX_PRINTED_STRETCHES]
    ]
    lines = ["", *format_text_table(["row", "from", "to", "alarm", "reason"], rows, 5)] if rows else []
    omitted_count = len(stretches) - len(rows)
    return [*lines, f"  and {omitted_count:,} more (--json lists all)"] if omitted_count else lines


def run_series_scan(arguments: Namespace) -> None:
    """Rank the stretches of DATA by anomaly score, and write the ranking."""
    if arguments.method not in (None, METHOD_NAME):
        raise TableError(f"scan --time uses the method {METHOD_NAME}; got {quote_text(arguments.method)}.")
    if arguments.reject_rate:
        raise TableError("scan --time has no threshold, so it takes --top N and not --reject-rate.")
    check_table_output(arguments.output, arguments.data)
    table, options, recipe = _read_inputs(arguments)
    with show_progress_bar("Scanning"):
        columns, results = scan_series(table, options, recipe, arguments.top or _DEFAULT_STRETCH_COUNT)
    print_diagnostic(*describe_columns(columns.roles, {}))
    write_results([results], arguments.output)
    print_diagnostic(
        f"Most unusual stretches in {format_count(len(table), 'row')}: {len(results['score']):,}. "
        "Any log has some, so compare their scores."
    )
