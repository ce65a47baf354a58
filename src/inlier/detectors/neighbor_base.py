"""The base class of detectors that store their training rows: `partial_fit` and `nearest_rows`."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from inlier import _schema as s
from inlier._algorithms.neighbor_index import DistanceMetric, NeighborIndex
from inlier._algorithms.schema import build_neighbor_index_codec
from inlier._data.indexing import check_per_row_values
from inlier._data.samples import WeightedSamples
from inlier._data.scaling import ConstantColumns, find_constant_columns, has_only_integers
from inlier._data.validation import check_count
from inlier._utils.parallel import limit_threads
from inlier._utils.tags import EstimatorTags
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.calibration.held_out import ScaledScorer
from inlier.calibration.missing import MissingValueMap
from inlier.calibration.scorer import SingleSampleScorer
from inlier.detectors.base import Detector
from inlier.detectors.docstrings import expand_method_docstring
from inlier.detectors.fitting import FitContext

_PRECISION_SAMPLE_SIZE = 1000


@dataclass(frozen=True)
class TrainingHistory:
    """The distinct unscaled training rows, with the indices, weights and groups that reconstruct X."""

    values: FloatArray
    first_indices: IndexArray
    inverse_indices: IndexArray
    weights: FloatArray | None
    groups: Array | None


def has_in_sample_bias(metric: DistanceMetric, rows: WeightedSamples) -> bool:
    """Return whether `metric` has a fitted covariance and too few `rows` for its in-sample bias to vanish."""
    return metric.whitening_matrix is not None and len(rows) < max(1000, 30 * rows.values.shape[1] ** 1.5)


class NeighborDetector(Detector):
    """A detector whose scorer has an `index` over the prepared training rows, in their order.

    `neighbour_rows_` holds the indices in X of the indexed rows.
    """

    _estimator_tags = EstimatorTags("detector", is_calibrated=True, is_updatable=True)

    history_: TrainingHistory
    _cached_missing_map: MissingValueMap | None

    def _store_training_data(
        self, rows: WeightedSamples, weights: FloatArray | None, groups: Array | None
    ) -> None:
        assert rows.inverse_indices is not None
        self.history_ = TrainingHistory(
            rows.values,
            rows.first_indices,
            rows.inverse_indices,
            None if weights is None else weights.copy(),
            groups,
        )

    def _fit_scaled_scorer(self, rows: WeightedSamples, context: FitContext) -> ScaledScorer:
        fitted = super()._fit_scaled_scorer(rows, context)
        get_attributes = fitted.fit_result.get_fitted_attributes
        fit_result = replace(
            fitted.fit_result,
            get_fitted_attributes=lambda: {"neighbour_rows_": rows.first_indices} | get_attributes(),
        )
        return replace(fitted, fit_result=fit_result)

    def _get_missing_value_map(self) -> MissingValueMap | None:
        """Return the map. If the training rows were complete, it is fitted on first use."""
        if (missing_value_map := super()._get_missing_value_map()) is not None:
            return missing_value_map
        if not hasattr(self, "_cached_missing_map"):
            history = self.history_
            model = self._copy_estimator()
            model.cv = None  # the map generates its folds
            X = history.values[history.inverse_indices]
            calibrator = model._fit_features(
                X, history.weights, history.groups, None, FitContext(full_model=self)
            )
            self._cached_missing_map = calibrator.build_missing_value_map()
        return self._cached_missing_map

    @expand_method_docstring
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """Add confirmed normal rows. The result equals a new fit on the previous rows followed by X.

        Parameters
        ----------
        $training

        Returns
        -------
        Detector
            This detector.
        """
        if not hasattr(self, "history_"):
            return self.fit(X, y, sample_weight, groups)
        return self._refit_with_batch(X, y, sample_weight, groups)

    def _refit_with_batch(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, anomalies: Any = None
    ) -> Self:
        """Refit on the stored rows followed by X, which may be None. `anomalies` holds only new ones."""
        history = self.history_
        table = self._append_to_history(X)
        if X is None:
            weights = history.weights
            groups = history.groups
        else:
            if (groups is None) != (history.groups is None):
                raise ValueError("Give groups with every batch of rows, or with none.")
            added_count = len(self._validate_features(X, reset=False))
            added_weights, anomalies = self._apply_labels(X, y, added_count, sample_weight, anomalies)
            batches = (history.weights, len(history.inverse_indices)), (added_weights, added_count)
            weights = np.concatenate([np.ones(size) if batch is None else batch for batch, size in batches])
            if history.groups is not None:
                groups = np.concatenate([history.groups, check_per_row_values("groups", groups, added_count)])
        names = getattr(self, "feature_names_in_", None)
        self._fit(table, weights, groups, self._append_anomalies(anomalies))
        self.__dict__.pop("feature_names_in_", None)
        if names is not None:
            self.feature_names_in_ = names
        return self

    def _append_anomalies(self, anomalies: Any) -> Any:
        """Return the stored anomalies followed by `anomalies`; None for a detector that does not use them."""
        return None

    def _find_constants(self) -> ConstantColumns:
        rows = self.history_.values
        if len(self._get_indexed_rows()) < len(rows):
            rows = rows[self.history_.inverse_indices[self._get_indexed_rows()]]
        values = find_constant_columns(rows)
        sample = rows[:_PRECISION_SAMPLE_SIZE, np.isnan(values)]
        return ConstantColumns(values, is_integer_table=bool(has_only_integers(sample).all()))

    def _append_to_history(self, X: Any) -> Any:
        stored_rows = self.history_.values[self.history_.inverse_indices]
        return stored_rows if X is None else np.vstack([stored_rows, self._validate_features(X, reset=False)])

    @expand_method_docstring
    def nearest_rows(self, X: Any, count: int = 3) -> tuple[FloatArray, IndexArray]:
        """Find each row's nearest distinct training rows.

        Parameters
        ----------
        $X
        count : int, default=3
            The number of neighbors, capped at the number of distinct training rows.

        Returns
        -------
        distances : ndarray of shape (n_samples, count)
            Between scaled rows, nearest first.
        positions : ndarray of shape (n_samples, count)
            The indices of those rows in the training data.
        """
        return self._find_nearest_rows(self._validate_features(X, reset=False), count)

    def _get_indexed_rows(self) -> IndexArray:
        return getattr(self, "neighbour_rows_", self.history_.first_indices)

    def _find_nearest_rows(self, features: FloatArray, count: int) -> tuple[FloatArray, IndexArray]:
        with limit_threads(self.n_jobs):
            queries = self._scale_features(features)
            scorer: Any = self.scorer_
            is_single_sample = isinstance(scorer, SingleSampleScorer)
            index = (
                NeighborIndex(DistanceMetric("nan_euclidean"), scorer.row[None])
                if is_single_sample
                else scorer.index
            )
            distances, neighbors = index.find_neighbors(
                queries, min(check_count("count", count), len(index.rows))
            )
        return distances, self._get_indexed_rows()[neighbors]


def build_history_codec(feature_axis: str = "features") -> s.FieldCodec:
    """Build the codec of `TrainingHistory`. The axis "rows" must be declared before it."""
    return s.record(
        TrainingHistory,
        distinct=s.floats("distinct rows", feature_axis, missing=True).with_attribute("values"),
        first=s.indices("distinct rows", into="rows").with_attribute("first_indices"),
        inverse=s.indices("rows", into="distinct rows", low=-1).with_attribute("inverse_indices"),
        weights=s.optional(s.floats("rows", low=0)),
        groups=s.optional(s.labels("rows")),
    )


NEIGHBOR_FIELDS = {
    "index": build_neighbor_index_codec("indexed rows"),
    "copies": s.optional(s.floats("indexed rows", low=1)).with_attribute("duplicate_counts"),
    "n_neighbors": s.count(low=1).with_attribute("k"),
}
INDEXED_ROWS_CODEC = s.indices("indexed rows", into="rows")
HISTORY_FIELDS = {"training_rows": build_history_codec().with_attribute("history_")}
