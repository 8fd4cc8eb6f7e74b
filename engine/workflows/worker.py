"""What one worker does with its shard. The same function runs in one process and under Ray Train."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from engine.core.arrays import Array, Arrays, add_prefix
from engine.core.communicator import Communicator
from engine.core.errors import InputError, format_names
from engine.core.memory import release_unused_memory
from engine.core.parameters import USER_PREFIX
from engine.core.threads import map_parallel
from engine.data.encode import Encoding, LoadedShard
from engine.data.features import FeatureEncoder
from engine.data.feedback import FeedbackRules
from engine.data.interactions import Histories, count_rows_by_item
from engine.data.schema import Schema
from engine.data.statistics import DatasetStatistics
from engine.training.base import TrainContext
from engine.training.checkpoints import Checkpoints, compute_fingerprint
from engine.training.loop import TrainingLoop
from engine.training.progress import EpochCallback, ProgressCallback, ignore
from engine.training.validation import split_validation_rows
from engine.workflows.config import ComponentConfig, TrainConfig

_CHECKPOINT_LAYOUT = 6  # raise it when a trainer's state changes its meaning, so that none is misread


@dataclass(frozen=True)
class Shard:
    """One worker's rows and features."""

    loaded: LoadedShard
    first_user: int
    schema: Schema
    item_features: Array  # (n_items, F)
    user_features: Array  # (this shard's users, G)
    item_table: pa.Table


@dataclass(frozen=True)
class WorkerResult:
    """The per-user results of a worker and, from worker 0 alone, the replicated ones.

    The arrays' keys start with `model/`, `retriever/` or, for counts by item, `feedback/`.
    """

    history: Histories
    anonymous: Array  # fingerprints of its anonymous rows
    user_arrays: Arrays
    shared_arrays: Arrays
    item_counts: Array  # (2, n_items) reviews and events, over all workers
    shape: DatasetStatistics
    summary: dict[str, Any]


def create_shard(encoding: Encoding, loaded: LoadedShard, users: range, use_features: bool) -> Shard:
    """Encode the features of one shard.

    Args:
        encoding: of the whole data set.
        loaded, users: the shard's rows, and its range of users.
        use_features: whether a model reads the item and user tables.

    Returns:
        The shard.
    """
    item_encoder, user_encoder = (
        (encoding.item_features, encoding.user_features)
        if use_features
        else (FeatureEncoder(), FeatureEncoder())
    )
    return Shard(
        loaded,
        users.start,
        encoding.schema,
        item_encoder.encode(encoding.catalogue, len(encoding.items)),
        user_encoder.encode(encoding.user_table[users.start : users.stop], len(users)),
        encoding.learnable_catalogue,
    )


def train_shard(
    config: TrainConfig,
    shard: Shard,
    communicator: Communicator,
    device: str,
    watch: ProgressCallback,
    report: EpochCallback = ignore,
) -> WorkerResult:
    """Train the rating model and then the retriever. Every worker must call it.

    Args:
        config: what to train.
        shard: this worker's data.
        communicator, device: its collectives, and its torch device.
        watch, report: called with the progress, and with each finished epoch.

    Returns:
        This worker's result.
    """
    rows, start = shard.loaded.rows, time.perf_counter()
    config = config.adapt_to_data(bool(shard.schema.scales))
    shape, feedback = compute_statistics(shard, communicator), FeedbackRules.from_schema(shard.schema)
    feedback_counts = {
        name: communicator.sum(counts, counts.dtype.type)
        for name, counts in feedback.count_by_item(rows, shape.item_count).items()
    }
    if not feedback_counts["preferences_per_item"].any():
        raise InputError(
            f"There is no positive interaction to learn from: every event of the kinds "
            f"{format_names(shard.schema.kinds)} is neutral, negative, "
            "or of an item that its user then rejected. "
            "Add positive events, or give a kind a weight above 0 with --event-weight KIND=W."
        )
    context = TrainContext(
        rows,
        shape,
        communicator,
        config.seed,
        device,
        shard.item_features,
        shard.user_features,
        shard.item_table,
    )
    digest = _compute_digest(rows.get_columns() | {"user": rows.user})
    features = _compute_digest(
        {"item": shard.item_features, "user": shard.user_features, **_serialize_columns(shard.item_table)}
    )
    inputs = communicator.all_gather((rows.user_count, digest, features))
    # The sizes of blocks and batches depend on the kind of device, and a trainer's state on them.
    run = _CHECKPOINT_LAYOUT, config.seed, shape, inputs, device.partition(":")[0]
    fingerprints, digests, summaries = [], [], {}
    user_arrays, shared_arrays = (
        dict[str, Array](),
        add_prefix("feedback", {} if communicator.rank else feedback_counts),
    )

    def train(role: str, component: ComponentConfig[Any], context: TrainContext) -> None:
        component_class, settings = component.component_class, component.settings
        fingerprints.append(compute_fingerprint(run, component_class.name, settings))
        loop = TrainingLoop(
            component_class,
            settings,
            context,
            watch,
            shows_model_name=component is not config.primary,
            report_epoch=report,
        )
        if config.checkpoints:
            loop.checkpoints = Checkpoints(
                config.checkpoints, fingerprints[-1], communicator, config.checkpoint_seconds
            )
        trained, summaries[role] = loop.run(
            split_validation_rows(context, settings.validation, shard.first_user)
        )
        user_arrays.update(
            add_prefix(role, {key: array for key, array in trained.items() if key.startswith(USER_PREFIX)})
        )
        replicated = add_prefix(
            role, {key: array for key, array in trained.items() if not key.startswith(USER_PREFIX)}
        )
        digests.append(_compute_digest(replicated))
        if not communicator.rank:  # the others have the same
            shared_arrays.update(replicated)

    if config.primary is config.model:
        train("model", config.model, replace(context, rows=rows.select_reviews()))
        release_unused_memory()
    train("retriever", config.retriever, replace(context, rows=feedback.select_preferences(rows)))
    counts_by_item = communicator.sum(count_rows_by_item(rows, shape.item_count), np.int64)
    worker_summary = {
        "reviews": len(rows),
        "rows": digest,
        "shared_weights": compute_fingerprint(digests),
        "seconds": round(time.perf_counter() - start, 2),
        "bytes_summed": communicator.bytes_summed,
    }
    summary = summaries.get("model", summaries["retriever"]) | {
        "reviews": int(counts_by_item[0].sum()),
        "events": int(counts_by_item[1].sum()),
        "seed": config.seed,
        "device": device,
        "fingerprints": fingerprints,
        "workers": communicator.all_gather(worker_summary),
    }
    return WorkerResult(
        rows.to_histories(),
        shard.loaded.anonymous,
        user_arrays,
        shared_arrays,
        counts_by_item,
        shape,
        summary,
    )


def compute_statistics(shard: Shard, communicator: Communicator) -> DatasetStatistics:
    """Return the statistics of all workers' rows, from this `shard` and the `communicator`."""
    values = shard.loaded.rows.values

    def sum_columns(reduce_column: Callable[[int], Any]) -> Array:
        return communicator.sum(list(map_parallel(reduce_column, range(values.shape[1]), len(values))))

    count = sum_columns(lambda column: np.count_nonzero(np.isfinite(values[:, column]))).clip(min=1)
    mean = sum_columns(lambda column: np.nansum(values[:, column], dtype=np.float64)) / count
    std = np.sqrt(sum_columns(lambda column: np.nansum((values[:, column] - mean[column]) ** 2)) / count)
    std[std <= 1e-6] = 1  # a column that never varies still needs a unit
    item_count, schema = len(shard.item_features), shard.schema
    return DatasetStatistics(
        item_count, schema.scales, tuple(mean.tolist()), tuple(std.tolist()), schema.kind_weights
    )


def _serialize_columns(table: pa.Table) -> Arrays:
    """Each column's values as the bytes of their text."""
    texts = {f"column {name}": repr(table[name].to_pylist()) for name in table.column_names}
    return {name: np.frombuffer(text.encode(), np.uint8) for name, text in texts.items()}


def _compute_digest(arrays: Arrays) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]
