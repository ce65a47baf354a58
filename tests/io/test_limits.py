"""Input at a documented limit is read, and input past it is rejected with a message that names the limit."""

import json
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from inlier._io import delimited as parsing
from inlier._io import reading, records
from inlier._io.options import TableError
from inlier._io.reading import read_table

VALUE_CELL = (
    '<table:table-cell table:number-columns-repeated="{}" office:value-type="float" office:value="1"/>'
)
EMPTY_CELL = '<table:table-cell table:number-columns-repeated="{}"/>'
ROW = '<table:table-row table:number-rows-repeated="{}">{}</table:table-row>'


def write_ods(path, *rows):
    namespaces = (f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table"))
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f'<office:document-content {" ".join(namespaces)}><table:table table:name="Readings">'
            f"{''.join(rows)}</table:table></office:document-content>",
        )
    return path


def build_csv(column_count, row_count):
    header = ",".join(f"f{index}" for index in range(column_count))
    return header + "\n" + (",".join(map(str, range(column_count))) + "\n") * row_count


@pytest.mark.parametrize(
    "rows",
    [
        [ROW.format(3000, VALUE_CELL.format(1000))],
        [
            ROW.format(1, VALUE_CELL.format(1)),
            ROW.format(3000, EMPTY_CELL.format(1)),
            ROW.format(1, EMPTY_CELL.format(1000) + VALUE_CELL.format(1)),
        ],
    ],
    ids=["repeated values", "distant cell"],
)
def test_ods_expansion_is_limited(tmp_path, rows):
    with pytest.raises(TableError, match="past 2,000,000 cells the limit is 50 for each stored cell"):
        read_table(write_ods(tmp_path / "book.ods", *rows))


def test_ods_trailing_empty_cells_do_not_count(tmp_path):
    data = ROW.format(5, VALUE_CELL.format(3) + EMPTY_CELL.format(16_381))
    padding = ROW.format(1_048_571, EMPTY_CELL.format(16_384))
    table = read_table(write_ods(tmp_path / "book.ods", data, padding))
    assert (len(table), len(table.columns)) == (5, 3)


@pytest.mark.parametrize("is_list", [False, True])
def test_parquet_expansion_is_limited(tmp_path, monkeypatch, is_list):
    monkeypatch.setattr(records, "_MAX_UNCHECKED_VALUES", 100_000)
    values = pa.array(np.zeros(2_000_000, np.int8))
    column = pa.FixedSizeListArray.from_arrays(values, 10_000) if is_list else values
    path = tmp_path / "constant.parquet"
    page_options = {"max_rows_per_page": 10**8, "write_batch_size": 10**8, "write_statistics": False}
    pq.write_table(pa.table({"a": column}), path, compression="zstd", **page_options)
    with pytest.raises(TableError, match=r"to 2,000,000 values;.* the limit is 1,000 for each byte"):
        read_table(path)


def test_parquet_cell_limit_is_checked_after_the_first_block(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_PARQUET_BLOCK_CELL_COUNT", 10)
    monkeypatch.setattr(reading, "MAX_CELLS_IN_MEMORY", 99)
    pq.write_table(pa.table({"a": range(100)}), tmp_path / "data.parquet")
    progress_calls = []
    with pytest.raises(TableError, match="over 99 cells, the limit"):
        read_table(tmp_path / "data.parquet", progress=lambda *call: progress_calls.append(call))
    assert len(progress_calls) == 1


@pytest.mark.parametrize(
    "record",
    [dict.fromkeys(map(str, range(20_000)), 1), {"v": [1] * 10_001}, {"u": [1] * 5001, "v": [1] * 5000}],
    ids=["keys", "one list", "two lists"],
)
def test_json_column_count_is_limited(read_content, record):
    with pytest.raises(TableError, match="the limit is 10,000"):
        read_content(json.dumps(record))


@pytest.mark.parametrize("depth", [65, 900, 200_000])
@pytest.mark.parametrize(("opening", "closing"), [('{"a":', "}"), ("[", "]")])
def test_json_depth_is_limited(read_content, depth, opening, closing):
    with pytest.raises(TableError, match="nested over 64 levels deep, the limit"):
        read_content('{"a":' + opening * depth + "1" + closing * depth + "}")


def test_json_at_the_depth_limit_is_read(read_content):
    assert read_content('{"a":' * 64 + "1" + "}" * 64).parse_numbers(".".join("a" * 64)).tolist() == [1]


def test_csv_past_the_column_limit_is_rejected(read_content):
    with pytest.raises(TableError, match="has 10,001 columns; the limit is 10,000"):
        read_content(build_csv(10_001, 2))


@pytest.mark.parametrize("line_end", ["\n", ",\n"])
def test_csv_at_the_column_limit_is_read(read_content, line_end):
    table = read_content(build_csv(10_000, 3).replace("\n", line_end))
    assert len(table.columns) == 10_000
    assert table.parse_numbers("f9999").tolist() == [9999] * 3


def test_parquet_columns_are_fetched_in_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_QUERY_COLUMNS", 2)
    columns = {f"c{index}": [index if index % 2 else f"word{index}"] for index in range(7)}
    pq.write_table(pa.table(columns), tmp_path / "data.parquet")
    table = read_table(tmp_path / "data.parquet")
    assert [table.parse_categories(name)[0] for name in table.columns] == [
        str(v) for (v,) in columns.values()
    ]


@pytest.mark.parametrize(
    "content",
    [
        'id,site,x,y\n007,"a, ""b""\nc",1.5,\n\n008,é,NA,1_2\n',
        "Title\nx;y;z\n1,5;1.234,5;a\n2;7;\n",
        "x y\n1  2.5\n3 4\n",
        "x,y\n",
        "x,y\n1,2\n3\n4,5\n",
        "x,y\n1,2\n1,2\n3,4,5\n",
        'x,y\n1,2\n1,2\n3,"4\n5,6\n',
    ],
)
def test_wide_csv_parser_matches_the_default_parser(read_content, monkeypatch, content):
    def read_columns():
        try:
            table = read_content(content)
        except TableError as error:
            return str(error)
        return {
            name: (cells.numeric_values, cells.to_texts(), cells.decimal_mark)
            for name, cells in table.columns.items()
        }

    expected = read_columns()
    monkeypatch.setattr(parsing, "MAX_QUERY_COLUMNS", 0)
    np.testing.assert_equal(read_columns(), expected)
