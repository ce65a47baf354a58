"""Schemas that declare what a model file stores for each estimator, and validate it on loading.

A codec converts one value to JSON values and arrays, and back. Axes are named: the first array or count that
uses a name sets its length, and all later uses in that estimator must match. docs/model-format.md has an
example.
"""

from inlier._schema.codecs import (
    FieldCodec,
    array,
    boolean,
    booleans,
    constant,
    count,
    dict_of,
    exclude_caches_from_pickle,
    floats,
    indices,
    isolated,
    list_of,
    number,
    omittable,
    one_of,
    option,
    optional,
    record,
    scoped,
    text,
    tuple_of,
)
from inlier._schema.estimators import fitted_estimator, hyperparameter, input_feature_fields, register_schema
from inlier._schema.plain import labels, plain

__all__ = [
    "FieldCodec",
    "array",
    "boolean",
    "booleans",
    "constant",
    "count",
    "dict_of",
    "exclude_caches_from_pickle",
    "fitted_estimator",
    "floats",
    "hyperparameter",
    "indices",
    "input_feature_fields",
    "isolated",
    "labels",
    "list_of",
    "number",
    "omittable",
    "one_of",
    "option",
    "optional",
    "plain",
    "record",
    "register_schema",
    "scoped",
    "text",
    "tuple_of",
]
