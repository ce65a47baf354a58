"""Saved column formats, missing-value codes, distribution shift and label leakage."""

import numpy as np
import pytest

from inlier._io.frames import as_table
from inlier._io.options import ColumnOptions, TableError
from inlier.tables.column_checks import TableProfile, detect_label_leakage
from inlier.tables.columns import ColumnSchema, detect_missing_codes

RNG = np.random.default_rng(0)
FLOW = RNG.normal(42, 2, 200).round(2)


def parse_with_training_schema(training, new, **options):
    columns = ColumnSchema.from_table(as_table({"x": training}), ColumnOptions(**options))
    return columns.read_features(columns.align_table(as_table({"x": new})))["x"].tolist()


@pytest.mark.parametrize(
    ("training", "new", "expected"),
    [
        (["1.506,5", "980"], ["1.500"], [1500]),
        (["1.506,5", "980"], ["1.500", "2.5"], [1.5, 2.5]),
        (["1.506,5", "980"], [1.234], [1.234]),
        (["1506.5", "980"], ["1,500"], [1500]),
        (["00:13:12", "00:12:01"], ["13:12"], [792]),
        (["01:30:00", "02:15:00"], ["01:30"], [5400]),
        (["13:12", "12:01"], ["13:12:00"], [792]),
        (["13:12", "12:01"], ["1:02:03", "59:00"], [3723, 3540]),
        (["90 s", "2 min"], ["1.5 h", "0"], [5400, 0]),
    ],
)
def test_new_cells_are_parsed_with_the_training_format(training, new, expected):
    assert parse_with_training_schema(training, new) == expected


def test_date_order_comes_from_training():
    assert parse_with_training_schema(["01/13/1970", "01/14/1970"], ["01/02/1970"], use=("x",)) == [1]


def test_a_bare_number_among_durations_is_an_error():
    with pytest.raises(TableError, match="'90' is not a duration"):
        parse_with_training_schema(["90 s", "2 min"], ["90"])


def test_blank_column_is_optional_and_missing_in_empty_rows():
    columns = ColumnSchema.from_table(as_table({"x": FLOW, "error": [None] * 200}), ColumnOptions())
    assert columns.read_features(columns.align_table(as_table({"x": [40, None]})))["error"].tolist() == [
        "(empty)",
        None,
    ]


@pytest.mark.parametrize(
    ("others", "extra", "codes"),
    [
        (FLOW, [-999] * 5, ["-999"]),
        (FLOW, [9999] * 3 + [-200] * 9, ["-200", "9999"]),
        (FLOW, [-9999] * 3 + [-999] * 3, ["-9999", "-999"]),
        (FLOW, [65535] * 3, ["65535"]),
        (RNG.exponential(900, 200), [-999] * 5, ["-999"]),
        *(
            (FLOW, [code] * 3, [str(code)])
            for code in (-999.25, -3276.8, 6553.5, 8888, -777, -127, 9990000000)
        ),
        (np.linspace(-25, 35, 200), [-99.9] * 5, ["-99.9"]),
        ([0, 1] * 50, [-999] * 5, ["-999"]),
        (FLOW, [99.9] * 9, []),
        (FLOW, [0] * 60, []),
        (FLOW, [99] * 9, []),
        (FLOW, [1500] * 9, []),
        (FLOW, [-999], []),
        (RNG.integers(0, 999, 200), [999] * 9, []),
        ([0, 1] * 50, [-1] * 50, []),
    ],
)
def test_missing_codes_are_detected(others, extra, codes):
    assert detect_missing_codes(np.r_[others, extra, np.nan]) == codes


def test_missing_codes_can_be_declared_or_disabled():
    training = [*FLOW, -999, -999, -999]
    np.testing.assert_equal(parse_with_training_schema(training, [-999, 0]), [np.nan, 0])
    assert parse_with_training_schema(training, [-999], missing=("none",)) == [-999]
    result = parse_with_training_schema([*training, "Bad"], ["bad", 0, -999, 5], missing=("Bad", "0"))
    np.testing.assert_equal(result, [np.nan, np.nan, np.nan, 5])


def make_rows(row_count, random):
    return {
        "weight": random.normal(70, 12, row_count),
        "marker": random.lognormal(3, 0.7, row_count),
        "offset": random.normal(0, 1, row_count),
        "alarm": (random.random(row_count) < 0.02) * 1.0,
        "lab": np.where(random.random(row_count) < 0.8, np.nan, random.normal(5, 1, row_count)),
        "site": random.choice(["North", "South"], row_count).astype(object),
        "smoker": random.integers(2, size=row_count) * 1.0,
    }


PROFILE = TableProfile.from_values(make_rows(400, RNG))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weight", lambda x: x * 2.2, "now lies mostly in"),
        ("marker", lambda x: x / 18, "now lies mostly in"),
        ("marker", lambda x: x / 5, "now lies mostly in"),
        ("smoker", lambda x: x * 0, "is 0 in every new row"),
        ("offset", lambda x: x / 100, "now lies mostly in"),
        ("offset", lambda x: x + 10, "now lies mostly in"),
        ("weight", lambda x: x * np.nan, "is empty"),
        ("weight", lambda x: x * 0 + 70, "is 70 in every new row"),
        ("site", lambda x: np.array([text[0] for text in x], object), "never saw"),
    ],
)
def test_shifted_column_is_reported(name, change, message):
    batch = make_rows(40, np.random.default_rng(1))
    batch[name] = change(batch[name])
    assert list(PROFILE.detect_shifts(batch)) == [name]
    assert message in PROFILE.detect_shifts(batch)[name]
    assert not PROFILE.detect_shifts({name: column[:1] for name, column in batch.items()})


def test_normal_batches_with_anomalies_report_no_shift():
    random = np.random.default_rng(2)
    for size in [10, 20, 50, 500] * 25:
        batch = make_rows(size, random)
        batch["weight"][: size // 10] = 1e6
        batch["site"][::2] = "north"
        assert not PROFILE.detect_shifts(batch)


def test_minor_training_mode_reports_no_shift():
    log = np.r_[RNG.normal(1500, 20, 960), RNG.normal(3, 0.1, 40)]
    assert not TableProfile.from_values({"rpm": log}).detect_shifts({"rpm": RNG.normal(3, 0.1, 50)})


def test_label_leakage_is_reported():
    failed = np.arange(200) < 12
    values = {
        "flow": FLOW + 30 * failed,
        "seal": (np.arange(200) < 4) * 1.0,
        "repair": np.where(failed, "pump", None),
        "next check": np.where(failed, np.nan, FLOW),
        "ward": np.where(failed, "ICU", np.array(["A", "B"] * 100)).astype(object),
        "rare in the large class": (np.arange(200) > 190) * 1.0,
        "once": (np.arange(200) == 0) * 1.0,
    }
    (warning,) = detect_label_leakage(values, failed)
    assert warning.startswith("'seal', 'repair', 'next check', 'ward' are set only")
    assert not detect_label_leakage(values, np.random.default_rng(3).permutation(failed))
