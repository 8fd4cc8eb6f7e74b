"""Tracking the bundle's live release in the ingress, without switching to one that fails to open."""

import asyncio
import math
import time
from contextlib import suppress
from dataclasses import dataclass

from deployments.serve.errors import HTTPError, UnavailableError
from deployments.serve.precomputed import PrecomputedRecommendations
from deployments.serve.schemas import ModelDescription
from deployments.serve.stage_client import StageClient
from deployments.serve.version_cache import POLL_INTERVAL_SECONDS
from engine.bundle.store import BundleStore, Release
from engine.core.errors import InputError

_RETRY_BACKOFF_SECONDS = 10  # before a failed release is retried, since the error may be transient
_POLL_TIMEOUT_SECONDS = 60  # limits retries while writers supersede each release that a poll tries


@dataclass(frozen=True)
class ServedRelease:
    release: Release
    model: ModelDescription
    precomputed: PrecomputedRecommendations


@dataclass(frozen=True)
class _Failure:
    release: Release
    cause: str
    time: float


class VersionWatcher:
    """Polls the bundle's pointer for one ingress replica.

    Attributes:
        served: the last release that opened. Queries must use `get_servable`.
        live_version_error: why the live version is not served, or None if it is.
    """

    served: ServedRelease

    def __init__(self, location: str, stages: StageClient, max_cache_bytes: float) -> None:
        self._store, self._stages, self._max_cache_bytes = BundleStore(location), stages, max_cache_bytes
        self.live_version_error: str | None = None
        self._failure: _Failure | None = None
        self._is_stale = False
        self._poll_requested = asyncio.Event()
        self._started_poll_count = self._finished_poll_count = 0
        self._poll_finished = asyncio.Condition()

    def get_servable(self) -> ServedRelease:
        """Return the served release, or raise UnavailableError if it predates a removal."""
        if self._is_stale:
            raise UnavailableError("The bundle has a new removal, and the served version fails to reopen.")
        return self.served

    async def start(self) -> None:
        """Serve the most recently live release that opens, and start polling."""
        releases = await asyncio.to_thread(self._store.list_releases)
        while not await self._switch_to_latest(releases):
            failed_releases, releases = releases, await asyncio.to_thread(self._store.list_releases)
            if releases == failed_releases:
                raise InputError(f"No version of the bundle at {self._store.location} can be served.")
        await self._precompute_until(math.inf)
        self._poll_task = asyncio.create_task(self._poll_forever())

    async def wait_for_successor(self, release: Release) -> Release:
        """Return the release to use in place of `release`, which a replica cannot open.

        If `release` is still served, this polls the pointer at once. It returns `release` itself if that
        finds no other.
        """
        next_poll_number = self._started_poll_count + 1
        if self.served.release == release:
            self._poll_requested.set()
        async with self._poll_finished:
            await self._poll_finished.wait_for(
                lambda: self.served.release != release or self._finished_poll_count >= next_poll_number
            )
        return self.get_servable().release

    async def _poll_forever(self) -> None:
        while True:
            self._poll_requested.clear()
            self._started_poll_count += 1
            await self._poll_once()
            self._finished_poll_count += 1
            async with self._poll_finished:
                self._poll_finished.notify_all()
            next_poll_time = time.monotonic() + POLL_INTERVAL_SECONDS
            await self._precompute_until(next_poll_time)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._poll_requested.wait(), next_poll_time - time.monotonic())

    async def _poll_once(self) -> None:
        """Switch to the live release, or else apply the current removals to the served version.

        A failure counts only if the live release is the same afterwards. Otherwise a writer may have pruned
        the version while it was opening, which says nothing about the new one.
        """
        deadline = time.monotonic() + _POLL_TIMEOUT_SECONDS
        live = await self._read_live_release()
        while error := live if isinstance(live, str) else await self._switch_to_live(live):
            is_stale = not await self._apply_removals()
            failed_live, live = live, await self._read_live_release()
            if isinstance(live, str) or live == failed_live or time.monotonic() > deadline:
                self._is_stale |= is_stale
                break
        self.live_version_error = error

    async def _read_live_release(self) -> Release | str:
        """Return the live release, or the message of the error that reading it raised."""
        try:
            return (await asyncio.to_thread(self._store.list_releases))[-1]
        except Exception as error:  # whatever a store raises, polling continues
            return str(error) or type(error).__name__

    async def _switch_to_live(self, live: Release) -> str | None:
        """Return why `live` cannot be served, or None once it is served."""
        if live == self.served.release:
            return None
        failure = None if self._is_stale else self._failure  # no backoff while every query fails
        if failure and failure.release == live and time.monotonic() - failure.time < _RETRY_BACKOFF_SECONDS:
            return failure.cause
        try:
            await self._switch_to_release(live)
        except HTTPError as error:
            self._failure = _Failure(live, error.cause, time.monotonic())
            return error.cause
        return None

    async def _apply_removals(self) -> bool:
        """Reopen the served version if the bundle has new removals. Return False if that fails."""
        try:
            release = await asyncio.to_thread(self._store.read_release, self.served.release.version)
        except Exception:  # `live_version_error` says why the pointer cannot be read
            return True
        return release == self.served.release or await self._switch_to_latest([release])

    async def _switch_to_latest(self, releases: list[Release]) -> bool:
        """Switch to the last of `releases` that opens. Return False if none does."""
        for release in reversed(releases):
            with suppress(HTTPError):
                await self._switch_to_release(release)
                return True
        return False

    async def _switch_to_release(self, release: Release) -> None:
        """Switch only after a test query on `release` has passed through every stage."""
        await self._stages.open_release(release)
        await self._stages.recommend_by_activity(release, slice(1))
        model = await self._stages.describe_model(release)
        self.served = ServedRelease(
            release, model, PrecomputedRecommendations(self._stages, release, self._max_cache_bytes)
        )
        self._is_stale = False

    async def _precompute_until(self, deadline: float) -> None:
        with suppress(HTTPError):
            precomputed = self.get_servable().precomputed
            while (
                not precomputed.is_complete
                and time.monotonic() < deadline
                and not self._poll_requested.is_set()
            ):
                await precomputed.compute_next_batch()
