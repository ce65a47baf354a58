"""All detectors with default parameters on the same tasks, and their decision boundaries on 2-D data."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import make_moons

from benchmarks.accuracy import compute_keystroke_eers
from benchmarks.harness import print_header, print_row
from benchmarks.one_class_tasks import compute_mean_auc, iter_small_tasks, iter_tasks, make_scorer
from inlier.methods import with_role
from inlier.plots import decision_boundary

FIGURE_PATH = Path("docs/images/boundaries.png")
MAX_TRAIN_ROWS = 1000


def iter_detectors():
    """Yield each method and its detector as the command line builds it: standardized unless it scales."""
    for method in with_role("detector").values():
        detector = method.make()
        yield method, detector.set_params(scale=detector.scale or "standard")


def subsample_tasks(tasks):
    """Yield the first seed of each task, with the training set truncated for the slowest method."""
    for _, trials in tasks:
        yield [(train[-MAX_TRAIN_ROWS:], test, truth) for train, test, truth in trials[::3]]


def print_accuracy_table(settings):
    groups = (
        list(subsample_tasks(iter_tasks(settings, "oneclass"))),
        list(subsample_tasks(iter_small_tasks(settings))),
    )
    print_header("Detector", "--method", "oneclass, ROC AUC", "Small sets, ROC AUC", "Keystrokes, EER")
    for method, detector in iter_detectors():
        # Neither metric depends on the threshold, so two calibration folds suffice.
        detector.set_params(cv=2)
        aucs = (
            np.mean([compute_mean_auc(make_scorer(detector), trials) for trials in group]) for group in groups
        )
        eer = compute_keystroke_eers(settings, detector).mean()
        print_row(f"`{method.estimator}`", f"`{method.name}`", *(f"{auc:.1f}" for auc in aucs), f"{eer:.3f}")


def plot_boundaries(settings):
    moons = make_moons(300, noise=0.07, random_state=0)[0]
    X = np.vstack([moons, np.random.default_rng(0).normal([2, 1.3], 0.15, (60, 2))])
    panels = sorted(iter_detectors(), key=lambda pair: pair[0].name != "auto")
    figure = Figure(figsize=(12.5, 2.2 * -(-len(panels) // 5)), layout="constrained")
    for position, (method, detector) in enumerate(panels, 1):
        ax = figure.add_subplot(-(-len(panels) // 5), 5, position)
        decision_boundary(detector.fit(X), X, ax=ax).set(xticks=[], yticks=[], xlabel="", ylabel="")
        ax.set_title(method.estimator)
    if not settings.quick:
        FIGURE_PATH.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(FIGURE_PATH, dpi=90)
        print(f"\nWrote {FIGURE_PATH}")


def run(settings):
    settings.run_parts({"table": print_accuracy_table, "picture": plot_boundaries})
