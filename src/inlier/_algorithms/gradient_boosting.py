"""Gradient boosting of shallow trees on binned features, for the logistic and softmax losses.

Given the same seed, the trees are those of scikit-learn's `HistGradientBoostingClassifier`, which spends most
of its time in Python on trees this small. A tree is stored as a binary heap: node i has the children 2i + 1
and 2i + 2.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from inlier._core.compiler import as_intp, as_readonly, jit_cached, jit_inline
from inlier._core.simd import load_scalar, store_scalar
from inlier._utils.typing import Array, FloatArray, IndexArray

MISSING_BIN = 255
# Values of a node's feature that denote no split.
LEAF, ABSENT_NODE = -1, -2

# Selected on inner splits of the benchmark tables with categorical columns.
LEARNING_RATE = 0.1
MAX_ITERATIONS = 500
MAX_DEPTH = 4
MIN_LEAF_ROWS = 10
FEATURE_FRACTION = 0.5
L2_PENALTY = 1.0
STOPPING_WINDOW = 20  # iterations without an improvement of the validation loss

_MIN_IMPROVEMENT = 1e-7
_MIN_LEAF_HESSIAN = 1e-3
_HESSIAN_EPSILON = 1e-15  # as in scikit-learn, so that near ties between splits resolve alike
_NODE_COUNT = 2 ** (MAX_DEPTH + 1) - 1
_MAX_SPLIT_COUNT = _NODE_COUNT // 2
_BIN_COUNT = MISSING_BIN + 1


class BinnedRows(NamedTuple):
    bins: Array  # (n_rows, n_features) uint8, with `MISSING_BIN` for a missing value
    class_codes: IndexArray  # dense, from 0
    weights: FloatArray


class Trees(NamedTuple):
    """Each array has shape (n_trees, n_nodes). Tree t adds to output `t % n_outputs`."""

    features: IndexArray
    last_left_bins: IndexArray
    is_missing_left: Array
    values: FloatArray  # of the leaves


class _Workspace(NamedTuple):
    histograms: FloatArray  # (n_splits, n_features * n_bins * 3): sums of gradients, hessians and rows
    totals: FloatArray  # (n_nodes, 3), the same sums
    gains: FloatArray  # (n_nodes,), positive for a node whose split is pending
    starts: IndexArray  # (n_nodes,), of each node's rows in `order`
    order: IndexArray
    right_rows: IndexArray
    bin_counts: IndexArray  # (n_features,), without the missing bin
    has_missing: Array


@jit_inline
def _compute_objective(gradient: float, hessian: float) -> float:
    return gradient * (gradient / (hessian + L2_PENALTY + _HESSIAN_EPSILON))


@jit_inline
def _fill_histogram(bins: Array, derivatives: Array, work: _Workspace, node: int) -> None:
    """derivatives : (2, n_rows), the gradients and the hessians."""
    histograms = work.histograms
    first = node * histograms.shape[1]
    for index in range(first, first + histograms.shape[1]):
        store_scalar(histograms, index, 0.0)
    for position in range(work.starts[node], work.starts[node] + int(work.totals[node, 2])):
        row = load_scalar(work.order, position)
        gradient = np.float64(load_scalar(derivatives, row))
        hessian = np.float64(load_scalar(derivatives, len(bins) + row))
        for feature in range(bins.shape[1]):
            index = first + 3 * (feature * _BIN_COUNT + load_scalar(bins, row * bins.shape[1] + feature))
            store_scalar(histograms, index, load_scalar(histograms, index) + gradient)
            store_scalar(histograms, index + 1, load_scalar(histograms, index + 1) + hessian)
            store_scalar(histograms, index + 2, load_scalar(histograms, index + 2) + 1.0)


@jit_inline
def _find_split(work: _Workspace, node: int, is_sampled: Array, trees: Trees, tree: int) -> None:
    """Record the best split of `node` on the sampled features, its gain, and its children's totals."""
    histograms = work.histograms
    total_gradient = work.totals[node, 0]
    total_hessian = work.totals[node, 1]
    total_count = work.totals[node, 2]
    parent_objective = _compute_objective(total_gradient, total_hessian) if node else 0.0
    best_gain = 0.0
    for feature in range(len(is_sampled)):
        first = node * histograms.shape[1] + 3 * feature * _BIN_COUNT
        bin_count = work.bin_counts[feature]
        # One child collects bins from an end of the range, and the other gets the missing values.
        for is_descending in range((1 + work.has_missing[feature]) * is_sampled[feature]):
            gradient = hessian = count = 0.0
            for step in range(bin_count - is_descending):
                bin_index = bin_count - 1 - step if is_descending else step
                gradient += load_scalar(histograms, first + 3 * bin_index)
                hessian += load_scalar(histograms, first + 3 * bin_index + 1)
                count += load_scalar(histograms, first + 3 * bin_index + 2)
                if total_count - count < MIN_LEAF_ROWS or total_hessian - hessian < _MIN_LEAF_HESSIAN:
                    break
                objective = _compute_objective(gradient, hessian)
                other_objective = _compute_objective(total_gradient - gradient, total_hessian - hessian)
                # Always adding the left child first makes equal splits tie exactly.
                left, right = (other_objective, objective) if is_descending else (objective, other_objective)
                gain = left - parent_objective + right
                if gain > best_gain and count >= MIN_LEAF_ROWS and hessian >= _MIN_LEAF_HESSIAN:
                    best_gain = gain
                    trees.features[tree, node] = feature
                    trees.last_left_bins[tree, node] = bin_index - is_descending
                    trees.is_missing_left[tree, node] = (
                        is_descending if work.has_missing[feature] else 2 * count > total_count
                    )
                    child = 2 * node + 1 + is_descending
                    sibling = 2 * node + 2 - is_descending
                    work.totals[child, 0] = gradient
                    work.totals[child, 1] = hessian
                    work.totals[child, 2] = count
                    for field in range(3):
                        work.totals[sibling, field] = work.totals[node, field] - work.totals[child, field]
    work.gains[node] = best_gain


@jit_inline
def _is_left(bins: Array, row: int, trees: Trees, tree: int, node: int) -> Any:
    index = tree * _NODE_COUNT + node
    value = load_scalar(bins, row * bins.shape[1] + load_scalar(trees.features, index))
    is_missing_left = load_scalar(trees.is_missing_left, index) != 0
    return (value <= load_scalar(trees.last_left_bins, index)) | ((value == MISSING_BIN) & is_missing_left)


@jit_inline
def _partition_node(bins: Array, work: _Workspace, trees: Trees, tree: int, node: int) -> None:
    """Divide the rows of `node` between its children, keeping their order."""
    start = work.starts[node]
    left_stop = start
    right_count = 0
    for position in range(start, start + int(work.totals[node, 2])):
        row = load_scalar(work.order, position)
        is_left = _is_left(bins, row, trees, tree, node)
        store_scalar(work.order, left_stop, row)
        store_scalar(work.right_rows, right_count, row)
        left_stop += is_left
        right_count += not is_left
    for index in range(right_count):
        store_scalar(work.order, left_stop + index, load_scalar(work.right_rows, index))
    work.starts[2 * node + 1] = start
    work.starts[2 * node + 2] = left_stop


@jit_cached
def _grow_tree(
    bins: Array, derivatives: Array, feature_masks: Array, work: _Workspace, trees: Trees, tree: int
) -> int:
    """Grow `tree`, largest gain first. Each node that seeks a split takes one mask; return their number."""
    width = work.histograms.shape[1]
    gradient = hessian = 0.0
    for row in range(len(bins)):
        work.order[row] = row
        gradient += derivatives[0, row]
        hessian += derivatives[1, row]
    work.totals[0, 0] = gradient
    work.totals[0, 1] = hessian
    work.totals[0, 2] = len(bins)
    mask_count = 0
    first = last = as_intp(0)  # the nodes that were just created
    while True:
        if first < _MAX_SPLIT_COUNT:
            smaller = first if work.totals[first, 2] < work.totals[last, 2] else last
            _fill_histogram(bins, derivatives, work, smaller)
            for index in range(width if first else 0):
                difference = load_scalar(work.histograms, first // 2 * width + index) - load_scalar(
                    work.histograms, smaller * width + index
                )
                store_scalar(work.histograms, (first + last - smaller) * width + index, difference)
        for node in range(first, last + 1):
            trees.features[tree, node] = LEAF
            trees.values[tree, node] = (
                -LEARNING_RATE * work.totals[node, 0] / (work.totals[node, 1] + L2_PENALTY)
            )
            is_large = work.totals[node, 2] >= 2 * MIN_LEAF_ROWS and work.totals[node, 1] >= _MIN_LEAF_HESSIAN
            if node < _MAX_SPLIT_COUNT and is_large:
                _find_split(work, node, feature_masks[mask_count], trees, tree)
                mask_count += 1
        parent = as_intp(0)
        for node in range(_MAX_SPLIT_COUNT):
            parent = node if work.gains[node] > work.gains[parent] else parent
        if not work.gains[parent]:
            break
        work.gains[parent] = 0
        first = 2 * parent + 1
        last = first + 1
        if first < _MAX_SPLIT_COUNT:
            _partition_node(bins, work, trees, tree, parent)
    if trees.features[tree, 0] == LEAF:
        trees.values[tree, 0] = 0
    return mask_count


@jit_cached
def _add_leaf_values(bins: Array, trees: Trees, tree: int, logits: FloatArray) -> None:
    for row in range(len(bins)):
        node = as_intp(0)
        while load_scalar(trees.features, tree * _NODE_COUNT + node) >= 0:
            node = 2 * node + 2 - _is_left(bins, row, trees, tree, node)
        logits[row] += load_scalar(trees.values, tree * _NODE_COUNT + node)


def _compute_probabilities(logits: FloatArray) -> FloatArray:
    """Apply the softmax to the columns of `logits`, (n_classes, n_rows)."""
    probabilities = np.exp(logits - logits.max(axis=0))
    probabilities /= probabilities.sum(axis=0)
    return np.asarray(probabilities)


def _compute_loss(logits: FloatArray, rows: BinnedRows) -> float:
    probabilities = _compute_probabilities(logits)[rows.class_codes, np.arange(len(rows.bins))]
    return float(-(np.log(np.maximum(probabilities, 1e-300)) * rows.weights).sum() / rows.weights.sum())


def fit_boosted_trees(train: BinnedRows, validation: BinnedRows, seed: int) -> tuple[Trees, FloatArray]:
    """Boost until the loss on `validation` stops decreasing. Return the trees and the initial logits.

    Each class has an output, except that the first of two classes has a constant logit of 0.
    """
    n_rows, n_features = train.bins.shape
    if validation.bins.shape[1] != n_features:
        raise ValueError(
            f"The validation rows have {validation.bins.shape[1]} features; expected {n_features}."
        )
    bins, validation_bins = (as_readonly(rows.bins, np.uint8) for rows in (train, validation))
    log_priors = np.log(np.bincount(train.class_codes, train.weights))
    first_output = int(len(log_priors) == 2)
    outputs = range(first_output, len(log_priors))
    baseline = log_priors - (log_priors[0] if first_output else log_priors.mean())
    logits, validation_logits = (
        baseline[:, None].repeat(len(rows.bins), axis=1) for rows in (train, validation)
    )
    is_target = train.class_codes == np.array(outputs)[:, None]
    shape = MAX_ITERATIONS * len(outputs), _NODE_COUNT
    trees = Trees(
        np.full(shape, ABSENT_NODE), np.zeros(shape, np.intp), np.zeros(shape, np.uint8), np.zeros(shape)
    )
    work = _allocate_workspace(bins)
    derivatives = np.empty((len(outputs), 2, n_rows), np.float32)
    rng = np.random.default_rng(seed)
    is_sampled = np.arange(n_features) < math.ceil(FEATURE_FRACTION * n_features)
    feature_masks = np.empty((0, n_features), np.bool_)
    losses = [_compute_loss(validation_logits, validation)]
    tree_count = 0
    for _ in range(MAX_ITERATIONS):
        probabilities = _compute_probabilities(logits)[first_output:]
        derivatives[:, 0] = (probabilities - is_target) * train.weights
        derivatives[:, 1] = probabilities * (1 - probabilities) * train.weights
        for output, output_derivatives in zip(outputs, derivatives, strict=True):
            if len(feature_masks) < _MAX_SPLIT_COUNT:
                new_masks = rng.permuted(np.tile(is_sampled, (16 * _MAX_SPLIT_COUNT, 1)), axis=1)
                feature_masks = np.vstack([feature_masks, new_masks])
            mask_count = _grow_tree(bins, output_derivatives, feature_masks, work, trees, tree_count)
            feature_masks = feature_masks[mask_count:]
            _add_leaf_values(bins, trees, tree_count, logits[output])
            _add_leaf_values(validation_bins, trees, tree_count, validation_logits[output])
            tree_count += 1
        losses.append(_compute_loss(validation_logits, validation))
        window = losses[-STOPPING_WINDOW - 1 :]
        if len(window) > STOPPING_WINDOW and min(window[1:]) >= window[0] - _MIN_IMPROVEMENT:
            break
    return Trees._make(array[:tree_count] for array in trees), baseline


def _allocate_workspace(bins: Array) -> _Workspace:
    is_missing = bins == MISSING_BIN
    return _Workspace(
        np.empty((_MAX_SPLIT_COUNT, 3 * _BIN_COUNT * bins.shape[1])),
        np.empty((_NODE_COUNT, 3)),
        np.zeros(_NODE_COUNT),
        np.zeros(_NODE_COUNT, np.intp),
        np.empty(len(bins), np.intp),
        np.empty(len(bins), np.intp),
        np.where(is_missing, 0, bins).max(axis=0).astype(np.intp) + 1,
        is_missing.any(axis=0),
    )
