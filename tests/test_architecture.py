"""No package of inlier imports another package's private names. import-linter checks the layers."""

import ast
from pathlib import Path

import pytest

import inlier

ROOT = Path(inlier.__file__).parent


def find_private_imports(source, package):
    """Return the private names that `source`, a module of `package`, imports from other packages."""
    return [
        f"{node.module}.{alias.name}"
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom)
        and (node.module or "").startswith("inlier.")
        and node.module.split(".")[1] != package
        for alias in node.names
        if alias.name.startswith("_")
    ]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from inlier.tables.model import TableModel, _helper", ["inlier.tables.model._helper"]),
        ("def run():\n    from inlier._io import _helper as helper", ["inlier._io._helper"]),
        ("from inlier.cli.files import _helper", []),
        ("from inlier._io.table import Table", []),
        ("from inlier import _schema", []),
    ],
)
def test_only_private_names_of_other_packages_are_reported(source, expected):
    assert find_private_imports(source, "cli") == expected


def test_no_package_imports_private_names_of_another():
    modules = [path.relative_to(ROOT) for path in sorted(ROOT.rglob("*.py"))]
    assert modules
    violations = [
        f"{module}: {name}"
        for module in modules
        for name in find_private_imports((ROOT / module).read_text("utf-8"), Path(module.parts[0]).stem)
    ]
    assert violations == []
