"""Default AutoDetector against baselines: ROC AUC, keystroke EER, explanations and speed."""

import numpy as np
from pyod.models.knn import KNN
from sklearn.datasets import make_blobs

import inlier
from benchmarks.harness import measure_time, print_header, print_row, print_target
from benchmarks.one_class_tasks import (
    BASELINES,
    compare_scorers,
    iter_datasets,
    iter_small_tasks,
    iter_tasks,
    make_scorer,
    split_dataset,
)
from inlier.evaluation import evaluate_subjects


def build_scorers():
    return {"AutoDetector": make_scorer(inlier.AutoDetector()), **BASELINES}


def benchmark_unseen(settings):
    """The manual's headline result. These datasets influenced no design decision."""
    margin = compare_scorers("oneclass-unseen", iter_tasks(settings, "oneclass-unseen"), build_scorers())
    print_target("ROC AUC over the best peer", margin, at_least=0)


def benchmark_oneclass(settings):
    margin = compare_scorers("oneclass", iter_tasks(settings, "oneclass"), build_scorers())
    print_target("ROC AUC over the best peer", margin, at_least=2)


def benchmark_small_datasets(settings):
    margin = compare_scorers("paper and imbalanced", iter_small_tasks(settings), build_scorers())
    print_target("ROC AUC over the best peer", margin, at_least=1)


def compute_keystroke_eers(settings, detector):
    """Return each subject's equal error rate under the published protocol."""
    frame = settings.load_frame("keystroke", "DSL-StrongPasswordData")[: 4000 if settings.quick else None]
    X = frame.iloc[:, 3:].to_numpy()
    subject_ids = frame["subject"].to_numpy()
    subjects = evaluate_subjects(detector, X, subject_ids, train_first=200, impostor_first=5).subjects
    return np.array([subjects[name].eer.mean for name in sorted(subjects)])


def benchmark_keystroke(settings):
    eers = compute_keystroke_eers(settings, inlier.AutoDetector())
    print()
    print_target("keystroke mean EER", eers.mean(), at_most=0.065)


def benchmark_explanations(settings):
    """Move one or two features of normal test rows 10 standard deviations beyond their training range."""
    print_header("Set", "One feature ranked first", "Two features ranked first")
    rng = np.random.default_rng(0)
    table = []
    for name, X, y in iter_datasets(settings, "oneclass"):
        train, test, is_anomaly = split_dataset(X, y != 0, 0)
        model = inlier.AutoDetector().fit(train)
        varying = np.flatnonzero(np.ptp(train, axis=0))
        extremes = np.array(
            [train.min(axis=0) - 10 * train.std(axis=0), train.max(axis=0) + 10 * train.std(axis=0)]
        )
        table.append([])
        for n_perturbed in 1, 2:
            rows = test[~is_anomaly][:300].copy()
            perturbed = varying[rng.random((len(rows), len(varying))).argsort(axis=1)[:, :n_perturbed]]
            np.put_along_axis(
                rows, perturbed, extremes[rng.integers(2, size=perturbed.shape), perturbed], axis=1
            )
            top_features = (-model.explain(rows)).argsort(axis=1)[:, :n_perturbed]
            table[-1].append(np.mean((np.sort(top_features) == np.sort(perturbed)).all(axis=1)))
        print_row(name, *table[-1])
    print()
    print_target("pushed features ranked first", np.mean(table), at_least=0.95)


def benchmark_speed(settings):
    """Time fitting half of the rows and scoring the rest, then fitting and scoring all rows."""
    n_samples = 2000 if settings.quick else 50_000
    shuttle = np.random.default_rng(0).permutation(settings.load_dataset("oneclass", "shuttle")[0])[
        :n_samples
    ]
    tables = {"shuttle": shuttle}
    for n_features in 3, 20, 100:
        tables[f"blobs x {n_features}"] = make_blobs(n_samples, n_features=n_features, random_state=0)[0]
    inlier.AutoDetector().fit(shuttle[:2000]).score_samples(shuttle[:2000])
    print_header("Rows", "Fitted", "Scored", "AutoDetector, s", "PyOD KNN, s", "Ratio")
    ratios = []
    for name, X in tables.items():
        for train, test in np.array_split(X, 2), (X, X):
            seconds = measure_time(lambda a=train, b=test: inlier.AutoDetector().fit(a).score_samples(b))[0]
            baseline_seconds = min(
                measure_time(lambda a=train, b=test, jobs=jobs: KNN(n_jobs=jobs).fit(a).decision_function(b))[
                    0
                ]
                for jobs in (1, -1)
            )
            ratios.append(baseline_seconds / seconds)
            print_row(name, len(train), len(test), seconds, baseline_seconds, ratios[-1])
    print()
    print_target("least ratio to PyOD's KNN", min(ratios), at_least=2)


def run(settings):
    parts = {
        "unseen": benchmark_unseen,
        "oneclass": benchmark_oneclass,
        "small": benchmark_small_datasets,
        "keystroke": benchmark_keystroke,
        "explanations": benchmark_explanations,
        "speed": benchmark_speed,
    }
    settings.run_parts(parts)
