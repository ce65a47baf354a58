"""A joint evaluation of several amounts of known anomalies must equal the independent evaluations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from inlier import AutoDetector
from inlier.detectors.auto.scorer import AutoScorer
from inlier.detectors.auto.variants import fit_variants
from inlier.evaluation.detectors import evaluate_anomaly_amounts, evaluate_detector

ANOMALY_COUNT = 12


def make_table(row_count, variation=None):
    """Return columns and labels. The first `ANOMALY_COUNT` rows are anomalies."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(row_count, 4))
    values[:ANOMALY_COUNT, :2] += 3
    if variation == "missing":
        values[rng.random(values.shape) < 0.05] = np.nan
    table = dict(zip("abcd", values.T, strict=True))
    if variation in ("categories", "new category"):
        table["mode"] = rng.choice(np.array(["on", "off"], object), row_count)
        table["mode"][-3:] = "start", "stop", "test"
    if variation == "new category":
        table["mode"][:ANOMALY_COUNT] = "fault"
    return table, np.where(np.arange(row_count) < ANOMALY_COUNT, -1, 1)


@pytest.mark.parametrize(
    ("row_count", "variation", "parameters"),
    [
        (50, None, {"cv": 3}),
        (150, None, {}),
        (1300, None, {}),
        (1300, "categories", {}),
        (1300, None, {"scale": "standard"}),
        (120, "groups", {}),
        (120, "missing", {"cv": 2}),
        (120, "new category", {"cv": 2}),
        (120, None, {"trim": 0.1, "cv": 2}),
    ],
)
def test_joint_evaluation_equals_independent_evaluations(row_count, variation, parameters):
    table, labels = make_table(row_count, variation)
    detector = AutoDetector(**parameters)
    options = {"repeats": 1, "groups": np.arange(row_count) % 5 if variation == "groups" else None}
    evaluations = evaluate_anomaly_amounts(detector, table, labels, ["all", 0, 1], **options)
    assert list(evaluations) == ["all", 0, 1]
    for amount, evaluation in evaluations.items():
        expected_evaluation = evaluate_detector(detector, table, labels, known_anomalies=amount, **options)
        assert evaluation.protocol == expected_evaluation.protocol
        (actual,) = evaluation.trials
        (expected,) = expected_evaluation.trials
        for name in "rows", "known_anomalies", "accepted":
            assert_array_equal(getattr(actual, name), getattr(expected, name))
        assert_allclose(actual.scores, expected.scores, rtol=1e-10)
        for name in "offset_", "training_scores_", "anomaly_scores_":
            assert_allclose(getattr(actual.model, name), getattr(expected.model, name), rtol=1e-10)


def test_counts_that_reach_all_training_anomalies_are_omitted():
    detector = AutoDetector(cv=2)
    evaluations = evaluate_anomaly_amounts(detector, *make_table(50), ["all", 5, 6], repeats=2)
    assert {amount: result.known_anomaly_count for amount, result in evaluations.items()} == {"all": 6, 5: 5}
    assert [trial.round for trial in evaluations[5].trials] == [0, 1]


@pytest.mark.parametrize("cv", [None, 3])
def test_variants_search_once_per_normal_row(monkeypatch, cv):
    query_counts = []
    map_statistics = AutoScorer.map_statistics

    def count_queries(self, queries, *arguments):
        query_counts.append(len(queries))
        return map_statistics(self, queries, *arguments)

    monkeypatch.setattr(AutoScorer, "map_statistics", count_queries)
    rows = np.random.default_rng(0).normal(size=(1000, 3))
    fit_variants(AutoDetector(cv=cv), rows, None, [None, rows[:1] + 5, rows[:2] + 5])
    assert len(rows) <= sum(query_counts) < 1.05 * len(rows)
