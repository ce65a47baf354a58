"""The report page of an evaluation on images, with a gallery of heat maps that follows the threshold."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

from inlier._utils.progress import show_progress_bar
from inlier.evaluation.samples import SampleEvaluation
from inlier.plots.heatmaps import render_heatmap
from inlier.report.controls import DynamicText
from inlier.report.page import MethodPanel, ReportPage, write_page
from inlier.report.samples import (
    build_glossary,
    build_sample_panel,
    build_slider,
    format_verdicts,
    select_listed_samples,
)

_THUMBNAIL_SIDE = 256
_GLOSSARY = build_glossary("image") | {
    "Heat map": "Each patch's distance from the nearest normal patch: yellow near the threshold that the "
    "model was fitted with, and red well beyond it."
}


@dataclass(frozen=True)
class GalleryImage:
    """A thumbnail, which is displayed in the gallery section that its label and current verdict select."""

    name: str
    jpeg_base64: str
    is_normal: bool
    p_value: str
    verdict: DynamicText  # "Passed" or "Flagged"


@dataclass(frozen=True)
class GalleryPanel(MethodPanel):
    gallery: Sequence[GalleryImage] = ()


def write_report(path: str, title: str, evaluation: SampleEvaluation, names: Sequence[str]) -> None:
    """Write the page. `names` has one entry per image."""
    slider = build_slider(evaluation)
    indices = select_listed_samples(evaluation)
    reasons = {}
    gallery = []
    with show_progress_bar("Drawing heat maps") as progress:
        for index in indices:
            detector = evaluation.get_detector(index)
            sample = evaluation.samples[index]
            (inspection,) = detector.inspect([sample])
            reasons[index] = inspection.reason
            render_heatmap(detector, sample, inspection, _THUMBNAIL_SIDE).save(jpeg := io.BytesIO(), "JPEG")
            gallery.append(
                GalleryImage(
                    names[index],
                    base64.b64encode(jpeg.getvalue()).decode(),
                    bool(evaluation.is_normal[index]),
                    slider.format_p_value(evaluation.p_values[index]),
                    format_verdicts(evaluation.p_values[index], slider),
                )
            )
            progress(len(gallery), len(indices))
    panel = GalleryPanel(
        **vars(build_sample_panel(evaluation, slider, "image", names, reasons)), gallery=gallery
    )
    write_page(path, ReportPage(title, slider, [panel], _GLOSSARY))
