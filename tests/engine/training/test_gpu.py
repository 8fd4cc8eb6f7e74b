"""Every model and retriever on two fake GPUs. test_cuda.py has the real ones."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

from benchmarks.synthetic import generate_sequences
from engine import read_reviews
from engine.core.communicator import Communicator, TorchCommunicator
from engine.data.prepare import prepare_in_process
from engine.ops.inverse import invert_positive_definite
from engine.retrieval.ranker import network
from engine.training import sgd
from engine.training.differentiable import Differentiable
from engine.training.progress import ignore
from engine.workflows import resources
from engine.workflows.config import TrainConfig
from engine.workflows.worker import create_shard, train_shard
from tests.engine.training.fake_gpu import FakeNcclGroup
from tests.engine.training.shards import assemble_recommender, split_into_two_shards
from tests.planted import MODEL_CLASSES, generate_planted_reviews

SGD_MODEL_NAMES = [name for name, cls in MODEL_CLASSES.items() if issubclass(cls, Differentiable)]


@cache
def prepare_reviews(is_sequential=False):
    if is_sequential:
        items = pd.DataFrame({"item": range(40), "shelf": list("ab") * 20})
        reviews = read_reviews(generate_sequences(60, 40, 10), items=items)
    else:
        table = generate_planted_reviews(30, 20).train
        reviews = read_reviews(table.assign(user=table.user.where(table.index % 40 > 0)))
    return prepare_in_process(reviews, reviews.clean())


def create_config(name, **settings):
    """Return a short training, with a validation search wherever the model has one."""
    short_settings = {"epochs": 1} | ({"validation": 0.3} if name in SGD_MODEL_NAMES else {})
    config = TrainConfig.from_settings(
        name, short_settings | ({"head_steps": 3} if name == "hybrid" else {}) | settings
    )
    return config if config.primary is config.retriever else config.use_cheapest_retriever()


def train_on_two_gpus(config, is_sequential=False):
    """Return the trained recommender, and each worker's fake GPU."""
    encoding, loaded = prepare_reviews(is_sequential)
    shards = split_into_two_shards(encoding, loaded, 12)

    def run_worker(gpu):
        communicator = TorchCommunicator(device := str(gpu.device))
        return train_shard(config, shards[communicator.rank], communicator, device, ignore), gpu

    results, gpus = zip(*FakeNcclGroup().run(run_worker), strict=True)
    first, second = results[0].summary["workers"]
    assert first["shared_weights"] == second["shared_weights"]
    return assemble_recommender(config, encoding, results), gpus


def assert_no_host_sync_per_step(gpus_with_fewer_steps, gpus_with_more_steps):
    assert gpus_with_more_steps[0].call_count > gpus_with_fewer_steps[0].call_count
    assert [gpu.host_syncs for gpu in gpus_with_more_steps] == [
        gpu.host_syncs for gpu in gpus_with_fewer_steps
    ]


@pytest.mark.parametrize("name", MODEL_CLASSES)
def test_training_on_two_gpus_has_no_host_sync_in_a_step(name, monkeypatch):
    monkeypatch.setattr(sgd, "_MIN_STEPS", 2)
    model, gpus = train_on_two_gpus(create_config(name))
    assert np.isfinite(model.recommend("u3", k=3).score).all()
    if name in SGD_MODEL_NAMES:
        monkeypatch.setattr(sgd, "_MIN_STEPS", 4)
        assert_no_host_sync_per_step(gpus, train_on_two_gpus(create_config(name))[1])
    elif name == "hybrid":
        assert_no_host_sync_per_step(gpus, train_on_two_gpus(create_config(name, head_steps=6))[1])


def test_the_ranking_network_has_no_host_sync_in_a_step(monkeypatch):
    monkeypatch.setattr(network, "_MIN_EXAMPLES", 10)
    # On so little data the gain's sign is random, and only a network with a gain is copied to the host.
    compute_gain = network._compute_gain
    monkeypatch.setattr(network, "_compute_gain", lambda *args: abs(compute_gain(*args)))
    config = create_config("signals", folds=1, least_gain=0, ease_block=20)
    monkeypatch.setattr("pyarrow.cpu_count", lambda: 1)  # a fake GPU belongs to one thread
    gpus = train_on_two_gpus(config, is_sequential=True)[1]
    monkeypatch.setattr(network, "_BATCH_SIZE", 16)
    assert_no_host_sync_per_step(gpus, train_on_two_gpus(config, is_sequential=True)[1])


def test_a_gpu_inverts_a_matrix_as_a_cpu_does():
    columns = np.random.default_rng(0).random((50, 20), np.float32)
    expected = np.triu(np.linalg.inv(columns.T @ columns))
    for device in ("cpu", "cuda"):
        (actual,) = FakeNcclGroup(1).run(
            lambda gpu, device=device: invert_positive_definite(columns.T @ columns, device)
        )
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def train_on_one_worker(config, device, report_progress=ignore):
    encoding, loaded = prepare_reviews()
    shard = create_shard(encoding, loaded, range(len(encoding.users)), True)
    return train_shard(config, shard, Communicator(), device, report_progress)


def test_gpu_batches_grow_with_the_data_up_to_their_limit(monkeypatch):
    monkeypatch.setattr(sgd, "_MIN_GPU_STEPS", 16)

    def measure_batch_size(device, **settings):
        updates, config = [], create_config("mf", validation=0, batch_size=4, **settings)
        FakeNcclGroup(1).run(lambda gpu: train_on_one_worker(config, device, updates.append))
        return round(
            len(prepare_reviews()[1].rows) / sum(progress.fraction_complete < 1 for progress in updates)
        )

    grown_size = len(prepare_reviews()[1].rows) // 16
    assert [
        measure_batch_size("cpu"),
        measure_batch_size("cuda", gpu_batch_size=6),
        measure_batch_size("cuda"),
    ] == [4, 6, grown_size] and grown_size > 6


def test_a_search_copies_no_parameters_to_the_host_between_epochs():
    def count_host_copies(epochs):
        config = create_config("mf", epochs=epochs, patience=epochs, refit=False)
        return FakeNcclGroup(1).run(
            lambda gpu: train_on_one_worker(config, "cuda") and gpu.host_syncs.count("cpu")
        )[0]

    assert count_host_copies(3) - count_host_copies(1) == 2, "one more for each epoch's errors"


@pytest.mark.parametrize("name", ["mf", "matchbox"])
def test_a_checkpoint_from_a_gpu_is_not_resumed_on_a_cpu(name, tmp_path):
    config = replace(create_config(name), checkpoints=str(tmp_path), checkpoint_seconds=0)

    def is_resumed(device):
        updates = []
        FakeNcclGroup(1).run(lambda gpu: train_on_one_worker(config, device, updates.append))
        return updates[0].stage == "Resuming"

    assert [is_resumed("cuda"), is_resumed("cpu"), is_resumed("cuda:0")] == [False, False, True]


def test_a_gpu_worker_reserves_the_minimum_cores_per_gpu(monkeypatch):
    capacities = [{"CPU": 2}, {"CPU": 48, "GPU": 4}, {"CPU": 16, "GPU": 1}]
    nodes = [{"Alive": True, "Resources": capacity} for capacity in capacities]
    monkeypatch.setattr("ray.nodes", lambda: [*nodes, {"Alive": False, "Resources": {"CPU": 4, "GPU": 1}}])
    monkeypatch.setattr("ray.cluster_resources", lambda: {"CPU": 66, "GPU": 5})
    monkeypatch.setattr(resources, "select_device", lambda gpus: "cuda" if gpus else "cpu")
    monkeypatch.setattr(resources, "is_embedded", lambda: False)
    assert resources.WorkerResources.from_request(5, gpu=True).per_worker == {"CPU": 12, "GPU": 1}
    assert resources.WorkerResources.from_request(5, gpu=False).per_worker == {"CPU": 1}
