import datetime
import errno
import io
import json
import os
import stat
import subprocess
import sys
import tracemalloc
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_array_equal
from sklearn import model_selection

import inlier
from inlier._schema import archive, plain
from inlier._schema.archive import MODEL_CODEC, ModelFileError, from_bytes, to_bytes
from inlier._utils.files import locked
from inlier.persistence import identity

ROWS = np.random.default_rng(0).normal(size=(40, 2))


@pytest.fixture
def path(tmp_path):
    inlier.save(inlier.OneClassSVM(scale="standard").fit(ROWS), tmp_path / "model.inlier")
    return tmp_path / "model.inlier"


def repack_archive(path, save=np.savez, **changes):
    with np.load(path, allow_pickle=False) as entries:
        entries = dict(entries) | changes
    with path.open("wb") as file:
        save(file, **entries)


def test_corrupted_file_is_rejected_or_scores_identically(path):
    original = path.read_bytes()
    expected = inlier.load(path).decision_function(ROWS)
    rng = np.random.default_rng(0)
    rejected_count = 0
    for trial in range(600):
        corrupted = bytearray(original[: rng.integers(len(original))] if trial % 6 == 0 else original)
        for offset in rng.integers(len(original), size=trial % 6):
            corrupted[offset] = rng.integers(256)
        path.write_bytes(corrupted)
        try:
            assert_array_equal(inlier.load(path).decision_function(ROWS), expected)  # zip has unused bytes
        except ModelFileError:
            rejected_count += 1
    assert rejected_count > 550


@pytest.mark.parametrize(
    "change", [{"0": np.zeros(7)}, {"1": np.array([{}], object)}, {"extra": np.zeros(1)}]
)
def test_modified_archive_is_rejected(path, change):
    repack_archive(path, **change)
    with pytest.raises(ModelFileError, match="damaged"):
        inlier.load(path)


@pytest.mark.parametrize("content", [b"", b"a,b\n1,2\n", b"\x80\x04K\x01.", b"PK\x05\x06" + bytes(18)])
def test_non_model_file_is_rejected(path, content):
    path.write_bytes(content)
    with pytest.raises(ModelFileError, match="not an inlier model"):
        inlier.load(path)


def test_newer_format_error_suggests_upgrade(path):
    repack_archive(path, header=np.frombuffer(json.dumps({"format": 99}).encode(), np.uint8))
    with pytest.raises(ModelFileError, match=r"format 99.*upgrade"):
        inlier.load(path)


@pytest.mark.parametrize("payload", ["compressed", "false header"])
def test_oversized_entry_is_rejected_before_allocation(path, payload):
    if payload == "compressed":
        repack_archive(path, np.savez_compressed, **{"0": np.zeros(2_000_000)})
    else:
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(
            header, {"descr": "<f8", "fortran_order": False, "shape": (10**9,)}
        )
        with zipfile.ZipFile(path, "a") as file:
            file.writestr(f"{len(file.namelist()) - 3}.npy", header.getvalue())
    tracemalloc.start()
    with pytest.raises(ModelFileError):
        inlier.load(path)
    assert tracemalloc.get_traced_memory()[1] < 2**21
    tracemalloc.stop()


def write_description(path, description):
    with path.open("wb") as file:
        archive.write_archive(file, description)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"estimator": "Popen"}, "Popen, which this inlier does not have"),
        ({"estimator": "load"}, "does not have"),
        ({"version": 99}, "version 99.*upgrade"),
        ({"settings": {"predict": 1}}, "predict"),
        ({"settings": {"n_jobs": "all"}}, "n_jobs must be an integer"),
        (
            {"settings": {"cv": {"splitter": "train_test_split", "settings": {"keys": [], "values": []}}}},
            "does not have",
        ),
        ({"state": {"predict": 1}}, "unknown part 'predict'"),
    ],
)
def test_unknown_estimators_and_fields_are_rejected(path, change, message):
    write_description(path, MODEL_CODEC.encode_value(inlier.load(path)) | change)
    with pytest.raises(ModelFileError, match=message):
        inlier.load(path)


def test_schema_error_includes_field_path(path):
    saved = MODEL_CODEC.encode_value(inlier.load(path))
    saved["state"]["scaler"]["spread"] = np.ones(3)
    write_description(path, saved)
    with pytest.raises(ModelFileError, match=r"OneClassSVM\.scaler\.spread has 3 features, not 2"):
        inlier.load(path)


def test_save_rejects_unloadable_model(path):
    before = path.read_bytes()
    model = inlier.load(path)
    model.offset_ = np.nan
    with pytest.raises(ValueError, match=r"not saved.*offset"):
        inlier.save(model, path)
    assert path.read_bytes() == before


def test_a_file_is_a_plain_numpy_archive(path):
    with np.load(path, allow_pickle=False) as entries:
        assert json.loads(entries["header"].tobytes())["format"] == 2
        assert json.loads(entries["model"].tobytes())["estimator"] == "OneClassSVM"
    assert zipfile.ZipFile(path).testzip() is None
    assert archive.is_model_file(path)
    assert not archive.is_model_file(__file__)


def test_arrays_round_trip():
    arrays = [
        ROWS,
        np.array(2.5),
        np.empty((0, 3)),
        np.arange(6).reshape(2, 1, 3),
        np.arange(20_000.0),
        ROWS > 0,
    ]
    arrays += [
        np.array(["a"]),
        np.array(["long"]),
        np.array(["2020-01-02"], "M8[D]"),
        ROWS.astype(np.float32).T,
    ]
    for actual, expected in zip(from_bytes(to_bytes(arrays, plain), plain), arrays, strict=True):
        assert_array_equal(actual, expected, strict=True)


def test_plain_values_round_trip_with_their_types():
    noon = datetime.datetime(2024, 5, 6, 12, 0, 0, 7, datetime.UTC)
    values = [
        None,
        True,
        0,
        "0",
        2**80,
        -np.inf,
        "\udc80é",
        b"\x00",
        uuid.uuid4(),
        noon,
        noon.date(),
        noon.time(),
    ]
    values += [
        datetime.timedelta(-1, 5),
        Decimal("1.10"),
        Fraction(1, 3),
        range(1, 9, 2),
        ("a", (1,)),
        {1, 2},
    ]
    values += [{"$array": 0, (1, 2): ["keys"]}, np.datetime64("2024-05-06")]
    actual = from_bytes(to_bytes(values, plain), plain)
    assert actual == values
    assert list(map(type, actual)) == list(map(type, values))


@pytest.mark.parametrize("location", [[9, 0, 1, [1]], [0, 0, 10**9, [10**9]], [0, "a", 1, [1]], [0], None])
def test_invalid_array_location_with_valid_checksum_is_rejected(path, monkeypatch, location):
    monkeypatch.setattr(archive, "pool_arrays", lambda _: ([np.zeros(3)], [location]))
    write_description(path, None)
    with pytest.raises(ModelFileError, match="damaged"):
        inlier.load(path)


def test_full_disk_preserves_existing_file(path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        inlier.save(inlier.OneClassKNN().fit(ROWS), path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_kill_during_save_preserves_existing_file(path):
    before = path.read_bytes()
    script = "import os, sys\nfrom inlier._utils.files import write_atomically\n"
    script += "with write_atomically(sys.argv[1]) as temporary_path:\n"
    script += "    temporary_path.write_bytes(b'PK')\n    os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", script, path], check=False).returncode == -9
    assert path.read_bytes() == before


def test_saving_keeps_permissions_and_links(path):
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    inlier.save(inlier.OneClassKNN().fit(ROWS), link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert isinstance(inlier.load(path), inlier.OneClassKNN)


def test_intrinsic_boundary_model_saves_score_distribution(path):
    inlier.save(inlier.SVDD(reject_rate=None).fit(ROWS), path)
    assert inlier.load(path).with_reject_rate(0.05).offset_ == inlier.SVDD().fit(ROWS).offset_


def test_save_error_names_the_cause(path):
    with pytest.raises(ValueError, match="not fitted"):
        inlier.save(inlier.SVDD(), path)
    with pytest.raises(TypeError, match="metric="):
        inlier.save(inlier.OneClassKNN(metric=lambda a, b: np.abs(a - b).max()).fit(ROWS), path)


def test_a_new_file_is_private_even_while_it_is_written(tmp_path, monkeypatch):
    modes = []
    monkeypatch.setattr(os, "fsync", lambda file: modes.append(os.fstat(file).st_mode))
    mask = os.umask(0)
    try:
        inlier.save(inlier.OneClassKNN().fit(ROWS), tmp_path / "new")
    finally:
        os.umask(mask)
    file_modes = [*filter(stat.S_ISREG, modes), (tmp_path / "new").stat().st_mode]
    assert list(map(stat.S_IMODE, file_modes)) == [0o600, 0o600]


def test_lock_prevents_lost_updates(path):
    inlier.save(inlier.OneClassKNN().fit(ROWS), path)
    (link := path.with_name("link")).symlink_to(path)

    def update_model(number):
        with locked(link if number % 2 else path):
            inlier.save(inlier.load(path).partial_fit([[number, 0.0]]), path)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(update_model, range(4)))
    assert len(inlier.load(path).training_scores_) == len(ROWS) + 4


@pytest.mark.parametrize(
    "cv",
    [
        model_selection.KFold(4, shuffle=True, random_state=3),
        model_selection.RepeatedKFold(n_splits=3, n_repeats=2, random_state=1),
        model_selection.ShuffleSplit(3, test_size=0.3, random_state=np.random.RandomState(1)),
        model_selection.TimeSeriesSplit(3, gap=2),
        model_selection.PredefinedSplit(np.arange(40) % 3),
        model_selection.LeaveOneOut(),
        list(model_selection.KFold(3).split(ROWS)),
    ],
    ids=lambda cv: type(cv).__name__,
)
def test_splitter_round_trips(path, cv):
    model = inlier.OneClassKNN(cv=cv).fit(ROWS)
    inlier.save(model, path)
    assert inlier.load(path).fit(ROWS).offset_ == model.fit(ROWS).offset_


def test_custom_splitter_is_omitted_and_refit_raises(path):
    class Halves:
        def split(self, X, y=None, groups=None):
            return model_selection.KFold(2).split(X)

    model = inlier.OneClassKNN(cv=Halves()).fit(ROWS)
    inlier.save(model, path)
    inlier.save(inlier.load(path), path)
    assert_array_equal(inlier.load(path).p_values(ROWS), model.p_values(ROWS))
    with pytest.raises(ValueError, match=r"cv was a Halves.*set_params"):
        inlier.load(path).partial_fit(ROWS + 1)


def test_metadata_requests_are_saved(path):
    with sklearn.config_context(enable_metadata_routing=True):
        model = inlier.SVDD().set_fit_request(groups="session", sample_weight=False).fit(ROWS)
    inlier.save(model, path)
    assert inlier.load(path).get_metadata_routing().fit.requests == model.get_metadata_routing().fit.requests


def test_subjects_may_be_uuids(path):
    subjects = np.array([uuid.UUID(int=1), uuid.UUID(int=2)] * 20)
    model = inlier.PerSubject().fit(ROWS, subjects)
    inlier.save(model, path)
    assert_array_equal(inlier.load(path).p_values(ROWS, subjects), model.p_values(ROWS, subjects))


def test_identity_depends_on_training_rows_and_model():
    start = datetime.datetime.now(datetime.UTC)
    model = inlier.OneClassKNN().fit(ROWS)
    first = identity(model)
    second = identity(inlier.OneClassKNN().fit(ROWS.tolist()))
    assert start <= first.fitted_at <= second.fitted_at <= datetime.datetime.now(datetime.UTC)
    assert (second.id, second.training_digest) == (first.id, first.training_digest)
    for other in model.with_reject_rate(0.2), inlier.SVDD().fit(ROWS):
        assert identity(other).id != first.id
        assert identity(other).training_digest == first.training_digest
    updated = identity(model.partial_fit(ROWS[:1] + 1))
    assert updated.id != first.id
    assert updated.training_digest == identity(inlier.SVDD().fit([*ROWS, ROWS[0] + 1])).training_digest
    assert updated.training_digest != first.training_digest
