"""Distance metrics and exact neighbor search.

Most metrics are a monotonic function of the Euclidean or Manhattan distance between embedded rows, so they
share one search. A callable metric and the polynomial kernel use exhaustive search.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from inlier._algorithms.kernels import Kernel, fit_kernel
from inlier._core import compute
from inlier._core.compute import (
    TERM_ABSOLUTE_DIFFERENCE,
    TERM_NAN_SQUARED_DIFFERENCE,
    TERM_PRODUCT,
    TERM_SQUARED_DIFFERENCE,
)
from inlier._data.scaling import fit_scaler
from inlier._data.validation import check_number, check_option
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.linalg import compute_dot_product
from inlier._utils.typing import FloatArray, IndexArray

METRIC_NAMES = ("euclidean", "manhattan", "mahalanobis", "nan_euclidean", "cosine", "kernel")
METRIC_DOC = """
    metric : str or callable, default="euclidean"
        "euclidean", "manhattan", "mahalanobis", "cosine", "kernel" (the distance in a kernel's feature
                space), "nan_euclidean" (which supports missing values), or a function of two rows.
    metric_params : dict or None, default=None
        For "mahalanobis", `ridge`, or a covariance `V` or its inverse `VI`. For "kernel", `kernel`, `gamma`,
        `degree` and `coef0`. For a function, its keyword arguments.
"""
_METRIC_PARAMETERS = {"mahalanobis": {"V", "VI", "ridge"}, "kernel": {"kernel", "gamma", "degree", "coef0"}}
# Distances with a smaller relative difference are ties.
TIE_TOLERANCE = 1e-9
_PAIR_BATCH_SIZE = 2_000_000
_MAX_EXACT_MEAN_ROWS = 500
_SAMPLED_PAIR_COUNT = 40_000


@dataclass(frozen=True)
class DistanceMetric:
    name: str = "euclidean"
    center: FloatArray | None = None
    whitening_matrix: FloatArray | None = None  # embedded = (row - center) @ whitening_matrix.T
    kernel: Kernel | None = None
    function: Callable[[FloatArray, FloatArray], float] | None = None

    @property
    def term_type(self) -> int | None:
        """The term summed over the embedded features, or None if the metric needs exhaustive search."""
        name = self.kernel.name if self.kernel else self.name
        if name in ("callable", "poly"):
            return None
        return {
            "manhattan": TERM_ABSOLUTE_DIFFERENCE,
            "laplacian": TERM_ABSOLUTE_DIFFERENCE,
            "nan_euclidean": TERM_NAN_SQUARED_DIFFERENCE,
        }.get(name, TERM_SQUARED_DIFFERENCE)

    def embed_rows(self, X: FloatArray) -> FloatArray:
        if self.whitening_matrix is not None and self.center is not None:
            return np.ascontiguousarray(
                compute.compute_pairwise(
                    compute.PairwiseFormula(TERM_PRODUCT), X - self.center, self.whitening_matrix
                )
            )
        return compute.normalize_to_unit_length(X) if self.name == "cosine" else X

    def convert_distances(self, distances: FloatArray) -> FloatArray:
        """Convert distances between embedded rows to distances in this metric."""
        if self.name == "cosine":
            return distances * distances / 2
        if self.kernel and self.kernel.is_radial:
            exponent = distances * distances if self.kernel.name == "rbf" else distances
            return np.asarray(np.sqrt(-2 * np.expm1(-self.kernel.gamma * exponent)))
        return distances

    def compute_embedded_distances(self, queries: FloatArray, rows: FloatArray) -> FloatArray:
        """Return the (n_queries, n_rows) distances between embedded rows, before `convert_distances`."""
        if self.function:
            distances: FloatArray = cdist(queries, rows, self.function)
            if not distances.min() >= 0:
                raise ValueError(
                    f"The metric returned a negative or missing distance ({distances.min()}); expected >= 0."
                )
            return distances
        if self.term_type is not None:
            return compute.compute_distances(self.term_type, queries, rows)
        assert self.kernel
        diagonal_sums = self.kernel.compute_diagonal(queries)[:, None] + self.kernel.compute_diagonal(rows)
        if not np.isfinite(diagonal_sums).all():
            raise ValueError("The poly kernel overflows on these rows: scale them, or lower gamma.")
        return np.sqrt(np.maximum(diagonal_sums - 2 * self.kernel.compute_matrix(queries, rows), 0))

    def compute_indexed_distances(
        self, queries: FloatArray, rows: FloatArray, indices: IndexArray
    ) -> FloatArray:
        """Return the distances from embedded `queries[i]` to embedded `rows[indices[i]]`."""
        if self.term_type is None:
            return np.vstack(
                [
                    self.compute_embedded_distances(query[None], rows[row_indices])
                    for query, row_indices in zip(queries, indices, strict=True)
                ]
            )
        return self.convert_distances(
            compute.compute_indexed_distances(self.term_type, queries, rows, indices)
        )

    def compute_feature_fractions(self, queries: FloatArray, neighbors: FloatArray) -> FloatArray:
        """Return each feature's fraction of the distance from unembedded `queries[i]` to `neighbors[i]`."""
        if self.name == "cosine":
            queries = self.embed_rows(queries)[:, :-1]
            neighbors = self.embed_rows(neighbors)[:, :-1]
        differences = np.nan_to_num(queries - neighbors, copy=False)
        if self.whitening_matrix is not None:
            # Decrease of the squared distance when it is minimized over one feature.
            precision = self.whitening_matrix.T @ self.whitening_matrix
            differences = differences @ (precision / np.sqrt(precision.diagonal()))
        terms = np.abs(differences) if self.term_type == TERM_ABSOLUTE_DIFFERENCE else np.square(differences)
        terms /= np.maximum(terms.sum(axis=1, keepdims=True), 1e-300)
        return terms


def supports_missing_values(metric: Any) -> bool:
    return isinstance(metric, str) and metric == "nan_euclidean"


def fit_metric(
    metric: Any, parameters: Mapping[str, Any] | None, values: FloatArray, weights: FloatArray
) -> DistanceMetric:
    """Validate `metric` and its `parameters`, and fit the metric to the weighted rows."""
    if not isinstance(parameters, (Mapping, type(None))):
        raise ValueError(f"metric_params must be a dictionary, not {parameters!r}.")
    metric_params = dict(parameters or {})
    if callable(metric):
        return DistanceMetric("callable", function=functools.partial(metric, **metric_params))
    check_option("metric, if not a callable,", metric, METRIC_NAMES)
    if unknown := metric_params.keys() - _METRIC_PARAMETERS.get(metric, set()):
        raise ValueError(f"The {metric} metric has no parameter {min(unknown)!r}.")
    if metric == "mahalanobis":
        return _fit_mahalanobis_metric(metric_params, values, weights)
    if metric == "kernel":
        settings: dict[str, Any] = {
            "kernel": "rbf",
            "gamma": "scale",
            "degree": 3,
            "coef0": 0.0,
        } | metric_params
        if settings["kernel"] == "precomputed":
            raise ValueError("The kernel metric needs rows of features, not a precomputed kernel.")
        return DistanceMetric(
            metric, kernel=fit_kernel(settings.pop("kernel"), **settings, values=values, weights=weights)
        )
    return DistanceMetric(metric)


def _fit_mahalanobis_metric(
    metric_params: dict[str, Any], values: FloatArray, weights: FloatArray
) -> DistanceMetric:
    """Fit the whitening matrix from `V`, `VI`, or the covariance of `values` (n_samples, n_features)."""
    n_samples, n_features = values.shape
    scaler = fit_scaler("standard", values, weights)
    if "VI" in metric_params or "V" in metric_params:
        matrix = np.asarray(
            metric_params["VI"] if "VI" in metric_params else np.linalg.inv(metric_params["V"]), np.float64
        )
        if matrix.shape != (n_features, n_features):
            raise ValueError(
                f"The Mahalanobis matrix has shape {matrix.shape}; expected {(n_features, n_features)}."
            )
        eigenvalues, eigenvectors = np.linalg.eigh((matrix + matrix.T) / 2)
        if not eigenvalues[0] >= -1e-10 * eigenvalues[-1]:
            raise ValueError(
                f"The Mahalanobis matrix must be positive semidefinite; got eigenvalue {eigenvalues[0]:.3g}."
            )
        return DistanceMetric(
            "mahalanobis", scaler.center, (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))).T.copy()
        )
    # The ridge regularizes the correlation matrix. It reaches 1 when n_samples <= n_features.
    ridge = check_number(
        "ridge", metric_params.get("ridge", min(1.0, max(1e-6, (n_features / n_samples) ** 4))), 0
    )
    scaled = scaler.transform(values)
    scaled *= np.sqrt(weights)[:, None]
    variances, eigenvectors = np.linalg.eigh(scaled.T @ scaled)
    whitening_matrix = (eigenvectors / np.sqrt(np.maximum(variances, 0) + ridge)).T / scaler.scale
    return DistanceMetric("mahalanobis", scaler.center, np.ascontiguousarray(whitening_matrix))


@exclude_caches_from_pickle
@dataclass(frozen=True)
class NeighborIndex:
    """Exact search in `rows`, which must not be mutated. Duplicate rows slow the search down."""

    metric: DistanceMetric
    rows: FloatArray

    @cached_property
    def embedded_rows(self) -> FloatArray:
        return self.metric.embed_rows(self.rows)

    @cached_property
    def _search_index(self) -> compute.SearchIndex:
        assert self.metric.term_type is not None
        return compute.SearchIndex(self.embedded_rows, self.metric.term_type)

    def find_neighbors(self, queries: FloatArray, k: int) -> tuple[FloatArray, IndexArray]:
        """Return (n_queries, k) distances and row indices, sorted by distance and then by index."""
        distances, neighbors = self._search_embedded(self.metric.embed_rows(queries), k)
        return self.metric.convert_distances(distances), neighbors

    def find_neighbors_excluding_self(
        self, k: int, indices: IndexArray | None = None
    ) -> tuple[FloatArray, IndexArray]:
        """Like `find_neighbors` with `rows[indices]` (default: all) as queries, excluding self-matches."""
        self_indices = np.arange(len(self.rows)) if indices is None else indices
        distances, neighbors = self._search_embedded(
            self.embedded_rows if indices is None else self.embedded_rows[self_indices], k + 1
        )
        distances, neighbors = drop_self_neighbors(distances, neighbors, self_indices)
        return self.metric.convert_distances(distances), neighbors

    def iter_neighbors_with_ties(
        self, queries: FloatArray | None, k: int
    ) -> Iterator[tuple[IndexArray, FloatArray, IndexArray]]:
        """Yield (query indices, distances, neighbors) that include all ties with the k-th neighbor.

        Each query occurs in one batch, possibly with further neighbors after the ties. With `queries=None`,
        the queries are the indexed rows, and self-matches are excluded.
        """
        max_neighbors = len(self.rows) - (queries is None)
        pending = np.arange(len(self.rows if queries is None else queries))
        k = min(k, max_neighbors)
        neighbor_count = min(k + 1, max_neighbors)
        while len(pending):
            unfinished = []
            for batch in np.array_split(pending, -(-len(pending) * neighbor_count // (4 * _PAIR_BATCH_SIZE))):
                distances, neighbors = (
                    self.find_neighbors_excluding_self(neighbor_count, batch)
                    if queries is None
                    else self.find_neighbors(queries[batch], neighbor_count)
                )
                is_tied = (distances[:, -1] <= distances[:, k - 1] * (1 + TIE_TOLERANCE)) & (
                    neighbor_count < max_neighbors
                )
                unfinished.append(batch[is_tied])
                if not is_tied.any():
                    yield batch, distances, neighbors
                elif not is_tied.all():
                    yield batch[~is_tied], distances[~is_tied], neighbors[~is_tied]
            pending = np.concatenate(unfinished)
            neighbor_count = min(3 * neighbor_count, max_neighbors)

    def _search_embedded(self, embedded: FloatArray, k: int) -> tuple[FloatArray, IndexArray]:
        if self.metric.term_type is None:
            return compute.find_neighbors_by_metric(
                embedded, self.embedded_rows, k, self.metric.compute_embedded_distances
            )
        return self._search_index.find_neighbors(embedded, k)

    def compute_feature_contributions(
        self, queries: FloatArray, neighbors: IndexArray, amounts: FloatArray
    ) -> FloatArray:
        """Distribute `amounts` (n_queries, k) over the features, and sum over the neighbors."""
        contributions = np.zeros(queries.shape)
        for column, amount in zip(neighbors.T, np.where(np.isfinite(amounts), amounts, 0).T, strict=True):
            contributions += (
                self.metric.compute_feature_fractions(queries, self.rows[column]) * amount[:, None]
            )
        return contributions


def drop_self_neighbors(
    distances: FloatArray, neighbors: IndexArray, self_indices: IndexArray
) -> tuple[FloatArray, IndexArray]:
    """Remove `self_indices[i]` from row i, or the last neighbor if ties displaced the self-match."""
    if (neighbors[:, 0] == self_indices).all():
        return np.ascontiguousarray(distances[:, 1:]), np.ascontiguousarray(neighbors[:, 1:])
    is_other = neighbors != self_indices[:, None]
    is_other[is_other.all(axis=1), -1] = False
    return distances[is_other].reshape(len(self_indices), -1), neighbors[is_other].reshape(
        len(self_indices), -1
    )


def compute_mean_distance(index: NeighborIndex, weights: FloatArray, *, exact: bool = False) -> float:
    """Return the weighted mean distance over pairs of different rows, or 1 if it is 0 or undefined.

    Pairs with no observed feature in common are skipped. Unless `exact`, large inputs are subsampled.
    """
    metric = index.metric
    rows = index.embedded_rows
    n_rows = len(rows)
    if metric.name == "manhattan" and n_rows > _MAX_EXACT_MEAN_ROWS // 5:
        total = sum(
            _sum_manhattan_distances(rows[:, column : column + 8], weights)
            for column in range(0, rows.shape[1], 8)
        )
        total_weight = compute_dot_product(weights, weights.sum() - weights)
    elif exact or n_rows <= _MAX_EXACT_MEAN_ROWS:
        total = 0.0
        total_weight = 0.0
        batch_size = max(1, _PAIR_BATCH_SIZE // n_rows)
        for start in range(0, n_rows, batch_size):
            distances = metric.convert_distances(
                metric.compute_embedded_distances(rows[start : start + batch_size], rows)
            )
            is_valid = np.isfinite(distances)
            np.fill_diagonal(is_valid[:, start:], False)
            batch_weights = weights[start : start + batch_size]
            total += float(batch_weights @ (np.where(is_valid, distances, 0) * weights).sum(axis=1))
            total_weight += float(batch_weights @ (is_valid * weights).sum(axis=1))
    else:
        # A balanced design: every row occurs in equally many pairs, so outliers are not under-sampled.
        order = np.random.default_rng(0).permutation(n_rows)
        partners = np.empty((n_rows, -(-_SAMPLED_PAIR_COUNT // n_rows)), np.intp)
        partners[order] = order[(np.arange(n_rows)[:, None] + np.arange(1, partners.shape[1] + 1)) % n_rows]
        distances = metric.compute_indexed_distances(rows, rows, partners)
        pair_weights = np.isfinite(distances) * weights[partners] * weights[:, None]
        total = (np.where(pair_weights > 0, distances, 0) * pair_weights).sum()
        total_weight = pair_weights.sum()
    return float(total / total_weight) if total > 0 and total_weight > 0 else 1.0


def _sum_manhattan_distances(columns: FloatArray, weights: FloatArray) -> float:
    """Return the weighted sum of Manhattan distances over all pairs, in O(n log n).

    A gap in a sorted column contributes to every pair that spans it. columns : (n_samples, n_columns)
    """
    transposed = np.ascontiguousarray(columns.T)
    if weights.min() == weights.max():
        cumulative_weights = weights.cumsum()[:-1]
        sorted_values = np.sort(transposed)
    else:
        order = transposed.argsort()
        cumulative_weights = weights[order].cumsum(axis=1)[:, :-1]
        sorted_values = np.take_along_axis(transposed, order, axis=1)
    return float(
        2 * (np.diff(sorted_values) * (cumulative_weights * (weights.sum() - cumulative_weights))).sum()
    )
