"""A compact binary encoding of named numeric arrays: one structured record in NumPy's .npy format.

It is several times faster to read and write than .npz, which has one zip member for each array.
"""

import io
from collections.abc import Mapping

import numpy as np

from inlier._utils.typing import Array


def encode_array_record(arrays: Mapping[str, Array]) -> bytes:
    """Serialize `arrays` exactly, with their names, dtypes, shapes and byte order."""
    record = np.empty((), [(name, array.dtype, array.shape) for name, array in arrays.items()])
    for name, array in arrays.items():
        record[name] = array
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, record, allow_pickle=False)
    return buffer.getvalue()


def decode_array_record(content: bytes) -> dict[str, Array]:
    """Invert `encode_array_record`. Raise `ValueError` if `content` is not such a record."""
    record = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    if record.ndim or record.dtype.names is None:
        raise ValueError(
            f"Expected one record with named fields; got {record.dtype} of shape {record.shape}."
        )
    return {name: record[name] for name in record.dtype.names}
