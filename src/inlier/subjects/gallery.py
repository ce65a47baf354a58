"""An in-memory index of the enrolled subjects, which shortlists the candidates of an identification.

A subject is represented by prototypes in the cohort's coordinates: the mean of its rows, and any rows that
are far from that mean. The index is never written to disk, so it cannot retain an erased subject there.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched

import numpy as np

from inlier._core.compute import SearchIndex
from inlier._utils.typing import FloatArray
from inlier.subjects.cohort_transform import CohortTransform
from inlier.subjects.samples import SubjectRows
from inlier.subjects.template import impute_subject_rows

MAX_PENDING_CHANGES = 1000
"""Above this many changed subjects, they are merged into the main segment."""

_MAX_PROTOTYPES = 8
_PROTOTYPE_RADIUS = 2  # in within-subject standard deviations; a typical row is 0.8 from its subject's mean
_TRANSFORM_BATCH_SIZE = 256


@dataclass(frozen=True)
class _Segment:
    """Immutable prototypes, of shape (n_prototypes, n_features), with the record key of each."""

    keys: list[Hashable]
    prototypes: FloatArray

    @classmethod
    def from_subjects(
        cls, subjects: Iterable[tuple[Hashable, SubjectRows]], transform: CohortTransform
    ) -> _Segment:
        keys = list[Hashable]()
        blocks = [np.empty((0, len(transform.scales)))]
        radius = _PROTOTYPE_RADIUS * transform.n_varying_features
        for batch in batched(subjects, _TRANSFORM_BATCH_SIZE, strict=False):
            tables = [impute_subject_rows(rows) if np.isnan(rows.values).any() else rows for _, rows in batch]
            points = transform.transform(np.concatenate([rows.values for rows in tables]))
            offsets = np.cumsum(list(map(len, tables)))[:-1]
            prototypes = list[FloatArray]()
            for (key, _), subject_points in zip(batch, np.split(points, offsets), strict=True):
                selected = _select_prototypes(subject_points, radius)
                prototypes += selected
                keys += [key] * len(selected)
            blocks.append(np.array(prototypes))
        return cls(keys, np.concatenate(blocks))

    @cached_property
    def _search_index(self) -> SearchIndex:
        return SearchIndex(self.prototypes)  # Euclidean, whose scan is twice as fast as the Manhattan one

    def merge(self, other: _Segment, excluded_keys: frozenset[Hashable]) -> _Segment:
        """Return this segment without `excluded_keys`, followed by `other`."""
        indices = [index for index, key in enumerate(self.keys) if key not in excluded_keys]
        return _Segment(
            [self.keys[index] for index in indices] + other.keys,
            np.concatenate([self.prototypes[indices], other.prototypes]),
        )

    def find_nearest_keys(
        self, points: FloatArray, key_count: int, excluded_keys: frozenset[Hashable] = frozenset()
    ) -> list[dict[Hashable, float]]:
        """Return each point's distances to its `key_count` nearest keys, and possibly to further ones."""
        results: list[dict[Hashable, float]] = [{} for _ in points]
        pending = list(range(len(points)))
        neighbor_count = 0
        while pending and neighbor_count < len(self.keys):
            neighbor_count = min(4 * neighbor_count or 2 * key_count, len(self.keys))
            distances, neighbors = self._search_index.find_neighbors(points[pending], neighbor_count)
            for query, row_distances, indices in zip(pending, distances, neighbors, strict=True):
                for distance, index in zip(row_distances.tolist(), indices.tolist(), strict=True):
                    if self.keys[index] not in excluded_keys:
                        results[query].setdefault(self.keys[index], distance)
            pending = [query for query in pending if len(results[query]) < key_count]
        return results


def _select_prototypes(points: FloatArray, radius: float) -> list[FloatArray]:
    """Cover `points`, (n_rows, n_features), within `radius` by farthest-first traversal from their mean."""
    prototypes = [points.sum(axis=0) / len(points)]
    distances = np.abs(points - prototypes[0]).sum(axis=1)
    while distances.max() > radius and len(prototypes) < _MAX_PROTOTYPES:
        prototypes.append(points[distances.argmax()])
        distances = np.minimum(distances, np.abs(points - prototypes[-1]).sum(axis=1))
    return prototypes


@dataclass(frozen=True)
class GalleryIndex:
    """An immutable index. Its versions share the main segment, so that a change does not rebuild it."""

    transform: CohortTransform
    main_segment: _Segment
    delta_segment: _Segment
    changed_keys: frozenset[Hashable] = frozenset()  # outdated in `main_segment`

    @classmethod
    def from_subjects(
        cls, subjects: Iterable[tuple[Hashable, SubjectRows]], transform: CohortTransform
    ) -> GalleryIndex:
        return cls(
            transform, _Segment.from_subjects(subjects, transform), _Segment.from_subjects((), transform)
        )

    def apply_changes(self, changes: Mapping[Hashable, SubjectRows | None]) -> GalleryIndex:
        """Return the index with these subjects inserted or replaced. A value of None deletes its key."""
        if not changes:
            return self
        inserted = _Segment.from_subjects(
            ((key, rows) for key, rows in changes.items() if rows is not None), self.transform
        )
        delta_segment = self.delta_segment.merge(inserted, frozenset(changes))
        changed_keys = self.changed_keys.union(changes)
        if len(changed_keys) <= MAX_PENDING_CHANGES:
            return replace(self, delta_segment=delta_segment, changed_keys=changed_keys)
        return replace(
            self.from_subjects((), self.transform),
            main_segment=self.main_segment.merge(delta_segment, changed_keys),
        )

    def find_nearest_keys(self, X: FloatArray, key_count: int) -> list[list[Hashable]]:
        """Return the keys of the `key_count` nearest subjects for each untransformed row of `X`."""
        points = self.transform.transform(X)
        merged = map(
            dict.__or__,
            self.main_segment.find_nearest_keys(points, key_count, self.changed_keys),
            self.delta_segment.find_nearest_keys(points, key_count),
            strict=True,
        )
        return [sorted(distances, key=distances.__getitem__)[:key_count] for distances in merged]
