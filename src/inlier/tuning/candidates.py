"""Default grids, synthetic anomalies, and warm-started evaluation of candidates on one fold."""

import math
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from sklearn.base import clone

from inlier._algorithms.kernels import compute_default_gamma
from inlier._algorithms.neighbor_index import NeighborIndex
from inlier._data.samples import WarmStartCache, WeightedSamples, prepare_samples
from inlier._data.scaling import compute_weighted_moments
from inlier._utils.parallel import limit_threads
from inlier._utils.typing import FloatArray, IndexArray
from inlier.calibration.distribution import fit_score_distribution
from inlier.calibration.held_out import scale_samples
from inlier.calibration.scorer import Scorer
from inlier.detectors.base import Detector
from inlier.detectors.fitting import (
    copy_detector,
    fit_detector_scaler,
    fit_fold_scorer,
    get_intrinsic_boundary,
    get_requested_reject_rate,
    validate_features,
)
from inlier.detectors.knn import OneClassKNN
from inlier.detectors.llr import OneClassLLR
from inlier.detectors.ocsvm import OneClassSVM
from inlier.detectors.svdd import SVDD

_N_SYNTHETIC_ANOMALIES = 400
_RANKING_TOL = 0.02  # a QP tolerance at which held-out rows rank as they do at full accuracy

_GAMMA_FACTORS = 2.0 ** np.arange(-3, 6)
_NU_GRID = [0.02, 0.1, 0.3]
_RIDGE_GRID = [1e-4, 1e-3, 1e-2, 1e-1, 1.0]

_DEFAULT_GRIDS: dict[str, dict[str, list[Any]]] = {
    "OneClassKNN": {"n_neighbors": [1, 2, 3, 5, 10, 20, 50]},
    "OneClassLLR": {"n_neighbors": [5, 10, 20, 40], "ridge": [0.02, 0.2, 2.0]},
    "OneClassSVM": {"nu": _NU_GRID},
    "SVDD": {"nu": _NU_GRID},
    "ClusterSVDD": {"nu": _NU_GRID},
    "EnhancedOneClassSVM": {"structure": [1.0, 10.0, 100.0, 1000.0]},
    "OneClassMPM": {"ridge": [1e-2, 1e-3, 1e-4]},
    "Ellipsoid": {"nu": _NU_GRID, "ridge": _RIDGE_GRID},
    "ClusterEllipsoids": {"n_clusters": [1, 2, 3, 5, 8], "ridge": _RIDGE_GRID},
    "MixtureDensity": {"n_components": [1, 2, 3, 5, 8], "ridge": _RIDGE_GRID},
}


def default_grid(detector: Detector, X: Any) -> dict[str, list[Any]]:
    """Return the default parameter grid of a detector for some normal rows.

    Parameters
    ----------
    detector : detector
        An inlier detector.
    X : array-like of shape (n_samples, n_features)
        Normal rows. Kernel widths scale with their variance; their number caps the neighbors and clusters.

    Returns
    -------
    dict of lists
        The values for each parameter; empty if the detector needs no tuning.

    Examples
    --------
    >>> import numpy as np
    >>> import inlier
    >>> inlier.tuning.default_grid(inlier.OneClassKNN(), np.eye(20))
    {'n_neighbors': [1, 2, 3, 5, 10]}
    """
    probe = clone(detector)
    return build_default_grid(probe, prepare_samples(validate_features(probe, X, reset=True)))


def build_default_grid(detector: Detector, rows: WeightedSamples) -> dict[str, list[Any]]:
    """Return `default_grid` for validated and deduplicated `rows`."""
    parameters = detector.get_params()
    grid = dict(_DEFAULT_GRIDS.get(type(detector).__name__, {}))
    if parameters.get("C") is not None or detector.reject_rate is None:
        grid.pop("nu", None)  # `C` overrides it, or it defines the requested intrinsic boundary
    for name in grid.keys() & {"n_neighbors", "n_clusters", "n_components"}:
        max_value = rows.unique_count // (2 if name == "n_neighbors" else 5)
        grid[name] = [value for value in grid[name] if value <= max_value] or grid[name][:1]
    if parameters.get("kernel", "linear") not in ("linear", "precomputed") or "bandwidth" in parameters:
        values = scale_samples(rows, fit_detector_scaler(detector, rows)).values
        gammas = compute_default_gamma(parameters.get("kernel", "rbf"), values, rows.weights) * _GAMMA_FACTORS
        if "bandwidth" in parameters:
            grid["bandwidth"] = ((16 * gammas) ** -0.5).tolist()
        else:
            grid["gamma"] = gammas.tolist()
    return grid


def generate_synthetic_anomalies(
    held_out: WeightedSamples, train: WeightedSamples, rng: np.random.Generator
) -> FloatArray:
    """Corrupt random cells of held-out rows: half by resampling from `train`, and half by Gaussian noise.

    Resampling breaks the dependence between columns, and noise leaves the columns' ranges.
    """
    values = train.values
    weights = train.weights
    n_features = train.values.shape[1]
    rows = held_out.values[rng.choice(len(held_out), _N_SYNTHETIC_ANOMALIES, p=held_out.weights)]
    shuffled = np.take_along_axis(
        values, rng.choice(len(values), (_N_SYNTHETIC_ANOMALIES, n_features), p=weights), axis=0
    )
    noisy = rows + rng.normal(size=rows.shape) * 2 * np.sqrt(compute_weighted_moments(values, weights)[1])
    is_corrupted = rng.random(rows.shape) < rng.uniform(0.1, 0.6, (_N_SYNTHETIC_ANOMALIES, 1))
    is_corrupted[np.arange(_N_SYNTHETIC_ANOMALIES), rng.integers(n_features, size=_N_SYNTHETIC_ANOMALIES)] = (
        True
    )
    is_shuffled = (np.arange(_N_SYNTHETIC_ANOMALIES) % 2 == 0) & (n_features > 1)
    return np.where(is_corrupted, np.where(is_shuffled[:, None], shuffled, noisy), rows)


@dataclass(frozen=True)
class ValidationFold:
    """The training samples of one fold, with its held-out normal rows and the anomalies to score."""

    training_samples: WeightedSamples
    normal_rows: FloatArray
    normal_weights: FloatArray
    anomalies: FloatArray


@dataclass(frozen=True)
class _CachingIndex(NeighborIndex):
    """An index for one fixed batch of queries, which reuses the result of the largest k so far."""

    cached_results: list[tuple[FloatArray, IndexArray]]

    def find_neighbors(self, queries: FloatArray, k: int) -> tuple[FloatArray, IndexArray]:
        if not self.cached_results or self.cached_results[0][0].shape[1] < k:
            self.cached_results[:] = [super().find_neighbors(queries, k)]
        distances, neighbors = self.cached_results[0]
        return distances[:, :k].copy(), neighbors[:, :k].copy()


def evaluate_candidates(
    detector: Detector, chains: list[list[dict[str, Any]]], fold: ValidationFold, scoring: str
) -> list[float | str]:
    """Return each candidate's score on `fold`, or its error message. All must have the same `scale`.

    Each of `chains` is a list of parameter settings, in which every fit warm-starts the next.
    """
    results: list[float | str] = []
    warm_start = WarmStartCache()
    with limit_threads(1):
        scaler = fit_detector_scaler(_build_candidate(detector, chains[0][0]), fold.training_samples)
        train = scale_samples(fold.training_samples, scaler)
        queries = np.vstack([fold.normal_rows, fold.anomalies])
        queries = queries if scaler is None else scaler.transform(queries)
        for chain in chains:
            warm_start.solutions.clear()  # keeps the results independent of how chains are assigned to jobs
            for parameters in chain:
                try:
                    results.append(
                        _score_candidate(
                            _build_candidate(detector, parameters),
                            train,
                            queries,
                            fold.normal_weights,
                            scoring,
                            warm_start,
                        )
                    )
                except ValueError as error:
                    results.append(str(error))
    return results


def _build_candidate(detector: Detector, parameters: dict[str, Any]) -> Detector:
    candidate = copy_detector(detector)
    if isinstance(candidate, (OneClassSVM, SVDD)):
        candidate.tol = max(candidate.tol, _RANKING_TOL)
    for name, value in parameters.items():  # set_params would take longer than a small fit
        setattr(candidate, name, value)
    return candidate


def _attach_search_cache(candidate: Detector, scorer: Any, warm_start: WarmStartCache) -> Scorer:
    """Return `scorer`, with a caching index if it runs one neighbor search per batch of queries."""
    if isinstance(candidate, OneClassKNN):
        cache = warm_start.get_or_compute(_create_search_cache, candidate.metric, candidate.metric_params)
    elif isinstance(candidate, OneClassLLR):
        cache = warm_start.get_or_compute(_create_search_cache, None, None)
    else:
        return cast(Scorer, scorer)
    return cast(Scorer, replace(scorer, index=_CachingIndex(scorer.index.metric, scorer.index.rows, cache)))


def _create_search_cache(metric: Any, metric_params: Any) -> list[tuple[FloatArray, IndexArray]]:
    """Return an empty cache. The arguments are the key under which `WarmStartCache` retains it."""
    return []


def _score_candidate(
    candidate: Detector,
    train: WeightedSamples,
    queries: FloatArray,
    weights: FloatArray,
    scoring: str,
    warm_start: WarmStartCache,
) -> float:
    """Fit `candidate` on `train`, and return its `scoring` metric.

    queries : (n_normal + n_anomalies, n_features), normal rows first; weights : (n_normal,)
    """
    scorer = _attach_search_cache(candidate, fit_fold_scorer(candidate, train, warm_start), warm_start)
    scores = scorer.score(queries)
    normal_scores = scores[: len(weights)]
    anomalies = scores[len(weights) :]
    if scoring == "roc_auc":
        anomalies.sort()
        doubled_ranks = anomalies.searchsorted(normal_scores) + anomalies.searchsorted(normal_scores, "right")
        return float(weights @ doubled_ranks) / (2 * len(anomalies))
    rate = None if scoring == "consistency" else get_requested_reject_rate(candidate)
    if rate is not None:
        frr = rate
        threshold = fit_score_distribution(normal_scores, weights, scorer.score_floor).compute_threshold(rate)
    elif (boundary := get_intrinsic_boundary(candidate, scorer)) is not None:
        frr = float(weights @ (normal_scores < boundary))
        threshold = boundary
    else:
        raise ValueError(
            f"scoring={scoring!r} requires an intrinsic boundary, which this {type(candidate).__name__} "
            "does not define."
        )
    if scoring == "consistency":
        return frr
    far = float(np.mean(anomalies >= threshold))
    if scoring == "g_mean":
        return math.sqrt(max(1 - frr, 0) * (1 - far))
    return (frr + far) / 2
