"""The command line, timed as separate processes: start-up, the first run, streaming, and every command."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
import pandas as pd
import psutil

import inlier
from benchmarks.harness import print_header, print_row, print_target

PEER_IMPORT = "import sklearn.neighbors, pandas"
EXAMPLE = Path(__file__).parents[1] / "examples" / "benign.csv"
INLIER = ["-m", "inlier"]
BLOCK_ROWS = 250_000

# The baseline script. It also reads in chunks, so that it is not penalized for loading the entire file.
PANDAS_PREDICT = """
import sys
import numpy as np, pandas as pd
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import OneClassSVM
train, data, out, offset = sys.argv[1:]
train = pd.read_csv(train)
model = make_pipeline(StandardScaler(), OneClassSVM(nu=0.1, tol=1e-6)).fit(train)
for number, chunk in enumerate(pd.read_csv(data, chunksize=250_000)):
    score = model.score_samples(chunk) / (0.1 * len(train))
    prediction = np.where(score >= float(offset), "normal", "anomaly")
    verdicts = pd.DataFrame({"row": chunk.index + 1, "prediction": prediction, "score": score})
    verdicts.to_csv(out, mode="a" if number else "w", header=not number, index=False)
"""


class ProcessResult(NamedTuple):
    seconds: float
    peak_mb: float  # RSS; 0 unless memory was tracked
    stderr: str


def run(settings):
    parts = {
        "start-up": benchmark_startup,
        "first-run": benchmark_first_run,
        "streaming": benchmark_streaming,
        "sizes": benchmark_sizes,
    }
    for name, part in parts.items():
        if settings.is_selected(name):
            with tempfile.TemporaryDirectory() as directory:
                part(Path(directory), settings.quick)


def run_python(*arguments, track_memory=False, **variables):
    """Run the Python interpreter with `arguments` and the extra environment `variables`."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        peak = 0
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            env=environment | variables,
        )
        while track_memory and process.poll() is None:
            peak = max(peak, psutil.Process(process.pid).memory_info().rss)
            time.sleep(0.005)
        process.wait()
        seconds = time.perf_counter() - start
        stderr.seek(0)
        if process.returncode:
            raise SystemExit(f"{arguments} failed:\n{stderr.read()}")
        return ProcessResult(seconds, peak / 1e6, stderr.read())


def measure_min_seconds(*arguments, runs):
    return min(run_python(*arguments).seconds for _ in range(runs))


def write_dataset(path, n_samples, n_features, seed, labeled=False):
    """Write a CSV of five clusters with mixed feature scales. 2% of the rows, at least five, are outliers."""
    layout_rng = np.random.default_rng(0)
    centers = layout_rng.normal(0, 3, (5, n_features))
    scales = 10 ** layout_rng.uniform(0, 2, n_features)
    rng = np.random.default_rng(seed)
    with path.open("wb") as file:
        for start in range(0, n_samples, BLOCK_ROWS):
            block_size = min(BLOCK_ROWS, n_samples - start)
            cluster = rng.integers(5, size=block_size)
            is_outlier = np.arange(block_size) % min(50, n_samples // 5) == 0
            X = (
                centers[cluster]
                + rng.normal(size=(block_size, n_features)) * np.where(is_outlier, 4, 1)[:, None]
            )
            block = pd.DataFrame((X * scales).round(4)).add_prefix("x")
            if labeled:
                block["label"] = np.where(is_outlier, "fault", "ok")
                block["machine_id"] = np.arange(block_size) // 3 % max(2, min(50, n_samples // 60))
            block_path = path.with_suffix(".part")
            duckdb.from_df(block).to_csv(str(block_path), header=start == 0)
            file.write(block_path.read_bytes())


def benchmark_startup(directory, quick):
    runs = 2 if quick else 7
    model = directory / "model"
    fit = [*INLIER, "fit", EXAMPLE, "-o", model]
    one_row = directory / "one_row.csv"
    one_row.write_text("".join(EXAMPLE.read_text().splitlines(keepends=True)[:2]))
    predict = [*INLIER, "predict", model, one_row]
    run_python(*fit)
    run_python(*predict)
    interpreter_seconds = measure_min_seconds("-c", "pass", runs=runs)
    help_seconds = measure_min_seconds(*INLIER, "--help", runs=runs)
    import_seconds = measure_min_seconds("-c", PEER_IMPORT, runs=runs)
    fit_seconds = measure_min_seconds(*fit, runs=runs)
    predict_seconds = measure_min_seconds(*predict, runs=runs)
    print_header("start-up", "seconds")
    print_row("python -c pass", interpreter_seconds)
    print_row("inlier --help", help_seconds)
    print_row(PEER_IMPORT, import_seconds)
    print_row("inlier fit, 250 x 30", fit_seconds)
    print_row("inlier predict, one row", predict_seconds)
    print_target("inlier --help, seconds", help_seconds, at_most=round(3 * interpreter_seconds + 0.15, 3))
    print_target("small fit over the imports", fit_seconds / import_seconds, at_most=1.5)
    print_target("one-row predict over the imports", predict_seconds / import_seconds, at_most=1)


def benchmark_first_run(directory, quick):
    run_python(*INLIER, "info")  # cache the bytecode, as an installation does
    jobs = {
        "auto": [EXAMPLE],
        "knn": [EXAMPLE, "--method", "knn"],
        "ocsvm": [EXAMPLE, "--method", "ocsvm"],
        "auto classifier": [EXAMPLE.with_name("biopsies.csv"), "--label", "diagnosis"],
    }
    import_seconds = measure_min_seconds("-c", PEER_IMPORT, runs=3)
    print_header("first fit ever", "seconds", "over the imports", "says that it compiles")
    times = []
    for name, arguments in list(jobs.items())[: 1 if quick else None]:
        seconds, _, stderr = run_python(
            *INLIER, "fit", *arguments, "-o", directory / "model", NUMBA_CACHE_DIR=str(directory / name)
        )
        print_row(name, seconds, seconds / import_seconds, "yes" if "Compiling" in stderr else "NO")
        times.append(seconds)
    print_target("the default's first fit over the imports", times[0] / import_seconds, at_most=4)
    print_target("slowest first run, seconds", max(times), at_most=15)


def benchmark_streaming(directory, quick):
    n_samples = 200_000 if quick else 10_000_000
    train, data, model, output, baseline_output = (
        directory / name for name in ("t.csv", "d.csv", "m", "o.csv", "p.csv")
    )
    write_dataset(train, 2000, 20, seed=1)
    write_dataset(data, n_samples, 20, seed=2)
    print_header(
        f"predict {n_samples:,} x 20 ({data.stat().st_size / 1e6:,.0f} MB), trained on 2,000",
        "seconds",
        "peak MB",
    )
    peaks = []
    for method in ("auto", "ocsvm"):
        run_python(*INLIER, "fit", train, "-o", model, "--method", method)
        run_python(*INLIER, "predict", model, train)
        seconds, peak, _ = run_python(*INLIER, "predict", model, data, "-o", output, track_memory=True)
        print_row(f"inlier, {method}", seconds, peak)
        peaks.append(peak)
    baseline_seconds, baseline_peak, _ = run_python(
        "-c", PANDAS_PREDICT, train, data, baseline_output, inlier.load(model).offset_, track_memory=True
    )
    print_row("pandas and scikit-learn's OneClassSVM", baseline_seconds, baseline_peak)
    output_rows, max_difference, mismatch_rate = duckdb.execute(
        """SELECT count(*), max(abs(a.score - b.score)), avg((a.prediction <> b.prediction)::INT)
        FROM read_csv(?) a JOIN read_csv(?) b USING ("row")""",
        [str(output), str(baseline_output)],
    ).fetchall()[0]
    print_target("rows answered", output_rows, at_least=n_samples, at_most=n_samples)
    print_target("largest difference in score", max_difference, at_most=1e-5)
    print_target("share of verdicts that differ", mismatch_rate, at_most=1e-4)
    print_target("streaming predict, times faster than pandas", baseline_seconds / seconds, at_least=3)
    print_target("streaming predict, peak MB", max(peaks), at_most=1000)


def benchmark_sizes(directory, quick):
    data = directory / "data.csv"
    model = directory / "model"
    other = directory / "other"
    detector = [data, "--label", "label", "--normal", "ok"]
    commands = {
        "fit": ["fit", *detector, "-o", model],
        "predict": ["predict", model, data],
        "predict --explain": ["predict", model, data, "--explain"],
        "info": ["info", model],
        "update": ["update", model, directory / "more.csv", "-o", other],
        "scan": ["scan", data, "--top", 20, "--explain"],
        "evaluate": ["evaluate", *detector, "--rounds", 1],
        "fit --by": ["fit", *detector, "--by", "machine_id", "-o", other],
        "fit classifier": ["fit", data, "--label", "label", "-o", other],
    }
    shapes = (
        [(30, 2)] if quick else [(30, 2), (30, 500), (3000, 30), (3000, 500), (300_000, 2), (300_000, 30)]
    )
    print("\nSeconds (peak MB) of each command with the default method, beside reading the file with pandas.")
    print_header("rows x features", "pandas.read_csv", *commands)
    for n_samples, n_features in shapes:
        write_dataset(data, n_samples, n_features, seed=1, labeled=True)
        write_dataset(directory / "more.csv", 30, n_features, seed=2, labeled=True)
        cells = [
            run_python("-c", "import sys, pandas; pandas.read_csv(sys.argv[1])", data, track_memory=True)
        ]
        for arguments in commands.values():
            result = run_python(*INLIER, *arguments, track_memory=True)
            cells.append(
                run_python(*INLIER, *arguments, track_memory=True) if "Compiling" in result.stderr else result
            )
        print_row(
            f"{n_samples:,} x {n_features}", *(f"{seconds:.1f} ({peak:,.0f})" for seconds, peak, _ in cells)
        )
