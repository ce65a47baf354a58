"""Score a file or a directory of files block by block, locally or on a Dask cluster."""

import os
import pickle
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from inlier._data.output import suspend_frame_output
from inlier._io.frames import as_table
from inlier._io.options import FileOptions, ProgressCallback, TableError
from inlier._io.reading import list_partition_files, read_blocks
from inlier._io.table import Table, concatenate_tables
from inlier._utils.typing import Array
from inlier.calibration.discoveries import Drift
from inlier.tables.model import TableModel

# Single rows and large batches use different neighbor search routines.
_WARM_UP_BATCH_SIZES = 1, 300
_PREFETCHED_PARTS_PER_THREAD = 2


@dataclass(frozen=True)
class ScoredBlock:
    """The result columns of one block of rows, with its parsing notes and shift warnings."""

    columns: dict[str, Array]
    notes: list[str]
    shifts: dict[str, str]
    drift: Drift | None = None  # its indices are relative to this block

    def __len__(self) -> int:
        return len(self.columns["prediction"])

    def offset_row_numbers(self, offset: int) -> ScoredBlock:
        """Return the block with `offset` added to its row numbers. Ids are unchanged."""
        name, ids = next(iter(self.columns.items()))
        return self if ids.dtype == object else replace(self, columns=self.columns | {name: ids + offset})


def predict_file(
    model: TableModel,
    path: str | os.PathLike[str],
    options: FileOptions | None = None,
    *,
    explain: bool = False,
    id: str | None = None,
    progress: ProgressCallback | None = None,
) -> Iterator[ScoredBlock]:
    """Compute the results of `inlier predict`, block by block in bounded memory.

    Parameters
    ----------
    model : TableModel
        The model.
    path : str or path-like
        A file, "-" for standard input, or a directory whose files are the partitions of one table.
    options : FileOptions, optional
        Overrides of the detected file format.
    explain : bool, default=False
        Whether flagged rows get their reasons.
    id : str, optional
        The id column, if it differs from the model's.
    progress : callable, optional
        Called with the completed and the total work: bytes of a file, or files of a directory.

    Returns
    -------
    iterator of ScoredBlock
        Each block's `columns` are those of `TableModel.verdicts`, and its `notes` say what was skipped.

    Examples
    --------
    >>> import numpy as np
    >>> heat, load = np.random.default_rng(0).normal(50, 2, (2, 200))
    >>> from inlier.tables import fit_table, predict_file
    >>> np.savetxt("new.csv", [50, 90], header="heat", comments="")
    >>> [block.columns["prediction"].tolist() for block in predict_file(fit_table({"heat": heat}), "new.csv")]
    [['normal', 'anomaly']]
    """
    score = model.create_scorer(explain=explain, id=id)
    if Path(path).is_dir() and model.task != "series" and model.input_columns is model.columns:
        parts = list_partition_files(Path(path))
        block_iterators = (
            _score_blocks(model, score, part, options, id, directory=Path(path)) for part in parts
        )
        return _chain_partitions(block_iterators, len(parts), progress)
    return _chain_partitions(
        [_score_blocks(model, score, path, options, id, streaming=True, progress=progress)], 1, None
    )


def _score_blocks(
    model: TableModel,
    score: Callable[[Table], dict[str, Array]],
    path: str | os.PathLike[str],
    options: FileOptions | None,
    id: str | None,
    streaming: bool = False,
    **read_options: Any,
) -> Iterator[ScoredBlock]:
    """Read one file, and yield each block's results from `score`."""
    verbatim_columns = [*model.verbatim_columns, *filter(None, [id])]
    blocks: Iterator[Table] = read_blocks(
        path,
        model.input_columns.resolve_file_options(options),
        as_typed=verbatim_columns,
        streaming=streaming,
        **read_options,
    )
    blocks = model.convert_blocks(blocks)
    if model.task == "series":  # windows span the blocks
        blocks = (table for table in [concatenate_tables(list(blocks))])
    # A thread that waits on a pipe cannot be interrupted, so only files are read ahead.
    for block in _prefetch_blocks(blocks) if Path(path).is_file() else blocks:
        aligned = model.columns.align_table(block)
        verdicts = score(aligned)
        yield ScoredBlock(
            verdicts, list(aligned.notes), model.detect_shifts(aligned), model.find_drift(verdicts)
        )


def apply_fdr_control(blocks: Iterable[ScoredBlock], fdr: float) -> Iterator[ScoredBlock]:
    """Clear the anomalies that are not discoveries at the false discovery rate `fdr`.

    `blocks` must be scored at a reject rate of `fdr`, which flags a superset of the discoveries.
    """
    from inlier.calibration.discoveries import flag_discoveries

    all_blocks = list(blocks)
    p_values = np.concatenate([block.columns["p_value"] for block in all_blocks])
    flags = flag_discoveries(p_values, fdr) if len(p_values) else np.empty(0, bool)
    for block, flagged in zip(
        all_blocks, np.split(flags, np.cumsum(list(map(len, all_blocks)))[:-1]), strict=True
    ):
        for name, cleared in ("prediction", "normal"), ("reasons", ""), ("nearest", ""):
            if name in block.columns:
                block.columns[name][~flagged] = cleared
        yield block


def _prefetch_blocks(blocks: Iterator[Table]) -> Iterator[Table]:
    """Read the next block in a thread while the current one is scored and written."""
    with ThreadPoolExecutor(1) as reader:
        block = next(blocks, None)
        while block is not None:
            try:
                next_block = reader.submit(next, blocks, None)
            except RuntimeError:  # no thread can start once the main one has ended
                yield from chain([block], blocks)
                return
            yield block
            block = next_block.result()


def _chain_partitions(
    parts: Iterable[Iterable[ScoredBlock]], part_count: int, progress: ProgressCallback | None
) -> Iterator[ScoredBlock]:
    """Chain the partitions' blocks, with continuous row numbers and one warning per shift or drift."""
    row_count = 0
    names = None
    reported_columns = set[str]()
    is_drift_reported = False
    for completed_count, blocks in enumerate(parts, start=1):
        offset = row_count
        for block in blocks:
            names = names or list(block.columns)
            if list(block.columns) != names:
                raise TableError("Some files of the directory have the id column and some do not.")
            for column in block.shifts.keys() - reported_columns:
                reported_columns.add(column)
                warnings.warn(block.shifts[column], stacklevel=2)
            if block.drift and not is_drift_reported:
                is_drift_reported = True
                warnings.warn(block.drift.to_warning(row_count), stacklevel=2)
            row_count += len(block)
            yield block.offset_row_numbers(offset)
        if progress:
            progress(completed_count, part_count)


def warm_up_model(model: TableModel, explain: bool = True) -> None:
    """Score synthetic rows, so that the first request does not wait for compilation or imports."""
    if model.task == "series":
        model.estimator.find_stretches(model.estimator.training_series_[: 4 * model.estimator.min_steps_])
        return
    cells = {"pair": "0/0", "days": "2000-01-01"}
    task_model: Any = model  # the subclasses are imported lazily
    if model.task == "subjects":
        cells["subject"] = task_model.get_any_subject() or ""
    elif model.task == "monitor":
        cells["subject"] = next(iter(task_model.monitors))
    if model.task == "monitor" and model.estimator.clock_ is not None and model.estimator.clock_.has_dates:
        cells["time"] = "2000-01-01"
    row: dict[str, Any] = {name: cells.get(role, "0") for name, role in model.columns.roles.items()}
    incomplete = row | {model.columns.input_names[0]: None}
    with warnings.catch_warnings(action="ignore"):
        for size in _WARM_UP_BATCH_SIZES:
            model.create_scorer(explain=explain and size == 1)(as_table([row] * size))
        with suppress(ValueError):  # not every method supports missing values
            model.create_scorer()(as_table([incomplete]))


@contextmanager
def connect_dask_cluster(address: str) -> Iterator[Any]:
    """Connect to a scheduler, and send joblib's jobs there. Yields the Dask client."""
    from joblib import parallel_config

    try:
        from distributed import Client
    except ImportError:
        raise TableError("--dask needs Dask: pip install 'dask[dataframe,distributed]'.") from None
    try:
        client = Client(address, timeout=10)
    except (OSError, ValueError) as error:
        raise TableError(
            f"No Dask scheduler answers at {address} ({error}). Give it as tcp://HOST:PORT."
        ) from None
    with client, parallel_config(backend="dask", n_jobs=-1):
        yield client


def predict_file_on_cluster(
    client: Any,
    model: TableModel,
    path: str | os.PathLike[str],
    options: FileOptions | None = None,
    *,
    explain: bool = False,
    id: str | None = None,
    progress: ProgressCallback | None = None,
) -> Iterator[ScoredBlock]:
    """Run `predict_file` on Dask workers, one file per task. The workers must see the same paths."""
    if os.fspath(path) == "-":
        raise TableError("The workers of a cluster cannot read standard input. Give a directory of files.")
    _check_not_monitor(model)
    directory = Path(path).absolute() if Path(path).is_dir() else None
    parts = list_partition_files(directory) if directory else [Path(path).absolute()]
    # The scheduler reruns a task if its worker is lost, whereas scattered data would be unrecoverable.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        model_future = client.submit(pickle.loads, pickle.dumps(model), pure=False)
    max_pending = _PREFETCHED_PARTS_PER_THREAD * max(1, sum(client.nthreads().values()))

    def iter_results() -> Iterator[list[ScoredBlock]]:
        pending: deque[Any] = deque()
        for part in parts:
            pending.append(
                client.submit(
                    _score_partition_file, model_future, part, directory, options, explain, id, pure=False
                )
            )
            if len(pending) > max_pending:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    return _chain_partitions(iter_results(), len(parts), progress)


def _check_not_monitor(model: TableModel) -> None:
    if model.task in ("monitor", "series"):
        raise TableError(
            "A model of a log scores rows in order, so its partitions cannot be distributed to Dask workers."
        )


def _score_partition_file(
    model: TableModel,
    part: Path,
    directory: Path | None,
    options: FileOptions | None,
    explain: bool,
    id: str | None,
) -> list[ScoredBlock]:
    return list(
        _score_blocks(
            model, model.create_scorer(explain=explain, id=id), part, options, id, directory=directory
        )
    )


def predict_partitions(model: TableModel, frame: Any, *, explain: bool = False) -> Any:
    """Compute the verdicts of a Dask data frame.

    Parameters
    ----------
    model : TableModel
        The model.
    frame : dask.dataframe.DataFrame
        The rows.
    explain : bool, default=False
        Whether flagged rows get their reasons.

    Returns
    -------
    dask.dataframe.DataFrame
        The lazy verdicts, with the same index and partitions.

    Examples
    --------
    >>> import numpy as np
    >>> heat, load = np.random.default_rng(0).normal(50, 2, (2, 200))
    >>> import dask.dataframe as dd
    >>> from inlier.tables import fit_table, predict_partitions
    >>> frame = dd.from_dict({"heat": [50, 90]}, npartitions=2)
    >>> predict_partitions(fit_table({"heat": heat}), frame)["prediction"].compute().tolist()
    ['normal', 'anomaly']
    """
    from dask.delayed import delayed

    _check_not_monitor(model)
    meta = _predict_partition(frame._meta, model, explain)
    delayed_model = delayed([model], traverse=False)[0]  # sent to each worker once, not with each partition
    return frame.map_partitions(_predict_partition, delayed_model, explain, meta=meta)


def _predict_partition(partition: Any, model: TableModel, explain: bool) -> Any:
    """Return the verdicts of one pandas partition as a data frame with the same index."""
    import pandas as pd

    with suspend_frame_output():
        (name, ids), *result_columns = model.verdicts(partition, explain=explain).items()
    columns = (
        [(name, ids), *result_columns] if ids.dtype == object else result_columns
    )  # the index replaces row numbers
    frame = pd.DataFrame(dict(columns), index=partition.index)
    return frame.astype({name: "string" for name, cells in columns if cells.dtype == object})
