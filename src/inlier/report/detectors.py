"""The report page of detector evaluations, with or without subjects."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from inlier import plots
from inlier._data.indexing import group_indices_by_label, take_table_rows
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.evaluation import DetectorEvaluation, Rates, Spread, Trial
from inlier.evaluation.trials import unwrap_estimator
from inlier.plots.curves import draw_histograms
from inlier.report.controls import (
    PROJECTION_CAPTION,
    SLIDER_REJECT_RATES,
    Chart,
    DynamicText,
    Slider,
    add_legend_above,
    build_dynamic_text,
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
    DETECTOR_GLOSSARY,
    MethodPanel,
    OutcomeCounts,
    ReportDataset,
    ReportMetadata,
    ReportPage,
    ReportTable,
    build_csv_columns,
    build_screening_sweep,
)

type ByKnownAnomalies = Mapping[str, Mapping[Any, Any]]

_DEFAULT_REJECT_RATE = 0.05
_MAX_LEGEND_CURVES = 5
_MAX_ROWS_PER_CLASS = 50  # in the table of the most anomalous rows
_MAX_SUBJECTS = 1000
_METRIC_NAMES = "ROC AUC", "EER", "FRR", "FAR", "Balanced loss"
_ANOMALIES_LEARNED = "Anomalies learned"
_OUTCOMES = "Accepted", "Rejected"


class _ListedRow(NamedTuple):
    p_value: float
    score: float
    trial: Trial
    test_index: int  # into the arrays of `trial`


def _infer_reject_rate(evaluation: DetectorEvaluation) -> float | None:
    """Return the reject rate that reproduces the recorded predictions, or None if no rate does."""
    trials = evaluation.trials
    if trials[0].accepted is None:
        return _DEFAULT_REJECT_RATE
    rate = getattr(unwrap_estimator(trials[0].model), "reject_rate_", None)
    is_reproduced = (
        rate and rate > 0 and all(np.all(trial.accepted == (trial.p_values >= rate)) for trial in trials)
    )
    return rate if is_reproduced else None


def _has_fixed_threshold(evaluation: DetectorEvaluation) -> bool:
    """Return whether a parameter overrides `reject_rate`, or changing it would alter the tuned model."""
    model = evaluation.trials[0].model
    final_estimator = unwrap_estimator(model)
    is_overridden = (
        getattr(final_estimator, "reject_rate", None) and getattr(final_estimator, "reject_rate_", 1) is None
    )
    search = getattr(model, "estimator_", model)
    return bool(is_overridden) or getattr(search, "scoring_", None) in ("balanced_loss", "g_mean")


@dataclass(frozen=True)
class _ThresholdSweep:
    """A detector's predictions and error rates at each slider stop."""

    evaluation: DetectorEvaluation
    slider: Slider

    @cached_property
    def reject_rates(self) -> FloatArray:
        """(n_stops,); NaN at the stops that use the recorded predictions."""
        stop_values = self.slider.stop_values
        if _has_fixed_threshold(self.evaluation):
            return np.full(len(stop_values), np.nan)
        return np.nan_to_num(stop_values, nan=_infer_reject_rate(self.evaluation) or np.nan)

    def predict_rejections(self, trial: Trial, test_index: int) -> Array:
        """Return whether the test row `test_index` is rejected at each stop: (n_stops,)."""
        is_rejected = trial.accepted is not None and not trial.accepted[test_index]
        return np.where(
            np.isnan(self.reject_rates), is_rejected, trial.p_values[test_index] < self.reject_rates
        )

    def count_rejections(self, trial: Trial, mask: Array) -> IndexArray:
        """Count the rejected test rows within `mask` (n_test,) at each stop: (n_stops,)."""
        recorded_count = 0 if trial.accepted is None else np.count_nonzero(~trial.accepted[mask])
        counts = np.sort(trial.p_values[mask]).searchsorted(self.reject_rates)
        return np.where(np.isnan(self.reject_rates), recorded_count, counts)

    @cached_property
    def rejection_counts(self) -> IndexArray:
        """(n_trials, 2, n_stops); axis 1 is (normal, anomaly)."""
        trials = self.evaluation.trials
        return np.array(
            [[self.count_rejections(t, t.is_normal), self.count_rejections(t, ~t.is_normal)] for t in trials]
        )

    @cached_property
    def test_counts(self) -> IndexArray:
        """(n_trials, 2); axis 1 is (normal, anomaly)."""
        return np.array([np.bincount(~trial.is_normal, minlength=2) for trial in self.evaluation.trials])

    @cached_property
    def error_rates(self) -> dict[Any, FloatArray]:
        """FRR, FAR and balanced loss, (3, n_stops), by subject, or by round if there are no subjects."""
        trials = self.evaluation.trials
        totals = self.test_counts[:, :, None]
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # NaN without anomalies
            frr = self.rejection_counts[:, 0] / totals[:, 0]
            far = (totals - self.rejection_counts)[:, 1] / totals[:, 1]
            trial_errors = np.stack([frr, far, (far + frr) / 2], axis=1)
            if not self.evaluation.subjects:
                return dict(enumerate(trial_errors))
            subjects = np.fromiter((trial.subject for trial in trials), object, len(trials))
            return {
                subject: np.nanmean(trial_errors[indices], axis=0)
                for subject, indices in group_indices_by_label(subjects).items()
            }

    @cached_property
    def spreads(self) -> list[list[Spread]]:
        """The spreads of FRR, FAR and balanced loss over the subjects or rounds: (3, n_stops)."""
        by_metric = np.array(list(self.error_rates.values())).transpose(1, 2, 0)
        return [list(map(Spread.of, by_stop)) for by_stop in by_metric]

    @property
    def frr(self) -> FloatArray:
        return np.array([spread.mean for spread in self.spreads[0]])

    @property
    def far(self) -> FloatArray:
        return np.array([spread.mean for spread in self.spreads[1]])

    def concatenate_field(self, name: str) -> Array:
        """Concatenate the attribute `name` of all trials."""
        return np.concatenate([getattr(trial, name) for trial in self.evaluation.trials])


def _render_detector_charts(
    name: str, sweeps: dict[str, _ThresholdSweep], dataset: ReportDataset, time_column: str | None
) -> list[Chart]:
    sweep = sweeps[name]
    evaluation = sweep.evaluation
    charts = [_render_distribution_chart(sweep)]

    def draw_error_curves(ax: Axes) -> None:
        add_legend_above(plots.dial_curves(evaluation, ax=ax))

    if not np.isnan(sweep.far).all():
        note = "The nearer the top left corner, the better. The dot is the threshold."
        charts.append(
            render_chart(
                "ROC curve",
                note,
                lambda ax: _draw_roc_curves(name, sweeps, ax),
                make_point_overlay(sweep.frr, 1 - sweep.far),
            )
        )
    note = "Measured on unseen rows, for each target reject rate."
    charts += [
        render_chart("Error rates", note, draw_error_curves, make_vertical_line_overlay(sweep.reject_rates)),
        _render_projection_chart(sweep, dataset),
    ]
    if evaluation.periods:
        note = "At the threshold that the page opens with. A rising FRR indicates drift in the normal rows."
        charts.append(
            render_chart(
                "Over time", note, lambda ax: plots.rates_by_period(evaluation, unit=time_column, ax=ax)
            )
        )
    return charts


def _render_distribution_chart(sweep: _ThresholdSweep) -> Chart:
    is_normal = sweep.concatenate_field("is_normal")
    by_subject = bool(sweep.evaluation.subjects)
    scores = (
        np.log10(sweep.concatenate_field("p_values").clip(1e-4))
        if by_subject
        else sweep.concatenate_field("scores")
    )
    thresholds = compute_score_thresholds(scores, sweep.rejection_counts.sum(axis=(0, 1)))
    note = "Rows to the left of the line are rejected."
    if by_subject:
        thresholds = np.where(np.isnan(sweep.reject_rates), thresholds, np.log10(sweep.reject_rates))
        note += " Each subject's scores have their own scale, so this shows p-values."

    def draw_distributions(ax: Axes) -> None:
        if by_subject:
            draw_histograms(ax, scores, is_normal, np.linspace(-4, 0, 41), ("Normal", "Anomaly or impostor"))
            ax.set_xticks(range(-4, 1), ["≤ 0.01%", "0.1%", "1%", "10%", "100%"])
            ax.set(xlabel="p-value (higher is more normal)", xlim=(-4, 0))
        else:
            plots.score_distributions(scores, is_normal, normal=True, ax=ax)
        add_legend_above(ax)

    return render_chart("Scores", note, draw_distributions, make_vertical_line_overlay(thresholds))


def _draw_roc_curves(selected_name: str, sweeps: dict[str, _ThresholdSweep], ax: Axes) -> None:
    """Draw the ROC curves in tab order, so that a method has the same color in every tab."""
    for name, sweep in sweeps.items():
        if (is_normal := sweep.concatenate_field("is_normal")).all():
            ax.plot([], [])
            continue
        plots.roc_curve(is_normal, sweep.concatenate_field("p_values"), normal=True, label=name, ax=ax)
        ax.lines[-1].set(**{"linewidth": 2.4} if name == selected_name else {"linewidth": 0.9, "zorder": 1.9})
    selected_curves = [line for line, name in zip(ax.lines[1:], sweeps, strict=True) if name == selected_name]
    handles = ax.get_legend_handles_labels()[0] if len(sweeps) <= _MAX_LEGEND_CURVES else selected_curves
    ax.legend(handles=handles, loc="lower right", fontsize="small", frameon=False)


def _render_projection_chart(sweep: _ThresholdSweep, dataset: ReportDataset) -> Chart:
    """Project the rows of the first trial, or of the subject with the highest EER."""
    evaluation = sweep.evaluation
    worst_subjects = evaluation.worst_subjects(1) or [None]
    trial = next(t for t in evaluation.trials if t.subject == worst_subjects[0])
    subset = take_table_rows(dataset.table, np.concatenate([trial.train, trial.rows]))
    labels = np.where(np.append(np.ones(len(trial.train), np.bool_), trial.is_normal), "Normal", "Anomaly")
    model = getattr(trial.model, "best_estimator_", trial.model)
    title = (
        f"The rows, for the subject with the highest EER: {worst_subjects[0]}"
        if evaluation.subjects
        else "The rows"
    )
    return render_chart(
        title, PROJECTION_CAPTION, lambda ax: plots.projection(subset, labels, model=model, ax=ax)
    )


def build_detector_page(
    metadata: ReportMetadata,
    evaluations: Mapping[str, DetectorEvaluation],
    dataset: ReportDataset,
    prevalence: float | None,
    by_known_anomalies: ByKnownAnomalies,
) -> ReportPage:
    by_name = {name or type(item.trials[0].model).__name__: item for name, item in evaluations.items()}
    requested_rates = [_infer_reject_rate(item) for item in by_name.values()]
    slider_rates = (
        [] if all(map(_has_fixed_threshold, by_name.values())) else [*SLIDER_REJECT_RATES, *requested_rates]
    )
    slider = Slider.from_values(
        "Reject rate", "reject_rate", slider_rates, requested_rates[0], "none: the method's own threshold"
    )
    sweeps = {name: _ThresholdSweep(item, slider) for name, item in by_name.items()}
    unit = "subjects" if next(iter(by_name.values())).subjects else "rounds"
    note = f"Means ± standard deviations over the {unit}."
    results = _build_metrics_table(
        "Results", note, "Method", {name: _format_metrics(item) for name, item in sweeps.items()}
    )
    results = _add_anomaly_counts(results, by_name, by_known_anomalies)
    panels = [
        _build_panel(name, sweeps, metadata, dataset, prevalence, by_known_anomalies.get(name, {}))
        for name in sweeps
    ]
    return ReportPage(
        metadata.title,
        slider,
        panels,
        DETECTOR_GLOSSARY,
        results,
        [],
        metadata.build_excluded_column_tables(),
        metadata.notes,
    )


def _add_anomaly_counts(
    results: ReportTable, evaluations: Mapping[str, DetectorEvaluation], by_known_anomalies: ByKnownAnomalies
) -> ReportTable:
    """Add a column and a note with each method's number of labeled training anomalies, unless all are 0."""
    counts = {name: evaluation.known_anomaly_count for name, evaluation in evaluations.items()}
    if not any(counts.values()):
        return results
    note = str(results.note)
    for name in filter(counts.get, counts):
        note += f" {name} learned from {_format_anomaly_count(counts[name])}"
        if baseline := by_known_anomalies.get(name, {}).get(0):
            note += f"; with none, its ROC AUC is {baseline.rates.roc_auc.mean:.3f}"
        note += "."
    return replace(
        results,
        note=note,
        header=[*results.header, _ANOMALIES_LEARNED],
        column_types=results.column_types + "r",
        rows=[[*row, f"{count:,}"] for row, count in zip(results.rows, counts.values(), strict=True)],
    )


def _format_anomaly_count(count: int) -> str:
    return f"{count:,} labeled {'anomaly' if count == 1 else 'anomalies'}"


def _format_ranking_metrics(rates: Rates) -> list[DynamicText]:
    return [f"{rates.roc_auc:.3f}", f"{rates.eer:.1%}"]


def _format_metrics(sweep: _ThresholdSweep) -> list[DynamicText]:
    dynamic_cells = (build_dynamic_text(f"{spread:.1%}" for spread in spreads) for spreads in sweep.spreads)
    return [*_format_ranking_metrics(sweep.evaluation.rates), *dynamic_cells]


def _build_metrics_table(
    title: str,
    note: str,
    key_header: str,
    metrics_by_name: Mapping[Any, list[DynamicText]],
    *,
    sort_by_last_column: bool = False,
) -> ReportTable:
    """Tabulate the formatted metrics by name, omitting those that are "n/a" in every row."""
    columns = [
        column
        for column in range(len(_METRIC_NAMES))
        if any(metrics[column] != "n/a" for metrics in metrics_by_name.values())
    ]
    cells = [
        [str(name), *(metrics[column] for column in columns)] for name, metrics in metrics_by_name.items()
    ]
    header = [key_header, *(_METRIC_NAMES[column] for column in columns)]
    sort_column = len(columns) if sort_by_last_column else None
    return ReportTable(title, note, header, "l" + "r" * len(columns), cells, sort_column=sort_column)


def _build_panel(
    name: str,
    sweeps: dict[str, _ThresholdSweep],
    metadata: ReportMetadata,
    dataset: ReportDataset,
    prevalence: float | None,
    by_known_count: Mapping[Any, DetectorEvaluation],
) -> MethodPanel:
    sweep = sweeps[name]
    evaluation = sweep.evaluation
    frr = sweep.frr
    far = sweep.far
    first_trial = evaluation.trials[0]
    has_impostors = _has_impostors(evaluation)
    anomaly_label = "Impostors" if has_impostors else "Anomalies"
    readouts = {"Normal rows rejected (FRR)": format_dynamic_percent(frr)}
    if not np.isnan(far).all():
        readouts[f"{anomaly_label} accepted (FAR)"] = format_dynamic_percent(far)
    counts = [
        (class_name, format_dynamic_count(total - rejected), format_dynamic_count(rejected))
        for class_name, total, rejected in zip(
            ("Normal rows", anomaly_label),
            sweep.test_counts.sum(axis=0),
            sweep.rejection_counts.sum(axis=0),
            strict=True,
        )
        if total
    ]
    n_trials = len(evaluation.trials)
    note = f"Counts add up {n_trials:,} tests, and rates are their means. " if n_trials > 1 else ""
    if first_trial.accepted is None:
        note += "This method scores rows, but has no threshold of its own. "
    if not first_trial.calibrated:
        note += "It takes no reject rate, so the tested normal rows set the threshold for one."
    if is_threshold_fixed := _has_fixed_threshold(evaluation):
        note += "Its threshold is set by a parameter or by tuning, so the slider does not move it."
    commands = (
        render_commands(metadata.commands.get(name, ()), sweep.slider, is_threshold_fixed)
        if first_trial.calibrated
        else []
    )
    tables = [
        *_build_known_anomaly_tables(by_known_count, sweep.slider),
        *_build_subject_tables(sweep),
        _build_anomaly_table(sweep, dataset),
    ]
    tested_anomalies = sweep.concatenate_field("rows")[~sweep.concatenate_field("is_normal")]
    anomaly_count = len(np.union1d(tested_anomalies, sweep.concatenate_field("known_anomalies")))
    known_count = evaluation.known_anomaly_count
    description = f"{name}, which learned from {_format_anomaly_count(known_count)}," if known_count else name
    csv_columns = build_csv_columns(name, sweep.slider.parameter, sweep.reject_rates)
    csv_columns[_ANOMALIES_LEARNED] = "r", str(known_count)
    return MethodPanel(
        name,
        build_dynamic_text(
            _format_summary(description, *rates, anomaly_label.lower())
            for rates in zip(frr, far, strict=True)
        ),
        evaluation.protocol,
        readouts,
        OutcomeCounts(_OUTCOMES, counts),
        note,
        commands,
        _render_detector_charts(name, sweeps, dataset, metadata.time_column),
        tables,
        build_screening_sweep(
            1 - far, frr, prevalence, None if has_impostors else anomaly_count / len(dataset.ids)
        ),
        is_threshold_fixed,
        csv_columns=csv_columns,
    )


def _has_impostors(evaluation: DetectorEvaluation) -> bool:
    """Return whether one subject's anomalies are normal rows of another subject."""
    if not evaluation.subjects:
        return False
    genuine_indices = np.concatenate(
        [indices for t in evaluation.trials for indices in (t.train, t.rows[t.is_normal])]
    )
    first_trial = evaluation.trials[0]
    return bool(np.isin(first_trial.rows[~first_trial.is_normal], genuine_indices).any())


def _format_summary(name: str, frr: float, far: float, anomaly_label: str) -> str:
    recall_clause = "" if math.isnan(far) else f" and caught {format_percent(1 - far)} of the {anomaly_label}"
    return f"The method {name} rejected {format_percent(frr)} of unseen normal rows{recall_clause}."


def _build_known_anomaly_tables(
    evaluations: Mapping[Any, DetectorEvaluation], slider: Slider
) -> list[ReportTable]:
    metrics_by_count = {
        evaluation.known_anomaly_count: _format_metrics(_ThresholdSweep(evaluation, slider))
        for evaluation in evaluations.values()
    }
    note = (
        "Each line is tested on the same anomalies, which it never learned from. "
        "The last line learned from all the others, as did the rest of this page."
    )
    return (
        [_build_metrics_table("Effect of labeled anomalies", note, _ANOMALIES_LEARNED, metrics_by_count)]
        if metrics_by_count
        else []
    )


def _build_subject_tables(sweep: _ThresholdSweep) -> list[ReportTable]:
    subjects = sweep.evaluation.subjects
    initial_stop = sweep.slider.initial_stop
    if not subjects:
        return []

    def get_loss_key(subject: Any) -> list[float]:
        """Return the sort key (balanced loss, FRR) at the initial stop."""
        return list(np.nan_to_num(sweep.error_rates[subject][::-2, initial_stop], nan=-1))

    worst_subjects = sorted(subjects, key=get_loss_key, reverse=True)[:_MAX_SUBJECTS]
    note = "Worst first, at the slider's threshold."
    if len(worst_subjects) < len(subjects):
        note += (
            f" These are the {len(worst_subjects):,} of {len(subjects):,} "
            "that were worst when the page opened."
        )
    if skipped := sweep.evaluation.skipped:
        suffix = f" and {len(skipped) - 10:,} more" if len(skipped) > 10 else ""
        note += f" Too few rows to test: {', '.join(map(str, skipped[:10]))}{suffix}."
    metrics_by_subject = {
        subject: [
            *_format_ranking_metrics(subjects[subject]),
            *map(format_dynamic_percent, sweep.error_rates[subject].tolist()),
        ]
        for subject in worst_subjects
    }
    return [_build_metrics_table("Subjects", note, "Subject", metrics_by_subject, sort_by_last_column=True)]


def _build_anomaly_table(sweep: _ThresholdSweep, dataset: ReportDataset) -> ReportTable:
    """Tabulate the most anomalous test rows of each class. Impostors are omitted as trivially anomalous."""
    evaluation = sweep.evaluation
    classes = [True] if _has_impostors(evaluation) else [True, False]
    sort_key = attrgetter("p_value", "score")
    listed_rows: list[_ListedRow] = []
    for is_normal in classes:
        candidates = []
        for trial in (trial for trial in evaluation.trials if trial.model is not None):
            class_indices = np.flatnonzero(trial.is_normal == is_normal)
            order = trial.scores[class_indices].argsort(kind="stable")[:_MAX_ROWS_PER_CLASS]
            for index in class_indices[order]:
                candidates.append(_ListedRow(trial.p_values[index], trial.scores[index], trial, index))
        listed_rows += sorted(candidates, key=sort_key)[:_MAX_ROWS_PER_CLASS]
    listed_rows.sort(key=sort_key)
    row_indices = np.array([row.trial.rows[row.test_index] for row in listed_rows], np.intp)
    reasons = np.empty(len(listed_rows), object)
    trials = np.array([row.trial for row in listed_rows], object)
    for trial, positions in group_indices_by_label(trials).items():
        reasons[positions] = dataset.explain_trial_rows(trial, row_indices[positions])
    by_subject = bool(evaluation.subjects)
    table_rows = [
        [
            str(dataset.ids[row_index]),
            *[str(row.trial.subject)] * by_subject,
            "normal" if row.trial.is_normal[row.test_index] else "anomaly",
            build_dynamic_text(
                _OUTCOMES[is_rejected]
                for is_rejected in sweep.predict_rejections(row.trial, row.test_index).tolist()
            ),
            sweep.slider.format_p_value(row.p_value),
            str(reason),
        ]
        for row, row_index, reason in zip(listed_rows, row_indices, reasons, strict=True)
    ]
    note = f"Up to {_MAX_ROWS_PER_CLASS} of each label, from the rows tested"
    note += " in the first round." if evaluation.trials[-1].round else "."
    note += " Normal ranges hold the middle 98% of the training rows."
    header = "Row", *["Subject"] * by_subject, "Label", "Verdict", "p-value", "Why"
    return ReportTable("Most anomalous rows", note, header, "l" * by_subject + "llvrw", table_rows)
