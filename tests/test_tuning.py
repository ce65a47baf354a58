import sys

import joblib
import numpy as np
import pandas as pd
import pytest
import rejection_rates
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import FitFailedWarning, NotFittedError
from sklearn.metrics import roc_auc_score
from sklearn.utils.estimator_checks import parametrize_with_checks

import inlier
from inlier._core.compute import SearchIndex
from inlier._data.samples import COLD_START, WarmStartCache, prepare_samples
from inlier.calibration.held_out import scale_samples
from inlier.detectors import enocsvm
from inlier.detectors.fitting import fit_detector_scaler, fit_fold_scorer
from inlier.methods import with_role
from inlier.tuning import GridSearch, default_grid


def make_ring(n_samples, seed):
    rng = np.random.default_rng(seed)
    angles = rng.uniform(0, 2 * np.pi, n_samples)
    return np.column_stack([np.cos(angles), np.sin(angles)]) + rng.normal(scale=0.03, size=(n_samples, 2))


NORMAL = make_ring(150, 0)
CENTER_ROWS = np.random.default_rng(1).uniform(-0.6, 0.6, (60, 2))
UNIFORM_ROWS = np.random.default_rng(2).uniform(-1.3, 1.3, (80, 2))


@pytest.mark.parametrize(
    ("detector", "grid"),
    [
        (inlier.OneClassSVM(), {"gamma": [3.0, 10.0], "nu": [0.5, 0.1, 0.3], "scale": [None, "standard"]}),
        (inlier.SVDD(kernel="poly", coef0=1.0), {"C": [0.02, 0.05], "degree": [2, 3]}),
        (
            inlier.EnhancedOneClassSVM(),
            {"gamma": [3.0, 10.0], "structure": [0, 10, 300], "n_clusters": [1, 3]},
        ),
        (inlier.ClusterSVDD(gamma=5.0), {"centers": ["global", "local"], "nu": [0.1, 0.4]}),
        (inlier.OneClassMPM(), {"gamma": [1.0, 10.0], "ridge": [0.1, 1e-3]}),
        (inlier.OneClassKNN(), {"n_neighbors": [1, 30, 9], "metric": ["euclidean", "manhattan"]}),
        (inlier.OneClassLLR(), {"n_neighbors": [3, 30], "ridge": [0.01, 1.0]}),
        (inlier.MixtureDensity(), {"n_components": [1, 4]}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_warm_started_scores_match_cold_fits(detector, grid):
    search = GridSearch(detector, grid, cv=2).fit(NORMAL, anomalies=UNIFORM_ROWS)
    folds = list(search._generate_folds(prepare_samples(NORMAL), UNIFORM_ROWS, None))

    def score_cold_fit(point, fold):
        rows = np.vstack([fold.normal_rows, UNIFORM_ROWS])
        candidate = clone(detector).set_params(**point)
        scaler = fit_detector_scaler(candidate, fold.training_samples)
        scorer = fit_fold_scorer(candidate, scale_samples(fold.training_samples, scaler), COLD_START)
        scores = scorer.score(rows if scaler is None else scaler.transform(rows))
        return roc_auc_score(np.arange(len(scores)) < len(fold.normal_rows), scores)

    expected = [
        np.mean([score_cold_fit(point, fold) for fold in folds]) for point in search.cv_results_["params"]
    ]
    assert_allclose(search.cv_results_["mean_test_score"], expected, atol=3e-3)
    fresh = clone(detector).set_params(**search.best_params_).fit(NORMAL)
    assert_array_equal(search.decision_function(UNIFORM_ROWS), fresh.decision_function(UNIFORM_ROWS))


def record_calls(monkeypatch, module, name):
    calls = []
    original = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))
    return calls


def test_clusters_factors_and_searches_are_computed_once_per_fold(monkeypatch):
    clusterings = record_calls(monkeypatch, enocsvm, "find_clusters")
    bases = record_calls(monkeypatch, enocsvm, "fit_nystrom_basis")
    grid = {"gamma": [1.0, 3.0], "structure": [1, 10], "nu": [0.1, 0.2]}
    GridSearch(inlier.EnhancedOneClassSVM(reject_rate=None), grid, cv=3, n_jobs=1).fit(NORMAL)
    assert (len(clusterings), len(bases)) == (3 + 1, 3 * 2 + 1)
    searches = record_calls(monkeypatch, SearchIndex, "find_neighbors")
    GridSearch(inlier.OneClassKNN(), cv=3, n_jobs=1).fit(NORMAL)
    assert len(searches) == 3 + 1


@pytest.mark.parametrize("scoring", ["roc_auc", "balanced_loss", "g_mean"])
@pytest.mark.parametrize("anomalies", [CENTER_ROWS, None], ids=["labeled", "synthetic"])
def test_selected_gamma_rejects_center_of_ring(scoring, anomalies):
    search = GridSearch(inlier.OneClassSVM(), {"gamma": [0.01, 0.1, 10.0]}, scoring=scoring)
    assert search.fit(NORMAL, anomalies=anomalies).best_params_ == {"gamma": 10.0}
    assert np.mean(search.predict(CENTER_ROWS) == -1) > 0.9


def test_consistency_selects_narrowest_kernel_within_nu():
    rows, new = np.split(rejection_rates.draw_rows("gaussian", 2300, 4, 0), [300])
    grid = {"gamma": [3.0, 0.01, 0.03, 1.0]}
    search = GridSearch(inlier.OneClassSVM(reject_rate=None), grid, scoring="consistency").fit(rows)
    assert search.best_params_ == {"gamma": 0.03}
    assert np.mean(search.predict(new) == -1) < 0.15


@pytest.mark.parametrize("method", with_role("detector").values(), ids=lambda method: method.name)
def test_every_detector_is_tuned_with_no_arguments_and_saved(method, tmp_path):
    frame = pd.DataFrame(NORMAL[:25], columns=["a", "b"])
    search = GridSearch(method.make(), cv=2).fit(frame)
    assert search.best_params_.keys() == default_grid(method.make(), frame).keys()
    inlier.save(search, tmp_path / "model")
    assert_array_equal(inlier.load(tmp_path / "model").p_values(frame), search.p_values(frame))


def test_scores_are_invariant_to_label_format_and_row_order():
    search = GridSearch(inlier.OneClassKNN())
    expected = clone(search).fit(NORMAL, anomalies=UNIFORM_ROWS).cv_results_["mean_test_score"]
    search.fit(np.vstack([NORMAL, UNIFORM_ROWS])[::-1], np.repeat([-1, 1], [80, 150]))
    assert_allclose(search.cv_results_["mean_test_score"], expected)


def test_duplicates_and_groups_stay_in_one_fold():
    groups = np.arange(150) // 10
    rows = prepare_samples(np.tile(np.column_stack([groups, NORMAL]), (2, 1)))
    folds = list(GridSearch()._generate_folds(rows, None, np.tile(groups, 2)))
    assert sum(len(fold.normal_rows) for fold in folds) == 150
    assert not any(set(fold.training_samples.values[:, 0]) & set(fold.normal_rows[:, 0]) for fold in folds)


def test_failed_points_are_skipped_with_warning():
    with pytest.warns(FitFailedWarning, match="1 of the grid's 2 points.*C >="):
        assert GridSearch(inlier.SVDD(), {"C": [1e-4, 0.1]}).fit(NORMAL).best_params_ == {"C": 0.1}
    with pytest.raises(ValueError, match=r"No point.*C >="):
        GridSearch(inlier.SVDD(), {"C": [1e-4, 1e-5]}).fit(NORMAL)


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="Invalid parameter 'width'"):
        GridSearch(inlier.SVDD(), {"width": [1]}).fit(NORMAL)
    with pytest.raises(ValueError, match=r"\+1 for the normal rows"):
        GridSearch(inlier.SVDD()).fit(NORMAL, -np.ones(150))
    with pytest.warns(UserWarning, match="every row is learned as normal"):
        GridSearch(inlier.SVDD(), {}).fit(NORMAL, np.arange(150) % 2)
    with pytest.raises(ValueError, match="No fold"):
        GridSearch(inlier.SVDD()).fit(NORMAL[:2])
    with pytest.raises(NotFittedError):
        GridSearch(inlier.SVDD()).predict(NORMAL)


def test_threads_and_dask_match_serial_result(tmp_path):
    def compute_scores(**options):
        return GridSearch(inlier.OneClassSVM(), **options).fit(NORMAL).cv_results_["mean_test_score"]

    serial_scores = compute_scores(n_jobs=1)
    with joblib.parallel_config(backend="threading"):
        assert_array_equal(compute_scores(n_jobs=3), serial_scores)
    local = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, local_directory=tmp_path, **local) as cluster,
        Client(cluster) as client,
        joblib.parallel_config(backend="dask"),
    ):
        assert_array_equal(compute_scores(), serial_scores)
        assert any(client.run(lambda: "inlier.tuning.candidates" in sys.modules).values())


def test_a_search_with_no_arguments_tunes_a_one_class_svm():
    search = GridSearch().fit(NORMAL * [1, 1000])
    assert isinstance(search.best_estimator_, inlier.OneClassSVM)
    assert np.mean(search.predict(CENTER_ROWS * [1, 1000]) == -1) > 0.9


@pytest.mark.filterwarnings("ignore:y is not")
@parametrize_with_checks([GridSearch(grid={"nu": [0.1, 0.3]}, cv=2, n_jobs=1)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_a_warm_start_recomputes_only_for_other_arguments():
    calls = []
    warm = WarmStartCache()

    def count_call(rows, size):
        calls.append(size)
        return len(calls)

    arguments = (NORMAL, 1000), (NORMAL, int("1000")), (NORMAL, 1000.0), (NORMAL.copy(), 1000.0)
    assert [warm.get_or_compute(count_call, *item) for item in arguments] == [1, 1, 2, 3]
    assert [COLD_START.get_or_compute(count_call, NORMAL, 1) for _ in range(2)] == [4, 5]

    def increment_start(start):
        return (start or 0) + 1

    assert [item.resume_solver(increment_start) for item in (warm, warm, COLD_START, COLD_START)] == [
        1,
        2,
        1,
        1,
    ]


def test_auto_detector_is_refitted_with_anomalies():
    search = GridSearch(inlier.AutoDetector(), {"reject_rate": [0.05, 0.1]}, cv=2).fit(
        NORMAL, anomalies=CENTER_ROWS
    )
    expected = inlier.AutoDetector(**search.best_params_).fit(NORMAL, anomalies=CENTER_ROWS)
    assert_array_equal(search.decision_function(UNIFORM_ROWS), expected.decision_function(UNIFORM_ROWS))
