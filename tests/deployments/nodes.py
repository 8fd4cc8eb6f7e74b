"""Real Ray nodes, as processes on loopback."""

import os
import subprocess
import tempfile
from contextlib import contextmanager, suppress

import psutil
import pytest

from deployments.serve.launch import find_free_port
from tests.deployments.servers import BIN_DIRECTORY, wait_until


def kill_tree(pid):
    with suppress(psutil.NoSuchProcess):
        for process in [parent := psutil.Process(pid), *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def start_process(command, ready):
    """A process and all that it starts, until the block ends. Its `output()` is what it has printed."""
    with tempfile.TemporaryFile("a+") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        process.output = lambda: os.pread(log.fileno(), 1 << 20, 0).decode()
        try:
            wait_until(lambda: ready in process.output() or process.poll() is not None)
            assert ready in process.output(), process.output()
            yield process
        finally:
            if process.poll() is None:
                kill_tree(process.pid)
            process.wait()


class LocalCluster:
    """A head with a dashboard, and nodes that come and go. Each has a temporary directory of its own."""

    def __init__(self, tmp_path_factory):
        from ray.cluster_utils import Cluster

        self.cluster, self._tmp_path_factory, self.dashboard = Cluster(), tmp_path_factory, find_free_port()
        self.head = self.add(include_dashboard=True, dashboard_port=self.dashboard, temp_dir=None)
        self.address = self.cluster.address

    def find_processes(self, name, node=None):
        """The live ones of this name, on a node or on all."""
        processes = []
        for selected_node in [node] if node else self.cluster.list_all_nodes():
            raylet = psutil.Process(selected_node.all_processes["raylet"][0].process.pid)
            for process in raylet.children(recursive=True):
                with suppress(psutil.Error):
                    processes += [process] * (name in " ".join(process.cmdline()))
        return processes

    def get_demands(self):
        """What the cluster would tell an autoscaler."""
        from ray._raylet import GcsClient
        from ray.autoscaler.v2.sdk import get_cluster_resource_state

        return get_cluster_resource_state(GcsClient(self.address))

    def get_train_runs(self):
        """What the dashboard knows of Ray Train's runs."""
        from ray.job_submission import JobSubmissionClient

        client = JobSubmissionClient(f"http://127.0.0.1:{self.dashboard}")
        response = client._do_request("GET", "/api/train/v2/runs/v1")  # with the cluster's token
        assert response.ok, response.text
        return response.json()["train_runs"]

    def add(self, cpus=1, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TMPDIR", str(self._tmp_path_factory.mktemp("node")))
            patch.setenv("PATH", str(BIN_DIRECTORY), prepend=":")
            patch.delenv("PYTHONPATH")
            # Nodes that share Ray's own directory delete each other's copy of a job's files.
            options.setdefault("temp_dir", tempfile.mkdtemp(dir=os.environ["RAY_TMPDIR"], prefix=""))
            return self.cluster.add_node(
                num_cpus=cpus, dashboard_agent_listen_port=find_free_port(), **options
            )
