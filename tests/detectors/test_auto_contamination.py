"""AutoDetector on contaminated training rows, and on tables with rare categories."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score
from test_auto_detector import compute_rejection_rate, make_contaminated_rows, make_normal_rows

import inlier
from inlier import AutoDetector
from inlier._data.samples import prepare_samples
from inlier.detectors.auto.contamination import compute_trust_weights, estimate_contamination
from inlier.detectors.auto.scaling import fit_tail_scaler
from inlier.tables import Recipe, fit_table


def make_traffic_frame(n_samples, seed):
    """Return eight numeric columns and a category; eight rare services hold 0.5% of the rows each."""
    rng = np.random.default_rng(seed)
    services = ["web", "mail", *(f"rare{index}" for index in range(8))]
    frame = pd.DataFrame(rng.normal(size=(n_samples, 8))).add_prefix("x")
    return frame.assign(service=rng.choice(services, n_samples, p=[0.66, 0.3, *[0.005] * 8]))


def test_default_ranks_dense_overlapping_cluster_above_normal_rows():
    def make_rows(seed):
        rows = make_normal_rows(1500, 8, seed)
        rows[:30] = rows[:30] / 5 + 1.5
        return rows

    scores = AutoDetector().fit(make_rows(0)).score_samples(make_rows(1))
    assert roc_auc_score(np.arange(1500) >= 30, scores) > 0.78


@pytest.mark.parametrize(("n_samples", "fraction"), [(150, 0.04), (1200, 0.02), (1200, 0.07)])
def test_auto_excludes_cluster_and_preserves_reject_rate(n_samples, fraction):
    rows, is_anomaly = make_contaminated_rows(n_samples, fraction)
    model = AutoDetector(contamination="auto").fit(rows)
    assert is_anomaly[model.set_aside_].all()
    assert model.estimate_contamination() == len(model.set_aside_) / n_samples
    assert model.estimate_contamination() == pytest.approx(fraction, rel=0.1)
    assert AutoDetector().fit(rows).estimate_contamination() == pytest.approx(model.estimate_contamination())
    new, is_anomaly = make_contaminated_rows(3000, 0.1, 1)
    assert compute_rejection_rate(model, new[is_anomaly]) == 1
    assert 0.02 < compute_rejection_rate(model, new[~is_anomaly]) < 0.085


@pytest.mark.parametrize("transform", [np.positive, np.exp])
def test_auto_excludes_nothing_from_clean_rows(transform):
    rows = transform(make_normal_rows(4200, 5))
    model = AutoDetector(contamination="auto").fit(rows[:1200])
    assert not len(model.set_aside_)
    assert 0.035 < compute_rejection_rate(model, rows[1200:]) < 0.065


def test_auto_accepts_large_mode_and_frequent_duplicate():
    rows = np.vstack(
        [make_normal_rows(900, 6), 3 * make_normal_rows(150, 6, 1) + 15, np.full((150, 6), -9.0)]
    )
    model = AutoDetector(contamination="auto").fit(rows)
    assert compute_rejection_rate(model, 3 * make_normal_rows(300, 6, 2) + 15) < 0.2
    assert compute_rejection_rate(model, make_normal_rows(1000, 6, 3)) < 0.08
    assert model.predict([[-9.0] * 6]) == 1


@pytest.mark.parametrize("n_samples", [1, 2, 6, 11, 12])
def test_auto_supports_tiny_tables(n_samples):
    model = AutoDetector(contamination="auto").fit(make_normal_rows(n_samples, 2))
    assert model.predict([[1e6, 1e6]]) == -1
    assert model.estimate_contamination() < 0.2


def test_auto_supports_missing_values_weights_and_known_anomalies(tmp_path):
    rows, is_anomaly = make_contaminated_rows(1100, 0.05)
    rows[::9, 0] = np.nan
    weights = np.arange(1100) % 10
    model = AutoDetector(contamination="auto").fit(rows, sample_weight=weights, anomalies=[[-5.0] * 6])
    assert model.estimate_contamination() == pytest.approx(np.average(is_anomaly, weights=weights), abs=0.01)
    inlier.save(model, tmp_path / "model")
    assert_array_equal(inlier.load(tmp_path / "model").score_samples(rows), model.score_samples(rows))


def test_auto_does_not_treat_trimmed_rare_values_as_unseen():
    frame = make_traffic_frame(1200, 0).assign(flag=1.0 * (np.arange(1200) % 100 == 0))
    model = AutoDetector(contamination="auto").fit(frame)
    queries = frame[1:5].assign(service=["rare0", "new", "web", "web"], flag=[0, 0, 1, 2])
    rare_service, unseen_service, rare_flag, _ = -model.score_samples(queries)
    assert max(rare_service, rare_flag) < unseen_service / 100
    assert not model.scaler_.scaler.constant_column_penalty.any()


def test_trust_decreases_linearly_with_isolation_rank():
    rows = prepare_samples(make_normal_rows(200, 3))
    trust = compute_trust_weights(rows, 0.0, lambda subset: fit_tail_scaler(subset.values))
    assert_allclose(
        np.sort(trust)[::-1], np.interp((np.arange(200) + 0.5) / 200, [0.7, 0.9], [1, 0]), atol=1e-9
    )
    norms = np.linalg.norm(rows.values, axis=1)
    assert np.median(norms[trust == 0]) > np.quantile(norms[trust == 1], 0.95)


@pytest.mark.parametrize("outlier_count", [0, 30])
def test_estimate_is_excess_over_exponential_tail(outlier_count):
    log_scores = -np.log((np.arange(1000) + 0.5) / 1000)
    log_scores[:outlier_count] = 50
    estimate = estimate_contamination(np.exp(log_scores), np.full(1000, 0.001))
    assert estimate == pytest.approx(outlier_count / 1000, abs=1e-6)


def test_rare_categories_do_not_mask_numeric_anomalies():
    model = AutoDetector(0.01).fit(make_traffic_frame(2500, 0))
    new = make_traffic_frame(3000, 1)
    assert 0.004 < compute_rejection_rate(model, new) < 0.018
    assert compute_rejection_rate(model, new.assign(x0=5.0, x1=5.0)) > 0.75


def test_held_out_singleton_category_scores_as_in_refit():
    frame = make_traffic_frame(1100, 0)
    frame.loc[7, "service"] = "singleton"
    held_out = AutoDetector().fit(frame).training_scores_
    assert held_out[7] == pytest.approx(AutoDetector(cv=10).fit(frame).training_scores_[7], rel=0.15)
    assert held_out[7] < 1.5 * np.delete(held_out, 7).min()


def test_reasons_include_out_of_range_number_beside_unseen_category():
    model = fit_table(make_traffic_frame(300, 0).query("service in ('web', 'mail')"))
    queries = make_traffic_frame(2, 1).assign(service="new", **{f"x{index}": 0.0 for index in range(8)})
    reasons = model.verdicts(queries.assign(x3=[3.0, 0.0]), explain=True)["reasons"]
    assert reasons[0].startswith("service = new (not seen as normal); x3 = 3 (normal ")
    assert reasons[1] == "service = new (not seen as normal)"


def test_table_model_saves_auto_contamination(tmp_path):
    frame = pd.DataFrame(make_contaminated_rows(200, 0.05)[0]).add_prefix("x").sample(frac=1, random_state=0)
    inlier.save(fit_table(frame, recipe=Recipe(contamination="auto")), tmp_path / "model")
    loaded = inlier.load(tmp_path / "model")
    assert loaded.recipe.contamination == "auto"
    assert loaded.estimator.estimate_contamination() == pytest.approx(0.05)
