"""Subject stores and service state files written by release 0.2 open whole. Never rewrite these fixtures."""

import json
import shutil
import time
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose
from starlette.testclient import TestClient

from inlier.service import create_app
from inlier.subjects import SubjectStore

FIXTURES = Path(__file__).parent / "fixtures/format-2/stores"
STORE_NAMES = ["cohort", "cohort-accept-rate", "detectors"]
TOKEN = "a-token-for-the-tests"


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "released")


def read_expected(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


def check_claims(store, expected):
    claims = pd.DataFrame(expected["claims"])
    return store.check(claims.drop(columns="user"), claims["user"])


def create_client(directory, model_name):
    app = create_app(directory / model_name, token=TOKEN, state=directory / "service.state")
    return TestClient(app, headers={"Authorization": f"Bearer {TOKEN}"})


@pytest.mark.parametrize("name", STORE_NAMES)
def test_released_store_keeps_subjects_and_verdicts(directory, name):
    expected = read_expected(name)
    with SubjectStore(directory / f"{name}.db") as store:
        verdicts = check_claims(store, expected)
        assert {subject: entry.rows for subject, entry in store.enrolments_.items()} == expected["row_counts"]
        assert store.changes_ == expected["changes"]
    assert verdicts.accepted.tolist() == expected["accepted"]
    assert verdicts.known.tolist() == expected["known"]
    assert_allclose(verdicts.scores, expected["scores"], rtol=1e-5, atol=1e-5)
    assert_allclose(verdicts.p_values, expected["p_values"], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", STORE_NAMES)
def test_released_store_accepts_changes(directory, name):
    expected = read_expected(name)
    with SubjectStore(directory / f"{name}.db") as store:
        store.remove("u1")
    with SubjectStore(directory / f"{name}.db") as store:
        assert set(store.enrolments_) == set(expected["row_counts"]) - {"u1"}
        assert check_claims(store, expected).accepted[:3].tolist() == [True, False, True]


def test_released_state_file_keeps_open_alarm(directory):
    expected = read_expected("service")
    with create_client(directory, "pump.inlier") as client:
        stream = client.get("/streams/pump").json()
        continued = client.post("/streams/pump", json={"rows": expected["next_rows"]}).json()
    assert stream["rows"] == expected["stream"]["rows"]
    assert stream["alarm"] == expected["stream"]["alarm"]
    assert not continued["is_new"]
    assert continued["rows"] == stream["rows"] + len(expected["next_rows"])
    assert continued["alarm"]["is_open"]
    assert continued["alarm"]["start_time"] == stream["alarm"]["start_time"]


def test_released_state_file_keeps_throttled_name(directory, monkeypatch):
    expected = read_expected("service")
    claims = read_expected("cohort")["claims"]
    assert claims[0]["user"] == expected["throttled"]
    with create_client(directory, "cohort.db") as client:
        monkeypatch.setattr(time, "time", lambda: expected["time"])
        throttled = client.post("/predict", json={"rows": [claims[0]]})
        other = client.post("/predict", json={"rows": [claims[1]]})
    assert throttled.status_code == 429
    assert other.json()["verdicts"][0]["prediction"] == "normal"
