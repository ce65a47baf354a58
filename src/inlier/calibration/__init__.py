"""Held-out scores, the map from scores to p-values, and thresholds for rates, recall and costs."""
