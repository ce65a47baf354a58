"""The enhanced one-class SVM, regularized by the within-cluster scatter."""

from dataclasses import replace
from typing import Any

import numpy as np

from inlier._algorithms.clustering import ClusteringResult, find_clusters
from inlier._algorithms.kernels import GramOperator
from inlier._algorithms.low_rank import (
    StructuredGram,
    WithinClusterScatter,
    fit_nystrom_basis,
    fit_within_cluster_scatter,
    resolve_max_rank,
)
from inlier._algorithms.qp import estimate_held_out_gradient
from inlier._data.samples import WeightedSamples
from inlier._data.validation import check_number
from inlier._utils.typing import FloatArray
from inlier.calibration.scorer import FitResult
from inlier.detectors.base import SIZE_LIMIT_CODEC, WARD_FIELDS, register_detector_schema
from inlier.detectors.docstrings import expand_published_detector_docstring
from inlier.detectors.fitting import FitContext
from inlier.detectors.kernel_base import (
    CORRECTED_HYPERPLANE_VARIANTS,
    HYPERPLANE_VARIANTS,
    MIN_ROWS_FOR_HELD_OUT_ESTIMATE,
    SUPPORT_FIELDS,
    CorrectedHyperplaneScorer,
    build_landmark_expansion,
    build_support_attributes,
    compute_upper_bounds,
    get_kernel_lower_bound,
)
from inlier.detectors.ocsvm import OneClassSVM

_RELATIVE_RESIDUAL_TOLERANCE = 0.3


@expand_published_detector_docstring
class EnhancedOneClassSVM(OneClassSVM):
    """One-class support vector machine regularized by the within-cluster scatter.

    It minimizes w'w / 2 + structure * w'Sw / 2 - rho + sum(slack) / (nu n), and scores by w'phi(z). S is the
    sum of the covariances, in feature space, of the Ward clusters. One cluster gives the Mahalanobis
    one-class SVM, and is the only choice with a precomputed kernel.

    Parameters
    ----------
    structure : float, default=100.0
        The weight of S, from 0, which is `OneClassSVM`, to 1e6.
    $n_clusters
    rank : int, "auto" or None, default="auto"
        S is taken on the span of at most this many landmark rows; the kernel itself stays exact. "auto" is
        exact up to 500 distinct rows. None is always exact, Ward's linkage too, in time cubic in the rows.
    $nu
    $kernel
    $solver
    $reject_rate
    $scale
    $cv
    $n_jobs

    Attributes
    ----------
    $clusters_
    $rank_
    $support_
    $support_vectors_
    $gamma_
    $attributes

    References
    ----------
    .. [1] Feng Aimin and Chen Songcan, the enhanced one-class support vector machine (EnOCSVM).
    .. [2] S. Salvador and P. Chan, "Determining the number of clusters/segments in hierarchical
       clustering/segmentation algorithms", ICTAI, 2004.

    Examples
    --------
    $two_blobs
    >>> model = inlier.EnhancedOneClassSVM().fit(X)
    >>> model.n_clusters_, model.predict([[12, 0], [6, 20]]).tolist()
    (2, [1, -1])
    """

    def __init__(
        self,
        *,
        structure: float = 100.0,
        n_clusters: int | str = "auto",
        rank: int | str | None = "auto",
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
        self.structure = structure
        self.n_clusters = n_clusters
        self.rank = rank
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
        structure = check_number("structure", self.structure, 0, 1e6, brackets="[]")
        upper = compute_upper_bounds(rows.weights, check_number("nu", self.nu, 0, 1, brackets="[]"))
        rank = resolve_max_rank(self.rank, len(rows))
        if structure == 0:
            base_result = super()._fit_scorer(rows, context)
            return replace(
                base_result,
                get_fitted_attributes=lambda: (
                    base_result.get_fitted_attributes()
                    | self._find_clusters(rows, context).get_fitted_attributes(rows)
                    | {"rank_": None}
                ),
            )
        kernel = self._fit_kernel(rows, context)
        zeros = np.zeros(len(rows))
        clusters = self._find_clusters(rows, context)
        base_gram = self._build_gram(kernel, rows, context, precise=True)
        # The Nystrom residual of structure * S must be small relative to the identity. The floor of 100 lets
        # a parameter grid reuse one basis.
        tolerance = _RELATIVE_RESIDUAL_TOLERANCE / max(structure, 100) if self.rank == "auto" else 0.0
        scatter = context.warm_start.get_or_compute(_fit_scatter, base_gram, rows, clusters, rank, tolerance)
        gram = context.warm_start.get_or_compute(StructuredGram, base_gram, scatter, structure)
        solution = self._solve_dual(gram, zeros, zeros, upper, context)
        support = solution.support_indices
        alpha = solution.alpha[solution.support_indices]
        correction = build_landmark_expansion(scatter.basis, gram.compute_correction(support, alpha))
        min_gain = 1e-3 * max(solution.boundary_gradient, 1e-12)
        scorer = CorrectedHyperplaneScorer(
            base_gram.build_expansion(support, alpha),
            solution.boundary_gradient,
            get_kernel_lower_bound(kernel),
            correction,
            1.0,
            min_gain,
        )

        def compute_held_out_scores() -> FloatArray:
            scores = gram.estimate_held_out_scores(solution.gradient) + (
                estimate_held_out_gradient(solution) - solution.gradient
            )
            return scorer.apply_lower_bound(scores, np.maximum(solution.gradient, 0))

        def get_fitted_attributes() -> dict[str, Any]:
            attributes = build_support_attributes(rows, kernel, solution) | clusters.get_fitted_attributes(
                rows
            )
            return attributes | {"rank_": scatter.basis.rank}

        return FitResult(
            scorer,
            compute_held_out_scores if len(rows) >= MIN_ROWS_FOR_HELD_OUT_ESTIMATE else None,
            get_fitted_attributes,
        )

    def _find_clusters(self, rows: WeightedSamples, context: FitContext) -> ClusteringResult:
        if self.kernel == "precomputed" and self.n_clusters != 1:
            raise ValueError(
                "Ward clustering requires features: with a precomputed kernel, set n_clusters=1; "
                f"got {self.n_clusters!r}."
            )
        return context.warm_start.get_or_compute(
            find_clusters, rows, self._resolve_auto_parameter("n_clusters", rows, context), self.rank is None
        )


def _fit_scatter(
    gram: GramOperator, rows: WeightedSamples, clusters: ClusteringResult, rank: int, tolerance: float
) -> WithinClusterScatter:
    """Fit the within-cluster scatter S on a Nystrom basis of at most `rank` landmarks."""
    cluster_weights = rows.weights / np.bincount(clusters.labels, rows.weights)[clusters.labels]
    return fit_within_cluster_scatter(
        fit_nystrom_basis(gram, cluster_weights, rank, tolerance), clusters.labels, cluster_weights
    )


register_detector_schema(
    EnhancedOneClassSVM,
    1,
    HYPERPLANE_VARIANTS | CORRECTED_HYPERPLANE_VARIANTS,
    **SUPPORT_FIELDS,
    **WARD_FIELDS,
    rank=SIZE_LIMIT_CODEC,
)
