"""Recordings of vibration or sound, from arrays and from WAV, FLAC, MAT and .npy files.

Audio and .npy files are read in segments, so memory does not grow with their length.
"""

import io
import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from inlier._utils.typing import Array, FloatArray

RECORDING_SUFFIXES = (".wav", ".flac", ".mat", ".npy")
MAX_CHANNELS = 64
# Values over all channels: 12 hours of one channel at 48 kHz.
MAX_VALUES = 2**31
# A MAT file cannot be read in segments.
MAX_MAT_VALUES = 2**26
MIN_RECORDING_LENGTH = 256
_SAMPLE_RATE_VARIABLES = ("fs", "sr", "sample_rate", "samplerate", "sampling_rate")
_MAT_NUMERIC_CLASSES = ("double", "single", "int", "uint")
# A recorder that writes to a pipe cannot seek back, and leaves a RIFF size of at least this.
_MIN_PLACEHOLDER_RIFF_SIZE = 0x7FFF0000
_MAT_HEADER_BYTES = 128
# The variables of the most recently read MAT file, so that a directory of them is not held in memory.
_MAT_CACHE: dict[object, list[Array]] = {}

type _Source = Path | bytes


@dataclass(frozen=True)
class Recording:
    """A multichannel signal whose values are read on demand."""

    name: str  # for error messages
    length: int
    channel_count: int
    sample_rate: float | None  # in Hz; None if the source does not state it
    _read_values: Callable[[int, int], Array]

    def get_sample_rate(self) -> float:
        if self.sample_rate is None:
            raise ValueError(
                f"{self.name} does not state its sample rate. Set sample_rate (--sample-rate), in Hz."
            )
        return self.sample_rate

    def read_segment(self, start: int, stop: int) -> FloatArray:
        """Return time steps `start` to `stop`, of shape (stop - start, n_channels)."""
        with _convert_decoder_errors(self.name):
            values = np.asarray(self._read_values(start, stop), np.float64)
        if len(values) != stop - start:
            raise ValueError(
                f"{self.name} is truncated: it has {start + len(values):,} samples; expected {self.length:,}."
            )
        if not (is_finite := np.isfinite(values)).all():
            index = start + int(is_finite.all(axis=1).argmin())
            raise ValueError(f"{self.name} has NaN or infinity at sample {index:,}; expected finite values.")
        return values


def open_recording(source: Any, name: str) -> Recording:
    """Open a path, an array, or an (array, sample_rate) pair. `name` identifies an array in errors."""
    match source:
        case Recording():
            return source
        case str() | os.PathLike():
            return _open_file(Path(source), str(source), MAX_VALUES)
        case tuple((values, Real() as sample_rate)) if np.ndim(values):
            return _wrap_array(values, name, float(sample_rate))
    return _wrap_array(source, name, None)


def decode_recording(content: bytes, name: str, max_values: int) -> Recording:
    """Open the bytes of a WAV, FLAC or .npy file, which may decompress to at most `max_values` values."""
    if content.startswith(b"MATLAB"):  # SciPy cannot limit the size that a variable decompresses to
        raise ValueError(f"{name} is a MAT file; expected WAV, FLAC or .npy.")
    return _open_file(content, name, max_values)


def _open_file(source: _Source, name: str, max_values: int) -> Recording:
    with _open_stream(source) as stream:
        header = stream.read(8)
        byte_count = stream.seek(0, os.SEEK_END)
    if not byte_count:
        raise ValueError(f"{name} is empty; expected a WAV, FLAC, MAT or .npy recording.")
    if header.startswith(b"MATLAB"):
        return _open_mat(source, name, min(max_values, MAX_MAT_VALUES))
    if header.startswith(b"\x93NUMPY"):
        return _open_npy(source, name, max_values)
    if not header.startswith((b"RIFF", b"RF64", b"fLaC", b"ID3")):
        raise ValueError(f"{name} is not a WAV, FLAC, MAT (version 5 to 7) or .npy file.")
    # libsndfile silently reads a truncated WAV file as a shorter recording.
    riff_size = int.from_bytes(header[4:], "little")
    if header.startswith(b"RIFF") and byte_count < riff_size < _MIN_PLACEHOLDER_RIFF_SIZE:
        raise ValueError(f"{name} is truncated: it has {byte_count:,} bytes; expected {riff_size + 8:,}.")
    return _open_audio(source, name, max_values)


def _open_stream(source: _Source) -> BinaryIO:
    return source.open("rb") if isinstance(source, Path) else io.BytesIO(source)


@contextmanager
def _convert_decoder_errors(name: str) -> Iterator[None]:
    """Raise a ValueError that names the file. The decoders raise many types for damaged input."""
    try:
        yield
    except Exception as error:
        cause = str(getattr(error, "error_string", error)).rstrip(".")
        raise ValueError(f"{name} is damaged or unsupported: {cause}.") from error


def _open_audio(source: _Source, name: str, max_values: int) -> Recording:
    import soundfile  # deferred: it loads libsndfile

    def open_audio_file() -> Any:
        return soundfile.SoundFile(source if isinstance(source, Path) else io.BytesIO(source))

    def read_values(start: int, stop: int) -> Array:
        with open_audio_file() as file:
            file.seek(start)
            return np.asarray(file.read(stop - start, always_2d=True))

    with _convert_decoder_errors(name), open_audio_file() as file:
        recording = Recording(name, file.frames, file.channels, float(file.samplerate), read_values)
    return _check_recording(recording, max_values)


def _open_npy(source: _Source, name: str, max_values: int) -> Recording:
    def load_array() -> Array:
        if isinstance(source, Path):
            return np.asarray(np.load(source, mmap_mode="r"))
        return _view_npy_bytes(source)

    with _convert_decoder_errors(name):
        values = load_array()
    return _wrap_array_loader(load_array, values, name, None, max_values)


def _view_npy_bytes(content: bytes) -> Array:
    """Return a view of `content`. `np.load` would allocate the declared shape before reading any value."""
    stream = io.BytesIO(content)
    is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
    shape, is_fortran_order, dtype = read_header(stream)
    values = np.frombuffer(content, dtype, math.prod(shape), stream.tell())
    return values.reshape(shape, order="F" if is_fortran_order else "C")


def _open_mat(source: _Source, name: str, max_values: int) -> Recording:
    """Open a MAT file. Its signal variables are the channels, in order of name."""
    from scipy.io import loadmat, whosmat

    def load_variables(names: list[str]) -> list[Array]:
        with _open_stream(source) as stream, warnings.catch_warnings(action="ignore"):
            variables = loadmat(stream, variable_names=names)
        return [variables[variable] for variable in names]

    with _convert_decoder_errors(name), _open_stream(source) as stream:
        shapes = {
            variable: shape
            for variable, shape, class_name in sorted(whosmat(stream))
            if class_name.startswith(_MAT_NUMERIC_CLASSES) and len(shape) == 2
        }
        _check_mat_size(stream)
    signals = {
        variable: shape
        for variable, shape in shapes.items()
        if max(shape) >= MIN_RECORDING_LENGTH and variable.lower() not in ("t", "time")
    }
    if len(lengths := {max(shape) for shape in signals.values()}) != 1:
        raise ValueError(
            f"{name} has the numeric variables {shapes}; expected one or more signals of equal length, "
            f"at least {MIN_RECORDING_LENGTH}."
        )
    rate_names = [
        variable
        for variable, shape in shapes.items()
        if shape == (1, 1) and variable.lower() in _SAMPLE_RATE_VARIABLES
    ]
    with _convert_decoder_errors(name):
        sample_rate = float(load_variables(rate_names[:1])[0].item()) if rate_names else None

    def read_values(start: int, stop: int) -> Array:
        if (arrays := _MAT_CACHE.get(read_values)) is None:
            _MAT_CACHE.clear()
            arrays = _MAT_CACHE[read_values] = load_variables(list(signals))
        if any(map(np.iscomplexobj, arrays)):
            raise TypeError("the signal is complex; expected real numbers")
        return np.hstack([_orient_channels(values)[start:stop] for values in arrays])

    channel_count = sum(min(shape) for shape in signals.values())
    return _check_recording(
        Recording(name, lengths.pop(), channel_count, sample_rate, read_values), max_values
    )


def _check_mat_size(stream: BinaryIO) -> None:
    """Check that the last variable is complete. SciPy would omit the lost ones, such as the sample rate."""
    byte_count = stream.seek(0, os.SEEK_END)
    stream.seek(_MAT_HEADER_BYTES - 2)
    is_little_endian = stream.read(2) == b"IM"
    while tag := stream.read(8):
        if stream.seek(int.from_bytes(tag[4:], "little" if is_little_endian else "big"), 1) > byte_count:
            raise EOFError("its last variable is truncated")


def _wrap_array(source: Any, name: str, sample_rate: float | None) -> Recording:
    with _convert_decoder_errors(name):
        values = np.asarray(source)
    return _wrap_array_loader(lambda: values, values, name, sample_rate, MAX_VALUES)


def _wrap_array_loader(
    load_array: Callable[[], Array], values: Array, name: str, sample_rate: float | None, max_values: int
) -> Recording:
    """Wrap `load_array`, which returns `values` again, so that a memory map is not kept open."""
    if values.dtype.kind not in "iuf" or values.ndim not in (1, 2):
        raise ValueError(
            f"{name} has dtype {values.dtype} and shape {values.shape}; expected real numbers of shape "
            "(n_times,) or (n_times, n_channels)."
        )
    length, channel_count = _orient_channels(values).shape if values.size else (0, 1)
    recording = Recording(name, length, channel_count, sample_rate, partial(_slice_array, load_array))
    return _check_recording(recording, max_values)


def _slice_array(load_array: Callable[[], Array], start: int, stop: int) -> Array:
    return _orient_channels(load_array())[start:stop]


def _orient_channels(values: Array) -> Array:
    """Return a view of shape (n_times, n_channels). Time is the longer axis."""
    values = np.atleast_2d(values)
    return values.T if values.shape[1] > values.shape[0] else values


def _check_recording(recording: Recording, max_values: int) -> Recording:
    name = recording.name
    if recording.length < MIN_RECORDING_LENGTH:
        raise ValueError(f"{name} has {recording.length} samples; expected at least {MIN_RECORDING_LENGTH}.")
    if recording.channel_count > MAX_CHANNELS:
        raise ValueError(f"{name} has {recording.channel_count} channels; expected at most {MAX_CHANNELS}.")
    if (value_count := recording.length * recording.channel_count) > max_values:
        raise ValueError(f"{name} has {value_count:,} values; expected at most {max_values:,}. Split it.")
    if recording.sample_rate is not None and not 0 < recording.sample_rate < math.inf:
        raise ValueError(f"{name} has the sample rate {recording.sample_rate}; expected a positive number.")
    return recording
