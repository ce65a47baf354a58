"""Cost model that selects the k-d tree, the quantized scan or its projection. All give identical results.

Costs are per pair of a query and a row, in units of one feature of the tree's float32 pass. The constants
were fitted to timings on Gaussian, clustered, low-rank, heavy-tailed and real data.
"""

import math
from typing import NamedTuple

import numpy as np

from inlier._core.candidate_buffer import compute_indexed_distances
from inlier._core.packed_bytes import HAS_BYTE_DOT_PRODUCT, HAS_VNNI
from inlier._core.partition import estimate_center_and_scale, estimate_median_row
from inlier._core.projection import RESIDUAL_WIDTH, WIDTH_ALIGNMENT, balance_axes, fit_principal_axes
from inlier._core.quantization import estimate_clipping_range, get_max_quantized_value
from inlier._core.tiles import TERM_ABSOLUTE_DIFFERENCE, TERM_SQUARED_DIFFERENCE
from inlier._utils.typing import Array, FloatArray

_MIN_SCAN_FEATURES = 16
_MIN_SCAN_ROWS = 1000
_PROBE_COUNT = 12
_SAMPLE_STRIDE = 32
_BYTE_COST = 0.15 if HAS_VNNI else 0.25
_SCREEN_COST = 5
_NO_PRUNING_RATIO = 0.3  # mean ratio of squared distances above which the tree visits nearly every row

_MIN_PROJECTED_FEATURES = 128
_MAX_PROJECTED_WIDTH = 256
_AXES_SAMPLE_SIZE = 1024
_PROJECTION_PROBE_COUNT = 64
_MAX_SAMPLE_MAGNITUDE = 100  # clips outliers in the sample, whose typical maximum is 1
_RADIUS_MARGIN = 1.03  # for the quantization error
_MAX_PROJECTION_COST = 0.7  # relative to the scan of all features; the rest pays for projecting the queries


class SearchCosts(NamedTuple):
    tree_cost: float
    scan_cost: float


def _estimate_scan_cost(n_bytes: int, n_features: int, candidate_fraction: float) -> float:
    """Return the cost of screening `n_bytes`, and of refining the candidates on `n_features` in int16."""
    return _SCREEN_COST + _BYTE_COST * n_bytes + candidate_fraction * (500 + 2.5 * n_features)


def can_scan(rows: FloatArray) -> bool:
    return HAS_BYTE_DOT_PRODUCT and rows.shape[1] >= _MIN_SCAN_FEATURES and len(rows) >= _MIN_SCAN_ROWS


def estimate_scan_overhead(rows: FloatArray, k: int) -> float:
    """Return the scan's extra cost of maintaining `k` neighbors."""
    return float(2000 * k**1.25 / len(rows))


def estimate_search_costs(rows: FloatArray, term_type: int) -> SearchCosts:
    """Estimate both costs from the distances between probe rows and a strided sample of `rows`."""
    n_features = rows.shape[1]
    sample = rows[::_SAMPLE_STRIDE]
    probes = sample[np.arange(_PROBE_COUNT) * len(sample) // _PROBE_COUNT]
    probe_indices = np.tile(np.arange(_PROBE_COUNT), (len(sample), 1))
    distances = compute_indexed_distances(term_type, sample, probes, probe_indices)
    distances.sort(axis=0)
    nearest = distances[1]  # distances[0] is the probe itself
    others = distances[2:]
    # The tree prunes a row, or abandons it early, if it is much farther than the nearest neighbors.
    distance_ratio = np.mean((nearest / np.maximum(others, 1e-300)) ** 2)
    tree_cost = n_features * min(1, distance_ratio / _NO_PRUNING_RATIO) ** 1.5
    is_manhattan = term_type == TERM_ABSOLUTE_DIFFERENCE
    estimate_radii = _estimate_manhattan_radii if is_manhattan else _estimate_euclidean_radii
    candidate_fraction = float(np.mean(others <= estimate_radii(rows, probes, nearest)))
    return SearchCosts(float(tree_cost), _estimate_scan_cost(n_features, n_features, candidate_fraction))


def _estimate_euclidean_radii(rows: FloatArray, probes: FloatArray, nearest: FloatArray) -> FloatArray:
    """Return the radius within which quantization error makes a row a candidate neighbor of each probe.

    rows : (n_rows, n_features); probes : (n_probes, n_features); nearest : (n_probes,) distances
    """
    offsets = probes - estimate_median_row(rows)
    n_features = rows.shape[1]
    norms = np.sqrt(np.square(offsets).sum(axis=1))
    steps = np.abs(offsets).max(axis=1) / get_max_quantized_value(TERM_SQUARED_DIFFERENCE, n_features)
    errors = steps * math.sqrt(n_features / 12)  # the rounding error is assumed to be uniform
    return np.asarray(np.sqrt(nearest**2 + 4 * errors * (np.minimum(nearest, norms) + errors)))


def _estimate_manhattan_radii(rows: FloatArray, probes: FloatArray, nearest: FloatArray) -> FloatArray:
    """Manhattan counterpart of `_estimate_euclidean_radii`, which also accounts for clipping."""
    center = estimate_median_row(rows)
    n_features = rows.shape[1]
    clipping_range = estimate_clipping_range(rows, center)
    excesses = np.maximum(np.abs(probes - center) - clipping_range, 0).sum(axis=1)
    error = clipping_range / get_max_quantized_value(TERM_ABSOLUTE_DIFFERENCE, n_features) * n_features / 4
    return np.asarray(nearest + 2 * (error + np.sqrt(excesses * np.median(excesses))))


def estimate_projection_break_even(rows: FloatArray) -> float:
    """Return the query count whose savings would repay the axes and the projection of `rows`, or inf."""
    n_rows, n_features = rows.shape
    if n_features < _MIN_PROJECTED_FEATURES or n_rows < 2 * _AXES_SAMPLE_SIZE:
        return math.inf
    max_width = min(n_features / 2, _MAX_PROJECTED_WIDTH)
    # Fitting the axes takes about eight passes over the sample, and a typical projection halves the scan.
    build_cost = max_width * n_features * (8 * _AXES_SAMPLE_SIZE / n_rows + 0.5)
    return float(build_cost / (_BYTE_COST * n_features / 2))


def select_projection(rows: FloatArray, queries: FloatArray, k: int) -> Array | None:
    """Return the (n_features, n_components) axes of the cheapest projection, or None if none saves time."""
    n_rows, n_features = rows.shape
    center, scale = estimate_center_and_scale(rows)

    def take_sample(source: FloatArray, size: int, phase: int) -> Array:
        offsets = source[np.arange(size) * len(source) // size + phase] - center
        max_offset = _MAX_SAMPLE_MAGNITUDE / scale
        return np.asarray(offsets.clip(-max_offset, max_offset) * scale, np.float32)

    # Queries are often farther from the rows than those are from each other. They may also be the rows, and
    # phase 1 is then disjoint from the sample of phase 0.
    probes = take_sample(
        queries if len(queries) >= 2 * _PROJECTION_PROBE_COUNT else rows, _PROJECTION_PROBE_COUNT, 1
    )
    # The mean squared cosine between rows is the reciprocal of their effective dimension.
    directions = probes - probes.mean(axis=0)
    directions /= np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), 1e-20)
    squared_cosines = np.square(directions @ directions.T)[np.triu_indices(len(probes), 1)]
    max_width = min(n_features // 2, _MAX_PROJECTED_WIDTH)
    if squared_cosines.mean() * max_width < 1:
        return None
    sample = take_sample(rows, _AXES_SAMPLE_SIZE, 0)
    widths = range(WIDTH_ALIGNMENT, max_width + 1, WIDTH_ALIGNMENT)
    axes = fit_principal_axes(sample, widths[-1] - RESIDUAL_WIDTH)
    # The limit starts loose, so its average over a scan is the distance of a neighbor of rank above k.
    rank = min(3 * k * len(sample) // n_rows, len(sample) - 1)
    squared_distances = _compute_squared_distances(probes, sample)
    limits = np.partition(squared_distances, rank, axis=1)[:, rank, None] * _RADIUS_MARGIN**2
    operands = [(part @ axes.astype(np.float32), np.square(part).sum(axis=1)) for part in (probes, sample)]
    costs = {}
    for width in widths:
        projected = [
            _append_residuals(part[:, : width - RESIDUAL_WIDTH], squares) for part, squares in operands
        ]
        candidate_fraction = float(np.mean(_compute_squared_distances(*projected) <= limits))
        costs[width] = _estimate_scan_cost(width, n_features, candidate_fraction)
    width = min(costs, key=costs.__getitem__)
    if costs[width] > _MAX_PROJECTION_COST * _estimate_scan_cost(n_features, n_features, rank / len(sample)):
        return None
    return balance_axes(axes[:, : width - RESIDUAL_WIDTH])


def _append_residuals(components: Array, squared_norms: Array) -> Array:
    residuals = np.sqrt(np.maximum(squared_norms - np.square(components).sum(axis=1), 0))
    return np.column_stack([components, residuals])


def _compute_squared_distances(probes: Array, sample: Array) -> Array:
    return np.asarray(
        np.square(probes).sum(axis=1)[:, None] + np.square(sample).sum(axis=1) - 2 * probes @ sample.T
    )
