"""Formats other than delimited text and workbooks, and tables in memory."""

import bz2
import gzip
import io
import json
import pickle
from datetime import datetime, timedelta

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from inlier._io import formats, sources
from inlier._io.frames import as_table
from inlier._io.options import ColumnOptions, TableError
from inlier._io.reading import read_table
from inlier._io.timestamp_parsing import read_time_column
from inlier.tables.columns import ColumnSchema

ARFF = """% a pump
@RELATION pump

@ATTRIBUTE 'flow rate' NUMERIC
@attribute site string
@ATTRIBUTE grade {1,2}
@DATA
% first day
1.500,'it\\'s, here',1
?, a%,2 % no flow
"""
KEEL = """@relation pump
@attribute flow real [0.0, 9.0]
@attribute Class{positive,negative}
@inputs flow
@outputs Class
@data
1.5, negative
<null>, positive
"""


def serialize_array(save, array):
    save(stream := io.BytesIO(), array)
    return stream.getvalue()


def test_arff_is_read(read_content):
    table = read_content(ARFF)
    np.testing.assert_equal(table.parse_numbers("flow rate"), [1.5, np.nan])
    assert table.parse_categories("site").tolist() == ["it's, here", "a%"]
    assert ColumnSchema.from_table(table, ColumnOptions()).roles["grade"] == "category"


def test_keel_is_read(read_content):
    table = read_content(gzip.compress(KEEL.encode()))
    np.testing.assert_equal(table.parse_numbers("flow"), [1.5, np.nan])
    assert table.parse_categories("Class").tolist() == ["negative", "positive"]


def test_aligned_text_with_a_quoted_name(read_content):
    table = read_content(
        '18.0   8   307.0\t"chevy  malibu"\n15.5   8   350.0\t"buick"\n 9.0   4    ?\t"ford gt"\n'
    )
    np.testing.assert_equal(table.parse_numbers("column3"), [307, 350, np.nan])
    assert table.parse_categories("column4").tolist() == ["chevy malibu", "buick", "ford gt"]


def test_json_lines_are_read(read_content):
    rows = [
        {"id": "007", "day": "01-02-2024", "flow": 1.234, "motor": {"amps": 7}, "face": [1, 2], "x": 1},
        {"id": "008", "day": "03-02-2024", "flow": None, "motor": {"amps": 8.5}, "face": [3, 4], "x": "NA"},
    ]
    table = read_content("\n\n".join(map(json.dumps, rows)))
    assert table.parse_categories("id").tolist() == ["007", "008"]
    assert table.parse_categories("day").tolist() == ["01-02-2024", "03-02-2024"]
    expected = {"flow": [1.234, np.nan], "motor.amps": [7, 8.5], "face[2]": [2, 4], "x": [1, np.nan]}
    np.testing.assert_equal({name: table.parse_numbers(name) for name in expected}, expected)


def test_json_keys_may_differ_between_blocks(read_content, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK_SIZE_BYTES", 200)
    table = read_content('{"a": 1}\n' * 30 + '{"b": 2}\n' * 30)
    np.testing.assert_equal(table.parse_numbers("b"), [np.nan] * 30 + [2] * 30)
    assert table.row_numbers.tolist() == list(range(1, 61))


def test_libsvm_omitted_entries_are_zero(read_content):
    table = read_content("+1 1:0.5 3:2\n-1 2:1.234\n-1 1:7\n")
    assert {name: table.parse_numbers(name).tolist() for name in table.columns} == {
        "label": [1, -1, -1],
        "feature1": [0.5, 0, 7],
        "feature2": [0, 1.234, 0],
        "feature3": [2, 0, 0],
    }
    columns = ColumnSchema.from_table(table, ColumnOptions(label="label"))
    assert columns.read_features(columns.align_table(read_content("1 1:4\n")))["feature3"].tolist() == [0]
    assert "'feature4'" in columns.align_table(read_content("1 4:1\n")).notes[0]


def test_npy_is_read(read_content):
    matrix = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
    table = read_content(serialize_array(np.save, matrix))
    assert not table.has_header
    np.testing.assert_equal(table.parse_numbers("column3"), matrix[:, 2])


def test_partition_directories_add_a_column(tmp_path):
    rows = "SELECT * FROM (VALUES ('a b', 1.5), ('c', 2.5), ('c', 3.5), (NULL, 4.5)) t(site, x)"
    duckdb.connect().execute(f"COPY ({rows}) TO '{tmp_path}/log' (FORMAT parquet, PARTITION_BY site)")
    (tmp_path / "log" / "_SUCCESS").touch()
    table = read_table(tmp_path / "log")
    assert dict(zip(table.parse_numbers("x"), table.parse_categories("site"), strict=True)) == {
        1.5: "a b",
        2.5: "c",
        3.5: "c",
        4.5: None,
    }
    assert table.row_numbers.tolist() == [1, 2, 3, 4]
    (tmp_path / "log" / "z.csv").write_text("y\n1\n")
    with pytest.raises(TableError, match="differ in the columns"):
        read_table(tmp_path / "log")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x89HDF\r\n\x1a\n" + bytes(99), "is an HDF5"),
        (b"MATLAB 5.0 MAT-file", "cannot be read as a MAT file"),
        (b"SQLite format 3\0", "is an SQLite database"),
        (b"ARROW1\0\0", "is a Feather"),
        (pickle.dumps([1, 2]), "is a Python pickle"),
        (bz2.compress(b"a,b\n1,2\n"), "is a bzip2 file"),
        (gzip.compress(b"PAR1"), "is a gzipped parquet"),
        (serialize_array(np.savez, np.eye(2)), "is a NumPy .npz"),
        (serialize_array(np.save, np.array([{}])), "cannot be read as a NumPy array"),
        (serialize_array(np.save, np.zeros((2, 2, 2))), r"holds a float64 array of shape \(2, 2, 2\)"),
        ('<?xml version="1.0"?>\n<a>1</a>', "is XML"),
        ('[{"a": 1}, {"a": 2}]', "is one JSON document"),
        ('{"a": 1}\n{"a": 2\n', "row 2: .* is not one whole JSON object"),
        ("@relation r\n@attribute a real\n@data\n{1 1.5}\n", "numbered from 0 to 0"),
        ("@relation r\n@attribute a real\n@data\n{0 1.5}, {2}\n", "no weight"),
        ("1 1:2 2:3\n1 2:x\n", "cannot be read as LIBSVM"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_unsupported_format_is_named_in_the_error(read_content, content, message):
    with pytest.raises(TableError, match=message):
        read_content(content)


def test_large_integers_in_a_frame_keep_their_digits():
    table = as_table(pd.DataFrame({"n": pd.array([2**53 + 1, None], dtype="Int64")}))
    assert table.parse_categories("n").tolist() == [str(2**53 + 1), None]


def test_text_in_a_numeric_frame_column_is_rejected():
    with pytest.raises(TableError, match="row 30, column 'age': '>89' is not a number"):
        ColumnSchema.from_table(as_table(pd.DataFrame({"age": [*range(20, 78, 2), ">89"]})), ColumnOptions())


def test_records_are_converted_to_a_table():
    table = as_table([{"a": 1, "b": "x"}, {"a": "2.5"}, {"b": True, "a": None}])
    np.testing.assert_equal(table.parse_numbers("a"), [1, 2.5, np.nan])
    assert table.parse_categories("b").tolist() == ["x", None, "True"]


def test_partitions_use_one_decimal_mark(tmp_path):
    (tmp_path / "1.csv").write_text("a;b\n1,5;2\n")
    (tmp_path / "2.csv").write_text("a;b\n1.500;2\n")
    assert read_table(tmp_path).parse_numbers("a").tolist() == [1.5, 1500]
    (tmp_path / "3.csv").write_text("a;b\n2.5;2\n")
    with pytest.raises(TableError, match=r"row 3, column 'a': the number format changes"):
        read_table(tmp_path)


@pytest.mark.parametrize("cells", [8, 1000])
def test_sparse_arff_omitted_entries_take_default_values(read_content, monkeypatch, cells):
    monkeypatch.setattr(formats, "_BLOCK_CELL_COUNT", cells)
    table = read_content(
        "@relation r\n@attribute a real\n@attribute kind { 'a, b', other}\n@attribute s string\n"
        "@attribute n integer [0, 9]\n@data\n{0 1.5, 3 7}\n{} % idle\n% a note\n{0 ?,1 other, 2 'x, 3 {y}'}\n"
        "2,other,z,1\n"
    )
    np.testing.assert_array_equal(
        [table.parse_numbers("a"), table.parse_numbers("n")], [[1.5, 0, np.nan, 2], [7, 0, 0, 1]]
    )
    assert table.parse_categories("kind").tolist() == ["a, b", "a, b", "other", "other"]
    assert table.parse_categories("s").tolist() == [None, None, "x, 3 {y}", "z"]


@pytest.mark.parametrize("zone", ["America/St_Johns", "UTC"])
def test_parquet_preserves_the_time_zone(tmp_path, zone):
    times = pd.date_range("2026-03-08", periods=5, freq="h", tz=zone)
    pd.DataFrame({"t": [*times, None]}).to_parquet(tmp_path / "log.parquet")
    assert read_table(tmp_path / "log.parquet").parse_categories("t").tolist() == [*map(str, times), None]


def test_mixed_currencies_are_rejected(read_content):
    assert read_content("price\n$5\n6\n($7)\n").parse_numbers("price").tolist() == [5, 6, -7]
    with pytest.raises(TableError, match=r"row 3.*currency changes: '7 €' is not in \$"):
        read_content("price,n\n$5,1\n6,1\n7 €,1\n").parse_numbers("price")


@pytest.mark.parametrize("zone", ["CET", "Europe/Paris", "EST", "+05:30", "-03:00"])
def test_parquet_time_zone_comes_from_the_arrow_schema(tmp_path, zone):
    instants = pd.date_range("2026-03-29", periods=3, freq="h", tz="UTC")
    column = pa.array(instants).cast(pa.timestamp("us", zone))
    pq.write_table(
        pa.table({"t": column, "event": pa.StructArray.from_arrays([column], ["t"])}), tmp_path / "a"
    )
    table = read_table(tmp_path / "a")
    expected = list(map(str, instants.tz_convert(zone)))
    assert table.parse_categories("t").tolist() == table.parse_categories("event.t").tolist() == expected


def test_polars_parquet_keeps_zones_durations_and_names(tmp_path):
    instants = pl.Series([datetime(2026, 7, 1, 12)]).dt.replace_time_zone("CET")
    pl.DataFrame({"t": instants, "T": [timedelta(seconds=90)]}).write_parquet(tmp_path / "a")
    table = read_table(tmp_path / "a")
    assert table.parse_categories("t").tolist() == ["2026-07-01 12:00:00+02:00"]
    assert read_time_column(table, "T").values.tolist() == [90]


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_parquet_durations_are_read_in_seconds(tmp_path, unit):
    column = pa.array([90, -5, None, 0, 200_000], pa.duration("s")).cast(pa.duration(unit))
    lists = pa.FixedSizeListArray.from_arrays(column, 1)
    pq.write_table(pa.table({"wait": column, "laps": lists}), tmp_path / "a")
    table = read_table(tmp_path / "a")
    columns = ColumnSchema.from_table(table, ColumnOptions())
    for name in "wait", "laps[1]":
        assert columns.roles[name] == "duration"
        np.testing.assert_equal(columns.read_features(table)[name], [90, -5, np.nan, 0, 200_000])


@pytest.mark.parametrize("separator", [",", "\t", " ", ",\t", " \t\t"])
def test_arff_separators_and_escapes(read_content, separator):
    rows = [["1.5", r"'a\nb\tc'", "x"], ["?", r"'50\% \\n, \u00e9'", "y % it's\ta comment"]]
    table = read_content(
        "@relation r\n@attribute\tflow\treal\n@attribute note string\n@attribute kind {x,y}\n@data\n"
        + "".join(separator.join(row) + "\n" for row in rows)
    )
    np.testing.assert_equal(table.parse_numbers("flow"), [1.5, np.nan])
    assert table.columns["note"].to_texts().tolist() == ["a\nb\tc", "50% \\n, é"]
    assert table.parse_categories("kind").tolist() == ["x", "y"]


@pytest.mark.parametrize("start", ["1e-05 1:2\n", "1E-5\n"])
def test_libsvm_label_in_scientific_notation(read_content, start):
    table = read_content(start + "-2.5e+1 1:3\n")
    assert table.parse_numbers("label").tolist() == [1e-5, -25]
    assert table.parse_numbers("feature1")[1] == 3


@pytest.mark.parametrize("message", ["so sad ;_; today", "this | that", "tab\there"])
@pytest.mark.parametrize("index", [0, 2, 4])
def test_punctuation_in_a_single_text_column_is_no_delimiter(read_content, message, index):
    messages = ["hello there", "see you at 5", "ok", "thanks a lot"]
    messages.insert(index, message)
    assert read_content("\n".join(["message", *messages])).columns["message"].to_texts().tolist() == messages


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("dtype", [pl.Int128, pl.UInt128])
def test_parquet_with_128_bit_integers_keeps_units_and_zones(tmp_path, dtype, is_nested):
    frame = pl.DataFrame(
        {
            "serial": pl.Series([1, 2**100], dtype=dtype),
            "flow": [1.5, 2.5],
            "wait": [timedelta(seconds=90), timedelta(seconds=5)],
            "time": pl.Series([datetime(2026, 7, 1, 12)] * 2).dt.replace_time_zone("CET"),
        }
    )
    if is_nested:
        frame = frame.with_columns(pl.struct("serial"))
    frame.write_parquet(tmp_path / "data.parquet")
    table = read_table(tmp_path / "data.parquet")
    serial_name = "serial.serial" if is_nested else "serial"
    assert list(table.columns) == [serial_name, "flow", "wait", "time"]
    assert len(set(table.parse_categories(serial_name))) == 2
    assert table.parse_numbers("flow").tolist() == [1.5, 2.5]
    assert read_time_column(table, "wait").values.tolist() == [90, 5]
    assert table.parse_categories("time").tolist() == ["2026-07-01 12:00:00+02:00"] * 2


@pytest.mark.parametrize("build_list_type", [pa.list_view, pa.large_list_view])
def test_parquet_list_view_is_read_as_a_list(tmp_path, build_list_type):
    columns = {
        "face": pa.array([[1.0, 2.0], [3.0]], build_list_type(pa.float64())),
        "laps": pa.array([[90_000], [5000]], build_list_type(pa.duration("ms"))),
    }
    pq.write_table(pa.table(columns), tmp_path / "data.parquet")
    table = read_table(tmp_path / "data.parquet")
    assert list(table.columns) == ["face[1]", "face[2]", "laps[1]"]
    np.testing.assert_equal(table.parse_numbers("face[2]"), [2, np.nan])
    assert read_time_column(table, "laps[1]").values.tolist() == [90, 5]


@pytest.mark.parametrize("metadata", ["", "not base64", "AAAA", "/" * 64, "A" * 64])
def test_parquet_with_corrupt_arrow_schema_is_read(tmp_path, metadata):
    path = tmp_path / "data.parquet"
    duckdb.sql(f"COPY (SELECT 1.5 AS flow) TO '{path}' (KV_METADATA {{'ARROW:schema': '{metadata}'}})")
    assert read_table(path).parse_numbers("flow").tolist() == [1.5]
