"""Ranking of the rows of a table that has text columns."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from sklearn.base import clone

from inlier._data.indexing import take_table_rows
from inlier._features.text_columns import describe_text_columns, index_distinct_texts
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.detectors.scanning import Scan
from inlier.detectors.text import TextDetector
from inlier.tables.columns import FeatureValues

_EXPLANATION_FOLD_COUNT = 5


@dataclass(frozen=True)
class TextScan(Scan):
    """A scan by held-out scores. A model finds its own training texts normal, so refits explain the rows."""

    detector: TextDetector
    _features: Any  # the feature columns

    @classmethod
    def from_values(cls, values: FeatureValues, detector: TextDetector) -> Self:
        scores = detector.fit(values).training_scores_
        return cls(
            scores, detector.p_values_of_scores(scores), scores.argsort(kind="stable"), detector, values
        )

    def explain(self, rows: Any = None) -> FloatArray:
        indices = self._resolve_row_indices(rows)
        contributions = np.empty((len(indices), len(self._features)))
        for is_tested, detector, X in self._iter_folds(indices):
            contributions[is_tested] = detector.explain(X)
        return contributions

    def describe_texts(self, indices: IndexArray) -> dict[str, list[str]]:
        """Return the result of `describe_text_columns` for the rows at `indices`."""
        descriptions = {name: np.empty(len(indices), object) for name in self.detector.layout_.text_names}
        for is_tested, detector, X in self._iter_folds(indices):
            for name, phrases in describe_text_columns(detector, X).items():
                descriptions[name][is_tested] = phrases
        return {name: phrases.tolist() for name, phrases in descriptions.items()}

    @cached_property
    def _folds(self) -> list[tuple[Array, TextDetector]]:
        """Return the test mask (n_samples,) and the fitted detector of each fold. Duplicates share a fold."""
        texts = self._features[self.detector.layout_.text_names[0]]
        fold_indices = index_distinct_texts(texts.tolist())[1] % _EXPLANATION_FOLD_COUNT
        template = clone(self.detector).set_params(cv=2)  # an explanation needs no precise threshold
        folds = []
        for fold_index in np.unique(fold_indices):
            training = take_table_rows(self._features, np.flatnonzero(fold_indices != fold_index))
            try:
                detector = clone(template).fit(training)
            except ValueError:  # too few rows remain, so this fold is explained in-sample
                detector = self.detector
            folds.append((fold_indices == fold_index, detector))
        return folds

    def _iter_folds(self, indices: IndexArray) -> Iterator[tuple[Array, TextDetector, FeatureValues]]:
        """Yield, for each fold that tests any of `indices`, their mask, its detector and their rows."""
        for test_mask, detector in self._folds:
            if (is_tested := test_mask[indices]).any():
                yield is_tested, detector, take_table_rows(self._features, indices[is_tested])
