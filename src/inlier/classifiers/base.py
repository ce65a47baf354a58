"""Base classes of the classifiers and editors: validation, prediction, explanation and shared schemas."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin

from inlier import _schema as s
from inlier._algorithms.neighbor_index import supports_missing_values
from inlier._data.frames import compute_canonical_column_order
from inlier._data.indexing import check_per_row_values
from inlier._data.output import FrameOutputMixin, support_frame_output
from inlier._data.validation import (
    build_completeness_codec,
    check_count,
    check_fitted,
    check_rows,
    check_weights,
    fit_completeness_rule,
)
from inlier._dependence import DEPENDENCE_CODEC, DependenceSummary, find_dependence, make_folds
from inlier._utils.docstrings import N_JOBS_DOC, substitute_docstring
from inlier._utils.parallel import limit_threads
from inlier._utils.tags import EstimatorTags, TaggedEstimator
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.classifiers.labels import compute_class_weights, encode_labels, get_class_code
from inlier.classifiers.shapley import (
    PathPredictor,
    ShapleyPaths,
    estimate_shapley_values,
    iter_step_batches,
    select_reference_rows,
)
from inlier.classifiers.voters import VOTER_INDEX_CODEC, TrainTestSplits, VoterIndex, build_voter_index

# From this many columns, updating all distances at each step of a Shapley path beats an indexed search.
_MIN_INCREMENTAL_FEATURES = 48
_MAX_REFERENCE_CANDIDATES = 1000
_PROBABILITY_MARGIN = 1e-3
_N_FOLDS = 5

SUPERVISED_FIELDS = s.input_feature_fields("features") | {"classes": s.labels("classes")}
CLASSIFIER_FIELDS = SUPERVISED_FIELDS | {
    "labels": s.array(np.uint32, "training rows", into="classes").with_attribute("_class_codes"),
    "positive": s.count(high=lambda n: n["classes"] - 1).with_attribute("_positive_code"),
    "completeness": s.optional(build_completeness_codec("features")).with_attribute("_completeness"),
    "dependence": DEPENDENCE_CODEC,
}
VOTING_FIELDS = CLASSIFIER_FIELDS | {"voters": VOTER_INDEX_CODEC}
N_NEIGHBORS_CODEC = s.count(low=1, high="training rows")
VOTE_WEIGHTING_CODEC = s.option("uniform", "distance")

expand_classifier_docstring = substitute_docstring(
    n_jobs=N_JOBS_DOC,
    metric="""
    metric : str or callable, default="euclidean"
        "euclidean", "manhattan", "mahalanobis", "cosine", "kernel", "nan_euclidean" (which accepts missing
        values), or a function of two rows.
    metric_params : dict or None, default=None
        For "mahalanobis", `ridge`, or a covariance `V` or its inverse `VI`; for "kernel", `kernel`, `gamma`,
        `degree` and `coef0`; for a function, its keyword arguments.
    """,
    scale="""
    scale : {"standard", "minmax", "robust"} or None, default=None
        Feature scaling, fitted on the training rows.
    """,
    weights="""
    weights : {"uniform", "distance"}, default="uniform"
        Whether the neighbors' votes are equal, or proportional to 1 / distance.
    """,
    class_weight="""
    class_weight : dict, "balanced" or None, default=None
        The vote weight of each class. "balanced" gives every class the same total weight.
    """,
    rows="""
    X : array-like or data frame of shape (n_samples, n_features)
        Rows with the same columns as in training.
    """,
    labeled_rows="""
    X : array-like or data frame of shape (n_samples, n_features)
        The training rows, in time order if they have one.
    y : array-like of shape (n_samples,)
        The class labels: numbers, strings or booleans.
    """,
    vote_weight="""
    sample_weight : array-like of shape (n_samples,) or None, default=None
        Multiplies the vote of each row. Rows of weight 0 are excluded.
    """,
    groups="""
    groups : array-like of shape (n_samples,) or None, default=None
        Rows of one group, such as a patient's visits, are held out together in internal cross-validation.
        If None, near-duplicates and serial dependence are detected from the data.
    """,
    fitted="""
    Returns
    -------
    self
        The fitted estimator.
    """,
    attributes="""
    classes_ : ndarray of shape (n_classes,)
        The sorted labels.
    training_labels_ : ndarray of shape (n_samples,)
        The label of each training row, indexed by the positions that `nearest_rows` returns.
    dependence_ : DependenceSummary
        Which training rows were held out together. It is falsy if the rows were independent, or if the fit
        needed no cross-validation.
    """,
    kept="""
    sample_indices_ : ndarray of shape (n_kept,)
        The indices of the retained rows, in ascending order.
    """,
)


class SupervisedEstimator(TaggedEstimator, BaseEstimator):  # type: ignore[misc]
    """Base class of the estimators that are fitted on labeled rows."""

    _estimator_tags = EstimatorTags("other")

    n_jobs: int | None

    @contextmanager
    def _guard_fit(self) -> Iterator[None]:
        """Limit the threads, and restore the estimator's attributes if the fit fails."""
        previous_attributes = dict(vars(self))
        try:
            with limit_threads(self.n_jobs):
                yield
        except BaseException:
            self.__dict__ = previous_attributes
            raise

    def _allows_missing(self) -> bool:
        return supports_missing_values(getattr(self, "metric", None))

    def _validate_features(self, X: Any, *, reset: bool) -> FloatArray:
        return check_rows(self, X, reset=reset, allow_missing=self._allows_missing())

    def _validate_training_data(self, X: Any, y: Any) -> tuple[FloatArray, IndexArray]:
        """Return the validated rows and their class codes. Set the feature attributes and `classes_`."""
        rows = self._validate_features(X, reset=True)
        self.classes_, codes = encode_labels(self, y, len(rows))
        return rows, codes

    def _build_voters(
        self, rows: FloatArray, codes: IndexArray, sample_weight: Any = None
    ) -> tuple[VoterIndex, IndexArray]:
        """Call `build_voter_index` with the `scale`, `metric` and `class_weight` that the estimator has."""
        weights = check_weights(sample_weight, len(rows))
        n_classes = len(self.classes_)
        parameters = self.get_params(deep=False)
        options = {
            name: parameters[name] for name in ("scale", "metric", "metric_params") if name in parameters
        }
        voters, voter_indices = build_voter_index(rows, codes, n_classes, weights=weights, **options)
        if (class_weight := parameters.get("class_weight")) is not None:
            totals = np.asarray(np.bincount(voters.class_codes, voters.vote_weights, n_classes), np.float64)
            voters = voters.with_class_weights(compute_class_weights(class_weight, self.classes_, totals))
        return voters, voter_indices

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self._allows_missing()
        tags.target_tags.required = True
        return tags


class Classifier(FrameOutputMixin, ClassifierMixin, SupervisedEstimator):  # type: ignore[misc]
    """Base class of the classifiers.

    A subclass implements `fit`, `_compute_probabilities`, `_get_reference_rows` and `_find_nearest_rows`.
    """

    _estimator_tags = EstimatorTags("classifier")

    def _validate_training_data(self, X: Any, y: Any) -> tuple[FloatArray, IndexArray]:
        rows, codes = super()._validate_training_data(X, y)
        class_counts = np.bincount(codes)
        self._positive_code = int(np.flatnonzero(class_counts == class_counts.min())[-1])
        self._class_codes = codes.astype(np.uint32)
        self._completeness = fit_completeness_rule(rows) if self._allows_missing() else None
        self.dependence_ = DependenceSummary()
        return rows, codes

    @property
    def training_labels_(self) -> Array:
        check_fitted(self)
        return self.classes_[self._class_codes]

    @expand_classifier_docstring
    def predict_proba(self, X: Any) -> FloatArray:
        """Predict the class probabilities.

        Parameters
        ----------
        $rows

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Columns follow `classes_`. For a row that `lacks_values`, the positive class (by default the
            smallest) has a probability above 0.5.
        """
        with limit_threads(self.n_jobs):
            return self._compute_guarded_probabilities(self._validate_features(X, reset=False))

    def _compute_guarded_probabilities(self, rows: FloatArray) -> FloatArray:
        """Compute probabilities, raising that of the positive class until it wins in incomplete rows."""
        probabilities = self._compute_probabilities(rows)
        positive = self._positive_code
        if (is_incomplete := self._find_incomplete_rows(rows)).any():
            min_probability = (
                self._get_decisive_probability() * (1 - _PROBABILITY_MARGIN) + _PROBABILITY_MARGIN
            )
            is_incomplete &= probabilities[:, positive] < min_probability
            probabilities[is_incomplete] *= (1 - min_probability) / (
                1 - probabilities[is_incomplete, positive, None]
            )
            probabilities[is_incomplete, positive] = min_probability
        return probabilities

    @expand_classifier_docstring
    def lacks_values(self, X: Any) -> Array:
        """Flag the rows in which most values are missing, unless that was common in training.

        `predict` assigns such a row to the positive class (by default the smallest).

        Parameters
        ----------
        $rows

        Returns
        -------
        ndarray of bool of shape (n_samples,)
            True for the rows with too few values.
        """
        return self._find_incomplete_rows(self._validate_features(X, reset=False))

    def _find_incomplete_rows(self, rows: FloatArray) -> Array:
        rule = self._completeness
        return np.zeros(len(rows), bool) if rule is None else rule.has_too_few_values(rows)

    @expand_classifier_docstring
    def predict(self, X: Any) -> Array:
        """Predict the class labels.

        Parameters
        ----------
        $rows

        Returns
        -------
        ndarray of shape (n_samples,)
            One of `classes_` for each row.
        """
        return self.decide(self.predict_proba(X))

    def decide(self, probabilities: Any) -> Array:
        """Convert probabilities to the labels that `predict` would return, without a second search.

        Parameters
        ----------
        probabilities : array-like of shape (n_samples, n_classes)
            The output of this model's `predict_proba`.

        Returns
        -------
        ndarray of shape (n_samples,)
            One of `classes_` for each row.
        """
        check_fitted(self)
        probabilities = np.asarray(probabilities)
        if probabilities.shape[1:] != self.classes_.shape:
            raise ValueError(
                f"probabilities has shape {probabilities.shape}; expected (n_samples, {len(self.classes_)})."
            )
        return self.classes_[self._select_classes(probabilities)]

    @support_frame_output
    @expand_classifier_docstring
    def explain(self, X: Any, label: Any = None) -> FloatArray:
        """Attribute each row's probability to its columns, relative to typical training rows.

        These are sampled Shapley values. A row costs about 16 predictions for each column.

        Parameters
        ----------
        $rows
        label : object, default=None
            The class whose probability is explained; each row's predicted class if None.

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            Positive where a column raises the probability. A row sums to its probability minus approximately
            the class prior; for a row that `lacks_values`, to the probability before it is raised.

        References
        ----------
        Strumbelj and Kononenko, "Explaining prediction models and individual predictions with feature
        contributions", Knowledge and Information Systems 41, 2014.
        """
        with limit_threads(self.n_jobs):
            rows = self._validate_features(X, reset=False)
            if label is None:
                codes = self._select_classes(self._compute_guarded_probabilities(rows))
            else:
                codes = np.full(len(rows), get_class_code(label, self.classes_, "label"))
            is_wide = rows.shape[1] >= _MIN_INCREMENTAL_FEATURES
            predict_paths = self._build_incremental_predictor() if is_wide else self._predict_paths
            return estimate_shapley_values(rows, codes, predict_paths, *self._get_reference_rows())

    @expand_classifier_docstring
    def nearest_rows(self, X: Any, count: int = 3) -> tuple[FloatArray, IndexArray]:
        """Find the nearest training rows under the model's distance.

        Parameters
        ----------
        $rows
        count : int, default=3
            The number of neighbors. Duplicate rows of one class count as one.

        Returns
        -------
        distances : ndarray of shape (n_samples, count)
            In ascending order; fewer columns if there are fewer than `count` training rows.
        positions : ndarray of shape (n_samples, count)
            Indices into the training rows. `training_labels_[positions]` gives their classes.
        """
        with limit_threads(self.n_jobs):
            return self._find_nearest_rows(
                self._validate_features(X, reset=False), check_count("count", count)
            )

    def _select_classes(self, probabilities: FloatArray) -> IndexArray:
        return np.asarray(probabilities.argmax(axis=1))

    def _get_decisive_probability(self) -> float:
        """Return a probability above which the positive class is predicted regardless of the others."""
        return 0.5

    def _compute_probabilities(self, rows: FloatArray) -> FloatArray:
        raise NotImplementedError

    def _predict_paths(self, paths: Sequence[ShapleyPaths]) -> FloatArray:
        return np.vstack(list(map(self._compute_probabilities, iter_step_batches(paths))))

    def _build_incremental_predictor(self) -> PathPredictor:
        """Return an equivalent of `_predict_paths` that reuses the distances of each previous step."""
        return self._predict_paths

    def _get_reference_rows(self) -> tuple[FloatArray, IndexArray]:
        """Return the Shapley reference rows and the canonical column order."""
        raise NotImplementedError

    def _find_nearest_rows(self, rows: FloatArray, n_neighbors: int) -> tuple[FloatArray, IndexArray]:
        raise NotImplementedError


class NeighborVotingClassifier(Classifier):
    """Base class of the classifiers that store their training rows in `voters_`."""

    voters_: VoterIndex

    def _fit_voters(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, *, needs_folds: bool
    ) -> TrainTestSplits | None:
        """Set `voters_`. Return folds of the voters if `needs_folds` and the rows are dependent."""
        rows, codes = self._validate_training_data(X, y)
        self.voters_ = voters = self._build_voters(rows, codes, sample_weight)[0]
        groups = None if groups is None else check_per_row_values("groups", groups, len(rows))
        if not needs_folds:
            return None
        dependence = find_dependence(rows, groups, codes)
        self.dependence_ = dependence.summary
        if not dependence:
            return None
        splits = make_folds(dependence.take(voters.input_indices), _N_FOLDS, voters.class_codes)
        return [(train, test) for train, test in splits if len(train)]

    def _with_incremental_search(self) -> Self:
        """Return a shallow copy that takes scaled rows, and searches with `IncrementalIndex`."""
        model = copy.copy(self)
        model.voters_ = self.voters_.with_incremental_search()
        return model

    def _build_incremental_predictor(self) -> PathPredictor:
        model = self._with_incremental_search()
        columns = np.arange(self.n_features_in_)
        return lambda paths: model._predict_paths(
            [path.map_columns(self.voters_.scale_features, columns) for path in paths]
        )

    def _get_reference_rows(self) -> tuple[FloatArray, IndexArray]:
        voters = self.voters_
        rows = voters.unscale_features(voters.index.rows[:_MAX_REFERENCE_CANDIDATES])
        reference_indices = select_reference_rows(
            self._compute_probabilities(rows)[:, self._positive_code], voters.duplicate_counts[: len(rows)]
        )
        return rows[reference_indices], compute_canonical_column_order(rows)

    def _find_nearest_rows(self, rows: FloatArray, n_neighbors: int) -> tuple[FloatArray, IndexArray]:
        voters = self.voters_
        distances, neighbor_indices = voters.index.find_neighbors(
            voters.scale_features(rows), min(n_neighbors, len(voters))
        )
        return distances, voters.input_indices[neighbor_indices]


def check_n_neighbors(n_neighbors: Any, n_available: float) -> int:
    """Return `n_neighbors` as an integer in [1, n_available], or raise ValueError."""
    k = check_count("n_neighbors", n_neighbors)
    if k > n_available:
        raise ValueError(
            f"n_neighbors is {k}, but only {n_available:.0f} rows can be neighbors; "
            f"expected at most {n_available:.0f}."
        )
    return k
