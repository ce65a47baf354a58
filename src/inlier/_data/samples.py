"""Deduplicated, weighted training samples in canonical order; subsampling; and the warm-start cache."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from inlier._core.compute import find_unique_rows, take_rows
from inlier._data.frames import compute_canonical_column_order
from inlier._data.validation import check_count
from inlier._utils.typing import Array, FloatArray, IndexArray


@dataclass(frozen=True)
class WeightedSamples:
    """Distinct rows in pseudorandom order, so any slice such as `values[:m]` is a uniform subsample."""

    values: FloatArray  # (n_samples, n_features)
    weights: FloatArray  # positive, with sum 1
    first_indices: IndexArray  # each row's first occurrence in the input
    inverse_indices: IndexArray | None  # index of each input row, or -1 for weight 0; None in a fold
    input_count: int  # input rows with positive weight; unchanged in a fold
    unique_count: int  # distinct rows among those; unchanged in a fold, so defaults scale with it
    anomalies: FloatArray | None = None

    def __len__(self) -> int:
        return len(self.values)

    @property
    def duplicate_counts(self) -> FloatArray:
        """The weights as multiples of their 10% quantile, with a minimum of 1."""
        if self.weights.min() == self.weights.max():
            return np.ones(len(self))
        unit = float(np.partition(self.weights, len(self) // 10)[len(self) // 10])
        return np.maximum(np.round(self.weights / unit, 9), 1)

    def take(self, indices: IndexArray) -> WeightedSamples:
        """Select a fold or subsample, and renormalize its weights."""
        weights = self.weights[indices]
        values = self.values[indices]
        first = self.first_indices[indices]
        return WeightedSamples(
            values, weights / weights.sum(), first, None, self.input_count, self.unique_count, self.anomalies
        )

    def expand_to_input_rows(self, values: FloatArray, fill: float = np.nan) -> FloatArray:
        """Map one value per distinct row to the input rows. Rows of weight 0 get `fill`."""
        assert self.inverse_indices is not None
        return np.append(values, fill)[self.inverse_indices]


def prepare_samples(
    X: FloatArray, sample_weight: FloatArray | None = None, names: Array | None = None
) -> WeightedSamples:
    """Drop rows of weight 0, merge duplicates and sort canonically. The result shares no memory with X.

    `names` break ties between columns whose values do not determine their order.
    """
    if sample_weight is not None and not sample_weight.all():
        weighted_indices = np.flatnonzero(sample_weight)
        rows = prepare_samples(X[weighted_indices], sample_weight[weighted_indices], names)
        inverse = np.full(len(X), -1)
        inverse[weighted_indices] = rows.inverse_indices
        return replace(rows, first_indices=weighted_indices[rows.first_indices], inverse_indices=inverse)
    # Row order determines folds and subsamples, so it must be invariant to column order and duplicates.
    first, inverse = find_unique_rows(X, columns := compute_canonical_column_order(X, names))
    if (
        len(first) < len(X)
        and ((unique_columns := compute_canonical_column_order(take_rows(X, first), names)) != columns).any()
    ):
        order, unique_inverse = find_unique_rows(take_rows(X, first), unique_columns)
        first = first[order]
        inverse = unique_inverse[inverse]
    totals = np.bincount(inverse, None if sample_weight is None else sample_weight / sample_weight.max())
    return WeightedSamples(take_rows(X, first), totals / totals.sum(), first, inverse, len(X), len(first))


def resolve_size_limit(name: str, value: Any, auto_size: int, total: int, min_size: int = 2) -> int:
    """Resolve the parameter `name`, which is "auto", None (no limit) or an integer, to at most `total`."""
    if value is None:
        return total
    return min(
        total,
        auto_size if value == "auto" else check_count(f'{name}, if not "auto" or None,', value, min_size),
    )


def draw_priority_sample(weights: FloatArray, size: int) -> tuple[IndexArray, FloatArray]:
    """Return the sorted indices of at most `size` prepared rows, and weights that represent all rows.

    This is priority sampling with a row's index as its random number. Rows of high weight are always
    selected, and among equal weights the first rows are.
    """
    if size >= len(weights):
        return np.arange(len(weights)), weights
    priorities = weights * (len(weights) / np.arange(1, len(weights) + 1))
    order = np.argpartition(-priorities, size)
    indices = np.sort(order[:size])
    adjusted = np.maximum(weights[indices], priorities[order[size]])
    return indices, adjusted / adjusted.sum()


def subsample_rows(rows: WeightedSamples, size: int) -> tuple[IndexArray, FloatArray, FloatArray]:
    """Return the indices, values and weights of a priority sample of `size` rows."""
    sample, weights = draw_priority_sample(rows.weights, size)
    return sample, rows.values[sample], weights


def make_batch_slices(row_count: int, column_count: int) -> list[slice]:
    """Split `row_count` rows into batches of about a million elements, given `column_count`."""
    batch_size = max(64, 1_000_000 // max(column_count, 1))
    return [slice(start, start + batch_size) for start in range(0, row_count, batch_size)]


def sum_weights_by_label(labels: IndexArray, weights: FloatArray, length: int = 0) -> FloatArray:
    """Return the sum of `weights` for each label, in an array of at least `length` entries."""
    return np.asarray(np.bincount(labels, weights, length), np.float64)


def get_complement_indices(total: int, indices: IndexArray) -> IndexArray:
    """Return the indices in `range(total)` that are not in `indices`."""
    is_other = np.ones(total, np.bool_)
    is_other[indices] = False
    return is_other.nonzero()[0]


@dataclass(frozen=True)
class WarmStartCache:
    """Results and solutions shared by successive fits on the same rows, as in a grid. Not thread-safe."""

    enabled: bool = True
    results: dict[Callable[..., Any], tuple[tuple[Any, ...], Any]] = field(default_factory=dict)
    solutions: dict[Callable[..., Any], Any] = field(default_factory=dict)

    def get_or_compute[*Arguments, Result](
        self, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """Return `function(*arguments)`, reusing the last result if the arguments are unchanged.

        Numbers and strings are compared by value, and other arguments by identity.
        """
        if not self.enabled:
            return function(*arguments)
        if function not in self.results or not all(
            map(_is_same_argument, self.results[function][0], arguments, strict=True)
        ):
            self.results[function] = arguments, function(*arguments)
        result: Result = self.results[function][1]
        return result

    def resume_solver[*Arguments, Solution](
        self, solver: Callable[[Solution | None, *Arguments], Solution], *arguments: *Arguments
    ) -> Solution:
        """Return `solver(start, *arguments)`, where `start` is the solver's last solution, or None."""
        solution = solver(self.solutions.get(solver), *arguments)
        if self.enabled:
            self.solutions[solver] = solution
        return solution


COLD_START = WarmStartCache(enabled=False)


def _is_same_argument(first: Any, second: Any) -> bool:
    return first is second or (
        type(first) is type(second) and isinstance(first, str | int | float) and first == second
    )
