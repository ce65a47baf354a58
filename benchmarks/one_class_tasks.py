"""One-class datasets and splits, baseline detectors, and a table that compares detectors on them."""

from itertools import chain

import numpy as np
from pyod.models.ecod import ECOD
from pyod.models.gmm import GMM
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors
from sklearn.preprocessing import StandardScaler
from sklearn.svm import OneClassSVM

from benchmarks.harness import print_header, print_row

MIN_NORMAL_ROWS = 30


def iter_datasets(settings, directory):
    """Yield the name, X and y of each dataset in `directory`."""
    for name in settings.list_datasets(directory)[:: 5 if settings.quick else 1]:
        X, y = settings.load_dataset(directory, name)
        indices = np.random.default_rng(0).permutation(len(X))[:1000] if settings.quick else slice(None)
        yield name, X[indices], y[indices]


def iter_tasks(settings, directory, contamination=0.0):
    """Yield each dataset's name and splits. In `paper`, each class of at least 30 rows is normal in turn."""
    for name, X, y in iter_datasets(settings, directory):
        classes = np.flatnonzero(np.bincount(y) >= MIN_NORMAL_ROWS) if directory == "paper" else [0]
        seeds = range(1 if settings.quick else settings.seeds or 3)
        yield (
            name,
            [split_dataset(X, y != normal, seed, contamination) for normal in classes for seed in seeds],
        )


def iter_small_tasks(settings, contamination=0.0):
    return chain(
        iter_tasks(settings, "paper", contamination), iter_tasks(settings, "imbalanced", contamination)
    )


def split_dataset(X, is_anomaly, seed, contamination=0.0):
    """Return (train, test, is_anomaly), training on half of the normal rows.

    `contamination` is the fraction of anomalies in the training set, capped at half of all anomalies.
    """
    rng = np.random.default_rng(seed)
    normal = rng.permutation(X[~is_anomaly])
    anomalies = rng.permutation(X[is_anomaly])
    half = len(normal) // 2
    n_contaminants = min(round(half * contamination / (1 - contamination)), len(anomalies) // 2)
    test = np.vstack([normal[half:], anomalies[n_contaminants:]])
    return (
        np.vstack([normal[:half], anomalies[:n_contaminants]]),
        test,
        np.arange(len(test)) >= len(normal) - half,
    )


def _compute_neighbor_distances(train, test):
    return NearestNeighbors(n_neighbors=5).fit(train).kneighbors(test)[0]


def _compute_lof_scores(train, test):
    if test is None:
        return -LocalOutlierFactor().fit(train).negative_outlier_factor_
    return -LocalOutlierFactor(novelty=True).fit(train).score_samples(test)


def make_scorer(model):
    return lambda train, test: -model.fit(train).score_samples(train if test is None else test)


def _make_pyod_scorer(model):
    return lambda train, test: (
        model.fit(train).decision_scores_ if test is None else model.fit(train).decision_function(test)
    )


def _add_standardization(scorer):
    def compute_scores(train, test):
        scaler = StandardScaler().fit(train)
        return scorer(scaler.transform(train), None if test is None else scaler.transform(test))

    return compute_scores


# Each maps (train, test) to anomaly scores of `test`, or of `train` if `test` is None.
BASELINES = {
    name: _add_standardization(scorer)
    for name, scorer in {
        "5-NN, fifth": lambda train, test: _compute_neighbor_distances(train, test)[:, -1],
        "5-NN, mean": lambda train, test: _compute_neighbor_distances(train, test).mean(axis=1),
        "LOF": _compute_lof_scores,
        "Isolation forest": make_scorer(IsolationForest(random_state=0)),
        "One-class SVM": make_scorer(OneClassSVM()),
        "ECOD": _make_pyod_scorer(ECOD()),
        "GMM": _make_pyod_scorer(GMM(random_state=0)),
    }.items()
}


def compute_mean_auc(scorer, trials):
    return 100 * np.mean([roc_auc_score(truth, scorer(train, test)) for train, test, truth in trials])


def compare_scorers(title, tasks, scorers):
    """Print the ROC AUC per dataset; return the first scorer's mean margin over the best of the others."""
    print_header(title, *scorers)
    table = []
    for name, trials in tasks:
        table.append([compute_mean_auc(scorer, trials) for scorer in scorers.values()])
        print_row(name, *(f"{auc:.1f}" for auc in table[-1]))
    print_row(f"Mean of {len(table)}", *(f"{auc:.2f}" for auc in np.mean(table, axis=0)))
    print()
    first, *others = np.mean(table, axis=0)
    return first - max(others)
