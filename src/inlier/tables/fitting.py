"""Fit, update and summarize table models."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inlier._data.encoding import ColumnEncoding, TableEncoding
from inlier._data.text import normalize_label
from inlier._features.text_columns import TextEstimator
from inlier._io.frames import as_table
from inlier._io.number_parsing import is_missing_token
from inlier._io.options import ColumnOptions, ProgressCallback, TableError, format_quoted_list, quote_text
from inlier._io.table import Table, normalize_column_names
from inlier._utils.tags import get_estimator_tags, get_final_estimator
from inlier.tables.classifier_model import ClassifierModel
from inlier.tables.column_roles import TEXT_ROLE
from inlier.tables.columns import ColumnSchema, prepare_training_table
from inlier.tables.detector_model import DetectorModel
from inlier.tables.model import LabelOptions, TableModel
from inlier.tables.open_set_model import OpenSetModel
from inlier.tables.recipe import EstimatorRole, Recipe, UpdateOptions
from inlier.tables.samples import (
    build_estimator_input,
    check_no_label_columns,
    get_column_categories,
    infer_column_schema,
    read_samples,
)
from inlier.tables.text_models import adapt_recipe_to_text, select_text_model_class, wrap_text_estimator


def resolve_estimator_role(options: ColumnOptions) -> EstimatorRole:
    """Return whether `options` request a detector or a classifier."""
    if options.label is None or options.normal:
        return "detector"
    if options.by is not None:
        raise TableError("--by is for detectors: add --normal VALUE, or drop --label.")
    return "classifier"


def select_model_class(options: ColumnOptions, recipe: Recipe) -> type[TableModel]:
    """Return the model class for `options`. Monitors and subjects are imported lazily, for startup time."""
    if recipe.method == "subsequence":
        from inlier.tables.series_model import SeriesModel, check_series_options

        check_series_options(options)
        return SeriesModel
    if options.time is not None:
        from inlier.tables.log_model import LogModel, should_fit_monitor

        if should_fit_monitor(options, recipe):
            return LogModel
    if resolve_estimator_role(options) == "classifier":
        return OpenSetModel if recipe.open_set else ClassifierModel
    if options.by is not None:
        from inlier.tables.subject_model import SubjectsModel

        return SubjectsModel
    return DetectorModel


def fit_table(
    data: Any,
    columns: ColumnOptions | None = None,
    recipe: Recipe | None = None,
    *,
    progress: ProgressCallback | None = None,
) -> TableModel:
    """Fit a model to a table, as `inlier fit` does.

    Parameters
    ----------
    data : data frame, mapping of columns or Table
        The training rows. `read_table` reads them from a file.
    columns : ColumnOptions, optional
        Column roles that override the inferred ones. They also select the model's task.
    recipe : Recipe, optional
        The method and its settings; `AutoDetector` or `AutoClassifier` by default.
    progress : callable, optional
        Called with the subjects enrolled so far and their total.

    Returns
    -------
    TableModel
        The fitted model.

    Examples
    --------
    >>> import numpy as np
    >>> from inlier.tables import fit_table
    >>> heat, load = np.random.default_rng(0).normal(50, 2, (2, 200))
    >>> fit_table({"heat": heat, "load": load}).predict({"heat": [50, 90], "load": [50, 50]})
    array([ 1, -1])
    """
    options = columns or ColumnOptions()
    recipe = recipe or Recipe()
    if select_model_class(options, recipe).task in ("monitor", "series"):
        from inlier.tables.log_pivot import prepare_log

        data, options = prepare_log([as_table(data)], options, recipe.angle_columns)
    table = prepare_training_table(data, options)
    schema = infer_column_schema(table, options, assume_normal=options.label is None)
    recipe = adapt_recipe_to_text(recipe, schema)
    model_class = select_model_class(options, recipe)
    if schema.find_by_role(TEXT_ROLE) is not None:
        model_class = select_text_model_class(model_class)
    return model_class.fit_from_table(table, schema, options, recipe, progress)


def update_table(
    model: TableModel,
    data: Any,
    *,
    replace_subjects: bool = False,
    keep: int | None = None,
    anomalies: bool = False,
    label: str | None = None,
    normal: Sequence[str] = (),
    ignore: Sequence[str] = (),
    progress: ProgressCallback | None = None,
) -> TableModel:
    """Add confirmed rows to a model, as `inlier update` does.

    Parameters
    ----------
    model : TableModel
        A model of a neighbor detector, of subjects or of a log. It is not modified.
    data : data frame, mapping of columns or Table
        The new rows. Unknown subjects are enrolled.
    replace_subjects : bool, default=False
        Discard the earlier rows of the subjects in `data`.
    keep : int, optional
        Keep only this many of the newest rows.
    anomalies : bool, default=False
        Treat every row of `data` as a confirmed anomaly.
    label : str, optional
        The label column. Defaults to the training table's, if `data` has it.
    normal : sequence of str, default=()
        The labels of the normal rows; as in training by default.
    ignore : sequence of str, default=()
        Columns to exempt from the check for label columns.
    progress : callable, optional
        Called with the subjects enrolled so far and their total.

    Returns
    -------
    TableModel
        The model with the rows added.

    Examples
    --------
    >>> import numpy as np
    >>> from inlier.tables import fit_table, summarise, update_table
    >>> heat = np.random.default_rng(0).normal(50, 2, 150)
    >>> summarise(update_table(fit_table({"heat": heat[:100]}), {"heat": heat[100:]}))["rows"]
    150
    """
    if not model.can_update:
        raise TableError(
            f"This {type(model.estimator).__name__} cannot be updated. Fit it again on all the rows; "
            "the detectors auto, knn and llr can be updated."
        )
    if replace_subjects and model.columns.find_by_role("subject") is None:
        raise TableError("--replace is for a model with subjects, and this one was fitted without --by.")
    if replace_subjects and keep:
        raise TableError("--replace discards all of a subject's earlier rows, so it does not go with --keep.")
    table = model.prepare_update_table(as_table(data), LabelOptions(label, normal, ignore))
    if model.input_columns is not model.columns:  # pivoting has dropped the other columns
        ignore = [name for name in ignore if name in table.columns]
    label = model.columns.find_by_role("label") if label is None else table.resolve_column(label, "--label")
    label = label if label in table.columns else None
    normal = tuple(normal) or model.normal
    supports_anomalies = (
        model.task == "detector" and get_estimator_tags(model.estimator).supports_labeled_anomalies
    )
    if anomalies and not supports_anomalies:
        raise TableError("--anomalies is for a detector of --method auto, without --by, --time or text.")
    if anomalies or (supports_anomalies and label and _are_all_anomalies(model, table, label, normal)):
        added = read_samples(table, model.columns, None, (), model.ties)
        added = replace(added, labels=-added.labels)
    else:
        _check_labels(model, table, label, normal, ignore)
        added = read_samples(table, model.columns, label, normal, model.ties)
    if model.task == "detector":  # raises for an unsupported missing value, with its row in this table
        build_estimator_input(model.estimator, model.encoding, added.values, table.source, added.row_numbers)
    for shift in model.detect_shifts(table[added.labels == 1]).values():
        warnings.warn(shift, stacklevel=2)
    options = UpdateOptions(replace_subjects=replace_subjects, max_rows=keep)
    updated = model.apply_update(table.source, added, options, progress)
    facts = {"added_rows": int(np.sum(added.labels == 1)), "added_anomalies": int(np.sum(added.labels != 1))}
    return replace(updated, facts=updated.facts | facts)


def _are_all_anomalies(model: TableModel, table: Table, label: str, normal: Sequence[str]) -> bool:
    """Return whether all rows share one anomaly label. It may be a typo, so most must score as anomalies."""
    labels = set(map(normalize_label, table.normalize_texts(label)))
    if (
        len(labels) != 1
        or not normal
        or labels & set(map(normalize_label, normal))
        or is_missing_token(min(labels))
    ):
        return False
    if np.mean(model.create_scorer()(table)["prediction"] == "anomaly") >= 0.5:
        return True
    raise TableError(
        f"{table.source}: no row has {format_quoted_list(normal)} in column {quote_text(label)}, "
        f"yet most rows look normal. If they are, pass --normal {format_quoted_list(labels)}; "
        "if they are confirmed anomalies, pass --anomalies."
    )


def _check_labels(
    model: TableModel, table: Table, label: str | None, normal: Sequence[str], ignore: Sequence[str]
) -> None:
    """Raise `TableError` if rows labeled as anomalies could be added as normal."""
    if label is None:
        known_columns = {
            *model.columns.select_by_role("ignored", "subject", "group"),
            *model.columns.input_names,
        }
        known_columns |= {table.resolve_column(name, "--ignore") for name in ignore}
        check_no_label_columns(
            table, [name for name in table.columns if name not in known_columns], suggest_use_option=False
        )
    elif not normal:
        raise TableError("--label needs --normal, to say which rows to add.")


def as_table_model(estimator: Any) -> TableModel:
    """Wrap an estimator fitted in Python in a table model, so that it can score files."""
    if isinstance(estimator, TableModel):
        return estimator
    if isinstance(estimator, TextEstimator):
        return wrap_text_estimator(estimator)
    task = get_estimator_tags(estimator).task
    if task == "subjects":
        from inlier.tables.subject_model import SubjectsModel

        return SubjectsModel.from_estimator(estimator)
    if task == "monitor":
        from inlier.tables.log_model import LogModel

        return LogModel.from_estimator(estimator)
    if task == "series":
        from inlier.tables.series_model import SeriesModel

        return SeriesModel.from_estimator(estimator)
    if get_estimator_tags(estimator).is_open_set:
        open_set = get_final_estimator(estimator)
        return OpenSetModel.from_parts(
            open_set, *map(as_table_model, (open_set.classifier_, open_set.detector_))
        )
    final_estimator = copy.copy(get_final_estimator(estimator))
    if task == "other" or not final_estimator.__sklearn_tags__().input_tags.two_d_array:
        raise TableError(f"A saved {type(estimator).__name__} can be used from Python only.")
    names = getattr(final_estimator, "feature_names_in_", None)
    encoding = final_estimator.encoding_ if get_estimator_tags(estimator).supports_categorical else None
    if encoding is None or not encoding.is_categorical.any():
        vars(final_estimator).pop("feature_names_in_", None)  # its input is now a matrix without names
        default_names = normalize_column_names([""] * final_estimator.n_features_in_)
        encoding = TableEncoding(tuple(map(ColumnEncoding, default_names if names is None else names)))
    roles = {
        column.name: "number" if column.categories is None else "category" for column in encoding.columns
    }
    model_class = ClassifierModel if task == "classifier" else DetectorModel
    recipe = Recipe(method=type(final_estimator).__name__)
    return model_class(
        final_estimator, ColumnSchema(roles, names is not None), encoding, recipe, (), {}, None, {}
    )


def summarise(model: TableModel) -> dict[str, Any]:
    """Return the summary that `inlier info` prints.

    Parameters
    ----------
    model : TableModel
        The model to describe.

    Returns
    -------
    dict
        Its method, columns, training rows and expected error rates, as plain values.

    Examples
    --------
    >>> import numpy as np
    >>> from inlier.tables import fit_table, summarise
    >>> summary = summarise(fit_table({"heat": np.random.default_rng(0).normal(50, 2, 100)}))
    >>> summary["method"], summary["rows"], summary["reject_rate"]
    ('auto', 100, 0.05)
    """
    task_summary = model.build_summary()
    role: EstimatorRole = "classifier" if model.is_classifier else "detector"
    return {
        "kind": "detector",
        "method": task_summary.get("method") or model.recipe.find_method(role).name,
        "estimator": type(model.estimator).__name__,
        "parameters": task_summary.get("parameters") or model.estimator.get_params(),
        "columns": model.columns.roles,
        "units": model.columns.units,
        "categories": get_column_categories(model.encoding),
        "normal": list(model.normal),
        "can_update": model.can_update,
        "grouped_by": model.ties.group_column,
        "ordered_by": model.ties.time_column,
        # An optional fitted attribute: monitors and per-subject models have none.
        "dependence": model.estimator.dependence_.describe()
        if hasattr(model.estimator, "dependence_")
        else "",
        **model.facts,
        **task_summary,
    }
