"""Joining the workers' results into a bundle."""

import tempfile
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

import numpy as np

from engine.bundle.contents import Bundle, predict_cold_start_ratings
from engine.core.arrays import Array, Arrays, add_prefix, compute_offsets, select_prefix, split_segments
from engine.data.encode import Encoding
from engine.data.features import FeatureEncoder
from engine.data.interactions import INTERACTION_COLUMNS, Histories
from engine.data.statistics import DatasetStatistics
from engine.workflows.config import TrainConfig
from engine.workflows.worker import WorkerResult

_ROWS_PER_PART = 1 << 19  # reviews and users


def assemble_bundle(config: TrainConfig, encoding: Encoding, result: WorkerResult) -> Bundle:
    """Return the bundle of a run's `config`, `encoding` and joined `result`."""
    config = config.adapt_to_data(bool(encoding.schema.scales))
    stored_arrays = result.shared_arrays | result.user_arrays
    model = config.model.build(result.shape, select_prefix("model", stored_arrays))
    return Bundle(
        schema=encoding.schema,
        users=encoding.users,
        items=encoding.items,
        catalogue=encoding.catalogue,
        item_features=encoding.item_features if config.uses_features else FeatureEncoder(),
        history=result.history,
        anonymous=np.sort(result.anonymous),
        retriever=config.retriever.build(result.shape, select_prefix("retriever", stored_arrays)),
        model=model,
        cold_start_ratings=predict_cold_start_ratings(model, result.history),
        reviews_per_item=result.item_counts[0],
        events_per_item=result.item_counts[1],
        preferences_per_item=stored_arrays["feedback/preferences_per_item"],
        rejections_per_item=stored_arrays["feedback/rejections_per_item"],
        file_digests=encoding.file_digests,
        dropped=np.zeros(len(encoding.items), bool),
        training={"finished": datetime.now(UTC).isoformat(timespec="seconds"), **result.summary},
    )


def split_result(result: WorkerResult) -> Iterator[Arrays]:
    """Yield the large arrays of `result` in parts, by user. The first also has the shared arrays."""
    for index, (start, stop) in enumerate(
        split_segments(result.history.offsets, _ROWS_PER_PART, 1) or [(0, 0)]
    ):
        history = result.history.slice_users(start, stop)
        part = add_prefix("rows", history.get_columns() | {"lengths": history.lengths})
        part |= add_prefix("users", {name: array[start:stop] for name, array in result.user_arrays.items()})
        if index == 0:
            part |= add_prefix("shared", result.shared_arrays) | {"rows/anonymous": result.anonymous}
        yield part


def join_results(
    parts: Iterable[Arrays], item_counts: Array, shape: DatasetStatistics, summary: dict[str, Any]
) -> WorkerResult:
    """Join the parts of all workers on disk, so that memory holds one at a time.

    Args:
        parts: from `split_result`, in user order.
        item_counts, shape, summary: the other fields of the result.

    Returns:
        One result for all users, with memory-mapped arrays.
    """
    spools: dict[str, _Spool] = {}
    shared: Arrays = {}
    for part in parts:
        shared |= select_prefix("shared", part)
        for name, array in part.items():
            if not name.startswith("shared/"):
                spools[name] = spools.get(name) or _Spool(array)
                spools[name].append(array)
    arrays = {name: spool.map_array() for name, spool in spools.items()}
    rows = select_prefix("rows", arrays)
    history = Histories(
        **{name: rows[name] for name in INTERACTION_COLUMNS}, offsets=compute_offsets(rows["lengths"])
    )
    return WorkerResult(
        history, rows["anonymous"], select_prefix("users", arrays), shared, item_counts, shape, summary
    )


class _Spool:
    def __init__(self, template: Array) -> None:
        self._empty, self._row_count = np.empty((0, *template.shape[1:]), template.dtype), 0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - `map_array` closes it

    def append(self, rows: Array) -> None:
        rows.tofile(self._file)
        self._row_count += len(rows)

    def map_array(self) -> Array:
        shape, dtype = (self._row_count, *self._empty.shape[1:]), self._empty.dtype
        with self._file as file:
            return (
                np.asarray(np.memmap(file, dtype, "r", shape=shape)) if all(shape) else np.empty(shape, dtype)
            )
