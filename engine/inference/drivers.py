"""Key driver analysis: each criterion's weight in the overall rating, and an item's gaps to its peers."""

import numpy as np
import pyarrow as pa

from engine.bundle.contents import Bundle
from engine.core.arrays import Array
from engine.core.errors import InputError, UnknownIdError, format_names
from engine.data.column_names import normalize_name
from engine.data.user_batches import UserBatch
from engine.inference.filters import ItemFilters
from engine.inference.output import Columns
from engine.inference.query import DriversQuery

CAUSALITY_NOTE = (
    "These are associations in the reviews, and not causes: a criterion may stand for something else."
)


def require_drivers(bundle: Bundle) -> None:
    """Raise InputError unless the rating model of `bundle` has learned criterion weights."""
    if not bundle.model.has_drivers:
        hint = "Train it again with `hybrid`." if bundle.schema.criteria else "Its data had no criteria."
        raise InputError(f"This {bundle.primary_model.name} model has not learned criterion weights. {hint}")


def compute_drivers(bundle: Bundle, query: DriversQuery, filters: ItemFilters) -> Columns:
    """Return the columns of `Recommender.drivers` for `query`. `filters` indexes the items of `bundle`."""
    require_drivers(bundle)
    counts: Columns = {}
    std = np.array(bundle.model.shape.rating_stds)
    unit_scale = std[0] / std[1:]  # converts z-score weights to overall points per criterion point
    if query.item is None:
        weights = bundle.model.compute_user_criteria_weights(
            None if query.user is None else _get_user(bundle, query.user)
        )
        columns = {"weight": weights.mean * unit_scale, "std": weights.std * unit_scale}
    else:
        if (item := bundle.items.get_index(query.item)) < 0:
            raise UnknownIdError(f"The model has no item {format_names([query.item])}.")
        is_peer = _select_peers(bundle, filters, item, query.peers)
        counts["peer_count"] = np.full(len(unit_scale), is_peer.sum())
        rating, peers = bundle.cold_start_ratings[item, 1:], bundle.cold_start_ratings[is_peer, 1:].mean(0)
        weight, gap = bundle.model.compute_item_criteria_weights(item) * unit_scale, peers - rating
        columns = {"rating": rating, "peers": peers, "gap": gap, "weight": weight, "gain": weight * gap}
    order = np.argsort(-columns.get("gain", columns["weight"]), kind="stable")
    rounded = {name: column[order].astype(float).round(6) for name, column in columns.items()}
    return {"criterion": pa.array(bundle.schema.criteria, pa.large_string()).take(order)} | rounded | counts


def _get_user(bundle: Bundle, user_id: str) -> UserBatch:
    if (index := bundle.users.get_index(user_id)) < 0:
        raise UnknownIdError(
            f"The model has no user {format_names([user_id])}. Omit it for the global weights."
        )
    return UserBatch.from_stored(np.array([index]), bundle.history)


def _select_peers(bundle: Bundle, filters: ItemFilters, item: int, column: str | None) -> Array:
    """Return an (I,) mask of the other reviewed, undropped items with the same value in `column`."""
    is_peer = (bundle.reviews_per_item > 0) & ~bundle.dropped
    is_peer[item] = False
    if column is not None:
        if column not in (names := bundle.catalogue.column_names):
            column = next((name for name in names if normalize_name(name) == normalize_name(column)), column)
        filters.require_column(column, "peers")
        groups = filters.get_group_codes(column)[:-1]
        if groups[item] < 0:
            raise InputError(
                f"This item has no value in the column {format_names([column])}, so it has no peers."
            )
        is_peer &= groups == groups[item]
    if not is_peer.any():
        condition = "" if column is None else f" with the same {format_names([column])}"
        raise InputError(f"There is no other reviewed item{condition}, so this one has no peers.")
    return is_peer
