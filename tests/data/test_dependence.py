"""Dependence detection and dependence-aware folds."""

import numpy as np
import pytest
import rejection_rates
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

from inlier import OneClassKNN
from inlier._dependence import assign_folds, find_dependence, make_folds, serial
from inlier._dependence.serial import find_drifting_columns


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def is_same_partition(first, second):
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


def sort_by_first_column(rows):
    return rows[rows[:, 0].argsort()]


def draw_sorted_by_two_keys(rng):
    rows = np.column_stack([rng.integers(3, size=600), rng.normal(size=(600, 2))])
    return rows[np.lexsort((rows[:, 1], rows[:, 0]))]


def draw_batches(rng):
    """Five long batches over the same region, each with a small bias in every column."""
    biases = np.repeat(rng.normal(size=(5, 40)), 160, axis=0)
    return (
        biases + 2 * rng.normal(size=(800, 2)) @ rng.normal(size=(2, 40)) + 0.5 * rng.normal(size=(800, 40))
    )


def draw_single_column_clusters(rng):
    return rng.normal(size=(600, 10)) + np.outer(np.repeat([20, 0, 30, 10], 150), np.arange(10) == 0)


def draw_sorted_by_nearest_center(rng):
    rows = rng.normal(size=(600, 3))
    return rows[cdist(rows, rng.normal(size=(12, 3))).argmin(axis=1).argsort(kind="stable")]


INDEPENDENT = {
    "heavy tails": lambda rng: rng.standard_t(2, (500, 5)),
    "counts": lambda rng: rng.poisson(2, (500, 4)),
    "flags and a number": lambda rng: np.column_stack([rng.random((500, 8)) < 0.3, rng.lognormal(size=500)]),
    "missing values": lambda rng: rejection_rates.mask_values(rng, rng.normal(size=(500, 8)), 0.3),
    "an empty column": lambda rng: rng.normal(size=(500, 3)) * [1, np.nan, 0],
    "one sorted column": lambda rng: np.sort(rng.normal(size=(500, 1)), axis=0),
    "sorted by a column": lambda rng: sort_by_first_column(
        rng.normal(size=(500, 4)) + rng.normal(size=(500, 1))
    ),
    "sorted by cluster": lambda rng: rejection_rates.draw_sorted_clusters(rng, 600, 10, 12)[0],
    "sorted by clusters that touch": lambda rng: rejection_rates.draw_sorted_clusters(rng, 600, 2, 15)[0],
    "sorted by the nearest of 12 points": draw_sorted_by_nearest_center,
    "shuffled sessions": lambda rng: rng.permutation(rejection_rates.draw_sessions(rng, 600, 4, 50, 2)),
    "sorted by two columns": draw_sorted_by_two_keys,
    "sorted by a cluster that one column shows": draw_single_column_clusters,
    "shuffled batches": lambda rng: rng.permutation(draw_batches(rng)),
    "each row twice": lambda rng: np.repeat(rng.normal(size=(200, 4)), 2, axis=0),
}


@pytest.mark.parametrize("kind", INDEPENDENT)
def test_independent_rows_have_no_dependence(kind, rng):
    results = [find_dependence(INDEPENDENT[kind](rng)) for _ in range(10)]
    assert [dependence.describe() for dependence in results] == [""] * 10


@pytest.mark.parametrize(
    ("class_count", "class_size", "n_features", "separation"),
    [(120, 25, 96, 0.5), (120, 25, 96, 3), (120, 25, 96, 10), (40, 25, 10, 3), (300, 100, 16, 3)],
)
def test_many_sorted_classes_are_independent(class_count, class_size, n_features, separation, rng):
    rows = rejection_rates.draw_sorted_classes(rng, class_count, class_size, n_features, separation)[0]
    dependence = find_dependence(rows)
    assert not dependence
    assert f"sorted into classes of about {class_size} rows" in dependence.describe()
    assert not find_dependence(rng.permutation(rows))


def test_subgroups_within_sorted_classes_are_merged(rng):
    rows = rejection_rates.draw_sorted_classes(rng, 60, 30, 96, 1.2)[0]
    rows += 0.4 * rng.normal(size=(360, 96)).repeat(5, axis=0) + 0.4 * rng.normal(size=(180, 96)).repeat(
        10, 0
    )
    assert find_dependence(rows).summary.class_size == 30


def draw_autocorrelated_classes(rng):
    return 3 * rng.normal(size=(100, 20)).repeat(30, axis=0) + rejection_rates.draw_autoregressive(
        rng, 3000, 20, 0.6
    )


def draw_random_walk_classes(rng):
    means = 3 * rng.normal(size=(100, 20)).cumsum(axis=0)
    return means.repeat(30, axis=0) + rng.normal(size=(3000, 20))


DEPENDENT_RUNS = {
    "overlapping sessions": lambda rng: rejection_rates.draw_sessions(rng, 3000, 10, 25, 1),
    "short bursts": lambda rng: rejection_rates.draw_sessions(rng, 3000, 96, 15, 1),
    "bursts with close neighbors": lambda rng: rejection_rates.draw_sessions(rng, 3006, 6, 18, 5),
    "autocorrelation within runs": draw_autocorrelated_classes,
    "run means that form a random walk": draw_random_walk_classes,
}


@pytest.mark.parametrize("kind", DEPENDENT_RUNS)
def test_dependent_runs_are_not_classes(kind, rng):
    summary = find_dependence(DEPENDENT_RUNS[kind](rng)).summary
    assert summary.window
    assert not summary.class_size


def test_large_near_duplicate_sets_are_not_classes(rng):
    assert (
        find_dependence(rng.permutation(rejection_rates.draw_bursts(rng, 3000, 12, 25, 0.01))).summary.n_sets
        == 120
    )


@pytest.mark.parametrize("kind", INDEPENDENT)
def test_independent_rows_have_no_drifting_column(kind, rng):
    assert not any(find_drifting_columns(INDEPENDENT[kind](rng).astype(float)).size for _ in range(10))


def test_trend_is_found_among_stationary_and_periodic_columns(rng):
    rows = rejection_rates.draw_autoregressive(rng, 1000, 5, 0.8)
    rows[:, 0] += 10 * np.sin(np.linspace(0, 12 * np.pi, 1000))
    assert not find_dependence(rows[:, 1:]).summary.is_short
    rows[:, 3] = np.linspace(0, 100, 1000) + rng.normal(scale=0.5, size=1000)
    assert find_drifting_columns(rejection_rates.mask_values(rng, rows, 0.1)).tolist() == [3]
    assert find_dependence(rows[:, 1:]).summary.is_short


def test_most_random_walks_are_found(rng):
    assert find_drifting_columns(rng.normal(size=(1000, 100)).cumsum(axis=0)).size > 50


def test_monotonic_column_drifts_only_in_time_order(rng):
    rows = sort_by_first_column(rng.normal(size=(500, 2)))
    assert not find_drifting_columns(rows).size
    assert find_drifting_columns(rows, is_time_ordered=True).tolist() == [0]


def test_window_grows_with_autocorrelation(rng):
    results = [
        find_dependence(rejection_rates.draw_autoregressive(rng, 1000, 10, value))
        for value in (0.5, 0.9, 0.99)
    ]
    assert 2 <= results[0].window <= 8 < results[1].window < results[2].window
    assert [dependence.summary.is_short for dependence in results] == [False, False, True]
    assert "too few independent blocks" in results[2].describe()


def test_slow_drift_sets_is_short(rng):
    log = rejection_rates.draw_autoregressive(rng, 4000, 6, 0.5)
    assert not find_dependence(log).summary.is_short
    log[:, :3] += np.linspace(0, 8, 4000)[:, None]
    assert find_dependence(log).summary.is_short


def test_long_batches_are_held_out_in_blocks(rng):
    rows = draw_batches(rng)
    model = OneClassKNN().fit(rows[:640])
    assert model.dependence_.window
    assert np.mean(model.predict(rows[640:]) == -1) < 0.1
    assert np.mean(OneClassKNN().fit(rng.permutation(rows[:640])).predict(rows[640:]) == -1) > 0.25


def test_session_detection_limits_covariance_size(rng, monkeypatch):
    sizes = []
    factorize = serial.compute_inverse_cholesky
    monkeypatch.setattr(
        serial, "compute_inverse_cholesky", lambda matrix: sizes.append(len(matrix)) or factorize(matrix)
    )
    find_dependence(rejection_rates.draw_sessions(rng, 300, 2000, 30, 0.7))
    assert 0 < max(sizes) < 300


def test_interleaved_series_have_a_window(rng):
    logs = [rejection_rates.draw_autoregressive(rng, 250, 10, 0.9) for _ in range(4)]
    assert find_dependence(np.stack(logs, axis=1).reshape(1000, 10)).window >= 32


@pytest.mark.parametrize(("size", "noise"), [(2, 1e-12), (2, 1e-3), (5, 0.05), (15, 0.05)])
def test_shuffled_bursts_are_recovered_in_any_units(size, noise, rng):
    order = rng.permutation(600)
    rows = rejection_rates.draw_bursts(rng, 600, 12, size, noise)[order] * np.geomspace(1e-6, 1e6, 12)
    dependence = find_dependence(rows)
    assert is_same_partition(dependence.unit_labels, order // size)
    assert f"600 rows form {600 // size} sets" in dependence.describe()


def test_duplicated_series_has_window_and_near_duplicates(rng):
    log = rejection_rates.draw_autoregressive(rng, 400, 10, 0.9)
    dependence = find_dependence(np.vstack([log, log.round(3)]))
    assert dependence.window
    assert_array_equal(dependence.unit_labels, np.tile(np.arange(400), 2))


def test_near_duplicates_are_detected_within_classes(rng):
    rows = np.vstack([rng.normal(size=(3000, 6)), rejection_rates.draw_bursts(rng, 80, 6, 4, 0.01)])
    order = rng.permutation(3080)
    units = find_dependence(rows[order], classes=(order >= 3000).astype(int)).unit_labels
    assert is_same_partition(units[order >= 3000], order[order >= 3000] // 4)
    assert not find_dependence(
        rejection_rates.draw_bursts(rng, 240, 10, 6, 0.05), classes=np.arange(240) // 6
    )


def test_design_effect_of_tied_groups_equals_group_size(rng):
    dependence = find_dependence(rng.normal(size=(1000, 2)), np.arange(1000) // 5)
    assert dependence.estimate_design_effect(np.repeat(rng.normal(size=200), 5)) == pytest.approx(5, abs=0.1)
    assert dependence.estimate_design_effect(rng.normal(size=1000)) < 1.25


@pytest.mark.parametrize("kind", ["log", "bursts", "groups"])
@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("is_stratified", [False, True])
def test_train_folds_are_exactly_the_independent_rows(kind, seed, is_stratified, rng):
    rows = (
        rejection_rates.draw_autoregressive(rng, 200, 6, 0.8)
        if kind == "log"
        else rejection_rates.draw_bursts(rng, 200, 6, 4, 0.01)
    )
    rows = rows if kind == "log" else rng.permutation(rows)
    dependence = find_dependence(rows, rng.choice(list("abcdefghij"), 200) if kind == "groups" else None)
    classes = (rng.random(200) < 0.2).astype(int) if is_stratified else None
    folds = make_folds(dependence, 5, classes, seed and np.random.default_rng(seed))
    assert len(folds) == 5
    assert_array_equal(np.sort(np.concatenate([test for _, test in folds])), np.arange(200))
    units = dependence.unit_labels
    duplicate_labels = dependence.duplicate_labels
    depends = (np.abs(units[:, None] - units) <= dependence.window) | (
        duplicate_labels[:, None] == duplicate_labels
    )
    for train, test in folds:
        assert_array_equal(train, np.flatnonzero(~depends[test].any(axis=0)))


def test_folds_are_contiguous_for_series_and_stratified_for_classes(rng):
    assert_array_equal(
        assign_folds(find_dependence(rejection_rates.draw_autoregressive(rng, 200, 6, 0.8)), 4),
        np.arange(200) // 50,
    )
    classes = np.repeat([0, 1], [188, 12])
    fold_indices = assign_folds(find_dependence(rng.normal(size=(200, 3))), 4, classes, rng)
    assert np.bincount(fold_indices[classes == 1]).tolist() == [3] * 4


def test_groups_of_wrong_length_raise(rng):
    with pytest.raises(ValueError, match="groups must hold one value for each of the 5 rows"):
        find_dependence(rng.normal(size=(5, 2)), [1, 2])


def test_merging_runs_equals_recomputing_all_distances(rng):
    rows = rng.normal(size=(12, 6)).repeat(30, axis=0) + rng.normal(size=(360, 6))
    starts = np.append(0, np.sort(rng.choice(np.arange(1, 360), 60, replace=False)))

    def compute_means(run_starts):
        return np.array([run.mean(axis=0) for run in np.split(rows, run_starts[1:])])

    limit = serial._MERGE_DISTANCE_FRACTION * 2 * compute_means(starts).var(axis=0).sum()
    expected = starts
    while (distances := np.square(np.diff(compute_means(expected), axis=0)).sum(axis=1)).min() < limit:
        expected = np.delete(expected, distances.argmin() + 1)
    assert 1 < len(expected) < len(starts)
    assert_array_equal(serial._merge_similar_runs(rows, starts), expected)
