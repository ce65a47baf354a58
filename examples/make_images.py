"""Write simulated photos of brushed metal plates: python make_images.py [OUTPUT_DIRECTORY]

`plates` has the layout train/good and test/KIND. `confirmed` has further good plates.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter

SIZE = 128
IMAGE_COUNTS = {
    "plates/train/good": 12,
    "plates/test/good": 3,
    "plates/test/scratch": 2,
    "plates/test/pit": 2,
    "confirmed": 2,
}


def simulate_plate(rng, kind):
    grain = gaussian_filter(rng.normal(size=(SIZE, SIZE)), (12, 0.7))
    levels = rng.normal(140, 6) + 9 * grain / grain.std() + rng.normal(0, 2, grain.shape)
    image = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
    x, y = rng.integers(20, SIZE - 45, 2).tolist()
    if kind == "scratch":
        ImageDraw.Draw(image).line((x, y, x + 32, y + 14), fill=225, width=2)
    elif kind == "pit":
        ImageDraw.Draw(image).circle((x, y), 5, fill=50)
    return image


def write_images(output_directory):
    rng = np.random.default_rng(0)
    for name, image_count in IMAGE_COUNTS.items():
        directory = Path(output_directory, name)
        directory.mkdir(parents=True, exist_ok=True)
        for index in range(image_count):
            simulate_plate(rng, directory.name).save(directory / f"{index:03}.png")


if __name__ == "__main__":
    write_images(sys.argv[1] if len(sys.argv) > 1 else ".")
