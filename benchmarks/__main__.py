"""Time inlier against reference implementations, compare the results, and print speedups and peak memory."""

import argparse
import importlib
import sys
from pathlib import Path

from benchmarks.harness import Settings, describe_machine

# Each suite is a module of this package that defines `run(settings)`.
SUITES = [
    "kernels",
    "search",
    "threads",
    "agreement",
    "threshold",
    "sweep",
    "features",
    "portability",
    "detectors",
    "published",
    "tuning",
    "accuracy",
    "robustness",
    "contamination",
    "ablation",
    "anomalies",
    "choosing",
    "classifier_speed",
    "classifier_accuracy",
    "commands",
    "authentication",
    "monitoring",
    "subsequences",
    "waveforms",
    "images",
    "text",
    "evaluation",
    "classifier_boosting",
    "classifier_recall",
    "classifier_ablation",
    "open_set",
    "model_files",
    "reading",
    "service",
    "default_detector",
    "reports",
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; all by default"
    )
    parser.add_argument("--quick", action="store_true", help="small inputs, to check that a suite runs")
    parser.add_argument(
        "--data", type=Path, default=Path("../shared/data"), help="the directory of public datasets"
    )
    parser.add_argument("--only", default="", help="parts to run, by words in their names: a,b or =exact")
    parser.add_argument("--seeds", type=int, help="training sets for each cell of the threshold suite")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite {unknown.pop()!r}")
    sys.stdout.reconfigure(line_buffering=True)
    print(describe_machine())
    for suite in options.suites or SUITES:
        print(f"\n# {suite}")
        importlib.import_module(f"benchmarks.{suite}").run(
            Settings(options.data, options.quick, options.only, options.seeds)
        )


if __name__ == "__main__":
    main()
