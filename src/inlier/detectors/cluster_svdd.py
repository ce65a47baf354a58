"""SVDD with per-row bounds that decrease with the distance from a density peak."""

from typing import Any

import numpy as np

from inlier import _schema as s
from inlier._algorithms.clustering import (
    compute_cluster_memberships,
    find_density_peaks,
    resolve_cluster_count,
)
from inlier._algorithms.kernels import GramOperator, Kernel
from inlier._data.samples import (
    WeightedSamples,
    draw_priority_sample,
    resolve_size_limit,
)
from inlier._data.validation import check_number, check_option
from inlier._utils.typing import FloatArray, IndexArray
from inlier.calibration.held_out import rescale_fold_scores
from inlier.calibration.scorer import FitResult
from inlier.detectors.base import CLUSTER_LABEL_FIELDS, SIZE_LIMIT_CODEC, register_detector_schema
from inlier.detectors.docstrings import expand_published_detector_docstring
from inlier.detectors.fitting import FitContext
from inlier.detectors.kernel_base import HYPERSPHERE_VARIANTS, SUPPORT_FIELDS
from inlier.detectors.svdd import SVDD

_HIGH_WEIGHT_FRACTION = 0.05


@expand_published_detector_docstring
class ClusterSVDD(SVDD):
    """SVDD in which a row's influence decreases with its distance from a density peak.

    Each coefficient is bounded by C w_i, where the weight w falls from 1 at a center to 0 at the farthest
    row of its cluster.

    Parameters
    ----------
    centers : {"local", "global"}, default="local"
        "local" takes one center at each peak of the density. "global" takes one in all, which discounts any
        second cluster.
    n_clusters : int or "auto", default="auto"
        The number of local centers; "auto" selects the prominent density peaks.
    nu : float, default=0.1
        At most this fraction of the weight w lies outside the sphere, from 0 to 1.
    C : float or None, default=None
        The bound itself, at least 1 / sum(w). It overrides `nu`; None is 1 / (nu sum(w)).
    sample_size : int, "auto" or None, default="auto"
        The centers are selected among at most this many rows; "auto" is 3,000. None uses all rows, in time
        quadratic in the rows. The weights and the sphere always use every row.
    $kernel
    $solver
    $reject_rate
    $scale
    $cv
    $n_jobs

    Attributes
    ----------
    weights_ : ndarray of shape (n_samples,)
        Each training row's w; 0 for a row of sample weight 0.
    labels_ : ndarray of shape (n_samples,)
        The index of each training row's center; -1 for a row of sample weight 0.
    center_indices_ : ndarray of shape (n_clusters_,)
        The centers' indices in X.
    n_clusters_ : int
        The number of centers.
    $sample_size_
    $radius_
    $support_
    $support_vectors_
    $gamma_
    $attributes

    References
    ----------
    .. [1] Wang Zhe, Li Dongdong, Liu Yu and Gao Daqi, patent publication CN105894023. Its legal status was
       not checked.

    Examples
    --------
    $two_blobs
    >>> model = inlier.ClusterSVDD().fit(X)
    >>> model.n_clusters_, model.predict([[12, 0], [6, 20]]).tolist()
    (2, [1, -1])
    """

    _default_fold_count = 20

    def __init__(
        self,
        *,
        centers: str = "local",
        n_clusters: int | str = "auto",
        nu: float = 0.1,
        C: float | None = None,
        sample_size: int | str | None = "auto",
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
        self.centers = centers
        self.n_clusters = n_clusters
        self.nu = nu
        self.C = C
        self.sample_size = sample_size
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
        n_clusters = self._resolve_center_count(rows)
        kernel = self._fit_kernel(rows, context)
        if (inherited := _get_inherited_weights(rows, context)) is not None:
            return self._fit_weighted_sphere(kernel, rows, inherited, context)
        sample_size = max(
            resolve_size_limit("sample_size", self.sample_size, 3000, len(rows)), n_clusters or 0
        )
        gram = self._build_gram(kernel, rows, context, centered=True)
        center_indices, labels, memberships = context.warm_start.get_or_compute(
            _compute_density_weights, gram, rows, sample_size, n_clusters
        )
        sphere = self._fit_weighted_sphere(kernel, rows, memberships, context)

        def get_fitted_attributes() -> dict[str, Any]:
            return sphere.get_fitted_attributes() | {
                "weights_": rows.expand_to_input_rows(memberships, 0),
                "labels_": np.append(labels, -1)[rows.inverse_indices],
                "n_clusters_": len(center_indices),
                "center_indices_": rows.first_indices[center_indices],
                "sample_size_": sample_size if sample_size < len(rows) else None,
            }

        def compute_held_out_scores() -> FloatArray:
            assert sphere.compute_held_out_scores is not None
            scores = sphere.compute_held_out_scores()
            fold_context = FitContext(is_fold=True, full_model=self)
            # The first-order estimate fails for a row that holds a large fraction of the weight: refit.
            for row in np.flatnonzero(
                rows.weights * memberships > _HIGH_WEIGHT_FRACTION * (rows.weights @ memberships)
            ):
                fold_scorer = self._fit_scorer(
                    rows.take(np.delete(np.arange(len(rows)), row)), fold_context
                ).scorer
                fold_score = fold_scorer.score(rows.values[[row]])
                scores[row] = rescale_fold_scores(sphere.scorer, fold_score, fold_scorer)[0]
            return scores

        return FitResult(
            sphere.scorer, sphere.compute_held_out_scores and compute_held_out_scores, get_fitted_attributes
        )

    def _fit_weighted_sphere(
        self, kernel: Kernel, rows: WeightedSamples, memberships: FloatArray, context: FitContext
    ) -> FitResult:
        mean_weight = float(rows.weights @ memberships)
        return self._fit_hypersphere(
            kernel,
            rows,
            self._resolve_nu(rows, mean_weight, context),
            rows.weights * memberships / mean_weight,
            context,
        )

    def _resolve_center_count(self, rows: WeightedSamples) -> int | None:
        check_option("centers", self.centers, ("global", "local"))
        if self.centers == "global":
            return 1
        return resolve_cluster_count("n_clusters", self.n_clusters, rows)

    def _resolve_nu(self, rows: WeightedSamples, mean_weight: float, context: FitContext) -> float:
        # Keep nu positive: nu = 0 would also remove the bound of the rows with weight 0.
        nu = max(check_number("nu", self.nu, 0, 1, brackets="[]"), 1e-200)
        if self.C is None:
            return nu
        min_bound = 1 / (mean_weight * rows.input_count)
        if min_bound > check_number("C", self.C, 0) * (1 + 1e-12) and not context.is_fold:
            raise ValueError(
                f"C={self.C:g} is infeasible: the weights sum to {1 / min_bound:.6g}, "
                f"so use C >= {min_bound!r}."
            )
        return min(min_bound / self.C, 1)  # a fold's weights may sum to slightly less than the full model's


def _get_inherited_weights(rows: WeightedSamples, context: FitContext) -> FloatArray | None:
    """Return the full model's weights w for the rows of a large fold, and None otherwise.

    Clusters of similar density are nearly tied as centers. A fold that selected another center would rank
    them differently, which widens the held-out score distribution and lowers the threshold.
    """
    if not context.can_inherit(rows):
        return None
    weights: FloatArray = context.full_model.weights_[rows.first_indices]
    return weights if np.count_nonzero(weights) > 1 else None


def _compute_density_weights(
    gram: GramOperator, rows: WeightedSamples, sample_size: int, n_clusters: int | None
) -> tuple[IndexArray, IndexArray, FloatArray]:
    """Return the center indices (n_clusters,), and each row's label and weight w, both (n_rows,)."""
    center_indices = find_density_peaks(gram, *draw_priority_sample(rows.weights, sample_size), n_clusters)
    return center_indices, *compute_cluster_memberships(gram, len(rows), center_indices)


register_detector_schema(
    ClusterSVDD,
    1,
    HYPERSPHERE_VARIANTS,
    **SUPPORT_FIELDS,
    **CLUSTER_LABEL_FIELDS,
    radius=s.number(low=0),
    weights=s.floats("rows", low=0),
    center_indices=s.indices("clusters", into="rows"),
    sample_size=SIZE_LIMIT_CODEC,
)
