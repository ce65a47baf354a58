"""Classification by local linear reconstruction."""

from typing import Any, Self

import numpy as np

from inlier import _schema as s
from inlier._core.compute import compute_class_residuals, compute_reconstruction_weights
from inlier._data.validation import check_count, check_number, check_option
from inlier._utils.typing import FloatArray, IndexArray
from inlier.classifiers.base import (
    N_NEIGHBORS_CODEC,
    VOTING_FIELDS,
    NeighborVotingClassifier,
    expand_classifier_docstring,
)


@expand_classifier_docstring
class LLRKNNClassifier(NeighborVotingClassifier):
    """Reconstruct each row from its k nearest training rows, and predict the class that contributes most.

    The reconstruction weights sum to 1 and may be negative. They depend on the positions of the neighbors
    rather than on their number, so a minority class is not simply outvoted.

    Parameters
    ----------
    n_neighbors : int, default=20
        The number of neighbors, capped at the number of rows. Rows tied at the k-th distance count in part.
    rule : {"residual", "weight"}, default="residual"
        "residual" predicts the class whose partial reconstruction has the smallest residual, with
        probabilities proportional to 1 / residual. "weight" predicts the class with the largest total weight,
        with probabilities proportional to the positive totals.
    ridge : float, default=0.002
        Added to the diagonal of the local Gram matrix, as a fraction of its trace.
    scale : {"minmax", "standard", "robust"} or None, default="minmax"
        Feature scaling; the default is the published one. The residual rule depends on the origin.
    $n_jobs

    Attributes
    ----------
    $attributes
    n_neighbors_ : int
        The number of neighbors in use.

    References
    ----------
    Wen Haibiao, 2018: the k-nearest-neighbor classifier by local linear reconstruction (LLRKNN).

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from inlier import LLRKNNClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = LLRKNNClassifier().fit(X[::2], y[::2])
    >>> model.predict(X[[1, 51, 103]])
    array([0, 1, 2])
    """

    def __init__(
        self,
        n_neighbors: int = 20,
        *,
        rule: str = "residual",
        ridge: float = 0.002,
        scale: str | None = "minmax",
        n_jobs: int | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.rule = rule
        self.ridge = ridge
        self.scale = scale
        self.n_jobs = n_jobs

    @expand_classifier_docstring
    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit the scaler and index the training rows.

        Parameters
        ----------
        $labeled_rows
        $groups

        $fitted
        """
        k = check_count("n_neighbors", self.n_neighbors)
        check_option("rule", self.rule, ("residual", "weight"))
        check_number("ridge", self.ridge, 1e-12, brackets="[)")
        with self._guard_fit():
            self._fit_voters(X, y, None, groups, needs_folds=False)
        self.n_neighbors_ = min(k, len(self._class_codes))
        return self

    def _compute_probabilities(self, rows: FloatArray) -> FloatArray:
        voters = self.voters_
        queries = voters.scale_features(rows)
        probabilities = np.zeros((len(queries), voters.n_classes))
        for batch, neighbor_indices, multiplicities in voters.iter_neighborhoods(queries, self.n_neighbors_):
            codes = voters.class_codes[neighbor_indices]
            # A neighborhood of a single class needs no reconstruction.
            is_mixed = (codes != codes[:, :1]).any(axis=1)
            probabilities[batch, codes[:, 0]] = 1
            if is_mixed.any():
                support = self._compute_class_support(
                    queries[batch[is_mixed]], neighbor_indices[is_mixed], multiplicities[is_mixed]
                )
                probabilities[batch[is_mixed]] = support / support.sum(axis=1, keepdims=True)
        return probabilities

    def _compute_class_support(
        self, queries: FloatArray, neighbor_indices: IndexArray, multiplicities: FloatArray
    ) -> FloatArray:
        """Return unnormalized class probabilities, of shape (n_queries, n_classes).

        queries : (n_queries, n_features); neighbor_indices, multiplicities : (n_queries, n_neighbors)
        """
        rows = self.voters_.index.rows
        weights = compute_reconstruction_weights(queries, rows, neighbor_indices, self.ridge, multiplicities)[
            0
        ]
        totals, residuals = compute_class_residuals(
            queries, rows, neighbor_indices, weights, self.voters_.vote_table
        )
        if self.rule == "weight":
            return np.maximum(totals, 0)
        # At the origin every class has a zero residual, so the total weights break the tie.
        residuals += 1e-200 * (np.abs(1 - totals) + 1e-16)
        return np.asarray(residuals.min(axis=1, keepdims=True) / residuals)


s.register_schema(
    LLRKNNClassifier,
    1,
    VOTING_FIELDS | {"n_neighbors": N_NEIGHBORS_CODEC},
    settings={
        "rule": s.option("residual", "weight"),
        "ridge": s.plain.with_constraint(lambda ridge: check_number("ridge", ridge, 0), "be above 0"),
    },
)
