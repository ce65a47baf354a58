"""Pretrained encoders: resolving a name, verifying the weights, and loading them into PyTorch.

Only `resolve_encoder` may download, and only for a name that the user passed. Everything that takes an
`EncoderRecord` reads local files, because a record may come from an untrusted model file.
"""

import functools
import hashlib
import importlib
import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import Any, Protocol, runtime_checkable

from inlier import _schema as s
from inlier._utils.parallel import get_thread_count

# Weights, configuration and tokenizer files. Python modules and pickled weights are never downloaded.
_DOWNLOAD_PATTERNS = ("*model*.safetensors", "*.json", "*.txt", "*.model")
# A sentence-transformers model keeps each additional module in a subdirectory.
_WEIGHT_PATTERNS = ("model.safetensors", "model-*.safetensors", "*/model.safetensors")
_LOAD_OPTIONS = {"local_files_only": True, "trust_remote_code": False}
_MAX_LOADED_ENCODERS = 4

_load_lock = Lock()


class EncoderError(ValueError):
    """An encoder is not installed, cannot be found, or differs from the recorded one."""


@runtime_checkable
class _SupportsEncoder(Protocol):
    def with_encoder(self, encoder: str | None, device: str | None) -> Any: ...


@dataclass(frozen=True)
class EncoderRecord:
    """Identifies the encoder that a model was fitted with."""

    name: str  # a hub name, or the absolute path of a directory
    revision: str | None  # the hub commit; None for a directory
    digest: str  # SHA-256 of the weights


def _build_hex_codec(length: int) -> s.FieldCodec:
    return s.text.with_constraint(re.compile(f"[0-9a-f]{{{length}}}").fullmatch, f"be {length} hex digits")


ENCODER_RECORD_CODEC = s.record(
    EncoderRecord, name=s.text, revision=s.optional(_build_hex_codec(40)), digest=_build_hex_codec(64)
)


def import_pretrained(module_name: str) -> Any:
    """Import a module of the `pretrained` extra, or raise an error that gives the install command."""
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise EncoderError(
            f"A pretrained encoder requires {error.name}, which is not installed. "
            "Run pip install '.[pretrained]' in a clone of inlier."
        ) from error


def resolve_encoder(name: str | os.PathLike[str]) -> EncoderRecord:
    """Return the record of a directory or hub name. A hub model is downloaded unless it is cached."""
    if not isinstance(name, str | os.PathLike) or not (name := os.fspath(name)):
        raise EncoderError(f"encoder must be a hub name or a directory; got {name!r}.")
    if (directory := Path(name).expanduser()).is_dir():
        directory = directory.resolve()
        return EncoderRecord(str(directory), None, _compute_weight_digest(directory))
    snapshot = _find_cached_snapshot(name, None) or _download_snapshot(name)
    return EncoderRecord(name, snapshot.name, _compute_weight_digest(snapshot))


def relocate_encoder(record: EncoderRecord, name: str | os.PathLike[str]) -> EncoderRecord:
    """Return the record of `name`, another location of the weights of `record`. Other weights are refused."""
    if record.revision is not None and name == record.name:
        if _find_cached_snapshot(record.name, record.revision) is None:
            _download_snapshot(record.name, record.revision)
        return record
    relocated = resolve_encoder(name)
    _check_digest(record, relocated.name, relocated.digest)
    return relocated


def with_estimator_encoder(estimator: Any, encoder: str | None, device: str | None) -> Any:
    """Return `estimator.with_encoder(encoder, device)`, or `estimator` itself if both are None."""
    if encoder is None and device is None:
        return estimator
    if not isinstance(estimator, _SupportsEncoder):
        raise EncoderError("--encoder and --device are for a model that was fitted with an encoder.")
    return estimator.with_encoder(encoder, device)


def get_encoder_directory(record: EncoderRecord) -> Path:
    """Return the local directory of the encoder, after verifying its weight digest. Never downloads."""
    if record.revision is None:
        if not (directory := Path(record.name)).is_dir():
            raise EncoderError(
                f"The model's encoder directory {record.name!r} does not exist. "
                "Restore it, or pass the location of a copy as the encoder."
            )
    elif (snapshot := _find_cached_snapshot(record.name, record.revision)) is not None:
        directory = snapshot
    else:
        command = ["hf", "download", record.name, "--revision", record.revision]
        command += [f"--include={pattern}" for pattern in _DOWNLOAD_PATTERNS]
        raise EncoderError(
            f"The model's encoder {record.name!r} is not in the local cache, and a model file never starts "
            f"a download. To fetch it, run: {shlex.join(command)}"
        )
    _check_digest(record, record.name, _compute_weight_digest(directory))
    return directory


def load_sentence_encoder(record: EncoderRecord, device: Any = None) -> Any:
    """Return the `SentenceTransformer` of `record` on `device` (None is the CPU), cached per process."""
    with _load_lock:
        return _load_encoder(_read_sentence_encoder, record, device or "cpu")


def load_image_encoder(record: EncoderRecord, device: Any = None) -> Any:
    """Return the transformers model of `record` on `device` (None is the CPU), cached per process."""
    with _load_lock:
        return _load_encoder(_read_image_encoder, record, device or "cpu")


@contextmanager
def enter_inference_mode() -> Iterator[None]:
    """Run PyTorch without gradients, on the number of threads that `limit_threads` allows."""
    torch = import_pretrained("torch")
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(get_thread_count())
    try:
        with torch.inference_mode():
            yield
    finally:
        torch.set_num_threads(previous_thread_count)


@functools.lru_cache(_MAX_LOADED_ENCODERS)
def _load_encoder(read_encoder: Callable[[str], Any], record: EncoderRecord, device: Any) -> Any:
    directory = get_encoder_directory(record)
    torch = import_pretrained("torch")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:  # the type depends on the backend
        raise EncoderError(f"PyTorch cannot use device={device!r}: {str(error).splitlines()[0]}") from error
    logging = import_pretrained("transformers.utils.logging")
    had_progress_bar = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()  # it is drawn even if stderr is not a terminal
    try:
        return read_encoder(str(directory)).to(device).eval()
    except EncoderError:
        raise
    except Exception as error:  # the libraries have no common base class for invalid model files
        raise EncoderError(f"Cannot load the encoder {record.name!r}: {error}") from error
    finally:
        if had_progress_bar:
            logging.enable_progress_bar()


def _read_sentence_encoder(directory: str) -> Any:
    # A module without safetensors weights would fall back to unpickling this file.
    for path in Path(directory).glob("*/pytorch_model.bin"):
        if not path.with_name("model.safetensors").is_file():
            raise EncoderError(f"{path} holds pickled weights; expected model.safetensors.")
    return import_pretrained("sentence_transformers").SentenceTransformer(
        directory, device="cpu", model_kwargs={"use_safetensors": True, "dtype": "float32"}, **_LOAD_OPTIONS
    )


def _read_image_encoder(directory: str) -> Any:
    model_class = import_pretrained("transformers").AutoModel
    return model_class.from_pretrained(directory, use_safetensors=True, dtype="float32", **_LOAD_OPTIONS)


def _find_cached_snapshot(name: str, revision: str | None) -> Path | None:
    """Return the snapshot of a hub model in the local cache, or None if its weights are not there."""
    hub = import_pretrained("huggingface_hub")
    try:
        snapshot = hub.snapshot_download(
            name, revision=revision, allow_patterns=list(_DOWNLOAD_PATTERNS), local_files_only=True
        )
    except hub.errors.HFValidationError:
        raise EncoderError(f"encoder={name!r} is neither a directory nor a valid hub name.") from None
    except hub.errors.LocalEntryNotFoundError:
        return None
    return Path(snapshot) if _list_weight_files(Path(snapshot)) else None


def _download_snapshot(name: str, revision: str | None = None) -> Path:
    hub = import_pretrained("huggingface_hub")
    try:
        # One file holds nearly all the bytes, so parallel connections gain nothing.
        patterns = list(_DOWNLOAD_PATTERNS)
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=patterns, max_workers=1))
    except OSError as error:
        raise EncoderError(
            f"encoder={name!r} is not a directory, and downloading it from the hub failed: "
            f"{str(error).strip().splitlines()[0]}"
        ) from error


def _list_weight_files(directory: Path) -> list[Path]:
    return sorted(path for pattern in _WEIGHT_PATTERNS for path in directory.glob(pattern) if path.is_file())


def _compute_weight_digest(directory: Path) -> str:
    """Return the SHA-256 of the concatenated SHA-256 digests of the weight files, in path order."""
    if not (paths := _list_weight_files(directory)):
        raise EncoderError(f"{directory} has no model.safetensors. Other weight formats are not loaded.")
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _check_digest(record: EncoderRecord, name: str, digest: str) -> None:
    if digest != record.digest:
        raise EncoderError(
            f"The encoder {name!r} has the weight digest {digest[:12]}; expected {record.digest[:12]}, that "
            f"of {record.name!r} when the model was fitted. Use the original encoder, or fit again."
        )
