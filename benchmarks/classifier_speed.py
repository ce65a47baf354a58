"""Fit and predict times of the classifiers and editors, compared with baselines on all cores."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
from imblearn.under_sampling import CondensedNearestNeighbour, EditedNearestNeighbours
from sklearn.ensemble import BaggingClassifier, HistGradientBoostingClassifier
from sklearn.neighbors import KNeighborsClassifier

import inlier
from benchmarks.harness import (
    compute_geometric_mean,
    measure_peak_memory,
    measure_time,
    print_header,
    print_row,
    print_target,
)
from inlier.methods import with_role


class Case(NamedTuple):
    n_samples: int
    n_features: int
    n_queries: int


# Slower baselines get fewer of the large cases.
ALL_CASES = [
    Case(5000, 5, 5000),
    Case(5000, 200, 2000),
    Case(20_000, 20, 5000),
    Case(50_000, 50, 2000),
    Case(200_000, 5, 50_000),
    Case(200_000, 200, 1000),
]
SMALL_CASES = [Case(5000, 5, 5000), Case(5000, 200, 200), Case(20_000, 20, 1000), Case(200_000, 5, 1000)]
EDITING_CASES = [Case(5000, 5, 0), Case(5000, 200, 0), Case(20_000, 20, 0), Case(200_000, 5, 0)]
CONDENSING_CASES = [Case(5000, 5, 0), Case(5000, 20, 0)]


@dataclass(frozen=True)
class Comparison:
    name: str
    build_estimator: Callable  # each maps the training rows to an unfitted estimator
    build_baseline: Callable
    cases: list
    at_least: float | None
    expects_agreement: bool = True
    missing_fraction: float = 0.0


def make_rows(n_samples, n_features, n_queries, missing_fraction=0.0):
    """Return overlapping Gaussian clusters: nine of the majority class and one of the minority."""
    rng = np.random.default_rng(0)
    clusters = rng.integers(10, size=n_samples + n_queries)
    rows = rng.normal(scale=4 / np.sqrt(n_features), size=(10, n_features))[clusters]
    rows += rng.normal(size=rows.shape)
    if missing_fraction:
        rows[:, 1:][rng.uniform(size=(len(rows), n_features - 1)) < missing_fraction] = np.nan
    return rows[:n_samples], (clusters[:n_samples] == 0).astype(int), rows[n_samples:]


def fit_and_predict(build, X, y, queries):
    """Return the predicted classes, or for an editor the mask of retained rows."""
    model = build(X)
    if len(queries):
        return model.fit(X, y).predict(queries)
    model.fit_resample(X, y)
    return np.bincount(model.sample_indices_, minlength=len(X)) > 0


def make_knn_factory(metric):
    return lambda X: inlier.KNNClassifier(metric=metric)


def make_sklearn_factory(k=5, **settings):
    return lambda X: KNeighborsClassifier(k, n_jobs=-1, **settings)


def make_intelex_factory(metric):
    def build_classifier(X):
        from sklearnex.neighbors import KNeighborsClassifier

        return KNeighborsClassifier(metric=metric, n_jobs=-1)

    return build_classifier


def build_sklearn_mahalanobis(X):
    # One thread: with several, scikit-learn's tree warns of square roots of negative distances.
    return KNeighborsClassifier(metric="mahalanobis", metric_params={"VI": np.linalg.inv(np.cov(X.T))})


def iter_comparisons():
    for metric in ("euclidean", "manhattan"):
        yield Comparison(
            f"kNN {metric}, scikit-learn",
            make_knn_factory(metric),
            make_sklearn_factory(metric=metric),
            ALL_CASES,
            5,
        )
        if importlib.util.find_spec("sklearnex"):
            yield Comparison(
                f"kNN {metric}, intelex", make_knn_factory(metric), make_intelex_factory(metric), ALL_CASES, 2
            )
    mahalanobis_cases = [
        Case(n_samples, n_features, min(n_queries, 2_000_000 // n_features**2))
        for n_samples, n_features, n_queries in SMALL_CASES
    ]
    yield Comparison(
        "kNN mahalanobis, scikit-learn",
        make_knn_factory("mahalanobis"),
        build_sklearn_mahalanobis,
        mahalanobis_cases,
        10,
    )
    missing = "nan_euclidean"
    yield Comparison(
        "kNN missing values, scikit-learn",
        make_knn_factory(missing),
        make_sklearn_factory(metric=missing),
        SMALL_CASES,
        10,
        missing_fraction=0.05,
    )
    yield Comparison(
        "LLRKNN, scikit-learn's 20-NN",
        lambda X: inlier.LLRKNNClassifier(),
        make_sklearn_factory(20),
        ALL_CASES,
        2,
        False,
    )
    yield Comparison(
        "subspace, bagged kNN",
        lambda X: inlier.SubspaceKNNClassifier(voting="equal"),
        lambda X: BaggingClassifier(
            KNeighborsClassifier(), max_features=0.7, bootstrap=False, n_jobs=-1, random_state=0
        ),
        [*ALL_CASES[:4], Case(200_000, 5, 20_000)],
        5,
        False,
    )
    yield Comparison(
        "editing, imbalanced-learn",
        lambda X: inlier.WilsonEditing(),
        lambda X: EditedNearestNeighbours(sampling_strategy="all", kind_sel="mode", n_jobs=-1),
        EDITING_CASES,
        5,
    )
    yield Comparison(
        "condensing, imbalanced-learn",
        lambda X: inlier.HartCondensing(),
        lambda X: CondensedNearestNeighbour(random_state=0),
        CONDENSING_CASES,
        50,
        False,
    )
    yield Comparison(
        "AutoClassifier, gradient boosting",
        lambda X: inlier.AutoClassifier(),
        lambda X: HistGradientBoostingClassifier(class_weight="balanced", random_state=0),
        [Case(500, 10, 500), Case(5000, 5, 5000), Case(5000, 200, 2000), Case(50_000, 50, 2000)],
        None,
        False,
    )


def run_comparison(comparison, quick):
    print_header(comparison.name, "features", "queries", "inlier, s", "peer, s", "ratio", "same answers")
    for build in (comparison.build_estimator, comparison.build_baseline):
        fit_and_predict(
            build, *make_rows(300, 5, min(comparison.cases[0].n_queries, 50), comparison.missing_fraction)
        )
    ratios = []
    agreements = []
    for n_samples, n_features, n_queries in (
        [Case(1000, 5, comparison.cases[0].n_queries // 10)] if quick else comparison.cases
    ):
        data = make_rows(n_samples, n_features, n_queries, comparison.missing_fraction)
        (inlier_seconds, predictions), (baseline_seconds, baseline_predictions) = (
            measure_time(lambda build=build, data=data: fit_and_predict(build, *data))
            for build in (comparison.build_estimator, comparison.build_baseline)
        )
        ratios.append(baseline_seconds / inlier_seconds)
        agreements.append(float((predictions == baseline_predictions).mean()))
        print_row(
            n_samples, n_features, n_queries, inlier_seconds, baseline_seconds, ratios[-1], agreements[-1]
        )
    print()
    if comparison.at_least:
        print_target(
            f"{comparison.name}: mean ratio", compute_geometric_mean(ratios), at_least=comparison.at_least
        )
    if comparison.expects_agreement:
        print_target(f"{comparison.name}: least agreement", min(agreements), at_least=0.999)


def time_auto_classifier(n_samples):
    X, y, queries = make_rows(n_samples, 30, n_samples // 30)
    inlier.AutoClassifier().fit(X[:300], y[:300]).predict(queries[:10])
    fit_seconds, model = measure_time(lambda: inlier.AutoClassifier().fit(X, y))
    return fit_seconds, measure_time(lambda: model.predict(queries))[0]


def measure_explain(settings):
    """Time `explain` for each row, against one full prediction for each step of the Shapley paths."""
    X, y, queries = make_rows(300 if settings.quick else 3000, 500, 4)
    print_header("explain, 500 features", "full predictions, s", "incremental, s", "ratio", "max difference")
    for method in with_role("classifier").values():
        explain_queries = partial(method.make().fit(X, y).explain, queries)
        explain_queries()
        seconds, values = measure_time(explain_queries)
        with mock.patch("inlier.classifiers.base._MIN_INCREMENTAL_FEATURES", np.inf):
            reference_seconds, expected = measure_time(explain_queries)
        row_times = reference_seconds / len(queries), seconds / len(queries)
        print_row(method.name, *row_times, reference_seconds / seconds, np.abs(values - expected).max())


def run(settings):
    if settings.is_selected("explain"):
        measure_explain(settings)
    for comparison in iter_comparisons():
        if settings.is_selected(comparison.name):
            run_comparison(comparison, settings.quick)
    if settings.is_selected("AutoClassifier growth"):
        print_header("AutoClassifier, rows x 30", "fit, s", "predicting a thirtieth as many, s", "peak MB")
        for n_samples in [3000] if settings.quick else [30_000, 300_000]:
            times, memory = measure_peak_memory(time_auto_classifier, n_samples)
            print_row(n_samples, *times, memory)
