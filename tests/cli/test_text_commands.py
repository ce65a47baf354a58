"""Text columns on the command line."""

import html
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from synthetic_texts import make_advertisements, make_notes

import inlier

NOTES = make_notes(100)
INJECTED = f"{NOTES[0]} <b>xq9#zz</b>"


@pytest.fixture
def cli(cli):
    frame = pd.DataFrame(
        {
            "ticket": [f"T{index:03}" for index in range(110)],
            "body": NOTES + make_advertisements(10),
            "load": np.random.default_rng(0).normal(50, 2, 110).round(1),
            "kind": ["note"] * 100 + ["spam"] * 10,
        }
    )
    frame[:100][["ticket", "body"]].to_csv("notes.csv", index=False)
    frame[:100][["body", "load"]].to_csv("mixed.csv", index=False)
    frame[["body", "kind"]].sample(frac=1, random_state=0).to_csv("labeled.csv", index=False)
    bodies = [NOTES[1], INJECTED, NOTES[1], make_advertisements(1, seed=1)[0]]
    pd.DataFrame({"body": bodies, "load": [50, 50, 90, 50]}).to_csv("queries.csv", index=False)
    return cli


def get_roles(cli):
    return json.loads(cli("info model.inlier --json").out)["columns"]


def test_text_alone_is_used_by_default_and_updated(cli):
    cli("fit notes.csv -o model.inlier")
    assert get_roles(cli) == {"ticket": "id", "body": "text feature"}
    result = cli("predict model.inlier queries.csv --explain")
    assert result.column("prediction") == ["normal", "anomaly", "normal", "anomaly"]
    assert result.column("reasons")[1].startswith('body has the unusual text "')
    assert "<b>xq9#zz</b>" in result.column("reasons")[1]
    pd.DataFrame({"body": make_advertisements(60, seed=2)}).to_csv("confirmed.csv", index=False)
    assert "Rows: 160 normal" in cli("update model.inlier confirmed.csv").err
    assert cli("predict model.inlier queries.csv").column("prediction")[1::2] == ["anomaly", "normal"]
    assert cli("watch model.inlier queries.csv --no-follow").column("prediction")[1] == "anomaly"


@pytest.mark.parametrize("extra_columns", [{}, {"version": 3}])
def test_table_of_one_text_column(cli, extra_columns):
    notes = [*NOTES, "#1 pump, checked", "NA", "12", 'the "new" seal\nleaks']
    pd.DataFrame({"body": notes} | extra_columns).to_csv("single.csv", index=False)
    assert "Rows: 104 normal" in cli("fit single.csv -o model.inlier").err
    assert get_roles(cli)["body"] == "text feature"
    assert len(cli("predict model.inlier single.csv").rows) == 104


def test_text_beside_numbers_is_noted_or_used(cli):
    assert "pass --text COL" in cli("fit mixed.csv -o model.inlier").err
    assert get_roles(cli)["body"] == "text"
    cli("fit mixed.csv -o model.inlier --text body --method knn --reject-rate 0.02")
    reasons = cli("predict model.inlier queries.csv --explain").column("reasons")
    assert [reason.split(" ")[0] for reason in reasons] == ["", "body", "load", "body"]


def test_identifiers_are_not_text(cli):
    pd.read_csv("notes.csv")[["ticket"]].to_csv("tickets.csv", index=False)
    assert "no column to learn from" in cli("fit tickets.csv -o model.inlier", status=2).err


def test_classifier_quotes_the_decisive_text(cli):
    cli("fit labeled.csv -o model.inlier --label kind")
    result = cli("predict model.inlier queries.csv --explain --min-recall 0.8")
    assert result.column("prediction")[::3] == ["note", "spam"]
    assert result.column("reasons")[3].startswith('body has the text "')


def test_open_set_rejects_text_of_no_class(cli):
    cli("fit labeled.csv -o model.inlier --label kind --open-set")
    result = cli("predict model.inlier queries.csv --explain")
    assert result.column("prediction")[:2] == ["note", "unknown"]
    assert result.column("reasons")[1].startswith('body has the unusual text "')


@pytest.mark.parametrize(("options", "metric"), [("--normal note", "roc_auc"), ("", "f1")])
def test_evaluation_and_report(cli, options, metric):
    result = cli(f"evaluate labeled.csv --label kind {options} --rounds 1 --json --report report.html")
    assert json.loads(result.out)["results"][0][metric] > 0.9
    assert not options or 'body has the unusual text "' in html.unescape(Path("report.html").read_text())


def test_scan_ranks_and_explains_held_out_text(cli):
    pd.DataFrame({"body": [*NOTES[1:], INJECTED]}).to_csv("all.csv", index=False)
    (row,) = cli("scan all.csv --top 1 --explain --report report.html").rows
    assert row["row"] == "100"
    assert "xq9#zz" in row["reasons"]
    assert NOTES[0][:12] not in row["reasons"]
    assert "<b>xq9" not in Path("report.html").read_text()


def test_python_model_scores_files(cli):
    frame = pd.read_csv("mixed.csv")
    detector = inlier.TextDetector().fit(frame)
    inlier.save(detector, "model.inlier")
    scores = cli("predict model.inlier queries.csv --explain").column("score", float)
    assert scores == pytest.approx(detector.score_samples(pd.read_csv("queries.csv")))
    assert get_roles(cli) == {"body": "text feature", "load": "number"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("mixed.csv --encoder some/model", "Name one with --text COL"),
        ("notes.csv --device cuda", "requires --encoder"),
        ("mixed.csv --text body --by load", "cannot be combined with --by or --time"),
        ("mixed.csv --text body --ignore body", "both --ignore and --text"),
        ("mixed.csv --text bdy", "'body'"),
        ("notes.csv --tune", "--tune is not supported with a text column"),
        ("labeled.csv --label kind --method knn", "requires --method auto"),
    ],
)
def test_invalid_options_are_refused(cli, options, message):
    assert message in cli(f"fit {options} -o model.inlier", status=2).err


def test_missing_extra_gives_the_install_command(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    result = cli("fit notes.csv -o model.inlier --encoder some/model", status=2)
    assert "pip install '.[pretrained]'" in result.err
