"""Batched solution of small positive definite linear systems."""

from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from engine.core.arrays import Array, split_range
from engine.core.jit import Kernel, as_readonly_array
from engine.core.threads import map_parallel

if TYPE_CHECKING:
    import torch

_TILE_SIZE = 64  # systems that share SIMD instructions
_BATCH_SIZE = 2048


def solve_batched[T: (Array, "torch.Tensor")](xp: ModuleType, matrices: T, right_sides: T) -> T:
    """Solve N systems. CPU tensors use a kernel, since torch's N LAPACK calls cost more than the arithmetic.

    Args:
        xp: the array library, `numpy` or `torch`.
        matrices: (N, D, D) positive definite.
        right_sides: (N, D, K), or (1, D, K) for all systems.

    Returns:
        (N, D, K).
    """
    shape = len(matrices), *right_sides.shape[1:]
    if isinstance(matrices, np.ndarray):
        return np.linalg.solve(matrices, right_sides)
    if not matrices.is_cpu:
        return xp.linalg.solve_ex(matrices, right_sides.expand(shape)).result.contiguous()
    left, right = (
        as_readonly_array(matrices.numpy(), np.float32),
        as_readonly_array(right_sides.numpy(), np.float32),
    )
    solutions = np.empty(shape, np.float32)

    def solve_batch(rows: slice) -> None:
        _eliminate(left[rows], right[rows] if len(right) > 1 else right, solutions[rows])

    list(map_parallel(solve_batch, split_range(len(solutions), _BATCH_SIZE), solutions.size))
    return xp.from_numpy(solutions)


@Kernel
def _eliminate(matrices: Array, right_sides: Array, solutions: Array) -> None:
    """Run Gauss-Jordan elimination without pivoting, vectorised over the last axis of a tile of systems."""
    size, width = solutions.shape[1], solutions.shape[1] + solutions.shape[2]
    tile, factors = np.ones((size, width, _TILE_SIZE), np.float32), np.ones(_TILE_SIZE, np.float32)
    pivot_row = np.ones((width, _TILE_SIZE), np.float32)
    for first in range(0, len(solutions), _TILE_SIZE):
        count = min(_TILE_SIZE, len(solutions) - first)
        for n in range(count):
            matrix, right_side = matrices[first + n], right_sides[min(first + n, len(right_sides) - 1)]
            for row in range(size):
                for column in range(size):
                    tile[row, column, n] = matrix[row, column]
                for column in range(width - size):
                    tile[row, size + column, n] = right_side[row, column]
        for pivot in range(size):
            for n in range(count):
                factors[n] = np.float32(1) / tile[pivot, pivot, n]
            for column in range(pivot + 1, width):
                source, target = tile[pivot, column], pivot_row[column]
                for n in range(count):
                    target[n] = source[n] * factors[n]
                for n in range(count):
                    source[n] = target[n]
            for row in range(size):
                if row == pivot:
                    continue
                for column in range(pivot + 1, width):
                    source, multipliers, target = pivot_row[column], tile[row, pivot], tile[row, column]
                    for n in range(count):
                        target[n] -= multipliers[n] * source[n]
        for n in range(count):
            for row in range(size):
                for column in range(width - size):
                    solutions[first + n, row, column] = tile[row, size + column, n]
