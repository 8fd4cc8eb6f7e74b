"""`InteractionMatrix` in torch, on CPU or CUDA.

Its products are embedding bags, which on a CPU are several times faster than sparse matrix products.
"""

import warnings
from types import ModuleType
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.core.arrays import Array, argsort_integers, compute_segment_ids, find_run_starts, split_range
from engine.core.tensors import is_gpu, to_tensor
from engine.ops.interaction_matrix import InteractionMatrix

warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")

_ITEMS_IN_CACHE = 1 << 13  # items in a block on a CPU, so that the block's sums stay in the cache


class _ItemBlock(NamedTuple):
    """The M interactions of J distinct items, in CSC order."""

    items: Tensor  # (J,)
    offsets: Tensor  # (J + 1,)
    users: Tensor  # (M,)
    interaction_indices: Tensor  # (M,) into the matrix's N interactions


class TorchInteractionMatrix(InteractionMatrix[Tensor]):
    """The torch implementation. Item tables have one row for each item of the catalogue."""

    xp: ClassVar[ModuleType] = torch

    def __init__(self, offsets: Array, item: Array, device: str) -> None:
        """Args:
        offsets, item: see `InteractionMatrix`.
        device: the torch device to copy them to.
        """

        def to_indices(array: Array) -> Tensor:
            return to_tensor(array.astype(np.int32, copy=False), device)

        user, item_order = compute_segment_ids(offsets), argsort_integers(item)
        super().__init__(to_indices(offsets), to_indices(user), to_indices(item))
        sorted_items = item[item_order]
        item_offsets = np.append(np.flatnonzero(find_run_starts(sorted_items)), len(item))
        self._item_blocks = []
        for block in split_range(
            len(item_offsets) - 1, len(item_offsets) if is_gpu(device) else _ITEMS_IN_CACHE
        ):
            block_offsets = item_offsets[block.start : block.stop + 1]
            interaction_indices = item_order[block_offsets[0] : block_offsets[-1]]
            self._item_blocks.append(
                _ItemBlock(
                    to_indices(sorted_items[block_offsets[:-1]]).long(),
                    to_indices(block_offsets - block_offsets[0]),
                    to_indices(user[interaction_indices]),
                    to_indices(interaction_indices),
                )
            )

    def gather_user_rows(self, values: Tensor) -> Tensor:
        """See `InteractionMatrix.gather_user_rows`."""
        return values.contiguous().index_select(0, self.user)

    def gather_item_rows(self, values: Tensor) -> Tensor:
        """See `InteractionMatrix.gather_item_rows`."""
        return values.contiguous().index_select(0, self.item)

    def sum_by_user(self, values: Tensor) -> Tensor:
        """See `InteractionMatrix.sum_by_user`."""
        return values.new_zeros((len(self.offsets) - 1, *values.shape[1:])).index_add_(0, self.user, values)

    def multiply(self, weights: Tensor, items: Tensor) -> Tensor:
        """See `InteractionMatrix.multiply`."""
        return _sum_weighted_rows(self.offsets, self.item, weights, items)

    def add_transposed_product(self, weights: Tensor, users: Tensor, total: Tensor) -> None:
        """Add the product of the transposed matrix and a user table to an item table.

        Args:
            weights: (N,) the entries of the matrix.
            users: (U, D) the user table.
            total: (I, D) the item table, which is modified.
        """
        for block in self._item_blocks:
            block_weights = weights.index_select(0, block.interaction_indices)
            total.index_add_(
                0, block.items, _sum_weighted_rows(block.offsets, block.users, block_weights, users)
            )

    def compute_dot_products(self, users: Tensor, items: Tensor) -> Tensor:
        """See `InteractionMatrix.compute_dot_products`."""
        zeros = users.new_zeros(len(self.item))
        pattern = torch.sparse_csr_tensor(self.offsets, self.item, zeros, (len(users), len(items)))
        return torch.sparse.sampled_addmm(pattern, users.contiguous(), items.contiguous().T).values()


def _sum_weighted_rows(offsets: Tensor, indices: Tensor, weights: Tensor, table: Tensor) -> Tensor:
    return torch.nn.functional.embedding_bag(
        indices, table.contiguous(), offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )
