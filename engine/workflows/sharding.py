"""Reading, cleaning and sharding by user on Ray Data. The driver sees summaries, never the rows."""

import logging
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray.data.block import BlockMetadata

from engine.core.arrays import Array, argsort_integers
from engine.core.errors import unwrap_user_errors
from engine.data.encode import Encoding, read_in_process
from engine.data.prepare import find_encoding
from engine.data.read import Reviews
from engine.data.readers.sources import InMemoryPartition, Partition, RayBlock

_ARROW_BATCH_OPTIONS = {"batch_format": "pyarrow", "batch_size": None, "zero_copy_batch": True}


class _ReaderDatasource(ray.data.Datasource):
    """Our readers as Ray Data read tasks."""

    def __init__(self, readers: Sequence[Callable[[], Iterable[pa.Table]]]) -> None:
        super().__init__()
        self.readers = readers

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[Any]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        # Ray requires a function with a name.
        return [ray.data.ReadTask(lambda read=read: read(), unknown) for read in self.readers]


def _read(readers: Sequence[Callable[[], Iterable[pa.Table]]], blocks: int = 1) -> ray.data.Dataset:
    with unwrap_user_errors():
        return ray.data.read_datasource(
            _ReaderDatasource(readers), override_num_blocks=max(len(readers), blocks)
        ).materialize()


def _read_partitions(partitions: Sequence[Partition]) -> Iterable[pa.Table]:
    dataset = _read([partial(read_in_process, [partition]) for partition in partitions])
    return dataset.iter_batches(batch_size=None, batch_format="pyarrow")


def shard_reviews(
    reviews: Reviews, shard_count: int, rows: pa.Table | None = None
) -> tuple[Encoding, list[ray.data.Dataset]]:
    """Read, validate and encode on Ray Data.

    Args:
        reviews: the opened tables.
        shard_count: the number of workers.
        rows: clean rows to use in place of those of `reviews`.

    Returns:
        The encoding, and for each worker a materialised Dataset with all rows of its users.
    """
    readers = [
        replace(cleaner, partition=_put_in_object_store(cleaner.partition))
        for cleaner in reviews.create_cleaners()
    ]
    clean = _read(readers if rows is None else [RayBlock(ray.put(rows), "the rows").read_tables], shard_count)
    encoding = find_encoding(reviews, partial(_scan, clean), _read_partitions)
    starts = np.array([users.start for users in encoding.split_users(shard_count)])
    encode, shared = ray.remote(num_returns=shard_count)(_encode), ray.put(encoding)
    pieces = [encode.remote(block, shared, starts) for block in _iterate_nonempty_blocks(clean)]
    del clean  # so that the object store frees each block once it is encoded
    by_shard = [pieces] if shard_count == 1 else zip(*pieces, strict=True)
    return encoding, [ray.data.from_arrow_refs(list(shard)) for shard in by_shard]


def _iterate_nonempty_blocks(dataset: ray.data.Dataset) -> Iterator[Any]:
    """Yield block references. An empty block is skipped, since it may lack columns."""
    for bundle in dataset.iter_internal_ref_bundles():
        yield from (
            block
            for block, metadata in zip(bundle.block_refs, bundle.metadata, strict=True)
            if metadata.num_rows
        )


def _put_in_object_store(partition: Partition) -> Partition:
    return (
        RayBlock(ray.put(partition.table), partition.name)
        if isinstance(partition, InMemoryPartition)
        else partition
    )


def _encode(table: pa.Table, encoding: Encoding, starts: Array) -> pa.Table | list[pa.Table]:
    """Split a block among the shards whose first users are `starts`. A sort would copy it twice."""
    table = encoding.encode(table)
    if len(starts) == 1:
        return table
    user, order = table["user"].to_numpy(), table["order"].to_numpy()
    shard = np.where(user < 0, order % len(starts), np.searchsorted(starts, user, side="right") - 1)
    ends = np.bincount(shard, minlength=len(starts)).cumsum()
    return [table.take(rows) for rows in np.split(argsort_integers(shard), ends[:-1])]


def _scan(dataset: ray.data.Dataset, function: Callable[[pa.Table], Any]) -> Iterable[Any]:
    def apply(table: pa.Table) -> Iterator[pa.Table]:
        if table.num_rows:
            yield pa.table({"result": pa.array([pickle.dumps(function(table))], pa.large_binary())})

    return (
        pickle.loads(row["result"]) for row in dataset.map_batches(apply, **_ARROW_BATCH_OPTIONS).iter_rows()
    )


def silence_ray_console() -> None:
    """Hide Ray's progress bars and console logs, which ours replace. Its log files are unaffected."""
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    for name in ("ray.data", "ray.train"):
        for handler in logging.getLogger(name).handlers:
            if handler.name == "console":
                handler.setLevel(logging.CRITICAL)
