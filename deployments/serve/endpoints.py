"""The endpoints: the function that the ingress runs for each route."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl

import orjson
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from deployments.serve import static_files, work
from deployments.serve.access import SAME_ORIGIN_HEADERS
from deployments.serve.batching import RequestBatcher
from deployments.serve.errors import HTTPError, UnavailableError
from deployments.serve.messages import Reroute, SerializedRecommendations
from deployments.serve.metrics import Metrics
from deployments.serve.schemas import MAX_BODY_BYTES, Json, ModelDescription, RecommendParameters, ServedModel
from deployments.serve.stage_client import StageClient
from deployments.serve.versions import VersionWatcher
from engine.inference.query import parse_request

_RECOMMEND_PATH = "/v1/recommend"
_MAX_PRECOMPUTED_QUERY_BYTES = (
    200  # the ingress does not parse a longer body to look for a precomputed result
)


@dataclass(frozen=True)
class Service:
    """The components of one ingress replica."""

    stages: StageClient
    batcher: RequestBatcher
    watcher: VersionWatcher
    metrics: Metrics
    build_openapi: Callable[[ModelDescription, Json], Json]


async def get_recommendations(service: Service, request: Request) -> bytes:
    """Return the recommendations of `service` for the query string of `request`."""
    query = _parse_query_string(request)
    result = service.watcher.get_servable().precomputed.find_recommendations(query)
    if result is None:
        body = orjson.dumps(query)
        parse_request(RecommendParameters, body)
        result = await _compute_batched(service, _RECOMMEND_PATH, body)
    return _count_served(service, result)


async def post_recommendations(service: Service, request: Request) -> bytes:
    """Return the recommendations of `service` for the body of `request`."""
    body, result = await _read_body(request) or b"{}", None
    if len(body) < _MAX_PRECOMPUTED_QUERY_BYTES:
        with suppress(orjson.JSONDecodeError):
            result = service.watcher.get_servable().precomputed.find_recommendations(orjson.loads(body))
    return _count_served(service, result or await _compute_batched(service, _RECOMMEND_PATH, body))


async def rank_items(service: Service, request: Request) -> bytes:
    """Return the items of `request`, ranked by `service`.

    Three remote calls take longer than one ranking, so only concurrent requests are batched.
    """
    path, body = request.scope["path"], await _read_body(request)
    if service.stages.has_unbatched_requests(path):
        return _count_served(service, await _compute_batched(service, path, body))
    return _count_served(service, await _compute_unbatched(service, "POST", path, body))


async def forward_query(service: Service, request: Request) -> bytes:
    """Return the response of the query handler for `request`, which runs in a replica of `service`."""
    body = (
        orjson.dumps(_parse_query_string(request)) if request.method == "GET" else await _read_body(request)
    )
    return await _compute_unbatched(service, request.method, request.scope["path"], body)


async def get_model(service: Service, _: Request) -> ServedModel:
    """Return the description of the model that `service` serves."""
    return ServedModel(**dict(service.watcher.served.model), refused=service.watcher.live_version_error)


async def get_health(service: Service, _: Request) -> Json:
    """Return the `Health` fields of `service`."""
    is_current = service.watcher.live_version_error is None
    return {"status": "ok", "version": service.watcher.served.release.version, "current": is_current}


async def check_readiness(service: Service, request: Request) -> Json:
    """Return `get_health` for `request`, once a test query has passed through every stage of `service`."""
    try:
        release = service.watcher.get_servable().release
        await service.batcher.submit_request(release, (_RECOMMEND_PATH, b'{"k":1}'))
    except HTTPError:  # its cause may contain the bundle's location, and this route is unauthenticated
        raise UnavailableError("A test query failed.") from None
    return await get_health(service, request)


async def get_metrics(service: Service, request: Request) -> Response:
    """Return the Prometheus metrics of `service` in response to `request`."""
    model, replica_counts = await get_model(service, request), await service.stages.count_replicas()
    text = await service.metrics.export_text(model, replica_counts)
    return Response(text, 200, SAME_ORIGIN_HEADERS, CONTENT_TYPE_PLAIN_0_0_4)


async def get_openapi(service: Service, _: Request) -> bytes:
    """Return the OpenAPI document of `service`."""
    sample = await _compute_batched(service, _RECOMMEND_PATH, b'{"k":3}')
    return orjson.dumps(service.build_openapi(service.watcher.served.model, orjson.loads(sample.json)))


async def get_static_file(_: Service, request: Request) -> Response:
    """Return the static file at the path of `request`."""
    return static_files.build_response(request.scope["path"])


def _count_served(service: Service, result: SerializedRecommendations) -> bytes:
    """Count `result` in the metrics, and return its JSON."""
    service.metrics.increment_counter("lists", result.user_status)
    return result.json


async def _compute_unbatched(service: Service, method: str, path: str, body: bytes) -> Any:
    send, arguments = (
        service.stages.send_request,
        (service.watcher.get_servable().release, method, path, body),
    )
    result = Reroute.HEAVY if work.is_large_body(body) else await send("criteria", *arguments)
    return await send("heavy", *arguments) if result is Reroute.HEAVY else result


async def _compute_batched(service: Service, path: str, body: bytes) -> SerializedRecommendations:
    release = service.watcher.get_servable().release
    if not work.is_large_body(body):
        result = await service.batcher.submit_request(release, (path, body))
        if result is not Reroute.HEAVY:
            return result
    return await service.stages.send_request("heavy", release, "POST", path, body)


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise HTTPError(413, f"The body is larger than {MAX_BODY_BYTES} bytes.")
    except ClientDisconnect:
        raise UnavailableError("The connection closed before the whole body arrived.") from None
    return bytes(body)


def _parse_query_string(request: Request) -> Json:
    """Return the equivalent JSON body."""
    pairs = parse_qsl(request.scope["query_string"].decode(errors="replace"), keep_blank_values=True)
    query: Json = dict(pairs)
    if len(query) < len(pairs):
        raise HTTPError(422, "A query parameter appears more than once.")
    if query.get("k", "").isdecimal():
        query["k"] = int(query["k"][:18])  # orjson rejects integers beyond 64 bits
    return query
