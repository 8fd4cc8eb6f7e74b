"""The query schemas that Python, the CLI and HTTP share."""

import datetime
import re
import sys
from collections.abc import Iterable
from numbers import Real
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from engine.core.errors import InputError, format_names, format_validation_error
from engine.data.ids import Id, Ids, Values
from engine.data.readers.values import split_list

_FILTER_EXPRESSION = re.compile(r"(.+?)(<=|>=|!=|<|>|=|~)(.+)", re.DOTALL)


def _coerce_integer(value: Any) -> Any:
    is_integral = isinstance(value, Real) and not isinstance(value, bool) and value % 1 == 0
    return int(value) if is_integral else value


Count = Annotated[int, Field(ge=1, strict=True), BeforeValidator(_coerce_integer)]
_GroupLimit = Annotated[int, Field(ge=1, le=1_000_000, strict=True), BeforeValidator(_coerce_integer)]
Number = Annotated[float, Field(strict=True)]


class RequestSchema(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Rating(RequestSchema):
    """A review that is not in the user's stored history."""

    item: Id
    overall: Number
    criteria: dict[str, Number | None] = Field(default_factory=dict, description="Ratings by criterion")


class Event(RequestSchema):
    """An unrated interaction, such as a view, that is not in the user's stored history."""

    item: Id
    kind: str | None = Field(
        None,
        max_length=200,
        description="Any kind; by default, the commonest positive one. A negative kind, such as `dismiss`, "
        "excludes the item. A neutral one, such as `impression`, has no effect",
    )
    count: Number = Field(1, gt=0, le=1e15, description="The number of occurrences")


def _coerce_event(value: Any) -> Any:
    return value if isinstance(value, dict | Event) else {"item": value}


EventOrItemId = Annotated[Event, BeforeValidator(_coerce_event, json_schema_input_type=Event | Id)]


class Condition(RequestSchema):
    """A condition on one column of the item table. An item with no value in it meets only `!=`."""

    one_of: Values | None = Field(None, alias="=", description="Equals this value, or one of these")
    none_of: Values | None = Field(None, alias="!=", description="Equals none of these values")
    has: Values | None = Field(None, description="Has at least one of these tags")
    less_or_equal: Number | None = Field(None, alias="<=")
    greater_or_equal: Number | None = Field(None, alias=">=")
    less_than: Number | None = Field(None, alias="<")
    greater_than: Number | None = Field(None, alias=">")


_OPERATORS = [field.alias or name for name, field in Condition.model_fields.items()]


def _coerce_condition(value: Any) -> Any:
    if not isinstance(value, dict | Condition):
        return {"=": [] if value is None else value}
    if isinstance(value, dict) and (unknown := [name for name in value if name not in _OPERATORS]):
        raise ValueError(
            f"there is no operator {format_names(unknown, 3)}. The operators are {format_names(_OPERATORS)}, "
            'and a range is written {">=": 50, "<=": 150}'
        )
    return value


_Condition = Annotated[
    Condition, BeforeValidator(_coerce_condition, json_schema_input_type=Condition | Values)
]
_Filter = Annotated[
    dict[str, _Condition],
    Field(
        max_length=32,
        description="By item table column: a value, a list of allowed values, or operators. A range "
        'is `{"price": {">=": 50, "<=": 150}}`, whereas `[50, 150]` means exactly 50 or exactly 150. '
        "Text comparison ignores case and accents",
    ),
]


class Query(RequestSchema):
    user: Id | None = Field(None, description="The user's id. Omit it for a cold-start user")
    k: Count = Field(10, description="The maximum number of items to return")
    ratings: list[Rating] = Field(
        default_factory=list, description="Reviews to add to the user's history, for this query only"
    )
    events: list[EventOrItemId] = Field(
        default_factory=list,
        description="Events to add to the user's history for this query, oldest first: item ids or objects",
    )
    filter: _Filter = Field(default_factory=dict)
    weights: dict[str, Annotated[Number, Field(ge=0, le=100)]] = Field(
        default_factory=dict, description="Each criterion's importance in the score. The default is 1"
    )
    min: dict[str, Number] = Field(
        default_factory=dict, description="Lower bounds on predicted ratings, by criterion or for `overall`"
    )
    boost: dict[Id, Annotated[Number, Field(gt=0, le=1e6)]] = Field(
        default_factory=dict,
        max_length=1000,
        description="Score multipliers by item id. An item with a multiplier above 1 is marked `boosted`",
    )
    max_per: dict[str, _GroupLimit] = Field(
        default_factory=dict,
        max_length=8,
        description="By item table column, the maximum number of items with the same value",
    )
    only: Ids | None = Field(None, description="The item ids to choose from. By default, all")
    exclude: Ids = Field(default_factory=list, description="The item ids to leave out")
    include_rated: bool = Field(
        False, strict=True, description="Allow the items of the user's reviews and positive events"
    )
    fill: bool = Field(
        False, strict=True, description="If fewer than k items pass `filter`, append those nearest to passing"
    )
    explain: bool = Field(False, strict=True, description="Add `lifts`, `lowers` and `because` to each item")
    rank_by: Literal["match", "rating", "pareto"] = Field(
        "match", description="Sort by score, by predicted overall rating, or by Pareto front of the criteria"
    )


class RankQuery(Query):
    """A query that sorts the given items. By default it returns all of them."""

    items: Ids = Field(description="The item ids to sort. An unknown id is ranked as a cold-start item")
    k: Count = sys.maxsize
    include_rated: bool = Field(
        True, strict=True, description="Keep the items of the user's reviews and positive events"
    )


class SimilarQuery(RequestSchema):
    item: Id | None = None
    user: Id | None = None
    k: Count = 10
    filter: _Filter = Field(default_factory=dict)

    @model_validator(mode="after")
    def _validate_target(self) -> Self:
        if (self.item is None) == (self.user is None):
            raise ValueError("pass either an item or a user")
        if self.filter and self.item is None:
            raise ValueError("`filter` applies to items, so it cannot be used with `user`")
        return self


class DriversQuery(RequestSchema):
    user: Id | None = None
    item: Id | None = None
    peers: str | None = Field(None, max_length=200, description="A column of the item table")

    @model_validator(mode="after")
    def _validate_target(self) -> Self:
        if self.item is not None and self.user is not None:
            raise ValueError("give a user, an item or neither")
        if self.item is None and self.peers is not None:
            raise ValueError("peers are those of an item, so give one")
        return self


def _coerce_time(value: Any) -> Any:
    """Pydantic would read "20241101" as Unix seconds. A number is parsed like the reviews' dates instead."""
    return float(value) if isinstance(value, str) and value.isdecimal() else value


class Pair(RequestSchema):
    user: Id | None = None
    item: Id
    date: Annotated[Number | datetime.datetime | datetime.date | None, BeforeValidator(_coerce_time)] = Field(
        None, description="The date to predict for; by default, now. A number is parsed as in the reviews"
    )
    criteria: dict[str, Number | None] = Field(
        default_factory=dict, description="Known ratings of criteria, to condition the prediction on"
    )


def parse_request[M: BaseModel](schema: type[M], value: Any) -> M:
    """Return `value`, Python objects or JSON bytes, as an instance of `schema`, or raise InputError."""
    try:
        return schema.model_validate_json(value) if isinstance(value, bytes) else schema.model_validate(value)
    except ValidationError as error:
        raise InputError(f"Bad query. {format_validation_error(error)}.") from None


def parse_user_ids(users: Any) -> list[str | None]:
    """Return `users`, one id or several, as a list of strings. ASCII strings skip the slower validation."""
    ids = users if isinstance(users, Iterable) and not isinstance(users, str | bytes) else [users]
    return [
        user.strip() if type(user) is str and user.isascii() else parse_request(Query, {"user": user}).user
        for user in ids
    ]


def parse_filters(expressions: list[str]) -> dict[str, dict[str, Any]]:
    """Return `Query.filter` for `expressions` such as `city=Rome,Paris`, `price<=150` and `cuisine~Thai`."""
    filters: dict[str, dict[str, Any]] = {}
    for expression in expressions:
        try:
            column, operator, text = (part.strip() for part in _FILTER_EXPRESSION.findall(expression)[0])
            value = split_list(text) if operator in ("=", "!=", "~") else float(text)
        except (IndexError, ValueError):
            raise InputError(
                f"Cannot read the filter {expression!r}. "
                "Write COLUMN=A,B or COLUMN!=A,B or COLUMN~TAG or COLUMN<=NUMBER."
            ) from None
        condition, name = filters.setdefault(column, {}), operator.replace("~", "has")
        if name in condition:
            raise InputError(f"Two filters apply {operator!r} to {column!r}. Use one, with commas for 'or'.")
        condition[name] = value
    return filters
