"""The rows that `inlier watch` writes: verdicts, errors and events, all with the same columns."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from inlier._data.indexing import take_table_rows
from inlier._io.frames import as_table
from inlier._io.line_parser import MalformedLine
from inlier._io.options import TableError
from inlier._io.table import Table, concatenate_tables, normalize_column_names
from inlier._utils.typing import Array
from inlier.cli.terminal import print_diagnostic
from inlier.monitoring import Stream
from inlier.monitoring.alarms import ALARM_CLEARED, ALARM_LASTING_CHANGE, ALARM_RAISED
from inlier.tables.log_events import EVENT_CAUSE
from inlier.tables.log_layout import Pivoter, StepTable
from inlier.tables.log_model import LogModel
from inlier.tables.log_samples import RunKey, normalize_machine_name
from inlier.tables.log_scorer import UNKNOWN_MACHINE_CAUSE, LogScorer
from inlier.tables.model import TableModel

type Block = dict[str, Array]

ERROR_LABEL = "error"
EVENT_LABEL = "event"
"""The prediction of an output row that changes an alarm and has no input row."""
_SHIFT_CHECK_ROW_COUNT = 50


class BlockBuilder:
    """Scores parsed lines. The first block sets the output columns, which a new model does not change.

    Attributes
    ----------
    streams : a log model's streams; empty for any other model.
    pivoter : converts the lines to time steps, if the model has a layout.
    """

    def __init__(self, model: TableModel, explain: bool, id: str | None) -> None:
        self._explain = explain
        self._id = id
        self._layout: Block = {}
        self._recent_tables: list[Table] = []
        self.set_model(model)

    def set_model(self, model: TableModel) -> None:
        """Score with `model` from now on, without any streams."""
        self._model = model
        self._shifted_columns: set[str] = set()
        self.streams: dict[RunKey, Stream] = {}
        self.pivoter: Pivoter | None = None
        self._score: Callable[[Table], Block]
        if isinstance(model, LogModel):
            self._score = scorer = LogScorer(model, self._explain, self._id, sort_by_time=False)
            self.streams = scorer.streams
            self.pivoter = Pivoter(model.scoring_layout) if model.scoring_layout else None
        else:
            self._score = model.create_scorer(explain=self._explain, id=self._id)
        zeros = as_table({name: ["0"] for name in [*model.columns.roles, *filter(None, [self._id])]})
        self._default_layout = self._score(zeros[:0])
        # Scoring one row loads the compiled code, so that the feed's first row does not wait for it.
        with suppress(ValueError), warnings.catch_warnings(action="ignore"):
            model.verdicts(zeros if model.history is None else _get_first_row(model), explain=self._explain)

    def build_blocks(self, item: Table | MalformedLine) -> Iterator[Block]:
        """Score `item`, bisecting a table to isolate its invalid rows. An invalid header raises an error."""
        if isinstance(item, MalformedLine):
            yield self._build_single_row({"prediction": ERROR_LABEL}, item.row_number, item.message)
            return
        try:
            if self.pivoter is not None and not isinstance(item, StepTable):
                result: StepTable | Block = self.pivoter.push_table(item)
            else:
                result = self._score(item)
        except ValueError as error:
            if not len(item):
                raise
            if len(item) == 1:
                yield from self.build_blocks(MalformedLine(int(item.row_numbers[0]), str(error)))
            else:
                yield from self.build_blocks(item[: len(item) // 2])
                yield from self.build_blocks(item[len(item) // 2 :])
        else:
            if isinstance(result, StepTable):
                yield from self.build_blocks(result)
            else:
                self._report_shifts(item)
                yield self._apply_layout(result, item.row_numbers, "")

    def build_event(self, key: RunKey, status: str, cause: str, row_number: int, problem: str = "") -> Block:
        """Build the row that sets an alarm's `status`. `row_number` is that of the last input row."""
        key_columns = map(self._model.columns.find_by_role, ("subject", "group"))
        cells = {name: value for name, value in zip(key_columns, key, strict=True) if name and value}
        cells |= {"prediction": EVENT_LABEL, "alarm": status, "cause": cause}
        return self._build_single_row(cells, row_number, problem)

    def pop_active_machines(self, blocks: list[Block]) -> set[str | None]:
        """Return the known machines that sent readings for a log's `blocks`; {None} without machines."""
        model = self._model
        assert isinstance(model, LogModel)
        subject = model.columns.find_by_role("subject")
        names: set[Any] = set()
        if self.pivoter is not None:  # records count before their time step is complete
            names = self.pivoter.active_machines
            self.pivoter.active_machines = set()
        else:
            for block in blocks:
                is_valid = (block["prediction"] != ERROR_LABEL) & (block["cause"] != EVENT_CAUSE)
                names.update(block[subject][is_valid] if subject else [None] * bool(is_valid.any()))
        if subject is None:
            return names
        keys = set(map(normalize_machine_name, names))
        return {model.machine_names_by_key[key] for key in keys & model.machine_names_by_key.keys()}

    def _report_shifts(self, table: Table) -> None:
        """Warn once of each column whose latest rows have shifted from the training rows."""
        if self._recent_tables and list(self._recent_tables[0].columns) != list(table.columns):
            self._recent_tables.clear()
        self._recent_tables.append(table)
        if sum(map(len, self._recent_tables)) < _SHIFT_CHECK_ROW_COUNT:
            return
        recent_rows = self._model.columns.align_table(concatenate_tables(self._recent_tables))
        shifts = self._model.detect_shifts(recent_rows)
        print_diagnostic(
            *(f"Warning: {text}" for name, text in shifts.items() if name not in self._shifted_columns)
        )
        self._recent_tables.clear()
        self._shifted_columns.update(shifts)

    def _build_single_row(self, cells: Mapping[str, str], row_number: int, problem: str) -> Block:
        self._layout = self._layout or self._default_layout
        columns = {name: np.array([cell], object) for name, cell in cells.items()}
        return self._apply_layout(columns, np.array([row_number]), problem)

    def _apply_layout(self, columns: Block, row_numbers: Array, problem: str) -> Block:
        """Return the output columns, with empty cells for those that `columns` lacks."""
        self._layout = self._layout or take_table_rows(columns, np.arange(0))
        row_count = len(row_numbers)
        defaults = {"f": np.full(row_count, np.nan), "i": row_numbers, "O": np.full(row_count, "", object)}
        block = {name: columns.get(name, defaults[cells.dtype.kind]) for name, cells in self._layout.items()}
        return block | {normalize_column_names([*block, "problem"])[-1]: np.full(row_count, problem, object)}


def _get_first_row(model: TableModel) -> Table:
    """Return the first training row, with its subject and its time."""
    assert model.history is not None
    row = model.history[:1]
    columns = dict(row.values)
    if (subject := model.columns.find_by_role("subject")) and row.subjects is not None:
        columns[subject] = row.subjects
    if model.ties.time_column and row.times is not None:
        names = model.columns.get_time_columns(model.ties.time_column)
        parts = [np.array([part]) for part in str(row.times[0]).split("T")] if names[1:] else [row.times]
        columns.update(zip(names, parts, strict=False))
    return as_table(columns)


def create_alarm_filter(model: TableModel, streams: Mapping[RunKey, Stream]) -> Callable[[Block], Array]:
    """Return the row mask of --alarms-only. It is stateful for a log, starting from the resumed `streams`."""
    if not isinstance(model, LogModel):
        class_sizes = model.facts.get("classes") if model.is_classifier else {"normal": 1}
        if not class_sizes:
            raise TableError("--alarms-only needs a classifier's class sizes, which 'inlier fit' records.")
        ((majority_class, _),) = Counter(class_sizes).most_common(1)
        return lambda block: np.asarray(block["prediction"] != majority_class)

    def normalize_key(labels: Iterable[str | None]) -> tuple[str, ...]:
        return tuple(normalize_machine_name(label) for label in labels if label)

    key_columns = [*model.columns.select_by_role("subject"), *model.columns.select_by_role("group")]
    lasting_runs = {
        normalize_key(key)
        for key, stream in streams.items()
        if stream.alarm and stream.alarm.is_lasting_change
    }

    def select_rows(block: Block) -> Array:
        statuses = block["alarm"]
        is_selected = np.isin(statuses, [ALARM_RAISED, ALARM_CLEARED])
        is_selected |= (block["prediction"] == ERROR_LABEL) | (block["cause"] == UNKNOWN_MACHINE_CAUSE)
        is_relevant = np.isin(statuses, [ALARM_RAISED, ALARM_LASTING_CHANGE]) & (
            block["prediction"] != EVENT_LABEL
        )
        for index in np.flatnonzero(is_relevant):
            key = normalize_key(block[name][index] for name in key_columns if name in block)
            if statuses[index] == ALARM_RAISED:
                lasting_runs.discard(key)
            elif key not in lasting_runs:
                lasting_runs.add(key)
                is_selected[index] = True
        return np.asarray(is_selected)

    return select_rows
