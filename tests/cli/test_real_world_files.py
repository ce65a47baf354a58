"""End-to-end predictions on real-world file formats and conventions."""

import json
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest

import inlier


def make_pump_table(rows, seed=0):
    rng = np.random.default_rng(seed)
    readings = rng.normal([42, 18, 7.5], [2, 0.6, 0.2], (rows, 3)).round(2)
    return pd.DataFrame(readings, columns=["flow", "head", "amps"])


def fit_and_predict(cli, training, new, options="", **writing):
    for name, table in (("train.csv", training), ("new.csv", new)):
        Path(name).write_text(table if isinstance(table, str) else table.to_csv(index=False, **writing))
    fitted = cli(f"fit train.csv -o m.inlier {options}")
    predicted = cli("predict m.inlier new.csv")
    return predicted.column("prediction"), fitted.err, predicted.err


def test_decimal_mark_is_stored_in_the_model(cli):
    training = "rpm;heat\n" + "".join(f"1.{470 + i * 7 % 60};{58 + i % 5},0\n" for i in range(60))
    assert fit_and_predict(cli, training, "rpm;heat\n1.500;60\n", "--decimal comma")[0] == ["normal"]


@pytest.mark.parametrize(("train_marks", "test_marks"), [(",.", ";,"), (";,", ",."), (",.", "\t,")])
def test_stored_decimal_mark_does_not_rescale_another_convention(cli, train_marks, test_marks):
    make_pump_table(60).to_csv(
        "train.csv", index=False, sep=train_marks[0], decimal=train_marks[1], float_format="%.2f"
    )
    make_pump_table(3).to_csv(
        "new.csv", index=False, sep=test_marks[0], decimal=test_marks[1], float_format="%.3f"
    )
    cli("fit train.csv -o m.inlier")
    assert "Say which with --decimal" in cli("predict m.inlier new.csv", 2).err
    mark = "comma" if test_marks[1] == "," else "point"
    assert min(cli(f"predict m.inlier new.csv --decimal {mark}").column("p_value", float)) > 0.01


def test_encoding_is_stored_in_the_model(cli):
    table = make_pump_table(60).assign(sex=["男", "女"] * 30)
    table.to_csv("train.csv", index=False, encoding="gbk")
    pd.DataFrame({"flow": [42], "head": 18, "amps": 7.5, "sex": "女"}).to_csv("new.csv", encoding="gbk")
    cli("fit train.csv -o m.inlier")
    assert cli("predict m.inlier new.csv").column("prediction") == ["normal"]


def format_arff(table):
    attributes = "".join(f"@ATTRIBUTE {name} NUMERIC\n" for name in table.columns[:-1])
    return (
        f"@RELATION p\n{attributes}@ATTRIBUTE label {{1,0}}\n@DATA\n{table.to_csv(index=False, header=False)}"
    )


def format_libsvm(table):
    return "".join(f"{label:.0f} 1:{a} 2:{b} 3:{c}\n" for a, b, c, label in table.to_numpy())


def format_orange(table):
    return table.to_csv(index=False, sep="\t").replace("\n", "\nc\tc\tc\td\n\t\t\tclass\n", 1)


def format_padded_semicolons(table):
    lines = table.to_csv(index=False, sep=";", decimal=",").replace("\n", ";\n").replace("label;", "label")
    return "".join(line + "," * (3 - line.count(",")) + "\n" for line in lines.splitlines())


@pytest.mark.parametrize(
    "write",
    [
        format_arff,
        format_libsvm,
        format_orange,
        format_padded_semicolons,
        lambda table: table.to_string(index=False),
        lambda table: table.to_json(orient="records", lines=True),
    ],
)
def test_each_format_gives_the_same_model(cli, write):
    table = make_pump_table(40).assign(label=[1] * 36 + [0] * 4)
    Path("data").write_text(write(table))
    assert "Rows: 36 normal" in cli("fit data --label label --normal 1 -o m.inlier --method knn").err
    model = inlier.load("m.inlier")
    assert len(model.feature_names_in_) == 3
    rows = dict(zip(model.feature_names_in_, [[42, 60], [18, 18], [7.5, 7.5]], strict=True))
    assert model.predict(rows).tolist() == [1, -1]


def test_missing_value_code_is_excluded_from_training(cli):
    training = make_pump_table(200)
    training.loc[::5, "flow"] = -999
    predictions, notes, _ = fit_and_predict(
        cli, training, make_pump_table(20, 1).assign(flow=lambda table: table.flow + 14)
    )
    assert set(predictions) == {"anomaly"}
    assert "-999 is taken as missing, in 40 rows" in notes


def test_scan_does_not_flag_empty_rows(cli):
    table = make_pump_table(80)
    table.loc[20, "flow"] = 70
    table.loc[40:49] = np.nan
    table.assign(time=pd.date_range("2025-03-01", periods=80, freq="10min")).to_csv("log.csv", index=False)
    assert cli("scan log.csv").column("row", int)[0] == 21


def test_historian_timestamp_is_not_categorical(cli):
    def format_log(start, seed):
        rows = make_pump_table(40, seed).stack().items()
        return "".join(f"{start + 30 * index}:250000000,{tag},{value}\n" for (index, tag), value in rows)

    assert (
        fit_and_predict(cli, format_log(1_740_000_000, 0), format_log(1_741_000_000, 1))[0].count("anomaly")
        < 20
    )


def test_both_commands_name_a_serial_number(cli):
    serials = np.random.default_rng(0).choice(90_000, 100, replace=False)
    training = make_pump_table(70).assign(n=4_100_000 + serials[:70])
    new = make_pump_table(30, 1).assign(n=4_400_000 + serials[70:])
    _, fitted, predicted = fit_and_predict(cli, training, new, header=False)
    assert "--ignore 'column4'" in fitted
    assert "Column 'column4' now lies" in predicted


@pytest.mark.parametrize(
    ("training_values", "new"),
    [
        ([f"{115 + i * 7 % 19}/{70 + i * 5 % 13}" for i in range(60)], ["240/160", "121/76"]),
        ([f"00:{12 + i % 3}:{i * 17 % 60:02d}" for i in range(60)], ["01:13:00", "00:13:10"]),
        ([""] * 60, ["E42", ""]),
        ([0] * 60, [1, 0]),
    ],
    ids=["pair", "duration", "empty", "constant"],
)
def test_new_value_in_an_excluded_column_is_flagged(cli, training_values, new):
    rows = pd.DataFrame({"flow": 42, "head": 18, "amps": 7.5, "fault": new})
    assert fit_and_predict(cli, make_pump_table(60).assign(fault=training_values), rows)[0] == [
        "anomaly",
        "normal",
    ]


def test_unit_change_is_reported_and_normal_batch_is_not(cli):
    assert "Warning" not in fit_and_predict(cli, make_pump_table(100), make_pump_table(30, 1))[2]
    changed = make_pump_table(30, 1).assign(head=lambda table: table["head"] * 3.28)
    assert "Column 'head' now lies" in fit_and_predict(cli, make_pump_table(100), changed)[2]
    with pytest.warns(UserWarning, match="Column 'head' now lies"):
        inlier.load("m.inlier").predict(changed)


@pytest.mark.parametrize("command", ["fit -o m.inlier", "evaluate"])
def test_columns_that_leak_the_label_are_named(cli, command):
    rows = np.arange(100)
    make_pump_table(100).assign(SEAL=1 * (rows < 6), BRG=1 * (rows // 6 == 1), broke=1 * (rows < 12)).to_csv(
        "a.csv", index=False
    )
    assert "'SEAL', 'BRG' are set only" in cli(f"{command} a.csv --label broke --method knn").err


def test_parquet_input_and_output(cli):
    table = make_pump_table(200).assign(site=["a", "b"] * 100)
    rows = table.sample(80, random_state=0).reset_index(names="__index_level_0__")
    database = duckdb.connect()
    database.register("rows", rows.astype({"site": object}))
    database.execute("COPY rows TO 'log' (FORMAT parquet, PARTITION_BY site)")
    cli("fit log -o m.inlier")
    assert sorted(inlier.load("m.inlier").feature_names_in_) == ["amps", "flow", "head", "site"]
    cli("predict m.inlier log -o out.parquet")
    cli("predict m.inlier log -o out.jsonl")
    lines = [json.loads(line)["score"] for line in Path("out.jsonl").read_text().splitlines()]
    assert [score for (score,) in database.sql("SELECT score FROM 'out.parquet'").fetchall()] == lines
    assert len(lines) == 80
