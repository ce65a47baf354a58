import numpy as np
import pytest
import reference_classifiers as reference
from numpy.testing import assert_allclose, assert_array_equal
from reference_classifiers import make_blobs

from inlier import LLRKNNClassifier


@pytest.mark.parametrize(("k", "n_features"), [(1, 3), (4, 12), (8, 8), (20, 3), (20, 40)])
@pytest.mark.parametrize("ridge", [1e-5, 0.1])
@pytest.mark.parametrize("copies", [1, 3])
def test_both_rules_match_reference(k, n_features, ridge, copies):
    X, y = make_blobs([50, 20, 10], n_features)
    X = np.repeat(X, copies, axis=0)
    y = np.repeat(y, copies)
    queries = make_blobs([20, 20, 20], n_features, seed=1)[0]
    residuals, totals = reference.compute_llrknn(X, y, queries, k, ridge)
    for rule, support in [("residual", 1 / residuals), ("weight", np.maximum(totals, 0))]:
        model = LLRKNNClassifier(k, rule=rule, ridge=ridge).fit(X, y)
        assert_allclose(model.predict_proba(queries), support / support.sum(axis=1)[:, None], atol=1e-7)
        assert_array_equal(model.predict(queries), support.argmax(axis=1))


@pytest.mark.parametrize("rule", ["residual", "weight"])
@pytest.mark.parametrize("value", [0, 1])
def test_more_than_k_duplicates_vote_by_frequency(rule, value):
    X = np.append(np.full(130, value), 1 - value)[:, None]
    model = LLRKNNClassifier(rule=rule).fit(X, [0] * 30 + [1] * 100 + [0])
    assert_allclose(model.predict_proba([[value]]), [[30 / 130, 100 / 130]])


def test_n_neighbors_is_capped_at_row_count():
    model = LLRKNNClassifier().fit([[0, 5], [1, 5], [9, 1], [10, 1]], list("aabb"))
    assert model.n_neighbors_ == 4
    assert_array_equal(model.predict([[1, 4], [8, 1]]), ["a", "b"])


@pytest.mark.parametrize("settings", [{"ridge": 0}, {"rule": "vote"}, {"n_neighbors": 2.5}])
def test_invalid_parameters_raise(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        LLRKNNClassifier(**settings).fit([[0], [1]], [0, 1])
