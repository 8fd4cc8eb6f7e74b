"""The serve command."""

import logging
from contextlib import suppress
from typing import Annotated

from typer import Option

from deployments.cli.options import Texts, VersionPath, load_settings
from deployments.cli.signals import record_stop_signals

log = logging.getLogger("multicrit")


def serve(
    bundle: VersionPath,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = 8000,
    sets: Annotated[
        Texts, Option("--set", metavar="KEY=VALUE", help="An option, such as max_replicas=4.")
    ] = None,
) -> None:
    """Serve a bundle over HTTP until Ctrl-C."""
    from deployments.serve.launch import log_version_changes, serve_bundle

    with (
        suppress(KeyboardInterrupt, SystemExit),  # while it starts, Ray turns SIGTERM into an exit
        record_stop_signals() as is_stop_requested,
        serve_bundle(bundle, host, port, load_settings(None, sets)) as url,
    ):
        if not is_stop_requested():
            usage = f"Open it, or try: curl {url}/v1/recommend    Ctrl-C stops it."
            log.info("Serving %s at %s\n%s", bundle, url, usage)
            log_version_changes(url)
        log.info("Stopping")
