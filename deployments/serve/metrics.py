"""Prometheus metrics. Each ingress replica counts locally, and flushes its increments to one actor."""

import asyncio
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate
from typing import Any

import ray
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from ray import serve

from deployments.serve.errors import UnavailableError
from deployments.serve.schemas import ServedModel
from engine.inference.output import USER_STATUSES

DEPLOYMENT_NAMES = ("ingress", "criteria", "aggregate", "rank", "heavy")
AGGREGATOR_NAME = "totals"
_BUCKET_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)
_FLUSH_INTERVAL_SECONDS = 1.0
Counts = Counter[tuple[Any, ...]]  # keyed by a counter's name and label values


@ray.remote(num_cpus=0)
class MetricsAggregator:
    def __init__(self) -> None:
        self._totals = Counts()

    def add_counts(self, increments: Counts) -> Counts:
        """Return the totals after adding `increments`."""
        self._totals.update(increments)
        return self._totals


@dataclass
class CallCounts:
    request_count: int
    error_count: int = 0


class Metrics:
    def __init__(self) -> None:
        self._increments = Counts()
        self._flush_task = asyncio.create_task(self._flush_periodically())

    def record_call(self, stage: str, seconds: float, request_count: int, error_count: int) -> None:
        """Record `request_count` requests that took `seconds` in `stage`, with `error_count` failures."""
        self._increments["bucket", stage, bisect_left(_BUCKET_BOUNDS, seconds)] += request_count
        self._increments["seconds", stage] += seconds * request_count  # type: ignore[assignment]
        self._increments["errors", stage] += error_count

    @contextmanager
    def measure_call(self, stage: str, request_count: int) -> Iterator[CallCounts]:
        """Time the block as a call to `stage` with `request_count` requests, which all fail if it raises.

        Yields the counts, which the block may correct.
        """
        counts, start_time = CallCounts(request_count), time.monotonic()
        try:
            yield counts
        except Exception:
            counts.error_count = counts.request_count
            raise
        finally:
            self.record_call(stage, time.monotonic() - start_time, counts.request_count, counts.error_count)

    def increment_counter(self, *key: Any) -> None:
        """Add 1 to the counter whose name and label values are `key`."""
        self._increments[key] += 1

    async def export_text(self, model: ServedModel, replica_counts: dict[str, int]) -> bytes:
        """Return all replicas' totals as Prometheus text, with gauges for `model` and `replica_counts`."""
        try:
            totals = await self._flush_counts()
        except ray.exceptions.RayError, ValueError:
            raise UnavailableError("The metrics actor is restarting.") from None
        return generate_latest(_Collector(totals, model, replica_counts))

    async def _flush_counts(self) -> Counts:
        aggregator = await asyncio.to_thread(serve.get_deployment_actor, AGGREGATOR_NAME)
        increments, self._increments = self._increments, Counts()
        return await aggregator.add_counts.remote(increments)

    async def _flush_periodically(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_INTERVAL_SECONDS)
            with suppress(ray.exceptions.RayError, ValueError):
                if self._increments:
                    await self._flush_counts()


@dataclass
class _Collector:
    totals: Counts
    model: ServedModel
    replica_counts: dict[str, int]

    def collect(self) -> Iterator[Metric]:
        """Yield every metric family, for `generate_latest`."""
        totals, model = self.totals, self.model
        latency = HistogramMetricFamily("multicrit_latency_seconds", "Latency of a stage", labels=["stage"])
        requests = CounterMetricFamily("multicrit_requests", "Requests to a stage", labels=["stage"])
        errors = CounterMetricFamily("multicrit_errors", "Rejected or failed requests", labels=["stage"])
        replicas = GaugeMetricFamily("multicrit_replicas", "Running replicas", labels=["stage"])
        bounds = [*map(str, _BUCKET_BOUNDS), "+Inf"]
        for stage in DEPLOYMENT_NAMES:
            cumulative = list(accumulate(totals["bucket", stage, index] for index in range(len(bounds))))
            latency.add_metric([stage], list(zip(bounds, cumulative, strict=True)), totals["seconds", stage])
            requests.add_metric([stage], cumulative[-1])
            errors.add_metric([stage], totals["errors", stage])
            replicas.add_metric([stage], self.replica_counts[stage])
        responses = CounterMetricFamily("multicrit_responses", "HTTP responses", labels=["route", "status"])
        for (name, *labels), count in totals.items():
            if name == "responses":
                responses.add_metric(list(map(str, labels)), count)
        served = CounterMetricFamily("multicrit_lists", "Recommendation responses", labels=["user_status"])
        for status in USER_STATUSES:
            served.add_metric([status], totals["lists", status])
        info = GaugeMetricFamily("multicrit_model_info", "The served model", labels=["model", "version"])
        info.add_metric([model.model, model.version], 1)
        yield from (latency, requests, errors, replicas, responses, served, info)

        cold_share = totals["lists", "cold"] / max(sum(sample.value for sample in served.samples), 1)
        age_seconds = time.time() - datetime.fromisoformat(model.training["finished"]).timestamp()
        yield GaugeMetricFamily("multicrit_cold_user_share", "Share of cold-start responses", cold_share)
        yield GaugeMetricFamily("multicrit_model_age_seconds", "Time since training finished", age_seconds)
        yield GaugeMetricFamily(
            "multicrit_version_refused", "1 if the live version fails", bool(model.refused)
        )
