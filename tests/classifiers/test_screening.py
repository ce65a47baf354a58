"""AutoClassifier's `min_recall` guarantee, and its thresholds for costs and prevalence."""

import numpy as np
import pytest
from imblearn.over_sampling import SMOTE
from numpy.testing import assert_allclose, assert_array_equal
from reference_classifiers import make_blobs
from sklearn.base import clone
from sklearn.metrics import log_loss

import inlier
from inlier import AutoClassifier
from inlier._dependence import find_dependence
from inlier.classifiers.ensemble.model import Stacker, select_stacker
from inlier.classifiers.ensemble.training import detect_interpolated_rows


def make_patients(n_samples, positives, seed):
    y = np.random.default_rng(seed).permutation(n_samples) < positives
    return np.random.default_rng(seed).normal(size=(n_samples, 6)) + np.outer(y, [2, 1, 1, 0, 0, 0]), y


QUERIES, Y_TRUE = make_patients(1000, 500, 100)
MODEL = AutoClassifier().fit(*make_patients(450, 90, 0))


def make_visits(seed, noise=0.05):
    X, y = make_patients(110, 30, seed)
    rng = np.random.default_rng(seed + 50)
    patient = rng.permutation(440) // 4
    return X[patient] + noise * rng.normal(size=(440, 6)), y[patient], patient


def make_jittered_oversample(seed):
    X, y = make_patients(300, 30, seed)
    extra = np.flatnonzero(y).repeat(5)
    noise = 0.02 * np.random.default_rng(seed + 50).normal(size=(150, 6))
    return np.vstack([X, X[extra] + noise]), np.append(y, y[extra]), None


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: (*make_visits(seed)[:2], None),
        lambda seed: make_visits(seed, 0.3),
        make_jittered_oversample,
        lambda seed: (*SMOTE(random_state=seed).fit_resample(*make_patients(260, 30, seed)), None),
    ],
    ids=["visits", "loose visits with groups", "oversampled", "SMOTE"],
)
def test_recall_matches_target_and_estimate_on_dependent_rows(make):
    recalls = []
    estimated_recalls = []
    for X, y, groups in map(make, range(6)):
        model = AutoClassifier(min_recall=0.9, pos_label=True).fit(X, y, groups=groups)
        recalls.append(model.predict(QUERIES[Y_TRUE]).mean())
        estimated_recalls.append(model.recall_)
    assert_allclose(np.mean(recalls), [0.9, np.mean(estimated_recalls)], atol=0.07)


def test_only_interpolated_rows_are_detected():
    rng = np.random.default_rng(0)
    X, y = SMOTE(random_state=0).fit_resample(*make_patients(260, 30, 0))
    order = rng.permutation(len(y))
    assert_array_equal(detect_interpolated_rows(X[order], y[order].astype(int)), order >= 260)
    low_rank_sets = [rng.normal(size=(300, rank)) @ rng.normal(size=(rank, 6)) for rank in (1, 2, 3)]
    for rows in *low_rank_sets, np.unique(rng.integers(4, size=(300, 5)), axis=0).astype(float):
        assert not detect_interpolated_rows(rng.permutation(rows), np.zeros(len(rows), int)).any()


def test_compact_classes_are_not_reported_as_dependence():
    assert not AutoClassifier().fit(*make_blobs([6] * 30, 8, gap=60)).dependence_


def test_degenerate_groups_raise_or_warn():
    X, y = make_patients(60, 10, 0)
    with pytest.raises(ValueError, match="one group"):
        AutoClassifier().fit(X, y, groups=np.zeros(60))
    with pytest.warns(UserWarning, match="positive rows are in one group"):
        AutoClassifier().fit(X, y, groups=np.where(y, -1, np.arange(60)))


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
def test_min_recall_holds_whichever_values_are_missing(missing_fraction):
    X, y = make_patients(450, 90, 0)
    rng = np.random.default_rng(1)
    model = AutoClassifier(min_recall=0.9).fit(np.where(rng.random(X.shape) < missing_fraction, np.nan, X), y)
    for is_missing in np.arange(6) == 0, np.arange(6) > 2, rng.random(QUERIES.shape) < 0.3:
        flagged = model.predict(np.where(is_missing, np.nan, QUERIES))
        assert flagged[Y_TRUE].mean() > 0.86
        assert flagged[~Y_TRUE].mean() < 0.85
    matched_queries = np.where(rng.random(QUERIES.shape) < missing_fraction, np.nan, QUERIES)
    assert_allclose(model.false_alarm_rate_, model.predict(matched_queries[~Y_TRUE]).mean(), atol=0.06)


def test_informative_missingness_is_not_imputed():
    X, y = make_patients(450, 90, 0)
    X[~y & (np.arange(450) % 4 > 0), 0] = np.nan
    healthy = np.where(np.arange(6) == 0, np.nan, QUERIES[~Y_TRUE])
    assert AutoClassifier(min_recall=0.9).fit(X, y).predict(healthy).mean() < 0.1


@pytest.mark.parametrize("goal", [{}, {"optimize": "g_mean"}, {"miss_cost": 0.01}, {"prevalence": 1e-4}])
def test_all_missing_row_gets_pos_label_under_any_objective(goal):
    model = AutoClassifier(pos_label=1, **goal).fit(*make_blobs([60, 25, 10], 4))
    assert model.predict(np.full((1, 4), np.nan)) == [1]


@pytest.mark.parametrize(
    ("method", "arguments"),
    [("with_min_recall", [0.97]), ("with_costs", [50, 5]), ("with_prevalence", [0.01])],
)
def test_new_objective_matches_refit_and_preserves_original(method, arguments, tmp_path):
    before = MODEL.predict(QUERIES)
    inlier.save(MODEL, tmp_path / "model")
    changed = getattr(inlier.load(tmp_path / "model"), method)(*arguments)
    getattr(MODEL, method)(*arguments)
    refitted = clone(changed).fit(*make_patients(450, 90, 0))
    assert_array_equal(changed.predict(QUERIES), refitted.predict(QUERIES))
    assert (changed.recall_, changed.precision_) == (refitted.recall_, refitted.precision_)
    assert (changed.predict(QUERIES) != before).any()
    assert_array_equal(MODEL.predict(QUERIES), before)
    with pytest.raises(ValueError, match="must be a number"):
        getattr(MODEL, method)(-1)
    with pytest.raises(ValueError, match="not fitted"):
        getattr(AutoClassifier(), method)(*arguments)


def test_costs_and_prevalence_follow_bayes_rule():
    true_probabilities = MODEL.predict_proba(QUERIES)[:, 1]
    assert_array_equal(MODEL.with_costs(90, 10).predict(QUERIES), true_probabilities > 0.1)
    rare_model = MODEL.with_prevalence(0.01)
    odds = true_probabilities / (1 - true_probabilities) * (1 / 99) / (90 / 360)
    assert_allclose(rare_model.predict_proba(QUERIES)[:, 1], odds / (1 + odds))
    true_positives = 0.01 * rare_model.recall_
    assert_allclose(
        rare_model.precision_, true_positives / (true_positives + 0.99 * rare_model.false_alarm_rate_)
    )
    assert MODEL.with_costs(0.1).with_min_recall(0.9).recall_ >= 0.9


def test_sample_weights_set_the_probabilities_and_zero_drops_a_row():
    X, y = make_patients(300, 60, 0)
    padded_model = AutoClassifier().fit(
        np.vstack([X, X]), np.append(y, ~y), sample_weight=np.repeat([7, 0], 300)
    )
    assert_allclose(
        padded_model.predict_proba(QUERIES), AutoClassifier().fit(X, y).predict_proba(QUERIES), atol=1e-6
    )
    noise = np.random.default_rng(1).normal(size=(400, 2))
    labels = np.arange(400) % 2
    # Positive rows with a positive first column have weight 9.
    model = AutoClassifier().fit(noise, labels, sample_weight=np.where(labels & (noise[:, 0] > 0), 9, 1))
    assert_allclose(model.predict_proba([[-1, 0], [1, 0]])[:, 1], [0.5, 0.9], atol=0.15)
    with pytest.raises(ValueError, match="class True has the sample weight zero"):
        AutoClassifier().fit(X, y, sample_weight=~y)


@pytest.mark.parametrize(("leak", "expected_index"), [(0.2, 1), (4.0, 0)])
def test_leave_one_out_stacker_is_used_unless_it_leaks(leak, expected_index):
    rng = np.random.default_rng(0)
    codes = (np.arange(200) < 30).astype(np.intp)
    indicators = np.eye(2)[codes][:, :, None]
    purged_scores = rng.normal(size=(200, 2, 2)) + indicators
    score_arrays = [purged_scores, purged_scores + leak * indicators]
    expected = Stacker.fit(score_arrays[expected_index], codes, np.ones(200))
    assert np.array_equal(select_stacker(score_arrays, codes, np.ones(200)).weights, expected.weights)


def test_probabilities_stay_calibrated_with_undeclared_near_duplicates():
    rng = np.random.default_rng(0)
    y = (rng.random(1120) < 0.25).astype(int)
    X = rng.normal(size=(1120, 8)) + np.outer(y, [1.5, *[0] * 7])
    visits = rng.permutation(480) // 4
    model = inlier.AutoClassifier().fit(X[visits] + rng.normal(0, 0.05, (480, 8)), y[visits])
    prior_loss = log_loss(y[120:], np.full(1000, 0.25))
    assert log_loss(y[120:], model.predict_proba(X[120:])) < prior_loss


def test_purging_keeps_a_contiguous_minority_class():
    steps = np.random.default_rng(0).normal(size=(400, 4))
    y = (np.arange(400) < 12).astype(int)
    X = steps.cumsum(axis=0) + np.outer(y, [60, 0, 0, 0])
    model = AutoClassifier().fit(X, y)
    assert 0 < model.dependence_.window < find_dependence(X, None, y).window
    assert_array_equal(model.predict(X + 0.1), y)
