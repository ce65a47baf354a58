"""Adapts other libraries' detectors to our scores: higher is more normal, and independent of the batch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.pipeline import Pipeline

from inlier._data.encoding import ColumnEncoding
from inlier._data.frames import flatten_frame, is_frame
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.typing import Array, FloatArray

_UNSEEN_CATEGORY = "(unseen)"


def get_final_step(estimator: Any) -> Any:
    """Return the last step of a possibly nested `Pipeline`, or `estimator` itself."""
    return get_final_step(estimator.steps[-1][1]) if isinstance(estimator, Pipeline) else estimator


def transform_to_final_step(estimator: Any, X: Any) -> Any:
    """Return X as the last step of `estimator` receives it."""
    if not isinstance(estimator, Pipeline):
        return X
    return transform_to_final_step(estimator[-1], estimator[:-1].transform(X) if len(estimator) > 1 else X)


def is_pyod_detector(estimator: Any) -> bool:
    return any(base.__module__ == "pyod.models.base" for base in type(estimator).__mro__)


def compute_normality_scores(detector: Any, X: Any) -> FloatArray:
    """Score X with a fitted detector that is no `Pipeline`. PyOD's scores are negated."""
    if is_pyod_detector(detector):
        return -np.asarray(detector.decision_function(X), np.float64).ravel()
    method = detector.score_samples if hasattr(detector, "score_samples") else detector.decision_function
    return np.asarray(method(X), np.float64)


def get_own_threshold(detector: Any) -> float | None:
    """Return the threshold of the detector's `predict` on `compute_normality_scores`, if it has one."""
    if is_pyod_detector(detector):
        return -float(detector.threshold_)
    if not hasattr(detector, "score_samples"):
        return 0.0
    return float(np.ravel(detector.offset_)[0]) if hasattr(detector, "offset_") else None


@dataclass(frozen=True)
class FrameLayout:
    """The data frame type of the training rows, which a `Pipeline` may need in order to select columns."""

    backend: str
    dtypes: dict[str, Any]  # of Narwhals

    @classmethod
    def from_table(cls, X: Any) -> FrameLayout | None:
        """Return None unless X is a data frame whose column names are strings."""
        if not is_frame(X):
            return None
        frame = nw.from_native(flatten_frame(X), eager_only=True)
        has_names = all(isinstance(name, str) for name in frame.columns)
        return cls(frame.implementation.value, dict(frame.schema)) if has_names else None

    def build_frame(self, columns: dict[str, Array]) -> Any:
        """Build a frame from decoded columns. Boolean and categorical columns get their dtypes back."""
        backend: Any = self.backend
        series = {}
        for name, cells in columns.items():
            dtype = self.dtypes[name]
            if dtype == nw.Boolean:
                values = [None if cell is None else cell == "True" for cell in cells]
                series[name] = nw.new_series(name, values, backend=backend)
            elif cells.dtype == object:
                strings = nw.new_series(name, cells.tolist(), backend=backend)
                series[name] = strings.cast(nw.Categorical) if dtype in (nw.Categorical, nw.Enum) else strings
            else:
                series[name] = nw.new_series(name, cells, backend=backend)
        return nw.from_dict(series, backend=backend).to_native()


def decode_column(column: ColumnEncoding, codes: FloatArray) -> Array:
    """Decode `codes`, of shape (n_samples,), keeping an unseen category distinct from a missing value."""
    if column.categories is None:
        return codes
    return np.where(codes == len(column.categories), _UNSEEN_CATEGORY, column.decode_values(codes))


# Each combines a value's negative log tail probabilities: (left, right, the one on the skewed side).
_TAIL_AGGREGATORS: dict[str, Callable[[FloatArray, FloatArray, FloatArray], FloatArray]] = {
    "pyod.models.ecod.ECOD": lambda left, right, skewed: np.maximum(skewed, np.maximum(left, right)),
    "pyod.models.copod.COPOD": lambda left, right, skewed: np.maximum(skewed, (left + right) / 2),
}


@exclude_caches_from_pickle
@dataclass(frozen=True)
class TailScorer:
    """The score that ECOD or COPOD gives to a batch of one row, by binary search instead of a sort.

    These detectors append each batch to their training rows, so anomalies in one batch mask each other.
    """

    class_name: str
    training_rows: FloatArray

    @classmethod
    def from_detector(cls, detector: Any) -> TailScorer | None:
        """Return None for any other class of detector."""
        class_name = f"{type(detector).__module__}.{type(detector).__name__}"
        return cls(class_name, detector.X_train) if class_name in _TAIL_AGGREGATORS else None

    @cached_property
    def _sorted_columns(self) -> FloatArray:
        return np.sort(np.array(self.training_rows.T, np.float64, order="C"))

    @cached_property
    def _moments(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Each column's mean, and its sums of squared and of cubed deviations."""
        means = self._sorted_columns.mean(axis=1)
        deviations = self._sorted_columns - means[:, None]
        squares = np.square(deviations)
        return means, squares.sum(axis=1), (squares * deviations).sum(axis=1)

    def score(self, X: FloatArray) -> FloatArray:
        row_count = len(self.training_rows)
        total = row_count + 1
        counts_below, counts_up_to = (
            np.transpose(
                [
                    column.searchsorted(values, side)
                    for column, values in zip(self._sorted_columns, X.T, strict=True)
                ]
            )
            for side in ("left", "right")
        )
        left = -np.log((counts_up_to + 1) / total)
        right = -np.log((total - counts_below) / total)
        means, squares, cubes = self._moments
        steps = (X - means) / total  # the one-pass update of the third central moment
        third_moments = cubes + steps**3 * total * row_count * (row_count - 1) - 3 * steps * squares
        skewed = left * (third_moments <= 0) + right * (third_moments >= 0)
        return -_TAIL_AGGREGATORS[self.class_name](left, right, skewed).sum(axis=1)
