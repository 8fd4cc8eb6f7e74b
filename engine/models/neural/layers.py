"""Building blocks that run on torch tensors in training and on NumPy arrays in serving."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from engine.core.arrays import Array, take_rows
from engine.core.parameters import Parameters, stored_array
from engine.ops.sums import sum_by_group
from engine.training.base import RandomStream, TrainContext
from engine.training.differentiable import TorchTensor


class InitializationStream(RandomStream):
    """The random streams of initial parameters."""

    USER_EMBEDDINGS = 0
    ITEM_EMBEDDINGS = 1
    LAYERS = 2
    AGGREGATION_LAYERS = 3


@dataclass(frozen=True)
class EmbeddingTable[T: (Array, TorchTensor)](Parameters):
    """The embeddings of N users or items. A subclass names blocks of its columns with properties.

    Attributes:
        embeddings: (N, D) zeros for a user or item without training rows, as for an unknown one.
        counts: (N, 1) int32, the number of training rows.
    """

    embeddings: T = stored_array("embedding")
    counts: T = stored_array("count")

    @classmethod
    def create_for_users(cls, context: TrainContext, width: int, std: float) -> Self:
        """Initialise a NumPy table of a worker's users.

        Args:
            context: the worker's shard.
            width: the number of columns.
            std: the standard deviation of the normally distributed embeddings.

        Returns:
            The table.
        """
        counts = np.bincount(context.rows.user + 1, minlength=context.rows.user_count + 1)[1:]
        return cls._sample(
            counts, context.create_worker_rng(InitializationStream.USER_EMBEDDINGS), width, std
        )

    @classmethod
    def create_for_items(cls, context: TrainContext, width: int, std: float) -> Self:
        """Return a table of all items. `context`, `width` and `std` are as in `create_for_users`."""
        counts = context.communicator.sum(np.bincount(context.rows.item, minlength=context.shape.item_count))
        return cls._sample(
            counts, context.create_shared_rng(InitializationStream.ITEM_EMBEDDINGS), width, std
        )

    @classmethod
    def _sample(cls, counts: Array, rng: np.random.Generator, width: int, std: float) -> Self:
        embeddings = rng.standard_normal((len(counts), width), np.float32)
        embeddings *= np.float32(std) * (counts[:, None] > 0)
        return cls(embeddings, counts.astype(np.int32)[:, None])  # type: ignore[arg-type]

    def select_rows(self, indices: T) -> Self:
        """Return a table of the rows at the (B,) `indices`."""
        return type(self)(select_rows(self.embeddings, indices), select_rows(self.counts, indices))

    def replace_embeddings(self, embeddings: T) -> Self:
        """Return a table with the same counts and the given `embeddings`."""
        return type(self)(embeddings, self.counts)


@dataclass(frozen=True)
class Linear[T: (Array, TorchTensor)](Parameters):
    """A fully connected layer, with a (D, K) weight and a (K,) bias."""

    weight: T = stored_array("weight")
    bias: T = stored_array("bias")

    def __call__(self, inputs: T) -> T:
        """Return the (B, K) outputs for the (B, D) `inputs`."""
        if isinstance(inputs, np.ndarray):
            return inputs @ self.weight + self.bias
        return self.bias.addmm(inputs, self.weight)


def create_layers(
    widths: Sequence[int], rng: np.random.Generator, std: float = 0
) -> tuple[Linear[Array], ...]:
    """Initialise a multi-layer perceptron.

    Args:
        widths: the sizes of the input, of each hidden layer, and of the output.
        rng: draws the normally distributed weights.
        std: their standard deviation, or 0 for the inverse square root of each layer's input size.

    Returns:
        The layers.
    """
    layers = []
    for index, (input_size, output_size) in enumerate(pairwise(widths)):
        weight = rng.normal(0, std or input_size**-0.5, (input_size, output_size)).astype(np.float32)
        # With small weights, deep activations are so near 0 that Adam's first updates of a zero bias can
        # leave every ReLU of a layer dead.
        is_hidden = index < len(widths) - 2
        layers.append(Linear(weight, np.full(output_size, std * is_hidden, np.float32)))
    return tuple(layers)


def apply_layers[T: (Array, TorchTensor)](layers: Sequence[Linear[T]], inputs: T, negative_slope: float) -> T:
    """Apply a multi-layer perceptron.

    Args:
        layers: at least one layer.
        inputs: (B, D).
        negative_slope: of the leaky ReLU between the layers.

    Returns:
        (B, K) the last layer's outputs, without an activation.
    """
    for layer in layers[:-1]:
        inputs = apply_relu(layer(inputs), negative_slope)
    return layers[-1](inputs)


def apply_relu[T: (Array, TorchTensor)](values: T, negative_slope: float = 0) -> T:
    """Return `values`, overwritten by their leaky ReLU with the given `negative_slope`."""
    if isinstance(values, np.ndarray):
        return np.maximum(values, negative_slope * values if negative_slope else 0, out=values)
    import torch

    return torch.nn.functional.leaky_relu_(values, negative_slope)


def select_rows[T: (Array, TorchTensor)](table: T, indices: T) -> T:
    """Return the rows of `table` at the (B,) `indices`. In NumPy, the index -1 gives zeros."""
    # The gradient of index_select is summed in a deterministic order; that of table[indices] is not.
    return take_rows(table, indices) if isinstance(table, np.ndarray) else table.index_select(0, indices)


def sum_rows_by_group[T: (Array, TorchTensor)](groups: T, values: T, group_count: int) -> T:
    """Return the (`group_count`, D) sums of the (N, D) `values`, by their (N,) `groups`."""
    if isinstance(values, np.ndarray):
        return sum_by_group(groups, values, group_count)
    return values.new_zeros((group_count, values.shape[1])).index_add(0, groups, values)


def concatenate_columns[T: (Array, TorchTensor)](*blocks: T) -> T:
    """Return the 2-D `blocks` side by side."""
    if isinstance(blocks[0], np.ndarray):
        return np.hstack(blocks)
    import torch

    return torch.hstack(blocks)
