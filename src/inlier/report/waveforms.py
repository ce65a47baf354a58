"""The report page of an evaluation on recordings, with their spectra against the normal range."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes

from inlier.evaluation.samples import SampleEvaluation
from inlier.plots.style import COLOR_PALETTE
from inlier.report.controls import Chart, add_legend_above, render_chart
from inlier.report.page import ReportPage, write_page
from inlier.report.samples import build_glossary, build_sample_panel, build_slider, select_listed_samples

_MAX_SPECTRUM_CHARTS = 6
_GLOSSARY = build_glossary("recording") | {
    "Reject rate": "The fraction of new normal recordings that the threshold is set to flag, at most.",
    "Normal range": "The 1st to 99th percentile of each band's level in the training frames.",
    "Impulsiveness": "The kurtosis of a band's envelope. Clicks and impacts raise it.",
    "Modulation": "The strength of the envelope's repetition at that rate, as of a bearing defect.",
}


def write_report(path: str, title: str, evaluation: SampleEvaluation, names: Sequence[str]) -> None:
    """Write the page. `names` has one entry per recording."""
    slider = build_slider(evaluation)
    order = select_listed_samples(evaluation)
    reasons = {
        index: evaluation.get_detector(index).reasons([evaluation.samples[index]])[0] for index in order
    }
    panel = replace(
        build_sample_panel(evaluation, slider, "recording", names, reasons),
        note="The charts show the lowest-scoring recordings.",
        charts=[
            _render_spectrum(evaluation, index, names[index], reasons[index])
            for index in order[:_MAX_SPECTRUM_CHARTS]
        ],
    )
    write_page(path, ReportPage(title, slider, [panel], _GLOSSARY))


def _render_spectrum(evaluation: SampleEvaluation, index: int, name: str, reason: str) -> Chart:
    """Draw the channel that deviates most."""
    spectrum = evaluation.get_detector(index).compare_spectrum(evaluation.samples[index])
    excess = np.maximum(spectrum.levels - spectrum.normal_high, spectrum.normal_low - spectrum.levels)
    channel = int(excess.max(axis=1).argmax())

    def draw_spectrum(ax: Axes) -> None:
        ax.stairs(
            spectrum.normal_high[channel],
            spectrum.band_edges,
            baseline=spectrum.normal_low[channel],
            fill=True,
            color=COLOR_PALETTE[0],
            alpha=0.3,
            label="Normal range",
        )
        label = f"Channel {channel + 1}" if len(excess) > 1 else "Recording"
        ax.stairs(
            spectrum.levels[channel], spectrum.band_edges, baseline=None, color=COLOR_PALETTE[1], label=label
        )
        ax.use_sticky_edges = False
        ax.set(xlabel="Frequency (Hz)", ylabel="Level (dB per Hz)", xlim=(0, spectrum.band_edges[-1]))
        ax.spines[["top", "right"]].set_visible(False)
        add_legend_above(ax)

    return render_chart(name, reason, draw_spectrum)
