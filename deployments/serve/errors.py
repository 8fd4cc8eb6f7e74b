"""Exceptions that become HTTP error responses."""

from engine.core.errors import InputError, UnknownIdError


class HTTPError(Exception):
    """`cause` states the problem in a sentence. `str(error)` may add advice for the client."""

    def __init__(self, status: int, cause: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(status, cause, headers)
        self.status, self.cause, self.headers = status, cause, headers or {}

    def __str__(self) -> str:
        return self.cause


class UnavailableError(HTTPError):
    def __init__(self, cause: str) -> None:
        super().__init__(503, cause, {"Retry-After": "1"})
        self.args = (cause,)

    def __str__(self) -> str:
        return f"{self.cause} Try again shortly."


class ReleaseUnavailableError(UnavailableError):
    """Raised when a replica cannot open the requested release, as after its version is pruned."""


def to_http_error(error: InputError) -> HTTPError:
    """Return `error` with status 404 for an unknown id, and 422 otherwise."""
    return HTTPError(404 if isinstance(error, UnknownIdError) else 422, str(error))
