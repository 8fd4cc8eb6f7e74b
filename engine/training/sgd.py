"""Data-parallel sparse Adam: the cost of a step depends on its batch, not on the size of the tables.

Per-user rows stay on their worker. Each worker updates its replica of the other parameters for a few steps
(one, on small data), and then the replicas are averaged. No step synchronises the host with the device.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from engine.core.arrays import Array, Arrays
from engine.core.errors import DivergedError
from engine.core.parameters import ITEM_PREFIX, USER_PREFIX, Parameters
from engine.core.tensors import TensorSnapshot, is_gpu, limit_to_one_thread, to_arrays, to_tensor
from engine.data.interactions import Interactions
from engine.training.averaging import ModelAverager
from engine.training.base import RandomStream, TrainContext
from engine.training.batches import (
    DeviceRows,
    SparseBatch,
    create_validation_batches,
    iterate_training_batches,
    prepend_cold_start_row,
)
from engine.training.differentiable import FIXED_PREFIX, Differentiable

_DIVERGENCE_LOSS = 100  # per row; a constant prediction has about 1
_MIN_STEPS = 64  # per epoch: batches shrink on small data, so that an epoch still makes progress
_MIN_GPU_STEPS = 512  # a GPU's batches grow only while an epoch keeps this many steps
_MIN_PARALLEL_STEPS = 256  # workers take whole batches each only while an epoch keeps this many steps
_AVERAGES_PER_EPOCH = 32
_MAX_AVERAGING_INTERVAL = 32  # in steps
_DENSE = "dense"  # the key of the flat tensor that holds all trainable parameters but the tables


class _EpochStream(RandomStream):
    FIRST_PHASE = 0
    LATER_PHASES = 1


class SGDTrainer:
    """Implements `ValidatingTrainer` for any `Differentiable`."""

    def __init__(self, model: Differentiable, context: TrainContext) -> None:
        """Train the initial parameters of `model` on the shard in `context`."""
        self._model, self._context = model, context
        self._tensors = {key: to_tensor(array, context.device) for key, array in model.stored_arrays.items()}
        self._table_keys = [key for key in self._tensors if key.startswith((USER_PREFIX, ITEM_PREFIX))]
        trainable = {
            key: tensor
            for key, tensor in self._tensors.items()
            if tensor.is_floating_point() and not key.startswith(FIXED_PREFIX)
        }
        self._trainable_tables = {key: trainable.pop(key) for key in self._table_keys if key in trainable}
        # The other parameters become views of one flat tensor, which one operation updates.
        flat = torch.cat([tensor.flatten() for tensor in trainable.values()])
        views = flat.split([tensor.numel() for tensor in trainable.values()])
        for (key, tensor), view in zip(trainable.items(), views, strict=True):
            self._tensors[key] = view.view_as(tensor).requires_grad_()
        self._parameters = model.parameters_type.from_arrays(self._tensors)
        self._dense_views = [self._tensors[key] for key in trainable]
        self._trainable = self._trainable_tables | {_DENSE: flat}
        self._moments = {key: tensor.new_zeros((2, *tensor.shape)) for key, tensor in self._trainable.items()}
        self._step_counts = flat.new_zeros(len(self._trainable))

        self._rows = DeviceRows.from_interactions(context.rows, context)
        self._total_row_count = sum(context.communicator.all_gather(len(context.rows)))
        self._batch_size = _choose_batch_size(model, context, self._total_row_count)
        batch_count = math.ceil(self._total_row_count / self._batch_size)
        # All workers take the same number of steps, however few rows they have.
        self._steps_per_epoch = max(
            math.ceil(batch_count / context.communicator.size), min(batch_count, _MIN_PARALLEL_STEPS)
        )

    @limit_to_one_thread()
    def run_epoch(self, phase: int, epoch: int, report_progress: Callable[[float], None]) -> float:
        """See `Trainer.run_epoch`."""
        context, settings, step_count = self._context, self._model.settings, self._steps_per_epoch
        stream = _EpochStream.LATER_PHASES if phase else _EpochStream.FIRST_PHASE
        seed = int(context.create_worker_rng(stream, epoch + 1).integers(2**62))
        generator = torch.Generator(context.device).manual_seed(seed)
        learning_rate = settings.learning_rate * settings.decay**epoch
        averager = None
        if context.communicator.size > 1:
            replicated = {
                key: value for key, value in self._trainable.items() if not key.startswith(USER_PREFIX)
            }
            averager = ModelAverager(replicated, len(context.rows) / self._total_row_count, context)
        averaging_interval = int(np.clip(step_count // _AVERAGES_PER_EPOCH, 1, _MAX_AVERAGING_INTERVAL))

        loss = self._rows.z_scores.new_zeros(())
        batches = iterate_training_batches(self._rows, self._model, step_count, phase, generator)
        for step, batch in enumerate(batches):
            loss += self._run_step(batch, learning_rate)
            if averager:
                averager.record_step(batch.items)
                if (step_count - 1 - step) % averaging_interval == 0:
                    averager.average()
            report_progress(step / step_count)
        total_loss = context.communicator.sum(loss.item()).item()
        if not total_loss / step_count < _DIVERGENCE_LOSS * context.communicator.size:  # true for NaN too
            raise DivergedError.from_symptom(
                self._model.name, "its loss is far above that of a constant prediction"
            )
        return total_loss * self._batch_size / self._total_row_count

    def _run_step(self, batch: SparseBatch, learning_rate: float) -> Tensor:
        """Update the dense parameters and the table rows that `batch` refers to, and return the loss."""
        row_indices = {
            key: batch.users if key.startswith(USER_PREFIX) else batch.items for key in self._table_keys
        }
        gathered = {key: self._tensors[key].index_select(0, indices) for key, indices in row_indices.items()}
        table_rows = [gathered[key].requires_grad_() for key in self._trainable_tables]
        parameters = self._assemble_parameters(gathered, batch.rows.user_count)
        loss = self._model.compute_loss(parameters, batch.rows) / self._batch_size
        gradients = torch.autograd.grad(loss, table_rows + self._dense_views, materialize_grads=True)
        table_gradients = [gradient.contiguous() for gradient in gradients[: len(table_rows)]]
        dense_gradient = torch.cat([gradient.flatten() for gradient in gradients[len(table_rows) :]])

        moments = {
            key: self._moments[key].index_select(1, row_indices[key]) for key in self._trainable_tables
        }
        first_moments, second_moments = zip(*moments.values(), self._moments[_DENSE], strict=True)
        with torch.no_grad():
            adam(
                params=[*table_rows, self._trainable[_DENSE]],
                grads=[*table_gradients, dense_gradient],
                exp_avgs=list(first_moments),
                exp_avg_sqs=list(second_moments),
                max_exp_avg_sqs=[],
                state_steps=list(self._step_counts),
                lr=learning_rate,
                beta1=0.9,
                beta2=0.999,
                eps=1e-8,
                weight_decay=0,
                amsgrad=False,
                maximize=False,
                fused=True,
            )
            for key, table in self._trainable_tables.items():
                table.index_copy_(0, row_indices[key], gathered[key])
                self._moments[key].index_copy_(1, row_indices[key], moments[key])
        return loss.detach()

    def _assemble_parameters(self, gathered: dict[str, Tensor], user_count: int) -> Parameters:
        """Return the torch parameters, with some tables replaced by their `gathered` rows."""
        tables = {
            key: prepend_cold_start_row(rows, user_count) if key.startswith(USER_PREFIX) else rows
            for key, rows in gathered.items()
        }
        return self._parameters.replace_arrays(tables)

    def create_validator(self, validation_rows: Interactions) -> Callable[[], Array] | None:
        """See `ValidatingTrainer.create_validator`."""
        if not self._model.has_device_validation:
            return None
        batches = create_validation_batches(validation_rows, self._model, self._context)
        user_keys = [key for key in self._table_keys if key.startswith(USER_PREFIX)]

        @torch.no_grad()
        def compute_errors() -> Array:
            errors = []
            for batch in batches:
                gathered = {key: self._tensors[key].index_select(0, batch.users) for key in user_keys}
                parameters = self._assemble_parameters(gathered, batch.targets.user_count)
                errors.append(self._model.compute_device_errors(parameters, batch.targets, batch.histories))
            return torch.cat(errors).cpu().numpy()

        return compute_errors

    def get_parameters(self) -> Parameters:
        """See `Trainer.get_parameters`."""
        return self._model.replace_arrays(to_arrays(self._tensors)).compute_derived_parameters(self._context)

    def get_state(self) -> TensorSnapshot:
        """See `Trainer.get_state`."""
        return TensorSnapshot(self._get_state_tensors())

    def load_state(self, state: Arrays) -> None:
        """See `Trainer.load_state`."""
        for key, tensor in self._get_state_tensors().items():
            tensor.copy_(to_tensor(state[key], self._context.device))

    def _get_state_tensors(self) -> dict[str, Tensor]:
        tensors = {f"learned/{key}": tensor for key, tensor in self._trainable.items()}
        tensors |= {f"adam/{key}": tensor for key, tensor in self._moments.items()}
        return tensors | {"steps": self._step_counts}


def create_sgd_trainer(model_class: type[Differentiable], settings: Any, context: TrainContext) -> SGDTrainer:
    """Return a trainer of `model_class` with `settings` on `context`, from its initial parameters."""
    parameters = model_class.create_initial_parameters(settings, context)
    return SGDTrainer(model_class(settings, context.shape, parameters), context)


def _choose_batch_size(model: Differentiable, context: TrainContext, total_row_count: int) -> int:
    """Return the rows per batch, adapted to the size of the data and to the device."""
    batch_size, communicator = model.settings.batch_size, context.communicator
    if model.batches_by_user:
        history_count = communicator.sum(len(context.rows.to_visitor_histories()[1])).item()
        batch_size *= round(total_row_count / history_count)
    if is_gpu(context.device):
        max_batch_size = total_row_count // (_MIN_GPU_STEPS * communicator.size)
        batch_size = max(batch_size, min(model.settings.gpu_batch_size, max_batch_size))
    return min(batch_size, max(16, total_row_count // _MIN_STEPS))
