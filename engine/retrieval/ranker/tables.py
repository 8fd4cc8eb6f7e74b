"""Builds the item statistics, graphs and embeddings, in time that is linear in the catalogue.

A large intermediate matrix is local to the method that needs it, which bounds the peak memory.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from engine.core.arrays import Array
from engine.core.memory import release_unused_memory
from engine.data.interactions import Histories, Interactions
from engine.ops.sparse import (
    SparseMatrix,
    compute_squared_row_norms,
    normalize_rows,
    scale_matrix,
    stack_rows,
)
from engine.ops.svd import compute_randomized_svd
from engine.ops.top_k import MAX_GATHERED_ENTRIES, multiply_top_k, prune_rows
from engine.retrieval.ranker.attributes import (
    compute_popularity_damping,
    count_interactions,
    list_count_names,
)
from engine.retrieval.ranker.content import build_item_content, compute_numeric_scales
from engine.retrieval.ranker.ease import fit_sparse_ease
from engine.retrieval.ranker.features import FeatureSet, Table
from engine.retrieval.ranker.parameters import (
    Blend,
    HistoryEncoding,
    ItemEmbeddings,
    ItemGraphs,
    ItemStatistics,
    RankerParameters,
)
from engine.retrieval.ranker.recency import compute_time_quantiles
from engine.retrieval.ranker.settings import RankerSettings, RankerStream
from engine.retrieval.ranker.sparse_table import SparseTable
from engine.retrieval.ranker.transitions import Sequences, count_transitions
from engine.training.base import TrainContext
from engine.training.matrices import MatrixStream, build_user_item_matrix, subsample_long_histories

_BROAD_RANK = 16
_NEIGHBOURS_PER_HOP = 40
_PROXIMITY_TABLES = {Table.TWO_HOPS, Table.SURROUNDINGS, Table.FINE_SURROUNDINGS}


def build_tables(
    rows: Interactions,
    encoding: HistoryEncoding,
    blend: Blend,
    settings: RankerSettings,
    context: TrainContext,
) -> RankerParameters:
    """Build the tables that a blend's features read. Every worker must call this with the same blend.

    Args:
        rows: this worker's interactions to build them from.
        encoding: of all training rows. Its time quantiles are recomputed from `rows`.
        blend: the linear model.
        settings: the ranker's.
        context: gives the item table, the workers and the seed.

    Returns:
        A ranker with no network and no shortlist size.
    """
    communicator, item_table = context.communicator, context.item_table
    if encoding.is_ordered and len(
        quantiles := compute_time_quantiles(rows.group_by_pair().time, communicator)
    ):
        encoding = replace(encoding, time_quantiles=quantiles)
    counts = count_interactions(
        rows.to_visitor_histories()[0], encoding, list_count_names(encoding), context.shape.item_count
    )
    counts = {name: communicator.sum(count).astype(np.float32) for name, count in counts.items()}
    statistics, content = ItemStatistics(counts), None
    if item_table.num_columns:
        scales = compute_numeric_scales(item_table)
        content = build_item_content(item_table, scales, statistics.popularity, settings.neighbours)
    tables = {group.table for group in FeatureSet.from_names(blend.coefficients).groups}
    builder = _TableBuilder(rows.to_histories().group_by_pair(), statistics, tables, settings, context)
    builder.build(encoding.is_ordered)
    return RankerParameters(
        encoding,
        builder.statistics,
        builder.graphs,
        builder.embeddings,
        blend,
        content=content,
        entry_budget=np.array([settings.budget]),
    )


class _TableBuilder:
    """Fills `statistics`, `graphs` and `embeddings`. EASE is always built, since it is never deselected."""

    def __init__(
        self,
        pairs: Histories,
        statistics: ItemStatistics,
        tables: set[Table],
        settings: RankerSettings,
        context: TrainContext,
    ) -> None:
        self.statistics, self.graphs, self.embeddings = statistics, ItemGraphs(), ItemEmbeddings()
        self._pairs, self._tables, self._settings, self._context = pairs, tables, settings, context
        self._item_count, self._communicator = context.shape.item_count, context.communicator
        self._fine_rank = settings.compute_fine_rank(self._item_count)
        self._item_damping = compute_popularity_damping(statistics.popularity)
        # Every worker gathers the sampled users' pairs, which are far smaller than their products.
        sample_rate = MAX_GATHERED_ENTRIES / max(float(self._communicator.sum(len(pairs.item))), 1)
        draws = context.create_worker_rng(MatrixStream.USER_SAMPLE).random(len(pairs))
        self._is_sampled = (draws < sample_rate)[pairs.user_index]

    def build(self, is_ordered: bool) -> None:
        """Build the requested tables. `is_ordered` says whether the histories have a time order."""
        self._add_proximity_tables(self._add_first_order_tables(is_ordered))
        if Table.FINE_TASTE in self._tables:
            self.embeddings = replace(self.embeddings, fine_taste=self._compute_taste(self._fine_rank))
        if Table.FOLLOWS in self._tables:
            follows = SparseTable.from_matrix(self._count_transitions(range(1, 4), decay=0.5))
            self.graphs = replace(self.graphs, follows=follows)
        if Table.PRECEDES in self._tables:
            precedes = SparseTable.from_matrix(self._count_transitions(range(-6, 0), decay=0.7))
            self.graphs = replace(self.graphs, precedes=precedes)

    def _add_first_order_tables(self, is_ordered: bool) -> SparseMatrix | None:
        """Add the tables that the proximity graph derives from, and return it if a table needs it."""
        needs_proximity = not self._tables.isdisjoint(_PROXIMITY_TABLES)
        adjacency = self._add_cooccurrence_tables()
        if is_ordered and (needs_proximity or Table.FOLLOWS_LATER in self._tables):
            adjacency = self._count_transitions(range(1, 13), decay=0.85)
            if Table.FOLLOWS_LATER in self._tables:
                self.graphs = replace(self.graphs, follows_later=SparseTable.from_matrix(adjacency))
        return normalize_rows(adjacency + adjacency.T.tocsr()) if needs_proximity else None

    def _add_cooccurrence_tables(self) -> SparseMatrix:
        """Add what derives from the gathered user-item matrix, and return the (I, I) neighbour graph."""
        is_gathered = self._is_sampled & subsample_long_histories(self._pairs, self._context)
        interactions = stack_rows(
            self._communicator.all_gather(self._binarize(self._pairs.select_rows(is_gathered)))
        )
        neighbours = self._find_neighbours(interactions)
        cohesion = np.log1p(1000 * compute_squared_row_norms(neighbours)).astype(np.float32) / 2
        self.statistics = replace(
            self.statistics, cohesion=cohesion, activity=_compute_activity(interactions)
        )
        taste = self._compute_taste(self._settings.rank)
        ease = SparseTable.from_matrix(fit_sparse_ease(interactions, taste, self._settings, self._context))
        release_unused_memory()
        self.graphs = replace(
            self.graphs,
            ease=ease,
            neighbours=SparseTable.from_matrix(neighbours) if Table.NEIGHBOURS in self._tables else None,
        )
        self.embeddings = replace(
            self.embeddings,
            taste=taste if Table.TASTE in self._tables else None,
            broad_taste=taste[:, :_BROAD_RANK].copy() if Table.BROAD_TASTE in self._tables else None,
        )
        return neighbours

    def _add_proximity_tables(self, proximity: SparseMatrix | None) -> None:
        if Table.FINE_SURROUNDINGS in self._tables:
            fine_surroundings = self._embed_graph(proximity, self._fine_rank)
            self.embeddings = replace(self.embeddings, fine_surroundings=fine_surroundings)
        if Table.SURROUNDINGS in self._tables:
            surroundings = self._embed_graph(proximity, self._settings.rank)
            self.embeddings = replace(self.embeddings, surroundings=surroundings)
        if Table.TWO_HOPS in self._tables:
            release_unused_memory()
            hop = prune_rows(proximity, np.arange(self._item_count), _NEIGHBOURS_PER_HOP)
            two_hops = multiply_top_k(hop, hop, self._settings.neighbours, self._communicator)
            self.graphs = replace(self.graphs, two_hops=SparseTable.from_matrix(two_hops))

    def _binarize(self, pairs: Histories) -> SparseMatrix:
        return build_user_item_matrix(pairs, np.ones(len(pairs.item), np.float32), self._item_count)

    def _damp(self, interactions: SparseMatrix) -> SparseMatrix:
        """Scale down long histories and popular items, which are weaker evidence of similarity."""
        return scale_matrix(
            interactions, np.diff(interactions.indptr).clip(min=1) ** -0.25, self._item_damping
        )

    def _find_neighbours(self, interactions: SparseMatrix) -> SparseMatrix:
        damped = scale_matrix(self._damp(interactions), column_scales=self._item_damping)
        return multiply_top_k(damped.T.tocsr(), damped, self._settings.neighbours, self._communicator)

    def _compute_taste(self, rank: int) -> Array:
        user_count = int(self._communicator.sum(np.count_nonzero(self._pairs.lengths)))
        return self._factorize(
            self._damp(self._binarize(self._pairs)), rank, min(self._item_count, user_count)
        )

    def _embed_graph(self, graph: SparseMatrix, rank: int) -> Array:
        local_rows = graph[self._communicator.rank :: self._communicator.size]
        vectors = self._factorize(local_rows, rank, self._item_count)
        return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + np.float32(1e-6))

    def _factorize(self, local_rows: SparseMatrix, rank: int, full_rank: int) -> Array:
        release_unused_memory()
        rank = min(rank, 1 + full_rank // 4)  # at full rank, an SVD only reconstructs each history
        rng = self._context.create_shared_rng(MatrixStream.SVD)
        return compute_randomized_svd(local_rows, rank, rng, self._communicator, self._context.device)[0]

    def _count_transitions(self, lags: range, decay: float) -> SparseMatrix:
        release_unused_memory()
        k = self._settings.neighbours
        return count_transitions(self._sequences, self._item_count, lags, decay, k, self._communicator)

    @cached_property
    def _sequences(self) -> Sequences:
        rng = self._context.create_worker_rng(RankerStream.BASKET_ORDER)
        local_sequences = Sequences.from_histories(self._pairs.select_rows(self._is_sampled), rng)
        return Sequences.concatenate(self._communicator.all_gather(local_sequences))


def _compute_activity(interactions: SparseMatrix) -> Array:
    lengths = np.diff(interactions.indptr)
    log_lengths = np.log(lengths.clip(min=1))
    centred = log_lengths - log_lengths @ lengths / max(lengths.sum(), 1)
    user_counts = np.bincount(interactions.indices, minlength=interactions.shape[1])
    return (centred @ interactions / (user_counts + 1)).astype(np.float32)
