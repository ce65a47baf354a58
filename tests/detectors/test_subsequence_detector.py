"""`SubsequenceDetector` against a naive reference, on injected anomalies, and on invalid input."""

import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge

import inlier
from inlier import SubsequenceDetector
from inlier._features.windows import estimate_period
from inlier.detectors import channel_model

PERIOD = 40


def make_wave(step_count, seed=0, period=PERIOD):
    noise = np.random.default_rng(seed).normal(0, 0.05, step_count)
    return np.sin(2 * np.pi * np.arange(step_count) / period) + noise


def make_frame(step_count, seed=0):
    return pd.DataFrame(
        {"slow": make_wave(step_count, seed), "fast": 9 * make_wave(step_count, seed + 1, 16)}
    )


@pytest.fixture(scope="module")
def detector():
    return SubsequenceDetector().fit(make_frame(1200))


def extract_naive_features(family, window):
    if family == "level":
        return [window.mean(), window.std(), window.max(), window.min(), np.ptp(window)]
    count = min(len(window), 32)
    means = np.array(
        [window[i * len(window) // count : (i + 1) * len(window) // count].mean() for i in range(count)]
    )
    return (means - means.mean()) / (max(means.std(), 1e-3) if family == "shape" else 1)


def score_windows_naively(training, query, family, length):
    """Return the held-out scores of `training` and the scores of `query`, for one component."""
    stride = max(1, length // 8)

    def extract_all(values, starts):
        return np.array([extract_naive_features(family, values[start : start + length]) for start in starts])

    def average_over_steps(distances, step_count):
        scores = (distances - held_out.mean()) / held_out.std()
        span = length // stride * stride
        starts = stride * np.arange(len(scores))
        steps = np.minimum(np.arange(step_count), starts[-1] + span - 1)
        return np.array([scores[(starts <= step) & (step < starts + span)].mean() for step in steps])

    all_starts = np.arange(len(training) - length + 1)
    references = extract_all(training, all_starts)
    held_out = np.concatenate(
        [
            cdist(
                references[block], references[np.abs(all_starts[:, None] - block).min(axis=1) >= length]
            ).min(1)
            for block in np.array_split(all_starts[::stride], 5)
        ]
    )
    distances = cdist(extract_all(query, range(0, len(query) - length + 1, stride)), references).min(axis=1)
    return average_over_steps(held_out, len(training)), average_over_steps(distances, len(query))


def score_residuals_naively(training, query):
    def slice_rows(values):
        return np.array([values[step - 8 : step + 9] for step in range(8, len(values) - 8)])

    def compute_errors(training_rows, rows):
        context = np.delete(training_rows, 8, axis=1)
        model = Ridge(1e-4 * len(context) * context.var(axis=0).mean()).fit(context, training_rows[:, 8])
        return np.abs(model.predict(np.delete(rows, 8, axis=1)) - rows[:, 8])

    rows = slice_rows(training)
    blocks = np.array_split(np.arange(len(rows)), 5)
    held_out = np.concatenate([compute_errors(np.delete(rows, block, 0), rows[block]) for block in blocks])
    errors = compute_errors(rows, slice_rows(query))
    return [np.pad((part - held_out.mean()) / held_out.std(), 8) for part in (held_out, errors)]


def score_naively(training, query, lengths):
    query = (query - training.mean()) / training.std()
    training = (training - training.mean()) / training.std()
    totals = [np.maximum(scores, 0) for scores in score_residuals_naively(training, query)]
    for family, weight in ("level", 1), ("shape", 3), ("amplitude", 1):
        components = [score_windows_naively(training, query, family, length) for length in lengths]
        for total, scores in zip(totals, zip(*components, strict=True), strict=True):
            total += weight * np.max(scores, axis=0).clip(0)
    return totals


def test_scores_match_naive_reference(monkeypatch):
    monkeypatch.setattr(channel_model, "_CELL_BATCH_SIZE", 500)
    training = make_frame(300).to_numpy()
    query = make_frame(203, seed=5).to_numpy(copy=True)
    query[90:99, 0] = 0
    lengths = [7, 43]
    held_out, expected = zip(
        *(score_naively(training[:, i], query[:, i], lengths) for i in (0, 1)), strict=True
    )
    detector = SubsequenceDetector(lengths).fit(training)
    assert_allclose(detector.explain(query), np.column_stack(expected), atol=1e-6)
    assert_allclose(detector.score_samples(query), -np.max(expected, axis=0), atol=1e-6)
    assert_allclose(detector.training_scores_, -np.max(held_out, axis=0), atol=1e-6)


@pytest.mark.parametrize("period", [7, 40, 333])
def test_period_is_recovered(period):
    assert estimate_period(make_wave(4000, period=period)) == pytest.approx(period, abs=1)


def test_window_lengths_follow_each_channel(detector):
    assert detector.window_lengths_ == [[16, 20, 40, 64, 80, 256], [8, 16, 32, 64, 256]]
    assert detector.min_steps_ == 256


@pytest.mark.parametrize(
    "generate",
    [
        lambda seed: make_wave(3000, seed, period=13.3),
        lambda seed: lfilter([1], [1, -0.9], np.random.default_rng(seed).normal(size=3000)),
    ],
    ids=["periodic", "autoregressive"],
)
def test_reject_rate_holds_on_stationary_series(generate):
    p_values = np.concatenate(
        [
            SubsequenceDetector().fit(series[:1000]).p_values(series[1000:])
            for series in map(generate, range(8))
        ]
    )
    assert 0.003 < np.mean(p_values < 0.01) < 0.02
    assert 0.025 < np.mean(p_values < 0.05) < 0.08


@pytest.mark.parametrize(
    ("channel", "distort", "cause"),
    [
        ("slow", np.sign, "shape"),
        ("fast", lambda values: values + 6, "level"),
    ],
)
def test_stretch_names_channel_and_cause(detector, channel, distort, cause):
    frame = make_frame(300, seed=7)
    frame[channel] = distort(frame[channel])
    stretch = min(detector.find_stretches(frame), key=lambda stretch: stretch.score)
    assert (stretch.channel_name, stretch.cause) == (channel, cause)
    assert stretch.start <= 150 < stretch.stop
    assert stretch.window_start <= stretch.peak < stretch.window_start + stretch.window_length
    assert stretch.score == detector.score_samples(frame).min()


def test_spike_in_an_aperiodic_series_is_a_residual():
    series = lfilter([1], [1, -0.98], np.random.default_rng(0).normal(size=900))
    series[750] += 8
    stretches = SubsequenceDetector(reject_rate=0.1).fit(series[:600]).find_stretches(series[600:])
    stretch = min(stretches, key=lambda stretch: stretch.score)
    assert (stretch.peak, stretch.cause) == (150, "residual")


def test_nearest_stretch_is_the_nearest_training_window_and_is_plotted(detector):
    frame = make_frame(400, seed=7)
    frame.loc[200:215, "slow"] *= -1
    stretch = min(detector.find_stretches(frame), key=lambda stretch: stretch.score)
    training = make_frame(1200)["slow"].to_numpy()
    windows = np.lib.stride_tricks.sliding_window_view(training, stretch.window_length)
    window = frame["slow"].to_numpy()[stretch.window_start :][: stretch.window_length]
    features = [extract_naive_features(stretch.cause, row) for row in (window, *windows)]
    assert stretch.nearest_start == cdist(features[:1], features[1:]).argmin()
    normal_line, unusual_line = inlier.plots.stretch_comparison(
        detector, frame, stretch, ax=Figure().subplots()
    ).lines
    assert_allclose(normal_line.get_ydata(), windows[stretch.nearest_start], atol=1e-12)
    assert_array_equal(unusual_line.get_ydata(), window)


def test_training_stretches_are_ranked_and_disjoint():
    series = make_wave(2000)
    series[1500:1540] = 0
    series[410] += 0.8
    stretches = SubsequenceDetector().fit(series).rank_training_stretches(5)
    assert stretches[0].start < 1520 < stretches[0].stop
    assert stretches[1].start <= 410 < stretches[1].stop
    assert abs(stretches[0].nearest_start - stretches[0].window_start) >= stretches[0].window_length
    steps = np.concatenate([np.arange(stretch.start, stretch.stop) for stretch in stretches])
    assert len(set(steps)) == len(steps)


def test_verdict_methods_agree_and_survive_saving(detector, tmp_path):
    frame = make_frame(500, seed=3)
    lenient = detector.with_reject_rate(0.3)
    is_rejected = lenient.predict(frame) == -1
    assert 0.1 < is_rejected.mean() < 0.6
    assert_array_equal(lenient.p_values(frame) < 0.3, is_rejected)
    assert_array_equal(lenient.decision_function(frame) < 0, is_rejected)
    low, high = lenient.reject_rate_interval()
    assert 0 < low < 0.3 < high < 0.5
    inlier.save(lenient, tmp_path / "model")
    for restored in inlier.load(tmp_path / "model"), pickle.loads(pickle.dumps(lenient)):
        assert restored.find_stretches(frame) == lenient.find_stretches(frame)


def test_isolated_missing_values_are_imputed(detector):
    frame = make_frame(2000, seed=3)
    frame[np.arange(2000) % 23 == 11] = np.nan
    assert not detector.lacks_values(frame).any()
    assert np.mean(detector.predict(frame) == -1) < 0.02


def test_windows_do_not_span_a_gap(detector):
    frame = make_frame(1000, seed=3).drop(index=range(500, 513))  # a phase jump
    assert (detector.predict(frame)[490:510] == -1).all()
    frame.iloc[499:501] = np.nan
    assert np.flatnonzero(detector.lacks_values(frame)).tolist() == [499, 500]
    assert (490 + np.flatnonzero(detector.predict(frame)[490:510] == -1)).tolist() == [499, 500]


def test_missing_channel_leaves_the_others_scored(detector):
    frame = make_frame(400, seed=3)
    assert_array_equal(detector.score_samples(frame.assign(fast=np.nan)), -detector.explain(frame)[:, 0])


def test_labeled_anomalies_are_not_learned():
    series = make_wave(1000)
    series[500:580] = 0
    y = np.where(series == 0, -1, 1)
    assert (SubsequenceDetector().fit(series, y).predict(series)[500:580] == -1).all()
    assert (SubsequenceDetector().fit(series).predict(series)[500:580] == 1).all()


def test_constant_series_accepts_only_its_value():
    series = np.full(300, 0.1)
    detector = SubsequenceDetector().fit(series)
    assert detector.find_stretches(series) == []
    series[200] = 0.2
    assert [stretch.peak for stretch in detector.find_stretches(series)] == [200]


@pytest.mark.parametrize(
    ("parameters", "series", "message"),
    [
        ({}, make_wave(63), "63 steps; expected at least 64"),
        ({"window_lengths": 51}, make_wave(200), "from 4 to 50"),
        ({"window_lengths": [8.5]}, make_wave(200), "must be integers"),
        ({"window_lengths": []}, make_wave(200), "must be integers"),
        ({"reject_rate": None}, make_wave(200), "reject_rate"),
        ({}, make_frame(200).assign(fast=np.nan), "Channel 'fast' has 200 of 200 steps missing"),
        ({}, np.append(make_wave(70), np.full(900, np.nan)), "900 of 970 steps missing"),
        ({}, np.append(make_wave(200), np.inf), "Row 200.*must be finite"),
    ],
)
def test_invalid_training_input_is_named(parameters, series, message):
    with pytest.raises(ValueError, match=message):
        SubsequenceDetector(**parameters).fit(series)


def test_invalid_scoring_input_is_named(detector):
    with pytest.raises(ValueError, match="255 steps; expected at least 256"):
        detector.predict(make_frame(255))
    with pytest.raises(ValueError, match="fast"):
        detector.predict(make_frame(300)[["slow"]])
    with pytest.raises(NotFittedError):
        clone(detector).predict(make_frame(300))


@pytest.mark.parametrize(
    "call",
    [
        lambda detector, X: inlier.scan(X, detector),
        lambda detector, X: inlier.evaluation.evaluate_detector(detector, X, np.ones(len(X))),
        lambda detector, X: inlier.PerSubject(detector).fit(X, np.arange(len(X)) % 2),
        lambda detector, X: inlier.tuning.GridSearch(detector, {"window_lengths": [8, 9]}).fit(X),
    ],
    ids=["scan", "evaluate_detector", "PerSubject", "GridSearch"],
)
def test_row_wise_workflows_are_refused(call):
    with pytest.raises(TypeError, match="scores the steps of a series"):
        call(SubsequenceDetector(), np.random.default_rng(0).normal(size=(200, 2)))
