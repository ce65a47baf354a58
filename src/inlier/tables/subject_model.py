"""The table model that verifies each row against its claimed subject."""

import copy
import os
import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from inlier import _schema as s
from inlier._data.encoding import ColumnEncoding, TableEncoding
from inlier._data.indexing import group_indices_by_label
from inlier._data.validation import check_fitted
from inlier._io.frames import as_table
from inlier._io.options import ColumnOptions, ProgressCallback, TableError, quote_text
from inlier._io.table import Table, TextArray, map_distinct_values, normalize_column_names
from inlier._schema.archive import from_bytes, to_bytes
from inlier._utils.tags import get_final_estimator
from inlier._utils.typing import Array, IndexArray
from inlier.subjects import Identification, PerSubject, SubjectStore
from inlier.subjects.cohort_calibration import MIN_COHORT_SUBJECTS
from inlier.subjects.cohort_transform import MAX_REFITTED_SUBJECTS
from inlier.subjects.records import (
    CANNOT_AUTHENTICATE_MESSAGE,
    NOT_ENROLLED_REASON,
    SubjectRecord,
    assess_enrollment,
)
from inlier.subjects.samples import (
    DEFAULT_REJECT_RATE,
    SubjectRows,
    clear_categories,
    concatenate_subject_rows,
    format_subject_name,
    parse_subject_name,
    read_subject_rows,
)
from inlier.subjects.verification import rank_weak_subjects
from inlier.tables.column_checks import MIN_SHIFT_ROWS, TableProfile
from inlier.tables.columns import ColumnSchema
from inlier.tables.model import ResultColumns, ScoringBatch, TableModel, build_detector_columns
from inlier.tables.reasons import NormalRanges, format_reasons
from inlier.tables.recipe import Recipe, UpdateOptions
from inlier.tables.samples import TableSamples, build_estimator_input, read_training_samples
from inlier.tables.schema import build_common_codecs, declare_table_model

_FACTS = {"last_row": s.count(), "from_python": s.boolean}
_SCHEMA = s.record(dict, **build_common_codecs(**_FACTS))


def build_subject_estimator(recipe: Recipe) -> PerSubject:
    """Return the unfitted `PerSubject`. Any setting other than a rate selects per-subject detectors."""
    detector = recipe.build_estimator("detector")
    method = recipe.find_method("detector").name
    reject_rate = None if recipe.reject_rate in (None, "own") else float(recipe.reject_rate)
    if method == "auto" and not (
        recipe.settings or recipe.contamination or recipe.tune or recipe.reject_rate == "own"
    ):
        return PerSubject(reject_rate=reject_rate, accept_rate=recipe.accept_rate)
    return PerSubject(
        recipe.wrap_estimator(detector), reject_rate=reject_rate, accept_rate=recipe.accept_rate
    )


class SubjectsModel(TableModel):
    """A `PerSubject` or a `SubjectStore`, with each row's subject read from one column.

    Only the estimator holds rows, categories and statistics, so removing a subject erases them all. The
    column profile is computed from its rows on demand. A store is modified in place.
    """

    task = "subjects"

    @classmethod
    def fit_from_table(
        cls,
        table: Table,
        columns: ColumnSchema,
        options: ColumnOptions,
        recipe: Recipe,
        progress: ProgressCallback | None,
    ) -> Self:
        samples, ties = read_training_samples(table, columns, options.normal)
        normal = samples.filter_rows(samples.labels == 1)
        estimator = build_subject_estimator(recipe)
        encoding = TableEncoding.from_table(normal.values)
        if estimator.detector is not None:  # raises for an unsupported missing value, with its row number
            build_estimator_input(
                estimator.detector, encoding, normal.values, table.source, normal.row_numbers
            )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", CANNOT_AUTHENTICATE_MESSAGE)  # the summary states it
            estimator.fit(progress=progress, **_build_enrollment_arguments(normal))
        facts = {"anomalies": len(samples) - len(normal), "last_row": int(samples.row_numbers.max())}
        arguments = columns, clear_categories(encoding), recipe, tuple(options.normal)
        return cls(estimator, *arguments, {}, None, facts, ties)

    @classmethod
    def from_estimator(cls, estimator: PerSubject | SubjectStore) -> Self:
        """Wrap an estimator fitted in Python. Input tables must have a column "subject"."""
        with estimator.begin_read() as model:
            check_fitted(model)
            names = getattr(model, "feature_names_in_", None)
            features = normalize_column_names([""] * model.n_features_in_) if names is None else list(names)
            encoding = model.encoding_ or TableEncoding(tuple(map(ColumnEncoding, features)))
            recipe = Recipe(accept_rate=model.accept_rate)
            if model.detector is not None:
                recipe = replace(recipe, method=type(get_final_estimator(model.detector)).__name__)
        roles = {
            column.name: "number" if column.categories is None else "category" for column in encoding.columns
        }
        roles[normalize_column_names([*features, "subject"])[-1]] = "subject"
        facts = {"anomalies": 0, "last_row": 0, "from_python": True}
        return cls(estimator, ColumnSchema(roles, names is not None), encoding, recipe, (), {}, None, facts)

    @classmethod
    def from_store(cls, path: str | os.PathLike[str]) -> Self:
        """Open the store at `path`. Subjects are read on demand."""
        store = SubjectStore(path)
        with store.begin_read() as model:
            if (schema := store.get_metadata("table")) is None:
                if not hasattr(model, "n_features_in_"):
                    raise TableError(
                        f"{path} is an empty store, with no columns yet. Enroll a first subject, as with "
                        "'inlier fit DATA --by COL'."
                    )
                return cls.from_estimator(store)
            return cls(store, **from_bytes(schema, _SCHEMA, os.fspath(path)))

    def serialize_schema(self) -> bytes:
        """Serialize all fields except the estimator, for a store's metadata."""
        return to_bytes(replace(self, profile=TableProfile({})), _SCHEMA)

    def check_consistency(self) -> None:
        names = getattr(self.estimator, "feature_names_in_", self.encoding.names)
        encoding = self.estimator.encoding_
        is_category = np.zeros(len(names), np.bool_) if encoding is None else encoding.is_categorical
        if tuple(names) != self.encoding.names or not np.array_equal(
            is_category, self.encoding.is_categorical
        ):
            raise ValueError(
                f"its subjects have the columns {tuple(names)}, categorical at "
                f"{np.flatnonzero(is_category)}; expected {self.encoding.names}, categorical at "
                f"{np.flatnonzero(self.encoding.is_categorical)}"
            )
        if self.columns.find_by_role("subject") is None or not self.facts.keys() >= {"last_row", "anomalies"}:
            raise ValueError("it lacks a subject column, or one of the facts 'last_row' and 'anomalies'")

    @property
    def is_store(self) -> bool:
        return isinstance(self.estimator, SubjectStore)

    @property
    def can_update(self) -> bool:
        return True

    def load_into_memory(self) -> Self:
        """Return the model with a store replaced by an in-memory `PerSubject`."""
        if not self.is_store:
            return self
        facts = self.facts | {"last_row": self._get_last_row_number()}
        return replace(self, estimator=self.estimator.to_model(), facts=facts, profile=TableProfile({}))

    def _get_last_row_number(self) -> int:
        """Return the last row number used. A store holds it, since any process may add rows."""
        return int((self.is_store and self.estimator.get_metadata("last_row")) or self.facts["last_row"])

    def with_reject_rate(self, rate: float) -> Self:
        return TableModel.with_reject_rate(self.load_into_memory(), rate)

    def build_identification_model(self) -> IdentificationModel:
        """Return a view of this model whose `verdicts` name each row's subject, instead of reading it."""
        subject_column = str(self.columns.find_by_role("subject"))
        columns = replace(self.columns, roles=self.columns.roles | {subject_column: "ignored"})
        arguments = {item.name: getattr(self, item.name) for item in fields(self)}
        arguments["columns"] = columns
        return IdentificationModel(**arguments, subject_column=subject_column)

    def apply_update(
        self, source: str, added: TableSamples, options: UpdateOptions, progress: ProgressCallback | None
    ) -> Self:
        updated = self._get_mutable_model()
        normal = added.filter_rows(added.labels == 1)
        if not len(normal):
            return self
        with updated._begin_transaction():
            subjects = self._resolve_subjects(np.asarray(normal.subjects), is_enrolling=True)
            # Updating the wrong subject would authenticate an impostor, so "7" never matches "007".
            for name in map(format_subject_name, dict.fromkeys(subjects.tolist())):
                if (similar := self.find_similar_subject(name)) is not None:
                    raise TableError(
                        f"{source}: the subject {quote_text(name)} is not enrolled, "
                        f"but {quote_text(similar)} is. If "
                        "they are one, spell it as enrolled; if not, give the new one a name of its own."
                    )
            last_row_number = self._get_last_row_number()
            arguments = _build_enrollment_arguments(
                replace(normal, row_numbers=normal.row_numbers + last_row_number, subjects=subjects)
            )
            if options.replace_subjects:
                updated.estimator.replace(progress=progress, **arguments)
            else:
                updated.estimator.partial_fit(progress=progress, keep=options.max_rows, **arguments)
            updated = replace(
                updated, facts=self.facts | {"last_row": last_row_number + int(added.row_numbers.max())}
            )
            if updated.is_store:
                updated.estimator.set_metadata("last_row", b"%d" % updated.facts["last_row"])
        return updated

    def detect_shifts(self, table: Table) -> dict[str, str]:
        if len(table) < MIN_SHIFT_ROWS or self.facts.get("from_python"):
            return {}
        if not self._has_few_subjects():
            return TableModel.detect_shifts(replace(self, profile=self._cached_profile), table)
        table = table[self._are_enrolled(table.normalize_texts(str(self.columns.find_by_role("subject"))))]
        return TableModel.detect_shifts(replace(self, profile=self._compute_profile()), table)

    @cached_property
    def _cached_profile(self) -> TableProfile:
        return self._compute_profile()

    def _compute_profile(self) -> TableProfile:
        """Profile a sample of the enrolled subjects, omitting categories and exact values."""
        with self.estimator.begin_read() as model:
            tables = list(model.registry_.records.sample_subjects(MAX_REFITTED_SUBJECTS).values())
        if not tables:
            return TableProfile({})
        profile = TableProfile.from_values(concatenate_subject_rows(tables).to_table(self.encoding.columns))
        for entries in profile.column_statistics.values():
            entries.pop("categories", None)
            if "range" in entries:
                low, high = entries["range"]
                entries["range"] = [low - (high - low) / 100, high + (high - low) / 100]
        return profile

    def _has_few_subjects(self) -> bool:
        """Return whether there are too few subjects for their profile to predict a new subject's rows."""
        with self.estimator.begin_read() as model:
            return len(model.registry_.records) < MIN_COHORT_SUBJECTS

    def _are_enrolled(self, names: Array) -> Array:
        return map_distinct_values(names, lambda name: self.get_record(name) is not None, bool)

    def remove_subjects(self, *names: str) -> Self:
        """Return the model without these subjects and their rows."""
        updated = self._get_mutable_model()
        updated.estimator.remove(*self._resolve_subjects(np.array(names, object)))
        return updated

    def refit_cohort(self, progress: ProgressCallback | None = None) -> Self:
        """Return the model with its cohort parameters refitted."""
        updated = self._get_mutable_model()
        updated.estimator.relearn(progress)
        return updated

    def _get_mutable_model(self) -> Self:
        """Return a model that may be modified in place: this one for a store, and else a shallow copy."""
        if self.is_store:
            return self
        # A file from an earlier release has a saved profile, which would outlive erased rows.
        return replace(self, estimator=copy.copy(self.estimator), profile=TableProfile({}))

    def _begin_transaction(self) -> AbstractContextManager[Any]:
        """Return a context in which a store is read and written in one transaction."""
        return self.estimator.transaction() if self.is_store else nullcontext()

    def get_record(self, name: str) -> SubjectRecord | None:
        """Return the record of the subject with exactly this name, or None."""
        with self.estimator.begin_read() as model:
            record: SubjectRecord | None = model.registry_.records.get(format_subject_name(name))
            return record

    def get_any_subject(self) -> str | None:
        """Return the name of one enrolled subject, without reading all of them."""
        with self.estimator.begin_read() as model:
            return next(iter(model.registry_.records.sample_subjects(1)), None)

    def get_identity_source(self) -> Self:
        """Return the object that `identity` digests. A store's change log stands in for its subjects."""
        if not self.is_store:
            return self
        return replace(self, estimator=self.estimator.get_identity_source(), profile=TableProfile({}))

    def find_similar_subject(self, name: str) -> str | None:
        """For a name that is not enrolled, return an enrolled name that differs only in formatting."""
        similar = None if self.get_record(name) else self.estimator.find_similar_subject(name)
        return None if similar is None else format_subject_name(similar)

    def _resolve_subjects(self, names: TextArray, *, is_enrolling: bool = False) -> Array:
        """Convert names to the enrolled subject keys, which may be numbers or UUIDs if enrolled in Python."""
        with self.estimator.begin_read():
            distinct = set(names.tolist())
            subjects_by_name = {
                name: record.subject for name in distinct if (record := self.get_record(name))
            }
            if (
                is_enrolling
                and distinct - subjects_by_name.keys()
                and (existing_record := self.get_record(self.get_any_subject() or ""))
            ):
                subjects_by_name = {
                    name: parse_subject_name(existing_record.subject, name) for name in distinct
                } | subjects_by_name
        return np.fromiter((subjects_by_name.get(name, name) for name in names.tolist()), object, len(names))

    def get_requested_reject_rate(self) -> float | None:
        """Return the requested reject rate, or None if it does not determine the thresholds."""
        with self.estimator.begin_read() as model:
            registry = model.registry_
            detector = get_final_estimator(model.detector)
        if registry.has_accept_rate_bound or (registry.cohort and not registry.cohort.has_genuine_scores):
            return None
        rate: float | None = registry.reject_rate or (
            DEFAULT_REJECT_RATE if detector is None else detector.reject_rate
        )
        return rate

    def build_summary(self) -> dict[str, Any]:
        enrollments = {}
        empty_row_names = list[str]()
        excluded_row_names = list[str]()
        row_count = 0
        categories: dict[str, set[str | None]] = {
            column.name: set() for column in self.encoding.columns if column.categories is not None
        }
        with self.estimator.begin_read() as model:
            registry = model.registry_
            detector = None
            rates = list[float]()
            for record in registry.records.values():
                enrollments[format_subject_name(record.subject)] = assess_enrollment(
                    record, registry.has_accept_rate_bound
                )
                row_count += len(record.rows)
                detector = record.verifier.detector
                rates += [record.verifier.reject_rate] if record.has_threshold else []
                empty_row_names += _get_row_names(
                    record.rows, np.flatnonzero(np.isnan(record.rows.values).all(axis=1))
                )
                excluded_row_names += _get_row_names(
                    record.rows, np.sort(record.verifier.excluded_row_indices)
                )
                if record.rows.categories is not None:
                    for labels, texts in zip(categories.values(), record.rows.categories.T, strict=True):
                        labels.update(texts)
        is_fallback = registry.cohort is not None and not registry.cohort.has_genuine_scores
        # The default thresholds can reject more than DEFAULT_REJECT_RATE, so the mean is reported.
        requested_rate = (
            DEFAULT_REJECT_RATE if registry.can_authenticate else self.get_requested_reject_rate()
        )
        rate = requested_rate and (round(float(np.mean(rates)), 12) if rates else requested_rate)
        return {
            "estimator": "PerSubject" if detector is None else type(detector).__name__,
            "parameters": (
                model if model.detector is None else get_final_estimator(model.detector)
            ).get_params(),
            "categories": {
                name: tuple(sorted(filter(None, labels)))
                for name, labels in categories.items()
                if any(labels)
            },
            "holds_training_rows": True,
            "rows": row_count,
            "without_values": empty_row_names,
            "set_aside": excluded_row_names,
            "accept_rate": registry.accept_rate,
            "reject_rate": rate,
            "can_authenticate": registry.can_authenticate,
            "cohort": registry.cohort
            and {
                "subjects": registry.learned_subjects,
                "weight": registry.cohort.weight,
                "has_repeats": not is_fallback,
            },
            "subjects": {name: vars(enrollment) for name, enrollment in enrollments.items()},
            "weak_subjects": rank_weak_subjects(enrollments),
        }

    def _prepare_batch(self, data: Any) -> ScoringBatch:
        table = self.columns.align_table(as_table(data))
        values = self.columns.read_features(table)
        return ScoringBatch(
            table,
            values,
            values,
            self._resolve_subjects(table.normalize_texts(str(self.columns.find_by_role("subject")))),
        )

    def _compute_result_columns(self, rows: ScoringBatch, explain: bool) -> ResultColumns:
        scores = np.empty(0)
        p_values = np.empty(0)
        accepted = np.empty(0, bool)
        reasons = np.empty(0, object)
        with self.estimator.begin_read():
            if len(rows):
                result = self.estimator.check(rows.X, rows.subjects)
                p_values = result.p_values
                accepted = result.accepted
                reasons = result.reasons
                scores = np.where(reasons == "", result.scores, np.nan)
            explanation_columns = (
                self._compute_explanation_columns(rows, np.flatnonzero(~accepted), reasons) if explain else []
            )
        subject = str(self.columns.find_by_role("subject"))
        return [
            *build_detector_columns(accepted, scores, p_values),
            (subject, rows.table.normalize_texts(subject)),
            *explanation_columns,
        ]

    def _compute_explanation_columns(
        self, rows: ScoringBatch, rejected: IndexArray, reasons: Array
    ) -> ResultColumns:
        """Return "reasons" and "nearest" for the row indices `rejected`. Fills `reasons` in place."""
        nearest = np.full(len(rows), "", dtype=object)
        for subject, subject_indices in group_indices_by_label(np.asarray(rows.subjects)[rejected]).items():
            indices = rejected[subject_indices]
            record = self.get_record(subject)
            if record is None:
                similar = self.find_similar_subject(subject)
                reasons[indices] = NOT_ENROLLED_REASON + (
                    "" if similar is None else f", but {quote_text(similar)} is"
                )
            elif len(indices := indices[reasons[indices] == ""]):
                values = rows.take(indices)[0]
                subject_rows = record.rows.take(
                    np.delete(np.arange(len(record.rows)), record.verifier.excluded_row_indices)
                )
                encoding = TableEncoding.from_table(enrolled := subject_rows.to_table(self.encoding.columns))
                contributions = self.estimator.explain(values, subject)
                ranges = NormalRanges.from_values(enrolled, encoding)
                reasons[indices] = format_reasons(
                    contributions,
                    values,
                    encoding,
                    ranges,
                    self.columns.select_by_role("days"),
                    units=self.columns.units,
                )
                with self.estimator.begin_read() as model:
                    neighbor_indices = record.verifier.find_nearest_rows(read_subject_rows(model, values))
                nearest[indices] = [
                    "; ".join(_get_row_names(record.rows, neighbors)) for neighbors in neighbor_indices
                ]
        return [("reasons", reasons)] + [("nearest", nearest)] * self.recipe.find_method("detector").updates


@dataclass(frozen=True, repr=False)
class IdentificationModel(SubjectsModel):
    """Searches all subjects for each row. The subject column is a result, and is ignored in the input."""

    subject_column: str = field(kw_only=True)

    def detect_shifts(self, table: Table) -> dict[str, str]:
        return {} if self._has_few_subjects() else super().detect_shifts(table)

    def _prepare_batch(self, data: Any) -> ScoringBatch:
        table = self.columns.align_table(as_table(data))
        values = self.columns.read_features(table)
        return ScoringBatch(table, values, values, None)

    def _compute_result_columns(self, rows: ScoringBatch, explain: bool) -> ResultColumns:
        if len(rows):
            result = self.estimator.identify(rows.X)
        else:
            result = Identification(
                *(np.empty(0, dtype) for dtype in (object, bool, object, float, float, object))
            )
        scores = np.where(result.scores > -np.inf, result.scores, np.nan)
        columns = [
            *build_detector_columns(result.accepted, scores, result.p_values),
            (self.subject_column, _format_subject_names(result.subjects)),
        ]
        if explain:
            columns += [("reasons", result.reasons), ("candidate", _format_subject_names(result.candidates))]
        return columns


def _format_subject_names(subjects: Array) -> Array:
    return np.array(
        [None if subject is None else format_subject_name(subject) for subject in subjects], object
    )


def _build_enrollment_arguments(samples: TableSamples) -> dict[str, Any]:
    samples = samples.sort_by_time()
    return {
        "X": samples.values,
        "subjects": samples.subjects,
        "groups": samples.groups,
        "row_names": samples.get_row_names(),
    }


def _get_row_names(rows: SubjectRows, indices: IndexArray) -> list[str]:
    """Return the rows' names. An unnamed row is identified by its 1-based index within its subject."""
    return [(None if rows.names is None else rows.names[index]) or str(index + 1) for index in indices]


_ESTIMATOR = s.fitted_estimator(PerSubject, feature_axis="features").with_conversion(
    lambda estimator: estimator.to_model() if isinstance(estimator, SubjectStore) else estimator,
    lambda estimator: estimator,
)
declare_table_model(SubjectsModel, "subjects", 2, {"estimator": _ESTIMATOR}, **_FACTS)
