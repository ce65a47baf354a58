"""Each feature through Python, the command line and the service, at a usual size and at ten times that.

Each interface fits on `size` rows or files and scores half as many; the service only scores. The commands
and the service run in this process, so the times exclude start-up and the network. Select features by name:
`--only monitor,text`.
"""

import contextlib
import io
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy.io import wavfile
from starlette.testclient import TestClient

import inlier
from benchmarks.harness import print_header, print_row
from inlier.cli import main
from inlier.service import create_app

REQUEST_ROW_COUNT = 1000
TOKEN = "a-token-for-the-benchmark"


def make_table(rng, size):
    """Skewed measurements of four latent variables."""
    mixing = np.random.default_rng(1).normal(size=(4, 16))
    values = np.exp(0.4 * np.tanh(rng.normal(size=(size, 4))) @ mixing) + 0.05 * rng.standard_t(4, (size, 16))
    return pd.DataFrame(values.round(5)).add_prefix("x")


def make_mixed_table(rng, size):
    table = make_table(rng, size)
    categories = {"site": rng.zipf(1.6, size) % 40, "grade": (3 * table["x0"]).astype(int) % 5}
    return table.mask(rng.random(table.shape) < 0.02).assign(
        **{name: [f"{name} {code}" for code in codes] for name, codes in categories.items()}
    )


def make_labeled_table(rng, size):
    table = make_table(rng, size)
    risk = table["x0"] * table["x1"] + 0.2 * rng.normal(size=size)
    return table.assign(label=np.where(risk > risk.quantile(0.95), "fault", "ok"))


def make_subjects(rng, size, subject_count):
    subjects = rng.permutation(size) % subject_count
    offsets = np.random.default_rng(1).normal(size=(subject_count, 16))
    return (
        (make_table(rng, size) + offsets[subjects]).round(5).assign(label=[f"s{code}" for code in subjects])
    )


def make_log(rng, size, sensor_count=12):
    phases = np.arange(size)[:, None] / 9 + np.arange(sensor_count)
    log = pd.DataFrame((np.sin(phases) ** 3 + 0.1 * rng.normal(size=phases.shape)).round(4)).add_prefix("x")
    return log.assign(time=pd.date_range("2026-01-05", periods=size, freq="min").astype(str))


def make_texts(rng, size):
    letters = np.random.default_rng(1).choice(list("etaoinshrdlucmfw"), (5000, 6))
    words = np.array(["".join(word) for word in letters])
    topics = rng.integers(5, size=size)
    notes = [" ".join(words[(rng.zipf(1.3, 12) + 1000 * topic) % len(words)]) for topic in topics]
    return pd.DataFrame({"note": notes, "label": [f"topic {topic}" for topic in topics]})


def make_unlabeled_texts(rng, size):
    return make_texts(rng, size)[["note"]]


def write_recording(rng, path):
    signal = np.sin(np.arange(32_000) * 0.2) + 0.3 * rng.normal(size=32_000)
    wavfile.write(path.with_suffix(".wav"), 16_000, (5000 * signal).astype(np.int16))


def write_image(rng, path):
    stripes = 120 + 40 * np.sin(np.arange(480) / 7) + rng.normal(scale=8, size=(480, 480))
    Image.fromarray(stripes.astype(np.uint8)).save(path.with_suffix(".png"))


def fit_detector(name, table, **parameters):
    model = getattr(inlier, name)(**parameters).fit(drop_roles(table))
    return lambda queries: model.predict(drop_roles(queries))


def fit_classifier(name, table):
    model = getattr(inlier, name)().fit(drop_roles(table), table["label"])
    return lambda queries: model.predict(drop_roles(queries))


def fit_with_anomalies(table):
    is_normal = table["label"] == "ok"
    model = inlier.AutoDetector().fit(drop_roles(table[is_normal]), anomalies=drop_roles(table[~is_normal]))
    return lambda queries: model.predict(drop_roles(queries))


def fit_explainer(table):
    return inlier.AutoDetector().fit(table).explain


def fit_subjects(table, identifies=False):
    model = inlier.PerSubject().fit(drop_roles(table), table["label"])
    if identifies:
        return lambda queries: model.identify(drop_roles(queries))
    return lambda queries: model.predict(drop_roles(queries), queries["label"])


def drop_roles(data):
    if isinstance(data, list):
        return data
    return data["note"] if "note" in data else data.drop(columns=["label", "time"], errors="ignore")


@dataclass(frozen=True)
class Feature:
    name: str
    size: int
    make_data: Callable  # (rng, size) -> data frame, or (rng, path) -> None for one file
    fit: Callable  # training data -> scoring function
    fit_options: str = ""
    predict_options: str = ""
    route: str = "/predict"

    @property
    def has_files(self):
        return self.make_data in (write_recording, write_image)


def list_features(multiple):
    auto = partial(fit_detector, "AutoDetector")
    subjects = partial(make_subjects, subject_count=200 * multiple)
    return [
        Feature("table", 5000, make_table, auto),
        Feature("mixed table", 5000, make_mixed_table, auto),
        Feature("reasons", 5000, make_table, fit_explainer, predict_options="--explain"),
        Feature(
            "contamination", 5000, make_table, partial(auto, contamination="auto"), "--contamination auto"
        ),
        Feature("known anomalies", 5000, make_labeled_table, fit_with_anomalies, "--label label --normal ok"),
        Feature(
            "ocsvm",
            5000,
            make_table,
            partial(fit_detector, "OneClassSVM", scale="standard"),
            "--method ocsvm",
        ),
        Feature(
            "classifier", 5000, make_labeled_table, partial(fit_classifier, "AutoClassifier"), "--label label"
        ),
        Feature(
            "open set",
            3000,
            partial(make_subjects, subject_count=8),
            partial(fit_classifier, "OpenSetClassifier"),
            "--label label --open-set",
        ),
        Feature("subjects", 2000, subjects, fit_subjects, "--by label"),
        Feature(
            "identification",
            2000,
            subjects,
            partial(fit_subjects, identifies=True),
            "--by label",
            "--identify",
            "/identify",
        ),
        Feature("monitor", 10_000, make_log, partial(fit_detector, "Monitor"), "--time time"),
        Feature(
            "subsequences",
            5000,
            partial(make_log, sensor_count=2),
            partial(fit_detector, "SubsequenceDetector"),
            "--time time --method subsequence",
        ),
        Feature("text", 2000, make_unlabeled_texts, partial(fit_detector, "TextDetector"), "--text note"),
        Feature(
            "text classes",
            2000,
            make_texts,
            partial(fit_classifier, "TextClassifier"),
            "--text note --label label",
        ),
        Feature("waveforms", 40, write_recording, partial(fit_detector, "WaveformDetector")),
        Feature("images", 10, write_image, partial(fit_detector, "ImageDetector")),
    ]


def write_data(feature, size, seed, path):
    """Return the data as Python takes them, and the path that a command takes."""
    rng = np.random.default_rng(seed)
    if not feature.has_files:
        table = feature.make_data(rng, size)
        table.to_csv(path.with_suffix(".csv"), index=False)
        return table, path.with_suffix(".csv")
    path.mkdir()
    for index in range(size):
        feature.make_data(rng, path / f"{index:05}")
    return sorted(path.iterdir()), path


def run_command(*arguments):
    stdout = io.TextIOWrapper(io.BytesIO())
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(io.StringIO()) as stderr:
        assert not main([str(argument) for argument in arguments]), stderr.getvalue()


def build_requests(feature, queries):
    """Return the keyword arguments of each request."""
    if feature.has_files:
        headers = {"Content-Type": "image/png" if feature.make_data is write_image else "audio/wav"}
        return [{"content": path.read_bytes(), "headers": headers} for path in queries]
    queries = drop_roles(queries) if feature.route == "/identify" else queries
    explain = str("--explain" in feature.predict_options).lower()
    batches = (
        queries[start : start + REQUEST_ROW_COUNT] for start in range(0, len(queries), REQUEST_ROW_COUNT)
    )
    return [
        {
            "content": f'{{"rows": {batch.to_json(orient="records")}, "explain": {explain}}}',
            "headers": {"Content-Type": "application/json"},
        }
        for batch in batches
    ]


def measure_interfaces(feature, size):
    """Return the seconds of Python's fit and scoring, of the two commands, and of the service's scoring."""
    seconds = []

    def measure_call(function, *arguments):
        start = time.perf_counter()
        result = function(*arguments)
        seconds.append(time.perf_counter() - start)
        return result

    def send_requests(client, requests):
        for request in requests:
            response = client.post(feature.route, **request)
            assert response.status_code == 200, response.text

    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        train, train_path = write_data(feature, size, 2, directory / "train")
        queries, query_path = write_data(feature, size // 2, 3, directory / "queries")
        model_path = directory / "model.inlier"
        measure_call(measure_call(feature.fit, train), queries)
        measure_call(run_command, "fit", train_path, "-o", model_path, *feature.fit_options.split())
        options = "-o", directory / "verdicts.csv", *feature.predict_options.split()
        measure_call(run_command, "predict", model_path, query_path, *options)
        application = create_app(model_path, token=TOKEN, throttle=False)
        with TestClient(
            application, "http://localhost", headers={"Authorization": f"Bearer {TOKEN}"}
        ) as client:
            measure_call(send_requests, client, build_requests(feature, queries))
    return seconds


def run(settings):
    print_header("feature", "size", "Python fit, s", "scoring", "`fit`", "`predict`", "service")
    for usual, large in zip(list_features(1), list_features(10), strict=True):
        if settings.is_selected(usual.name):
            with warnings.catch_warnings(action="ignore"):
                measure_interfaces(usual, usual.size)  # import and compile
                for feature, size in [(usual, usual.size), (large, 10 * large.size)][
                    : 1 if settings.quick else 2
                ]:
                    print_row(
                        feature.name, size, *(f"{value:.3g}" for value in measure_interfaces(feature, size))
                    )
