import httpx
import pytest
from playwright.sync_api import expect

from deployments.serve.access import is_loopback
from tests.commands import get_cli_error
from tests.deployments.browser import open_page
from tests.deployments.servers import API_KEY, AUTH_HEADERS


def test_port_in_use_and_unknown_option_are_rejected(server, bundle):
    assert "Cannot listen" in get_cli_error("serve", bundle, "--port", server.port)
    assert "replicas: unknown name" in get_cli_error("serve", bundle, "--set", "replicas=2")


def test_only_documented_ports_bind_non_loopback_interfaces(server):
    """These are each replica's gRPC port, and HAProxy's metrics port, which requires Ray's token."""
    for process in server.get_descendants():
        listening = [
            connection.laddr for connection in process.net_connections("tcp") if connection.status == "LISTEN"
        ]
        open_ports = {
            address.port for address in listening if not is_loopback(address.ip.removeprefix("::ffff:"))
        }
        name = " ".join(process.cmdline())
        assert len(open_ports) <= ("ServeReplica" in name or "HAProxyManager" in name), name
        for port in open_ports if "HAProxyManager" in name else ():
            assert httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).status_code in (401, 403)


@pytest.mark.parametrize("path", ["/v1/recommend", "/metrics", "/"])
def test_non_loopback_host_header_is_rejected_without_api_key(server, path):
    assert server.client.get(path, headers={"Host": "rebound.example"}).status_code == 403
    assert "access-control-allow-origin" not in server.client.get(path, headers={"Origin": "null"}).headers


def test_api_key_is_required_off_loopback_and_enforced(authenticated_server, bundle):
    assert "MULTICRIT_API_KEY" in get_cli_error("serve", bundle, "--host", "0.0.0.0")
    keys = [{}, {"Authorization": "Bearer wrong"}, AUTH_HEADERS]
    for path in ("/v1/recommend?user=u00007", "/v1/search", "/v1/model", "/metrics", "/openapi.json"):
        assert [authenticated_server.client.get(path, headers=key).status_code for key in keys] == [
            401,
            401,
            200,
        ]
    assert {
        authenticated_server.client.get(path).status_code for path in ("/readyz", "/healthz", "/", "/docs")
    } == {200}


def test_starting_server_returns_503_and_never_routes_to_another_server(
    authenticated_server, startup_responses, pinned_bundle
):
    assert startup_responses
    for response in startup_responses:
        assert response.status_code == 503 or response.json()["version"] == pinned_bundle[1], response.text


def test_explorer_prompts_for_api_key(authenticated_server):
    with open_page(authenticated_server) as page:
        for label, key in (("needs its API key", "wrong"), ("was refused", API_KEY)):
            page.get_by_label(label).fill(key)
            page.keyboard.press("Enter")
        expect(page.locator(".card")).to_have_count(10)
