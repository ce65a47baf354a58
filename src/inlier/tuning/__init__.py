"""Hyperparameter search for detectors by cross-validation, with labeled or synthetic anomalies."""

from inlier.tuning.candidates import default_grid
from inlier.tuning.search import GridSearch

__all__ = ["GridSearch", "default_grid"]
