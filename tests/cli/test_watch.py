"""`inlier watch` on a live file: restarts, rotation, model updates and silence."""

import os
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from synthetic_logs import make_plant_log, make_times

import inlier
from inlier._io import tail
from inlier.cli import watch
from inlier.tables import ColumnOptions, Recipe, fit_table

FRAME = pd.DataFrame(make_plant_log(1000, 2).round(3), columns=["flow", "heat"])
FRAME.insert(0, "time", make_times(1, 1000))
FRAME.loc[[*range(620, 630), *range(750, 1000)], "heat"] += 100
HEADER, *LINES = FRAME[600:].to_csv(index=False, lineterminator="\n").splitlines(keepends=True)
LOG = Path("live.csv")
EXIT_INTERRUPTED = 130


def fit_model(frame, **columns):
    return fit_table(frame, ColumnOptions(time="time", **columns), Recipe(reject_rate=0.001))


@pytest.fixture(scope="module")
def model():
    return fit_model(FRAME[:600])


@pytest.fixture
def follow_log(cli, model, monkeypatch):
    """Return a function that follows `LOG`, performs one step whenever it is idle, and then interrupts it.

    A step is a function, a text to append, or a number of seconds that pass.
    """
    inlier.save(model, "m.inlier")
    elapsed_seconds = []
    monkeypatch.setattr(watch, "time", SimpleNamespace(monotonic=lambda: sum(elapsed_seconds)))

    def run_watch(*steps, options=""):
        pending_steps = list(steps)

        def perform_step(_):
            if not pending_steps:
                raise KeyboardInterrupt
            match pending_steps.pop(0):
                case str(text):
                    append_text(text)
                case int(seconds):
                    elapsed_seconds.append(seconds)
                case function:
                    function()

        monkeypatch.setattr(tail, "time", SimpleNamespace(sleep=perform_step))
        return cli(f"watch m.inlier {LOG} {options}", EXIT_INTERRUPTED)

    return run_watch


def join_lines(start, stop):
    return "".join(LINES[start:stop])


def append_text(text, path=LOG):
    with path.open("ab") as file:
        file.write(text.encode())


def replace_log(text):
    Path("temporary").write_bytes(text.encode())
    Path("temporary").replace(LOG)


def get_alarm_changes(rows):
    return [row["alarm"] for row in rows if row["alarm"] in ("raised", "cleared")]


def assert_matches_batch(rows, model, row_count):
    """Assert that `rows` are the log's first `row_count` rows, once each, with the verdicts of one batch."""
    expected = model.verdicts(FRAME[600 : 600 + row_count])
    assert [float(row["score"]) for row in rows] == expected["score"].tolist()
    assert [row["alarm"] for row in rows] == expected["alarm"].tolist()


def test_restart_resumes_at_saved_offset_with_open_alarm(follow_log, model):
    replace_log(HEADER + join_lines(0, 160) + LINES[160][:-4])
    first = follow_log()
    append_text(LINES[160][-4:] + join_lines(161, 170))
    second = follow_log(join_lines(170, 180))
    assert_matches_batch(first.rows + second.rows, model, 180)
    assert second.column("row", int) == list(range(161, 181))
    assert get_alarm_changes(first.rows) == ["raised", "cleared", "raised"]
    assert "with 1 open alarm" in second.err


def test_new_only_restart_skips_rows_and_keeps_open_alarm(follow_log):
    replace_log(HEADER + join_lines(0, 160))
    follow_log()
    append_text(join_lines(160, 170))
    assert follow_log(join_lines(170, 175), options="--new-only").column("alarm") == ["on"] * 5


def test_no_follow_saves_state_only_on_request(cli, follow_log, model):
    replace_log(HEADER + join_lines(0, 160) + LINES[160][:-4])
    command = f"watch m.inlier {LOG} --no-follow"
    follow_log()
    assert len(cli(command).rows) == len(cli(command).rows) == 161
    first = cli(f"{command} --state s")
    append_text(LINES[160][-4:])
    assert_matches_batch(first.rows + cli(f"{command} --state s").rows, model, 161)
    assert cli(f"{command} --state s").rows == []
    assert "is not a state file" in cli(f"{command} --state {LOG}", 2).err


@pytest.mark.parametrize("is_running", [True, False])
@pytest.mark.parametrize("kind", ["renamed", "truncated", "rewritten", "rewritten-without-oldest"])
def test_replaced_file_repeats_and_loses_no_row(follow_log, model, kind, is_running):
    def rename_log():
        append_text(join_lines(160, 165), LOG.rename("live.csv.1"))
        replace_log(HEADER + join_lines(165, 180))

    step = {
        "renamed": rename_log,
        "truncated": partial(LOG.write_bytes, (HEADER + join_lines(160, 180)).encode()),
        "rewritten": partial(replace_log, HEADER + join_lines(0, 180)),
        "rewritten-without-oldest": partial(replace_log, HEADER + join_lines(140, 180)),
    }[kind]
    replace_log(HEADER + join_lines(0, 160))
    if is_running:
        rows = follow_log(step).rows
    else:
        rows = follow_log().rows
        step()
        rows += follow_log().rows
    assert_matches_batch(rows, model, 180)


def test_next_file_may_have_title_and_another_delimiter(follow_log, model):
    replace_log("Pump 1\n" + HEADER + join_lines(0, 5))
    rows = follow_log(options="--skip 1").rows
    replace_log("Pump 1\n" + (HEADER + join_lines(5, 10)).replace(",", ";").replace(".", ","))
    assert_matches_batch(rows + follow_log(options="--skip 1").rows, model, 10)


def test_unwritable_default_state_does_not_stop_monitoring(follow_log, model, monkeypatch):
    monkeypatch.setattr(watch, "get_default_checkpoint_path", lambda *_: Path("absent/state"))
    replace_log(HEADER + join_lines(0, 5))
    result = follow_log(2, join_lines(5, 10))
    assert "The state cannot be saved" in result.err
    assert_matches_batch(result.rows, model, 10)


def test_rewrite_after_new_only_raises_no_old_alarm(follow_log):
    replace_log(HEADER + join_lines(0, 100))
    result = follow_log(partial(replace_log, HEADER + join_lines(10, 110)), options="--new-only")
    assert result.column("prediction") == ["normal"] * 10


def test_renamed_file_is_followed_until_successor_has_content(follow_log, model):
    replace_log(HEADER + join_lines(0, 5))
    old_path = Path("old.csv")
    steps = partial(LOG.rename, old_path), LOG.touch, 0, partial(append_text, LINES[5], old_path), LINES[6]
    assert_matches_batch(follow_log(*steps).rows, model, 7)


@pytest.mark.parametrize("next_text", ["remainder", HEADER, ""])
def test_line_cut_by_rotation_is_joined_or_rejected(follow_log, model, next_text):
    cut_index = LINES[10].rindex(",") + 2  # one digit of the last cell, which is a valid number
    replace_log(HEADER + join_lines(0, 10) + LINES[10][:cut_index])
    first_text = LINES[10][cut_index:] if next_text == "remainder" else next_text
    rows = follow_log(partial(os.truncate, LOG, 0), first_text + join_lines(11, 15)).rows
    if next_text == "remainder":
        assert_matches_batch(rows, model, 15)
    else:
        assert [row["prediction"] for row in rows] == ["normal"] * 10 + ["error"] + ["normal"] * 4


@pytest.mark.parametrize("cut_index", [4, -6])
def test_header_appended_to_partial_line_gives_one_error_row(follow_log, cut_index):
    replace_log(HEADER + join_lines(0, 3) + LINES[3][:cut_index] + HEADER + join_lines(4, 6))
    assert follow_log().column("prediction") == ["normal"] * 3 + ["error"] + ["normal"] * 2


@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_decimal_comma_feed_is_read_line_by_line(follow_log, model, delimiter):
    header, *lines = (line.replace(",", delimiter).replace(".", ",") for line in [HEADER, *LINES[:8]])
    replace_log(header)
    if delimiter == "\t":  # a tab does not imply the decimal mark, so one number must be unambiguous
        lines[0] = lines[0].replace("\n", "00\n")
    assert_matches_batch(follow_log(*lines).rows, model, 8)


def test_updated_model_is_used_and_keeps_open_alarm(follow_log, model):
    replace_log(HEADER + join_lines(0, 160))
    updated = fit_model(FRAME[100:600])
    result = follow_log(
        partial(Path("m.inlier").write_bytes, b"damaged"),
        partial(inlier.save, updated, "m.inlier"),
        join_lines(160, 170),
    )
    assert "previous model stays in use" in result.err
    assert result.column("alarm")[160:] == ["on"] * 10
    expected = updated.score_samples(FRAME[600:770])[160:]
    assert result.column("score", float)[160:] == pytest.approx(expected)
    assert expected != pytest.approx(model.score_samples(FRAME[600:770])[160:])


def test_model_with_other_columns_closes_alarm_explicitly(follow_log):
    replace_log(HEADER + join_lines(0, 160))
    follow_log()
    inlier.save(fit_model(FRAME[:600].drop(columns="heat")), "m.inlier")
    (event,) = follow_log(options="--alarms-only").rows
    assert (event["prediction"], event["alarm"], event["cause"]) == ("event", "cleared", "model changed")
    assert follow_log().rows == []


def test_silence_alarm_is_raised_once_and_cleared_after_restart(follow_log):
    replace_log(HEADER + join_lines(0, 5))
    assert follow_log(590, LINES[5], 590, options="--alarms-only").rows == []
    (raised,) = follow_log(601, 601, options="--alarms-only").rows
    assert (raised["alarm"], raised["cause"]) == ("raised", "silent")
    assert "10 min" in raised["problem"]
    error, cleared, *_ = follow_log(601, "junk\n", LINES[6], options="--alarms-only").rows
    assert (error["prediction"], cleared["alarm"], cleared["cause"]) == ("error", "cleared", "silent")
    assert follow_log(6, options="--max-silence 5s").column("alarm") == ["raised"]


def test_silence_is_timed_for_each_machine_and_not_in_excluded_period(follow_log):
    fleet = pd.concat([FRAME[:100].assign(pump=name) for name in ("east", "west", "idle")])
    inlier.save(fit_model(fleet, by="pump"), "m.inlier")
    replace_log(f"pump,{HEADER}east,{LINES[0]}WEST,{LINES[0]}")
    result = follow_log(400, f"east,{LINES[1]}", 400, f"west,{LINES[2]}", options="--alarms-only")
    assert [(row["pump"], row["alarm"]) for row in result.rows] == [("west", "raised"), ("west", "cleared")]
    year = time.gmtime().tm_year
    assert follow_log(9999, options=f"--exclude {year - 1}-01-01/{year + 1}-12-31").rows == []


def test_idle_pipe_yields_empty_batches(monkeypatch):
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor, "rb") as reader:
        monkeypatch.setattr("sys.stdin", reader)
        batches = tail.read_line_batches("-", follow=True)
        assert next(batches).lines == []
        os.write(write_descriptor, b"1\n2")
        os.close(write_descriptor)
        assert [line for batch in batches for line in batch.lines] == [b"1", b"2"]
