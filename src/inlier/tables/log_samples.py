"""A log's rows as samples: their machines, runs and times, and how an update merges them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from inlier._data.indexing import group_indices_by_label
from inlier._data.text import casefold_text, format_number_label
from inlier._data.timestamps import PLACEHOLDER_DATE, has_placeholder_dates
from inlier._io.options import ColumnOptions
from inlier._io.table import Table, compute_missing_mask, map_distinct_values
from inlier._utils.typing import Array, IndexArray
from inlier.tables.column_roles import infer_name_hints
from inlier.tables.columns import ColumnSchema
from inlier.tables.log_periods import compute_exclusion_mask, localize_timestamps
from inlier.tables.recipe import Recipe, UpdateOptions
from inlier.tables.samples import DependenceColumns, TableSamples, read_samples

# Bounds the memory of a feed that keeps starting new runs.
MAX_RUN_COUNT = 10_000
_DAY = np.timedelta64(1, "D")


class RunKey(NamedTuple):
    """A machine and one of its runs. Each is None if the log has no such column."""

    machine: str | None
    run: str | None


def format_timestamp(time: np.datetime64 | float) -> str:
    """Format a row's time for a message."""
    if not isinstance(time, np.datetime64):
        return format_number_label(time)
    text = str(time).replace("T", " ").removesuffix(".000000")
    if has_placeholder_dates(np.array([time])):
        return f"{text.partition(' ')[2]} of day {(time - PLACEHOLDER_DATE) // _DAY + 1}"
    return text


def include_meter_columns(columns: ColumnSchema) -> ColumnSchema:
    """Make meters features: a monitor scores a counter's increments, and so detects one that stops."""
    meters = [name for name in columns.select_by_role("counter") if "meter" in infer_name_hints(name)]
    return replace(columns, roles=columns.roles | dict.fromkeys(meters, "number"))


def get_dependence_columns(columns: ColumnSchema) -> DependenceColumns:
    """Return a log's --group and --time columns. Unlike for other tables, neither is inferred."""
    return DependenceColumns(columns.find_by_role("group"), columns.find_by_role("time"))


def read_log_samples(
    table: Table, columns: ColumnSchema, options: ColumnOptions, recipe: Recipe
) -> TableSamples:
    """Read a log in the recipe's time zone, without the rows of its excluded periods."""
    label = columns.find_by_role("label")
    samples = read_samples(table, columns, label, options.normal, get_dependence_columns(columns))
    if samples.subjects is not None:
        samples = replace(samples, subjects=unify_machine_names(samples.subjects, {}))
    return drop_excluded_rows(localize_samples(samples, recipe), recipe)


def localize_samples(samples: TableSamples, recipe: Recipe) -> TableSamples:
    return replace(samples, utc_offsets=localize_timestamps(samples.timestamps, recipe.time_zone).utc_offsets)


def drop_excluded_rows(samples: TableSamples, recipe: Recipe) -> TableSamples:
    return samples.filter_rows(~compute_exclusion_mask(samples.timestamps, recipe.excluded_periods))


def normalize_machine_name(name: str) -> str:
    """Return the key for comparing machines: "WEST" is "west" and "7.0" is "7", but "1.10" is not "1.1"."""
    return casefold_text(name).removesuffix(".0")


def unify_machine_names(names: Array, known_names_by_key: Mapping[str, str]) -> Array:
    """Replace each of `names` by the machine's known spelling, or else by its first one in `names`."""
    names_by_key = dict(known_names_by_key)
    return map_distinct_values(
        names, lambda name: name and names_by_key.setdefault(normalize_machine_name(name), name)
    )


def _list_labels(labels: Array | None, row_count: int) -> list[Any]:
    return [None] * row_count if labels is None else list(labels.tolist())


def group_rows_by_run(machines: Array | None, runs: Array | None, row_count: int) -> dict[RunKey, IndexArray]:
    """Return the row indices of each run. `machines` and `runs` have the shape (row_count,)."""
    if machines is None and runs is None:
        return {RunKey(None, None): np.arange(row_count)} if row_count else {}
    keys = zip(_list_labels(machines, row_count), _list_labels(runs, row_count), strict=True)
    indices_by_key = group_indices_by_label(np.fromiter(keys, object, row_count))
    return {RunKey(*key): indices for key, indices in indices_by_key.items()}


def group_rows_by_machine(samples: TableSamples) -> dict[str | None, IndexArray]:
    indices_by_run = group_rows_by_run(samples.subjects, None, len(samples))
    return {key.machine: indices for key, indices in indices_by_run.items()}


def merge_samples(history: TableSamples, added: TableSamples, options: UpdateOptions) -> TableSamples:
    """Append `added` to `history`. A row replaces an earlier one of the same machine, run and time."""

    def iterate_keys(samples: TableSamples) -> Iterator[tuple[Any, ...]]:
        parts = [samples.subjects] + ([] if options.replace_subjects else [samples.groups, samples.times])
        return zip(*(_list_labels(part, len(samples)) for part in parts), strict=True)

    added_keys = set(iterate_keys(added))
    samples = history[np.array([key not in added_keys for key in iterate_keys(history)], bool)] + added
    if not options.max_rows or not len(samples):
        return samples
    # Runs may have unrelated clocks, so they stay in arrival order.
    samples = samples.sort_by_time() if samples.groups is None else samples
    newest = [indices[-options.max_rows :] for indices in group_rows_by_machine(samples).values()]
    return samples[np.sort(np.concatenate(newest))]


def align_placeholder_dates(history: TableSamples, added: TableSamples) -> tuple[TableSamples, TableSamples]:
    """For a log with only times of day, number the days of both from each machine's first day.

    `added` follows `history`, unless it contains the machine's last row: equal values at an equal time.
    """
    old_times = history.timestamps.values.copy()
    new_times = added.timestamps.values.copy()
    old_indices_by_machine = group_rows_by_machine(history)
    for machine, new_indices in group_rows_by_machine(added).items():
        if (old_indices := old_indices_by_machine.get(machine)) is None:
            continue
        old_times[old_indices] -= (old_times[old_indices].min() - PLACEHOLDER_DATE) // _DAY * _DAY
        last_index = old_indices[old_times[old_indices].argmax()]
        times = new_times[new_indices]
        is_last_row = (old_times[last_index] - times) % _DAY == np.timedelta64(0, "s")
        for name, column in history.values.items():
            last_value = column[last_index : last_index + 1]
            is_last_row &= (added.values[name][new_indices] == last_value) | compute_missing_mask(last_value)
        anchor_time = times[is_last_row].max() if is_last_row.any() else times.min() - _DAY
        new_times[new_indices] += (old_times[last_index] - anchor_time) // _DAY * _DAY
    return replace(history, times=old_times), replace(added, times=new_times)
