"""Quantization of rows to 8 and 16 bits, with lower bounds on their distances.

For a centered and scaled query x and row y, let p be the integer sum over their bytes. Then

    BASE(x) + BASE(y) - 2 p STEP(x) STEP(y) - 2 s (ERROR(x) NORM(y) + NORM(x) ERROR(y))

is a lower bound on the squared Euclidean or the Manhattan distance.

Euclidean: p is the dot product and BASE the squared norm. STEP rescales the integer vector to the row's NORM,
and ERROR / NORM bounds the angle between the two. If the angles of x and y sum to a, their cosine changes by
at most a (sin t + a / 2), where t is the angle between x and y. For a row within a radius r of x,
sin t <= r / NORM(x), so s = min(1, r / NORM(x)) + max(a) / 2. The bytes may encode a projection that
preserves norms and does not increase distances (see `projection`); its rounding error is part of the angle.

Manhattan: all rows share one clipping range and step, and s = 1. Since |a - b| = a + b - 2 min(a, b), p sums
the minima and BASE the values. The clipped excess counts in full unless both rows are clipped on one side.

A row-major int16 copy of all features bounds the distances that pass this screen from both sides.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from inlier._core.candidate_buffer import FLOAT32_UNIT_ROUNDOFF
from inlier._core.compiler import as_readonly, jit_cached, jit_inline
from inlier._core.packed_bytes import ACCUMULATOR_DTYPE, HAS_VNNI, add_int16_products, reduce_integer_sum
from inlier._core.partition import Splits, estimate_center_and_scale, partition_rows
from inlier._core.projection import project_rows
from inlier._core.simd import (
    REGISTER_BITS,
    REGISTERS_PER_WIDE_VECTOR,
    broadcast,
    broadcast_wide,
    fma,
    load,
    load_int16,
    load_scalar,
    load_wide,
    maximum,
    minimum,
    reduce_min,
    reduce_sum,
    store,
)
from inlier._core.tiles import (
    PREFETCH_DISTANCE,
    TERM_ABSOLUTE_DIFFERENCE,
    TERM_SQUARED_DIFFERENCE,
    allocate_aligned,
    prefetch_row,
    write_scaled_row,
)
from inlier._utils.parallel import run_parallel_slices
from inlier._utils.typing import Array, FloatArray, IndexArray

# Rows of the statistics array. Adding both SLACKs and the error term to the bound estimates the distance.
STAT_STEP, STAT_BASE, STAT_NORM, STAT_ERROR, STAT_SLACK = _STATISTICS = range(5)

_FLOAT32_LANES = REGISTER_BITS // 32
BLOCK_SIZE = _FLOAT32_LANES * REGISTERS_PER_WIDE_VECTOR  # rows whose words are interleaved
# An int16 accumulator sums half of the features of a chunk, and is then widened to int32.
CHUNK_WORDS = 2**14 if HAS_VNNI else 16
LEAF_SIZE = 256  # a multiple of BLOCK_SIZE
_CHUNK_FEATURES = 4 * CHUNK_WORDS
_IS_LOW_HALF = np.array([1, 1, 0, 0] * 4, np.float32)  # features that are summed in the first int16 of a word
# Rounding 32 features adds at most sqrt(32) / 2 to this norm, so their dot products are below 2 ** 15.
_MAX_HALF_CHUNK_NORM = math.inf if HAS_VNNI else 178.0
# Two products of (90 + zero point 90) * 90 do not saturate int16.
_MAX_BYTE_FACTOR = 127 if HAS_VNNI else 90
# Within this range, products of two values neither underflow nor overflow in float32.
MIN_MAGNITUDE = 1e-12
_MAX_MAGNITUDE = 1e12
_INT16_NORM = 32_000  # Euclidean norm of an int16 row before truncation, so dot products fit in int32
_FEATURE_ALIGNMENT = 2 * BLOCK_SIZE  # int16 values in a wide vector
_BATCH_ELEMENTS = 2**17  # a float32 batch stays in the L2 cache between passes
_ROUNDING_CONSTANT = np.float32(1.5 * 2**23)  # adding and subtracting this rounds a float32 to an integer


class Quantizer(NamedTuple):
    """The parameters that rows and queries share."""

    term_type: int  # TERM_SQUARED_DIFFERENCE or TERM_ABSOLUTE_DIFFERENCE
    center: FloatArray
    scale: float
    axes: Array | None  # (n_features, n_components) float32 if the bytes encode a projection
    n_words: int


class Int16Rows(NamedTuple):
    values: Array  # (n_rows, padded n_features) int16
    words: Array  # the same memory as int32
    scales: (
        FloatArray  # (n_rows, 2): the step, NaN for an oversized row, and the squared norm of step * values
    )


class QuantizedBatch(NamedTuple):
    int16_rows: Int16Rows
    words: Array  # (n_rows, n_words) int32, four bytes each
    initial_sums: Array  # (n_rows, n_chunks) int32 accumulators that cancel the other operand's zero point
    statistics: Array  # (5, n_rows) float32


class QuantizedRows(NamedTuple):
    rows: FloatArray  # (n_rows, n_features), unscaled
    row_indices: IndexArray  # the row at each position of the arrays below, in leaf order
    splits: Splits
    blocks: Array  # (n_blocks, n_words, BLOCK_SIZE) int32
    statistics: Array  # (5, n_blocks * BLOCK_SIZE) float32
    int16_rows: Int16Rows
    max_angle: float


def get_max_quantized_value(term_type: int, n_features: int) -> int:
    """Return the largest quantized magnitude for which no integer sum overflows."""
    max_value = 127 if term_type == TERM_ABSOLUTE_DIFFERENCE else _MAX_BYTE_FACTOR
    return min(max_value, math.isqrt((2**31 - 1) // n_features))


def estimate_clipping_range(rows: FloatArray, center: FloatArray) -> float:
    """Return 1.1 times the 90th percentile of the Chebyshev distance to `center` in a sample of rows."""
    maxima = np.sort(np.abs(rows[:: len(rows) // 64 + 1] - center).max(axis=1))
    return max(1.1 * float(maxima[len(maxima) * 9 // 10]), 1e-300)


@jit_inline
def compute_relative_error_bound(n_features: int) -> float:
    """Return an upper bound on the relative float32 error of scaling a row and summing over it."""
    return FLOAT32_UNIT_ROUNDOFF * (n_features + 32)


@jit_inline
def _compute_int16_dot(x_words: Array, x: int, y_words: Array, y: int) -> int:
    """Return the dot product of the int16 rows in `x_words[x]` and `y_words[y]`."""
    n_words = x_words.shape[1]
    totals = broadcast_wide(x_words, 0)
    for word in range(0, n_words, BLOCK_SIZE):
        totals = add_int16_products(
            totals, load_wide(x_words, x * n_words + word), load_wide(y_words, y * n_words + word)
        )
    return int(reduce_integer_sum(totals))


@jit_cached
def _stage_rows(
    rows: FloatArray,
    indices: IndexArray,
    center: FloatArray,
    scale: float,
    scaled_rows: Array,
    int16_rows: Int16Rows,
    norms: Array,
) -> None:
    """Fill `scaled_rows`, `int16_rows` and the Euclidean `norms` (NaN if oversized) of `rows[indices]`."""
    n_padded = scaled_rows.shape[1]
    for row in range(len(indices)):
        prefetch_row(rows, indices[min(row + PREFETCH_DISTANCE, len(indices) - 1)])
        write_scaled_row(rows, indices[row], center, scale, scaled_rows, row)
        squares = broadcast_wide(scaled_rows, 0)
        for offset in range(row * n_padded, (row + 1) * n_padded, BLOCK_SIZE):
            squares = fma(load_wide(scaled_rows, offset), load_wide(scaled_rows, offset), squares)
        norm = math.sqrt(reduce_sum(squares))
        step = max(norm, MIN_MAGNITUDE) / _INT16_NORM
        factor = np.float32(1 / step)
        for feature in range(n_padded):
            int16_rows.values[row, feature] = np.int32(scaled_rows[row, feature] * factor)
        norms[row] = norm if norm <= _MAX_MAGNITUDE else np.nan
        int16_rows.scales[row, 0] = step if norm <= _MAX_MAGNITUDE else np.nan
        int16_rows.scales[row, 1] = (
            step * step * _compute_int16_dot(int16_rows.words, row, int16_rows.words, row)
        )


@jit_inline
def _quantize_euclidean_row(
    values: Array, row: int, max_value: int, norm: float, error: float, relative_error: float, out: Array
) -> Any:
    """Round `values[row]` into `out`, and return the statistics (step, base, norm, error, slack).

    `values[row]` is within `error` of a vector whose Euclidean norm is `norm`.
    """
    n_padded = values.shape[1]
    start = row * n_padded
    maxima = broadcast(values, 0)
    max_half_chunk = np.float32(0)
    for chunk in range(0, n_padded, _CHUNK_FEATURES):
        squares = broadcast(values, 0)
        for offset in range(chunk, min(chunk + _CHUNK_FEATURES, n_padded), _FLOAT32_LANES):
            vector = load(values, start + offset)
            maxima = maximum(abs(vector), maxima)
            squares = fma(vector, vector, squares)
        low_half = squares * load(_IS_LOW_HALF, 0)
        max_half_chunk = max(max_half_chunk, max(reduce_sum(low_half), reduce_sum(squares - low_half)))
    step = np.float32(
        max(-reduce_min(0 - maxima) / max_value, math.sqrt(max_half_chunk) / _MAX_HALF_CHUNK_NORM)
    )
    inverse_step = np.float32(1) / step
    squares = broadcast(values, 0)
    errors = broadcast(values, 0)
    for offset in range(0, n_padded, _FLOAT32_LANES):
        vector = load(values, start + offset) * inverse_step
        integers = (vector + _ROUNDING_CONSTANT) - _ROUNDING_CONSTANT
        squares = fma(integers, integers, squares)
        errors = fma(vector - integers, vector - integers, errors)
        store(out, offset, integers)
    sine = (math.sqrt(reduce_sum(errors)) * step + error) / norm + 4 * relative_error
    angle = sine / math.sqrt(1 - sine * sine) if sine < 0.9 else math.pi  # the tangent exceeds the angle
    slack = 4 * relative_error * norm * norm
    return norm / math.sqrt(reduce_sum(squares)), norm * norm - slack, norm, angle * norm, slack


@jit_inline
def _quantize_manhattan_row(
    values: Array, row: int, max_value: int, n_bytes: int, relative_error: float, out: Array
) -> Any:
    """Manhattan counterpart of `_quantize_euclidean_row`. The row is scaled so that the step is 1."""
    sums = errors = excesses = broadcast(values, 0)
    for offset in range(0, values.shape[1], _FLOAT32_LANES):
        vector = load(values, row * values.shape[1] + offset)
        clipped = minimum(maximum(vector, -max_value), max_value)
        integers = (clipped + _ROUNDING_CONSTANT) - _ROUNDING_CONSTANT
        sums = sums + integers
        errors = errors + abs(clipped - integers)
        excesses = excesses + abs(vector - clipped)
        store(out, offset, integers)
    error = np.float64(reduce_sum(errors))
    excess = np.float64(reduce_sum(excesses))
    error += 4 * relative_error * (error + excess) + 64 * FLOAT32_UNIT_ROUNDOFF * max_value * n_bytes
    root = math.sqrt(excess / 2)  # min(a, b) <= sqrt(a * b) bounds the common excess
    return 1.0, np.float64(reduce_sum(sums)) + max_value * n_bytes + excess - error, root, root, error


@jit_cached
def _quantize_values(
    values: Array,
    errors: Array,
    settings: Any,
    rounded: Array,
    integers: Array,
    sums: Array,
    statistics: Array,
) -> None:
    """Quantize each row of `values` into `integers`, and complete its `statistics`.

    values : (n_rows, padded n_bytes); errors : (n_rows,) bounds on their Euclidean error; rounded : scratch
    integers : (n_rows, n_bytes); sums : (n_rows, n_chunks or 0, 2) sums of each half of a chunk
    """
    term_type, n_features, max_value, zero_point = settings
    relative_error = compute_relative_error_bound(n_features)
    n_bytes = integers.shape[1]
    for row in range(len(values)):
        norm = np.float64(statistics[STAT_NORM, row])
        if np.isnan(norm):
            row_statistics = 0.0, -np.inf, 0.0, 0.0, 0.0  # an oversized row passes every screen
        elif term_type == TERM_ABSOLUTE_DIFFERENCE:
            row_statistics = _quantize_manhattan_row(values, row, max_value, n_bytes, relative_error, rounded)
        elif norm < MIN_MAGNITUDE:
            row_statistics = 0.0, 0.0, 0.0, 0.0, 0.0  # treated as the origin; each radius has a margin for it
        else:
            row_statistics = _quantize_euclidean_row(
                values, row, max_value, norm, errors[row], relative_error, rounded
            )
        for statistic in range(len(row_statistics)):
            statistics[statistic, row] = row_statistics[statistic]
        for feature in range(n_bytes):
            integers[row, feature] = np.int32(rounded[feature] + np.float32(zero_point))
        for chunk in range(sums.shape[1]):
            totals = broadcast(rounded, 0)
            start = chunk * _CHUNK_FEATURES
            for offset in range(start, min(start + _CHUNK_FEATURES, len(rounded)), _FLOAT32_LANES):
                totals = totals + load(rounded, offset)
            sums[row, chunk, 0] = reduce_sum(totals * load(_IS_LOW_HALF, 0))
            sums[row, chunk, 1] = reduce_sum(totals) - sums[row, chunk, 0]


@jit_inline
def compute_int16_bounds(
    term_type: int, queries: Int16Rows, query: int, rows: Int16Rows, row: int
) -> tuple[float, float]:
    """Return a lower and an upper bound on the scaled distance, or NaN if either operand is oversized."""
    n_padded = rows.values.shape[1]
    query_step = load_scalar(queries.scales, 2 * query)
    row_step = load_scalar(rows.scales, 2 * row)
    # The truncation error is below one step per value, and the float32 error below 0.01 steps.
    if term_type == TERM_ABSOLUTE_DIFFERENCE:
        sums = broadcast(_IS_LOW_HALF, 0)
        for feature in range(0, n_padded, _FLOAT32_LANES):
            query_values = load_int16(queries.values, query * n_padded + feature) * query_step
            sums = sums + abs(fma(load_int16(rows.values, row * n_padded + feature), -row_step, query_values))
        distance: float = np.float64(reduce_sum(sums))
        error = 1.02 * n_padded * (query_step + row_step) + distance * compute_relative_error_bound(n_padded)
    else:
        product = query_step * row_step * _compute_int16_dot(queries.words, query, rows.words, row)
        squared_norms = load_scalar(queries.scales, 2 * query + 1) + load_scalar(rows.scales, 2 * row + 1)
        distance = math.sqrt(abs(squared_norms - 2 * product))  # cancellation adds under 0.002 steps
        error = 1.02 * math.sqrt(n_padded) * (query_step + row_step)
    return distance - error, distance + error


def _allocate_int16_rows(n_rows: int, n_features: int) -> Int16Rows:
    values = allocate_aligned((n_rows, n_features + -n_features % _FEATURE_ALIGNMENT), np.int16)
    return Int16Rows(values, values.view(np.int32), np.empty((n_rows, 2)))


def _quantize_batch(
    quantizer: Quantizer,
    rows: FloatArray,
    indices: IndexArray,
    int16_rows: Int16Rows,
    n_padded_rows: int,
    *,
    is_query: bool,
) -> QuantizedBatch:
    """Quantize `rows[indices]` and fill `int16_rows`. Words and initial sums have `n_padded_rows` rows."""
    n_rows = len(indices)
    n_features = rows.shape[1]
    scaled_rows = allocate_aligned(int16_rows.values.shape, np.float32)
    scaled_rows[:, n_features:] = 0
    statistics = np.empty((len(_STATISTICS), n_rows), np.float32)
    _stage_rows(
        rows, indices, quantizer.center, quantizer.scale, scaled_rows, int16_rows, statistics[STAT_NORM]
    )
    if quantizer.axes is None:
        values = scaled_rows
        errors = np.zeros(n_rows, np.float32)
    else:
        values, errors = project_rows(scaled_rows[:, :n_features], statistics[STAT_NORM], quantizer.axes)
    max_value = get_max_quantized_value(quantizer.term_type, n_features)
    is_signed = is_query and quantizer.term_type != TERM_ABSOLUTE_DIFFERENCE
    n_chunks = -(-quantizer.n_words // CHUNK_WORDS)
    integers = np.zeros((n_padded_rows, 4 * quantizer.n_words), np.int8)
    sums = np.zeros((n_padded_rows, n_chunks * is_signed, 2), np.int32)
    settings = quantizer.term_type, n_features, max_value, 0 if is_signed else max_value
    _quantize_values(
        values, errors, settings, np.zeros(values.shape[1], np.float32), integers, sums, statistics
    )
    if is_signed:
        accumulators = sums.sum(axis=2, keepdims=True) if HAS_VNNI else sums
        initial_sums = (-max_value * accumulators).astype(ACCUMULATOR_DTYPE).view(np.int32)[:, :, 0]
    else:
        initial_sums = np.zeros((n_padded_rows, n_chunks), np.int32)
    return QuantizedBatch(int16_rows, integers.view(np.int32), initial_sums, statistics)


def quantize_queries(quantizer: Quantizer, queries: FloatArray, n_padded_rows: int) -> QuantizedBatch:
    """Quantize `queries` (n_queries, n_features), padding the words and initial sums to `n_padded_rows`."""
    return _quantize_batch(
        quantizer,
        queries,
        np.arange(len(queries)),
        _allocate_int16_rows(*queries.shape),
        n_padded_rows,
        is_query=True,
    )


def compute_max_angle(statistics: Array) -> float:
    """Return the maximum of ERROR / NORM over the columns of `statistics`."""
    return float((statistics[STAT_ERROR] / np.maximum(statistics[STAT_NORM], MIN_MAGNITUDE)).max())


def _quantize_blocks(start: int, stop: int, quantizer: Quantizer, out: QuantizedRows) -> None:
    batch_size = max(_BATCH_ELEMENTS // out.rows.shape[1], 256) // BLOCK_SIZE
    for batch_start in range(start, stop, batch_size):
        blocks = out.blocks[batch_start : min(batch_start + batch_size, stop)]
        rows = slice(batch_start * BLOCK_SIZE, min((batch_start + len(blocks)) * BLOCK_SIZE, len(out.rows)))
        int16_rows = Int16Rows(*(array[rows] for array in out.int16_rows))
        batch = _quantize_batch(
            quantizer, out.rows, out.row_indices[rows], int16_rows, len(blocks) * BLOCK_SIZE, is_query=False
        )
        out.statistics[:, rows] = batch.statistics
        blocks[:] = batch.words.reshape(len(blocks), BLOCK_SIZE, -1).transpose(0, 2, 1)


def fit_quantizer(rows: FloatArray, term_type: int, axes: Array | None = None) -> Quantizer:
    """Fit the center and scale to rows with no missing value. `axes` apply to Euclidean distances only."""
    term_types = [TERM_SQUARED_DIFFERENCE] + [TERM_ABSOLUTE_DIFFERENCE] * (axes is None)
    if rows.ndim != 2 or not rows.size or term_type not in term_types:
        raise ValueError(
            f"Cannot quantize rows of shape {rows.shape} for term type {term_type}: "
            f"expected a nonempty 2-D array and a term type in {term_types}."
        )
    center, scale = estimate_center_and_scale(rows)
    if term_type == TERM_ABSOLUTE_DIFFERENCE:
        scale = get_max_quantized_value(term_type, rows.shape[1]) / estimate_clipping_range(rows, center)
    n_words = -(-rows.shape[1] // 4) if axes is None else axes.shape[1] // 4 + 1
    return Quantizer(int(term_type), center, scale, axes, n_words)


def quantize_rows(quantizer: Quantizer, rows: FloatArray) -> QuantizedRows:
    n_rows, n_features = rows.shape
    blocks = allocate_aligned((-(-n_rows // BLOCK_SIZE), quantizer.n_words, BLOCK_SIZE), np.int32)
    statistics = allocate_aligned((len(_STATISTICS), len(blocks) * BLOCK_SIZE), np.float32)
    statistics[:, n_rows:] = np.nan  # NaN excludes the padding from every comparison
    int16_rows = _allocate_int16_rows(n_rows, n_features)
    rows = as_readonly(rows)
    quantized = QuantizedRows(
        rows, *partition_rows(rows, quantizer.center, LEAF_SIZE), blocks, statistics, int16_rows, 0.0
    )
    cost = 40 * BLOCK_SIZE * n_features
    run_parallel_slices(_quantize_blocks, len(blocks), cost, quantizer, quantized, alignment=1)
    return quantized._replace(max_angle=compute_max_angle(statistics[:, :n_rows]))
