"""A monitor's model of healthy operation: the pipeline from raw rows to scores, and its calibration."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from inlier._dependence import DependenceStructure, DependenceSummary
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.calibration.distribution import ScoreDistribution, fit_score_distribution
from inlier.monitoring.alarms import CAUSES
from inlier.monitoring.charts import CHARTS, SLOW_WINDOW, ControlCharts
from inlier.monitoring.regressions import Regressions, Residuals
from inlier.monitoring.seasons import fit_seasonal_profile, subtract_profile
from inlier.monitoring.sensors import MonitorState, RunLengthLimits, SensorModel, SensorReadings
from inlier.monitoring.shape_chart import ShapeChart
from inlier.monitoring.standardization import FULL_TURN, StandardizedRows, Standardizer

MIN_TRAINING_ROWS = 50
# A level this many times the training range beyond that range is flagged, whatever the charts say.
MAX_RANGE_EXCESS = 4.0
MAX_RUN_RATIO = 4.0
# A window with a level this many standard deviations outside the training range has the cause "level".
_SHAPE_RANGE_MARGIN = 1.0
# A sensor that is idle in a larger fraction of the training rows gets no shape chart: stops vary in length.
_MAX_IDLE_FRACTION = 0.1
_FOLD_COUNT = 10
# Held-out scores up to this many rows apart count as dependent when their tail is fitted.
_DEPENDENCE_WINDOW = 11
# Scaled charts count 1 at their 99.8th percentile. A heavier fitted tail comes from a few events, such as
# run-in, and would put the threshold out of reach.
_MAX_TAIL_MEAN = 0.1
# No training row breaks a rule, so a rule at its limit is scored as this p-value.
_RULE_P_VALUE = 0.005
_MAX_REGRESSION_ROWS = 10_000
# The per-sensor scales of a longer log are fitted on evenly spaced segments of it.
_MAX_SCALE_CELLS = 2_000_000
_SEGMENT_ROW_COUNT = 1000
_CELL_BATCH_SIZE = 16_384
_MIN_BATCH_ROW_COUNT = 256  # amortizes the reading of a matrix of sensors by sensors
_CHART_CAUSE_INDICES = np.array([CAUSES.index(chart.cause) for chart in CHARTS])


class TrainingLog(NamedTuple):
    """Training rows, run by run and in time order."""

    values: FloatArray  # (n_rows, n_sensors)
    seconds: FloatArray | None  # on the local clock; None if no seasonal profile is to be fitted
    interval_ratios: FloatArray  # see `SamplingClock.compute_interval_ratios`; infinite at the start of a run
    run_ids: IndexArray
    is_scorable: Array  # False for a row that lacks most of its values
    has_weekdays: bool


class SensorOptions(NamedTuple):
    """A monitor's parameters, resolved to rows and sensor indices."""

    adaptation_row_count: int
    direction_signs: FloatArray
    angle_indices: IndexArray
    limits: FloatArray  # (2, n_sensors)


class ScoredRows(NamedTuple):
    anomaly_scores: FloatArray  # (n_rows,); higher is less normal
    cause_indices: IndexArray  # into `CAUSES`
    contributions: FloatArray  # (n_rows, n_sensors), in any positive unit
    levels: FloatArray  # (n_rows, n_sensors), in standard deviations


class Baseline(Protocol):
    """What a stream needs of a fitted monitor."""

    @property
    def seasonal_profile(self) -> FloatArray: ...

    @property
    def is_nonstationary(self) -> Array: ...

    @property
    def history_row_count(self) -> int:
        """How many preceding rows a score depends on, apart from runs of repeated or missing values."""

    @property
    def unseen_category_score(self) -> float | None:
        """The anomaly score of a category that training lacks, or None to chart it like any value."""

    @property
    def identifying_values(self) -> FloatArray:
        """Fitted values that differ between baselines whose stream states are not interchangeable."""

    def create_state(self) -> MonitorState: ...

    def score_rows(
        self, values: FloatArray, seconds: FloatArray, interval_ratios: FloatArray, state: MonitorState
    ) -> ScoredRows:
        """Score the next rows of a run, of shape (n_rows, n_sensors), and advance `state`."""


@exclude_caches_from_pickle
@dataclass(frozen=True)
class MonitorBaseline:
    """The score is the highest of the calibrated charts and of four rules: range, frozen, dead and limit."""

    seasonal_profile: FloatArray
    sensor_model: SensorModel
    run_length_limits: RunLengthLimits
    charts: ControlCharts
    shape_chart: ShapeChart | None
    angle_origins: FloatArray  # each angle is mapped to [origin, origin + 360)
    limits: FloatArray  # (2, n_sensors), on the raw values
    rule_score: float  # of a rule at its limit
    limit_score: float  # of a value outside `limits`

    @property
    def is_nonstationary(self) -> Array:
        return np.asarray(self.sensor_model.is_counter | (self.charts.standardizer.drift_variances > 0))

    @property
    def history_row_count(self) -> int:
        # The oldest averaged step needs one more row, and a counter's increment another.
        return SLOW_WINDOW + 2 + self.charts.standardizer.adaptation_row_count

    @property
    def unseen_category_score(self) -> float:
        return max(self.limit_score, MAX_RUN_RATIO * self.rule_score)

    @property
    def identifying_values(self) -> FloatArray:
        shape_values = self.shape_chart.component_means.ravel() if self.shape_chart else np.empty(0)
        return np.concatenate(
            [self.charts.standardizer.scales, self.charts.factors, self.limits.ravel(), shape_values]
        )

    def create_state(self) -> MonitorState:
        sensor_count = self.limits.shape[1]
        last_row = ScoredRows(np.zeros(1), np.zeros(1, np.intp), *np.zeros((2, 1, sensor_count)))
        state = self.sensor_model.create_state() | self.charts.standardizer.create_state()
        state |= self.shape_chart.create_state() if self.shape_chart else {}
        return (
            state | self.charts.create_state() | {f"last_{name}": a for name, a in last_row._asdict().items()}
        )

    def score_rows(
        self, values: FloatArray, seconds: FloatArray, interval_ratios: FloatArray, state: MonitorState
    ) -> ScoredRows:
        unwrapped = _unwrap_angles(values, self.charts.standardizer.angle_indices, self.angle_origins)
        restored = self.sensor_model.restore_idle_values(unwrapped)
        deviations = subtract_profile(self.seasonal_profile, restored, seconds)
        readings = self.sensor_model.compute_readings(restored, deviations, interval_ratios, state)
        scored = self._score_readings(readings, interval_ratios, state)
        repeat_ratios, missing_ratios = self.run_length_limits.compute_ratios(readings)
        self._apply_rule(scored, "dead", missing_ratios, max_ratio=MAX_RUN_RATIO)
        # A frozen sensor also makes its residuals wrong, but the rule names the cause.
        self._apply_rule(scored, "frozen", repeat_ratios, max_ratio=MAX_RUN_RATIO, overrides_cause=True)
        if self._has_limits:
            is_outside = (values < self.limits[0]) | (values > self.limits[1])
            ratios = is_outside * (self.limit_score / self.rule_score)
            self._apply_rule(scored, "limit", ratios, overrides_cause=True)
        return scored

    @cached_property
    def _has_limits(self) -> bool:
        return bool(np.isfinite(self.limits).any())

    def _score_readings(
        self, readings: SensorReadings, interval_ratios: FloatArray, state: MonitorState
    ) -> ScoredRows:
        """Score the rows that are not duplicates, and give each duplicate the result of the row before it."""
        keys = [f"last_{name}" for name in ScoredRows._fields]
        if readings.is_duplicate.any():
            is_new = ~readings.is_duplicate
            parts = [ScoredRows(*map(state.__getitem__, keys))]
            if is_new.any():
                inputs = readings.features[is_new], readings.rounding_units[is_new], interval_ratios[is_new]
                parts.append(self._score_features(*inputs, state))
            scored = ScoredRows(*(np.concatenate(a)[is_new.cumsum()] for a in zip(*parts, strict=True)))
        else:
            scored = self._score_features(readings.features, readings.rounding_units, interval_ratios, state)
        state.update(zip(keys, (array[-1:].copy() for array in scored), strict=True))
        return scored

    @cached_property
    def _range_limits(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """The training range of the levels, open on a side that is ignored, and its width."""
        signs = self.charts.standardizer.direction_signs
        minima = self.charts.variances.minima
        maxima = self.charts.variances.maxima
        widths = np.maximum(maxima - minima, 2)
        return np.where(signs > 0, -np.inf, minima), np.where(signs < 0, np.inf, maxima), widths

    def _score_features(
        self,
        features: FloatArray,
        rounding_units: FloatArray,
        interval_ratios: FloatArray,
        state: MonitorState,
    ) -> ScoredRows:
        rows = self.charts.standardizer.transform(features, rounding_units, interval_ratios, state)
        values = self.charts.compute_values(rows, self.charts.regressions.compute_residuals(rows), state)
        causes = np.where(values.is_noise, CAUSES.index("noise"), _CHART_CAUSE_INDICES[values.chart_indices])
        scored = ScoredRows(values.anomaly_scores, causes, values.contributions, rows.levels)
        minima, maxima, widths = self._range_limits
        excess = np.maximum(rows.levels - maxima, minima - rows.levels) * rows.is_known
        self._apply_rule(
            scored, "level", excess / (MAX_RANGE_EXCESS * (widths + np.sqrt(12 * rows.variances)))
        )
        if self.shape_chart:
            self._apply_shape_chart(scored, self.shape_chart, rows, state)
        return scored

    def _apply_shape_chart(
        self, scored: ScoredRows, chart: ShapeChart, rows: StandardizedRows, state: MonitorState
    ) -> None:
        """Raise the scores to the shape chart's. Most faults alter windows, so other causes go first."""
        values = chart.compute_values(rows, state)
        indices = np.flatnonzero(np.minimum(values.anomaly_scores, 1) > scored.anomaly_scores)
        np.maximum(scored.anomaly_scores, values.anomaly_scores, out=scored.anomaly_scores)
        if len(indices):
            minima, maxima, _ = (limits[chart.sensor_indices, None, None] for limits in self._range_limits)
            windows = values.windows[:, indices]
            is_outside = np.maximum(windows - maxima, minima - windows) > _SHAPE_RANGE_MARGIN
            scored.cause_indices[indices] = np.where(
                is_outside.any(axis=(0, 2)), CAUSES.index("level"), CAUSES.index("shape")
            )
            scored.contributions[indices] = values.contributions[indices]

    def _apply_rule(
        self,
        scored: ScoredRows,
        cause: str,
        ratios: FloatArray,
        *,
        max_ratio: float = np.inf,
        overrides_cause: bool = False,
    ) -> None:
        """Raise the scores of the rows in which one of `ratios` (n_rows, n_sensors) has reached 1."""
        if ratios.max() < 1:
            return
        indices = np.flatnonzero(ratios.max(axis=1) >= 1)
        rule_scores = np.minimum(ratios[indices].max(axis=1), max_ratio) * self.rule_score
        named = indices if overrides_cause else indices[rule_scores > scored.anomaly_scores[indices]]
        scored.anomaly_scores[indices] = np.maximum(scored.anomaly_scores[indices], rule_scores)
        scored.cause_indices[named] = CAUSES.index(cause)
        scored.contributions[named] = np.where(ratios[named] >= 1, np.minimum(ratios[named], max_ratio), 0)


def _unwrap_angles(values: FloatArray, indices: IndexArray, origins: FloatArray) -> FloatArray:
    if not len(indices):
        return values
    values = values.copy()
    values[:, indices] -= FULL_TURN * np.floor((values[:, indices] - origins) / FULL_TURN)
    return values


class BaselineFit(NamedTuple):
    baseline: MonitorBaseline
    held_out_scores: FloatArray  # in the log's order; NaN for a row that is not scorable
    distribution: ScoreDistribution


def fit_baseline(log: TrainingLog, options: SensorOptions) -> BaselineFit:
    """Fit the pipeline, and calibrate its score on contiguous folds that the regressions did not see."""
    phasors = np.exp(1j * np.radians(log.values[:, options.angle_indices]))
    angle_origins = np.round(np.angle(np.nansum(phasors, axis=0), deg=True)) - FULL_TURN / 2
    values = _unwrap_angles(log.values, options.angle_indices, angle_origins)
    fold_ids = _assign_folds(log.run_ids)
    sensor_model = SensorModel.from_training_data(values, log.interval_ratios)
    profile, deviations = fit_seasonal_profile(
        values, log.seconds, log.has_weekdays, _find_runs(fold_ids), np.flatnonzero(~sensor_model.is_counter)
    )
    readings_by_run = [
        sensor_model.compute_readings(
            values[run], deviations[run], log.interval_ratios[run], sensor_model.create_state()
        )
        for run in _find_runs(log.run_ids)
    ]
    readings = SensorReadings(*map(np.concatenate, zip(*readings_by_run, strict=True)))
    run_length_limits = RunLengthLimits.from_training_data(values, log.interval_ratios, readings)

    is_new = ~readings.is_duplicate
    new_rows = TrainingLog(
        readings.features[is_new],
        None,
        log.interval_ratios[is_new],
        log.run_ids[is_new],
        log.is_scorable[is_new],
        log.has_weekdays,
    )
    charts, statistics, rows = _fit_charts(new_rows, fold_ids[is_new], sensor_model.is_counter, options)
    anomaly_scores = ((statistics - charts.centers) * charts.factors)[:, charts.factors > 0].max(axis=1)
    # Window statistics have no direction, do not wrap, and would time the switches of a status or a setting.
    has_shape = (options.direction_signs == 0) & np.isfinite(run_length_limits.max_repeat_counts)
    has_shape &= ~sensor_model.is_counter
    has_shape &= (values == sensor_model.idle_values).mean(axis=0) <= _MAX_IDLE_FRACTION
    has_shape[options.angle_indices] = False
    shape_chart, shape_scores = ShapeChart.from_training_rows(
        rows, fold_ids[is_new], has_shape, charts.standardizer.drift_variances
    ) or (None, -np.inf)
    scores = -np.maximum(anomaly_scores, shape_scores)[is_new.cumsum() - 1]
    distribution = _fit_distribution(scores[is_new & log.is_scorable])
    rule_score = max(-distribution.compute_threshold(_RULE_P_VALUE), 1.0)
    limit_score = max(-distribution.sentinel_score, rule_score)
    baseline = MonitorBaseline(
        profile,
        sensor_model,
        run_length_limits,
        charts,
        shape_chart,
        angle_origins,
        options.limits,
        rule_score,
        limit_score,
    )
    return BaselineFit(baseline, np.where(log.is_scorable, scores, np.nan), distribution)


def _fit_charts(
    log: TrainingLog, fold_ids: IndexArray, is_counter: Array, options: SensorOptions
) -> tuple[ControlCharts, FloatArray, StandardizedRows]:
    """Fit the charts to features without duplicates. Also return held-out statistics, and the input rows."""
    runs = _find_runs(log.run_ids)
    standardizer = Standardizer.from_training_data(
        [log.values[run] for run in runs], is_counter, *options[:-1]
    )

    def standardize_log(model: Standardizer) -> StandardizedRows:
        parts = [
            model.transform(log.values[run], 0.0, log.interval_ratios[run], model.create_state())
            for run in runs
        ]
        return StandardizedRows(*map(np.concatenate, zip(*parts, strict=True)))

    # The regressions learn from both sides of a one-sided sensor.
    two_sided = standardize_log(replace(standardizer, direction_signs=np.zeros(len(is_counter))))
    rows = standardize_log(standardizer) if options.direction_signs.any() else two_sided
    scorable_indices = np.flatnonzero(log.is_scorable)
    regression_indices = scorable_indices[:: max(1, len(scorable_indices) // _MAX_REGRESSION_ROWS)]
    folds = [regression_indices[fold_ids[regression_indices] == fold] for fold in range(fold_ids[-1] + 1)]
    if sum(map(bool, map(len, folds))) < 2:  # the distinct rows with values are all in one fold
        return _fit_charts(log, _split_evenly(log.is_scorable), is_counter, options)
    regressions, fold_regressions = Regressions.fit_folds(two_sided, folds, standardizer.drift_variances)
    batch_size = max(_MIN_BATCH_ROW_COUNT, _CELL_BATCH_SIZE // len(is_counter))

    def iterate_residuals(indices: IndexArray) -> Iterator[tuple[IndexArray, Residuals]]:
        for fold in _find_runs(fold_ids[indices]):
            for start in range(fold.start, fold.stop, batch_size):
                batch = indices[start : min(start + batch_size, fold.stop)]
                yield (
                    batch,
                    fold_regressions[fold_ids[batch[0]]].compute_residuals(rows.take(batch), np.matmul),
                )

    segment_stride = -(-rows.levels.size // _MAX_SCALE_CELLS)
    sample = scorable_indices[np.arange(len(scorable_indices)) // _SEGMENT_ROW_COUNT % segment_stride == 0]
    residuals = [residuals for _, residuals in iterate_residuals(sample)]
    charts = ControlCharts.from_held_out_residuals(
        standardizer,
        regressions,
        two_sided.levels,
        rows.take(sample),
        Residuals(*map(np.concatenate, zip(*residuals, strict=True))),
    )
    statistics = np.empty((len(log.values), len(CHARTS)))
    for run in runs:
        state = charts.create_state()
        for batch, batch_residuals in iterate_residuals(np.arange(run.start, run.stop)):
            statistics[batch] = charts.compute_values(rows.take(batch), batch_residuals, state).statistics
    return charts.with_chart_scales(statistics[log.is_scorable]), statistics, rows


def _fit_distribution(scores: FloatArray) -> ScoreDistribution:
    indices = np.arange(len(scores))
    summary = DependenceSummary(window=min(_DEPENDENCE_WINDOW, len(scores) // 20))
    design_effect = DependenceStructure(indices, indices, summary).estimate_design_effect(scores)
    distribution = fit_score_distribution(scores, np.ones(len(scores)), design_effect=design_effect)
    return replace(distribution, tail_mean=min(distribution.tail_mean, _MAX_TAIL_MEAN))


def _split_evenly(is_counted: Array) -> IndexArray:
    """Return the ids of contiguous folds that hold about equal numbers of the counted rows."""
    return np.asarray(np.maximum(is_counted.cumsum() - 1, 0) * _FOLD_COUNT // is_counted.sum())


def _assign_folds(run_ids: IndexArray) -> IndexArray:
    """Return contiguous fold ids. Runs are held out whole, unless one is over two thirds of the log."""
    fold_ids = _split_evenly(np.ones(len(run_ids), bool))
    run_sizes = np.bincount(run_ids)
    if run_sizes.max() > 2 / 3 * len(run_ids):
        return fold_ids
    middle_indices = run_sizes.cumsum() - (run_sizes + 1) // 2
    return np.unique(fold_ids[middle_indices], return_inverse=True)[1][run_ids]


def _find_runs(labels: IndexArray) -> list[slice]:
    """Return the slices of consecutive equal labels."""
    boundaries = [0, *(np.flatnonzero(np.diff(labels)) + 1).tolist(), len(labels)]
    return [slice(start, stop) for start, stop in itertools.pairwise(boundaries)]
