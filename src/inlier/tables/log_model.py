"""The table model for logs: one monitor, or one for each machine of a fleet."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from sklearn.base import clone

from inlier import _schema as s
from inlier._data.encoding import ColumnEncoding, TableEncoding
from inlier._data.indexing import take_table_rows
from inlier._data.text import Vocabulary
from inlier._data.timestamps import Timestamps, has_placeholder_dates
from inlier._io.frames import as_table
from inlier._io.options import ColumnOptions, ProgressCallback, TableError, format_quoted_list, quote_text
from inlier._io.table import Table, compute_missing_mask, normalize_column_names
from inlier._utils.typing import Array, IndexArray
from inlier.monitoring import Monitor
from inlier.monitoring.baseline_v1 import Version1Baseline
from inlier.monitoring.monitor import allow_gaps
from inlier.monitoring.options import parse_duration
from inlier.tables import log_periods, log_samples
from inlier.tables.column_roles import infer_name_hints, is_angle_column
from inlier.tables.columns import ColumnSchema, FeatureValues
from inlier.tables.log_events import MAX_EVENT_FRACTION, compute_event_mask
from inlier.tables.log_layout import LAYOUT_CODEC
from inlier.tables.log_pivot import PivotingModel
from inlier.tables.log_samples import RunKey, group_rows_by_machine
from inlier.tables.log_scorer import LogScorer
from inlier.tables.model import LabelOptions
from inlier.tables.reasons import NormalRanges
from inlier.tables.recipe import LOG_OPTIONS, Recipe, UpdateOptions
from inlier.tables.samples import DependenceColumns, TableSamples
from inlier.tables.schema import RECIPE_FIELDS, SAMPLE_FIELDS, declare_table_model

_UNSUPPORTED_OPTIONS = {
    "accept_rate": "--accept-rate",
    "contamination": "--contamination",
    "tune": "--tune",
    "min_recall": "--min-recall",
    "edit": "--edit",
    "miss_cost": "--miss-cost",
    "condense": "--condense",
    "open_set": "--open-set",
    "settings": "--set",
}
_TIME_FACTS = "unsorted_times", "repeated_times", "pauses", "runs"


def should_fit_monitor(options: ColumnOptions, recipe: Recipe) -> bool:
    """Return whether the options request a monitor. With any other method, --time only sorts the rows."""
    is_detector = options.label is None or bool(options.normal)
    return options.time is not None and is_detector and recipe.method in (None, "auto", "monitor")


def build_monitor(recipe: Recipe, columns: ColumnSchema | None = None) -> Monitor:
    """Validate `recipe`, and return its unfitted monitor. `columns` resolves the options' column names."""
    for name, option in _UNSUPPORTED_OPTIONS.items():
        if getattr(recipe, name):
            raise TableError(f"{option} does not apply to the monitor that --time fits. Drop one of them.")
    if recipe.reject_rate and recipe.alarms_per_day:
        raise TableError("--reject-rate and --alarms-per-day both set the threshold. Give one of them.")
    if isinstance(recipe.reject_rate, str):
        raise TableError("A monitor has no intrinsic boundary: give --reject-rate a fraction, such as 1%.")
    if isinstance(recipe.adaptation_window, str):
        parse_duration("--adapt, if not a number of rows,", recipe.adaptation_window)
    if recipe.time_zone is not None:
        log_periods.load_time_zone(recipe.time_zone)
    for period in recipe.excluded_periods:
        log_periods.parse_period(period)

    def resolve_column(name: str, option: str) -> str:
        if columns is None:
            return name
        numeric_names = [
            feature
            for feature in columns.feature_names
            if columns.roles.get(feature) not in ("category", "blank")
        ]
        if (match := Vocabulary(numeric_names).find_match(name)) is None:
            raise TableError(
                f"{option} names {quote_text(name)}; expected a numeric column of the model: "
                f"{format_quoted_list(numeric_names)}."
            )
        return match

    monitor = Monitor(
        alarms_per_day=recipe.alarms_per_day,
        adaptation_window=recipe.adaptation_window,
        directions={resolve_column(name, "--direction"): side for name, side in recipe.directions.items()}
        or None,
        angle_columns=[resolve_column(name, "--angle") for name in recipe.angle_columns] or None,
        limits={resolve_column(name, "--limit"): bounds for name, bounds in recipe.limits.items()} or None,
    )
    return monitor.set_params(reject_rate=recipe.reject_rate) if recipe.reject_rate else monitor


def add_compass_angles(recipe: Recipe, samples: TableSamples) -> Recipe:
    """Return `recipe` with the columns whose name and range show a compass bearing as angles."""
    declared_names = Vocabulary(recipe.angle_columns)
    names = [
        name
        for name, values in samples.values.items()
        if values.dtype != object
        and "angle" in infer_name_hints(name)
        and not declared_names.find_match(name)
        # A plain angle, such as a blade's pitch, is circular only if its values wrap around.
        and is_angle_column("" if "angle" in name.lower() else name, values)
    ]
    if names:
        warnings.warn(
            f"Taken as degrees, where 359 is next to 0, as with --angle: {format_quoted_list(names)}.",
            stacklevel=2,
        )
    return replace(recipe, angle_columns=(*recipe.angle_columns, *names))


@dataclass(frozen=True, repr=False)
class LogModel(PivotingModel):
    """`estimator` is the monitor. In a fleet it is `machines[0]`'s, and `other_monitors` has the rest."""

    task = "monitor"

    machines: tuple[str, ...] = ()
    other_monitors: tuple[Monitor, ...] = ()

    @cached_property
    def monitors(self) -> dict[str | None, Monitor]:
        """Each machine's monitor. Without machines, the key is None."""
        return dict(zip(self.machines or [None], [self.estimator, *self.other_monitors], strict=True))

    @cached_property
    def machine_names_by_key(self) -> dict[str, str]:
        """Each machine's name, keyed by `normalize_machine_name`."""
        return {log_samples.normalize_machine_name(name): name for name in self.machines}

    @cached_property
    def _event_columns(self) -> list[str]:
        """The text columns that were empty in nearly all training rows."""
        values = {} if self.history is None else self.history.values
        sparse_categories = [
            name
            for name in self.columns.select_by_role("category")
            if name in values and np.mean(~compute_missing_mask(values[name])) <= MAX_EVENT_FRACTION
        ]
        return [*self.columns.select_by_role("blank", "empty"), *sparse_categories]

    def compute_event_mask(self, table: Table, values: FeatureValues) -> Array:
        """Return which rows of an aligned table are logger events. `values` are its features."""
        readings = (
            [column for column in values.values() if column.dtype != object] if self._event_columns else []
        )
        return compute_event_mask(table, readings, self._event_columns)

    @property
    def _ignores_utc_offsets(self) -> bool:
        """Whether the training rows are from schema version 1, which kept zoned times in UTC only."""
        return self.history is not None and self.history.utc_offsets is None

    @classmethod
    def from_estimator(cls, monitor: Monitor) -> Self:
        """Wrap a monitor that was fitted in Python."""
        names = getattr(monitor, "feature_names_in_", None)
        default_names = normalize_column_names([""] * monitor.n_features_in_)
        encoding = monitor.encoding_ or TableEncoding(
            tuple(map(ColumnEncoding, default_names if names is None else names))
        )
        roles = {} if monitor.time_column_ is None else {monitor.time_column_: "time"}
        for column in encoding.columns:
            roles[column.name] = "number" if column.categories is None else "category"
        columns = ColumnSchema(roles, names is not None)
        return cls(
            monitor,
            columns,
            encoding,
            Recipe(),
            (),
            {},
            None,
            {},
            DependenceColumns(None, monitor.time_column_),
        )

    @classmethod
    def check_recipe(cls, recipe: Recipe) -> None:
        build_monitor(recipe)

    def check_consistency(self) -> None:
        super().check_consistency()
        history = self.history
        features = self.columns.feature_names
        has_machine_column = self.columns.find_by_role("subject") is not None
        expected_ties = log_samples.get_dependence_columns(self.columns)
        if bool(self.machines) != has_machine_column or self.ties != expected_ties:
            raise ValueError("its machines, runs or times do not match the roles of its columns")
        if len(self.monitors) <= len(self.other_monitors) or not all(
            monitor.clock_ and list(getattr(monitor, "feature_names_in_", ())) == features
            for monitor in self.monitors.values()
        ):
            raise ValueError(f"it must have one monitor for each machine, with the columns {features}")
        if history is None or history.times is None or list(history.values) != features:
            raise ValueError(f"its training rows must have times, and the columns {features}")
        if set(group_rows_by_machine(history)) != set(self.monitors):
            raise ValueError("the machines of its training rows are not those of its monitors")
        # Raises if the time options do not suit the log's times.
        log_samples.drop_excluded_rows(log_samples.localize_samples(history, self.recipe), self.recipe)

    @classmethod
    def fit_from_table(
        cls,
        table: Table,
        columns: ColumnSchema,
        options: ColumnOptions,
        recipe: Recipe,
        progress: ProgressCallback | None,
    ) -> Self:
        columns = log_samples.include_meter_columns(columns)
        samples = log_samples.read_log_samples(table, columns, options, recipe)
        recipe = add_compass_angles(recipe, samples)
        unfitted = cls(
            estimator=build_monitor(recipe, columns),
            columns=columns,
            encoding=TableEncoding(()),
            recipe=recipe,
            normal=tuple(options.normal),
            ranges={},
            history=None,
            facts={"anomalies": int(np.sum(samples.labels != 1)), "excluded_rows": len(table) - len(samples)},
            ties=log_samples.get_dependence_columns(columns),
        )._with_layout_of(table)
        return unfitted._fit_monitors(table.source, samples.filter_rows(samples.labels == 1), progress)

    def prepare_update_table(self, table: Table, labels: LabelOptions) -> Table:
        table = super().prepare_update_table(table, labels)
        return table[~self.compute_event_mask(table, self.columns.read_features(table))]

    def apply_update(
        self, source: str, added: TableSamples, options: UpdateOptions, progress: ProgressCallback | None
    ) -> Self:
        assert self.history is not None
        if added.times is None:
            raise self._build_missing_time_error(source)
        clock = self.estimator.clock_
        has_same_type = (added.times.dtype.kind == "M") == (self.history.timestamps.values.dtype.kind == "M")
        if not has_same_type or has_placeholder_dates(added.times) != clock.is_time_of_day:
            raise TableError(f"{source} must give its times as the training log did: as {clock.time_type}.")
        added = replace(added, row_numbers=added.row_numbers + self.history.row_numbers.max())
        added = log_samples.localize_samples(added.filter_rows(added.labels == 1), self.recipe)
        if added.subjects is not None:
            machines = log_samples.unify_machine_names(added.subjects, self.machine_names_by_key)
            added = replace(added, subjects=machines)
        history = self.history
        if clock.is_time_of_day:
            history, added = log_samples.align_placeholder_dates(history, added)
        if self._ignores_utc_offsets:
            added = replace(added, utc_offsets=None)
        kept_history = log_samples.drop_excluded_rows(history, self.recipe)
        kept_added = log_samples.drop_excluded_rows(added, self.recipe)
        samples = log_samples.merge_samples(kept_history, kept_added, options)
        has_dropped_rows = options.max_rows or len(kept_history) < len(history)
        unchanged = (
            () if has_dropped_rows else self.monitors.keys() - group_rows_by_machine(kept_added).keys()
        )
        excluded_count = len(history) - len(kept_history) + len(added) - len(kept_added)
        model = replace(self, facts=self.facts | {"excluded_rows": excluded_count})
        return model._fit_monitors(source, samples, progress, unchanged)

    def refit_if_outdated(self, source: str) -> Self | None:
        """Refit monitors that have the score of release 0.2 to the saved rows. Return None if none has."""
        if self.history is None or not any(
            isinstance(monitor.baseline_, Version1Baseline) for monitor in self.monitors.values()
        ):
            return None
        return self._fit_monitors(source, self.history, None)

    def _fit_monitors(
        self,
        source: str,
        samples: TableSamples,
        progress: ProgressCallback | None,
        unchanged_machines: Collection[str | None] = (),
    ) -> Self:
        """Fit a monitor for each machine in `samples`, keeping those of `unchanged_machines`."""
        if not len(samples):
            suffix = " outside the periods of --exclude" if self.recipe.excluded_periods else ""
            raise TableError(f"{source} has no normal row{suffix}.")
        indices_by_machine = group_rows_by_machine(samples)
        encoding = TableEncoding.from_table(samples.values)
        monitors = {}
        ranges = {}
        for machine, indices in indices_by_machine.items():
            rows = samples[indices]
            try:
                monitors[machine] = (
                    self.monitors[machine] if machine in unchanged_machines else self._fit_monitor(rows)
                )
            except ValueError as error:
                machine_text = f", {quote_text(machine)}" if machine else ""
                raise TableError(f"{source}{machine_text}: {error}") from None
            ranges[machine] = NormalRanges.from_values(rows.values, encoding)
            if progress:
                progress(len(monitors), len(indices_by_machine))
        facts = self.facts | {"rows": len(samples)} | _count_time_irregularities(samples, monitors)
        model = replace(self, encoding=encoding, ranges=ranges, history=samples, facts=facts)
        return model._with_monitors(monitors)

    def _fit_monitor(self, rows: TableSamples) -> Monitor:
        monitor: Monitor = clone(self.estimator).fit(rows.values, rows.groups, times=rows.timestamps)
        if self.layout is not None:  # a slow tag is carried, and is missing until its first record
            rules = self.layout.rules
            step_counts = dict(zip(self.layout.column_names, rules.max_ages / rules.interval, strict=True))
            allow_gaps(monitor, np.array([step_counts.get(name, 0) for name in rows.values]))
        return monitor

    def _with_monitors(self, monitors: dict[str | None, Monitor]) -> Self:
        first, *others = monitors.values()
        return replace(
            self, estimator=first, machines=tuple(filter(None, monitors)), other_monitors=tuple(others)
        )

    def with_reject_rate(self, rate: float) -> Self:
        model = replace(self, recipe=replace(self.recipe, reject_rate=rate, alarms_per_day=None))
        return model._with_monitors(
            {name: monitor.with_reject_rate(rate) for name, monitor in self.monitors.items()}
        )

    def with_alarms_per_day(self, count: float) -> Self:
        model = replace(self, recipe=replace(self.recipe, reject_rate=None, alarms_per_day=count))
        return model._with_monitors(
            {name: monitor.with_alarms_per_day(count) for name, monitor in self.monitors.items()}
        )

    def with_excluded_periods(self, periods: Collection[str]) -> Self:
        if self.ties.time_column is None:
            return super().with_excluded_periods(periods)
        for period in periods:
            log_periods.parse_period(period)
        if self.history is not None:  # raises if the periods do not suit the log's times
            log_periods.compute_exclusion_mask(self.history[:1].timestamps, list(periods))
        merged = tuple(dict.fromkeys([*self.recipe.excluded_periods, *periods]))
        return replace(self, recipe=replace(self.recipe, excluded_periods=merged))

    def build_summary(self) -> dict[str, Any]:
        indices_by_machine = {} if self.history is None else group_rows_by_machine(self.history)
        machines = [
            {
                "name": name,
                "rows": len(indices_by_machine.get(name, ())),
                "reject_rate": monitor.reject_rate_,
                "reject_rate_interval": list(monitor.reject_rate_interval()),
                "alarms_per_day": monitor.expected_alarms_per_day(),
                "threshold": monitor.offset_,
                "seconds_per_row": monitor.clock_.mean_interval
                if monitor.clock_ and monitor.clock_.has_dates
                else None,
                "wandering": monitor.wandering_,
                "seasonal": monitor.seasonal_,
            }
            for name, monitor in self.monitors.items()
        ]
        options = {name: getattr(self.recipe, name) for name in LOG_OPTIONS}
        options |= {name: value for name, value in self.estimator.get_params().items() if name in options}
        summary = {"kind": "log", "method": "monitor", "holds_training_rows": self.history is not None}
        summary |= self._summarize_layout()
        return summary | options | {"machines": machines} | (machines[0] if None in self.monitors else {})

    def verdicts(self, data: Any, *, explain: bool = False, id: str | None = None) -> dict[str, Array]:
        return LogScorer(self, explain, id)(as_table(data))

    def create_scorer(
        self, *, explain: bool = False, id: str | None = None
    ) -> Callable[[Table], dict[str, Array]]:
        return LogScorer(self, explain, id)

    def _call_estimator(self, method: str, data: Any) -> Array:
        """Call `method` run by run. An excluded row gets +1 from `predict`, and NaN from the others."""
        table = self.columns.align_table(self.pivot_table(as_table(data)))
        values = self.columns.read_features(table)
        times = self.read_timestamps(table)
        is_excluded = self.compute_exclusion_mask(times, len(table)) | self.compute_event_mask(table, values)
        shape = (len(table), len(values)) if method == "explain" else (len(table),)
        results = np.ones(shape, np.intp) if method == "predict" else np.full(shape, np.nan)
        for (machine, _), run_indices in self.group_rows_by_run(table).items():
            if machine not in self.monitors:
                raise TableError(f"{table.source}: the model has no monitor for {quote_text(str(machine))}.")
            if len(indices := run_indices[~is_excluded[run_indices]]):
                results[indices] = getattr(self.monitors[machine], method)(
                    take_table_rows(values, indices), times and times[indices]
                )
        return results

    def group_rows_by_run(self, table: Table) -> dict[RunKey, IndexArray]:
        """Return the row indices of each run of an aligned table."""
        machines = None
        if subject := self.columns.find_by_role("subject"):
            names = table.normalize_texts(subject)
            machines = log_samples.unify_machine_names(names, self.machine_names_by_key)
        return log_samples.group_rows_by_run(machines, self.ties.read_groups(table), len(table))

    def read_timestamps(self, table: Table) -> Timestamps | None:
        """Read an aligned table's times. Return None if it is empty, or the monitor has no time column."""
        if self.ties.time_column is None:
            return None
        if self.ties.time_column not in table.columns:
            raise self._build_missing_time_error(table.source)
        if not len(table):
            return None
        times = self.columns.read_zoned_timestamps(table)
        clock = self.estimator.clock_
        if not clock.is_compatible(times.values):
            raise table.build_cell_error(
                0, self.ties.time_column, f"the times must be {clock.time_type}, as they were in training."
            )
        if self._ignores_utc_offsets:
            return Timestamps(times.values)
        zone_name = self.recipe.time_zone
        return times if zone_name is None else log_periods.localize_timestamps(times, zone_name)

    def compute_exclusion_mask(self, times: Timestamps | None, row_count: int) -> Array:
        """Return which rows lie in an excluded period, given the result of `read_timestamps`."""
        if times is None:
            return np.zeros(row_count, bool)
        return log_periods.compute_exclusion_mask(times, self.recipe.excluded_periods)

    def _build_missing_time_error(self, source: str) -> TableError:
        return TableError(
            f"{source} lacks the column {quote_text(str(self.ties.time_column))}, which gives the times."
        )


def _count_time_irregularities(samples: TableSamples, monitors: dict[str | None, Monitor]) -> dict[str, int]:
    """Count the entries of `_TIME_FACTS`: steps back in time, repeated times, pauses and runs."""
    counts = dict.fromkeys(_TIME_FACTS, 0)
    for key, indices in log_samples.group_rows_by_run(samples.subjects, samples.groups, len(samples)).items():
        clock = monitors[key.machine].clock_
        assert clock is not None
        seconds = clock.to_seconds(samples.timestamps.values[indices])
        intervals = np.diff(np.sort(seconds))
        counts["unsorted_times"] += int(np.sum(np.diff(seconds) < 0))
        counts["repeated_times"] += int(np.sum(intervals == 0))
        counts["pauses"] += int(np.isinf(clock.compute_interval_ratios(intervals)).sum())
        counts["runs"] += 1
    return counts


_RECIPE_CODEC = s.record(
    Recipe,
    **RECIPE_FIELDS,
    adaptation_window=s.plain.with_constraint(
        lambda window: window is None or type(window) in (int, str), "be a row count or a duration"
    ),
    directions=s.dict_of(s.text, s.option("high", "low"), "directions?"),
    angle_columns=s.tuple_of(s.text, "angle columns?"),
    limits=s.dict_of(s.text, s.tuple_of(s.optional(s.number()), 2), "limits?"),
    excluded_periods=s.tuple_of(s.text, "excluded periods?"),
    time_zone=s.optional(s.text),
)
_HISTORY_CODEC = s.record(
    TableSamples,
    **SAMPLE_FIELDS,
    utc_offsets=s.optional(s.floats("rows", low=-86_400, high=86_400, missing=True)),
)


def _upgrade_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Add the log options, unset, and the training rows' UTC offsets, unknown."""
    defaults = _RECIPE_CODEC.encode_value(Recipe())
    additions = {"recipe": {name: defaults[name] for name in LOG_OPTIONS}, "history": {"utc_offsets": None}}
    return fields | {
        key: fields[key] | added for key, added in additions.items() if isinstance(fields.get(key), dict)
    }


declare_table_model(
    LogModel,
    "log",
    3,
    {
        "recipe": _RECIPE_CODEC,
        "history": s.optional(_HISTORY_CODEC),
        "estimator": s.fitted_estimator(Monitor),
        "layout": LAYOUT_CODEC,
        "machines": s.tuple_of(s.text, "machines?"),
        "others": s.tuple_of(s.fitted_estimator(Monitor), "other monitors?").with_attribute("other_monitors"),
    },
    {1: _upgrade_version_1},
    **dict.fromkeys([*_TIME_FACTS, "excluded_rows"], s.count()),
)
