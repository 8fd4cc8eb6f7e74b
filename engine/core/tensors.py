"""Conversions between NumPy and torch. Only trainers import this."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from engine.core.arrays import Array, Arrays


def to_tensor(array: Array, device: str) -> Tensor:
    """Return `array` as a tensor on `device`. On the CPU, it shares a writable array's memory."""
    return torch.from_numpy(np.require(array, requirements="W")).to(device)


def to_arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    """Return NumPy copies of `tensors`."""
    return {
        name: tensor.detach().to("cpu", copy=True).contiguous().numpy() for name, tensor in tensors.items()
    }


def is_gpu(device: str) -> bool:
    """Return whether the torch `device` is not the CPU."""
    return device != "cpu"


class TensorSnapshot(Mapping[str, Array]):
    """Copies of tensors, which stay on their device until one is read as an array."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = {name: tensor.detach().clone() for name, tensor in tensors.items()}

    def __getitem__(self, name: str) -> Array:
        return self._tensors[name].cpu().numpy()

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Run torch on one thread, for operations too small to gain from more."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
