"""Detection of dependence in row order: autocorrelation, sessions, sorted classes and non-stationary columns.

A session is a run of rows with a shared bias. Sorting by cluster also produces runs, but a row's values then
identify its run. If they often do not, the order encodes a latent variable, such as the day or the batch.
"""

import math

import numpy as np

from inlier._core.compiler import as_readonly, jit_cached, jit_inline
from inlier._dependence.near_duplicates import MAX_BURST_SIZE, MIN_DUPLICATE_SETS, LazyScaledRows
from inlier._utils.linalg import compute_inverse_cholesky
from inlier._utils.typing import Array, FloatArray, IndexArray

# Session detection.
_SESSION_SAMPLE_ROWS = 1024
_ANCHOR_COUNT = 256
_MAX_WHITENED_COLUMNS = 256  # limits the cost of factorizing their covariance
_MIN_RUN_LENGTH = 5  # in sampled rows; the serial window covers shorter runs
_CLIP_LIMIT = 3.0  # in scaled units, so that a single outlier does not create a run
# A column with more than this fraction of its variance between runs is a sort key, or separates clusters.
_MAX_BETWEEN_RUN_VARIANCE = 0.9
# In sessions, at least these fractions of rows are nearest to another run's mean, and to another run's row.
# The benchmark's public tables, sorted by k-means or by Ward's method, nearly always fall below one of them.
_MIN_NEAREST_MEAN_ERROR = 0.08
_MIN_NEAREST_NEIGHBOR_ERROR = 0.25
# Run sizes with a lower coefficient of variation are by design, and need only pass the nearest-mean test.
_MAX_UNIFORM_SIZE_VARIATION = 0.1

# Sorted class detection.
_CLASS_SAMPLE_ROWS = 2048
_SAMPLED_ROWS_PER_WINDOW = 32
_MIN_CLASS_COUNT = 32  # the other tests already treat fewer, longer runs as sorted clusters
_MAX_MISCLASSIFIED_FRACTION = 0.15
_MERGE_DISTANCE_FRACTION = 0.4  # of the mean squared distance between two run means
# The distance between the means of adjacent runs, over that at a lag of 4 runs: 1 if the runs are
# independent, 0.5 for a random walk.
_MIN_ADJACENT_DISTANCE_RATIO = 0.75
# The median squared distance between consecutive rows, over that at a third of a run: 1 if exchangeable.
_MIN_CONSECUTIVE_DISTANCE_RATIO = 0.75

# Serial window estimation.
_MIN_SERIES_ROWS = 24
# A mode with 3% of the rows is expected to recur, so lags up to half of that must stay within one mode.
_WITHIN_MODE_LAG_FRACTION = 1 / 66
# A longer window would leave too few training rows in five folds.
_MAX_WINDOW_FRACTION = 1 / 12
# Concordance is the fraction of rows nearer to the row at a short lag than at a long lag: 0.5 by chance.
_CLEAR_CONCORDANCE = 0.65  # significant even in a small sample
_MIN_CONCORDANCE = 0.55  # an autocorrelation of about 0.1 in ten columns; weaker dependence is ignored
# A column is a sort key if this fraction of its nonzero differences have one sign. The remainder allows for
# the resets of a secondary key.
_SORT_KEY_FRACTION = 0.9
# In batches, this fraction of rows have their nearest neighbor within 1/8 of the table. By chance 23% do, and
# up to 58% in the benchmark's public tables when they are sorted by cluster and pass the other tests.
_MIN_WITHIN_BATCH_FRACTION = 0.65
_MIN_BATCHED_ROWS = 100

# Non-stationarity detection.
MAX_SAMPLE_ROWS = 2048
_MIN_DRIFT_ROWS = 64
# The medians of this many blocks of exchangeable rows are monotonic with probability 2 / 8!, or 5e-5.
_BLOCK_COUNT = 8
_MIN_TREND = 2.0  # from the first block to the last, in median absolute differences of consecutive rows


def _estimate_session_length(table: LazyScaledRows, order: IndexArray) -> int:
    """Return the typical number of rows per session, or 0 if the rows in `order` do not form sessions."""
    stride = -(-len(order) // _SESSION_SAMPLE_ROWS)
    rows = table.take(order[::stride]).clip(-_CLIP_LIMIT, _CLIP_LIMIT)
    differences = np.diff(rows, axis=0)
    within_variance = np.vecdot(differences.T, differences.T) / (2 * len(differences))
    total_variance = rows.var(axis=0)
    varies = within_variance > 1e-12
    if not varies.any() or (within_variance < (1 - _MAX_BETWEEN_RUN_VARIANCE) * total_variance)[varies].any():
        return 0
    # Select by variance, which is invariant to the order of rows and columns.
    columns = np.flatnonzero(varies)[total_variance[varies].argsort()[-_MAX_WHITENED_COLUMNS:]]
    whitened = _whiten_rows(rows[:, columns], differences[:, columns])
    starts = _find_change_points(whitened)
    sizes = np.diff(starts, append=len(rows))
    typical_size = float(sizes @ sizes) / len(rows)
    if len(rows) / typical_size <= MIN_DUPLICATE_SETS - 1:
        return 0
    run_labels = np.repeat(np.arange(len(sizes)), sizes)
    # Adjacent runs are not errors: a cluster may be split in two, and a gradual sort overlaps them.
    for features in whitened, rows:
        means = np.add.reduceat(features, starts) / sizes[:, None]
        if (
            np.mean(abs(_compute_relative_distances(features, means).argmin(axis=1) - run_labels) > 1)
            < _MIN_NEAREST_MEAN_ERROR
        ):
            return 0
    anchors = np.arange(0, len(rows), -(-len(rows) // _ANCHOR_COUNT))
    has_uniform_sizes = sizes.std() < _MAX_UNIFORM_SIZE_VARIATION * sizes.mean()
    if (
        not has_uniform_sizes
        and np.mean(abs(run_labels[_find_nearest_other_rows(rows, anchors)] - run_labels[anchors]) > 1)
        < _MIN_NEAREST_NEIGHBOR_ERROR
    ):
        return 0
    return round(typical_size * stride)


def find_class_size(table: LazyScaledRows, order: IndexArray, window: int) -> int:
    """Return the typical class size if `window` only reflects a sort into many classes, else 0.

    Classes are runs of over `MAX_BURST_SIZE` exchangeable rows that a nearest-mean classifier separates, and
    whose means do not form a series. `order` has shape (n_rows,) and lists the rows of `table` as given.
    """
    if len(order) <= _MIN_CLASS_COUNT * MAX_BURST_SIZE or window < MAX_BURST_SIZE // 4:
        return 0
    stride = max(min(window // _SAMPLED_ROWS_PER_WINDOW, len(order) // _CLASS_SAMPLE_ROWS), 1)
    rows = table.take(order[: stride * _CLASS_SAMPLE_ROWS : stride]).clip(-_CLIP_LIMIT, _CLIP_LIMIT)
    differences = np.diff(rows, axis=0)
    varying = np.flatnonzero(np.vecdot(differences.T, differences.T) > 1e-12 * len(differences))
    if not len(varying):
        return 0
    columns = varying[rows.var(axis=0)[varying].argsort()[-_MAX_WHITENED_COLUMNS:]]
    starts = _merge_similar_runs(
        rows, _find_change_points(_whiten_rows(rows[:, columns], differences[:, columns]))
    )
    sizes = np.diff(starts, append=len(rows))
    class_size = stride * int(np.median(np.repeat(sizes, sizes)))
    if len(sizes) < _MIN_CLASS_COUNT or class_size <= MAX_BURST_SIZE:
        return 0
    means = np.add.reduceat(rows, starts) / sizes[:, None]
    labels = np.repeat(np.arange(len(sizes)), sizes)
    misclassified = np.mean(abs(_compute_relative_distances(rows, means).argmin(axis=1) - labels) > 1)
    adjacent_ratio = math.sqrt(_compute_distance_ratio(means[:-4], means[1:-3], means[4:]))
    lag = max(class_size // (3 * stride), 1)
    anchors = stride * np.flatnonzero(labels[:-lag] == labels[lag:])
    consecutive_ratio = _compute_distance_ratio(
        *(table.take(order[anchors + offset]) for offset in (0, 1, lag * stride))
    )
    are_classes = (
        misclassified < _MAX_MISCLASSIFIED_FRACTION
        and adjacent_ratio > _MIN_ADJACENT_DISTANCE_RATIO
        and consecutive_ratio > _MIN_CONSECUTIVE_DISTANCE_RATIO
    )
    return class_size if are_classes else 0


def _merge_similar_runs(rows: FloatArray, starts: IndexArray) -> IndexArray:
    """Return `starts` without the change points inside a class, such as those between groups of paraphrases.

    Adjacent runs of `rows`, shape (n_rows, n_features), are merged greedily while their means are close.
    """
    sums = np.add.reduceat(rows, starts)
    sizes = np.diff(starts, append=len(rows))
    means = sums / sizes[:, None]
    limit = _MERGE_DISTANCE_FRACTION * 2 * means.var(axis=0).sum()
    runs = list(range(len(starts)))

    def compute_distances(adjacent_runs: list[int]) -> list[float]:
        """Return the squared distances between the means of consecutive `adjacent_runs`."""
        differences = np.diff(sums[adjacent_runs] / sizes[adjacent_runs, None], axis=0)
        return list(np.square(differences).sum(axis=1).tolist())

    distances = compute_distances(runs)
    while distances and (min_distance := min(distances)) < limit:
        index = distances.index(min_distance)
        merged_run = runs.pop(index + 1)
        sums[runs[index]] += sums[merged_run]
        sizes[runs[index]] += sizes[merged_run]
        first = max(index - 1, 0)
        distances[first : index + 2] = compute_distances(runs[first : index + 2])
    return starts[runs]


def _compute_distance_ratio(rows: FloatArray, near: FloatArray, far: FloatArray) -> float:
    """The median squared distance from `rows` to `near`, over that to `far`. All three have one shape."""
    to_near, to_far = (np.median(np.square(others - rows).sum(axis=1)) for others in (near, far))
    return float(to_near / max(to_far, 1e-300))


def _find_nearest_other_rows(rows: FloatArray, anchors: IndexArray) -> IndexArray:
    """Return the index of the nearest other row for each of `rows[anchors]`."""
    distances = _compute_relative_distances(rows[anchors], rows)
    distances[np.arange(len(anchors)), anchors] = np.inf
    return np.asarray(distances.argmin(axis=1))


def _compute_relative_distances(rows: FloatArray, others: FloatArray) -> FloatArray:
    """Return (len(rows), len(others)) squared distances, up to an additive constant per row."""
    return np.asarray(np.vecdot(others, others) - 2 * rows @ others.T)


def _whiten_rows(rows: FloatArray, differences: FloatArray) -> FloatArray:
    """Whiten `rows` by the within-run covariance, estimated from their first `differences`."""
    covariance = differences.T @ differences / (2 * len(differences))
    covariance[np.diag_indices_from(covariance)] *= 1 + rows.shape[1] / len(rows)
    return np.asarray(rows @ compute_inverse_cholesky(covariance).T)


def _find_change_points(whitened: FloatArray) -> IndexArray:
    """Return the start of each run in `whitened` (n_rows, n_features), by binary segmentation of the mean."""
    row_count, n_features = whitened.shape
    # Laurent-Massart bound: a chi-square variable exceeds it with probability below 1 / row_count.
    bound = n_features + 2 * math.sqrt(n_features * math.log(row_count)) + 2 * math.log(row_count)
    sums = np.vstack([np.zeros(n_features), whitened.cumsum(axis=0)])
    starts = []
    pending = [(0, row_count)]
    while pending:
        start, stop = pending.pop()
        size = stop - start
        left_sizes = np.arange(_MIN_RUN_LENGTH, stop - start - _MIN_RUN_LENGTH + 1)
        excess = sums[start + _MIN_RUN_LENGTH :][: len(left_sizes)] - sums[start]
        excess -= np.outer(left_sizes / size, sums[stop] - sums[start])
        gains = np.vecdot(excess, excess) * size / (left_sizes * (size - left_sizes))
        if gains.max(initial=0) > bound:
            split = start + int(left_sizes[gains.argmax()])
            pending += [(split, stop), (start, split)]
        else:
            starts.append(start)
    return np.array(starts)


def estimate_serial_window(table: LazyScaledRows, order: IndexArray, stride: int = 1) -> int:
    """Return the maximum lag at which the rows in `order` are dependent, or 0 if they are independent.

    Rows sorted by a column or by cluster are also close to adjacent rows, but their distance does not grow
    with short lags. `stride` is the period of interleaved series.
    """
    row_count = len(order)
    if row_count < _MIN_SERIES_ROWS * stride:
        return 0
    values = table.values
    centers = table.centers
    inverse_scales = table.inverse_scales.copy()
    order = as_readonly(order, np.intp)
    _exclude_sort_keys(values, centers, inverse_scales, order, stride)

    def measure_concordance(
        near_lag: int, far_lag: int, max_anchors: int = 2 * _ANCHOR_COUNT
    ) -> tuple[float, float]:
        return _compute_concordance(
            values, centers, inverse_scales, order, near_lag, far_lag, stride, max_anchors
        )

    far_lag = max(4, int(row_count * _WITHIN_MODE_LAG_FRACTION) // stride)
    concordance, standard_error = measure_concordance(stride, far_lag * stride, _ANCHOR_COUNT)
    if (
        0.5 + 1.5 * standard_error < concordance < _CLEAR_CONCORDANCE
    ):  # inconclusive: retest on a larger sample
        concordance, standard_error = measure_concordance(stride, far_lag * stride, 8 * _ANCHOR_COUNT)
    if concordance < max(_MIN_CONCORDANCE, 0.5 + 3 * standard_error):
        return 0
    lag = 2
    max_window = max(int(row_count * _MAX_WINDOW_FRACTION), stride)
    while lag * stride < max_window:
        concordance, standard_error = measure_concordance(lag * stride, max(4 * lag, far_lag) * stride)
        if concordance < max(_MIN_CONCORDANCE, 0.5 + standard_error):
            break
        lag *= 2
    # A slow drift in heavy noise appears only at long lags, where each window is one effective sample.
    concordance = 0.0
    max_window = max_window // stride * stride
    if lag * stride < max_window:
        concordance, standard_error = measure_concordance(max_window, 4 * max_window)
        standard_error = max(standard_error, 0.5 / math.sqrt((row_count - 8 * max_window) / (lag * stride)))
    return (
        max_window
        if concordance > max(_MIN_CONCORDANCE, 0.5 + 3 * standard_error)
        else min(lag * stride, max_window)
    )


def estimate_batch_window(table: LazyScaledRows, order: IndexArray) -> int:
    """Return the window of rows that form long batches, such as sessions or molecules, or 0."""
    if len(order) < _MIN_BATCHED_ROWS:
        return 0
    length = _estimate_overlapping_batch_length(table, order) or _estimate_session_length(table, order)
    return min(length, int(len(order) * _MAX_WINDOW_FRACTION))


def _estimate_overlapping_batch_length(table: LazyScaledRows, order: IndexArray) -> int:
    """Return the length of batches that cover the same region with different biases, or 0.

    A row's nearest neighbor is then in the same batch, although consecutive rows are barely closer than
    random pairs. In a sorted table, consecutive rows would be close.
    """
    row_count = len(order)
    rng = np.random.default_rng(0)
    anchors = rng.permutation(row_count - 1)[: 4 * _ANCHOR_COUNT]
    anchor_rows = table.take(order[anchors])
    to_next = np.abs(table.take(order[anchors + 1]) - anchor_rows)
    to_random = np.abs(table.take(order[rng.integers(row_count, size=len(anchors))]) - anchor_rows)
    steps = to_next.sum(axis=0)
    spreads = to_random.sum(axis=0)
    is_nearer = np.einsum("ij,ij->i", to_next, to_next) < np.einsum("ij,ij->i", to_random, to_random)
    if (steps < (1 - _SORT_KEY_FRACTION) * spreads).any() or is_nearer.mean() >= _CLEAR_CONCORDANCE:
        return 0
    # Exclude columns that change slowly, so that clusters differing only in those are not batches.
    sample = table.take(order[:: max(row_count // (8 * _ANCHOR_COUNT), 1)])[:, steps > 0.75 * spreads]
    anchors = np.arange(0, len(sample), max(2 * len(sample) // _ANCHOR_COUNT, 1))
    lags = np.abs(_find_nearest_other_rows(sample, anchors) - anchors) / len(sample)
    if np.mean(lags < 1 / 8) < _MIN_WITHIN_BATCH_FRACTION:
        return 0
    return int(row_count * np.quantile(lags, _MIN_WITHIN_BATCH_FRACTION))


@jit_inline
def _get_imputed_value(values: FloatArray, centers: FloatArray, row: int, column: int) -> float:
    value: float = values[row, column]
    return value if value == value else centers[column]


@jit_cached
def _exclude_sort_keys(
    values: FloatArray, centers: FloatArray, inverse_scales: FloatArray, order: IndexArray, stride: int
) -> None:
    """Set `inverse_scales` to 0 for each column that is a sort key of the rows in `order`."""
    spacing = max(len(order) // 64, stride)
    for column in range(len(inverse_scales)):
        step_increases = 0
        step_decreases = 0
        long_increases = 0
        long_decreases = 0
        for index in range(spacing, len(order), spacing):
            value = _get_imputed_value(values, centers, order[index], column)
            previous = _get_imputed_value(values, centers, order[index - stride], column)
            earlier = _get_imputed_value(values, centers, order[index - spacing], column)
            step_increases = step_increases + (value > previous)
            step_decreases = step_decreases + (value < previous)
            long_increases = long_increases + (value > earlier)
            long_decreases = long_decreases + (value < earlier)
        min_monotonic_steps = max(_SORT_KEY_FRACTION * (step_increases + step_decreases), _MIN_SERIES_ROWS)
        is_secondary_key = max(step_increases, step_decreases) >= min_monotonic_steps
        inverse_scales[column] *= (long_increases > 0) == (long_decreases > 0) and not is_secondary_key


@jit_inline
def _compute_distance_difference(
    values: FloatArray, centers: FloatArray, inverse_scales: FloatArray, row: int, first: int, second: int
) -> float:
    """Return the squared distance from `row` to `second` minus that to `first`."""
    to_first = 0.0
    to_second = 0.0
    for column in range(len(inverse_scales)):
        value = _get_imputed_value(values, centers, row, column)
        to_first += (
            inverse_scales[column] * (_get_imputed_value(values, centers, first, column) - value)
        ) ** 2
        to_second += (
            inverse_scales[column] * (_get_imputed_value(values, centers, second, column) - value)
        ) ** 2
    return to_second - to_first


@jit_cached
def _compute_concordance(
    values: FloatArray,
    centers: FloatArray,
    inverse_scales: FloatArray,
    order: IndexArray,
    near_lag: int,
    far_lag: int,
    stride: int,
    max_anchors: int,
) -> tuple[float, float]:
    """Return the fraction of rows nearer to the row at `near_lag` than at `far_lag`, and its standard error.

    Each anchor uses the direction in which the row just beyond `far_lag` is closer, to avoid crossing a
    cluster boundary. That choice involves neither compared row, so it is unbiased.
    """
    margin = far_lag + stride
    anchor_count = 0
    sign_sum = 0
    for index in range(margin, len(order) - margin, max((len(order) - 2 * margin) // max_anchors, 1)):
        row = order[index]
        direction = (
            1
            if _compute_distance_difference(
                values, centers, inverse_scales, row, order[index + margin], order[index - margin]
            )
            >= 0
            else -1
        )
        difference = _compute_distance_difference(
            values,
            centers,
            inverse_scales,
            row,
            order[index + direction * near_lag],
            order[index + direction * far_lag],
        )
        anchor_count = anchor_count + 1
        sign_sum = sign_sum + (difference > 0) - (difference < 0)
    return 0.5 + sign_sum / max(2 * anchor_count, 1), 0.5 / math.sqrt(max(anchor_count, 1))


def find_drifting_columns(values: FloatArray, *, is_time_ordered: bool = False) -> IndexArray:
    """Return the indices of the columns that have a trend or behave like a random walk in row order.

    `values` has shape (n_rows, n_features) and may contain NaN. Unless `is_time_ordered`, a monotonic column
    is a sort key and the result is empty, because every column that correlates with the key has a trend.
    """
    sample = values[:: len(values) // MAX_SAMPLE_ROWS + 1]
    if len(sample) < _MIN_DRIFT_ROWS or (
        not is_time_ordered and _has_sort_key(values[:MAX_SAMPLE_ROWS], sample)
    ):
        return np.empty(0, np.intp)
    columns = np.flatnonzero(np.isnan(sample).mean(axis=0) < 0.5)
    sample = _fill_forward(sample[:, columns])
    return columns[_has_trend(sample) | _is_random_walk(sample)]


def _has_sort_key(*samples: FloatArray) -> bool:
    """Whether one column is nearly monotonic in every sample. A key with many ties changes only rarely."""
    is_key = np.ones(samples[0].shape[1], np.bool_)
    change_counts = np.zeros(samples[0].shape[1], np.intp)
    for sample in samples:
        differences = np.diff(sample, axis=0)
        increases = (differences > 0).sum(axis=0)
        decreases = (differences < 0).sum(axis=0)
        is_key &= np.maximum(increases, decreases) >= _SORT_KEY_FRACTION * (increases + decreases)
        change_counts += increases + decreases
    return bool((is_key & (change_counts >= _BLOCK_COUNT)).any())


def _fill_forward(sample: FloatArray) -> FloatArray:
    """Replace each NaN with the previous value in its column, or with the first value if there is none."""
    is_present = ~np.isnan(sample)
    indices = np.where(is_present, np.arange(len(sample))[:, None], is_present.argmax(axis=0))
    return np.take_along_axis(sample, np.maximum.accumulate(indices, axis=0), axis=0)


def _compute_variogram(sample: FloatArray, lag: int) -> FloatArray:
    """For each column, the median absolute difference between rows that are `lag` apart."""
    return np.asarray(np.median(np.abs(sample[lag:] - sample[:-lag]), axis=0))


def _has_trend(sample: FloatArray) -> Array:
    """For each column, whether the block medians are strictly monotonic and span more than the noise."""
    medians = np.array([np.median(block, axis=0) for block in np.array_split(sample, _BLOCK_COUNT)])
    steps = np.diff(medians, axis=0)
    is_monotonic = (steps > 0).all(axis=0) | (steps < 0).all(axis=0)
    # The median step excludes a level shift between a few sorted classes.
    trend = (_BLOCK_COUNT - 1) * np.median(np.abs(steps), axis=0)
    return np.asarray(is_monotonic & (trend > _MIN_TREND * _compute_variogram(sample, 1)))


def _is_random_walk(sample: FloatArray) -> Array:
    """For each column, whether the variogram grows at short lags and still doubles at long lags.

    That of a stationary series levels off, that of sorted classes is flat at short lags, and that of a
    periodic series is small at one of the long lags.
    """
    at_short_lag = _compute_variogram(sample, len(sample) // 32)
    at_long_lags = np.min([_compute_variogram(sample, len(sample) // parts) for parts in (2, 3, 5)], axis=0)
    return np.asarray((at_short_lag > 2 * _compute_variogram(sample, 1)) & (at_long_lags > 2 * at_short_lag))
