"""Overload, faults and scaling, under continuous traffic."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest

from deployments.serve.batching import MAX_CONCURRENT_BATCHES
from tests.deployments.servers import (
    LONG_QUEUE_TIMEOUT,
    QUEUE_LENGTH,
    generate_traffic,
    read_metric,
    run_server,
    wait_until,
)

QUERIES = [{"user": "u00007"}, {"user": "u00009", "filter": {"city": "Rome"}}]


@contextmanager
def block_replica_startup(bundle):
    """Replace the pointer of `bundle`, which a new replica reads first, with a FIFO that has no writer."""
    pointer, pipe, backup = (bundle / name for name in ("current.json", "pipe", "backup"))
    os.mkfifo(pipe)
    backup.hardlink_to(pointer)
    (bundle / "temporary").hardlink_to(pipe)
    (bundle / "temporary").replace(pointer)
    try:
        yield
    finally:
        backup.replace(pointer)
        with open(pipe, "r+b", buffering=0):  # unblocks the readers
            pipe.unlink()


def test_overload_returns_503_immediately_and_recovers(server):
    """The 503 arrives while the rank replica is suspended, so it did not wait for any batch."""
    (rank,) = server.find_replicas("rank")
    request_count = (MAX_CONCURRENT_BATCHES + 1) * QUEUE_LENGTH + 1

    async def send_request():
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(b"GET /v1/recommend?k=1 HTTP/1.0\r\nHost: localhost\r\n\r\n")
        headers = (await reader.read()).partition(b"\r\n\r\n")[0].decode().lower()
        writer.close()
        return headers.split()[1], "retry-after: 1" in headers

    async def overload_queue():
        rank.suspend()
        try:
            requests = [asyncio.create_task(send_request()) for _ in range(request_count)]
            first_result = await next(asyncio.as_completed(requests))
        finally:
            rank.resume()
        return first_result, set(await asyncio.gather(*requests))

    assert asyncio.run(overload_queue()) == (("503", True), {("200", False), ("503", True)})
    assert server.client.get("/readyz").status_code == 200


def test_blocked_heavy_request_does_not_delay_light_requests(server):
    (heavy,), query = server.find_replicas("heavy"), {"k": 120, "rank_by": "pareto", "fill": True}
    initial_count = read_metric(server, "multicrit_requests_total", stage="criteria")
    with ThreadPoolExecutor(1) as pool:
        heavy.suspend()
        try:
            heavy_future = pool.submit(server.client.post, "/v1/recommend", json=query)
            wait_until(
                lambda: read_metric(server, "multicrit_requests_total", stage="criteria") > initial_count
            )
            paths = "/v1/recommend?k=9", "/v1/similar?item=h0001", "/readyz"
            assert [server.client.get(path).status_code for path in paths] == [
                200
            ] * 3 and not heavy_future.done()
        finally:
            heavy.resume()
    assert len(heavy_future.result().json()["items"]) == 120


@pytest.mark.parametrize(
    "stage",
    ["aggregate", *(pytest.param(name, marks=pytest.mark.slow) for name in ("criteria", "rank", "ingress"))],
)
def test_killed_replica_restarts_and_requests_fail_fast(server, bundle, stage):
    """Requests wait only when the killed replica is the ingress."""
    (replica,), is_ingress = server.find_replicas(stage), stage == "ingress"
    with generate_traffic(server, QUERIES, reconnect=is_ingress) as responses:
        wait_until(lambda: responses)
        with nullcontext() if is_ingress else block_replica_startup(bundle):
            replica.kill()
            wait_until(lambda: is_ingress or any(response.status_code == 503 for _, response in responses))
        wait_until(
            lambda: set(server.find_replicas(stage)) - {replica} and server.client.get("/readyz").is_success
        )
    for _, response in responses:
        unavailable = response.status_code == 503 and "retry-after" in response.headers
        assert response.is_success or unavailable, response.text


@pytest.mark.slow
def test_each_stage_scales_up_and_down_independently(bundle):
    """Every stage gets the same requests, but explanations put most of the work in rank."""
    with run_server(
        bundle, "scale_seconds=2", "busy_share=0.15", "max_replicas=2", LONG_QUEUE_TIMEOUT
    ) as server:
        light_query = {"events": ["h0001", "h0002", "h0003", "h0004"], "k": 60, "explain": True}
        with generate_traffic(server, [light_query], interval_seconds=0) as responses:
            wait_until(lambda: read_metric(server, "multicrit_replicas", stage="rank") == 2)
            assert read_metric(server, "multicrit_replicas", stage="aggregate") == 1
        wait_until(lambda: len(server.find_replicas("rank")) == 1)
    assert all(response.is_success for _, response in responses)
