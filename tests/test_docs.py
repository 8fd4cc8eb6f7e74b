import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from deployments.serve.launch import find_free_port

ROOT = Path(__file__).parents[1]


SLOW = ("bundles", "clusters", "evaluating", "models", "serving", "tuning")
PAGES = [
    page for page in sorted((ROOT / "docs").glob("*.md")) if re.search("```(sh|python)\n", page.read_text())
]


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * (page.stem in SLOW)) for page in PAGES],
)
def test_the_examples_run_on_the_demos_files(hotels, tmp_path, monkeypatch, page):
    """The jobs of clusters.md run in test_cluster.py."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    directory = shutil.copytree(hotels, tmp_path / "demo")
    examples = re.findall(
        r"```(sh|python)\n(.*?)```", page.read_text().replace("8000", str(find_free_port())), re.DOTALL
    )
    for language, code in examples:
        shell = [sys.executable] if language == "python" else ["sh", "-e"]
        code = (
            "trap 'kill $! 2>/dev/null || true' EXIT\n" * (" &\n" in code) + code
        )  # a failure must stop a server too
        result = subprocess.run([*shell, "-c", code], cwd=directory, capture_output=True, text=True)
        assert result.returncode == 0, code + result.stderr


def test_links_resolve():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\(([\w/.]*)#?([\w-]*)\)", page.read_text()):
            headings = re.findall(
                r"^#+ (.*)", (page.parent / (file or page.name)).read_text(errors="replace"), re.MULTILINE
            )
            assert not anchor or anchor in (title.lower().replace(" ", "-") for title in headings), (
                page,
                anchor,
            )
