"""Stratified, dependence-aware cross-validation of classifiers, and its result classes."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.metrics import average_precision_score

from inlier._data.indexing import check_per_row_values, compute_dense_ranks, take_table_rows
from inlier._data.validation import check_count
from inlier._dependence import DependenceStructure, assign_folds
from inlier._utils.parallel import JobProgressCallback, run_jobs
from inlier._utils.tags import get_estimator_tags, get_final_estimator
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.classifiers.base import Classifier
from inlier.classifiers.labels import append_label, check_unknown_label
from inlier.evaluation.display import render_metrics, render_records
from inlier.evaluation.splits import (
    EvaluationDataset,
    RoundSplit,
    describe_excluded_rows,
    split_chronologically,
)
from inlier.evaluation.summaries import Screening, Spread, fill_evaluation_docstring, screening
from inlier.evaluation.trials import build_groups_kwargs, unwrap_estimator

MAX_CLASSES = 2000


@fill_evaluation_docstring
@dataclass(frozen=True)
class ClassRates:
    """One class's results.

    Parameters
    ----------
    label : label
        The class.
    rows : int
        The number of its rows that were tested.
    precision : Spread
        The fraction of the rows predicted as this class that belong to it.
    recall : Spread
        The fraction of its rows that were predicted correctly.
    f1 : Spread
        The harmonic mean of precision and recall.

    Examples
    --------
    $rows
    >>> result = inlier.evaluation.evaluate_classifier(inlier.KNNClassifier(), X, y)
    >>> [(rates.label, rates.rows) for rates in result.classes]
    [(-1, 20), (1, 200)]
    """

    label: Any
    rows: int
    precision: Spread
    recall: Spread
    f1: Spread


@fill_evaluation_docstring
@dataclass(frozen=True)
class OpenSetRates:
    """How often an `OpenSetClassifier` predicted its `unknown_label`.

    Parameters
    ----------
    unknown_recall : Spread
        The fraction among the rows of withheld classes. NaN if no class could be withheld.
    false_rejection_rate : Spread
        The fraction among the rows of the classes that it was fitted on.

    Examples
    --------
    >>> import inlier
    >>> from sklearn.datasets import load_iris
    >>> model = inlier.OpenSetClassifier(inlier.KNNClassifier())
    >>> rates = inlier.evaluation.evaluate_classifier(model, *load_iris(return_X_y=True)).open_set
    >>> rates.unknown_recall.mean > rates.false_rejection_rate.mean
    True
    """

    unknown_recall: Spread
    false_rejection_rate: Spread


@fill_evaluation_docstring
@dataclass(frozen=True, eq=False)
class Fold:
    """One fit of a classifier, and its predictions for the test rows.

    Parameters
    ----------
    round : int
        The index of the repetition, from 0.
    rows : ndarray of shape (n_tested,)
        The indices in X of the test rows.
    truth, predicted : ndarray of shape (n_tested,)
        Their true and predicted classes, as indices into `ClassifierEvaluation.classes`.
    probabilities : ndarray of shape (n_tested, n_classes) or None
        The predicted probabilities, if the classifier provides them.
    model : estimator or None, default=None
        The fitted classifier if it has `with_min_recall`, so that a report can vary its threshold.

    Examples
    --------
    $rows
    >>> result = inlier.evaluation.evaluate_classifier(inlier.KNNClassifier(), X, y)
    >>> result.trials[0].probabilities.shape
    (44, 2)
    """

    round: int
    rows: IndexArray
    truth: IndexArray
    predicted: IndexArray
    probabilities: FloatArray | None
    model: Any = field(default=None, repr=False)


@fill_evaluation_docstring
@dataclass(frozen=True)
class ClassifierEvaluation:
    """A classifier's results.

    Each mean is computed on the pooled rows of all folds, since a fold may contain few or no rows of a rare
    class. Each standard deviation is across folds.

    Parameters
    ----------
    protocol : str
        A description of the splits.
    classes : tuple of ClassRates
        Each class's precision, recall and F1, in sorted order.
    pos_label : label
        The positive class.
    f1 : Spread
        The F1 of `pos_label` for two classes, else the mean over the classes.
    g_mean, balanced_accuracy : Spread
        The geometric and the arithmetic mean of the classes' recalls.
    accuracy : Spread
        The fraction of rows classified correctly.
    average_precision : Spread
        The average precision of `pos_label` for two classes, else the mean over the classes.
        NaN without probabilities.
    log_loss : Spread
        The mean negative natural logarithm of the true class's probability. NaN without probabilities.
    confusion : tuple of tuples of int
        Counts over all rounds: one row for each true class, one column for each predicted class.
    untested : tuple of labels
        Classes that were never tested, such as a class of one row, which is always in the training set.
    trials : tuple of Fold
        Every fold, with the predictions for its rows.
    open_set : OpenSetRates or None, default=None
        The rejection rates of an `OpenSetClassifier`, whose `unknown_label` is the last of `classes`.

    Examples
    --------
    $rows
    >>> result = inlier.evaluation.evaluate_classifier(inlier.KNNClassifier(), X, y)
    >>> result.confusion
    ((20, 0), (0, 200))
    """

    protocol: str
    classes: tuple[ClassRates, ...]
    pos_label: Any
    f1: Spread
    g_mean: Spread
    balanced_accuracy: Spread
    accuracy: Spread
    average_precision: Spread
    log_loss: Spread
    confusion: tuple[tuple[int, ...], ...]
    untested: tuple[Any, ...]
    trials: tuple[Fold, ...] = field(repr=False, compare=False)
    open_set: OpenSetRates | None = None

    def _repr_html_(self) -> str:
        spreads = {name: value for name, value in vars(self).items() if isinstance(value, Spread)}
        return render_metrics(
            self.protocol, spreads | (vars(self.open_set) if self.open_set else {})
        ) + render_records("Classes", "class", ((rates.label, rates) for rates in self.classes), "label")

    @property
    def positive(self) -> int:
        """The index of `pos_label` in `classes`."""
        return [rates.label for rates in self.classes].index(self.pos_label)

    @property
    def tested_prevalence(self) -> float:
        """The fraction of the tested rows in class `pos_label`, at which precision and F1 are measured."""
        return sum(self.confusion[self.positive]) / sum(map(sum, self.confusion))

    @fill_evaluation_docstring
    def screening(self, prevalence: float) -> Screening:
        """Compute the precision and alarm counts at a given prevalence of `pos_label`.

        Parameters
        ----------
        $prevalence
        """
        negative_rows = np.delete(self.confusion, self.positive, axis=0)
        false_alarm_rate = float(negative_rows[:, self.positive].sum() / (negative_rows.sum() or math.nan))
        return screening(self.classes[self.positive].recall.mean, false_alarm_rate, prevalence)


class _Metrics(NamedTuple):
    """The metrics of one fold, or of several pooled. The `class_` fields have shape (n_classes,)."""

    f1: float
    g_mean: float
    balanced_accuracy: float
    accuracy: float
    average_precision: float
    log_loss: float
    class_precisions: FloatArray
    class_recalls: FloatArray
    class_f1s: FloatArray


def _compute_metrics(folds: Sequence[Fold], confusion: Array, positive: int) -> _Metrics:
    """Return the pooled metrics of `folds`. confusion : (n_classes, n_classes), their confusion matrix."""
    true_positives = np.diag(confusion)
    support = confusion.sum(axis=1)
    predicted_counts = confusion.sum(axis=0)
    is_tested = support > 0
    with np.errstate(divide="ignore", invalid="ignore"):
        recalls = true_positives / support
        precisions = true_positives / predicted_counts
        f1s = np.where(is_tested, 2 * true_positives / (support + predicted_counts), np.nan)
        g_mean = np.exp(np.log(recalls[is_tested]).mean())
    average_precision, log_loss = _compute_probability_metrics(folds, positive)
    return _Metrics(
        f1=f1s[positive] if len(support) == 2 else f1s[is_tested].mean(),
        g_mean=g_mean,
        balanced_accuracy=recalls[is_tested].mean(),
        accuracy=true_positives.sum() / support.sum(),
        average_precision=average_precision,
        log_loss=log_loss,
        class_precisions=precisions,
        class_recalls=recalls,
        class_f1s=f1s,
    )


def _compute_probability_metrics(folds: Sequence[Fold], positive: int) -> tuple[float, float]:
    """Return the average precision and the log loss of the pooled rows of `folds`."""
    if folds[0].probabilities is None:
        return math.nan, math.nan
    y_true = np.concatenate([fold.truth for fold in folds])
    probabilities = np.concatenate([np.asarray(fold.probabilities) for fold in folds])
    codes = [code for code in np.unique(y_true) if probabilities.shape[1] > 2 or code == positive]
    precisions = [average_precision_score(y_true == code, probabilities[:, code]) for code in codes]
    likelihoods = np.maximum(probabilities[np.arange(len(y_true)), y_true], np.finfo(np.float64).eps)
    return Spread.of(precisions).mean, float(np.abs(np.log(likelihoods)).mean())


def _summarize_folds(
    protocol: str, labels: list[Any], positive: int, trials: tuple[Fold, ...]
) -> ClassifierEvaluation:
    """Return pooled means and across-fold standard deviations. `positive` indexes `labels`."""
    n_classes = len(labels)
    confusion = np.zeros((n_classes, n_classes), np.intp)
    fold_metrics = []
    for fold in trials:
        cells = np.bincount(fold.truth * n_classes + fold.predicted, minlength=n_classes**2)
        fold_confusion = cells.reshape(n_classes, n_classes)
        confusion += fold_confusion
        fold_metrics.append(_compute_metrics([fold], fold_confusion, positive))
    pooled_metrics = _compute_metrics(trials, confusion, positive)

    def summarize_metric(select: Callable[[_Metrics], float]) -> Spread:
        return Spread(float(select(pooled_metrics)), Spread.of(list(map(select, fold_metrics))).std)

    rows = np.concatenate([fold.rows for fold in trials])
    y_true = np.concatenate([fold.truth for fold in trials])
    class_counts = np.bincount(y_true[np.unique(rows, return_index=True)[1]], minlength=n_classes)

    def summarize_class(code: int) -> ClassRates:
        return ClassRates(
            label=labels[code],
            rows=int(class_counts[code]),
            precision=summarize_metric(lambda metrics: metrics.class_precisions[code]),
            recall=summarize_metric(lambda metrics: metrics.class_recalls[code]),
            f1=summarize_metric(lambda metrics: metrics.class_f1s[code]),
        )

    return ClassifierEvaluation(
        protocol=protocol,
        classes=tuple(map(summarize_class, range(n_classes))),
        pos_label=labels[positive],
        f1=summarize_metric(lambda metrics: metrics.f1),
        g_mean=summarize_metric(lambda metrics: metrics.g_mean),
        balanced_accuracy=summarize_metric(lambda metrics: metrics.balanced_accuracy),
        accuracy=summarize_metric(lambda metrics: metrics.accuracy),
        average_precision=summarize_metric(lambda metrics: metrics.average_precision),
        log_loss=summarize_metric(lambda metrics: metrics.log_loss),
        confusion=tuple(map(tuple, confusion.tolist())),
        untested=tuple(label for label, row in zip(labels, confusion, strict=True) if not row.any()),
        trials=trials,
    )


def supports_min_recall(evaluation: ClassifierEvaluation) -> bool:
    """Return whether every fold's model supports `min_recall` for the evaluation's `pos_label`."""
    return all(f.model is not None and f.model.pos_label_ == evaluation.pos_label for f in evaluation.trials)


def sweep_min_recall(
    evaluation: ClassifierEvaluation, X: Any, recalls: Iterable[float | None]
) -> dict[float | None, ClassifierEvaluation]:
    """Return the evaluation at each `min_recall` in `recalls`, from the folds' models, without refitting."""
    labels = [rates.label for rates in evaluation.classes]
    code_by_label = {label: code for code, label in enumerate(labels)}
    class_columns = [
        np.array([code_by_label[c] for c in fold.model.classes_.tolist()]) for fold in evaluation.trials
    ]
    # The probabilities depend on whether `min_recall` is set, but not on its value.
    probabilities: dict[bool, list[FloatArray]] = {}
    base_evaluations: dict[bool, ClassifierEvaluation] = {}
    evaluations = {}
    for recall in recalls:
        models = [f.model.with_min_recall(recall) for f in evaluation.trials]
        is_set = recall is not None
        if is_set not in probabilities:
            probabilities[is_set] = [
                model.predict_proba(take_table_rows(X, fold.rows))
                for model, fold in zip(models, evaluation.trials, strict=True)
            ]
            folds = tuple(
                replace(fold, probabilities=fold_probabilities @ np.eye(len(labels))[columns])
                for fold, fold_probabilities, columns in zip(
                    evaluation.trials, probabilities[is_set], class_columns, strict=True
                )
            )
            base_evaluations[is_set] = _summarize_folds(
                evaluation.protocol, labels, evaluation.positive, folds
            )
        base = base_evaluations[is_set]
        folds = tuple(
            replace(
                fold,
                predicted=columns[model.classes_.searchsorted(model.decide(fold_probabilities))],
                model=model,
            )
            for fold, model, fold_probabilities, columns in zip(
                base.trials, models, probabilities[is_set], class_columns, strict=True
            )
        )
        decision_folds = tuple(replace(fold, probabilities=None) for fold in folds)
        evaluations[recall] = replace(
            _summarize_folds(evaluation.protocol, labels, evaluation.positive, decision_folds),
            average_precision=base.average_precision,
            log_loss=base.log_loss,
            trials=folds,
        )
    return evaluations


@fill_evaluation_docstring
def evaluate_classifier(
    classifier: Any,
    X: Any,
    y: Any,
    *,
    folds: int = 5,
    repeats: int = 1,
    pos_label: Any = None,
    groups: Any = None,
    order: Any = None,
    train_first: int | None = None,
    random_state: int | None = 0,
    n_jobs: int | None = None,
    progress: JobProgressCallback = None,
) -> ClassifierEvaluation:
    """Cross-validate clones of a classifier on stratified folds.

    No test row depends on a training row as a duplicate, a near-duplicate, a row of the same group, or an
    adjacent row of a log.

    For an `OpenSetClassifier`, each class is withheld from the training rows of one fold, as long as two
    classes remain, and there its test rows have the true class `unknown_label`. That is the default
    `pos_label`. No probabilities are recorded.

    Parameters
    ----------
    classifier : estimator
        Any scikit-learn classifier.
    $X
    y : array-like of shape (n_samples,)
        The class labels.
    folds : int, default=5
        The number of folds.
    repeats : int, default=1
        The number of repetitions of the cross-validation.
    pos_label : label, default=None
        The positive class. None uses the classifier's `pos_label`, or else the smallest class.
    $groups
    $order
    train_first : int, default=None
        Use a chronological split with this many training rows; 80% if only `order` is given.
    $running

    Returns
    -------
    ClassifierEvaluation
        The metrics, the protocol, and the predictions of each fold.

    Examples
    --------
    $rows
    >>> result = inlier.evaluation.evaluate_classifier(inlier.KNNClassifier(), X, y)
    >>> result.pos_label, result.f1.mean
    (-1, 1.0)
    """
    dataset = EvaluationDataset.from_inputs(classifier, X, groups, order, train_first)
    y = check_per_row_values("y", y, len(dataset))
    labels, classes = compute_dense_ranks("y", y)
    if not 1 < len(labels) <= MAX_CLASSES:
        raise ValueError(f"y must hold from 2 to {MAX_CLASSES:,} classes, but it holds {len(labels):,}.")
    pos_label = getattr(classifier, "pos_label", None) if pos_label is None else pos_label
    if pos_label is not None and pos_label not in labels.tolist():
        raise ValueError(f"pos_label is {pos_label!r}, but the classes are {labels.tolist()[:20]}.")
    positive = _find_smallest_class(classes) if pos_label is None else labels.tolist().index(pos_label)
    rows = dataset.sort_by_time(np.arange(len(y)))
    dependence = dataset.detect_dependence(rows, classes)
    rng = np.random.default_rng(random_state)
    if order is None and train_first is None:
        folds = check_count("folds", folds, 2)
        repeats = check_count("repeats", repeats)
        splits = list(_generate_stratified_splits(dependence, classes, folds, repeats, rng))
        protocol = f"{-(-len(splits) // repeats)} stratified folds" + f", {repeats} rounds" * (repeats > 1)
        protocol = f"{protocol}. {dependence.describe()}".strip()
    else:
        train, test = (
            rows[indices] for indices in split_chronologically(dependence, int(train_first or 0) or 0.8)
        )
        splits = [RoundSplit(0, train, test)] if len(test) else []
        protocol = f"Learned from the first {len(train):,} rows; tested on the later ones."
        protocol += describe_excluded_rows(len(y) - len(train) - len(test))
    if not splits:
        raise ValueError(
            "No row is left to test on: the classes need more rows that do not depend on each other. "
            f"{dependence.describe()}".strip()
        )

    true_codes = [classes[split.test_indices] for split in splits]
    final_estimator = unwrap_estimator(classifier)
    is_open_set = get_estimator_tags(final_estimator).is_open_set
    if is_open_set:
        check_unknown_label(final_estimator.unknown_label, labels)
        splits = list(_withhold_classes(splits, classes, folds, rng))
        true_codes = [
            np.where(np.isin(codes, classes[split.train_indices]), codes, len(labels))
            for codes, split in zip(true_codes, splits, strict=True)
        ]
        positive = len(labels) if pos_label is None else positive
        labels = append_label(labels, final_estimator.unknown_label)
        protocol = protocol.removesuffix(".") + (
            f". Classes withheld from training are tested as {labels.tolist()[-1]}."
            if any((codes == len(labels) - 1).any() for codes in true_codes)
            else ". No class could be withheld from training, which needs two."
        )

    def build_arguments(split: RoundSplit) -> tuple[Any, ...]:
        train = split.train_indices
        return (
            _set_pos_label(classifier, classes[train], positive, labels.tolist()[positive]),
            take_table_rows(dataset.table, train),
            y[train],
            build_groups_kwargs(classifier, dataset.get_fit_groups(train)),
            take_table_rows(dataset.table, split.test_indices),
            labels,
        )

    predict_fold = _predict_open_set_fold if is_open_set else _predict_fold
    results = run_jobs(predict_fold, map(build_arguments, splits), len(splits), n_jobs, progress)
    trials = tuple(
        Fold(split.round_index, split.test_indices, codes, *result)
        for split, codes, result in zip(splits, true_codes, results, strict=True)
    )
    evaluation = _summarize_folds(protocol, labels.tolist(), positive, trials)
    return replace(evaluation, open_set=_compute_open_set_rates(evaluation)) if is_open_set else evaluation


def _withhold_classes(
    splits: Sequence[RoundSplit], classes: IndexArray, n_folds: int, rng: np.random.Generator
) -> Iterator[RoundSplit]:
    """Remove a random 1 / `n_folds` of the classes from each training set, each class once in a round."""
    for _, round_splits in itertools.groupby(splits, lambda split: split.round_index):
        class_order = rng.permutation(classes.max() + 1)
        for fold_index, split in enumerate(round_splits):
            train = split.train_indices
            kept = train[~np.isin(classes[train], class_order[fold_index::n_folds])]
            yield split._replace(train_indices=kept) if len(np.unique(classes[kept])) > 1 else split


def _compute_open_set_rates(evaluation: ClassifierEvaluation) -> OpenSetRates:
    unknown_code = len(evaluation.classes) - 1
    rejections = [fold.predicted[fold.truth != unknown_code] == unknown_code for fold in evaluation.trials]
    fold_rates = [is_rejected.mean() for is_rejected in rejections if len(is_rejected)]
    false_rejection_rate = Spread(Spread.of(np.concatenate(rejections)).mean, Spread.of(fold_rates).std)
    return OpenSetRates(evaluation.classes[unknown_code].recall, false_rejection_rate)


def _find_smallest_class(classes: IndexArray) -> int:
    """Return the last of the smallest classes, which is the classifiers' default positive class."""
    present, class_counts = np.unique(classes, return_counts=True)
    return int(present[class_counts == class_counts.min()][-1])


def _has_recall_threshold(classifier: Any) -> bool:
    """Return whether `classifier` has `with_min_recall`, which a wrapper around it does not forward."""
    return (
        get_final_estimator(classifier) is classifier and get_estimator_tags(classifier).has_recall_threshold
    )


def _set_pos_label(classifier: Any, classes: IndexArray, positive: int, label: Any) -> Any:
    """Return `classifier`, with `pos_label=label` if its default would differ on the training `classes`."""
    infers_pos_label = _has_recall_threshold(classifier) and classifier.pos_label is None
    if infers_pos_label and positive in classes and _find_smallest_class(classes) != positive:
        return clone(classifier).set_params(pos_label=label)
    return classifier


def _generate_stratified_splits(
    dependence: DependenceStructure,
    classes: IndexArray,
    n_folds: int,
    n_repeats: int,
    rng: np.random.Generator,
) -> Iterator[RoundSplit]:
    """Yield the stratified splits of every round, skipping those with a single training class."""
    for round_index in range(n_repeats):
        fold_ids = assign_folds(dependence, n_folds, classes, rng)
        for label in range(classes.max() + 1):
            # A class that is confined to one fold would be absent from training there, so it is never tested.
            if np.ptp(fold_ids[classes == label]) == 0:
                fold_ids[np.isin(dependence.unit_labels, dependence.unit_labels[classes == label])] = -1
        for fold in np.unique(fold_ids[fold_ids >= 0]):
            test = np.flatnonzero(fold_ids == fold)
            train = dependence.find_independent_rows(test)
            if len(train) and np.ptp(classes[train]):
                yield RoundSplit(round_index, train, test)


def _predict_open_set_fold(
    classifier: Any, train: Any, y: Array, fit_arguments: dict[str, Any], test: Any, labels: Array
) -> tuple[IndexArray, None, None]:
    """`_predict_fold` for an open-set classifier, whose `labels` end with its unknown label, unsorted."""
    code_by_label = {label: code for code, label in enumerate(labels.tolist())}
    predicted = clone(classifier).fit(train, y, **fit_arguments).predict(test)
    return np.array([code_by_label[label] for label in predicted.tolist()]), None, None


def _predict_fold(
    classifier: Any, train: Any, y: Array, fit_arguments: dict[str, Any], test: Any, labels: Array
) -> tuple[IndexArray, FloatArray | None, Any]:
    """Fit a clone. Return its predicted codes, its probabilities over `labels` or None, and `Fold.model`."""
    model = clone(classifier).fit(train, y, **fit_arguments)
    if not hasattr(model, "predict_proba"):
        return labels.searchsorted(model.predict(test)), None, None
    model_probabilities = model.predict_proba(test)
    predicted = model.decide(model_probabilities) if isinstance(model, Classifier) else model.predict(test)
    probabilities = np.zeros((len(model_probabilities), len(labels)))
    probabilities[:, labels.searchsorted(model.classes_)] = model_probabilities
    return labels.searchsorted(predicted), probabilities, model if _has_recall_threshold(model) else None
