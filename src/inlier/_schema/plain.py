"""Codecs for user-supplied values: parameters, `cv` splitters, labels, subjects and column names."""

import datetime
import decimal
import fractions
import inspect
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np

from inlier._schema.codecs import AxisLengths, AxisSpec, FieldCodec, SchemaError, check_shape

SUPPORTED_DTYPE_KINDS = "biufUSMm"


@dataclass(frozen=True)
class UnsavedSplitter:
    """Placeholder for a user-defined splitter, of which only the name is saved. Only a refit calls it."""

    name: str

    def split(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            f"This model's cv was a {self.name}, which a model file cannot hold. To fit it again, first "
            "give it the splitter: set_params(cv=...)."
        )


def is_splitter(value: Any) -> bool:
    """Return whether `value` is a splitter, or an iterator of folds that `fit` has exhausted."""
    return callable(getattr(value, "split", None)) or isinstance(value, Iterator)


def _find_splitter_class(name: str) -> Any:
    """Return scikit-learn's splitter class `name`, or None."""
    from sklearn import model_selection

    cls = (
        getattr(model_selection, name) if name in model_selection.__all__ and name[:7] != "Halving" else None
    )
    return cls if is_splitter(cls) else None


def _describe_splitter(splitter: Any) -> tuple[str, dict[str, Any] | None]:
    """Return the class name and parameters of `splitter`. The parameters are None if it is user-defined."""
    if isinstance(splitter, UnsavedSplitter):
        return splitter.name, None
    cls = type(splitter)
    if _find_splitter_class(cls.__name__) is not cls:
        return cls.__name__, None
    values = getattr(splitter, "cvargs", {}) | vars(splitter)  # repeated splitters store some in `cvargs`
    return cls.__name__, {name: values[name] for name in inspect.signature(cls).parameters}


def _build_splitter(name: str, settings: dict[str, Any] | None) -> Any:
    if settings is None:
        return UnsavedSplitter(name)
    if (cls := _find_splitter_class(name)) is None:
        raise SchemaError(f"names the splitter {name!r}, which scikit-learn does not have")
    return cls(**settings)


class _TaggedType(NamedTuple):
    """A type that is saved as `{tag: encode(value)}`."""

    cls: type
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


# "datetime" precedes "date", which is its base class.
_TAGGED_TYPES = {
    "uuid": _TaggedType(uuid.UUID, str, uuid.UUID),
    "datetime": _TaggedType(
        datetime.datetime, lambda time: time.isoformat(), datetime.datetime.fromisoformat
    ),
    "date": _TaggedType(datetime.date, str, datetime.date.fromisoformat),
    "time": _TaggedType(datetime.time, str, datetime.time.fromisoformat),
    "duration": _TaggedType(
        datetime.timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    "decimal": _TaggedType(decimal.Decimal, str, decimal.Decimal),
    "fraction": _TaggedType(
        fractions.Fraction, lambda x: x.as_integer_ratio(), lambda pair: fractions.Fraction(*pair)
    ),
    "bytes": _TaggedType(bytes, bytes.hex, bytes.fromhex),
    "range": _TaggedType(
        range, lambda steps: [steps.start, steps.stop, steps.step], lambda bounds: range(*bounds)
    ),
}
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_JSON_TYPES = (type(None), bool, int, float, str)


@dataclass(frozen=True)
class PlainValueCodec(FieldCodec):
    format_label: ClassVar[str] = "Plain"

    def encode_value(self, value: Any) -> Any:
        if type(value) in _JSON_TYPES:
            return value
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        if isinstance(value, np.generic):
            return (
                {"scalar": np.asarray(value)} if value.dtype.kind in "Mm" else self.encode_value(value.item())
            )
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, int):
            return int(value)
        if isinstance(value, list):
            return [self.encode_value(item) for item in value]
        if isinstance(value, Mapping):
            return {"keys": self.encode_value(list(value)), "values": self.encode_value(list(value.values()))}
        for tag, cls in _COLLECTIONS.items():
            if isinstance(value, cls):
                return {tag: self.encode_value(list(value) if tag == "tuple" else sorted(value, key=repr))}  # type: ignore[call-overload]
        for tag, (cls, encode, _) in _TAGGED_TYPES.items():
            if isinstance(value, cls):
                return {tag: self.encode_value(list(part) if type(part := encode(value)) is tuple else part)}
        if hasattr(value, "__array__"):
            array = np.asarray(value, order="C")
            if array.dtype.kind in SUPPORTED_DTYPE_KINDS:
                return array
            return {"objects": self.encode_value(array.ravel().tolist()), "shape": list(array.shape)}
        if isinstance(value, np.random.RandomState):
            return {"random_state": self.encode_value(value.get_state())}
        if is_splitter(value):
            name, settings = _describe_splitter(value)
            return {"splitter": name, "settings": self.encode_value(settings)}
        raise TypeError(
            f"A model file holds no code, so not {value!r}: use a plain value, or pickle the model."
        )

    def decode_value(self, saved: Any, lengths: AxisLengths) -> Any:
        if type(saved) in _JSON_TYPES or type(saved) is np.ndarray:
            return saved
        if type(saved) is list:
            return [self.decode_value(item, lengths) for item in saved]
        match {tag: self.decode_value(part, lengths) for tag, part in saved.items()}:
            case {"scalar": np.ndarray(ndim=0) as scalar}:
                return scalar[()]
            case {"keys": list(keys), "values": list(values)}:
                return dict(zip(keys, values, strict=True))
            case {"objects": list(items), "shape": list(shape)}:
                return np.fromiter(items, object, len(items)).reshape(shape)
            # NumPy does not bounds-check the position in the 624-word Mersenne Twister state.
            case {"random_state": (_, _, int(position), _, _) as state} if 0 <= position <= 624:
                random_state = np.random.RandomState()
                random_state.set_state(state)
                return random_state
            case {"splitter": str(name), "settings": dict() | None as settings}:
                return _build_splitter(name, settings)
            case parts if len(parts) == 1:
                ((tag, part),) = parts.items()
                if tag in _COLLECTIONS and type(part) is list:
                    return _COLLECTIONS[tag](part)
                if tag in _TAGGED_TYPES:
                    return _TAGGED_TYPES[tag].decode(part)
        raise SchemaError(f"has the unknown type tags {sorted(saved)}")


plain: FieldCodec = PlainValueCodec()


@dataclass(frozen=True)
class _LabelArrayCodec(PlainValueCodec):
    format_label: ClassVar[str] = "_Labels"
    axes: tuple[AxisSpec, ...]

    def decode_value(self, saved: Any, lengths: AxisLengths) -> Any:
        array = plain.decode_value(saved, lengths)
        if type(array) is not np.ndarray:
            raise SchemaError("must be an array")
        check_shape(self.axes, array.shape, lengths)
        if array.dtype == object:
            try:
                hash(tuple(array.flat))
            except TypeError:
                raise SchemaError("must hold hashable scalars") from None
        return array

    def encode_value(self, value: Any) -> Any:
        return plain.encode_value(np.asarray(value))


def labels(*axes: AxisSpec) -> FieldCodec:
    """An array of user-supplied labels of any dtype: numbers, strings, dates or plain objects."""
    return _LabelArrayCodec(axes)
