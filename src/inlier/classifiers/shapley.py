"""Sampled Shapley values of a classifier's probabilities."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from inlier._utils.typing import FloatArray, IndexArray

REFERENCE_ROW_COUNT = 16
# Limits on the steps that start from one reference.
_STEP_BATCH_SIZE = 2000
_CELL_BATCH_SIZE = 500_000
_MAX_EXPANDED_CELLS = 2_500_000


@dataclass(frozen=True)
class ShapleyPaths:
    """For each row, the sequence of rows that changes `reference` into it, one column in each step."""

    reference: FloatArray  # (n_features,)
    rows: FloatArray  # (n_samples, n_features)
    ranks: IndexArray  # (n_features,): the last step in which each column has the value of `reference`
    step_count: int

    @property
    def cell_count(self) -> int:
        """The size of `expand_steps`."""
        return self.rows.size * self.step_count

    def expand_steps(self) -> FloatArray:
        """Return the steps of all paths, of shape (n_samples * step_count, n_features)."""
        is_changed = self.ranks < np.arange(self.step_count)[:, None]
        steps = np.where(is_changed, self.rows[:, None], self.reference)
        return steps.reshape(len(self.rows) * self.step_count, len(self.reference))

    def take_columns(self, columns: IndexArray) -> ShapleyPaths:
        return self.map_columns(lambda rows: rows.take(columns, axis=1), columns)

    def map_columns(
        self, transform: Callable[[FloatArray], FloatArray], source_columns: IndexArray
    ) -> ShapleyPaths:
        """Apply `transform`, whose output column j depends only on the input column `source_columns[j]`."""
        endpoints = transform(np.vstack([self.reference, self.rows]))
        return ShapleyPaths(endpoints[0], endpoints[1:], self.ranks[source_columns], self.step_count)


type PathPredictor = Callable[[Sequence[ShapleyPaths]], FloatArray]
"""Returns the class probabilities of the concatenated `expand_steps` of its arguments."""


def iter_step_batches(paths: Sequence[ShapleyPaths]) -> Iterator[FloatArray]:
    """Yield the concatenated `expand_steps` of `paths`, in batches of bounded size."""
    for batch in itertools.batched(paths, max(1, _MAX_EXPANDED_CELLS // paths[0].cell_count), strict=False):
        yield np.vstack([path.expand_steps() for path in batch])


def select_reference_rows(probabilities: FloatArray, weights: FloatArray) -> IndexArray:
    """Return the indices of the rows at evenly spaced weighted quantiles of `probabilities`.

    probabilities, weights : (n_samples,)
    """
    order = probabilities.round(9).argsort(kind="stable")
    cumulative_weights = weights[order].cumsum()
    quantiles = (np.arange(REFERENCE_ROW_COUNT) + 0.501) / REFERENCE_ROW_COUNT
    return np.asarray(order[cumulative_weights.searchsorted(quantiles * cumulative_weights[-1])])


def estimate_shapley_values(
    rows: FloatArray,
    codes: IndexArray,
    predict_paths: PathPredictor,
    references: FloatArray,
    column_order: IndexArray,
) -> FloatArray:
    """Estimate Shapley values by permutation sampling (Strumbelj and Kononenko, 2014).

    Each reference is changed into the row one column at a time, and each column is credited with the change
    in the probability of the row's class in `codes`. A row of the result sums to that probability minus its
    mean over `references`. Permutations are drawn over `column_order`, to be independent of the input order.

    rows : (n_samples, n_features); codes : (n_samples,); references : (n_references, n_features)
    """
    n_references, n_features = references.shape
    permutations = np.empty((n_references, n_features), np.intp)
    permutations[::2, column_order] = np.random.default_rng(0).permuted(
        np.tile(np.arange(n_features), (n_references // 2, 1)), axis=1
    )
    # Antithetic sampling: a permutation and its reverse are exact for pairwise interactions.
    permutations[1::2] = n_features - 1 - permutations[::2]
    values = np.empty(rows.shape)
    batch_size = max(1, min(_STEP_BATCH_SIZE, _CELL_BATCH_SIZE // n_features) // (n_features + 1))
    for start in range(0, len(rows), batch_size):
        batch = rows[start : start + batch_size]
        paths = [
            ShapleyPaths(reference, batch, permutation, n_features + 1)
            for reference, permutation in zip(references, permutations, strict=True)
        ]
        outputs = predict_paths(paths).reshape(n_references, len(batch), n_features + 1, -1)
        # (n_batch_rows, n_references, n_features)
        increments = np.diff(outputs[:, np.arange(len(batch)), :, codes[start : start + batch_size]])
        values[start : start + batch_size] = np.take_along_axis(increments, permutations[None], 2).mean(
            axis=1
        )
    return values
