import math

import numpy as np
import pytest
from imblearn.metrics import geometric_mean_score
from sklearn import metrics
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import LinearSVC

from inlier import AutoClassifier
from inlier.evaluation import evaluate_classifier
from inlier.evaluation.classifiers import sweep_min_recall


def make_classes(*sizes):
    codes = np.repeat(np.arange(len(sizes)), sizes)
    X = np.random.default_rng(0).normal(size=(len(codes), 2)) + codes[:, None] * 1.5
    return X, np.array(list("abcdef"), object)[codes]


@pytest.mark.parametrize("sizes", [(150, 30), (100, 50, 20)])
def test_metrics_match_scikit_learn_on_held_out_predictions(sizes):
    X, y = make_classes(*sizes)
    result = evaluate_classifier(KNeighborsClassifier(), X, y)
    predicted = np.empty_like(y)
    by_fold = []
    for fold in result.trials:
        assert list(np.bincount(fold.truth)) == [size // 5 for size in sizes]
        model = KNeighborsClassifier().fit(np.delete(X, fold.rows, axis=0), np.delete(y, fold.rows))
        predicted[fold.rows] = model.predict(X[fold.rows])
        by_fold.append(metrics.balanced_accuracy_score(y[fold.rows], predicted[fold.rows]))
    average = {"pos_label": "b"} if len(sizes) == 2 else {"average": "macro"}
    assert result.f1.mean == pytest.approx(metrics.f1_score(y, predicted, **average))
    assert result.g_mean.mean == pytest.approx(geometric_mean_score(y, predicted))
    assert result.balanced_accuracy.mean == pytest.approx(metrics.balanced_accuracy_score(y, predicted))
    assert result.balanced_accuracy.std == pytest.approx(np.std(by_fold, ddof=1))
    np.testing.assert_array_equal(result.confusion, metrics.confusion_matrix(y, predicted))
    np.testing.assert_allclose(
        [(c.precision.mean, c.recall.mean, c.f1.mean, c.rows) for c in result.classes],
        np.transpose(metrics.precision_recall_fscore_support(y, predicted)),
    )
    y_true = np.concatenate([fold.truth for fold in result.trials])
    probabilities = np.vstack([fold.probabilities for fold in result.trials])
    scores = probabilities[:, 1] if len(sizes) == 2 else probabilities
    assert result.average_precision.mean == pytest.approx(metrics.average_precision_score(y_true, scores))
    assert result.log_loss.mean == pytest.approx(metrics.log_loss(y_true, probabilities))
    rarest = result.classes[-1]
    assert result.screening(rarest.rows / len(y)).precision == pytest.approx(rarest.precision.mean)


def test_classes_smaller_than_fold_count():
    result = evaluate_classifier(KNeighborsClassifier(1), *make_classes(50, 3, 2, 1), repeats=2)
    assert list(np.sum(result.confusion, axis=1)) == [100, 6, 4, 0]
    assert result.untested == ("d",) and math.isnan(result.classes[3].recall.mean)
    assert 0 < result.f1.mean < 1


def test_duplicates_do_not_leak_labels():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 5)).repeat(5, axis=0)
    y = rng.integers(0, 2, 200).repeat(5)
    result = evaluate_classifier(KNeighborsClassifier(1), X, y)
    assert result.accuracy.mean == pytest.approx(0.5, abs=0.1) and np.sum(result.confusion) == 1000


def test_groups_stay_in_one_fold():
    result = evaluate_classifier(LinearSVC(), *make_classes(80, 40), groups=np.arange(120) % 20)
    assert math.isnan(result.log_loss.mean)
    assert [len(set(fold.rows % 20)) for fold in result.trials] == [4] * 5


def test_chronological_split_with_unseen_class():
    X, y = make_classes(30, 30, 30)
    order = np.concatenate([np.arange(30), np.arange(30), np.arange(30, 60)])
    result = evaluate_classifier(KNeighborsClassifier(), X, y, order=order, train_first=40)
    assert list(np.sum(result.confusion, axis=1)) == [10, 10, 30]
    assert [rates.rows for rates in result.classes] == [10, 10, 30]
    assert result.classes[2].recall.mean == result.g_mean.mean == 0
    assert not result.trials[0].probabilities[:, 2].any()


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ((20,), {}, "holds 1"),
        ((1, 1), {}, "No row is left"),
        ((20, 20), {"pos_label": "z"}, "pos_label is 'z'"),
        ((20, 20), {"folds": 1}, "folds"),
    ],
)
def test_invalid_input_raises(sizes, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate_classifier(KNeighborsClassifier(), *make_classes(*sizes), **options)


def test_column_vector_labels_are_accepted():
    X, y = make_classes(30, 20)
    results = [evaluate_classifier(KNeighborsClassifier(), X, labels) for labels in (y, y[:, None])]
    assert results[0] == results[1]


def test_min_recall_sweep_matches_reevaluation():
    rng = np.random.default_rng(0)
    # Nearly equal classes, so that the smallest class of a fold can differ from that of the table.
    labels = np.repeat(["a", "b", "c"], [31, 30, 31])
    rows = rng.normal(size=(92, 3)) + (labels == "b")[:, None]
    rows[::7, 0] = np.nan
    result = evaluate_classifier(AutoClassifier(), rows, labels, folds=4)
    assert [fold.model.pos_label_ for fold in result.trials] == ["b"] * 4
    sweep = sweep_min_recall(result, rows, [None, 0.9])
    refitted = evaluate_classifier(AutoClassifier(min_recall=0.9), rows, labels, folds=4)
    assert repr(sweep[None]) == repr(result) != repr(sweep[0.9]) == repr(refitted)
