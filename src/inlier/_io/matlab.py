"""Reader for MAT files that hold a table: a matrix X with one row per sample, and optional labels y."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from inlier._io.options import MAX_CELLS_IN_MEMORY, TableError, check_column_limit
from inlier._io.table import RawColumn, Table
from inlier._io.vectors import list_element_names

_NUMERIC_CLASSES = "double", "single", "int", "uint", "logical", "sparse"
_HDF5_MAJOR_VERSION = 2  # SciPy's number for version 7.3
_MAX_UNCHECKED_CELLS = 10_000_000
_MAX_CELLS_PER_BYTE = 1000


class _Variable(NamedTuple):
    """A numeric matrix. `load` returns an array or a sparse matrix of that `shape`."""

    shape: tuple[int, ...]
    load: Callable[[], Any]


@contextmanager
def _open_variables(path: Path, source: str) -> Iterator[dict[str, _Variable]]:
    """Yield the numeric matrices by name, and convert the decoders' errors to `TableError`."""
    from scipy.io.matlab import loadmat, matfile_version, whosmat

    try:
        with path.open("rb") as stream, warnings.catch_warnings(action="ignore"):
            if matfile_version(stream)[0] == _HDF5_MAJOR_VERSION:
                with _import_h5py(source).File(stream, "r") as file:
                    variables = {name: _describe_hdf5_variable(file, name) for name in file}
                    yield {name: variable for name, variable in variables.items() if variable}
                return

            def describe_variable(name: str, shape: tuple[int, ...]) -> _Variable:
                return _Variable(shape, lambda: loadmat(stream, variable_names=[name], spmatrix=False)[name])

            yield {
                name: describe_variable(name, shape)
                for name, shape, class_name in whosmat(stream)
                if class_name.startswith(_NUMERIC_CLASSES) and len(shape) == 2
            }
    except TableError:
        raise
    except Exception as error:  # the decoders raise many types for damaged input
        raise TableError(f"{source} cannot be read as a MAT file ({error}). Copy or save it again.") from None


def _import_h5py(source: str) -> Any:
    try:
        import h5py
    except ImportError:
        raise TableError(
            f"{source} is a version 7.3 MAT file, which needs h5py: pip install 'inlier[matlab]'."
        ) from None
    return h5py


def _describe_hdf5_variable(file: Any, name: str) -> _Variable | None:
    """Describe a variable of a version 7.3 file, which stores matrices transposed; None if not numeric."""
    import h5py
    from scipy.sparse import csc_array

    def get_node(parent: Any, key: str) -> Any:
        """Return a member whose values are in this file. HDF5 can also refer to other files."""
        node = parent[key] if isinstance(parent.get(key, getlink=True), h5py.HardLink) else None
        if node is None or (isinstance(node, h5py.Dataset) and (node.external or node.is_virtual)):
            raise ValueError(f"the variable {name!r} is incomplete, or is stored in another file")
        return node

    node = get_node(file, name)
    class_name = np.asarray(node.attrs.get("MATLAB_class", "")).astype(str).item()
    if not class_name.startswith(_NUMERIC_CLASSES):
        return None
    if isinstance(node, h5py.Dataset):
        return _Variable(node.shape[::-1], lambda: node[()].T) if node.ndim == 2 else None
    shape = int(node.attrs["MATLAB_sparse"]), len(get_node(node, "jc")) - 1

    def load_sparse() -> Any:
        parts = [get_node(node, key) for key in ("data", "ir", "jc")]
        if max(part.size for part in parts) > math.prod(shape) + 1:
            raise ValueError(f"the sparse variable {name!r} has more values than its shape {shape}")
        return csc_array(tuple(part[()] for part in parts), shape)

    return _Variable(shape, load_sparse)


def _select_variables(variables: dict[str, _Variable]) -> tuple[str | None, str | None]:
    """Return the names of the feature matrix and of its label vector. Either may be None."""
    names = ["X", "x", *(variables if len(variables) == 1 else ())]
    features_name = next(filter(variables.__contains__, names), None)
    if features_name is None:
        return None, None
    label_names = (name for name in ("y", "Y") if name in variables and name != features_name)
    return features_name, next(label_names, None)


def is_matlab_table(path: Path) -> bool:
    """Return whether the MAT file `path` is a table and no recording.

    A table has a matrix X of several columns and a vector y, or has version 7.3, which no recording has.
    """
    from scipy.io.matlab import matfile_version

    with suppress(Exception):  # the reader of recordings reports a damaged file
        if matfile_version(path)[0] == _HDF5_MAJOR_VERSION:
            return True
        with _open_variables(path, str(path)) as variables:
            features_name, label_name = _select_variables(variables)
            if features_name and label_name:
                return min(variables[features_name].shape) > 1 == min(variables[label_name].shape)
    return False


def read_matlab_table(path: Path, source: str) -> Table:
    """Read the columns X[1], X[2], ... and y. X has one row for each label, or is transposed to have."""
    with _open_variables(path, source) as variables:
        features_name, label_name = _select_variables(variables)
        shapes = {name: variable.shape for name, variable in variables.items()}
        if features_name is None or not all(shapes[features_name]):
            raise TableError(
                f"{source} has the numeric variables {shapes}; expected a matrix X with one row for each "
                "sample, and optionally labels y."
            )
        row_count, column_count = shapes[features_name]
        is_transposed = False
        if label_name is not None:
            if sorted(shapes[label_name]) not in ([1, row_count], [1, column_count]):
                raise TableError(
                    f"{source}: {label_name} has the shape {shapes[label_name]}; expected one label for each "
                    f"of the {row_count:,} rows of {features_name}."
                )
            is_transposed = max(shapes[label_name]) != row_count
        check_column_limit(row_count if is_transposed else column_count, source)
        _check_cell_count(row_count * column_count, path.stat().st_size, source)
        matrix = _load_dense(variables[features_name])
        matrix = np.asfortranarray(matrix.T if is_transposed else matrix)
        columns = dict(zip(list_element_names("X", matrix.shape[1]), map(RawColumn, matrix.T), strict=True))
        if label_name is not None:
            columns["y"] = RawColumn(_load_dense(variables[label_name]).ravel())
    return Table(source, columns, np.arange(1, len(matrix) + 1), label_columns={"y"})


def _check_cell_count(cell_count: int, byte_count: int, source: str) -> None:
    limit = min(MAX_CELLS_IN_MEMORY, max(_MAX_UNCHECKED_CELLS, _MAX_CELLS_PER_BYTE * byte_count))
    if cell_count > limit:
        raise TableError(
            f"{source} expands to {cell_count:,} cells; the limit for a MAT file of {byte_count:,} bytes is "
            f"{limit:,}. Save the table as CSV."
        )


def _load_dense(variable: _Variable) -> Any:
    values = variable.load()
    if not isinstance(values, np.ndarray):
        values.check_format(full_check=True)  # `toarray` does not check the indices
        values = values.toarray()
    if values.dtype.kind not in "biuf":
        raise ValueError(f"it holds {values.dtype} values; expected real numbers")
    return values.astype(np.float64, copy=False)
