"""Every model round-trips through its schema, and `load` rejects malformed descriptions."""

import dataclasses
import math
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
import saved_models
from numpy.testing import assert_equal
from saved_models import compute_outputs

import inlier
from inlier import _schema as s
from inlier._schema.archive import (
    MODEL_CODEC,
    from_bytes,
    read_archive,
    to_bytes,
    translate_decode_errors,
    write_archive,
)
from inlier._schema.codecs import SchemaError
from inlier._schema.estimators import find_public_class
from inlier.persistence import identity
from inlier.persistence.format1_migration import load_format1_model

ABSENT = object()


@pytest.fixture(scope="module")
def models():
    return saved_models.fit_all_models()


def walk_description(saved, path=()):
    """Yield each value in a description with its path. For a list, only the first and last items."""
    yield path, saved
    if isinstance(saved, dict):
        for key in sorted(saved.keys() - {"settings"} if "feature_names_in" not in path else ()):
            yield from walk_description(saved[key], (*path, key))
    elif isinstance(saved, list) and saved:
        for index in {0, len(saved) - 1}:
            yield from walk_description(saved[index], (*path, index))


def replace_at_path(saved, path, value):
    if not path:
        return value
    part = replace_at_path(saved[path[0]], path[1:], value)
    saved = saved.copy()
    if part is ABSENT:
        del saved[path[0]]
    else:
        saved[path[0]] = part
    return saved


def generate_mutations(value):
    yield from (ABSENT, None, "text", [], {}, 1, 0.5, np.zeros(2))
    if isinstance(value, np.ndarray):
        yield from (
            value[None],
            value.astype(str),
            value.astype(np.float32 if value.dtype == float else bool),
        )
        for axis, length in enumerate(value.shape):
            for kept_indices in [], range(length - 1), [*range(length)] * 2:
                yield value.take(np.array(kept_indices, int), axis)
        invalid_values = {"f": [math.nan, math.inf, -math.inf], "i": [-2, 100], "u": [100]}.get(
            value.dtype.kind, []
        )
        for cell in invalid_values if value.size else []:
            yield (changed := value.copy(), changed.reshape(-1).put(-1, cell))[0]
    elif isinstance(value, list):
        yield from (value[:-1], value * 2)
    elif isinstance(value, float):
        yield from (math.nan, math.inf, -math.inf, 0.0, -1.0)
    elif isinstance(value, int):
        yield from (-1, 0, value + 1, 1000)


def locate_field(saved, path):
    """Return the innermost estimator on `path` and the remaining path, to mutate each field only once."""
    owner = None
    rest = path
    for depth, key in enumerate(path):
        if isinstance(saved, dict) and "state" in saved:
            owner = saved["estimator"]
            rest = path[depth:]
        saved = saved[key]
    is_shared = rest[0] != "state" or rest[1:2] == ("calibration",)
    return None if is_shared else owner, rest


def has_nan(values):
    return (cells := np.asarray(values)).dtype.kind == "f" and bool(np.isnan(cells).any())


def find_failure(model, expected, incomplete=True):
    """Describe the failure when using a loaded `model`, or return None."""
    try:
        outputs = compute_outputs(model, incomplete)
    except Exception as error:
        # Any column name is valid, and a table without that column is correctly rejected.
        return None if isinstance(error, ValueError) and "'text'" in str(error) else repr(error)
    for name, values in expected.items():
        if name in outputs and has_nan(outputs[name]) and not has_nan(values):
            return f"{name} holds NaN"
    return None


def test_mutated_description_is_rejected_or_usable(models, tmp_path):
    tried = 0
    rejected_count = 0
    failures = []
    seen = set()
    for name, model in models.items():
        saved = MODEL_CODEC.encode_value(model)
        expected = compute_outputs(model)
        for path, value in walk_description(saved):
            if not path or (location := (*locate_field(saved, path), type(value))) in seen:
                continue
            seen.add(location)
            for mutation in generate_mutations(value):
                changed = replace_at_path(saved, path, mutation)
                tried = tried + 1
                try:
                    if tried % 50:  # most mutations skip the archive, which round-trips them unchanged
                        with translate_decode_errors(name):
                            loaded = MODEL_CODEC.decode_value(changed, {})
                    else:
                        with (tmp_path / "model").open("wb") as file:
                            write_archive(file, changed)
                        loaded = inlier.load(tmp_path / "model")
                except inlier.ModelFileError:
                    rejected_count += 1
                    continue
                with warnings.catch_warnings(action="ignore"):
                    # Scoring a detector's first incomplete row is slow, since it refits on folds.
                    is_slow = name != "missing" and hasattr(model, "history_") and "inverse" not in path
                    if problem := find_failure(loaded, expected, incomplete=not is_slow):
                        failures.append(f"{name} {path} = {mutation!r:.40}: {problem:.120}")
    assert not failures, "\n".join(failures)
    assert rejected_count > 0.85 * tried > 5000


@pytest.mark.parametrize("name", ["OneClassSVM", "OneClassLLR", "KNNClassifier", "tuned", "table-classifier"])
def test_format1_arrays_of_wrong_shape_are_rejected(name):
    with (Path(__file__).parent / f"fixtures/format-1/{name}.inlier").open("rb") as file:
        description, arrays = read_archive(file, name)[1]
    for index, array in enumerate(arrays):
        for changed in array[:0], array[None]:
            with pytest.raises(inlier.ModelFileError), translate_decode_errors(name):
                load_format1_model(description, [*arrays[:index], changed, *arrays[index + 1 :]])


@pytest.mark.parametrize("size", [1, 2**16 + 1])  # the second spans two validation chunks
def test_saved_index_must_be_less_than_its_axis_length(size):
    codec = s.indices("positions", into="rows")
    indices = np.full(size, 4, np.int64)
    assert codec.decode_value(indices, {"rows": 5}) is indices
    for invalid_index in 5, -1:
        indices[-1] = invalid_index
        with pytest.raises(SchemaError):
            codec.decode_value(indices, {"rows": 5})


def get_attribute_names(value):
    """Return the nested attribute names of `value`, excluding caches."""
    if isinstance(value, (list, tuple)):
        return [get_attribute_names(member) for member in value]
    if dataclasses.is_dataclass(value):
        return {
            field.name: get_attribute_names(getattr(value, field.name)) for field in dataclasses.fields(value)
        }
    if hasattr(value, "get_params"):
        return {name: get_attribute_names(part) for name, part in vars(value).items() if "cache" not in name}
    return value is None


def test_round_trip_preserves_attributes_outputs_and_identity(models):
    for name, model in models.items():
        loaded = from_bytes(to_bytes(model))
        assert get_attribute_names(loaded) == get_attribute_names(model), name
        assert_equal(compute_outputs(loaded), compute_outputs(model), name)
        assert identity(loaded) == identity(model), name
        assert identity(model).fitted_at, name


def test_every_public_estimator_has_a_tested_schema(models):
    public = [name for name in [*inlier.__all__, "GridSearch"] if find_public_class(name)]
    schemas = saved_models.get_all_schemas()
    assert {name.partition("/")[0] for name in schemas} == set(public) - {"ModelFileError", "DriftWarning"}
    tried = {
        part
        for model in models.values()
        for path, part in walk_description(MODEL_CODEC.encode_value(model))
        if path[-1:] == ("estimator",) and isinstance(part, str)
    }
    assert tried == set(schemas)


def test_scoring_preserves_identity_and_pickle_size(models):
    for name, model in models.items():
        loaded = from_bytes(to_bytes(model))
        size = len(pickle.dumps(loaded))
        before = identity(loaded)
        compute_outputs(loaded)
        assert identity(loaded) == before, name
        assert len(pickle.dumps(loaded)) <= size + 500, name  # a MissingValueMap may be added
