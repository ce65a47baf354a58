"""AutoClassifier's preprocessing: target encoding, robust scaling and factor-model imputation."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from sklearn.utils.extmath import randomized_svd

from inlier._core.compute import compute_column_ranges
from inlier._data.scaling import Scaler, compute_weighted_quantiles, fit_scaler
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.classifiers.ensemble.training import EnsembleTrainingSet
from inlier.classifiers.shapley import ShapleyPaths

# Above this cardinality, one-hot features are too many, and in-sample target encoding leaks the row's label.
MAX_ONE_HOT_CATEGORIES = 16
MISSING_INDICATOR_VALUE = 0.5

_MAX_ENCODED_CLASSES = 12
_CORRELATION_BOUNDS = (1e-3, 0.5)  # bounds the prior strength to between 1 and 1,000 rows
_DEVIATION_CAP_FACTOR = 10
_MAX_FACTORS = 32
_MIN_NOISE_VARIANCE = 0.02
_ROW_BATCH_SIZE = 2000


@dataclass(frozen=True)
class TargetEncoder:
    """A lookup table per encoded column, with a row per category, then one for unseen and one for missing.

    A table row contains the log ratio of each class's smoothed frequency to its prior (of class 1 only, for
    binary labels), followed by log(1 + category count).
    """

    columns: IndexArray
    tables: tuple[FloatArray, ...]

    @classmethod
    def fit(
        cls,
        rows: FloatArray,
        codes: IndexArray,
        weights: FloatArray,
        columns: IndexArray,
        category_counts: IndexArray,
        fold_ids: IndexArray,
    ) -> tuple[Self, FloatArray]:
        """Return the encoder and the encoded `rows`, which are out-of-fold for high-cardinality columns.

        rows : (n_samples, n_features); codes, weights, fold_ids : (n_samples,)
        category_counts : (n_features,)
        """
        class_totals = np.bincount(codes, weights)
        classes = (
            np.sort(np.argsort(-class_totals, kind="stable")[:_MAX_ENCODED_CLASSES])
            if len(class_totals) > 2
            else [1]
        )
        class_weights = (codes[:, None] == classes) * weights[:, None]
        amounts = np.column_stack([class_weights, weights])
        prior = class_weights.sum(axis=0) / weights.sum()
        prior = np.clip(prior, 1e-9, 1 - 1e-9)
        n_folds = fold_ids.max() + 1
        tables = []
        values = np.empty((len(rows), len(columns), amounts.shape[1]))
        for index, column in enumerate(columns):
            table_size = category_counts[column] + 2
            table_rows = _find_table_rows(rows[:, column], table_size)
            fold_totals = np.column_stack(
                [
                    np.bincount(fold_ids * table_size + table_rows, amount, n_folds * table_size)
                    for amount in amounts.T
                ]
            ).reshape(n_folds, table_size, -1)
            totals = fold_totals.sum(axis=0)
            strength = _estimate_prior_strength(totals, prior)
            tables.append(_compute_smoothed_encoding(totals, prior, strength))
            if category_counts[column] > MAX_ONE_HOT_CATEGORIES:
                values[:, index] = _compute_smoothed_encoding(
                    (totals - fold_totals)[fold_ids, table_rows], prior, strength
                )
            else:
                values[:, index] = tables[-1][table_rows]
        return cls(columns, tuple(tables)), values

    def transform(self, rows: FloatArray) -> FloatArray:
        """Return encodings of shape (n_samples, n_encoded_columns, n_values)."""
        values = np.empty((len(rows), len(self.columns), self.tables[0].shape[1] if self.tables else 1))
        for index, (column, table) in enumerate(zip(self.columns, self.tables, strict=True)):
            values[:, index] = table[_find_table_rows(rows[:, column], len(table))]
        return values


def _find_table_rows(column: FloatArray, table_size: int) -> IndexArray:
    """Map category codes to rows of a table with `table_size` rows; NaN maps to the last."""
    return np.fmax(np.fmin(column, table_size - 1), 0).astype(np.intp)


def _estimate_prior_strength(totals: FloatArray, prior: FloatArray) -> FloatArray:
    """Estimate the prior's equivalent sample size by beta-binomial moments; it is large for pure noise.

    totals : (n_categories, n_classes + 1), the weight of each class and then of the category.
    """
    class_counts, counts = np.hsplit(totals[totals[:, -1] > 0], [-1])
    degrees_of_freedom = len(counts) - 1
    chi_square = ((class_counts - counts * prior) ** 2 / counts).sum(axis=0) / (prior * (1 - prior))
    max_excess = max(counts.sum() - (counts**2).sum() / counts.sum() - degrees_of_freedom, 1)
    return np.asarray(1 / np.clip((chi_square - degrees_of_freedom) / max_excess, *_CORRELATION_BOUNDS) - 1)


def _compute_smoothed_encoding(totals: FloatArray, prior: FloatArray, strength: FloatArray) -> FloatArray:
    """Return `TargetEncoder` table rows from `totals` of shape (n_categories, n_classes + 1)."""
    class_counts, counts = np.hsplit(np.maximum(totals, 0), [-1])
    return np.hstack([np.log((class_counts / prior + strength) / (counts + strength)), np.log1p(counts)])


@dataclass(frozen=True)
class FactorImputer:
    """Impute the conditional mean given the row's observed features, under a Gaussian factor model."""

    loadings: FloatArray  # (n_features, n_factors)
    noise_variance: float

    @classmethod
    def fit(cls, features: FloatArray) -> Self:
        is_observed = ~np.isnan(features[:_ROW_BATCH_SIZE])
        rows = np.where(is_observed, features[:_ROW_BATCH_SIZE], 0) / np.sqrt(
            np.maximum(is_observed.sum(axis=0), 1)
        )
        if min(rows.shape) <= 2 * _MAX_FACTORS:
            _, singular_values, components = np.linalg.svd(rows, full_matrices=False)
        else:
            _, singular_values, components = randomized_svd(rows, _MAX_FACTORS, n_iter=2, random_state=0)
        loadings = np.ascontiguousarray((components.T * singular_values)[:, :_MAX_FACTORS])
        unexplained = ((rows**2).sum() - (loadings**2).sum()) / len(loadings)
        # With few rows per factor the loadings overfit, so the noise variance is inflated.
        return cls(loadings, float(_MIN_NOISE_VARIANCE + unexplained + loadings.shape[1] / len(rows)))

    def impute_in_place(self, features: FloatArray) -> None:
        """Impute the missing values of the centered `features` in place."""
        incomplete = np.flatnonzero(np.isnan(features).any(axis=1))
        if not len(incomplete):
            return
        n_factors = self.loadings.shape[1]
        products = np.einsum("fi,fj->fij", self.loadings, self.loadings).reshape(-1, n_factors * n_factors)
        for batch in np.array_split(incomplete, len(incomplete) // _ROW_BATCH_SIZE + 1):
            is_observed = ~np.isnan(features[batch])
            rows = np.where(is_observed, features[batch], 0)
            grams = (is_observed @ products).reshape(-1, n_factors, n_factors) + self.noise_variance * np.eye(
                n_factors
            )
            factors = np.linalg.solve(grams, (rows @ self.loadings)[:, :, None])[:, :, 0]
            features[batch] = np.where(is_observed, rows, factors @ self.loadings.T)


@exclude_caches_from_pickle
@dataclass(frozen=True)
class FeaturePipeline:
    """The transform from encoded rows to the feature space in which distances are computed.

    Numeric columns and the target encodings of high-cardinality columns become standardized
    asinh((x - median) / mean absolute deviation). Low-cardinality columns are one-hot encoded. Constant
    features are dropped. A column with missing values in training gets a missing indicator, since
    missingness can be informative.
    """

    category_counts: IndexArray
    encoder: TargetEncoder
    selected_indices: IndexArray  # into the output of `_expand_columns`
    robust_scaler: Scaler
    standard_scaler: Scaler
    imputer: FactorImputer
    missing_indicator_columns: IndexArray

    @classmethod
    def fit(cls, training: EnsembleTrainingSet) -> tuple[Self, FloatArray]:
        """Return the pipeline and the training features, whose target encodings are out-of-fold."""
        rows = training.rows
        category_counts = training.category_counts
        encoded_columns = np.flatnonzero(category_counts > MAX_ONE_HOT_CATEGORIES)
        encoder, encoded = TargetEncoder.fit(
            rows,
            training.class_codes,
            training.weights,
            encoded_columns,
            category_counts,
            training.encoding_fold_ids,
        )
        expanded = _expand_columns(rows, category_counts, encoded)
        uniform_weights = np.full(len(rows), 1 / len(rows))
        low, high = compute_column_ranges(expanded)
        selected_indices = np.flatnonzero(high > low) if (high > low).any() else np.zeros(1, np.intp)
        expanded = expanded.take(selected_indices, axis=1)
        is_indicator = _is_one_hot(category_counts)[
            _find_source_columns(category_counts, encoder)[selected_indices]
        ]
        medians = np.nan_to_num(compute_weighted_quantiles(expanded, uniform_weights, np.array([0.5]))[0])
        robust_scaler = Scaler(
            medians,
            np.array(
                [_compute_robust_scale(deviations) for deviations in np.abs(expanded.T - medians[:, None])]
            ),
        )
        compressed = _apply_asinh(expanded, is_indicator, robust_scaler)
        standard_scaler = fit_scaler("standard", compressed, uniform_weights)
        standard_scaler = Scaler(standard_scaler.center, np.where(is_indicator, 1, standard_scaler.scale))
        scaled = standard_scaler.transform(compressed)
        is_missing = np.isnan(rows)
        missing_columns = np.flatnonzero(is_missing.any(axis=0) & ~is_missing.all(axis=0))
        pipeline = cls(
            category_counts,
            encoder,
            selected_indices,
            robust_scaler,
            standard_scaler,
            FactorImputer.fit(scaled),
            missing_columns,
        )
        return pipeline, pipeline._impute_and_add_indicators(scaled, rows[:, missing_columns])

    @cached_property
    def source_columns(self) -> IndexArray:
        """The input column of each feature."""
        return np.append(
            _find_source_columns(self.category_counts, self.encoder)[self.selected_indices],
            self.missing_indicator_columns,
        )

    @cached_property
    def n_numeric_features(self) -> int:
        """The number of leading features that come from numeric columns."""
        return int(np.count_nonzero(self.selected_indices < np.count_nonzero(self.category_counts < 0)))

    def is_consistent(self) -> bool:
        """Return whether the fields agree with each other, which may not hold in a corrupt file."""
        return bool(
            np.array_equal(
                self.encoder.columns, np.flatnonzero(self.category_counts > MAX_ONE_HOT_CATEGORIES)
            )
            and self.selected_indices.max() < len(_find_source_columns(self.category_counts, self.encoder))
        )

    def scale_features(self, rows: FloatArray) -> FloatArray:
        """Return the scaled features, without imputation or missing indicators."""
        expanded = _expand_columns(rows, self.category_counts, self.encoder.transform(rows)).take(
            self.selected_indices, axis=1
        )
        is_indicator = _is_one_hot(self.category_counts)[self.source_columns[: len(self.selected_indices)]]
        return self.standard_scaler.transform(_apply_asinh(expanded, is_indicator, self.robust_scaler))

    def transform(self, rows: FloatArray) -> FloatArray:
        """Return the scaled and imputed features, followed by the missing indicators."""
        return self._impute_and_add_indicators(
            self.scale_features(rows), rows[:, self.missing_indicator_columns]
        )

    def transform_paths(self, paths: ShapleyPaths) -> FloatArray:
        """Return `transform(paths.expand_steps())`, scaling only the endpoints of each path."""
        scaled = paths.map_columns(self.scale_features, self.source_columns[: len(self.selected_indices)])
        marked_values = paths.take_columns(self.missing_indicator_columns).expand_steps()
        return self._impute_and_add_indicators(scaled.expand_steps(), marked_values)

    def _impute_and_add_indicators(self, scaled: FloatArray, marked_values: FloatArray) -> FloatArray:
        """`marked_values` are the input values in `missing_indicator_columns`."""
        self.imputer.impute_in_place(scaled)
        return (
            np.hstack([scaled, MISSING_INDICATOR_VALUE * np.isnan(marked_values)])
            if len(self.missing_indicator_columns)
            else scaled
        )

    def select_numeric_features(self, features: FloatArray, rows: FloatArray) -> FloatArray:
        """Return the features of numeric columns, with NaN restored for the trees' missing-value branches.

        The trees have learned no such branch for a column that was complete in training, so it stays imputed.
        """
        columns = self.source_columns[: self.n_numeric_features]
        numeric_features = features[:, : len(columns)]
        if not len(self.missing_indicator_columns):
            return numeric_features
        return np.where(
            np.isnan(rows[:, columns]) & np.isin(columns, self.missing_indicator_columns),
            np.nan,
            numeric_features,
        )


def _is_one_hot(category_counts: IndexArray) -> Array:
    return (category_counts >= 0) & (category_counts <= MAX_ONE_HOT_CATEGORIES)


def _expand_columns(rows: FloatArray, category_counts: IndexArray, encoded: FloatArray) -> FloatArray:
    """Concatenate numeric columns, target encodings, and one-hot features (with one for unseen categories).

    rows : (n_samples, n_features); encoded : (n_samples, n_encoded_columns, n_values)
    """
    if category_counts.max() < 0:
        return rows
    is_missing = np.isnan(rows)
    log_ratios = np.where(
        is_missing[:, category_counts > MAX_ONE_HOT_CATEGORIES, None], np.nan, encoded[:, :, :-1]
    )
    indicators = (
        np.where(is_missing[:, [column]], np.nan, rows[:, [column]] == np.arange(category_counts[column] + 1))
        for column in np.flatnonzero(_is_one_hot(category_counts))
    )
    return np.hstack([rows[:, category_counts < 0], log_ratios.reshape(len(rows), -1), *indicators])


def _find_source_columns(category_counts: IndexArray, encoder: TargetEncoder) -> IndexArray:
    """Return the input column of each output column of `_expand_columns`."""
    one_hot_columns = np.flatnonzero(_is_one_hot(category_counts))
    encoding_sizes = np.array([t.shape[1] - 1 for t in encoder.tables], np.intp)
    return np.concatenate(
        [
            np.flatnonzero(category_counts < 0),
            encoder.columns.repeat(encoding_sizes),
            one_hot_columns.repeat(category_counts[one_hot_columns] + 1),
        ]
    )


def _compute_robust_scale(deviations: FloatArray) -> float:
    """Return the winsorized mean of `deviations` (n_samples,), so that no outlier dominates the scale."""
    positive = deviations[deviations > 0]
    if not len(positive):
        return 1.0
    quantile_index = (len(positive) - 1) * 9 // 10
    cap = _DEVIATION_CAP_FACTOR * np.partition(positive, quantile_index)[quantile_index]
    return float(np.minimum(positive, cap).sum() / np.count_nonzero(deviations >= 0)) or 1.0


def _apply_asinh(rows: FloatArray, is_indicator: Array, scaler: Scaler) -> FloatArray:
    """Return asinh of the scaled `rows`, leaving the columns in the mask `is_indicator` unchanged."""
    compressed = scaler.transform(rows)
    np.arcsinh(compressed, out=compressed)
    compressed[:, is_indicator] = rows[:, is_indicator]
    return compressed
