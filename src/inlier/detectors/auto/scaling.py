"""The feature map of `AutoDetector`: asinh scaling of numeric columns and embedding of categorical ones."""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from inlier._core.compiler import as_readonly, jit_cached, jit_inline
from inlier._core.compute import (
    FLOAT32_EPSILON,
    apply_asinh,
    restore_constants,
    take_columns,
    transpose_matrix,
)
from inlier._core.simd import broadcast, get_lane_count, load, load_scalar, minimum, reduce_sum
from inlier._data.encoding import MAX_CATEGORIES_PER_COLUMN, ColumnEncoding
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.parallel import run_parallel_slices
from inlier._utils.typing import FloatArray, IndexArray
from inlier.calibration.scorer import RowTransformer

# Deviations from the median are clipped at this multiple of their 90th percentile when the scale is fitted.
# One lognormal value in a thousand is clipped.
_CLIP_FACTOR = 8
# An indicator that is set in one of n rows moves a row by this many ranges times sqrt(n), as it would under
# standardization. The factor was selected on the benchmark data sets.
_INDICATOR_WEIGHT = 0.42
# Benchmark: a rarer indicator or category is weighted as if it were set in one of this many rows. Unbounded,
# a rare category outweighs every numeric column.
_MAX_INVERSE_FREQUENCY = 25
_MAX_RELATIVE_DEVIATION = 1e15
_SORT_COST = 200  # element operations per value
_CELL_BATCH_SIZE = 2**15  # stays in the L2 cache between passes
# The slope beyond `extrapolation_threshold`, in ranges per range: the center is about half a range away.
EXTRAPOLATION_SLOPE = 2
# A stack of scalers is one array of shape (6, n_scalers, n_columns), holding the fields of `TailScaler`.
_CENTER_INDEX, _RANGE_INDEX, _ASINH_SCALE_INDEX, GAIN_INDEX, _THRESHOLD_INDEX, _PENALTY_INDEX = range(6)
# Up to this many categories are one-hot encoded exactly. More are projected, to bound memory and time.
_MAX_AXES = 16
# In a column of over `MAX_CATEGORIES_PER_COLUMN` categories, a category needs this many rows for its point.
_MIN_CATEGORY_COUNT = 5


@exclude_caches_from_pickle
@dataclass(frozen=True)
class TailScaler:
    """An asinh scaler: linear near each column's median and logarithmic in its tails, with unit range.

    Beyond the largest deviation expected of a normal value it is linear again; otherwise one extreme value
    would be masked by many ordinary ones.
    """

    center: FloatArray  # NaN for a column with no observed value
    data_range: FloatArray  # the training range; 1 for a constant column
    asinh_scale: FloatArray  # the range divided by the deviation at which the logarithmic part begins
    gain: FloatArray
    extrapolation_threshold: FloatArray  # where it becomes linear again, in ranges from the median
    constant_column_penalty: FloatArray  # added for any other value in a constant or empty column; else 0

    def transform(self, X: FloatArray) -> FloatArray:
        return apply_tail_scalers(X, self._stacked_fields, np.zeros(len(X), np.intp))

    @cached_property
    def _stacked_fields(self) -> FloatArray:
        return np.array(
            [
                self.center,
                self.data_range,
                self.asinh_scale,
                self.gain,
                self.extrapolation_threshold,
                self.constant_column_penalty,
            ]
        )[:, None]


def _compute_indicator_weight(row_count: Any, set_count: Any) -> Any:
    """Return the scale of an indicator that is set in `set_count` of `row_count` rows; scalars or arrays.

    The weight is bounded unless `set_count` is 0.
    """
    min_count = (set_count > 0) * row_count / _MAX_INVERSE_FREQUENCY
    return _INDICATOR_WEIGHT * np.sqrt(
        np.maximum(row_count / np.maximum(np.maximum(set_count, min_count), 1), 2)
    )


_compute_indicator_weight_inline = jit_inline(_compute_indicator_weight)


def fit_tail_scaler(values: FloatArray) -> TailScaler:
    return TailScaler(*fit_stacked_tail_scalers(transpose_matrix(values)[:, None])[:, 0])


def fit_stacked_tail_scalers(columns: FloatArray) -> FloatArray:
    """Fit a stack of scalers to `columns`, (n_columns, n_scalers, n_rows), which is sorted in place."""
    n_columns, n_scalers, n_rows = columns.shape
    fields = np.empty((6, n_scalers, n_columns))

    def fit_columns(start: int, stop: int) -> None:
        columns[start:stop].sort()
        _fit_tail_columns(start, stop, as_readonly(columns), 0, 0, fields)

    run_parallel_slices(fit_columns, n_columns, _SORT_COST * n_scalers * n_rows, alignment=1)
    return fields


def fit_tail_scalers_without_extremes(columns: FloatArray) -> FloatArray:
    """Sort the complete `columns` in place, and fit one scaler without the minima and one without maxima."""
    fields = np.empty((2, 6, 1, len(columns)))

    def fit_columns(start: int, stop: int) -> None:
        columns[start:stop].sort()
        for side in range(2):
            _fit_tail_columns(start, stop, as_readonly(columns[:, None]), 1 - side, side, fields[side])

    run_parallel_slices(fit_columns, len(columns), _SORT_COST * columns.shape[1], alignment=1)
    return np.hstack(list(fields))


def apply_tail_scalers(X: FloatArray, fields: FloatArray, scaler_indices: IndexArray) -> FloatArray:
    """Transform row i of X with scaler `scaler_indices[i]` of the stack `fields`."""
    if X.shape != (len(scaler_indices), fields.shape[2]):
        raise ValueError(f"X has shape {X.shape}; expected {(len(scaler_indices), fields.shape[2])}.")
    if fields[_PENALTY_INDEX].any():
        X = restore_constants(
            X, np.where(fields[_PENALTY_INDEX], fields[_CENTER_INDEX], np.nan), scaler_indices
        )
    X = as_readonly(X)
    scaled = np.empty(X.shape)

    def transform_rows(start: int, stop: int) -> None:
        batch_size = -(-_CELL_BATCH_SIZE // X.shape[1])
        for batch_start in range(start, stop, batch_size):
            batch = slice(batch_start, min(batch_start + batch_size, stop))
            operands = X[batch], fields, scaler_indices[batch]
            _fill_asinh_arguments(*operands, scaled[batch])
            apply_asinh(scaled[batch])
            _apply_gain_and_offsets(*operands, scaled[batch])

    run_parallel_slices(transform_rows, len(X), 150 * X.shape[1])
    return scaled


@jit_inline
def _compute_relative_deviation(deviation: float, data_range: float) -> float:
    relative_deviation = deviation / data_range
    relative_deviation = (
        _MAX_RELATIVE_DEVIATION if relative_deviation > _MAX_RELATIVE_DEVIATION else relative_deviation
    )
    return -_MAX_RELATIVE_DEVIATION if relative_deviation < -_MAX_RELATIVE_DEVIATION else relative_deviation


@jit_cached
def _fill_asinh_arguments(
    X: FloatArray, fields: FloatArray, scaler_indices: IndexArray, out: FloatArray
) -> None:
    for row in range(len(X)):
        scaler = np.uintp(scaler_indices[row])
        for column in range(X.shape[1]):
            relative_deviation = _compute_relative_deviation(
                X[row, column] - fields[_CENTER_INDEX, scaler, column], fields[_RANGE_INDEX, scaler, column]
            )
            out[row, column] = relative_deviation * fields[_ASINH_SCALE_INDEX, scaler, column]


@jit_cached
def _apply_gain_and_offsets(
    X: FloatArray, fields: FloatArray, scaler_indices: IndexArray, out: FloatArray
) -> None:
    for row in range(len(X)):
        scaler = np.uintp(scaler_indices[row])
        for column in range(X.shape[1]):
            value = X[row, column]
            center = fields[_CENTER_INDEX, scaler, column]
            threshold = fields[_THRESHOLD_INDEX, scaler, column]
            penalty = fields[_PENALTY_INDEX, scaler, column]
            relative_deviation = _compute_relative_deviation(
                value - center, fields[_RANGE_INDEX, scaler, column]
            )
            offset = (
                EXTRAPOLATION_SLOPE * (abs(relative_deviation) - threshold)
                if abs(relative_deviation) > threshold
                else 0.0
            )
            offset += penalty if abs(value - center) > abs(center) * FLOAT32_EPSILON else 0.0
            scaled = out[row, column] * fields[GAIN_INDEX, scaler, column] + math.copysign(
                offset, relative_deviation
            )
            out[row, column] = penalty if (center != center) & (value == value) else scaled


@jit_inline
def _find_trimmed_deviation(values: FloatArray, low: int, high: int, center: float, skip_count: int) -> float:
    """Return the largest deviation in sorted `values[low : high + 1]` after skipping `skip_count` of them."""
    for _ in range(skip_count):
        is_low = center - load_scalar(values, low) > load_scalar(values, high) - center
        low = low + is_low
        high = high - (not is_low)
    return float(max(center - load_scalar(values, low), load_scalar(values, high) - center))


@jit_inline
def _sum_clipped_deviations(
    values: FloatArray, start: int, stop: int, center: float, clip_limit: float
) -> float:
    sums = broadcast(values, 0)
    vector_stop = stop - (stop - start) % get_lane_count(values)
    for offset in range(start, vector_stop, get_lane_count(values)):
        sums = sums + minimum(abs(load(values, offset) - center), clip_limit)
    result: float = reduce_sum(sums)
    for offset in range(vector_stop, stop):
        result += min(abs(load_scalar(values, offset) - center), clip_limit)
    return result


@jit_cached
def _fit_tail_columns(
    first_column: int, last_column: int, values: FloatArray, skip_first: int, skip_last: int, out: FloatArray
) -> None:
    """Fit a range of columns into `out`. values : (n_columns, n_scalers, n_rows), sorted with NaN last.

    The first `skip_first` and the last `skip_last` values of each column are ignored.
    """
    _, n_scalers, n_rows = values.shape
    for segment in range(first_column * n_scalers, last_column * n_scalers):
        first = segment * n_rows + skip_first
        observed_count = n_rows - skip_first - skip_last
        while observed_count and math.isnan(load_scalar(values, first + observed_count - 1)):
            observed_count -= 1
        last = first + observed_count - 1
        below = first + (observed_count - 1) // 2
        above = first + observed_count // 2
        center = (load_scalar(values, below) + load_scalar(values, above)) / 2 if observed_count else np.nan
        while below >= first and load_scalar(values, below) == center:
            below -= 1
        while above <= last and load_scalar(values, above) == center:
            above += 1
        # Counting only non-median values keeps the clip limit positive for indicators and sparse columns.
        non_median_count = below + 1 - first + last + 1 - above
        # An indicator is scaled by its rarity, not its range; a constant column is an indicator never set.
        rarity = _compute_indicator_weight_inline(
            observed_count if observed_count else n_rows, non_median_count
        )
        data_range = 1.0
        asinh_scale = 1.0
        gain = 1.0
        threshold = 0.0
        penalty = rarity
        if non_median_count:
            large_deviation = _find_trimmed_deviation(
                values, first, last, center, (non_median_count + 8) // 10
            )
            clip_limit = _CLIP_FACTOR * large_deviation
            lower_deviation = center - load_scalar(values, first)
            upper_deviation = load_scalar(values, last) - center
            low = min(lower_deviation, clip_limit)
            high = min(upper_deviation, clip_limit)
            data_range = low + high
            max_deviation = max(low, high)
            penalty = 0.0
            asinh_scale = observed_count / (
                2 * _sum_clipped_deviations(values, first, last + 1, center, clip_limit) / data_range
            )
            gain = 1 / (
                math.asinh(high / data_range * asinh_scale) + math.asinh(low / data_range * asinh_scale)
            )
            # New values exceed the training range by more if the tail is heavy or the rows are few.
            # The constants were selected on the benchmark data sets.
            threshold = (
                max_deviation
                / data_range
                * (max_deviation / large_deviation) ** 0.75
                * (1 + (50 / max(observed_count, 15)) ** 2.0)
            )
            min_deviation = min(
                center - load_scalar(values, below) if below >= first else np.inf,
                load_scalar(values, above) - center if above <= last else np.inf,
            )
            gain *= rarity if min_deviation >= max(lower_deviation, upper_deviation) * (1 - 1e-6) else 1.0
        fields = center, data_range, asinh_scale, gain, threshold, penalty
        for field in range(6):
            out[field, segment % n_scalers, segment // n_scalers] = fields[field]


@dataclass(frozen=True)
class CategoryEmbedding:
    """One point per category of a column, with two nonzero coordinates and a norm that grows with rarity.

    The last point represents all unseen categories, and is the only one on the last axis.
    """

    column_index: int
    axis_indices: IndexArray  # (categories + 1, 2)
    coordinates: FloatArray  # the same shape

    @property
    def n_features(self) -> int:
        return int(self.axis_indices[-1, 0]) + 1

    def write_features(self, codes: FloatArray, out: FloatArray) -> None:
        is_missing = np.isnan(codes)
        rows = np.arange(len(codes))
        points = np.where(is_missing, 0, np.minimum(codes, len(self.axis_indices) - 1)).astype(np.intp)
        for axes, values in zip(self.axis_indices.T, self.coordinates.T, strict=True):
            out[rows, axes[points]] += values[points]
        out[is_missing] = np.nan


def fit_category_embedding(column: int, codes: FloatArray, encoding: ColumnEncoding) -> CategoryEmbedding:
    category_count = len(encoding.categories or ())
    counts = np.bincount(codes[~np.isnan(codes)].astype(np.intp), minlength=category_count + 1)
    total = int(counts.sum()) or len(codes)
    # Rare categories carry little information on the other columns, so they map to the unseen point.
    has_point = counts >= (_MIN_CATEGORY_COUNT if category_count > MAX_CATEGORIES_PER_COLUMN else 1)
    seen = np.argsort(-counts * has_point, kind="stable")[: np.count_nonzero(has_point)]
    counts[~has_point] = counts[~has_point].sum()
    axes = np.full((category_count + 1, 2), min(len(seen), _MAX_AXES))
    coordinates = np.tile([1.0, 0.0], (category_count + 1, 1))
    if len(seen) <= _MAX_AXES:
        axes[seen] = np.arange(len(seen))[:, None]
    else:
        pairs = _generate_signed_pairs()[np.arange(len(seen)) % len(_generate_signed_pairs())]
        axes[seen] = pairs[:, :2]
        coordinates[seen] = pairs[:, 2:] / np.sqrt(2)
    # With many categories, a fold's unseen point is as frequent as its rare categories, never 0.
    min_count = category_count > MAX_CATEGORIES_PER_COLUMN
    coordinates *= _compute_indicator_weight(
        total, np.maximum(np.minimum(counts, total - counts), min_count)
    )[:, None]
    coordinates[has_point & (counts == total)] = 0
    coordinates[-1] *= encoding.unseen_value
    return CategoryEmbedding(column, axes, coordinates)


@cache
def _generate_signed_pairs() -> IndexArray:
    """Return all 480 signed pairs of axes. Three quarters of them are orthogonal, as one-hot vectors are."""
    signs = (1, 1), (1, -1), (-1, 1), (-1, -1)
    pairs = [(high, low, *sign) for high in range(_MAX_AXES) for low in range(high) for sign in signs]
    return np.random.default_rng(0).permutation(pairs)


@dataclass(frozen=True)
class TableEmbedding:
    """The scaled numeric columns followed by the embedded categorical ones, in `column_order`."""

    numeric_columns: IndexArray
    scaler: RowTransformer | None
    category_embeddings: tuple[CategoryEmbedding, ...]

    @property
    def column_order(self) -> IndexArray:
        return np.append(
            self.numeric_columns, [embedding.column_index for embedding in self.category_embeddings]
        ).astype(np.intp)

    @property
    def _feature_counts(self) -> list[int]:
        return [1] * len(self.numeric_columns) + [
            embedding.n_features for embedding in self.category_embeddings
        ]

    @property
    def n_features(self) -> int:
        return sum(self._feature_counts)

    def transform(self, X: FloatArray) -> FloatArray:
        numeric_values = take_columns(X, self.numeric_columns)
        if self.scaler is not None:
            numeric_values = self.scaler.transform(numeric_values)
        if not self.category_embeddings:
            return numeric_values
        offset = len(self.numeric_columns)
        features = np.zeros((len(X), self.n_features))
        features[:, :offset] = numeric_values
        for embedding in self.category_embeddings:
            embedding.write_features(
                X[:, embedding.column_index], features[:, offset : offset + embedding.n_features]
            )
            offset += embedding.n_features
        return features

    def with_rare_values_of(self, full: TableEmbedding) -> TableEmbedding:
        """Return a copy that takes its categories and constant columns from `full`, fitted to more rows.

        Trimming removes all rows of a rare category or indicator, which would then count as unseen.
        """
        scaler = self.scaler
        if isinstance(scaler, TailScaler) and isinstance(full.scaler, TailScaler):
            indices = full.numeric_columns.argsort()[self.numeric_columns.argsort().argsort()]
            is_constant = scaler.constant_column_penalty > 0
            fields = np.where(is_constant, full.scaler._stacked_fields[..., indices], scaler._stacked_fields)
            scaler = TailScaler(*fields[:, 0])
        by_column = {embedding.column_index: embedding for embedding in full.category_embeddings}
        categories = tuple(by_column[embedding.column_index] for embedding in self.category_embeddings)
        return TableEmbedding(self.numeric_columns, scaler, categories)

    def transform_singleton_rows(self, X: FloatArray) -> tuple[IndexArray, FloatArray]:
        """Return the indices and held-out features of the training rows X that alone hold some category.

        Without such a row its category is unseen, and the weight of an unseen category is not bounded.
        """
        held_out_rows = X.copy()
        is_singleton_row = np.zeros(len(X), np.bool_)
        embeddings = []
        for embedding in self.category_embeddings:
            codes = np.nan_to_num(X[:, embedding.column_index], nan=-1).astype(np.intp)
            counts = np.bincount(codes[codes >= 0], minlength=len(embedding.axis_indices))
            has_own_point = embedding.axis_indices[:, 0] < embedding.n_features - 1
            is_singleton = (codes >= 0) & ((counts == 1) & has_own_point)[codes]
            held_out_rows[is_singleton, embedding.column_index] = len(counts) - 1
            is_singleton_row |= is_singleton
            # As in a fold, omit the factor `unseen_value`, which would distort the tail of the scores.
            coordinates = embedding.coordinates.copy()
            coordinates[-1, 0] = _compute_indicator_weight(counts.sum(), 0)
            embeddings.append(replace(embedding, coordinates=coordinates))
        indices = np.flatnonzero(is_singleton_row)
        return indices, replace(self, category_embeddings=tuple(embeddings)).transform(held_out_rows[indices])

    def sum_by_column(self, per_feature: FloatArray) -> FloatArray:
        """Sum `per_feature`, (n_samples, n_features), into the input columns."""
        starts = np.cumsum([0, *self._feature_counts[:-1]])
        return np.add.reduceat(per_feature, starts, axis=1).take(self.column_order.argsort(), axis=1)
