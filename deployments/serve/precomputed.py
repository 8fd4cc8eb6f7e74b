"""A cache of the default top-10 recommendations of one release, for its most active users."""

from typing import Any

from deployments.serve.messages import SerializedRecommendations
from deployments.serve.stage_client import StageClient
from engine.bundle.store import Release

_BATCH_SIZE = 256


class PrecomputedRecommendations:
    def __init__(self, stages: StageClient, release: Release, max_bytes: float) -> None:
        self._stages, self._release, self._remaining_bytes = stages, release, max_bytes
        self._by_user: dict[str, SerializedRecommendations] = {}
        self._has_all_users = False

    @property
    def is_complete(self) -> bool:
        return self._has_all_users or self._remaining_bytes <= 0

    async def compute_next_batch(self) -> None:
        """Add the most active users that are not cached yet."""
        start = len(self._by_user)
        batch = await self._stages.recommend_by_activity(self._release, slice(start, start + _BATCH_SIZE))
        self._by_user |= batch
        self._remaining_bytes -= sum(len(response.json) for response in batch.values())
        self._has_all_users = len(batch) < _BATCH_SIZE

    def find_recommendations(self, query: Any) -> SerializedRecommendations | None:
        """Return the cached response to `query`, which may be any JSON value, or None."""
        user = query.get("user") if isinstance(query, dict) else None
        if isinstance(user, str) and query in ({"user": user}, {"user": user, "k": 10}):
            return self._by_user.get(user)
        return None
