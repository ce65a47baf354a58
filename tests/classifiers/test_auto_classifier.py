from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference_classifiers import make_blobs
from scipy.special import expit
from sklearn.metrics import f1_score, recall_score
from threadpoolctl import threadpool_info, threadpool_limits

import inlier
from inlier import AutoClassifier


def make_logistic_task(n_samples, seed, n_features=4):
    """Return X, y and the true probability of class 1 (about 12% of rows), which depends on two features."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_samples, n_features))
    true_probabilities = expit(2 * X[:, 0] - 1.5 * X[:, 1] - 3.6)
    return X, (rng.uniform(size=n_samples) < true_probabilities).astype(int), true_probabilities


QUERIES, Y_TRUE, TRUE_PROBABILITIES = make_logistic_task(4000, 100)


@pytest.mark.parametrize(("n_samples", "error"), [(1500, 0.03), (12_000, 0.014)])
def test_probabilities_and_estimates_are_calibrated(n_samples, error):
    model = AutoClassifier().fit(*make_logistic_task(n_samples, 0)[:2])
    assert np.abs(model.predict_proba(QUERIES)[:, 1] - TRUE_PROBABILITIES).mean() < error
    flagged = model.predict(QUERIES)
    assert_allclose(model.recall_, flagged[Y_TRUE == 1].mean(), atol=0.08)
    assert_allclose(model.precision_, Y_TRUE[flagged == 1].mean(), atol=0.08)
    assert_allclose(model.false_alarm_rate_, flagged[Y_TRUE == 0].mean(), atol=0.02)


def test_each_objective_is_near_bayes_optimal():
    def compute_g_mean(y_true, flagged):
        return np.sqrt(recall_score(y_true, flagged, average=None).prod())

    for optimize, metric in [("f1", f1_score), ("g_mean", compute_g_mean)]:
        flagged = AutoClassifier(optimize).fit(*make_logistic_task(1000, 0)[:2]).predict(QUERIES)
        best = max(
            metric(Y_TRUE, threshold < TRUE_PROBABILITIES) for threshold in (0.1, 0.15, 0.3, 0.35, 0.4)
        )
        assert metric(Y_TRUE, flagged) > best - 0.025


def test_noise_features_give_prior_probabilities():
    rng = np.random.default_rng(0)
    model = AutoClassifier().fit(rng.normal(size=(150, 80)), np.arange(150) < 30)
    assert np.abs(model.predict_proba(rng.normal(size=(500, 80)))[:, 1] - 0.2).mean() < 0.06


@pytest.mark.parametrize(("n_samples", "target", "copies"), [(200, 0.9, 1), (200, 0.9, 4), (80, 0.97, 1)])
def test_min_recall_holds_on_new_rows(n_samples, target, copies):
    recalls = []
    alarms = []
    for seed in range(16):
        X, y, _ = make_logistic_task(n_samples, seed)
        model = AutoClassifier(min_recall=target).fit(np.tile(X, (copies, 1)), np.tile(y, copies))
        flagged = model.predict(QUERIES[:1500])
        recalls.append(flagged[Y_TRUE[:1500] == 1].mean())
        alarms.append(flagged[Y_TRUE[:1500] == 0].mean())
    assert np.mean(recalls) > target - 2 * np.std(recalls) / 4
    assert np.mean(alarms) < (0.45 if target < 0.95 else 0.8)


def test_min_recall_applies_to_pos_label_and_never_lowers_recall():
    X, y = make_blobs([200, 80, 30], 3)
    labels = np.array(["well", "mild", "grave"])[y]
    default_model = AutoClassifier().fit(X, labels)
    assert default_model.pos_label_ == "grave"
    assert_array_equal(AutoClassifier(min_recall=0.01).fit(X, labels).predict(X), default_model.predict(X))
    assert AutoClassifier(min_recall=0.9, pos_label="mild").fit(X, labels).recall_ >= 0.9


def test_feature_importances_detect_interaction():
    X = np.random.default_rng(0).normal(size=(1200, 20))
    y = X[:, 3] * X[:, 7] > 0.4
    model = AutoClassifier().fit(X[:600], y[:600])
    assert set(model.feature_importances_.argsort()[-2:]) == {3, 7}
    assert_allclose(model.feature_importances_.sum(), 1)
    assert f1_score(y[600:], model.predict(X[600:])) > 0.85


def test_discrete_xor_is_fitted():
    X = np.random.default_rng(0).integers(2, size=(200, 2))
    model = AutoClassifier().fit(X, X[:, 0] ^ X[:, 1])
    assert_allclose(model.predict_proba([[0, 0], [0, 1], [1, 0], [1, 1]])[:, 1], [0, 1, 1, 0], atol=0.03)


@pytest.mark.parametrize("optimize", ["f1", "g_mean"])
@pytest.mark.parametrize("sizes", [[1, 1], [2, 2], [5, 1, 1], [30, *[6] * 39]], ids=len)
def test_singleton_classes_and_many_classes(sizes, optimize):
    X, y = make_blobs(sizes, 8, gap=30)
    queries, y_true = make_blobs([5] * len(sizes), 8, seed=1, gap=30)
    assert_array_equal(AutoClassifier(optimize).fit(X, y).predict(queries), y_true)


def test_robust_to_units_constant_columns_and_outlier():
    X, y, _ = make_logistic_task(600, 0)
    expected = AutoClassifier().fit(X, y).predict_proba(QUERIES)

    def distort_columns(rows):
        return np.column_stack([rows * [1e-6, 1e6, 1, 1], np.ones(len(rows)), np.full(len(rows), np.nan)])

    X[0, 0] = 1e12
    assert (
        np.abs(
            AutoClassifier().fit(distort_columns(X), y).predict_proba(distort_columns(QUERIES)) - expected
        ).mean()
        < 0.02
    )


def test_missing_value_is_imputed_from_correlated_column():
    X, y, _ = make_logistic_task(600, 0)
    model = AutoClassifier().fit(np.column_stack([X, X[:, 0]]), y)
    complete = model.predict_proba(np.column_stack([QUERIES, QUERIES[:, 0]]))
    incomplete = model.predict_proba(np.column_stack([QUERIES, np.full(len(QUERIES), np.nan)]))
    assert np.abs(complete - incomplete).mean() < 0.01


def test_categories_and_informative_missingness(tmp_path):
    rng = np.random.default_rng(0)
    ward = rng.choice(["a", "b", "c", "d", None], 600)
    tested = rng.uniform(size=600) < 0.5
    frame = pd.DataFrame({"ward": ward, "age": rng.normal(50, 9, 600), "marker": rng.lognormal(size=600)})
    frame.loc[~tested, "marker"] = np.nan
    y = np.where((ward == "b") & tested, "ill", "well")
    inlier.save(AutoClassifier().fit(frame[:400], y[:400]), tmp_path / "model")
    model = inlier.load(tmp_path / "model")
    assert f1_score(y[400:], model.predict(frame[400:]), pos_label="ill") > 0.95
    assert model.feature_importances_.argmin() == 1
    assert set(model.predict(frame.assign(ward="new"))) == {"well"}


@pytest.mark.parametrize("settings", [{"optimize": "auc"}, {"min_recall": 95}, {"pos_label": "ill"}])
def test_invalid_parameters_raise(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        AutoClassifier(**settings).fit([[0], [1]], [0, 1])


def test_concurrent_fits_agree_and_restore_blas_threads():
    X, y, _ = make_logistic_task(300, 0)
    with threadpool_limits(2, user_api="blas"), ThreadPoolExecutor(4) as pool:
        before = threadpool_info()
        results = list(pool.map(lambda _: AutoClassifier().fit(X, y).predict_proba(X), range(4)))
        assert threadpool_info() == before
    assert all(np.array_equal(result, results[0]) for result in results)
