"""Event rows: a logger's own messages, such as a button press, which have a time and no readings."""

import warnings
from collections.abc import Collection, Sequence

import numpy as np

from inlier._io.options import format_count, format_quoted_list
from inlier._io.table import Table, compute_missing_mask
from inlier._utils.typing import Array

EVENT_CAUSE = "event"
# A column that is filled in more of the rows with readings is a status: alone, it shows dead sensors.
MAX_EVENT_FRACTION = 0.1


def compute_event_mask(table: Table, readings: Sequence[Array], event_columns: Collection[str]) -> Array:
    """Return which rows have a cell in one of `event_columns`, and NaN in all `readings` (n_rows,)."""
    is_event = np.zeros(len(table), bool)
    lacks_readings = np.full(len(table), bool(readings))
    for values in readings:
        lacks_readings &= np.isnan(values)
        if not lacks_readings.any():
            return is_event
    for name in table.columns.keys() & event_columns:
        is_event |= ~compute_missing_mask(table.parse_categories(name))
    return np.asarray(is_event & lacks_readings)


def drop_event_rows(table: Table, key_columns: Collection[str]) -> Table:
    """Drop the event rows of a training log, with a warning. `key_columns` are not readings."""
    columns = {name: cells for name, cells in table.columns.items() if name not in key_columns}
    has_readings = np.zeros(len(table), bool)
    for cells in columns.values():
        if not (np.diff(cells.numeric_values) > 0).all():  # a row number is no reading
            has_readings |= ~np.isnan(cells.numeric_values)
        if has_readings.all():
            return table
    if not has_readings.any():
        return table
    filled_masks = {
        name: ~compute_missing_mask(table.parse_categories(name))
        for name, cells in columns.items()
        if cells.unparsed_counts and np.isnan(cells.numeric_values).all()
    }
    event_masks = {
        name: is_filled & ~has_readings
        for name, is_filled in filled_masks.items()
        if is_filled[has_readings].mean() <= MAX_EVENT_FRACTION and is_filled[~has_readings].any()
    }
    if not event_masks:
        return table
    is_event = np.any(list(event_masks.values()), axis=0)
    warnings.warn(
        f"{table.source} has {format_count(int(is_event.sum()), 'row')} with an event in "
        f"{format_quoted_list(event_masks)} and no readings. Such rows are neither trained on nor scored.",
        stacklevel=2,
    )
    return table[~is_event]
