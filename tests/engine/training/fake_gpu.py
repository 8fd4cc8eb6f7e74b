"""A fake GPU and NCCL, which compute on the CPU but reject what the real ones reject."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

NCCL_DTYPES = {torch.float16, torch.float32, torch.float64, torch.int8, torch.uint8, torch.int32, torch.int64}
# Operations that read a value, a shape or an error flag from the device.
SYNCHRONISING_OPERATIONS = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"),
    *("nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount"),
    *("linalg_solve", "linalg_inv", "linalg_cholesky", "linalg_eigh", "linalg_svd", "inverse"),
}
INDEXING_OPERATIONS = {"__getitem__", "__setitem__", "index_put", "index_put_"}


class FakeGpuTensor(torch.Tensor):
    """Marks a tensor as resident on a `FakeGpu`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __reduce_ex__(self, protocol):
        raise TypeError("A pickled tensor would be loaded on its sender's GPU")


class FakeGenerator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.on_gpu = torch.device(device).type == "cuda"


class FakeGpu(TorchFunctionMode):
    """Within this context, the current thread has the device `cuda:INDEX`.

    `host_syncs` names each call that would synchronise the host with it, including copies either way.
    """

    def __init__(self, index=0):
        super().__init__()
        self.device, self.host_syncs, self.call_count = torch.device("cuda", index), [], 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        name = function.__self__.__name__ if name == "__get__" else name
        arguments = tree_leaves((args, kwargs))
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        on_gpu = any(isinstance(argument, FakeGpuTensor) for argument in tensors)
        if name in ("to", "cpu", "cuda"):
            return self._move_tensor(name, *args, **kwargs)
        if name != "device" and kwargs.get("device") is not None:
            on_gpu, kwargs["device"] = self._is_gpu(kwargs["device"]), "cpu"
            self.host_syncs += [name] * (on_gpu and name in ("tensor", "as_tensor"))
        elif on_gpu and name in ("device", "is_cuda", "is_cpu"):
            return {"device": self.device, "is_cuda": True, "is_cpu": False}[name]
        elif on_gpu and name == "copy_":
            self.host_syncs += [name] * (type(args[0]) is not type(args[1]))
            return function(*args, **kwargs)
        elif on_gpu:
            self._check_call(name, args, kwargs, arguments)
        if (generator := kwargs.get("generator")) is not None:
            assert getattr(generator, "on_gpu", False) == on_gpu, f"{name} has another device's generator"
        result = function(*args, **kwargs)
        self.call_count += on_gpu
        return tree_map_only(torch.Tensor, _mark_as_gpu_tensor, result) if on_gpu else result

    def _check_call(self, name, args, kwargs, arguments):
        assert name not in ("numpy", "__array__"), "NumPy cannot read a tensor on a GPU"
        indices = (
            tree_leaves(args[1]) if name in INDEXING_OPERATIONS and isinstance(args[0], FakeGpuTensor) else []
        )
        for argument in arguments:
            if hasattr(argument, "__array__") and not isinstance(argument, FakeGpuTensor) and argument.ndim:
                is_implicit_copy = name == "new_tensor" or any(argument is index for index in indices)
                assert is_implicit_copy, f"{name} mixes devices"
                self.host_syncs += [name] * (name != "new_tensor")
        has_mask_index = any(getattr(index, "dtype", None) == torch.bool for index in indices)
        has_unknown_size = (
            name == "repeat_interleave" and "output_size" not in kwargs and torch.is_tensor(args[-1])
        )
        if name in SYNCHRONISING_OPERATIONS or name == "new_tensor" or has_mask_index or has_unknown_size:
            self.host_syncs.append(name)

    def _move_tensor(self, name, tensor, *args, **kwargs):
        devices = [
            argument
            for argument in (*args, kwargs.pop("device", None))
            if isinstance(argument, str | torch.device)
        ]
        was_on_gpu = isinstance(tensor, FakeGpuTensor)
        is_on_gpu = (
            self._is_gpu(devices[0]) if devices else {"to": was_on_gpu, "cuda": True, "cpu": False}[name]
        )
        other_args = [argument for argument in args if not isinstance(argument, str | torch.device)]
        result = tensor.to("cpu", *other_args, **kwargs | ({"copy": True} if was_on_gpu != is_on_gpu else {}))
        self.host_syncs += [name] * (was_on_gpu != is_on_gpu)
        return _mark_as_gpu_tensor(result) if is_on_gpu else result

    def _is_gpu(self, device):
        device = torch.device(device)
        assert device.type == "cpu" or device.index in (None, self.device.index), "another worker's GPU"
        return device.type == "cuda"


def _mark_as_gpu_tensor(tensor):
    tensor.__class__ = FakeGpuTensor  # in place, so that autograd sees the same tensor
    return tensor


class FakeNcclGroup:
    """A process group of threads, each with a `FakeGpu`."""

    def __init__(self, size=2):
        self.size, self.max_pickle_bytes = size, 0
        self._thread_local = threading.local()
        self._slots = [None] * size
        self._barrier = threading.Barrier(size, timeout=120)

    def run(self, function):
        """Call `function` in each worker's thread with its `FakeGpu`, and return the results."""

        def run_worker(rank):
            self._thread_local.rank = rank
            try:
                with FakeGpu(rank) as gpu:
                    result = function(gpu)
                self._exchange("exit", None)
                return result
            except BaseException:
                self._barrier.abort()
                raise

        thread_count = torch.get_num_threads()
        with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(self.size) as pool:
            patch.setattr(torch, "Generator", FakeGenerator)
            for name in ("get_rank", "get_world_size", "all_reduce", "broadcast", "all_gather_object"):
                patch.setattr(dist, name, getattr(self, name))
            futures = [pool.submit(run_worker, rank) for rank in range(self.size)]
        torch.set_num_threads(thread_count)
        # Raise the original exception, not the broken barrier that it causes in the other workers.
        min(futures, key=lambda future: type(future.exception()) is threading.BrokenBarrierError).result()
        return [future.result() for future in futures]

    def get_rank(self):
        return self._thread_local.rank

    def get_world_size(self):
        return self.size

    def all_reduce(self, tensor):
        tensor.copy_(torch.stack(self._exchange_tensors("all_reduce", tensor)).sum(0))

    def broadcast(self, tensor, source):
        tensor.copy_(self._exchange_tensors(f"broadcast from {source}", tensor)[source])

    def all_gather_object(self, values, value):
        pickles = self._exchange("all_gather_object", pickle.dumps(value))
        self.max_pickle_bytes = max(self.max_pickle_bytes, *map(len, pickles))
        values[:] = map(pickle.loads, pickles)

    def _exchange_tensors(self, call, tensor):
        assert tensor.is_cuda, "NCCL takes only tensors on its GPU"
        assert tensor.layout == torch.strided and tensor.is_contiguous(), "NCCL takes only contiguous tensors"
        assert tensor.dtype in NCCL_DTYPES, f"NCCL does not take {tensor.dtype}"
        return self._exchange((call, tensor.shape, tensor.dtype), tensor.clone())

    def _exchange(self, call, value):
        self._slots[self.get_rank()] = call, value
        self._barrier.wait()
        calls, values = zip(*self._slots, strict=True)
        self._barrier.wait()
        assert len(set(calls)) == 1, f"NCCL would hang on {calls}"
        return list(values)
