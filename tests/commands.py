"""Running the real command."""

import io
import subprocess
import sys

import pandas as pd

COMMAND = [sys.executable, "-m", "deployments.cli"]


def run_cli(*args, **options):
    return subprocess.run([*COMMAND, *map(str, args)], capture_output=True, text=True, **options)


def pip_install(source, site):
    """Install the project in `source` into the directory `site`, offline."""
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)


def read_cli_output(*args):
    result = run_cli(*args)
    assert result.returncode == 0, result.stderr
    return pd.read_csv(io.StringIO(result.stdout), dtype={"user": str, "item": str})


def get_cli_error(*args, **options):
    """The message of a command that must fail as bad input does."""
    result = run_cli(*args, **options)
    assert result.returncode == 2, result.stderr
    assert "Traceback" not in result.stderr
    assert result.stdout == ""
    return result.stderr
