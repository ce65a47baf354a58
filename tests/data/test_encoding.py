import dataclasses
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from inlier import AutoDetector
from inlier._data.encoding import MAX_CATEGORIES_PER_COLUMN, ColumnEncoding, TableEncoding
from inlier._data.frames import concatenate_column_mappings, has_categories

NAN = np.nan


def test_numbers_pass_and_categories_become_indicators():
    frame = pd.DataFrame({"size": [1.5, NAN, 3], "colour": ["red", "blue", None]})
    encoding = TableEncoding.from_table(frame)
    assert_array_equal(encoding.transform(frame), [[1.5, 0, 1, 0], [NAN, 1, 0, 0], [3, NAN, NAN, NAN]])
    assert_array_equal(encoding.source_column_indices, [0, 1, 1, 1])
    assert_array_equal(encoding.indicator_mask, [False, True, True, True])
    assert_array_equal(encoding.sum_by_column(np.array([[1.0, 2, 3, 4]])), [[1, 9]])


@pytest.mark.parametrize("dtype", ["object", "str", "string", "category", "string[pyarrow]"])
def test_string_dtypes_encode_identically(dtype):
    frame = pd.DataFrame({"c": pd.Series(["b", None, "a"], dtype=dtype)})
    assert_array_equal(TableEncoding.from_table(frame).transform(frame), [[0, 1, 0], [NAN] * 3, [1, 0, 0]])


@pytest.mark.parametrize("dtype", ["object", "Int64", "Float32", "float64", "int64[pyarrow]"])
def test_numeric_dtypes_encode_identically(dtype):
    frame = pd.DataFrame({0: pd.Series([2, None, 5], dtype=dtype)})
    assert_array_equal(TableEncoding.from_table(frame).transform(frame), [[2], [NAN], [5]])


@pytest.mark.parametrize("dtype", ["object", "boolean"])
def test_nullable_booleans_match_bool_categories(dtype):
    encoding = TableEncoding.from_table(pd.DataFrame({"on": [True, False]}))
    frame = pd.DataFrame({"on": pd.Series([True, None], dtype=dtype)})
    assert_array_equal(encoding.transform(frame), [[0, 1, 0], [NAN] * 3])


def test_dict_and_frame_encode_identically():
    table = {"x": np.array([1, 2]), "c": np.array(["a", None], dtype=object)}
    frame = pd.DataFrame(table)
    assert TableEncoding.from_table(table) == TableEncoding.from_table(frame)
    assert_array_equal(
        TableEncoding.from_table(table).transform(table), TableEncoding.from_table(frame).transform(frame)
    )


def test_integer_categories_match_after_float_conversion():
    encoding = TableEncoding.from_table(pd.DataFrame({"line": pd.Categorical([1, 2])}))
    assert_array_equal(encoding.transform(pd.DataFrame({"line": [2, None]})), [[0, 1, 0], [NAN] * 3])


def test_unseen_category_is_distant_from_known_categories():
    encoding = TableEncoding.from_table({"c": ["a", "b"] * 50})
    a, b, unseen = encoding.transform({"c": ["a", "b", "z"]})
    assert np.linalg.norm(unseen - a) > 100 * np.linalg.norm(b - a)


def test_unseen_category_has_unit_value_if_singletons_are_common():
    encoding = TableEncoding.from_table({"c": ["a"] * 20 + list("bcdef")})
    assert encoding.transform({"c": ["z"]}).sum() == 1


def test_categories_over_limit_share_one_feature():
    labels = ["common"] * 5 + [f"id{i}" for i in range(2 * MAX_CATEGORIES_PER_COLUMN)]
    encoding = TableEncoding.from_table({"c": labels})
    assert_array_equal(encoding.transform({"c": ["common", "id7", "new"]}), [[1, 0], [0, 1], [0, 1]])


def test_columns_are_matched_by_name():
    encoding = TableEncoding.from_table(pd.DataFrame({"a": [1.0], "b": [2.0]}))
    new_frame = pd.DataFrame({"when": pd.to_datetime(["2020-01-01"]), "b": [4.0], "a": [3.0]})
    assert_array_equal(encoding.transform(new_frame), [[3, 4]])
    with pytest.raises(ValueError, match="no column 'b'"):
        encoding.transform(new_frame[["a"]])


def test_error_names_invalid_column():
    with pytest.raises(ValueError, match="'when' holds Datetime"):
        TableEncoding.from_table(pd.DataFrame({"when": pd.to_datetime(["2020-01-01"])}))
    with pytest.raises(ValueError, match=r"'a' must hold numbers.*oops"):
        TableEncoding.from_table({"a": [1.0]}).transform(pd.DataFrame({"a": [1.0, "oops"]}))


def test_encoding_is_json_serializable():
    encoding = TableEncoding.from_table({"x": [1.0], "c": ["a"]})
    number, text = json.loads(json.dumps(dataclasses.asdict(encoding)))["columns"]
    assert (
        TableEncoding((ColumnEncoding(**number), ColumnEncoding(text["name"], ("a",), text["unseen_value"])))
        == encoding
    )


def test_has_categories_requires_non_numeric_frame():
    assert has_categories(pd.DataFrame({"c": ["a"]}))
    assert not has_categories(pd.DataFrame({"x": [1]}))
    assert not has_categories(np.zeros((1, 1)))


def test_rare_categories_keep_distinct_codes():
    labels = [f"id{i:03}" for i in range(3 * MAX_CATEGORIES_PER_COLUMN)]
    encoding = TableEncoding.from_table({"c": labels, "x": np.arange(300)})
    codes = encoding.encode_table({"x": [1, 2, None], "c": ["id299", "new", None]})
    assert_array_equal(codes, [[299, 1], [300, 2], [NAN, NAN]])
    assert encoding.decode_table(codes)["c"].tolist() == ["id299", None, None]


def test_case_and_padding_are_normalized():
    encoding = TableEncoding.from_table(
        {"c": ["red", "red", "Red ", "blue", " "], "gene": ["Aa", "aa", " aa", "AA", "aa"]}
    )
    assert [column.categories for column in encoding.columns] == [("blue", "red"), ("AA", "Aa", "aa")]
    assert_array_equal(encoding.encode_table({"c": [" RED", ""], "gene": ["Aa ", "aA"]}), [[1, 1], [NAN, 3]])
    assert encoding.feature_names[:3] == ["c = blue", "c = red", "c = other"]


@pytest.mark.parametrize("empty", [np.full(3, NAN), [None] * 3])
def test_all_missing_training_column_encodes_values_as_unseen(empty):
    encoding = TableEncoding.from_table({"c": empty})
    assert_array_equal(encoding.encode_table({"c": ["E42", 7, None]}), [[0], [0], [NAN]])
    assert_array_equal(encoding.transform({"c": ["E42", None]}), [[1000], [0]])


def test_concatenation_infers_type_from_first_observed_values():
    empty = {"a": np.full(1, NAN), "b": np.array([None])}
    table = concatenate_column_mappings(empty, {"a": np.array(["E42"]), "b": np.array([2])})
    assert table["a"].tolist() == [None, "E42"]
    assert_array_equal(table["b"], [NAN, 2])


@pytest.mark.parametrize("extra_columns", [{}, {"c": ["a", "b", "a"]}])
@pytest.mark.parametrize("last", [5, None])
def test_arrow_integers_beyond_float_precision_are_rounded(extra_columns, last):
    table = pa.table({"n": [2**60 + 1, 2**61 + 1, last], **extra_columns})
    for frame in table, table.to_pandas(types_mapper=pd.ArrowDtype):
        assert_array_equal(
            TableEncoding.from_table(frame).encode_table(frame)[:, 0], [2.0**60, 2.0**61, last or NAN]
        )
        assert len(AutoDetector().fit(frame).predict(frame)) == 3


@pytest.mark.parametrize("ages", [[*map(str, range(30, 60)), ">89"], [*[30, 40.5] * 15, ">89"]])
def test_stray_string_in_numeric_column_raises(ages):
    with pytest.raises(ValueError, match="'age' holds numbers, but row 30 holds '>89'"):
        TableEncoding.from_table(pd.DataFrame({"age": ages}))
    for table in pd.DataFrame({"age": pd.Categorical(map(str, ages))}), {"age": ages}:
        assert ">89" in TableEncoding.from_table(table).columns[0].categories


def test_low_cardinality_mixed_column_is_categorical():
    assert TableEncoding.from_table(pd.DataFrame({"children": ["0", "1", "2", "3+"]})).is_categorical.all()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"a": [1.0], "b": [1.0, 2.0]}, "'b' has 2 values, but 'a' has 1"),
        ({"a": 1.0, "b": 2.0}, "'a' must be a list"),
        ({"a": [1.0]}, "no column 'b'"),
        ({"a": [1.0], "b": [np.inf]}, "column 'b' holds inf"),
        ({"a": [], "b": []}, "no rows"),
    ],
)
@pytest.mark.parametrize("kind", [dict, pd.DataFrame])
def test_invalid_dict_error_names_the_cause(kind, table, message):
    model = AutoDetector().fit(kind({"a": [1.0, 2, 4], "b": [3.0, 1, 2]}))
    with pytest.raises(ValueError, match=message):
        model.predict(table)
