"""The results of validation, and their reporting."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from engine.core.arrays import Array
from engine.core.errors import InputError
from engine.data.clean import describe_row
from engine.data.summary import ExcludedRows

log = logging.getLogger("multicrit")


@dataclass
class Diagnostics:
    partition_names: Sequence[str]
    excluded_rows: ExcludedRows
    rejected_criteria: dict[str, str] = field(default_factory=dict)  # the reason for each rejected candidate
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # errors, which prevent training

    def report(self) -> None:
        """Log the warnings, and raise one InputError that lists every problem."""
        log_excluded_rows(self.excluded_rows, self.partition_names)
        for name, reason in self.rejected_criteria.items():
            log.warning("%r is not used as a criterion: %s.", name, reason)
        for warning in self.warnings:
            log.warning("%s", warning)
        if self.problems:
            raise InputError("\n".join(self.problems))


def count_superseded_reviews(order: Array) -> ExcludedRows:
    """Return the count and the first of the superseded reviews, from their (N,) `order`."""
    reason = "a later review of the same item by the same user"
    return {reason: (len(order), int(order.min()))} if len(order) else {}


def log_excluded_rows(excluded_rows: ExcludedRows, partition_names: Sequence[str]) -> None:
    """Log each reason in `excluded_rows`, with an example row from `partition_names`."""
    for reason, (count, first_order) in excluded_rows.items():
        log.warning(
            "Left out %s rows with %s, such as %s.",
            f"{count:,}",
            reason,
            describe_row(first_order, partition_names),
        )
