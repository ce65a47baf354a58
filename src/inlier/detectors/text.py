"""The detector of unusual text, alone or beside other columns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.special import logsumexp
from sklearn.base import clone

from inlier import _schema as s
from inlier._core.compute import SearchIndex, find_neighbors
from inlier._data.indexing import check_per_row_values, take_table_rows
from inlier._data.validation import check_count, check_number
from inlier._dependence import DependenceStructure
from inlier._features.base import FeatureRows
from inlier._features.one_hot import OneHotExtractor
from inlier._features.text import Folds, NgramExtractor, TextSpan, compute_text_sketches, find_text_spans
from inlier._features.text_columns import (
    TEXT_ESTIMATOR_FIELDS,
    TextEstimator,
    TextTable,
    expand_text_docstring,
    index_distinct_texts,
    is_table,
    make_text_folds,
    quote_excerpt,
    quote_spans,
    read_text_sequence,
)
from inlier._schema import exclude_caches_from_pickle
from inlier._schema.estimators import record_training
from inlier._utils.parallel import limit_threads
from inlier._utils.tags import EstimatorTags, get_estimator_tags
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.calibration.distribution import ScoreDistribution, fit_score_distribution
from inlier.calibration.held_out import DISTRIBUTION_CODEC, THRESHOLD_FIELD_CODECS, Calibration
from inlier.detectors.auto.detector import AutoDetector
from inlier.detectors.base import Detector

_MIN_SAMPLE_COUNT = 3
_FOLD_COUNT = 20
_LARGE_FOLD_COUNT = 5
_LARGE_CHARACTER_COUNT = 1_000_000
# The `ablation` part of the `text` benchmark compares the next three constants with alternatives.
_NEIGHBOR_COUNT = 3
_SMOOTHING_COUNT = 5
_EMBEDDING_WEIGHT_RANGE = 1.0, 8.0  # relative to the n-gram model
# Enough neighbors that `_SMOOTHING_COUNT` nearly always remain when a fold is held out.
_SMOOTHING_CANDIDATE_COUNT = 16
# Beyond this rank, a score has a negligible effect on its own p-value.
_MAX_HELD_OUT_RANK = 10
# A span is a run of characters whose surprisal exceeds the mean by the margin. Each character's excess is
# capped, so that two very unusual words do not join the normal text between them into one span.
_SPAN_MARGIN_BITS = 1.0
_MAX_CHARACTER_BITS = 4.0
_MIN_SPAN_BITS = 6.0
# A source of evidence is named in a reason if its weighted inverse p-value is this close to the largest.
_MIN_EVIDENCE_RATIO = 0.1
_MAX_EMPTY_FRACTION = 0.01
_MIN_P_VALUE = 1e-300


def _compute_ngram_scores(surprisals: FeatureRows, mean_surprisal: float) -> FloatArray:
    """Return minus each text's total excess surprisal over the square root of its length, (n_texts,)."""
    starts = surprisals.row_counts.cumsum() - surprisals.row_counts
    excess = np.add.reduceat(surprisals.values[:, 0] - mean_surprisal, starts)
    return np.asarray(-excess / np.sqrt(surprisals.row_counts))


def _compute_embedding_scores(index: SearchIndex, queries: FloatArray) -> FloatArray:
    """Return minus each query's mean distance to its nearest rows, (n_queries,)."""
    return np.asarray(-index.find_neighbors(queries, min(_NEIGHBOR_COUNT, len(index.rows)))[0].mean(axis=1))


def _smooth_embeddings(embeddings: FloatArray, neighbors: IndexArray, included: IndexArray) -> FloatArray:
    """Replace each `included` embedding with the mean of its nearest included ones, itself among them.

    This moves an isolated text away from the off-topic texts around it. neighbors : (n_texts, n_candidates).
    """
    candidates = neighbors[included]
    is_used = np.isin(candidates, included)
    is_used &= is_used.cumsum(axis=1) <= _SMOOTHING_COUNT
    counts = is_used.sum(axis=1)
    averaging = sparse.csr_array(
        (1 / counts.repeat(counts), candidates[is_used], np.append(0, counts.cumsum())),
        (len(included), len(embeddings)),
    )
    return np.asarray(averaging @ embeddings)


def _fit_embedding_source(embeddings: FloatArray, folds: Folds) -> tuple[Array, float, FloatArray]:
    """Return the smoothed distinct embeddings in float32, their weight, and the held-out scores (n_texts,).

    The weight grows with the ratio of the variance between topics to that among neighbors. If normal texts
    are nearly as far from their neighbors as from each other, distance is weak evidence.
    """
    distinct, inverse = np.unique(embeddings, axis=0, return_inverse=True)
    distances, neighbors = find_neighbors(distinct, distinct, min(_SMOOTHING_CANDIDATE_COUNT, len(distinct)))
    scores = np.empty(len(embeddings))
    for train, test in folds:
        index = SearchIndex(_smooth_embeddings(distinct, neighbors, np.unique(inverse[train])))
        scores[test] = _compute_embedding_scores(index, embeddings[test])
    weight = _EMBEDDING_WEIGHT_RANGE[0]
    if len(distinct) > 1:
        neighbor_variance = np.median(distances[:, 1 : 1 + _NEIGHBOR_COUNT]) ** 2 / 2
        weight = np.clip(2 * (distinct.var(axis=0).sum() / neighbor_variance - 1), *_EMBEDDING_WEIGHT_RANGE)
    smoothed = _smooth_embeddings(distinct, neighbors, np.arange(len(distinct)))
    return smoothed.astype(np.float32), float(weight), scores


def _hold_out_extreme_p_values(p_values: FloatArray, scores: FloatArray, weights: FloatArray) -> FloatArray:
    """Recompute the p-values of the lowest `scores` without themselves. All shapes are (n_samples,).

    A training p-value is never below 1 / (n_samples + 1), whereas a new sample's can be, in any source.
    Without this step a combination of several sources would reject too many samples.
    """
    p_values = p_values.copy()
    is_usable = (weights > 0) & np.isfinite(scores)
    for score in np.unique(scores[is_usable])[:_MAX_HELD_OUT_RANK]:
        if (is_other := is_usable & (scores != score)).sum() > 1:
            distribution = fit_score_distribution(scores[is_other], weights[is_other])
            p_values[scores == score] = distribution.compute_p_values(np.array([score]))
    return p_values


@exclude_caches_from_pickle
@dataclass(frozen=True)
class _TextColumnModel:
    """The model of one text column. It has a source of evidence for n-grams, and one for embeddings."""

    ngrams: NgramExtractor
    mean_surprisal: float  # bits per character of held-out texts
    embeddings: Array | None  # (n_distinct_embeddings, n_dimensions), smoothed, float32
    source_weights: FloatArray  # (n_sources,), with sum 1
    distributions: tuple[ScoreDistribution, ...]  # of each source's held-out scores

    @classmethod
    def fit(
        cls, texts: Sequence[str], embeddings: FloatArray | None, weights: FloatArray, folds: Folds
    ) -> tuple[Self, FloatArray]:
        """Return the model, and the held-out p-values of `texts`, of shape (n_texts, n_sources).

        embeddings : (n_texts, n_dimensions) or None. weights : (n_texts,), positive with mean 1.
        """
        distinct_texts, inverse = index_distinct_texts(texts)
        ngrams = NgramExtractor(distinct_texts, np.bincount(inverse, weights).astype(np.float64))
        surprisals = NgramExtractor(tuple(texts), weights).transform_held_out(folds)
        symbol_weights = weights.repeat(surprisals.row_counts)
        mean_surprisal = float(np.average(surprisals.values[:, 0], weights=symbol_weights))
        scores = [_compute_ngram_scores(surprisals, mean_surprisal)]
        source_weights = np.ones(1)
        smoothed_embeddings = None
        if embeddings is not None:
            smoothed_embeddings, embedding_weight, embedding_scores = _fit_embedding_source(embeddings, folds)
            scores.append(embedding_scores)
            source_weights = np.array([1, embedding_weight]) / (1 + embedding_weight)
        distributions = tuple(fit_score_distribution(source_scores, weights) for source_scores in scores)
        model = cls(ngrams, mean_surprisal, smoothed_embeddings, source_weights, distributions)
        p_values = [
            _hold_out_extreme_p_values(source_p_values, source_scores, weights)
            for source_p_values, source_scores in zip(
                model._convert_to_p_values(scores).T, scores, strict=True
            )
        ]
        return model, np.column_stack(p_values)

    @cached_property
    def _index(self) -> SearchIndex:
        assert self.embeddings is not None
        return SearchIndex(self.embeddings.astype(np.float64))

    def compute_p_values(self, texts: Sequence[str], embeddings: FloatArray | None) -> FloatArray:
        """Return p-values of shape (n_texts, n_sources)."""
        scores = [_compute_ngram_scores(self.ngrams.transform(texts), self.mean_surprisal)]
        if embeddings is not None:
            scores.append(_compute_embedding_scores(self._index, embeddings))
        return self._convert_to_p_values(scores)

    def find_spans(self, originals: Sequence[str], texts: Sequence[str]) -> list[list[TextSpan]]:
        """Return the unusual spans of each of `originals`, whose cleaned forms are `texts`."""
        rows = self.ngrams.transform(texts)
        excess = rows.split_by_sample(rows.values[:, 0] - self.mean_surprisal - _SPAN_MARGIN_BITS)
        return [
            find_text_spans(original, np.minimum(bits[:-1], _MAX_CHARACTER_BITS), _MIN_SPAN_BITS)
            for original, bits in zip(originals, excess, strict=True)
        ]

    def _convert_to_p_values(self, scores: list[FloatArray]) -> FloatArray:
        return np.column_stack(
            list(map(ScoreDistribution.compute_p_values, self.distributions, scores, strict=True))
        )


@expand_text_docstring
class TextDetector(TextEstimator, Detector):
    """Detects unusual text, alone or beside the other columns of a table.

    A character n-gram model finds unusual spelling, wording and symbols, in any script and with no download.
    An encoder adds the distance to the nearest normal texts in meaning, which finds off-topic text. Each
    source of evidence gives a p-value, and the score is the logarithm of their weighted harmonic mean.

    Parameters
    ----------
    $encoder
    reject_rate : float, default=0.05
        The fraction of new normal samples to reject, between 0 and 1.
    $text_columns
    detector : detector or None, default=None
        The detector of a table's other columns; `AutoDetector()` if None. Its threshold is not used.
    $device
    cv : int, splitter, iterable of splits or None, default=None
        The folds that set the threshold; each sample must be tested once. None gives 20 folds, or 5 for over
        a million characters, which keep groups, near-duplicates and serially dependent texts together.
    $n_jobs

    Attributes
    ----------
    encoder_ : EncoderRecord or None
        The encoder's `name`, `revision` and weight `digest`. A model file holds these, and no weights.
    detector_ : detector or None
        The fitted detector of the other columns, if there are any.
    offset_ : float
        The threshold: a sample whose `score_samples` is lower is an anomaly.
    training_scores_ : ndarray of shape (n_samples,)
        The held-out score of each training sample.
    n_features_in_ : int
        The number of columns seen in `fit`; 1 for a sequence of strings.

    Examples
    --------
    >>> import inlier
    >>> normal = [f"order {number} left the depot" for number in range(100, 900, 7)]
    >>> detector = inlier.TextDetector().fit(normal)
    >>> detector.predict(["order 415 left the depot", "order 415 <script> the depot"])
    array([ 1, -1])
    >>> [span.text for span in detector.explain(["order 415 left the depot; DROP TABLE"])[0]]
    ['depot; DROP TABLE']
    """

    _estimator_tags = EstimatorTags("detector", supports_categorical=True, is_calibrated=True)

    column_models_: tuple[_TextColumnModel, ...]
    detector_: Detector | None
    one_hot_: OneHotExtractor  # has no encoding unless `detector_` takes only numbers
    allows_empty_: bool

    def __init__(
        self,
        encoder: str | None = None,
        *,
        reject_rate: float = 0.05,
        text_columns: Sequence[str] | None = None,
        detector: Detector | None = None,
        device: str | None = None,
        cv: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.encoder = encoder
        self.reject_rate = reject_rate
        self.text_columns = text_columns
        self.detector = detector
        self.device = device
        self.cv = cv
        self.n_jobs = n_jobs

    @expand_text_docstring
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit to normal samples, and set the threshold from their held-out scores.

        Parameters
        ----------
        X : sequence of str, data frame or dict of columns
            The training texts, or a table with text columns.
        y : array-like of shape (n_samples,), default=None
            +1 for a normal sample and -1 for an anomaly, whose text is excluded. Any other `y` is ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Relative weights. A sample of weight 0 is excluded.
        groups : array-like of shape (n_samples,), default=None
            Samples with the same label, such as an author, are held out together, so that the rate holds for
            a new group.

        Returns
        -------
        TextDetector
            This detector. A failed fit leaves it unchanged.
        """
        detector = self._copy_estimator(fitted=False)
        reject_rate = self._get_requested_reject_rate()
        with limit_threads(self.n_jobs):
            table = detector._fit_layout(X)
            detector._fit_table(table, y, sample_weight, groups)
        detector._set_reject_rate(reject_rate)
        record_training(detector, *map(compute_text_sketches, table.texts.values()))
        self.__dict__ = dict(vars(detector))
        return self

    @expand_text_docstring
    def score_samples(self, X: Any) -> FloatArray:
        """Score each sample.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_samples,)
            At most 0, and higher is more normal.
        """
        with limit_threads(self.n_jobs):
            table = self._read_table(X)
            scores = self._combine_p_values(self._compute_p_values(table))
            is_incomplete = self._find_incomplete_rows(table)
        rejected_score = min(
            self._get_calibration().distribution.sentinel_score, math.nextafter(self.offset_, -math.inf)
        )
        return np.where(is_incomplete, rejected_score, scores)

    @expand_text_docstring
    def explain(self, X: Any) -> Any:
        """Mark the unusual spans of each text, or compute the contribution of each column of a table.

        Parameters
        ----------
        $X

        Returns
        -------
        list of list of TextSpan, or ndarray of shape (n_samples, n_features)
            For texts, up to 3 spans each, the most unusual first. A span has the offsets `start` and `stop`,
            its `text`, and its `contribution` in bits. For a table, contributions that sum to minus the
            score.
        """
        table = self._read_table(X)
        if not is_table(X):
            return self.column_models_[0].find_spans(read_text_sequence(X), *table.texts.values())
        with limit_threads(self.n_jobs):
            p_values = self._compute_p_values(table)
            scores = self._combine_p_values(p_values)
            shares = -scores[:, None] * np.exp(self._compute_evidence(p_values) + scores[:, None])
            text_shares = shares[:, : len(table.texts) * self._source_count].T
            text_shares = text_shares.reshape(len(table.texts), -1, len(table)).sum(axis=1)
            contributions = dict(zip(table.texts, text_shares, strict=True))
            if self.detector_ is not None:
                parts = self.detector_.explain(self._encode_columns(table.other_columns))
                parts = np.nan_to_num(self.one_hot_.aggregate_contributions(parts)).clip(_MIN_P_VALUE)
                parts *= shares[:, -1:] / parts.sum(axis=1, keepdims=True)
                contributions |= dict(zip(table.other_columns, parts.T, strict=True))
        return self.layout_.arrange_contributions(contributions)

    @expand_text_docstring
    def lacks_values(self, X: Any) -> Array:
        """Find the samples that have too few values to be scored. They are always rejected.

        A text alone must not be empty, unless over 1% of the training texts were. In a table with other
        columns, their detector decides.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_samples,)
            True for a sample with too few values.
        """
        return self._find_incomplete_rows(self._read_table(X))

    def _find_incomplete_rows(self, table: TextTable) -> Array:
        if self.detector_ is not None:
            return self.detector_.lacks_values(self._encode_columns(table.other_columns))
        return _find_empty_rows(table) & (not self.allows_empty_)

    def _describe_texts(self, X: Any) -> dict[str, list[str]]:
        descriptions = {}
        for (name, texts), model in zip(self._read_table(X).texts.items(), self.column_models_, strict=True):
            evidence = model.source_weights / model.compute_p_values(texts, self._embed_texts(texts)).clip(
                _MIN_P_VALUE
            )
            is_relevant = evidence >= _MIN_EVIDENCE_RATIO * evidence.max(axis=1, keepdims=True)
            descriptions[name] = list(
                map(_describe_text, texts, model.find_spans(texts, texts), is_relevant, strict=True)
            )
        return descriptions

    def _get_requested_reject_rate(self) -> float:
        return check_number("reject_rate", self.reject_rate, 0, 1)

    @property
    def _source_count(self) -> int:
        """The number of sources of evidence for each text column."""
        return 1 if self.sentence_extractor_ is None else 2

    def _compute_p_values(self, table: TextTable) -> FloatArray:
        """Return shape (n_samples, n_sources): the sources of each text column, then the other columns."""
        p_values = [
            model.compute_p_values(texts, self._embed_texts(texts))
            for model, texts in zip(self.column_models_, table.texts.values(), strict=True)
        ]
        if self.detector_ is not None:
            p_values.append(self.detector_.p_values(self._encode_columns(table.other_columns)))
        return np.column_stack(p_values)

    def _compute_evidence(self, p_values: FloatArray) -> FloatArray:
        """Return log(weight / p) for each source. The other columns weigh as much as all the text."""
        weights = np.concatenate([model.source_weights for model in self.column_models_])
        if self.detector_ is not None:
            weights = np.append(weights, weights.sum())
        return np.asarray(np.log(weights / weights.sum()) - np.log(p_values.clip(_MIN_P_VALUE)))

    def _combine_p_values(self, p_values: FloatArray) -> FloatArray:
        return np.asarray(-logsumexp(self._compute_evidence(p_values), axis=1))

    def _fit_table(self, table: TextTable, y: Any, sample_weight: Any, groups: Any) -> None:
        """Fit the model of each source, and calibrate the combination of their held-out p-values."""
        all_weights = self._apply_labels(table, y, len(table), sample_weight, None)[0]
        all_weights = np.ones(len(table)) if all_weights is None else all_weights
        is_empty = _find_empty_rows(table)
        self.allows_empty_ = bool(all_weights @ is_empty > _MAX_EMPTY_FRACTION * all_weights.sum())
        is_normal = all_weights > 0
        if not (self.allows_empty_ or table.other_columns):
            is_normal &= ~is_empty
        if is_normal.sum() < _MIN_SAMPLE_COUNT:
            raise ValueError(
                f"X has {is_normal.sum()} normal samples; expected at least {_MIN_SAMPLE_COUNT}."
            )
        weights = all_weights[is_normal] / all_weights[is_normal].mean()
        groups = None if groups is None else check_per_row_values("groups", groups, len(table))
        splits = self._build_splits(len(table), groups)
        columns = [
            _fit_column(self, texts, is_normal, weights, groups, splits) for texts in table.texts.values()
        ]
        self.column_models_, p_values, dependences = zip(*columns, strict=True)
        summaries = [dependence.summary for dependence in dependences]
        self.detector_ = None
        self.one_hot_ = OneHotExtractor()
        if table.other_columns:
            self.detector_ = detector = self._build_detector()
            if splits is not None:
                detector.set_params(cv=splits)
            if not get_estimator_tags(detector).supports_categorical:
                normal_columns = take_table_rows(table.other_columns, np.flatnonzero(is_normal))
                self.one_hot_ = self.one_hot_.fit(normal_columns)
            detector.fit(self._encode_columns(table.other_columns), y, sample_weight, groups)
            # NaN marks a row that the detector's `cv` never tested.
            other_scores = detector.training_scores_
            other_p_values = np.nan_to_num(detector.p_values_of_scores(other_scores), nan=1.0)
            p_values += (_hold_out_extreme_p_values(other_p_values, other_scores, all_weights),)
            summaries.append(detector.dependence_)
        scores = self._combine_p_values(np.column_stack(p_values))
        design_effect = max(
            dependence.estimate_design_effect(scores[is_normal]) for dependence in dependences
        )
        distribution = fit_score_distribution(scores[is_normal], weights, design_effect=design_effect)
        self._calibration = Calibration(scores, distribution, next(filter(None, summaries), summaries[0]))

    def _encode_columns(self, columns: dict[str, Array]) -> Any:
        """Return the other `columns` as the input of `detector_`."""
        return columns if self.one_hot_.encoding is None else self.one_hot_.transform(columns).values

    def _build_splits(self, sample_count: int, groups: Array | None) -> Folds | None:
        """Return the splits of `cv`, or None if it is None or a fold count."""
        if self.cv is None or isinstance(self.cv, Integral):
            return None
        indices = np.arange(sample_count)
        splits = self.cv.split(indices, groups=groups) if hasattr(self.cv, "split") else self.cv
        folds = [(indices[train], indices[test]) for train, test in splits]
        if not np.array_equal(np.sort(np.concatenate([indices[:0], *(test for _, test in folds)])), indices):
            raise ValueError(f"cv must test each of the {sample_count:,} samples exactly once.")
        return folds

    def _build_detector(self) -> Detector:
        if self.detector is None:
            return AutoDetector()
        if not isinstance(self.detector, Detector) or not get_estimator_tags(self.detector).is_calibrated:
            raise TypeError(f"detector must be one of inlier's detectors; got {self.detector!r}.")
        detector: Detector = clone(self.detector)
        return detector

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = replace(tags.input_tags, **self._input_tags)
        if isinstance(self.detector, Detector):
            tags.input_tags.allow_nan = self.detector._allows_missing()
        return tags


def _fit_column(
    detector: TextDetector,
    texts: list[str],
    is_normal: Array,
    weights: FloatArray,
    groups: Array | None,
    splits: Folds | None,
) -> tuple[_TextColumnModel, FloatArray, DependenceStructure]:
    """Return the model of the normal `texts`, the p-values of all (n_texts, n_sources), and the dependence.

    is_normal, groups : (n_texts,). weights : (n_normal_texts,).
    """
    normal_texts = [texts[index] for index in np.flatnonzero(is_normal)]
    cv: int | Folds
    if splits is not None:
        normal_indices = is_normal.cumsum() - 1
        cv = [
            (normal_indices[train[is_normal[train]]], normal_indices[test[is_normal[test]]])
            for train, test in splits
            if is_normal[test].any()
        ]
    elif detector.cv is not None:
        cv = check_count("cv", detector.cv, 2)
    else:
        cv = _LARGE_FOLD_COUNT if sum(map(len, normal_texts)) > _LARGE_CHARACTER_COUNT else _FOLD_COUNT
    embeddings = detector._embed_texts(normal_texts)
    normal_groups = None if groups is None else groups[is_normal]
    folds, dependence = make_text_folds(normal_texts, embeddings, normal_groups, cv)
    model, held_out = _TextColumnModel.fit(normal_texts, embeddings, weights, folds)
    p_values = np.empty((len(texts), held_out.shape[1]))
    p_values[is_normal] = held_out
    if excluded_texts := [texts[index] for index in np.flatnonzero(~is_normal)]:
        p_values[~is_normal] = model.compute_p_values(excluded_texts, detector._embed_texts(excluded_texts))
    return model, p_values, dependence


def _find_empty_rows(table: TextTable) -> Array:
    return np.array([not any(texts) for texts in zip(*table.texts.values(), strict=True)])


def _describe_text(text: str, spans: list[TextSpan], is_relevant: Array) -> str:
    """Describe a text's evidence. is_relevant : (n_sources,), for the n-grams and then the embedding."""
    if not text:
        return "is empty"
    findings = []
    if is_relevant[0]:
        findings.append(f"has the unusual text {quote_spans(spans) or quote_excerpt(text)}")
    if is_relevant[1:].any():
        findings.append("is far in meaning from every normal text")
    return " and ".join(findings)


def _check_loaded_detector(detector: TextDetector) -> None:
    detector._check_feature_names()
    for model in detector.column_models_:
        has_embeddings = model.embeddings is not None
        if {len(model.distributions), 1 + has_embeddings} != {detector._source_count}:
            raise ValueError(f"a text column must have {detector._source_count} sources of evidence")
    inner = detector.detector_
    if (encoding := detector.one_hot_.encoding) is None:
        names = tuple(getattr(inner, "feature_names_in_", ()))
    else:
        names = encoding.names if inner and inner.n_features_in_ == len(encoding.feature_names) else ()
    if names != (expected := detector.layout_.other_names) or (inner is None) != (not expected):
        raise ValueError(f"its detector has the columns {list(names)}; expected {list(expected)}")


_COLUMN_MODEL_CODEC = s.record(
    _TextColumnModel,
    ngrams=NgramExtractor.build_codec(),
    mean_surprisal=s.number(low=0, high=1e4),
    embeddings=s.optional(s.array(np.float32, "embeddings", "dimensions", low=-2, high=2)),
    source_weights=s.floats("sources", above=0, high=1),
    distributions=s.tuple_of(DISTRIBUTION_CODEC, "sources"),
    neighbor_count=s.constant(_NEIGHBOR_COUNT),
)

s.register_schema(
    TextDetector,
    1,
    TEXT_ESTIMATOR_FIELDS
    | THRESHOLD_FIELD_CODECS
    | {
        "column_models": s.tuple_of(_COLUMN_MODEL_CODEC, "text columns"),
        "detector": s.optional(s.fitted_estimator(Detector)),
        "one_hot": s.scoped(OneHotExtractor.build_codec()),
        "allows_empty": s.boolean,
    },
    post_load=_check_loaded_detector,
)
