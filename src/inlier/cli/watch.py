"""The `inlier watch` command: scores a live feed, follows model updates, and checkpoints its progress."""

import math
import sys
import time
import warnings
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from inlier._data.indexing import take_table_rows
from inlier._io.line_parser import LineParser
from inlier._io.options import FileOptions, TableError, format_count
from inlier._io.table import Table
from inlier._io.tail import LineBatch, read_line_batches
from inlier._io.writing import write_results
from inlier._utils.typing import Array
from inlier.cli.descriptions import format_duration
from inlier.cli.files import apply_threshold_options, build_options, load_input_model
from inlier.cli.terminal import print_diagnostic
from inlier.cli.watch_output import EVENT_LABEL, Block, BlockBuilder, create_alarm_filter
from inlier.cli.watch_silence import SilenceDetector
from inlier.cli.watch_state import Checkpoint, get_default_checkpoint_path, load_checkpoint, save_checkpoint
from inlier.monitoring.alarms import ALARM_CLEARED, ALARM_RAISED
from inlier.monitoring.options import parse_duration
from inlier.subjects import SubjectStore
from inlier.tables.log_model import LogModel
from inlier.tables.log_samples import RunKey
from inlier.tables.model import TableModel

_MIN_CHECKPOINT_INTERVAL_SECONDS = 1.0
_MAX_CHECKPOINT_TIME_FRACTION = 0.1
_SILENCE_CAUSE = "silent"


def run_watch(arguments: Namespace) -> None:
    """Write a verdict for each line of FILE as it arrives, and a summary to standard error."""
    watcher = _Watcher(arguments)
    try:
        write_results(watcher.iterate_blocks(), sys.stdout.buffer, f"verdicts.{arguments.output_format}")
    finally:
        watcher.save_progress()
        counts = watcher.prediction_counts
        details = ", ".join(f"{row_count:,} {label}" for label, row_count in counts.most_common(8))
        print_diagnostic(f"{format_count(counts.total(), 'row')}: {details}".removesuffix(": "))


def _get_required_names(model: TableModel) -> list[str]:
    columns = model.input_columns
    return [*columns.input_names, *columns.select_by_role("subject", "time")]


def _get_file_version(path: str) -> tuple[int, ...] | None:
    """Return values that change when `path` is written or replaced, or None while it is absent."""
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


class _Watcher:
    """One run of the command. A checkpoint is saved only between batches, after their output is flushed."""

    def __init__(self, arguments: Namespace) -> None:
        self._arguments = arguments
        self._model_version = _get_file_version(arguments.model)
        self._model = model = apply_threshold_options(load_input_model(arguments), arguments)
        if model.task == "series":
            raise TableError(
                "A model of --method subsequence needs later rows to score a row. "
                "Use 'inlier predict', or fit with --time alone."
            )
        self._is_file = arguments.data != "-" and Path(arguments.data).is_file()
        self._checkpoint_path = arguments.state and Path(arguments.state)
        if self._is_file and not (arguments.state or arguments.no_follow):
            self._checkpoint_path = get_default_checkpoint_path(arguments.model, arguments.data)
        saved = load_checkpoint(self._checkpoint_path) if self._checkpoint_path else None
        checkpoint = saved or Checkpoint()
        self._position = checkpoint.position if self._is_file else None
        self._parser = LineParser(
            "standard input" if arguments.data == "-" else arguments.data,
            model.input_columns.resolve_file_options(build_options(FileOptions, arguments)),
            _get_required_names(model),
            list(model.input_columns.roles),
            checkpoint.parser_state if self._position else None,
        )
        self._builder = BlockBuilder(model, arguments.explain, arguments.id)
        self._pending_events = self._resume_streams(checkpoint.stream_states)
        self._resume_pivoter(checkpoint.pivot_states)
        self._silence = self._create_silence_detector(checkpoint)
        self._select_rows = (
            create_alarm_filter(model, self._builder.streams) if arguments.alarms_only else None
        )
        self._is_between_batches = True
        self._has_unsaved_progress = False
        self._next_save_time = -math.inf
        self.prediction_counts: Counter[str] = Counter()
        if saved:
            alarm_count = sum(stream.alarm is not None for stream in self._builder.streams.values())
            alarm_count += len(checkpoint.silent_machines)
            alarm_text = f", with {format_count(alarm_count, 'open alarm')}" if alarm_count else ""
            print_diagnostic(
                f"Resuming from {self._checkpoint_path}{alarm_text}. To start again, delete that file."
            )
        elif arguments.state:  # fail before any output if the file is unwritable
            save_checkpoint(checkpoint, self._checkpoint_path)

    def _create_silence_detector(self, checkpoint: Checkpoint) -> SilenceDetector | None:
        duration = self._arguments.max_silence
        if not isinstance(self._model, LogModel):
            if duration is not None:
                raise TableError("--max-silence is for a model that was fitted with --time.")
            return None
        seconds = None if duration is None else parse_duration("--max-silence", duration)
        if seconds == 0:
            raise TableError(f"--max-silence must be longer than 0; got {duration!r}.")
        machines = [key.machine for key in self._builder.streams]
        return SilenceDetector(self._model, seconds, machines, checkpoint.silent_machines, time.monotonic())

    def iterate_blocks(self) -> Iterator[Block]:
        """Yield the output of each batch of lines. The caller must write a block before it takes the next."""
        arguments = self._arguments
        for batch in read_line_batches(
            arguments.data,
            follow=not arguments.no_follow,
            skip_existing=arguments.new_only,
            position=self._position,
            skip_partial_line=self._is_file and bool(self._checkpoint_path),
        ):
            self._is_between_batches = False
            if parts := list(self._process_batch(batch)):
                yield self._merge_output(parts)
                sys.stdout.buffer.flush()
            self._position = batch.position if self._is_file and batch.position else self._position
            self._has_unsaved_progress |= bool(parts or batch.position)
            self._is_between_batches = True
            if time.monotonic() >= self._next_save_time:
                self.save_progress()
        # With a checkpoint, the next run completes the open time steps.
        if (pivoter := self._builder.pivoter) is not None and not self._checkpoint_path:
            yield self._merge_output(list(self._builder.build_blocks(pivoter.close_steps(arguments.data))))

    def _merge_output(self, parts: list[Block]) -> Block:
        """Concatenate and count `parts`, and return the rows to write."""
        block = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        predictions = block["prediction"]
        if self._silence:
            predictions = predictions[predictions != EVENT_LABEL]
            if np.isin(block["alarm"], [ALARM_RAISED, ALARM_CLEARED]).any():
                self._next_save_time = -math.inf  # so that a crash does not repeat it
        self.prediction_counts.update(predictions.tolist())
        return take_table_rows(block, self._select_rows(block)) if self._select_rows else block

    def _process_batch(self, batch: LineBatch) -> Iterator[Block]:
        events = [*self._pending_events, *self._reload_changed_model()]
        self._pending_events = []
        yield from events
        for item in self._parser.parse_lines(
            batch.lines, emit_rows=batch.is_new, fragment=batch.fragment, starts_file=batch.starts_file
        ):
            blocks = list(self._builder.build_blocks(item))
            if isinstance(item, Table):
                yield from self._clear_silence_alarms(blocks, item)
            yield from blocks
        if self._silence and not (self._is_file and self._arguments.no_follow):
            for machine, seconds in self._silence.detect_silence(time.monotonic()).items():
                problem = f"No row has arrived for {format_duration(seconds)}."
                yield self._build_event(RunKey(machine, None), ALARM_RAISED, _SILENCE_CAUSE, problem)

    def _clear_silence_alarms(self, blocks: list[Block], table: Table) -> Iterator[Block]:
        """Restart the timers of the machines with a valid row in `blocks`, the output for `table`."""
        if self._silence is None:
            return
        for machine in self._silence.record_rows(self._builder.pop_active_machines(blocks), time.monotonic()):
            row_number = int(table.row_numbers[0]) - 1
            yield self._builder.build_event(RunKey(machine, None), ALARM_CLEARED, _SILENCE_CAUSE, row_number)

    def _build_event(self, key: RunKey, status: str, cause: str, problem: str) -> Block:
        return self._builder.build_event(key, status, cause, self._parser.state.row_count, problem)

    def _resume_streams(self, states: Mapping[RunKey, Mapping[str, Array]]) -> list[Block]:
        """Resume each stream with the current model. Return an event for each open alarm that is dropped."""
        if not isinstance(self._model, LogModel):
            return []
        events = []
        for key, state in states.items():
            with suppress(KeyError, ValueError):
                self._builder.streams[key] = self._model.monitors[key.machine].stream(state)
                continue
            if state.get("alarm_raised", -1) >= 0:
                problem = "The alarm is closed: the model no longer has this machine or these columns."
                events.append(self._build_event(key, ALARM_CLEARED, "model changed", problem))
        return events

    def _resume_pivoter(self, states: Mapping[RunKey, Mapping[str, Any]]) -> None:
        if (pivoter := self._builder.pivoter) is not None:
            for key, state in states.items():
                pivoter.restore_state(key, state)

    def _export_pivot_states(self) -> dict[RunKey, dict[str, Any]]:
        return self._builder.pivoter.export_states() if self._builder.pivoter else {}

    def _export_stream_states(self) -> dict[RunKey, dict[str, Array]]:
        return {key: stream.state() for key, stream in self._builder.streams.items()}

    def _reload_changed_model(self) -> list[Block]:
        """Reload a changed model file, if it is valid and has the same columns."""
        path = self._arguments.model
        version = _get_file_version(path)
        # A subject store's changes are visible without a reload.
        if version in (None, self._model_version) or isinstance(self._model.estimator, SubjectStore):
            return []
        self._model_version = version
        try:
            model = apply_threshold_options(load_input_model(self._arguments), self._arguments)
            if model.task != self._model.task or _get_required_names(model) != _get_required_names(
                self._model
            ):
                raise TableError("Other columns or another task need a restart.")
        except (OSError, ValueError) as error:
            print_diagnostic(f"Warning: {path} has changed, but the previous model stays in use. {error}")
            return []
        states = self._export_stream_states()
        pivot_states = self._export_pivot_states()
        self._model = model
        self._builder.set_model(model)
        self._resume_pivoter(pivot_states)
        if self._silence and isinstance(model, LogModel):
            self._silence.set_model(model)
        print_diagnostic(f"Now using the updated {path}.")
        return self._resume_streams(states)

    def save_progress(self) -> None:
        """Save a checkpoint, unless a batch was interrupted: the previous checkpoint then still holds."""
        if not (self._checkpoint_path and self._is_between_batches and self._has_unsaved_progress):
            return
        start_time = time.monotonic()
        silent_machines = self._silence.silent_machines if self._silence else []
        checkpoint = Checkpoint(
            self._position,
            self._parser.state,
            self._export_stream_states(),
            silent_machines,
            self._export_pivot_states(),
        )
        try:
            save_checkpoint(checkpoint, self._checkpoint_path)
            self._has_unsaved_progress = False
        except OSError as error:  # monitoring must continue on a full or read-only disk
            warnings.warn(
                f"The state cannot be saved in {self._checkpoint_path} ({error.strerror}), so a restart "
                "would repeat alarms. Pass --state FILE.",
                stacklevel=1,
            )
        end_time = time.monotonic()
        interval = max(
            _MIN_CHECKPOINT_INTERVAL_SECONDS, (end_time - start_time) / _MAX_CHECKPOINT_TIME_FRACTION
        )
        self._next_save_time = end_time + interval
