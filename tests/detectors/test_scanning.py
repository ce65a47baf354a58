import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_auto_detector import make_contaminated_rows, make_machine_frame, make_normal_rows

import inlier


@pytest.mark.parametrize("n_samples", [150, 1500])
def test_anomalous_cluster_ranks_first(n_samples):
    rows, is_anomaly = make_contaminated_rows(n_samples, 0.06)
    assert is_anomaly[inlier.scan(rows).order[: is_anomaly.sum()]].all()


def test_p_values_flag_requested_fraction():
    result = inlier.scan(make_normal_rows(400, 3))
    assert np.mean(result.p_values < 0.05) == pytest.approx(0.05, abs=0.005)
    assert (np.diff(result.p_values[result.order]) >= 0).all()


def test_scores_are_invariant_to_row_order():
    rows = make_contaminated_rows(300, 0.05)[0]
    assert_array_equal(inlier.scan(rows[::-1]).scores[::-1], inlier.scan(rows).scores)


def test_serially_dependent_rows_score_like_shuffled_rows():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(400, 4)).cumsum(axis=0)
    order = rng.permutation(400)
    assert inlier.AutoDetector().fit(rows).dependence_
    assert_array_equal(inlier.scan(rows[order]).scores, inlier.scan(rows).scores[order])


def test_rare_duplicates_are_anomalous_and_frequent_duplicates_normal():
    rows = np.vstack([np.full((3, 4), -9.0), np.full((100, 4), 9.0), make_normal_rows(200, 4)])
    result = inlier.scan(rows)
    assert result.order[:3].tolist() == [0, 1, 2]
    assert result.p_values[3] > 0.5


def test_contributions_sum_to_held_out_scores():
    result = inlier.scan(make_normal_rows(1100, 4))
    assert_allclose(result.explain().sum(axis=1), -result.scores)


def test_contributions_refer_to_input_columns():
    frame = make_machine_frame(200).drop(columns="wear")
    frame.loc[7, "kind"] = "valve"
    frame.loc[30, "speed"] = 90_000
    result = inlier.scan(frame)
    assert set(result.order[:2]) == {7, 30}
    assert result.explain([7, 30]).argmax(axis=1).tolist() == [0, 1]


@pytest.mark.parametrize("name", ["AutoDetector", "OneClassKNN", "OneClassLLR"])
def test_nearest_rows_exclude_query_row(name):
    rows = np.vstack([[0, 0, 20], make_normal_rows(80, 3), make_normal_rows(1, 3)])
    result = inlier.scan(rows, getattr(inlier, name)())
    distances, nearest = result.nearest_rows(count=2)
    assert nearest.shape == (82, 2)
    assert distances.min() > 0
    assert (result.order[0], result.explain(0).argmax()) == (0, 2)


def test_custom_detector_is_cloned_and_gives_held_out_scores():
    rows = make_normal_rows(60, 3)
    detector = inlier.OneClassSVM()
    result = inlier.scan(rows, detector)
    assert not hasattr(detector, "offset_")
    assert_array_equal(result.scores, detector.fit(rows).training_scores_)
    with pytest.raises(ValueError, match="keeps no rows"):
        result.nearest_rows()


@pytest.mark.parametrize("rows", [[[1.0, 2.0]], [[1.0, 2.0]] * 5, [[1.0, 2.0], [3.0, 1.0]]])
def test_tiny_tables_flag_nothing(rows):
    result = inlier.scan(rows)
    assert (result.p_values > 0.05).all()
    assert np.isfinite(result.explain()).all()
    assert len(result.nearest_rows()[1]) == len(rows)
