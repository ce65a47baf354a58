"""JSON Lines: strings and keys are read as written."""

import json

import numpy as np
import pytest

from inlier._io import records as json_lines
from inlier._io.line_parser import LineParser
from inlier._io.options import FileOptions, TableError


def encode_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    "text",
    [
        "31-01-24",
        "1-2-3",
        "06:00",
        "2024-1-5",
        "2024-01-31T13:45:00+01:00",
        "123E4567-E89B-12D3-A456-426614174000",
        "007",
        "1e3",
    ],
)
def test_strings_are_not_converted(read_content, text):
    table = read_content(encode_lines([{"value": text, "nested": {"value": text}}] * 3))
    assert (
        table.parse_categories("value").tolist()
        == table.parse_categories("nested.value").tolist()
        == [text] * 3
    )


def test_keys_are_case_sensitive(read_content):
    table = read_content(encode_lines([{"T": 1, "t": 2, "m": {"A": 3, "a": 4}}, {"t": 5}]))
    expected = {"T": [1, np.nan], "t": [2, 5], "m.A": [3, np.nan], "m.a": [4, np.nan]}
    np.testing.assert_equal({name: table.parse_numbers(name) for name in table.columns}, expected)


def test_followed_file_prefers_the_exact_key_and_limits_the_depth():
    lines = [b'{"T": 1, "t": 2}', b'{"T":' * 900 + b"1" + b"}" * 900]
    table, bad_line = LineParser("log", FileOptions(), ["T"], ["T"]).parse_lines(lines)
    assert table.parse_numbers("T").tolist() == [1]
    assert "nested over 64 levels" in bad_line.message


def test_booleans_large_integers_and_string_lists_keep_their_text(read_content):
    record = {"ok": True, "card": 89012345678901234567, "tags": ["a", "b", None]}
    table = read_content(encode_lines([record]))
    assert [table.parse_categories(name)[0] for name in record] == [
        "true",
        "89012345678901234567",
        "[a, b, NULL]",
    ]


def test_trailing_commas_and_printf_constants_are_read(read_content):
    table = read_content('{"a": -nan, "b": -inf, "s": "nan, info,}", "v": [1,],}\n')
    np.testing.assert_equal(
        [table.columns[name].numeric_values[0] for name in ("a", "b", "v[1]")], [np.nan, -np.inf, 1]
    )
    assert table.parse_categories("s").tolist() == ["nan, info,}"]


def test_nan_is_a_missing_value(read_content):
    np.testing.assert_equal(read_content('{"a": NaN}\n{"a": 1.5}\n').parse_numbers("a"), [np.nan, 1.5])


@pytest.mark.parametrize("line", ['{"a": 1, "a": 2}', '{"m": {"a": 1, "a": 1}}'])
def test_duplicate_key_is_rejected(read_content, line):
    with pytest.raises(TableError, match="data row 2: the key 'a' occurs twice"):
        read_content('{"a": 0}\n' + line)


@pytest.mark.parametrize("max_cells", [10, 1000])
def test_result_does_not_depend_on_the_batch_size(read_content, monkeypatch, max_cells):
    records = [{"m": {"a": 1}, "v": [1], "x": 1}, {"m": None, "v": None}, {"v": [1, 2], "x": "NA"}] * 3
    expected = read_content(encode_lines(records))
    monkeypatch.setattr(json_lines, "_JSON_BATCH_SIZE", 1)
    monkeypatch.setattr(json_lines, "_MAX_JSON_TABLE_CELLS", max_cells)
    actual = read_content(encode_lines(records))
    assert set(actual.columns) == set(expected.columns) == {"m.a", "v[1]", "v[2]", "x"}
    assert actual.row_numbers.tolist() == list(range(1, 10))
    for name in expected.columns:
        np.testing.assert_equal(actual.parse_numbers(name), expected.parse_numbers(name))
