"""Loading and saving of table models, as model files or subject stores, for the CLI and the service."""

from argparse import Namespace
from pathlib import Path

import inlier
from inlier._io.options import TableError
from inlier.persistence import load
from inlier.subjects import SubjectStore, is_store
from inlier.tables.fitting import as_table_model
from inlier.tables.model import TableModel
from inlier.tables.subject_model import SubjectsModel

STORE_SUFFIXES = ".db", ".sqlite", ".sqlite3"


def load_table_model(path: str) -> TableModel:
    """Load a model file of any estimator, or a subject store, as a `TableModel`."""
    # Check for a store first: opening and closing its file would release this process's POSIX locks on it.
    if is_store(path):
        return SubjectsModel.from_store(path)
    return as_table_model(load(path))


def is_store_path(path: str) -> bool:
    """Return whether `path` is an existing store, or a new file with one of `STORE_SUFFIXES`."""
    target = Path(path)
    is_new = not (target.is_file() and target.stat().st_size)
    return target.suffix.lower() in STORE_SUFFIXES if is_new else is_store(target)


def check_model_output_path(path: str, has_subjects: bool) -> None:
    if not has_subjects and is_store_path(path):
        raise TableError(f"{path} names a subject store, which needs --by. Name a model file model.inlier.")


def save_table_model(model: TableModel, path: str) -> None:
    """Save `model`. A PerSubject that was fitted in Python is saved without the table wrapper."""
    if not isinstance(model, SubjectsModel):
        check_model_output_path(path, has_subjects=False)
        inlier.save(model, path)
    elif not (model.is_store and model.estimator.path == Path(path).resolve()):
        model = model.load_into_memory()
        saved = model.estimator if model.facts.get("from_python") else model
        if is_store_path(path):
            SubjectStore.from_model(saved, path).close()
        else:
            inlier.save(saved, path)


def prepare_subject_edit(model: TableModel, arguments: Namespace) -> SubjectsModel:
    """Return the model to modify: a store is modified in place, unless `--output` is another file."""
    if not isinstance(model, SubjectsModel):
        raise TableError(f"{arguments.model} has no subjects: it was fitted without --by.")
    has_separate_output = (
        arguments.output and Path(arguments.output).resolve() != Path(arguments.model).resolve()
    )
    return model.load_into_memory() if has_separate_output else model
