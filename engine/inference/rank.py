"""Stage 3: score the candidates, apply lower bounds and quotas, keep the top k, and explain them."""

import numpy as np

from engine.bundle.contents import Bundle
from engine.core.arrays import Array, compute_offsets
from engine.inference.explain import Explainer
from engine.inference.filters import ItemFilters
from engine.inference.ordering import Quota, rerank
from engine.inference.payloads import Candidates, RankingOptions, RecommendationBatch
from engine.inference.scoring import DISLIKE_FACTOR, adjust_scores, scores_by_match
from engine.models.base import Estimate, select_pairs


class RankStage:
    def __init__(self, bundle: Bundle, filters: ItemFilters) -> None:
        self._model, self._explainer, self._filters = bundle.model, Explainer(bundle), filters

    def __call__(self, candidates: Candidates, estimate: Estimate) -> RecommendationBatch:
        """Return each user's best `candidates`, given the `estimate` of their overall ratings."""
        scores = self._compute_scores(candidates, estimate)
        order, counts = _sort_by_score(candidates.offsets, scores)
        for ranking, start, stop in candidates.rankings:
            if ranking.fill or ranking.max_per or ranking.keep_all or ranking.rank_by == "pareto":
                for user in range(start, stop):
                    pairs = self._rerank(ranking, candidates, order[user, : counts[user]])
                    order[user, : len(pairs)], counts[user] = pairs, len(pairs)
            counts[start:stop] = np.minimum(counts[start:stop], min(ranking.k, order.shape[1]))
        pairs = order[np.arange(order.shape[1]) < counts[:, None]]
        result = RecommendationBatch(
            candidates.rankings,
            candidates.users,
            candidates.user_batch,
            compute_offsets(counts),
            candidates.item[pairs],
            candidates.criteria[pairs],
            scores[pairs],
            select_pairs(estimate, pairs),
            {},
        )
        self._explainer.annotate(result, candidates.failed_filters[pairs])
        if any(ranking.boosts for ranking, _, _ in result.rankings):
            result.optional_columns["boosted"] = _mark_boosted(result)
        return result

    def _compute_scores(self, candidates: Candidates, estimate: Estimate) -> Array:
        """Return the (P,) scores, with minus infinity for a pair that is below a query's `min`."""
        scores = candidates.probability * self._model.predict_satisfaction(estimate)
        is_demoted = self._model.predict_dislikes(estimate)
        for ranking, start, stop in candidates.rankings:
            if scores_by_match(ranking) and ranking.min_ratings is None:
                continue
            pairs = slice(candidates.offsets[start], candidates.offsets[stop])
            items, criteria = candidates.item[pairs], candidates.criteria[pairs]
            overall = estimate.overall[pairs]
            scores[pairs] = adjust_scores(self._model, ranking, items, scores[pairs], overall, criteria)
            if ranking.rank_by == "rating":
                is_demoted[pairs] = False
            elif ranking.boosts is not None:
                is_demoted[pairs] &= ranking.boosts.get_factors(items) <= 1
            if ranking.min_ratings is not None:
                ratings = np.column_stack([overall, criteria]).round(6)
                scores[pairs][~(ratings >= ranking.min_ratings[: ratings.shape[1]]).all(1)] = -np.inf
        scores[is_demoted] *= DISLIKE_FACTOR
        # The low bits vary with the batch size and would reorder ties. A cast to float32 could underflow.
        mantissas, exponents = np.frexp(scores)
        return np.ldexp(mantissas.astype(np.float32).astype(np.float64), exponents)

    def _rerank(self, ranking: RankingOptions, candidates: Candidates, pairs: Array) -> Array:
        """Return one user's `pairs`, which are sorted by score, in their final order."""
        items, distances = np.maximum(candidates.item[pairs], -1), candidates.filter_distance[pairs]
        criteria = candidates.criteria[pairs].round(6) if ranking.rank_by == "pareto" else None
        groups = [self._filters.get_group_codes(column)[items] for column in ranking.max_per]
        quota = Quota(groups, list(ranking.max_per.values()))
        if not ranking.keep_all:
            return pairs[rerank(ranking.k, distances, criteria, quota)]
        order = rerank(len(pairs), distances, criteria, Quota([], []))
        if groups:
            exceeds_quota = ~np.isin(order, quota.admit(order, len(order)))
            order = order[np.lexsort((exceeds_quota, distances[order]))]
        return pairs[order]


def _sort_by_score(offsets: Array, scores: Array) -> tuple[Array, Array]:
    """Return (U, L) each user's pair indices, best first; and (U,) how many score above minus infinity."""
    counts = offsets[1:] - offsets[:-1]
    sort_keys = np.full((len(counts), counts.max()), np.inf)
    sort_keys[np.arange(sort_keys.shape[1]) < counts[:, None]] = -scores
    return sort_keys.argsort(1, kind="stable") + offsets[:-1, None], (sort_keys < np.inf).sum(1)


def _mark_boosted(result: RecommendationBatch) -> Array:
    """Return (P,) whether each pair's score was raised; None for the pairs of a query with no boosts."""
    marks = []
    for ranking, start, stop in result.rankings:
        items, boosts = result.item[result.offsets[start] : result.offsets[stop]], ranking.boosts
        marks.append(np.full(len(items), None) if boosts is None else boosts.get_factors(items) > 1)
    return np.concatenate(marks)
