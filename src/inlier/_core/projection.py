"""Projection onto principal axes, as a lower bound on Euclidean distances.

With orthonormal axes U, a row x maps to (U'x, |x - UU'x|). The map preserves the norm, and by the triangle
inequality on the residuals it does not increase any distance. That holds for any U, so the quality of the
axes affects only the speed of a search.
"""

import math

import numpy as np

from inlier._core.candidate_buffer import FLOAT32_UNIT_ROUNDOFF
from inlier._utils.typing import Array, FloatArray

# The residual norm is stored as four equal values of half its size, so it does not dominate the step of the
# quantizer. Together with the components, they must fill a multiple of WIDTH_ALIGNMENT columns.
RESIDUAL_WIDTH = 4
WIDTH_ALIGNMENT = 32


def fit_principal_axes(sample: Array, n_components: int) -> FloatArray:
    """Return orthonormal (n_features, n_components) axes, of approximately decreasing variance.

    sample : (n_rows, n_features) centered float32 rows, at least `n_components` of them
    """
    axes = sample[:n_components].T
    for _ in range(2):  # orthogonal iteration, which is cheaper than an eigendecomposition
        axes = np.linalg.qr((sample.T @ (sample @ axes.astype(np.float32))).astype(np.float64)).Q
    return axes


def balance_axes(axes: FloatArray) -> Array:
    """Rotate `axes` within their span, so that all have similar variance. Return them in float32."""
    indices = np.arange(axes.shape[1])
    angles = 2 * np.pi / len(indices) * (np.outer(indices, indices) % len(indices))
    hartley_matrix = (np.cos(angles) + np.sin(angles)) / math.sqrt(len(indices))
    return np.asarray(axes @ hartley_matrix, np.float32)


@np.errstate(all="ignore")  # the quantizer ignores the results of oversized and zero rows
def project_rows(rows: Array, norms: Array, axes: Array) -> tuple[Array, Array]:
    """Return the projected rows (n_rows, n_components + 4), and a bound on the Euclidean error of each.

    rows : (n_rows, n_features); norms : (n_rows,); axes : (n_features, n_components); all float32
    """
    n_features, n_components = axes.shape
    projected = np.empty((len(rows), n_components + RESIDUAL_WIDTH), np.float32)
    components = np.matmul(rows, axes, out=projected[:, :n_components])
    residuals = np.sqrt(np.maximum(norms * norms - np.einsum("ij,ij->i", components, components), 0))
    projected[:, n_components:] = residuals[:, None] / math.sqrt(RESIDUAL_WIDTH)
    # Relative to the norm, a dot product with a rounded unit vector errs by at most `dot_error`, in any order
    # of summation. `square_error` bounds the relative error of the difference of the squared norms.
    dot_error = FLOAT32_UNIT_ROUNDOFF * (n_features + 32)
    component_error = math.sqrt(n_components) * dot_error
    square_error = component_error * (2 + component_error) + 3 * dot_error
    # |sqrt(a) - sqrt(b)| is at most both sqrt(|a - b|) and |a - b| / sqrt(a).
    residual_errors = np.minimum(math.sqrt(square_error), square_error * norms / residuals)
    return projected, (component_error + residual_errors) * norms
