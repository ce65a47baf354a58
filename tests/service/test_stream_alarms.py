"""An open alarm survives resent rows, model updates and restarts; alarms and ages are exported."""

import json
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pandas as pd
import pytest
from synthetic_logs import make_plant_log, make_times

import inlier
from inlier._utils.records import decode_array_record
from inlier.service import streams
from inlier.tables import ColumnOptions, fit_table

FRAME = pd.DataFrame(make_plant_log(700, 2).round(3), columns=["flow", "heat"])
FRAME["time"] = make_times(1, 700).astype(str)
FRAME.loc[620:, "heat"] += 100


def save_model(frame, path):
    inlier.save(fit_table(frame, ColumnOptions(time="time")), path)


def push_rows(server, start, stop, name="pump"):
    body = {"rows": FRAME[start:stop].to_dict("records")}
    return server.anonymous.post(f"/streams/{name}", json=body).raise_for_status().json()


def get_statuses(response):
    return {verdict["alarm"] for verdict in response["verdicts"]}


@pytest.fixture
def model_path(tmp_path):
    save_model(FRAME[:600], tmp_path / "m.inlier")
    return tmp_path / "m.inlier"


def test_open_alarm_survives_resend_update_and_restart(run_server, model_path, wait_until):
    with run_server(model_path, in_thread=True) as server:
        first = push_rows(server, 600, 640)
        resent = push_rows(server, 600, 640)
        assert (resent["rows"], resent["alarm"], get_statuses(resent)) == (40, first["alarm"], {"on"})
        save_model(FRAME[100:600], model_path)
        assert wait_until(lambda: server.anonymous.get("/health").json()["model"] != first["model"])
        updated = push_rows(server, 640, 650)
    with run_server(model_path, in_thread=True) as server:
        restarted = push_rows(server, 650, 660)
    for response in updated, restarted:
        assert (response["is_new"], get_statuses(response)) == (False, {"on"})
        assert response["alarm"]["start_time"] == first["alarm"]["start_time"]
        assert "closed_alarm" not in response


def test_model_with_other_columns_closes_alarm_explicitly(run_server, model_path):
    with run_server(model_path, in_thread=True) as server:
        alarm = push_rows(server, 600, 640)["alarm"]
    save_model(FRAME[:600].drop(columns="heat"), model_path)
    with run_server(model_path, in_thread=True) as server:
        response = push_rows(server, 640, 641)
    assert (response["is_new"], response["alarm"]) == (True, None)
    assert response["closed_alarm"] == alarm | {"is_open": False}


def test_state_saved_as_json_is_resumed(run_server, model_path):
    with run_server(model_path, in_thread=True) as server:
        push_rows(server, 600, 640)
    with closing(sqlite3.connect(f"{model_path}.state")) as connection, connection:
        (content,) = connection.execute("SELECT state FROM streams").fetchone()
        state = {name: array.tolist() for name, array in decode_array_record(content).items()}
        connection.execute("UPDATE streams SET state = ?", [json.dumps(state).encode()])
    with run_server(model_path, in_thread=True) as server:
        response = push_rows(server, 640, 650)
    expected = inlier.load(model_path).score_samples(FRAME[600:650])[40:]
    assert [verdict["score"] for verdict in response["verdicts"]] == expected.tolist()
    assert get_statuses(response) == {"on"}


def test_alarms_and_ages_are_exported(run_server, model_path, monkeypatch):
    clock = SimpleNamespace(time=lambda: 1000.0)
    monkeypatch.setattr(streams, "time", clock)
    with run_server(model_path, in_thread=True) as server:
        push_rows(server, 600, 640, "faulty")
        clock.time = lambda: 1060.0
        push_rows(server, 600, 640, "faulty")  # resent rows do not make a stream fresh
        push_rows(server, 600, 605, "healthy")
        clock.time = lambda: 1090.0
        summaries = server.anonymous.get("/streams").json()["streams"]
        metric_lines = server.anonymous.get("/metrics").text.splitlines()
    assert [(summary["age_seconds"], bool(summary["alarm"])) for summary in summaries] == [
        (90, True),
        (30, False),
    ]
    assert {
        "inlier_open_alarms 1.0",
        'inlier_stream_alarm{stream="faulty"} 1.0',
        'inlier_stream_alarm{stream="healthy"} 0.0',
        'inlier_stream_age_seconds{stream="faulty"} 90.0',
    } <= set(metric_lines)
