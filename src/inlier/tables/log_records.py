"""Reads the rows of a long or a wide log as records: one time, tag and value each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from inlier._data.text import normalize_label, normalize_whitespace
from inlier._data.timestamps import has_placeholder_dates
from inlier._io.number_parsing import is_missing_token, parse_number_candidates
from inlier._io.options import TableError, quote_text
from inlier._io.table import Table, map_distinct_values
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.monitoring.clock import infer_units_per_second
from inlier.tables.columns import ColumnSchema
from inlier.tables.log_resampling import Records
from inlier.tables.log_samples import RunKey

MICROSECONDS_PER_SECOND = 1_000_000
_MAX_ABS_TIME = 2**61


class RecordBlock(NamedTuple):
    """Records, with the vocabularies that their indices refer to. The tag None is the label."""

    records: Records
    run_indices: IndexArray
    quality_indices: IndexArray
    tags: Sequence[str | None]
    run_keys: Sequence[RunKey]
    qualities: Sequence[str]  # normalized; "" for a record without a flag


def factorize_columns(table: Table, names: Sequence[str | None]) -> tuple[IndexArray, list[tuple[Any, ...]]]:
    """Return each row's index into the distinct text tuples of `names`. An absent column gives None."""
    indices = np.zeros(len(table), np.intp)
    keys: list[tuple[Any, ...]] = [()]
    for name in names:
        if name is None or name not in table.columns:
            keys = [(*key, None) for key in keys]
            continue
        cells = table.columns[name].to_texts().tolist()
        codes = {text: code for code, text in enumerate(dict.fromkeys(cells))}
        texts = list(map(normalize_whitespace, codes))
        pairs = indices * len(texts) + np.fromiter(map(codes.__getitem__, cells), np.intp, len(cells))
        distinct_pairs, indices = np.unique(pairs, return_inverse=True)
        keys = [(*keys[pair // len(texts)], texts[pair % len(texts)]) for pair in distinct_pairs.tolist()]
    return indices, keys


@dataclass(frozen=True)
class RecordFormat:
    """Where a log's rows hold their records.

    Attributes
    ----------
    columns : the schema of the input table.
    tag_columns : the columns whose texts, joined by periods, name the tag; empty for a wide log.
    value_column : None for a wide log, in which each of `columns.input_names` is a tag.
    quality_column : the column of quality flags, if there is one.
    has_dates : whether the times are dates rather than numbers.
    units_per_second : of times that are numbers.
    label_column, normal : the labels to read with the records, and the normal ones. They are not saved.
    """

    columns: ColumnSchema
    tag_columns: tuple[str, ...]
    value_column: str | None
    quality_column: str | None
    has_dates: bool
    units_per_second: float
    label_column: str | None = None
    normal: tuple[str, ...] = ()

    @property
    def key_columns(self) -> tuple[str | None, str | None]:
        """The columns of the machine and of the run, in the order of `RunKey`."""
        return self.columns.find_by_role("subject"), self.columns.find_by_role("group")

    @property
    def time_column(self) -> str:
        return self.columns.select_by_role("time")[0]

    def read_records(self, table: Table) -> RecordBlock:
        table = drop_repeated_headers(self.columns.align_table(table), self.time_column)
        times, utc_offsets = self._read_times(table)
        run_indices, run_keys = factorize_columns(table, self.key_columns)
        quality_indices, qualities = factorize_columns(table, [self.quality_column])
        tags: list[str | None]
        if self.value_column is None:
            tags = list(names := [name for name in self.columns.input_names if name in table.columns])
            parts = [
                (np.full(len(table), index), quality_indices, *self._read_values(table, name))
                for index, name in enumerate(names)
            ]
        else:
            tag_indices, keys = factorize_columns(table, self.tag_columns)
            tags = [".".join(filter(None, key)) for key in keys]
            parts = [(tag_indices, quality_indices, *self._read_values(table, self.value_column))]
        if self.label_column is not None:
            labels = table.normalize_texts(self.label_column)
            normal_labels = set(map(normalize_label, self.normal))
            is_anomaly = map_distinct_values(labels, lambda t: normalize_label(t) not in normal_labels, float)
            parts.append((np.full(len(table), len(tags)), np.full(len(table), -1), is_anomaly, labels))
            tags.append(None)
        tag_indices, quality_indices, values, texts = map(np.concatenate, zip(*parts, strict=True))
        run_indices = np.tile(run_indices, len(parts))
        row_columns = (np.tile(column, len(parts)) for column in (times, utc_offsets, table.row_numbers))
        block = RecordBlock(
            Records.from_columns(*row_columns, tag_indices, values, texts),
            run_indices,
            quality_indices,
            tags,
            [RunKey(*key) for key in run_keys],
            [*(normalize_label(quality or "") for (quality,) in qualities), ""],
        )
        if self.value_column is None:  # an empty cell of a wide log is no record
            block = take_records(block, ~np.isnan(values) | np.not_equal(texts, np.array(None)))
        return block

    def _read_times(self, table: Table) -> tuple[Array, FloatArray]:
        """Return the times in microseconds, and their UTC offsets."""
        if not len(table):
            return np.empty(0, np.int64), np.empty(0)
        timestamps = self.columns.read_zoned_timestamps(table)
        values = timestamps.values
        offsets = np.full(len(table), np.nan) if timestamps.utc_offsets is None else timestamps.utc_offsets
        if has_placeholder_dates(values):
            raise TableError(
                f"{table.source}: column {quote_text(self.time_column)} has times of day without dates; "
                "pivoting and resampling need dates or numbers."
            )
        if values.dtype.kind == "M":
            return values.astype("datetime64[us]").view(np.int64), offsets
        if self.has_dates and infer_units_per_second(values) != self.units_per_second:
            raise table.build_cell_error(
                0, self.time_column, "the times must be dates, as they were in training."
            )
        times = np.rint(values / self.units_per_second * MICROSECONDS_PER_SECOND)
        for index in np.flatnonzero(np.abs(times) > _MAX_ABS_TIME):
            raise table.build_cell_error(int(index), self.time_column, f"{values[index]:g} is out of range.")
        return times.astype(np.int64), offsets

    def _read_values(self, table: Table, name: str) -> tuple[FloatArray, Array]:
        """Return the numbers of column `name`, and the cells that are text."""
        cells = table.columns[name]
        mark = cells.infer_decimal_mark() or self.columns.formats.get(name)
        values = table.resolve_ambiguous_numbers(name, mark).copy()
        texts = np.full(len(table), None)
        if cells.raw_texts is not None and len(indices := np.flatnonzero(np.isnan(values))):
            unparsed = cells.raw_texts[indices]
            values[indices] = map_distinct_values(
                unparsed, lambda text: parse_number_candidates(text or "").get(mark or ".", math.nan), float
            )
            is_text = map_distinct_values(unparsed, lambda text: not is_missing_token(text or ""), bool)
            texts[indices] = np.where(is_text & np.isnan(values[indices]), unparsed, np.array(None))
        return values, texts


def take_records(block: RecordBlock, indices: Any) -> RecordBlock:
    return block._replace(
        records=block.records.take(indices),
        run_indices=block.run_indices[indices],
        quality_indices=block.quality_indices[indices],
    )


def drop_repeated_headers(table: Table, time_column: str) -> Table:
    """Drop the header and annotation lines with which an export, such as InfluxDB's, starts each series."""
    if time_column not in table.columns or (times := table.columns[time_column].raw_texts) is None:
        return table
    is_header = times == time_column
    first_name, first_cells = next(iter(table.columns.items()))
    if first_name.startswith("column") and first_cells.unparsed_counts:  # the column has no name
        is_header |= map_distinct_values(first_cells.to_texts(), lambda text: text.startswith("#"), bool)
    return table[~is_header] if is_header.any() else table
