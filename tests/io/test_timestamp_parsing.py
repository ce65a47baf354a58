"""Parsing of dates, times of day and durations in common export formats."""

import numpy as np
import pytest

from inlier._io.frames import as_table
from inlier._io.options import TableError
from inlier._io.quantities import is_duration, parse_duration
from inlier._io.timestamp_parsing import is_timestamp, read_time_column


def parse_times(*cells, order=None):
    return read_time_column(as_table({"t": list(cells)}), "t", order).values


@pytest.mark.parametrize(
    "text",
    [
        "2024-01-31 13:45",
        "2024-01-31T14:45:00+01:00",
        " 2024-01-31T13:45:00Z",
        "2024/1/31 13:45:00.000",
        "2024/01/31 08:45 -0500",
        "31.01.2024 13:45",
        "31/01/24 13:45",
        "1/31/2024 1:45 PM",
        "31-Jan-24 13:45",
        "31JAN2024:13:45:00",
        "31/Jan/2024:06:45:00 -0700",
        "Wed Jan 31 13:45:00 UTC 2024",
        "Wednesday, January 31st, 2024 at 1:45 p.m.",
        "31. Januar 2024 13:45 Uhr",
        "31 janvier 2024 13h45",
        "2024年1月31日 13时45分",
        "20240131T134500",
        "20240131_1345",
        "2024-01-31_13-45-00",
        "2024.01.31.13.45.00",
        "13:45 31/01/2024",
        "1706708700:000000000",
        "/Date(1706708700000)/",
    ],
)
def test_equivalent_formats_give_one_timestamp(text):
    assert parse_times(text)[0] == np.datetime64("2024-01-31T13:45")


@pytest.mark.parametrize(
    "text", ["2024-04", "04/2024", "Apr 2024", "Apr-24", "2024Q2", "Q2 2024", "2024-W14"]
)
def test_period_is_parsed_as_its_first_day(text):
    assert parse_times(text)[0] == np.datetime64("2024-04-01")


@pytest.mark.parametrize(
    "text", ["May", "120/80", "1_12", "1.2.3", "10.0.0.1", "A-2024-01", "555-12-3456", "Mon"]
)
def test_other_text_is_not_a_timestamp(text):
    assert not is_timestamp(text)


def test_date_order_is_inferred_from_all_rows():
    assert parse_times("01/02/2024", "13/02/2024")[0] == np.datetime64("2024-02-01")
    assert parse_times("01/02/2024", "01/13/2024")[0] == np.datetime64("2024-01-02")
    assert parse_times("01/02/2024", "01/03/2024", "01/04/2024")[2] == np.datetime64("2024-01-04")
    assert parse_times("24-01-30", "24-01-31", "24-02-01")[0] == np.datetime64("2024-01-30")
    assert parse_times("01/02/2024", order="month first")[0] == np.datetime64("2024-01-02")
    with pytest.raises(TableError, match="day or the month first"):
        parse_times("01/02/2024", "02/01/2024")
    with pytest.raises(TableError, match=r"row 2.*not written as the dates above"):
        parse_times("13/02/2024", "02/13/2024")


@pytest.mark.parametrize(
    ("cells", "hours"),
    [
        ("22:00 23:00 00:00 01:00", [22, 23, 24, 25]),
        ("01:00 00:00 23:00 22:00", [25, 24, 23, 22]),
        ("08:00 11:00 14:00 17:00 08:00 11:00", [8, 11, 14, 17, 32, 35]),
        ("22:00 23:00 00:00 23:30 00:30 01:00", [22, 23, 24, 23.5, 24.5, 25]),
        ("23:00 02:00 22:00 01:00 00:00", [23, 26, 22, 25, 24]),
        ("12:00 18:00 09:00 15:00 10:00", [12, 18, 9, 15, 10]),
    ],
    ids=["forward", "newest first", "day shifts", "a late row", "a night in no order", "a day in no order"],
)
def test_times_of_day_advance_the_date_at_midnight(cells, hours):
    assert (
        (parse_times(*cells.split()) - np.datetime64("1900-01-01")) / np.timedelta64(1, "h")
    ).tolist() == hours


def test_zone_gives_utc_instant_and_local_time():
    cells = [
        "2024-01-31T14:45+01:00",
        "31/Jan/2024:06:45:00 -0700",
        "31.1.2024 13:45 UTC",
        "2024-01-31 13:45",
    ]
    timestamps = read_time_column(as_table({"t": cells}), "t")
    assert (timestamps.values == np.datetime64("2024-01-31T13:45")).all()
    np.testing.assert_array_equal(timestamps.utc_offsets / 3600, [1, -7, 0, np.nan])


def test_numeric_times_are_kept_and_missing_times_rejected():
    assert parse_times(3, 1, 2).tolist() == [3, 1, 2]
    with pytest.raises(TableError, match=r"row 2.*no place in time"):
        parse_times("2024-01-31", "")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("00:13:12", 792),
        ("13:12.5", 792.5),
        ("-0:30", -30),
        ("36:00:00", 129_600),
        ("1 day, 2:00:00", 93_600),
        ("-1 days +23:59:00", -60),
        ("1.02:00:00", 93_600),
        ("1h 30m", 5400),
        ("1,5 h", 5400),
        ("250ms", 0.25),
        ("PT1H30M", 5400),
        ("P1DT2H", 93_600),
    ],
)
def test_durations_are_parsed_to_seconds(text, seconds):
    assert is_duration(text)
    assert parse_duration(text) == pytest.approx(seconds)


@pytest.mark.parametrize("text", ["12 m", "3D", "12 kg", "1:75", "1,500 ms", "h"])
def test_other_text_is_not_a_duration(text):
    assert not is_duration(text)


@pytest.mark.parametrize(
    ("text", "offset_hours"),
    [
        ("2024-01-31 08:45:00 EST", -5),
        ("1/31/2024 5:45 AM PST", -8),
        ("Wed Jan 31 14:45:00 CET 2024", 1),
        ("2024-01-31 15:45 GMT+2", 2),
        ("2024-01-31 19:15 UTC+5:30", 5.5),
        ("2024-01-31 10:45:00 GMT -03:00", -3),
        ("2024-01-31T14:45:00+01:00[Europe/Paris]", 1),
        ("2024-01-31T14:45:00[Europe/Paris][u-ca=iso8601]", 1),
        ("2024-01-31T13:45Z[UTC]", 0),
        ("31.01.2024 08:45 America/New_York", -5),
        ("[31/Jan/2024:06:45:00 -0700]", -7),
        ("Wed Jan 31 15:45:00 +0200 2024", 2),
        ("Wed Jan 31 2024 14:45:00 GMT+0100 (Central European Standard Time)", 1),
        ("2024-01-31 21:45:00 +0800 CST", 8),
    ],
)
def test_time_zone_notations(text, offset_hours):
    result = read_time_column(as_table({"t": [text]}), "t")
    assert result.values[0] == np.datetime64("2024-01-31T13:45")
    assert result.utc_offsets[0] == 3600 * offset_hours


def test_apache_error_log_time():
    assert parse_times("[Wed Jan 31 13:45:00.250000 2024]")[0] == np.datetime64("2024-01-31T13:45:00.25")


@pytest.mark.parametrize(
    "cells",
    [
        ("2024-11-03 01:30 EDT", "2024-11-03 01:30 EST"),
        ("2024-03-31 01:30 Europe/Paris", "2024-03-31 03:30 Europe/Paris"),
    ],
)
def test_interval_across_a_daylight_saving_transition(cells):
    assert np.diff(parse_times(*cells))[0] == np.timedelta64(1, "h")


def test_zone_offset_follows_the_date_order():
    table = as_table({"t": ["01/07/2024 12:00 Europe/Paris"]})
    assert read_time_column(table, "t", "day first").utc_offsets[0] == 7200
    assert read_time_column(table, "t", "month first").utc_offsets[0] == 3600


def test_ambiguous_abbreviation_is_local_time_unless_zones_are_mixed():
    assert parse_times("2024-01-31 13:45 IST")[0] == np.datetime64("2024-01-31T13:45")
    with pytest.raises(TableError, match=r"row 2.*abbreviation in '2024-04-01 13:45 IST' is ambiguous"):
        parse_times("2024-01-31 13:45 GMT", "2024-04-01 13:45 IST")


def test_unknown_zone_name_is_rejected():
    with pytest.raises(TableError, match="is not a date or a time"):
        parse_times("2024-01-31T13:45[Europe/Atlantis]")
