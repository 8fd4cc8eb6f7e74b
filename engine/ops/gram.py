"""Dense blocks of the Gram matrix of a sparse user-item matrix."""

import numpy as np

from engine.core.arrays import Array
from engine.core.jit import Kernel, as_readonly_array
from engine.ops.sparse import CsrArrays, SparseMatrix, to_csr_arrays


class BlockGram:
    """Computes `X[:, items].T @ X[:, items]` for one set of items at a time."""

    def __init__(self, user_items: SparseMatrix, item_users: SparseMatrix, cached_items: Array) -> None:
        """Args:
        user_items: X, (U, I).
        item_users: its transpose, in CSR form too.
        cached_items: distinct items that occur in most blocks. Their products are computed once.
        """
        self._user_items, self._item_users = to_csr_arrays(user_items), to_csr_arrays(item_users)
        self._cache_indices, self._cache = np.full(item_users.shape[0], -1), np.zeros((0, 0), np.float32)
        self._cache = self.compute_block(cached_items)
        self._cache_indices[cached_items] = np.arange(len(cached_items))

    def compute_block(self, items: Array) -> Array:
        """Return the (M, M) float32 Gram matrix of M distinct `items`."""
        block, cache_indices = np.empty((len(items),) * 2, np.float32), self._cache_indices[items]
        _fill_block(
            self._item_users,
            self._user_items,
            as_readonly_array(items, np.uint64),
            cache_indices,
            self._cache,
            block,
        )
        return block


@Kernel
def _fill_block(
    item_users: CsrArrays,
    user_items: CsrArrays,
    items: Array,
    cache_indices: Array,
    cache: Array,
    block: Array,
) -> None:
    """`cache_indices` holds each item's row of `cache`, or -1."""
    item_offsets, users, item_values = item_users
    user_offsets, columns, user_values = user_items
    sums = np.zeros(len(item_offsets) - 1, np.float32)  # only the entries of `items` are read and reset
    for row in range(len(items)):
        if cache_indices[row] < 0:
            for item_entry in range(item_offsets[items[row]], item_offsets[items[row] + np.uint64(1)]):
                user, weight = users[item_entry], item_values[item_entry]
                for user_entry in range(user_offsets[user], user_offsets[user + np.uint32(1)]):
                    sums[columns[user_entry]] += weight * user_values[user_entry]
            for column in range(len(items)):
                block[row, column], sums[items[column]] = sums[items[column]], 0
    for row in range(len(items)):
        if cache_indices[row] >= 0:
            for column in range(len(items)):
                if cache_indices[column] >= 0:
                    block[row, column] = cache[cache_indices[row], cache_indices[column]]
                else:
                    block[row, column] = block[column, row]
