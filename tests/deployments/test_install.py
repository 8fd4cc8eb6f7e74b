import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from tests.commands import pip_install

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path, monkeypatch):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    source, site = tmp_path / "source", tmp_path / "site"
    for package in project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]:
        shutil.copytree(ROOT / package, source / package)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip_install(source, site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    result = subprocess.run([site / "bin/multicrit", "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Ray Train" in result.stderr and "Traceback" not in result.stderr
    assert result.stdout.count("POST http://127.0.0.1") == 2
    assert result.stdout.split("someone new")[1].count(" Rome ") == 5
