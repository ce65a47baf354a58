"""The plot of an unusual stretch beside the nearest normal one."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from inlier.plots.style import ANOMALY_COLOR, NORMAL_COLOR, add_legend, fill_figure_docstring, prepare_axes


@fill_figure_docstring
def stretch_comparison(detector: Any, X: Any, stretch: Any, *, ax: Axes | None = None) -> Axes:
    """Draw a stretch's most unusual window over the most similar window of the training series.

    Parameters
    ----------
    detector : SubsequenceDetector
        The fitted detector.
    X : array-like of shape (n_steps, n_channels) or (n_steps,)
        The series in which the stretch was found.
    stretch : Stretch
        From `detector.find_stretches(X)`, or from `rank_training_stretches` if X is the training series.
    $ax

    Examples
    --------
    >>> import numpy as np
    >>> import inlier
    >>> wave = np.sin(np.arange(1000) * np.pi / 20)
    >>> wave[500:510] = 0
    >>> detector = inlier.SubsequenceDetector().fit(wave)
    >>> ax = inlier.plots.stretch_comparison(detector, wave, detector.rank_training_stretches()[0])
    """
    series = np.asarray(X, np.float64)
    offsets = np.arange(stretch.window_length)
    steps = stretch.window_start + offsets
    if steps[-1] >= len(series):
        raise ValueError(f"X has {len(series)} steps; expected at least {steps[-1] + 1}, the window's end.")
    ax = prepare_axes(ax, "step", stretch.channel_name)
    ax.plot(
        steps,
        detector.training_series_[stretch.nearest_start + offsets, stretch.channel],
        color=NORMAL_COLOR,
        linestyle="--",
        label=f"nearest normal, from training step {stretch.nearest_start:,}",
    )
    values = series.reshape(len(series), -1)[steps, stretch.channel]
    ax.plot(steps, values, color=ANOMALY_COLOR, label=f"unusual ({stretch.cause})")
    add_legend(ax)
    return ax
