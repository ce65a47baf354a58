"""Figures on matplotlib axes. Each function draws on `ax`, or on a new figure, and returns the axes.

Labels `y` are +1 for a normal row and -1 for an anomaly, or others with the normal one named by `normal=`.
"""

from inlier.plots.curves import (
    dial_curves,
    error_rates,
    rates_by_period,
    roc_curve,
    score_distributions,
    score_over_time,
    ward_knee,
)
from inlier.plots.maps import decision_boundary, labelled_points, projection
from inlier.plots.stretches import stretch_comparison

__all__ = [
    "decision_boundary",
    "dial_curves",
    "error_rates",
    "labelled_points",
    "projection",
    "rates_by_period",
    "roc_curve",
    "score_distributions",
    "score_over_time",
    "stretch_comparison",
    "ward_knee",
]
