"""The names of the files that multicrit writes. It deletes no others, and never reads these as input."""

import re
from collections.abc import Collection

POINTER_FILE, LOCK_FILE = "current.json", ".multicrit.lock"
_VERSION_NAME = r"\d{8}T\d{6}Z-[0-9a-f]{8}"
_TEMPORARY_SUFFIX = r"(\.[0-9a-f]{8}\.tmp)?"
_FORMAT_1_FILE = r"(users|items|catalogue)\.parquet|(model|history)\.safetensors"

# Relative to a bundle's directory.
OBJECT_PATTERN = re.compile(
    rf"objects/(?P<epoch>\d+)-[0-9a-f]{{16}}-[a-z]+\.(json|parquet|safetensors){_TEMPORARY_SUFFIX}"
)
VERSION_FILE_PATTERN = re.compile(
    rf"versions/(?P<version>{_VERSION_NAME})/(manifest\.json|{_FORMAT_1_FILE}){_TEMPORARY_SUFFIX}"
)
# Relative to a checkpoint directory.
CHECKPOINT_PATTERN = re.compile(
    rf"(?P<run>[0-9a-f]{{20}})/(latest\.json|parts-wanted|\d+-worker\d+\.safetensors){_TEMPORARY_SUFFIX}"
)

_PATH_PATTERNS = [
    re.compile(rf"(?P<root>.*)/(?:{relative.pattern})")
    for relative in (OBJECT_PATTERN, VERSION_FILE_PATTERN, CHECKPOINT_PATTERN)
]
# The result files of `evaluate` and `tune`, each with the sibling file that identifies it.
_RESULT_SIBLINGS = {"results.json": "report.html", "trials.csv": "trials.json", "trials.json": "trials.json"}


def find_managed_files(paths: Collection[str]) -> set[str]:
    """Return those of the absolute `paths` that belong to a bundle, checkpoint, evaluation or sweep."""
    matches = [match for path in paths for pattern in _PATH_PATTERNS if (match := pattern.fullmatch(path))]
    managed_paths = {match[0] for match in matches} | {f"{match['root']}/{POINTER_FILE}" for match in matches}
    for path in paths:
        directory, _, name = path.rpartition("/")
        if name in _RESULT_SIBLINGS and f"{directory}/{_RESULT_SIBLINGS[name]}" in paths:
            managed_paths.add(path)
    return managed_paths
