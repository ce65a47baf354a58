"""TextDetector without an encoder: the n-gram model, calibration, spans, tables and input validation."""

import math
import pickle
import unicodedata
from collections import Counter, defaultdict

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import KFold, ShuffleSplit
from synthetic_texts import make_advertisements, make_notes

import inlier
from inlier._features import text as text_features
from inlier._features.text import NGRAM_ORDER, NgramExtractor
from inlier._schema.archive import from_bytes, to_bytes
from inlier.evaluation import evaluate_detector

NOTES = make_notes(150)
NEW_NOTES = make_notes(200, seed=1)
ADVERTISEMENTS = make_advertisements(10)
UNUSUAL_STRINGS = ["", "a", "İstanbul ΣΑΣ", "nul\0byte", "泵已检查 😀", "abab abab", "abab abab"]


@pytest.fixture(scope="module")
def detector():
    return inlier.TextDetector().fit(NOTES)


def compute_reference_surprisals(training_texts, weights, text):
    """Witten-Bell interpolation on tuples of characters."""

    def list_symbols(text):
        return ["start"] * NGRAM_ORDER + list(text.replace("İ", "i").lower()) + ["end"]

    counts = defaultdict(Counter)
    for symbols, weight in zip(map(list_symbols, training_texts), weights, strict=True):
        for index in range(NGRAM_ORDER, len(symbols)):
            for length in range(NGRAM_ORDER):
                counts[tuple(symbols[index - length : index])][symbols[index]] += weight
    symbols = list_symbols(text)
    surprisals = []
    for index in range(NGRAM_ORDER, len(symbols)):
        probability = 1 / 1024
        for length in range(NGRAM_ORDER):
            if successors := counts.get(tuple(symbols[index - length : index])):
                probability = successors[symbols[index]] + len(successors) * probability
                probability /= successors.total() + len(successors)
        surprisals.append(-math.log2(probability))
    return surprisals


def test_surprisals_match_reference_in_any_batch(monkeypatch):
    training_texts = (*NOTES[:10], *UNUSUAL_STRINGS[::2])
    weights = np.linspace(0.5, 2, len(training_texts))
    queries = [*NEW_NOTES[:2], *UNUSUAL_STRINGS]
    expected = np.concatenate(
        [compute_reference_surprisals(training_texts, weights, text) for text in queries]
    )
    extractor = NgramExtractor(training_texts, weights)
    assert_allclose(extractor.transform(queries).values[:, 0], expected)
    monkeypatch.setattr(text_features, "_CHARACTER_BATCH_SIZE", 20)
    assert_allclose(extractor.transform(queries).values[:, 0], expected)


def test_held_out_surprisals_match_refitting():
    texts = np.array([*NOTES[:8], *UNUSUAL_STRINGS], object)
    weights = np.linspace(0.5, 2, len(texts))
    folds = [(train[1:], test) for train, test in KFold(4).split(texts)]
    expected = [
        NgramExtractor(tuple(texts[train]), weights[train]).transform(texts[test].tolist()).values
        for train, test in folds
    ]
    actual = NgramExtractor(tuple(texts), weights).transform_held_out(folds)
    assert_allclose(actual.values, np.concatenate(expected))


def test_verdicts_scores_and_p_values_agree(detector):
    texts = NEW_NOTES + ADVERTISEMENTS
    is_rejected = detector.decision_function(texts) < 0
    assert is_rejected[-10:].all()
    assert is_rejected[:-10].mean() < 0.12
    assert_array_equal(detector.p_values(texts) < 0.05, is_rejected)
    assert_array_equal(detector.score_samples(texts)[-3:], detector.score_samples(texts[-3:]))
    assert (detector.with_reject_rate(0.5).decision_function(NEW_NOTES) < 0).mean() > 0.3


def make_random_sentences(rng, count):
    """Sentences of 3 to 12 words from a Zipf-distributed vocabulary, so that none recurs."""
    letters = np.random.default_rng(0).choice(list("abcdefghijklmnop"), (400, 5))
    words = np.array(list(map("".join, letters)))
    return [" ".join(words[rng.zipf(1.2, rng.integers(3, 13)) % 400]) for _ in range(count)]


@pytest.mark.parametrize("duplication", ["none", "repeated export", "bursts", "near-duplicates"])
def test_false_rejection_rate_holds(duplication):
    rates = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        texts = make_random_sentences(rng, 200)
        training = {
            "none": texts[:60],
            "repeated export": texts[:60] * 3,
            "bursts": np.repeat(texts[:60], rng.integers(1, 10, 60)),
            "near-duplicates": rng.permutation(
                [text + suffix for text in texts[:60] for suffix in ("", "!")]
            ),
        }[duplication]
        rates.append(np.mean(inlier.TextDetector(cv=10).fit(training).p_values(texts[60:]) < 0.1))
    assert 0.05 < np.mean(rates) < 0.15


@pytest.mark.parametrize(("template_count", "suffix"), [(20, ""), (60, " id {}")])
def test_recurring_log_templates_do_not_loosen_the_threshold(template_count, suffix):
    rng = np.random.default_rng(0)
    templates = [" ".join(make_random_sentences(rng, 2)) + suffix for _ in range(template_count + 20)]
    lines = [line.format(rng.integers(10**4)) for line in rng.choice(templates[20:], 6 * template_count)]
    detector = inlier.TextDetector().fit(lines)
    assert (detector.decision_function([line.format(17) for line in templates[:20]]) < 0).mean() > 0.9
    assert evaluate_detector(inlier.TextDetector(cv=5), lines, repeats=2).rates.frr.mean < 0.15


def test_groups_are_held_out_together():
    rng = np.random.default_rng(0)
    signatures = ["".join(rng.choice(list("qrstuvwxyz"), 30)) for _ in range(40)]
    authors = rng.permutation(np.arange(120) % 10)
    texts = [f"{note} {signatures[author]}" for note, author in zip(NOTES, authors, strict=False)]
    new_texts = list(map("{} {}".format, NEW_NOTES[:30], signatures[10:], strict=True))
    assert (inlier.TextDetector().fit(texts).decision_function(new_texts) < 0).all()
    assert (inlier.TextDetector().fit(texts, groups=authors).decision_function(new_texts) < 0).mean() < 0.3


def test_labeled_anomalies_and_zero_weights_are_excluded(detector):
    labels = np.repeat([1, -1], [len(NOTES), len(ADVERTISEMENTS)])
    for arguments in {"y": labels}, {"sample_weight": 3.0 * (labels == 1)}:
        model = inlier.TextDetector().fit(NOTES + ADVERTISEMENTS, **arguments)
        assert model.offset_ == pytest.approx(detector.offset_)
        assert_allclose(model.training_scores_[-10:], detector.score_samples(ADVERTISEMENTS))


@pytest.mark.parametrize(
    ("original", "expected"),
    [
        ("the operator oiled the seal xq9#zz at noon", "xq9#zz"),
        ("  The\tOPERATOR   oiled\n\nthe seal   xq9#zz  ", "xq9#zz"),
        (unicodedata.normalize("NFD", "the operator oiled the seal éèêëé"), "éèêëé"),
        ("the operator oiled the seal İİİİ", "İİİİ"),
    ],
)
def test_span_offsets_refer_to_the_original_text(detector, original, expected):
    (span,) = detector.explain([original])[0]
    assert original[span.start : span.stop] == span.text
    assert unicodedata.normalize("NFC", span.text).startswith(expected)
    assert len(span.text) <= 2 * len(expected) + 1


def test_normal_text_has_no_spans_and_spans_do_not_overlap(detector):
    assert detector.explain([NOTES[0], ""]) == [[], []]
    spans = detector.explain([f"#### {NOTES[0]} %%%%%%%% {NOTES[1]} @@"])[0]
    assert [span.text[0] for span in spans] == ["%", "#", "@"]


def test_script_without_spaces():
    rng = np.random.default_rng(0)
    parts = ["白班", "夜班", "维修组"], ["检查了", "清洗了", "更换了"], ["水泵", "进口阀门", "电机轴承"]
    notes = ["，".join("".join(map(rng.choice, parts)) for _ in range(3)) for _ in range(60)]  # noqa: RUF001
    detector = inlier.TextDetector().fit(notes)
    anomaly = notes[0] + "恭喜中奖" + notes[1]
    assert detector.predict([notes[0], anomaly]).tolist() == [1, -1]
    assert "恭喜中奖" in detector.explain([anomaly])[0][0].text
    assert len(detector.explain([anomaly])[0][0].text) < 10
    assert inlier.tables.fit_table({"note": notes}).columns.roles == {"note": "text feature"}


def test_empty_text_is_rejected_unless_it_is_common(detector):
    missing = ["", "  ", None, math.nan, pd.NA]
    assert detector.lacks_values(missing).all()
    assert (detector.with_reject_rate(1e-9).decision_function(missing) < 0).all()
    assert (inlier.TextDetector().fit(["", *NOTES[:3]] * 10).decision_function(missing) > 0).all()


@pytest.mark.parametrize("convert", [tuple, np.array, pd.Series, pl.Series, pa.array, lambda x: {"text": x}])
def test_sequence_types_give_equal_scores(detector, convert):
    assert_array_equal(detector.score_samples(convert(NEW_NOTES[:3])), detector.score_samples(NEW_NOTES[:3]))


@pytest.mark.parametrize("inner_detector", [None, inlier.OneClassKNN(scale="standard")])
def test_text_beside_other_columns(inner_detector):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "ticket": [f"T{index}" for index in range(350)],
            "note": NOTES + NEW_NOTES,
            "load": rng.normal(50, 2, 350),
            "site": rng.choice(["north", "south"], 350),
        }
    )
    with pytest.warns(UserWarning, match="'ticket' holds identifiers or free text, and is left out"):
        model = inlier.TextDetector(detector=inner_detector).fit(frame[:150])
    assert (model.decision_function(frame[150:]) < 0).mean() < 0.12
    anomalies = frame[:3].assign(
        note=[ADVERTISEMENTS[0], *NOTES[:2]], load=[50, 90, 50], site=["north", "north", "east"]
    )
    assert (model.predict(anomalies) == -1).all()
    contributions = model.explain(anomalies)
    assert model.feature_names_in_[contributions.argmax(axis=1)].tolist() == ["note", "load", "site"]
    assert_allclose(contributions.sum(axis=1), -model.score_samples(anomalies))
    reordered = pl.DataFrame(anomalies[["site", "load", "note"]].to_dict("list"))
    for copy in from_bytes(to_bytes(model)), pickle.loads(pickle.dumps(model)):
        assert_array_equal(copy.score_samples(reordered), model.score_samples(anomalies))


def test_two_text_columns_are_explained_separately():
    model = inlier.TextDetector().fit({"title": NOTES, "body": NEW_NOTES[:150]})
    rows = {"title": [ADVERTISEMENTS[0], NOTES[0]], "body": [NEW_NOTES[0], ADVERTISEMENTS[0]]}
    assert model.predict(rows).tolist() == [-1, -1]
    assert model.explain(rows).argmax(axis=1).tolist() == [0, 1]
    with pytest.raises(TypeError, match=r"a table with the columns \['title', 'body'\]"):
        model.predict(NOTES)


@pytest.mark.parametrize(
    ("parameters", "X", "message"),
    [
        ({}, "one string", "a sequence of strings or a table; got a str"),
        ({}, ["a", b"b", "c"], "Sample 1 of X is a bytes"),
        ({}, np.zeros((5, 2)), "Sample 0 of X is a ndarray"),
        ({}, [], "0 samples"),
        ({}, NOTES[:2], "2 normal samples; expected at least 3"),
        ({}, ["same"] * 20, "1 distinct values"),
        ({}, [*NOTES, "x" * 1_000_001], "1,000,001 characters; the limit is 1,000,000"),
        ({}, {"load": [1.0, 2.0, 3.0]}, "text_columns must name the text"),
        ({"text_columns": ["body"]}, {"note": NOTES}, r"among the columns \['note'\]; got \['body'\]"),
        ({"reject_rate": None}, NOTES, "reject_rate"),
        ({"cv": ShuffleSplit(2, random_state=0)}, NOTES, "exactly once"),
        ({"detector": "knn"}, {"note": NOTES, "load": range(150)}, "one of inlier's detectors"),
    ],
)
def test_invalid_input_leaves_the_detector_unfitted(parameters, X, message):
    model = inlier.TextDetector(**parameters)
    with pytest.raises((TypeError, ValueError), match=message):
        model.fit(X)
    with pytest.raises(NotFittedError):
        model.predict(NOTES)


def test_unpaired_surrogate_can_be_saved():
    model = inlier.TextDetector().fit([*NOTES[:20], "truncated \ud83d"])
    assert from_bytes(to_bytes(model)).offset_ == model.offset_
