import re

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.ensemble import IsolationForest
from sklearn.mixture import GaussianMixture
from sklearn.svm import LinearSVC

import inlier
from inlier import OneClassKNN, OneClassSVM
from inlier.cli import main
from inlier.evaluation import evaluate_classifier, evaluate_detector
from inlier.evaluation.summaries import format_per_1000
from inlier.report import write_evaluation, write_scan
from inlier.report.controls import Slider
from inlier.report.page import ReportDataset
from inlier.tuning import GridSearch

Y = np.repeat([1, -1], [100, 20])
X = np.random.default_rng(0).normal(size=(120, 3)) + (Y == -1)[:, None] * 2


def test_file_size_is_bounded_for_large_tables(tmp_path):
    y = np.repeat([1, -1], [290_000, 10_000])
    rows = np.random.default_rng(0).normal(size=(len(y), 2)) + (y == -1)[:, None] * 3
    write_evaluation(
        tmp_path / "big.html", evaluate_detector(OneClassKNN(), rows, y, train_size=500, repeats=1), rows
    )
    assert (tmp_path / "big.html").stat().st_size < 400_000


@pytest.mark.parametrize(
    ("evaluate", "table", "present", "absent"),
    [
        (lambda: evaluate_detector(OneClassKNN(), X, repeats=2), X, "--reject-rate 0.05", "ROC curve"),
        (lambda: evaluate_detector(OneClassKNN(), X, Y, repeats=1), sparse.csr_array(X), "x0 = ", "nan"),
        (
            lambda: evaluate_detector(IsolationForest(n_estimators=5), X, Y, repeats=1),
            X,
            "ROC",
            "--reject-rate",
        ),
        (lambda: evaluate_detector(GaussianMixture(), X, Y, repeats=1), X, "no threshold of its own", "n/a"),
        (lambda: evaluate_classifier(LinearSVC(), X, Y), X, "Confusion matrix", "--min-recall"),
    ],
)
def test_page_contains_only_available_metrics(tmp_path, evaluate, table, present, absent):
    write_evaluation(tmp_path / "page.html", evaluate(), table)
    lines = (tmp_path / "page.html").read_text("utf-8").splitlines()
    text = "\n".join(line for line in lines if "base64" not in line)
    text = text[text.index("<body>") : text.index("What the measures mean")]
    assert present in text and absent not in text


def test_normal_ranges_come_from_training_rows(tmp_path):
    table = pd.DataFrame(X[:100].round(2), columns=["flow", "heat", "noise"])
    table.loc[60:, "heat"] += 50
    table.to_csv(tmp_path / "drift.csv", index=False)
    command = f"evaluate {tmp_path}/drift.csv --train-first 60 --method knn --report {tmp_path}/page.html"
    assert main(command.split()) == 0
    text = (tmp_path / "page.html").read_text("utf-8")
    reasons = re.findall(r"heat = ([\d.]+) \(normal \S+ to ([\d.]+)(.)", text)
    assert len(reasons) >= 40
    assert all(float(value) > 45 and float(high) < 3 and end == ")" for value, high, end in reasons)
    assert "Start of the period (row number)" in text


def format_reason(value, low, high, dates=()):
    column = np.append(np.repeat([low, high], 50), value).astype(float)
    dataset = ReportDataset(column[:, None], ["x"], np.arange(101), date_columns=dates)
    return dataset.explain_rows(None, np.array([100]), np.arange(100), np.ones((1, 1)))[0]


@pytest.mark.parametrize(
    ("value", "low", "high", "expected"),
    [
        (2145, 224, 2145, "x = 2145 (normal 224 to 2145)"),
        (9000, 224, 2145, "x = 9000 (normal 224 to 2140)"),
        (2148, 224, 2146, "x = 2148 (normal 224 to 2146)"),
        (106.4, 6.8, 106.44, "x = 106.4 (normal 6.8 to 106.4)"),
        (-2145, -2145, -224, "x = -2145 (normal -2145 to -224)"),
        (0.1 + 0.2, 0.1, 0.3, "x = 0.3 (normal 0.1 to 0.3)"),
        (1_700_000_000_002, *[1_700_000_000_001] * 2, "x = 1700000000002 (normal 1700000000001)"),
    ],
)
def test_range_is_printed_with_enough_digits(value, low, high, expected):
    assert format_reason(value, low, high) == expected


def test_rounding_keeps_the_value_on_its_side_of_each_bound():
    rng = np.random.default_rng(0)
    for _ in range(200):
        low, high = np.sort(rng.normal(size=2)) * 10.0 ** rng.integers(-6, 9)
        value = rng.choice([low, high]) * (1 + rng.choice([-1, 0, 1]) * 10.0 ** -rng.integers(2, 13))
        match = re.fullmatch(r"x = (\S+) \(normal (\S+) to (\S+)\)", format_reason(value, low, high))
        printed_value, printed_low, printed_high = map(float, match.groups())
        assert (printed_value < printed_low, printed_value > printed_high) == (value < low, value > high)


def test_date_just_outside_its_range_is_printed_with_seconds():
    assert format_reason(9, 0, 1, ["x"]) == "x = 1970-01-10 (normal 1970-01-01 to 1970-01-02)"
    assert format_reason(1 + 5 / 86_400, 0, 1, ["x"]).startswith("x = 1970-01-02T00:00:05 (normal")


@pytest.mark.parametrize(
    ("p_value", "expected"),
    [(0.0499, "0.049"), (0.05, "0.05"), (0.1239, "0.123"), (0.1229, "0.12"), (1.0, "1")],
)
def test_printed_p_value_stays_on_its_side_of_every_threshold(p_value, expected):
    slider = Slider.from_values("", "reject_rate", [None, 0.05, 0.123], 0.05)
    assert slider.format_p_value(p_value) == expected


@pytest.mark.parametrize(
    ("count", "expected"),
    [(0.0, "0"), (0.0472, "0.047"), (1.2e-7, "0.00000012"), (58.54, "58.5"), (np.nan, "n/a")],
)
def test_only_zero_per_1000_prints_as_zero(count, expected):
    assert format_per_1000(count) == expected


@pytest.mark.parametrize(
    "detector", [OneClassKNN(ratio=1.0), GridSearch(OneClassSVM(reject_rate=None), {"gamma": [0.1, 1]})]
)
def test_fixed_threshold_has_no_reject_rate_option(tmp_path, detector):
    result = evaluate_detector(detector, X, Y, repeats=1)
    write_evaluation(tmp_path / "page.html", result, X)
    text = (tmp_path / "page.html").read_text("utf-8")
    assert "--reject-rate" not in text and f"rejected {result.rates.frr.mean:.1%} of" in text


def test_output_is_deterministic(tmp_path):
    for name in "ab":
        write_scan(tmp_path / name, inlier.scan(X), X)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_invalid_input_raises_and_preserves_existing_file(tmp_path):
    path = tmp_path / "page.html"
    result = evaluate_detector(OneClassKNN(), X, Y, repeats=1)
    path.write_text("old")
    for call, message in [
        (lambda: write_evaluation(path, {}, X), "one or more evaluations"),
        (lambda: write_evaluation(path, result, X[:50]), "X has 50 rows"),
        (lambda: write_evaluation(path, result, X, ids=[1, 2]), "ids must hold"),
        (lambda: write_evaluation(path, result, X, feature_names=["a"]), "3 distinct names.*got 1"),
        (lambda: write_evaluation(path, result, X, prevalence=5), "prevalence"),
        (lambda: write_scan(path, inlier.scan(X), X[:50]), "120 were scanned"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert path.read_text() == "old" and len(list(tmp_path.iterdir())) == 1
