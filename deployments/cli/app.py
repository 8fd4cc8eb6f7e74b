"""The `multicrit` command."""

import logging
import os
import shlex
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import engine
from deployments.cli import demo, evaluate, inspection, queries, serve, train, tune, update, versions
from deployments.cli.standard_output import OutputError, guard_standard_output
from engine.core.errors import HeldBackError, InputError, OptionsNeededError, redact_urls, to_cli_arguments

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.run_demo,
    "inspect": inspection.inspect,
    "train": train.train,
    "predict": queries.predict,
    "recommend": queries.recommend,
    "rank": queries.rank,
    "similar": queries.find_similar,
    "drivers": queries.show_drivers,
    "update": update.update,
    "versions": versions.list_versions,
    "promote": versions.promote,
    "rollback": versions.rollback,
    "prune": versions.prune,
    "evaluate": evaluate.evaluate,
    "tune": tune.tune,
    "serve": serve.serve,
}
for name, command in _COMMANDS.items():
    app.command(name)(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"multicrit {engine.__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Recommendations from reviews that rate an item on several criteria."""


class _StandardErrorHandler(logging.Handler):
    """Looks up standard error for each message, since a progress bar replaces it while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        """See `logging.Handler.emit`."""
        print(self.format(record), file=sys.stderr, flush=True)


def _format_suggested_command(error: OptionsNeededError) -> str:
    """The command as it was typed, with what the error advises. Of a repeated option, the last counts."""
    words = sys.argv[1:]
    if error.source:
        old, new = error.source
        words = [word.replace(old, new) if old in (word, word.partition("=")[2]) else word for word in words]
    return shlex.join(["multicrit", *map(redact_urls, words), *to_cli_arguments(error.options)])


def main() -> None:
    """Run the CLI. The exit status is 1 for a failed write, 2 for bad input and 3 for a held version."""
    log = logging.getLogger("multicrit")
    log.addHandler(_StandardErrorHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    # By default, torch's idle threads spin for so long that training on a busy machine is many times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with guard_standard_output():
            app(prog_name="multicrit")
    except OutputError as error:
        if not isinstance(error.__cause__, BrokenPipeError):  # a reader such as `head` has all that it needs
            log.error("Error: %s", error)
        sys.exit(1)
    except OptionsNeededError as error:
        log.error(
            "Error: %s If this guess is right, run:\n  %s", error.problem, _format_suggested_command(error)
        )
        sys.exit(2)
    except InputError as error:
        log.error("Error: %s", error)
        sys.exit(2)
    except HeldBackError as error:
        log.error("%s", error)
        sys.exit(3)
