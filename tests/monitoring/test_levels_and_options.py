"""Distant levels, conditional faults, adaptation, directions, angles and hard limits."""

import datetime
import warnings

import numpy as np
import pandas as pd
import pytest
from synthetic_logs import flag_rows, make_plant_log, make_times

import inlier
from inlier import Monitor


@pytest.mark.parametrize("fault", ["from_first_row", "across_gap", "ramp"])
def test_distant_level_of_drifting_sensor_is_flagged(fault):
    log = make_plant_log(2000, 3)
    log[:, 1] = 48 + np.arange(2000) / 250 + (log[:, 1] - 50) / 10
    times = make_times(10, 2000)
    monitor = Monitor().fit(log[:1000], times=times[:1000])
    if fault == "from_first_row":
        log[1000:, 1] += 450
    elif fault == "across_gap":
        times[1500:] += np.timedelta64(2, "h")
        log[1500:, 1] += 100
    else:
        log[1000:, 1] += np.linspace(0, 46, 1000)
    verdicts = monitor.stream().extend(log[1000:], times[1000:])
    assert monitor.wandering_ == [1]
    assert verdicts.is_anomaly[500:].all()
    assert {sensors[0] for sensors in verdicts.sensors[500:]} == {1}


def test_loss_under_nonlinear_relation_is_detected():
    wind = 7 + 2 * (make_plant_log(9000, 1, autocorrelation=0.9)[:, 0] - 50)
    power = 2000 / (1 + np.exp(8 - wind)) * np.random.default_rng(1).normal(1, 0.05, 9000)
    log = np.column_stack([wind, power, make_plant_log(9000, 1, seed=2)])
    monitor = Monitor().fit(log[:6000])
    assert flag_rows(monitor, log[6000:]).mean() < 0.03
    log[6000:, 1] *= 0.8
    assert flag_rows(monitor, log[6000:]).mean() > 0.8


def test_run_in_does_not_put_threshold_out_of_reach():
    log = make_plant_log(400, 3)
    log[:, 0] += 15 * np.exp(-np.arange(400) / 8)
    log[300:, 0] += np.linspace(0, 40, 100)
    monitor = Monitor().fit(log[:120])
    is_flagged = flag_rows(monitor, log[120:])
    low, high = monitor.reject_rate_interval()
    assert is_flagged[:180].mean() < 0.05
    assert is_flagged[-30:].all()
    assert 0 <= low < 0.01 < high < 0.2


@pytest.mark.parametrize("window", [60, "1h", datetime.timedelta(hours=1), np.timedelta64(60, "m")], ids=str)
def test_adaptation_follows_level_change_but_keeps_limits(window):
    log = make_plant_log(2000, 3)
    times = make_times(1, 2000)
    log[1200:, 0] += 15
    log[1700:, 0] += 15
    monitor = Monitor(adaptation_window=window, limits={0: (None, 72)}).fit(log[:1000], times=times[:1000])
    verdicts = monitor.stream().extend(log[1000:], times[1000:])
    assert verdicts.is_anomaly[200:225].all()
    assert verdicts.is_anomaly[330:700].mean() < 0.03
    assert set(verdicts.cause[700:]) == {"limit"}


@pytest.mark.parametrize(("direction", "sign"), [("high", 1), ("low", -1)])
def test_one_sided_sensor_ignores_other_side(direction, sign):
    frame = pd.DataFrame(make_plant_log(8000, 3), columns=["heat", "flow", "speed"])
    frame.insert(0, "mode", np.random.default_rng(0).choice(["a", "b"], 8000))
    monitor = Monitor(directions={"heat": direction}).fit(frame[:4000])
    later = frame[4000:]
    assert flag_rows(monitor, later).mean() < 0.03
    assert flag_rows(monitor, later.assign(heat=later["heat"] + 10 * sign)).all()
    assert flag_rows(monitor, later.assign(heat=later["heat"] - 200 * sign)).mean() < 0.03


def test_angle_wraps_without_flag():
    log = make_plant_log(2000, 2, autocorrelation=0.9)
    log[:, 0] = (355 + 5 * (log[:, 0] - 50)) % 360
    monitor = Monitor(angle_columns=[0]).fit(log[:1000])
    later = log[1000:]
    signed = later - [360, 0] * (later[:, :1] > 180)
    assert flag_rows(monitor, later).mean() < 0.03
    assert monitor.score_samples(signed) == pytest.approx(monitor.score_samples(later))
    assert flag_rows(monitor, (later + np.array([90, 0])) % 360).all()


def test_limit_applies_inside_training_range_at_any_rate():
    log = make_plant_log(1500, 2)
    monitor = Monitor(1e-4, limits={1: (49, None)}).fit(log[:1000])
    verdicts = monitor.stream().extend(log[1000:])
    assert np.array_equal(verdicts.cause == "limit", log[1000:, 1] < 49)


def test_options_round_trip_through_file(tmp_path):
    frame = pd.DataFrame(make_plant_log(600, 3), columns=list("abc")).assign(time=make_times(1, 600))
    parameters = {"directions": {"a": "low"}, "angle_columns": ["b"], "limits": {"c": (None, 52)}}
    monitor = Monitor(adaptation_window="30min", **parameters).fit(frame)
    inlier.save(monitor, tmp_path / "model.inlier")
    loaded = inlier.load(tmp_path / "model.inlier")
    assert loaded.get_params() == monitor.get_params()
    assert np.array_equal(loaded.score_samples(frame), monitor.score_samples(frame))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"adaptation_window": 3}, "is 3 rows; expected 10 to"),
        ({"adaptation_window": "6h"}, "needs times that are dates"),
        ({"adaptation_window": "soon"}, "duration such as"),
        ({"directions": {"a": "up"}}, "'high' or 'low'; got 'up'"),
        ({"directions": ["a"]}, "must be a mapping"),
        ({"angle_columns": ["c"]}, "column 'c'; expected one of 'a', 'mode'"),
        ({"limits": {"mode": (0, 1)}}, "not numeric"),
        ({"limits": {"a": (2, 1)}}, "low <= high"),
    ],
)
def test_invalid_option_raises(parameters, message):
    with pytest.raises(ValueError, match=message):
        Monitor(**parameters).fit(pd.DataFrame({"a": make_plant_log(60, 1)[:, 0], "mode": "on"}))


def test_drifting_angle_may_turn_through_full_circle():
    log = make_plant_log(1500, 2)
    turn_rates = np.random.default_rng(0).normal(np.where(np.arange(1500) < 900, 0.1, 0.6), 2)
    log[:, 0] = (180 + turn_rates.cumsum()) % 360
    monitor = Monitor(angle_columns=[0]).fit(log[:900])
    assert monitor.wandering_ == [0]
    assert flag_rows(monitor, log[900:]).mean() < 0.04


def test_unseen_category_is_flagged_with_bounded_score():
    log = pd.DataFrame(make_plant_log(600, 2), columns=["flow", "heat"])
    log["mode"] = np.repeat(["idle", "run"] * 6, 50)
    monitor = Monitor().fit(log[:500])
    later = log[500:].copy()
    expected = monitor.predict(later)
    later.iloc[[10, *range(60, 80)], 2] = "purge"
    is_unseen = (later["mode"] == "purge").to_numpy()
    verdicts = monitor.stream().extend(later)
    assert (verdicts.is_anomaly == is_unseen | (expected == -1)).all()
    assert verdicts.score.min() > 10 * monitor.offset_
    assert set(verdicts.cause[is_unseen]) == {"state"}
    assert set(verdicts.sensors[is_unseen]) == {("mode",)}
    stream = monitor.stream()
    assert [stream.push(row).score for row in later.to_dict("records")] == verdicts.score.tolist()


def test_unattainable_alarms_per_day_warns_with_maximum():
    monitor = Monitor().fit(make_plant_log(1000, 3), times=make_times(10, 1000))
    with pytest.warns(UserWarning, match="alarms_per_day=500 exceeds") as caught:
        capped = monitor.with_alarms_per_day(500)
    assert f"exceeds {capped.expected_alarms_per_day():.2g}," in str(caught[0].message)
    with warnings.catch_warnings(action="error"):
        monitor.with_alarms_per_day(0.9 * capped.expected_alarms_per_day())
