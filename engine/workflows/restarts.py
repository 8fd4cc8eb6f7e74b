"""The restart policy of a Ray Train run, in which a lost node is not a worker failure.

Ray Train exempts a node from `max_failures` only if it was drained first, and a reclaimed spot instance is
not. So when Ray Train gives up, the run is started again with one more restart for each lost node.
"""

import logging
from collections.abc import Callable, Collection

import ray
import ray.train
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

log = logging.getLogger("multicrit")

MAX_WORKER_FAILURES = 3
MAX_LOST_NODES = 50  # finite, since a run that exhausts a node's memory can lose every node that it gets
_PROBE_TIMEOUT_SECONDS = 120


def fit_with_restarts[T](fit: Callable[[int], T], count_lost: Callable[[], int]) -> T:
    """Call `fit` until it succeeds, or its failures exceed the lost nodes by over `MAX_WORKER_FAILURES`.

    Args:
        fit: runs Ray Train with this `max_failures`.
        count_lost: returns how many of the workers' nodes have been lost since the first call of `fit`.

    Returns:
        The result of `fit`.
    """
    failure_count, max_failures = 0, MAX_WORKER_FAILURES
    while True:
        try:
            return fit(max_failures)
        except ray.train.WorkerGroupError:
            failure_count += max_failures + 1
            lost_count = count_lost()
            max_failures = MAX_WORKER_FAILURES + min(lost_count, MAX_LOST_NODES) - failure_count
            if max_failures < 0:
                raise
        log.warning("Restarting the workers: %d of their nodes were lost", lost_count)


def count_lost_nodes(node_ids: Collection[str]) -> int:
    """Return how many of `node_ids` cannot run a task. `ray.nodes` reports a loss only some time later."""
    probe = ray.remote(num_cpus=0, max_retries=0)(lambda: None)
    strategies = (NodeAffinitySchedulingStrategy(node_id, soft=False) for node_id in node_ids)
    lost_count = 0
    for reply in [probe.options(scheduling_strategy=strategy).remote() for strategy in strategies]:
        try:
            ray.get(reply, timeout=_PROBE_TIMEOUT_SECONDS)
        except ray.exceptions.RayError:
            lost_count += 1
    return lost_count
