"""The classifier of texts, alone or beside other columns."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from inlier import _schema as s
from inlier._data.indexing import check_per_row_values
from inlier._data.validation import check_fitted, check_weights
from inlier._dependence import DependenceSummary
from inlier._features.text import TFIDF_CODEC, Folds, TfidfVocabulary, find_text_spans
from inlier._features.text_columns import (
    TEXT_ESTIMATOR_FIELDS,
    TextEstimator,
    TextTable,
    expand_text_docstring,
    make_text_folds,
    quote_excerpt,
    quote_spans,
)
from inlier._schema.estimators import get_training_record, set_training_record
from inlier._utils.parallel import limit_threads
from inlier._utils.tags import EstimatorTags
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.classifiers.auto import AutoClassifier
from inlier.classifiers.base import Classifier
from inlier.classifiers.labels import encode_labels

_FOLD_COUNT = 5
# The margin of a class that a fold's training rows lack: that of the SVM's negative support vectors.
_ABSENT_CLASS_MARGIN = -1.0
_OBJECTIVE_PARAMETERS = ("optimize", "min_recall", "pos_label", "miss_cost", "prevalence")


def _fit_linear_svm(
    features: Any, codes: IndexArray, weights: FloatArray, class_count: int
) -> tuple[FloatArray, FloatArray]:
    """Return one-versus-rest coefficients (n_margins, n_features) and intercepts (n_margins,).

    Two classes have one margin, that of the second. features : CSR array of shape (n_samples, n_features).
    """
    from sklearn.svm import LinearSVC  # deferred: slow to import, and prediction does not need it

    coefficients = np.zeros((class_count, features.shape[1]))
    intercepts = np.full(class_count, _ABSENT_CLASS_MARGIN)
    present = np.unique(codes)
    if len(present) == 1:
        intercepts[present] = -_ABSENT_CLASS_MARGIN
    else:
        # An approximate solution serves as well, since its margins are calibrated afterward.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            svm = LinearSVC(tol=0.1, class_weight="balanced", dual=True, random_state=0)
            svm.fit(features, codes, weights / weights.mean())
        signs = np.array([-1, 1]) if len(present) == 2 else np.ones(len(present))
        coefficients[present] = signs[:, None] * svm.coef_
        intercepts[present] = signs * svm.intercept_
    first_class = int(class_count == 2)
    return coefficients[first_class:], intercepts[first_class:]


@dataclass(frozen=True)
class _TextMarginModel:
    """A linear model of one text column, on its TF-IDF vector followed by its embedding, if any."""

    vocabulary: TfidfVocabulary
    coefficients: Array  # (n_margins, n_ngrams + n_dimensions), float32
    intercepts: FloatArray  # (n_margins,)

    @classmethod
    def fit(
        cls,
        texts: Sequence[str],
        embeddings: FloatArray | None,
        codes: IndexArray,
        weights: FloatArray,
        folds: Folds,
        class_count: int,
    ) -> tuple[Self, FloatArray]:
        """Return the model, and the held-out margins of `texts`, of shape (n_texts, n_margins)."""
        vocabulary = TfidfVocabulary.from_texts(texts)
        features = _stack_features(vocabulary.transform(texts), embeddings)
        coefficients, intercepts = _fit_linear_svm(features, codes, weights, class_count)
        margins = np.empty((len(texts), len(intercepts)))
        for train, test in folds:
            fold_coefficients, fold_intercepts = _fit_linear_svm(
                features[train], codes[train], weights[train], class_count
            )
            margins[test] = features[test] @ fold_coefficients.T + fold_intercepts
        return cls(vocabulary, coefficients.astype(np.float32), intercepts), margins

    def compute_margins(self, texts: Sequence[str], embeddings: FloatArray | None) -> FloatArray:
        """Return margins of shape (n_texts, n_margins)."""
        features = _stack_features(self.vocabulary.transform(texts), embeddings)
        used = np.unique(features.indices)  # so that a small batch does not convert all the coefficients
        return np.asarray(features[:, used] @ self.coefficients[:, used].T + self.intercepts)

    def describe_text(self, text: str, code: int) -> str:
        """Quote the spans of `text` whose n-grams speak most for the class `code`."""
        if not text:
            return "is empty"
        coefficients = self.coefficients[:, : len(self.vocabulary.keys)]
        toward_class = coefficients[code] if len(coefficients) > 1 else (2 * code - 1) * coefficients[0]
        contributions = self.vocabulary.attribute_to_symbols(text, toward_class)[:-1]
        spans = find_text_spans(text, contributions - contributions.clip(0).mean(), 0)
        return f"has the text {quote_spans(spans) or quote_excerpt(text)}"


def _stack_features(tfidf_vectors: Any, embeddings: FloatArray | None) -> Any:
    if embeddings is None:
        return tfidf_vectors
    return sparse.hstack([tfidf_vectors, sparse.csr_array(embeddings)], format="csr")


@expand_text_docstring
class TextClassifier(TextEstimator, Classifier):
    """Classifies texts, alone or beside the other columns of a table, with very unequal classes.

    A linear SVM on the character n-grams of each text column, and on its embedding if there is an encoder,
    gives a margin for each class. `AutoClassifier` is fitted to the held-out margins and the other columns,
    and supplies the probabilities and the thresholds.

    Parameters
    ----------
    $encoder
    $text_columns
    optimize : {"f1", "g_mean"}, default="f1"
        The measure that the thresholds maximize, as in `AutoClassifier`.
    min_recall : float or None, default=None
        Lower bound on the expected recall of the positive class.
    pos_label : object, default=None
        The positive class; the smallest class if None.
    miss_cost : float or None, default=None
        The cost of a false negative, relative to any other error.
    prevalence : float or None, default=None
        The fraction of positive rows at prediction time; None for the fraction in training.
    $device
    $n_jobs

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels.
    encoder_ : EncoderRecord or None
        The encoder's `name`, `revision` and weight `digest`. A model file holds these, and no weights.
    classifier_ : AutoClassifier
        The classifier of the margins and the other columns.
    pos_label_ : object
        The positive class.
    recall_, precision_, false_alarm_rate_ : float
        The held-out estimates for the positive class.

    Examples
    --------
    >>> import inlier
    >>> texts = [f"see you at {hour} then" for hour in range(40)]
    >>> texts += [f"WIN a prize, call 0800 {number}" for number in range(100, 110)]
    >>> model = inlier.TextClassifier().fit(texts, ["ham"] * 40 + ["spam"] * 10)
    >>> model.predict(["see you at noon then", "WIN a prize, call 0800 555"]).tolist()
    ['ham', 'spam']
    """

    _estimator_tags = EstimatorTags("classifier", supports_categorical=True, has_recall_threshold=True)

    margin_models_: tuple[_TextMarginModel, ...]
    classifier_: AutoClassifier

    def __init__(
        self,
        encoder: str | None = None,
        *,
        text_columns: Sequence[str] | None = None,
        optimize: str = "f1",
        min_recall: float | None = None,
        pos_label: Any = None,
        miss_cost: float | None = None,
        prevalence: float | None = None,
        device: str | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.encoder = encoder
        self.text_columns = text_columns
        self.optimize = optimize
        self.min_recall = min_recall
        self.pos_label = pos_label
        self.miss_cost = miss_cost
        self.prevalence = prevalence
        self.device = device
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the text models, and the classifier of their margins.

        Parameters
        ----------
        X : sequence of str, data frame or dict of columns
            The training texts, or a table with text columns.
        y : array-like of shape (n_samples,)
            The class labels: numbers, strings or booleans.
        sample_weight : array-like of shape (n_samples,) or None, default=None
            Relative weights. Rows of weight 0 are excluded.
        groups : array-like of shape (n_samples,) or None, default=None
            Rows of one group, such as an author's messages, are held out together.

        Returns
        -------
        TextClassifier
            This classifier. A failed fit leaves it unchanged.
        """
        with self._guard_fit():
            table = self._fit_layout(X)
            classes, codes = encode_labels(self, y, len(table))
            weights = check_weights(sample_weight, len(table))
            weights = np.ones(len(table)) if weights is None else weights
            groups = None if groups is None else check_per_row_values("groups", groups, len(table))
            kept = np.flatnonzero(weights)
            models = []
            margins = []
            for column in table.texts.values():
                texts = [column[index] for index in kept]
                embeddings = self._embed_texts(texts)
                kept_groups = None if groups is None else groups[kept]
                folds = make_text_folds(texts, embeddings, kept_groups, _FOLD_COUNT, codes[kept])[0]
                model, held_out = _TextMarginModel.fit(
                    texts, embeddings, codes[kept], weights[kept], folds, len(classes)
                )
                models.append(model)
                margins.append(np.zeros((len(table), held_out.shape[1])))
                margins[-1][kept] = held_out
            self.margin_models_ = tuple(models)
            objective = {name: getattr(self, name) for name in _OBJECTIVE_PARAMETERS}
            self.classifier_ = AutoClassifier(**objective).fit(
                self._build_columns(table, margins), classes[codes], sample_weight, groups
            )
            set_training_record(self, get_training_record(self.classifier_))
        return self

    @property
    def classes_(self) -> Array:  # type: ignore[override]
        check_fitted(self)
        return np.asarray(self.classifier_.classes_)

    @property
    def training_labels_(self) -> Array:
        return self.classifier_.training_labels_

    @property
    def dependence_(self) -> DependenceSummary:  # type: ignore[override]
        return self.classifier_.dependence_

    @property
    def pos_label_(self) -> Any:
        return self.classifier_.pos_label_

    @property
    def recall_(self) -> float:
        return self.classifier_.recall_

    @property
    def precision_(self) -> float:
        return self.classifier_.precision_

    @property
    def false_alarm_rate_(self) -> float:
        return self.classifier_.false_alarm_rate_

    @expand_text_docstring
    def predict_proba(self, X: Any) -> FloatArray:
        """Predict the class probabilities.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Columns follow `classes_`.
        """
        with limit_threads(self.n_jobs):
            columns = self._transform_input(X)
            return self.classifier_.predict_proba(columns)

    @expand_text_docstring
    def lacks_values(self, X: Any) -> Array:
        """Flag the rows in which most values are missing. A text column always counts as present.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of bool of shape (n_samples,)
            True for the rows with too few values.
        """
        table = self._read_table(X)
        margins = [np.zeros((len(table), len(model.intercepts))) for model in self.margin_models_]
        return self.classifier_.lacks_values(self._build_columns(table, margins))

    @expand_text_docstring
    def explain(self, X: Any, label: Any = None) -> FloatArray:
        """Attribute each row's probability to its columns, as `AutoClassifier.explain` does.

        Parameters
        ----------
        $X
        label : object, default=None
            The class whose probability is explained; each row's predicted class if None.

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            Positive where a column raises the probability.
        """
        with limit_threads(self.n_jobs):
            columns = self._transform_input(X)
            parts = dict(zip(columns, self.classifier_.explain(columns, label).T, strict=True))
        text_parts = {
            name: np.sum([parts[margin_name] for margin_name in margin_names], axis=0)
            for name, margin_names in self._get_margin_names().items()
        }
        return self.layout_.arrange_contributions(parts | text_parts)

    @expand_text_docstring
    def nearest_rows(self, X: Any, count: int = 3) -> tuple[FloatArray, IndexArray]:
        """Find the training rows that are nearest in their text margins and their other columns.

        Parameters
        ----------
        $X
        count : int, default=3
            The number of neighbors.

        Returns
        -------
        distances : ndarray of shape (n_samples, count)
            In ascending order.
        positions : ndarray of shape (n_samples, count)
            Indices into the training rows.
        """
        with limit_threads(self.n_jobs):
            columns = self._transform_input(X)
            return self.classifier_.nearest_rows(columns, count)

    def with_min_recall(self, min_recall: float | None) -> Self:
        """Copy the model with another `min_recall`, without refitting.

        Parameters
        ----------
        min_recall : float or None
            Lower bound on the expected recall of the positive class; None for no bound.

        Returns
        -------
        TextClassifier
            A model equal to one fitted with this `min_recall`.
        """
        check_fitted(self)
        return self._with_classifier(self.classifier_.with_min_recall(min_recall))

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
        TextClassifier
            A model equal to one fitted with `miss_cost=miss / false_alarm`.
        """
        check_fitted(self)
        return self._with_classifier(self.classifier_.with_costs(miss, false_alarm))

    def with_prevalence(self, prevalence: float | None) -> Self:
        """Copy the model for a different prevalence of the positive class, without refitting.

        Parameters
        ----------
        prevalence : float or None
            The fraction of positive rows at prediction time; None for the fraction in training.

        Returns
        -------
        TextClassifier
            A model equal to one fitted with this `prevalence`.
        """
        check_fitted(self)
        return self._with_classifier(self.classifier_.with_prevalence(prevalence))

    def _with_classifier(self, classifier: AutoClassifier) -> Self:
        model = copy.copy(self)
        model.classifier_ = classifier
        model.set_params(**{name: getattr(classifier, name) for name in _OBJECTIVE_PARAMETERS})
        return model

    def _select_classes(self, probabilities: FloatArray) -> IndexArray:
        return self.classifier_._select_classes(probabilities)

    def _describe_texts(self, X: Any) -> dict[str, list[str]]:
        codes = self._select_classes(self.predict_proba(X)).tolist()
        return {
            name: list(map(model.describe_text, texts, codes, strict=True))
            for (name, texts), model in zip(
                self._read_table(X).texts.items(), self.margin_models_, strict=True
            )
        }

    def _get_margin_names(self) -> dict[str, list[str]]:
        """Return the names of each text column's margins among the columns of `classifier_`."""
        return {
            name: [f"{name} [margin {index + 1}]" for index in range(len(model.intercepts))]
            for name, model in zip(self.layout_.text_names, self.margin_models_, strict=True)
        }

    def _transform_input(self, X: Any) -> dict[str, Array]:
        table = self._read_table(X)
        margins = [
            model.compute_margins(texts, self._embed_texts(texts))
            for model, texts in zip(self.margin_models_, table.texts.values(), strict=True)
        ]
        return self._build_columns(table, margins)

    def _build_columns(self, table: TextTable, margins: list[FloatArray]) -> dict[str, Array]:
        """Return the input of `classifier_`. margins : (n_samples, n_margins) for each text column."""
        columns: dict[str, Array] = {}
        for names, column_margins in zip(self._get_margin_names().values(), margins, strict=True):
            columns.update(zip(names, column_margins.T, strict=True))
        return columns | table.other_columns

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = replace(tags.input_tags, **self._input_tags)
        return tags


def _check_loaded_classifier(model: TextClassifier) -> None:
    model._check_feature_names()
    dimension_count = 0 if model.sentence_extractor_ is None else model.sentence_extractor_.n_features
    for margin_model in model.margin_models_:
        expected_count = len(margin_model.vocabulary.keys) + dimension_count
        if (count := margin_model.coefficients.shape[1]) != expected_count:
            raise ValueError(f"a text column has {count} coefficients; expected {expected_count}")
        if len(margin_model.intercepts) != (1 if len(model.classes_) == 2 else len(model.classes_)):
            raise ValueError(f"a text column's margins do not match its {len(model.classes_)} classes")
    expected = [name for names in model._get_margin_names().values() for name in names]
    expected += model.layout_.other_names
    if (names := list(getattr(model.classifier_, "feature_names_in_", ()))) != expected:
        raise ValueError(f"its classifier has the columns {names}; expected {expected}")


_MARGIN_MODEL_CODEC = s.record(
    _TextMarginModel,
    vocabulary=TFIDF_CODEC,
    coefficients=s.array(np.float32, "margins", "coefficients", low=-1e30, high=1e30),
    intercepts=s.floats("margins", low=-1e30, high=1e30),
)

s.register_schema(
    TextClassifier,
    1,
    TEXT_ESTIMATOR_FIELDS
    | {
        "margin_models": s.tuple_of(_MARGIN_MODEL_CODEC, "text columns"),
        "classifier": s.fitted_estimator(AutoClassifier),
    },
    post_load=_check_loaded_classifier,
)
