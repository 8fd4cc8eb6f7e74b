"""The IAM policies against the calls that Ray and multicrit make on moto. No cloud is contacted."""

import json
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import parse_qs

import boto3
import pandas as pd
import pytest
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider

from engine import Recommender, prune, update
from engine.bundle.saving import get_default_checkpoint_directory
from tests.buckets import serve_bucket
from tests.deployments.autoscaler import load_cluster_config, mock_aws_services, run_scheduler
from tests.planted import generate_planted_reviews, train_quickly

ACCOUNT = "123456789012"  # moto's
EC2 = f"arn:aws:ec2:us-west-2:{ACCOUNT}"


def read_policy(role):
    return (
        (Path(__file__).parents[2] / f"deployments/iam/{role}.json").read_text().replace("BUCKET", "bucket")
    )


def is_allowed(role, action, resource="*", keys=None):
    """IAM's rule for policies that only allow, and whose conditions are all StringEquals."""
    return any(
        any(fnmatchcase(action, entry) for entry in statement["Action"])
        and any(fnmatchcase(resource, entry) for entry in statement["Resource"])
        and statement.get("Condition", {"StringEquals": {}})["StringEquals"].items() <= (keys or {}).items()
        for statement in json.loads(read_policy(role))["Statement"]
    )


def list_permissions(operation, call, tags_by_node):
    """(action, resource, condition keys) for each check that AWS makes of one call to EC2."""
    if operation == "RunInstances":
        (tagged,) = call["TagSpecifications"]
        keys = {f"aws:RequestTag/{tag['Key']}": tag["Value"] for tag in tagged["Tags"]}
        yield "ec2:RunInstances", f"{EC2}:instance/*", keys
        yield "ec2:CreateTags", f"{EC2}:instance/*", keys | {"ec2:CreateAction": operation}
        for part in ("key-pair", "network-interface", "security-group", "subnet", "volume"):
            yield "ec2:RunInstances", f"{EC2}:{part}/any", {}
        yield "ec2:RunInstances", "arn:aws:ec2:us-west-2::image/any", {}
        parameter = call["ImageId"].removeprefix("resolve:ssm:")
        yield "ssm:GetParameters", f"arn:aws:ssm:us-west-2::parameter{parameter}", {}
        role = f"arn:aws:iam::{ACCOUNT}:role/{call['IamInstanceProfile']['Name']}"
        yield "iam:PassRole", role, {"iam:PassedToService": "ec2.amazonaws.com"}
    elif operation.startswith("Describe"):
        yield f"ec2:{operation}", "*", {}
    else:
        for node in call.get("Resources") or call["InstanceIds"]:
            keys = {f"aws:ResourceTag/{name}": value for name, value in tags_by_node[node].items()}
            yield f"ec2:{operation}", f"{EC2}:instance/{node}", keys


@pytest.mark.filterwarnings("ignore:Could not find AMI")
def test_the_head_policy_allows_every_call_of_rays_provider():
    config, calls, tags_by_node = load_cluster_config(), [], {}
    with mock_aws_services():
        iam = boto3.client("iam")
        for role in ("head", "worker"):
            iam.create_policy(PolicyName=role, PolicyDocument=read_policy(role))  # checks its grammar
            iam.create_instance_profile(InstanceProfileName=f"multicrit-{role}")
        config = AWSNodeProvider.bootstrap_config(config)  # `ray up` does this with the user's own rights
        provider = AWSNodeProvider(config["provider"], config["cluster_name"])
        for resource in (provider.ec2, provider.ec2_fail_fast):
            resource.meta.client.meta.events.register(
                "provide-client-params", lambda model, params, **_: calls.append((model.name, params))
            )
        for kind in ("cpu", "gpu"):
            provider.create_node(config["available_node_types"][kind]["node_config"], {"kind": kind}, 1)
        for node in provider.non_terminated_nodes({}):
            tags_by_node[node] = provider.node_tags(node)
            assert provider.internal_ip(node)
        provider.set_node_tags(node, {"ray-node-status": "up-to-date"})
        provider.terminate_nodes(list(tags_by_node))
        assert len(tags_by_node) == 2 and not provider.non_terminated_nodes({})
    assert {name for name, _ in calls} == {
        "RunInstances",
        "DescribeInstances",
        "CreateTags",
        "TerminateInstances",
    }
    required = [entry for call in calls for entry in list_permissions(*call, tags_by_node)]
    assert [entry for entry in required if not is_allowed("head", *entry)] == []
    assert not any(is_allowed("worker", *entry) for entry in required)
    for action in ("ec2:TerminateInstances", "ec2:CreateTags", "ec2:RunInstances"):
        assert not is_allowed(
            "head", action, f"{EC2}:instance/i-1", {"aws:ResourceTag/ray-cluster-name": "other"}
        )


def get_s3_action(method, path, query):
    """Return the IAM action that AWS checks for a request."""
    if path.strip("/") == "bucket":
        default_action = "ListBucket" if method == "HEAD" else "other"
        actions = {"list-type": "ListBucket", "versions": "ListBucketVersions"}
        actions["uploads"] = "ListBucketMultipartUploads"
    elif method == "DELETE":
        default_action = "DeleteObject"
        actions = {"versionId": "DeleteObjectVersion", "uploadId": "AbortMultipartUpload"}
    elif method in ("GET", "HEAD"):
        default_action, actions = "GetObject", {"versionId": "GetObjectVersion"}
    else:
        return "PutObject"
    parameters = parse_qs(query, keep_blank_values=True)
    return next((action for name, action in actions.items() if name in parameters), default_action)


def test_the_worker_policy_allows_every_s3_call_of_a_bundle():
    refused, used_actions = [], set()

    def enforce(method, path, query):
        used_actions.add(action := get_s3_action(method, path, query))
        if not is_allowed("worker", f"s3:{action}", f"arn:aws:s3:::{path.strip('/')}"):
            refused.append((method, path, query))
            return 403, "AccessDenied"

    with serve_bucket() as bucket:
        bucket.enable_versioning()
        bucket.start_upload("bundle/objects/0-0123456789abcdef-model.safetensors")
        bucket.refusal, url = enforce, "s3://bucket/bundle"
        bucket.fs.pipe(
            "bucket/reviews/1.csv", generate_planted_reviews(60, 20).train.to_csv(index=False).encode()
        )
        checkpoints = {"checkpoints": get_default_checkpoint_directory(url), "checkpoint_seconds": 0}
        train_quickly("s3://bucket/reviews/", retriever="popular", out=url, **checkpoints)
        update(url, reviews=pd.DataFrame({"user": ["ana"], "item": "i1", "overall": 5}), forget_users="u1")
        prune(url, 1)
        assert "ana" in Recommender.load(url).users and refused == []
    assert {"DeleteObjectVersion", "AbortMultipartUpload"} <= used_actions
    assert not is_allowed("worker", "s3:GetObject", "arn:aws:s3:::other/file")


def test_workers_terminate_after_five_idle_minutes_and_none_launches_without_demand():
    assert run_scheduler(idle=[("gpu", 6), ("gpu", 6), ("cpu", 6), ("gpu", 4)]) == ({}, {"gpu": 2, "cpu": 1})
