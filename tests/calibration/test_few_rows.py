"""Thresholds calibrated on very few scores must still reject distant rows."""

import numpy as np
import pytest

from inlier.methods import with_role


@pytest.mark.parametrize("scale", [None, "standard"])
@pytest.mark.parametrize("name", ["knn", "llr", "ellipsoid", "cluster-ellipsoids"])
@pytest.mark.parametrize("values", [[0, 1, 2], [0, 1, 2, 3], [0, 1, 2] * 30])
def test_three_or_four_distinct_rows_reject_outliers(name, scale, values):
    model = with_role("detector")[name].make(scale=scale).fit(np.array(values, float)[:, None])
    assert model.predict([[1], [90], [-90]]).tolist() == [1, -1, -1]


@pytest.mark.parametrize("name", with_role("detector"))
def test_two_distinct_rows_reject_outliers(name):
    """Under Student's t, 95% of new rows are within 11 ranges of the midpoint, and 99% within 55."""
    model = with_role("detector")[name].make().fit([[0.0], [1.0]] * 20)
    assert model.predict([[0], [1], [1.5], [25], [-25]]).tolist() == [1, 1, 1, -1, -1]
    assert model.with_reject_rate(0.01).predict([[150], [-150]]).tolist() == [-1, -1]


def test_tied_scores_reject_outliers():
    model = with_role("detector")["knn"].make(reject_rate=0.01).fit(np.eye(3))
    assert model.predict([[1, 1, 0], [90, 0, 0]]).tolist() == [1, -1]
