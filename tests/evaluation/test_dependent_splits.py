"""Evaluations estimate the error on new rows, even if the input rows are dependent."""

import numpy as np
import pytest
from scipy.signal import lfilter
from sklearn.base import BaseEstimator
from sklearn.neighbors import KNeighborsClassifier, LocalOutlierFactor

from inlier import SVDD, OneClassKNN
from inlier._data.samples import prepare_samples
from inlier.evaluation import evaluate_classifier, evaluate_detector, evaluate_subjects
from inlier.tuning import GridSearch


def make_ar1_log(n_samples, seed):
    return lfilter([1], [1, -0.9], np.random.default_rng(seed).normal(size=(n_samples + 50, 10)), axis=0)[50:]


def make_visits(n_patients, seed):
    """Return four shuffled near-duplicates per patient, and the patient of each row."""
    rng = np.random.default_rng(seed)
    patient_ids = rng.permutation(4 * n_patients) // 4
    return rng.normal(size=(n_patients, 10))[patient_ids] + rng.normal(
        scale=0.02, size=(len(patient_ids), 10)
    ), patient_ids


@pytest.mark.parametrize(
    "draw", [lambda seed: make_ar1_log(800, seed), lambda seed: make_visits(200, seed)[0]]
)
def test_evaluation_reveals_miscalibration_under_dependence(draw):
    naive = LocalOutlierFactor(3, contamination=0.05, novelty=True)
    result = evaluate_detector(naive, draw(0), repeats=5)
    future_frr = np.mean(naive.fit(draw(0)).predict(np.vstack([draw(1), draw(2)])) == -1)
    assert future_frr > 0.2
    assert result.rates.frr.mean == pytest.approx(future_frr, abs=0.08)
    assert "held out" in result.protocol


def test_a_log_is_tested_in_blocks_away_from_the_training_rows():
    result = evaluate_detector(OneClassKNN(), make_ar1_log(600, 0), repeats=5)
    assert sorted(np.concatenate([trial.rows for trial in result.trials])) == list(range(600))
    assert all(np.abs(trial.train[:, None] - trial.rows).min() > 5 for trial in result.trials)
    assert "contiguous blocks" in result.protocol and "random" not in result.protocol


def test_independent_rows_are_split_randomly_without_notes():
    result = evaluate_detector(OneClassKNN(), np.random.default_rng(0).normal(size=(300, 4)), repeats=2)
    assert result.protocol == (
        "Learned from a random 80% of the normal rows; tested on the other normal rows; 2 rounds."
    )


def test_dependence_is_detected_per_subject():
    X = np.vstack([make_ar1_log(300, 0), np.random.default_rng(1).normal(size=(300, 10))])
    assert "For 1 of 2 subjects" in evaluate_subjects(OneClassKNN(), X, np.arange(600) // 300).protocol


def test_near_duplicates_do_not_leak_labels():
    X, patient_ids = make_visits(200, 0)
    result = evaluate_classifier(KNeighborsClassifier(1), X, patient_ids % 2)
    assert result.accuracy.mean == pytest.approx(0.5, abs=0.1) and np.sum(result.confusion) == 800
    assert "200 sets of near-copies" in result.protocol


def test_grid_search_keeps_near_duplicates_in_one_fold():
    X, patient_ids = make_visits(100, 0)
    folds = list(GridSearch()._generate_folds(prepare_samples(X), None, None))
    assert len(folds) == 5
    for fold in folds:
        assert not set(patient_ids[fold.training_samples.first_indices]) & set(
            patient_ids[np.isin(X[:, 0], fold.normal_rows[:, 0])]
        )


class GroupSpy(BaseEstimator):
    def fit(self, X, y=None, groups=None):
        np.testing.assert_array_equal(groups, X[:, 0])
        return self

    def predict(self, X):
        return np.ones(len(X), int)

    score_samples = predict


def test_groups_are_passed_to_fit():
    groups = np.arange(100) % 20
    X = np.column_stack([groups, np.random.default_rng(0).normal(scale=20, size=(100, 3))])
    assert "20 groups" in evaluate_detector(GroupSpy(), X, groups=groups).protocol
    assert "20 groups" in evaluate_classifier(GroupSpy(), X, groups % 2, groups=groups).protocol


def test_concurrent_groups_allow_chronological_split():
    X = np.random.default_rng(0).normal(size=(120, 3))
    (trial,) = evaluate_detector(OneClassKNN(), X, groups=np.arange(120) % 12, train_first=60).trials
    assert list(trial.rows) == list(range(60, 120))


def test_known_anomalies_change_neither_the_splits_nor_the_tested_anomalies():
    X, patient_ids = make_visits(80, 0)
    y = np.where(patient_ids < 20, -1, 1)
    results = [evaluate_detector(SVDD(), X, y, repeats=5, known_anomalies=n) for n in (0, 1, 10, "all")]
    for none, one, ten, all_known in zip(*(result.trials for result in results), strict=True):
        assert [len(trial.known_anomalies) for trial in (none, one, ten, all_known)] == [0, 1, 10, 64]
        assert set(one.known_anomalies) < set(ten.known_anomalies) < set(all_known.known_anomalies)
        assert list(none.train) == list(all_known.train) and list(one.rows) == list(all_known.rows)
        assert not set(patient_ids[all_known.known_anomalies]) & set(patient_ids[all_known.rows])
    tested = np.concatenate([trial.rows[~trial.is_normal] for trial in results[-1].trials])
    assert sorted(tested) == list(np.flatnonzero(y == -1))


@pytest.mark.parametrize(
    ("anomalies", "known"), [([5, 20, 70, 90], [5, 20]), ([80, 90], []), ([1, 2, 3, 4], [1, 2]), ([3], [])]
)
def test_chronological_split_fits_no_later_anomaly(anomalies, known):
    X = np.random.default_rng(0).normal(size=(100, 3))
    y = np.where(np.isin(range(100), anomalies), -1, 1)
    (trial,) = evaluate_detector(SVDD(), X, y, train_first=50, known_anomalies="all").trials
    assert list(trial.known_anomalies) == known
    assert list(trial.rows[~trial.is_normal]) == anomalies[len(known) :]


def test_single_anomaly_is_tested_and_not_fitted():
    X = np.random.default_rng(0).normal(size=(50, 3))
    for trial in evaluate_detector(SVDD(), X, [1] * 49 + [-1], known_anomalies="all", repeats=3).trials:
        assert not len(trial.known_anomalies) and 49 in trial.rows
