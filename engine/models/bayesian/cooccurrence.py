"""Co-occurrence vectors: a truncated SVD of the binary matrix of who reviewed what."""

import numpy as np

from engine.core.arrays import Array
from engine.data.interactions import Histories
from engine.ops.svd import compute_randomized_svd
from engine.training.base import TrainContext
from engine.training.matrices import MatrixStream, build_user_item_matrix


def decompose_reviews(
    history: Histories, item_counts: Array, rank: int, context: TrainContext
) -> tuple[Array, Array]:
    """Decompose the degree-normalised user-item matrix of all workers.

    Args:
        history, context: this worker's reviews and shard.
        item_counts: (I,) each item's number of reviews on all workers.
        rank: K, the number of components.

    Returns:
        The (I, K) right singular vectors, and the (K,) squared singular values.
    """
    values = (history.lengths[history.user_index] * item_counts[history.item]) ** -0.5
    matrix = build_user_item_matrix(history, values, len(item_counts))
    rng = context.create_shared_rng(MatrixStream.SVD)
    return compute_randomized_svd(matrix, rank, rng, context.communicator, context.device)


def fit_cooccurrence(
    history: Histories, item_counts: Array, rank: int, context: TrainContext
) -> tuple[Array, Array]:
    """Compute the co-occurrence vectors, scaled so that those of users and items have norms near 1.

    Args:
        history, item_counts, rank, context: as for `decompose_reviews`.

    Returns:
        Two (I, K) arrays: each item's term in its reviewers' vectors, and each item's vector.
    """
    basis, eigenvalues = decompose_reviews(history, item_counts, rank, context)
    reviewer_count = context.communicator.sum((history.lengths > 0).sum())
    item_scale = item_counts.clip(min=1) ** -0.5
    user_terms = basis * item_scale[:, None] / np.sqrt(eigenvalues.sum() / reviewer_count + 1e-12)
    items = basis * eigenvalues
    return user_terms, items / np.sqrt((items**2).sum() / (item_counts > 0).sum() + 1e-12)
