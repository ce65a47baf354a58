"""Ablation of AutoDetector's score: the same fitted models, scored without each factor in turn."""

from dataclasses import replace

import numpy as np
from sklearn.metrics import roc_auc_score

import inlier
from benchmarks.harness import print_header, print_row, print_target
from benchmarks.one_class_tasks import iter_small_tasks, iter_tasks
from inlier.metrics import eer

# Name in the manual -> field of FactorExponents.
FACTORS = {
    "residual": "residual",
    "outlying": "center_distance",
    "remoteness": "remoteness",
    "isolation": "isolation",
    "peak": "peak",
}
MAX_ROWS = 2000
# A factor is kept if it gains this many points in at least one column.
MIN_GAIN = 0.2


def compute_auc(is_anomaly, anomaly_scores):
    return roc_auc_score(is_anomaly, anomaly_scores)


def compute_one_minus_eer(is_anomaly, anomaly_scores):
    return 1 - eer(np.where(is_anomaly, -1, 1), -anomaly_scores)


def compute_recall(is_anomaly, anomaly_scores):
    return np.mean(anomaly_scores[is_anomaly] > np.quantile(anomaly_scores[~is_anomaly], 0.95))


def iter_keystroke_tasks(settings):
    rows = (
        settings.load_frame("keystroke", "DSL-StrongPasswordData").iloc[:, 3:].to_numpy().reshape(51, 400, -1)
    )
    for subject in range(5 if settings.quick else 51):
        test = np.vstack([rows[subject, 200:], *np.delete(rows, subject, axis=0)[:, :5]])
        yield subject, [(rows[subject, :200], test, np.arange(len(test)) >= 200)]


def iter_extreme_value_tasks():
    """Yield Gaussian tasks in which half of the test rows have one feature at 5 standard deviations."""
    for n_samples, n_features in (300, 30), (1000, 100):
        rows = np.random.default_rng(0).normal(size=(n_samples + 1000, n_features))
        rows[-500:][np.arange(500), np.arange(500) % n_features] = 5
        yield n_features, [(rows[:n_samples], rows[n_samples:], np.arange(1000) >= 500)]


def evaluate_variants(metric, train, test, is_anomaly):
    """Return the metric of the full scorer, then without each of FACTORS, then without minor modes."""
    model = inlier.AutoDetector(cv=2).fit(train[np.random.default_rng(0).permutation(len(train))[:MAX_ROWS]])
    test_indices = np.random.default_rng(0).permutation(len(test))[: 2 * MAX_ROWS]
    full_scorer = model.scorer_
    statistics = full_scorer.compute_statistics(model.scaler_.transform(test[test_indices]))
    variants = [
        full_scorer,
        *(
            replace(full_scorer, exponents=replace(full_scorer.exponents, **{name: 0}))
            for name in FACTORS.values()
        ),
    ]
    variants.append(replace(full_scorer, minor_modes=None))
    return [
        100 * metric(is_anomaly[test_indices], scorer.compute_anomaly_scores(statistics))
        for scorer in variants
    ]


def run(settings):
    columns = {
        "Anomaly sets, AUC": (compute_auc, iter_tasks(settings, "oneclass")),
        "Small sets, AUC": (compute_auc, iter_small_tasks(settings)),
        "2% hidden, AUC": (compute_auc, iter_tasks(settings, "oneclass", contamination=0.02)),
        "Keystrokes, 100 - EER": (compute_one_minus_eer, iter_keystroke_tasks(settings)),
        "Wild cells, recall": (compute_recall, iter_extreme_value_tasks()),
    }
    table = np.transpose(
        [
            np.mean(
                [np.mean([evaluate_variants(metric, *trial) for trial in trials], 0) for _, trials in tasks],
                0,
            )
            for metric, tasks in columns.values()
        ]
    )
    print_header("Points that it buys", *columns)
    print_row("whole score", *(f"{value:.1f}" for value in table[0]))
    for name, gains in zip((*FACTORS, "normal states"), table[0] - table[1:], strict=True):
        print_row(name, *(f"{gain:+.1f}" for gain in gains))
    print()
    print_target(
        "least gain of a factor in its best column",
        (table[0] - table[1:-1]).max(axis=1).min(),
        at_least=MIN_GAIN,
    )
