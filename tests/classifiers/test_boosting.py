"""Boosted trees and target encoding, compared with scikit-learn and with direct counts."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

import inlier
from inlier import AutoClassifier
from inlier.classifiers.ensemble.boosting import _assign_bins, _compute_bin_edges, fit_forest
from inlier.classifiers.ensemble.features import TargetEncoder, _estimate_prior_strength


@pytest.mark.parametrize("classes", [[0, 1], [0, 1, 2], [0, 2]], ids=["two", "three", "one absent"])
@pytest.mark.parametrize("seed", [0, 3])
def test_forest_matches_scikit_learn(classes, seed):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(900, 4))
    X[:, 1] = X[:, 1].round()
    X[:, 3] = np.nan
    X[rng.random(900) < 0.2, 2] = np.nan
    y = np.take(classes, (X[:, 0] + X[:, 1] + rng.normal(size=900) > 0) + 1 * np.isnan(X[:, 2]), mode="wrap")
    X = np.column_stack([X, rng.normal(size=(900, 3))])
    X[-20:, 0] = np.nan
    weights = rng.uniform(0.5, 2, 900)
    forest = fit_forest(X, y, weights, np.arange(600), np.arange(600, 900), seed)
    bins = _assign_bins(X, [_compute_bin_edges(column) for column in X[:600].T])
    bins = np.where(np.isnan(X), np.nan, bins)
    bins[:, 3] = 0
    model = HistGradientBoostingClassifier(
        max_iter=500,
        max_depth=4,
        min_samples_leaf=10,
        max_features=0.5,
        l2_regularization=1.0,
        early_stopping=True,
        n_iter_no_change=20,
        random_state=seed,
    )
    model.fit(
        bins[:600], y[:600], weights[:600], X_val=bins[600:], y_val=y[600:], sample_weight_val=weights[600:]
    )
    assert len(forest.trees) == model.n_iter_ * model.n_trees_per_iteration_
    assert_allclose(softmax(forest.compute_scores(X)[:, classes], axis=1), model.predict_proba(bins))


def test_forest_without_a_split_predicts_the_class_priors():
    y = np.arange(100) % 4 // 3
    forest = fit_forest(np.ones((100, 2)), y, np.ones(100), np.arange(80), np.arange(80, 100), 0)
    assert_allclose(softmax(forest.compute_scores(np.zeros((1, 2))), axis=1), [[0.75, 0.25]])


def test_high_cardinality_encoding_is_out_of_fold():
    rng = np.random.default_rng(0)
    categories = rng.integers(30, size=400)
    folds = np.arange(400) % 5
    weights = rng.uniform(1, 2, 400)
    y = (rng.random(400) < categories / 40).astype(int)
    encoder, values = TargetEncoder.fit(
        categories[:, None] * 1.0, y, weights, np.array([0]), np.array([30]), folds
    )
    prior = np.average(y, weights=weights)
    totals = np.c_[np.bincount(categories, y * weights), np.bincount(categories, weights)]
    strength = _estimate_prior_strength(totals, prior)
    out_of_fold_weights = ((categories[:, None] == categories) & (folds[:, None] != folds)) * weights
    assert_allclose(
        prior * np.exp(values[:, 0, 0]),
        (out_of_fold_weights @ y + strength * prior) / (out_of_fold_weights.sum(1) + strength),
    )
    assert_allclose(encoder.transform(np.array([[30], [np.nan]])), 0)


def test_prior_strength_recovers_beta_parameters():
    rng = np.random.default_rng(0)
    totals = np.c_[rng.binomial(20, rng.beta(2, 8, 5000)), np.full(5000, 20)]
    assert_allclose(_estimate_prior_strength(totals, 0.2), 10, rtol=0.1)


def make_payments(n_samples, seed, effect):
    rng = np.random.default_rng(seed)
    shop = rng.integers(150, size=n_samples)
    noise = rng.integers(600, size=n_samples)
    table = pd.DataFrame(
        {"shop": shop.astype(str), "till": noise.astype(str), "amount": rng.normal(size=n_samples)}
    )
    return table, rng.random(n_samples) < 0.15 + effect * (shop % 5 == 0)


def test_high_cardinality_categories_are_fitted_and_saved(tmp_path):
    model = AutoClassifier().fit(*make_payments(1500, 0, 0.7))
    (queries, y_true) = make_payments(1500, 1, 0.7)
    best = roc_auc_score(y_true, queries["shop"].astype(int) % 5 == 0)
    assert roc_auc_score(y_true, model.predict_proba(queries)[:, 1]) > best - 0.03
    assert_allclose(model.precision_, y_true[model.predict(queries)].mean(), atol=0.07)
    inlier.save(model, tmp_path / "model")
    assert_array_equal(inlier.load(tmp_path / "model").predict_proba(queries), model.predict_proba(queries))


def test_uninformative_categories_give_prior_probabilities():
    model = AutoClassifier().fit(*make_payments(1000, 0, 0))
    assert np.abs(model.predict_proba(make_payments(500, 1, 0)[0])[:, 1] - 0.15).mean() < 0.03
    assert model.precision_ < 0.2


def test_axis_aligned_rule_is_invariant_to_order_and_threads():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 10))
    y = (X[:, 0] > 0.5) & (X[:, 1] < 0.3) & (X[:, 2] > -0.8)
    model = AutoClassifier(n_jobs=1).fit(X[:1000], y[:1000])
    assert model.score(X[1000:], y[1000:]) > 0.99
    other = AutoClassifier(n_jobs=2).fit(X[999::-1, ::-1], y[999::-1])
    assert_allclose(other.predict_proba(X[:, ::-1]), model.predict_proba(X), atol=1e-12)


def test_singleton_class_does_not_disable_boosting():
    X = np.random.default_rng(0).normal(size=(1200, 6))
    y = np.append(2, (X[1:, 0] > 0.5) & (X[1:, 1] < 0.3))
    assert AutoClassifier().fit(X[:600], y[:600]).score(X[600:], y[600:]) > 0.98
