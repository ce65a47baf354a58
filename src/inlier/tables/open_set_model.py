"""The table model of an open-set classifier."""

import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np

from inlier import _schema as s
from inlier._io.options import TableError
from inlier._io.table import map_distinct_values
from inlier._utils.typing import Array
from inlier.classifiers.open_set import OpenSetClassifier
from inlier.tables.classifier_model import ClassifierModel
from inlier.tables.model import ResultColumns, ScoringBatch, TableModel
from inlier.tables.recipe import Recipe
from inlier.tables.samples import TableSamples
from inlier.tables.schema import RECIPE_FIELDS, declare_table_model


class OpenSetModel(ClassifierModel):
    """A classifier of one label column that may also predict its `unknown_label`."""

    @classmethod
    def from_parts(cls, estimator: Any, classifier_model: TableModel, detector_model: TableModel) -> Self:
        """Wrap an `estimator` fitted in Python, given the table models of its classifier and its detector."""
        estimator = copy.copy(estimator)
        estimator.classifier_ = classifier_model.estimator
        estimator.detector_ = detector_model.estimator
        recipe = replace(classifier_model.recipe, open_set=True)
        return cls(estimator, classifier_model.columns, classifier_model.encoding, recipe, (), {}, None, {})

    @staticmethod
    def _select_baseline_samples(samples: TableSamples) -> TableSamples:
        return samples

    @property
    def _classifier(self) -> Any:
        return self.estimator.classifier_

    @property
    def flagged_label(self) -> str:
        return str(self.estimator.unknown_label)

    def with_reject_rate(self, rate: float) -> Self:
        return TableModel.with_reject_rate(self, rate)

    def with_decision(
        self, min_recall: float | None = None, miss_cost: float | None = None, prevalence: float | None = None
    ) -> Self:
        raise TableError(
            "--min-recall, --miss-cost and --prevalence cannot be changed in a model of --open-set, whose "
            "threshold was calibrated with them. Fit it again, or change --reject-rate."
        )

    def build_summary(self) -> dict[str, Any]:
        estimator = self.estimator
        return super().build_summary() | {
            "parameters": self._classifier.get_params(),
            "unknown_label": estimator.unknown_label,
            "reject_rate": estimator.reject_rate_,
            "reject_rate_interval": estimator.reject_rate_interval(),
        }

    def _predict_batch(self, rows: ScoringBatch) -> tuple[ResultColumns, Array]:
        if not len(rows):
            (prediction_column, *probability_columns), is_incomplete = super()._predict_batch(rows)
            return [prediction_column, ("p_value", np.empty(0)), *probability_columns], is_incomplete
        result = self.estimator._compute_result(rows.X)
        predictions = map_distinct_values(result.known_labels, str)
        predictions[result.is_unknown] = self.flagged_label
        columns = [("prediction", predictions), ("p_value", result.p_values)]
        return columns + self._name_probability_columns(result.probabilities), result.is_incomplete


declare_table_model(
    OpenSetModel,
    "open-set",
    1,
    {
        "estimator": s.fitted_estimator(OpenSetClassifier),
        "recipe": s.record(Recipe, **RECIPE_FIELDS, open_set=s.boolean),
    },
)
