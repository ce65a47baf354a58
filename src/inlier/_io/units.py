"""Conversion of cells such as "39.4 °C" or "1.1 MiB" to numbers in one unit for each column."""

import itertools
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from inlier._io.frames import build_raw_column
from inlier._io.number_parsing import extract_numbers, is_number, is_unit
from inlier._io.options import quote_text
from inlier._io.quantities import is_duration
from inlier._io.table import RawColumn, Table, map_distinct_values
from inlier._io.timestamp_parsing import is_timestamp
from inlier._utils.typing import FloatArray

DIMENSIONLESS = ""
"""The unit of a column whose suffixes are bare prefixes, as in 950, 1.2K and 3M."""

# Pint evaluates expressions, so a unit has no operator except division and no exponent above 3.
_UNIT = r"°\s?[CFK]?|[℃℉]|(?:[^\W\d_¹²³⁰-⁹]{1,12}+[23²³]?[/·]?){1,3}"
_QUANTITY = re.compile(
    rf"\s*(?P<number>[-+\N{{MINUS SIGN}}]?[\d.,][\d.,' ]{{0,30}}?(?:[eE][-+]?\d+)?)(?P<space>\s?)"
    rf"(?P<unit>{_UNIT})\s*"
)
_UNAMBIGUOUS_MULTIPLIERS = {"k": 1e3} | {
    f"{letter}i": 1024.0**power for power, letter in enumerate("KMGTP", start=1)
}
# These are also the meter, kelvin, molar, gauss and tesla.
_MULTIPLIERS = _UNAMBIGUOUS_MULTIPLIERS | {"m": 1e-3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_SAMPLE_SIZE = 500
_MIN_QUANTITY_FRACTION = 0.9
_MAX_CATEGORY_COUNT = 10
_MAX_UNKNOWN_UNIT_COUNT = 5


class _Quantity(NamedTuple):
    number: str
    unit: str
    has_space: bool


def _split_quantity(text: str) -> _Quantity | None:
    match = _QUANTITY.fullmatch(text)
    if match is None or not is_number(match["number"]):
        return None
    return _Quantity(match["number"], match["unit"].replace(" ", ""), bool(match["space"]))


def is_quantity(text: str) -> bool:
    """Return whether `text` is a number followed by a unit or a prefix."""
    return _split_quantity(text) is not None


def detect_cell_unit(cells: RawColumn) -> str | None:
    """Return the most common unit in `cells`, or `DIMENSIONLESS`. None means that they are not quantities."""
    counts = cells.unparsed_counts
    sample = list(itertools.islice(counts, _SAMPLE_SIZE))
    quantities = {text: quantity for text in sample if (quantity := _split_quantity(text))}
    if not quantities or 2 * sum(is_duration(text) or is_timestamp(text) for text in sample) >= len(sample):
        return None
    unit_counts = Counter[str]()
    for text, quantity in quantities.items():
        unit_counts[quantity.unit] += counts[text]
    bare_numbers = cells.numeric_values[np.isfinite(cells.numeric_values)]
    # A few recurring values, such as 3G and 4G, are categories unless they are plainly measurements.
    distinct_count = len(counts) + len(np.unique(bare_numbers))
    is_varied = distinct_count > min(_MAX_CATEGORY_COUNT, (counts.total() + len(bare_numbers)) / 2)

    def is_measurement(quantity: _Quantity) -> bool:
        is_known = is_unit(quantity.unit) or quantity.unit in _MULTIPLIERS
        is_plausible = quantity.has_space and len(unit_counts) <= _MAX_UNKNOWN_UNIT_COUNT
        return (is_known or is_plausible) if is_varied else is_known and quantity.has_space

    measurement_count = sum(counts[text] for text, quantity in quantities.items() if is_measurement(quantity))
    text_count = sum(counts[text] for text in sample if not is_number(text))
    if measurement_count < _MIN_QUANTITY_FRACTION * text_count:
        return None
    if unit_counts.keys() <= _MULTIPLIERS.keys() and _are_multipliers(quantities.values(), bare_numbers):
        return DIMENSIONLESS
    # Among bare numbers, a stray "18a" or "2 g" is an error and does not set the column's unit.
    return unit_counts.most_common(1)[0][0] if counts.total() > np.count_nonzero(bare_numbers) else None


def _are_multipliers(quantities: Collection[_Quantity], bare_numbers: FloatArray) -> bool:
    """Return whether suffixes such as K are prefixes: 1.2K is beside 950, and 300 K is not beside 301."""
    suffixes = {quantity.unit for quantity in quantities}
    if len(suffixes) > 1 or suffixes <= _UNAMBIGUOUS_MULTIPLIERS.keys():
        return True
    magnitudes = np.abs(bare_numbers[bare_numbers != 0])
    typical_value = np.median(np.abs(extract_numbers(quantity.number for quantity in quantities)))
    if not len(magnitudes) or not typical_value:
        return False
    log_ratio = np.log(typical_value / np.median(magnitudes))
    return bool(abs(log_ratio + np.log(_MULTIPLIERS[suffixes.pop()])) < abs(log_ratio))


@cache
def _load_unit_registry() -> Any:
    import pint  # deferred: only a change of unit needs it

    return pint.UnitRegistry()


@lru_cache(maxsize=256)
def _find_conversion(source_unit: str, target_unit: str | None) -> tuple[float, float] | None:
    """Return the factor and the offset that convert `source_unit` to `target_unit`, or None."""
    if source_unit == target_unit:
        return 1.0, 0.0
    if not target_unit:
        factor = (_UNAMBIGUOUS_MULTIPLIERS if target_unit is None else _MULTIPLIERS).get(source_unit)
        return None if factor is None else (factor, 0.0)
    if not all(re.fullmatch(_UNIT, unit) for unit in (source_unit, target_unit)):
        return None
    registry = _load_unit_registry()
    try:
        source, target = (registry.Unit(_spell_for_pint(unit)) for unit in (source_unit, target_unit))
        # Pint takes bits and radians as dimensionless, and so would convert rpm to Hz with a factor of 2π.
        if registry.get_root_units(source)[1] != registry.get_root_units(target)[1]:
            return None
        offset, value = registry.convert(np.array([0.0, 1e6]), source, target)
    except Exception:  # Pint's parser raises many types
        return None
    return float(f"{(value - offset) / 1e6:.15g}"), float(f"{offset:.12g}")


def _spell_for_pint(unit: str) -> str:
    """Respell KB, Mb and m3, which Pint reads as an unknown unit, megabarns and an unknown unit."""
    unit = re.sub(r"^K(?=[Bb])", "k", unit.replace("℃", "°C").replace("℉", "°F"))
    unit = re.sub(r"^([kKMGT]?i?)b(?=/|$)", r"\1bit", unit.replace("bps", "b/s"))
    return re.sub(r"([23])", r"**\1", unit)


def convert_to_unit(
    table: Table, name: str, unit: str | None, hint: str, default_decimal_mark: str | None = None
) -> RawColumn:
    """Return column `name` as numbers in `unit`, or unchanged if it needs no conversion.

    A bare number is in the unit of the table's header if that converts to `unit`, and otherwise in `unit`.
    A cell that cannot be converted raises a `TableError` that ends with `hint`.
    """
    cells = table.columns[name]
    quantities = {text: quantity for text in cells.unparsed_counts if (quantity := _split_quantity(text))}
    header_unit = table.units.get(name, unit)
    header_conversion = unit and header_unit and header_unit != unit and _find_conversion(header_unit, unit)
    if not (quantities or header_conversion):
        return cells

    def parse_cells(selected_cells: RawColumn) -> FloatArray:
        selected_table = replace(table, columns={**table.columns, name: selected_cells})
        return selected_table.parse_numbers(name, hint, default_decimal_mark=default_decimal_mark)

    texts = np.full(len(table), None) if cells.raw_texts is None else cells.raw_texts
    conversions = {text: _find_conversion(quantity.unit, unit) for text, quantity in quantities.items()}
    for text in (text for text, conversion in conversions.items() if conversion is None):
        problem = f"cannot be converted to {unit}, the column's unit" if unit else "is not a number"
        raise table.build_cell_error(
            int((texts == text).argmax()), name, f"{quote_text(text)} {problem}. {hint}"
        )
    has_unit = map_distinct_values(texts, quantities.__contains__, bool)
    bare_cells = replace(cells, raw_texts=np.where(has_unit, "", texts))
    number_texts = [quantities[text].number if text in quantities else "" for text in texts]
    number_cells = build_raw_column(number_texts, cells.decimal_mark)
    factors, offsets = (
        np.array([conversions.get(text) or header_conversion or (1, 0) for text in texts]).reshape(-1, 2).T
    )
    numbers = np.where(has_unit, parse_cells(number_cells), parse_cells(bare_cells))
    decimal_mark = number_cells.infer_decimal_mark() or bare_cells.infer_decimal_mark()
    return RawColumn(numbers * factors + offsets, None, decimal_mark)
