"""`SubsequenceDetector`: a score for each step of a series, from the windows that cover it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self

import numpy as np

from inlier import _schema as s
from inlier._data.indexing import find_labeled_anomalies
from inlier._data.output import support_frame_output
from inlier._data.samples import WeightedSamples
from inlier._data.validation import check_count, check_fitted, check_number, check_rows
from inlier._dependence import DependenceStructure, DependenceSummary
from inlier._features.windows import MIN_WINDOW_LENGTH
from inlier._utils.parallel import limit_threads
from inlier._utils.tags import EstimatorTags, check_scores_separate_rows
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.calibration.distribution import fit_score_distribution
from inlier.calibration.held_out import THRESHOLD_FIELD_CODECS, Calibration
from inlier.detectors.base import Detector
from inlier.detectors.channel_model import (
    CHANNEL_MODEL_CODEC,
    FILTER_LENGTH,
    MIN_STEPS_PER_WINDOW,
    MIN_TRAINING_STEPS,
    ChannelModel,
    Measurements,
    find_complete_windows,
    fit_channel_model,
)
from inlier.detectors.fitting import FitContext

# A training series with fewer effectively independent steps cannot back a rate.
_MIN_EFFECTIVE_SIZE = 16
# A peak starts a stretch of its own if the score falls by this fraction before any higher peak.
_MIN_RELATIVE_PROMINENCE = 0.5


@dataclass(frozen=True)
class Stretch:
    """An unusual range of steps, explained at its lowest-scoring step.

    Attributes
    ----------
    start : int
        The index of its first step.
    stop : int
        One past the index of its last step.
    peak : int
        The index of its lowest-scoring step.
    score : float
        The score at `peak`; higher is more normal.
    p_value : float
        The p-value at `peak`.
    channel : int
        The index of the channel that sets the score.
    channel_name : str
        Its column name, or "x0", "x1" and so on.
    cause : {"level", "shape", "amplitude", "residual"}
        The evidence that contributes most. "residual" is a step that its neighbors do not predict.
    window_start : int
        The first step of the most unusual window at `peak`.
    window_length : int
        That window's length, in steps.
    nearest_start : int
        The first step of the most similar window in the training series.
    """

    start: int
    stop: int
    peak: int
    score: float
    p_value: float
    channel: int
    channel_name: str
    cause: str
    window_start: int
    window_length: int
    nearest_start: int


class SubsequenceDetector(Detector):
    """Detects unusual stretches of an evenly sampled series, with one score for each step.

    Windows of several lengths are compared with the nearest training window in level, shape and amplitude,
    and each step with a linear prediction from its neighbors. Channels are scored separately, and a step gets
    the score of its most unusual channel. A score depends on later steps too; for live data, use `Monitor`.

    X has the shape (n_steps, n_channels), or (n_steps,) for one channel. An isolated NaN is imputed. No
    window spans two or more consecutive NaN, so two rows of NaN separate recordings.

    Parameters
    ----------
    window_lengths : int or sequence of int, default=None
        The window lengths in steps, each from 4 to a quarter of the training steps. If None, level uses 16,
        64 and 256, and shape and amplitude use half, one and two periods of each channel.
    reject_rate : float, default=0.01
        The fraction of new normal steps to reject, between 0 and 1. It holds for a stationary series.
    n_jobs : int, default=None
        The number of threads; all cores if None.

    Attributes
    ----------
    window_lengths_ : list of list of int
        The window lengths of each channel.
    min_steps_ : int
        The length of the shortest series that can be scored.
    training_series_ : ndarray of shape (n_steps, n_channels)
        The training series, with NaN at excluded steps.
    channels_ : tuple
        The fitted model of each channel.
    training_scores_ : ndarray of shape (n_steps,)
        The held-out score of each training step.
    offset_ : float
        The threshold on `score_samples`.
    n_features_in_ : int
        The number of channels.

    Examples
    --------
    >>> import numpy as np
    >>> from inlier import SubsequenceDetector
    >>> wave = np.sin(np.arange(3000) * np.pi / 20) + np.random.default_rng(0).normal(0, 0.05, 3000)
    >>> detector = SubsequenceDetector().fit(wave[:2000])
    >>> new = wave[2000:].copy()
    >>> new[500:520] *= -1
    >>> stretch = min(detector.find_stretches(new), key=lambda stretch: stretch.score)
    >>> stretch.start < 510 < stretch.stop, stretch.cause
    (True, 'shape')
    """

    _estimator_tags = EstimatorTags("series", is_calibrated=True)

    channels_: tuple[ChannelModel, ...]

    def __init__(
        self, window_lengths: Any = None, reject_rate: float = 0.01, *, n_jobs: int | None = None
    ) -> None:
        self.window_lengths = window_lengths
        self.reject_rate = reject_rate
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any = None) -> Self:  # type: ignore[override]
        """Fit to a normal series, and set the threshold from five held-out blocks of it.

        Parameters
        ----------
        X : array-like of shape (n_steps, n_channels) or (n_steps,)
            The training series, of at least 64 steps.
        y : array-like of shape (n_steps,), default=None
            +1 for a normal step and -1 for an anomaly, which is excluded. Any other `y` is ignored.

        Returns
        -------
        SubsequenceDetector
            This detector. A failed fit leaves it unchanged.
        """
        fitted = self._copy_estimator(fitted=False)
        with limit_threads(self.n_jobs):
            fitted._fit_series(X, y)
        self.__dict__ = dict(vars(fitted))
        return self

    def score_samples(self, X: Any) -> FloatArray:
        """Score each step. A step for which `lacks_values` is True scores below the threshold.

        Parameters
        ----------
        X : array-like of shape (n_steps, n_channels) or (n_steps,)
            A series of at least `min_steps_` steps.

        Returns
        -------
        ndarray of shape (n_steps,)
            Higher is more normal.
        """
        series = self._prepare_series(X)
        scores = -self._score_channels(series).max(axis=1)
        distribution = self._get_calibration().distribution
        rejected_score = math.nextafter(self.offset_ - distribution.typical_difference, -math.inf)
        scores[_find_unscorable_steps(series)] = min(distribution.sentinel_score, rejected_score)
        return np.asarray(scores)

    @support_frame_output
    def explain(self, X: Any) -> FloatArray:
        """Compute each channel's anomaly score. `find_stretches` adds the window and its nearest normal one.

        Parameters
        ----------
        X : array-like of shape (n_steps, n_channels) or (n_steps,)
            A series of at least `min_steps_` steps.

        Returns
        -------
        ndarray of shape (n_steps, n_channels)
            Higher is more anomalous. The maximum of a row is minus the step's score.
        """
        return self._score_channels(self._prepare_series(X))

    def find_stretches(self, X: Any) -> list[Stretch]:
        """Group the rejected steps into stretches, and explain each.

        Rejected steps up to 16 apart share a stretch. Steps that lack values start none.

        Parameters
        ----------
        X : array-like of shape (n_steps, n_channels) or (n_steps,)
            A series of at least `min_steps_` steps.

        Returns
        -------
        list of Stretch
            In time order.
        """
        series = self._prepare_series(X)
        channel_scores = self._score_channels(series)
        steps = np.flatnonzero((-channel_scores.max(axis=1) < self.offset_) & ~_find_unscorable_steps(series))
        starts = steps[np.diff(steps, prepend=-FILTER_LENGTH) >= FILTER_LENGTH]
        stops = steps[np.diff(steps, append=len(series) + FILTER_LENGTH) >= FILTER_LENGTH] + 1
        return self._explain_ranges(
            starts,
            stops,
            channel_scores,
            lambda index: self.channels_[index].measure_values(series[:, index]),
        )

    def rank_training_stretches(self, count: int = 10) -> list[Stretch]:
        """Rank the stretches of the training series by their held-out scores, as `inlier scan --time` does.

        Each fifth of the series is compared with the rest, so an anomaly that recurs there is not found.

        Parameters
        ----------
        count : int, default=10
            The maximum number of stretches.

        Returns
        -------
        list of Stretch
            The most unusual first, whether or not it is below the threshold.
        """
        from scipy.signal import find_peaks, peak_widths  # deferred: slow to import

        check_fitted(self)
        count = check_count("count", count, 1)
        with limit_threads(self.n_jobs):
            channel_scores = np.column_stack(
                [channel.score_steps(channel.measure_held_out_values()) for channel in self.channels_]
            )
        heights = np.pad(channel_scores.max(axis=1), 1)  # so that a peak can be at either end
        peaks, properties = find_peaks(heights, distance=FILTER_LENGTH, prominence=0)
        peaks = peaks[properties["prominences"] >= _MIN_RELATIVE_PROMINENCE * heights[peaks]]
        peaks = peaks[np.argsort(-heights[peaks], kind="stable")[:count]]
        _, _, left_edges, right_edges = peak_widths(heights, peaks)
        return self._explain_ranges(
            np.ceil(left_edges).astype(np.intp) - 1,
            right_edges.astype(np.intp),
            channel_scores,
            lambda index: self.channels_[index].measure_held_out_values(),
        )

    def lacks_values(self, X: Any) -> Array:
        """Find the steps that lie among 17 consecutive values in no channel. They are always rejected.

        Parameters
        ----------
        X : array-like of shape (n_steps, n_channels) or (n_steps,)
            A series of at least `min_steps_` steps.

        Returns
        -------
        ndarray of shape (n_steps,)
            True for a step that cannot be scored.
        """
        return _find_unscorable_steps(self._prepare_series(X))

    def find_drift(self, scores: FloatArray) -> None:
        """Return None: a range of low scores is an anomalous stretch, which `find_stretches` reports.

        Parameters
        ----------
        scores : ndarray of shape (n_steps,)
            Ignored.
        """

    @property
    def window_lengths_(self) -> list[list[int]]:
        """The window lengths of each channel."""
        return [channel.window_lengths for channel in self.channels_]

    @property
    def min_steps_(self) -> int:
        """The length of the shortest series that can be scored."""
        return max(FILTER_LENGTH, *map(max, self.window_lengths_))

    @property
    def training_series_(self) -> FloatArray:
        """The training series, of shape (n_steps, n_channels)."""
        return np.column_stack([channel.restore_training_values() for channel in self.channels_])

    def _fit_scaler(self, rows: WeightedSamples, context: FitContext) -> None:
        """Refuse the row-wise fitting procedure, which `scan` and `GridSearch` start with this hook."""
        check_scores_separate_rows(self)

    def _allows_missing(self) -> bool:
        return True

    def _get_requested_reject_rate(self) -> float:
        return check_number("reject_rate", self.reject_rate, 0, 1)

    def _validate_features(self, X: Any, *, reset: bool) -> FloatArray:
        X = np.asarray(X)[:, None] if np.ndim(X) == 1 else X
        return check_rows(self, X, reset=reset, allow_missing=True)

    def _validate_window_lengths(self, step_count: int) -> list[int] | None:
        if self.window_lengths is None:
            return None
        lengths = np.atleast_1d(self.window_lengths).tolist()
        max_length = step_count // MIN_STEPS_PER_WINDOW
        if not lengths or not all(
            isinstance(length, Integral) and MIN_WINDOW_LENGTH <= int(length) <= max_length
            for length in lengths
        ):
            raise ValueError(
                f"window_lengths must be integers from {MIN_WINDOW_LENGTH} to {max_length}, a quarter of the "
                f"{step_count:,} training steps; got {self.window_lengths!r}."
            )
        return list(lengths)

    def _get_channel_names(self) -> list[str]:
        default_names = [f"x{index}" for index in range(self.n_features_in_)]
        return list(getattr(self, "feature_names_in_", default_names))

    def _fit_series(self, X: Any, y: Any, channel_names: Sequence[str] = ()) -> None:
        reject_rate = self._get_requested_reject_rate()
        series = self._validate_features(X, reset=True)
        if len(series) < MIN_TRAINING_STEPS:
            raise ValueError(f"The series has {len(series)} steps; expected at least {MIN_TRAINING_STEPS}.")
        window_lengths = self._validate_window_lengths(len(series))
        if (is_anomaly := find_labeled_anomalies(y, len(series))) is not None:
            series = np.where(is_anomaly[:, None], np.nan, series)
        channels = []
        scores = np.zeros(len(series))
        for name, values in zip(channel_names or self._get_channel_names(), series.T, strict=True):
            channel, measurements = fit_channel_model(values, window_lengths, repr(name))
            channels.append(channel)
            np.minimum(scores, -channel.score_steps(measurements), out=scores)
        self.channels_ = tuple(channels)
        self._calibration = _calibrate_steps(
            scores, _find_unscorable_steps(self.training_series_), self.min_steps_
        )
        self._set_reject_rate(reject_rate)

    def _prepare_series(self, X: Any) -> FloatArray:
        """Validate, standardize and impute X. The result has contiguous columns."""
        series = self._validate_features(X, reset=False)
        if len(series) < self.min_steps_:
            raise ValueError(
                f"The series has {len(series):,} steps; expected at least {self.min_steps_:,}, the longest "
                "window. Include earlier steps, or fit with shorter window_lengths."
            )
        return np.array(
            [channel.prepare_values(series[:, index]) for index, channel in enumerate(self.channels_)]
        ).T

    def _score_channels(self, series: FloatArray) -> FloatArray:
        with limit_threads(self.n_jobs):
            return np.column_stack(
                [
                    channel.score_steps(channel.measure_values(values))
                    for channel, values in zip(self.channels_, series.T, strict=True)
                ]
            )

    def _explain_ranges(
        self,
        starts: IndexArray,
        stops: IndexArray,
        channel_scores: FloatArray,
        measure_channel: Callable[[int], Measurements],
    ) -> list[Stretch]:
        """Explain each range at its peak.

        starts, stops : (n_ranges,). channel_scores : (n_steps, n_channels).
        Measurements are recomputed by `measure_channel`, so that only one channel's are in memory.
        """
        scores = -channel_scores.max(axis=1)
        ranges = list(zip(starts.tolist(), stops.tolist(), strict=True))
        peaks = np.array([start + scores[start:stop].argmin() for start, stop in ranges], np.intp)
        p_values = self.p_values_of_scores(scores[peaks])
        channel_indices = channel_scores[peaks].argmax(axis=1)
        names = self._get_channel_names()
        stretches = {}
        for channel_index in np.unique(channel_indices).tolist():
            indices = np.flatnonzero(channel_indices == channel_index)
            with limit_threads(self.n_jobs):
                measurements = measure_channel(channel_index)
            explanations = self.channels_[channel_index].explain_steps(measurements, peaks[indices])
            for index, explanation in zip(indices.tolist(), explanations, strict=True):
                stretches[index] = Stretch(
                    *ranges[index],
                    peak=int(peaks[index]),
                    score=float(scores[peaks[index]]),
                    p_value=float(p_values[index]),
                    channel=channel_index,
                    channel_name=names[channel_index],
                    **explanation._asdict(),
                )
        return [stretches[index] for index in range(len(ranges))]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = replace(tags.input_tags, one_d_array=True, sparse=False)
        return tags


def fit_named_channels(
    detector: SubsequenceDetector, series: FloatArray, channel_names: Sequence[str]
) -> None:
    """Fit a new `detector` to a matrix, with `channel_names` in its error messages."""
    with limit_threads(detector.n_jobs):
        detector._fit_series(series, None, channel_names)


def _find_unscorable_steps(series: FloatArray) -> Array:
    """Return the steps of `series` (n_steps, n_channels) that no complete window of any channel covers."""
    is_complete = np.any([find_complete_windows(values, FILTER_LENGTH) for values in series.T], axis=0)
    return np.asarray(np.convolve(is_complete, np.ones(FILTER_LENGTH)) == 0)


def _calibrate_steps(scores: FloatArray, is_unscorable: Array, window_length: int) -> Calibration:
    """Fit the distribution of held-out `scores` (n_steps,), which are dependent within `window_length`."""
    observed_scores = scores[~is_unscorable]
    steps = np.arange(len(observed_scores))
    summary = DependenceSummary(window_length)
    design_effect = DependenceStructure(steps, steps, summary).estimate_design_effect(observed_scores)
    distribution = fit_score_distribution(observed_scores, np.ones(len(steps)), design_effect=design_effect)
    return Calibration(
        np.where(is_unscorable, distribution.sentinel_score, scores),
        distribution,
        replace(summary, is_short=distribution.effective_size < _MIN_EFFECTIVE_SIZE),
    )


s.register_schema(
    SubsequenceDetector,
    1,
    s.input_feature_fields("features")
    | THRESHOLD_FIELD_CODECS
    | {"channels": s.tuple_of(CHANNEL_MODEL_CODEC, "features")},
)
