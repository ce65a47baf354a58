"""The table model of a single detector."""

import warnings
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from inlier import _schema as s
from inlier._data.encoding import TableEncoding
from inlier._dependence.serial import MAX_SAMPLE_ROWS, find_drifting_columns
from inlier._features.text_columns import describe_text_columns
from inlier._io.options import ColumnOptions, ProgressCallback, TableError, format_count, format_quoted_list
from inlier._io.table import Table
from inlier._utils.tags import get_estimator_tags
from inlier._utils.typing import Array, IndexArray
from inlier.calibration.discoveries import Drift, DriftWarning
from inlier.detectors.base import Detector
from inlier.tables.column_checks import TableProfile
from inlier.tables.columns import ColumnSchema
from inlier.tables.model import ResultColumns, ScoringBatch, TableModel, build_detector_columns
from inlier.tables.reasons import NormalRanges, format_missing_value_reasons, format_reasons
from inlier.tables.recipe import Recipe, UpdateOptions
from inlier.tables.samples import (
    DependenceColumns,
    TableSamples,
    build_estimator_input,
    build_training_input,
    check_estimator_feature_count,
    read_training_samples,
)
from inlier.tables.schema import declare_table_model

# A smaller cluster is reported as a micro-cluster, and heavy tails of clean tables often give 1% to 3%.
_MIN_REPORTED_CONTAMINATION = 0.03
_MIN_REPORTED_OUTLIER_COUNT = 5


class DetectorModel(TableModel):
    """One detector fitted to all the normal rows."""

    task = "detector"

    @classmethod
    def fit_from_table(
        cls,
        table: Table,
        columns: ColumnSchema,
        options: ColumnOptions,
        recipe: Recipe,
        progress: ProgressCallback | None,
    ) -> Self:
        samples, ties = read_training_samples(table, columns, options.normal)
        return cls.fit_samples(table.source, samples, columns, recipe, tuple(options.normal), ties)

    def apply_update(
        self, source: str, added: TableSamples, options: UpdateOptions, progress: ProgressCallback | None
    ) -> Self:
        assert self.history is not None
        samples = (
            self.history + replace(added, row_numbers=added.row_numbers + self.history.row_numbers.max())
        ).sort_by_time()
        if options.max_rows:
            is_normal = samples.labels == 1  # labeled anomalies are scarce, so `max_rows` never drops them
            samples = samples.filter_rows(~is_normal | (is_normal[::-1].cumsum()[::-1] <= options.max_rows))
        return self.fit_samples(source, samples, self.columns, self.recipe, self.normal, self.ties)

    @classmethod
    def fit_samples(
        cls,
        source: str,
        samples: TableSamples,
        columns: ColumnSchema,
        recipe: Recipe,
        labels: tuple[str, ...],
        ties: DependenceColumns,
    ) -> Self:
        """Fit to parsed samples. `labels` are the label values of the normal rows."""
        samples = samples.sort_by_time()
        method = recipe.find_method("detector")
        normal = samples.filter_rows(samples.labels == 1)
        anomalous = samples[samples.labels != 1]
        if len(normal) < 2:
            raise TableError(
                f"{source} has {format_count(len(normal), 'normal row')}. "
                "Give at least 2, and preferably 15 or more."
            )
        if recipe.accept_rate and not len(anomalous):
            raise TableError("--accept-rate needs anomalies: give --label and --normal with some, or --by.")
        detector = recipe.build_estimator("detector")
        tags = get_estimator_tags(detector)
        encoding, X = build_training_input(detector, normal, source)
        fit_parameters: dict[str, Any] = {"groups": normal.encode_groups()}
        facts: dict[str, Any] = {"rows": len(normal), "anomalies": len(anomalous)}
        uses_anomalies = bool(
            len(anomalous) and (method.known_anomalies or recipe.accept_rate or recipe.tune)
        )
        if uses_anomalies:
            # The detector's encoding would also list the categories that only anomalies have.
            encoding = encoding or TableEncoding.from_table(normal.values)
            anomalies = build_estimator_input(
                detector, encoding, anomalous.values, source, anomalous.row_numbers
            )
            fit_parameters |= {"anomalies": anomalies} if method.known_anomalies or recipe.tune else {}
        detector = recipe.wrap_estimator(detector).fit(X, **fit_parameters)
        if recipe.tune:
            facts["tuned"] = detector.best_params_
            detector = detector.best_estimator_
        encoding = encoding or detector.encoding_
        if recipe.accept_rate:
            scores = detector.anomaly_scores_ if method.known_anomalies else detector.score_samples(anomalies)
            detector = detector.with_accept_rate_of_scores(recipe.accept_rate, scores)
        excluded_indices = detector.set_aside_ if tags.supports_labeled_anomalies else []
        micro_clusters = detector.distrusted_clumps_ if tags.supports_labeled_anomalies else []
        is_excluded = np.isin(np.arange(len(normal)), excluded_indices)
        facts |= {
            "known_anomalies": len(anomalous) * method.known_anomalies,
            "set_aside": normal.get_row_names(is_excluded).tolist(),
            "without_values": normal.get_row_names(detector.lacks_values(X)).tolist(),
            "clumps": [normal.get_row_names(indices).tolist() for indices in micro_clusters],
        }
        if tags.supports_labeled_anomalies and not detector.contamination:
            contamination = detector.estimate_contamination()
            if is_contamination_notable(contamination, len(normal)):
                facts["suspected_contamination"] = contamination
        _warn_if_columns_drift(normal)
        ranges = NormalRanges.from_values(normal.filter_rows(~is_excluded).values, encoding)
        history = (samples if uses_anomalies else normal) if method.updates else None
        profile = TableProfile.from_values(normal.values)
        return cls(detector, columns, encoding, recipe, labels, {None: ranges}, history, facts, ties, profile)

    def check_consistency(self) -> None:
        check_estimator_feature_count(self.estimator, self.encoding)
        self.recipe.find_method("detector")
        if self.history is not None:
            self.history.check_columns(self.encoding)
            row_count = len(self.estimator.training_scores_)
            if len(self._normal_names) != row_count or len(self._anomaly_names) < self._known_anomaly_count:
                raise ValueError(
                    f"its history has {len(self._normal_names)} normal rows and {len(self._anomaly_names)} "
                    f"anomalies; expected {row_count} and at least {self._known_anomaly_count}"
                )

    def build_summary(self) -> dict[str, Any]:
        detector = self.estimator
        return {
            "holds_training_rows": get_estimator_tags(detector).is_updatable,
            "accept_rate": self.recipe.accept_rate,
            "reject_rate": detector.reject_rate_,
            "reject_rate_interval": detector.reject_rate_interval(),
            "threshold": detector.offset_,
        }

    def find_drift(self, verdicts: dict[str, Array]) -> Drift | None:
        drift: Drift | None = self.estimator.find_drift(verdicts["score"])
        return drift

    def _compute_result_columns(self, rows: ScoringBatch, explain: bool) -> ResultColumns:
        detector = self.estimator
        scores = detector.score_samples(rows.X) if len(rows) else np.empty(0)
        accepted = scores >= detector.offset_
        results = build_detector_columns(accepted, scores, detector.p_values_of_scores(scores))
        return results + (
            self._compute_explanation_columns(rows, np.flatnonzero(~accepted)) if explain else []
        )

    def _compute_explanation_columns(self, rows: ScoringBatch, rejected: IndexArray) -> ResultColumns:
        """Return the columns "reasons" and "nearest", filled at the row indices `rejected`."""
        reasons, nearest = np.full((2, len(rows)), "", dtype=object)
        has_nearest_rows = self.history is not None and get_estimator_tags(self.estimator).is_updatable
        if len(rejected):
            values, X = rows.take(rejected)
            detector = self.estimator
            date_columns = self.columns.select_by_role("days")
            reasons[rejected] = format_reasons(
                detector.explain(X),
                values,
                self.encoding,
                self.ranges.get(None),
                date_columns,
                units=self.columns.units,
                text_descriptions=describe_text_columns(detector, X),
            )
            if has_nearest_rows:
                neighbor_names = self._normal_names[detector.nearest_rows(X)[1]]
                nearest[rejected] = ["; ".join(names) for names in neighbor_names]
            if self._known_anomaly_count:
                for row, anomaly_index in zip(rejected, detector.similar_anomalies(X), strict=True):
                    if anomaly_index >= 0:
                        name = (
                            anomaly_index + 1 if self.history is None else self._anomaly_names[anomaly_index]
                        )
                        reasons[row] = f"like known anomaly {name}; {reasons[row]}".removesuffix("; ")
            if len(incomplete := rejected[detector.lacks_values(X)]):
                reasons[incomplete] = format_missing_value_reasons(rows.take(incomplete)[0], self.encoding)
                nearest[incomplete] = ""
        return [("reasons", reasons)] + ([("nearest", nearest)] if has_nearest_rows else [])

    @property
    def _known_anomaly_count(self) -> int:
        is_supported = get_estimator_tags(self.estimator).supports_labeled_anomalies
        return len(self.estimator.anomaly_scores_) if is_supported else 0

    @cached_property
    def _normal_names(self) -> Array:
        assert self.history is not None
        return self.history.get_row_names(self.history.labels == 1)

    @cached_property
    def _anomaly_names(self) -> Array:
        assert self.history is not None
        return self.history.get_row_names(self.history.labels != 1)


def is_contamination_notable(fraction: float, row_count: int) -> bool:
    """Return whether a model's summary reports an estimated contamination of `fraction`."""
    return fraction >= max(_MIN_REPORTED_CONTAMINATION, _MIN_REPORTED_OUTLIER_COUNT / row_count)


def _warn_if_columns_drift(samples: TableSamples) -> None:
    """Name the numeric columns that are non-stationary over the training rows."""
    names = [name for name, column in samples.values.items() if column.dtype != object]
    if not names:
        return
    step = len(samples) // MAX_SAMPLE_ROWS + 1
    values = np.column_stack([samples.values[name][::step] for name in names])
    indices = find_drifting_columns(values, is_time_ordered=samples.times is not None)
    if len(indices):
        warnings.warn(
            f"The training rows drift in {format_quoted_list(names[index] for index in indices)}. If they "
            "are in time order, later normal rows will leave the training range and exceed the reject rate. "
            "Pass --time COL, without --method, to fit a monitor that follows drift, or --ignore what "
            "drifts.",
            DriftWarning,
            stacklevel=5,
        )


declare_table_model(DetectorModel, "detector", 2, {"estimator": s.fitted_estimator(Detector)})
