"""`ColumnSchema`: each training column's role, format, unit and missing-value codes."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from inlier._data.text import Vocabulary, casefold_text, format_number_label, normalize_label
from inlier._data.timestamps import Timestamps, infer_time_direction
from inlier._data.validation import MAX_ABS_VALUE
from inlier._io import quantities
from inlier._io.frames import as_table
from inlier._io.number_parsing import extract_numbers, is_failure_token, parse_missing_codes
from inlier._io.options import (
    ColumnOptions,
    ExpectedLayout,
    FileDialect,
    FileOptions,
    TableError,
    format_count,
    format_quoted_list,
    quote_text,
)
from inlier._io.table import (
    RawColumn,
    Table,
    add_missing_columns,
    compute_missing_mask,
    has_fractional_part,
    map_distinct_values,
    strip_comment_marker,
)
from inlier._io.timestamp_parsing import (
    detect_date_order,
    is_time_of_day,
    merge_date_and_time,
    read_epoch_days,
    read_time_column,
)
from inlier._io.units import convert_to_unit, detect_cell_unit
from inlier._io.vectors import (
    detect_vector_length,
    expand_vector_columns,
    find_vector_lengths,
    get_vector_name,
)
from inlier._utils.typing import Array, FloatArray
from inlier.tables.column_roles import (
    FEATURE_ROLES,
    TEXT_ROLE,
    assign_roles,
    infer_name_hints,
    resolve_explicit_roles,
)
from inlier.tables.counters import is_serial_number_column

FeatureValues = dict[str, Array]
"""Feature columns by name: numbers with NaN for a missing value, or categories with None."""

_BLANK_CATEGORY = "(empty)"
_CELL_HINT = "Correct the cell, or empty it."
_INFINITY_CODES = {"Infinity": np.inf, "-Infinity": -np.inf}
_SMALL_BATCH_SIZE = 256
_TIME_OF_DAY_FORMAT = "h:m"
_TIME_SAMPLE_SIZE = 5000

# The values of an 8, 16 or 32-bit register after a sensor failure, also in tenths or hundredths.
_INTEGER_LIMITS = {-127, -128, -(2**31), 2**31 - 1, 2**32 - 1} | {
    limit / unit for limit in (-(2**15), 1 - 2**15, 2**15 - 1, 2**16 - 1) for unit in (1, 10, 100)
}
_NINES = r"-?9\.?9\.?9+0*|-?999+\.\d+"  # such as 9999, -99.9 and the -999.25 of well logs
_SENTINEL_PATTERN = re.compile(rf"(?!9\.|99\.)({_NINES}|-9+(\.9+)?|-[1-9]00+|-1|-777+|-888+|7777+|8888+)")
_MIN_CODE_REPEATS = 3
_MIN_OTHER_VALUES = 2


def detect_missing_codes(numbers: FloatArray) -> list[str]:
    """Return the extreme values, such as -999, that match a sentinel pattern, recur and are isolated."""
    extremes = np.fmin.reduce(numbers), np.fmax.reduce(numbers)
    candidates = [
        value
        for value in extremes
        if _is_sentinel_value(value) and np.sum(numbers == value) >= _MIN_CODE_REPEATS
    ]
    if not candidates:
        return []
    remaining = numbers[~np.isnan(numbers) & ~np.isin(numbers, candidates)]
    if len(np.unique(remaining)) < _MIN_OTHER_VALUES:
        return []
    inner_codes = detect_missing_codes(remaining)  # a column may have both -999 and -9999
    remaining = remaining[~np.isin(remaining, [float(code) for code in inner_codes])]
    codes = [
        format_number_label(code)
        for code in candidates
        if _is_isolated(code, remaining.min(), remaining.max())
    ]
    return codes and codes + inner_codes


def _is_sentinel_value(value: float) -> bool:
    """Return whether `value` matches a sentinel pattern. 0 and 99 never do: both are common measurements."""
    if value in _INTEGER_LIMITS or abs(value) >= 1e30:
        return True
    return _SENTINEL_PATTERN.fullmatch(format_number_label(value)) is not None


def _is_isolated(code: float, low: float, high: float) -> bool:
    """Return whether `code` is far outside [`low`, `high`], the range of the other values."""
    has_opposite_sign = format_number_label(code).startswith("-999") and low >= 0
    # A run of nines is stronger evidence of a sentinel, so it needs a smaller gap.
    min_gap_ratio = 1 if re.fullmatch(_NINES, format_number_label(code)) else 2
    return bool(has_opposite_sign or max(low - code, code - high) > min_gap_ratio * (high - low))


def prepare_training_table(data: Any, options: ColumnOptions) -> Table:
    """Convert `data` to a table, and expand each column of vectors that `options` gives no other role."""
    table = as_table(data)
    lengths = {
        name: length
        for name, cells in table.columns.items()
        if (length := detect_vector_length(cells, allow_categories=True))
    }
    explicit_roles = resolve_explicit_roles(table, options) if lengths else {}
    return expand_vector_columns(
        table, {name: length for name, length in lengths.items() if explicit_roles.get(name, "use") == "use"}
    )


@dataclass(frozen=True)
class ColumnSchema:
    """The columns of the training table.

    Parameters
    ----------
    roles : each column's role, in the table's order.
    has_header : False if the table's columns had no names.
    formats : each column's format, where a new table may be ambiguous: a decimal mark, one of
        `timestamp_parsing.DATE_ORDERS` or one of `quantities.CLOCK_UNITS`. Times of day that combine with
        the nearest date column have "h:m".
    missing_codes : the missing-value codes, by column.
    text_encoding : the text encoding, if the table was not pure ASCII.
    units : the unit of each numeric column whose cells or header block state one.
    dialect : how the table was read.
    """

    roles: dict[str, str]
    has_header: bool
    formats: dict[str, str] = field(default_factory=dict)
    missing_codes: dict[str, list[str]] = field(default_factory=dict)
    text_encoding: str | None = None
    units: dict[str, str] = field(default_factory=dict)
    dialect: FileDialect = field(default_factory=FileDialect)

    @classmethod
    def from_table(cls, table: Table, options: ColumnOptions) -> Self:
        """Infer the roles, formats, units and missing-value codes of a training table's columns."""
        declared_codes = _filter_codes(options.missing)
        explicit_roles = resolve_explicit_roles(table, options)
        feature_candidates = [
            name for name in table.columns if explicit_roles.get(name, "use") in ("use", "category")
        ]
        table = _mask_missing_codes(
            table, dict.fromkeys(feature_candidates if declared_codes else (), declared_codes)
        )
        detects_codes = len(declared_codes) == len(options.missing)
        numeric_candidates = [name for name in feature_candidates if explicit_roles.get(name) != "category"]
        infinity_codes = _detect_infinity_codes(table, numeric_candidates if detects_codes else ())
        table = _convert_quantities(_mask_missing_codes(table, infinity_codes), numeric_candidates)
        roles = assign_roles(table, options)
        units = {name: unit for name, unit in table.units.items() if roles.get(name) in ("number", "counter")}
        formats = {
            name: detected for name, role in roles.items() if (detected := _detect_format(table, name, role))
        }
        columns = cls(roles, table.has_header, formats, {}, table.encoding, units, table.dialect)
        time_of_day_columns = [
            name
            for name in columns.select_by_role("time", "date")
            if columns._combines_with_dates(table, name)
        ]
        columns = replace(columns, formats=formats | dict.fromkeys(time_of_day_columns, _TIME_OF_DAY_FORMAT))
        for name in columns.select_by_role("time"):
            columns = replace(columns, roles=roles | dict.fromkeys(columns.get_time_columns(name), "time"))
        if detects_codes:
            codes = {
                name: detect_missing_codes(table.parse_numbers(name)) + infinity_codes.get(name, [])
                for name in columns.select_by_role("number")
            }
            columns = replace(
                columns, missing_codes={name: detected for name, detected in codes.items() if detected}
            )
        return columns.with_missing_codes(declared_codes)

    def with_missing_codes(self, codes: Sequence[str]) -> Self:
        """Return a copy with `codes` as missing codes of every feature. "none" drops the earlier ones."""
        added = _filter_codes(codes)
        existing = self.missing_codes if len(added) == len(codes) else {}
        merged = {name: list(dict.fromkeys([*existing.get(name, ()), *added])) for name in self.input_names}
        return replace(self, missing_codes={name: codes for name, codes in merged.items() if codes})

    def build_notes(self, table: Table) -> list[str]:
        """Return warnings about missing-value codes and probable serial numbers in the training table."""
        notes = []
        for name, codes in self.missing_codes.items():
            cells = table.columns[name]
            for code in codes:
                if row_count := int(np.isin(cells.numeric_values, parse_missing_codes([code])).sum()):
                    notes.append(
                        f"Column {quote_text(name)}: {code} is taken as missing, "
                        f"in {format_count(row_count, 'row')}."
                        + " If it is a real value, pass --missing none."
                        * bool(extract_numbers([code]))
                    )
        for name in self.select_by_role("number"):
            if failure_counts := _count_failure_tokens(table.columns[name]):
                notes.append(
                    f"Column {quote_text(name)}: {format_quoted_list(failure_counts, 4)} is taken as "
                    f"missing, in {format_count(sum(failure_counts.values()), 'row')}."
                )
            numbers = table.columns[name].numeric_values
            if not has_fractional_part(numbers[:100]).any() and is_serial_number_column(numbers):
                notes.append(
                    f"Column {quote_text(name)} holds long integers that never repeat. If they are serial "
                    f"numbers, pass --ignore {quote_text(name)}, or every later row will be anomalous."
                )
        return notes

    def resolve_file_options(self, options: FileOptions | None = None) -> FileOptions:
        """Return `options` with the training table's text encoding and layout as the defaults."""
        column_names = self.dialect.column_names or tuple(self.roles)
        layout = ExpectedLayout(
            replace(self.dialect, column_names=column_names),
            self.has_header,
            tuple(self.select_by_role("number")),
            tuple(self.select_by_role("time", "date")),
        )
        return replace(options or FileOptions(), usual_encoding=self.text_encoding, usual_layout=layout)

    def select_by_role(self, *roles: str) -> list[str]:
        """Return the names of the columns that have one of `roles`."""
        return [name for name, role in self.roles.items() if role in roles]

    def find_by_role(self, role: str) -> str | None:
        """Return the name of the first column that has `role`, or None."""
        return next(iter(self.select_by_role(role)), None)

    @property
    def input_names(self) -> list[str]:
        """The names of the columns that the features are read from."""
        return self.select_by_role(*FEATURE_ROLES)

    @property
    def feature_names(self) -> list[str]:
        """The keys of `read_features`: `input_names`, with a pair column bp split into bp[1] and bp[2]."""
        return [feature for name in self.input_names for feature in self._get_feature_names(name)]

    def _get_feature_names(self, name: str) -> list[str]:
        return [f"{name}[1]", f"{name}[2]"] if self.roles[name] == "pair" else [name]

    def align_table(self, table: Table) -> Table:
        """Rename the table's columns to the training names. A missing required column is an error."""
        table = self._expand_vectors(table)
        if not (table.has_header and self.has_header):
            return self._align_by_position(table)
        if table.is_sparse:
            extra = [name for name in table.columns if name not in self.roles and name != "label"]
            note = f"{table.source} has unseen features, which are ignored: {format_quoted_list(extra)}."
            table = replace(
                add_missing_columns(table, self.input_names), notes=[*table.notes, *[note] * bool(extra)]
            )
        required = [
            name for name in self.select_by_role(*FEATURE_ROLES, "subject") if self.roles[name] != "blank"
        ]
        if table.columns.keys() <= self.roles.keys() and all(name in table.columns for name in required):
            return table
        # A commented header may have kept its marker in either table, as it does in pandas.
        first_name = next(iter(self.roles))
        table = _rename_columns(
            table,
            {
                name: first_name
                for name in table.columns
                if first_name not in table.columns
                and strip_comment_marker(name) == strip_comment_marker(first_name)
            },
        )
        table_vocabulary = Vocabulary(table.columns)
        training_vocabulary = Vocabulary(self.roles)
        matches = {name: table_vocabulary.find_match(name) for name in self.roles}
        # If training had both "x" and "X", neither may match the other.
        matched = {
            name: match
            for name, match in matches.items()
            if match and training_vocabulary.find_match(match) == name
        }
        if missing_names := [name for name in required if name not in matched]:
            unmatched = replace(
                table,
                columns={n: c for n, c in table.columns.items() if not training_vocabulary.find_match(n)},
            )
            suggestion = (
                unmatched.format_column_suggestion(missing_names[0]).replace("Its", "Its other")
                if unmatched.columns
                else ""
            )
            problem = (
                f"lacks {format_count(len(missing_names), 'column')} that the model needs: "
                f"{format_quoted_list(missing_names)}."
            )
            raise TableError(f"{table.source} {problem} {suggestion}".strip())
        return _rename_columns(table, {match: name for name, match in matched.items()})

    def _expand_vectors(self, table: Table) -> Table:
        """Expand the columns that hold, in one cell, a vector whose elements are training columns."""
        lengths = find_vector_lengths(self.roles)
        if not lengths or table.positional_names:
            return table
        vocabulary = Vocabulary(lengths)
        matches = {name: vocabulary.find_match(name) for name in table.columns if not name.endswith("]")}
        if not (table.has_header and self.has_header):
            vector_names = [
                name
                for name, cells in table.columns.items()
                if detect_vector_length(cells, allow_categories=False)
            ]
            training_names = list(dict.fromkeys(map(get_vector_name, self.roles)))
            matches = dict(
                zip(table.columns, training_names, strict=True)
                if len(table.columns) == len(training_names)
                else zip(vector_names, lengths, strict=False)
            )
        return expand_vector_columns(
            table,
            {
                name: lengths[match]
                for name, match in matches.items()
                if match is not None and match in lengths
            },
        )

    def _align_by_position(self, table: Table) -> Table:
        """Name the columns by position, using the first layout with the table's column count."""
        layouts = [
            list(self.roles),
            [name for name, role in self.roles.items() if role not in ("label", "label-like")],
            self.select_by_role(*FEATURE_ROLES, "subject"),
            [name for name in self.select_by_role(*FEATURE_ROLES, "subject") if self.roles[name] != "blank"],
        ]
        names = next((names for names in layouts if len(names) == len(table.columns)), None)
        if names is None:
            headerless_source = f"{table.source} has" if self.has_header else "The model's training table had"
            raise TableError(
                f"{headerless_source} no header, so columns go by position, but {table.source} has "
                f"{len(table.columns)} where the model needs {len(layouts[0])}. Give both the same columns."
            )
        columns = dict(zip(names, table.columns.values(), strict=True))
        notes = [*table.notes, f"The columns of {table.source} are matched by position."]
        return replace(
            table, columns=columns, notes=notes if table.row_numbers[:1].tolist() == [1] else table.notes
        )

    def read_features(self, table: Table, *, is_training: bool = False) -> FeatureValues:
        """Parse the feature columns of an aligned table.

        An infinite value that is no missing-value code is clipped to `MAX_ABS_VALUE`, so that its row is
        flagged. With `is_training` it is missing, so that it is not learned as normal.
        """
        table = _mask_missing_codes(table, self.missing_codes)
        if is_training:
            table = _mask_missing_codes(table, _detect_infinity_codes(table, self.select_by_role("number")))
        numeric_columns = self._get_numeric_columns(table)
        values = dict[str, Array]()
        for name in self.input_names:
            if name in numeric_columns:
                values[name] = numeric_columns[name]
            else:
                values.update(zip(self._get_feature_names(name), self._read_column(table, name), strict=True))
        if blank_columns := self.select_by_role("blank"):
            # Empty is a blank column's normal category, but it must not make an empty row count as complete.
            missing_masks = [
                compute_missing_mask(column) for name, column in values.items() if name not in blank_columns
            ]
            has_values = 2 * np.sum(missing_masks, axis=0) <= len(missing_masks)
            values |= {
                name: np.where(compute_missing_mask(values[name]) & has_values, _BLANK_CATEGORY, values[name])
                for name in blank_columns
            }
        return values

    def read_timestamps(self, table: Table, name: str | None = None) -> Array:
        """Return the values of `read_zoned_timestamps`, without the time zone."""
        return self.read_zoned_timestamps(table, name).values

    def read_zoned_timestamps(self, table: Table, name: str | None = None) -> Timestamps:
        """Parse the time column of an aligned table, or the date column `name`, with its time zone."""
        names = self.get_time_columns(name or self.select_by_role("time")[0])
        for missing_name in (column_name for column_name in names if column_name not in table.columns):
            raise TableError(
                f"{table.source} lacks the column {quote_text(missing_name)}, which gives the times."
            )
        table = merge_date_and_time(table, names[1], names[0]) if len(names) == 2 else table
        subject = self.find_by_role("subject")
        machines = map_distinct_values(table.normalize_texts(subject), normalize_label) if subject else None
        return read_time_column(table, names[-1], self.formats.get(names[0]), machines)

    def get_time_columns(self, name: str) -> list[str]:
        """Return [date column, time-of-day column] if `name` is in such a pair, and else [`name`]."""
        clocks = [
            column_name
            for column_name in self.select_by_role("time", "date")
            if self.formats.get(column_name) == _TIME_OF_DAY_FORMAT
        ]
        pairs = ([*self._find_nearest_date_column(clock), clock] for clock in clocks)
        return next((pair for pair in pairs if name in pair), [name])

    def _find_nearest_date_column(self, clock: str) -> list[str]:
        """Return the date column nearest to `clock`, in a list of at most one. Ties go to the left."""
        names = list(self.roles)
        others = [name for name in self.select_by_role("time", "date") if name != clock]
        return sorted(others, key=lambda name: abs(names.index(name) - names.index(clock)))[:1]

    def _combines_with_dates(self, table: Table, clock: str) -> bool:
        """Return whether `clock` holds times of day, and the nearest date column changes at midnight."""
        sample = table[:_TIME_SAMPLE_SIZE]
        for date_column in self._find_nearest_date_column(clock):
            if is_time_of_day(sample.columns[clock][:1].to_texts()[0]):
                with suppress(TableError):
                    read_time_column(
                        merge_date_and_time(sample, clock, date_column), clock, self.formats.get(date_column)
                    )
                    clock_times = read_time_column(sample, clock).values
                    days = sample.columns[date_column].to_texts()
                    date_changes = (days[1:] != days[:-1])[
                        np.diff(clock_times.astype("datetime64[D]")).astype(bool)
                    ]
                    return not infer_time_direction(clock_times) or 2 * date_changes.sum() >= len(
                        date_changes
                    )
        return False

    def _get_numeric_columns(self, table: Table) -> FeatureValues:
        """Return the already numeric columns of a small batch, validated in one call for low latency."""
        if len(table) > _SMALL_BATCH_SIZE:
            return {}
        cells = (
            (name, table.columns[name])
            for name in self.select_by_role("number")
            if name not in self.missing_codes and name not in table.units
        )
        numeric_columns = {
            name: column.numeric_values
            for name, column in cells
            if column.raw_texts is None and column.ambiguous_mask is None
        }
        return {} if (np.abs(list(numeric_columns.values())) > MAX_ABS_VALUE).any() else numeric_columns

    def _read_column(self, table: Table, name: str) -> Sequence[Array]:
        """Parse the column `name` into its features, each of shape (n_samples,)."""
        if self.roles[name] == TEXT_ROLE:  # a message may be "None" or "NA", so only an empty cell is missing
            texts = table.normalize_texts(name)
            return [np.where(texts == "", np.array(None), texts)]
        column_format = self.formats.get(name)
        match self.roles[name]:
            case "category":
                return [table.parse_categories(name)]
            case "blank":
                return [add_missing_columns(table, [name]).parse_categories(name)]
            case "days":
                return [read_epoch_days(table, name, column_format)]
            case "duration":
                return [quantities.read_duration_column(table, name, column_format)]
            case "pair":
                return quantities.read_pair_column(table, name)
        cells = table.columns[name]
        if (is_infinite := np.isinf(cells.numeric_values)).any():
            if cells.raw_texts is not None:  # a number that overflows is not Infinity, and is rejected below
                is_infinite &= ["inf" in str(text).lower() or not text for text in cells.raw_texts]
            clipped = np.where(
                is_infinite, np.copysign(MAX_ABS_VALUE, cells.numeric_values), cells.numeric_values
            )
            table = _replace_columns(table, {name: replace(cells, numeric_values=clipped)})
        if cells.raw_texts is not None or name in table.units:
            converted = convert_to_unit(table, name, self.units.get(name), _CELL_HINT, column_format)
            table = table if converted is cells else _replace_columns(table, {name: converted})
        numbers = table.parse_numbers(name, _CELL_HINT, default_decimal_mark=column_format)
        if name in self.missing_codes:  # a code with thousands separators matches only after parsing
            numbers = np.where(np.isin(numbers, extract_numbers(self.missing_codes[name])), np.nan, numbers)
        if (is_too_large := np.abs(numbers) > MAX_ABS_VALUE).any():
            index = int(is_too_large.argmax())
            problem = f"{numbers[index]:g} is past the limit of {MAX_ABS_VALUE:g}. Correct or empty the cell."
            raise table.build_cell_error(index, name, problem)
        return [numbers]


def _filter_codes(texts: Sequence[str]) -> list[str]:
    return [text for text in texts if casefold_text(text) != "none"]


def _mask_missing_codes(table: Table, codes: Mapping[str, Collection[str]]) -> Table:
    masked = {
        name: cells.mask_missing_codes(codes[name]) for name, cells in table.columns.items() if name in codes
    }
    return _replace_columns(table, masked)


def _replace_columns(table: Table, columns: Mapping[str, RawColumn]) -> Table:
    return replace(table, columns={**table.columns, **columns}) if columns else table


def _rename_columns(table: Table, new_names: Mapping[str, str]) -> Table:
    return replace(
        table,
        columns={new_names.get(name, name): cells for name, cells in table.columns.items()},
        units={new_names.get(name, name): unit for name, unit in table.units.items()},
    )


def _detect_infinity_codes(table: Table, names: Iterable[str]) -> dict[str, list[str]]:
    """Return the infinite values in each of the columns `names` that has one."""
    columns = ((name, table.columns[name].numeric_values) for name in names)
    return {
        name: [code for code, value in _INFINITY_CODES.items() if value in numbers]
        for name, numbers in columns
        if np.isinf(numbers).any()
    }


def _count_failure_tokens(cells: RawColumn) -> dict[str, int]:
    if cells.raw_texts is None:
        return {}
    counts = Counter(cells.raw_texts[np.isnan(cells.numeric_values)].tolist())
    return {text: count for text, count in counts.items() if text and is_failure_token(text)}


def _convert_quantities(table: Table, names: Iterable[str]) -> Table:
    """Convert those of the columns `names` whose cells have units to numbers, and add to `Table.units`."""
    units = {
        name: unit
        for name in names
        if name not in table.categorical_columns
        and (unit := detect_cell_unit(table.columns[name])) is not None
        and "id" not in infer_name_hints(name)
    }
    hint = "Correct or empty the cell, or pass --ignore {}."
    columns = {
        name: convert_to_unit(table, name, unit, hint.format(quote_text(name)))
        for name, unit in units.items()
    }
    return replace(_replace_columns(table, columns), units={**table.units, **units})


def _detect_format(table: Table, name: str, role: str) -> str | None:
    """Return the column's entry in `ColumnSchema.formats`, or None if it has none."""
    if role == "duration":
        return quantities.detect_clock_unit(table, name)
    if role in ("days", "time"):
        return detect_date_order(table, name)
    if role == "date" and not re.match(r"\d{4}", table.columns[name][:1].to_texts()[0]):
        with suppress(TableError):  # an excluded column need not be parseable
            return detect_date_order(table, name)
    if role != "number":
        return None
    cells = table.columns[name]
    if cells.infer_decimal_mark() == ",":
        return ","
    # Integers do not show whether a later "1.500" has a decimal point or a thousands separator.
    return "." if cells.unparsed_counts or has_fractional_part(cells.numeric_values).any() else None
