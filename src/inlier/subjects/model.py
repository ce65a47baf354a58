"""`PerSubject` and its schema, which saves all subjects' rows and statistics as one array each."""

import copy
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, clone

from inlier import _schema as s
from inlier._data.encoding import build_encoding_codec
from inlier._data.validation import MAX_ABS_VALUE, check_fitted
from inlier._utils.docstrings import substitute_docstring
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.calibration.held_out import DISTRIBUTION_CODEC
from inlier.detectors.base import Detector
from inlier.subjects import cohort, residuals, template
from inlier.subjects.cohort_transform import NOISE_FLOOR, TAIL_SLOPE, CohortTransform, NormalScoreTransform
from inlier.subjects.enrollment import EnrollmentMixin, check_error_rates, check_subject_count
from inlier.subjects.per_detector import DetectorVerifier
from inlier.subjects.records import InMemoryRecordRepository, SubjectRecord
from inlier.subjects.registry import SubjectRegistry
from inlier.subjects.residuals import ResidualLimit
from inlier.subjects.samples import SubjectRows, concatenate_subject_rows, get_columns_if_categorical

fill_subjects_docstring = substitute_docstring(
    settings="""
    detector : detector or GridSearch, optional
        A detector to clone for each subject, or a search over one. By default claims are scored against the
        cohort of all subjects; if the subjects are few or similar, each gets an `AutoDetector` instead.
    reject_rate : float, optional
        The target false rejection rate (FRR) of each subject. If neither rate is given, each threshold is the
        stricter of those for 5% false rejections and 5% false accepts. A `detector.reject_rate`
        other than 0.05 counts as given.
    accept_rate : float, optional
        The target false accept rate (FAR). It sets the thresholds instead of `reject_rate`, and
        `enrolments_` has the resulting FRR. It requires at least three subjects.
    n_jobs : int, optional
        The number of detectors to fit in parallel, through joblib.
    """,
    attributes="""
    subjects_ : list
        The subjects, in the order of their enrollment.
    enrolments_ : mapping
        Each subject's `Enrolment`, with its estimated error rates.
    weak_subjects_ : list
        The subjects whose enrollment is weak, worst first.
    can_authenticate_ : bool or None
        True if the default thresholds bound false accepts. False if the subjects cannot be told apart, so
        that only the reject rate applies. None if a rate was given, or there are too few rows to measure it.
    detectors_ : mapping
        Each subject's fitted detector; under cohort scoring, an object with a detector's scoring methods.
    """,
)


@fill_subjects_docstring
class PerSubject(EnrollmentMixin, BaseEstimator):  # type: ignore[misc]
    """Enrol subjects from their rows, and verify each new row against the subject that it claims.

    The model and its file contain every enrolled row. `inlier.subjects.SubjectStore` keeps the same data in
    an SQLite file, for concurrent processes.

    Parameters
    ----------
    $settings

    Attributes
    ----------
    $attributes
    n_features_in_ : int
        The number of columns.
    feature_names_in_ : ndarray of str
        The column names, if `X` had any.

    References
    ----------
    .. [1] R. Auckenthaler, M. Carey and H. Lloyd-Thomas, "Score normalization for text-independent speaker
       verification systems", Digital Signal Processing 10, 2000.

    Examples
    --------
    >>> import inlier, numpy as np
    >>> random = np.random.default_rng(0)
    >>> people = random.normal(size=(12, 32))
    >>> X = people.repeat(3, axis=0) + 0.3 * random.normal(size=(36, 32))
    >>> model = inlier.PerSubject(accept_rate=0.001).fit(X, np.arange(12).repeat(3))
    >>> model.check(people[[0, 1]], [0, 0]).accepted
    array([ True, False])
    """

    _registry: SubjectRegistry

    def __init__(
        self,
        detector: Any = None,
        *,
        reject_rate: float | None = None,
        accept_rate: float | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.detector = detector
        self.reject_rate = reject_rate
        self.accept_rate = accept_rate
        self.n_jobs = n_jobs

    @property
    def registry_(self) -> SubjectRegistry:
        """The subjects' records and their shared statistics."""
        return self._registry

    @registry_.setter
    def registry_(self, registry: SubjectRegistry) -> None:
        self._registry = registry

    def with_reject_rate(self, rate: float) -> Self:
        """Set every subject's threshold for another reject rate, without refitting.

        Parameters
        ----------
        rate : float
            The target false rejection rate.

        Returns
        -------
        PerSubject
            A copy. This model is not modified.
        """
        return self._copy_with_rates(*check_error_rates(rate, None))

    def with_accept_rate(self, rate: float) -> Self:
        """Set every subject's threshold for an accept rate, without refitting.

        Parameters
        ----------
        rate : float
            The target false accept rate.

        Returns
        -------
        PerSubject
            A copy. This model is not modified.
        """
        return self._copy_with_rates(*check_error_rates(None, rate))

    def _copy_with_rates(self, reject_rate: float | None, accept_rate: float | None) -> Self:
        check_fitted(self)
        check_subject_count(accept_rate, len(self._registry.records))
        model = copy.copy(self)
        model.reject_rate = reject_rate
        model.accept_rate = accept_rate
        model._registry = self._registry.with_rates(reject_rate, accept_rate)
        return model

    def _clone_empty(self) -> PerSubject:
        """Return a model with the same hyperparameters, and no subjects or columns."""
        model: PerSubject = clone(self)
        model._registry = SubjectRegistry(
            InMemoryRecordRepository.from_records([]), *check_error_rates(self.reject_rate, self.accept_rate)
        )
        return model

    def _begin_read(self) -> AbstractContextManager[PerSubject]:
        check_fitted(self)
        return nullcontext(self)

    @contextmanager
    def _begin_write(self, *, reset: bool = False) -> Iterator[PerSubject]:
        draft = self._clone_empty() if reset or not hasattr(self, "_registry") else copy.copy(self)
        yield draft
        if not len(draft._registry.records):
            raise ValueError("Cannot remove every subject: a PerSubject requires at least 1.")
        self.__dict__ = vars(draft) | {"detector": self.detector}


_RATE_CODEC = s.optional(s.number(above=0, high=1).with_constraint(lambda rate: rate < 1, "be below 1"))
_PER_FEATURE_CODEC = s.floats("features", low=0)

_TRANSFORM_CODEC = s.record(
    CohortTransform,
    normal_scores=s.record(
        NormalScoreTransform,
        knots=s.floats("knots", "features").with_constraint(lambda knots: len(knots) > 1, "be two or more"),
        scores=s.floats("knots", "features"),
        tail_slope=s.constant(TAIL_SLOPE),
    ),
    scales=_PER_FEATURE_CODEC,
    axes=s.floats("features", "axes?"),
    gains=s.floats("axes?"),
    weights=_PER_FEATURE_CODEC,
    centre=s.floats("features").with_attribute("center"),
    variances=_PER_FEATURE_CODEC,
    point_variances=_PER_FEATURE_CODEC,
    value_variances=s.floats("features", above=0),
    noise_floor=s.constant(NOISE_FLOOR),
)
_SIZE_CLASS_CODEC = s.record(
    cohort.SizeClass,
    rows=s.count(low=1).with_attribute("min_row_count"),
    mean=s.number(),
    spread=s.number(above=0).with_attribute("std"),
    distance_limit=s.number(),
    peak_limit=s.number(),
    genuine=s.optional(DISTRIBUTION_CODEC).with_attribute("genuine_distribution"),
)
_COHORT_CODEC = s.record(
    cohort.Cohort,
    space=s.scoped(_TRANSFORM_CODEC).with_attribute("transform"),
    weight=s.number(low=0, high=1),
    least_cohort_distance=s.number().with_attribute("min_cohort_distance"),
    category_penalties=s.floats("category columns?", low=0),
    classes=s.tuple_of(_SIZE_CLASS_CODEC, "classes")
    .with_constraint(lambda classes: classes[0].min_row_count == 1, "begin at one row")
    .with_attribute("size_classes"),
    optimism=s.number(low=0),
    known_mean=s.number().with_attribute("enrolled_impostor_mean"),
    impostor_mean=s.number(),
    impostor_spread=s.number(above=0).with_attribute("impostor_std"),
    impostors=s.optional(
        DISTRIBUTION_CODEC.with_constraint(lambda scores: scores.score_floor == 0, "have the floor 0")
    ).with_attribute("impostor_distribution"),
    residual_limit=s.optional(
        s.record(
            ResidualLimit,
            limit=s.number(),
            scale=s.number(above=0),
            penalty_slope=s.constant(residuals._PENALTY_SLOPE),
        )
    ),
    softness=s.constant(template._POWER_MEAN_EXPONENT),
    recency=s.constant(template._RECENCY_DECAY),
    prior_rows=s.constant(template._PRIOR_ROW_COUNT),
    penalty_slope=s.constant(cohort._PENALTY_SLOPE),
)

DETECTOR_VERIFIER_CODEC = s.record(
    lambda **fields: DetectorVerifier(columns=None, **fields),
    detector=s.fitted_estimator(Detector),
    one_hot=s.optional(build_encoding_codec("features")),
    ignored=s.booleans("features"),
    distinct_rows=s.count(low=1),
    far=s.number(low=0, high=1, missing=True),
    has_threshold=s.boolean,
)


def _build_text_codec(*axes: str) -> s.FieldCodec:
    """Build the codec of an array of strings or None, which is saved with dictionary encoding."""

    def encode_texts(cells: Array) -> dict[str, Any]:
        codes: dict[str | None, int] = {}
        indices = [codes.setdefault(cell, len(codes)) for cell in cells.flat]
        return {"texts": list(codes), "codes": np.reshape(indices, cells.shape)}

    codec = s.record(dict, texts=s.list_of(s.optional(s.text), "texts"), codes=s.indices(*axes, into="texts"))
    return s.optional(
        s.scoped(codec).with_conversion(
            encode_texts, lambda saved: np.array(saved["texts"], object)[saved["codes"]]
        )
    )


def downcast_losslessly(values: FloatArray) -> Array:
    """Return `values` as float32 if that is lossless, as it is for most embeddings."""
    with np.errstate(over="ignore"):
        float32_values = values.astype(np.float32)
    return float32_values if np.array_equal(float32_values, values, equal_nan=True) else values


def _build_values_codec(dtype: type) -> s.FieldCodec:
    return s.optional(
        s.array(dtype, "rows", "features", low=-MAX_ABS_VALUE, high=MAX_ABS_VALUE, missing=True)
    )


def _flatten_registry(registry: SubjectRegistry) -> dict[str, Any]:
    """Convert a registry to the saved fields, with all subjects' rows concatenated."""
    records = list(registry.records.values())
    rows = concatenate_subject_rows([record.rows for record in records]) if records else None
    values = None if rows is None else downcast_losslessly(rows.values)
    verifiers = list[Any](record.verifier for record in records)
    return vars(registry) | {
        "subjects": [record.subject for record in records],
        "counts": np.array([len(record.rows) for record in records], np.int64),
        "learned_rows": np.array([record.fitted_row_count for record in records], np.float64),
        "values": values if values is not None and values.dtype == np.float64 else None,
        "narrow_values": values if values is not None and values.dtype == np.float32 else None,
        **{field: getattr(rows, field, None) for field in ("categories", "groups", "names")},
        "statistics": np.reshape([verifier.statistics for verifier in verifiers], (-1, 5))
        if registry.cohort
        else None,
        "detectors": None if registry.cohort else verifiers,
    }


def _restore_registry(
    subjects: list[Any],
    counts: IndexArray,
    learned_rows: FloatArray,
    values: FloatArray | None,
    narrow_values: Array | None,
    categories: Array | None,
    groups: Array | None,
    names: Array | None,
    statistics: FloatArray | None,
    detectors: list[DetectorVerifier] | None,
    **shared_fields: Any,
) -> SubjectRegistry:
    """Invert `_flatten_registry`. `counts` is (n_subjects,), and `statistics` is (n_subjects, 5)."""
    registry = SubjectRegistry(InMemoryRecordRepository.from_records([]), **shared_fields)
    if not subjects:
        return registry
    rows = SubjectRows(
        np.asarray(narrow_values if values is None else values, np.float64), categories, groups, names
    )
    if counts.max() > len(rows) or counts.sum() != len(rows):
        raise ValueError(
            f"it has {len(rows)} rows; expected {sum(counts.tolist())} from its subjects' counts"
        )
    if (statistics if registry.cohort else detectors) is None:
        raise ValueError("its subjects' statistics or detectors are missing")
    tables = [
        rows.take(slice(end - row_count, end)) for row_count, end in zip(counts, counts.cumsum(), strict=True)
    ]
    verifiers: Any = detectors
    if registry.cohort:
        parsed_statistics = map(parse_subject_statistics, np.asarray(statistics).tolist())
        verifiers = map(registry.create_cohort_verifier, tables, parsed_statistics, strict=True)
    records = InMemoryRecordRepository.from_records(
        map(SubjectRecord, subjects, tables, learned_rows.tolist(), verifiers, strict=True)
    )
    if len(records) < len(subjects):
        raise ValueError(f"it has {len(records)} distinct subjects; expected {len(subjects)}")
    return replace(registry, records=records)


def parse_subject_statistics(numbers: list[float]) -> cohort.SubjectStatistics:
    statistics = cohort.SubjectStatistics(*numbers)
    if not (
        statistics.effective_row_count >= 0 and statistics.genuine_std > 0 and statistics.impostor_std > 0
    ):
        raise ValueError(f"it has {statistics}; expected a row count >= 0 and standard deviations > 0")
    return statistics


def bind_model_columns(model: PerSubject, record: SubjectRecord) -> SubjectRecord:
    """Validate a loaded record against the model's columns, and attach them to its verifier."""
    columns = get_columns_if_categorical(model)
    verifier = record.verifier
    categorical_count = sum(column.categories is not None for column in columns or ())
    is_consistent = categorical_count == (
        0 if record.rows.categories is None else record.rows.categories.shape[1]
    )
    if isinstance(verifier, DetectorVerifier):
        one_hot = verifier.one_hot
        is_consistent &= verifier.detector.n_features_in_ == (
            len(one_hot.source_column_indices) if one_hot else model.n_features_in_
        )
        is_consistent &= not one_hot or one_hot.names == tuple(column.name for column in columns or ())
        record = replace(record, verifier=replace(verifier, columns=columns))
    else:
        is_consistent &= isinstance(verifier, cohort.CohortVerifier) and categorical_count == len(
            verifier.cohort.category_penalties
        )
    if not is_consistent:
        raise ValueError(f"the columns of the subject {record.subject!r} differ from the model's")
    return record


def _bind_record_columns(model: PerSubject) -> None:
    records = InMemoryRecordRepository.from_records(
        bind_model_columns(model, record) for record in model._registry.records.values()
    )
    model._registry = replace(model._registry, records=records)


_REGISTRY_CODEC = s.record(
    _restore_registry,
    reject_rate=_RATE_CODEC,
    accept_rate=_RATE_CODEC,
    cohort=s.optional(_COHORT_CODEC),
    tightened_rate=_RATE_CODEC,
    learned_subjects=s.count(),
    learned_repeated=s.count(),
    can_authenticate=s.optional(s.boolean),
    subjects=s.list_of(
        s.plain.with_constraint(lambda name: isinstance(name, Hashable), "be a single value"), "subjects?"
    ),
    counts=s.indices("subjects?", into=None, low=1),
    learned_rows=s.floats("subjects?", low=0),
    values=_build_values_codec(np.float64),
    narrow_values=_build_values_codec(np.float32),
    categories=_build_text_codec("rows", "category columns"),
    groups=_build_text_codec("rows"),
    names=_build_text_codec("rows"),
    statistics=s.optional(s.floats("subjects?", 5)),
    detectors=s.optional(s.list_of(DETECTOR_VERIFIER_CODEC, "subjects?")),
).with_conversion(_flatten_registry, lambda registry: registry)


def _upgrade_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had no default accept rate and no residual limit; its verdicts are kept until a refit."""
    registry = state["roster"] | {"can_authenticate": None}
    if registry["cohort"] is not None:
        registry["cohort"] = registry["cohort"] | {"residual_limit": None}
    return state | {"roster": registry}


s.register_schema(
    PerSubject,
    2,
    s.input_feature_fields("features")
    | {
        "encoding": s.optional(build_encoding_codec("features")),
        "roster": _REGISTRY_CODEC.with_attribute("_registry"),
    },
    post_load=_bind_record_columns,
    upgrades={1: _upgrade_version_1},
)
