"""Shutdown. These tests stop `authenticated_server`, so they must be its last users."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import TimeoutExpired

import httpx
import pytest

from tests.deployments.servers import (
    API_KEY,
    AUTH_HEADERS,
    TIMEOUT_SECONDS,
    is_alive,
    run_server,
    start_server,
    wait_until,
)


@contextmanager
def send_requests_until_exit(server):
    """Send requests until `server` exits. Every response must have status 200 or 503."""
    statuses = []

    def send_requests():
        while server.process.poll() is None:
            with suppress(httpx.TransportError):
                statuses.append(server.client.get("/v1/similar?item=h0001", headers=AUTH_HEADERS).status_code)
                continue
            with suppress(TimeoutExpired):
                server.process.wait(0.05)

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(send_requests) for _ in range(3)]
        wait_until(lambda: statuses)
        yield
    assert not any(client.exception() for client in clients) and set(statuses) <= {200, 503}


def assert_clean_exit(server, descendants):
    assert server.process.wait(TIMEOUT_SECONDS) == 0, server.read_output()
    wait_until(lambda: not any(map(is_alive, descendants)))
    assert "Traceback" not in server.read_output() and "SIGTERM received" not in server.read_output()


def test_sigint_under_load_exits_cleanly_and_logs_contain_no_key_user_or_rating(authenticated_server):
    authenticated_server.client.get("/v1/recommend?user=secret-user", headers=AUTH_HEADERS)
    for overall in (4, 44):
        ratings = [{"item": "secret-item", "overall": overall}]
        authenticated_server.client.post(
            "/v1/recommend", json={"user": "secret-user", "ratings": ratings}, headers=AUTH_HEADERS
        )
    descendants = authenticated_server.get_descendants()
    (log_directory,) = {
        Path(file.path).parent
        for process in descendants
        if process.name() == "raylet"
        for file in process.open_files()
        if "raylet." in file.path
    }
    with send_requests_until_exit(authenticated_server):
        os.killpg(
            authenticated_server.process.pid, signal.SIGINT
        )  # as a terminal does; it also flushes the logs
        assert_clean_exit(authenticated_server, descendants)
    texts = [
        authenticated_server.read_output(),
        *(file.read_text(errors="replace") for file in log_directory.rglob("*") if file.is_file()),
    ]
    assert len(texts) > 10 and not any(
        secret in text for text in texts for secret in (API_KEY, "secret-user", "secret-item")
    )


@pytest.mark.slow
def test_sigterm_under_load_exits_cleanly(bundle):
    with run_server(bundle, "stored_megabytes=0") as server, send_requests_until_exit(server):
        descendants = server.get_descendants()
        server.process.terminate()
        assert_clean_exit(server, descendants)


@pytest.mark.parametrize(
    "process_pattern",
    [
        "/gcs_server ",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("/raylet ", "haproxy.cfg", "ServeReplica")),
    ],
)
def test_sigterm_during_startup_exits_cleanly(bundle, process_pattern):
    with start_server(bundle) as server:
        wait_until(lambda: server.find_processes(process_pattern))
        descendants = server.get_descendants()
        server.process.terminate()
        assert_clean_exit(server, descendants)


@pytest.mark.slow
def test_killed_server_releases_its_port(bundle):
    with run_server(bundle, "stored_megabytes=0") as server:
        descendants = server.get_descendants()
        server.process.kill()
        wait_until(lambda: not any(map(is_alive, descendants)))
        socket.create_server(("127.0.0.1", server.port)).close()
