"""Detection of a directory that holds different tables, such as ratings and movies, and not parts of one."""

import os
import posixpath
import re
from collections.abc import Sequence

from engine.core.errors import OptionsNeededError, format_names
from engine.data.column_names import ID_PATTERNS, STANDARD_NAMES
from engine.data.options import ReadOptions
from engine.data.readers.batches import Batch, read_batches
from engine.data.readers.files import File
from engine.data.readers.sources import Source

_MAX_TABLES = 20
# The roles of a headerless file are inferred from its name.
_NAME_PATTERNS = {**ID_PATTERNS, "overall": r"rating|review|\.data$"}


def reject_multiple_tables(source: Source, files: Sequence[File], options: ReadOptions) -> None:
    """Raise OptionsNeededError if the `files` of `source` have different id columns under `options`.

    Of the files whose names differ only in a numbered suffix, one is sampled.
    """
    stems = {re.sub(r"\d[^.]*", "", _get_base_name(file)): file for file in reversed(files)}
    if not isinstance(source, str | os.PathLike) or not 1 < len(stems) <= _MAX_TABLES:
        return
    first_batches = (
        (file, next(read_batches(file), None)) for file in sorted(stems.values(), key=lambda file: -file.size)
    )
    roles = {file: _detect_roles(batch, options) for file, batch in first_batches if batch}
    main_file = max(roles, key=lambda file: len(roles[file]), default=None)
    id_roles = {file: file_roles - {"overall"} for file, file_roles in roles.items()}
    if (
        main_file is None
        or len(roles[main_file]) < 2
        or all(file_roles >= id_roles[main_file] for file_roles in id_roles.values())
    ):
        return
    side_tables = {}
    for role in ("item", "user"):
        candidates = [file for file in roles if id_roles[file] == {role} and file is not main_file]
        if matches := [
            file
            for file in candidates
            if re.search(_NAME_PATTERNS[role], _get_base_name(file)) or len(candidates) == 1
        ]:
            side_tables[f"{role}s"] = matches[0].location
    problem = (
        f"{os.fspath(source)} holds different tables: {format_names(sorted(map(_get_base_name, roles)))}."
    )
    raise OptionsNeededError.from_options(problem, side_tables, (os.fspath(source), main_file.location))


def _get_base_name(file: File) -> str:
    return posixpath.basename(file.name).lower()


def _detect_roles(batch: Batch, options: ReadOptions) -> set[str]:
    if not batch.headerless:
        return {
            role
            for role in _NAME_PATTERNS
            if batch.find_column(options.get_column_name(role) or role, *STANDARD_NAMES[role])
        }
    roles = {
        role
        for role, pattern in _NAME_PATTERNS.items()
        if re.search(pattern, batch.source_name.rpartition("/")[2].lower())
    }
    return set(_NAME_PATTERNS) if "overall" in roles else roles or {"user", "item"}
