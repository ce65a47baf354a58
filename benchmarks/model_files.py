"""Save and load times against joblib on the same model. A ratio above 1 means that inlier is faster."""

import os
import tempfile
from pathlib import Path

import joblib
import numpy as np

import inlier
from benchmarks.harness import measure_time

CASES = [
    ("NearestNeighbors", 6_500, 20),
    ("NearestNeighbors", 65_000, 20),
    ("NearestNeighbors", 650_000, 20),
    ("OneClassKNN", 5_500, 20),
    ("OneClassKNN", 10_000, 128),
    ("OneClassSVM", 10_000, 100),
    ("AutoDetector", 3_000, 20),
    ("AutoDetector", 30_000, 20),
]


def dump_to_disk(model, path):
    with path.open("wb") as file:
        joblib.dump(model, file)
        file.flush()
        os.fsync(file.fileno())


def time_persistence(model, directory):
    """Return the file size in MB, followed by the seconds of each step."""
    inlier_path = directory / "ours"
    joblib_path = directory / "theirs"
    steps = [
        lambda: inlier.save(model, inlier_path),
        lambda: inlier.load(inlier_path),
        lambda: joblib.dump(model, joblib_path),
        lambda: dump_to_disk(model, joblib_path),
        lambda: joblib.load(joblib_path),
    ]
    seconds = [measure_time(step)[0] for step in steps]
    return inlier_path.stat().st_size / 1e6, *seconds


def run(settings):
    print(f"{'model':32}{'MB':>7}{'save ms':>9}{'load ms':>9}   against joblib: save, save + fsync, load")
    for name, n_samples, n_features in CASES[:1] if settings.quick else CASES:
        if settings.is_selected(part := f"{name} {n_samples} x {n_features}"):
            model = getattr(inlier, name)().fit(np.random.default_rng(0).normal(size=(n_samples, n_features)))
            with tempfile.TemporaryDirectory() as directory:
                size, save, load, dump, synced, joblib_load = time_persistence(model, Path(directory))
            ratios = f"{dump / save:21.2f}{synced / save:14.2f}{joblib_load / load:6.2f}"
            print(f"{part:32}{size:7.1f}{save * 1e3:9.1f}{load * 1e3:9.1f}  {ratios}")
