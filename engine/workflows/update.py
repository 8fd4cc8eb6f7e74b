"""`update`: a new version from the live one, without retraining."""

from typing import Unpack

import pyarrow as pa

from engine.bundle.store import BundleStore
from engine.bundle.update_commit import UpdateRequest, commit_update
from engine.bundle.update_input import IdSource, read_ids, read_update_rows
from engine.core.errors import InputError, format_names
from engine.core.storage import Location
from engine.data.forgotten import ForgottenUsers
from engine.data.options import UpdateOptionArguments
from engine.data.read import parse_read_options
from engine.data.readers.sources import Source
from engine.data.schema import Schema
from engine.data.side_tables import SideTable, read_side_table


def update(
    bundle: Location,
    *,
    reviews: Source = None,
    events: Source = None,
    items: Source = None,
    replace_items: bool = False,
    drop_items: IdSource = (),
    restore_items: IdSource = (),
    forget_users: IdSource = (),
    hold: bool = False,
    force: bool = False,
    **options: Unpack[UpdateOptionArguments],
) -> str:
    """Add rows to a bundle, or remove users and items, as a new version and without retraining.

    `drop_items`, `restore_items` and `forget_users` each take an id, a list of ids, a table, or the `Path`
    of a file of ids. They apply to every version, even if the new one is held.

    Args:
        bundle: the bundle's directory, as a path or URL.
        reviews, events: new rows, as a path, URL or table. They are read with the bundle's column names,
            scales, missing-value codes and anonymous ids.
        items: rows to add to the item table, or to change in it.
        replace_items: whether `items` replaces the whole item table.
        drop_items: items that are no longer to be recommended.
        restore_items: dropped items that are to be recommended again.
        forget_users: users to erase. Their rows are accepted again only if dated after this call.
        hold: whether to save the version without making it live, for a later `promote`.
        force: whether to skip the guard, which holds back a version that looks broken.
        **options: as for `read_reviews`, where the new rows differ from the training data.

    Returns:
        The name of the new version.

    Raises:
        HeldBackError: the version is saved, but the guard has kept it from going live.
        InputError: an argument, a table or the bundle cannot be used.
    """
    schema = BundleStore(bundle).read_with_retry(
        lambda state: state.read_schema(state.read_manifest(state.pointer.live or state.saved_versions[-1]))
    )

    def read_new_rows(live_schema: Schema, forgotten: ForgottenUsers) -> pa.Table:
        return read_update_rows(reviews, events, live_schema, forgotten, options)

    def read_items(live_schema: Schema, column_types: pa.Schema | None) -> SideTable:
        file_options = parse_read_options(
            {"encoding": options.get("encoding"), "decimal": options.get("decimal")}
        )
        return read_side_table(items, "item", live_schema.item, column_types, file_options)

    request = UpdateRequest(
        read_rows=None if reviews is None and events is None else read_new_rows,
        read_items=None if items is None else read_items,
        replace_items=replace_items,
        drop_items=read_ids(drop_items, "item", schema),
        restore_items=read_ids(restore_items, "item", schema),
        forget_users=read_ids(forget_users, "user", schema),
        hold=hold,
        force=force,
    )
    # Only the default counts as omitted, since a scheduled job may pass an empty list or file.
    has_removals = any(not isinstance(ids, tuple) or ids for ids in (drop_items, restore_items, forget_users))
    if not request.has_tables and not has_removals:
        raise InputError("Nothing to update: give reviews, events, items, or ids to drop, restore or forget.")
    if replace_items and items is None:
        raise InputError("--replace-items needs --items, the new table.")
    if conflicting_ids := set(request.drop_items) & set(request.restore_items):
        raise InputError(f"The item {format_names(sorted(conflicting_ids))} is both dropped and restored.")
    return commit_update(bundle, request).report_status()
