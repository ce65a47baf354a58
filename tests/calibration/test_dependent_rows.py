"""The false-positive rate with dependent training rows."""

import numpy as np
import pytest
import rejection_rates

import inlier

TEST_ROWS = np.random.default_rng(99).normal(size=(1500, 10))
DEPENDENT = {
    "AR 0.5": lambda rng: rejection_rates.draw_autoregressive(rng, 1000, 10, 0.5),
    "AR 0.9": lambda rng: rejection_rates.draw_autoregressive(rng, 1000, 10, 0.9),
    "bursts": lambda rng: rejection_rates.draw_bursts(rng, 1000, 10, 5, 0.2),
    "shuffled bursts": lambda rng: rng.permutation(rejection_rates.draw_bursts(rng, 1000, 10, 5, 0.2)),
    "near-copies": lambda rng: np.vstack([rows := rng.normal(size=(500, 10)), rows.round(2)]),
}


@pytest.mark.parametrize("kind", DEPENDENT)
def test_reject_rate_holds(kind):
    models = [inlier.OneClassKNN().fit(DEPENDENT[kind](np.random.default_rng(seed))) for seed in range(8)]
    ratios = np.mean(
        [rejection_rates.compute_rate_ratios(model, TEST_ROWS, [0.01, 0.05]) for model in models], axis=0
    )
    assert ratios.max() <= 1.5
    assert ratios[1] >= 0.5


@pytest.mark.parametrize(("n_features", "size", "bias"), [(2, 50, 2), (4, 20, 2), (4, 50, 1.5), (8, 50, 1)])
def test_reject_rate_holds_on_overlapping_sessions(n_features, size, bias):
    def measure_ratio(rows):
        return rejection_rates.compute_rate_ratios(
            inlier.OneClassKNN().fit(rows), TEST_ROWS[:, :n_features], [0.05]
        )

    rng = np.random.default_rng(0)
    tables = [rejection_rates.draw_sessions(rng, 12 * size, n_features, size, bias) for _ in range(8)]
    assert 0.3 <= np.mean([measure_ratio(rows) for rows in tables]) <= 1.5
    assert np.mean([measure_ratio(rng.permutation(rows)) for rows in tables]) > 3


def test_reject_rate_holds_on_many_sorted_classes():
    rows, new_rows = rejection_rates.draw_sorted_classes(np.random.default_rng(0), 120, 25, 96, 2)
    assert (
        0.6
        <= rejection_rates.compute_rate_ratios(inlier.AutoDetector().fit(rows), new_rows, [0.05])[0]
        <= 1.5
    )


def test_interval_covers_true_rate_of_short_series():
    covered = 0
    for seed in range(10):
        model = inlier.OneClassKNN().fit(
            rejection_rates.draw_autoregressive(np.random.default_rng(seed), 1000, 10, 0.99)
        )
        low, high = model.reject_rate_interval()
        covered += low <= np.mean(model.predict(TEST_ROWS) == -1) <= high
    assert covered >= 8


def test_partial_fit_on_near_duplicates_preserves_rate():
    rows = np.random.default_rng(0).normal(size=(250, 10))
    model = inlier.AutoDetector().fit(rows).partial_fit(rows.round(2))
    assert model.dependence_.n_sets == 250
    assert 0.02 < np.mean(model.predict(TEST_ROWS) == -1) < 0.09


def test_near_duplicates_do_not_mask_anomaly_in_scan():
    rows = np.random.default_rng(0).normal(size=(150, 10))
    rows[7] *= 4
    assert set(inlier.scan(np.vstack([rows, rows.round(2)])).order[:2]) == {7, 157}


def test_dependence_summary_survives_save_and_load(tmp_path):
    model = inlier.OneClassKNN().fit(
        rejection_rates.draw_autoregressive(np.random.default_rng(0), 300, 5, 0.99)
    )
    inlier.save(model, tmp_path / "model")
    loaded = inlier.load(tmp_path / "model")
    assert loaded.dependence_ == model.dependence_
    assert loaded.reject_rate_interval() == model.reject_rate_interval()
