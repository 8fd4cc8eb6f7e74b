"""Ray Serve's upper bound: one tuned deployment with a constant response, as large as a top 10."""

import signal
import sys
import time
from contextlib import suppress
from typing import Any

from deployments.serve.launch import start_serve_session


def main(port: int) -> None:
    """Serve on loopback at `port`, for at most ten minutes."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), start_serve_session():
        from ray import serve
        from starlette.responses import Response

        @serve.deployment(max_ongoing_requests=1024, ray_actor_options={"num_cpus": 0})
        class ConstantResponse:
            async def __call__(self, request: Any) -> Response:
                return Response(b"[]".ljust(3000), media_type="application/json")

        logging_config = {"log_level": "WARNING", "enable_access_log": False}
        serve.start(http_options={"host": "127.0.0.1", "port": port}, logging_config=logging_config)
        serve.run(ConstantResponse.bind(), logging_config=logging_config)  # type: ignore[attr-defined]
        time.sleep(600)


if __name__ == "__main__":
    main(int(sys.argv[1]))
