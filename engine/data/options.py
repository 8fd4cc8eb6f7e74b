"""The options of `read_reviews`: their static types and their validation."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict

from pydantic import Field, FiniteFloat, PositiveInt, field_validator

from engine.data.column_names import normalize_name
from engine.data.event_kinds import MAX_EVENT_WEIGHT, normalize_kind
from engine.data.readers.files import FileOptions
from engine.data.readers.values import format_value

Range = tuple[FiniteFloat, FiniteFloat]
EventWeight = Annotated[FiniteFloat, Field(ge=-MAX_EVENT_WEIGHT, le=MAX_EVENT_WEIGHT)]


class UpdateOptionArguments(TypedDict, total=False):
    """The options that `update` accepts. `read_reviews` documents each."""

    user_col: str | None
    item_col: str | None
    overall_col: str | None
    time_col: str | None
    event_col: str | None
    count_col: str | None
    missing: float | Sequence[str | float]
    anonymous: int | Sequence[str | int]
    day_first: bool | None
    keep_latest: bool
    top_states: int
    format: str | None
    encoding: str | None
    decimal: Literal[".", ","] | None


class ReadOptionArguments(UpdateOptionArguments, total=False):
    """All the options of `read_reviews`, for `**options: Unpack[ReadOptionArguments]`."""

    criteria: Sequence[str] | None
    scale: tuple[float, float] | Mapping[str, tuple[float, float]] | None
    event_weights: Mapping[str, float] | None


class ReadOptions(FileOptions):
    """The validated options of `read_reviews`. None means that a value is inferred from the data."""

    user_col: str | None = None
    item_col: str | None = None
    overall_col: str | None = None  # this and the next three: "" for none
    time_col: str | None = None
    event_col: str | None = None
    count_col: str | None = None
    criteria: tuple[str, ...] | None = None
    scale: dict[str, Range] = Field(default_factory=dict)  # by column; the key "" is the default
    missing: tuple[str, ...] = ()
    anonymous: tuple[str, ...] = ()
    event_weights: dict[str, EventWeight] = Field(default_factory=dict)  # by kind
    day_first: bool | None = None
    keep_latest: bool = False
    top_states: PositiveInt = 10

    @field_validator("missing", "anonymous", "criteria", mode="before")
    @classmethod
    def _coerce_texts(cls, value: Any) -> Any:
        values = [value] if isinstance(value, str | int | float) else value
        return values and tuple(dict.fromkeys((format_value(element) or "").strip() for element in values))

    @field_validator("event_weights", mode="before")
    @classmethod
    def _coerce_weights(cls, value: Any) -> Any:
        return {} if value is None else value

    @field_validator("event_weights")
    @classmethod
    def _normalize_kinds(cls, weights: dict[str, float]) -> dict[str, float]:
        return {normalize_kind(kind): weight for kind, weight in weights.items()}

    @field_validator("scale", mode="before")
    @classmethod
    def _coerce_scales(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping) else {"": value} if value else {}

    @field_validator("scale")
    @classmethod
    def _check_scales(cls, scales: dict[str, Range]) -> dict[str, Range]:
        for low, high in scales.values():
            if low >= high:
                raise ValueError(f"LOW must be below HIGH, got {low:g}:{high:g}")
        return scales

    def drop_format(self) -> "ReadOptions":
        """Return a copy without `format`, which applies only to the main table."""
        return self.model_copy(update={"format": None})

    def get_column_name(self, role: str) -> str | None:
        """Return the `*_col` option of `role`."""
        name: str | None = getattr(self, f"{role}_col")
        return name

    def get_scale(self, column: str) -> Range | None:
        """Return the (low, high) that `scale` sets for `column`, or None."""
        by_key = {normalize_name(name): scale for name, scale in self.scale.items()}
        return by_key.get(normalize_name(column), by_key.get(""))
