"""A real `multicrit serve` process on loopback."""

import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import pandas as pd
import psutil
from prometheus_client.parser import text_string_to_metric_families

from deployments.serve.launch import find_free_port
from deployments.serve.schemas import Recommendations
from tests.commands import COMMAND

API_KEY = "correct-horse-battery"
AUTH_HEADERS = {"Authorization": f"Bearer {API_KEY}"}
BIN_DIRECTORY = Path(sys.executable).parent
TIMEOUT_SECONDS = 400  # only a test that would otherwise hang reaches it
LONG_QUEUE_TIMEOUT = f"queue_seconds={TIMEOUT_SECONDS}"  # so that a slow machine does not count as overloaded
QUEUE_LENGTH = 24


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    client: httpx.Client
    log: object

    def get_descendants(self):
        """Return every process that the server started."""
        return psutil.Process(self.process.pid).children(recursive=True)

    def find_replicas(self, stage):
        """Return the replica processes of `stage`."""
        return self.find_processes(f"ServeReplica:multicrit:{stage}")

    def find_processes(self, text):
        """Return the descendants whose command line contains `text`."""
        matches = []
        for process in self.get_descendants():
            with suppress(psutil.Error):
                if text in " ".join(process.cmdline()):
                    matches.append(process)
        return matches

    def read_output(self):
        """Return the server's stdout and stderr so far."""
        self.log.seek(0)
        return self.log.read()


def wait_until(condition, timeout_seconds=TIMEOUT_SECONDS, get_message=lambda: "timed out"):
    """Return the first truthy result of `condition()`. Fail with `get_message()` after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, get_message()
        time.sleep(0.2)
    return result


def wait_for_version(server, version):
    """Wait until `server` serves `version` as the live version."""
    wait_until(
        lambda: server.client.get("/healthz").json() == {"status": "ok", "version": version, "current": True}
    )


def get_item_ids(response):
    """Return the item ids in `response`, which must have status 200."""
    assert response.status_code == 200, response.text
    return [item["item"] for item in response.json()["items"]]


def assert_same_recommendations(response, expected):
    """Assert that `response` conforms to its schema, and has every column of the DataFrame `expected`."""
    assert get_item_ids(response) == expected.item.tolist()
    Recommendations.model_validate_json(response.content, strict=True)
    body = response.json()
    actual = pd.json_normalize(body["items"]).assign(user=body["user"], user_status=body["user_status"])
    for name, column in expected.items():
        if column.dtype == float:
            pd.testing.assert_series_equal(actual.get(name, column * float("nan")).astype(float), column)
        else:
            assert actual[name].tolist() == column.tolist(), name


def run_schemathesis(server, directory, route_count):
    """Fuzz the `route_count` routes of `server` with every check, working in `directory`.

    `/v1/drivers` may reject valid input, since no schema can express whether an item has peers.
    """
    (directory / "schemathesis.toml").write_text(
        '[[operations]]\ninclude-path = "/v1/drivers"\n'
        'checks.positive_data_acceptance.expected-statuses = ["200", "404", "422"]\n'
    )
    options = "--checks all --max-examples 25 --seed 0 --phases coverage,fuzzing --no-color"
    timeout_options = f"--suppress-health-check too_slow --request-timeout {TIMEOUT_SECONDS}"
    url = f"http://127.0.0.1:{server.port}/openapi.json"
    command = [BIN_DIRECTORY / "schemathesis", "run", url, *options.split(), *timeout_options.split()]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0 and f"Tested: {route_count}" in result.stdout, result.stdout + result.stderr


def read_metric(server, name, **labels):
    """Return the value of the metric `name` with `labels` on `server`."""
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    (value,) = (
        sample.value
        for descendants in families
        for sample in descendants.samples
        if (sample.name, sample.labels) == (name, labels)
    )
    return value


@contextmanager
def generate_traffic(server, queries, reconnect=False, interval_seconds=0.01):
    """Send requests for the duration of the block.

    Args:
        server: the server to load.
        queries: request bodies, each sent repeatedly by two clients.
        reconnect: ignore connections that the server closes.
        interval_seconds: each client's delay between requests.

    Yields:
        A growing list of (query index, response).
    """
    responses, stop_event = [], threading.Event()

    def send_requests(index):
        while not stop_event.wait(interval_seconds):
            with suppress(*[httpx.RemoteProtocolError] * reconnect):
                responses.append((index, server.client.post("/v1/recommend", json=queries[index])))

    with ThreadPoolExecutor(2 * len(queries)) as pool:
        clients = [pool.submit(send_requests, index) for index in [*range(len(queries))] * 2]
        try:
            yield responses
        finally:
            stop_event.set()
    for client in clients:
        client.result()


def is_alive(process):
    """Return whether `process` is running and is not a zombie."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def run_server(bundle, *options, on_poll=lambda server: None, **popen_options):
    """Like `start_server`, but yield once the server is ready, calling `on_poll(server)` until then."""
    with start_server(bundle, *options, **popen_options) as server:
        wait_until(
            lambda: on_poll(server) or "Ctrl-C" in server.read_output() or server.process.poll() is not None,
            get_message=server.read_output,
        )
        assert "Ctrl-C" in server.read_output() and server.process.poll() is None, server.read_output()
        yield server


@contextmanager
def start_server(bundle, *options, **popen_options):
    """Yield a starting `Server` for `bundle`, with `options` for `--set` and `popen_options` for Popen."""
    port = find_free_port()
    with (
        tempfile.TemporaryFile("a+") as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=TIMEOUT_SECONDS, trust_env=False) as client,
    ):
        command = [
            *COMMAND,
            "serve",
            str(bundle),
            "--port",
            str(port),
            *(f"--set={option}" for option in options),
        ]
        server = Server(
            subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, **popen_options),
            port,
            client,
            log,
        )
        try:
            yield server
        finally:
            if server.process.poll() is None:
                descendants = server.get_descendants()
                server.process.send_signal(signal.SIGTERM)
                with suppress(subprocess.TimeoutExpired):
                    server.process.wait(30)
                for process in [server.process, *descendants]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
