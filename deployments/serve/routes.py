"""The route table, which drives dispatch, access control, response validation and the OpenAPI document."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import BaseModel, TypeAdapter
from starlette.requests import Request

from deployments.serve import endpoints, handlers, schemas, search, static_files, work
from deployments.serve.access import AccessLevel
from engine.bundle.contents import Bundle
from engine.inference.query import parse_request
from engine.inference.recommender import Recommender


@dataclass(frozen=True)
class Route:
    """One method and path.

    Attributes:
        summary: a route without one is omitted from the OpenAPI document.
        request_type: the schema of the body, or of a GET's query parameters.
        response_type: the schema of the response; None for plain text.
        endpoint: runs in the ingress, and returns a Response, JSON bytes, or a value for `encode_response`.
        query_handler: runs in a criteria or heavy replica, and returns the response fields except `version`.
        work_estimator: estimates the query handler's work; None if it is always light.
        required_capability: the key of `ModelDescription.has` without which the route is not documented.
        error_statuses: besides those that `access_level` and `request_type` imply.
    """

    method: str
    path: str
    summary: str = ""
    request_type: type[BaseModel] | None = None
    response_type: Any = None
    endpoint: Callable[[endpoints.Service, Request], Awaitable[Any]] = endpoints.forward_query
    query_handler: Callable[[Recommender, Any], schemas.Json] | None = None
    work_estimator: Callable[[Bundle, Any], float] | None = None
    required_capability: str = ""
    error_statuses: tuple[int, ...] = ()
    access_level: AccessLevel = AccessLevel.AUTHENTICATED

    def parse_request(self, body: bytes) -> Any:
        """Return the JSON `body` as a `request_type`, or raise InputError."""
        assert self.request_type
        return parse_request(self.request_type, body)

    def encode_response(self, response: Any) -> bytes:
        """Return `response` as JSON, after validating it against `response_type`."""
        return self._adapter.dump_json(self._adapter.validate_python(response), exclude_unset=True)

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.response_type)


ROUTES = (
    Route(
        "GET",
        "/v1/recommend",
        "Recommend items to a user",
        schemas.RecommendParameters,
        schemas.Recommendations,
        endpoints.get_recommendations,
    ),
    Route(
        "POST",
        "/v1/recommend",
        "Recommend items, with filters, weights and recent interactions",
        schemas.RecommendRequest,
        schemas.Recommendations,
        endpoints.post_recommendations,
    ),
    Route(
        "POST",
        "/v1/rank",
        "Rank given items",
        schemas.RankRequest,
        schemas.Recommendations,
        endpoints.rank_items,
    ),
    Route(
        "POST",
        "/v1/predict",
        "Predict ratings for user-item pairs",
        schemas.PredictRequest,
        schemas.Predictions,
        query_handler=handlers.handle_predict,
        work_estimator=work.estimate_predict,
    ),
    Route(
        "GET",
        "/v1/similar",
        "Find similar items or users",
        schemas.SimilarParameters,
        schemas.SimilarItems | schemas.SimilarUsers,
        query_handler=handlers.handle_similar,
        work_estimator=work.estimate_similar,
        error_statuses=(404,),
    ),
    Route(
        "POST",
        "/v1/similar",
        "Find similar items, with filters",
        schemas.SimilarRequest,
        schemas.SimilarItems | schemas.SimilarUsers,
        query_handler=handlers.handle_similar,
        work_estimator=work.estimate_similar,
        error_statuses=(404,),
    ),
    Route(
        "GET",
        "/v1/drivers",
        "Get each criterion's weight in the overall rating, or compare an item with its peers",
        schemas.DriversRequest,
        schemas.Drivers,
        query_handler=handlers.handle_drivers,
        required_capability="drivers",
        error_statuses=(404,),
    ),
    Route(
        "GET",
        "/v1/search",
        "Search items, users or a column's values by text",
        schemas.SearchRequest,
        schemas.ItemMatches | schemas.UserMatches | schemas.ValueMatches,
        query_handler=search.handle_search,
        work_estimator=work.estimate_search,
        error_statuses=(404,),
    ),
    Route(
        "POST",
        "/v1/lookup",
        "Look up items and users by id",
        schemas.LookupRequest,
        schemas.LookupResponse,
        query_handler=search.handle_lookup,
    ),
    Route(
        "GET",
        "/v1/model",
        "Describe the model",
        response_type=schemas.ServedModel,
        endpoint=endpoints.get_model,
    ),
    Route("GET", "/metrics", "Get Prometheus metrics", endpoint=endpoints.get_metrics, error_statuses=(503,)),
    Route(
        "GET",
        "/healthz",
        "Liveness probe: the HTTP server is running",
        response_type=schemas.Health,
        endpoint=endpoints.get_health,
        access_level=AccessLevel.PUBLIC,
    ),
    Route(
        "GET",
        "/readyz",
        "Readiness probe: a test query succeeds",
        response_type=schemas.Health,
        endpoint=endpoints.check_readiness,
        error_statuses=(503,),
        access_level=AccessLevel.PUBLIC,
    ),
    Route("GET", "/openapi.json", endpoint=endpoints.get_openapi),
    *(
        Route("GET", path, endpoint=endpoints.get_static_file, access_level=AccessLevel.STATIC)
        for path in static_files.PATHS
    ),
)
ROUTES_BY_PATH = {
    path: {route.method: route for route in ROUTES if route.path == path}
    for path in (route.path for route in ROUTES)
}
