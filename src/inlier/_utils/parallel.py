"""Parallel execution: compiled loops on a thread pool, and independent fits through joblib.

The pool is custom because Numba's parallel loops abort after a fork or when called from two threads.
"""

import contextlib
import functools
import os
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from numbers import Integral
from queue import SimpleQueue
from threading import Thread
from typing import Any

import joblib

# Cost is measured in element operations; one core performs about 3e10 per second.
_MIN_PARALLEL_OPERATIONS = 6e6
_MAX_SLICE_OPERATIONS = 1e9

_thread_limit: ContextVar[int | None] = ContextVar("thread_limit", default=None)


@functools.cache
def _count_cores() -> int:
    return int(joblib.cpu_count())


class _ThreadPool:
    """A pool of daemon threads. `ThreadPoolExecutor` rejects tasks after the main thread has exited."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[tuple[Future[None], Callable[[], None]]] = SimpleQueue()
        for _ in range(max(_count_cores(), 4)):
            # If no thread can start, as at interpreter shutdown, the caller runs every slice.
            with contextlib.suppress(RuntimeError):
                Thread(target=self._run_worker, name="inlier", daemon=True).start()

    def _run_worker(self) -> None:
        while True:
            self._run_task(*self._tasks.get())  # a separate frame, so an idle thread references no arrays

    @staticmethod
    def _run_task(future: Future[None], task: Callable[[], None]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                task()
                future.set_result(None)
            except BaseException as error:
                future.set_exception(error)

    def submit(self, task: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        self._tasks.put((future, task))
        return future


_get_pool = functools.cache(_ThreadPool)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)


def get_thread_count() -> int:
    """Return the current thread limit. joblib and Dask set OMP_NUM_THREADS in their workers."""
    limit = _thread_limit.get()
    if limit is not None and limit > 0:
        return limit
    setting = os.environ.get("OMP_NUM_THREADS", "")
    available_cores = min(int(setting), _count_cores()) if setting.isdecimal() else _count_cores()
    return max(1, available_cores + 1 + (limit or -1))


class limit_threads:
    """Use `n_jobs` threads within this block: -1 is all cores, and None keeps the current limit."""

    def __init__(self, n_jobs: int | None) -> None:
        if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
            raise ValueError(f"n_jobs must be None or a nonzero integer, not {n_jobs!r}.")
        self._n_jobs = n_jobs

    def __enter__(self) -> None:
        self._token = _thread_limit.set(self._n_jobs or _thread_limit.get())

    def __exit__(self, *_: object) -> None:
        _thread_limit.reset(self._token)


def run_parallel_slices(
    loop: Callable[..., object], item_count: int, cost: float, *args: object, alignment: int = 4
) -> None:
    """Call `loop(start, stop, *args)` on slices of `range(item_count)`. Each item takes `cost` operations.

    Slices start at multiples of `alignment`.
    """
    total_cost = item_count * cost
    if total_cost < _MIN_PARALLEL_OPERATIONS:
        loop(0, item_count, *args)
        return
    thread_count = get_thread_count()
    slice_count = max(
        total_cost / _MAX_SLICE_OPERATIONS,
        min(4 * thread_count, 2 * total_cost / _MIN_PARALLEL_OPERATIONS) if thread_count > 1 else 1,
    )
    slice_count = -(-int(slice_count) // thread_count) * thread_count
    slice_size = -(-item_count // (slice_count * alignment)) * alignment
    starts = deque(range(0, item_count, slice_size))

    def run_pending_slices() -> None:
        while True:
            try:
                start = starts.popleft()
            except IndexError:
                return
            loop(start, min(start + slice_size, item_count), *args)

    futures = [_get_pool().submit(run_pending_slices) for _ in range(min(thread_count, len(starts)) - 1)]
    try:
        run_pending_slices()
    finally:
        starts.clear()
        for future in futures:
            if not future.cancel():
                future.result()


type JobProgressCallback = Callable[[int, int], object] | None


def run_jobs[Result](
    function: Callable[..., Result],
    arguments: Iterable[tuple[Any, ...]],
    job_count: int,
    n_jobs: int | None,
    progress: JobProgressCallback,
) -> list[Result]:
    """Run `job_count` calls under `joblib.parallel_config`, in order. `arguments` is consumed lazily."""
    results: list[Result] = []
    # The multiprocessing backend cannot return results incrementally.
    supports_generator = joblib.parallel.get_active_backend()[0].supports_return_generator
    parallel = joblib.Parallel(n_jobs, return_as="generator" if supports_generator else "list")
    for result in parallel(joblib.delayed(function)(*job_arguments) for job_arguments in arguments):
        results.append(result)
        if progress is not None:
            progress(len(results), job_count)
    return results


def map_parallel[Result](
    function: Callable[[Any], Result], items: Sequence[Any], cost: float
) -> list[Result]:
    """Map `function` over `items` in threads, each single-threaded. `cost` is operations per item."""
    results: dict[int, Result] = {}

    def map_slice(start: int, stop: int) -> None:
        with limit_threads(1):
            results.update((index, function(items[index])) for index in range(start, stop))

    run_parallel_slices(map_slice, len(items), cost, alignment=1)
    return [results[index] for index in range(len(items))]
