"""A subject store behind a real server."""

import re
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import httpx
import numpy as np
import pandas as pd
import psutil
import pytest
import uvicorn

from inlier.cli import main
from inlier.service import claims as throttle
from inlier.service import create_app
from inlier.service.claims import MAX_CLAIMS_WITHOUT_TOKEN, THROTTLE_REJECTION_THRESHOLD
from inlier.service.state_file import StateFile, StateFileError
from inlier.subjects import SubjectStore
from inlier.subjects.database import Database

COLUMNS = [f"x{index}" for index in range(16)]


def make_rows(person, row_count, seed=0):
    center = np.random.default_rng(person).normal(0, 5, len(COLUMNS))
    rows = center + np.random.default_rng([person, seed]).normal(size=(row_count, len(COLUMNS)))
    return [dict(zip(COLUMNS, row, strict=True)) for row in rows.tolist()]


def make_claim(name, person):
    """Return a request body with the mean of `person`'s rows, claiming to be `name`."""
    return {"rows": [pd.DataFrame(make_rows(person, 6)).mean().to_dict() | {"user": name}]}


def make_store(directory, people=range(12)):
    directory.mkdir(exist_ok=True)
    rows = [row | {"user": f"u{person}"} for person in people for row in make_rows(person, 6)]
    pd.DataFrame(rows).to_csv(directory / "people.csv", index=False)
    assert (
        main(["fit", str(directory / "people.csv"), "--by", "user", "-o", str(directory / "people.db")]) == 0
    )
    return directory / "people.db"


@pytest.fixture(scope="module")
def server(run_server, tmp_path_factory):
    with run_server(make_store(tmp_path_factory.mktemp("store")), "--workers", "2") as server:
        for client in server.anonymous, server.authenticated:
            client.headers["Connection"] = "close"  # so that either worker may answer
        yield server


def request_verdict(client, body):
    return client.post("/predict", json=body).raise_for_status().json()["verdicts"][0]


def test_unauthenticated_response_has_only_the_prediction(server):
    assert request_verdict(server.anonymous, make_claim("u1", 1)) == {
        "row": 1,
        "prediction": "normal",
        "user": "u1",
    }
    for name in ("u2", "nobody", "U1"):
        for person in (0, 1):
            assert request_verdict(server.anonymous, make_claim(name, person)) == {
                "row": 1,
                "prediction": "anomaly",
                "user": name,
            }
    assert server.anonymous.post("/predict", json=make_claim("u2", 1) | {"explain": True}).status_code == 401
    assert "u1" not in server.anonymous.get("/model").text + server.anonymous.get("/metrics").text
    assert "shifted{" in server.authenticated.get("/metrics").text
    assert "shifted{" not in server.anonymous.get("/metrics").text
    for method in ("GET", "POST", "PATCH", "PUT", "DELETE"):
        assert server.anonymous.request(method, "/subjects/u1", json=make_claim("u1", 5)).status_code == 401


def test_request_counts_are_summed_over_workers(server):
    for _ in range(20):
        server.anonymous.get("/streams")
    assert 'inlier_requests_total{route="streams",status="409"} 20.0' in server.anonymous.get("/metrics").text


def test_authenticated_response_has_scores_and_reasons(server):
    result = request_verdict(server.authenticated, make_claim("u3", 4) | {"explain": True})
    assert result["p_value"] < 0.01
    assert result["reasons"].startswith("x")
    assert "u3" in server.authenticated.get("/model").json()["subjects"]


def test_changes_are_immediately_visible_to_all_workers(server):
    client = server.authenticated
    name = "dept/ann lee"

    def is_accepted(person):
        (prediction,) = {request_verdict(client, make_claim(name, person))["prediction"] for _ in range(3)}
        return prediction == "normal"

    first = client.get("/health").json()["model"]
    assert client.patch(f"/subjects/{name}", json={"rows": make_rows(50, 6)}).status_code == 404
    assert client.post(f"/subjects/{name}", json={"rows": make_rows(50, 6)}).status_code == 201
    assert is_accepted(50)
    assert client.get("/health").json()["model"] != first
    assert client.post(f"/subjects/{name}", json={"rows": make_rows(51, 6)}).status_code == 409
    assert client.patch(f"/subjects/{name}", json={"rows": make_rows(50, 2, seed=1)}).json()["rows"] == 8
    assert client.put(f"/subjects/{name}", json=make_claim("u1", 51)).status_code == 422
    assert client.put(f"/subjects/{name}", json={"rows": make_rows(51, 6)}).json()["rows"] == 6
    assert (is_accepted(50), is_accepted(51)) == (False, True)
    assert client.delete(f"/subjects/{name}").is_success
    assert not is_accepted(51)
    assert (
        client.get(f"/subjects/{name}").status_code == client.delete(f"/subjects/{name}").status_code == 404
    )


@pytest.fixture(scope="module")
def threaded_server(run_server, tmp_path_factory):
    with run_server(make_store(tmp_path_factory.mktemp("throttle")), in_thread=True) as server:
        yield server


@pytest.fixture
def clock(monkeypatch):
    """The throttle's clock, which advances only when a test changes `now`."""
    clock = SimpleNamespace(now=time.time())
    monkeypatch.setattr(throttle, "time", SimpleNamespace(time=lambda: clock.now))
    return clock


def post_claims(client, rows, **options):
    return client.post("/predict", json={"rows": rows, **options})


@pytest.mark.parametrize("name", ["u7", "no one"])
def test_backoff_applies_to_enrolled_and_unknown_subjects(threaded_server, clock, name):
    server = threaded_server
    guesses = make_claim(name, 8)["rows"]
    assert post_claims(server.anonymous, guesses * (MAX_CLAIMS_WITHOUT_TOKEN + 1)).status_code == 413
    assert post_claims(server.anonymous, guesses * THROTTLE_REJECTION_THRESHOLD).is_success
    for expected_delay in 1, 2, 4, 8, 16, 32, 60, 60:
        for client in server.anonymous, server.authenticated:
            response = client.post("/predict", json=make_claim(name, 7))
            assert (response.status_code, response.headers["Retry-After"]) == (429, str(expected_delay))
        clock.now += expected_delay + 0.001
        assert "retry_after" not in request_verdict(server.anonymous, {"rows": guesses})
    assert request_verdict(server.anonymous, make_claim("u8", 8))["prediction"] == "normal"


def test_throttle_counts_each_claim_in_a_batch(threaded_server, clock):
    genuine = make_claim("u1", 1)["rows"]
    guess = make_claim("u1", 2)["rows"]
    rows = (
        guess * (THROTTLE_REJECTION_THRESHOLD - 1)
        + genuine
        + guess * THROTTLE_REJECTION_THRESHOLD
        + (genuine + guess) * 50
    )
    verdicts = post_claims(threaded_server.authenticated, rows, explain=True).json()["verdicts"]
    answered_count = 2 * THROTTLE_REJECTION_THRESHOLD
    assert all(result["score"] is not None for result in verdicts[:answered_count])
    assert verdicts[answered_count:] == [
        dict.fromkeys(verdicts[0]) | {"row": number, "prediction": "anomaly", "user": "u1", "retry_after": 1}
        for number in range(answered_count + 1, len(rows) + 1)
    ]
    metrics = threaded_server.anonymous.get("/metrics").text
    assert 'inlier_rows_total{prediction="throttled"} 100.0' in metrics
    clock.now += 1.001
    assert request_verdict(threaded_server.anonymous, {"rows": genuine})["prediction"] == "normal"


def test_throttled_subject_does_not_withhold_other_verdicts(threaded_server, clock):
    post_claims(threaded_server.anonymous, make_claim("u3", 2)["rows"] * THROTTLE_REJECTION_THRESHOLD)
    rows = [*make_claim("u3", 3)["rows"], *make_claim("u4", 4)["rows"], *make_claim("u5", 4)["rows"]]
    assert post_claims(threaded_server.anonymous, rows).json()["verdicts"] == [
        {"row": 1, "prediction": "anomaly", "user": "u3", "retry_after": 1},
        {"row": 2, "prediction": "normal", "user": "u4"},
        {"row": 3, "prediction": "anomaly", "user": "u5"},
    ]


def test_disabled_throttle_answers_every_claim_without_state_file(run_server, tmp_path):
    with run_server(make_store(tmp_path), in_thread=True, throttle=False) as server:
        verdicts = post_claims(
            server.anonymous, make_claim("u1", 2)["rows"] * 50 + make_claim("u1", 1)["rows"]
        )
        assert server.authenticated.delete("/subjects/u2").is_success
        assert server.anonymous.get("/health").is_success
    assert [result["prediction"] for result in verdicts.json()["verdicts"]] == ["anomaly"] * 50 + ["normal"]
    assert not list(tmp_path.glob("*.state"))


@pytest.mark.parametrize(("options", "expected"), [([], True), (["--no-throttle"], False)])
def test_no_throttle_flag_configures_application(tmp_path, monkeypatch, options, expected):
    apps = []
    monkeypatch.setattr(uvicorn, "run", lambda app, **_: apps.append(app))
    monkeypatch.setenv("INLIER_SERVE_SETTINGS", "")  # so that the command's change is undone
    assert main(["serve", str(make_store(tmp_path)), *options]) == 0
    assert [app.state.is_throttled for app in apps] == [expected]
    assert bool(list(tmp_path.glob("*.state"))) == expected


def test_failed_checkpoint_reports_erased_false_until_retried(threaded_server, monkeypatch):
    def fail_checkpoint(self):
        raise OSError("disk full")

    client = threaded_server.authenticated
    body = {"rows": make_rows(10, 6, seed=1)}
    with monkeypatch.context() as patch:
        patch.setattr(Database, "checkpoint_wal", fail_checkpoint)
        assert client.put("/subjects/u10", json=body).json()["erased"] is False
        assert client.delete("/subjects/u10").json()["erased"] is False
    assert client.get("/subjects/u10").status_code == 404
    assert client.put("/subjects/u10", json=body).json()["erased"] is True


def test_retried_change_is_applied_once_across_workers(server):
    def send_change(method, key, row_count=0, name="retried"):
        body = {"rows": make_rows(60, row_count, seed=row_count)} if row_count else None
        headers = {"Idempotency-Key": str(uuid.UUID(int=key))}
        return server.authenticated.request(method, f"/subjects/{name}", json=body, headers=headers)

    assert [send_change("POST", 1, 6).status_code for _ in range(2)] == [201, 201]
    with ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(lambda _: send_change("PATCH", 2, 2), range(4)))
    assert [response.json()["rows"] for response in responses] == [8] * 4
    assert sum("Idempotent-Replayed" in response.headers for response in responses) == 3
    assert send_change("PATCH", 2, 3).status_code == 422
    assert send_change("POST", 1, 6, name="other").status_code == 201
    assert [send_change("DELETE", 3, name="other").json()["removed"] for _ in range(2)] == ["other"] * 2
    assert send_change("PATCH", 2, 2).status_code == 200  # its saved response is erased, but not its key
    assert server.authenticated.get("/subjects/retried").json()["rows"] == 8
    assert send_change("DELETE", 3).status_code == 200
    assert server.authenticated.get("/subjects/retried").status_code == 404


@pytest.mark.skipif(sys.platform != "linux", reason="requires prlimit")
def test_full_disk_fails_closed_and_status_matches_outcome(run_server, tmp_path):
    """RLIMIT_FSIZE simulates the full disk: the server's writes beyond that file offset fail."""
    path = make_store(tmp_path)
    with run_server(path) as server:
        process = psutil.Process(server.process.pid)
        original_limits = process.rlimit(psutil.RLIMIT_FSIZE)

        def limit_file_size(size):
            process.rlimit(psutil.RLIMIT_FSIZE, (size, original_limits[1]))

        assert server.anonymous.post("/predict", json=make_claim("u1", 1)).is_success
        limit_file_size(1)
        for person in 1, 2:  # an acceptance and a rejection
            assert server.anonymous.post("/predict", json=make_claim("u1", person)).status_code == 503
        health = server.anonymous.get("/health")
        assert (health.status_code, health.json()["status"]) == (503, "unavailable")

        statuses = set()
        for person, size in enumerate([1, 2**13, 2**15, 2**16, 2**24]):
            limit_file_size(size)
            status = server.authenticated.delete(f"/subjects/u{person}").status_code
            assert (status, server.authenticated.get(f"/subjects/u{person}").status_code) in {
                (200, 404),
                (503, 200),
            }
            statuses.add(status)
        assert statuses == {200, 503}
        assert server.anonymous.get("/health").status_code == 200
        assert request_verdict(server.anonymous, make_claim("u9", 9))["prediction"] == "normal"


def test_state_file_failure_after_commit_does_not_fail_the_change(threaded_server, monkeypatch):
    def fail_transaction(self):
        raise StateFileError("disk full")

    monkeypatch.setattr(StateFile, "begin_transaction", fail_transaction)
    client = threaded_server.authenticated
    assert client.put("/subjects/u11", json={"rows": make_rows(11, 4)}).json()["rows"] == 4
    assert client.delete("/subjects/u11").status_code == 200


def test_acknowledged_enrollment_survives_sigkill(run_server, tmp_path):
    store = make_store(tmp_path)
    acknowledged = []
    with run_server(store) as server:

        def enroll_person(person):
            with suppress(httpx.TransportError):
                server.authenticated.post(
                    f"/subjects/p{person}", json={"rows": make_rows(person, 4)}
                ).raise_for_status()
                acknowledged.append(f"p{person}")
                if len(acknowledged) >= 10:
                    server.process.kill()

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(enroll_person, range(100, 140)))
    assert 10 <= len(acknowledged) < 40
    assert set(acknowledged) <= set(SubjectStore(store).enrolments_)


@pytest.mark.filterwarnings("ignore::inlier.subjects.RelearnedWarning")
def test_growing_store_reports_refits(run_server, tmp_path, recwarn):
    with run_server(make_store(tmp_path, [0]), in_thread=True) as server:
        results = [
            server.authenticated.post(f"/subjects/u{person}", json={"rows": make_rows(person, 10)}).json()
            for person in (1, 2, 3)
        ]
        assert [result["relearned"] for result in results] == [False, True, False]
        for person in range(4):
            assert (
                request_verdict(server.anonymous, make_claim(f"u{person}", person))["prediction"] == "normal"
            )
            assert request_verdict(server.anonymous, make_claim(f"u{person}", 9))["prediction"] == "anomaly"
        nearest = request_verdict(server.authenticated, make_claim("u3", 9) | {"explain": True})["nearest"]
    assert all(26 < int(row) <= 36 for row in nearest.split("; "))
    assert not [warning for warning in recwarn if "Check its units" in str(warning.message)]


@pytest.mark.parametrize("subject_type", [int, lambda number: uuid.UUID(int=number)])
def test_python_store_keeps_reject_rate_and_subject_type(run_server, tmp_path, subject_type):
    X = pd.DataFrame([row for person in range(8) for row in make_rows(person, 3)])
    store = SubjectStore(tmp_path / "s.db", reject_rate=0.2).fit(
        X, [subject_type(index // 3) for index in range(24)]
    )
    with run_server(store.path, in_thread=True) as server:
        for person in 20, 21:
            server.authenticated.post(
                f"/subjects/{subject_type(person)}", json={"rows": make_rows(person, 3)}
            )
            metrics = server.anonymous.get("/metrics").text
    assert store.check(make_rows(21, 1)[0], subject_type(21)).accepted
    assert "inlier_promised_share 0.2" in metrics
    assert len(re.findall("inlier_model{", metrics)) == 1


def test_replacing_served_store_corrupts_neither_file(run_server, tmp_path, wait_until):
    path = make_store(tmp_path)
    new_path = make_store(tmp_path / "new", range(20, 50))
    with run_server(path, in_thread=True) as server:

        def is_accepted(person):
            return (
                request_verdict(server.authenticated, make_claim(f"u{person}", person))["prediction"]
                == "normal"
            )

        def has_reloaded(outcome, count):
            return wait_until(
                lambda: f'{{outcome="{outcome}"}} {count}' in server.anonymous.get("/metrics").text
            )

        def enroll_person(person):
            return server.authenticated.post(
                f"/subjects/u{person}", json={"rows": make_rows(person, 6)}
            ).status_code

        assert enroll_person(12) == 201  # so far only in the old file's WAL
        path.rename(tmp_path / "old.db")
        assert enroll_person(13) == 503
        (tmp_path / "damaged").write_text("no store")
        (tmp_path / "damaged").rename(path)
        assert has_reloaded("refused", 1) and is_accepted(12)
        new_path.rename(path)
        assert has_reloaded("loaded", 1) and enroll_person(14) == 201
        assert [is_accepted(person) for person in (12, 14, 49)] == [False, True, True]
        assert len(SubjectStore(path).subjects_) == 31
        make_store(tmp_path, range(60, 68))  # `fit` writes in place
        assert has_reloaded("loaded", 2) and is_accepted(60) and not is_accepted(49)
    assert SubjectStore(tmp_path / "old.db").subjects_ == [f"u{person}" for person in range(13)]


def test_empty_store_raises_at_startup(tmp_path):
    SubjectStore(tmp_path / "s.db").close()
    with pytest.raises(ValueError, match="empty store"):
        create_app(tmp_path / "s.db")
