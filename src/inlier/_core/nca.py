"""The neighborhood components analysis (NCA) loss, and its gradient with respect to the feature weights.

An anchor selects reference j with probability proportional to weight_j * 2 ** -(weighted Manhattan distance).
"""

from typing import Any

import numpy as np

from inlier._core.compiler import jit_cached
from inlier._core.pairwise import PairwiseFormula, compute_padded_matrix, pad_weights
from inlier._core.simd import (
    REGISTERS_PER_WIDE_VECTOR,
    broadcast,
    broadcast_wide,
    exp2_negative,
    fma,
    get_lane_count,
    load,
    load_scalar,
    load_wide,
    minimum,
    reduce_min,
    reduce_sum,
    select_less,
    store,
    sum_registers,
)
from inlier._core.tiles import TERM_ABSOLUTE_DIFFERENCE, TILE_SIZE
from inlier._utils.typing import Array, FloatArray, IndexArray

_ANCHOR_BATCH_SIZE = 64


@jit_cached
def _differentiate_loss(
    pairs: Array,
    reference_data: Any,
    anchor_indices: IndexArray,
    anchor_weights: FloatArray,
    smoothing: float,
) -> float:
    """Return the loss, and overwrite the distances in `pairs` (n_anchors, n_columns) with its derivatives."""
    class_codes, reference_weights, n_references = reference_data
    n_columns = pairs.shape[1]
    step = get_lane_count(pairs)
    loss = 0.0
    for anchor in range(len(anchor_indices)):
        start = anchor * n_columns
        code = class_codes[anchor_indices[anchor]]
        pairs[anchor, anchor_indices[anchor]] = np.inf
        for padding in range(n_references, n_columns):
            pairs[anchor, padding] = np.inf
        minima = broadcast(pairs, np.inf)
        for offset in range(0, n_columns, step):
            minima = minimum(minima, load(pairs, start + offset))
        nearest = reduce_min(minima)
        total = same_class_total = broadcast(pairs, 0)
        for offset in range(0, n_columns, step):
            affinities = exp2_negative(minimum(load(pairs, start + offset) - nearest, 60)) * load(
                reference_weights, offset
            )
            store(pairs, start + offset, affinities)
            total = total + affinities
            same_class_total = same_class_total + select_less(
                abs(load(class_codes, offset) - code), 0.5, affinities, 0
            )
        probability = reduce_sum(same_class_total) / reduce_sum(total)
        loss -= anchor_weights[anchor] * np.log(probability + smoothing)
        scale = np.log(2.0) * anchor_weights[anchor] / ((probability + smoothing) * reduce_sum(total))
        for offset in range(0, n_columns, step):
            derivatives = select_less(
                abs(load(class_codes, offset) - code), 0.5, scale * (1 - probability), -scale * probability
            )
            store(pairs, start + offset, load(pairs, start + offset) * derivatives)
    return loss


@jit_cached
def _accumulate_gradient(pairs: Array, rows: Array, tiles: Array, gradient: FloatArray) -> None:
    """Apply the chain rule: add sum(derivative * |anchor - reference|) per feature to `gradient`."""
    n_features = rows.shape[1]
    for batch_start in range(0, len(rows), _ANCHOR_BATCH_SIZE):
        for tile in range(len(tiles)):
            for lane in range(0, TILE_SIZE, get_lane_count(tiles) * REGISTERS_PER_WIDE_VECTOR):
                for feature in range(n_features):
                    reference_values = load_wide(tiles, (tile * n_features + feature) * TILE_SIZE + lane)
                    sums = broadcast_wide(tiles, 0)
                    for anchor in range(batch_start, min(batch_start + _ANCHOR_BATCH_SIZE, len(rows))):
                        derivatives = load_wide(pairs, anchor * pairs.shape[1] + tile * TILE_SIZE + lane)
                        sums = fma(
                            abs(reference_values - load_scalar(rows, anchor * n_features + feature)),
                            derivatives,
                            sums,
                        )
                    gradient[feature] += reduce_sum(sum_registers(sums))


def compute_nca_loss(
    references: Array,
    tiles: Array,
    class_codes: IndexArray,
    reference_weights: FloatArray,
    anchor_indices: IndexArray,
    anchor_weights: FloatArray,
    smoothing: float,
) -> tuple[float, FloatArray]:
    """Return `-sum(anchor_weights * log(P(same class) + smoothing))` and its gradient by log feature weight.

    references : (n_references, n_features), already multiplied by the feature weights; `tiles` is their
    packed form. anchor_indices : (n_anchors,) indices of references. An anchor never selects itself.
    """
    if not 1 < len(references) == len(class_codes) == len(reference_weights) or len(anchor_weights) != len(
        anchor_indices
    ):
        raise ValueError(
            "Expected two references or more with one class and weight each, and one weight per anchor; "
            f"got {len(references)} references, {len(class_codes)} classes, "
            f"{len(reference_weights)} weights, "
            f"{len(anchor_indices)} anchors and {len(anchor_weights)} anchor weights."
        )
    rows = references[anchor_indices]
    pairs = compute_padded_matrix(
        PairwiseFormula(TERM_ABSOLUTE_DIFFERENCE), references, tiles, anchor_indices
    )
    reference_data = (
        pad_weights(class_codes.astype(np.float64), tiles),
        pad_weights(reference_weights, tiles),
        len(references),
    )
    loss = _differentiate_loss(pairs, reference_data, anchor_indices, anchor_weights, smoothing)
    gradient = np.zeros(references.shape[1])
    _accumulate_gradient(pairs, rows, tiles, gradient)
    return loss, gradient
