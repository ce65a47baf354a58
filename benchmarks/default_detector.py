"""The default detector's speed: against LocalOutlierFactor, against a one-class SVM, and on one row.

Each time is the minimum of several runs, interleaved with the baseline's. The synthetic data has twelve
clusters. The part `sentences` uses the embeddings of the `search` suite, which are sorted by intent.
"""

import tempfile
from pathlib import Path

from sklearn.neighbors import LocalOutlierFactor

import inlier
from benchmarks.commands import INLIER, run_python, write_dataset
from benchmarks.harness import (
    compute_geometric_mean,
    measure_min_times,
    print_header,
    print_row,
    print_target,
)
from benchmarks.search import encode_sentences, load_embeddings
from benchmarks.sweep import make_rows

SMALL = [(n_samples, n_features) for n_samples in (30, 100, 300) for n_features in (3, 10, 30)]
LARGE = [(n_samples, n_features) for n_samples in (4000, 20_000) for n_features in (3, 20, 100, 384)]


def measure_speedup(train, queries):
    """Return the speedup over LocalOutlierFactor for a fit on `train` and the scores of `queries`."""
    models = inlier.AutoDetector(), LocalOutlierFactor(novelty=True)
    seconds, baseline_seconds = measure_min_times(
        *(lambda model=model: model.fit(train).score_samples(queries) for model in models)
    )
    print_row(*train.shape, 1e3 * seconds, 1e3 * baseline_seconds, baseline_seconds / seconds)
    return baseline_seconds / seconds


def iter_clustered_cases(sizes):
    """Yield the training rows and 1,000 queries for each size, as in the sweep suite."""
    for n_samples, n_features in sizes:
        rows = make_rows("clustered", n_samples, n_features)[0]
        yield rows[:n_samples], rows[n_samples:]


def compare_with_lof(cases):
    print_header("rows", "features", "AutoDetector, ms", "LocalOutlierFactor, ms", "times as fast")
    return [measure_speedup(*case) for case in cases]


def benchmark_single_row():
    rows = make_rows("clustered", 2000, 20)[0]
    model = inlier.AutoDetector().fit(rows[:2000])
    (seconds,) = measure_min_times(lambda: model.score_samples(rows[-1:]))
    print_target("one row's score, ms", 1e3 * seconds, at_most=0.1)


def benchmark_predict_command(directory, n_samples):
    """Time `inlier predict` and extrapolate to 10M rows, taking the time for 2,000 rows as the start-up."""
    train, data, model, out = (directory / name for name in ("train.csv", "data.csv", "model", "out.csv"))
    write_dataset(train, 2000, 20, seed=1)
    write_dataset(data, n_samples, 20, seed=2)
    print_header(f"predict {n_samples:,} x 20, trained on 2,000", "seconds", "of which start-up")
    times = []
    for method in "auto", "ocsvm":
        run_python(*INLIER, "fit", train, "-o", model, "--method", method)
        startup_seconds = min(
            run_python(*INLIER, "predict", model, train, "-o", out).seconds for _ in range(2)
        )
        seconds = run_python(*INLIER, "predict", model, data, "-o", out).seconds
        print_row(method, seconds, startup_seconds)
        times.append(startup_seconds + (seconds - startup_seconds) * 10_000_000 / n_samples)
    print_target("predict over ocsvm, extended to ten million rows", times[0] / times[1], at_most=1.3)


def run(settings):
    for n_features in 3, 100:  # warm up the JIT
        inlier.AutoDetector().fit(make_rows("clustered", 300, n_features)[0])
    if settings.is_selected("small"):
        ratios = compare_with_lof(iter_clustered_cases(SMALL[:2] if settings.quick else SMALL))
        print(f"mean on 30 to 300 rows: {compute_geometric_mean(ratios):.3g}")
        print_target("least on 30 to 300 rows", min(ratios), at_least=1)
    if settings.is_selected("large"):
        ratios = compare_with_lof(iter_clustered_cases(LARGE[:2] if settings.quick else LARGE))
        print_target("mean from 4,000 rows", compute_geometric_mean(ratios), at_least=6)
        print_target("least from 4,000 rows", min(ratios), at_least=3)
    if settings.is_selected("sentences"):
        rows, queries = load_embeddings(settings, "sentences", encode_sentences)
        (ratio,) = compare_with_lof([(rows[:5000], queries[:1000])])
        print_target("sentence embeddings", ratio, at_least=3)
    if settings.is_selected("one row"):
        benchmark_single_row()
    if settings.is_selected("predict"):
        with tempfile.TemporaryDirectory() as directory:
            benchmark_predict_command(Path(directory), 50_000 if settings.quick else 1_000_000)
