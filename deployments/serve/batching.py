"""Batching recommendation requests, so that a batch costs one call to each stage."""

import asyncio
import time
from collections import deque
from contextvars import Context
from copy import copy
from typing import NamedTuple

from deployments.serve.errors import HTTPError, UnavailableError
from deployments.serve.messages import BatchResult, RawRequest, Reroute, SerializedRecommendations
from deployments.serve.options import Options
from deployments.serve.stage_client import StageClient
from engine.bundle.store import Release

MAX_CONCURRENT_BATCHES = 8
_MIN_CONCURRENT_BATCH_SIZE = 32  # a smaller batch costs less to compute than its three remote calls


class _PendingRequest(NamedTuple):
    arrival_time: float
    release: Release
    request: RawRequest
    future: asyncio.Future[SerializedRecommendations | Reroute]

    def resolve_future(self, result: BatchResult) -> None:
        """Set `result` as the future's value or exception, unless the client has disconnected."""
        if self.future.done():
            return
        if isinstance(result, HTTPError):
            self.future.set_exception(result)
        else:
            self.future.set_result(result)


class RequestBatcher:
    """A batch never waits to fill: it holds the requests that arrived while earlier ones were in flight."""

    def __init__(self, stages: StageClient, options: Options) -> None:
        self._stages, self._options = stages, options
        self._queue: deque[_PendingRequest] = deque()
        self._sender_tasks: set[asyncio.Task[None]] = set()

    async def submit_request(
        self, release: Release, request: RawRequest
    ) -> SerializedRecommendations | Reroute:
        """Return the result of `request` on `release`. Raise UnavailableError if the queue is overloaded."""
        queue, options, tasks = self._queue, self._options, self._sender_tasks
        if len(queue) >= options.queue_length or self._max_wait_seconds > options.queue_seconds:
            raise UnavailableError("Too many requests are waiting.")
        future = asyncio.get_running_loop().create_future()
        queue.append(_PendingRequest(time.monotonic(), release, request, future))
        has_full_batch = len(queue) % min(_MIN_CONCURRENT_BATCH_SIZE, options.batch) == 0
        if not tasks or (has_full_batch and len(tasks) < MAX_CONCURRENT_BATCHES):
            # In this request's context, Serve would cancel the whole batch when this client disconnects.
            tasks.add(asyncio.create_task(self._send_batches(), context=Context()))
        return await future

    @property
    def _max_wait_seconds(self) -> float:
        return time.monotonic() - self._queue[0].arrival_time if self._queue else 0

    async def _send_batches(self) -> None:
        queue = self._queue
        while queue:
            batch = self._pop_batch()
            results = await self._compute_results(batch[0].release, [pending.request for pending in batch])
            for pending, result in zip(batch, results, strict=False):
                pending.resolve_future(result)
            queue.extendleft(reversed(batch[len(results) :]))
            while self._max_wait_seconds > 2 * self._options.queue_seconds:
                queue.popleft().resolve_future(UnavailableError("The request timed out in the queue."))
            if len(self._sender_tasks) > 1 and len(queue) < _MIN_CONCURRENT_BATCH_SIZE:
                break
        self._sender_tasks.discard(asyncio.current_task())

    def _pop_batch(self) -> list[_PendingRequest]:
        """Dequeue the oldest requests that share a release."""
        queue, batch = self._queue, [self._queue.popleft()]
        while queue and len(batch) < self._options.batch and queue[0].release == batch[0].release:
            batch.append(queue.popleft())
        return batch

    async def _compute_results(self, release: Release, requests: list[RawRequest]) -> list[BatchResult]:
        """Return the results of a non-empty prefix of `requests`."""
        try:
            return await self._stages.recommend_batch(release, requests)
        except HTTPError as error:
            if isinstance(error, UnavailableError) or len(requests) == 1:
                return [copy(error) for _ in requests]
        # Retry one at a time, so that only the request that raised the exception fails.
        return [(await self._compute_results(release, [request]))[0] for request in requests]
