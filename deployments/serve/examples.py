"""Request examples for the OpenAPI document. They use the served model's names, so they run unchanged."""

from deployments.serve.schemas import Json, ModelDescription, NumberColumn, TextColumn

_USER = "USER_ID"  # a real id would disclose a user to every reader of the document


def build_request_examples(model: ModelDescription, items: list[str]) -> dict[str, dict[str, Json]]:
    """Return examples for `model` that use the ids in `items`, keyed by "METHOD path" and then by title."""
    item, filters = items[0], _build_filters(model)
    recommend: dict[str, Json] = {"For a user": {"user": _USER, "k": 5}}
    recommend |= {title: {"filter": conditions} for title, conditions in filters.items()}
    recommend["After viewing these items, with explanations"] = {"events": items, "explain": True}
    if model.scale:
        recommend["After a new rating"] = {"ratings": [{"item": item, "overall": model.scale.high}]}
    if model.has["criteria"] and model.criteria:
        recommend["Double the weight of a criterion"] = {"weights": {next(iter(model.criteria)): 2}}
    recommend["Boost a sponsored item"] = {"boost": {items[-1]: 3}}
    if column := _find_categorical_column(model):
        recommend["At most two items per column value"] = {"max_per": {column[0]: 2}}
    similar: dict[str, Json] = {"Similar items": {"item": item, "k": 5}}
    filtered_similar = {title: {"item": item, "filter": conditions} for title, conditions in filters.items()}
    return {
        "POST /v1/recommend": recommend,
        "POST /v1/rank": {"Search results": {"user": _USER, "items": [*reversed(items), "NEW_ITEM_ID"]}},
        "POST /v1/predict": {"One pair": {"pairs": [{"user": _USER, "item": item}]}},
        "GET /v1/similar": similar | {"Similar users": {"user": _USER, "k": 5}},
        "POST /v1/similar": filtered_similar | similar,
        "POST /v1/lookup": {"Items by id": {"items": items}},
        "GET /v1/drivers": {
            "For all users": {},
            "For a user": {"user": _USER},
            "For an item": {"item": item},
        },
    }


def _build_filters(model: ModelDescription) -> dict[str, Json]:
    filters: dict[str, Json] = {}
    for name, column in model.filters.items():
        if isinstance(column, NumberColumn) and column.low is not None and column.high is not None:
            filters["A range"] = {name: {">=": column.low, "<=": (column.low + column.high) / 2}}
            break
    if categorical_column := _find_categorical_column(model):
        name, values = categorical_column
        filters |= {"One of these values": {name: values[:2]}, "Not this value": {name: {"!=": values[0]}}}
    return filters


def _find_categorical_column(model: ModelDescription) -> tuple[str, list[str]] | None:
    """Return the name and most frequent values of the first text column that is not the name column."""
    for name, column in model.filters.items():
        if isinstance(column, TextColumn) and column.values and name != model.name_column:
            return name, column.values
    return None
