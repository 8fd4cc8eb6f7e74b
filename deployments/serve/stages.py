"""The deployments behind the ingress. Every call specifies the release to use."""

import asyncio
import os
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from deployments.serve import work
from deployments.serve.errors import HTTPError, to_http_error
from deployments.serve.handlers import build_model_description
from deployments.serve.messages import CriteriaOutput, Pickled, RawRequest, Reroute, SerializedRecommendations
from deployments.serve.request_handler import HandlerResult, RequestHandler
from deployments.serve.routes import ROUTES_BY_PATH
from deployments.serve.scaling import CpuUtilization
from deployments.serve.schemas import ModelDescription
from deployments.serve.version_cache import VersionCache
from engine.bundle.contents import Bundle
from engine.bundle.store import Release
from engine.core.arrays import Array
from engine.core.errors import InputError
from engine.inference.aggregate import AggregateStage
from engine.inference.criteria import CriteriaStage
from engine.inference.payloads import Candidates, QueryPlan
from engine.inference.query import Query
from engine.models.base import CriteriaPrediction, Estimate

_HEAVY_THREAD_NICENESS = 10


class _Replica[T](CpuUtilization):
    async def __init__(self, location: str) -> None:  # type: ignore[misc]
        self._versions = VersionCache(location, self._build_state)
        await self._versions.start()

    def _build_state(self, bundle: Bundle) -> T:
        """Return the state that the replica caches for each open release."""
        raise NotImplementedError

    async def open_release(self, release: Release) -> None:
        """Return once `release` is open in this replica."""
        await self._versions.get_state(release)


class Criteria(_Replica[tuple[RequestHandler, Array]]):
    def _build_state(self, bundle: Bundle) -> tuple[RequestHandler, Array]:
        """Return a handler, and the (U,) user indices by descending interaction count."""
        bundle.users.build_index()
        bundle.items.build_index()
        return RequestHandler(bundle), np.argsort(-bundle.history.lengths, kind="stable")

    async def __call__(
        self, release: Release, requests: list[RawRequest]
    ) -> tuple[CriteriaOutput | None, list[HTTPError | Reroute | None]]:
        """Run the stage on `release` for a prefix of `requests`, which ends at `MAX_BATCH_WORK`.

        Returns:
            The output for the valid, light requests, and a rejection or None per request of the prefix.
        """
        handler, _ = await self._versions.get_state(release)
        model, batch_work = handler.model, 0.0
        plans: list[QueryPlan] = []
        rejections: list[HTTPError | Reroute | None] = []
        for path, body in requests:
            try:
                plan = model.criteria_stage.plan_query(ROUTES_BY_PATH[path]["POST"].parse_request(body))
            except InputError as error:
                rejections.append(to_http_error(error))
                continue
            request_work = work.estimate_recommend(model, plan)
            if work.is_heavy(model.bundle, request_work):
                rejections.append(Reroute.HEAVY)
                continue
            rejections.append(None)
            plans.append(plan)
            batch_work += request_work
            if batch_work >= work.MAX_BATCH_WORK:
                break
        return _run_criteria_stage(model.criteria_stage, plans) if plans else None, rejections

    async def run_by_activity(
        self, release: Release, ranks: slice
    ) -> tuple[CriteriaOutput | None, list[str]]:
        """Return the default output on `release`, and the ids, for `ranks` of the most active users."""
        handler, indices_by_activity = await self._versions.get_state(release)
        stage, user_indices = handler.model.criteria_stage, indices_by_activity[ranks]
        users = handler.model.bundle.users.ids.take(user_indices).to_pylist()
        plan = stage.plan_query(Query())._replace(users=users, user_indices=user_indices)
        return _run_criteria_stage(stage, [plan]) if users else None, users

    async def handle_request(self, release: Release, method: str, path: str, body: bytes) -> HandlerResult:
        """See `StageClient.send_request`. A heavy request returns `Reroute.HEAVY`."""
        handler, _ = await self._versions.get_state(release)
        return handler.handle_request(ROUTES_BY_PATH[path][method], body, reroute_heavy=True)

    async def describe_model(self, release: Release) -> ModelDescription:
        """Return the description of the model in `release`."""
        handler, _ = await self._versions.get_state(release)
        return build_model_description(handler.model)


class Aggregate(_Replica[AggregateStage]):
    def _build_state(self, bundle: Bundle) -> AggregateStage:
        return AggregateStage(bundle)

    async def __call__(self, release: Release, prediction: Pickled[CriteriaPrediction]) -> Pickled[Estimate]:
        stage = await self._versions.get_state(release)
        return Pickled.from_payload(stage(prediction.load_payload()))


class Rank(_Replica[RequestHandler]):
    def _build_state(self, bundle: Bundle) -> RequestHandler:
        return RequestHandler(bundle)

    async def __call__(
        self, release: Release, candidates: Pickled[Candidates], estimate: Pickled[Estimate]
    ) -> list[SerializedRecommendations]:
        handler = await self._versions.get_state(release)
        batch = handler.model.rank_stage(candidates.load_payload(), estimate.load_payload())
        return handler.serializer.serialize_batch(batch)


class Heavy(_Replica[RequestHandler]):
    """Runs heavy requests on one low-priority thread per route."""

    _get_cpu_seconds = staticmethod(time.process_time)

    async def __init__(self, location: str) -> None:  # type: ignore[misc]
        self._executors = defaultdict[str, ThreadPoolExecutor](
            lambda: ThreadPoolExecutor(1, initializer=os.nice, initargs=(_HEAVY_THREAD_NICENESS,))
        )
        await super().__init__(location)

    def _build_state(self, bundle: Bundle) -> RequestHandler:
        return RequestHandler(bundle)

    async def handle_request(self, release: Release, method: str, path: str, body: bytes) -> HandlerResult:
        """See `StageClient.send_request`."""
        handler, route = await self._versions.get_state(release), ROUTES_BY_PATH[path][method]
        return await asyncio.wrap_future(self._executors[path].submit(handler.handle_request, route, body))


def _run_criteria_stage(stage: CriteriaStage, plans: list[QueryPlan]) -> CriteriaOutput:
    candidates, prediction = stage(plans)
    return CriteriaOutput(Pickled.from_payload(candidates), Pickled.from_payload(prediction))
