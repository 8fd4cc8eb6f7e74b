"""Every model and retriever in a real process group, without Ray: on two GPUs, or on one if that is all.

The variant marked slow runs the same code on the CPU, over gloo.
"""

import os
import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from benchmarks.common import compute_ndcg
from engine import read_reviews
from engine.core.communicator import TorchCommunicator
from engine.data.prepare import prepare_in_process
from engine.models.registry import MODELS
from engine.training.progress import ignore
from engine.workflows.config import TrainConfig
from engine.workflows.worker import create_shard, train_shard
from tests.engine.training.shards import assemble_recommender, split_into_two_shards
from tests.planted import MODEL_CLASSES, compute_test_rmse, generate_planted_reviews

GPU_COUNT = torch.cuda.device_count()


def prepare_reviews():
    reviews = read_reviews(generate_planted_reviews().train)
    return prepare_in_process(reviews, reviews.clean())


def create_config(name):
    if name in MODELS:
        return TrainConfig.from_settings(name).use_cheapest_retriever()
    return TrainConfig.from_settings(
        name, {"ease_block": 30} if name == "signals" else {}
    )  # several blocks, in threads


def run_worker(backend, directory, rank, world_size):
    device = f"cuda:{rank}" if backend == "nccl" else "cpu"
    torch.get_device_module(device).set_device(device)
    dist.init_process_group(backend, f"file://{directory}/group", rank=rank, world_size=world_size)
    (encoding, loaded), communicator = prepare_reviews(), TorchCommunicator(device)
    full_shard = create_shard(encoding, loaded, range(len(encoding.users)), True)
    shard = (
        split_into_two_shards(encoding, loaded, len(encoding.users) // 2)[rank]
        if world_size == 2
        else full_shard
    )
    results = {
        name: train_shard(create_config(name), shard, communicator, device, ignore) for name in MODEL_CLASSES
    }
    with open(f"{directory}/{rank}.pickle", "wb") as file:
        pickle.dump(results, file)
    dist.destroy_process_group()


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("nccl", marks=pytest.mark.skipif(not GPU_COUNT, reason="needs a GPU")),
        pytest.param("gloo", marks=pytest.mark.slow),
    ],
)
def results_by_worker(request, tmp_path_factory):
    directory, world_size = (
        tmp_path_factory.mktemp("group"),
        min(GPU_COUNT, 2) if request.param == "nccl" else 2,
    )
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    calls = [
        f"run_worker({request.param!r}, {str(directory)!r}, {rank}, {world_size})"
        for rank in range(world_size)
    ]
    program = "from tests.engine.training.test_cuda import run_worker; "
    workers = [subprocess.Popen([sys.executable, "-c", program + call], env=env) for call in calls]
    try:
        assert all(worker.wait() == 0 for worker in workers)
    finally:
        for worker in workers:
            worker.kill()
    return [pickle.loads((directory / f"{rank}.pickle").read_bytes()) for rank in range(world_size)]


@pytest.mark.parametrize("name", MODEL_CLASSES)
def test_workers_agree_and_match_the_accuracy_of_one_cpu(results_by_worker, trained, name):
    results, test = (
        [worker_results[name] for worker_results in results_by_worker],
        generate_planted_reviews().test,
    )
    assert len({worker["shared_weights"] for worker in results[0].summary["workers"]}) == 1
    models = assemble_recommender(create_config(name), prepare_reviews()[0], results), trained(name)
    if name in MODELS:
        assert compute_test_rmse(models[0], test) < 1.15 * compute_test_rmse(models[1], test)
    else:
        group_ndcg, single_cpu_ndcg = (
            compute_ndcg(model.recommend(model.users), test)["ndcg"] for model in models
        )
        assert group_ndcg > 0.85 * single_cpu_ndcg
