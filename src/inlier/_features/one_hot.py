"""One-hot features of a table, for estimators that take only numbers."""

from dataclasses import dataclass, replace
from typing import Any, Self

from sklearn.base import BaseEstimator, clone
from sklearn.utils.validation import has_fit_parameter

from inlier import _schema as s
from inlier._data.encoding import TableEncoding, build_encoding_codec
from inlier._features.base import FeatureExtractor, FeatureRows
from inlier._utils.tags import MetaEstimator
from inlier._utils.typing import Array, FloatArray


@dataclass(frozen=True)
class OneHotExtractor(FeatureExtractor):
    """Passes numeric columns through, and gives one indicator per category plus one for unseen categories.

    With `encoding=None` the input is already a numeric matrix, and it passes through unchanged.
    """

    encoding: TableEncoding | None = None

    def fit(self, X: Any) -> Self:
        return replace(self, encoding=TableEncoding.from_table(X))

    def transform(self, X: Any) -> FeatureRows:
        return FeatureRows.from_matrix(X if self.encoding is None else self.encoding.transform(X))

    def transform_codes(self, codes: FloatArray) -> FloatArray:
        """Return the features of an already encoded table, of shape (n_samples, n_columns)."""
        return codes if self.encoding is None else self.encoding.to_one_hot(codes)

    def get_feature_names_out(self) -> list[str]:
        if self.encoding is None:
            raise ValueError("Feature names require a fitted encoding; got encoding=None.")
        return self.encoding.feature_names

    def aggregate_contributions(self, contributions: FloatArray) -> FloatArray:
        """Sum each column's indicators. Contributions that are already per column are returned unchanged."""
        if self.encoding is None or contributions.shape[1] == len(self.encoding.columns):
            return contributions
        return self.encoding.sum_by_column(contributions)

    @classmethod
    def build_codec(cls) -> s.FieldCodec:
        return s.record(cls, encoding=s.optional(build_encoding_codec("columns")))


class OneHotEstimator(MetaEstimator, BaseEstimator):  # type: ignore[misc]
    """A `OneHotExtractor` followed by an estimator, so that each split learns its own categories."""

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    def fit(self, X: Any, y: Any = None, groups: Any = None, anomalies: Any = None) -> Self:
        self.extractor_ = OneHotExtractor().fit(X)
        fit_parameters = {} if anomalies is None else {"anomalies": self._extract_features(anomalies)}
        if has_fit_parameter(self.estimator, "groups"):
            fit_parameters["groups"] = groups
        self.estimator_ = clone(self.estimator).fit(self._extract_features(X), y, **fit_parameters)
        return self

    @property
    def classes_(self) -> Any:
        return self.estimator_.classes_

    def predict(self, X: Any) -> Array:
        return self._call_estimator("predict", X)

    def predict_proba(self, X: Any) -> FloatArray:
        return self._call_estimator("predict_proba", X)

    def score_samples(self, X: Any) -> FloatArray:
        return self._call_estimator("score_samples", X)

    def explain(self, X: Any) -> FloatArray:
        return self.extractor_.aggregate_contributions(self._call_estimator("explain", X))

    def _extract_features(self, X: Any) -> FloatArray:
        return self.extractor_.transform(X).values

    def _call_estimator(self, method: str, X: Any) -> Array:
        result: Array = getattr(self.estimator_, method)(self._extract_features(X))
        return result

    def _get_inner_estimator(self) -> Any:
        return vars(self).get("estimator_", self.estimator)
