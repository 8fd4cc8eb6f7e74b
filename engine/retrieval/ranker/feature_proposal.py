"""The features that a data set supports, from which training selects, and their prior weights."""

import numpy as np

from engine.core.arrays import Array
from engine.models.levels import compute_like_thresholds
from engine.retrieval.ranker.attributes import list_count_names
from engine.retrieval.ranker.content import build_tag_matrix, compute_numeric_scales
from engine.retrieval.ranker.features import (
    DISTANCE_SUFFIX,
    NUMERIC_PREFIX,
    FeatureGroup,
    FeatureSet,
    Table,
    Weighting,
)
from engine.retrieval.ranker.parameters import HistoryEncoding
from engine.retrieval.ranker.recency import compute_time_quantiles
from engine.retrieval.ranker.settings import RankerSettings
from engine.training.base import TrainContext

# By feature: its weight for every user, and the increment for a user with a history.
_PRIOR_WEIGHTS = {
    "popularity": (1, -0.7),
    "popularity.distance": (0, -0.1),
    "is_new": (0, 3),
    "ease.all.log": (0, 0.3),
    "neighbours.all.log": (0, 0.4),
    "broad_taste.all.log": (0, 0.4),
    "tags.all.log": (0, 0.4),
}


def fit_history_encoding(context: TrainContext) -> HistoryEncoding:
    """Return the encoding of the times, ratings and event kinds in all workers' `context.rows`."""
    rows, shape, communicator = context.rows, context.shape, context.communicator
    pairs = rows.group_by_pair()
    is_present = communicator.sum(np.bincount(rows.kind, minlength=len(shape.kind_weights))) > 0
    repeat_count = communicator.sum(rows.count.sum(dtype=np.float64) - len(pairs))
    kind_log_weights = None
    if is_present.sum() > 1 or repeat_count > 0:
        kind_weights = np.array(shape.kind_weights)
        kind_log_weights = np.log(np.where(is_present, kind_weights / kind_weights[is_present].min(), 1))
    return HistoryEncoding(
        compute_time_quantiles(pairs.time, communicator),
        rating_thresholds=np.array(compute_like_thresholds(shape.scales[0])) if shape.scales else None,
        kind_log_weights=kind_log_weights,
    )


def propose_features(
    encoding: HistoryEncoding, settings: RankerSettings, context: TrainContext
) -> FeatureSet:
    """List the features to try.

    Args:
        encoding: says whether the data has an order, ratings and event kinds.
        settings: decides whether there are `fine_` embeddings.
        context: gives the item table.

    Returns:
        Every feature that the data supports.
    """
    item_table, item_count = context.item_table, context.shape.item_count
    has_tags = bool(item_table.num_columns and build_tag_matrix(item_table, item_count).nnz)
    tag_tables = [Table.TAGS] if has_tags else []
    names = [*list_count_names(encoding), "cohesion", *(["is_new"] if has_tags else [])]
    numeric_attributes = [NUMERIC_PREFIX + column for column in compute_numeric_scales(item_table)]
    names += [name + DISTANCE_SUFFIX for name in ("popularity", "activity", *numeric_attributes)]

    def add_groups(tables: list[Table], *weightings: Weighting) -> None:
        names.extend(FeatureGroup(table, weighting).name for table in tables for weighting in weightings)

    add_groups([Table.EASE, Table.TWO_HOPS, *tag_tables], Weighting.ALL)
    add_groups([Table.BROAD_TASTE, Table.TASTE, Table.SURROUNDINGS], Weighting.ALL)
    add_groups([Table.NEIGHBOURS], Weighting.ALL, Weighting.CLOSEST, Weighting.EQUAL)
    if settings.compute_fine_rank(item_count):
        add_groups([Table.FINE_TASTE, Table.FINE_SURROUNDINGS], Weighting.ALL)
    if encoding.is_ordered:
        recency_weightings = Weighting.LAST, Weighting.RECENT, Weighting.SESSION
        add_groups([Table.EASE, Table.TWO_HOPS, Table.SURROUNDINGS], *recency_weightings)
        add_groups([Table.FOLLOWS, Table.FOLLOWS_LATER, Table.PRECEDES], *recency_weightings)
        add_groups([Table.FOLLOWS_LATER], Weighting.ALL)
        add_groups([Table.NEIGHBOURS, Table.TASTE], Weighting.RECENT)
        add_groups(tag_tables, Weighting.LAST, Weighting.RECENT)
    if encoding.rating_thresholds is not None:
        add_groups([Table.EASE, Table.TASTE, *tag_tables], Weighting.LOVED, Weighting.DISLIKED)
    if encoding.kind_log_weights is not None:
        add_groups([Table.EASE, Table.NEIGHBOURS, Table.TASTE], Weighting.INTENT)
    if has_tags:
        add_groups([Table.TAG_HOLDERS], Weighting.SESSION if encoding.is_ordered else Weighting.ALL)
    return FeatureSet.from_names(names)


def create_prior_coefficients(features: FeatureSet) -> Array:
    """Return the (4, F) prior mean of the blend of the `features`. A disliked item has half the effect."""
    constant, with_history = np.array([_PRIOR_WEIGHTS.get(name, (0, 0)) for name in features.names], float).T
    return np.array([constant, with_history, np.zeros(len(constant)), -with_history / 2])
