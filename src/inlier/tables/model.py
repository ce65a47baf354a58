"""`TableModel`: a fitted estimator together with its column schema, as `inlier fit` saves it."""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np

from inlier._data.encoding import TableEncoding
from inlier._data.indexing import take_table_rows
from inlier._data.output import FrameOutputMixin, support_frame_output
from inlier._features.one_hot import OneHotExtractor
from inlier._io.frames import as_table
from inlier._io.options import ColumnOptions, ProgressCallback, TableError
from inlier._io.table import Table, TextArray, concatenate_tables, normalize_column_names
from inlier._utils.docstrings import substitute_docstring
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.calibration.discoveries import Drift
from inlier.tables.column_checks import MIN_SHIFT_ROWS, TableProfile
from inlier.tables.columns import ColumnSchema, FeatureValues
from inlier.tables.reasons import NormalRanges
from inlier.tables.recipe import Recipe, UpdateOptions
from inlier.tables.samples import (
    DependenceColumns,
    TableSamples,
    build_estimator_input,
    read_row_ids,
)

PREDICTION_LABELS = np.array(["anomaly", "normal"], dtype=object)
EXCLUDED_LABEL = "excluded"
"""The prediction for a log's row that lies in an excluded period."""
_SHIFT_SAMPLE_SIZE = 4000
_expand_docstring = substitute_docstring(
    data="""
    data : data frame, mapping of columns or Table
        The input rows. Columns are matched by name, and extra columns are ignored.
    """
)

type ResultColumns = list[tuple[str, Array]]


@dataclass(frozen=True)
class LabelOptions:
    """The options --label, --normal and --ignore of an update."""

    column: str | None
    normal: Sequence[str]
    ignored_names: Sequence[str]


@dataclass(frozen=True)
class ScoringBatch:
    """A batch to score: the aligned table, its feature columns, and the estimator input `X`."""

    table: Table
    values: FeatureValues
    X: Any
    subjects: TextArray | None

    def __len__(self) -> int:
        return len(self.table)

    def take(self, indices: IndexArray) -> tuple[FeatureValues, Any]:
        """Return `values` and `X` at these row indices."""
        return take_table_rows(self.values, indices), take_table_rows(self.X, indices)

    @property
    def arguments(self) -> tuple[Any, ...]:
        return (self.X,) if self.subjects is None else (self.X, self.subjects)


@dataclass(frozen=True, repr=False)
class TableModel(FrameOutputMixin):
    """A fitted estimator together with the column handling of the command line.

    Its methods take a data frame or a mapping of columns, and match the columns by name. They warn if a
    batch's distribution differs from the training table's. `inlier.tables.fit_table` creates one, and
    `inlier.load` returns one for a file written by `inlier fit`.

    Parameters
    ----------
    estimator : estimator
        The fitted detector, classifier, `PerSubject` or `Monitor`.
    columns : ColumnSchema
        The role and the format of each training column.
    encoding : TableEncoding
        The categories of the training rows.
    recipe : Recipe
        The training options.
    normal : tuple of str
        The labels of the normal rows, if the table had labels.
    ranges : dict
        The normal ranges that reasons quote, keyed by machine, or by None without machines.
    history : TableSamples or None
        The training rows, stored only if the estimator also stores them.
    facts : dict
        Training statistics, such as the row count and the excluded rows.
    ties : DependenceColumns
        The columns that gave the rows' groups and their order.
    profile : TableProfile
        Column statistics for detecting distribution shift in a batch.
    _sklearn_output_config : dict
        The setting of `set_output`, which copies of the model keep.

    Attributes
    ----------
    task : {"detector", "classifier", "subjects", "monitor", "series"}
        The kind of model.

    Examples
    --------
    >>> import numpy as np
    >>> heat, load = np.random.default_rng(0).normal(50, 2, (2, 200))
    >>> from inlier.tables import fit_table
    >>> model = fit_table({"heat": heat, "load": load})
    >>> model.verdicts({"heat": [90], "load": [50]}, explain=True)["reasons"][0]
    'heat = 90 (normal 45.3 to 53.8)'
    """

    task: ClassVar[Literal["detector", "classifier", "subjects", "monitor", "series"]]

    estimator: Any
    columns: ColumnSchema
    encoding: TableEncoding
    recipe: Recipe
    normal: tuple[str, ...]
    ranges: dict[str | None, NormalRanges]
    history: TableSamples | None
    facts: dict[str, Any]
    ties: DependenceColumns = field(default_factory=DependenceColumns)
    profile: TableProfile = field(default_factory=lambda: TableProfile({}))
    _sklearn_output_config: dict[str, str] = field(default_factory=dict, kw_only=True, compare=False)

    @classmethod
    def fit_from_table(
        cls,
        table: Table,
        columns: ColumnSchema,
        options: ColumnOptions,
        recipe: Recipe,
        progress: ProgressCallback | None,
    ) -> Self:
        """Fit to a table whose column roles have been assigned."""
        raise NotImplementedError

    @classmethod
    def check_recipe(cls, recipe: Recipe) -> None:
        """Raise `TableError` if `recipe` has options that this task does not support."""
        recipe.build_estimator("detector")

    def apply_update(
        self, source: str, added: TableSamples, options: UpdateOptions, progress: ProgressCallback | None
    ) -> Self:
        """Return a copy that is also fitted to the rows `added`."""
        raise NotImplementedError

    def check_consistency(self) -> None:
        """Raise `ValueError` if the fields of a loaded model are inconsistent."""

    def build_summary(self) -> dict[str, Any]:
        """Return the task-specific entries of `summarise`."""
        raise NotImplementedError

    def _compute_result_columns(self, rows: ScoringBatch, explain: bool) -> ResultColumns:
        """Return the result columns, without the id column."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"TableModel({self.estimator!r}, features={self.columns.feature_names})"

    @property
    def is_classifier(self) -> bool:
        """Whether the model predicts classes instead of normal or anomaly."""
        return self.task == "classifier"

    @property
    def can_update(self) -> bool:
        """Whether `update_table` supports this model."""
        return self.history is not None

    @property
    def classes_(self) -> Array:
        """A classifier's classes, in the order of `predict_proba`."""
        return np.asarray(self.estimator.classes_)

    @property
    def feature_names_in_(self) -> Array:
        """The feature names, in the column order of `explain`."""
        return np.array(self.columns.feature_names, dtype=object)

    @property
    def offset_(self) -> float:
        """A detector's threshold on `score_samples`."""
        return float(self.estimator.offset_)

    @property
    def input_columns(self) -> ColumnSchema:
        """The columns of an input table: `columns`, unless the model pivots or resamples a log."""
        return self.columns

    def convert_blocks(self, blocks: Iterable[Table], labels: LabelOptions | None = None) -> Iterator[Table]:
        """Convert the blocks of a whole table from `input_columns` to `columns`. An update gives `labels`."""
        return iter(blocks)

    def prepare_update_table(self, table: Table, labels: LabelOptions) -> Table:
        """Return the rows of `table` that an update may add, aligned to `columns`."""
        return self.columns.align_table(concatenate_tables(list(self.convert_blocks([table], labels))))

    @property
    def verbatim_columns(self) -> list[str]:
        """The columns to read as text, so that values such as "007" are not parsed as numbers."""
        return self.columns.select_by_role("id", "subject", "category", "label")

    @_expand_docstring
    def predict(self, data: Any) -> Array:
        """Predict each row.

        Parameters
        ----------
        $data

        Returns
        -------
        ndarray of shape (n_samples,)
            +1 for a normal row and -1 for an anomaly, or each row's class.
        """
        return self._call_estimator("predict", data)

    @_expand_docstring
    def score_samples(self, data: Any) -> FloatArray:
        """Score each row.

        Parameters
        ----------
        $data

        Returns
        -------
        ndarray of shape (n_samples,)
            Higher is more normal.
        """
        return self._call_estimator("score_samples", data)

    @_expand_docstring
    def decision_function(self, data: Any) -> FloatArray:
        """Compute `score_samples` minus `offset_`.

        Parameters
        ----------
        $data

        Returns
        -------
        ndarray of shape (n_samples,)
            Below 0 is an anomaly.
        """
        return self._call_estimator("decision_function", data)

    @_expand_docstring
    def p_values(self, data: Any) -> FloatArray:
        """Compute the fraction of normal rows expected to score no higher than each row.

        Parameters
        ----------
        $data

        Returns
        -------
        ndarray of shape (n_samples,)
            Below the reject rate exactly for the anomalies.
        """
        return self._call_estimator("p_values", data)

    @_expand_docstring
    def predict_proba(self, data: Any) -> FloatArray:
        """Compute a classifier's class probabilities.

        Parameters
        ----------
        $data

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            In the order of `classes_`.
        """
        return self._call_estimator("predict_proba", data)

    @support_frame_output
    @_expand_docstring
    def explain(self, data: Any) -> FloatArray:
        """Compute each column's contribution to each row's score or probability.

        Parameters
        ----------
        $data

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            In the order of `feature_names_in_`.
        """
        return OneHotExtractor(self.encoding).aggregate_contributions(self._call_estimator("explain", data))

    def with_reject_rate(self, rate: float) -> Self:
        """Set another threshold, without refitting.

        Parameters
        ----------
        rate : float
            The fraction of new normal rows to reject.

        Returns
        -------
        TableModel
            A copy; this model is not modified.
        """
        recipe = replace(self.recipe, reject_rate=rate, accept_rate=None)
        return replace(self, estimator=self.estimator.with_reject_rate(rate), recipe=recipe)

    def with_alarms_per_day(self, count: float) -> Self:
        """Set another threshold for a monitor, without refitting.

        Parameters
        ----------
        count : float
            The false alarms allowed per machine per day.

        Returns
        -------
        TableModel
            A copy; this model is not modified.
        """
        raise TableError("--alarms-per-day is for a model that was fitted with --time.")

    def with_excluded_periods(self, periods: Collection[str]) -> Self:
        """Exclude more periods of a log from scoring, and from training at the next update.

        Parameters
        ----------
        periods : collection of str
            Each as "START/END": two ISO 8601 times, or two numbers.

        Returns
        -------
        TableModel
            A copy; this model is not modified.
        """
        raise TableError("--exclude is for a model that was fitted with --time.")

    def with_decision(
        self, min_recall: float | None = None, miss_cost: float | None = None, prevalence: float | None = None
    ) -> Self:
        """Set another threshold for a classifier, without refitting.

        Parameters
        ----------
        min_recall : float, optional
            The required recall of the positive class.
        miss_cost : float, optional
            The cost of a false negative, relative to a false positive.
        prevalence : float, optional
            The fraction of positive rows in deployment.

        Returns
        -------
        TableModel
            A copy; this model is not modified.
        """
        raise TableError("--min-recall, --miss-cost and --prevalence are for a classifier, not a detector.")

    def with_missing(self, codes: Sequence[str]) -> Self:
        """Treat additional codes as missing values.

        Parameters
        ----------
        codes : sequence of str
            The codes, such as "-999". "none" drops the codes detected in training.

        Returns
        -------
        TableModel
            A copy; this model is not modified.
        """
        return replace(self, columns=self.columns.with_missing_codes(codes)) if codes else self

    def detect_shifts(self, table: Table) -> dict[str, str]:
        """Return a message for each column of an aligned table that has shifted from the training rows."""
        if len(table) < MIN_SHIFT_ROWS:
            return {}
        return self.profile.detect_shifts(
            self.columns.read_features(table[:: len(table) // _SHIFT_SAMPLE_SIZE + 1])
        )

    def find_drift(self, verdicts: dict[str, Array]) -> Drift | None:
        """Find a range of consecutive rows whose scores have drifted.

        Parameters
        ----------
        verdicts : dict of str to ndarray
            The result of `verdicts` for one batch.

        Returns
        -------
        Drift or None
            None if there is no drift, and for a classifier, a monitor or a model with subjects.
        """
        return None

    @support_frame_output
    @_expand_docstring
    def verdicts(self, data: Any, *, explain: bool = False, id: str | None = None) -> dict[str, Array]:
        """Compute the columns that `inlier predict` writes.

        Parameters
        ----------
        $data
        explain : bool, default=False
            Whether flagged rows get their reasons and their nearest training rows.
        id : str, optional
            The id column, if it differs from the one used in training.

        Returns
        -------
        dict of str to ndarray
            One entry for each row in each column.
        """
        verdicts = self._compute_verdicts(self._prepare_and_check_batch(data), explain, id)
        if drift := self.find_drift(verdicts):
            warnings.warn(drift.to_warning(), stacklevel=2)
        return verdicts

    def _compute_verdicts(self, batch: ScoringBatch, explain: bool, id: str | None) -> dict[str, Array]:
        results = self._compute_result_columns(batch, explain)
        name = self.columns.find_by_role("id") if id is None else batch.table.resolve_column(id, "--id")
        return prepend_id_column(batch.table, name, results)

    def create_scorer(
        self, *, explain: bool = False, id: str | None = None
    ) -> Callable[[Table], dict[str, Array]]:
        """Return a function that computes `verdicts` for consecutive blocks. A monitor's is stateful."""
        return lambda table: self._compute_verdicts(self._prepare_batch(table), explain, id)

    def _call_estimator(self, method: str, data: Any) -> Array:
        return np.asarray(getattr(self.estimator, method)(*self._prepare_and_check_batch(data).arguments))

    def _prepare_and_check_batch(self, data: Any) -> ScoringBatch:
        batch = self._prepare_batch(data)
        for shift in self.detect_shifts(batch.table).values():
            warnings.warn(shift, skip_file_prefixes=(str(Path(__file__).parent),), stacklevel=2)
        return batch

    def _prepare_batch(self, data: Any) -> ScoringBatch:
        table = self.columns.align_table(as_table(data))
        values = self.columns.read_features(table)
        X = build_estimator_input(self.estimator, self.encoding, values, table.source, table.row_numbers)
        subject = self.columns.find_by_role("subject")
        return ScoringBatch(table, values, X, table.normalize_texts(subject) if subject else None)


def build_detector_columns(accepted: Array, scores: FloatArray, p_values: FloatArray) -> ResultColumns:
    """Return the result columns common to all detectors. Each argument has shape (n_samples,)."""
    return [
        ("prediction", PREDICTION_LABELS[accepted.astype(np.intp)]),
        ("score", scores),
        ("p_value", p_values),
    ]


def prepend_id_column(table: Table, identifier: str | None, results: ResultColumns) -> dict[str, Array]:
    """Prepend the column `identifier` to `results`, or the row numbers if the table lacks it."""
    id_name = "row"
    ids: Array = table.row_numbers
    if identifier and identifier in table.columns:
        id_name = identifier
        ids = read_row_ids(table, identifier)
    # The last duplicate is renamed, so an id column called "score" does not displace the result column.
    *names, id_name = normalize_column_names([*(name for name, _ in results), id_name])
    return {id_name: ids, **dict(zip(names, (column for _, column in results), strict=True))}
