"""Access control. Responses reveal what a user rated, so only loopback is served without an API key."""

import hmac
import ipaddress
import os
from collections.abc import Mapping
from enum import Enum, auto
from functools import lru_cache
from urllib.parse import urlsplit

from deployments.serve.errors import HTTPError
from engine.core.errors import InputError

API_KEY_VARIABLE = "MULTICRIT_API_KEY"
SAME_ORIGIN_HEADERS = {"Cross-Origin-Resource-Policy": "same-origin", "X-Content-Type-Options": "nosniff"}
_MIN_KEY_LENGTH = 16


class AccessLevel(Enum):
    AUTHENTICATED = auto()  # requires the API key or, if none is set, a loopback Host header
    STATIC = auto()  # files with no model data: no key, but the same Host check if none is set
    PUBLIC = auto()  # health probes


def read_api_key() -> str:
    """Return the API key from the environment, or "" if none is set."""
    return os.environ.get(API_KEY_VARIABLE, "").strip()


def is_loopback(host: str) -> bool:
    """Return whether `host` is localhost or a loopback IP address."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class AccessControl:
    def __init__(self, loopback_only: bool) -> None:
        """Require an API key, unless `loopback_only` guarantees that Serve binds no other interface."""
        self._api_key = read_api_key()
        if (self._api_key or not loopback_only) and len(self._api_key) < _MIN_KEY_LENGTH:
            raise InputError(
                f"Set {API_KEY_VARIABLE} to a secret of {_MIN_KEY_LENGTH} or more characters. "
                "The key is optional only for `multicrit serve` on loopback, when it starts Ray itself."
            )

    @property
    def has_api_key(self) -> bool:
        return bool(self._api_key)

    def check_headers(self, headers: Mapping[str, str], level: AccessLevel) -> None:
        """Raise HTTPError 401 or 403 unless the request `headers` grant access at `level`."""
        if level is AccessLevel.PUBLIC:
            return
        if not self._api_key and not _is_loopback_authority(headers.get("host", "")):  # against DNS rebinding
            raise HTTPError(
                403, "Without an API key, the Host header must name localhost or a loopback address."
            )
        if self._api_key and level is AccessLevel.AUTHENTICATED:
            token = headers.get("authorization", "").partition(" ")[2].strip()
            if not hmac.compare_digest(token.encode("latin-1"), self._api_key.encode()):
                raise HTTPError(
                    401, "Send the API key as 'Authorization: Bearer KEY'.", {"WWW-Authenticate": "Bearer"}
                )


@lru_cache(16)
def _is_loopback_authority(authority: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{authority}").hostname or "")
    except ValueError:
        return False
