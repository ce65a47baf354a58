"""The report page of classifier evaluations. Its slider sets `min_recall` in the model of each fold."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from inlier import plots
from inlier._data.indexing import take_table_rows
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.evaluation import ClassifierEvaluation
from inlier.evaluation.classifiers import supports_min_recall, sweep_min_recall
from inlier.plots.curves import draw_error_rates, draw_histograms
from inlier.plots.style import COLOR_PALETTE, add_legend, sanitize_label
from inlier.report.controls import (
    PROJECTION_CAPTION,
    Chart,
    DynamicText,
    Slider,
    add_legend_above,
    build_dynamic_text,
    build_visibility_flags,
    compute_score_thresholds,
    format_dynamic_count,
    format_dynamic_percent,
    format_percent,
    make_point_overlay,
    make_vertical_line_overlay,
    render_chart,
    render_commands,
)
from inlier.report.page import (
    CLASSIFIER_GLOSSARY,
    MethodPanel,
    OutcomeCounts,
    ReportDataset,
    ReportMetadata,
    ReportPage,
    ReportTable,
    build_csv_columns,
    build_screening_sweep,
)

type _RecallSweep = Sequence[ClassifierEvaluation]
"""One evaluation per slider stop."""

_SLIDER_RECALLS = [*(n / 20 for n in range(1, 14)), *(n / 100 for n in range(70, 100)), 0.995, 0.999]
_MAX_LISTED_ERRORS = 100
_MAX_MATRIX_CLASSES = 30
_METRIC_NAMES = {
    "f1": "F1",
    "g_mean": "G-mean",
    "balanced_accuracy": "Balanced accuracy",
    "accuracy": "Accuracy",
    "average_precision": "Average precision",
    "log_loss": "Log loss",
}


def _concatenate_field(evaluation: ClassifierEvaluation, name: str) -> Array:
    return np.concatenate([getattr(fold, name) for fold in evaluation.trials])


def _render_projection_chart(evaluation: ClassifierEvaluation, dataset: ReportDataset) -> Chart:
    row_indices, first_occurrences = np.unique(_concatenate_field(evaluation, "rows"), return_index=True)
    classes = np.array([rates.label for rates in evaluation.classes], object)
    labels = classes[_concatenate_field(evaluation, "truth")[first_occurrences]]
    return render_chart(
        "The rows",
        PROJECTION_CAPTION,
        lambda ax: plots.projection(take_table_rows(dataset.table, row_indices), labels, ax=ax),
    )


def _render_classifier_charts(
    evaluation: ClassifierEvaluation,
    slider: Slider,
    flagged_counts: IndexArray,
    recalls: FloatArray,
    false_positive_rates: FloatArray,
    tab_index: int,
) -> list[Chart]:
    """Render one-vs-rest charts of the positive class. Each array argument is (n_stops,)."""
    is_positive = _concatenate_field(evaluation, "truth") == evaluation.positive
    label = sanitize_label(evaluation.pos_label)
    if evaluation.trials[0].probabilities is None or is_positive.all() or not is_positive.any():
        return []
    probabilities = _concatenate_field(evaluation, "probabilities")[:, evaluation.positive]

    def draw_distributions(ax: Axes) -> None:
        draw_histograms(
            ax, probabilities, ~is_positive, np.linspace(0, 1, 26), ("Other rows", evaluation.pos_label)
        )
        ax.set(xlabel=f"Probability of {label}", xlim=(0, 1))
        add_legend_above(ax)

    def draw_roc_curve(ax: Axes) -> None:
        plots.roc_curve(is_positive, -probabilities, normal=False, ax=ax)
        ax.lines[-1].set_color(COLOR_PALETTE[tab_index % len(COLOR_PALETTE)])
        add_legend(ax, "lower right")
        ax.set(xlabel="Other rows flagged", ylabel=f"Recall of {label}")

    def draw_error_curves(ax: Axes) -> None:
        names = "Other rows flagged", f"Missed: {label}"
        draw_error_rates(ax, slider.stop_values[1:], 1 - recalls[1:], false_positive_rates[1:], labels=names)
        ax.set(xlabel="Target minimum recall")
        ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        ax.xaxis.set_major_formatter(lambda recall, _: f"{100 * recall:g}%")
        add_legend_above(ax)

    threshold_line = make_vertical_line_overlay(
        compute_score_thresholds(probabilities, len(probabilities) - flagged_counts)
    )
    charts = [
        render_chart(
            "Probabilities",
            "Each fold has its own threshold, near the line.",
            draw_distributions,
            threshold_line,
        ),
        render_chart(
            "ROC curve",
            "The nearer the top left corner, the better. The dot is what the threshold gave.",
            draw_roc_curve,
            make_point_overlay(false_positive_rates, recalls),
        ),
    ]
    if supports_min_recall(evaluation) and len(slider.stops) > 2:
        note = "Measured on unseen rows, for each target recall."
        charts.append(
            render_chart(
                "Error rates", note, draw_error_curves, make_vertical_line_overlay(slider.stop_values)
            )
        )
    return charts


def build_classifier_page(
    metadata: ReportMetadata,
    evaluations: Mapping[str, ClassifierEvaluation],
    dataset: ReportDataset,
    prevalence: float | None,
) -> ReportPage:
    by_name = {name or "classifier": evaluation for name, evaluation in evaluations.items()}
    slider, sweeps = _build_sweeps(by_name, dataset)
    best = next(iter(by_name.values()))
    averaging = f"for class {best.pos_label}" if len(best.classes) == 2 else "means over the classes"
    note = (
        f"F1 and average precision are {averaging}. "
        "Each figure is over all folds together, ± its standard deviation between folds. "
        + _describe_tested_prevalence("F1, accuracy, average precision and log loss", best)
    )
    table_rows = [
        [
            name,
            *(build_dynamic_text(getattr(evaluation, key) for evaluation in sweep) for key in _METRIC_NAMES),
        ]
        for name, sweep in sweeps.items()
    ]
    results = ReportTable(
        "Results", note, ["Method", *_METRIC_NAMES.values()], "l" + "r" * len(_METRIC_NAMES), table_rows
    )
    panels = [
        _build_panel(name, by_name, sweeps[name], slider, metadata, dataset, prevalence) for name in by_name
    ]
    charts = [_render_projection_chart(best, dataset)]
    tables = metadata.build_excluded_column_tables()
    return ReportPage(
        metadata.title, slider, panels, CLASSIFIER_GLOSSARY, results, charts, tables, metadata.notes
    )


def _describe_tested_prevalence(measure_names: str, evaluation: ClassifierEvaluation) -> str:
    return (
        f"{measure_names} are at the table's own prevalence of {evaluation.pos_label}, "
        f"{format_percent(evaluation.tested_prevalence)}."
    )


def _build_sweeps(
    evaluations: dict[str, ClassifierEvaluation], dataset: ReportDataset
) -> tuple[Slider, dict[str, _RecallSweep]]:
    """Return the slider and each method's sweep. A recall that changes no prediction gets no stop."""
    adjustable = {
        name: evaluation for name, evaluation in evaluations.items() if supports_min_recall(evaluation)
    }
    requested_recalls = [evaluation.trials[0].model.min_recall for evaluation in adjustable.values()] or [
        None
    ]
    recalls = [None, *sorted(filter(None, {*_SLIDER_RECALLS, *requested_recalls}))]
    results = {
        name: sweep_min_recall(evaluation, dataset.table, recalls) for name, evaluation in adjustable.items()
    }
    effective_recalls = [
        r
        for r in recalls
        if any(by_recall[r].confusion != by_recall[None].confusion for by_recall in results.values())
    ]
    label = f"Minimum recall for {next(iter(evaluations.values())).pos_label}"
    slider = Slider.from_values(
        label, "min_recall", [None, *requested_recalls, *effective_recalls], requested_recalls[0], "none"
    )
    return slider, {
        name: [results[name][recall] if name in results else evaluation for recall in slider.stops]
        for name, evaluation in evaluations.items()
    }


def _build_panel(
    name: str,
    evaluations: dict[str, ClassifierEvaluation],
    sweep: _RecallSweep,
    slider: Slider,
    metadata: ReportMetadata,
    dataset: ReportDataset,
    prevalence: float | None,
) -> MethodPanel:
    evaluation = evaluations[name]
    tab_index = list(evaluations).index(name)
    positive = evaluation.positive
    label = evaluation.pos_label
    matrices = np.array([result.confusion for result in sweep])
    true_positives = matrices[:, positive, positive]
    positive_count = matrices[0, positive].sum()
    false_positives = matrices[:, :, positive].sum(axis=1) - true_positives
    negative_count = matrices[0].sum() - positive_count
    with np.errstate(invalid="ignore"):
        recalls = true_positives / positive_count
        false_positive_rates = false_positives / negative_count
    readouts = {
        f"Recall of {label}": format_dynamic_percent(recalls),
        "Other rows flagged": format_dynamic_percent(false_positive_rates),
    }
    counts = [
        (
            "Other rows",
            format_dynamic_count(negative_count - false_positives),
            format_dynamic_count(false_positives),
        ),
        (
            str(label),
            format_dynamic_count(positive_count - true_positives),
            format_dynamic_count(true_positives),
        ),
    ]
    is_fixed = not supports_min_recall(evaluation)
    note = (
        "This method takes no minimum recall, so its figures are at its own threshold."
        if is_fixed
        else "Each fold's threshold comes from its training rows alone, so the tested recall may fall short."
    )
    csv_columns = build_csv_columns(name, slider.parameter, [None] if is_fixed else slider.stops)
    csv_columns["Tested prevalence"] = "r", f"{evaluation.tested_prevalence:.4g}"
    return MethodPanel(
        name,
        build_dynamic_text(_format_summary(name, result) for result in sweep),
        f"Tested on unseen rows. {evaluation.protocol}",
        readouts,
        OutcomeCounts(("Passed", "Flagged"), counts),
        note,
        render_commands(metadata.commands.get(name, ()), slider, is_fixed),
        _render_classifier_charts(
            evaluation, slider, true_positives + false_positives, recalls, false_positive_rates, tab_index
        ),
        [
            _build_class_table(sweep),
            *_build_confusion_tables(sweep),
            *_build_misclassification_tables(sweep, dataset),
        ],
        build_screening_sweep(recalls, false_positive_rates, prevalence, evaluation.tested_prevalence),
        is_fixed,
        csv_columns=csv_columns,
        precision_label=str(label),
    )


def _format_summary(name: str, evaluation: ClassifierEvaluation) -> str:
    description = "The classifier" if name == "classifier" else f"The method {name}"
    positive = evaluation.positive
    if len(evaluation.classes) > 2 or evaluation.untested:
        mean_recall = format_percent(evaluation.balanced_accuracy.mean)
        return f"{description} found {mean_recall} of a class's rows, on average."
    rates = evaluation.classes[positive]
    return f"{description} found {format_percent(rates.recall.mean)} of the rows of class {rates.label}."


def _build_class_table(sweep: _RecallSweep) -> ReportTable:
    table_rows: list[list[DynamicText]] = [
        [
            str(rates_by_stop[0].label),
            f"{rates_by_stop[0].rows:,}",
            build_dynamic_text(f"{item.precision:.1%}" for item in rates_by_stop),
            build_dynamic_text(f"{item.recall:.1%}" for item in rates_by_stop),
            build_dynamic_text(item.f1 for item in rates_by_stop),
        ]
        for rates_by_stop in zip(*(item.classes for item in sweep), strict=True)
    ]
    note = _describe_tested_prevalence("Precision and F1", sweep[0])
    if sweep[0].untested:
        note += " A class with no recall had no row to test on."
    return ReportTable(
        "Classes", note, ("Class", "Tested rows", "Precision", "Recall", "F1"), "lrrrr", table_rows
    )


def _build_confusion_tables(sweep: _RecallSweep) -> list[ReportTable]:
    labels = [str(item.label) for item in sweep[0].classes]
    if len(labels) > _MAX_MATRIX_CLASSES:
        return []
    cells = np.array([item.confusion for item in sweep]).transpose(1, 2, 0)
    table_rows = [
        [label, *map(format_dynamic_count, row_counts)]
        for label, row_counts in zip(labels, cells, strict=True)
    ]
    note = "One column for each predicted class."
    column_types = "l" + "r" * len(labels)
    header = ["True class", *labels]
    return [
        ReportTable(
            "Confusion matrix",
            note,
            header,
            column_types,
            table_rows,
            has_diagonal=True,
            initial_row_count=str(len(table_rows)),
        )
    ]


def _build_misclassification_tables(sweep: _RecallSweep, dataset: ReportDataset) -> list[ReportTable]:
    """Tabulate the first round's misclassified rows with the lowest probability of their true class."""
    folds = [[fold for fold in evaluation.trials if fold.round == 0] for evaluation in sweep]
    if not folds[0] or folds[0][0].probabilities is None:
        return []
    row_indices, truth, probabilities = (
        np.concatenate([getattr(fold, name) for fold in folds[0]])
        for name in ("rows", "truth", "probabilities")
    )
    predictions = np.array([np.concatenate([fold.predicted for fold in stop_folds]) for stop_folds in folds])
    true_class_probabilities = probabilities[np.arange(len(truth)), truth]
    labels = [str(evaluation.label) for evaluation in sweep[0].classes]
    misclassified = np.flatnonzero((predictions != truth).any(axis=0))
    listed_indices = misclassified[
        true_class_probabilities[misclassified].argsort(kind="stable")[:_MAX_LISTED_ERRORS]
    ]
    table_rows = [
        [
            str(dataset.ids[row_indices[index]]),
            labels[truth[index]],
            build_dynamic_text(labels[class_index] for class_index in predictions[:, index]),
            format_percent(true_class_probabilities[index]),
        ]
        for index in listed_indices
    ]
    note = (
        f"Mistakes among the {_MAX_LISTED_ERRORS} rows whose label had the lowest probability. "
        "Some may be mislabeled."
    )
    header = "Row", "Label", "Predicted", "Probability of the label"
    row_visibility = [
        build_visibility_flags(predictions[:, index] != truth[index]) for index in listed_indices
    ]
    return (
        [ReportTable("Surest mistakes", note, header, "lllr", table_rows, row_visibility)]
        if table_rows
        else []
    )
