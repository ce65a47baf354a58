"""Slow, idle and oversized clients on a real server, with the timeouts shortened."""

import json
import socket
import time
from contextlib import ExitStack, suppress

import numpy as np
import pytest

import inlier
from inlier.service import bodies, protocol

TIMEOUT_SECONDS = 0.3
HEADERS = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
HEALTH_REQUEST = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
LARGE_BODY = b'{"rows": []}'.ljust(2 * bodies.MAX_SMALL_BODY_BYTES)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("limits") / "model.inlier"
    inlier.save(inlier.OneClassKNN().fit(np.random.default_rng(0).normal(size=(50, 1))), path)
    return path


@pytest.fixture(scope="module")
def server(run_server, model_path):
    with run_server(model_path, in_thread=True) as server:
        yield server


@pytest.fixture
def connect_to_server():
    with ExitStack() as stack:

        def open_connection(server, data=b""):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 20))
            connection.sendall(data)
            return connection

        yield open_connection


def read_until_closed(connection):
    received = bytearray()
    with suppress(ConnectionResetError):
        while chunk := connection.recv(2**16):
            received += chunk
    return received


def send_slowly(connection):
    """Send a byte every 20 ms for 10 s, unless the connection fails first."""
    for _ in range(500):
        connection.sendall(b"a")
        time.sleep(0.02)


def format_headers(content_length, extra=b""):
    return HEADERS + extra + b"Content-Length: %d\r\n\r\n" % content_length


@pytest.mark.parametrize("data", [b"", HEADERS, HEALTH_REQUEST + HEADERS], ids=["idle", "first", "second"])
def test_incomplete_headers_time_out(server, connect_to_server, monkeypatch, data):
    monkeypatch.setattr(protocol, "HEADER_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    assert read_until_closed(connect_to_server(server, data)).count(b"HTTP/1.1 200") == data.count(
        HEALTH_REQUEST
    )


@pytest.mark.parametrize(
    "data",
    [HEADERS + b"X-Padding: ", format_headers(10_000, b"Authorization: Bearer wrong\r\n")],
    ids=["header", "body of a refused request"],
)
def test_slow_sending_does_not_extend_header_timeout(server, connect_to_server, monkeypatch, data):
    monkeypatch.setattr(protocol, "HEADER_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    with pytest.raises(ConnectionError):
        send_slowly(connect_to_server(server, data))


def test_header_timeout_does_not_apply_to_request_in_progress(server, connect_to_server, monkeypatch):
    monkeypatch.setattr(protocol, "HEADER_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    connection = connect_to_server(server, format_headers(12))
    time.sleep(2 * TIMEOUT_SECONDS)
    connection.sendall(b'{"rows": []}')
    assert connection.recv(100).startswith(b"HTTP/1.1 200")


def test_stalled_body_gets_408(server, connect_to_server, monkeypatch):
    monkeypatch.setattr(bodies, "BODY_IDLE_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    assert read_until_closed(connect_to_server(server, format_headers(100) + b"{")).startswith(
        b"HTTP/1.1 408"
    )


def test_slow_sending_does_not_extend_body_timeout(server, connect_to_server, monkeypatch):
    monkeypatch.setattr(bodies, "BODY_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    with pytest.raises(ConnectionError):
        send_slowly(connect_to_server(server, format_headers(10_000)))


@pytest.mark.parametrize(
    "data",
    [
        HEADERS + b"X-Padding: " + b"a" * protocol.MAX_HEADER_BYTES,
        HEADERS + b"a: b\r\n" * protocol.MAX_HEADER_COUNT,
    ],
    ids=["header bytes", "header count"],
)
def test_exceeding_protocol_limit_gets_400(server, connect_to_server, data):
    assert read_until_closed(connect_to_server(server, data)).startswith(b"HTTP/1.1 400")


def test_exceeding_pipeline_depth_closes_the_connection(server, connect_to_server):
    """No 400 is sent, since the client would match it to the first, valid request."""
    data = HEALTH_REQUEST * (protocol.MAX_PIPELINED_REQUESTS + 2)
    assert read_until_closed(connect_to_server(server, data)) == b""


def test_client_that_never_reads_is_disconnected(server, connect_to_server, monkeypatch, wait_until):
    monkeypatch.setattr(protocol, "WRITE_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    (column,) = server.anonymous.get("/openapi.json").json()["components"]["schemas"]["Row"]["required"]
    body = json.dumps({"rows": [{column: 0}] * 5000}).encode()
    connection = connect_to_server(server, HEALTH_REQUEST)
    connection.recv(1000)
    (handler,) = (
        candidate
        for candidate in server._server.server_state.connections
        if candidate.client == connection.getsockname()
    )
    handler.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    connection.sendall(format_headers(len(body)) + body)
    assert wait_until(handler.transport.is_closing)
    response = read_until_closed(connection)
    assert response.startswith(b"HTTP/1.1 200")
    assert not response.endswith(b"]}")


def test_idle_connections_do_not_lock_out_new_clients(run_server, model_path, connect_to_server):
    with run_server(model_path, in_thread=True, limit_concurrency=10) as server:
        idle_connections = [connect_to_server(server, HEADERS if index % 2 else b"") for index in range(30)]
        assert server.anonymous.get("/health").status_code == 200
        assert read_until_closed(idle_connections[0]) == b""


@pytest.mark.parametrize("is_chunked", [False, True])
def test_large_bodies_wait_for_a_permit(run_server, model_path, connect_to_server, monkeypatch, is_chunked):
    monkeypatch.setattr(bodies, "MAX_CONCURRENT_LARGE_BODIES", 1)
    with run_server(model_path, in_thread=True) as server:

        def post_large_body():
            content = iter([LARGE_BODY]) if is_chunked else LARGE_BODY
            headers = {"Content-Type": "application/json"}
            return server.anonymous.post("/predict", content=content, headers=headers).status_code

        stalled = connect_to_server(server, format_headers(len(LARGE_BODY), b"Expect: 100-continue\r\n"))
        assert stalled.recv(100).startswith(b"HTTP/1.1 100")
        assert server.anonymous.post("/predict", json={"rows": []}).status_code == 200
        with monkeypatch.context() as patch:
            patch.setattr(bodies, "BODY_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
            assert post_large_body() == 503
        stalled.close()
        assert [post_large_body(), post_large_body()] == [200, 200]
