"""Starting, monitoring and stopping the service from this process."""

import logging
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any

from deployments.serve import haproxy
from deployments.serve.access import AccessControl, is_loopback
from deployments.serve.client import request_json
from deployments.serve.options import Options
from engine.bundle.store import BundleStore
from engine.core.errors import InputError
from engine.core.storage import Location, to_absolute_location
from engine.workflows.cluster import is_embedded, open_ray_session

log = logging.getLogger("multicrit")

# Serve's fast path: no hops between threads, gRPC between stages, and HAProxy directly to the ingress.
TUNED_SERVE_ENV = {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_ENABLE_HA_PROXY": "1" if sys.platform == "linux" else "0",
    "RAY_SERVE_HAPROXY_NBTHREAD": "1",
    "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),  # a batch may hold a whole catalogue
    "OMP_NUM_THREADS": "1",
    # At Ray's default of 15, any busy process would starve the replicas, and `heavy` could not go lower.
    "RAY_worker_niceness": "0",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "30",  # on a busy machine, Serve would kill a proxy as it starts
    # HAProxy would log each request, with its URL, to syslog and to a Python process.
    "RAY_SERVE_HAPROXY_LOG_TARGET": "stderr local0 err #",
    "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",
    # Every route is read-only, so a request whose ingress replica died can be retried.
    "RAY_SERVE_HAPROXY_RETRY_ON": "conn-failure empty-response",
    "RAY_SERVE_HAPROXY_RETRIES": "10",
    # Ray's own metrics are unused, and collecting them stalls requests.
    "RAY_enable_metrics_collection": "0",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "1000",
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
    "RAY_SERVE_REPLICA_AUTOSCALING_METRIC_PUSH_INTERVAL_S": "2",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.2",
}
_APPLICATION_NAME = "multicrit"


def find_free_port() -> int:
    """Return a loopback TCP port that is not in use."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def start_serve_session(env: Mapping[str, str] = TUNED_SERVE_ENV) -> Iterator[Path]:
    """Start Ray with the variables `env`, so that its proxies share no file or port with another service.

    Yields the directory of HAProxy's files, which stays empty if Ray was already running.
    """
    with tempfile.TemporaryDirectory(prefix="multicrit-") as directory:
        port_names = ("HAPROXY_METRICS", "HAPROXY_STATS", "FALLBACK_PROXY_HTTP")
        session_env = {f"RAY_SERVE_{name}_PORT": str(find_free_port()) for name in port_names}
        session_env["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"  # it prints a stack trace on SIGTERM
        with open_ray_session(env=session_env | haproxy.build_environment(Path(directory)) | dict(env)):
            yield Path(directory)


@contextmanager
def serve_bundle(
    bundle: Location,
    host: str,
    port: int,
    options: Mapping[str, Any] | None = None,
    env: Mapping[str, str] = TUNED_SERVE_ENV,
) -> Iterator[str]:
    """Serve a bundle for the duration of the block.

    Args:
        bundle: its path or URL.
        host: the interface to bind.
        port: the port to bind.
        options: fields of `Options`.
        env: environment variables for Ray, if this call starts it.

    Yields:
        The service's base URL.
    """
    AccessControl(is_loopback(host))
    fields = {"max_replicas": os.cpu_count(), **(options or {}), "bundle": to_absolute_location(bundle)}
    validated_options = Options.from_mapping(fields)
    BundleStore(bundle).load()
    try:  # HAProxy would share a port that is in use, and receive only some of its requests
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Pass another --port."
        ) from None
    with start_serve_session(env) as haproxy_directory:
        from ray import serve

        from deployments.serve.graph import build_application

        # On a shared cluster, Serve may already listen on another interface, and would ignore `host`.
        application = build_application(validated_options, loopback_only=is_loopback(host) and is_embedded())
        logging_config = {"log_level": "WARNING", "enable_access_log": False}
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
        try:
            serve.start(http_options={"host": host, "port": port}, logging_config=logging_config)
            serve.run(application, name=_APPLICATION_NAME, logging_config=logging_config)
            yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        finally:
            previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # ignore a second Ctrl-C
            try:
                # Both let in-flight requests finish. A proxy that outlived the application would return 404.
                if not haproxy.drain_and_stop(haproxy_directory):
                    serve.delete(_APPLICATION_NAME)
            finally:
                signal.signal(signal.SIGINT, previous_handler)


def log_version_changes(url: str) -> None:
    """Log each version change of the service at `url`, until SIGINT, SIGTERM or SIGHUP."""
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN:  # nohup
            signal.signal(signal_number, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        previous_health = None
        while True:
            with suppress(OSError, HTTPException):
                health = request_json(f"{url}/healthz")
                if health != previous_health and not health["current"]:
                    cause = request_json(f"{url}/v1/model")["refused"]
                    log.warning("%s Still serving version %s.", cause, health["version"])
                elif previous_health and health != previous_health:
                    log.info("Now serving version %s", health["version"])
                previous_health = health
            time.sleep(1)
