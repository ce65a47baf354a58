"""Synthetic subjects, as arrays of shape (n_subjects, n_rows, n_features)."""

import numpy as np


def make_subjects(n_subjects, n_rows, n_features=12, separation=1.0, seed=0):
    """Return skewed, correlated features. `separation` is the standard deviation between subjects."""
    rng = np.random.default_rng(seed)
    mixing = np.eye(n_features) + 0.2 * rng.normal(size=(n_features, n_features))
    scores = (
        separation * rng.normal(size=(n_subjects, 1, n_features))
        + rng.normal(size=(n_subjects, n_rows, n_features)) @ mixing
    )
    return np.exp(0.3 * scores) * np.logspace(-2, 2, n_features)


def make_embeddings(n_subjects, n_rows, n_features=128, seed=0):
    """Return unit vectors around a random direction for each subject."""
    rng = np.random.default_rng(seed)
    vectors = rng.normal(size=(n_subjects, 1, n_features)) + 0.6 * rng.normal(
        size=(n_subjects, n_rows, n_features)
    )
    return vectors / np.linalg.norm(vectors, axis=2, keepdims=True)


def flatten_subjects(people):
    """Return the rows as one matrix, and the subject of each."""
    return people.reshape(-1, people.shape[2]), np.arange(len(people)).repeat(people.shape[1])


def compute_accept_rate(model, X):
    return np.mean([model.check(X, subject).accepted for subject in model.subjects_])
