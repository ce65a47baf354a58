"""The detector of images: the distance from each patch to the nearest patch of a normal image."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from inlier import _schema as s
from inlier._algorithms.coreset import select_coreset
from inlier._core.compute import TERM_SQUARED_DIFFERENCE, SearchIndex
from inlier._data.images import DecodedImage, decode_image
from inlier._data.indexing import check_per_row_values, group_indices_by_label
from inlier._data.samples import prepare_samples
from inlier._data.validation import check_count, check_fitted
from inlier._features.encoders import relocate_encoder, resolve_encoder
from inlier._features.patches import PatchExtractor, estimate_white_level
from inlier._schema.estimators import record_training
from inlier._utils.parallel import limit_threads
from inlier._utils.progress import show_progress_bar
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.calibration.held_out import THRESHOLD_FIELD_CODECS
from inlier.detectors.docstrings import expand_detector_docstring
from inlier.detectors.feature_detector import FeatureDetector, check_sample_count, summarize_rows

_SCORED_PATCH_PERCENT = 1
# Each training image keeps this multiple of its scored patches, from which an update rescores it.
_RETAINED_PATCH_RATIO = 4
_MIN_MAX_PATCHES = 100
_MAP_SMOOTHING_SIGMA = 0.8  # in patches
_REGION_NAMES = (
    ("top left", "top", "top right"),
    ("left", "center", "right"),
    ("bottom left", "bottom", "bottom right"),
)


@dataclass(frozen=True)
class ImageInspection:
    """The score of one image, and the smoothed distance of its patches from the nearest normal patch."""

    score: float
    patch_distances: FloatArray  # (grid rows, grid columns)
    image_size: tuple[int, int]  # the width and height, after the EXIF orientation is applied

    @property
    def reason(self) -> str:
        """The location of the most distant patch, in words and in pixels."""
        grid_shape = self.patch_distances.shape
        y, x = (np.array(np.unravel_index(self.patch_distances.argmax(), grid_shape)) + 0.5) / grid_shape
        width, height = self.image_size
        region = _REGION_NAMES[int(3 * y)][int(3 * x)]
        return f"most unusual at the {region}, near x={int(x * width)}, y={int(y * height)}"

    def compute_map(self, size: tuple[int, int] | None = None) -> Array:
        """Interpolate `patch_distances` to float32 (height, width), for `size` or else `image_size`."""
        grid = Image.fromarray(self.patch_distances.astype(np.float32))
        return np.array(grid.resize(size or self.image_size, Image.Resampling.BILINEAR))


@s.exclude_caches_from_pickle
@dataclass(frozen=True)
class PatchMemory:
    """The stored patches of the training images, and what an update needs to calibrate again."""

    summaries: Array  # (n_images, 2 * n_features), float32, from `summarize_rows`
    weights: FloatArray  # (n_images,)
    groups: Array | None  # (n_images,)
    patches: Array  # (n_patches, n_features), float16
    image_indices: IndexArray  # (n_patches,)
    is_searched: Array  # (n_patches,), True for the coreset. The other patches serve only to rescore images

    @cached_property
    def search_index(self) -> SearchIndex:
        return self.build_search_index(np.arange(len(self.weights)))

    def build_search_index(self, image_indices: IndexArray) -> SearchIndex:
        """Index the coreset patches of the images at `image_indices`, or all their patches if it has none."""
        is_selected = np.isin(self.image_indices, image_indices)
        if (is_selected & self.is_searched).any():
            is_selected &= self.is_searched
        return SearchIndex(self.patches[is_selected].astype(np.float64), TERM_SQUARED_DIFFERENCE)


@expand_detector_docstring
class ImageDetector(FeatureDetector):
    """Detect and locate defects in images, from normal images alone. It requires the `pretrained` extra.

    A pretrained vision transformer describes each patch. An image's score is the negated mean of the highest
    1% of the distances from its patches to the nearest patches of the training images.

    X is a sequence of images, which may differ in size. An image is a path, a PIL image, or an array of shape
    (height, width) or (height, width, channels) that holds uint8, uint16, or floats from 0 to 1.

    Parameters
    ----------
    encoder : str, default="facebook/dinov2-small"
        The hub name or directory of a vision transformer. Only `fit` downloads it.
    reject_rate : float, default=0.05
        The fraction of new normal images to reject, between 0 and 1.
    resolution : int, default=252
        Each image is resized, in its aspect ratio, to the area of a square with this side in pixels.
    max_patches : int, default=16000
        The maximum number of training patches to search. Beyond it, a coreset is selected.
    device : str or None, default=None
        The PyTorch device of the encoder, such as "cuda". None is the CPU.
    $cv
    $n_jobs

    Attributes
    ----------
    offset_ : float
        The threshold: an image whose score is lower is an anomaly.
    training_scores_ : ndarray of shape (n_images,)
        The held-out score of each training image.

    Examples
    --------
    >>> import numpy as np
    >>> from inlier import ImageDetector
    >>> images = np.random.default_rng(0).integers(100, 140, (10, 56, 56), np.uint8)
    >>> images[9, 2:12, 44:54] = 0
    >>> detector = ImageDetector(resolution=56).fit(images[:8])
    >>> detector.predict(images[8:]).tolist()
    [1, -1]
    >>> detector.reasons(images[9:])
    ['most unusual at the top right, near x=49, y=7']
    """

    extractor_: PatchExtractor
    memory_: PatchMemory

    def __init__(
        self,
        encoder: str = "facebook/dinov2-small",
        reject_rate: float = 0.05,
        *,
        resolution: int = 252,
        max_patches: int = 16_000,
        device: str | None = None,
        cv: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.encoder = encoder
        self.reject_rate = reject_rate
        self.resolution = resolution
        self.max_patches = max_patches
        self.device = device
        self.cv = cv
        self.n_jobs = n_jobs

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """Add confirmed normal images, and set the threshold again. The earlier images are not needed.

        While the patches of all images fit within `max_patches`, the result equals a fit to all of them.

        Parameters
        ----------
        X : sequence of length n_images
            The images to add.
        y : array-like of shape (n_images,), default=None
            +1 for a normal image and -1 for an anomaly, which is excluded.
        sample_weight : array-like of shape (n_images,), default=None
            Each image's weight in the threshold. An image of weight 0 is excluded.
        groups : array-like of shape (n_images,), default=None
            As in `fit`. Pass it with every batch, or with none.

        Returns
        -------
        ImageDetector
            This detector. A failed update leaves it unchanged.
        """
        if not hasattr(self, "memory_"):
            return self.fit(X, y, sample_weight, groups)
        if (groups is None) != (self.memory_.groups is None):
            raise ValueError("Pass groups with every batch of images, or with none.")
        samples = self._validate_samples(X)
        updated = self._copy_estimator()
        with limit_threads(self.n_jobs):
            weights = self._resolve_sample_weights(samples, y, sample_weight)
            updated._add_images(samples, weights, groups, self.memory_)
        self.__dict__ = dict(vars(updated))
        return self

    def inspect(self, X: Any) -> list[ImageInspection]:
        """Compute each image's score, map and reason, from one pass through the encoder.

        Parameters
        ----------
        X : sequence of length n_images
            The images.

        Returns
        -------
        list of ImageInspection
            Each has the `score`, the `reason`, the grid of `patch_distances`, and `compute_map()`.
        """
        inspections = []
        for image, grid in self._iter_grids(self._validate_samples(X)):
            scores = self._score_feature_rows(grid.reshape(-1, grid.shape[2]))
            distances = self._smooth_distances(-scores.reshape(grid.shape[:2]))
            inspections.append(ImageInspection(self._aggregate_scores(scores), distances, image.size))
        return inspections

    def anomaly_maps(self, X: Any) -> list[Array]:
        """Compute each pixel's distance from normal, interpolated between patches.

        Parameters
        ----------
        X : sequence of length n_images
            The images.

        Returns
        -------
        list of ndarray of shape (height, width)
            In float32, after the EXIF orientation is applied. Higher is more anomalous. An image is rejected
            if the highest 1% of its patches exceed `-offset_` on average.
        """
        return [inspection.compute_map() for inspection in self.inspect(X)]

    def reasons(self, X: Any) -> list[str]:
        """Say where each image differs most from the training images.

        Parameters
        ----------
        X : sequence of length n_images
            The images.

        Returns
        -------
        list of str
            Such as "most unusual at the top right, near x=412, y=96".
        """
        return [inspection.reason for inspection in self.inspect(X)]

    def with_encoder(self, encoder: str | None = None, device: str | None = None) -> Self:
        """Return a copy that loads its encoder from another location, or runs it on another device.

        Parameters
        ----------
        encoder : str or None, default=None
            A directory or hub name, which is downloaded if necessary. Its weights must be those of `fit`.
        device : str or None, default=None
            The PyTorch device; None keeps the current one.

        Returns
        -------
        ImageDetector
            A copy that shares the fitted model.
        """
        check_fitted(self)
        detector = self._copy_estimator()
        if encoder is not None:
            record = relocate_encoder(self.extractor_.encoder, encoder)
            detector.extractor_ = replace(self.extractor_, encoder=record)
            detector.encoder = record.name
        detector.device = device or self.device
        return detector

    def _validate_samples(self, X: Any) -> list[Any]:
        if isinstance(X, Image.Image) or (
            isinstance(X, np.ndarray) and (X.ndim == 2 or (X.ndim == 3 and X.shape[2] <= 4))
        ):
            raise ValueError("X is one image; expected a sequence of images, such as [X].")
        return super()._validate_samples(X)

    def _iter_grids(self, samples: list[Any]) -> Iterator[tuple[DecodedImage, Array]]:
        """Yield each image, and its features of shape (grid rows, grid columns, n_features)."""
        check_fitted(self)
        extractor = replace(self.extractor_, device=self.device)
        with show_progress_bar("Encoding", quiet=len(samples) == 1) as progress:
            for index, sample in enumerate(samples):
                image = decode_image(sample, f"Image {index}")
                with limit_threads(self.n_jobs):
                    grid = extractor.extract_grid(image)
                yield image, grid
                progress(index + 1, len(samples))

    def _iter_scored_rows(self, X: Any) -> Iterator[tuple[FloatArray, FloatArray]]:
        for _, grid in self._iter_grids(self._validate_samples(X)):
            values = grid.reshape(-1, grid.shape[2]).astype(np.float64)
            yield values, self._score_feature_rows(values)

    def _score_feature_rows(self, values: Array) -> FloatArray:
        with limit_threads(self.n_jobs):
            return _score_patches(self.memory_.search_index, values)

    def _explain_feature_rows(self, values: FloatArray) -> FloatArray:
        """Divide each patch's distance among the features, in proportion to their squared differences."""
        index = self.memory_.search_index
        distances, neighbors = index.find_neighbors(values, 1)
        return np.asarray(np.square(values - index.rows[neighbors[:, 0]]) / np.maximum(distances, 1e-300))

    def _smooth_distances(self, distances: FloatArray) -> FloatArray:
        """Blur a grid of distances, and restore its contrast so that the threshold still applies to it."""
        smoothed = gaussian_filter(distances, _MAP_SMOOTHING_SIGMA, mode="nearest")
        median = np.median(smoothed)
        contrast, smoothed_contrast = (
            -self._aggregate_scores(-grid.ravel()) - median for grid in (distances, smoothed)
        )
        gain = max(contrast / smoothed_contrast, 1) if smoothed_contrast > 0 else 1
        return np.asarray(np.maximum(median + gain * (smoothed - median), 0))

    def _count_scored_patches(self) -> int:
        return math.ceil(self.extractor_.grid_size**2 * _SCORED_PATCH_PERCENT / 100)

    def _select_rows(self, row_scores: FloatArray) -> IndexArray:
        """Select a fixed count, so that the retained patches of a training image can reproduce its score."""
        return row_scores.argsort(kind="stable")[: self._count_scored_patches()]

    def _fit_samples(self, samples: list[Any], y: Any, sample_weight: Any, groups: Any) -> None:
        resolution = check_count("resolution", self.resolution)
        weights = self._resolve_sample_weights(samples, y, sample_weight)
        check_sample_count(int(np.count_nonzero(weights)))
        white_level = estimate_white_level(samples)
        encoder = resolve_encoder(self.encoder)
        self.extractor_ = PatchExtractor.from_encoder(encoder, resolution, white_level, self.device)
        self.n_features_in_ = self.extractor_.feature_count
        self._add_images(samples, weights, groups, None)

    def _add_images(
        self, samples: list[Any], weights: FloatArray, groups: Any, previous: PatchMemory | None
    ) -> None:
        """Set `memory_` and the threshold for the images in `previous`, followed by `samples`."""
        reject_rate = self._get_requested_reject_rate()
        max_patches = check_count("max_patches", self.max_patches, _MIN_MAX_PATCHES)
        groups = None if groups is None else check_per_row_values("groups", groups, len(samples))
        blocks = [grid.reshape(-1, grid.shape[2]) for _, grid in self._iter_grids(samples)]
        memory = _build_memory(blocks, weights, groups, previous, max_patches)
        del blocks
        patch_scores = self._calibrate_memory(memory)
        is_retained = memory.is_searched.copy()
        retained_count = _RETAINED_PATCH_RATIO * self._count_scored_patches()
        for indices in group_indices_by_label(memory.image_indices).values():
            is_retained[indices[patch_scores[indices].argsort(kind="stable")[:retained_count]]] = True
        self.memory_ = replace(
            memory,
            patches=memory.patches[is_retained],
            image_indices=memory.image_indices[is_retained],
            is_searched=memory.is_searched[is_retained],
        )
        self._set_reject_rate(reject_rate)
        record_training(self, memory.summaries)

    def _calibrate_memory(self, memory: PatchMemory) -> FloatArray:
        """Set the calibration, and return each patch's held-out score, of shape (n_patches,)."""
        patch_indices = group_indices_by_label(memory.image_indices)
        patch_scores = np.zeros(len(memory.patches))

        def score_image(search_index: SearchIndex, image_index: int) -> float:
            indices = patch_indices[image_index]
            scores = _score_patches(search_index, memory.patches[indices])
            patch_scores[indices] = np.minimum(patch_scores[indices], scores)
            return self._aggregate_scores(scores)

        def score_fold(train_indices: IndexArray, test_indices: IndexArray) -> list[float]:
            search_index = memory.build_search_index(train_indices)
            return [score_image(search_index, index) for index in test_indices.tolist()]

        self._calibration = self._calibrate_samples(
            memory.summaries.astype(np.float64),
            memory.weights,
            memory.groups,
            score_fold,
            lambda index: score_image(memory.search_index, index),
        )
        return patch_scores


def _score_patches(search_index: SearchIndex, patches: Array) -> FloatArray:
    return -search_index.find_neighbors(patches.astype(np.float64, copy=False), 1)[0][:, 0]


def _build_memory(
    blocks: list[Array],
    weights: FloatArray,
    groups: Array | None,
    previous: PatchMemory | None,
    max_patches: int,
) -> PatchMemory:
    """Append one block (n_image_patches, n_features) per image to `previous`, and select the coreset."""
    summaries = np.array(list(map(summarize_rows, blocks)), np.float32)
    image_indices = np.arange(len(blocks)).repeat(list(map(len, blocks)))
    if previous is not None:
        image_indices = np.append(previous.image_indices, len(previous.weights) + image_indices)
        summaries = np.concatenate([previous.summaries, summaries])
        weights = np.append(previous.weights, weights)
        groups = None if groups is None else np.append(np.asarray(previous.groups), groups)
        blocks = [previous.patches, *blocks]
    patches = np.concatenate(blocks)
    distinct_indices = prepare_samples(summaries.astype(np.float64), weights).first_indices
    candidates = np.flatnonzero(np.isin(image_indices, distinct_indices))
    is_searched = np.zeros(len(patches), bool)
    with show_progress_bar("Selecting the coreset") as progress:
        is_searched[candidates[select_coreset(patches[candidates], max_patches, progress)]] = True
    return PatchMemory(summaries, weights, groups, patches, image_indices, is_searched)


def _check_memory(detector: ImageDetector) -> None:
    memory = detector.memory_
    if (image_count := len(np.unique(memory.image_indices))) != len(memory.weights):
        raise ValueError(f"its memory has patches of {image_count} images; expected {len(memory.weights)}")


_MEMORY_CODEC = s.record(
    PatchMemory,
    summaries=s.array(np.float32, "rows", lambda lengths: 2 * lengths["features"], low=-1, high=1),
    weights=s.floats("rows", low=0),
    groups=s.optional(s.labels("rows")),
    patches=s.array(np.float16, "patches", "features", low=-1, high=1),
    image_indices=s.indices("patches", into="rows"),
    is_searched=s.booleans("patches"),
    scored_percent=s.constant(_SCORED_PATCH_PERCENT),
)
s.register_schema(
    ImageDetector,
    1,
    THRESHOLD_FIELD_CODECS
    | {
        "n_features_in": s.count("features", low=1),
        "extractor": PatchExtractor.build_codec(),
        "memory": _MEMORY_CODEC,
    },
    settings={"device": s.optional(s.text)},
    post_load=_check_memory,
)
