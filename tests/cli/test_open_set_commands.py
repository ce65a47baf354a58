"""`--open-set` in fit, predict and evaluate."""

import json

import numpy as np
import pandas as pd
import pytest

import inlier

FIT_COMMAND = "fit parts.csv --label kind --open-set -o parts.inlier"


@pytest.fixture
def table(cli):
    """Write parts.csv, of classes 0 to 2, and new.csv, whose last row belongs to none."""
    rng = np.random.default_rng(0)
    labels = rng.permutation(90) % 3
    table = pd.DataFrame(8 * np.eye(4)[labels] + rng.normal(size=(90, 4)), columns=list("abcd"))
    table.assign(kind=labels).to_csv("parts.csv", index=False)
    pd.DataFrame([[0, 8, 0, 0], [0, 8, 0, 9]], columns=list("abcd")).to_csv("new.csv", index=False)
    return table.assign(kind=labels)


def test_fit_and_predict(cli, table):
    assert "Predicted as other: 2.0%" in cli(f"{FIT_COMMAND} --reject-rate 2% --set unknown_label=other").err
    result = cli("predict parts.inlier new.csv --explain")
    assert result.column("prediction") == ["1", "other"]
    assert result.column("p_value", float)[1] < 0.02
    assert result.column("reasons")[1].startswith("d = 9 (normal")
    assert cli("predict parts.inlier parts.csv --reject-rate 0.9").column("prediction").count("other") > 9


def test_model_fitted_in_python_scores_files(cli, table):
    inlier.save(inlier.OpenSetClassifier().fit(table[list("abcd")], table["kind"]), "python.inlier")
    result = cli("predict python.inlier new.csv")
    assert result.column("prediction") == ["1", "unknown"]
    assert "Warning" not in result.err


def test_evaluate_reports_both_rejection_rates(cli, table):
    table.assign(site=["north", "south"] * 45).to_csv("sites.csv", index=False)
    (result,) = json.loads(cli("evaluate sites.csv --label kind --open-set --method knn --json").out)[
        "results"
    ]
    assert result["open_set"]["unknown_recall"] > 0.9
    assert result["open_set"]["false_rejection_rate"] < 0.15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--normal 0", "--open-set is for a classifier"),
        ("--min-recall 0.9", "cannot guarantee --min-recall"),
        ("--edit", "cannot be combined with --edit"),
        ("--reject-rate own", "no intrinsic boundary"),
        ("--set unknown_label=2", "also a class"),
    ],
)
def test_conflicting_option_is_refused(cli, table, options, message):
    assert message in cli(f"{FIT_COMMAND} {options}", status=2).err
