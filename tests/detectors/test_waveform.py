"""WaveformDetector and its spectral features, on synthetic signals."""

import re
import tracemalloc

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal

import inlier
from inlier._data.recordings import open_recording
from inlier._features.spectra import SpectrumExtractor
from inlier.monitoring.sample_alarms import SampleAlarm

RATE = 10_240
FRAME_LENGTH = 1024


def make_noise(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def make_tone(frequency, length, rate=RATE):
    return np.sin(2 * np.pi * frequency * np.arange(length) / rate)


def extract_features(values, rate=RATE):
    extractor = SpectrumExtractor(float(RATE), FRAME_LENGTH, 1)
    return extractor.features, extractor.transform([open_recording((values, rate), "x")]).values


def parse_reason(reason):
    pattern = r"(?:(\w+) at )?([\d.]+) to ([\d.]+) (k?)Hz(?: on channel (\d))? is ([\d.]+) dB (\w+) normal"
    kind, low, high, kilo, channel, level, direction = re.fullmatch(pattern, reason.split("; ")[0]).groups()
    scale = 1000 if kilo else 1
    level = float(level) if direction == "above" else -float(level)
    return kind, float(low) * scale, float(high) * scale, channel, level


@pytest.fixture(scope="module")
def detector():
    return inlier.WaveformDetector(RATE, 0.01).fit(make_noise(0, 44, 4 * FRAME_LENGTH))


def test_band_energies_match_scipy_periodogram():
    values = signal.lfilter([1], [1, -0.8], make_noise(0, FRAME_LENGTH)) + 5
    features, (row,) = extract_features(values)
    frequencies, density = signal.periodogram(values, RATE, ("tukey", 0.25))
    for feature, level in zip(features, row, strict=True):
        if feature.kind == "energy":
            is_inside = (frequencies > feature.low_frequency) & (frequencies < feature.high_frequency)
            assert level == pytest.approx(10 * np.log10(density[is_inside].sum() * frequencies[1]))


def test_impulsiveness_matches_hilbert_envelope_kurtosis():
    values = make_noise(0, FRAME_LENGTH)
    values[500] += 30
    features, (row,) = extract_features(values)
    spectrum = np.fft.rfft((values - values.mean()) * signal.get_window(("tukey", 0.25), FRAME_LENGTH))
    frequencies = np.fft.rfftfreq(FRAME_LENGTH, 1 / RATE)
    for feature, level in zip(features, row, strict=True):
        if feature.kind == "impulsiveness":
            is_inside = (frequencies > feature.low_frequency) & (frequencies < feature.high_frequency)
            power = np.abs(signal.hilbert(np.fft.irfft(spectrum * is_inside))) ** 2
            assert level == pytest.approx(10 * np.log10(np.mean(power**2) / power.mean() ** 2), abs=1e-4)


def test_features_do_not_depend_on_frame_batches(monkeypatch):
    values = make_noise(0, 20_000)
    expected = extract_features(values)[1]
    monkeypatch.setattr("inlier._features.spectra._BATCH_VALUE_COUNT", 3000)
    assert_allclose(extract_features(values)[1], expected, atol=1e-4)


def test_reason_gives_frequency_and_level_of_tone(detector):
    (reason,) = detector.reasons([make_noise(1, 8000) + 2 * make_tone(3300, 8000)])
    kind, low, high, _, level = parse_reason(reason)
    assert kind is None
    assert low < 3300 < high < low + 400
    assert level == pytest.approx(10 * np.log10(1 + 2 / ((high - low) / (RATE / 2))), abs=1.5)


def test_reasons_identify_modulation_clicks_and_attenuation(detector):
    noise = make_noise(2, 8000)
    modulated = noise * (1 + 0.9 * make_tone(190, 8000)) / np.sqrt(1.405)
    clicks = noise + 25 * (np.arange(8000) % 700 == 350)
    recordings = [modulated, clicks, noise / 10, np.zeros(8000)]
    assert (detector.decision_function(recordings) < 0).all()
    reasons = detector.reasons(recordings)
    low, high = map(float, re.search(r"modulation at (\d+) to (\d+) Hz", reasons[0]).groups())
    assert low < 190 < high
    assert re.search(r"impulsiveness at [^;]* above normal", reasons[1])
    assert parse_reason(reasons[2])[4] == pytest.approx(-20, abs=1.5)


def test_frame_verdicts_locate_burst(detector):
    values = make_noise(3, 3 * RATE)
    values[2 * RATE : 2 * RATE + 1500] *= 4
    frames = detector.with_reject_rate(0.001).predict_frames(values)
    assert (frames.start_times[0], frames.stop_times[-1]) == (0, pytest.approx(3))
    assert 1.9 < frames.start_times[frames.is_anomaly].min() <= 2.03
    assert 2.12 <= frames.stop_times[frames.is_anomaly].max() < 2.25
    assert_array_equal(list(map(bool, frames.reasons)), frames.is_anomaly)
    assert_array_equal(frames.p_values < 0.001, frames.is_anomaly)
    assert detector.decision_function([values]) < 0


def test_reject_rate_holds_for_new_recordings_with_own_spectra():
    """Each recording has its own filter, so its frames are closer to each other than to other recordings."""

    def make_recordings(rng, recording_count):
        taps = np.eye(1, 12)[0] + 0.3 * rng.normal(size=(recording_count, 12))
        return [signal.lfilter(row, [1], rng.normal(size=4 * FRAME_LENGTH)) for row in taps]

    rates = []
    for rng in map(np.random.default_rng, range(3)):
        model = inlier.WaveformDetector(RATE, 0.1).fit(make_recordings(rng, 45))
        recordings = make_recordings(rng, 50)
        frame_rate = np.mean(np.concatenate(model.score_rows(recordings)) < model.offset_)
        rates.append([frame_rate, np.mean(model.decision_function(recordings) < 0)])
    assert_allclose(np.mean(rates, axis=0), 0.1, atol=0.05)


def test_one_training_recording_calibrates_recordings_of_any_length():
    model = inlier.WaveformDetector(RATE, 0.1).fit([make_noise(4, 30 * RATE)])
    assert model.dependence_.n_groups == 10
    assert 0.05 < np.mean(model.score_rows([make_noise(5, 30 * RATE)])[0] < model.offset_) < 0.16
    assert np.mean(model.decision_function(make_noise(6, 30, 3 * RATE)) < 0) <= 0.2
    assert model.decision_function([make_noise(7, 30 * RATE) * 1.5]) < 0


def test_standstill_snapshot_is_excluded_from_training():
    snapshots = make_noise(8, 80, FRAME_LENGTH)
    snapshots[7] /= 1000
    with pytest.warns(UserWarning, match="Excluded 1 of 80 training frames as outliers, in Recording 7"):
        model = inlier.WaveformDetector(RATE, 0.01).fit(snapshots)
    assert model.training_scores_.argmin() == 7
    assert model.decision_function([3 * make_noise(9, FRAME_LENGTH)]) < 0


def test_labeled_anomalies_are_excluded_from_training():
    recordings = make_noise(8, 12, 3000) * np.repeat([1, 5], [9, 3])[:, None]
    model = inlier.WaveformDetector(RATE).fit(recordings, np.repeat([1, -1], [9, 3]))
    assert model.offset_ == inlier.WaveformDetector(RATE).fit(recordings[:9]).offset_
    assert (model.training_scores_[9:] < model.offset_).all()


def test_higher_rate_is_resampled_and_lower_rate_is_refused(detector):
    values = make_noise(10, FRAME_LENGTH)
    upsampled = signal.resample(values, 3 * FRAME_LENGTH) + make_tone(9000, 3 * FRAME_LENGTH, 3 * RATE)
    assert_allclose(extract_features(upsampled, 3 * RATE)[1], extract_features(values)[1], atol=0.05)
    with pytest.raises(ValueError, match="Recording 0 is sampled at 8000 Hz; expected at least 10240 Hz"):
        detector.predict([(values, 8000)])


def test_reason_names_channel_in_either_orientation():
    model = inlier.WaveformDetector(RATE).fit(make_noise(11, 12, 3000, 2))
    values = make_noise(12, 3000, 2)
    values[:, 1] += 3 * make_tone(2000, 3000)
    assert parse_reason(model.reasons([values])[0])[3] == "2"
    assert model.score_samples([values]) == model.score_samples([values.T])
    with pytest.raises(ValueError, match="has 1 channels; expected 2"):
        model.predict([values[:, 0]])


@pytest.mark.parametrize(
    ("parameters", "recordings", "message"),
    [
        ({}, make_noise(0, 12, 2000), "Recording 0 does not state its sample rate"),
        ({"sample_rate": RATE}, make_noise(0, 2000), "sequence of numbers"),
        ({"sample_rate": RATE}, np.zeros((12, 2000)), "1 distinct frames; expected at least 10"),
        ({"sample_rate": RATE}, [*make_noise(0, 12, 2000), np.ones(300)], "Recording 12 lasts 0.0293 s"),
        ({"sample_rate": RATE}, make_noise(0, 12, 2000) * 1e200, "overflow"),
        ({"sample_rate": RATE, "frame_duration": 0.001}, make_noise(0, 12, 2000), "A frame has 10 samples"),
    ],
)
def test_invalid_training_input_is_refused(parameters, recordings, message):
    with pytest.raises(ValueError, match=message):
        inlier.WaveformDetector(**parameters).fit(recordings)


def test_scoring_memory_is_far_below_file_size(detector, tmp_path, monkeypatch):
    monkeypatch.setattr("inlier._features.spectra._BATCH_VALUE_COUNT", 2**13)
    values = make_noise(13, 40 * RATE)
    soundfile.write(tmp_path / "long.wav", values, RATE, "DOUBLE")
    expected = detector.score_samples([values])
    tracemalloc.start()
    actual = detector.score_samples([tmp_path / "long.wav"])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert actual == expected
    assert peak_bytes < values.nbytes / 3


def test_alarm_needs_three_flags_and_clears_after_thirty_normal_samples():
    alarm = SampleAlarm()
    statuses = [alarm.add_verdict(bool(flag)) for flag in [1, 1, 0, 1, 1, 1, 0, 1, *[0] * 31]]
    assert statuses == [""] * 5 + ["raised"] + ["on"] * 31 + ["cleared", ""]
