"""Docstring paragraphs shared by the detectors, and the decorators that substitute them."""

from inlier._algorithms.neighbor_index import METRIC_DOC
from inlier._utils.docstrings import N_JOBS_DOC, substitute_docstring

PARAGRAPHS = {
    "reject_rate": """
        reject_rate : float or None, default=0.05
            The fraction of new normal rows to reject, between 0 and 1. The threshold is set from held-out
            scores. None uses the intrinsic boundary, if the method defines one.
    """,
    "scale": """
        scale : {"standard", "minmax", "robust"} or None, default=None
            How to scale the columns; None leaves them unscaled. The scaler is refitted in each calibration
            fold, unlike a scaler in an outer `Pipeline`.
    """,
    "cv": """
        cv : int, splitter, iterable of splits or None, default=None
            The cross-validation that sets the threshold. None selects it from the number of rows and their
            dependence. An int is the number of folds. A scikit-learn splitter, or an iterable of
            (train, test) indices, is used unchanged.
    """,
    "n_jobs": N_JOBS_DOC,
    "metric": METRIC_DOC,
    "attributes": """
        offset_ : float
            The threshold: a row whose `score_samples` is lower is an anomaly.
        reject_rate_ : float or None
            The rate that `offset_` was set for; None on the intrinsic boundary.
        training_scores_ : ndarray of shape (n_samples,)
            The held-out score of each training row, or an estimate of it.
        dependence_ : DependenceSummary
            The dependence among the training rows; falsy if there is none. `describe()` returns a summary.
        n_features_in_ : int
            The number of columns seen in `fit`.
        feature_names_in_ : ndarray of shape (n_features_in_,)
            The column names seen in `fit`, if X had any.
    """,
}

# Decorates a detector class. Put `$reject_rate`, `$scale` and so on, each on a separate line.
expand_detector_docstring = substitute_docstring(**PARAGRAPHS)

expand_method_docstring = substitute_docstring(
    X="""
        X : array-like of shape (n_samples, n_features)
            Rows with the columns seen in `fit`.
    """,
    training="""
        X : array-like of shape (n_samples, n_features)
            Normal rows, or with `y` both classes. Rows of a time series must be in time order.
        y : array-like of shape (n_samples,), default=None
            +1 for a normal row and -1 for an anomaly. Anomalies are never fitted as normal, and a detector
            whose `fit` has `anomalies` uses them as such. Any other `y` is ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Each row's weight. Only relative weights matter, and a row of weight 0 is left out.
        groups : array-like of shape (n_samples,), default=None
            A group label for each row, such as a session or a batch. Each group is held out as a unit, so the
            rate holds for a new group. Serial dependence and near-duplicates are detected without it.
    """,
)


expand_published_detector_docstring = substitute_docstring(
    **PARAGRAPHS,
    nu="""
        nu : float, default=0.1
            An upper bound, in [0, 1], on the fraction of training rows outside the intrinsic boundary. Higher
            values reduce the influence of outliers. The fraction of new rows that is rejected is set by
            `reject_rate`, unless that is None.
    """,
    kernel="""
        kernel : {"rbf", "laplacian", "poly", "linear", "precomputed"}, default="rbf"
            The similarity k(x, z) of two rows: exp(-gamma * squared distance), exp(-gamma * Manhattan
            distance), (gamma * x'z + coef0) ** degree, or x'z. With "precomputed", X holds the kernel
            between its rows and the training rows.
        gamma : float or {"scale", "auto"}, default="scale"
            The kernel's inverse width; higher fits the rows more tightly. "scale" is one over the summed
            column variances (deviations, for "laplacian"), and "auto" one over the number of columns.
        degree : int, default=3
            The degree of the polynomial kernel; other kernels ignore it.
        coef0 : float, default=0.0
            The constant in the polynomial kernel; other kernels ignore it.
    """,
    solver="""
        tol : float, default=1e-3
            The solver's stopping tolerance, on scikit-learn's scale but tightened where nu * n is small. The
            default keeps scores within 1e-5 of the exact ones.
        cache_size : float, default=200
            The size of the kernel cache, in megabytes.
    """,
    no_scale="""
        scale : {"standard", "minmax", "robust"} or None, default=None
            It has no effect, since this method is scale-invariant.
    """,
    n_clusters="""
        n_clusters : int or "auto", default="auto"
            The number of Ward clusters; "auto" takes the knee of the merge distances.
    """,
    gamma_="""
        gamma_ : float
            The gamma in use.
    """,
    support_="""
        support_ : ndarray of shape (n_support,)
            The indices in X of the support vectors: the rows on or outside the intrinsic boundary. A
            duplicated row appears once.
        dual_coef_ : ndarray of shape (1, n_support)
            Their dual coefficients, summed over duplicates.
    """,
    support_vectors_="""
        support_vectors_ : ndarray of shape (n_support, n_features)
            Their values, scaled if `scale` is set.
    """,
    radius_="""
        radius_ : float
            The sphere's radius in feature space.
    """,
    rank_="""
        rank_ : int or None
            The number of landmark rows, or None if none were needed and the model is exact.
    """,
    sample_size_="""
        sample_size_ : int or None
            The number of sampled rows, or None if every row was used.
    """,
    clusters_="""
        labels_ : ndarray of shape (n_samples,)
            Each training row's cluster; -1 for a row of weight 0.
        n_clusters_ : int
            The number of clusters.
        merge_distances_ : ndarray
            The distances at which 2, 3, ... clusters merge into one fewer; empty for `n_clusters=1`.
        n_groups_ : int or None
            The number of micro-clusters that Ward's linkage starts from above 4,000 distinct rows, else None.
    """,
    one_blob="""
        >>> import numpy as np
        >>> import inlier
        >>> X = np.random.default_rng(0).normal(size=(200, 2))
    """,
    two_blobs="""
        >>> import numpy as np
        >>> import inlier
        >>> X = np.random.default_rng(0).normal(size=(200, 2)) + np.tile([[0, 0], [12, 0]], (100, 1))
    """,
)
