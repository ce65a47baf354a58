"""The one-class support vector machine."""

from typing import Any

import numpy as np

from inlier._algorithms.qp import estimate_held_out_gradient
from inlier._data.samples import WeightedSamples
from inlier._data.validation import check_number
from inlier.calibration.scorer import FitResult
from inlier.detectors.base import register_detector_schema
from inlier.detectors.docstrings import expand_published_detector_docstring
from inlier.detectors.fitting import FitContext
from inlier.detectors.kernel_base import (
    HYPERPLANE_VARIANTS,
    MIN_ROWS_FOR_HELD_OUT_ESTIMATE,
    SUPPORT_FIELDS,
    HyperplaneScorer,
    KernelDetector,
    build_support_attributes,
    compute_upper_bounds,
    get_kernel_lower_bound,
)


@expand_published_detector_docstring
class OneClassSVM(KernelDetector):
    """One-class support vector machine: a plane in feature space between the normal rows and the origin.

    `fit` takes normal rows. `predict` then gives +1 for a normal row and -1 for an anomaly, and a higher
    `score_samples` is more normal. Set `scale="standard"` if the columns have different units.

    It minimizes a'Ka / 2 with sum(a) = 1 and 0 <= a <= 1 / (nu n), and scores by sum(a_i k(x_i, z)). That is
    scikit-learn's score divided by nu n.

    Parameters
    ----------
    $nu
    $kernel
    $solver
    $reject_rate
    $scale
    $cv
    $n_jobs

    Attributes
    ----------
    $support_
    $support_vectors_
    $gamma_
    $attributes

    References
    ----------
    .. [1] B. Schölkopf, J. Platt, J. Shawe-Taylor, A. Smola and R. Williamson, "Estimating the support of a
       high-dimensional distribution", Neural Computation, 2001.

    Examples
    --------
    $one_blob
    >>> model = inlier.OneClassSVM(reject_rate=0.05, scale="standard").fit(X)
    >>> model.predict([[0.5, 0.5], [6, 6]]).tolist()
    [1, -1]
    >>> (model.p_values([[0.5, 0.5], [6, 6]]) < 0.01).tolist()
    [False, True]
    """

    def __init__(
        self,
        *,
        nu: float = 0.1,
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

    def _fit_scorer(self, rows: WeightedSamples, context: FitContext) -> FitResult:
        upper = compute_upper_bounds(rows.weights, check_number("nu", self.nu, 0, 1, brackets="[]"))
        kernel = self._fit_kernel(rows, context)
        zeros = np.zeros(len(rows))
        gram = self._build_gram(kernel, rows, context)
        solution = self._solve_dual(gram, zeros, zeros, upper, context)
        support = solution.support_indices
        scorer = HyperplaneScorer(
            gram.build_expansion(support, solution.alpha[support]),
            solution.boundary_gradient,
            get_kernel_lower_bound(kernel),
        )
        compute_held_out_scores = (
            (lambda: estimate_held_out_gradient(solution))
            if len(rows) >= MIN_ROWS_FOR_HELD_OUT_ESTIMATE
            else None
        )
        return FitResult(
            scorer, compute_held_out_scores, lambda: build_support_attributes(rows, kernel, solution)
        )


register_detector_schema(OneClassSVM, 1, HYPERPLANE_VARIANTS, **SUPPORT_FIELDS)
