import numpy as np
import pytest
import reference_classifiers as reference
from numpy.testing import assert_allclose, assert_array_equal
from reference_classifiers import make_blobs, make_lattice
from scipy.spatial.distance import cdist

import inlier
from inlier import KNNClassifier, SubspaceKNNClassifier

X, Y = make_blobs([70, 30, 15], 6, gap=3)
QUERIES = make_blobs([15, 15, 15], 6, seed=1, gap=3)[0]


@pytest.mark.parametrize("voting", ["equal", "static", "dynamic"])
@pytest.mark.parametrize("data", [(X, Y), make_lattice(100, 6)], ids=["continuous", "tied"])
def test_votes_match_reference(voting, data, tmp_path):
    rows, labels = data
    inlier.save(SubspaceKNNClassifier(n_estimators=4, voting=voting).fit(rows, labels), tmp_path / "model")
    model = inlier.load(tmp_path / "model")
    fractions = np.array(
        [
            reference.predict_knn(rows[:, columns], labels, QUERIES[:, columns], 5)[0]
            for columns in model.subspaces_
        ]
    )
    accuracies = np.array(
        [
            reference.predict_leave_one_out(rows[:, columns], labels, 5)[0][range(len(rows)), labels]
            for columns in model.subspaces_
        ]
    )
    competences = {
        "equal": np.ones((4, 1)),
        "static": np.mean([accuracies[:, labels == label].mean(axis=1) for label in range(3)], axis=0)[
            :, None
        ],
        "dynamic": accuracies[:, cdist(QUERIES, rows).argsort(axis=1)[:, :15]].mean(axis=2),
    }[voting]
    weights = (competences + 0.01) ** 4
    assert_allclose(
        model.predict_proba(QUERIES), (fractions * (weights / weights.sum(axis=0))[:, :, None]).sum(axis=0)
    )


def test_all_features_match_knn_classifier():
    settings = {"metric": "manhattan", "weights": "distance", "class_weight": "balanced", "scale": "robust"}
    sample_weight = np.arange(len(Y)) % 4
    model = SubspaceKNNClassifier(max_features=1.0, **settings).fit(X, Y, sample_weight)
    assert_allclose(
        model.predict_proba(QUERIES),
        KNNClassifier(**settings).fit(X, Y, sample_weight).predict_proba(QUERIES),
    )


def test_subsets_are_seeded_and_cover_the_features():
    def draw_subspaces(seed):
        return SubspaceKNNClassifier(n_estimators=6, max_features=2, random_state=seed).fit(X, Y).subspaces_

    assert_array_equal(np.unique(draw_subspaces(0)), range(6))
    assert_array_equal(draw_subspaces(0), draw_subspaces(0))
    assert not np.array_equal(draw_subspaces(0), draw_subspaces(1))


@pytest.mark.parametrize("voting", ["static", "dynamic"])
def test_accuracy_weights_suppress_noise_members(voting):
    rows = np.random.default_rng(0).normal(size=(900, 12))
    labels = rows[:, 0] > 0

    def compute_accuracy(voting):
        model = SubspaceKNNClassifier(n_estimators=24, max_features=1, voting=voting)
        return model.fit(rows[:600], labels[:600]).score(rows[600:], labels[600:])

    assert compute_accuracy(voting) > max(0.97, compute_accuracy("equal") + 0.1)


@pytest.mark.parametrize(
    "settings", [{"max_features": 7}, {"max_features": 1.5}, {"voting": "soft"}, {"n_estimators": 0}]
)
def test_invalid_parameters_raise(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        SubspaceKNNClassifier(**settings).fit(X, Y)
