"""Item-item relations under the ranker, for explanations and for similar items."""

import numpy as np

from engine.core.arrays import Array, concatenate_ranges
from engine.ops.sparse import CsrArrays
from engine.retrieval.base import RetrievalRequest
from engine.retrieval.ranker.features import Table
from engine.retrieval.ranker.history import WeightedHistories
from engine.retrieval.ranker.scorer import Scorer

_MIN_CANDIDATE_COUNT = 200
_POPULARITY_EXPONENT = 0.75  # a substitute's probability is divided by this power of its cold-start one
_NO_SHARED_TAG_FACTOR = 0.2  # relative to a substitute with identical tags


def attribute_scores(scorer: Scorer, history: WeightedHistories, items: Array) -> Array:
    """Attribute the scores of recommended items to the items of a history.

    Args:
        scorer: the ranker.
        history: one history of N items.
        items: (L,) distinct recommended items.

    Returns:
        (N, L) each history item's fraction of the score, summed over the feature groups.
    """
    attributions = np.zeros((len(history.items), len(items)))
    dense_tables = scorer.parameters.get_dense_tables()
    for group in scorer.features.groups:
        if (embeddings := dense_tables.get(group.table)) is not None:
            similarities = embeddings[history.items] @ embeddings[items].T
        elif group.table in (Table.TAGS, Table.TAG_HOLDERS):
            similarities = _compute_tag_cosines(scorer, history.items, items)
        else:
            similarities = _extract_submatrix(scorer.sparse_tables[group.table], history.items, items)
        contributions = similarities * history.get_weights(group.weighting)[:, None]
        attributions += contributions / np.abs(contributions).sum(0).clip(min=1e-12)
    return attributions


def score_substitutes(scorer: Scorer, item: int, count: int, is_allowed: Array) -> Array:
    """Score items by their lift after an interaction with `item`, discounted as their content differs.

    Args:
        scorer: the ranker.
        item: the item to find substitutes for.
        count: how many are needed.
        is_allowed: (I,) bool.

    Returns:
        (I,) scores whose maximum is 1, with 0 for an item that was not retrieved.
    """
    candidate_count = min(max(2 * count, _MIN_CANDIDATE_COUNT), len(is_allowed))
    request = RetrievalRequest(candidate_count, np.where(is_allowed, 0, -np.inf))
    [candidates], [probabilities] = scorer.retrieve_top_k(WeightedHistories.from_item(item), request)
    candidates, probabilities = candidates[candidates >= 0], probabilities[candidates >= 0]
    lifts = probabilities * np.exp(-_POPULARITY_EXPONENT * scorer.cold_start_logits[candidates])
    [tag_cosines] = _compute_tag_cosines(scorer, np.array([item]), candidates)
    lifts *= _NO_SHARED_TAG_FACTOR + (1 - _NO_SHARED_TAG_FACTOR) * tag_cosines
    if content := scorer.parameters.content:
        for _, column in sorted(content.numeric_columns.items()):
            lifts *= np.exp(-np.abs(column[candidates] - column[item]) / len(content.numeric_columns))
    scores = np.zeros(len(is_allowed))
    scores[candidates] = lifts / lifts.max(initial=1e-300)
    return scores


def _compute_tag_cosines(scorer: Scorer, items: Array, other_items: Array) -> Array:
    offsets, columns, _ = item_tags = scorer.sparse_tables[Table.TAGS]
    tags = np.unique(columns[_locate_entries(offsets, other_items)[1]])
    return _extract_submatrix(item_tags, items, tags) @ _extract_submatrix(item_tags, other_items, tags).T


def _extract_submatrix(table: CsrArrays, rows: Array, columns: Array) -> Array:
    """Return `table[rows][:, columns]` as a dense array. The `columns` are distinct."""
    offsets, table_columns, values = table
    row_indices, entries = _locate_entries(offsets, rows)
    is_selected = np.isin(table_columns[entries], columns)
    row_indices, entries = row_indices[is_selected], entries[is_selected]
    order = columns.argsort()
    column_indices = order[columns.searchsorted(table_columns[entries], sorter=order)]
    submatrix = np.zeros((len(rows), len(columns)), np.float32)
    np.add.at(submatrix, (row_indices, column_indices), values[entries])
    return submatrix


def _locate_entries(offsets: Array, rows: Array) -> tuple[Array, Array]:
    """Return, for each entry of these CSR `rows`, its row's index in `rows` and its index in the table."""
    starts = offsets[rows].astype(np.int64)
    lengths = offsets[rows + 1] - starts
    return np.arange(len(rows)).repeat(lengths), concatenate_ranges(starts, lengths)
