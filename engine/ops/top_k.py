"""Sparse item-item products, pruned to the k largest positive off-diagonal entries of each row.

The unpruned product is never held in memory.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from engine.core.arrays import Array, compute_offsets
from engine.core.communicator import Communicator
from engine.core.jit import Kernel, as_readonly_array, register_subroutine
from engine.core.threads import map_parallel
from engine.ops.sparse import CsrArrays, SparseMatrix, stack_rows, to_csr_arrays

MAX_GATHERED_ENTRIES = 1e8  # a larger interaction matrix is subsampled by row before every worker gets it
_TERMS_PER_BLOCK = 1 << 22


def multiply_top_k(
    left: SparseMatrix, right: SparseMatrix, k: int, communicator: Communicator
) -> SparseMatrix:
    """Compute the pruned product `left @ right`.

    Args:
        left, right: (I, N) and (N, I), with no duplicate entries, the same on every worker.
        k: the maximum number of entries in a row.
        communicator: the workers, which divide the rows among them.

    Returns:
        (I, I), on every worker.
    """
    term_counts = np.diff(compute_offsets(np.diff(right.indptr)[left.indices])[left.indptr])
    right_arrays = to_csr_arrays(right)
    return build_in_blocks(
        lambda items: _multiply_rows(left[items], right_arrays, items, right.shape[1], k),
        term_counts,
        communicator,
    )


def prune_rows(rows: SparseMatrix, items: Array, k: int) -> SparseMatrix:
    """Prune some rows of an item-item matrix.

    Args:
        rows: (B, I).
        items: (B,) the item of each row, whose column is the diagonal.
        k: the maximum number of entries in a row.

    Returns:
        (B, I).
    """
    from scipy import sparse

    identity = sparse.eye_array(len(items), dtype=np.float32, format="csr")
    return _multiply_rows(identity, to_csr_arrays(rows), items, rows.shape[1], k)


def build_in_blocks(
    compute_rows: Callable[[Array], SparseMatrix], term_counts: Array, communicator: Communicator
) -> SparseMatrix:
    """Build a matrix from blocks of rows, in parallel over workers and threads.

    Args:
        compute_rows: returns the rows with the given indices, on any worker.
        term_counts: (I,) the approximate cost of each row, by which the blocks are balanced.
        communicator: the workers.

    Returns:
        All I rows, on every worker.
    """
    cumulative_cost = np.cumsum(term_counts + 1)
    block_cost = min(_TERMS_PER_BLOCK, cumulative_cost[-1] // communicator.size + 1)
    block_starts = np.flatnonzero(np.diff(cumulative_cost // block_cost)) + 1
    blocks = np.split(np.arange(len(term_counts)), block_starts)
    return stack_rows(communicator.distribute_jobs(partial(map_parallel, compute_rows), blocks))


def find_nearest_neighbours(
    matrix: SparseMatrix, k: int, column_scales: Array, rng: np.random.Generator, communicator: Communicator
) -> tuple[Array, Array]:
    """Find, for each column, the other columns that have the largest positive dot product with it.

    Args:
        matrix: (U, I), this worker's rows.
        k: the number of neighbours.
        column_scales: (I,) multiplied into the columns first.
        rng: this worker's, to subsample rows beyond `MAX_GATHERED_ENTRIES`.
        communicator: the workers.

    Returns:
        The (I, min(k, I)) int32 neighbours and their float32 dot products, both padded with zeros.
    """
    from scipy import sparse

    sample_rate = min(1, MAX_GATHERED_ENTRIES / communicator.sum(matrix.nnz).clip(min=1).item())
    if sample_rate < 1:
        matrix = matrix[np.flatnonzero(rng.random(matrix.shape[0]) < sample_rate)]
    values = matrix.data * (column_scales / np.sqrt(sample_rate)).astype(np.float32)[matrix.indices]
    csr_arrays = values, matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
    matrix = stack_rows(communicator.all_gather(sparse.csr_array(csr_arrays, matrix.shape)))
    products = multiply_top_k(matrix.T.tocsr(), matrix, k, communicator)
    is_filled = np.arange(min(k, matrix.shape[1])) < np.diff(products.indptr)[:, None]
    neighbours, similarities = np.zeros(is_filled.shape, np.int32), np.zeros(is_filled.shape, np.float32)
    neighbours[is_filled], similarities[is_filled] = products.indices, products.data
    return neighbours, similarities


def _multiply_rows(
    left: SparseMatrix, right: CsrArrays, items: Array, item_count: int, k: int
) -> SparseMatrix:
    """Return the pruned rows of `items`, whose rows of the left factor are `left`."""
    from scipy import sparse

    shape = len(items), min(k, item_count)
    columns, values = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
    _fill_top_k_products(
        to_csr_arrays(left), right, as_readonly_array(items, np.int64), item_count, columns, values
    )
    is_filled = values > 0
    offsets = compute_offsets(is_filled.sum(1)).astype(sparse.get_index_dtype(maxval=values.size))
    return sparse.csr_array((values[is_filled], columns[is_filled], offsets), (len(items), item_count))


@Kernel
def _fill_top_k_products(
    left: CsrArrays, right: CsrArrays, items: Array, item_count: int, top_columns: Array, top_values: Array
) -> None:
    """Run Gustavson's algorithm, with each row of `top_columns` and `top_values` as a min-heap."""
    left_offsets, left_columns, left_values = left
    right_offsets, right_columns, right_values = right
    sums, touched_columns = np.zeros(item_count, np.float32), np.zeros(2 * item_count + 1, np.uint32)
    for row in range(len(items)):
        touched_count = np.uint32(0)
        for left_entry in range(left_offsets[row], left_offsets[row + 1]):
            right_row, weight = left_columns[left_entry], left_values[left_entry]
            for right_entry in range(right_offsets[right_row], right_offsets[right_row + 1]):
                column, term = right_columns[right_entry], weight * right_values[right_entry]
                touched_columns[touched_count] = column  # branch-free: overwritten unless the column is new
                touched_count = np.uint32(touched_count + np.uint32((sums[column] == 0) & (term != 0)))
                sums[column] += term
            if touched_count > item_count:  # sums that cancelled to 0 were listed twice: bound the list
                touched_count = np.uint32(item_count)
                for index in range(item_count):
                    touched_columns[index] = index
        sums[items[row]] = 0
        heap_columns, heap_values = top_columns[row], top_values[row]
        for column in touched_columns[:touched_count]:
            if sums[column] > heap_values[0]:
                _replace_heap_minimum(heap_columns, heap_values, column, sums[column])
            sums[column] = 0


@register_subroutine
def _replace_heap_minimum(columns: Array, values: Array, column: int, value: np.float32) -> None:
    node = 0
    while 2 * node + 1 < len(values):
        child = 2 * node + 1
        child += int(values[min(child + 1, len(values) - 1)] < values[child])
        if values[child] >= value:
            break
        columns[node], values[node], node = columns[child], values[child], child
    columns[node], values[node] = column, value
