"""The detectors whose samples are files, as the command line and the service use them.

To add an input type, add a `SampleKind` to `SAMPLE_KINDS`. Its detector is a `FeatureDetector` that takes
paths and has a `reasons` method.
"""

import re
import zipfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import inlier
from inlier._data.images import IMAGE_SUFFIXES, ImageUpload
from inlier._data.recordings import RECORDING_SUFFIXES, decode_recording
from inlier._io.matlab import is_matlab_table
from inlier._io.sample_files import iter_visible_files
from inlier._schema.archive import is_model_file
from inlier._utils.typing import Array
from inlier.persistence import identity

# A compressed upload may decode to this many values: about 6 minutes of one channel at 48 kHz.
_MAX_UPLOAD_VALUES = 2**24
_MAX_INSPECTED_FILES = 1000
_TABLE_SUFFIXES = {".npy"}


@dataclass(frozen=True)
class SampleKind:
    """An input type with one sample per file."""

    noun: str
    detector_name: str
    suffixes: tuple[str, ...]
    media_type_prefix: str
    decode_upload: Callable[[bytes], Any]
    get_properties: Callable[[Any], dict[str, Any]]  # of a fitted detector, for `inlier info`
    score_with_reasons: Callable[[Any, Sequence[Any]], tuple[Array, list[str]]]  # needed only for anomalies
    warm_up: Callable[[Any], object]  # loads what a fitted detector's first request would wait for
    options: tuple[str, ...]  # of the command line and of an upload, which other kinds do not take
    report_module: str  # has `write_report`

    @property
    def is_updatable(self) -> bool:
        return hasattr(getattr(inlier, self.detector_name), "partial_fit")

    def create_detector(self) -> Any:
        return getattr(inlier, self.detector_name)()


def _get_waveform_properties(detector: Any) -> dict[str, Any]:
    return {
        "sample_rate_hz": detector.sample_rate_,
        "channels": detector.extractor_.channel_count,
        "frame_seconds": detector.frame_duration_,
        "training_frames": len(detector.row_detector_.training_scores_),
    }


def _score_recordings(detector: Any, samples: Sequence[Any]) -> tuple[Array, list[str]]:
    scores = detector.score_samples(samples)
    reasons = [
        detector.reasons([sample])[0] if score < detector.offset_ else ""
        for sample, score in zip(samples, scores, strict=True)
    ]
    return scores, reasons


def _get_image_properties(detector: Any) -> dict[str, Any]:
    encoder = detector.extractor_.encoder
    return {
        "encoder": encoder.name,
        "encoder_revision": encoder.revision,
        "encoder_digest": encoder.digest,
        "searched_patches": int(detector.memory_.is_searched.sum()),
    }


def split_inspections(inspections: Sequence[Any]) -> tuple[Array, list[str]]:
    """Return the scores and the reasons of `ImageDetector.inspect`."""
    return np.array([item.score for item in inspections]), [item.reason for item in inspections]


RECORDINGS = SampleKind(
    "recording",
    "WaveformDetector",
    RECORDING_SUFFIXES,
    "audio/",
    lambda content: decode_recording(content, "The request body", _MAX_UPLOAD_VALUES),
    _get_waveform_properties,
    _score_recordings,
    lambda detector: detector.row_detector_.explain(np.zeros((1, detector.n_features_in_))),
    ("sample_rate", "frames"),
    "inlier.report.waveforms",
)
IMAGES = SampleKind(
    "image",
    "ImageDetector",
    IMAGE_SUFFIXES,
    "image/",
    lambda content: ImageUpload(content, "The request body"),
    _get_image_properties,
    lambda detector, samples: split_inspections(detector.inspect(samples)),
    lambda detector: detector.inspect([np.zeros((1, 1), np.uint8)]),
    ("encoder", "device", "heatmaps"),
    "inlier.report.images",
)
SAMPLE_KINDS = RECORDINGS, IMAGES


def find_data_kind(source: Path) -> SampleKind | None:
    """Return the kind of the file `source`, or of at least half of a directory's files; None for tables."""
    paths = islice(iter_visible_files(source), _MAX_INSPECTED_FILES) if source.is_dir() else [source]
    inspected_paths = list(paths)
    first_mat_path = next((path for path in inspected_paths if path.suffix.lower() == ".mat"), None)
    if first_mat_path and is_matlab_table(first_mat_path):
        return None
    counts = Counter(path.suffix.lower() for path in inspected_paths)
    for kind in SAMPLE_KINDS:
        file_count = sum(counts[suffix] for suffix in kind.suffixes if suffix not in _TABLE_SUFFIXES)
        if file_count and 2 * file_count >= counts.total():
            return kind
    return None


def find_model_kind(path: str) -> SampleKind | None:
    """Return the kind that the model file `path` scores, without loading it; None for any other file."""
    from inlier.subjects import is_store

    # Opening and closing a store's file would release this process's POSIX locks on it.
    if not Path(path).is_file() or is_store(path) or not is_model_file(path):
        return None
    # Loading reports a damaged file.
    with suppress(Exception), zipfile.ZipFile(path) as archive, archive.open("model.npy") as entry:
        if match := re.search(rb'\{"estimator":"([^"]+)"', entry.read(512)):
            return next((kind for kind in SAMPLE_KINDS if kind.detector_name.encode() == match[1]), None)
    return None


def compute_sample_verdicts(kind: SampleKind, detector: Any, samples: Sequence[Any]) -> dict[str, Array]:
    """Score `samples`, and return the result columns."""
    return build_sample_verdicts(detector, *kind.score_with_reasons(detector, samples))


def build_sample_verdicts(detector: Any, scores: Array, reasons: Sequence[str]) -> dict[str, Array]:
    """Return the result columns. Only an anomaly keeps its reason."""
    is_anomaly = scores < detector.offset_
    anomaly_reasons = np.where(is_anomaly, np.array(reasons, object), "")
    return _build_result_columns(is_anomaly, scores, detector.p_values_of_scores(scores), anomaly_reasons)


def compute_frame_verdicts(detector: Any, sample: Any) -> dict[str, Array]:
    """Return the result columns for the frames of one recording."""
    frames = detector.predict_frames(sample)
    times = {"start": frames.start_times.round(6), "stop": frames.stop_times.round(6)}
    reasons = np.array(frames.reasons, object)
    return times | _build_result_columns(frames.is_anomaly, frames.scores, frames.p_values, reasons)


def _build_result_columns(
    is_anomaly: Array, scores: Array, p_values: Array, reasons: Array
) -> dict[str, Array]:
    predictions = np.where(is_anomaly, "anomaly", "normal").astype(object)
    return {"prediction": predictions, "score": scores, "p_value": p_values, "reasons": reasons}


def summarize_sample_model(kind: SampleKind, detector: Any) -> dict[str, Any]:
    """Return what `inlier info --json` prints."""
    return {
        "kind": "detector",
        "input": kind.noun,
        "method": kind.detector_name,
        "parameters": detector.get_params(),
        "samples": len(detector.training_scores_),
        **kind.get_properties(detector),
        "reject_rate": detector.reject_rate_,
        "reject_rate_interval": detector.reject_rate_interval(),
        "threshold": detector.offset_,
        **vars(identity(detector)),
    }
