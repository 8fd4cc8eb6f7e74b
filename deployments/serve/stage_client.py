"""The ingress's remote calls to the other deployments. Every failure becomes an HTTPError."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from ray import serve
from ray.exceptions import RayTaskError

from deployments.serve.errors import HTTPError, ReleaseUnavailableError, UnavailableError
from deployments.serve.messages import BatchResult, CriteriaOutput, RawRequest, SerializedRecommendations
from deployments.serve.metrics import DEPLOYMENT_NAMES, Metrics
from deployments.serve.schemas import ModelDescription
from engine.bundle.store import Release
from engine.core.errors import BundleError

log = logging.getLogger("ray.serve")

_PIPELINE_STAGES = "criteria", "aggregate", "rank"
_MAX_UNBATCHED_REQUESTS = 64  # in flight, per route and deployment
_LIVENESS_INTERVAL_SECONDS = 0.5  # between checks that a slow call's stage still has a replica
_CALL_TIMEOUT_SECONDS = 60


class StageClient:
    """Calls the stages for one ingress replica.

    Attributes:
        wait_for_successor: `VersionWatcher.wait_for_successor`, which selects the release for a retry.
    """

    wait_for_successor: Callable[[Release], Awaitable[Release]]

    def __init__(self, application_name: str, handles: dict[str, Any], metrics: Metrics) -> None:
        self._application_name, self._handles, self._metrics = application_name, handles, metrics
        self._unbatched_counts = Counter[tuple[str, str]]()
        self._replica_count_cache: tuple[float, asyncio.Future[dict[str, int]]] | None = None

    async def recommend_batch(self, release: Release, requests: list[RawRequest]) -> list[BatchResult]:
        """Return results on `release` for a non-empty prefix of `requests`, limited by total work."""
        return await self._call_with_failover(release, lambda current: self._run_pipeline(current, requests))

    async def open_release(self, release: Release) -> None:
        """Open `release` in the three stages concurrently, so that a writer has little time to prune it."""
        await asyncio.gather(
            *(self._call_stage(stage, "open_release", release, background=True) for stage in _PIPELINE_STAGES)
        )

    async def recommend_by_activity(
        self, release: Release, ranks: slice
    ) -> dict[str, SerializedRecommendations]:
        """Return default recommendations on `release`, by user id, for `ranks` of the most active users."""
        output, users = await self._call_stage("criteria", "run_by_activity", release, ranks, background=True)
        responses = await self._aggregate_and_rank(release, output, request_count=0)
        return dict(zip(users, responses, strict=True))

    async def send_request(self, stage: str, release: Release, method: str, path: str, body: bytes) -> Any:
        """Run one unbatched request in a single replica.

        Args:
            stage: "criteria" or "heavy".
            release: the release to use.
            method, path, body: the HTTP request.

        Returns:
            The result of `RequestHandler.handle_request`, except that an HTTPError is raised.
        """

        async def call_replica(current: Release) -> Any:
            with self._metrics.measure_call(stage, 1):
                result = await self._call_stage(stage, "handle_request", current, method, path, body)
                if isinstance(result, HTTPError):
                    raise result
                return result

        if self._unbatched_counts[stage, path] >= _MAX_UNBATCHED_REQUESTS:
            raise UnavailableError("Too many requests are waiting.")
        self._unbatched_counts[stage, path] += 1
        try:
            return await self._call_with_failover(release, call_replica)
        finally:
            self._unbatched_counts[stage, path] -= 1

    def has_unbatched_requests(self, path: str) -> bool:
        """Return whether an unbatched request to `path` is in flight in the criteria stage."""
        return self._unbatched_counts["criteria", path] > 0

    async def describe_model(self, release: Release) -> ModelDescription:
        """Return the description of the model in `release`."""
        return await self._call_stage("criteria", "describe_model", release, background=True)

    async def count_replicas(self) -> dict[str, int]:
        """Return the number of running replicas of each deployment, cached for the liveness interval."""

        def fetch_counts() -> dict[str, int]:
            deployments = serve.status().applications[self._application_name].deployments
            return {name: deployments[name].replica_states.get("RUNNING", 0) for name in DEPLOYMENT_NAMES}

        now = time.monotonic()
        if not self._replica_count_cache or now - self._replica_count_cache[0] > _LIVENESS_INTERVAL_SECONDS:
            self._replica_count_cache = now, asyncio.ensure_future(asyncio.to_thread(fetch_counts))
        return await asyncio.shield(self._replica_count_cache[1])

    async def _call_with_failover[T](self, release: Release, call: Callable[[Release], Awaitable[T]]) -> T:
        """Retry the whole of `call` on the next release, so that no response mixes two."""
        while True:
            try:
                return await call(release)
            except ReleaseUnavailableError:
                failed_release, release = release, await self.wait_for_successor(release)
                if release == failed_release:
                    raise

    async def _run_pipeline(self, release: Release, requests: list[RawRequest]) -> list[BatchResult]:
        with self._metrics.measure_call("criteria", len(requests)) as counts:
            output, rejections = await self._call_stage("criteria", "__call__", release, requests)
            counts.request_count = len(rejections)
            counts.error_count = sum(isinstance(rejection, HTTPError) for rejection in rejections)
        responses = iter(await self._aggregate_and_rank(release, output, rejections.count(None)))
        return [rejection or next(responses) for rejection in rejections]

    async def _aggregate_and_rank(
        self, release: Release, output: CriteriaOutput | None, request_count: int
    ) -> list[SerializedRecommendations]:
        """`request_count` is the number of waiting clients: 0 when precomputing."""
        if output is None:
            return []
        background = not request_count
        with self._metrics.measure_call("aggregate", request_count):
            estimate = await self._call_stage(
                "aggregate", "__call__", release, output.prediction, background=background
            )
        with self._metrics.measure_call("rank", request_count):
            return await self._call_stage(
                "rank", "__call__", release, output.candidates, estimate, background=background
            )

    async def _call_stage(self, stage: str, method: str, *arguments: Any, background: bool = False) -> Any:
        """A `background` call has no waiting client, so it may wait for a replica to start."""
        handle = self._handles[stage]
        try:
            response = (handle if method == "__call__" else getattr(handle, method)).remote(*arguments)
            return await self._wait_for_result(stage, response, background)
        except BundleError as error:
            raise ReleaseUnavailableError(str(getattr(error, "cause", error))) from None
        except RayTaskError as error:
            raise HTTPError(500, f"The {stage} stage failed with {type(error.cause).__name__}.") from None
        except Exception as error:
            log.warning("No response from the %s stage: %s", stage, type(error).__name__)
            raise UnavailableError(f"The {stage} stage is not responding.") from None

    async def _wait_for_result(self, stage: str, response: Any, background: bool) -> Any:
        deadline, future = time.monotonic() + _CALL_TIMEOUT_SECONDS, asyncio.ensure_future(response)
        await asyncio.wait([future], timeout=_LIVENESS_INTERVAL_SECONDS)
        while not future.done():
            should_wait = background or (await self.count_replicas())[stage] > 0
            if not should_wait or time.monotonic() > deadline:
                response.cancel()
                raise TimeoutError
            await asyncio.wait([future], timeout=_LIVENESS_INTERVAL_SECONDS)
        if future.cancelled():
            raise TimeoutError
        return future.result()
