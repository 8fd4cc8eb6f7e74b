"""The validation split, and the metric that early stopping monitors."""

import numpy as np

from engine.core.arrays import Array, encode_pairs, hash_integers
from engine.data.interactions import Interactions
from engine.training.base import TrainContext, ValidationMetric

_MIN_VALIDATION_ROWS = 20
_MAX_VALIDATION_ROWS = 200_000
_MAX_RANKING_SCORES = 1 << 24


def split_validation_rows(
    context: TrainContext, fraction: float, first_user: int
) -> tuple[Interactions, Interactions] | None:
    """Split a worker's rows by a hash of the user, the item and the seed.

    The split of the known users' rows is therefore the same for any number of workers.

    Args:
        context: the worker's shard.
        fraction: the fraction of rows to hold out, up to 200,000 rows over all workers.
        first_user: the global index of the shard's user 0.

    Returns:
        The training rows and the validation rows, or None if fewer than 20 rows would be held out.
    """
    rows, communicator = context.rows, context.communicator
    if not fraction:
        return None
    fraction = min(fraction, _MAX_VALIDATION_ROWS / communicator.sum(len(rows)).item())
    users = np.where(rows.user < 0, -1 - np.arange(len(rows)), rows.user.astype(np.int64) + first_user)
    is_held_out = _hash_to_unit_interval(encode_pairs(users, rows.item), context.seed) < fraction
    if communicator.sum(is_held_out.sum()) < _MIN_VALIDATION_ROWS:
        return None
    return rows.select_rows(~is_held_out), rows.select_rows(is_held_out)


def sample_rows_to_rank(rows: Interactions, item_count: int) -> Interactions:
    """Return a sample of the distinct pairs in `rows`, since ranking one costs `item_count` scores."""
    pairs = rows.group_by_pair()
    return pairs.select_rows(np.arange(0, len(pairs), 1 + len(pairs) * item_count // _MAX_RANKING_SCORES))


def compute_validation_metric(metric: ValidationMetric, errors: Array, context: TrainContext) -> float:
    """Reduce the errors on the validation rows of all workers to one number.

    Args:
        metric: "rmse" takes their root mean square, and any other their mean.
        errors: (N,) this worker's errors.
        context: the worker's shard.

    Returns:
        The same value on every worker.
    """
    power = 2 if metric == "rmse" else 1
    total, count = context.communicator.sum([(errors**power).sum(dtype=np.float64), len(errors)])
    return float((total / count) ** (1 / power))


def _hash_to_unit_interval(keys: Array, seed: int) -> Array:
    return (
        hash_integers(keys.astype(np.uint64) + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)) / 2.0**64
    )
