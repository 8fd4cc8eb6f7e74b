"""The cluster files, against Ray's own schemas where it has them. No cloud is contacted."""

import ast
import os
import re
import shlex
import sys
import tomllib
from importlib.metadata import packages_distributions, requires, version
from pathlib import Path

import pytest
import typer
import yaml
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from deployments.cli.app import app
from deployments.serve.launch import TUNED_SERVE_ENV, find_free_port
from engine import InputError
from tests.commands import get_cli_error

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
IMAGE = "REGISTRY/multicrit:" + PROJECT["version"]


def read_yaml(name):
    return yaml.safe_load((ROOT / name).read_text())


def test_every_import_is_declared_with_a_floor_that_ray_allows():
    declared = {canonicalize_name(entry.name): entry for entry in map(Requirement, PROJECT["dependencies"])}
    packages, providers = {"engine", "tuning", "deployments"}, packages_distributions()
    for path in (path for package in packages for path in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", node.names[0].name).partition(".")[0]
                if module not in packages | sys.stdlib_module_names:
                    assert declared.keys() & set(map(canonicalize_name, providers[module])), (path, module)
    for requirement in map(Requirement, requires("ray")):
        applies = not requirement.marker or any(
            requirement.marker.evaluate({"extra": extra}) for extra in declared["ray"].extras
        )
        if applies and (declaration := declared.get(canonicalize_name(requirement.name))):
            (floor,) = (entry.version for entry in declaration.specifier if entry.operator == ">=")
            assert floor in requirement.specifier, (declaration, requirement)


def test_the_aws_cluster():
    from ray.autoscaler._private.util import prepare_config, validate_config

    validate_config(config := prepare_config(read_yaml("cluster.yaml")))
    nodes = config["available_node_types"]
    assert (config["auth_mode"], config["docker"]["image"]) == ("token", IMAGE)
    assert "InstanceMarketOptions" not in nodes["head"]["node_config"]
    assert (nodes["gpu"]["min_workers"], nodes["gpu"]["resources"]["GPU"]) == (0, 1)
    assert "security_group" not in config["provider"] and "0.0.0.0" not in str(config)


@pytest.mark.parametrize("kind", ["head", "cpu", "gpu"])
def test_every_node_logs_in_and_only_a_gpu_node_asks_docker_for_gpus(kind):
    from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig

    config = AutoscalingConfig(read_yaml("cluster.yaml"), skip_content_hash=True)
    docker, (login,) = config.get_docker_config(kind), config.get_initialization_commands(kind)
    options = docker["run_options"] + docker.get("worker_run_options", [])
    assert ({"--gpus=all", "--env=NVIDIA_VISIBLE_DEVICES=all"} <= set(options)) == (kind == "gpu")
    assert f"--region {config.get_provider_config()['region']} |" in login
    assert login.split()[-1] == docker["image"].partition("/")[0]


def test_the_image_pins_the_ray_and_python_that_are_tested_and_copies_what_exists():
    text = (ROOT / "deployments/Dockerfile").read_text()
    python = (ROOT / ".python-version").read_text().strip().replace(".", "")
    assert f"FROM rayproject/ray:{version('ray')}-py{python}\n" in text
    (extra,) = re.findall(r"multicrit\[(\w+)\]", text)
    assert {"boto3", "s3fs"} <= {Requirement(entry).name for entry in PROJECT["optional-dependencies"][extra]}
    copied = [name for line in re.findall(r"COPY --chown=ray (.*) \S+", text) for name in line.split()]
    assert {"engine", "tuning", "deployments"} <= set(copied) and all(
        (ROOT / name).exists() for name in copied
    )


@pytest.mark.parametrize(("name", "key"), [("rayjob", "rayClusterSpec"), ("rayservice", "rayClusterConfig")])
def test_kuberay_clusters_pin_their_image_and_ask_for_a_token(name, key):
    cluster = read_yaml(f"deployments/kuberay/{name}.yaml")["spec"][key]
    assert (cluster["rayVersion"], cluster["authOptions"]) == (version("ray"), {"mode": "token"})
    groups = [cluster["headGroupSpec"], *cluster.get("workerGroupSpecs", [])]
    assert {group["template"]["spec"]["containers"][0]["image"] for group in groups} == {IMAGE}


def test_the_rayservice_has_the_settings_of_the_serve_command():
    for_one_machine = {
        "RAY_SERVE_HAPROXY_NBTHREAD",  # a pod has cores to spare
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S",  # a load balancer needs time to notice
        "RAY_enable_metrics_collection",  # a cluster's metrics have readers
        "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS",
        "REPORTER_UPDATE_INTERVAL_MS",
    }
    expected = {name: value for name, value in TUNED_SERVE_ENV.items() if name not in for_one_machine}
    cluster = read_yaml("deployments/kuberay/rayservice.yaml")["spec"]["rayClusterConfig"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        env = {entry["name"]: entry["value"] for entry in group["template"]["spec"]["containers"][0]["env"]}
        assert env == expected | {"RAY_SERVE_ENABLE_HA_PROXY": "1"}  # a pod is always Linux


def test_the_jobs_entrypoint_is_a_command_that_parses():
    name, *args = shlex.split(read_yaml("deployments/kuberay/rayjob.yaml")["spec"]["entrypoint"])[3:]
    assert typer.main.get_command(app).commands[name].make_context(name, args).params["gpu"]


def test_kuberay_does_not_repeat_a_held_or_refused_training():
    job = read_yaml("deployments/kuberay/rayjob.yaml")["spec"]
    assert job["backoffLimit"] == 0
    annotations = job["rayClusterSpec"]["headGroupSpec"]["template"]["metadata"]["annotations"]
    assert annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"


def test_python_releases_that_break_rays_async_actors_are_refused():
    releases = ["3.14.0", "3.14.1", "3.14.2", "3.14.10", "3.15.0"]
    assert list(SpecifierSet(PROJECT["requires-python"]).filter(releases)) == ["3.14.2", "3.14.10"]


def test_serve_configs_are_valid_and_start_only_with_a_key(hotels, monkeypatch):
    from ray._common.utils import import_attr
    from ray.serve.schema import ServeDeploySchema

    embedded = yaml.safe_load(read_yaml("deployments/kuberay/rayservice.yaml")["spec"]["serveConfigV2"])
    for config in (read_yaml("deployments/serve/config.yaml"), embedded):
        (application,) = ServeDeploySchema.model_validate(config).applications
        build, args = (
            import_attr(application.import_path),
            application.args | {"bundle": str(hotels / "bundle")},
        )
        monkeypatch.delenv("MULTICRIT_API_KEY", raising=False)
        with pytest.raises(InputError, match="MULTICRIT_API_KEY"):
            build(args)
        with pytest.raises(InputError, match="loopback: unknown name"):
            build(args | {"loopback": True})
        monkeypatch.setenv("MULTICRIT_API_KEY", "k" * 16)
        assert build(args)


def test_on_a_cluster_that_it_did_not_start_even_loopback_needs_a_key(cluster, hotels):
    """Serve may be listening there already, on any interface."""
    import ray

    env = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    assert "MULTICRIT_API_KEY" in get_cli_error(
        "serve", hotels / "bundle", "--port", find_free_port(), env=env
    )
