"""Synthetic data, and measurement of the empirical false-positive rate over many training sets."""

import numpy as np
from scipy.signal import lfilter

RATES = np.array([0.05, 0.1, 0.2])
SHAPES = ("gaussian", "heavy", "clustered")


def draw_rows(shape, row_count, n_features, seed):
    rng = np.random.default_rng(seed)
    if shape == "heavy":
        return rng.standard_t(3, (row_count, n_features))
    rows = rng.normal(size=(row_count, n_features))
    if shape == "clustered":
        rows += rng.normal(scale=5, size=(4, n_features))[rng.integers(4, size=row_count)]
    return rows


def draw_autoregressive(rng, row_count, n_features, correlation):
    """AR(1) in each column, with a standard normal marginal distribution."""
    shocks = rng.normal(size=(row_count, n_features))
    shocks[1:] *= np.sqrt(1 - correlation**2)
    return lfilter([1], [1, -correlation], shocks, axis=0)


def draw_bursts(rng, row_count, n_features, size, noise):
    """Runs of `size` rows around a common center, with a standard normal marginal distribution."""
    centers = np.repeat(rng.normal(size=(row_count // size, n_features)), size, axis=0)
    return np.sqrt(1 - noise**2) * centers + noise * rng.normal(size=centers.shape)


def draw_sessions(rng, row_count, n_features, size, bias):
    """Runs of `size` rows sharing an offset of standard deviation `bias`, relative to the noise."""
    return draw_bursts(rng, row_count, n_features, size, 1 / np.hypot(1, bias))


def draw_sorted_clusters(rng, row_count, n_features, cluster_count):
    """Independent rows sorted by cluster, and a second sample of the same size."""
    centers = rng.normal(scale=5, size=(cluster_count, n_features))
    return centers[np.sort(rng.integers(cluster_count, size=(2, row_count)))] + rng.normal(
        size=(2, row_count, n_features)
    )


def draw_sorted_classes(rng, class_count, class_size, n_features, separation):
    """Equal Gaussian classes in class order, and as many new rows from the same classes."""
    means = rng.normal(scale=separation, size=(class_count, n_features)).repeat(class_size, axis=0)
    return means + rng.normal(size=(2, *means.shape))


def mask_values(rng, rows, fraction):
    return np.where(rng.random(rows.shape) < fraction, np.nan, rows)


def compute_rate_ratios(model, test_rows, rates=RATES, factor=1):
    """Return the empirical rate divided by each of `rates`, for thresholds at `factor * rate`."""
    scores = model.score_samples(test_rows)
    return [np.mean(scores < model.with_reject_rate(factor * rate).offset_) / rate for rate in rates]


def generate_fits(make_detector, shape, row_count, n_features, seed_count, new_rows=500):
    """Yield, for each seed, a fitted model and test rows from its training distribution."""
    for seed in range(seed_count):
        rows = draw_rows(shape, row_count + new_rows, n_features, [seed, row_count, n_features])
        yield make_detector().fit(rows[:row_count]), rows[row_count:]


def compute_mean_and_error(ratios):
    return np.mean(ratios, axis=0), np.std(ratios, axis=0, ddof=1) / np.sqrt(len(ratios))


def measure_rate_ratios(make_detector, shape, row_count, n_features, seed_count):
    """Return the mean ratio of empirical to nominal rate for each of `RATES`, and its standard error."""
    return compute_mean_and_error(
        [
            compute_rate_ratios(*fit)
            for fit in generate_fits(make_detector, shape, row_count, n_features, seed_count)
        ]
    )


def is_rate_within_bounds(ratios, errors, min_ratio):
    return bool(((ratios - 3 * errors <= 1.25) & (ratios + 3 * errors >= min_ratio)).all())


def get_min_ratio(estimator_name, row_count):
    return 0.75 if row_count >= 200 or estimator_name in ("OneClassKNN", "AutoDetector") else 0.0
