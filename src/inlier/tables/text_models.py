"""The table models whose columns include free text, and the recipe that builds their estimators."""

import copy
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from inlier import _schema as s
from inlier import methods
from inlier._data.encoding import ColumnEncoding, TableEncoding
from inlier._features.encoders import with_estimator_encoder
from inlier._features.text_columns import TextEstimator
from inlier._io.options import ColumnOptions, ProgressCallback, TableError
from inlier._io.table import Table
from inlier.classifiers.open_set import OpenSetClassifier
from inlier.classifiers.text import TextClassifier
from inlier.detectors.text import TextDetector
from inlier.tables.classifier_model import ClassifierModel
from inlier.tables.column_roles import TEXT_ROLE
from inlier.tables.columns import ColumnSchema
from inlier.tables.detector_model import DetectorModel
from inlier.tables.model import TableModel
from inlier.tables.open_set_model import OpenSetModel
from inlier.tables.recipe import EstimatorRole, Recipe, UpdateOptions
from inlier.tables.samples import TableSamples
from inlier.tables.schema import RECIPE_FIELDS, build_columns_codec, declare_table_model

_UNSUPPORTED_OPTIONS = ("contamination", "tune", "edit", "condense")


@dataclass(frozen=True, kw_only=True)
class _TextRecipe(Recipe):
    """A recipe whose method is for the columns beside `text_columns`."""

    text_columns: tuple[str, ...]

    def find_method(self, role: EstimatorRole) -> methods.Method:
        return replace(super().find_method(role), known_anomalies=False, updates=role == "detector")

    def build_estimator(self, role: EstimatorRole) -> Any:
        for name in filter(self.__getattribute__, _UNSUPPORTED_OPTIONS):
            raise TableError(f"--{name.replace('_', '-')} is not supported with a text column.")
        estimator = _remove_text_options(self).build_estimator(role)
        parameters = {"text_columns": self.text_columns, "device": self.device}
        if role == "classifier":
            if (name := self.find_method(role).name) != "auto":
                raise TableError(f"A classifier with a text column requires --method auto, not {name}.")
            return TextClassifier(self.encoder, **parameters | estimator.get_params())
        if estimator.reject_rate is None:
            raise TableError("A text column has no intrinsic boundary: give --reject-rate a fraction.")
        parameters |= {"reject_rate": estimator.reject_rate, "cv": estimator.cv, "n_jobs": estimator.n_jobs}
        return TextDetector(self.encoder, detector=estimator, **parameters)  # type: ignore[arg-type]

    def wrap_estimator(self, estimator: Any) -> Any:
        wrapped = super().wrap_estimator(estimator)
        if self.open_set:
            detector = TextDetector(self.encoder, text_columns=self.text_columns, device=self.device)
            wrapped.set_params(detector=detector)
        return wrapped


def _get_recipe_fields(recipe: Recipe) -> dict[str, Any]:
    return {field.name: getattr(recipe, field.name) for field in fields(Recipe)}


def _remove_text_options(recipe: Recipe) -> Recipe:
    """Return the part of `recipe` that a model stores. Its estimator stores the encoder and the device."""
    return replace(Recipe(**_get_recipe_fields(recipe)), encoder=None, device=None)


def adapt_recipe_to_text(recipe: Recipe, columns: ColumnSchema) -> Recipe:
    """Return a recipe that builds a text estimator if `columns` has text, and else `recipe`."""
    names = tuple(columns.select_by_role(TEXT_ROLE))
    if recipe.encoder is not None and not names:
        raise TableError("--encoder is for text, and no column is used as text. Name one with --text COL.")
    if recipe.device is not None and recipe.encoder is None:
        raise TableError("--device is where the encoder runs, so it requires --encoder.")
    return _TextRecipe(**_get_recipe_fields(recipe), text_columns=names) if names else recipe


class _TextModelMixin(TableModel):
    """What a table model does differently if its estimator is, or wraps, a `TextEstimator`."""

    @classmethod
    def fit_from_table(
        cls,
        table: Table,
        columns: ColumnSchema,
        options: ColumnOptions,
        recipe: Recipe,
        progress: ProgressCallback | None,
    ) -> Self:
        model = super().fit_from_table(table, columns, options, recipe, progress)
        return replace(model, recipe=_remove_text_options(recipe))

    @property
    def verbatim_columns(self) -> list[str]:
        return [*super().verbatim_columns, *self.columns.select_by_role(TEXT_ROLE)]

    @property
    def _text_estimators(self) -> list[Any]:
        return [self.estimator]

    def build_summary(self) -> dict[str, Any]:
        estimator = self._text_estimators[0]
        encoder = estimator.encoder_
        summary = {"encoder": None if encoder is None else vars(encoder), "holds_training_rows": True}
        return super().build_summary() | summary | {"parameters": estimator.get_params(deep=False)}

    def check_consistency(self) -> None:
        super().check_consistency()
        category_names = self.columns.select_by_role("category", TEXT_ROLE)
        for column in self.encoding.columns:
            if column.name in category_names and column.categories is None:
                raise ValueError(f"its encoding has no categories for the column {column.name!r}")
        names = tuple(self.columns.select_by_role(TEXT_ROLE))
        for estimator in self._text_estimators:
            layout = estimator.layout_ if isinstance(estimator, TextEstimator) else None
            if layout is None or (layout.names, layout.text_names) != (self.encoding.names, names):
                raise ValueError(f"its estimator must take its columns, with the text columns {list(names)}")


class TextDetectorModel(_TextModelMixin, DetectorModel):
    """A `TextDetector` fitted to all the normal rows."""

    def apply_update(
        self, source: str, added: TableSamples, options: UpdateOptions, progress: ProgressCallback | None
    ) -> Self:
        detector = self.estimator
        # The record pins the weights and never downloads, whereas the name could resolve to other weights.
        recipe = replace(self.recipe, encoder=detector.encoder_, device=detector.device)
        model = replace(self, recipe=adapt_recipe_to_text(recipe, self.columns))
        updated = super(TextDetectorModel, model).apply_update(source, added, options, progress)
        updated.estimator.encoder = detector.encoder
        return replace(updated, recipe=self.recipe)


class TextClassifierModel(_TextModelMixin, ClassifierModel):
    """A `TextClassifier` of one label column."""


class TextOpenSetModel(_TextModelMixin, OpenSetModel):
    """An `OpenSetClassifier` of a `TextClassifier` and a `TextDetector`."""

    @property
    def _text_estimators(self) -> list[Any]:
        return [self.estimator.classifier_, self.estimator.detector_]


def select_text_model_class(model_class: type[TableModel]) -> type[TableModel]:
    """Return the class that replaces `model_class` if the table has text columns."""
    text_classes: dict[type[TableModel], type[TableModel]] = {
        DetectorModel: TextDetectorModel,
        ClassifierModel: TextClassifierModel,
        OpenSetModel: TextOpenSetModel,
    }
    if model_class not in text_classes:
        raise TableError("This method takes no text columns.")
    return text_classes[model_class]


def with_model_encoder(model: TableModel, encoder: str | None, device: str | None) -> TableModel:
    """Return `model` with its encoder at another location or on another device, unless both are None."""
    if encoder is None and device is None:
        return model
    if not isinstance(model, OpenSetModel):
        return replace(model, estimator=with_estimator_encoder(model.estimator, encoder, device))
    estimator = copy.copy(model.estimator)
    estimator.classifier_ = with_estimator_encoder(estimator.classifier_, encoder, device)
    estimator.detector_ = with_estimator_encoder(estimator.detector_, encoder, device)
    return replace(model, estimator=estimator)


def wrap_text_estimator(estimator: TextEstimator) -> TableModel:
    """Wrap a text estimator that was fitted in Python. Its columns are matched by name."""
    layout = estimator.layout_
    inner_encoding = _get_inner_encoding(estimator)
    categories = (
        {column.name: column.categories for column in inner_encoding.columns} if inner_encoding else {}
    )
    encoding = TableEncoding(
        tuple(
            ColumnEncoding(name, categories.get(name) if name in layout.other_names else ())
            for name in layout.names
        )
    )
    roles = {
        column.name: "number" if column.categories is None else "category" for column in encoding.columns
    }
    roles |= dict.fromkeys(layout.text_names, TEXT_ROLE)
    model_class = TextDetectorModel if isinstance(estimator, TextDetector) else TextClassifierModel
    return model_class(estimator, ColumnSchema(roles, True), encoding, Recipe(), (), {}, None, {})


def _get_inner_encoding(estimator: TextEstimator) -> TableEncoding | None:
    """Return the encoding of the columns beside the text, or None if there are none."""
    if isinstance(estimator, TextDetector):
        return estimator.one_hot_.encoding or getattr(estimator.detector_, "encoding_", None)
    assert isinstance(estimator, TextClassifier)
    encoding: TableEncoding | None = estimator.classifier_.encoding_
    return encoding


_COLUMNS_CODEC = build_columns_codec(TEXT_ROLE)

declare_table_model(
    TextDetectorModel,
    "text-detector",
    1,
    {"columns": _COLUMNS_CODEC, "estimator": s.fitted_estimator(TextDetector)},
)
declare_table_model(
    TextClassifierModel,
    "text-classifier",
    1,
    {"columns": _COLUMNS_CODEC, "estimator": s.fitted_estimator(TextClassifier)},
)
declare_table_model(
    TextOpenSetModel,
    "text-open-set",
    1,
    {
        "columns": _COLUMNS_CODEC,
        "estimator": s.fitted_estimator(OpenSetClassifier),
        "recipe": s.record(Recipe, **RECIPE_FIELDS, open_set=s.boolean),
    },
)
