"""The table model of `--method subsequence`, which takes the rows of a log as the steps of one series."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from inlier import _schema as s
from inlier._data.encoding import ColumnEncoding, TableEncoding
from inlier._io.frames import as_table
from inlier._io.options import ColumnOptions, ProgressCallback, TableError, format_quoted_list
from inlier._io.table import Table, normalize_column_names
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.detectors.subsequence import Stretch, SubsequenceDetector, fit_named_channels
from inlier.tables.column_checks import TableProfile
from inlier.tables.columns import ColumnSchema, FeatureValues
from inlier.tables.log_layout import LAYOUT_CODEC
from inlier.tables.log_pivot import PivotingModel
from inlier.tables.log_samples import format_timestamp, get_dependence_columns
from inlier.tables.model import ResultColumns, ScoringBatch, build_detector_columns
from inlier.tables.recipe import LOG_OPTIONS, Recipe
from inlier.tables.samples import TableSamples, check_estimator_feature_count, read_row_ids, read_samples
from inlier.tables.schema import declare_table_model

METHOD_NAME = "subsequence"
# This quantile of the intervals between rows ignores dropped rows, and exceeds most timing jitter.
_INTERVAL_QUANTILE = 0.9
_INTERVAL_TOLERANCE = 0.25  # relative
_SEPARATOR_LENGTH = 2  # the number of consecutive missing steps that no window spans
_CAUSE_DESCRIPTIONS = {
    "level": "unusual level or spread",
    "shape": "unusual shape",
    "amplitude": "unusual amplitude",
    "residual": "spike or sudden step",
}


@dataclass(frozen=True)
class SeriesLayout:
    """Maps rows to evenly spaced steps in time order, with missing steps at gaps and between runs."""

    row_steps: IndexArray  # (n_rows,): each row's step
    step_rows: IndexArray  # (n_steps,): each step's row; for a missing step, the preceding row
    interval: float  # between steps, in seconds or in the unit of numeric times; 0 if unknown

    @classmethod
    def from_times(cls, times: Array | None, runs: Array | None, row_count: int) -> Self:
        """Arrange the rows. times, runs : (row_count,). Runs follow each other in order of appearance."""
        if times is None or row_count < 2:
            return cls(np.arange(row_count), np.arange(row_count), 0.0)
        run_keys = np.zeros(row_count, np.intp)
        if runs is not None:
            _, first_indices, inverse = np.unique(runs, return_index=True, return_inverse=True)
            run_keys = first_indices[inverse]
        order = np.lexsort((times, run_keys))
        intervals = np.diff(times[order]) / (np.timedelta64(1, "s") if times.dtype.kind == "M" else 1)
        is_same_run = np.diff(run_keys[order]) == 0
        interval = (
            float(np.quantile(intervals[is_same_run], _INTERVAL_QUANTILE)) if is_same_run.any() else 0.0
        )
        missing_counts = np.floor(intervals / (interval or np.inf) + _INTERVAL_TOLERANCE) - 1
        missing_counts = np.where(is_same_run, missing_counts.clip(0, _SEPARATOR_LENGTH), _SEPARATOR_LENGTH)
        step_counts = np.append(missing_counts.astype(np.intp), 0) + 1
        row_steps = np.empty(row_count, np.intp)
        row_steps[order] = step_counts.cumsum() - step_counts
        return cls(row_steps, order.repeat(step_counts), interval)

    def build_series(self, values: FeatureValues) -> FloatArray:
        """Return the series (n_steps, n_channels) of the columns `values`, with NaN at missing steps."""
        series = np.full((len(self.step_rows), len(values)), np.nan)
        series[self.row_steps] = np.column_stack(list(values.values()))
        return series


def build_subsequence_detector(recipe: Recipe) -> SubsequenceDetector:
    """Return the unfitted detector that `recipe` describes."""
    supported = Recipe(method=recipe.method, settings=recipe.settings, reject_rate=recipe.reject_rate)
    if unsupported := [name for name, value in vars(recipe).items() if value and not vars(supported)[name]]:
        option = LOG_OPTIONS.get(unsupported[0], "--" + unsupported[0].replace("_", "-"))
        raise TableError(f"--method {METHOD_NAME} does not take {option}; it takes --reject-rate and --set.")
    if isinstance(recipe.reject_rate, str):
        raise TableError(f"--method {METHOD_NAME} needs a --reject-rate between 0 and 1; got 'own'.")
    settings = {"reject_rate": recipe.reject_rate} if recipe.reject_rate else {}
    detector: SubsequenceDetector = SubsequenceDetector().set_params(**settings | recipe.settings)
    return detector


def check_series_options(options: ColumnOptions) -> None:
    """Raise `TableError` unless `options` describe one series of normal rows."""
    if options.time is None:
        raise TableError(f"--method {METHOD_NAME} needs --time COL, which orders the rows.")
    if options.by is not None:
        raise TableError(f"--method {METHOD_NAME} does not take --by. Fit one model for each machine.")
    if options.label is not None and not options.normal:
        raise TableError(f"--method {METHOD_NAME} is a detector, so --label needs --normal VALUE.")


def read_series_samples(
    table: Table, columns: ColumnSchema, options: ColumnOptions
) -> tuple[ColumnSchema, TableSamples]:
    """Read a log, and return its schema without the columns that are not numeric."""
    check_series_options(options)
    categorical_names = columns.select_by_role("category")
    roles = dict.fromkeys(categorical_names, "ignored") | dict.fromkeys(
        columns.select_by_role("blank"), "empty"
    )
    columns = replace(columns, roles=columns.roles | roles)
    if not columns.input_names:
        raise TableError(f"{table.source} has 0 numeric columns; --method {METHOD_NAME} needs at least 1.")
    if categorical_names:
        warnings.warn(
            f"--method {METHOD_NAME} ignores categorical columns: {format_quoted_list(categorical_names)}.",
            stacklevel=2,
        )
    label = columns.find_by_role("label")
    return columns, read_samples(table, columns, label, options.normal, get_dependence_columns(columns))


@contextmanager
def name_source_in_errors(source: str) -> Iterator[None]:
    """Convert the detector's `ValueError` to a `TableError` that names the table."""
    try:
        yield
    except ValueError as error:
        raise TableError(f"{source}: {error}") from None


def format_stretch_reason(stretch: Stretch, channel_names: list[str]) -> str:
    description = _CAUSE_DESCRIPTIONS[stretch.cause]
    return f"{channel_names[stretch.channel]}: {description}, in a window of {stretch.window_length} rows"


@dataclass(frozen=True, repr=False)
class SeriesModel(PivotingModel):
    """A `SubsequenceDetector`. Each batch is scored as one whole series."""

    task = "series"

    training_times: Array | None = None  # (n_training_steps,); None for a detector fitted in Python

    @cached_property
    def interval(self) -> float:
        """The training series' `SeriesLayout.interval`."""
        return SeriesLayout.from_times(
            self.training_times, None, len(self.estimator.training_scores_)
        ).interval

    @classmethod
    def from_estimator(cls, detector: SubsequenceDetector) -> Self:
        """Wrap a detector fitted in Python. It takes the rows in their order."""
        names = getattr(detector, "feature_names_in_", None)
        default_names = normalize_column_names([""] * detector.n_features_in_)
        encoding = TableEncoding(tuple(map(ColumnEncoding, default_names if names is None else names)))
        columns = ColumnSchema(dict.fromkeys(encoding.names, "number"), names is not None)
        unnamed = detector.with_reject_rate(detector.reject_rate_)
        unnamed.__dict__.pop("feature_names_in_", None)  # its input is now a matrix
        return cls(unnamed, columns, encoding, Recipe(method=METHOD_NAME), (), {}, None, {})

    @classmethod
    def check_recipe(cls, recipe: Recipe) -> None:
        build_subsequence_detector(recipe)

    @classmethod
    def fit_from_table(
        cls,
        table: Table,
        columns: ColumnSchema,
        options: ColumnOptions,
        recipe: Recipe,
        progress: ProgressCallback | None,
    ) -> Self:
        columns, samples = read_series_samples(table, columns, options)
        model = cls.fit_samples(table.source, samples, columns, recipe)
        return replace(model, normal=tuple(options.normal))._with_layout_of(table)

    @classmethod
    def fit_samples(cls, source: str, samples: TableSamples, columns: ColumnSchema, recipe: Recipe) -> Self:
        """Fit to parsed samples. Those labeled as anomalies become missing steps."""
        layout = SeriesLayout.from_times(samples.times, samples.groups, len(samples))
        is_normal = samples.labels == 1
        series = layout.build_series(samples.values)
        series[layout.row_steps[~is_normal]] = np.nan
        detector = build_subsequence_detector(recipe)
        with name_source_in_errors(source):
            fit_named_channels(detector, series, list(samples.values))
        return cls(
            detector,
            columns,
            TableEncoding(tuple(map(ColumnEncoding, samples.values))),
            recipe,
            normal=(),
            ranges={},
            history=None,
            facts={"rows": int(is_normal.sum()), "anomalies": int((~is_normal).sum())},
            ties=get_dependence_columns(columns),
            profile=TableProfile.from_values(samples.filter_rows(is_normal).values),
            training_times=samples.timestamps.values[layout.step_rows],
        )

    def check_consistency(self) -> None:
        super().check_consistency()
        check_estimator_feature_count(self.estimator, self.encoding)
        if self.encoding.is_categorical.any() or self.ties != get_dependence_columns(self.columns):
            raise ValueError("its columns are not all numeric, or its runs and times are not among them")
        step_count = len(self.estimator.training_scores_)
        if self.training_times is not None and len(self.training_times) != step_count:
            raise ValueError(f"it has {len(self.training_times)} training times; expected {step_count}")

    def _prepare_batch(self, data: Any) -> ScoringBatch:
        return super()._prepare_batch(self.pivot_table(as_table(data)))

    def build_summary(self) -> dict[str, Any]:
        detector = self.estimator
        return {
            "method": METHOD_NAME,
            "holds_training_rows": True,
            "window_lengths": dict(zip(self.encoding.names, detector.window_lengths_, strict=True)),
            "min_rows": detector.min_steps_,
            "accept_rate": None,
            "reject_rate": detector.reject_rate_,
            "reject_rate_interval": detector.reject_rate_interval(),
            "threshold": detector.offset_,
            **self._summarize_layout(),
        }

    def with_alarms_per_day(self, count: float) -> Self:
        raise TableError(f"--method {METHOD_NAME} does not take --alarms-per-day; use --reject-rate.")

    def with_excluded_periods(self, periods: Collection[str]) -> Self:
        raise TableError(f"--method {METHOD_NAME} does not take --exclude; delete those rows instead.")

    def format_training_step(self, step: int) -> str:
        """Return the time of a training step, or its row number if the model has no times."""
        return str(step + 1) if self.training_times is None else format_timestamp(self.training_times[step])

    def format_nearest_stretch(self, stretch: Stretch) -> str:
        steps = stretch.nearest_start, stretch.nearest_start + stretch.window_length - 1
        return " to ".join(map(self.format_training_step, steps))

    def build_layout(self, table: Table) -> SeriesLayout:
        """Arrange the rows of an aligned table, which must be sampled like the training series."""
        has_times = self.ties.time_column is not None and len(table) > 0
        times = self.columns.read_timestamps(table) if has_times else None
        layout = SeriesLayout.from_times(times, self.ties.read_groups(table), len(table))
        are_known = self.interval and layout.interval and len(table) >= self.estimator.min_steps_
        if are_known and abs(layout.interval / self.interval - 1) > _INTERVAL_TOLERANCE:
            unit = " s" if times is not None and times.dtype.kind == "M" else ""
            raise TableError(
                f"{table.source} has a row every {layout.interval:g}{unit}; "
                f"expected {self.interval:g}{unit}, as in training. Resample it."
            )
        return layout

    def _call_estimator(self, method: str, data: Any) -> Array:
        batch = self._prepare_and_check_batch(data)
        layout = self.build_layout(batch.table)
        with name_source_in_errors(batch.table.source):
            return np.asarray(
                getattr(self.estimator, method)(layout.build_series(batch.values))[layout.row_steps]
            )

    def _compute_result_columns(self, rows: ScoringBatch, explain: bool) -> ResultColumns:
        detector = self.estimator
        layout = self.build_layout(rows.table)
        series = layout.build_series(rows.values)
        with name_source_in_errors(rows.table.source):
            scores = detector.score_samples(series)[layout.row_steps] if len(rows) else np.empty(0)
        is_accepted = scores >= detector.offset_
        results = build_detector_columns(is_accepted, scores, detector.p_values_of_scores(scores))
        names = [name for name in self.columns.select_by_role("group", "time") if name in rows.table.columns]
        results += [(name, read_row_ids(rows.table, name)) for name in names]
        if not explain:
            return results
        reasons, nearest = np.full((2, len(series)), "", object)
        if not is_accepted.all():
            for stretch in detector.find_stretches(series):
                reasons[stretch.start : stretch.stop] = format_stretch_reason(
                    stretch, list(self.encoding.names)
                )
                nearest[stretch.start : stretch.stop] = self.format_nearest_stretch(stretch)
            is_unscorable = detector.lacks_values(series)
            reasons[is_unscorable] = "too few consecutive values to fill a window"
            nearest[is_unscorable] = ""
        return results + [
            (name, np.where(is_accepted, "", texts[layout.row_steps]))
            for name, texts in (("reasons", reasons), ("nearest", nearest))
        ]


declare_table_model(
    SeriesModel,
    "series",
    2,
    {
        "estimator": s.fitted_estimator(SubsequenceDetector),
        "layout": LAYOUT_CODEC,
        "training_times": s.optional(
            s.labels("training steps").with_constraint(lambda times: times.dtype.kind in "ifM", "be times")
        ),
    },
)
