"""One-to-many search: the candidates for each row, and thresholds that bound false accepts gallery-wide.

A stranger has one chance of a false accept for each enrolled subject. Each subject's threshold is therefore
set for the accept rate divided by the subject count (the Bonferroni correction). That is far beyond the
impostor scores of a small gallery, so the rate is lowered further for the uncertainty of the extrapolation.

On embeddings such a threshold rejects many genuine rows. A row that passes `check` is therefore also accepted
if its plain Euclidean distance from the subject's mean is too small for a stranger. That distance has no
fitted transform, and in many dimensions its square has a gamma distribution, which extrapolates well.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import gammaincinv, ndtr, stdtrit

from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.subjects.cohort import CohortVerifier
from inlier.subjects.records import SubjectRecord
from inlier.subjects.registry import SubjectRegistry
from inlier.subjects.samples import DEFAULT_ACCEPT_RATE, MIN_SUBJECTS, SubjectRows, sample_impostors

MAX_EXHAUSTIVE_SUBJECTS = 64
"""Up to this many subjects, every one is scored. Above it, only the `SHORTLIST_SIZE` nearest are."""

SHORTLIST_SIZE = 8
NO_MATCH_REASON = "no enrolled subject matches"
_MIN_GAMMA_SHAPE = 10  # 20 effective dimensions; with fewer, the tail depends on the columns' distributions
_DISTANCE_ROW_COUNT = 640


@dataclass(frozen=True)
class Identification:
    """The outcome of `identify`, with one value for each row in every field.

    It has no truth value, so that `if model.identify(...)` cannot accept every row. Test `accepted`.

    Parameters
    ----------
    subjects : ndarray of object
        The identified subject, or None.
    accepted : ndarray of bool
        Whether a subject was identified.
    candidates : ndarray of object
        The best-matching subject, even if it was not accepted; None if no subject could score the row.
    scores : ndarray of float
        The score that `check` gives to a claim of the candidate; -inf without a candidate.
    p_values : ndarray of float
        The p-value of that claim; 0 without a candidate.
    reasons : ndarray of str
        Why no subject was identified: none matches, or values are missing. Empty for an accepted row.

    Examples
    --------
    >>> import inlier
    >>> model = inlier.PerSubject().fit([[1.0], [1.5], [1.2], [0.9], [1.3]], "ann")
    >>> model.identify([[1.1], [9.0]]).subjects.tolist()
    ['ann', None]
    """

    subjects: Array
    accepted: Array
    candidates: Array
    scores: FloatArray
    p_values: FloatArray
    reasons: Array

    def __bool__(self) -> bool:
        raise TypeError("The truth value of Identification is ambiguous. Test `.accepted`.")


class Candidate(NamedTuple):
    """A subject, the indices of the rows to score against it, and its gallery-wide threshold."""

    record: SubjectRecord
    row_indices: IndexArray
    threshold: float
    distance_limit: float = 0.0  # squared; within it, the threshold of the subject's claims suffices

    def accept_rows(self, values: FloatArray, scores: FloatArray) -> Array:
        """Return a mask of the accepted rows. `values` is (n_rows, n_features), and `scores` is (n_rows,)."""
        is_accepted = scores >= self.threshold
        if self.distance_limit:
            distances = np.square(values - self.record.rows.values.mean(axis=0)).sum(axis=1)
            is_accepted |= (distances < self.distance_limit) & (scores >= self.record.verifier.threshold)
        return is_accepted

    def compute_ranks(self, scores: FloatArray, p_values: FloatArray) -> FloatArray:
        """Return values that are comparable between subjects. A higher one is a better match."""
        if isinstance(verifier := self.record.verifier, CohortVerifier):
            return (scores - verifier.statistics.impostor_mean) / verifier.statistics.impostor_std
        return p_values


def find_candidates(registry: SubjectRegistry, rows: SubjectRows) -> Iterator[Candidate]:
    """Yield the subjects that may match `rows`. No threshold is below that of the subject's claims."""
    records = registry.records
    if not (subject_count := len(records)):
        return
    rate = (registry.accept_rate or DEFAULT_ACCEPT_RATE) / subject_count
    if registry.cohort is None:
        if (thresholds := records.gallery_cache.detector_thresholds) is None:
            thresholds = records.gallery_cache.detector_thresholds = registry.compute_detector_thresholds(
                rate
            )
        yield from (Candidate(record, np.arange(len(rows)), threshold) for record, threshold in thresholds)
        return
    if (distance_limit := records.gallery_cache.distance_limit) is None:
        distance_limit = records.gallery_cache.distance_limit = _fit_distance_limit(registry, rate)
    rate = _correct_rate(rate, registry.learned_subjects - 1)
    for record, row_indices in _shortlist_records(registry, rows):
        verifier = record.verifier
        assert isinstance(verifier, CohortVerifier)
        threshold = max(verifier.threshold, verifier.compute_accept_threshold(rate))
        yield Candidate(record, row_indices, threshold, distance_limit)


def _correct_rate(rate: float, degrees_of_freedom: float) -> float:
    """Return the nominal rate of a prediction bound, as Student's t gives it for estimated moments."""
    return max(float(ndtr(stdtrit(degrees_of_freedom, rate))), 1e-300)


def _fit_distance_limit(registry: SubjectRegistry, rate: float) -> float:
    """Return the squared distance from a subject's mean within which `rate` of strangers' rows lie.

    It is 0 for a large gallery, whose cohort threshold needs little correction, and for rows that have
    categories, missing values or few effective dimensions.
    """
    subject_count = len(registry.records)
    if not MIN_SUBJECTS <= subject_count <= MAX_EXHAUSTIVE_SUBJECTS:
        return 0.0
    tables = [record.rows for record in registry.records.values()]
    means = np.array([rows.values.mean(axis=0) for rows in tables])
    sample, owners = sample_impostors(tables, subject_count, _DISTANCE_ROW_COUNT)
    distances = cdist(sample.values, means, "sqeuclidean")[owners[:, None] != np.arange(subject_count)]
    mean = float(distances.mean())
    scale = float(np.var(distances / mean)) * mean if mean > 0 else 0.0
    if sample.categories is not None or not 0 < _MIN_GAMMA_SHAPE * scale <= mean:
        return 0.0
    pair_count = subject_count * (subject_count - 1) / 2
    return scale * float(gammaincinv(mean / scale, _correct_rate(rate, pair_count)))


def _shortlist_records(
    registry: SubjectRegistry, rows: SubjectRows
) -> Iterator[tuple[SubjectRecord, IndexArray]]:
    """Yield each shortlisted record, with the indices of the rows whose shortlist contains it."""
    assert registry.cohort
    records = registry.records
    if len(records) <= MAX_EXHAUSTIVE_SUBJECTS:
        yield from ((records.get_by_key(key), np.arange(len(rows))) for key in records.list_keys())
        return
    index = records.get_gallery_index(registry.cohort.transform)
    row_indices_by_key = defaultdict[Hashable, list[int]](list)
    for row_index, keys in enumerate(index.find_nearest_keys(rows.values, SHORTLIST_SIZE)):
        for key in keys:
            row_indices_by_key[key].append(row_index)
    yield from ((records.get_by_key(key), np.array(indices)) for key, indices in row_indices_by_key.items())
