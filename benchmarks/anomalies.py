"""AutoDetector with few labeled anomalies, against XGBOD, a balanced random forest and AutoClassifier."""

from typing import NamedTuple

import numpy as np
from imblearn.ensemble import BalancedRandomForestClassifier
from pyod.models.xgbod import XGBOD
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

import inlier
from benchmarks.harness import print_header, print_row, print_target
from benchmarks.one_class_tasks import iter_datasets

TARGET_GAINS = {1: 2.0, 3: 2.7, 10: 3.7}
MAX_TEST_ROWS = 1000


class Task(NamedTuple):
    train: np.ndarray
    known_anomalies: np.ndarray
    test_normal: np.ndarray
    test_anomalies: np.ndarray


def split_dataset(X, y, seed, max_train_rows=1000):
    """Split a dataset, using at most half of each class for training."""
    rng = np.random.default_rng(seed)
    normal = rng.permutation(X[y == 0])
    anomalies = rng.permutation(X[y != 0])
    n_train = min(len(normal) // 2, max_train_rows)
    n_known = min(len(anomalies) // 2, 100)
    return Task(
        normal[:n_train],
        anomalies[:n_known],
        normal[n_train:][:MAX_TEST_ROWS],
        anomalies[n_known:][:MAX_TEST_ROWS],
    )


def build_tasks(settings, directory, seeds=3, **options):
    seeds = range(1 if settings.quick else settings.seeds or seeds)
    return [
        split_dataset(X, y, seed, **options)
        for _, X, y in iter_datasets(settings, directory)
        for seed in seeds
    ]


def score_with_auto_detector(normal, known, test):
    # ROC AUC does not depend on the threshold, so two calibration folds suffice.
    detector = inlier.AutoDetector(cv=2 if len(normal) < 1000 else None)
    return -detector.fit(normal, anomalies=known).score_samples(test)


def make_classifier_scorer(make_classifier):
    def compute_scores(normal, known, test):
        X = np.vstack([normal, known])
        scaler = StandardScaler().fit(normal)
        model = make_classifier().fit(scaler.transform(X), (np.arange(len(X)) >= len(normal)).astype(int))
        probabilities = model.predict_proba(scaler.transform(test))
        return probabilities if probabilities.ndim == 1 else probabilities[:, 1]

    return compute_scores


FOREST_SCORER = make_classifier_scorer(lambda: BalancedRandomForestClassifier(random_state=0))


def compute_mean_auc(scorer, tasks, n_known):
    aucs = []
    for normal, known, test_normal, anomalies in tasks:
        scores = scorer(normal, known[:n_known], np.vstack([test_normal, anomalies]))
        aucs.append(100 * roc_auc_score(np.arange(len(scores)) >= len(test_normal), scores))
    return float(np.mean(aucs))


def compare_by_label_count(title, tasks, baselines):
    """Print the table, and return AutoDetector's ROC AUC by number of labeled anomalies."""
    print_header(title, 0, *TARGET_GAINS)
    auc_by_count = {
        n_known: compute_mean_auc(score_with_auto_detector, tasks, n_known) for n_known in (0, *TARGET_GAINS)
    }
    print_row("AutoDetector", *auc_by_count.values())
    margins = []
    for name, baseline in baselines.items():
        aucs = {n_known: compute_mean_auc(baseline, tasks, n_known) for n_known in TARGET_GAINS}
        print_row(name, "", *aucs.values())
        margins += [auc_by_count[n_known] - auc for n_known, auc in aucs.items()]
    print()
    if margins:
        print_target("least lead over a peer", min(margins), at_least=0)
    return auc_by_count


def benchmark_gains(settings):
    tasks = build_tasks(settings, "oneclass")
    auc_by_count = compare_by_label_count("oneclass", tasks, {})
    for n_known, gain in TARGET_GAINS.items():
        print_target(f"gain from {n_known}", auc_by_count[n_known] - auc_by_count[0], at_least=gain)
    mislabeled_tasks = [
        (normal, np.vstack([test_normal[:1], known[1:]]), test_normal[1:], test_anomalies)
        for normal, known, test_normal, test_anomalies in tasks
    ]
    print_target(
        "cost of one wrong label in ten",
        auc_by_count[10] - compute_mean_auc(score_with_auto_detector, mislabeled_tasks, 10),
        at_most=1,
    )


def benchmark_many_labels(settings):
    """Compare with AutoClassifier on the datasets that have 100 anomalies to label."""
    tasks = [task for task in build_tasks(settings, "oneclass", 1) if len(task.known_anomalies) == 100]
    auc = compute_mean_auc(score_with_auto_detector, tasks, 100)
    classifier_auc = compute_mean_auc(make_classifier_scorer(inlier.AutoClassifier), tasks, 100)
    print(f"\n100 labels on {len(tasks)} sets: AutoDetector {auc:.2f}, AutoClassifier {classifier_auc:.2f}")
    print_target("lag behind AutoClassifier", classifier_auc - auc, at_most=0.5)


def benchmark_unlabeled_classes(settings):
    """One class is normal and a second is labeled as anomalous; the test anomalies are the other classes."""
    keystrokes = settings.load_frame("keystroke", "DSL-StrongPasswordData")[:4800]
    tables = [load_digits(return_X_y=True), (keystrokes.iloc[:, 3:].to_numpy(), np.arange(4800) // 400)]
    tables += [settings.load_dataset("paper", name) for name in ("glass", "iris", "wine")]
    tables += [
        settings.load_dataset("imbalanced", f"multi_{name}") for name in ("ecoli", "new_thyroid", "yeast")
    ]
    tasks = []
    for X, y in tables:
        for seed in range(1 if settings.quick else 8):
            rng = np.random.default_rng(seed)
            counts = np.bincount(y)
            normal = rng.choice(np.flatnonzero(counts >= 45))
            labeled_class = rng.choice(np.setdiff1d(np.flatnonzero(counts >= 10), normal))
            others = rng.permutation(X[(y != normal) & (y != labeled_class)])[:300]
            train, test_normal = np.array_split(rng.permutation(X[y == normal]), 2)
            tasks.append((train, rng.permutation(X[y == labeled_class]), test_normal, others))
    auc_by_count = compare_by_label_count("Kinds never labelled", tasks, {})
    print_target(
        "greatest loss", auc_by_count[0] - min(auc_by_count[n_known] for n_known in TARGET_GAINS), at_most=0.5
    )


def benchmark_unseen(settings):
    compare_by_label_count(
        "oneclass-unseen", build_tasks(settings, "oneclass-unseen", 2), {"Balanced forest": FOREST_SCORER}
    )


def benchmark_xgbod(settings):
    """XGBOD fits about 100 detectors, so this uses few rows and one seed."""
    baselines = {
        "XGBOD": make_classifier_scorer(lambda: XGBOD(random_state=0, n_jobs=1)),
        "Balanced forest": FOREST_SCORER,
    }
    tasks = build_tasks(settings, "oneclass-unseen", 1, max_train_rows=300)
    tasks = [
        task._replace(test_normal=task.test_normal[:200], test_anomalies=task.test_anomalies[:200])
        for task in tasks
    ]
    compare_by_label_count("oneclass-unseen, 300 normal rows", tasks, baselines)


def run(settings):
    settings.run_parts(
        {
            "gains": benchmark_gains,
            "many": benchmark_many_labels,
            "kinds": benchmark_unlabeled_classes,
            "unseen": benchmark_unseen,
            "xgbod": benchmark_xgbod,
        }
    )
