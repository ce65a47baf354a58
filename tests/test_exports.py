"""The exports of `inlier` have static types, and the estimator tags agree with the table of methods."""

import pytest
from mypy import api

import inlier
from inlier._utils.tags import get_estimator_tags
from inlier.methods import METHODS


def test_type_checker_resolves_every_export(tmp_path):
    modules = inlier, inlier.tables
    names = [f"{module.__name__}.{name}" for module in modules for name in module.__all__]
    script = tmp_path / "program.py"
    script.write_text("import inlier\n" + "".join(f"reveal_type({name})\n" for name in names))
    output, _, status = api.run([str(script)])
    assert status == 0, output
    assert output.count("Revealed type") == len(names)
    assert 'Revealed type is "Any"' not in output


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.estimator)
def test_tags_agree_with_table_of_methods(method):
    tags = get_estimator_tags(method.make())
    assert tags.task == method.role.replace("editor", "other")
    assert tags.supports_categorical == method.categories
    assert tags.supports_labeled_anomalies == method.known_anomalies
    assert tags.is_updatable == method.updates
