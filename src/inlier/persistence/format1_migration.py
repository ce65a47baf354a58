"""Migration of format 1 estimators to the current classes.

An estimator whose score is unchanged (the published detectors and classifiers, the editors, NearestNeighbors
and GridSearch) is converted field by field. AutoDetector, AutoClassifier and the default PerSubject are
refitted on the training rows in the file. Format 1 did not store input row indices, so `nearest_rows` of a
classifier numbers the rows in file order.
"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from inlier import _schema as s
from inlier._data.encoding import ColumnEncoding, TableEncoding, build_encoding_codec
from inlier._data.indexing import count_rows, group_indices_by_label
from inlier._data.validation import fit_completeness_rule
from inlier._dependence import DependenceSummary
from inlier._schema import fitted_estimator
from inlier._schema.archive import MODEL_CODEC
from inlier._schema.estimators import find_public_class
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.classifiers.auto import AutoClassifier
from inlier.classifiers.voters import VoterIndex
from inlier.detectors.auto.detector import AutoDetector
from inlier.detectors.neighbor_base import build_history_codec
from inlier.persistence.format1 import (
    LegacyObject,
    collect_refits,
    decode_legacy_description,
    record_refit,
    validate_with_codec,
)
from inlier.subjects.model import PerSubject
from inlier.subjects.per_detector import DetectorVerifier, count_distinct_rows
from inlier.subjects.records import CANNOT_AUTHENTICATE_MESSAGE, InMemoryRecordRepository, SubjectRecord
from inlier.subjects.registry import SubjectRegistry
from inlier.subjects.samples import clear_categories, get_columns_if_categorical, read_subject_rows
from inlier.tables.classifier_model import ClassifierModel
from inlier.tables.columns import ColumnSchema
from inlier.tables.detector_model import DetectorModel
from inlier.tables.model import TableModel
from inlier.tables.reasons import NormalRanges
from inlier.tables.recipe import Recipe
from inlier.tables.samples import DependenceColumns, TableSamples
from inlier.tables.subject_model import SubjectsModel, build_subject_estimator

_DUPLICATE_COUNTS_CODEC = s.array(np.int64, "rows", low=1).with_constraint(
    lambda copies: copies.sum(dtype=float) < 2**31, "sum to less than 2**31"
)


def migrate_detector(legacy: LegacyObject) -> Any:
    if (cls := find_public_class(legacy.class_name)) is None:
        raise ValueError(f"this inlier has no estimator {legacy.class_name!r}")
    if legacy.class_name == "NearestNeighbors":
        return validate_with_codec(MODEL_CODEC, legacy.build_fitted(cls))
    if legacy.class_name == "GridSearch":
        return legacy.build_fitted(cls, best_estimator_=migrate_estimator(legacy.best_estimator_))
    completeness = fit_completeness_rule(np.zeros((1, legacy.n_features_in_)))
    model = validate_with_codec(
        MODEL_CODEC, legacy.build_fitted(cls, _calibration=legacy._calibration, completeness_=completeness)
    )
    # Format 1 miscalibrated the threshold if training values were missing. Other models are unaffected.
    if "history_" in legacy.fields and np.isnan(model.history_.values).any():
        return _refit_detector(legacy, legacy.build_unfitted(cls))
    return model


def _refit_detector(legacy: LegacyObject, model: Any, table: Any = None) -> Any:
    """Fit `model` on the saved rows of `legacy`, or on `table`, with the saved weights and groups."""
    history = legacy.history_
    history = validate_with_codec(build_history_codec(), history, rows=len(history.inverse_indices))
    rows = history.values[history.inverse_indices] if table is None else table
    model.fit(rows, sample_weight=history.weights, groups=history.groups)
    vars(model).pop("feature_names_in_", None)
    if "feature_names_in_" in legacy.fields:
        model.feature_names_in_ = legacy.feature_names_in_
    record_refit(legacy.class_name)
    return model


def migrate_auto_detector(legacy: LegacyObject, table: Any = None) -> AutoDetector:
    """Refit an AutoDetector. `table` replaces the saved rows if those are its one-hot encoding."""
    model: AutoDetector = legacy.build_unfitted(AutoDetector)
    model.set_params(reject_rate=legacy.reject_rate_, trim=legacy.fields.get("_least_doubted", 0.0))
    _refit_detector(legacy, model, legacy.training_table_ if table is None else table)
    return model


def migrate_classifier(legacy: LegacyObject) -> Any:
    if legacy.class_name == "AutoClassifier":
        return _refit_classifier(legacy, legacy.encoding_)
    cls = find_public_class(legacy.class_name)
    if "sample_indices_" in legacy.fields:
        return validate_with_codec(MODEL_CODEC, legacy.build_fitted(cls))
    voter_fields = (legacy.committee_.voters if "committee_" in legacy.fields else legacy.voters_).fields
    duplicate_counts = validate_with_codec(_DUPLICATE_COUNTS_CODEC, voter_fields["copies"].astype(np.int64))
    codes = voter_fields["codes"].repeat(duplicate_counts)
    class_sizes = np.bincount(codes)
    model = legacy.build_fitted(
        cls,
        voters_=VoterIndex(
            scaler=voter_fields["scaler"],
            index=voter_fields["index"],
            class_codes=voter_fields["codes"],
            duplicate_counts=voter_fields["copies"],
            vote_weights=voter_fields["masses"],
            n_classes=voter_fields["n_classes"],
            input_indices=duplicate_counts.cumsum() - duplicate_counts,
        ),
        row_accuracies_=legacy.fields.get("row_skills_"),
        dependence_=DependenceSummary(),
        _class_codes=codes.astype(np.uint32),
        _positive_code=int(np.flatnonzero(class_sizes == class_sizes[class_sizes > 0].min())[-1]),
    )
    model._completeness = (
        fit_completeness_rule(voter_fields["index"].rows) if model._allows_missing() else None
    )
    return validate_with_codec(MODEL_CODEC, model)


def _refit_classifier(legacy: LegacyObject, encoding: LegacyObject | None) -> AutoClassifier:
    """Refit an AutoClassifier. `encoding` is its one-hot encoding, or that of the enclosing table model."""
    rows, codes = _recover_training_rows(legacy)
    table = rows if encoding is None else _decode_one_hot(rows, convert_encoding(encoding))
    model = legacy.build_unfitted(AutoClassifier)
    # The counts of merged duplicates were not saved, so the minority class could otherwise change.
    requested_label = model.pos_label
    model.pos_label = legacy.pos_label_
    model.fit(table, legacy.classes_[codes])
    model.pos_label = requested_label
    if "feature_names_in_" in legacy.fields:
        model.feature_names_in_ = legacy.feature_names_in_
    record_refit("AutoClassifier")
    return validate_with_codec(MODEL_CODEC, model)  # type: ignore[no-any-return]


def _recover_training_rows(legacy: LegacyObject) -> tuple[FloatArray, IndexArray]:
    """Invert the saved feature transform. Return the one-hot rows and their class codes."""
    features = legacy.features_
    classes = legacy.witnesses_.classes
    duplicate_counts = [validate_with_codec(_DUPLICATE_COUNTS_CODEC, members.copies) for members in classes]
    saved_features = np.vstack(
        [
            members.index.rows.repeat(counts, 0)
            for members, counts in zip(classes, duplicate_counts, strict=True)
        ]
    )
    scaled, missing_indicators = np.hsplit(saved_features / legacy.witnesses_.weights, [len(features.kept)])
    compressed = scaled * features.outer.scale + features.outer.center
    numbers = np.sinh(compressed) * features.inner.scale + features.inner.center
    columns = () if legacy.encoding_ is None else legacy.encoding_.columns
    feature_counts = [1 if column.categories is None else len(column.categories) + 1 for column in columns]
    source_columns = np.repeat(np.arange(legacy.n_features_in_), feature_counts or 1)
    rows = np.full(
        (len(saved_features), len(source_columns)), np.nan
    )  # constant columns were dropped, and stay ignored
    rows[:, features.gapped] = 0
    rows[:, features.kept] = np.where(features.indicators, compressed.round(), numbers)
    for feature_index, indicator in zip(features.gapped, missing_indicators.T, strict=True):
        rows[np.ix_(indicator > 0, source_columns == source_columns[feature_index])] = np.nan
    return rows, np.repeat(np.arange(len(classes)), [counts.sum() for counts in duplicate_counts])


def convert_encoding(legacy: LegacyObject) -> TableEncoding:
    """Convert a format 1 `Encoding`."""
    return TableEncoding(
        tuple(
            ColumnEncoding(name=column.name, categories=column.categories, unseen_value=column.unseen)
            for column in legacy.columns
        )
    )


def _decode_one_hot(rows: FloatArray, encoding: TableEncoding) -> dict[str, Any]:
    """Invert the one-hot encoding of `rows`. Categories pooled as rare are decoded as one category."""
    table = {}
    for column_index, column in enumerate(encoding.columns):
        features = rows[:, encoding.source_column_indices == column_index]
        if column.categories is None:
            table[column.name] = features[:, 0]
        else:
            labels = np.array(
                [*column.categories, "(rare)" if column.unseen_value == 1 else None], dtype=object
            )
            table[column.name] = labels[np.nan_to_num(features).argmax(axis=1)]
            table[column.name][np.isnan(features).all(axis=1)] = None
    return table


def migrate_subjects(legacy: LegacyObject) -> PerSubject:
    tables = list(legacy.rows_.values())
    subjects = [subject for subject, table in legacy.rows_.items() for _ in range(count_rows(table))]
    if isinstance(tables[0], Mapping):
        X: Any = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    else:
        X = np.concatenate(tables)
        if "feature_names_in_" in legacy.fields:
            X = dict(zip(legacy.feature_names_in_, X.T, strict=True))
    return _enroll_subjects(legacy, legacy.build_unfitted(PerSubject), X, subjects)


def _migrate_subjects_model(
    legacy: LegacyObject,
    history: TableSamples,
    columns: ColumnSchema,
    encoding: TableEncoding,
    recipe: Recipe,
    normal: tuple[str, ...],
    facts: dict[str, Any],
) -> SubjectsModel:
    """Migrate a model of `inlier fit --by`. All arguments except `legacy` are already converted."""
    estimator = _enroll_subjects(
        legacy,
        build_subject_estimator(recipe),
        history.values,
        history.subjects,
        encoding,
        history.get_row_names(),
    )
    facts = {"anomalies": facts["anomalies"], "last_row": int(history.row_numbers.max())}
    return SubjectsModel(estimator, columns, clear_categories(encoding), recipe, normal, {}, None, facts)


def _enroll_subjects(
    legacy: LegacyObject,
    model: PerSubject,
    X: Any,
    subjects: Any,
    one_hot: TableEncoding | None = None,
    row_names: Any = None,
) -> PerSubject:
    """Enroll `X` in the unfitted `model`. `one_hot` is the encoding used by the detectors of `legacy`."""
    if next(iter(legacy.detectors_.values())).class_name == "AutoDetector":
        record_refit("PerSubject")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", CANNOT_AUTHENTICATE_MESSAGE)  # loading issues one warning
            return model.fit(X, subjects, row_names=row_names)
    rows = read_subject_rows(model, X, reset=True, names=row_names)
    records = []
    columns = get_columns_if_categorical(model)
    for subject, row_indices in group_indices_by_label(np.array(subjects, object)).items():
        subject_rows = rows.take(row_indices)
        detector = validate_with_codec(fitted_estimator(), migrate_estimator(legacy.detectors_[subject]))
        distinct_count = count_distinct_rows(subject_rows.values)
        far = float(legacy.enrolments_[subject].far)
        verifier = DetectorVerifier(
            detector,
            columns,
            one_hot if columns else None,
            ~subject_rows.compute_required_mask(),
            distinct_count,
            far,
            distinct_count > 1,
        )
        records.append(SubjectRecord(subject, subject_rows, 0.0, verifier))
    repository = InMemoryRecordRepository.from_records(records)
    registry = SubjectRegistry(
        repository,
        model.reject_rate,
        model.accept_rate,
        None,
        None,
        len(repository),
        repository.multi_row_subject_count,
    )
    if model.accept_rate:  # format 1 recomputed the tightened rate instead of saving it
        registry = replace(
            registry, tightened_rate=registry.with_rates(None, model.accept_rate).tightened_rate
        )
    model.registry_ = registry
    return model


def migrate_table_model(legacy: LegacyObject) -> TableModel:
    """Migrate a model of `inlier fit`. Format 1 had one class for all tasks, with one-hot inputs."""
    encoding = validate_with_codec(
        build_encoding_codec("features"), convert_encoding(legacy.features.encoding)
    )
    history = (
        None
        if legacy.history is None
        else TableSamples(
            values=legacy.history.values,
            row_numbers=legacy.history.rows,
            ids=legacy.history.ids,
            subjects=legacy.history.subjects,
            labels=legacy.history.labels,
        )
    )
    ranges = {
        subject: _convert_ranges(saved_ranges, encoding) for subject, saved_ranges in legacy.ranges.items()
    }
    columns = ColumnSchema(roles=legacy.columns.roles, has_header=legacy.columns.has_header)
    recipe = Recipe(
        method=legacy.recipe.method,
        settings=legacy.recipe.settings,
        reject_rate=legacy.recipe.reject_rate,
        accept_rate=legacy.recipe.accept_rate,
        contamination=legacy.recipe.contamination,
        tune=legacy.recipe.tune,
        min_recall=legacy.recipe.min_recall,
        edit=legacy.recipe.edit,
        condense=legacy.recipe.condense,
    )
    model_fields: tuple[Any, ...] = columns, encoding, recipe, legacy.normal, ranges, history, legacy.facts
    match legacy.estimator.class_name:
        case "PerSubject" if history is not None:
            return _migrate_subjects_model(
                legacy.estimator, history, columns, encoding, recipe, legacy.normal, legacy.facts
            )
        case "AutoClassifier":
            return ClassifierModel(
                _refit_classifier(legacy.estimator, legacy.features.encoding), *model_fields
            )
        case "AutoDetector" if history is not None:
            record_refit("AutoDetector")
            model = DetectorModel.fit_samples(
                "The model", history, columns, recipe, legacy.normal, DependenceColumns()
            )
            return replace(model, facts=model.facts | {"anomalies": legacy.facts["anomalies"]})
    estimator = migrate_estimator(legacy.estimator)
    return (ClassifierModel if is_classifier(estimator) else DetectorModel)(estimator, *model_fields)


def _convert_ranges(legacy: LegacyObject, encoding: TableEncoding) -> NormalRanges:
    """Convert ranges per one-hot feature, whose `high` was a category's frequency, to ranges per column."""
    starts = encoding.source_column_indices.searchsorted(range(len(encoding.columns)))
    frequencies = [
        np.array(legacy.high[start : start + len(column.categories or ())])
        for start, column in zip(starts, encoding.columns, strict=True)
    ]
    return NormalRanges(legacy.low[starts], legacy.high[starts], frequencies)


def migrate_estimator(legacy: Any) -> Any:
    """Convert a format 1 estimator of any class to a fitted current one."""
    if not isinstance(legacy, LegacyObject):
        raise TypeError(f"it holds a {type(legacy).__name__} in place of an estimator")
    return _MIGRATIONS.get(legacy.class_name, migrate_detector)(legacy)


# Migration function by format 1 class name. The default is `migrate_detector`.
_MIGRATIONS: dict[str, Callable[[LegacyObject], Any]] = {
    "AutoDetector": migrate_auto_detector,
    "AutoClassifier": migrate_classifier,
    "KNNClassifier": migrate_classifier,
    "LLRKNNClassifier": migrate_classifier,
    "SubspaceKNNClassifier": migrate_classifier,
    "WilsonEditing": migrate_classifier,
    "HartCondensing": migrate_classifier,
    "PerSubject": migrate_subjects,
    "TableModel": migrate_table_model,
}


def load_format1_model(description: Any, arrays: list[Array]) -> tuple[Any, list[str]]:
    """Return the migrated model, and the class names of the estimators that were refitted."""
    with collect_refits() as refitted_names:
        model = validate_with_codec(
            MODEL_CODEC, migrate_estimator(decode_legacy_description(description, arrays))
        )
    return model, list(dict.fromkeys(refitted_names))
