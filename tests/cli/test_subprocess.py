"""Behavior that requires a subprocess: pipes, signals and imports."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest

import inlier
from inlier.tables import predict_partitions

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(inlier.__file__).parents[1])}


def start_process(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, *arguments], env=ENVIRONMENT, **pipes)


def test_help_gives_examples_and_imports_nothing_heavy():
    out, imports = start_process("-X", "importtime", "-m", "inlier", "--help").communicate()
    assert b"inlier fit normal.csv" in out
    assert not any(name in imports for name in (b"numpy", b"duckdb", b"rich"))


def test_piped_output_has_predictions_and_no_progress_bar(cli):
    cli("fit benign.csv -o m")
    expected = cli("predict m new.csv")
    out, err = start_process("-m", "inlier", "predict", "m", "-").communicate(Path("new.csv").read_bytes())
    assert out.decode() == expected.out
    assert err.decode().splitlines()[-1:] == expected.err.splitlines()[-1:]
    assert b"\x1b" not in err


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_termination_signal_leaves_no_output_file(cli):
    cli("fit benign.csv -o m")
    before = set(Path().iterdir())
    with start_process("-m", "inlier", "predict", "m", "-", "-o", "out.csv") as process:
        while set(Path().iterdir()) == before and process.poll() is None:
            time.sleep(0.02)
        time.sleep(0.1)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 130
        assert b"Traceback" not in process.stderr.read()
    assert set(Path().iterdir()) == before


def run_shell(line):
    line = line.replace("inlier ", f"{sys.executable} -m inlier ")
    return subprocess.run(line, shell=True, env=ENVIRONMENT, capture_output=True, text=True, check=False)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
def test_redirection_does_not_overwrite_an_input(cli):
    cli("fit benign.csv -o m")
    expected = cli("predict m new.csv").out
    rows = Path("new.csv").read_text()
    Path("all.csv").write_text("earlier\n")
    assert not run_shell("inlier predict m new.csv -o /dev/stdout >> all.csv").returncode
    assert Path("all.csv").read_text() == "earlier\n" + expected
    for line in ("inlier predict m - -o new.csv < new.csv", "inlier predict m new.csv >> new.csv"):
        assert "which is an input" in run_shell(line).stderr
        assert Path("new.csv").read_text() == rows


def test_output_does_not_overwrite_a_file_of_another_type(cli):
    cli("fit benign.csv -o m")
    cli("fit benign.csv -o other")
    Path("notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in map(Path, ("other", "notes.txt"))}
    assert "names a model" in cli("predict m new.csv -o other", 2).err
    assert "names a model" in cli("scan new.csv -o other.inlier", 2).err
    assert "is not a model" in cli("fit benign.csv -o notes.txt", 2).err
    assert "is not a model" in cli("update m confirmed.csv -o notes.txt", 2).err
    assert {path: path.read_bytes() for path in before} == before


def test_sigint_translated_by_a_library_is_an_interrupt(cli, monkeypatch):
    def raise_query_error(*_):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise RuntimeError("Query interrupted") from None

    monkeypatch.setattr("inlier._io.writing.write_csv", raise_query_error)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        assert cli("scan new.csv -o out.csv", 130).err.endswith("Stopped.\n")
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert not list(Path().glob("*out.csv*"))


def test_dask_results_match_local_results(cli):
    import dask.dataframe as dd
    from distributed import Client, LocalCluster

    table = pd.read_csv("wine_claims.csv").drop(columns="id")
    frame = dd.from_pandas(table, npartitions=3)
    frame.to_csv("parts/*.csv", index=False, compute_kwargs={"scheduler": "synchronous"})
    cli("fit wines.csv -o here --by cultivar --method knn")
    evaluate = "evaluate wines.csv --by cultivar --method knn --rounds 1 --json"
    verdicts = cli("predict here parts --explain").out
    measured = cli(evaluate).out
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        on_cluster = f"--dask {cluster.scheduler_address}"

        def run_on_cluster(line):
            before = cluster.scheduler.n_tasks
            out = cli(f"{line} {on_cluster}").out
            assert cluster.scheduler.n_tasks > before
            return out

        run_on_cluster("fit wines.csv -o there --by cultivar --method knn")
        assert run_on_cluster("predict there parts --explain") == verdicts
        assert run_on_cluster(evaluate) == measured
        scored = client.compute(predict_partitions(inlier.load("there"), frame)).result()
    assert scored["score"].tolist() == inlier.load("here").score_samples(table).tolist()
