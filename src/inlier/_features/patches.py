"""Patch features of images, from a pretrained vision transformer."""

import functools
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from inlier import _schema as s
from inlier._data.images import MAX_16_BIT_LEVEL, DecodedImage, decode_image
from inlier._features.base import FeatureExtractor, FeatureRows
from inlier._features.encoders import (
    ENCODER_RECORD_CODEC,
    EncoderError,
    EncoderRecord,
    enter_inference_mode,
    get_encoder_directory,
    import_pretrained,
    load_image_encoder,
)
from inlier._schema.estimators import compute_array_digest
from inlier._utils.progress import show_progress_bar
from inlier._utils.typing import Array

MIN_GRID_SIZE = 2
MAX_GRID_SIZE = 80
# The layers whose outputs are averaged, as fractions of the encoder's depth.
_LAYER_DEPTHS = 0.5, 0.75, 1.0
# The weight of the mean of a patch's 3 x 3 neighborhood. The patch itself has the rest.
_NEIGHBORHOOD_WEIGHT = 0.5
# Cameras store 10, 12 or 14 bits in 16-bit files without scaling them.
_WHITE_LEVELS = tuple(2**bit_count - 1 for bit_count in (8, 10, 12, 14, 16))

_feature_cache: ContextVar[dict[tuple[str, str], Array] | None] = ContextVar("feature_cache", default=None)


@contextmanager
def cache_patch_features() -> Iterator[None]:
    """Encode each distinct image once within the block, as across the folds of a cross-validation."""
    enclosing_cache = _feature_cache.get()
    with _feature_cache.set({} if enclosing_cache is None else enclosing_cache):
        yield


@dataclass(frozen=True)
class PatchExtractor(FeatureExtractor):
    """One unit vector per patch of an image that is resized to about `grid_size` x `grid_size` patches."""

    is_data_dependent = False

    encoder: EncoderRecord
    grid_size: int
    feature_count: int
    white_level: int  # the value of white in a 16-bit image
    device: Any = field(default=None, compare=False)  # not saved

    @classmethod
    def from_encoder(cls, encoder: EncoderRecord, resolution: int, white_level: int, device: Any) -> Self:
        config = _load_vision_transformer(encoder, device).config
        low = MIN_GRID_SIZE * config.patch_size
        high = MAX_GRID_SIZE * config.patch_size
        if not low <= resolution <= high:
            raise ValueError(f"resolution is {resolution}; expected {low} to {high} for this encoder.")
        return cls(encoder, round(resolution / config.patch_size), config.hidden_size, white_level, device)

    def transform(self, X: Any) -> FeatureRows:
        grids = (self.extract_grid(decode_image(sample)) for sample in X)
        return FeatureRows.from_blocks(grid.reshape(-1, self.feature_count) for grid in grids)

    def get_feature_names_out(self) -> list[str]:
        return [f"embedding{index}" for index in range(self.feature_count)]

    def extract_grid(self, image: DecodedImage) -> Array:
        """Return the float16 features of shape (grid rows, grid columns, n_features)."""
        patch_size = _load_vision_transformer(self.encoder, self.device).config.patch_size
        row_count, column_count = compute_grid_shape(image.size, self.grid_size)
        pixels = image.resize_to_array((column_count * patch_size, row_count * patch_size), self.white_level)
        if (cache := _feature_cache.get()) is None:
            return self._encode_pixels(pixels)
        if (key := (self.encoder.digest, compute_array_digest(pixels))) not in cache:
            cache[key] = self._encode_pixels(pixels)
        return cache[key]

    def _encode_pixels(self, pixels: Array) -> Array:
        """Encode one image of shape (height, width, 3). Batching would make features depend on the batch."""
        torch = import_pretrained("torch")
        functional = torch.nn.functional
        model = _load_vision_transformer(self.encoder, self.device)
        mean, deviation = _read_pixel_statistics(self.encoder)
        row_count, column_count = (length // model.config.patch_size for length in pixels.shape[:2])
        with enter_inference_mode():
            inputs = torch.from_numpy((pixels - mean) / deviation).permute(2, 0, 1)[None].to(model.device)
            states = model(inputs, output_hidden_states=True, interpolate_pos_encoding=True).hidden_states
            layers = torch.cat([states[round(depth * (len(states) - 1))] for depth in _LAYER_DEPTHS])
            tokens = layers[:, -row_count * column_count :]  # class and register tokens come first
            features = functional.layer_norm(tokens, tokens.shape[-1:]).mean(dim=0)
            grid = features.T.reshape(-1, row_count, column_count)
            neighborhood = functional.avg_pool2d(grid, 3, stride=1, padding=1, count_include_pad=False)
            grid = functional.normalize(grid.lerp(neighborhood, _NEIGHBORHOOD_WEIGHT), dim=0)
            values = np.ascontiguousarray(grid.permute(1, 2, 0).cpu().numpy(), np.float16)
        if values.shape[2] != self.feature_count or not np.isfinite(values).all():
            raise EncoderError(
                f"The encoder {self.encoder.name!r} does not give {self.feature_count} finite features."
            )
        return values

    @classmethod
    def build_codec(cls) -> s.FieldCodec:
        return s.record(
            cls,
            encoder=ENCODER_RECORD_CODEC,
            grid_size=s.count(low=MIN_GRID_SIZE, high=MAX_GRID_SIZE),
            feature_count=s.count("features", low=1),
            white_level=s.option(*_WHITE_LEVELS),
            layer_depths=s.constant(str(_LAYER_DEPTHS)),
            neighborhood_weight=s.constant(_NEIGHBORHOOD_WEIGHT),
        )


def compute_grid_shape(image_size: tuple[int, int], grid_size: int) -> tuple[int, int]:
    """Return the rows and columns of at most `grid_size`² patches, in the aspect ratio of (width, height)."""
    short_count = max(1, round(grid_size * math.sqrt(min(image_size) / max(image_size))))
    long_count = grid_size**2 // short_count
    return (short_count, long_count) if image_size[0] >= image_size[1] else (long_count, short_count)


def estimate_white_level(samples: Sequence[Any]) -> int:
    """Return the least white level that holds all samples, if all are 16-bit; otherwise 65,535.

    Every sample is decoded, so a damaged one is reported before the far slower encoding starts.
    """
    max_level = 0.0
    with show_progress_bar("Reading") as progress:
        for index, sample in enumerate(samples):
            image = decode_image(sample, f"Image {index}")
            max_level = max(max_level, image.compute_max_level() if image.is_16_bit else MAX_16_BIT_LEVEL)
            progress(index + 1, len(samples))
    return next(level for level in _WHITE_LEVELS if level >= max_level)


def _load_vision_transformer(encoder: EncoderRecord, device: Any) -> Any:
    model = load_image_encoder(encoder, device)
    config = model.config
    if not (isinstance(getattr(config, "patch_size", None), int) and hasattr(config, "num_attention_heads")):
        raise EncoderError(
            f"The encoder {encoder.name!r} is a {config.model_type} model; expected a vision transformer "
            "with one grid of patches, such as DINOv2 or ViT."
        )
    return model


@functools.cache
def _read_pixel_statistics(encoder: EncoderRecord) -> tuple[Array, Array]:
    """Return the mean and standard deviation of each channel, by which the encoder's input is normalized."""
    path = get_encoder_directory(encoder) / "preprocessor_config.json"
    try:
        config = json.loads(path.read_bytes())
        return np.array(config["image_mean"], np.float32), np.array(config["image_std"], np.float32)
    except (OSError, ValueError, KeyError) as error:
        raise EncoderError(f"Cannot read image_mean and image_std from {path}: {error!r}") from error
