"""The components of AutoClassifier, each compared with a direct computation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference_classifiers import make_blobs, make_lattice
from scipy.optimize import approx_fprime
from scipy.spatial.distance import cdist
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression, Ridge

from inlier._core.compute import compute_nca_loss
from inlier.calibration.decisions import compute_f1_thresholds, compute_g_mean_thresholds, enforce_min_recall
from inlier.classifiers.ensemble.features import FactorImputer
from inlier.classifiers.ensemble.learners import (
    NEIGHBOR_COUNTS,
    ClassNeighborIndex,
    _fit_logistic_regression,
    _fit_ridge_regression,
)
from inlier.classifiers.ensemble.model import Stacker
from inlier.classifiers.ensemble.training import deduplicate_and_shuffle_rows
from inlier.classifiers.labels import (
    compute_poststratification_weights,
    compute_tempered_weights,
    select_balanced_sample,
)
from inlier.classifiers.shapley import estimate_shapley_values


@pytest.mark.parametrize("sizes", [[5, 3], [100, 40, 1]])
def test_nca_loss_and_gradient(sizes):
    X, y = make_blobs(sizes, 5)
    row_weights = compute_tempered_weights(y)
    anchors = np.arange(0, len(y), 2)
    weights = np.linspace(1, 2, len(anchors))

    def compute_reference_loss(log_weights):
        affinities = row_weights * 2 ** -cdist(X * np.exp(log_weights), X * np.exp(log_weights), "cityblock")
        np.fill_diagonal(affinities, 0)
        same_class_fractions = (affinities * (y[:, None] == y)).sum(axis=1) / affinities.sum(axis=1)
        return -weights @ np.log(same_class_fractions[anchors] + 0.02)

    rows = X.astype(np.float32)
    loss, gradient = compute_nca_loss(rows, y, row_weights, anchors, weights, 0.02)
    assert_allclose(loss, compute_reference_loss(np.zeros(5)), rtol=1e-5)
    assert_allclose(gradient, approx_fprime(np.zeros(5), compute_reference_loss), atol=1e-3)


@pytest.mark.parametrize(
    "rows", [make_blobs([30, 10], 3)[0], make_lattice(60)[0], make_lattice(4)[0]], ids=len
)
@pytest.mark.parametrize("left_out", [False, True])
def test_class_distances(rows, left_out):
    distances = np.sort(cdist(rows, rows, "cityblock"))[:, int(left_out) :]
    counts = np.minimum(NEIGHBOR_COUNTS, len(rows) - 1)
    expected = [np.average(distances[:, :k], 1, 1 / np.arange(1, k + 1)) for k in counts]
    assert_allclose(
        ClassNeighborIndex.fit(rows, np.arange(len(rows)))
        .compute_mean_distances(rows, np.full(len(rows), left_out))
        .T,
        expected,
    )


def test_leave_one_out_outputs_match_refits():
    X, y = make_blobs([60, 20], 4)
    weights = compute_tempered_weights(y)
    targets = y[:, None].astype(float)
    for model, output, result, tolerance in [
        (Ridge(0.5, fit_intercept=False), "predict", _fit_ridge_regression(X, targets, weights, 0.5), 1e-9),
        (
            LogisticRegression(C=2, fit_intercept=False),
            "decision_function",
            _fit_logistic_regression(X, targets, np.ones(80), 0.5, -9 * targets),
            0.05,
        ),
    ]:
        assert_allclose(result[0].ravel(), model.fit(X, y, weights).coef_.ravel(), atol=tolerance / 10)
        refits = [
            getattr(model.fit(X, y, weights * (np.arange(80) != row)), output)(X[[row]]) for row in range(80)
        ]
        assert_allclose(result[1], refits, atol=tolerance)


def test_missing_values_get_their_conditional_means():
    rows = np.random.default_rng(0).normal(size=(300, 4)) @ np.triu(np.ones((4, 4)))
    imputer = FactorImputer.fit(rows)
    incomplete = rows[:5].copy()
    incomplete[:, :2] = np.nan
    imputer.impute_in_place(incomplete)
    covariance = rows.T @ rows / 300 + imputer.noise_variance * np.eye(4)
    assert_allclose(incomplete[:, :2], rows[:5, 2:] @ np.linalg.solve(covariance[2:, 2:], covariance[2:, :2]))


def test_stacking_recovers_known_weights():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(6000, 3, 2))
    y_true = softmax(scores @ [1.5, 0] + [1, 0, -1], axis=1)
    codes = rng.multinomial(1, y_true).argmax(axis=1)
    assert_allclose(
        Stacker.fit(scores, codes, np.ones(6000)).compute_probabilities(scores), y_true, atol=0.05
    )


@pytest.mark.parametrize("shape", [(1, 6), (200, 800)], ids=["informative", "nearly constant"])
def test_binary_thresholds_match_exhaustive_search(shape):
    scores = np.random.default_rng(0).beta(*shape, size=300)
    probabilities = np.column_stack([1 - scores, scores])
    ones = np.ones(300)

    def compute_f1(flagged):
        return 2 * (scores @ flagged) / (flagged.sum() + scores.sum())

    def compute_g_mean(flagged):
        return (scores @ flagged) * ((1 - scores) @ ~flagged)

    for objective, thresholds in [
        (compute_f1, compute_f1_thresholds(probabilities, ones, 1)),
        (compute_g_mean, compute_g_mean_thresholds(probabilities, ones)),
    ]:
        assert_allclose(
            objective(scores > thresholds[1]), max(objective(scores >= threshold) for threshold in scores)
        )


def test_the_recall_threshold_is_the_conformal_rank():
    true_probabilities = np.arange(1, 40) / 100
    members = np.column_stack([1 - true_probabilities, true_probabilities]), np.ones(39)
    thresholds, recall = enforce_min_recall(np.array([0.5, 0.5]), *members, 1, 0.9)
    assert_allclose(recall, 0.9)
    assert_allclose(thresholds[1] / thresholds.sum(), 0.04)


def test_balanced_sample_keeps_small_classes_and_reweights_large_ones():
    codes = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [900, 300, 10]))
    sample = select_balanced_sample(codes, 110)
    assert np.bincount(codes[sample]).tolist() == [50, 50, 10]
    assert_allclose(
        np.bincount(codes[sample], compute_poststratification_weights(codes, np.ones(1210), sample)),
        [900, 300, 10],
    )


@pytest.mark.parametrize(
    ("data", "n_repeats", "n_records"),
    [
        (make_blobs([40, 20], 2), 3, 60),
        (make_blobs([40, 20], 9), 2, 60),
        (make_lattice(400, 3), 1, 400),
        ((np.tile(np.arange(5.0)[:, None], 4), np.arange(5) % 2), 20, 100),
    ],
    ids=["duplicated", "duplicated, wide", "discrete", "few patterns"],
)
def test_only_repeated_records_are_merged(data, n_repeats, n_records):
    rows = np.tile(data[0], (n_repeats, 1))
    codes = np.tile(data[1], n_repeats)
    selected, weights = deduplicate_and_shuffle_rows(rows, codes)
    assert len(selected) == n_records
    assert_allclose(np.bincount(codes[selected], weights) / n_records, np.bincount(codes) / len(codes))


def test_sampled_shapley_values_are_exact_for_pairs_of_columns():
    rows = np.random.default_rng(0).normal(size=(5, 3))
    reference = np.zeros((16, 3))

    def predict_paths(paths):
        X = np.vstack([path.expand_steps() for path in paths])
        return (X[:, 0] * X[:, 1] + 2 * X[:, 2])[:, None]

    result = estimate_shapley_values(rows, np.zeros(5, int), predict_paths, reference, np.arange(3))
    half = rows[:, 0] * rows[:, 1] / 2
    assert_allclose(result, np.column_stack([half, half, 2 * rows[:, 2]]))
