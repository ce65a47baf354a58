"""The service on loopback: latency, throughput against a FastAPI baseline, memory, and crash durability."""

import asyncio
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import uvloop

import inlier
from benchmarks.harness import print_header, print_row, print_target
from inlier.subjects import SubjectStore
from inlier.tables import ColumnOptions, fit_table

TOKEN = "a-token-for-the-benchmark"
CLIENT_COUNT = 50


def create_peer_app():
    """Create the baseline: scikit-learn behind an async FastAPI route, the faster of its two styles."""
    from fastapi import FastAPI
    from pydantic import BaseModel
    from sklearn.neighbors import LocalOutlierFactor

    train = pd.read_csv(os.environ["TRAINING_ROWS"])
    names = list(train)
    model = LocalOutlierFactor(novelty=True).fit(train.to_numpy())
    app = FastAPI()

    class Rows(BaseModel):
        rows: list[dict[str, float]]

    @app.post("/predict")
    async def predict(body: Rows):
        scores = model.decision_function(np.array([[values[name] for name in names] for values in body.rows]))
        return {
            "verdicts": [
                {"prediction": "normal" if score >= 0 else "anomaly", "score": score}
                for score in scores.tolist()
            ]
        }

    return app


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def run_server(port, *command, **environment):
    environment = os.environ | {"INLIER_TOKEN": TOKEN} | environment
    arguments = [sys.executable, "-m", *map(str, command), "--port", str(port)]
    with subprocess.Popen(arguments, env=environment, stderr=subprocess.DEVNULL) as process:
        try:
            for _ in range(2400):
                assert process.poll() is None, "the server did not start"
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            yield process
        finally:
            process.kill()


def format_request(path, rows):
    body = json.dumps({"rows": rows}).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n"
    return f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


async def send_request(connection, message):
    """Send a raw request, since a client library would use more CPU time than the server."""
    reader, writer = connection
    writer.write(message)
    head = await reader.readuntil(b"\r\n\r\n")
    body = await reader.readexactly(int(head.partition(b"content-length: ")[2].partition(b"\r")[0]))
    return int(head[9:12]), body


def generate_load(port, messages, request_count, client_count):
    """Return each request's latency, and the requests per second."""
    latencies = []
    pending = itertools.islice(itertools.cycle(messages), request_count)

    async def run_client():
        connection = await asyncio.open_connection("127.0.0.1", port)
        for message in pending:
            start = time.perf_counter()
            status, body = await send_request(connection, message)
            assert status == 200, body
            latencies.append(time.perf_counter() - start)
        connection[1].close()

    async def run_clients():
        await asyncio.gather(*(run_client() for _ in range(client_count)))

    start = time.perf_counter()
    uvloop.run(run_clients())
    return np.array(latencies), request_count / (time.perf_counter() - start)


def create_model_and_requests(directory, row_count, n_features):
    rng = np.random.default_rng(row_count)
    table = pd.DataFrame(
        rng.normal(size=(row_count + 500, n_features)) @ rng.normal(size=(n_features, n_features))
    ).add_prefix("x")
    table[:row_count].to_csv(directory / "train.csv", index=False)
    inlier.save(fit_table(table[:row_count]), directory / "model.inlier")
    return [format_request("/predict", [record]) for record in table[row_count:].to_dict("records")]


def benchmark_speed(settings, directory):
    print_header(
        "Training rows",
        "server",
        "median, ms",
        "99th percentile, ms",
        "1 client, a second",
        f"{CLIENT_COUNT} clients",
    )
    results = []
    request_count = 300 if settings.quick else 3000
    for shape in (300, 30), (10_000, 10), (10_000, 50):
        messages = create_model_and_requests(directory, *shape)
        measured = {}
        commands = {
            "inlier": ["inlier", "serve", directory / "model.inlier"],
            "peer": ["uvicorn", "--factory", "benchmarks.service:create_peer_app", "--no-access-log"],
        }
        for name, command in commands.items():
            with run_server(port := find_free_port(), *command, TRAINING_ROWS=str(directory / "train.csv")):
                generate_load(port, messages, 100, 1)
                latencies, serial_throughput = generate_load(port, messages, request_count, 1)
                measured[name] = (
                    *(1000 * np.quantile(latencies, [0.5, 0.99])),
                    serial_throughput,
                    generate_load(port, messages, 2 * request_count, CLIENT_COUNT)[1],
                )
            print_row(f"{shape[0]:,} x {shape[1]}", name, *map(float, measured[name]))
        results.append((*measured["inlier"][:2], measured["inlier"][3] / measured["peer"][3]))
    medians, tails, ratios = np.transpose(results)
    print_target("worst median, ms", medians.max(), at_most=2)
    print_target("worst 99th percentile, ms", tails.max(), at_most=10)
    print_target(f"least ratio of requests a second, {CLIENT_COUNT} clients", ratios.min(), at_least=2)


def benchmark_memory(settings, directory):
    messages = create_model_and_requests(directory, 300, 10)
    step = 2000 if settings.quick else 100_000
    with run_server(port := find_free_port(), "inlier", "serve", directory / "model.inlier") as process:
        sizes = []
        for _ in range(10):
            generate_load(port, messages, step, CLIENT_COUNT)
            sizes.append(psutil.Process(process.pid).memory_info().rss / 1e6)
    print(f"\nMB after each {step:,} requests: {', '.join(f'{size:.1f}' for size in sizes)}")
    print_target("growth after the first tenth, MB", sizes[-1] - sizes[0], at_most=5)


def make_subject_rows(number, row_count):
    rng = np.random.default_rng(number)
    rows = rng.normal(0, 5, 16) + rng.normal(size=(row_count, 16))
    return [{f"x{index}": value for index, value in enumerate(values)} for values in rows.tolist()]


def benchmark_kills(settings, directory):
    store = directory / "people.db"
    port = find_free_port()
    numbers = itertools.count(100)
    acknowledged = []
    checks = []
    table = pd.DataFrame(
        [record | {"user": f"u{n}"} for n in range(100) for record in make_subject_rows(n, 5)]
    )
    SubjectStore.from_model(fit_table(table, ColumnOptions(by="user")), store).close()

    async def run_client():
        with suppress(OSError, EOFError):
            connection = await asyncio.open_connection("127.0.0.1", port)
            for number in itertools.islice(numbers, 1000):
                status, body = await send_request(
                    connection, format_request(f"/subjects/u{number}", make_subject_rows(number, 5))
                )
                assert status == 201, body
                acknowledged.append(f"u{number}")
                claim = make_subject_rows(number, 5)[0] | {"user": f"u{number}"}
                body = (await send_request(connection, format_request("/predict", [claim])))[1]
                checks.append(json.loads(body)["verdicts"][0]["prediction"] == "normal")

    async def run_until_killed(process, seconds):
        asyncio.get_running_loop().call_later(seconds, process.kill)
        await asyncio.gather(*(run_client() for _ in range(CLIENT_COUNT)))

    rounds = 2 if settings.quick else 10
    for seconds in np.random.default_rng(0).uniform(0.5, 2, rounds):
        with run_server(port, "inlier", "serve", store) as process:
            uvloop.run(run_until_killed(process, seconds))
    print(
        f"\n{rounds} kills; {len(acknowledged):,} enrolments acknowledged; "
        f"{sum(checks):,} of {len(checks):,} checks accepted"
    )
    print_target(
        "acknowledged enrolments lost",
        len(set(acknowledged) - set(SubjectStore(store).enrolments_)),
        at_most=0,
    )


def run(settings):
    for name, run_benchmark in {
        "speed": benchmark_speed,
        "memory": benchmark_memory,
        "kills": benchmark_kills,
    }.items():
        if settings.is_selected(name):
            with tempfile.TemporaryDirectory() as directory:
                run_benchmark(settings, Path(directory))
