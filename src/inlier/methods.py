"""The registry of methods, for the command line and the common tests. It imports no estimator."""

from dataclasses import dataclass
from typing import Any, Literal

import inlier

__all__ = ["METHODS", "Method", "find", "with_role"]


@dataclass(frozen=True)
class Method:
    """One entry of the registry of methods.

    Parameters
    ----------
    name : str
        The value of --method. It is unique within a role.
    role : {"detector", "classifier", "editor"}
        The kind of estimator.
    estimator : str
        The name of its class in `inlier`.
    summary : str
        A short description.
    own_boundary : bool, default=False
        Whether it has an intrinsic boundary, so that `reject_rate=None` works with the defaults.
    ranks_far_rows : bool, default=False
        Whether its score is unbounded below, so that a farther row always scores lower.
    missing_values : bool, default=False
        Whether it accepts missing values with the defaults.
    categories : bool, default=False
        Whether it accepts categorical columns, and so needs no one-hot features.
    known_anomalies : bool, default=False
        Whether it is fitted on labeled anomalies, and reports their held-out scores.
    updates : bool, default=False
        Whether it has `partial_fit` and `nearest_rows`, and its model file contains the training rows.

    Examples
    --------
    >>> from inlier.methods import METHODS
    >>> [method.name for method in METHODS if method.updates]
    ['knn', 'auto', 'llr']
    """

    name: str
    role: Literal["detector", "classifier", "editor"]
    estimator: str
    summary: str
    own_boundary: bool = False
    ranks_far_rows: bool = False
    missing_values: bool = False
    categories: bool = False
    known_anomalies: bool = False
    updates: bool = False

    def make(self, **parameters: Any) -> Any:
        """Instantiate the estimator.

        Parameters
        ----------
        **parameters : dict
            Arguments of its constructor.

        Returns
        -------
        estimator
            An unfitted estimator.
        """
        return getattr(inlier, self.estimator)(**parameters)


METHODS = (
    Method(
        "knn",
        "detector",
        "OneClassKNN",
        "distance to the nearest normal rows",
        ranks_far_rows=True,
        updates=True,
    ),
    Method(
        "ocsvm",
        "detector",
        "OneClassSVM",
        "one-class support vector machine",
        own_boundary=True,
    ),
    Method("svdd", "detector", "SVDD", "smallest sphere in kernel space", own_boundary=True),
    Method(
        "enocsvm",
        "detector",
        "EnhancedOneClassSVM",
        "one-class SVM shaped by clusters",
        own_boundary=True,
    ),
    Method(
        "clustersvdd",
        "detector",
        "ClusterSVDD",
        "SVDD weighted by density",
        own_boundary=True,
    ),
    Method("mpm", "detector", "OneClassMPM", "minimax probability machine", own_boundary=True),
    Method(
        "ellipsoid",
        "detector",
        "Ellipsoid",
        "smallest ellipsoid",
        own_boundary=True,
        ranks_far_rows=True,
    ),
    Method(
        "kernel-ellipsoid",
        "detector",
        "KernelEllipsoid",
        "smallest ellipsoid in kernel space",
        own_boundary=True,
    ),
    Method(
        "cluster-ellipsoids",
        "detector",
        "ClusterEllipsoids",
        "one ellipsoid for each cluster",
        own_boundary=True,
        ranks_far_rows=True,
    ),
    Method(
        "parzen",
        "detector",
        "ParzenDensity",
        "kernel density estimate",
        ranks_far_rows=True,
    ),
    Method(
        "mixture",
        "detector",
        "MixtureDensity",
        "Gaussian mixture density",
        ranks_far_rows=True,
    ),
    Method(
        "auto",
        "detector",
        "AutoDetector",
        "the most accurate without tuning; accepts raw tables",
        ranks_far_rows=True,
        missing_values=True,
        categories=True,
        known_anomalies=True,
        updates=True,
    ),
    Method(
        "llr",
        "detector",
        "OneClassLLR",
        "reconstruction error from the nearest normal rows",
        ranks_far_rows=True,
        updates=True,
    ),
    Method(
        "auto",
        "classifier",
        "AutoClassifier",
        "stacked neighbor, kernel and boosted-tree models; no tuning",
        missing_values=True,
        categories=True,
    ),
    Method("knn", "classifier", "KNNClassifier", "vote of the nearest rows"),
    Method(
        "llrknn",
        "classifier",
        "LLRKNNClassifier",
        "local linear reconstruction from the nearest rows",
    ),
    Method(
        "subspace",
        "classifier",
        "SubspaceKNNClassifier",
        "nearest-neighbor votes on random feature subsets",
    ),
    Method(
        "wilson",
        "editor",
        "WilsonEditing",
        "drop the rows that their neighbors misclassify",
    ),
    Method(
        "hart",
        "editor",
        "HartCondensing",
        "keep a subset on which 1-NN classifies every row correctly",
    ),
)


def with_role(role: str) -> dict[str, Method]:
    """Return the methods that have a role.

    Parameters
    ----------
    role : {"detector", "classifier", "editor"}
        The kind of estimator.

    Returns
    -------
    dict of str to Method
        The methods by name.

    Examples
    --------
    >>> from inlier.methods import with_role
    >>> list(with_role("editor"))
    ['wilson', 'hart']
    """
    return {method.name: method for method in METHODS if method.role == role}


def find(name: str, role: str) -> Method:
    """Look up a method by name and role.

    Parameters
    ----------
    name : str
        The value of --method.
    role : {"detector", "classifier", "editor"}
        The kind of estimator.

    Returns
    -------
    Method
        Its entry in `METHODS`.

    Examples
    --------
    >>> from inlier.methods import find
    >>> find("knn", "classifier").make(n_neighbors=3)
    KNNClassifier(n_neighbors=3)
    """
    methods = with_role(role)
    if name not in methods:
        raise ValueError(f"There is no {role} called {name!r}; choose from {', '.join(methods)}.")
    return methods[name]
