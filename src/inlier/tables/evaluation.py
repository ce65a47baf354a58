"""Evaluate and compare methods on one table."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from inlier import evaluation
from inlier._data.encoding import TableEncoding
from inlier._features.one_hot import OneHotEstimator
from inlier._io.options import ColumnOptions, ProgressCallback, TableError, quote_text
from inlier._utils.tags import get_estimator_tags
from inlier.evaluation import ClassifierEvaluation, DetectorEvaluation
from inlier.evaluation.detectors import evaluate_anomaly_amounts
from inlier.evaluation.summaries import fill_evaluation_docstring
from inlier.tables.column_checks import TableProfile, detect_label_leakage
from inlier.tables.column_roles import TEXT_ROLE
from inlier.tables.columns import ColumnSchema, prepare_training_table
from inlier.tables.fitting import resolve_estimator_role
from inlier.tables.recipe import EstimatorRole, Recipe
from inlier.tables.samples import (
    DependenceColumns,
    TableSamples,
    build_estimator_input,
    build_table_encoding,
    infer_column_schema,
    read_samples,
)
from inlier.tables.subject_model import build_subject_estimator
from inlier.tables.text_models import adapt_recipe_to_text

Result = DetectorEvaluation | ClassifierEvaluation

_CLASSIFIER_METRICS = ("f1", "g_mean", "balanced_accuracy", "accuracy", "average_precision", "log_loss")
_KNOWN_ANOMALY_COUNTS = (0, 1, 3, 10)
_TUNING_ANOMALY_FRACTION = 0.5


@fill_evaluation_docstring
@dataclass(frozen=True)
class Comparison:
    """Several methods' results on the same splits of one table.

    Parameters
    ----------
    source : str
        The table's name in messages.
    results : dict of str to DetectorEvaluation or ClassifierEvaluation
        Each method's evaluation, best first: by ROC AUC for detectors and by F1 for classifiers.
    by_known_anomalies : dict of str to dict
        For a method that learns from labeled anomalies, its evaluation with 0, 1, 3, 10 and "all" of them.
    failures : dict of str to str
        The error message of each method that could not be evaluated.
    notes : list of str
        Which columns gave the rows' order and their groups, if any did.
    columns : ColumnSchema
        The role of each column.
    encoding : TableEncoding
        The feature columns and their categories in the full table. Each split fits its own encoding.
    samples : TableSamples
        The rows, in time order if there is a time column. The results' row indices refer to these.
    X : ndarray or dict of columns
        The same rows, as estimator input.
    warnings : list of str
        Conditions that bias the metrics, such as label leakage.
    time_column : str or None
        The column whose values delimit the periods of a forward test.

    Examples
    --------
    $table
    >>> comparison = inlier.tables.evaluate_table(table, columns, rounds=2)
    >>> list(comparison.results), list(comparison.by_known_anomalies["auto"])
    (['auto'], [0, 1, 3, 'all'])
    """

    source: str
    results: dict[str, Result]
    by_known_anomalies: dict[str, dict[int | str, Result]]
    failures: dict[str, str]
    notes: list[str]
    columns: ColumnSchema
    encoding: TableEncoding
    samples: TableSamples
    X: Any
    warnings: list[str]
    time_column: str | None

    def to_dict(self, prevalence: float | None = None) -> dict[str, Any]:
        """Return the results as plain values, as `inlier evaluate --json` prints them.

        Parameters
        ----------
        prevalence : float, default=None
            Also report precision and alarms per 1,000 rows at this fraction of positive rows.

        Returns
        -------
        dict
            "kind", "protocol", "rows", "columns", "results", "failures" and "notes".
        """
        best = next(iter(self.results.values()))
        return {
            "kind": "detector" if isinstance(best, DetectorEvaluation) else "classifier",
            "protocol": best.protocol,
            "rows": len(self.samples),
            "columns": self.columns.roles,
            "results": [
                {"method": name, "protocol": result.protocol}
                | _serialize_result(result, prevalence)
                | self._serialize_by_known_anomalies(name)
                for name, result in self.results.items()
            ],
            "failures": self.failures,
            "notes": self.notes,
        }

    def _serialize_by_known_anomalies(self, name: str) -> dict[str, Any]:
        entries = [
            {"known_anomalies": result.known_anomaly_count} | _summarize_metrics(vars(result.rates))
            for result in self.by_known_anomalies.get(name, {}).values()
            if isinstance(result, DetectorEvaluation)
        ]
        return {"by_known_anomalies": entries} if entries else {}


def _summarize_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    """Return each metric's mean under its name, and all standard deviations under "std"."""
    return {name: metric.mean for name, metric in metrics.items()} | {
        "std": {name: metric.std for name, metric in metrics.items()}
    }


def _serialize_result(result: Result, prevalence: float | None) -> dict[str, Any]:
    """Convert one evaluation to JSON-compatible values."""
    screening = {"screening": asdict(result.screening(prevalence))} if prevalence else {}
    if isinstance(result, ClassifierEvaluation):
        overall = {name: getattr(result, name) for name in _CLASSIFIER_METRICS}
        classes = [
            {
                "label": class_result.label,
                "rows": class_result.rows,
                **_summarize_metrics(
                    {
                        "precision": class_result.precision,
                        "recall": class_result.recall,
                        "f1": class_result.f1,
                    }
                ),
            }
            for class_result in result.classes
        ]
        details = {"pos_label": result.pos_label, "confusion": result.confusion, "untested": result.untested}
        details["tested_prevalence"] = result.tested_prevalence
        if result.open_set is not None:
            details["open_set"] = _summarize_metrics(vars(result.open_set))
        return _summarize_metrics(overall) | {"classes": classes} | details | screening
    return (
        _summarize_metrics(vars(result.rates))
        | screening
        | {
            "known_anomalies": result.known_anomaly_count,
            "dial": [asdict(row) for row in result.dial()],
            "periods": [asdict(period) for period in result.periods],
            "subjects": {name: _summarize_metrics(vars(rates)) for name, rates in result.subjects.items()},
            "worst_subjects": result.worst_subjects(by="balanced_loss"),
            "skipped_subjects": result.skipped,
        }
    )


@fill_evaluation_docstring
def evaluate_table(
    data: Any,
    columns: ColumnOptions | None = None,
    recipes: Sequence[Recipe] = (),
    *,
    rounds: int | None = None,
    order: str | None = None,
    train_first: int | None = None,
    progress: ProgressCallback | None = None,
) -> Comparison:
    """Evaluate and compare methods on a table, as `inlier evaluate` does.

    As in `fit`, a date column gives the rows' order, and a repeating id or `columns.group` their groups.

    Parameters
    ----------
    data : data frame, mapping of columns or Table
        The rows.
    columns : ColumnOptions, default=None
        Column roles that override the inferred ones.
    recipes : sequence of Recipe, default=()
        The methods to compare; the default method if there are none.
    rounds : int, default=None
        The number of repeated splits; None is the default of `inlier.evaluation`.
    order : str, default=None
        A column of dates or numbers by which to test forward in time.
    train_first : int, default=None
        Test forward in time, after this many training rows, of each subject if there are subjects.
    progress : callable, default=None
        Called with the completed and the total number of splits, over all methods.

    Returns
    -------
    Comparison
        Each method's results.

    Examples
    --------
    $table
    >>> recipes = [inlier.tables.Recipe(method="knn")]
    >>> inlier.tables.evaluate_table(table, columns, recipes).results["knn"].rates.far.mean
    0.0
    """
    options = columns or ColumnOptions()
    table = prepare_training_table(data, options)
    recipes = recipes or [Recipe()]
    role = resolve_estimator_role(options)
    schema = infer_column_schema(table, options, assume_normal=options.label is None)
    ties = DependenceColumns.from_table(table, schema)
    if order is not None:
        order = table.resolve_column(order, "--order")
        ties = replace(ties, time_column=order)
        schema.read_timestamps(table, order)  # raises if the column is not readable as times
        if order in schema.feature_names and len(schema.feature_names) > 1 and order not in options.use:
            schema = replace(schema, roles=schema.roles | {order: "ignored"})
    samples = read_samples(table, schema, schema.find_by_role("label"), options.normal, ties).sort_by_time()
    encoding = build_table_encoding(samples.values, schema.select_by_role(TEXT_ROLE))
    X = samples.values if encoding.is_categorical.any() else encoding.encode_table(samples.values)
    forward_parameters = {"order": samples.times, "train_first": train_first} if order or train_first else {}
    task = _EvaluationTask(
        role, table.source, samples, encoding, X, {"repeats": rounds, **forward_parameters}
    )
    recipes = [adapt_recipe_to_text(recipe, schema) for recipe in recipes]
    recipes = [recipe.resolve_pos_label(set(samples.labels.tolist())) for recipe in recipes]
    recipes_by_name = {recipe.find_method(role).name: recipe for recipe in recipes}
    evaluations: dict[str, dict[Any, Result]] = {}
    failures: dict[str, str] = {}
    for run_index, (name, recipe) in enumerate(recipes_by_name.items()):

        def report_progress(fit_count: int, total: int, run_index: int = run_index) -> None:
            if progress:
                progress(run_index * total + fit_count, len(recipes_by_name) * total)

        try:
            evaluations[name] = task.evaluate_recipe(recipe, report_progress)
        except ValueError as error:
            failures[name] = str(error)
            if len(failures) == len(recipes_by_name):
                raise (
                    error if isinstance(error, TableError) else TableError(f"{table.source}: {error}")
                ) from None
    results = {name: next(iter(by_count.values())) for name, by_count in evaluations.items()}
    ranked = dict(sorted(results.items(), key=lambda item: -_get_ranking_metric(item[1])))
    by_known_anomalies = {
        name: {
            anomaly_count: by_count[anomaly_count]
            for anomaly_count in (*_KNOWN_ANOMALY_COUNTS, "all")
            if anomaly_count in by_count
        }
        for name, by_count in evaluations.items()
        if len(by_count) > 1
    }
    shifts = _detect_forward_shifts(next(iter(ranked.values())), samples) if forward_parameters else []
    warning_messages = [*detect_label_leakage(samples.values, samples.labels), *shifts]
    for message in warning_messages:
        warnings.warn(message, stacklevel=2)
    notes = _format_dependence_notes(ties, samples)
    return Comparison(
        table.source,
        ranked,
        by_known_anomalies,
        failures,
        notes,
        schema,
        encoding,
        samples,
        X,
        warning_messages,
        ties.time_column,
    )


@dataclass(frozen=True)
class _EvaluationTask:
    """The samples and the split parameters shared by all evaluated methods."""

    role: EstimatorRole
    source: str
    samples: TableSamples
    encoding: TableEncoding
    X: Any
    split_parameters: dict[str, Any]

    def list_known_anomaly_counts(self, recipe: Recipe) -> list[float | str]:
        """List the numbers of labeled anomalies to train with. The first entry matches `fit`."""
        if (self.samples.labels == 1).all():
            return [0]
        if recipe.find_method(self.role).known_anomalies:
            return ["all", *_KNOWN_ANOMALY_COUNTS]
        return [_TUNING_ANOMALY_FRACTION if recipe.tune else 0]

    def evaluate_recipe(self, recipe: Recipe, progress: ProgressCallback) -> dict[Any, Result]:
        """Return the evaluation for each number of labeled anomalies. The first entry matches `fit`."""
        samples = self.samples
        method = recipe.build_estimator(self.role)
        estimator = recipe.wrap_estimator(method)
        settings: dict[str, Any] = self.split_parameters | {"progress": progress}
        # Raises for an unsupported missing value, with its row number in the file.
        build_estimator_input(method, self.encoding, samples.values, self.source, samples.row_numbers)
        if self.X is samples.values and not get_estimator_tags(method).supports_categorical:
            estimator = OneHotEstimator(estimator)
        if self.role == "classifier":
            settings |= {
                "repeats": settings["repeats"] or 1,
                "pos_label": method.get_params().get("pos_label"),
            }
            groups = samples.encode_groups()
            return {
                0: evaluation.evaluate_classifier(
                    estimator, self.X, samples.labels, groups=groups, **settings
                )
            }
        labels = None if (samples.labels == 1).all() else samples.labels
        if samples.subjects is not None:
            if (cohort_estimator := build_subject_estimator(recipe)).detector is None:
                estimator = cohort_estimator
            return {0: evaluation.evaluate_subjects(estimator, self.X, samples.subjects, labels, **settings)}
        amounts = self.list_known_anomaly_counts(recipe)
        groups = samples.encode_groups()
        return dict(evaluate_anomaly_amounts(estimator, self.X, labels, amounts, groups=groups, **settings))


def _get_ranking_metric(result: Result) -> float:
    metric = result.rates.roc_auc.mean if isinstance(result, DetectorEvaluation) else result.f1.mean
    return -1 if math.isnan(metric) else metric


def _format_dependence_notes(ties: DependenceColumns, samples: TableSamples) -> list[str]:
    columns_by_purpose = {
        "order": ties.time_column,
        "groups": ties.group_column if samples.subjects is None else None,
    }
    return [
        f"Column {quote_text(name)} gives the rows' {purpose}."
        for purpose, name in columns_by_purpose.items()
        if name
    ]


def _detect_forward_shifts(result: Result, samples: TableSamples) -> list[str]:
    """Return the shift warnings for a forward test's normal test rows against its training rows."""
    if isinstance(result, DetectorEvaluation):
        train = np.concatenate([trial.train for trial in result.trials])
        test = np.concatenate([trial.rows[trial.is_normal] for trial in result.trials])
    else:
        test = result.trials[0].rows
        train = np.arange(test.min())
    training = samples[train]
    shifts = TableProfile.from_values(training.values, training.subjects).detect_shifts(samples[test].values)
    return [f"In the tested rows: {shift}" for shift in shifts.values()]
