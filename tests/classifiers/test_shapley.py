"""`explain` on wide tables, which updates distances incrementally, against one prediction for each step."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import inlier
from inlier._algorithms import gradient_boosting
from inlier._algorithms.incremental_search import QueryChanges, find_incremental_neighbors
from inlier.classifiers import base
from inlier.classifiers.ensemble import boosting

N_FEATURES = base._MIN_INCREMENTAL_FEATURES


def make_wide_table(row_count=150):
    X = np.random.default_rng(0).normal(size=(row_count, N_FEATURES))
    return X, np.digitize(X[:, 0] * X[:, 1] + X[:, 2], [0.3, 1.2])


def assert_explain_matches_reference(model, queries, monkeypatch):
    contributions = model.explain(queries)
    monkeypatch.setattr(base, "_MIN_INCREMENTAL_FEATURES", np.inf)
    assert np.abs(contributions).max() > 0.01
    assert_allclose(contributions, model.explain(queries), atol=1e-11)


@pytest.mark.parametrize("is_mixed", [False, True], ids=["numeric", "mixed"])
def test_auto_classifier_matches_reference(is_mixed, monkeypatch):
    monkeypatch.setattr(boosting, "_MIN_ROWS", 100)
    monkeypatch.setattr(gradient_boosting, "MAX_ITERATIONS", 5)
    X, y = make_wide_table()
    table = pd.DataFrame(X).add_prefix("x").assign(x3=1.0)
    if is_mixed:
        table = table.assign(
            x2=table["x2"].mask(table.index % 7 == 0),
            x4=np.array(["a", "b", "c"])[y * (table.index % 2)],
            x5=(table.index % 20).astype(str),
        )
    model = inlier.AutoClassifier(min_recall=0.9, prevalence=0.1).fit(table[3:], y[3:])
    assert model._ensemble.learners.boosted_models
    assert_explain_matches_reference(model, table[:4].assign(x0=[np.nan, 1e90, 0, X[3, 0]]), monkeypatch)


@pytest.mark.parametrize(
    "model",
    [
        inlier.KNNClassifier(weights="distance", scale="robust"),
        inlier.KNNClassifier(metric="manhattan"),
        inlier.KNNClassifier(metric="cosine"),
        inlier.LLRKNNClassifier(),
        inlier.SubspaceKNNClassifier(n_estimators=3, voting="dynamic", scale="standard"),
    ],
    ids=str,
)
def test_voting_classifier_matches_reference(model, monkeypatch):
    X, y = make_wide_table()
    X = X.round()  # produces tied distances
    assert_explain_matches_reference(model.fit(X[2:], y[2:]), X[:3], monkeypatch)


@pytest.mark.parametrize("metric", ["euclidean", "cityblock"])
def test_incremental_search_is_exact_after_an_extreme_value(metric):
    rows = make_wide_table()[0]
    queries = np.where(np.tri(N_FEATURES + 1, N_FEATURES, -1, bool), rows[0], rows[1] + 0.5)
    queries[3:9, -1] = 1e12
    changes = QueryChanges.from_queries(queries)
    distances, neighbors = find_incremental_neighbors(changes, rows, 5, is_squared=metric == "euclidean")
    expected = cdist(queries, rows, metric)
    assert_allclose(distances, np.sort(expected)[:, :5], rtol=1e-11)
    assert_array_equal(neighbors[9:], expected.argsort()[9:, :5])
