"""`SubjectStore`: equivalence to `PerSubject`, durability, concurrency and file size."""

import pickle
import sqlite3
import subprocess
import sys
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from synthetic_subjects import flatten_subjects, make_embeddings, make_subjects

import inlier
from inlier import OneClassKNN, PerSubject
from inlier._schema.archive import ModelFileError
from inlier.subjects import RelearnedWarning, SubjectStore, is_store
from inlier.subjects import registry as masking

# Enrolls consecutive subjects from argv[2], and prints each once its change is committed.
WRITER_SCRIPT = """
import itertools, sys, warnings
import numpy as np
from inlier.subjects import SubjectStore
warnings.simplefilter("ignore")
store = SubjectStore(sys.argv[1])
for subject in itertools.count(int(sys.argv[2])):
    store.partial_fit(np.random.default_rng(subject).normal(size=(1, 12)), [subject])
    store.partial_fit(np.random.default_rng(subject).normal(size=(1, 12)), [0])
    print(subject, flush=True)
"""


def read_store_bytes(directory):
    """Return the bytes of the store and its WAL files. A subprocess reads them, to keep our POSIX locks."""
    return subprocess.run(["cat", *directory.iterdir()], capture_output=True, check=True).stdout


@pytest.mark.parametrize(
    "settings", [{}, {"accept_rate": 0.05}, {"detector": OneClassKNN(), "accept_rate": 0.1}]
)
def test_store_matches_in_memory_model_after_each_change(tmp_path, settings):
    X, subjects = flatten_subjects(make_subjects(7, 6))
    frame = pd.DataFrame(X, columns=list("abcdefghijkl")).assign(hand=np.where(subjects % 2, "left", "right"))
    names = np.array([uuid.UUID(int=index) for index in range(7)])[subjects]
    model = PerSubject(**settings)
    store = SubjectStore(tmp_path / "s", **settings)
    other = SubjectStore(tmp_path / "s")
    claims = frame.assign(a=frame["a"] * 1.3)
    for change in (
        lambda estimator: estimator.fit(frame[:32], names[:32], groups=np.arange(32) // 2),
        lambda estimator: estimator.partial_fit(frame[32:], names[32:]),
        lambda estimator: estimator.replace(frame[:5], names[:5]),
        lambda estimator: estimator.remove(names[6]),
        lambda estimator: estimator.relearn(),
    ):
        change(model)
        change(store)
        assert other.subjects_ == model.subjects_ and dict(other.enrolments_) == dict(model.enrolments_)
        np.testing.assert_array_equal(
            other.decision_function(claims, names), model.decision_function(claims, names)
        )
    inlier.save(store.to_model(), tmp_path / "m")
    restored = pickle.loads(
        pickle.dumps(SubjectStore.from_model(inlier.load(tmp_path / "m"), tmp_path / "t"))
    )
    np.testing.assert_array_equal(restored.p_values(claims, names), model.p_values(claims, names))
    np.testing.assert_array_equal(restored.explain(claims, names), model.explain(claims, names))
    assert store.changes_ == 5


def test_store_can_start_and_end_empty(tmp_path):
    store = SubjectStore(tmp_path / "s", accept_rate=0.01)
    vectors = make_embeddings(10, 4)
    assert not store.check(vectors[0, 0].tolist(), 0).known and store.subjects_ == []
    with pytest.warns(RelearnedWarning):
        for subject, rows in enumerate(vectors):
            store.partial_fit(rows[:3], subject)
            assert subject > 1 or "too small" in store.check(rows[0], subject).reasons[0]
    assert store.check(vectors[:, 3], range(10)).accepted.all()
    assert store.check(vectors[:, 3], np.roll(range(10), 1)).accepted.sum() <= 1
    assert store.remove(*range(10)).subjects_ == []
    assert not SubjectStore(tmp_path / "s").partial_fit(vectors[0], "new").check(vectors[0], 0).known.any()


def test_failed_change_is_rolled_back(tmp_path):
    X, subjects = flatten_subjects(make_subjects(4, 8))
    store = SubjectStore(tmp_path / "s", OneClassKNN(5)).fit(X, subjects)
    before = store.decision_function(X * 1.1, subjects)
    for change, message in (
        (lambda: store.partial_fit(X[:3], [0, 9, 9]), "Enrolling 9"),
        (lambda: store.fit(X[:2], [0, 0]), "Enrolling 0"),
        (lambda: store.remove(1, "01"), "'01' is not enrolled, but 1 is"),
        (lambda: store.partial_fit(X[:1], "1"), "differ only in type"),
        (lambda: SubjectStore(tmp_path / "s", accept_rate=0.1), "was made as"),
    ):
        with pytest.raises(ValueError, match=message):
            change()
    np.testing.assert_array_equal(store.decision_function(X * 1.1, subjects), before)
    assert SubjectStore(tmp_path / "s", OneClassKNN(5)).changes_ == 1


@pytest.mark.parametrize("detector", [None, OneClassKNN()])
def test_file_has_mode_0600_and_no_erased_bytes(tmp_path, monkeypatch, detector):
    monkeypatch.setattr(masking, "MAX_REFITTED_SUBJECTS", 3)  # erase in place, with no refit or VACUUM
    people = make_subjects(12 if detector else 90, 5, n_features=4, separation=3)
    X, subjects = flatten_subjects(people)
    store = SubjectStore(tmp_path / "s", detector).fit(
        X[::-1], [f"person-{index}." for index in subjects[::-1]]
    )
    erased_indices = np.random.default_rng(0).permutation(len(people))[: len(people) * 2 // 3]
    assert people[erased_indices[0], 0].tobytes() in read_store_bytes(tmp_path)
    for index in erased_indices[:-1]:
        store.remove(f"person-{index}.")
    store.replace(people[erased_indices[-1]] * 2, f"person-{erased_indices[-1]}.")
    content = read_store_bytes(tmp_path)
    assert not any(cell.tobytes() in content for cell in people[erased_indices].flat)
    assert not any(f"person-{index}.".encode() in content for index in erased_indices[:-1])
    assert {file.stat().st_mode & 0o777 for file in tmp_path.glob("s*")} == {0o600}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_file_size_overhead_is_bounded(tmp_path, dtype):
    X, subjects = flatten_subjects(make_embeddings(150, 5).astype(dtype))
    with SubjectStore(tmp_path / "s") as store:
        store.fit(X[:250], subjects[:250])
        initial_size = (tmp_path / "s").stat().st_size
        store.partial_fit(X[250:-5], subjects[250:-5])
    assert (tmp_path / "s").stat().st_size - initial_size < 1.6 * X[250:].nbytes
    assert list(tmp_path.glob("s*")) == [tmp_path / "s"]


def test_acknowledged_changes_survive_killed_writers(tmp_path):
    X, subjects = flatten_subjects(make_subjects(30, 3))
    store = SubjectStore(tmp_path / "s").fit(X, subjects)
    command = [sys.executable, "-c", WRITER_SCRIPT, tmp_path / "s"]
    writers = [subprocess.Popen([*command, first], stdout=subprocess.PIPE) for first in ("1000", "2000000")]
    acknowledged = []
    for writer in writers * 5:
        acknowledged.append(int(writer.stdout.readline()))
        assert store.check(X[0], acknowledged[-1]).known
    for writer in writers:
        writer.kill()
        acknowledged += map(int, writer.communicate()[0].split())
    assert set(acknowledged) <= set(SubjectStore(tmp_path / "s").subjects_)
    assert 0 <= store.enrolments_[0].rows - 3 - len(acknowledged) <= 2


def test_change_to_deleted_file_raises(tmp_path):
    X, subjects = flatten_subjects(make_subjects(4, 5))
    store = SubjectStore(tmp_path / "s").fit(X, subjects)
    (tmp_path / "s").unlink()
    with pytest.raises(OSError, match="deleted or replaced"):
        store.remove(0)
    assert store.check(X[0], 0).accepted


def test_threads_share_one_store(tmp_path):
    people = make_subjects(24, 4)
    store = SubjectStore(tmp_path / "s").fit(*flatten_subjects(people[:6]))

    def enroll_and_check(subject):
        return store.partial_fit(people[subject], subject).check(people[subject], subject).accepted.all()

    with ThreadPoolExecutor(4) as pool, warnings.catch_warnings(action="ignore", category=RelearnedWarning):
        assert all(pool.map(enroll_and_check, range(6, 24)))
    assert sorted(store.subjects_) == list(range(24))


def test_foreign_files_and_corrupt_records_raise(tmp_path):
    X, subjects = flatten_subjects(make_subjects(4, 4))
    inlier.save(PerSubject().fit(X, subjects), tmp_path / "model")
    with closing(sqlite3.connect(tmp_path / "other")) as other:
        other.execute("CREATE TABLE theirs (x)")
    for name in "model", "other":
        before = (tmp_path / name).read_bytes()
        with pytest.raises(ModelFileError, match="not a subject store"):
            SubjectStore(tmp_path / name)
        assert not is_store(tmp_path / name) and (tmp_path / name).read_bytes() == before
    SubjectStore(tmp_path / "s").fit(X, subjects).close()
    content = (tmp_path / "s").read_bytes()
    (tmp_path / "s").write_bytes(content.replace(X[5, 5].tobytes(), bytes(8)))
    store = SubjectStore(tmp_path / "s")
    with pytest.raises(ModelFileError, match="damaged"):
        store.check(X[5], 1)
    assert store.check(X[0], 0).accepted
