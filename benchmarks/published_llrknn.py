"""The LLRKNN experiment: mean and standard deviation of minority-class F1 over five folds, against kNN."""

import numpy as np
from sklearn.metrics import f1_score

import inlier
from benchmarks.classifier_accuracy import HELD_OUT_PREFIXES, iter_datasets, iter_folds
from benchmarks.harness import print_header, print_row, print_target

SEEDS = 3
MODELS = {
    "5-NN": inlier.KNNClassifier(),
    "5-NN, min-max": inlier.KNNClassifier(scale="minmax"),
    "LLRKNN": inlier.LLRKNNClassifier(),
    "LLRKNN, weight rule": inlier.LLRKNNClassifier(rule="weight"),
}


def cross_validate_f1(model, X, y):
    """The mean F1, and the standard deviation over the five folds, each averaged over the seeds."""
    scores = [
        f1_score(truth, model.fit(rows, labels).predict(queries))
        for rows, labels, queries, truth in iter_folds(X, y, SEEDS)
    ]
    return np.mean(scores), np.reshape(scores, (SEEDS, 5)).std(axis=1, ddof=1).mean()


def run(settings):
    def print_scores(title, scores):
        print_row(title, *(f"{f1:.3f} ± {std:.3f}" for f1, std in scores))

    print_header("LLRKNN experiment: F1", *MODELS)
    results = {}
    for name, X, y in iter_datasets(settings, "imbalanced"):
        if y.max() == 1:
            results[name] = [cross_validate_f1(model, X, y) for model in MODELS.values()]
            print_scores(name, results[name])
    if held_out := [scores for name, scores in results.items() if name.startswith(HELD_OUT_PREFIXES)]:
        print_scores(f"**held aside ({len(held_out)})**", np.mean(held_out, axis=0))
    means = np.mean(list(results.values()), axis=0)
    print_scores(f"**all ({len(results)})**", means)
    print()
    print_target("LLRKNN's mean F1 over the better 5-NN's", means[2, 0] / means[:2, 0].max(), at_least=1.1)
