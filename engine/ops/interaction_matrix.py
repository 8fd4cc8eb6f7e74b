"""The sparsity pattern of a user-item matrix, with one interface for NumPy (serving) and torch (training)."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, ClassVar, Protocol

import numpy as np

from engine.core.arrays import Array
from engine.ops.sums import add_weighted_segments

if TYPE_CHECKING:
    import torch


class _Histories(Protocol):
    """The fields of `Histories` that define the pattern."""

    @property
    def offsets(self) -> Array: ...
    @property
    def user_index(self) -> Array: ...
    @property
    def item(self) -> Array: ...


@dataclass
class InteractionMatrix[T: (Array, "torch.Tensor")](ABC):
    """The pattern of N interactions of U users with I items, in CSR order. Values are passed to each method.

    Attributes:
        offsets: (U + 1,) the index of each user's first interaction.
        user, item: (N,) indices into the user and item tables that are passed to the methods.
        xp: the array library of `T`, `numpy` or `torch`.
    """

    offsets: T
    user: T
    item: T
    xp: ClassVar[ModuleType]

    @staticmethod
    def from_histories(history: _Histories) -> "NumpyInteractionMatrix":
        """Return the pattern of `history`, with the catalogue's item indices."""
        return NumpyInteractionMatrix(history.offsets, history.user_index, history.item)

    @staticmethod
    def from_histories_compacted(history: _Histories) -> tuple["NumpyInteractionMatrix", Array]:
        """Return the pattern of `history` over its I distinct items, and their (I,) catalogue indices."""
        items, item_indices = np.unique(history.item, return_inverse=True)
        return NumpyInteractionMatrix(history.offsets, history.user_index, item_indices), items

    @abstractmethod
    def gather_user_rows(self, values: T) -> T:
        """Return (N, ...) the row of each interaction's user in the (U, ...) `values`."""

    @abstractmethod
    def gather_item_rows(self, values: T) -> T:
        """Return (N, ...) the row of each interaction's item in the (I, ...) `values`."""

    @abstractmethod
    def sum_by_user(self, values: T) -> T:
        """Return (U,) or (U, D) sums by user of the (N,) or (N, D) `values`."""

    @abstractmethod
    def multiply(self, weights: T, items: T) -> T:
        """Return the (U, D) product of the matrix with (N,) entries `weights` and the (I, D) `items`."""

    @abstractmethod
    def compute_dot_products(self, users: T, items: T) -> T:
        """Return (N,) dot products of each interaction's rows in the (U, D) `users` and (I, D) `items`."""


class NumpyInteractionMatrix(InteractionMatrix[Array]):
    """The NumPy implementation. A single user, as in most requests, needs no compiled kernel."""

    xp: ClassVar[ModuleType] = np

    def gather_user_rows(self, values: Array) -> Array:
        """See `InteractionMatrix.gather_user_rows`."""
        return values[self.user]

    def gather_item_rows(self, values: Array) -> Array:
        """See `InteractionMatrix.gather_item_rows`."""
        return values[self.item]

    def sum_by_user(self, values: Array) -> Array:
        """See `InteractionMatrix.sum_by_user`."""
        if len(self.offsets) == 2:
            return values.sum(0, keepdims=True)
        table = values if values.ndim == 2 else values[:, None]
        sums = self._sum_weighted_rows(np.arange(len(values)), np.ones(len(values), values.dtype), table)
        return sums if values.ndim == 2 else sums[:, 0]

    def multiply(self, weights: Array, items: Array) -> Array:
        """See `InteractionMatrix.multiply`."""
        if len(self.offsets) == 2:
            return (weights @ items[self.item])[None]
        return self._sum_weighted_rows(self.item, weights, items)

    def compute_dot_products(self, users: Array, items: Array) -> Array:
        """See `InteractionMatrix.compute_dot_products`."""
        return np.einsum("nd,nd->n", users[self.user], items[self.item])

    def _sum_weighted_rows(self, row_indices: Array, weights: Array, table: Array) -> Array:
        sums = np.zeros((len(self.offsets) - 1, table.shape[1]), np.result_type(weights, table))
        add_weighted_segments(sums, np.arange(len(sums)), self.offsets, row_indices, weights, table)
        return sums
