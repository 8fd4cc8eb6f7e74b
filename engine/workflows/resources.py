"""The Ray workers that a training run asks for."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from engine.workflows.cluster import check_resources, is_embedded, select_device


@dataclass(frozen=True)
class WorkerResources:
    worker_count: int
    per_worker: dict[str, float]  # Ray's resources for one worker
    device: str

    @classmethod
    def from_request(cls, workers: int, gpu: bool) -> "WorkerResources":
        """Choose each worker's resources: one core, shared where a local cluster has too few.

        Args:
            workers: the number of workers.
            gpu: whether each gets a GPU, and with it that GPU's share of the node's cores.

        Returns:
            The resources, once the cluster has the GPUs.
        """
        import ray

        cpus = min(1, ray.cluster_resources()["CPU"] / workers) if is_embedded() else 1
        per_worker = {"CPU": math.floor(1000 * cpus) / 1000, **({"GPU": 1} if gpu else {})}
        check_resources({name: count * workers for name, count in per_worker.items()})
        device = select_device(workers * gpu)  # which waits for the GPUs' nodes
        if gpu:
            per_worker["CPU"] = max(per_worker["CPU"], count_cores_per_gpu(ray.nodes()))
        return cls(workers, per_worker, device)


def count_cores_per_gpu(nodes: Iterable[Mapping[str, Any]]) -> int:
    """Return the cores that every GPU can have at once, among `nodes` as `ray.nodes` lists them."""
    gpu_nodes = (node["Resources"] for node in nodes if node["Alive"] and node["Resources"].get("GPU"))
    return int(min(resources.get("CPU", 0) // resources["GPU"] for resources in gpu_nodes))
