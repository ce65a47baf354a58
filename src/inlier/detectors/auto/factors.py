"""The compiled arithmetic of the score that `score.py` describes.

Each function serves a stack of models, such as one for each fold, and `models` names each query's. The
callers make those numbers and the neighbours', so they are not checked.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from inlier._core.brute_force import BatchedBruteForceIndex, build_batched_index
from inlier._core.candidate_buffer import compute_exact_distance, compute_indexed_distances
from inlier._core.compiler import as_readonly, jit_cached, jit_inline
from inlier._core.simd import (
    REGISTER_BITS,
    broadcast,
    load,
    load_scalar,
    maximum,
    minimum,
    reduce_min,
    shift_lanes,
    store,
)
from inlier._core.tiles import TERM_ABSOLUTE_DIFFERENCE
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.typing import FloatArray, IndexArray
from inlier.calibration.scorer import ALL_MISSING_SCORE

# Benchmark: the keystrokes' equal error rate is worse at 1/2 and at 1.
SPREAD_EXPONENT = 2 / 3
# Benchmark. Unbounded, it would lift normal rows of sparse regions above a hidden clump.
MAX_REMOTENESS_FACTOR = 1.5
# The lines of an array of measures. `Usual` has the first three.
CENTER_DISTANCE_INDEX, REMOTENESS_INDEX, ISOLATION_INDEX, PEAK_INDEX, RESIDUAL_INDEX = range(5)
_LANES = REGISTER_BITS // 64


def compute_distance_statistics(
    queries: FloatArray,
    models: IndexArray,
    own: IndexArray,
    found: tuple[FloatArray, IndexArray],
    rows: FloatArray,
    centres: FloatArray,
    records: FloatArray,
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """The measures but for isolation and the residual; the rising Manhattan steps; each cell over its record.

    `found` has the Euclidean distances to the neighbours and their numbers in `rows`. `records` is
    (2, models, features): the farthest, and the runners-up for a query whose `own` is not -1.
    """
    (count, width) = queries.shape
    k = found[1].shape[1]
    if rows.shape[1] != width or centres.shape[1] != width or records.shape[1:] != centres.shape:
        raise ValueError(f"Queries of shape {queries.shape} do not fit rows of shape {rows.shape}.")
    out = np.empty((5, count)), np.empty((count, -(-k // _LANES) * _LANES)), np.empty((count, width))
    _measure(
        as_readonly(queries), models, own, *found, as_readonly(rows), as_readonly(centres), records, *out
    )
    return out[0], out[1][:, :k], out[2]


@jit_inline
def _greatest(values: FloatArray, first: int, last: int) -> float:
    most = broadcast(values, 0)
    rest = last - (last - first) % _LANES
    for at in range(first, rest, _LANES):
        most = maximum(load(values, at), most)
    result: float = -reduce_min(0 - most)
    for at in range(rest, last):
        result = max(result, load_scalar(values, at))
    return result


@jit_cached
def _measure(
    queries: FloatArray,
    models: IndexArray,
    own: IndexArray,
    distances: FloatArray,
    neighbours: IndexArray,
    rows: FloatArray,
    centres: FloatArray,
    records: FloatArray,
    measures: FloatArray,
    steps: FloatArray,
    over_records: FloatArray,
) -> None:
    width = queries.shape[1]
    k = neighbours.shape[1]
    padded = steps.shape[1]
    for query in range(len(queries)):
        model = np.uintp(models[query])
        squares = 0.0
        nearer_half = 0.0
        for at in range(query * padded, (query + 1) * padded, _LANES):
            store(steps, at, broadcast(steps, np.inf))
        for rank in range(k):
            squares += distances[query, rank] * distances[query, rank]
            step = compute_exact_distance(
                TERM_ABSOLUTE_DIFFERENCE, queries, query, rows, neighbours[query, rank]
            )
            before = broadcast(steps, 0)
            for at in range(query * padded, (query + 1) * padded, _LANES):  # a sorted insert with no branch
                current = load(steps, at)
                store(steps, at, minimum(maximum(shift_lanes(before, current), step), current))
                before = current
        for rank in range((k + 1) // 2):
            nearer_half += steps[query, rank]
        spread = (squares / k) ** (SPREAD_EXPONENT / 2) if squares > 0 else 1.0
        measures[REMOTENESS_INDEX, query] = nearer_half / ((k + 1) // 2) / spread
        measures[CENTER_DISTANCE_INDEX, query] = compute_exact_distance(
            TERM_ABSOLUTE_DIFFERENCE, queries, query, centres, models[query]
        )
        is_own = own[query] >= 0
        for at in range(width):
            size = abs(queries[query, at] - centres[model, at])
            record = records[0, model, at]
            runner_up = records[1, model, at]
            over_records[query, at] = size / (runner_up if is_own & (size >= record) else record)
        measures[PEAK_INDEX, query] = _greatest(over_records, query * width, (query + 1) * width)


def combine_factors(
    measures: FloatArray, models: IndexArray, usual: FloatArray, powers: FloatArray
) -> FloatArray:
    """Four lines: the strangeness from the neighbours, then with isolation, then with the peak; its factor.

    `usual` is (models, 4) and `powers` (5,), in the order of the measures.
    """
    out = np.empty((4, len(models)))
    _weigh(measures, models, usual, powers, out)
    return out


@jit_inline
def _excess(ratio: float, power: float) -> Any:
    return ratio**power if ratio > 1 else 1.0


@jit_cached
def _weigh(
    measures: FloatArray, models: IndexArray, usual: FloatArray, powers: FloatArray, out: FloatArray
) -> None:
    for query in range(len(models)):
        model = models[query]
        residual = measures[RESIDUAL_INDEX, query]
        near = residual ** powers[RESIDUAL_INDEX]
        near *= (
            (1 + measures[CENTER_DISTANCE_INDEX, query] / usual[model, CENTER_DISTANCE_INDEX]) / 2
        ) ** powers[CENTER_DISTANCE_INDEX]
        remoteness = _excess(
            measures[REMOTENESS_INDEX, query] / usual[model, REMOTENESS_INDEX], powers[REMOTENESS_INDEX]
        )
        near = (
            near * min(remoteness, MAX_REMOTENESS_FACTOR)
            if residual < ALL_MISSING_SCORE
            else ALL_MISSING_SCORE
        )
        isolated = near * _excess(
            measures[ISOLATION_INDEX, query] / usual[model, ISOLATION_INDEX], powers[ISOLATION_INDEX]
        )
        peak = _excess(measures[PEAK_INDEX, query] / usual[model, PEAK_INDEX], powers[PEAK_INDEX])
        out[0, query] = min(near, ALL_MISSING_SCORE)
        out[1, query] = min(isolated, ALL_MISSING_SCORE)
        out[2, query] = min(isolated * peak, ALL_MISSING_SCORE)
        out[3, query] = peak


def compute_positive_quantiles(lines: FloatArray, level: float) -> FloatArray:
    """A quantile of the values above 0 in each line; 1 if there are none."""
    out = np.empty(len(lines))
    _divisors(np.sort(lines), level, out)
    return out


@jit_cached
def _divisors(lines: FloatArray, level: float, out: FloatArray) -> None:
    last = lines.shape[1] - 1
    for line in range(len(lines)):
        first = 0
        while first <= last and lines[line, first] <= 0:
            first += 1
        out[line] = 1.0
        if first <= last:
            place = level * (last - first)
            low = lines[line, first + int(place)]
            high = lines[line, min(first + int(place) + 1, last)]
            out[line] = low + (high - low) * (place - int(place))


# How far a row's wildest cell outruns its column. A distance over many columns hardly notices one cell.


# Where tails are heavy or rows few, normal rows often break a record. This share of them go unpunished,
# which leaves most of a 5% reject rate to the other factors.
_USUAL_PEAK = 0.98


@dataclass(frozen=True)
class ColumnExtremes:
    """Each column's farthest training value from the centre, and the next; infinite if it is constant."""

    max_deviations: FloatArray
    second_max_deviations: FloatArray
    reference_peak: float = 1.0  # the peak that few held-out rows pass


def fit_column_extremes(values: FloatArray, centre: FloatArray) -> ColumnExtremes:
    records, usual = fit_stacked_column_extremes(values[None], centre[None])
    return ColumnExtremes(records[0, 0], records[1, 0], float(usual[0]))


def fit_stacked_column_extremes(values: FloatArray, centres: FloatArray) -> tuple[FloatArray, FloatArray]:
    """For (tables, rows, features): both kinds of record, (2, tables, features), and each usual peak."""
    tables, count, width = values.shape
    records = np.zeros((2, tables, width))
    peaks = np.ones((tables, count))
    _find_records(as_readonly(values), as_readonly(centres), np.zeros((tables, width)), records, peaks)
    return records, compute_positive_quantiles(peaks, _USUAL_PEAK)


@jit_cached
def _find_records(
    values: FloatArray, centres: FloatArray, holders: FloatArray, records: FloatArray, peaks: FloatArray
) -> None:
    tables, count, width = values.shape
    for table in range(tables):
        for row in range(count):
            for at in range(width):
                size = abs(values[table, row, at] - centres[table, at])
                farthest = records[0, table, at]
                holders[table, at] = row if size > farthest else holders[table, at]
                records[0, table, at] = max(size, farthest)
                records[1, table, at] = max(min(size, farthest), records[1, table, at])
        for at in range(width):
            farthest = records[0, table, at]
            runner_up = records[1, table, at]
            row = int(holders[table, at])
            if runner_up > 0:  # the holder's own peak, as it does not count its record
                peaks[table, row] = max(peaks[table, row], min(farthest / runner_up, 1e100))
            else:
                records[0, table, at] = records[1, table, at] = farthest if farthest > 0 else np.inf


# A few training rows that stand for all, to measure how far a row is from a given share of them.


# These two only bound the time: 3% of the rows are still seven landmarks, and the median is within 3% of a
# standard deviation.
LANDMARKS = 256
CENTER_SAMPLE_SIZE = 2048


@exclude_caches_from_pickle
@dataclass(frozen=True)
class Landmarks:
    rows: FloatArray
    training_indices: IndexArray  # among the training rows, rising
    weights: FloatArray
    coverage_fraction: float

    @cached_property
    def _stack(self) -> BatchedBruteForceIndex:
        return build_batched_index(self.rows[None], self.weights[None])

    def find_landmark_indices(self, own: IndexArray) -> IndexArray:
        """Which landmark each of these training rows is, or -1."""
        numbers = np.minimum(self.training_indices.searchsorted(own), len(self.training_indices) - 1)
        numbers[self.training_indices[numbers] != own] = -1
        return numbers

    def find_neighbors(self, Z: FloatArray, own: IndexArray | None, k: int) -> tuple[FloatArray, IndexArray]:
        """By Euclidean distance. Here `own` and the answer number the landmarks."""
        tables = np.zeros(len(Z), np.intp)
        return self._stack.find_neighbors(Z, tables, tables - 1 if own is None else own, k)

    def compute_coverage_radii(
        self, Z: FloatArray, own: IndexArray | None = None, floor: float = 0.0
    ) -> tuple[FloatArray, IndexArray]:
        """The distance that takes in the share, or else `floor`, and the landmark there.

        `own` rows don't count themselves.
        """
        numbers = np.full(len(Z), -1) if own is None else self.find_landmark_indices(own)
        return self._stack.find_quantile_neighbor(
            Z, np.zeros(len(Z), np.intp), numbers, self.coverage_fraction, floor
        )


def select_landmarks(values: FloatArray, weights: FloatArray, centre: FloatArray, share: float) -> Landmarks:
    masses = compute_landmark_weights(values[None], weights[None], centre[None])[0]
    positions = np.flatnonzero(masses)
    return Landmarks(values[positions], positions, masses[positions], share)


def compute_landmark_weights(values: FloatArray, weights: FloatArray, centres: FloatArray) -> FloatArray:
    """Each row's mass as a landmark, or 0, in a stack of tables: (tables, rows, features).

    Landmarks are taken evenly from the centre outward, so that a far clump gets just its part of them.
    """
    tables, count, width = values.shape
    if count <= LANDMARKS:
        return weights
    own_centres = np.arange(tables).repeat(count)[:, None]
    sizes = compute_indexed_distances(
        TERM_ABSOLUTE_DIFFERENCE, values.reshape(-1, width), centres, own_centres
    ).astype(np.float32)
    # Rounded, so that rows as far out as each other go by number; as integers, since those sort fastest.
    keys = sizes.view(np.int32).reshape(tables, count).astype(np.int64) << 32 | np.arange(count)
    order = (np.arange(tables)[:, None], np.sort(keys) & 0xFFFF_FFFF)
    masses = np.empty(weights.shape)
    drawn = np.floor(weights[order].cumsum(axis=1) * LANDMARKS + 0.501)
    drawn[:, 1:] -= drawn[:, :-1]
    masses[order] = drawn / LANDMARKS
    for table in np.flatnonzero(masses.max(axis=1) == 1):  # one row has nearly all the weight
        masses[table, :LANDMARKS] = 1
        masses[table] *= weights[table]
    return masses


def estimate_center(values: FloatArray) -> FloatArray:
    return compute_column_medians(values[:CENTER_SAMPLE_SIZE])


def compute_column_medians(values: FloatArray) -> FloatArray:
    """Of each column, where none is missing; several times as fast as `np.median`."""
    columns = values.T.copy()
    columns.sort()
    return np.asarray((columns[:, (len(values) - 1) // 2] + columns[:, len(values) // 2]) / 2)
