"""`fit` raises, and names the cause, when the model could not separate any rows."""

import numpy as np
import pandas as pd
import pytest

import inlier
from inlier._io.options import ColumnOptions, TableError
from inlier.tables import fit_table
from inlier.tables.recipe import Recipe

ROWS = np.random.default_rng(0).normal(size=(120, 2))


def make_sentences(count):
    words = ["pump", "valve", "leaks", "runs", "hot", "again", "today", "slowly", "the", "motor"]
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(words, 7)) for _ in range(count)]


@pytest.mark.parametrize("estimator_class", [inlier.AutoDetector, inlier.AutoClassifier])
@pytest.mark.parametrize(
    "messages",
    [make_sentences(30), make_sentences(200) + ["ok"] * 50, [f"A{index}" for index in range(150)]],
    ids=["sentences", "with duplicates", "identifiers"],
)
def test_text_as_the_only_varying_column_raises(estimator_class, messages):
    frame = pd.DataFrame({"message": messages, "version": 1.0, "site": "north"})
    with pytest.raises(ValueError, match="'message' holds free text or identifiers"):
        estimator_class().fit(frame, np.arange(len(frame)) % 2)


@pytest.mark.parametrize("estimator_class", [inlier.AutoDetector, inlier.AutoClassifier])
def test_text_beside_informative_columns_warns(estimator_class):
    frame = pd.DataFrame({"message": make_sentences(120), "load": ROWS[:, 0]})
    with pytest.warns(UserWarning, match="'message' holds free text"):
        estimator_class().fit(frame, ROWS[:, 0] > 0)


@pytest.mark.parametrize("method", ["auto", "knn"])
@pytest.mark.parametrize("label", [None, "topic"])
def test_table_with_only_text_in_use_raises(method, label):
    frame = pd.DataFrame({"message": make_sentences(120)} | ({label: ["a", "b"] * 60} if label else {}))
    with pytest.raises(TableError, match="'message' holds free text"):
        fit_table(frame, ColumnOptions(use=("message",), label=label), Recipe(method=method))


@pytest.mark.parametrize(
    "messages",
    [make_sentences(150) * 3, make_sentences(60) + ["ok"] * 140, make_sentences(30) + ["ok", "done"] * 85],
    ids=["repeated", "one frequent", "two frequent"],
)
def test_single_column_with_frequent_unseen_values_raises(messages):
    with pytest.raises(ValueError, match=r"cannot separate.*'message'"):
        inlier.AutoDetector().fit(pd.DataFrame({"message": messages}))


@pytest.mark.parametrize(
    ("detector", "cause"),
    [
        (inlier.OneClassSVM(gamma=1e9), "too narrow"),
        (inlier.SVDD(gamma=1e9), "too narrow"),
        (inlier.OneClassSVM(gamma=1e-40), "does not depend on the input"),
    ],
)
def test_constant_score_raises(detector, cause):
    with pytest.raises(ValueError, match=f"cannot separate.*{cause}"):
        detector.fit(ROWS)
    assert not hasattr(detector, "offset_")


def test_classifier_on_identical_rows_raises():
    with pytest.raises(ValueError, match="all 20 rows of X are identical"):
        inlier.AutoClassifier().fit(np.ones((20, 3)), np.arange(20) % 2)


def test_tied_scores_are_accepted_if_other_rows_score_lower():
    grid = np.random.default_rng(0).permutation(30)[:, None]
    assert inlier.OneClassKNN(1).fit(grid).predict([[3], [99]]).tolist() == [1, -1]
    model = inlier.AutoDetector().fit(pd.DataFrame({"color": ["red", "green", "blue"] * 20}))
    assert model.predict(pd.DataFrame({"color": ["red", "black"]})).tolist() == [1, -1]
