"""Logs in long format, resampling and logger events, through every command."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from inlier._io import sources

TAGS = {"vibration": (2, 0.1), "heat": (60, 0.5), "speed": (900, 10)}


def make_wide_log(row_count, seed, fault_count=0):
    rng = np.random.default_rng(seed)
    columns = {name: rng.normal(mean, scale, row_count).round(3) for name, (mean, scale) in TAGS.items()}
    columns["vibration"][row_count - fault_count :] += 1.25
    return pd.DataFrame(
        {"time": pd.date_range(f"2026-03-{seed + 1:02}", periods=row_count, freq="min")} | columns
    )


def melt_log(wide, keys=("time",)):
    return wide.melt(list(keys), var_name="tag").sort_values("time", kind="stable")


def format_historian(log):
    columns = {"DateTime": log["time"].dt.strftime("%m/%d/%Y %I:%M:%S %p"), "TagName": log["tag"]}
    columns |= {"Value": log["value"], "vValue": log["value"], "Quality": 0, "QualityDetail": 192}
    return pd.DataFrame(columns | {"wwTagKey": log["tag"].map(len)}).to_csv(index=False)


def format_influxdb(log):
    text = ""
    for index, (tag, rows) in enumerate(log.groupby("tag", sort=False)):
        text += "#group,false,false,true,true,false,false,true,true,true\n"
        text += f"#datatype,string,long{',dateTime:RFC3339' * 3},double,string,string,string\n"
        text += "#default,_result,,,,,,,,\n,result,table,_start,_stop,_time,_value,_field,_measurement,host\n"
        span = "2026-01-01T00:00:00Z,2027-01-01T00:00:00Z"
        for time, value in zip(rows["time"], rows["value"], strict=True):
            text += f",,{index},{span},{time.isoformat()}Z,{value},{tag},pump,edge1\n"
        text += "\n"
    return text


def format_prometheus(log):
    milliseconds = log["time"].to_numpy("datetime64[ms]").view(np.int64)
    columns = {"__name__": log["tag"], "instance": "pump:9100", "job": "node", "timestamp": milliseconds}
    return pd.DataFrame(columns | {"value": log["value"]}).to_csv(index=False)


def format_home_assistant(log):
    log = log.sort_values("tag", kind="stable")
    times = log["time"] + pd.to_timedelta(log["tag"].map(len) * 137, "ms")
    columns = {"entity_id": "sensor." + log["tag"], "state": log["value"]}
    return pd.DataFrame(columns | {"last_changed": times.dt.strftime("%Y-%m-%dT%H:%M:%S.%fZ")}).to_csv(
        index=False
    )


def format_decimal_commas(log):
    return log.assign(unit=log["tag"].str[0], status="OK").to_csv(index=False, sep=";", decimal=",")


@pytest.fixture
def wide_verdicts(cli):
    """Write both forms of a training log and of a new log, and return the wide form's verdicts."""
    for name, wide in ("train", make_wide_log(200, 0)), ("new", make_wide_log(60, 1, 20)):
        wide.to_csv(f"wide_{name}.csv", index=False)
        melt_log(wide).to_csv(f"{name}.csv", index=False)
    cli("fit wide_train.csv --time time -o wide.inlier")
    return cli("predict wide.inlier wide_new.csv")


@pytest.mark.parametrize(
    ("format_log", "time_column"),
    [
        (format_historian, "DateTime"),
        (format_influxdb, "_time"),
        (format_prometheus, "timestamp"),
        (format_home_assistant, "last_changed"),
        (format_decimal_commas, "time"),
    ],
)
def test_export_layout_gives_wide_scores(cli, wide_verdicts, format_log, time_column):
    Path("train.csv").write_text(format_log(melt_log(make_wide_log(200, 0))))
    Path("new.csv").write_text(format_log(melt_log(make_wide_log(60, 1, 20))))
    assert "pivoted to 3 tags" in cli(f"fit train.csv --time {time_column} -o long.inlier").err
    result = cli("predict long.inlier new.csv")
    assert result.column("score", float) == pytest.approx(wide_verdicts.column("score", float), rel=1e-3)
    assert result.column("prediction")[40:] == ["anomaly"] * 20
    assert len(set(result.column(time_column))) == 60
    if format_log is not format_home_assistant and format_log is not format_influxdb:  # sorted by tag
        assert cli("watch long.inlier new.csv --no-follow").column("score") == result.column("score")


@pytest.mark.parametrize("options", ["", "--resample 2min"])
def test_watch_resumes_within_time_step(cli, wide_verdicts, options):
    cli(f"fit train.csv --time time -o long.inlier {options}")
    expected = cli("predict long.inlier new.csv").rows
    lines = Path("new.csv").read_text().splitlines(keepends=True)
    rows = []
    for stop in 2, 50, 132, 133, len(lines):
        Path("feed.csv").write_text("".join(lines[:stop]))
        rows += cli("watch long.inlier feed.csv --no-follow --state feed.watch").rows
    open_step_count = 1 if options else 0
    assert rows == [row | {"problem": ""} for row in expected[: len(expected) - open_step_count]]
    assert len(cli("watch long.inlier new.csv --no-follow").rows) == len(expected)


def test_watch_isolates_invalid_record(cli, wide_verdicts):
    cli("fit train.csv --time time -o long.inlier")
    lines = Path("new.csv").read_text().splitlines(keepends=True)
    Path("feed.csv").write_text("".join([*lines[:8], "soon,heat,60\n", *lines[8:]]))
    rows = cli("watch long.inlier feed.csv --no-follow").rows
    assert [row["row"] for row in rows if row["prediction"] == "error"] == ["8"]
    assert [row["score"] for row in rows if row["score"]] == wide_verdicts.column("score")


def test_file_sorted_by_tag_is_pivoted_across_blocks(cli, wide_verdicts, monkeypatch):
    for name in "train", "new":
        log = pd.read_csv(f"{name}.csv")
        pd.concat([rows for _, rows in log.groupby("tag", sort=False)]).to_csv(f"{name}.csv", index=False)
    monkeypatch.setattr(sources, "BLOCK_SIZE_BYTES", 3000)
    cli("fit train.csv --time time -o long.inlier")
    assert cli("predict long.inlier new.csv").column("score") == wide_verdicts.column("score")


def test_evaluate_scan_and_subsequence_equal_wide_form(cli):
    wide = make_wide_log(300, 0, 20)
    wide.to_csv("wide.csv", index=False)
    melt_log(wide).to_csv("long.csv", index=False)
    labeled = wide.assign(condition=["ok"] * 280 + ["fault"] * 20)
    labeled.to_csv("wide_labeled.csv", index=False)
    melt_log(labeled, ("time", "condition")).to_csv("long_labeled.csv", index=False)
    results = []
    for form in "wide", "long":
        evaluation = cli(f"evaluate {form}_labeled.csv --time time --label condition --normal ok --json")
        scan = cli(f"scan {form}.csv --time time --set window_lengths=8")
        cli(f"fit {form}.csv --time time --method subsequence --set window_lengths=8 -o series.inlier")
        scores = cli(f"predict series.inlier {form}.csv").column("score")
        cli(f"fit {form}_labeled.csv --time time --label condition --normal ok -o log.inlier")
        update = cli(f"update log.inlier {form}_labeled.csv").err.splitlines()[0]
        results.append(
            (json.loads(evaluation.out) | {"alarm_list": []}, scan.column("start"), scores, update)
        )
    assert results[0] == results[1]
    assert results[1][0]["faults_found"] == 1
    assert results[1][3] == "Added 280 rows."


def test_unused_label_column_is_refused(cli, wide_verdicts):
    log = pd.read_csv("train.csv")
    log.assign(anomaly=(log.index > 590).astype(int)).to_csv("labeled.csv", index=False)
    cli("fit train.csv --time time -o long.inlier")
    for command in "fit labeled.csv --time time -o other.inlier", "update long.inlier labeled.csv":
        assert "'anomaly' looks like a label" in cli(command, 2).err
    assert "Added 197 rows" in cli("update long.inlier labeled.csv --label anomaly --normal 0").err
    assert "Added 200 rows" in cli("update long.inlier labeled.csv --ignore anomaly").err


def extract_advice(message):
    return [" ".join(shlex.split(option)) for option in re.findall(r"--[a-z]+ '[^']+'", message)]


@pytest.mark.parametrize("kind", ["unknown names", "staggered", "two measurements", "sequential", "hosts"])
def test_ambiguous_log_stops_with_working_advice(cli, kind):
    log = melt_log(make_wide_log(200, 0))
    renamed = log.rename(columns={"tag": "Messstelle", "value": "Wert"})
    log = {
        "unknown names": renamed,
        "staggered": renamed.assign(time=log["time"] + pd.to_timedelta(np.arange(600) % 3, "s")),
        "two measurements": log.assign(peak=log["value"] * 1.1),
        "sequential": log.assign(time=log["time"] + pd.to_timedelta(log["tag"].factorize()[0], "D")),
        "hosts": pd.concat([log.assign(host="a"), log.assign(host="b")]),
    }[kind]
    log.to_csv("log.csv", index=False)
    advice = extract_advice(cli("fit log.csv --time time -o log.inlier", 2).err)
    assert len(advice) == 3
    for option in advice:
        assert ("pivoted" in cli(f"fit log.csv --time time -o log.inlier {option}").err) == (
            option.startswith("--pivot") or kind == "hosts"
        )


@pytest.mark.parametrize("kind", ["mode", "random category", "state and name", "fleet", "fleet of sensors"])
def test_wide_log_is_not_pivoted(cli, kind):
    wide = make_wide_log(200, 0)
    modes = np.repeat(["idle", "run", "idle", "run"], 50)
    fleet = pd.concat([wide.assign(sensor="a"), wide.assign(sensor="b")]).sort_values("time")
    log, options = {
        "mode": (
            pd.DataFrame({"time": wide["time"], "mode": modes, "value": wide["heat"] + 9 * (modes == "run")}),
            "",
        ),
        "random category": (
            wide[["time", "heat"]].assign(product=np.random.default_rng(0).choice([*"xyz"], 200)),
            "",
        ),
        "state and name": (wide.assign(state=modes, name=np.repeat(["ann", "bo"], 100)), ""),
        "fleet": (fleet, ""),
        "fleet of sensors": (fleet[["time", "sensor"]].assign(value=fleet["heat"]), "--by sensor"),
    }[kind]
    log.to_csv("log.csv", index=False)
    cli(f"fit log.csv --time time -o log.inlier {options}")
    assert len(cli("predict log.inlier log.csv").rows) == len(log)


def test_fleet_options_name_tags(cli):
    log = melt_log(make_wide_log(200, 0))
    pd.concat([log.assign(pump="east"), log.assign(pump="west")]).to_csv("log.csv", index=False)
    cli("fit log.csv --time 1 --by 4 --pivot 2=3 --ignore speed --limit heat=:60.8 -o log.inlier")
    result = cli("predict log.inlier log.csv")
    assert "Tags that the model lacks are ignored: 'speed'" in result.err
    assert result.column("pump") == ["east", "west"] * 200
    assert result.column("cause").count("limit") == 2 * (make_wide_log(200, 0)["heat"] > 60.8).sum() > 0


def test_invalid_layout_options_are_refused(cli, wide_verdicts):
    for options, message in {
        "--pivot tag=value": "need --time COL",
        "--time time --method knn --resample 1h": "need --time COL",
        "--time time --pivot tag": "--pivot takes TAG=VALUE",
        "--time time --pivot time=value": "has another role",
        "--time time --resample 0s": "at least 1 microsecond",
        "--time time --resample often": "must be a duration",
    }.items():
        assert message in cli(f"fit train.csv -o long.inlier {options}", 2).err
    log = pd.read_csv("train.csv")
    pd.concat([log, log.assign(value=log["value"] + 1)]).to_csv("repeated.csv", index=False)
    assert "pass --resample" in cli("fit repeated.csv --time time -o long.inlier", 2).err
    cli("fit repeated.csv --time time --resample 1min -o long.inlier")
    log.assign(tag="other").to_csv("other.csv", index=False)
    assert "none of the model's tags" in cli("predict long.inlier other.csv", 2).err


def insert_events(wide):
    events = pd.DataFrame({"time": wide["time"][10:15] + pd.Timedelta("11s"), "button": "Logged"})
    return pd.concat([wide, events]).sort_values("time")


@pytest.mark.parametrize("has_training_events", [False, True])
def test_event_rows_are_set_apart(cli, wide_verdicts, has_training_events):
    train = make_wide_log(200, 0)
    (insert_events(train) if has_training_events else train.assign(button="")).to_csv(
        "train.csv", index=False
    )
    new = insert_events(make_wide_log(60, 1, 20))
    new.iloc[-1, 1:4] = np.nan  # no readings and no event
    new.to_csv("new.csv", index=False)
    messages = cli("fit train.csv --time time -o log.inlier").err
    assert ("5 rows with an event in 'button'" in messages) == has_training_events
    assert "Rows: 200 normal" in messages
    result = cli("predict log.inlier new.csv")
    assert "Logger events without readings, not counted: 5 rows" in result.err
    assert [row["cause"] for row in result.rows if row["prediction"] == "excluded"] == ["event"] * 5
    predictions = [label for label in result.column("prediction") if label != "excluded"]
    assert predictions[:40].count("anomaly") <= 2
    assert predictions[40:] == ["anomaly"] * 20
    assert result.rows[-1]["cause"] == "dead"
    assert cli("watch log.inlier new.csv --no-follow").column("score") == result.column("score")
    assert "Added 60 rows." in cli("update log.inlier new.csv").err


def test_compass_bearing_wraps_by_default(cli):
    rng = np.random.default_rng(0)
    log = make_wide_log(500, 0)[["time", "heat"]].assign(pitch_angle=rng.normal(20, 3, 500))
    log["wind_direction"] = (200 + 0.4 * np.arange(500) + rng.normal(0, 2, 500)) % 360
    log[:300].to_csv("train.csv", index=False)
    log[300:].to_csv("new.csv", index=False)
    assert "as with --angle: 'wind_direction'." in cli("fit train.csv --time time -o log.inlier").err
    predictions = cli("predict log.inlier new.csv").column("prediction")
    assert predictions.count("anomaly") <= 8
    assert cli("watch log.inlier new.csv --no-follow").column("prediction") == predictions
