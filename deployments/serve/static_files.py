"""The static files of the explorer and of Swagger UI, which make no cross-origin requests."""

from functools import cache
from importlib.resources import files
from mimetypes import guess_type

from starlette.responses import Response

from deployments.serve.access import SAME_ORIGIN_HEADERS

_PAGE_DIRECTORY = files("deployments.serve") / "page"
_PAGE_FILES = {"/": "index.html", "/docs": "docs.html"} | {
    f"/page/{file.name}": file.name
    for file in _PAGE_DIRECTORY.iterdir()
    if file.name.endswith((".css", ".js"))
}
_SWAGGER_FILES = {f"/viewer/{name}": name for name in ("swagger-ui-bundle.js", "swagger-ui.css")}
PATHS = (*_PAGE_FILES, *_SWAGGER_FILES)
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_SWAGGER_HEADERS = SAME_ORIGIN_HEADERS | {"Cache-Control": "max-age=3600"}


def build_response(path: str) -> Response:
    """Return the response for `path`, one of `PATHS`."""
    headers = _PAGE_HEADERS if path in _PAGE_FILES else _SWAGGER_HEADERS
    return Response(_read_file(path), 200, headers, guess_type(_PAGE_FILES.get(path, path))[0])


@cache
def _read_file(path: str) -> bytes:
    if path in _PAGE_FILES:
        return (_PAGE_DIRECTORY / _PAGE_FILES[path]).read_bytes()
    return (files("fastapi_offline") / "static" / _SWAGGER_FILES[path]).read_bytes()
