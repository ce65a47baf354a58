import numpy as np
import pytest
import reference_classifiers as reference
from numpy.testing import assert_allclose, assert_array_equal
from reference_classifiers import make_blobs, make_lattice
from scipy.spatial.distance import cdist, chebyshev
from sklearn.metrics import f1_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from inlier import KNNClassifier

X, Y = make_blobs([120, 50, 20], 5)
QUERIES = make_blobs([30, 30, 30], 5, seed=1)[0]


def test_published_example():
    train = [
        [0.6213, 0.5226, 0.9797, 0.9568, 0.8801, 0.8757, 0.1730, 0.2714, 0.2523],
        [0.7373, 0.8939, 0.6614, 0.0118, 0.1991, 0.0648, 0.2987, 0.2844, 0.4692],
    ]
    test = [[0.9883, 0.5828, 0.4235, 0.5155, 0.3340], [0.4329, 0.2259, 0.5798, 0.7604, 0.5298]]
    model = KNNClassifier(1).fit(np.transpose(train), [1, 1, 1, 2, 2, 2, 3, 3, 3])
    assert_array_equal(model.predict(np.transpose(test)), [1, 2, 3, 1, 3])


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize(
    "metric", ["euclidean", "manhattan", "cosine", "mahalanobis", "nan_euclidean", chebyshev]
)
def test_probabilities_match_scikit_learn(metric, weights):
    rows = X.copy()
    queries = QUERIES.copy()
    if metric == "nan_euclidean":
        rows[::3, 0] = queries[::2, 1] = np.nan
    parameters = {"VI": np.linalg.inv(np.cov(X.T))} if metric == "mahalanobis" else None
    settings = {"n_neighbors": 7, "metric": metric, "metric_params": parameters, "weights": weights}
    expected = KNeighborsClassifier(**settings).fit(rows, Y).predict_proba(queries)
    assert_allclose(KNNClassifier(**settings).fit(rows, Y).predict_proba(queries), expected, atol=1e-9)


def test_rbf_kernel_neighbors_match_euclidean():
    expected = KNNClassifier().fit(X, Y).predict(QUERIES)
    assert_array_equal(KNNClassifier(metric="kernel").fit(X, Y).predict(QUERIES), expected)


def test_scale_matches_scaler_pipeline():
    units = np.logspace(-3, 3, 5)
    expected = make_pipeline(StandardScaler(), KNNClassifier()).fit(X, Y).predict(QUERIES)
    assert_array_equal(KNNClassifier(scale="standard").fit(X * units, Y).predict(QUERIES * units), expected)


@pytest.mark.parametrize("k", [1, 2, 6, 40, 60])
@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("weighted", [False, True])
def test_ties_match_reference(k, weights, weighted):
    rows, labels = make_lattice(60, seed=k)
    queries = np.random.default_rng(0).integers(-2, 12, size=(150, 2)) / 2
    sample_weight = np.random.default_rng(1).integers(1, 4, size=60) if weighted else None
    model = KNNClassifier(k, weights=weights).fit(rows, labels, sample_weight=sample_weight)
    fractions, classes = reference.predict_knn(
        rows, labels, queries, k, sample_weight=sample_weight, by_distance=weights == "distance"
    )
    assert_allclose(model.predict_proba(queries), fractions, atol=1e-12)
    assert_array_equal(model.predict(queries), classes)


@pytest.mark.parametrize("labels", [["a", "b"], ["b", "a"]])
def test_vote_tie_goes_to_nearest_class_then_first_class(labels):
    assert_array_equal(KNNClassifier(2).fit([[0], [3]], labels).predict([[1], [2], [1.5]]), [*labels, "a"])


def test_rounding_breaks_no_tie():
    model = KNNClassifier(1).fit([[0.1], [0.3]], [0, 1])
    assert_allclose(model.predict_proba([[0.2]]), [[0.5, 0.5]])


def test_class_weights_let_a_small_class_win():
    rows = np.array([*range(10), 100, 101])[:, None]
    labels = ["A"] * 10 + ["B"] * 2
    for class_weight, expected in [(None, "A"), ("balanced", "B"), ({"B": 2}, "B")]:
        assert KNNClassifier(class_weight=class_weight).fit(rows, labels).predict([[100.5]]) == [expected]


def test_zero_weight_rows_are_excluded():
    kept = Y != 1
    model = KNNClassifier(class_weight="balanced", scale="standard").fit(X, Y, sample_weight=7.0 * kept)
    without = KNNClassifier(class_weight="balanced", scale="standard").fit(X[kept], Y[kept])
    assert_allclose(model.predict_proba(QUERIES)[:, [0, 2]], without.predict_proba(QUERIES))
    assert_array_equal(model.rank_classes(QUERIES)[:, -1], 1)


def test_a_large_offset_keeps_the_nearest_row():
    assert KNNClassifier(1).fit(1e9 + np.array([[0], [3], [10]]), [0, 1, 2]).predict([[1e9 + 2]]) == [1]


def test_rows_without_common_columns_vote_only_as_fallback():
    rows = [[0, np.nan], [np.nan, 0], [np.nan, 1], [np.nan, 2]]
    model = KNNClassifier(3, metric="nan_euclidean").fit(rows, [0, 1, 1, 1])
    assert_allclose(model.predict_proba([[5, np.nan], [np.nan, np.nan]]), [[1, 0], [0.5, 0.5]], atol=1e-3)


def test_classes_are_ranked_by_their_nearest_member():
    nearest = np.column_stack([cdist(QUERIES, X[label == Y]).min(axis=1) for label in range(3)])
    names = np.array(["x", "y", "z"])
    assert_array_equal(KNNClassifier().fit(X, names[Y]).rank_classes(QUERIES), names[nearest.argsort(axis=1)])


@pytest.mark.parametrize("data", [(X, Y), make_blobs([150, 100], 2), make_lattice(90, 3)])
def test_auto_selects_k_with_best_leave_one_out_f1(data):
    rows, labels = data
    f1_by_k = {
        k: f1_score(labels, reference.predict_leave_one_out(rows, labels, k)[1], average="macro")
        for k in (1, 3, 5, 7, 9, 11, 15, 21, 31)
    }
    assert KNNClassifier("auto").fit(rows, labels).n_neighbors_ == max(f1_by_k, key=f1_by_k.get)


def test_auto_limits_k_by_smallest_class():
    rows, labels = make_blobs([150, 100], 2)
    model = KNNClassifier("auto").fit(np.vstack([rows, [[50, 50], [51, 50]]]), [*labels, 2, 2])
    assert model.predict([[50, 51]]) == [2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_neighbors": 191}, "191, but only 190 rows"),
        ({"n_neighbors": 0}, "at least 1"),
        ({"weights": "rank"}, "weights must be one of"),
        ({"scale": "z"}, "scale must be one of"),
        ({"class_weight": {"1": 2}}, "'1', which is not one of the classes"),
        ({"class_weight": {1: -2}}, "class weight must be a number"),
        ({"class_weight": "even"}, "'balanced' or a dictionary"),
    ],
)
def test_invalid_parameters_raise(settings, message):
    with pytest.raises(ValueError, match=message):
        KNNClassifier(**settings).fit(X, Y)
