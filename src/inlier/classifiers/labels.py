"""Label validation and encoding, class weights, and class-balanced sampling."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.utils.validation import column_or_1d

from inlier._data.validation import check_number
from inlier._utils.typing import Array, FloatArray, IndexArray


def encode_labels(estimator: Any, y: Any, n_samples: int) -> tuple[Array, IndexArray]:
    """Return the sorted classes (at least two) and the class code of each of the `n_samples` rows."""
    name = type(estimator).__name__
    if y is None:
        raise ValueError(f"{name} requires y to be passed, but the target y is None.")
    labels = _check_labels(y)
    if len(labels) != n_samples:
        raise ValueError(
            f"X has {n_samples} rows, but y has {len(labels)} labels; expected one label per row."
        )
    classes, codes = _factorize_labels(labels)
    if len(classes) < 2:
        raise ValueError(
            f"y contains only one class, {classes.tolist()[0]!r}; {name} expects at least two. "
            "For one-class data, use a detector such as AutoDetector."
        )
    return classes, codes


def _check_labels(y: Any) -> Array:
    """Convert `y` to shape (n_samples,), rejecting complex, non-finite and continuous labels."""
    labels = np.asarray(y)
    if labels.dtype.kind == "U" and isinstance(y, (list, tuple)) and set(map(type, y)) - {str, np.str_}:
        labels = np.array(y, dtype=object)  # NumPy would convert a NaN among strings to the class "nan"
    labels = labels if labels.ndim == 1 else column_or_1d(labels, warn=True)
    if labels.dtype.kind == "c":
        raise ValueError("Complex data not supported as labels.")
    if labels.dtype.kind == "f":
        if not np.isfinite(labels).all():
            _raise_missing_label(int(np.isfinite(labels).argmin()))
        if (non_integers := labels[labels != np.round(labels)]).size:
            raise ValueError(
                f"Unknown label type: y contains continuous values such as {non_integers[0]:g}; expected "
                "class labels. If these are class labels, pass them as strings."
            )
    return labels


def _factorize_labels(labels: Array) -> tuple[Array, IndexArray]:
    """Like `np.unique(labels, return_inverse=True)`, but faster, and rejecting missing object labels."""
    if labels.dtype.kind in "iu" and labels.min() >= 0 and labels.max() < len(labels):
        integers = labels.astype(np.intp, copy=False)
        is_present = np.bincount(integers) > 0
        return np.flatnonzero(is_present).astype(labels.dtype), (is_present.cumsum() - 1)[integers]
    if labels.dtype.kind != "O":
        return np.unique(labels, return_inverse=True)
    first_rows: dict[Any, int] = {}
    rows = [first_rows.setdefault(label, row) for row, label in enumerate(labels)]
    for label, row in first_rows.items():
        if (
            label is None
            or not isinstance(equals_itself := label == label, (bool, np.bool_))
            or not equals_itself
        ):
            _raise_missing_label(row)
    try:
        class_rows = [first_rows[label] for label in sorted(first_rows)]
    except TypeError:
        type_names = " and ".join(sorted({type(label).__name__ for label in first_rows}))
        raise ValueError(f"The labels mix {type_names}, which cannot be sorted; expected one type.") from None
    codes = np.empty(len(labels), np.intp)
    codes[class_rows] = np.arange(len(class_rows))
    classes = labels[class_rows]
    # scikit-learn's metrics reject numbers in arrays of dtype object.
    are_numbers = all(isinstance(label, (int, float, np.number, np.bool_)) for label in classes)
    return np.array(classes.tolist()) if are_numbers else classes, codes[rows]


def _raise_missing_label(row: int) -> None:
    raise ValueError(
        f"The label of row {row} is missing (y contains NaN or infinity): fill it in or drop the row."
    )


def get_class_code(label: Any, classes: Array, parameter: str) -> int:
    """Return the index of `label` in `classes`. `parameter` is the name to report in the error."""
    known = classes.tolist()
    if label not in known:
        raise ValueError(f"{parameter} names {label!r}, which is not one of the classes {known}.")
    return int(known.index(label))


def check_unknown_label(unknown_label: Any, classes: Array) -> None:
    """Raise `ValueError` unless `unknown_label` differs from every class, both as a value and as text."""
    if not np.isscalar(unknown_label) and unknown_label is not None:
        raise ValueError(f"unknown_label is {unknown_label!r}; expected a string, a number or None.")
    if unknown_label in classes.tolist() or str(unknown_label) in map(str, classes):
        raise ValueError(
            f"unknown_label is {unknown_label!r}, which is also a class; expected a label that no class has. "
            "Set unknown_label to another value, or drop the rows of that class."
        )


def append_label(classes: Array, label: Any) -> Array:
    """Return `classes` followed by `label`, with dtype object if a common dtype would convert either."""
    values = [*classes.tolist(), label.item() if isinstance(label, np.generic) else label]
    if classes.dtype.kind != "O" and len(set(map(type, values))) == 1:
        return np.array(values)
    return np.fromiter(values, object, len(values))


def compute_class_weights(class_weight: Any, classes: Array, totals: FloatArray) -> FloatArray:
    """Return the vote weight of each class. totals : (n_classes,), the sum of its sample weights."""
    if class_weight is None:
        return np.ones(len(classes))
    if isinstance(class_weight, str) and class_weight == "balanced":
        return np.asarray(totals.mean() / np.where(totals > 0, totals, np.inf))
    if not isinstance(class_weight, Mapping):
        raise ValueError(f"class_weight must be None, 'balanced' or a dictionary, not {class_weight!r}.")
    # A fold may lack a rare class, so an unknown key is an error only if some class has no key.
    if any(label not in class_weight for label in classes.tolist()):
        for label in class_weight:
            get_class_code(label, classes, "class_weight")
    return np.array(
        [check_number("A class weight", class_weight.get(label, 1), 0) for label in classes.tolist()]
    )


def compute_within_class_ranks(codes: IndexArray) -> IndexArray:
    """Return the index of each row among the rows of its class."""
    order = np.argsort(codes, kind="stable")
    ranks = np.empty(len(codes), dtype=np.intp)
    ranks[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
    return ranks


def select_balanced_sample(codes: IndexArray, size: int) -> IndexArray:
    """Return the indices of about `size` pre-shuffled rows, capping every class at one common count."""
    ranks = compute_within_class_ranks(codes)
    sample_sizes = np.cumsum(np.bincount(ranks))
    return np.flatnonzero(ranks < max(2, int(np.searchsorted(sample_sizes, size, side="right"))))


def compute_tempered_weights(codes: IndexArray, sample_weight: FloatArray | None = None) -> FloatArray:
    """Return row weights with mean 1, under which each class totals the square root of its size.

    This is the geometric mean of uniform and class-balanced weights. Within a class, the weights are
    proportional to `sample_weight`.
    """
    weights = (
        np.bincount(codes)[codes] ** 0.5
        * (1 if sample_weight is None else sample_weight)
        / np.bincount(codes, sample_weight)[codes]
    )
    return np.asarray(weights / weights.mean())


def compute_poststratification_weights(
    codes: IndexArray, weights: FloatArray, sample: IndexArray
) -> FloatArray:
    """Return weights for the rows at indices `sample` that preserve each class's total of `weights`."""
    class_totals = np.bincount(codes, weights)
    sample_totals = np.bincount(codes[sample], weights[sample])
    return np.asarray(weights[sample] * class_totals[codes[sample]] / sample_totals[codes[sample]])
