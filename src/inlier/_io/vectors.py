"""Expansion of text cells such as "[0.1, 0.2]" to one numeric column per element."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from inlier._data.text import Vocabulary
from inlier._io.number_parsing import is_missing_token
from inlier._io.options import TableError, check_column_limit, quote_text
from inlier._io.table import RawColumn, Table
from inlier._utils.typing import FloatArray

# JSON and pgvector write [1, 2], NumPy [1 2] or array([1, 2], dtype=float32), and PostgreSQL {1,2}.
_VECTOR = re.compile(
    r"\s*(?:(?:np\.)?(?:array|tensor)\(\s*)?[\[{(]{1,2}+(?P<elements>[^\[\]{}()]*+)[\]})]{1,2}"
    r"(?:(?:,\s*\w+=[^\[\]]*)?\))?\s*"
)
_SCALAR_WRAPPER = re.compile(r"np\.\w+\(([^()]*)\)")
_ELEMENT_NAME = re.compile(r"(.+)\[([1-9]\d*)\]")
_NULL_ELEMENT = re.compile(r"null|none", re.IGNORECASE)
_ELLIPSIS = "..."
_SAMPLE_SIZE = 50
_MAX_CATEGORY_COUNT = 10


def _split_elements(text: str) -> list[str] | None:
    match = _VECTOR.fullmatch(_SCALAR_WRAPPER.sub(r"\1", text) if "np." in text else text)
    if match is None or "_" in match["elements"]:  # Python would parse the code 1_12 as 112
        return None
    elements = _NULL_ELEMENT.sub("nan", match["elements"]) if "n" in text.lower() else match["elements"]
    return elements.strip().removesuffix(",").split("," if "," in elements else None)


def _convert_elements(elements: list[str] | None) -> FloatArray | None:
    try:
        return None if elements is None else np.array(elements, np.float64)
    except ValueError:
        return None


def is_vector(text: str) -> bool:
    """Return whether `text` is a vector of two or more numbers, possibly abbreviated with an ellipsis."""
    elements = [element for element in _split_elements(text) or () if element.strip() != _ELLIPSIS]
    return len(elements) > 1 and _convert_elements(elements) is not None


def parse_vector(value: Any, length: int) -> FloatArray:
    """Parse text or a list of `length` numbers. A missing value gives NaN, and any other a `ValueError`."""
    if value is None or (isinstance(value, str) and is_missing_token(value, in_numeric_column=True)):
        return np.full(length, np.nan)
    text = str(value)
    vector = _convert_elements(_split_elements(text))
    if vector is None and _ELLIPSIS in text:
        raise ValueError(
            f"the vector was abbreviated with '{_ELLIPSIS}' when it was written, so elements are lost. "
            "Export it again as a list, as with NumPy's tolist()."
        )
    if vector is None:
        raise ValueError(f"{quote_text(text)} is not a vector of numbers. Correct the cell, or empty it.")
    if len(vector) != length:
        raise ValueError(f"the vector has {len(vector):,} elements; expected {length:,}.")
    return vector


def list_element_names(name: str, length: int) -> list[str]:
    """Return the column names of a vector's elements, which are those of a Parquet list."""
    return [f"{name}[{position}]" for position in range(1, length + 1)]


def get_vector_name(name: str) -> str:
    """Return "face" for the element name "face[2]", and any other name unchanged."""
    return match[1] if name.endswith("]") and (match := _ELEMENT_NAME.fullmatch(name)) else name


def find_vector_lengths(names: Iterable[str]) -> Mapping[str, int]:
    """Return the length of each vector whose elements are all among the column `names`."""
    return _find_vector_lengths(tuple(names))


@lru_cache(maxsize=16)  # a model's columns are looked up for each request
def _find_vector_lengths(names: tuple[str, ...]) -> Mapping[str, int]:
    known_names = dict.fromkeys(names)
    lengths = Counter(get_vector_name(name) for name in known_names if name.endswith("]"))
    return {
        name: length
        for name, length in lengths.items()
        if name not in known_names and all(map(known_names.__contains__, list_element_names(name, length)))
    }


def detect_vector_length(cells: RawColumn, *, allow_categories: bool) -> int | None:
    """Return the length of most vectors in `cells`, or None if most cells are not vectors of one length.

    With `allow_categories`, a few recurring values, such as the intervals [0, 10] and [10, 20], give None.
    """
    counts = cells.unparsed_counts
    texts = [text for text, _ in zip(counts, range(_SAMPLE_SIZE), strict=False)]
    lengths = Counter(len(_split_elements(text) or ()) for text in texts if is_vector(text))
    if not lengths or (allow_categories and len(counts) <= min(_MAX_CATEGORY_COUNT, counts.total() / 2)):
        return None
    ((length, text_count),) = lengths.most_common(1)
    is_majority = 2 * text_count >= len(texts) and counts.total() >= np.isfinite(cells.numeric_values).sum()
    return length if is_majority else None


def expand_vector_columns(table: Table, lengths: Mapping[str, int]) -> Table:
    """Replace each column in `lengths` with the columns of its elements."""
    if not lengths:
        return table
    check_column_limit(len(table.columns) + sum(lengths.values()) - len(lengths), table.source)
    columns = {}
    for name, cells in table.columns.items():
        if name not in lengths:
            columns[name] = cells
            continue
        matrix = np.empty((len(table), lengths[name]), order="F")
        for row_index, text in enumerate(cells.to_texts()):
            try:
                matrix[row_index] = parse_vector(text, lengths[name])
            except ValueError as error:
                raise table.build_cell_error(row_index, name, str(error)) from None
        element_names = list_element_names(name, lengths[name])
        if duplicate := next(filter(table.columns.__contains__, element_names), None):
            raise TableError(
                f"{table.source}: the vectors in {quote_text(name)} give a second column "
                f"{quote_text(duplicate)}. Rename one."
            )
        columns.update(zip(element_names, map(RawColumn, matrix.T), strict=True))
    return replace(table, columns=columns, positional_names=table.positional_names or list(table.columns))


class VectorFieldExpander:
    """Expands the fields of a JSON object that hold one of the vectors among the column `names`."""

    def __init__(self, names: Iterable[str]) -> None:
        self.lengths = find_vector_lengths(names)
        self._vocabulary = Vocabulary(self.lengths)

    def expand_record(self, record: dict[str, Any]) -> dict[str, Any]:
        """Return `record` with one field for each element. An invalid vector raises `ValueError`."""
        if not self.lengths:
            return record
        expanded: dict[str, Any] = {}
        for key, value in record.items():
            if key.endswith("]") or (name := self._vocabulary.find_match(key)) is None:
                expanded[key] = value
                continue
            try:
                vector = parse_vector(value, self.lengths[name])
            except ValueError as error:
                raise ValueError(f"column {quote_text(name)}: {error}") from None
            expanded.update(zip(list_element_names(name, len(vector)), vector.tolist(), strict=True))
        return expanded
