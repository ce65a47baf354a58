"""Cells that hold a vector, a number with a unit, or a failure token."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

from inlier._io.frames import as_table
from inlier._io.options import ColumnOptions, TableError
from inlier._io.vectors import parse_vector
from inlier.tables.columns import ColumnSchema, prepare_training_table
from inlier.tables.samples import infer_column_schema

VALUES = np.random.default_rng(0).uniform(2, 9, 30).round(2)
VECTORS = [f"[{value}, {value + 1}]" for value in VALUES]


def infer_schema(data, **options):
    table = prepare_training_table(data, ColumnOptions(**options))
    return ColumnSchema.from_table(table, ColumnOptions(**options))


def read_features(schema, data):
    return schema.read_features(schema.align_table(as_table(data)))


@pytest.mark.parametrize(
    "text",
    [
        "[1.5, -0.002, null]",
        "[ 1.5e+00 -2.0e-03\n nan]",
        "{1.5,-0.002,NULL}",
        "(1.5, -0.002, None)",
        "[[1.5, -0.002, NaN]]",
        "array([ 1.5, -0.002, nan], dtype=float32)",
        "tensor([1.5, -0.002, nan], device='cuda:0')",
        "[np.float64(1.5), np.float64(-0.002), np.float64(nan)]",
    ],
)
def test_vector_spellings_are_parsed(text):
    assert_equal(parse_vector(text, 3), [1.5, -0.002, np.nan])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[1. 2. ... 8. 9.]", "abbreviated"),
        ("[1, 2]", "has 2 elements; expected 3"),
        ("[1, a, 3]", "not a vector"),
        ("[0,1 0,2]", "not a vector"),
        ("[1_0, 2, 3]", "not a vector"),
    ],
)
def test_invalid_vector_raises(text, message):
    with pytest.raises(ValueError, match=message):
        parse_vector(text, 3)


def test_vector_text_and_lists_are_interchangeable():
    text_data = {"face": [*VECTORS, ""]}
    list_data = {"face": [*([value, value + 1] for value in VALUES), None]}
    assert_equal(
        read_features(infer_schema(text_data), list_data), read_features(infer_schema(list_data), text_data)
    )


def test_vector_column_takes_options_and_recurring_intervals_are_categories():
    data = {"face": VECTORS, "x": VALUES, "band": ["[0, 10]", "[10, 20]"] * 15}
    assert infer_schema(data, use=("face",)).input_names == ["face[1]", "face[2]", "x", "band"]
    assert infer_schema(data, ignore=("face",)).input_names == ["x", "band"]


def test_short_excluded_column_that_holds_most_data_warns_with_subjects():
    table = as_table({"who": ["a", "b"] * 15, "x": VALUES, "face": [f"{x};{x};{x}" for x in VALUES]})
    with pytest.warns(UserWarning, match="'face' holds most of the data"):
        infer_column_schema(table, ColumnOptions(by="who"), assume_normal=True)


@pytest.mark.parametrize(
    ("template", "other_cells", "unit", "expected"),
    [
        ("{} KiB", ["1.5 MiB", "512 B", "0"], "KiB", [1536, 0.5, 0]),
        ("{} kB/s", ["1.5 MB/s", "8 kbps", "2 KB/s"], "kB/s", [1500, 1, 2]),
        ("{}°C", ["212 °F", "-4.5 °C", "273.15 K"], "°C", [100, -4.5, 0]),
        ("{} V", ["250 mV", "1.5 kV", "20 µV"], "V", [0.25, 1500, 2e-5]),
        ("{} m3/h", ["1 l/s", "2 m³/h"], "m3/h", [3.6, 2]),
        ("{} req/s", ["-", "12 req/s"], "req/s", [np.nan, 12]),
        ("{} K", ["301"], "K", [301]),
    ],
)
def test_cells_are_converted_to_most_common_unit(template, other_cells, unit, expected):
    data = {"x": [*(template.format(300 + value) for value in VALUES), *other_cells]}
    schema = infer_schema(data)
    assert schema.units == {"x": unit}
    assert_allclose(read_features(schema, data)["x"], [*(300 + VALUES), *expected], atol=1e-9)
    assert_allclose(read_features(schema, {"x": other_cells})["x"], expected, atol=1e-9)


@pytest.mark.parametrize(
    ("suffix", "factor", "bare_number"), [("K", 1e3, 950), ("Mi", 2**20, 0), ("m", 1e-3, 0.1)]
)
def test_bare_prefix_is_multiplier(suffix, factor, bare_number):
    data = {"x": [*(f"{value}{suffix}" for value in VALUES), str(bare_number)]}
    assert_allclose(read_features(infer_schema(data), data)["x"], [*(factor * VALUES), bare_number])


def test_quantities_follow_decimal_comma(read_content):
    table = read_content("x;y\n" + "".join(f"{value} bar;{value}\n" for value in VALUES).replace(".", ","))
    features = read_features(infer_schema(table), table)
    assert_equal(features["x"], features["y"])


@pytest.mark.parametrize(("unit", "cell"), [("rpm", "5 Hz"), ("kg", "5 m"), ("", "5 kg")])
def test_incompatible_unit_raises(unit, cell):
    schema = infer_schema({"x": [f"{value} {unit}" for value in VALUES]})
    with pytest.raises(TableError, match=f"row 1, column 'x': '{cell}'"):
        read_features(schema, {"x": [cell]})


@pytest.mark.parametrize(
    ("cells", "role"),
    [
        (["3G", "4G", "5G"] * 10, "category"),
        ([f"{row}{seat}" for row in range(1, 6) for seat in "ABCDEF"] * 2, "category"),
        ([f"{value} ms" for value in VALUES], "duration"),
        (["21 °C", "22 °C"] * 15, "number"),
        (["on", "off", "unavailable"] * 10, "category"),
    ],
)
def test_codes_are_not_quantities(cells, role):
    assert infer_schema({"x": cells}).roles == {"x": role}


def test_stray_unit_among_bare_numbers_raises():
    with pytest.raises(TableError, match="'2 g' is not a number"):
        infer_schema({"x": [*map(str, VALUES), "2 g"]})


def test_failure_tokens_are_missing():
    tokens = [
        "#DIV/0!",
        "#NAME?",
        "#WERT!",
        "#¡VALOR!",
        "#NV",
        "Err:502",
        "Unknown",
        "I/O Timeout",
        "-1.#IND00",
    ]
    data = {"x": [*map(str, VALUES), *tokens]}
    assert_equal(read_features(infer_schema(data), data)["x"], [*VALUES, *[np.nan] * len(tokens)])
