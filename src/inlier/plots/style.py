"""Colors, fonts, labels and docstring fragments shared by the plots."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text

from inlier._utils.docstrings import substitute_docstring
from inlier.metrics import NORMAL_PARAMETER_DOC

# The palette is color-blind safe.
NORMAL_COLOR = "#2166ac"
ANOMALY_COLOR = "#d9541e"
COLOR_PALETTE = (
    NORMAL_COLOR,
    ANOMALY_COLOR,
    "#1b9e77",
    "#7b52ab",
    "#c9a100",
    "#cc6699",
    "#56b4e9",
    "#7f5539",
)
FOREGROUND_COLOR = "#1f2933"
AXIS_COLOR = "#9aa5b1"
GRID_COLOR = "#e4e7eb"
_MARKERS = "o^sDv"
_MAX_LABEL_LENGTH = 28
_MAX_LEGEND_ENTRIES = 16

fill_figure_docstring = substitute_docstring(
    scores="""
        scores : array-like of shape (n_samples,)
            The scores; higher is more normal.
    """,
    y="""
        y : array-like of shape (n_samples,)
            +1 for a normal row and -1 for an anomaly, or other labels if `normal` is given.
    """,
    optional_y="""
        y : array-like of shape (n_samples,), default=None
            +1 for a normal row and -1 for an anomaly, or other labels if `normal` is given. If None, all
            rows are normal.
    """,
    normal=NORMAL_PARAMETER_DOC,
    threshold="""
        threshold : float, default=None
            A score to mark with a line, such as a detector's `offset_`.
    """,
    resolution="""
        resolution : int, default=200
            The number of grid points per axis at which the estimator is evaluated.
    """,
    ax="""
        ax : matplotlib.axes.Axes, default=None
            The axes to draw on. If None, a new figure is created.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that contain the plot.
    """,
    rows="""
        >>> import numpy as np
        >>> import inlier
        >>> y = np.repeat([1, -1], [100, 20])
        >>> X = np.random.default_rng(0).normal(size=(120, 2)) + 4 * (y[:, None] == -1)
    """,
)


def prepare_axes(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    """Apply the axis labels and the common style to `ax`, or to the axes of a new figure if it is None."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    ax.set(xlabel=sanitize_label(xlabel, 60), ylabel=sanitize_label(ylabel, 60), axisbelow=True)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(True, color=GRID_COLOR, linewidth=0.7)
    return ax


def sanitize_label(text: Any, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Truncate user text and escape `$` (mathtext) and a leading underscore (which hides a legend entry)."""
    label = "".join(character if character.isprintable() else " " for character in str(text))
    label = label if len(label) <= max_length else label[: max_length - 1] + "…"
    return " " * label.startswith("_") + label.replace("$", r"\$")


def add_legend(ax: Axes, location: Any = "best") -> None:
    """Add the legend. Every plot calls this last, so it also sets the fallback fonts of all labels."""
    if 0 < len(ax.get_legend_handles_labels()[1]) <= _MAX_LEGEND_ENTRIES:
        ax.legend(loc=location, fontsize="small", edgecolor="none", framealpha=0.8)
    entries = box.get_texts() if (box := ax.get_legend()) else []
    add_fallback_fonts([ax.xaxis.label, ax.yaxis.label, *entries])


def get_class_style(class_index: int) -> dict[str, Any]:
    return {
        "color": COLOR_PALETTE[class_index % len(COLOR_PALETTE)],
        "marker": _MARKERS[class_index % len(_MARKERS)],
    }


def add_fallback_fonts(labels: Iterable[Text]) -> None:
    """Append installed font families for the glyphs that a label's fonts lack, such as CJK characters."""
    for label in labels:
        families = list(label.get_fontfamily())
        for character in label.get_text():
            if character.isascii() or any(_has_glyph(family, character) for family in families):
                continue
            if fallback := _find_font_family(character):
                families.append(fallback)
        label.set_fontfamily(families)


def _has_glyph(family: str, character: str) -> bool:
    font = font_manager.get_font(font_manager.findfont(FontProperties(family=[family])))
    return bool(font.get_char_index(ord(character)))


@cache
def _find_font_family(character: str) -> str | None:
    """Return an installed family with a glyph for `character`, preferring sans-serif, or None."""
    regular_fonts = [
        font for font in font_manager.fontManager.ttflist if (font.style, font.weight) == ("normal", 400)
    ]
    # "Last Resort" maps every character to a placeholder glyph.
    families = {font.name for font in regular_fonts if not font.name.startswith("Last Resort")}
    candidates = sorted(families, key=lambda family: ("Sans" not in family, "Mono" in family, family))
    return next((family for family in candidates if _has_glyph(family, character)), None)
