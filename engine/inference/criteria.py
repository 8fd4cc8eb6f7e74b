"""Stage 1: generate each user's candidates, and predict their criteria."""

from collections.abc import Sequence
from itertools import accumulate, groupby

import numpy as np

from engine.bundle.contents import Bundle
from engine.core.arrays import compute_offsets, compute_segment_ids
from engine.inference.backfill import CandidateBackfill, CandidateBatch
from engine.inference.candidates import CandidateGenerator
from engine.inference.filters import ItemFilters
from engine.inference.payloads import Candidates, QueryPlan
from engine.inference.plans import build_plan, build_user_batch
from engine.inference.query import Query


class CriteriaStage:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self.filters = ItemFilters(bundle.catalogue, len(bundle.items))
        self._generator, self._backfill = CandidateGenerator(bundle, self.filters), CandidateBackfill(bundle)

    def plan_query(self, query: Query) -> QueryPlan:
        """Return the plan for `query`, or raise InputError if this bundle cannot answer it."""
        return build_plan(self._bundle, self.filters, query)

    def count_candidates(self, plan: QueryPlan) -> int:
        """Return the number of candidates for each user of `plan`."""
        return plan.candidate_count

    def __call__(self, plans: Sequence[QueryPlan]) -> CandidateBatch:
        """Return the candidates of the users of `plans`, and the aggregate stage's input for them."""
        return self._backfill.run(plans, self._predict_candidates)

    def _predict_candidates(self, plans: Sequence[QueryPlan]) -> CandidateBatch:
        users, parts = build_user_batch(self._bundle, plans), []
        starts = list(accumulate((len(plan.users) for plan in plans), initial=0))
        for _, group in groupby(range(len(plans)), lambda index: _get_batching_key(plans[index]) or index):
            indices = list(group)
            group_users = users.slice_users(starts[indices[0]], starts[indices[-1] + 1])
            parts.append(self._generator.generate(plans[indices[0]], group_users))
        counts, items, *score_inputs = map(np.concatenate, zip(*parts, strict=True))
        offsets = compute_offsets(counts)
        prediction = self._bundle.model.predict_criteria(
            users, compute_segment_ids(offsets), np.maximum(items, -1)
        )
        rankings = [(plan.ranking, starts[index], starts[index + 1]) for index, plan in enumerate(plans)]
        user_ids = [user for plan in plans for user in plan.users]
        candidates = Candidates(rankings, user_ids, users, offsets, items, prediction.criteria, *score_inputs)
        return candidates, prediction


def _get_batching_key(plan: QueryPlan) -> tuple[int, bool] | None:
    """Adjacent plans with equal keys share one retriever call. None means that the plan needs its own."""
    query = plan.query
    names_items = (
        plan.items_to_rank is not None or plan.allowed_items is not None or query.exclude or query.boost
    )
    if names_items or query.filter or query.weights or query.max_per:
        return None
    return plan.candidate_count, query.include_rated
