"""Fits `AutoScorer` to scaled rows, and computes its held-out scores without one refit per fold."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import batched

import numpy as np

from inlier._algorithms.neighbor_index import DistanceMetric, NeighborIndex
from inlier._core.compute import build_batched_index, transpose_matrix
from inlier._data.samples import WeightedSamples
from inlier._utils.typing import FloatArray, IndexArray
from inlier.detectors.auto.factors import (
    CENTER_DISTANCE_INDEX,
    CENTER_SAMPLE_SIZE,
    ISOLATION_INDEX,
    ISOLATION_ONSET_INDEX,
    PEAK_INDEX,
    REMOTENESS_INDEX,
    RESIDUAL_INDEX,
    combine_factors,
    compute_column_medians,
    compute_distance_statistics,
    compute_landmark_weights,
    compute_positive_quantiles,
    estimate_center,
    fit_column_extremes,
    fit_stacked_column_extremes,
    select_landmarks,
)
from inlier.detectors.auto.minor_modes import (
    MIN_MODE_FRACTION,
    MODE_MATCHING_QUANTILE,
    build_minor_modes,
    compute_mode_deviations,
    find_minor_modes,
    find_stacked_mode_landmarks,
)
from inlier.detectors.auto.scaling import (
    GAIN_INDEX,
    TailScaler,
    apply_tail_scalers,
    fit_stacked_tail_scalers,
    fit_tail_scalers_without_extremes,
)
from inlier.detectors.auto.scorer import (
    AutoScorer,
    FactorExponents,
    IsolationLimits,
    QueryStatistics,
    ReferenceQuantiles,
    StatisticsReducer,
)
from inlier.detectors.fitting import MIN_ROWS_TO_INHERIT
from inlier.detectors.llr import LocalResidualScorer, fit_residual_scorer

# OneClassLLR's defaults.
_NEIGHBOR_COUNT = 20
_RIDGE = 0.2
# The isolation radius covers at least five rows, like the best baseline on contaminated tables.
_MIN_COVERED_ROWS = 5
_MAX_COVERAGE_FRACTION = 0.25
# Benchmark: a lower quantile helps on contaminated tables, and costs as much on clean ones.
_REFERENCE_QUANTILE = 0.9
# The quantiles of `isolation` and `isolation_onset`. Benchmark: a lower onset is slower and gains little.
_ISOLATION_QUANTILES = _REFERENCE_QUANTILE, 0.7
# With trust weights, the isolation factor applies to nearly every row, without limits.
_TRUSTED_ISOLATION_QUANTILES = 0.05, 0.05
# Benchmark. Without this cap, normal rows of rare categories account for all of a low reject rate.
_MAX_ISOLATION_FACTOR = 1.5
# Benchmark: the exponent of `center_distance` is interpolated between these values of the neighbor distance
# ratio. Fixed exponents perform worse on the small data sets.
_CENTER_DISTANCE_EXPONENTS = 0.0, 4 / 3
_DISTANCE_RATIOS = 0.6, 1.0
# These two only bound the run time.
_DISTANCE_RATIO_SAMPLE_SIZE = 300
_MODE_SAMPLE_SIZE = 256
# A row raises the frequency of its categories and indicators, which biases its score below this many rows.
MIN_ROWS_PER_CATEGORY = 20
# With fewer rows, the leave-one-out estimate rejects over 10% more rows than refitting does.
_MIN_ROWS_FOR_ESTIMATE = 100
# A fold of up to this many cells stays in the CPU cache while it is scored.
_MAX_STACKED_CELLS = 100_000
_CELL_BATCH_SIZE = 60_000  # the fastest on 100 to 900 rows of 10 to 100 columns

type Folds = list[tuple[IndexArray, IndexArray]]


def fit_auto_scorer(rows: WeightedSamples, gains: FloatArray, trust: FloatArray | None = None) -> AutoScorer:
    """Fit the scorer. `gains` are those of the `TailScaler` that scaled the leading features, if any.

    trust : (n_rows,), positive; scales each row's weight in the isolation radius.
    """
    scorer = _build_unnormalized_scorer(rows, len(gains), trust)
    values = scorer.index.rows
    landmarks = scorer.landmarks
    statistics = _compute_landmark_statistics(scorer)
    exponents = FactorExponents(
        float(
            np.interp(_compute_neighbor_distance_ratio(values), _DISTANCE_RATIOS, _CENTER_DISTANCE_EXPONENTS)
        )
    )
    references = _fit_reference_quantiles(statistics, is_trust_weighted=trust is not None)
    scorer = replace(scorer, reference_quantiles=references, exponents=exponents)
    if trust is None:
        floor = compute_positive_quantiles(scorer.compute_local_scores(statistics)[None], _REFERENCE_QUANTILE)
        scorer = replace(scorer, isolation_limits=IsolationLimits(float(floor[0]), _MAX_ISOLATION_FACTOR))
    anomaly_scores = scorer.compute_anomaly_scores(statistics)
    reference_score = float(compute_positive_quantiles(anomaly_scores[None], MODE_MATCHING_QUANTILE)[0])
    modes = build_minor_modes(landmarks.rows, gains, np.full((len(rows), 2), np.inf), reference_score)
    is_high = anomaly_scores > reference_score
    mode_members = list(find_minor_modes(modes, landmarks.weights, is_high, values, rows.weights))
    if not mode_members:
        return scorer
    sample = np.unique(np.concatenate([members[:_MODE_SAMPLE_SIZE] for members in mode_members]))
    reducer = partial(scorer.compute_mode_deviations, modes=modes)
    deviations = scorer.map_statistics(values[sample], sample, reducer, (2,))
    for members in mode_members:
        member_deviations = deviations[sample.searchsorted(members[:_MODE_SAMPLE_SIZE])]
        quantiles = np.quantile(member_deviations, MODE_MATCHING_QUANTILE, axis=0, method="weibull")
        inverse_scales = 1 / np.maximum(quantiles, 1e-100)
        modes.inverse_scales[members] = np.minimum(modes.inverse_scales[members], inverse_scales)
    return replace(scorer, minor_modes=modes) if np.isfinite(modes.inverse_scales).any() else scorer


def refit_auto_scorer(
    rows: WeightedSamples,
    gains: FloatArray,
    full_scorer: AutoScorer,
    full_indices: IndexArray,
    trust: FloatArray | None = None,
) -> AutoScorer:
    """Fit a fold's scorer with the quantiles and modes of `full_scorer`, so that both have the same scale.

    `full_indices` are the indices in X of the rows of `full_scorer`.
    """
    scorer = _build_unnormalized_scorer(rows, len(gains), trust)
    references = (
        full_scorer.reference_quantiles
        if len(rows) >= MIN_ROWS_TO_INHERIT
        else _fit_reference_quantiles(
            _compute_landmark_statistics(scorer), is_trust_weighted=trust is not None
        )
    )
    scorer = replace(
        scorer,
        reference_quantiles=references,
        exponents=full_scorer.exponents,
        isolation_limits=full_scorer.isolation_limits,
    )
    if full_scorer.minor_modes is None or len(scorer.landmarks.weights) < 3:
        return scorer
    inverse_scales = np.full((max(full_indices.max(), rows.first_indices.max()) + 1, 2), np.inf)
    inverse_scales[full_indices] = full_scorer.minor_modes.inverse_scales
    modes = build_minor_modes(
        scorer.landmarks.rows,
        gains,
        inverse_scales[rows.first_indices],
        full_scorer.minor_modes.reference_score,
    )
    return replace(scorer, minor_modes=modes)


def _build_unnormalized_scorer(
    rows: WeightedSamples, centered_count: int, trust: FloatArray | None
) -> AutoScorer:
    """Build a scorer that only computes statistics. An isolation onset of 0 disables radius clipping.

    The first `centered_count` features have a median of 0.
    """
    residual_scorer = fit_residual_scorer(DistanceMetric("nan_euclidean"), rows, _NEIGHBOR_COUNT, _RIDGE)
    values = residual_scorer.index.rows
    center = np.append(np.zeros(centered_count), estimate_center(values[:, centered_count:]))
    weights = rows.weights if trust is None else rows.weights * trust / (rows.weights * trust).sum()
    landmarks = select_landmarks(values, weights, center, _get_coverage_fraction(len(rows)))
    imputed = values[np.isnan(rows.values)]
    extremes = fit_column_extremes(values, center)
    return AutoScorer(
        residual_scorer,
        imputed,
        landmarks,
        extremes,
        center,
        ReferenceQuantiles(isolation_onset=0.0),
        FactorExponents(0.0),
        IsolationLimits(),
    )


def _get_coverage_fraction(row_count: int) -> float:
    return max(MIN_MODE_FRACTION, min((_MIN_COVERED_ROWS - 0.5) / row_count, _MAX_COVERAGE_FRACTION))


def _compute_landmark_statistics(scorer: AutoScorer) -> QueryStatistics:
    return scorer.compute_statistics(scorer.landmarks.rows, scorer.landmarks.training_indices)


def _fit_reference_quantiles(statistics: QueryStatistics, *, is_trust_weighted: bool) -> ReferenceQuantiles:
    quantiles = _TRUSTED_ISOLATION_QUANTILES if is_trust_weighted else _ISOLATION_QUANTILES
    return ReferenceQuantiles(
        *_compute_reference_quantiles(statistics.factor_values[:, None], quantiles)[0].tolist()
    )


def _compute_reference_quantiles(
    factor_values: FloatArray, isolation_quantiles: tuple[float, float]
) -> FloatArray:
    """Return each model's `ReferenceQuantiles` fields. factor_values : (5, n_models, n_landmarks)."""
    quantiles = (
        (CENTER_DISTANCE_INDEX, 0.5),
        (REMOTENESS_INDEX, _REFERENCE_QUANTILE),
        *((ISOLATION_INDEX, quantile) for quantile in isolation_quantiles),
    )
    return np.array(
        [
            compute_positive_quantiles(factor_values[factor_index], quantile)
            for factor_index, quantile in quantiles
        ]
    ).T


def _compute_neighbor_distance_ratio(values: FloatArray) -> float:
    """Return the median 1-NN distance over that with shuffled columns: 1 for independent columns."""
    sample = values[:_DISTANCE_RATIO_SAMPLE_SIZE]
    rng = np.random.default_rng(0)
    shuffles = range(min(_DISTANCE_RATIO_SAMPLE_SIZE // len(sample), 3))
    tables = np.array([sample, *(rng.permuted(sample, axis=0) for _ in shuffles)])
    n_tables, n_rows, n_features = tables.shape
    index = build_batched_index(tables, np.ones((n_tables, n_rows)))
    queries = tables.reshape(-1, n_features)
    distances = index.find_neighbors(queries, *np.divmod(np.arange(n_tables * n_rows), n_rows), 1)[0]
    median_distance, *shuffled_medians = compute_column_medians(
        distances.reshape(n_tables, n_rows).T
    ).tolist()
    return (
        float(median_distance * len(shuffled_medians) / sum(shuffled_medians))
        if any(shuffled_medians)
        else 1.0
    )


def can_skip_refits(scaled: FloatArray, category_count: int) -> bool:
    """Return whether the leave-one-out estimate is accurate for the scaled numeric columns `scaled`.

    A column that rarely differs from its median counts as a category.
    """
    if len(scaled) < _MIN_ROWS_FOR_ESTIMATE:
        return False
    off_median = np.count_nonzero(scaled, axis=0)
    rare_count = int(np.count_nonzero((off_median > 0) & (off_median < MIN_ROWS_PER_CATEGORY)))
    return len(scaled) >= MIN_ROWS_PER_CATEGORY * (category_count + rare_count)


def build_leave_one_out_estimate(
    numeric_values: FloatArray, scaler: TailScaler, scorer: AutoScorer
) -> tuple[FloatArray, StatisticsReducer]:
    """Return the queries and the reducer that estimate each training row's leave-one-out anomaly score.

    numeric_values : (n_rows, n_columns), raw and complete.

    Excluding a row from its neighbors leaves its influence on the scaler. Two effects are corrected: the row
    may hold a column's minimum or maximum, and it attracts each median.
    """
    n_rows, n_features = numeric_values.shape
    queries = scorer.index.rows.copy()
    columns = transpose_matrix(numeric_values)
    peaks = np.ones(n_rows)
    extreme_rows = columns.argmin(axis=1), columns.argmax(axis=1)
    held_out_scalers = fit_tail_scalers_without_extremes(columns)
    # For each side: the extreme value, the second most extreme, and the extreme of the other side.
    extreme_values = columns[:, [0, 1, -1, -1, -2, 0]].T
    in_sample = scaler.transform(extreme_values).reshape(2, 3, n_features)
    held_out = apply_tail_scalers(extreme_values, held_out_scalers, np.arange(6) // 3).reshape(
        2, 3, n_features
    )
    for side, outermost in enumerate((np.minimum, np.maximum)):
        # Offset the extreme from the second most extreme as a scaler fitted without it would.
        moved = in_sample[side, 1] + (held_out[side, 0] - held_out[side, 1])
        queries[extreme_rows[side], np.arange(n_features)] = outermost(moved, in_sample[side, 0])
        extremes = np.abs(held_out[side, 1:]).max(axis=0)
        np.maximum.at(
            peaks, extreme_rows[side], np.abs(held_out[side, 0]) / np.where(extremes > 0, extremes, np.inf)
        )
    # Without a row, each median moves away from it by half the gap between the middle values.
    below, above = scaler.transform(columns[:, [n_rows // 2 - 1, (n_rows + 1) // 2]].T)
    median_shift = (above - below).sum() / (2 + 2 * (n_rows % 2))

    def compute_adjusted_scores(statistics: QueryStatistics) -> FloatArray:
        statistics = statistics._replace(factor_values=statistics.factor_values.copy())
        statistics.factor_values[CENTER_DISTANCE_INDEX] += median_shift
        statistics.factor_values[PEAK_INDEX] = np.maximum(
            peaks[statistics.self_indices], statistics.extreme_ratios[:, n_features:].max(axis=1, initial=0)
        )
        return scorer.compute_anomaly_scores(statistics)

    return queries, compute_adjusted_scores


def can_stack_folds(values: FloatArray) -> bool:
    return len(values) <= CENTER_SAMPLE_SIZE and values.size <= _MAX_STACKED_CELLS


def score_stacked_folds(
    rows: WeightedSamples, columns: IndexArray, full_scorer: AutoScorer, folds: Folds
) -> FloatArray:
    """Return the test scores of all `folds` in order. `columns` is the column order of `full_scorer`.

    On small tables call overhead exceeds the arithmetic, so folds are scored in stacks. The scores equal
    those of `refit_auto_scorer` with a `TailScaler`, for complete rows.
    """
    values = rows.values.take(columns, axis=1)
    folds_by_size = defaultdict(list)
    scores = {}
    for fold_index, (train, _) in enumerate(folds):
        folds_by_size[len(train)].append(fold_index)
    for equal_size_folds in folds_by_size.values():
        for fold_indices in batched(equal_size_folds, max(_CELL_BATCH_SIZE // values.size, 1), strict=False):
            stacked = _score_stack(
                rows, values, full_scorer, [folds[fold_index] for fold_index in fold_indices]
            )
            start = 0
            for fold_index in fold_indices:
                scores[fold_index] = stacked[start : (start := start + len(folds[fold_index][1]))]
    return np.concatenate([scores[fold_index] for fold_index in range(len(folds))])


def _score_stack(
    rows: WeightedSamples, values: FloatArray, full_scorer: AutoScorer, folds: Folds
) -> FloatArray:
    """Score `folds` with equal training sizes. values : (n_rows, n_features), unscaled."""
    train_indices = np.array([train for train, _ in folds])
    test_indices = [test for _, test in folds]
    (n_folds, train_size) = train_indices.shape
    n_features = values.shape[1]
    # Query arrays hold all folds' training rows first, followed by their test rows.
    model_indices = np.tile(np.arange(n_folds), 2).repeat(
        [train_size] * n_folds + [len(test) for test in test_indices]
    )
    self_indices = np.full(len(model_indices), -1)
    train_total = train_indices.size
    scalers = fit_stacked_tail_scalers(values.T.take(train_indices, axis=1))
    scaled = apply_tail_scalers(
        values.take(np.concatenate([train_indices.ravel(), *test_indices]), axis=0), scalers, model_indices
    )
    # The scaler maps each column's median to 0.
    tables = scaled[:train_total].reshape(n_folds, train_size, n_features)
    centers = np.zeros((n_folds, n_features))
    extremes, reference_peaks = fit_stacked_column_extremes(tables, centers)
    weights = rows.weights[train_indices]
    weights /= weights.sum(axis=1, keepdims=True)
    index = build_batched_index(tables, weights)
    landmark_weights = compute_landmark_weights(tables, weights, centers)
    landmarks = index.with_weights(landmark_weights)

    def compute_factor_values(
        subset: slice, k: int, floor: float
    ) -> tuple[FloatArray, FloatArray, IndexArray]:
        query_arguments = scaled[subset], model_indices[subset], self_indices[subset]
        distances, neighbors = index.find_neighbors(*query_arguments, min(full_scorer.residual_scorer.k, k))
        neighbors += train_size * model_indices[subset, None]
        factor_values = compute_distance_statistics(
            *query_arguments, (distances, neighbors), scaled, centers, extremes
        )[0]
        factor_values[ISOLATION_INDEX] = landmarks.find_quantile_neighbor(
            *query_arguments, _get_coverage_fraction(train_size), floor
        )[0]
        return factor_values, distances, neighbors

    references = full_scorer.reference_quantiles.to_array(1.0)[None].repeat(n_folds, axis=0)
    references[:, PEAK_INDEX] = reference_peaks
    if train_size < MIN_ROWS_TO_INHERIT:
        self_indices[:train_total] = np.arange(train_total) % train_size
        training_factors = compute_factor_values(slice(train_total), train_size - 1, 0)[0]
        fields = _compute_reference_quantiles(
            training_factors.reshape(-1, n_folds, train_size), _ISOLATION_QUANTILES
        )
        references[:, :PEAK_INDEX] = fields[:, :-1]
        references[:, ISOLATION_ONSET_INDEX] = fields[:, -1]
    factor_values, distances, neighbors = compute_factor_values(
        slice(train_total, None), train_size, references[:, ISOLATION_ONSET_INDEX].min()
    )
    duplicate_counts = None
    if rows.weights.min() < rows.weights.max():
        duplicate_counts = np.concatenate([rows.take(train).duplicate_counts for train in train_indices])
    residual_scorer = LocalResidualScorer(
        NeighborIndex(full_scorer.index.metric, scaled),
        duplicate_counts,
        full_scorer.residual_scorer.k,
        full_scorer.residual_scorer.ridge,
    )
    factor_values[RESIDUAL_INDEX] = residual_scorer.compute_residuals(
        scaled[train_total:], neighbors, distances
    )
    *_, anomaly_scores, peaks = combine_factors(
        factor_values,
        model_indices[train_total:],
        references,
        full_scorer.exponents.to_array(),
        full_scorer.isolation_limits.local_score_floor,
        full_scorer.isolation_limits.max_factor,
    )
    if full_scorer.minor_modes is not None:
        test_models = model_indices[train_total:]
        distances, nearest = find_stacked_mode_landmarks(
            tables, landmark_weights, scalers[GAIN_INDEX], scaled[train_total:], test_models
        )
        deviations = compute_mode_deviations(distances, factor_values[RESIDUAL_INDEX], peaks)
        nearest_rows = train_indices[test_models, nearest[:, 0]]
        caps = full_scorer.minor_modes.compute_score_caps(deviations, nearest_rows)
        np.fmin(anomaly_scores, caps, out=anomaly_scores, where=landmarks.row_counts[test_models] >= 3)
    return np.asarray(-anomaly_scores)
