"""Cohort scoring: its reference implementation, its error rates, and incremental enrollment."""

import math
import pickle
import uuid

import numpy as np
import pandas as pd
import pytest
from synthetic_subjects import compute_accept_rate, flatten_subjects, make_embeddings, make_subjects

import inlier
from inlier import AutoDetector, PerSubject
from inlier.evaluation import evaluate_subjects
from inlier.metrics import roc_auc
from inlier.subjects import RelearnedWarning
from inlier.subjects.cohort_transform import fit_cohort_transform


@pytest.fixture(scope="module")
def people():
    return make_subjects(40, 12)


@pytest.fixture(scope="module")
def model(people):
    return PerSubject().fit(*flatten_subjects(people[:12, :5]))


def copy_model(model):
    return pickle.loads(pickle.dumps(model))


def test_transform_and_score_match_reference(people, model):
    cohort = model.registry_.cohort
    enrolled_rows = people[3, :5]
    claim = people[3, 7]
    transform = cohort.transform
    knots = transform.normal_scores.knots
    levels = transform.normal_scores.scores

    def compute_normal_scores(row):
        clipped = np.clip(row, knots[0], knots[-1])
        tails = np.arcsinh((row - clipped) * (levels[-1] - levels[0]) / (knots[-1] - knots[0]))
        return (
            np.array(list(map(np.interp, row, knots.T, levels.T, strict=True))) + 0.5 * tails
        ) * transform.scales

    scores = np.array([[compute_normal_scores(row) for row in rows] for rows in people[:12, :5]])
    covariance = 0.65 * np.mean([np.cov(rows.T) for rows in scores], axis=0) + 0.35 * np.corrcoef(
        np.vstack(scores).T
    )
    variances, axes = np.linalg.eigh(np.eye(12) + 4 * covariance)  # shrunk by 12 / (12 + 48)

    def transform_row(row):
        return compute_normal_scores(row) @ axes @ np.diag(variances**-0.5) @ axes.T * transform.weights

    points = np.array([transform_row(row) for row in enrolled_rows])
    scales = ((4 * points.var(axis=0, ddof=1) / transform.point_variances + 5) / 9) ** -0.5
    distances = [np.abs((transform_row(claim) - point) * scales).mean() + 0.1 for point in points]
    subject_distance = np.average(np.power(distances, -6), weights=np.exp(3 * np.arange(5) / 5)) ** (-1 / 6)
    population = np.random.default_rng(0).normal(transform.center, transform.variances**0.5, (20_000, 12))
    cohort_distance = (
        np.hypot(transform_row(claim) - transform.center, (2 / np.pi * transform.variances) ** 0.5).mean()
        + 0.1
    )
    assert 1 <= cohort_distance / (np.abs(population - transform_row(claim)).mean() + 0.1) <= 1.1
    np.testing.assert_allclose(transform.transform(enrolled_rows), points, atol=1e-10)
    assert cohort.weight > 0.9
    assert model.score_samples(claim, 3)[0] == pytest.approx(
        cohort.weight * np.log(cohort_distance) - np.log(subject_distance)
    )


@pytest.mark.parametrize("n_features", [20, 40])
def test_whitening_is_exact_for_wide_and_tall_data(n_features):
    transform = fit_cohort_transform(list(make_subjects(4, 3, n_features=n_features)))
    residuals = [
        transform.normal_scores.transform(rows) * transform.scales
        for rows in make_subjects(4, 3, n_features=n_features)
    ]
    covariance = (1 - 1.4 / n_features) * np.mean(
        [np.cov(rows.T) for rows in residuals], axis=0
    ) + 1.4 / n_features * np.corrcoef(np.vstack(residuals).T)
    whitening = np.eye(n_features) + transform.axes * transform.gains @ transform.axes.T
    np.testing.assert_allclose(
        whitening @ (np.eye(n_features) + 8 / n_features * covariance) @ whitening,
        np.eye(n_features),
        atol=1e-9,
    )


def test_cohort_auc_exceeds_per_subject_detectors(people, model):
    def compute_mean_auc(fitted):
        impostors = flatten_subjects(people[12:, :2])[0]
        y_true = np.repeat([1, -1], [7, 56])
        return np.mean(
            [
                roc_auc(y_true, fitted.score_samples(np.vstack([people[index, 5:], impostors]), index))
                for index in range(12)
            ]
        )

    per_detector_model = PerSubject(AutoDetector()).fit(*flatten_subjects(people[:12, :5]))
    assert 1 - compute_mean_auc(model) < 0.7 * (1 - compute_mean_auc(per_detector_model))


@pytest.mark.parametrize("rows", [3, 6])
def test_measured_error_rates_match_estimates(rows):
    measured = []
    stated = []
    for seed in range(5):
        population = make_subjects(90, rows + 10, seed=seed)
        model = PerSubject(reject_rate=0.1).fit(*flatten_subjects(population[:30, :rows]))
        test_data = flatten_subjects(population[:30, rows:])
        for variant in model, model.with_accept_rate(0.05):
            measured += [
                np.mean(variant.predict(*test_data) == -1),
                compute_accept_rate(variant, population[30:, 0]),
            ]
            stated += np.mean(
                [[enrolment.reject_rate, enrolment.far] for enrolment in variant.enrolments_.values()], axis=0
            ).tolist()
    measured, stated = (np.reshape(rates, (-1, 4)).mean(axis=0) for rates in (measured, stated))
    assert stated[[0, 3]] == pytest.approx([0.1, 0.05])
    assert (measured < 1.2 * stated).all()
    # Three-row enrollments are calibrated on two-row templates, which overestimates the reject rate.
    assert (measured > (0.5 if rows == 3 else 0.7) * stated).all()


@pytest.mark.parametrize(("rows", "n_features"), [(1, 128), (2, 128), (3, 1536)])
def test_defaults_separate_embeddings(rows, n_features):
    vectors = make_embeddings(40, 6, n_features)
    model = PerSubject().fit(*flatten_subjects(vectors[:20, :rows]))
    impostors = vectors[20:, 0]
    strict = model.with_accept_rate(0.001)
    assert np.mean(strict.predict(*flatten_subjects(vectors[:20, rows:])) == 1) >= 0.98  # one row in 80
    for variant in model, strict:
        assert compute_accept_rate(variant, impostors) <= 0.005
        assert (
            compute_accept_rate(
                variant, np.array([np.zeros(n_features), flatten_subjects(vectors)[0].mean(axis=0)])
            )
            == 0
        )
        assert np.mean(variant.predict(*flatten_subjects(vectors[:20, rows:])) == 1) >= 0.8


@pytest.mark.parametrize("n_subjects", [1, 2])
def test_five_row_enrollments_without_cohort_reject_impostors(n_subjects):
    vectors = make_embeddings(30, 15, 512)
    genuine_accept_rates = []
    false_accept_rates = []
    vectors *= np.random.default_rng(0).uniform(0.9, 1.1, (30, 15, 1))
    for people in np.split(vectors[:10], 10 // n_subjects):
        model = PerSubject().fit(*flatten_subjects(people[:, :5]))
        genuine_accept_rates.append(np.mean(model.predict(*flatten_subjects(people[:, 5:])) == 1))
        false_accept_rates.append(compute_accept_rate(model, vectors[10:, 0]))
        stated = model.enrolments_[0].reject_rate
        detector = model.detectors_[0]
        assert stated == pytest.approx(detector.p_values_of_scores([detector.offset_])[0])
        assert model.with_reject_rate(0.05).enrolments_[0].reject_rate == 0.05
    assert np.mean(genuine_accept_rates) >= 0.95 and max(false_accept_rates) == 0


@pytest.mark.parametrize(("n_subjects", "is_raised"), [(5, True), (7, False)])
def test_default_threshold_is_raised_with_few_scores(n_subjects, is_raised):
    people = make_subjects(n_subjects, 12, separation=3)
    model = PerSubject().fit(*flatten_subjects(people[:n_subjects, :3]))
    explicit_model = model.with_reject_rate(0.05)
    (X, subjects) = flatten_subjects(people[:n_subjects, 3:])
    assert (model.enrolments_[0].far < explicit_model.enrolments_[0].far) == is_raised
    assert (0.05 < model.enrolments_[0].reject_rate < 0.18) == is_raised
    np.testing.assert_array_equal(
        model.p_values(X, subjects) >= model.enrolments_[0].reject_rate, model.check(X, subjects).accepted
    )


def test_atypical_enrollment_rejects_impostors(tmp_path):
    vectors = make_embeddings(120, 6, 64)
    model = PerSubject(accept_rate=0.001).fit(*flatten_subjects(vectors[:12, :3]))
    impostors = vectors[20:, 0]
    atypical_enrollments = {
        "half blank": np.where(np.arange(64) < 32, np.nan, vectors[12, :3]),
        "nearly blank": np.where(np.arange(64) < 62, np.nan, vectors[13, :3]),
        "zeros": np.zeros((3, 64)),
        "three people": vectors[14:17, 0],
    }
    for name, rows in atypical_enrollments.items():
        assert model.partial_fit(rows, name).check(impostors, name).accepted.mean() <= 0.02, name
    inlier.save(model, tmp_path / "m")
    assert model.check(vectors[12, 3:], "half blank").accepted.all()
    assert not inlier.load(tmp_path / "m").enrolments_["nearly blank"].has_threshold
    lenient_model = model.with_reject_rate(0.05)
    assert (
        lenient_model.enrolments_["three people"].far
        > lenient_model.check(impostors, "three people").accepted.mean() / 2
    )


def test_global_outliers_are_rejected(people, model):
    X, subjects = flatten_subjects(people[:12, 5:])
    lenient_model = model.with_reject_rate(0.01)
    for outliers in X * 30, -X * 10, X + 1e90, *(X + 40 * X.std(axis=0) * cell for cell in np.eye(12)[::4]):
        assert not lenient_model.check(outliers, subjects).accepted.any()
    assert (lenient_model.explain(X + 40 * X.std(axis=0) * np.eye(12)[8], subjects).argmax(axis=1) == 8).all()


def test_indistinguishable_subjects_fall_back_to_detectors():
    X, subjects = flatten_subjects(make_subjects(8, 15, n_features=4, separation=0))
    model = PerSubject().fit(X, subjects)
    np.testing.assert_array_equal(
        model.p_values(X * 1.2, 5), AutoDetector().fit(X[subjects == 5]).p_values(X * 1.2)
    )


def test_indistinguishable_subjects_with_few_rows_get_zero_cohort_weight():
    pumps = make_subjects(30, 8, separation=0)
    model = PerSubject().fit(*flatten_subjects(pumps[:, :4]))
    (X, subjects) = flatten_subjects(pumps[:, 4:])
    assert model.registry_.cohort.weight == 0
    assert np.mean(model.predict(X, subjects) == 1) > 0.88
    assert np.mean(model.predict(X * np.exp(1.5 * (np.arange(12) < 3)), subjects) == -1) > 0.9


def test_one_multi_row_subject_does_not_distort_thresholds():
    vectors = make_embeddings(30, 6)
    X, subjects = flatten_subjects(vectors[:15, :1])
    model = PerSubject().fit(np.vstack([X, vectors[0, 1:5]]), [*subjects, 0, 0, 0, 0])
    assert model.check(vectors[:15, 5], range(15)).accepted.all()
    assert compute_accept_rate(model, vectors[15:, 0]) < 0.01


def test_distant_subjects_are_scored_on_within_subject_scale():
    rng = np.random.default_rng(0)
    machines = 1e4 * rng.normal(size=(12, 1, 2)) + rng.normal(size=(12, 40, 2))
    model = PerSubject().fit(*flatten_subjects(machines[:, :10]))
    (X, subjects) = flatten_subjects(machines[:, 10:])
    assert np.mean(model.predict(X, subjects) == -1) < 0.1
    assert np.mean(model.predict(X + np.array([6, 0]), subjects) == -1) > 0.9


def test_incremental_enrollment_keeps_reject_rate():
    vectors = make_embeddings(24, 8, 256)
    model = PerSubject().fit(*flatten_subjects(vectors[:12, :5])).partial_fit(vectors[12:, 0], range(12, 24))
    X, subjects = flatten_subjects(vectors[12:, 1:])
    assert np.mean(model.predict(X, subjects + 12) == -1) < 0.08
    assert not model.check(X, subjects).accepted.any()


def test_adding_rows_leaves_other_subjects_unchanged(people, model):
    X, subjects = (part[28:] for part in flatten_subjects(people[:12, 5:]))
    for start in model, model.with_accept_rate(0.01):
        changed = copy_model(start).partial_fit(people[20, :3], 20).partial_fit(people[0, 5:], 0)
        np.testing.assert_array_equal(
            changed.decision_function(X, subjects), start.decision_function(X, subjects)
        )
        assert {s: e.rows for s, e in changed.enrolments_.items() if e.rows != 5} == {0: 12, 20: 3}
        assert changed.check(people[20, :3], 20).accepted.all()


def test_cohort_is_refitted_on_request_or_when_subjects_triple(people, model):
    X, subjects = flatten_subjects(people[:36, :5])
    grown = copy_model(model).partial_fit(X[60:175], subjects[60:175])
    np.testing.assert_array_equal(
        grown.score_samples(X[:60], subjects[:60]), model.score_samples(X[:60], subjects[:60])
    )
    fresh = PerSubject().fit(X[:175], subjects[:175])
    np.testing.assert_array_equal(
        copy_model(grown).relearn().p_values(X * 1.1, subjects), fresh.p_values(X * 1.1, subjects)
    )
    with pytest.warns(RelearnedWarning, match="36 subjects"):
        grown.partial_fit(X[175:], subjects[175:])
    assert grown.enrolments_ == PerSubject().fit(X, subjects).enrolments_


def test_reject_rate_is_calibrated_once_most_subjects_have_repeats():
    vectors = make_embeddings(10, 3)
    model = PerSubject().fit(*flatten_subjects(vectors[:, :1]))
    assert (model.enrolments_[0].far, math.isnan(model.enrolments_[0].reject_rate)) == (0.001, True)
    with pytest.warns(RelearnedWarning):
        model.partial_fit(*flatten_subjects(vectors[:6, 1:]))
    assert model.enrolments_[9].reject_rate == 0.05


@pytest.mark.parametrize(("n_subjects", "rows"), [(1, 1), (2, 3), (3, 1)])
def test_undersized_enrollment_rejects_all_until_extended(people, n_subjects, rows):
    X, subjects = flatten_subjects(people[:n_subjects, :rows])
    model = PerSubject().fit(X, subjects)
    verdicts = model.check(X, subjects)
    assert not verdicts.accepted.any() and all("too small" in reason for reason in verdicts.reasons)
    assert len(model.weak_subjects_) == n_subjects and not model.enrolments_[0].has_threshold
    assert model.partial_fit(*flatten_subjects(people[:n_subjects, rows:])).check(X, subjects).accepted.all()


def test_near_duplicates_do_not_tighten_threshold(people, model):
    X, subjects = flatten_subjects(people[:12, :5])
    test_data = flatten_subjects(people[:12, 5:])
    for updated in model.with_reject_rate(0.05), PerSubject(reject_rate=0.05).partial_fit(X, subjects):
        updated.partial_fit(X * 1.001, subjects)
        assert np.mean(updated.predict(*test_data) == -1) < 0.15
    assert np.mean(updated.relearn().predict(*test_data) == -1) < 0.15


def test_groups_are_held_out_together():
    sessions = make_subjects(20, 12, separation=2)
    noise = np.exp(0.2 * np.random.default_rng(1).normal(size=(20, 48, 12)))
    rows = sessions.repeat(4, axis=1) * noise
    (X, subjects) = flatten_subjects(rows[:, :12])
    test_data = flatten_subjects(rows[:, 12::2])
    groups = np.tile(np.arange(3).repeat(4), 20)
    order = np.random.default_rng(0).permutation(len(X))
    rejected = [
        np.mean(
            PerSubject(reject_rate=0.05)
            .fit(X[order], subjects[order], groups=group_labels)
            .predict(*test_data)
            == -1
        )
        for group_labels in (None, groups[order])
    ]
    assert rejected[1] < 0.1 and rejected[0] > 0.2


def test_scores_are_invariant_to_column_order(people, model):
    X, subjects = flatten_subjects(people[:12, 5:])
    other = PerSubject().fit(*flatten_subjects(people[:12, :5, ::-1]))
    np.testing.assert_allclose(
        other.decision_function(X[:, ::-1], subjects), model.decision_function(X, subjects), atol=1e-6
    )


@pytest.mark.parametrize("detector", [None, AutoDetector()])
def test_missing_values_never_raise_a_score(people, detector):
    rng = np.random.default_rng(0)
    (X, subjects) = flatten_subjects(people[:8, :6].copy())
    X[rng.random(X.shape) < 0.03] = np.nan
    X[subjects < 4, 0] = np.nan
    X[1::6, 0] = 0.01
    model = PerSubject(detector).fit(X, subjects)
    impostors = flatten_subjects(people[20:, :4])[0]
    masked_rows = np.where(rng.random(impostors.shape) < rng.random((80, 1)) ** 3, np.nan, impostors)
    for subject in 0, 7:
        full = model.check(impostors, subject)
        partial = model.check(masked_rows, subject)
        is_incomplete = np.isnan(masked_rows[:, 0 if subject else 1 :]).any(axis=1)
        np.testing.assert_allclose(partial.scores, np.where(is_incomplete, -np.inf, full.scores))
        assert ["lacks values" in reason for reason in partial.reasons] == is_incomplete.tolist()
    assert np.mean([enrolment.reject_rate for enrolment in model.enrolments_.values()]) > 0.15


def test_rounded_constant_is_accepted(people):
    (X, subjects) = flatten_subjects(people[:10, :6])
    (test_data, _) = flatten_subjects(people[:10, 6:])
    model = PerSubject(reject_rate=0.05).fit(np.column_stack([X, np.full(len(X), np.pi)]), subjects)
    exact, rounded, changed = (
        model.check(np.column_stack([test_data, np.full(len(test_data), value)]), subjects).accepted
        for value in (np.pi, 3.14, 3.15)
    )
    assert exact.mean() > 0.8
    assert rounded.tolist() == exact.tolist()
    assert changed.mean() < 0.1


def test_new_category_or_changed_constant_is_rejected(people):
    X, subjects = flatten_subjects(people[:10, :6])
    frame = pd.DataFrame(X, columns=list("abcdefghijkl")).assign(
        device=np.where(subjects % 2, "Desk", "phone"), fault=0.0
    )
    model = PerSubject().fit(frame, subjects)
    assert model.check(frame.assign(device=frame["device"].str.upper()), subjects).accepted.all()
    test_data = frame.assign(**dict(zip("abcdefghijkl", flatten_subjects(people[:10, 6:])[0].T, strict=True)))
    for column, anomalous in (12, test_data.assign(device="tablet")), (13, test_data.assign(fault=1.0)):
        assert model.check(anomalous, subjects).accepted.mean() < 0.1
        assert (model.explain(anomalous, subjects).argmax(axis=1) == column).all()
    model.partial_fit(frame[:3].assign(device="tablet"), 0)
    assert model.check(frame[:12].assign(device="tablet"), subjects[:12]).accepted[:6].all()


def test_single_row_is_accepted_as_series_dict_list_or_array(people):
    X, subjects = flatten_subjects(people[:8, :4])
    frame = pd.DataFrame(X, columns=list("abcdefghijkl"))
    model = PerSubject().fit(frame, [f"u{index}" for index in subjects])
    row = frame.iloc[5]
    expected = model.check(frame[5:6], ["u1"]).scores
    for claim in row, row.to_dict(), dict(reversed(row.to_dict().items())), row.tolist(), X[5]:
        verdicts = model.check(claim, "u1")
        assert verdicts.accepted and verdicts.scores == expected
    with pytest.raises(TypeError, match="accepted"):
        bool(verdicts)
    for claim in row.drop("c").to_dict(), row.to_dict() | {"c": None}:
        assert model.check(claim, "u1").reasons == ["claim lacks values that the enrolment had: c"]
    for stranger in "U1", None, math.nan, 1, pd.NA:
        assert not model.check(row, stranger).known
    with pytest.raises(ValueError, match="11 values"):
        model.check(row.tolist()[1:], "u1")


def test_subject_types_round_trip_and_collisions_raise(people, tmp_path):
    X, subjects = flatten_subjects(people[:4, :4])
    names = [0, "a", uuid.UUID(int=5), 2.5]
    inlier.save(PerSubject().fit(X, [names[index] for index in subjects]), tmp_path / "m")
    model = inlier.load(tmp_path / "m")
    assert model.subjects_ == names
    assert model.check(X[[0, 0, 0, 8]], [0, 0.0, "0", names[2]]).known.tolist() == [True, True, False, True]
    for change in lambda: model.partial_fit(X[:1], "0"), lambda: model.fit(X, [0, "0"] * 8):
        with pytest.raises(ValueError, match="differ only in type"):
            change()


def test_loaded_cohort_scores_and_updates_identically(people, model, tmp_path):
    inlier.save(model, tmp_path / "m")
    X, subjects = flatten_subjects(people[:14, 5:])
    for change in (
        lambda estimator: estimator,
        lambda estimator: estimator.partial_fit(X[::3], subjects[::3], keep=6),
    ):
        loaded = change(inlier.load(tmp_path / "m"))
        expected = change(copy_model(model))
        assert loaded.enrolments_ == expected.enrolments_
        np.testing.assert_array_equal(loaded.p_values(X, subjects), expected.p_values(X, subjects))
    assert loaded.enrolments_[0].rows == 6


def test_evaluation_excludes_impostors_from_cohort(people):
    X, subjects = flatten_subjects(people[:16, :8])
    result = evaluate_subjects(PerSubject(), X, subjects, train_first=5)
    assert [trial.subject for trial in result.trials] == list(range(16))
    for trial in result.trials:
        enrolled = set(trial.model.model.subjects_)
        impostors = set(subjects[trial.rows[~trial.is_normal]])
        assert len(enrolled) == len(impostors) == 8 and not enrolled & impostors
        np.testing.assert_array_equal(trial.accepted, trial.model.predict(X[trial.rows]) == 1)
    assert result.rates.roc_auc.mean > 0.85
