"""Averaging of the workers' replicas of the shared parameters. All workers get bit-identical results."""

import torch
from torch import Tensor

from engine.core.parameters import ITEM_PREFIX
from engine.core.tensors import is_gpu
from engine.training.base import TrainContext


class ModelAverager:
    """Averages dense parameters by each worker's fraction of the training rows, and each item's row by the
    number of each worker's steps that updated it.

    On a CPU only updated rows are sent. A GPU sends whole tables: its batches update most rows, and finding
    which would block the host.
    """

    def __init__(self, replicas: dict[str, Tensor], row_fraction: float, context: TrainContext) -> None:
        """Args:
        replicas: this worker's tensors by stored key, which `average` modifies.
        row_fraction: this worker's fraction of all training rows.
        context: the worker's shard.
        """
        self._replicas, self._row_fraction, self._communicator = replicas, row_fraction, context.communicator
        self._averages = {key: tensor.clone() for key, tensor in replicas.items()}
        self._item_step_counts = torch.zeros(context.shape.item_count, device=context.device)
        self._sends_whole_tables = is_gpu(context.device)

    def record_step(self, items: Tensor) -> None:
        """Count one step that updated the distinct `items`."""
        self._item_step_counts.index_add_(0, items, self._item_step_counts.new_ones(len(items)))

    def average(self) -> None:
        """Replace the replicas by their average. All workers must call it together."""
        total_counts = self._communicator.all_reduce(self._item_step_counts.clone())
        items = slice(None) if self._sends_whole_tables else total_counts.nonzero()[:, 0]
        item_weights = (self._item_step_counts[items] / total_counts[items].clip(min=1))[:, None]
        selections = {key: items if key.startswith(ITEM_PREFIX) else slice(None) for key in self._replicas}
        deltas = [
            (self._replicas[key][rows] - self._averages[key][rows])
            * (item_weights if key.startswith(ITEM_PREFIX) else self._row_fraction)
            for key, rows in selections.items()
        ]
        flat_sums = self._communicator.all_reduce(torch.cat([delta.flatten() for delta in deltas]))
        sums = flat_sums.split([delta.numel() for delta in deltas])
        for (key, rows), delta, total in zip(selections.items(), deltas, sums, strict=True):
            average = self._averages[key][rows] + total.view_as(delta)
            self._replicas[key][rows] = self._averages[key][rows] = average
        self._item_step_counts.zero_()
