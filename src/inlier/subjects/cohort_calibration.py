"""Fits a cohort, and calibrates its thresholds by cross-validation over rows and over subjects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from inlier._data.indexing import select_evenly_spaced
from inlier._utils.typing import FloatArray, IndexArray
from inlier.calibration.distribution import ScoreDistribution, fit_score_distribution
from inlier.subjects.cohort import Cohort, SizeClass, transform_impostor_scores
from inlier.subjects.cohort_transform import CohortTransform, fit_cohort_transform
from inlier.subjects.residuals import ResidualLimit, compute_log_residuals, fit_residual_limit
from inlier.subjects.samples import COHORT_SAMPLE_SIZE, MIN_SUBJECTS, SubjectRows, sample_impostors
from inlier.subjects.template import (
    MAX_HELD_OUT_ROWS,
    SUBJECT_FOLD_COUNT,
    ClaimBatch,
    ScoreComponents,
    SubjectTemplate,
    compute_independence_mask,
    detect_subject_dependence,
    impute_subject_rows,
    make_ordered_folds,
)

# Bounds on the sample sizes, so that fitting takes seconds at any number of subjects.
_MAX_SUBJECTS = 1000
_MAX_ROWS = 5000
_MAX_TESTED_SUBJECTS = 120
_MAX_TARGETS_PER_FOLD = 40
_MAX_TESTED_ROWS = 40
_UNSEEN_SAMPLE_SIZE = 200, 250  # (subjects, rows) of unseen impostors in each fold

_SIZE_CLASS_RANGES = {1: 1, 2: 3, 4: 7, 8: 15, 16: 31, 32: MAX_HELD_OUT_ROWS}  # minimum to maximum row count
_MIN_SCORE_COUNT = 15  # with fewer held-out faces, a reject rate accepted a third of the impostors
# The impostor tail's size, as (subject pairs, maximum fraction of the scores); chosen on faces. A wider tail
# steadies the threshold but raises the FAR. Single-row enrollments have the least margin, and need it.
_TAIL_SIZE = (20, 0.1)
_SINGLE_ROW_TAIL_SIZE = (36, 0.2)
_PENALTY_SIGMAS = 3  # penalties begin this many standard deviations above the mean logarithm
_PENALTY_PER_NAT = 0.25  # a category that is new once in 50 rows costs 1, about five standard deviations
# Over this range of the genuine-versus-impostor ROC AUC, the cohort's weight rises from 0 to 1.
_WEIGHT_RISE_AUC_RANGE = 0.7, 0.85
# Over this range of the AUC without the cohort, as on faces, the cohort only adds noise and its weight falls.
_WEIGHT_FALL_AUC_RANGE = 0.99, 0.997
_CENTRAL_FRACTION = 0.02  # the fraction of impostor rows that are penalized for being near the center
# With fewer or indistinguishable subjects, one detector each is more accurate, given `_MIN_DETECTOR_ROWS`.
MIN_COHORT_SUBJECTS = 8
_MIN_DETECTOR_ROWS = 10


class _Distances(NamedTuple):
    """Log distances of claims, each of shape (n_claims,)."""

    to_subject: FloatArray
    to_cohort: FloatArray


@dataclass(frozen=True)
class _Trial:
    """Held-out claims against one template, with the distances that standardize their scores."""

    subject_index: int
    template_row_count: int
    reference_distances: _Distances
    claims: ScoreComponents
    fitted_fraction: float  # the fraction of the template's rows that the transform was fitted to
    enrolled_impostor_count: int = 0
    unseen_impostor_count: int = 0

    @property
    def claim_distances(self) -> _Distances:
        return _Distances(self.claims.distances, self.claims.cohort_distances)


def should_fit_cohort(row_counts: Sequence[int]) -> bool:
    """Whether subjects with these `row_counts` are numerous enough to fit a cohort."""
    return len(row_counts) >= (
        MIN_COHORT_SUBJECTS if np.median(row_counts) >= _MIN_DETECTOR_ROWS else MIN_SUBJECTS
    )


def fit_cohort(
    subjects: Sequence[SubjectRows], rng: Generator | None = None
) -> tuple[Cohort | None, FloatArray]:
    """Return the cohort and, of shape (n_subjects,), how many of each subject's rows it was fitted to.

    The cohort is None where one detector per subject is more accurate. With `rng`, every fold's transform is
    masked, so that the calibration accounts for the noise.
    """
    fitted_row_counts = np.zeros(len(subjects))
    row_counts = [len(rows) for rows in subjects]
    if not should_fit_cohort(row_counts):
        return None, fitted_row_counts
    sample_indices = select_evenly_spaced(np.arange(len(subjects)), _MAX_SUBJECTS)
    sample = [
        impute_subject_rows(subjects[index].take(slice(-MAX_HELD_OUT_ROWS, None))) for index in sample_indices
    ]
    fitted_row_counts[sample_indices] = [min(len(rows), _MAX_ROWS // len(sample)) for rows in sample]
    transform = _fit_transform(sample, _has_repeats(sample), rng)
    deduplicated = [SubjectTemplate.from_rows(rows, transform).drop_near_duplicates() for rows in sample]
    if sum(map(len, deduplicated)) < sum(map(len, sample)):
        sample = deduplicated
        transform = _fit_transform(deduplicated, _has_repeats(deduplicated), rng)
    if not transform.scales.any():
        return None, fitted_row_counts
    genuine = list(_run_genuine_trials(sample, rng))
    impostors = list(_run_impostor_trials(sample, rng))
    residual_limit = _fit_residual_limit(sample, transform)
    weight = 0.0
    if _has_enough_scores(_select_largest_templates(genuine)):
        weight = float(np.interp(_compute_auc(genuine, impostors, 1), _WEIGHT_RISE_AUC_RANGE, (0, 1)))
        if not weight and np.median(row_counts) >= _MIN_DETECTOR_ROWS:
            return None, fitted_row_counts * 0
        if not weight:  # among indistinguishable subjects, the population's typical row is genuine
            residual_limit = None
        weight *= float(np.interp(_compute_auc(genuine, impostors, 0), _WEIGHT_FALL_AUC_RANGE, (1, 0)))
    elif len(subjects) == MIN_SUBJECTS and not _has_repeats(sample):  # three distances are too few
        return None, fitted_row_counts * 0
    min_cohort_distance = float(
        np.quantile(_concatenate_claims(impostors).cohort_distances, _CENTRAL_FRACTION)
    )
    cohort = Cohort(
        transform,
        weight,
        min_cohort_distance,
        _fit_category_penalties(genuine, impostors),
        (),
        residual_limit=residual_limit,
    )
    cohort = replace(cohort, optimism=_estimate_optimism(cohort, genuine))
    cohort = replace(cohort, size_classes=_fit_size_classes(cohort, genuine, impostors))
    return _fit_impostor_distribution(cohort, impostors), fitted_row_counts


def _fit_residual_limit(subjects: Sequence[SubjectRows], transform: CohortTransform) -> ResidualLimit | None:
    rows, _ = sample_impostors(subjects, _MAX_SUBJECTS, _MAX_ROWS)
    return fit_residual_limit(compute_log_residuals(rows.values, transform.normal_scores))


def _has_repeats(subjects: Sequence[SubjectRows], min_subjects: int = MIN_SUBJECTS) -> bool:
    """Whether `min_subjects` have several rows. This sets a transform's scale, so all folds must agree."""
    return sum(len(rows) > 1 for rows in subjects) >= min_subjects


def _fit_transform(
    subjects: Sequence[SubjectRows], use_repeats: bool, rng: Generator | None
) -> CohortTransform:
    rows_per_subject = _MAX_ROWS // len(subjects)
    return fit_cohort_transform(
        [rows.values[select_evenly_spaced(np.arange(len(rows)), rows_per_subject)] for rows in subjects],
        use_repeats=use_repeats,
        rng=rng,
    )


def _run_genuine_trials(subjects: list[SubjectRows], rng: Generator | None) -> Iterator[_Trial]:
    """Score each fold of a subject's rows against a template of each size class from its other rows."""
    folds: list[dict[int, tuple[IndexArray, IndexArray]]] = [{} for _ in range(SUBJECT_FOLD_COUNT)]
    independence_masks = {}
    for index in select_evenly_spaced(
        np.flatnonzero([len(rows) > 1 for rows in subjects]), _MAX_TESTED_SUBJECTS
    ):
        rows = subjects[index]
        independence_masks[index] = compute_independence_mask(subjects[index])
        # The folds are rotated between subjects, so that some keep repeats even if each has only two rows.
        for fold_index, fold in enumerate(
            make_ordered_folds(detect_subject_dependence(rows)), len(independence_masks)
        ):
            if len(fold[0]):
                folds[fold_index % SUBJECT_FOLD_COUNT][index] = fold
    for splits in filter(None, folds):
        train_subjects = [
            rows.take(splits[index][0]) if index in splits else rows for index, rows in enumerate(subjects)
        ]
        transform = _fit_transform(train_subjects, _has_repeats(subjects), rng)
        for index, (train_indices, test_indices) in splits.items():
            claims = ClaimBatch.from_rows(
                subjects[index].take(select_evenly_spaced(test_indices, _MAX_TESTED_ROWS)), transform
            )
            fitted_fraction = min(1, _MAX_ROWS // len(subjects) / len(train_indices))
            for template_indices in (
                train_indices[-max_rows:]
                for min_rows, max_rows in _SIZE_CLASS_RANGES.items()
                if min_rows <= len(train_indices)
            ):
                template = SubjectTemplate.from_rows(subjects[index].take(template_indices), transform)
                components = template.compute_score_components(claims, allowed_mask=True)
                if (is_tested := ~np.isnan(components.distances)).any():
                    reference_distances = _Distances(
                        *template.compute_held_out_distances(
                            independence_masks[index][np.ix_(template_indices, template_indices)]
                        )
                    )
                    yield _Trial(
                        index,
                        len(template_indices),
                        reference_distances,
                        ScoreComponents(*(component[is_tested] for component in components)),
                        fitted_fraction,
                    )


def _run_impostor_trials(subjects: list[SubjectRows], rng: Generator | None) -> Iterator[_Trial]:
    """Hold out each fold of the subjects, and score it against the remaining ones."""
    fold_count = min(
        len(subjects), 2 * SUBJECT_FOLD_COUNT if len(subjects) < _MAX_TESTED_SUBJECTS else SUBJECT_FOLD_COUNT
    )
    use_repeats = _has_repeats(subjects)
    for fold in range(fold_count):
        enrolled = [rows for index, rows in enumerate(subjects) if index % fold_count != fold]
        if _has_repeats(enrolled, 1) or not use_repeats:
            yield from _score_unseen_subjects(
                enrolled, subjects[fold::fold_count], _fit_transform(enrolled, use_repeats, rng)
            )


def _score_unseen_subjects(
    enrolled: list[SubjectRows], unseen: list[SubjectRows], transform: CohortTransform
) -> Iterator[_Trial]:
    """Score `unseen` subjects against `enrolled` ones, with the other enrolled subjects as the reference."""
    rows, owners = sample_impostors(enrolled, *COHORT_SAMPLE_SIZE)
    enrolled_claims = ClaimBatch.from_rows(rows, transform)
    claims = ClaimBatch.from_rows(sample_impostors(unseen, *_UNSEEN_SAMPLE_SIZE)[0], transform)
    for index in select_evenly_spaced(np.arange(len(enrolled)), _MAX_TARGETS_PER_FOLD):
        template = SubjectTemplate.from_rows(enrolled[index], transform)
        is_impostor = owners != index
        distances, cohort_distances = template.compute_distances(enrolled_claims)
        reference_distances = _Distances(distances[is_impostor], cohort_distances[is_impostor])
        yield _Trial(
            index,
            len(enrolled[index]),
            reference_distances,
            template.compute_score_components(claims),
            1.0,
            len(set(owners[is_impostor])),
            len(unseen),
        )


def _concatenate_claims(trials: Sequence[_Trial]) -> ScoreComponents:
    return ScoreComponents(*map(np.concatenate, zip(*(trial.claims for trial in trials), strict=True)))


def _select_largest_templates(genuine: list[_Trial]) -> list[_Trial]:
    """Select each subject's trials whose template has over half the rows of its largest."""
    max_row_counts: dict[int, int] = {}
    for trial in genuine:
        max_row_counts[trial.subject_index] = max(
            trial.template_row_count, max_row_counts.get(trial.subject_index, 0)
        )
    return [trial for trial in genuine if 2 * trial.template_row_count > max_row_counts[trial.subject_index]]


def _compute_auc(genuine: list[_Trial], impostors: list[_Trial], weight: float) -> float:
    """Return the ROC AUC of genuine against impostor claims, at this `weight` of the cohort distance."""
    genuine_scores, impostor_scores = (
        weight * components.cohort_distances - components.distances
        for components in map(_concatenate_claims, (_select_largest_templates(genuine), impostors))
    )
    return float(np.sort(impostor_scores).searchsorted(genuine_scores).mean() / len(impostor_scores))


def _fit_category_penalties(genuine: list[_Trial], impostors: list[_Trial]) -> FloatArray:
    """Return each categorical column's penalty, proportional to the surprisal of a new category."""
    is_new = (
        _concatenate_claims(_select_largest_templates(genuine)).is_new_category
        if genuine
        else impostors[0].claims.is_new_category[:0]
    )
    return np.asarray(-_PENALTY_PER_NAT * np.log((is_new.sum(axis=0) + 0.5) / (len(is_new) + 1)))


def _has_enough_scores(trials: list[_Trial]) -> bool:
    subject_indices = {trial.subject_index for trial in trials}
    score_count = sum(len(trial.claims.distances) for trial in trials)
    return len(subject_indices) >= MIN_SUBJECTS and score_count >= _MIN_SCORE_COUNT


def _fit_size_classes(
    cohort: Cohort, genuine: list[_Trial], impostors: list[_Trial]
) -> tuple[SizeClass, ...]:
    size_classes = []
    for min_rows, max_rows in _SIZE_CLASS_RANGES.items():
        if not _has_enough_scores(
            trials := [trial for trial in genuine if min_rows <= trial.template_row_count <= max_rows]
        ):
            break
        components = _concatenate_claims(trials)
        ratios = cohort.compute_log_ratios(components.distances, components.cohort_distances)
        limits = (
            _compute_penalty_limit(components.distances),
            _compute_penalty_limit(components.peak_deviations),
        )
        pooled = SizeClass(min_rows, float(ratios.mean()), float(ratios.std()) or 1.0, *limits, None)
        z_scores = []
        for trial in trials:
            mean, std = pooled.estimate_genuine_moments(
                cohort.compute_log_ratios(*trial.reference_distances), cohort.optimism, trial.fitted_fraction
            )
            z_scores.append((cohort.compute_scores(trial.claims, pooled) - mean) / std)
        size_classes.append(
            replace(pooled, genuine_distribution=_fit_unweighted_distribution(np.concatenate(z_scores)))
        )
    # Without genuine scores, the median impostor distance bounds a genuine one.
    impostor_components = _concatenate_claims(impostors)
    return tuple(size_classes) or (
        SizeClass(
            1,
            0.0,
            1.0,
            float(np.median(impostor_components.distances)),
            _compute_penalty_limit(impostor_components.peak_deviations),
            None,
        ),
    )


def _compute_penalty_limit(logarithms: FloatArray) -> float:
    return float(logarithms.mean() + _PENALTY_SIGMAS * logarithms.std())


def _estimate_optimism(cohort: Cohort, genuine: list[_Trial]) -> float:
    """Estimate by how much in-sample genuine scores exceed held-out ones."""
    biases = [
        cohort.compute_log_ratios(*trial.reference_distances).mean()
        - cohort.compute_log_ratios(*trial.claim_distances).mean()
        for trial in _select_largest_templates(genuine)
        if len(trial.reference_distances.to_subject)
    ]
    return max(float(np.mean(biases)), 0.0) if biases else 0.0


def _fit_impostor_distribution(cohort: Cohort, trials: list[_Trial]) -> Cohort:
    """Fit the impostor distribution. Penalties are omitted: they only lower the FAR, and distort the tail."""
    enrolled_scores = [cohort.compute_log_ratios(*trial.reference_distances) for trial in trials]
    unseen_scores = [cohort.compute_log_ratios(*trial.claim_distances) for trial in trials]
    enrolled_mean = float(np.concatenate(enrolled_scores).mean())
    normalized_scores = np.concatenate(
        [
            unseen - cohort.weight * (reference.mean() - enrolled_mean)
            for unseen, reference in zip(unseen_scores, enrolled_scores, strict=True)
        ]
    )
    cohort = replace(
        cohort,
        enrolled_impostor_mean=enrolled_mean,
        impostor_mean=float(normalized_scores.mean()),
        impostor_std=float(normalized_scores.std()) or 1.0,
    )
    z_scores = []
    for trial, enrolled, unseen in zip(trials, enrolled_scores, unseen_scores, strict=True):
        mean, std = cohort.estimate_impostor_moments(enrolled, trial.enrolled_impostor_count)
        z_scores.append((unseen - mean) / std)
    pair_count = (
        sum(trial.unseen_impostor_count for trial in trials) / 2
    )  # each pair is scored in both directions
    tail_pair_count, max_tail_fraction = _TAIL_SIZE if cohort.has_genuine_scores else _SINGLE_ROW_TAIL_SIZE
    scores = _smooth_tail(
        transform_impostor_scores(np.concatenate(z_scores)),
        min(tail_pair_count / pair_count, max_tail_fraction),
    )
    return replace(cohort, impostor_distribution=_fit_unweighted_distribution(scores, 0.0))


def _smooth_tail(scores: FloatArray, fraction: float) -> FloatArray:
    """Replace the lowest `fraction` of `scores` by an exponential tail with the same mean logarithm.

    Otherwise one similar pair among a few dozen subjects would determine every threshold.
    """
    scores = np.sort(scores)
    tail_size = int(len(scores) * fraction)
    if tail_size > 1:
        exponential_quantiles = -np.log((np.arange(tail_size) + 0.5) / tail_size)
        scores[:tail_size] = scores[tail_size] * np.exp(
            np.log(scores[:tail_size] / scores[tail_size]).mean()
            * exponential_quantiles
            / exponential_quantiles.mean()
        )
    return scores


def _fit_unweighted_distribution(scores: FloatArray, floor: float = -np.inf) -> ScoreDistribution:
    return fit_score_distribution(scores, np.ones(len(scores)), floor)
