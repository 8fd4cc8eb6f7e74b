"""Bounded load on a server on loopback, through wrk."""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

# Each line of the file is a GET's query string or a POST's JSON body; they are sent round-robin.
_SCRIPT = """
local requests, n = {}, 0
function init(args)
  for line in io.lines(args[1]) do
    local post = line:sub(1, 1) == "{"
    requests[#requests + 1] = post and wrk.format("POST", nil, {["Content-Type"] = "application/json"}, line)
      or wrk.format("GET", wrk.path .. "?" .. line)
  end
end
function request() n = n % #requests + 1; return requests[n] end
function done(summary, latency)
  local e = summary.errors
  print(string.format("RESULT %f %f %f %d", summary.requests / summary.duration * 1e6,
    latency:percentile(50) / 1e3, latency:percentile(99) / 1e3,
    e.connect + e.read + e.write + e.status + e.timeout))
end
"""


def run_load_test(
    port: int, path: str, requests: Sequence[str], connections: int, seconds: int
) -> dict[str, float]:
    """Return the throughput, latencies and failures of `requests` to `path` at `port`.

    They are sent over `connections` connections for `seconds` seconds.
    """
    with tempfile.TemporaryDirectory() as directory:
        script, requests_file = Path(directory, "load.lua"), Path(directory, "requests")
        script.write_text(_SCRIPT)
        requests_file.write_text("\n".join(requests))
        options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "10s", "-s", str(script)]
        command = ["wrk", *options, f"http://127.0.0.1:{port}{path}", "--", str(requests_file)]
        output = subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=seconds + 60
        ).stdout
    results = map(float, re.findall(r"RESULT (.*)", output)[0].split())
    return dict(zip(("requests/s", "p50 ms", "p99 ms", "failed"), results, strict=True))
