"""`inlier evaluate --time`."""

import json

import numpy as np
import pandas as pd
import pytest
from synthetic_logs import make_plant_log, make_times

COMMAND = "evaluate log.csv --time time --label state --normal ok --reject-rate 0.001"


@pytest.fixture
def log():
    frame = pd.DataFrame(make_plant_log(1200, 2).round(4), columns=["heat", "flow"])
    return frame.assign(time=make_times(1, 1200), state="ok")


@pytest.fixture
def evaluate_log(cli):
    def evaluate_log(frame, options=""):
        frame.to_csv("log.csv", index=False)
        return json.loads(cli(f"{COMMAND} --json {options}").out)

    return evaluate_log


def test_metrics_and_alarm_list(cli, log, evaluate_log):
    log.loc[700:759, "state"] = "fault"
    log.loc[710:759, "heat"] += 9
    log.loc[900:909, "flow"] += 9  # no label
    log.loc[1100:1101, "state"] = "fault"  # no change of value
    result = evaluate_log(log)
    counts = [result[key] for key in ("training_rows", "faults", "faults_found", "false_alarms")]
    assert counts == [600, 2, 1, 1]
    assert (result["median_delay_rows"], result["median_delay_seconds"]) == (12, 720)
    assert result["false_alarms_per_day"] == pytest.approx(1440 / 538)
    assert result["fault_rows_found"] == pytest.approx(50 / 62)
    alarms = [(alarm["start"], alarm["sensors"][0], alarm["is_false"]) for alarm in result["alarm_list"]]
    assert alarms == [(711, "heat", False), (901, "flow", True)]
    assert "Faults found: 1 of 2\n" in cli(COMMAND).out


def test_stuck_alarm_is_reported_as_time_in_alarm(cli, log, evaluate_log):
    log.loc[700:, "heat"] += 9
    log.loc[900:999, "state"] = "fault"
    result = evaluate_log(log)
    assert (result["faults_found"], result["faults_masked"]) == (0, 1)
    assert result["healthy_time_in_alarm"] == pytest.approx(398 / 500)
    output = cli(COMMAND).out
    assert "Healthy time in alarm: 79.6%" in output
    assert "0 of 1 (1 not found began while an earlier alarm was on)" in output
    assert f"(expected: {result['expected_false_alarms_per_day']:.2g})" in output


@pytest.mark.parametrize("option", ["--adapt 1h", "--direction heat=low"])
def test_option_suppresses_a_lasting_rise(log, evaluate_log, option):
    log.loc[700:, "heat"] += 9
    assert evaluate_log(log)["healthy_time_in_alarm"] > 0.8
    assert evaluate_log(log, option)["healthy_time_in_alarm"] < 0.25


def test_limit_raises_an_alarm(log, evaluate_log):
    alarms = evaluate_log(log, "--limit flow=:49")["alarm_list"]
    assert (alarms[0]["cause"], alarms[0]["sensors"][0]) == ("limit", "flow")


def test_angle_wraps_at_a_full_turn(log, evaluate_log):
    log["heat"] = ((log["heat"] - 50) * 5 + np.where(log.index < 600, 10, 370)).round(3)
    assert evaluate_log(log)["healthy_flagged"] > 0.9
    assert evaluate_log(log, "--angle heat")["healthy_flagged"] < 0.02


def test_excluded_period_is_neither_trained_on_nor_tested(log, evaluate_log):
    log.loc[900:959, "heat"] += 9
    assert evaluate_log(log)["false_alarms"] == 1
    result = evaluate_log(log, "--exclude 2026-03-02T14:59:30/2026-03-02T15:59:30")
    assert (result["training_rows"], result["tested_rows"], result["false_alarms"]) == (570, 570, 0)


def test_daily_profile_follows_the_local_clock(evaluate_log):
    times = pd.date_range("2026-03-09", periods=40 * 24, freq="h", tz="Europe/Berlin")
    heat, flow = make_plant_log(len(times), 2).round(4).T
    is_working_hour = (times.hour >= 8) & (times.hour < 18)
    log = pd.DataFrame({"heat": heat + 30 * is_working_hour, "flow": flow, "state": "ok"})
    unix_log = log.assign(time=times.as_unit("s").astype("int64"))
    expected = evaluate_log(log.assign(time=times))["healthy_flagged"]
    assert evaluate_log(unix_log, "--time-zone Europe/Berlin")["healthy_flagged"] == expected < 0.02
    assert evaluate_log(unix_log)["healthy_flagged"] > 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [("--train-first 900", "0 later ones"), ("--rounds 2", "--rounds is not for a log")],
)
def test_invalid_option_is_named(cli, options, message):
    assert message in cli(f"evaluate pump.csv --time time {options}", 2).err
