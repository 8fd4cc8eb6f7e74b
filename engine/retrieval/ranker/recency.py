"""The age of an interaction, measured by its rank in time among the training rows."""

from dataclasses import replace

import numpy as np

from engine.core.arrays import Array, find_run_starts
from engine.core.communicator import Communicator
from engine.data.interactions import Interactions
from engine.ops.quantiles import sample_quantiles

_MAX_LATEST_AGE = 0.25  # the age of the latest rows if half of all rows share their timestamp
_MIN_COMMON_START_FRACTION = 0.9  # of the users
_UNDATED_TIME = -1e18
_MAX_SAMPLE_SIZE, _MAX_QUANTILE_COUNT = 100_000, 2000


def compute_time_quantiles(time: Array, communicator: Communicator) -> Array:
    """Compute evenly spaced quantiles of all workers' timestamps.

    Args:
        time: (N,) this worker's timestamps. NaN counts as the earliest.
        communicator: the workers.

    Returns:
        (Q,) ascending. Empty if half of the rows or more share the latest timestamp.
    """
    sample = sample_quantiles(np.nan_to_num(time, nan=_UNDATED_TIME), _MAX_SAMPLE_SIZE, communicator)
    quantiles = sample[:: 1 + len(sample) // _MAX_QUANTILE_COUNT]
    return quantiles if (compute_ages(quantiles, quantiles) < _MAX_LATEST_AGE).any() else quantiles[:0]


def compute_ages(time: Array, quantiles: Array) -> Array:
    """Return (N,) the fraction of the `quantiles` that are later than each `time`; 0 if there are none."""
    if not len(quantiles):
        return np.zeros(len(time))
    time = np.nan_to_num(time, nan=_UNDATED_TIME)
    midranks = (quantiles.searchsorted(time, "left") + quantiles.searchsorted(time, "right")) / 2
    return 1 - midranks / len(quantiles)


def right_align_sequences(rows: Interactions, communicator: Communicator) -> Interactions:
    """Shift times that only number each user's rows from a common start, so that they have a common end.

    The latest rows are then every user's last ones, and not only those of the longest histories.

    Args:
        rows: this worker's interactions.
        communicator: the workers.

    Returns:
        The shifted rows, or `rows` if their times are real timestamps or already end together.
    """
    has_user = rows.user >= 0
    starts = np.flatnonzero(find_run_starts(rows.user[has_user]))
    first_times = np.fmin.reduceat(rows.time[has_user], starts)
    last_times = np.fmax.reduceat(rows.time[has_user], starts)
    min_time = min(communicator.all_gather(np.fmin.reduce(first_times, initial=np.inf)))
    max_time = max(communicator.all_gather(np.fmax.reduce(last_times, initial=-np.inf)))
    user_count, common_start_count, common_end_count = communicator.sum(
        [len(starts), (first_times == min_time).sum(), (last_times == max_time).sum()]
    )
    if common_start_count < _MIN_COMMON_START_FRACTION * user_count or common_end_count >= common_start_count:
        return rows
    time = rows.time.copy()
    time[has_user] += (max_time - last_times).repeat(np.diff(starts, append=has_user.sum()))
    return replace(rows, time=time)
