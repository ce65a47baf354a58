"""Pivots or resamples a whole log in bounded memory, and fits the rules for that to a training log.

Exports are often sorted by tag, so DuckDB sorts the records by time, and spills them to disk if necessary.
"""

import itertools
import tempfile
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from duckdb import DuckDBPyConnection, IOException, OutOfMemoryException

from inlier._data.text import Vocabulary, casefold_text
from inlier._io.options import ColumnOptions, TableError, check_column_limit, format_quoted_list, quote_text
from inlier._io.reading import collect_blocks
from inlier._io.records import open_private_database, quote_sql_literal
from inlier._io.table import Table, map_distinct_values
from inlier._io.timestamp_parsing import DATE_ORDERS, detect_date_order
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.monitoring.options import parse_duration
from inlier.tables.column_roles import is_angle_column
from inlier.tables.columns import ColumnSchema, detect_missing_codes
from inlier.tables.log_detection import LayoutDetector, find_named_columns
from inlier.tables.log_events import drop_event_rows
from inlier.tables.log_layout import LogLayout, Pivoter, StepTable, is_good_quality
from inlier.tables.log_records import (
    MICROSECONDS_PER_SECOND,
    RecordBlock,
    RecordFormat,
    drop_repeated_headers,
)
from inlier.tables.log_resampling import Records, StepRules
from inlier.tables.log_samples import RunKey, normalize_machine_name
from inlier.tables.model import LabelOptions, TableModel
from inlier.tables.samples import check_no_label_columns

_MEMORY_LIMIT = "256MB"
_THREAD_COUNT = 2  # each thread needs its share of the memory limit
_BLOCK_RECORD_COUNT = 250_000
_SAMPLE_RECORD_COUNT = 500_000
_MAX_TAG_SAMPLE_SIZE = 5000
# A log is synchronous if each tag has a record at this fraction of its times.
_MIN_SYNCHRONOUS_FRACTION = 0.8
_MAX_CONFLICT_FRACTION = 0.05
_MAX_PERIODIC_SPREAD = 1.5  # the 90th percentile of a periodic tag's gaps, over their 10th
_MIN_GAP_COUNT = 10
_MAX_STATUS_VALUE_COUNT = 4
_PHASE_BIN_COUNT = 20
_ROUND_SECONDS = np.array(
    [*np.outer([1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1], [1, 2, 5]).ravel()]
    + [unit * count for unit in (1, 60) for count in (1, 2, 5, 10, 15, 20, 30)]
    + [3600 * count for count in (1, 2, 3, 4, 6, 12, 24, 168)]
)


class _TagStatistics(NamedTuple):
    """Durations are in microseconds. The arrays are a sample of the tag's records, in time order."""

    record_count: int
    step_count: int  # the distinct times of the runs that have the tag
    is_text: bool
    longest_gap: float  # including that to the end of a run
    conflict_count: int  # records with the time of their predecessor and another value
    repeat_count: int  # records with the value of their predecessor
    extremes: list[float]
    times: Array
    gaps: FloatArray
    changes: FloatArray
    values: FloatArray

    @property
    def is_logged_on_change(self) -> bool:
        """Whether gaps replace repeats: the value often moves both ways by its resolution, never by 0."""
        changes = self.changes[self.changes != 0]
        if self.repeat_count or not len(changes) or self.longest_gap <= _MAX_PERIODIC_SPREAD * self.period:
            return False
        smallest = changes[np.abs(changes) < 1.001 * np.abs(changes).min()]
        return bool(len(smallest) >= _MIN_GAP_COUNT and smallest.min() < 0 < smallest.max())

    @property
    def period(self) -> float:
        return float(np.median(self.gaps)) if len(self.gaps) else 0.0

    @property
    def is_periodic(self) -> bool:
        if len(self.gaps) < _MIN_GAP_COUNT or self.is_logged_on_change:
            return False
        low, high = np.quantile(self.gaps, [0.1, 0.9])
        return bool(high <= _MAX_PERIODIC_SPREAD * low)

    @property
    def is_continuous(self) -> bool:
        return not self.is_text and len(np.unique(self.values)) > _MAX_STATUS_VALUE_COUNT


class _RecordSpool:
    """A temporary DuckDB table of records, whose texts are replaced by indices into vocabularies."""

    def __init__(self, connection: DuckDBPyConnection, record_format: RecordFormat) -> None:
        self._connection = connection
        self._record_format = record_format
        self._tags: dict[str | None, int] = {None: 0}
        self._run_ids: dict[RunKey, int] = {}
        self._run_keys: list[RunKey] = []
        self._qualities: dict[str, int] = {}
        self._texts: dict[str | None, int] = {None: 0}
        self._record_count = 0
        self.source = ""
        self.units: Mapping[str, str] = {}
        self.notes: list[str] = []
        connection.execute(
            """CREATE TABLE records (time BIGINT, utc_offset DOUBLE, row_number BIGINT, tag INTEGER,
            value DOUBLE, text INTEGER, run INTEGER, quality INTEGER)"""
        )

    def add_table(self, table: Table) -> None:
        self.source = table.source
        self.notes += table.notes
        self.units = table.units
        block = self._record_format.read_records(table)
        records = block.records
        if not len(records.times):
            return
        # Tags are numbered in the order of their first records.
        distinct_indices, first_rows = np.unique(records.tag_indices, return_index=True)
        _encode_keys(self._tags, [block.tags[index] for index in distinct_indices[first_rows.argsort()]])
        run_ids = np.array(list(map(self._encode_run, block.run_keys)))
        text_ids = np.zeros(len(records.times), np.intp)
        indices = np.flatnonzero(np.not_equal(records.texts, np.array(None)))
        text_ids[indices] = map_distinct_values(
            records.texts[indices], lambda text: self._texts.setdefault(text, len(self._texts)), np.intp
        )
        columns = [
            *records[:3],
            np.array([self._tags.get(tag, 0) for tag in block.tags])[records.tag_indices],
            records.values,
            text_ids,
            run_ids[block.run_indices],
            _encode_keys(self._qualities, block.qualities)[block.quality_indices],
        ]
        self._connection.register("block", {f"c{index}": column for index, column in enumerate(columns)})
        self._connection.execute("INSERT INTO records FROM block")
        self._connection.unregister("block")
        self._record_count += len(records.times)

    def _encode_run(self, key: RunKey) -> int:
        normalized_key = key._replace(machine=key.machine and normalize_machine_name(key.machine))
        if normalized_key not in self._run_ids:
            self._run_ids[normalized_key] = len(self._run_keys)
            self._run_keys.append(key)
        return self._run_ids[normalized_key]

    @property
    def tags(self) -> list[str]:
        return [tag for tag in self._tags if tag is not None]

    def delete_tags(self, tags: Iterable[str]) -> None:
        for tag in tags:
            deleted = self._connection.execute("DELETE FROM records WHERE tag = ?", [self._tags[tag]])
            self._record_count -= deleted.fetchall()[0][0]

    def find_usual_quality(self) -> str:
        query = "SELECT quality FROM records WHERE tag > 0 GROUP BY ALL ORDER BY count(*) DESC, quality"
        flags = [list(self._qualities)[index] for (index,) in self._connection.execute(query).fetchall()]
        return next((flag for flag in flags if not flag.startswith(("bad", "uncertain"))), "")

    def compute_statistics(self, usual_quality: str) -> dict[str, _TagStatistics]:
        """Return the statistics of each tag that has records."""
        good_ids = [index for flag, index in self._qualities.items() if is_good_quality(flag, usual_quality)]
        sample_size = min(_MAX_TAG_SAMPLE_SIZE, _SAMPLE_RECORD_COUNT // len(self._tags))
        self._connection.execute(
            """CREATE TABLE totals AS
            WITH runs AS (SELECT run, count(*) AS step_count, max(time) AS end_time
                FROM (SELECT DISTINCT run, time FROM records WHERE tag > 0) GROUP BY run),
            series AS (SELECT run, tag, count(*) AS record_count, max(time) AS last_time
                FROM records WHERE tag > 0 GROUP BY run, tag)
            SELECT tag, sum(record_count)::BIGINT AS record_count, sum(step_count)::BIGINT AS step_count,
                max(end_time - last_time) AS last_gap
            FROM series JOIN runs USING (run) GROUP BY tag"""
        )
        rows = self._connection.execute(
            """WITH good AS (SELECT run, tag, time, row_number, text,
                    CASE WHEN quality IN $good_ids AND isfinite(value) THEN value END AS value
                FROM records WHERE tag > 0),
            differences AS (SELECT *,
                    time - lag(time) OVER series AS gap, value - lag(value) OVER series AS change
                FROM good WINDOW series AS (PARTITION BY run, tag ORDER BY time, row_number))
            SELECT tag, any_value(record_count), any_value(step_count), count_if(text > 0) > count(value),
                greatest(max(gap), any_value(last_gap)), count(*) FILTER (gap = 0 AND change <> 0),
                count(*) FILTER (gap > 0 AND change = 0), list_concat(min(value, 3), max(value, 3)),
                list([time, gap, change, value]::DOUBLE[])
                    FILTER (hash(time) % greatest(record_count // $sample_size, 1)::UBIGINT = 0)
            FROM differences JOIN totals USING (tag) GROUP BY tag ORDER BY tag""",
            {"good_ids": good_ids, "sample_size": sample_size},
        ).fetchall()
        names = list(self._tags)
        statistics = {}
        for tag, *totals, extremes, sample_rows in rows:
            sample = np.array(sample_rows or [], np.float64).reshape(-1, 4)
            times, gaps, changes, values = sample[sample[:, 0].argsort(kind="stable")].T
            arrays = (
                times.astype(np.int64),
                gaps[gaps > 0],
                changes[~np.isnan(changes)],
                values[~np.isnan(values)],
            )
            statistics[str(names[tag])] = _TagStatistics._make([*totals, extremes or [], *arrays])
        return statistics

    def iterate_steps(self, layout: LogLayout) -> Iterator[StepTable]:
        """Yield the time steps in blocks, of which there is at least one."""
        connection = self._connection
        connection.execute("CREATE TABLE sorted AS FROM records ORDER BY time, row_number, tag")
        vocabularies = list(self._tags), self._run_keys, list(self._qualities)
        texts = np.array(list(self._texts), object)
        pivoter = Pivoter(layout)
        for start in range(0, self._record_count, _BLOCK_RECORD_COUNT):
            query = f"FROM sorted WHERE rowid >= {start} AND rowid < {start + _BLOCK_RECORD_COUNT}"
            *columns, text_ids, run_ids, quality_ids = (
                np.ma.filled(column, np.nan) if column.dtype.kind == "f" else np.asarray(column)
                for column in connection.execute(query).fetchnumpy().values()
            )
            records = Records.from_columns(*columns, texts[text_ids])
            is_final = start + _BLOCK_RECORD_COUNT >= self._record_count
            block = RecordBlock(records, run_ids, quality_ids, *vocabularies)
            steps = pivoter.push_block(block, self.source, is_final=is_final)
            if is_final:
                pivoter.check_known_tags(self.source)
            yield replace(steps, notes=() if start else self.notes, units=self.units)
        if not self._record_count:
            yield pivoter.close_steps(self.source)


def _encode_keys(vocabulary: dict[Any, int], keys: Sequence[Any]) -> IndexArray:
    return np.array([vocabulary.setdefault(key, len(vocabulary)) for key in keys], np.intp)


@contextmanager
def _open_spool(record_format: RecordFormat) -> Iterator[_RecordSpool]:
    with tempfile.TemporaryDirectory(prefix="inlier-") as directory, open_private_database() as connection:
        connection.execute(
            f"""SET temp_directory = {quote_sql_literal(str(Path(directory, "spill")))};
            SET memory_limit = '{_MEMORY_LIMIT}'; SET threads = {_THREAD_COUNT}"""
        )
        try:
            yield _RecordSpool(connection, record_format)
        except (IOException, OutOfMemoryException) as error:
            cause = str(error).splitlines()[0]
            raise TableError(
                f"The records cannot be sorted in {Path(directory).parent} ({cause}). "
                "Free some space there, or set TMPDIR."
            ) from None


def _peek_blocks(blocks: Iterable[Table], count: int) -> tuple[list[Table], Iterator[Table]]:
    """Return up to `count` first blocks, and an iterator over all, which retains none that it has yielded."""
    remaining = iter(blocks)
    queue = deque(itertools.islice(remaining, count))
    return list(queue), itertools.chain((queue.popleft() for _ in range(len(queue))), remaining)


def _check_unused_labels(table: Table, record_format: RecordFormat, ignored_names: Sequence[str]) -> None:
    """Raise `TableError` if pivoting would drop a label column, and so make anomalies normal."""
    if record_format.label_column is None:
        table = record_format.columns.align_table(table)
        exempt_names = find_named_columns(table, ignored_names)
        names = [
            name
            for name in table.columns
            if record_format.columns.roles.get(name, "ignored") in ("ignored", "label-like")
            and name not in exempt_names
        ]
        check_no_label_columns(table, names, suggest_use_option=False)


def pivot_blocks(
    layout: LogLayout, blocks: Iterable[Table], labels: LabelOptions | None = None
) -> Iterator[Table]:
    """Yield the time steps of a log whose blocks are in any order. An update gives `labels`."""
    (first_block,), blocks = _peek_blocks(blocks, 1)
    if not layout.needs_pivot(first_block):
        yield from blocks
        return
    if labels is not None and labels.column is not None:
        aligned_names = layout.record_format.columns.align_table(first_block).columns
        layout = layout.with_label(Vocabulary(aligned_names).find_match(labels.column), labels.normal)
    del first_block
    with _open_spool(layout.record_format) as spool:
        for block in blocks:
            spool.add_table(block)
            if labels is not None:
                _check_unused_labels(block, layout.record_format, labels.ignored_names)
        yield from spool.iterate_steps(layout)


def _check_layout_options(options: ColumnOptions) -> None:
    _parse_microseconds("--max-age", options.max_age)
    if _parse_microseconds("--resample", options.resample) == 0:
        raise TableError(f"--resample must be at least 1 microsecond; got {options.resample!r}.")


def _parse_microseconds(option: str, duration: str | None) -> int | None:
    if duration is None:
        return None
    seconds = 0 if duration == "0" else parse_duration(option, duration)
    if seconds > 1e10:
        raise TableError(f"{option} must be at most 1e10 seconds; got {duration!r}.")
    return round(seconds * MICROSECONDS_PER_SECOND)


def prepare_log(
    blocks: Iterable[Table], options: ColumnOptions, angle_columns: Sequence[str] = ()
) -> tuple[Table, ColumnOptions]:
    """Return a training log with one row for each time step and no event rows, and the options for it.

    If it was pivoted or resampled, the result is a `StepTable`, which has the layout.
    """
    _check_layout_options(options)
    first_blocks, blocks = _peek_blocks(blocks, 2)
    head = first_blocks[0]
    is_partial = len(first_blocks) > 1
    if isinstance(head, StepTable) or not len(head):
        return collect_blocks(blocks), options
    detector = LayoutDetector(head, options, is_partial=is_partial)
    if (record_format := detector.detect_format()) is None:
        table = collect_blocks(blocks)
        if is_partial:
            return prepare_log([table], options, angle_columns)
        return drop_event_rows(table, detector.reserved_names), options
    step_options = detector.resolve_step_options(record_format)
    label_checker = detector.create_label_checker(record_format)
    file_properties: dict[str, Any] = {"encoding": head.encoding, "dialect": head.dialect}
    del first_blocks, head, detector  # they hold whole blocks
    time_samples = []
    with _open_spool(record_format) as spool:
        for block in blocks:
            block = drop_repeated_headers(block, record_format.time_column)
            spool.add_table(block)
            _check_unused_labels(block, record_format, options.ignore)
            label_checker.count_labels(block)
            time_samples.append(block[np.linspace(0, len(block) - 1, min(len(block), 100), dtype=np.intp)])
        label_checker.check_labels(spool.source)
        _check_date_order(record_format.columns, time_samples)
        layout, step_options = _fit_layout(spool, record_format, options, step_options, angle_columns)
        table = collect_blocks(
            spool.iterate_steps(layout.with_label(record_format.label_column, options.normal))
        )
    assert isinstance(table, StepTable)
    return replace(table, layout=layout, **file_properties), step_options


def _check_date_order(columns: ColumnSchema, time_samples: list[Table]) -> None:
    """Raise `TableError` if later blocks contradict the order of day and month that the first suggested."""
    name = columns.select_by_role("time")[0]
    if len(time_samples) > 1 and columns.formats.get(name) in DATE_ORDERS:
        table = collect_blocks(time_samples)
        if detect_date_order(table, name) != columns.formats[name]:
            raise TableError(
                f"{table.source}: the first dates in column {quote_text(name)} could have the day or the "
                "month first. Write them with the year first, as 2024-01-31."
            )


def _fit_layout(
    spool: _RecordSpool,
    record_format: RecordFormat,
    options: ColumnOptions,
    step_options: ColumnOptions,
    angle_columns: Sequence[str],
) -> tuple[LogLayout, ColumnOptions]:
    """Fit the layout to the spooled records. Also return `step_options` without the ignored tags."""
    check_column_limit(len(spool.tags), spool.source)
    vocabulary = Vocabulary(spool.tags)
    spool.delete_tags(filter(None, map(vocabulary.find_match, step_options.ignore)))
    unmatched_names = tuple(name for name in step_options.ignore if not vocabulary.find_match(name))
    usual_quality = spool.find_usual_quality()
    statistics = spool.compute_statistics(usual_quality)
    statistics.pop("", None)
    if not any(len(tag.gaps) for tag in statistics.values()):
        raise TableError(f"{spool.source} has no tag with records at two different times.")
    interval = _parse_microseconds("--resample", options.resample)
    max_age = _parse_microseconds("--max-age", options.max_age)
    if interval is None:
        _check_conflicts(statistics, record_format, spool.source)
    is_synchronous = not (interval or max_age) and all(
        tag.record_count >= _MIN_SYNCHRONOUS_FRACTION * tag.step_count and not tag.is_logged_on_change
        for tag in statistics.values()
    )
    shift = 0
    if interval is None:
        interval = _estimate_interval(list(statistics.values()))
        shift = 0 if is_synchronous else _select_shift(statistics.values(), interval)
    # A periodic tag may skip one record, unless it has one in every step.
    max_ages = [
        max(2.5 * tag.period - interval, 0) if tag.is_periodic else 2 * tag.longest_gap
        for tag in statistics.values()
    ]
    unaveraged_tags = set(map(vocabulary.find_match, [*angle_columns, *step_options.category]))
    is_averaged = [
        tag.is_continuous
        and not (is_synchronous or name in unaveraged_tags or is_angle_column(name, tag.values))
        for name, tag in statistics.items()
    ]
    rules = StepRules(
        interval,
        shift,
        is_synchronous,
        np.array(
            max_ages if max_age is None and not is_synchronous else [max_age or 0] * len(max_ages), float
        ),
        np.array(is_averaged),
    )
    missing_codes = {} if is_synchronous else _detect_missing_codes(statistics, options.missing)
    is_text = np.array([tag.is_text for tag in statistics.values()])
    layout = LogLayout(
        replace(record_format, label_column=None, normal=()),
        rules,
        tuple(statistics),
        is_text,
        usual_quality,
        missing_codes,
    )
    return layout, replace(step_options, ignore=unmatched_names)


def _check_conflicts(statistics: dict[str, _TagStatistics], record_format: RecordFormat, source: str) -> None:
    for name, tag in statistics.items():
        if tag.conflict_count > max(_MAX_CONFLICT_FRACTION * tag.record_count, _MIN_GAP_COUNT):
            tags = ",".join(record_format.tag_columns)
            raise TableError(
                f"{source}: {tag.conflict_count:,} of the {tag.record_count:,} records of {quote_text(name)} "
                "repeat a time with another value. If a column COL tells them apart, pass --by COL, --group "
                f"COL or --pivot {tags},COL={record_format.value_column}. To average them, pass --resample."
            )


def _estimate_interval(tags: list[_TagStatistics]) -> int:
    """Return the median sampling period of the continuous tags, or of all tags if none is continuous."""
    tags = [tag for tag in tags if len(tag.gaps)]
    tags = [tag for tag in tags if tag.is_continuous] or tags
    # A tag that is logged on change skips samples, so its shorter gaps show its period.
    periods = [tag.period if tag.is_periodic else np.quantile(tag.gaps, 0.25, method="lower") for tag in tags]
    index = np.argsort(periods)[(len(periods) - 1) // 2]
    round_periods = _ROUND_SECONDS * MICROSECONDS_PER_SECOND
    distances = np.abs(np.log(round_periods / periods[index]))
    is_exact = np.mean(np.abs(tags[index].gaps / periods[index] - 1) < 0.01) > 0.2
    period = periods[index] if is_exact and distances.min() > 0.01 else round_periods[distances.argmin()]
    return round(float(period))


def _select_shift(tags: Iterable[_TagStatistics], interval: int) -> int:
    """Return the least shift that puts the step boundaries where the fewest records are, between scans."""
    phases = -np.concatenate([tag.times for tag in tags]) % interval / interval
    counts = np.bincount((phases * _PHASE_BIN_COUNT).astype(np.intp), minlength=_PHASE_BIN_COUNT)
    return int((counts + np.roll(counts, 1)).argmin()) * interval // _PHASE_BIN_COUNT


def _detect_missing_codes(
    statistics: dict[str, _TagStatistics], declared: Sequence[str]
) -> dict[str, list[str]]:
    """Return each tag's declared codes and, unless those include "none", its detected ones."""
    codes = [code for code in declared if casefold_text(code) != "none"]
    codes_by_tag = {name: list(codes) for name in statistics}
    for name, tag in statistics.items() if len(codes) == len(declared) else ():
        if tag.extremes:
            inner_values = tag.values[(min(tag.extremes) < tag.values) & (tag.values < max(tag.extremes))]
            detected = detect_missing_codes(np.append(inner_values, tag.extremes))
            codes_by_tag[name] += detected
            if detected:
                warnings.warn(
                    f"Tag {quote_text(name)}: {format_quoted_list(detected)} is taken as missing. "
                    "If it is a real value, pass --missing none.",
                    stacklevel=2,
                )
    return {name: tag_codes for name, tag_codes in codes_by_tag.items() if tag_codes}


@dataclass(frozen=True, repr=False)
class PivotingModel(TableModel):
    """A model of a log. `layout` is None unless its training table was pivoted or resampled."""

    layout: LogLayout | None = None

    def _with_layout_of(self, table: Table) -> Self:
        layout = table.layout if isinstance(table, StepTable) else None
        return replace(self, layout=layout and layout.restrict_to_model(self.columns))

    @cached_property
    def scoring_layout(self) -> LogLayout | None:
        """`layout`, with the missing-value codes that were added to the model since training."""
        return self.layout and self.layout.with_missing_codes(self.columns.missing_codes)

    @property
    def input_columns(self) -> ColumnSchema:
        return self.columns if self.layout is None else self.layout.record_format.columns

    @property
    def verbatim_columns(self) -> list[str]:
        return [*super().verbatim_columns, *self.input_columns.select_by_role("group", "time", "category")]

    def pivot_table(self, table: Table) -> Table:
        """Return the time steps of an in-memory table."""
        return table if self.scoring_layout is None else self.scoring_layout.pivot_table(table)

    def convert_blocks(self, blocks: Iterable[Table], labels: LabelOptions | None = None) -> Iterator[Table]:
        if labels is not None:
            column = labels.column or self.columns.find_by_role("label")
            labels = replace(labels, column=column, normal=labels.normal or self.normal)
        return (
            iter(blocks) if self.scoring_layout is None else pivot_blocks(self.scoring_layout, blocks, labels)
        )

    def _summarize_layout(self) -> dict[str, Any]:
        return {} if self.layout is None else {"layout": self.layout.build_summary()}

    def check_consistency(self) -> None:
        if self.layout is not None:
            self.layout.check_consistency(self.columns)
