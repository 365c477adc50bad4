"""`restore`: new versions equal to old ones, for many tables at once."""

from collections import Counter
from collections.abc import Sequence

from clonefs.catalog import items, versions
from clonefs.catalog.entry import Parts
from clonefs.catalog.items import Item
from clonefs.catalog.transaction import Transaction
from clonefs.catalog.values import ItemId
from clonefs.catalog.versions import Version
from clonefs.errors import Conflict, InvalidInput, NotFound
from clonefs.tables import (
    history,
    inspection,
    lifecycle,
    namespace,
    permissions,
    publish,
    retention,
    selection,
)
from clonefs.tables.names import Name, Number
from clonefs.tables.reports import Restored
from clonefs.tables.selection import Source


def to_versions(txn: Transaction, names: Sequence[Name]) -> list[Restored]:
    """A schema or database stands for the tables that it had then, and they get their names back too."""
    for name in names:
        if name.when is None:
            ways = f"{name}@v3, a tag" if len(name.parts) == items.TABLE_DEPTH else f"{name}@TAG"
            raise InvalidInput(f"say which version of {name} to restore: {ways}, or --as-of.")
    tops = [selection.select(txn, name) for name in names]
    wanted = [table for top in tops for table in top.tables()]
    if len({table.item.id for table in wanted}) < len(wanted):
        raise InvalidInput("a table is named twice. Give one version for each.")
    restored: list[Restored] = []
    was = _full_names(items.everything(txn)) if any(top.children for top in tops) else {}
    level = [(top, top.item.id) for top in tops]
    while level:
        for source, holder in level:
            version = source.version
            if version and (source in tops or not _is_same_snapshot(txn, holder, version)):
                restored.append(_restore(txn, _taking(txn, holder, source), version))
        members = [(child, holder) for source, holder in level for child in source.children if child.tables()]
        level = _give_names_back(txn, members, was, restored)
    return sorted(restored, key=lambda one: one.table)


def _full_names(everything: list[Item]) -> dict[ItemId, str]:
    names: dict[ItemId, str] = {}
    for item in sorted(everything, key=lambda item: item.depth):
        names[item.id] = f"{names[item.parent]}.{item.name}" if item.depth > 1 else item.name
    return names


def _give_names_back(
    txn: Transaction, members: list[tuple[Source, ItemId]], was: dict[ItemId, str], restored: list[Restored]
) -> list[tuple[Source, ItemId]]:
    """Return each to its name in this parent, unless something else keeps that. Says who has each name."""
    holders = {source.item.id: items.child(txn, parent, source.item.name) for source, parent in members}
    staying: set[ItemId] = set()
    while blocked := {
        wanted
        for wanted, holder in holders.items()
        if holder and wanted not in staying and (holder.id not in holders or holder.id in staying)
    }:
        staying |= blocked
    named, moved = [], []
    for source, parent_id in members:
        holder, item = holders[source.item.id], items.get(txn, source.item.id)
        assert item is not None
        if holder and (holder.id == item.id or item.id in staying):
            named.append((source, holder.id))
            continue
        parent = namespace.by_id(txn, parent_id)
        if item.dropped is None:
            moved.append(lifecycle.move(txn, item, parent, source.item.name))
        else:
            back = lifecycle.bring_back_alone(txn, item, parent, source.item.name)
            if back.is_table:
                restored.append(Restored(namespace.full_name(txn, back), "undrop", item.whole_version))
        named.append((source, item.id))
    restored += (
        Restored(namespace.full_name(txn, item), "rename", None, renamed_from=was[item.id]) for item in moved
    )
    return named


def _is_same_snapshot(txn: Transaction, holder: ItemId, version: Version) -> bool:
    """It cannot change, and need not, so it must not keep the rest of its schema from being restored."""
    table = namespace.by_id(txn, holder)
    return table.read_only and table.id == version.item and table.head == version.root


def _taking(txn: Transaction, holder: ItemId, source: Source) -> Item:
    """The table that gets the source's files. If it is another one, it admits nobody whom that did not."""
    table = namespace.by_id(txn, holder)
    if holder == source.item.id:
        return table
    owner = table.attributes.uid
    attributes = permissions.narrowed(table.attributes, owner, [source.item.attributes])
    attributes = permissions.narrowed(attributes, owner, source.gates, bits=permissions.SEARCH)
    return namespace.set_attributes(txn, table, attributes)


def _restore(txn: Transaction, item: Item, version: Version) -> Restored:
    namespace.require_writable(txn, item)
    kinds = Counter(
        (bool(change.old), bool(change.new))
        for change in inspection.file_changes(txn, item.head, version.root)
    )
    history.replace_head(txn, item, version.root, version.metadata, "restore", f"to v{version.number}")
    name = namespace.full_name(txn, item)
    return Restored(
        name, "restore", version.number, kinds[False, True], kinds[True, False], kinds[True, True]
    )


def undo(txn: Transaction, seq: int, within: Sequence[Parts]) -> list[Restored]:
    """Put back all that one transaction changed, made, dropped or renamed; with `within`, only there."""
    made = {
        found.item: found.number
        for found in reversed(versions.of_transaction(txn, seq))
        if found.kind == "commit"
    }
    everything = items.everything(txn)
    affected = [
        item
        for item in everything
        if item.id in made or seq in (item.made_by, item.dropped_by, item.moved and item.moved.transaction)
        if item.depth
        and (not within or any(namespace.parts_of(txn, item)[: len(top)] == top for top in within))
    ]
    affected.sort(key=lambda item: item.depth)
    restored = _undo_names(txn, seq, affected, _full_names(everything))
    for item in affected:
        if item.id in made and item.made_by != seq:
            table = namespace.by_id(txn, item.id)
            if made[item.id] == 1:
                raise Conflict(
                    f"{namespace.full_name(txn, table)} has no version from before transaction {seq}. To be"
                    " rid of it, drop it."
                )
            restored.append(_restore(txn, table, history.resolve(txn, table, Number(made[item.id] - 1))))
    if not restored:
        where = f" in {', '.join('.'.join(top) for top in within)}" if within else ""
        raise NotFound(
            f"transaction {seq} has nothing to undo{where}: it changed no table that is still kept, or"
            " later renames and drops have overtaken it. See `clonefs log`. To undo those, or plain writes to"
            " a mount, restore an instant with --as-of."
        )
    bases = {item.id: item for item in affected}
    for clone in everything:
        if clone.base is None:
            continue
        if base := bases.get(clone.base.item):
            publish.take_back(txn, clone.id, base, seq, made.get(base.id))
        # Where a table's base stays dropped, its drop stays published.
        if clone.base.spent_by == seq and (base or not (within and clone.is_table)):
            lifecycle.set_spent(txn, clone.id, 0)
    return restored


def _undo_names(txn: Transaction, seq: int, affected: list[Item], was: dict[ItemId, str]) -> list[Restored]:
    """Parents come first in `affected`. Names are checked at the end, as one may be given up only later."""
    new = [item for item in affected if item.made_by == seq and item.dropped is None]
    gone = [item for item in affected if item.dropped is not None and item.dropped_by == seq != item.made_by]
    restored = [_unmake(txn, item) for item in new if item.is_table]
    for item in gone:
        _undrop(txn, item)
    moved = [
        item for item in affected if item.moved and item.moved.transaction == seq and item.dropped is None
    ]
    for item in moved:
        _move_back(txn, item)
    for item in reversed(new):
        if not item.is_table and not items.children(txn, item.id, limit=1):
            lifecycle.drop(txn, item)
    for item in (*moved, *gone):
        back = namespace.by_id(txn, item.id)
        name = namespace.full_name(txn, back)
        if namespace.has_namesake(txn, back):
            raise Conflict(f"the name {name} is taken again. Rename that one first.")
        if item.dropped is None:
            restored.append(Restored(name, "rename", None, renamed_from=was[item.id]))
        elif item.is_table:
            restored.append(Restored(name, "undrop", item.whole_version))
    return restored


def _unmake(txn: Transaction, item: Item) -> Restored:
    lifecycle.drop(txn, item)
    return Restored(namespace.full_name(txn, item), "drop", None)


def _move_back(txn: Transaction, item: Item) -> None:
    assert item.moved is not None
    if items.get(txn, item.moved.parent) is None:
        raise NotFound(f"the schema that {namespace.full_name(txn, item)} came from is no longer kept.")
    lifecycle.move(txn, item, lifecycle.standing_for(txn, item.moved.parent), item.moved.name)


def _undrop(txn: Transaction, item: Item) -> None:
    if not retention.can_return(txn, item):
        raise NotFound(f"{namespace.full_name(txn, item)} was dropped by it, and its retention has passed.")
    lifecycle.bring_back_alone(txn, item, lifecycle.standing_for(txn, item.parent), item.name)
