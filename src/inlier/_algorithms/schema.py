"""Codecs of kernels, kernel expansions, whiteners, metrics and neighbor indexes, on the axis "features"."""

import numpy as np

from inlier import _schema as s
from inlier._algorithms.kernels import KERNEL_NAMES, Kernel, KernelExpansion, PrecomputedKernelExpansion
from inlier._algorithms.low_rank import LinearMap, Whitener
from inlier._algorithms.neighbor_index import METRIC_NAMES, DistanceMetric, NeighborIndex

# This bound on scaled values keeps squared distances between rows finite.
MAX_SCALED_VALUE = 1e141


def build_rows_codec(axis: str, *, missing: bool = False) -> s.FieldCodec:
    return s.floats(axis, "features", low=-MAX_SCALED_VALUE, high=MAX_SCALED_VALUE, missing=missing)


def build_linear_map_codec(*axes: str) -> s.FieldCodec:
    return s.floats(*axes).with_conversion(lambda mapping: mapping.matrix, LinearMap)


_KERNEL_CODEC = s.record(
    Kernel,
    name=s.option(*KERNEL_NAMES),
    gamma=s.number(above=0),
    degree=s.count(low=1),
    coef0=s.number(low=0),
)


def build_kernel_expansion_codec(axis: str) -> s.FieldCodec:
    """Return the codec of a kernel expansion whose terms are indexed by `axis`."""
    rows_codec = s.record(
        KernelExpansion,
        kernel=_KERNEL_CODEC.with_constraint(
            lambda kernel: kernel.name != "precomputed", "be a kernel of rows"
        ),
        rows=build_rows_codec(axis),
        weights=s.floats(axis),
        centre=s.floats("features").with_attribute("center"),
        float64=s.boolean.with_attribute("use_float64"),
    )
    precomputed_codec = s.record(
        PrecomputedKernelExpansion,
        columns=s.indices(axis, into="features").with_attribute("column_indices"),
        weights=s.floats(axis),
    )
    return s.one_of(
        rows=(KernelExpansion, rows_codec), precomputed=(PrecomputedKernelExpansion, precomputed_codec)
    )


WHITENER_CODEC = s.scoped(
    s.record(
        Whitener,
        projection=build_linear_map_codec("rank", "features").with_attribute("projection"),
        back_projection=s.optional(build_linear_map_codec("features", "rank")).with_attribute(
            "back_projection"
        ),
        identity_weight=s.number(low=0).with_attribute("identity_weight"),
        log_determinant=s.number(),
    ).with_constraint(
        lambda whitener: whitener.back_projection is not None or not np.ptp(whitener.projection.matrix.shape),
        "be square, or project back",
    )
)


def _has_required_fields(metric: DistanceMetric) -> bool:
    is_mahalanobis = metric.name == "mahalanobis"
    kernel = metric.kernel
    return (
        is_mahalanobis == (metric.center is not None) == (metric.whitening_matrix is not None)
        and (metric.name == "kernel") == (kernel is not None)
        and (kernel is None or kernel.name != "precomputed")
    )


_METRIC_CODEC = s.record(
    DistanceMetric,
    name=s.option(*METRIC_NAMES),
    centre=s.optional(s.floats("features")).with_attribute("center"),
    whitener=s.optional(s.floats("features", "features")).with_attribute("whitening_matrix"),
    kernel=s.optional(_KERNEL_CODEC),
).with_constraint(_has_required_fields, "have just the parts that its name needs")


def build_neighbor_index_codec(axis: str) -> s.FieldCodec:
    """Return the codec of a `NeighborIndex` with rows along `axis`. Its search structures are not saved."""
    return s.record(
        NeighborIndex, metric=_METRIC_CODEC, rows=build_rows_codec(axis, missing=True)
    ).with_constraint(
        lambda index: index.metric.name == "nan_euclidean" or not np.isnan(index.rows.max()),
        "have no missing value under this metric",
    )
