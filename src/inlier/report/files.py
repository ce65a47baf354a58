"""Report writers for the command line, which add the file name, column roles and reproducing commands."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from inlier._io.options import format_quoted_list
from inlier.evaluation import DetectorEvaluation, LogEvaluation
from inlier.report.classifiers import build_classifier_page
from inlier.report.controls import CommandTemplate
from inlier.report.detectors import build_detector_page
from inlier.report.logs import build_log_page
from inlier.report.page import ReportDataset, ReportMetadata, write_page
from inlier.report.scans import build_scan_page
from inlier.tables.columns import ColumnSchema
from inlier.tables.evaluation import Comparison
from inlier.tables.samples import TableSamples
from inlier.tables.scanning import Ranking


def write_comparison_report(
    path: str,
    comparison: Comparison,
    commands: Mapping[str, Sequence[CommandTemplate]],
    prevalence: float | None,
) -> None:
    columns = comparison.columns
    results = dict[str, Any](comparison.results)
    failures = [f"{name} was not measured: {cause}" for name, cause in comparison.failures.items()]
    notes = [*comparison.warnings, *failures, *comparison.notes]
    metadata = ReportMetadata(
        Path(comparison.source).name, commands, columns.roles, notes, comparison.time_column
    )
    dataset = ReportDataset(
        comparison.X,
        comparison.encoding.names,
        comparison.samples.get_row_names(),
        None,
        columns.select_by_role("days"),
        columns.units,
    )
    if isinstance(next(iter(results.values())), DetectorEvaluation):
        write_page(
            path, build_detector_page(metadata, results, dataset, prevalence, comparison.by_known_anomalies)
        )
    else:
        write_page(path, build_classifier_page(metadata, results, dataset, prevalence))


def write_ranking_report(
    path: str, ranking: Ranking, commands: Sequence[CommandTemplate], top: int | None
) -> None:
    unranked = ranking.unranked
    notes = []
    if unranked:
        notes.append(
            f"Not ranked, too many missing values ({len(unranked):,}): {format_quoted_list(unranked)}"
        )
    metadata = ReportMetadata(Path(ranking.table.source).name, {"": commands}, ranking.columns.roles, notes)
    dataset = ReportDataset(
        ranking.X, None, ranking.samples.get_row_names(), lambda _, indices: ranking.reasons(indices)
    )
    write_page(path, build_scan_page(metadata, ranking.scan, dataset, ranking.reject_rate, top))


def write_log_report(
    path: str,
    name: str,
    evaluation: LogEvaluation,
    log: TableSamples,
    columns: ColumnSchema,
    commands: Sequence[CommandTemplate],
) -> None:
    metadata = ReportMetadata(
        Path(name).name, {"": commands}, columns.roles, (), columns.find_by_role("time")
    )
    write_page(
        path,
        build_log_page(
            metadata, evaluation, ReportDataset(log.values, None, log.row_numbers, units=columns.units)
        ),
    )
