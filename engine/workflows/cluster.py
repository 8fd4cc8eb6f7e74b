"""Joining a Ray cluster, or starting one on this machine that listens on loopback and contacts nothing."""

import logging
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from engine.core.errors import InputError, unwrap_user_errors
from engine.core.isolation import LOOPBACK_ENVIRONMENT, mirror_home

log = logging.getLogger("multicrit")

# Each would start one more process, and a cluster started here has no dashboard and no spot node.
_DISABLED_FEATURES = {"RAY_TRAIN_ENABLE_STATE_TRACKING": "0", "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0"}
_embedded = False


def is_embedded() -> bool:
    """Return whether this process started the cluster, which therefore cannot autoscale."""
    return _embedded


@contextmanager
def open_ray_session(
    address: str | None = None, gpus: int = 0, env: Mapping[str, str] | None = None
) -> Iterator[None]:
    """Connect to Ray within a block. An existing connection is reused and left open.

    Args:
        address: of a cluster to join; by default RAY_ADDRESS, or else a new cluster on this machine.
        gpus: the number of GPUs that this machine needs in order to start a cluster.
        env: default environment variables of a new cluster.
    """
    global _embedded
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    address = address or os.environ.get("RAY_ADDRESS")
    if not address:
        _require_gpus(gpus)
    defaults = (
        {}
        if address
        else {
            **LOOPBACK_ENVIRONMENT,
            **_DISABLED_FEATURES,
            "RAY_AUTH_TOKEN": _get_auth_token(),
            **(env or {}),
        }
    )
    with (
        set_environment({**defaults, **os.environ}),
        tempfile.TemporaryDirectory(prefix="multicrit-") as home,
    ):
        import ray

        options = {"logging_level": logging.ERROR, "log_to_driver": False}
        try:
            if address:
                _connect(address, options)
            else:
                log.info("Starting Ray on this machine")
                with set_environment({"HOME": mirror_home(Path(home))}):
                    ray.init("local", include_dashboard=False, **options)
                _embedded = True
            yield
        finally:
            _embedded = False
            ray.shutdown()


def is_ray_requested(*options: object) -> bool:
    """Return whether any of the Ray `options` is set, or this process is a Ray job."""
    return any(options) or "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def check_resources(resources: Mapping[str, float]) -> None:
    """Warn if the cluster lacks `resources`, or raise `InputError` if it also cannot autoscale."""
    import ray

    cluster = ray.cluster_resources()
    for name, count in resources.items():
        if (available := cluster.get(name, 0)) < count - 1e-9:
            message = f"This needs {count:g} {name}(s), and the Ray cluster has {available:g}."
            if _embedded:
                raise InputError(message)
            log.warning("%s Waiting for it to grow; Ctrl-C gives up.", message)


def run_tasks(
    function: Callable[..., Any],
    calls: Sequence[tuple[Any, ...]],
    resources: Mapping[str, float],
    max_concurrent: int,
) -> Iterator[tuple[int, Any]]:
    """Run a function as Ray tasks.

    Args:
        function: the task.
        calls: the arguments of each call.
        resources: the `CPU` and `GPU` of each task.
        max_concurrent: the maximum number of running tasks.

    Yields:
        The index and result of each call, as it finishes.
    """
    import ray

    task = ray.remote(num_cpus=resources["CPU"], num_gpus=resources["GPU"], scheduling_strategy="DEFAULT")(
        function
    )
    waiting, running = list(enumerate(calls))[::-1], dict[Any, int]()
    with unwrap_user_errors():
        while waiting or running:
            while waiting and len(running) < max_concurrent:
                index, arguments = waiting.pop()
                running[task.remote(*arguments)] = index
            finished = ray.wait(list(running))[0][0]
            yield running.pop(finished), ray.get(finished)


def select_device(gpus: int) -> str:
    """Return "cpu" if `gpus` is 0; otherwise "cuda", once that many GPUs exist and torch can use them."""
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    if not gpus:
        return "cpu"
    group = ray.util.placement_group([{"GPU": 1}] * gpus)
    try:
        probe = ray.remote(num_cpus=0, num_gpus=1)(_diagnose_cuda)
        strategies = (PlacementGroupSchedulingStrategy(group, bundle) for bundle in range(gpus))
        problems = ray.get([probe.options(scheduling_strategy=strategy).remote() for strategy in strategies])
    finally:
        ray.util.remove_placement_group(group)
    if problem := next(filter(None, problems), None):
        raise InputError(f"Ray counts a GPU that cannot be used. {problem} Or leave out --gpu.")
    return "cuda"


def _connect(address: str, options: Mapping[str, object]) -> None:
    import ray

    if address.startswith("ray://"):
        raise InputError(
            "Ray Data cannot run through Ray Client. Give the head's HOST:PORT, or submit a job."
        )
    try:
        ray.init(address, **options)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(f"Cannot join the Ray cluster at {address}: {error}") from None


def _require_gpus(count: int) -> None:
    if count:
        import torch

        if (visible_count := torch.cuda.device_count()) < count:
            advice = "Ask for fewer workers." if visible_count else _diagnose_cuda()
            raise InputError(
                f"This needs {count} GPU(s), and torch sees {visible_count} on this machine. {advice} "
                "Or leave out --gpu, or give the --address of a cluster that has GPUs."
            )


def _diagnose_cuda() -> str:
    """Why this process cannot compute on a GPU, and the fix; empty if it can."""
    import torch

    description = f"On {socket.gethostname()}, torch {torch.__version__}"
    if not torch.backends.cuda.is_built():
        return f"{description} is built without CUDA. Install a build that has it."
    try:
        torch.ones(1, device="cuda").sum().item()
    except RuntimeError as error:
        return (
            f"{description} says: {str(error).splitlines()[0].rstrip('. ')}. Install an NVIDIA driver "
            f"for CUDA {torch.version.cuda} (580 or later for CUDA 13), and run containers with --gpus=all."
        )
    return ""


@cache
def _get_auth_token() -> str:
    """Ray keeps one token for the life of a process: the user's own if they have one, else a new one."""
    try:
        return (
            Path(os.environ.get("RAY_AUTH_TOKEN_PATH", "~/.ray/auth_token")).expanduser().read_text().strip()
        )
    except OSError:
        return secrets.token_hex(32)


@contextmanager
def set_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set the environment variables `values` until the block ends."""
    before = {name: os.environ.get(name) for name, value in values.items() if os.environ.get(name) != value}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
