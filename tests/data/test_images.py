"""Decoding images, the patch grid, and the layout of a directory of samples."""

import io
import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image

from inlier._data.images import MAX_16_BIT_LEVEL, ImageUpload, decode_image
from inlier._features.patches import compute_grid_shape, estimate_white_level
from inlier._io.sample_files import find_sample_split

GRAY = np.random.default_rng(0).integers(0, 256, (12, 20), np.uint8)
RGB = np.dstack([GRAY] * 3)
GRAY_16 = GRAY.astype(np.uint16) * 257


def read_pixels(sample, white_level=MAX_16_BIT_LEVEL):
    image = decode_image(sample)
    return np.rint(255 * image.resize_to_array(image.size, white_level))


def encode_image(values, image_format="PNG", **options):
    image = values if isinstance(values, Image.Image) else Image.fromarray(values)
    image.save(stream := io.BytesIO(), image_format, **options)
    return ImageUpload(stream.getvalue(), "photo")


def build_png_header(width, height):
    chunk = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    checksum = struct.pack(">I", zlib.crc32(chunk))
    return ImageUpload(b"\x89PNG\r\n\x1a\n\0\0\0\r" + chunk + checksum + b"\0\0\0\0IDAT", "photo")


@pytest.mark.parametrize(
    "sample",
    [
        GRAY,
        GRAY[..., None],
        GRAY / 255,
        np.dstack([GRAY_16] * 3),
        GRAY_16.astype(">u2"),
        Image.fromarray(RGB),
        encode_image(GRAY),
        encode_image(GRAY, "GIF"),
        encode_image(RGB, "BMP"),
        encode_image(RGB, "WEBP", lossless=True),
        encode_image(Image.fromarray(RGB).convert("CMYK"), "TIFF"),
        encode_image(GRAY_16),
        encode_image(GRAY_16, "PPM"),
        encode_image(GRAY_16.astype(">u2"), "TIFF"),
        encode_image(np.float32(GRAY / 255), "TIFF"),
    ],
    ids=lambda sample: type(sample).__name__,
)
def test_every_representation_gives_equal_pixels(sample):
    assert_array_equal(read_pixels(sample), RGB)


@pytest.mark.parametrize("values", [GRAY, GRAY_16], ids=["8-bit", "16-bit"])
@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_exif_orientation_is_applied(values, image_format, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = tmp_path / "photo"
    path.write_bytes(encode_image(np.rot90(values), image_format, exif=exif).content)
    assert_array_equal(read_pixels(path), RGB)
    with Image.open(path) as image:
        assert_array_equal(read_pixels(image), RGB)


def test_transparency_is_composited_over_white():
    alpha = np.resize(np.uint8([0, 128, 255]), GRAY.shape)
    expected = 255 + alpha[..., None] / 255 * (RGB - 255.0)
    rgba = np.dstack([RGB, alpha])
    for sample in encode_image(rgba), encode_image(rgba[..., 2:]), rgba / 255, rgba * np.uint16(257):
        assert_allclose(read_pixels(sample), expected, atol=1)
    palette_file = encode_image(Image.fromarray(GRAY).convert("P"), transparency=int(GRAY[0, 0]))
    assert_array_equal(read_pixels(palette_file), np.where(GRAY[0, 0] == RGB, 255, RGB))


def test_white_level_follows_bit_depth_of_all_images():
    twelve_bit = np.rint(GRAY / 255 * 4095).astype(np.uint16)
    assert estimate_white_level([twelve_bit, twelve_bit // 16]) == 4095
    assert estimate_white_level([twelve_bit, GRAY]) == MAX_16_BIT_LEVEL
    assert_array_equal(read_pixels(twelve_bit, 4095), RGB)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (ImageUpload(b"", "photo"), "photo is damaged or is not an image"),
        (ImageUpload(encode_image(RGB).content[:-200], "photo"), "photo is damaged"),
        (ImageUpload(encode_image(RGB, "JPEG").content[:-40], "photo"), "photo is damaged"),
        (encode_image(RGB, "EPS"), "is not an image"),
        (encode_image(RGB, "TIFF", save_all=True, append_images=[Image.fromarray(RGB)]), "several frames"),
        # These files have no pixel data, so only a check before decoding can report their size.
        (build_png_header(9000, 8000), "photo has 9,000 x 8,000 pixels; expected from 1 to 67,108,864"),
        (build_png_header(90_000, 80_000), "photo exceeds the limit of 67,108,864 pixels"),
        (GRAY.astype(float), "float64 values from .* expected 0 to 1"),
        (np.full((4, 4), np.nan), "values from nan"),
        (GRAY.astype(np.int64), "has dtype int64"),
        (RGB.transpose(2, 0, 1), r"has shape \(3, 12, 20\)"),
        (GRAY[:0], "has 20 x 0 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_image_is_refused(sample, message):
    with pytest.raises(ValueError, match=message):
        decode_image(sample)


def test_grid_keeps_area_and_aspect_ratio():
    assert compute_grid_shape((500, 500), 18) == (18, 18)
    assert compute_grid_shape((400, 100), 18) == (9, 36)
    assert compute_grid_shape((1, 100_000), 18) == (324, 1)
    assert all(306 < np.prod(compute_grid_shape((width, 300), 18)) <= 324 for width in range(1, 3000, 7))


@pytest.mark.parametrize(("training_directory", "normal_label"), [("train/ok", "ok"), ("train", "good")])
def test_split_ignores_masks_and_labels_test_files(tmp_path, training_directory, normal_label):
    for directory in training_directory, f"test/{normal_label}", "test/scratch", "ground_truth/scratch":
        (tmp_path / directory).mkdir(parents=True)
        (tmp_path / directory / "0.png").touch()
    split = find_sample_split(tmp_path, [".png"], [])
    assert split.training_paths == [tmp_path / training_directory / "0.png"]
    assert [path.parent.name for path in split.test_paths] == [normal_label, "scratch"]
    assert split.is_normal == [True, False]
    assert find_sample_split(tmp_path / "test", [".png"], []) is None
