"""Benchmarks against other libraries. Run each as `python -m benchmarks.NAME DATA_DIRECTORY`."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

from engine.core.isolation import LOOPBACK_ENVIRONMENT, mark_home


def isolate_ray() -> None:
    """Give Ray a temporary home directory, and settings under which it contacts no other machine."""
    home = tempfile.mkdtemp(prefix="multicrit-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    mark_home(Path(home))
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        LOOPBACK_ENVIRONMENT, HOME=home, RAY_TMPDIR=home, RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9"
    )
