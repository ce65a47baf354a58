"""The default threshold bounds false accepts, and fabricated rows score no better than impostors."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from synthetic_subjects import compute_accept_rate, flatten_subjects, make_subjects

import inlier
from inlier import OneClassKNN, PerSubject
from inlier.cli import main
from inlier.subjects import SubjectStore
from inlier.subjects.cohort_transform import fit_cohort_transform
from inlier.subjects.residuals import compute_log_residuals

RELEASED_STORES = Path(__file__).parents[1] / "fixtures/format-2/stores"


def make_typists(subject_count, row_count, n_features=24):
    """Key timings: a shared profile, scaled by each subject's speed, habits and noise."""
    rng = np.random.default_rng(0)
    profile = rng.uniform(0.08, 0.4, n_features)
    speeds = 0.3 * rng.normal(size=(subject_count, 1, 1))
    habits = 0.15 * rng.normal(size=(subject_count, 1, n_features))
    return profile * np.exp(speeds + habits + 0.25 * rng.normal(size=(subject_count, row_count, n_features)))


def get_thresholds(model):
    return np.array([detector.offset_ for detector in model.detectors_.values()])


@pytest.fixture(scope="module")
def typists():
    return make_typists(120, 12)


@pytest.fixture(scope="module")
def model(typists):
    return PerSubject().fit(*flatten_subjects(typists[:20, :4]))


def test_default_threshold_is_stricter_of_both_rates(typists, model):
    reject_model = model.with_reject_rate(0.05)
    expected = np.maximum(get_thresholds(reject_model), get_thresholds(model.with_accept_rate(0.05)))
    assert_array_equal(get_thresholds(model), expected)
    assert model.can_authenticate_ is True
    assert compute_accept_rate(model, typists[20:, 0]) < 0.06
    assert compute_accept_rate(reject_model, typists[20:, 0]) > 0.15
    stated_rate = np.mean([enrolment.reject_rate for enrolment in model.enrolments_.values()])
    assert np.mean(model.predict(*flatten_subjects(typists[:20, 4:])) == -1) == pytest.approx(
        stated_rate, abs=0.12
    )


def test_per_subject_detectors_bound_false_accepts_unless_rate_is_given():
    X, subjects = flatten_subjects(make_subjects(13, 15, n_features=6, separation=1.5))
    model = PerSubject(OneClassKNN(scale="standard")).fit(X[:180], subjects[:180])
    reject_model = model.with_reject_rate(0.05)
    expected = np.maximum(get_thresholds(reject_model), get_thresholds(model.with_accept_rate(0.05)))
    assert_allclose(get_thresholds(model), expected)
    model.partial_fit(X[180:], 12)
    assert model.check(X[:180], 12).accepted.mean() <= 0.05
    assert max(enrolment.far for enrolment in model.enrolments_.values()) <= 0.05
    assert max(enrolment.far for enrolment in reject_model.enrolments_.values()) > 0.2
    explicit_model = PerSubject(OneClassKNN(reject_rate=0.02)).fit(X, subjects)
    assert {enrolment.reject_rate for enrolment in explicit_model.enrolments_.values()} == {0.02}
    assert explicit_model.can_authenticate_ is None


@pytest.mark.parametrize(("detector", "row_count"), [(None, 4), (OneClassKNN(), 15)])
def test_indistinguishable_subjects_keep_reject_rate_and_warn(detector, row_count):
    X, subjects = flatten_subjects(make_subjects(12, row_count, n_features=6, separation=0))
    with pytest.warns(UserWarning, match="cannot authenticate"):
        model = PerSubject(detector).fit(X, subjects)
    with warnings.catch_warnings(action="error"):
        reject_model = PerSubject(detector, reject_rate=0.05).fit(X, subjects)
    assert model.can_authenticate_ is False
    assert_array_equal(get_thresholds(model), get_thresholds(reject_model))


def test_fabricated_rows_are_accepted_less_often_than_impostors(typists, model, tmp_path):
    impostor_rows = flatten_subjects(typists[20:])[0]
    profiles = [
        np.ones(24),
        flatten_subjects(typists[:20, :4])[0].mean(axis=0),
        np.median(impostor_rows, axis=0),
    ]
    fabricated = np.vstack([np.outer([0, *np.geomspace(0.1, 4, 20)], profile) for profile in profiles])
    impostor_rate = compute_accept_rate(model, typists[20:, 0])
    inlier.save(model, tmp_path / "model.inlier")
    with SubjectStore.from_model(model, tmp_path / "model.db") as store:
        for estimator in model, inlier.load(tmp_path / "model.inlier"), store:
            accepted = [estimator.check(fabricated, subject).accepted for subject in range(20)]
            assert np.mean(accepted, axis=0).max() <= impostor_rate
            assert estimator.enrolments_ == model.enrolments_


def test_subject_whose_rows_are_constant_is_still_accepted(typists):
    model = (
        PerSubject(reject_rate=0.05)
        .fit(*flatten_subjects(typists[:8, :3]))
        .partial_fit(np.zeros((3, 24)), "idle")
    )
    assert model.check(np.zeros(24), "idle").accepted.all()


def test_log_residuals_match_least_squares_reference(typists):
    X = flatten_subjects(typists[:6, :4])[0].copy()
    X[:, 3] = 7.0
    normal_scores = fit_cohort_transform(np.split(X, 6)).normal_scores
    X[0, 5] = np.nan
    expected = []
    for values in X:
        is_used = np.isfinite(values) & (np.arange(24) != 3)
        knots = normal_scores.knots[:, is_used]
        weights = np.ptp(normal_scores.scores[:, is_used], axis=0) / np.ptp(knots, axis=0)
        target = values[is_used] * weights
        designs = [np.column_stack([weights, weights * profile]) for profile in knots]
        errors = [np.abs(target - design @ np.linalg.lstsq(design, target)[0]).sum() for design in designs]
        expected.append(np.log(min(errors) / np.abs(target).sum()))
    assert_allclose(compute_log_residuals(X, normal_scores), expected)
    X[:, 2:] = np.nan
    assert np.isnan(compute_log_residuals(X, normal_scores)).all()


def test_released_store_gets_default_threshold_on_relearn(tmp_path):
    with SubjectStore(shutil.copy(RELEASED_STORES / "cohort.db", tmp_path)) as store:
        assert store.can_authenticate_ is None
        assert store.relearn().can_authenticate_ is True
        assert max(enrolment.far for enrolment in store.enrolments_.values()) <= 0.05


@pytest.mark.parametrize(
    ("separation", "options", "expected", "unexpected"),
    [
        (1, [], "False accepts: at most 5", "cannot authenticate"),
        (0, [], "cannot authenticate", "False accepts"),
        (1, ["--method", "knn", "--reject-rate", "0.05"], "False rejections: 5", "False accepts"),
    ],
)
def test_fit_command_states_what_thresholds_bound(
    separation, options, expected, unexpected, tmp_path, capsys
):
    X, subjects = flatten_subjects(make_subjects(10, 6, separation=separation))
    pd.DataFrame(X).add_prefix("x").assign(user=subjects).to_csv(tmp_path / "rows.csv", index=False)
    main(["fit", str(tmp_path / "rows.csv"), "-o", str(tmp_path / "rows.db"), "--by", "user", *options])
    output = "".join(capsys.readouterr())
    assert output.count(expected) == 1
    assert unexpected not in output
