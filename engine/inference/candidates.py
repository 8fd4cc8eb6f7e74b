"""Candidate generation: retrieval under a query's filters, exclusions, boosts and quotas."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from engine.bundle.contents import Bundle
from engine.core.arrays import Array, encode_pairs, find_top_k, take_rows
from engine.data.interactions import Histories
from engine.data.user_batches import UserBatch
from engine.inference.filters import ItemFilters
from engine.inference.payloads import QueryPlan
from engine.inference.probabilities import ProbabilityPredictor
from engine.inference.query import Query
from engine.inference.rejections import compute_acceptance_rates, select_rejections
from engine.inference.scoring import compute_criterion_exponents, compute_criterion_scores
from engine.retrieval.base import RetrievalRequest

_Retrieved = tuple[Array, Array]  # item indices, padded with -1, and their probabilities

_EXTRA_CANDIDATES_PER_GROUP = 4  # beyond twice the group's quota


class CandidateGenerator:
    def __init__(self, bundle: Bundle, filters: ItemFilters) -> None:
        self._bundle, self._retriever, self._filters = bundle, bundle.retriever, filters
        self._predictor = ProbabilityPredictor(bundle)

    def generate(self, plan: QueryPlan, users: UserBatch) -> tuple[Array, Array, Array, Array, Array]:
        """Return the candidates of U `users` under `plan`.

        Returns:
            (U,) candidate counts; and (P,) `item`, `probability`, `failed_filters` and `filter_distance`,
            as in `Candidates`.
        """
        query, rejections = plan.query, select_rejections(self._bundle, users.history)
        users = self._bundle.feedback.select_user_preferences(users, self._bundle.history)
        misses = self._filters.compute_misses(query.filter) if query.fill and query.filter else None
        if plan.items_to_rank is None:
            distances = None if misses is None else misses.distance[:-1]
            item_matrix, probabilities = _sort_by_item(*self._retrieve(plan, users, rejections, distances))
            is_candidate = item_matrix >= 0
        else:
            item_matrix, probabilities, is_candidate = self._score_given_items(
                query, plan.items_to_rank, users
            )
        items, probabilities = item_matrix[is_candidate], probabilities[is_candidate]
        if self._acceptance_rates is not None:
            probabilities *= np.where(items < 0, 1, take_rows(self._acceptance_rates, items))
        if misses is None:
            failed_filters, distances = np.zeros(len(items), np.int64), np.zeros(len(items))
        else:
            failed_filters, distances = (column[np.maximum(items, -1)] for column in misses)
        if plan.items_to_rank is not None:
            is_last = take_rows(self._bundle.dropped, items)
            if rejections is not None:
                is_last |= _is_in_history(rejections, item_matrix)[is_candidate]
            probabilities[is_last], distances[is_last] = 0, np.inf
        return is_candidate.sum(1), items, probabilities, failed_filters, distances

    def _score_given_items(self, query: Query, items: Array, users: UserBatch) -> tuple[Array, Array, Array]:
        """Return (U, L) the items that pass the filters, their probabilities, and a mask of eligible ones."""
        if query.filter and not query.fill:
            items = items[self._filters.compute_mask(query.filter)[np.maximum(items, -1)]]
        probabilities = self._predictor.predict(users, items)
        shape = probabilities.shape
        is_eligible = np.ones(shape, bool) if query.include_rated else ~_is_in_history(users.history, items)
        return np.broadcast_to(items, shape), probabilities, is_eligible

    def _retrieve(
        self, plan: QueryPlan, users: UserBatch, rejections: Histories | None, distances: Array | None
    ) -> _Retrieved:
        """Retrieve for all users at once, then again for each user who was given a rejected item."""
        prior = self._build_prior(plan)
        is_default_prior = prior is self._default_prior
        request = RetrievalRequest(
            plan.candidate_count, prior, not plan.query.include_rated, is_default_prior
        )
        items, probabilities = self._retrieve_with_boosts(plan, users, request, distances)
        if rejections is None:
            return items, probabilities
        by_user = list(zip(items, probabilities, strict=True))
        for index in np.flatnonzero(_is_in_history(rejections, items).any(1)).tolist():
            user, user_request = users.slice_users(index, index + 1), replace(request, log_prior=prior.copy())
            user_request.log_prior[rejections.slice_users(index, index + 1).item] = -np.inf
            items, probabilities = self._retrieve_with_boosts(plan, user, user_request, distances)
            by_user[index] = items[0], probabilities[0]
        return _stack_with_padding(by_user)

    def _retrieve_with_boosts(
        self, plan: QueryPlan, users: UserBatch, request: RetrievalRequest, distances: Array | None
    ) -> _Retrieved:
        """Add every eligible boosted item to the retrieved ones."""
        if (boosts := plan.ranking.boosts) is None:
            return self._retrieve_top_k(plan.query, users, request, distances)
        boosted = boosts.item[boosts.item >= 0]
        boosted, prior = boosted[request.log_prior[boosted] > -np.inf], request.log_prior.copy()
        prior[boosted] = -np.inf
        request = replace(request, log_prior=prior, has_default_prior=False)
        items, probabilities = self._retrieve_top_k(plan.query, users, request, distances)
        is_seen = request.exclude_history & _is_in_history(users.history, boosted)
        items = np.hstack([items, np.where(is_seen, -1, boosted)])
        return items, np.hstack([probabilities, self._predictor.predict(users, boosted)])

    def _retrieve_top_k(
        self, query: Query, users: UserBatch, request: RetrievalRequest, distances: Array | None
    ) -> _Retrieved:
        if request.count == len(self._bundle.items) or (distances is None and not query.max_per):
            return self._retriever.retrieve(users, request)
        batches = (users.slice_users(index, index + 1) for index in range(len(users)))
        if distances is not None:
            return _stack_with_padding([self._retrieve_nearest(user, request, distances) for user in batches])
        return _stack_with_padding([self._retrieve_diverse(query, user, request) for user in batches])

    def _retrieve_nearest(self, user: UserBatch, request: RetrievalRequest, distances: Array) -> _Retrieved:
        """Retrieve the items with the smallest (I,) filter `distances`. The retriever breaks ties."""
        is_allowed = request.log_prior > -np.inf
        if request.exclude_history:
            is_allowed[user.history.item] = False
        cutoff = distances[is_allowed][find_top_k(-distances[is_allowed], request.count)].max(initial=0)
        nearer = np.flatnonzero(is_allowed & (distances < cutoff))
        prior = np.where(is_allowed & (distances == cutoff), request.log_prior, -np.inf)
        request = RetrievalRequest(request.count - len(nearer), prior, False)
        items, probabilities = self._retriever.retrieve(user, request)
        return np.append(items, nearer), np.append(probabilities, self._predictor.predict(user, nearer))

    def _retrieve_diverse(self, query: Query, user: UserBatch, request: RetrievalRequest) -> _Retrieved:
        """Retrieve in rounds, each without the full groups, until 2k candidates fit within `max_per`."""
        [(column, quota)] = query.max_per.items()
        groups = self._filters.get_group_codes(column)[:-1]
        group_sizes = np.zeros(groups.max() + 2, np.int64)  # the last counts the items in no group
        request, rounds = replace(request, log_prior=request.log_prior.copy(), has_default_prior=False), []
        while True:
            [items], [probabilities] = self._retriever.retrieve(user, request)
            rounds.append((items, probabilities))
            np.add.at(group_sizes, groups[items], 1)
            if items.min() < 0 or group_sizes[:-1].clip(max=quota).sum() + group_sizes[-1] >= 2 * query.k:
                items, probabilities = map(np.concatenate, zip(*rounds, strict=True))
                return items, probabilities
            is_full = np.append(group_sizes[:-1] >= 2 * quota + _EXTRA_CANDIDATES_PER_GROUP, False)
            request.log_prior[is_full[groups]] = request.log_prior[items] = -np.inf

    def _build_prior(self, plan: QueryPlan) -> Array:
        """Return the (I,) log prior under the plan's weights, with minus infinity for ineligible items."""
        query, prior = plan.query, self._default_prior
        if (weights := plan.ranking.weights) is not None:
            prior = prior + compute_criterion_exponents(weights).astype(np.float32) @ self._criterion_scores
        conditions = {} if query.fill else query.filter
        if plan.allowed_items is None and not query.exclude and not conditions:
            return prior
        is_allowed = self._filters.compute_mask(conditions)  # unknown ids index its last element
        if query.exclude:
            is_allowed[self._bundle.items.get_indices(query.exclude)] = False
        if plan.allowed_items is not None:
            is_named = np.zeros(len(is_allowed), bool)
            is_named[np.maximum(plan.allowed_items, -1)] = True
            is_allowed &= is_named
        upper_bound = (is_allowed[:-1] - np.float32(0.5)) * np.inf
        return np.minimum(prior, upper_bound)  # several times faster than `np.where`

    @cached_property
    def _acceptance_rates(self) -> Array | None:
        return compute_acceptance_rates(self._bundle)

    @cached_property
    def _default_prior(self) -> Array:
        """(I,) a cold-start user's log satisfaction, which stands in for the user's during retrieval."""
        satisfaction = self._bundle.cold_start_ratings[:, 0].clip(min=1e-30)
        if self._acceptance_rates is not None:
            satisfaction = satisfaction * self._acceptance_rates
        return np.where(self._bundle.dropped, -np.inf, np.log(satisfaction)).astype(np.float32)

    @cached_property
    def _criterion_scores(self) -> Array:
        """(C, I), for a cold-start user."""
        scores = compute_criterion_scores(self._bundle.model, self._bundle.cold_start_ratings[:, 1:])
        return np.ascontiguousarray(scores.T, np.float32)


def _is_in_history(history: Histories, items: Array) -> Array:
    """Return (U, L) whether each of U users has interacted with each of the (L,) or (U, L) `items`."""
    pairs = encode_pairs(np.arange(len(history))[:, None], items)
    return np.isin(pairs, encode_pairs(history.user_index, history.item))


def _stack_with_padding(by_user: Sequence[_Retrieved]) -> _Retrieved:
    counts = np.array([len(items) for items, _ in by_user])
    is_filled = np.arange(counts.max()) < counts[:, None]
    items, probabilities = np.full(is_filled.shape, -1), np.zeros(is_filled.shape)
    items[is_filled], probabilities[is_filled] = map(np.concatenate, zip(*by_user, strict=True))
    return items, probabilities


def _sort_by_item(items: Array, probabilities: Array) -> _Retrieved:
    order = np.arange(len(items))[:, None], items.argsort(1)
    return items[order], probabilities[order]
