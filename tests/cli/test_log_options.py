"""--adapt, --direction, --angle, --limit, --exclude and --time-zone."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from synthetic_logs import make_office_log, make_plant_log, make_times

import inlier
from inlier._io.reading import read_table

MAINTENANCE = "2026-03-02T05:00/2026-03-02T05:59"  # rows 300 to 359 of `make_log`


def make_log(row_count, seed=0, first=0):
    frame = pd.DataFrame(make_plant_log(row_count, 2, seed).round(4), columns=["heat", "flow"])
    return frame.assign(time=make_times(1, first + row_count)[first:])


def compute_flagged_fraction(result, rows=slice(None)):
    return np.mean(np.array(result.column("prediction"))[rows] == "anomaly")


def test_options_match_python_and_survive_update(cli):
    frame = make_log(900)
    frame[:500].to_csv("old.csv", index=False)
    frame[500:700].to_csv("added.csv", index=False)
    frame[700:].to_csv("new.csv", index=False)
    options = "--adapt 1h --direction HEAT=high --angle flow --limit heat=:52 --limit flow=-5:"
    cli(f"fit old.csv --time time {options} --exclude {MAINTENANCE} --time-zone Europe/Berlin -o m.inlier")
    assert "Rows: 640 normal" in cli("update m.inlier added.csv").err
    monitor = inlier.Monitor(
        adaptation_window="1h",
        directions={"heat": "high"},
        angle_columns=["flow"],
        limits={"heat": (None, 52), "flow": (-5, None)},
    ).fit(frame[:700].drop(range(300, 360)))
    predicted = cli("predict m.inlier new.csv --explain")
    assert predicted.column("score", float) == monitor.score_samples(frame[700:]).tolist()
    assert [row["cause"] == "limit" for row in predicted.rows] == (frame["heat"][700:] > 52).tolist()
    assert any(reason.startswith("outside its limits: heat") for reason in predicted.column("reasons"))
    description = cli("info m.inlier").out
    for line in (
        "Adapts over: 1h",
        "One-sided: 'heat' high",
        "Angles: 'flow'",
        "Hard limits: 'heat' at most 52, 'flow' at least -5",
        f"Excluded periods: {MAINTENANCE}",
        "Time zone: Europe/Berlin",
        "90% interval",
    ):
        assert line in description
    summary = json.loads(cli("info m.inlier --json").out)
    assert summary["reject_rate_interval"] == pytest.approx(monitor.reject_rate_interval())


def test_excluded_rows_are_neither_trained_on_nor_flagged(cli):
    frame = make_log(600)
    frame.loc[300:359, "heat"] += 40
    frame.to_csv("log.csv", index=False)
    assert "(60 rows left out)" in cli(f"fit log.csv --time time --exclude {MAINTENANCE} -o m.inlier").err
    assert inlier.load("m.inlier").history.values["heat"].max() < 60
    for command in "predict m.inlier log.csv", "watch m.inlier log.csv --no-follow":
        result = cli(command)
        assert {(row["prediction"], row["score"], row["alarm"]) for row in result.rows[300:360]} == {
            ("excluded", "", "")
        }
        assert result.column("prediction").count("excluded") == 60
    assert cli("predict m.inlier log.csv").err.startswith("540 rows: ")
    assert "excluded" not in cli("watch m.inlier log.csv --no-follow --alarms-only").out
    assert set(inlier.load("m.inlier").predict(frame)[300:360]) == {1}


def test_later_exclusion_keeps_open_alarm_and_removes_training_rows(cli):
    make_log(600).to_csv("log.csv", index=False)
    cli("fit log.csv --time time -o m.inlier")
    faulty = make_log(400, seed=1)
    faulty.loc[290:, "heat"] += 40
    faulty.to_csv("faulty.csv", index=False)
    rows = cli(f"predict m.inlier faulty.csv --exclude {MAINTENANCE}").rows
    assert {row["alarm"] for row in rows[295:]} == {"on"}
    assert {row["prediction"] for row in rows[300:360]} == {"excluded"}
    assert set(cli("predict m.inlier faulty.csv --exclude 2026-03-02/2026-03-02").column("score")) == {""}
    make_log(10, first=600).to_csv("added.csv", index=False)
    assert "Rows: 550 normal" in cli(f"update m.inlier added.csv --exclude {MAINTENANCE}").err
    assert inlier.load("m.inlier").recipe.excluded_periods == (MAINTENANCE,)


def test_angle_is_suggested_and_wraparound_is_not_flagged(cli):
    frame = make_log(1300)
    frame["rotor_angle"] = (
        np.interp(frame.index, [0, 1000, 1300], [280, 355, 372]) + 9 * (frame.pop("flow") - 50)
    ) % 360
    frame[:700].to_csv("old.csv", index=False)
    frame[700:].to_csv("new.csv", index=False)
    fitted = cli("fit old.csv --time time -o m.inlier").err
    assert "pass --angle 'rotor_angle'" in fitted
    assert "--angle 'heat'" not in fitted
    assert compute_flagged_fraction(cli("predict m.inlier new.csv")) > 0.3
    assert "--angle" not in cli("fit old.csv --time time --angle rotor_angle -o m.inlier").err
    assert compute_flagged_fraction(cli("predict m.inlier new.csv")) < 0.05


@pytest.mark.parametrize("time_format", ["offset", "unix", "utc"])
def test_daily_profile_follows_local_time_across_daylight_saving(cli, time_format):
    times = pd.date_range("2026-03-02", periods=24 * 35, freq="h", tz="Europe/Berlin")
    frame = pd.DataFrame(make_office_log(times.tz_localize(None).to_numpy(), 0).round(3), columns=["a", "b"])
    frame["time"] = times
    expected = inlier.Monitor().fit(frame[:600]).score_samples(frame[600:])
    cells = {"offset": times, "unix": times.as_unit("s").asi8, "utc": times.tz_convert("UTC")}[time_format]
    for name, rows in ("old", slice(500)), ("added", slice(500, 600)), ("new", slice(600, None)):
        frame.assign(time=cells)[rows].to_csv(f"{name}.csv", index=False)
    cli(f"fit old.csv --time time -o m.inlier {'--time-zone Europe/Berlin' * (time_format != 'offset')}")
    cli("update m.inlier added.csv")
    result = cli("predict m.inlier new.csv")
    assert result.column("score", float) == expected.tolist()
    assert compute_flagged_fraction(result) < 0.05
    for period in "2026-04-01T08:00/2026-04-01T09:00", "2026-04-01T06:00Z/2026-04-01T07:00Z":
        predictions = np.array(cli(f"predict m.inlier new.csv --exclude {period}").column("prediction"))
        assert times[600:][predictions == "excluded"].hour.tolist() == [8, 9]


def test_released_model_is_refitted_and_keeps_times_in_utc(cli):
    with pytest.warns(UserWarning, match="fitted again"):
        model = inlier.load(Path(__file__).parents[1] / "fixtures/format-2/table-log.inlier")
    inlier.save(model, "m.inlier")
    added = pd.DataFrame(model.history[:5].values)
    added["when"] = pd.date_range("2024-01-02", periods=5, freq="min", tz="Europe/Berlin")
    added.to_csv("added.csv", index=False)
    assert "fitted again" not in cli("update m.inlier added.csv").err
    updated = inlier.load("m.inlier")
    assert (len(updated.history), updated.history.utc_offsets) == (len(model.history) + 5, None)
    assert updated.read_timestamps(read_table("added.csv")).utc_offsets is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--time time --direction flow=up", "COL=high or COL=low"),
        ("--time time --direction flow=high --direction flow=low", "given twice"),
        ("--time time --limit flow=9:1", "LOW <= HIGH"),
        ("--time time --limit flow=:", "COL=LOW:HIGH"),
        ("--time time --angle wind", "--angle names 'wind'"),
        ("--time time --adapt soon", "must be a duration"),
        ("--time time --time-zone Berlin", "IANA name"),
        ("--time flow --time-zone Europe/Berlin", "dates or Unix times"),
        ("--time time --exclude 2026-03-05/2026-03-01", "ascending order"),
        ("--time time --exclude 1/5", "expected dates"),
        ("--time time --exclude 2026-03-03T00:00Z/2026-03-04T00:00Z", "times have none"),
        ("--time time --exclude 2020-01-01/2030-01-01", "no normal row outside"),
        ("--adapt 100", "--adapt needs --time"),
    ],
)
def test_invalid_option_gives_specific_error(cli, options, message):
    assert message in cli(f"fit pump.csv {options} -o m.inlier", 2).err
