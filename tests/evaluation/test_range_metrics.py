"""VUS-PR against scikit-learn's average precision, and against values from the TSB-AD package."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from inlier.evaluation.range_metrics import compute_vus_pr, estimate_buffer_length


def make_case(step_count=1000):
    steps = np.arange(step_count)
    labels = (steps < 4) | (abs(steps - 100) < 10) | (abs(steps - 125) < 3) | (steps > step_count - 7)
    return labels.astype(int), np.sin(steps**2.0) + 0.8 * np.roll(labels, 3)


@pytest.mark.parametrize(("buffer_length", "expected"), [(5, 0.2415046512), (40, 0.3837499484)])
def test_vus_pr_matches_tsb_ad_1_5(buffer_length, expected):
    assert compute_vus_pr(*make_case(), buffer_length) == pytest.approx(expected, abs=1e-9)


def test_one_range_without_buffer_gives_average_precision():
    labels = abs(np.arange(200) - 100) < 10
    scores = np.random.default_rng(0).normal(size=200) + labels
    assert compute_vus_pr(labels, scores, 0) == pytest.approx(average_precision_score(labels, scores))


@pytest.mark.parametrize(("period", "expected"), [(50, 50), (350, 125)])
def test_buffer_length_is_the_period_or_the_default(period, expected):
    assert estimate_buffer_length(np.sin(2 * np.pi * np.arange(5000) / period)) == expected


def test_labels_without_anomaly_are_refused():
    with pytest.raises(ValueError, match="at least one 1"):
        compute_vus_pr([0, 0], [0.1, 0.2], 0)
