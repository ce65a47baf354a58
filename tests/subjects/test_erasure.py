"""Removed and replaced rows cannot be recovered from a model file or a store."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from synthetic_subjects import flatten_subjects, make_subjects

import inlier
from inlier import OneClassKNN, PerSubject
from inlier._io.frames import as_table
from inlier._schema import estimators as training
from inlier._schema.archive import to_bytes
from inlier.subjects import RelearnedWarning, SubjectStore, cohort_calibration
from inlier.subjects import registry as masking
from inlier.subjects.cohort_transform import fit_cohort_transform
from inlier.tables import ColumnOptions, Recipe, fit_table
from inlier.tables.subject_model import SubjectsModel

FIXTURES = Path(__file__).parents[1] / "fixtures/format-2"
COLUMNS = list("abcd")
ERASURES = {
    "remove": lambda model, rows: model.remove("u2"),
    "replace": lambda model, rows: model.replace(rows, "u2"),
    "keep": lambda model, rows: model.partial_fit(rows, "u2", keep=len(rows)),
}


@pytest.fixture
def frozen_clock(monkeypatch):
    monkeypatch.setattr(training, "time", SimpleNamespace(time=lambda: 1e9))


@pytest.fixture
def seeded_masking(monkeypatch):
    rng = np.random.default_rng(1)
    create_generator = masking.create_masking_generator
    monkeypatch.setattr(masking, "create_masking_generator", lambda count: create_generator(count) and rng)


def create_frame(secret_seed):
    """Return a table of six subjects, in which only the rows of `u2` depend on `secret_seed`."""
    people = make_subjects(6, 5, n_features=4, separation=3)
    people[2] = make_subjects(1, 5, n_features=4, separation=6, seed=secret_seed)[0]
    X, subjects = flatten_subjects(people)
    hands = np.where(subjects == 2, "secret" * secret_seed, np.where(subjects % 2, "left", "right"))
    return pd.DataFrame(X, columns=COLUMNS).assign(hand=hands, user=[f"u{index}" for index in subjects])


@pytest.mark.parametrize(
    ("erasure", "options"),
    [
        ("remove", {}),
        ("replace", {"accept_rate": 0.1}),
        ("keep", {}),
        ("remove", {"method": "knn", "accept_rate": 0.1}),
    ],
)
def test_files_are_byte_identical_whatever_rows_were_erased(tmp_path, frozen_clock, erasure, options):
    new_rows = create_frame(3).query("user == 'u2'").drop(columns="user")
    contents = []
    for secret_seed in 1, 2:
        model = fit_table(create_frame(secret_seed), ColumnOptions(by="user"), Recipe(**options))
        path = tmp_path / f"{secret_seed}.db"
        with SubjectStore.from_model(model, path) as store:
            ERASURES[erasure](store, new_rows)
            assert Path(f"{path}-wal").stat().st_size == 0
        ERASURES[erasure](model.estimator, new_rows)
        contents.append((path.read_bytes(), to_bytes(model)))
    assert contents[0] == contents[1]


@pytest.mark.parametrize("detector", [None, OneClassKNN()])
def test_removal_equals_a_fit_without_the_subject(detector):
    X, subjects = flatten_subjects(make_subjects(6, 5, separation=3))
    model = PerSubject(detector, accept_rate=0.1).fit(X, subjects).remove(2)
    expected = PerSubject(detector, accept_rate=0.1).fit(X[subjects != 2], subjects[subjects != 2])
    np.testing.assert_array_equal(
        model.decision_function(X * 1.1, subjects), expected.decision_function(X * 1.1, subjects)
    )


def test_removal_warns_if_remaining_subjects_lose_their_thresholds():
    model = PerSubject().fit(*flatten_subjects(make_subjects(3, 3, separation=3)))
    with pytest.warns(RelearnedWarning, match="2 of the remaining subjects"):
        model.remove(0)


def test_removal_drops_the_column_profile_of_released_files(tmp_path):
    model = inlier.load(FIXTURES / "table-subjects.inlier")
    assert model.profile.column_statistics
    assert not model.remove_subjects(model.get_any_subject()).profile.column_statistics
    path = shutil.copy(FIXTURES / "stores/cohort.db", tmp_path)
    assert SubjectsModel.from_store(path).profile.column_statistics
    SubjectStore(path).remove("u1")
    assert not SubjectsModel.from_store(path).profile.column_statistics


def test_column_shifts_are_detected_without_a_saved_profile(tmp_path):
    frame = create_frame(1)
    SubjectStore.from_model(fit_table(frame, ColumnOptions(by="user")), tmp_path / "people.db").close()
    model = SubjectsModel.from_store(tmp_path / "people.db").remove_subjects("u2")
    assert not model.profile.column_statistics
    assert not model.detect_shifts(as_table(frame))
    assert list(model.detect_shifts(as_table(frame.assign(b=frame["b"] * 1000)))) == ["b"]


def reconstruct_from_knots(transform, other_rows, row_count):
    """The knots are bin means, so they give the sum of all rows, from which the others are subtracted."""
    knots = transform.normal_scores.knots
    bin_sizes = [len(part) for part in np.array_split(range(len(other_rows) + row_count), len(knots))]
    return (bin_sizes @ knots - other_rows.sum(axis=0)) / row_count


def reconstruct_from_center(transform, other_rows, row_count):
    """Return the missing subject's mean point, from the mean of all points."""
    return (
        (len(other_rows) + row_count) * transform.center - transform.transform(other_rows).sum(axis=0)
    ) / row_count


def compute_correlation(transform):
    covariance = (
        np.eye(len(transform.axes)) + transform.axes * ((1 + transform.gains) ** -2 - 1) @ transform.axes.T
    )
    return covariance / np.sqrt(np.outer(np.diag(covariance), np.diag(covariance)))


def reconstruct_from_covariance(transform, other_transform):
    """Return the direction in which the stored covariance most exceeds that of the other subjects."""
    excess = compute_correlation(transform) - compute_correlation(other_transform)
    return np.linalg.eigh(excess).eigenvectors[:, -1]


def compute_cosine(first, second):
    return abs(first @ second) / np.linalg.norm(first) / np.linalg.norm(second)


def compute_reconstruction_cosines(transforms, people, index):
    """Return cosines to the mean of `people[index]`, given all other rows, as (n_transforms, n_methods)."""
    other_people = np.delete(people, index, axis=0)
    other_rows = flatten_subjects(other_people)[0]
    other_transform = fit_cohort_transform(other_people)
    rows = people[index]
    return [
        [
            compute_cosine(reconstruct_from_knots(transform, other_rows, len(rows)), rows.mean(axis=0)),
            compute_cosine(
                reconstruct_from_center(transform, other_rows, len(rows)),
                transform.transform(rows).mean(axis=0),
            ),
            compute_cosine(reconstruct_from_covariance(transform, other_transform), rows.mean(axis=0)),
        ]
        for transform in transforms
    ]


def test_reconstruction_fails_on_a_store_of_over_1000_subjects(tmp_path, monkeypatch, seeded_masking):
    # Fewer calibration trials change only the thresholds. The masked transform is fitted before them.
    monkeypatch.setattr(cohort_calibration, "SUBJECT_FOLD_COUNT", 2)
    monkeypatch.setattr(cohort_calibration, "_MAX_TESTED_SUBJECTS", 10)
    monkeypatch.setattr(cohort_calibration, "_MAX_TARGETS_PER_FOLD", 5)
    rng = np.random.default_rng(0)
    people = rng.normal(size=(1005, 1, 64)) + 0.3 * rng.normal(size=(1005, 5, 64))
    X, subjects = flatten_subjects(people[:20] * 1.1)
    with SubjectStore(tmp_path / "people.db") as store:
        records = store.fit(*flatten_subjects(people)).to_model().registry_.records.values()
        sampled_subjects = [record.subject for record in records if record.fitted_row_count]
        expected = store.decision_function(X, subjects)
        store.remove(*sampled_subjects[-4:])
        np.testing.assert_array_equal(store.decision_function(X, subjects), expected)
        masked_transform = store.get_identity_source().registry_.cohort.transform
    sample = people[sampled_subjects]
    transforms = fit_cohort_transform(sample), masked_transform
    exact_cosines, masked_cosines = np.mean(
        [compute_reconstruction_cosines(transforms, sample, index) for index in range(-4, 0)], axis=0
    )
    assert exact_cosines.min() > 0.8
    assert masked_cosines.max() < 0.25  # unrelated vectors of 64 numbers give 0.1 on average


def test_masking_hides_an_outlying_subject():
    people = np.random.default_rng(0).normal(size=(1000, 2, 8))
    transforms = []
    for magnitude in 1e3, 1e6:
        people[0] = magnitude
        transforms.append(fit_cohort_transform(people, rng=np.random.default_rng(1)))
    np.testing.assert_array_equal(transforms[0].normal_scores.knots, transforms[1].normal_scores.knots)
    np.testing.assert_array_equal(transforms[0].value_variances, transforms[1].value_variances)


def test_masking_is_not_reproducible():
    assert masking.create_masking_generator(1000) is None
    assert masking.create_masking_generator(1001).random() != masking.create_masking_generator(1001).random()


def test_masking_starts_above_the_limit_and_ends_at_it(tmp_path, monkeypatch, seeded_masking):
    monkeypatch.setattr(masking, "MAX_REFITTED_SUBJECTS", 10)
    people = make_subjects(12, 2, separation=3)
    store = SubjectStore(tmp_path / "people.db").fit(*flatten_subjects(people[:10]))
    with pytest.warns(RelearnedWarning):
        store.partial_fit(people[10], 10)
    store.partial_fit(people[11], 11)
    assert store.to_model().registry_.is_masked
    with store.transaction() as transaction:
        store.remove(11).replace(people[10] * 1.1, 10)
        assert not transaction.has_relearned
        store.remove(10)
        assert transaction.has_relearned
    X, subjects = flatten_subjects(people[:10])
    expected = PerSubject().fit(X, subjects).decision_function(X * 1.1, subjects)
    np.testing.assert_array_equal(store.decision_function(X * 1.1, subjects), expected)


def test_large_unmasked_store_is_refitted_on_first_removal(tmp_path, monkeypatch, seeded_masking):
    store = SubjectStore(tmp_path / "people.db").fit(*flatten_subjects(make_subjects(12, 2, separation=3)))
    monkeypatch.setattr(masking, "MAX_REFITTED_SUBJECTS", 10)
    assert not store.to_model().registry_.is_masked
    assert store.remove(0).to_model().registry_.is_masked


def test_masked_store_keeps_no_digest_of_removed_rows(tmp_path, monkeypatch, seeded_masking):
    monkeypatch.setattr(masking, "MAX_REFITTED_SUBJECTS", 10)
    with SubjectStore(tmp_path / "people.db") as store:
        digest = store.fit(*flatten_subjects(make_subjects(12, 2, separation=3))).to_model()._training.digest
        store.remove(0)
    assert digest.encode() not in store.path.read_bytes()
    with closing(sqlite3.connect(store.path)) as connection:
        assert connection.execute("SELECT generation FROM counters").fetchall() == [(1,)]


def test_masked_batches_sample_different_impostors(monkeypatch, seeded_masking):
    monkeypatch.setattr(masking, "MAX_REFITTED_SUBJECTS", 10)
    registry = PerSubject().fit(*flatten_subjects(make_subjects(40, 1))).registry_
    entries = registry.collect_entries()
    tables = {name: entry.rows for name, entry in entries.items()}
    batches = list(registry._sample_impostor_batches(list(entries.values()), tables, (8, 8)))
    assert len({frozenset(owners.tolist()) for _, owners, _ in batches}) == 3
    for rows, owners, _ in batches:
        np.testing.assert_array_equal(rows.values, [tables[str(owner)].values[0] for owner in owners])
