import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import inlier
from inlier import methods
from inlier._io import sources


def read_numbers(name):
    return pd.read_csv(name).select_dtypes("number")


def make_machine_table(row_count=120, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "id": [f"{i:03d}" for i in range(row_count)],
            "day": pd.date_range("2024-01-01", periods=row_count).strftime("%Y-%m-%d"),
            "shift": rng.choice(["early", "late"], row_count),
            "heat": rng.normal(60, 2, row_count).round(2),
            "load": rng.normal(1000, 50, row_count).round(1),
        }
    )


def test_predictions_match_the_estimator(cli):
    fitted = cli("fit benign.csv -o m")
    assert fitted.out == ""
    assert "90% interval" in fitted.err
    result = cli("predict m new.csv")
    detector = inlier.AutoDetector().fit(read_numbers("benign.csv"))
    new = pd.read_csv("new.csv")
    assert list(result.rows[0]) == ["id", "prediction", "score", "p_value"]
    assert result.column("id") == new["id"].tolist()
    assert result.column("score", float) == detector.score_samples(read_numbers("new.csv")).tolist()
    assert result.column("p_value", float) == detector.p_values(read_numbers("new.csv")).tolist()
    assert (
        np.mean((np.array(result.column("prediction")) == "normal") == (new["diagnosis"] == "benign")) > 0.85
    )


@pytest.mark.parametrize("method", methods.with_role("detector"))
def test_every_detector_is_scaled_saved_and_explained(cli, method):
    train = make_machine_table(45)
    train.to_csv("train.csv", index=False)
    Path("test.csv").write_text("shift,heat,load\nearly,60,1000\nearly,95,1000\n")
    cli(f"fit train.csv -o m --method {method}")
    normal_row, overheated_row = cli("predict m test.csv --explain").rows
    assert (normal_row["prediction"], overheated_row["prediction"]) == ("normal", "anomaly")
    assert overheated_row["reasons"].startswith("heat = 95 (normal 5")
    assert ("nearest" in overheated_row) == methods.find(method, "detector").updates
    assert json.loads(cli("info m --json").out)["method"] == method


def test_the_loaded_model_scores_a_frame_as_the_command_does(cli):
    make_machine_table().to_csv("train.csv", index=False)
    test = make_machine_table(30, seed=1)
    test.loc[3, "heat"] = np.nan
    test.loc[4, "shift"] = "night"
    test.loc[5, "shift"] = None
    test.to_csv("test.csv", index=False)
    cli("fit train.csv -o m")
    result = cli("predict m test.csv --explain")
    model = inlier.load("m")
    frame = test[test.columns[::-1]].rename(columns=str.upper)
    assert model.score_samples(frame).tolist() == result.column("score", float)
    assert model.p_values(frame).tolist() == result.column("p_value", float)
    assert (model.predict(frame) == 1).tolist() == [word == "normal" for word in result.column("prediction")]
    assert model.verdicts(frame, explain=True)["reasons"].tolist() == result.column("reasons")
    assert model.explain(frame).shape == (30, 3)
    assert result.column("id")[7] == "007"
    assert result.rows[4]["reasons"].startswith("shift = night (not seen as normal)")


def test_fit_reports_column_roles(cli):
    make_machine_table().to_csv("train.csv")
    lines = [" ".join(line.split()) for line in cli("fit train.csv -o m").err.splitlines()]
    for line in [
        "numbers heat, load",
        "categories shift ('early', 'late')",
        "row id id",
        "left out, dates day",
    ]:
        assert line in lines
    assert "left out, ids column1" in lines


def test_fit_suggests_omitted_options(cli):
    table = (
        make_machine_table()
        .rename(columns={"shift": "machine"})
        .assign(survived=lambda t: (t["heat"] > 61) * 1)
    )
    table.to_csv("train.csv", index=False)
    notes = cli("fit train.csv -o m").err
    assert "pass --by 'machine'" in notes
    assert "'survived', has two values" in notes


def test_columns_match_by_name_or_by_position_without_header(cli):
    table = make_machine_table()
    table.to_csv("train.csv", index=False)
    cli("fit train.csv -o m")
    expected = cli("predict m train.csv").out
    table.assign(extra="x").iloc[:, ::-1].rename(columns=str.title).to_csv(
        "a.csv", index=False, sep=";", decimal=","
    )
    table.to_csv("b.csv", index=False, header=False)
    table.assign(shift=table["shift"].str.upper()).to_parquet("c.parquet")
    table.to_excel("d.xlsx", index=False)
    for name in ["a.csv", "b.csv", "c.parquet", "d.xlsx"]:
        assert cli(f"predict m {name}").out == expected
    table.rename(columns={"heat": "heatt"}).to_csv("e.csv", index=False)
    assert "needs: 'heat'. Did you mean 'heatt'?" in cli("predict m e.csv", 2).err


def test_results_are_invariant_to_blocks_and_partitions(cli, monkeypatch):
    table = make_machine_table().drop(columns="id")
    table.to_csv("all.csv", index=False)
    Path("parts").mkdir()
    Path("parts/_SUCCESS").touch()
    for part in range(12):
        table[10 * part : 10 * part + 10].to_csv(f"parts/part.{part}.csv", index=False)
    cli("fit all.csv -o m")
    single_block_result = cli("predict m all.csv --explain")
    assert single_block_result.column("row", int) == list(range(1, 121))
    assert cli("predict m parts --explain").out == single_block_result.out
    monkeypatch.setattr(sources, "BLOCK_SIZE_BYTES", 1000)
    assert cli("predict m all.csv --explain").out == single_block_result.out


def test_output_files(cli):
    cli("fit benign.csv -o m")
    expected = cli("predict m new.csv").out
    assert cli("predict m new.csv -o out.tsv.gz").out == ""
    assert gzip.decompress(Path("out.tsv.gz").read_bytes()).decode() == expected.replace(",", "\t")
    Path("none.csv").write_text(Path("new.csv").read_text().splitlines()[0])
    assert cli("predict m none.csv").out == "id,prediction,score,p_value\n"


def test_late_error_preserves_existing_output(cli, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK_SIZE_BYTES", 4000)
    cli("fit benign.csv -o m")
    Path("bad.csv").write_text(Path("new.csv").read_text() + "B999" + ",oops" * 31)
    Path("out.csv").write_text("old")
    before = set(Path().iterdir())
    assert "bad.csv, data row 101, column 'mean_radius'" in cli("predict m bad.csv -o out.csv", 2).err
    assert Path("out.csv").read_text() == "old"
    assert set(Path().iterdir()) == before


def test_threshold_changes_without_refitting(cli):
    cli("fit benign.csv -o m")
    cli("fit benign.csv -o strict --reject-rate 30%")
    adjusted = cli("predict m new.csv --reject-rate 0.3")
    assert adjusted.out == cli("predict strict new.csv").out
    assert [p < 0.3 for p in adjusted.column("p_value", float)] == [
        w == "anomaly" for w in adjusted.column("prediction")
    ]


def test_label_and_normal_select_training_rows(cli):
    table = pd.read_csv("biopsies.csv")
    table[table["diagnosis"] == "benign"].drop(columns="diagnosis").to_csv("only.csv", index=False)
    notes = cli("fit biopsies.csv -o a --method knn --label Diagnosis --normal BENIGN").err
    assert "212 rows with a label other than 'BENIGN' left out" in notes
    cli("fit only.csv -o b --method knn")
    assert cli("predict a new.csv").out == cli("predict b new.csv").out


def test_settings_reach_the_estimator(cli):
    cli("fit benign.csv -o m --method OneClassSVM --set nu=0.2 --set scale=robust --reject-rate own")
    assert (
        inlier.load("m").estimator.get_params()
        == inlier.OneClassSVM(nu=0.2, scale="robust", reject_rate=None).get_params()
    )


def test_accept_rate_sets_the_threshold_from_the_anomalies(cli):
    assert (
        "the cost of that"
        in cli("fit biopsies.csv -o m --label diagnosis --normal benign --accept-rate 0.1 --method knn").err
    )
    table = pd.read_csv("biopsies.csv")
    accepted = inlier.load("m").predict(table[table["diagnosis"] == "malignant"]) == 1
    assert accepted.mean() == pytest.approx(0.1, abs=0.01)


def test_fit_reports_contamination_and_auto_excludes_it(cli):
    table = make_machine_table(200)
    table.to_csv("clean.csv", index=False)
    table.loc[range(10, 90, 10), "heat"] = range(200, 208)
    table.to_csv("dirty.csv", index=False)
    assert "contamination" not in cli("fit clean.csv -o m").err
    assert "Possible contamination: about 4% of the rows" in cli("fit dirty.csv -o m").err
    notes = cli("fit dirty.csv -o m --contamination auto").err
    assert "Set aside (8): 010, 020, 030, 040, 050, 060, 070, 080\n" in notes
    assert "Possible contamination" not in notes


def test_contamination_lists_excluded_rows(cli):
    table = make_machine_table(100)
    table.loc[[10, 20, 30], "heat"] = [200, 201, 202]
    table.to_csv("dirty.csv", index=False)
    notes = cli("fit dirty.csv -o m --contamination 0.03").err
    assert "Set aside (3): 010, 020, 030\n  If these rows were normal" in notes
    row = cli("predict m dirty.csv --explain").rows[10]
    assert row["reasons"].startswith("heat = 200 (normal 5")
    assert not {"010", "020", "030"} & set(row["nearest"].split("; "))


def test_tuning_saves_the_best_detector(cli):
    make_machine_table(60).to_csv("train.csv", index=False)
    cli("fit train.csv -o m --method knn --tune")
    tuned = json.loads(cli("info m --json").out)["tuned"]
    assert tuned
    assert tuned.items() <= inlier.load("m").estimator.get_params().items()


@pytest.mark.parametrize(
    "estimator", [inlier.OneClassKNN(), inlier.AutoDetector()], ids=["numbers", "categories"]
)
def test_a_model_saved_from_python_scores_files(cli, estimator):
    table = make_machine_table()
    table.to_csv("data.csv", index=False)
    features = table[["heat", "load"] + ["shift"] * isinstance(estimator, inlier.AutoDetector)]
    inlier.save(estimator.fit(features[:60]), "m")
    assert (
        cli("predict m data.csv --explain").column("score", float)
        == estimator.score_samples(features).tolist()
    )
    assert type(estimator).__name__ in cli("info m").out


def test_user_text_is_escaped(cli):
    table = (
        make_machine_table()
        .assign(id=lambda t: "=" + t["id"])
        .rename(columns={"heat": "@'); DROP --\x1b[2J"})
    )
    table.to_csv("data.csv", index=False)
    assert "\x1b" not in cli("fit data.csv -o m").err
    rows = cli("predict m data.csv --explain --reject-rate 0.5").rows
    assert rows[7]["id"] == "'=007"
    assert not any(cell.startswith(("=", "@")) for row in rows for cell in row.values())


@pytest.mark.parametrize("method", methods.with_role("classifier"))
def test_classifiers_fit_and_predict(cli, method):
    cli(f"fit wines.csv -o m --label cultivar --method {method}")
    result = cli("predict m wine_claims.csv")
    claims = pd.read_csv("wine_claims.csv")
    assert list(result.rows[0]) == ["id", "prediction", "p_A", "p_B", "p_C"]
    assert result.column("prediction") == inlier.load("m").predict(claims).tolist()
    assert np.mean((claims["cultivar"] == result.column("prediction")) == claims["claim"]) > 0.8


def test_integer_class_labels_remain_numeric(cli):
    table = make_machine_table().assign(kind=lambda t: np.where(t["heat"] > 61, 10, 2))
    table.to_csv("data.csv", index=False)
    assert "Expected for class 10: recall" in cli("fit data.csv -o m --label kind --min-recall 0.9").err
    assert inlier.load("m").classes_.tolist() == [2, 10]
    assert inlier.load("m").estimator.min_recall == 0.9


def test_editing_and_condensing(cli):
    cli("fit biopsies.csv -o m --label diagnosis --edit --condense")
    assert json.loads(cli("info m --json").out)["kept_rows"] < 100
    assert np.mean(pd.read_csv("new.csv")["diagnosis"] == cli("predict m new.csv").column("prediction")) > 0.9


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit absent.csv -o m", "absent.csv: No such file"),
        ("fit biopsies.csv -o m", "'diagnosis' looks like a label"),
        ("fit biopsies.csv -o m --label diagnosis --normal fine", "one of 'benign', 'malignant'"),
        ("fit biopsies.csv -o m --label mean_area", "does not hold classes"),
        ("fit biopsies.csv -o m --label diagnosis --normal benign --normal fine", "no row has 'fine'"),
        ("fit biopsies.csv -o m --normal benign", "--normal needs --label"),
        ("fit biopsies.csv -o m --label diagnosis --method ocsvm", "add --normal"),
        ("fit biopsies.csv -o m --label diagnosis --reject-rate 0.1", "is for a detector"),
        ("fit benign.csv -o m --min-recall 0.9", "is for a classifier"),
        ("fit biopsies.csv -o m --label diagnosis --edit --method auto", "thinned rows"),
        ("fit biopsies.csv -o m --label diagnosis --condense --min-recall 0.9", "thinned rows"),
        ("fit benign.csv -o m --method forest", "choose from knn"),
        ("fit benign.csv -o m --method knn --set n_neighbours=3", "Did you mean n_neighbors"),
        ("fit benign.csv -o m --method ocsvm --set nu=2", "nu"),
        ("fit benign.csv -o m --method ocsvm --contamination 0.1", "needs --method auto"),
        ("fit benign.csv -o m --accept-rate 0.1", "needs anomalies"),
        ("fit benign.csv -o m --reject-rate 5", "such as 0.05 or 5%"),
        ("fit benign.csv -o benign.csv", "would replace"),
        ("fit benign.csv -o new.csv", "names the model file"),
        ("fit benign.csv -o nowhere/m", "no directory nowhere"),
        ("fit gaps.csv -o m --method ocsvm", "row 2, column 'b': the cell is empty"),
        ("fit ids.csv -o m", "no column to learn from"),
        ("predict new.csv benign.csv", "The model comes first"),
        ("info README.md", "is not an inlier model"),
    ],
)
def test_bad_input_gets_status_2_and_its_cause(cli, line, message):
    Path("gaps.csv").write_text("a,b\n1.5,2\n2.5,\n0.5,4\n")
    Path("ids.csv").write_text("id\na\nb\n")
    result = cli(line, 2)
    assert message in result.err
    assert result.out == ""
    assert not Path("m").exists()


def test_a_training_row_with_no_value_is_named(cli):
    lines = Path("wines.csv").read_text().splitlines()
    Path("gap.csv").write_text("\n".join([*lines, "W999,A" + ",-" * 13]))
    assert "Left out, too many missing values (1): W999" in cli("fit gap.csv -o model --ignore cultivar").err
