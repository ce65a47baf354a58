"""Commands on time-ordered, grouped, incomplete and simultaneous rows."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter


def get_summary(cli, model="m"):
    return json.loads(cli(f"info {model} --json").out)


def compute_rejection_rate(run):
    return np.mean(np.array(run.column("prediction")) == "anomaly")


def test_fit_names_drifting_column(cli):
    messages = cli("fit pump.csv --ignore time -o m").err
    assert "drift in 'bearing'. " in messages
    assert "--time" in messages
    assert get_summary(cli)["reject_rate_interval"][1] > 0.25
    assert "drift" not in cli("fit pump.csv --ignore time --ignore bearing -o m").err
    assert "drift" not in cli("fit benign.csv -o m").err


def test_predict_reports_drift_with_row_numbers_across_files(cli):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(1200, 6))).add_prefix("x")
    table[:600].to_csv("train.csv", index=False)
    Path("parts").mkdir()
    table[600:900].to_csv("parts/1.csv", index=False)
    for name in "parts/2.csv", "parts/3.csv":
        (table[900:] + 3).to_csv(name, index=False)
    cli("fit train.csv -o m")
    assert "Drift" not in cli("predict m parts/1.csv").err
    messages = cli("predict m parts").err
    assert "Drift: rows 301 to 600 " in messages
    assert messages.count("Drift") == 1


def test_date_column_sorts_shuffled_training_rows(cli):
    rng = np.random.default_rng(0)
    log = pd.DataFrame(lfilter([1], [1, -0.9], rng.normal(size=(4000, 8)), axis=0)).add_prefix("s")
    log.insert(0, "when", pd.date_range("2024-01-13", periods=4000, freq="h").strftime("%d/%m/%Y %H:%M"))
    log[:1000].to_csv("ordered.csv", index=False)
    log[:1000].sample(frac=1, random_state=0).to_csv("shuffled.csv", index=False)
    log[1000:].to_csv("later.csv", index=False)
    assert "in the order of 'when'" in cli("fit shuffled.csv -o m --method knn").err
    cli("fit ordered.csv -o twin --method knn")
    verdicts = cli("predict m later.csv")
    assert verdicts.column("prediction") == cli("predict twin later.csv").column("prediction")
    assert compute_rejection_rate(verdicts) < get_summary(cli)["reject_rate_interval"][1] < 0.2
    for times in (45_000.5, "", "soon"):  # the date role was inferred, so the column is optional
        log[1000:1020].assign(when=times).to_csv("more.csv", index=False)
        assert "Added 20 rows" in cli("update twin more.csv -o other").err


@pytest.mark.parametrize(("column", "option"), [("patient_id", ""), ("ward", "--group ward")])
def test_visits_of_one_patient_are_held_out_together(cli, column, option):
    rng = np.random.default_rng(0)
    visits = rng.normal(size=(1100, 8)).repeat(4, axis=0) + rng.normal(0, 0.4, (4400, 8))
    table = pd.DataFrame(visits).add_prefix("x").assign(**{column: [f"P{n // 4}" for n in range(4400)]})
    table[:600].sample(frac=1, random_state=0).to_csv("known.csv", index=False)
    table[600:].to_csv("others.csv", index=False)
    assert f"share '{column}' are a group" in cli(f"fit known.csv -o m --method knn {option}").err
    assert 0.02 < compute_rejection_rate(cli("predict m others.csv")) < 0.09


def test_low_cardinality_column_is_not_a_group(cli):
    pd.read_csv("benign.csv").assign(machine_id=np.arange(250) % 3 + 1001).to_csv("three.csv", index=False)
    cli("fit three.csv -o m --method knn")
    assert get_summary(cli)["grouped_by"] is None


def test_rounded_copies_do_not_tighten_the_threshold(cli):
    table = pd.read_csv("benign.csv").drop(columns="id")
    table[::2].to_csv("half.csv", index=False)
    table[::2].to_csv("again.csv", index=False, float_format="%.3g")
    table[1::2].to_csv("held.csv", index=False)
    cli("fit half.csv -o m")
    before = compute_rejection_rate(cli("predict m held.csv"))
    assert "near" in cli("update m again.csv").err
    assert compute_rejection_rate(cli("predict m held.csv")) == pytest.approx(before, abs=0.04)


def test_rows_with_missing_values_are_not_accepted(cli):
    table = pd.read_csv("new.csv").drop(columns="diagnosis")[:6]
    table.iloc[:, 2:] = np.nan
    table.iloc[0, 1] = np.nan
    table.to_csv("blank.csv", index=False)
    reasons = ["every value is missing"] + ["29 of 30 values are missing"] * 5
    cli("fit benign.csv -o m")
    verdicts = cli("predict m blank.csv --explain")
    assert (compute_rejection_rate(verdicts), verdicts.column("reasons")) == (1, reasons)
    assert min(verdicts.column("score", float)) > -1e6
    cli("fit biopsies.csv -o m --label diagnosis --min-recall 0.98")
    verdicts = cli("predict m blank.csv --explain")
    assert (set(verdicts.column("prediction")), verdicts.column("reasons")) == ({"malignant"}, reasons)
    assert "are assigned the class" in verdicts.err


def test_scan_lists_empty_rows_separately(cli):
    table = pd.read_csv("benign.csv")[:100]
    table.iloc[50:60, 1:] = np.nan
    table.iloc[20, 1:4] *= 5
    table.to_csv("outage.csv", index=False)
    ranked = cli("scan outage.csv")
    assert (ranked.column("id")[0], len(ranked.rows)) == (table["id"][20], 90)
    assert f"Not ranked, too many missing values (10): '{table['id'][50]}'" in ranked.err


def test_unit_change_emits_one_warning(cli):
    cli("fit benign.csv -o m")
    assert "Warning" not in cli("predict m confirmed.csv").err
    table = pd.read_csv("benign.csv").assign(mean_area=lambda rows: rows["mean_area"] / 100)
    Path("parts").mkdir()
    for name in ("a", "b"):
        table.to_csv(f"parts/{name}.csv", index=False)
    assert cli("predict m parts").err.count("Warning: Column 'mean_area'") == 1
    assert "Warning: Column 'mean_area'" in cli("update m parts/a.csv").err
