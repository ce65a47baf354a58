"""An immutable view of a fitted monitor, which parses rows for its streams and outlasts a refit."""

import math
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from inlier._data.encoding import ColumnEncoding, check_and_encode_rows
from inlier._data.validation import CompletenessRule, check_values
from inlier._features.one_hot import OneHotExtractor
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.calibration.distribution import ScoreDistribution, Threshold
from inlier.monitoring.alarms import compute_alarm_threshold, find_top_contributors
from inlier.monitoring.baseline import Baseline
from inlier.monitoring.clock import SamplingClock, check_times, split_time_column


class TimestampedRows(NamedTuple):
    codes: FloatArray  # (n_rows, n_columns)
    seconds: FloatArray  # NaN if the rows have no times
    utc_offsets: FloatArray

    def take(self, indices: slice | IndexArray) -> TimestampedRows:
        return TimestampedRows(self.codes[indices], self.seconds[indices], self.utc_offsets[indices])


def _parse_number(value: Any) -> float:
    return math.nan if value is None else float(value)


def _compute_checksum(content: bytes) -> Array:
    return np.array(zlib.crc32(content))


@exclude_caches_from_pickle
@dataclass(frozen=True)
class MonitorSnapshot:
    estimator: Any  # a copy of the monitor, for scikit-learn's validation of columns
    extractor: OneHotExtractor
    time_column: str | None
    clock: SamplingClock | None
    completeness: CompletenessRule
    baseline: Baseline
    distribution: ScoreDistribution
    threshold: Threshold

    @cached_property
    def column_names(self) -> list[Any]:
        """The names of the columns, or their indices if they have none."""
        return list(getattr(self.estimator, "feature_names_in_", range(self.estimator.n_features_in_)))

    @cached_property
    def alarm_threshold(self) -> float:
        return compute_alarm_threshold(self.distribution, self.threshold.reject_rate)

    @property
    def is_seasonal(self) -> bool:
        return len(self.baseline.seasonal_profile) > 1

    def compute_checksums(self) -> dict[str, Array]:
        """Identify the baseline, whatever its threshold; the columns and kind of time; and the categories."""
        inputs = list(map(str, self.column_names)), self.clock and self.clock.time_type
        categories = [column.categories for column in self._columns]
        return {
            "model": _compute_checksum(self.baseline.identifying_values.tobytes()),
            "columns": _compute_checksum(repr(inputs).encode()),
            "categories": _compute_checksum(repr(categories).encode()),
        }

    def read_rows(self, X: Any, times: Any) -> TimestampedRows:
        X, column_times, _ = split_time_column(X, self.time_column)
        codes = check_and_encode_rows(self.estimator, X, reset=False)
        return self._attach_times(codes, column_times if times is None and self.clock else times)

    def read_sorted_rows(self, X: Any, times: Any) -> tuple[TimestampedRows, IndexArray]:
        """Return the rows in time order, and their indices in X."""
        rows = self.read_rows(X, times)
        if not (np.diff(rows.seconds) < 0).any():
            return rows, np.arange(len(rows.codes))
        order = rows.seconds.argsort(kind="stable")
        return rows.take(order), order

    def read_row(self, row: Any, time: Any) -> TimestampedRows:
        is_float_vector = type(row) is np.ndarray and row.dtype == np.float64 and row.ndim == 1
        if is_float_vector and self.extractor.encoding is None and len(row) == len(self.column_names):
            check_values(self.estimator, row[None], allow_missing=True)
            return self._attach_times(row[None], None if time is None else [time])
        if hasattr(row, "to_dict"):  # a pandas Series, whose name may be its time
            time = row.name if time is None and self.clock and hasattr(row.name, "isoformat") else time
            row = row.to_dict()
        if isinstance(row, Mapping):
            cells = {str(name): value for name, value in row.items()}
            time = cells.pop(self.time_column or "", None) if time is None else time
        elif hasattr(row, "__len__") and len(row) == len(self.column_names):
            cells = dict(zip(self._parsers, row, strict=True))
        else:
            raise ValueError(f"row must be a mapping, or a sequence of {len(self.column_names)} values.")
        times = None if time is None else [time]
        with suppress(KeyError, TypeError, ValueError):  # `read_rows` raises the descriptive error
            codes = np.array([[parse(cells[name]) for name, parse in self._parsers.items()]])
            check_values(self.estimator, codes, allow_missing=True)
            return self._attach_times(codes, times)
        return self.read_rows({name: [value] for name, value in cells.items()}, times)

    def _attach_times(self, codes: FloatArray, times: Any) -> TimestampedRows:
        if times is None:
            if self.is_seasonal:
                raise ValueError("This monitor has a daily profile, so it needs the times; got times=None.")
            return TimestampedRows(codes, np.full(len(codes), np.nan), np.zeros(len(codes)))
        if self.clock is None:
            raise ValueError("This monitor was fitted without times. Pass times to fit too, or omit them.")
        timestamps = check_times(times, len(codes))
        return TimestampedRows(
            codes, self.clock.to_seconds(timestamps.values), self.clock.compute_utc_offsets(timestamps)
        )

    @cached_property
    def _columns(self) -> tuple[ColumnEncoding, ...]:
        encoding = self.extractor.encoding
        return (
            encoding.columns if encoding else tuple(ColumnEncoding(str(name)) for name in self.column_names)
        )

    @cached_property
    def _parsers(self) -> dict[str, Callable[[Any], float]]:
        return {
            column.name: _parse_number if column.categories is None else column.encode_value
            for column in self._columns
        }

    @cached_property
    def _category_counts(self) -> FloatArray:
        return np.array([math.inf if c.categories is None else len(c.categories) for c in self._columns])

    def find_unseen_categories(self, codes: FloatArray) -> Array | None:
        """Return the mask of the unseen categories in `codes`, or None if none needs the baseline's rule."""
        if self.extractor.encoding is None or self.baseline.unseen_category_score is None:
            return None
        is_unseen = codes >= self._category_counts
        return is_unseen if is_unseen.any() else None

    def get_top_columns(self, contributions: FloatArray) -> tuple[str | int, ...]:
        return tuple(self.column_names[index] for index in find_top_contributors(contributions))

    def compute_p_values(self, scores: FloatArray) -> FloatArray:
        return self.threshold.clamp_p_values(self.distribution.compute_p_values(scores), scores)
