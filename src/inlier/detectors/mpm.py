"""The one-class minimax probability machine."""

import math
from typing import Any

import numpy as np

from inlier import _schema as s
from inlier._algorithms.low_rank import (
    NystromBasis,
    compute_scatter_matrix,
    fit_nystrom_basis,
    resolve_max_rank,
)
from inlier._data.samples import WeightedSamples
from inlier._data.validation import check_number
from inlier._utils.linalg import compute_inverse_cholesky
from inlier._utils.typing import FloatArray
from inlier.calibration.scorer import FitResult, Scorer
from inlier.detectors.base import POSITIVE_NUMBER_CODEC, SIZE_LIMIT_CODEC, register_detector_schema
from inlier.detectors.docstrings import expand_published_detector_docstring
from inlier.detectors.fitting import FitContext
from inlier.detectors.kernel_base import (
    CORRECTED_HYPERPLANE_VARIANTS,
    MIN_ROWS_FOR_HELD_OUT_ESTIMATE,
    CorrectedHyperplaneScorer,
    KernelDetector,
    build_landmark_expansion,
    get_kernel_lower_bound,
)


@expand_published_detector_docstring
class OneClassMPM(KernelDetector):
    """One-class minimax probability machine: a hyperplane from the mean and covariance in feature space.

    With mean m and covariance S, the score is m'(S + ridge * I)^-1 phi(z).

    Parameters
    ----------
    coverage : float, default=0.8
        The intrinsic boundary accepts at least this fraction of any distribution with that mean and
        covariance. It is used only with `reject_rate=None`.
    ridge : float, default=0.001
        Added to the covariance. Lower fits the rows more tightly and allows a higher coverage.
    rank : int, "auto" or None, default="auto"
        The mean and covariance are taken on the span of at most this many landmark rows. "auto" is exact up
        to 500 distinct rows. None is always exact, in time cubic in the rows.
    $kernel
    $reject_rate
    $scale
    $cv
    $n_jobs

    Attributes
    ----------
    max_coverage_ : float
        The intrinsic boundary exists only for a `coverage` below this value.
    $rank_
    $gamma_
    $attributes

    References
    ----------
    .. [1] G. Lanckriet, L. El Ghaoui and M. Jordan, "Robust novelty detection with single-class MPM", NIPS,
       2002.

    Examples
    --------
    $one_blob
    >>> model = inlier.OneClassMPM(coverage=0.9, reject_rate=None).fit(X)
    >>> model.predict([[0.5, 0.5], [6, 6]]).tolist()
    [1, -1]
    """

    def __init__(
        self,
        *,
        coverage: float = 0.8,
        ridge: float = 0.001,
        rank: int | str | None = "auto",
        kernel: str = "rbf",
        gamma: float | str = "scale",
        degree: int = 3,
        coef0: float = 0.0,
        reject_rate: float | None = 0.05,
        scale: str | None = None,
        cv: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.coverage = coverage
        self.ridge = ridge
        self.rank = rank
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.reject_rate = reject_rate
        self.scale = scale
        self.cv = cv
        self.n_jobs = n_jobs

    def _fit_scorer(self, rows: WeightedSamples, context: FitContext) -> FitResult:
        check_number("coverage", self.coverage, 0, 1)
        ridge = check_number("ridge", self.ridge, 0)
        rank = resolve_max_rank(self.rank, len(rows))
        kernel = self._fit_kernel(rows, context)
        gram = self._build_gram(kernel, rows, context, precise=True)
        basis = context.warm_start.get_or_compute(fit_nystrom_basis, gram, rows.weights, rank)
        mean, covariance = context.warm_start.get_or_compute(_compute_moments, basis, rows.weights)
        inverse_cholesky = compute_inverse_cholesky(covariance + ridge * np.eye(len(mean)))
        whitened_mean = inverse_cholesky @ mean
        mean_score = float(whitened_mean @ whitened_mean)  # the mean score, at which fold scores are aligned
        landmarks = gram.build_expansion(basis.landmark_indices, np.full(len(mean), 1 / len(mean)))
        correction = build_landmark_expansion(basis, whitened_mean @ inverse_cholesky)
        scorer = CorrectedHyperplaneScorer(
            landmarks, mean_score, get_kernel_lower_bound(kernel), correction, 0.0, 1e-3 * mean_score
        )

        def compute_held_out_scores() -> FloatArray:
            scores = (1 + mean_score) * _compute_leave_one_out_regression(
                basis, rows.weights, inverse_cholesky, whitened_mean
            )
            return scorer.apply_lower_bound(scores, np.full(len(rows), 1e-3))

        attributes = {
            "max_coverage_": mean_score / (1 + mean_score),
            "rank_": basis.rank,
            "gamma_": kernel.gamma,
        }
        return FitResult(
            scorer,
            compute_held_out_scores if len(rows) >= MIN_ROWS_FOR_HELD_OUT_ESTIMATE else None,
            lambda: attributes,
        )

    def _get_intrinsic_boundary(self, scorer: Scorer) -> float | None:
        if not isinstance(scorer, CorrectedHyperplaneScorer):
            return scorer.intrinsic_boundary
        kappa = math.sqrt(self.coverage / (1 - self.coverage))
        zeta = math.sqrt(scorer.boundary_score)
        if zeta <= kappa:
            max_coverage = math.floor(1e4 * zeta**2 / (1 + zeta**2)) / 1e4
            raise ValueError(
                f"coverage={self.coverage:g} is infeasible on these rows: use coverage <= {max_coverage:g}, "
                "or lower ridge or gamma."
            )
        return zeta * (zeta - kappa)


def _compute_moments(basis: NystromBasis, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the weighted mean (rank,) and covariance (rank, rank) of the rows in `basis`."""
    row_indices = np.arange(len(weights))
    rank = len(basis.landmark_indices)
    origin = basis.compute_coordinates(row_indices[:1])[0]
    mean = np.zeros(rank)
    moments = np.zeros((rank, rank))
    for batch in basis.make_batches(len(weights)):
        offsets = basis.compute_coordinates(row_indices[batch]) - origin
        mean += weights[batch] @ offsets
        moments += compute_scatter_matrix(offsets, weights[batch])
    return origin + mean, moments - np.outer(mean, mean)


def _compute_leave_one_out_regression(
    basis: NystromBasis, weights: FloatArray, inverse_cholesky: FloatArray, whitened_mean: FloatArray
) -> FloatArray:
    """Return the exact leave-one-out values, (n_rows,), of the score divided by 1 plus its mean.

    That ratio is a ridge regression of the constant 1. inverse_cholesky : (rank, rank), of the regularized
    covariance; whitened_mean : (rank,).
    """
    scale = 1 + whitened_mean @ whitened_mean
    whitened = basis.projection @ inverse_cholesky.T
    row_indices = np.arange(len(weights))

    def compute_inner_products(left: FloatArray, right: FloatArray) -> FloatArray:
        """Return row-wise inner products of whitened rows under the inverse regularized second moments."""
        return np.asarray(
            np.einsum("ij,ij->i", left, right) - (left @ whitened_mean) * (right @ whitened_mean) / scale
        )

    fitted, leverage_complements = np.empty((2, len(weights)))
    for batch in basis.make_batches(len(weights)):
        coordinates = basis.compute_landmark_kernel(row_indices[batch]) @ whitened
        fitted[batch] = coordinates @ whitened_mean / scale
        leverage_complements[batch] = np.maximum(
            1 - weights[batch] * compute_inner_products(coordinates, coordinates), 1e-9
        )
    residuals = (1 - fitted) / leverage_complements
    if not basis.is_exact:  # a new row adds no basis direction, so also remove each landmark's direction
        landmark_indices = basis.landmark_indices
        overlap = compute_inner_products(basis.compute_landmark_kernel(landmark_indices) @ whitened, whitened)
        slope = (
            whitened @ whitened_mean / scale
            - weights[landmark_indices] * overlap * residuals[landmark_indices]
        )
        residuals[landmark_indices] += (
            overlap
            * slope
            / (
                leverage_complements[landmark_indices] * compute_inner_products(whitened, whitened)
                + weights[landmark_indices] * overlap**2
            )
        )
    return np.asarray(1 - residuals)


register_detector_schema(
    OneClassMPM,
    1,
    CORRECTED_HYPERPLANE_VARIANTS,
    max_coverage=s.number(low=0, high=1),
    rank=SIZE_LIMIT_CODEC,
    gamma=POSITIVE_NUMBER_CODEC,
)
