"""Each export layout gives the verdicts of the same values in a plain CSV file, in every command."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from openpyxl import Workbook

import inlier

TRAINING_ROW_COUNT = 120
NEW_ROW_COUNT = 30
FAULT_COUNT = 10
DETECTOR = "--method ellipsoid"


def make_rows(is_new):
    """Return (time, seconds, wind, load) rows. The last new rows have a high wind."""
    row_count = NEW_ROW_COUNT if is_new else TRAINING_ROW_COUNT
    values = np.random.default_rng(int(is_new)).normal([7, 1024], [0.5, 40], (row_count, 2))
    values[-FAULT_COUNT:, 0] += 8 * is_new
    seconds = 600 * (np.arange(row_count) + TRAINING_ROW_COUNT * is_new)
    times = [str(time).replace("T", " ") for time in np.datetime64("2025-05-05T08:00:00") + seconds]
    return list(zip(times, seconds, values[:, 0].round(2), 8 * (values[:, 1] // 8).astype(int), strict=True))


def format_bytes(kibibytes):
    return f"{kibibytes} KiB" if kibibytes < 1024 else f"{kibibytes / 1024} MiB"


# name: (header block, row template, trailer, options, the first words of a fault's reason)
LAYOUTS = {
    "two_headers": ("#WIND   LOAD\n#m/s     kW\n", "  {wind:6} {load:5}", "", DETECTOR, "WIND = {} m/s ("),
    "toa5": (
        '"TOA5","Mast2","CR1000X","4412","Std.06"\n"TIMESTAMP","WS_Avg","P_Max"\n"TS","m/s","kW"\n"","Avg","Max"\n',
        '"{time}",{wind},{load}',
        "",
        "--time TIMESTAMP",
        "WS_Avg = {} m/s",
    ),
    "zeek": (
        "#separator \\x09\n#set_separator\t,\n#path\tconn\n#fields\twind\tload\n#types\tinterval\tcount\n",
        "{wind}\t{load}",
        "#close\t2025-05-05-09-00-00\n",
        DETECTOR,
        "wind = {} (",
    ),
    "labview": (
        "LabVIEW Measurement\t\nWriter_Version\t2\nDate\t2025/05/05\n***End_of_Header***\t\n"
        "\t\nChannels\t2\t\t\n"
        "Samples\t200\t200\t\nY_Unit_Label\tVolts\tNewtons\t\nX_Dimension\tTime\tTime\t\nX0\t0.0\t0.0\t\n"
        "***End_of_Header***\t\t\t\nX_Value\tWind\tLoad\tComment\n",
        "{seconds}\t{wind}\t{load}",
        "",
        "--time X_Value",
        "Wind = {} Volts",
    ),
    "comment": (
        "# Turbine export\n#\n# Time zone: UTC\n#\n# Time,Wind (m/s),Load (kW)\n",
        "{time},{wind},{load}",
        "",
        "--time Time",
        "Wind (m/s) = {}",
    ),
    "units": ('"Time","cpu","written"\n', "{time},{wind} °C,{size}", "", "--time Time", "cpu = {} °C"),
    "units_without_time": ("cpu,written\n", "{wind} °C,{size}", "", DETECTOR, "cpu = {} °C ("),
    "spreadsheet": (
        "Report,,\n,,\ntime,wind,load\n,-,-\n",
        "{time},{wind},{load}",
        "Total,9,9\n,,\n",
        DETECTOR,
        "wind = {} (",
    ),
    "quoted": ("", '{wind} {load} "{time}"', "", DETECTOR, "column1 = {} ("),
    "caret": ("wind^load\n", "{wind}^{load}", "", f"{DETECTOR} --delimiter ^", "wind = {} ("),
    "skip": (
        'Pipe,"5 inch\n1,2\n3,4\nwind,load\n',
        "{wind},{load}",
        "",
        f"{DETECTOR} --skip 3",
        "wind = {} (",
    ),
    "numeric_names": ("7,1000\n", "{wind},{load}", "", f"{DETECTOR} --header", "7 = {} ("),
}


def write_export(name, header, template, trailer=""):
    for is_new in False, True:
        lines = [
            template.format(time=time, seconds=seconds, wind=wind, load=load, size=format_bytes(load))
            for time, seconds, wind, load in make_rows(is_new)
        ]
        Path(f"{name}-{'new' if is_new else 'train'}").write_text(header + "\n".join(lines) + "\n" + trailer)


def run_commands(cli, name, options):
    """Fit, then predict and watch with no options. Return the output of `fit` and of `predict`."""
    fit = cli(f"fit {name}-train -o {name}.inlier {options}")
    predict = cli(f"predict {name}.inlier {name}-new --explain")
    watch = cli(f"watch {name}.inlier {name}-new --no-follow --explain")
    for column in "prediction", "reasons":
        assert watch.column(column) == predict.column(column)
    return fit, predict


def assert_faults_are_flagged(result, fault_count=FAULT_COUNT):
    predictions = result.column("prediction")
    assert predictions[-fault_count:] == ["anomaly"] * fault_count
    assert predictions[:-fault_count].count("normal") >= 0.8 * (len(predictions) - fault_count)


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_gives_verdicts_of_plain_csv(cli, name):
    header, template, trailer, options, reason = LAYOUTS[name]
    write_export(name, header, template, trailer)
    _, result = run_commands(cli, name, options)
    assert_faults_are_flagged(result)
    assert reason.format(make_rows(is_new=True)[-1][2]) in result.column("reasons")[-1]
    is_log = "--time" in options
    write_export(
        "plain", "time,wind,load\n", f"{{{'seconds' if name == 'labview' else 'time'}}},{{wind}},{{load}}"
    )
    cli(f"fit plain-train -o plain.inlier {'--time time' if is_log else DETECTOR}")
    expected = cli("predict plain.inlier plain-new").column("score", float)
    assert result.column("score", float) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["caret", "skip", "numeric_names", "toa5"])
def test_remembered_dialect_does_not_apply_to_plain_csv(cli, name):
    header, template, trailer, options, _ = LAYOUTS[name]
    write_export(name, header, template, trailer)
    cli(f"fit {name}-train -o model.inlier {options}")
    names = ",".join(inlier.load("model.inlier").columns.roles)
    write_export("plain", f"{names}\n", "{time}," * (name == "toa5") + "{wind},{load}")
    expected = cli(f"predict model.inlier {name}-new").column("score")
    assert cli("predict model.inlier plain-new").column("score") == expected
    assert cli("watch model.inlier plain-new --no-follow").column("score") == expected


def test_sheet_is_remembered(cli):
    for is_new in False, True:
        book = Workbook()
        book.active.append([1, 2])
        sheet = book.create_sheet("Log")
        for row in [("wind", "load"), *((float(row[2]), int(row[3])) for row in make_rows(is_new))]:
            sheet.append(row)
        book.save(f"{is_new}.xlsx")
    cli(f"fit False.xlsx -o model.inlier --sheet Log {DETECTOR}")
    assert_faults_are_flagged(cli("predict model.inlier True.xlsx"))


def test_new_header_unit_is_converted_to_training_unit(cli):
    write_export("kilo", "wind,load\nm/s,kW\n", "{wind},{load}")
    write_export("base", "wind,load\nm/s,W\n", "{wind},{load}000")
    _, expected = run_commands(cli, "kilo", DETECTOR)
    for command in "predict kilo.inlier base-new", "watch kilo.inlier base-new --no-follow":
        assert cli(command).column("score", float) == pytest.approx(expected.column("score", float))


@pytest.mark.parametrize("token", ["Infinity", "#NULL!", "unavailable"])
def test_failure_token_is_missing_with_note(cli, token):
    results = []
    for cell in token, "":
        write_export("log", "wind,load\n", "{wind},{load}")
        for path in Path("log-train"), Path("log-new"):
            lines = path.read_text().splitlines()
            lines[1::25] = [f"{line.partition(',')[0]},{cell}" for line in lines[1::25]]
            path.write_text("\n".join(lines) + "\n")
        results.append(run_commands(cli, "log", "--method knn --set metric=nan_euclidean"))
    (fit, predict), (_, expected) = results
    assert token in fit.err
    assert "is taken as missing, in 5 rows" in fit.err
    assert predict.out == expected.out
    assert_faults_are_flagged(predict)


@pytest.mark.parametrize("options", ["", "--time time"])
def test_infinity_absent_from_training_is_anomalous_and_is_not_learned(cli, options):
    write_export("log", "time,wind,load\n", "{time},{wind},{load}")
    lines = Path("log-new").read_text().splitlines()[:-FAULT_COUNT]
    lines[3] = lines[3].rpartition(",")[0] + ",-inf"
    Path("log-new").write_text("\n".join(lines) + "\n")
    _, result = run_commands(cli, "log", options)
    assert result.rows[2]["prediction"] == "anomaly"
    assert "load is infinite" in result.rows[2]["reasons"]
    Path("spike").write_text(Path("log-new").read_text().replace("-inf", "-1e6"))
    assert result.column("prediction") == cli("predict log.inlier spike").column("prediction")
    assert "infinite" not in cli("predict log.inlier log-new --explain --missing=-Infinity").out
    cli("update log.inlier log-new")
    assert np.nanmin(inlier.load("log.inlier").history.values["load"]) > 0


VECTOR_FORMATTERS = {
    "json": lambda vector: str(vector.tolist()),
    "numpy": lambda vector: np.array2string(vector, max_line_width=40),
    "postgresql": lambda vector: "{" + ",".join(map(str, vector)) + "}",
}


def write_embeddings(format_vector):
    """Write 10 people's vectors. The last new rows are impostors."""
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(10, 12))
    for name, row_count, impostor_count in ("train", 60, 0), ("new", NEW_ROW_COUNT, FAULT_COUNT):
        claims = np.arange(row_count) % 10
        people = (claims + (np.arange(row_count) >= row_count - impostor_count)) % 10
        vectors = (centers[people] + rng.normal(0, 0.15, (row_count, 12))).round(2)
        rows = zip(map(format_vector, vectors), (f"p{claim}" for claim in claims), strict=True)
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([("embedding", "person"), *rows])
        Path(f"faces-{name}").write_text(text.getvalue())


@pytest.mark.parametrize("spelling", VECTOR_FORMATTERS)
def test_vector_cells_reject_impostors(cli, spelling):
    write_embeddings(VECTOR_FORMATTERS[spelling])
    _, result = run_commands(cli, "faces", "--by 2")
    assert inlier.load("faces.inlier").columns.input_names == [f"embedding[{i}]" for i in range(1, 13)]
    assert_faults_are_flagged(result)
    Path("short").write_text('embedding,person\n"[1, 2]",p0\n')
    assert "has 2 elements; expected 12" in cli("predict faces.inlier short", status=2).err
    assert cli("watch faces.inlier short --no-follow").column("prediction") == ["error"]


def test_vector_may_be_last_column(cli):
    write_export("log", "id,reading\n", 'r{seconds},"[{wind}, {load}]"')
    assert_faults_are_flagged(run_commands(cli, "log", DETECTOR)[1])


def test_report_shows_units(cli):
    rows = [*make_rows(is_new=False), *make_rows(is_new=True)]
    lines = [f"{time},{wind} m/s,{load},{int(wind > 11)}\n" for time, _, wind, load in rows]
    Path("log.csv").write_text("time,wind,load,label\n" + "".join(lines))
    cli(f"evaluate log.csv --label label --normal 0 {DETECTOR} --report report.html")
    assert f"wind = {max(row[2] for row in rows)} m/s (normal" in Path("report.html").read_text()
