"""Data frames with list or struct columns, and lazy frames, give the columns of their Parquet file."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from inlier import AutoDetector, PerSubject
from inlier._data.frames import extract_columns, flatten_frame
from inlier._io.frames import as_table
from inlier._io.reading import read_table

COLUMNS = {
    "face": [[1.0, 2.0], None, [3.0, None], [4.0]],
    "site": ["a", "b", "a", "b"],
    "motor": [{"amps": 7.0, "axes": [1, 2]}, {"amps": None, "axes": [3, 4]}, None, {"amps": 9.0, "axes": []}],
}
FRAME_BUILDERS = {
    "pandas": pd.DataFrame,
    "pandas arrays": lambda columns: pa.table(columns).to_pandas(),
    "pandas pyarrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "polars lazy": pl.LazyFrame,
    "pyarrow": pa.table,
}
for_each_library = pytest.mark.parametrize("build_frame", FRAME_BUILDERS.values(), ids=FRAME_BUILDERS)


def get_column_texts(table):
    return [(name, table.parse_categories(name).tolist()) for name in table.columns]


@for_each_library
def test_table_matches_parquet(tmp_path, build_frame):
    columns = {**COLUMNS, "tags": [["a", "b"], [], None, ["c"]]}
    pq.write_table(pa.table(columns), tmp_path / "data.parquet")
    assert get_column_texts(as_table(build_frame(columns))) == get_column_texts(
        read_table(tmp_path / "data.parquet")
    )


@for_each_library
def test_estimator_columns_are_flattened(build_frame):
    expected = {
        "face[1]": [1, np.nan, 3, 4],
        "face[2]": [2, np.nan, np.nan, np.nan],
        "site": ["a", "b", "a", "b"],
        "motor.amps": [7, np.nan, np.nan, 9],
        "motor.axes[1]": [1, 3, np.nan, np.nan],
        "motor.axes[2]": [2, 4, np.nan, np.nan],
    }
    actual = extract_columns(build_frame(COLUMNS))
    assert list(actual) == list(expected)
    np.testing.assert_equal({name: values.tolist() for name, values in actual.items()}, expected)


@pytest.mark.parametrize("has_category", [False, True])
@pytest.mark.parametrize("library", ["pandas arrays", "polars lazy"])
def test_detector_scores_match_the_flat_frame(library, has_category):
    matrix = np.random.default_rng(0).normal(size=(60, 3))
    extra = {"site": ["a", "b"] * 30} if has_category else {}
    frame = FRAME_BUILDERS[library]({"v": matrix.tolist(), **extra})
    flat = pd.DataFrame(matrix, columns=["v[1]", "v[2]", "v[3]"]).assign(**extra)
    expected = AutoDetector().fit(flat).score_samples(flat)
    np.testing.assert_array_equal(AutoDetector().fit(frame).score_samples(frame), expected)


def test_lazy_frames_serve_as_anomalies_and_as_subject_rows():
    matrix = np.random.default_rng(0).normal(size=(60, 2))
    lazy = pl.LazyFrame({"v": matrix.tolist(), "site": ["a", "b"] * 30})
    flat = pl.DataFrame({"v[1]": matrix[:, 0], "v[2]": matrix[:, 1], "site": ["a", "b"] * 30})
    subjects = ["ann"] * 30 + ["bob"] * 30

    def compute_scores(frame):
        detector = AutoDetector().fit(frame, anomalies=frame.head(2))
        return detector.score_samples(frame), PerSubject(reject_rate=0.05).fit(frame, subjects).score_samples(
            frame, subjects
        )

    np.testing.assert_array_equal(compute_scores(lazy), compute_scores(flat))


def test_fixed_size_arrays_are_flattened():
    frame = pl.DataFrame({"v": pl.Series([[1, 2], None], dtype=pl.Array(pl.Int32, 2))})
    np.testing.assert_equal(flatten_frame(frame).to_numpy(), [[1, 2], [np.nan, np.nan]])


def test_pandas_index_and_integer_names_are_kept():
    frame = pd.DataFrame({0: [5, 6], "v": [np.ones(1), np.zeros(1)]}, index=[9, 3])
    expected = pd.DataFrame({0: [5, 6], "v[1]": [1.0, 0.0]}, index=[9, 3])
    pd.testing.assert_frame_equal(flatten_frame(frame), expected)


@pytest.mark.parametrize("values", [[["a"], ["b"]], [np.eye(2), np.eye(2)], [[1], 2]])
def test_other_nested_values_are_rejected(values):
    with pytest.raises(ValueError, match="'v' holds nested values that cannot be flattened"):
        extract_columns(pd.DataFrame({"v": values}))


def test_name_collision_is_rejected():
    with pytest.raises(ValueError, match=r"second column 'v\[1\]'"):
        flatten_frame(pl.DataFrame({"v": [[1]], "v[1]": [2]}))
