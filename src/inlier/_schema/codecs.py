"""Field codecs: encoding, validated decoding and named axes for scalars, arrays and containers."""

import dataclasses
import math
import operator
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, ClassVar

import numpy as np

type AxisLengths = dict[str, int]
# An axis name ("name?" if it may be empty), a fixed length, or a function of the known lengths.
type AxisSpec = str | int | Callable[[AxisLengths], int]

_VALIDATION_BATCH_SIZE = 2**16  # elements, so that the min and max passes share the CPU cache


class SchemaError(ValueError):
    """A saved value violates its codec. `path` lists the keys that lead to the value."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.path: list[str] = []

    def __str__(self) -> str:
        return f"{'.'.join(self.path) or 'it'} {self.args[0]}"


@dataclass(frozen=True)
class FieldCodec:
    """The encoding of one saved value. Dataclass fields with `repr=False` are not part of the format."""

    # Identifies the codec in the digests of released schemas, so it never changes.
    format_label: ClassVar[str]
    attribute: str | None = field(default=None, kw_only=True, repr=False)

    def encode_value(self, value: Any) -> Any:
        """Convert `value` to JSON values, which may contain arrays."""
        return value

    def decode_value(self, saved: Any, lengths: AxisLengths) -> Any:
        """Validate and decode `saved`, or raise `SchemaError`. New axes are added to `lengths`."""
        raise NotImplementedError

    def with_attribute(self, attribute: str) -> FieldCodec:
        """Bind the field to `attribute`, so that the saved key is independent of the Python name."""
        return replace(self, attribute=attribute)

    def with_constraint(self, predicate: Callable[[Any], Any], requirement: str) -> FieldCodec:
        """Also reject a value for which `predicate` is false. `requirement` completes "it must ..."."""
        return _ConstrainedCodec(self, requirement, predicate, attribute=self.attribute)

    def with_conversion(self, to_saved: Callable[[Any], Any], from_saved: Callable[[Any], Any]) -> FieldCodec:
        """Apply `to_saved` before encoding, and `from_saved` after decoding."""
        return _ConvertedCodec(self, to_saved, from_saved, attribute=self.attribute)


@dataclass(frozen=True)
class _WrapperCodec(FieldCodec):
    codec: FieldCodec

    def encode_value(self, value: Any) -> Any:
        return self.codec.encode_value(value)

    def decode_value(self, saved: Any, lengths: AxisLengths) -> Any:
        return self.codec.decode_value(saved, lengths)


@dataclass(frozen=True)
class _ConstrainedCodec(_WrapperCodec):
    format_label: ClassVar[str] = "_Ruled"
    requirement: str = field(repr=False)
    predicate: Callable[[Any], Any] = field(repr=False)

    def decode_value(self, saved: Any, lengths: AxisLengths) -> Any:
        value = self.codec.decode_value(saved, lengths)
        if not self.predicate(value):
            raise SchemaError(f"must {self.requirement}")
        return value


@dataclass(frozen=True)
class _ConvertedCodec(_WrapperCodec):
    format_label: ClassVar[str] = "_Converted"
    to_saved: Callable[[Any], Any] = field(repr=False)
    from_saved: Callable[[Any], Any] = field(repr=False)

    def encode_value(self, value: Any) -> Any:
        return self.codec.encode_value(self.to_saved(value))

    def decode_value(self, saved: Any, lengths: AxisLengths) -> Any:
        return self.from_saved(self.codec.decode_value(saved, lengths))


def decode_field(name: object, codec: FieldCodec, saved: Any, lengths: AxisLengths) -> Any:
    """Decode `saved` with `codec`, and prepend `name` to the path of any `SchemaError`."""
    try:
        return codec.decode_value(saved, lengths)
    except SchemaError as error:
        error.path.insert(0, str(name))
        raise


def check_type(saved: Any, cls: type, description: str) -> Any:
    if type(saved) is not cls:
        raise SchemaError(f"must be {description}, not {type(saved).__name__}")
    return saved


def _get_axis_length(axis: AxisSpec, lengths: AxisLengths) -> int:
    if isinstance(axis, str):
        return lengths[axis.removesuffix("?")]
    return axis if isinstance(axis, int) else axis(lengths)


def check_axis_length(axis: AxisSpec, actual: int, lengths: AxisLengths) -> None:
    """Check that `axis` has the length `actual`. The first use of an axis name sets its length."""
    if isinstance(axis, str):
        if not actual and not axis.endswith("?"):
            raise SchemaError("is empty")
        lengths.setdefault(axis.removesuffix("?"), actual)
    if actual != (expected := _get_axis_length(axis, lengths)):
        axis_name = axis.removesuffix("?") if isinstance(axis, str) else "entries"
        raise SchemaError(f"has {actual} {axis_name}, not {expected}")


@dataclass(frozen=True)
class _Range:
    format_label: ClassVar[str] = "_Range"
    low: float
    high: float
    missing: bool

    def check_bounds(self, minimum: float, maximum: float) -> None:
        if self.low <= minimum and maximum <= self.high:
            return
        if not (self.missing and math.isnan(minimum)):
            raise SchemaError(f"holds {maximum if self.low <= minimum else minimum:g}, which is out of range")


def _build_range(
    *,
    low: float | None = None,
    high: float | None = None,
    above: float | None = None,
    missing: bool = False,
    infinite: bool = False,
) -> _Range:
    """Build a range. `low` and `high` are inclusive, `above` is exclusive, and `missing` allows NaN."""
    limit = math.inf if infinite else sys.float_info.max
    low = low if above is None else math.nextafter(above, math.inf)
    return _Range(-limit if low is None else low, limit if high is None else high, missing)


@dataclass(frozen=True)
class _ArrayCodec(FieldCodec):
    format_label: ClassVar[str] = "_Array"
    dtype: np.dtype[Any]
    axes: tuple[AxisSpec, ...]
    range: _Range
    into: AxisSpec | None = None

    def encode_value(self, value: Any) -> Any:
        return np.asarray(value).astype(self.dtype, order="C", casting="same_kind", copy=False)

    def decode_value(self, saved: Any, lengths: AxisLengths) -> Any:
        if check_type(saved, np.ndarray, "an array").dtype != self.dtype:
            raise SchemaError(f"must hold {self.dtype}, not {saved.dtype}")
        check_shape(self.axes, saved.shape, lengths)
        minimum, maximum = (np.fmin, np.fmax) if self.range.missing else (np.minimum, np.maximum)
        for start in range(0, saved.size, _VALIDATION_BATCH_SIZE):
            batch = saved.reshape(-1)[start : start + _VALIDATION_BATCH_SIZE]
            self.range.check_bounds(float(minimum.reduce(batch)), max_value := float(maximum.reduce(batch)))
            if self.into is not None and max_value >= (size := _get_axis_length(self.into, lengths)):
                raise SchemaError(f"holds the index {max_value:.0f}; expected less than {size}")
        return saved


def check_shape(axes: tuple[AxisSpec, ...], shape: tuple[int, ...], lengths: AxisLengths) -> None:
    if len(shape) != len(axes):
        raise SchemaError(f"must have {len(axes)} axes, not {len(shape)}")
    for axis, actual in zip(axes, shape, strict=True):
        check_axis_length(axis, actual, lengths)


def array(dtype: Any, *axes: AxisSpec, into: AxisSpec | None = None, **bounds: Any) -> FieldCodec:
    """A numeric array. With `into`, each element must be less than the length of that earlier axis."""
    return _ArrayCodec(np.dtype(dtype), axes, _build_range(**bounds), into)


def floats(*axes: AxisSpec, **bounds: Any) -> FieldCodec:
    """A float64 array, with the bounds of `number`."""
    return array(np.float64, *axes, **bounds)


def indices(*axes: AxisSpec, into: AxisSpec | None, low: int = 0) -> FieldCodec:
    """Indices into an earlier axis. Use `into=None` only for indices that are never dereferenced."""
    return array(np.int64, *axes, into=into, low=low)


def booleans(*axes: AxisSpec) -> FieldCodec:
    return array(np.bool_, *axes)


@dataclass(frozen=True)
class _NumberCodec(FieldCodec):
    format_label: ClassVar[str] = "_Number"
    range: _Range

    def encode_value(self, value: Any) -> Any:
        return float(value)

    def decode_value(self, saved: Any, lengths: AxisLengths) -> Any:
        self.range.check_bounds(check_type(saved, float, "a number"), saved)
        return saved


def number(**bounds: Any) -> FieldCodec:
    """A finite float. Bounds: `low`, `high`, `above`, `missing=True` for NaN, and `infinite=True`."""
    return _NumberCodec(_build_range(**bounds))


@dataclass(frozen=True)
class _CountCodec(FieldCodec):
    format_label: ClassVar[str] = "_Count"
    axis: AxisSpec | None
    low: int
    high: AxisSpec

    def encode_value(self, value: Any) -> Any:
        return operator.index(value)

    def decode_value(self, saved: Any, lengths: AxisLengths) -> Any:
        high = _get_axis_length(self.high, lengths)
        if not self.low <= check_type(saved, int, "an integer") <= high:
            raise SchemaError(f"is {saved}, which is out of range [{self.low}, {high}]")
        if self.axis is not None:
            check_axis_length(self.axis, saved, lengths)
        return saved


def count(axis: AxisSpec | None = None, *, low: int = 0, high: AxisSpec = 2**63 - 1) -> FieldCodec:
    """An integer, which is the length of `axis` if one is named. `high` may name an earlier axis."""
    return _CountCodec(axis, low, high)


@dataclass(frozen=True)
class _OptionCodec(FieldCodec):
    format_label: ClassVar[str] = "_Option"
    options: tuple[Any, ...]

    def encode_value(self, value: Any) -> Any:
        return value.item() if isinstance(value, np.generic) else value

    def decode_value(self, saved: Any, lengths: AxisLengths) -> Any:
        if not any(type(saved) is type(option) and saved == option for option in self.options):
            raise SchemaError(f"must be {' or '.join(map(repr, self.options))}")
        return saved


def option(*options: str | float | None) -> FieldCodec:
    return _OptionCodec(options)


@dataclass(frozen=True)
class _ConstantCodec(_OptionCodec):
    format_label: ClassVar[str] = "Constant"


def constant(value: float | str) -> FieldCodec:
    """A source constant that affects scores. It is saved, so changing it changes the schema digest."""
    return _ConstantCodec((value,))


@dataclass(frozen=True)
class _TextCodec(FieldCodec):
    format_label: ClassVar[str] = "_Text"

    def encode_value(self, value: Any) -> Any:
        return str(value) if isinstance(value, str) else value

    def decode_value(self, saved: Any, lengths: AxisLengths) -> Any:
        return check_type(saved, str, "text")


text: FieldCodec = _TextCodec()
boolean: FieldCodec = option(False, True)


@dataclass(frozen=True)
class _OptionalCodec(_WrapperCodec):
    format_label: ClassVar[str] = "_Optional"

    def encode_value(self, value: Any) -> Any:
        return None if value is None else self.codec.encode_value(value)

    def decode_value(self, saved: Any, lengths: AxisLengths) -> Any:
        return None if saved is None else self.codec.decode_value(saved, lengths)


def optional(codec: FieldCodec) -> FieldCodec:
    """A value of `codec`, or None."""
    return _OptionalCodec(codec, attribute=codec.attribute)


@dataclass(frozen=True)
class _OmittableCodec(_WrapperCodec):
    format_label: ClassVar[str] = "_IfSet"


def omittable(codec: FieldCodec) -> FieldCodec:
    """A field whose attribute may be absent, as `feature_names_in_` may."""
    return _OmittableCodec(codec, attribute=codec.attribute)


@dataclass(frozen=True)
class _ScopedCodec(_WrapperCodec):
    format_label: ClassVar[str] = "_Local"

    def decode_value(self, saved: Any, lengths: AxisLengths) -> Any:
        return self.codec.decode_value(saved, dict(lengths))


def scoped(codec: FieldCodec) -> FieldCodec:
    """Make the axes that `codec` introduces local, so that it can be reused with other lengths."""
    return _ScopedCodec(codec, attribute=codec.attribute)


@dataclass(frozen=True)
class _IsolatedCodec(_WrapperCodec):
    format_label: ClassVar[str] = "_Isolated"

    def decode_value(self, saved: Any, lengths: AxisLengths) -> Any:
        return self.codec.decode_value(saved, {})


def isolated(codec: FieldCodec) -> FieldCodec:
    """Make all the axes of `codec` independent of the enclosing axes of the same names."""
    return _IsolatedCodec(codec, attribute=codec.attribute)


@dataclass(frozen=True)
class _ListCodec(_WrapperCodec):
    format_label: ClassVar[str] = "_List"
    axis: AxisSpec

    def encode_value(self, value: Any) -> Any:
        return [self.codec.encode_value(item) for item in value]

    def decode_value(self, saved: Any, lengths: AxisLengths) -> Any:
        check_axis_length(self.axis, len(check_type(saved, list, "a list")), lengths)
        return [decode_field(index, self.codec, item, dict(lengths)) for index, item in enumerate(saved)]


def list_of(codec: FieldCodec, axis: AxisSpec) -> FieldCodec:
    """A list of the length of `axis`. Axes that `codec` introduces are local to each item."""
    return _ListCodec(codec, axis)


def tuple_of(codec: FieldCodec, axis: AxisSpec) -> FieldCodec:
    return list_of(codec, axis).with_conversion(list, tuple)


def dict_of(keys: FieldCodec, values: FieldCodec, axis: AxisSpec) -> FieldCodec:
    """A dictionary, saved as a list of keys and a list of values."""

    def build_dict(keys: list[Any], values: list[Any]) -> dict[Any, Any]:
        if len(set(keys)) < len(keys):
            raise SchemaError("has a duplicate key")
        return dict(zip(keys, values, strict=True))

    lists = record(build_dict, keys=list_of(keys, axis), values=list_of(values, axis))
    return lists.with_conversion(
        lambda mapping: {"keys": mapping.keys(), "values": mapping.values()}, lambda same: same
    )


@dataclass(frozen=True)
class FieldsCodec(FieldCodec):
    """Named fields, decoded in declaration order into a dict keyed by attribute name."""

    format_label: ClassVar[str] = "Fields"

    codecs: dict[str, FieldCodec]

    def encode_value(self, value: Any) -> Any:
        saved = {}
        for name, codec in self.codecs.items():
            if isinstance(codec, _ConstantCodec):
                saved[name] = codec.options[0]
                continue
            attribute = codec.attribute or name
            try:
                part = value[attribute] if isinstance(value, Mapping) else attrgetter(attribute)(value)
            except KeyError, AttributeError:
                if isinstance(codec, _OmittableCodec):
                    continue
                raise TypeError(f"A {type(value).__name__} has no {attribute} to save.") from None
            saved[name] = codec.encode_value(part)
        return saved

    def decode_value(self, saved: Any, lengths: AxisLengths) -> Any:
        if unknown := check_type(saved, dict, "a set of named values").keys() - self.codecs.keys():
            raise SchemaError(f"has the unknown part {min(unknown)!r}")
        values = {}
        for name, codec in self.codecs.items():
            if name in saved:
                value = decode_field(name, codec, saved[name], lengths)
                if not isinstance(codec, _ConstantCodec):
                    values[name if not codec.attribute or "." in codec.attribute else codec.attribute] = value
            elif not isinstance(codec, _OmittableCodec):
                raise SchemaError(f"lacks {name!r}")
        return values


@dataclass(frozen=True)
class _RecordCodec(FieldsCodec):
    format_label: ClassVar[str] = "_Record"
    factory: Callable[..., Any] = field(repr=False)

    def decode_value(self, saved: Any, lengths: AxisLengths) -> Any:
        return self.factory(**super().decode_value(saved, lengths))


def record(factory: Callable[..., Any], /, **fields: FieldCodec) -> FieldCodec:
    """An object's attributes, or a dict's entries, under stable keys. `factory(**fields)` rebuilds it.

    A field `.with_attribute("other")` is passed as `other`. One with a dotted path is passed by its key.
    """
    return _RecordCodec(fields, factory)


@dataclass(frozen=True)
class _UnionCodec(FieldCodec):
    format_label: ClassVar[str] = "_OneOf"
    codecs: dict[str, FieldCodec]
    names_by_type: dict[type, str] = field(repr=False)

    def encode_value(self, value: Any) -> Any:
        if type(value) not in self.names_by_type:
            raise TypeError(f"A {type(value).__name__} cannot be saved as {' or '.join(self.codecs)}.")
        name = self.names_by_type[type(value)]
        return {name: self.codecs[name].encode_value(value)}

    def decode_value(self, saved: Any, lengths: AxisLengths) -> Any:
        if len(check_type(saved, dict, "a named choice")) != 1 or not saved.keys() <= self.codecs.keys():
            raise SchemaError(f"must be one of {', '.join(self.codecs)}")
        ((name, part),) = saved.items()
        return decode_field(name, self.codecs[name], part, lengths)


def one_of(**choices: tuple[type, FieldCodec]) -> FieldCodec:
    """A tagged union: the value's exact class selects the codec, and the keyword is the saved tag."""
    return _UnionCodec(
        {name: codec for name, (_, codec) in choices.items()},
        {cls: name for name, (cls, _) in choices.items()},
    )


def exclude_caches_from_pickle[Class: type](cls: Class) -> Class:
    """Pickle only the dataclass fields of `cls`, omitting `cached_property` values such as search trees."""
    cls.__getstate__ = _get_field_values  # type: ignore[method-assign, assignment]
    return cls


def _get_field_values(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
