"""Errors that a user can correct. Their messages name the cause, and are shown with no traceback."""

import logging
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


_USER_INFO = re.compile(r"(?<=://)[^\s/:]*:(?!\d+(?:/|$))\S*@|(?:(?<=http://)|(?<=https://))[^\s/]+@")
_QUERY = re.compile(r"""(://[^\s?]*)\?[^\s=]*=(?:\S*[^\s'".,:;)])?""")

# C0 and C1 controls except tab and newline, bidirectional overrides, and a file name's undecodable bytes.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Return `text` with escapes such as `\\x1b` for the characters that a terminal would interpret."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def _escape_log_record(record: logging.LogRecord) -> bool:
    if _CONTROL_CHARACTER.search(message := record.getMessage()):
        record.msg, record.args = escape_control_characters(message), ()
    return True


logging.getLogger("multicrit").addFilter(_escape_log_record)


def redact_urls(text: str) -> str:
    """Return `text` without the passwords and query strings of its URLs, which may hold tokens."""
    return _USER_INFO.sub("...@", _QUERY.sub(r"\1?...", text)) if "://" in text else text


class InputError(ValueError):
    """Raised for a file, setting or query that cannot be used."""

    def __init__(self, message: str) -> None:
        super().__init__(escape_control_characters(redact_urls(message)))


class OptionsNeededError(InputError):
    """Raised for a table that other arguments would make readable, so that a command can be suggested.

    Attributes:
        problem: the message without its advice.
        options: the options to add, by their names in Python.
        source: the source that was given, and the one to read instead.
    """

    problem: str
    options: Mapping[str, str]
    source: tuple[str, str] | None

    @classmethod
    def from_options(
        cls, problem: str, options: Mapping[str, str], source: tuple[str, str] | None = None
    ) -> "OptionsNeededError":
        """Return the error with these attributes: `problem`, `options` and `source`."""
        words = [*(source or ())[1:], *to_cli_arguments(options)]
        error = cls(f"{problem} If this guess is right, pass {shlex.join(words)}")
        error.problem, error.options, error.source = problem, options, source
        return error


def to_cli_arguments(options: Mapping[str, str]) -> list[str]:
    """Return `options` as command-line words. Control characters are dropped: column names match without."""
    pairs = (
        (f"--{name.replace('_', '-')}", _CONTROL_CHARACTER.sub("", value)) for name, value in options.items()
    )
    return [word for pair in pairs for word in pair]


class UnknownIdError(InputError):
    """Raised for an unknown user or item, in a query that has no cold-start answer."""


class BundleError(InputError):
    """Raised for a bundle that is absent, corrupt or cannot be written."""


class CorruptBundleError(BundleError):
    """Raised for a missing or modified file of a bundle. Unlike a failed read, this is permanent."""


class HeldBackError(Exception):
    """Raised when a version was saved, but failed the checks for going live."""

    def __init__(self, location: str, version: str, reasons: Sequence[str]) -> None:
        super().__init__(location, version, reasons)
        self.location, self.version, self.reasons = location, version, list(reasons)

    def __str__(self) -> str:
        reasons = "".join(f"  - {reason}\n" for reason in self.reasons)
        command = f"multicrit promote {shlex.quote(self.location)} --version {self.version}"
        advice = f"To make it live anyway: {redact_urls(command)}"
        return escape_control_characters(
            f"Version {self.version} is saved, but held back:\n{reasons}{advice}"
        )


class DivergedError(InputError):
    """Raised when the loss or the weights diverge."""

    @classmethod
    def from_symptom(cls, model: str, symptom: str) -> "DivergedError":
        """Return the error for the model named `model`, with the observed `symptom`."""
        return cls(f"Training of {model} diverged: {symptom}. Set a lower learning_rate.")


@contextmanager
def unwrap_user_errors() -> Iterator[None]:
    """Re-raise an `InputError` as itself, where Ray has wrapped it in a remote traceback."""
    try:
        yield
    except Exception as outer:
        error: BaseException | None = outer
        # Ray's wrapper is itself an instance of the class that it wraps, and has the original as `cause`.
        while error is not None and (hasattr(error, "cause") or not isinstance(error, InputError)):
            error = getattr(error, "cause", None) or error.__cause__
        if error is None:
            raise
        raise error from None


def format_names(names: Iterable[object], max_count: int = 20) -> str:
    """Return up to `max_count` of `names`, quoted and truncated, for a message."""
    quoted = [repr(name if len(name) <= 60 else name[:60] + "...") for name in map(str, names)]
    return ", ".join(quoted[:max_count]) + (", ..." if len(quoted) > max_count else "") or "none"


def format_count(number: int, plural_noun: str) -> str:
    """Return `number` with `plural_noun`, as in "1 user" and "1,200 users"."""
    return f"{number:,} {plural_noun.removesuffix('s') if number == 1 else plural_noun}"


def format_validation_error(error: "ValidationError") -> str:
    """Return the Pydantic `error` as one line that names each field."""
    lines = []
    for problem in error.errors(include_input=False, include_url=False)[:5]:
        field = ".".join(str(part) for part in problem["loc"])
        message = "unknown name" if problem["type"] == "extra_forbidden" else problem["msg"]
        lines.append((f"{field}: " if field else "") + message.removeprefix("Value error, "))
    return "; ".join(lines)
