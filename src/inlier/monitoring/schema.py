"""A monitor's schema. The axis "features" runs over its columns, and "sensors" over one-hot features."""

from typing import Any

from inlier import _schema as s
from inlier._data.encoding import build_encoding_codec
from inlier._data.validation import build_completeness_codec
from inlier.calibration.held_out import DISTRIBUTION_CODEC
from inlier.monitoring import baseline, charts, standardization
from inlier.monitoring.baseline_v1 import VERSION_1_CODEC, Version1Baseline
from inlier.monitoring.clock import MAX_INTERVAL_RATIO, SamplingClock
from inlier.monitoring.monitor import Monitor
from inlier.monitoring.options import MAX_ADAPTATION_ROWS
from inlier.monitoring.regressions import Regressions
from inlier.monitoring.seasons import PROFILE_CODEC
from inlier.monitoring.sensors import UNIT_RANGES_CODEC, RunLengthLimits, SensorModel
from inlier.monitoring.shape_chart import SHAPE_CHART_CODEC

_VECTOR = s.floats("sensors")
_POSITIVE_VECTOR = s.floats("sensors", above=0)
_MATRIX = s.floats("sensors", "sensors")

_STANDARDIZER = s.record(
    standardization.Standardizer,
    adaptation_row_count=s.count(high=MAX_ADAPTATION_ROWS),
    direction_signs=s.floats("sensors", low=-1, high=1),
    angle_indices=s.indices("angles?", into="sensors"),
    feature_means=_VECTOR,
    centers=_VECTOR,
    scales=_POSITIVE_VECTOR,
    drift_variances=s.floats("sensors", low=0),
    precision=_MATRIX.with_constraint(
        lambda matrix: (matrix.diagonal() > 0).all(), "have a positive diagonal"
    ),
    adaptation_tolerance=s.constant(standardization.ADAPTATION_TOLERANCE),
)
_REGRESSIONS = s.record(
    Regressions,
    knots=s.floats("sensors", "spline knots"),
    means=_VECTOR,
    coefficients=s.floats(lambda lengths: lengths["sensors"] * lengths["spline knots"], "sensors"),
    intercepts=_VECTOR,
    variance_gains=s.floats("sensors", "sensors", low=0),
    transition=_MATRIX,
    step_intercepts=_VECTOR,
    step_whitening=_MATRIX,
    mode_centers=s.floats("modes", "sensors"),
    mode_scales=_POSITIVE_VECTOR,
)
_CHARTS = s.record(
    charts.ControlCharts,
    standardizer=_STANDARDIZER,
    regressions=_REGRESSIONS,
    variances=s.record(
        charts.ResidualVariances,
        level=_POSITIVE_VECTOR,
        conditional=s.floats(charts.VARIANCE_GRID_SIZE, "sensors", above=0),
        step=_POSITIVE_VECTOR,
        mode=_POSITIVE_VECTOR,
        minima=_VECTOR,
        maxima=_VECTOR,
    ),
    bulk_ranges=s.floats(2, "sensors"),
    mean_step_sizes=_VECTOR,
    shift_variances=s.floats(2, "sensors", above=0),
    noise_scales=_POSITIVE_VECTOR,
    centers=s.floats(len(charts.CHARTS)),
    factors=s.floats(len(charts.CHARTS), low=0).with_constraint(
        lambda factors: factors.any(), "not all be 0"
    ),
    fast_weight=s.constant(charts.FAST_WEIGHT),
    fast_window=s.constant(charts.FAST_WINDOW),
    slow_weight=s.constant(charts.SLOW_WEIGHT),
    slow_window=s.constant(charts.SLOW_WINDOW),
    clip=s.constant(charts.CLIP),
    extrapolation_tolerance=s.constant(charts.EXTRAPOLATION_TOLERANCE),
)
_BASELINE = s.record(
    baseline.MonitorBaseline,
    sensor_model=s.record(
        SensorModel,
        is_counter=s.booleans("sensors"),
        idle_values=s.floats("sensors", missing=True),
        unit_ranges=UNIT_RANGES_CODEC,
        has_constant_periods=s.boolean,
    ),
    seasonal_profile=PROFILE_CODEC,
    run_length_limits=s.record(
        RunLengthLimits,
        step_sizes=_POSITIVE_VECTOR,
        max_repeat_counts=s.floats("sensors", above=0, infinite=True),
        max_missing_counts=_POSITIVE_VECTOR,
    ),
    charts=_CHARTS,
    shape_chart=s.optional(SHAPE_CHART_CODEC),
    angle_origins=s.floats("angles?"),
    limits=s.floats(2, "sensors", infinite=True),
    rule_score=s.number(above=0),
    limit_score=s.number(above=0),
    max_range_excess=s.constant(baseline.MAX_RANGE_EXCESS),
    max_run_ratio=s.constant(baseline.MAX_RUN_RATIO),
)
_CLOCK = s.record(
    SamplingClock,
    has_dates=s.boolean,
    units_per_second=s.number(low=1),
    mean_step=s.number(above=0).with_attribute("mean_interval"),
    long_step=s.number(above=0).with_attribute("p90_interval"),
    counts_days=s.boolean.with_attribute("is_time_of_day"),
    offset=s.number().with_attribute("utc_offset"),
    leeway=s.optional(s.number(low=0)).with_attribute("utc_offset_tolerance"),
    pause=s.constant(MAX_INTERVAL_RATIO),
)


def _upgrade_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"baseline": {"version_1": fields.get("baseline")}}


def _check_consistency(monitor: Monitor) -> None:
    encoding = monitor.encoding_
    expected_count = monitor.n_features_in_ if encoding is None else len(encoding.source_column_indices)
    if (sensor_count := len(monitor.baseline_.is_nonstationary)) != expected_count:
        raise ValueError(f"its baseline has {sensor_count} sensors; expected {expected_count}")
    if len(monitor.baseline_.seasonal_profile) > 1 and not (monitor.clock_ and monitor.clock_.has_dates):
        raise ValueError("it has a seasonal profile, which requires a clock with dates")


s.register_schema(
    Monitor,
    2,
    s.input_feature_fields("features")
    | {
        "encoding": s.optional(build_encoding_codec("features")),
        "time_column": s.optional(s.text),
        "clock": s.optional(_CLOCK),
        "completeness": build_completeness_codec("features"),
        "baseline": s.one_of(
            charts=(baseline.MonitorBaseline, _BASELINE), version_1=(Version1Baseline, VERSION_1_CODEC)
        ),
        "distribution": DISTRIBUTION_CODEC,
        "training_scores": s.floats("rows", missing=True),
        "reject_rate": s.number(above=0, high=1),
        "offset": s.number(),
    },
    post_load=_check_consistency,
    upgrades={1: _upgrade_version_1},
)
