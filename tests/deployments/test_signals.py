import subprocess
import sys

PROGRAM = """
import contextlib, signal
from deployments.cli.signals import record_stop_signals

signal.signal(signal.SIGTERM, signal.default_int_handler)
with record_stop_signals() as is_stop_requested:
    print(is_stop_requested())
    with contextlib.suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGTERM)
    print(is_stop_requested())
"""


def test_a_stop_signal_is_recorded_even_if_its_exception_is_discarded():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split() == ["False", "True"]
