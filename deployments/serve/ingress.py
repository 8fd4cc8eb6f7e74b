"""The ingress deployment, which dispatches each HTTP request to its route."""

import time
from functools import partial
from typing import Any

from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from deployments.serve.access import SAME_ORIGIN_HEADERS, AccessControl, AccessLevel
from deployments.serve.batching import RequestBatcher
from deployments.serve.endpoints import Service
from deployments.serve.errors import HTTPError, to_http_error
from deployments.serve.metrics import Metrics
from deployments.serve.openapi import build_openapi_document
from deployments.serve.options import Options
from deployments.serve.routes import ROUTES_BY_PATH, Route
from deployments.serve.scaling import CpuUtilization
from deployments.serve.schemas import Error
from deployments.serve.stage_client import StageClient
from deployments.serve.versions import VersionWatcher
from engine.core.errors import InputError


class Ingress(CpuUtilization):
    async def __init__(self, options: Options, loopback_only: bool, **handles: Any) -> None:  # type: ignore[misc]
        self._access, metrics = AccessControl(loopback_only), Metrics()
        handles = {
            name: handle.options(request_serialization="pickle", response_serialization="pickle")
            for name, handle in handles.items()
        }
        stages = StageClient(serve.get_replica_context().app_name, handles, metrics)
        watcher = VersionWatcher(options.bundle, stages, options.stored_megabytes * 1e6)
        stages.wait_for_successor = watcher.wait_for_successor
        build_openapi = partial(build_openapi_document, has_api_key=self._access.has_api_key)
        self._service = Service(stages, RequestBatcher(stages, options), watcher, metrics, build_openapi)
        await watcher.start()

    async def __call__(self, request: Request) -> Response:
        start_time, path, metrics = time.monotonic(), request.scope["path"], self._service.metrics
        try:
            response = await self._call_endpoint(self._resolve_route(request, path), request)
        except HTTPError as error:
            response = _build_error_response(error)
        except InputError as error:
            response = _build_error_response(to_http_error(error))
        metrics.increment_counter(
            "responses", path if path in ROUTES_BY_PATH else "other", response.status_code
        )
        if path.startswith("/v1/"):
            metrics.record_call("ingress", time.monotonic() - start_time, 1, response.status_code >= 400)
        return response

    def _resolve_route(self, request: Request, path: str) -> Route:
        """Check access first, so that an unauthorized client gets no 404 or 405."""
        routes_by_method = ROUTES_BY_PATH.get(path, {})
        route = routes_by_method.get(request.method)
        path_route = route or next(iter(routes_by_method.values()), None)
        level = path_route.access_level if path_route else AccessLevel.AUTHENTICATED
        self._access.check_headers(request.headers, level)
        if not routes_by_method:
            raise HTTPError(404, f"No such route. The routes are {', '.join(ROUTES_BY_PATH)}.")
        if route is None:
            allowed = ", ".join(routes_by_method)
            raise HTTPError(
                405, f"{path} does not allow {request.method}. Use {allowed}.", {"Allow": allowed}
            )
        return route

    async def _call_endpoint(self, route: Route, request: Request) -> Response:
        result = await route.endpoint(self._service, request)
        if isinstance(result, Response):
            return result
        content = result if isinstance(result, bytes) else route.encode_response(result)
        return Response(content, 200, SAME_ORIGIN_HEADERS, "application/json")


def _build_error_response(error: HTTPError) -> Response:
    content = Error(error=str(error)).model_dump_json()
    return Response(content, error.status, SAME_ORIGIN_HEADERS | error.headers, "application/json")
