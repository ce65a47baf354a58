"""The slider and the page elements that depend on it: text, commands, and SVG charts with overlays.

Every value is precomputed for every slider stop, so the page's script only replaces text and paths.
"""

import io
import math
import os
import re
import shlex
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import ROUND_FLOOR, Context
from itertools import count
from typing import Any, Self
from xml.etree import ElementTree

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from inlier._data.text import format_number_label
from inlier._utils.typing import FloatArray, IndexArray
from inlier.plots.style import AXIS_COLOR, COLOR_PALETTE, FOREGROUND_COLOR, GRID_COLOR

type DynamicText = str | dict[int, str]
"""Constant text, or a run-length encoding that maps the first stop of each run to its text."""

type ChartOverlay = Callable[[Axes], tuple[str, DynamicText]]
"""A function from the drawn axes to a CSS class and the SVG path at each stop."""

SLIDER_REJECT_RATES = np.concatenate(
    [np.arange(1, 20) / 1000, np.arange(4, 20) / 200, np.arange(10, 51) / 100]
)
PROJECTION_CAPTION = "A flat view: rows that overlap here may still be far apart."

_DEFAULT_CHART_SIZE = 4.6, 2.9  # inches; the text stays legible when scaled to a phone screen
_POINTS_PER_INCH = 72
_MUTED_COLOR = "#52606d"
_CHART_RC_PARAMS: Any = {
    "svg.fonttype": "none",  # text elements are smaller than outlines, and the browser has all glyphs
    "svg.hashsalt": "inlier",
    "font.size": 9,
    "text.color": FOREGROUND_COLOR,
    "axes.labelcolor": _MUTED_COLOR,
    "axes.edgecolor": AXIS_COLOR,
    "xtick.color": _MUTED_COLOR,
    "ytick.color": _MUTED_COLOR,
}
_CSS_VARIABLES = {
    FOREGROUND_COLOR: "foreground",
    _MUTED_COLOR: "muted",
    AXIS_COLOR: "axis",
    GRID_COLOR: "border",
    "#ffffff": "card",
} | {color: f"color{index}" for index, color in enumerate(COLOR_PALETTE)}
_ID_PLACEHOLDER = "\0"  # cannot occur in a sanitized label


def build_dynamic_text(values: Iterable[Any]) -> DynamicText:
    """Run-length encode one value per stop."""
    runs: dict[int, str] = {}
    previous = None
    for stop, text in enumerate(map(str, values)):
        if text != previous:
            runs[stop] = text
            previous = text
    return runs if len(runs) > 1 else runs[0]


def get_text_at_stop(text: DynamicText, stop: int) -> str:
    return text if isinstance(text, str) else text[max(run_start for run_start in text if run_start <= stop)]


def build_visibility_flags(conditions: Iterable[Any]) -> DynamicText:
    """Encode one condition per stop as text that is empty where the condition is false."""
    return build_dynamic_text("yes" if condition else "" for condition in conditions)


def format_percent(fraction: float | None) -> str:
    if fraction is None or math.isnan(fraction):
        return "n/a"
    return f"{100 * fraction:.2g}%" if 1e-5 <= fraction < 0.001 else f"{fraction:.1%}"


def format_dynamic_percent(fractions: Iterable[float | None]) -> DynamicText:
    return build_dynamic_text(map(format_percent, fractions))


def format_dynamic_count(counts: Iterable[Any]) -> DynamicText:
    return build_dynamic_text(f"{count:,}" for count in counts)


@dataclass(frozen=True)
class Slider:
    """The threshold slider. Each stop is a value of `parameter`, or None to leave it unset."""

    label: str
    parameter: str
    stops: list[float | None]
    initial_stop: int
    unset_label: str  # the label of the None stop

    @classmethod
    def from_values(
        cls,
        label: str,
        parameter: str,
        values: Iterable[float | None],
        initial_value: float | None,
        unset_label: str = "",
    ) -> Self:
        distinct_values = {value and float(value) for value in (*values, initial_value)}
        stops = sorted(distinct_values, key=lambda value: value or 0)
        return cls(label, parameter, stops, stops.index(initial_value), unset_label)

    @property
    def stop_values(self) -> FloatArray:
        """The stops as an array, with NaN for None."""
        return np.array(self.stops, np.float64)

    @property
    def stop_labels(self) -> DynamicText:
        return build_dynamic_text(
            self.unset_label if value is None else f"{100 * value:.6g}%" for value in self.stops
        )

    def format_p_value(self, p_value: float) -> str:
        """Truncate `p_value` to two significant digits, or more if needed to keep its side of every stop."""
        floor = max((stop for stop in self.stops if stop and stop <= p_value), default=0)
        truncated = (float(Context(digits, ROUND_FLOOR).create_decimal(str(p_value))) for digits in count(2))
        return format_number_label(next(value for value in truncated if not value < floor))


def compute_score_thresholds(scores: FloatArray, counts: IndexArray) -> FloatArray:
    """For each entry of `counts` (n_stops,), return a threshold with that many `scores` below it."""
    return np.asarray(np.interp(counts - 0.5, np.arange(len(scores)), np.sort(scores).clip(-1e150, 1e150)))


@dataclass(frozen=True)
class CommandTemplate:
    """A command line, with its threshold arguments stored separately."""

    purpose: str
    argv: Sequence[str]
    threshold_args: Sequence[str]  # {} is replaced by the slider's value
    default_threshold_args: Sequence[str] = ()  # used at the None stop
    takes_prevalence: bool = False


@dataclass(frozen=True)
class RenderedCommand:
    """A shell-quoted command line, with its threshold arguments at each stop."""

    purpose: str
    argv: list[str]
    threshold_args: DynamicText
    takes_prevalence: bool = False


def render_commands(
    commands: Sequence[CommandTemplate], slider: Slider, is_fixed: bool = False
) -> list[RenderedCommand]:
    """Render `commands` at each stop. A report from Python has none, so it shows the setting alone."""
    stops = [None] if is_fixed else slider.stops
    if commands:
        return [_render_command(command, stops) for command in commands]
    option = "--" + slider.parameter.replace("_", "-")
    settings = {
        "In Python": build_dynamic_text(f"{slider.parameter}={value}" if value else "" for value in stops),
        "On the command line": build_dynamic_text(f"{option} {value}" if value else "" for value in stops),
    }
    return [RenderedCommand(purpose, [], setting) for purpose, setting in settings.items() if setting]


def _render_command(command: CommandTemplate, stops: Sequence[float | None]) -> RenderedCommand:
    args_by_stop = (
        command.default_threshold_args
        if value is None
        else [arg.format(value) for arg in command.threshold_args]
        for value in stops
    )
    threshold_args = build_dynamic_text(" ".join(map(_quote_argument, args)) for args in args_by_stop)
    argv = list(map(_quote_argument, command.argv))
    return RenderedCommand(command.purpose, argv, threshold_args, command.takes_prevalence)


def _quote_argument(argument: str) -> str:
    """Quote for a POSIX shell. Control characters do not survive HTML or a terminal, so they are escaped."""
    if argument.isprintable():
        return shlex.quote(argument)
    characters = (chr(code) if bytes([code]).isalnum() else f"\\{code:03o}" for code in os.fsencode(argument))
    return f"$'{''.join(characters)}'"


@dataclass(frozen=True)
class Chart:
    title: str
    note: DynamicText
    size: tuple[float, float]  # points
    svg_markup: str
    overlays: list[tuple[str, DynamicText]]
    layout: str  # a CSS class; "wide" and "narrow" are variants of one chart for large and small screens

    def render_svg(self, id_prefix: str) -> str:
        """Return the markup with `id_prefix` on each id, since ids must be unique within the page."""
        return self.svg_markup.replace(_ID_PLACEHOLDER, id_prefix)


def render_chart(
    title: str,
    note: DynamicText,
    draw: Callable[[Axes], object],
    *overlays: ChartOverlay,
    size: tuple[float, float] = _DEFAULT_CHART_SIZE,
    layout: str = "",
) -> Chart:
    """Call `draw` on new axes of `size` inches, and convert the figure and its overlays to inline SVG."""
    with matplotlib.style.context(_CHART_RC_PARAMS, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = Figure(size, _POINTS_PER_INCH, layout="constrained")
        image = io.BytesIO()
        draw(ax := figure.add_subplot())
        figure.savefig(image, format="svg", dpi=150, transparent=True)
    size_in_points = round(size[0] * _POINTS_PER_INCH, 1), round(size[1] * _POINTS_PER_INCH, 1)
    return Chart(
        title,
        note,
        size_in_points,
        _to_inline_svg(image.getvalue()),
        [overlay(ax) for overlay in overlays],
        layout,
    )


def add_legend_above(ax: Axes) -> None:
    """Add the legend above the axes, where no overlay can cross it."""
    compact_style: Any = {"fontsize": "small", "borderpad": 0, "columnspacing": 1, "handlelength": 1.3}
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, **compact_style)


def make_vertical_line_overlay(x: FloatArray) -> ChartOverlay:
    def build_overlay(ax: Axes) -> tuple[str, DynamicText]:
        bottom, top = _to_svg_y(ax, ax.get_ylim())
        positions = _to_svg_x(ax, x)
        return "line", build_dynamic_text(
            "" if np.isnan(position) else f"M{position} {top}V{bottom}" for position in positions
        )

    return build_overlay


def make_horizontal_line_overlay(y: FloatArray) -> ChartOverlay:
    def build_overlay(ax: Axes) -> tuple[str, DynamicText]:
        left, right = _to_svg_x(ax, ax.get_xlim())
        return "line", build_dynamic_text(f"M{left} {position}H{right}" for position in _to_svg_y(ax, y))

    return build_overlay


def make_point_overlay(x: FloatArray, y: FloatArray) -> ChartOverlay:
    return lambda ax: (
        "dot",
        build_dynamic_text(map("M{} {}h0".format, _to_svg_x(ax, x), _to_svg_y(ax, y), strict=True)),
    )


def build_span_path(ax: Axes, intervals: Iterable[FloatArray], y_range: Sequence[float]) -> str:
    """Return an SVG path with one rectangle, at least 1 point wide, per x interval, spanning `y_range`."""
    bottom, top = _to_svg_y(ax, y_range)
    edges = _to_svg_x(ax, np.ravel(list(intervals))).reshape(-1, 2)
    rectangles = (f"M{left} {top}h{max(right - left, 1):.1f}V{bottom}H{left}z" for left, right in edges)
    return "".join(dict.fromkeys(rectangles))


def _to_svg_x(ax: Axes, x: Any) -> FloatArray:
    x = np.clip(x, min(ax.get_xlim()), max(ax.get_xlim()))
    return np.asarray(ax.get_xaxis_transform().transform(np.column_stack([x, 0 * x]))[:, 0].round(1))


def _to_svg_y(ax: Axes, y: Any) -> FloatArray:
    y = np.clip(y, min(ax.get_ylim()), max(ax.get_ylim()))
    heights = ax.get_yaxis_transform().transform(np.column_stack([0 * y, y]))[:, 1]
    return np.asarray((ax.figure.bbox.height - heights).round(1))


def _to_inline_svg(image: bytes) -> str:
    """Convert an SVG document to inline HTML elements, leaving colors and fonts to the style sheet."""
    root = ElementTree.fromstring(image)
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        element.tail = None
        attributes = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}
        element.attrib = {
            name: _rewrite_svg_attribute(name, value)
            for name, value in attributes.items()
            if (element.tag, name) != ("g", "id")
        }
    children = (child for child in root if child.tag != "metadata" and child.find("style") is None)
    return "".join(ElementTree.tostring(child, "unicode") for child in children)


def _rewrite_svg_attribute(name: str, value: str) -> str:
    """Prefix ids, truncate coordinates to two decimals, and replace colors by CSS variables."""
    match name:
        case "id":
            return _ID_PLACEHOLDER + value
        case "href" | "clip-path":
            return value.replace("#", f"#{_ID_PLACEHOLDER}")
        case "d" | "x" | "y":
            return re.sub(r"(\.\d\d)\d+", r"\1", " ".join(value.split()))
        case "style":
            value = re.sub(r"font-family: [^;]*;?", "", value)
            for color, variable in _CSS_VARIABLES.items():
                value = value.replace(color, f"var(--{variable})")
    return value
