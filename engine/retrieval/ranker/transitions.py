"""Item-to-item transition counts in ordered histories."""

from dataclasses import dataclass

import numpy as np

from engine.core.arrays import Array, argsort_integers, compute_offsets, concatenate_ranges
from engine.core.communicator import Communicator
from engine.data.interactions import Histories
from engine.ops.sparse import SparseMatrix
from engine.ops.top_k import build_in_blocks, prune_rows
from engine.retrieval.ranker.history import count_later_items

_DAMPING_EXPONENT = 0.35  # a transition is divided by this power of each of its items' counts
_SAME_BASKET_WEIGHT = np.float32(0.5)  # since the order within a basket is arbitrary


@dataclass(frozen=True)
class Sequences:
    """The N dated items of some histories, each history in time order.

    Attributes:
        items: (N,).
        earlier_counts, later_counts: (N,) the number of preceding and of following rows in the history.
        baskets: (N,) an id that is equal for a history's rows with the same timestamp.
    """

    items: Array
    earlier_counts: Array
    later_counts: Array
    baskets: Array

    @classmethod
    def from_histories(cls, pairs: Histories, rng: np.random.Generator) -> "Sequences":
        """Return the dated `pairs` in time order. `rng` shuffles each basket, so that ids imply no order."""
        pairs = pairs.select_rows(~np.isnan(pairs.time))
        users, baskets = pairs.user_index, count_later_items(pairs)
        order = np.lexsort((rng.random(len(baskets), np.float32) - baskets, users))
        earlier_counts = np.arange(len(order)) - pairs.offsets[users]
        columns = pairs.item[order], earlier_counts, pairs.lengths[users] - 1 - earlier_counts, baskets[order]
        return cls(*(column.astype(np.int32) for column in columns))

    @classmethod
    def concatenate(cls, parts: list["Sequences"]) -> "Sequences":
        """Return the sequences of all `parts`."""
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def count_transitions(
    sequences: Sequences, item_count: int, lags: range, decay: float, k: int, communicator: Communicator
) -> SparseMatrix:
    """Count how often each item occurs near each other one, damped by popularity.

    Args:
        sequences: of all workers.
        item_count: I.
        lags: the offsets in a sequence at which an item is counted; negative for earlier items.
        decay: multiplies the weight for each position beyond the adjacent one.
        k: the number of entries kept in each row.
        communicator: the workers, which divide the rows among them.

    Returns:
        (I, I).
    """
    from scipy import sparse

    counts = np.bincount(sequences.items, minlength=item_count)
    positions_by_item, offsets = argsort_integers(sequences.items), compute_offsets(counts)
    damping = ((counts + 1.0) ** -_DAMPING_EXPONENT).astype(np.float32)

    def compute_rows(items: Array) -> SparseMatrix:
        positions = positions_by_item[concatenate_ranges(offsets[items], counts[items])]
        position_rows = np.arange(len(items), dtype=np.int32).repeat(counts[items])
        entries = []
        for lag in lags:
            remaining_counts = sequences.later_counts if lag > 0 else sequences.earlier_counts
            in_range = np.flatnonzero(remaining_counts[positions] >= abs(lag))
            sources = positions[in_range]
            is_same_basket = sequences.baskets[sources] == sequences.baskets[sources + lag]
            weights = np.where(is_same_basket, _SAME_BASKET_WEIGHT, 1) * np.float32(decay ** (abs(lag) - 1))
            entries.append((position_rows[in_range], sequences.items[sources + lag], weights))
        rows, columns, values = map(np.concatenate, zip(*entries, strict=True))
        values *= damping[items][rows] * damping[columns]
        return prune_rows(sparse.csr_array((values, (rows, columns)), (len(items), item_count)), items, k)

    return build_in_blocks(compute_rows, counts * len(lags), communicator)
