"""Real-world variants of a file yield the cells of the clean file, or an error that names the cause."""

import gzip
import io
import re
import zipfile

import duckdb
import numpy as np
import openpyxl
import pytest

from inlier._io import reading, records, sources, workbooks
from inlier._io.options import FileOptions, TableError
from inlier._io.reading import read_blocks, read_table

CLEAN = (
    "id,site,heat,load\n007,North,20.5,1013.25\n008,South,-21.25,998\n009,North,0.125,1200.5\n010,East,19,7\n"
)
HEADER, *BODY = CLEAN.splitlines()
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def assert_matches_clean_table(table):
    identifier, site, heat, load = table.columns
    assert table.row_numbers.tolist() == [1, 2, 3, 4]
    assert table.parse_categories(identifier).tolist() == ["007", "008", "009", "010"]
    assert table.parse_categories(site).tolist() == ["North", "South", "North", "East"]
    assert table.parse_numbers(heat).tolist() == [20.5, -21.25, 0.125, 19]
    assert table.parse_numbers(load).tolist() == [1013.25, 998, 1200.5, 7]


EQUIVALENT_VARIANTS = {
    "clean": CLEAN,
    "decimal commas": EUROPEAN,
    "points between thousands": EUROPEAN.replace("1013", "1.013").replace("1200", "1.200"),
    "spaces between thousands": EUROPEAN.replace("1013", "1\xa0013"),
    "commas between thousands": CLEAN.replace("1013.25", '"1,013.25"'),
    "tabs with decimal commas": EUROPEAN.replace(";", "\t"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2).rstrip(),
    "blank rows": "\n" + CLEAN.replace("998\n", "998\n\n   \n,,,\n") + ",,,\n\n",
    "title": "Readings, May\n\n" + CLEAN,
    "title with decimal commas": "Readings, May\nBy site, daily\n" + EUROPEAN,
    "padded title": "Readings,,,\nRows,4,,\n,,,\n" + CLEAN,
    "group names": "what,what,measured,measured\n" + CLEAN,
    "units": "\n".join([HEADER, ",,°C,hPa", *BODY]),
    "dashes for units": "\n".join([HEADER, "-,,-,-", *BODY]),
    "Orange's headers": "\n".join([HEADER, "s,d,c,c", "meta,class,,", *BODY]).replace(",", "\t"),
    "aligned by spaces": "\n".join("".join(f"{c:>9}" for c in line.split(",")) for line in [HEADER, *BODY]),
    "header as a comment": "# made in May\n# " + CLEAN.replace(",", " "),
    "single spaces": CLEAN.replace(",", " ").replace("\n", "  \n"),
    "spaces and decimal commas": EUROPEAN.replace(";", "   "),
    "semicolons padded with commas": "".join(
        line + "," * (2 - line.count(",")) + "\n"
        for line in EUROPEAN.replace("\n", ";\n").replace("load;", "load").splitlines()
    ),
    "totals": CLEAN + "Total,,18.375,3218.75\n",
    "sep line": "sep=;\n" + EUROPEAN,
    "padded": CLEAN.replace(",", " , "),
    "quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.splitlines()),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "typographic minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "accountants' minus": CLEAN.replace("-21.25", "(21.25)"),
    "percent and currency": CLEAN.replace("0.125", "12.5%").replace("998", "$998"),
}


@pytest.mark.parametrize("content", EQUIVALENT_VARIANTS.values(), ids=EQUIVALENT_VARIANTS)
def test_variant_matches_the_clean_file(read_content, content):
    table = read_content(content)
    assert list(table.columns) == ["id", "site", "heat", "load"]
    assert_matches_clean_table(table)


@pytest.mark.parametrize("variant", ["title", "units", "totals", "blank rows"])
def test_skipped_rows_are_noted(read_content, variant):
    assert "skipped" in read_content(EQUIVALENT_VARIANTS[variant]).notes[0]


@pytest.mark.parametrize("content", [CLEAN, EUROPEAN])
def test_without_a_header_the_first_row_is_data(read_content, content):
    table = read_content(content.split("\n", 1)[1])
    assert not table.has_header
    assert_matches_clean_table(table)


@pytest.mark.parametrize("first", ["NA,NA,NA", ",,3", "1,2,3"])
def test_outlying_first_row_is_data(read_content, first):
    assert len(read_content(first + "\n" + "4.5,5,6\n" * 5)) == 6


@pytest.mark.parametrize("header", ["0,1,2,3,4", "400,402,404,406,408", "name,2019,2020,2021,2022"])
def test_increasing_numbers_are_a_header(read_content, header):
    assert list(read_content(header + "\n" + "5,3.5,4,1,2\n" * 4).columns) == header.split(",")


def test_header_is_detected_in_a_text_only_table(read_content):
    assert list(read_content("colour,shape\nred,round\nblue,flat\nred,flat\n").columns) == ["colour", "shape"]
    assert len(read_content("red,round\nblue,round\nred,flat\n")) == 3


def test_duplicate_and_empty_names_are_normalized(read_content):
    assert list(read_content(",a,a\n1,2,3\n4,5,7\n").columns) == ["column1", "a", "a.1"]


@pytest.mark.parametrize("mark", ["", "NA", "?", "n/a", "NaN", " ", "-"])
def test_missing_tokens_are_nan(read_content, mark):
    np.testing.assert_equal(
        read_content(CLEAN.replace("998", mark)).parse_numbers("load"), [1013.25, np.nan, 1200.5, 7]
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "no rows"),
        (CLEAN.replace("998", "high"), "row 2, column 'load': 'high' is not a number"),
        (CLEAN.replace("998", "inf"), "row 2, column 'load': the number is infinite"),
        (CLEAN + "011,East", "row 5: 2 cells where the header has 4"),
        (CLEAN + "011,East,1,2,3", "row 5: 5 cells where the header has 4"),
        (CLEAN + "011,East,1,2\n" * 500 + "1,2,3,4,5,6,7,8,9", "more cells"),
        (CLEAN.replace("009", '"009'), "row 3: a quote opens and never closes"),
        (CLEAN.replace("South", '"South'), "row 2: a quote opens and never closes"),
        ('site,load\na,"1,234"\nb,998\n', "could be 1234 or 1.234. Say which with --decimal"),
        ("load\n20,5\n21,25\n", "--delimiter"),
        ("load,2,1\n3,5,1\n4,1,1\n", "--header or --no-header"),
        (gzip.compress(CLEAN.encode())[:-12], "damaged gzip"),
        (b"PK\x03\x04 and no more", "workbook"),
        (b"PAR1 and no more", "Parquet"),
        ("site;load\na;978\nb;1.035\n", "row 2.*could be 1.035 or 1035"),
        ("site\tload\na\t978\nb\t1.035\n", "row 2.*could be 1.035 or 1035"),
        ("a;load\n" + "1.512;5.25\n" * 150 + "1,512;5,25\n", "row 151.*format changes.*--decimal"),
        ("a;load\n" + "1;5,25\n" * 150 + "1;5.25\n", "row 151.*format changes"),
        (CLEAN.replace("998", "1_12"), "row 2, column 'load': '1_12' is not a number"),
        (bytes(range(256)) * 9, "is not CSV"),
        (",".join(["1"] * 10_002), "the limit is 10,000"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_errors_name_the_file_and_the_cause(read_content, content, message):
    with pytest.raises(TableError, match=f"data.csv.*{message}"):
        read_content(content).parse_numbers("load")


def test_options_resolve_ambiguous_input(read_content):
    assert read_content('site,load\na,"1,234"\n', decimal="point").parse_numbers("load").tolist() == [1234]
    assert read_content('site,load\na,"1,234"\n', decimal="comma").parse_numbers("load").tolist() == [1.234]
    assert read_content("load\n20,5\n21,25\n", delimiter=";").parse_numbers("load").tolist() == [20.5, 21.25]
    assert read_content("load,2,1\n3,5,1\n", header=True).parse_numbers("load").tolist() == [3]
    assert_matches_clean_table(read_content("1,2,3,4\n" + CLEAN, skip=1))


def test_other_columns_disambiguate_a_thousands_separator(read_content):
    assert read_content("heat;load\n20,5;1.234\n21;999\n").parse_numbers("load").tolist() == [1234, 999]
    assert read_content("heat;load\n20,5;1.234\n21;9.5\n").parse_numbers("load").tolist() == [1.234, 9.5]


def test_late_decimal_comma_disambiguates_earlier_rows(read_content):
    table = read_content("rpm;heat\n" + "1.100;60\n900;61\n" * 80 + "1.200;60,5\n")
    assert table.parse_numbers("rpm")[[0, 1, -1]].tolist() == [1100, 900, 1200]


def test_three_decimals_throughout_are_decimals(read_content):
    assert read_content("a\tb\n1.234\t12.500\n2.000\t11.125\n").parse_numbers("b").tolist() == [12.5, 11.125]


def test_decimal_mark_change_in_a_later_block_is_rejected(read_content, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK_SIZE_BYTES", 1000)
    with pytest.raises(TableError, match=r"row 301.*format changes"):
        read_content("a;b\n" + "1;2.5\n" * 300 + "1;2,5\n" * 300).parse_numbers("b")


def test_space_is_the_delimiter_of_last_resort(read_content):
    assert read_content("a b\n461 401\n312 950\n").parse_numbers("b").tolist() == [401, 950]
    for delimiter in ",\t":
        assert list(read_content("a,b\n0.5,1 2 3\n0.7,4 5 6\n".replace(",", delimiter)).columns) == ["a", "b"]


def test_a_single_column_with_spaces_between_thousands_is_not_split(read_content):
    assert read_content("load\n1 013\n1 200\n12 345\n").parse_numbers("load").tolist() == [1013, 1200, 12345]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
def test_concatenated_blocks_equal_a_single_block(tmp_path, monkeypatch, encoding):
    rows = [f'{i:04d},"é\n""{i}""",{i / 8 if i % 50 else "NA"}' for i in range(300)]
    path = tmp_path / "long.csv"
    path.write_bytes("\r\n".join(["\ufeffid,note,x", *rows]).encode(encoding))
    monkeypatch.setattr(sources, "BLOCK_SIZE_BYTES", 2002)
    assert len(list(read_blocks(path))) > 2
    table = read_table(path)
    assert table.row_numbers.tolist() == list(range(1, 301))
    assert table.parse_categories("id").tolist() == [f"{i:04d}" for i in range(300)]
    assert table.parse_categories("note").tolist() == [f'é "{i}"' for i in range(300)]
    np.testing.assert_equal(table.parse_numbers("x"), [i / 8 if i % 50 else np.nan for i in range(300)])


def test_path_is_not_expanded_as_a_glob(read_content):
    read_content("x\n1\n2\n", name="a.csv")
    assert_matches_clean_table(read_content(CLEAN, name="[a].csv"))


def test_parquet_is_read(tmp_path, monkeypatch):
    (tmp_path / "data.csv").write_text(CLEAN)
    duckdb.connect().read_csv(str(tmp_path / "data.csv")).to_parquet(str(tmp_path / "plain"))
    path = (tmp_path / "plain").rename(tmp_path / "it's [1].parquet")
    assert_matches_clean_table(read_table(path))
    monkeypatch.setattr(records, "_PARQUET_BLOCK_CELL_COUNT", 12)
    assert [len(block) for block in read_blocks(path)] == [3, 1]
    assert_matches_clean_table(read_table(path))


@pytest.fixture
def build_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Readings"])
    book.active.append([])
    book.active.append(HEADER.split(","))
    for identifier, site, heat, load in (line.split(",") for line in BODY):
        book.active.append([identifier, site, float(heat), float(load)])
    book.create_sheet("Empty")
    return book, tmp_path / "book.xlsx"


def test_workbook_is_read(build_workbook):
    book, path = build_workbook
    book.save(path)
    assert_matches_clean_table(read_table(path))
    book.create_sheet("Read me", 0).append(["Heat is in degrees."])
    book.save(path)
    assert_matches_clean_table(table := read_table(path))
    assert "the only sheet with numbers" in table.notes[0]


def test_multiple_sheets_require_the_sheet_option(build_workbook):
    book, path = build_workbook
    sheet = book.create_sheet("Faults")
    for row in [["x"], [1.234], ["#DIV/0!"], [2]]:
        sheet.append(row)
    book.save(path)
    with pytest.raises(TableError, match=r"'Sheet', 'Faults'. Pick with --sheet"):
        read_table(path)
    assert_matches_clean_table(read_table(path, FileOptions(sheet="1")))
    numbers = read_table(path, FileOptions(sheet="faults")).parse_numbers("x")
    np.testing.assert_equal(numbers, [1.234, np.nan, 2])


@pytest.mark.parametrize(
    ("later", "is_refused"), [("5,123", True), ("5.1%", True), ("1,500.2", False), ("510%", False)]
)
def test_format_change_that_rescales_values_is_rejected(read_content, later, is_refused):
    cells = [f"{4 + i / 20:.2f}" for i in range(40)] + [later] * 6
    content = "a\tv\n" + "".join(f"{i / 2}\t{cell}\n" for i, cell in enumerate(cells))
    if is_refused:
        with pytest.raises(TableError, match=r"row 41.*format changes"):
            read_content(content).parse_numbers("v")
    else:
        assert read_content(content).parse_numbers("v")[-1] in (1500.2, 5.1)


def test_merged_cell_value_is_repeated_in_each_row(tmp_path):
    book = openpyxl.Workbook()
    rows = [["Readings"], ["site", "a", "b"], ["North", 1.5, 2], [None, 3, 4], ["South", 7]]
    for row_index, row in enumerate(rows, start=3):
        for column, value in enumerate(row, start=2):
            book.active.cell(row_index, column, value)
    for cells in ("B3:D3", "B5:B6", "C7:D7"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "book.xlsx")
    table = read_table(tmp_path / "book.xlsx")
    assert table.parse_categories("site").tolist() == ["North", "North", "South"]
    assert table.parse_numbers("b").tolist() == [2, 4, 7]


def test_merged_cells_of_an_ods_sheet(tmp_path):
    def build_cell(value, span=""):
        type_attributes = (
            'office:value-type="string"'
            if isinstance(value, str)
            else f'office:value-type="float" office:value="{value}"'
        )
        return f"<table:table-cell {type_attributes} {span}><text:p>{value}</text:p></table:table-cell>"

    covered = "<table:covered-table-cell/>"
    blank = '<table:table-cell table:number-columns-repeated="2"/>'
    rows = [
        build_cell("site") + build_cell("a") + build_cell("b"),
        build_cell("North", 'table:number-rows-spanned="2"') + build_cell(1.5) + build_cell(2),
        covered + build_cell(3) + build_cell(4),
        build_cell("South") + build_cell(7, 'table:number-columns-spanned="2"') + covered,
    ]
    spaces = (
        f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table", "text")
    )
    with zipfile.ZipFile(tmp_path / "book.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr(
            "content.xml",
            f'<office:document-content {" ".join(spaces)}><table:table table:name="Readings">'
            f'<table:table-row table:number-rows-repeated="3">{blank}</table:table-row>'
            + "".join(f"<table:table-row>{blank}{row}</table:table-row>" for row in rows)
            + "</table:table></office:document-content>",
        )
    table = read_table(tmp_path / "book.ods")
    assert table.parse_categories("site").tolist() == ["North", "North", "South"]
    assert table.parse_numbers("b").tolist() == [2, 4, 7]


@pytest.mark.parametrize("saved", [b"<v></v>", b"<v>0</v>", b"<v>41</v>"])
def test_formula_without_cached_value_is_rejected(build_workbook, read_content, saved):
    book, path = build_workbook
    book.active["D5"] = "=C4*2"
    book.save(path)
    copy = io.BytesIO()
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(copy, "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(rb"(?<=</f>)<v ?(/>|></v>)", saved, old.read(name)))
    if b"41" in saved:
        assert read_content(copy.getvalue()).parse_numbers("load")[1] == 41
    else:
        with pytest.raises(TableError, match="cell D5 holds a formula whose value was never saved"):
            read_content(copy.getvalue())


def test_formulas_in_a_row_of_totals_need_no_value(build_workbook):
    book, path = build_workbook
    book.active.append(["Total", None, "=SUM(C4:C7)", "=SUM(D4:D7)"])
    book.save(path)
    assert_matches_clean_table(read_table(path))


def test_a_stray_cell_is_named_before_the_sheet_is_loaded(build_workbook):
    book, path = build_workbook
    book.active["BH1000000"] = "x"
    book.save(path)
    with pytest.raises(TableError, match="as far as BH1000000"):
        read_table(path)


def test_size_limits_are_enforced(read_content, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK_SIZE_BYTES", 100_000)
    with pytest.raises(TableError, match="decompresses to over 500 times"):
        read_content(gzip.compress(b"1,2\n" * 2_000_000))
    monkeypatch.setattr(sources, "MAX_LINE_LENGTH", 150_000)
    with pytest.raises(TableError, match="a line of over"):
        read_content("1" * 400_000)
    monkeypatch.setattr(workbooks, "MAX_WORKBOOK_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "big.xlsx", "w") as archive:
        archive.writestr("xl/sheet", " " * 1001)
    with pytest.raises(TableError, match="decompresses to over"):
        read_table(tmp_path / "big.xlsx")
    monkeypatch.setattr(reading, "MAX_CELLS_IN_MEMORY", 15)
    with pytest.raises(TableError, match="over 15 cells"):
        read_content(CLEAN)


def test_rows_that_only_resemble_a_rule_or_totals_are_kept(read_content):
    assert read_content("a,b,loss\n-,-,-\n1,5,none\n2,3,some\n90,4,total\n").parse_numbers("a")[
        1:
    ].tolist() == [1, 2, 90]
    assert len(read_content("a,b\n-,-\n1,5\n7,3\n")) == 3
    assert len(read_content("heat,b\n----,-\n1,5\n7,3\n")) == 2
