"""Reading recordings from WAV, FLAC, MAT and .npy files."""

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_array_equal
from scipy.io import savemat

from inlier._data.recordings import decode_recording, open_recording

VALUES = np.random.default_rng(0).integers(-3000, 3000, (5000, 2)) / 2**15
SUFFIXES = ".wav", ".flac", ".mat", ".npy"


def write_recording(path, values=VALUES):
    if path.suffix == ".mat":
        variables = {"right": values[:, 1], "left": values[:, :1], "time": np.arange(len(values))}
        savemat(path, variables | {"Fs": 8000, "rpm": 1797, "unit": "g"}, do_compression=True)
    elif path.suffix == ".npy":
        np.save(path, values.T)
    else:
        soundfile.write(path, values, 8000)
    return path


def read_all(recording):
    return recording.read_segment(0, recording.length)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_file_and_its_bytes_give_written_values(tmp_path, suffix):
    path = write_recording(tmp_path / f"pump{suffix}")
    recordings = [open_recording(path, "")]
    if suffix != ".mat":
        recordings.append(decode_recording(path.read_bytes(), "upload", 10_000))
    for recording in recordings:
        assert (recording.length, recording.channel_count) == VALUES.shape
        assert recording.sample_rate == (None if suffix == ".npy" else 8000)
        assert_array_equal(recording.read_segment(1234, 4500), VALUES[1234:4500])


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("kept_fraction", [0, 0.001, 0.01, 0.5, 0.9])
def test_truncated_file_is_named_in_error(tmp_path, suffix, kept_fraction):
    path = write_recording(tmp_path / f"pump{suffix}")
    content = path.read_bytes()
    path.write_bytes(content[: int(kept_fraction * len(content))])
    with pytest.raises(ValueError, match=f"pump{suffix} "):
        read_all(open_recording(path, ""))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_oversized_file_is_refused_before_decoding(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr("inlier._data.recordings.MAX_VALUES", 9999)
    with pytest.raises(ValueError, match=f"pump{suffix} has 10,000 values; expected at most 9,999"):
        open_recording(write_recording(tmp_path / f"pump{suffix}"), "")


def test_wav_with_placeholder_sizes_is_read(tmp_path):
    content = bytearray(write_recording(tmp_path / "pump.wav").read_bytes())
    content[4:8] = content[40:44] = b"\xff" * 4
    assert_array_equal(read_all(decode_recording(bytes(content), "upload", 10_000)), VALUES)


def test_mat_signals_of_unequal_length_are_refused(tmp_path):
    savemat(tmp_path / "pump.mat", {"a": np.ones(300), "b": np.ones(400)})
    with pytest.raises(ValueError, match=r"pump.mat has the numeric variables .*'b': \(1, 400\)"):
        open_recording(tmp_path / "pump.mat", "")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.where(np.arange(500) == 321, np.nan, 1), "NaN or infinity at sample 321"),
        (np.ones(500, complex), "dtype complex128"),
        (np.full(500, None), "damaged or unsupported"),
        (np.ones(0), "has 0 samples"),
        (np.ones((500, 100)), "has 100 channels"),
    ],
)
def test_invalid_array_is_refused(tmp_path, values, message):
    np.save(tmp_path / "pump.npy", values)
    with pytest.raises(ValueError, match=f"pump.npy .*{message}"):
        read_all(open_recording(tmp_path / "pump.npy", ""))
