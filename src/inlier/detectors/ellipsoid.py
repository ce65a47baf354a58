"""The minimum-volume covering ellipsoid."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from inlier import _schema as s
from inlier._algorithms import log_det
from inlier._algorithms.low_rank import Whitener, fit_whitener, resolve_ridge
from inlier._algorithms.schema import WHITENER_CODEC
from inlier._data.samples import WeightedSamples
from inlier._data.scaling import SCALER_CODEC, Scaler, fit_scaler
from inlier._data.validation import check_number
from inlier._utils.typing import FloatArray
from inlier.calibration.scorer import FitResult, Scorer
from inlier.detectors.base import DUAL_FIELDS, POSITIVE_NUMBER_CODEC, Detector, register_detector_schema
from inlier.detectors.docstrings import expand_published_detector_docstring
from inlier.detectors.fitting import FitContext
from inlier.detectors.kernel_base import MIN_ROWS_FOR_HELD_OUT_ESTIMATE, compute_upper_bounds


@dataclass(frozen=True)
class MahalanobisScorer(Scorer):
    """The negative squared Mahalanobis distance from `center`."""

    scaler: Scaler
    center: FloatArray
    whitener: Whitener
    boundary_score: float

    @property
    def intrinsic_boundary(self) -> float:
        return self.boundary_score

    def find_constants(self) -> FloatArray:
        return self.scaler.find_constants(self.center[None])

    def score(self, Z: FloatArray) -> FloatArray:
        return -self.whitener.compute_squared_distances(self.scaler.transform(Z) - self.center)

    def explain(self, Z: FloatArray) -> FloatArray:
        return self.whitener.compute_feature_contributions(self.scaler.transform(Z) - self.center)


@expand_published_detector_docstring
class Ellipsoid(Detector):
    """The minimum-volume ellipsoid around the normal rows.

    It finds the row weights, at most 1 / (nu n) each, whose covariance has the greatest determinant. The
    score is minus the squared Mahalanobis distance under that mean and covariance.

    Parameters
    ----------
    $nu
    ridge : float or "auto", default="auto"
        This fraction of each column's variance is added to the covariance. "auto" is (features / rows) ** 4,
        kept between 1e-6 and 1.
    tol : float, default=1e-6
        The relative error allowed in the boundary rows' squared distances.
    $reject_rate
    $no_scale
    $cv
    $n_jobs

    Attributes
    ----------
    location_ : ndarray of shape (n_features,)
        The center.
    ridge_ : float
        The ridge in use.
    $support_
    $attributes

    References
    ----------
    .. [1] M. Todd, "Minimum-Volume Ellipsoids: Theory and Algorithms", SIAM, 2016.

    Examples
    --------
    $one_blob
    >>> X[:, 1] = X[:, 0] + X[:, 1] / 10  # correlated columns
    >>> inlier.Ellipsoid().fit(X).predict([[1, 1], [1, -1]]).tolist()
    [1, -1]
    """

    _ignores_scale = True

    def __init__(
        self,
        *,
        nu: float = 0.1,
        ridge: float | str = "auto",
        tol: float = 1e-6,
        reject_rate: float | None = 0.05,
        scale: str | None = None,
        cv: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.nu = nu
        self.ridge = ridge
        self.tol = tol
        self.reject_rate = reject_rate
        self.scale = scale
        self.cv = cv
        self.n_jobs = n_jobs

    def _fit_scorer(self, rows: WeightedSamples, context: FitContext) -> FitResult:
        upper = compute_upper_bounds(rows.weights, check_number("nu", self.nu, 0, 1, brackets="[]"))
        n_samples, n_features = rows.values.shape
        ridge = resolve_ridge(self.ridge, n_features, rows.unique_count)
        scaler = fit_scaler("standard", rows.values, rows.weights)
        values = scaler.transform(rows.values)
        coordinates = values if n_samples >= n_features else np.transpose(np.linalg.qr(values.T, mode="r"))
        features = np.column_stack([coordinates, np.ones(n_samples)])
        ridges = np.append(np.full(coordinates.shape[1], ridge), 0)
        design = log_det.solve_log_det(features, ridges, upper, check_number("tol", self.tol, 0))
        center = design.weights @ values
        # A row's leverage is 1 plus its squared Mahalanobis distance.
        boundary = 1 - design.boundary_gradient * (1 + 1e-9)
        scorer = MahalanobisScorer(
            scaler, center, fit_whitener(values, design.weights, center, ridge), boundary
        )

        def get_fitted_attributes() -> dict[str, Any]:
            location = scaler.center + scaler.scale * center
            return build_design_attributes(rows, design.weights) | {"location_": location, "ridge_": ridge}

        return FitResult(
            scorer,
            (lambda: 1 - design.estimate_held_out_gradient())
            if n_samples >= MIN_ROWS_FOR_HELD_OUT_ESTIMATE
            else None,
            get_fitted_attributes,
        )


def build_design_attributes(rows: WeightedSamples, weights: FloatArray) -> dict[str, Any]:
    """Return `support_` and `dual_coef_` for the design `weights`, of shape (n_rows,)."""
    support = np.flatnonzero(weights)
    support = support[rows.first_indices[support].argsort()]
    return {"support_": rows.first_indices[support], "dual_coef_": weights[None, support]}


_ELLIPSOID_CODEC = s.record(
    MahalanobisScorer,
    units=SCALER_CODEC.with_attribute("scaler"),
    centre=s.floats("features").with_attribute("center"),
    whitener=WHITENER_CODEC,
    boundary=s.number().with_attribute("boundary_score"),
)
register_detector_schema(
    Ellipsoid,
    1,
    {"ellipsoid": (MahalanobisScorer, _ELLIPSOID_CODEC)},
    **DUAL_FIELDS,
    location=s.floats("features"),
    ridge=POSITIVE_NUMBER_CODEC,
)
