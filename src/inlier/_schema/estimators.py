"""The schema registry, and codecs for an estimator's name, version, parameters and fitted attributes."""

import functools
import importlib
import inspect
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import xxhash

from inlier._schema.codecs import (
    AxisLengths,
    AxisSpec,
    FieldCodec,
    FieldsCodec,
    SchemaError,
    check_axis_length,
    check_type,
    count,
    decode_field,
    omittable,
    optional,
)
from inlier._schema.plain import PlainValueCodec, labels
from inlier._utils.typing import Array

_MAX_TIMESTAMP = 2.2e11  # about the year 9000, within the range of `datetime`


@dataclass(frozen=True)
class TrainingRecord:
    """When an estimator was fitted, and a digest of its training rows."""

    time: float  # Unix time in seconds
    digest: str

    def __post_init__(self) -> None:
        if not (0 <= self.time < _MAX_TIMESTAMP and isinstance(self.digest, str)):
            raise ValueError(
                f"its training record has the invalid time {self.time!r} or digest {self.digest!r}"
            )


def compute_array_digest(*arrays: Array) -> str:
    """Return the XXH3-128 digest of the dtypes, shapes and bytes of `arrays`."""
    digest = xxhash.xxh3_128()
    for array in arrays:
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def record_training(estimator: Any, *rows: Array) -> None:
    """Store the current time and the digest of `rows` on `estimator`."""
    set_training_record(estimator, TrainingRecord(time.time(), compute_array_digest(*rows)))


def get_training_record(estimator: Any) -> TrainingRecord | None:
    """Return the time and digest of the last fit, or None if none was recorded."""
    training: TrainingRecord | None = vars(estimator).get("_training")
    return training


def set_training_record(estimator: Any, training: TrainingRecord | None) -> None:
    """Store `training` on `estimator`, which may be a frozen dataclass. None removes the record."""
    if training is None:
        vars(estimator).pop("_training", None)
    else:
        vars(estimator)["_training"] = training


type Upgrade = Callable[[dict[str, Any]], dict[str, Any]]


@dataclass(frozen=True)
class EstimatorSchema:
    """What a model file stores for one public class. See `register_schema`."""

    name: str
    cls: Any = field(repr=False)
    version: int
    fields: FieldsCodec
    parameter_codecs: dict[str, FieldCodec]
    post_load: Callable[[Any], object] | None = field(repr=False)
    upgrades: dict[int, Upgrade] = field(repr=False)

    @property
    def has_parameters(self) -> bool:
        return hasattr(self.cls, "get_params")

    @functools.cached_property
    def parameter_names(self) -> list[str]:
        return list(inspect.signature(self.cls).parameters) if self.has_parameters else []


# The saved names that `inlier` does not export, with the module that declares each.
_MODULE_BY_SAVED_NAME = {
    "GridSearch": "inlier.tuning",
    "TableModel/classifier": "inlier.tables.classifier_model",
    "TableModel/detector": "inlier.tables.detector_model",
    "TableModel/log": "inlier.tables.log_model",
    "TableModel/open-set": "inlier.tables.open_set_model",
    "TableModel/series": "inlier.tables.series_model",
    "TableModel/subjects": "inlier.tables.subject_model",
    "TableModel/text-classifier": "inlier.tables.text_models",
    "TableModel/text-detector": "inlier.tables.text_models",
    "TableModel/text-open-set": "inlier.tables.text_models",
}

SCHEMA_REGISTRY: dict[str, EstimatorSchema] = {}
_SCHEMA_BY_CLASS: dict[type, EstimatorSchema] = {}
_N_JOBS_CODEC = optional(count(low=-(2**31)).with_constraint(bool, "not be 0"))


def register_schema(
    cls: type,
    version: int,
    fields: dict[str, FieldCodec],
    *,
    name: str | None = None,
    settings: dict[str, FieldCodec] | None = None,
    post_load: Callable[[Any], object] | None = None,
    upgrades: dict[int, Upgrade] | None = None,
) -> None:
    """Register the schema of a public class, so that it can be saved and loaded.

    An estimator's parameters are saved automatically, and the field `name` maps to its attribute `name_`.
    `settings` assigns codecs to the parameters that scoring reads. Any other class is rebuilt as
    `cls(**fields)`. `post_load` receives the loaded object, to derive attributes or to raise `ValueError` if
    fields are inconsistent. A private subclass of a public class takes a `name` such as
    "TableModel/detector". `upgrades[n]` converts the saved fields of version `n` to those of version `n + 1`,
    before they are validated.
    """
    if hasattr(cls, "get_params"):
        fields = {
            key: codec if codec.attribute else codec.with_attribute(f"{key}_")
            for key, codec in fields.items()
        }
    parameter_codecs = {"n_jobs": _N_JOBS_CODEC} | (settings or {})
    schema = EstimatorSchema(
        name or cls.__name__, cls, version, FieldsCodec(fields), parameter_codecs, post_load, upgrades or {}
    )
    SCHEMA_REGISTRY[schema.name] = _SCHEMA_BY_CLASS[cls] = schema


def input_feature_fields(axis: str) -> dict[str, FieldCodec]:
    """Return the fields `n_features_in` and `feature_names_in`, which set the length of `axis`."""
    return {"n_features_in": count(axis, low=1), "feature_names_in": omittable(labels(axis))}


def find_public_class(name: str) -> Any:
    """Return the public class `name`, or None. Importing a class registers its schema."""
    module = importlib.import_module(_MODULE_BY_SAVED_NAME.get(name, "inlier"))
    return cls if name in module.__all__ and isinstance(cls := getattr(module, name), type) else None


def find_schema(name: str) -> EstimatorSchema | None:
    """Return the schema registered as `name`, or None."""
    if name not in SCHEMA_REGISTRY:
        if name in _MODULE_BY_SAVED_NAME:
            importlib.import_module(_MODULE_BY_SAVED_NAME[name])
        else:
            find_public_class(name)
    return SCHEMA_REGISTRY.get(name)


def _get_model_schema(model: Any) -> EstimatorSchema:
    if type(model) not in _SCHEMA_BY_CLASS:
        raise TypeError(f"Only inlier's own models can be saved, not a {type(model).__name__}.")
    return _SCHEMA_BY_CLASS[type(model)]


def _get_saved_schema(saved: Any) -> EstimatorSchema:
    name = check_type(check_type(saved, dict, "an estimator").get("estimator"), str, "a class name")
    if (schema := find_schema(name)) is None:
        raise SchemaError(f"is a {name}, which this inlier does not have; a newer one may")
    return schema


@dataclass(frozen=True)
class _ParameterCodec(PlainValueCodec):
    """A parameter value. A nested estimator is saved unfitted, as its name and parameters."""

    format_label: ClassVar[str] = "_Setting"

    def encode_value(self, value: Any) -> Any:
        return _encode_unfitted(value) if hasattr(value, "get_params") else super().encode_value(value)

    def decode_value(self, saved: Any, lengths: AxisLengths) -> Any:
        if type(saved) is dict and "estimator" in saved:
            return _decode_unfitted(_get_saved_schema(saved), saved, {})
        return super().decode_value(saved, lengths)


hyperparameter: FieldCodec = _ParameterCodec()


def _encode_unfitted(estimator: Any) -> dict[str, Any]:
    schema = _get_model_schema(estimator)
    settings = {}
    for name in schema.parameter_names:
        try:
            settings[name] = hyperparameter.encode_value(getattr(estimator, name))
        except TypeError as error:
            raise TypeError(f"{name}={getattr(estimator, name)!r} cannot be saved. {error}") from None
    saved = {"estimator": schema.name, "settings": settings}
    if "_metadata_request" in vars(estimator):
        routing = estimator.get_metadata_routing()
        requests = {name: getattr(part, "requests", None) for name, part in vars(routing).items()}
        saved["requests"] = {name: dict(request) for name, request in requests.items() if request}
    return saved


def _decode_unfitted(
    schema: EstimatorSchema, saved: dict[str, Any], parameter_codecs: dict[str, FieldCodec]
) -> Any:
    settings = check_type(saved.get("settings"), dict, "a dict of parameters")
    estimator = schema.cls(
        **{
            name: decode_field(name, parameter_codecs.get(name, hyperparameter), part, {})
            for name, part in settings.items()
        }
    )
    if "requests" in saved:
        from sklearn import config_context

        with config_context(enable_metadata_routing=True):
            for method, requests in saved["requests"].items():
                getattr(estimator, f"set_{method}_request")(**requests)
    return estimator


@dataclass(frozen=True)
class _FittedEstimatorCodec(FieldCodec):
    format_label: ClassVar[str] = "_Fitted"
    feature_axis: AxisSpec | None
    classes: tuple[type, ...] = field(repr=False)

    def encode_value(self, value: Any) -> Any:
        schema = _get_model_schema(value)
        if not schema.has_parameters:
            saved = {"estimator": schema.name}
            parts = value
        elif any(name.endswith("_") for name in vars(value)):
            saved = _encode_unfitted(value)
            parts = value.__getstate__()
        else:
            raise ValueError(f"This {type(value).__name__} is not fitted yet: call fit first.")
        training = get_training_record(value)
        return saved | {
            "version": schema.version,
            "training": training,
            "state": schema.fields.encode_value(parts),
        }

    def decode_value(self, saved: Any, lengths: AxisLengths) -> Any:
        model = self._rebuild_model(saved)
        if self.classes and not isinstance(model, self.classes):
            raise SchemaError(f"cannot be a {type(model).__name__}")
        if self.feature_axis is not None:
            check_axis_length(self.feature_axis, model.n_features_in_, lengths)
        return model

    def _rebuild_model(self, saved: Any) -> Any:
        schema = _get_saved_schema(saved)
        name = schema.name
        version = check_type(saved.get("version"), int, "an integer version")
        saved_fields = saved.get("state")
        while version in schema.upgrades:
            saved_fields = schema.upgrades[version](check_type(saved_fields, dict, "a dict of fields"))
            version += 1
        if version != schema.version:
            advice = ": upgrade inlier" if version > schema.version else ""
            raise SchemaError(
                f"is a {name} of version {version}, and this inlier has {schema.version}{advice}"
            )
        values = decode_field(name, schema.fields, saved_fields, {})
        if schema.has_parameters:
            model = _decode_unfitted(schema, saved, schema.parameter_codecs)
            vars(model).update(values)
        else:
            model = schema.cls(**values)
        if (training := saved.get("training")) is not None:
            set_training_record(model, check_type(training, TrainingRecord, "a training record"))
        if schema.post_load:
            schema.post_load(model)
        return model


def fitted_estimator(*classes: type, feature_axis: AxisSpec | None = None) -> FieldCodec:
    """A fitted public estimator: an instance of `classes`, if any, with `feature_axis` input features."""
    return _FittedEstimatorCodec(feature_axis, classes)
