"""Decoding images from files, bytes, PIL images and arrays into upright, opaque pixels."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from inlier._utils.typing import Array

# Other formats stay disabled, since some of their Pillow plugins run external programs.
_FORMATS = "JPEG", "PNG", "TIFF", "BMP", "WEBP", "AVIF", "GIF", "PPM"
# HEIC is listed so that such a photo gets an error instead of being skipped.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".bmp"),
    *(".webp", ".avif", ".gif", ".pgm", ".ppm", ".heic"),
)
MAX_PIXELS = 2**26
MAX_16_BIT_LEVEL = 2**16 - 1
# Box filtering down to this multiple of the target size is fast, and indistinguishable from bicubic alone.
_REDUCING_GAP = 3.0


@dataclass(frozen=True)
class ImageUpload:
    """The content of an image file, and its name for error messages."""

    content: bytes
    name: str


@dataclass(frozen=True)
class DecodedImage:
    """One 8-bit image in mode L or RGB, or one or three bands in mode F."""

    bands: list[Image.Image]
    is_16_bit: bool = False  # if False, bands in mode F range from 0 to 255

    @property
    def size(self) -> tuple[int, int]:
        """The width and height."""
        return self.bands[0].size

    def compute_max_level(self) -> float:
        return max(float(np.max(band.getextrema())) for band in self.bands)

    def resize_to_array(self, size: tuple[int, int], white_level: int) -> Array:
        """Return float32 RGB of shape (height, width, 3), where 1 is white.

        `white_level` is the value of white in a 16-bit image.
        """
        resized = [band.resize(size, Image.Resampling.BICUBIC, None, _REDUCING_GAP) for band in self.bands]
        values = np.dstack([np.asarray(band) for band in resized]).astype(np.float32) / (
            white_level if self.is_16_bit else 255
        )
        return np.broadcast_to(values.clip(0, 1), (*values.shape[:2], 3))


def decode_image(sample: Any, name: str = "The image") -> DecodedImage:
    """Decode a path, an `ImageUpload`, a PIL image or an array. Errors use `name` if `sample` has none."""
    if isinstance(sample, np.ndarray):
        return _convert_array(sample, name)
    with ExitStack() as stack:
        if isinstance(sample, str | os.PathLike):
            name = os.fsdecode(sample)
            sample = stack.enter_context(Path(name).open("rb"))
        elif isinstance(sample, ImageUpload):
            name = sample.name
            sample = io.BytesIO(sample.content)
        elif isinstance(sample, Image.Image):
            return _convert_image(sample, getattr(sample, "filename", None) or name)
        else:
            raise TypeError(f"{name} is a {type(sample).__name__}; expected a path, a PIL image or an array.")
        with _report_decoding_errors(name):
            image = Image.open(sample, formats=_FORMATS)
            # The further frames of a camera's JPEG (MPO) are previews and gain maps.
            has_many_frames = image.format != "MPO" and getattr(image, "is_animated", False)
        if has_many_frames:
            raise ValueError(f"{name} has several frames or pages; expected one image per file.")
        return _convert_image(image, name)


@contextmanager
def _report_decoding_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise ValueError(f"{name} is damaged or is not an image; expected {', '.join(_FORMATS)}.") from None
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        raise ValueError(f"{name} exceeds the limit of {MAX_PIXELS:,} pixels.") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's plugins have no common exception type
        raise ValueError(f"{name} is damaged: {error}") from error


def _check_pixel_count(width: int, height: int, name: str) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(f"{name} has {width:,} x {height:,} pixels; expected from 1 to {MAX_PIXELS:,}.")


def _convert_image(image: Image.Image, name: str) -> DecodedImage:
    """Apply the EXIF orientation, and composite transparency over white."""
    _check_pixel_count(*image.size, name)
    with _report_decoding_errors(name):
        image = ImageOps.exif_transpose(image)
        if image.mode != "F" and not image.mode.startswith("I"):
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return DecodedImage([image if image.mode in ("L", "RGB") else image.convert("RGB")])
    values = np.asarray(image)
    if image.mode != "F":
        _check_value_range(values, MAX_16_BIT_LEVEL, name)
        values = values.astype(np.uint16)
    return _convert_array(values, name)


def _check_value_range(values: Array, max_value: int, name: str) -> None:
    if not 0 <= values.min() <= values.max() <= max_value:
        raise ValueError(
            f"{name} has {values.dtype} values from {values.min():g} to {values.max():g}; expected 0 to "
            f"{max_value}. Rescale it, or convert it to uint8 or uint16."
        )


def _convert_array(values: Array, name: str) -> DecodedImage:
    """Convert an array of shape (height, width) or (height, width, 1 to 4 channels)."""
    if values.ndim not in (2, 3) or not 1 <= np.atleast_3d(values).shape[2] <= 4:
        raise ValueError(
            f"{name} has shape {values.shape}; expected (height, width) or (height, width, channels) "
            "with 1 to 4 channels."
        )
    values = np.atleast_3d(values)
    height, width, channel_count = values.shape
    _check_pixel_count(width, height, name)
    if values.dtype == np.uint8:
        return _convert_image(Image.fromarray(values[..., 0] if channel_count == 1 else values), name)
    is_16_bit = values.dtype.type is np.uint16
    if values.dtype.kind in "fb":
        _check_value_range(values, 1, name)
    elif not is_16_bit:
        raise ValueError(f"{name} has dtype {values.dtype}; expected uint8, uint16, or floats from 0 to 1.")
    white_level = MAX_16_BIT_LEVEL if is_16_bit else 255
    bands: list[Array] = [
        values[..., index].astype(np.float32) * (1 if is_16_bit else 255) for index in range(channel_count)
    ]
    if channel_count in (2, 4):
        opacity = bands.pop() / white_level
        bands = [band * opacity + white_level * (1 - opacity) for band in bands]
    return DecodedImage(list(map(Image.fromarray, bands)), is_16_bit)
