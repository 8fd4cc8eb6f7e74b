"""An HTTP client for a service that this process started."""

import json
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

from deployments.serve.access import read_api_key


def request_json(url: str, body: dict[str, Any] | None = None) -> Any:
    """Return the JSON response to a GET of `url`, or to a POST if there is a `body`."""
    token = read_api_key().encode().decode("latin-1")
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {token}"}
    request = Request(url, None if body is None else json.dumps(body).encode(), headers)
    with build_opener(ProxyHandler({})).open(request, timeout=30) as response:
        return json.load(response)
