"""A plain PyTorch training loop for our networks: a DataLoader, dense Adam, and batches of 512 rows."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from engine.core.arrays import Arrays
from engine.core.parameters import ITEM_PREFIX, USER_PREFIX, Parameters
from engine.core.tensors import to_arrays
from engine.training.base import TrainContext
from engine.training.differentiable import FIXED_PREFIX, Differentiable, TrainingBatch

_BATCH_SIZE = 512


class PlainLoop:
    """Implements `Trainer`. With `batches_by_user`, a batch holds whole histories of about 512 rows."""

    def __init__(self, model_class: type[Differentiable], settings: Any, context: TrainContext) -> None:
        """Train `model_class` with `settings` on the rows in `context`."""
        self._model = model_class(
            settings, context.shape, model_class.create_initial_parameters(settings, context)
        )
        self._device = context.device
        self._generator = torch.Generator(context.device).manual_seed(context.seed)
        self._tensors = {
            key: torch.tensor(array, device=self._device) for key, array in self._model.stored_arrays.items()
        }
        trainable = [
            tensor.requires_grad_()
            for key, tensor in self._tensors.items()
            if tensor.is_floating_point() and not key.startswith(FIXED_PREFIX)
        ]
        self._optimizer = torch.optim.Adam(trainable, lr=settings.learning_rate)
        z_scores = torch.tensor(context.shape.standardise(context.rows.values), dtype=torch.float32)
        users, items = torch.tensor(context.rows.user).long(), torch.tensor(context.rows.item).long()
        rows = TensorDataset(users, items, z_scores.nan_to_num(), z_scores.isfinite().float())
        shuffle_generator = torch.Generator().manual_seed(context.seed)
        if model_class.batches_by_user:
            offsets = context.rows.to_visitor_histories()[0].offsets
            self._batches = DataLoader(
                TensorDataset(torch.tensor(offsets[:-1]), torch.tensor(offsets[1:])),
                max(1, _BATCH_SIZE * (len(offsets) - 1) // len(rows)),
                shuffle=True,
                generator=shuffle_generator,
                collate_fn=lambda spans: rows[torch.cat([torch.arange(*span) for span in spans])],
            )
        else:
            self._batches = DataLoader(rows, _BATCH_SIZE, shuffle=True, generator=shuffle_generator)

    def iterate_steps(self, phase: int) -> Iterator[int]:
        """Run the steps of one epoch of `phase`, and yield the row count of each."""
        for batch in self._batches:
            users, items, z_scores, rated_mask = (column.to(self._device) for column in batch)
            self._optimizer.zero_grad()
            (self._compute_loss(users, items, z_scores, rated_mask, phase) / len(users)).backward()
            self._optimizer.step()
            yield len(users)

    def _compute_loss(
        self, users: Tensor, items: Tensor, z_scores: Tensor, rated_mask: Tensor, phase: int
    ) -> Tensor:
        is_known = torch.rand(len(users), device=self._device) >= self._model.settings.hide
        tensors = dict(self._tensors)
        for key, table in self._tensors.items():
            if key.startswith(USER_PREFIX):
                tensors[key] = table[users] * is_known[:, None]
            elif key.startswith(ITEM_PREFIX):
                tensors[key] = table[items]
        indices = torch.arange(len(users), device=self._device)
        by_user = self._model.batches_by_user
        batch = TrainingBatch(
            user_indices=users.unique_consecutive(return_inverse=True)[1] if by_user else indices,
            item_indices=indices,
            z_scores=z_scores,
            rated_mask=rated_mask,
            user_count=len(users),
            known_user_mask=is_known.float(),
            negative_indices=indices[:0],
            phase=phase,
            generator=self._generator,
        )
        return self._model.compute_loss(self._model.parameters_type.from_arrays(tensors), batch)

    def run_epoch(self, phase: int, epoch: int, report_progress: Callable[[float], None]) -> None:
        """See `Trainer.run_epoch`."""
        settings = self._model.settings
        self._optimizer.param_groups[0]["lr"] = settings.learning_rate * settings.decay**epoch
        for step, _ in enumerate(self.iterate_steps(phase)):
            report_progress(step / len(self._batches))

    def get_parameters(self) -> Parameters:
        """See `Trainer.get_parameters`."""
        return self._model.parameters_type.from_arrays(self.get_state())

    def get_state(self) -> Arrays:
        """Return the parameters without the optimiser's state, which suffices for early stopping."""
        return to_arrays(self._tensors)

    def load_state(self, state: Arrays) -> None:
        """See `Trainer.load_state`."""
        for key, array in state.items():
            self._tensors[key].data.copy_(torch.from_numpy(array))
