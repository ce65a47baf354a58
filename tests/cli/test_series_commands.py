"""`--method subsequence` and `scan --time`, on the example log of a press."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from numpy.testing import assert_allclose

import inlier
from inlier.evaluation.range_metrics import compute_vus_pr
from inlier.service import create_app
from inlier.tables.series_model import SeriesLayout

FIT = "fit press.csv --time time --method subsequence"
EVALUATE = "evaluate press_labelled.csv --time time --method subsequence --label state --normal ok"
# The middle row of each fault in press_later.csv, and the column that it affects.
FAULTS = {223: "force", 577: "force", 978: "current"}


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("series") / "press.inlier"
    table = pd.read_csv(Path(__file__).parents[2] / "examples/press.csv")
    options = inlier.tables.ColumnOptions(time="time")
    inlier.save(inlier.tables.fit_table(table, options, inlier.tables.Recipe(method="subsequence")), path)
    return path


def test_predict_names_column_window_and_nearest_stretch(cli):
    assert "1.0% of new normal rows" in cli(f"{FIT} --set window_lengths=20,40 -o model").err
    rows = cli("predict model press_later.csv --explain").rows
    training_times = pd.read_csv("press.csv")["time"].tolist()
    for index, column in FAULTS.items():
        assert rows[index]["prediction"] == "anomaly"
        assert rows[index]["reasons"].startswith(f"{column}: ")
        first, last = map(training_times.index, rows[index]["nearest"].split(" to "))
        assert rows[index]["reasons"].endswith(f"window of {last - first + 1} rows")
    assert all(bool(row["reasons"]) == (row["prediction"] == "anomaly") for row in rows)


def test_scores_do_not_depend_on_row_order_or_partitions(cli, model_path):
    later = pd.read_csv("press_later.csv")
    detector = inlier.load(model_path).estimator
    expected = detector.score_samples(later.drop(columns="time").to_numpy())
    Path("parts").mkdir()
    later[:1100][::-1].to_csv("parts/1.csv", index=False)
    later[1100:].to_csv("parts/2.csv", index=False)
    result = cli(f"predict {model_path} parts")
    assert_allclose(
        np.array(result.column("score", float))[np.argsort(result.column("time"))], expected, rtol=1e-5
    )


def test_detector_fitted_in_python_scores_a_file(cli):
    later = pd.read_csv("press_later.csv")[["current", "force"]]
    detector = inlier.SubsequenceDetector(20).fit(pd.read_csv("press.csv")[["current", "force"]][:400])
    inlier.save(detector, "python.inlier")
    result = cli("predict python.inlier press_later.csv --explain")
    assert_allclose(result.column("score", float), detector.score_samples(later))
    assert result.column("reasons")[978].startswith("current: ")


def test_dropped_rows_and_pauses_are_not_anomalies(cli, model_path):
    pd.read_csv("press_later.csv")[:200].to_csv("short.csv", index=False)
    assert "200 steps; expected at least 256" in cli(f"predict {model_path} short.csv", 2).err
    pd.read_csv("press.csv")[:1000].drop(index=[300, *range(700, 713)]).to_csv("gaps.csv", index=False)
    assert set(cli(f"predict {model_path} gaps.csv").column("prediction")[250:750]) == {"normal"}


def test_layout_separates_runs_and_gaps():
    times = np.array([*range(20), 21, 40, 0, 1])
    layout = SeriesLayout.from_times(times, np.array(["b"] * 22 + ["a"] * 2), len(times))
    assert layout.row_steps.tolist() == [*range(20), 21, 24, 27, 28]


def test_other_sampling_interval_is_refused(cli, model_path):
    pd.read_csv("press_later.csv")[::2].to_csv("slow.csv", index=False)
    assert "every 2 s; expected 1 s" in cli(f"predict {model_path} slow.csv", 2).err


def test_evaluate_finds_every_fault(cli):
    command = f"{EVALUATE} --set window_lengths=40"
    summary = json.loads(cli(f"{command} --json").out)
    assert (summary["training_rows"], summary["faults"], summary["faults_found"]) == (1800, 3, 3)
    log = pd.read_csv("press_labelled.csv")
    series = log[["force", "current"]]
    scores = inlier.SubsequenceDetector(40).fit(series[:1800]).score_samples(series[1800:])
    assert summary["vus_pr"] == pytest.approx(compute_vus_pr(log["state"][1800:] != "ok", -scores, 40))
    assert "Faults found: 3 of 3" in cli(f"{command} --train-first 800").out


def test_scan_ranks_the_faults_first(cli):
    rows = cli("scan press_later.csv --time time --top 3").rows
    for index, column in FAULTS.items():
        (row,) = [row for row in rows if int(row["first_row"]) <= index + 1 <= int(row["last_row"])]
        assert row["reasons"].startswith(column)


def test_service_scores_a_request_as_one_series(cli, model_path):
    rows = pd.read_csv("press_later.csv")[:400].to_dict("records")
    expected = inlier.load(model_path).verdicts(rows, explain=True)
    with TestClient(create_app(str(model_path)), base_url="http://127.0.0.1") as client:
        verdicts = client.post("/predict", json={"rows": rows, "explain": True}).json()["verdicts"]
        short_response = client.post("/predict", json={"rows": rows[:3]})
        assert client.get("/openapi.json").status_code == 200
    assert_allclose([verdict["score"] for verdict in verdicts], expected["score"])
    assert verdicts[223]["reasons"] == expected["reasons"][223] != ""
    assert short_response.status_code == 422
    assert "expected at least 256" in short_response.text


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit press.csv --method subsequence -o model", "needs --time"),
        (f"{FIT} --by force -o model", "does not take --by"),
        (f"{FIT} --tune -o model", "does not take --tune"),
        (f"{FIT} --set window_lengths=2,9 -o model", "from 4 to 600"),
        (f"{EVALUATE} --train-first 10", "Set --train-first"),
        (f"{EVALUATE} --method knn", "evaluated alone"),
        ("scan press.csv --time time --method knn", "uses the method subsequence"),
        ("predict {model} press.csv --fdr 0.1", "--fdr"),
        ("watch {model} press.csv --no-follow", "needs later rows"),
        ("update {model} press.csv", "cannot be updated"),
    ],
)
def test_unsupported_usage_is_named(cli, model_path, command, message):
    assert message in cli(command.format(model=model_path), 2).err
