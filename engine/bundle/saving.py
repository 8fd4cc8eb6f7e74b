"""Adding a trained model to a bundle, as a new version."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import numpy as np

from engine.bundle.contents import Bundle
from engine.bundle.guard import check_training
from engine.bundle.metadata import VersionMetadata
from engine.bundle.records import Manifest, Removals, Update
from engine.bundle.snapshot import count_contents
from engine.bundle.state import parse_pointer
from engine.bundle.transaction import Transaction, commit_change, open_writable_store
from engine.core.errors import CorruptBundleError, HeldBackError, InputError, format_count
from engine.core.storage import Location, check_writable, to_absolute_location
from engine.data.forgotten import MAX_UTC_OFFSET_SECONDS, ForgottenUsers
from engine.data.readers.values import normalize_ids
from engine.training.checkpoints import list_checkpoint_files

log = logging.getLogger("multicrit")


class ForgottenUsersError(InputError):
    """Raised when a model has learned from rows of users that the destination bundle has forgotten.

    Attributes:
        cutoffs: by user id, the time up to which the bundle has forgotten that user. The message has no id.
    """

    cutoffs: dict[str, float]

    @classmethod
    def from_cutoffs(cls, location: Location, cutoffs: dict[str, float]) -> "ForgottenUsersError":
        """Return the error for the bundle at `location`, with these `cutoffs`."""
        error = cls(
            f"Nothing was saved: the model has learned from {format_count(len(cutoffs), 'users')} that the "
            "bundle "
            f"at {location} has forgotten. Use train(..., out={str(location)!r}), which excludes their rows."
        )
        error.cutoffs = cutoffs
        return error


@dataclass(frozen=True)
class SaveContext:
    """The destination bundle's `revision` and `forgotten` users when a training run began."""

    revision: int = 0
    forgotten: ForgottenUsers = field(default_factory=ForgottenUsers)
    checkpoint_directory: str | None = None  # the run's checkpoint directory, unless it is the default one


@dataclass(frozen=True)
class SavedVersion:
    """A new version of the bundle at `location`, and the guard's `objections` to it."""

    location: str
    version: str
    is_live: bool
    objections: list[str]

    def report_status(self) -> str:
        """Log the version's status and return its name, or raise HeldBackError if the guard objects."""
        if self.objections:
            raise HeldBackError(self.location, self.version, self.objections)
        status = "live" if self.is_live else "held. `multicrit promote` makes it live"
        log.info("Version %s of %s is %s", self.version, self.location, status)
        return self.version


def get_default_checkpoint_directory(location: Location) -> str:
    """Return the default checkpoint directory. It is under `location`, which may be all that IAM allows."""
    return f"{to_absolute_location(location)}/checkpoints"


def prepare_save(location: Location, checkpoint_directory: str | None = None) -> SaveContext:
    """Check that a bundle can be written, before any time is spent on training.

    Args:
        location: the bundle's directory, which need not exist.
        checkpoint_directory: the run's, which the bundle records so that forgetting a user can clear it.

    Returns:
        The context for `save`.
    """
    store = open_writable_store(location)
    storage = store.storage
    try:
        for subdirectory in ("objects", "versions"):
            check_writable(f"{to_absolute_location(location)}/{subdirectory}")
        content, _ = storage.read_pointer()
        pointer = None if content is None else parse_pointer(storage, content)
    except OSError as error:
        raise storage.create_write_error(error) from None
    except CorruptBundleError:
        raise storage.create_write_error(
            "its current.json is damaged, or is not a bundle's. Restore it, or choose another directory"
        ) from None
    other_directory = (
        checkpoint_directory if checkpoint_directory != get_default_checkpoint_directory(location) else None
    )
    if pointer is None:
        return SaveContext(0, ForgottenUsers(), other_directory)
    if other_directory and other_directory not in pointer.checkpoints:
        commit_change(location, lambda transaction: transaction.pointer.checkpoints.append(other_directory))
    forgotten = store.read_with_retry(lambda state: state.removals.forgotten)
    return SaveContext(pointer.revision, forgotten, other_directory)


def save_bundle(
    location: Location, bundle: Bundle, context: SaveContext, hold: bool, force: bool
) -> tuple[SavedVersion, Bundle]:
    """Save a trained model as a new version.

    Args:
        location: the destination bundle's directory.
        bundle: the model.
        context: the result of `prepare_save` from before training.
        hold: whether to keep the version from going live.
        force: whether to skip the guard.

    Returns:
        The version, and `bundle` with the destination's removals applied.

    Raises:
        ForgottenUsersError: the model has learned from a forgotten user. Nothing is written.
    """

    def add_version(transaction: Transaction) -> tuple[SavedVersion, Bundle]:
        _copy_removals(transaction, bundle)
        forgotten = transaction.removals.forgotten
        if cutoffs := transaction.compute_once("cutoffs", lambda: _find_learned_users(bundle, forgotten)):
            raise ForgottenUsersError.from_cutoffs(location, cutoffs)
        manifest = Manifest(
            saved=datetime.now(UTC),
            action="train",
            model=bundle.primary_model.name,
            counts=count_contents(bundle),
            as_of=context.revision,
            trained=transaction.revision,
            snapshot=transaction.compute_once("snapshot", lambda: transaction.write_snapshot(bundle)),
        )
        if transaction.pointer.live:
            with suppress(CorruptBundleError):  # training is how a damaged bundle is repaired
                manifest = _reconcile(transaction, manifest, bundle, force)
        _record_checkpoint_directory(transaction, context.checkpoint_directory)
        is_live = not (hold or manifest.objections)
        version = transaction.add_version(manifest, is_live)
        saved = SavedVersion(transaction.storage.location, version, is_live, manifest.objections)
        return saved, transaction.apply_removals(bundle)

    saved, stored_bundle = commit_change(location, add_version, create=True)
    if bundle.version and bundle.forgotten.until and bundle.forgotten.salt != stored_bundle.forgotten.salt:
        log.warning(
            "The forgotten users of the model's source bundle cannot be copied to %s, which hashes ids with "
            "another salt. Forget them there too.",
            saved.location,
        )
    return saved, stored_bundle


def find_missed_updates(live: Manifest, manifest: Manifest) -> list[Update]:
    """Return the updates of the `live` version that were made after the command of `manifest` started."""
    later_updates = (update for update in live.updates if update.revision > manifest.as_of)
    return [update for update in later_updates if update not in manifest.updates]


def _find_learned_users(bundle: Bundle, forgotten: ForgottenUsers) -> dict[str, float]:
    """The cutoffs, by id, of the `forgotten` users whose covered rows the model may have learned from."""
    all_ids = normalize_ids(bundle.users.ids)
    all_cutoffs = forgotten.get_column_cutoffs(all_ids)
    if all_ids is not bundle.users.ids:  # an older bundle may hold `10399.0`, and hash it so
        all_cutoffs = np.fmax(all_cutoffs, forgotten.get_column_cutoffs(bundle.users.ids))
    users = np.flatnonzero(~np.isnan(all_cutoffs))
    ids, cutoffs, history = all_ids.take(users), all_cutoffs[users], bundle.history.select_users(users)
    # Only the reader knows whether a time had a zone. If it did not apply this cutoff, assume no zone.
    was_filtered = bundle.forgotten.get_column_cutoffs(ids) >= cutoffs
    by_plain_id = ForgottenUsers().add_users(dict(zip(ids.to_pylist(), cutoffs.tolist(), strict=True)))
    is_covered = np.where(
        was_filtered[history.user_index],
        ~(history.time > cutoffs[history.user_index]),
        by_plain_id.find_covered_rows(ids.take(history.user_index), history.time - MAX_UTC_OFFSET_SECONDS),
    )
    is_learned = history.select_rows(is_covered).lengths > 0
    is_learned |= (history.lengths == 0) & ~was_filtered  # in the user table alone
    return dict(zip(ids.filter(is_learned).to_pylist(), cutoffs[is_learned].tolist(), strict=True))


def _reconcile(transaction: Transaction, manifest: Manifest, bundle: Bundle, force: bool) -> Manifest:
    """Add to `manifest` the updates that were made during training, and the guard's objections."""
    live = transaction.read_manifest(transaction.live_version)
    updates, objections = find_missed_updates(live, manifest), list[str]()
    new = VersionMetadata.from_bundle(bundle).apply_updates(transaction.read_updates(updates, bundle.schema))
    if not force:
        objections += check_training(transaction.read_version_metadata(live), new)
        if max(live.trained, live.folded) > manifest.as_of:
            objections.append(f"Meanwhile, {transaction.live_version} went live with changes that it lacks.")
    return manifest.model_copy(update={"updates": updates, "counts": new.counts, "objections": objections})


def _copy_removals(transaction: Transaction, bundle: Bundle) -> None:
    """Add the removals of the directory that `bundle` was loaded from to those of the destination."""
    stored = transaction.removals
    dropped = dict.fromkeys(bundle.items.ids.filter(bundle.dropped).to_pylist(), True) | stored.dropped
    forgotten = _merge_forgotten(stored.forgotten, bundle.forgotten)
    if (removals := Removals(forgotten=forgotten, dropped=dropped)) != stored:
        transaction.write_removals(removals)


def _merge_forgotten(destination: ForgottenUsers, source: ForgottenUsers) -> ForgottenUsers:
    """The union, with each user's later cutoff. Hashes of different salts cannot be merged."""
    if source.until and not destination.until:
        return source
    if source.salt != destination.salt:
        return destination
    cutoffs = {key: max(cutoff, destination.until.get(key, cutoff)) for key, cutoff in source.until.items()}
    return replace(destination, until=destination.until | cutoffs)


def _record_checkpoint_directory(transaction: Transaction, directory: str | None) -> None:
    """List `directory` in the pointer, and unlist the earlier ones that are now empty."""
    pointer = transaction.pointer
    others = [other for other in pointer.checkpoints if other != directory and _has_checkpoints(other)]
    pointer.checkpoints = [*others, directory] if directory else others


def _has_checkpoints(directory: str) -> bool:
    try:
        return bool(list_checkpoint_files(directory))
    except (OSError, InputError):  # an unreachable directory may have some
        return True
