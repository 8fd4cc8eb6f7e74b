"""Quantiles of values that are sharded across workers."""

import numpy as np

from engine.core.arrays import Array
from engine.core.communicator import Communicator


def sample_quantiles(values: Array, max_count: int, communicator: Communicator) -> Array:
    """Approximate the distribution of all workers' values by a sorted, strided sample.

    Args:
        values: (N,) this worker's values, without NaN.
        max_count: the limit on the sample size, which each worker may exceed by one value.
        communicator: the collectives among the workers.

    Returns:
        The sample in ascending order, the same on every worker. Below `max_count`, it holds every value.
    """
    stride = 1 + int(communicator.sum(len(values))) // max_count
    return np.sort(np.concatenate(communicator.all_gather(values[::stride])))
