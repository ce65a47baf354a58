"""Common tests for every classifier in `METHODS`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference_classifiers import make_blobs, make_lattice
from sklearn.utils.estimator_checks import parametrize_with_checks

import inlier
from inlier.methods import with_role

METHODS = list(with_role("classifier").values())
X, Y = make_blobs([60, 25, 10], 4, gap=3)
QUERIES = make_blobs([20, 20, 20], 4, seed=1, gap=3)[0]

parametrize_methods = pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)


def get_expected_failed_checks(estimator):
    reason = "a sample weight multiplies a row's vote, whereas duplicates also count toward the k neighbors"
    return {f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")}


@parametrize_with_checks(
    [method.make() for method in METHODS], expected_failed_checks=get_expected_failed_checks
)
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@parametrize_methods
@pytest.mark.parametrize("data", [(X, Y), make_lattice(80, 4)], ids=["continuous", "tied"])
def test_invariant_to_row_order_and_threads(method, data):
    rows, labels = data
    order = np.random.default_rng(0).permutation(len(rows))
    queries = np.vstack([QUERIES, rows])
    model = method.make(n_jobs=1).fit(rows, labels)
    other = method.make(n_jobs=2).fit(rows[order], labels[order])
    assert_allclose(other.predict_proba(queries), model.predict_proba(queries), atol=1e-12)
    assert_array_equal(other.predict(queries), model.predict(queries))


@parametrize_methods
def test_prediction_is_independent_of_batch(method):
    model = method.make().fit(X, Y)
    batch_probabilities = model.predict_proba(np.vstack([QUERIES, np.full((200, 4), 1e6)]))
    assert_allclose(
        np.vstack([model.predict_proba(row[None]) for row in QUERIES]), batch_probabilities[:60], atol=1e-12
    )
    assert_allclose(batch_probabilities.sum(axis=1), 1)
    assert_array_equal(model.decide(batch_probabilities[:60]), model.predict(QUERIES))


@parametrize_methods
@pytest.mark.parametrize(("factor", "shift"), [(1, 1e7), (1e-90, 0), (1e90, 0)])
def test_invariant_to_scale_and_offset(method, factor, shift):
    shifted_model = method.make().fit(X * factor + shift, Y)
    assert_array_equal(
        shifted_model.predict(QUERIES * factor + shift), method.make().fit(X, Y).predict(QUERIES)
    )


@parametrize_methods
@pytest.mark.parametrize(
    "labels",
    [
        np.array(["a", "b", "c"])[Y],
        pd.Series(np.array(["a", "b", "c"])[Y], dtype="category"),
        pd.Series(Y - 1, dtype="Int64"),
        list(Y * 1000.0),
    ],
    ids=["text", "categorical", "nullable", "list"],
)
def test_label_types_round_trip_through_model_file(method, labels, tmp_path):
    model = method.make().fit(X, labels)
    inlier.save(model, tmp_path / "model")
    loaded = inlier.load(tmp_path / "model")
    assert_array_equal(loaded.predict_proba(QUERIES), model.predict_proba(QUERIES))
    assert_array_equal(loaded.predict(QUERIES), np.unique(labels)[method.make().fit(X, Y).predict(QUERIES)])


@parametrize_methods
@pytest.mark.parametrize("size", [1, 3])
def test_a_tiny_class_works(method, size):
    rows = np.vstack([X, 30 + np.eye(4)[:size]])
    labels = np.append(Y, [3] * size)
    model = method.make().fit(rows, labels)
    assert np.isfinite(model.predict_proba(rows)).all()
    assert (model.predict(X) == Y).mean() > 0.8
    assert size == 1 or model.predict(np.full((1, 4), 30.2)) == [3]


@parametrize_methods
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.zeros(95), "only one class, 0.0.*AutoDetector"),
        (Y[:-1], "95 rows, but y has 94"),
        (np.append(Y[:-1], np.nan), "row 94 is missing"),
        (["a", "b", np.nan, *["a"] * 92], "row 2 is missing"),
        (pd.Series(["a", None, *["b"] * 93], dtype="string"), "row 1 is missing"),
        (["a", *Y[1:].tolist()], "mix int and str"),
        (X[:, 0], "continuous"),
    ],
)
def test_invalid_labels_raise_and_preserve_model(method, labels, message):
    model = method.make().fit(X, Y)
    before = model.predict_proba(QUERIES)
    with pytest.raises(ValueError, match=message):
        model.fit(X[:, :2], labels)
    assert_array_equal(model.predict_proba(QUERIES), before)


@parametrize_methods
def test_invalid_rows_raise(method):
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = method.make().fit(frame, Y)
    for invalid_frame, message in [
        (frame[list("bacd")], "same order"),
        (frame.rename(columns={"a": "e"}), "unseen at fit"),
        (frame.assign(c=np.inf), "Row 0, column 'c'"),
        (frame.assign(b=1e300), "Row 0, column 'b'"),
        (frame[:0], "0 sample"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.predict(invalid_frame)
    assert np.isfinite(model.predict_proba(frame.assign(a=1e100, b=-1e100, c=1e-300))).all()
    if not method.missing_values:
        with pytest.raises(ValueError, match="Row 0, column 'd' is missing"):
            model.predict(frame.assign(d=np.nan))


# AutoClassifier reports error rates, so it raises on identical rows: see detectors/test_separation.py.
@pytest.mark.parametrize(
    "method", [method for method in METHODS if method.name != "auto"], ids=lambda method: method.name
)
def test_identical_rows_get_class_priors(method):
    model = method.make().fit(np.ones((40, 3)), np.arange(40) % 4 == 0)
    assert_allclose(model.predict_proba(np.ones((1, 3))), [[0.75, 0.25]], atol=0.02)


@parametrize_methods
def test_fit_copies_training_array(method):
    rows = X.copy()
    model = method.make().fit(rows, Y)
    rows[:] = 0
    assert_array_equal(model.predict_proba(QUERIES), method.make().fit(X, Y).predict_proba(QUERIES))


@parametrize_methods
@pytest.mark.parametrize("data", [(X, Y), make_lattice(300, 4)], ids=["continuous", "tied"])
def test_invariant_to_column_order(method, data):
    rows, labels = data
    order = [2, 0, 3, 1]
    queries = np.vstack([QUERIES, rows, rows + 0.5])
    model = method.make().fit(rows, labels)
    other = method.make().fit(rows[:, order], labels)
    assert_allclose(other.predict_proba(queries[:, order]), model.predict_proba(queries), atol=1e-9)


@parametrize_methods
def test_groups_are_accepted_and_validated(method):
    assert (method.make().fit(X, Y, groups=np.arange(95) % 19).predict(X) == Y).mean() > 0.8
    with pytest.raises(ValueError, match="groups"):
        method.make().fit(X, Y, groups=[1, 2])


@pytest.mark.parametrize(
    "model",
    [
        inlier.AutoClassifier(),
        inlier.KNNClassifier(metric="nan_euclidean"),
        inlier.SubspaceKNNClassifier(metric="nan_euclidean"),
    ],
    ids=repr,
)
def test_mostly_missing_row_is_predicted_positive(model):
    queries = np.where(np.arange(4) >= np.arange(5)[:, None], np.nan, X[Y == 0].mean(axis=0))
    assert model.fit(X, Y).lacks_values(queries).tolist() == [True, True, False, False, False]
    assert model.predict(queries)[[0, 1, 4]].tolist() == [2, 2, 0]
    assert (model.predict_proba(queries)[:2, 2] > 0.5).all()
    assert_allclose(model.predict_proba(queries).sum(axis=1), 1)
    sparse = np.where(np.arange(95)[:, None] % 4 == np.arange(4), X, np.nan)
    assert model.fit(sparse, Y).lacks_values(queries).tolist() == [True, False, False, False, False]


@parametrize_methods
def test_explain_identifies_column_and_is_additive(method):
    rows = np.random.default_rng(0).normal(size=(400, 4))
    model = method.make().fit(rows, np.where((rows[:, 1] > 1) | (rows[:, 3] > 1), "ill", "well"))
    queries = np.array([[0, 2, 0, 0], [0, 0, 0, 2], [0, -1, 0, -1]])
    contributions = model.explain(queries, "ill")
    assert contributions[:2].argmax(axis=1).tolist() == [1, 3]
    baseline = model.predict_proba(queries)[:, 0] - contributions.sum(axis=1)
    assert_allclose(baseline, baseline[0])
    assert_allclose(baseline, model.predict_proba(rows)[:, 0].mean(), atol=0.05)
    assert_allclose(model.explain(queries), contributions * [[1], [1], [-1]], atol=1e-12)
    assert_allclose(model.explain(queries[1:2]), contributions[1:2], atol=1e-12)


@parametrize_methods
def test_nearest_rows_returns_training_indices(method):
    model = method.make().fit(np.vstack([X[:5], X]), np.append(Y[:5], Y))
    distances, positions = model.nearest_rows(X + 1e-6, 4)
    assert_array_equal(positions[:, 0], np.append(np.arange(5), np.arange(10, 100)))
    assert_array_equal(model.training_labels_[positions[:, 0]], Y)
    assert (np.diff(distances) >= 0).all()
    assert model.nearest_rows(X[:1], 500)[1].shape == (1, 95)


@pytest.mark.parametrize("has_groups", [False, True], ids=["detected", "groups"])
def test_near_duplicates_do_not_bias_k_or_member_weights(has_groups):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(150, 4))
    patient = rng.permutation(600) // 4
    labels = (rows[:, 0] + rng.normal(size=150) > 0)[patient]
    rows = rows[patient] + 0.01 * rng.normal(size=(600, 4))
    groups = patient if has_groups else None
    assert inlier.KNNClassifier("auto").fit(rows, labels, groups=groups).n_neighbors_ > 5
    ensemble = inlier.SubspaceKNNClassifier(3, max_features=2).fit(rows, labels, groups=groups)
    has_signal = (ensemble.subspaces_ == 0).any(axis=1)
    assert ensemble.member_weights_[has_signal].mean() > 1.5 * ensemble.member_weights_[~has_signal].mean()
