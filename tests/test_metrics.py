import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score

from inlier import metrics

Y_TRUE = [1, 1, 1, 1, -1, -1]
Y_PRED = [1, 1, 1, -1, 1, -1]


def test_rates_of_a_small_example():
    assert metrics.frr(Y_TRUE, Y_PRED) == 0.25
    assert metrics.far(Y_TRUE, Y_PRED) == 0.5
    assert metrics.balanced_loss(Y_TRUE, Y_PRED) == 0.375
    assert metrics.g_mean(Y_TRUE, Y_PRED) == pytest.approx(0.375**0.5)
    assert metrics.f_beta([1, -1, -1, -1], [1, -1, 1, 1], beta=2) == pytest.approx(5 / 13)


def test_other_labels_require_normal_parameter():
    with pytest.raises(ValueError, match="normal="):
        metrics.far([0, 0, 0, 0, 1, 1], Y_PRED)
    assert metrics.frr([0, 0, 0, 0, 1, 1], Y_PRED, normal=0) == 0.25


def test_a_rate_over_no_rows_is_nan():
    assert np.isnan([metrics.far([1, 1], [1, -1]), metrics.eer([1, 1], [0.1, 0.2])]).all()


def test_error_table_accepts_score_equal_to_threshold():
    table = metrics.error_table(Y_TRUE, [4, 3, 2, 1, 2, 0], [1, 2, 2.5])
    assert_allclose([table.frr, table.far], [[0, 0.25, 0.5], [0.5, 0.5, 0]])


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([4, 3, 2, 1, 0, 0], 0), ([0, 0, 0, 0, 1, 1], 1), ([1] * 6, 0.5), ([4, 3, 2, 1, 2, 0], 1 / 3)],
)
def test_eer_is_interpolated(scores, expected):
    assert metrics.eer(Y_TRUE, scores) == pytest.approx(expected)


def test_ranking_metrics_with_ties():
    rng = np.random.default_rng(0)
    y_true = rng.choice([1, -1], 300)
    scores = np.round(y_true + 2 * rng.normal(size=300))
    assert metrics.roc_auc(y_true, scores) == pytest.approx(roc_auc_score(y_true, scores))
    assert metrics.average_precision([-1, 1, -1], [0, 1, 2]) == pytest.approx((1 + 2 / 3) / 2)


@pytest.mark.parametrize("name", ["far", "frr", "f_beta", "eer", "roc_auc", "average_precision"])
def test_column_vectors_are_accepted(name):
    y_true = np.array([1, 1, 1, -1, -1])
    y_pred = np.array([1, -1, 1, 1, -1])
    metric = getattr(metrics, name)
    assert (
        metric(y_true[:, None], y_pred[:, None]) == metric(y_true[:, None], y_pred) == metric(y_true, y_pred)
    )
