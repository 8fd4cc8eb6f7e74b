"""The stored form of a sparse table."""

from dataclasses import dataclass

import numpy as np

from engine.core.arrays import Array, argsort_integers, compute_segment_ids, split_range
from engine.core.jit import as_readonly_array
from engine.core.parameters import Parameters, stored_array
from engine.ops.sparse import CsrArrays, SparseMatrix

_SORT_BATCH_SIZE = 1 << 10  # rows


@dataclass(frozen=True)
class SparseTable(Parameters):
    """A CSR matrix whose rows are sorted by descending magnitude, so that a prefix approximates a row.

    Attributes:
        offsets: (rows + 1,) uint32. Items that were added after training have no row.
        columns: (entries,) uint32.
        values: (entries,) float32.
    """

    offsets: Array = stored_array("offsets")
    columns: Array = stored_array("columns")
    values: Array = stored_array("values")

    @classmethod
    def from_matrix(cls, matrix: SparseMatrix) -> "SparseTable":
        """Return a sorted copy of `matrix`."""
        columns, values = matrix.indices.astype(np.uint32), matrix.data.astype(np.float32)
        for rows in split_range(matrix.shape[0], _SORT_BATCH_SIZE):
            offsets = matrix.indptr[rows.start : rows.stop + 1]
            entries = slice(offsets[0], offsets[-1])
            # The bit patterns of non-negative floats sort as their values do.
            descending_keys = np.iinfo(np.int32).max - np.abs(values[entries]).view(np.int32)
            order = argsort_integers((compute_segment_ids(offsets) << 31) + descending_keys)
            columns[entries], values[entries] = columns[entries][order], values[entries][order]
        return cls(matrix.indptr.astype(np.uint32), columns, values)

    def to_csr_arrays(self, row_count: int) -> CsrArrays:
        """Return read-only arrays for a kernel, padded with empty rows up to `row_count`."""
        offsets = self.offsets
        if len(offsets) <= row_count:
            offsets = np.pad(offsets, (0, row_count + 1 - len(offsets)), "edge")
        return (
            as_readonly_array(offsets, np.uint32),
            as_readonly_array(self.columns, np.uint32),
            as_readonly_array(self.values, np.float32),
        )


EMPTY_TABLE = SparseTable(np.zeros(1), np.zeros(0), np.zeros(0))
