"""Load time in Chromium of the report of a 100,000-row table. Requires Playwright, from the test extra."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import print_header, print_row, print_target

PAGES = {
    "scan": "scan rows.csv -o ranked.csv --method knn",
    "longest scan": "scan rows.csv -o ranked.csv --method knn --top 100000",
    "detector": "evaluate rows.csv --label state --normal ok --method knn",
    "classifier": "evaluate rows.csv --label state",
    "subjects": "evaluate users.csv --by user --method knn --rounds 1",
    "log": "evaluate log.csv --time time --label state --normal ok",
}
_FIRST_PAINT_SCRIPT = (
    "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now() / 1000))))"
)


def write_tables(directory, n_samples):
    rng = np.random.default_rng(0)
    index = np.arange(n_samples)
    rows = pd.DataFrame(rng.normal(size=(n_samples, 4)).round(4), columns=["flow", "heat", "load", "speed"])
    users = rows + 2 * rng.normal(size=(n_samples // 50, 4))[index // 50].round(4)
    users.assign(user=[f"u{n}" for n in index // 50]).to_csv(directory / "users.csv", index=False)
    is_point_anomaly = rng.random(n_samples) < 0.02
    is_fault_interval = (index > 0.6 * n_samples) & (index % 1000 < 50)
    for name, is_fault, extra_columns in (
        ("rows", is_point_anomaly, {}),
        ("log", is_fault_interval, {"time": 1_704_067_200 + 10 * index}),
    ):
        labeled = rows.assign(
            heat=rows["heat"] + 3 * is_fault, state=np.where(is_fault, "fault", "ok"), **extra_columns
        )
        labeled.to_csv(directory / f"{name}.csv", index=False)


def measure_load_seconds(browser, path):
    with browser.new_page(offline=True) as page:
        page.goto(path.as_uri())
        return page.evaluate(_FIRST_PAINT_SCRIPT)


def run(settings):
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        print("Skipped: Playwright is not installed.")
        return
    times = []
    with tempfile.TemporaryDirectory() as temporary_path, sync_playwright() as playwright:
        directory = Path(temporary_path)
        write_tables(directory, 2000 if settings.quick else 100_000)
        chromium_args = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=chromium_args)
        print_header("Page", "Size", "Opens in (median of 3)")
        for name in filter(settings.is_selected, PAGES):
            command = [sys.executable, "-m", "inlier", *PAGES[name].split(), "--report", "page.html"]
            subprocess.run(command, cwd=directory, check=True, capture_output=True)
            times.append(
                np.median([measure_load_seconds(browser, directory / "page.html") for _ in range(3)])
            )
            print_row(name, f"{(directory / 'page.html').stat().st_size / 1e6:.1f} MB", f"{times[-1]:.2f} s")
    print_target("Seconds to open the slowest page", max(times), at_most=2)
