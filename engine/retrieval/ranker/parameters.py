"""The ranker's stored parameters. A table is None unless a selected feature group reads it."""

from dataclasses import dataclass

from engine.core.arrays import Array
from engine.core.parameters import Parameters, stored_array, stored_group, stored_mapping
from engine.retrieval.ranker.features import Table
from engine.retrieval.ranker.sparse_table import SparseTable


@dataclass(frozen=True)
class HistoryEncoding(Parameters):
    """How times, ratings and event kinds become weights.

    Attributes:
        time_quantiles: (Q,) of the training rows. Empty if their times define no order.
        rating_thresholds: (2,) the minimum liked and the minimum loved rating. None without ratings.
        kind_log_weights: (kinds,) the logarithm of each kind's weight, relative to the lightest kind. None
            for data with one kind and no repeats.
    """

    time_quantiles: Array = stored_array("times")
    rating_thresholds: Array | None = stored_array("rating.cuts", optional=True)
    kind_log_weights: Array | None = stored_array("kind.intent", optional=True)

    @property
    def is_ordered(self) -> bool:
        return len(self.time_quantiles) > 0


@dataclass(frozen=True)
class ItemStatistics(Parameters):
    """The item attributes that come from interactions. Format 1 has only the counts.

    Attributes:
        counts: (I,) weighted interaction counts, by the name of the attribute that is their logarithm.
        cohesion: (I,) the logarithm of the norm of each item's similarities to its neighbours; 0 with none.
        activity: (I,) the mean log history length of each item's users, centred.
    """

    counts: dict[str, Array] = stored_mapping("item.count.{}")
    cohesion: Array | None = stored_array("item.cohesion", optional=True)
    activity: Array | None = stored_array("item.activity", optional=True)

    @property
    def popularity(self) -> Array:
        """(I,) the all-time counts."""
        return self.counts["popularity"]


@dataclass(frozen=True)
class ItemContent(Parameters):
    """What comes from the item table, whose text columns hold T tags.

    Attributes:
        item_tags: (I, T) TF-IDF rows of unit norm.
        tag_items: (T, I) its transpose, pruned to each tag's most popular and newest items.
        numeric_columns: by column name, (I,) z-scores, with 0 for a missing value.
        numeric_scales: by column name, (2,) the mean and standard deviation at training.
    """

    item_tags: SparseTable = stored_group(SparseTable, "tags.{}")
    tag_items: SparseTable = stored_group(SparseTable, "tag_holders.{}")
    numeric_columns: dict[str, Array] = stored_mapping("item.number.{}")
    numeric_scales: dict[str, Array] = stored_mapping("scale.number.{}")


@dataclass(frozen=True)
class ItemGraphs(Parameters):
    """Sparse (I, I) tables. A row holds what its item contributes to the scores of other items.

    Attributes:
        ease: regression weights of sparse EASE.
        neighbours: co-occurrence counts, damped by popularity and history length.
        follows, follows_later: transitions to the next 3 and the next 12 items of a history.
        precedes: transitions to the previous 6.
        two_hops: the square of the proximity graph, which is `follows_later` made symmetric or, for data
            with no order, `neighbours`.
    """

    ease: SparseTable | None = stored_group(SparseTable, "ease.{}", optional=True)
    neighbours: SparseTable | None = stored_group(SparseTable, "neighbours.{}", optional=True)
    follows: SparseTable | None = stored_group(SparseTable, "follows.{}", optional=True)
    follows_later: SparseTable | None = stored_group(SparseTable, "follows_later.{}", optional=True)
    precedes: SparseTable | None = stored_group(SparseTable, "precedes.{}", optional=True)
    two_hops: SparseTable | None = stored_group(SparseTable, "two_hops.{}", optional=True)


@dataclass(frozen=True)
class ItemEmbeddings(Parameters):
    """Dense (I, rank) tables. A `fine_` one has a higher rank.

    Attributes:
        taste, fine_taste: right singular vectors of the damped user-item matrix.
        broad_taste: the first 16 of `taste`.
        surroundings, fine_surroundings: those of the proximity graph, with rows scaled to unit norm.
    """

    taste: Array | None = stored_array("item.taste", optional=True)
    fine_taste: Array | None = stored_array("item.fine_taste", optional=True)
    broad_taste: Array | None = stored_array("item.broad_taste", optional=True)
    surroundings: Array | None = stored_array("item.surroundings", optional=True)
    fine_surroundings: Array | None = stored_array("item.fine_surroundings", optional=True)


@dataclass(frozen=True)
class Blend(Parameters):
    """The linear model.

    Attributes:
        coefficients: by feature name, (4,) one for each column of `compute_blend_basis`. These names
            define the ranker's feature set.
        shortlist_weights: by the name of a graph's feature group, (1,) its weight in selecting candidates.
    """

    coefficients: dict[str, Array] = stored_mapping("blend.{}")
    shortlist_weights: dict[str, Array] = stored_mapping("mix.{}")


@dataclass(frozen=True)
class Network(Parameters):
    """One hidden layer of H ReLU units, whose output is added to the blend's logit.

    Attributes:
        feature_weights: (H,) by feature name.
        context_weights: (H,) by `ContextFeature`.
        scale_weights: (H,) by group name, for the logarithm of the best candidate's unnormalised score.
        hidden_biases, output_weights: (H,).
    """

    feature_weights: dict[str, Array] = stored_mapping("signal.{}")
    context_weights: dict[str, Array] = stored_mapping("context.{}")
    scale_weights: dict[str, Array] = stored_mapping("scale.{}")
    hidden_biases: Array = stored_array("bias")
    output_weights: Array = stored_array("output")


@dataclass(frozen=True)
class RankerParameters(Parameters):
    """All parameters of the `signals` retriever.

    Attributes:
        content: None without an item table.
        network: None unless it beat the blend on validation examples.
        entry_budget: (1,) the setting `budget`. None for no limit.
        shortlist_size: (1,) the number of candidates that the graphs supply. None to score every item.
    """

    encoding: HistoryEncoding = stored_group(HistoryEncoding)
    statistics: ItemStatistics = stored_group(ItemStatistics)
    graphs: ItemGraphs = stored_group(ItemGraphs)
    embeddings: ItemEmbeddings = stored_group(ItemEmbeddings)
    blend: Blend = stored_group(Blend)
    content: ItemContent | None = stored_group(ItemContent, optional=True)
    network: Network | None = stored_group(Network, "network.{}", optional=True)
    entry_budget: Array | None = stored_array("budget", optional=True)
    shortlist_size: Array | None = stored_array("shortlist", optional=True)

    def get_sparse_tables(self) -> dict[Table, SparseTable | None]:
        """Return every sparse table."""
        return {
            Table.EASE: self.graphs.ease,
            Table.NEIGHBOURS: self.graphs.neighbours,
            Table.FOLLOWS: self.graphs.follows,
            Table.FOLLOWS_LATER: self.graphs.follows_later,
            Table.PRECEDES: self.graphs.precedes,
            Table.TWO_HOPS: self.graphs.two_hops,
            Table.TAG_HOLDERS: self.content.tag_items if self.content else None,
            Table.TAGS: self.content.item_tags if self.content else None,
        }

    def get_dense_tables(self) -> dict[Table, Array | None]:
        """Return every embedding table."""
        return {
            Table.BROAD_TASTE: self.embeddings.broad_taste,
            Table.TASTE: self.embeddings.taste,
            Table.FINE_TASTE: self.embeddings.fine_taste,
            Table.SURROUNDINGS: self.embeddings.surroundings,
            Table.FINE_SURROUNDINGS: self.embeddings.fine_surroundings,
        }
