"""Ward clustering with automatic selection of the cluster count, and density peaks in feature space."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from inlier._algorithms.kernels import GramOperator
from inlier._algorithms.low_rank import compute_float64_block
from inlier._algorithms.neighbor_index import DistanceMetric, NeighborIndex
from inlier._core.compute import (
    TERM_SQUARED_DIFFERENCE,
    PairwiseFormula,
    compute_pairwise,
    compute_ward_linkage,
    prepare_rows,
)
from inlier._data.samples import WeightedSamples, draw_priority_sample, sum_weights_by_label
from inlier._data.validation import check_count
from inlier._utils.typing import FloatArray, IndexArray

MAX_EXACT_LINKAGE_ROWS = 4000
_MIN_GROUP_COUNT = 1000
_CURVE_POINTS = 200
_MIN_CLUSTER_SIZE = 3
_MIN_JUMP_RATIO = 1.6
_PAIR_BATCH_SIZE = 100_000
_MIN_ROW_BATCH_SIZE = 256  # amortizes packing the columns, which is repeated for each batch
_TIE_DECIMALS = 10  # values are rounded before sorting, so that floating-point error does not break ties
_STEEP_DROP_RATIO = 0.6


@dataclass(frozen=True)
class Hierarchy:
    """A dendrogram with merges in reverse order. A leaf is a row or, for large inputs, a micro-cluster."""

    leaves: IndexArray  # (n_samples,) leaf of each row
    merges: IndexArray
    merge_distances: FloatArray

    def find_roots(self, n_clusters: int) -> IndexArray:
        """Return each leaf's root leaf when the dendrogram is cut into `n_clusters` clusters."""
        roots = np.arange(len(self.merges) + 1)
        applied_merges = self.merges[n_clusters - 1 :]
        roots[applied_merges[:, 0]] = applied_merges[:, 1]
        for _ in range(len(roots).bit_length()):
            roots = roots[roots]
        return roots

    def cut_tree(self, n_clusters: int) -> IndexArray:
        if n_clusters == 1:
            return np.zeros(len(self.leaves), np.intp)
        return np.unique(self.find_roots(n_clusters), return_inverse=True)[1][self.leaves]


@dataclass(frozen=True)
class ClusteringResult:
    labels: IndexArray
    n_clusters: int
    merge_distances: FloatArray
    n_groups: int | None  # number of micro-clusters, or None for exact linkage

    def get_fitted_attributes(self, rows: WeightedSamples) -> dict[str, Any]:
        return {
            "labels_": np.append(self.labels, -1)[rows.inverse_indices],
            "n_clusters_": self.n_clusters,
            "merge_distances_": self.merge_distances,
            "n_groups_": self.n_groups,
        }


def compute_cluster_means(values: FloatArray, weights: FloatArray, labels: IndexArray) -> FloatArray:
    weight_fractions = weights / np.bincount(labels, weights)[labels]
    if not labels.any():
        return (weight_fractions @ values)[None]
    return np.asarray(sparse.csc_array((weight_fractions, labels, np.arange(len(labels) + 1))) @ values)


def build_hierarchy(values: FloatArray, weights: FloatArray, max_leaves: int | None = None) -> Hierarchy:
    """Compute the Ward linkage. Above `max_leaves` rows, first assign each to the nearest sampled seed."""
    leaves = np.arange(len(values))
    points = values
    leaf_weights = weights * len(values)
    if max_leaves is not None and len(values) > max_leaves:
        seeds = draw_priority_sample(weights, max_leaves)[0]
        leaves = NeighborIndex(DistanceMetric(), values[seeds]).find_neighbors(values, 1)[1][:, 0]
        leaves[seeds] = np.arange(len(seeds))
        points = compute_cluster_means(values, weights, leaves)
        leaf_weights = sum_weights_by_label(leaves, leaf_weights)
    squared_distances = compute_pairwise(
        PairwiseFormula(TERM_SQUARED_DIFFERENCE), points, prepare_rows(points, center=points[0]), padded=True
    )
    return Hierarchy(leaves, *compute_ward_linkage(squared_distances, leaf_weights))


def find_clusters(rows: WeightedSamples, n_clusters: Any, exact: bool = False) -> ClusteringResult:
    """Cluster `rows` by Ward linkage. `n_clusters` is an integer or "auto"."""
    cluster_count = resolve_cluster_count("n_clusters", n_clusters, rows)
    if cluster_count == 1:
        return ClusteringResult(np.zeros(len(rows), np.intp), 1, np.empty(0), None)
    n_groups = max(_MIN_GROUP_COUNT, 2 * (cluster_count or 0))
    is_grouped = not exact and len(rows) > max(MAX_EXACT_LINKAGE_ROWS, n_groups)
    hierarchy = build_hierarchy(rows.values, rows.weights, n_groups if is_grouped else None)
    cluster_count = cluster_count or _select_cluster_count(hierarchy, rows.values[:MAX_EXACT_LINKAGE_ROWS])
    curve = hierarchy.merge_distances[: max(_CURVE_POINTS, 2 * cluster_count)].copy()
    return ClusteringResult(
        hierarchy.cut_tree(cluster_count), cluster_count, curve, n_groups if is_grouped else None
    )


def resolve_cluster_count(name: str, value: Any, rows: WeightedSamples) -> int | None:
    """Validate a cluster count and cap it at the size of the fold. Return None for "auto"."""
    if value == "auto":
        return None
    n_clusters = check_count(f'{name}, if not "auto",', value)
    if n_clusters > rows.unique_count:
        raise ValueError(
            f"{name} is {n_clusters}, but there are only {rows.unique_count} distinct rows: use at most that."
        )
    return min(n_clusters, len(rows))


def find_knee(distances: FloatArray) -> int:
    """Return the cluster count at which two lines best fit the merge distances (the L-method)."""
    heights = distances[:_CURVE_POINTS] / max(distances[0], 1e-300)
    knee = _fit_two_lines(heights)
    while (cutoff := max(20, 2 * knee)) < len(heights):
        heights = heights[:cutoff]
        knee = _fit_two_lines(heights)
    return knee


def _fit_two_lines(heights: FloatArray) -> int:
    if len(heights) < 4:
        return min(3, len(heights) + 1)
    errors = _compute_line_errors(heights)[:-2] + _compute_line_errors(heights[::-1])[-3::-1]
    return int(errors.argmin()) + 3


def _compute_line_errors(heights: FloatArray) -> FloatArray:
    """Return length * RMSE of the least-squares line through each prefix of at least two `heights`."""
    lengths = np.arange(1.0, len(heights) + 1)
    sums = heights.cumsum()
    covariances = ((lengths * heights).cumsum() - (lengths + 1) / 2 * sums)[1:]
    sums_of_squares = (np.square(heights).cumsum() - sums**2 / lengths)[1:]
    return np.asarray(
        np.sqrt(
            lengths[1:] * np.maximum(sums_of_squares - 12 * covariances**2 / (lengths**3 - lengths)[1:], 0)
        )
    )


def _select_cluster_count(hierarchy: Hierarchy, values: FloatArray) -> int:
    """Select the cluster count from the knee and a separation test. `values` is a prefix of the rows.

    The L-method cannot return 1 or 2, and often underestimates on well-separated clusters. A merge of
    separated clusters with a jump in merge distance therefore takes precedence. If no merge up to the knee
    joins separated clusters, the count is 1.
    """
    distances = hierarchy.merge_distances
    leaves = hierarchy.leaves[: len(values)]
    knee = find_knee(distances)

    def is_merge_separated(n_clusters: int) -> bool:
        roots = hierarchy.find_roots(n_clusters)
        left, right = (values[roots[leaves] == root] for root in roots[hierarchy.merges[n_clusters - 2]])
        return _are_separated(left, right)

    for n_clusters in range(min(max(30, 2 * knee), len(distances), len(values) // _MIN_CLUSTER_SIZE), 1, -1):
        if distances[n_clusters - 2] > _MIN_JUMP_RATIO * distances[n_clusters - 1] and is_merge_separated(
            n_clusters
        ):
            return n_clusters
    return knee if any(is_merge_separated(n_clusters) for n_clusters in range(2, knee + 1)) else 1


def _are_separated(left: FloatArray, right: FloatArray) -> bool:
    """Return whether two samples' means are more standard deviations apart than halves of one cluster."""
    if min(len(left), len(right)) < _MIN_CLUSTER_SIZE:
        return False
    left_mean = left.mean(axis=0)
    right_mean = right.mean(axis=0)
    mean_distance = math.dist(left_mean, right_mean)
    sizes = np.array([len(left), len(right)])
    if mean_distance == 0:
        return False
    residuals = ((left - left_mean) / mean_distance, (right - right_mean) / mean_distance)
    axis = (left_mean - right_mean) / mean_distance
    variances = np.array([np.square(residual @ axis).sum() for residual in residuals]) / (sizes - 1)
    # Sampling noise inflates the distance between the means, increasingly so with many features.
    noise = sum(np.vdot(residual, residual) / (len(residual) * (len(residual) - 1)) for residual in residuals)
    # Halves of a Gaussian are 2.7 standard deviations apart, and of a uniform 3.5; add a small-sample margin.
    min_separation = 3.8 + 30 / (sizes.sum() - 2)
    return bool(
        1 - 1.5 * noise > max(variances.mean(), np.average(variances, weights=sizes)) * min_separation**2
    )


def _iter_distances(
    gram: GramOperator, rows: IndexArray, columns: IndexArray
) -> Iterator[tuple[slice, FloatArray]]:
    """Yield (slice of `rows`, feature-space distances to `columns`) in batches."""
    batch_size = max(_MIN_ROW_BATCH_SIZE, _PAIR_BATCH_SIZE // len(columns))
    column_diagonal = gram.diagonal[columns]
    for start in range(0, len(rows), batch_size):
        batch = slice(start, start + batch_size)
        squared_distances = compute_float64_block(gram, rows[batch], columns) * -2
        squared_distances += column_diagonal
        squared_distances += gram.diagonal[rows[batch], None]
        yield batch, np.sqrt(np.abs(squared_distances, out=squared_distances), out=squared_distances)


def find_density_peaks(
    gram: GramOperator, rows: IndexArray, weights: FloatArray, n_peaks: int | None
) -> IndexArray:
    """Return the `n_peaks` rows with the largest density * distance to a denser row, densest first.

    The density of a row is the total weight within the mean pairwise distance. If `n_peaks` is None, it is
    selected from the sorted products.
    """
    mean_distances = np.concatenate(
        [batch_distances @ weights for _, batch_distances in _iter_distances(gram, rows, rows)]
    )
    mean = max(float(weights @ mean_distances), 1e-300)
    density = np.concatenate(
        [(batch_distances < mean) @ weights for _, batch_distances in _iter_distances(gram, rows, rows)]
    )
    order = np.lexsort((np.round(mean_distances / mean, _TIE_DECIMALS), -np.round(density, _TIE_DECIMALS)))
    rows = rows[order]
    density = density[order]
    if n_peaks == 1:
        return rows[:1]
    gaps = np.empty(len(rows))
    positions = np.arange(len(rows))
    for batch, batch_distances in _iter_distances(gram, rows, rows):
        gaps[batch] = batch_distances.min(axis=1, where=positions < positions[batch, None], initial=np.inf)
        if batch.start == 0:
            gaps[0] = batch_distances[0].max()
    products = np.round(density * gaps / mean, _TIE_DECIMALS)
    ranking = np.argsort(-products, kind="stable")
    return rows[np.sort(ranking[: n_peaks or _select_peak_count(products[ranking])])]


def _select_peak_count(products: FloatArray) -> int:
    """Return the number of descending `products` before the last steep drop within the first sqrt(n)."""
    max_peaks = min(math.isqrt(len(products)), len(products) - 1)
    return (
        int(
            np.flatnonzero(products[1 : max_peaks + 1] < _STEEP_DROP_RATIO * products[:max_peaks]).max(
                initial=0
            )
        )
        + 1
    )


def compute_cluster_memberships(
    gram: GramOperator, n_samples: int, centers: IndexArray
) -> tuple[IndexArray, FloatArray]:
    """Return each row's nearest center, and a weight from 1 at the center to 0 at the farthest member."""
    labels = np.empty(n_samples, np.intp)
    distances = np.empty(n_samples)
    for batch, batch_distances in _iter_distances(gram, np.arange(n_samples), centers):
        labels[batch] = batch_distances.argmin(axis=1)
        distances[batch] = batch_distances.min(axis=1)
    labels[centers] = np.arange(len(centers))
    distances[centers] = 0
    max_distances = np.zeros(len(centers))
    np.maximum.at(max_distances, labels, distances)
    weights = 1 - distances / np.maximum(max_distances, 1e-300)[labels]
    weights[weights < 1e-12] = 0
    # With a single nonzero weight, the sphere would degenerate to a point.
    return labels, weights if np.count_nonzero(weights) > 1 else np.ones(n_samples)
