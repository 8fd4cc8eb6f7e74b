"""Narrowing the JSON schemas to one model's criteria, rating scales, event kinds and item columns."""

from deployments.serve.schemas import Json, ModelDescription, NumberColumn, Scale, TextColumn
from engine.data.schema import PLAIN_EVENT

_UNSUPPORTED = "Not supported by this model"
_NUMBER = {"type": "number"}
_NUMERIC_STRING = {"type": "string", "pattern": r"^-?[0-9]{1,15}(\.[0-9]+)?$"}


def narrow_schemas(components: Json, model: ModelDescription) -> None:
    """Restrict `components`, the schemas by name, to what `model` accepts and returns. Mutates them."""
    fields = {name: schema.get("properties") for name, schema in components.items()}
    criteria = list(model.criteria) if model.has["criteria"] else []  # those that the model predicts
    if model.scale:
        fields["Rating"]["overall"] = _describe_scale(model.scale)
        scales = {name: _make_nullable(_describe_scale(scale)) for name, scale in model.criteria.items()}
        fields["Rating"]["criteria"] = _describe_object(scales)
    if set(model.event_kinds) - {PLAIN_EVENT}:
        fields["Event"]["kind"]["examples"] = model.event_kinds  # a query may use any kind
    fields["Pair"]["criteria"] = (
        fields["Rating"]["criteria"] if model.has["drivers"] else _describe_object({})
    )
    conditions = {
        name: _describe_condition(fields["Condition"], column) for name, column in model.filters.items()
    }
    for query in (fields["RecommendRequest"], fields["RankRequest"]):
        _narrow_query(query, model, criteria, conditions)
    components["SimilarRequest"]["oneOf"][0]["properties"]["filter"] |= _describe_object(conditions)
    del components["Condition"]
    if model.has["drivers"]:
        item_variant = components["DriversRequest"]["oneOf"][1]["properties"]
        if model.item_columns:
            item_variant["peers"]["enum"] = model.item_columns
        else:
            del item_variant["peers"]
    if not model.has["distributions"]:
        fields["PredictRequest"]["probabilities"]["const"] = False
    for properties in filter(None, fields.values()):
        _narrow_response(properties, model, criteria)


def _narrow_response(properties: Json, model: ModelDescription, criteria: list[str]) -> None:
    if "attributes" in properties:
        columns = {
            name: _make_nullable({"type": "string"} if isinstance(column, TextColumn) else _NUMBER)
            for name, column in model.filters.items()
        }
        del properties["attributes"]["default"]
        properties["attributes"] |= _describe_object(columns)
    if "item_status" in properties:
        properties["criteria"] |= _describe_object(dict.fromkeys(criteria, _NUMBER))


def _narrow_query(query: Json, model: ModelDescription, criteria: list[str], conditions: Json) -> None:
    rating_names = ["overall", *criteria] if model.has["ratings"] else []
    properties_by_field = {
        "weights": dict.fromkeys(criteria, query["weights"]["additionalProperties"]),
        "min": dict.fromkeys(rating_names, _NUMBER),
        "filter": conditions,
        "max_per": dict.fromkeys(model.item_columns, query["max_per"]["additionalProperties"]),
    }
    for name, properties in properties_by_field.items():
        query[name] |= _describe_object(properties)
        if not properties:
            query[name]["description"] = _UNSUPPORTED
    if not model.scale:
        query["ratings"] |= {"maxItems": 0, "description": _UNSUPPORTED}
    if not rating_names:
        query["rank_by"]["enum"].remove("rating")
    if not criteria:
        query["rank_by"]["enum"].remove("pareto")


def _describe_condition(operators: Json, column: NumberColumn | TextColumn) -> Json:
    """`operators` are the properties of the `Condition` schema."""
    if isinstance(column, TextColumn):
        operators = {name: operators[name] for name in ("=", "!=", "has")}
    else:
        scalars = [_NUMBER, _NUMERIC_STRING]
        operand = {"anyOf": [*scalars, {"type": "array", "items": {"anyOf": scalars}}, {"type": "null"}]}
        operators = operators | {name: operators[name] | operand for name in ("=", "!=")}
    return {"anyOf": [_describe_object(operators), operators["="]]}


def _describe_scale(scale: Scale) -> Json:
    return _NUMBER | {"minimum": scale.low, "maximum": scale.high}


def _make_nullable(schema: Json) -> Json:
    return {"anyOf": [schema, {"type": "null"}]}


def _describe_object(properties: Json) -> Json:
    return {"type": "object", "properties": properties, "additionalProperties": False}
