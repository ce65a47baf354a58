"""A neighbor index over labeled training rows, for k-NN voting."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from inlier import _schema as s
from inlier._algorithms.incremental_search import IncrementalIndex
from inlier._algorithms.neighbor_index import TIE_TOLERANCE, NeighborIndex, fit_metric
from inlier._algorithms.schema import build_neighbor_index_codec
from inlier._core.compute import (
    VoteTable,
    build_vote_table,
    compute_neighbor_multiplicities,
    compute_vote_fractions,
)
from inlier._data.samples import prepare_samples
from inlier._data.scaling import SCALER_CODEC, SCALING_METHODS, Scaler, fit_scaler
from inlier._data.validation import check_option
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.parallel import run_parallel_slices
from inlier._utils.typing import Array, FloatArray, IndexArray

_CELL_BATCH_SIZE = 30_000

type TrainTestSplits = list[tuple[IndexArray, IndexArray]]


@exclude_caches_from_pickle
@dataclass(frozen=True)
class VoterIndex:
    """Training rows in canonical order. Duplicate rows of one class are merged into one voter."""

    scaler: Scaler | None
    index: NeighborIndex
    class_codes: IndexArray
    duplicate_counts: FloatArray
    vote_weights: FloatArray  # sum of the sample weights, times the class weight
    n_classes: int
    input_indices: IndexArray  # index of each voter's first occurrence in the input

    def __len__(self) -> int:
        return len(self.class_codes)

    @cached_property
    def vote_table(self) -> VoteTable:
        return build_vote_table(self.class_codes, self.duplicate_counts, self.vote_weights, self.n_classes)

    @cached_property
    def class_searchers(self) -> dict[int, NeighborIndex]:
        """A neighbor index for each non-empty class."""
        return {
            code: self.build_subset_index(self.class_codes == code)
            for code in np.unique(self.class_codes).tolist()
        }

    def build_subset_index(self, selection: Any) -> NeighborIndex:
        return NeighborIndex(self.index.metric, self.index.rows[selection])

    def scale_features(self, X: FloatArray) -> FloatArray:
        return X if self.scaler is None else self.scaler.transform(X)

    def unscale_features(self, X: FloatArray) -> FloatArray:
        return X if self.scaler is None else X * self.scaler.scale + self.scaler.center

    def iter_folds(
        self, splits: TrainTestSplits | None, selection: IndexArray
    ) -> Iterator[tuple[VoterIndex, Array]]:
        """Yield the training voters and a test mask over `selection`, for each split that tests any."""
        for train, test in splits or ():
            if (is_held_out := np.isin(selection, test)).any():
                fields = {
                    name: getattr(self, name)[train]
                    for name in ("class_codes", "duplicate_counts", "vote_weights", "input_indices")
                }
                yield replace(self, index=self.build_subset_index(train), **fields), is_held_out

    def with_incremental_search(self) -> VoterIndex:
        """Return a copy that takes scaled rows, and searches with `IncrementalIndex`."""
        return replace(self, scaler=None, index=IncrementalIndex.from_index(self.index))

    def with_class_weights(self, class_weights: FloatArray) -> VoterIndex:
        return replace(
            self, vote_weights=self.vote_weights * (class_weights / class_weights.max())[self.class_codes]
        )

    def compute_vote_fractions(self, queries: FloatArray, k: int, by_distance: bool = False) -> FloatArray:
        """Return the vote fractions for the scaled `queries`, of shape (n_queries, n_classes)."""
        fractions = np.empty((len(queries), self.n_classes))
        for batch, distances, neighbor_indices in self.index.iter_neighbors_with_ties(queries, k):
            fractions[batch] = compute_vote_fractions(
                distances,
                neighbor_indices,
                self.vote_table,
                k,
                weight_by_distance=by_distance,
                tie_tolerance=TIE_TOLERANCE,
            )
        return fractions

    def compute_held_out_vote_fractions(
        self, selection: IndexArray, k_values: Sequence[int], by_distance: bool = False
    ) -> FloatArray:
        """Return leave-one-out vote fractions, of shape (len(k_values), len(selection), n_classes).

        One duplicate of each selected voter is left out. A single search serves every k.
        """
        fractions = np.empty((len(k_values), len(selection), self.n_classes))
        for batch, distances, neighbor_indices in self.index.iter_neighbors_with_ties(
            self.index.rows[selection], max(k_values) + 1
        ):
            for k_index, k in enumerate(k_values):
                fractions[k_index, batch] = compute_vote_fractions(
                    distances,
                    neighbor_indices,
                    self.vote_table,
                    k,
                    weight_by_distance=by_distance,
                    tie_tolerance=TIE_TOLERANCE,
                    self_indices=selection[batch],
                )
        return fractions

    def iter_neighborhoods(
        self, queries: FloatArray, k: int
    ) -> Iterator[tuple[IndexArray, IndexArray, FloatArray]]:
        """Yield batches of (query indices, neighbor indices, multiplicity of each neighbor among the k).

        A large tie at the k-th distance is truncated; the canonical order makes the rest a random sample.
        """
        max_neighbors = 3 * k + self.n_classes
        for batch, distances, neighbor_indices in self.index.iter_neighbors_with_ties(queries, k):
            multiplicities = compute_neighbor_multiplicities(
                distances[:, :max_neighbors],
                neighbor_indices[:, :max_neighbors],
                self.vote_table,
                k,
                TIE_TOLERANCE,
            )
            n_used = np.count_nonzero(multiplicities.any(axis=0))
            yield batch, neighbor_indices[:, :n_used], multiplicities[:, :n_used]


def build_voter_index(
    X: FloatArray,
    codes: IndexArray,
    n_classes: int,
    *,
    weights: FloatArray | None = None,
    duplicate_counts: FloatArray | None = None,
    scale: str | None = None,
    metric: Any = "euclidean",
    metric_params: dict[str, Any] | None = None,
) -> tuple[VoterIndex, IndexArray]:
    """Return the voters, and the voter index of each row of `X` (-1 for rows of weight 0)."""
    check_option("scale", scale, SCALING_METHODS)
    rows = prepare_samples(X, weights)
    assert rows.inverse_indices is not None
    scaler = None if scale is None else fit_scaler(scale, rows.values, rows.weights)
    values = rows.values
    if scaler is not None:
        run_parallel_slices(_scale_in_place, len(values), 40 * values.shape[1], values, scaler)
    fitted_metric = fit_metric(metric, metric_params, values, rows.weights)
    voter_indices = rows.inverse_indices
    input_indices = rows.first_indices
    if len(rows) < len(X):
        has_weight = voter_indices >= 0
        keys, first_indices, voter_indices[has_weight] = np.unique(
            voter_indices[has_weight] * n_classes + codes[has_weight], return_index=True, return_inverse=True
        )
        values = values[keys // n_classes]
        input_indices = np.flatnonzero(has_weight)[first_indices]

    def sum_by_voter(amounts: FloatArray | None) -> FloatArray:
        return np.bincount(voter_indices + 1, amounts)[1:].astype(np.float64)

    counts = sum_by_voter(duplicate_counts)
    vote_weights = counts if weights is None else sum_by_voter(weights / weights.max())
    return VoterIndex(
        scaler,
        NeighborIndex(fitted_metric, values),
        codes[input_indices],
        counts,
        vote_weights,
        n_classes,
        input_indices,
    ), voter_indices


def _scale_in_place(start: int, stop: int, values: FloatArray, scaler: Scaler) -> None:
    """Scale `values[start:stop]` in cache-sized blocks, since a full copy costs more than the arithmetic."""
    block_size = max(1, _CELL_BATCH_SIZE // values.shape[1])
    for block_start in range(start, stop, block_size):
        block = values[block_start : min(block_start + block_size, stop)]
        block[:] = scaler.transform(block)


VOTER_INDEX_CODEC = s.record(
    VoterIndex,
    scaler=s.optional(SCALER_CODEC),
    index=build_neighbor_index_codec("rows"),
    classes=s.count("classes", low=2).with_attribute("n_classes"),
    labels=s.indices("rows", into="classes").with_attribute("class_codes"),
    copies=s.floats("rows", low=1, high=2**53).with_attribute("duplicate_counts"),
    weights=s.floats("rows", low=0, high=2**53).with_attribute("vote_weights"),
    positions=s.indices("rows", into="training rows").with_attribute("input_indices"),
)
