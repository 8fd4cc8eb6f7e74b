"""Which test interactions are relevant to the ranking metrics."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.core.arrays import Array
from engine.core.errors import InputError, format_names
from engine.data.clean import get_rating_column
from engine.data.event_kinds import normalize_kind
from engine.data.schema import Schema
from engine.models.levels import compute_like_thresholds

_REVIEW_KIND = "review"


@dataclass(frozen=True)
class RankingProtocol:
    """How recommendations are scored.

    Attributes:
        k: the cutoff. With 0, no ranking metric is computed.
        liked, loved: the minimum overall rating of a relevant review; None for data with no ratings.
        kinds: the kinds of the relevant interactions. Empty means every positive kind.
    """

    k: int
    liked: float | None
    loved: float | None
    kinds: tuple[str, ...]

    @classmethod
    def from_schema(
        cls, schema: Schema, k: int, liked: float | None, loved: float | None, kinds: tuple[str, ...]
    ) -> Self:
        """Return the protocol for `k` and `kinds`. `liked` and `loved` default from the scale in `schema`."""
        midpoint, high = compute_like_thresholds(schema.scales[0]) if schema.scales else (None, None)
        return cls(k, midpoint if liked is None else liked, high if loved is None else loved, kinds)

    def find_relevant(self, table: pa.Table, schema: Schema) -> dict[str, Array]:
        """Return (N,) masks of the relevant rows of `table`, which has `schema`, by metric suffix."""
        selected = match_kinds(table, self.kinds, schema)
        is_event = np.asarray(table["kind"].is_valid())
        if is_event.all():
            return {"": selected}
        overall = get_rating_column(table, 0)
        is_liked, is_loved = is_event | (overall >= self.liked), overall >= self.loved
        return {"": selected & is_liked, "_loved": selected & is_loved}


def normalize_kinds(kinds: str | Sequence[str]) -> tuple[str, ...]:
    """Return one or several event `kinds` in their canonical spelling."""
    return tuple(map(normalize_kind, [kinds] if isinstance(kinds, str) else kinds))


def match_kinds(table: pa.Table, kinds: tuple[str, ...], schema: Schema) -> Array:
    """Return the (N,) mask of the rows of `table` of these `kinds`, or of any positive kind in `schema`."""
    known = (*schema.kinds, _REVIEW_KIND) if schema.scales else schema.kinds
    if unknown := [kind for kind in kinds if kind not in known]:
        raise InputError(f"Unknown event kind {format_names(unknown)}. The kinds are {format_names(known)}.")
    positive_kinds = [kind for kind in known if schema.get_event_weight(kind) > 0]
    if other_kinds := [kind for kind in kinds if kind not in positive_kinds]:
        raise InputError(
            f"The event kind {format_names(other_kinds)} is neutral or negative, so it cannot be relevant. "
            "Name a positive kind, or give it a weight above 0 with --event-weight."
        )
    selected_kinds = pa.array(kinds or positive_kinds, pa.string())
    return np.asarray(pc.is_in(table["kind"].fill_null(_REVIEW_KIND), selected_kinds))
