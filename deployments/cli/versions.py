"""The versions, promote, rollback and prune commands."""

import logging
from datetime import timedelta
from typing import Annotated

from typer import Option

import engine
from deployments.cli.options import BundlePath, Text

log = logging.getLogger("multicrit")


def list_versions(bundle: BundlePath) -> None:
    """List a bundle's versions, oldest first, and say which is live."""
    from deployments.cli.display import print_rows

    versions = engine.versions(bundle)
    count_names = [
        name
        for name in ("users", "items", "reviews", "events")
        if any(getattr(version, name) for version in versions)
    ]
    rows = []
    for version in versions:
        row: dict[str, object] = {"version": version.name, "status": version.status}
        if version.age is not None:
            row |= {"age": _format_age(version.age), "by": version.action, "model": version.model}
            row |= {name: getattr(version, name) for name in count_names}
            row |= {"MB": version.size / 1e6, "MB added": version.added_size / 1e6}
        rows.append(row)
    print_rows(rows)
    for version in versions:
        for objection in version.objections if version.status == "held" else ():
            log.info("%s: %s", version.name, objection)


def promote(
    bundle: BundlePath,
    version: Annotated[Text, Option(metavar="NAME", help="By default, the latest that is held.")] = None,
    force: Annotated[bool, Option("--force", help="Even if it would lose later updates.")] = False,
) -> None:
    """Make a version live: a held one, or an earlier one."""
    log.info("Version %s of %s is live", engine.promote(bundle, version, force=force), bundle)


def rollback(bundle: BundlePath) -> None:
    """Go back to the version that was live before this one."""
    log.info("Version %s of %s is live", engine.rollback(bundle), bundle)


def prune(
    bundle: BundlePath,
    keep: Annotated[int, Option(metavar="N", help="Versions to keep, including the live one.")],
) -> None:
    """Delete old versions, and the files that only they need."""
    log.info("Deleted %d version(s) of %s", len(engine.prune(bundle, keep)), bundle)


def _format_age(age: timedelta) -> str:
    seconds = max(age.total_seconds(), 0)
    unit, size = next(
        (
            (name, length)
            for name, length in (("d", 86400), ("h", 3600), ("min", 60))
            if seconds >= 2 * length
        ),
        ("s", 1),
    )
    return f"{seconds // size:.0f} {unit}"
