"""Arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

from engine.core.errors import InputError

Text = str | None
Texts = list[str] | None
BundlePath = Annotated[str, Argument(metavar="BUNDLE", help="A bundle's directory or URL.")]
VersionPath = Annotated[
    str,
    Argument(metavar="BUNDLE[@VERSION]", help="A bundle's directory or URL; by default, its live version."),
]
ReviewsPath = Annotated[
    Text, Argument(metavar="[REVIEWS]", help="CSV, Excel, Parquet or JSON: a file, directory or glob.")
]
RetrieverName = Annotated[Text, Option(metavar="NAME", help="A retriever other than the default.")]
Kinds = Annotated[Texts, Option(metavar="KINDS", help="The relevant event kinds, such as purchase.")]
OutFile = Annotated[Text, Option(metavar="FILE", help="Write .csv, .parquet or .jsonl instead of printing.")]
Config = Annotated[Text, Option(metavar="FILE", help="The model's settings, as YAML or JSON.")]
Sets = Annotated[Texts, Option("--set", metavar="KEY=VALUE", help="One of the model's settings.")]
Seed = Annotated[int, Option(help="The same seed and workers give the same model on CPU.")]
Hold = Annotated[bool, Option("--hold", help="Save the version, but leave it to promote to make it live.")]
Force = Annotated[bool, Option("--force", help="Make the version live even if it fails the checks.")]
Gpu = Annotated[bool, Option("--gpu", help="Train on GPUs, through Ray.")]
Address = Annotated[Text, Option(metavar="URL", help="A Ray cluster's HOST:PORT, or auto.")]


def _parse_read_options(
    events: Annotated[Text, Option(metavar="FILE", help="Views, purchases and other unrated rows.")] = None,
    user_col: Annotated[Text, Option(metavar="NAME", help="The user id's column.")] = None,
    item_col: Annotated[Text, Option(metavar="NAME", help="The item id's column.")] = None,
    overall_col: Annotated[Text, Option(metavar="NAME", help="The overall rating; '' for none.")] = None,
    time_col: Annotated[Text, Option(metavar="NAME", help="The date's column; '' for none.")] = None,
    event_col: Annotated[Text, Option(metavar="NAME", help="The events' kinds; '' for none.")] = None,
    count_col: Annotated[Text, Option(metavar="NAME", help="The events' counts; '' for none.")] = None,
    event_weight: Annotated[
        Texts,
        Option(metavar="KIND=W", help="An event kind's weight: 0 is neutral, and below 0 rejects the item."),
    ] = None,
    criteria: Annotated[Text, Option(metavar="A,B", help="The criteria's columns; '' for none.")] = None,
    scale: Annotated[
        Texts, Option(metavar="[COLUMN=]LOW:HIGH", help="The scale of every rating, or of one.")
    ] = None,
    missing: Annotated[
        Texts, Option(metavar="CODES", help="Values that mean 'not rated', as in --missing=-1,0.")
    ] = None,
    anonymous: Annotated[
        Texts, Option(metavar="LABEL", help="A user id that marks an anonymous row.")
    ] = None,
    day_first: Annotated[
        bool | None, Option("--day-first/--month-first", help="How to read 03/04/2024.")
    ] = None,
    items: Annotated[Text, Option(metavar="FILE", help="A table of items, with an id column.")] = None,
    users: Annotated[Text, Option(metavar="FILE", help="A table of users, with an id column.")] = None,
    top_states: Annotated[
        int, Option(metavar="N", help="For a Yelp directory: keep the N with most businesses.")
    ] = 10,
    keep_latest: Annotated[
        bool, Option("--keep-latest", help="Accept ids that review the same items repeatedly.")
    ] = False,
    encoding: Annotated[Text, Option(metavar="NAME", help="The encoding, if not UTF-8.")] = None,
    decimal: Annotated[Text, Option(metavar=".|,", help="The decimal mark, as in 1.250 or 1,250.")] = None,
    format: Annotated[Text, Option(metavar="EXTENSION", help="The file type, such as csv or csv.gz.")] = None,
) -> dict[str, Any]:
    return {
        "events": events,
        "items": items,
        "users": users,
        "user_col": user_col,
        "item_col": item_col,
        "overall_col": overall_col,
        "time_col": time_col,
        "event_col": event_col,
        "count_col": count_col,
        "event_weights": parse_named_numbers("--event-weight", event_weight, "KIND=NUMBER"),
        "criteria": None if criteria is None else split_values([criteria]),
        "scale": dict(map(_parse_scale, scale or [])),
        "missing": split_values(missing),
        "anonymous": anonymous or (),
        "day_first": day_first,
        "top_states": top_states,
        "keep_latest": keep_latest,
        "encoding": encoding,
        "decimal": decimal,
        "format": format,
    }


def add_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` with the reader's options, which it receives as a dictionary in its first argument."""
    shared = inspect.signature(_parse_read_options).parameters.values()
    command_parameters = list(inspect.signature(command).parameters.values())[1:]

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        command(
            _parse_read_options(**{parameter.name: arguments.pop(parameter.name) for parameter in shared}),
            **arguments,
        )

    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*command_parameters, *shared)
    ]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def split_values(texts: Texts) -> list[str]:
    """Return the comma-separated values in `texts`, the occurrences of a repeatable option."""
    from engine.data.readers.values import split_list

    return [value for text in texts or [] for value in split_list(text)]


def parse_named_numbers(option: str, pairs: Texts, form: str = "CRITERION=NUMBER") -> dict[str, float]:
    """Return the NAME=NUMBER `pairs` of `option` as a dictionary. An error shows the syntax `form`."""
    try:
        return {
            name.strip(): float(value)
            for name, value in (pair.rsplit("=", 1) for pair in split_values(pairs))
        }
    except ValueError:
        raise InputError(f"{option} takes {form}, not {' '.join(pairs or [])!r}.") from None


def load_settings(config: Text, sets: Texts) -> dict[str, Any]:
    """Return the settings in the file `config`, overridden by the KEY=VALUE pairs `sets`."""
    import yaml

    settings = read_mapping(config) if config else {}
    for pair in sets or []:
        try:
            name, value = pair.split("=", 1)
            settings[name.strip()] = yaml.safe_load(
                f"[{value}]" if "," in value and "[" not in value else value
            )
        except ValueError, yaml.YAMLError:
            raise InputError(f"--set takes KEY=VALUE, not {pair!r}.") from None
    return settings


def read_mapping(location: str) -> dict[str, Any]:
    """Return the dictionary in the YAML or JSON file at `location`."""
    import yaml

    from engine.core.storage import resolve_location, translate_storage_errors

    fs, path = resolve_location(location)
    try:
        with translate_storage_errors():
            mapping = yaml.safe_load(fs.cat_file(path)) or {}
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {location}: {error}") from None
    if not isinstance(mapping, dict):
        raise InputError(f"{location} must hold names and values, such as 'epochs: 10'.")
    return mapping


def _parse_scale(text: str) -> tuple[str, tuple[float, float]]:
    column, _, span = text.rpartition("=")
    try:
        low, high = map(float, span.split(":"))
    except ValueError:
        raise InputError(f"--scale takes LOW:HIGH or COLUMN=LOW:HIGH, not {text!r}.") from None
    return column, (low, high)
