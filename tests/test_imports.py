"""Properties of the imports. `make lint` checks the layers."""

import ast
import graphlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def build_import_graph():
    files = [
        path for package in ("engine", "tuning", "deployments") for path in (ROOT / package).rglob("*.py")
    ]
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path
        for path in files
        if path.stem != "__init__"
    }
    graph = {}
    for name, path in paths.items():
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        imported = {node.module for node in nodes} | {
            f"{node.module}.{alias.name}" for node in nodes for alias in node.names
        }
        graph[name] = imported & paths.keys()
    return graph


def test_the_import_graph_has_no_cycle():
    assert len(list(graphlib.TopologicalSorter(build_import_graph()).static_order())) > 100


def test_importing_the_engine_leaves_the_environment_alone():
    program = (
        "import os; before = dict(os.environ); import engine.workflows.config; assert os.environ == before"
    )
    subprocess.run([sys.executable, "-c", program], check=True, env={"PATH": os.environ["PATH"]}, cwd=ROOT)
