"""`CalibratedDetector`: a held-out threshold and p-values for another library's detector."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from scipy.stats import iqr
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils import check_array, get_tags

from inlier import _schema as s
from inlier._data.encoding import ColumnEncoding, TableEncoding, build_encoding_codec, check_and_encode_rows
from inlier._data.samples import WeightedSamples
from inlier._data.validation import MAX_ABS_VALUE, check_fitted
from inlier._utils.tags import get_estimator_tags
from inlier._utils.typing import FloatArray
from inlier.calibration.held_out import Calibrator
from inlier.calibration.scorer import FitResult, Scorer, explain_by_substitution
from inlier.detectors.adapters import (
    FrameLayout,
    TailScorer,
    compute_normality_scores,
    decode_column,
    get_final_step,
    get_own_threshold,
    transform_to_final_step,
)
from inlier.detectors.base import Detector, register_detector_schema
from inlier.detectors.docstrings import expand_detector_docstring
from inlier.detectors.fitting import FitContext

_PROBE_ROW_COUNT = 8
_PROBE_TOLERANCE = 1e-5  # relative; above the rounding error of float32 models
_GAIN_ROW_COUNT = 200
_MAX_MEAN_REPEATS = 20  # bounds the rows that represent sample weights

type ScoringMode = Literal["batch", "tails", "row"]


@s.exclude_caches_from_pickle
@dataclass(frozen=True)
class EstimatorScorer(Scorer):
    """Scores encoded rows with a fitted estimator."""

    estimator: Any
    typical_row: FloatArray
    encoding: TableEncoding | None  # None if the estimator takes a matrix
    frame_layout: FrameLayout | None = None
    mode: ScoringMode = "batch"  # the others are for an estimator whose scores depend on the batch
    gain: float = 1.0  # in a fold, the factor that gives the scores the full model's scale

    @property
    def intrinsic_boundary(self) -> float | None:
        threshold = get_own_threshold(get_final_step(self.estimator))
        return None if threshold is None else self.gain * threshold

    @cached_property
    def tail_scorer(self) -> TailScorer | None:
        return TailScorer.from_detector(get_final_step(self.estimator))

    def build_input(self, Z: FloatArray) -> Any:
        """Convert encoded rows to the kind of table that the estimator is fitted on."""
        if self.encoding is None:
            return Z
        columns = {
            column.name: decode_column(column, codes)
            for column, codes in zip(self.encoding.columns, Z.T, strict=True)
        }
        return columns if self.frame_layout is None else self.frame_layout.build_frame(columns)

    def _score_batch(self, Z: FloatArray) -> FloatArray:
        features = transform_to_final_step(self.estimator, self.build_input(Z))
        if self.mode == "tails" and self.tail_scorer:
            return self.tail_scorer.score(check_array(features, dtype=np.float64))
        return compute_normality_scores(get_final_step(self.estimator), features)

    def score(self, Z: FloatArray) -> FloatArray:
        scores = np.concatenate(
            [self._score_batch(batch) for batch in (Z[:, None] if self.mode == "row" else [Z])]
        )
        return np.nan_to_num(
            self.gain * scores, nan=-MAX_ABS_VALUE, posinf=MAX_ABS_VALUE, neginf=-MAX_ABS_VALUE
        )

    def explain(self, Z: FloatArray) -> FloatArray:
        return explain_by_substitution(self.score, Z, self.typical_row)


def _select_scoring_mode(scorer: EstimatorScorer, rows: FloatArray) -> ScoringMode:
    """Return the fastest mode that scores each of `rows` as the estimator scores it alone."""
    try:
        expected = replace(scorer, mode="row").score(rows)
    except (IndexError, ValueError) as error:
        name = type(get_final_step(scorer.estimator)).__name__
        raise ValueError(
            f"{name} failed to score a single row, which calibration requires: {error}"
        ) from error
    tolerance = _PROBE_TOLERANCE * np.abs(expected).max()
    mode: ScoringMode = "tails" if scorer.tail_scorer else "batch"
    return mode if np.abs(replace(scorer, mode=mode).score(rows) - expected).max() <= tolerance else "row"


def _match_score_scale(
    scorer: EstimatorScorer, full_scorer: EstimatorScorer, rows: FloatArray
) -> EstimatorScorer:
    """Give a fold's `scorer` the full model's spread on `rows`, which both were fitted to.

    Some scores are proportional to the training size, as those of a one-class SVM are. The calibrator then
    aligns the two thresholds, so an estimator without one is left as it is.
    """
    scorer = replace(scorer, mode=full_scorer.mode)
    if scorer.mode == "row" or scorer.intrinsic_boundary is None:
        return scorer
    full_spread, fold_spread = (float(iqr(model.score(rows))) for model in (full_scorer, scorer))
    min_spread = _PROBE_TOLERANCE * abs(scorer.intrinsic_boundary)
    return (
        replace(scorer, gain=full_spread / fold_spread)
        if min(full_spread, fold_spread) > min_spread
        else scorer
    )


def _repeat_by_weight(rows: WeightedSamples) -> FloatArray:
    """Restore duplicates, since few detectors take weights. Sample weights are rounded to repeats."""
    counts = rows.duplicate_counts
    max_row_count = max(rows.input_count, _MAX_MEAN_REPEATS * len(rows))
    counts = np.maximum(np.rint(counts * min(1, max_row_count / counts.sum())), 1)
    return rows.values.repeat(counts.astype(np.intp), axis=0)


def _compute_typical_row(X: FloatArray, encoding: TableEncoding | None) -> FloatArray:
    """Return each column's median, or its mode if it is categorical. An empty column gives 0."""
    typical_row = np.zeros(X.shape[1])
    for index, column in enumerate(X.T):
        if len(values := column[~np.isnan(column)]):
            is_categorical = encoding is not None and encoding.is_categorical[index]
            typical_row[index] = (
                np.bincount(values.astype(np.intp)).argmax() if is_categorical else np.median(values)
            )
    return typical_row


@expand_detector_docstring
class CalibratedDetector(Detector):
    """Give a scikit-learn or PyOD detector a threshold and p-values from held-out scores.

    A clone of `estimator` is fitted to all rows, and another to each fold. Dependent rows are held out
    together, as for every detector. Higher scores are more normal, so PyOD's are negated. An estimator whose
    scores depend on the batch, as ECOD's do, scores each row as a batch of one. `explain` gives the rise in
    the score when one value is replaced by its column's median.

    Parameters
    ----------
    estimator : estimator
        A detector or density model with `score_samples` or `decision_function`, or a `Pipeline` that ends
        in one. Every step is refitted in each fold. `novelty` is set to True where it is a parameter.
    $reject_rate
    $cv
    $n_jobs

    Attributes
    ----------
    estimator_ : estimator
        The clone that is fitted to all rows.
    $attributes

    Examples
    --------
    >>> import inlier, numpy as np
    >>> from sklearn.neighbors import LocalOutlierFactor
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> inlier.CalibratedDetector(LocalOutlierFactor()).fit(X).predict([[0, 0], [6, 6]])
    array([ 1, -1])
    """

    scale = None
    encoding_: TableEncoding | None

    def __init__(
        self, estimator: Any, reject_rate: float | None = 0.05, *, cv: Any = None, n_jobs: int | None = None
    ) -> None:
        self.estimator = estimator
        self.reject_rate = reject_rate
        self.cv = cv
        self.n_jobs = n_jobs

    @property
    def estimator_(self) -> Any:
        """The clone of `estimator` that is fitted to all rows; None if they were all equal."""
        check_fitted(self)
        return self.scorer_.estimator if isinstance(self.scorer_, EstimatorScorer) else None

    def _clone_estimator(self) -> Any:
        """Return an unfitted copy that can score new rows."""
        estimator = clone(self.estimator)
        detector = get_final_step(estimator)
        if "novelty" in detector.get_params():
            detector.set_params(novelty=True)
        has_scores = hasattr(detector, "score_samples") or hasattr(detector, "decision_function")
        if not has_scores or get_estimator_tags(detector).task not in ("detector", "other"):
            raise TypeError(
                "estimator must be a detector of separate rows with score_samples or decision_function, or "
                f"a Pipeline that ends in one; got {type(detector).__name__}."
            )
        return estimator

    def _allows_missing(self) -> bool:
        # A pipeline's tags do not say whether one of its steps imputes, so it raises its own error.
        if isinstance(self.estimator, Pipeline):
            return True
        return hasattr(self.estimator, "__sklearn_tags__") and get_tags(self.estimator).input_tags.allow_nan

    def _validate_features(self, X: Any, *, reset: bool) -> FloatArray:
        is_pipeline = isinstance(self.estimator, Pipeline)
        if reset:
            self._clone_estimator()
            self.encoding_ = None
            self._cached_frame_layout = FrameLayout.from_table(X) if is_pipeline else None
        if is_pipeline or get_estimator_tags(self.estimator).supports_categorical:
            return check_and_encode_rows(self, X, reset=reset)
        return super()._validate_features(X, reset=reset)

    def _fit_features(self, *arguments: Any, **options: Any) -> Calibrator:
        # A pipeline may impute only some columns, so incomplete rows keep the estimator's own scores.
        return replace(super()._fit_features(*arguments, **options), adjusts_missing=False)

    def _fit_scorer(self, rows: WeightedSamples, context: FitContext) -> FitResult:
        layout = self._cached_frame_layout
        encoding = self.encoding_
        if encoding is None and layout is not None:
            encoding = TableEncoding(tuple(map(ColumnEncoding, layout.dtypes)))
        X = _repeat_by_weight(rows)
        scorer = EstimatorScorer(self._clone_estimator(), _compute_typical_row(X, encoding), encoding, layout)
        scorer.estimator.fit(scorer.build_input(X))
        if context.full_model is not None:
            return FitResult(
                _match_score_scale(scorer, context.full_model.scorer_, rows.values[:_GAIN_ROW_COUNT])
            )
        return FitResult(replace(scorer, mode=_select_scoring_mode(scorer, rows.values[:_PROBE_ROW_COUNT])))


# Only inlier's detectors can be saved, and they need no frame layout and no scoring mode.
_SCORER_CODEC = s.record(
    EstimatorScorer,
    estimator=s.fitted_estimator(Detector, feature_axis="features"),
    typical_row=s.floats("features"),
    encoding=s.optional(build_encoding_codec("features")),
)
register_detector_schema(
    CalibratedDetector,
    1,
    {"estimator": (EstimatorScorer, _SCORER_CODEC)},
    encoding=s.optional(build_encoding_codec("features")),
)
