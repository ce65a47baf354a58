"""The nearest scikit-learn or imbalanced-learn counterpart of each estimator."""

import numpy as np
from imblearn import under_sampling
from sklearn import covariance, ensemble, mixture, model_selection, neighbors, svm
from sklearn.base import BaseEstimator, clone
from sklearn.metrics.pairwise import laplacian_kernel


class KNNDistanceDetector(neighbors.NearestNeighbors):
    """A standard kNN detector. `fit` scores the training rows, as setting a threshold requires."""

    def fit(self, X, y=None):
        self.training_scores_ = super().fit(X).kneighbors()[0].mean(axis=1)
        return self

    def score_samples(self, X):
        return -self.kneighbors(X)[0].mean(axis=1)


class CrossValidatedDetector(BaseEstimator):
    """Wrap a detector so that `fit` also computes 5-fold held-out scores, as inlier's calibration does."""

    def __init__(self, estimator):
        self.estimator = estimator

    def fit(self, X, y=None):
        rows = X.to_numpy() if hasattr(X, "iloc") else X
        for train, test in model_selection.KFold(5).split(rows):
            clone(self.estimator).fit(rows[train]).score_samples(rows[test])
        self.fitted_ = clone(self.estimator).fit(X)
        return self

    def score_samples(self, X):
        return self.fitted_.score_samples(X)


def _build_search_options(parameters, rows):
    metric = parameters.get("metric", "euclidean")
    options = {
        "metric": "euclidean" if metric == "kernel" else metric,
        "n_jobs": -1 if len(rows) > 1000 else None,
    }
    if metric == "mahalanobis":
        options |= {"metric_params": {"VI": np.linalg.pinv(np.cov(rows.T))}, "algorithm": "brute"}
    return options | ({"n_neighbors": parameters["n_neighbors"]} if "n_neighbors" in parameters else {})


def make_counterpart(estimator, parameters, rows):
    """Return the unfitted baseline for the inlier class named `estimator`, with equivalent `parameters`."""
    search_options = _build_search_options(parameters, rows)
    n_neighbors = min(20, len(rows) // 2)
    kernel = parameters.get("kernel", "rbf")
    one_class_svm = svm.OneClassSVM(
        nu=0.1, kernel=laplacian_kernel if kernel == "laplacian" else kernel, cache_size=2000
    )
    knn_classifier = neighbors.KNeighborsClassifier(**search_options)
    grid = {"n_neighbors": [1, 3, 5, n_neighbors], "p": [1, 2]}
    mixture_search = model_selection.GridSearchCV(
        mixture.GaussianMixture(), {"n_components": [1, 2, 4, 8]}, cv=3
    )
    return {
        "OneClassKNN": KNNDistanceDetector(**search_options),
        "OneClassLLR": neighbors.LocalOutlierFactor(
            novelty=True, **{"n_neighbors": n_neighbors} | search_options
        ),
        "AutoDetector": neighbors.LocalOutlierFactor(n_neighbors, novelty=True, **search_options),
        "Ellipsoid": covariance.EllipticEnvelope(random_state=0),
        "ClusterEllipsoids": mixture_search,
        "MixtureDensity": mixture_search,
        "ParzenDensity": CrossValidatedDetector(neighbors.KernelDensity()),
        "NearestNeighbors": neighbors.NearestNeighbors(**search_options),
        "KNNClassifier": knn_classifier,
        "LLRKNNClassifier": neighbors.KNeighborsClassifier(**{"n_neighbors": n_neighbors} | search_options),
        "SubspaceKNNClassifier": ensemble.BaggingClassifier(
            knn_classifier, 10, max_features=0.5, bootstrap=False
        ),
        "AutoClassifier": model_selection.GridSearchCV(neighbors.KNeighborsClassifier(), grid, cv=3),
        "WilsonEditing": under_sampling.EditedNearestNeighbours(kind_sel="mode"),
        "HartCondensing": under_sampling.CondensedNearestNeighbour(random_state=0),
    }.get(estimator, CrossValidatedDetector(one_class_svm))
