"""Format detection from a file's leading bytes, and readers for ARFF, KEEL, NumPy .npy and LIBSVM files.

ARFF and KEEL rows are converted to CSV for the delimited-text parser, because SciPy's ARFF reader supports
neither strings, sparse rows nor KEEL's ranges.
"""

import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from inlier._io.frames import as_table
from inlier._io.options import TableError, check_column_limit, quote_text
from inlier._io.table import RawColumn, Table, normalize_column_names

_BLOCK_CELL_COUNT = 4_000_000

_BINARY_SIGNATURES = {
    "parquet": rb"PAR1",
    "workbook": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "npy": rb"\x93NUMPY",
    "MAT": rb"MATLAB \d",
    "gzip": rb"\x1f\x8b",
}
_LIBSVM_LABEL = r"[-+]?[\d.]+(?:[eE][-+]?\d+)?"
_TEXT_SIGNATURES = {
    "arff": r"(?i)(?:\s*%.*\n)*\s*@relation\b",
    "jsonl": r'(?:\s*(?:#|//|```).*\n)*\s*\{[ \t]*"',
    "libsvm": rf"(?:\s*#.*\n)*\s*(?:{_LIBSVM_LABEL}[ \t]*\n)*"
    rf"{_LIBSVM_LABEL}(?:[ \t]+qid:\d+)?(?:[ \t]+\d+:[-+.\deE]+)+[ \t]*(?:#.*)?(?:\n|$)",
}
_EXPORT_HINT = "Export its table as CSV or Parquet."
_DECOMPRESS_HINT = "Decompress it first; the only supported compression is gzip."
_JSON_LINES_HINT = "Write it as JSON Lines, with one object on each line."
_FEATURES_HINT = "Give a table of features, with one row for each sample."
_RECORDING_HINT = "It needs a model of recordings, which 'inlier fit' makes from .wav or .flac files."
_UNSUPPORTED_FORMATS = {
    "an HDF5 or NetCDF file": (rb"\x89HDF|CDF[\x01\x02]", _EXPORT_HINT),
    "an SQLite database": (rb"SQLite format 3", _EXPORT_HINT),
    "a DuckDB database": (rb"(?s).{8}DUCK.\0", _EXPORT_HINT),
    "a Feather or Arrow file": (rb"ARROW1\0|FEA1\0|\xff\xff\xff\xff", _EXPORT_HINT),
    "an ORC file": (rb"ORC[\x00-\x08\x0a\x11]\0", _EXPORT_HINT),
    "an Avro file": (rb"Obj\x01", _EXPORT_HINT),
    "a Python pickle": (rb"\x80[\x02-\x05]", _EXPORT_HINT),
    "an SPSS file": (rb"\$FL[23]", _EXPORT_HINT),
    "a Stata file": (rb"<stata_dta>|[\x71-\x73][\x01\x02]\x01\0", _EXPORT_HINT),
    "a SAS file": (rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*", _EXPORT_HINT),
    "an R data file": (rb"RD[XA][23]\n|X\n\0\0\0", _EXPORT_HINT),
    "a LabVIEW TDMS file": (rb"TDSm", _EXPORT_HINT),
    "a PDF document": (rb"%PDF-", _EXPORT_HINT),
    "XML or HTML": (rb"(?i)(?:\xef\xbb\xbf)?\s*<(?:\?xml|!doctype|html|table)\b", _EXPORT_HINT),
    "one JSON document": (rb'(?:\xef\xbb\xbf)?\s*(?:\[\s*[{\[]|\{[ \t]*\r?\n)', _JSON_LINES_HINT),
    "an image": (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a", _FEATURES_HINT),
    "a recording": (rb"(?s)RIFF....WAVE|fLaC", _RECORDING_HINT),
    "a bzip2 file": (rb"BZh\d1AY", _DECOMPRESS_HINT),
    "an xz file": (rb"\xfd7zXZ", _DECOMPRESS_HINT),
    "a Zstandard file": (rb"\x28\xb5\x2f\xfd", _DECOMPRESS_HINT),
    "a 7z, RAR or tar archive": (rb"(?s)7z\xbc\xaf|Rar!\x1a|.{257}ustar", _DECOMPRESS_HINT),
    **{f"a gzipped {name} file": (magic, "Decompress it first.")
       for name, magic in _BINARY_SIGNATURES.items()},
}  # fmt: skip

# ARFF tokens.
_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_VALUE = rf"{_QUOTED}|[^,\t{{}}]*"
_ATTRIBUTE = re.compile(rf"(?im)^[ \t]*@attribute\s+({_QUOTED}|[^\s{{]+)[ \t]*(?:(\{{)\s*({_VALUE})|(\w*))")
_ENTRY = re.compile(rf"\s*(\d+)\s+({_VALUE})\s*(?:,|$)")
_SPARSE_ROW = re.compile(rf"\s*\{{((?:{_QUOTED}|[^{{}}'\"])*)\}}\s*(?:%.*)?")
_ESCAPE_SEQUENCE = re.compile(r"\\(?:u([0-9a-cA-Ce-fE-F][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2})|(.))")
_CONTROL_CHARACTERS = {"n": "\n", "r": "\r", "t": "\t"}


def detect_binary_format(prefix: bytes) -> str | None:
    """Return "parquet", "workbook", "npy", "MAT" or "gzip" by the magic number in `prefix`, or None."""
    return next((name for name, magic in _BINARY_SIGNATURES.items() if re.match(magic, prefix)), None)


def detect_text_format(prefix: str) -> str | None:
    """Return "arff", "jsonl" or "libsvm" by the text's `prefix`, or None for delimited text."""
    return next((name for name, pattern in _TEXT_SIGNATURES.items() if re.match(pattern, prefix)), None)


def check_supported_format(prefix: bytes, source: str) -> None:
    """Raise a `TableError` that names the format if `prefix` starts an unsupported or binary file."""
    for name, (magic, hint) in _UNSUPPORTED_FORMATS.items():
        if re.match(magic, prefix):
            raise TableError(f"{source} is {name}, which is not read. {hint}")
    if len(re.findall(rb"[\x01-\x08\x0e-\x19]", prefix[:1000])) > 10 and prefix[:1] not in b"\xff\xfe":
        raise TableError(f"{source} is not CSV or any other format that is read. {_EXPORT_HINT}")


def convert_arff_to_csv(blocks: Iterator[str], source: str) -> tuple[Iterator[str], set[str]]:
    """Return the ARFF `blocks` as CSV blocks with a header, and the names of the nominal attributes."""
    header, *rows = re.split(r"(?im)^[ \t]*@data\b.*$", next(blocks), maxsplit=1)
    attributes = _ATTRIBUTE.findall(header)
    if not rows or not attributes:
        raise TableError(f"{source} starts as an ARFF file, but lacks its @attribute or @data lines.")
    names = normalize_column_names(_unquote_value(name) for name, *_ in attributes)
    check_column_limit(len(names), source)
    nominal = {name for name, (_, brace, *_) in zip(names, attributes, strict=True) if brace}
    # An entry omitted from a sparse row is 0 or, for a nominal attribute, its first value.
    default_values = [
        first_value.strip() if brace else "?" if attribute_type.lower() in ("string", "date") else "0"
        for _, brace, first_value, attribute_type in attributes
    ]
    dense_blocks = _densify_blocks(itertools.chain(rows, blocks), default_values, source)
    body = (
        _convert_quoting(_normalize_separators(block) if len(names) > 1 else block) for block in dense_blocks
    )
    return itertools.chain([",".join(map(quote_csv_cell, names)) + "\n" + next(body)], body), nominal


def _densify_blocks(blocks: Iterator[str], default_values: list[str], source: str) -> Iterator[str]:
    """Expand sparse rows such as {0 1.5, 7 yes} with `default_values`, in blocks of bounded size."""

    def densify_row(line: str) -> str:
        if not line.lstrip().startswith("{"):
            return line + "\n"
        row = _SPARSE_ROW.fullmatch(line)
        cells = default_values.copy()
        entries = _ENTRY.findall(row[1]) if row else []
        if not row or _ENTRY.sub("", row[1]).strip() or any(int(index) >= len(cells) for index, _ in entries):
            raise TableError(
                f"{source}: the sparse row {quote_text(line, 60)} does not match the form {{0 1.5, 7 yes}}, "
                f"with attributes "
                f"numbered from 0 to {len(cells) - 1} and no weight."
            )
        for index, value in entries:
            cells[int(index)] = value.strip()
        return ",".join(cells) + "\n"

    for block in blocks:
        if "{" not in block:
            yield block
            continue
        for lines in itertools.batched(
            block.split("\n"), _BLOCK_CELL_COUNT // len(default_values), strict=False
        ):
            yield "".join(map(densify_row, lines))


def _normalize_separators(block: str) -> str:
    """Replace the tabs between values with commas, and also the spaces if the first row has neither."""
    first_row = re.search(r"(?m)^[ \t]*([^\s%].*)", block)
    unquoted_row = re.sub(rf"{_QUOTED}|[ \t]%.*", "", first_row[1].rstrip()) if first_row else ","
    uses_spaces = "," not in unquoted_row and "\t" not in unquoted_row
    if not uses_spaces and "\t" not in block:
        return block
    separator = r"[ \t]+" if uses_spaces else r" *\t[ \t]*"
    pattern = rf"(?<![^\s,])(?:{_QUOTED}|%.*)|(?<=[^\s,])({separator})(?=[^\s,%])"
    return re.sub(pattern, lambda match: "," if match[1] else match[0], block)


def _convert_quoting(block: str) -> str:
    """Convert ARFF quoting in `block` to CSV quoting, and strip comments."""

    def convert_token(match: re.Match[str]) -> str:
        return quote_csv_cell(_unquote_value(match[1])) if match[1] else ""

    if not any(mark in block for mark in "'\"%"):
        return block
    return re.sub(rf"(?m)(?:^|(?<=,))[ \t]*({_QUOTED})[ \t]*|(?:^|[ \t])%.*", convert_token, block)


def _unquote_value(text: str) -> str:
    return _ESCAPE_SEQUENCE.sub(_decode_escape, text[1:-1]) if text[0] in "'\"" else text


def _decode_escape(match: re.Match[str]) -> str:
    return chr(int(match[1], 16)) if match[1] else _CONTROL_CHARACTERS.get(match[2], match[2])


def quote_csv_cell(text: str) -> str:
    """Return `text` as a quoted CSV cell."""
    return '"' + text.replace('"', '""') + '"'


def read_npy_tables(path: Path, source: str) -> Iterator[tuple[Table, float]]:
    """Yield each block of a .npy array with the fraction of its rows read so far."""
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise TableError(f"{source} cannot be read as a NumPy array of numbers or text ({error}).") from None
    if array.ndim not in (1, 2) or not array.size or array.dtype.kind == "c":
        raise TableError(
            f"{source} holds a {array.dtype} array of shape {array.shape}; "
            f"expected a non-empty 1-D or 2-D array. "
            "Save real numbers, with one row for each sample."
        )
    fields = array.dtype.names
    column_count = len(fields) if fields else array[:1].size
    check_column_limit(column_count, source)
    block_row_count = max(1, _BLOCK_CELL_COUNT // column_count)
    for start in range(0, len(array), block_row_count):
        rows = np.asarray(array[start : start + block_row_count])
        table = as_table({name: rows[name] for name in fields} if fields else rows.reshape(len(rows), -1))
        yield (
            replace(table, source=source, row_numbers=table.row_numbers + start),
            (start + len(rows)) / len(array),
        )


def read_libsvm_tables(blocks: Iterator[str], source: str) -> Iterator[Table]:
    """Yield dense tables with the columns label, feature1, feature2, ... from blocks of LIBSVM text."""
    from sklearn.datasets import load_svmlight_file

    row_offset = 0
    for block in filter(str.strip, blocks):
        try:
            sparse, labels = load_svmlight_file(io.BytesIO(block.encode()), zero_based=True)
        except (ValueError, OverflowError) as error:
            raise TableError(f"{source} cannot be read as LIBSVM text ({error}).") from None
        first_index = 0 if (sparse.indices == 0).any() else 1
        check_column_limit(sparse.shape[1] - first_index, source)
        block_row_count = max(1, _BLOCK_CELL_COUNT // sparse.shape[1])
        for start in range(0, len(labels), block_row_count):
            matrix = sparse[start : start + block_row_count].toarray(order="F")
            columns = {f"feature{i}": RawColumn(matrix[:, i]) for i in range(first_index, matrix.shape[1])}
            row_numbers = np.arange(row_offset + 1, row_offset + len(matrix) + 1)
            yield Table(
                source,
                {"label": RawColumn(labels[start : start + block_row_count]), **columns},
                row_numbers,
                is_sparse=True,
            )
            row_offset += len(matrix)
