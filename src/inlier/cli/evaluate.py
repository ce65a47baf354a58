"""The `inlier evaluate` and `inlier scan` commands. Each imports its own dependencies when it runs."""

import math
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from inlier import methods
from inlier._io.options import ColumnOptions, format_count, format_quoted_list
from inlier._utils.progress import show_progress_bar
from inlier.cli.descriptions import describe_columns
from inlier.cli.files import (
    build_options,
    build_recipe,
    check_report_output,
    check_table_output,
    open_cluster,
    print_json,
    read_input_table,
    write_results,
)
from inlier.cli.terminal import (
    format_percent,
    format_text_table,
    print_diagnostic,
    print_result,
)
from inlier.tables.recipe import EstimatorRole, Recipe
from inlier.tables.samples import get_column_categories

if TYPE_CHECKING:
    from inlier.tables.evaluation import Comparison
    from inlier.tables.scanning import Ranking

ResultDict = Mapping[str, Any]

_DETECTOR_METRICS = {
    "roc_auc": "ROC AUC",
    "eer": "EER",
    "far": "FAR",
    "frr": "FRR",
    "balanced_loss": "balanced loss",
}
_DECISION_METRICS = {
    "f1": "F1",
    "g_mean": "G-mean",
    "balanced_accuracy": "balanced accuracy",
    "accuracy": "accuracy",
}
_CLASSIFIER_METRICS = _DECISION_METRICS | {"average_precision": "average precision", "log_loss": "log loss"}
_OPEN_SET_METRICS = {
    "unknown_recall": "withheld classes rejected",
    "false_rejection_rate": "known classes rejected",
}
_MAX_CONFUSION_MATRIX_CLASSES = 30


def run_evaluate(arguments: Namespace) -> None:
    """Cross-validate the requested methods on DATA, and print their metrics."""
    from inlier.tables.evaluation import evaluate_table
    from inlier.tables.fitting import resolve_estimator_role
    from inlier.tables.log_model import should_fit_monitor

    columns = build_options(ColumnOptions, arguments)
    names = [name.strip() for text in arguments.method or [] for name in text.split(",")]
    if "subsequence" in names:
        from inlier.cli.series import run_series_evaluation

        run_series_evaluation(arguments, names)
        return
    if len(names) < 2 and should_fit_monitor(columns, build_recipe(arguments, next(iter(names), None))):
        from inlier.cli import log_evaluation

        log_evaluation.run_log_evaluation(arguments)
        return
    recipes = _build_recipes(arguments, names, resolve_estimator_role(columns))
    check_report_output(arguments.report, arguments.data)
    table = read_input_table(arguments, columns.verbatim_columns)
    with open_cluster(arguments), show_progress_bar("Evaluating") as progress:
        comparison = evaluate_table(
            table,
            columns,
            recipes,
            rounds=arguments.rounds,
            order=arguments.order,
            train_first=arguments.train_first,
            progress=progress,
        )
    print_diagnostic(
        *describe_columns(comparison.columns.roles, get_column_categories(comparison.encoding)),
        *comparison.notes,
    )
    print_diagnostic(*(f"{name} was not measured: {cause}" for name, cause in comparison.failures.items()))
    summary = comparison.to_dict(arguments.prevalence)
    if arguments.json:
        print_json(summary)
    else:
        print_result(*_format_evaluation(summary))
    if arguments.report:
        with show_progress_bar("Drawing"):
            _write_evaluation_report(arguments, comparison, recipes, columns)
        print_diagnostic(f"Wrote {arguments.report}")


def _write_evaluation_report(
    arguments: Namespace, comparison: Comparison, recipes: list[Recipe], columns: ColumnOptions
) -> None:
    from inlier.cli.report_commands import build_evaluation_commands, parse_setting_name
    from inlier.report.files import write_comparison_report
    from inlier.tables.fitting import resolve_estimator_role
    from inlier.tables.log_model import should_fit_monitor

    role = resolve_estimator_role(columns)
    commands = {}
    parameter = "reject_rate" if role == "detector" else "min_recall"
    # `fit` has no --order, so this column must be excluded explicitly.
    ignored = (
        [arguments.order]
        if arguments.order and comparison.time_column in comparison.columns.select_by_role("ignored")
        else []
    )
    for recipe in recipes:
        method = recipe.find_method(role)
        # With --time, a single "auto" would select a monitor.
        name = method.estimator if should_fit_monitor(columns, recipe) else method.name
        settings = [text for text in arguments.set if parse_setting_name(text) in recipe.settings]
        commands[method.name] = build_evaluation_commands(
            arguments, parameter, ignored_columns=ignored, method=name, set=settings
        )
    write_comparison_report(arguments.report, comparison, commands, arguments.prevalence)


def _build_recipes(arguments: Namespace, names: list[str], role: EstimatorRole) -> list[Recipe]:
    """Build one recipe per method name. Each --set applies to the methods that have that parameter."""
    names = list(methods.with_role(role)) if "all" in names else names
    recipes = [build_recipe(arguments, name) for name in names] or [build_recipe(arguments, None)]
    parameters_by_recipe = [recipe.find_method(role).make().get_params() for recipe in recipes]
    unknown = recipes[0].settings.keys() - {
        name for parameters in parameters_by_recipe for name in parameters
    }
    recipes = [
        replace(recipe, settings={n: v for n, v in recipe.settings.items() if n in accepted or n in unknown})
        for recipe, accepted in zip(recipes, parameters_by_recipe, strict=True)
    ]
    for recipe in recipes:
        recipe.build_estimator(role)  # validate the options before reading the table
    return recipes


def _format_evaluation(summary: ResultDict) -> list[str]:
    results = summary["results"]
    sections = (
        _format_detector_sections(results)
        if summary["kind"] == "detector"
        else _format_classifier_sections(results)
    )
    if "screening" in results[0] and summary["kind"] == "classifier":
        # The requested prevalence comes first, since the other precisions do not apply at it.
        prevalence = format_percent(results[0]["tested_prevalence"])
        sections[0].insert(0, f"From here on, at the table's own prevalence of {prevalence}:")
        sections.insert(0, _format_screening(results))
    else:
        sections.append(_format_screening(results))
    tables = [line for lines in sections if lines for line in ("", *lines)]
    return [*_describe_protocols(results), *tables]


def _describe_protocols(results: Sequence[ResultDict]) -> list[str]:
    """Describe the evaluation protocols, which differ only in the labeled anomalies used for training."""
    methods_by_protocol: dict[str, list[str]] = {}
    for result in results:
        methods_by_protocol.setdefault(result["protocol"], []).append(result["method"])
    show_names = len(methods_by_protocol) > 1
    return [
        f"{', '.join(names)}: " * show_names + protocol for protocol, names in methods_by_protocol.items()
    ]


def _format_with_std(result: ResultDict, name: str) -> str:
    std = result["std"][name]
    if name == "log_loss":
        return f"{result[name]:.3f}" + (f" +/- {std:.3f}" if std > 0 else "")
    return format_percent(result[name]) + (f" +/- {100 * std:.1f}" if std > 0 else "")


def _format_ranking(results: Sequence[ResultDict], metrics: Mapping[str, str]) -> list[str]:
    rows = [[result["method"], *(_format_with_std(result, name) for name in metrics)] for result in results]
    return _align_results(results, ["method", *metrics.values()], rows)


def _align_results(results: Sequence[ResultDict], header: list[str], rows: list[list[str]]) -> list[str]:
    """Align one row per method, adding the count of labeled anomalies if any method learned from them."""
    counts = [result.get("known_anomalies", 0) for result in results]
    if not any(counts):
        return format_text_table(header, rows)
    rows = [[*row, f"{count:,}"] for row, count in zip(rows, counts, strict=True)]
    return format_text_table([*header, "anomalies learned"], rows)


def _format_detector_sections(results: Sequence[ResultDict]) -> list[list[str]]:
    best = results[0]
    has_anomalies = not math.isnan(best["eer"])
    metrics = _DETECTOR_METRICS if has_anomalies else {"frr": "FRR"}
    rates = {name: title for name, title in metrics.items() if name in ("far", "frr", "eer")}
    swept = [name for name in ("frr", "far") if name in rates]
    legend = "FRR is the fraction of normal rows rejected" + (
        ", FAR that of anomalies accepted, EER where they meet."
        if has_anomalies
        else ". With no anomalies, nothing else can be measured."
    )
    sweep = [
        [f"{row['reject_rate']:g}", *(format_percent(row[name]) for name in swept)] for row in best["dial"]
    ]
    sections = [
        [*_format_ranking(results, metrics), legend, *_describe_supervision(results)],
        [
            f"Other thresholds for {best['method']}:",
            *format_text_table(["--reject-rate", *map(rates.__getitem__, swept)], sweep, 0),
        ],
    ]

    sections[1:1] = [_format_learning_curve(result) for result in results if "by_known_anomalies" in result]

    def format_breakdown(title: str, header: str, parts: Mapping[str, ResultDict]) -> list[str]:
        rows = [[name, *(format_percent(part[rate]) for rate in rates)] for name, part in parts.items()]
        return [f"{title}, for {best['method']}:", *format_text_table([header, *rates.values()], rows)]

    if subjects := best["subjects"]:
        lines = format_breakdown("By subject", "subject", {**subjects, "(overall)": best})
        lines.append(f"Worst subjects, at this threshold: {', '.join(best['worst_subjects'])}")
        if best["skipped_subjects"]:
            lines.append(f"Too few rows to be tested: {format_quoted_list(best['skipped_subjects'])}")
        sections.append(lines)
    if best["periods"]:
        sections.append(
            format_breakdown(
                "By period", "period", {_format_period(period): period for period in best["periods"]}
            )
        )
    return sections


def _describe_supervision(results: Sequence[ResultDict]) -> list[str]:
    """State which methods learned from labeled anomalies, with their ROC AUC without them if measured."""
    lines = []
    for result in results:
        if count := result["known_anomalies"]:
            noun = "anomaly" if count == 1 else "anomalies"
            line = f"{result['method']} learned from {count:,} labeled {noun}"
            if "by_known_anomalies" in result:
                unsupervised_auc = result["by_known_anomalies"][0]["roc_auc"]
                line += f"; with none, its ROC AUC is {format_percent(unsupervised_auc)}"
            lines.append(f"{line}.")
    return lines


def _format_learning_curve(result: ResultDict) -> list[str]:
    """Tabulate the metrics by the number of labeled anomalies used for training."""
    *partial_results, full_result = result["by_known_anomalies"]
    results_by_label = {str(entry["known_anomalies"]): entry for entry in partial_results}
    results_by_label[f"all ({full_result['known_anomalies']:,})"] = full_result
    rows = [
        [name, *(format_percent(entry[key]) for key in _DETECTOR_METRICS)]
        for name, entry in results_by_label.items()
    ]
    return [
        f"Effect of labeled anomalies, for {result['method']}:",
        *format_text_table(["learned from", *_DETECTOR_METRICS.values()], rows),
    ]


def _format_period(period: ResultDict) -> str:
    ends = (period["first"], period["last"])
    words = (
        np.datetime_as_string(end, "auto") if isinstance(end, np.datetime64) else str(end) for end in ends
    )
    return " to ".join(dict.fromkeys(map(str, words)))


def _format_classifier_sections(results: Sequence[ResultDict]) -> list[list[str]]:
    best = results[0]
    labels = [str(entry["label"]) for entry in best["classes"]]
    legend = (
        f"F1 and average precision are those of class {best['pos_label']}."
        if len(labels) == 2
        else "F1 and average precision are means over the classes."
    )
    metrics = ("precision", "recall", "f1")
    classes = [
        [str(c["label"]), f"{c['rows']:,}", *(format_percent(c[name]) for name in metrics)]
        for c in best["classes"]
    ]
    matrix = [[label, *(f"{n:,}" for n in row)] for label, row in zip(labels, best["confusion"], strict=True)]
    untested = (
        [f"Too few rows to be tested: {format_quoted_list(map(str, best['untested']))}"]
        if best["untested"]
        else []
    )
    rankings = [[*_format_ranking(results, _CLASSIFIER_METRICS), legend]]
    if "open_set" in best:
        rates = [result["open_set"] | {"method": result["method"]} for result in results]
        rankings = [
            _format_ranking(rates, _OPEN_SET_METRICS),
            [
                *_format_ranking(results, _DECISION_METRICS),
                f"F1 is the mean over the classes and {labels[-1]}.",
            ],
        ]
    return [
        *rankings,
        [
            f"By class, for {best['method']}:",
            *format_text_table(["class", "tested rows", "precision", "recall", "F1"], classes),
            *untested,
        ],
        ["Confusion matrix:", *format_text_table(["true \\ predicted", *labels], matrix)]
        if len(labels) <= _MAX_CONFUSION_MATRIX_CLASSES
        else ["The confusion matrix is too wide to print; --json gives it."],
    ]


def _format_screening(results: Sequence[ResultDict]) -> list[str]:
    """Tabulate the alarm counts and the precision at --prevalence, if it was requested."""
    from inlier.evaluation.summaries import format_per_1000

    if "screening" not in results[0]:
        return []

    def format_cells(screening: ResultDict) -> list[str]:
        counts = (screening[f"{name}_per_1000"] for name in ("alarms", "false_alarms", "missed"))
        return [
            format_percent(screening["recall"]),
            format_percent(screening["precision"]),
            *map(format_per_1000, counts),
        ]

    header = ["method", "recall", "precision", "alarms per 1,000", "false alarms", "missed"]
    rows = [[result["method"], *format_cells(result["screening"])] for result in results]
    title = f"At a prevalence of {100 * results[0]['screening']['prevalence']:.10g}%:"
    return [title, *_align_results(results, header, rows)]


def run_scan(arguments: Namespace) -> None:
    """Rank the rows of DATA by anomaly score, and write the ranking."""
    from inlier.tables.scanning import scan_table

    columns = build_options(ColumnOptions, arguments)
    if columns.time is not None or arguments.method == "subsequence":
        from inlier.cli.series import run_series_scan

        run_series_scan(arguments)
        return
    recipe = build_recipe(arguments, arguments.method)
    check_table_output(arguments.output, arguments.data)
    check_report_output(arguments.report, arguments.data)
    recipe.build_estimator("detector")  # validate the options before reading the table
    table = read_input_table(arguments, as_typed=True)
    with show_progress_bar("Scanning"):
        ranking = scan_table(table, columns, recipe)
        results = ranking.results(arguments.top, explain=arguments.explain)
        if arguments.report:
            _write_scan_report(arguments, ranking)
    print_diagnostic(*describe_columns(ranking.columns.roles, get_column_categories(ranking.encoding)))
    write_results([results], arguments.output)
    print_diagnostic(
        f"Ranked {format_count(len(ranking.table), 'row')}. "
        f"The most anomalous {format_percent(ranking.reject_rate)} or so "
        f"({ranking.is_anomaly.sum():,}) are marked as anomalies, as they would be in any table."
    )
    if ranking.unranked:
        unranked = format_quoted_list(ranking.unranked, 60)
        print_diagnostic(f"Not ranked, too many missing values ({len(ranking.unranked):,}): {unranked}")
    if arguments.report:
        print_diagnostic(f"Wrote {arguments.report}")


def _write_scan_report(arguments: Namespace, ranking: Ranking) -> None:
    from inlier.cli.report_commands import build_scan_commands
    from inlier.report.files import write_ranking_report

    write_ranking_report(arguments.report, ranking, build_scan_commands(arguments), arguments.top)
