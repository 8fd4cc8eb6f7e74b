"""Migrating snapshots of older formats as they load, so that there is one scoring path."""

from dataclasses import replace
from typing import Any

import numpy as np

from engine.bundle.changes import apply_retriever_change
from engine.bundle.contents import Bundle
from engine.core.arrays import Array, Arrays, add_prefix, compute_offsets, select_prefix
from engine.core.communicator import Communicator
from engine.core.parameters import USER_PREFIX
from engine.data.readers.times import convert_numeric_times
from engine.data.scale import Scale
from engine.data.user_batches import HistoryChange
from engine.models.bayesian.hybrid.aggregation import Aggregation
from engine.models.bayesian.hybrid.drift import Drift
from engine.models.bayesian.hybrid.signals import FIRST_STATISTIC
from engine.models.levels import compute_like_thresholds
from engine.retrieval.ranker.recency import compute_time_quantiles

Description = dict[str, Any]

# The ranking features of format 1, by their column in its array `blend`.
_FORMAT_1_FEATURES = (
    "popularity",
    "recent_popularity",
    "latest_popularity",
    "popularity.distance",
    "neighbours.all",
    "neighbours.all.log",
    "neighbours.closest.log",
    "neighbours.equal.log",
    "broad_taste.all",
    "broad_taste.all.log",
    "taste.all.log",
    "ease.all",
    "ease.all.log",
)


def migrate_snapshot(description: Description, arrays: Arrays) -> tuple[Description, Arrays]:
    """Return a snapshot's `description` and the `arrays` of all its files, in the current format."""
    if description["format"] == 1:
        description, arrays = _migrate_format_1(description, arrays)
    if description["format"] == 2:
        description, arrays = description | {"format": 3}, arrays | _create_format_3_arrays(arrays)
    if description["format"] == 3:
        description, arrays = description | {"format": 4}, arrays | _create_format_4_arrays(arrays)
    return description, arrays


def migrate_feedback(bundle: Bundle) -> Bundle:
    """Apply the signs of event kinds to a snapshot from before format 4, which took every event as positive.

    Its users' neutral and negative events leave the retriever's counts and user parameters. Item-to-item
    tables cannot be corrected without training, and anonymous rows are not stored.

    Args:
        bundle: loaded from the result of `migrate_snapshot`.

    Returns:
        The corrected bundle.
    """
    feedback, history = bundle.feedback, bundle.history
    if not feedback.has_non_positive_events(history):
        return bundle
    history = feedback.mark_withdrawn(history.to_interactions(), np.zeros(len(history.item))).to_histories()
    is_preference = feedback.find_preference_rows(history)
    unchanged = np.zeros(len(history.item), bool)
    change = HistoryChange(
        np.arange(len(history)),
        history,
        history.select_rows(is_preference),
        unchanged,
        unchanged[is_preference],
    )
    counts = feedback.count_by_item(history, len(bundle.items))
    anonymous_counts = bundle.preferences_per_item - np.bincount(history.item, minlength=len(bundle.items))
    retriever = apply_retriever_change(
        bundle.retriever, change.select_users(change.after.lengths < history.lengths)
    )
    return replace(
        bundle,
        history=history,
        retriever=retriever,
        preferences_per_item=counts["preferences_per_item"] + anonymous_counts,
        rejections_per_item=counts["rejections_per_item"],
    )


def _create_format_4_arrays(arrays: Arrays) -> Arrays:
    """The new arrays, with their values for data whose events are all positive."""
    return {
        "withdrawn": np.zeros(len(arrays["item"]), bool),
        "preferences_per_item": arrays["reviews_per_item"] + arrays["events_per_item"],
        "rejections_per_item": np.zeros(len(arrays["events_per_item"])),
        "file_digests": np.zeros(0, np.uint64),
    }


def _create_format_3_arrays(arrays: Arrays) -> Arrays:
    """`hybrid`'s output layer for given criteria gained input features, which get zero weights here."""
    if (name := "model/given/head.in") not in arrays:
        return {}
    return {name: np.pad(arrays[name], ((0, len(arrays["model/head.in"]) - FIRST_STATISTIC), (0, 0)))}


def _migrate_format_1(description: Description, arrays: Arrays) -> tuple[Description, Arrays]:
    """Format 1 had no events, and one model: a retriever, or a rating model with `choice/` arrays."""
    row_count, item_count = len(arrays["item"]), description["shape"]["n_items"]
    component = {"name": description["model"], "settings": description["settings"]}
    weights, choice = select_prefix("model", arrays), select_prefix("choice", arrays)
    arrays = {name: array for name, array in arrays.items() if "/" not in name} | {
        "time": convert_numeric_times(arrays["time"]),
        "kind": np.zeros(row_count, np.uint8),
        "count": np.ones(row_count, np.float32),
        "anonymous": np.zeros(0, np.uint64),
        "events_per_item": np.zeros(item_count, np.int64),
    }
    if choice:
        components = {"model": component, "retriever": {"name": "signals", "settings": {}}}
        weights |= _create_format_2_arrays(description, weights)
        arrays |= add_prefix("model", weights)
        arrays |= add_prefix("retriever", _convert_choice_model(choice, arrays, description))
    else:
        components = {"model": {"name": "none", "settings": {}}, "retriever": component}
        arrays |= add_prefix("retriever", weights) | {"typical": np.ones((item_count, 1), np.float32)}
    return description | components | {"format": 2}, arrays


def _create_format_2_arrays(description: Description, weights: Arrays) -> Arrays:
    """The new arrays, with neutral values: unbounded item features, zero criterion weights, and no drift."""
    if description["model"] not in ("hybrid", "matchbox"):
        return {}
    user_count, (item_count, embedding_size) = len(weights["user.mean"]), weights["item.picks"].shape
    feature_count = len(weights["item_prior"]) - 2 - embedding_size
    added = {"item_feature_range": np.array([[-np.inf], [np.inf]], np.float32).repeat(feature_count, 1)}
    if description["model"] == "hybrid":
        criterion_count = len(weights["criteria.bias"])
        added |= Aggregation.create_neutral(item_count, criterion_count).to_arrays()
        added |= Drift.create_neutral(item_count).to_arrays()
        added["user.importance"] = np.zeros((user_count, 1 + criterion_count), np.float32)
        added["user.drift"] = np.zeros(user_count, np.float32)
        added |= {
            f"cold.{name}": np.zeros((1, *added[name].shape[1:]), np.float32)
            for name in added
            if name.startswith(USER_PREFIX)
        }
    return added


def _convert_choice_model(choice: Arrays, arrays: Arrays, description: Description) -> Arrays:
    """The arrays of a ranker with thirteen features and no network, equal to format 1's `choice` model."""
    blend = dict(zip(_FORMAT_1_FEATURES, np.pad(choice["blend"].T, ((0, 0), (0, 1))), strict=True))
    blend["neighbours.closest.log"] = blend["neighbours.closest.log"] / 2  # it was the log of a square root
    counts = zip(_FORMAT_1_FEATURES, choice["item.counts"].T, strict=False)
    is_core = choice["item.core_row"] > 0
    core_rows = choice["item.core_row"][is_core]
    return {
        **{f"blend.{name}": weights for name, weights in blend.items()},
        **{f"item.count.{name}": count for name, count in counts},
        **{f"mix.{name}": np.ones(1) for name in ("ease.all", "neighbours.all", "neighbours.equal")},
        **_to_csr("neighbours", choice["item.neighbour"], choice["item.tie"], np.ones_like(is_core)),
        **_to_csr("ease", choice["core.neighbour"][core_rows], choice["core.effect"][core_rows], is_core),
        **{name: choice[name] for name in ("item.taste", "shortlist") if name in choice},
        "item.broad_taste": choice["item.taste"][:, :16],
        "rating.cuts": np.array(compute_like_thresholds(Scale(**description["shape"]["scales"][0]))),
        "times": compute_time_quantiles(arrays["time"], Communicator()),
    }


def _to_csr(name: str, columns: Array, values: Array, has_row: Array) -> Arrays:
    """A CSR matrix from the (R, K) `columns` and `values` of the R rows in the (I,) mask `has_row`."""
    lengths = columns.shape[1] * has_row
    return {
        f"{name}.offsets": compute_offsets(lengths),
        f"{name}.columns": columns.ravel(),
        f"{name}.values": values.ravel(),
    }
