"""Kernels, kernel expansions, and matrix-free Gram operators for the QP solver.

Gaussian and Laplacian sums are computed in float32 on rows centered at a median row. This is accurate within
a few dozen bandwidths of the center. More distant rows, and nearly constant kernels, use float64.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from inlier._core.compute import (
    FLOAT32_EPSILON,
    TERM_ABSOLUTE_DIFFERENCE,
    TERM_PRODUCT,
    TERM_SQUARED_DIFFERENCE,
    TILE_SIZE,
    TRANSFORM_EXP2_NEGATIVE,
    TRANSFORM_POLYNOMIAL,
    PairwiseFormula,
    PreparedRows,
    center_and_scale_rows,
    compute_pairwise,
    compute_product_form_sums,
    compute_symmetric_sums,
    estimate_median_row,
    get_padded_length,
    prepare_rows,
    sum_kernel,
    take_rows,
)
from inlier._data.samples import get_complement_indices, sum_weights_by_label
from inlier._data.scaling import compute_weighted_moments
from inlier._data.validation import check_count, check_number, check_option
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.parallel import run_parallel_slices
from inlier._utils.typing import Array, FloatArray, IndexArray

KERNEL_NAMES = ("rbf", "laplacian", "poly", "linear", "precomputed")
_KERNEL_ALIASES = {"gaussian": "rbf", "polynomial": "poly"}
_MAX_DEGREE = 100
_MAX_FLOAT32_COORDINATE = 48.0
# float32 terms are flushed to 0 below 2 ** -100, so a smaller sum than this may lack significant terms.
_MIN_FLOAT32_SUM = 2.0**-76
# If a typical kernel value is within this of 1, float32 cannot resolve the differences between values.
_MIN_FLOAT32_EXPONENT = 2e-3
_MIN_SYMMETRIC_ROWS = 1500  # minimum overlap of a product's rows and columns for exploiting symmetry
# The product form of the Gaussian kernel pays from this many features, and operations in a product.
_MIN_PRODUCT_FORM_FEATURES = 8
_MIN_PRODUCT_FORM_OPERATIONS = 1e7
# It applies to columns whose squared norm is within this limit, and within this multiple of the median.
_MAX_PRODUCT_FORM_SQUARED_NORM = 32.0
_MAX_SQUARED_NORM_RATIO = 8.0

KernelSources = list[PreparedRows]  # weighted rows, at most one entry per dtype


@exclude_caches_from_pickle
@dataclass(frozen=True)
class Kernel:
    name: str
    gamma: float = 1.0
    degree: int = 3
    coef0: float = 0.0

    def __post_init__(self) -> None:
        if self.name not in KERNEL_NAMES or not 0 < self.degree <= _MAX_DEGREE:
            raise ValueError(
                f"There is no {self.name} kernel of degree {self.degree}: "
                f"expected a name in {KERNEL_NAMES} and a degree in [1, {_MAX_DEGREE}]."
            )

    @property
    def is_radial(self) -> bool:
        """Whether the kernel decreases from 1 to 0 with distance, and is thus translation invariant."""
        return self.name in ("rbf", "laplacian")

    @cached_property
    def formula(self) -> PairwiseFormula:
        if self.name == "rbf":
            return PairwiseFormula(
                TERM_SQUARED_DIFFERENCE, TRANSFORM_EXP2_NEGATIVE, math.sqrt(self.gamma / math.log(2))
            )
        if self.name == "laplacian":
            return PairwiseFormula(
                TERM_ABSOLUTE_DIFFERENCE, TRANSFORM_EXP2_NEGATIVE, self.gamma / math.log(2)
            )
        if self.name == "poly":
            return PairwiseFormula(
                TERM_PRODUCT, TRANSFORM_POLYNOMIAL, math.sqrt(self.gamma), self.coef0, self.degree
            )
        return PairwiseFormula(TERM_PRODUCT)

    def compute_matrix(self, queries: FloatArray, rows: FloatArray) -> FloatArray:
        """Return the (n_queries, n_rows) kernel matrix in float64."""
        center = rows[0] if self.is_radial else np.zeros(rows.shape[1])
        return compute_pairwise(
            self.formula, queries, prepare_rows(rows, center=center, scale=self.formula.scale)
        )

    def compute_diagonal(self, rows: FloatArray) -> FloatArray:
        """Return k(x, x) for each row x."""
        if self.is_radial:
            return np.ones(len(rows))
        with np.errstate(over="ignore"):
            squares: FloatArray = np.square(rows).sum(axis=1)
            return (self.gamma * squares + self.coef0) ** self.degree if self.name == "poly" else squares


def fit_kernel(
    name: Any, gamma: Any, degree: Any, coef0: Any, values: FloatArray, weights: FloatArray
) -> Kernel:
    """Validate the kernel parameters, and resolve `gamma="scale"` from the weighted `values`."""
    check_option("kernel", name, (*KERNEL_NAMES, *_KERNEL_ALIASES))
    name = _KERNEL_ALIASES.get(name, name)
    if gamma is None or isinstance(gamma, str):
        check_option("gamma, if not a number,", gamma, ("scale", "auto", None))
        gamma = 1 / values.shape[1] if gamma == "auto" else compute_default_gamma(name, values, weights)
    coef0 = check_number("coef0", coef0, 0, brackets="[)")  # a negative coef0 makes the kernel indefinite
    return Kernel(name, check_number("gamma", gamma, 0), check_count("degree", degree), coef0)


def compute_default_gamma(name: str, values: FloatArray, weights: FloatArray) -> float:
    """Return 1 / the sum of the column variances, or of the standard deviations for the Laplacian kernel."""
    variances = compute_weighted_moments(values, weights)[1]
    total_spread = float(np.sqrt(variances).sum() if name == "laplacian" else variances.sum())
    return 1 / total_spread if total_spread > 1e-280 else 1.0


class KernelOperands:
    """Rows centered and scaled for a kernel, converted lazily to float32 and float64."""

    def __init__(self, kernel: Kernel, rows: FloatArray, center: FloatArray, use_float64: bool) -> None:
        self.kernel = kernel
        self.rows = rows
        self.center = center
        self.use_float64 = use_float64 or not kernel.is_radial
        self._scaled_rows_by_itemsize: dict[int, Array] = {}

    def get_scaled_rows(self, itemsize: int) -> Array:
        if itemsize not in self._scaled_rows_by_itemsize:
            dtype = np.float32 if itemsize == 4 else np.float64
            self._scaled_rows_by_itemsize[itemsize] = center_and_scale_rows(
                self.rows, self.center, self.kernel.formula.scale, dtype
            )
        return self._scaled_rows_by_itemsize[itemsize]

    @property
    def scaled_rows(self) -> Array:
        """The scaled rows in the default precision, which applies outside `float64_mask`."""
        return self.get_scaled_rows(8 if self.use_float64 else 4)

    @cached_property
    def float64_mask(self) -> Array | None:
        """Mask of the rows too far from the center for float32, or None if there are none."""
        mask = self._find_rows_beyond(_MAX_FLOAT32_COORDINATE)
        return mask if mask.any() else None

    @cached_property
    def _float64_neighbor_mask(self) -> Array:
        """Mask of the rows whose Gaussian kernel with a `float64_mask` row may exceed the float32 cutoff."""
        return self._find_rows_beyond(_MAX_FLOAT32_COORDINATE - 10)

    def _find_rows_beyond(self, limit: float) -> Array:
        mask = np.zeros(len(self.rows), np.bool_)
        scaled = self.get_scaled_rows(4)

        def mark_slice(start: int, stop: int) -> None:
            batch = scaled[start:stop]
            if not -limit <= batch.min() <= batch.max() <= limit:
                mask[start + np.flatnonzero(np.abs(batch) > limit) // scaled.shape[1]] = True

        run_parallel_slices(mark_slice, len(scaled), 10 * scaled.shape[1])
        return mask

    def prepare_sources(self, indices: IndexArray, weights: FloatArray) -> KernelSources:
        """Prepare `rows[indices]` with their `weights` for `compute_sums`."""
        if self.kernel.name == "linear":  # the sum reduces to one inner product
            return [prepare_rows((weights @ self.get_scaled_rows(8)[indices])[None], weights=np.ones(1))]
        if self.use_float64 or self.float64_mask is None:
            return [prepare_rows(self.scaled_rows, indices, weights=weights)]
        is_far = self.float64_mask[indices]
        return [
            prepare_rows(self.get_scaled_rows(itemsize), indices[mask], weights=weights[mask])
            for itemsize, mask in ((4, ~is_far), (8, is_far))
            if mask.any()
        ]

    def compute_sums(self, sources: KernelSources, indices: IndexArray | None = None) -> FloatArray:
        """Return the weighted kernel sum over `sources` for `rows[indices]` (default: all rows)."""
        first, *others = (self._sum_source(source, indices) for source in sources)
        return first + others[0] if others else first

    def _sum_source(self, source: PreparedRows, indices: IndexArray | None) -> FloatArray:
        formula = self.kernel.formula
        itemsize = source.dtype.itemsize
        if self.use_float64 or itemsize == 4 or self.kernel.name != "rbf":
            return sum_kernel(formula, self.get_scaled_rows(itemsize), source, query_indices=indices)
        indices = np.arange(len(self.rows)) if indices is None else indices
        sums = np.zeros(len(indices))
        affected = self._float64_neighbor_mask[indices].nonzero()[0]
        if len(affected):
            queries = center_and_scale_rows(
                self.rows[indices[affected]], self.center, formula.scale, np.float64
            )
            sums[affected] = sum_kernel(formula, queries, source)
        return sums

    def compute_matrix(self, indices: IndexArray, columns: IndexArray, use_float64: bool = False) -> Array:
        """Return the kernel matrix of `rows[indices]` and `rows[columns]`, with padded columns."""
        if use_float64 and not self.use_float64 and 4 * (len(indices) + len(columns)) < len(self.rows):
            subset = KernelOperands(
                self.kernel, take_rows(self.rows, np.concatenate([indices, columns])), self.center, True
            )
            return subset.compute_matrix(np.arange(len(indices)), np.arange(len(columns)) + len(indices))
        scaled = self.get_scaled_rows(8 if use_float64 or self.use_float64 else 4)
        matrix = compute_pairwise(
            self.kernel.formula, scaled, prepare_rows(scaled, columns), query_indices=indices, padded=True
        )
        if scaled.itemsize == 4 and self.float64_mask is not None:
            far_rows = np.flatnonzero(self.float64_mask[indices])
            far_columns = np.flatnonzero(self.float64_mask[columns])
            if len(far_rows) and len(far_columns):
                far_block = self.compute_matrix(indices[far_rows], columns[far_columns], True)
                matrix[np.ix_(far_rows, far_columns)] = far_block[:, : len(far_columns)]
        return matrix


@exclude_caches_from_pickle
@dataclass(frozen=True)
class KernelExpansion:
    """The function z -> sum of weights[i] * k(rows[i] - center, z - center)."""

    kernel: Kernel
    rows: FloatArray
    weights: FloatArray
    center: FloatArray
    use_float64: bool = False

    def _prepare_sources(self, use_float64: bool) -> KernelSources:
        operands = KernelOperands(self.kernel, self.rows, self.center, use_float64)
        return operands.prepare_sources(np.arange(len(self.rows)), self.weights)

    @cached_property
    def _sources(self) -> KernelSources:
        return self._prepare_sources(self.use_float64)

    @cached_property
    def _float64_sources(self) -> KernelSources:
        return self._prepare_sources(True)

    def __call__(self, queries: FloatArray) -> FloatArray:
        operands = KernelOperands(self.kernel, queries, self.center, self.use_float64)
        sums = operands.compute_sums(self._sources)
        if not operands.use_float64 and np.abs(sums).min() < _MIN_FLOAT32_SUM:
            underflowed = np.flatnonzero(np.abs(sums) < _MIN_FLOAT32_SUM)
            sums[underflowed] = KernelOperands(
                self.kernel, queries[underflowed], self.center, True
            ).compute_sums(self._float64_sources)
        return sums


@dataclass(frozen=True)
class PrecomputedKernelExpansion:
    """A kernel expansion whose queries are rows of precomputed kernel values."""

    column_indices: IndexArray
    weights: FloatArray

    def __call__(self, queries: FloatArray) -> FloatArray:
        return np.asarray((queries[:, self.column_indices] * self.weights).sum(axis=1))


class GramOperator(Protocol):
    """A positive semidefinite matrix Q, accessed only through products and blocks."""

    diagonal: FloatArray
    tolerance_scale: float  # typical difference between entries; tolerances are relative to it
    relative_error: float  # relative error of a product

    def multiply_vector(
        self, columns: IndexArray, weights: FloatArray, rows: IndexArray | None = None
    ) -> FloatArray:
        """Return `Q[rows, columns] @ weights` (default: all rows). The indices must be unique."""

    def compute_block(self, rows: IndexArray, columns: IndexArray, use_float64: bool = False) -> Array:
        """Return `Q[rows, columns]`, contiguous and padded with finite values to a multiple of 64 columns."""


class KernelGram:
    """The kernel matrix of `rows`. With `centered`, a linear kernel is centered at the median row."""

    def __init__(
        self, kernel: Kernel, rows: FloatArray, *, use_float64: bool = False, centered: bool = False
    ) -> None:
        is_centered = kernel.is_radial or (centered and kernel.name == "linear")
        center = estimate_median_row(rows) if is_centered else np.zeros(rows.shape[1])
        if kernel.is_radial:
            self.diagonal = np.ones(len(rows))
            offsets = np.abs(rows[:33] - center) * kernel.formula.scale
            exponents = (
                offsets
                if kernel.formula.term_type == TERM_ABSOLUTE_DIFFERENCE
                else np.minimum(offsets, 1) ** 2
            ).sum(axis=1)
            median_exponent = float(np.sort(exponents)[len(exponents) // 2])
            self.tolerance_scale = min(1.0, max(1e-8, median_exponent / _MIN_FLOAT32_EXPONENT))
            use_float64 = use_float64 or median_exponent < _MIN_FLOAT32_EXPONENT
        else:
            self.diagonal = kernel.compute_diagonal(rows - center if is_centered else rows)
            if not self.diagonal.max() < 1e280:
                raise ValueError(
                    f"The {kernel.name} kernel overflows on these rows: scale them, or lower gamma."
                )
            self.tolerance_scale = _estimate_tolerance_scale(
                self.diagonal, kernel.compute_matrix(rows[:33] - center, rows[:1] - center)
            )
        self.operands = KernelOperands(kernel, rows, center, use_float64)
        if (
            not self.operands.use_float64
            and self.operands.float64_mask is not None
            and self.operands.float64_mask.mean() > 0.25
        ):
            self.operands.use_float64 = True
        self.relative_error = 1e-13 if self.operands.use_float64 else 1e-6
        self._squared_norms: Array | None = None
        if (
            kernel.name == "rbf"
            and not self.operands.use_float64
            and rows.shape[1] >= _MIN_PRODUCT_FORM_FEATURES
            and len(rows) * rows.size >= 10 * _MIN_PRODUCT_FORM_OPERATIONS
        ):
            self._enable_product_form()

    def _enable_product_form(self) -> None:
        scaled = self.operands.scaled_rows
        with np.errstate(over="ignore"):
            squared_norms = self._squared_norms = np.einsum("ij,ij->i", scaled, scaled)
        limit = min(_MAX_SQUARED_NORM_RATIO * np.median(squared_norms[:33]), _MAX_PRODUCT_FORM_SQUARED_NORM)
        self._max_squared_norm = float(min(limit, squared_norms.max()))
        # The roundings of the partial sums, which reach the squared norm, add up as independent errors.
        rounding_error = FLOAT32_EPSILON / 2 * self._max_squared_norm * math.sqrt(scaled.shape[1])
        self.relative_error = max(self.relative_error, rounding_error)

    def multiply_vector(
        self, columns: IndexArray, weights: FloatArray, rows: IndexArray | None = None
    ) -> FloatArray:
        rows = np.arange(len(self.diagonal)) if rows is None else rows
        column_cost = len(rows) * len(self.operands.center)
        if self._squared_norms is not None and len(columns) * column_cost >= _MIN_PRODUCT_FORM_OPERATIONS:
            is_near = self._squared_norms[columns] <= self._max_squared_norm
            if is_near.all():
                return self._multiply_columns(columns, weights, rows, self._squared_norms)
            if np.count_nonzero(is_near) > max(0.75 * len(columns), 2 * TILE_SIZE):
                near_sums = self._multiply_columns(
                    columns[is_near], weights[is_near], rows, self._squared_norms
                )
                return near_sums + self._multiply_columns(columns[~is_near], weights[~is_near], rows, None)
        return self._multiply_columns(columns, weights, rows, None)

    def _multiply_columns(
        self, columns: IndexArray, weights: FloatArray, rows: IndexArray, squared_norms: Array | None
    ) -> FloatArray:
        """Multiply in the product form if `squared_norms` is given, and exploit symmetry where it pays."""
        operands = self.operands

        def sum_columns(subset: Array | slice, indices: IndexArray) -> FloatArray:
            if squared_norms is None:
                return operands.compute_sums(
                    operands.prepare_sources(columns[subset], weights[subset]), indices
                )
            return compute_product_form_sums(
                operands.scaled_rows, squared_norms, columns[subset], weights[subset], indices
            )

        if min(len(columns), len(rows)) < _MIN_SYMMETRIC_ROWS or operands.kernel.name == "linear":
            return sum_columns(slice(None), rows)
        row_positions = np.full(len(self.diagonal), -1)
        row_positions[rows] = np.arange(len(rows))
        is_shared = row_positions[columns] >= 0
        if not operands.use_float64 and operands.float64_mask is not None:
            is_shared &= ~operands.float64_mask[columns]
        if np.count_nonzero(is_shared) < _MIN_SYMMETRIC_ROWS:
            return sum_columns(slice(None), rows)
        shared = columns[is_shared]
        sums = np.empty(len(rows))
        unshared = get_complement_indices(len(rows), row_positions[shared])
        sums[unshared] = sum_columns(slice(None), rows[unshared])
        sums[row_positions[shared]] = compute_symmetric_sums(
            operands.kernel.formula, operands.scaled_rows, shared, weights[is_shared], squared_norms
        )
        if not is_shared.all():
            sums[row_positions[shared]] += sum_columns(~is_shared, shared)
        return sums

    def compute_block(self, rows: IndexArray, columns: IndexArray, use_float64: bool = False) -> Array:
        return self.operands.compute_matrix(rows, columns, use_float64)

    def build_expansion(self, columns: IndexArray, weights: FloatArray) -> KernelExpansion:
        """Return `Q[:, columns] @ weights` as a function of new rows."""
        operands = self.operands
        return KernelExpansion(
            operands.kernel, take_rows(operands.rows, columns), weights, operands.center, operands.use_float64
        )


class PrecomputedGram:
    """A Gram matrix in memory. `column_indices` locates its columns in the kernel rows to be scored."""

    relative_error = 1e-13

    def __init__(self, matrix: FloatArray, column_indices: IndexArray | None = None) -> None:
        self.matrix = matrix
        self.diagonal = matrix.diagonal().copy()
        self.column_indices = np.arange(len(matrix)) if column_indices is None else column_indices
        self.tolerance_scale = _estimate_tolerance_scale(self.diagonal, matrix[:33, :1])

    def multiply_vector(
        self, columns: IndexArray, weights: FloatArray, rows: IndexArray | None = None
    ) -> FloatArray:
        if rows is not None and 4 * len(rows) < len(self.matrix):
            return self.matrix[np.ix_(rows, columns)] @ weights
        if 4 * len(columns) < len(self.matrix):
            product = weights @ self.matrix[columns]
        else:  # faster than copying most of the matrix
            product = sum_weights_by_label(columns, weights, len(self.matrix)) @ self.matrix
        return product if rows is None else product[rows]

    def compute_block(self, rows: IndexArray, columns: IndexArray, use_float64: bool = False) -> Array:
        padded = np.zeros(get_padded_length(len(columns)), np.intp)
        padded[: len(columns)] = columns
        return np.ascontiguousarray(self.matrix[np.ix_(rows, padded)])

    def build_expansion(self, columns: IndexArray, weights: FloatArray) -> PrecomputedKernelExpansion:
        return PrecomputedKernelExpansion(self.column_indices[columns], weights)


def _estimate_tolerance_scale(diagonal: FloatArray, first_column: FloatArray) -> float:
    """Return 0.1 times the median squared feature-space distance, bounded below by float64 resolution."""
    sample_diagonal = diagonal[: len(first_column)]
    median_squared_distance = float(np.median(sample_diagonal + sample_diagonal[0] - 2 * first_column[:, 0]))
    return max(median_squared_distance / 10, 1e-8 * float(np.median(sample_diagonal)), 1e-290)
