"""Support vector data description: the smallest sphere around the normal rows in feature space."""

import math
from typing import Any, Self

import numpy as np

from inlier import _schema as s
from inlier._algorithms.kernels import Kernel
from inlier._algorithms.qp import estimate_held_out_gradient
from inlier._data.samples import WeightedSamples
from inlier._data.validation import check_number
from inlier._utils.typing import FloatArray
from inlier.calibration.scorer import FitResult
from inlier.detectors.base import register_detector_schema
from inlier.detectors.docstrings import expand_method_docstring, expand_published_detector_docstring
from inlier.detectors.fitting import FitContext
from inlier.detectors.kernel_base import (
    HYPERSPHERE_VARIANTS,
    MIN_ROWS_FOR_HELD_OUT_ESTIMATE,
    SUPPORT_FIELDS,
    HypersphereScorer,
    KernelDetector,
    build_support_attributes,
    compute_upper_bounds,
    get_constant_diagonal,
    separate_small_kernel_sums,
)


@expand_published_detector_docstring
class SVDD(KernelDetector):
    """Support vector data description: the smallest sphere around the normal rows in feature space.

    It minimizes a'Ka - sum(a_i K_ii) with sum(a) = 1 and 0 <= a <= C, and scores by minus the squared
    distance from the center. A precomputed kernel must have a constant diagonal.

    Parameters
    ----------
    $nu
    C : float or None, default=None
        The bound on each coefficient, at least 1 / n. It overrides `nu`; None is 1 / (nu n).
    $kernel
    $solver
    $reject_rate
    $scale
    $cv
    $n_jobs

    Attributes
    ----------
    $radius_
    $support_
    $support_vectors_
    $gamma_
    $attributes

    References
    ----------
    .. [1] D. Tax and R. Duin, "Support vector data description", Machine Learning, 2004.

    Examples
    --------
    $one_blob
    >>> inlier.SVDD().fit(X).predict([[0.5, 0.5], [6, 6]]).tolist()
    [1, -1]
    """

    def __init__(
        self,
        *,
        nu: float = 0.1,
        C: float | None = None,
        kernel: str = "rbf",
        gamma: float | str = "scale",
        degree: int = 3,
        coef0: float = 0.0,
        tol: float = 1e-3,
        cache_size: float = 200,
        reject_rate: float | None = 0.05,
        scale: str | None = None,
        cv: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.nu = nu
        self.C = C
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.tol = tol
        self.cache_size = cache_size
        self.reject_rate = reject_rate
        self.scale = scale
        self.cv = cv
        self.n_jobs = n_jobs

    @expand_method_docstring
    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None, anomalies: Any = None
    ) -> Self:
        """Fit the sphere to normal rows and any known anomalies.

        Parameters
        ----------
        $training
        anomalies : array-like of shape (n_anomalies, n_features), default=None
            Known anomalies. Their coefficients lie in [-C, 0], which pushes them outside the sphere.

        Returns
        -------
        self
            The fitted detector.
        """
        return self._fit(X, sample_weight, groups, anomalies, y=y)

    def _fit_scorer(self, rows: WeightedSamples, context: FitContext) -> FitResult:
        nu = check_number("nu", self.nu, 0, 1, brackets="[]")
        if self.C is not None:
            nu = 1 / (check_number("C", self.C, 0) * rows.input_count)
            if nu > 1 + 1e-12:
                raise ValueError(
                    f"C={self.C:g} is infeasible: {rows.input_count} rows need C >= {1 / rows.input_count!r}."
                )
        return self._fit_hypersphere(self._fit_kernel(rows, context), rows, min(nu, 1), rows.weights, context)

    def _fit_hypersphere(
        self, kernel: Kernel, rows: WeightedSamples, nu: float, weights: FloatArray, context: FitContext
    ) -> FitResult:
        """Solve the dual with upper bounds `weights / nu`. weights : (n_rows,), summing to 1."""
        gram = self._build_gram(kernel, rows, context, centered=True)
        lower = np.zeros(len(gram.diagonal))
        upper = compute_upper_bounds(weights, nu)
        if rows.anomalies is not None:
            # Negative coefficients let the others exceed 1. The bound stays finite: classes may overlap.
            bound = 1 / max(nu * rows.input_count, 1e-3)
            lower[len(rows) :] = -bound
            upper = np.append(weights * rows.input_count * bound, np.zeros(len(rows.anomalies)))
        diagonal = get_constant_diagonal(kernel, gram)
        linear = -gram.diagonal / 2 if diagonal is None else np.zeros(len(lower))
        solution = self._solve_dual(gram, linear, lower, upper, context)
        support = solution.support_indices
        alpha = solution.alpha
        squared_center_norm = float((alpha * (solution.gradient_lower_bounds - linear)).sum())
        constant = squared_center_norm + (diagonal or 0.0)
        floor = -constant if kernel.is_radial and alpha.min() >= 0 else -math.inf
        boundary = 2 * solution.boundary_gradient - constant - 1e-14 * squared_center_norm
        scorer = HypersphereScorer(
            gram.build_expansion(support, alpha[support]), boundary, floor, squared_center_norm, diagonal
        )

        def compute_held_out_scores() -> FloatArray:
            gradient = estimate_held_out_gradient(solution)[: len(rows)]
            return 2 * (separate_small_kernel_sums(gradient) if math.isfinite(floor) else gradient) - constant

        def get_fitted_attributes() -> dict[str, Any]:
            return build_support_attributes(rows, kernel, solution) | {
                "radius_": math.sqrt(max(-boundary, 0))
            }

        return FitResult(
            scorer,
            compute_held_out_scores if len(rows) >= MIN_ROWS_FOR_HELD_OUT_ESTIMATE else None,
            get_fitted_attributes,
        )


register_detector_schema(SVDD, 1, HYPERSPHERE_VARIANTS, **SUPPORT_FIELDS, radius=s.number(low=0))
