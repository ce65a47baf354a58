"""Shared benchmark utilities: data loading, timing, peak memory and table output."""

import multiprocessing
import platform
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import psutil


@dataclass(frozen=True)
class Settings:
    data: Path
    quick: bool = False
    only: str = ""
    seeds: int | None = None

    def is_selected(self, part):
        return any(word in part if word[:1] != "=" else word[1:] == part for word in self.only.split(","))

    def run_parts(self, parts):
        """Call each function in `parts` (name -> function of the settings) whose name `--only` selects."""
        for name, run_part in parts.items():
            if self.is_selected(name):
                run_part(self)

    def list_datasets(self, directory):
        if not (self.data / directory).is_dir():
            raise SystemExit(
                f"Directory {self.data / directory} does not exist; set the data directory with --data."
            )
        return sorted(path.name.split(".")[0] for path in (self.data / directory).glob("*.csv*"))

    def load_frame(self, directory, name):
        self.list_datasets(directory)
        return pd.read_csv(next((self.data / directory).glob(f"{name}.csv*")))

    def load_dataset(self, directory, name):
        """Return X (n_samples, n_features) and y (n_samples,) of one dataset."""
        frame = self.load_frame(directory, name)
        return np.ascontiguousarray(frame.drop(columns="label"), np.float64), frame["label"].to_numpy()


def describe_machine():
    from llvmlite.binding import get_host_cpu_name

    from inlier._core.simd import REGISTER_BITS

    libraries = ", ".join(f"{name} {version(name)}" for name in ("numpy", "numba", "scikit-learn"))
    processor = f"{joblib.cpu_count()} cores of {get_host_cpu_name()}, {REGISTER_BITS}-bit vectors"
    return f"{processor}; Python {platform.python_version()}, {libraries}"


def measure_time(work, budget=0.5, max_runs=7):
    """Call `work` up to `max_runs` times or for `budget` seconds; return the minimum time and the result.

    The first call is always repeated unless it exceeds 1.5 s. Warm up compiled code before calling this.
    """
    times = []
    while len(times) < max_runs and sum(times) < (max(budget, 1.5) if len(times) == 1 else budget):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def measure_min_times(*functions, budget=0.5):
    """Return each function's minimum time. They alternate, so that a change in load affects them all."""
    min_times = [float("inf")] * len(functions)
    end = time.perf_counter() + budget
    while time.perf_counter() < end:
        for index, function in enumerate(functions):
            start = time.perf_counter()
            function()
            min_times[index] = min(min_times[index], time.perf_counter() - start)
    return min_times


def _call_with_memory_polling(function, args):
    process = psutil.Process()
    done = threading.Event()
    peak = [process.memory_info().rss]

    def poll_memory():
        while not done.wait(0.002):
            peak[0] = max(peak[0], process.memory_info().rss)

    poller = threading.Thread(target=poll_memory)
    poller.start()
    try:
        return function(*args), peak[0] / 1e6
    finally:
        done.set()
        poller.join()


def measure_peak_memory(function, *args):
    """Call a module-level function in a new process; return its result and the peak RSS in MB."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call_with_memory_polling, function, args).result()


def compute_geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))


def print_row(*cells):
    """Print one row of a Markdown table."""
    print("| " + " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |")


def print_header(*names):
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def print_target(name, value, *, at_least=None, at_most=None):
    """Print a measured value and whether it is within its target bounds."""
    met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    bounds = [
        f"{word} {bound:g}"
        for word, bound in (("at least", at_least), ("at most", at_most))
        if bound is not None
    ]
    print(f"{'met' if met else 'MISSED'}: {name} = {value:.4g} ({', '.join(bounds)})")
