"""The schema of `AutoDetector`.

The scaled training rows are recomputed from the codes on load, since one category takes up to 17 features.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from inlier import _schema as s
from inlier._algorithms.kernels import KernelExpansion
from inlier._algorithms.neighbor_index import DistanceMetric, NeighborIndex
from inlier._algorithms.schema import MAX_SCALED_VALUE, build_kernel_expansion_codec, build_rows_codec
from inlier._core.hyperbolic import MAX_SINH_ARGUMENT
from inlier._data.encoding import build_encoding_codec
from inlier._data.scaling import Scaler
from inlier._data.validation import build_completeness_codec
from inlier._utils.typing import FloatArray
from inlier.calibration.held_out import THRESHOLD_FIELD_CODECS
from inlier.calibration.scorer import SingleSampleScorer
from inlier.detectors import llr
from inlier.detectors.auto import factors, scaling
from inlier.detectors.auto.detector import AutoDetector
from inlier.detectors.auto.factors import ColumnExtremes, Landmarks
from inlier.detectors.auto.minor_modes import (
    GAUSSIAN_GAIN,
    GAUSSIAN_MEDIAN_DEVIATION,
    MODE_INTERIOR_EXPONENT,
    build_minor_modes,
)
from inlier.detectors.auto.scaling import CategoryEmbedding, TableEmbedding
from inlier.detectors.auto.scorer import (
    IMPUTATION_NEIGHBOR_COUNT,
    AutoScorer,
    FactorExponents,
    IsolationLimits,
    ReferenceQuantiles,
)
from inlier.detectors.auto.semi_supervised import (
    ANOMALY_NEIGHBOR_COUNT,
    COLUMN_SIGNAL_OFFSET,
    LOCAL_MEAN_NEIGHBOR_COUNT,
    NORMAL_NEIGHBOR_COUNT,
    AnomalySimilarity,
    SemiSupervisedScorer,
)
from inlier.detectors.neighbor_base import build_history_codec

_POSITIVE_CODEC = s.number(above=0)
_EXPONENT_CODEC = s.number(low=0, high=10)

_TAIL_SCALER_CODEC = s.record(
    scaling.TailScaler,
    centre=s.floats("numbers", missing=True).with_attribute("center"),
    span=s.floats("numbers", above=0).with_attribute("data_range"),
    bend=s.floats("numbers", above=0).with_attribute("asinh_scale"),
    gain=s.floats("numbers", above=0),
    wild=s.floats("numbers", low=0, infinite=True).with_attribute("extrapolation_threshold"),
    jump=s.floats("numbers", low=0).with_attribute("constant_column_penalty"),
    wild_slope=s.constant(scaling.EXTRAPOLATION_SLOPE),
)
_LINEAR_SCALER_CODEC = s.record(
    Scaler,
    centre=s.floats("numbers").with_attribute("center"),
    spread=s.floats("numbers", above=0).with_attribute("scale"),
)
_CATEGORY_EMBEDDING_CODEC = s.record(
    CategoryEmbedding,
    column=s.count().with_attribute("column_index"),
    axes=s.indices("points", 2, into="points").with_attribute("axis_indices"),
    values=s.floats("points", 2, low=-MAX_SCALED_VALUE, high=MAX_SCALED_VALUE).with_attribute("coordinates"),
).with_constraint(
    lambda points: points.axis_indices.max() < points.n_features, "keep its last axis for unseen categories"
)
_TABLE_EMBEDDING_CODEC = s.record(
    TableEmbedding,
    numbers=s.indices("numbers?", into="columns").with_attribute("numeric_columns"),
    scaler=s.optional(
        s.one_of(tails=(scaling.TailScaler, _TAIL_SCALER_CODEC), linear=(Scaler, _LINEAR_SCALER_CODEC))
    ),
    categories=s.tuple_of(_CATEGORY_EMBEDDING_CODEC, "category columns?").with_attribute(
        "category_embeddings"
    ),
)


def _build_auto_scorer(values: FloatArray, **saved: Any) -> AutoScorer:
    """Build the scorer from its `saved` fields and the scaled training rows, (n_rows, n_features)."""
    is_missing = np.isnan(values)
    landmark_fields = saved["landmarks"]
    minor_modes = saved["minor_modes"]
    if values.shape[1] != len(saved["center"]):
        raise ValueError(f"center has {len(saved['center'])} features; expected {values.shape[1]}")
    if is_missing.sum() != len(saved["imputed_values"]):
        raise ValueError(f"imputed has {len(saved['imputed_values'])} values; expected {is_missing.sum()}")
    if minor_modes and (
        len(minor_modes["gains"]) > values.shape[1] or len(landmark_fields["training_indices"]) < 3
    ):
        raise ValueError(
            f"the minor modes have {len(minor_modes['gains'])} gains and "
            f"{len(landmark_fields['training_indices'])} landmarks; "
            f"expected at most {values.shape[1]} and at least 3"
        )
    values[is_missing] = saved["imputed_values"]
    if not np.abs(values).max() <= MAX_SCALED_VALUE or len(values) < 2:
        raise ValueError(
            f"expected at least 2 scaled training rows, with values within ±{MAX_SCALED_VALUE:g}"
        )
    residual_scorer = llr.LocalResidualScorer(
        NeighborIndex(DistanceMetric("nan_euclidean"), values), **saved.pop("residual_scorer")
    )
    landmarks = Landmarks(values[landmark_fields["training_indices"]], **landmark_fields)
    minor_modes = minor_modes and build_minor_modes(landmarks.rows, **minor_modes)
    saved |= {"landmarks": landmarks, "minor_modes": minor_modes}
    return AutoScorer(residual_scorer, **saved)


def _build_semi_supervised_scorer(
    values: FloatArray, *, base_scorer: Any, **saved: Any
) -> SemiSupervisedScorer:
    return SemiSupervisedScorer(base_scorer(values), **saved)


# The two scorer codecs decode to functions of the scaled training rows, which `_restore_scorer` calls.
_AUTO_SCORER_CODEC = s.record(
    partial(partial, _build_auto_scorer),
    residual=s.record(
        dict,
        copies=s.optional(s.floats("indexed rows", low=1)).with_attribute("duplicate_counts"),
        n_neighbors=s.count(low=1).with_attribute("k"),
        ridge=_POSITIVE_CODEC,
        common_cost=s.constant(llr.SHARED_PENALTY_FRACTION),
    ).with_attribute("residual_scorer"),
    imputed=s.floats("imputed?").with_attribute("imputed_values"),
    centre=s.floats("features", low=-MAX_SCALED_VALUE, high=MAX_SCALED_VALUE).with_attribute("center"),
    landmarks=s.record(
        dict,
        positions=s.indices("landmarks", into="indexed rows").with_attribute("training_indices"),
        masses=s.floats("landmarks", above=0, high=1).with_attribute("weights"),
        share=s.number(above=0, high=1).with_attribute("coverage_fraction"),
    ),
    records=s.record(
        ColumnExtremes,
        farthest=s.floats("features", above=0, infinite=True).with_attribute("max_deviations"),
        runner_up=s.floats("features", above=0, infinite=True).with_attribute("second_max_deviations"),
        usual=_POSITIVE_CODEC.with_attribute("reference_peak"),
    ).with_attribute("extremes"),
    usual=s.record(
        ReferenceQuantiles,
        outlying=_POSITIVE_CODEC.with_attribute("center_distance"),
        remoteness=_POSITIVE_CODEC,
        isolation=_POSITIVE_CODEC,
        isolation_onset=_POSITIVE_CODEC,
    ).with_attribute("reference_quantiles"),
    isolation_limits=s.record(
        IsolationLimits, local_score_floor=s.number(low=0), max_factor=s.number(low=1, infinite=True)
    ),
    powers=s.record(
        FactorExponents,
        outlying=_EXPONENT_CODEC.with_attribute("center_distance"),
        residual=_EXPONENT_CODEC,
        remoteness=_EXPONENT_CODEC,
        isolation=_EXPONENT_CODEC,
        peak=_EXPONENT_CODEC,
    ).with_attribute("exponents"),
    states=s.optional(
        s.record(
            dict,
            gains=s.floats("gains?", above=0),
            scales=s.floats("indexed rows", 2, low=0, infinite=True).with_attribute("inverse_scales"),
            level=_POSITIVE_CODEC.with_attribute("reference_score"),
            inner_power=s.constant(MODE_INTERIOR_EXPONENT),
            farthest=s.constant(MAX_SINH_ARGUMENT),
            usual_deviation=s.constant(GAUSSIAN_MEDIAN_DEVIATION),
            usual_gain=s.constant(GAUSSIAN_GAIN),
        )
    ).with_attribute("minor_modes"),
    donors=s.constant(IMPUTATION_NEIGHBOR_COUNT),
    spread_power=s.constant(factors.SPREAD_EXPONENT),
    most_remoteness=s.constant(factors.MAX_REMOTENESS_FACTOR),
    max_floor_weight=s.constant(factors.MAX_FLOOR_WEIGHT),
)
_SIMILARITY_CODEC = s.record(
    AnomalySimilarity,
    anomalies=build_rows_codec("distinct anomalies")
    .with_conversion(lambda index: index.rows, partial(NeighborIndex, DistanceMetric("manhattan")))
    .with_attribute("anomaly_index"),
    positions=s.indices("distinct anomalies", into="anomalies").with_attribute("input_indices"),
    apart=s.floats("distinct anomalies", low=0).with_attribute("nearest_normal_distances"),
    least_distance=_POSITIVE_CODEC.with_attribute("distance_offset"),
    column_weights=s.floats("features", low=0),
    regression=build_kernel_expansion_codec("terms").with_constraint(
        lambda terms: isinstance(terms, KernelExpansion), "be a kernel of rows"
    ),
    held_out=s.floats("sample").with_attribute("held_out_predictions"),
    nearest_normal=s.constant(NORMAL_NEIGHBOR_COUNT),
    nearest_known=s.constant(ANOMALY_NEIGHBOR_COUNT),
    local_rows=s.constant(LOCAL_MEAN_NEIGHBOR_COUNT),
    columns_offset=s.constant(COLUMN_SIGNAL_OFFSET),
)
_SEMI_SUPERVISED_CODEC = s.record(
    partial(partial, _build_semi_supervised_scorer),
    plain=_AUTO_SCORER_CODEC.with_attribute("base_scorer"),
    likeness=_SIMILARITY_CODEC.with_attribute("similarity"),
    knots=s.floats("sample", low=-1000, high=1000).with_constraint(
        lambda knots: (np.diff(knots) >= 0).all(), "rise"
    ),
    centres=s.floats(3).with_attribute("signal_means"),
    weights=s.floats(3, low=0).with_attribute("signal_weights"),
    slope=_POSITIVE_CODEC,
    intercept=s.number(),
)


def _restore_scorer(model: AutoDetector) -> None:
    """Validate a loaded model's category codes and embedding, and build its scorer."""
    history = model.history_
    embedding = model.scaler_
    encoding = model.encoding_
    columns = () if encoding is None else encoding.columns
    category_counts = {
        column_index: len(column.categories)
        for column_index, column in enumerate(columns)
        if column.categories is not None
    }
    for column_index, category_count in category_counts.items():
        codes = np.append(history.values[:, column_index], model.known_anomalies_[:, column_index])
        if not np.isin(codes[~np.isnan(codes)], np.arange(category_count + 1)).all():
            raise ValueError(
                f"column {column_index} holds an invalid category code; expected 0 to {category_count}"
            )
    if isinstance(model.scorer_, SingleSampleScorer):
        if embedding is not None:
            raise ValueError("a model of one distinct row has a scaler; expected none")
        return
    if (
        not isinstance(embedding, TableEmbedding)
        or sorted(embedding.column_order) != list(range(model.n_features_in_))
        or {part.column_index: len(part.axis_indices) - 1 for part in embedding.category_embeddings}
        != category_counts
    ):
        raise ValueError("the feature embedding does not match the input columns and their categories")
    build_scorer: Any = model.scorer_
    model.scorer_ = build_scorer(
        embedding.transform(history.values[history.inverse_indices[model.neighbour_rows_]])
    )


def _upgrade_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Add isolation limits that have no effect, so that the scores are unchanged."""

    def upgrade_scorer(saved: dict[str, Any]) -> dict[str, Any]:
        return saved | {
            "usual": saved["usual"] | {"isolation_onset": saved["usual"]["isolation"]},
            "isolation_limits": {"local_score_floor": 0.0, "max_factor": math.inf},
            "max_floor_weight": factors.MAX_FLOOR_WEIGHT,
        }

    match fields.get("score"):
        case {"plain": saved}:
            return fields | {"score": {"plain": upgrade_scorer(saved)}}
        case {"informed": saved}:
            return fields | {"score": {"informed": saved | {"plain": upgrade_scorer(saved["plain"])}}}
    return fields


_SINGLE_SAMPLE_CODEC = s.record(SingleSampleScorer, row=s.floats("columns", missing=True))

s.register_schema(
    AutoDetector,
    2,
    s.input_feature_fields("columns")
    | THRESHOLD_FIELD_CODECS
    | {
        "encoding": s.optional(build_encoding_codec("columns")),
        "completeness": build_completeness_codec("columns"),
        "training_rows": build_history_codec("columns").with_attribute("history_"),
        "set_aside": s.indices("set aside?", into="rows"),
        "neighbour_rows": s.indices("indexed rows", into="rows"),
        "known_anomalies": s.floats("anomalies?", "columns", missing=True),
        "anomaly_scores": s.floats("anomalies?"),
        "features": s.optional(_TABLE_EMBEDDING_CODEC).with_attribute("scaler_"),
        "score": s.one_of(
            one_row=(SingleSampleScorer, _SINGLE_SAMPLE_CODEC),
            plain=(AutoScorer, _AUTO_SCORER_CODEC),
            informed=(SemiSupervisedScorer, _SEMI_SUPERVISED_CODEC),
        ).with_attribute("scorer_"),
    },
    post_load=_restore_scorer,
    upgrades={1: _upgrade_version_1},
)
