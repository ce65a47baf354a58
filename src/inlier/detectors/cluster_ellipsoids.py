"""One ellipsoid around each Ward cluster."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from inlier import _schema as s
from inlier._algorithms import qp
from inlier._algorithms.clustering import compute_cluster_means, find_clusters
from inlier._algorithms.kernels import Kernel, KernelGram
from inlier._algorithms.low_rank import (
    Whitener,
    compute_contributions_by_cluster,
    compute_leave_one_out_factor,
    compute_squared_norms,
    fit_whitener,
    resolve_ridge,
)
from inlier._algorithms.qp import estimate_held_out_gradient
from inlier._data.samples import WeightedSamples
from inlier._data.scaling import SCALER_CODEC, Scaler, compute_weighted_moments, fit_scaler
from inlier._data.validation import check_number
from inlier._utils.typing import FloatArray
from inlier.calibration.scorer import FitResult, Scorer
from inlier.detectors.base import (
    CENTERS_CODEC,
    RADII_CODEC,
    WARD_FIELDS,
    WHITENERS_CODEC,
    Detector,
    register_detector_schema,
)
from inlier.detectors.docstrings import expand_published_detector_docstring
from inlier.detectors.fitting import FitContext
from inlier.detectors.kernel_base import MIN_ROWS_FOR_HELD_OUT_ESTIMATE, compute_upper_bounds


@dataclass(frozen=True)
class EllipsoidUnionScorer(Scorer):
    """The negative minimum, over clusters, of the Mahalanobis distance divided by the cluster's radius."""

    scaler: Scaler
    centers: FloatArray
    whiteners: list[Whitener]
    radii: FloatArray

    @property
    def intrinsic_boundary(self) -> float:
        return -1.0

    def compute_relative_distances(self, values: FloatArray) -> FloatArray:
        """Return the distances in units of each cluster's radius, of shape (n_clusters, n_samples)."""
        squared_distances = [
            whitener.compute_squared_distances(values - center)
            for center, whitener in zip(self.centers, self.whiteners, strict=True)
        ]
        return np.asarray(np.sqrt(squared_distances) / self.radii[:, None])

    def find_constants(self) -> FloatArray:
        return self.scaler.find_constants(self.centers)

    def score(self, Z: FloatArray) -> FloatArray:
        return np.asarray(-self.compute_relative_distances(self.scaler.transform(Z)).min(axis=0))

    def explain(self, Z: FloatArray) -> FloatArray:
        values = self.scaler.transform(Z)
        nearest = self.compute_relative_distances(values).argmin(axis=0)
        return (
            compute_contributions_by_cluster(values, nearest, self.centers, self.whiteners)
            / self.radii[nearest, None] ** 2
        )


@dataclass(frozen=True)
class _ClusterSphere:
    """One cluster's SVDD in the Mahalanobis metric of that cluster."""

    whitener: Whitener
    center: FloatArray
    radius: float
    solution: qp.QPSolution
    whitened: FloatArray  # the cluster's centered and whitened rows
    normalized_weights: FloatArray

    def estimate_held_out_distances(self) -> FloatArray:
        offsets = self.whitened - self.solution.alpha @ self.whitened
        squared_distances = compute_squared_norms(offsets) + 2 * (
            self.solution.gradient - estimate_held_out_gradient(self.solution)
        )
        leave_one_out_factor = compute_leave_one_out_factor(
            compute_squared_norms(self.whitened), self.normalized_weights
        )
        return np.sqrt(np.maximum(squared_distances, 0) * leave_one_out_factor)


@expand_published_detector_docstring
class ClusterEllipsoids(Detector):
    """One ellipsoid around each Ward cluster: an SVDD in the metric of that cluster's covariance.

    The score is the negative minimum distance to a center, in units of that cluster's radius, so the
    intrinsic boundary is -1. One cluster gives the hyperellipsoidal SVDD.

    Parameters
    ----------
    $n_clusters
    nu : float, default=0.1
        At most this fraction of each cluster lies outside its ellipsoid, from 0 to 1.
    ridge : float or "auto", default="auto"
        This fraction of each column's variance within the clusters is added to each covariance. "auto" is
        (features / the cluster's rows) ** 4, kept between 1e-6 and 1.
    exact_linkage : bool, default=False
        Whether Ward's linkage starts from single rows even above 4,000 rows, which needs quadratic memory.
        Otherwise it then starts from 1,000 micro-clusters.
    tol : float, default=1e-5
        The relative error allowed in the boundary rows' squared distances.
    $reject_rate
    $scale
    $cv
    $n_jobs

    Attributes
    ----------
    centers_ : ndarray of shape (n_clusters_, n_features)
        Each ellipsoid's center, in scaled units if `scale` is set.
    radii_ : ndarray of shape (n_clusters_,)
        Their Mahalanobis radii. A cluster of one row takes the smallest radius of the others.
    $clusters_
    $attributes

    References
    ----------
    .. [1] D. Wang, D. Yeung and E. Tsang, "Structured one-class classification", IEEE Transactions on
       Systems, Man, and Cybernetics, Part B, 2006.

    Examples
    --------
    $two_blobs
    >>> model = inlier.ClusterEllipsoids().fit(X)
    >>> model.n_clusters_, model.predict([[12, 0], [6, 0]]).tolist()
    (2, [1, -1])
    """

    # With few rows per feature, a covariance is sensitive to the removal of each row.
    _default_fold_count = 40

    def __init__(
        self,
        *,
        n_clusters: int | str = "auto",
        nu: float = 0.1,
        ridge: float | str = "auto",
        exact_linkage: bool = False,
        tol: float = 1e-5,
        reject_rate: float | None = 0.05,
        scale: str | None = None,
        cv: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.nu = nu
        self.ridge = ridge
        self.exact_linkage = exact_linkage
        self.tol = tol
        self.reject_rate = reject_rate
        self.scale = scale
        self.cv = cv
        self.n_jobs = n_jobs

    def _fit_scorer(self, rows: WeightedSamples, context: FitContext) -> FitResult:
        n_clusters = self._resolve_auto_parameter("n_clusters", rows, context)
        exact = bool(self.exact_linkage)
        clusters = context.warm_start.get_or_compute(find_clusters, rows, n_clusters, exact)
        scaler = _fit_within_cluster_scaler(rows, clusters.labels)
        values = scaler.transform(rows.values)
        members = np.split(clusters.labels.argsort(kind="stable"), np.bincount(clusters.labels).cumsum()[:-1])
        spheres = [
            self._fit_cluster_sphere(
                values[member_indices], rows.weights[member_indices], rows.unique_count / len(rows)
            )
            for member_indices in members
        ]
        radii = np.array([sphere.radius for sphere in spheres])
        radii[radii == 0] = radii[radii > 0].min() if radii.any() else 1.0
        centers = np.array([sphere.center for sphere in spheres])
        scorer = EllipsoidUnionScorer(scaler, centers, [sphere.whitener for sphere in spheres], radii)

        def compute_held_out_scores() -> FloatArray:
            nearest = np.empty(len(rows))
            for label, (member_indices, sphere) in enumerate(zip(members, spheres, strict=True)):
                nearest[member_indices] = (
                    sphere.estimate_held_out_distances() / radii[label] if len(member_indices) > 1 else np.inf
                )
            for label, sphere in enumerate(spheres if len(spheres) > 1 else []):
                distances = (
                    np.sqrt(sphere.whitener.compute_squared_distances(values - sphere.center)) / radii[label]
                )
                np.minimum(nearest, distances, out=nearest, where=clusters.labels != label)
            return -nearest

        def get_fitted_attributes() -> dict[str, Any]:
            return clusters.get_fitted_attributes(rows) | {
                "centers_": scaler.center + scaler.scale * centers,
                "radii_": radii,
            }

        return FitResult(
            scorer,
            compute_held_out_scores if len(rows) >= MIN_ROWS_FOR_HELD_OUT_ESTIMATE else None,
            get_fitted_attributes,
        )

    def _fit_cluster_sphere(
        self, values: FloatArray, weights: FloatArray, size_ratio: float
    ) -> _ClusterSphere:
        """Fit one cluster's SVDD. values : (cluster_size, n_features); weights : (cluster_size,).

        `size_ratio` is the full row count over the fold's, so that both resolve to the same ridge.
        """
        normalized_weights = weights / weights.sum()
        mean = normalized_weights @ values
        ridge = resolve_ridge(self.ridge, values.shape[1], size_ratio * len(values))
        whitener = fit_whitener(values, normalized_weights, mean, ridge)
        whitened = np.ascontiguousarray(whitener(values - mean))
        gram = KernelGram(Kernel("linear"), whitened)
        upper = compute_upper_bounds(normalized_weights, check_number("nu", self.nu, 0, 1, brackets="[]"))
        problem = qp.QPProblem(gram, -gram.diagonal / 2, np.zeros(len(values)), upper)
        solution = qp.solve_qp(
            problem,
            check_number("tol", self.tol, 0) * max(float(normalized_weights @ gram.diagonal), 1e-290) / 2,
        )
        offset = solution.alpha @ whitened
        radius = max(float(offset @ offset) - 2 * solution.boundary_gradient, 0) ** 0.5 * (1 + 1e-9)
        center = mean + solution.alpha @ (values - mean)
        return _ClusterSphere(
            whitener, center, radius if len(values) > 1 else 0.0, solution, whitened, normalized_weights
        )


def _fit_within_cluster_scaler(rows: WeightedSamples, labels: Any) -> Scaler:
    """Fit a scaler to the within-cluster standard deviations, or the overall ones where those are 0."""
    overall = fit_scaler("standard", rows.values, rows.weights)
    if not labels.any():
        return overall
    values = overall.transform(rows.values)
    values -= compute_cluster_means(values, rows.weights, labels)[labels]
    within_std = np.sqrt(compute_weighted_moments(values, rows.weights)[1])
    return replace(overall, scale=overall.scale * np.where(within_std > 1e-12, within_std, 1))


_ELLIPSOID_UNION_CODEC = s.record(
    EllipsoidUnionScorer,
    units=SCALER_CODEC.with_attribute("scaler"),
    centres=CENTERS_CODEC.with_attribute("centers"),
    whiteners=WHITENERS_CODEC,
    radii=RADII_CODEC,
)
register_detector_schema(
    ClusterEllipsoids,
    1,
    {"ellipsoids": (EllipsoidUnionScorer, _ELLIPSOID_UNION_CODEC)},
    **WARD_FIELDS,
    centers=CENTERS_CODEC,
    radii=RADII_CODEC,
)
