"""The fitting procedure of all detectors, its hooks, and its entry points for other packages."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils.validation import has_fit_parameter

from inlier._data.indexing import (
    as_table,
    check_per_row_values,
    exclude_anomalies,
    find_labeled_anomalies,
    take_table_rows,
)
from inlier._data.samples import COLD_START, WarmStartCache, WeightedSamples, prepare_samples
from inlier._data.scaling import SCALING_METHODS, ConstantColumns, Scaler, fit_scaler
from inlier._data.validation import (
    CompletenessRule,
    check_fitted,
    check_number,
    check_option,
    check_rows,
    check_weights,
    fit_completeness_rule,
)
from inlier._utils.parallel import limit_threads
from inlier._utils.tags import EstimatorTags, TaggedEstimator
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.calibration.held_out import (
    Calibration,
    Calibrator,
    ScaledScorer,
    scale_samples,
    warn_if_rate_unattainable,
)
from inlier.calibration.missing import MissingValueMap
from inlier.calibration.scorer import FitResult, RowTransformer, Scorer, SingleSampleScorer, is_scored

_CELL_BATCH_SIZE = 4_000_000
# A fold with fewer rows re-estimates all settings, since its held-out rows influenced the full model's.
MIN_ROWS_TO_INHERIT = 40


@dataclass(frozen=True)
class FitContext:
    """The circumstances of one call of a fitting hook.

    Attributes
    ----------
    is_fold : bool
        Whether the rows are the training part of a calibration or validation fold.
    full_model : detector or None
        The detector already fitted to all rows, from which a refit may inherit settings so that both score
        on the same scale. None in `fit` and in a grid search.
    warm_start : WarmStartCache
        Intermediate results of earlier fits to the same rows, as along a parameter grid.
    """

    is_fold: bool = False
    full_model: Any = None
    warm_start: WarmStartCache = COLD_START

    def can_inherit(self, rows: WeightedSamples) -> bool:
        """Return whether `rows` are a fold large enough to reuse estimates of `full_model`."""
        return self.is_fold and self.full_model is not None and len(rows) >= MIN_ROWS_TO_INHERIT


FULL_FIT = FitContext()


def _is_fitted_attribute(attribute: str) -> bool:
    return attribute.endswith("_") or attribute.startswith(("_calibration", "_cached"))


class DetectorCore(OutlierMixin, TaggedEstimator, BaseEstimator):  # type: ignore[misc]
    """The fitting procedure behind `Detector`.

    A detector implements `_fit_scorer`. It may override three more hooks, `_allows_missing`, `_fit_scaler`
    and `_get_intrinsic_boundary`, and the three class-level settings. The remaining methods are steps of the
    procedure, which only this package specializes.
    """

    _estimator_tags = EstimatorTags("detector", is_calibrated=True)

    reject_rate: float | None
    scale: str | None
    cv: Any
    n_jobs: int | None

    scaler_: RowTransformer | None
    scorer_: Scorer
    completeness_: CompletenessRule
    offset_: float
    reject_rate_: float | None  # the rate that `offset_` was set for; None on the intrinsic boundary
    _calibration: Calibration | Calibrator
    _cached_constants: ConstantColumns | None

    # Fold count above 40 rows, if there is no leave-one-out estimate or the scaler must be refitted.
    _default_fold_count = 20
    # A scaler refitted without an extreme row has a smaller scale, which exaggerates that row's held-out
    # score, so small samples reject too few rows. This is the correction of the score distribution at 15
    # rows, fitted to attain `reject_rate`; it decays with the square root of the row count.
    _small_sample_correction = 0.0
    # A scale-invariant method needs no scaler, so its leave-one-out estimate remains valid.
    _ignores_scale = False

    def _fit_scorer(self, rows: WeightedSamples, context: FitContext) -> FitResult:
        """Hook: fit a scorer to two or more distinct scaled rows. It runs on folds too: keep self as is."""
        raise NotImplementedError

    def _allows_missing(self) -> bool:
        """Hook: return whether the scorer accepts NaN."""
        return False

    def _fit_scaler(self, rows: WeightedSamples, context: FitContext) -> RowTransformer | None:
        """Hook: fit the transformer that is applied before the scorer, or return None."""
        check_option("scale", self.scale, SCALING_METHODS)
        if self.scale is None or self._ignores_scale:
            return None
        return fit_scaler(self.scale, rows.values, rows.weights)

    def _get_intrinsic_boundary(self, scorer: Scorer) -> float | None:
        """Hook: return the threshold for `reject_rate=None`, or None if the method defines none."""
        return scorer.intrinsic_boundary

    def _validate_features(self, X: Any, *, reset: bool) -> FloatArray:
        return check_rows(self, X, reset=reset, allow_missing=self._allows_missing())

    def _get_requested_reject_rate(self) -> float | None:
        return None if self.reject_rate is None else check_number("reject_rate", self.reject_rate, 0, 1)

    def _resolve_auto_parameter(self, name: str, rows: WeightedSamples, context: FitContext) -> Any:
        """Return parameter `name`; in a large fold, "auto" resolves to the full model's fitted value.

        A fold that selected another cluster count would score on a different scale from the full model.
        """
        value = getattr(self, name)
        if value == "auto" and context.can_inherit(rows):
            return getattr(context.full_model, f"{name}_")
        return value

    def _fit_scaled_scorer(self, rows: WeightedSamples, context: FitContext) -> ScaledScorer:
        """Fit the scaler, and then the scorer, to unscaled rows."""
        scaler = self._fit_scaler(rows, context)
        if len(rows) == 1:
            return ScaledScorer(None, FitResult(SingleSampleScorer(rows.values[0])))
        return ScaledScorer(scaler, self._fit_scorer(scale_samples(rows, scaler), context))

    def _fit(
        self,
        X: Any,
        sample_weight: Any,
        groups: Any,
        anomalies: Any = None,
        *,
        y: Any = None,
        independent: bool = False,
    ) -> Self:
        # Fit a copy, so that a failed or interrupted refit leaves the previous model intact.
        model = self._copy_estimator(fitted=False)
        with limit_threads(self.n_jobs):
            model._fit_in_place(X, y, sample_weight, groups, anomalies, independent)
        self.__dict__ = dict(vars(model))
        return self

    def _fit_in_place(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, anomalies: Any, independent: bool
    ) -> None:
        rate = self._get_requested_reject_rate()
        calibrator = self._fit_uncalibrated(X, y, sample_weight, groups, anomalies)
        self._fit_threshold(replace(calibrator, assume_independent=True) if independent else calibrator, rate)

    def _fit_uncalibrated(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, anomalies: Any
    ) -> Calibrator:
        """Validate the arguments of `fit`, and fit everything except the threshold."""
        features = self._validate_features(X, reset=True)
        weights, anomalies = self._apply_labels(X, y, len(features), sample_weight, anomalies)
        if weights is not None and not weights.any():
            raise ValueError("y marks every row as an anomaly (-1); expected +1 for the normal rows.")
        features = self._finalize_features(features, weights)
        groups = None if groups is None else check_per_row_values("groups", groups, len(features)).copy()
        return self._fit_features(features, weights, groups, self._validate_anomalies(anomalies))

    def _fit_threshold(self, calibrator: Calibrator, rate: float | None) -> None:
        self._calibration = calibrator
        if rate is not None and not isinstance(self.scorer_, SingleSampleScorer):
            self._check_separation(calibrator.samples, rate)
        self._set_reject_rate(rate)

    def _apply_labels(
        self, X: Any, y: Any, sample_count: int, sample_weight: Any, anomalies: Any
    ) -> tuple[FloatArray | None, Any]:
        """Return the sample weights and the known anomalies, after applying a `y` of +1 and -1.

        Rows labeled -1 get weight 0 and stay in X, so fitted indices and `cv` splits still refer to X.
        """
        weights = check_weights(sample_weight, sample_count)
        is_anomaly = find_labeled_anomalies(y, sample_count)
        if is_anomaly is None or not is_anomaly.any():
            return weights, anomalies
        if anomalies is not None:
            raise ValueError("Anomalies were given both as -1 in y and in `anomalies`; expected only one.")
        weights, indices = exclude_anomalies(weights, is_anomaly)
        uses_anomalies = (
            has_fit_parameter(self, "anomalies") and not self.__sklearn_tags__().input_tags.pairwise
        )
        return weights, take_table_rows(as_table(X), indices) if uses_anomalies and len(indices) else None

    def _finalize_features(self, features: FloatArray, weights: FloatArray | None) -> FloatArray:
        """Apply input handling that depends on the sample weights, and return the features to fit."""
        return features

    def _check_separation(self, rows: WeightedSamples, rate: float) -> None:
        """Raise if all held-out scores are equal and rows far outside the training range score no lower."""
        calibration = self._get_calibration()
        if len(calibration.distribution.knots) > 1:
            return
        score = float(np.nanmax(calibration.training_scores[rows.first_indices]))
        distance = 1000 * np.fmax.reduce(np.abs(rows.values), initial=0)
        if self.scorer_.score(
            self._scale_features(np.array([distance, -distance]))
        ).min() < score - 1e-12 * abs(score):
            return
        if score - self.scorer_.score_floor <= 1e-9 * max(abs(score), 1):
            cause = "That is the minimum score, so the kernel is too narrow: lower gamma, or set scale."
        else:
            cause = "The score does not depend on the input: check scale and the kernel or metric parameters."
        raise ValueError(
            f"{type(self).__name__} cannot separate anomalies from normal rows: all held-out training rows "
            f"score {score:g}, and so do rows far outside their range. {cause}"
        )

    def _fit_features(
        self,
        X: FloatArray,
        weights: FloatArray | None,
        groups: Array | None,
        anomalies: FloatArray | None = None,
        context: FitContext = FULL_FIT,
    ) -> Calibrator:
        """Fit everything except the threshold. X : (n_samples, n_features), validated and unscaled."""
        rows = self._prepare_samples(X, weights)
        self._store_training_data(rows, weights, groups)
        self.completeness_ = fit_completeness_rule(rows.values, rows.weights)
        excluded = self._select_excluded_rows(rows, context)
        if self._allows_missing():
            excluded = np.append(excluded, np.flatnonzero(self.completeness_.has_too_few_values(rows.values)))
        if len(excluded):
            is_excluded = np.isin(np.asarray(rows.inverse_indices), excluded)
            weights = np.where(is_excluded, 0.0, 1.0 if weights is None else weights)
            rows = self._prepare_samples(X, weights)
        if anomalies is not None:
            rows = replace(rows, anomalies=anomalies)
        fitted = self._fit_scaled_scorer(rows, context)
        self.scaler_ = fitted.scaler
        self.scorer_ = fitted.fit_result.scorer
        self.__dict__.update(fitted.fit_result.get_fitted_attributes())
        self._cache_constants()
        zero_weight_rows = X[:0].copy() if weights is None else X[weights == 0]
        # Bind a copy: a reference cycle through self would keep the rows alive until garbage collection.
        full_model = self._copy_estimator()
        refit = partial(
            full_model._fit_scaled_scorer, context=FitContext(is_fold=True, full_model=full_model)
        )
        settings = self.cv, groups, self._get_fold_count(rows), self._small_sample_correction
        return Calibrator(refit, fitted, rows, zero_weight_rows, self.completeness_, *settings)

    def _prepare_samples(self, X: FloatArray, weights: FloatArray | None) -> WeightedSamples:
        return prepare_samples(X, weights)

    def _validate_anomalies(self, anomalies: Any) -> FloatArray | None:
        if anomalies is None or not np.shape(anomalies)[0]:
            return None
        return self._validate_features(anomalies, reset=False).copy()

    def _get_fold_count(self, rows: WeightedSamples) -> int:
        return self._default_fold_count

    def _select_excluded_rows(self, rows: WeightedSamples, context: FitContext) -> IndexArray:
        """Return the indices of the `rows` to exclude from both the model and its calibration."""
        return np.empty(0, np.intp)

    def _store_training_data(
        self, rows: WeightedSamples, weights: FloatArray | None, groups: Array | None
    ) -> None:
        """Store the training rows, in a detector that supports `partial_fit`."""

    def _copy_estimator(self, *, fitted: bool = True) -> Self:
        duplicate = object.__new__(type(self))
        duplicate.__dict__.update(
            (name, value) for name, value in vars(self).items() if fitted or not _is_fitted_attribute(name)
        )
        return duplicate

    def _get_calibration(self) -> Calibration:
        """Return the calibration, which a fit with `reject_rate=None` defers until first use."""
        check_fitted(self)
        calibration = self._calibration
        if isinstance(calibration, Calibrator):
            with limit_threads(self.n_jobs):
                calibration = self._calibration = calibration.compute_calibration()
        return calibration

    def _set_reject_rate(self, rate: float | None) -> None:
        if rate is not None:
            warn_if_rate_unattainable(self._get_calibration(), rate)
            self.offset_ = self._get_calibration().distribution.compute_threshold(rate)
        elif (boundary := self._get_intrinsic_boundary(self.scorer_)) is not None:
            self.offset_ = boundary
        else:
            raise ValueError(
                f"reject_rate=None requires an intrinsic boundary, which this {type(self).__name__} does not "
                "define. Set reject_rate in (0, 1)."
            )
        self.reject_rate_ = rate

    def __getstate__(self) -> dict[str, Any]:
        if hasattr(self, "_calibration"):
            self._get_calibration()
        return {
            name: value for name, value in super().__getstate__().items() if not name.startswith("_cached")
        }

    def _scale_features(self, X: FloatArray) -> FloatArray:
        if not hasattr(self, "_cached_constants"):  # a loaded or unpickled model
            self._cache_constants()
        if self._cached_constants is not None:
            X = self._cached_constants.restore_values(X)
        return X if self.scaler_ is None else self.scaler_.transform(X)

    def _cache_constants(self) -> None:
        self._cached_constants = (
            None if isinstance(self.scorer_, SingleSampleScorer) else self._find_constants()
        )

    def _find_constants(self) -> ConstantColumns | None:
        """Derive the constant training columns from the fitted state, in input units."""
        if (values := self.scorer_.find_constants()) is None:
            return None
        if isinstance(self.scaler_, Scaler):
            values = self.scaler_.center + self.scaler_.scale * values
        return ConstantColumns(values)

    def _count_scaled_features(self, X: FloatArray) -> int:
        return int(X.shape[1])

    def _apply_in_batches(self, method: Callable[[FloatArray], FloatArray], X: Any) -> FloatArray:
        with limit_threads(self.n_jobs):
            rows = self._validate_features(X, reset=False)
            batch_size = max(4096, _CELL_BATCH_SIZE // max(self._count_scaled_features(rows), 32))
            batches = [method(rows[start : start + batch_size]) for start in range(0, len(rows), batch_size)]
        return batches[0] if len(batches) == 1 else np.concatenate(batches)

    def _score_features(self, X: FloatArray) -> FloatArray:
        return self._adjust_incomplete_scores(X, self.scorer_.score(self._scale_features(X)))

    def _adjust_incomplete_scores(self, X: FloatArray, scores: FloatArray) -> FloatArray:
        """Map `scores` in place to the scale of complete rows; too few values in X score below `offset_`."""
        if not self._allows_missing() or (is_scored(scores).all() and not np.isnan(X.sum())):
            return scores
        observed_counts = self.completeness_.count_observed(X)
        is_unscorable = (observed_counts < self.completeness_.min_observed_count) | ~is_scored(scores)
        if (observed_counts[~is_unscorable] < len(self.completeness_.column_indices)).any() and (
            missing_value_map := self._get_missing_value_map()
        ):
            scores[~is_unscorable] = missing_value_map.adjust_scores(
                scores[~is_unscorable], observed_counts[~is_unscorable]
            )
        if is_unscorable.any():
            distribution = self._get_calibration().distribution
            rejected = math.nextafter(self.offset_ - distribution.typical_difference, -math.inf)
            scores[is_unscorable] = min(distribution.sentinel_score, rejected)
        return scores

    def _explain_features(self, X: FloatArray) -> FloatArray:
        return self.scorer_.explain(self._scale_features(X))

    def _get_missing_value_map(self) -> MissingValueMap | None:
        return self._get_calibration().missing_value_map

    def _clear_boundary_parameters(self) -> None:
        """Clear any parameter that would override `reject_rate`."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self._allows_missing()
        return tags


def validate_features(detector: DetectorCore, X: Any, *, reset: bool) -> FloatArray:
    """Return X as the detector's (n_samples, n_features) matrix. `reset` records its columns."""
    return detector._validate_features(X, reset=reset)


def transform_features(detector: DetectorCore, X: Any) -> FloatArray:
    """Validate and scale X, and return the rows that the fitted detector's `scorer_` receives."""
    return detector._scale_features(detector._validate_features(X, reset=False))


def fit_detector_scaler(detector: DetectorCore, rows: WeightedSamples) -> RowTransformer | None:
    """Fit the scaler that `detector` would use for `rows`, without modifying `detector`."""
    return detector._fit_scaler(rows, FULL_FIT)


def fit_fold_scorer(detector: DetectorCore, rows: WeightedSamples, warm_start: WarmStartCache) -> Scorer:
    """Fit a scorer to the scaled training rows of a validation fold, without modifying `detector`."""
    return detector._fit_scorer(rows, FitContext(is_fold=True, warm_start=warm_start)).scorer


def copy_detector[DetectorT: DetectorCore](detector: DetectorT) -> DetectorT:
    """Return a shallow copy, fitted attributes included, without triggering a deferred calibration."""
    return detector._copy_estimator()


def get_requested_reject_rate(detector: DetectorCore) -> float | None:
    """Return the validated `reject_rate`, or None if the parameters select the intrinsic boundary."""
    return detector._get_requested_reject_rate()


def get_intrinsic_boundary(detector: DetectorCore, scorer: Scorer) -> float | None:
    """Return the threshold that `detector` uses with `scorer` for `reject_rate=None`, if there is one."""
    return detector._get_intrinsic_boundary(scorer)
