"""AutoClassifier against LightGBM with early stopping and an out-of-fold threshold, on mixed tables."""

import time

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score, f1_score, precision_recall_curve
from sklearn.model_selection import StratifiedKFold, train_test_split

import inlier
from benchmarks.harness import print_header, print_row, print_target


class TunedLightGBM:
    """Select the rounds and the F1-optimal threshold on five early-stopped folds, then refit on all rows."""

    def fit(self, X, y):
        self.category_dtypes = {
            name: pd.CategoricalDtype(X[name].dropna().unique()) for name in X.select_dtypes("str")
        }
        X = self.cast_categories(X)
        held_out = np.empty(len(y))
        rounds = []
        settings = {"objective": "binary", "learning_rate": 0.05, "verbose": -1}
        for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(X, y):
            train_set = lightgbm.Dataset(X.iloc[train], y[train])
            booster = lightgbm.train(
                settings,
                train_set,
                2000,
                [train_set.create_valid(X.iloc[test], y[test])],
                callbacks=[lightgbm.early_stopping(50, verbose=False)],
            )
            held_out[test] = booster.predict(X.iloc[test])
            rounds.append(booster.best_iteration)
        precision, recall, thresholds = precision_recall_curve(y, held_out)
        self.threshold = thresholds[(precision * recall / (precision + recall + 1e-12))[:-1].argmax()]
        self.booster = lightgbm.train(settings, lightgbm.Dataset(X, y), round(np.mean(rounds)))
        return self

    def cast_categories(self, X):
        known = {
            name: X[name].where(X[name].isin(dtype.categories))
            for name, dtype in self.category_dtypes.items()
        }
        return X.assign(**known).astype(self.category_dtypes)

    def predict_proba(self, X):
        probabilities = self.booster.predict(self.cast_categories(X))
        return np.column_stack([1 - probabilities, probabilities])

    def decide(self, probabilities):
        return (probabilities[:, 1] >= self.threshold).astype(int)


def make_payments(n_samples=12_000, seed=0):
    """Return synthetic card payments (7% fraud), with long-tailed categories of up to 2,000 values."""
    rng = np.random.default_rng(seed)
    table = {}
    effects = {}
    for name, n_categories in {
        "merchant": 2000,
        "city": 400,
        "device": 150,
        "bank": 800,
        "channel": 4,
    }.items():
        frequencies = 1 / np.arange(3, n_categories + 3)
        codes = rng.choice(n_categories, n_samples, p=frequencies / frequencies.sum())
        table[name] = [f"{name} {level}" for level in codes]
        effects[name] = rng.normal(size=n_categories)[codes]
    amount = rng.normal(size=n_samples)
    hour = rng.integers(24, size=n_samples)
    age = rng.normal(size=n_samples)
    table |= {"amount": np.exp(3 + amount).round(2), "hour": hour, "age": (45 + 12 * age).round()}
    logits = 1.1 * effects["merchant"] + 0.7 * effects["city"] + 0.6 * effects["device"] * (1 + (amount > 0))
    logits += 0.5 * amount * effects["channel"] + 1.2 * (hour < 5) * (amount > 0.3)
    logits += rng.logistic(size=n_samples)
    return pd.DataFrame(table), (logits > np.quantile(logits, 0.93)).astype(int)


def iter_tables(settings):
    for name in settings.list_datasets("mixed"):
        frame = settings.load_frame("mixed", name)
        yield name, frame.drop(columns="label"), frame["label"].to_numpy()
    yield "many_valued", *make_payments()


def split_rows(X, y, seed):
    return train_test_split(X, y, test_size=0.3, stratify=y, random_state=seed)


def measure_model(model, X_train, X_test, y_train, y_test):
    """Return the average precision, the F1, and the CPU seconds of the fit."""
    start = time.process_time()
    model.fit(X_train, y_train)
    seconds = time.process_time() - start
    probabilities = model.predict_proba(X_test)
    precision = average_precision_score(y_test, probabilities[:, 1])
    return precision, f1_score(y_test, model.decide(probabilities)), seconds


def compare_with_lightgbm(settings, name, X, y):
    """Print and return the mean metrics over the splits, for AutoClassifier and for LightGBM."""
    if settings.quick:
        X = X[:1500]
        y = y[:1500]
    splits = [split_rows(X, y, seed) for seed in range(1 if settings.quick else settings.seeds or 1)]
    auto_metrics, lightgbm_metrics = (
        np.mean([measure_model(estimator_class(), *parts) for parts in splits], axis=0)
        for estimator_class in (inlier.AutoClassifier, TunedLightGBM)
    )
    print_row(
        name, len(y), *(f"{a:.3f} / {b:.3f}" for a, b in zip(auto_metrics, lightgbm_metrics, strict=True))
    )
    return auto_metrics, lightgbm_metrics


def run(settings):
    """`--only` takes the names of tables. The first split's test rows were not used for any design choice."""
    X, y = make_payments(600)
    inlier.AutoClassifier().fit(X, y).predict(X)  # loads the compiled loops
    print_header("AutoClassifier / LightGBM", "rows", "average precision", "F1", "processor seconds")
    results = [
        compare_with_lightgbm(settings, *table)
        for table in iter_tables(settings)
        if settings.is_selected(table[0])
    ]
    auto_metrics, lightgbm_metrics = np.transpose(results, (1, 2, 0))
    print()
    print_target(
        "mean average precision over LightGBM's",
        (auto_metrics[0] - lightgbm_metrics[0]).mean(),
        at_least=0.01,
    )
    print_target(
        "the same on the worst table", (auto_metrics[0] - lightgbm_metrics[0]).min(), at_least=-0.005
    )
    print_target("mean F1 over LightGBM's", (auto_metrics[1] - lightgbm_metrics[1]).mean(), at_least=0)
    print_target(
        "fit time over LightGBM's, on the worst table",
        (auto_metrics[2] / lightgbm_metrics[2]).max(),
        at_most=3,
    )
