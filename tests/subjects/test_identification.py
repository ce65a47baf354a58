"""One-to-many search, against a loop over `check`, and its index under enrollments and removals."""

import copy
import pickle
import sqlite3
from contextlib import closing, suppress

import numpy as np
import pandas as pd
import pytest
from synthetic_subjects import flatten_subjects, make_embeddings, make_subjects

import inlier
from inlier.subjects import SubjectStore, gallery, identification, registry
from inlier.subjects.gallery import GalleryIndex
from inlier.subjects.samples import SubjectRows

ENROLLED_COUNT = 70
PEOPLE = make_embeddings(200, 4, 48)


@pytest.fixture(scope="module")
def model():
    return inlier.PerSubject(accept_rate=0.05).fit(*flatten_subjects(PEOPLE[:ENROLLED_COUNT, :3]))


@pytest.fixture
def index_sizes(monkeypatch):
    """Record the subject count of each index build, and erase without a refit, as a large population does."""
    monkeypatch.setattr(registry.SubjectRegistry, "_needs_refit_to_erase", lambda self: False)
    sizes = []
    build_index = GalleryIndex.from_subjects

    def record_size(subjects, transform):
        if subjects := list(subjects):
            sizes.append(len(subjects))
        return build_index(subjects, transform)

    monkeypatch.setattr(GalleryIndex, "from_subjects", staticmethod(record_size))
    return sizes


def test_accept_rate_holds_for_the_whole_gallery():
    people = make_subjects(1040, 5, separation=2)
    strangers = people[40:, 0]
    model = inlier.PerSubject(accept_rate=0.05).fit(*flatten_subjects(people[:40]))
    assert np.any([model.check(strangers, name).accepted for name in model.subjects_], axis=0).mean() > 0.5
    result = model.identify(strangers)
    assert 0.01 <= result.accepted.mean() <= 0.1
    assert set(result.subjects[~result.accepted]) == {None}
    assert set(result.reasons[~result.accepted]) == {identification.NO_MATCH_REASON}


@pytest.mark.parametrize("n_features", [64, 4])
def test_distance_limit_admits_the_requested_rate_only_in_many_dimensions(n_features):
    people = np.random.default_rng(0).normal(size=(2030, 1, n_features))
    people = people + 0.3 * np.random.default_rng(1).normal(size=(2030, 2, n_features))
    model = inlier.PerSubject().fit(*flatten_subjects(people[:30]))
    limit = identification._fit_distance_limit(model.registry_, 0.01)
    distances = np.square(people[30:, :1] - people[:30].mean(axis=1)).sum(axis=2)
    assert 0.005 <= np.mean(distances < limit) <= 0.02 if n_features == 64 else limit == 0


def test_shortlist_finds_the_best_subject_of_a_loop_over_check(model):
    X = PEOPLE[:200, 3]
    scores = np.array([model.score_samples(X, name) for name in model.subjects_])
    result = model.identify(X)
    assert result.subjects[:ENROLLED_COUNT].tolist() == model.subjects_
    assert (result.candidates == scores.argmax(axis=0))[result.accepted].all()
    assert (result.candidates == scores.argmax(axis=0)).mean() > 0.9  # a stranger is near no subject
    verdicts = model.check(X, result.candidates)
    np.testing.assert_allclose(result.scores, verdicts.scores)
    np.testing.assert_allclose(result.p_values, verdicts.p_values)
    assert verdicts.accepted[result.accepted].all()


def test_subject_with_distant_modes_is_shortlisted_near_each(model):
    transform = model.registry_.cohort.transform

    subjects = [(index, SubjectRows(PEOPLE[index, :3])) for index in range(1, 200)]
    index = GalleryIndex.from_subjects(
        [(0, SubjectRows(np.vstack([PEOPLE[0, :1]] + [-PEOPLE[0, :3]] * 3))), *subjects], transform
    )
    assert index.find_nearest_keys(np.array([PEOPLE[0, 3], -PEOPLE[0, 3]]), 1) == [[0], [0]]


@pytest.mark.parametrize("max_pending_changes", [1000, 1])
@pytest.mark.parametrize("is_store", [False, True])
def test_changes_are_visible_without_a_rebuild(
    model, tmp_path, index_sizes, monkeypatch, is_store, max_pending_changes
):
    monkeypatch.setattr(gallery, "MAX_PENDING_CHANGES", max_pending_changes)
    writer = reader = pickle.loads(pickle.dumps(model))
    if is_store:
        writer = SubjectStore.from_model(model, tmp_path / "people.db")
        reader = SubjectStore(writer.path)

    def identify_people():
        return reader.identify(PEOPLE[[0, 1, 100, 101, 102], 3]).subjects.tolist()

    assert identify_people() == [0, 1, None, None, None]
    writer.partial_fit(PEOPLE[100, :3], "ann")
    assert identify_people() == [0, 1, "ann", None, None]
    writer.remove(0).replace(PEOPLE[101, :3], 1)
    assert identify_people() == [None, None, "ann", 1, None]
    writer.remove("ann").partial_fit(PEOPLE[102, :3], "bob")  # a store reuses the row id
    assert identify_people() == [None, None, None, 1, "bob"]
    assert index_sizes == [ENROLLED_COUNT]


def test_removed_subjects_do_not_fill_the_shortlist(model, index_sizes):
    model = pickle.loads(pickle.dumps(model))
    names = [f"copy {index}" for index in range(40)]
    model.partial_fit(PEOPLE[0, [3] * 40], names).identify(PEOPLE[0, 3])
    original = copy.copy(model)
    assert model.remove(*names).identify(PEOPLE[0, 3]).subjects.tolist() == [0]
    assert original.identify(PEOPLE[0, 3]).candidates[0] in names


def test_rolled_back_enrollment_is_visible_only_within_its_transaction(model, tmp_path):
    store = SubjectStore.from_model(model, tmp_path / "people.db")
    store.identify(PEOPLE[100, 3])
    with suppress(KeyError), store.transaction():
        assert store.partial_fit(PEOPLE[100, :3], "ann").identify(PEOPLE[100, 3]).subjects[0] == "ann"
        raise KeyError
    assert not store.identify(PEOPLE[100, 3]).accepted[0]


def test_unlogged_change_rebuilds_the_index(model, tmp_path, index_sizes):
    store = SubjectStore.from_model(model, tmp_path / "people.db")
    store.identify(PEOPLE[100, 3])
    store.partial_fit(PEOPLE[100, :3], "ann")
    with closing(sqlite3.connect(store.path, autocommit=True)) as connection:
        connection.execute("DROP TABLE change_log")  # as in a store that an earlier release wrote
    assert store.identify(PEOPLE[100, 3]).subjects[0] == "ann"
    assert index_sizes == [ENROLLED_COUNT, ENROLLED_COUNT + 1]


def test_identification_writes_nothing(model, tmp_path):
    size = len(pickle.dumps(model := pickle.loads(pickle.dumps(model))))
    store = SubjectStore.from_model(model, tmp_path / "people.db")
    store.close()
    content = store.path.read_bytes()
    for owner in model, store:
        owner.identify(PEOPLE[0, 3])
    store.close()
    assert [path.read_bytes() for path in tmp_path.glob("people*")] == [content]
    assert len(pickle.dumps(model)) == size


def test_per_subject_detectors_bound_the_gallery_rate():
    detector = inlier.OneClassKNN(1, scale=None)
    people = make_embeddings(410, 14, 48)
    model = inlier.PerSubject(detector, accept_rate=0.05).fit(*flatten_subjects(people[:10, :12]))
    assert model.identify(people[10:, 0]).accepted.mean() <= 0.1
    assert model.identify(people[:10, 13]).subjects.tolist() == model.subjects_


def test_incomplete_row_and_empty_store_identify_no_one(tmp_path):
    X, subjects = flatten_subjects(PEOPLE[:5, :3])
    frame = pd.DataFrame(X).add_prefix("x")
    row = frame.iloc[0].to_dict() | {"x2": None}
    result = inlier.PerSubject().fit(frame, subjects).identify(row)
    assert result.candidates.tolist() == [None]
    assert result.reasons[0].endswith("had: x2")
    assert not SubjectStore(tmp_path / "empty.db").identify(row).accepted[0]
    with pytest.raises(TypeError, match="accepted"):
        bool(result)
