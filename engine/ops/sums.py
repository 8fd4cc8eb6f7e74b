"""Segment sums: scatter-adds of rows, which are several times as fast as `np.add.at`."""

import numpy as np

from engine.core.arrays import Array
from engine.core.jit import Kernel, as_readonly_array


def sum_by_group(groups: Array, values: Array, group_count: int) -> Array:
    """Sum rows by group.

    Args:
        groups: (N,) the group index of each row.
        values: (N, D).
        group_count: G.

    Returns:
        (G, D) float64.
    """
    totals = np.zeros((group_count, values.shape[1]))
    add_by_group(totals, groups, values)
    return totals


def add_by_group(totals: Array, groups: Array, values: Array) -> None:
    """Add each row of the (N, D) `values` to the row of the (G, D) `totals` that the (N,) `groups` index."""
    offsets = np.arange(len(groups) + 1, dtype=np.int32)
    add_weighted_segments(totals, groups, offsets, offsets[:-1], np.ones(len(groups), totals.dtype), values)


def add_outer_products(totals: Array, groups: Array, left: Array, right: Array) -> None:
    """Add outer products by group: `totals[groups[n]] += outer(left[n], right[n])`.

    Args:
        totals: (G, D, K), modified in place.
        groups: (N,).
        left, right: (N, D) and (N, K).
    """
    dtype = totals.dtype.type
    _add_outer_products(
        totals,
        as_readonly_array(groups, np.int64),
        as_readonly_array(left, dtype),
        as_readonly_array(right, dtype),
    )


def add_weighted_segments(
    totals: Array, groups: Array, offsets: Array, rows: Array, weights: Array, table: Array
) -> None:
    """Add weighted sums of table rows, one for each of S segments of N terms.

    Args:
        totals: (G, D) in C order, modified in place.
        groups: (S,) the row of `totals` that each segment is added to.
        offsets: (S + 1,) the index of each segment's first term.
        rows, weights: (N,) each term's row of `table`, and its factor.
        table: (R, D).
    """
    indices = (as_readonly_array(array, np.int32).view(np.uint32) for array in (groups, offsets, rows))
    _add_segments(
        totals,
        *indices,
        as_readonly_array(weights, totals.dtype.type),
        as_readonly_array(table, totals.dtype.type),
    )


@Kernel
def _add_outer_products(totals: Array, groups: Array, left: Array, right: Array) -> None:
    for n in range(len(groups)):
        total = totals[groups[n]]
        for row in range(left.shape[1]):
            for column in range(right.shape[1]):
                total[row, column] += left[n, row] * right[n, column]


@Kernel
def _add_segments(
    totals: Array, groups: Array, offsets: Array, rows: Array, weights: Array, table: Array
) -> None:
    for segment in range(len(groups)):
        total = totals[groups[segment]]
        for n in range(offsets[segment], offsets[segment + 1]):
            row, weight = table[rows[n]], weights[n]
            for column in range(len(total)):
                total[column] += weight * row[column]
