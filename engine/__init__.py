"""multicrit: recommendations from reviews that rate an item on several criteria.

The public names load on first use, so importing this package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine.bundle.versions import promote, prune, rollback, versions
    from engine.core.errors import HeldBackError, InputError
    from engine.data.inspection import inspect
    from engine.data.read import read_reviews
    from engine.inference.recommender import Recommender
    from engine.workflows.evaluate import evaluate
    from engine.workflows.train import train
    from engine.workflows.update import update

    __version__: str

__all__ = [
    "HeldBackError",
    "InputError",
    "Recommender",
    "evaluate",
    "inspect",
    "promote",
    "prune",
    "read_reviews",
    "rollback",
    "train",
    "update",
    "versions",
]

_MODULE_BY_NAME = {
    "HeldBackError": "engine.core.errors",
    "InputError": "engine.core.errors",
    "Recommender": "engine.inference.recommender",
    "read_reviews": "engine.data.read",
    "inspect": "engine.data.inspection",
    "evaluate": "engine.workflows.evaluate",
    **dict.fromkeys(("promote", "prune", "rollback", "versions"), "engine.bundle.versions"),
    "update": "engine.workflows.update",
    "train": "engine.workflows.train",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return _read_version()
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'engine' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)


def _read_version() -> str:
    """Prefer a clone's pyproject.toml, since its package metadata may be missing or out of date."""
    import tomllib
    from importlib.metadata import version
    from pathlib import Path

    path = Path(__file__).parents[1] / "pyproject.toml"
    project = tomllib.loads(path.read_text("utf-8")).get("project", {}) if path.is_file() else {}
    return project["version"] if project.get("name") == "multicrit" else version("multicrit")
