"""Runs each part of a benchmark in its own process, so that a crash or a hang fails that part alone."""

import faulthandler
import json
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from deployments.cli.display import print_rows

Measurements = dict[str, Any]
Part = Callable[[], Measurements]


class PartSkippedError(Exception):
    """Raised by a part whose optional dependency is not installed."""


def run_parts(parts: Mapping[str, Part], timeout: float) -> int:
    """Run the parts in order. Print each result when its part ends, and all results again at the end.

    Args:
        parts: picklable functions by name. Each returns JSON-serialisable measurements.
        timeout: seconds for all parts. Each may use half of the remaining time, and the last all of it.

    Returns:
        The exit status: 1 if any part failed or timed out, otherwise 0.
    """
    deadline, results = time.monotonic() + timeout, {}
    for index, (name, part) in enumerate(parts.items(), 1):
        part_timeout = max(deadline - time.monotonic(), 0) / (1 if index == len(parts) else 2)
        print(f"\n== {name} (timeout {part_timeout:.0f} s)", flush=True)
        results[name] = run_part(part, part_timeout)
        _print_result(name, results[name])
    print("\n== Summary", flush=True)
    for name, result in results.items():
        _print_result(name, result)
    return int(any(result["status"] == "failed" for result in results.values()))


def run_part(part: Part, timeout: float) -> dict[str, Any]:
    """Run `part` in a new process group, which is killed when the part ends or after `timeout` seconds.

    Returns:
        `status` (passed, failed or skipped), `seconds`, and either `measurements` or a `reason`.
    """
    with tempfile.TemporaryDirectory() as directory:
        result_path, start = Path(directory, "result.json"), time.monotonic()
        process = multiprocessing.get_context("spawn").Process(
            target=_run_in_child, args=(part, result_path, start + 0.97 * timeout)
        )
        process.start()
        try:
            process.join(timeout)
            exit_code = process.exitcode
        finally:
            with suppress(ProcessLookupError):
                os.killpg(cast(int, process.pid), signal.SIGKILL)
            process.kill()  # it may not have created its process group yet
            process.join()
        if exit_code == 0 and result_path.exists():
            result = json.loads(result_path.read_text())
        elif exit_code is None:
            result = {"status": "failed", "reason": f"timed out after {timeout:.0f} s"}
        else:
            result = {"status": "failed", "reason": f"the process exited with code {exit_code}"}
    return result | {"seconds": time.monotonic() - start}


def _run_in_child(part: Part, result_path: Path, traceback_time: float) -> None:
    os.setsid()
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(traceback_time - time.monotonic(), 0.01))  # locates a hang
    result: dict[str, Any]
    try:
        result = {"status": "passed", "measurements": part()}
    except PartSkippedError as error:
        result = {"status": "skipped", "reason": str(error)}
    except Exception as error:
        traceback.print_exc()
        result = {"status": "failed", "reason": f"{type(error).__name__}: {str(error).strip()[-400:]}"}
    result_path.write_text(json.dumps(result))


def _print_result(name: str, result: Mapping[str, Any]) -> None:
    reason = f": {result['reason']}" if "reason" in result else ""
    print(f"{name} {result['status']} ({result['seconds']:.0f} s){reason}", flush=True)
    if measurements := result.get("measurements"):
        print_rows([measurements], digits=4)
