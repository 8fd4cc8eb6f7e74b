"""Sparse user-item matrices from histories, and the random streams of the operations on them."""

import numpy as np

from engine.core.arrays import Array
from engine.data.interactions import Histories
from engine.ops.sparse import SparseMatrix
from engine.training.base import RandomStream, TrainContext

_MAX_HISTORY_LENGTH = 500  # the cost of item-item products is quadratic in it


class MatrixStream(RandomStream):
    """The random streams that rating models and retrievers share."""

    SVD = 2
    LONG_HISTORY_SAMPLE = 5
    USER_SAMPLE = 11


def build_user_item_matrix(history: Histories, values: Array, item_count: int) -> SparseMatrix:
    """Build a float32 CSR matrix with an entry for each interaction.

    Args:
        history: of U users, with N interactions.
        values: (N,) the entries.
        item_count: I, the size of the catalogue.

    Returns:
        (U, I), which shares no memory with the arguments.
    """
    from scipy import sparse

    offsets = history.offsets.astype(sparse.get_index_dtype(maxval=len(values)))
    csr_arrays = values.astype(np.float32, copy=False), history.item, offsets
    return sparse.csr_array(csr_arrays, (len(history), item_count), copy=True)


def subsample_long_histories(history: Histories, context: TrainContext) -> Array:
    """Return an (N,) mask that cuts each longer `history` to about 500 interactions, seeded by `context`."""
    draws = context.create_worker_rng(MatrixStream.LONG_HISTORY_SAMPLE).random(len(history.item))
    return draws * history.lengths[history.user_index] < _MAX_HISTORY_LENGTH
