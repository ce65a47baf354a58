"""CPU time to read well-formed files and infer column roles. Run it on two commits to compare them."""

import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd

from benchmarks.harness import print_header, print_row
from inlier._io.options import ColumnOptions
from inlier.tables import read_table
from inlier.tables.samples import infer_column_schema


def build_file_writers(directory, n_samples):
    rng = np.random.default_rng(0)
    numbers = pd.DataFrame(rng.normal(50, 9, (n_samples, 10)).round(4)).add_prefix("x_")
    times = pd.date_range("2024-01-01", periods=n_samples, freq="s")
    mixed = numbers.assign(
        id=[f"P_{i}" for i in range(n_samples)], site=rng.choice(["Nord", "Süd"], n_samples), at=times
    )
    writers = {
        "numbers.csv": lambda path: numbers.to_csv(path, index=False),
        "whole.csv": lambda path: numbers.astype(int).to_csv(path, index=False),
        "commas.csv": lambda path: numbers.to_csv(path, index=False, sep=";", decimal=","),
        "mixed.csv": lambda path: mixed.to_csv(path, index=False),
        "numbers.parquet": lambda path: duckdb.from_df(numbers).to_parquet(str(path)),
        "numbers.xlsx": lambda path: numbers[: n_samples // 20].to_excel(path, index=False),
    }
    return {directory / name: write for name, write in writers.items()}


def measure_cpu_time(function, *arguments, **keywords):
    times = []
    for _ in range(3):
        start = time.process_time()
        result = function(*arguments, **keywords)
        times.append(time.process_time() - start)
    return min(times), result


def infer_and_read_features(table):
    return infer_column_schema(table[:], ColumnOptions(), assume_normal=True).read_features(table[:])


def run(settings):
    print_header("file", "rows", "processor seconds to read", "to give roles and convert")
    with tempfile.TemporaryDirectory() as directory:
        for path, write in build_file_writers(Path(directory), 2000 if settings.quick else 200_000).items():
            if settings.is_selected(path.name):
                write(path)
                read_seconds, table = measure_cpu_time(read_table, path)
                print_row(
                    path.name, len(table), read_seconds, measure_cpu_time(infer_and_read_features, table)[0]
                )
