"""The shape chart detects a distorted cycle, and equals its definition."""

import io

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from synthetic_logs import flag_rows, make_plant_log

import inlier
from inlier import Monitor
from inlier.monitoring import shape_chart

PERIOD = 40
FAULT = slice(400, 600)


def make_cycle_log(row_count, seed):
    """Return a noisy sine and an unrelated sensor."""
    noise = np.random.default_rng(seed).normal(size=(row_count, 2))
    return np.column_stack(
        [np.sin(2 * np.pi * np.arange(row_count) / PERIOD) + 0.05 * noise[:, 0], noise[:, 1]]
    )


def make_distorted_log():
    """Return a log whose troughs in `FAULT` are 40% too shallow. Its values and steps stay in range."""
    log = make_cycle_log(1000, seed=1)
    log[FAULT, 0] -= 0.4 * np.minimum(np.sin(2 * np.pi * np.arange(1000)[FAULT] / PERIOD), 0)
    return log


@pytest.fixture(scope="module")
def monitor():
    return Monitor().fit(make_cycle_log(3000, seed=0), times=np.arange(3000))


def test_distorted_cycle_is_flagged_with_cause_shape(monitor, monkeypatch):
    log = make_distorted_log()
    is_flagged = flag_rows(monitor, log)
    alarm = min(monitor.alarms(log), key=lambda alarm: alarm.score)
    assert is_flagged[FAULT][64:].mean() > 0.95
    assert np.delete(is_flagged, np.s_[FAULT.start : FAULT.stop + 64]).mean() < 0.03
    assert (alarm.cause, alarm.sensors) == ("shape", (0,))
    monkeypatch.setattr(shape_chart, "MAX_SENSOR_COUNT", 0)
    assert flag_rows(Monitor().fit(make_cycle_log(3000, seed=0)), log)[FAULT].mean() < 0.2


@pytest.mark.parametrize("row_count", [1, 20, 200])
def test_level_outside_range_is_not_named_shape(monitor, row_count):
    log = make_cycle_log(500, seed=1)
    log[200 : 200 + row_count, 0] += 5
    verdicts = monitor.stream().extend(log)
    assert verdicts.is_anomaly[200 : 200 + row_count].all()
    assert "shape" not in verdicts.cause[200 : 200 + row_count + 63]
    assert verdicts.is_anomaly[200 + row_count + 64 :].mean() < 0.05


def test_shape_chart_matches_definition(monitor):
    chart = monitor.baseline_.shape_chart
    standardizer = monitor.baseline_.charts.standardizer
    log = make_distorted_log()[350:550]
    log[90, 0] = np.nan
    levels = (log - standardizer.centers) / standardizer.scales
    statistics = np.zeros(log.shape)
    for row, sensor in np.ndindex(log.shape):
        components = np.full(3, np.nan)
        for index, length in enumerate([16, 64, 17]):
            window = levels[max(row + 1 - length, 0) : row + 1, sensor]
            if len(window) < length or np.isnan(window).any():
                continue
            if index < 2:
                features = [window.mean(), window.std(), window.max(), window.min(), np.ptp(window)]
                components[index] = cdist([features], chart.references[sensor, index]).min()
            else:
                components[index] = abs(np.append(window, 1) @ chart.error_filters[sensor])
        scores = np.fmax((components - chart.component_means[sensor]) / chart.component_scales[sensor], 0)
        statistics[row, sensor] = scores[:2].max() + 2 * scores[2]
    rows = standardizer.transform(log, 0.0, np.ones(len(log)), standardizer.create_state())
    actual = chart.compute_values(rows, chart.create_state()).anomaly_scores
    assert_allclose(actual, (statistics.max(axis=1) - chart.center) * chart.factor, atol=1e-10)


def test_error_filter_recovers_autoregression():
    chart = Monitor().fit(make_plant_log(5000, 1, autocorrelation=0.8)).baseline_.shape_chart
    assert_allclose(chart.error_filters[0], [*np.zeros(15), -0.8, 1, 0], atol=0.06)


@pytest.mark.parametrize("adaptation_window", [None, 200])
def test_stream_equals_batch_and_new_stream_agrees_after_warm_up(adaptation_window, tmp_path):
    model = Monitor(adaptation_window=adaptation_window).fit(make_cycle_log(2000, seed=0))
    inlier.save(model, tmp_path / "cycle.inlier")
    loaded = inlier.load(tmp_path / "cycle.inlier")
    log = make_distorted_log()[300:800]
    log[30, 1] = np.nan
    scores = model.score_samples(log)
    stream = loaded.stream()
    pushed = []
    for index, row in enumerate(log):
        pushed.append(stream.push(row).score)
        if index % 97 == 0:
            np.savez(file := io.BytesIO(), **stream.state())
            stream = loaded.stream(np.load(io.BytesIO(file.getvalue())))
    assert pushed == scores.tolist()
    warm_up = model.baseline_.history_row_count
    assert_allclose(model.score_samples(log[13:])[warm_up:], scores[13 + warm_up :], atol=1e-9)


@pytest.mark.parametrize("defect", ["missing", "lost rows", "pause", "duplicates", "rounding"])
def test_logging_defect_is_not_flagged(monitor, defect):
    log = make_cycle_log(4000, seed=2)
    indices = np.arange(len(log))
    if defect == "missing":
        log[indices % 150 < 2, 0] = np.nan
    elif defect == "rounding":
        log = log.round(1)
    elif defect == "duplicates":
        indices = indices.repeat(1 + (indices % 3 == 0))
    else:
        indices = indices[indices % 200 >= (3 if defect == "lost rows" else 57)]
    verdicts = monitor.stream().extend(log[indices], indices)
    assert np.mean(verdicts.cause == "shape") < 0.015


def test_adaptation_accepts_new_level():
    model = Monitor(adaptation_window=200).fit(make_cycle_log(3000, seed=0))
    log = make_cycle_log(2000, seed=1)
    log[500:, 0] += 5
    assert flag_rows(model, log)[800:].mean() < 0.03


@pytest.mark.parametrize(
    ("parameters", "transform"),
    [
        ({"directions": {0: "high"}}, np.asarray),
        ({"angle_columns": [0]}, np.asarray),
        ({}, np.sign),
        ({}, lambda values: np.maximum(values, 0)),
        ({}, lambda values: np.abs(values).cumsum()),
        ({}, lambda values: np.where(np.arange(len(values)) % 50, values, np.nan)),
    ],
    ids=["one-sided", "angle", "status", "often idle", "counter", "often missing"],
)
def test_ineligible_sensor_is_not_charted(parameters, transform):
    log = make_cycle_log(500, seed=0)
    log[:, 0] = transform(log[:, 0])
    assert Monitor(**parameters).fit(log).baseline_.shape_chart.sensor_indices.tolist() == [1]


@pytest.mark.parametrize("shape", [(399, 1), (1000, 3)])
def test_short_or_wide_log_has_no_shape_chart(shape):
    assert Monitor().fit(make_plant_log(*shape)).baseline_.shape_chart is None
