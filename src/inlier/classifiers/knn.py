"""The k-nearest-neighbor classifier."""

from typing import Any, Self

import numpy as np

from inlier import _schema as s
from inlier._data.validation import check_option
from inlier._utils.parallel import limit_threads
from inlier._utils.typing import Array, FloatArray
from inlier.classifiers.base import (
    N_NEIGHBORS_CODEC,
    VOTE_WEIGHTING_CODEC,
    VOTING_FIELDS,
    NeighborVotingClassifier,
    check_n_neighbors,
    expand_classifier_docstring,
)
from inlier.classifiers.labels import compute_poststratification_weights, select_balanced_sample
from inlier.classifiers.voters import TrainTestSplits, VoterIndex

_N_NEIGHBORS_GRID = (1, 3, 5, 7, 9, 11, 15, 21, 31)
_MAX_VALIDATION_ROWS = 5000


@expand_classifier_docstring
class KNNClassifier(NeighborVotingClassifier):
    """Classify by a vote of the k nearest training rows.

    The result does not depend on row order: rows tied at the k-th distance all vote, and a vote tie goes to
    the class with the nearest row, then to the first class.

    Parameters
    ----------
    n_neighbors : int or "auto", default=5
        The number of neighbors k. "auto" selects the k with the best held-out macro F1, among the values at
        which the smallest class can still win a vote.
    $weights
    $metric
    $class_weight
    $scale
    $n_jobs

    Attributes
    ----------
    $attributes
    n_neighbors_ : int
        The number of neighbors in use.

    References
    ----------
    Cover and Hart, "Nearest neighbor pattern classification", IEEE Transactions on Information Theory 13,
    1967.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from inlier import KNNClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = KNNClassifier("auto", scale="standard").fit(X[::2], y[::2])
    >>> model.predict(X[[1, 51, 103]])
    array([0, 1, 2])
    """

    def __init__(
        self,
        n_neighbors: int | str = 5,
        *,
        weights: str = "uniform",
        metric: Any = "euclidean",
        metric_params: dict[str, Any] | None = None,
        class_weight: Any = None,
        scale: str | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.metric = metric
        self.metric_params = metric_params
        self.class_weight = class_weight
        self.scale = scale
        self.n_jobs = n_jobs

    @expand_classifier_docstring
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Index the training rows, and select k if `n_neighbors` is "auto".

        Parameters
        ----------
        $labeled_rows
        $vote_weight
        $groups

        $fitted
        """
        check_option("weights", self.weights, ("uniform", "distance"))
        with self._guard_fit():
            splits = self._fit_voters(X, y, sample_weight, groups, needs_folds=self.n_neighbors == "auto")
            if self.n_neighbors == "auto":
                self.n_neighbors_ = self._select_n_neighbors(self.voters_, splits)
            else:
                self.n_neighbors_ = check_n_neighbors(self.n_neighbors, self.voters_.duplicate_counts.sum())
        return self

    def _select_n_neighbors(self, voters: VoterIndex, splits: TrainTestSplits | None) -> int:
        """Return the k with the best macro F1, by leave-one-out or, for dependent rows, on `splits`."""
        class_counts = np.bincount(voters.class_codes, voters.duplicate_counts)
        max_k = (
            2 * class_counts[class_counts > 0].min() - 1
            if self.class_weight is None
            else class_counts.sum() - 1
        )
        candidates = [k for k in _N_NEIGHBORS_GRID if k <= max(max_k, 1)]
        sample = select_balanced_sample(voters.class_codes, _MAX_VALIDATION_ROWS)
        true_codes = voters.class_codes[sample]
        weights = compute_poststratification_weights(voters.class_codes, voters.duplicate_counts, sample)

        def compute_f1_sum(fractions: FloatArray) -> float:
            n_classes = len(class_counts)
            predicted = fractions.argmax(axis=1)
            true_positives = np.bincount(true_codes, weights * (predicted == true_codes), n_classes)
            predicted_counts = np.bincount(predicted, weights, n_classes)[:n_classes]
            return float((2 * true_positives / np.maximum(class_counts + predicted_counts, 1)).sum())

        by_distance = self.weights == "distance"
        vote_fractions = voters.compute_held_out_vote_fractions(sample, candidates, by_distance)
        for fold_voters, is_held_out in voters.iter_folds(splits, sample):
            vote_fractions[:, is_held_out] = [
                fold_voters.compute_vote_fractions(voters.index.rows[sample[is_held_out]], k, by_distance)
                for k in candidates
            ]
        return candidates[int(np.argmax(list(map(compute_f1_sum, vote_fractions))))]

    def _compute_probabilities(self, rows: FloatArray) -> FloatArray:
        return self.voters_.compute_vote_fractions(
            self.voters_.scale_features(rows), self.n_neighbors_, self.weights == "distance"
        )

    @expand_classifier_docstring
    def rank_classes(self, X: Any) -> Array:
        """Rank the classes by the distance from each row to their nearest training row.

        Parameters
        ----------
        $rows

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The class labels for each row, nearest first.
        """
        with limit_threads(self.n_jobs):
            rows = self._validate_features(X, reset=False)
            queries = self.voters_.scale_features(rows)
            distances = np.full((len(queries), len(self.classes_)), np.inf)
            for code, index in self.voters_.class_searchers.items():
                distances[:, code] = index.find_neighbors(queries, 1)[0][:, 0]
        return self.classes_[distances.argsort(axis=1, kind="stable")]


s.register_schema(
    KNNClassifier,
    1,
    VOTING_FIELDS | {"n_neighbors": N_NEIGHBORS_CODEC},
    settings={"weights": VOTE_WEIGHTING_CODEC},
)
