"""Compiled loops over P pairs or N reviews, which read table rows without gathering them first."""

import numpy as np

from engine.core.arrays import Array
from engine.core.jit import Kernel, as_readonly_array

_TILE_SIZE = 64


def dot_pairs(users: Array, user_indices: Array, items: Array, item_indices: Array) -> Array:
    """Multiply each pair's rows.

    Args:
        users, items: (U, D) and (I, D).
        user_indices, item_indices: (P,).

    Returns:
        (P,) dot products; 0 for item -1.
    """
    out = np.zeros(len(user_indices))
    _dot_pairs(*_convert_table(users, user_indices), *_convert_table(items, item_indices), out)
    return out


def add_pairs(
    users: Array, user_indices: Array, items: Array, item_indices: Array, amounts: Array, direction: Array
) -> Array:
    """Add each pair's rows, and a multiple of one vector.

    Args:
        users, user_indices, items, item_indices: as for `dot_pairs`, but item -1 is the last row.
        amounts, direction: (P,) multiples of a (D,) vector.

    Returns:
        (P, D) sums.
    """
    out = np.empty((len(user_indices), users.shape[1]), np.float32)
    tables = *_convert_table(users, user_indices), *_convert_table(items, item_indices)
    _add_pairs(*tables, as_readonly_array(amounts, np.float32), as_readonly_array(direction, np.float32), out)
    return out


def apply_output_layer(units: Array, amounts: Array, direction: Array, weight: Array, bias: Array) -> Array:
    """Shift the units, rectify all but the last, and apply a linear layer.

    Args:
        units: (P, H).
        amounts, direction: (P,) multiples of the (H,) shift.
        weight, bias: (L, H) and (P, L).

    Returns:
        (P, L) logits, in Fortran order.
    """
    out = np.empty((len(weight), len(units)))
    _apply_output_layer(
        *(as_readonly_array(array, np.float32) for array in (units, amounts, direction, weight, bias)), out
    )
    return out.T


def sum_histories(offsets: Array, items: Array, item_indices: Array, weights: Array) -> Array:
    """Compute two weighted sums of each user's item rows in one pass.

    Args:
        offsets: (U + 1,) the index of each user's first review.
        items, item_indices: an (I, D) table, and (N,) indices into it.
        weights: (2, N).

    Returns:
        (2, U, D) sums.
    """
    out = np.zeros((2, len(offsets) - 1, items.shape[1]), np.float32)
    _sum_histories(
        as_readonly_array(offsets, np.int64),
        *_convert_table(items, item_indices),
        as_readonly_array(weights, np.float32),
        out,
    )
    return out


def smooth_histories(
    offsets: Array, positions: Array, values: Array, user_indices: Array, queries: Array, bandwidths: Array
) -> Array:
    """Sum users' values with the weights `1 / (1 + distance / bandwidth) ** 2`.

    Args:
        offsets: (U + 1,) the index of each user's first review.
        positions, values: (N,) of the reviews.
        user_indices, queries: (P,) users, and the positions to measure distances from.
        bandwidths: (K,).

    Returns:
        (2, P, K): the weighted sums, and the sums of the weights.
    """
    out = np.zeros((2, len(queries), len(bandwidths)))
    floats = (as_readonly_array(array, np.float64) for array in (positions, values, queries, bandwidths))
    _smooth_histories(
        as_readonly_array(offsets, np.int64), as_readonly_array(user_indices, np.int64), *floats, out
    )
    return out


def _convert_table(table: Array, indices: Array) -> tuple[Array, Array]:
    return as_readonly_array(table, np.float32), as_readonly_array(indices, np.int64)


@Kernel
def _dot_pairs(users: Array, user_indices: Array, items: Array, item_indices: Array, out: Array) -> None:
    for pair in range(len(out)):
        if item_indices[pair] >= 0:
            user, item, total = users[user_indices[pair]], items[item_indices[pair]], np.float32(0)
            for column in range(len(user)):
                total += user[column] * item[column]
            out[pair] = total


@Kernel
def _add_pairs(
    users: Array,
    user_indices: Array,
    items: Array,
    item_indices: Array,
    amounts: Array,
    direction: Array,
    out: Array,
) -> None:
    for pair in range(len(out)):
        user, item, row, amount = (
            users[user_indices[pair]],
            items[item_indices[pair]],
            out[pair],
            amounts[pair],
        )
        for column in range(len(row)):
            row[column] = amount * direction[column] + user[column] + item[column]


@Kernel
def _apply_output_layer(
    units: Array, amounts: Array, direction: Array, weight: Array, bias: Array, out: Array
) -> None:
    """Vectorised across a tile of pairs. Every tile is full, so rounding does not depend on the batch."""
    level_count, width = weight.shape
    activations, sums = np.zeros((width, _TILE_SIZE), np.float32), np.zeros(_TILE_SIZE, np.float32)
    for start in range(0, len(units), _TILE_SIZE):
        tile = units[start : start + _TILE_SIZE]
        for pair in range(len(tile)):
            for unit in range(width):
                activations[unit, pair] = tile[pair, unit] + amounts[start + pair] * direction[unit]
        for unit in range(width - 1):
            for pair in range(len(sums)):
                activations[unit, pair] = max(activations[unit, pair], np.float32(0))
        for level in range(level_count):
            for pair in range(len(sums)):
                sums[pair] = 0
            for unit in range(width):
                coefficient = weight[level, unit]
                for pair in range(len(sums)):
                    sums[pair] += coefficient * activations[unit, pair]
            for pair in range(len(tile)):
                out[level, start + pair] = sums[pair] + bias[start + pair, level]


@Kernel
def _sum_histories(offsets: Array, items: Array, item_indices: Array, weights: Array, out: Array) -> None:
    for user in range(len(offsets) - 1):
        first_sum, second_sum = out[0, user], out[1, user]
        for review in range(offsets[user], offsets[user + 1]):
            row, first_weight, second_weight = (
                items[item_indices[review]],
                weights[0, review],
                weights[1, review],
            )
            for column in range(len(row)):
                first_sum[column] += first_weight * row[column]
                second_sum[column] += second_weight * row[column]


@Kernel
def _smooth_histories(
    offsets: Array,
    users: Array,
    positions: Array,
    values: Array,
    queries: Array,
    bandwidths: Array,
    out: Array,
) -> None:
    for pair in range(len(queries)):
        start, stop = offsets[users[pair]], offsets[users[pair] + 1]
        user_positions, user_values = positions[start:stop], values[start:stop]
        for index, bandwidth in enumerate(bandwidths):
            total = total_weight = 0.0
            for review in range(stop - start):
                weight = (bandwidth / (bandwidth + abs(user_positions[review] - queries[pair]))) ** 2
                total += weight * user_values[review]
                total_weight += weight
            out[0, pair, index], out[1, pair, index] = total, total_weight
