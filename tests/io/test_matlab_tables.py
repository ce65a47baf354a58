"""MAT files with a matrix X and labels y are tables."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_equal
from scipy import sparse
from scipy.io import savemat

from inlier._io.options import TableError
from inlier._io.reading import read_table
from inlier.cli import main
from inlier.persistence.sample_models import RECORDINGS, find_data_kind

LABELS = (np.arange(300) >= 290).astype(np.uint8)[:, None]
MATRIX = np.random.default_rng(0).normal(size=(300, 3)) + 9 * LABELS


def save_version_73(path, variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in variables.items():
            if isinstance(values, h5py.ExternalLink):
                file[name] = values
                continue
            if sparse.issparse(values):
                node = file.create_group(name)
                node.update({"data": values.data, "ir": values.indices, "jc": values.indptr})
                node.attrs["MATLAB_sparse"] = values.shape[0]
            else:
                node = file.create_dataset(name, data=values.T, compression="gzip")
            node.attrs["MATLAB_class"] = np.bytes_("double")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


@pytest.mark.parametrize("save", [savemat, save_version_73])
@pytest.mark.parametrize(
    "matrix", [MATRIX, MATRIX.T, sparse.csc_array(MATRIX)], ids=["dense", "transposed", "sparse"]
)
def test_matrix_and_labels_are_columns(tmp_path, save, matrix):
    save(path := tmp_path / "table.mat", {"X": matrix, "y": LABELS})
    table = read_table(path)
    assert list(table.columns) == ["X[1]", "X[2]", "X[3]", "y"]
    assert_equal(np.column_stack(list(map(table.parse_numbers, table.columns))), np.hstack([MATRIX, LABELS]))
    assert find_data_kind(path) is None
    assert find_data_kind(tmp_path) is None


@pytest.mark.parametrize("names", ["X", "xy", "XYZ"])
def test_signals_are_recordings(tmp_path, names):
    savemat(path := tmp_path / "signal.mat", dict.fromkeys(names, MATRIX[:, :1] if names[1:] else MATRIX))
    assert find_data_kind(path) is RECORDINGS


def test_commands_need_label_option_and_flag_anomalies(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    savemat("train.mat", {"X": MATRIX, "y": LABELS})
    savemat("new.mat", {"X": MATRIX[[0, -1]]})
    fit = ["fit", "train.mat", "-o", "model.inlier", "--method", "ellipsoid"]
    assert main(fit) == 2
    assert "Pass --label 'y' --normal" in capfd.readouterr().err
    assert main([*fit, "--label", "y", "--normal", "0"]) == 0
    assert main(["predict", "model.inlier", "new.mat"]) == 0
    assert [line.split(",")[1] for line in capfd.readouterr().out.split()] == [
        "prediction",
        "normal",
        "anomaly",
    ]


@pytest.mark.parametrize(
    ("save", "variables", "message"),
    [
        (savemat, {"A": MATRIX, "B": MATRIX}, "expected a matrix X"),
        (savemat, {"X": MATRIX, "y": LABELS[:7]}, "expected one label for each of the 300 rows"),
        (savemat, {"X": 1j * MATRIX}, "expected real numbers"),
        (savemat, {"X": sparse.csc_array((10**8, 5))}, "expands to 500,000,000 cells"),
        (save_version_73, {"X": h5py.ExternalLink("other.mat", "X")}, "stored in another file"),
    ],
)
def test_invalid_variables_raise(tmp_path, save, variables, message):
    save(path := tmp_path / "table.mat", variables)
    with pytest.raises(TableError, match=message):
        read_table(path)
