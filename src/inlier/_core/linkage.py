"""Ward linkage of weighted points by the nearest-neighbor chain algorithm."""

import numpy as np

from inlier._core.compiler import jit_cached
from inlier._utils.typing import FloatArray, IndexArray


@jit_cached
def _merge_clusters(
    costs: FloatArray,
    weights: FloatArray,
    active: IndexArray,
    chain: IndexArray,
    pairs: IndexArray,
    merged_costs: FloatArray,
) -> None:
    """Write the n - 1 merges to `pairs` and `merged_costs`. costs : (n, at least n), overwritten"""
    n_points = len(weights)
    chain_length = 0
    for point in range(n_points):
        for other in range(n_points):
            costs[point, other] *= 2 * (weights[point] * weights[other]) / (weights[point] + weights[other])
    for merge in range(n_points - 1):
        remaining = n_points - merge
        if chain_length == 0:
            chain[0] = active[0]
            chain_length = 1
        while True:
            tip = chain[chain_length - 1]
            # Ties go to the previous chain element, which prevents cycles.
            nearest = chain[chain_length - 2] if chain_length > 1 else active[1 if active[0] == tip else 0]
            cost = costs[tip, nearest]
            for index in range(remaining):
                if costs[tip, active[index]] < cost and active[index] != tip:
                    nearest = active[index]
                    cost = costs[tip, active[index]]
            if chain_length == remaining or (chain_length > 1 and nearest == chain[chain_length - 2]):
                break
            chain[chain_length] = nearest
            chain_length += 1
        nearest = chain[chain_length - 2]
        chain_length = chain_length - 2
        pairs[merge, 0] = tip
        pairs[merge, 1] = nearest
        merged_costs[merge] = cost
        active_count = 0
        merged_weight = weights[tip] + weights[nearest]
        for index in range(remaining):
            other = active[index]
            if other != tip:
                active[active_count] = other
                active_count += 1
                tip_cost = costs[tip, other]
                nearest_cost = costs[nearest, other]
                weight = weights[other]
                updated_cost = (weights[tip] + weight) * tip_cost + (weights[nearest] + weight) * nearest_cost
                # Lance-Williams update, clamped so that rounding cannot violate reducibility.
                updated_cost = max(
                    (updated_cost - weight * cost) / (merged_weight + weight), min(tip_cost, nearest_cost)
                )
                costs[nearest, other] = costs[other, nearest] = updated_cost
        weights[nearest] = merged_weight


def compute_ward_linkage(squared_distances: FloatArray, weights: FloatArray) -> tuple[IndexArray, FloatArray]:
    """Return the merges in reverse order, and their distances in SciPy's convention.

    squared_distances : (n_points, at least n_points), overwritten. In a merge (i, j), the cluster of point i
    is merged into that of point j.
    """
    n_points = len(weights)
    if n_points < 2 or len(squared_distances) != n_points or squared_distances.shape[1] < n_points:
        raise ValueError(
            f"Distances of shape {squared_distances.shape} do not fit {n_points} points (at least 2)."
        )
    pairs = np.empty((n_points - 1, 2), np.intp)
    costs = np.empty(n_points - 1)
    _merge_clusters(
        squared_distances, weights.copy(), np.arange(n_points), np.empty(n_points, np.intp), pairs, costs
    )
    order = costs.argsort(kind="stable")[::-1]
    return pairs[order], np.sqrt(costs[order])
