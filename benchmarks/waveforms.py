"""WaveformDetector on bearing vibration (FEMTO and CWRU) at a reject rate of 1%, and its speed and memory."""

import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import soundfile
from sklearn.metrics import roc_auc_score

import inlier
from benchmarks.harness import measure_peak_memory, measure_time, print_header, print_row, print_target
from inlier.monitoring.sample_alarms import SampleAlarm

REJECT_RATE = 0.01
FEMTO_RATE = 25_600
CWRU_RATE = 48_000
DESIGN_BEARINGS = "B1_1", "B2_1"
SNAPSHOT_MINUTES = {"B1_1": 1.5}
CWRU_FAULTS = "ball_1", "inner_race_1", "outer_race_1"


def fit_detector(recordings, sample_rate):
    with warnings.catch_warnings(action="ignore"):
        return inlier.WaveformDetector(sample_rate, REJECT_RATE).fit(recordings)


def measure_femto(settings):
    """Fit to the first 30% of each life, at least 50 snapshots. The rest of the first half is healthy."""
    print_header("bearing", "use", "healthy flagged", "false alarms", "warning (minutes)", "last 2% flagged")
    healthy_flags = []
    alarm_count = 0
    for name, snapshots in np.load(settings.data / "waveforms/femto.npz").items():
        training_count = max(50, int(0.3 * len(snapshots)))
        detector = fit_detector(snapshots[:training_count], FEMTO_RATE)
        is_flagged = detector.decision_function(snapshots[training_count:]) < 0
        healthy_count = len(snapshots) // 2 - training_count
        healthy_flags += is_flagged[:healthy_count].tolist()
        alarm = SampleAlarm()
        raise_indices = np.flatnonzero([alarm.add_verdict(flag) == "raised" for flag in is_flagged])
        alarm_count += alarm.is_raised
        minutes = SNAPSHOT_MINUTES.get(name, 0.5)
        print_row(
            name,
            "design" if name in DESIGN_BEARINGS else "held out",
            f"{is_flagged[:healthy_count].sum()} of {healthy_count}",
            int((raise_indices < healthy_count).sum()),
            (len(is_flagged) - 1 - raise_indices[-1]) * minutes if alarm.is_raised else "no alarm",
            f"{is_flagged[-round(0.02 * len(snapshots)) :].mean():.0%}",
        )
    print_target("Bearings with an alarm open at failure", alarm_count, at_least=5)
    print_target("Healthy snapshots flagged", np.mean(healthy_flags), at_most=0.05)


def measure_femto_with_outliers(settings):
    print("\nWithout the exclusion of outlying training frames:")
    with mock.patch("inlier.detectors.waveform._OUTLIER_DISTANCE_RATIO", np.inf):
        measure_femto(settings)


def compute_log_bands(signal):
    """The baseline's features: 32 equal bands of Hann-windowed frames of 0.1 s, 75 ms apart."""
    frames = np.lib.stride_tricks.sliding_window_view(signal, 4800)[::3600]
    power = np.abs(np.fft.rfft(frames * np.hanning(4800))[:, 1:]) ** 2
    return np.log(power.reshape(len(frames), 32, -1).sum(axis=2))


def compute_auc(normal_scores, anomaly_scores):
    labels = np.repeat([1, 0], [len(normal_scores), len(anomaly_scores)])
    return roc_auc_score(labels, np.append(normal_scores, anomaly_scores))


def measure_cwru(settings):
    """Fit to the first 5 s of the healthy recording at 1 hp, and test on the other 5 s."""
    archive = np.load(settings.data / "waveforms/cwru.npz")
    signals = {name: values.astype(float) for name, values in archive.items()}
    training, healthy = np.split(signals["normal_1"], 2)
    detector = fit_detector([training], CWRU_RATE)

    def compute_flagged_fraction(model, signal):
        return float(np.mean(model.score_rows([signal])[0] < model.offset_))

    fractions = [compute_flagged_fraction(detector, signals[name]) for name in CWRU_FAULTS]
    print_target("Fault frames flagged", min(fractions), at_least=1)
    print_target("Healthy frames flagged", compute_flagged_fraction(detector, healthy), at_most=0.03)
    print_header("fault", "reason")
    for name in CWRU_FAULTS:
        print_row(name, detector.reasons([signals[name]])[0])

    baseline = inlier.OneClassKNN(scale="standard").fit(compute_log_bands(training))
    scorers = [
        lambda signal: detector.score_rows([signal])[0],
        lambda signal: baseline.score_samples(compute_log_bands(signal)),
    ]
    print_header("fault added", "RMS ratio", "frame AUC", "log bands with kNN")
    for ratio in 0.1, 0.2, 0.3:
        aucs = []
        for name in CWRU_FAULTS:
            fault = np.resize(signals[name], len(healthy)) * (ratio * healthy.std() / signals[name].std())
            aucs.append([compute_auc(score(healthy), score(healthy + fault)) for score in scorers])
            print_row(name, ratio, *aucs[-1])
        print_row("mean", ratio, *np.mean(aucs, axis=0))

    detector = fit_detector([signals["normal_0"], signals["normal_3"]], CWRU_RATE)
    print_header("trained at 0 and 3 hp; tested on", "frames flagged", "frame AUC against healthy at 1 hp")
    healthy_scores = detector.score_rows([signals["normal_1"]])[0]
    for name in "normal_1", *CWRU_FAULTS:
        auc = compute_auc(healthy_scores, detector.score_rows([signals[name]])[0])
        print_row(name, compute_flagged_fraction(detector, signals[name]), auc)


def fit_noise_detector():
    return fit_detector(0.1 * np.random.default_rng(0).normal(size=(60, CWRU_RATE)), CWRU_RATE)


def time_scoring(path):
    detector = fit_noise_detector()
    return measure_time(lambda: detector.score_samples([path]), max_runs=3)[0]


def measure_speed(settings):
    """Score 16-bit WAV files at 48 kHz with a model of 60 s of audio. The time includes reading."""
    rng = np.random.default_rng(1)
    print_header("audio (minutes)", "seconds", "times real time", "peak memory (MB)")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "noise.wav")
        for minutes in (1,) if settings.quick else (1, 10, 60):
            with soundfile.SoundFile(path, "w", CWRU_RATE, 1) as file:
                for _ in range(minutes):
                    file.write(0.1 * rng.normal(size=60 * CWRU_RATE))
            seconds, memory = measure_peak_memory(time_scoring, path)
            print_row(minutes, seconds, 60 * minutes / seconds, memory)
    print_target("Times real time", 60 * minutes / seconds, at_least=200)


def run(settings):
    settings.run_parts(
        {
            "femto": measure_femto,
            "ablation": measure_femto_with_outliers,
            "cwru": measure_cwru,
            "speed": measure_speed,
        }
    )
