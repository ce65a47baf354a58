"""Detectors, classifiers and monitors behind a real server."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pandas as pd
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import inlier
from inlier.cli import main
from inlier.service import create_app
from inlier.service.bodies import MAX_BODY_BYTES, MAX_REQUEST_ROWS
from inlier.service.loaded_model import ModelReloader

REQUEST_HEAD = "POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"


def run_command(*arguments):
    assert main(list(map(str, arguments))) == 0


def read_json_rows(path):
    return json.loads(pd.read_csv(path).to_json(orient="records", double_precision=15))


def predict_with_command(model, data, *options):
    output = model.with_suffix(".jsonl")
    run_command("predict", model, data, "-o", output, *options)
    return [json.loads(line) for line in output.read_text().splitlines()]


def normalize_verdicts(verdicts):
    """Replace empty strings by None, as the command's output file does."""
    return [{key: None if value == "" else value for key, value in row.items()} for row in verdicts]


def fetch_metrics(server):
    families = text_string_to_metric_families(server.anonymous.get("/metrics").text)
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


@pytest.fixture(scope="module")
def model(tmp_path_factory, examples_directory):
    path = tmp_path_factory.mktemp("served") / "benign.inlier"
    run_command("fit", examples_directory / "benign.csv", "-o", path)
    return path


@pytest.fixture(scope="module")
def server(run_server, model):
    with run_server(model, in_thread=True) as server:
        yield server


@pytest.fixture(scope="module")
def rows(examples_directory):
    return read_json_rows(examples_directory / "new.csv")


def test_verdicts_match_predict_command(server, model, rows, examples_directory):
    response = server.anonymous.post("/predict", json={"rows": rows, "explain": True}).json()
    assert normalize_verdicts(response["verdicts"]) == normalize_verdicts(
        predict_with_command(model, examples_directory / "new.csv", "--explain")
    )
    assert (
        response["model"]
        == server.anonymous.get("/model").json()["id"]
        == inlier.persistence.identity(inlier.load(model)).id
    )
    assert server.anonymous.post("/predict", json={"rows": []}).json()["verdicts"] == []


def test_batched_requests_get_independent_responses(server, model, rows, examples_directory):
    def request_verdict(index):
        row = rows[index] | ({"mean_area": 1e200} if index % 10 == 0 else {})
        response = server.anonymous.post("/predict", json={"rows": [row]})
        return response.json().get("verdicts", [response.status_code])[0]

    with ThreadPoolExecutor(16) as pool:
        verdicts = list(pool.map(request_verdict, range(len(rows))))
    expected = predict_with_command(model, examples_directory / "new.csv")
    assert verdicts == [verdict if index % 10 else 422 for index, verdict in enumerate(expected)]


@pytest.mark.parametrize("value", ["large", [1], {"a": 1}, True, "9" * 2000, 1e200, 10**400, ...])
def test_invalid_value_error_names_row_and_column(server, rows, value):
    invalid_row = {name: cell for name, cell in (rows[1] | {"mean_area": value}).items() if cell is not ...}
    response = server.anonymous.post("/predict", json={"rows": [rows[0], invalid_row]})
    assert response.status_code == 422
    assert "row 2, column 'mean_area'" in response.json()["detail"]


@pytest.mark.parametrize(
    ("content", "status"),
    [(b"{", 400), (b'{"rows": [NaN]}', 400), (b"[" * 9999, 400), (b"[]", 422), (b'{"rows": [1]}', 422)],
)
def test_malformed_body_is_rejected(server, content, status):
    headers = {"Content-Type": "application/json"}
    assert server.anonymous.post("/predict", content=content, headers=headers).status_code == status


def test_oversized_request_gets_413(server):
    assert server.anonymous.post("/predict", json={"rows": [{}] * (MAX_REQUEST_ROWS + 1)}).status_code == 413
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection:  # no body is ever sent
        connection.sendall(f"{REQUEST_HEAD}Content-Length: {MAX_BODY_BYTES + 1}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://page.example"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Host": "page.example"}, 401),
        ({"X-Forwarded-For": "192.0.2.1"}, 401),
        ({"Authorization": "Bearer not-the-token-of-the-tests"}, 401),
    ],
)
def test_browser_and_unauthenticated_requests_are_rejected(server, rows, headers, status):
    assert server.anonymous.post("/predict", json={"rows": rows[:1]}, headers=headers).status_code == status


def test_token_allows_non_loopback_host_header(server, rows):
    assert server.authenticated.post(
        "/predict", json={"rows": rows[:1]}, headers={"Host": "a.example"}
    ).is_success


def test_public_address_requires_long_token(model, monkeypatch):
    monkeypatch.delenv("INLIER_TOKEN", raising=False)
    with pytest.raises(ValueError, match="needs a token"):
        create_app(model, is_public=True)
    with pytest.raises(ValueError, match="16 characters"):
        create_app(model, token="short")


def test_openapi_schema_lists_model_columns(server, rows):
    api = server.anonymous.get("/openapi.json").json()
    row = api["components"]["schemas"]["Row"]
    assert row["required"] == [name for name in rows[0] if name not in ("id", "diagnosis")]
    assert list(api["components"]["schemas"]["Verdict"]["properties"]) == [
        "row",
        "prediction",
        "score",
        "p_value",
    ]
    assert (
        server.authenticated.get("/subjects/ann").status_code
        == server.anonymous.get("/streams").status_code
        == 409
    )


def test_metrics_show_rates_and_shifts(server, examples_directory):
    normal = read_json_rows(examples_directory / "benign.csv") * 2
    server.anonymous.post("/predict", json={"rows": normal})
    before = fetch_metrics(server)
    assert before["inlier_promised_share",] == 0.05
    assert before["inlier_rejected_share",] < 0.1
    assert before["inlier_column_shifted", "mean_area"] == 0
    server.anonymous.post(
        "/predict", json={"rows": [row | {"mean_area": row["mean_area"] * 1000} for row in normal]}
    )
    after = fetch_metrics(server)
    assert (after["inlier_column_shifted", "mean_area"], after["inlier_rejected_share",]) == (1, 1)
    assert after["inlier_rows_total", "anomaly"] - before.get(("inlier_rows_total", "anomaly"), 0) == 500
    assert (
        after["inlier_request_seconds_count", "predict"]
        == before["inlier_request_seconds_count", "predict"] + 1
    )


def test_new_file_is_reloaded_and_corrupt_file_is_refused(
    run_server, tmp_path, examples_directory, rows, wait_until
):
    path = tmp_path / "m.inlier"
    run_command("fit", examples_directory / "benign.csv", "-o", path, "--method", "knn")
    with run_server(path, in_thread=True) as server:

        def get_model_id():
            return (
                server.anonymous.post("/predict", json={"rows": rows[:1]}).raise_for_status().json()["model"]
            )

        first = get_model_id()
        run_command("fit", examples_directory / "biopsies.csv", "-o", path, "--label", "diagnosis")
        assert wait_until(lambda: get_model_id() != first)
        second = get_model_id()
        response = server.anonymous.post("/predict?explain=true", json={"rows": rows[:20]})
        assert (
            normalize_verdicts(response.json()["verdicts"])
            == normalize_verdicts(predict_with_command(path, examples_directory / "new.csv", "--explain"))[
                :20
            ]
        )
        os.truncate(path, 1000)
        assert wait_until(lambda: ("inlier_reloads_total", "refused") in fetch_metrics(server))
        assert get_model_id() == second


def test_sigterm_finishes_a_request_in_flight_and_no_value_is_logged(run_server, model, rows, wait_until):
    body = json.dumps({"rows": rows[:1]}).encode()
    with (
        run_server(model, token="") as server,
        socket.create_connection(("127.0.0.1", server.port), 60) as connection,
    ):
        assert server.anonymous.post(
            "/predict", json={"rows": [rows[0] | {"mean_area": "secret"}]}
        ).is_client_error
        connection.sendall(
            f"{REQUEST_HEAD}Expect: 100-continue\r\nContent-Length: {len(body)}\r\n\r\n".encode()
        )
        assert connection.recv(1000).startswith(b"HTTP/1.1 100")
        server.process.terminate()
        assert wait_until(lambda: any("Shutting down" in line for line in server.log))
        connection.sendall(body)
        assert connection.recv(1000).startswith(b"HTTP/1.1 200")
        assert server.process.wait(60) == 0
    assert "secret" not in "".join(server.log)


def test_stream_state_persists_across_restarts_and_workers(run_server, tmp_path):
    rng = np.random.default_rng(0)
    times = pd.date_range("2024-01-01", periods=660, freq="min").astype(str)
    log = pd.DataFrame({"time": times, "heat": rng.normal(60, 1, 660), "load": rng.normal(5, 1, 660)}).round(
        3
    )
    log.loc[640:, "heat"] += 15
    log[:600].to_csv(tmp_path / "past.csv", index=False)
    log[600:].to_csv(tmp_path / "now.csv", index=False)
    path = tmp_path / "pump.inlier"
    rows = read_json_rows(tmp_path / "now.csv")
    verdicts = []
    run_command("fit", tmp_path / "past.csv", "-o", path, "--time", "time")
    expected = normalize_verdicts(predict_with_command(path, tmp_path / "now.csv"))
    with run_server(path) as server:
        assert (
            normalize_verdicts(server.anonymous.post("/predict", json={"rows": rows}).json()["verdicts"])
            == expected
        )
        verdicts += server.anonymous.post("/streams/pump", json={"rows": rows[:41]}).json()["verdicts"]
        server.process.kill()
    with run_server(path, in_thread=True) as server, run_server(path, in_thread=True) as other:
        assert (
            server.anonymous.post("/streams/pump", json={"rows": [rows[41] | {"time": "soon"}]}).status_code
            == 422
        )
        for worker, row in zip(cycle([server, other]), rows[41:]):
            verdicts += worker.anonymous.post("/streams/pump", json={"rows": [row]}).json()["verdicts"]
        (stream,) = server.anonymous.get("/streams").json()["streams"]
        assert server.anonymous.delete("/streams/pump").is_success
        assert server.anonymous.get("/streams/pump").status_code == 404
    assert [row | {"row": index} for index, row in enumerate(normalize_verdicts(verdicts), 1)] == expected
    assert (stream["rows"], stream["alarm"]["sensors"], stream["alarm"]["start_time"]) == (
        60,
        ["heat"],
        times[640],
    )


def test_fleet_stream_names_select_machines(run_server, tmp_path):
    times = np.tile(pd.date_range("2024-01-01", periods=150, freq="min").astype(str), 2)
    heat = np.repeat([60, 90], 150) + np.random.default_rng(0).normal(size=300)
    log = pd.DataFrame({"time": times, "heat": heat, "pump": np.repeat(["1.1", "North"], 150)})
    log.to_csv(tmp_path / "past.csv", index=False)
    run_command(
        "fit", tmp_path / "past.csv", "-o", tmp_path / "fleet.inlier", "--time", "time", "--by", "pump"
    )
    body = {"rows": [{"time": "2024-01-02 00:00:00", "heat": 60}]}
    with run_server(tmp_path / "fleet.inlier", in_thread=True) as server:
        cool, hot, unknown = (
            server.anonymous.post(f"/streams/{n}", json=body) for n in ("1.1", "north", "1.10")
        )
    assert [response.json()["verdicts"][0]["prediction"] for response in (cool, hot)] == ["normal", "anomaly"]
    assert (hot.json()["stream"], unknown.status_code) == ("North", 404)


def test_retried_push_is_applied_once(run_server, tmp_path, examples_directory):
    path = tmp_path / "pump.inlier"
    run_command("fit", examples_directory / "pump.csv", "-o", path, "--time", "time")
    rows = read_json_rows(examples_directory / "pump_later.csv")
    with run_server(path, in_thread=True) as server:

        def push_rows(rows, key):
            return server.anonymous.post(
                "/streams/pump", json={"rows": rows}, headers={"Idempotency-Key": key}
            )

        first = push_rows(rows[:3], "a" * 16)
        retry = push_rows(rows[:3], "a" * 16)
        assert retry.json() == first.json()
        assert retry.headers["Idempotent-Replayed"] == "true"
        assert push_rows(rows[3:5], "a" * 16).status_code == 422
        assert push_rows(rows[3:5], "b" * 15).status_code == 400
        assert push_rows(rows[3:5], "b" * 16).json()["rows"] == 5
        server.anonymous.delete("/streams/pump")
        assert push_rows(rows[3:5], "b" * 16).json()["rows"] == 2


@pytest.mark.parametrize(
    ("method", "path", "expected"),
    [
        ("OPTIONS", "/subjects/ann", "DELETE, GET, HEAD, PATCH, POST, PUT"),
        ("PUT", "/streams/pump", "DELETE, GET, HEAD, POST"),
        ("GET", "/predict", "POST"),
        ("POST", "/openapi.json", "GET, HEAD"),
    ],
)
def test_405_lists_every_allowed_method(server, method, path, expected):
    response = server.authenticated.request(method, path)
    assert (response.status_code, response.headers["Allow"]) == (405, expected)


def save_knn_model(path, seed):
    model = inlier.OneClassKNN().fit(np.random.default_rng(seed).normal(size=(30, 2)))
    inlier.save(model, path)
    return path


@pytest.mark.parametrize(("prefix", "options"), [("/ml", {"mount_path": "/ml"}), ("", {"root_path": "/ml"})])
def test_routes_and_reloading_honor_root_path(run_server, tmp_path, wait_until, prefix, options):
    path = save_knn_model(tmp_path / "model.inlier", seed=0)
    with (
        run_server(path, in_thread=True, **options) as server,
        server.create_client(Via="1.1 proxy") as proxied,
    ):
        first_id = proxied.get(f"{prefix}/health").raise_for_status().json()["model"]
        assert proxied.get(f"{prefix}/model").status_code == 401
        assert server.anonymous.post(f"{prefix}/predict", json={"rows": []}).status_code == 200
        assert server.anonymous.put(f"{prefix}/predict").headers["Allow"] == "POST"
        assert 'route="predict",status="200"} 1.0' in server.anonymous.get(f"{prefix}/metrics").text
        save_knn_model(path, seed=1)
        assert wait_until(lambda: proxied.get(f"{prefix}/health").json()["model"] != first_id)


FORKING_SERVER = """
import os, socket, sys, uvicorn
from inlier.service import create_app

app = create_app(sys.argv[1])
listener = socket.create_server(("127.0.0.1", 0))
if pid := os.fork():
    print(pid, listener.getsockname()[1], flush=True)
    os.waitpid(pid, 0)
else:
    uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none")).run([listener])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="requires fork")
def test_forked_worker_reloads_model(tmp_path, wait_until):
    path = save_knn_model(tmp_path / "model.inlier", seed=0)
    environment = os.environ | {"PYTHONPATH": str(Path(inlier.__file__).parents[1])}
    command = [sys.executable, "-c", FORKING_SERVER, path]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as parent:
        pid, port = map(int, parent.stdout.readline().split())
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client:
                first_id = client.get("/health").json()["model"]
                save_knn_model(path, seed=1)
                assert wait_until(lambda: client.get("/health").json()["model"] != first_id)
        finally:
            psutil.Process(pid).kill()


def test_reload_detects_change_of_mtime_alone(tmp_path):
    """On Windows, an in-place write of the same size changes only the modification time."""
    reloader = ModelReloader(str(save_knn_model(tmp_path / "model.inlier", seed=0)))
    assert reloader.reload_if_changed() is None
    file_stat = reloader._file_stat
    fields = {name: getattr(file_stat, name) for name in dir(file_stat) if name.startswith("st_")}
    reloader._file_stat = SimpleNamespace(**fields | {"st_mtime_ns": file_stat.st_mtime_ns - 1})
    assert reloader.reload_if_changed() == "loaded"


def test_metrics_cover_live_workers_and_workers_exit_with_parent(run_server, model, rows, wait_until):
    with run_server(model, "--workers", "2") as server:
        response = server.anonymous.post("/predict", json={"rows": rows})
        client_address = response.extensions["network_stream"].get_extra_info("client_addr")
        parent = psutil.Process(server.process.pid)
        (busy_worker,) = (
            worker
            for worker in parent.children()
            if any(connection.raddr == client_address for connection in worker.net_connections())
        )
        expected = np.mean([verdict["prediction"] == "anomaly" for verdict in response.json()["verdicts"]])
        server.anonymous.headers["Connection"] = "close"  # so that either worker may respond
        assert {fetch_metrics(server)["inlier_rejected_share",] for _ in range(5)} == {expected}

        busy_worker.kill()
        busy_worker.wait(60)
        metrics = fetch_metrics(server)
        assert metrics["inlier_recent_rows",] == 0
        assert metrics["inlier_rows_total", "anomaly"] == round(expected * len(rows))

        workers = parent.children()
        server.process.kill()
        try:
            assert wait_until(lambda: all(map(has_exited, workers)))
            socket.create_server(("127.0.0.1", server.port)).close()
        finally:
            for worker in workers:
                with suppress(psutil.NoSuchProcess):
                    worker.kill()


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
