"""The random subspace method for k-nearest-neighbor classifiers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.utils import check_random_state

from inlier import _schema as s
from inlier._data.frames import compute_canonical_column_order
from inlier._data.validation import check_count, check_number, check_option
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.typing import FloatArray, IndexArray
from inlier.classifiers.base import (
    VOTE_WEIGHTING_CODEC,
    VOTING_FIELDS,
    NeighborVotingClassifier,
    check_n_neighbors,
    expand_classifier_docstring,
)
from inlier.classifiers.labels import select_balanced_sample
from inlier.classifiers.voters import TrainTestSplits, VoterIndex, build_voter_index

_MAX_VALIDATION_ROWS = 5000
_N_COMPETENCE_NEIGHBORS = 15
_WEIGHT_EXPONENT = 4  # Member accuracies are close together; this exponent separates their weights.


@exclude_caches_from_pickle
@dataclass(frozen=True)
class Committee:
    """The k-NN members. They are rebuilt from `voters`, so a model file stores the rows only once."""

    voters: VoterIndex
    subspaces: IndexArray
    metric: Any
    metric_params: dict[str, Any] | None
    k: int
    by_distance: bool

    @cached_property
    def members(self) -> list[tuple[VoterIndex, IndexArray]]:
        """For each member, its voters and the mapping from `self.voters` to them."""
        voters = self.voters
        return [
            build_voter_index(
                voters.index.rows.take(subspace, axis=1),
                voters.class_codes,
                voters.n_classes,
                weights=voters.vote_weights,
                duplicate_counts=voters.duplicate_counts,
                metric=self.metric,
                metric_params=self.metric_params,
            )
            for subspace in self.subspaces
        ]

    def with_incremental_search(self) -> Committee:
        committee = replace(self)
        vars(committee)["members"] = [
            (member.with_incremental_search(), voter_indices) for member, voter_indices in self.members
        ]
        return committee

    def iter_vote_fractions(self, queries: FloatArray) -> Iterator[FloatArray]:
        """Yield each member's vote fractions for the scaled `queries`."""
        for (member, _), subspace in zip(self.members, self.subspaces, strict=True):
            yield member.compute_vote_fractions(queries.take(subspace, axis=1), self.k, self.by_distance)

    def compute_accuracies(self, sample: IndexArray, splits: TrainTestSplits | None) -> FloatArray:
        """Return the held-out vote fraction of the true class, of shape (len(sample), n_members)."""
        accuracies = np.empty((len(sample), len(self.members)))
        for column, (member, voter_indices) in enumerate(self.members):
            member_indices, inverse_indices = np.unique(voter_indices[sample], return_inverse=True)
            fractions = member.compute_held_out_vote_fractions(member_indices, [self.k], self.by_distance)[0]
            accuracies[:, column] = fractions[inverse_indices, self.voters.class_codes[sample]]
        for fold_voters, is_held_out in self.voters.iter_folds(splits, sample):
            votes = replace(self, voters=fold_voters).iter_vote_fractions(
                self.voters.index.rows[sample[is_held_out]]
            )
            true_class_index = np.arange(is_held_out.sum()), self.voters.class_codes[sample[is_held_out]]
            accuracies[is_held_out] = np.column_stack([fractions[true_class_index] for fractions in votes])
        return accuracies


@expand_classifier_docstring
class SubspaceKNNClassifier(NeighborVotingClassifier):
    """Average the vote fractions of k-nearest-neighbor classifiers on random feature subsets.

    Parameters
    ----------
    n_neighbors : int, default=5
        The number of neighbors of each member.
    n_estimators : int, default=10
        The number of members.
    max_features : int or float, default=0.7
        The number of features per member, or their fraction (rounded up).
    voting : {"equal", "static", "dynamic"}, default="static"
        "static" weights each member by its held-out balanced accuracy, and "dynamic" by its held-out accuracy
        on the 15 training rows nearest to the query.
    $weights
    $metric
    $class_weight
    $scale
    random_state : int, RandomState or None, default=0
        The seed of the feature subsets.
    $n_jobs

    Attributes
    ----------
    $attributes
    subspaces_ : ndarray of shape (n_estimators, n_features_seen)
        The column indices of each member.
    member_weights_ : ndarray of shape (n_estimators,)
        The members' weights, which sum to 1. They are equal unless `voting` is "static".

    References
    ----------
    Ho, "Nearest neighbors in random subspaces", Advances in Pattern Recognition, 1998.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from inlier import SubspaceKNNClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = SubspaceKNNClassifier().fit(X[::2], y[::2])
    >>> model.predict(X[[1, 51, 103]])
    array([0, 1, 2])
    """

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        n_estimators: int = 10,
        max_features: float = 0.7,
        voting: str = "static",
        weights: str = "uniform",
        metric: Any = "euclidean",
        metric_params: dict[str, Any] | None = None,
        class_weight: Any = None,
        scale: str | None = None,
        random_state: Any = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.n_estimators = n_estimators
        self.max_features = max_features
        self.voting = voting
        self.weights = weights
        self.metric = metric
        self.metric_params = metric_params
        self.class_weight = class_weight
        self.scale = scale
        self.random_state = random_state
        self.n_jobs = n_jobs

    @expand_classifier_docstring
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Index the training rows, draw the feature subsets and weight the members.

        Parameters
        ----------
        $labeled_rows
        $vote_weight
        $groups

        $fitted
        """
        check_option("voting", self.voting, ("equal", "static", "dynamic"))
        check_option("weights", self.weights, ("uniform", "distance"))
        with self._guard_fit():
            splits = self._fit_voters(X, y, sample_weight, groups, needs_folds=self.voting != "equal")
            voters = self.voters_
            order = compute_canonical_column_order(voters.index.rows)
            self.subspaces_ = np.sort(order[self._draw_subspaces(len(order))])
            committee = self._build_committee()
            self.member_weights_ = np.full(len(committee.members), 1 / len(self.subspaces_))
            self.row_accuracies_ = (
                committee.compute_accuracies(np.arange(len(voters)), splits)
                if self.voting == "dynamic"
                else None
            )
            if self.voting == "static":
                sample = select_balanced_sample(voters.class_codes, _MAX_VALIDATION_ROWS)
                codes = voters.class_codes[sample]
                duplicate_counts = voters.duplicate_counts[sample]
                balanced_weights = duplicate_counts / np.bincount(codes, duplicate_counts)[codes]
                self.member_weights_ = _compute_member_weights(
                    np.average(committee.compute_accuracies(sample, splits), 0, balanced_weights)
                )
        return self

    def _build_committee(self) -> Committee:
        k = check_n_neighbors(self.n_neighbors, self.voters_.duplicate_counts.sum())
        self._committee = Committee(
            self.voters_, self.subspaces_, self.metric, self.metric_params, k, self.weights == "distance"
        )
        return self._committee

    def _with_incremental_search(self) -> Self:
        model = super()._with_incremental_search()
        model._committee = self._committee.with_incremental_search()
        return model

    def _draw_subspaces(self, n_features: int) -> IndexArray:
        """Draw subsets that favor the least used features, so that every feature is covered."""
        if isinstance(self.max_features, Integral):
            subspace_size = check_count("max_features", self.max_features)
            if subspace_size > n_features:
                raise ValueError(
                    f"max_features is {subspace_size}; expected at most n_features={n_features}."
                )
        else:
            fraction = check_number("max_features", self.max_features, 0, 1, brackets="(]")
            subspace_size = max(1, int(np.ceil(fraction * n_features - 1e-9)))
        rng = check_random_state(self.random_state)
        usage_counts = np.zeros(n_features)
        subspaces = np.empty((check_count("n_estimators", self.n_estimators), subspace_size), np.intp)
        for subspace in subspaces:
            subspace[:] = np.argsort(usage_counts + 2 * rng.uniform(size=n_features))[:subspace_size]
            usage_counts[subspace] += 1
        return subspaces

    def _compute_probabilities(self, rows: FloatArray) -> FloatArray:
        voters = self.voters_
        queries = voters.scale_features(rows)
        weights = np.tile(self.member_weights_, (len(queries), 1))
        if self.row_accuracies_ is not None:
            for batch, neighbor_indices, multiplicities in voters.iter_neighborhoods(
                queries, _N_COMPETENCE_NEIGHBORS
            ):
                accuracies = sum(
                    self.row_accuracies_[row] * multiplicity[:, None]
                    for row, multiplicity in zip(neighbor_indices.T, multiplicities.T, strict=True)
                )
                weights[batch] = _compute_member_weights(
                    accuracies / multiplicities.sum(axis=1, keepdims=True)
                )
        probabilities = np.zeros((len(queries), voters.n_classes))
        for weight, fractions in zip(weights.T, self._committee.iter_vote_fractions(queries), strict=True):
            probabilities += weight[:, None] * fractions
        return np.asarray(probabilities / probabilities.sum(axis=1, keepdims=True))


def _compute_member_weights(accuracies: FloatArray) -> FloatArray:
    """Convert accuracies of shape (..., n_members) to weights that sum to 1 along the last axis."""
    weights = (accuracies + 0.01) ** _WEIGHT_EXPONENT
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


s.register_schema(
    SubspaceKNNClassifier,
    1,
    VOTING_FIELDS
    | {
        "subspaces": s.indices("members", "features seen", into="features"),
        "member_weights": s.floats("members", above=0, high=1),
        "row_accuracies": s.optional(s.floats("rows", "members", low=0, high=1 + 1e-9)),
        "neighbours_to_judge": s.constant(_N_COMPETENCE_NEIGHBORS),
        "sharpness": s.constant(_WEIGHT_EXPONENT),
    },
    settings={"weights": VOTE_WEIGHTING_CODEC},
    post_load=SubspaceKNNClassifier._build_committee,
)
