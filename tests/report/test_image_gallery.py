"""The gallery of the image report in a browser. A stand-in detector keeps PyTorch out of this test."""

from types import SimpleNamespace

import numpy as np

from inlier.detectors.image import ImageInspection
from inlier.evaluation.samples import SampleEvaluation
from inlier.report.images import write_report


def test_gallery_sections_follow_slider(open_report, tmp_path):
    detector = SimpleNamespace(
        reject_rate_=0.05,
        offset_=-0.5,
        training_scores_=np.zeros(20),
        extractor_=SimpleNamespace(white_level=255),
        inspect=lambda _: [ImageInspection(-1.0, np.eye(2), (8, 8))],
    )
    evaluation = SampleEvaluation(
        [np.zeros((8, 8), np.uint8)] * 4,
        np.array([True, True, False, False]),
        np.array([0.9, 0.3, 0.2, 0.01]),
        np.zeros(4, int),
        [detector],
    )
    write_report(tmp_path / "page.html", "plates", evaluation, ["a", "b", "c", "d"])
    report = open_report(tmp_path / "page.html")

    def read_sections():
        return report.page.locator(".gallery").evaluate_all(
            "sections => sections.map(section => section.querySelector('.count').textContent"
            " + [...section.querySelectorAll('img')].map(image => image.alt.at(-1)).join(''))"
        )

    # Missed anomalies, flagged normal images, flagged anomalies, and passed normal images.
    assert read_sections() == ["1c", "0", "1d", "2ba"]
    report.move_slider("End")
    assert read_sections() == ["0", "1b", "2dc", "1a"]
    report.move_slider("Home")
    assert read_sections() == ["2dc", "0", "0", "2ba"]
