"""The command line on sensor logs: fit, update, predict, and watch without following."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pandas as pd
import pytest
from synthetic_logs import make_plant_log, make_times

import inlier
from inlier._io import tail
from inlier.cli import main
from inlier.tables import summarise
from inlier.tables.prediction import warm_up_model

EXAMPLES = Path(__file__).parents[2] / "examples"
LATER_LINES = (EXAMPLES / "pump_later.csv").read_text().splitlines()


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "pump.inlier"
    assert main(["fit", str(EXAMPLES / "pump.csv"), "--time", "time", "-o", str(path)]) == 0
    return path


def make_log(row_count, seed=0, first=0, **columns):
    frame = pd.DataFrame(make_plant_log(row_count, 2, seed).round(4), columns=["heat", "flow"])
    return frame.assign(time=make_times(1, first + row_count)[first:], **columns)


def run_watch(cli, model, lines, options="", status=0):
    Path("feed.csv").write_bytes(
        b"\r\n".join(entry if isinstance(entry, bytes) else entry.encode() for entry in lines)
    )
    return cli(f"watch {model} feed.csv --no-follow {options}", status)


def test_watch_predict_and_python_give_equal_scores(cli, model_path, monkeypatch):
    monkeypatch.setattr(tail, "_READ_SIZE_BYTES", 1500)
    predicted = cli(f"predict {model_path} pump_later.csv --explain")
    watched = run_watch(cli, model_path, LATER_LINES, "--explain")
    assert watched.rows == [row | {"problem": ""} for row in predicted.rows]
    model = inlier.load(model_path)
    frame = pd.read_csv("pump_later.csv", parse_dates=["time"])
    scores = predicted.column("score", float)
    assert scores == model.score_samples(frame).tolist()
    assert scores == model.estimator.score_samples(frame.drop(columns="state")).tolist()
    frame[::-1].to_csv("newest_first.csv", index=False)
    assert cli(f"predict {model_path} newest_first.csv").column("score", float) == scores[::-1]


def test_each_example_fault_raises_one_alarm(cli, model_path):
    result = run_watch(cli, model_path, LATER_LINES, "--alarms-only --explain --format jsonl")
    rows = list(map(json.loads, result.out.splitlines()))
    # The log ends 46 rows after the last fault, so one false positive there keeps its alarm open.
    assert [row["alarm"] for row in rows] in (
        ["raised", "cleared"] * 3,
        ["raised", "cleared"] * 2 + ["raised"],
    )
    assert [row["sensors"] for row in rows[::2]] == ["pressure", "vibration", "vibration"]
    assert rows[2]["reasons"].startswith("frozen sensor: vibration = ")
    description = cli(f"info {model_path}").out
    assert "its increments): 'bearing'" in description
    assert "hour and weekday: 'flow', 'pressure'" in description


def test_malformed_line_gives_error_row_and_affects_no_other(cli, model_path):
    problems_by_line = {
        "junk": "1 cell where",
        LATER_LINES[5] + ",9": "7 cells where",
        '2026-03-08 00:45,"40,5,2,52,ok': "cannot be split",
        "2026-03-08 00:45,stuck,5,2,52,ok": "'stuck' is not a number",
        "2026-03-08 00:45,1e200,5,2,52,ok": "past the limit",
        "soon,40,5,2,52,ok": "'soon'",
        "17,40,5,2,52,ok": "column 'time'",
        ",40,5,2,52,ok": "no place in time",
        b"\x81\xff\x00\xfe": "data row 14",
        '{"flow": 4': "JSON",
    }
    rows = run_watch(
        cli, model_path, [*LATER_LINES[:6], *problems_by_line, "", LATER_LINES[0], *LATER_LINES[6:30]]
    ).rows
    assert [int(row["row"]) for row in rows] == list(range(1, 40))
    for row, problem in zip(rows[5:15], problems_by_line.values(), strict=True):
        assert (row["prediction"], problem in row["problem"]) == ("error", True), row
    assert [row["score"] for row in rows[:5] + rows[15:]] == run_watch(
        cli, model_path, LATER_LINES[:30]
    ).column("score")


def test_watch_reads_json_headerless_and_decimal_comma_feeds(cli, model_path):
    frame = pd.read_csv("pump_later.csv")[:20].drop(columns="state")
    expected = run_watch(cli, model_path, LATER_LINES[:21]).column("score")
    for text in (
        frame.to_json(orient="records", lines=True),
        frame.to_csv(index=False, header=False),
        "\ufeff" + frame.iloc[:, ::-1].rename(columns=str.upper).to_csv(index=False, sep=";", decimal=","),
    ):
        assert run_watch(cli, model_path, text.splitlines()).column("score") == expected
    assert "lacks 1 column" in run_watch(cli, model_path, ["time,flow,pressure,bearing"], status=2).err
    assert (
        "lacks the column 'time'"
        in run_watch(cli, model_path, ["flow,pressure,vibration,bearing"], status=2).err
    )
    assert "inlier predict" in run_watch(cli, model_path, [b"PAR1\0\0"], status=2).err
    assert "goes back" in run_watch(cli, model_path, [*LATER_LINES[:9], LATER_LINES[2]]).err


@pytest.mark.parametrize(
    ("fit", "data"),
    [
        ("benign.csv", "new.csv"),
        ("wines.csv --by cultivar", "wine_claims.csv"),
        ("biopsies.csv --label diagnosis --method knn", "new.csv"),
    ],
)
def test_watch_supports_every_task(cli, fit, data):
    cli(f"fit {fit} -o m.inlier")
    lines = Path(data).read_text().splitlines()
    predicted = cli(f"predict m.inlier {data}").rows
    *rows, last = run_watch(cli, "m.inlier", [*lines, "junk"]).rows
    assert rows == [row | {"problem": ""} for row in predicted]
    assert last["prediction"] == "error"
    flagged = [row["id"] for row in predicted if row["prediction"] in ("anomaly", "malignant")]
    assert run_watch(cli, "m.inlier", lines, "--alarms-only").column("id") == flagged


@pytest.mark.parametrize("command", ["watch", "predict"])
def test_pipe_is_scored_line_by_line(cli, model_path, command):
    arguments = [sys.executable, "-m", "inlier", command, model_path, "-"]
    expected = run_watch(cli, model_path, LATER_LINES[:5]).column("score")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with subprocess.Popen(
        arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as process:
        watchdog = threading.Timer(60, process.kill)  # a buffered row would otherwise block the test
        watchdog.start()
        try:
            print(LATER_LINES[0], file=process.stdin)
            for number, (line, score) in enumerate(zip(LATER_LINES[1:5], expected, strict=True), start=1):
                print(line, file=process.stdin, flush=True)
                assert number > 1 or process.stdout.readline().startswith("row,")
                assert process.stdout.readline().startswith(f"{number},normal,{score},")
        finally:
            watchdog.cancel()
    assert process.returncode == 0


def test_lasting_change_is_reported_and_accepted_by_update(cli):
    make_log(500).to_csv("old.csv", index=False)
    later = make_log(1000, 1, first=500)
    later["heat"] += 9
    later[:500].to_csv("since.csv", index=False)
    later[500:].to_csv("next.csv", index=False)
    cli("fit old.csv --time time -o m.inlier")
    watched = cli("watch m.inlier since.csv --no-follow --alarms-only")
    assert watched.column("alarm") == ["raised", "lasting change"]
    assert "Lasting change: heat at a stable new level since 2026-03-02 08:20:00" in watched.err
    assert "Rows: 500 normal" in cli("update m.inlier old.csv").err
    assert "Rows: 450 normal" in cli("update m.inlier since.csv --keep 450").err
    assert cli("predict m.inlier next.csv").column("prediction").count("anomaly") < 25
    assert set(cli("predict m.inlier old.csv").column("prediction")) == {"anomaly"}


def test_each_machine_and_run_has_separate_stream(cli):
    runs = [
        make_log(150, seed, pump=name, run=seed % 2)
        for seed, name in enumerate(["east", "east", "west", "west"])
    ]
    for run in runs[2:]:
        run["heat"] += 30
    fleet = pd.concat(runs).sort_values("time", kind="stable")
    fleet.to_csv("fleet.csv", index=False)
    assert (
        "600 normal of 2 machines in 4 runs"
        in cli("fit fleet.csv --time time --by pump --group run -o m.inlier").err
    )
    pd.concat([fleet.replace("west", "WEST"), make_log(1, pump="north", run=0)]).to_csv(
        "new.csv", index=False
    )
    *rows, unknown_row = cli("predict m.inlier new.csv").rows
    west = inlier.load("m.inlier").monitors["west"]
    scores = [float(row["score"]) for row in rows if (row["pump"], row["run"]) == ("WEST", "1")]
    assert scores == west.score_samples(runs[3][["heat", "flow", "time"]]).tolist()
    assert (unknown_row["prediction"], unknown_row["cause"]) == ("anomaly", "unknown machine")
    assert "'north': A monitor needs at least 50" in cli("update m.inlier new.csv", 2).err
    make_log(100, pump="north", run=0).to_csv("north.csv", index=False)
    cli("update m.inlier north.csv")
    assert inlier.load("m.inlier").monitors["west"].offset_ == west.offset_
    assert "700 normal of 3 machines" in cli("info m.inlier").out


def test_numerically_equal_machine_names_are_distinct(cli):
    pd.concat([make_log(60, pump=name) for name in ("1.1", "007", "7")]).to_csv("fleet.csv", index=False)
    pd.concat([make_log(60, first=60, pump=name) for name in ("1.10", "7.0")]).to_csv("new.csv", index=False)
    cli("fit fleet.csv --time time --by pump -o m.inlier")
    assert cli("predict m.inlier new.csv").column("cause").count("unknown machine") == 60
    cli("update m.inlier new.csv")
    machines = summarise(inlier.load("m.inlier"))["machines"]
    assert {entry["name"]: entry["rows"] for entry in machines} == {
        "1.1": 60,
        "007": 60,
        "7": 120,
        "1.10": 60,
    }


def test_times_of_day_continue_across_midnight_blocks_and_updates(cli, monkeypatch):
    monkeypatch.setattr(tail, "_READ_SIZE_BYTES", 100)
    dated = make_log(3000, first=1200)
    dated["heat"] += (dated.index / 100).round(2)
    frame = dated.assign(time=dated["time"].dt.strftime("%H:%M"))
    for name, rows in ("old", frame[:1600]), ("new", frame[1600:1750]), ("grown", frame[:1800]):
        rows.to_csv(f"{name}.csv", index=False)
    assert "Times in" not in cli("fit old.csv --time time -o m.inlier").err
    expected = inlier.Monitor().fit(dated[:1600]).score_samples(dated[1600:1750])
    for command in ("predict m.inlier new.csv", "watch m.inlier new.csv --no-follow"):
        result = cli(command)
        assert result.column("score", float) == pytest.approx(expected)
        assert "goes back" not in result.err
    for name, row_count in ("new", "1,750"), ("grown", "1,800"):
        updated = cli(f"update m.inlier {name}.csv").err
        assert f"Rows: {row_count} normal" in updated
        assert "Times in" not in updated


@pytest.mark.parametrize(
    ("time_column", "date_format"), [("Date", "%d/%m/%Y"), ("Time", "%Y%m%d"), ("Time", "%F 00:00:00")]
)
def test_date_and_time_columns_are_combined(cli, time_column, date_format):
    combined = make_log(400, first=1300).sample(frac=1, random_state=0)
    combined.to_csv("combined.csv", index=False)
    separate = combined.assign(
        Date=combined["time"].dt.strftime(date_format), Time=combined["time"].dt.strftime("%I:%M %p")
    )
    separate.drop(columns="time").to_csv("separate.csv", index=False)
    cli("fit combined.csv --time time -o combined.inlier")
    cli(f"fit separate.csv --time {time_column} -o separate.inlier")
    for command in ("predict {0}.inlier {0}.csv", "watch {0}.inlier {0}.csv --no-follow"):
        assert cli(command.format("separate")).column("score") == cli(command.format("combined")).column(
            "score"
        )
    assert "lacks the column 'Date'" in cli("predict separate.inlier combined.csv", 2).err
    warm_up_model(inlier.load("separate.inlier"))


def test_constant_date_column_is_not_combined_with_time(cli):
    frame = make_log(300, first=1300, installed="2019-05-01")
    frame.assign(time=frame["time"].dt.strftime("%H:%M")).to_csv("log.csv", index=False)
    assert "Times in" not in cli("fit log.csv --time time -o m.inlier").err


def test_meter_is_monitored_and_row_number_is_excluded(cli):
    frame = make_log(600, run_hours=[900 + row // 6 / 10 for row in range(600)], n=range(600))
    frame[:400].to_csv("old.csv", index=False)
    frame[400:].assign(run_hours=frame["run_hours"].clip(upper=908), n=0).to_csv("new.csv", index=False)
    cli("fit old.csv --time time -o m.inlier")
    last = cli("predict m.inlier new.csv").rows[-1]
    assert (last["alarm"], last["cause"], last["sensors"]) == ("on", "frozen", "run_hours")


def test_fit_reports_irregular_times(cli):
    frame = pd.concat([make_log(100, first=500), make_log(100), make_log(100)[-2:]])
    frame.to_csv("log.csv", index=False)
    fitted = cli("fit log.csv --time time --alarms-per-day 2 -o m.inlier").err
    for finding in ("2 steps back in time", "2 repeated times", "1 pause", "about 2 false alarms a day"):
        assert finding in fitted
    strict, lenient = (
        cli(f"predict m.inlier log.csv --alarms-per-day {n}").column("prediction") for n in (0.01, 50)
    )
    assert strict.count("anomaly") < lenient.count("anomaly")


def test_monitor_fitted_in_python_scores_files(cli):
    frame = make_log(200)
    monitor = inlier.Monitor().fit(frame)
    inlier.save(monitor, "m.inlier")
    frame.to_csv("log.csv", index=False)
    assert (
        cli("watch m.inlier log.csv --no-follow --explain").column("score", float)
        == monitor.score_samples(frame).tolist()
    )
    assert "Flagged: 1.0%" in cli("info m.inlier").out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit pump.csv --time time --tune -o m.inlier", "--tune does not apply to the monitor"),
        ("fit pump.csv --time time --reject-rate 1% --alarms-per-day 1 -o m.inlier", "Give one of them"),
        ("fit pump.csv --time flow --alarms-per-day 1 -o m.inlier", "needs times that are dates"),
        ("fit pump_labelled.csv --time time --label state --normal leak -o m.inlier", "at least 50 rows"),
    ],
)
def test_invalid_options_give_specific_errors(cli, line, message):
    assert message in cli(line, 2).err
