"""Validation of a query against a bundle. Every query error is raised here, so that none fails a batch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from engine.bundle.contents import Bundle
from engine.core.arrays import Array
from engine.core.errors import InputError, format_names
from engine.data.column_names import normalize_name
from engine.data.event_kinds import normalize_kind
from engine.data.feedback import UNKNOWN_KIND_CODES
from engine.data.interactions import REVIEW, Interactions
from engine.data.schema import Schema
from engine.data.user_batches import UserBatch
from engine.data.vocabulary import Vocabulary
from engine.inference.filters import ItemFilters
from engine.inference.payloads import Boosts, QueryPlan, RankingOptions
from engine.inference.query import Query, RankQuery

_QUERY_TIME = 1e15  # later than any stored time; a query's ratings have it, and its events follow
_EXTRA_CANDIDATE_COUNT = 10


def build_plan(bundle: Bundle, filters: ItemFilters, query: Query) -> QueryPlan:
    """Return `query` as a plan for `bundle`, whose item table `filters` indexes, or raise InputError."""
    model_name, criteria = bundle.primary_model.name, bundle.schema.criteria
    if (query.rank_by != "match" or query.min or query.weights) and not bundle.capabilities["ratings"]:
        raise InputError(f"{model_name} predicts no ratings, so it takes no weights, min or rank_by.")
    needs_criteria = query.weights or query.rank_by == "pareto" or query.min.keys() - {"overall"}
    if needs_criteria and not (bundle.model.has_criteria and criteria):
        raise InputError(f"This {model_name} model predicts no criteria to weight, bound or rank by.")
    unknown_values = filters.validate(query.filter)
    for column in query.max_per:
        filters.require_column(column, "max_per")
    min_ratings = np.array(_order_by_name(query.min, ("overall", *criteria), -np.inf)) if query.min else None
    weights = _order_by_name(query.weights, criteria, 1.0)
    encoder = _ItemEncoder(bundle.items)
    given_items = encoder.encode(_select_ids_to_rank(query)) if isinstance(query, RankQuery) else None
    interactions = _encode_interactions(bundle.schema, query, encoder)
    allowed_items = None if query.only is None else encoder.encode(query.only)
    boosts = _encode_boosts(query.boost, encoder) if query.boost else None
    ranking = RankingOptions(
        k=query.k,
        rank_by=query.rank_by,
        max_per=query.max_per,
        fill=query.fill,
        explain=query.explain,
        filter_columns=tuple(query.filter),
        keep_all=given_items is not None,
        weights=np.array(weights) if set(weights) - {1} else None,
        min_ratings=min_ratings,
        boosts=boosts,
        unknown_items=tuple(encoder.unknown_ids),
        unknown_values=unknown_values,
    )
    count = _count_candidates(ranking, len(bundle.items)) if given_items is None else len(given_items)
    user_indices = bundle.users.get_indices([query.user])
    return QueryPlan(
        query, ranking, [query.user], user_indices, interactions, allowed_items, given_items, count
    )


def build_user_batch(bundle: Bundle, plans: Sequence[QueryPlan]) -> UserBatch:
    """Return the users of `plans`, with each plan's interactions merged into their histories in `bundle`."""
    users = UserBatch.from_stored(np.concatenate([plan.user_indices for plan in plans]), bundle.history)
    if not any(plan.interactions for plan in plans):
        return users
    by_user = [plan.interactions for plan in plans for _ in plan.users]
    user_indices = np.arange(len(by_user), dtype=np.int32).repeat([len(rows or ()) for rows in by_user])
    added = replace(Interactions.concatenate(*filter(None, by_user)), user=user_indices)
    merged, source_indices = Interactions.concatenate(users.history.to_interactions(), added).deduplicate()
    merged = bundle.feedback.mark_withdrawn(merged, source_indices >= len(users.history.item))
    has_new_rows = np.bincount(added.user, minlength=len(users)) > 0
    has_new_reviews = np.bincount(added.select_reviews().user, minlength=len(users)) > 0
    return UserBatch(users.row, merged.to_histories(), has_new_rows, has_new_reviews)


def encode_ratings(
    schema: Schema, item_id: str, overall: float, criteria: Mapping[str, float | None]
) -> list[float]:
    """Return the `overall` and `criteria` ratings of `item_id` in `schema` order, with NaN where missing."""
    if not schema.scales:
        raise InputError("A model trained without ratings takes no `ratings`. Pass the items as `events`.")
    values = [overall, *_order_by_name(criteria, schema.criteria, np.nan)]
    for name, scale, value in zip(("overall", *schema.criteria), schema.scales, values, strict=True):
        if value < scale.low or value > scale.high:
            raise InputError(
                f"The {name} rating of {format_names([item_id])} is {value:g}, "
                f"outside the scale {scale.low:g} to {scale.high:g}."
            )
    return values


class _ItemEncoder:
    """Encodes one query's item ids. The n-th distinct unknown id becomes `~n`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.unknown_ids: dict[str, int] = {}

    def encode(self, ids: Sequence[str]) -> Array:
        """Return the item index of each of `ids`."""
        items = self._vocabulary.get_indices(ids)
        for index in np.flatnonzero(items < 0).tolist():
            items[index] = ~self.unknown_ids.setdefault(ids[index], len(self.unknown_ids))
        return items


def _count_candidates(ranking: RankingOptions, item_count: int) -> int:
    """Return the whole catalogue's size where the retriever's order cannot bound the result."""
    has_complex_quota = len(ranking.max_per) > 1 or (ranking.max_per and ranking.fill)
    if ranking.rank_by != "match" or ranking.min_ratings is not None or has_complex_quota:
        return item_count
    return min(item_count, (2 * ranking.k + _EXTRA_CANDIDATE_COUNT) * (1 if ranking.weights is None else 2))


def _order_by_name(values: Mapping[str, float | None], names: tuple[str, ...], default: float) -> list[float]:
    """Return `values` in the order of `names`. A name matches exactly, or else after normalisation."""
    index_by_name, ordered = _index_names(names), [default] * len(names)
    for name, value in values.items():
        index = index_by_name[name] if name in index_by_name else index_by_name.get(normalize_name(name))
        if index is None:
            raise InputError(
                f"There is no criterion {format_names([name])}. The choices are {format_names(names)}."
            )
        ordered[index] = default if value is None else value
    return ordered


@lru_cache(16)
def _index_names(names: tuple[str, ...]) -> dict[str, int]:
    index_by_name = {name: index for index, name in enumerate(names)}
    return {normalize_name(name): index for name, index in index_by_name.items()} | index_by_name


def _select_ids_to_rank(query: RankQuery) -> list[str]:
    allowed_ids = set(query.items if query.only is None else query.only) - set(query.exclude)
    return [item_id for item_id in dict.fromkeys(query.items) if item_id in allowed_ids]


def _encode_boosts(factors: Mapping[str, float], encoder: _ItemEncoder) -> Boosts:
    items = encoder.encode(list(factors))
    order = items.argsort()
    return Boosts(items[order], np.array(list(factors.values()))[order])


def _encode_interactions(schema: Schema, query: Query, encoder: _ItemEncoder) -> Interactions | None:
    """Return the query's ratings and events, without those of unknown items."""
    ratings, events = query.ratings, query.events
    if not (ids := [rating.item for rating in ratings] + [event.item for event in events]):
        return None
    values = [encode_ratings(schema, rating.item, rating.overall, rating.criteria) for rating in ratings]
    kind_codes = {kind: _encode_kind(schema, kind) for kind in {event.kind for event in events}}
    rows = Interactions(
        item=encoder.encode(ids).astype(np.int32),
        values=np.array(values + [[np.nan] * len(schema.scales)] * len(events), np.float32),
        time=_QUERY_TIME + np.array([0] * len(ratings) + list(range(1, len(events) + 1))),
        kind=np.array([REVIEW] * len(ratings) + [kind_codes[event.kind] for event in events], np.uint8),
        count=np.array([1] * len(ratings) + [event.count for event in events], np.float32),
        withdrawn=np.zeros(len(ids), bool),
        user=np.zeros(len(ids), np.int32),
        user_count=1,
    )
    return rows.select_rows(rows.item >= 0) if encoder.unknown_ids else rows


def _encode_kind(schema: Schema, kind: str | None) -> int:
    """Accept any kind, so that no update to the bundle makes a valid query fail."""
    name = normalize_kind(kind or "")
    for code, known_kind in enumerate(schema.kinds, 1):
        if normalize_kind(known_kind) == name or (not name and schema.get_event_weight(known_kind) > 0):
            return code
    return UNKNOWN_KIND_CODES[int(np.sign(schema.get_event_weight(name)))]
