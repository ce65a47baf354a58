"""Cross-validated grid search for detectors."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from numbers import Real
from typing import Any, Self

import joblib
import numpy as np
from sklearn.base import BaseEstimator, OutlierMixin, clone
from sklearn.exceptions import FitFailedWarning, NotFittedError
from sklearn.model_selection import ParameterGrid
from sklearn.utils import get_tags

from inlier import _schema as s
from inlier._data.indexing import (
    as_table,
    check_per_row_values,
    count_rows,
    find_labeled_anomalies,
    take_table_rows,
)
from inlier._data.output import FrameOutputMixin, support_frame_output
from inlier._data.samples import WeightedSamples, draw_priority_sample, prepare_samples, resolve_size_limit
from inlier._data.validation import check_count, check_option
from inlier._dependence import find_sample_dependence, make_folds
from inlier._utils.linalg import limit_blas_threads
from inlier._utils.parallel import get_thread_count, limit_threads
from inlier._utils.tags import MetaEstimator, get_estimator_tags
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.detectors.base import Detector
from inlier.detectors.fitting import get_requested_reject_rate, validate_features
from inlier.detectors.ocsvm import OneClassSVM
from inlier.tuning.candidates import (
    ValidationFold,
    build_default_grid,
    evaluate_candidates,
    generate_synthetic_anomalies,
)

SCORINGS = ("auto", "roc_auc", "balanced_loss", "g_mean", "consistency")

# Changing these parameters preserves the kernel matrix, clusters, factorizations and neighbor search, so they
# vary fastest, the last one innermost. The sign is the direction in which one fit warm-starts the next.
_WARM_START_DIRECTIONS = {"n_neighbors": -1, "ridge": -1, "structure": 1, "coverage": 1, "C": -1, "nu": 1}
_JOBS_PER_WORKER = 4

_POINT_CODEC = s.dict_of(s.text, s.hyperparameter, "settings?")
_SCORES_CODEC = s.floats("points", missing=True)


def _inherit_detector_docstring[Method: Callable[..., Any]](method: Method) -> Method:
    method.__doc__ = getattr(Detector, method.__name__).__doc__
    return method


class Tuned(FrameOutputMixin, MetaEstimator, OutlierMixin, BaseEstimator):  # type: ignore[misc]
    """Base class of a search, which delegates the detector interface to `best_estimator_`."""

    best_estimator_: Any

    @property
    def _fitted_detector(self) -> Any:
        if "best_estimator_" not in vars(self):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet: call fit first.")
        return self.best_estimator_

    @property
    def offset_(self) -> float:
        return float(self._fitted_detector.offset_)

    @property
    def n_features_in_(self) -> int:
        return int(self._fitted_detector.n_features_in_)

    @property
    def feature_names_in_(self) -> Array:
        return np.asarray(self._fitted_detector.feature_names_in_)

    @_inherit_detector_docstring
    def score_samples(self, X: Any) -> FloatArray:
        return np.asarray(self._fitted_detector.score_samples(X))

    @_inherit_detector_docstring
    def decision_function(self, X: Any) -> FloatArray:
        return np.asarray(self._fitted_detector.decision_function(X))

    @_inherit_detector_docstring
    def predict(self, X: Any) -> Array:
        return np.asarray(self._fitted_detector.predict(X))

    @_inherit_detector_docstring
    def fit_predict(self, X: Any, y: Any = None, **fit_parameters: Any) -> Array:
        return np.asarray(self.fit(X, y, **fit_parameters).predict(X))

    @_inherit_detector_docstring
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        return float(self._fitted_detector.score(X, y, sample_weight))

    @_inherit_detector_docstring
    def p_values(self, X: Any) -> FloatArray:
        return np.asarray(self._fitted_detector.p_values(X))

    @support_frame_output
    @_inherit_detector_docstring
    def explain(self, X: Any) -> FloatArray:
        return np.asarray(self._fitted_detector.explain(X))


class GridSearch(Tuned):
    """Cross-validate each point of a grid on the normal rows, then refit the best on all of them.

    Dependent rows stay in one fold, as they do in a detector's threshold calibration.

    Parameters
    ----------
    detector : detector, default=None
        An inlier detector. None means `OneClassSVM(scale="standard")`.
    grid : dict of lists, or list of such dicts, default=None
        The values to try for each parameter. None uses `default_grid`.
    scoring : {"auto", "roc_auc", "balanced_loss", "g_mean", "consistency"}, default="auto"
        The metric, computed against the anomalies passed to `fit`, or else against synthetic anomalies.
        "auto" is ROC AUC, or balanced loss for a detector that uses its intrinsic boundary. "consistency"
        needs no anomalies: it selects the narrowest kernel, then the last grid point, whose intrinsic
        boundary rejects no more held-out rows than `nu` (or `1 - coverage`) allows.
    cv : int, default=5
        The number of folds.
    sample_size : int, "auto" or None, default="auto"
        The maximum number of distinct normal rows, and of anomalies, in the search; "auto" is 10,000, and
        None is no limit. The refit always uses every normal row.
    n_jobs : int, default=None
        None uses one thread per core, with no start-up cost. An integer uses joblib's processes, which take
        seconds to start and are then faster. `joblib.parallel_config` overrides both, for example for Dask.
    random_state : int or None, default=0
        The seed of the folds and the synthetic anomalies.

    Attributes
    ----------
    best_estimator_ : detector
        The best candidate, fitted to all the normal rows.
    best_params_ : dict
        Its parameters.
    best_score_ : float
        Its mean score, which is optimistically biased by the selection.
    cv_results_ : dict
        "params", and for each point "mean_test_score", "std_test_score" and "error", the error message of a
        point whose score is NaN.
    scoring_ : str
        The metric in use.
    offset_ : float
        The best detector's threshold on `score_samples`.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if they had any.

    References
    ----------
    .. [1] D. Tax and K.-R. Müller, "A consistency-based model selection for one-class classification", ICPR,
       2004.

    Examples
    --------
    >>> import numpy as np
    >>> from inlier.tuning import GridSearch
    >>> angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 200)
    >>> ring = np.column_stack([np.cos(angles), np.sin(angles)])
    >>> search = GridSearch(grid={"gamma": [0.01, 5.0]}).fit(ring)
    >>> search.best_params_, search.predict([[0, 0]]).tolist()
    ({'gamma': 5.0}, [-1])
    """

    def __init__(
        self,
        detector: Any = None,
        grid: Any = None,
        *,
        scoring: str = "auto",
        cv: int = 5,
        sample_size: int | str | None = "auto",
        n_jobs: int | None = None,
        random_state: int | None = 0,
    ) -> None:
        self.detector = detector
        self.grid = grid
        self.scoring = scoring
        self.cv = cv
        self.sample_size = sample_size
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, *, anomalies: Any = None, groups: Any = None) -> Self:
        """Search the grid, and fit the best candidate.

        The anomalies select the candidate, so they must not also be used to test it. They are not used to fit
        any candidate, except in the refit of an `AutoDetector`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Normal rows, or normal rows and anomalies if `y` is given. A log must be in time order.
        y : array-like of shape (n_samples,), default=None
            +1 for a normal row and -1 for an anomaly. Other labels are ignored, with a warning.
        anomalies : array-like of shape (n_anomalies, n_features), default=None
            Known anomalies, in place of `y`.
        groups : array-like of shape (n_samples,), default=None
            A group label for each row. Rows of one group stay in one fold.

        Returns
        -------
        self
            The fitted search.
        """
        detector = self._resolve_detector()
        if not isinstance(detector, Detector):
            raise ValueError(f"GridSearch tunes one of inlier's detectors; got {detector!r}.")
        if get_tags(detector).input_tags.pairwise:
            raise ValueError(
                "A precomputed kernel cannot be split into folds: pass features, and name a kernel."
            )
        check_option("scoring", self.scoring, SCORINGS)
        X, anomalies, groups = _split_anomalies(X, y, anomalies, groups)
        probe = clone(detector)
        rows = prepare_samples(validate_features(probe, X, reset=True))
        points = list(ParameterGrid(build_default_grid(probe, rows) if self.grid is None else self.grid))
        for point in points:
            clone(detector).set_params(**point)  # raises on an unknown parameter
        scoring = self.scoring
        if scoring == "auto":
            scoring = "balanced_loss" if get_requested_reject_rate(probe) is None else "roc_auc"
        if points == [{}] or len(rows) == 1:
            points = points[:1]
            scores = np.full((1, 1), np.nan)
            errors = [""]
        else:
            anomaly_rows = None if anomalies is None else validate_features(probe, anomalies, reset=False)
            scores, errors = self._cross_validate_points(
                probe, points, list(self._generate_folds(rows, anomaly_rows, groups)), scoring
            )
        mean_scores = scores.mean(axis=1)
        best = _select_best_point(probe, points, mean_scores, scoring, len(rows)) if len(points) > 1 else 0
        uses_anomalies = anomalies is not None and get_estimator_tags(detector).supports_labeled_anomalies
        fit_parameters = {"anomalies": anomalies} if uses_anomalies else {}
        self.best_estimator_ = (
            clone(detector).set_params(**points[best]).fit(X, groups=groups, **fit_parameters)
        )
        self.best_params_ = points[best]
        self.best_score_ = float(mean_scores[best])
        self.scoring_ = scoring
        self.cv_results_ = {
            "params": points,
            "mean_test_score": mean_scores,
            "std_test_score": scores.std(axis=1),
            "error": errors,
        }
        return self

    def _resolve_detector(self) -> Any:
        return OneClassSVM(scale="standard") if self.detector is None else self.detector

    def _generate_folds(
        self, rows: WeightedSamples, anomalies: FloatArray | None, groups: Any
    ) -> Iterator[ValidationFold]:
        """Yield up to `cv` folds of a subsample of `rows`, keeping dependent rows together."""
        rng = np.random.default_rng(self.random_state)
        n_folds = check_count("cv", self.cv, 2)
        sample, weights = draw_priority_sample(
            rows.weights, resolve_size_limit("sample_size", self.sample_size, 10_000, len(rows), 3)
        )
        if anomalies is not None:
            size = resolve_size_limit("sample_size", self.sample_size, 10_000, len(anomalies))
            anomalies = anomalies[np.sort(rng.permutation(len(anomalies))[:size])]
        inverse = np.asarray(rows.inverse_indices)
        dependence = find_sample_dependence(
            rows, None if groups is None else check_per_row_values("groups", groups, len(inverse))
        )
        sampled = replace(rows.take(sample), weights=weights)
        fold_count = 0
        for fold in make_folds(dependence, n_folds, rng=rng):
            train_indices, test_indices = (
                np.flatnonzero(np.isin(sample, inverse[indices])) for indices in fold
            )
            if len(test_indices) and len(train_indices) > 1:
                train = sampled.take(train_indices)
                test = sampled.take(test_indices)
                # Derived from held-out rows, so that overfitting the training rows is not rewarded.
                fold_anomalies = (
                    generate_synthetic_anomalies(test, train, rng) if anomalies is None else anomalies
                )
                fold_count += 1
                yield ValidationFold(train, test.values, test.weights, fold_anomalies)
        if not fold_count:
            raise ValueError("No fold has at least 2 distinct training rows: provide more rows or groups.")

    def _cross_validate_points(
        self, probe: Detector, points: list[dict[str, Any]], folds: list[ValidationFold], scoring: str
    ) -> tuple[FloatArray, list[str]]:
        """Return the scores, of shape (n_points, n_folds), and each point's error message or ""."""
        with limit_threads(self.n_jobs):
            n_threads = get_thread_count()
        n_configured = joblib.effective_n_jobs(self.n_jobs)
        n_workers = n_configured if self.n_jobs is not None or n_configured > 1 else n_threads
        partitions = _partition_points(
            points, -(-_JOBS_PER_WORKER * n_workers // len(folds)) if n_workers > 1 else 1
        )
        jobs = [(chains, fold) for chains in partitions for fold in range(len(folds))]
        with limit_blas_threads() if n_workers > 1 else nullcontext():
            job_results = joblib.Parallel(n_workers, prefer="threads" if self.n_jobs is None else None)(
                joblib.delayed(evaluate_candidates)(
                    probe, [[points[index] for index in chain] for chain in chains], folds[fold], scoring
                )
                for chains, fold in jobs
            )
        scores = np.full((len(points), len(folds)), np.nan)
        errors = [""] * len(points)
        for (chains, fold), results in zip(jobs, job_results, strict=True):
            for index, result in zip(itertools.chain(*chains), results, strict=True):
                if isinstance(result, str):
                    errors[index] = result
                else:
                    scores[index, fold] = result
        if failed := [error for error in errors if error]:
            if len(failed) == len(points):
                raise ValueError(f"No point of the grid could be fitted. {failed[0]}")
            message = f"{len(failed)} of the grid's {len(points)} points failed and were skipped. {failed[0]}"
            warnings.warn(message, FitFailedWarning, stacklevel=3)
        return scores, errors

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        if isinstance(self._resolve_detector(), Detector):
            tags.input_tags = get_tags(self._resolve_detector()).input_tags
        return tags

    def _get_inner_estimator(self) -> Any:
        return vars(self).get("best_estimator_") or self._resolve_detector()


def _split_anomalies(X: Any, y: Any, anomalies: Any, groups: Any) -> tuple[Any, Any, Any]:
    """Return the normal rows, the anomalies (or None), and the groups of the normal rows."""
    is_anomaly = None if y is None else find_labeled_anomalies(y, len(np.asarray(y)))
    if y is not None and is_anomaly is None:
        # scikit-learn requires an outlier detector to accept any y.
        message = "y is not +1 (normal) or -1 (anomaly), so it is ignored and every row is learned as normal."
        warnings.warn(message, stacklevel=3)
    elif is_anomaly is not None:
        X = as_table(X)
        is_anomaly = check_per_row_values("y", is_anomaly, count_rows(X))
        if anomalies is not None or is_anomaly.all():
            raise ValueError(
                "y must be +1 for the normal rows and -1 for any anomalies; or pass `anomalies` instead."
            )
        normal = np.flatnonzero(~is_anomaly)
        groups = None if groups is None else check_per_row_values("groups", groups, len(is_anomaly))[normal]
        anomalies = take_table_rows(X, np.flatnonzero(is_anomaly))
        X = take_table_rows(X, normal)
    is_empty = anomalies is None or not (
        len(anomalies) if isinstance(anomalies, list) else count_rows(anomalies)
    )
    return X, None if is_empty else anomalies, groups


def _partition_points(points: list[dict[str, Any]], n_jobs: int) -> list[list[list[int]]]:
    """Partition the indices of `points` into at most `n_jobs` jobs for each value of `scale`.

    A job is a list of chains. The points of a chain differ only in `_WARM_START_DIRECTIONS`, in that order.
    """
    chains: dict[str, dict[str, list[int]]] = {}
    for index, point in enumerate(points):
        cold_parameters = {name: value for name, value in point.items() if name not in _WARM_START_DIRECTIONS}
        chains.setdefault(repr(point.get("scale", ...)), {}).setdefault(repr(cold_parameters), []).append(
            index
        )

    def compute_sort_key(index: int) -> list[float]:
        values = ((points[index].get(name), sign) for name, sign in _WARM_START_DIRECTIONS.items())
        return [sign * float(value) if isinstance(value, Real) else 0.0 for value, sign in values]

    jobs = []
    for scale_chains in chains.values():
        ordered = [sorted(chain, key=compute_sort_key) for chain in scale_chains.values()]
        job_count = min(n_jobs, len(ordered))
        jobs += [ordered[start::job_count] for start in range(job_count)]
    return jobs


def _select_best_point(
    probe: Detector, points: list[dict[str, Any]], mean_scores: FloatArray, scoring: str, n_samples: int
) -> int:
    """Return the index of the best point. mean_scores : (n_points,); `n_samples` sets the error margin."""
    if scoring != "consistency":
        gains = np.round(-mean_scores if scoring == "balanced_loss" else mean_scores, 9)
        tied = np.flatnonzero(gains == np.nanmax(gains))
        return int(tied[len(tied) // 2])  # the middle of a plateau is more robust than its edge
    settings = [probe.get_params() | point for point in points]
    target_rates = np.array(
        [parameters.get("nu", 1 - parameters.get("coverage", 0.95)) for parameters in settings]
    )
    excess = mean_scores - target_rates - 2 * np.sqrt(target_rates * (1 - target_rates) / n_samples)
    consistent: IndexArray = np.flatnonzero(excess <= 0)
    if not len(consistent):
        return int(np.nanargmin(excess))
    gammas = [gamma if isinstance(gamma := parameters.get("gamma"), Real) else 0 for parameters in settings]
    return int(max(consistent, key=lambda index: (gammas[index], index)))


s.register_schema(
    GridSearch,
    1,
    {
        "best_estimator": s.fitted_estimator(Detector),
        "best_params": s.scoped(_POINT_CODEC),
        "best_score": s.number(missing=True),
        "scoring": s.option(*SCORINGS),
        "cv_results": s.record(
            dict,
            params=s.list_of(_POINT_CODEC, "points"),
            mean_test_score=_SCORES_CODEC,
            std_test_score=_SCORES_CODEC,
            error=s.list_of(s.text, "points"),
        ),
    },
)
