"""The table model of a classifier."""

import warnings
from dataclasses import replace
from typing import Any, Self

import numpy as np

from inlier import _schema as s
from inlier._features.text_columns import describe_text_columns
from inlier._io.options import ColumnOptions, ProgressCallback, TableError
from inlier._io.table import Table, map_distinct_values
from inlier._utils.tags import get_estimator_tags
from inlier._utils.typing import Array, FloatArray
from inlier.classifiers.base import Classifier
from inlier.tables.column_checks import TableProfile
from inlier.tables.columns import ColumnSchema
from inlier.tables.model import ResultColumns, ScoringBatch, TableModel
from inlier.tables.reasons import NormalRanges, format_missing_value_reasons, format_reasons
from inlier.tables.recipe import Recipe
from inlier.tables.samples import (
    TableSamples,
    build_training_input,
    check_estimator_feature_count,
    read_training_samples,
)
from inlier.tables.schema import declare_table_model


def _find_majority_label(labels: Array) -> Any:
    """Return the label of more than half of the rows, or None if there is none."""
    classes, counts = np.unique(labels, return_counts=True)
    return classes[counts.argmax()] if 2 * counts.max() > len(labels) else None


class ClassifierModel(TableModel):
    """A classifier of one label column. Its `history` stores row names and labels, but no features."""

    task = "classifier"

    @classmethod
    def fit_from_table(
        cls,
        table: Table,
        columns: ColumnSchema,
        options: ColumnOptions,
        recipe: Recipe,
        progress: ProgressCallback | None,
    ) -> Self:
        samples, ties = read_training_samples(table, columns, ())
        classes, counts = np.unique(samples.labels, return_counts=True)
        classifier = recipe.resolve_pos_label(classes.tolist()).build_estimator("classifier")
        encoding, X = build_training_input(classifier, samples, table.source)
        fitted = recipe.wrap_estimator(classifier).fit(X, samples.labels, groups=samples.encode_groups())
        encoding = encoding or fitted.encoding_
        facts = {"rows": len(samples), "classes": dict(zip(map(str, classes), counts.tolist(), strict=True))}
        history = replace(samples, values={}, groups=None, times=None)
        if recipe.edit or recipe.condense:
            history = history[fitted.kept_]
            facts["kept_rows"] = len(fitted.kept_)
            fitted = fitted.classifier_
        ranges: dict[str | None, NormalRanges] = {}
        if (baseline := cls._select_baseline_samples(samples)) is not None:
            ranges[None] = NormalRanges.from_values(baseline.values, encoding)
        profile = TableProfile.from_values(samples.values, samples.labels)
        return cls(fitted, columns, encoding, recipe, (), ranges, history, facts, ties, profile)

    @staticmethod
    def _select_baseline_samples(samples: TableSamples) -> TableSamples | None:
        """Return the rows whose ranges the reasons quote: those of the majority class, if there is one."""
        majority = _find_majority_label(samples.labels)
        return None if majority is None else samples[samples.labels == majority]

    @classmethod
    def check_recipe(cls, recipe: Recipe) -> None:
        recipe.build_estimator("classifier")

    @property
    def _classifier(self) -> Any:
        """The `Classifier` that stores the training rows."""
        return self.estimator

    @property
    def flagged_label(self) -> str:
        """The prediction that the service's metrics count as a rejection."""
        has_pos_label = get_estimator_tags(self.estimator).has_recall_threshold
        return str(self.estimator.pos_label_ if has_pos_label else None)

    @property
    def can_update(self) -> bool:
        return False

    def check_consistency(self) -> None:
        check_estimator_feature_count(self.estimator, self.encoding)
        self.recipe.find_method("classifier")
        row_count = len(self._classifier.training_labels_)
        if self.history is not None and len(self.history) != row_count:
            raise ValueError(f"its history has {len(self.history)} rows; expected {row_count}")

    def with_reject_rate(self, rate: float) -> Self:
        raise TableError("A reject rate is for a detector, and this model is a classifier.")

    def with_decision(
        self, min_recall: float | None = None, miss_cost: float | None = None, prevalence: float | None = None
    ) -> Self:
        classifier = self.estimator
        if not get_estimator_tags(classifier).has_recall_threshold:
            raise TableError(
                "--min-recall, --miss-cost and --prevalence need a model of --method auto, "
                f"and this is a {type(classifier).__name__}."
            )
        classifier = classifier.with_prevalence(prevalence) if prevalence else classifier
        classifier = classifier.with_costs(miss_cost) if miss_cost else classifier
        classifier = classifier.with_min_recall(min_recall) if min_recall else classifier
        settings = {name: getattr(classifier, name) for name in ("min_recall", "miss_cost", "prevalence")}
        return replace(self, estimator=classifier, recipe=replace(self.recipe, **settings))

    def build_summary(self) -> dict[str, Any]:
        summary: dict[str, Any] = {"kind": "classifier", "holds_training_rows": True}
        if get_estimator_tags(self.estimator).has_recall_threshold:
            for name in "pos_label", "recall", "precision", "false_alarm_rate":
                if (value := getattr(self.estimator, f"{name}_", None)) is not None:
                    summary[name] = value
        return summary

    def _predict_batch(self, rows: ScoringBatch) -> tuple[ResultColumns, Array]:
        """Return the result columns, starting with "prediction", and the mask of the incomplete rows."""
        classes = self.classes_
        classifier = self.estimator
        class_probabilities = classifier.predict_proba(rows.X) if len(rows) else np.empty((0, len(classes)))
        predictions = map_distinct_values(
            classifier.decide(class_probabilities) if len(rows) else classes[:0], str
        )
        is_incomplete = classifier.lacks_values(rows.X) if len(rows) else np.empty(0, bool)
        columns = [("prediction", predictions), *self._name_probability_columns(class_probabilities)]
        return columns, is_incomplete

    def _name_probability_columns(self, probabilities: FloatArray) -> ResultColumns:
        return [(f"p_{label}", column) for label, column in zip(self.classes_, probabilities.T, strict=True)]

    def _compute_result_columns(self, rows: ScoringBatch, explain: bool) -> ResultColumns:
        columns, is_incomplete = self._predict_batch(rows)
        _, predictions = columns[0]
        if is_incomplete.any():
            warnings.warn(
                "Rows that lack most of their values are assigned the class "
                f"{predictions[is_incomplete][0]!r}, with no evidence. --explain marks them.",
                stacklevel=4,
            )
        if explain:
            columns += self._compute_explanation_columns(rows, predictions, is_incomplete)
        return columns

    def _compute_explanation_columns(
        self, rows: ScoringBatch, predictions: Array, is_incomplete: Array
    ) -> ResultColumns:
        """Return "reasons" and "nearest". Majority-class rows are skipped, since `explain` is slow."""
        reasons, nearest = np.full((2, len(rows)), "", dtype=object)
        labels = self._classifier.training_labels_
        is_explained = ~is_incomplete
        if (majority := _find_majority_label(labels)) is not None:
            is_explained &= predictions != str(majority)
        if len(indices := np.flatnonzero(is_explained)):
            values, X = rows.take(indices)
            date_columns = self.columns.select_by_role("days")
            contributions = self.estimator.explain(X)
            reasons[indices] = format_reasons(
                contributions,
                values,
                self.encoding,
                self.ranges.get(None),
                date_columns,
                in_range_suffix="",
                units=self.columns.units,
                text_descriptions=describe_text_columns(self.estimator, X),
            )
            if self.history is not None:
                nearest[indices] = [
                    "; ".join(
                        map(
                            "{} ({})".format,
                            self.history.get_row_names(neighbors),
                            labels[neighbors],
                            strict=True,
                        )
                    )
                    for neighbors in self._classifier.nearest_rows(X)[1]
                ]
        if is_incomplete.any():
            reasons[is_incomplete] = format_missing_value_reasons(
                rows.take(np.flatnonzero(is_incomplete))[0], self.encoding
            )
        return [("reasons", reasons)] + ([] if self.history is None else [("nearest", nearest)])


declare_table_model(ClassifierModel, "classifier", 2, {"estimator": s.fitted_estimator(Classifier)})
