"""An export that rounds a constant column does not change the rejection rate of any detector."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import inlier
from inlier.methods import with_role

CONSTANTS = [2.4, 0.14163, -np.pi, 100_000.1]
DETECTORS = {name: method.make for name, method in with_role("detector").items()} | {
    "mahalanobis": lambda **settings: inlier.OneClassKNN(metric="mahalanobis", **settings)
}


def make_rows(count, seed):
    varying = np.random.default_rng(seed).normal(50, 10, (count, 3))
    return np.column_stack([varying, np.tile(CONSTANTS, (count, 1))])


@pytest.mark.parametrize("settings", [{}, {"scale": "robust"}], ids=["default", "robust"])
@pytest.mark.parametrize("name", DETECTORS)
def test_rounded_constants_score_as_exact_ones(name, settings, tmp_path):
    model = DETECTORS[name](cv=3, **settings).fit(make_rows(100, 0))
    inlier.save(model, tmp_path / "model")
    loaded = inlier.load(tmp_path / "model")
    rows = make_rows(50, 1)
    for exported in rows.round(2), rows.round(), rows.astype(np.float32):
        expected = model.score_samples(np.column_stack([exported[:, :3], rows[:, 3:]]))
        assert_array_equal(model.score_samples(exported), expected)
        assert_array_equal(loaded.score_samples(exported), expected)


@pytest.mark.parametrize("name", ["auto", "ellipsoid", "mahalanobis"])
@pytest.mark.parametrize(("decimals", "changed"), [(0, 3), (2, 2), (2, 2.45)])
def test_change_beyond_the_rounding_of_the_row_is_rejected(name, decimals, changed):
    model = DETECTORS[name]().fit(make_rows(200, 0))
    rows = make_rows(50, 1).round(decimals)
    rows[:, 3] = changed
    assert (model.predict(rows) == -1).all()


def test_drop_to_zero_in_an_integer_table_is_rejected():
    rows = np.column_stack([make_rows(200, 0)[:, :3].round(), np.tile([2.4, 0.4], (200, 1))])
    model = inlier.AutoDetector().fit(rows)
    assert model.predict([[50, 50, 50, 2.4, 0.4], [50, 50, 50, 2, 0]]).tolist() == [1, -1]


def test_monitor_accepts_a_constant_rounded_to_an_integer():
    monitor = inlier.Monitor().fit(make_rows(500, 0)[:, :4])
    rows = make_rows(300, 1)[:, :4].round()
    assert np.mean(monitor.predict(rows) == -1) < 0.04
    rows[:, 3] = 3
    assert (monitor.predict(rows) == -1).all()


def test_single_training_row_accepts_no_rounding():
    assert inlier.Ellipsoid().fit([[2.4, 1.0]] * 10).predict([[2.4, 1], [2, 1]]).tolist() == [1, -1]
