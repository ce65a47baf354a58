"""A `y` of +1 and -1 marks anomalies in every detector, and scikit-learn's model selection works with it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, cross_val_score, cross_validate, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import has_fit_parameter

import inlier
from inlier.methods import with_role
from inlier.tuning import GridSearch

LABELS = np.where(np.arange(100) % 5 == 0, -1, 1)
IS_NORMAL = LABELS == 1
ROWS = np.random.default_rng(0).normal(size=(100, 3)) + 6 * ~IS_NORMAL[:, None]
QUERIES = np.random.default_rng(1).normal(2, 3, size=(40, 3))


@pytest.fixture(scope="module")
def breast_cancer():
    X, y = load_breast_cancer(return_X_y=True)
    return X, 2 * y - 1


@pytest.mark.parametrize("method", with_role("detector").values(), ids=lambda method: method.name)
def test_labeled_anomalies_are_not_learned_as_normal(method):
    model = method.make()
    predictions = model.fit_predict(ROWS, LABELS)
    arguments = {"anomalies": ROWS[~IS_NORMAL]} if has_fit_parameter(model, "anomalies") else {}
    expected = method.make().fit(ROWS[IS_NORMAL], **arguments)
    assert_allclose(model.decision_function(QUERIES), expected.decision_function(QUERIES), atol=1e-9)
    assert_allclose(model.training_scores_[IS_NORMAL], expected.training_scores_, atol=1e-9)
    assert (predictions[~IS_NORMAL] == -1).all()


@pytest.mark.parametrize(
    "y",
    [IS_NORMAL, 1 * IS_NORMAL, np.arange(100) % 3 - 1, LABELS.astype(str), ROWS, np.ones(100), [None] * 100],
)
def test_other_labels_are_ignored(y):
    assert inlier.OneClassKNN().fit(ROWS, y).offset_ == inlier.OneClassKNN().fit(ROWS).offset_


@pytest.mark.parametrize(
    "y",
    [LABELS.tolist(), 1.0 * LABELS, LABELS[:, None], LABELS.astype(object), pd.Series(LABELS, dtype="Int64")],
)
def test_label_container_does_not_matter(y):
    assert inlier.OneClassKNN().fit(ROWS, y).offset_ == inlier.OneClassKNN().fit(ROWS[IS_NORMAL]).offset_


def test_invalid_labels_raise():
    with pytest.raises(ValueError, match="every row as an anomaly"):
        inlier.AutoDetector().fit(ROWS, -np.ones(100))
    with pytest.raises(ValueError, match="each of the 100 rows"):
        inlier.AutoDetector().fit(ROWS, LABELS[:50])
    with pytest.raises(ValueError, match="both as -1 in y and in `anomalies`"):
        inlier.AutoDetector().fit(ROWS, LABELS, anomalies=QUERIES)


@pytest.mark.parametrize("detector_class", [inlier.AutoDetector, inlier.OneClassKNN])
def test_partial_fit_with_labels_equals_fit(detector_class, tmp_path):
    frame = pd.DataFrame(ROWS, columns=["a", "b", "c"])
    if detector_class is inlier.AutoDetector:
        frame["state"] = [f"fault {i}" if label < 0 else "xy"[i % 2] for i, label in enumerate(LABELS)]
    model = detector_class()
    for batch in slice(0, 50), slice(50, 51), slice(51, 100):  # the second batch is one anomaly
        model.partial_fit(frame[batch], LABELS[batch])
    inlier.save(model, tmp_path / "model")
    arguments = {"anomalies": frame[~IS_NORMAL]} if detector_class is inlier.AutoDetector else {}
    expected = detector_class().fit(frame[IS_NORMAL], **arguments).decision_function(frame)
    for actual in model, inlier.load(tmp_path / "model"), detector_class().fit(frame, LABELS):
        assert_allclose(actual.decision_function(frame), expected)


def test_labels_combine_with_weights_groups_and_contamination():
    weights = np.arange(100) % 4
    groups = np.arange(100) // 10
    model = inlier.AutoDetector(contamination=0.05)
    predictions = model.fit_predict(ROWS, LABELS, sample_weight=weights, groups=groups)
    expected = inlier.AutoDetector(contamination=0.05).fit(
        ROWS[IS_NORMAL], None, weights[IS_NORMAL], groups[IS_NORMAL], ROWS[~IS_NORMAL & (weights > 0)]
    )
    assert_allclose(model.decision_function(QUERIES), expected.decision_function(QUERIES))
    assert_array_equal(model.set_aside_, np.flatnonzero(IS_NORMAL)[expected.set_aside_])
    assert set(np.flatnonzero(predictions < 0)) == {*model.set_aside_, *np.flatnonzero(~IS_NORMAL)}


def test_precomputed_kernel_excludes_labeled_anomalies():
    model = inlier.SVDD(kernel="precomputed").fit(rbf_kernel(ROWS), LABELS)
    assert IS_NORMAL[model.support_].all()


def test_score_is_roc_auc_and_nan_without_both_labels():
    model = inlier.OneClassKNN().fit(ROWS)
    assert model.score(ROWS, LABELS) == pytest.approx(roc_auc_score(LABELS, model.score_samples(ROWS)))
    for y in None, 1 * IS_NORMAL, np.ones(100):
        with pytest.warns(UndefinedMetricWarning, match="StratifiedKFold"):
            assert np.isnan(model.score(ROWS, y))


def test_cross_validation_on_breast_cancer(breast_cancer):
    scores = cross_val_score(inlier.AutoDetector(), *breast_cancer, cv=3)
    assert scores.mean() > 0.95
    pipeline = make_pipeline(StandardScaler(), inlier.OneClassKNN())
    results = cross_validate(
        pipeline, *breast_cancer, scoring=["roc_auc", "average_precision", "f1", "accuracy"]
    )
    assert all(values.mean() > 0.8 for name, values in results.items() if name.startswith("test_"))


@pytest.mark.parametrize("scoring", [None, "roc_auc", "balanced_accuracy"])
def test_grid_search_cv_refit_rejects_anomalies(breast_cancer, scoring):
    X_train, X_test, y_train, y_test = train_test_split(*breast_cancer, random_state=0)
    pipeline = make_pipeline(StandardScaler(), inlier.OneClassKNN())
    search = GridSearchCV(
        pipeline, {"oneclassknn__n_neighbors": [3, 10]}, scoring=scoring, error_score="raise"
    )
    predictions = search.fit(X_train, y_train).predict(X_test)
    scaler, detector = search.best_estimator_
    expected = clone(detector).fit(scaler.transform(X_train[y_train == 1]))
    assert_array_equal(predictions, expected.predict(scaler.transform(X_test)))
    assert np.mean(predictions[y_test == -1] == -1) > 0.5


def test_grid_search_passes_labels_through_fit_predict_and_score():
    search = GridSearch(inlier.OneClassKNN(), {"n_neighbors": [2, 5]})
    assert (search.fit_predict(ROWS, LABELS)[~IS_NORMAL] == -1).all()
    assert search.score(ROWS, LABELS) == 1
