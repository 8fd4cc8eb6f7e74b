"""The schemas of HTTP requests and responses."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NoReturn

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, WithJsonSchema, field_validator

from engine.data.ids import Id
from engine.inference.query import (
    Count,
    DriversQuery,
    EventOrItemId,
    Pair,
    Query,
    RankQuery,
    Rating,
    RequestSchema,
    SimilarQuery,
)

MAX_BODY_BYTES = 2 << 20
MAX_K = 1000
MAX_PAIRS = 10_000
MAX_RATINGS = MAX_EVENTS = MAX_ITEMS = 5000

Json = dict[str, Any]


def _drop_default(field: Json) -> None:
    del field["default"]


# A query string has no numbers and no null: an id is a string, or is omitted.
_NO_DEFAULT = Field(json_schema_extra=_drop_default)
IdParameter = Annotated[Id | None, WithJsonSchema({"type": "string"}), _NO_DEFAULT]
_OptionalId = Annotated[Id | None, WithJsonSchema(TypeAdapter(Id).json_schema()), _NO_DEFAULT]


def _define_history_field(name: str, max_length: int) -> Any:
    return Field(
        default_factory=list, max_length=max_length, description=Query.model_fields[name].description
    )


def _define_k_field(max_k: int = MAX_K, default: int = 10) -> Any:
    return Field(default, le=max_k, description="Maximum number of results")


def _describe_variants(*variants: tuple[list[str], list[str]]) -> Callable[[Json], None]:
    """Return a hook that makes a schema a `oneOf` of `variants`, each (required fields, optional fields)."""

    def update_schema(schema: Json) -> None:
        fields = schema.pop("properties")
        base = {"type": "object", "additionalProperties": schema.pop("additionalProperties")}
        schema["oneOf"] = [
            base | {"properties": {name: fields[name] for name in required + optional}, "required": required}
            for required, optional in variants
        ]

    return update_schema


class RecommendRequest(Query):
    k: Count = _define_k_field()
    ratings: list[Rating] = _define_history_field("ratings", MAX_RATINGS)
    events: list[EventOrItemId] = _define_history_field("events", MAX_EVENTS)


class RankRequest(RankQuery):
    items: list[Id] = Field(max_length=MAX_ITEMS, description=RankQuery.model_fields["items"].description)
    k: Count = _define_k_field(MAX_ITEMS, default=MAX_ITEMS)
    ratings: list[Rating] = _define_history_field("ratings", MAX_RATINGS)
    events: list[EventOrItemId] = _define_history_field("events", MAX_EVENTS)


class RecommendParameters(RequestSchema):
    user: IdParameter = Field(None, description=Query.model_fields["user"].description)
    k: Count = _define_k_field()


class PredictRequest(RequestSchema):
    pairs: list[Pair] = Field(max_length=MAX_PAIRS)
    probabilities: bool = Field(
        False, strict=True, description="Also return the probability of each overall rating"
    )


class SimilarRequest(SimilarQuery):
    """Send either an `item`, with an optional `filter`, or a `user`."""

    model_config = ConfigDict(
        json_schema_extra=_describe_variants((["item"], ["k", "filter"]), (["user"], ["k"]))
    )

    item: _OptionalId = None
    user: _OptionalId = None
    k: Count = _define_k_field()


class SimilarParameters(SimilarQuery):
    """Send either an `item` or a `user`. Filters require a POST."""

    model_config = ConfigDict(json_schema_extra=_describe_variants((["item"], ["k"]), (["user"], ["k"])))

    item: IdParameter = None
    user: IdParameter = None
    k: Count = _define_k_field()

    @field_validator("filter", mode="before")
    @classmethod
    def _reject_filter(cls, value: Any) -> NoReturn:
        raise ValueError('send it in a POST to this route, as {"item": "ID", "filter": {"city": "Rome"}}')


class DriversRequest(DriversQuery):
    """Send a `user` for that user's weights, nothing for all users' weights, or an `item` to compare."""

    model_config = ConfigDict(json_schema_extra=_describe_variants(([], ["user"]), (["item"], ["peers"])))

    user: IdParameter = None
    item: IdParameter = None
    peers: Annotated[str | None, WithJsonSchema({"type": "string", "maxLength": 200}), _NO_DEFAULT] = Field(
        None,
        max_length=200,
        description="Compare `item` only with the items that share its value in this column",
    )


class SearchRequest(RequestSchema):
    q: str = Field("", max_length=200, description="Search words. Order, case and accents are ignored")
    among: Literal["items", "users", "values"] = "items"
    column: str = Field("", max_length=200, description="With `among=values`: the text column to search")
    k: Count = _define_k_field()


class LookupRequest(RequestSchema):
    items: list[Id] = Field(default_factory=list, max_length=MAX_K)
    users: list[Id] = Field(default_factory=list, max_length=MAX_K)


class ResponseModel(BaseModel):
    # A field with a default is omitted where it does not apply.
    model_config = ConfigDict(extra="forbid", defer_build=True)


class Error(ResponseModel):
    error: str = Field(description="The cause of the error")


class VersionedResponse(ResponseModel):
    version: str = Field(description="The model version that produced this response")


class Item(ResponseModel):
    item: str
    attributes: dict[str, str | float | None] = Field({}, description="The item's row of the item table")


class User(ResponseModel):
    user: str


class Ratings(ResponseModel):
    overall: float | None = Field(description="The expected rating; null if the model predicts none")
    stars: float | None = Field(description="The predicted median rating, a value on the scale")
    std: float | None = Field(description="The rating's standard deviation, if the model predicts one")
    criteria: dict[str, float] = Field(description="The predicted rating of each criterion")
    item_status: Literal["known", "cold"] = Field(description="`cold` if the item has no review or event")


class QueriedUser(ResponseModel):
    user: str | None
    user_status: Literal["known", "folded-in", "cold"] = Field(
        description="`folded-in` if the request included ratings or events; `cold` for a user with no history"
    )


class Ranked(ResponseModel):
    rank: int = Field(description="1 is the best")
    score: float = Field(description="Similarity, from 0 to 1")


class RecommendedItem(Ratings, Ranked, Item):
    score: float = Field(
        description="The probability that the user interacts with this item next and rates it well, scaled "
        "by `weights` and `boost`. Unless boosted, it is multiplied by 1e-9 if `stars` is below the scale's "
        "midpoint. With `rank_by: rating`, it is the overall rating, shifted by `weights` and `boost`. "
        "Scores are comparable only within a response"
    )
    boosted: bool = Field(False, description="With `boost`: whether the score was raised")
    misses: list[str] = Field([], description="With `fill`: the filters that the item fails")
    lifts: list[str] = Field(
        [], description="With `explain`: criteria above this user's mean prediction for all items"
    )
    lowers: list[str] = Field(
        [], description="With `explain`: criteria below this user's mean prediction for all items"
    )
    because: list[str] = Field([], description="With `explain`: history items that raise its score")


class UnknownValue(ResponseModel):
    column: str
    value: str
    nearest: list[str] = Field(description="Existing values, the most similar first")


class FilteredResponse(VersionedResponse):
    unknown_values: list[UnknownValue] = Field(description="Filter values that match no item")


class Recommendations(FilteredResponse, QueriedUser):
    items: list[RecommendedItem] = Field(description="In rank order")
    unknown_items: list[str] = Field(
        description="The request's unknown ids. Those in `items` are ranked as cold; others are ignored"
    )


class Prediction(Ratings, QueriedUser):
    item: str
    given_criteria: int = Field(0, description="How many `criteria` this pair sent, if any pair did")
    probability: dict[str, float] = Field({}, description="With `probabilities`: by overall rating")


class Predictions(VersionedResponse):
    predictions: list[Prediction]


class Weight(ResponseModel):
    criterion: str
    weight: float = Field(description="The change in the overall rating per point of the criterion")
    std: float = Field(description="The weight's standard deviation")


class Gap(ResponseModel):
    criterion: str
    rating: float = Field(description="The item's predicted rating for an average user")
    peers: float = Field(description="The mean rating of its peers, the items that it is compared with")
    gap: float = Field(description="`peers` minus `rating`")
    weight: float
    gain: float = Field(description="What closing the gap would add to the overall rating")
    peer_count: int = Field(description="The number of peers")


class Drivers(VersionedResponse):
    criteria: list[Weight] | list[Gap]
    note: str


class SimilarItem(Ranked, Item):
    pass


class SimilarUser(Ranked, User):
    pass


class SimilarItems(FilteredResponse):
    items: list[SimilarItem]


class SimilarUsers(VersionedResponse):
    users: list[SimilarUser]


class InteractionCounts(ResponseModel):
    reviews: int
    events: int


class ItemRecord(InteractionCounts, Item):
    popularity_rank: int = Field(description="By interaction count; 1 is highest. Ties get their worst rank")


class UserRecord(InteractionCounts, User):
    pass


class ValueRecord(ResponseModel):
    value: str
    items: int = Field(description="The number of items with this value")


class SearchResponse(VersionedResponse):
    matches: int = Field(description="The total number of matches, of which at most `k` are returned")


class ItemMatches(SearchResponse):
    items: list[ItemRecord]


class UserMatches(SearchResponse):
    users: list[UserRecord]


class ValueMatches(SearchResponse):
    values: list[ValueRecord]


class LookupResponse(VersionedResponse):
    items: list[ItemRecord] = Field(description="Omits unknown and dropped items")
    users: list[UserRecord] = Field(description="Omits unknown and forgotten (erased) users")


class Scale(ResponseModel):
    low: float
    high: float
    step: float | None


class NumberColumn(ResponseModel):
    low: float | None
    high: float | None


class TextColumn(ResponseModel):
    values: list[str] = Field(description="The most frequent values. `/v1/search` finds the others")
    tags: bool = Field(description="Whether cells hold several tags, which the `has` operator matches")


class RetrieverDescription(ResponseModel):
    name: str
    settings: Json
    fold_in: bool = Field(description="Whether it adapts to the ratings and events in a request")


class ModelDescription(VersionedResponse):
    model: str
    has: dict[str, bool]
    users: int
    items: int
    scale: Scale | None = Field(description="The overall rating's scale; null without ratings")
    criteria: dict[str, Scale]
    event_kinds: list[str]
    item_columns: list[str]
    name_column: str | None
    filters: dict[str, NumberColumn | TextColumn] = Field(description="By item column")
    settings: Json
    retriever: RetrieverDescription
    training: Json


class ServedModel(ModelDescription):
    refused: str | None = Field(description="Why the bundle's live version cannot be served, or null")


class Health(VersionedResponse):
    status: Literal["ok"]
    current: bool = Field(description="Whether the served version is the bundle's live version")
