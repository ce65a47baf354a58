"""`SubsequenceDetector`: VUS-PR on TSB-AD-U, its ablation, its false-positive rate, and its speed."""

import re

import numpy as np
from scipy.ndimage import maximum_filter1d
from scipy.signal import lfilter

from benchmarks.harness import measure_time, print_header, print_row, print_target
from inlier import SubsequenceDetector
from inlier.detectors.channel_model import FAMILY_WEIGHTS
from inlier.evaluation.range_metrics import compute_vus_pr, estimate_buffer_length

PERIOD = 100
# Windows spread an anomaly's score over its neighbors, so steps this close to one are also reported apart.
ANOMALY_MARGIN = 256
GENERATORS = {
    "noisy sine": lambda noise: np.sin(2 * np.pi * np.arange(len(noise)) / PERIOD) + 0.2 * noise,
    "AR(1), 0.9": lambda noise: lfilter([1], [1, -0.9], noise),
    "white noise": lambda noise: noise,
}


def generate_series(name, step_count, seed=0):
    return GENERATORS[name](np.random.default_rng(seed).standard_normal(step_count))


def iterate_tsb_series(settings, split):
    """Yield each series, its anomaly mask and its training length."""
    with np.load(settings.data / "series" / f"tsb_{split}.npz") as archive:
        names = [name for name in archive.files if "/" not in name]
        for name in names[:3] if settings.quick else names:
            yield (
                archive[name].astype(float),
                archive[f"{name}/label"] > 0,
                int(re.search(r"tr_(\d+)", name)[1]),
            )


def measure_accuracy(settings, split):
    """Follow TSB-AD: fit to the training part, and take VUS-PR on the whole series. Return its mean."""
    rows = []
    for series, is_anomalous, training_count in iterate_tsb_series(settings, split):
        detector = SubsequenceDetector().fit(series[:training_count])
        scores = detector.score_samples(series)
        is_flagged = scores < detector.offset_
        is_healthy = ~is_anomalous & (np.arange(len(series)) >= training_count)
        is_far = is_healthy & ~maximum_filter1d(is_anomalous, 2 * ANOMALY_MARGIN + 1)
        rates = [
            100 * is_flagged[mask].mean() if mask.any() else np.nan
            for mask in (is_healthy, is_far, is_anomalous)
        ]
        rows.append([compute_vus_pr(is_anomalous, -scores, estimate_buffer_length(series)), *rates])
    print_header(
        f"{split}, {len(rows)} series",
        "VUS-PR",
        "healthy steps flagged, %",
        f"of those over {ANOMALY_MARGIN} from an anomaly",
        "anomalous steps flagged, %",
    )
    print_row("mean", *np.nanmean(rows, axis=0))
    print_row("median", *np.nanmedian(rows, axis=0))
    return float(np.mean(rows, axis=0)[0])


def measure_ablation(settings):
    changes = []
    for series, is_anomalous, training_count in iterate_tsb_series(settings, "tuning"):
        (channel,) = SubsequenceDetector().fit(series[:training_count]).channels_
        family_scores = channel.score_families(channel.measure_values(channel.prepare_values(series)))
        buffer_length = estimate_buffer_length(series)
        full, *ablated = (
            compute_vus_pr(
                is_anomalous,
                sum(scores for name, scores in family_scores.items() if name != removed),
                buffer_length,
            )
            for removed in (None, *FAMILY_WEIGHTS)
        )
        changes.append(np.subtract(ablated, full))
    print_header("tuning, without", "change in VUS-PR", "paired standard error")
    for family, column in zip(FAMILY_WEIGHTS, np.transpose(changes), strict=True):
        print_row(family, column.mean(), column.std(ddof=1) / np.sqrt(len(column)))


def measure_stationary_rates(settings):
    """Average over training sets the fraction of 20,000 new steps that are flagged."""
    print_header("stationary series", "training steps", "flagged at 1%", "at 5%", "90% interval covers, %")
    for name in GENERATORS:
        for training_count in 1000, 5000:
            rows = []
            for seed in range(settings.seeds or (2 if settings.quick else 20)):
                series = generate_series(name, training_count + 20_000, seed)
                detector = SubsequenceDetector().fit(series[:training_count])
                p_values = detector.p_values(series[training_count:])
                low, high = detector.reject_rate_interval()
                rate = np.mean(p_values < 0.01)
                rows.append([rate, np.mean(p_values < 0.05), low <= rate <= high])
            print_row(name, training_count, *100 * np.mean(rows, axis=0))


def measure_speed(settings):
    """Time what each library needs to rank the stretches of one series, and the scoring of a long one."""
    import stumpy

    step_count = 10_000 if settings.quick else 100_000
    print_header("seconds", f"scan of {step_count:,}", "stumpy.stump", f"scoring {10 * step_count:,}")
    speedups = []
    scoring_times = []
    for name in GENERATORS:
        series = generate_series(name, 11 * step_count)
        training = series[:step_count]
        stumpy.stump(training[:1000], PERIOD)  # compile
        detector = SubsequenceDetector().fit(training)
        scan_time, _ = measure_time(lambda x=training: SubsequenceDetector().fit(x).rank_training_stretches())
        stumpy_time, _ = measure_time(lambda x=training: stumpy.stump(x, PERIOD))
        scoring_time, _ = measure_time(lambda model=detector, x=series[step_count:]: model.score_samples(x))
        print_row(name, scan_time, stumpy_time, scoring_time)
        speedups.append(stumpy_time / scan_time)
        scoring_times.append(scoring_time)
    print_target("least speedup over stumpy.stump", min(speedups), at_least=10)
    print_target(f"most seconds to score {10 * step_count:,} steps", max(scoring_times), at_most=10)


def run(settings):
    settings.run_parts(
        {
            "tuning": lambda settings: measure_accuracy(settings, "tuning"),
            "evaluation": lambda settings: print_target(
                "mean VUS-PR", measure_accuracy(settings, "evaluation"), at_least=0.73
            ),
            "ablation": measure_ablation,
            "stationary": measure_stationary_rates,
            "speed": measure_speed,
        }
    )
