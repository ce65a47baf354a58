"""Every public name has a full numpydoc docstring, and its example runs."""

import doctest
import inspect

import matplotlib
import pytest
from numpydoc.validate import validate

import inlier

# Optional sections, and rules of layout that differ from the project's.
WAIVED = {"ES01", "SA01", "GL01", "GL02", "SS05", "SS06"}


def collect_public_names():
    """Map the dotted path of each public class and function to the object, without duplicates."""
    paths = {}
    for name in dir(inlier):
        value = getattr(inlier, name)
        for member in value.__all__ if inspect.ismodule(value) else [None]:
            target = value if member is None else getattr(value, member)
            if inspect.isclass(target) or inspect.isfunction(target):
                paths.setdefault(target, f"inlier.{name}" if member is None else f"inlier.{name}.{member}")
    return {path: target for target, path in paths.items()}


PUBLIC = collect_public_names()


# Methods of public classes that only the package itself calls. The manual documents none of them.
INTERNAL = {
    "TableModel": {
        "apply_update",
        "build_summary",
        "check_consistency",
        "convert_blocks",
        "create_scorer",
        "detect_shifts",
        "prepare_update_table",
    },
    "Recipe": {"build_estimator", "find_method", "resolve_pos_label", "wrap_estimator"},
}


def iter_documented_methods(cls):
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        is_documented = not name.startswith(("_", "set_")) and name not in INTERNAL.get(cls.__name__, ())
        if is_documented and method.__module__.startswith("inlier"):
            yield name


def find_docstring_errors(path, waived):
    return [f"{path}: {message}" for code, message in validate(path)["errors"] if code not in waived]


@pytest.mark.parametrize("path", PUBLIC)
def test_docstring_is_complete(path):
    errors = find_docstring_errors(path, WAIVED)
    if inspect.isclass(PUBLIC[path]):
        for method in iter_documented_methods(PUBLIC[path]):
            errors += find_docstring_errors(
                f"{path}.{method}", WAIVED | {"EX01"}
            )  # the class has the example
    assert errors == []


@pytest.mark.parametrize("path", PUBLIC)
def test_example_runs(path, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[path]), {}, path, None, None)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(example)
    assert result.attempted
    assert not result.failed
