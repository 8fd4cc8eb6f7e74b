"""Neighbourhood terms on the factors' residuals.

A dozen traits miss narrow tastes, such as for one brewery. So each item also has a long co-occurrence
embedding, and two terms join the affinity. The item-based term is the user's residuals on items with similar
embeddings. The user-based term is the item's residuals from users whose items have similar embeddings.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from engine.core.arrays import Array
from engine.core.parameters import Parameters, stored_array
from engine.data.interactions import Histories
from engine.models.bayesian.hybrid.kernels import dot_pairs, sum_histories
from engine.models.bayesian.posterior import BIAS

RESIDUAL_PSEUDO_COUNT = 50  # shrinks a mean residual towards 0


class NeighbourProfiles(NamedTuple):
    """(U, K) sums of the embeddings of each user's items."""

    residuals: Array  # weighted by the user's residuals
    embeddings: Array  # weighted by `item_scales`, and normalised


@dataclass(frozen=True)
class ResidualNeighbours(Parameters):
    """The tables and weights of both terms. K is 0 if both weights are 0."""

    item_embeddings: Array = stored_array("item.kin")  # (I, K) of unit length
    item_scales: Array = stored_array("item.kin_size")  # (I,) their original norms, over the root count
    item_residuals: Array = stored_array("item.leftover")  # (I, K) residual-weighted mean of user embeddings
    weights: Array = stored_array("leftover_weights")  # (2,) of the item-based and the user-based term

    @classmethod
    def create_neutral(cls, item_scales: Array) -> Self:
        """Return parameters that add nothing, with (I,) `item_scales`."""
        empty = np.zeros((len(item_scales), 0), np.float32)
        return cls(empty, item_scales, empty, np.zeros(2, np.float32))

    def build_profiles(self, history: Histories, residuals: Array) -> NeighbourProfiles:
        """Return the profiles of the users in `history`, whose reviews have (N,) `residuals`."""
        counts = (history.lengths + RESIDUAL_PSEUDO_COUNT).repeat(history.lengths)
        weights = np.array([residuals / counts, self.item_scales[history.item]])
        residual_sums, sums = sum_histories(history.offsets, self.item_embeddings, history.item, weights)
        return NeighbourProfiles(residual_sums, normalise_rows(sums))

    def compute_terms(self, profiles: NeighbourProfiles, user_indices: Array, items: Array) -> list[Array]:
        """Evaluate both terms for P pairs.

        Args:
            profiles, user_indices: the users, and (P,) indices into them.
            items: (P,) catalogue indices; -1 for an unknown item.

        Returns:
            The (P,) item-based and user-based terms, unweighted.
        """
        return [
            dot_pairs(profiles.residuals, user_indices, self.item_embeddings, items),
            dot_pairs(profiles.embeddings, user_indices, self.item_residuals, items),
        ]


def compute_factor_affinity(users: Array, user_indices: Array, items: Array, item_indices: Array) -> Array:
    """Compute the affinity without neighbourhood terms.

    Args:
        users, items: (U, D) and (I, D) posterior means.
        user_indices, item_indices: (P,) non-negative indices into them.

    Returns:
        (P,).
    """
    design = users.astype(np.float32)
    design[:, BIAS] = 1
    return dot_pairs(design, user_indices, items, item_indices) + users[:, BIAS][user_indices]


def normalise_rows(rows: Array) -> Array:
    """Return the (N, K) `rows` scaled to unit length. A row of zeros is unchanged."""
    return rows / (np.sqrt(np.einsum("nd,nd->n", rows, rows))[:, None] + 1e-9)
