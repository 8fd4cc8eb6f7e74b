"""What a trained model stores about the tables that it learned from."""

from dataclasses import dataclass

from engine.data.event_kinds import describe_sign, infer_sign, normalize_kind
from engine.data.scale import Scale

PLAIN_EVENT = "event"  # the kind of an event whose table names none


@dataclass(frozen=True)
class DerivedColumn:
    """A side table's column that was computed from the interactions, and so is not learned from."""

    role: str  # of the table: "item" or "user"
    name: str
    reason: str


@dataclass(frozen=True)
class Schema:
    """The column names, scales and event kinds of the training data."""

    # The names of the columns:
    user: str
    item: str
    overall: str | None
    time: str | None
    criteria: tuple[str, ...]
    scales: tuple[Scale, ...]  # of the overall rating, then of each criterion; none without ratings
    missing: tuple[str, ...] = ()
    anonymous: tuple[str, ...] = ()
    event: str | None = None
    count: str | None = None
    kinds: tuple[str, ...] = ()  # of events, the commonest first
    day_first: bool = False  # in dates such as 03/04/2024
    any_date_order: bool = False  # the tables had no such date, so `day_first` says nothing
    event_weights: tuple[tuple[str, float], ...] = ()  # by kind, as training set them
    review_weight: float = 1.0  # of a review, relative to those
    derived_columns: tuple[DerivedColumn, ...] = ()

    def get_derived_names(self, role: str) -> list[str]:
        """Return the names of the `derived_columns` of the table with `role`, "item" or "user"."""
        return [column.name for column in self.derived_columns if column.role == role]

    def get_event_weight(self, kind: str) -> float:
        """Return the signed weight of `kind`; the sign of its name if training did not see it."""
        return dict(self.event_weights).get(normalize_kind(kind), float(infer_sign(kind)))

    @property
    def kind_weights(self) -> tuple[float, ...]:
        """By kind code: the weight of a review, and then that of each of `kinds`."""
        return (self.review_weight, *map(self.get_event_weight, self.kinds))

    @property
    def ratings(self) -> tuple[str, ...]:
        """The rating columns, one for each scale."""
        return (self.overall, *self.criteria) if self.overall else ()

    def __str__(self) -> str:
        columns = f"Columns: user {self.user!r}, item {self.item!r}"
        for role in ("time", "event", "count"):
            if name := getattr(self, role):
                columns += f", {role} {name!r}"
        weights = zip(self.kinds, self.kind_weights[1:], strict=True)
        kinds = [kind if weight > 0 else f"{kind} ({describe_sign(weight)})" for kind, weight in weights]
        events = f"\nEvents: {', '.join(kinds)}" if kinds else ""
        if not self.scales:
            return f"{columns}, no ratings{events}"
        by_scale: dict[Scale, list[str]] = {}
        for name, scale in zip(self.criteria, self.scales[1:], strict=True):
            by_scale.setdefault(scale, []).append(name)
        criteria = "; ".join(f"{', '.join(names)} ({scale})" for scale, names in by_scale.items())
        return (
            f"{columns}, overall {self.overall!r} ({self.scales[0]})\nCriteria: {criteria or 'none'}{events}"
        )
