"""The inverse of one large positive definite matrix, on CPU or CUDA."""

import threading

import torch

from engine.core.arrays import Array
from engine.core.tensors import is_gpu, to_tensor

_gpu_lock = threading.Lock()  # torch loads its CUDA solvers on first use, which is not thread-safe


def invert_positive_definite(matrix: Array, device: str) -> Array:
    """Invert a matrix through its Cholesky factor.

    On a CPU this calls SciPy, since torch's LAPACK is up to 50% slower and its copies fragment the heap.

    Args:
        matrix: (M, M) float32, positive definite. It may be overwritten.
        device: the torch device.

    Returns:
        (M, M) the upper triangle of the inverse, with zeros below it.
    """
    if is_gpu(device):
        with _gpu_lock:
            factor = torch.linalg.cholesky_ex(to_tensor(matrix, device)).L
            return torch.cholesky_inverse(factor).triu().cpu().numpy()
    from scipy.linalg import lapack

    return lapack.spotri(lapack.spotrf(matrix.T, overwrite_a=True)[0], overwrite_c=True)[0]
