"""Sphinx configuration. `make docs` builds the manual, and fails on any warning."""

import inlier

project = "inlier"
release = inlier.__version__
extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc", "sphinx.ext.autosummary"]
html_theme = "furo"
html_show_copyright = False
templates_path = ["templates"]
exclude_patterns = ["templates"]
default_role = "literal"
myst_heading_anchors = 3

autodoc_typehints = "none"
autosummary_ignore_module_all = False
numpydoc_show_class_members = False


def skip_sklearn_members(app, what, name, member, skip, options):
    """Leave out the methods that scikit-learn adds: their docstrings link into its own manual."""
    return True if (getattr(member, "__module__", None) or "").startswith("sklearn") else None


def setup(app):
    app.connect("autodoc-skip-member", skip_sklearn_members)
