"""The parts of an evaluation page that all kinds of sample share: the slider, the counts and the table."""

from collections.abc import Mapping, Sequence

import numpy as np

from inlier.evaluation.samples import SampleEvaluation
from inlier.report.controls import (
    SLIDER_REJECT_RATES,
    DynamicText,
    Slider,
    build_dynamic_text,
    format_dynamic_count,
    format_dynamic_percent,
    render_commands,
)
from inlier.report.page import MethodPanel, OutcomeCounts, ReportTable, build_csv_columns

_MAX_LISTED_SAMPLES = 500
_OUTCOMES = "Passed", "Flagged"


def build_slider(evaluation: SampleEvaluation) -> Slider:
    return Slider.from_values("Reject rate", "reject_rate", SLIDER_REJECT_RATES, evaluation.reject_rate)


def build_glossary(noun: str) -> dict[str, str]:
    return {
        "Reject rate": f"The fraction of new normal {noun}s that the threshold is set to flag.",
        "p-value": f"The fraction of normal {noun}s that are expected to score at least as low.",
        "ROC AUC": f"The probability that a normal {noun} outscores an anomaly: 1 is perfect, 0.5 is chance.",
    }


def select_listed_samples(evaluation: SampleEvaluation) -> list[int]:
    """Return the indices of the lowest-scoring samples, by ascending p-value."""
    return list(evaluation.p_values.argsort(kind="stable")[:_MAX_LISTED_SAMPLES].tolist())


def format_verdicts(p_value: float, slider: Slider) -> DynamicText:
    return build_dynamic_text(_OUTCOMES[int(p_value < rate)] for rate in slider.stop_values)


def build_sample_panel(
    evaluation: SampleEvaluation, slider: Slider, noun: str, names: Sequence[str], reasons: Mapping[int, str]
) -> MethodPanel:
    """Build a panel without charts. `names` has one entry per sample, and `reasons` one per listed sample."""
    readouts: dict[str, DynamicText] = {}
    count_rows = []
    summaries = []
    for label, mask in ("Normal", evaluation.is_normal), ("Anomalies", ~evaluation.is_normal):
        if total := int(mask.sum()):
            flagged = np.sort(evaluation.p_values[mask]).searchsorted(slider.stop_values)
            readouts[f"{label} flagged"] = format_dynamic_percent(flagged / total)
            count_rows.append((label, format_dynamic_count(total - flagged), format_dynamic_count(flagged)))
            summaries.append([f"{label} flagged: {count:,} of {total:,}." for count in flagged])
    if (roc_auc := evaluation.compute_metrics()["roc_auc"]) is not None:
        readouts["ROC AUC"] = f"{roc_auc:.3f}"
    rows: list[list[DynamicText]] = [
        [
            names[index],
            "normal" if evaluation.is_normal[index] else "anomaly",
            format_verdicts(evaluation.p_values[index], slider),
            slider.format_p_value(evaluation.p_values[index]),
            reason,
        ]
        for index, reason in reasons.items()
    ]
    table = ReportTable(
        f"{noun.capitalize()}s",
        f"The {len(rows):,} lowest-scoring of {len(names):,} {noun}s.",
        ("File", "Label", "Verdict", "p-value", "Largest deviation"),
        "llvrw",
        rows,
    )
    method = type(evaluation.fold_detectors[0]).__name__
    return MethodPanel(
        method,
        build_dynamic_text(map(" ".join, zip(*summaries, strict=True))),
        f"Each {noun} was scored by a model fitted without it, {evaluation.describe_protocol()}.",
        readouts,
        OutcomeCounts(_OUTCOMES, count_rows),
        "",
        render_commands((), slider),
        [],
        [table],
        csv_columns=build_csv_columns(method, slider.parameter, slider.stops),
    )
