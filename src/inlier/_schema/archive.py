"""The model file container: an uncompressed .npz archive whose entries are covered by one digest."""

import hashlib
import io
import json
import math
import os
import struct
import tokenize
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

import inlier
from inlier._schema.codecs import FieldCodec
from inlier._schema.estimators import TrainingRecord, compute_array_digest, fitted_estimator
from inlier._schema.plain import SUPPORTED_DTYPE_KINDS
from inlier._utils.typing import Array

FORMAT_VERSION = 2
MAX_ARRAY_COUNT = 2_000_000
MAX_DESCRIPTION_BYTES = 2**28
MODEL_CODEC = fitted_estimator()

_MAX_POOLED_BYTES = 2**16  # pooling copies, so larger arrays get separate entries
_ZIP_LOCAL_HEADER = struct.Struct("<4s22xHH")  # local file header: signature, name length, extra field length
# Raised when decoding a description that `save` did not write.
_DECODE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
# Raised when reading a corrupt archive.
_ARCHIVE_ERRORS = (
    zipfile.BadZipFile,
    struct.error,
    tokenize.TokenError,
    SyntaxError,
    ValueError,
    LookupError,
    TypeError,
    EOFError,
    OSError,
    RuntimeError,
    OverflowError,
)


class ModelFileError(ValueError):
    """A model file is corrupt, is not a model, or was written by a newer release.

    Examples
    --------
    >>> import inlier
    >>> issubclass(inlier.ModelFileError, ValueError)
    True
    """


def pool_arrays(arrays: list[Array]) -> tuple[list[Array], list[Any]]:
    """Concatenate small `arrays` by dtype, since a model with many subjects has tens of thousands.

    Return the flat pools, and each array's location as [pool, start, stop, shape].
    """
    groups: dict[object, list[int]] = {}
    for index, array in enumerate(arrays):
        groups.setdefault(array.dtype if array.nbytes <= _MAX_POOLED_BYTES else index, []).append(index)
    pools: list[Array] = []
    locations: list[Any] = [None] * len(arrays)
    for indices in groups.values():
        stop = 0
        parts = [arrays[index].reshape(-1) for index in indices]
        for index, part in zip(indices, parts, strict=True):
            start = stop
            stop = stop + len(part)
            locations[index] = [len(pools), start, stop, arrays[index].shape]
        pools.append(parts[0] if len(parts) == 1 else np.concatenate(parts))
    return pools, locations


def is_model_file(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` starts with the signature of a model file. The rest is not validated."""
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        start = file.read(_ZIP_LOCAL_HEADER.size + len("header.npy"))
    return start.startswith(b"PK\x03\x04") and start.endswith(b"header.npy")


def _encode_json(value: Any, default: Any = None) -> Array:
    return np.frombuffer(json.dumps(value, separators=(",", ":"), default=default).encode(), np.uint8)


def write_archive(file: IO[bytes], description: Any) -> None:
    """Write `description`: JSON values that may contain arrays. A repeated array is written once."""
    arrays: dict[int, tuple[int, Array]] = {}

    def encode_reference(leaf: Any) -> Any:
        if isinstance(leaf, TrainingRecord):
            return {"$training": [leaf.time, leaf.digest]}
        return {"$array": arrays.setdefault(id(leaf), (len(arrays), leaf))[0]}

    text = _encode_json(description, encode_reference)
    pools, locations = pool_arrays([array for _, array in arrays.values()])
    entries = {"model": text, "arrays": _encode_json(locations)} | dict(enumerate(pools))
    if max(len(text), len(entries["arrays"])) > MAX_DESCRIPTION_BYTES or len(arrays) > MAX_ARRAY_COUNT:
        raise ValueError(f"The model has too many parts for one file ({len(arrays):,} arrays): split it.")
    header = {
        "inlier": inlier.__version__,
        "format": FORMAT_VERSION,
        "xxh3": compute_array_digest(*entries.values()),
    }
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in ({"header": _encode_json(header)} | entries).items():
            # ZipInfo's fixed default date makes the container deterministic.
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                np.lib.format.write_array_header_1_0(entry, np.lib.format.header_data_from_array_1_0(array))
                entry.write(array.view(np.uint8).data)


def _read_entry(file: Any, entry: zipfile.ZipInfo, max_bytes: float = math.inf) -> Array:
    """Read one array, after checking that its declared size equals the entry's size on disk.

    It is read directly into its buffer: `zipfile` would copy it, and compute a slow, redundant CRC.
    """
    if entry.file_size > max_bytes:
        raise ValueError(
            f"its entry {entry.filename} is too large: {entry.file_size:,} bytes, over {max_bytes:,}"
        )
    file.seek(entry.header_offset)
    _, name_length, extra_length = _ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size))
    start = file.seek(name_length + extra_length, os.SEEK_CUR)
    if np.lib.format.read_magic(file) != (1, 0):
        raise ValueError("an array has an unknown .npy version; expected 1.0")
    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
    if fortran_order or dtype.kind not in SUPPORTED_DTYPE_KINDS or not dtype.itemsize:
        raise ValueError(f"an array has an unknown type: dtype={dtype}, fortran_order={fortran_order}")
    if math.prod(shape) * dtype.itemsize != entry.file_size - (file.tell() - start):
        raise ValueError(f"an array's size does not match its shape {shape}")
    array = np.empty(shape, dtype)
    if file.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
        raise ValueError("it is truncated")
    return array


def read_archive(file: IO[bytes], source: str) -> tuple[int, Any]:
    """Return the format version and the description, with arrays resolved. Errors name `source`."""
    try:
        with zipfile.ZipFile(file) as archive:
            entries = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
        # Entries are uncompressed, so a valid model needs no more memory than its file size.
        if any(entry.compress_type for entry in entries.values()):
            raise ValueError("it is compressed")
        if sum(entry.file_size for entry in entries.values()) > file.seek(0, os.SEEK_END):
            raise ValueError("it claims to hold more than its size")
        header = json.loads(_read_entry(file, entries["header"], 4096).tobytes())
        if (version := header["format"]) > FORMAT_VERSION:
            raise ModelFileError(
                f"{source} has model format {version}, and this inlier reads up to {FORMAT_VERSION}: "
                "upgrade inlier."
            )
        names = {1: ["model"], 2: ["model", "arrays"]}[version]
        json_entries = [_read_entry(file, entries[name], MAX_DESCRIPTION_BYTES + 4096) for name in names]
        pools = [_read_entry(file, entries[str(index)]) for index in range(len(entries) - len(names) - 1)]
        return version, (_decode_format1 if version == 1 else _decode_format2)(header, json_entries, pools)
    except ModelFileError:
        raise
    except _ARCHIVE_ERRORS as error:
        raise ModelFileError(f"{source} is not an inlier model, or is damaged: {error}") from error


def _decode_format2(header: dict[str, Any], json_entries: list[Array], pools: list[Array]) -> Any:
    if header["xxh3"] != compute_array_digest(*json_entries, *pools):
        raise ValueError("its checksum does not match")
    arrays = _unpool_arrays(pools, json.loads(json_entries[1].tobytes()))

    def resolve_reference(value: dict[str, Any]) -> Any:
        if "$array" in value:
            return arrays[value["$array"]]
        return TrainingRecord(*value["$training"]) if "$training" in value else value

    return json.loads(json_entries[0].tobytes(), object_hook=resolve_reference)


def _decode_format1(header: dict[str, Any], json_entries: list[Array], pools: list[Array]) -> Any:
    """Return the description and the arrays that it references by index."""
    digest = hashlib.sha256(json_entries[0].data)
    for pool in pools:
        digest.update(f"{pool.dtype.str}{pool.shape}".encode())
        digest.update(pool.reshape(-1).view(np.uint8).data)
    if header["sha256"] != digest.hexdigest():
        raise ValueError("its checksum does not match")
    content = json.loads(json_entries[0].tobytes())
    return content["value"], _unpool_arrays(pools, content["arrays"])


def _unpool_arrays(pools: list[Array], locations: list[Any]) -> list[Array]:
    """Invert `pool_arrays`."""
    if len(locations) > MAX_ARRAY_COUNT:
        raise ValueError(f"it has too many arrays: {len(locations):,}, over {MAX_ARRAY_COUNT:,}")
    return [pools[pool][start:stop].reshape(shape) for pool, start, stop, shape in locations]


def write_model(file: IO[bytes], model: Any, codec: FieldCodec = MODEL_CODEC) -> None:
    description = codec.encode_value(model)
    try:
        codec.decode_value(description, {})
    except _DECODE_ERRORS as error:
        raise ValueError(
            f"This {type(model).__name__} was not saved, as it would not load: {error}."
        ) from error
    write_archive(file, description)


@contextmanager
def translate_decode_errors(source: str) -> Iterator[None]:
    try:
        yield
    except _DECODE_ERRORS as error:
        raise ModelFileError(f"{source} does not describe a model: {error}") from error


def to_bytes(model: Any, codec: FieldCodec = MODEL_CODEC) -> bytes:
    """Serialize `model`, or any value of `codec`, in the model file format."""
    file = io.BytesIO()
    write_model(file, model, codec)
    return file.getvalue()


def from_bytes(content: bytes, codec: FieldCodec = MODEL_CODEC, source: str = "The stored model") -> Any:
    """Invert `to_bytes`, with all the validation of `load`. Error messages start with `source`."""
    version, description = read_archive(io.BytesIO(content), source)
    with translate_decode_errors(source):
        if version != FORMAT_VERSION:
            raise ValueError(f"it has format {version}")
        return codec.decode_value(description, {})
