"""Nyström approximation, covariance whitening, and the within-cluster-scatter metric in feature space.

Nyström coordinates are exact if the landmarks span all rows, so one implementation covers both the exact and
the low-rank form of a method. Landmarks are selected by randomly pivoted Cholesky, which samples rows by
weight times squared distance to the current span (Chen, Epperly, Tropp and Webber).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from inlier._algorithms.kernels import GramOperator
from inlier._core.compute import (
    TERM_PRODUCT,
    PairwiseFormula,
    PreparedRows,
    compute_pairwise,
    get_padded_length,
    prepare_rows,
)
from inlier._data.samples import draw_priority_sample, make_batch_slices, resolve_size_limit
from inlier._data.validation import check_number
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.linalg import compute_inverse_cholesky, compute_pivoted_cholesky, invert_triangular
from inlier._utils.typing import Array, FloatArray, IndexArray

_MIN_CANDIDATE_COUNT = 4000
_PIVOT_BATCH_SIZE = 64
# A row is in the span if its squared residual is below this fraction of its squared norm.
_RANK_TOLERANCE = 1e-11
_MAX_SQUARED_DISTANCE = 1e300
# Coordinates are cached up to this size, and otherwise recomputed for each product.
_MAX_CACHED_ELEMENTS = 8_000_000


@dataclass(frozen=True)
class NystromBasis:
    gram: GramOperator
    landmark_indices: IndexArray
    projection: FloatArray  # coordinates = kernel(rows, landmarks) @ projection
    is_exact: bool

    def compute_coordinates(self, rows: IndexArray) -> FloatArray:
        return np.vstack(
            [
                self.compute_landmark_kernel(rows[batch]) @ self.projection
                for batch in self.make_batches(len(rows))
            ]
        )

    def compute_landmark_kernel(self, rows: IndexArray) -> FloatArray:
        return compute_float64_block(self.gram, rows, self.landmark_indices)

    def make_batches(self, n_samples: int) -> list[slice]:
        return make_batch_slices(n_samples, len(self.landmark_indices))

    @property
    def rank(self) -> int | None:
        """The number of landmarks, or None if the basis is exact."""
        return None if self.is_exact else len(self.landmark_indices)


def compute_float64_block(gram: GramOperator, rows: IndexArray, columns: IndexArray) -> FloatArray:
    return gram.compute_block(rows, columns, use_float64=True)[:, : len(columns)]


def fit_nystrom_basis(
    gram: GramOperator, weights: FloatArray, rank: int, tolerance: float = 0.0
) -> NystromBasis:
    """Select at most `rank` landmarks among the rows of nonzero weight; exact if there are no more rows.

    Selection also stops when the weighted squared distance to the span is at most `tolerance`.
    """
    candidates = np.flatnonzero(weights)
    is_exact = len(candidates) <= rank
    if not is_exact:
        sample_indices, sample_weights = draw_priority_sample(
            weights[candidates], max(_MIN_CANDIDATE_COUNT, 2 * rank)
        )
        candidates = _draw_pivots(
            gram, candidates[sample_indices], sample_weights * weights.sum(), rank, tolerance
        )
    norms = _compute_feature_norms(gram, candidates)
    order, inverse = _factorize_gram(compute_float64_block(gram, candidates, candidates), norms)
    if not len(order):
        raise ValueError("The kernel is 0 on every pair of rows: scale them, or raise gamma.")
    return NystromBasis(gram, candidates[order], inverse, is_exact)


def _compute_feature_norms(gram: GramOperator, rows: IndexArray) -> FloatArray:
    return np.asarray(np.sqrt(np.maximum(gram.diagonal[rows], 1e-300)))


def _factorize_gram(matrix: FloatArray, norms: FloatArray) -> tuple[IndexArray, FloatArray]:
    """Return the pivots that span the Gram `matrix`, and the inverse of their upper Cholesky factor."""
    order, factor = compute_pivoted_cholesky(matrix / norms / norms[:, None], _RANK_TOLERANCE)
    order = order[: len(factor)]
    return order, invert_triangular(factor[:, : len(factor)], lower=False) / norms[order, None]


def _draw_pivots(
    gram: GramOperator, rows: IndexArray, weights: FloatArray, rank: int, tolerance: float
) -> IndexArray:
    """Select at most `rank` of `rows` by blocked randomly pivoted Cholesky. weights : (len(rows),)"""
    rng = np.random.default_rng(0)
    norms = _compute_feature_norms(gram, rows)
    factor = np.empty((rank, len(rows)))
    residuals = gram.diagonal[rows].copy()
    pivots = np.empty(0, np.intp)
    while (n_pivots := len(pivots)) < rank and (not n_pivots or weights @ residuals > tolerance):
        priorities = weights * residuals / rng.exponential(size=len(rows))
        drawn = np.argsort(-priorities)[: min(_PIVOT_BATCH_SIZE, rank - n_pivots)]
        factor_rows = (
            compute_float64_block(gram, rows[drawn], rows) - factor[:n_pivots, drawn].T @ factor[:n_pivots]
        )
        order, inverse = _factorize_gram(factor_rows[:, drawn], norms[drawn])
        if not len(order):
            break
        factor_rows = inverse.T @ factor_rows[order]
        factor[n_pivots : n_pivots + len(order)] = factor_rows
        residuals -= np.einsum("ij,ij->j", factor_rows, factor_rows)
        residuals[residuals < 10 * _RANK_TOLERANCE * norms**2] = 0
        pivots = np.append(pivots, drawn[order])
    return rows[pivots]


@exclude_caches_from_pickle
@dataclass(frozen=True)
class LinearMap:
    """The map x -> matrix @ x. Unlike BLAS, its rounding is independent of the batch."""

    matrix: FloatArray

    @cached_property
    def _prepared_rows(self) -> PreparedRows:
        return prepare_rows(np.asarray(self.matrix, np.float64))

    def __call__(self, rows: FloatArray) -> FloatArray:
        return compute_pairwise(PairwiseFormula(TERM_PRODUCT), rows, self._prepared_rows)


def compute_squared_norms(rows: FloatArray) -> FloatArray:
    return np.asarray(np.einsum("ij,ij->i", rows, rows))


def resolve_max_rank(rank: Any, n_samples: int) -> int:
    """Return the maximum number of landmarks for the `rank` parameter and `n_samples` rows.

    "auto" is exact up to 500 rows, and peaks at 1,000 landmarks for 3,000 rows. It then decreases to 256,
    because the cost is O(n_samples * rank²) and each row has less influence on the covariance.
    """
    automatic = min(max(500, n_samples // 3), max(256, int((3e9 / n_samples) ** 0.5)))
    return resolve_size_limit("rank", rank, automatic, n_samples, min_size=1)


def resolve_ridge(ridge: Any, n_features: int, n_samples: float) -> float:
    """Return the ridge for standardized features. "auto" grows to 1 as n_features approaches n_samples."""
    if ridge == "auto":
        return max(1e-6, min(1.0, n_features / n_samples) ** 4)
    return check_number('ridge, if not "auto",', ridge, 0)


@dataclass(frozen=True)
class Whitener:
    """Maps x to W x, where W'W is the inverse of the covariance.

    With few samples, W x = identity_weight * x + back_projection(projection(x)), a low-rank update.
    """

    projection: LinearMap
    back_projection: LinearMap | None
    identity_weight: float
    log_determinant: float  # of the covariance

    def __call__(self, offsets: FloatArray) -> FloatArray:
        projected = self.projection(offsets)
        return (
            projected
            if self.back_projection is None
            else self.identity_weight * offsets + self.back_projection(projected)
        )

    def compute_squared_distances(self, offsets: FloatArray) -> FloatArray:
        """Return the squared Mahalanobis norms of `offsets` (n_samples, n_features)."""
        return np.fmin(compute_squared_norms(self(offsets)), _MAX_SQUARED_DISTANCE)

    def compute_feature_contributions(self, offsets: FloatArray) -> FloatArray:
        """Return the decrease of each squared norm when it is minimized over one feature at a time."""
        # C order, as after loading a saved model, so that the rounding is identical.
        matrix = np.ascontiguousarray(self.projection.matrix)
        if self.back_projection is not None:
            matrix = self.back_projection.matrix @ matrix + self.identity_weight * np.eye(matrix.shape[1])
        gradients = LinearMap(matrix.T / np.sqrt(compute_squared_norms(matrix.T))[:, None])(self(offsets))
        return np.square(np.clip(gradients, -1e150, 1e150))


def compute_scatter_matrix(
    values: FloatArray, weights: FloatArray, center: FloatArray | float = 0.0
) -> FloatArray:
    """Return the weighted sum of the outer products of `values - center`."""
    total = np.zeros((values.shape[1], values.shape[1]))
    for batch in make_batch_slices(*values.shape):
        offsets = (values[batch] - center) * np.sqrt(weights[batch])[:, None]
        total += offsets.T @ offsets
    return total


def fit_whitener(values: FloatArray, weights: FloatArray, center: FloatArray, ridge: float) -> Whitener:
    """Fit the whitener of the weighted covariance about `center` plus `ridge * I`. `weights` sum to 1."""
    n_features = values.shape[1]
    if 4 * np.count_nonzero(weights) > n_features:
        covariance = compute_scatter_matrix(values, weights, center)
        covariance.flat[:: n_features + 1] += ridge
        root = compute_inverse_cholesky(covariance)
        return Whitener(LinearMap(root), None, 0.0, -2 * float(np.log(root.diagonal()).sum()))
    nonzero = np.flatnonzero(weights)
    _, singular_values, axes = np.linalg.svd(
        (values[nonzero] - center) * np.sqrt(weights[nonzero])[:, None], False
    )
    variances = singular_values**2 + ridge
    log_determinant = float(np.log(variances).sum() + (n_features - len(axes)) * np.log(ridge))
    back_projection = LinearMap(axes.T * (variances**-0.5 - ridge**-0.5))
    return Whitener(LinearMap(axes), back_projection, ridge**-0.5, log_determinant)


def compute_leave_one_out_factor(squared_distances: FloatArray, weight_fractions: FloatArray) -> FloatArray:
    """Return the ratio of each row's leave-one-out squared Mahalanobis distance to its in-sample one.

    This is the Sherman-Morrison formula. `weight_fractions` are the rows' fractions of the total weight.
    """
    return np.asarray(1 / np.maximum(1 - weight_fractions * (1 + squared_distances), 1e-9))


def compute_contributions_by_cluster(
    values: FloatArray, labels: IndexArray, centers: FloatArray, whiteners: list[Whitener]
) -> FloatArray:
    """Return `Whitener.compute_feature_contributions` of each row under its cluster's center and whitener."""
    contributions = np.empty(values.shape)
    for label in np.unique(labels):
        contributions[labels == label] = whiteners[label].compute_feature_contributions(
            values[labels == label] - centers[label]
        )
    return contributions


@dataclass(frozen=True)
class WithinClusterScatter:
    """Eigendecomposition of S, the sum of the cluster covariances, in a Nyström basis."""

    basis: NystromBasis  # rotated to the eigenvectors of S
    variances: FloatArray
    labels: IndexArray
    weight_fractions: FloatArray  # each row's fraction of its cluster's weight
    means: FloatArray

    @cached_property
    def cached_coordinates(self) -> FloatArray | None:
        n_samples = len(self.labels)
        return (
            self.basis.compute_coordinates(np.arange(n_samples))
            if n_samples * len(self.variances) <= _MAX_CACHED_ELEMENTS
            else None
        )

    def get_coordinates(self, rows: IndexArray) -> FloatArray:
        return (
            self.basis.compute_coordinates(rows)
            if self.cached_coordinates is None
            else self.cached_coordinates[rows]
        )

    def project_rows(self, direction: FloatArray, rows: IndexArray | None) -> FloatArray:
        """Return the inner product of each of `rows` (default: all) with `direction`."""
        if self.cached_coordinates is None:
            return self.basis.gram.multiply_vector(
                self.basis.landmark_indices, self.basis.projection @ direction, rows
            )
        return (self.cached_coordinates if rows is None else self.cached_coordinates[rows]) @ direction

    def sum_coordinates(self, rows: IndexArray, weights: FloatArray) -> FloatArray:
        """Return the coordinates of the weighted sum of `rows`."""
        if self.cached_coordinates is None:
            return (
                self.basis.gram.multiply_vector(rows, weights, self.basis.landmark_indices)
                @ self.basis.projection
            )
        return weights @ self.cached_coordinates[rows]


def fit_within_cluster_scatter(
    basis: NystromBasis, labels: IndexArray, weight_fractions: FloatArray
) -> WithinClusterScatter:
    all_indices = np.arange(len(labels))
    rank = len(basis.landmark_indices)
    moments = np.zeros((rank, rank))
    means = np.zeros((labels.max() + 1, rank))
    # Moments about a data point avoid the cancellation of moments about the origin.
    origin = basis.compute_coordinates(all_indices[:1])[0]
    for batch in basis.make_batches(len(labels)):
        offsets = basis.compute_coordinates(all_indices[batch]) - origin
        moments += compute_scatter_matrix(offsets, weight_fractions[batch])
        membership = (weight_fractions[batch], labels[batch], np.arange(len(offsets) + 1))
        means += sparse.csc_array(membership, (len(means), len(offsets))) @ offsets
    variances, axes = np.linalg.eigh(moments - means.T @ means)
    rotated_basis = NystromBasis(basis.gram, basis.landmark_indices, basis.projection @ axes, basis.is_exact)
    return WithinClusterScatter(
        rotated_basis, np.maximum(variances, 0), labels, weight_fractions, (means + origin) @ axes
    )


class StructuredGram:
    """The kernel matrix under the metric (I + structure * S)^-1: the exact one minus a low-rank term."""

    def __init__(self, base_gram: GramOperator, scatter: WithinClusterScatter, structure: float) -> None:
        self.base_gram = base_gram
        self.scatter = scatter
        self.structure = structure
        self.retained_fractions = 1 / (1 + structure * scatter.variances)
        self.removed_fractions = 1 - self.retained_fractions
        self.diagonal = base_gram.diagonal.copy()
        self.leverages = np.empty(len(scatter.labels))
        all_indices = np.arange(len(self.diagonal))
        for batch in scatter.basis.make_batches(len(all_indices)):
            coordinates = scatter.get_coordinates(all_indices[batch])
            self.diagonal[batch] -= np.square(coordinates) @ self.removed_fractions
            coordinates -= scatter.means[scatter.labels[batch]]
            self.leverages[batch] = compute_squared_norms(
                coordinates * np.sqrt(structure * self.retained_fractions)
            )
        shrinkage = float(self.retained_fractions.min())
        self.tolerance_scale = base_gram.tolerance_scale * shrinkage
        self.relative_error = 100 * base_gram.relative_error / shrinkage**0.5

    def compute_correction(self, columns: IndexArray, weights: FloatArray) -> FloatArray:
        """Return the metric's correction to the weighted sum of `columns`, as a vector in the basis."""
        return -self.removed_fractions * self.scatter.sum_coordinates(columns, weights)

    def multiply_vector(
        self, columns: IndexArray, weights: FloatArray, rows: IndexArray | None = None
    ) -> FloatArray:
        base_product = self.base_gram.multiply_vector(columns, weights, rows)
        return base_product + self.scatter.project_rows(self.compute_correction(columns, weights), rows)

    def compute_block(self, rows: IndexArray, columns: IndexArray, use_float64: bool = False) -> Array:
        block = self.base_gram.compute_block(rows, columns, True)
        column_coordinates = self.scatter.get_coordinates(columns)
        row_coordinates = column_coordinates if rows is columns else self.scatter.get_coordinates(rows)
        padded = np.zeros((get_padded_length(len(columns)), len(self.removed_fractions)))
        np.multiply(column_coordinates, self.removed_fractions, out=padded[: len(columns)])
        block -= row_coordinates @ padded.T
        return block

    def estimate_held_out_scores(self, scores: FloatArray) -> FloatArray:
        """Estimate the scores with each row left out of S, which shrinks them toward the cluster mean."""
        labels = self.scatter.labels
        weight_fractions = self.scatter.weight_fractions
        cluster_means = np.bincount(labels, weight_fractions * scores)[labels]
        return np.asarray(
            cluster_means
            + (scores - cluster_means) / np.maximum(1 - weight_fractions * (1 + self.leverages), 1e-3)
        )
