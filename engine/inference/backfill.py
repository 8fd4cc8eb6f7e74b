"""Additional candidates for users who are predicted to dislike most of those first retrieved.

The rank stage demotes disliked items, which helps only if other candidates can replace them. The additional
candidates join the first ones, so an item that most users dislike still reaches the users who would like it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from engine.bundle.contents import Bundle
from engine.core.arrays import (
    Array,
    compute_offsets,
    compute_segment_ids,
    encode_pairs,
    find_top_k,
    split_range,
)
from engine.data.user_batches import UserBatch
from engine.inference.payloads import PAIRS_PER_BATCH, Candidates, QueryPlan
from engine.models.base import CriteriaPrediction, NoRatings, concatenate_pairs, select_pairs
from engine.models.levels import is_disliked

CandidateBatch = tuple[Candidates, CriteriaPrediction]

_TOP_RATED_SHARE = 0.1  # of the catalogue, searched in the last round
_MAX_DISLIKED_SATISFACTION = 0.5  # an upper bound where the median is below the middle of the scale
_DISLIKED_SHARE = 0.4  # of a user's history or candidates, above which the candidates are checked
_LOW_RATING_MARGIN = 1  # low ratings beyond that share, since models shrink a short history's bias


class CandidateBackfill:
    """Retrieves again among the items that a cold-start user would not dislike, then among the top-rated."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._model = bundle, bundle.model

    def run(
        self, plans: Sequence[QueryPlan], predict: Callable[[Sequence[QueryPlan]], CandidateBatch]
    ) -> CandidateBatch:
        """Return the candidates that `predict` gives for `plans`, with more for the users who need them."""
        batch = predict(plans)
        if isinstance(self._model, NoRatings) or not (is_pending := self._screen_users(batch[0])).any():
            return batch
        plan_indices = np.arange(len(plans)).repeat([len(plan.users) for plan in plans])
        k = np.array([plan.query.k for plan in plans])[plan_indices]
        counts = np.diff(batch[0].offsets)
        requested_counts = np.array([plan.candidate_count for plan in plans])[plan_indices]
        # A shorter result, or a request for the whole catalogue, already holds every eligible item.
        is_pending &= (counts >= requested_counts) & (requested_counts < len(self._bundle.items))
        is_pending &= np.array([plan.items_to_rank is None for plan in plans])[plan_indices]
        # Under `max_per`, a disliked candidate may be the best one of its group.
        has_quota = np.array([bool(plan.query.max_per) for plan in plans])[plan_indices]
        is_pending &= self._count_acceptable(batch, is_pending) < np.where(has_quota, counts, k)
        if not is_pending.any():
            return batch
        plans = _restrict_plans(plans, is_pending, np.flatnonzero(~self._is_disliked_by_cold_user))
        extra_batch = predict(plans)
        is_short = self._count_acceptable(extra_batch, is_pending[is_pending]) < k[is_pending]
        if is_short.any():
            top_rated_batch = predict(_restrict_plans(plans, is_short, self._top_rated_items))
            extra_batch = _merge_batches(extra_batch, top_rated_batch, is_short)
        return _merge_batches(batch, extra_batch, is_pending)

    def _screen_users(self, candidates: Candidates) -> Array:
        """Return a (U,) mask of the users who may need more candidates. The others skip an aggregation."""
        history = candidates.user_batch.history
        is_low_rating = is_disliked(self._model.shape.scales[0], history.values[:, 0])
        is_selected = _count_excess_dislikes(is_low_rating, history.offsets) > _LOW_RATING_MARGIN
        if self._may_be_disliked.take(candidates.item, mode="clip").any():  # defers the exact prediction
            is_disliked_item = self._is_disliked_by_cold_user.take(candidates.item, mode="clip")
            is_selected |= _count_excess_dislikes(is_disliked_item, candidates.offsets) > 0
        for ranking, start, stop in candidates.rankings:
            if ranking.max_per:
                is_selected[start:stop] = True
        return is_selected

    def _count_acceptable(self, batch: CandidateBatch, is_selected: Array) -> Array:
        """Return (U,) counts of the candidates not predicted to be disliked; 0 outside `is_selected`."""
        candidates, prediction = batch
        user_indices = compute_segment_ids(candidates.offsets)
        pairs = np.flatnonzero(is_selected[user_indices])
        if len(pairs):
            pairs = pairs[~self._predict_dislikes(select_pairs(prediction, pairs))]
        return np.bincount(user_indices[pairs], minlength=len(is_selected))

    def _predict_dislikes(self, prediction: CriteriaPrediction) -> Array:
        return self._model.predict_dislikes(self._model.aggregate(prediction))

    @cached_property
    def _may_be_disliked(self) -> Array:
        """(I,) bool, a superset of `_is_disliked_by_cold_user` that needs no prediction."""
        return self._bundle.cold_start_ratings[:, 0] <= _MAX_DISLIKED_SATISFACTION

    @cached_property
    def _is_disliked_by_cold_user(self) -> Array:
        mask, items = np.zeros_like(self._may_be_disliked), np.flatnonzero(self._may_be_disliked)
        cold_user = UserBatch.from_stored(np.array([-1]), self._bundle.history)
        for chunk in split_range(len(items), PAIRS_PER_BATCH) if len(items) else ():
            prediction = self._model.predict_criteria(cold_user, np.zeros_like(items[chunk]), items[chunk])
            mask[items[chunk]] = self._predict_dislikes(prediction)
        return mask

    @cached_property
    def _top_rated_items(self) -> Array:
        return find_top_k(
            self._bundle.cold_start_ratings[:, 0], 1 + int(_TOP_RATED_SHARE * len(self._bundle.items))
        )


def _count_excess_dislikes(mask: Array, offsets: Array) -> Array:
    """Return (U,) the true values in each segment of `mask`, less `_DISLIKED_SHARE` of its length."""
    cumulative_excess = mask.nonzero()[0].searchsorted(offsets) - _DISLIKED_SHARE * offsets
    return cumulative_excess[1:] - cumulative_excess[:-1]


def _restrict_plans(plans: Sequence[QueryPlan], is_selected: Array, items: Array) -> list[QueryPlan]:
    """Return the same plans for the users in the (U,) mask `is_selected`, allowing only `items`."""
    restricted_plans, start = [], 0
    for plan in plans:
        indices = np.flatnonzero(is_selected[start : start + len(plan.users)])
        start += len(plan.users)
        if len(indices):
            allowed = items if plan.allowed_items is None else np.intersect1d(plan.allowed_items, items)
            user_ids = [plan.users[index] for index in indices.tolist()]
            restricted = plan.replace_users(user_ids, plan.user_indices[indices])
            restricted_plans.append(restricted._replace(allowed_items=allowed))
    return restricted_plans


def _merge_batches(batch: CandidateBatch, extra_batch: CandidateBatch, is_extended: Array) -> CandidateBatch:
    """Return the union of both batches' pairs. `extra_batch` has the users in the (U,) mask `is_extended`."""
    (candidates, prediction), (extra, extra_prediction) = batch, extra_batch
    extra_user_indices = np.flatnonzero(is_extended)[compute_segment_ids(extra.offsets)]
    user_indices = np.append(compute_segment_ids(candidates.offsets), extra_user_indices)
    items = np.append(candidates.item, extra.item)
    # Retrieved items are sorted by index. The other users' pairs keep their order, which may be an input's.
    sort_keys = np.where(is_extended[user_indices], items, np.arange(len(items)))
    _, pairs = np.unique(encode_pairs(user_indices, sort_keys), return_index=True)
    prediction = select_pairs(concatenate_pairs([prediction, extra_prediction]), pairs)
    merged = replace(
        candidates,
        offsets=compute_offsets(np.bincount(user_indices[pairs], minlength=len(is_extended))),
        item=items[pairs],
        criteria=prediction.criteria,
        probability=np.append(candidates.probability, extra.probability)[pairs],
        failed_filters=np.append(candidates.failed_filters, extra.failed_filters)[pairs],
        filter_distance=np.append(candidates.filter_distance, extra.filter_distance)[pairs],
    )
    return merged, prediction
