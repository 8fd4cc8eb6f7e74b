"""Content features from the item table. They need no interactions, so a new table needs no training."""

import numpy as np
import pyarrow as pa

from engine.core.arrays import Array, find_top_k
from engine.data.features import compress_range, index_tags
from engine.ops.sparse import SparseMatrix, normalize_rows, scale_matrix
from engine.retrieval.ranker.parameters import ItemContent
from engine.retrieval.ranker.sparse_table import SparseTable

_MAX_NUMERIC_COLUMNS = 8
_MAX_Z_SCORE = 4


def compute_numeric_scales(table: pa.Table) -> dict[str, Array]:
    """Return the mean and standard deviation of each non-constant numeric column of `table`, compressed."""
    scales: dict[str, Array] = {}
    for field in table.schema:
        if pa.types.is_floating(field.type) and len(scales) < _MAX_NUMERIC_COLUMNS:
            values = compress_range(table[field.name].combine_chunks())
            values = values[np.isfinite(values)]
            if len(values) and values.std() > 0:
                scales[field.name] = np.array([values.mean(), values.std()])
    return scales


def build_item_content(
    table: pa.Table, numeric_scales: dict[str, Array], popularity: Array, max_items_per_tag: int
) -> ItemContent:
    """Encode an item table.

    Args:
        table: I rows.
        numeric_scales: from `compute_numeric_scales` at training. A column that `table` lacks becomes zeros.
        popularity: (I,) interaction counts.
        max_items_per_tag: how many popular items, and how many new ones, a tag retrieves.

    Returns:
        The content parameters.
    """
    item_tags = build_tag_matrix(table, len(popularity))
    numeric_columns = {}
    for name, (mean, standard_deviation) in numeric_scales.items():
        z_scores = np.zeros(len(popularity))
        if name in table.column_names:
            z_scores = np.nan_to_num(
                (compress_range(table[name].combine_chunks()) - mean) / standard_deviation
            )
        numeric_columns[name] = z_scores.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE).astype(np.float32)
    return ItemContent(
        item_tags=SparseTable.from_matrix(item_tags),
        tag_items=SparseTable.from_matrix(_build_inverted_index(item_tags, popularity, max_items_per_tag)),
        numeric_columns=numeric_columns,
        numeric_scales=numeric_scales,
    )


def build_tag_matrix(table: pa.Table, item_count: int) -> SparseMatrix:
    """Return (`item_count`, T) unit TF-IDF rows from `table`, without the tags of one item or of all."""
    from scipy import sparse

    blocks = [sparse.csr_array((item_count, 0), dtype=np.float32)]
    for field in table.schema:
        if not pa.types.is_floating(field.type):
            items, tags = index_tags(table[field.name].combine_chunks())
            entries = np.ones(len(items), bool), (items, tags)
            blocks.append(sparse.csr_array(entries, (item_count, tags.max(initial=-1) + 1)))
    matrix = sparse.hstack(blocks, "csr", np.float32)
    frequencies = np.bincount(matrix.indices, minlength=matrix.shape[1])
    informative_tags = np.flatnonzero((frequencies > 1) & (frequencies < item_count))
    idf = np.log(item_count / frequencies[informative_tags])
    return normalize_rows(scale_matrix(matrix[:, informative_tags], column_scales=idf))


def _build_inverted_index(item_tags: SparseMatrix, popularity: Array, k: int) -> SparseMatrix:
    """Return (T, I): each tag's `k` most popular items, and its last `k` items that have no interaction."""
    tag_items = item_tags.T.tocsr()
    for tag in np.flatnonzero(np.diff(tag_items.indptr) > k):
        entries = slice(*tag_items.indptr[tag : tag + 2])
        counts = popularity[tag_items.indices[entries]]
        is_kept = np.zeros(len(counts), bool)
        is_kept[find_top_k(counts, k)] = True
        is_kept[np.flatnonzero(counts == 0)[-k:]] = True
        tag_items.data[entries] *= is_kept
    tag_items.eliminate_zeros()
    return tag_items
