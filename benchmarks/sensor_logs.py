"""Public sensor logs, their evaluation protocols, and the PCA baseline.

A protocol is a list of tasks and a function that computes its metrics. Within each data set, machines (or
runs) alternate between a design half and a held-out half in file order. Rows are counted individually, with
no point adjustment. A log has times only if its file does.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter1d
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

type Floats = NDArray[np.float64]
type Mask = NDArray[np.bool_]
type Half = Literal["design", "held-out"]

REJECT_RATE = 0.01
HALVES: tuple[Half, Half] = ("design", "held-out")

FEMTO_TRAINING_FRACTION = 0.3
FEMTO_MIN_TRAINING_ROWS = 50
FEMTO_HEALTHY_FRACTION = 0.5
FEMTO_FAILURE_FRACTION = 0.02
WIND_EXCLUSION_ROWS = 30
WIND_POWER_FACTOR = 0.8
WIND_LOSS_DAYS = (10, 11, 12)
WIND_MIN_NEW_FLAGS = 10
SMD_ADAPTATION_ROWS = 360
CMAPSS_TRAINING_UNITS = 50
CMAPSS_TRAINING_CYCLES = 50
CMAPSS_HEALTHY_REMAINING_CYCLES = 125
CMAPSS_FAILURE_CYCLES = 5
NAB_TRAINING_FRACTION = 0.15
SKAB_TRAINING_ROWS = 400
SKAB_HEALTHY_RUN_TRAINING_ROWS = 4000


@dataclass(frozen=True)
class Log:
    """Sensor values of shape (rows, sensors) in time order, with optional times and run labels."""

    values: Floats
    times: NDArray[np.datetime64] | None = None
    groups: NDArray[np.int64] | None = None


@dataclass(frozen=True)
class EvaluationRun:
    """A log that is scored from a fresh stream. A row that is in neither mask has no label."""

    name: str
    half: Half
    log: Log
    is_healthy: Mask
    is_faulty: Mask


@dataclass(frozen=True)
class Task:
    """One training log and the runs that its model scores. `adaptation_window` is in rows."""

    training_log: Log
    runs: list[EvaluationRun]
    adaptation_window: int | None = None


class Prediction(NamedTuple):
    """The anomaly score of each row (higher is more anomalous), and whether it exceeds the threshold."""

    scores: Floats
    is_flagged: Mask


type Predictor = Callable[[Log], Prediction]
type Method = Callable[[Log, int | None], Predictor]
type Results = Sequence[tuple[EvaluationRun, Prediction]]


def get_half(index: int) -> Half:
    return HALVES[index % 2]


def make_labeled_run(name: str, half: Half, log: Log, labels: NDArray[np.generic]) -> EvaluationRun:
    return EvaluationRun(name, half, log, is_healthy=labels == 0, is_faulty=labels == 1)


def load_femto(directory: Path, column_pattern: str) -> Iterator[Task]:
    """Train on the first 30% of each life. The rest of its first half is healthy; its last 2% is faulty."""
    frame = pd.read_csv(directory / "femto_features.csv.gz")
    for index, (name, bearing) in enumerate(frame.groupby("bearing", sort=False)):
        values = bearing.filter(regex=column_pattern).to_numpy(float)
        row_count = len(values)
        split = max(int(FEMTO_TRAINING_FRACTION * row_count), FEMTO_MIN_TRAINING_ROWS)
        rows = np.arange(split, row_count)
        is_healthy = rows < FEMTO_HEALTHY_FRACTION * row_count
        is_faulty = rows >= int((1 - FEMTO_FAILURE_FRACTION) * row_count)
        run = EvaluationRun(str(name), get_half(index), Log(values[split:]), is_healthy, is_faulty)
        yield Task(Log(values[:split]), [run])


def load_wind(directory: Path) -> Iterator[Task]:
    """Train on 2014. Score 2015 twice: unchanged, and with 20% less power on three days of each month."""
    frame = pd.read_csv(directory / "wind.csv.gz")
    frame["Date_time"] = pd.to_datetime(frame["Date_time"], utc=True).dt.tz_localize(None)
    for index, (name, turbine) in enumerate(frame.groupby("Wind_turbine_name", sort=False)):
        sensors = turbine.drop_duplicates("Date_time").set_index("Date_time").sort_index().filter(like="_avg")
        is_stopped = (sensors["Ws_avg"] > 4.5) & (sensors["P_avg"] <= 10)
        is_curtailed = sensors["Ws_avg"].between(5, 11) & (sensors["Ba_avg"] > 5)
        is_invalid = (is_stopped | is_curtailed | sensors.isna().any(axis=1)).to_numpy()
        sensors = sensors[~maximum_filter1d(is_invalid, 2 * WIND_EXCLUSION_ROWS + 1)]
        training, original = sensors.loc["2014"], sensors.loc["2015"]
        is_loss = np.isin(original.index.day, WIND_LOSS_DAYS)
        derated = original.assign(P_avg=original["P_avg"] * np.where(is_loss, WIND_POWER_FACTOR, 1))
        logs = [Log(part.to_numpy(float), part.index.to_numpy()) for part in (training, original, derated)]
        no_rows = np.zeros(len(original), bool)
        half = get_half(index)
        runs = [
            EvaluationRun(str(name), half, logs[1], is_healthy=~no_rows, is_faulty=no_rows),
            EvaluationRun(f"{name} derated", half, logs[2], is_healthy=no_rows, is_faulty=is_loss),
        ]
        yield Task(logs[0], runs)


def load_smd(directory: Path, adaptation_window: int | None = None) -> Iterator[Task]:
    """Train on each server's `train` array, and score the `test` array that follows it."""
    with np.load(directory / "smd.npz") as arrays:
        for index, name in enumerate(sorted({key.split("/")[0] for key in arrays})):
            training, test = (arrays[f"{name}/{part}"].astype(float) for part in ("train", "test"))
            run = make_labeled_run(name, get_half(index), Log(test), arrays[f"{name}/test_label"])
            yield Task(Log(training), [run], adaptation_window)


def load_cmapss(directory: Path) -> Iterator[Task]:
    """Train on the first 50 cycles of engines 1 to 50, and score the whole lives of the other 50."""
    table = np.loadtxt(directory / "cmapss_fd001.txt.gz")
    units, cycles, values = table[:, 0].astype(np.int64), table[:, 1], table[:, 2:]
    is_training = (units <= CMAPSS_TRAINING_UNITS) & (cycles <= CMAPSS_TRAINING_CYCLES)
    runs = []
    for index, unit in enumerate(np.unique(units[units > CMAPSS_TRAINING_UNITS])):
        log = Log(values[units == unit])
        remaining_cycles = np.arange(len(log.values))[::-1]
        is_healthy = remaining_cycles > CMAPSS_HEALTHY_REMAINING_CYCLES
        is_faulty = remaining_cycles < CMAPSS_FAILURE_CYCLES
        runs.append(EvaluationRun(str(unit), get_half(index), log, is_healthy, is_faulty))
    yield Task(Log(values[is_training], groups=units[is_training]), runs)


def load_plant(directory: Path, file_name: str) -> Iterator[Task]:
    """Train on the run named `train`, and score each other run."""
    frame = pd.read_csv(directory / file_name)
    runs = []
    for index, (name, part) in enumerate(frame.groupby("run", sort=False)):
        log = Log(part.drop(columns=["run", "anomaly"]).to_numpy(float))
        runs.append(make_labeled_run(str(name), get_half(index - 1), log, part["anomaly"].to_numpy()))
    training_run, *test_runs = runs
    yield Task(training_run.log, test_runs)


def load_skab(directory: Path, *, healthy_run: bool = False) -> Iterator[Task]:
    """Train on the first 400 rows of each faulty run, or on the first 4,000 of the healthy one."""
    frame = pd.read_csv(directory / "skab.csv.gz", parse_dates=["datetime"])
    frame = frame[frame["run"].str.startswith("anomaly-free") == healthy_run]
    split = SKAB_HEALTHY_RUN_TRAINING_ROWS if healthy_run else SKAB_TRAINING_ROWS
    for index, (name, part) in enumerate(frame.groupby("run", sort=False)):
        values = part.drop(columns=["run", "datetime", "anomaly", "changepoint"]).to_numpy(float)
        times = part["datetime"].to_numpy()
        log = Log(values[split:], times[split:])
        run = make_labeled_run(str(name), get_half(index), log, part["anomaly"].to_numpy()[split:])
        yield Task(Log(values[:split], times[:split]), [run])


def load_nab(directory: Path) -> Iterator[Task]:
    """Train on the first 15% of each run in which those rows are all healthy."""
    frame = pd.read_csv(directory / "nab.csv.gz", parse_dates=["timestamp"])
    for index, (name, part) in enumerate(frame.groupby("run", sort=False)):
        split = int(NAB_TRAINING_FRACTION * len(part))
        values = part[["value"]].to_numpy(float)
        times = part["timestamp"].to_numpy()
        labels = part["anomaly"].to_numpy()
        if not labels[:split].any():
            run = make_labeled_run(
                str(name), get_half(index), Log(values[split:], times[split:]), labels[split:]
            )
            yield Task(Log(values[:split], times[:split]), [run])


def compute_row_metrics(results: Results) -> dict[str, float]:
    """Pool the labeled rows of all runs for the rates and F1; average the ROC AUC over runs."""
    healthy_flags = np.concatenate([result.is_flagged[run.is_healthy] for run, result in results])
    faulty_flags = np.concatenate([result.is_flagged[run.is_faulty] for run, result in results])
    metrics = {"healthy %": 100 * float(healthy_flags.mean())}
    if len(faulty_flags):
        areas = []
        for run, result in results:
            is_labeled = run.is_healthy | run.is_faulty
            if run.is_healthy.any() and run.is_faulty.any():
                areas.append(roc_auc_score(run.is_faulty[is_labeled], result.scores[is_labeled]))
        flag_count = healthy_flags.sum() + faulty_flags.sum()
        metrics["recall %"] = 100 * float(faulty_flags.mean())
        metrics["F1"] = float(2 * faulty_flags.sum() / (flag_count + len(faulty_flags)))
        metrics["AUC"] = float(np.mean(areas))
    return metrics


def compute_failure_metrics(results: Results) -> dict[str, float]:
    """Count the machines that are in alarm at failure: most of their faulty rows are flagged."""
    healthy_flags = np.concatenate([result.is_flagged[run.is_healthy] for run, result in results])
    detected = sum(bool(result.is_flagged[run.is_faulty].mean() >= 0.5) for run, result in results)
    return {"healthy %": 100 * float(healthy_flags.mean()), "detected": detected, "of": len(results)}


def compute_loss_metrics(results: Results) -> dict[str, float]:
    """Count the monthly losses in which at least ten rows are flagged that the unchanged log passes."""
    originals, derated = results[::2], results[1::2]
    detected = 0
    for (_, original), (run, result) in zip(originals, derated, strict=True):
        months = pd.DatetimeIndex(run.log.times).month.to_numpy()
        is_new = run.is_faulty & result.is_flagged & ~original.is_flagged
        detected += int(np.count_nonzero(np.bincount(months[is_new]) >= WIND_MIN_NEW_FLAGS))
    return compute_row_metrics(originals) | {"detected": detected, "of": 12 * len(derated)}


class Protocol(NamedTuple):
    load_tasks: Callable[[Path], Iterator[Task]]
    compute_metrics: Callable[[Results], dict[str, float]]


PROTOCOLS = {
    "femto_bands": Protocol(partial(load_femto, column_pattern="^band"), compute_failure_metrics),
    "femto_statistics": Protocol(
        partial(load_femto, column_pattern="^(rms|kurtosis|peak)$"), compute_failure_metrics
    ),
    "wind": Protocol(load_wind, compute_loss_metrics),
    "smd": Protocol(load_smd, compute_row_metrics),
    "smd_adaptive": Protocol(partial(load_smd, adaptation_window=SMD_ADAPTATION_ROWS), compute_row_metrics),
    "cmapss": Protocol(load_cmapss, compute_failure_metrics),
    "water": Protocol(partial(load_plant, file_name="water.csv.gz"), compute_row_metrics),
    "tep": Protocol(partial(load_plant, file_name="tep.csv.gz"), compute_row_metrics),
    "skab": Protocol(load_skab, compute_row_metrics),
    "skab_healthy": Protocol(partial(load_skab, healthy_run=True), compute_row_metrics),
    "nab": Protocol(load_nab, compute_row_metrics),
}


def select_half(tasks: Iterator[Task], half: Half) -> list[Task]:
    """Keep the runs of `half`, and the tasks that have any."""
    selected = (replace(task, runs=[run for run in task.runs if run.half == half]) for task in tasks)
    return [task for task in selected if task.runs]


def run_method(method: Method, tasks: Sequence[Task]) -> Results:
    """Fit `method` once for each task, and score each of the task's runs."""
    results = []
    for task in tasks:
        predict = method(task.training_log, task.adaptation_window)
        results += [(run, predict(run.log)) for run in task.runs]
    return results


def subtract_trailing_median(values: Floats, window: int | None) -> Floats:
    if window is None:
        return values
    return values - pd.DataFrame(values).rolling(window, min_periods=1).median().to_numpy()


def fit_pca_baseline(log: Log, adaptation_window: int | None = None) -> Predictor:
    """Fit Hotelling's T² on the components that hold 90% of the standardized variance.

    The threshold is the `1 - REJECT_RATE` quantile of the training scores.
    """
    training_values = subtract_trailing_median(log.values, adaptation_window)
    scaler = StandardScaler().fit(training_values)
    pca = PCA(0.9, whiten=True).fit(scaler.transform(training_values))

    def compute_scores(values: Floats) -> Floats:
        return np.square(pca.transform(scaler.transform(values))).sum(axis=1)

    threshold = np.quantile(compute_scores(training_values), 1 - REJECT_RATE)

    def predict(test_log: Log) -> Prediction:
        scores = compute_scores(subtract_trailing_median(test_log.values, adaptation_window))
        return Prediction(scores, scores > threshold)

    return predict
