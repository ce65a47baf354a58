"""The vectorized parser of ISO 8601 columns equals the parser of single cells."""

import numpy as np
import pytest
from numpy.testing import assert_equal

from inlier._io import timestamp_parsing
from inlier._io.frames import as_table
from inlier._io.options import TableError


def read_times(texts):
    try:
        return vars(timestamp_parsing.read_time_column(as_table({"time": texts}), "time"))
    except TableError as error:
        return str(error)


@pytest.mark.parametrize("zones", [[""], ["Z"], ["+01:00", "-03:30"], ["+02", "-11"]])
def test_vectorized_parser_equals_scalar_parser(zones, monkeypatch):
    rng = np.random.default_rng(0)
    times = rng.integers(-(10**18), 2 * 10**18, 60).astype("datetime64[ns]").astype(str).tolist()
    texts = [
        time[: rng.choice([16, 19, 21, 26, 29])].replace("T", rng.choice(["T", " "])) + str(rng.choice(zones))
        for time in times
    ]
    assert timestamp_parsing._parse_iso_timestamps(np.array(texts, object)) is not None
    irregular_cells = [
        *("", "now", "NaT", "2024-01-31", "2024-02-30 10:00", "2024-01-31 24:00", "2024-01-31 10:00:60"),
        *("2024-01-31 10:00", "2024-01-31 10:00Z", "2024-01-31 10:00+05:30", "2024-01-31 10:00+0530"),
        *("2024-01-31 10:00 CET", "2024-01-31 10:00\N{NO-BREAK SPACE}", "31.01.2024 10:00"),
    ]
    columns = [texts, *([*texts, cell] for cell in irregular_cells)]
    actual = list(map(read_times, columns))
    monkeypatch.setattr(timestamp_parsing, "_MIN_VECTORIZED_ROW_COUNT", 1000)
    assert_equal(actual, list(map(read_times, columns)))
