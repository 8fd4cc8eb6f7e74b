"""Whatever a command asks of a small cluster, it finishes or says why not. `make test-slow` runs these."""

import json
import os
import subprocess
import sys

import pandas as pd
import pytest

from engine import Recommender
from tests.commands import run_cli
from tests.planted import generate_planted_reviews

pytestmark = pytest.mark.slow


@pytest.fixture
def reviews(tmp_path):
    generate_planted_reviews().train.to_csv(tmp_path / "reviews.csv", index=False)
    return tmp_path / "reviews.csv"


def run_on_cpus(cpus, *command):
    result = run_cli(*command, env=os.environ | {"RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": cpus})})
    assert result.returncode == 0, result.stderr
    return result


def test_every_command_finishes_on_one_cpu(reviews, tmp_path):
    run_on_cpus(1, "train", reviews, "--model", "bias", "--out", tmp_path / "m", "--workers", 2)
    assert (
        len(run_on_cpus(1, "recommend", tmp_path / "m", "--all", "--workers", 3).stdout.splitlines()) == 2401
    )
    run_on_cpus(1, "evaluate", reviews, "--model", "bias", "--folds", 2, "--workers", 3)
    run_on_cpus(1, "tune", reviews, "--model", "bias", "--folds", 2, "--trials", 3, "--out", tmp_path / "t")


RESTARTED_TRAINING = """
import os, psutil, ray.train
from engine import train

class KillWorker(ray.train.UserCallback):
    def after_report(self, run_context, metrics, checkpoint):
        print(metrics[0]["model"], metrics[0]["epoch"], file=open("epochs.txt", "a"), flush=True)
        if metrics[0]["epoch"] == 3 and not os.path.exists("worker_directory"):
            siblings = psutil.Process().parent().children()
            (worker,) = (process for process in siblings if "RayTrainWorker" in str(process.cmdline()))
            os.symlink(worker.cwd(), "worker_directory")
            worker.kill()

settings = {"validation": 0, "epochs": 8, "retriever": "popular"}
directory = "/proc/self/cwd/checkpoints"
train("reviews.csv", "mf", settings, callbacks=[KillWorker()], checkpoints=directory, checkpoint_seconds=0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_worker_that_cannot_see_the_checkpoint_directory_resumes_and_leaves_no_file(reviews, tmp_path):
    """Workers have their own working directory, so the path stands for another node's disk there."""
    result = subprocess.run([sys.executable, "-c", RESTARTED_TRAINING], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr
    epochs = (tmp_path / "epochs.txt").read_text().splitlines()
    assert epochs.count("mf 1") == 1 and "mf 8" in epochs
    assert (worker_directory := (tmp_path / "worker_directory").resolve(strict=True)) != tmp_path.resolve()
    assert not [*worker_directory.rglob("*.safetensors"), *tmp_path.glob("checkpoints")]


def test_each_trial_can_have_several_workers(reviews, tmp_path):
    run_on_cpus(
        2,
        "tune",
        reviews,
        "--model",
        "bias",
        "--folds",
        2,
        "--trials",
        2,
        "--trial-workers",
        2,
        "--out",
        tmp_path,
    )
    assert pd.read_csv(tmp_path / "trials.csv").status.tolist() == ["defaults", "finished"]
    assert len(Recommender.load(tmp_path / "bundle").describe()["training"]["workers"]) == 2


@pytest.mark.parametrize("model", ["hybrid", "two-step"])
def test_more_workers_than_users_finish(tmp_path, model):
    rows = generate_planted_reviews().train
    pd.concat([rows[rows.user == "u0"], rows[rows.user == "u1"][:1]]).to_csv(tmp_path / "r.csv", index=False)
    run_on_cpus(2, "train", tmp_path / "r.csv", "--model", model, "--out", tmp_path / "m", "--workers", 3)
    trained = Recommender.load(tmp_path / "m")
    assert 0 in [worker["reviews"] for worker in trained.describe()["training"]["workers"]]
    assert trained.recommend("u1").overall.between(1, 5).all()
