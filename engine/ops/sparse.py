"""Operations on SciPy's CSR matrices. SciPy is imported on first use, since serving does not need it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from engine.core.arrays import Array
from engine.core.jit import as_readonly_array

if TYPE_CHECKING:
    from scipy.sparse import csr_array

type SparseMatrix = csr_array
CsrArrays = tuple[Array, Array, Array]  # row offsets, column indices and values


def to_csr_arrays(matrix: SparseMatrix) -> CsrArrays:
    """Return the arrays of `matrix` for a kernel. Unsigned indices spare Numba its wraparound checks."""
    columns = as_readonly_array(matrix.indices, np.int32).view(np.uint32)
    return as_readonly_array(matrix.indptr, np.uint64), columns, as_readonly_array(matrix.data, np.float32)


def stack_rows(blocks: Sequence[SparseMatrix]) -> SparseMatrix:
    """Return the matrix that has the rows of all `blocks`, in order."""
    from scipy import sparse

    return sparse.vstack(blocks, "csr")


def scale_matrix(
    matrix: SparseMatrix, row_scales: Array | None = None, column_scales: Array | None = None
) -> SparseMatrix:
    """Multiply rows and columns by factors.

    Args:
        matrix: (R, C).
        row_scales: (R,), or None to leave the rows unscaled.
        column_scales: (C,), or None to leave the columns unscaled.

    Returns:
        A float32 copy.
    """
    matrix = matrix.astype(np.float32)
    if row_scales is not None:
        matrix.data *= row_scales.astype(np.float32).repeat(np.diff(matrix.indptr))
    if column_scales is not None:
        matrix.data *= column_scales.astype(np.float32)[matrix.indices]
    return matrix


def compute_squared_row_norms(matrix: SparseMatrix) -> Array:
    """Return the (R,) sum of squares of each row of `matrix`."""
    return type(matrix)((matrix.data**2, matrix.indices, matrix.indptr), matrix.shape).sum(1)


def normalize_rows(matrix: SparseMatrix) -> SparseMatrix:
    """Return `matrix`, after scaling each of its rows to unit L2 norm in place."""
    matrix.data *= ((compute_squared_row_norms(matrix) + 1e-12) ** -0.5).repeat(np.diff(matrix.indptr))
    return matrix
