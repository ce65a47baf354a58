"""Exact nearest-neighbor search as a scikit-learn estimator."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator

from inlier import _schema as s
from inlier._algorithms.neighbor_index import (
    METRIC_DOC,
    NeighborIndex,
    drop_self_neighbors,
    fit_metric,
    supports_missing_values,
)
from inlier._algorithms.schema import build_neighbor_index_codec
from inlier._core.compute import find_unique_rows, may_have_duplicate_rows, take_rows
from inlier._data.validation import check_count, check_fitted, check_rows
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.docstrings import N_JOBS_DOC, substitute_docstring
from inlier._utils.parallel import limit_threads
from inlier._utils.typing import FloatArray, IndexArray


@exclude_caches_from_pickle
@dataclass(frozen=True)
class DuplicateRowMap:
    """Maps indices of unique rows back to indices of training rows."""

    inverse_indices: IndexArray

    @cached_property
    def _groups(self) -> tuple[IndexArray, IndexArray, IndexArray]:
        """The training indices grouped by unique row, and each group's size and start."""
        counts = np.bincount(self.inverse_indices)
        grouped_indices = (
            self.inverse_indices * len(self.inverse_indices) + np.arange(len(self.inverse_indices))
        ).argsort()
        return grouped_indices, counts, counts.cumsum() - counts

    def expand_neighbors(
        self, distances: FloatArray, unique_indices: IndexArray, k: int
    ) -> tuple[FloatArray, IndexArray]:
        """Expand the (n_queries, n_neighbors) result on unique rows to the first `k` training rows."""
        grouped_indices, counts, starts = self._groups
        repeat_counts = np.diff(
            np.minimum(counts[unique_indices].cumsum(axis=1), k), axis=1, prepend=0
        ).ravel()
        positions = np.repeat(
            starts[unique_indices.ravel()] - (repeat_counts.cumsum() - repeat_counts), repeat_counts
        ) + np.arange(len(unique_indices) * k)
        return np.repeat(distances.ravel(), repeat_counts).reshape(-1, k), grouped_indices[positions].reshape(
            -1, k
        )


@substitute_docstring(metric=METRIC_DOC, n_jobs=N_JOBS_DOC)
class NearestNeighbors(BaseEstimator):  # type: ignore[misc]
    """Exact nearest-neighbor search, with distances computed in float64.

    Parameters
    ----------
    n_neighbors : int, default=5
        Default number of neighbors for `kneighbors`.
    $metric
    $n_jobs

    Attributes
    ----------
    n_samples_fit_ : int
        The number of training rows.
    n_features_in_ : int
        The number of columns seen in `fit`.

    Examples
    --------
    >>> from inlier import NearestNeighbors
    >>> search = NearestNeighbors(n_neighbors=2).fit([[0.0], [3.0], [10.0]])
    >>> distances, positions = search.kneighbors([[2.0]])
    >>> distances.tolist(), positions.tolist()
    ([[1.0, 2.0]], [[1, 0]])
    """

    def __init__(
        self,
        n_neighbors: int = 5,
        metric: Any = "euclidean",
        *,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.metric = metric
        self.metric_params = metric_params
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any = None) -> Self:
        """Index the rows.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Training rows to search.
        y : None
            Ignored.

        Returns
        -------
        NearestNeighbors
            This estimator.
        """
        check_count("n_neighbors", self.n_neighbors)
        with limit_threads(self.n_jobs):
            values = check_rows(self, X, reset=True, allow_missing=supports_missing_values(self.metric))
            first_indices = inverse = np.arange(len(values))
            if may_have_duplicate_rows(values):
                first_indices, inverse = find_unique_rows(values)
            weights = np.full(len(values), 1 / len(values))
            metric = fit_metric(self.metric, self.metric_params, values, weights)
            # Duplicates are removed because the search computes exact distances to all tied rows.
            self.copies_ = DuplicateRowMap(inverse) if len(first_indices) < len(values) else None
            if self.copies_:
                values = take_rows(values, first_indices)
            elif getattr(X, "dtype", None) != np.float32:  # float32 input was copied by the conversion
                values = take_rows(values, np.arange(len(values)))
        self.index_ = NeighborIndex(metric, values)
        self.n_samples_fit_ = len(inverse)
        return self

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """Find the nearest training rows of each query, sorted by distance.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features), default=None
            Queries. If None, the training rows are the queries, and self-matches are excluded.
        n_neighbors : int, default=None
            Number of neighbors. If None, the constructor's `n_neighbors` is used.
        return_distance : bool, default=True
            Whether to return the distances too.

        Returns
        -------
        distances : ndarray of shape (n_queries, n_neighbors)
            Only with `return_distance`.
        positions : ndarray of shape (n_queries, n_neighbors)
            Indices of the neighbors in the training data.
        """
        check_fitted(self)
        k = check_count("n_neighbors", self.n_neighbors if n_neighbors is None else n_neighbors)
        search_k = k + (X is None)
        if search_k > self.n_samples_fit_:
            raise ValueError(
                f"n_neighbors is {k}, but only {self.n_samples_fit_ - (X is None)} rows can be neighbors."
            )
        index = self.index_
        duplicates = self.copies_
        allow_missing = supports_missing_values(self.metric)
        queries = index.rows if X is None else check_rows(self, X, reset=False, allow_missing=allow_missing)
        with limit_threads(self.n_jobs):
            distances, neighbors = index.find_neighbors(queries, min(search_k, len(index.rows)))
        if duplicates:
            distances, neighbors = duplicates.expand_neighbors(distances, neighbors, search_k)
        if X is None:
            unique_indices = duplicates.inverse_indices if duplicates else slice(None)
            distances, neighbors = drop_self_neighbors(
                distances[unique_indices], neighbors[unique_indices], np.arange(self.n_samples_fit_)
            )
        return (distances, neighbors) if return_distance else neighbors

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = supports_missing_values(self.metric)
        return tags


def _check_duplicate_map(search: NearestNeighbors) -> None:
    n_unique = len(search.index_.rows)
    inverse = search.copies_.inverse_indices if search.copies_ else np.arange(n_unique)
    if len(inverse) != search.n_samples_fit_ or not np.bincount(inverse, minlength=n_unique).all():
        raise ValueError(
            f"copies must map {search.n_samples_fit_} training rows onto all {n_unique} distinct rows; "
            f"got {len(inverse)} indices with {len(np.unique(inverse))} distinct values"
        )


s.register_schema(
    NearestNeighbors,
    1,
    s.input_feature_fields("features")
    | {
        "n_samples_fit": s.count("rows"),
        "index": build_neighbor_index_codec("distinct rows"),
        "copies": s.optional(
            s.indices("rows", into="distinct rows").with_conversion(
                lambda c: c.inverse_indices, DuplicateRowMap
            )
        ),
    },
    post_load=_check_duplicate_map,
)
