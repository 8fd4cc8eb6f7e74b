"""The test set for saved versions: the rows that none of them was trained on."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from engine.bundle.contents import Bundle
from engine.bundle.merging import encode_rows
from engine.bundle.pending_updates import from_stored_rows, to_stored_rows
from engine.bundle.update_input import read_update_rows
from engine.core.arrays import Array, encode_pairs
from engine.core.errors import InputError
from engine.data.clean import drop_excluded_rows
from engine.data.encode import find_replaced_reviews, fingerprint_anonymous_rows
from engine.data.interactions import REVIEW
from engine.data.readers.sources import Source
from engine.data.vocabulary import Vocabulary
from engine.evaluation.scoring import TestSet

log = logging.getLogger("multicrit")


def read_unseen_rows(
    reviews: Source, events: Source, bundles: Sequence[Bundle], options: dict[str, Any]
) -> TestSet:
    """Return the rows of `reviews` and `events` that none of `bundles` was trained on.

    They are read with the reader's `options` and the first bundle's schema, as in an update of it.
    """
    first = bundles[0]
    table = drop_excluded_rows(read_update_rows(reviews, events, first.schema, first.forgotten, options))
    stored = to_stored_rows(table, first.schema)
    is_seen = np.any(
        [_find_seen(bundle, from_stored_rows(stored, bundle.schema)) for bundle in bundles], axis=0
    )
    if is_seen.all():
        raise InputError("These versions have learned from every one of the rows. Evaluate on newer rows.")
    if is_seen.any():
        log.warning("Left out %s rows that one of the versions was trained on.", f"{is_seen.sum():,}")
    table = table.filter(~is_seen)
    schema, _, _, rows = encode_rows(first, table)
    table = table.filter(~find_replaced_reviews(rows, rows.deduplicate()[1]))
    return TestSet(table, schema.criteria, schema, Vocabulary.from_columns(*table["user"].chunks))


def _find_seen(bundle: Bundle, table: pa.Table) -> Array:
    """Mask reviews whose pair has a review in `bundle`, and events whose pair has a non-neutral row."""
    *_, rows = encode_rows(bundle, table)
    users = np.unique(rows.user[(rows.user >= 0) & (rows.user < len(bundle.users))])
    history = bundle.history.select_users(users)
    history = history.select_rows(bundle.feedback.kind_weights[history.kind] != 0)
    seen_keys, keys = (
        encode_pairs(users[history.user_index], history.item),
        encode_pairs(rows.user, rows.item),
    )
    is_reviewed = np.isin(keys, seen_keys[history.kind == REVIEW])
    is_seen = np.where(rows.kind == REVIEW, is_reviewed, np.isin(keys, seen_keys))
    is_seen[rows.user < 0] = np.isin(
        fingerprint_anonymous_rows(rows, table["order"].to_numpy()), bundle.anonymous
    )
    return is_seen
