"""The default detector."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from inlier._algorithms.neighbor_index import NeighborIndex
from inlier._data.indexing import find_labeled_anomalies
from inlier._data.samples import draw_priority_sample
from inlier._data.validation import check_fitted
from inlier._utils.parallel import limit_threads
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.detectors.auto.fitting import AutoDetectorCore, has_rows
from inlier.detectors.auto.minor_modes import MIN_MODE_FRACTION
from inlier.detectors.auto.scorer import AutoScorer
from inlier.detectors.auto.semi_supervised import SemiSupervisedScorer
from inlier.detectors.docstrings import expand_detector_docstring, expand_method_docstring
from inlier.detectors.fitting import FULL_FIT

_MIN_CLUSTER_SIZE = 5
# Small clusters arise by chance in large tables, so the required size grows with this fraction, up to a cap.
_MIN_CLUSTER_FRACTION = 0.0025
_MAX_REQUIRED_CLUSTER_SIZE = 20
_BORDER_ITERATIONS = 3
# Micro-clusters are searched among training rows with a p-value below this, or below twice the reject rate.
_MAX_CANDIDATE_P_VALUE = 0.1
_CONTAMINATION_SAMPLE_SIZE = 2000  # only bounds the run time


def _find_closed_components(index: NeighborIndex, candidates: IndexArray) -> list[IndexArray]:
    """Return the strongly connected components of the k-NN graph on `candidates` with no outgoing edge."""
    row_count = len(index.rows)
    k = int(np.clip(_MIN_CLUSTER_FRACTION * row_count, _MIN_CLUSTER_SIZE, _MAX_REQUIRED_CLUSTER_SIZE)) - 1
    if not k < len(candidates) < row_count:
        return []
    neighbors = index.find_neighbors_excluding_self(k, candidates)[1]
    edges = np.ones(neighbors.size), (candidates.repeat(k), neighbors.ravel())
    labels = connected_components(sparse.coo_array(edges, shape=(row_count, row_count)), connection="strong")[
        1
    ]
    candidate_labels = labels[candidates]
    neighbor_labels = labels[neighbors]
    closed = np.setdiff1d(
        candidate_labels, candidate_labels[(neighbor_labels != candidate_labels[:, None]).any(axis=1)]
    )
    # A border row has no incoming edge from its cluster, but most of its neighbors belong to it.
    for label in closed:
        for _ in range(_BORDER_ITERATIONS):
            is_border = (labels[neighbors] == label).sum(axis=1) > k / 2
            labels[candidates[is_border]] = label
    return [candidates[labels[candidates] == label] for label in closed]


@expand_detector_docstring
class AutoDetector(AutoDetectorCore):
    """The detector to use with no tuning. It takes raw tables: any units, missing values and categories.

    The anomaly score is the error of reconstructing a row from its nearest training rows, increased if the
    row is far from most training rows or near a known anomaly. A row with missing values is scored on its
    observed values. A table is an array, a pandas, Polars or Arrow data frame, or a dict of columns.

    Parameters
    ----------
    $reject_rate
    contamination : float or "auto", default=0.0
        The fraction of the training rows that may be anomalies, below 0.5. That fraction of the most
        anomalous rows is excluded. Normal rows among them increase the false-positive rate. "auto"
        excludes the fraction that `estimate_contamination` finds, and weights the other rows by a trust that
        decreases with their isolation.
    trim : float, default=0.0
        The fraction of the most isolated training rows to exclude from the neighbor index, up to 0.5. They
        still count in the threshold. At least `contamination` is trimmed.
    scale : {"auto", "standard", "minmax", "robust"} or None, default="auto"
        How to scale the numeric columns. "auto" compresses each column's tails and equalizes the ranges; None
        leaves them unscaled.
    $cv
    $n_jobs

    Attributes
    ----------
    $attributes
    set_aside_ : ndarray of int
        The indices of the training rows that `contamination` excluded, most anomalous first.
    distrusted_clumps_ : list of ndarray of int
        The row indices of each micro-cluster that holds under 3% of the training rows and whose new members
        would often be rejected; largest first.
    anomaly_scores_ : ndarray of shape (n_anomalies,)
        The held-out score of each known anomaly, for `with_accept_rate_of_scores`.
    encoding_ : TableEncoding or None
        The columns and their categories; None for an array or a data frame of numbers.

    Examples
    --------
    >>> import numpy as np
    >>> import inlier
    >>> normal = np.random.default_rng(0).normal(size=(300, 4))
    >>> inlier.AutoDetector().fit(normal).predict([[0, 0, 0, 0], [0, 9, 0, 0]])
    array([ 1, -1])
    >>> model = inlier.AutoDetector().fit(normal, anomalies=[[4, 4, 0, 0], [0, 0, -5, 0]])
    >>> model.similar_anomalies([[0, 0, 0, 0], [0, 0.5, -4.5, 0]])
    array([-1,  1])
    """

    # As in scikit-learn: `predict` is for new rows, so `contamination` does not set the fraction flagged.
    novelty = True

    def __init__(
        self,
        reject_rate: float | None = 0.05,
        *,
        contamination: float | str = 0.0,
        trim: float = 0.0,
        scale: str | None = "auto",
        cv: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.reject_rate = reject_rate
        self.contamination = contamination
        self.trim = trim
        self.scale = scale
        self.cv = cv
        self.n_jobs = n_jobs

    @expand_method_docstring
    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None, anomalies: Any = None
    ) -> Self:
        """Fit the model to normal rows and any known anomalies, and set the threshold from held-out scores.

        Parameters
        ----------
        $training
        anomalies : array-like of shape (n_anomalies, n_features), default=None
            Confirmed anomalies, with the columns of X. Similar rows score lower; even one anomaly helps.

        Returns
        -------
        AutoDetector
            The fitted detector. If the fit fails, the detector is unchanged.
        """
        return self._fit(X, sample_weight, groups, anomalies, y=y)

    @expand_method_docstring
    def partial_fit(
        self,
        X: Any = None,
        y: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
        anomalies: Any = None,
    ) -> Self:
        """Add confirmed rows. The result equals a new fit on the previous rows followed by these.

        Parameters
        ----------
        $training
        anomalies : array-like of shape (n_anomalies, n_features), default=None
            Confirmed anomalies, appended to the previous ones. If given, X may be None or empty.

        Returns
        -------
        AutoDetector
            This detector.
        """
        if not hasattr(self, "history_"):
            return self.fit(X, y, sample_weight, groups, anomalies)
        if X is None and anomalies is None:
            raise ValueError(
                "partial_fit has nothing to add: expected X, anomalies or both; got None for both."
            )
        return self._refit_with_batch(
            X if anomalies is None or has_rows(X) else None, y, sample_weight, groups, anomalies
        )

    @expand_method_docstring
    def fit_predict(self, X: Any, y: Any = None, **fit_parameters: Any) -> Array:
        """Fit, and predict the training rows. To rank the rows of one table, use `inlier.scan`.

        Parameters
        ----------
        $X
        y : array-like of shape (n_samples,), default=None
            As in `fit`.
        **fit_parameters : dict
            Passed to `fit`.

        Returns
        -------
        ndarray of shape (n_samples,)
            +1 for a normal row and -1 for an anomaly; with `contamination`, -1 exactly for the rows in
            `set_aside_` or labeled -1.
        """
        predictions = self.fit(X, y, **fit_parameters).predict(X)
        if self.contamination:
            is_anomaly = find_labeled_anomalies(y, len(predictions))
            predictions[:] = 1 if is_anomaly is None else np.where(is_anomaly, -1, 1)
            predictions[self.set_aside_] = -1
        return predictions

    @expand_method_docstring
    def similar_anomalies(self, X: Any) -> IndexArray:
        """Find each row's similar known anomaly: one that is close, and closer than any normal row.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_samples,)
            Its index among all the anomalies passed to `fit` and `partial_fit`, or -1 if there is none.
        """

        def find_similar(rows: FloatArray) -> FloatArray:
            if not isinstance(scorer := self.scorer_, SemiSupervisedScorer):
                return np.full(len(rows), -1.0)
            return scorer.base_scorer.map_statistics(
                self._scale_features(rows), None, scorer.find_similar_anomalies
            )

        return self._apply_in_batches(find_similar, X).astype(np.intp)

    def estimate_contamination(self) -> float:
        """Estimate the fraction of the training rows that are anomalies.

        With `contamination="auto"` it is the fraction in `set_aside_`. Otherwise it is computed in the same
        way, on at most 2,000 distinct rows.

        Returns
        -------
        float
            The fraction of rows that are more isolated than the tail of the others explains. Anomalies that
            overlap the normal rows are not counted; a separated normal mode of up to 8% of the rows is.
        """
        check_fitted(self)
        if self._estimates_contamination:
            return self._get_excluded_fraction()
        history = self.history_
        rows = self._prepare_samples(history.values[history.inverse_indices], history.weights)
        indices, weights = draw_priority_sample(rows.weights, _CONTAMINATION_SAMPLE_SIZE)
        sample = replace(rows.take(indices), weights=weights)
        model = self._copy_estimator()
        model.contamination = "auto"
        model.set_aside_ = self.set_aside_[:0]
        with limit_threads(self.n_jobs):
            return float(weights[model._find_contaminating_rows(sample, FULL_FIT)].sum())

    @property
    def distrusted_clumps_(self) -> list[IndexArray]:
        """The training row indices of each micro-cluster that is too small to count as a normal mode."""
        check_fitted(self)
        scorer = self.scorer_
        indexed_rows = self._get_indexed_rows()
        inverse = self.history_.inverse_indices
        if not isinstance(scorer, AutoScorer | SemiSupervisedScorer):
            return []
        max_p_value = max(_MAX_CANDIDATE_P_VALUE, 2 * (self.reject_rate_ or 0))
        candidates = np.flatnonzero(
            self.p_values_of_scores(self.training_scores_[indexed_rows]) < max_p_value
        )
        duplicate_counts = np.bincount(inverse[inverse >= 0])[inverse[indexed_rows]]
        clusters = []
        with limit_threads(self.n_jobs):
            repeated = candidates[duplicate_counts[candidates] >= _MIN_CLUSTER_SIZE]
            groups = _find_closed_components(scorer.index, candidates)
            for group in (*groups, *np.setdiff1d(repeated, np.concatenate([repeated[:0], *groups]))[:, None]):
                # Score as for a new member: the rest of the cluster and any duplicates stay in the model.
                scores = scorer.score(
                    scorer.index.rows[group], np.where(duplicate_counts[group] > 1, -1, group)
                )
                is_small = duplicate_counts[group].sum() < MIN_MODE_FRACTION * duplicate_counts.sum()
                if is_small and np.average(scores < self.offset_, weights=duplicate_counts[group]) > 1 / 3:
                    clusters.append(np.flatnonzero(np.isin(inverse, inverse[indexed_rows[group]])))
        return sorted(clusters, key=lambda cluster: (-len(cluster), cluster[0]))
