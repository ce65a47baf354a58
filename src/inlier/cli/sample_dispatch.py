"""Decides whether a command's input is a table, or files that are one sample each."""

from argparse import Namespace
from pathlib import Path

from inlier.persistence.sample_models import RECORDINGS, SampleKind, find_data_kind, find_model_kind


def find_sample_kind(arguments: Namespace) -> SampleKind | None:
    """Return the kind of sample that the command works on, or None if the table commands handle it."""
    sample_rate = getattr(arguments, "sample_rate", None)
    if arguments.command in ("fit", "evaluate", "scan"):
        return RECORDINGS if sample_rate else find_data_kind(Path(arguments.data))
    model = getattr(arguments, "model", None)
    kind = find_model_kind(model) if model and arguments.command != "serve" else None
    if kind is None and (sample_rate or getattr(arguments, "frames", False)):
        raise ValueError(f"--sample-rate and --frames need a model of recordings, which {model} is not.")
    if kind is None and getattr(arguments, "heatmaps", None):
        raise ValueError(f"--heatmaps needs a model of images, which {model} is not.")
    if kind is not None and getattr(arguments, "identify", False):
        raise ValueError(f"--identify needs a model of subjects; {model} is a model of {kind.noun}s.")
    return kind
