"""Features of each frame of a recording, in dB: band energies, impulsiveness and the envelope spectrum."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Literal, NamedTuple, Self

import numpy as np
from scipy import fft

from inlier import _schema as s
from inlier._data.recordings import MAX_CHANNELS, MIN_RECORDING_LENGTH, Recording
from inlier._features.base import FeatureExtractor, FeatureRows
from inlier._utils.typing import Array, FloatArray, IndexArray

MAX_FRAME_LENGTH = 2**20
_DEFAULT_FRAME_SECONDS = 0.1
_MIN_DEFAULT_FRAME_LENGTH = 1024
# The tapered fraction of the Tukey window. Frames overlap by as much, so their flat parts are contiguous.
_TAPER_FRACTION = 0.25
# As a fraction of the Nyquist frequency. Above it, the level depends on the anti-aliasing filter.
_MAX_FREQUENCY = 0.9
# Bands are third octaves, limited to this range of widths.
_MIN_BAND_BINS = 4
_MAX_BAND_FRACTION = 1 / 32
# The octaves below `_MAX_FREQUENCY` that are demodulated.
_CARRIER_COUNT = 4
# The envelope spectrum has half-octave bands up to this frequency in Hz, or up to this many cycles per frame.
_MAX_MODULATION_FREQUENCY = 640
_MIN_MODULATION_STOP_BIN = 64
_POWER_FLOOR = 1e-100
_RELATIVE_POWER_FLOOR = 1e-14
# Values transformed at a time, which bounds the memory.
_BATCH_VALUE_COUNT = 2**17

type FeatureKind = Literal["energy", "impulsiveness", "modulation"]


class SpectralFeature(NamedTuple):
    """One column of the features. The frequencies are in Hz."""

    kind: FeatureKind
    channel: int
    low_frequency: float
    high_frequency: float


@s.exclude_caches_from_pickle
@dataclass(frozen=True)
class SpectrumExtractor(FeatureExtractor):
    """One row per frame of a `Recording`, whose `sample_rate` must be set.

    A recording at a higher rate is resampled by Fourier's method: frames of equal duration have equal bin
    frequencies, so the bins above `sample_rate / 2` are dropped.
    """

    sample_rate: float
    frame_length: int
    channel_count: int

    is_data_dependent = False

    @classmethod
    def from_recordings(cls, recordings: Sequence[Recording], frame_duration: float | None) -> Self:
        """Use the lowest sample rate, and by default a frame no longer than the typical recording."""
        rates = [recording.get_sample_rate() for recording in recordings]
        sample_rate = min(rates)
        if frame_duration is None:
            lengths = [
                int(recording.length * sample_rate / rate)
                for recording, rate in zip(recordings, rates, strict=True)
            ]
            # An outlier among the lengths is refused later, instead of shortening every frame.
            typical_length = min(length for length in lengths if 2 * length >= statistics.median(lengths))
            default_length = max(round(_DEFAULT_FRAME_SECONDS * sample_rate), _MIN_DEFAULT_FRAME_LENGTH)
            frame_length = min(default_length, typical_length, MAX_FRAME_LENGTH)
        else:
            frame_length = round(frame_duration * sample_rate)
        if not MIN_RECORDING_LENGTH <= frame_length <= MAX_FRAME_LENGTH:
            raise ValueError(
                f"A frame has {frame_length:,} samples at {sample_rate:g} Hz; expected "
                f"{MIN_RECORDING_LENGTH} to {MAX_FRAME_LENGTH:,}. Change frame_duration."
            )
        return cls(sample_rate, frame_length, statistics.mode(item.channel_count for item in recordings))

    def transform(self, X: Sequence[Recording]) -> FeatureRows:
        return FeatureRows.from_blocks(np.concatenate(list(self.iter_features(item))) for item in X)

    def iter_features(self, recording: Recording) -> Iterator[FloatArray]:
        """Yield the features of consecutive batches of frames, each of shape (n_frames, n_features)."""
        starts = self.compute_frame_starts(recording)
        batch_size = max(1, _BATCH_VALUE_COUNT // (self._get_native_length(recording) * self.channel_count))
        for index in range(0, len(starts), batch_size):
            yield self.extract_frames(recording, starts[index : index + batch_size])

    def compute_frame_starts(self, recording: Recording) -> IndexArray:
        """Return the first sample of each frame. The frames are evenly spaced and cover the recording."""
        length = self._get_native_length(recording)
        last_start = recording.length - length
        step_count = int(np.ceil(last_start / (length * (1 - _TAPER_FRACTION)) - _TAPER_FRACTION / 2))
        return np.linspace(0, last_start, step_count + 1).round().astype(np.intp)

    def extract_frames(self, recording: Recording, starts: IndexArray) -> FloatArray:
        """Return the features (n_frames, n_features) of the frames at `starts`, which must be ascending."""
        length = self._get_native_length(recording)
        segment = recording.read_segment(int(starts[0]), int(starts[-1]) + length)
        frames = np.lib.stride_tricks.sliding_window_view(segment, length, axis=0)[starts - starts[0]]
        with np.errstate(over="ignore", invalid="ignore"):
            features = self._compute_features(frames).reshape(len(starts), -1)
        if not np.isfinite(features).all():
            raise ValueError(f"{recording.name} has values up to {np.abs(segment).max():g}, which overflow.")
        return features

    def _get_native_length(self, recording: Recording) -> int:
        """Return the frame length at the recording's own rate, after checking that it can be scored."""
        rate = recording.get_sample_rate()
        if recording.channel_count != self.channel_count:
            raise ValueError(
                f"{recording.name} has {recording.channel_count} channels; expected {self.channel_count}."
            )
        if rate < self.sample_rate:
            raise ValueError(
                f"{recording.name} is sampled at {rate:g} Hz; expected at least {self.sample_rate:g} Hz, "
                "since resampling cannot restore the higher bands. Fit a model at the lower rate."
            )
        length = round(self.frame_length * rate / self.sample_rate)
        if recording.length < length:
            raise ValueError(
                f"{recording.name} lasts {recording.length / rate:.4g} s; expected at least one frame of "
                f"{length / rate:.4g} s."
            )
        return length

    def _compute_features(self, frames: FloatArray) -> FloatArray:
        """Map frames (n_frames, n_channels, n_times) to (n_frames, n_channels, n_channel_features)."""
        window = _build_tukey_window(frames.shape[-1])
        frames = frames - frames.mean(axis=-1, keepdims=True)
        frames *= window
        spectrum = fft.rfft(frames, norm="forward")[..., : self._band_edges[-1]]
        # Scaled so that the bands sum to the signal's variance.
        energies = _sum_band_powers(spectrum, self._band_edges) * (2 / np.mean(window**2))
        floor = _POWER_FLOOR + _RELATIVE_POWER_FLOOR * energies.sum(axis=-1, keepdims=True)
        # At unit power, single precision suffices for the envelopes, which take most of the time.
        amplitude = np.sqrt(energies.sum(axis=-1, keepdims=True) + floor)
        normalized = (spectrum * (1 / amplitude)).astype(np.complex64)
        kurtoses = []
        modulations = []
        for low, high in pairwise(self._carrier_edges):
            # Zero padding to twice the bandwidth keeps the squared envelope free of aliasing.
            length = fft.next_fast_len(2 * max(high - low, self._modulation_edges[-1]), real=True)
            analytic = fft.ifft(normalized[..., low:high], length, norm="forward")
            envelope = analytic.real**2 + analytic.imag**2 + _RELATIVE_POWER_FLOOR
            envelope /= envelope.mean(axis=-1, keepdims=True)
            kurtoses.append(np.mean(envelope**2, axis=-1))
            window_power = _build_tukey_window(length) ** 2
            envelope -= (window_power / window_power.mean()).astype(np.float32)
            envelope_spectrum = fft.rfft(envelope, norm="forward")
            # The envelope spectrum of noise is inversely proportional to the carrier's bandwidth.
            modulations.append((high - low) * _sum_band_powers(envelope_spectrum, self._modulation_edges))
        modulation = np.mean(modulations, axis=0) + _RELATIVE_POWER_FLOOR
        powers = np.concatenate([energies + floor, np.stack(kurtoses, axis=-1), modulation], axis=-1)
        return np.asarray(10 * np.log10(powers))

    @cached_property
    def _band_edges(self) -> list[int]:
        """The first FFT bin of each band, and the end of the last."""
        stop = int(_MAX_FREQUENCY * self.frame_length / 2)
        max_width = round(_MAX_BAND_FRACTION * self.frame_length / 2)
        edges = [1]
        while edges[-1] < stop:
            edges.append(
                edges[-1] + max(_MIN_BAND_BINS, min(round(edges[-1] * (2 ** (1 / 3) - 1)), max_width))
            )
        return [*edges[:-2], stop] if 2 * (stop - edges[-2]) < max_width else [*edges[:-1], stop]

    @cached_property
    def _carrier_edges(self) -> list[int]:
        return [self._band_edges[-1] >> octave for octave in range(_CARRIER_COUNT, -1, -1)]

    @cached_property
    def _modulation_edges(self) -> list[int]:
        """The edges within the widest carrier's bandwidth, above which an envelope has no power."""
        stop = max(_MAX_MODULATION_FREQUENCY * self.frame_length / self.sample_rate, _MIN_MODULATION_STOP_BIN)
        edges = [2, *(round(2 ** (exponent / 2)) for exponent in range(4, 40))]
        return [edge for edge in edges if edge <= min(stop, self._band_edges[-1] // 2)]

    @cached_property
    def features(self) -> list[SpectralFeature]:
        """The meaning of each column."""
        bin_width = self.sample_rate / self.frame_length
        edges_by_kind: dict[FeatureKind, list[int]] = {
            "energy": self._band_edges,
            "impulsiveness": self._carrier_edges,
            "modulation": self._modulation_edges,
        }
        return [
            SpectralFeature(kind, channel, (low - 0.5) * bin_width, (high - 0.5) * bin_width)
            for channel in range(self.channel_count)
            for kind, edges in edges_by_kind.items()
            for low, high in pairwise(edges)
        ]

    def get_feature_names_out(self) -> list[str]:
        return list(map(self.format_feature, self.features))

    def format_feature(self, feature: SpectralFeature) -> str:
        """Return a name such as "3.2 to 3.6 kHz" or "modulation at 110 to 160 Hz on channel 2"."""
        divisor, unit = (1000, "kHz") if feature.low_frequency >= 1000 else (1, "Hz")
        low, high = (
            np.format_float_positional(frequency / divisor, 3, fractional=False, trim="-")
            for frequency in (feature.low_frequency, feature.high_frequency)
        )
        prefix = "" if feature.kind == "energy" else f"{feature.kind} at "
        suffix = f" on channel {feature.channel + 1}" if self.channel_count > 1 else ""
        return f"{prefix}{low} to {high} {unit}{suffix}"

    @classmethod
    def build_codec(cls) -> s.FieldCodec:
        return s.record(
            cls,
            sample_rate=s.number(above=0),
            frame_length=s.count(low=MIN_RECORDING_LENGTH, high=MAX_FRAME_LENGTH),
            channel_count=s.count(low=1, high=MAX_CHANNELS),
            taper_fraction=s.constant(_TAPER_FRACTION),
            max_frequency=s.constant(_MAX_FREQUENCY),
            min_band_bins=s.constant(_MIN_BAND_BINS),
            max_band_fraction=s.constant(_MAX_BAND_FRACTION),
            carrier_count=s.constant(_CARRIER_COUNT),
            max_modulation_frequency=s.constant(_MAX_MODULATION_FREQUENCY),
            min_modulation_stop_bin=s.constant(_MIN_MODULATION_STOP_BIN),
            power_floor=s.constant(_POWER_FLOOR),
            relative_power_floor=s.constant(_RELATIVE_POWER_FLOOR),
        )


@lru_cache(maxsize=16)
def _build_tukey_window(length: int) -> FloatArray:
    """Return a periodic Tukey window. `scipy.signal` has one, but is slow to import."""
    position = np.arange(length) / length
    ramp = np.minimum(np.minimum(position, 1 - position) / (_TAPER_FRACTION / 2), 1)
    return np.asarray(np.sin(np.pi / 2 * ramp) ** 2)


def _sum_band_powers(spectrum: Array, edges: list[int]) -> FloatArray:
    """Sum the squared magnitudes of `spectrum` (..., n_bins) between consecutive `edges`."""
    bins = spectrum[..., : edges[-1]]
    return np.asarray(np.add.reduceat(bins.real**2 + bins.imag**2, edges[:-1], axis=-1))
