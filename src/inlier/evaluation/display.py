"""HTML tables of evaluation results, which notebooks display."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from numbers import Integral, Real
from typing import Any

from inlier.evaluation.summaries import Spread

_MAX_TABLE_ROWS = 50


def _render_cell(value: Any) -> str:
    if value is None or (isinstance(value, Real) and math.isnan(value)):
        return "<td>n/a</td>"
    is_metric = isinstance(value, Spread | Real) and not isinstance(value, Integral)
    return f"<td>{escape(format(value, '.3f') if is_metric else str(value))}</td>"


def render_table(caption: str, header: Sequence[str], rows: Iterable[tuple[Any, Iterable[Any]]]) -> str:
    """Render `rows` of (label, values), with all text escaped. Rows past `_MAX_TABLE_ROWS` are omitted."""
    rows = list(rows)
    if len(rows) > _MAX_TABLE_ROWS:
        caption += f" (first {_MAX_TABLE_ROWS} of {len(rows):,})"
    head = "".join(f"<th>{escape(name)}</th>" for name in header)
    body = "".join(
        f"<tr><th>{escape(str(label))}</th>{''.join(map(_render_cell, values))}</tr>"
        for label, values in rows[:_MAX_TABLE_ROWS]
    )
    # The classes keep MathJax from typesetting a label that contains dollar signs.
    return (
        f'<table class="tex2jax_ignore mathjax_ignore"><caption>{escape(caption)}</caption>'
        f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    )


def render_metrics(caption: str, metrics: Mapping[str, Any]) -> str:
    """Render one row for each metric."""
    return render_table(caption, ["metric", "value"], ((name, [value]) for name, value in metrics.items()))


def render_records(caption: str, label_name: str, records: Iterable[tuple[Any, Any]], *omitted: str) -> str:
    """Render one row for each (label, dataclass), without the fields `omitted`; nothing if there are none."""
    if not (records := list(records)):
        return ""
    names = [name for name in vars(records[0][1]) if name not in omitted]
    rows = ((label, [getattr(record, name) for name in names]) for label, record in records)
    return render_table(caption, [label_name, *names], rows)
