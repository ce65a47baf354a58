"""The base class, scorers and codecs shared by the kernel detectors."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from inlier import _schema as s
from inlier._algorithms import qp
from inlier._algorithms.kernels import (
    GramOperator,
    Kernel,
    KernelExpansion,
    KernelGram,
    PrecomputedGram,
    PrecomputedKernelExpansion,
    fit_kernel,
)
from inlier._algorithms.low_rank import NystromBasis
from inlier._algorithms.neighbor_index import DistanceMetric, NeighborIndex
from inlier._algorithms.qp import solve_along_path
from inlier._algorithms.schema import build_kernel_expansion_codec
from inlier._core.compute import take_rows
from inlier._data.samples import WeightedSamples
from inlier._data.scaling import find_constant_columns
from inlier._data.validation import check_number
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.typing import FloatArray
from inlier.calibration.held_out import SCORE_FLOOR_CODEC
from inlier.calibration.scorer import RowTransformer, Scorer, explain_by_substitution
from inlier.detectors.base import DUAL_FIELDS, POSITIVE_NUMBER_CODEC, Detector
from inlier.detectors.fitting import FitContext

# From this row count, held-out scores are estimated from the solution instead of by refitting.
MIN_ROWS_FOR_HELD_OUT_ESTIMATE = 1000


def separate_small_kernel_sums(sums: FloatArray) -> FloatArray:
    """Add under 1e-9 to radial kernel sums, so that tiny sums keep their order when a constant is added."""
    with np.errstate(divide="ignore"):
        return np.asarray(sums + 2.5e-10 / (1 + np.abs(np.log(np.maximum(sums, 0)))))


@exclude_caches_from_pickle
@dataclass(frozen=True)
class HyperplaneScorer(Scorer):
    """The score sum(a_i k(x_i, z))."""

    kernel_expansion: KernelExpansion | PrecomputedKernelExpansion
    boundary_score: float
    score_lower_bound: float

    @property
    def score_floor(self) -> float:
        return self.score_lower_bound

    @property
    def intrinsic_boundary(self) -> float:
        return self.boundary_score

    def score(self, Z: FloatArray) -> FloatArray:
        return self.kernel_expansion(Z)

    def find_constants(self) -> FloatArray | None:
        if not isinstance(self.kernel_expansion, KernelExpansion):
            return None
        return find_constant_columns(self._get_normal_support_rows())

    def _get_normal_support_rows(self) -> FloatArray:
        """Return the support vectors except known anomalies, which have negative weights."""
        assert isinstance(self.kernel_expansion, KernelExpansion)
        is_normal = self.kernel_expansion.weights > 0
        return self.kernel_expansion.rows if is_normal.all() else self.kernel_expansion.rows[is_normal]

    @cached_property
    def _support_index(self) -> NeighborIndex:
        assert isinstance(self.kernel_expansion, KernelExpansion)
        name = "manhattan" if self.kernel_expansion.kernel.name == "laplacian" else "euclidean"
        return NeighborIndex(DistanceMetric(name), self._get_normal_support_rows())

    def explain(self, Z: FloatArray) -> FloatArray:
        expansion = self.kernel_expansion
        if not isinstance(expansion, KernelExpansion):
            raise ValueError('explain requires features; got kernel="precomputed".')
        if not expansion.kernel.is_radial:
            return explain_by_substitution(self.score, Z, expansion.weights @ expansion.rows)
        # The score saturates far from the data, so decompose the exponent of the nearest support vectors.
        distances, neighbors = self._support_index.find_neighbors(Z, min(5, len(self._support_index.rows)))
        exponents = expansion.kernel.gamma * (distances**2 if expansion.kernel.name == "rbf" else distances)
        return self._support_index.compute_feature_contributions(Z, neighbors, exponents / distances.shape[1])


@dataclass(frozen=True)
class HypersphereScorer(HyperplaneScorer):
    """The negative squared distance from the center sum(a_i phi(x_i))."""

    squared_center_norm: float
    kernel_diagonal: float | None  # k(z, z), where it is the same for every z

    def score(self, Z: FloatArray) -> FloatArray:
        sums = self.kernel_expansion(Z)
        if self.kernel_diagonal is not None:
            return 2 * (
                separate_small_kernel_sums(sums) if math.isfinite(self.score_lower_bound) else sums
            ) - (self.kernel_diagonal + self.squared_center_norm)
        assert isinstance(self.kernel_expansion, KernelExpansion)
        diagonal = self.kernel_expansion.kernel.compute_diagonal(Z - self.kernel_expansion.center)
        with np.errstate(invalid="ignore"):
            return np.where(diagonal < np.inf, 2 * sums - diagonal - self.squared_center_norm, -np.inf)


@dataclass(frozen=True)
class CorrectedHyperplaneScorer(HyperplaneScorer):
    """The score `gain * kernel_expansion + correction`, where `correction` is an expansion on landmarks.

    With a radial kernel it tends to 0 at infinity but can be negative at intermediate distances. Such rows
    would rank below the farthest ones, so the score is bounded below by `min_gain * kernel_expansion`.
    """

    correction: KernelExpansion | PrecomputedKernelExpansion
    gain: float
    min_gain: float

    def score(self, Z: FloatArray) -> FloatArray:
        sums = self.kernel_expansion(Z)
        return self.apply_lower_bound(self.gain * sums + self.correction(Z), sums)

    def apply_lower_bound(self, scores: FloatArray, sums: FloatArray) -> FloatArray:
        return np.maximum(scores, self.min_gain * sums) if math.isfinite(self.score_lower_bound) else scores


class KernelDetector(Detector):
    """Base class of the detectors that operate on a Gram matrix."""

    kernel: str
    gamma: float | str
    degree: int
    coef0: float
    tol: float
    cache_size: float

    _default_fold_count = 10

    def _fit_scaler(self, rows: WeightedSamples, context: FitContext) -> RowTransformer | None:
        if self.kernel == "precomputed":
            if self.scale is not None:
                raise ValueError(
                    f"A precomputed kernel cannot be scaled: expected scale=None, got {self.scale!r}."
                )
            if rows.inverse_indices is not None and len(rows.inverse_indices) != rows.values.shape[1]:
                shape = len(rows.inverse_indices), rows.values.shape[1]
                raise ValueError(f"A precomputed kernel must be a square matrix; got shape {shape}.")
        return super()._fit_scaler(rows, context)

    def _fit_kernel(self, rows: WeightedSamples, context: FitContext) -> Kernel:
        settings = self.kernel, self.gamma, self.degree, self.coef0
        return context.warm_start.get_or_compute(fit_kernel, *settings, rows.values, rows.weights)

    def _build_gram(
        self,
        kernel: Kernel,
        rows: WeightedSamples,
        context: FitContext,
        *,
        centered: bool = False,
        precise: bool = False,
    ) -> KernelGram | PrecomputedGram:
        """Build the Gram operator of `rows`, followed by their known anomalies if there are any."""
        if kernel.name != "precomputed":
            precise = precise or check_number("tol", self.tol, 0) < 1e-4
            return context.warm_start.get_or_compute(_build_kernel_gram, kernel, rows, precise, centered)
        if rows.anomalies is not None:
            raise ValueError("Known anomalies require rows of features; got a precomputed kernel.")
        matrix = rows.values.take(rows.first_indices, axis=1)
        corner = matrix[:256, :256]
        if not np.allclose(corner, corner.T, atol=1e-5 * np.abs(corner).max()):
            raise ValueError("A precomputed kernel must be a symmetric matrix.")
        return PrecomputedGram(matrix, rows.first_indices)

    def _solve_dual(
        self,
        gram: GramOperator,
        linear: FloatArray,
        lower: FloatArray,
        upper: FloatArray,
        context: FitContext,
    ) -> qp.QPSolution:
        """Solve the dual QP. linear, lower, upper : (n_variables,), the linear term and the box bounds."""
        # LIBSVM's tolerance is on a scale where a typical upper bound is 1.
        typical_bound = float(upper.sum()) / len(upper)
        tolerance = max(check_number("tol", self.tol, 0) * min(typical_bound, 3e-3), 1e-14)
        polish_factor = max(1.0, min(typical_bound, 3e-3) / 1.5e-4)
        problem = qp.QPProblem(gram, linear, lower, upper)
        cache_size = check_number("cache_size", self.cache_size, 0)
        return context.warm_start.resume_solver(
            solve_along_path, problem, tolerance * gram.tolerance_scale, cache_size, polish_factor
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags


def _build_kernel_gram(kernel: Kernel, rows: WeightedSamples, precise: bool, centered: bool) -> KernelGram:
    values = rows.values if rows.anomalies is None else np.vstack([rows.values, rows.anomalies])
    return KernelGram(kernel, values, use_float64=precise, centered=centered)


def compute_upper_bounds(weights: FloatArray, nu: float) -> FloatArray:
    """Return `weights / nu`. No variable exceeds 1, so a bound of 2 gives the hard margin, nu = 0."""
    return np.minimum(weights / nu, 2.0) if nu > 1e-300 else np.full(len(weights), 2.0)


def build_support_attributes(
    rows: WeightedSamples, kernel: Kernel, solution: qp.QPSolution
) -> dict[str, Any]:
    """Return `support_` (indices in X), `dual_coef_`, `support_vectors_` (scaled) and `gamma_`."""
    support = np.flatnonzero(solution.alpha[: len(rows)])
    support = support[rows.first_indices[support].argsort()]
    return {
        "support_": rows.first_indices[support],
        "dual_coef_": solution.alpha[None, support],
        "support_vectors_": take_rows(rows.values, support),
        "gamma_": kernel.gamma,
    }


def build_landmark_expansion(
    basis: NystromBasis, direction: FloatArray
) -> KernelExpansion | PrecomputedKernelExpansion:
    """Express the inner product with `direction`, (rank,), as an expansion; in float64, as terms cancel."""
    gram = basis.gram
    weights = basis.projection @ direction
    assert isinstance(gram, (KernelGram, PrecomputedGram))
    expansion = gram.build_expansion(basis.landmark_indices, weights)
    if isinstance(expansion, KernelExpansion):
        return KernelExpansion(expansion.kernel, expansion.rows, weights, expansion.center, use_float64=True)
    return expansion


def get_kernel_lower_bound(kernel: Kernel) -> float:
    return 0.0 if kernel.is_radial else -math.inf


def get_constant_diagonal(kernel: Kernel, gram: GramOperator) -> float | None:
    """Return k(z, z) for a radial or precomputed kernel, and None for a kernel whose diagonal varies."""
    if not kernel.is_radial and kernel.name != "precomputed":
        return None
    diagonal = float(gram.diagonal[0])
    if np.ptp(gram.diagonal) > 1e-6 * abs(diagonal):
        raise ValueError(
            "Scoring requires k(z, z), so a precomputed kernel must have a constant diagonal; got values "
            f"from {gram.diagonal.min():g} to {gram.diagonal.max():g}."
        )
    return diagonal


def has_kernel_diagonal(scorer: Any) -> bool:
    return scorer.kernel_diagonal is not None or isinstance(scorer.kernel_expansion, KernelExpansion)


HYPERPLANE_FIELDS = {
    "terms": build_kernel_expansion_codec("terms")
    .with_constraint(lambda terms: terms.weights.max() > 0, "have a weight above 0")
    .with_attribute("kernel_expansion"),
    "boundary": s.number().with_attribute("boundary_score"),
    "floor": SCORE_FLOOR_CODEC.with_attribute("score_lower_bound"),
}
KERNEL_DIAGONAL_FIELDS = {"diagonal": s.optional(s.number()).with_attribute("kernel_diagonal")}
_HYPERSPHERE_CODEC = s.record(
    HypersphereScorer,
    **HYPERPLANE_FIELDS,
    squared_centre=s.number().with_attribute("squared_center_norm"),
    **KERNEL_DIAGONAL_FIELDS,
)
HYPERSPHERE_VARIANTS = {
    "sphere": (
        HypersphereScorer,
        _HYPERSPHERE_CODEC.with_constraint(has_kernel_diagonal, "give the kernel's diagonal"),
    )
}
HYPERPLANE_VARIANTS = {"plane": (HyperplaneScorer, s.record(HyperplaneScorer, **HYPERPLANE_FIELDS))}
_CORRECTED_HYPERPLANE_CODEC = s.record(
    CorrectedHyperplaneScorer,
    **HYPERPLANE_FIELDS,
    correction=build_kernel_expansion_codec("landmarks"),
    gain=s.number(low=0),
    least_gain=s.number(low=0).with_attribute("min_gain"),
)
CORRECTED_HYPERPLANE_VARIANTS = {"corrected_plane": (CorrectedHyperplaneScorer, _CORRECTED_HYPERPLANE_CODEC)}
SUPPORT_FIELDS = DUAL_FIELDS | {
    "support_vectors": s.floats("support", "features"),
    "gamma": POSITIVE_NUMBER_CODEC,
}
