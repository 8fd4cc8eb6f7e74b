"""A bundle's versions: listing them, choosing the live one, and deleting old ones."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal

from engine.bundle.garbage_collection import collect_garbage, unlist_damaged_versions
from engine.bundle.records import Pointer, Update
from engine.bundle.saving import find_missed_updates
from engine.bundle.snapshot import count_contents
from engine.bundle.state import BundleState, get_manifest_path
from engine.bundle.storage import DiskFullError
from engine.bundle.store import NEXT_VERSION, BundleStore, resolve_version
from engine.bundle.transaction import Transaction, commit_change
from engine.core.errors import CorruptBundleError, InputError
from engine.core.storage import Location

VersionStatus = Literal["live", "held", "earlier", "set aside", "damaged"]


@dataclass(frozen=True)
class Version:
    """A summary of one version. A damaged one has only a name and a status.

    Attributes:
        status: a `held` version has never been live, a rollback reaches an `earlier` one, and one that is
            `set aside` was rolled back.
        action: the command that created it.
        users, items, reviews, events: its counts when it was saved.
        size: the bytes of the files that it references.
        added_size: the bytes of those that no older version references.
        objections: the guard's reasons for holding it back.
    """

    name: str
    status: VersionStatus
    saved: datetime | None = None
    action: str = ""
    model: str = ""
    users: int = 0
    items: int = 0
    reviews: int = 0
    events: int = 0
    size: int = 0
    added_size: int = 0
    objections: tuple[str, ...] = ()

    @property
    def live(self) -> bool:
        return self.status == "live"

    @property
    def age(self) -> timedelta | None:
        return datetime.now(UTC) - self.saved if self.saved else None


def versions(bundle: Location) -> list[Version]:
    """List a bundle's versions.

    Args:
        bundle: the bundle's directory, as a path or URL.

    Returns:
        The name, status, counts and size of each version, oldest first.
    """
    state, counted_paths, summaries = BundleStore(bundle).read_state(), set[str](), []
    for name in state.saved_versions:
        try:
            manifest = state.read_manifest(name)
            sizes = {file.path: file.size for file in state.list_files(manifest)}
        except CorruptBundleError:
            summaries.append(Version(name, "damaged"))
            continue
        summary = Version(
            name,
            _get_status(state.pointer, name),
            manifest.saved,
            manifest.action,
            manifest.model,
            **manifest.counts.model_dump(),
            size=sum(sizes.values()),
            added_size=sum(size for path, size in sizes.items() if path not in counted_paths),
            objections=tuple(manifest.objections),
        )
        summaries.append(summary)
        counted_paths.update(sizes)
    return summaries


def promote(bundle: Location, version: str | None = None, *, force: bool = False) -> str:
    """Make a version live, after checking that it loads.

    A held version first receives the updates that went live while it was held, and then has a new name.

    Args:
        bundle: the bundle's directory, as a path or URL.
        version: the version's name. By default, the latest that is held or was rolled back.
        force: whether to promote a held version even if it cannot receive those updates.

    Returns:
        The name of the live version.
    """

    def promote_version(transaction: Transaction) -> str:
        pointer = transaction.pointer
        if version is None or version == NEXT_VERSION:
            name = resolve_version(transaction, NEXT_VERSION)
        else:
            name = transaction.require_version(version)
        manifest, missed_updates = transaction.read_manifest(name), []
        if name in pointer.held:
            pointer.held.remove(name)
            missed_updates = _find_updates_while_held(transaction, name, force)
        manifest = manifest.model_copy(update={"updates": manifest.updates + missed_updates})
        loaded_bundle = transaction.load_version(manifest)
        if missed_updates:
            fields = {"action": "promote", "counts": count_contents(loaded_bundle), "objections": []}
            return transaction.add_version(manifest.model_copy(update=fields), is_live=True)
        if name != pointer.live:
            pointer.versions.append(name)
        return name

    return commit_change(bundle, promote_version)


def rollback(bundle: Location) -> str:
    """Make the previously live version live again, after checking that it loads. Removals still apply.

    Args:
        bundle: the bundle's directory, as a path or URL.

    Returns:
        The name of the live version.
    """

    def pop_live_version(transaction: Transaction) -> str:
        stack, rolled_back_version = transaction.pointer.versions, transaction.live_version
        while stack and (stack[-1] == rolled_back_version or _is_deleted(transaction, stack[-1])):
            stack.pop()
        if not stack:
            raise InputError(f"The bundle at {bundle} has no earlier version.")
        transaction.load_version(transaction.read_manifest(stack[-1]))
        return stack[-1]

    return commit_change(bundle, pop_live_version)


def prune(bundle: Location, keep: int) -> list[str]:
    """Delete old and damaged versions, and the files that only they reference.

    Args:
        bundle: the bundle's directory, as a path or URL.
        keep: how many versions to keep: the live one, and the latest others.

    Returns:
        The names of the deleted versions.
    """
    if keep < 1:
        raise InputError(f"keep must be at least 1, for the live version, got {keep}.")

    def prune_versions(transaction: Transaction) -> list[str]:
        transaction.schedule_garbage_collection()
        return _unlist_old_versions(transaction, keep)

    try:
        return commit_change(bundle, prune_versions)
    except DiskFullError:
        deleted_versions = _delete_old_versions_uncommitted(BundleStore(bundle), keep)
    return list(dict.fromkeys(deleted_versions + commit_change(bundle, prune_versions)))


def _unlist_old_versions(state: BundleState, keep: int) -> list[str]:
    """Remove the damaged versions, and all but `keep` others, from `state.pointer`. Return their names."""
    pointer, damaged_versions = state.pointer, unlist_damaged_versions(state)
    old_versions = sorted(pointer.saved, key=lambda name: name == pointer.live)[:-keep]
    pointer.remove_versions(set(old_versions))
    manifests = [state.read_manifest(name) for name in pointer.saved]
    paths = {manifest.snapshot.path for manifest in manifests}
    paths |= {update.rows.path for manifest in manifests for update in manifest.updates if update.rows}
    pointer.rewritten = {path: file for path, file in pointer.rewritten.items() if path in paths}
    return damaged_versions + old_versions


def _delete_old_versions_uncommitted(store: BundleStore, keep: int) -> list[str]:
    """Free the space for a new pointer by deleting the files first. Return the deleted versions.

    Until the next commit, the pointer lists them as damaged. The disk's write lock excludes other writers,
    so the unreferenced files of the current epoch can be deleted too.
    """
    with store.storage.acquire_write_lock():
        state = store.read_state()
        state.pointer.saved = state.saved_versions
        deleted_versions = _unlist_old_versions(state, keep)
        state.pointer.epoch += 1
        collect_garbage(state)
    return deleted_versions


def _get_status(pointer: Pointer, version: str) -> VersionStatus:
    if version == pointer.live:
        return "live"
    if version in pointer.held:
        return "held"
    return "earlier" if version in pointer.versions else "set aside"


def _is_deleted(state: BundleState, version: str) -> bool:
    return state.storage.read_file(get_manifest_path(version)) is None


def _find_updates_while_held(state: BundleState, version: str, force: bool) -> list[Update]:
    manifest, live = state.read_manifest(version), state.find_manifest(state.pointer.live)
    if live and live.folded > max(manifest.as_of, manifest.folded) and not force:
        raise InputError(
            f"Updates were compacted into a snapshot while {version} was held, and it would lose them. "
            "Train again, or promote it with --force and repeat those updates."
        )
    return find_missed_updates(live, manifest) if live else []
