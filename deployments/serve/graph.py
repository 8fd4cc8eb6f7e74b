"""The Serve application: ingress -> criteria -> aggregate -> rank, and ingress -> heavy."""

from collections.abc import Mapping
from typing import Any

from ray import serve

from deployments.serve.access import AccessControl
from deployments.serve.batching import MAX_CONCURRENT_BATCHES
from deployments.serve.ingress import Ingress
from deployments.serve.metrics import AGGREGATOR_NAME, MetricsAggregator
from deployments.serve.options import Options
from deployments.serve.stages import Aggregate, Criteria, Heavy, Rank
from engine.bundle.store import BundleStore


def build(args: Mapping[str, Any]) -> Any:
    """Return the application for a Serve config, whose `args` are the fields of `Options`.

    It always requires an API key, since it cannot know which interface the config binds.
    """
    return build_application(Options.from_mapping(args), loopback_only=False)


def build_application(options: Options, *, loopback_only: bool) -> Any:
    """Return the application for `options`. Set `loopback_only` only after starting Serve on loopback."""
    AccessControl(loopback_only)  # fail on a missing API key or bundle before any replica starts
    BundleStore(options.bundle).list_releases()
    config = {
        "ray_actor_options": {"num_cpus": options.replica_cpus},
        "max_ongoing_requests": 2 * options.queue_length + MAX_CONCURRENT_BATCHES * options.batch,
        "graceful_shutdown_wait_loop_s": 0.1,
        "health_check_period_s": 0.5,
        "autoscaling_config": {
            "min_replicas": 1,
            "max_replicas": options.max_replicas,
            "upscale_delay_s": options.scale_seconds,
            "downscale_delay_s": 4 * options.scale_seconds,
            "metrics_interval_s": 2,
            "look_back_period_s": max(4, options.scale_seconds),
            "policy": {
                "policy_function": "deployments.serve.scaling:CpuUtilizationPolicy",
                "policy_kwargs": {"target_utilization": options.busy_share},
            },
        },
    }
    stages = {
        name: serve.deployment(stage_class, name=name, **config).bind(options.bundle)
        for name, stage_class in (("criteria", Criteria), ("aggregate", Aggregate), ("rank", Rank))
    }
    heavy_config = config | {"ray_actor_options": {"num_cpus": 0}}
    stages["heavy"] = serve.deployment(Heavy, name="heavy", **heavy_config).bind(options.bundle)
    aggregator = {"name": AGGREGATOR_NAME, "actor_class": MetricsAggregator, "actor_options": {"num_cpus": 0}}
    return serve.deployment(
        Ingress,
        name="ingress",
        max_queued_requests=options.queue_length,
        backpressure_config={"retry_after_s": 1},
        deployment_actors=[aggregator],
        **config,
    ).bind(options, loopback_only, **stages)
