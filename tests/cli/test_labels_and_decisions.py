"""Known anomalies, false discovery rate control, and classifier thresholds and explanations."""

import json

import numpy as np
import pandas as pd
import pytest

import inlier
from inlier.calibration.discoveries import flag_discoveries


def make_readings(row_count, seed, shift=0):
    rows = np.random.default_rng(seed).normal(size=(row_count, 6))
    rows[:, :2] += shift
    return (
        pd.DataFrame(rows)
        .add_prefix("x")
        .assign(id=[f"{'NF'[bool(shift)]}{seed}x{n}" for n in range(row_count)])
    )


def test_known_anomalies_improve_detection_and_appear_in_explanations(cli):
    normal = make_readings(400, 0).assign(state="ok")
    faults = make_readings(8, 1, 2.2).assign(state="fault")
    pd.concat([normal, faults]).to_csv("all.csv", index=False)
    normal.to_csv("normal.csv", index=False)
    faults.to_csv("faults.csv", index=False)
    make_readings(300, 2, 2.2).to_csv("later.csv", index=False)
    cli("fit normal.csv -o m --label state --normal ok")
    before = cli("predict m later.csv").column("prediction").count("anomaly")
    normal.assign(state="fine").to_csv("respelled.csv", index=False)
    assert "most rows look normal" in cli("update m respelled.csv", 2).err
    make_readings(3, 3, 9).assign(state="fault").to_csv("plain.csv", index=False)
    assert "3 as known anomalies" in cli("update m plain.csv -o other").err
    assert "8 as known anomalies" in cli("update m faults.csv --anomalies").err
    predictions = cli("predict m later.csv --explain")
    assert predictions.column("prediction").count("anomaly") > 1.3 * before
    assert sum(reason.startswith("like known anomaly F1x") for reason in predictions.column("reasons")) > 50
    assert "learned as known anomalies" in cli("fit all.csv -o twin --label state --normal ok").err
    assert cli("predict twin later.csv").column("score") == predictions.column("score")


def test_accept_rate_holds_on_held_out_anomalies(cli):
    pd.concat(
        [make_readings(400, 0).assign(state="ok"), make_readings(200, 1, 2).assign(state="fault")]
    ).to_csv("all.csv", index=False)
    cli("fit all.csv -o m --label state --normal ok --accept-rate 0.2")
    assert np.mean(inlier.load("m").predict(make_readings(3000, 2, 2)) == 1) == pytest.approx(0.2, abs=0.06)


def test_fdr_matches_benjamini_hochberg(cli):
    make_readings(2000, 0).to_csv("normal.csv", index=False)
    pd.concat([make_readings(900, 1), make_readings(100, 2, 4)]).to_csv("batch.csv", index=False)
    cli("fit normal.csv -o m --method knn")
    predictions = cli("predict m batch.csv --fdr 0.1 --explain")
    flags = np.array(predictions.column("prediction")) == "anomaly"
    assert (
        flags.tolist() == flag_discoveries(cli("predict m batch.csv").column("p_value", float), 0.1).tolist()
    )
    assert flags[900:].sum() > 80
    assert list(map(bool, predictions.column("reasons"))) == flags.tolist()
    assert (
        "cannot be combined with --reject-rate"
        in cli("predict m batch.csv --fdr 0.1 --reject-rate 0.1", 2).err
    )


@pytest.mark.parametrize("option", ["--min-recall 0.99", "--miss-cost 30", "--prevalence 0.01"])
def test_classifier_threshold_changes_without_refitting(cli, option):
    cli("fit biopsies.csv -o plain --label diagnosis")
    cli(f"fit biopsies.csv -o asked --label diagnosis {option}")
    adjusted = cli(f"predict plain biopsies.csv {option}")
    assert adjusted.out == cli("predict asked biopsies.csv").out
    assert adjusted.column("prediction") != cli("predict plain biopsies.csv").column("prediction")


def test_a_classifier_gives_reasons_and_cases_for_the_rare_class(cli):
    pd.concat([make_readings(300, 0).assign(ill=0), make_readings(40, 1, 3).assign(ill=1)]).to_csv(
        "cases.csv", index=False
    )
    pd.concat([make_readings(2, 2).assign(x0=-1, x1=-1), make_readings(1, 3).assign(x0=3.5, x1=3.5)]).to_csv(
        "three.csv", index=False
    )
    cli("fit cases.csv -o m --label ill")
    predictions = cli("predict m three.csv --explain")
    assert "3 rows: 2 of class '0' (66.7%), 1 of class '1' (33.3%)" in predictions.err
    healthy, _, positive_rows = predictions.rows
    assert not healthy["reasons"]
    assert {reason[:8] for reason in positive_rows["reasons"].split("; ")[:2]} == {"x0 = 3.5", "x1 = 3.5"}
    assert all(
        case.startswith("F1x") and case.endswith(" (1)") for case in positive_rows["nearest"].split("; ")
    )


def test_info_reports_distinct_model_ids(cli):
    def get_identity(line):
        cli(line)
        summary = json.loads(cli("info m --json").out)
        assert summary["fitted_at"]
        return summary["id"], summary["training_digest"]

    first = get_identity("fit benign.csv -o m")
    repeated = get_identity("fit benign.csv -o m")
    stricter = get_identity("fit benign.csv -o m --reject-rate 0.1")
    more = get_identity("update m confirmed.csv")
    assert first == repeated
    assert (stricter[0] != first[0], stricter[1]) == (True, first[1])
    assert not set(more) & set(stricter)
