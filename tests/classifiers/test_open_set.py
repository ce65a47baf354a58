"""OpenSetClassifier: its reject rate, its labels, its estimators and its evaluation."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

import inlier
from inlier import OpenSetClassifier
from inlier._schema.archive import from_bytes, to_bytes
from inlier.evaluation import evaluate_classifier

CENTERS = 6 * np.eye(5)


def make_classes(class_sizes, seed=0, noise=1.0):
    """Return rows sorted by class, around `CENTERS`."""
    y = np.repeat(np.arange(len(class_sizes)), class_sizes)
    return CENTERS[y] + noise * np.random.default_rng(seed).normal(size=(len(y), 5)), y


def build_knn_model(**parameters):
    return OpenSetClassifier(inlier.KNNClassifier(), inlier.OneClassKNN(), **parameters)


@pytest.fixture(scope="module")
def model():
    return OpenSetClassifier().fit(*make_classes([50, 50, 50]))


@pytest.mark.parametrize("classifier", [None, inlier.KNNClassifier(), LogisticRegression()], ids=str)
def test_reject_rate_holds_for_rows_sorted_by_class(classifier):
    known = make_classes([300] * 3, seed=99)[0]
    unknown = make_classes([0, 0, 0, 100], seed=99)[0]
    models = [
        OpenSetClassifier(classifier, reject_rate=0.1).fit(*make_classes([60] * 3, s)) for s in range(4)
    ]
    assert np.mean([m.predict(known) == "unknown" for m in models]) == pytest.approx(0.1, abs=0.03)
    assert np.mean([m.predict(unknown) == "unknown" for m in models]) > 0.97
    assert models[0].detector_.cv is None


def test_minority_class_does_not_bear_the_rejections():
    queries, labels = make_classes([500, 500], seed=99, noise=1.5)
    model = OpenSetClassifier().fit(*make_classes([370, 30], noise=1.5))
    assert np.mean(model.predict(queries[labels == 1]) == "unknown") < 0.2


def test_groups_are_held_out_together():
    X, y = make_classes([40, 40])
    visits = X.repeat(4, axis=0) + np.random.default_rng(1).normal(0, 0.3, (320, 5))
    model = build_knn_model(reject_rate=0.1).fit(visits, y.repeat(4), groups=np.arange(320) // 4)
    assert np.mean(model.predict(make_classes([300, 300], seed=99)[0]) == "unknown") < 0.2


@pytest.mark.parametrize(
    ("classes", "unknown_label", "kind"),
    [
        (np.array([3, 7]), "unknown", "O"),
        (np.array([3, 7], np.uint8), -1, "i"),
        (np.array([False, True]), -1, "O"),
        (np.array(["a", "b"]), "unknown", "U"),
        (np.array(["a", "b"]), None, "O"),
    ],
)
def test_labels_keep_their_types(classes, unknown_label, kind):
    X, y = make_classes([20, 20])
    model = build_knn_model(unknown_label=unknown_label).fit(X, classes[y])
    queries = CENTERS[[0, 1, 4]]
    expected = [*classes.tolist(), unknown_label]
    for fitted in model, from_bytes(to_bytes(model)):
        predictions = fitted.predict(queries)
        assert predictions.dtype.kind == kind
        assert [(type(p), p) for p in predictions.tolist()] == [(type(e), e) for e in expected]
    assert model.score(queries, [*classes.tolist(), "another class"]) == 1


@pytest.mark.parametrize(
    ("parameters", "error", "message"),
    [
        ({"unknown_label": 1}, ValueError, "also a class"),
        ({"unknown_label": "1"}, ValueError, "also a class"),
        ({"reject_rate": 5}, ValueError, "reject_rate"),
        ({"classifier": SVC()}, TypeError, "predict_proba"),
        ({"detector": inlier.KNNClassifier()}, TypeError, "expected an inlier detector"),
    ],
)
def test_invalid_parameter_is_named(parameters, error, message):
    with pytest.raises(error, match=message):
        OpenSetClassifier(**parameters).fit(*make_classes([10, 10]))


def test_p_values_agree_with_predictions_at_any_rate(model):
    queries = make_classes([50] * 4, seed=1)[0]
    for rate in 0.01, 0.3:
        adjusted = model.with_reject_rate(rate)
        is_unknown = adjusted.predict(queries) == "unknown"
        assert_array_equal(adjusted.p_values(queries) < rate, is_unknown)
        assert_array_equal(adjusted.score_samples(queries) < adjusted.offset_, is_unknown)
        low, high = adjusted.reject_rate_interval()
        assert low < rate < high
    assert model.reject_rate_ == 0.05


def test_distant_and_incomplete_rows_are_unknown(model):
    queries = [1000 * CENTERS[0], [6, np.nan, np.nan, np.nan, np.nan], CENTERS[0]]
    assert model.with_reject_rate(0.001).predict(queries).tolist() == ["unknown", "unknown", 0]


def test_explain_uses_the_estimator_that_decided(model):
    queries = np.array([CENTERS[1], CENTERS[1] + 3 * CENTERS[4]])
    contributions = model.explain(queries)
    assert_allclose(contributions[:1], model.classifier_.explain(queries[:1]))
    assert contributions[1].argmax() == 4


def test_unseen_category_is_unknown():
    X, y = make_classes([40, 40])
    table = pd.DataFrame(X).add_prefix("x").assign(site=["north", "south"] * 40)
    queries = pd.DataFrame(CENTERS[[0, 0]]).add_prefix("x").assign(site=["north", "moon"])
    assert OpenSetClassifier().fit(table, y).predict(queries).tolist() == [0, "unknown"]


def test_evaluation_withholds_each_class_once():
    X, y = make_classes([40] * 4)
    result = evaluate_classifier(build_knn_model(reject_rate=0.1), X, y)
    assert [rates.label for rates in result.classes] == [0, 1, 2, 3, "unknown"]
    withheld = [np.unique(y[fold.rows[fold.truth == 4]]).tolist() for fold in result.trials]
    assert sorted(withheld) == [[], [0], [1], [2], [3]]
    confusion = np.array(result.confusion)
    assert result.open_set.unknown_recall.mean == confusion[4, 4] / 32 > 0.9
    assert result.open_set.false_rejection_rate.mean == pytest.approx(confusion[:4, 4].sum() / 128)


def test_evaluation_of_two_classes_measures_only_false_rejections():
    result = evaluate_classifier(build_knn_model(), *make_classes([30, 30]))
    assert "No class could be withheld" in result.protocol
    assert np.isnan(result.open_set.unknown_recall.mean)
    assert result.open_set.false_rejection_rate.mean < 0.2
