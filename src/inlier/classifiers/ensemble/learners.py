"""AutoClassifier's base learners: their scores for new rows, and held-out scores for training rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import cho_factor, cho_solve, solve_triangular
from scipy.optimize import minimize
from scipy.special import expit

from inlier._algorithms.incremental_search import (
    QueryChanges,
    compute_incremental_kernel_sums,
    find_incremental_neighbors,
)
from inlier._algorithms.neighbor_index import DistanceMetric, NeighborIndex
from inlier._core.compute import (
    TERM_ABSOLUTE_DIFFERENCE,
    TERM_SQUARED_DIFFERENCE,
    TRANSFORM_EXP2_NEGATIVE,
    PairwiseFormula,
    compute_nca_loss,
    compute_pairwise,
)
from inlier._data.samples import prepare_samples
from inlier._utils.linalg import compute_pivoted_cholesky, invert_triangular
from inlier._utils.parallel import map_parallel
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.classifiers.ensemble.boosting import BoostedTrees, should_fit_boosting
from inlier.classifiers.ensemble.features import FeaturePipeline
from inlier.classifiers.ensemble.training import EnsembleTrainingSet
from inlier.classifiers.labels import compute_tempered_weights, select_balanced_sample
from inlier.classifiers.shapley import ShapleyPaths

NEIGHBOR_COUNTS = (2, 16)
_HARMONIC_SUMS = np.append(0, np.cumsum(1 / np.arange(1, NEIGHBOR_COUNTS[-1] + 1)))
_DISTANCE_OFFSET_FRACTION = 0.2

_MAX_LOGISTIC_CLASSES = 12
_INTERCEPT_SCALING = 10.0  # a large constant feature, so that the ridge barely penalizes the intercept
_MAX_NEWTON_STEPS = 25
_MAX_KERNEL_ROWS = 4000  # the cost grows with the rows, and beyond this the trees benefit more from them

_MAX_NCA_ANCHORS = 600
_MAX_NCA_REFERENCES = 1000
_NCA_PENALTY = 1.5
_NCA_PROBABILITY_OFFSET = 0.02  # bounds the influence of a mislabeled row
_MAX_NCA_STEPS = 15
_MIN_NCA_UNITS = 50

_OPERATIONS_PER_ROW = 1e5
_OPERATIONS_PER_CELL = 40


class _KernelParameters(NamedTuple):
    is_rbf: bool
    gamma: float
    ridge: float


_LAPLACIAN = _KernelParameters(is_rbf=False, gamma=0.7, ridge=0.05)
_NARROW_RBF = _KernelParameters(is_rbf=True, gamma=0.1, ridge=0.003)
_WIDE_RBF = _KernelParameters(is_rbf=True, gamma=0.02, ridge=0.02)


@dataclass(frozen=True)
class KernelLogisticRegression:
    """One-vs-rest, ridge-penalized logistic regression on Nystroem features.

    The kernel is exp(-squared Euclidean distance) if `is_rbf`, else exp(-Manhattan distance), on features
    multiplied by `feature_weights`. Unlike a neighbor vote it fits global trends, which a class of twenty
    rows needs.
    """

    is_rbf: bool
    feature_weights: FloatArray
    prototypes: FloatArray
    coef: FloatArray  # (n_classes, n_prototypes)
    intercepts: FloatArray

    @classmethod
    def fit(
        cls,
        features: FloatArray,
        codes: IndexArray,
        row_weights: FloatArray,
        weights: FloatArray,
        *,
        is_rbf: bool,
        ridge: float,
        initial_scores: FloatArray,
    ) -> tuple[Self, FloatArray]:
        """Return the model and its leave-one-out scores, of shape (n_samples, n_classes).

        `initial_scores`, of the same shape, is the warm start: another model's scores, or zeros.
        """
        candidates = select_balanced_sample(codes, min(max(150, len(codes) // 15), 300))
        similarities = _compute_kernel(features, features[candidates], weights, is_rbf)
        order, factor = compute_pivoted_cholesky(similarities[candidates], 1e-5)
        pivots = order[: len(factor)]
        whitening = invert_triangular(factor[:, : len(factor)], lower=False)
        design = np.column_stack(
            [similarities[:, pivots] @ whitening, np.full(len(codes), _INTERCEPT_SCALING)]
        )
        coefficients, held_out = _fit_one_vs_rest(design, codes, row_weights, ridge, initial_scores)
        coef = coefficients[:-1].T @ whitening.T
        intercepts = _INTERCEPT_SCALING * coefficients[-1]
        return cls(is_rbf, weights, features[candidates[pivots]], coef, intercepts), held_out

    def compute_scores(self, features: FloatArray) -> FloatArray:
        """Return scores of shape (n_samples, n_classes)."""
        similarities = _compute_kernel(features, self.prototypes, self.feature_weights, self.is_rbf)
        return np.asarray(np.einsum("rp,cp->rc", similarities, self.coef) + self.intercepts)

    def compute_incremental_scores(self, features: QueryChanges) -> FloatArray:
        """`compute_scores` for delta-encoded rows."""
        weights = self.feature_weights
        sums = compute_incremental_kernel_sums(
            features.scale_features(weights), self.prototypes * weights, self.coef, is_squared=self.is_rbf
        )
        return sums + self.intercepts


def _compute_kernel(
    features: FloatArray, prototypes: FloatArray, weights: FloatArray, is_rbf: bool
) -> FloatArray:
    """Return the RBF or Laplacian kernel matrix, of shape (n_samples, n_prototypes)."""
    formula = (
        PairwiseFormula(TERM_SQUARED_DIFFERENCE, TRANSFORM_EXP2_NEGATIVE, np.log(2) ** -0.5)
        if is_rbf
        else PairwiseFormula(TERM_ABSOLUTE_DIFFERENCE, TRANSFORM_EXP2_NEGATIVE, 1 / np.log(2))
    )
    return compute_pairwise(formula, features * weights, prototypes * weights)


def _fit_one_vs_rest(
    design: FloatArray, codes: IndexArray, weights: FloatArray, ridge: float, initial_scores: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return coefficients (n_features, n_classes) and leave-one-out scores (n_samples, n_classes)."""
    n_classes = initial_scores.shape[1]
    indicators = (codes[:, None] == np.arange(n_classes)).astype(np.float64)
    if n_classes > _MAX_LOGISTIC_CLASSES:
        # With least squares, all classes use one factorization.
        return _fit_ridge_regression(design, indicators, compute_tempered_weights(codes, weights), ridge)
    coefficients = np.zeros((design.shape[1], n_classes))
    held_out = np.zeros(indicators.shape)
    for code in range(1 if n_classes == 2 else 0, n_classes):
        coefficients[:, [code]], held_out[:, [code]] = _fit_logistic_regression(
            design, indicators[:, [code]], weights, ridge, initial_scores[:, [code]]
        )
    return coefficients, held_out


def _fit_logistic_regression(
    design: FloatArray, indicators: FloatArray, weights: FloatArray, ridge: float, initial_scores: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Fit by IRLS. Return the coefficients, and leave-one-out logits from the last iteration.

    design : (n_samples, n_features); indicators, initial_scores : (n_samples, 1); weights : (n_samples,)
    """
    row_weights = compute_tempered_weights(indicators[:, 0].astype(np.intp), weights)

    def compute_loss(coefficients: FloatArray) -> float:
        logits = design @ coefficients
        losses = np.log1p(np.exp(-np.abs(logits))) + np.maximum(logits, 0) - indicators * logits
        return float(row_weights @ losses[:, 0] + ridge / 2 * (coefficients**2).sum())

    def linearize_loss(logits: FloatArray) -> tuple[FloatArray, FloatArray]:
        probabilities = expit(logits)
        curvature = np.maximum(probabilities * (1 - probabilities), 1e-6)
        return logits + (indicators - probabilities) / curvature, row_weights * curvature[:, 0]

    coefficients = np.zeros((design.shape[1], 1))
    logits = np.clip(initial_scores, -6, 6)
    loss_value = compute_loss(coefficients)
    for iteration in range(_MAX_NEWTON_STEPS):
        step = _solve_normal_equations(design, *linearize_loss(logits), ridge)[0] - coefficients
        while (new_loss := compute_loss(coefficients + step)) > loss_value:
            step /= 2
        coefficients = coefficients + step
        gain = loss_value - new_loss
        loss_value = new_loss
        logits = design @ coefficients
        if iteration and gain < 0.02 * loss_value:
            break
    return _fit_ridge_regression(design, *linearize_loss(logits), ridge)


def _solve_normal_equations(
    design: FloatArray, targets: FloatArray, weights: FloatArray, ridge: float
) -> tuple[FloatArray, FloatArray]:
    """Return the weighted ridge coefficients, and the lower Cholesky factor of the normal equations."""
    scaled = design * np.sqrt(weights)[:, None]
    factor = cho_factor(scaled.T @ scaled + ridge * np.eye(design.shape[1]), lower=True, check_finite=False)
    return cho_solve(factor, design.T @ (weights[:, None] * targets), check_finite=False), factor[0]


def _fit_ridge_regression(
    design: FloatArray, targets: FloatArray, weights: FloatArray, ridge: float
) -> tuple[FloatArray, FloatArray]:
    """Return the weighted ridge coefficients, and the leave-one-out predictions.

    design : (n_samples, n_features); targets : (n_samples, n_targets); weights : (n_samples,)
    """
    coefficients, factor = _solve_normal_equations(design, targets, weights, ridge)
    whitened = solve_triangular(factor, design.T, lower=True, check_finite=False)
    leverages = np.minimum(weights * np.einsum("fr,fr->r", whitened, whitened), 0.98)[:, None]
    return coefficients, (design @ coefficients - leverages * targets) / (1 - leverages)


@dataclass(frozen=True)
class ClassNeighborIndex:
    """A Manhattan index over one class, so that a minority class yields as many neighbors as any other."""

    index: NeighborIndex
    duplicate_counts: IndexArray
    input_indices: IndexArray  # index of each distinct row in the input

    @classmethod
    def fit(cls, features: FloatArray, input_indices: IndexArray) -> Self:
        rows = prepare_samples(features)
        assert rows.inverse_indices is not None
        return cls(
            NeighborIndex(DistanceMetric("manhattan"), rows.values),
            np.bincount(rows.inverse_indices),
            input_indices[rows.first_indices],
        )

    def with_feature_weights(self, weights: FloatArray) -> ClassNeighborIndex:
        return replace(self, index=NeighborIndex(self.index.metric, self.index.rows * weights))

    def find_neighbors(self, queries: FloatArray, n_neighbors: int) -> tuple[FloatArray, IndexArray]:
        distances, neighbor_indices = self.index.find_neighbors(
            queries, min(n_neighbors, len(self.duplicate_counts))
        )
        return distances, self.input_indices[neighbor_indices]

    def compute_mean_distances(self, queries: FloatArray, is_member: Array | None = None) -> FloatArray:
        """Return mean distances with weight 1 / rank, of shape (n_queries, len(NEIGHBOR_COUNTS)).

        Where `is_member`, the query is a row of the class, and is left out unless it is the only one.
        """
        return self._average_distances(*self.index.find_neighbors(queries, self._search_count), is_member)

    def compute_incremental_mean_distances(self, queries: QueryChanges) -> FloatArray:
        """`compute_mean_distances` for delta-encoded new rows."""
        return self._average_distances(
            *find_incremental_neighbors(queries, self.index.rows, self._search_count, is_squared=False)
        )

    @property
    def _search_count(self) -> int:
        return min(len(self.duplicate_counts), NEIGHBOR_COUNTS[-1] + 1)

    def _average_distances(
        self, distances: FloatArray, neighbor_indices: IndexArray, is_member: Array | None = None
    ) -> FloatArray:
        ranks = self.duplicate_counts[neighbor_indices].cumsum(axis=1)
        class_size = int(self.duplicate_counts.sum())
        if is_member is not None and class_size > 1:
            ranks -= is_member[:, None]
        means = np.empty((len(distances), len(NEIGHBOR_COUNTS)))
        for index, n_neighbors in enumerate(NEIGHBOR_COUNTS):
            k = max(1, min(n_neighbors, class_size - 1))  # the same k for left-out rows and for new rows
            weights = np.diff(_HARMONIC_SUMS[np.minimum(ranks[:, : k + 1], k)], axis=1, prepend=0)
            means[:, index] = np.einsum("qn,qn->q", weights, distances[:, : k + 1]) / _HARMONIC_SUMS[k]
        return means


def fit_nca_weights(
    features: FloatArray, codes: IndexArray, unit_ids: IndexArray | None = None
) -> FloatArray:
    """Fit one weight per feature by diagonal neighborhood components analysis (NCA); 1 is neutral.

    Each anchor selects another row with probability proportional to exp(-Manhattan distance). The weights
    maximize the log probability of selecting the anchor's class, with a penalty toward equal weights. A row
    would select its near-duplicate under any weights, so given enough `unit_ids`, one row per unit is used.

    features : (n_samples, n_features), shuffled and standardized; codes, unit_ids : (n_samples,)
    """
    if unit_ids is not None and len(np.unique(unit_ids)) >= _MIN_NCA_UNITS:
        first_indices = np.sort(np.unique(unit_ids * (codes.max() + 1) + codes, return_index=True)[1])
        features = features[first_indices]
        codes = codes[first_indices]
    n_features = features.shape[1]
    if len(codes) < 2 or n_features < 2:
        return np.ones(n_features)
    sample = select_balanced_sample(codes, _MAX_NCA_REFERENCES)
    references = (features[sample] * (3 / np.log(2) / np.sqrt(n_features))).astype(np.float32)
    codes = codes[sample]
    anchors = select_balanced_sample(codes, _MAX_NCA_ANCHORS)
    loss_arguments = (
        codes,
        compute_tempered_weights(codes),
        anchors,
        compute_tempered_weights(codes[anchors]),
        _NCA_PROBABILITY_OFFSET,
    )

    def compute_loss(log_weights: FloatArray) -> tuple[float, FloatArray]:
        weights = np.exp(log_weights).astype(np.float32)
        roots = np.exp(log_weights / 2)
        value, gradient = compute_nca_loss(references * weights, *loss_arguments)
        return value + _NCA_PENALTY * ((roots - 1) ** 2).sum(), gradient + _NCA_PENALTY * (roots - 1) * roots

    options = {"maxiter": _MAX_NCA_STEPS, "ftol": 1e-4}
    result = minimize(
        compute_loss,
        np.zeros(n_features),
        jac=True,
        method="L-BFGS-B",
        bounds=[(-8, 5)] * n_features,
        options=options,
    )
    return np.asarray(np.exp(result.x))


@dataclass(frozen=True)
class BaseLearners:
    """Class distances and a Laplacian kernel on NCA-weighted features, two RBF kernels, and boosted trees.

    `distance_offsets` are added before taking logarithms, so that a duplicate row has a finite score.
    """

    feature_pipeline: FeaturePipeline
    feature_weights: FloatArray
    feature_deviations: FloatArray
    class_searchers: tuple[ClassNeighborIndex, ...]
    distance_offsets: FloatArray
    kernel_models: tuple[KernelLogisticRegression, ...]
    boosted_models: tuple[BoostedTrees, ...]  # one per split, or none

    @classmethod
    def fit(
        cls, training: EnsembleTrainingSet, sample: IndexArray, *, also_ignore_dependence: bool
    ) -> tuple[Self, list[FloatArray]]:
        """Return the learners, and held-out scores of shape (len(sample), n_classes, n_learners).

        With `also_ignore_dependence`, a second array follows, in which rows are held out as if independent.
        """
        pipeline, values = FeaturePipeline.fit(training)
        fitter = _BaseLearnerFitter(training, values, values.std(axis=0), sample)
        split_weights = map_parallel(
            fitter.fit_feature_weights, [train for train, _ in training.splits], fitter.operation_count
        )
        weights = np.mean(split_weights, axis=0)
        class_indexes = [
            ClassNeighborIndex.fit(values[mask], training.input_indices[mask])
            for mask in _make_class_masks(training.class_codes, training.n_classes)
        ]
        distances = fitter.compute_held_out_distances(class_indexes, split_weights)
        distance_offsets = _DISTANCE_OFFSET_FRACTION * distances.mean(axis=(0, 1)) + 1e-6
        kernels, kernel_scores = fitter.fit_kernel_models(weights, split_weights)
        boosted, tree_scores = fitter.fit_boosted_trees(
            pipeline.select_numeric_features(values, training.rows)
        )
        weighted_indexes = tuple(class_index.with_feature_weights(weights) for class_index in class_indexes)
        learners = cls(
            pipeline, weights, fitter.feature_deviations, weighted_indexes, distance_offsets, kernels, boosted
        )
        held_out = [(distances, kernel_scores)]
        if also_ignore_dependence:
            fitter = replace(fitter, training=replace(training, unit_ids=None))
            distances = fitter.compute_held_out_distances(class_indexes, split_weights)
            held_out.append((distances, fitter.fit_kernel_models(weights, split_weights)[1]))
        return learners, [
            np.dstack([-np.log(distances + distance_offsets), kernel_scores, *tree_scores])
            for distances, kernel_scores in held_out
        ]

    def compute_scores(self, rows: FloatArray) -> FloatArray:
        """Return scores for new rows, of shape (n_samples, n_classes, n_learners)."""
        values = self.feature_pipeline.transform(rows)
        queries = values * self.feature_weights
        tree_scores = []
        if self.boosted_models:
            numeric_features = self.feature_pipeline.select_numeric_features(values, rows)
            tree_scores = [trees.compute_scores(rows, numeric_features) for trees in self.boosted_models]
        return self._assemble_scores(
            [class_index.compute_mean_distances(queries) for class_index in self.class_searchers],
            [kernel.compute_scores(values) for kernel in self.kernel_models],
            tree_scores,
        )

    def compute_path_scores(self, paths: Sequence[ShapleyPaths]) -> FloatArray:
        """Return `compute_scores` for the steps of all `paths`, each computed from the previous step."""
        encoded_paths = map_parallel(self._encode_path, paths, _OPERATIONS_PER_CELL * paths[0].cell_count)
        features, *tree_inputs = map(QueryChanges.concatenate, zip(*encoded_paths, strict=True))
        queries = features.scale_features(self.feature_weights)
        return self._assemble_scores(
            [class_index.compute_incremental_mean_distances(queries) for class_index in self.class_searchers],
            [kernel.compute_incremental_scores(features) for kernel in self.kernel_models],
            [
                trees.forest.compute_incremental_scores(inputs)
                for trees, inputs in zip(self.boosted_models, tree_inputs, strict=True)
            ],
        )

    def _encode_path(self, path: ShapleyPaths) -> list[QueryChanges]:
        """Delta-encode the features of the steps of `path`, followed by the inputs of each forest."""
        pipeline = self.feature_pipeline
        values = pipeline.transform_paths(path)
        features = QueryChanges.from_queries(values)
        are_features_tree_inputs = pipeline.category_counts.max() < 0 and not len(
            pipeline.missing_indicator_columns
        )
        if are_features_tree_inputs or not self.boosted_models:
            return [features] * (1 + len(self.boosted_models))
        rows = path.expand_steps()
        numeric_features = pipeline.select_numeric_features(values, rows)
        tree_inputs = (trees.build_inputs(rows, numeric_features) for trees in self.boosted_models)
        return [features, *map(QueryChanges.from_queries, tree_inputs)]

    def _assemble_scores(
        self,
        class_distances: list[FloatArray],
        kernel_scores: list[FloatArray],
        tree_scores: list[FloatArray],
    ) -> FloatArray:
        distance_scores = -np.log(np.stack(class_distances, axis=1) + self.distance_offsets)
        mean_tree_scores = [np.mean(tree_scores, axis=0)] if tree_scores else []
        return np.dstack([distance_scores, *kernel_scores, *mean_tree_scores])


def _make_class_masks(codes: IndexArray, n_classes: int) -> list[Array]:
    return [codes == code for code in range(n_classes)]


@dataclass(frozen=True)
class _BaseLearnerFitter:
    """Fit each base learner, and compute held-out scores for the rows at `sample_indices`.

    Independent rows are scored by leave-one-out, which is data-efficient for small tables, under the feature
    weights of their split, which have not seen their labels. Dependent rows are held out by split.
    """

    training: EnsembleTrainingSet
    feature_values: FloatArray
    feature_deviations: FloatArray
    sample_indices: IndexArray

    @property
    def operation_count(self) -> float:
        return len(self.sample_indices) * _OPERATIONS_PER_ROW

    def _make_sample_mask(self, rows: IndexArray) -> Array:
        """Return a mask over `sample_indices` that is True for those in `rows`."""
        return np.isin(self.sample_indices, rows, kind="table")

    def fit_feature_weights(self, train: IndexArray) -> FloatArray:
        """Return NCA weights for the sampled rows in `train`, normalized by `feature_deviations`."""
        rows = self.sample_indices[self._make_sample_mask(train)]
        codes = self.training.class_codes
        unit_ids = self.training.unit_ids
        weights = fit_nca_weights(
            self.feature_values[rows], codes[rows], None if unit_ids is None else unit_ids[rows]
        )
        return np.asarray(weights / (weights @ self.feature_deviations or 1))

    def compute_held_out_distances(
        self, class_indexes: list[ClassNeighborIndex], split_weights: list[FloatArray]
    ) -> FloatArray:
        """Return mean distances of shape (len(sample_indices), n_classes, len(NEIGHBOR_COUNTS))."""
        codes = self.training.class_codes
        are_independent = self.training.unit_ids is None
        distances = np.empty((len(self.sample_indices), len(class_indexes), len(NEIGHBOR_COUNTS)))
        for (train, test), weights in zip(self.training.splits, split_weights, strict=True):
            is_held_out = self._make_sample_mask(test)
            queries = self.feature_values[self.sample_indices[is_held_out]] * weights
            true_codes = codes[self.sample_indices[is_held_out]]
            for code, class_index in enumerate(class_indexes if is_held_out.any() else ()):
                class_rows = train[codes[train] == code]
                # A class that is confined to the test split has no training rows to search.
                if are_independent or not len(class_rows):
                    distances[is_held_out, code] = class_index.with_feature_weights(
                        weights
                    ).compute_mean_distances(queries, true_codes == code)
                else:
                    distances[is_held_out, code] = ClassNeighborIndex.fit(
                        self.feature_values[class_rows] * weights, class_rows
                    ).compute_mean_distances(queries)
        return distances

    def fit_kernel_models(
        self, weights: FloatArray, split_weights: list[FloatArray]
    ) -> tuple[tuple[KernelLogisticRegression, ...], FloatArray]:
        """Return the three kernel models and held-out scores of shape (len(sample_indices), n_classes, 3)."""
        training = self.training
        values = self.feature_values[self.sample_indices]
        codes = training.class_codes[self.sample_indices]
        row_weights = training.weights[self.sample_indices]
        uniform_weights = np.full(
            len(self.feature_deviations), (self.feature_deviations @ self.feature_deviations or 1) ** -0.5
        )
        initial_scores = np.zeros((len(codes), training.n_classes))
        is_fitted = np.zeros(len(codes), bool)
        is_fitted[select_balanced_sample(codes, _MAX_KERNEL_ROWS)] = True

        def fit_kernel(
            kernel: _KernelParameters, scales: FloatArray, rows: Array, is_scored: Array
        ) -> tuple[KernelLogisticRegression, FloatArray]:
            """Fit on the mask `rows`. Return the model, and held-out scores for `rows` and `is_scored`."""
            scales = scales * (np.sqrt(kernel.gamma) if kernel.is_rbf else kernel.gamma)
            scores = np.zeros_like(initial_scores)
            model, scores[rows] = KernelLogisticRegression.fit(
                values[rows],
                codes[rows],
                row_weights[rows],
                scales,
                is_rbf=kernel.is_rbf,
                ridge=kernel.ridge,
                initial_scores=initial_scores[rows],
            )
            if (is_unseen := is_scored & ~rows).any():
                scores[is_unseen] = model.compute_scores(values[is_unseen])
            return model, scores

        wide_rbf, initial_scores = fit_kernel(_WIDE_RBF, uniform_weights, is_fitted, ~is_fitted)
        (laplacian, laplacian_scores), (narrow_rbf, narrow_rbf_scores) = map_parallel(
            lambda job: fit_kernel(job[0], job[1], is_fitted, ~is_fitted),
            [(_LAPLACIAN, weights), (_NARROW_RBF, uniform_weights)],
            self.operation_count,
        )
        scores = np.dstack([laplacian_scores, narrow_rbf_scores, initial_scores])

        def score_split(split: int) -> None:
            is_training, is_held_out = map(self._make_sample_mask, training.splits[split])
            jobs = [
                (_LAPLACIAN, split_weights[split]),
                (_NARROW_RBF, uniform_weights),
                (_WIDE_RBF, uniform_weights),
            ]
            rows = is_fitted
            if training.unit_ids is None:
                jobs = jobs[:1]  # the RBF kernels use no NCA weights, so their leave-one-out scores are valid
            else:
                rows = is_fitted & is_training
            for index, job in enumerate(jobs if rows.any() else ()):
                scores[is_held_out, :, index] = fit_kernel(*job, rows, is_held_out)[1][is_held_out]

        map_parallel(score_split, range(len(training.splits)), self.operation_count)
        return (laplacian, narrow_rbf, wide_rbf), scores

    def fit_boosted_trees(
        self, numeric_features: FloatArray
    ) -> tuple[tuple[BoostedTrees, ...], list[FloatArray]]:
        """Fit one forest per split, on all training rows rather than only the sampled ones."""
        training = self.training
        if not should_fit_boosting(training, numeric_features):
            return (), []
        fitted = map_parallel(
            lambda split: BoostedTrees.fit(training, numeric_features, split),
            range(len(training.splits)),
            self.operation_count,
        )
        scores = np.empty((len(training.class_codes), training.n_classes))
        for (_, test), (_, held_out) in zip(training.splits, fitted, strict=True):
            scores[test] = held_out
        return tuple(trees for trees, _ in fitted), [scores[self.sample_indices]]
