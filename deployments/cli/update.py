"""The update command."""

from typing import Annotated, Any

from typer import Option

from deployments.cli.options import BundlePath, Force, Hold, Text, Texts, add_read_options


@add_read_options
def update(
    read: dict[str, Any],
    bundle: BundlePath,
    reviews: Annotated[Text, Option(metavar="FILE", help="Reviews to add.")] = None,
    replace_items: Annotated[bool, Option("--replace-items", help="--items is the whole new table.")] = False,
    forget_user: Annotated[Texts, Option(metavar="ID", help="Erase a user from every version.")] = None,
    forget_users: Annotated[Text, Option(metavar="FILE", help="The same for a file of ids.")] = None,
    drop_item: Annotated[
        Texts, Option(metavar="ID", help="Stop recommending an item, in any version.")
    ] = None,
    drop_items: Annotated[Text, Option(metavar="FILE", help="The same for a file of ids.")] = None,
    restore_item: Annotated[Texts, Option(metavar="ID", help="Undo a drop.")] = None,
    restore_items: Annotated[Text, Option(metavar="FILE", help="The same for a file of ids.")] = None,
    hold: Hold = False,
    force: Force = False,
) -> None:
    """Add reviews, events and items, drop items or forget users, with no retraining."""
    import engine
    from engine.bundle.update_input import IdFile

    def combine_ids(values: Texts, file: Text) -> list[Any] | tuple[()]:
        return [*(values or ()), *([IdFile(file)] if file else ())] or ()

    engine.update(
        bundle,
        reviews=reviews,
        replace_items=replace_items,
        drop_items=combine_ids(drop_item, drop_items),
        restore_items=combine_ids(restore_item, restore_items),
        forget_users=combine_ids(forget_user, forget_users),
        hold=hold,
        force=force,
        **read,
    )
