"""A replica's cache of open releases."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress

from engine.bundle.contents import Bundle
from engine.bundle.store import BundleStore, Release
from engine.core.errors import BundleError

POLL_INTERVAL_SECONDS = 1.0
_IDLE_TIMEOUT_SECONDS = 30  # the live release and the most recently used one are never evicted


class VersionCache[T]:
    """Keyed by release, not by version name, so that state from before a removal is never used after it."""

    def __init__(self, location: str, build_state: Callable[[Bundle], T]) -> None:
        self._store, self._build_state = BundleStore(location), build_state
        self._states: dict[Release, asyncio.Future[T]] = {}
        self._last_used_at: dict[Release, float] = {}
        self._superseded_at: dict[Release, float] = {}
        self._live_release: Release | None = None

    async def start(self) -> None:
        """Open the live release, and start preloading each new one."""
        await self._open_live_release()
        self._poll_task = asyncio.create_task(self._poll_forever())

    async def get_state(self, release: Release) -> T:
        """Return the state for `release`, opening it if needed. Raise BundleError if that fails."""
        self._last_used_at[release] = time.monotonic()
        return await self._open_release(release)

    async def _poll_forever(self) -> None:
        while True:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            await self._open_live_release()
            self._evict_idle_releases()

    async def _open_live_release(self) -> None:
        with suppress(Exception):  # the ingress gets the same error, and reports it
            live_release = (await asyncio.to_thread(self._store.list_releases))[-1]
            if live_release != self._live_release:
                if self._live_release:  # an ingress may still request it after its files are deleted
                    self._superseded_at[self._live_release] = time.monotonic()
                self._live_release = live_release
                await self._open_release(live_release)

    def _evict_idle_releases(self) -> None:
        last_used_release = max(self._last_used_at, key=self._last_used_at.__getitem__, default=None)
        for release in {*self._states, *self._superseded_at} - {self._live_release, last_used_release}:
            idle_since = max(
                times.get(release, -math.inf) for times in (self._last_used_at, self._superseded_at)
            )
            if time.monotonic() - idle_since > _IDLE_TIMEOUT_SECONDS:
                self._evict_release(release)

    def _evict_release(self, release: Release) -> None:
        self._states.pop(release, None)
        self._last_used_at.pop(release, None)
        self._superseded_at.pop(release, None)

    async def _open_release(self, release: Release) -> T:
        if release not in self._states:
            self._states[release] = asyncio.ensure_future(asyncio.to_thread(self._load_state, release))
        try:
            return await asyncio.shield(self._states[release])
        except Exception as error:
            self._evict_release(release)
            raise BundleError(str(error)) from None

    def _load_state(self, release: Release) -> T:
        """Loading applies the bundle's current removals, which are those of `release` or newer."""
        return self._build_state(self._store.load(release.version))
