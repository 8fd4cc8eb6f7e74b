"""The arguments of the kernels, as named tuples of arrays, which Numba can compile.

Index arrays are unsigned, which spares Numba its wraparound checks. In each tuple, table t is read by the
feature groups from `group_offsets[t]` to `group_offsets[t + 1]`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from engine.core.arrays import Array
from engine.core.jit import as_readonly_array
from engine.ops.sparse import CsrArrays
from engine.retrieval.ranker.attributes import compute_attributes, compute_popularity_damping
from engine.retrieval.ranker.features import (
    EMBEDDINGS,
    GRAPHS,
    TASTE_EMBEDDINGS,
    WEIGHTINGS,
    FeatureSet,
    Table,
    Weighting,
)
from engine.retrieval.ranker.history import WeightedHistories
from engine.retrieval.ranker.parameters import Network, RankerParameters

IDENTITY, SQUARE, NORMALIZE = range(3)  # the transforms of a graph's row
MAX_EXTRA_ITEMS = 16  # for each history, in `compute_candidate_features`


class Graphs(NamedTuple):
    """The CSR arrays of each of `GRAPHS`. Columns are items. So are rows, but the last graph's are tags."""

    offsets: tuple[Array, ...]
    columns: tuple[Array, ...]
    values: tuple[Array, ...]
    group_offsets: Array
    entry_budget: int  # for each graph and history. A long history reads only a prefix of each row

    @classmethod
    def from_tables(cls, tables: Mapping[Table, CsrArrays], features: FeatureSet, budget: int) -> "Graphs":
        """Return the graphs among the sparse `tables`, for these `features` and this entry `budget`."""
        offsets, columns, values = zip(*(tables[table] for table in GRAPHS), strict=True)
        return cls(offsets, columns, values, _compute_group_offsets(features, GRAPHS), budget)


class Embeddings(NamedTuple):
    """Each of `EMBEDDINGS`. A vector is multiplied by its scale in a history, and divided as a candidate."""

    vectors: tuple[Array, ...]  # (I, rank), or (0, 0) for an absent table
    scales: tuple[Array, ...]  # (I,)
    group_offsets: Array

    @classmethod
    def from_parameters(cls, parameters: RankerParameters, features: FeatureSet) -> "Embeddings":
        """Return the embeddings in `parameters`, for these `features`."""
        tables = parameters.get_dense_tables()
        damping = as_readonly_array(compute_popularity_damping(parameters.statistics.popularity), np.float32)
        ones = as_readonly_array(np.ones_like(damping), np.float32)
        vectors = (np.zeros((0, 0)) if tables[table] is None else tables[table] for table in EMBEDDINGS)
        return cls(
            tuple(as_readonly_array(table, np.float32) for table in vectors),
            tuple(damping if table in TASTE_EMBEDDINGS else ones for table in EMBEDDINGS),
            _compute_group_offsets(features, EMBEDDINGS),
        )


class Tags(NamedTuple):
    """The CSR arrays of `ItemContent.item_tags`."""

    offsets: Array
    columns: Array
    values: Array
    group_offsets: Array

    @classmethod
    def from_tables(cls, tables: Mapping[Table, CsrArrays], features: FeatureSet) -> "Tags":
        """Return the tags among the sparse `tables`, for these `features`."""
        return cls(*tables[Table.TAGS], _compute_group_offsets(features, [Table.TAGS]))


class FeatureLayout(NamedTuple):
    """A `FeatureSet` as arrays."""

    attributes: Array  # (I, attributes)
    distance_attributes: Array  # column indices of `attributes`
    weightings: Array  # (G,) column indices of `HistoryBatch.weights`
    row_transforms: Array  # (G,)
    log_offsets: Array  # (G,)
    shortlist_weights: Array  # (graph groups,)

    @classmethod
    def from_parameters(cls, parameters: RankerParameters, features: FeatureSet) -> "FeatureLayout":
        """Return the layout of the `features`, with the attribute values in `parameters`."""
        attributes, groups = compute_attributes(parameters), features.groups
        transforms = {Weighting.CLOSEST: SQUARE, Weighting.EQUAL: NORMALIZE}
        graph_group_names = [group.name for group in features.graph_groups]
        shortlist_weights = stack_weights(parameters.blend.shortlist_weights, graph_group_names, 1)
        return cls(
            attributes=as_readonly_array(
                np.column_stack([attributes[name] for name in features.attributes]), np.float32
            ),
            distance_attributes=to_indices(features.get_indices(features.distance_attributes)),
            weightings=to_indices([WEIGHTINGS.index(group.weighting) for group in groups]),
            row_transforms=to_indices([transforms.get(group.weighting, IDENTITY) for group in groups]),
            log_offsets=as_readonly_array(np.array([group.log_offset for group in groups]), np.float32),
            shortlist_weights=as_readonly_array(shortlist_weights[0], np.float32),
        )


class NetworkWeights(NamedTuple):
    """The weights of `Network` that the kernel applies. H may be 0."""

    feature_weights: Array  # (H, F)
    scale_weights: Array  # (H, G)
    output_weights: Array  # (H,)

    @classmethod
    def from_network(cls, network: Network, features: FeatureSet) -> "NetworkWeights":
        """Return the weights of `network` in the order of the `features`."""
        unit_count, group_names = len(network.output_weights), [group.name for group in features.groups]
        return cls(
            stack_weights(network.feature_weights, features.names, unit_count),
            stack_weights(network.scale_weights, group_names, unit_count),
            as_readonly_array(network.output_weights, np.float32),
        )


class HistoryBatch(NamedTuple):
    """See `WeightedHistories`."""

    offsets: Array
    items: Array
    weights: Array

    @classmethod
    def from_histories(cls, histories: WeightedHistories) -> "HistoryBatch":
        """Return read-only views of the `histories`."""
        offsets, weights = (
            as_readonly_array(histories.offsets, np.int64),
            as_readonly_array(histories.weights, np.float32),
        )
        return cls(offsets, to_indices(histories.items), weights)


class Shortlist(NamedTuple):
    """How candidates are selected: the best `graph_count` by the graphs, then fallback items up to `size`."""

    graph_count: int
    size: int
    fallback_items: Array  # best first
    log_prior: Array  # (I,) added to the logits in selecting items; -inf excludes an item


class Workspace(NamedTuple):
    """One thread's buffers. `slots`, `graph_scores`, `is_candidate` and `tag_profile` are 0 when idle.

    Each item that a history reaches through a graph is assigned a slot, so that its scores are contiguous.
    Slot 0 stands for every other item, and a history of length L has the slots 1 to L for its own items.
    """

    slots: Array  # by item
    slot_items: Array  # by slot
    graph_scores: Array  # (graph groups, slots)
    shortlist_scores: Array  # by slot: the weighted sum of the normalised graph scores
    is_candidate: Array  # by item
    tag_profile: Array  # by tag
    candidates: Array
    keys: Array  # temporary, for selection
    indices: Array  # temporary

    @classmethod
    def allocate(cls, layout: FeatureLayout, tags: Tags) -> "Workspace":
        """Return zeroed buffers for a ranker with this `layout` and these `tags`."""
        size = max(len(layout.attributes), MAX_EXTRA_ITEMS) + 2
        return cls(
            slots=np.zeros(size, np.uint32),
            slot_items=np.zeros(size, np.uint32),
            graph_scores=np.zeros((len(layout.shortlist_weights), size), np.float32),
            shortlist_scores=np.zeros(size, np.float32),
            is_candidate=np.zeros(size, np.bool_),
            tag_profile=np.zeros(int(tags.columns.max(initial=0)) + 1, np.float32),
            candidates=np.zeros(size, np.uint32),
            keys=np.zeros(size, np.float64),
            indices=np.zeros(size, np.uint32),
        )


class CandidateFeatures(NamedTuple):
    """The features of S items for each history: its extra items, then its shortlist, then padding."""

    items: Array  # (U, S), padded with -1
    shortlist_scores: Array  # (U, S), 0 for the extra items
    features: Array  # (U, S, F)
    log_scales: Array  # (U, G) the logarithm of each group's best unnormalised score


def stack_weights(weights: Mapping[str, Array], names: Iterable[str], size: int) -> Array:
    """Stack named weight vectors as the columns of a read-only float32 matrix.

    Args:
        weights: vectors by name.
        names: the column order. A name that `weights` lacks gets zeros.
        size: the length of each vector.

    Returns:
        (size, names).
    """
    columns = [weights.get(name, np.zeros(size)) for name in names]
    return as_readonly_array(np.array(columns).reshape(len(columns), size).T, np.float32)


def to_indices(indices: Array | Sequence[int]) -> Array:
    """Return the `indices` as a read-only uint32 array."""
    return as_readonly_array(np.asarray(indices), np.int32).view(np.uint32)


def _compute_group_offsets(features: FeatureSet, tables: Sequence[Table]) -> Array:
    """The `tables` are consecutive members of `Table`."""
    order = list(Table)
    first = order.index(tables[0])
    group_tables = [order.index(group.table) for group in features.groups]
    return as_readonly_array(
        np.searchsorted(group_tables, np.arange(first, first + len(tables) + 1)), np.int64
    )
