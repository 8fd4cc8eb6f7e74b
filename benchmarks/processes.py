"""The time and memory of a `multicrit` command, including its child processes."""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

COMMAND = [sys.executable, "-m", "deployments.cli"]


@dataclass
class ResourceUsage:
    seconds: float = 0
    peak_gb: float = 0  # the peak RSS of the main process
    stderr_lines: list[tuple[float, str]] = field(default_factory=list)  # (seconds, line)
    samples: list[tuple[float, float, float]] = field(default_factory=list)  # (seconds, total GB, heap GB)

    def find_time(self, text: str) -> float:
        """Return the seconds until the first line of standard error that contains `text`."""
        return next(seconds for seconds, line in self.stderr_lines if text in line)

    def summarize(self, start: float, stop: float) -> dict[str, float]:
        """Return the duration and the peak memory between the seconds `start` and `stop`."""
        _, totals, heaps = zip(
            *(sample for sample in self.samples if start <= sample[0] <= stop), strict=True
        )
        return {"seconds": stop - start, "peak GB": max(totals), "driver's heap, GB": max(heaps)}


def profile_command(*arguments: object, sample_memory: bool = False) -> ResourceUsage:
    """Return the usage of `multicrit` with `arguments`. With `sample_memory`, sample it once a second."""
    usage, start, finished = ResourceUsage(), time.perf_counter(), threading.Event()
    command = [*COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:

        def record_samples() -> None:
            while not finished.wait(1):
                with suppress(psutil.Error):
                    memory = psutil.Process(process.pid).memory_info()
                    sizes = measure_process_tree_gb(process.pid), (memory.rss - memory.shared) / 1e9
                    usage.samples.append((time.perf_counter() - start, *sizes))

        if sample_memory:
            threading.Thread(target=record_samples, daemon=True).start()
        usage.stderr_lines = [(time.perf_counter() - start, line) for line in process.stderr or ()]
        _, status, rusage = os.wait4(process.pid, 0)
    finished.set()
    if status:
        stderr_tail = "".join(line for _, line in usage.stderr_lines[-30:])
        raise RuntimeError(f"{' '.join(command)} failed:\n{stderr_tail}")
    usage.seconds = time.perf_counter() - start
    usage.peak_gb = rusage.ru_maxrss * 1024 / 1e9
    return usage


def measure_process_tree_gb(pid: int) -> float:
    """Return the memory of process `pid` and its descendants, with shared pages counted once (PSS)."""
    total, parent = 0, psutil.Process(pid)
    for process in (parent, *parent.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 1e9
