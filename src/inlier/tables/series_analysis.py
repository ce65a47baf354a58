"""Evaluate `--method subsequence` forward in time, and rank the stretches of an unlabeled log."""

from typing import Any

import numpy as np

from inlier._io.options import ColumnOptions, TableError
from inlier._io.table import Table
from inlier._utils.typing import Array
from inlier.detectors.channel_model import MIN_TRAINING_STEPS
from inlier.evaluation.range_metrics import compute_vus_pr, estimate_buffer_length, find_ranges
from inlier.tables.columns import ColumnSchema, prepare_training_table
from inlier.tables.log_samples import format_timestamp
from inlier.tables.recipe import Recipe
from inlier.tables.samples import infer_column_schema
from inlier.tables.series_model import (
    SeriesLayout,
    SeriesModel,
    format_stretch_reason,
    name_source_in_errors,
    read_series_samples,
)


def evaluate_series(
    table: Table, options: ColumnOptions, recipe: Recipe, train_first: int | None = None
) -> dict[str, Any]:
    """Fit to the first `train_first` normal rows of a log, and measure the verdicts on all later rows.

    By default the training rows are those before the first anomaly, up to half of the log.
    """
    table = prepare_training_table(table, options)
    columns = infer_column_schema(table, options, assume_normal=options.label is None)
    columns, samples = read_series_samples(table, columns, options)
    samples = samples[
        SeriesLayout.from_times(samples.times, samples.groups, len(samples)).row_steps.argsort()
    ]
    is_normal = samples.labels == 1
    training_count = train_first or int(np.append(is_normal[: len(samples) // 2], False).argmin())
    if not MIN_TRAINING_STEPS <= training_count < is_normal.sum():
        raise TableError(
            f"{table.source}: training would take {training_count:,} of its {is_normal.sum():,} normal rows; "
            f"expected at least {MIN_TRAINING_STEPS}, and some left to test. Set --train-first."
        )
    split_index = int(np.flatnonzero(is_normal)[training_count - 1]) + 1
    model = SeriesModel.fit_samples(table.source, samples[:split_index], columns, recipe)
    detector = model.estimator
    test = samples[split_index:]
    layout = SeriesLayout.from_times(test.times, test.groups, len(test))
    series = layout.build_series(test.values)
    with name_source_in_errors(f"{table.source}, after the training rows"):
        scores = detector.score_samples(series)[layout.row_steps]
    is_flagged = scores < detector.offset_
    is_fault = test.labels != 1
    times = test.timestamps.values[layout.step_rows]
    stretches = [
        {
            "first_row": int(test.row_numbers[layout.step_rows[stretch.start]]),
            "start": format_timestamp(times[stretch.start]),
            "end": format_timestamp(times[stretch.stop - 1]),
            "is_false": not is_fault[layout.step_rows[stretch.start : stretch.stop]].any(),
            "p_value": stretch.p_value,
            "reason": format_stretch_reason(stretch, columns.feature_names),
            "nearest": model.format_nearest_stretch(stretch),
        }
        for stretch in detector.find_stretches(series)
    ]
    fault_ranges = list(zip(*find_ranges(is_fault), strict=True))
    buffer_length = estimate_buffer_length(detector.training_series_[:, 0])
    return {
        "training_rows": training_count,
        "tested_rows": len(test),
        "reject_rate": detector.reject_rate_,
        "healthy_flagged": float(is_flagged[~is_fault].mean()),
        "false_alarms": sum(stretch["is_false"] is True for stretch in stretches),
        "faults": len(fault_ranges),
        "faults_found": sum(bool(is_flagged[start:stop].any()) for start, stop in fault_ranges),
        "fault_rows_found": float(is_flagged[is_fault].mean()) if fault_ranges else None,
        "vus_pr": compute_vus_pr(is_fault, -scores, buffer_length) if fault_ranges else None,
        "stretches": stretches,
    }


def scan_series(
    table: Table, options: ColumnOptions, recipe: Recipe, count: int
) -> tuple[ColumnSchema, dict[str, Array]]:
    """Return the log's schema, and the result columns of its `count` most unusual stretches."""
    table = prepare_training_table(table, options)
    columns = infer_column_schema(table, options, assume_normal=False)
    columns, samples = read_series_samples(table, columns, options)
    model = SeriesModel.fit_samples(table.source, samples, columns, recipe)
    step_rows = SeriesLayout.from_times(samples.times, samples.groups, len(samples)).step_rows
    stretches = model.estimator.rank_training_stretches(count)
    text_columns = {
        "start": [model.format_training_step(stretch.start) for stretch in stretches],
        "end": [model.format_training_step(stretch.stop - 1) for stretch in stretches],
        "reasons": [format_stretch_reason(stretch, columns.feature_names) for stretch in stretches],
        "nearest": list(map(model.format_nearest_stretch, stretches)),
    }
    return columns, {
        "first_row": samples.row_numbers[step_rows[[stretch.start for stretch in stretches]]],
        "last_row": samples.row_numbers[step_rows[[stretch.stop - 1 for stretch in stretches]]],
        "score": np.array([stretch.score for stretch in stretches]),
        **{name: np.array(texts, object) for name, texts in text_columns.items()},
    }
