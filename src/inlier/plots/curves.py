"""Plots of score distributions, error rates and scores over time."""

from collections.abc import Sequence
from typing import Any

import matplotlib.dates
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator, PercentFormatter, StrMethodFormatter

from inlier import metrics
from inlier._data.text import format_number_label
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.evaluation import DetectorEvaluation, Trace
from inlier.evaluation.splits import compute_normal_mask
from inlier.plots.style import (
    ANOMALY_COLOR,
    AXIS_COLOR,
    COLOR_PALETTE,
    FOREGROUND_COLOR,
    NORMAL_COLOR,
    add_fallback_fonts,
    add_legend,
    fill_figure_docstring,
    prepare_axes,
    sanitize_label,
)

_MAX_BINS = 50
_CURVE_STEPS = 400
# Both are multiples of the interquartile range of the normal scores.
_SYMLOG_MIN_RANGE = 8
_MAX_TAIL_LENGTH = 1e4
_MAX_TIME_BUCKETS = 600  # a long log is downsampled to the minimum and maximum score of each bucket
_MAX_UNROTATED_CHARACTERS = 45  # total length of the tick labels
_INCHES_PER_DATE = 1.3
_SCORE_LABEL = "Score (higher is more normal)"
_FRR_LABEL = "Normal rows rejected (FRR)"
_FAR_LABEL = "Anomalies accepted (FAR)"

_mdates: Any = matplotlib.dates  # the module has no type annotations


@fill_figure_docstring
def score_distributions(
    scores: Any,
    y: Any = None,
    *,
    normal: Any = None,
    threshold: float | None = None,
    names: tuple[str, str] = ("Normal", "Anomaly"),
    ax: Axes | None = None,
) -> Axes:
    """Plot histograms of the scores of normal rows and of anomalies, each normalized to sum to 1.

    Heavy tails get a symmetric logarithmic axis, and extreme scores are clipped into the outermost bins.

    Parameters
    ----------
    $scores
    $optional_y
    $normal
    $threshold
    names : tuple of two str, default=("Normal", "Anomaly")
        The legend labels of the two classes.
    $ax

    Examples
    --------
    $rows
    >>> model = inlier.OneClassKNN().fit(X[:50])
    >>> ax = inlier.plots.score_distributions(model.score_samples(X[50:]), y[50:], threshold=model.offset_)
    """
    scores = np.asarray(scores, np.float64)
    is_normal = compute_normal_mask(y, normal, len(scores))
    ax = prepare_axes(ax, _SCORE_LABEL, "Fraction of rows")
    n_bins = int(np.clip(2 * len(scores) ** 0.45, 8, _MAX_BINS))
    edges = _configure_score_axis(ax, scores, scores[is_normal], threshold, n_bins)
    draw_histograms(ax, scores, is_normal, edges, names)
    _mark_threshold(ax, threshold)
    return ax


@fill_figure_docstring
def roc_curve(
    y: Any, scores: Any, *, normal: Any = None, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the ROC curve: the fraction of anomalies detected against the fraction of normal rows rejected.

    Call it again on the same axes to add a curve.

    Parameters
    ----------
    $y
    $scores
    $normal
    label : str, default=None
        The legend label of the curve. If None, the ROC AUC is shown.
    $ax

    Examples
    --------
    $rows
    >>> model = inlier.OneClassKNN().fit(X[:50])
    >>> ax = inlier.plots.roc_curve(y[50:], model.score_samples(X[50:]), label="kNN")
    """
    table = metrics.error_table(y, scores, normal=normal)
    if np.isnan(table.far[0] + table.frr[0]):
        raise ValueError("A ROC curve requires both normal rows and anomalies; y contains only one class.")
    ax = prepare_axes(ax, _FRR_LABEL, "Anomalies caught (1 - FAR)")
    if not ax.lines:
        ax.plot([0, 1], [0, 1], color=AXIS_COLOR, linewidth=0.8, linestyle=":")
    # Downsample the curve. Keeping both endpoints of each step preserves its corners.
    step_ends = np.flatnonzero(np.diff(np.floor((table.frr - table.far) * _CURVE_STEPS)))
    indices = np.unique(np.concatenate([[0, len(table.frr) - 1], step_ends, step_ends + 1]))
    label = (
        f"AUC {metrics.roc_auc(y, scores, normal=normal):.3f}" if label is None else sanitize_label(label, 40)
    )
    palette_cycle, color_index = divmod(len(ax.lines) - 1, len(COLOR_PALETTE))
    ax.plot(
        table.frr[indices],
        1 - table.far[indices],
        "--" if palette_cycle else "-",
        color=COLOR_PALETTE[color_index],
        lw=1.8,
        label=label,
    )
    ax.set_xlim(-0.02, 1.02)
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    _configure_rate_axis(ax, 1)
    add_legend(ax, "lower right")
    return ax


@fill_figure_docstring
def error_rates(
    y: Any, scores: Any, *, normal: Any = None, threshold: float | None = None, ax: Axes | None = None
) -> Axes:
    """Plot FAR and FRR against the score threshold. The curves cross at the equal error rate.

    Parameters
    ----------
    $y
    $scores
    $normal
    $threshold
    $ax

    Examples
    --------
    $rows
    >>> model = inlier.OneClassKNN().fit(X[:50])
    >>> ax = inlier.plots.error_rates(y[50:], model.score_samples(X[50:]), threshold=model.offset_)
    """
    scores = np.asarray(scores, np.float64)
    ax = prepare_axes(ax, "Threshold on the score", "Error rate")
    thresholds = _configure_score_axis(
        ax, scores, scores[compute_normal_mask(y, normal, len(scores))], threshold, _CURVE_STEPS
    )
    draw_error_rates(ax, *metrics.error_table(y, scores, thresholds, normal=normal))
    _mark_threshold(ax, threshold)
    return ax


@fill_figure_docstring
def dial_curves(evaluation: DetectorEvaluation, *, ax: Axes | None = None) -> Axes:
    """Plot the measured FAR and FRR against the requested `reject_rate`, which FRR should equal.

    Parameters
    ----------
    evaluation : DetectorEvaluation
        The result of `evaluate_detector` or `evaluate_subjects`.
    $ax

    Examples
    --------
    $rows
    >>> result = inlier.evaluation.evaluate_detector(inlier.OneClassKNN(), X, y)
    >>> ax = inlier.plots.dial_curves(result)
    """
    rates = np.geomspace(0.001, 0.5, 120)
    ax = prepare_axes(ax, "Target reject rate", "Error rate")
    ax.plot(rates, rates, color=NORMAL_COLOR, linewidth=1, linestyle=":", label="Target FRR")
    draw_error_rates(ax, rates, *np.transpose([(row.far, row.frr) for row in evaluation.dial(rates)]))
    ax.set(xscale="log", xlim=(rates[0], rates[-1]))
    ticks = 0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5
    ax.set_xticks(ticks, [f"{100 * tick:g}%" for tick in ticks])
    ax.xaxis.set_minor_locator(NullLocator())
    add_legend(ax)
    return ax


@fill_figure_docstring
def ward_knee(model: Any, *, most: int = 30, ax: Axes | None = None) -> Axes:
    """Plot Ward's merge distances against the number of clusters, and mark the selected number.

    Parameters
    ----------
    model : EnhancedOneClassSVM or ClusterEllipsoids
        A fitted detector.
    most : int, default=30
        The maximum number of clusters to show. It is raised if needed to include `model.n_clusters_`.
    $ax

    Examples
    --------
    $rows
    >>> ax = inlier.plots.ward_knee(inlier.ClusterEllipsoids().fit(X))
    """
    if not hasattr(model, "merge_distances_"):
        raise ValueError(f"model must be a fitted EnhancedOneClassSVM or ClusterEllipsoids; got {model!r}.")
    distances = np.asarray(model.merge_distances_)[: max(most, model.n_clusters_ + 2) - 1]
    ax = prepare_axes(ax, "Clusters before the merge", "Ward merge distance")
    ax.plot(np.arange(len(distances)) + 2, distances, color=NORMAL_COLOR, marker="o", markersize=4)
    ax.axvline(model.n_clusters_, color=ANOMALY_COLOR, linestyle="--", label=f"Chosen: {model.n_clusters_}")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend(ax)
    return ax


def _configure_score_axis(
    ax: Axes, scores: FloatArray, normal_scores: FloatArray, threshold: float | None, n_steps: int
) -> FloatArray:
    """Set the scale and limits of the x axis, and return `n_steps + 1` points evenly spaced on that scale.

    scores : (n_samples,); normal_scores : (n_normal,)
    """
    scores = scores.clip(-1e150, 1e150)
    normal_scores = normal_scores.clip(-1e150, 1e150)
    if np.isnan(scores).any():
        raise ValueError(f"scores must not contain NaN; got NaN at index {np.isnan(scores).argmax()}.")
    lower_quartile, upper_quartile = np.quantile(normal_scores, [0.25, 0.75])
    low, high = np.quantile(scores, [0.001, 0.999])
    spread = float(upper_quartile - lower_quartile or high - low or abs(high) or 1)
    low = max(low, lower_quartile - _MAX_TAIL_LENGTH * spread)
    high = min(high, upper_quartile + _MAX_TAIL_LENGTH * spread)
    if threshold is not None:
        low = min(low, threshold)
        high = max(high, threshold)
    if high - low <= 1e-9 * abs(high):
        low = low - spread
        high = high + spread
    min_magnitude = 0 if low <= 0 <= high else min(abs(low), abs(high))
    if high - low > _SYMLOG_MIN_RANGE * max(spread, min_magnitude):
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(max(min_magnitude, spread / 4))))
        ax.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    ax.set_xlim(low, high)
    scale = ax.xaxis.get_transform()
    start, end = scale.transform(np.array([low, high]))
    return scale.inverted().transform(np.linspace(start, end, n_steps + 1))


def draw_histograms(
    ax: Axes, values: FloatArray, is_normal: Array, edges: FloatArray, labels: tuple[str, str]
) -> None:
    """Draw one normalized histogram per class. values, is_normal : (n_samples,); edges : (n_bins + 1,)"""
    prepare_axes(ax, ax.get_xlabel(), "Fraction of rows")
    for mask, label, color in zip(
        (is_normal, ~is_normal), labels, (NORMAL_COLOR, ANOMALY_COLOR), strict=True
    ):
        if mask.any():
            fractions = np.histogram(values[mask].clip(edges[0], edges[-1]), edges)[0] / mask.sum()
            style: dict[str, Any] = {"facecolor": (color, 0.3), "edgecolor": color, "linewidth": 1.2}
            ax.stairs(fractions, edges, fill=True, label=sanitize_label(label), **style)
    _configure_rate_axis(ax, ax.get_ylim()[1])
    add_legend(ax)


def draw_error_rates(
    ax: Axes,
    x: FloatArray,
    far: FloatArray,
    frr: FloatArray,
    marker: str = "",
    labels: tuple[str, str] = (_FRR_LABEL, _FAR_LABEL),
) -> None:
    """Draw FRR and FAR against `x`, omitting a curve that is all NaN. x, far, frr : (n_points,)"""
    prepare_axes(ax, ax.get_xlabel(), "Error rate")
    for rates, label, color in zip((frr, far), labels, (NORMAL_COLOR, ANOMALY_COLOR), strict=True):
        if not np.isnan(rates).all():
            ax.plot(x, rates, color=color, linewidth=1.8, marker=marker, label=label)
    _configure_rate_axis(ax, float(np.nanmax(np.concatenate([far, frr, [0.1]]))))


def _configure_rate_axis(ax: Axes, max_rate: float) -> None:
    ax.set_ylim(-0.02 * max_rate, 1.04 * max_rate)
    ax.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _mark_threshold(ax: Axes, threshold: float | None) -> None:
    if threshold is not None:
        ax.axvline(threshold, color=FOREGROUND_COLOR, linewidth=1.2, linestyle="--", label="Threshold")
    add_legend(ax)


@fill_figure_docstring
def rates_by_period(
    evaluation: DetectorEvaluation, *, unit: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot FAR and FRR for each period of a chronological evaluation.

    Parameters
    ----------
    evaluation : DetectorEvaluation
        The result of an evaluation with `order` or `train_first`.
    unit : str, default=None
        The time unit in the axis label, such as a column name. If None, `evaluation.period_unit` is used.
    $ax

    Examples
    --------
    $rows
    >>> result = inlier.evaluation.evaluate_detector(inlier.OneClassKNN(), X, y, train_first=50)
    >>> inlier.plots.rates_by_period(result).get_xlabel()
    'Start of the period (row number)'
    """
    if not (periods := evaluation.periods):
        raise ValueError("evaluation has no periods; expected one that was run with order or train_first.")
    ax = prepare_axes(ax, f"Start of the period ({unit or evaluation.period_unit})", "Error rate")
    positions = np.arange(len(periods), dtype=np.float64)
    far, frr = np.transpose([(period.far, period.frr) for period in periods])
    draw_error_rates(ax, positions, far, frr, "o")
    starts = np.array([period.first for period in periods])
    labels = [sanitize_label(label, 32) for label in format_time_labels(starts, starts)]
    should_rotate = sum(map(len, labels)) > _MAX_UNROTATED_CHARACTERS
    ax.set_xticks(positions, labels, rotation=25 * should_rotate, ha="right" if should_rotate else "center")
    add_fallback_fonts(ax.get_xticklabels())
    add_legend(ax)
    return ax


@fill_figure_docstring
def score_over_time(trace: Trace, *, unit: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot a monitor's score over one run, with its threshold and alarms.

    Parameters
    ----------
    trace : Trace
        One of the `traces` that `evaluate_monitor` returns.
    unit : str, default=None
        The time unit in the axis label, such as a column name.
    $ax

    Examples
    --------
    >>> import numpy as np
    >>> import inlier
    >>> log = np.random.default_rng(0).normal(size=(600, 2))
    >>> log[500:, 0] += 8
    >>> ax = inlier.plots.score_over_time(inlier.evaluation.evaluate_monitor(inlier.Monitor(), log).traces[0])
    """
    ax = draw_scores(ax, trace, unit, [trace.threshold])
    coordinates = compute_time_coordinates(trace)
    ax.axhline(trace.threshold, color=FOREGROUND_COLOR, linewidth=1.2, linestyle="--", label="Threshold")
    for alarm in trace.alarms:
        label = "Alarm" if alarm is trace.alarms[0] else None
        ax.axvspan(
            coordinates[alarm.start], coordinates[alarm.end], color=ANOMALY_COLOR, alpha=0.25, label=label
        )
    add_legend(ax)
    return ax


def get_trace_times(trace: Trace) -> Array:
    """Return the times of a run, with Unix times as datetime64, or 1-based row numbers if it has none."""
    if trace.times is None:
        return trace.rows + 1
    clock = trace.monitor.clock_
    if trace.times.dtype.kind == "M" or clock is None or not clock.has_dates:
        return trace.times
    return np.asarray((clock.to_seconds(trace.times) * 1e6).round().astype(np.int64).view("datetime64[us]"))


def compute_time_coordinates(trace: Trace) -> FloatArray:
    """Return the x coordinate of each row of a run."""
    times = get_trace_times(trace)
    return np.asarray(_mdates.date2num(times) if times.dtype.kind == "M" else times, np.float64)


def format_time_labels(times: Array, reference_times: Array) -> list[str]:
    """Format `times`. Dates get the coarsest unit that is exact for them and `reference_times[:100]`."""
    if times.dtype.kind != "M":
        return [
            format_number_label(time) if isinstance(time, float) else str(time) for time in times.tolist()
        ]
    sample = np.append(reference_times[:100], times)
    unit: Any = next((u for u in ("D", "m", "s", "ms") if (sample.astype(f"M8[{u}]") == sample).all()), "us")
    return [text.replace("T", " ") for text in np.datetime_as_string(times, unit).tolist()]


def draw_scores(ax: Axes | None, trace: Trace, unit: str | None, thresholds: Sequence[float]) -> Axes:
    """Draw the score curve of `trace`, with y limits that include all `thresholds`."""
    has_dates = get_trace_times(trace).dtype.kind == "M"
    coordinates = compute_time_coordinates(trace)
    axis_label = "Row number" if trace.times is None else "Date and time" if has_dates else "Time"
    ax = prepare_axes(ax, f"{axis_label} ({unit})" if unit else axis_label, "Score (higher is more normal)")
    scores = trace.scores.clip(-1e150, 1e150)
    indices = select_extreme_indices(scores, _MAX_TIME_BUCKETS)
    ax.plot(
        coordinates[indices],
        scores[indices],
        color=NORMAL_COLOR,
        linewidth=0.9,
        alpha=1 if len(indices) == len(scores) else 0.5,
    )
    low = min(scores.min(), *thresholds)
    high = max(scores.max(), *thresholds)
    linear_range = 10 ** np.ceil(np.log10(max(abs(high), abs(max(thresholds)), 1e-9)))
    if low < -3 * linear_range:  # fault scores can be orders of magnitude below the threshold
        ax.set_yscale("symlog", linthresh=linear_range, linscale=2)
        ax.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    ax.update_datalim([(coordinates[0], low), (coordinates[0], high)])
    configure_time_axis(ax, has_dates)
    return ax


def select_extreme_indices(values: FloatArray, bucket_count: int) -> IndexArray:
    """Downsample a curve to the minimum and maximum of each bucket. A bucket of NaN keeps one NaN."""
    buckets = np.array_split(np.arange(len(values)), min(len(values), bucket_count))
    is_missing = np.isnan(values)
    for_minima = np.where(is_missing, np.inf, values)
    for_maxima = np.where(is_missing, -np.inf, values)
    return np.unique(
        [bucket[[for_minima[bucket].argmin(), for_maxima[bucket].argmax()]] for bucket in buckets]
    )


def configure_time_axis(ax: Axes, has_dates: bool) -> None:
    """Set the x ticks for dates or numbers, as many as fit the figure's width."""
    ax.margins(x=0)
    max_ticks = max(3, int(ax.figure.bbox.width / ax.figure.dpi / _INCHES_PER_DATE))
    if has_dates:
        _configure_date_axis(ax, max_ticks)
    else:
        ax.xaxis.set_major_locator(MaxNLocator(max_ticks))
        ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))


def _configure_date_axis(ax: Axes, max_ticks: int) -> None:
    """Label up to `max_ticks` ticks with the full date, plus the time of day if any tick requires it."""

    def format_tick(coordinate: float, _: object) -> str:
        ticks = ax.xaxis.get_majorticklocs()
        if coordinate not in ticks[:: -(-len(ticks) // max_ticks)]:
            return ""
        milliseconds = (np.append(coordinate, ticks) * 86_400_000).round().astype("m8[ms]")
        times = np.datetime64(str(_mdates.get_epoch())) + milliseconds
        return format_time_labels(times[:1], times)[0].replace(" ", "\n")

    ax.xaxis.set_major_locator(_mdates.AutoDateLocator(minticks=3))
    ax.xaxis.set_major_formatter(FuncFormatter(format_tick))
    ax.fmt_xdata = _mdates.DateFormatter("%Y-%m-%d %H:%M:%S")  # cursor readout of interactive windows
