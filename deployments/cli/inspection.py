"""The inspect command."""

import logging
from typing import Any

from deployments.cli.options import ReviewsPath, add_read_options
from engine.core.errors import InputError


@add_read_options
def inspect(read: dict[str, Any], reviews: ReviewsPath = None) -> None:
    """Show how a table is understood: its format, columns, scales, gaps and the rows left out."""
    import engine
    from deployments.cli.display import print_rows

    log = logging.getLogger("multicrit")
    log.setLevel(logging.WARNING)
    inspection = engine.inspect(engine.read_reviews(reviews, **read))
    print_rows(inspection.files)
    print_rows(
        [
            row | {"missing": f"{row['missing']:.1%}"} if "missing" in row else row
            for row in inspection.columns
        ]
    )
    print_rows([{"what": name, "count": count} for name, count in inspection.counts.items()])
    if inspection.event_kinds:
        print_rows([row | {"weight": f"{row['weight']:g}"} for row in inspection.event_kinds])
    if inspection.left_out:
        print_rows(inspection.left_out, "Left out")
    else:
        print("No row is left out.")
    for warning in inspection.warnings:
        log.warning("%s", warning)
    if inspection.problems:
        raise InputError("\n".join(inspection.problems))
