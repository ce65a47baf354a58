import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

from inlier import OneClassKNN, OneClassLLR
from inlier.detectors.llr import impute_from_neighbors


def compute_reference_residual(train, row, k, ridge, metric="euclidean"):
    """Solve the constrained problem from its KKT conditions, on the row's observed features."""
    is_observed = ~np.isnan(row)
    offsets = train[:, is_observed] - row[is_observed]
    offsets = offsets[cdist(offsets, np.zeros((1, is_observed.sum())), metric).ravel().argsort()[:k]]
    squares = np.square(offsets).sum(axis=1)
    penalties = squares + 0.1 * squares.mean()
    form = offsets @ offsets.T + ridge * np.diag(penalties * np.mean(squares / penalties))
    ones = np.ones((len(offsets), 1))
    weights = np.linalg.solve(np.block([[form, ones], [ones.T, 0]]), np.append(0 * ones, 1))[:-1]
    return np.sqrt(weights @ form @ weights / is_observed.mean())


@pytest.mark.parametrize(
    ("n_features", "k", "ridge"), [(3, 20, 0.2), (30, 8, 0.2), (5, 5, 1e-4), (4, 1, 1), (4, 99, 3)]
)
def test_scores_equal_reference(n_features, k, ridge):
    rng = np.random.default_rng(n_features)
    train = rng.normal(size=(60, n_features))
    queries = rng.normal(size=(15, n_features))
    model = OneClassLLR(k, ridge=ridge, scale=None).fit(train)
    assert_allclose(
        -model.score_samples(queries), [compute_reference_residual(train, row, k, ridge) for row in queries]
    )
    held_out = [
        compute_reference_residual(np.delete(train, index, 0), row, k, ridge)
        for index, row in enumerate(train)
    ]
    assert_allclose(-model.training_scores_, held_out)


def test_metric_selects_neighbors():
    train, queries = np.split(np.random.default_rng(0).normal(size=(80, 6)), [70])
    expected = [compute_reference_residual(train, row, 4, 0.2, "cityblock") for row in queries]
    assert_allclose(
        -OneClassLLR(4, metric="manhattan", scale=None).fit(train).score_samples(queries), expected
    )


@pytest.mark.parametrize(
    "metric", ["euclidean", "manhattan", "mahalanobis", "cosine", "kernel", "nan_euclidean"]
)
def test_contributions_sum_to_residual(metric):
    train, queries = np.split(np.random.default_rng(0).normal(size=(80, 6)), [70])
    model = OneClassLLR(metric=metric).fit(train)
    contributions = model.explain(queries)
    assert contributions.min() >= 0
    assert_allclose(contributions.sum(axis=1), -model.score_samples(queries))


def test_incomplete_row_is_scored_on_observed_values():
    train, queries = np.split(np.random.default_rng(0).normal(size=(80, 6)), [70])
    queries[::2, 1] = queries[::3, 4] = np.nan
    model = OneClassLLR(metric="nan_euclidean", scale=None).fit(train)
    assert_allclose(
        -model.scorer_.score(queries), [compute_reference_residual(train, row, 20, 0.2) for row in queries]
    )


def test_missing_values_are_imputed_from_neighbors():
    rows = np.repeat([[0.0, 0], [10, 50]], 30, axis=0) + np.random.default_rng(0).normal(0, 0.1, (60, 2))
    rows[[0, -1], 1] = np.nan
    imputed = impute_from_neighbors(rows)
    assert_allclose(imputed[[0, -1], 1], [0, 50], atol=0.2)
    assert_array_equal(imputed[1:-1], rows[1:-1])


def test_off_manifold_rows_have_higher_auc_than_with_knn():
    rng = np.random.default_rng(0)
    train, test = np.split(np.column_stack([rng.normal(size=(600, 4)), rng.normal(0, 0.01, 600)]), 2)
    is_off = np.arange(300) < 100
    test[is_off, 4] = 0.4
    llr, knn = (
        roc_auc_score(is_off, -model.fit(train).score_samples(test))
        for model in (OneClassLLR(scale=None), OneClassKNN())
    )
    assert llr > knn + 0.2


@pytest.mark.parametrize("setting", [{"ridge": 0}, {"n_neighbors": 0}])
def test_invalid_parameter_error_names_parameter(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        OneClassLLR(**setting).fit(np.eye(4))


def test_threshold_excludes_all_missing_training_rows():
    rows = np.vstack([np.full((10, 3), np.nan), np.random.default_rng(0).normal(size=(40, 3))])
    model = OneClassLLR(metric="nan_euclidean").fit(rows)
    assert model.predict([[30, 30, 30]]) == -1
    assert_array_equal(model.nearest_rows(rows[10:], 1)[1].ravel(), np.arange(10, 50))
