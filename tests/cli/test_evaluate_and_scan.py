import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import inlier
from inlier.tables import Recipe, evaluate_table

BIOPSIES = "evaluate biopsies.csv --label diagnosis"


def test_detector_ranking_matches_library_metrics(cli):
    line = f"{BIOPSIES} --normal benign --method knn ocsvm --set nu=0.2 --rounds 2 --prevalence 0.01"
    results = json.loads(cli(line + " --json").out)["results"]
    assert [entry["method"] for entry in results] == ["ocsvm", "knn"]
    table = pd.read_csv("biopsies.csv")
    expected = inlier.evaluation.evaluate_detector(
        inlier.OneClassSVM(nu=0.2, scale="standard"),
        table.select_dtypes("number"),
        table["diagnosis"],
        normal="benign",
        repeats=2,
    )
    best = results[0]
    assert (best["eer"], best["far"]) == pytest.approx((expected.rates.eer.mean, expected.rates.far.mean))
    assert best["screening"]["alarms_per_1000"] == pytest.approx(10 * (1 - best["far"]) + 990 * best["frr"])
    text = cli(line).out
    assert text.index("ocsvm") < text.index("knn")
    assert all(part in text for part in (f"{best['eer']:.1%}", "--reject-rate", "alarms per 1,000"))


def test_without_anomalies_the_false_rejections_are_checked(cli):
    (result,) = json.loads(cli("evaluate benign.csv --method knn --reject-rate 0.2 --json").out)["results"]
    assert result["frr"] == pytest.approx(0.2, abs=0.06)
    assert result["far"] is None
    assert "FAR" not in cli("evaluate benign.csv --method knn --rounds 1").out


def test_a_method_that_fails_does_not_stop_the_others(cli):
    table = pd.read_csv("benign.csv")
    table.loc[4, "mean_area"] = np.nan
    table.to_csv("blanks.csv", index=False)
    assert (
        "ocsvm was not measured: blanks.csv, data row 5"
        in cli("evaluate blanks.csv --method auto ocsvm --rounds 1").err
    )
    cli("evaluate blanks.csv --method ocsvm", 2)


def test_subjects_are_evaluated_forward_in_time(cli):
    table = pd.read_csv("wines.csv")
    days = pd.Timestamp("2024-01-10") + pd.to_timedelta(table.groupby("cultivar").cumcount(), "D")
    table.assign(day=days.dt.strftime("%d/%m/%Y")).sample(frac=1, random_state=0).to_csv(
        "dated.csv", index=False
    )
    options = "--by cultivar --train-first 15 --method knn"
    (dated,) = json.loads(cli(f"evaluate dated.csv --order day {options} --json").out)["results"]
    (in_order,) = json.loads(cli(f"evaluate wines.csv {options} --json").out)["results"]
    assert dated["subjects"] == in_order["subjects"]
    assert sorted(dated["subjects"]) == ["A", "B", "C"]
    text = cli(f"evaluate dated.csv --order day {options}").out
    assert all(part in text for part in ("Worst subjects", "(overall)", "2024-01-25 to "))


def test_ambiguous_dates_are_rejected(cli):
    Path("a.csv").write_text("day,x\n01/02/2024,1.5\n02/01/2024,2.5\n03/01/2024,0.5\n")
    assert "day or the month first" in cli("evaluate a.csv --order day", 2).err


@pytest.mark.parametrize("options", ["--method knn", "--edit"])
def test_classifiers_are_evaluated(cli, options):
    (result,) = json.loads(cli(f"{BIOPSIES} {options} --json").out)["results"]
    (kept, alarms), (missed, detected) = result["confusion"]
    assert (kept + alarms, missed + detected) == (357, 212)
    assert result["classes"][1]["recall"] == detected / 212 > 0.85
    assert all(
        part in cli(f"{BIOPSIES} {options}").out
        for part in ("G-mean", "average precision", "log loss", "Confusion", str(detected))
    )


def test_a_date_column_orders_a_shuffled_log(cli):
    steps = np.random.default_rng(0).normal(size=(400, 4))
    log = pd.DataFrame(lfilter([1], [1, -0.9], steps, axis=0), columns=list("abcd"))
    log["at"] = pd.date_range("2024-01-01", periods=400, freq="h")
    log.to_csv("ordered.csv", index=False)
    log.sample(frac=1, random_state=0).to_csv("shuffled.csv", index=False)
    for options, words in ("--rounds 2", "contiguous blocks"), ("--train-first 240", "2024-01-11 to "):
        ordered, shuffled = (cli(f"evaluate {f}.csv --method knn {options}") for f in ("ordered", "shuffled"))
        assert ordered.out == shuffled.out and words in shuffled.out
        assert "'at' gives the rows' order" in shuffled.err
    assert "alarm_list" in json.loads(cli("evaluate ordered.csv --time at --json").out)
    assert "contiguous blocks" in cli("evaluate shuffled.csv --time at --method knn --rounds 1").out


@pytest.mark.parametrize(("column", "option"), [("patient_id", ""), ("ward", "--group ward")])
def test_a_repeating_id_or_a_named_column_gives_the_groups(cli, column, option):
    table = pd.read_csv("biopsies.csv").drop(columns="id")
    table.insert(0, column, [f"P{row % 150:03}" for row in range(len(table))])
    table.to_csv("visits.csv", index=False)
    assert "150 groups" in cli(f"evaluate visits.csv --label diagnosis --method knn {option}").out


@pytest.mark.parametrize("method", ["auto", "knn"])
def test_category_only_in_test_rows_is_unseen(method):
    table = {"x": np.random.default_rng(0).normal(size=200), "colour": ["red", "blue"] * 99 + ["red", "pink"]}
    recipe = Recipe(method=method)
    (trial,) = evaluate_table(table, recipes=[recipe], train_first=150).results[method].trials
    model = inlier.tables.fit_table({name: cells[:150] for name, cells in table.items()}, recipe=recipe)
    expected = model.score_samples({name: cells[150:] for name, cells in table.items()})
    np.testing.assert_allclose(trial.scores, expected)
    assert not trial.accepted[-1]


def test_labeled_anomalies_are_used_and_their_gain_is_reported(cli):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(240, 12)), columns=list("abcdefghijkl"))
    table["state"] = np.where(np.arange(240) % 6, "ok", "fault")
    table["a"] += 2.5 * (table["state"] == "fault")
    table.to_csv("faults.csv", index=False)
    line = "evaluate faults.csv --label state --normal ok --rounds 2"
    (result,) = json.loads(cli(f"{line} --json").out)["results"]
    roc_aucs = {entry["known_anomalies"]: entry["roc_auc"] for entry in result["by_known_anomalies"]}
    assert list(roc_aucs) == [0, 1, 3, 10, 20] and result["roc_auc"] == roc_aucs[20] > roc_aucs[0] + 0.05
    text = cli(f"{line} --method auto knn").out
    assert all(
        part in text for part in ("all (20)", "auto: Learned", "20 of the 40 anomalies", "knn: Learned")
    )


def test_label_leakage_is_reported(cli):
    table = pd.read_csv("biopsies.csv")
    table.assign(doses=3 * (table["diagnosis"] == "malignant")).to_csv("leak.csv", index=False)
    assert "'doses' is set only" in cli("evaluate leak.csv --label diagnosis --method knn").err
    assert "set only" not in cli(f"{BIOPSIES} --method knn").err


@pytest.mark.parametrize("options", ["", "--normal benign"])
def test_unit_change_after_training_rows_is_reported(cli, options):
    table = pd.read_csv("biopsies.csv").sample(frac=1, random_state=0).reset_index(drop=True)
    line = f"evaluate later.csv --label diagnosis {options} --method knn --train-first 150"
    table.to_csv("later.csv", index=False)
    assert "In the tested rows" not in cli(line).err
    table.loc[300:, "mean_area"] /= 100
    table.to_csv("later.csv", index=False)
    assert "In the tested rows: Column 'mean_area'" in cli(line).err


def test_splits_are_invariant_to_column_order_and_category_case():
    rng = np.random.default_rng(0)
    table = {"x": rng.normal(size=60), "site": rng.choice(["east", "west"], 60).tolist()}
    respelled = {"site": [site.upper() for site in table["site"][:5]] + table["site"][5:], "x": table["x"]}
    one, other = (
        evaluate_table(t, recipes=[Recipe(method="knn")]).results["knn"] for t in (table, respelled)
    )
    assert [list(trial.rows) for trial in one.trials] == [list(trial.rows) for trial in other.trials]
    assert one.rates.frr == other.rates.frr


def test_tune_option_enables_tuning(cli):
    summary = json.loads(
        cli("evaluate new.csv --label diagnosis --normal benign --method knn --tune --rounds 1 --json").out
    )
    assert summary["results"][0]["roc_auc"] > 0.8


def test_scan_ranks_rows_and_keeps_their_columns(cli):
    table = pd.read_csv("benign.csv", dtype=str).iloc[:, :6].rename(columns={"mean_texture": "score"})
    table.loc[17, "mean_area"] = "9000.50"
    table.to_csv("data.csv", index=False)
    result = cli("scan data.csv --top 5 --explain")
    first = result.rows[0]
    assert len(result.rows) == 5
    assert (first["id"], first["mean_area"], first["score.1"]) == (
        table["id"][17],
        "9000.50",
        table["score"][17],
    )
    assert first["reasons"].startswith("mean_area = 9000.5 (normal")
    assert first["id"] not in first["nearest"]
    expected = inlier.scan(table.drop(columns="id").astype(float))
    assert cli("scan data.csv").column("score", float) == sorted(expected.scores)


@pytest.mark.parametrize(
    "line",
    [
        "scan new.csv --top 3",
        f"{BIOPSIES} --normal benign --rounds 1",
        f"{BIOPSIES} --method knn",
        "evaluate wines.csv --by cultivar --method knn --rounds 1",
    ],
)
def test_reports_are_written(cli, line):
    cli(f"{line} --report page.html")
    assert line.split()[1] in Path("page.html").read_text(encoding="utf-8")
