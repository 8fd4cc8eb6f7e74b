"""Similar items and users.

Item similarity is the retriever's substitutability, weighted by closeness in the model's embedding space if
it has one. User similarity is that closeness alone. Both fall back to the cosine of interaction vectors.
"""

from functools import cache

import numpy as np

from engine.bundle.contents import Bundle
from engine.core.arrays import Array, find_top_k
from engine.core.errors import UnknownIdError, format_names
from engine.inference.filters import ItemFilters, UnknownValue
from engine.inference.output import Columns
from engine.inference.query import SimilarQuery


class SimilaritySearch:
    def __init__(self, bundle: Bundle, filters: ItemFilters) -> None:
        self._bundle, self._filters = bundle, filters
        self._get_embeddings = cache(bundle.primary_model.get_embeddings)

    def search(self, query: SimilarQuery) -> tuple[Columns, list[UnknownValue]]:
        """Return the columns of `Recommender.similar` for `query`, and its filter values that no item has."""
        bundle, is_item = self._bundle, query.item is not None
        entity, vocabulary = ("item", bundle.items) if is_item else ("user", bundle.users)
        entity_id = query.item if is_item else query.user
        if (index := vocabulary.get_index(entity_id)) < 0:
            raise UnknownIdError(f"The model has no {entity} {format_names([entity_id])} to compare with.")
        unknown_values = self._filters.validate(query.filter)
        if is_item:
            is_allowed = self._filters.compute_mask(query.filter)[:-1] & ~bundle.dropped
        else:
            is_allowed = bundle.history.lengths > 0
        scores = self._compute_scores(entity, index, query.k, is_allowed)
        scores[index] = scores[~is_allowed] = 0
        related = np.flatnonzero(scores)
        best = related[find_top_k(scores[related], query.k)]
        best = best[np.argsort(-scores[best], kind="stable")]
        ranks, ids = np.arange(1, len(best) + 1), vocabulary.ids.take(best)
        return {"rank": ranks, entity: ids, "score": scores[best].round(6)}, unknown_values

    def _compute_scores(self, entity: str, index: int, count: int, is_allowed: Array) -> Array:
        """Return each item's or user's similarity, in [0, 1]. Only the top `count` allowed need be right."""
        embeddings = self._get_embeddings(entity)
        if entity == "item" and not self._bundle.primary_model.defines_related_items:
            substitutability = self._bundle.retriever.score_substitutes(index, count, is_allowed)
            if substitutability is not None:
                scores, related = substitutability.astype(np.float64), np.flatnonzero(substitutability)
                if embeddings is not None:
                    scores[related] *= _compute_closeness(embeddings[related], embeddings[index]) ** 2
                return scores
        if embeddings is None:
            return self._compute_cosines(entity, index)
        return _compute_closeness(embeddings, embeddings[index])

    def _compute_cosines(self, entity: str, index: int) -> Array:
        pairs = self._bundle.feedback.select_preferences(self._bundle.history).group_by_pair()
        rows, columns = (pairs.item, pairs.user_index) if entity == "item" else (pairs.user_index, pairs.item)
        row_count = len(self._bundle.items) if entity == "item" else len(pairs)
        degrees = np.bincount(rows, minlength=row_count).clip(min=1)
        overlaps = np.bincount(rows[np.isin(columns, columns[rows == index])], minlength=row_count)
        return overlaps / np.sqrt(degrees * degrees[index])


def _compute_closeness(embeddings: Array, target: Array) -> Array:
    """Return (N,) 1 / (1 + Euclidean distance) of (N, D) `embeddings` from the (D,) `target`."""
    return 1 / (1 + np.linalg.norm(embeddings - target, axis=1).astype(np.float64))
