"""Text ids and their indices. Ids exist only at the boundary; models see indices."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.core.arrays import Array
from engine.data.readers.values import WHOLE_NUMBER_PATTERN, normalize_ids

_SCANS_BEFORE_INDEXING = 8  # a process that asks for one user of millions need not index them all
_MIN_IDS_TO_SCAN = 10_000


def find_indices(column: pa.Array | pa.ChunkedArray, ids: pa.Array) -> Array:
    """Return the index of each value of `column` among the distinct `ids`; -1 if it is absent."""
    if pa.types.is_dictionary(column.type):
        encoded = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        indices = np.append(find_indices(encoded.dictionary, ids), np.int32(-1))
        return indices[encoded.indices.fill_null(-1).to_numpy()]
    if len(ids) > max(_MIN_IDS_TO_SCAN, 8 * len(column)):  # a scan is then faster than hashing every id
        indices = np.flatnonzero(pc.is_in(ids, column.cast(ids.type)))
        return np.append(indices, -1).astype(np.int32)[find_indices(column, ids.take(indices))]
    return np.asarray(pc.index_in(column, ids).fill_null(-1))


class Vocabulary:
    """Distinct `ids`, each of which has its position as its index."""

    def __init__(self, ids: pa.Array) -> None:
        self.ids, self._scan_count = ids, 0

    @classmethod
    def from_columns(cls, *columns: pa.Array) -> "Vocabulary":
        """Return the ids in `columns`, sorted so as not to depend on how the input was split or ordered."""
        return cls(pa.chunked_array(columns, pa.string()).unique().drop_null().sort())

    def extend(self, ids: pa.Array | pa.ChunkedArray) -> "Vocabulary":
        """Return a vocabulary with the unknown `ids` appended. Known ids keep their indices."""
        ids = ids.unique()
        return Vocabulary(
            pa.concat_arrays([self.ids, Vocabulary.from_columns(ids.filter(self.encode(ids) < 0)).ids])
        )

    def __len__(self) -> int:
        return len(self.ids)

    def __reduce__(self) -> tuple[type, tuple[pa.Array]]:
        return Vocabulary, (self.ids,)

    def encode(self, column: pa.Array | pa.ChunkedArray) -> Array:
        """Return the index of each id in a long `column`; -1 for an unknown one."""
        indices = find_indices(column, self.ids)
        if (indices < 0).any() and self._aliases:
            alias_indices = find_indices(column, pa.array(list(self._aliases)))
            return np.where(
                indices < 0, np.array([*self._aliases.values(), -1], indices.dtype)[alias_indices], indices
            )
        return indices

    def get_index(self, id_text: str | None) -> int:
        """Return the index of `id_text`, or -1. `10399.0` finds `10399`, as it does in a file."""
        if (index := self._find_exact_index(id_text)) >= 0 or id_text is None:
            return index
        canonical = re.sub(WHOLE_NUMBER_PATTERN, r"\1", id_text)
        return self._aliases.get(canonical, -1 if canonical == id_text else self._find_exact_index(canonical))

    def _find_exact_index(self, id_text: str | None) -> int:
        if self._scan_count < _SCANS_BEFORE_INDEXING:
            self._scan_count += id_text is not None
            return -1 if id_text is None else int(pc.index(self.ids, id_text).as_py())
        return self._index_by_id.get(id_text, -1)

    def get_indices(self, ids: Sequence[str | None]) -> Array:
        """Return the index of each of a list of `ids`; -1 for an unknown one."""
        if len(ids) <= _SCANS_BEFORE_INDEXING:
            return np.array([self.get_index(id_text) for id_text in ids], np.int64)
        self.build_index()
        indices = np.fromiter(map(self._index_by_id.get, ids, repeat(-1)), np.int64, len(ids))
        unknown = np.flatnonzero(indices < 0).tolist()
        indices[unknown] = [self.get_index(ids[position]) for position in unknown]
        return indices

    def build_index(self) -> None:
        """Hash every id now, in a process that will look up many and must not pause later."""
        self._scan_count = _SCANS_BEFORE_INDEXING
        self._find_exact_index("")

    @cached_property
    def names(self) -> Array:
        """The ids as Python strings."""
        return np.array(self.ids.to_pylist(), object)

    @cached_property
    def _aliases(self) -> dict[str, int]:
        """The indices of ids that older bundles store as `10399.0`, by their canonical spelling."""
        if (canonical := normalize_ids(self.ids)) is self.ids:
            return {}
        indices = np.flatnonzero(pc.not_equal(canonical, self.ids))
        return dict(zip(canonical.take(indices).to_pylist(), indices.tolist(), strict=True))

    @cached_property
    def _index_by_id(self) -> dict[str | None, int]:
        return {id_text: index for index, id_text in enumerate(self.names)}
