"""Substitution of shared paragraphs into docstrings, so that `help` shows the full text."""

import inspect
from collections.abc import Callable
from string import Template

N_JOBS_DOC = """
    n_jobs : int or None, default=None
        The number of threads. None or -1 uses every core available to the process.
"""


def substitute_docstring[Documented](**paragraphs: str) -> Callable[[Documented], Documented]:
    """Replace each `$name` in a docstring by the paragraph of that name."""

    def substitute_paragraphs(documented: Documented) -> Documented:
        texts = {name: inspect.cleandoc(text) for name, text in paragraphs.items()}
        documented.__doc__ = Template(documented.__doc__ or "").substitute(texts)  # None under -OO
        return documented

    return substitute_paragraphs
