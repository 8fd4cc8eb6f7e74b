"""The optional output columns: failed filters, notable criteria, and influential history items."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from engine.bundle.contents import Bundle
from engine.core.arrays import Array
from engine.data.interactions import Histories
from engine.data.user_batches import UserBatch
from engine.inference.payloads import RankingOptions, RecommendationBatch
from engine.inference.probabilities import ProbabilityPredictor
from engine.inference.scoring import adjust_scores
from engine.models.levels import is_disliked

LIST_COLUMNS = ("misses", "lifts", "lowers", "because")
MAX_ABLATED_ITEMS = 24  # history items that are removed, one at a time
_MAX_ABLATION_ROWS = 20_000  # history rows over all ablations
_MAX_ATTRIBUTION_ITEMS = 100  # the top recommendations, whose attributions select the items to ablate
_MAX_NAMES = 3  # in one cell of `lifts`, `lowers` or `because`
_MIN_DEVIATION = 0.1  # of a criterion from the user's baseline, in standard deviations
_REFERENCE_ITEM_COUNT = 32
_MIN_EFFECT = 0.005  # of a cited item on the log score
_MIN_RELATIVE_EFFECT = 0.2  # of a cited item, as a share of the largest effect
_MAX_UNCITABLE_EFFECT = np.log(2)  # on the log score, of all uncitable items together


class Explainer:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._predictor = bundle, ProbabilityPredictor(bundle)

    def annotate(self, result: RecommendationBatch, failed_filters: Array) -> None:
        """Add the columns that its queries request to `result`, given its (P,) `failed_filters` bitmasks."""

        def set_values(column: str, pairs: slice, values: Sequence[object]) -> None:
            if column not in result.optional_columns:
                result.optional_columns[column] = np.full(len(result.item), None)
            result.optional_columns[column][pairs] = np.fromiter(values, object, len(values))

        for ranking, start, stop in result.rankings:
            for index in range(start, stop) if ranking.fill or ranking.explain else ():
                pairs = slice(*result.offsets[index : index + 2])
                if ranking.fill:
                    columns, masks = list(enumerate(ranking.filter_columns)), failed_filters[pairs].tolist()
                    misses = [[name for bit, name in columns if mask >> bit & 1] for mask in masks]
                    set_values("misses", pairs, misses)
                if ranking.explain:
                    user, criteria = (
                        result.user_batch.slice_users(index, index + 1),
                        self._bundle.schema.criteria,
                    )
                    deviations = self._compare_with_baseline(user, result.criteria[pairs])
                    set_values("lifts", pairs, _select_top_names(deviations, _MIN_DEVIATION, criteria))
                    set_values("lowers", pairs, _select_top_names(-deviations, _MIN_DEVIATION, criteria))
                    set_values("because", pairs, self._cite_items(user, ranking, result.item[pairs]))

    def _compare_with_baseline(self, user: UserBatch, criteria: Array) -> Array:
        """Return (L, C) predicted criteria less the user's mean over reviewed items, in standard deviations.

        That mean is a cold-start user's, plus this user's mean offset from it on the reference items.
        """
        if not criteria.size:
            return criteria
        model, reference = self._bundle.model, self._reference_items
        predicted = model.predict_criteria(user, np.zeros_like(reference), reference).criteria
        baseline = self._cold_start_baseline + (
            predicted - self._bundle.cold_start_ratings[reference, 1:]
        ).mean(0)
        return (criteria - baseline) / np.array(model.shape.rating_stds[1:])

    def _cite_items(self, user: UserBatch, ranking: RankingOptions, items: Array) -> list[list[str]]:
        """Return, for each of L recommended `items`, the ids of the history items that explain it.

        An item's effect is the fall in the log score when it is removed from the history. Nothing is cited
        unless the citable items alone raise the score, and the uncitable ones add little.
        """
        history = self._bundle.feedback.select_preferences(user.history)
        user = UserBatch.from_new_histories(user.row, history)
        citable = self._select_citable(history)
        top_items = items[items >= 0][:_MAX_ATTRIBUTION_ITEMS]
        ablated = self._select_ablations(citable, top_items, len(history.item))
        if not len(ablated):
            return [[] for _ in items]
        is_citable = np.isin(history.item, citable.item)
        # The full history is scored again too: a trained user may score differently when folded in.
        all_rows = np.ones_like(is_citable)
        masks = np.vstack([all_rows, ~all_rows, is_citable, history.item != ablated[:, None]])
        absolute, relative = self._score_histories(user, masks, ranking, items)
        full, empty, citable_only = relative[:3]
        effects = np.minimum(absolute[0] - absolute[3:], full - relative[3:])
        uncitable_effect = full - citable_only
        is_explained = (items >= 0) & (citable_only > empty) & (uncitable_effect < _MAX_UNCITABLE_EFFECT)
        largest_effect = np.maximum(effects.max(0), uncitable_effect)
        is_cited = is_explained & (effects >= _MIN_RELATIVE_EFFECT * largest_effect)
        ablated_ids = self._bundle.items.names[ablated].tolist()
        return _select_top_names((effects * is_cited).T, _MIN_EFFECT, ablated_ids)

    def _score_histories(
        self, user: UserBatch, masks: Array, ranking: RankingOptions, items: Array
    ) -> tuple[Array, Array]:
        """Score L items under V variants of one user's history, each a row of the (V, H) `masks`.

        Returns:
            The (V, L) log scores, or z-scores under `rank_by="rating"`; and the same less each variant's mean
            over the reference items. A rating that raises only the user's bias raises only the former.
        """
        model, variant_count = self._bundle.model, len(masks)
        histories = user.history.select_users(np.zeros(variant_count, np.int64)).select_rows(masks.ravel())
        users = UserBatch.from_new_histories(user.row.repeat(variant_count), histories)
        scored_items = np.concatenate([items, self._reference_items])
        user_indices = np.arange(variant_count).repeat(len(scored_items))
        pair_items = np.tile(scored_items, variant_count)
        prediction = model.predict_criteria(users, user_indices, np.maximum(pair_items, -1))
        estimate = model.aggregate(prediction)
        probabilities = np.ones((variant_count, len(scored_items)))  # normalised, so they need no reference
        probabilities[:, : len(items)] = self._predictor.predict(users, items)
        scores = probabilities.ravel() * model.predict_satisfaction(estimate)
        scores = adjust_scores(model, ranking, pair_items, scores, estimate.overall, prediction.criteria)
        is_rating = ranking.rank_by == "rating"
        scores = scores / model.shape.rating_stds[0] if is_rating else np.log(scores.clip(1e-300))
        absolute, reference = np.hsplit(scores.reshape(variant_count, -1), [len(items)])
        return absolute, absolute - reference.mean(1, keepdims=True)

    def _select_citable(self, history: Histories) -> Histories:
        """Return one row for each item of one history, without the items that the user rated badly."""
        pairs, scales = history.group_by_pair(), self._bundle.schema.scales
        return pairs.select_rows(~is_disliked(scales[0], pairs.values[:, 0])) if scales else pairs

    def _select_ablations(self, citable: Histories, items: Array, history_length: int) -> Array:
        """Return the citable items with the highest attribution for any of the recommended `items`."""
        if not (len(citable.item) and len(items)):
            return citable.item[:0]
        attributions = self._bundle.retriever.compute_attributions(citable, items)
        best_rank = (-attributions).argsort(0, kind="stable").argsort(0).min(1)
        count = np.clip(_MAX_ABLATION_ROWS // history_length, _MAX_NAMES, MAX_ABLATED_ITEMS)
        return citable.item[best_rank.argsort(kind="stable")[:count]]

    @cached_property
    def _reviewed_items(self) -> Array:
        """The items with a review; all items if none has one."""
        counts = self._bundle.reviews_per_item
        return np.flatnonzero(counts >= min(1, counts.max()))

    @cached_property
    def _reference_items(self) -> Array:
        """A sample of the reviewed items, at even quantiles of a cold-start user's satisfaction."""
        items = self._reviewed_items
        quantiles = (np.arange(_REFERENCE_ITEM_COUNT) + 0.5) / _REFERENCE_ITEM_COUNT
        order = self._bundle.cold_start_ratings[items, 0].argsort(kind="stable")
        return items[order[(quantiles * len(items)).astype(np.int64)]]

    @cached_property
    def _cold_start_baseline(self) -> Array:
        """(C,) a cold-start user's mean predicted criteria over the reviewed items."""
        return self._bundle.cold_start_ratings[self._reviewed_items, 1:].mean(0, dtype=np.float64)


def _select_top_names(values: Array, threshold: float, names: Sequence[str]) -> list[list[str]]:
    """Return, for each row of `values`, the `names` of its largest values above `threshold`."""
    return [
        [names[index] for index in (-row).argsort(kind="stable")[:_MAX_NAMES] if row[index] > threshold]
        for row in values
    ]
