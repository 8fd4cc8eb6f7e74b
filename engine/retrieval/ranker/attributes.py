"""Item attributes: the features that do not depend on the history."""

from collections.abc import Iterable

import numpy as np

from engine.core.arrays import Array, pad_rows
from engine.data.interactions import Histories
from engine.retrieval.base import compute_pair_weights
from engine.retrieval.ranker.features import NUMERIC_PREFIX
from engine.retrieval.ranker.history import compute_intent
from engine.retrieval.ranker.parameters import HistoryEncoding, RankerParameters
from engine.retrieval.ranker.recency import compute_ages

# The time constant of each decayed count, as a fraction of all interactions.
_DECAY_CONSTANTS = {"recent_popularity": 0.3, "latest_popularity": 0.05}


def list_count_names(encoding: HistoryEncoding) -> list[str]:
    """Return the popularity attributes that data with this `encoding` supports."""
    names = ["popularity", *(_DECAY_CONSTANTS if encoding.is_ordered else ())]
    return names if encoding.kind_log_weights is None else [*names, "intent_popularity"]


def count_interactions(
    history: Histories, encoding: HistoryEncoding, names: Iterable[str], item_count: int
) -> dict[str, Array]:
    """Compute weighted interaction counts by item.

    Args:
        history: the interactions.
        encoding: gives their ages and event weights.
        names: the popularity attributes to count for.
        item_count: I.

    Returns:
        (I,) counts by name.
    """
    pairs, names = history.group_by_pair(), set(names)
    weights = {"popularity": compute_pair_weights(pairs)}
    if not names.isdisjoint(_DECAY_CONSTANTS):
        ages = compute_ages(pairs.time, encoding.time_quantiles)
        for name, decay_constant in _DECAY_CONSTANTS.items():
            weights[name] = weights["popularity"] * np.exp(-ages / decay_constant)
    if encoding.kind_log_weights is not None:
        weights["intent_popularity"] = compute_intent(history, encoding.kind_log_weights)
    return {name: np.bincount(pairs.item, weights[name], item_count) for name in weights if name in names}


def compute_attributes(parameters: RankerParameters) -> dict[str, Array]:
    """Return the (I,) values of every attribute that the `parameters` define, by name."""
    statistics, content = parameters.statistics, parameters.content
    attributes = {name: np.log(counts + 0.5) for name, counts in statistics.counts.items()}
    if statistics.cohesion is not None:
        attributes["cohesion"] = statistics.cohesion
    if statistics.activity is not None:
        attributes["activity"] = statistics.activity
    if content is not None:
        has_tags = pad_rows(np.diff(content.item_tags.offsets), len(statistics.popularity)) > 0
        attributes["is_new"] = (statistics.popularity == 0) & has_tags
        attributes |= {NUMERIC_PREFIX + name: values for name, values in content.numeric_columns.items()}
    return attributes


def compute_popularity_damping(counts: Array) -> Array:
    """Return an (I,) factor that falls with the `counts`, since a popular item reveals less of a taste."""
    return (counts + 1) ** -0.25
