"""The detector of vibration and sound: nearest neighbors on the spectral features of frames."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from inlier._data.indexing import check_per_row_values, select_evenly_spaced
from inlier._data.recordings import Recording, open_recording
from inlier._data.validation import check_fitted, check_number
from inlier._features.spectra import SpectralFeature, SpectrumExtractor
from inlier._schema.estimators import record_training
from inlier._utils.parallel import limit_threads
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.detectors.docstrings import expand_detector_docstring
from inlier.detectors.feature_detector import FeatureDetector, register_feature_detector
from inlier.detectors.knn import OneClassKNN

_MIN_TRAINING_FRAMES = 10
# Fewer recordings than this cannot calibrate a rate, so they are cut into `_BLOCK_COUNT` blocks in all.
_MIN_HELD_OUT_RECORDINGS = 5
_BLOCK_COUNT = 10
# A training frame is an outlier if its held-out distance exceeds this multiple of the 95th percentile.
_OUTLIER_DISTANCE_RATIO = 3
_MAX_EXPLAINED_FRAMES = 32
_MAX_REFERENCE_CANDIDATES = 1000
_MAX_REFERENCE_DEVIATION = 3
_REFERENCE_FRAME_COUNT = 8
_MAX_REASONS = 3
# Relative to the largest contribution, the least that joins a band to its neighbor or earns a reason.
_MIN_CONTRIBUTION_RATIO = 0.25
_NORMAL_RANGE_QUANTILES = 0.01, 0.5, 0.99


@dataclass(frozen=True)
class FrameVerdicts:
    """The verdicts on the frames of one recording. Each field has shape (n_frames,)."""

    start_times: FloatArray  # in seconds
    stop_times: FloatArray
    scores: FloatArray
    p_values: FloatArray
    is_anomaly: Array
    reasons: list[str]  # empty for a normal frame


@dataclass(frozen=True)
class SpectrumComparison:
    """The band levels of a recording and of the training frames, in dB, of shape (n_channels, n_bands)."""

    band_edges: FloatArray  # (n_bands + 1,), in Hz
    levels: FloatArray
    normal_low: FloatArray
    normal_median: FloatArray
    normal_high: FloatArray


@expand_detector_docstring
class WaveformDetector(FeatureDetector):
    """Detect unusual vibration or sound, from healthy recordings alone.

    Each frame is described by its band energies, its impulsiveness and its envelope spectrum, and is scored
    by the distance to the nearest training frames. Simes' test combines the frames of a recording, so one
    threshold serves frames and recordings of any length.

    A recording is the path of a WAV, FLAC, MAT or .npy file, an array of shape (n_times,) or
    (n_times, n_channels), or a pair `(array, sample_rate)`. X is a sequence of recordings, such as a list
    or the rows of a 2-D array.

    Parameters
    ----------
    sample_rate : float or None, default=None
        The rate, in Hz, of the recordings that do not state their own. When scoring, None stands for
        `sample_rate_`.
    reject_rate : float, default=0.05
        The fraction of new healthy frames to reject. The fraction of recordings is at most about that.
    frame_duration : float or None, default=None
        In seconds. None selects 0.1 s or 1,024 samples, whichever is longer, or the length of the training
        recordings if they are shorter.
    $n_jobs

    Attributes
    ----------
    sample_rate_ : float
        The lowest rate among the training recordings. A recording at a higher rate is resampled, and one
        at a lower rate is refused.
    frame_duration_ : float
        The frame duration in use, in seconds.
    offset_ : float
        The threshold: a recording or a frame whose score is lower is an anomaly.
    training_scores_ : ndarray of shape (n_recordings,)
        The held-out score of each training recording.

    Examples
    --------
    >>> import numpy as np
    >>> from inlier import WaveformDetector
    >>> noise = np.random.default_rng(0).normal(size=(42, 4000))
    >>> detector = WaveformDetector(sample_rate=8000, reject_rate=0.01).fit(noise[:40])
    >>> whistle = noise[41] + 2 * np.sin(2 * np.pi * 3000 * np.arange(4000) / 8000)
    >>> detector.predict([noise[40], whistle]).tolist()
    [1, -1]
    >>> detector.reasons([whistle])
    ['2.89 to 3.02 kHz is 18 dB above normal']
    """

    extractor_: SpectrumExtractor
    row_detector_: OneClassKNN

    def __init__(
        self,
        sample_rate: float | None = None,
        reject_rate: float = 0.05,
        *,
        frame_duration: float | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.sample_rate = sample_rate
        self.reject_rate = reject_rate
        self.frame_duration = frame_duration
        self.n_jobs = n_jobs

    @property
    def sample_rate_(self) -> float:
        check_fitted(self)
        return self.extractor_.sample_rate

    @property
    def frame_duration_(self) -> float:
        check_fitted(self)
        return self.extractor_.frame_length / self.extractor_.sample_rate

    def score_samples(self, X: Any) -> FloatArray:
        """Score each recording, independently of the rest of its batch.

        Parameters
        ----------
        X : sequence of length n_recordings
            The recordings.

        Returns
        -------
        ndarray of shape (n_recordings,)
            Higher is more normal.
        """
        return np.array([self._aggregate_scores(self._score_frames(item)) for item in self._open_fitted(X)])

    def score_rows(self, X: Any) -> list[FloatArray]:
        """Score each frame of each recording.

        Parameters
        ----------
        X : sequence of length n_recordings
            The recordings.

        Returns
        -------
        list of ndarray of shape (n_frames,)
            The frame scores, to which `offset_` applies.
        """
        return list(map(self._score_frames, self._open_fitted(X)))

    def predict_frames(self, recording: Any) -> FrameVerdicts:
        """Give a verdict on each frame of one recording.

        Parameters
        ----------
        recording : path, array or (array, sample_rate)
            The recording.

        Returns
        -------
        FrameVerdicts
            Each frame's `start_times` and `stop_times` in seconds, `scores`, `p_values`, `is_anomaly`, and
            `reasons`, which are empty for a normal frame.
        """
        (opened,) = self._open_fitted([recording])
        batch_scores = []
        reasons = []
        with limit_threads(self.n_jobs):
            for features in self.extractor_.iter_features(opened):
                batch_scores.append(scores := self.row_detector_.score_samples(features))
                reasons += [
                    self._format_reason(row[None]) if score < self.offset_ else ""
                    for row, score in zip(features, scores, strict=True)
                ]
        scores = np.concatenate(batch_scores)
        start_times = self.extractor_.compute_frame_starts(opened) / opened.get_sample_rate()
        return FrameVerdicts(
            start_times,
            start_times + self.frame_duration_,
            scores,
            self.p_values_of_scores(scores),
            scores < self.offset_,
            reasons,
        )

    def explain(self, X: Any) -> FloatArray:
        """Compute the feature contributions of the frames that determine each recording's score.

        Parameters
        ----------
        X : sequence of length n_recordings
            The recordings.

        Returns
        -------
        ndarray of shape (n_recordings, n_features)
            Higher is more anomalous. `extractor_.get_feature_names_out()` names the columns.
        """
        return np.array(
            [
                self.row_detector_.explain(self._extract_decisive_frames(recording)).mean(axis=0)
                for recording in self._open_fitted(X)
            ]
        )

    def reasons(self, X: Any) -> list[str]:
        """Say how each recording differs most from similar training frames.

        Parameters
        ----------
        X : sequence of length n_recordings
            The recordings.

        Returns
        -------
        list of str
            Up to three reasons for each recording, such as "3.2 to 3.6 kHz is 14 dB above normal".
        """
        return [self._format_reason(self._extract_decisive_frames(item)) for item in self._open_fitted(X)]

    def compare_spectrum(self, recording: Any) -> SpectrumComparison:
        """Compute a recording's band levels, and the range of the training frames' levels.

        Parameters
        ----------
        recording : path, array or (array, sample_rate)
            The recording.

        Returns
        -------
        SpectrumComparison
            `band_edges` in Hz and, in dB per Hz for each channel and band, the `levels` of the frames that
            determine the score, and the training frames' 1st, 50th and 99th percentiles: `normal_low`,
            `normal_median` and `normal_high`.
        """
        (opened,) = self._open_fitted([recording])
        features = self.extractor_.features
        bands = [feature for feature in features if feature.kind == "energy" and not feature.channel]
        edges = np.array([bands[0].low_frequency, *(band.high_frequency for band in bands)])
        rows = np.vstack(
            [
                self._extract_decisive_frames(opened).mean(axis=0),
                np.quantile(self.row_detector_.history_.values, _NORMAL_RANGE_QUANTILES, axis=0),
            ]
        )
        energies = rows[:, [feature.kind == "energy" for feature in features]]
        densities = energies.reshape(len(rows), -1, len(bands)) - 10 * np.log10(np.diff(edges))
        return SpectrumComparison(edges, *densities)

    def _open_recordings(self, X: Any, default_rate: float | None) -> list[Recording]:
        if self.sample_rate is not None:
            default_rate = check_number("sample_rate", self.sample_rate, 0)
        samples = self._validate_samples(X)
        if np.isscalar(samples[0]) and not isinstance(samples[0], str):
            raise ValueError("X is a sequence of numbers; expected a sequence of recordings, such as [X].")
        recordings = [open_recording(sample, f"Recording {index}") for index, sample in enumerate(samples)]
        return [replace(item, sample_rate=item.sample_rate or default_rate) for item in recordings]

    def _open_fitted(self, X: Any) -> list[Recording]:
        return self._open_recordings(X, self.sample_rate_)

    def _fit_samples(self, samples: list[Any], y: Any, sample_weight: Any, groups: Any) -> None:
        reject_rate = self._get_requested_reject_rate()
        duration = self.frame_duration
        duration = None if duration is None else check_number("frame_duration", duration, 0)
        recordings = self._open_recordings(samples, None)
        weights = self._resolve_sample_weights(samples, y, sample_weight)
        if not len(indices := np.flatnonzero(weights)):
            raise ValueError("y marks every recording as an anomaly (-1); expected +1 for the healthy ones.")
        training_recordings = [recordings[index] for index in indices]
        self.extractor_ = SpectrumExtractor.from_recordings(training_recordings, duration)
        rows = self.extractor_.transform(training_recordings)
        self.n_features_in_ = rows.values.shape[1]
        if (frame_count := len(np.unique(rows.values, axis=0))) < _MIN_TRAINING_FRAMES:
            raise ValueError(
                f"The recordings have {frame_count} distinct frames; expected at least "
                f"{_MIN_TRAINING_FRAMES}. Add recordings, or lower frame_duration."
            )
        if groups is None:
            frame_groups = _assign_frame_groups(rows.row_counts)
        else:
            groups = check_per_row_values("groups", groups, len(samples))
            frame_groups = groups[indices].repeat(rows.row_counts)
        frame_scores, is_outlier = self._fit_frames(
            rows.values, weights[indices].repeat(rows.row_counts), frame_groups
        )
        if is_outlier.any():
            _warn_outliers(training_recordings, rows.split_by_sample(is_outlier))
        self._calibration = calibration = self.row_detector_._get_calibration()
        scores = dict(zip(indices.tolist(), rows.split_by_sample(frame_scores), strict=True))
        training_scores = [
            self._aggregate_scores(scores[index] if index in scores else self._score_frames(recording))
            for index, recording in enumerate(recordings)
        ]
        self._calibration = replace(calibration, training_scores=np.array(training_scores))
        self._set_reject_rate(reject_rate)
        record_training(self, rows.values)

    def _fit_frames(
        self, features: FloatArray, weights: FloatArray, groups: Array
    ) -> tuple[FloatArray, Array]:
        """Fit `row_detector_`, and return each frame's held-out score and whether it is an outlier.

        Outliers, such as a snapshot taken at standstill, are excluded: in a training set of about
        1 / reject_rate frames, one of them would become the threshold and hide every fault.
        """
        self.row_detector_ = OneClassKNN(scale="standard").fit(features, None, weights, groups)
        scores = self.row_detector_.training_scores_.copy()
        limit = _OUTLIER_DISTANCE_RATIO * np.nanquantile(scores, 0.05, method="lower")
        is_outlier = (scores < limit) & (limit < 0)
        if is_outlier.any():
            is_kept = ~is_outlier
            self.row_detector_.fit(features[is_kept], None, weights[is_kept], groups[is_kept])
            scores[is_kept] = self.row_detector_.training_scores_
        return scores, is_outlier

    def _score_frames(self, recording: Recording) -> FloatArray:
        with limit_threads(self.n_jobs):
            batches = self.extractor_.iter_features(recording)
            return np.concatenate(list(map(self.row_detector_.score_samples, batches)))

    def _compute_simes_terms(self, frame_scores: FloatArray) -> FloatArray:
        """Return n * p_(k) / k for the ascending p-values. Their minimum is the recording's p-value."""
        p_values = self._get_calibration().distribution.compute_p_values(np.sort(frame_scores))
        return p_values * len(p_values) / np.arange(1, len(p_values) + 1)

    def _aggregate_scores(self, row_scores: FloatArray) -> float:
        """Return the frame score whose p-value is the recording's."""
        if len(row_scores) == 1:
            return float(row_scores[0])
        p_value = max(float(self._compute_simes_terms(row_scores).min()), 1e-300)
        return self._get_calibration().distribution.compute_threshold(p_value)

    def _select_rows(self, row_scores: FloatArray) -> IndexArray:
        """Return the lowest-scoring frames, up to the one whose Simes term is least."""
        return row_scores.argsort(kind="stable")[: self._compute_simes_terms(row_scores).argmin() + 1]

    def _extract_decisive_frames(self, recording: Recording) -> FloatArray:
        """Return the features of a sample of the frames that determine the recording's score."""
        indices = select_evenly_spaced(
            self._select_rows(self._score_frames(recording)), _MAX_EXPLAINED_FRAMES
        )
        starts = self.extractor_.compute_frame_starts(recording)[indices]
        return np.concatenate([self.extractor_.extract_frames(recording, start) for start in starts[:, None]])

    def _estimate_normal_levels(self, levels: FloatArray) -> FloatArray:
        """Return the mean of the training frames in the operating condition of `levels` (n_features,).

        Deviations are capped, since the nearest frames would be those biased toward the fault.
        """
        values = self.row_detector_.history_.values
        candidates = values[select_evenly_spaced(np.arange(len(values)), _MAX_REFERENCE_CANDIDATES)]
        deviations = np.abs(candidates - levels) / (candidates.std(axis=0) + 1e-9)
        order = np.minimum(deviations, _MAX_REFERENCE_DEVIATION).sum(axis=1).argsort(kind="stable")
        return np.asarray(candidates[order[:_REFERENCE_FRAME_COUNT]].mean(axis=0))

    def _format_reason(self, features: FloatArray) -> str:
        """Describe how frames (n_frames, n_features) differ from similar training frames."""
        levels = features.mean(axis=0)
        normal_levels = self._estimate_normal_levels(levels)
        powers = 10 ** (levels / 10)
        normal_powers = 10 ** (normal_levels / 10)
        # Standard deviations times dB, so that a small change in a steady tone does not hide a large one.
        deviations = np.sqrt(self.row_detector_.explain(features).mean(axis=0))
        contributions = deviations * np.abs(levels - normal_levels)
        descriptions = self.extractor_.features
        ranges = _merge_adjacent_features(descriptions, contributions, powers > normal_powers)
        reasons = []
        for columns in ranges[:_MAX_REASONS]:
            if contributions[columns].sum() < _MIN_CONTRIBUTION_RATIO * contributions[ranges[0]].sum():
                break
            merged = descriptions[columns[0]]._replace(
                high_frequency=descriptions[columns[-1]].high_frequency
            )
            difference = 10 * math.log10(powers[columns].sum() / normal_powers[columns].sum())
            level = f"{abs(difference):.{int(abs(difference) < 9.95)}f} dB"
            direction = "above" if difference > 0 else "below"
            reasons.append(f"{self.extractor_.format_feature(merged)} is {level} {direction} normal")
        return "; ".join(reasons)


def _assign_frame_groups(frame_counts: IndexArray) -> IndexArray:
    """Label each frame with its recording or, if the recordings are few, with a contiguous block of it."""
    recording_count = len(frame_counts)
    block_count = (
        1 if recording_count >= _MIN_HELD_OUT_RECORDINGS else math.ceil(_BLOCK_COUNT / recording_count)
    )
    return np.concatenate(
        [
            index * block_count + np.arange(frame_count) * block_count // frame_count
            for index, frame_count in enumerate(frame_counts)
        ]
    )


def _warn_outliers(recordings: list[Recording], outlier_masks: list[Array]) -> None:
    names = [item.name for item, mask in zip(recordings, outlier_masks, strict=True) if mask.any()]
    warnings.warn(
        f"Excluded {sum(map(np.count_nonzero, outlier_masks))} of {sum(map(len, outlier_masks))} training "
        f"frames as outliers, in {', '.join(names[:5])}{' and others' * (len(names) > 5)}. Similar frames "
        "will be flagged; if they are healthy, add more recordings of that condition.",
        stacklevel=4,
    )


def _merge_adjacent_features(
    features: list[SpectralFeature], contributions: FloatArray, is_above: Array
) -> list[list[int]]:
    """Group the columns into runs of adjacent bands that deviate alike, by descending contribution."""
    is_large = contributions >= _MIN_CONTRIBUTION_RATIO**2 * contributions.max()
    ranges: list[list[int]] = []
    previous_key = None
    for column, feature in enumerate(features):
        key = (feature.kind, feature.channel, is_above[column]) if is_large[column] else None
        if key is not None and key != previous_key:
            ranges.append([])
        if key is not None:
            ranges[-1].append(column)
        previous_key = key
    return sorted(ranges, key=lambda columns: -contributions[columns].sum())


register_feature_detector(WaveformDetector, 1, SpectrumExtractor)
