"""TextClassifier without an encoder."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_extraction.text import TfidfVectorizer
from synthetic_texts import make_advertisements, make_notes

import inlier
from inlier._features.text import TfidfVocabulary
from inlier._schema.archive import from_bytes, to_bytes
from inlier.evaluation import evaluate_classifier

TEXTS = make_notes(100) + make_advertisements(10)
LABELS = np.repeat(["note", "spam"], [100, 10])
NEW_TEXTS = make_notes(20, seed=1) + make_advertisements(5, seed=1)


def test_tfidf_matches_scikit_learn():
    def list_ngrams(text):
        padded = f"^^^^{text.lower()}\n"
        return [padded[stop - order : stop] for order in range(1, 6) for stop in range(5, len(padded) + 1)]

    expected = TfidfVectorizer(analyzer=list_ngrams, sublinear_tf=True).fit(TEXTS[90:]).transform(NEW_TEXTS)
    actual = TfidfVocabulary.from_texts(TEXTS[90:]).transform(NEW_TEXTS)
    assert_allclose((actual @ actual.T).toarray(), (expected @ expected.T).toarray())


def test_rare_class_is_found_and_thresholds_can_change():
    model = inlier.TextClassifier().fit(TEXTS, LABELS)
    assert model.predict(NEW_TEXTS).tolist() == ["note"] * 20 + ["spam"] * 5
    changed = model.with_min_recall(0.9).with_prevalence(0.01)
    refitted = inlier.TextClassifier(min_recall=0.9, prevalence=0.01).fit(TEXTS, LABELS)
    assert changed.get_params() == refitted.get_params()
    assert model.min_recall is None
    assert_allclose(from_bytes(to_bytes(changed)).predict_proba(NEW_TEXTS), refitted.predict_proba(NEW_TEXTS))


def test_margins_are_held_out():
    """In-sample margins would separate random labels perfectly, and promise a precision of 1."""
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("abcdefghijklmnop "), 40)) for _ in range(120)]
    labels = rng.random(120) < 0.25
    assert inlier.TextClassifier().fit(texts * 2, np.tile(labels, 2)).precision_ < 0.75


def test_text_and_numbers_both_decide_among_three_classes():
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.repeat(["note", "overload", "spam"], [80, 20, 20]))
    frame = pd.DataFrame(
        {
            "body": np.where(labels == "spam", make_advertisements(120), make_notes(120)),
            "load": rng.normal(50, 2, 120) + 20 * (labels == "overload"),
        }
    )
    model = inlier.TextClassifier().fit(frame, labels)
    rows = pd.DataFrame({"body": [NEW_TEXTS[0], NEW_TEXTS[1], NEW_TEXTS[-1]], "load": [50, 70, 50]})
    assert model.predict(rows).tolist() == ["note", "overload", "spam"]
    assert model.explain(rows[1:]).argmax(axis=1).tolist() == [1, 0]
    assert_array_equal(model.training_labels_[model.nearest_rows(rows, 1)[1][:, 0]], model.predict(rows))


def test_serially_dependent_texts_sorted_by_class():
    rng = np.random.default_rng(0)
    words = list(map("".join, rng.choice(list("abcdefghij"), (180, 5))))
    topics = np.repeat(["pump", "valve", "motor", "filter", "belt"], 30)
    texts = [" ".join([topic, *words[index : index + 25]]) for index, topic in enumerate(topics)]
    assert inlier.TextClassifier().fit(texts, topics).score(texts, topics) > 0.9


def test_single_row_class_and_zero_weights():
    texts = [*TEXTS, "ein einzelner Satz", NEW_TEXTS[-1]]
    model = inlier.TextClassifier().fit(texts, [*LABELS, "other", "note"], [1] * 111 + [0])
    assert model.classes_.tolist() == ["note", "other", "spam"]
    assert model.predict(NEW_TEXTS[-1:]).tolist() == ["spam"]


def test_failed_fit_leaves_the_classifier_unfitted():
    model = inlier.TextClassifier()
    with pytest.raises(ValueError, match="min_recall"):
        model.set_params(min_recall=2).fit(TEXTS, LABELS)
    assert not hasattr(model, "n_features_in_")


def test_evaluation_takes_a_list_of_texts():
    assert evaluate_classifier(inlier.TextClassifier(), TEXTS, LABELS, folds=2, repeats=1).f1.mean > 0.9
