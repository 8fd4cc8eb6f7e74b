"""Opening the versions of a bundle. `records.py` shows its directory, and `transaction.py` changes it."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from engine.bundle.contents import Bundle
from engine.bundle.state import BundleState, parse_pointer
from engine.bundle.storage import open_storage
from engine.core.errors import BundleError, CorruptBundleError, InputError, format_names
from engine.core.managed_files import POINTER_FILE
from engine.core.storage import Location

NEXT_VERSION = "next"  # an alias of the version that `promote` would make live
_PINNED_LOCATION = re.compile(r"(.+)@([\w.-]+)", re.DOTALL)


class Release(NamedTuple):
    """A version and the path of the removals file that applies to it. Equal releases give equal answers."""

    version: str
    removals: str


class BundleStore:
    """The bundle at `location`. `BUNDLE@VERSION` pins that version, unless a bundle has that whole name."""

    def __init__(self, location: Location) -> None:
        self.location, self.storage = os.fspath(location), open_storage(location)
        self.pinned_version: str | None = None
        if match := _PINNED_LOCATION.fullmatch(self.location):
            unpinned_storage = open_storage(match[1])
            if unpinned_storage.has_pointer() and not self.storage.has_pointer():
                self.storage, self.pinned_version = unpinned_storage, match[2]

    def read_state(self) -> BundleState:
        """Return the bundle's current state, or raise BundleError if there is no bundle."""
        if (content := self.storage.read_file(POINTER_FILE)) is None:
            raise BundleError(f"There is no bundle at {self.location}: it has no {POINTER_FILE}.")
        return BundleState(self.storage, parse_pointer(self.storage, content))

    def list_releases(self) -> list[Release]:
        """Return the pinned release, or else those that went live, in order. The last is the one to serve."""
        state = self.read_state()
        if self.pinned_version or not state.pointer.live:
            return [_create_release(state, resolve_version(state, self.pinned_version))]
        return [_create_release(state, name) for name in state.pointer.versions]

    def read_release(self, version: str) -> Release:
        """Return the release of `version`, live or not, under the current removals."""
        return _create_release(self.read_state(), version)

    def load(self, version: str | None = None) -> Bundle:
        """Return `version`, by default the pinned or live one, after verifying every file."""

        def load_version(state: BundleState) -> Bundle:
            name = resolve_version(state, version or self.pinned_version)
            return replace(state.load_version(state.read_manifest(name)), version=name)

        return self.read_with_retry(load_version)

    def read_with_retry[T](self, read: Callable[[BundleState], T]) -> T:
        """Return `read` of the current state. It is called again if a concurrent commit deletes its files."""
        state = self.read_state()
        while True:
            try:
                return read(state)
            except CorruptBundleError:
                previous_revision, state = state.pointer.revision, self.read_state()
                if state.pointer.revision == previous_revision:
                    raise


def resolve_version(state: BundleState, version: str | None) -> str:
    """Return the name in `state` of `version`, which is a name, `NEXT_VERSION`, or None for the live one."""
    if version == NEXT_VERSION:
        return _find_next_version(state)
    return state.require_version(version) if version else state.live_version


def _find_next_version(state: BundleState) -> str:
    """The latest version that has been held since the live one was trained, or else that was rolled back."""
    live = state.find_manifest(state.pointer.live)
    held_versions = [
        name
        for name in state.pointer.held
        if (manifest := state.find_manifest(name)) and manifest.revision > (live.trained if live else 0)
    ]
    if len(held_versions) > 1 and state.read_manifest(held_versions[-1]).objections:
        raise InputError(
            "Several versions are held, and the guard objects to the latest. "
            f"Name one of {format_names(held_versions)}."
        )
    if held_versions or state.saved_versions[-1] != state.pointer.live:
        return (held_versions or state.saved_versions)[-1]
    raise InputError(f"No version of the bundle at {state.storage.location} is waiting: the latest is live.")


def _create_release(state: BundleState, version: str) -> Release:
    removals = state.pointer.removals
    return Release(version, removals.path if removals else "")
