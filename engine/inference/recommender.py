"""The Python API of a trained model."""

import logging
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal
from uuid import UUID

import numpy as np

from engine.bundle.contents import Bundle
from engine.bundle.saving import prepare_save, save_bundle
from engine.bundle.store import BundleStore
from engine.core.arrays import Array, compute_segment_ids, split_range
from engine.core.errors import InputError, format_names
from engine.core.storage import Location
from engine.core.threads import map_parallel
from engine.data.readers.sources import Source
from engine.inference.aggregate import AggregateStage
from engine.inference.criteria import CriteriaStage
from engine.inference.drivers import compute_drivers, require_drivers
from engine.inference.filters import MAX_SUGGESTED_VALUES, UnknownValue
from engine.inference.formatting import to_dataframe
from engine.inference.inputs import Pairs, is_table, read_events, read_pairs, read_ratings
from engine.inference.output import Columns, build_recommendation_columns
from engine.inference.payloads import PAIRS_PER_BATCH, QueryPlan, RecommendationBatch
from engine.inference.predict import predict_ratings
from engine.inference.query import DriversQuery, Query, RankQuery, SimilarQuery, parse_request, parse_user_ids
from engine.inference.rank import RankStage
from engine.inference.similar import SimilaritySearch

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger("multicrit")

type Id = str | int | float | bytes | Decimal | UUID | np.number  # compared as text: 42 and "42" are equal
type Ids = Id | Iterable[Id]


class Recommender:
    """A trained model, from `engine.train` or `Recommender.load`. An invalid query raises InputError."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.criteria_stage = CriteriaStage(bundle)
        self.filters = self.criteria_stage.filters
        self._aggregate_stage, self.rank_stage = AggregateStage(bundle), RankStage(bundle, self.filters)
        self._similarity_search = SimilaritySearch(bundle, self.filters)

    def __repr__(self) -> str:
        bundle = self.bundle
        return (
            f"<Recommender model={bundle.primary_model.name!r} retriever={bundle.retriever.name!r} "
            f"users={len(bundle.users)} items={len(bundle.items)} "
            f"criteria={list(bundle.schema.criteria)} version={bundle.version!r}>"
        )

    def __reduce__(self) -> tuple[type, tuple[Bundle]]:
        return Recommender, (self.bundle,)

    @classmethod
    def load(cls, location: Location, version: str | None = None) -> "Recommender":
        """Return the model at `location`, a path or URL: its live version, `version`, or `BUNDLE@VERSION`."""
        return cls(BundleStore(location).load(version))

    def save(self, location: Location, *, hold: bool = False, force: bool = False) -> str:
        """Add this model to a bundle as a new version, and return the version's name.

        Args:
            location: the bundle's path or URL.
            hold: save the version without making it live; `engine.promote` does that later.
            force: make it live even if it fails the checks against the live version.

        Raises:
            HeldBackError: the version is saved, but failed those checks and is not live.
        """
        return save_bundle(location, self.bundle, prepare_save(location), hold, force)[0].report_status()

    @property
    def users(self) -> list[str]:
        """The ids of all users."""
        return self.bundle.users.ids.to_pylist()

    @property
    def items(self) -> list[str]:
        """The ids of all items."""
        return self.bundle.items.ids.to_pylist()

    def describe(self) -> dict[str, Any]:
        """Return the model's name, version, capabilities, sizes, scales, settings and training summary."""
        bundle, retriever = self.bundle, self.bundle.retriever
        scales = [asdict(scale) for scale in bundle.schema.scales]
        return {
            "model": bundle.primary_model.name,
            "version": bundle.version,
            "has": bundle.capabilities,
            "users": len(bundle.users),
            "items": len(bundle.items),
            "scale": scales[0] if scales else None,
            "criteria": dict(zip(bundle.schema.criteria, scales[1:], strict=True)),
            "event_kinds": list(bundle.schema.kinds),
            "item_columns": bundle.catalogue.column_names,
            "settings": bundle.primary_model.settings.model_dump(mode="json"),
            "retriever": {"name": retriever.name, "settings": retriever.settings.model_dump(mode="json")},
            "training": bundle.training,
        }

    def predict(
        self,
        pairs: Source | Ids,
        item: Ids | None = None,
        *,
        probabilities: bool = False,
        given_criteria: bool = False,
    ) -> "pd.DataFrame":
        """Predict the overall rating and the criteria of user-item pairs.

        Args:
            pairs: a table or file of users, items and optional dates; a list of `(user, item)`; or, with
                `item`, one user id or a list of them.
            item: one item id or a list of them. Two lists must have the same length.
            probabilities: add a `probability.VALUE` column for each level of the overall rating.
            given_criteria: predict the overall rating conditional on the criteria in the table `pairs`,
                and add the column `given_criteria`, which counts them.

        Returns:
            One row per pair, in input order: `user`, `item`, `overall` (the expected rating), `stars` (the
            median), `std`, `criteria.NAME`, and `user_status` and `item_status` ("known" or "cold").
        """
        if item is None and is_table(pairs):
            pairs = self.read_pairs(pairs, given_criteria)
        elif given_criteria:
            raise InputError("With given_criteria=True, pass a table of users, items and criteria.")
        else:
            pairs = Pairs.from_ids(pairs, item)
        return to_dataframe(predict_ratings(self.bundle, pairs, probabilities))

    def drivers(
        self, user: Id | None = None, *, item: Id | None = None, peers: str | None = None
    ) -> "pd.DataFrame":
        """Report each criterion's weight in the overall rating. Weights are associations, not causes.

        Args:
            user: report this user's weights. With neither `user` nor `item`, report the global weights.
            item: compare this item with its peers, which by default are all other reviewed items.
            peers: an item table column in which the peers must have the same value as `item`.

        Returns:
            One row per `criterion`, with its `weight` (overall points per criterion point) and that weight's
            `std`. For an item, `std` is replaced by its `rating`, the `peers`' mean rating, `gap` (peers -
            rating), `gain` (weight * gap) and `peer_count`. The largest weight or gain is first.
        """
        query = parse_request(DriversQuery, {"user": user, "item": item, "peers": peers})
        return to_dataframe(compute_drivers(self.bundle, query, self.filters))

    def recommend(
        self,
        user: Ids | None = None,
        k: int = 10,
        *,
        ratings: Source = None,
        events: Source = None,
        filter: Mapping[str, Any] | None = None,
        weights: Mapping[str, float] | None = None,
        min: Mapping[str, float] | None = None,
        boost: Mapping[Any, float] | None = None,
        max_per: Mapping[str, int] | None = None,
        only: Ids | None = None,
        exclude: Ids | None = None,
        include_rated: bool = False,
        fill: bool = False,
        explain: bool = False,
        rank_by: Literal["match", "rating", "pareto"] = "match",
    ) -> "pd.DataFrame":
        """Recommend the top k items of the catalogue.

        Args:
            user: one user id or several. None or an unknown id is a cold-start user.
            k: the maximum number of items per user.
            ratings: ratings to add to the history for this query: a table or file with the reviews' columns,
                or a list of `{"item", "overall", "criteria"}`.
            events: events to add likewise, oldest first: a table or file, or a list of item ids or of
                `{"item", "kind", "count"}`. A negative kind, such as "dismiss", excludes its item.
            filter: conditions by item table column, as in `{"city": ["Rome", "Oslo"], "price": {"<=": 150}}`.
                The operators are `=`, `!=`, `<`, `<=`, `>`, `>=` and `has`.
            weights: importance by criterion, from 0 to 100. The default is 1.
            min: lower bounds on predicted ratings, by criterion or for "overall".
            boost: score multipliers by item id.
            max_per: by item table column, the maximum number of items with the same value.
            only: the item ids to choose from.
            exclude: the item ids to leave out.
            include_rated: allow the items of the user's reviews and positive events.
            fill: if fewer than k items pass `filter`, append those nearest to passing, and add `misses`.
            explain: add `lifts` and `lowers` (notable criteria) and `because` (influential history items).
            rank_by: "match" sorts by score, "rating" by `overall`, and "pareto" by the criteria's fronts.

        Returns:
            One row per user and item, best first: `user`, `rank`, `item`, `score` (interaction probability
            times predicted satisfaction), `overall` (the expected rating), `stars` (the median), `std`,
            `criteria.NAME`, `user_status` ("known", "folded-in" or "cold"), `item_status` ("known" or
            "cold") and, with `boost`, `boosted`.
        """
        return self._run_query(Query, locals())

    def rank(
        self,
        user: Ids | None = None,
        items: Ids | None = None,
        *,
        k: int | None = None,
        ratings: Source = None,
        events: Source = None,
        filter: Mapping[str, Any] | None = None,
        weights: Mapping[str, float] | None = None,
        min: Mapping[str, float] | None = None,
        boost: Mapping[Any, float] | None = None,
        max_per: Mapping[str, int] | None = None,
        only: Ids | None = None,
        exclude: Ids | None = None,
        include_rated: bool = True,
        fill: bool = False,
        explain: bool = False,
        rank_by: Literal["match", "rating", "pareto"] = "match",
    ) -> "pd.DataFrame":
        """Sort the given items, such as the results of a search. `recommend` has the arguments' formats.

        Args:
            user: one user id or several. None or an unknown id is a cold-start user.
            items: the item ids to sort; required. An unknown id is ranked as a cold-start item.
            k: the maximum number of items per user; None for all.
            ratings, events: interactions to add to the history. A rejected item is last, with score 0.
            filter, min: remove the items that fail these conditions or lower bounds on predicted ratings.
            weights, boost: criterion weights, and score multipliers by item id.
            max_per: by item table column, the number of items with one value after which others go last.
            only, exclude: the item ids to keep, and to remove.
            include_rated: keep the items of the user's reviews and positive events.
            fill: move the items that fail `filter` last instead of removing them, and add `misses`.
            explain: add `lifts`, `lowers` and `because`.
            rank_by: "match" sorts by score, "rating" by `overall`, and "pareto" by the criteria's fronts.

        Returns:
            One row per user and distinct item, best first, with the columns of `recommend`.
        """
        return self._run_query(RankQuery, {**locals(), "k": sys.maxsize if k is None else k})

    def similar(
        self,
        item: Id | None = None,
        *,
        user: Id | None = None,
        k: int = 10,
        filter: Mapping[str, Any] | None = None,
    ) -> "pd.DataFrame":
        """Find the items most similar to an item, or the users most similar to a user.

        Args:
            item, user: a known id. Pass exactly one of the two.
            k: the maximum number of results.
            filter: with `item`, conditions that the results must meet, as in `recommend`.

        Returns:
            One row per result, most similar first: `rank`, `item` or `user`, and `score`, from 0 to 1.
        """
        fields = {"item": item, "user": user, "k": k, "filter": {} if filter is None else filter}
        return to_dataframe(self.compute_similar_columns(parse_request(SimilarQuery, fields)))

    # The methods below serve the CLI, the HTTP service and evaluation.

    def find_similar(self, query: SimilarQuery) -> tuple[Columns, list[UnknownValue]]:
        """Return the columns of `similar` for `query`, and its filter values that no item has."""
        return self._similarity_search.search(query)

    def compute_similar_columns(self, query: SimilarQuery) -> Columns:
        """Return the columns of `similar` for `query`, and log its filter values that no item has."""
        columns, unknown_values = self.find_similar(query)
        self._log_unknown_values(unknown_values)
        return columns

    def recommend_in_batches(
        self, query: Query, user_ids: Sequence[str | None], user_indices: Array | None = None
    ) -> Iterator[Columns]:
        """Return the columns of `recommend` under `query`, in one or more batches of `user_ids`.

        Passing their (U,) `user_indices` saves looking them up.
        """
        if not len(user_ids):
            return self.recommend_in_batches(query.model_copy(update={"only": []}), [None])
        user_indices = self.bundle.users.get_indices(user_ids) if user_indices is None else user_indices
        plans = self._plan_batches(query, user_ids, user_indices)
        return map_parallel(
            lambda plan: build_recommendation_columns(self.bundle, self.run_stages([plan])), plans
        )

    def run_stages(self, plans: Sequence[QueryPlan]) -> RecommendationBatch:
        """Return the recommendations for `plans`, computed as one batch."""
        candidates, prediction = self.criteria_stage(plans)
        return self.rank_stage(candidates, self._aggregate_stage(prediction))

    def recommend_item_indices(self, user_indices: Array, query: Query) -> Array:
        """Return the (U, k) recommended item indices for (U,) `user_indices` and `query`, padded with -1."""
        items, start = np.full((len(user_indices), query.k), -1), 0
        plans = self._plan_batches(query, [None] * len(user_indices), user_indices)
        for result in map_parallel(lambda plan: self.run_stages([plan]), plans):
            rows = compute_segment_ids(result.offsets)
            items[start + rows, np.arange(len(rows)) - result.offsets[rows]] = result.item
            start += len(result.user_batch)
        return items

    def read_pairs(self, source: Source, given_criteria: bool) -> Pairs:
        """Return the pairs in the table or file `source`, with their criteria if `given_criteria`."""
        if given_criteria:
            require_drivers(self.bundle)
        return read_pairs(source, self.bundle.schema, self.bundle.model.uses_dates, given_criteria)

    def _run_query(self, query_type: type[Query], arguments: Mapping[str, Any]) -> "pd.DataFrame":
        """Answer a call whose `arguments` hold every field of `query_type`. None is an empty collection."""
        fields = {
            name: arguments[name]
            for name, field in query_type.model_fields.items()
            if arguments[name] is not None or field.default_factory is None
        }
        users = fields.pop("user")
        for name, read_table in (("ratings", read_ratings), ("events", read_events)):
            if name in fields and is_table(fields[name]):
                fields[name] = read_table(fields[name], self.bundle.schema)
        return to_dataframe(
            *self.recommend_in_batches(parse_request(query_type, fields), parse_user_ids(users))
        )

    def _plan_batches(
        self, query: Query, user_ids: Sequence[str | None], user_indices: Array
    ) -> list[QueryPlan]:
        plan = self.criteria_stage.plan_query(query)
        if plan.ranking.unknown_items:
            effect = (
                "are not used" if plan.items_to_rank is None else "are ranked as cold, and not used otherwise"
            )
            log.warning("Unknown items %s: %s.", effect, format_names(plan.ranking.unknown_items, 5))
        self._log_unknown_values(plan.ranking.unknown_values)
        batch_size = 1 + PAIRS_PER_BATCH // max(plan.candidate_count + len(query.boost), 1)
        batches = split_range(len(user_ids), batch_size) if len(user_ids) else []
        return [plan.replace_users(user_ids[batch], user_indices[batch]) for batch in batches]

    def _log_unknown_values(self, unknown_values: Sequence[UnknownValue]) -> None:
        for entry in self.filters.suggest_values(unknown_values[:MAX_SUGGESTED_VALUES]):
            column, value, nearest = (
                entry["column"],
                format_names([entry["value"]]),
                format_names(entry["nearest"]),
            )
            log.warning("No item has %s in the column %r. The nearest are %s.", value, column, nearest)
