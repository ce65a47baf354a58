"""Self-contained HTML reports that work offline and have an interactive threshold slider."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from inlier._data.validation import check_count, check_number
from inlier._utils.docstrings import substitute_docstring
from inlier.detectors.scanning import Scan
from inlier.evaluation import ClassifierEvaluation, DetectorEvaluation, LogEvaluation
from inlier.report.classifiers import build_classifier_page
from inlier.report.detectors import build_detector_page
from inlier.report.logs import build_log_page
from inlier.report.page import ExplanationCallback, ReportDataset, ReportMetadata, write_page
from inlier.report.scans import build_scan_page

__all__ = ["write_evaluation", "write_scan"]

_fill_docstring = substitute_docstring(
    path="""
        path : str or path-like
            The output file. An existing file is replaced atomically.
    """,
    naming="""
        feature_names : sequence of str, default=None
            The column names, if X is not a data frame.
        ids : array-like of shape (n_samples,), default=None
            The identifier of each row. If None, its index in X is used.
        reasons : callable, default=None
            Called with a fitted detector and row indices; returns one explanation per row. If None, the
            columns that `explain` ranks highest are listed, with their values and normal ranges.
    """,
    rows="""
        >>> import numpy as np
        >>> import inlier
        >>> X = np.random.default_rng(0).normal(size=(100, 3))
    """,
)


@_fill_docstring
def write_evaluation(
    path: str | os.PathLike[str],
    evaluations: Mapping[str, Any] | DetectorEvaluation | ClassifierEvaluation | LogEvaluation,
    X: Any,
    *,
    title: str = "Evaluation",
    feature_names: Sequence[str] | None = None,
    ids: Any = None,
    reasons: ExplanationCallback | None = None,
    prevalence: float | None = None,
) -> None:
    """Write the report of one evaluation, or of several methods on the same rows.

    Parameters
    ----------
    $path
    evaluations : DetectorEvaluation, ClassifierEvaluation, LogEvaluation or mapping
        A result of `inlier.evaluation`, or those of several detectors or classifiers by name, best first.
        Each gets a tab.
    X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
        The evaluated table. The page includes feature values of its most anomalous rows.
    title : str, default="Evaluation"
        The page's heading.
    $naming
    prevalence : float, default=None
        The initial fraction of positive rows, used for the alarms and misses per 1,000 rows. If None, the
        fraction in X is used.

    Examples
    --------
    $rows
    >>> result = inlier.evaluation.evaluate_detector(inlier.OneClassKNN(), X)
    >>> inlier.report.write_evaluation("report.html", result, X, feature_names=["a", "b", "c"])
    """
    dataset = ReportDataset.from_inputs(X, feature_names, ids, reasons)
    metadata = ReportMetadata(title)
    if isinstance(evaluations, LogEvaluation):
        _check_row_count(dataset, evaluations.traces)
        write_page(path, build_log_page(metadata, evaluations, dataset))
        return
    by_name: dict[str, Any] = dict(evaluations) if isinstance(evaluations, Mapping) else {"": evaluations}
    types = set(map(type, by_name.values()))
    if types not in ({DetectorEvaluation}, {ClassifierEvaluation}):
        raise ValueError(
            "Expected one or more evaluations, all of detectors or all of classifiers; "
            f"got types {sorted(cls.__name__ for cls in types)}."
        )
    _check_row_count(dataset, (trial for evaluation in by_name.values() for trial in evaluation.trials))
    prevalence = None if prevalence is None else check_number("prevalence", prevalence, 0, 1)
    if types == {DetectorEvaluation}:
        write_page(path, build_detector_page(metadata, by_name, dataset, prevalence, {}))
    else:
        write_page(path, build_classifier_page(metadata, by_name, dataset, prevalence))


def _check_row_count(dataset: ReportDataset, trials: Iterable[Any]) -> None:
    """Raise ValueError if a trial or trace refers to a row index beyond the table."""
    min_row_count = max((trial.rows.max() + 1 for trial in trials), default=0)
    if len(dataset.ids) < min_row_count:
        raise ValueError(
            f"X has {len(dataset.ids):,} rows; expected the evaluated table, with at least {min_row_count:,}."
        )


@_fill_docstring
def write_scan(
    path: str | os.PathLike[str],
    scan: Scan,
    X: Any,
    *,
    title: str = "Scan",
    feature_names: Sequence[str] | None = None,
    ids: Any = None,
    reasons: ExplanationCallback | None = None,
    reject_rate: float = 0.05,
    top: int | None = None,
) -> None:
    """Write the report of `inlier.scan`.

    Parameters
    ----------
    $path
    scan : Scan
        The result of `inlier.scan`.
    X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
        The table that was scanned.
    title : str, default="Scan"
        The page's heading.
    $naming
    reject_rate : float, default=0.05
        The fraction of rows flagged at the slider's initial position.
    top : int, default=None
        The number of most anomalous rows to list. If None, all flagged rows are listed, and up to 1,000 that
        the slider can flag.

    Examples
    --------
    $rows
    >>> inlier.report.write_scan("scan.html", inlier.scan(X), X, top=10)
    """
    dataset = ReportDataset.from_inputs(X, feature_names, ids, reasons)
    if len(dataset.ids) != len(scan.scores):
        raise ValueError(f"X has {len(dataset.ids):,} rows, but {len(scan.scores):,} were scanned.")
    top = None if top is None else check_count("top", top)
    write_page(
        path,
        build_scan_page(
            ReportMetadata(title), scan, dataset, check_number("reject_rate", reject_rate, 0, 1), top
        ),
    )
