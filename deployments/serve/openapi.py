"""The OpenAPI document, generated from the route table and its Pydantic types."""

from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from deployments.serve.access import API_KEY_VARIABLE, AccessLevel
from deployments.serve.examples import build_request_examples
from deployments.serve.narrowing import narrow_schemas
from deployments.serve.routes import ROUTES, Route
from deployments.serve.schemas import Error, Json, ModelDescription, Recommendations, ServedModel

_STATUS_DESCRIPTIONS = {
    401: "The API key is wrong or missing",
    403: "No API key is set, and the Host header is not a loopback address",
    404: "The model has no such user, item or column",
    413: "The request body is too large",
    422: "The request is malformed, exceeds a limit, or names an unknown criterion or column",
    503: "The service is overloaded or restarting. Retry after the delay in the Retry-After header",
}
_INTRODUCTION = """
Generated for model version {version}, with its criteria and item columns. Open a route, select an example,
and press Execute. The Schema tabs give each field's default and meaning.

- **Terms.** A *review* rates an item overall, and optionally on *criteria* such as cleanliness. An *event* is
  an unrated interaction, such as a view. The *item table* holds the items' attributes. A *bundle* stores the
  versions of a model, of which one is *live*: the one to serve.
- **Filters** test the item table's columns. `{{"city": "Rome"}}` matches one value,
  `{{"city": ["Rome", "Paris"]}}` either of two, and `{{"city": {{"!=": "Rome"}}}}` any other.
  A range is `{{"price": {{">=": 50, "<=": 150}}}}`.
- **Authentication** is {authentication} here. When `{variable}` is set, send `Authorization: Bearer KEY` with
  every request except `/healthz` and `/readyz`.
- **Errors** are `{{"error": "..."}}`, which names the cause. Every request is safe to retry.
"""


class _SchemaGenerator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        """Return False for any `schema`: Swagger UI would show the title "Rank By" beside `rank_by`."""
        return False

    def get_default_value(self, schema: Any) -> Any:
        """Return the default of `schema`, including one that a factory creates."""
        factory = schema.get("default_factory")
        return factory() if factory else super().get_default_value(schema)


def build_openapi_document(model: ModelDescription, sample: Json, has_api_key: bool) -> Json:
    """Describe the API for one model.

    Args:
        model: the served model.
        sample: a short `Recommendations` response of that model, for the examples.
        has_api_key: whether the service requires an API key.

    Returns:
        An OpenAPI 3.1 document.
    """
    routes = [route for route in ROUTES if route.summary and model.has.get(route.required_capability, True)]
    types = filter(None, [Error, *(type_ for r in routes for type_ in (r.request_type, r.response_type))])
    schemas_by_key, definitions = TypeAdapter.json_schemas(
        [(type_, "validation", TypeAdapter(type_)) for type_ in types],
        ref_template="#/components/schemas/{model}",
        schema_generator=_SchemaGenerator,
    )
    references = {type_: schema for (type_, _), schema in schemas_by_key.items()}
    components = definitions["$defs"]
    narrow_schemas(components, model)
    item_ids = [record["item"] for record in sample["items"]] or ["ITEM_ID"]
    request_examples = build_request_examples(model, item_ids)
    response_examples = {
        Recommendations: sample,
        ServedModel: model.model_dump(mode="json") | {"refused": None},
    }
    paths: dict[str, Json] = {}
    for route in routes:
        examples = request_examples.get(f"{route.method} {route.path}", {})
        operation: Json = {
            "summary": route.summary,
            "tags": ["Queries" if route.request_type else "Monitoring"],
        }
        operation |= _describe_request(route, references, components, examples)
        operation["responses"] = _describe_responses(
            route, references, response_examples.get(route.response_type)
        )
        if route.access_level is not AccessLevel.AUTHENTICATED:
            operation["security"] = []
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    introduction = _INTRODUCTION.format(
        version=model.version, authentication="on" if has_api_key else "off", variable=API_KEY_VARIABLE
    )
    scheme = {"type": "http", "scheme": "bearer", "description": f"The service's `{API_KEY_VARIABLE}`"}
    return {
        "openapi": "3.1.0",
        "info": {"title": "multicrit", "version": "1", "description": introduction},
        "paths": paths,
        "security": [{"key": []}] if has_api_key else [],
        "components": {"schemas": components, "securitySchemes": {"key": scheme}},
    }


def _describe_request(route: Route, references: dict[Any, Json], components: Json, examples: Json) -> Json:
    if route.request_type is None:
        return {}
    schema = components[route.request_type.__name__]
    required = all(variant.get("required") for variant in schema.get("oneOf", [schema]))
    extras = {"examples": {title: {"value": value} for title, value in examples.items()}} if examples else {}
    if route.method != "GET":
        content = _describe_json(references[route.request_type], **extras)
        return {"requestBody": {"required": required, "content": content}}
    del components[route.request_type.__name__]
    if "oneOf" not in schema:
        return {"parameters": [_describe_parameter(name, schema) for name in schema["properties"]]}
    # Only an exploded object parameter can declare which parameters go together. Its name is never sent.
    name = ", ".join(dict.fromkeys(name for variant in schema["oneOf"] for name in variant["properties"]))
    parameter = {"name": name, "in": "query", "style": "form", "explode": True, "required": required}
    description = f"{schema['description']} Each property of this object is sent as a query parameter."
    return {"parameters": [parameter | {"description": description, "schema": schema} | extras]}


def _describe_parameter(name: str, request_schema: Json) -> Json:
    schema = request_schema["properties"][name]
    parameter = {"name": name, "in": "query", "required": name in request_schema.get("required", ())}
    return parameter | {"description": schema.get("description", ""), "schema": schema}


def _describe_responses(route: Route, references: dict[Any, Json], example: Json | None) -> Json:
    content = {"text/plain": {"schema": {"type": "string"}}}
    if route.response_type:
        content = _describe_json(references[route.response_type], **({"example": example} if example else {}))
    statuses = set(route.error_statuses)
    if route.access_level is AccessLevel.AUTHENTICATED:
        statuses |= {401, 403}
    if route.request_type:
        statuses |= {422, 503}
    if route.method != "GET":
        statuses |= {413}
    return {"200": {"description": route.summary, "content": content}} | {
        str(status): {
            "description": _STATUS_DESCRIPTIONS[status],
            "content": _describe_json(references[Error]),
        }
        for status in sorted(statuses)
    }


def _describe_json(schema: Json, **extras: Json) -> Json:
    return {"application/json": {"schema": schema} | extras}
