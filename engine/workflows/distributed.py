"""The training loop under Ray Train: one worker for each shard of users, over gloo or NCCL."""

import logging
import os
import tempfile
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray
import ray.train
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from engine.core.arrays import Array
from engine.core.communicator import TorchCommunicator
from engine.core.errors import InputError
from engine.core.memory import release_unused_memory
from engine.data.diagnostics import log_excluded_rows
from engine.data.encode import Encoding, LoadedShard
from engine.data.read import Reviews
from engine.data.statistics import DatasetStatistics
from engine.data.summary import ExcludedRows, combine_excluded_rows
from engine.training.checkpoints import CheckpointStorage, use_checkpoint_storage
from engine.training.progress import ProgressCallback
from engine.workflows.assemble import join_results, split_result
from engine.workflows.cluster import set_environment
from engine.workflows.config import TrainConfig
from engine.workflows.mailbox import connect_storage, create_mailbox, relay_progress
from engine.workflows.reporting import WorkerReporter
from engine.workflows.resources import WorkerResources
from engine.workflows.restarts import count_lost_nodes, fit_with_restarts
from engine.workflows.result_parts import PartLocation, PartsDeletedError, PartStore
from engine.workflows.sharding import shard_reviews, silence_ray_console
from engine.workflows.worker import WorkerResult, create_shard, train_shard

log = logging.getLogger("multicrit")

_TRAIN_DEFAULTS = {
    # Ray Train takes one report at each poll, by default every 2 s, and a run cannot end before the last.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "1",  # without it, the dashboard knows of no run
}


@dataclass(frozen=True)
class _RunOutput:
    """The location of every part, in user order, and the small fields of a `WorkerResult`."""

    locations: list[PartLocation]
    item_counts: Array
    shape: DatasetStatistics
    summary: dict[str, Any]


def train_on_ray(
    config: TrainConfig,
    reviews: Reviews,
    resources: WorkerResources,
    watch: ProgressCallback,
    clean: pa.Table | None = None,
    callbacks: Sequence[Any] = (),
    storage: CheckpointStorage | None = None,
) -> tuple[Encoding, WorkerResult]:
    """Read and shard with Ray Data, and train with Ray Train.

    Args:
        config: what to train.
        reviews: the opened tables.
        resources: the workers.
        watch: called with the progress.
        clean: clean rows to train on in place of those of `reviews`.
        callbacks: instances of `ray.train.UserCallback`.
        storage: the open checkpoint directory of `config`, if it has one.

    Returns:
        The encoding, and the joined result of all workers.
    """
    silence_ray_console()
    if not all(isinstance(callback, ray.train.UserCallback) for callback in callbacks):
        raise InputError("Each callback must be an instance of ray.train.UserCallback.")
    workers, mailbox = resources.worker_count, create_mailbox()
    log.info("Reading and sharding the reviews with Ray Data")
    encoding, shards = shard_reviews(reviews, workers, clean)
    release_unused_memory()
    if workers > encoding.row_count:
        raise InputError(f"There are {encoding.row_count} rows, too few for {workers} workers.")
    log.info(
        "Training %s with Ray Train on %d %s worker(s)",
        config.primary.component_class.name,
        workers,
        "GPU" if resources.device == "cuda" else "CPU",
    )

    def run(store: PartStore) -> WorkerResult:
        with relay_progress(mailbox, watch):
            excluded_rows, output = fit_with_restarts(
                partial(_run_trainer, config, encoding, shards, resources, store, callbacks),
                lambda: count_lost_nodes(ray.get(mailbox.get_worker_nodes.remote())),
            )
        log_excluded_rows(excluded_rows, reviews.partition_names)
        if isinstance(output, InputError):
            raise output
        return join_results(
            map(store.get, output.locations), output.item_counts, output.shape, output.summary
        )

    store = PartStore(mailbox, storage)
    try:
        return encoding, run(store)
    except PartsDeletedError:  # the marker is gone too, so the next results go through the mailbox
        log.warning("Another command cleared the checkpoints, and this run's results too. Training again.")
        return encoding, run(store)


def _run_trainer(
    config: TrainConfig,
    encoding: Encoding,
    shards: list[ray.data.Dataset],
    resources: WorkerResources,
    store: PartStore,
    callbacks: Sequence[Any],
    max_failures: int,
) -> tuple[ExcludedRows, _RunOutput | InputError]:
    gpu, name = (
        resources.device == "cuda",
        f"multicrit-{config.primary.component_class.name}-{uuid.uuid4().hex[:8]}",
    )
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        set_environment({**_TRAIN_DEFAULTS, **os.environ}),
    ):
        arguments = config, ray.put(encoding), store, Path(temporary_directory, name), gpu
        trainer = TorchTrainer(
            lambda: _run_worker(*arguments),  # and not as `train_loop_config`, which the dashboard shows
            scaling_config=ray.train.ScalingConfig(
                num_workers=resources.worker_count, use_gpu=gpu, resources_per_worker=resources.per_worker
            ),
            torch_config=TorchConfig(backend="nccl" if gpu else "gloo"),
            datasets={f"shard{rank}": shard for rank, shard in enumerate(shards)},
            dataset_config=ray.train.DataConfig(datasets_to_split=[]),
            run_config=ray.train.RunConfig(
                name=name,
                storage_path=temporary_directory,
                failure_config=ray.train.FailureConfig(max_failures=max_failures),
                checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),
                callbacks=list(callbacks),
            ),
        )
        return trainer.fit().return_value


def _run_worker(
    config: TrainConfig, shared_encoding: Any, store: PartStore, run_directory: Path, gpu: bool
) -> tuple[ExcludedRows, _RunOutput | InputError]:
    store.mailbox.add_worker_node.remote(ray.get_runtime_context().get_node_id())
    device, encoding = str(get_device()) if gpu else "cpu", ray.get(shared_encoding)
    communicator, reporter = TorchCommunicator(device), WorkerReporter(store.mailbox, run_directory)
    users = encoding.split_users(communicator.size)[communicator.rank]
    blocks = ray.train.get_dataset_shard(f"shard{communicator.rank}").iter_batches(
        batch_size=None, batch_format="pyarrow"
    )
    loaded = LoadedShard.from_blocks(list(blocks), users, encoding.schema)
    release_unused_memory()
    excluded_rows = combine_excluded_rows(communicator.all_gather(loaded.left_out))
    try:
        shard = create_shard(encoding, loaded, users, config.uses_features)
        with use_checkpoint_storage(store.storage and connect_storage(store.storage, store.mailbox)):
            result = train_shard(
                config, shard, communicator, device, reporter.report_progress, reporter.report_epoch
            )
    except InputError as error:  # all workers raise it together, and a restart would not help
        reporter.flush()
        return excluded_rows, error
    by_worker = communicator.all_gather([store.put(part, communicator.rank) for part in split_result(result)])
    reporter.flush()
    locations = [location for worker_locations in by_worker for location in worker_locations]
    return excluded_rows, _RunOutput(locations, result.item_counts, result.shape, result.summary)
