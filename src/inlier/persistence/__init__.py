"""Model files: a NumPy archive of arrays and one JSON description. Loading never executes file content."""

import hashlib
import json
import os
import warnings
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from inlier._schema.archive import (
    FORMAT_VERSION,
    MODEL_CODEC,
    ModelFileError,
    read_archive,
    translate_decode_errors,
    write_model,
)
from inlier._schema.estimators import TrainingRecord, compute_array_digest
from inlier._utils.files import locked, write_atomically

__all__ = ["FORMAT_VERSION", "Identity", "ModelFileError", "identity", "load", "locked", "save"]


@runtime_checkable
class _HasIdentitySource(Protocol):
    """A model that is too large to hash, such as a subject store, and provides a smaller substitute."""

    def get_identity_source(self) -> Any: ...


@runtime_checkable
class _Refittable(Protocol):
    """A model that saves its training rows, and is refitted to them if its method has since changed."""

    def refit_if_outdated(self, source: str) -> Any: ...


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted model to a file.

    A new file is readable only by its owner, since a model may contain its training rows. An existing file is
    replaced atomically and keeps its permissions.

    Parameters
    ----------
    model : estimator or TableModel
        One of this library's models, fitted.
    path : str or path-like
        The output path.

    Raises
    ------
    TypeError
        If the model is not one of this library's, or a parameter is code, such as a callable metric.

    Examples
    --------
    >>> import inlier, pathlib, tempfile
    >>> model = inlier.OneClassKNN().fit([[0.0], [1.0], [2.0]])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     inlier.save(model, pathlib.Path(directory, "model.inlier"))
    """
    with write_atomically(path, private=True) as temporary_path, temporary_path.open("wb") as file:
        write_model(file, model)


def load(path: str | os.PathLike[str]) -> Any:
    """Read a model that `save` or `inlier fit` wrote, in this release or an earlier one.

    Parameters
    ----------
    path : str or path-like
        The model file.

    Returns
    -------
    estimator or TableModel
        The fitted model.

    Raises
    ------
    ModelFileError
        If the file is corrupt, is not a model, or was written by a newer release.

    Examples
    --------
    >>> import inlier, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "model.inlier")
    ...     inlier.save(inlier.OneClassKNN(2).fit([[0.0], [1.0], [2.0]]), path)
    ...     inlier.load(path).n_neighbors_
    2
    """
    with Path(path).open("rb") as file:
        version, description = read_archive(file, os.fspath(path))
    source = os.fspath(path)
    with translate_decode_errors(source):
        if version == FORMAT_VERSION:
            model = MODEL_CODEC.decode_value(description, {})
            refitted = model.refit_if_outdated(source) if isinstance(model, _Refittable) else None
            refitted_names = [] if refitted is None else [type(refitted.estimator).__name__]
            model = model if refitted is None else refitted
        else:
            from inlier.persistence.format1_migration import load_format1_model

            model, refitted_names = load_format1_model(description[0], description[1])
    if refitted_names:
        warnings.warn(
            f"{source} is from an earlier release. Its {' and '.join(refitted_names)} was fitted again to "
            "the rows in the file, with the same settings, since that method has changed. Some verdicts may "
            "differ. Save it again to skip this step.",
            stacklevel=2,
        )
    return model


@dataclass(frozen=True)
class Identity:
    """The identifier and provenance of a fitted model.

    Parameters
    ----------
    id : str
        Sixteen hexadecimal digits hashed from the model's parameters and fitted state. Equal fits have equal
        ids, and a new threshold or an update changes the id.
    fitted_at : datetime or None
        The time of the last fit or update, in UTC. None if the model file did not record it.
    training_digest : str or None
        A digest of the encoded training rows, in order. None if the model file did not record it.

    Examples
    --------
    >>> import inlier
    >>> from inlier.persistence import identity
    >>> len(identity(inlier.OneClassKNN().fit([[0.0], [1.0]])).id)
    16
    """

    id: str
    fitted_at: datetime | None
    training_digest: str | None


def identity(model: Any) -> Identity:
    """Compute a model's id, fit time and training data digest.

    All three are preserved by `save` and `load`. This hashes the entire model, so cache the result.

    Parameters
    ----------
    model : estimator or TableModel
        One of this library's models, fitted.

    Returns
    -------
    Identity
        The three values.

    Examples
    --------
    >>> import inlier
    >>> from inlier.persistence import identity
    >>> one, other = (inlier.OneClassKNN().fit([[0.0], [1.0]]) for _ in range(2))
    >>> identity(one).id == identity(other).id
    True
    """
    if isinstance(model, _HasIdentitySource):
        model = model.get_identity_source()
    records: list[TrainingRecord] = []

    def compute_leaf_digest(leaf: Any) -> str:
        if not isinstance(leaf, TrainingRecord):
            return compute_array_digest(leaf)
        records.append(leaf)
        return leaf.digest

    model_id = _compute_sha256(json.dumps(MODEL_CODEC.encode_value(model), default=compute_leaf_digest))[:16]
    if not records:
        return Identity(model_id, None, None)
    # A composite model has the latest fit time of its components and a digest of all their digests.
    digests = list(dict.fromkeys(record.digest for record in records))
    digest = digests[0] if len(digests) == 1 else _compute_sha256("".join(digests))[:32]
    return Identity(model_id, datetime.fromtimestamp(max(record.time for record in records), UTC), digest)


def _compute_sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
