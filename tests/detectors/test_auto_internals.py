"""The compiled routines of AutoDetector, each against a NumPy reference."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster import hierarchy
from scipy.spatial.distance import cdist

from inlier import AutoDetector
from inlier._core.brute_force import build_batched_index
from inlier.detectors.auto import fitting
from inlier.detectors.auto.factors import compute_positive_quantiles, fit_column_extremes, select_landmarks
from inlier.detectors.auto.minor_modes import build_minor_modes, find_minor_modes
from inlier.detectors.auto.scaling import fit_tail_scaler


def make_edge_case_columns(n_samples, seed=0):
    """Return Gaussian, heavy-tailed, offset, integer, two indicator, constant and outlier columns."""
    rng = np.random.default_rng(seed)
    return np.column_stack(
        [
            rng.normal(size=n_samples),
            rng.standard_cauchy(n_samples),
            1e6 + rng.lognormal(size=n_samples),
            rng.poisson(0.7, n_samples),
            np.arange(n_samples) == 1,
            rng.random(n_samples) < 0.5,
            np.full(n_samples, 3.0),
            np.append(1e9, rng.normal(size=n_samples - 1)),
        ]
    )


def scale_reference_column(train, new):
    observed = train[~np.isnan(train)]
    center = np.median(observed) if len(observed) else np.nan
    deviations = np.sort(np.abs(observed - center)[observed != center])[::-1]
    row_count = len(observed) or len(train)
    rarity = 0.42 * np.sqrt(max(min(row_count / len(deviations), 25) if len(deviations) else row_count, 2))
    if not len(observed):
        return np.where(np.isnan(new), np.nan, rarity)
    if not len(deviations):
        offsets = np.clip(new - center, -1e15, 1e15)
        return (
            np.arcsinh(offsets)
            + 2 * offsets
            + rarity * np.sign(offsets) * (np.abs(offsets) > abs(center) / 2**23)
        )
    large = deviations[(len(deviations) + 8) // 10]
    clipped = np.clip(observed - center, -8 * large, 8 * large)
    data_range = np.ptp(clipped)
    unit = 2 * np.abs(clipped).mean()
    max_deviation = np.abs(clipped).max()
    gain = (rarity if deviations[-1] >= deviations[0] * (1 - 1e-6) else 1) / np.ptp(
        np.arcsinh(clipped / unit)
    )
    threshold = max_deviation * (max_deviation / large) ** 0.75 * (1 + (50 / max(len(observed), 15)) ** 2)
    offsets = np.clip(new - center, -1e15 * data_range, 1e15 * data_range)
    return (
        gain * np.arcsinh(offsets / unit)
        + 2 * (offsets - np.clip(offsets, -threshold, threshold)) / data_range
    )


@pytest.mark.parametrize("n_samples", [2, 3, 10, 41, 500])
@pytest.mark.parametrize("missing", [0, 0.3])
def test_tail_scaler_equals_reference(n_samples, missing):
    train = make_edge_case_columns(n_samples)
    new = make_edge_case_columns(60, 1)
    new[:4] = np.array([np.nan, 1e90, -50, 3 + 1e-9])[:, None]
    if missing:
        train[np.random.default_rng(0).random(train.shape) < missing] = train[:, 0] = np.nan
    expected = np.column_stack([scale_reference_column(*pair) for pair in zip(train.T, new.T, strict=True)])
    assert_allclose(fit_tail_scaler(train).transform(new), expected, rtol=1e-9)


@pytest.mark.parametrize(("n_samples", "n_features"), [(3, 1), (32, 9), (77, 4)])
def test_batched_index_breaks_ties_by_row_index(n_samples, n_features):
    rng = np.random.default_rng(0)
    rows = rng.integers(4, size=(3, n_samples, n_features)) + 0.0
    queries = rng.integers(4, size=(21, n_features)) + 0.0
    tables = rng.integers(3, size=21)
    self_indices = rng.integers(-1, 2, size=21)
    k = min(n_samples - 1, 20)
    distances, actual = build_batched_index(rows, np.ones((3, n_samples))).find_neighbors(
        queries, tables, self_indices, k
    )
    for index, query in enumerate(queries):
        row_distances = np.where(
            np.arange(n_samples) == self_indices[index], np.inf, cdist([query], rows[tables[index]])[0]
        )
        assert_array_equal(actual[index], row_distances.argsort(kind="stable")[:k])
        assert_allclose(distances[index], row_distances[actual[index]])


@pytest.mark.parametrize("n_samples", [2, 50, 700])
@pytest.mark.parametrize("floor", [0, 1.5])
def test_coverage_radius_equals_reference(n_samples, floor):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(n_samples, 3))
    weights = rng.dirichlet(np.full(n_samples, 0.3))
    landmarks = select_landmarks(rows, weights, np.zeros(3), 0.08)
    expected = []
    for index, row_distances in enumerate(cdist(rows, landmarks.rows, "cityblock")):
        order = [number for number in row_distances.argsort() if landmarks.training_indices[number] != index]
        order = order[: int(0.08 * len(row_distances)) + 1]
        covering = np.flatnonzero(landmarks.weights[order].cumsum() > 0.08)
        expected.append(max(row_distances[order[covering[0] if len(covering) else -1]], floor))
    assert_allclose(landmarks.compute_coverage_radii(rows, np.arange(n_samples), floor)[0], expected)


def test_landmarks_are_sampled_systematically_by_center_distance():
    rng = np.random.default_rng(0)
    rows = rng.integers(-9, 9, size=(900, 3)) + 0.0
    weights = rng.dirichlet(np.full(900, 0.3))
    order = np.abs(rows).sum(axis=1).argsort(kind="stable")
    drawn = order[weights[order].cumsum().searchsorted((np.arange(256) + 0.499) / 256)]
    landmarks = select_landmarks(rows, weights, np.zeros(3), 0.03)
    assert_array_equal(
        [landmarks.training_indices, 256 * landmarks.weights], np.unique(drawn, return_counts=True)
    )


def test_column_extremes_are_two_largest_deviations():
    rows = make_edge_case_columns(60)
    extremes = fit_column_extremes(rows, center := np.median(rows, axis=0))
    second_deviation, max_deviation = np.sort(np.abs(rows - center), axis=0)[-2:]
    max_deviation[6] = second_deviation[6] = np.inf
    second_deviation[4] = 1
    assert_array_equal(
        [extremes.max_deviations, extremes.second_max_deviations], [max_deviation, second_deviation]
    )


def test_positive_quantiles_ignore_zeros():
    values = np.array([[3, 0, 1, 7, 0], [0, 0, 0, 0, 0], [0, 0, 2, 0, 0.0]])
    assert_allclose(compute_positive_quantiles(values, 0.9), [np.quantile([1, 3, 7], 0.9), 1, 2])


def find_reference_modes(rows, is_high):
    distances = cdist(rows, rows)
    members = [[index] for index in range(len(rows))]
    n_samples = len(rows)
    for left, right in hierarchy.ward(rows)[:, :2].astype(int):
        members.append(group := members[left] + members[right])
        size = len(group)
        if size >= max(3, 0.027 * n_samples) and 3 * is_high[group].sum() >= size and size < n_samples / 2:
            neighbor_distances = np.sort(distances[group][:, group])[:, min(size - 1, 6)]
            ratios = np.sort(np.delete(distances[group], group, axis=1).min(axis=1) / neighbor_distances)
            if ratios[min(size // 7, 2)] > 1 and ratios[size // 2] > 1 + 3 / size:
                yield sorted(group)


@pytest.mark.parametrize("seed", range(4))
def test_minor_modes_are_separated_ward_clusters(seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(151, 3)) + rng.normal(0, 9, (14, 3))[rng.integers(14, size=151)]
    is_high = rng.random(151) < 0.4
    weights = np.full(151, 1 / 151)
    modes = build_minor_modes(rows, np.empty(0), np.ones((151, 2)), 1)
    actual = [group.tolist() for group in find_minor_modes(modes, weights, is_high, rows, weights)]
    assert actual
    assert actual == list(find_reference_modes(rows, is_high))


def make_clustered_rows(n_samples, seed=0):
    rows = np.random.default_rng(seed).normal(size=(n_samples, 5))
    return np.random.default_rng(seed).permutation(
        rows + 15 * (np.arange(n_samples) < n_samples // 12)[:, None]
    )


@pytest.mark.parametrize(
    ("rows", "fit_arguments"),
    [
        *((make_edge_case_columns(n_samples), {}) for n_samples in (3, 12, 40, 43, 300)),
        (make_edge_case_columns(90), {"sample_weight": np.arange(90) % 4}),
        (make_edge_case_columns(90), {"groups": np.arange(90) ** 2 // 700}),
        (make_clustered_rows(60), {}),
        (make_clustered_rows(300), {}),
    ],
)
def test_stacked_fold_scores_equal_refits(rows, fit_arguments, monkeypatch):
    calls = []
    score_folds = fitting.score_stacked_folds
    monkeypatch.setattr(fitting, "can_skip_refits", lambda *_: False)
    monkeypatch.setattr(
        fitting, "score_stacked_folds", lambda *arguments: calls.append(1) or score_folds(*arguments)
    )
    stacked = AutoDetector().fit(rows, **fit_arguments)
    monkeypatch.setattr(fitting, "can_stack_folds", lambda _: False)
    assert_allclose(
        stacked.training_scores_, AutoDetector().fit(rows, **fit_arguments).training_scores_, rtol=1e-9
    )
    assert len(calls) == 1
    assert rows.shape[1] != 5 or stacked.scorer_.minor_modes is not None


@pytest.mark.parametrize("n_samples", [120, 121])
@pytest.mark.parametrize("degrees_of_freedom", [1.5, 50])
def test_leave_one_out_estimate_approximates_refits(n_samples, degrees_of_freedom):
    rows = np.random.default_rng(n_samples).standard_t(degrees_of_freedom, (n_samples, 25))
    model = AutoDetector().fit(rows)
    refitted = AutoDetector(cv=n_samples).fit(rows)
    in_sample = np.empty(n_samples)
    in_sample[model.neighbour_rows_] = model.scorer_.score(model.scorer_.index.rows, np.arange(n_samples))
    errors, biases = (
        np.log(scores / refitted.training_scores_) for scores in (model.training_scores_, in_sample)
    )
    assert abs(errors.mean()) < min(abs(biases.mean()) / 2, 0.03)
    assert 0 < np.median(np.abs(errors)) < 0.02


@pytest.mark.parametrize(
    ("n_samples", "indicator_count", "refits"), [(99, 0, True), (100, 0, False), (100, 6, True)]
)
def test_small_tables_and_rare_indicators_are_refitted(n_samples, indicator_count, refits):
    rows = np.hstack(
        [np.random.default_rng(0).normal(size=(n_samples, 4)), np.eye(n_samples)[:, :indicator_count]]
    )
    scores = [AutoDetector(cv=cv).fit(rows).training_scores_ for cv in (None, 20)]
    assert np.array_equal(*scores) == refits


@pytest.mark.parametrize("n_samples", [60, 400])
def test_scores_are_independent_of_incomplete_rows_in_batch(n_samples):
    model = AutoDetector().fit(np.tile(make_clustered_rows(n_samples), 3))
    rows = np.tile(make_clustered_rows(40, 1), 3)
    rows[::3, 2] = np.nan
    assert_array_equal(model.score_samples(rows), [model.score_samples([row])[0] for row in rows])


@pytest.mark.parametrize("n_features", [5, 200])
def test_mode_landmarks_match_exhaustive_search(n_features):
    rows = np.random.default_rng(0).normal(size=(250, n_features))
    modes = build_minor_modes(rows, np.ones(n_features), np.ones((250, 2)), 1.0)
    expected = cdist(modes.landmarks[:60], modes.landmarks)
    assert_array_equal(modes.find_landmarks(rows[:60])[1], expected.argsort()[:, :2])
    expected[np.arange(30), np.arange(30)] = np.inf
    distances, indices = modes.find_landmarks(rows[:60], np.append(np.arange(30), np.full(30, -1)))
    assert_array_equal(indices, expected.argsort()[:, :2])
    assert_allclose(distances, np.sort(expected)[:, :2])


def test_scores_do_not_depend_on_the_order_of_processing():
    rows = np.random.default_rng(0).normal(size=(2500, 40))
    model = AutoDetector().fit(rows[:1200])
    scores = [model.score_samples(batch) for batch in np.split(rows[1200:], 65)]
    assert_array_equal(model.score_samples(rows[1200:]), np.concatenate(scores))
