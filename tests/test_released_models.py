"""Model files of every released format load and reproduce their outputs.

Run this file to add missing fixtures and schema digests. It never overwrites an existing one.
"""

import dataclasses
import hashlib
import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import saved_models
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from saved_models import compute_outputs

import inlier
from inlier._schema.archive import FORMAT_VERSION, from_bytes, to_bytes
from inlier.persistence import identity

FIXTURES = Path(__file__).parent / "fixtures"
CURRENT = FIXTURES / f"format-{FORMAT_VERSION}"
DIGESTS = FIXTURES / "states.json"
CROSS_PLATFORM_TOLERANCE = 1e-5
# The files whose method has since changed, and which are therefore refitted.
REFITTED = {
    "format-1": {"AutoClassifier", "AutoDetector", "categories", "subjects", "table"}
    | {"chosen-rate", "classifier-categories", "min-recall", "missing", "subjects-categories"},
    "format-2": {"table-log"},
}

# In the last row's recorded reasons, an unseen category hid these numbers. They are now listed after it.
ADDED_REASONS = {
    "format-2/table": "; a = 9 (normal -2.37 to 1.49)",
    "format-2/table-subjects": "; a = 9 (normal -2.2 to 1.49); c = -7 (normal -1.09 to 1.96)",
}


def fit_equivalent_model(name):
    if name != "table":
        return saved_models.fit_all_models()[name]
    normal = saved_models.make_training_table().query("state == 'common'")  # the file stores only normal rows
    return inlier.tables.fit_table(normal.drop(columns="state"))


def assert_outputs_match(actual, expected):
    assert expected
    for name, values in expected.items():
        if np.asarray(values).dtype.kind == "f":
            assert_allclose(
                actual[name],
                values,
                rtol=CROSS_PLATFORM_TOLERANCE,
                atol=CROSS_PLATFORM_TOLERANCE,
                err_msg=name,
            )
        else:
            assert_array_equal(actual[name], values, name)


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("format-*/*.inlier")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_released_file_matches_recorded_or_refitted_outputs(path):
    if path.stem in REFITTED[path.parent.name]:
        with pytest.warns(UserWarning, match="fitted again") as caught:
            model = inlier.load(path)
        assert len(caught) == 1
        expected = compute_outputs(fit_equivalent_model(path.stem))
        # Row indices differ from a new fit's: format 1 stored a classifier's rows grouped by class.
        expected.pop("nearest_rows" if hasattr(model, "classes_") else "nearest", None)
    else:
        with warnings.catch_warnings(action="error"):
            model = inlier.load(path)
        expected = json.loads(path.with_suffix(".json").read_text())
        if added_reasons := ADDED_REASONS.get(f"{path.parent.name}/{path.stem}"):
            expected["reasons"][-1] += added_reasons
    assert_outputs_match(compute_outputs(model), expected)
    reloaded = from_bytes(to_bytes(model))
    assert_equal(compute_outputs(reloaded), compute_outputs(model))
    assert identity(reloaded) == identity(model)


def describe_codec(codec):
    """Describe the format that `codec` accepts, independently of Python names."""
    if isinstance(codec, dict):
        return {name: describe_codec(part) for name, part in codec.items()}
    if isinstance(codec, tuple):
        return [describe_codec(part) for part in codec]
    if not dataclasses.is_dataclass(codec):
        return "computed" if callable(codec) else str(codec)
    parts = [describe_codec(getattr(codec, field.name)) for field in dataclasses.fields(codec) if field.repr]
    return [codec.format_label, *parts]


def compute_schema_digests():
    return {
        f"{name} {schema.version}": hashlib.sha256(
            json.dumps(describe_codec(schema.fields)).encode()
        ).hexdigest()[:16]
        for name, schema in sorted(saved_models.get_all_schemas().items())
    }


def test_changed_schema_has_new_version():
    released = json.loads(DIGESTS.read_text())
    changed = [name for name, digest in compute_schema_digests().items() if released.get(name) != digest]
    assert not changed, "Increment the version of each changed schema, then run this file."


def test_every_schema_has_a_fixture():
    texts = b"".join(path.read_bytes() for path in CURRENT.glob("*.inlier"))
    assert [
        name for name in saved_models.get_all_schemas() if f'"estimator":"{name}"'.encode() not in texts
    ] == []


def add_fixtures():
    CURRENT.mkdir(exist_ok=True)
    for name, model in saved_models.fit_all_models().items():
        if not (file := CURRENT / f"{name}.inlier").exists():
            inlier.save(model, file)
            file.chmod(0o644)
            actual = {
                member: np.asarray(values).tolist() for member, values in compute_outputs(model).items()
            }
            file.with_suffix(".json").write_text(json.dumps(actual) + "\n")
    released = json.loads(DIGESTS.read_text()) if DIGESTS.exists() else {}
    DIGESTS.write_text(json.dumps(compute_schema_digests() | released, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    add_fixtures()
