"""The data that passes between the stages, within one process or between the replicas of a service.

criteria:   list[Plan]             ->  Candidates, CriteriaPrediction
aggregate:  CriteriaPrediction     ->  Estimate
rank:       Candidates, Estimate   ->  Lists

A batch has U users, those of each plan in turn. I is the number of items, and C the number of criteria.
An item is a catalogue index. An unknown item is negative, and `~item` indexes its query's `unknown_items`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from engine.core.arrays import Array
from engine.data.interactions import Interactions
from engine.data.user_batches import UserBatch
from engine.inference.filters import UnknownValue
from engine.inference.query import Query
from engine.models.base import Estimate

PAIRS_PER_BATCH = 16_384


@dataclass(frozen=True)
class Boosts:
    """The (B,) boosted items in ascending order, and their (B,) score multipliers."""

    item: Array
    factor: Array

    def get_factors(self, items: Array) -> Array:
        """Return the multiplier of each of `items`; 1 for an item with no boost."""
        indices = self.item.searchsorted(items).clip(max=len(self.item) - 1)
        return np.where(self.item[indices] == items, self.factor[indices], 1.0)


class RankingOptions(NamedTuple):
    """The part of a query that the rank stage needs. It is kept small, since it is sent with the candidates.

    Attributes:
        k, rank_by, max_per, fill, explain: as in `Query`.
        filter_columns: the keys of `Query.filter`.
        keep_all: whether items that exceed `max_per` are moved last instead of being removed.
        weights: (C,) criterion weights; None if all are 1.
        min_ratings: (1 + C,) lower bounds on the overall rating and on each criterion.
        unknown_items: the query's item ids that the catalogue lacks, except for those in `exclude`.
        unknown_values: the filter values that no item has.
    """

    k: int
    rank_by: str
    max_per: Mapping[str, int]
    fill: bool
    explain: bool
    filter_columns: Sequence[str]
    keep_all: bool
    weights: Array | None
    min_ratings: Array | None
    boosts: Boosts | None
    unknown_items: Sequence[str]
    unknown_values: Sequence[UnknownValue]


Rankings = list[tuple[RankingOptions, int, int]]  # by plan: its options, and the start and stop of its users


class QueryPlan(NamedTuple):
    """A query for N users that has been validated against a bundle, with its ids encoded as indices.

    Attributes:
        users: the N user ids; None for an anonymous user.
        rows: (N,) the user indices; -1 for an unknown user.
        interactions: the query's ratings and events, attributed to user 0.
        allowed_items: the items of `Query.only`; None for all items.
        given: the distinct `RankQuery.items` that pass `only` and `exclude`, in input order.
        candidate_count: the number of candidates to retrieve for each user.
    """

    query: Query
    ranking: RankingOptions
    users: Sequence[str | None]
    user_indices: Array
    interactions: Interactions | None
    allowed_items: Array | None
    items_to_rank: Array | None
    candidate_count: int

    def replace_users(self, user_ids: Sequence[str | None], user_indices: Array) -> "QueryPlan":
        """Return this plan for the users with `user_ids` and `user_indices`."""
        return self._replace(users=user_ids, user_indices=user_indices)


@dataclass(frozen=True)
class _UserItemPairs:
    """P user-item pairs, grouped by user.

    Attributes:
        users: the U user ids.
        user_batch: the same users, with their queries' ratings and events added to their histories.
        offsets: (U + 1,). User `u` has the pairs from `offsets[u]` to `offsets[u + 1]`.
        item: (P,) item indices.
        criteria: (P, C) predicted criteria. C is 0 if the model predicts none.
    """

    rankings: Rankings
    users: list[str | None]
    user_batch: UserBatch
    offsets: Array
    item: Array
    criteria: Array


@dataclass(frozen=True)
class Candidates(_UserItemPairs):
    """The pairs to rank. Their order breaks ties: by item index, or the input order of a `RankQuery`.

    Attributes:
        probability: (P,) that the item is the user's next interaction, times its acceptance rate.
        failed_filters, filter_distance: (P,) from `Filters.compute_misses`; 0 without `Query.fill`.
            The distance is infinite for a dropped or rejected item of a `RankQuery`, which puts it last.
    """

    probability: Array
    failed_filters: Array
    filter_distance: Array


@dataclass(frozen=True)
class RecommendationBatch(_UserItemPairs):
    """The recommended pairs, with each user's best item first.

    Attributes:
        score: (P,) the ranking scores.
        estimate: the pairs' overall ratings.
        notes: the optional (P,) output columns, by name. A value is None if its query did not request it.
    """

    score: Array
    estimate: Estimate
    optional_columns: dict[str, Array]
