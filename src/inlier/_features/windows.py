"""Features of the sliding windows of one channel, and the period that sets their lengths.

A window's features depend on that window alone, so they are causal at its last step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from inlier import _schema as s
from inlier._features.base import FeatureExtractor, FeatureRows
from inlier._utils.typing import FloatArray

MIN_WINDOW_LENGTH = 4
MIN_SCALE = 1e-3  # the floor of every divisor, in training standard deviations
LEVEL_WINDOW_LENGTHS = (16, 64, 256)
LEVEL_FEATURE_NAMES = ("mean", "std", "max", "min", "range")
_DEFAULT_PERIOD = 32
_MIN_PERIOD = 6
_MAX_PERIOD = 1000
_MIN_PEAK_PROMINENCE = 0.1  # in autocorrelation
_SEGMENT_COUNT = 32
_STRIDES_PER_WINDOW = 8


def compute_autocovariance(values: FloatArray) -> FloatArray:
    """Return the unnormalized autocovariance of `values` (n_steps,) at each lag. NaN counts as the mean."""
    from scipy import fft  # deferred: only fitting needs it

    fft_length = fft.next_fast_len(2 * len(values))
    power = np.abs(fft.rfft(np.nan_to_num(values - np.nanmean(values)), fft_length)) ** 2
    return np.asarray(fft.irfft(power, fft_length)[: len(values)])


def estimate_period(values: FloatArray) -> int:
    """Return the lag of the highest prominent autocorrelation peak of `values` (n_steps,), or 32 if none."""
    from scipy.signal import find_peaks  # deferred: slow to import

    autocovariance = compute_autocovariance(values)[: min(len(values) // 3, _MAX_PERIOD)]
    peaks, _ = find_peaks(autocovariance, prominence=_MIN_PEAK_PROMINENCE * autocovariance[0])
    peaks = peaks[peaks >= _MIN_PERIOD]
    return int(peaks[autocovariance[peaks].argmax()]) if len(peaks) else _DEFAULT_PERIOD


def extract_level_features(windows: FloatArray) -> FloatArray:
    """Map `windows` (n_windows, window_length) to the columns `LEVEL_FEATURE_NAMES`."""
    maximum = windows.max(axis=1)
    minimum = windows.min(axis=1)
    return np.column_stack([windows.mean(axis=1), windows.std(axis=1), maximum, minimum, maximum - minimum])


def extract_amplitude_features(windows: FloatArray) -> FloatArray:
    """Map `windows` (n_windows, window_length) to at most 32 segment means, centered in each window."""
    window_length = windows.shape[1]
    if window_length > _SEGMENT_COUNT:
        edges = np.arange(_SEGMENT_COUNT + 1) * window_length // _SEGMENT_COUNT
        windows = np.add.reduceat(windows, edges[:-1], axis=1) / np.diff(edges)
    return np.asarray(windows - windows.mean(axis=1, keepdims=True))


def extract_shape_features(windows: FloatArray) -> FloatArray:
    """Map `windows` (n_windows, window_length) to z-normalized segment means."""
    centered = extract_amplitude_features(windows)
    return np.asarray(centered / np.maximum(centered.std(axis=1, keepdims=True), MIN_SCALE))


FEATURE_FUNCTIONS: dict[str, Callable[[FloatArray], FloatArray]] = {
    "level": extract_level_features,
    "shape": extract_shape_features,
    "amplitude": extract_amplitude_features,
}


@dataclass(frozen=True)
class WindowExtractor(FeatureExtractor):
    """One row per strided window. A sample is one standardized channel, of shape (n_steps,)."""

    is_data_dependent = False

    family: str  # a key of `FEATURE_FUNCTIONS`
    window_length: int

    @property
    def stride(self) -> int:
        return max(1, self.window_length // _STRIDES_PER_WINDOW)

    def transform(self, X: Any) -> FeatureRows:
        return FeatureRows.from_blocks(self.extract_features(values, np.s_[:: self.stride]) for values in X)

    def extract_features(self, values: FloatArray, starts: Any) -> FloatArray:
        """Return the features of the windows of `values` at `starts`, a slice or an index array."""
        return FEATURE_FUNCTIONS[self.family](sliding_window_view(values, self.window_length)[starts])

    def get_feature_names_out(self) -> list[str]:
        if self.family == "level":
            return list(LEVEL_FEATURE_NAMES)
        return [f"segment_{index}" for index in range(min(self.window_length, _SEGMENT_COUNT))]

    @classmethod
    def build_codec(cls) -> s.FieldCodec:
        return s.record(
            cls,
            family=s.option(*FEATURE_FUNCTIONS),
            window_length=s.count(low=MIN_WINDOW_LENGTH),
            segment_count=s.constant(_SEGMENT_COUNT),
            strides_per_window=s.constant(_STRIDES_PER_WINDOW),
            min_scale=s.constant(MIN_SCALE),
        )
