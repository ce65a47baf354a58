import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import inlier
from inlier._utils import parallel
from inlier._utils.parallel import run_jobs
from inlier.tables.prediction import predict_file_on_cluster

ROWS = np.random.default_rng(0).normal(size=(3000, 10))


def compute_scores(name="OneClassSVM"):
    return getattr(inlier, name)(n_jobs=2).fit(ROWS).score_samples(ROWS)


@pytest.mark.parametrize("name", ["OneClassKNN", "OneClassSVM", "AutoDetector"])
def test_loaded_model_scores_concurrently(name, tmp_path):
    inlier.save(getattr(inlier, name)(n_jobs=2).fit(ROWS), tmp_path / "model")
    model = inlier.load(tmp_path / "model")
    with ThreadPoolExecutor(8) as pool:
        assert_array_equal(list(pool.map(model.score_samples, [ROWS] * 8)), [compute_scores(name)] * 8)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_process_gives_same_scores():
    expected = compute_scores()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(compute_scores).get(120), expected)


def test_process_forked_after_reading_a_file_can_read_and_exit(tmp_path):
    (tmp_path / "rows.csv").write_text("a,b\n1,2\n3,4\n")
    script = """
import os, sys
from inlier._io.records import connect_duckdb

def count_rows():
    return connect_duckdb().sql("SELECT count(*) FROM 'rows.csv'").fetchall()[0][0]

count_rows()
for _ in range(3):
    if not os.fork():
        sys.exit(count_rows())
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, timeout=120)
    assert result.stdout.split() == [b"2"] * 3


def test_joblib_workers_divide_thread_count(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    counts = joblib.Parallel(2)(joblib.delayed(parallel.get_thread_count)() for _ in range(2))
    assert counts == [max(1, joblib.cpu_count() // 2)] * 2


def test_exception_cancels_remaining_slices():
    started = []

    def interrupt_slice(start, stop):
        started.append(start)
        raise KeyboardInterrupt

    with parallel.limit_threads(2), pytest.raises(KeyboardInterrupt):
        parallel.run_parallel_slices(interrupt_slice, 4000, 1e9)
    assert len(started) <= 2


SERVICE_SCRIPT = """
import threading, numpy as np, inlier
rows = np.random.default_rng(0).normal(size=(3000, 10))
model = inlier.OneClassKNN(n_jobs=1).fit(rows)
expected = model.score_samples(rows)

def serve():
    threading.main_thread().join()
    print((model.set_params(n_jobs=2).score_samples(rows) == expected).all())

threading.Thread(target=serve).start()
"""


def test_scoring_works_after_main_thread_exits():
    assert (
        subprocess.run([sys.executable, "-c", SERVICE_SCRIPT], capture_output=True, check=True).stdout
        == b"True\n"
    )


@pytest.mark.parametrize("backend", ["multiprocessing", "threading"])
def test_jobs_preserve_order_on_each_backend(backend):
    progress = []
    with joblib.parallel_config(backend=backend):
        assert run_jobs(pow, [(2, 3), (3, 2)], 2, 2, lambda *counts: progress.append(counts)) == [8, 9]
    assert progress == [(1, 2), (2, 2)]


def test_cluster_prediction_recovers_from_worker_loss(tmp_path):
    from distributed import Client

    for part in range(6):
        np.savetxt(tmp_path / f"{part}.csv", ROWS[part::100, :2], delimiter=",", header="a,b", comments="")
    model = inlier.tables.fit_table(inlier.tables.read_table(tmp_path / "0.csv"))
    cluster_options = {"processes": False, "protocol": "inproc", "dashboard_address": None}
    with Client(n_workers=1, threads_per_worker=1, **cluster_options) as client:
        blocks = predict_file_on_cluster(client, model, tmp_path)
        results = [next(blocks)]
        (address,) = client.nthreads()
        client.sync(client.cluster.scheduler.remove_worker, address, stimulus_id="lost")
        client.cluster.scale(2)
        results += blocks
    expected = inlier.tables.predict_file(model, tmp_path)
    assert_array_equal(*([block.columns["score"] for block in sequence] for sequence in (results, expected)))
