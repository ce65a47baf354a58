"""Anomaly maps drawn over their images."""

from typing import Any

import matplotlib
import numpy as np
from PIL import Image

from inlier._data.images import decode_image
from inlier.detectors.image import ImageDetector, ImageInspection

# Patch distances, relative to the threshold, at which the overlay starts and at which it saturates.
_DISTANCE_RATIO_RANGE = 0.8, 1.3
_MAX_OPACITY = 0.6


def render_heatmap(
    detector: ImageDetector, sample: Any, inspection: ImageInspection, max_side: int
) -> Image.Image:
    """Return the image, reduced to at most `max_side` pixels a side, with its anomaly map from yellow to red.

    The color scale depends only on the threshold, so heat maps are comparable between images.
    """
    scale = min(1, max_side / max(inspection.image_size))
    width, height = (max(1, round(scale * length)) for length in inspection.image_size)
    pixels = decode_image(sample).resize_to_array((width, height), detector.extractor_.white_level)
    limits = np.multiply(_DISTANCE_RATIO_RANGE, -detector.offset_)
    intensities = np.interp(inspection.compute_map((width, height)), limits, (0, 1))
    colors = matplotlib.colormaps["autumn_r"](intensities)[..., :3]
    opacities = _MAX_OPACITY * np.minimum(2 * intensities, 1)[..., None]
    return Image.fromarray(np.rint(255 * (pixels + opacities * (colors - pixels))).astype(np.uint8))
