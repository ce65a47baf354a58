"""The minimum-volume covering ellipsoid in a kernel's feature space."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from inlier import _schema as s
from inlier._algorithms.kernels import KernelExpansion, PrecomputedKernelExpansion
from inlier._algorithms.log_det import solve_kernel_log_det
from inlier._algorithms.low_rank import LinearMap, compute_squared_norms
from inlier._algorithms.schema import build_linear_map_codec
from inlier._core.compute import PreparedRows, compute_pairwise, prepare_rows
from inlier._data.samples import (
    WeightedSamples,
    draw_priority_sample,
    make_batch_slices,
    resolve_size_limit,
)
from inlier._data.validation import check_number
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.typing import FloatArray, IndexArray
from inlier.calibration.scorer import FitResult
from inlier.detectors.base import (
    DUAL_FIELDS,
    POSITIVE_NUMBER_CODEC,
    SIZE_LIMIT_CODEC,
    register_detector_schema,
)
from inlier.detectors.docstrings import expand_published_detector_docstring
from inlier.detectors.ellipsoid import build_design_attributes
from inlier.detectors.fitting import FitContext
from inlier.detectors.kernel_base import (
    HYPERPLANE_FIELDS,
    KERNEL_DIAGONAL_FIELDS,
    MIN_ROWS_FOR_HELD_OUT_ESTIMATE,
    HyperplaneScorer,
    KernelDetector,
    compute_upper_bounds,
    get_constant_diagonal,
    has_kernel_diagonal,
    separate_small_kernel_sums,
)

_AUTO_RANK = 1000
_AUTO_SAMPLE_SIZE = 5000
_FOLD_TOLERANCE = 2e-3


@exclude_caches_from_pickle
@dataclass(frozen=True)
class KernelEllipsoidScorer(HyperplaneScorer):
    """The score (|axes k(landmarks, z)|^2 - k(z, z)) / ridge; `kernel_expansion` holds the landmarks."""

    axes: LinearMap
    ridge: float
    kernel_diagonal: float | None  # k(z, z), where it is the same for every z

    @cached_property
    def _prepared_landmarks(self) -> PreparedRows:
        expansion = self.kernel_expansion
        assert isinstance(expansion, KernelExpansion)
        return prepare_rows(expansion.rows, center=expansion.center, scale=expansion.kernel.formula.scale)

    def _compute_landmark_kernel(self, Z: FloatArray) -> FloatArray:
        """Return the kernel between Z and the landmarks, (n_queries, n_landmarks)."""
        if isinstance(self.kernel_expansion, PrecomputedKernelExpansion):
            return Z[:, self.kernel_expansion.column_indices]
        return compute_pairwise(self.kernel_expansion.kernel.formula, Z, self._prepared_landmarks)

    def score(self, Z: FloatArray) -> FloatArray:
        batches = make_batch_slices(len(Z), len(self.axes.matrix))
        squared_norms = np.concatenate(
            [compute_squared_norms(self.axes(self._compute_landmark_kernel(Z[batch]))) for batch in batches]
        )
        if self.kernel_diagonal is not None:
            return (
                (
                    separate_small_kernel_sums(squared_norms)
                    if math.isfinite(self.score_lower_bound)
                    else squared_norms
                )
                - self.kernel_diagonal
            ) / self.ridge
        assert isinstance(self.kernel_expansion, KernelExpansion)
        diagonal = self.kernel_expansion.kernel.compute_diagonal(Z - self.kernel_expansion.center)
        with np.errstate(invalid="ignore", over="ignore"):
            return np.where(diagonal < np.inf, (squared_norms - diagonal) / self.ridge, -np.inf)


@expand_published_detector_docstring
class KernelEllipsoid(KernelDetector):
    """The minimum-volume ellipsoid around the normal rows in a kernel's feature space.

    It maximizes log det(AKA + ridge * I), A = diag(sqrt(a)), with sum(a) = 1 and 0 <= a <= 1 / (nu n). The
    score is minus the squared Mahalanobis distance from the origin of feature space. To free the center, add
    a constant to the kernel: `coef0` does so for the polynomial kernel. A precomputed kernel must have a
    constant diagonal.

    Parameters
    ----------
    $nu
    ridge : float, default=0.003
        The minimum variance in any direction. Lower values fit the rows more tightly.
    rank : int, "auto" or None, default="auto"
        The ellipsoid's axes lie in the span of at most this many landmark rows, which is exact if the support
        rows are no more. "auto" is 1,000, and past 5,000 distinct rows it also fits a sample of that many.
        None is always exact, in time cubic in the support rows.
    $kernel
    tol : float, default=1e-6
        The relative error allowed in the boundary rows' squared distances.
    $reject_rate
    $scale
    $cv
    $n_jobs

    Attributes
    ----------
    $support_
    $rank_
    $sample_size_
    $gamma_
    $attributes

    References
    ----------
    .. [1] A. Dolia, T. De Bie, C. Harris, J. Shawe-Taylor and D. Titterington, "The minimum volume covering
       ellipsoid estimation in kernel-defined feature spaces", ECML, 2006.

    Examples
    --------
    $two_blobs
    >>> inlier.KernelEllipsoid(gamma=0.1).fit(X).predict([[12, 0], [6, 0]]).tolist()
    [1, -1]
    """

    _default_fold_count = 20

    def __init__(
        self,
        *,
        nu: float = 0.1,
        ridge: float = 0.003,
        rank: int | str | None = "auto",
        kernel: str = "rbf",
        gamma: float | str = "scale",
        degree: int = 3,
        coef0: float = 0.0,
        tol: float = 1e-6,
        reject_rate: float | None = 0.05,
        scale: str | None = None,
        cv: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.nu = nu
        self.ridge = ridge
        self.rank = rank
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.tol = tol
        self.reject_rate = reject_rate
        self.scale = scale
        self.cv = cv
        self.n_jobs = n_jobs

    def _fit_scorer(self, rows: WeightedSamples, context: FitContext) -> FitResult:
        nu = check_number("nu", self.nu, 0, 1, brackets="[]")
        ridge = check_number("ridge", self.ridge, 0)
        rank = resolve_size_limit("rank", self.rank, _AUTO_RANK, len(rows), min_size=1)
        kernel = self._fit_kernel(rows, context)
        gram = self._build_gram(kernel, rows, context, precise=True)
        diagonal = get_constant_diagonal(kernel, gram)
        sample, sample_weights = draw_priority_sample(
            rows.weights, _AUTO_SAMPLE_SIZE if self.rank == "auto" else len(rows)
        )
        tolerance = check_number("tol", self.tol, 0)
        initial_weights = None
        if context.is_fold:  # a fold only ranks rows, so a looser tolerance suffices
            tolerance = max(tolerance, _FOLD_TOLERANCE)
        if context.full_model is not None:
            initial_weights = _get_dual_coefficients(context.full_model, rows.first_indices[sample])
        design = solve_kernel_log_det(
            gram, sample, compute_upper_bounds(sample_weights, nu), ridge, rank, tolerance, initial_weights
        )
        basis = design.basis
        landmarks = gram.build_expansion(
            basis.landmark_indices, np.full(len(basis.landmark_indices), 1 / len(basis.landmark_indices))
        )
        floor = -1 / ridge if kernel.is_radial else -math.inf
        boundary = -design.boundary_gradient * (1 + 1e-9)
        scorer = KernelEllipsoidScorer(
            landmarks, boundary, floor, LinearMap(design.compute_axes()), ridge, diagonal
        )

        def compute_held_out_scores() -> FloatArray:
            scores = np.empty(len(rows))
            unsampled = np.delete(np.arange(len(rows)), sample)
            scores[sample] = -design.estimate_held_out_gradient()
            if kernel.is_radial:
                scores[sample] = (
                    separate_small_kernel_sums(np.maximum(1 + ridge * scores[sample], 1e-16)) - 1
                ) / ridge
            if len(unsampled):
                scores[unsampled] = scorer.score(rows.values[unsampled])
            return scores

        def get_fitted_attributes() -> dict[str, Any]:
            sample_size = len(sample) if len(sample) < len(rows) else None
            attributes = build_design_attributes(rows.take(sample), design.weights)
            return attributes | {"rank_": design.rank, "sample_size_": sample_size, "gamma_": kernel.gamma}

        return FitResult(
            scorer,
            compute_held_out_scores if len(rows) >= MIN_ROWS_FOR_HELD_OUT_ESTIMATE else None,
            get_fitted_attributes,
        )


def _get_dual_coefficients(model: KernelEllipsoid, indices: IndexArray) -> FloatArray:
    """Return the fitted model's dual coefficients at `indices` of X; 0 for rows outside the support."""
    return np.asarray(np.bincount(model.support_, model.dual_coef_[0], indices.max() + 1)[indices])


_KERNEL_ELLIPSOID_CODEC = s.record(
    KernelEllipsoidScorer,
    **HYPERPLANE_FIELDS,
    axes=build_linear_map_codec("rank", "terms"),
    ridge=POSITIVE_NUMBER_CODEC,
    **KERNEL_DIAGONAL_FIELDS,
).with_constraint(has_kernel_diagonal, "give the kernel's diagonal")
register_detector_schema(
    KernelEllipsoid,
    1,
    {"ellipsoid": (KernelEllipsoidScorer, _KERNEL_ELLIPSOID_CODEC)},
    **DUAL_FIELDS,
    rank=SIZE_LIMIT_CODEC,
    sample_size=SIZE_LIMIT_CODEC,
    gamma=POSITIVE_NUMBER_CODEC,
)
