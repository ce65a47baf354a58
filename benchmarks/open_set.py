"""OpenSetClassifier on digits with withheld classes and on CLINC150, beside each of its two signals alone."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import inlier
from benchmarks.harness import print_header, print_row, print_target

REJECT_RATE = 0.05
WITHHELD_CLASS_COUNT = 4
COLUMNS = (
    "unknown rows rejected",
    "known rows rejected",
    "accuracy on accepted known rows",
    "detector alone",
    "confidence alone",
)


def measure_open_set(X_train, y_train, X_known, y_known, X_unknown):
    """Return the values of `COLUMNS`. Each single signal rejects as many known test rows as the model."""
    model = inlier.OpenSetClassifier(reject_rate=REJECT_RATE).fit(X_train, y_train)
    predictions = model.predict(X_known)
    is_rejected = predictions == "unknown"
    signals = model.detector_.score_samples, lambda X: model.predict_proba(X).max(axis=1)
    return (
        np.mean(model.predict(X_unknown) == "unknown"),
        is_rejected.mean(),
        np.mean((predictions == y_known)[~is_rejected]),
        *(
            np.mean(signal(X_unknown) < np.quantile(signal(X_known), is_rejected.mean()))
            for signal in signals
        ),
    )


def measure_digits(settings):
    X, y = load_digits(return_X_y=True)
    print_header("Withheld digits", *COLUMNS)
    results = []
    for seed in range(1 if settings.quick else settings.seeds or 8):
        withheld = np.sort(np.random.default_rng(seed).choice(10, WITHHELD_CLASS_COUNT, replace=False))
        is_known = ~np.isin(y, withheld)
        X_train, X_known, y_train, y_known = train_test_split(
            X[is_known], y[is_known], test_size=0.3, stratify=y[is_known], random_state=seed
        )
        results.append(measure_open_set(X_train, y_train, X_known, y_known, X[~is_known]))
        print_row(withheld, *results[-1])
    means = np.mean(results, axis=0)
    print_row("**mean**", *means)
    print()
    print_target("fraction of the withheld digits rejected", means[0], at_least=0.9)


def embed_texts(texts):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(list(texts))


def measure_clinc(settings):
    splits = dict(list(settings.load_frame("text", "clinc150").groupby("split")))
    train = splits["train"].groupby("intent").head(5 if settings.quick else 30)
    train = train.sort_values("intent", kind="stable")
    known = splits["test"].groupby("intent").head(1 if settings.quick else 8)
    unknown = splits["oos_test"].head(400)
    X_train, X_known, X_unknown = (embed_texts(part["text"]) for part in (train, known, unknown))
    y_train, y_known = (part["intent"].to_numpy(str) for part in (train, known))
    print_header("Data set", *COLUMNS)
    print_row("CLINC150", *measure_open_set(X_train, y_train, X_known, y_known, X_unknown))


def run(settings):
    settings.run_parts({"digits": measure_digits, "clinc": measure_clinc})
