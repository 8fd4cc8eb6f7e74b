"""Jobs, faults and autoscaling on a real cluster, with every file on S3. `make test-slow` runs most."""

import json
import re
import shlex
import sys
import threading
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch

from engine import Recommender
from tests.buckets import serve_bucket
from tests.commands import COMMAND, get_cli_error
from tests.deployments.autoscaler import load_cluster_config, run_scheduler
from tests.deployments.nodes import LocalCluster, start_process
from tests.deployments.servers import BIN_DIRECTORY, TIMEOUT_SECONDS, wait_until
from tests.planted import generate_planted_reviews, has_same_weights, train_quickly

ROOT = Path(__file__).parents[2]
REVIEWS = "s3://bucket/reviews"
SETTINGS = {"validation": 0, "epochs": 4, "retriever": "popular"}
SHORT_RUN_OPTIONS = [
    "--model=mf",
    "--checkpoint-seconds=0",
    *(f"--set={name}={value}" for name, value in SETTINGS.items()),
]


@pytest.fixture(scope="module")
def bucket():
    load_cluster_config()  # now, since starting moto for it empties every bucket
    with serve_bucket() as bucket:
        for n in range(2):
            generate_planted_reviews().train[n::2].to_csv(f"{REVIEWS}/{n}.csv", index=False)
        yield bucket


@pytest.fixture(scope="module")
def nodes(bucket, tmp_path_factory):
    """A head with one CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_TRAIN_ENABLE_STATE_TRACKING", raising=False)  # left by a Ray in this process
        nodes = LocalCluster(tmp_path_factory)
    yield nodes
    nodes.cluster.shutdown()


@pytest.fixture(scope="module")
def two_nodes(nodes):
    nodes.second = nodes.add()
    return nodes


def build_job_command(nodes, *arguments):
    return [
        BIN_DIRECTORY / "ray",
        "job",
        "submit",
        "--address",
        f"http://127.0.0.1:{nodes.dashboard}",
        *arguments,
    ]


def read_documented_jobs():
    """The words of each after `ray job submit`."""
    page = (ROOT / "docs/clusters.md").read_text().replace("\\\n", "").replace("BUCKET", "bucket")
    return [shlex.split(line) for line in re.findall(r"^ray job submit (.*)$", page, re.M)]


@contextmanager
def block_second_checkpoint(bucket):
    """S3 keeps the second checkpoint waiting until the block ends. Gives an event for its arrival."""
    reached, released = threading.Event(), threading.Event()

    def hold(method, path, query):
        if method == "PUT" and "/2-worker" in path:
            reached.set()
            released.wait()

    bucket.refusal = hold
    try:
        yield reached
    finally:
        released.set()


def wait_for_exit(processes):
    wait_until(
        lambda: not any(entry.is_running() and entry.status() != psutil.STATUS_ZOMBIE for entry in processes)
    )


def test_a_submitted_job_on_s3_survives_a_worker_failure_and_leaves_only_the_bundle(
    nodes, bucket, monkeypatch
):
    monkeypatch.chdir(ROOT)
    python = takewhile(lambda word: word != "train", read_documented_jobs()[0])
    command, requests = (
        build_job_command(nodes, *python, "train", REVIEWS, "--out", "s3://bucket/job", *SHORT_RUN_OPTIONS),
        [],
    )
    with ExitStack() as runs:
        with block_second_checkpoint(bucket) as reached:
            run = runs.enter_context(start_process(command, ""))
            wait_until(lambda: reached.is_set() or run.poll() is not None)
            assert reached.is_set(), run.output()
            bucket.refusal = lambda method, path, query: requests.append(f"{method} {path}")
            (worker,) = nodes.find_processes("RayTrainWorker")
            worker.kill()
        assert run.wait() == 0 and "from a checkpoint" in run.output(), run.output()
    assert has_same_weights(Recommender.load("s3://bucket/job"), train_quickly(REVIEWS, "mf", SETTINGS))
    assert any(re.match(r"GET .*/\d{9,}-worker0", request) for request in requests), "its part came from S3"
    assert not bucket.fs.find("bucket/job/checkpoints")
    (listed_run,) = nodes.get_train_runs()
    assert listed_run["name"].startswith("multicrit-mf") and len(listed_run["attempts"]) == 2


@pytest.mark.parametrize(
    ("command", "gpus"),
    [
        (["train", "--out", "s3://bucket/gpu", "--workers", 4], 4),
        pytest.param(["evaluate"], 1, marks=pytest.mark.slow),
        pytest.param(
            ["tune", "--out", "s3://bucket/gpu-sweep", "--trial-workers", 2], 2, marks=pytest.mark.slow
        ),
    ],
)
def test_gpu_work_logs_its_demand_and_the_autoscaler_launches_exactly_that(nodes, command, gpus):
    wait_until(lambda: not nodes.get_demands().pending_gang_resource_requests)
    arguments = *COMMAND, *command, REVIEWS, "--gpu", "--address", nodes.address
    with start_process(arguments, f"needs {gpus} GPU(s), and the Ray cluster has 0. Waiting"):
        wait_until(lambda: nodes.get_demands().pending_gang_resource_requests)
        assert run_scheduler(nodes.get_demands())[0].get("gpu") == gpus


@pytest.mark.slow
def test_the_documented_jobs_run_as_written_and_start_no_gpu_node(two_nodes, bucket, monkeypatch):
    monkeypatch.chdir(ROOT)
    wait_until(lambda: not two_nodes.get_demands().pending_gang_resource_requests)
    assert len(read_documented_jobs()) == 4
    launched = set()
    for arguments in read_documented_jobs():
        with start_process(build_job_command(two_nodes, *arguments), "") as run:
            wait_until(
                lambda: launched.update(run_scheduler(two_nodes.get_demands())[0]) or run.poll() is not None
            )
            assert run.returncode == 0 and "succeeded" in run.output(), run.output()
    assert launched == {"cpu"}
    model, s3 = Recommender.load("s3://bucket/bundle"), bucket.fs
    assert len(model.describe()["training"]["workers"]) == 2
    assert (
        pd.read_parquet(s3.open("bucket/lists.parquet")).item.tolist()
        == model.recommend(model.users).item.tolist()
    )
    assert "hybrid" in json.loads(s3.cat("bucket/comparison/results.json"))["results"]
    assert Recommender.load("s3://bucket/sweep/bundle").describe()["model"] == "mf"
    assert not s3.find("bucket/bundle/checkpoints")


def start_training(nodes, name, command=COMMAND):
    options = "--out", f"s3://bucket/{name}", "--address", nodes.address, "--workers", 2
    return start_process([*command, "train", REVIEWS, *options, *SHORT_RUN_OPTIONS], "")


@pytest.fixture(scope="module")
def reference_model(two_nodes):
    with start_training(two_nodes, "undisturbed") as run:
        assert run.wait() == 0, run.output()
    return Recommender.load("s3://bucket/undisturbed")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["worker", "driver", "node"])
def test_training_resumes_from_its_checkpoint_to_an_identical_model(nodes, bucket, reference_model, fault):
    """A lost node must need none of the restarts that are allowed for worker failures."""
    program = (
        "import engine.workflows.restarts as r; r.MAX_WORKER_FAILURES = 0; import deployments.cli.__main__"
    )
    command = [sys.executable, "-c", program] if fault == "node" else COMMAND
    with ExitStack() as runs:
        with block_second_checkpoint(bucket) as reached:
            run = runs.enter_context(start_training(nodes, fault, command))
            assert reached.wait(TIMEOUT_SECONDS), run.output()
            workers = nodes.find_processes("RayTrainWorker")
            if fault == "worker":
                nodes.find_processes("RayTrainWorker", nodes.second)[0].kill()
            elif fault == "node":
                nodes.cluster.remove_node(nodes.second, allow_graceful=False)
                nodes.second = nodes.add()
            else:
                run.kill()
            wait_for_exit(workers)
        if fault == "driver":
            run = runs.enter_context(start_training(nodes, fault))
        assert run.wait() == 0 and "from a checkpoint" in run.output(), run.output()
    assert has_same_weights(Recommender.load(f"s3://bucket/{fault}"), reference_model)
    assert not bucket.fs.find(f"bucket/{fault}/checkpoints")


@pytest.fixture
def logical_gpu(nodes):
    node = nodes.add(cpus=2, num_gpus=1)
    yield REVIEWS, "--model", "mf", "--gpu", "--address", nodes.address
    nodes.cluster.remove_node(node)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="this GPU works")
def test_a_gpu_that_torch_cannot_use_is_refused_with_the_cause(bucket, logical_gpu):
    out = "--out", "s3://bucket/refused"
    for command in (["train", *out], ["evaluate"], ["tune", *out]):
        assert re.search(r"GPU that cannot be used. On \S+, torch ", get_cli_error(*command, *logical_gpu))
    assert not bucket.fs.exists("bucket/refused/current.json")


@pytest.mark.slow
def test_trials_share_a_gpu(nodes, logical_gpu):
    """They compute on its node's CPUs here. Ray keeps a record of what each trial's process was given."""
    from ray.util.state import list_actors

    program = "import tuning.api as api; api.select_device = lambda _: 'cpu'; import deployments.cli.__main__"
    sweep = "--out", "s3://bucket/shared", "--trials", 3, "--folds", 2, "--gpu-share", 0.5
    with start_process([sys.executable, "-c", program, "tune", *logical_gpu, *sweep], "") as run:
        run.wait()  # the final fit is refused where the GPU is only a logical one
        assert "Trial 3 of 3" in run.output(), run.output()
    actors = list_actors(
        f"http://127.0.0.1:{nodes.dashboard}", [("class_name", "=", "ImplicitFunc")], detail=True
    )
    gpu_shares = {
        count
        for entry in actors
        for name, count in entry.required_resources.items()
        if name.startswith("GPU")
    }
    assert gpu_shares == {0.5}
