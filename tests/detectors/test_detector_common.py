"""Properties that every detector in the method registry must satisfy."""

import pickle
import weakref

import numpy as np
import pandas as pd
import pytest
import rejection_rates
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.model_selection import KFold
from sklearn.utils.estimator_checks import parametrize_with_checks

import inlier
from inlier.methods import with_role

METHODS = list(with_role("detector").values())
SOLVER_NOISE = 2e-5
ROWS = np.random.default_rng(0).normal(size=(200, 2))
QUERIES = np.random.default_rng(1).normal(scale=1.5, size=(101, 2))


def parametrize_methods(predicate=lambda method: True):
    return pytest.mark.parametrize("method", list(filter(predicate, METHODS)), ids=lambda method: method.name)


def assert_same_model(one, other, queries=QUERIES, shifted=None):
    scores = one.score_samples(queries)
    tolerance = {"rtol": 10 * SOLVER_NOISE, "atol": SOLVER_NOISE * np.abs(scores).max()}
    assert_allclose(other.score_samples(queries if shifted is None else shifted), scores, **tolerance)
    assert_allclose(other.offset_, one.offset_, **tolerance)
    assert_array_equal(other.predict(queries if shifted is None else shifted), one.predict(queries))


@parametrize_with_checks([method.make() for method in METHODS])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@parametrize_methods()
def test_threshold_attains_reject_rate_and_check_detects_inflated_rate(method):
    def fit_models(shape, n_samples, n_features, seeds, **settings):
        return list(
            rejection_rates.generate_fits(
                lambda: method.make(**settings), shape, n_samples, n_features, seeds, 1000
            )
        )

    configurations = [
        (30, fit_models("gaussian", 30, 10, 10)),
        (15, fit_models("heavy", 15, 50, 12, scale="standard")),
        (15, fit_models("clustered", 15, 2, 12)),
        (200, fit_models("clustered", 200, 5, 6, scale="standard")),
        (1200, fit_models("heavy", 1200, 3, 4)),
    ]

    def find_violations(factor):
        violations = []
        means = []
        weights = []
        for n_samples, fitted_models in configurations:
            ratios, errors = rejection_rates.compute_mean_and_error(
                [rejection_rates.compute_rate_ratios(*fit, factor=factor) for fit in fitted_models]
            )
            if not rejection_rates.is_rate_within_bounds(
                ratios, errors, rejection_rates.get_min_ratio(method.estimator, n_samples)
            ):
                violations.append((n_samples, ratios, errors))
            means.append(ratios.mean())
            weights.append(n_samples * len(fitted_models))
        # One configuration has a high variance; the pooled ratio has a standard error of about 0.05.
        pooled = np.average(means, weights=weights)
        return violations if 0.75 <= pooled <= 1.2 else [*violations, ("pooled", pooled)]

    assert find_violations(1) == []
    assert find_violations(1.5) != []


@parametrize_methods()
@pytest.mark.parametrize(("shape", "n_features"), [("gaussian", 10), ("heavy", 2), ("clustered", 50)])
def test_threshold_is_strictly_monotonic_on_fifteen_rows(method, shape, n_features):
    model = method.make().fit(rejection_rates.draw_rows(shape, 15, n_features, 3))
    copies = [model.with_reject_rate(step / 100) for step in range(1, 31)]
    assert (np.diff([copy.offset_ for copy in copies]) > 0).all()
    assert all(copy.predict(np.full((1, n_features), 1000.0))[0] == -1 for copy in copies)
    assert model.reject_rate == 0.05


@parametrize_methods()
def test_p_values_are_consistent_with_predictions(method):
    model = method.make(reject_rate=0.2).fit(ROWS)
    p_values = model.p_values(QUERIES)
    assert_array_equal(p_values < 0.2, model.predict(QUERIES) == -1)
    assert (np.diff(p_values[model.score_samples(QUERIES).argsort()]) >= 0).all()
    assert 0 <= p_values.min() < p_values.max() <= 1
    assert np.mean(model.training_scores_ < model.offset_) == pytest.approx(0.2, abs=0.01)
    assert model.with_reject_rate(0.1).offset_ == method.make(reject_rate=0.1).fit(ROWS).offset_


@parametrize_methods()
def test_single_distinct_row_is_only_normal_row(method):
    model = method.make().fit(np.tile([1.0, 2.0], (10, 1)))
    assert model.predict([[1, 2], [1, 2.000001], [9, 9]]).tolist() == [1, -1, -1]
    assert model.p_values([[1, 2]]) == 1


@parametrize_methods()
def test_two_rows_are_both_normal(method):
    rows = [[1, 1, 1], [0, 0, 0]]
    model = method.make().fit(rows)
    assert model.predict([*rows, [1e6, -1e6, 1e6]]).tolist() == [1, 1, -1]
    if method.own_boundary and method.name != "mpm":  # its bound needs more rows to be feasible
        assert model.with_reject_rate(None).predict(rows).tolist() == [1, 1]


@parametrize_methods()
def test_model_is_invariant_to_duplication_order_weight_scale_and_shift(method):
    model = method.make().fit(ROWS)
    assert_same_model(model, method.make().fit(np.tile(ROWS, (5, 1))))
    assert_same_model(model, method.make().fit(ROWS[::-1], sample_weight=np.full(200, 1e-3)))
    assert_same_model(model, method.make().fit(np.add(ROWS, [1e4, 0])), shifted=np.add(QUERIES, [1e4, 0]))


@parametrize_methods()
def test_model_is_invariant_to_column_order(method):
    rows, new = np.split(rejection_rates.draw_rows("clustered", 600, 5, 0), [100])
    rows = np.vstack([rows, rows[:20]])
    order = [3, 0, 4, 2, 1]
    assert_same_model(method.make().fit(rows), method.make().fit(rows[:, order]), new, new[:, order])


@parametrize_methods()
def test_dependent_rows_are_detected(method):
    rng = np.random.default_rng(0)
    new = rng.normal(size=(1000, 8))
    for rows in (
        rejection_rates.draw_autoregressive(rng, 300, 8, 0.9),
        rng.permutation(rejection_rates.draw_bursts(rng, 200, 8, 4, 0.05)),
    ):
        model = method.make().fit(rows)
        assert model.dependence_
        assert np.mean(model.predict(new) == -1) < 0.13


@parametrize_methods()
def test_zero_weight_row_is_excluded(method):
    rows = np.array([[1000.0], [0], [1], [2], [3.5]])
    model = method.make().fit(rows, sample_weight=[0, 1, 1, 1, 1])
    without = method.make().fit(rows[1:])
    assert_same_model(without, model, np.linspace(-5, 8, 20)[:, None])
    assert_allclose(model.training_scores_[1:], without.training_scores_)
    if hasattr(model, "support_"):
        assert_array_equal(model.support_, without.support_ + 1)


@parametrize_methods()
def test_scores_are_independent_of_batch_and_thread_count(method):
    rows = rejection_rates.draw_rows("clustered", 1100, 6, 0)
    model = method.make().fit(rows[:1050])
    scores = model.score_samples(rows)
    assert_allclose(
        [model.score_samples(row[None])[0] for row in rows[-9:]], scores[-9:], rtol=1e-9, atol=1e-12
    )
    assert_allclose(method.make(n_jobs=3).fit(rows[:1050]).score_samples(rows), scores, rtol=1e-9, atol=1e-12)
    assert set(model.predict(np.full((200, 6), 99.0))) == {model.predict(np.full((1, 6), 99.0))[0]} == {-1}


@parametrize_methods()
def test_far_row_scores_below_near_row_with_duplicates(method):
    model = method.make().fit(np.vstack([np.zeros((300, 2)), ROWS[:40]]))
    near, far = model.score_samples([[0.01, 0.0], [8.0, 8.0]])
    assert far < near


@parametrize_methods(lambda method: method.ranks_far_rows)
def test_far_rows_are_ranked(method):
    assert (
        np.diff(method.make().fit(ROWS).score_samples([[20, 0], [1000, 0], [1e9, 0], [1e9 + 10, 0]])) < 0
    ).all()


@parametrize_methods()
@pytest.mark.parametrize("far", [1e3, 1e9])
def test_far_training_rows_give_finite_scores(method, far):
    model = method.make().fit(np.vstack([ROWS, far * QUERIES[:5]]))
    assert np.isfinite(model.score_samples(QUERIES)).all()
    assert np.mean(model.predict(np.random.default_rng(2).normal(size=(500, 2))) == -1) < 0.15


@parametrize_methods()
def test_constant_and_collinear_columns_affect_scores(method):
    model = method.make().fit(np.column_stack([ROWS, ROWS.sum(axis=1), np.ones(200)]))
    assert model.predict([[0, 0, 0, 50], [30, 30, -60, 1]]).tolist() == [-1, -1]


@parametrize_methods()
def test_swapped_columns_raise(method):
    frame = pd.DataFrame(ROWS, columns=["a", "b"])
    with pytest.raises(ValueError, match=r"order|names"):
        method.make().fit(frame).predict(frame[["b", "a"]])


@parametrize_methods(lambda method: not method.missing_values)
def test_missing_value_error_names_row_and_column(method):
    model = method.make().fit(pd.DataFrame(ROWS, columns=["a", "b"]))
    with pytest.raises(ValueError, match="Row 1, column 'b' is missing"):
        model.predict(pd.DataFrame({"a": [0.0, 0.0], "b": [0.0, np.nan]}))


@parametrize_methods()
@pytest.mark.parametrize("size", [1e-300, 1e-90, 1e90, 1e300, np.inf])
def test_extreme_values_are_scored_or_raise(method, size):
    if not 1e-100 < size < 1e100:
        with pytest.raises(ValueError, match=r"too small|finite"):
            method.make().fit(ROWS[:50] * size)
        return
    model = method.make().fit(ROWS[:50] * size)
    assert np.mean(model.predict(ROWS[50:] * size) == 1) > 0.7
    assert model.predict([[500 * size, 0], [1e99, -1e99]]).tolist() == [-1, -1]
    assert not np.isnan(model.p_values([[1e99, -1e99]])).any()


@parametrize_methods()
def test_model_is_independent_of_input_type(method):
    rows = ROWS[:60].astype(np.float32)
    model = method.make().fit(rows.astype(np.float64))
    for X in rows, sparse.csr_matrix(rows), rows.tolist():
        assert_same_model(model, method.make().fit(X))


@parametrize_methods()
def test_model_copies_input_and_survives_failed_refit(method):
    rows = ROWS[:60].copy()
    model = method.make().fit(rows)
    expected = method.make().fit(ROWS[:60]).score_samples(QUERIES)
    rows[:] = 0
    with pytest.raises(ValueError, match="sample_weight"):
        model.fit(np.ones((5, 7)), sample_weight=[1, 2])
    assert_array_equal(model.score_samples(QUERIES), expected)


@parametrize_methods()
def test_groups_are_held_out_together(method):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(30), 5)
    rows = rng.normal(size=(30, 8))[groups] + rng.normal(scale=0.01, size=(150, 8))
    new = rng.normal(size=(1000, 8))
    assert np.mean(method.make().fit(rows, groups=groups).predict(new) == -1) < 0.25
    assert np.mean(method.make(cv=KFold(10)).fit(rows).predict(new) == -1) < 0.25


@parametrize_methods()
def test_explain_identifies_perturbed_features(method):
    rng = np.random.default_rng(0)
    model = method.make().fit(rng.normal(size=(300, 8)))
    rows = rng.normal(size=(60, 8))
    perturbed = rng.random((60, 8)).argsort(axis=1)[:, :2]
    np.put_along_axis(rows, perturbed, rng.choice([-12.0, 12.0], (60, 2)), axis=1)
    identified = (-model.explain(rows)).argsort(axis=1)[:, :2]
    assert np.mean((np.sort(identified) == np.sort(perturbed)).all(axis=1)) >= 0.95


@parametrize_methods()
def test_with_accept_rate_attains_accept_rate(method):
    impostors = np.random.default_rng(2).normal(loc=1.5, size=(4000, 2))
    model = method.make().fit(ROWS).with_accept_rate(0.2, impostors[:2000])
    assert np.mean(model.predict(impostors[2000:]) == 1) == pytest.approx(0.2, abs=0.04)
    assert np.mean(model.training_scores_ < model.offset_) == pytest.approx(model.reject_rate, abs=0.02)


@parametrize_methods()
@pytest.mark.parametrize("scale", [None, "robust"])
def test_saved_and_pickled_models_give_identical_scores(method, scale, tmp_path):
    settings = {} if scale is None else {"scale": scale}
    model = method.make(**settings).fit(pd.DataFrame(ROWS[:60], columns=["a", "é"]))
    queries = pd.DataFrame(QUERIES, columns=["a", "é"])
    inlier.save(model, tmp_path / "model")
    for copy in inlier.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert copy.get_params() == model.get_params()
        for member in "decision_function", "p_values", "explain":
            assert_array_equal(getattr(copy, member)(queries), getattr(model, member)(queries))
        assert vars(copy).keys() == vars(model).keys()  # after scoring, which builds the caches


@parametrize_methods(lambda method: method.updates)
def test_partial_fit_equals_fit(method):
    updated = method.make().fit(ROWS[:15]).partial_fit(ROWS[15:60])
    fresh = method.make().fit(ROWS[:60])
    assert_array_equal(updated.decision_function(QUERIES), fresh.decision_function(QUERIES))
    assert_array_equal(updated.training_scores_, fresh.training_scores_)
    assert_array_equal(updated.nearest_rows(ROWS[40:60], 1)[1].ravel(), np.arange(40, 60))


@parametrize_methods(lambda method: method.own_boundary)
def test_refit_frees_previous_scorer_without_garbage_collection(method):
    model = method.make(reject_rate=None).fit(ROWS)
    first_fit = weakref.ref(model.scorer_)
    model.fit(ROWS)
    assert first_fit() is None


@parametrize_methods()
def test_frequent_duplicate_does_not_determine_threshold(method):
    model = method.make().fit(np.vstack([ROWS, np.tile([12.0, 12.0], (90, 1))]))
    assert model.predict([[12, 12], [7, -7]]).tolist() == [1, -1]
