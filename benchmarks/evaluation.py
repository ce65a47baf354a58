"""Whether evaluation on dependent rows predicts the error rates on new, independent data."""

import numpy as np
from scipy.signal import lfilter
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier, LocalOutlierFactor

from benchmarks.harness import print_header, print_row
from inlier.evaluation import evaluate_classifier, evaluate_detector


def draw_autoregressive(rng):
    return lfilter([1], [1, -0.9], rng.normal(size=(1050, 10)), axis=0)[50:]


def draw_near_duplicates(rng):
    """Return 250 patients with four near-duplicate rows each, shuffled."""
    return rng.normal(size=(250, 10))[rng.permutation(1000) // 4] + rng.normal(0, 0.02, (1000, 10))


def draw_independent(rng):
    return rng.normal(size=(1000, 10))


def estimate_frr(train, future, folds):
    detector = LocalOutlierFactor(3, contamination=0.05, novelty=True)
    return (
        np.mean(cross_val_predict(detector, train, cv=folds) == -1),
        evaluate_detector(detector, train, repeats=5).rates.frr.mean,
        np.mean(detector.fit(train).predict(future) == -1),
    )


def estimate_recall(train, future, folds):
    """Return three recall estimates, where the positives are the top 20% of the first column."""
    classifier = KNeighborsClassifier(3)
    y, y_future = (rows[:, 0] > np.quantile(train[:, 0], 0.8) for rows in (train, future))
    return (
        np.mean(cross_val_predict(classifier, train, y, cv=folds)[y]),
        evaluate_classifier(classifier, train, y).classes[1].recall.mean,
        np.mean(classifier.fit(train, y).predict(future)[y_future]),
    )


def run(settings):
    """Use scikit-learn's estimators, which ignore dependence, so that only the splitting differs."""
    print_header("Rows", "Measure", "Shuffled folds", "inlier.evaluation", "New rows")
    generators = {"independent": draw_independent, "log": draw_autoregressive, "visits": draw_near_duplicates}
    metrics = {"false_rejections": estimate_frr, "recall": estimate_recall}
    for data_name, draw in generators.items():
        for metric_name, measure in metrics.items():
            estimates = []
            for seed in range(settings.seeds or (2 if settings.quick else 10)):
                rng = np.random.default_rng(seed)
                train = draw(rng)
                future = np.vstack([draw(rng), draw(rng)])
                estimates.append(measure(train, future, KFold(shuffle=True, random_state=seed)))
            print_row(data_name, metric_name, *(f"{mean:.1%}" for mean in np.mean(estimates, axis=0)))
