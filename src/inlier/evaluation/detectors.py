"""The one-class protocol (`evaluate_detector`) and the authentication protocol (`evaluate_subjects`)."""

import math
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter

from inlier._data.indexing import group_indices_by_label, take_table_rows
from inlier._data.output import suspend_frame_output
from inlier._data.validation import check_count, check_number
from inlier._dependence import make_folds
from inlier._utils.parallel import JobProgressCallback, run_jobs
from inlier._utils.tags import get_final_estimator
from inlier._utils.typing import Array, IndexArray
from inlier.detectors.auto.detector import AutoDetector
from inlier.evaluation.results import DetectorEvaluation
from inlier.evaluation.splits import (
    EMPTY_INDICES,
    EvaluationDataset,
    RoundSplit,
    SplitPlan,
    build_detector_evaluation,
    compute_normal_mask,
    run_splits,
    split_chronologically,
    split_randomly,
)
from inlier.evaluation.summaries import fill_evaluation_docstring
from inlier.evaluation.trials import Trial, TrialSplit
from inlier.subjects.cohort_calibration import MIN_COHORT_SUBJECTS, should_fit_cohort
from inlier.subjects.model import PerSubject
from inlier.subjects.per_detector import has_default_reject_rate
from inlier.subjects.samples import MIN_SUBJECTS, broadcast_subjects, sample_row_indices
from inlier.subjects.verification import SubjectDetector
from inlier.tuning import GridSearch

_MAX_ANOMALY_FOLDS = 5  # 80% of the anomalies are available for training, as for normal rows by default
_MAX_ROWS_FOR_TEN_REPEATS = 5000

type _SubjectSplits = dict[Any, RoundSplit]


def _check_known_anomalies(amount: Any) -> float | str:
    """Validate `known_anomalies`: "all", a count, or a fraction in [0, 1)."""
    if amount == "all":
        return "all"
    if isinstance(amount, Integral):
        return check_count("known_anomalies", amount, 0)
    return check_number('known_anomalies, if not an integer or "all",', amount, 0, 1, brackets="[)")


def _generate_anomaly_splits(
    plan: SplitPlan, anomalies: IndexArray, amount: float | str, last_train_index: int, seed: int | None
) -> Iterator[tuple[IndexArray, IndexArray]]:
    """Yield (training anomalies, test anomalies) for each round, indefinitely.

    If `amount` is a count or "all", the test anomalies do not depend on it and the training anomalies are
    nested, so results differ only by the labels. `last_train_index` is the last normal training row.
    """
    dataset = plan.dataset
    rng = np.random.default_rng(None if seed is None else [seed, 1])
    rows = dataset.sort_by_time(anomalies)
    dependence = dataset.detect_dependence(rows) if amount and len(rows) else None
    while dependence is not None:
        if isinstance(amount, float):
            folds = [
                split_chronologically(dependence, amount)
                if plan.is_chronological
                else split_randomly(dependence, amount, rng, rng.random())
            ]
        elif plan.is_chronological:
            time_ranks = np.arange(len(dataset)) if dataset.time_ranks is None else dataset.time_ranks
            n_earlier = int(np.count_nonzero(time_ranks[rows] <= time_ranks[last_train_index]))
            folds = [
                split_chronologically(dependence, n_earlier if n_earlier < len(rows) else len(rows) // 2)
            ]
        else:
            folds = make_folds(dependence, min(max(plan.n_repeats, 2), _MAX_ANOMALY_FOLDS), rng=rng)
        for known, tested in folds:
            shuffled = rng.permutation(known)
            selected = np.sort(shuffled[:amount]) if isinstance(amount, int) else known
            yield (rows[selected], rows[tested]) if len(tested) else (EMPTY_INDICES, anomalies)
    while True:
        yield EMPTY_INDICES, anomalies


@fill_evaluation_docstring
def evaluate_detector(
    detector: Any,
    X: Any,
    y: Any = None,
    *,
    normal: Any = None,
    train_size: float = 0.8,
    repeats: int | None = None,
    known_anomalies: float | str = 0.0,
    groups: Any = None,
    order: Any = None,
    train_first: int | None = None,
    random_state: int | None = 0,
    n_jobs: int | None = None,
    progress: JobProgressCallback = None,
) -> DetectorEvaluation:
    """Fit clones of a detector on part of the normal rows, and test them on the rest and on the anomalies.

    No normal test row depends on a training row as a duplicate, a near-duplicate, a row of the same group, or
    an adjacent row of a log.

    Parameters
    ----------
    detector : estimator
        Any scikit-learn detector, or an estimator whose `score_samples` is higher for normal rows.
    $X
    y : array-like of shape (n_samples,), default=None
        +1 for a normal row and -1 for an anomaly, or other labels if `normal` is given. With None all rows
        are normal, and only the false-rejection rate is measured.
    $normal
    train_size : float or int, default=0.8
        The fraction or the number of normal training rows. A set of duplicates counts once, as does a group.
    repeats : int, default=None
        The number of splits; None is 10, or 3 above 5,000 rows.
    known_anomalies : float, int or "all", default=0.0
        The fraction or the number of anomalies to pass as `fit(X, anomalies=...)`. They are not tested. With
        a number, each round tests one fold of the anomalies and samples from the other folds; "all" uses
        those folds entirely.
    $groups
    $order
    train_first : int, default=None
        Use a chronological split, with this many normal training rows.
    $running

    Returns
    -------
    DetectorEvaluation
        The error rates, the protocol, and the scores of each fit.

    Examples
    --------
    $rows
    >>> result = inlier.evaluation.evaluate_detector(inlier.OneClassKNN(reject_rate=0.1), X, y)
    >>> print(f"{result.rates.roc_auc.mean:.2f} {result.rates.frr.mean:.1f}")
    1.00 0.1
    """
    (evaluation,) = evaluate_anomaly_amounts(
        detector,
        X,
        y,
        [known_anomalies],
        normal=normal,
        train_size=train_size,
        repeats=repeats,
        groups=groups,
        order=order,
        train_first=train_first,
        random_state=random_state,
        n_jobs=n_jobs,
        progress=progress,
    ).values()
    return evaluation


def evaluate_anomaly_amounts(
    detector: Any,
    X: Any,
    y: Any,
    amounts: Sequence[float | str],
    *,
    normal: Any = None,
    train_size: float = 0.8,
    repeats: int | None = None,
    groups: Any = None,
    order: Any = None,
    train_first: int | None = None,
    random_state: int | None = 0,
    n_jobs: int | None = None,
    progress: JobProgressCallback = None,
) -> dict[float | str, DetectorEvaluation]:
    """Run `evaluate_detector` with each of `amounts` as `known_anomalies`, sharing each round's work.

    A count after the first entry is omitted unless it is below the number of anomalies that the first uses.
    """
    dataset = EvaluationDataset.from_inputs(detector, X, groups, order, train_first)
    is_normal = compute_normal_mask(y, normal, len(dataset))
    repeats = (10 if len(dataset) <= _MAX_ROWS_FOR_TEN_REPEATS else 3) if repeats is None else repeats
    plan = SplitPlan.from_inputs(dataset, train_size, repeats, train_first, random_state)
    first_amount, *other_amounts = map(_check_known_anomalies, amounts)
    anomalies = np.flatnonzero(~is_normal)
    if first_amount and not has_fit_parameter(detector, "anomalies"):
        raise ValueError(f"{type(detector).__name__}.fit takes no anomalies, so known_anomalies must be 0.")
    if not (rounds := list(plan.generate_splits(np.flatnonzero(is_normal)))):
        raise ValueError(f"{is_normal.sum():,} normal rows are too few {plan.requirement_description}.")

    def build_splits(amount: float | str) -> list[TrialSplit]:
        anomaly_splits = _generate_anomaly_splits(
            plan, anomalies, amount, rounds[0].train_indices[-1], random_state
        )
        return [
            TrialSplit(None, round_index, train, known_indices, test, test_anomalies)
            for (round_index, train, test), (known_indices, test_anomalies) in zip(
                rounds, anomaly_splits, strict=False
            )
        ]

    splits = {first_amount: build_splits(first_amount)}
    for amount in other_amounts:
        if isinstance(amount, str) or amount < _count_known_anomalies(splits[first_amount]):
            splits[amount] = build_splits(amount)
    jobs = [list(round_splits) for round_splits in zip(*splits.values(), strict=True)]
    trials_by_round = run_splits(detector, dataset, jobs, n_jobs, progress)
    return {
        amount: build_detector_evaluation(
            [trials[index] for trials in trials_by_round],
            plan,
            _describe_protocol(plan, _count_known_anomalies(splits[amount]), len(anomalies)),
            (),
        )
        for index, amount in enumerate(splits)
    }


def _count_known_anomalies(splits: list[TrialSplit]) -> int:
    """Return the largest number of training anomalies in any of `splits`."""
    return max(len(split.known_anomaly_indices) for split in splits)


def _describe_protocol(plan: SplitPlan, known_count: int, anomaly_count: int) -> str:
    """Describe an evaluation that trains on at most `known_count` of `anomaly_count` anomalies."""
    source = plan.training_set_description
    anomaly_clause = " and on the anomalies" if anomaly_count else ""
    if known_count:
        source += f" and up to {known_count:,} of the {anomaly_count:,} anomalies"
        anomaly_clause = " and on anomalies that were not learned from"
    return (
        f"Learned from {source}; tested on the {plan.test_set_qualifier} normal rows"
        f"{anomaly_clause}{plan.repeats_suffix}."
    )


@fill_evaluation_docstring
def evaluate_subjects(
    detector: Any,
    X: Any,
    subjects: Any,
    y: Any = None,
    *,
    normal: Any = None,
    train_size: float = 0.8,
    repeats: int | None = None,
    order: Any = None,
    train_first: int | None = None,
    test_last: int | None = None,
    impostor_first: int | None = None,
    random_state: int | None = 0,
    n_jobs: int | None = None,
    progress: JobProgressCallback = None,
) -> DetectorEvaluation:
    """Enroll each subject on some of its rows, and test it on its other rows and on impostors.

    The keystroke protocol of Killourhy and Maxion is `train_first=200, impostor_first=5`.

    Parameters
    ----------
    detector : estimator
        A detector to clone for each subject, or a `PerSubject`. If the latter is fitted across subjects, the
        subjects are held out of it in folds, and only held-out subjects are used as impostors.
    $X
    subjects : array-like of shape (n_samples,)
        The subject of each row.
    y : array-like of shape (n_samples,), default=None
        If given, each subject is tested on its labeled anomalies instead of on impostors.
    $normal
    train_size : float or int, default=0.8
        The fraction or the number of each subject's normal rows to train on.
    repeats : int, default=None
        The number of random splits; None is 3.
    $order
    train_first : int, default=None
        Use a chronological split, with this many normal training rows per subject.
    test_last : int, default=None
        Test on at most this many of each subject's genuine rows, the latest ones.
    impostor_first : int, default=None
        Use this many first rows of each other subject as impostors. By default, up to 2,500 rows are sampled
        evenly from their test rows.
    $running

    Returns
    -------
    DetectorEvaluation
        The rates of each subject, and their means and standard deviations.

    Examples
    --------
    >>> import numpy as np
    >>> import inlier
    >>> ids = np.arange(16).repeat(6)
    >>> X = np.random.default_rng(0).normal(size=(96, 16)) + 30 * np.eye(16)[ids]
    >>> len(inlier.evaluation.evaluate_subjects(inlier.PerSubject(), X, ids, train_first=4).subjects)
    16
    """
    dataset = EvaluationDataset.from_inputs(detector, X, None, order, train_first)
    is_normal = compute_normal_mask(y, normal, len(dataset))
    rows_by_subject = group_indices_by_label(broadcast_subjects(subjects, len(dataset)))
    plan = SplitPlan.from_inputs(
        dataset, train_size, 3 if repeats is None else repeats, train_first, random_state
    )
    max_test_count = len(dataset) if test_last is None else check_count("test_last", test_last)
    rounds: list[_SubjectSplits] = [{} for _ in range(plan.n_repeats)]
    for subject, rows in rows_by_subject.items():
        for round_index, train, test in plan.generate_splits(rows[is_normal[rows]]):
            rounds[round_index][subject] = RoundSplit(
                round_index, train, dataset.sort_by_time(test)[-max_test_count:]
            )
    if not any(rounds):
        raise ValueError(f"No subject has enough rows {plan.requirement_description}.")

    def generate_trial_splits(round_index: int, tested: Any, impostor_subjects: Any) -> Iterator[TrialSplit]:
        subject_splits = rounds[round_index]
        pool = _select_impostor_rows(
            dataset,
            {subject_id: rows_by_subject[subject_id] for subject_id in impostor_subjects},
            subject_splits,
            impostor_first,
        )
        for subject in tested:
            subject_rows = rows_by_subject[subject]
            _, train, test = subject_splits[subject]
            anomalies = (
                pool[~np.isin(pool, subject_rows)] if y is None else subject_rows[~is_normal[subject_rows]]
            )
            yield TrialSplit(subject, round_index, train, EMPTY_INDICES, test, anomalies)

    enrollment_sizes = [len(round_split.train_indices) for round_split in max(rounds, key=len).values()]
    detector = _unwrap_independent_detector(detector, enrollment_sizes)
    is_shared = isinstance(detector, PerSubject)
    impostors = f"{'subjects left out of the model' if is_shared else 'the other subjects'} as impostors"
    protocol = (
        f"For each subject, learned from {plan.training_set_description}; "
        f"tested on the {plan.test_set_qualifier} ones "
        f"and on {impostors if y is None else "the subject's anomalies"}{plan.repeats_suffix}."
    )
    positions = np.empty(len(dataset), np.intp)
    for rows in rows_by_subject.values():
        positions[rows] = np.arange(len(rows))
    skipped = tuple(
        subject
        for subject in rows_by_subject
        if not any(subject in subject_splits for subject_splits in rounds)
    )
    if not is_shared:
        trial_splits = [
            [split]
            for round_index, subject_splits in enumerate(rounds)
            for split in generate_trial_splits(round_index, subject_splits, rows_by_subject)
        ]
        trials = [trial for (trial,) in run_splits(detector, dataset, trial_splits, n_jobs, progress)]
        return build_detector_evaluation(trials, plan, protocol, skipped, positions)
    jobs = []
    for round_index, subject_splits in enumerate(rounds):
        for tested, impostor_subjects in (
            _generate_subject_folds(list(subject_splits), plan.rng) if y is None else [(subject_splits, {})]
        ):
            enrolled = {
                subject_id: subject_splits[subject_id].train_indices
                for subject_id in subject_splits
                if subject_id not in impostor_subjects
            }
            unenrolled = [
                *impostor_subjects,
                *(subject_id for subject_id in rows_by_subject if subject_id not in subject_splits),
            ]
            jobs.append(
                (
                    detector,
                    dataset.table,
                    enrolled,
                    list(generate_trial_splits(round_index, tested, unenrolled)),
                )
            )
    trials = [
        trial
        for job_trials in run_jobs(_run_cohort_trials, jobs, len(jobs), n_jobs, progress)
        for trial in job_trials
    ]
    subject_ranks = {subject: index for index, subject in enumerate(rows_by_subject)}
    trials.sort(key=lambda trial: (trial.round, subject_ranks[trial.subject]))
    return build_detector_evaluation(trials, plan, protocol, skipped, positions)


def _unwrap_independent_detector(detector: Any, enrollment_sizes: list[int]) -> Any:
    """Unwrap a `PerSubject` whose subjects would be fitted independently; else return `detector`."""
    if not isinstance(detector, PerSubject) or detector.accept_rate is not None:
        return detector
    if detector.detector is None and should_fit_cohort(enrollment_sizes):
        return detector
    is_default = detector.reject_rate is None and has_default_reject_rate(detector.detector)
    if is_default and len(enrollment_sizes) >= MIN_SUBJECTS:  # the other subjects set the default thresholds
        return detector
    template: Any = AutoDetector() if detector.detector is None else clone(detector.detector)
    if detector.reject_rate is not None:
        inner = get_final_estimator(template).set_params(reject_rate=detector.reject_rate)
        if isinstance(template, GridSearch):
            template.set_params(detector=inner)
    return template


def _generate_subject_folds(
    subjects: list[Any], rng: np.random.Generator
) -> Iterator[tuple[list[Any], dict[Any, None]]]:
    """Yield (tested subjects, held-out impostors): two folds, or more if the cohort would be too small."""
    n_surplus = len(subjects) - MIN_COHORT_SUBJECTS
    n_folds = max(2, math.ceil(len(subjects) / n_surplus)) if n_surplus > 0 else len(subjects)
    folds: list[Array] = np.array_split(rng.permutation(len(subjects)), n_folds) if subjects else []
    for fold_index, fold in enumerate(folds):
        yield (
            [subjects[index] for index in fold],
            dict.fromkeys(subjects[index] for index in folds[fold_index - 1] if n_folds > 1),
        )


def _select_impostor_rows(
    dataset: EvaluationDataset,
    rows_by_subject: dict[Any, IndexArray],
    subject_splits: _SubjectSplits,
    n_first_rows: int | None,
) -> IndexArray:
    """Return the impostor row indices: the first `n_first_rows` of each subject, or a sample of test rows."""
    if n_first_rows is not None:
        samples = [
            dataset.sort_by_time(rows)[: check_count("impostor_first", n_first_rows)]
            for rows in rows_by_subject.values()
        ]
    else:
        tested = [
            subject_splits[subject].test_indices if subject in subject_splits else rows
            for subject, rows in rows_by_subject.items()
        ]
        samples = [
            tested[subject_index][indices]
            for subject_index, indices in sample_row_indices(list(map(len, tested))).items()
        ]
    return np.concatenate([EMPTY_INDICES, *samples])


def _run_cohort_trials(
    template: PerSubject, table: Any, enrolled: dict[Any, IndexArray], splits: list[TrialSplit]
) -> list[Trial]:
    """Fit one clone of `template` on the row indices in `enrolled`, and run the trial of every split."""
    row_subjects = [subject for subject, rows in enrolled.items() for _ in rows]
    model = clone(template).fit(take_table_rows(table, np.concatenate(list(enrolled.values()))), row_subjects)
    trials = []
    for split in splits:
        with suspend_frame_output():
            verdicts = model.check(take_table_rows(table, split.test_indices), split.subject)
        is_genuine = np.arange(len(split.test_indices)) < len(split.test_normal_indices)
        retained_model = SubjectDetector(model, split.subject) if split.round_index == 0 else None
        trials.append(
            Trial(
                subject=split.subject,
                round=split.round_index,
                train=split.train_indices,
                rows=split.test_indices,
                is_normal=is_genuine,
                scores=verdicts.scores,
                accepted=verdicts.accepted,
                p_values=verdicts.p_values,
                calibrated=True,
                model=retained_model,
            )
        )
    return trials
