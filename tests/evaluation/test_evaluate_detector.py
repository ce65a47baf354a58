import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.mixture import GaussianMixture
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from inlier import SVDD, OneClassKNN, OneClassSVM, PerSubject
from inlier._data.indexing import as_float_matrix
from inlier._dependence import find_dependence
from inlier.evaluation import Spread, evaluate_detector, evaluate_subjects, screening
from inlier.tuning import GridSearch


def make_labeled_rows(normal=200, anomalies=40):
    X = np.random.default_rng(0).normal(size=(normal + anomalies, 3))
    X[normal:] += 1.5
    return X, np.repeat([1, -1], [normal, anomalies])


def make_subjects(n_subjects=4, rows=40):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(n_subjects * rows, 3)) + rng.normal(size=(n_subjects, 3)).repeat(rows, axis=0) * 2
    return X, np.repeat([f"s{number}" for number in range(n_subjects)], rows)


def test_rates_match_manual_fits():
    X, y = make_labeled_rows()
    result = evaluate_detector(OneClassKNN(), X, y)
    expected = []
    for trial in result.trials:
        assert len(trial.train) == 160 and (y[trial.train] == 1).all()
        assert sorted([*trial.train, *trial.rows]) == list(range(240))
        model = OneClassKNN().fit(X[trial.train])
        y_true = y[trial.rows]
        y_pred = model.predict(X[trial.rows])
        scores = model.score_samples(X[trial.rows])
        far = np.mean(y_pred[y_true == -1] == 1)
        frr = np.mean(y_pred[y_true == 1] == -1)
        expected.append([far, frr, roc_auc_score(y_true, scores), (far + frr) / 2])
    assert len({trial.train.tobytes() for trial in result.trials}) == 10
    rates = result.rates
    for spread, values in zip(
        (rates.far, rates.frr, rates.roc_auc, rates.balanced_loss), np.transpose(expected), strict=True
    ):
        assert (spread.mean, spread.std) == pytest.approx((values.mean(), values.std(ddof=1)))


@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: make_pipeline(StandardScaler(), d)])
def test_dial_matches_refit_at_each_reject_rate(wrap):
    X, y = make_labeled_rows()
    for row in evaluate_detector(wrap(OneClassKNN()), X, y, repeats=2).dial([0.01, 0.05, 0.3]):
        rates = evaluate_detector(wrap(OneClassKNN(reject_rate=row.reject_rate)), X, y, repeats=2).rates
        assert (row.far, row.frr) == pytest.approx((rates.far.mean, rates.frr.mean))


def test_without_anomalies_the_false_rejections_are_still_measured():
    result = evaluate_detector(OneClassKNN(reject_rate=0.2), make_labeled_rows(500, 0)[0])
    assert result.rates.frr.mean == pytest.approx(0.2, abs=0.04)
    assert math.isnan(result.rates.far.mean) and math.isnan(result.rates.eer.mean)
    assert result.dial([0.1])[0].frr == pytest.approx(0.1, abs=0.04)


@pytest.mark.parametrize("options", [{}, {"train_first": 150}, {"groups": np.arange(500) % 25}])
def test_duplicates_of_training_rows_are_not_tested(options):
    originals = np.random.default_rng(0).integers(0, 300, 500)
    for trial in evaluate_detector(OneClassKNN(), make_labeled_rows(300, 0)[0][originals], **options).trials:
        assert len(trial.rows) and not set(originals[trial.train]) & set(originals[trial.rows])
        if "groups" in options:
            assert not set(trial.train % 25) & set(trial.rows % 25)


def test_protocol_counts_excluded_duplicates():
    X = make_labeled_rows(50, 0)[0]
    assert evaluate_detector(OneClassKNN(), np.vstack([X, X[:7]]), train_first=20).protocol.endswith(": 7.")


def test_duplicates_are_detected_in_every_table_type():
    X = np.array([[0.0, np.nan], [1, 2], [-0.0, -np.nan], [1, 3], [1, 2]])
    frame = pd.DataFrame({"a": ["x", "y", "x", "y", "y"], "b": pd.array([None, "u", None, "v", "u"])})
    tables = X, X.astype(object), sparse.csr_array(np.nan_to_num(X)), frame, pa.Table.from_pandas(frame)
    for table in (*tables, sparse.csr_array(np.nan_to_num(X).repeat(200, axis=1))):
        duplicate_labels = find_dependence(as_float_matrix(table)).duplicate_labels
        assert list(pd.factorize(duplicate_labels)[0]) == [0, 1, 0, 2, 1]


def test_frames_lists_and_other_labels_give_the_same_result():
    X, y = make_labeled_rows()
    expected = evaluate_detector(OneClassKNN(), X, y, repeats=2)
    frame = pd.DataFrame(X, columns=list("abc"), index=np.arange(240)[::-1])
    text_labels = pd.Series(np.where(y == 1, "good", "bad"), index=frame.index)
    assert evaluate_detector(OneClassKNN(), frame, text_labels, normal="good", repeats=2) == expected
    assert evaluate_detector(OneClassKNN(), X, text_labels.to_frame(), normal="good", repeats=2) == expected
    assert evaluate_detector(OneClassKNN(), X.tolist(), (1 - y) // 2, normal=0, repeats=2) == expected


def test_third_party_detectors_and_densities():
    X, y = make_labeled_rows()
    forest = evaluate_detector(IsolationForest(n_estimators=20, random_state=0), X, y, repeats=1)
    trial = forest.trials[0]
    assert forest.rates.far.mean == np.mean(trial.model.predict(X[200:]) == 1)
    assert forest.dial([0.21])[0].frr == pytest.approx(0.2)
    density = evaluate_detector(GaussianMixture(), X, y, repeats=1).rates
    assert density.roc_auc.mean > 0.8 and math.isnan(density.far.mean)


def test_known_anomalies_are_fitted_and_not_tested():
    class Spy(SVDD):
        def fit(self, X, anomalies=None):
            super().fit(X, anomalies=anomalies).seen_ = anomalies
            return self

    X, y = make_labeled_rows()
    (trial,) = evaluate_detector(Spy(), X, y, known_anomalies=0.25, repeats=1).trials
    tested = X[trial.rows[~trial.is_normal]]
    assert len(tested) == 30 and sorted([*trial.model.seen_[:, 0], *tested[:, 0]]) == sorted(X[200:, 0])


def test_chronological_split_reveals_drift():
    rng = np.random.default_rng(0)
    day = rng.permutation(600)
    X = rng.normal(size=(600, 2)) + np.maximum(day - 300, 0)[:, None] / 50
    dates = np.datetime64("2020-01-01") + day
    forward = evaluate_detector(OneClassKNN(), X, order=dates, train_first=100)
    assert sorted(day[forward.trials[0].train]) == list(range(100))
    assert [period.normal_rows for period in forward.periods] == [100] * 5
    assert (forward.periods[0].first, forward.periods[0].last) == tuple(np.sort(dates)[[100, 199]])
    assert forward.periods[0].frr < 0.15 and forward.periods[-1].frr > 0.9
    assert np.mean([period.frr for period in forward.periods]) == pytest.approx(forward.rates.frr.mean)
    assert evaluate_detector(OneClassKNN(), X, train_size=100).rates.frr.mean < 0.1


def test_the_keystroke_protocol_takes_first_rows_for_training_and_as_impostors():
    X, subjects = make_subjects()
    session = np.tile(np.arange(40) // 10 + 1, 4)
    result = evaluate_subjects(
        OneClassKNN(), X, subjects, order=session, train_first=15, test_last=20, impostor_first=2
    )
    trial = result.trials[1]
    assert trial.subject == "s1" and list(trial.train) == list(range(40, 55))
    assert list(trial.rows) == [*range(60, 80), 0, 1, 80, 81, 120, 121]
    assert list(trial.is_normal) == [True] * 20 + [False] * 6
    errors = [rates.eer.mean for rates in result.subjects.values()]
    assert result.rates.eer == Spread.of(errors)
    assert result.subjects[result.worst_subjects(1)[0]].eer.mean == max(errors)
    assert [(period.first, period.last, period.normal_rows) for period in result.periods] == [
        (3, 3, 40),
        (4, 4, 40),
    ]


def test_subject_with_too_few_rows_is_skipped_and_used_as_impostor():
    X, subjects = make_subjects()
    subjects[:2] = "xx"
    result = evaluate_subjects(OneClassKNN(), X, subjects)
    assert result.skipped == ("xx",) and len(result.subjects) == 4
    assert all({0, 1} <= set(trial.rows[~trial.is_normal]) for trial in result.trials)
    assert all(((subjects[trial.rows] == trial.subject) == trial.is_normal).all() for trial in result.trials)


def test_labeled_anomalies_replace_impostors():
    X, subjects = make_subjects()
    y = np.where(np.isin(np.arange(160), [3, 4, 50]), -1, 1)
    result = evaluate_subjects(OneClassKNN(), X + 50 * (y == -1)[:, None], subjects, y, repeats=1)
    assert [list(trial.rows[~trial.is_normal]) for trial in result.trials] == [[3, 4], [50], [], []]
    assert result.rates.far.mean == 0


def test_per_subject_reject_rate_reaches_default_detector_of_search():
    X, subjects = make_subjects(2)
    model = PerSubject(GridSearch(grid={}), reject_rate=0.2)
    result = evaluate_subjects(model, X, subjects, repeats=1)
    assert [trial.model.best_estimator_.reject_rate for trial in result.trials] == [0.2, 0.2]


def test_screening_follows_bayes_rule():
    summary = screening(recall=0.9, false_alarm_rate=0.05, prevalence=0.01)
    assert (summary.alarms_per_1000, summary.missed_per_1000, summary.precision) == pytest.approx(
        (58.5, 1, 9 / 58.5)
    )
    result = evaluate_detector(OneClassKNN(), *make_labeled_rows(), repeats=1)
    trial = result.trials[0]
    assert result.screening(0.5).precision == pytest.approx(np.mean(~trial.is_normal[~trial.accepted]))


def test_progress_counts_the_fits():
    calls = []
    evaluate_detector(
        OneClassKNN(), *make_labeled_rows(), repeats=3, progress=lambda *counts: calls.append(counts)
    )
    assert calls == [(1, 3), (2, 3), (3, 3)]


class ZeroPredictor(BaseEstimator):
    def fit(self, X):
        return self

    def predict(self, X):
        return np.zeros(len(X))

    decision_function = predict


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.arange(240) % 2}, "normal="),
        ({"normal": "good"}, "No row has the normal label 'good'"),
        ({"y": [1, -1]}, "each of the 240 rows"),
        ({"order": [None, *range(239)]}, "order is missing in row 0"),
        ({"train_first": 200}, "200 normal rows are too few"),
        ({"train_size": 1.5}, "train_size"),
        ({"known_anomalies": 0.5}, "takes no anomalies"),
        ({"X": np.where(np.arange(240)[:, None] == 77, np.nan, make_labeled_rows()[0])}, "Row 77, column 0"),
        ({"detector": OneClassSVM(kernel="precomputed")}, "precomputed"),
        ({"detector": ZeroPredictor()}, r"\+1 for normal"),
    ],
)
def test_invalid_input_raises(change, message):
    X, y = make_labeled_rows()
    with pytest.raises(ValueError, match=message):
        evaluate_detector(**{"detector": OneClassKNN(), "X": X, "y": y} | change)
