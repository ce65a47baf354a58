"""A small fitted model for every saved schema, and the outputs of each model's prediction methods."""

import contextlib
import functools
import io
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import KFold
from sklearn.utils import get_tags

import inlier
from inlier._schema.estimators import _MODULE_BY_SAVED_NAME, SCHEMA_REGISTRY, find_schema
from inlier.cli import main
from inlier.methods import METHODS

QUERIES = pd.DataFrame(
    {
        "a": [0.1, -1.2, 2.5, 9.0],
        "b": [0.3, 0.8, -2.0, 0.0],
        "c": [-0.4, 0.2, 1.0, -7.0],
        "colour": ["red", "blue", "red", "green"],
        "who": ["x", "y", "x", "y"],
        "when": pd.date_range("2024-02-01", periods=4, freq="min"),
    }
)
PREDICTION_METHODS = (
    "predict",
    "decision_function",
    "p_values",
    "explain",
    "predict_proba",
    "kneighbors",
    "nearest_rows",
)


def make_training_table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(48, 3)).round(2), columns=["a", "b", "c"])
    labels = np.where(table["a"] + table["b"] > 1, "rare", "common")
    return table.assign(colour=rng.choice(["red", "blue"], 48), who=["x", "y"] * 24, state=labels)


def make_text_table():
    """The training table, with a phrase in place of each category."""
    table = make_training_table().drop(columns=["c", "who"])
    return table.assign(colour=table["colour"] + " and " + table["state"] + " " + table.index.astype(str))


def make_log_table(row_count):
    """A log with a drifting column, missing values, and a column of many categories."""
    rng = np.random.default_rng(1)
    table = pd.DataFrame(rng.normal(size=(row_count, 3)).round(2), columns=["a", "b", "c"])
    return table.assign(
        b=table["b"].mask(np.arange(row_count) % 31 == 5),
        c=table["c"].cumsum(),
        colour=rng.choice(["red", "blue", *"abcdefghijklmnopqrstuvwxyz"], row_count),
        when=pd.date_range("2024-01-01", periods=row_count, freq="min"),
    )


def make_recordings(seed, recording_count):
    return np.random.default_rng(seed).normal(size=(recording_count, 512))


def make_series_table(seed, row_count):
    """A periodic channel, whose noise level increases with `seed`."""
    noise = np.random.default_rng(seed).normal(0, 0.05 + seed / 2, row_count)
    times = pd.date_range("2024-01-01", periods=row_count, freq="min")
    return pd.DataFrame({"a": (np.sin(np.arange(row_count)) + noise).round(3), "when": times})


def make_queries(model):
    if isinstance(model, inlier.SubsequenceDetector):
        return make_series_table(1, 40)[["a"]]
    if isinstance(model, inlier.WaveformDetector):
        return make_recordings(1, 2) * [[1], [3]]
    if getattr(model, "kernel", None) == "precomputed" or getattr(model, "n_features_in_", 3) > 5:
        return np.eye(model.n_features_in_)[:4]
    if hasattr(model, "feature_names_in_"):
        return QUERIES[list(model.feature_names_in_)]
    return QUERIES[["a", "b", "c"]].to_numpy()


def compute_patch_outputs(detector):
    """Score features instead of images, which would need PyTorch. tests/pretrained covers the encoder."""
    scores = detector._score_feature_rows(np.eye(4, detector.n_features_in_) / 2)
    return {"scores": scores, "p_values": detector.p_values_of_scores(scores)}


def compute_outputs(model, incomplete=True):
    if isinstance(model, inlier.ImageDetector):
        return compute_patch_outputs(model)
    if isinstance(model, inlier.TableModel) and model.task == "series":
        return dict(model.verdicts(make_series_table(1, 40), explain=True))
    if isinstance(model, inlier.TableModel):
        return dict(model.verdicts(QUERIES, explain=True))
    if isinstance(model, inlier.PerSubject):
        claims = QUERIES["who"] if "x" in model.enrolments_ else [0, 1, 2, 7]
        return vars(model.check(make_queries(model), claims))
    if hasattr(model, "fit_resample"):
        return {"kept": model.sample_indices_}
    if getattr(model, "kernel", None) == "precomputed":
        return {"score": model.decision_function(make_queries(model))}
    rows = make_queries(model)
    outputs = {name: getattr(model, name)(rows) for name in PREDICTION_METHODS if hasattr(model, name)}
    if incomplete and get_tags(model).input_tags.allow_nan and hasattr(rows, "assign"):
        outputs["incomplete"] = model.predict(rows.assign(a=np.resize([np.nan, 0.0, np.nan, 1.0], len(rows))))
    return outputs


def fit_estimators():
    table = make_training_table()
    rows = table[["a", "b", "c"]]
    labels = table["state"].to_numpy(str)
    for method in METHODS:
        model = method.make()
        getattr(model, "fit_resample", model.fit)(rows, labels)
        yield method.estimator, model
    duplicated_rows = pd.concat([rows, rows[:3]])
    incomplete_rows = rows.mask(np.arange(144).reshape(48, 3) % 7 == 0)
    yield "search", inlier.NearestNeighbors(metric="mahalanobis").fit(duplicated_rows)
    recordings = [(values, 2560) for values in make_recordings(0, 6)]
    yield "WaveformDetector", inlier.WaveformDetector(frame_duration=0.1).fit(recordings)
    yield "CalibratedDetector", inlier.CalibratedDetector(inlier.OneClassKNN(), cv=3).fit(rows)
    # Fitted with resolution=70 to the first four plates of examples/make_images.py.
    yield "ImageDetector", inlier.load(Path(__file__).parent / "fixtures/format-2/ImageDetector.inlier")
    text_rows = make_text_table()[["a", "b", "colour"]]
    text_detector = inlier.TextDetector(text_columns=["colour"], detector=inlier.OneClassKNN())
    yield "TextDetector", text_detector.fit(text_rows)
    yield "TextClassifier", inlier.TextClassifier(text_columns=["colour"]).fit(text_rows, labels)
    yield "OpenSetClassifier", inlier.OpenSetClassifier(detector=inlier.OneClassKNN()).fit(rows, labels)
    yield "one-row", inlier.OneClassKNN().fit(rows[:1])
    yield "scaled-poly", inlier.SVDD(kernel="poly", scale="robust", cv=KFold(3)).fit(rows)
    yield "precomputed", inlier.OneClassSVM(kernel="precomputed").fit(np.eye(12) + 1)
    yield "wide", inlier.Ellipsoid().fit(np.random.default_rng(0).normal(size=(5, 24)))
    weights = np.arange(51) % 5
    groups = np.arange(51) // 6
    yield (
        "grouped",
        inlier.OneClassKNN(metric="kernel").fit(duplicated_rows, sample_weight=weights, groups=groups),
    )
    yield "missing", inlier.OneClassLLR(metric="nan_euclidean").fit(incomplete_rows)
    yield "categories", inlier.AutoDetector(contamination=0.05).fit(table[["a", "b", "colour"]])
    yield "contamination-auto", inlier.AutoDetector(contamination="auto", cv=2).fit(rows)
    yield (
        "classifier-categories",
        inlier.AutoClassifier().fit(incomplete_rows.assign(colour=table["colour"]), labels),
    )
    yield "tuned", inlier.tuning.GridSearch(inlier.OneClassKNN(), {"n_neighbors": [1, 3]}).fit(rows)
    yield "subjects", inlier.PerSubject().fit(rows, table["who"])
    yield (
        "subjects-categories",
        inlier.PerSubject().fit(incomplete_rows.assign(colour=table["colour"]), np.arange(48) % 6),
    )
    offsets = 4 * np.random.default_rng(0).normal(size=(8, 3))[np.arange(48) % 8]
    yield "subjects-authenticating", inlier.PerSubject().fit(rows + offsets, np.arange(48) % 8)
    yield (
        "subjects-knn",
        inlier.PerSubject(inlier.OneClassKNN(), accept_rate=0.1).fit(rows, np.arange(48) % 3),
    )
    yield (
        "chosen-rate",
        inlier.AutoDetector().fit(rows, sample_weight=weights[:48], groups=groups[:48]).with_reject_rate(0.2),
    )
    yield "min-recall", inlier.AutoClassifier(min_recall=0.8).fit(rows, labels)
    yield "anomalies", inlier.AutoDetector().fit(rows, anomalies=rows[:8] / 9 + [2.5, -2, 1])
    yield (
        "rare-state",
        inlier.AutoDetector().fit(
            make_log_table(200)[["a", "b", "c"]].add(40 * (np.arange(200) % 25 == 0), axis=0)
        ),
    )
    log = make_log_table(500)
    yield "boosted", inlier.AutoClassifier().fit(log[["a", "b", "colour"]], (log["a"] * log["b"] > 0.5))
    yield "SubsequenceDetector", inlier.SubsequenceDetector().fit(make_series_table(0, 80)[["a"]])
    yield "Monitor", inlier.Monitor().fit(log[["a", "b", "c"]][:120])
    yield (
        "monitor-options",
        inlier.Monitor(
            adaptation_window=20, directions={"a": "high"}, angle_columns=["c"], limits={"b": (None, 3.0)}
        ).fit(log[["a", "b", "c"]][:120]),
    )
    yield "monitor-shape", inlier.Monitor().fit(log[["a"]][:400])


def fit_table_models(directory):
    make_training_table().to_csv(directory / "table.csv", index=False)
    make_log_table(120).drop(columns="colour").to_csv(directory / "log.csv", index=False)
    make_series_table(0, 80).to_csv(directory / "series.csv", index=False)
    make_text_table().to_csv(directory / "text.csv", index=False)
    commands = {
        "table-text": "text.csv --text colour --label state --normal common --method knn",
        "table-text-classifier": "text.csv --text colour --label state",
        "table-text-open-set": "text.csv --text colour --label state --open-set",
        "table-series": "series.csv --time when --method subsequence --set window_lengths=12",
        "table": "table.csv --label state --normal common",
        "table-subjects": "table.csv --by who --ignore state --method svdd",
        "table-classifier": "table.csv --label state --edit",
        "table-open-set": "table.csv --label state --open-set --method knn",
        "table-log": "log.csv --time when",
        "table-log-resampled": "log.csv --time when --resample 2min",
        "table-log-options": "log.csv --time when --direction a=low --angle c --limit b=-9: "
        "--exclude 2001-01-01/2001-01-02",
    }
    for name, options in commands.items():
        with contextlib.chdir(directory), contextlib.redirect_stderr(io.StringIO()):
            assert not main(["fit", *options.split(), "-o", name])
        yield name, inlier.load(directory / name)


def get_all_schemas():
    for name in [*inlier.__all__, *_MODULE_BY_SAVED_NAME]:
        find_schema(name)
    return SCHEMA_REGISTRY


@functools.cache
def fit_all_models():
    with tempfile.TemporaryDirectory() as directory:
        return dict(fit_estimators()) | dict(fit_table_models(Path(directory)))
