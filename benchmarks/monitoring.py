"""The monitor on public sensor logs, beside PCA and `AutoDetector`; its ablation; and its speed."""

import math
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import duckdb
import numpy as np
import pandas as pd

from benchmarks import sensor_logs
from benchmarks.harness import measure_time, print_header, print_row, print_target
from benchmarks.sensor_logs import PROTOCOLS, REJECT_RATE, Prediction
from benchmarks.subsequences import iterate_tsb_series
from inlier import AutoDetector, Monitor
from inlier.cli import main
from inlier.evaluation.range_metrics import compute_vus_pr, estimate_buffer_length
from inlier.monitoring import baseline, charts, regressions, shape_chart, standardization
from tests.synthetic_logs import make_plant_log, make_times


def fit_monitor(log, adaptation_window):
    monitor = Monitor(REJECT_RATE, adaptation_window=adaptation_window)
    monitor.fit(log.values, log.groups, times=log.times)

    def predict_log(test_log):
        scores = monitor.score_samples(test_log.values, test_log.times)
        return Prediction(-scores, scores < monitor.offset_)

    return predict_log


def fit_auto_detector(log, adaptation_window):
    with warnings.catch_warnings(action="ignore"):
        values = sensor_logs.subtract_trailing_median(log.values, adaptation_window)
        detector = AutoDetector(reject_rate=REJECT_RATE).fit(values, groups=log.groups)

    def predict_log(test_log):
        scores = detector.score_samples(
            sensor_logs.subtract_trailing_median(test_log.values, adaptation_window)
        )
        return Prediction(-scores, scores < detector.offset_)

    return predict_log


METHODS = {"Monitor": fit_monitor, "PCA T²": sensor_logs.fit_pca_baseline, "AutoDetector": fit_auto_detector}
# The metric that is reported beside the fraction of healthy rows flagged; "detected" for any other protocol.
DETECTION_METRICS = {"smd": "AUC", "smd_adaptive": "AUC", "nab": "AUC", "water": "F1", "skab": "F1"}
DETECTION_METRICS |= {"tep": "recall %"}
TARGETS = {  # the least detection metric, and the greatest percentage of healthy rows flagged
    "femto_bands": (11, 5),
    "femto_statistics": (10, 8),
    "wind": (20, 2.5),
    "smd_adaptive": (0.83, 2),
    "cmapss": (49, math.inf),
    "water": (0.79, math.inf),
    "tep": (83, math.inf),
    "skab": (0.76, math.inf),
}
NO_SHAPE_CHART = shape_chart, "MAX_SENSOR_COUNT", 0


def compute_figures(name, results):
    """Return the detection metric, and the percentage of healthy rows flagged."""
    metrics = PROTOCOLS[name].compute_metrics(results) if results else {}
    return metrics.get(DETECTION_METRICS.get(name, "detected"), math.nan), metrics.get("healthy %", math.nan)


def format_figures(name, results):
    return "{:.3g}; {:.2g}%".format(*compute_figures(name, results))


def load_tasks(settings, name):
    tasks = list(PROTOCOLS[name].load_tasks(settings.data / "series"))
    return tasks[:2] if settings.quick else tasks


def measure_accuracy(settings):
    print_header("detection metric; healthy rows flagged", *METHODS, "Monitor: design half", "held-out half")
    figures = {}
    for name in PROTOCOLS:
        tasks = load_tasks(settings, name)
        results = {method: sensor_logs.run_method(fit, tasks) for method, fit in METHODS.items()}
        halves = [
            [pair for pair in results["Monitor"] if pair[0].half == half] for half in sensor_logs.HALVES
        ]
        print_row(name, *(format_figures(name, part) for part in [*results.values(), *halves]))
        figures[name] = {method: compute_figures(name, part) for method, part in results.items()}
    pca_auc, pca_rate = figures["smd"]["PCA T²"]
    for name, (min_detection, max_rate) in (TARGETS | {"smd": (pca_auc, pca_rate)}).items():
        detection, rate = figures[name]["Monitor"]
        print_target(f"{name}: {DETECTION_METRICS.get(name, 'detected')}", detection, at_least=min_detection)
        if math.isfinite(max_rate):
            print_target(f"{name}: healthy rows flagged, %", rate, at_most=max_rate)


def list_ablations():
    """Return each variant's name, with the module constant that it replaces and the replacement."""
    variants = {
        f"no `{removed.name}` chart": (
            charts,
            "CHARTS",
            tuple(chart._replace(weight=0) if chart is removed else chart for chart in charts.CHARTS),
        )
        for removed in charts.CHARTS
    }
    return (
        {"default": (charts, "CHARTS", charts.CHARTS)}
        | variants
        | {
            "no `shape` chart": NO_SHAPE_CHART,
            "no range rule": (baseline, "MAX_RANGE_EXCESS", math.inf),
            "equal chart weights": (
                charts,
                "CHARTS",
                tuple(chart._replace(weight=1) for chart in charts.CHARTS),
            ),
            "full weight in short logs": (
                charts,
                "_FULL_WEIGHT_ROW_COUNTS",
                dict.fromkeys(charts._FULL_WEIGHT_ROW_COUNTS, 1),
            ),
            "full weight under drift": (charts, "_DRIFT_DISCOUNT", 0),
            "no cap on the tail": (baseline, "_MAX_TAIL_MEAN", math.inf),
            "no drift variance": (standardization, "_DRIFT_VARIANCE_FACTOR", 0),
            "no extrapolation variance": (charts, "EXTRAPOLATION_TOLERANCE", 0),
            "no adaptation variance": (standardization, "ADAPTATION_TOLERANCE", 0),
            "linear regressions": (regressions, "_MAX_SEGMENT_COUNT", 1),
        }
    )


def measure_ablation(settings):
    names = [name for name in PROTOCOLS if name != "skab_healthy"]
    tasks = {name: sensor_logs.select_half(load_tasks(settings, name), "design") for name in names}
    print_header("design half", *names)
    for variant, replacement in list_ablations().items():
        with mock.patch.object(*replacement):
            print_row(
                variant,
                *(format_figures(name, sensor_logs.run_method(fit_monitor, tasks[name])) for name in names),
            )


def score_tsb_split(settings, split):
    """Return the mean VUS-PR, and the mean and median percentage of healthy test rows flagged."""
    areas = []
    rates = []
    for series, is_anomalous, training_count in iterate_tsb_series(settings, split):
        predict_log = fit_monitor(sensor_logs.Log(series[:training_count, None]), None)
        scores, is_flagged = predict_log(sensor_logs.Log(series[:, None]))
        areas.append(compute_vus_pr(is_anomalous, scores, estimate_buffer_length(series)))
        rates.append(100 * is_flagged[training_count:][~is_anomalous[training_count:]].mean())
    return float(np.mean(areas)), float(np.mean(rates)), float(np.median(rates))


def measure_shapes(settings):
    print_header("TSB-AD-U", "mean VUS-PR", "healthy rows flagged, mean %", "median %")
    with mock.patch.object(*NO_SHAPE_CHART):
        print_row("tuning, no `shape` chart", *score_tsb_split(settings, "tuning"))
    print_row("tuning", *score_tsb_split(settings, "tuning"))
    figures = score_tsb_split(settings, "evaluation")
    print_row("evaluation", *figures)
    print_target("mean VUS-PR on the evaluation series", figures[0], at_least=0.54)


def measure_speed(settings):
    from river.anomaly import HalfSpaceTrees

    log = make_plant_log(7000 if settings.quick else 55_000, 50)
    training, later = np.split(log, [5000])
    training_times, later_times = np.split(make_times(1, len(log)), [5000])
    Monitor().fit(training[:100])
    fit_seconds, monitor = measure_time(lambda: Monitor().fit(training, times=training_times))
    batch_seconds = measure_time(lambda: monitor.score_samples(later, later_times))[0] / len(later)

    limits = dict(enumerate(zip(training.min(axis=0), training.max(axis=0), strict=True)))
    trees = HalfSpaceTrees(limits=limits, seed=0)
    dicts = [dict(enumerate(values)) for values in later[:1000].tolist()]
    for values in dicts:
        trees.learn_one(values)
    river_seconds = measure_time(lambda: list(map(trees.score_one, dicts)))[0] / len(dicts)
    push_seconds = (
        measure_time(lambda: list(map(monitor.stream().push, later[:1000], later_times, strict=False)))[0]
        / 1000
    )
    print_header("50 sensors", "fit 5,000 rows, s", "batch, µs a row", "River's half-space trees", "push, µs")
    print_row("", fit_seconds, 1e6 * batch_seconds, 1e6 * river_seconds, 1e6 * push_seconds)
    print_target("a pushed row, ms", 1e3 * push_seconds, at_most=0.5)


def measure_watch(settings):
    import psutil

    frame = pd.DataFrame(make_plant_log(1500 if settings.quick else 61_000, 50).round(4)).add_prefix("sensor")
    frame["time"] = make_times(1, len(frame))
    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory, "log.csv")
        model = str(Path(directory, "log.inlier"))
        frame[:1000].to_csv(log, index=False)
        main(["fit", str(log), "--time", "time", "-o", model])
        lines = frame[1000:].to_csv(index=False).encode().splitlines(keepends=True)
        command = [sys.executable, "-m", "inlier", "watch", model]
        delays = []
        memory = []
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            batches = [[line] for line in lines[:301]] + [
                lines[start : start + 100] for start in range(301, len(lines), 100)
            ]
            for batch in batches:
                start = time.perf_counter()
                process.stdin.writelines(batch)
                process.stdin.flush()
                assert all(process.stdout.readline() for _ in batch)
                delays.append(time.perf_counter() - start)
                memory.append(psutil.Process(process.pid).memory_info().rss / 1e6)
    print_header("watch, 50 sensors", "median answer, ms", "MB after a tenth of the rows", "MB at the end")
    print_row(
        f"{len(lines) - 1:,} rows",
        1e3 * float(np.median(delays[1:301])),
        memory[300 + (len(memory) - 300) // 10],
        memory[-1],
    )
    print_target("the slowest answer to a line, ms", 1e3 * max(delays[1:301]), at_most=100)


def measure_sensors(settings):
    sensor_count = 200 if settings.quick else 1000
    log = make_plant_log(5000, sensor_count)
    Monitor().fit(log[:100, :3])
    start = time.process_time()
    seconds = measure_time(lambda: Monitor().fit(log))[0]
    print_header("fit 5,000 rows", "s", "CPU s")
    print_row(f"{sensor_count:,} sensors", seconds, time.process_time() - start)


def write_long_log(path, record_count, tag_count=50):
    """Write a log that is sorted by tag, whose tags are logged 0.1 s apart in each scan of 10 s."""
    duckdb.sql(
        f"""COPY (SELECT TIMESTAMP '2026-01-05' + to_milliseconds(10000 * scan + 100 * tag) AS time,
            'plant.sensor' || tag AS tag,
            round(tag + hash(i) % 1000 / 500 + hash(-i) % 1000 / 500, 3) AS value,
            if(hash(i + 1) % 1000 = 0, 'Bad', 'Good') AS quality
        FROM (SELECT i, i // {record_count // tag_count} AS tag, i % {record_count // tag_count} AS scan
            FROM range({record_count}) AS numbers(i))) TO '{path}'"""
    )


def measure_command(*arguments):
    """Return the CPU seconds and the peak resident MB of a command in a new process."""
    with subprocess.Popen([sys.executable, "-m", "inlier", *arguments], stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def measure_pivot(settings):
    print_header("long format, 50 tags", "file, MB", "fit, CPU s", "peak MB", "predict, CPU s", "peak MB")
    for record_count in (100_000,) if settings.quick else (2_500_000, 10_000_000):
        with tempfile.TemporaryDirectory() as directory:
            log, model, output = (str(Path(directory, name)) for name in ("log.csv", "m.inlier", "out.csv"))
            write_long_log(log, record_count)
            fit = measure_command("fit", log, "--time", "time", "--resample", "1min", "-o", model)
            predict = measure_command("predict", model, log, "-o", output)
            print_row(f"{record_count:,} rows", Path(log).stat().st_size / 1e6, *fit, *predict)


def run(settings):
    for measure in (
        measure_accuracy,
        measure_ablation,
        measure_shapes,
        measure_speed,
        measure_watch,
        measure_sensors,
        measure_pivot,
    ):
        if settings.is_selected(measure.__name__.removeprefix("measure_")):
            measure(settings)
