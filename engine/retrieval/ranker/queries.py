"""Training queries: held-out interactions as targets, each with the history before it."""

from dataclasses import dataclass, replace

import numpy as np

from engine.core.arrays import Array, find_run_starts
from engine.core.communicator import Communicator
from engine.data.interactions import Histories, Interactions
from engine.retrieval.ranker.history import compute_intent, count_later_items
from engine.retrieval.ranker.parameters import RankerParameters
from engine.retrieval.ranker.recency import compute_ages, compute_time_quantiles
from engine.retrieval.ranker.settings import RankerStream
from engine.training.base import TrainContext

MAX_TARGETS = 8  # in one query
# Items that are hidden from the tables to simulate new ones: their number, and bounds on their fraction.
_HIDDEN_ITEM_COUNT, _HIDDEN_FRACTION_BOUNDS = 40, (0.03, 0.12)
_MAX_SHORT_LENGTH = 8  # of a history
_MIN_SHORT_FRACTION = 0.2  # of the queries
_MAX_COLD_START_QUERIES = 1000
_WARM_TARGET_WEIGHT = 0.02  # in cold-start queries, so that data with no cold-start user has some


@dataclass(frozen=True)
class TrainingQueries:
    """Q points in time at which a user interacted with some items.

    Attributes:
        users: (Q,), -1 for a cold-start user.
        times: (Q,) of the targets; infinity for data with no order.
        targets: (Q, MAX_TARGETS) items, padded with -1.
        target_weights: (Q, MAX_TARGETS) sample weights, padded with 0.
        max_lengths: (Q,) the history is truncated to this many items: the latest, or random undated ones.
        is_undated: (Q,) whether its items get one timestamp, like the ratings that come with a request.
    """

    users: Array
    times: Array
    targets: Array
    target_weights: Array
    max_lengths: Array
    is_undated: Array

    def __len__(self) -> int:
        return len(self.users)

    def select(self, rows: Array | slice) -> "TrainingQueries":
        """Return the queries at `rows`, which is a slice, a mask or indices."""
        return TrainingQueries(*(column[rows] for column in vars(self).values()))

    def build_histories(
        self, user_histories: Histories, rng: np.random.Generator
    ) -> tuple[Histories, Histories]:
        """Cut each query's history from its user's.

        Args:
            user_histories: of all this worker's users.
            rng: breaks ties in truncation.

        Returns:
            The Q truncated histories that the ranker sees, and the Q full ones before the targets.
        """
        full = user_histories.select_users(self.users)
        full = full.select_rows(~(full.time >= self.times[full.user_index]))  # keeps undated rows
        if (self.max_lengths >= full.lengths).all():
            return full, full
        pairs = full.group_by_pair()
        order = np.lexsort((count_later_items(pairs) + rng.random(len(pairs.item)), pairs.user_index))
        recency_ranks = np.empty(len(order), np.int64)
        recency_ranks[order] = np.arange(len(order)) - pairs.offsets[pairs.user_index]
        pair_indices = find_run_starts(full.user_index, full.item).cumsum() - 1
        visible = full.select_rows(recency_ranks[pair_indices] < self.max_lengths[full.user_index])
        return replace(
            visible, time=np.where(self.is_undated[visible.user_index], np.inf, visible.time)
        ), full


@dataclass(frozen=True)
class Fold:
    """One holdout split. All rows of a user-item pair are on the same side.

    Attributes:
        held_out_rows: the latest rows if the data is ordered, and otherwise random ones.
        remaining_rows: the others.
        table_rows: the remaining rows, without the items that simulate new ones.
        histories: what the queries' histories are cut from. If ordered, they include the held-out rows.
        is_unseen: (I,) whether an item has no row on either side.
        is_ordered: whether the data has a time order.
    """

    held_out_rows: Interactions
    remaining_rows: Interactions
    table_rows: Interactions
    histories: Histories
    is_unseen: Array
    is_ordered: bool


def split_fold(is_ordered: bool, fraction: float, context: TrainContext) -> Fold:
    """Hold out rows.

    Args:
        is_ordered: whether to split by time.
        fraction: of the user-item pairs to hold out.
        context: gives the rows and the seed.

    Returns:
        This worker's part of the fold.
    """
    rows, item_count = context.rows, context.shape.item_count
    pair_times = rows.group_by_pair().time
    if is_ordered:
        quantiles = compute_time_quantiles(pair_times, context.communicator)
        max_age = max(fraction, compute_ages(quantiles[-1:], quantiles).min(initial=1))
        is_held_out = (compute_ages(pair_times, quantiles) <= max_age) & ~np.isnan(pair_times)
        is_held_out &= len(quantiles) > 0
    else:
        is_held_out = context.create_worker_rng(RankerStream.HOLDOUT).random(len(pair_times)) < fraction
    is_held_out = is_held_out[(find_run_starts(rows.user, rows.item) | (rows.user < 0)).cumsum() - 1]
    remaining_rows = table_rows = rows.select_rows(~is_held_out)
    if context.item_table.num_columns:
        hidden_fraction = np.clip(_HIDDEN_ITEM_COUNT / item_count, *_HIDDEN_FRACTION_BOUNDS)
        is_hidden = (
            context.create_shared_rng(RankerStream.COLD_START_ITEMS).random(item_count) < hidden_fraction
        )
        table_rows = remaining_rows.select_rows(~is_hidden[remaining_rows.item])
    histories = (rows if is_ordered else remaining_rows).to_histories()
    is_unseen = context.communicator.sum(np.bincount(rows.item, minlength=item_count)) == 0
    return Fold(rows.select_rows(is_held_out), remaining_rows, table_rows, histories, is_unseen, is_ordered)


def create_queries(
    fold: Fold, parameters: RankerParameters, max_count: int, context: TrainContext
) -> TrainingQueries:
    """Turn a fold's held-out rows into queries.

    Args:
        fold: the split.
        parameters: built from its `table_rows`.
        max_count: the approximate number of full-history queries over all workers.
        context: gives the workers and the seed.

    Returns:
        This worker's queries with full histories, then with truncated ones, then with none.
    """
    rng, communicator = context.create_worker_rng(RankerStream.QUERIES), context.communicator
    held_out, held_out_users = fold.held_out_rows.to_visitor_histories()
    pairs, kind_log_weights = held_out.group_by_pair(), parameters.encoding.kind_log_weights
    users, items, weights = held_out_users[pairs.user_index], pairs.item, np.ones(len(pairs.item))
    if kind_log_weights is not None:
        weights = np.exp(compute_intent(held_out, kind_log_weights))
    times = pairs.time if fold.is_ordered else np.full(len(users), np.inf)
    first_times = np.full(len(fold.histories) + 1, np.inf)  # the last entry is for user -1
    np.minimum.at(first_times, fold.histories.user_index, np.fmax(fold.histories.time, -np.inf))
    is_warm = first_times[users] < times

    warm = _group_into_baskets(users[is_warm], times[is_warm], items[is_warm], weights[is_warm], rng)
    warm = _subsample_by_weight(warm, max_count, rng, communicator)
    truncated = _create_truncated_queries(
        warm, fold.histories, parameters.statistics.popularity, rng, communicator
    )
    cold_weights = np.where(is_warm, _WARM_TARGET_WEIGHT, 1) * weights
    cold = _create_cold_start_queries(items, cold_weights, _MAX_COLD_START_QUERIES // communicator.size, rng)
    columns = zip(*(vars(queries).values() for queries in (warm, truncated, cold)), strict=True)
    return TrainingQueries(*map(np.concatenate, columns))


def _create_untruncated_queries(
    users: Array, times: Array, targets: Array, weights: Array
) -> TrainingQueries:
    max_lengths = np.full(len(users), np.iinfo(np.int32).max)
    return TrainingQueries(users, times, targets, weights, max_lengths, np.zeros(len(users), bool))


def _group_into_baskets(
    users: Array, times: Array, items: Array, weights: Array, rng: np.random.Generator
) -> TrainingQueries:
    """Return a query for each user and time, or several if it has more than `MAX_TARGETS` items."""
    order = np.lexsort((rng.random(len(users)), times, users))
    users, times, items, weights = users[order], times[order], items[order], weights[order]
    # A user's total weight becomes its square root, so that the most active users do not dominate.
    weights = weights / np.sqrt(np.bincount(users, weights))[users]
    starts = np.flatnonzero(find_run_starts(users, times))
    columns = (np.arange(len(users)) - starts.repeat(np.diff(starts, append=len(users)))) % MAX_TARGETS
    is_first = columns == 0
    rows, shape = is_first.cumsum() - 1, (is_first.sum(), MAX_TARGETS)
    targets, target_weights = np.full(shape, -1), np.zeros(shape)
    targets[rows, columns], target_weights[rows, columns] = items, weights
    return _create_untruncated_queries(users[is_first], times[is_first], targets, target_weights)


def _subsample_by_weight(
    queries: TrainingQueries, max_count: int, rng: np.random.Generator, communicator: Communicator
) -> TrainingQueries:
    """Sample queries in proportion to their weights, and divide the weights by the inclusion probability."""
    weights = queries.target_weights.sum(1)
    query_count, total_weight = communicator.sum([len(queries), weights.sum()])
    if query_count <= max_count:
        return queries
    probabilities = np.minimum(weights * max_count / total_weight, 1)
    target_weights = queries.target_weights / probabilities[:, None] * min(max_count / total_weight, 1)
    return replace(queries, target_weights=target_weights).select(rng.random(len(queries)) < probabilities)


def _create_truncated_queries(
    queries: TrainingQueries,
    histories: Histories,
    popularity: Array,
    rng: np.random.Generator,
    communicator: Communicator,
) -> TrainingQueries:
    """Return copies of long-history queries, truncated to make up for a shortage of short histories.

    A user with a long history eventually reaches every popular item, whatever their taste, while a new
    user's few items show what they came for. So targets are weighted by inverse popularity here.
    """
    is_long = histories.get_lengths(queries.users) > _MAX_SHORT_LENGTH
    query_count, long_count = communicator.sum([len(queries), is_long.sum()])
    shortage = _MIN_SHORT_FRACTION * query_count - (query_count - long_count)
    copies = queries.select(is_long & (rng.random(len(queries)) * long_count < shortage))
    weights = copies.target_weights * (popularity[copies.targets] + 1) ** -1.0
    old_total, new_total = communicator.sum([copies.target_weights.sum(), weights.sum()]) + 1e-12
    return replace(
        copies,
        target_weights=weights * old_total / new_total,
        max_lengths=rng.integers(1, _MAX_SHORT_LENGTH + 1, len(copies)),
        is_undated=rng.random(len(copies)) < 0.5,
    )


def _create_cold_start_queries(
    items: Array, weights: Array, max_count: int, rng: np.random.Generator
) -> TrainingQueries:
    """Return queries with no history, whose targets are sampled from the `items` by their `weights`."""
    count = min(max_count, -(-len(items) // (4 * MAX_TARGETS)))
    shape = count, MAX_TARGETS
    targets = rng.choice(items, shape, p=weights / weights.sum()) if count else np.zeros(shape, np.int64)
    target_weights = np.full(shape, min(weights.sum() / max(targets.size, 1), 1))
    return _create_untruncated_queries(np.full(count, -1), np.zeros(count), targets, target_weights)
