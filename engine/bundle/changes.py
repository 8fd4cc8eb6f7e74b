"""Changes to a bundle in memory, without retraining. Each function returns a modified copy."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from engine.bundle.contents import Bundle, predict_cold_start_ratings
from engine.bundle.histories import splice_histories
from engine.bundle.merging import UpdateBatch, merge_updates
from engine.core.arrays import Array, Arrays, pad_rows, split_range
from engine.core.parameters import USER_PREFIX
from engine.data.feedback import FeedbackRules
from engine.data.interactions import Histories
from engine.data.leakage import drop_derived_columns
from engine.data.side_tables import SideTable
from engine.data.user_batches import HistoryChange, UserBatch
from engine.data.vocabulary import Vocabulary
from engine.models.base import Model
from engine.retrieval.base import Retriever
from engine.training.base import Trainable

_FOLD_IN_BATCH_SIZE = 1024


def replace_catalogue(bundle: Bundle, items: Vocabulary, catalogue: pa.Table) -> Bundle:
    """Return `bundle` with another `catalogue`, whose rows are `items`: the bundle's, then any new ones."""
    item_count = len(items)
    features = bundle.item_features.encode(catalogue, item_count)
    reviews_per_item = pad_rows(bundle.reviews_per_item, item_count)
    preferences_per_item = pad_rows(bundle.preferences_per_item, item_count)
    model, retriever = bundle.model.resize(0, item_count), bundle.retriever.resize(0, item_count)
    model = model.replace_parameters(model.apply_item_features(features, reviews_per_item == 0))
    item_table = drop_derived_columns(catalogue, bundle.schema)
    retriever = retriever.replace_parameters(retriever.apply_item_table(item_table))
    is_unseen = preferences_per_item == 0
    retriever = retriever.replace_parameters(retriever.apply_item_features(features, is_unseen))
    return replace(
        bundle,
        items=items,
        catalogue=catalogue,
        model=model,
        retriever=retriever,
        cold_start_ratings=predict_cold_start_ratings(model, bundle.history),
        reviews_per_item=reviews_per_item,
        events_per_item=pad_rows(bundle.events_per_item, item_count),
        preferences_per_item=preferences_per_item,
        rejections_per_item=pad_rows(bundle.rejections_per_item, item_count),
        dropped=pad_rows(bundle.dropped, item_count),
    )


def add_interactions(bundle: Bundle, batches: list[UpdateBatch]) -> Bundle:
    """Return `bundle` with the rows of `batches`. Their users are folded in, and their items updated."""
    merged = merge_updates(bundle, batches)
    user_count, item_count = len(merged.users), len(merged.items)
    if item_count > len(bundle.items):
        catalogue = SideTable(bundle.items.ids, bundle.catalogue).align_rows(merged.items)
        bundle = replace_catalogue(bundle, merged.items, catalogue)
    change, feedback = merged.change, FeedbackRules.from_schema(merged.schema)
    identified_change, review_change = change.select_users(change.row >= 0), change.select_reviews()
    history = splice_histories(bundle.history, identified_change.row, identified_change.after, user_count)

    model = _apply_history_change(bundle.model.resize(user_count, item_count), review_change)
    new_users = np.arange(len(bundle.users), user_count)
    changed_users = np.union1d(review_change.row[review_change.row >= 0], new_users)
    model = _fold_in_users(model, changed_users, history.select_users(changed_users))
    retriever = bundle.retriever.resize(user_count, item_count)
    retriever = apply_retriever_change(retriever, feedback.select_preference_change(change))

    old_counts = feedback.count_by_item(change.before, item_count)
    new_counts = feedback.count_by_item(change.after, item_count)
    added_reviews, added_events = merged.count_added_rows()
    return replace(
        bundle,
        schema=merged.schema,
        users=merged.users,
        history=history,
        anonymous=merged.anonymous,
        model=model,
        retriever=retriever,
        cold_start_ratings=predict_cold_start_ratings(model, history),
        reviews_per_item=bundle.reviews_per_item + added_reviews,
        events_per_item=bundle.events_per_item + added_events,
        file_digests=merged.file_digests,
        **{key: (getattr(bundle, key) + new_counts[key] - old_counts[key]).clip(min=0) for key in new_counts},
    )


def apply_retriever_change(retriever: Retriever, change: HistoryChange) -> Retriever:
    """Return `retriever` after a `change` to preference rows, with the changed users folded in again."""
    identified_change = change.select_users(change.row >= 0)
    retriever = _apply_history_change(retriever, change)
    return _fold_in_users(retriever, identified_change.row, identified_change.after)


def remove_users(bundle: Bundle, users: Array) -> Bundle:
    """Return `bundle` without the ids, histories and parameters of the ascending indices `users`."""
    kept_users = np.delete(np.arange(len(bundle.users)), users)
    empty_histories = bundle.history.select_users(np.full(len(users), -1))
    history = splice_histories(bundle.history, users, empty_histories, len(bundle.users))
    return replace(
        bundle,
        users=Vocabulary(bundle.users.ids.take(kept_users)),
        history=replace(history, offsets=np.delete(history.offsets, users)),
        model=_select_users(bundle.model, kept_users),
        retriever=_select_users(bundle.retriever, kept_users),
    )


def _select_users[T: Trainable](trainable: T, users: Array) -> T:
    keys = [key for key in trainable.stored_arrays if key.startswith(USER_PREFIX)]
    return trainable.replace_arrays({key: trainable.stored_arrays[key][users] for key in keys})


def _apply_history_change[T: Trainable](trainable: T, change: HistoryChange) -> T:
    if not len(change.row):
        return trainable
    return trainable.replace_parameters(trainable.apply_history_change(change))


def _fold_in_users[T: Trainable](trainable: T, users: Array, histories: Histories) -> T:
    """Estimate the per-user parameters of the (U,) indices `users` from their U `histories`."""
    changed_arrays: Arrays = {}
    for chunk in split_range(len(users), _FOLD_IN_BATCH_SIZE) if len(users) else ():
        batch = UserBatch.from_new_histories(users[chunk], histories.slice_users(chunk.start, chunk.stop))
        parameters = trainable.fold_in_users(
            batch.select_reviews() if isinstance(trainable, Model) else batch
        )
        arrays = parameters.to_arrays()
        for key, array in arrays.items():
            if key.startswith(USER_PREFIX) and array is not trainable.stored_arrays[key]:
                if key not in changed_arrays:
                    changed_arrays[key] = trainable.stored_arrays[key].copy()
                changed_arrays[key][batch.row] = array
    return trainable.replace_arrays(changed_arrays)
