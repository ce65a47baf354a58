import csv
import gzip
import io
import json

import duckdb
import numpy as np
import pytest

from inlier._io.options import TableError
from inlier._io.writing import check_output_suffix, write_csv, write_results


def write_to_text(*blocks):
    stream = io.BytesIO()
    write_csv(blocks, stream)
    return list(csv.reader(io.StringIO(stream.getvalue().decode(), newline="")))


def build_text_array(*cells):
    return np.array(cells, dtype=object)


def test_blocks_share_one_header_and_numbers_keep_their_digits():
    first = [("row", np.array([1])), ("score", np.array([-1 / 3]))]
    second = [("row", np.array([2])), ("score", np.array([np.nan]))]
    assert write_to_text(first, second) == [["row", "score"], ["1", repr(-1 / 3)], ["2", ""]]


def test_empty_result_writes_only_the_header():
    assert write_to_text([("id", build_text_array())]) == [["id"]]


def test_formulas_are_escaped():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1"]
    header, *rows = write_to_text([("=name's", build_text_array(*formulas))])
    assert header == ["'=name's"]
    assert [cell for (cell,) in rows] == ["'" + formula for formula in formulas]


def test_other_text_is_unchanged():
    cells = ["007", "-12", "-1,5", "1e5", 'a,"b"\nc', "温度", ""]
    assert [
        row[0] for row in write_to_text([("id", build_text_array(*cells)), ("n", np.arange(7))])[1:]
    ] == cells


BLOCKS = [
    {'the "id"': build_text_array("007", "=1"), "score": np.array([-1 / 3, np.nan]), "row": np.array([1, 2])},
    {'the "id"': build_text_array(), "score": np.empty(0), "row": np.empty(0, int)},
    {'the "id"': build_text_array(""), "score": np.array([2.0]), "row": np.array([3])},
]
ROWS = [("007", -1 / 3, 1), ("=1", None, 2), (None, 2.0, 3)]


def test_json_lines_are_written():
    write_results(BLOCKS, stream := io.BytesIO(), "out.JSONL.gz")
    lines = gzip.decompress(stream.getvalue()).splitlines()
    assert list(map(json.loads, lines)) == [dict(zip(BLOCKS[0], row, strict=True)) for row in ROWS]


def test_parquet_is_written(tmp_path):
    with (path := tmp_path / "out.parquet").open("wb") as stream:
        write_results(BLOCKS, stream, path.name)
    table = duckdb.connect().read_parquet(str(path))
    assert (table.columns, table.fetchall()) == (list(BLOCKS[0]), ROWS)


@pytest.mark.parametrize("name", ["out.xlsx", "out.json", "out.parquet.gz", "out.csv.zip"])
def test_unsupported_suffix_is_rejected(name):
    with pytest.raises(TableError, match=r"not as \."):
        check_output_suffix(name)
