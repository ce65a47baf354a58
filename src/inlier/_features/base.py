"""The interface between an input type and the estimators, which take rows of numbers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from inlier import _schema as s
from inlier._utils.typing import Array, FloatArray, IndexArray


@dataclass(frozen=True)
class FeatureRows:
    """The feature rows of a batch of samples. The rows of one sample are consecutive."""

    values: FloatArray  # (n_rows, n_features)
    row_counts: IndexArray  # (n_samples,)

    @classmethod
    def from_matrix(cls, values: FloatArray) -> Self:
        """Wrap a matrix that has one row per sample."""
        return cls(values, np.ones(len(values), np.intp))

    @classmethod
    def from_blocks(cls, blocks: Iterable[FloatArray]) -> Self:
        """Stack one block of shape (n_sample_rows, n_features) per sample."""
        blocks = list(blocks)
        return cls(np.concatenate(blocks, dtype=np.float64), np.array(list(map(len, blocks)), np.intp))

    def split_by_sample(self, row_values: Array) -> list[Array]:
        """Split an array of shape (n_rows, ...) into one view per sample."""
        return np.split(row_values, self.row_counts.cumsum()[:-1])


class FeatureExtractor(ABC):
    """Converts each sample of one input type to one or more rows of numbers, such as frames or patches.

    Subclasses are frozen dataclasses, so that fitted estimators can share them.
    """

    # False if the features do not depend on which samples `fit` saw. Calibration then extracts them once,
    # instead of refitting the extractor in every fold.
    is_data_dependent: ClassVar[bool] = True

    def fit(self, X: Any) -> Self:
        """Return an extractor fitted to the samples X. `self` is not modified."""
        return self

    @abstractmethod
    def transform(self, X: Any) -> FeatureRows:
        """Return the feature rows of the samples X. A sample's rows must not depend on its batch."""

    @abstractmethod
    def get_feature_names_out(self) -> list[str]:
        """Return the name of each column of `transform(X).values`."""

    def aggregate_contributions(self, contributions: FloatArray) -> FloatArray:
        """Map contributions of shape (n_samples, n_features) to the input's units, such as table columns."""
        return contributions

    @classmethod
    @abstractmethod
    def build_codec(cls) -> s.FieldCodec:
        """Return the schema of a fitted extractor."""
