"""Training and validation batches of a worker's rows, built on its device.

The numbers of distinct users and items in a batch determine the shapes in its step, and reading them from a
GPU blocks the host. They are therefore computed for a window of many steps at once.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from engine.core.arrays import Array, compute_offsets, find_run_starts, split_range
from engine.core.tensors import to_tensor
from engine.data.interactions import InteractionColumns, Interactions
from engine.training.base import TrainContext
from engine.training.differentiable import Differentiable, RowBatch, TrainingBatch
from engine.training.validation import sample_rows_to_rank

_WINDOW_ROWS = {"cpu": 1 << 16, "cuda": 1 << 24}
_VALIDATION_BATCH_ROWS = {"cpu": 1 << 15, "cuda": 1 << 21}
_SCORES_PER_ROW = 64  # a retriever's scores that take as much memory as one row in a network


@dataclass(frozen=True)
class DeviceRows:
    """N training rows, sorted by user.

    Attributes:
        users, items: (N,) int32. An anonymous row's user is -1.
        z_scores: (N, R) the standardised ratings; NaN where missing.
        user_count: the number of users on this worker.
    """

    users: Tensor
    items: Tensor
    z_scores: Tensor
    user_count: int

    @classmethod
    def from_interactions(cls, rows: Interactions, context: TrainContext) -> Self:
        """Return `rows` on the device of `context`."""
        users, items = to_tensor(rows.user, context.device), to_tensor(rows.item, context.device)
        return cls(users, items, _compute_z_scores(rows, context), rows.user_count)


class SparseBatch(NamedTuple):
    """A training batch, and the table rows that it refers to."""

    users: Tensor  # (U,) the distinct known users, ascending
    items: Tensor  # (I,) the distinct items and negatives, ascending
    rows: TrainingBatch


class ValidationBatch(NamedTuple):
    """The arguments of `Differentiable.compute_device_errors`. Item indices are the catalogue's."""

    users: Tensor  # (U,) the distinct known users, ascending
    targets: RowBatch
    histories: RowBatch


def prepend_cold_start_row(table: Tensor, user_count: int) -> Tensor:
    """Return the (U, D) `table` of known users, after a row of zeros if the batch's `user_count` is U + 1."""
    return torch.nn.functional.pad(table, (0, 0, 1, 0)) if user_count > len(table) else table


def iterate_training_batches(
    rows: DeviceRows, model: Differentiable, step_count: int, phase: int, generator: torch.Generator
) -> Iterator[SparseBatch]:
    """Shuffle the rows into one epoch's batches.

    Args:
        rows: the worker's training rows.
        model: decides on grouping by user, hidden users and negatives.
        step_count: the number of batches.
        phase, generator: see `TrainingBatch`.

    Yields:
        Batches that cover each row once, and whose sizes differ by at most 1.
    """
    row_count, device, item_count = len(rows.users), rows.users.device, model.shape.item_count
    order = _shuffle_rows(rows, model.batches_by_user, generator)
    offsets = row_count * np.arange(step_count + 1) // step_count
    for window in split_range(
        step_count, max(1, _WINDOW_ROWS[device.type] * step_count // max(row_count, 1))
    ):
        bounds = offsets[window.start : window.stop + 1]
        indices, sizes = order[bounds[0] : bounds[-1]], np.diff(bounds).tolist()
        users, items, z_scores = (
            column.index_select(0, indices) for column in (rows.users, rows.items, rows.z_scores)
        )
        is_hidden = torch.rand(len(indices), generator=generator, device=device) < model.settings.hide
        users.masked_fill_(is_hidden, -1)
        negatives = torch.randint(
            item_count, (len(sizes), model.negative_count), generator=generator, device=device
        )
        steps = torch.arange(len(sizes), device=device)
        row_steps = steps.repeat_interleave(torch.tensor(sizes, device=device), output_size=len(indices))
        item_steps = torch.cat([row_steps, steps[:, None].expand_as(negatives).flatten()])
        unique_users = _find_unique_ids(users, row_steps, len(sizes), rows.user_count)
        unique_items = _find_unique_ids(
            torch.cat([items, negatives.flatten()]), item_steps, len(sizes), item_count
        )

        user_indices = unique_users.inverse.split(sizes)
        item_indices = unique_items.inverse[: len(indices)].split(sizes)
        negative_indices = unique_items.inverse[len(indices) :].view_as(negatives)
        filled_z_scores = z_scores.nan_to_num().split(sizes)
        rated_masks = z_scores.isfinite().float().split(sizes)
        known_user_masks = (users >= 0).float().split(sizes)
        for step in range(len(sizes)):
            batch = TrainingBatch(
                user_indices=user_indices[step],
                item_indices=item_indices[step],
                z_scores=filled_z_scores[step],
                rated_mask=rated_masks[step],
                user_count=unique_users.counts[step],
                known_user_mask=known_user_masks[step],
                negative_indices=negative_indices[step],
                phase=phase,
                generator=generator,
            )
            yield SparseBatch(unique_users.known_ids[step], unique_items.known_ids[step], batch)


def create_validation_batches(
    rows: Interactions, model: Differentiable, context: TrainContext
) -> list[ValidationBatch]:
    """Split validation rows into batches of whole users, of bounded memory.

    Args:
        rows: the worker's validation rows.
        model: the model to validate.
        context: the worker's shard, with the training rows.

    Returns:
        Batches in the order of `rows`. For a retriever they cover only `sample_rows_to_rank`.
    """
    ranks_items, item_count = "rank" in model.get_phase_metrics(model.settings), context.shape.item_count
    rows = sample_rows_to_rank(rows, item_count) if ranks_items else rows
    is_first = find_run_starts(rows.user)
    users, user_offsets = rows.user[is_first], np.append(np.flatnonzero(is_first), len(rows))
    all_histories = context.rows.to_histories()
    history_users = users if ranks_items or model.batches_by_user else np.full_like(users, -1)
    row_cost = 1 + ranks_items * item_count // _SCORES_PER_ROW
    user_costs = all_histories.get_lengths(history_users) + np.diff(user_offsets) * row_cost
    batch_indices = (
        compute_offsets(user_costs)[:-1] // _VALIDATION_BATCH_ROWS[torch.device(context.device).type]
    )

    batches = []
    for start, stop in pairwise([0, *np.flatnonzero(np.diff(batch_indices)) + 1, len(users)]):
        batch_users, targets = (
            users[start:stop],
            rows.select_rows(slice(user_offsets[start], user_offsets[stop])),
        )
        histories = all_histories.select_users(history_users[start:stop])
        batches.append(
            ValidationBatch(
                to_tensor(batch_users[batch_users >= 0], context.device),
                _create_row_batch(targets, batch_users.searchsorted(targets.user), len(batch_users), context),
                _create_row_batch(histories, histories.user_index, len(batch_users), context),
            )
        )
    return batches


def _create_row_batch(
    rows: InteractionColumns, user_indices: Array, user_count: int, context: TrainContext
) -> RowBatch:
    z_scores = _compute_z_scores(rows, context)
    users, items = (to_tensor(indices, context.device).long() for indices in (user_indices, rows.item))
    return RowBatch(users, items, z_scores.nan_to_num(), z_scores.isfinite().float(), user_count)


class _UniqueIds(NamedTuple):
    inverse: Tensor  # (N,) the index of each id among its step's distinct ids
    known_ids: list[Tensor]  # each step's distinct ids, ascending, without -1
    counts: list[int]  # each step's number of distinct ids, with -1


def _find_unique_ids(ids: Tensor, steps: Tensor, step_count: int, id_count: int) -> _UniqueIds:
    """Apply `unique` within each step, to (N,) `ids` in [-1, `id_count`) that belong to the (N,) `steps`."""
    stride = id_count + 1
    keys, inverse = (steps * stride + ids + 1).unique(return_inverse=True)
    min_keys = torch.arange(step_count + 1, device=keys.device) * stride
    starts = torch.searchsorted(keys, torch.stack([min_keys, min_keys + 1]))
    inverse -= starts[0].index_select(0, steps)
    unique_ids, (offsets, known_starts) = keys % stride - 1, starts.tolist()
    known_ids = [unique_ids[start:stop] for start, stop in zip(known_starts, offsets[1:], strict=False)]
    return _UniqueIds(inverse, known_ids, np.diff(offsets).tolist())


def _shuffle_rows(rows: DeviceRows, by_user: bool, generator: torch.Generator) -> Tensor:
    """Return an (N,) random permutation. With `by_user`, each known user's rows are contiguous in it."""
    row_count, device = len(rows.users), rows.users.device
    order = torch.randperm(row_count, generator=generator, device=device)
    if not by_user:
        return order
    users = rows.users.index_select(0, order).long()
    groups = torch.where(users < 0, rows.user_count + order, users)  # each anonymous row is its own group
    group_ranks = torch.randperm(rows.user_count + row_count, generator=generator, device=device)
    return order.index_select(0, group_ranks.index_select(0, groups).argsort(stable=True))


def _compute_z_scores(rows: InteractionColumns, context: TrainContext) -> Tensor:
    means = torch.tensor(context.shape.rating_means, device=context.device)
    stds = torch.tensor(context.shape.rating_stds, device=context.device)
    return (to_tensor(rows.values, context.device) - means).div_(stds)
