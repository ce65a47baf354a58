"""The data model of a report page, and its rendering to one HTML file."""

import base64
import hashlib
import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jinja2
import numpy as np
from scipy import sparse

import inlier
from inlier._data.encoding import TableEncoding
from inlier._data.frames import extract_columns, is_frame
from inlier._data.indexing import (
    as_table,
    check_per_row_values,
    count_rows,
    select_evenly_spaced,
    take_table_rows,
)
from inlier._data.output import suspend_frame_output
from inlier._features.text_columns import describe_text_columns
from inlier._utils.files import write_atomically
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.evaluation import Trial, screening
from inlier.evaluation.summaries import format_per_1000
from inlier.plots.style import COLOR_PALETTE
from inlier.report.controls import (
    Chart,
    CommandTemplate,
    DynamicText,
    RenderedCommand,
    Slider,
    build_dynamic_text,
    format_percent,
    get_text_at_stop,
)
from inlier.tables.reasons import NormalRanges, format_missing_value_reasons, format_reasons

type CsvColumns = dict[str, tuple[str, DynamicText]]
"""Columns that only the CSV export has: name -> (a code of `ReportTable.column_types`, value)."""

type ExplanationCallback = Callable[[Any, IndexArray], Sequence[str]]

_STYLES = "theme", "layout", "tables", "charts", "print"
_SCRIPTS = "state", "controls", "screening", "csv", "tables", "main"
_MAX_RANGE_ROWS = 20_000  # the sample size for the normal ranges in explanations

_SCREENING_GLOSSARY = {
    "Prevalence": "The fraction of positive rows in the population where the model is used.",
    "Per 1,000": "Expected counts in 1,000 rows, from the measured rates at that prevalence.",
}
_P_VALUE_GLOSSARY = {"p-value": "The fraction of normal rows that are expected to score this low or lower."}

DETECTOR_GLOSSARY = {
    "Reject rate": "The fraction of new normal rows that the threshold is set to reject.",
    "FRR": "False-rejection rate: the fraction of tested normal rows that were rejected. Lower is better.",
    "FAR": "False-acceptance rate: the fraction of anomalies or impostors accepted. Lower is better.",
    "Balanced loss": "The mean of FRR and FAR.",
    "EER": "Equal error rate: FRR and FAR at the threshold where they meet. The slider does not move it.",
    "ROC AUC": "The probability that a normal row outscores an anomaly: 1 is perfect, and 0.5 is random.",
    **_P_VALUE_GLOSSARY,
    **_SCREENING_GLOSSARY,
}
CLASSIFIER_GLOSSARY = {
    "Minimum recall": "The fraction of new cases that the threshold is set to find, on average.",
    "Recall": "The fraction of a class's rows that were found.",
    "Precision": "Of the rows predicted as a class, the fraction that belong to it.",
    "F1": "The harmonic mean of precision and recall: 1 is perfect.",
    "G-mean": "The geometric mean of the classes' recalls. It is 0 if a class is never found.",
    "Balanced accuracy": "The unweighted mean of the classes' recalls.",
    "Accuracy": "The fraction of all rows classified correctly. It hides errors on a rare class.",
    "Average precision": "How well the probabilities rank the cases, whatever the threshold: 1 is perfect.",
    "Log loss": "The cross-entropy of the probabilities: 0 is perfect, and confident errors cost most.",
    **_SCREENING_GLOSSARY,
}
SCAN_GLOSSARY = {
    "Fraction to flag": "About this fraction of rows is flagged in any table, even one with no anomalies.",
    "Score": "How well a row fits among the others. Higher is more normal.",
    "p-value": "The fraction of the table's rows that are expected to score this low or lower.",
}
_EXCLUSION_REASONS = {
    "ignored": "It was excluded by an option, or it gives the order of a forward test.",
    "empty": "It holds no values.",
    "id": "It names the rows.",
    "identifier": "It looks like an id: its values seldom repeat, or its name says so.",
    "date": "It holds dates, and every later row would look new.",
    "counter": "It counts up, and every later row would look new.",
    "text": "It holds free text. To learn from its words, add --text COL.",
    "label-like": "It looks like a label, which new rows would not have.",
    "label": "It holds the labels that the verdicts are checked against.",
    "subject": "It identifies the subject of each row.",
    "group": "It identifies the group of each row.",
    "time": "It gives the rows' times.",
}


@dataclass(frozen=True)
class ScreeningSweep:
    """A method's recall and false-alarm rate at each stop, and the initial prevalence."""

    recalls: list[float]
    false_alarm_rates: list[float]
    prevalence: float
    prevalence_source: str  # a phrase for display

    def format_metrics(self, stop: int) -> dict[str, str]:
        """Format the expected counts per 1,000 rows. screening.js recomputes them for other prevalences."""
        metrics = screening(self.recalls[stop], self.false_alarm_rates[stop], self.prevalence)
        return {
            "Alarms per 1,000": format_per_1000(metrics.alarms_per_1000),
            "False alarms per 1,000": format_per_1000(metrics.false_alarms_per_1000),
            "Missed per 1,000": format_per_1000(metrics.missed_per_1000),
            "Alarms that are true": format_percent(metrics.precision),
        }


def build_screening_sweep(
    recalls: FloatArray,
    false_alarm_rates: FloatArray,
    requested_prevalence: float | None,
    observed_prevalence: float | None,
) -> ScreeningSweep | None:
    """Build the sweep from rates of shape (n_stops,), or return None if either class had no test rows."""
    if math.isnan(recalls.sum() + false_alarm_rates.sum()):
        return None
    if requested_prevalence is not None:
        prevalence = requested_prevalence
        source = "as specified"
    elif observed_prevalence is not None:
        prevalence = min(float(f"{observed_prevalence:.4g}"), 0.9999)
        source = "that of the table"
    else:
        prevalence = 0.01
        source = "only an example"
    return ScreeningSweep(recalls.tolist(), false_alarm_rates.tolist(), prevalence, source)


@dataclass(frozen=True)
class ReportTable:
    """A sortable table.

    `column_types` has one code per column: l text, w long text, t time, r number, v verdict.
    """

    title: str
    note: DynamicText
    header: Sequence[str]
    column_types: str
    rows: Sequence[Sequence[DynamicText]]
    row_visibility: Sequence[DynamicText] | None = None  # per row: empty at the stops where it is hidden
    sort_column: int | None = None  # sorted descending; `rows` must be in that order at the initial stop
    has_diagonal: bool = False
    initial_row_count: DynamicText = "25"  # rows displayed before "Show more" is clicked

    def get_visible_rows(self, stop: int) -> list[Sequence[DynamicText]]:
        if self.row_visibility is None:
            return list(self.rows)
        return [
            row
            for row, flags in zip(self.rows, self.row_visibility, strict=True)
            if get_text_at_stop(flags, stop)
        ]

    @property
    def layout(self) -> str:
        """The CSS class that reflows the table on a narrow screen. A matrix scrolls instead."""
        if {"w", "t"} & set(self.column_types):
            return "has-long-text"
        return "has-many-columns" if len(self.column_types) > 4 and not self.has_diagonal else ""

    def to_json_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "note"}


@dataclass(frozen=True)
class OutcomeCounts:
    """Rows of (class name, passed count, flagged count), with the negative class first."""

    outcomes: tuple[str, str]
    rows: list[tuple[str, DynamicText, DynamicText]]


@dataclass(frozen=True)
class MethodPanel:
    """The tab of one method. The first two `readouts` are also pinned beside the slider."""

    name: str
    summary: DynamicText
    protocol: str
    readouts: dict[str, DynamicText]
    counts: OutcomeCounts
    note: str
    commands: list[RenderedCommand]
    charts: list[Chart]
    tables: list[ReportTable]
    screening_sweep: ScreeningSweep | None = None
    is_fixed: bool = False  # whether the slider has no effect on this method
    csv_columns: CsvColumns = field(kw_only=True)
    precision_label: str | None = None  # the class whose precision at the prevalence ends the summary


def build_csv_columns(
    method: str, parameter: str, values: Iterable[float | None], fallback: tuple[str, str] = ("own", "")
) -> CsvColumns:
    """Build the columns that identify the method and the threshold of an exported table.

    `values` holds `parameter` at each slider stop. The (name, value) `fallback` replaces None and NaN.
    """
    settings = [
        fallback if value is None or math.isnan(value) else (parameter, str(value)) for value in values
    ]
    return {
        "Method": ("l", method),
        "Threshold parameter": ("l", build_dynamic_text(name for name, _ in settings)),
        "Threshold value": ("r", build_dynamic_text(value for _, value in settings)),
    }


@dataclass(frozen=True)
class ReportPage:
    title: str
    slider: Slider
    panels: list[MethodPanel]
    glossary: Mapping[str, str]
    results: ReportTable | None = None
    charts: list[Chart] = field(default_factory=list)  # `charts` and `tables` are common to all methods
    tables: list[ReportTable] = field(default_factory=list)
    notes: Sequence[str] = ()


def write_page(path: str | os.PathLike[str], page: ReportPage) -> None:
    """Render `page` with its styles and scripts inlined, and write it atomically to `path`."""
    loader = jinja2.PackageLoader("inlier.report", "assets")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals |= {
        "get_text_at_stop": get_text_at_stop,
        "initial_stop": page.slider.initial_stop,
        "color_count": len(COLOR_PALETTE),
    }
    style, script = (
        "\n".join(loader.get_source(environment, f"{name}.{suffix}")[0] for name in names)
        for names, suffix in ((_STYLES, "css"), (_SCRIPTS, "js"))
    )
    html = environment.get_template("page.html").render(
        page=page,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        version=inlier.__version__,
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(html, "utf-8", errors="replace", newline="\n")


@dataclass(frozen=True)
class ReportMetadata:
    """The provenance of a report. A report from Python has only a title."""

    title: str
    commands: Mapping[str, Sequence[CommandTemplate]] = field(default_factory=dict)  # by method
    column_roles: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    time_column: str | None = None

    def build_excluded_column_tables(self) -> list[ReportTable]:
        roles = self.column_roles
        rows = [
            [name, _EXCLUSION_REASONS[role]] for name, role in roles.items() if role in _EXCLUSION_REASONS
        ]
        note = (
            f"The model learned from {len(roles) - len(rows):,} of the {len(roles):,} columns. "
            "To keep one that was left out by a guess, add --use COL."
        )
        return [ReportTable("Columns left out", note, ("Column", "Why"), "lw", rows)] if rows else []


@dataclass(frozen=True)
class ReportDataset:
    """The evaluated table, with what is needed to identify and explain its rows."""

    table: Any
    feature_names: Sequence[str] | None
    ids: Array
    explanation_callback: ExplanationCallback | None = None
    date_columns: Collection[str] = ()  # columns whose values are day numbers
    units: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_inputs(
        cls, X: Any, feature_names: Sequence[str] | None, ids: Any, reasons: ExplanationCallback | None
    ) -> Self:
        table = as_table(X)
        n_samples = count_rows(table)
        ids = (
            np.arange(n_samples)
            if ids is None
            else check_per_row_values("ids", ids, n_samples, allow_missing=True)
        )
        return cls(table, feature_names, ids, reasons)

    def explain_rows(
        self,
        model: Any,
        indices: IndexArray,
        normal_indices: IndexArray,
        contributions: FloatArray | None = None,
    ) -> list[str]:
        """Return one explanation per entry of `indices`, with normal ranges from the rows `normal_indices`.

        contributions : (len(indices), n_features), used instead of `model.explain` if given
        """
        if self.explanation_callback is not None:
            return list(self.explanation_callback(model, indices))
        if contributions is None:
            if not hasattr(model, "explain"):
                return [""] * len(indices)
            with suspend_frame_output():
                contributions = model.explain(take_table_rows(self.table, indices))
        normal_columns = self._extract_columns(select_evenly_spaced(normal_indices, _MAX_RANGE_ROWS))
        encoding = TableEncoding.from_table(normal_columns)
        ranges = NormalRanges.from_values(normal_columns, encoding)
        explanations = np.array(
            format_reasons(
                contributions,
                self._extract_columns(indices),
                encoding,
                ranges,
                self.date_columns,
                units=self.units,
                text_descriptions=describe_text_columns(model, take_table_rows(self.table, indices)),
            ),
            object,
        )
        if (
            hasattr(model, "lacks_values")
            and (is_incomplete := model.lacks_values(take_table_rows(self.table, indices))).any()
        ):
            explanations[is_incomplete] = format_missing_value_reasons(
                self._extract_columns(indices[is_incomplete]), encoding
            )
        return list(explanations)

    def explain_trial_rows(self, trial: Trial, indices: IndexArray) -> list[str]:
        """Explain test rows. Normal ranges come from the training rows, since later rows may drift."""
        model = getattr(trial.model, "best_estimator_", trial.model)
        explanations = self.explain_rows(model, indices, trial.train)
        if self.explanation_callback is None and len(getattr(model, "anomaly_scores_", ())):
            for position, anomaly_index in enumerate(
                model.similar_anomalies(take_table_rows(self.table, indices))
            ):
                if anomaly_index >= 0:
                    name = self.ids[trial.known_anomalies[anomaly_index]]
                    explanations[position] = (
                        f"like known anomaly {name}; {explanations[position]}".removesuffix("; ")
                    )
        return explanations

    def _extract_columns(self, indices: IndexArray) -> dict[str, Array]:
        subset = take_table_rows(self.table, indices)
        if isinstance(subset, dict) or is_frame(subset):
            return extract_columns(subset)
        columns = np.asarray(subset.toarray() if sparse.issparse(subset) else subset, np.float64).T
        names = (
            [f"x{index}" for index in range(len(columns))]
            if self.feature_names is None
            else self.feature_names
        )
        if len(set(names)) != len(columns):
            raise ValueError(
                f"feature_names must contain {len(columns)} distinct names, one per column; "
                f"got {len(set(names))}."
            )
        return dict(zip(map(str, names), columns, strict=True))
