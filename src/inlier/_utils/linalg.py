"""LAPACK factorizations from SciPy, run with a single BLAS thread.

NumPy and SciPy each bundle a BLAS whose idle threads busy-wait. Alternating between them oversubscribes the
cores and slows a fit up to tenfold, so SciPy's thread pool is never activated.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from scipy.linalg import lapack
from threadpoolctl import ThreadpoolController

from inlier._utils.typing import FloatArray, IndexArray

# BLAS is single-threaded for smaller matrices.
_MIN_THREADED_SIZE = 48

_get_controller = functools.cache(ThreadpoolController)
_limit_lock = threading.Lock()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. The limit is process-wide, so only the first caller sets and restores it."""
    if not _limit_lock.acquire(blocking=False):
        yield
        return
    try:
        with _get_controller().limit(limits=1, user_api="blas"):
            yield
    finally:
        _limit_lock.release()


def compute_dot_product(left: FloatArray, right: FloatArray) -> float:
    """Return the dot product of two vectors without BLAS, whose threads would contend with ours."""
    return float(np.einsum("i,i", left, right))


def _call_lapack(routine: Callable[..., Any], matrix: FloatArray, **options: Any) -> Any:
    if len(matrix) < _MIN_THREADED_SIZE:
        return routine(matrix, **options)
    with limit_blas_threads():
        return routine(matrix, **options)


def invert_triangular(factor: FloatArray, *, lower: bool) -> FloatArray:
    return (
        np.asarray(_call_lapack(lapack.dtrtri, factor, lower=lower)[0]) if len(factor) else np.empty((0, 0))
    )


def compute_inverse_cholesky(matrix: FloatArray) -> FloatArray:
    """Return the inverse of the lower Cholesky factor of `matrix`."""
    factor, info = _call_lapack(lapack.dpotrf, matrix, lower=True)
    if info:
        raise ValueError("The covariance is singular to working precision: scale the rows, or raise ridge.")
    return invert_triangular(factor, lower=True)


def invert_positive_definite(matrix: FloatArray, ridge: FloatArray | float) -> FloatArray:
    """Return the inverse of the symmetric `matrix` plus `ridge` on its diagonal, in C order."""
    ridged = matrix.copy()
    ridged.flat[:: len(matrix) + 1] += ridge
    inverse_factor = compute_inverse_cholesky(ridged.T)
    return np.asarray(inverse_factor.T @ inverse_factor)


def compute_pivoted_cholesky(matrix: FloatArray, tolerance: float) -> tuple[IndexArray, FloatArray]:
    """Return `pivots` and upper triangular R of shape (rank, n), with R'R == matrix[pivots][:, pivots]."""
    factor, pivots, rank, _ = _call_lapack(lapack.dpstrf, matrix, tol=tolerance)
    return pivots.astype(np.intp) - 1, np.triu(factor[:rank])
