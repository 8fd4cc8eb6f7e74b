"""Reranking of one user's P candidates: by filter distance, by Pareto front, and under group quotas."""

from collections.abc import Sequence

import numpy as np

from engine.core.arrays import Array

_MAX_FRONT_SIZE = 2000  # each member costs a pass over the remaining points, so a larger front is split


class Quota:
    """The remaining capacity of each group of items.

    Args:
        groups: for each of M columns, the (P,) group codes of the candidates. Code -1 is unlimited.
        limits: for each column, the maximum number of items in one group.
    """

    def __init__(self, groups: Sequence[Array], limits: Sequence[int]) -> None:
        self._columns = [
            (codes, np.append(np.full(codes.max(initial=-1) + 1, float(limit)), np.inf))
            for codes, limit in zip(groups, limits, strict=True)
        ]

    def select_admissible(self, indices: Array) -> Array:
        """Return the candidate `indices` whose groups all have capacity left."""
        for codes, capacity in self._columns:
            indices = indices[capacity[codes[indices]] > 0]
        return indices

    def admit(self, indices: Array, count: int) -> Array:
        """Return the first `count` candidate `indices` that fit, and deduct them from the capacities."""
        if not self._columns:
            return indices[:count]
        admitted: list[int] = []
        indices = self.select_admissible(indices)
        while len(indices) and len(admitted) < count:
            index, indices, is_full = indices[0], indices[1:], False
            admitted.append(index)
            for codes, capacity in self._columns:
                capacity[codes[index]] -= 1
                is_full |= capacity[codes[index]] == 0
            if is_full:
                indices = self.select_admissible(indices)
        return np.array(admitted, np.int64)


def rerank(count: int, distances: Array, criteria: Array | None, quota: Quota) -> Array:
    """Return the indices of the best candidates. Ties keep their input order.

    Args:
        count: the maximum number to return.
        distances: (P,) filter distances, the first sort key.
        criteria: (P, C) values whose Pareto fronts are the second sort key; None for no fronts.
        quota: the group limits; candidates beyond them are skipped.
    """
    remaining = distances.argsort(kind="stable")
    if criteria is None:
        return quota.admit(remaining, count)
    selected = remaining[:0]
    while len(remaining) and len(selected) < count:
        nearest = remaining[distances[remaining] == distances[remaining[0]]]
        best = sort_by_pareto_front(criteria[nearest], count - len(selected))
        selected = np.append(selected, quota.admit(nearest[best], count - len(selected)))
        remaining = quota.select_admissible(np.delete(remaining, best))
    return selected


def sort_by_pareto_front(points: Array, count: int) -> Array:
    """Return the indices of successive non-dominated fronts of (P, C) `points`, until there are `count`."""
    remaining, fronts = np.argsort(-points.sum(1), kind="stable"), [np.zeros(0, np.int64)]
    while len(remaining) and sum(map(len, fronts)) < count:
        front: list[int] = []
        undominated = remaining
        while len(undominated) and len(front) < max(count, _MAX_FRONT_SIZE):
            best, others = points[undominated[0]], points[undominated[1:]]
            front.append(undominated[0])  # no point dominates the one with the largest sum
            undominated = undominated[1:][(others > best).any(1) | (others == best).all(1)]
        fronts.append(np.sort(front))
        remaining = remaining[~np.isin(remaining, front)]
    return np.concatenate(fronts)
