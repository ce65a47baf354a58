"""Evaluation of a detector whose samples are not table rows, such as recordings or images."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.metrics import roc_auc_score

from inlier._utils.typing import Array, FloatArray, IndexArray

_FOLD_COUNT = 5


@dataclass(frozen=True)
class SampleEvaluation:
    """The held-out p-value of each sample. Arrays have shape (n_samples,)."""

    samples: Sequence[Any]
    is_normal: Array
    p_values: FloatArray
    fold_indices: IndexArray
    fold_detectors: list[Any]

    @property
    def reject_rate(self) -> float:
        return float(self.fold_detectors[0].reject_rate_)

    @property
    def is_flagged(self) -> Array:
        return self.p_values < self.reject_rate

    def get_detector(self, sample_index: int) -> Any:
        """Return the detector that scored the sample, and was fitted without it."""
        return self.fold_detectors[self.fold_indices[sample_index]]

    def describe_protocol(self) -> str:
        if len(self.fold_detectors) > 1:
            return f"in {len(self.fold_detectors)} contiguous folds"
        return f"from {len(self.fold_detectors[0].training_scores_):,} training samples"

    def compute_roc_auc(self, is_selected_anomaly: Array) -> float | None:
        """Compare the selected anomalies with all normal samples; None if there are none of either."""
        if not (self.is_normal.any() and is_selected_anomaly.any()):
            return None
        is_selected = self.is_normal | is_selected_anomaly
        return float(roc_auc_score(self.is_normal[is_selected], self.p_values[is_selected]))

    def compute_label_metrics(self, labels: Sequence[str]) -> dict[str, dict[str, Any]]:
        """Return the metrics of each label's anomalies. `labels` has one entry per sample."""
        masks = {label: np.equal(labels, label) for label in dict.fromkeys(compress(labels, ~self.is_normal))}
        return {
            label: {
                "anomaly_count": int(mask.sum()),
                "detections": int(self.is_flagged[mask].sum()),
                "roc_auc": self.compute_roc_auc(mask),
            }
            for label, mask in masks.items()
        }

    def compute_metrics(self) -> dict[str, Any]:
        return {
            "reject_rate": self.reject_rate,
            "normal_count": int(self.is_normal.sum()),
            "false_rejections": int(self.is_flagged[self.is_normal].sum()),
            "anomaly_count": int((~self.is_normal).sum()),
            "detections": int(self.is_flagged[~self.is_normal].sum()),
            "roc_auc": self.compute_roc_auc(~self.is_normal),
        }


def evaluate_samples(
    detector: Any, samples: Sequence[Any], is_normal: Array, progress: Callable[[int, int], None]
) -> SampleEvaluation:
    """Hold out contiguous folds of the normal samples. Each anomaly is scored by one fold's detector."""
    if (normal_count := int(is_normal.sum())) < 2:
        raise ValueError(f"There is {normal_count} normal sample; expected at least 2, to hold one out.")
    fold_count = min(_FOLD_COUNT, normal_count)
    fold_indices = np.arange(len(samples)) % fold_count
    fold_indices[is_normal] = np.arange(normal_count) * fold_count // normal_count
    p_values = np.empty(len(samples))
    fold_detectors = []
    for fold in range(fold_count):
        is_tested = fold_indices == fold
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # they concern one fold only
            fitted = clone(detector).fit(list(compress(samples, is_normal & ~is_tested)))
        p_values[is_tested] = fitted.p_values(list(compress(samples, is_tested)))
        fold_detectors.append(fitted)
        progress(fold + 1, fold_count)
    return SampleEvaluation(samples, is_normal, p_values, fold_indices, fold_detectors)


def evaluate_split(
    detector: Any, training_samples: Sequence[Any], test_samples: Sequence[Any], is_normal: Array
) -> SampleEvaluation:
    """Fit to `training_samples`, and score `test_samples`, which `is_normal` labels."""
    fitted = clone(detector).fit(training_samples)
    p_values = fitted.p_values(test_samples)
    return SampleEvaluation(test_samples, is_normal, p_values, np.zeros(len(p_values), np.intp), [fitted])
