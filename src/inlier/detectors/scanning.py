"""Unsupervised outlier ranking of the rows of one table."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.base import clone

from inlier._algorithms.neighbor_index import drop_self_neighbors
from inlier._data.samples import prepare_samples
from inlier._utils.parallel import limit_threads
from inlier._utils.typing import FloatArray, IndexArray
from inlier.calibration.distribution import fit_score_distribution
from inlier.detectors.auto.contamination import is_frequent_duplicate
from inlier.detectors.auto.detector import AutoDetector
from inlier.detectors.auto.scorer import AutoScorer
from inlier.detectors.auto.semi_supervised import SemiSupervisedScorer
from inlier.detectors.base import Detector
from inlier.detectors.llr import LocalResidualScorer
from inlier.detectors.neighbor_base import NeighborDetector

# With a fixed `contamination`: an upper bound on that of typical tables.
_DEFAULT_TRIM = 0.2


@dataclass(frozen=True)
class Scan:
    """The result of `scan`.

    Parameters
    ----------
    scores : ndarray of shape (n_samples,)
        Each row's score with the row and its duplicates held out; higher is more normal.
    p_values : ndarray of shape (n_samples,)
        The fraction of the table's rows expected to score no higher.
    order : ndarray of shape (n_samples,)
        The row indices, most anomalous first.
    detector : Detector
        The detector fitted to the table.
    _features : ndarray of shape (n_samples, n_features)
        The validated input rows.

    Examples
    --------
    >>> import inlier
    >>> result = inlier.scan([[1, 10], [2, 11], [3, 10], [2, 12], [1, 12], [2, 90], [3, 11]])
    >>> result.explain(result.order[0]).argmax(axis=1)
    array([1])
    """

    scores: FloatArray
    p_values: FloatArray
    order: IndexArray
    detector: Detector
    _features: FloatArray = field(repr=False)

    def explain(self, rows: Any = None) -> FloatArray:
        """Compute each feature's contribution to the anomaly score of the selected rows.

        Parameters
        ----------
        rows : int or array-like of int, default=None
            The row indices; all rows by default.

        Returns
        -------
        ndarray of shape (n_rows, n_features)
            Contributions; a larger entry means that the value is more anomalous.
        """
        model = self.detector
        row_indices = self._resolve_row_indices(rows)
        scorer = model.scorer_
        Z = model._scale_features(self._features[row_indices])
        with limit_threads(model.n_jobs):
            if isinstance(scorer, AutoScorer | SemiSupervisedScorer | LocalResidualScorer):
                contributions: FloatArray = scorer.explain_held_out(
                    Z, self._map_to_neighbor_index(row_indices)
                )
            else:
                contributions = scorer.explain(Z)
        return model._sum_by_column(contributions) if isinstance(model, AutoDetector) else contributions

    def nearest_rows(self, rows: Any = None, count: int = 3) -> tuple[FloatArray, IndexArray]:
        """Find each selected row's nearest training rows, excluding the row itself.

        Parameters
        ----------
        rows : int or array-like of int, default=None
            The row indices; all rows by default.
        count : int, default=3
            The number of neighbors.

        Returns
        -------
        distances : ndarray of shape (n_rows, count)
            Between scaled rows, nearest first.
        positions : ndarray of shape (n_rows, count)
            The indices of those rows in the table.
        """
        model = self.detector
        row_indices = self._resolve_row_indices(rows)
        if not isinstance(model, NeighborDetector):
            raise ValueError(
                f"nearest_rows requires stored training rows, but {type(model).__name__} keeps no rows."
            )
        self_indices = model.history_.first_indices[model.history_.inverse_indices[row_indices]]
        return drop_self_neighbors(
            *model._find_nearest_rows(self._features[row_indices], count + 1), self_indices
        )

    def _resolve_row_indices(self, rows: Any) -> IndexArray:
        return np.atleast_1d(np.arange(len(self.scores))[slice(None) if rows is None else rows])

    def _map_to_neighbor_index(self, row_indices: IndexArray) -> IndexArray:
        """Map table indices to indices in the detector's neighbor index; -1 for excluded rows."""
        model = self.detector
        assert isinstance(model, NeighborDetector)
        inverse = model.history_.inverse_indices
        indexed = model._get_indexed_rows()
        index_map = np.full(len(model.history_.first_indices), -1)
        index_map[inverse[indexed]] = np.arange(len(indexed))
        return index_map[inverse[row_indices]]


def scan(X: Any, detector: Detector | None = None) -> Scan:
    """Score each row of a table against the others.

    An `AutoDetector` with neither `trim` nor `contamination` gets `contamination="auto"`, so that clustered
    anomalies are detected too; with only a fixed `contamination`, it gets `trim=0.2`. A row whose duplicates
    make up over 8% of the table is normal.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features)
        The table, as the detector's `fit` takes it.
    detector : Detector, default=None
        A detector to use instead of `AutoDetector()`; a copy of it is fitted.

    Returns
    -------
    Scan
        The scores, their order, and explanations on request.

    Examples
    --------
    >>> import inlier
    >>> int(inlier.scan([[1, 10], [2, 11], [3, 10], [2, 12], [1, 12], [2, 90], [3, 11]]).order[0])
    5
    """
    model = AutoDetector() if detector is None else clone(detector)
    if isinstance(model, AutoDetector) and not model.trim and not model._estimates_contamination:
        model.set_params(**{"trim": _DEFAULT_TRIM} if model.contamination else {"contamination": "auto"})
    # Block-wise folds would make each class of a table that is sorted by class appear anomalous.
    scores = model._fit(X, None, None, independent=True).training_scores_.copy()
    features = model._validate_features(X, reset=False).copy()
    rows = prepare_samples(features)
    is_frequent = is_frequent_duplicate(rows)[rows.inverse_indices]
    if is_frequent.any():
        scores[is_frequent] = model.scorer_.score(model._scale_features(features[is_frequent]))
    p_values = fit_score_distribution(
        scores, np.ones(len(scores)), model.scorer_.score_floor
    ).compute_p_values(scores)
    return Scan(scores, p_values, scores.argsort(kind="stable"), model, features)
