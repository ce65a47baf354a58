"""Running the command displayed in a report reproduces the report's metrics."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import inlier
from inlier.evaluation.summaries import format_per_1000
from inlier.report.controls import format_percent

LABEL = 'the "state" <u>'


def make_labeled_table(n_samples=150, shift=1.5):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(n_samples, 4)), columns=list("abcd"))
    table[LABEL] = np.where(np.arange(n_samples) % 5, "-ok", "bad")
    table.loc[table[LABEL] == "bad", ["a", "b"]] += shift
    return table


def run_fit_command(run_cli, report_page):
    command = report_page.copy_command("To train")
    run_cli(command)
    return inlier.load(next(Path().glob("*.inlier"))).estimator


def run_evaluate_command(run_cli, report_page):
    (result,) = json.loads(run_cli(report_page.copy_command("To measure"), "--json"))["results"]
    screening = result["screening"]
    readouts = report_page.get_readouts()
    assert [readouts[f"{name} per 1,000"] for name in ("Alarms", "False alarms", "Missed")] == [
        format_per_1000(screening[f"{name}_per_1000"]) for name in ("alarms", "false_alarms", "missed")
    ]
    assert readouts["Alarms that are true"] == format_percent(screening["precision"])
    return result


def get_displayed_means(row):
    return [row[name].split(" ±")[0] for name in ("FRR", "FAR", "EER", "Balanced loss")]


def format_rates(result):
    return [f"{result[name]:.1%}" for name in ("frr", "far", "eer", "balanced_loss")]


def check_detector(run_cli, report_page):
    result = run_evaluate_command(run_cli, report_page)
    assert list(report_page.get_readouts().values())[:2] == format_rates(result)[:2]
    assert f"rejected {result['frr']:.1%} of" in report_page.get_visible_texts(".summary")[0]
    name = result["method"]
    assert get_displayed_means(
        next(row for row in report_page.read_table("Results") if row["Method"] == name)
    ) == format_rates(result)
    return result


def test_commands_reproduce_detectors_with_parameters_and_intrinsic_boundary(run_cli, create_report):
    table = make_labeled_table()
    table.loc[3, "d"] = -999
    options = "--normal=-ok --method ocsvm,svdd --set nu=0.3 --set gamma=0.1 --reject-rate own --ignore d,c"
    report_page = create_report(
        "evaluate", table, f"{options} --missing=-999 --header --rounds 2", "--label", LABEL
    )
    initial_result = check_detector(run_cli, report_page)
    assert initial_result["frr"] > 0.15 and run_fit_command(run_cli, report_page).reject_rate is None
    report_page.move_slider("End", "PageDown", "PageDown")
    report_page.page.locator(".screening input:visible").fill("0.7")
    second_method = report_page.get_visible_texts("nav button")[1]
    report_page.select_tab(second_method)
    result = check_detector(run_cli, report_page)
    model = run_fit_command(run_cli, report_page)
    assert result["method"] == second_method and result["screening"]["prevalence"] == 0.007
    assert (type(model).__name__, model.nu, model.gamma, model.n_features_in_) == (
        inlier.methods.find(second_method, "detector").estimator,
        0.3,
        0.1,
        2,
    )
    assert report_page.get_visible_texts(".value") == [f"{100 * model.reject_rate:g}%"]


def test_commands_reproduce_known_anomaly_results(run_cli, create_report):
    report_page = create_report(
        "evaluate", make_labeled_table(), "--normal=-ok --rounds 2 --set reject_rate=0.1", "--label", LABEL
    )
    report_page.move_slider("PageDown", "PageDown", "PageDown")
    expected = check_detector(run_cli, report_page)["by_known_anomalies"]
    assert list(map(get_displayed_means, report_page.read_table("Effect of labeled anomalies"))) == list(
        map(format_rates, expected)
    )
    assert any(
        row["Why"].startswith("like known anomaly") for row in report_page.read_table("Most anomalous rows")
    )
    assert (
        report_page.get_visible_texts(".value")
        == [f"{100 * run_fit_command(run_cli, report_page).reject_rate:g}%"]
        != ["10%"]
    )


def test_every_output_states_the_labeled_anomaly_count(run_cli, create_report):
    report_page = create_report(
        "evaluate", make_labeled_table(), "--normal=-ok --rounds 2 --method auto knn", "--label", LABEL
    )
    expected = {"auto": 15, "knn": 0}  # one of two folds of the 30 anomalies
    for rows in report_page.read_table("Results"), report_page.download_csv("Results"):
        assert {row["Method"]: int(row["Anomalies learned"]) for row in rows} == expected
    report_page.select_tab("auto")
    assert "learned from 15 labeled anomalies" in report_page.get_visible_texts(".summary")[0]
    rows = report_page.download_csv("Effect of labeled anomalies")
    assert [int(row["Anomalies learned"]) for row in rows] == [0, 1, 3, 10, 15]
    (path,) = Path().glob("*.csv")
    arguments = ["evaluate", f"./{path}", "--label", LABEL, "--normal=-ok", "--rounds=2", "--method=auto,knn"]
    results = json.loads(run_cli(arguments, "--json"))["results"]
    assert {result["method"]: result["known_anomalies"] for result in results} == expected
    header, *lines = run_cli(arguments).split("\n\n")[1].splitlines()
    assert header.endswith("anomalies learned")
    assert {line.split()[0]: int(line.split()[-1]) for line in lines[:2]} == expected
    assert lines[-1].startswith("auto learned from 15 labeled anomalies; with none, its ROC AUC is")


def test_classifier_precision_follows_the_prevalence(run_cli, create_report):
    report_page = create_report(
        "evaluate", make_labeled_table(), "--method knn --prevalence 0.01", "--label", LABEL
    )
    true_negatives, false_positives, false_negatives, true_positives = report_page.get_counts()
    recall = true_positives / (true_positives + false_negatives)
    false_positive_rate = false_positives / (false_positives + true_negatives)
    prevalence_input = report_page.page.locator(".screening input:visible")
    for text in "1", "0.001":
        prevalence_input.fill(text)
        prevalence = float(text) / 100
        precision = prevalence * recall / (prevalence * recall + (1 - prevalence) * false_positive_rate)
        expected = f"At a prevalence of {text}%, its precision for bad is {format_percent(precision)}."
        assert report_page.page.locator(".summary").inner_text().endswith(expected)
        missed = float(report_page.get_readouts()["Missed per 1,000"])
        assert missed == pytest.approx(1000 * prevalence * (1 - recall), rel=0.05) and missed > 0
    for title in "Results", "Classes":
        assert "the table's own prevalence of bad, 20.0%" in report_page.get_card(title).inner_text()
    assert {row["Tested prevalence"] for row in report_page.download_csv("Classes")} == {0.2}
    output = run_cli(report_page.copy_command("To measure"))
    assert (
        output.index("At a prevalence of 0.001%")
        < output.index("own prevalence of 20.0%")
        < output.index("F1")
    )
    assert f" {report_page.get_readouts()['Missed per 1,000']}\n" in output
    prevalence_input.fill("140")
    assert "precision" not in report_page.page.locator(".summary").inner_text()
    assert "--prevalence" not in report_page.copy_command("To measure")


@pytest.mark.parametrize(
    ("n_subjects", "rows_per_subject", "options", "expected_protocol"),
    [
        (4, 30, "--method knn --order visit --train-first 20", "other subjects"),
        (18, 8, "--rounds 1", "left out"),
    ],
    ids=["per-subject", "cohort"],
)
def test_commands_reproduce_subject_results(
    run_cli, create_report, n_subjects, rows_per_subject, options, expected_protocol
):
    rng = np.random.default_rng(0)
    subject_ids = np.arange(n_subjects).repeat(rows_per_subject)
    table = pd.DataFrame(
        rng.normal(size=(len(subject_ids), 5)) + 1.5 * rng.normal(size=(n_subjects, 5))[subject_ids]
    )
    table = table.add_prefix("x").assign(
        user=[f"u{n}" for n in subject_ids], visit=rng.normal(size=len(subject_ids))
    )
    report_page = create_report("evaluate", table, f"--by user {options}")
    report_page.move_slider("PageUp", "PageUp")
    result = check_detector(run_cli, report_page)
    rows = report_page.read_table("Subjects")
    assert expected_protocol in result["protocol"]
    assert {row["Subject"]: get_displayed_means(row) for row in rows} == {
        subject: format_rates(subject_rates) for subject, subject_rates in result["subjects"].items()
    }
    losses = [result["subjects"][row["Subject"]]["balanced_loss"] for row in rows]
    assert (np.diff(losses) < 1e-3).all() and losses[0] > losses[-1]
    assert result["subjects"][result["worst_subjects"][0]]["balanced_loss"] == max(losses)
    assert run_fit_command(run_cli, report_page).n_features_in_ == (5 if "--order" in options else 6)


def test_commands_reproduce_classifier_results(run_cli, create_report):
    report_page = create_report(
        "evaluate", make_labeled_table(), "--method auto knn --set pos_label=-ok", "--label", LABEL
    )
    outcomes = set()
    for method, keys in ("auto", ()), ("auto", ("End", "ArrowLeft", "ArrowLeft")), ("knn", ()):
        report_page.select_tab(method)
        report_page.move_slider(*keys)
        result = run_evaluate_command(run_cli, report_page)
        model = run_fit_command(run_cli, report_page)
        matrix = [[int(row["-ok"]), int(row["bad"])] for row in report_page.read_table("Confusion matrix")]
        assert matrix == result["confusion"]
        order = 1 if result["pos_label"] == "bad" else -1
        assert report_page.get_counts() == list(np.ravel(matrix)[::order])
        assert len(report_page.read_table("Surest mistakes")) == min(25, matrix[0][1] + matrix[1][0])
        row = next(row for row in report_page.read_table("Results") if row["Method"] == method)
        assert [row["F1"][:5], row["Log loss"][:5]] == [f"{result[key]:.3f}" for key in ("f1", "log_loss")]
        outcomes.add((getattr(model, "pos_label", None), getattr(model, "min_recall", None), str(matrix)))
    assert {outcome[:2] for outcome in outcomes} == {("-ok", None), ("-ok", 0.99), (None, None)}
    assert (
        len({outcome[2] for outcome in outcomes}) == 3 and report_page.page.locator("#slider").is_disabled()
    )


def test_command_reproduces_scan(run_cli, create_report):
    report_page = create_report(
        "scan", make_labeled_table(400), "--method knn --set n_neighbors=2 --reject-rate 0.25", "--id", LABEL
    )
    for keys in (), ("PageUp",):
        report_page.move_slider(*keys)
        rows = csv.DictReader(io.StringIO(run_cli(report_page.copy_command("To flag"))))
        scores = [f"{float(row['score']):.5g}" for row in rows if row["prediction"] == "anomaly"]
        listed_scores = [
            record["Score"]
            for record in report_page.read_table("Most anomalous rows")
            if record["Verdict"] == "Flagged"
        ]
        assert listed_scores == scores and report_page.get_counts() == [400 - len(scores), len(scores)]
    assert len(scores) > 100
