"""Sparse EASE over the whole catalogue: a ridge regression of each item on the items near it.

EASE (Steck, 2019) inverts the items' Gram matrix, at a cost that is cubic in their number. Here the items are
clustered, and each cluster is inverted together with a halo of the items that co-occur with it most. The cost
is then linear in the catalogue, and a catalogue that fits in one block is solved exactly.
"""

import numpy as np

from engine.core.arrays import Array, find_top_k, split_range
from engine.core.memory import release_unused_memory
from engine.core.tensors import is_gpu
from engine.core.threads import map_parallel
from engine.ops.gram import BlockGram
from engine.ops.inverse import invert_positive_definite
from engine.ops.sparse import SparseMatrix, scale_matrix, stack_rows
from engine.retrieval.ranker.settings import RankerSettings, RankerStream
from engine.training.base import TrainContext

_USER_DAMPING, _ITEM_DAMPING = 0.2, 0.3  # exponents of their interaction counts
_POPULARITY_EXPONENT = 0.2  # of a candidate's count, restored after the regression
_KMEANS_ITERATIONS = 8
_KMEANS_BATCH_SIZE = 1 << 14
_MAX_CLUSTER_FACTOR = 1.5  # relative to the target size
_MAX_THREADED_BLOCK_SIZE = 4000  # several larger blocks would take gigabytes
_CACHED_ITEM_COUNT = 3000  # the most popular items, which are in most halos


def fit_sparse_ease(
    interactions: SparseMatrix, embeddings: Array, settings: RankerSettings, context: TrainContext
) -> SparseMatrix:
    """Fit the item-item regression weights.

    Args:
        interactions: (users, I) binary, of all workers.
        embeddings: (I, rank), by which the items are clustered.
        settings: gives `ease_block`, `ease_ridge` and `neighbours`.
        context: the workers divide the clusters among them.

    Returns:
        (I, I) the largest contributions of each row's item to the scores of other items.
    """
    from scipy import sparse

    item_count, block_size = interactions.shape[1], settings.ease_block
    counts = np.bincount(interactions.indices, minlength=item_count)
    seen_items, unseen_items = np.flatnonzero(counts), np.flatnonzero(counts == 0)
    empty_rows = sparse.csr_array((len(unseen_items), item_count), dtype=np.float32)
    if not len(seen_items):
        return empty_rows
    clusters = [seen_items]
    if len(seen_items) > block_size:
        rng = context.create_shared_rng(RankerStream.EASE_CLUSTERS)
        clusters = [seen_items[rows] for rows in _find_clusters(embeddings[seen_items], block_size // 2, rng)]
    solver = _BlockSolver(interactions, counts, settings, context.device)
    # On a CPU, the inversion itself uses every core.
    map_blocks = map_parallel if is_gpu(context.device) and block_size <= _MAX_THREADED_BLOCK_SIZE else map
    blocks = context.communicator.distribute_jobs(
        lambda jobs: map_blocks(solver.solve_cluster, jobs), clusters
    )
    weights = stack_rows([*blocks, empty_rows])[np.concatenate([*clusters, unseen_items]).argsort()]
    weights.eliminate_zeros()
    return weights


class _BlockSolver:
    def __init__(
        self, interactions: SparseMatrix, counts: Array, settings: RankerSettings, device: str
    ) -> None:
        self._neighbour_count, self._smoothed_counts, self._device = settings.neighbours, counts + 1.0, device
        user_scales = np.diff(interactions.indptr).clip(min=1) ** -_USER_DAMPING
        self._user_items = scale_matrix(interactions, user_scales, self._smoothed_counts**-_ITEM_DAMPING)
        self._item_users = self._user_items.T.tocsr()
        seen_count = np.count_nonzero(counts)
        self._halo_size = settings.ease_block // 2 if seen_count > settings.ease_block else 0
        self._penalty = settings.ease_ridge * float((self._user_items.data**2).sum()) / seen_count
        cached_items = find_top_k(counts, _CACHED_ITEM_COUNT) if self._halo_size else np.arange(0)
        self._gram = BlockGram(self._user_items, self._item_users, cached_items)
        release_unused_memory()

    def solve_cluster(self, members: Array) -> SparseMatrix:
        """Return the (members, I) rows of the weight matrix for a cluster's `members`."""
        from scipy import sparse

        items, counts = self._append_halo(members), self._smoothed_counts
        weights = self._regress(items, len(members))
        k = min(self._neighbour_count, len(items))
        largest = np.argpartition(-np.abs(weights), k - 1, axis=1)[:, :k]
        values = np.take_along_axis(weights, largest, 1)
        values *= (counts[members, None] ** -_ITEM_DAMPING).astype(np.float32)
        values *= (counts[items] ** _POPULARITY_EXPONENT).astype(np.float32)[largest]
        offsets = np.arange(len(members) + 1, dtype=np.int32) * k
        csr_arrays = values.ravel(), items.astype(np.int32)[largest].ravel(), offsets
        return sparse.csr_array(csr_arrays, (len(members), len(counts)))

    def _append_halo(self, members: Array) -> Array:
        """Return the `members`, followed by the other items that co-occur with them most."""
        if not self._halo_size:
            return members
        user_weights = self._item_users[members].sum(0)
        users = np.flatnonzero(user_weights)
        cooccurrences = user_weights[users] @ self._user_items[users]
        cooccurrences[members] = 0
        halo = find_top_k(cooccurrences, self._halo_size)
        return np.concatenate([members, halo[cooccurrences[halo] > 0]])

    def _regress(self, items: Array, member_count: int) -> Array:
        """Return the first `member_count` rows of EASE's closed-form solution among the `items`."""
        gram = self._gram.compute_block(items)
        gram[np.diag_indices_from(gram)] += self._penalty
        upper_triangle = invert_positive_definite(gram, self._device)
        weights = np.add(upper_triangle[:member_count], upper_triangle.T[:member_count], order="C")
        weights /= -upper_triangle.diagonal()
        np.fill_diagonal(weights, 0)
        return weights


def _find_clusters(vectors: Array, size: int, rng: np.random.Generator) -> list[Array]:
    """Return the row indices of each cluster of about `size`, by recursive spherical k-means."""
    from scipy import sparse

    points = vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12)
    point_count = len(points)
    centroids = points[rng.permutation(point_count)[: -(-point_count // size)]]
    for _ in range(_KMEANS_ITERATIONS):
        batches = split_range(point_count, _KMEANS_BATCH_SIZE)
        labels = np.concatenate([(points[batch] @ centroids.T).argmax(1) for batch in batches])
        membership = np.ones(point_count, np.float32), (labels, np.arange(point_count))
        centroids = sparse.csr_array(membership, (len(centroids), point_count)) @ points
        centroids /= np.linalg.norm(centroids, axis=1, keepdims=True) + 1e-12
    clusters = []
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        if len(rows) <= _MAX_CLUSTER_FACTOR * size:
            clusters.append(rows)
        elif len(rows) > 0.9 * point_count:  # the points are too similar for k-means to separate
            clusters += np.array_split(rows, len(rows) // size + 1)
        else:
            clusters += [rows[subcluster] for subcluster in _find_clusters(vectors[rows], size, rng)]
    return clusters
