"""The retriever's probabilities for specified items."""

from functools import cached_property

import numpy as np

from engine.bundle.contents import Bundle
from engine.core.arrays import Array, find_top_k
from engine.data.user_batches import UserBatch
from engine.retrieval.base import RetrievalRequest

_PROXY_ITEM_COUNT = 15


class ProbabilityPredictor:
    """An unknown item gets the median probability of the least popular items, which act as its proxies."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle

    def predict(self, users: UserBatch, items: Array) -> Array:
        """Return (U, L) the probability that each of L distinct `items` is next for each of U `users`."""
        is_known = items >= 0
        scored_items = np.sort(items) if is_known.all() else np.union1d(items[is_known], self._proxy_items)
        prior = np.full(len(self._bundle.items), -np.inf, np.float32)
        prior[scored_items] = 0
        request = RetrievalRequest(len(scored_items), prior, False)
        retrieved, probabilities = self._bundle.retriever.retrieve(users, request)
        probabilities = np.take_along_axis(probabilities, retrieved.argsort(1), 1)
        result = probabilities[:, scored_items.searchsorted(items)]
        if not is_known.all():
            proxies = probabilities[:, scored_items.searchsorted(self._proxy_items)]
            result[:, ~is_known] = np.median(proxies, axis=1, keepdims=True)
        return result

    @cached_property
    def _proxy_items(self) -> Array:
        return find_top_k(-self._bundle.preferences_per_item, _PROXY_ITEM_COUNT)
