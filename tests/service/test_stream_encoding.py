"""The named-field encoding of stream states, and the migration of version 0 state files."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_equal

from inlier import Monitor
from inlier._utils.records import decode_array_record, encode_array_record
from inlier.service.state_file import (
    SCHEMA_VERSION,
    StateFile,
    StateFileError,
    migrate_version_0_state,
)

RELEASED_STATE_PATH = Path(__file__).parents[1] / "fixtures/format-2/stores/service.state"


def read_stream_state(state_file):
    with closing(state_file), state_file.begin_transaction() as connection:
        return connection.execute("SELECT state FROM streams WHERE name = 'pump'").fetchone()[0]


@pytest.mark.parametrize("row_count", [0, 1, 20])
def test_state_round_trips_exactly_in_any_field_order(row_count):
    rng = np.random.default_rng(0)
    monitor = Monitor().fit(rng.normal(size=(300, 3)))
    stream = monitor.stream()
    for row in rng.normal(10, 1, (row_count, 3)):
        stream.push(row)
    content = encode_array_record(dict(reversed(stream.state().items())))
    assert_equal(monitor.stream(decode_array_record(content)).state(), stream.state())


def test_migration_keeps_every_byte_and_runs_once(tmp_path):
    path = RELEASED_STATE_PATH.copy_into(tmp_path)
    with closing(sqlite3.connect(path)) as connection:
        (original,) = connection.execute("SELECT state FROM streams WHERE name = 'pump'").fetchone()
    migrated = read_stream_state(StateFile(path))
    state = decode_array_record(migrated)
    assert b"".join(np.array(value).tobytes() for value in state.values()) == original
    assert 0 <= state["alarm_start"] <= state["alarm_raised"] <= state["alarm_end"] == state["rows"][0] - 1
    assert (
        state["alarm_start_time"] <= state["alarm_peak_time"] <= state["alarm_end_time"] == state["last_time"]
    )
    assert read_stream_state(StateFile(path)) == migrated


@pytest.mark.parametrize("size", [0, 192, 409])
def test_migration_leaves_content_of_impossible_size(size):
    assert migrate_version_0_state(bytes(size)) == bytes(size)


def test_newer_schema_version_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "state")) as connection:
        connection.execute(f"PRAGMA user_version = {SCHEMA_VERSION + 1}")
    with pytest.raises(StateFileError, match="upgrade inlier"):
        StateFile(tmp_path / "state").check_writable()
