"""The Gaussian mixture density."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from inlier import _schema as s
from inlier._algorithms.clustering import build_hierarchy, resolve_cluster_count
from inlier._algorithms.low_rank import (
    Whitener,
    compute_contributions_by_cluster,
    compute_leave_one_out_factor,
    fit_whitener,
    resolve_ridge,
)
from inlier._data.samples import (
    WeightedSamples,
    resolve_size_limit,
    subsample_rows,
)
from inlier._data.scaling import SCALER_CODEC, Scaler, fit_scaler
from inlier._data.validation import check_count, check_number
from inlier._utils.typing import FloatArray, IndexArray
from inlier.calibration.scorer import FitResult, Scorer
from inlier.detectors.base import (
    CENTERS_CODEC,
    SIZE_LIMIT_CODEC,
    WHITENERS_CODEC,
    Detector,
    register_detector_schema,
)
from inlier.detectors.docstrings import expand_published_detector_docstring
from inlier.detectors.fitting import FitContext
from inlier.detectors.kernel_base import MIN_ROWS_FOR_HELD_OUT_ESTIMATE

_MAX_COMPONENTS = 16
_MAX_STEPS_WITHOUT_IMPROVEMENT = 2
_LEAF_COUNT = 500


@dataclass(frozen=True)
class GaussianMixtureScorer(Scorer):
    """The log density of a Gaussian mixture on standardized rows."""

    scaler: Scaler
    weights: FloatArray
    means: FloatArray
    whiteners: list[Whitener]

    def compute_squared_distances(self, values: FloatArray) -> FloatArray:
        """Return the squared Mahalanobis distances of standardized rows, (n_components, n_samples)."""
        return np.array(
            [
                whitener.compute_squared_distances(values - mean)
                for mean, whitener in zip(self.means, self.whiteners, strict=True)
            ]
        )

    def compute_log_densities(self, squared_distances: FloatArray) -> FloatArray:
        """Return each component's weighted log density, (n_components, n_samples)."""
        volumes = np.array([whitener.log_determinant for whitener in self.whiteners]) / 2
        constant = np.log(self.scaler.scale * math.sqrt(2 * math.pi)).sum()
        return np.asarray((np.log(self.weights) - volumes - constant)[:, None] - squared_distances / 2)

    def find_constants(self) -> FloatArray:
        return self.scaler.find_constants(self.means)

    def score(self, Z: FloatArray) -> FloatArray:
        return _compute_logsumexp(
            self.compute_log_densities(self.compute_squared_distances(self.scaler.transform(Z)))
        )

    def explain(self, Z: FloatArray) -> FloatArray:
        values = self.scaler.transform(Z)
        labels = self.compute_log_densities(self.compute_squared_distances(values)).argmax(axis=0)
        return compute_contributions_by_cluster(values, labels, self.means, self.whiteners) / 2


def _draw_standardized_sample(
    rows: WeightedSamples, sample_size: int
) -> tuple[Scaler, IndexArray, FloatArray, FloatArray]:
    scaler = fit_scaler("standard", rows.values, rows.weights)
    sample, values, weights = subsample_rows(rows, sample_size)
    return scaler, sample, scaler.transform(values), weights


def _compute_logsumexp(log_densities: FloatArray) -> FloatArray:
    largest = log_densities.max(axis=0)
    return np.asarray(largest + np.log(np.exp(np.maximum(log_densities - largest, -100)).sum(axis=0)))


@dataclass(frozen=True)
class _EMResult:
    model: GaussianMixtureScorer
    weighted_responsibilities: FloatArray  # (n_components, n_samples): responsibilities times sample weights
    bic: float
    n_iter: int
    converged: bool


@expand_published_detector_docstring
class MixtureDensity(Detector):
    """The log density of a mixture of Gaussians with full covariances.

    EM starts from Ward clusters of the standardized rows, so the fit is deterministic. It has no
    intrinsic boundary, so it needs a `reject_rate`.

    Parameters
    ----------
    n_components : int or "auto", default="auto"
        The number of Gaussians. "auto" adds components, up to 16, until two in a row fail to lower the BIC.
    ridge : float or "auto", default="auto"
        This fraction of each column's variance is added to each covariance. "auto" is (features / the
        component's rows) ** 4, at most 1, plus 0.1 / those rows.
    sample_size : int, "auto" or None, default="auto"
        EM sees at most this many distinct rows; "auto" is 5,000, or 40 for each feature if that is more.
        None takes them all.
    tol : float, default=1e-3
        EM stops when a step raises the mean log density by less than this.
    max_iter : int, default=300
        EM stops with a warning after this many steps.
    $reject_rate
    $no_scale
    $cv
    $n_jobs

    Attributes
    ----------
    n_components_ : int
        The number of components in use.
    weights_ : ndarray of shape (n_components_,)
        The mixing weights.
    means_ : ndarray of shape (n_components_, n_features)
        Their means.
    bic_ : float
        The model's BIC, counting each distinct row once.
    n_iter_ : int
        The number of EM iterations.
    $sample_size_
    $attributes

    References
    ----------
    .. [1] A. Dempster, N. Laird and D. Rubin, "Maximum likelihood from incomplete data via the EM algorithm",
       Journal of the Royal Statistical Society, Series B, 1977.

    Examples
    --------
    $two_blobs
    >>> model = inlier.MixtureDensity().fit(X)
    >>> model.n_components_, model.predict([[12, 0], [6, 0]]).tolist()
    (2, [1, -1])
    """

    _ignores_scale = True

    def __init__(
        self,
        n_components: int | str = "auto",
        *,
        ridge: float | str = "auto",
        sample_size: int | str | None = "auto",
        tol: float = 1e-3,
        max_iter: int = 300,
        reject_rate: float | None = 0.05,
        scale: str | None = None,
        cv: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.ridge = ridge
        self.sample_size = sample_size
        self.tol = tol
        self.max_iter = max_iter
        self.reject_rate = reject_rate
        self.scale = scale
        self.cv = cv
        self.n_jobs = n_jobs

    def _fit_scorer(self, rows: WeightedSamples, context: FitContext) -> FitResult:
        n_features = rows.values.shape[1]
        n_components = resolve_cluster_count(
            "n_components", self._resolve_auto_parameter("n_components", rows, context), rows
        )
        sample_size = max(
            resolve_size_limit("sample_size", self.sample_size, max(5000, 40 * n_features), len(rows)),
            n_components or 0,
        )
        scaler, sample, values, weights = context.warm_start.get_or_compute(
            _draw_standardized_sample, rows, sample_size
        )
        effective_size = sample_size if sample_size < len(rows) else rows.unique_count
        best = self._select_mixture(scaler, values, weights, n_components, effective_size, context)
        model = best.model
        if not best.converged:
            message = f"EM did not converge in {self.max_iter} iterations: raise max_iter or tol."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)

        def compute_held_out_scores() -> FloatArray:
            scores = model.score(rows.values) if sample_size < len(rows) else np.empty(sample_size)
            squared_distances = model.compute_squared_distances(values)
            normalized_weights = np.minimum(best.weighted_responsibilities / model.weights[:, None], 1 - 1e-9)
            leave_one_out_factor = compute_leave_one_out_factor(squared_distances, normalized_weights)
            log_remaining_weights = np.log1p(-normalized_weights)
            volume_change = np.log(leave_one_out_factor) + (n_features + 3) * log_remaining_weights
            scores[sample] = _compute_logsumexp(
                model.compute_log_densities(squared_distances * leave_one_out_factor) + volume_change / 2
            ) - np.log1p(-weights)
            return scores

        def get_fitted_attributes() -> dict[str, Any]:
            return {
                "n_components_": len(model.weights),
                "weights_": model.weights,
                "means_": scaler.center + scaler.scale * model.means,
                "bic_": best.bic,
                "n_iter_": best.n_iter,
                "sample_size_": sample_size if sample_size < len(rows) else None,
            }

        return FitResult(
            model,
            compute_held_out_scores if len(rows) >= MIN_ROWS_FOR_HELD_OUT_ESTIMATE else None,
            get_fitted_attributes,
        )

    def _select_mixture(
        self,
        scaler: Scaler,
        values: FloatArray,
        weights: FloatArray,
        n_components: int | None,
        effective_size: int,
        context: FitContext,
    ) -> _EMResult:
        """Fit `n_components` components, or if that is None select their number by BIC."""
        max_components = min(_MAX_COMPONENTS, effective_size // (values.shape[1] + 2), len(values))
        if (n_components or max_components) <= 1:
            return self._run_em(scaler, values, weights, np.zeros(len(values), np.intp), effective_size)
        leaf_count = max(_LEAF_COUNT, n_components or 0)
        hierarchy = context.warm_start.get_or_compute(build_hierarchy, values, weights, leaf_count)
        results: list[_EMResult] = []
        for candidate_count in [n_components] if n_components else range(1, max_components + 1):
            results.append(
                self._run_em(scaler, values, weights, hierarchy.cut_tree(candidate_count), effective_size)
            )
            best = min(results, key=lambda result: result.bic)
            if all(result is not best for result in results[-_MAX_STEPS_WITHOUT_IMPROVEMENT:]):
                break
        return best

    def _run_em(
        self, scaler: Scaler, values: FloatArray, weights: FloatArray, labels: IndexArray, effective_size: int
    ) -> _EMResult:
        """Run EM from the partition `labels`. values : (n_samples, n_features), standardized.

        `effective_size` is the row count in the ridge and the BIC; a fold uses that of the full data.
        """
        tolerance = check_number("tol", self.tol, 0)
        max_iter = check_count("max_iter", self.max_iter)
        weighted_responsibilities = (labels == np.arange(labels.max() + 1)[:, None]) * weights
        previous_likelihood = -math.inf
        for iteration in range(max_iter):
            weighted_responsibilities = weighted_responsibilities[
                weighted_responsibilities.sum(axis=1) > 1e-3 * weights.min()
            ]
            model = self._estimate_parameters(scaler, values, weighted_responsibilities, effective_size)
            log_densities = model.compute_log_densities(model.compute_squared_distances(values))
            log_likelihoods = _compute_logsumexp(log_densities)
            likelihood = float(weights @ log_likelihoods)
            converged = len(weighted_responsibilities) == 1 or likelihood - previous_likelihood < tolerance
            if converged or iteration == max_iter - 1:
                break
            log_densities -= log_likelihoods
            weighted_responsibilities = (
                np.exp(np.maximum(log_densities, -30)) * (log_densities > -30) * weights
            )
            previous_likelihood = likelihood
        n_features = values.shape[1]
        parameter_count = (
            len(weighted_responsibilities) * (1 + n_features + n_features * (n_features + 1) // 2) - 1
        )
        bic = parameter_count * math.log(effective_size) - 2 * effective_size * likelihood
        return _EMResult(model, weighted_responsibilities, bic, iteration + 1, converged)

    def _estimate_parameters(
        self, scaler: Scaler, values: FloatArray, weighted_responsibilities: FloatArray, effective_size: int
    ) -> GaussianMixtureScorer:
        """Run the M step. weighted_responsibilities : (n_components, n_samples)."""
        weights = weighted_responsibilities.sum(axis=1)
        normalized_weights = weighted_responsibilities / weights[:, None]
        means = normalized_weights @ values
        whiteners = []
        for row_weights, mean, component_size in zip(
            normalized_weights, means, np.maximum(weights * effective_size, 1), strict=True
        ):
            ridge = resolve_ridge(self.ridge, values.shape[1], component_size) + (
                0.1 / component_size if self.ridge == "auto" else 0
            )
            whiteners.append(fit_whitener(values, row_weights, mean, ridge))
        return GaussianMixtureScorer(scaler, weights, means, whiteners)


_WEIGHTS_CODEC = s.floats("clusters", above=0)
_GAUSSIAN_MIXTURE_CODEC = s.record(
    GaussianMixtureScorer,
    units=SCALER_CODEC.with_attribute("scaler"),
    weights=_WEIGHTS_CODEC,
    means=CENTERS_CODEC,
    whiteners=WHITENERS_CODEC,
)
register_detector_schema(
    MixtureDensity,
    1,
    {"gaussians": (GaussianMixtureScorer, _GAUSSIAN_MIXTURE_CODEC)},
    n_components=s.count("clusters"),
    weights=_WEIGHTS_CODEC,
    means=CENTERS_CODEC,
    bic=s.number(),
    n_iter=s.count(),
    sample_size=SIZE_LIMIT_CODEC,
)
