"""`POST /identify`: its token, its verdicts, and the throttle that it shares with claims."""

import logging

import numpy as np
import pandas as pd
import pytest

from inlier.cli import main
from inlier.service import claims

COLUMNS = [f"x{index}" for index in range(16)]
CENTERS = np.random.default_rng(0).normal(0, 5, (12, len(COLUMNS)))


def make_rows(*people):
    values = CENTERS[list(people)] + np.random.default_rng(people).normal(0, 0.5, (len(people), len(COLUMNS)))
    return pd.DataFrame(values, columns=COLUMNS).to_dict("records")


@pytest.fixture(scope="module")
def server(run_server, tmp_path_factory):
    directory = tmp_path_factory.mktemp("gallery")
    people = list(range(10)) * 4
    frame = pd.DataFrame(make_rows(*people)).assign(user=[f"person{index}" for index in people])
    frame.to_csv(directory / "people.csv", index=False)
    store = str(directory / "people.db")
    assert (
        main(["fit", str(directory / "people.csv"), "--by", "user", "--accept-rate", "0.01", "-o", store])
        == 0
    )
    with run_server(store, in_thread=True) as server:
        yield server


def identify_rows(server, rows, **options):
    return server.authenticated.post("/identify", json={"rows": rows, **options})


def get_subjects(response):
    return [verdict["user"] for verdict in response.raise_for_status().json()["verdicts"]]


def test_token_is_required_on_loopback(server):
    response = server.anonymous.post("/identify", json={"rows": make_rows(1)})
    assert response.status_code == 401
    assert "person" not in response.text


def test_verdicts_follow_enrollments_and_no_name_is_logged(server, caplog):
    caplog.set_level(logging.DEBUG, "inlier")
    response = identify_rows(server, make_rows(1, 10))
    assert list(response.json()["verdicts"][0]) == ["row", "prediction", "score", "p_value", "user"]
    assert get_subjects(response) == ["person1", None]
    server.authenticated.post("/subjects/newcomer", json={"rows": make_rows(10, 10, 10)}).raise_for_status()
    assert get_subjects(identify_rows(server, make_rows(10))) == ["newcomer"]
    assert identify_rows(server, make_rows(1), explain=True).json()["verdicts"][0]["candidate"] == "person1"
    assert get_subjects(identify_rows(server, [])) == []
    assert identify_rows(server, [{"x0": 1}]).status_code == 422
    assert "person" not in caplog.text + server.authenticated.get("/metrics").text


def test_throttle_is_shared_with_claims(server, monkeypatch):
    monkeypatch.setattr(claims, "_compute_backoff", lambda rejection_count: 60 * (rejection_count >= 3))
    wrong_claims = [row | {"user": "person2"} for row in make_rows(11, 11, 11)]
    server.anonymous.post("/predict", json={"rows": wrong_claims}).raise_for_status()
    assert identify_rows(server, make_rows(2)).status_code == 429
    response = identify_rows(server, make_rows(2, 3), explain=True)
    assert get_subjects(response) == [None, "person3"]
    assert "person2" not in response.text

    guesses = [row | {"x0": row["x0"] + 30} for row in make_rows(4, 4, 4)]
    verdicts = identify_rows(server, guesses, explain=True).json()["verdicts"]
    assert {(verdict["user"], verdict["candidate"]) for verdict in verdicts} == {(None, "person4")}
    genuine_claim = make_rows(4)[0] | {"user": "person4"}
    assert server.anonymous.post("/predict", json={"rows": [genuine_claim]}).status_code == 429


def test_openapi_describes_rows_without_the_subject(server):
    api = server.anonymous.get("/openapi.json").json()
    assert "/identify" in api["paths"]
    assert api["components"]["schemas"]["UnclaimedRow"]["required"] == COLUMNS
