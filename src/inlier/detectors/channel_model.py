"""The anomaly score of each step of one channel, from its windows and from a linear prediction.

Scores here increase with abnormality. NaN marks a missing step: an isolated one is imputed, and a window that
contains any other is skipped.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from inlier import _schema as s
from inlier._algorithms.neighbor_index import DistanceMetric, NeighborIndex
from inlier._data.samples import prepare_samples
from inlier._features.windows import (
    FEATURE_FUNCTIONS,
    LEVEL_WINDOW_LENGTHS,
    MIN_SCALE,
    MIN_WINDOW_LENGTH,
    WindowExtractor,
    estimate_period,
)
from inlier._utils.typing import Array, FloatArray, IndexArray

# The `ablation` part of the subsequences benchmark measures each family.
FAMILY_WEIGHTS = {"level": 1.0, "shape": 3.0, "amplitude": 1.0, "residual": 1.0}
MIN_TRAINING_STEPS = 64
# With this many steps per window, every held-out block has references that do not overlap it.
MIN_STEPS_PER_WINDOW = 4
_CONTEXT_RADIUS = 8  # a step is predicted from this many steps on each side
FILTER_LENGTH = 2 * _CONTEXT_RADIUS + 1
_MAX_REFERENCE_COUNT = 2048
_MAX_REGRESSION_ROWS = 10_000
_FOLD_COUNT = 5
_RIDGE = 1e-4
_MAX_STANDARDIZED_VALUE = 1e100  # keeps squared distances finite
_CELL_BATCH_SIZE = 1 << 20


class WindowMatches(NamedTuple):
    """The nearest reference of each strided window. Both arrays have the shape (n_windows,)."""

    distances: FloatArray  # NaN for a skipped window
    nearest_starts: IndexArray


class Measurements(NamedTuple):
    """One channel's unstandardized evidence."""

    errors: FloatArray  # (n_steps,): absolute prediction errors; NaN without a complete context
    matches: list[WindowMatches]  # one per window component


class WindowExplanation(NamedTuple):
    """The family that contributes most to a step's score, and the window that shows it best."""

    cause: str
    window_start: int
    window_length: int
    nearest_start: int


@dataclass(frozen=True)
class Standardizer:
    center: float
    scale: float

    @classmethod
    def from_measurements(cls, values: FloatArray) -> Self:
        return cls(float(np.nanmean(values)), max(float(np.nanstd(values)), MIN_SCALE))

    def transform(self, values: FloatArray) -> FloatArray:
        with np.errstate(over="ignore"):
            standardized = (values - self.center) / self.scale
        return standardized.clip(-_MAX_STANDARDIZED_VALUE, _MAX_STANDARDIZED_VALUE)


def find_complete_windows(values: FloatArray, window_length: int) -> Array:
    """Return, for each window start in `values` (n_steps,), whether the window has no NaN."""
    missing_counts = np.append(0, np.isnan(values).cumsum())
    return np.asarray(missing_counts[window_length:] == missing_counts[:-window_length])


@dataclass(frozen=True)
class LinearPredictor:
    """A ridge regression of a step on the `_CONTEXT_RADIUS` steps before and after it."""

    error_filter: FloatArray  # (FILTER_LENGTH,), with 1 at the center
    intercept: float

    @classmethod
    def from_windows(cls, values: FloatArray, starts: IndexArray) -> Self:
        """Fit to the complete windows of `values` (n_steps,) at `starts`."""
        rows = sliding_window_view(values, FILTER_LENGTH)[starts[:: -(-len(starts) // _MAX_REGRESSION_ROWS)]]
        context = np.delete(rows, _CONTEXT_RADIUS, axis=1)
        context -= context.mean(axis=0)
        gram = context.T @ context
        penalty = _RIDGE * max(np.trace(gram) / len(gram), MIN_SCALE**2)
        coefficients = np.linalg.solve(
            gram + penalty * np.eye(len(gram)), context.T @ rows[:, _CONTEXT_RADIUS]
        )
        error_filter = np.insert(-coefficients, _CONTEXT_RADIUS, 1)
        return cls(error_filter, float(rows.mean(axis=0) @ error_filter))

    def compute_errors(self, values: FloatArray) -> FloatArray:
        """Return each step's signed error, or NaN if its context is incomplete. values : (n_steps,)."""
        errors = np.correlate(values, self.error_filter) - self.intercept
        return np.pad(errors, _CONTEXT_RADIUS, constant_values=np.nan)

    def impute_isolated_steps(self, values: FloatArray) -> FloatArray:
        """Replace each NaN between two observed steps by its prediction, or else by their mean."""
        indices = np.flatnonzero(np.isnan(values[1:-1])) + 1
        if not len(indices):
            return values
        imputed = values.copy()
        imputed[indices] = (values[indices - 1] + values[indices + 1]) / 2
        imputed[indices] -= np.nan_to_num(self.compute_errors(imputed)[indices])
        return imputed


@dataclass(frozen=True)
class ReferenceWindows:
    """A search index of training windows."""

    extractor: WindowExtractor
    starts: IndexArray  # the training step of each row of `index`
    index: NeighborIndex

    @classmethod
    def from_features(cls, extractor: WindowExtractor, starts: IndexArray, features: FloatArray) -> Self:
        distinct = prepare_samples(features).first_indices  # duplicates slow the search down
        return cls(extractor, starts[distinct], NeighborIndex(DistanceMetric(), features[distinct]))

    def match_windows(self, values: FloatArray) -> WindowMatches:
        """Search for each strided window of `values` (n_steps,), in batches of bounded size."""
        length = self.extractor.window_length
        stride = self.extractor.stride
        is_complete = find_complete_windows(values, length)[::stride]
        matches = _allocate_matches(len(is_complete))
        batch_size = max(1, _CELL_BATCH_SIZE // length)
        for first in range(0, len(is_complete), batch_size):
            indices = np.flatnonzero(is_complete[first : first + batch_size])
            if len(indices):
                segment = values[first * stride : (first + batch_size - 1) * stride + length]
                features = self.extractor.transform([segment]).values[indices]
                distances, neighbors = self.index.find_neighbors(features, 1)
                matches.distances[first + indices] = distances[:, 0]
                matches.nearest_starts[first + indices] = self.starts[neighbors[:, 0]]
        return matches


def _allocate_matches(window_count: int) -> WindowMatches:
    return WindowMatches(np.full(window_count, np.nan), np.zeros(window_count, np.intp))


@dataclass(frozen=True)
class WindowComponent:
    """The distance to the nearest training window, for one family and one window length."""

    extractor: WindowExtractor
    reference_starts: IndexArray
    standardizer: Standardizer = Standardizer(0.0, 1.0)  # of the held-out distances

    def build_references(self, training_values: FloatArray) -> ReferenceWindows:
        features = self.extractor.extract_features(training_values, self.reference_starts)
        return ReferenceWindows.from_features(self.extractor, self.reference_starts, features)

    def match_held_out_windows(self, training_values: FloatArray) -> WindowMatches:
        """Search for each contiguous block of training windows among the references outside it."""
        length = self.extractor.window_length
        starts = self.reference_starts
        features = self.extractor.extract_features(training_values, starts)
        query_starts = np.arange(0, len(training_values) - length + 1, self.extractor.stride)
        parts = []
        for block in np.array_split(query_starts, _FOLD_COUNT):
            is_disjoint = (starts <= block[0] - length) | (starts >= block[-1] + length)
            if is_disjoint.any():
                references = ReferenceWindows.from_features(
                    self.extractor, starts[is_disjoint], features[is_disjoint]
                )
                parts.append(references.match_windows(training_values[block[0] : block[-1] + length]))
            else:
                parts.append(_allocate_matches(len(block)))
        return WindowMatches(*map(np.concatenate, zip(*parts, strict=True)))

    def compute_step_scores(self, distances: FloatArray, step_count: int) -> FloatArray:
        """Average the standardized `distances` (n_windows,) over each step's windows; NaN if it has none."""
        stride = self.extractor.stride
        kernel = np.ones(self.extractor.window_length // stride)
        sums = np.convolve(np.nan_to_num(self.standardizer.transform(distances)), kernel)
        with np.errstate(invalid="ignore"):
            scores = np.repeat(sums / np.convolve(~np.isnan(distances), kernel), stride)
        return np.pad(scores, (0, step_count - len(scores)), "edge")

    def find_worst_window(self, distances: FloatArray, step: int) -> int:
        """Return the index of the farthest window among those that score `step`, or else the nearest one."""
        stride = self.extractor.stride
        last = min(step // stride, len(distances) - 1)
        first = min(max(step // stride - self.extractor.window_length // stride + 1, 0), last)
        if not np.isnan(candidates := distances[first : last + 1]).all():
            return first + int(np.nanargmax(candidates))
        measured = np.flatnonzero(~np.isnan(distances))
        return int(measured[np.abs(measured - last).argmin()])


@s.exclude_caches_from_pickle
@dataclass(frozen=True)
class ChannelModel:
    """The fitted components of one channel. Methods take values from `prepare_values`."""

    standardizer: Standardizer
    training_values: FloatArray  # (n_training_steps,), standardized and imputed
    predictor: LinearPredictor
    error_standardizer: Standardizer
    components: tuple[WindowComponent, ...]

    @cached_property
    def _references(self) -> list[ReferenceWindows]:
        return [component.build_references(self.training_values) for component in self.components]

    @property
    def window_lengths(self) -> list[int]:
        return sorted({component.extractor.window_length for component in self.components})

    def prepare_values(self, raw_values: FloatArray) -> FloatArray:
        """Standardize and impute `raw_values` (n_steps,)."""
        return self.predictor.impute_isolated_steps(self.standardizer.transform(raw_values))

    def restore_training_values(self) -> FloatArray:
        """Return the training series in its original units."""
        return self.training_values * self.standardizer.scale + self.standardizer.center

    def measure_values(self, values: FloatArray) -> Measurements:
        matches = [references.match_windows(values) for references in self._references]
        return Measurements(np.abs(self.predictor.compute_errors(values)), matches)

    def measure_held_out_values(self) -> Measurements:
        """Measure each of `_FOLD_COUNT` contiguous blocks of the training series against the others."""
        values = self.training_values
        starts = np.flatnonzero(find_complete_windows(values, FILTER_LENGTH))
        errors = np.full(len(values), np.nan)
        for block in np.array_split(np.arange(len(starts)), _FOLD_COUNT):
            steps = starts[block] + _CONTEXT_RADIUS
            predictor = LinearPredictor.from_windows(values, np.delete(starts, block))
            errors[steps] = np.abs(predictor.compute_errors(values)[steps])
        return Measurements(
            errors, [component.match_held_out_windows(values) for component in self.components]
        )

    def score_families(self, measurements: Measurements) -> dict[str, FloatArray]:
        """Return each family's weighted score (n_steps,): the maximum of 0 and its components' scores."""
        step_count = len(measurements.errors)
        scores = {family: np.zeros(step_count) for family in FEATURE_FUNCTIONS}
        scores["residual"] = np.fmax(self.error_standardizer.transform(measurements.errors), 0)
        for component, matches in zip(self.components, measurements.matches, strict=True):
            family_scores = scores[component.extractor.family]
            np.fmax(
                family_scores, component.compute_step_scores(matches.distances, step_count), out=family_scores
            )
        return {family: weight * scores[family] for family, weight in FAMILY_WEIGHTS.items()}

    def score_steps(self, measurements: Measurements) -> FloatArray:
        return np.asarray(sum(self.score_families(measurements).values()))

    def explain_steps(self, measurements: Measurements, steps: IndexArray) -> list[WindowExplanation]:
        """Explain the score at each of `steps`. A residual has no window, and takes the highest-scoring."""
        family_scores = {
            family: scores[steps] for family, scores in self.score_families(measurements).items()
        }
        candidates = [
            (
                component,
                matches,
                component.compute_step_scores(matches.distances, len(measurements.errors))[steps],
            )
            for component, matches in zip(self.components, measurements.matches, strict=True)
            if not np.isnan(matches.distances).all()
        ]
        explanations = []
        for index, step in enumerate(steps.tolist()):
            cause = max(family_scores, key=lambda family: family_scores[family][index])
            ranks = [
                (component.extractor.family == cause, np.nan_to_num(scores[index], nan=-np.inf))
                for component, _, scores in candidates
            ]
            component, matches, _ = candidates[ranks.index(max(ranks))]
            window_index = component.find_worst_window(matches.distances, step)
            explanations.append(
                WindowExplanation(
                    cause,
                    window_index * component.extractor.stride,
                    component.extractor.window_length,
                    int(matches.nearest_starts[window_index]),
                )
            )
        return explanations

    def has_complete_references(self) -> bool:
        """Return whether every reference lies inside the training series and has no NaN."""
        return all(
            np.isin(
                component.reference_starts,
                np.flatnonzero(
                    find_complete_windows(self.training_values, component.extractor.window_length)
                ),
            ).all()
            for component in self.components
        )


def _select_components(values: FloatArray, window_lengths: Sequence[int] | None) -> list[WindowComponent]:
    """Choose the window lengths of `values` (n_steps,), and sample the references of each."""
    period = estimate_period(values)
    components = []
    for family in FEATURE_FUNCTIONS:
        defaults = LEVEL_WINDOW_LENGTHS if family == "level" else (period // 2, period, 2 * period)
        lengths = np.clip(window_lengths or defaults, MIN_WINDOW_LENGTH, len(values) // MIN_STEPS_PER_WINDOW)
        for length in np.unique(lengths).tolist():
            starts = np.flatnonzero(find_complete_windows(values, length))
            # Calibration needs references in other blocks. Gaps can leave too few of a long window.
            if len(starts) and np.ptp(starts) >= length + len(values) // _FOLD_COUNT:
                # A regular stride could alias with the period and omit phases, so the sample is random.
                sample = np.random.default_rng(0).choice(
                    starts, min(len(starts), _MAX_REFERENCE_COUNT), replace=False
                )
                components.append(WindowComponent(WindowExtractor(family, length), np.sort(sample)))
    return components


def fit_channel_model(
    raw_values: FloatArray, window_lengths: Sequence[int] | None, name: str
) -> tuple[ChannelModel, Measurements]:
    """Fit to `raw_values` (n_steps,), and measure them held out. `name` identifies the channel in errors."""
    starts = np.flatnonzero(find_complete_windows(raw_values, FILTER_LENGTH))
    missing_error = ValueError(
        f"Channel {name} has {np.isnan(raw_values).sum():,} of {len(raw_values):,} steps missing or "
        "excluded, which leaves too few complete windows; expected long runs of values in several parts of "
        "the series."
    )
    if len(starts) <= MIN_TRAINING_STEPS - FILTER_LENGTH:
        raise missing_error
    is_constant = np.nanmin(raw_values) == np.nanmax(raw_values)
    standardizer = (
        Standardizer(float(np.nanmin(raw_values)), 1.0)
        if is_constant
        else Standardizer(float(np.nanmean(raw_values)), float(np.nanstd(raw_values)) or 1.0)
    )
    values = standardizer.transform(raw_values)
    predictor = LinearPredictor.from_windows(values, starts)
    values = predictor.impute_isolated_steps(values)
    components = tuple(_select_components(values, window_lengths))
    model = ChannelModel(standardizer, values, predictor, Standardizer(0.0, 1.0), components)
    errors, all_matches = model.measure_held_out_values()
    matches_by_index = {
        index: matches for index, matches in enumerate(all_matches) if not np.isnan(matches.distances).all()
    }
    if not matches_by_index:
        raise missing_error
    components = tuple(
        replace(components[index], standardizer=Standardizer.from_measurements(matches.distances))
        for index, matches in matches_by_index.items()
    )
    model = replace(model, error_standardizer=Standardizer.from_measurements(errors), components=components)
    return model, Measurements(errors, list(matches_by_index.values()))


_STANDARDIZER_CODEC = s.record(Standardizer, center=s.number(), scale=s.number(above=0))
_VALUE_BOUNDS = {"low": -_MAX_STANDARDIZED_VALUE, "high": _MAX_STANDARDIZED_VALUE}

# The axis "rows" indexes the training steps. Search indexes are rebuilt from the training values.
CHANNEL_MODEL_CODEC = s.record(
    ChannelModel,
    standardizer=_STANDARDIZER_CODEC,
    training_values=s.floats("rows", missing=True, **_VALUE_BOUNDS),
    predictor=s.record(
        LinearPredictor, error_filter=s.floats(FILTER_LENGTH, **_VALUE_BOUNDS), intercept=s.number()
    ),
    error_standardizer=_STANDARDIZER_CODEC,
    components=s.tuple_of(
        s.record(
            WindowComponent,
            extractor=WindowExtractor.build_codec(),
            reference_starts=s.indices("references", into="rows"),
            standardizer=_STANDARDIZER_CODEC,
        ),
        "components",
    ),
    **{f"{family}_weight": s.constant(weight) for family, weight in FAMILY_WEIGHTS.items()},
).with_constraint(ChannelModel.has_complete_references, "have only complete reference windows")
