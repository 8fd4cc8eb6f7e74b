"""Training progress, and the bars that show it on standard error."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

log = logging.getLogger("multicrit")

Metrics = dict[str, float | str]


@dataclass(frozen=True)
class Progress:
    stage: str
    epoch: int  # from 1
    max_epochs: int
    fraction_complete: float  # of this epoch
    note: str = ""


@dataclass(frozen=True)
class EpochReport:
    """A finished epoch. Every worker makes the same reports in the same order."""

    metrics: Metrics
    checkpoint: list[str] | None  # each worker's file, if one was taken after this epoch


ProgressCallback = Callable[[Progress], None]
EpochCallback = Callable[[EpochReport], None]


def ignore(event: Progress | EpochReport) -> None:
    """Discard `event`."""
    pass


@contextmanager
def show_progress_bars() -> Iterator[ProgressCallback]:
    """Yield a callback that draws bars on a terminal, and elsewhere logs each validated epoch."""
    from rich.console import Console
    from rich.progress import BarColumn, TaskID, TextColumn, TimeElapsedColumn
    from rich.progress import Progress as Bars

    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}"),
    )
    tasks: dict[str, TaskID] = {}
    notes: dict[str, str] = {}

    def watch(progress: Progress) -> None:
        if not console.is_terminal:
            if progress.note:
                log.info("%s, epoch %d: %s", progress.stage, progress.epoch, progress.note)
            return
        if progress.stage not in tasks:
            for task in bars.tasks:  # an earlier stage is over, even if it stopped early
                bars.update(task.id, total=task.completed, completed=task.completed)
            tasks[progress.stage] = bars.add_task(progress.stage, total=progress.max_epochs, note="")
        notes[progress.stage] = progress.note or notes.get(progress.stage, "")
        note = f"epoch {progress.epoch}  {notes[progress.stage]}"
        bars.update(
            tasks[progress.stage], completed=progress.epoch - 1 + progress.fraction_complete, note=note
        )

    bars = Bars(*columns, console=console, redirect_stdout=False)
    if not console.is_terminal:
        yield watch
        return
    with bars:
        yield watch
