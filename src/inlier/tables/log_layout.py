"""`LogLayout`, the saved rules that pivot or resample a log, and `Pivoter`, which applies them to blocks."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from inlier import _schema as s
from inlier._data.text import Vocabulary, format_number_label
from inlier._io.frames import build_raw_column
from inlier._io.number_parsing import extract_numbers, is_missing_token
from inlier._io.options import TableError, format_quoted_list, quote_text
from inlier._io.table import RawColumn, Table, normalize_column_names
from inlier._utils.typing import Array, FloatArray
from inlier.tables.columns import ColumnSchema
from inlier.tables.log_records import MICROSECONDS_PER_SECOND, RecordBlock, RecordFormat, take_records
from inlier.tables.log_resampling import Records, RunResampler, StepRules, Steps
from inlier.tables.log_samples import MAX_RUN_COUNT, RunKey, normalize_machine_name
from inlier.tables.schema import build_common_codecs

# In OPC DA, the two high bits of a quality byte are set for a good value.
_OPC_GOOD_CODES = frozenset(map(str, range(192, 256)))


def is_good_quality(quality: str, usual_quality: str) -> bool:
    """Return whether a normalized flag is empty, starts with "good", or is equivalent to the usual flag."""
    is_opc_good = quality in _OPC_GOOD_CODES and usual_quality != "" and usual_quality in _OPC_GOOD_CODES
    return quality in ("", usual_quality) or quality.startswith("good") or is_opc_good


@dataclass(frozen=True)
class StepTable(Table):
    """A table with one row for each time step, which must not be pivoted again."""

    layout: LogLayout | None = None


@dataclass(frozen=True)
class LogLayout:
    """How the rows of a log become time steps with one column for each tag.

    Attributes
    ----------
    record_format : where the input rows hold their records.
    rules : how the records are aligned.
    tags : the tags, in column order.
    is_text : (n_tags,), False for a numeric tag, in which text is a missing value.
    usual_quality : the most frequent quality flag in training, which counts as good.
    missing_codes : by tag, the codes that are removed before values are averaged or carried.
    """

    record_format: RecordFormat
    rules: StepRules
    tags: tuple[str, ...]
    is_text: Array
    usual_quality: str
    missing_codes: dict[str, list[str]]

    @cached_property
    def column_names(self) -> list[str]:
        """The name of each tag's column, which differs from the tag if a key column has that name."""
        record_format = self.record_format
        reserved = [record_format.time_column, *filter(None, record_format.key_columns)]
        return normalize_column_names([*reserved, *self.tags])[len(reserved) :]

    @cached_property
    def _tag_lookup(self) -> tuple[Vocabulary, dict[str | None, int]]:
        return Vocabulary(self.tags), {tag: index for index, tag in enumerate(self.tags)}

    def find_tag_index(self, tag: str | None) -> int:
        """Return the index of `tag`, or -1 if it is unknown. None is the label, which is last."""
        vocabulary, indices = self._tag_lookup
        return len(self.tags) - 1 if tag is None else indices.get(vocabulary.find_match(tag), -1)

    @cached_property
    def code_values(self) -> FloatArray:
        """The numeric `missing_codes`, of shape (n_tags, max_code_count), padded with NaN."""
        codes = [list(extract_numbers(self.missing_codes.get(tag, ()))) for tag in self.tags]
        width = max(map(len, codes))
        return np.array([row + [np.nan] * (width - len(row)) for row in codes]).reshape(len(codes), width)

    def with_label(self, name: str | None, normal: Sequence[str]) -> Self:
        """Return a layout that also reads the input column `name`. A step is normal if all its rows are."""
        if name is None:
            return self
        rules = replace(
            self.rules,
            max_ages=np.append(self.rules.max_ages, np.inf),
            is_averaged=np.append(self.rules.is_averaged, False),
            has_label=True,
        )
        return replace(
            self,
            record_format=replace(self.record_format, label_column=name, normal=tuple(normal)),
            rules=rules,
            tags=(*self.tags, name),
            is_text=np.append(self.is_text, True),
        )

    def with_missing_codes(self, codes_by_column: Mapping[str, Sequence[str]]) -> Self:
        pairs = zip(self.tags, self.column_names, strict=True)
        codes = {
            tag: [*self.missing_codes.get(tag, ()), *codes_by_column.get(name, ())] for tag, name in pairs
        }
        return replace(self, missing_codes={tag: list(dict.fromkeys(c)) for tag, c in codes.items() if c})

    def restrict_to_model(self, columns: ColumnSchema) -> Self:
        """Return the layout to save with a model of `columns`. A wide log then needs only their inputs."""
        record_format = self.record_format
        if record_format.value_column is not None:
            return self
        source_roles = record_format.columns.roles
        is_kept = np.isin(self.column_names, columns.input_names)
        roles = source_roles | {tag: columns.roles.get(tag, "ignored") for tag in self.tags}
        rules = self.rules
        return replace(
            self,
            record_format=replace(record_format, columns=replace(record_format.columns, roles=roles)),
            rules=replace(rules, max_ages=rules.max_ages[is_kept], is_averaged=rules.is_averaged[is_kept]),
            tags=tuple(tag for tag, is_tag_kept in zip(self.tags, is_kept, strict=True) if is_tag_kept),
            is_text=self.is_text[is_kept],
        )

    def needs_pivot(self, table: Table) -> bool:
        """Return False if `table` has time steps already, as does the wide form of a long log."""
        if isinstance(table, StepTable):
            return False
        if (value_column := self.record_format.value_column) is None:
            return True
        vocabulary = Vocabulary(table.columns)
        has_long_columns = all(map(vocabulary.find_match, [*self.record_format.tag_columns, value_column]))
        return has_long_columns or not any(map(vocabulary.find_match, self.column_names))

    def pivot_table(self, table: Table) -> Table:
        """Return all the time steps of an in-memory table."""
        if not self.needs_pivot(table):
            return table
        pivoter = Pivoter(self)
        steps = pivoter.push_table(table, is_final=True)
        if len(table):
            pivoter.check_known_tags(table.source)
        return steps

    def build_summary(self) -> dict[str, Any]:
        record_format = self.record_format
        rules = self.rules
        interval = rules.interval / MICROSECONDS_PER_SECOND
        max_ages = dict(zip(self.column_names, rules.max_ages / MICROSECONDS_PER_SECOND, strict=True))
        return {
            "tag_columns": list(record_format.tag_columns),
            "value_column": record_format.value_column,
            "quality_column": record_format.quality_column,
            "usual_quality": self.usual_quality,
            "tag_count": len(self.tags),
            "interval_seconds": None if rules.is_synchronous else interval,
            "max_age_seconds": {name: float(age) for name, age in max_ages.items() if age >= interval},
        }

    def check_consistency(self, columns: ColumnSchema) -> None:
        """Raise `ValueError` unless this loaded layout gives the inputs of a model of `columns`."""
        record_format = self.record_format
        source = record_format.columns
        named_columns = {*record_format.tag_columns, *filter(None, [record_format.value_column])}
        if (
            not source.find_by_role("time")
            or columns.select_by_role("time") != [record_format.time_column]
            or record_format.key_columns != (columns.find_by_role("subject"), columns.find_by_role("group"))
            or not named_columns <= set(source.input_names)
            or bool(record_format.tag_columns) != bool(record_format.value_column)
            or not set(columns.input_names) <= set(self.column_names)
            or self.rules.shift >= self.rules.interval
        ):
            raise ValueError(f"its layout does not give the columns {columns.input_names}")


class Pivoter:
    """Converts consecutive blocks of a log to time steps, with one resampler for each machine and run.

    Attributes
    ----------
    resamplers : each run's resampler, with the most recently used last.
    active_machines : the machines that have had a record that was not late. The caller may clear it.
    """

    def __init__(self, layout: LogLayout) -> None:
        self._layout = layout
        self._machine_names: dict[str, str] = {}
        self._reported_problems: set[str] = set()
        self._has_known_tags = False
        self._lacks_run_column = False
        self.resamplers: dict[RunKey, RunResampler] = {}
        self.active_machines: set[str | None] = set()

    def push_table(self, table: Table, *, is_final: bool = False) -> StepTable:
        """Add the rows of `table`, and return the complete steps. An invalid row changes no state."""
        block = self._layout.record_format.read_records(table)
        steps = self.push_block(block, table.source, is_final=is_final)
        while len(self.resamplers) > MAX_RUN_COUNT:
            del self.resamplers[next(iter(self.resamplers))]
        return replace(steps, notes=table.notes, units=table.units)

    def push_block(self, block: RecordBlock, source: str, *, is_final: bool = False) -> StepTable:
        """Add records, and return the complete steps in time order. With `is_final`, all steps are."""
        block = self._clean_records(block)
        keys = [self._unify_key(key) for key in block.run_keys]
        self._lacks_run_column = keys[0].run is None if keys else self._lacks_run_column
        key_ids = {key: index for index, key in enumerate(dict.fromkeys(keys))}
        run_ids = np.array([key_ids[key] for key in keys], np.intp)[block.run_indices]
        order = run_ids.argsort(kind="stable")
        run_rows = np.split(order, np.bincount(run_ids, minlength=len(key_ids)).cumsum())
        indices_by_key = {
            key: indices for key, indices in zip(key_ids, run_rows, strict=False) if len(indices)
        }
        if is_final:
            indices_by_key = dict.fromkeys(self.resamplers, order[:0]) | indices_by_key
        steps_by_key = {
            key: self._push_run(key, block.records.take(indices), is_final)
            for key, indices in indices_by_key.items()
        }
        return self._build_table(source, steps_by_key)

    def close_steps(self, source: str) -> StepTable:
        """Return the steps that are still open, at the end of the input."""
        no_records = Records.from_lists([[]] * len(Records._fields))
        indices = no_records.tag_indices
        return self.push_block(RecordBlock(no_records, indices, indices, [], [], []), source, is_final=True)

    def check_known_tags(self, source: str) -> None:
        if not self._has_known_tags:
            raise TableError(
                f"{source} has none of the model's tags: {format_quoted_list(self._layout.tags)}."
            )

    def _unify_key(self, key: RunKey) -> RunKey:
        """Give the machine the spelling of its first record."""
        if key.machine is None:
            return key
        return key._replace(
            machine=self._machine_names.setdefault(normalize_machine_name(key.machine), key.machine)
        )

    def _warn_once(self, problem: str, message: str) -> None:
        if problem not in self._reported_problems:
            self._reported_problems.add(problem)
            warnings.warn(message, stacklevel=2)

    def _clean_records(self, block: RecordBlock) -> RecordBlock:
        """Map the tags to the layout's, drop unknown ones, and make invalid values missing."""
        layout = self._layout
        indices = np.array(list(map(layout.find_tag_index, block.tags)), np.intp)[block.records.tag_indices]
        if (is_unknown := indices < 0).any():
            names = [str(block.tags[index]) for index in np.unique(block.records.tag_indices[is_unknown])]
            self._warn_once("tag", f"Tags that the model lacks are ignored: {format_quoted_list(names)}.")
            block = take_records(block, ~is_unknown)
            indices = indices[~is_unknown]
        records = block.records
        self._has_known_tags |= bool((indices < len(layout.tags) - layout.rules.has_label).any())
        are_good = np.array([is_good_quality(flag, layout.usual_quality) for flag in block.qualities], bool)
        if (is_invalid := ~are_good[block.quality_indices]).any():
            flags = [block.qualities[index] for index in np.unique(block.quality_indices[is_invalid])]
            self._warn_once(
                "quality",
                f"Values with the quality {format_quoted_list(flags)} are taken as missing. To keep them, "
                f"fit with --ignore {quote_text(str(layout.record_format.quality_column))}.",
            )
        is_invalid |= (records.values[:, None] == layout.code_values[indices]).any(axis=1)
        unparsed_indices = np.flatnonzero(np.isnan(records.values) & ~layout.is_text[indices] & ~is_invalid)
        if words := [
            t for t in dict.fromkeys(records.texts[unparsed_indices]) if not is_missing_token(t or "", True)
        ]:
            self._warn_once(
                "text", f"Text in a numeric tag is taken as missing: {format_quoted_list(words)}."
            )
        values = np.where(is_invalid, np.nan, records.values)
        texts = np.where(is_invalid, np.array(None), records.texts)
        return block._replace(records=Records.from_columns(*records[:3], indices, values, texts))

    def _push_run(self, key: RunKey, records: Records, is_final: bool) -> Steps:
        resampler = self.resamplers.pop(key, None) or RunResampler(self._layout.rules)
        self.resamplers[key] = resampler
        resampler.late_count = 0
        steps = resampler.push_records(records, is_final=is_final)
        if resampler.late_count < len(records.times):
            self.active_machines.add(key.machine)
        if resampler.late_count:
            self._warn_once(
                "late",
                "Some records repeat the time of their tag, or arrived after their time step was scored, so "
                "they change no verdict. A feed must be in time order; 'inlier predict' sorts a file.",
            )
        return steps

    def _build_table(self, source: str, steps_by_key: dict[RunKey, Steps]) -> StepTable:
        layout = self._layout
        record_format = layout.record_format
        no_values = np.empty((0, len(layout.tags)))
        no_steps = Steps(np.empty(0, np.int64), np.empty(0), np.empty(0, np.int64), no_values, no_values)
        steps = Steps._make(map(np.concatenate, zip(no_steps, *steps_by_key.values(), strict=True)))
        order = np.lexsort((steps.row_numbers, steps.times))
        columns = {
            record_format.time_column: self._build_time_column(steps.times[order], steps.utc_offsets[order])
        }
        step_counts = [len(run_steps.times) for run_steps in steps_by_key.values()]
        for index, name in enumerate(record_format.key_columns[: 1 if self._lacks_run_column else 2]):
            labels = np.array([key[index] or "" for key in steps_by_key], object).repeat(step_counts)[order]
            if name is not None:
                columns[name] = RawColumn(np.full(len(order), np.nan), labels)
        for index, (name, values) in enumerate(
            zip(layout.column_names, steps.values[order].T.copy(), strict=True)
        ):
            columns[name] = RawColumn(values)
            if layout.is_text[index]:
                cells = zip(steps.texts[order, index].tolist(), values.tolist(), strict=True)
                columns[name] = build_raw_column(
                    [format_number_label(v) if t is None else t for t, v in cells]
                )
        return StepTable(source, columns, steps.row_numbers[order], layout=layout)

    def _build_time_column(self, times: Array, utc_offsets: FloatArray) -> RawColumn:
        """Return the times as numbers in the input's unit, or as ISO 8601 text with its UTC offsets."""
        if not self._layout.record_format.has_dates:
            return RawColumn(times * (self._layout.record_format.units_per_second) / MICROSECONDS_PER_SECOND)
        local_times = times + np.nan_to_num(utc_offsets).astype(np.int64) * MICROSECONDS_PER_SECOND
        pairs = zip(local_times.view("datetime64[us]").tolist(), utc_offsets.tolist(), strict=True)
        texts = [f"{time}{_format_utc_offset(offset)}" for time, offset in pairs]
        return RawColumn(np.full(len(times), np.nan), np.array(texts, object))

    def export_states(self) -> dict[RunKey, dict[str, Any]]:
        """Return each run's pending records as JSON values."""
        return {key: self._export_state(resampler) for key, resampler in self.resamplers.items()}

    def _export_state(self, resampler: RunResampler) -> dict[str, Any]:
        pending = resampler.pending
        return {
            "tags": [self._layout.tags[index] for index in pending.tag_indices],
            **{name: getattr(pending, name).tolist() for name in _SAVED_RECORD_FIELDS},
            "closed_time": resampler.closed_time,
            "last_pause": resampler.last_pause,
        }

    def restore_state(self, key: RunKey, state: Mapping[str, Any]) -> None:
        """Resume a run from `export_states`, which may come from another layout with some of these tags."""
        columns = {**state, "tag_indices": list(map(self._layout.find_tag_index, state["tags"]))}
        records = Records.from_lists([columns[name] for name in Records._fields])
        resampler = self.resamplers[self._unify_key(key)] = RunResampler(self._layout.rules)
        resampler.pending = records.take(records.tag_indices >= 0)
        resampler.closed_time = state["closed_time"]
        resampler.last_pause = tuple(state["last_pause"])


_SAVED_RECORD_FIELDS = "times", "utc_offsets", "row_numbers", "values", "texts", "sums", "counts"


def _format_utc_offset(seconds: float) -> str:
    if math.isnan(seconds):
        return ""
    hours, minutes = divmod(abs(int(seconds)) // 60, 60)
    return f"{'-' if seconds < 0 else '+'}{hours:02}:{minutes:02}"


LAYOUT_CODEC = s.omittable(
    s.optional(
        s.isolated(
            s.record(
                LogLayout,
                record_format=s.record(
                    RecordFormat,
                    columns=build_common_codecs()["columns"],
                    tag_columns=s.tuple_of(s.text, "tag columns?"),
                    value_column=s.optional(s.text),
                    quality_column=s.optional(s.text),
                    has_dates=s.boolean,
                    units_per_second=s.number(above=0),
                ),
                rules=s.record(
                    StepRules,
                    interval=s.count(low=1),
                    shift=s.count(),
                    is_synchronous=s.boolean,
                    max_ages=s.floats("tags", low=0),
                    is_averaged=s.booleans("tags"),
                ),
                tags=s.tuple_of(s.text, "tags"),
                is_text=s.booleans("tags"),
                usual_quality=s.text,
                missing_codes=s.dict_of(s.text, s.list_of(s.text, "codes"), "tags with codes?"),
            )
        )
    )
)
