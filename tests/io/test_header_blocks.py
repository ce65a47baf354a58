"""Header blocks and trailers are separated from the data, and no data row is lost with them."""

import pytest

from inlier._io import sources
from inlier._io.line_parser import LineParser, MalformedLine
from inlier._io.options import ColumnOptions, TableError
from inlier._io.reading import read_blocks
from inlier.tables.columns import ColumnSchema

ROWS = [(1.5 + index % 4, 70 - index % 3) for index in range(12)]


def format_rows(template):
    return "".join(template.format(*row) + "\n" for row in ROWS)


CSV = format_rows("{},{}")
SPACED = format_rows("{} {}")
TABBED = format_rows("{}\t{}")
UNITS = {"flow": "l/s", "heat": "degC"}
FIELDS = "#path\tconn\n#fields\tflow\theat\n#types\ttime\tcount\n"
LAYOUTS = {
    "prose above commented names": ("# Pump log\n# flow heat\n" + SPACED, {}),
    "keyword before names": ("#Software: logger 1.0\n#Fields: flow heat\n" + SPACED, {}),
    "percent comments": ("% Model: pump\n% flow heat\n" + SPACED, {}),
    "units keyword": ("# units: l/s,degC\nflow,heat\n" + CSV, UNITS),
    "commented units below names": ("flow,heat\n# l/s,degC\n" + CSV, UNITS),
    "plain units below commented names": ("# flow,heat\n[l/s],[degC]\n" + CSV, UNITS),
    "quote in comment": ('# "5 inch pipe\n# flow,heat\n' + CSV, {}),
    "padded comments": ("# Pump log,\n#,\n# flow,heat\n" + CSV, {}),
    "annotations above names": ("#group,false\n#datatype,double\n#default,\nflow,heat\n" + CSV, {}),
    "numbers in preamble": ("Logger,A7\nChannels,2\nRate,10\nflow,heat\n" + CSV, {}),
    "trailer": ("flow,heat\n" + CSV + "\nEnd of export\n*** 12 rows ***\n", {}),
    "commented trailer": ("flow,heat\n" + CSV + "# closed, 12 rows\n", {}),
    "row count": ("flow,heat\n" + CSV + "(12 rows)\n", {}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_header_block_and_trailer_are_not_data(read_content, name):
    content, units = LAYOUTS[name]
    table = read_content(content)
    assert list(table.columns) == ["flow", "heat"]
    assert list(zip(table.parse_numbers("flow"), table.parse_numbers("heat"), strict=True)) == ROWS
    assert table.units == units


@pytest.mark.parametrize("name", [name for name in LAYOUTS if "trailer" not in name and name != "row count"])
def test_feed_of_single_lines_matches_file(read_content, name):
    content, units = LAYOUTS[name]
    columns = ColumnSchema.from_table(read_content(content), ColumnOptions())
    parser = LineParser("feed", columns.resolve_file_options(), columns.input_names, list(columns.roles))
    items = [item for line in content.encode().splitlines() for item in parser.parse_lines([line])]
    assert [item for item in items if isinstance(item, MalformedLine)] == []
    tables = [table for table in items if len(table)]
    assert [(*table.parse_numbers("flow"), *table.parse_numbers("heat")) for table in tables] == ROWS
    assert tables[-1].units == units


@pytest.mark.parametrize("block_size", [200, 10_000])
def test_concatenated_logs_are_one_table(read_content, monkeypatch, block_size):
    monkeypatch.setattr(sources, "BLOCK_SIZE_BYTES", block_size)
    log = FIELDS + TABBED + "#close\t2025-05-05\n"
    assert len(read_content(3 * log)) == 3 * len(ROWS)
    with pytest.raises(TableError, match="#fields"):
        read_content(2 * log + log.replace("flow\theat", "heat\tflow"))


@pytest.mark.parametrize(
    ("content", "first_name", "row_count"),
    [
        ("# note\ncolor,x\n#ff0000,1\nred,2\n#abcdef,3\n", "color", 3),
        ("#N/A,1\n" + CSV, "column1", 13),
        ("x,y\n" + CSV + "#DIV/0!,3\n", "x", 13),
        ("#,x\n" + CSV, "#", 12),
        ("# of parts,x\n" + CSV, "# of parts", 12),
        ("% full,x\n" + CSV, "% full", 12),
        ('# note\ntext,x\n"a\n# b",1\nc,2\nd,3\n', "text", 3),
        ("# 9.5 71\n" + SPACED, "column1", 12),
    ],
)
def test_cell_that_starts_with_comment_marker_is_kept(read_content, content, first_name, row_count):
    table = read_content(content)
    assert (next(iter(table.columns)), len(table)) == (first_name, row_count)


@pytest.mark.parametrize(
    "content",
    ["x,y\n" + CSV + "2.", "id,x,y\n" + format_rows("p,{},{}") + "p", "x,y,z\n" + CSV],
    ids=["truncated number", "truncated id", "absent column"],
)
def test_short_rows_are_not_a_trailer(read_content, content):
    with pytest.raises(TableError, match="where the header has"):
        read_content(content)


def test_commented_header_without_rows_is_empty_table(read_content, tmp_path):
    columns = ColumnSchema.from_table(read_content(FIELDS + TABBED), ColumnOptions())
    (path := tmp_path / "empty.log").write_text(FIELDS + "#close\t2025-05-05\n")
    (table,) = read_blocks(path, columns.resolve_file_options())
    assert (list(table.columns), len(table)) == (["flow", "heat"], 0)


def test_name_with_comment_marker_matches_either_way(read_content):
    table = read_content("# flow,heat\n" + CSV)
    assert table.resolve_column("# flow", "--ignore") == "flow"
    released_schema = ColumnSchema({"# flow": "number", "heat": "number"}, has_header=True)
    assert list(released_schema.align_table(table).columns) == ["# flow", "heat"]
