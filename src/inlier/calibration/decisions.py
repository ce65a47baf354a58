"""Class decision thresholds: the predicted class maximizes `probability / threshold`.

Thresholds are optimized on the confusion counts expected under the calibrated probabilities. With about 20
minority samples, a metric computed from the labels is too noisy for its maximum to generalize.
"""

from dataclasses import dataclass

import numpy as np

from inlier._utils.typing import FloatArray, IndexArray
from inlier.calibration.distribution import fit_score_distribution

_MAX_TUNED_CLASSES = 30  # above this, thresholds proportional to the class sizes perform about as well
_TINY = 1e-150


def compute_f1_thresholds(probabilities: FloatArray, row_weights: FloatArray, positive: int) -> FloatArray:
    """Maximize the expected F1 of class `positive` if there are two classes, otherwise the macro F1."""
    thresholds = np.array(
        [_compute_max_f1(class_probabilities, row_weights) / 2 for class_probabilities in probabilities.T]
    )
    if len(thresholds) == 2:
        thresholds[1 - positive] = 1 - thresholds[positive]
    return thresholds


def _compute_max_f1(class_probabilities: FloatArray, row_weights: FloatArray) -> float:
    """Return the maximum expected F1 for one class. The optimal threshold is half of this value."""
    order = np.argsort(-class_probabilities)
    true_positives = np.cumsum((class_probabilities * row_weights)[order])
    return float((2 * true_positives / (np.cumsum(row_weights[order]) + true_positives[-1])).max())


def compute_g_mean_thresholds(probabilities: FloatArray, row_weights: FloatArray) -> FloatArray:
    """Maximize the expected geometric mean of the recalls by coordinate ascent over the classes."""
    thresholds: FloatArray = row_weights @ probabilities
    n_classes = len(thresholds)
    if n_classes > _MAX_TUNED_CLASSES:
        return np.asarray(thresholds / thresholds.sum())
    for code in [1] if n_classes == 2 else [*range(n_classes)] * 2:
        thresholds[code] = _optimize_g_mean_threshold(probabilities, row_weights, thresholds, code)
    return np.asarray(thresholds / thresholds.sum())


def _optimize_g_mean_threshold(
    probabilities: FloatArray, row_weights: FloatArray, thresholds: FloatArray, code: int
) -> float:
    """Optimize `thresholds[code]` with the others fixed. probabilities : (n_samples, n_classes)."""
    ratios = probabilities / thresholds
    ratios[:, code] = -1
    rows = np.arange(len(ratios))
    competing_codes = ratios.argmax(axis=1)
    margins = probabilities[:, code] / (ratios[rows, competing_codes] + _TINY)
    # Reassign rows to the class by descending margin, tracking each class's expected true positives.
    order = np.argsort(-margins)
    competing_mass = np.zeros_like(probabilities)
    competing_mass[rows, competing_codes] = probabilities[rows, competing_codes] * row_weights
    true_positives = competing_mass.sum(axis=0) - np.cumsum(competing_mass[order], axis=0)
    true_positives[:, code] = np.cumsum((probabilities[:, code] * row_weights)[order])
    cutoff_index = int(np.log(true_positives[:-1] + 1e-3).sum(axis=1).argmax())
    # All values between adjacent margins are equivalent. The optimum is proportional to the true positives.
    optimum = (
        true_positives[cutoff_index, code]
        * np.delete(thresholds, code).sum()
        / (np.delete(true_positives[cutoff_index], code).sum() + 1e-3)
    )
    lower_margin = margins[order[cutoff_index + 1]]
    upper_margin = margins[order[cutoff_index]]
    return (
        float(
            np.clip(
                optimum, 0.99 * lower_margin + 0.01 * upper_margin, 0.01 * lower_margin + 0.99 * upper_margin
            )
        )
        + _TINY
    )


def compute_cost_thresholds(n_classes: int, positive: int, miss_cost: float) -> FloatArray:
    """Minimize the expected cost, where a false negative costs `miss_cost` and any other error costs 1."""
    return np.where(np.arange(n_classes) == positive, 1, miss_cost) / (1 + miss_cost)


def predict_class_codes(probabilities: FloatArray, thresholds: FloatArray) -> IndexArray:
    return np.asarray((probabilities / thresholds).argmax(axis=1))


def enforce_min_recall(
    thresholds: FloatArray,
    positive_probabilities: FloatArray,
    weights: FloatArray,
    positive: int,
    recall: float | None,
    design_effect: float = 1.0,
) -> tuple[FloatArray, float]:
    """Lower the threshold of class `positive`, if necessary, until its expected recall reaches `recall`.

    `positive_probabilities`, of shape (n_positives, n_classes), are held-out probabilities of that class's
    samples. Return the thresholds and the expected recall.
    """
    competing_ratios = np.delete(positive_probabilities / thresholds, positive, axis=1).max(axis=1)
    # A sample's margin is the highest threshold at which it is predicted positive.
    margins = (positive_probabilities[:, positive] + _TINY) / (competing_ratios + _TINY)
    distribution = fit_score_distribution(margins, weights, 0.0, design_effect)
    lowered = thresholds.copy()
    if recall is not None:
        # The cutoff is an observed margin, without interpolation, unless it is below all of them.
        attainable_rates = distribution.cdf_values[distribution.cdf_values <= 1 - recall + 1e-12]
        cutoff = distribution.compute_threshold(attainable_rates[-1] if len(attainable_rates) else 1 - recall)
        # Slightly lower, so that samples tied with the cutoff are predicted positive.
        lowered[positive] = np.clip(cutoff * (1 - 1e-9), _TINY, thresholds[positive])
    return lowered, 1 - float(distribution.compute_p_values(lowered[[positive]])[0])


def rescale_class_odds(probabilities: FloatArray, code: int, factor: float) -> FloatArray:
    """Apply a prior shift that multiplies the odds of class `code` by `factor`."""
    rescaled = probabilities * np.where(np.arange(probabilities.shape[1]) == code, factor, 1)
    return np.asarray(rescaled / rescaled.sum(axis=1, keepdims=True))


@dataclass(frozen=True)
class Decision:
    """Class thresholds and their expected metrics for the positive class."""

    thresholds: FloatArray
    odds_factor: float  # prior shift from the training prevalence to the deployment prevalence
    recall: float
    precision: float
    false_alarm_rate: float


@dataclass(frozen=True)
class HeldOutProbabilities:
    """Out-of-fold probabilities of the training samples, from which thresholds are selected."""

    probabilities: FloatArray
    class_codes: IndexArray
    weights: FloatArray
    # With `min_recall`, some incomplete rows get higher probabilities, which adds false positives.
    adjusted_probabilities: FloatArray
    adjusted_indices: IndexArray
    design_effect: float  # number of positive samples equivalent to one independent sample

    def select_thresholds(
        self,
        positive: int,
        goal: str,
        *,
        miss_cost: float | None = None,
        min_recall: float | None = None,
        prevalence: float | None = None,
    ) -> Decision:
        """Optimize `goal` ("f1", "g_mean" or "accuracy"), or the expected cost if `miss_cost` is set."""
        is_positive = self.class_codes == positive
        positive_fraction = np.average(is_positive, weights=self.weights)
        factor = (
            1.0
            if prevalence is None
            else float(prevalence / (1 - prevalence) * (1 - positive_fraction) / positive_fraction)
        )
        probabilities = rescale_class_odds(self.probabilities, positive, factor)
        weights = self.weights * np.where(is_positive, factor, 1)
        n_classes = probabilities.shape[1]
        if miss_cost is not None:
            thresholds = compute_cost_thresholds(n_classes, positive, miss_cost)
        elif goal == "g_mean":
            thresholds = compute_g_mean_thresholds(probabilities, weights)
        elif goal == "f1":
            thresholds = compute_f1_thresholds(probabilities, weights, positive)
        else:
            thresholds = np.full(n_classes, 1 / n_classes)
        thresholds, recall = enforce_min_recall(
            thresholds,
            probabilities[is_positive],
            weights[is_positive],
            positive,
            min_recall,
            self.design_effect,
        )
        if min_recall is not None:
            probabilities[self.adjusted_indices] = rescale_class_odds(
                self.adjusted_probabilities, positive, factor
            )
        false_positives = weights[~is_positive] @ (
            predict_class_codes(probabilities[~is_positive], thresholds) == positive
        )
        true_positives = recall * weights[is_positive].sum()
        precision = float(true_positives / (true_positives + false_positives or 1))
        false_alarm_rate = float(false_positives / weights[~is_positive].sum())
        return Decision(thresholds, factor, recall, precision, false_alarm_rate)
