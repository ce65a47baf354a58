"""One-class SVM scores at the default tolerance, against scikit-learn's at tol=1e-6, on real data."""

import joblib
import numpy as np
from sklearn import svm
from sklearn.preprocessing import scale

import inlier
from benchmarks.harness import print_header, print_row, print_target


def compute_max_difference(rows, nu):
    model = inlier.OneClassSVM(nu=nu, reject_rate=None).fit(rows)
    reference = svm.OneClassSVM(nu=nu, gamma=model.gamma_, tol=1e-6, cache_size=2000).fit(rows)
    queries = rows[:: len(rows) // 2000 + 1]
    return np.abs(model.score_samples(queries) - reference.score_samples(queries) / (nu * len(rows))).max()


def build_variants(rows):
    standardized = scale(rows)
    outliers = 1000 * np.random.default_rng(0).normal(size=(5, rows.shape[1]))
    return (
        rows,
        standardized,
        np.vstack([rows, rows.mean(axis=0) + outliers * rows.std(axis=0)]),
        np.vstack([standardized, outliers]),
    )


def run(settings):
    print_header("set", "raw", "standardised", "raw with far rows", "standardised with far rows")
    max_difference = 0.0
    for name in settings.list_datasets("oneclass")[: 2 if settings.quick else None]:
        features, labels = settings.load_dataset("oneclass", name)
        cases = [(rows, nu) for rows in build_variants(features[labels == 0]) for nu in (0.01, 0.1)]
        differences = joblib.Parallel(-1)(joblib.delayed(compute_max_difference)(*case) for case in cases)
        print_row(name, *(f"{error:.1e}" for error in np.reshape(differences, (4, 2)).max(axis=1)))
        max_difference = max(max_difference, *differences)
    print_target("largest difference in score", max_difference, at_most=1e-5)
