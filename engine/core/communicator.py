"""Collectives among the workers that train one model. Code that uses them also runs in one process."""

import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.core.arrays import Array, split_range

if TYPE_CHECKING:
    from torch import Tensor


_MAX_PICKLED_BYTES = 1 << 16  # of one array
_BYTES_AT_ONCE = 1 << 26


class Communicator:
    """A single worker. With several, every worker must make the same calls in the same order."""

    rank = 0
    size = 1
    bytes_summed = 0  # that this worker has given to `all_reduce` and `sum`

    def all_gather[T](self, value: T) -> list[T]:
        """Return every worker's `value`, by rank. The local entry may share arrays with `value`."""
        return [value]

    def all_reduce(self, tensor: "Tensor") -> "Tensor":
        """Overwrite `tensor`, of any layout and on any device, with its sum over workers, and return it."""
        return tensor

    def sum(self, values: Any, dtype: type = np.float64) -> Array:
        """Return the sum of `values` over the workers, as a new C-ordered array of `dtype`."""
        return np.array(values, dtype, order="C")

    def distribute_jobs[T](
        self, run_jobs: Callable[[Sequence[Any]], Iterable[T]], jobs: Sequence[Any]
    ) -> list[T]:
        """Return the results of all `jobs`. Each worker calls `run_jobs` on its share of them."""
        results = self.all_gather(list(run_jobs(jobs[self.rank :: self.size])))
        return [results[index % self.size][index // self.size] for index in range(len(jobs))]


class TorchCommunicator(Communicator):
    """The default process group of torch.distributed, as Ray Train or torchrun set it up."""

    def __init__(self, device: str) -> None:
        import torch.distributed as dist

        self._dist, self._device = dist, device
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def all_gather[T](self, value: T) -> list[T]:
        """See `Communicator.all_gather`. Large NumPy arrays travel as tensors, and the rest is pickled."""
        local_buffers: list[Array] = []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if not (is_small := buffer.raw().nbytes <= _MAX_PICKLED_BYTES):
                local_buffers.append(np.frombuffer(buffer.raw(), np.uint8))
            return is_small

        pickled = pickle.dumps(value, protocol=5, buffer_callback=is_in_band)
        gathered: list[Any] = [None] * self.size
        self._dist.all_gather_object(gathered, (pickled, [len(buffer) for buffer in local_buffers]))
        values = []
        for rank, (pickled, sizes) in enumerate(gathered):
            buffers = local_buffers if rank == self.rank else [np.empty(size, np.uint8) for size in sizes]
            for buffer in buffers:
                for part in split_range(len(buffer), _BYTES_AT_ONCE):
                    self._broadcast(buffer[part], rank)
            values.append(pickle.loads(pickled, buffers=buffers))
        return values

    def _broadcast(self, buffer: Array, source: int) -> None:
        """Overwrite the other workers' buffers with that of `source`."""
        import torch

        from engine.core.tensors import to_tensor

        self._dist.broadcast(tensor := to_tensor(buffer, self._device), source)
        if source != self.rank:
            torch.from_numpy(buffer).copy_(tensor)

    def all_reduce(self, tensor: "Tensor") -> "Tensor":
        """See `Communicator.all_reduce`."""
        self.bytes_summed += tensor.nbytes
        # NCCL takes only contiguous tensors on its own device.
        packed = tensor.to(self._device).contiguous()
        self._dist.all_reduce(packed)
        return tensor if packed is tensor else tensor.copy_(packed)

    def sum(self, values: Any, dtype: type = np.float64) -> Array:
        """See `Communicator.sum`."""
        import torch

        return self.all_reduce(torch.from_numpy(super().sum(values, dtype))).numpy()
