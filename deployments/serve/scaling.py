"""Autoscaling by CPU utilization.

Serve's default policy counts in-flight requests. Here a stage has a few batches in flight at any load, and
the ingress returns a precomputed response before it would be counted.
"""

import math
import time
from typing import Any


class CpuUtilization:
    """A mixin for replicas that report their CPU utilization to Serve."""

    _get_cpu_seconds = staticmethod(time.thread_time)
    _last_sample: tuple[float, float] | None = None

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Return the fraction of a core used since Serve last called this."""
        cpu_seconds, wall_seconds = self._get_cpu_seconds(), time.monotonic()
        previous, self._last_sample = self._last_sample, (cpu_seconds, wall_seconds)
        return {
            "utilization": (cpu_seconds - previous[0]) / (wall_seconds - previous[1]) if previous else 0.0
        }


class CpuUtilizationPolicy:
    def __init__(self, target_utilization: float) -> None:
        self._target_utilization = target_utilization

    def __call__(self, context: Any) -> tuple[int, dict[str, Any]]:
        """Return the replica count for the metrics in Serve's `context`, and an empty policy state."""
        utilization_by_replica = (context.aggregated_metrics or {}).get("utilization", {})
        return max(1, math.ceil(sum(utilization_by_replica.values()) / self._target_utilization)), {}
