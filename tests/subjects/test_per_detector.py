"""`PerSubject` with one detector per subject."""

import math
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import IsolationForest

import inlier
from inlier import OneClassKNN, OneClassSVM, PerSubject


def make_interleaved_subjects(n_subjects=4, n_rows=20, separation=4.0, seed=0):
    """Return interleaved rows, one of each subject in turn, and their subjects."""
    rng = np.random.default_rng(seed)
    X = np.tile(rng.normal(size=(n_subjects, 4)) * separation, (n_rows, 1)) + rng.normal(
        size=(n_subjects * n_rows, 4)
    )
    return X, np.tile([f"s{number}" for number in range(n_subjects)], n_rows)


def assert_models_equal(model, other):
    X, subjects = make_interleaved_subjects(5, seed=9)
    assert dict(model.enrolments_) == dict(other.enrolments_)
    np.testing.assert_array_equal(model.decision_function(X, subjects), other.decision_function(X, subjects))


def test_rows_are_scored_by_claimed_subjects_detector():
    X, subjects = make_interleaved_subjects()
    model = PerSubject(OneClassKNN()).fit(X[:60], subjects[:60])
    claims = np.roll(subjects, 1)
    claims[:40] = subjects[:40]
    for subject in set(subjects):
        reference = OneClassKNN().fit(X[:60][subjects[:60] == subject])
        rows = claims == subject
        for method in ("predict", "score_samples", "p_values", "decision_function", "explain"):
            np.testing.assert_array_equal(
                getattr(model, method)(X, claims)[rows], getattr(reference, method)(X[rows])
            )


def test_unknown_or_missing_subject_is_rejected():
    X, subjects = make_interleaved_subjects()
    verdicts = PerSubject(OneClassKNN()).fit(X, subjects).check(X[[0, 0, 0]], ["s0", "nobody", None])
    assert list(verdicts.accepted) == list(verdicts.known) == [True, False, False]
    assert list(verdicts.p_values[1:]) == [0, 0] and list(verdicts.scores[1:]) == [-math.inf] * 2


def test_weak_subjects_have_high_far_or_few_rows():
    X, subjects = make_interleaved_subjects(separation=30)
    X[subjects == "s2"] = np.random.default_rng(0).normal(size=(20, 4)) * 100
    X = np.vstack([X, 1e4 + X[:2]])
    subjects = np.append(subjects, ["new", "new"])
    model = PerSubject(OneClassKNN(), reject_rate=0.05).fit(X, subjects)
    assert sorted(model.weak_subjects_) == ["new", "s2"]
    assert not model.enrolments_["new"].has_threshold
    for subject in set(subjects) - {"new"}:
        enrolment = model.enrolments_[subject]
        assert enrolment.far == np.mean(model.detectors_[subject].predict(X[subjects != subject]) == 1)
        assert (enrolment.rows, enrolment.reject_rate) == (np.sum(subjects == subject), 0.05)
    assert math.isnan(PerSubject(OneClassKNN()).fit(X, np.zeros(len(X))).enrolments_[0].far)


@pytest.mark.parametrize("enrolled", [4, 15])
def test_accept_rate_holds_for_unseen_impostors_and_frr_is_estimated(enrolled):
    false_accept_rates = []
    false_reject_rates = []
    estimated_reject_rates = []
    for seed in range(120 // enrolled):
        X, subjects = make_interleaved_subjects(200, 40, separation=1.5, seed=seed)
        is_enrolled = np.arange(len(X)) % 200 < enrolled
        is_early = np.arange(len(X)) < 200 * 20
        model = PerSubject(OneClassKNN(), accept_rate=0.05).fit(
            X[is_enrolled & is_early], subjects[is_enrolled & is_early]
        )
        false_accept_rates += [
            np.mean(detector.predict(X[~is_enrolled][:800]) == 1) for detector in model.detectors_.values()
        ]
        false_reject_rates.append(np.mean(model.predict(X, subjects)[is_enrolled & ~is_early] == -1))
        estimated_reject_rates += [enrolment.reject_rate for enrolment in model.enrolments_.values()]
    assert 0.03 < np.mean(false_accept_rates) < 0.06
    assert np.mean(estimated_reject_rates) == pytest.approx(np.mean(false_reject_rates), rel=0.15)


@pytest.mark.parametrize("settings", [{}, {"accept_rate": 0.1}, {"reject_rate": 0.2}])
@pytest.mark.parametrize("detector", [OneClassKNN(scale="standard"), OneClassSVM()])
def test_update_is_local_and_relearn_equals_fit(detector, settings):
    X, subjects = make_interleaved_subjects(6, 12, separation=1)
    is_initial = (np.arange(len(X)) < 42) & (subjects != "s5")
    model = PerSubject(detector, **settings).fit(X[is_initial], subjects[is_initial])
    is_untouched = np.isin(subjects, ["s3", "s4"])
    before = model.decision_function(X[is_untouched], subjects[is_untouched])
    is_added = ~is_initial & np.isin(subjects, ["s0", "s5"])
    is_replaced = ~is_initial & (subjects == "s1")
    model.partial_fit(X[is_added], subjects[is_added])
    np.testing.assert_array_equal(model.decision_function(X[is_untouched], subjects[is_untouched]), before)
    model.replace(X[is_replaced], subjects[is_replaced]).remove("s2")
    retained_indices = np.flatnonzero(
        (is_initial & ~np.isin(subjects, ["s1", "s2"])) | is_added | is_replaced
    )
    retained_indices = retained_indices[subjects[retained_indices].argsort(kind="stable")]
    fresh = PerSubject(detector, **settings).fit(X[retained_indices], subjects[retained_indices])
    np.testing.assert_array_equal(model.score_samples(X, subjects), fresh.score_samples(X, subjects))
    assert_models_equal(model.relearn(), fresh)


@pytest.mark.parametrize("detector", [None, OneClassKNN()])
def test_subject_detector_validates_feature_names(detector):
    X, subjects = make_interleaved_subjects(2)
    model = PerSubject(detector).fit(frame := pd.DataFrame(X, columns=list("abcd")), subjects)
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(model.detectors_["s0"].predict(frame), model.predict(frame, "s0"))
    with pytest.raises(ValueError, match="feature names"):
        model.detectors_["s0"].predict(frame[list("dcba")])


def test_with_rate_equals_fit_and_returns_copy():
    X, subjects = make_interleaved_subjects(separation=1)
    model = PerSubject(OneClassKNN()).fit(X, subjects)
    strict = model.with_accept_rate(0.02)
    assert_models_equal(strict, PerSubject(OneClassKNN(), accept_rate=0.02).fit(X, subjects))
    assert_models_equal(
        strict.with_reject_rate(0.3), PerSubject(OneClassKNN(reject_rate=0.3)).fit(X, subjects)
    )
    assert_models_equal(model, PerSubject(OneClassKNN()).fit(X, subjects))


def test_failed_update_is_atomic():
    X, subjects = make_interleaved_subjects()
    model = PerSubject(OneClassKNN(n_neighbors=5)).fit(X, subjects)
    before = pickle.loads(pickle.dumps(model))
    with pytest.raises(ValueError, match="Enrolling 'new' from 3 rows"):
        model.partial_fit(X[:4], ["s0", "new", "new", "new"])
    assert_models_equal(model, before)


def test_loaded_model_scores_and_updates_identically(tmp_path):
    X, subjects = make_interleaved_subjects()
    model = PerSubject(OneClassKNN(), accept_rate=0.05).fit(X[:60], subjects[:60])
    inlier.save(model, tmp_path / "people.inlier")
    loaded = inlier.load(tmp_path / "people.inlier")
    assert_models_equal(loaded, model)
    assert_models_equal(loaded.partial_fit(X[60:], subjects[60:]), model.partial_fit(X[60:], subjects[60:]))


def test_categories_and_missing_values_survive_save_and_update(tmp_path):
    X, subjects = make_interleaved_subjects()
    frame = pd.DataFrame(X, columns=list("abcd")).assign(device=np.where(np.arange(80) < 60, "desk", "phone"))
    frame.loc[5, ["a", "device"]] = None
    inlier.save(PerSubject().fit(frame[:60], subjects[:60]), tmp_path / "people.inlier")
    model = inlier.load(tmp_path / "people.inlier")
    assert (model.predict(frame[60:], subjects[60:]) == -1).all()
    assert (model.explain(frame[60:], subjects[60:]).argmax(axis=1) == 4).all()
    model.partial_fit(frame[60:], subjects[60:])
    np.testing.assert_array_equal(
        model.p_values(frame, subjects), PerSubject().fit(frame, subjects).p_values(frame, subjects)
    )


def test_invalid_input_raises_specific_error():
    X, subjects = make_interleaved_subjects()
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = PerSubject(OneClassKNN()).fit(frame, subjects)
    blank = frame.mask((frame.index == 33)[:, None] & (frame.columns == "b"))
    for call, message in [
        (lambda: model.predict(frame[list("dcba")], subjects), "feature names"),
        (lambda: model.predict(frame, subjects[:5]), "each of the 80 rows"),
        (lambda: model.partial_fit(blank, subjects), "Row 33, column 'b'"),
        (lambda: model.fit(frame, [None, *subjects[1:]]), "missing in row 0"),
        (lambda: model.remove("nobody"), "not enrolled"),
        (lambda: PerSubject(OneClassKNN(), accept_rate=0.1).fit(X, np.arange(80) % 2), "at least three"),
        (lambda: PerSubject(OneClassKNN()).predict(X, subjects), "not fitted"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="IsolationForest"):
        PerSubject(IsolationForest(n_estimators=2)).fit(X, subjects)
