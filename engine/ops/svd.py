"""Randomized SVD of a sparse matrix whose rows are sharded across the workers, on CPU or CUDA."""

import numpy as np
import torch
from torch import Tensor

from engine.core.arrays import Array, split_segments
from engine.core.communicator import Communicator
from engine.core.tensors import to_tensor
from engine.core.threads import map_parallel
from engine.ops.sparse import SparseMatrix
from engine.ops.torch_interaction_matrix import TorchInteractionMatrix

_ENTRIES_PER_BLOCK = 1 << 20
_ROW_OVERHEAD = 8  # a row's intermediate sums take as much memory as this many entries
_GRAM_BATCH_SIZE = 1 << 12
_POWER_ITERATIONS = 4
_OVERSAMPLING = 8


def compute_randomized_svd(
    matrix: SparseMatrix, rank: int, rng: np.random.Generator, communicator: Communicator, device: str
) -> tuple[Array, Array]:
    """Compute a truncated SVD by subspace iteration.

    Args:
        matrix: (U, I), this worker's rows.
        rank: the number of singular vectors.
        rng: draws the initial subspace, and must be in the same state on every worker.
        communicator: sums over the workers' rows.
        device: the torch device.

    Returns:
        The (I, rank) right singular vectors, and their (rank,) squared singular values, descending.
    """

    def to_device(array: Array) -> Tensor:
        return to_tensor(array.astype(np.float32, copy=False), device)

    def create_block(row_range: tuple[int, int]) -> tuple[TorchInteractionMatrix, Tensor]:
        offsets = matrix.indptr[row_range[0] : row_range[1] + 1]
        entries = slice(offsets[0], offsets[-1])
        pattern = TorchInteractionMatrix(offsets - offsets[0], matrix.indices[entries], device)
        return pattern, to_device(matrix.data[entries])

    blocks = list(
        map_parallel(create_block, split_segments(matrix.indptr, _ENTRIES_PER_BLOCK, _ROW_OVERHEAD))
    )

    def multiply_by_gram(basis: Tensor) -> Tensor:
        """Return `matrix.T @ matrix @ basis`, summed over all workers."""
        product = torch.zeros_like(basis)
        for block, values in blocks:
            block.add_transposed_product(values, block.multiply(values, basis), product)
        return communicator.all_reduce(product)

    basis = to_device(rng.standard_normal((matrix.shape[1], rank + _OVERSAMPLING), np.float32))
    for _ in range(_POWER_ITERATIONS):
        product = multiply_by_gram(basis)
        # Orthonormalise through the small Gram matrix. Directions in the null space become zero columns.
        gram = communicator.sum(_compute_float64_gram(product[communicator.rank :: communicator.size]))
        eigenvalues, eigenvectors = np.linalg.eigh(gram)
        is_nonzero = eigenvalues > 1e-11 * eigenvalues[-1]
        eigenvectors *= np.where(is_nonzero, np.abs(eigenvalues) + 1e-300, np.inf) ** -0.5
        basis = product @ to_device(eigenvectors)
    eigenvalues, eigenvectors = np.linalg.eigh((basis.T @ multiply_by_gram(basis)).double().cpu().numpy())
    singular_vectors = basis @ to_device(eigenvectors[:, ::-1][:, :rank])
    return singular_vectors.cpu().numpy(), eigenvalues[::-1][:rank].clip(min=0)


def _compute_float64_gram(matrix: Tensor) -> Array:
    """Return `matrix.T @ matrix` in double precision, which its small eigenvalues need."""
    gram = matrix.new_zeros((matrix.shape[1],) * 2, dtype=torch.float64)
    for rows in matrix.split(_GRAM_BATCH_SIZE):
        batch = rows.double()
        gram.addmm_(batch.T, batch)
    return gram.cpu().numpy()
