"""Two-dimensional plots of the data: projections and decision regions."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from scipy import sparse
from sklearn.decomposition import KernelPCA
from sklearn.utils.extmath import randomized_svd

from inlier._algorithms.kernels import Kernel, fit_kernel
from inlier._data.encoding import TableEncoding
from inlier._data.frames import has_categories, is_frame
from inlier._data.indexing import (
    as_table,
    check_per_row_values,
    count_rows,
    group_indices_by_label,
    select_evenly_spaced,
    take_table_rows,
)
from inlier._data.scaling import compute_weighted_quantiles
from inlier._features.text import compute_text_sketches
from inlier._features.text_columns import TextEstimator
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.detectors.base import Detector
from inlier.detectors.fitting import transform_features
from inlier.evaluation.splits import compute_normal_mask
from inlier.evaluation.trials import unwrap_estimator
from inlier.plots.style import (
    ANOMALY_COLOR,
    FOREGROUND_COLOR,
    NORMAL_COLOR,
    add_legend,
    fill_figure_docstring,
    get_class_style,
    prepare_axes,
    sanitize_label,
)

_MAX_POINTS = 3000
_MAX_KERNEL_ROWS = 500
_CLIP_LIMIT = 6  # robust standard deviations from the median


@fill_figure_docstring
def projection(X: Any, y: Any = None, *, model: Any = None, ax: Axes | None = None) -> Axes:
    """Plot up to 3,000 rows on their first two principal components.

    Extreme values are clipped.

    Parameters
    ----------
    X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
        The rows.
    y : array-like of shape (n_samples,), default=None
        Labels that determine the colors.
    model : detector, default=None
        A fitted detector. Its feature scaling is applied, and a kernel method's kernel is used for kernel
        PCA. If None, the columns are standardized.
    $ax

    Examples
    --------
    $rows
    >>> ax = inlier.plots.projection(X, y)
    """
    table = as_table(X)
    indices_by_label = _subsample_by_label(y, count_rows(table))
    rows = _scale_for_projection(
        model, take_table_rows(table, np.concatenate(list(indices_by_label.values())))
    )
    if (kernel := _build_kernel(unwrap_estimator(model), rows)) is None:
        points = _project_pca(rows)
        axis_label = "Principal component"
    else:
        points = _project_kernel_pca(kernel, rows)
        axis_label = "Kernel principal component"
    ax = prepare_axes(ax, f"{axis_label} 1", f"{axis_label} 2")
    point_groups = np.split(points, np.cumsum([len(indices) for indices in indices_by_label.values()])[:-1])
    _scatter_classes(ax, dict(zip(indices_by_label, point_groups, strict=True)))
    add_legend(ax)
    return ax


@fill_figure_docstring
def decision_boundary(
    detector: Any, X: Any, y: Any = None, *, normal: Any = None, resolution: int = 200, ax: Axes | None = None
) -> Axes:
    """Plot the acceptance region of a detector, with a scatter plot of the rows.

    Parameters
    ----------
    detector : estimator
        A detector with a `decision_function`, fitted to two columns.
    X : array-like or data frame of shape (n_samples, 2)
        The rows to draw.
    $optional_y
    $normal
    $resolution
    $ax

    Examples
    --------
    $rows
    >>> ax = inlier.plots.decision_boundary(inlier.OneClassSVM().fit(X[y == 1]), X, y)
    """
    ax, points = _prepare_feature_axes(X, ax)
    grid_x, grid_y, grid = _build_grid(X, points, resolution)
    margins = np.asarray(detector.decision_function(grid)).reshape(grid_x.shape).clip(-1e150, 1e150)
    ax.contourf(
        grid_x, grid_y, margins, [0, max(margins.max(), 1e-300) * 2], colors=[NORMAL_COLOR], alpha=0.14
    )
    if margins.min() < 0 < margins.max():
        ax.contour(grid_x, grid_y, margins, [0], colors=[FOREGROUND_COLOR], linewidths=1.3)
    is_normal = compute_normal_mask(y, normal, len(points))
    for mask, name, color, marker in (
        (is_normal, "Normal", NORMAL_COLOR, "o"),
        (~is_normal, "Anomaly", ANOMALY_COLOR, "^"),
    ):
        if mask.any():
            sample = points[select_evenly_spaced(np.flatnonzero(mask), _MAX_POINTS)]
            ax.scatter(
                sample[:, 0],
                sample[:, 1],
                s=14,
                color=color,
                marker=marker,
                lw=0,
                label=None if y is None else name,
            )
    add_legend(ax)
    return ax


@fill_figure_docstring
def labelled_points(
    classifier: Any, X: Any, y: Any, queries: Any = None, *, resolution: int = 200, ax: Axes | None = None
) -> Axes:
    """Plot the decision regions of a classifier, with labeled rows and the predicted classes of `queries`.

    Parameters
    ----------
    classifier : estimator
        A classifier fitted to two columns.
    X : array-like or data frame of shape (n_samples, 2)
        The rows to draw.
    y : array-like of shape (n_samples,)
        Their classes.
    queries : array-like or data frame of shape (n_queries, 2), default=None
        Rows to classify and draw as stars.
    $resolution
    $ax

    Examples
    --------
    $rows
    >>> ax = inlier.plots.labelled_points(inlier.KNNClassifier().fit(X, y), X, y, [[2, 2]])
    """
    ax, points = _prepare_feature_axes(X, ax)
    query_points = np.empty((0, 2)) if queries is None else _prepare_feature_axes(queries, ax)[1]
    grid_x, grid_y, grid = _build_grid(X, np.vstack([points, query_points]), resolution)
    classes = np.asarray(classifier.classes_)
    colors = [get_class_style(index)["color"] for index in range(len(classes))]
    regions = classes.searchsorted(classifier.predict(grid)).reshape(grid_x.shape)
    ax.pcolormesh(
        grid_x,
        grid_y,
        regions,
        cmap=ListedColormap(colors),
        vmin=-0.5,
        vmax=len(classes) - 0.5,
        alpha=0.14,
        rasterized=True,
    )
    indices_by_label = _subsample_by_label(y, len(points))
    _scatter_classes(ax, {label: points[indices_by_label.get(label, [])] for label in classes.tolist()})
    if queries is not None:
        query_colors = np.array(colors)[classes.searchsorted(classifier.predict(queries))]
        ax.scatter(
            query_points[:, 0],
            query_points[:, 1],
            s=150,
            c=query_colors,
            marker="*",
            edgecolors=FOREGROUND_COLOR,
            linewidths=0.7,
            label="Predicted",
        )
    add_legend(ax)
    return ax


def _subsample_by_label(y: Any, n_samples: int) -> dict[Any, IndexArray]:
    """Subsample row indices equally per label, so that rare classes are kept.

    Labels are in descending order of frequency, so that rare classes are drawn on top.
    """
    indices_by_label = (
        {None: np.arange(n_samples)}
        if y is None
        else group_indices_by_label(check_per_row_values("y", y, n_samples))
    )
    max_per_label = max(1, _MAX_POINTS // len(indices_by_label))
    labels = sorted(indices_by_label, key=lambda label: -len(indices_by_label[label]))
    if set(labels) in ({1, -1}, {"Normal", "Anomaly"}):  # the normal class always gets the first color
        labels.sort(key=lambda label: label not in (1, "Normal"))
    return {label: select_evenly_spaced(indices_by_label[label], max_per_label) for label in labels}


def _scatter_classes(ax: Axes, points_by_label: dict[Any, FloatArray]) -> None:
    is_dense = sum(map(len, points_by_label.values())) > 600
    for class_index, (label, points) in enumerate(points_by_label.items()):
        size, alpha = (9, 0.55) if is_dense and len(points) > 100 else (20, 0.8)
        name = None if label is None else sanitize_label(label)
        ax.scatter(
            points[:, 0],
            points[:, 1],
            s=size,
            alpha=alpha,
            lw=0,
            label=name,
            rasterized=is_dense,
            **get_class_style(class_index),
        )


def _scale_for_projection(model: Any, table: Any) -> FloatArray:
    """Return a scaled, median-imputed matrix (n_samples, n_features), using a detector's own scaling."""
    if isinstance(estimator := unwrap_estimator(model), TextEstimator):
        columns = estimator.layout_.read_table(table)
        rows = np.hstack(list(map(compute_text_sketches, columns.texts.values())))
        if not columns.other_columns:
            return rows
        # Each text column gets about the variance of one standardized column.
        return np.hstack([rows, _scale_for_projection(None, columns.other_columns)])
    if is_detector := isinstance(model, Detector):
        rows = transform_features(model, table)
    elif isinstance(table, dict) or has_categories(table):
        rows = TableEncoding.from_table(table).transform(table)
    else:
        rows = np.asarray(table.toarray() if sparse.issparse(table) else table, np.float64)
    median = np.nan_to_num(compute_weighted_quantiles(rows, np.ones(len(rows)), np.array([0.5]))[0])
    rows = np.nan_to_num(rows - median).clip(-1e100, 1e100)
    if is_detector:
        return np.asarray(rows + median)
    return np.asarray(rows / np.where((std := _center_and_clip(rows).std(axis=0)) > 0, std, 1))


def _center_and_clip(rows: FloatArray) -> FloatArray:
    """Center `rows` (n_samples, n_features) on the median and clip them, so that no outlier dominates."""
    rows = rows - np.median(rows, axis=0)
    robust_std = np.quantile(np.abs(rows), 0.9, axis=0) / 1.645
    limit = _CLIP_LIMIT * np.where(robust_std > 0, robust_std, robust_std.max() or np.inf)
    return np.asarray(rows.clip(-limit, limit))


def _build_kernel(model: Any, rows: FloatArray) -> Kernel | None:
    """Return the nonlinear kernel of a fitted detector, or None if it has none."""
    name = getattr(model, "kernel", None)
    if (
        not isinstance(model, Detector)
        or name in (None, "linear", "precomputed")
        or not hasattr(model, "gamma_")
    ):
        return None
    degree = getattr(model, "degree", 3)
    coef0 = getattr(model, "coef0", 0.0)
    return fit_kernel(name, model.gamma_, degree, coef0, rows, np.full(len(rows), 1 / len(rows)))


def _project_pca(rows: FloatArray) -> FloatArray:
    rows = _center_and_clip(rows)
    rows -= rows.mean(axis=0)
    return _pad_to_two_columns(rows @ randomized_svd(rows, min(2, *rows.shape), random_state=0)[2].T)


def _project_kernel_pca(kernel: Kernel, rows: FloatArray) -> FloatArray:
    basis = rows[select_evenly_spaced(np.arange(len(rows)), _MAX_KERNEL_ROWS)]
    components = KernelPCA(2, kernel="precomputed", random_state=0).fit(kernel.compute_matrix(basis, basis))
    return _pad_to_two_columns(components.transform(kernel.compute_matrix(rows, basis)))


def _pad_to_two_columns(points: FloatArray) -> FloatArray:
    return np.pad(points, ((0, 0), (0, 2 - points.shape[1])))


def _prepare_feature_axes(X: Any, ax: Axes | None) -> tuple[Axes, FloatArray]:
    """Return axes labeled with the column names of X, and X as an array (n_samples, 2)."""
    points = np.asarray(X, np.float64)
    if points.ndim != 2 or points.shape[1] != 2:
        raise ValueError(
            f"This plot requires two columns; got shape {points.shape}. Use projection for more columns."
        )
    xlabel, ylabel = nw.from_native(X, eager_only=True).columns if is_frame(X) else ("Feature 1", "Feature 2")
    return prepare_axes(ax, xlabel, ylabel), points


def _build_grid(X: Any, points: FloatArray, resolution: int) -> tuple[Array, Array, Any]:
    """Return the x and y meshes (resolution, resolution) around `points`, and their nodes in X's format."""
    low = np.nanmin(points, axis=0)
    high = np.nanmax(points, axis=0)
    margin = 0.2 * np.where(high > low, high - low, 1)
    grid_x, grid_y = np.meshgrid(*np.linspace(low - margin, high + margin, resolution).T)
    nodes = np.column_stack([grid_x.ravel(), grid_y.ravel()])
    if not is_frame(X):
        return grid_x, grid_y, nodes
    frame = nw.from_native(X, eager_only=True)
    columns = dict(zip(frame.columns, nodes.T, strict=True))
    return grid_x, grid_y, nw.from_dict(columns, backend=frame.implementation).to_native()
