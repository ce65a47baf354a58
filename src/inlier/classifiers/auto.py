"""The default classifier: calibrated probabilities and tuned decision thresholds for raw tables."""

import copy
from typing import Any, NamedTuple, Self

import numpy as np

from inlier import _schema as s
from inlier._data.encoding import (
    TableEncoding,
    build_encoding_codec,
    check_and_encode_rows,
    check_text_columns,
    warn_about_text,
)
from inlier._data.validation import check_fitted, check_number, check_option, check_weights
from inlier._utils.linalg import limit_blas_threads
from inlier._utils.tags import EstimatorTags
from inlier._utils.typing import FloatArray, IndexArray
from inlier.calibration.decisions import predict_class_codes, rescale_class_odds
from inlier.classifiers.base import CLASSIFIER_FIELDS, Classifier, expand_classifier_docstring
from inlier.classifiers.ensemble.model import StackedEnsemble
from inlier.classifiers.ensemble.schema import ENSEMBLE_CODEC
from inlier.classifiers.labels import get_class_code
from inlier.classifiers.shapley import PathPredictor


class HeldOutPredictions(NamedTuple):
    """Class probabilities of training rows, each from a model that was fitted without that row."""

    row_indices: IndexArray  # (n_held_out,), into the training rows
    probabilities: FloatArray  # (n_held_out, n_classes)
    weights: FloatArray  # (n_held_out,)


@expand_classifier_docstring
class AutoClassifier(Classifier):
    """A classifier for imbalanced classes that needs no scaling and no tuning.

    It accepts columns in any units, missing values, and the text and categorical columns of a data frame. It
    stacks nearest-neighbor distances, kernel logistic regressions and boosted trees, weighted by their
    held-out performance, and tunes the decision thresholds for the objective. The probabilities are
    calibrated, so `predict` may return a minority class whose probability is below 0.5.

    Parameters
    ----------
    optimize : {"f1", "g_mean"}, default="f1"
        The objective: F1 of the positive class (macro F1 for more than two classes), or the geometric mean of
        the per-class recalls. Under "f1", equally large classes and no `pos_label` give equal thresholds.
    min_recall : float or None, default=None
        Lower bound on the expected recall of the positive class on new rows. It overrides the objective.
    pos_label : object, default=None
        The positive class; the smallest class if None.
    miss_cost : float or None, default=None
        The cost of a false negative relative to a false positive. If set, the thresholds minimize the
        expected cost and `optimize` is ignored.
    prevalence : float or None, default=None
        The fraction of positive rows at prediction time, if it differs from that in training.
    $n_jobs

    Attributes
    ----------
    $attributes
    pos_label_ : object
        The positive class.
    thresholds_ : ndarray of shape (n_classes,)
        The predicted class maximizes the ratio of its probability to its threshold.
    recall_, precision_, false_alarm_rate_ : float
        Estimates for the positive class on held-out training rows. `false_alarm_rate_` is the false-positive
        rate, which rises with `min_recall`.
    feature_importances_ : ndarray of shape (n_features,)
        The fraction of the learned distance that each column contributes.
    encoding_ : TableEncoding or None
        The categories of each column; None if every column is numeric.

    Examples
    --------
    >>> from sklearn.datasets import load_breast_cancer
    >>> from inlier import AutoClassifier
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> model = AutoClassifier().fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.95
    True
    >>> model.with_min_recall(0.99).false_alarm_rate_ > model.false_alarm_rate_
    True
    """

    _estimator_tags = EstimatorTags("classifier", supports_categorical=True, has_recall_threshold=True)

    encoding_: TableEncoding | None

    def __init__(
        self,
        optimize: str = "f1",
        *,
        min_recall: float | None = None,
        pos_label: Any = None,
        miss_cost: float | None = None,
        prevalence: float | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.optimize = optimize
        self.min_recall = min_recall
        self.pos_label = pos_label
        self.miss_cost = miss_cost
        self.prevalence = prevalence
        self.n_jobs = n_jobs

    @expand_classifier_docstring
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the base learners, the stacker and the decision thresholds.

        Parameters
        ----------
        $labeled_rows
        sample_weight : array-like of shape (n_samples,) or None, default=None
            Population weight of each row, used in the probabilities, the thresholds and the estimates. Only
            the ratios matter. Rows of weight 0 are excluded.
        $groups

        $fitted
        """
        self._fit_held_out(X, y, sample_weight, groups)
        return self

    def _fit_held_out(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> HeldOutPredictions:
        """Fit, and return the held-out probabilities on which the thresholds were selected."""
        self._check_objective()
        # BLAS threads slow down these small products, ignore `n_jobs`, and change the rounding.
        with self._guard_fit(), limit_blas_threads():
            rows, codes = self._validate_training_data(X, y)
            weights = check_weights(sample_weight, len(rows))
            class_totals = np.bincount(codes, weights)
            if not class_totals.all():
                raise ValueError(
                    f"Every row of the class {self.classes_.tolist()[class_totals.argmin()]!r} has the "
                    "sample weight zero; expected at least one positive weight. Reweight or drop these rows."
                )
            self._check_separation(rows if weights is None else rows[weights > 0])
            if self.pos_label is not None:
                self._positive_code = get_class_code(self.pos_label, self.classes_, "pos_label")
            self._ensemble, self.dependence_, row_indices = StackedEnsemble.fit(
                rows, self._count_categories(), codes, weights, groups, self._positive_code
            )
            self._set_thresholds()
        held_out = self._ensemble.held_out
        return HeldOutPredictions(
            row_indices, self._apply_prevalence(held_out.probabilities), held_out.weights
        )

    def _check_separation(self, rows: FloatArray) -> None:
        """Raise if no column of the encoded training `rows` can distinguish the classes of new rows."""
        if np.array_equal(rows, np.broadcast_to(rows[0], rows.shape), equal_nan=True):
            raise ValueError(
                f"AutoClassifier cannot separate the classes: all {len(rows)} rows of X are identical; "
                "expected at least one column that varies."
            )
        if self.encoding_ is not None:
            warn_about_text(check_text_columns(self.encoding_.decode_table(rows)))

    def _count_categories(self) -> IndexArray:
        """Return the number of categories in each column; -1 for numeric columns."""
        if self.encoding_ is None:
            return np.full(self.n_features_in_, -1)
        return np.array([-1 if c.categories is None else len(c.categories) for c in self.encoding_.columns])

    def _check_objective(self) -> None:
        check_option("optimize", self.optimize, ("f1", "g_mean"))
        for name, upper_bound in {"min_recall": 1, "prevalence": 1, "miss_cost": np.inf}.items():
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 0, upper_bound)

    def _set_thresholds(self) -> None:
        """Select the thresholds for the current objective, and set the attributes that depend on them."""
        held_out = self._ensemble.held_out
        class_totals = np.bincount(held_out.class_codes, held_out.weights)
        is_balanced = (
            self.pos_label is None and self.prevalence is None and np.allclose(class_totals, class_totals[0])
        )
        self._decision = decision = held_out.select_thresholds(
            self._positive_code,
            "accuracy" if is_balanced and self.optimize == "f1" else self.optimize,
            miss_cost=self.miss_cost,
            min_recall=self.min_recall,
            prevalence=self.prevalence,
        )
        self.pos_label_ = self.classes_.tolist()[self._positive_code]
        self.thresholds_ = decision.thresholds
        self.recall_ = decision.recall
        self.precision_ = decision.precision
        self.false_alarm_rate_ = decision.false_alarm_rate
        self.feature_importances_ = self._ensemble.feature_importances

    def _with_objective(self, **objective: float | None) -> Self:
        """Return a shallow copy with the parameters in `objective` and the thresholds that they imply."""
        check_fitted(self)
        model = copy.copy(self)
        model.set_params(**objective)._check_objective()
        model._set_thresholds()
        return model

    def with_min_recall(self, min_recall: float | None) -> Self:
        """Copy the model with another `min_recall`, without refitting.

        Parameters
        ----------
        min_recall : float or None
            Lower bound on the expected recall of the positive class; None for no bound.

        Returns
        -------
        AutoClassifier
            A model equal to one fitted with this `min_recall`.
        """
        return self._with_objective(min_recall=min_recall)

    def with_costs(self, miss: float, false_alarm: float = 1.0) -> Self:
        """Copy the model with the thresholds that minimize the expected cost, without refitting.

        Parameters
        ----------
        miss : float
            The cost of a false negative.
        false_alarm : float, default=1.0
            The cost of any other error, in the same unit.

        Returns
        -------
        AutoClassifier
            A model equal to one fitted with `miss_cost=miss / false_alarm`. `min_recall` still applies.
        """
        return self._with_objective(
            miss_cost=check_number("miss", miss, 0) / check_number("false_alarm", false_alarm, 0)
        )

    def with_prevalence(self, prevalence: float | None) -> Self:
        """Copy the model for a different prevalence of the positive class, without refitting.

        Parameters
        ----------
        prevalence : float or None
            The fraction of positive rows at prediction time; None for the fraction in training.

        Returns
        -------
        AutoClassifier
            A model equal to one fitted with this `prevalence`, with adjusted probabilities and estimates.
        """
        return self._with_objective(prevalence=prevalence)

    def _select_classes(self, probabilities: FloatArray) -> IndexArray:
        return predict_class_codes(probabilities, self.thresholds_)

    def _get_decisive_probability(self) -> float:
        threshold = self.thresholds_[self._positive_code]
        min_other_threshold = np.delete(self.thresholds_, self._positive_code).min()
        return float(max(0.5, threshold / (threshold + min_other_threshold)))

    def _compute_probabilities(self, rows: FloatArray) -> FloatArray:
        probabilities = self._ensemble.compute_probabilities(
            rows, preserve_recall=self.min_recall is not None
        )
        return self._apply_prevalence(probabilities)

    def _apply_prevalence(self, probabilities: FloatArray) -> FloatArray:
        return rescale_class_odds(probabilities, self._positive_code, self._decision.odds_factor)

    def _build_incremental_predictor(self) -> PathPredictor:
        return lambda paths: self._apply_prevalence(
            self._ensemble.compute_path_probabilities(paths, preserve_recall=self.min_recall is not None)
        )

    def _get_reference_rows(self) -> tuple[FloatArray, IndexArray]:
        return self._ensemble.reference_rows, self._ensemble.column_order

    def _find_nearest_rows(self, rows: FloatArray, n_neighbors: int) -> tuple[FloatArray, IndexArray]:
        return self._ensemble.find_nearest_rows(rows, n_neighbors)

    def _allows_missing(self) -> bool:
        return True

    def _validate_features(self, X: Any, *, reset: bool) -> FloatArray:
        return check_and_encode_rows(self, X, reset=reset)


def _restore_thresholds(model: Any) -> None:
    """Check a loaded model for consistency, and recompute its thresholds."""
    ensemble = model._ensemble
    category_counts = model._count_categories()[ensemble.column_order]
    expected_counts = ensemble.learners.feature_pipeline.category_counts
    if not np.array_equal(category_counts, expected_counts):
        raise ValueError(f"its encoding has category counts {category_counts}; expected {expected_counts}")
    if ensemble.positive_code != model._positive_code:
        raise ValueError(
            f"its ensemble has positive class {ensemble.positive_code}; expected {model._positive_code}"
        )
    model._check_objective()
    model._set_thresholds()


s.register_schema(
    AutoClassifier,
    1,
    CLASSIFIER_FIELDS
    | {
        "encoding": s.optional(build_encoding_codec("features")),
        "ensemble": ENSEMBLE_CODEC.with_attribute("_ensemble"),
    },
    post_load=_restore_thresholds,
)
