"""The schema of AutoClassifier's ensemble. The axis "features" indexes the input columns."""

import numpy as np

from inlier import _schema as s
from inlier._algorithms.neighbor_index import DistanceMetric, NeighborIndex
from inlier._data.scaling import Scaler
from inlier._data.validation import MAX_ABS_VALUE
from inlier._schema.codecs import AxisSpec
from inlier.calibration.decisions import HeldOutProbabilities
from inlier.classifiers.ensemble import features
from inlier.classifiers.ensemble.boosting import BoostedTrees, Forest
from inlier.classifiers.ensemble.features import (
    MAX_ONE_HOT_CATEGORIES,
    FactorImputer,
    FeaturePipeline,
    TargetEncoder,
)
from inlier.classifiers.ensemble.learners import (
    NEIGHBOR_COUNTS,
    BaseLearners,
    ClassNeighborIndex,
    KernelLogisticRegression,
)
from inlier.classifiers.ensemble.model import DONORS_PER_ROW, HotDeckImputer, StackedEnsemble, Stacker
from inlier.classifiers.shapley import REFERENCE_ROW_COUNT

_MAX_TREE_DEPTH = 64


def _build_bounded_codec(*axes: AxisSpec, **bounds: float) -> s.FieldCodec:
    """Return a codec for floats that are small enough for their sums and products to stay finite."""
    return s.floats(*axes, **{"low": -1e30, "high": 1e30} | bounds)


def _build_rows_codec(axis: AxisSpec) -> s.FieldCodec:
    return s.floats(axis, "features", low=-MAX_ABS_VALUE, high=MAX_ABS_VALUE, missing=True)


_ENCODER_CODEC = s.scoped(
    s.record(
        TargetEncoder,
        columns=s.indices("encoded?", into="features"),
        tables=s.tuple_of(_build_bounded_codec("categories", "values"), "encoded?"),
    ).with_constraint(
        lambda encoder: len({table.shape[1] for table in encoder.tables}) < 2,
        "have tables with equal column counts",
    )
)

_PIPELINE_CODEC = s.record(
    FeaturePipeline,
    levels=s.array(np.int64, "features", low=-1).with_attribute("category_counts"),
    few_categories=s.constant(MAX_ONE_HOT_CATEGORIES),
    encoder=_ENCODER_CODEC,
    kept=s.indices("kept", into=None).with_attribute("selected_indices"),
    inner=s.record(
        Scaler,
        centre=s.floats("kept").with_attribute("center"),
        spread=s.floats("kept", above=0).with_attribute("scale"),
    ).with_attribute("robust_scaler"),
    outer=s.record(
        Scaler,
        centre=_build_bounded_codec("kept").with_attribute("center"),
        spread=_build_bounded_codec("kept", low=1e-30).with_attribute("scale"),
    ).with_attribute("standard_scaler"),
    imputer=s.record(
        FactorImputer,
        loadings=_build_bounded_codec("kept", "factors"),
        noise=s.number(low=1e-9, high=1e30).with_attribute("noise_variance"),
    ),
    marked=s.indices("marked?", into="features").with_attribute("missing_indicator_columns"),
    mark=s.constant(features.MISSING_INDICATOR_VALUE),
).with_constraint(FeaturePipeline.is_consistent, "select only features that its columns produce")


def _count_features(lengths: dict[str, int]) -> int:
    return lengths["kept"] + lengths["marked"]


_CLASS_INDEX_CODEC = s.record(
    ClassNeighborIndex,
    rows=_build_bounded_codec("rows", _count_features)
    .with_conversion(lambda index: index.rows, lambda rows: NeighborIndex(DistanceMetric("manhattan"), rows))
    .with_attribute("index"),
    copies=s.array(np.int64, "rows", low=1, high=2**31).with_attribute("duplicate_counts"),
    positions=s.indices("rows", into="training rows").with_attribute("input_indices"),
)

_KERNEL_CODEC = s.record(
    KernelLogisticRegression,
    smooth=s.boolean.with_attribute("is_rbf"),
    weights=_build_bounded_codec(_count_features).with_attribute("feature_weights"),
    prototypes=_build_bounded_codec("prototypes", _count_features),
    coef=_build_bounded_codec("classes", "prototypes"),
    intercepts=_build_bounded_codec("classes"),
)

_FOREST_CODEC = s.record(
    Forest,
    values=s.floats("nodes"),
    nodes=s.array(np.uint32, "nodes", 4),
    trees=s.array(np.uint32, "trees", 3),
    baseline=_build_bounded_codec("classes"),
).with_constraint(
    lambda forest: (
        forest.nodes[:, 1:].max() < len(forest.nodes)
        and (forest.trees < [len(forest.nodes), _MAX_TREE_DEPTH, len(forest.baseline)]).all()
    ),
    "have node indices, depths and class codes in range",
)

_LEARNERS_CODEC = s.record(
    BaseLearners,
    features=_PIPELINE_CODEC.with_attribute("feature_pipeline"),
    weights=_build_bounded_codec(_count_features, low=0).with_attribute("feature_weights"),
    spreads=_build_bounded_codec(_count_features, low=0).with_attribute("feature_deviations"),
    classes=s.tuple_of(_CLASS_INDEX_CODEC, "classes").with_attribute("class_searchers"),
    near=s.constant(NEIGHBOR_COUNTS[0]),
    far=s.constant(NEIGHBOR_COUNTS[1]),
    floors=_build_bounded_codec(len(NEIGHBOR_COUNTS), low=1e-9).with_attribute("distance_offsets"),
    kernels=s.tuple_of(_KERNEL_CODEC, "kernels").with_attribute("kernel_models"),
    boosted=s.tuple_of(
        s.record(
            BoostedTrees,
            encoder=_ENCODER_CODEC,
            kept=s.indices("inputs?", into=None).with_attribute("encoding_indices"),
            forest=_FOREST_CODEC,
        ),
        "forests?",
    ).with_attribute("boosted_models"),
).with_constraint(
    lambda learners: all(
        trees.is_compatible_with(learners.feature_pipeline.n_numeric_features)
        for trees in learners.boosted_models
    ),
    "have trees whose feature indices are in range",
)

_HELD_OUT_CODEC = s.record(
    HeldOutProbabilities,
    probabilities=s.floats("held out", "classes", low=0, high=1),
    labels=s.indices("held out", into="classes").with_attribute("class_codes"),
    weights=s.floats("held out", above=0, high=1e30),
    raised=s.floats("raised?", "classes", low=0, high=1).with_attribute("adjusted_probabilities"),
    raised_rows=s.indices("raised?", into="held out").with_attribute("adjusted_indices"),
    inflation=s.number(low=1, high=1e30).with_attribute("design_effect"),
).with_constraint(
    lambda held_out: (
        np.allclose(held_out.probabilities.sum(axis=1), 1)
        and len(np.unique(held_out.class_codes)) == held_out.probabilities.shape[1]
    ),
    "have probabilities that sum to 1, for rows of every class",
)

ENSEMBLE_CODEC = s.record(
    StackedEnsemble,
    order=s.indices("features", into="features")
    .with_constraint(lambda order: len(np.unique(order)) == len(order), "be a permutation of the columns")
    .with_attribute("column_order"),
    learners=_LEARNERS_CODEC,
    stacker=s.record(
        Stacker,
        weights=_build_bounded_codec(lambda n: len(NEIGHBOR_COUNTS) + n["kernels"] + bool(n["forests"])),
        biases=_build_bounded_codec("classes"),
    ),
    held_out=_HELD_OUT_CODEC,
    donors=s.record(
        HotDeckImputer,
        rows=_build_rows_codec("donors").with_attribute("donor_rows"),
        fills=s.booleans("features").with_attribute("imputable_mask"),
        count=s.constant(DONORS_PER_ROW),
    ).with_attribute("donor_imputer"),
    references=_build_rows_codec(REFERENCE_ROW_COUNT).with_attribute("reference_rows"),
    positive=s.count(high=lambda n: n["classes"] - 1).with_attribute("positive_code"),
)
