"""The report on a log: its slider, commands, sensor charts and normal ranges."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from synthetic_logs import make_office_log, make_plant_log, make_times

import inlier
from inlier import Monitor
from inlier.evaluation import evaluate_monitor
from inlier.report import write_evaluation
from inlier.report.controls import format_percent
from inlier.report.log_charts import MAX_SENSOR_CHARTS, abbreviate_names, select_sensor_windows
from inlier.report.sensor_series import compute_sensor_series

LONG_PREFIX = "Plant 7 / Line 2 / Feedwater pump / bearing temperature, "


def parse_daily_rate(text):
    number, _, unit = text.split()
    return float(number) / {"day": 1, "week": 7}[unit]


@pytest.mark.parametrize("threshold", [("alarms_per_day", 0.03), ("reject_rate", 0.004)], ids=lambda t: t[0])
def test_commands_reproduce_the_figures(run_cli, create_report, threshold):
    log = pd.read_csv(Path(__file__).parents[2] / "examples/pump_labelled.csv")
    options = f"--time time --label state --normal ok --{threshold[0].replace('_', '-')} {threshold[1]}"
    report_page = create_report("evaluate", log, options)
    threshold_paths = []
    for keys in (), ("End",):
        report_page.move_slider(*keys)
        result = json.loads(run_cli(report_page.copy_command("To measure"), "--json"))
        readouts = report_page.get_readouts()
        expected_rate = result["expected_false_alarms_per_day"]
        for text, rate in (
            (report_page.get_visible_texts(".slider .value")[0], expected_rate),
            (readouts["Expected false alarms"], expected_rate),
            (readouts[f"Measured in {result['healthy_days']:.2g} days"], result["false_alarms_per_day"]),
        ):
            assert parse_daily_rate(text) == pytest.approx(rate, rel=0.05)
        assert f"raised {result['false_alarms']} false alarm" in report_page.get_visible_texts(".summary")[0]
        assert readouts["Faults found"] == f"{result['faults_found']} of {result['faults']}"
        assert readouts["Healthy rows flagged"] == format_percent(result["healthy_flagged"])
        assert readouts["Healthy time in alarm"] == format_percent(result["healthy_time_in_alarm"])
        assert float(readouts["Median delay, in rows"]) == result["median_delay_rows"]
        alarms = [(row["From"], row["Sensors"]) for row in report_page.read_table("Alarms")]
        assert alarms == [(a["start_time"][:16], ", ".join(a["sensors"])) for a in result["alarm_list"]]
        assert report_page.page.locator(".wide .band").get_attribute("d").count("M") == len(alarms) > 0
        threshold_paths.append(report_page.page.locator(".wide .line").get_attribute("d"))
        blamed = {sensor for alarm in result["alarm_list"] for sensor in alarm["sensors"]}
        assert set(report_page.get_visible_texts(".sensor h2")) == blamed
        setting = ("alarms_per_day", pytest.approx(expected_rate)) if keys else threshold
        for row in report_page.download_csv("Alarms"):
            assert (row["Threshold parameter"], row["Threshold value"]) == setting
        run_cli(report_page.copy_command("To train"))
        monitor = inlier.load(next(Path().glob("*.inlier"))).estimator
        parameter = "alarms_per_day" if monitor.alarms_per_day else "reject_rate"
        assert (parameter, getattr(monitor, parameter)) == setting
    assert threshold_paths[0] != threshold_paths[1]
    assert [row["Column"] for row in report_page.read_table("Columns left out")] == ["time", "state"]
    report_page.page.set_viewport_size({"width": 390, "height": 800})
    assert report_page.page.locator(".narrow svg").bounding_box()["height"] > 240


def test_commands_keep_the_log_options(run_cli, create_report):
    log = pd.DataFrame(make_plant_log(600, 3).round(4), columns=["heat", "flow", "wind"])
    log["time"] = make_times(1, 600).astype("M8[s]").astype(np.int64)
    options = (
        "--time time --adapt 1h --direction heat=high --angle wind --limit flow=-1.5: --limit heat=:51.5 "
        "--exclude 2026-03-02T03:00/2026-03-02T04:00 --time-zone Europe/Berlin"
    )
    report_page = create_report("evaluate", log, options)
    command = report_page.copy_command("To measure")
    assert command.endswith(options)
    assert report_page.copy_command("To train").endswith(options)
    result = json.loads(run_cli(command, "--json"))
    assert report_page.get_readouts()["Healthy rows flagged"] == format_percent(result["healthy_flagged"])


def test_log_without_dates_names_causes_and_masked_faults(open_report, tmp_path):
    log = make_plant_log(2000, 2)
    log[1040:1045, 1] += 2  # raises an alarm only at a high reject rate
    log[1200:1400, 0] += np.random.default_rng(1).normal(0, 3, 200)
    log[1700:, 1] += 12
    is_fault = np.isin(np.arange(2000) // 100, (12, 13, 17, 19))
    names = [LONG_PREFIX + "A", LONG_PREFIX + "B"]
    evaluation = evaluate_monitor(Monitor(0.001), log, is_fault)
    write_evaluation(tmp_path / "page.html", evaluation, log, feature_names=names)
    report_page = open_report(tmp_path / "page.html")
    assert report_page.get_visible_texts(".slider label") == ["Reject rate: 0.1%"]
    assert report_page.copy_command("In Python") == "reject_rate=0.001"
    assert [row["Cause"] for row in report_page.read_table("Alarms")] == ["noise", "level, lasting"]
    assert [row["Verdict"] for row in report_page.read_table("Faults")] == ["Found", "Found", "Masked"]
    assert report_page.get_visible_texts(".sensor h2")[0] == names[0]
    assert report_page.get_visible_texts(".sensor figcaption")[0].endswith("cause: noise.")
    for layout in "wide", "narrow":
        labels = report_page.page.locator(f".{layout} svg text").all_text_contents()
        assert sorted(label[-3:] for label in labels if "…" in label) == [", A", ", B"]
    chart_count = report_page.page.locator(".sensor:visible").count()
    report_page.move_slider("End")
    assert report_page.page.locator(".sensor:visible").count() > chart_count
    alarm_count = len(report_page.read_table("Alarms"))
    assert report_page.page.locator(".wide .band").get_attribute("d").count("M") == alarm_count > 2


@pytest.mark.parametrize(
    "names",
    [
        [LONG_PREFIX + "A", LONG_PREFIX + "B", "flow"],
        [f"{LONG_PREFIX}{number} {LONG_PREFIX}" for number in range(3)],
        [f"{site}{LONG_PREFIX}{end}" for site in "NS" for end in "AB"],
        [LONG_PREFIX, LONG_PREFIX + "A"],
        ["a\tb", "a b"],
    ],
)
def test_abbreviated_names_are_distinct(names):
    labels = abbreviate_names(names, 16)
    assert len(set(labels)) == len(names)
    assert max(map(len, labels)) <= 16 + len("1. ")


def compute_series(columns, monitor=None, **options):
    (trace,) = evaluate_monitor(monitor or Monitor(), columns, **options).traces
    return compute_sensor_series(trace, columns, "sensor")


def compute_coverage(series):
    lower, upper = series.normal_range
    return np.mean((lower <= series.values) & (series.values <= upper))


def test_normal_range_of_a_stationary_sensor_is_its_training_quantiles():
    other, values = make_plant_log(1000, 2).T
    series = compute_series({"other": other, "sensor": values}, Monitor(limits={"sensor": (None, 60)}))
    assert series.values.tolist() == values[500:].tolist()
    np.testing.assert_allclose(series.normal_range.T, [np.quantile(values[:500], [0.01, 0.99])] * 500)
    assert series.limits == (60,)


def test_normal_range_follows_the_weekly_profile_after_a_categorical_column():
    times = make_times(30, 48 * 28)
    modes = np.random.default_rng(0).choice(["a", "b", "c"], len(times))
    series = compute_series({"mode": modes, "sensor": make_office_log(times, 0)[:, 0]}, times=times)
    lower, upper = series.normal_range
    assert (upper - lower).max() < 7
    assert lower[24] - lower[4] == pytest.approx(12, abs=1.5)  # Monday at noon and at 02:00
    assert compute_coverage(series) > 0.93


def test_normal_range_follows_the_trailing_median():
    values = make_plant_log(1000, 1)[:, 0] + 20 * (np.arange(1000) >= 700)
    series = compute_series({"sensor": values}, Monitor(adaptation_window=51))
    medians = pd.Series(values[500:]).rolling(51).median()
    assert np.ptp((series.normal_range[0] - medians).dropna()) < 1e-9
    assert compute_coverage(series) > 0.9


def test_counter_is_drawn_by_its_increments():
    increments = np.random.default_rng(0).uniform(1, 2, 1000)
    series = compute_series({"sensor": increments.cumsum()})
    assert series.is_counter
    assert series.values[1:] == pytest.approx(increments[501:])
    assert series.normal_range[:, 0] == pytest.approx([1, 2], abs=0.03)


def test_angle_is_unwrapped_around_its_mean():
    angles = (make_plant_log(1000, 1)[:, 0] - 50) * 5 % 360
    series = compute_series({"sensor": angles}, Monitor(angle_columns=["sensor"]))
    assert np.ptp(series.normal_range) < 30
    assert compute_coverage(series) > 0.93


def test_sensor_windows_are_capped_and_prefer_the_worst_alarms():
    log = make_plant_log(9000, 1)
    starts = np.arange(1200, 9000, 250)
    for index, start in enumerate(starts):
        log[start : start + 5] += 10 * (1 + index)
    (trace,) = evaluate_monitor(Monitor(0.0001), log, train_first=1000).traces
    windows = select_sensor_windows([[trace]], 0)
    assert [window.alarm_start + 1000 for window in windows] == starts[::-1][: MAX_SENSOR_CHARTS + 1].tolist()
