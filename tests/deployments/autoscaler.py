"""Ray's own autoscaler on cluster.yaml, with moto as EC2."""

from collections import Counter
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
import yaml
from moto import mock_aws
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler._private.util import prepare_config
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.schema import AutoscalerInstance
from ray.core.generated.autoscaler_pb2 import ClusterResourceState, NodeState
from ray.core.generated.instance_manager_pb2 import Instance, NodeKind

from tests.buckets import MOCK_AWS_ENVIRONMENT


@contextmanager
def mock_aws_services():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("AWS_ENDPOINT_URL", raising=False)
        for name, value in (MOCK_AWS_ENVIRONMENT | {"MOTO_EC2_LOAD_DEFAULT_AMIS": "false"}).items():
            patch.setenv(name, value)
        with mock_aws(config={"core": {"service_whitelist": ["ec2", "iam"]}}):
            yield


@cache
def load_cluster_config():
    """As `ray up` completes it, with each instance type's cores and GPUs."""
    config = yaml.safe_load((Path(__file__).parents[2] / "cluster.yaml").read_text())
    with mock_aws_services():
        return AWSNodeProvider.fillout_available_node_types_resources(prepare_config(config))


def run_scheduler(demands=None, idle=()):
    """What Ray's scheduler launches and terminates, as counts by node type, on a cluster whose head is full.

    Args:
        demands: a real cluster's state, whose waiting tasks, actors and placement groups count.
        idle: the type of each running worker, and for how many minutes it has had no work.
    """
    config, demands = AutoscalingConfig(load_cluster_config(), True), demands or ClusterResourceState()
    types, instances = config.get_node_type_configs(), []
    for index, (node_type, minutes) in enumerate([("head", 0), *idle]):
        resources = types[node_type].resources
        node = NodeState(
            total_resources=resources,
            available_resources=resources if index else {},
            idle_duration_ms=minutes * 60_000,
        )
        instance = Instance(
            instance_id=str(index),
            node_id=str(index),
            instance_type=node_type,
            status=Instance.RAY_RUNNING,
            node_kind=NodeKind.WORKER if index else NodeKind.HEAD,
        )
        instances.append(AutoscalerInstance(str(index), node, instance))
    reply = ResourceDemandScheduler().schedule(
        SchedulingRequest(
            disable_launch_config_check=True,
            node_type_configs=types,
            max_num_nodes=config.get_max_num_nodes(),
            idle_timeout_s=config.get_idle_timeout_s(),
            resource_requests=demands.pending_resource_requests,
            gang_resource_requests=demands.pending_gang_resource_requests,
            cluster_resource_constraints=demands.cluster_resource_constraints,
            current_instances=instances,
        )
    )
    assert not reply.infeasible_gang_resource_requests
    launched = {request.instance_type: request.count for request in reply.to_launch}
    return launched, Counter(request.instance_type for request in reply.to_terminate)
