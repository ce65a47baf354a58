"""Command inputs and outputs: building options, loading tables and models, and writing results safely."""

import ast
import json
import math
import os
import stat
import sys
from argparse import Namespace
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from inlier._io import writing
from inlier._io.options import ColumnOptions, FileOptions, TableError, quote_text
from inlier._io.reading import collect_blocks, read_blocks
from inlier._io.table import Table
from inlier._schema.archive import is_model_file
from inlier._utils.files import write_atomically
from inlier._utils.progress import show_progress_bar
from inlier._utils.typing import Array
from inlier.cli.terminal import print_diagnostic
from inlier.persistence.table_models import load_table_model
from inlier.tables.model import LabelOptions, TableModel
from inlier.tables.recipe import Recipe
from inlier.tables.text_models import with_model_encoder


def build_options[Options: (FileOptions, ColumnOptions, Recipe)](
    options_class: type[Options], arguments: Namespace, **overrides: Any
) -> Options:
    """Build `options_class` from the `arguments` named after its fields, updated with `overrides`."""
    values = {
        field.name: getattr(arguments, field.name)
        for field in fields(options_class)
        if hasattr(arguments, field.name)
    }
    frozen: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in values.items()}
    return options_class(**frozen | overrides)


def build_recipe(arguments: Namespace, method: str | None) -> Recipe:
    """Build the `Recipe` for `method` from the parsed `arguments`."""
    # In `evaluate`, --prevalence applies to the reported metrics and not to the model.
    prevalence = arguments.prevalence if arguments.command == "fit" else None
    settings = dict(map(_parse_setting, arguments.set))
    return build_options(Recipe, arguments, method=method, settings=settings, prevalence=prevalence)


def _parse_setting(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise TableError(f"--set takes NAME=VALUE, such as nu=0.1, not {quote_text(text)}.")
    name = name.replace("-", "_")
    try:
        return name, ast.literal_eval(value.capitalize() if value.isalpha() else value)
    except ValueError, SyntaxError:
        return name, value


def read_input_table(
    arguments: Namespace, as_typed: Collection[str] | bool, model: TableModel | None = None
) -> Table:
    """Read DATA, with the file options of `model` if there is one, and print the reader's notes."""
    options = build_options(FileOptions, arguments)
    options = options if model is None else model.input_columns.resolve_file_options(options)
    with show_progress_bar("Reading") as progress:
        blocks: Iterable[Table] = read_blocks(arguments.data, options, as_typed=as_typed, progress=progress)
        if model is not None:
            blocks = model.convert_blocks(
                blocks, LabelOptions(arguments.label, arguments.normal, arguments.ignore)
            )
        table = collect_blocks(blocks)
    print_diagnostic(*table.notes)
    return table


def read_input_log(arguments: Namespace, options: ColumnOptions) -> tuple[Table, ColumnOptions]:
    """Read DATA as a training log, in bounded memory if it is pivoted. Also return the options for it."""
    from inlier.tables.log_pivot import prepare_log

    file_options = build_options(FileOptions, arguments)
    with show_progress_bar("Reading") as progress:
        blocks = read_blocks(
            arguments.data, file_options, as_typed=options.verbatim_columns, progress=progress
        )
        table, options = prepare_log(blocks, options, getattr(arguments, "angle_columns", ()))
    print_diagnostic(*table.notes)
    return table, options


def load_input_model(arguments: Namespace) -> TableModel:
    """Load MODEL, applying --missing, --exclude, --encoder and --device."""
    try:
        model = load_table_model(arguments.model).with_missing(getattr(arguments, "missing", ()))
    except ValueError as error:
        if Path(arguments.model).suffix.lower() in (".csv", ".tsv", ".gz", ".xlsx", ".parquet"):
            raise TableError(
                f"{arguments.model} is not a model. The model comes first, then the data."
            ) from error
        raise
    model = with_model_encoder(model, getattr(arguments, "encoder", None), getattr(arguments, "device", None))
    periods = getattr(arguments, "excluded_periods", ())
    return model.with_excluded_periods(periods) if periods else model


def apply_threshold_options(model: TableModel, arguments: Namespace) -> TableModel:
    """Return `model` with the threshold options in `arguments` applied."""
    if arguments.reject_rate and arguments.alarms_per_day:
        raise TableError("--reject-rate and --alarms-per-day both set the threshold. Give one of them.")
    if arguments.reject_rate:
        model = model.with_reject_rate(arguments.reject_rate)
    if arguments.alarms_per_day:
        model = model.with_alarms_per_day(arguments.alarms_per_day)
    if arguments.min_recall or arguments.miss_cost or arguments.prevalence:
        model = model.with_decision(arguments.min_recall, arguments.miss_cost, arguments.prevalence)
    return model


def open_cluster(arguments: Namespace) -> AbstractContextManager[Any]:
    """Return a context manager that yields the Dask client for --dask, or None without it."""
    if arguments.dask is None:
        return nullcontext()
    from inlier.tables.prediction import connect_dask_cluster

    return connect_dask_cluster(arguments.dask)


def check_output(output: str | None, *inputs: str | None) -> None:
    """Reject, before any computation, an `output` that is unwritable or would modify one of `inputs`."""
    output_status = _stat_file(output or "-", descriptor=1)
    for source in filter(None, inputs):
        input_status = _stat_file(source, descriptor=0)
        if (
            input_status
            and output_status
            and stat.S_ISREG(input_status.st_mode)
            and os.path.samestat(input_status, output_status)
        ):
            name = "standard input" if source == "-" else source
            raise TableError(f"The output would replace {name}, which is an input. Give another name.")
    if output is None or output == "-":
        return
    target = Path(output)
    if target.is_dir():
        raise TableError(f"{output} is a directory. Give a file name.")
    if not target.absolute().parent.is_dir():
        raise TableError(f"There is no directory {target.parent} to write {target.name} in.")
    for directory in (Path(name) for name in inputs if name and Path(name).is_dir()):
        if target.resolve().is_relative_to(directory.resolve()):
            raise TableError(
                f"The output would become a part of the table in {directory}. Write it elsewhere."
            )


def _stat_file(name: str, descriptor: int) -> os.stat_result | None:
    """Stat the path `name`, or `descriptor` if it is "-". Return None on failure."""
    try:
        return os.fstat(descriptor) if name == "-" else Path(name).stat()
    except OSError:
        return None


def _is_stream(path: Path) -> bool:
    """Return whether `path` is a device, a pipe or a link to a file descriptor, such as /dev/stdout."""
    if path.exists() and not path.is_file():
        return True
    while path.parent.resolve() != Path("/dev/fd").resolve():
        if not path.is_symlink() or not path.exists():
            return False
        path = path.parent / path.readlink()
    return True


def _is_model_path(path: Path) -> bool:
    if path.suffix.lower() == ".inlier" or not path.is_file():
        return path.suffix.lower() == ".inlier"
    from inlier.subjects import is_store

    return is_model_file(path) or is_store(path)


def check_model_output(output: str, data: str | None) -> None:
    """`check_output` for a model, which may overwrite only another model."""
    check_output(output, data)
    target = Path(output)
    is_table = target.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet", ".jsonl", ".gz")
    if output == "-" or is_table or _is_stream(target):
        raise TableError(f"-o names the model file to write, such as model.inlier, not {output}.")
    if target.is_file() and target.stat().st_size and not _is_model_path(target):
        raise TableError(f"{output} is not a model, so it is not replaced by one. Give another name.")


def check_table_output(output: str | None, *inputs: str | None) -> None:
    """`check_output` for a result table, which must not overwrite a model."""
    check_output(output, *inputs)
    if output is None:
        return
    if not _is_stream(Path(output)) and _is_model_path(Path(output)):
        raise TableError(f"{output} names a model, and -o takes the file for the results, such as out.csv.")
    writing.check_output_suffix(output)


def check_report_output(output: str | None, data: str) -> None:
    """`check_output` for a report, which must have an HTML suffix."""
    check_output(output, data)
    if output is not None and Path(output).suffix.lower() not in (".html", ".htm"):
        raise TableError(f"--report names a page to write, such as report.html, not {output}.")


def write_results(blocks: Iterable[Mapping[str, Array]], output: str | None) -> None:
    """Write blocks of result columns to standard output, or atomically to the file `output`."""
    if output is None or output == "-":
        writing.write_results(blocks, sys.stdout.buffer, None)
        return
    target = Path(output)
    with (
        nullcontext(target) if _is_stream(target) else write_atomically(target) as file,
        file.open("ab") as stream,
    ):
        writing.write_results(blocks, stream, output)


def print_json(value: Any) -> None:
    """Print `value` as strict JSON, with null for non-finite numbers."""
    print(json.dumps(_to_json_value(value), indent=2, default=str))


def _to_json_value(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(member) for member in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
