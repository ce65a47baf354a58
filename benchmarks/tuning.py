"""The gain of the default grids over the default parameters, with and without labeled anomalies."""

import numpy as np

from benchmarks.detectors import load_split
from benchmarks.harness import print_header, print_row
from inlier import OneClassKNN, OneClassSVM
from inlier.metrics import roc_auc
from inlier.tuning import GridSearch


def run(settings):
    """Print the mean ROC AUC with 150 training rows. A fifth of the anomalies is reserved for tuning."""
    print_header("Detector", "Defaults", "Synthetic anomalies", "Consistency", "Labelled anomalies")
    splits = [
        load_split(settings, name, 150)
        for name in settings.list_datasets("oneclass")[: 2 if settings.quick else None]
    ]
    for detector in OneClassSVM(), OneClassKNN():
        aucs = []
        for train, normal, anomalies in splits:
            known, unknown = np.split(anomalies, [-(-len(anomalies) // 5)])
            has_boundary = isinstance(detector, OneClassSVM)
            models = (
                detector.fit(train),
                GridSearch(detector).fit(train),
                GridSearch(detector, scoring="consistency").fit(train) if has_boundary else None,
                GridSearch(detector).fit(train, anomalies=known),
            )
            queries = np.vstack([normal, unknown])
            truth = np.repeat([1, -1], [len(normal), len(unknown)])
            aucs.append(
                [
                    np.nan if model is None else roc_auc(truth, model.score_samples(queries))
                    for model in models
                ]
            )
        print_row(detector, *("" if np.isnan(auc) else f"{auc:.3f}" for auc in np.mean(aucs, axis=0)))
