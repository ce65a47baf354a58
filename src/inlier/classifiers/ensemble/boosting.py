"""Gradient-boosted trees, as a learner of the ensemble: their inputs, storage and scoring."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from inlier._algorithms.gradient_boosting import (
    ABSENT_NODE,
    LEAF,
    MISSING_BIN,
    BinnedRows,
    Trees,
    fit_boosted_trees,
)
from inlier._algorithms.incremental_search import QueryChanges, apply_changes
from inlier._core.compiler import as_readonly, jit_cached, jit_inline
from inlier._core.compute import sum_leaf_values
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.classifiers.ensemble.features import MAX_ONE_HOT_CATEGORIES, TargetEncoder
from inlier.classifiers.ensemble.training import EnsembleTrainingSet

_MIN_ROWS = 500  # with fewer rows, the trees add time and no accuracy
_MAX_CLASSES = 12  # each class needs separate trees
_MAX_BINS = MISSING_BIN
_BINNING_SAMPLE_SIZE = 20_000
_ABSENT_CLASS_LOGIT = -10.0


@exclude_caches_from_pickle
@dataclass(frozen=True)
class Forest:
    """Trees in the array layout of `sum_leaf_values`. Leaf values are added to `baseline`."""

    trees: Array  # (n_trees, 3): root node, depth, class code
    nodes: Array  # (n_nodes, 4): feature, left child, right child, child for missing values
    values: FloatArray  # (n_nodes,): leaf value or split threshold
    baseline: FloatArray  # (n_classes,)

    @classmethod
    def from_trees(
        cls,
        trees: Trees,
        initial_logits: FloatArray,
        edges: list[FloatArray],
        classes: IndexArray,
        n_classes: int,
    ) -> Self:
        """Convert the result of `fit_boosted_trees` on the bins of `edges` and on the codes `classes`."""
        baseline = np.full(n_classes, _ABSENT_CLASS_LOGIT)
        baseline[classes] = initial_logits
        is_present = trees.features != ABSENT_NODE
        node_indices = is_present.cumsum().reshape(is_present.shape) - 1
        tree_indices, heap_indices = is_present.nonzero()
        is_leaf = trees.features[is_present] == LEAF
        features = np.where(is_leaf, 0, trees.features[is_present])
        left, right = (
            node_indices[tree_indices, np.where(is_leaf, heap_indices, 2 * heap_indices + offset)]
            for offset in (1, 2)
        )
        # A threshold beyond a feature's last edge separates missing values from all others.
        thresholds = np.full((len(edges), _MAX_BINS), np.finfo(np.float64).max)
        for feature_thresholds, feature_edges in zip(thresholds, edges, strict=True):
            feature_thresholds[: len(feature_edges)] = feature_edges
        roots = node_indices[:, 0]
        depths = np.maximum.reduceat(np.log2(heap_indices + 1).astype(np.intp), roots)
        outputs = np.resize(classes[1:] if len(classes) == 2 else classes, len(roots))
        nodes = [features, left, right, np.where(trees.is_missing_left[is_present], left, right)]
        return cls(
            np.column_stack([roots, depths, outputs]).astype(np.uint32),
            np.column_stack(nodes).astype(np.uint32),
            np.where(
                is_leaf, trees.values[is_present], thresholds[features, trees.last_left_bins[is_present]]
            ),
            baseline,
        )

    def compute_scores(self, inputs: FloatArray) -> FloatArray:
        """Return logits of shape (n_samples, n_classes)."""
        return (
            sum_leaf_values(inputs, self.trees, self.nodes, self.values, len(self.baseline)) + self.baseline
        )

    @cached_property
    def _trees_by_feature(self) -> tuple[IndexArray, IndexArray]:
        """The distinct pairs of a feature and a tree that tests it, as two arrays sorted by feature."""
        split_nodes = np.flatnonzero(self.nodes[:, 1] != np.arange(len(self.nodes)))
        tree_indices = self.trees[:, 0].searchsorted(split_nodes, "right") - 1
        keys = np.unique(self.nodes[split_nodes, 0].astype(np.intp) * len(self.trees) + tree_indices)
        return np.divmod(keys, len(self.trees))

    def compute_incremental_scores(self, changes: QueryChanges) -> FloatArray:
        """`compute_scores` for delta-encoded rows."""
        features, tree_indices = self._trees_by_feature
        offsets = features.searchsorted(np.arange(changes.feature_count + 1))
        arrays = (
            as_readonly(self.trees, np.uint32),
            as_readonly(self.nodes, np.uint32),
            as_readonly(self.values),
        )
        sums = np.empty((changes.query_count, len(self.baseline)))
        _fill_leaf_sums(changes, *arrays, offsets, tree_indices, sums)
        return sums + self.baseline


@jit_inline
def _update_leaf_value(
    row: FloatArray,
    tree: int,
    trees: Array,
    nodes: Array,
    values: FloatArray,
    leaf_values: FloatArray,
    totals: FloatArray,
) -> None:
    """Traverse `tree` for `row`, and replace its entry of `leaf_values` in the `totals` of the classes."""
    node = trees[tree, 0]
    for _ in range(trees[tree, 1]):
        value = row[nodes[node, 0]]
        node = nodes[node, 3 if np.isnan(value) else 1 + (value > values[node])]
    totals[trees[tree, 2]] += values[node] - leaf_values[tree]
    leaf_values[tree] = values[node]


@jit_cached
def _fill_leaf_sums(
    changes: QueryChanges,
    trees: Array,
    nodes: Array,
    values: FloatArray,
    offsets: IndexArray,
    tree_indices: IndexArray,
    sums: FloatArray,
) -> None:
    """Fill `sums` (n_samples, n_classes), traversing only the trees that test a changed feature.

    The trees of feature j are `tree_indices[offsets[j] : offsets[j + 1]]`.
    """
    row = np.empty(len(offsets) - 1)
    leaf_values = np.zeros(len(trees))
    totals = np.zeros(sums.shape[1])
    for index in range(len(sums)):
        apply_changes(changes, index, index + 1, row)
        changed_features = changes.features[changes.offsets[index] : changes.offsets[index + 1]]
        if len(changed_features) == len(row):  # this also covers trees without a split
            for tree in range(len(trees)):
                _update_leaf_value(row, tree, trees, nodes, values, leaf_values, totals)
        else:
            for feature in changed_features:
                for position in range(offsets[feature], offsets[feature + 1]):
                    _update_leaf_value(row, tree_indices[position], trees, nodes, values, leaf_values, totals)
        for code in range(len(totals)):
            sums[index, code] = totals[code]


def fit_forest(
    inputs: FloatArray, codes: IndexArray, weights: FloatArray, train: IndexArray, test: IndexArray, seed: int
) -> Forest:
    """Fit a forest to the rows `train`, and stop early on those of `test` whose class occurs in `train`."""
    edges = [
        _compute_bin_edges(column) for column in inputs[train[:: len(train) // _BINNING_SAMPLE_SIZE + 1]].T
    ]
    bins = _assign_bins(inputs, edges)
    classes = np.unique(codes[train])
    parts = (
        BinnedRows(bins[rows], classes.searchsorted(codes[rows]), weights[rows])
        for rows in (train, test[np.isin(codes[test], classes)])
    )
    # scikit-learn derives its feature sampler's seed like this, so its trees can serve as a reference.
    sampler_seed = int(np.random.RandomState(seed).randint(2**32 - 1, size=2, dtype=np.uint64)[1])
    trees, initial_logits = fit_boosted_trees(next(parts), next(parts), sampler_seed)
    return Forest.from_trees(trees, initial_logits, edges, classes, int(codes.max()) + 1)


@dataclass(frozen=True)
class BoostedTrees:
    """A forest on numeric and target-encoded features, fitted with one fold held out."""

    encoder: TargetEncoder
    encoding_indices: IndexArray  # indices into the flattened output of `encoder`
    forest: Forest

    @classmethod
    def fit(
        cls, training: EnsembleTrainingSet, numeric_features: FloatArray, fold: int
    ) -> tuple[Self, FloatArray]:
        """Return the trees and their scores on the held-out `fold`, which also controls early stopping."""
        train, test = training.splits[fold]
        rows = training.rows
        codes = training.class_codes
        columns = np.flatnonzero(training.category_counts >= 0)
        encoder, values = TargetEncoder.fit(
            rows[train],
            codes[train],
            training.weights[train],
            columns,
            training.category_counts,
            training.encoding_fold_ids[train],
        )
        is_selected = np.ones(values.shape[1:], bool)
        # The count feature is informative only for high-cardinality columns.
        is_selected[:, -1] = training.category_counts[columns] > MAX_ONE_HOT_CATEGORIES
        encoding_indices = np.flatnonzero(is_selected)
        held_out = _stack_inputs(numeric_features[test], encoder.transform(rows[test]), encoding_indices)
        inputs = np.zeros((len(rows), held_out.shape[1]))
        inputs[train] = _stack_inputs(numeric_features[train], values, encoding_indices)
        inputs[test] = held_out
        forest = fit_forest(inputs, codes, training.weights, train, test, fold)
        return cls(encoder, encoding_indices, forest), forest.compute_scores(held_out)

    def is_compatible_with(self, n_numeric_features: int) -> bool:
        """Return whether every feature index in the trees is valid, given `n_numeric_features`."""
        n_values = sum(table.shape[1] for table in self.encoder.tables)
        return bool(
            (self.encoding_indices < n_values).all()
            and self.forest.nodes[:, 0].max() < n_numeric_features + len(self.encoding_indices)
        )

    def compute_scores(self, rows: FloatArray, numeric_features: FloatArray) -> FloatArray:
        """Return logits of shape (n_samples, n_classes)."""
        return self.forest.compute_scores(self.build_inputs(rows, numeric_features))

    def build_inputs(self, rows: FloatArray, numeric_features: FloatArray) -> FloatArray:
        return _stack_inputs(numeric_features, self.encoder.transform(rows), self.encoding_indices)


def _stack_inputs(
    numeric_features: FloatArray, encodings: FloatArray, encoding_indices: IndexArray
) -> FloatArray:
    return (
        np.hstack([numeric_features, encodings.reshape(len(encodings), -1)[:, encoding_indices]])
        if len(encoding_indices)
        else numeric_features
    )


def _compute_bin_edges(column: FloatArray) -> FloatArray:
    """Return midpoints between quantiles of `column`."""
    sorted_values = np.sort(column[~np.isnan(column)])
    unique_values = np.unique(sorted_values)
    indices = np.arange(1, len(unique_values))
    if len(unique_values) > _MAX_BINS:
        indices = np.setdiff1d(
            unique_values.searchsorted(
                sorted_values[np.arange(1, _MAX_BINS) * len(sorted_values) // _MAX_BINS]
            ),
            0,
        )
    return np.asarray((unique_values[indices - 1] + unique_values[indices]) / 2)


def _assign_bins(inputs: FloatArray, edges: list[FloatArray]) -> Array:
    """Return the uint8 bin indices of `inputs` (n_samples, n_features)."""
    bins = np.empty(inputs.shape, np.uint8)
    for feature, (column, feature_edges) in enumerate(zip(inputs.T, edges, strict=True)):
        bins[:, feature] = np.where(np.isnan(column), MISSING_BIN, feature_edges.searchsorted(column))
    return bins


def should_fit_boosting(training: EnsembleTrainingSet, numeric_features: FloatArray) -> bool:
    """Return whether the row and class counts are within limits, and every split can be fitted and tested."""
    codes = training.class_codes
    has_inputs = numeric_features.shape[1] or training.category_counts.max() >= 0
    return bool(
        has_inputs
        and len(codes) >= _MIN_ROWS
        and training.n_classes <= _MAX_CLASSES
        and all(
            len(np.unique(codes[train])) > 1 and np.isin(codes[test], codes[train]).any()
            for train, test in training.splits
        )
    )
