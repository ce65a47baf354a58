"""The report page of a scan of an unlabeled table."""

import numpy as np
from matplotlib.axes import Axes

from inlier import plots
from inlier.detectors.scanning import Scan
from inlier.report.controls import (
    PROJECTION_CAPTION,
    SLIDER_REJECT_RATES,
    DynamicText,
    Slider,
    add_legend_above,
    build_dynamic_text,
    compute_score_thresholds,
    format_dynamic_count,
    make_vertical_line_overlay,
    render_chart,
    render_commands,
)
from inlier.report.page import (
    SCAN_GLOSSARY,
    MethodPanel,
    OutcomeCounts,
    ReportDataset,
    ReportMetadata,
    ReportPage,
    ReportTable,
    build_csv_columns,
)

_DEFAULT_LIST_LENGTH = 1000  # exceeded if more rows are flagged; each row requires an explanation
_MAX_LIST_LENGTH = 20_000  # keeps the page load under two seconds
_MAX_INITIAL_ROWS = 200
_OUTCOMES = "Passed", "Flagged"


def build_scan_page(
    metadata: ReportMetadata, scan: Scan, dataset: ReportDataset, reject_rate: float, top: int | None
) -> ReportPage:
    slider = Slider.from_values("Fraction to flag", "reject_rate", SLIDER_REJECT_RATES, reject_rate)
    flagged_counts = np.sort(scan.p_values).searchsorted(slider.stop_values)
    n_samples = len(scan.scores)
    labels = np.where(scan.p_values < reject_rate, f"Most anomalous {100 * reject_rate:.6g}%", "Other rows")

    def draw_distribution(ax: Axes) -> None:
        add_legend_above(plots.score_distributions(scan.scores, names=("All rows", ""), ax=ax))

    threshold_line = make_vertical_line_overlay(compute_score_thresholds(scan.scores, flagged_counts))
    charts = [
        render_chart(
            "Scores", "Rows to the left of the line are flagged.", draw_distribution, threshold_line
        ),
        render_chart(
            "The rows",
            PROJECTION_CAPTION,
            lambda ax: plots.projection(dataset.table, labels, model=scan.detector, ax=ax),
        ),
    ]
    method = type(scan.detector).__name__
    panel = MethodPanel(
        method,
        build_dynamic_text(
            f"{n:,} of {n_samples:,} rows are flagged as the most anomalous." for n in flagged_counts
        ),
        f"{method} scored each row against the others, without itself or its copies.",
        {"Rows flagged": format_dynamic_count(flagged_counts)},
        OutcomeCounts(
            _OUTCOMES,
            [
                (
                    "Rows",
                    format_dynamic_count(n_samples - flagged_counts),
                    format_dynamic_count(flagged_counts),
                )
            ],
        ),
        "Some rows are always the most anomalous: look for a gap in the scores, and read the reasons.",
        render_commands(metadata.commands.get("", ()), slider),
        charts,
        [_build_anomaly_table(scan, dataset, slider, flagged_counts.tolist(), top)],
        csv_columns=build_csv_columns(method, slider.parameter, slider.stops),
    )
    return ReportPage(
        metadata.title,
        slider,
        [panel],
        SCAN_GLOSSARY,
        None,
        [],
        metadata.build_excluded_column_tables(),
        metadata.notes,
    )


def _build_anomaly_table(
    scan: Scan, dataset: ReportDataset, slider: Slider, flagged_counts: list[int], top: int | None
) -> ReportTable:
    """Tabulate the most anomalous rows. flagged_counts : (n_stops,)"""
    initial_flagged_count = flagged_counts[slider.initial_stop]
    indices = scan.order[
        : top or max(initial_flagged_count, min(flagged_counts[-1], _DEFAULT_LIST_LENGTH), 1)
    ][:_MAX_LIST_LENGTH]
    normal_indices = np.sort(scan.order[min(initial_flagged_count, len(scan.order) // 2) :])
    contributions = None if dataset.explanation_callback else scan.explain(indices)
    reasons = dataset.explain_rows(scan.detector, indices, normal_indices, contributions)
    first_flagged_stops = slider.stop_values.searchsorted(scan.p_values[indices], "right").tolist()
    table_rows: list[list[DynamicText]] = [
        [
            f"{rank:,}",
            str(dataset.ids[index]),
            {0: _OUTCOMES[0], first_flagged_stop: _OUTCOMES[1]},
            f"{scan.scores[index]:,.5g}",
            slider.format_p_value(scan.p_values[index]),
            str(reason),
        ]
        for rank, (index, first_flagged_stop, reason) in enumerate(
            zip(indices, first_flagged_stops, reasons, strict=True), 1
        )
    ]
    note = build_dynamic_text(
        _describe_list_length(len(table_rows), len(scan.order), n) for n in flagged_counts
    )
    header = "Rank", "Row", "Verdict", "Score", "p-value", "Why"
    initial_row_count = build_dynamic_text(min(top or max(n, 25), _MAX_INITIAL_ROWS) for n in flagged_counts)
    return ReportTable(
        "Most anomalous rows", note, header, "rlvrrw", table_rows, initial_row_count=initial_row_count
    )


def _describe_list_length(listed_count: int, n_samples: int, flagged_count: int) -> str:
    """Describe how many rows are listed, and how to list the flagged rows that are omitted."""
    text = f"The {listed_count:,} most anomalous of {n_samples:,} rows"
    if flagged_count > listed_count:
        remedy = f"--top {flagged_count}" if flagged_count <= _MAX_LIST_LENGTH else "the command's output"
        text += f", so {flagged_count - listed_count:,} flagged rows are not listed; {remedy} lists all"
    if listed_count == _MAX_LIST_LENGTH:
        text += ". A page holds no more"
    return f"{text}. Normal ranges hold the middle 98% of the rows that passed when the page opened."
