from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info

from inlier._utils.linalg import compute_inverse_cholesky, compute_pivoted_cholesky


def make_covariance(size, rank):
    rows = np.random.default_rng(size).normal(size=(rank, size))
    return rows.T @ rows


@pytest.mark.parametrize("size", [5, 120])
def test_factors_reconstruct_their_matrices(size):
    full_rank = make_covariance(size, 3 * size)
    low_rank = make_covariance(size, 3)
    root = compute_inverse_cholesky(full_rank)
    assert_allclose(root.T @ root, np.linalg.inv(full_rank), atol=1e-12)
    order, factor = compute_pivoted_cholesky(low_rank, 1e-9)
    assert factor.shape == (3, size)
    assert_allclose(factor.T @ factor, low_rank[np.ix_(order, order)], atol=1e-9)


def test_concurrent_and_failed_factorizations_restore_blas_threads():
    before = threadpool_info()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(compute_inverse_cholesky, [make_covariance(120, 300)] * 64))
    with pytest.raises(ValueError, match="singular"):
        compute_inverse_cholesky(-np.eye(120))
    assert threadpool_info() == before
