"""The public names of the private `_io` package."""

from inlier._io.options import ColumnOptions, FileOptions, TableError
from inlier._io.reading import read_table

__all__ = ["ColumnOptions", "FileOptions", "TableError", "read_table"]
