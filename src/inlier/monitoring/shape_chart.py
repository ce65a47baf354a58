"""The chart of each sensor's recent values: how far they are from any training window, and from a prediction.

Every row is scored from the window that ends at it, so no result depends on where a stream began. A window
with a missing value or a time gap is skipped. Arrays here have sensors on their first axis.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from inlier import _schema as s
from inlier._algorithms.neighbor_index import DistanceMetric, NeighborIndex
from inlier._features.windows import LEVEL_FEATURE_NAMES, extract_level_features
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.monitoring.charts import CHART_QUANTILE
from inlier.monitoring.sensors import MonitorState
from inlier.monitoring.standardization import StandardizedRows, multiply_rows

# Each sensor costs two searches per row, about as much as all other charts, so wider logs get no shape chart.
MAX_SENSOR_COUNT = 2
MIN_ROW_COUNT = 400
WINDOW_LENGTHS = (16, 64)
AUTOREGRESSION_ORDER = 16
_MAX_LENGTH = max(WINDOW_LENGTHS)
# The components of the chart are one distance per window length, followed by the prediction error.
_COMPONENT_LENGTHS = (*WINDOW_LENGTHS, AUTOREGRESSION_ORDER + 1)
WEIGHT = 1.0
_ERROR_WEIGHT = 2.0
# The standardized absolute value of a Gaussian error, at `CHART_QUANTILE`.
_GAUSSIAN_ERROR_TAIL = 3.8
# A shorter training log lacks many healthy windows, so the distances count by the square of its fraction.
_FULL_WEIGHT_ROW_COUNT = 2000
_MIN_COMPONENT_SCALE = 0.03  # in training standard deviations
_MAX_INTERVAL_RATIO = 1.5  # a longer interval implies a lost row
_MAX_REFERENCE_COUNT = 2048
_MAX_REGRESSION_ROWS = 10_000
_RIDGE = 1e-4
_BATCH_ROW_COUNT = 16_384


class ShapeValues(NamedTuple):
    anomaly_scores: FloatArray  # (n_rows,), on the scale of the other charts
    contributions: FloatArray  # (n_rows, n_sensors), over all of the monitor's sensors
    windows: FloatArray  # (n_charted_sensors, n_rows, window_length), of levels


def _select_levels(rows: StandardizedRows, sensor_indices: IndexArray) -> FloatArray:
    """Return levels (n_charted_sensors, n_rows), with NaN for a missing value or the row after a gap."""
    is_usable = rows.is_known & (rows.interval_ratios <= _MAX_INTERVAL_RATIO)[:, None]
    return np.where(is_usable, rows.levels, np.nan).T[sensor_indices]


def _extend_windows(values: FloatArray, state: MonitorState, key: str) -> FloatArray:
    """Return the window that ends at each of `values` (n_sensors, n_rows), and advance `state[key]`."""
    history = np.concatenate([state[key], values], axis=1)
    state[key] = history[:, 1 - _MAX_LENGTH :].copy()
    if values.shape[1] == 1:  # creating a sliding view takes longer than the rest of this function
        return history[:, None]
    return sliding_window_view(history, _MAX_LENGTH, axis=1)


def _extract_features(windows: FloatArray) -> FloatArray:
    """Map `windows` (..., window_length) to (..., n_features). The copy fixes the summation order."""
    features = extract_level_features(np.ascontiguousarray(windows).reshape(-1, windows.shape[-1]))
    return features.reshape(*windows.shape[:-1], len(LEVEL_FEATURE_NAMES))


def _build_index(features: FloatArray) -> NeighborIndex:
    return NeighborIndex(DistanceMetric(), np.unique(features, axis=0))


def _compute_distances(index: NeighborIndex, features: FloatArray) -> FloatArray:
    """Return the distance from each row of `features` to the nearest reference; NaN if it is incomplete."""
    distances = np.full(len(features), np.nan)
    is_complete = ~np.isnan(features[:, 0])
    if is_complete.any():
        distances[is_complete] = index.find_neighbors(features[is_complete], 1)[0][:, 0]
    return distances


def _fit_error_filter(windows: FloatArray, indices: IndexArray) -> FloatArray:
    """Regress the last value of `windows[indices]` on the preceding ones.

    Returns the coefficients that map those values to the prediction error, followed by the intercept.
    """
    from sklearn.linear_model import Ridge  # slow to import, and not needed for scoring

    sample = windows[indices[:: -(-len(indices) // _MAX_REGRESSION_ROWS)], -AUTOREGRESSION_ORDER - 1 :]
    model = Ridge(_RIDGE * len(sample)).fit(sample[:, :-1], sample[:, -1])
    return np.append(-model.coef_, [1, -model.intercept_])


def _compute_errors(windows: FloatArray, error_filter: FloatArray) -> FloatArray:
    """Return the absolute prediction error of the last value of `windows` (n_rows, window_length)."""
    errors = multiply_rows(windows[:, -AUTOREGRESSION_ORDER - 1 :], error_filter[:-1, None])
    return np.asarray(np.abs(errors[:, 0] + error_filter[-1]))


def _fit_sensor(
    windows: FloatArray, complete_indices: IndexArray, reference_count: int, fold_ids: IndexArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Fit to one sensor's `windows` (n_rows, window_length).

    Returns its references, its error filter, and its held-out components (n_components, n_rows).
    """
    # A regular stride could alias with the period and omit phases, so the sample is random.
    ends = np.random.default_rng(0).choice(complete_indices, reference_count, replace=False)
    references = np.array([_extract_features(windows[ends, -length:]) for length in WINDOW_LENGTHS])
    held_out = np.full((len(_COMPONENT_LENGTHS), len(windows)), np.nan)
    for fold_id in np.unique(fold_ids):
        first, last = np.flatnonzero(fold_ids == fold_id)[[0, -1]]
        is_disjoint = (ends <= first - _MAX_LENGTH) | (ends >= last + _MAX_LENGTH)
        if not is_disjoint.any():
            continue
        indexes = [_build_index(features[is_disjoint]) for features in references]
        error_filter = _fit_error_filter(windows, complete_indices[fold_ids[complete_indices] != fold_id])
        for start in range(first, last + 1, _BATCH_ROW_COUNT):
            batch = slice(start, min(start + _BATCH_ROW_COUNT, last + 1))
            held_out[:, batch] = _measure_components(windows[None, batch], [indexes], error_filter[None])[0]
    return references, _fit_error_filter(windows, complete_indices), held_out


def _measure_components(
    windows: FloatArray, indexes: list[list[NeighborIndex]], error_filters: FloatArray
) -> FloatArray:
    """Map `windows` (n_sensors, n_rows, window_length) to (n_sensors, n_components, n_rows)."""
    components = np.empty((len(windows), len(_COMPONENT_LENGTHS), windows.shape[1]))
    for component, length in enumerate(WINDOW_LENGTHS):
        for sensor, features in enumerate(_extract_features(windows[:, :, -length:])):
            components[sensor, component] = _compute_distances(indexes[sensor][component], features)
    for sensor, error_filter in enumerate(error_filters):
        components[sensor, -1] = _compute_errors(windows[sensor], error_filter)
    return components


@s.exclude_caches_from_pickle
@dataclass(frozen=True)
class ShapeChart:
    """The maximum over the charted sensors of the highest standardized distance plus the prediction error."""

    sensor_indices: IndexArray
    references: FloatArray  # (n_charted_sensors, n_window_lengths, n_references, n_features)
    error_filters: FloatArray  # (n_charted_sensors, AUTOREGRESSION_ORDER + 2)
    drift_variances: FloatArray  # (n_charted_sensors,)
    component_means: FloatArray  # (n_charted_sensors, n_components), held out
    component_scales: FloatArray
    component_weights: FloatArray  # (n_components,)
    center: float = 0.0
    factor: float = 1.0

    @classmethod
    def from_training_rows(
        cls, rows: StandardizedRows, fold_ids: IndexArray, is_eligible: Array, drift_variances: FloatArray
    ) -> tuple[Self, FloatArray] | None:
        """Return the chart and its held-out scores (n_rows,), or None if no sensor qualifies for it."""
        row_count, sensor_count = rows.levels.shape
        if sensor_count > MAX_SENSOR_COUNT or row_count < MIN_ROW_COUNT:
            return None
        state = _create_history(sensor_count)
        windows = _extend_windows(_select_levels(rows, np.arange(sensor_count)), state, "shape_levels")
        is_complete = ~np.isnan(windows.max(axis=2))
        # Otherwise the held-out scores would mostly be those of skipped windows.
        sensors = np.flatnonzero(is_eligible & (is_complete.mean(axis=1) >= 0.5))
        if not len(sensors):
            return None
        reference_count = min(_MAX_REFERENCE_COUNT, is_complete[sensors].sum(axis=1).min())
        fits = [
            _fit_sensor(windows[j], np.flatnonzero(is_complete[j]), reference_count, fold_ids)
            for j in sensors
        ]
        references, error_filters, held_out = map(np.array, zip(*fits, strict=True))
        if np.isnan(held_out).all(axis=2).any():
            return None
        window_weight = min(row_count / _FULL_WEIGHT_ROW_COUNT, 1) ** 2
        chart = cls(
            sensors,
            references,
            error_filters,
            drift_variances[sensors],
            np.nanmean(held_out, axis=2),
            np.maximum(np.nanstd(held_out, axis=2), _MIN_COMPONENT_SCALE),
            np.array([window_weight] * len(WINDOW_LENGTHS) + [_ERROR_WEIGHT]),
        )
        variances = _extend_windows(rows.variances.T, state, "shape_variances")
        statistics = chart._combine_components(held_out, variances[sensors]).max(axis=0)
        center, tail = np.quantile(statistics, [0.5, CHART_QUANTILE]).tolist()
        factor = WEIGHT / max(tail - center, _ERROR_WEIGHT * _GAUSSIAN_ERROR_TAIL)
        return replace(chart, center=center, factor=factor), (statistics - center) * factor

    def create_state(self) -> MonitorState:
        return _create_history(len(self.sensor_indices))

    @cached_property
    def _indexes(self) -> list[list[NeighborIndex]]:
        return [list(map(_build_index, references)) for references in self.references]

    @cached_property
    def _variance_terms(self) -> tuple[FloatArray, FloatArray]:
        """Each component's variance with drift, and its gain on the input variance; as `component_means`."""
        coefficients = self.error_filters[:, :-1]
        drift_gains, input_gains = np.ones((2, *self.component_means.shape))
        drift_gains[:, -1] = coefficients.sum(axis=1) ** 2
        input_gains[:, -1] = (coefficients**2).sum(axis=1)
        return self.component_scales**2 + drift_gains * self.drift_variances[:, None], input_gains

    def _combine_components(self, components: FloatArray, variance_windows: FloatArray) -> FloatArray:
        """Reduce `components` (n_sensors, n_components, n_rows) to (n_sensors, n_rows); NaN counts as 0."""
        base_variances, gains = self._variance_terms
        variances = base_variances[:, :, None]
        if variance_windows.any():
            maxima = [variance_windows[:, :, -length:].max(axis=2) for length in _COMPONENT_LENGTHS]
            variances = variances + gains[:, :, None] * np.stack(maxima, axis=1)
        scores = np.fmax((components - self.component_means[:, :, None]) / np.sqrt(variances), 0)
        scores *= self.component_weights[:, None]
        return np.asarray(scores[:, :-1].max(axis=1) + scores[:, -1])

    def compute_values(self, rows: StandardizedRows, state: MonitorState) -> ShapeValues:
        """Chart the next rows of a run, and advance `state`."""
        windows = _extend_windows(_select_levels(rows, self.sensor_indices), state, "shape_levels")
        variance_windows = _extend_windows(rows.variances.T[self.sensor_indices], state, "shape_variances")
        components = _measure_components(windows, self._indexes, self.error_filters)
        statistics = self._combine_components(components, variance_windows)
        maxima = statistics.max(axis=0)
        # As in the other maxima, the score is attributed to the sensors over the chart's limit.
        is_blamed = statistics >= np.minimum(maxima, self.center + 1 / self.factor)
        contributions = np.zeros(rows.levels.shape)
        contributions[:, self.sensor_indices] = (np.maximum(statistics, 1e-100) * is_blamed).T
        return ShapeValues((maxima - self.center) * self.factor, contributions, windows)


def _create_history(sensor_count: int) -> MonitorState:
    shape = sensor_count, _MAX_LENGTH - 1
    return {"shape_levels": np.full(shape, np.nan), "shape_variances": np.zeros(shape)}


_COMPONENT_AXES = "charted sensors", len(_COMPONENT_LENGTHS)

SHAPE_CHART_CODEC = s.record(
    ShapeChart,
    sensor_indices=s.indices("charted sensors", into="sensors"),
    references=s.floats("charted sensors", len(WINDOW_LENGTHS), "references", len(LEVEL_FEATURE_NAMES)),
    error_filters=s.floats("charted sensors", AUTOREGRESSION_ORDER + 2),
    drift_variances=s.floats("charted sensors", low=0),
    component_means=s.floats(*_COMPONENT_AXES),
    component_scales=s.floats(*_COMPONENT_AXES, above=0),
    component_weights=s.floats(len(_COMPONENT_LENGTHS), low=0),
    center=s.number(),
    factor=s.number(above=0),
    short_window=s.constant(WINDOW_LENGTHS[0]),
    long_window=s.constant(WINDOW_LENGTHS[1]),
    max_interval_ratio=s.constant(_MAX_INTERVAL_RATIO),
)
