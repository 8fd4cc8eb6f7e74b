"""`train`: from reviews to a Recommender, in this process or on Ray."""

import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from engine.bundle.contents import Bundle
from engine.bundle.saving import (
    ForgottenUsersError,
    SaveContext,
    SavedVersion,
    get_default_checkpoint_directory,
    prepare_save,
    save_bundle,
)
from engine.core.communicator import Communicator
from engine.core.errors import InputError, format_count
from engine.core.storage import Location, to_absolute_location
from engine.data.encode import Encoding
from engine.data.forgotten import ForgottenUsers
from engine.data.prepare import prepare_in_process
from engine.data.read import Reviews, to_reviews
from engine.data.readers.sources import RayBlock, Source
from engine.data.vocabulary import find_indices
from engine.inference.recommender import Recommender
from engine.models.registry import DEFAULT_MODEL
from engine.training.checkpoints import compute_fingerprint, open_checkpoint_storage, remove_checkpoints
from engine.training.progress import ProgressCallback, ignore, show_progress_bars
from engine.workflows.assemble import assemble_bundle
from engine.workflows.cluster import is_ray_requested, open_ray_session
from engine.workflows.config import RETRIEVER, TrainConfig
from engine.workflows.resources import WorkerResources
from engine.workflows.worker import WorkerResult, create_shard, train_shard

log = logging.getLogger("multicrit")

LARGE_INPUT_BYTES = 1 << 30
_MAX_TRAINING_RUNS = 3  # for one save, since users may be forgotten during each run


def train(
    reviews: Reviews | Source = None,
    model: str = DEFAULT_MODEL,
    settings: Mapping[str, Any] | None = None,
    *,
    events: Source = None,
    items: Source = None,
    users: Source = None,
    event_weights: Mapping[str, float] | None = None,
    retriever: str | None = None,
    seed: int = 0,
    workers: int | None = None,
    gpu: bool = False,
    address: str | None = None,
    out: Location | None = None,
    hold: bool = False,
    force: bool = False,
    checkpoints: Location | None = None,
    checkpoint_seconds: float = 30,
    progress: bool = True,
    callbacks: Sequence[Any] = (),
) -> Recommender:
    """Train a rating model and a retriever, in this process or on Ray.

    Args:
        reviews: the result of `read_reviews`, or a source that it takes, such as a path or a DataFrame.
        model: the name of a rating model, or of a retriever to train alone.
        settings: hyperparameters by name. Those of a rating model's retriever start with `retriever.`.
        events: a table of interactions that have no rating, such as views and bookings.
        items, users: tables with an id column and any attributes, for features and filters.
        event_weights: by event kind, its weight. 0 is neutral, and a negative weight rejects the item.
        retriever: the name of a rating model's retriever; by default `signals`.
        seed: the same seed and worker count give the same model on CPU.
        workers: the number of Ray Train workers. With none of `workers`, `gpu`, `address` and `callbacks`,
            training needs no Ray, unless the input is a Ray Dataset or over 1 GiB, or this is a Ray job.
        gpu: whether each worker trains on a GPU.
        address: the HOST:PORT of a Ray cluster, or "auto".
        out: the bundle to save a new version in, which is checked before training starts. Its removals apply,
            and updates during training carry over. If it forgets a user meanwhile, training runs again.
        hold: save the version without making it live.
        force: make the version live even if it fails the checks against the live one.
        checkpoints: a directory on the driver, or a URL. An interrupted run resumes from it when it is
            started again with the same data and settings.
        checkpoint_seconds: the minimum time between checkpoints, which are taken at the end of an epoch.
        progress: whether to show progress on standard error.
        callbacks: instances of `ray.train.UserCallback`, which receive each epoch's metrics.

    Returns:
        The trained model.

    Raises:
        InputError: the data or an argument cannot be used.
        HeldBackError: the version is saved, but failed the checks and is not live.
    """
    config = TrainConfig.from_settings(
        model, {**(settings or {}), **({RETRIEVER: retriever} if retriever else {})}, seed
    )
    if workers is not None and workers < 1:
        raise InputError(f"workers must be at least 1, got {workers}.")
    checkpoint_directory = to_absolute_location(checkpoints) if checkpoints else None
    config = replace(config, checkpoints=checkpoint_directory, checkpoint_seconds=checkpoint_seconds)
    reviews = to_reviews(reviews, events, items, users, event_weights=event_weights)
    if hold and out is None:
        raise InputError("Only a saved version can be held: give `out`.")
    start = SaveContext() if out is None else prepare_save(out, checkpoint_directory)
    job = _TrainingJob(config, reviews, workers, gpu, address, tuple(callbacks), progress)
    bundle, saved = job.fit(start.forgotten), None
    if out is not None:
        saved, bundle = _save_with_retraining(out, bundle, start, hold, force, job.refit)
    if checkpoint_directory:  # no other bundle uses a bundle's own directory, so stale runs go too
        is_bundle_directory = out is not None and checkpoint_directory == get_default_checkpoint_directory(
            out
        )
        with suppress(OSError):
            remove_checkpoints(
                checkpoint_directory, None if is_bundle_directory else bundle.training["fingerprints"]
            )
    if saved:
        saved.report_status()
    if _has_ray_blocks(reviews):  # keeping them would pin the object store, and they end with the Ray session
        return Recommender(bundle)
    return _TrainedRecommender(bundle, replace(job, config=replace(config, checkpoints=None)))


@dataclass(frozen=True)
class _TrainingJob:
    """The arguments of `train` that determine a training run."""

    config: TrainConfig
    reviews: Reviews
    workers: int | None
    gpu: bool
    address: str | None
    callbacks: Sequence[Any]
    progress: bool

    def fit(self, forgotten: ForgottenUsers) -> Bundle:
        """Read the input and train, without the rows that `forgotten` covers."""
        config, reviews = self.config, replace(self.reviews, forgotten=forgotten)
        with (
            open_checkpoint_storage(
                config.checkpoints, compute_fingerprint(config, reviews.partition_names)
            ) as storage,
            show_progress_bars() if self.progress else nullcontext(ignore) as watch,
        ):
            if is_ray_requested(self.workers, self.gpu, self.address, self.callbacks, _needs_ray(reviews)):
                with open_ray_session(self.address, gpus=(self.workers or 1) * self.gpu):
                    from engine.workflows.distributed import train_on_ray

                    resources = WorkerResources.from_request(self.workers or 1, self.gpu)
                    encoding, result = train_on_ray(
                        config, reviews, resources, watch, callbacks=self.callbacks, storage=storage
                    )
            else:
                encoding, result = train_in_process(config, reviews, reviews.clean(), watch)
        return replace(assemble_bundle(config, encoding, result), forgotten=forgotten)

    def refit(self, bundle: Bundle, conflict: ForgottenUsersError) -> Bundle:
        """Train again with the removals of `bundle`, and also without the users of `conflict`."""
        refitted = self.fit(bundle.forgotten.add_users(conflict.cutoffs))
        dropped = find_indices(refitted.items.ids, bundle.items.ids.filter(bundle.dropped)) >= 0
        return replace(refitted, dropped=dropped)


class _TrainedRecommender(Recommender):
    """The result of `train`. It keeps the job, so that `save` can train again without forgotten users."""

    def __init__(self, bundle: Bundle, job: _TrainingJob) -> None:
        super().__init__(bundle)
        self._job = job

    def save(self, location: Location, *, hold: bool = False, force: bool = False) -> str:
        """See `Recommender.save`.

        If the destination has forgotten a user that this model learned from, a model that is trained again
        without that user is saved instead. This object does not change.
        """
        start = prepare_save(location)
        return _save_with_retraining(location, self.bundle, start, hold, force, self._refit)[
            0
        ].report_status()

    def _refit(self, bundle: Bundle, conflict: ForgottenUsersError) -> Bundle:
        try:
            refitted = self._job.refit(bundle, conflict)
        except (InputError, OSError) as error:
            raise InputError(f"{conflict} Training again on its input failed: {error}") from None
        before, after = (
            _digest_other_users(version, list(conflict.cutoffs)) for version in (bundle, refitted)
        )
        if before != after:
            raise InputError(f"{conflict} It cannot be trained again here, because its input has changed.")
        return refitted


def _digest_other_users(bundle: Bundle, excluded_ids: list[str]) -> str:
    """A digest of the ids, row counts and overall ratings of all users but `excluded_ids`."""
    is_included = find_indices(bundle.users.ids, pa.array(excluded_ids, pa.string())) < 0
    row_counts = bundle.history.lengths
    digest = hashlib.sha256(repr(bundle.users.ids.filter(is_included).to_pylist()).encode())
    digest.update(row_counts[is_included].tobytes())
    digest.update(bundle.history.values[np.repeat(is_included, row_counts), :1].tobytes())
    return digest.hexdigest()


def _save_with_retraining(
    location: Location,
    bundle: Bundle,
    start: SaveContext,
    hold: bool,
    force: bool,
    refit: Callable[[Bundle, ForgottenUsersError], Bundle],
) -> tuple[SavedVersion, Bundle]:
    """As `save`, but a model that has learned from forgotten users is replaced by the result of `refit`."""
    for run_count in range(1, _MAX_TRAINING_RUNS + 1):
        try:
            return save_bundle(location, bundle, start, hold, force)
        except ForgottenUsersError as error:
            conflict = error
        if start.checkpoint_directory:  # a forget on another host cannot have reached a local directory
            with suppress(OSError):
                remove_checkpoints(start.checkpoint_directory, bundle.training["fingerprints"])
        if run_count < _MAX_TRAINING_RUNS:
            log.warning(
                "The model has learned from %s that %s has forgotten. Training again without their rows.",
                format_count(len(conflict.cutoffs), "users"),
                location,
            )
            bundle = refit(bundle, conflict)
    raise InputError(
        f"Nothing was saved: after each of {_MAX_TRAINING_RUNS} training runs, the bundle at {location} had "
        "forgotten more of the model's users. Collect the ids for one --forget-users before training, and "
        "train again."
    )


def train_in_process(
    config: TrainConfig,
    reviews: Reviews,
    blocks: list[Any],
    watch: ProgressCallback = ignore,
    device: str = "cpu",
) -> tuple[Encoding, WorkerResult]:
    """Train with no Ray.

    Args:
        config: what to train.
        reviews, blocks: the opened tables, and the clean blocks of them to train on.
        watch: called with the progress.
        device: the torch device.

    Returns:
        The encoding and the result.
    """
    encoding, loaded = prepare_in_process(reviews, blocks)
    shard = create_shard(encoding, loaded, range(len(encoding.users)), config.uses_features)
    return encoding, train_shard(config, shard, Communicator(), device, watch)


def _needs_ray(reviews: Reviews) -> bool:
    is_large = sum(partition.size for partition in reviews.partitions) > LARGE_INPUT_BYTES
    return is_large or _has_ray_blocks(reviews)


def _has_ray_blocks(reviews: Reviews) -> bool:
    return any(isinstance(partition, RayBlock) for partition in reviews.partitions)
