"""Request batching, with the real stages running in this process."""

import asyncio
from types import SimpleNamespace

import orjson
import pytest
from ray.exceptions import RayTaskError

from deployments.serve.batching import RequestBatcher
from deployments.serve.errors import UnavailableError
from deployments.serve.messages import Reroute
from deployments.serve.metrics import Metrics
from deployments.serve.options import Options
from deployments.serve.stage_client import StageClient
from deployments.serve.stages import Aggregate, Criteria, Rank
from engine.bundle.store import BundleStore
from engine.inference import rank

RECOMMEND_PATH = "/v1/recommend"


@pytest.fixture
def release(bundle):
    return BundleStore(bundle).list_releases()[-1]


async def start_stage(stage_class, bundle):
    await (stage := stage_class.__new__(stage_class)).__init__(str(bundle))
    return stage


class LocalStages(StageClient):
    """Calls block while the event `running` is clear."""

    async def start(self, bundle):
        self.running = asyncio.Event()
        self.running.set()
        for stage_class in (Criteria, Aggregate, Rank):
            self._handles[stage_class.__name__.lower()] = self._create_handle(
                await start_stage(stage_class, bundle)
            )

    def _create_handle(self, stage):
        async def remote(*arguments):
            await self.running.wait()
            try:
                return await stage(*arguments)
            except ZeroDivisionError as error:
                raise RayTaskError("", "", error) from None

        return SimpleNamespace(remote=remote)

    async def count_replicas(self):
        return dict.fromkeys(self._handles, 1)


class LocalMetrics(Metrics):
    async def _flush_periodically(self):
        """There is no actor to send to."""


async def create_batcher(bundle, queue_seconds):
    stages = LocalStages("", {}, LocalMetrics())
    await stages.start(bundle)
    return RequestBatcher(stages, Options(bundle=str(bundle), queue_seconds=queue_seconds)), stages


def test_batch_reroutes_heavy_requests_and_stops_at_max_work(bundle, release):
    async def get_rejections():
        bodies = [b"{", b'{"rank_by": "pareto", "k": 120}', *[b'{"k": 120}'] * 500]
        return (
            await (await start_stage(Criteria, bundle))(release, [(RECOMMEND_PATH, body) for body in bodies])
        )[1]

    invalid, heavy, *accepted = asyncio.run(get_rejections())
    assert (invalid.status, heavy) == (422, Reroute.HEAVY)
    assert 10 < len(accepted) < 100 and not any(accepted)


def test_stage_exception_fails_only_its_own_request(bundle, release, monkeypatch):
    monkeypatch.setattr(rank, "scores_by_match", lambda ranking: ranking.k != 2 or 1 / 0)

    async def submit_requests():
        batcher, _ = await create_batcher(bundle, queue_seconds=600)
        submissions = (batcher.submit_request(release, (RECOMMEND_PATH, b'{"k": %d}' % k)) for k in range(4))
        return await asyncio.gather(*submissions, return_exceptions=True)

    invalid, top_one, failed, top_three = asyncio.run(submit_requests())
    assert (invalid.status, failed.status) == (422, 500)
    assert [len(orjson.loads(response.json)["items"]) for response in (top_one, top_three)] == [1, 3]


def test_queueing_delay_rejects_new_requests_then_times_out_queued_ones(bundle, release):
    async def submit_requests():
        batcher, stages = await create_batcher(bundle, queue_seconds=0.01)
        stages.running.clear()
        submissions = []
        for _ in range(3):
            submissions.append(asyncio.create_task(batcher.submit_request(release, (RECOMMEND_PATH, b"{}"))))
            await asyncio.sleep(0)  # it joins the queue
            await asyncio.sleep(0.03)  # a longer sleep only adds to its wait
        await asyncio.wait(submissions[-1:])
        stages.running.set()
        return await asyncio.gather(*submissions, return_exceptions=True)

    sent, queued, rejected = asyncio.run(submit_requests())
    assert sent.user_status == "cold"
    assert isinstance(queued, UnavailableError) and queued.cause == "The request timed out in the queue."
    assert str(rejected) == "Too many requests are waiting. Try again shortly."
