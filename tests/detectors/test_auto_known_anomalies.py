import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import roc_auc_score
from test_auto_detector import compute_rejection_rate, make_machine_frame, make_normal_rows

import inlier
from inlier import AutoDetector
from inlier._algorithms.kernels import Kernel
from inlier.detectors.auto.semi_supervised import _fit_kernel_ridge


def make_anomalies(n_samples, seed, column=0):
    """Return rows with a mean shift in two of ten columns."""
    return make_normal_rows(n_samples, 10, seed) + 2.5 * np.isin(np.arange(10), [column, column + 1])


def compute_auc(model, anomalies):
    scores = model.score_samples(np.vstack([make_normal_rows(500, 10, 99), anomalies]))
    return roc_auc_score(np.arange(len(scores)) < 500, scores)


@pytest.fixture(scope="module")
def semi_supervised_model():
    return AutoDetector().fit(make_normal_rows(1000, 10), anomalies=make_anomalies(10, 1))


def test_known_anomalies_improve_auc_without_masking_other_types(semi_supervised_model):
    unsupervised_model = AutoDetector().fit(make_normal_rows(1000, 10))
    assert (
        compute_auc(semi_supervised_model, make_anomalies(500, 2))
        > compute_auc(unsupervised_model, make_anomalies(500, 2)) + 0.04
    )
    assert (
        compute_rejection_rate(semi_supervised_model, make_normal_rows(200, 10, 3) - 7 * np.eye(10)[5]) > 0.9
    )


@pytest.mark.parametrize("n_samples", [60, 1000])
def test_threshold_attains_reject_rate(n_samples):
    models = (
        AutoDetector(0.1).fit(make_normal_rows(n_samples, 10, seed), anomalies=make_anomalies(8, 50 + seed))
        for seed in range(6)
    )
    assert np.mean(
        [compute_rejection_rate(model, make_normal_rows(1000, 10, 77)) for model in models]
    ) == pytest.approx(0.1, abs=0.03)


def test_kernel_ridge_leave_one_out_is_exact():
    rows = make_normal_rows(30, 3)
    anomalies = make_normal_rows(4, 3, 1) + 1
    kernel = Kernel("laplacian", 0.3)
    expansion, held_out = _fit_kernel_ridge(rows, anomalies, kernel, kernel.compute_matrix(rows, rows))
    both = np.vstack([rows, anomalies])
    labels = np.arange(34) >= 30
    weights = 1 / np.where(labels, 1, np.sqrt(34 / 4))
    reference = KernelRidge(0.1, kernel="laplacian", gamma=expansion.kernel.gamma)
    assert_allclose(expansion(2 * both), reference.fit(both, labels, weights).predict(2 * both), atol=1e-10)
    for row in 0, 17:
        reference.fit(*(np.delete(part, row, axis=0) for part in (both, labels, weights)))
        assert held_out[row] == pytest.approx(reference.predict(rows[[row]])[0])


def test_contributions_sum_to_score_and_identify_anomalous_columns(semi_supervised_model):
    rows = make_anomalies(100, 4)
    rows[0, 7] = np.nan
    contributions = semi_supervised_model.explain(rows)
    assert_allclose(contributions.sum(axis=1), -semi_supervised_model.score_samples(rows))
    assert set(contributions.mean(axis=0).argsort()[-2:]) == {0, 1}
    assert contributions[0, 7] == 0
    assert semi_supervised_model.nearest_rows(make_normal_rows(1000, 10)[[5]], 1)[1] == 5


def test_similar_anomalies_matches_only_near_rows(semi_supervised_model):
    anomalies = make_anomalies(10, 1)
    rows = np.vstack([anomalies + 0.05, np.zeros(10), 1000 * anomalies[:1], np.full(10, np.nan)])
    assert semi_supervised_model.similar_anomalies(rows).tolist() == [*range(10), -1, -1, -1]
    assert (semi_supervised_model.predict(anomalies) == -1).all()
    assert AutoDetector().fit(make_normal_rows(30, 10)).similar_anomalies(anomalies).tolist() == [-1] * 10


def test_held_out_anomaly_scores_attain_accept_rate():
    anomalies = np.repeat(make_anomalies(60, 5), 2, axis=0)
    model = AutoDetector().fit(make_normal_rows(1000, 10), anomalies=anomalies)
    new = make_anomalies(1000, 6)
    assert 1 - compute_rejection_rate(
        model.with_accept_rate_of_scores(0.2, model.anomaly_scores_), new
    ) == pytest.approx(0.2, abs=0.1)
    assert 1 - compute_rejection_rate(model.with_accept_rate(0.2, anomalies), new) > 0.35


@pytest.mark.parametrize("empty_table", [None, make_machine_frame(0)])
def test_partial_fit_after_load_equals_fit(empty_table, tmp_path):
    first = make_machine_frame(60)
    later = make_machine_frame(30, 1).assign(kind="valve")
    anomalies = make_machine_frame(4, 2).assign(
        kind=["valve", "pump", "mill", "fan"], wear=[9, 30, np.nan, 20]
    )
    inlier.save(AutoDetector().fit(first, anomalies=anomalies[:2]), tmp_path / "model")
    updated = (
        inlier.load(tmp_path / "model").partial_fit(empty_table, anomalies=anomalies[2:]).partial_fit(later)
    )
    fresh = AutoDetector().fit(pd.concat([first, later]), anomalies=anomalies)
    assert_array_equal(updated.decision_function(anomalies), fresh.decision_function(anomalies))
    assert_array_equal(updated.anomaly_scores_, fresh.anomaly_scores_)
    assert updated.similar_anomalies(anomalies).tolist() == [0, 1, 2, 3]


def test_partial_fit_with_only_anomalies_preserves_groups():
    rows = make_normal_rows(60, 10)
    groups = np.arange(60) // 6
    updated = AutoDetector().fit(rows, groups=groups).partial_fit([], anomalies=make_anomalies(2, 1))
    assert updated.offset_ == AutoDetector().fit(rows, groups=groups, anomalies=make_anomalies(2, 1)).offset_


@pytest.mark.parametrize("n_samples", [1, 2, 3, 8])
@pytest.mark.parametrize("anomalies", [[], [[np.nan, np.nan]], [[9, 9]], [[1e90, 0], [0, 0], [0, 0]]])
def test_degenerate_inputs_give_usable_model(n_samples, anomalies, tmp_path):
    rows = np.vstack([[0, 0], make_normal_rows(n_samples - 1, 2)])
    model = AutoDetector().fit(rows, anomalies=anomalies)
    inlier.save(model, tmp_path / "model")
    assert inlier.load(tmp_path / "model").predict([[1e6, -1e6]]) == -1
    assert len(model.anomaly_scores_) == len(anomalies)
    assert np.isfinite(model.explain([[1e6, -1e6], [0, 0]])).all()


def test_invalid_anomalies_raise():
    with pytest.raises(ValueError, match=r"known anomalies do not match.*3 features"):
        AutoDetector().fit(make_normal_rows(20, 2), anomalies=make_normal_rows(2, 3))
    with pytest.raises(ValueError, match="nothing to add"):
        AutoDetector().fit(make_normal_rows(20, 2)).partial_fit()
