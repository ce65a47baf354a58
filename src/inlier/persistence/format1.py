"""Decoding of format 1 descriptions, which stored the private fields of that release's classes.

Objects whose computation is unchanged are converted to the current classes here. The others are decoded as
`LegacyObject` and converted by `format1_migration`.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from inlier._algorithms.kernels import Kernel, KernelExpansion, PrecomputedKernelExpansion
from inlier._algorithms.low_rank import LinearMap, Whitener
from inlier._algorithms.nearest_neighbors import DuplicateRowMap
from inlier._algorithms.neighbor_index import DistanceMetric, NeighborIndex
from inlier._data.scaling import Scaler
from inlier._schema import FieldCodec
from inlier._schema.codecs import decode_field
from inlier._schema.estimators import find_public_class
from inlier._utils.typing import Array
from inlier.calibration.distribution import ScoreDistribution
from inlier.calibration.held_out import DISTRIBUTION_CODEC, Calibration
from inlier.calibration.scorer import SingleSampleScorer
from inlier.detectors.cluster_ellipsoids import EllipsoidUnionScorer
from inlier.detectors.ellipsoid import MahalanobisScorer
from inlier.detectors.kernel_base import CorrectedHyperplaneScorer, HyperplaneScorer, HypersphereScorer
from inlier.detectors.kernel_ellipsoid import KernelEllipsoidScorer
from inlier.detectors.knn import NeighborDistanceScorer
from inlier.detectors.llr import LocalResidualScorer
from inlier.detectors.mixture import GaussianMixtureScorer
from inlier.detectors.neighbor_base import TrainingHistory
from inlier.detectors.parzen import ParzenScorer

_refitted_estimators: ContextVar[list[str]] = ContextVar("refitted_estimators")


def _convert_calibration(training_scores: Any, distribution: Any) -> Calibration:
    # Validate now, so that a corrupt file is rejected even if its model is subsequently refitted.
    return Calibration(
        training_scores,
        decode_field("distribution", DISTRIBUTION_CODEC, DISTRIBUTION_CODEC.encode_value(distribution), {}),
    )


# Format 1 class name -> constructor from its saved fields. The quoted names are part of the format.
_CONVERTERS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "Calibration": lambda fields: _convert_calibration(fields["training_scores"], fields["dial"]),
    "ColumnSum": lambda fields: PrecomputedKernelExpansion(
        column_indices=fields["columns"], weights=fields["weights"]
    ),
    "Copies": lambda fields: DuplicateRowMap(inverse_indices=fields["inverse"]),
    "CorrectedPlane": lambda fields: CorrectedHyperplaneScorer(
        kernel_expansion=fields["function"],
        boundary_score=fields["level"],
        score_lower_bound=fields["least"],
        correction=fields["correction"],
        gain=fields["gain"],
        min_gain=fields["faint"],
    ),
    "Dial": lambda fields: ScoreDistribution(
        score_floor=fields["floor"],
        median=fields["middle"],
        scale=fields["spread"],
        knots=fields["knots"],
        cdf_values=fields["shares"],
        tail_mean=fields["tail_mean"],
        tail_count=fields["tail_count"],
        effective_size=fields["size"],
    ),
    "EllipsoidUnion": lambda fields: EllipsoidUnionScorer(
        scaler=fields["units"],
        centers=fields["centres"],
        whiteners=fields["whiteners"],
        radii=fields["radii"],
    ),
    "FeatureEllipsoid": lambda fields: KernelEllipsoidScorer(
        kernel_expansion=fields["function"],
        boundary_score=fields["level"],
        score_lower_bound=fields["least"],
        axes=fields["axes"],
        ridge=fields["ridge"],
        kernel_diagonal=fields["own"],
    ),
    "Gaussians": lambda fields: GaussianMixtureScorer(
        scaler=fields["units"],
        weights=fields["weights"],
        means=fields["means"],
        whiteners=fields["whiteners"],
    ),
    "History": lambda fields: TrainingHistory(
        values=fields["values"],
        first_indices=fields["first"],
        inverse_indices=fields["inverse"],
        weights=fields["weights"],
        groups=fields["groups"],
    ),
    "Kernel": lambda fields: Kernel(
        name=fields["name"], gamma=fields["gamma"], degree=fields["degree"], coef0=fields["coef0"]
    ),
    "KernelSum": lambda fields: KernelExpansion(
        kernel=fields["kernel"],
        rows=fields["rows"],
        weights=fields["weights"],
        center=fields["centre"],
        use_float64=fields["precise"],
    ),
    "LinearMap": lambda fields: LinearMap(matrix=fields["matrix"]),
    "LocalResidual": lambda fields: LocalResidualScorer(
        index=fields["index"], duplicate_counts=fields["counts"], k=fields["k"], ridge=fields["ridge"]
    ),
    "MahalanobisDistance": lambda fields: MahalanobisScorer(
        scaler=fields["units"],
        center=fields["centre"],
        whitener=fields["whitener"],
        boundary_score=fields["level"],
    ),
    "Metric": lambda fields: DistanceMetric(
        name=fields["name"],
        center=fields["centre"],
        whitening_matrix=fields["whitener"],
        kernel=fields["kernel"],
        function=fields["function"],
    ),
    "NeighbourDistance": lambda fields: NeighborDistanceScorer(
        index=fields["index"],
        duplicate_counts=fields["counts"],
        k=fields["k"],
        mean_distance=fields["mean_distance"],
        threshold_ratio=fields["ratio"],
    ),
    "NeighbourIndex": lambda fields: NeighborIndex(metric=fields["metric"], rows=fields["rows"]),
    "OnlyRow": lambda fields: SingleSampleScorer(row=fields["row"]),
    "Plane": lambda fields: HyperplaneScorer(
        kernel_expansion=fields["function"], boundary_score=fields["level"], score_lower_bound=fields["least"]
    ),
    "Scaler": lambda fields: Scaler(center=fields["centre"], scale=fields["spread"]),
    "Sphere": lambda fields: HypersphereScorer(
        kernel_expansion=fields["function"],
        boundary_score=fields["level"],
        score_lower_bound=fields["least"],
        squared_center_norm=fields["centre_norm"],
        kernel_diagonal=fields["own"],
    ),
    "Whitener": lambda fields: Whitener(
        projection=fields["fold"],
        back_projection=fields["unfold"],
        identity_weight=fields["rest"],
        log_determinant=fields["log_determinant"],
    ),
    "Windows": lambda fields: ParzenScorer(
        rows=fields["rows"], weights=fields["weights"], bandwidth=fields["bandwidth"]
    ),
}


class LegacyObject:
    """A format 1 object, with its saved `fields` exposed as attributes."""

    def __init__(self, class_name: str, fields: dict[str, Any]) -> None:
        self.class_name = class_name
        self.fields = fields

    def __getattr__(self, name: str) -> Any:
        if name not in self.fields:
            raise AttributeError(f"its {self.class_name} lacks {name!r}")
        return self.fields[name]

    def build_unfitted(self, cls: Any) -> Any:
        """Instantiate `cls` with the saved parameters that its constructor accepts."""
        names = inspect.signature(cls).parameters.keys() & self.fields.keys()
        return cls(**{name: _convert_parameter(self.fields[name]) for name in names})

    def build_fitted(self, cls: Any, **overrides: Any) -> Any:
        """Instantiate `cls` with the saved fitted attributes (trailing underscore) and `overrides`."""
        model = self.build_unfitted(cls)
        vars(model).update(
            {name: value for name, value in self.fields.items() if name.endswith("_")} | overrides
        )
        return model


def _convert_parameter(value: Any) -> Any:
    """Convert a parameter value. A nested estimator becomes an unfitted one with the same parameters."""
    return (
        value.build_unfitted(find_public_class(value.class_name))
        if isinstance(value, LegacyObject)
        else value
    )


def decode_legacy_description(value: Any, arrays: list[Array]) -> Any:
    """Decode JSON `value` recursively. A class without a converter is decoded as a `LegacyObject`."""

    def decode_items(values: Any) -> list[Any]:
        return [decode_legacy_description(item, arrays) for item in values]

    match value:
        case list():
            return decode_items(value)
        case {"float": str(text)}:
            return float(text)
        case {"array": int(array_index)}:
            return arrays[array_index]
        case {"objects": list(items), "shape": list(shape)}:
            return np.fromiter(decode_items(items), object, len(items)).reshape(shape)
        case {"tuple": list(items)}:
            return tuple(decode_items(items))
        case {"keys": list(keys), "values": list(values)}:
            return dict(zip(decode_items(keys), decode_items(values), strict=True))
        case {"class": str(name), "state": dict(state)}:
            fields = dict(zip(state, decode_items(state.values()), strict=True))
            return _CONVERTERS[name](fields) if name in _CONVERTERS else LegacyObject(name, fields)
        case dict():
            raise ValueError("it holds a value of an unknown kind")
    return value


def validate_with_codec(codec: FieldCodec, value: Any, **lengths: int) -> Any:
    """Round-trip `value` through `codec` to validate it. Call this before the value is used to score."""
    return codec.decode_value(codec.encode_value(value), lengths)


def record_refit(estimator: str) -> None:
    """Record that `estimator` was refitted, for the single warning that `load` issues."""
    _refitted_estimators.get().append(estimator)


@contextmanager
def collect_refits() -> Iterator[list[str]]:
    with _refitted_estimators.set([]):
        yield _refitted_estimators.get()
