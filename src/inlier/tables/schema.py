"""The schema fields common to all table models."""

import codecs
from typing import Any

from inlier import _schema as s
from inlier._data.encoding import build_encoding_codec
from inlier._io.options import FileDialect, is_valid_delimiter
from inlier._io.quantities import CLOCK_UNITS
from inlier._io.timestamp_parsing import DATE_ORDERS
from inlier._schema.estimators import Upgrade
from inlier._utils.typing import Array
from inlier.tables.column_checks import TableProfile
from inlier.tables.column_roles import FEATURE_ROLES, TEXT_ROLE
from inlier.tables.columns import ColumnSchema
from inlier.tables.model import TableModel
from inlier.tables.reasons import NormalRanges
from inlier.tables.recipe import Recipe
from inlier.tables.samples import DependenceColumns, TableSamples


def _is_text_array(cells: Array) -> bool:
    return cells.dtype == object and set(map(type, cells.tolist())) <= {str, type(None)}


_FRACTION = s.optional(s.number(above=0, high=1))
_NAMES = s.list_of(s.text, "names?")
_TEXTS = s.labels("rows").with_constraint(
    lambda cells: _is_text_array(cells) and None not in cells, "hold text"
)

_EXPLICIT_ROLES = "label", "subject", "group", "time", "id", "ignored"
_EXCLUDED_ROLES = "empty", "date", "counter", "identifier", "text", "label-like"

_DIALECT = s.record(
    FileDialect,
    column_names=s.tuple_of(s.text, "file columns?"),
    delimiter=s.optional(s.text.with_constraint(is_valid_delimiter, "be a delimiter")),
    sheet=s.optional(s.text),
    header=s.optional(s.boolean),
    skip=s.count(),
    preamble_row_count=s.count(),
)


def build_columns_codec(*extra_roles: str) -> s.FieldCodec:
    """Build the codec of a `ColumnSchema`. Only the models of text accept `TEXT_ROLE`, as an extra role."""
    roles = [role for role in (*FEATURE_ROLES, *_EXPLICIT_ROLES, *_EXCLUDED_ROLES) if role != TEXT_ROLE]
    return s.record(
        ColumnSchema,
        roles=s.dict_of(s.text, s.option(*roles, *extra_roles), "columns"),
        has_header=s.boolean,
        formats=s.dict_of(s.text, s.option(".", ",", *DATE_ORDERS, *CLOCK_UNITS), "formats?"),
        missing=s.dict_of(s.text, _NAMES, "columns with codes?").with_attribute("missing_codes"),
        encoding=s.optional(s.text.with_constraint(codecs.lookup, "be an encoding")).with_attribute(
            "text_encoding"
        ),
        units=s.omittable(s.dict_of(s.text, s.text, "columns with units?")),
        dialect=s.omittable(_DIALECT),
    )


_COLUMN_PROFILE = s.record(
    dict,
    empty_rows=s.omittable(s.count()),
    constant_rows=s.omittable(s.count()),
    range=s.omittable(s.list_of(s.number(), 2)),
    sizes=s.omittable(s.list_of(s.number(), 2)),
    categories=s.omittable(_NAMES),
)
_PROFILE = s.record(
    TableProfile,
    columns=s.dict_of(s.text, _COLUMN_PROFILE, "profiled columns?").with_attribute("column_statistics"),
)

RECIPE_FIELDS: dict[str, s.FieldCodec] = {
    "method": s.optional(s.text),
    "settings": s.dict_of(s.text, s.plain, "settings?"),
    "reject_rate": s.plain.with_constraint(
        lambda rate: rate in (None, "own") or (type(rate) is float and 0 < rate < 1), "be a fraction"
    ),
    "accept_rate": _FRACTION,
    "contamination": s.plain.with_constraint(
        lambda value: value in (None, "auto") or (type(value) in (int, float) and 0 <= value <= 1),
        'be a fraction or "auto"',
    ),
    "tune": s.boolean,
    "min_recall": _FRACTION,
    "miss_cost": s.optional(s.number(above=0)),
    "prevalence": _FRACTION,
    "edit": s.boolean,
    "condense": s.boolean,
    "alarms_per_day": s.optional(s.number(above=0)),
}

_RANGES = s.record(
    NormalRanges,
    low=s.floats("features", missing=True).with_attribute("lower_bounds"),
    high=s.floats("features", missing=True).with_attribute("upper_bounds"),
    shares=s.list_of(s.floats("categories?", low=0, high=1), "features").with_attribute("category_fractions"),
)

SAMPLE_FIELDS: dict[str, s.FieldCodec] = {
    "rows": s.indices("rows", into=None).with_attribute("row_numbers"),
    "values": s.dict_of(
        s.text,
        s.labels("rows").with_constraint(
            lambda cells: cells.dtype == float or _is_text_array(cells), "be numbers or text"
        ),
        "saved columns?",
    ),
    "ids": s.optional(_TEXTS),
    "subjects": s.optional(_TEXTS),
    "labels": s.labels("rows").with_constraint(lambda cells: cells.dtype.kind in "iU", "be integers or text"),
    "groups": s.optional(_TEXTS),
    "times": s.optional(
        s.labels("rows").with_constraint(lambda cells: cells.dtype.kind in "ifM", "be times")
    ),
}

FACTS: dict[str, s.FieldCodec] = {
    "rows": s.count(),
    "anomalies": s.count(),
    "known_anomalies": s.count(),
    "added_rows": s.count(),
    "added_anomalies": s.count(),
    "kept_rows": s.count(),
    "classes": s.dict_of(s.text, s.count(), "classes"),
    "tuned": s.dict_of(s.text, s.plain, "tuned settings?"),
    "set_aside": _NAMES,
    "suspected_contamination": s.number(above=0, high=1),
    "without_values": _NAMES,
    "clumps": s.list_of(_NAMES, "clumps?"),
}


def declare_table_model(
    cls: type[TableModel],
    name: str,
    version: int,
    task_fields: dict[str, s.FieldCodec],
    upgrades: dict[int, Upgrade] | None = None,
    /,
    **facts: s.FieldCodec,
) -> None:
    """Register the schema of `cls`: the common fields, `task_fields`, and `facts` in addition to `FACTS`.

    An older version without an entry in `upgrades` lacks only omittable fields, and is loaded unchanged.
    """
    unchanged_versions: dict[int, Upgrade] = dict.fromkeys(range(1, version), dict)
    s.register_schema(
        cls,
        version,
        build_common_codecs(**facts) | task_fields,
        name=f"TableModel/{name}",
        post_load=_check_loaded_model,
        upgrades=unchanged_versions | (upgrades or {}),
    )


def build_common_codecs(**facts: s.FieldCodec) -> dict[str, s.FieldCodec]:
    return {
        "encoding": build_encoding_codec("features"),
        "columns": build_columns_codec(),
        "recipe": s.record(Recipe, **RECIPE_FIELDS),
        "normal": s.tuple_of(s.text, "normal labels?"),
        "ranges": s.dict_of(s.optional(s.text), _RANGES, "ranges?"),
        "history": s.optional(s.record(TableSamples, **SAMPLE_FIELDS)),
        "facts": s.record(
            dict, **{key: s.omittable(s.scoped(codec)) for key, codec in (FACTS | facts).items()}
        ),
        "ties": s.record(
            DependenceColumns,
            group=s.optional(s.text).with_attribute("group_column"),
            time=s.optional(s.text).with_attribute("time_column"),
        ),
        "profile": _PROFILE,
    }


def _check_loaded_model(model: Any) -> None:
    """Raise `ValueError` if the fields of a loaded model are inconsistent."""
    columns = model.encoding.columns
    if list(model.encoding.names) != model.columns.feature_names:
        raise ValueError(
            f"its encoding has the columns {list(model.encoding.names)}; "
            f"expected {model.columns.feature_names}"
        )
    expected = [len(column.categories or ()) for column in columns]
    for ranges in model.ranges.values():
        if (category_counts := list(map(len, ranges.category_fractions))) != expected:
            raise ValueError(f"its normal ranges have {category_counts} categories; expected {expected}")
    model.check_consistency()
