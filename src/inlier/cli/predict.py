"""The `inlier predict` command."""

import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from inlier._io.options import FileOptions, TableError, format_count, format_quoted_list, quote_text
from inlier._utils.progress import show_progress_bar
from inlier._utils.typing import Array
from inlier.cli.files import (
    apply_threshold_options,
    build_options,
    check_table_output,
    load_input_model,
    open_cluster,
    write_results,
)
from inlier.cli.terminal import format_percent, print_diagnostic
from inlier.tables.log_events import EVENT_CAUSE
from inlier.tables.model import EXCLUDED_LABEL, TableModel
from inlier.tables.prediction import ScoredBlock, apply_fdr_control, predict_file, predict_file_on_cluster

# Result columns are looked up by position, because the subject column has a user-defined name.
_SCORE_COLUMN_INDEX = 2
_SUBJECT_COLUMN_INDEX = 4


def run_predict(arguments: Namespace) -> None:
    """Score DATA with MODEL, write the results, and print a summary to standard error."""
    check_table_output(arguments.output, arguments.data, arguments.model)
    model = apply_threshold_options(load_input_model(arguments), arguments)
    if arguments.identify:
        model = _build_identification_model(model, arguments)
    if arguments.fdr:
        if arguments.reject_rate or model.task in ("classifier", "monitor", "series"):
            raise TableError(
                "--fdr is for a detector of separate rows, and cannot be combined with --reject-rate."
            )
        model = model.with_reject_rate(arguments.fdr)
    counter = _PredictionCounter(model)
    writes_to_terminal = arguments.output is None and sys.stdout.isatty()
    with (
        open_cluster(arguments) as client,
        show_progress_bar("Scoring", quiet=writes_to_terminal) as progress,
    ):
        predict = predict_file if client is None else partial(predict_file_on_cluster, client)
        options = build_options(FileOptions, arguments)
        blocks = predict(
            model, arguments.data, options, explain=arguments.explain, id=arguments.id, progress=progress
        )
        blocks = apply_fdr_control(blocks, arguments.fdr) if arguments.fdr else blocks
        write_results(counter.count_blocks(blocks), arguments.output)
    print_diagnostic(*counter.format_summary())


def _build_identification_model(model: TableModel, arguments: Namespace) -> TableModel:
    from inlier.tables.subject_model import SubjectsModel  # deferred: other models do not need its imports

    if not isinstance(model, SubjectsModel):
        raise TableError(
            f"--identify needs a model that was fitted with --by, which {arguments.model} is not."
        )
    if arguments.fdr:
        raise TableError("--identify cannot be combined with --fdr: the accept rate sets its thresholds.")
    return model.build_identification_model()


class _PredictionCounter:
    """Counts the predictions, and the unscored rows of each subject, as blocks are written."""

    def __init__(self, model: TableModel) -> None:
        self._has_classes = model.is_classifier
        self._subject_column = model.columns.find_by_role("subject")
        self._model = model
        self._prediction_counts: Counter[str] = Counter()
        self._unscored_counts: Counter[str] = Counter()
        self._event_count = 0

    def count_blocks(self, blocks: Iterable[ScoredBlock]) -> Iterator[dict[str, Array]]:
        """Yield the columns of each block after counting its rows."""
        for block in blocks:
            print_diagnostic(*block.notes)
            self._prediction_counts.update(block.columns["prediction"].tolist())
            if self._model.task == "monitor":
                self._event_count += int(np.count_nonzero(block.columns["cause"] == EVENT_CAUSE))
            if self._subject_column:
                subjects = list(block.columns.values())[_SUBJECT_COLUMN_INDEX]
                scores = list(block.columns.values())[_SCORE_COLUMN_INDEX]
                is_unscored = np.isnan(scores) & (block.columns["prediction"] != EXCLUDED_LABEL)
                self._unscored_counts.update(subjects[is_unscored].tolist())
            yield block.columns
            sys.stdout.buffer.flush()  # the next block of a pipe may be delayed indefinitely

    def _describe_unscored_rows(self) -> list[str]:
        if self._model.task == "monitor":
            row_count = format_count(self._unscored_counts.total(), "row")
            return [f"With no monitor: {row_count} of {format_quoted_list(self._unscored_counts)}"]
        from inlier.cli.descriptions import describe_unscored_claims

        return describe_unscored_claims(self._model, self._unscored_counts)

    def format_summary(self) -> list[str]:
        prediction_counts = self._prediction_counts.copy()
        excluded_count = 0 if self._has_classes else prediction_counts.pop(EXCLUDED_LABEL, 0)
        row_count = prediction_counts.total()
        parts = [
            f"{prediction_count:,} "
            f"{f'of class {quote_text(prediction)}' if self._has_classes else prediction} "
            f"({format_percent(prediction_count / row_count)})"
            for prediction, prediction_count in prediction_counts.most_common(8)
        ]
        lines = [f"{format_count(row_count, 'row')}{': ' if parts else ''}{', '.join(parts)}"]
        if self._event_count:
            lines.append(
                f"Logger events without readings, not counted: {format_count(self._event_count, 'row')}"
            )
        if excluded_count := excluded_count - self._event_count:
            lines.append(f"In excluded periods, and not counted: {format_count(excluded_count, 'row')}")
        if self._unscored_counts:
            lines += self._describe_unscored_rows()
        return lines
