"""Prototype selection: Wilson editing removes noisy rows, and Hart condensing removes redundant ones."""

from typing import Any, Self

import numpy as np
from sklearn.utils import _safe_indexing, indexable

from inlier import _schema as s
from inlier._algorithms.neighbor_index import TIE_TOLERANCE
from inlier._core.compute import find_unique_rows
from inlier._utils.typing import Array, IndexArray
from inlier.classifiers.base import (
    SUPERVISED_FIELDS,
    SupervisedEstimator,
    check_n_neighbors,
    expand_classifier_docstring,
)
from inlier.classifiers.voters import VoterIndex


class Editor(SupervisedEstimator):
    """Base class of the resamplers. A subclass implements `_select_rows`."""

    @expand_classifier_docstring
    def fit(self, X: Any, y: Any) -> Self:
        """Select the rows to retain, and store their indices in `sample_indices_`.

        Parameters
        ----------
        $labeled_rows

        $fitted
        """
        with self._guard_fit():
            self.sample_indices_ = self._select_rows(*self._build_voters(*self._validate_training_data(X, y)))
        return self

    @expand_classifier_docstring
    def fit_resample(self, X: Any, y: Any) -> tuple[Any, Any]:
        """Select the rows to retain, and return them.

        Parameters
        ----------
        $labeled_rows

        Returns
        -------
        X_kept : array-like or data frame of shape (n_kept, n_features)
            The retained rows, unscaled, in input order and in the container type of `X`.
        y_kept : array-like of shape (n_kept,)
            Their labels.
        """
        indices = self.fit(X, y).sample_indices_
        X, y = indexable(X, y)
        return _safe_indexing(X, indices), _safe_indexing(y, indices)

    def _select_rows(self, voters: VoterIndex, voter_indices: IndexArray) -> IndexArray:
        """Return the indices of the retained rows. `voter_indices` maps each input row to its voter."""
        raise NotImplementedError


@expand_classifier_docstring
class WilsonEditing(Editor):
    """Remove the rows that leave-one-out k-NN misclassifies. A class that would vanish is retained in full.

    Parameters
    ----------
    n_neighbors : int, default=3
        The number of neighbors. Rows tied at the k-th distance all vote; the nearest row breaks a vote tie.
    spare_rarest : bool, default=False
        Retain every row of the smallest class, which otherwise loses the largest fraction.
    $metric
    $scale
    $n_jobs

    Attributes
    ----------
    $kept

    References
    ----------
    Wilson, "Asymptotic properties of nearest neighbor rules using edited data", IEEE Transactions on Systems,
    Man, and Cybernetics 2, 1972.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from inlier import WilsonEditing
    >>> X, y = load_iris(return_X_y=True)
    >>> rows, labels = WilsonEditing().fit_resample(X, y)
    >>> len(X), len(rows)
    (150, 144)
    """

    def __init__(
        self,
        n_neighbors: int = 3,
        *,
        spare_rarest: bool = False,
        metric: Any = "euclidean",
        metric_params: dict[str, Any] | None = None,
        scale: str | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.spare_rarest = spare_rarest
        self.metric = metric
        self.metric_params = metric_params
        self.scale = scale
        self.n_jobs = n_jobs

    def _select_rows(self, voters: VoterIndex, voter_indices: IndexArray) -> IndexArray:
        k = check_n_neighbors(self.n_neighbors, len(voter_indices) - 1)
        is_correct = (
            voters.compute_held_out_vote_fractions(np.arange(len(voters)), [k])[0].argmax(axis=1)
            == voters.class_codes
        )
        is_protected = np.bincount(voters.class_codes, is_correct) == 0
        if self.spare_rarest:
            is_protected[np.bincount(voters.class_codes, voters.duplicate_counts).argmin()] = True
        return np.flatnonzero((is_correct | is_protected[voters.class_codes])[voter_indices])


@expand_classifier_docstring
class HartCondensing(Editor):
    """Select a subset on which 1-NN classifies every training row correctly. Every class is retained.

    Duplicate rows with conflicting labels take the majority label. Rows are added in rounds: each retained
    row adds the nearest of the rows that it misclassifies.

    Parameters
    ----------
    $metric
    $scale
    $n_jobs

    Attributes
    ----------
    $kept

    References
    ----------
    Hart, "The condensed nearest neighbor rule", IEEE Transactions on Information Theory 14, 1968.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from inlier import HartCondensing
    >>> X, y = load_iris(return_X_y=True)
    >>> rows, labels = HartCondensing().fit_resample(X, y)
    >>> len(rows) < 30
    True
    """

    def __init__(
        self,
        *,
        metric: Any = "euclidean",
        metric_params: dict[str, Any] | None = None,
        scale: str | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.metric = metric
        self.metric_params = metric_params
        self.scale = scale
        self.n_jobs = n_jobs

    def _select_rows(self, voters: VoterIndex, voter_indices: IndexArray) -> IndexArray:
        is_candidate = _find_majority_voters(voters)
        added = _argmin_by_group(voters.class_codes, ~is_candidate)
        is_retained = np.zeros(len(voters), bool)
        # Distance to the nearest retained row of the same class, and to the nearest enemy (of another class).
        same_class_distances = np.full(len(voters), np.inf)
        enemy_distances = np.full(len(voters), np.inf)
        enemy_indices = np.zeros(len(voters), np.intp)
        while len(added):
            is_retained[added] = True
            is_candidate[added] = False
            candidates = np.flatnonzero(is_candidate)
            for batch, distances, neighbor_indices in voters.build_subset_index(
                added
            ).iter_neighbors_with_ties(voters.index.rows[candidates], 1):
                rows = candidates[batch]
                for distance, row in zip(distances.T, added[neighbor_indices.T], strict=True):
                    is_same_class = voters.class_codes[row] == voters.class_codes[rows]
                    same_class_distances[rows] = np.minimum(
                        same_class_distances[rows], np.where(is_same_class, distance, np.inf)
                    )
                    is_nearer_enemy = ~is_same_class & (distance < enemy_distances[rows])
                    enemy_distances[rows[is_nearer_enemy]] = distance[is_nearer_enemy]
                    enemy_indices[rows[is_nearer_enemy]] = row[is_nearer_enemy]
            # A tie counts as an error, so that the subset is consistent under any tie-breaking rule.
            misclassified = candidates[
                same_class_distances[candidates] * (1 + TIE_TOLERANCE) >= enemy_distances[candidates]
            ]
            added = misclassified[
                _argmin_by_group(enemy_indices[misclassified], enemy_distances[misclassified])
            ]
        return np.sort(voters.input_indices[is_retained])


def _find_majority_voters(voters: VoterIndex) -> Array:
    """Return a mask of the voters that have the majority label among those with identical features."""
    is_majority = np.zeros(len(voters), bool)
    is_majority[_argmin_by_group(find_unique_rows(voters.index.rows)[1], -voters.duplicate_counts)] = True
    return is_majority


def _argmin_by_group(groups: IndexArray, keys: Array) -> IndexArray:
    """Return the index of the first minimal key in each group. groups, keys : (n_samples,)."""
    order = np.lexsort((keys, groups))
    return np.asarray(order[np.diff(groups[order], prepend=-1) != 0])


for editor in WilsonEditing, HartCondensing:
    s.register_schema(editor, 1, SUPERVISED_FIELDS | {"sample_indices": s.indices("kept rows", into=None)})
