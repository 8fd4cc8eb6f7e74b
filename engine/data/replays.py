"""Digests by which a file of undated events is recognised when it is given again.

An undated event has no identity of its own: an equal row in another file is a repeat of the action. So the
file is identified instead. Its digest is the sum, modulo 2**64, of a hash of each undated event. The sum does
not depend on row order or on batches, and the digest of each prefix of a file is a cumulative sum. Bundles
store digests, so the hash is part of their format.
"""

import zlib
from collections import Counter

import numpy as np
import pyarrow as pa

from engine.core.arrays import Array, hash_integers
from engine.data.clean import get_partition_index


def find_undated_events(table: pa.Table) -> Array:
    """Return an (N,) mask of the rows of the clean `table` that are events with no time."""
    return np.asarray(table["kind"].is_valid()) & np.isnan(table["time"].to_numpy())


def hash_events(events: pa.Table) -> Array:
    """Return an (N,) uint64 hash of the user, item, kind and count of the clean rows `events`."""
    hashes = events["count"].to_numpy().astype(np.float64).view(np.uint64)
    for name in ("user", "item", "kind"):
        column = events[name].dictionary_encode().combine_chunks()
        checksums = np.array([*(zlib.crc32(text.encode()) for text in column.dictionary.to_pylist()), 0])
        hashes = (
            hash_integers(hashes + np.uint64(1)) ^ checksums.astype(np.uint64)[column.indices.fill_null(-1)]
        )
    return hash_integers(hashes)


def sum_event_hashes(table: pa.Table) -> Counter[int]:
    """Return, by file index, the sum of the hashes of the undated events in the clean `table`.

    The sums of all blocks add up to the files' digests, modulo 2**64.
    """
    if not (is_undated := find_undated_events(table)).any():
        return Counter()
    events = table.select(["user", "item", "kind", "count", "order"]).filter(is_undated)
    files, file_of_row = np.unique(get_partition_index(events["order"].to_numpy()), return_inverse=True)
    sums = np.zeros(len(files), np.uint64)
    np.add.at(sums, file_of_row, hash_events(events))
    return Counter(dict(zip(files.tolist(), sums.tolist(), strict=True)))
