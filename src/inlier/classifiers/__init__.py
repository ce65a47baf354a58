"""Nearest-neighbor and stacked classifiers for imbalanced classes, and training set editors."""
