"""Collectives under NCCL's rules. Gloo is more lenient, so it would hide a violation."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from scipy import sparse

from engine.core import communicator as module
from engine.core.communicator import TorchCommunicator
from tests.engine.training.fake_gpu import FakeNcclGroup


@pytest.mark.parametrize(
    "view", [lambda a: a, lambda a: a.T, lambda a: a[::2, 1:], lambda a: a[:, 0], lambda a: a[:0]]
)
def test_any_layout_on_any_device_is_summed_in_place(view):
    def run_worker(gpu):
        communicator, array = TorchCommunicator(str(gpu.device)), np.arange(12.0).reshape(4, 3)
        np.testing.assert_array_equal(communicator.sum(view(array)), 2 * view(array))
        for device in ("cpu", gpu.device):
            tensor = view(torch.tensor(array, device=device))
            assert communicator.all_reduce(tensor) is tensor
            np.testing.assert_array_equal(tensor.cpu().numpy(), 2 * view(array))

    FakeNcclGroup().run(run_worker)


def test_large_arrays_are_gathered_as_tensors_whatever_holds_them(monkeypatch):
    monkeypatch.setattr(module, "_BYTES_AT_ONCE", 100_001)

    def create_value(rank):
        rng = np.random.default_rng(rank)
        table = sparse.csr_array(rng.random((300 * rank, 200)))
        return table, rng.random((900, 70)).T, np.frombuffer(rng.bytes(80_000), np.uint16), f"rank {rank}"

    group = FakeNcclGroup(3)
    for gathered in group.run(
        lambda gpu: TorchCommunicator(str(gpu.device)).all_gather(create_value(gpu.device.index))
    ):
        for rank, (table, *rest) in enumerate(gathered):
            np.testing.assert_array_equal(table.toarray(), create_value(rank)[0].toarray())
            np.testing.assert_equal(rest, list(create_value(rank)[1:]))
    assert group.max_pickle_bytes < 5000


@pytest.mark.parametrize(
    ("violation", "message"),
    [
        (lambda x: x + torch.ones(2, 2), "mixes devices"),
        (lambda x: torch.ones(2)[x[0].long()], "mixes devices"),
        (lambda x: np.exp(x), "NumPy cannot"),
        (lambda x: x.to("cuda:0"), "another worker's"),
        (lambda x: x.normal_(generator=torch.Generator()), "generator"),
        (lambda x: dist.all_reduce(x.cpu()), "on its GPU"),
        (lambda x: dist.all_reduce(x.T), "contiguous"),
        (lambda x: dist.all_reduce(x.short()), "int16"),
        (lambda x: dist.all_reduce(x[: dist.get_rank()]), "would hang"),
        (lambda x: dist.get_rank() and dist.all_reduce(x), "would hang"),
        (lambda x: dist.all_gather_object([], x), "sender's GPU"),
    ],
)
def test_the_fake_gpu_rejects_what_nccl_rejects(violation, message):
    with pytest.raises((AssertionError, TypeError), match=message):
        FakeNcclGroup().run(lambda gpu: violation(torch.ones(2, 2, device=gpu.device)))


def test_the_fake_gpu_records_each_host_synchronisation():
    def run_worker(gpu):
        x = torch.ones(3).to(gpu.device)
        return (x * 2).sum(), int(x[0]), x[x > 0], x.unique(), x.new_tensor([1]), x.cpu(), gpu.host_syncs

    assert FakeNcclGroup(1).run(run_worker)[0][-1] == [
        "to",
        "__int__",
        "__getitem__",
        "unique",
        "new_tensor",
        "cpu",
    ]
