"""Estimator tags: what an estimator does and supports, declared instead of probed."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

type Task = Literal["detector", "classifier", "monitor", "series", "subjects", "other"]


@dataclass(frozen=True)
class EstimatorTags:
    """The capabilities of an estimator class. scikit-learn's own tags cover missing values and sparsity."""

    task: Task
    is_native: bool = True  # False for another library's estimator
    supports_categorical: bool = False  # takes category columns as they are, so it needs no one-hot features
    supports_labeled_anomalies: bool = False  # has `fit(anomalies=)`, `anomaly_scores_` and `set_aside_`
    is_updatable: bool = False  # has `partial_fit`, and stores its training rows
    is_calibrated: bool = False  # has `p_values_of_scores`, `with_reject_rate` and `reject_rate_`
    has_recall_threshold: bool = False  # has `with_min_recall`, `decide` and `pos_label`
    is_open_set: bool = False  # a classifier whose `predict` may return `unknown_label`


class TaggedEstimator:
    """Base of inlier's estimators, each of which sets `_estimator_tags`."""

    _estimator_tags: ClassVar[EstimatorTags]


class MetaEstimator:
    """Base of the estimators that wrap another."""

    def _get_inner_estimator(self) -> Any:
        """Return the wrapped estimator: the fitted one after `fit`, and its template before."""
        raise NotImplementedError


def get_final_estimator(estimator: Any) -> Any:
    """Unwrap searches and feature extractors, down to the estimator that computes the scores."""
    if isinstance(estimator, MetaEstimator):
        return get_final_estimator(estimator._get_inner_estimator())
    if hasattr(estimator, "best_estimator_"):  # scikit-learn's searches
        return get_final_estimator(estimator.best_estimator_)
    return estimator


def get_estimator_tags(estimator: Any) -> EstimatorTags:
    """Return the tags of the final estimator. Another library's are derived from scikit-learn's."""
    final = get_final_estimator(estimator)
    if isinstance(final, TaggedEstimator):
        return final._estimator_tags
    estimator_type = final.__sklearn_tags__().estimator_type if hasattr(final, "__sklearn_tags__") else None
    tasks: dict[str | None, Task] = {"classifier": "classifier", "outlier_detector": "detector"}
    return EstimatorTags(tasks.get(estimator_type, "other"), is_native=False)


def check_scores_separate_rows(estimator: Any) -> None:
    """Raise `TypeError` for an estimator of series, whose rows must not be split or reordered."""
    if get_estimator_tags(estimator).task == "series":
        raise TypeError(
            f"{type(get_final_estimator(estimator)).__name__} scores the steps of a series; expected an "
            "estimator of separate rows. Use its own methods, or `--time COL --method subsequence`."
        )
