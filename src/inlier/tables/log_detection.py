"""Recognizes a log in long format, and finds its tag, value and quality columns."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from inlier._data.text import Vocabulary, casefold_text, normalize_label
from inlier._io.number_parsing import is_number
from inlier._io.options import ColumnOptions, TableError, format_quoted_list, quote_text
from inlier._io.table import Table, has_fractional_part
from inlier._io.timestamp_parsing import is_timestamp
from inlier._utils.typing import Array, IndexArray
from inlier.monitoring.clock import infer_units_per_second
from inlier.tables.column_roles import is_subject_column_name
from inlier.tables.columns import ColumnSchema
from inlier.tables.log_records import RecordFormat, drop_repeated_headers, factorize_columns

_TAG_NAME = re.compile(
    r"(tag|metric|sensor|entity|field|variable|signal|channel|(data ?)?point|parameter|item|topic|series|node"
    r"|measure(ment)?|statistic) ?(name|id|path|key)?|name|key"
)
_VALUE_NAME = re.compile(r"(v|raw|real|float|double|numeric|measure|sensor|tag)? ?(value|val)|state|reading")
# In order of preference. A column named "status" must also have a good flag in most rows.
_QUALITY_NAMES = (
    re.compile(r"opc ?quality"),
    re.compile(r"(data )?(quality|qual|qc) ?(code|flag)?|questionable|is good|status ?code"),
)
_GOOD_FLAGS = "good", "ok", "192"
_MAX_CODE_COUNT = 10
_SAMPLE_ROW_COUNT = 50_000
_MAX_LABEL_COUNT = 10_000


class _LongColumns(NamedTuple):
    tags: tuple[str, ...]
    value: str


def _normalize_name(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", casefold_text(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))))


def _get_first_text(table: Table, name: str) -> str:
    return next(filter(None, table.columns[name][:100].to_texts()), "")


def _is_numeric(table: Table, name: str) -> bool:
    """Return whether most of the column's filled cells are numbers, judging by its most frequent texts."""
    cells = table.columns[name]
    number_count = np.count_nonzero(~np.isnan(cells.numeric_values))
    texts = cells.unparsed_counts.most_common(_MAX_CODE_COUNT)
    return bool(
        number_count > cells.unparsed_counts.total() or (texts and any(is_number(t) for t, _ in texts))
    )


def _holds_dates(table: Table, name: str) -> bool:
    text = _get_first_text(table, name)
    return not is_number(text) and is_timestamp(text)


def _split_names(table: Table, text: str) -> list[str]:
    """Split an option value at its commas, unless it is the name of a column."""
    return [text] if Vocabulary(table.columns).find_match(text) else text.split(",")


def find_named_columns(table: Table, names: Sequence[str]) -> set[str]:
    """Return the columns that option values name. The other values may name tags."""
    vocabulary = Vocabulary(table.columns)
    positions = {str(position): name for position, name in enumerate(table.columns, start=1)}
    parts = [part for text in names for part in _split_names(table, text)]
    return {match for part in parts if (match := vocabulary.find_match(part) or positions.get(part))}


class LayoutDetector:
    """Examines a log whose time column is `options.time`. With `is_partial`, more rows follow `table`."""

    def __init__(self, table: Table, options: ColumnOptions, *, is_partial: bool) -> None:
        self._is_partial = is_partial
        assert options.time is not None
        self._options = options
        self._time = table.resolve_column(options.time, "--time")
        self._table = table = drop_repeated_headers(table, self._time)
        self._key_columns = [
            name and table.resolve_column(name, option)
            for name, option in ((options.by, "--by"), (options.group, "--group"))
        ]
        self._label = next(iter(find_named_columns(table, (options.label,) if options.label else ())), None)
        self._ignored = find_named_columns(table, options.ignore)
        self.reserved_names = {self._time, *filter(None, [*self._key_columns, self._label]), *self._ignored}
        self._free_names = [name for name in table.columns if name not in self.reserved_names]

    def resolve_step_options(self, record_format: RecordFormat) -> ColumnOptions:
        """Return the options for the table of time steps, in which the input's positions are invalid."""
        options = self._options
        table = self._table
        machine, run = self._key_columns
        ignored = tuple(name for text in options.ignore for name in _split_names(table, text))
        is_wide = record_format.value_column is None

        def resolve_names(texts: tuple[str, ...]) -> tuple[str, ...]:
            return (
                tuple(
                    table.resolve_column(n, "--use or --category")
                    for t in texts
                    for n in _split_names(table, t)
                )
                if is_wide
                else texts
            )

        return replace(
            options,
            time=record_format.time_column,
            by=machine,
            group=run,
            label=self._label or options.label,
            ignore=tuple(name for name in ignored if not find_named_columns(table, (name,))),
            use=resolve_names(options.use),
            category=resolve_names(options.category),
            pivot=None,
            resample=None,
            max_age=None,
        )

    def detect_format(self) -> RecordFormat | None:
        """Return the record format, or None for a wide log that is not resampled. Raise if ambiguous."""
        options = self._options
        table = self._table
        long_columns = (
            self._parse_pivot_option(options.pivot) if options.pivot else self._detect_long_columns()
        )
        if long_columns is None and options.resample is None:
            if options.max_age is not None:
                raise TableError(
                    f"--max-age needs a log in long format or --resample; {table.source} is wide."
                )
            return None
        columns = self._key_schema
        quality = None
        if long_columns is None:
            roles = {name: "blank" for name in self._free_names if columns.roles[name] != "time"}
        else:
            quality = self._find_quality_column(long_columns)
            roles = dict.fromkeys(long_columns.tags, "category") | {long_columns.value: "number"}
            roles |= {quality: "blank"} if quality else {}
        marks = {name: mark for name in roles if (mark := table.columns[name].infer_decimal_mark())}
        columns = replace(columns, roles=columns.roles | roles, formats=columns.formats | marks)
        times = columns.read_timestamps(table[:_SAMPLE_ROW_COUNT])
        # Counts too large for seconds, such as ticks of 100 ns, are taken as microseconds.
        has_dates = times.dtype.kind == "M"
        default_units = 1e6 if not has_dates and np.abs(times).max() > 1e11 else 1.0
        units_per_second = infer_units_per_second(times) or default_units
        tags, value = long_columns or ((), None)
        return RecordFormat(
            columns, tags, value, quality, has_dates, units_per_second, self._label, options.normal
        )

    @cached_property
    def _key_schema(self) -> ColumnSchema:
        """A schema in which only the time, machine and run columns, and other dates, have a role."""
        table = self._table
        machine, run = self._key_columns
        ignored = tuple(
            name
            for name in table.columns
            if name not in (self._time, machine, run) and not _holds_dates(table, name)
        )
        options = ColumnOptions(time=self._time, by=machine, group=run, ignore=ignored)
        return ColumnSchema.from_table(table, options)

    def _parse_pivot_option(self, text: str) -> _LongColumns:
        tag_text, _, value = text.rpartition("=")
        if not (tag_text and value):
            raise TableError(f"--pivot takes TAG=VALUE, such as tag=value; got {quote_text(text)}.")
        table = self._table
        tag_names = _split_names(table, tag_text)
        *tags, value = (table.resolve_column(name, "--pivot") for name in [*tag_names, value])
        for name, count in Counter([*tags, value]).items():
            if count > 1 or name not in self._free_names:
                raise TableError(f"--pivot names the column {quote_text(name)}, which has another role.")
        return _LongColumns(tuple(tags), value)

    def _detect_long_columns(self) -> _LongColumns | None:
        """Recognize conventional names if the data agrees. Raise if only the names or the data suggest it."""
        table = self._table
        options = self._options
        features = find_named_columns(table, (*options.category, *options.use))
        value_names = [name for name in self._free_names if _VALUE_NAME.fullmatch(_normalize_name(name))]
        numeric_names = [name for name in self._free_names if _is_numeric(table, name)]
        tag_names = [
            name
            for name in self._free_names
            if _TAG_NAME.fullmatch(_normalize_name(name))
            and name not in features
            and not has_fractional_part(table.columns[name].numeric_values).any()
        ]
        if tag_names and value_names:
            value = max(
                value_names, key=lambda name: (name in numeric_names, _normalize_name(name) == "value")
            )
            tag_counts = {name: len(factorize_columns(table, [name])[1]) for name in tag_names}
            tag = max(tag_names, key=lambda name: (tag_counts[name], _normalize_name(name) != "measurement"))
            if tag_counts[tag] <= max(len(table) / 2, _MAX_CODE_COUNT):
                return self._confirm_named_columns(table, _LongColumns((tag,), value), numeric_names)
        measurements = list(islice((name for name in numeric_names if self._is_measurement(table, name)), 2))
        if len(measurements) == 1:
            for name in self._free_names:
                is_candidate = name not in (*features, *measurements) and not _holds_dates(table, name)
                if is_candidate and self._separates_series(table, name, measurements[0]):
                    reason = f"each {quote_text(name)} seems to have its own series of values"
                    raise self._build_ambiguity_error(_LongColumns((name,), measurements[0]), reason)
        return None

    def _confirm_named_columns(
        self, table: Table, columns: _LongColumns, numeric_names: list[str]
    ) -> _LongColumns | None:
        tag_indices, tags = factorize_columns(table, columns.tags)
        values = table.columns[columns.value].numeric_values
        other_measurements = [
            name
            for name in numeric_names
            if name not in (*columns.tags, columns.value)
            and not _VALUE_NAME.fullmatch(_normalize_name(name))
            and self._is_measurement(table, name)
            and len(set(zip(tag_indices.tolist(), table.columns[name].to_texts(), strict=True)))
            > 2 * len(tags)
            and not np.array_equal(table.columns[name].numeric_values, values, equal_nan=True)
        ]
        are_interleaved = len(tags) > 1 and _are_interleaved(tag_indices[self._sort_rows(table)[0]])
        if other_measurements:
            # A state beside other sensors is a category of a wide log, and so is a name that seldom changes.
            if columns.value not in numeric_names or not are_interleaved:
                return None
            raise self._build_ambiguity_error(
                columns, f"it also has the measurements {format_quoted_list(other_measurements)}"
            )
        if len(tags) > 1 and not are_interleaved:
            raise self._build_ambiguity_error(
                columns, "its tags follow each other instead of being concurrent"
            )
        # In a file that is sorted by tag, the first block may have one tag only.
        return columns if len(tags) > 1 or self._is_partial else None

    def _is_measurement(self, table: Table, name: str) -> bool:
        """Return whether a numeric column is neither a code nor a row number or an epoch."""
        cells = table.columns[name]
        values = cells.numeric_values[~np.isnan(cells.numeric_values)]
        if has_fractional_part(values).any() or len(cells.unparsed_counts) > _MAX_CODE_COUNT:
            return True
        is_ordered = np.mean(np.diff(values, prepend=values[:1]) >= 0) > 0.99 if len(values) else True
        return not is_ordered and len(np.unique(values)) > _MAX_CODE_COUNT

    def _sort_rows(self, table: Table) -> tuple[IndexArray, Array]:
        """Return the row order by run and time, and in that order, an id of each row's run and time."""
        times = self._key_schema.read_timestamps(table)
        run_indices = factorize_columns(table, self._key_columns)[0]
        order = np.lexsort((times, run_indices))
        is_new = (times[order][1:] != times[order][:-1]) | (np.diff(run_indices[order]) != 0)
        return order, np.append(0, is_new.cumsum())

    def _separates_series(self, table: Table, name: str, value: str) -> bool:
        """Return whether the labels in `name` alternate, and either share times or determine the level."""
        labels, keys = factorize_columns(table, [name])
        if not 2 <= len(keys) <= len(table) / _MAX_CODE_COUNT:
            return False
        order, time_ids = self._sort_rows(table)
        labels = labels[order]
        if np.mean(np.diff(labels) != 0) < 1 / 3:
            return False
        pair_count = len(np.unique(time_ids * len(keys) + labels))
        if pair_count > 0.95 * len(table) and time_ids[-1] < len(table) / 1.5:
            return True
        values = table.columns[value].numeric_values[order]
        labels = labels[~np.isnan(values)]
        values = values[~np.isnan(values)]
        means = np.bincount(labels, values) / np.maximum(np.bincount(labels), 1)
        return bool(len(values) and np.var(values - means[labels]) < np.var(values) / 2)

    def _build_ambiguity_error(self, columns: _LongColumns, reason: str) -> TableError:
        (tag,) = columns.tags
        pivot = f"{tag}={columns.value}"
        by_advice = "" if self._options.by else f" if it names machines, --by {quote_text(tag)};"
        return TableError(
            f"{self._table.source} may be in long format, with one reading in each row; {reason}. "
            f"If column {quote_text(tag)} names sensors, pass --pivot {quote_text(pivot, 200)};"
            f"{by_advice} if it is a category of each row, --category {quote_text(tag)}."
        )

    def _find_quality_column(self, columns: _LongColumns) -> str | None:
        names = {
            name: _normalize_name(name)
            for name in self._free_names
            if name not in (*columns.tags, columns.value)
        }
        candidates = [name for pattern in _QUALITY_NAMES for name in names if pattern.fullmatch(names[name])]
        for name in (name for name in names if names[name] in ("status", "flag")):
            ((flag, _),) = Counter(self._table[:_SAMPLE_ROW_COUNT].normalize_texts(name)).most_common(1)
            candidates += [name] * normalize_label(flag).startswith(_GOOD_FLAGS)
        return next(iter(candidates), None)

    def create_label_checker(self, record_format: RecordFormat) -> SeriesLabelChecker:
        """Return a checker of the unused columns of a long log that could tell series apart."""
        table = self._table[:_SAMPLE_ROW_COUNT]
        names = [
            name
            for name in self._free_names
            if record_format.value_column
            and record_format.columns.roles[name] == "ignored"
            and not any(
                pattern.fullmatch(_normalize_name(name)) for pattern in (_VALUE_NAME, *_QUALITY_NAMES)
            )
            and (is_subject_column_name(name) or not _is_numeric(table, name))
        ]
        return SeriesLabelChecker(record_format, names)


def _are_interleaved(labels: IndexArray) -> bool:
    """Return whether at least a quarter of the runs of equal labels are at most 2 rows long."""
    boundaries = np.flatnonzero(np.diff(labels, prepend=-1, append=-1))
    return bool(np.quantile(np.diff(boundaries), 0.25, method="lower") <= 2)


class SeriesLabelChecker:
    """Detects an unused column, such as a host, that splits a tag into several series."""

    def __init__(self, record_format: RecordFormat, names: list[str]) -> None:
        self._record_format = record_format
        self._counts_by_column = {name: Counter[tuple[str, ...]]() for name in names}

    def count_labels(self, table: Table) -> None:
        record_format = self._record_format
        for name, counts in list(self._counts_by_column.items()):
            names = [*record_format.key_columns, *record_format.tag_columns, name]
            indices, keys = factorize_columns(table, names)
            counts.update(dict(zip(keys, np.bincount(indices).tolist(), strict=False)))
            # A column with a new text in most rows holds row ids or messages.
            if len(counts) > min(counts.total() / 2, _MAX_LABEL_COUNT * _MAX_CODE_COUNT):
                del self._counts_by_column[name]

    def check_labels(self, source: str) -> None:
        """Raise `TableError` if in some tag, over a tenth of the records lack its most frequent label."""
        names = []
        for name, counts in self._counts_by_column.items():
            totals = Counter[tuple[str, ...]]()
            maxima: dict[tuple[str, ...], int] = {}
            for key, count in counts.most_common():
                totals[key[:-1]] += count
                maxima.setdefault(key[:-1], count)
            if any(total - maxima[key] > max(total / 10, _MAX_CODE_COUNT) for key, total in totals.items()):
                names.append(name)
        if names:
            record_format = self._record_format
            pivot = f"{','.join([*record_format.tag_columns, *names])}={record_format.value_column}"
            by_advice = f" if it names machines, --by {quote_text(names[0])};" * (
                len(names) == 1 and not record_format.key_columns[0]
            )
            raise TableError(
                f"{source} is in long format, and {format_quoted_list(names)} varies within a tag. "
                f"If that is part of a sensor's name, pass --pivot {quote_text(pivot, 200)};{by_advice} "
                f"otherwise, --ignore {quote_text(','.join(names), 200)}."
            )
