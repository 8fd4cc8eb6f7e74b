"""The JSON files of a bundle's directory. Their field names are part of the format.

current.json                  the `Pointer`: the only mutable file
versions/NAME/manifest.json   a `Manifest`: one snapshot, and the updates since
objects/EPOCH-ID-ROLE.EXT     snapshots, updates and `Removals`, which versions share
"""

import json
import zlib
from datetime import datetime
from itertools import groupby
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from engine.data.forgotten import ForgottenUsers

FORMAT = 4

VersionName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class Record(BaseModel):
    model_config = ConfigDict(defer_build=True)


class StoredFile(Record):
    """An immutable file, with its path relative to the bundle's directory."""

    model_config = ConfigDict(frozen=True)

    path: str = Field(pattern=r"^(objects|versions/\w[\w.-]*)/\w[\w.-]*$")
    size: int
    crc32: int


class Counts(Record):
    users: int
    items: int
    reviews: int
    events: int = 0


class Update(Record):
    """The files of one update, which is applied to the snapshot when a version loads."""

    revision: int
    made: datetime
    rows: StoredFile | None = None
    n_rows: int = 0
    items: StoredFile | None = None
    replace_items: bool = False


class Manifest(Record):
    """One version.

    Attributes:
        action: the command that created the version.
        revision, epoch: those of the pointer when it was saved.
        as_of: the revision that its command started from.
        trained: the revision that saved its training run.
        folded: the revision of the last update that has been compacted into its snapshot.
        snapshot: the snapshot's description, which lists the snapshot's other files.
        objections: the guard's reasons for holding it back.
    """

    format: int = FORMAT
    saved: datetime
    action: str
    model: str
    counts: Counts
    revision: int = 0
    epoch: int = 0
    as_of: int = 0
    trained: int = 0
    folded: int = 0
    snapshot: StoredFile
    updates: list[Update] = []
    objections: list[str] = []


class Removals(Record):
    """The forgotten users and dropped items, which apply to every version."""

    forgotten: ForgottenUsers = Field(default_factory=ForgottenUsers)
    dropped: dict[str, bool] = {}  # by item id; False once it is restored


class Pointer(Record):
    """The mutable state of a bundle.

    Attributes:
        versions: the stack of versions that went live. The last is live, and a rollback pops it.
        saved: every version, oldest first.
        held: the versions that have never been live.
        revision: the number of commits; 0 for a new bundle, or one of format 1.
        epoch: the number of garbage collections. An unreferenced file of an earlier epoch is garbage,
            because the transaction that wrote it can no longer commit it.
        unswept: whether some garbage may remain.
        rewritten: by a path in a manifest, the file that has replaced it since a user was forgotten.
        checkpoints: the directories outside the bundle that hold checkpoints of its training runs.
        commits: the ids of the latest commits, so that a writer whose response was lost can find its own.
    """

    versions: list[VersionName]
    saved: list[VersionName] = []
    held: list[VersionName] = []
    revision: int = 0
    epoch: int = 0
    unswept: bool = False
    removals: StoredFile | None = None
    rewritten: dict[str, StoredFile] = {}
    checkpoints: list[str] = []
    commits: list[str] = []

    @property
    def live(self) -> str | None:
        return self.versions[-1] if self.versions else None

    def remove_versions(self, names: set[str]) -> None:
        """Remove the versions in `names` from every list."""
        self.versions = [name for name, _ in groupby(name for name in self.versions if name not in names)]
        self.saved = [name for name in self.saved if name not in names]
        self.held = [name for name in self.held if name not in names]


def serialize_manifest(manifest: Manifest) -> bytes:
    """Return `manifest` as JSON, with a checksum of its fields."""
    fields = manifest.model_dump(mode="json", exclude_defaults=True) | {"format": manifest.format}
    return json.dumps(fields | {"checksum": compute_manifest_checksum(fields)}).encode()


def compute_manifest_checksum(fields: dict[str, Any]) -> int:
    """Return the CRC-32 of a manifest's JSON `fields`, which exclude the checksum itself."""
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())
