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
from clonefs.tables import history, inspection, lifecycle, namespace, publish, retention, selection
from clonefs.tables.names import Name, Number
from clonefs.tables.reports import Restored


def to_versions(txn: Transaction, names: Sequence[Name]) -> list[Restored]:
    """A schema or database stands for those of its tables that had such a version."""
    for name in names:
        if name.when is None:
            raise InvalidInput(f"say which version of {name} to restore: {name}@v3, a tag, or --as-of.")
    wanted = [table for name in names for table in selection.select(txn, name).tables()]
    if len({table.item.id for table in wanted}) < len(wanted):
        raise InvalidInput("a table is named twice. Give one version for each.")
    restored: dict[ItemId, Restored] = {}
    # The dropped ones first: whatever has the name of one now gets its files.
    for table in sorted(wanted, key=lambda table: table.item.dropped is None):
        assert table.version is not None
        item = items.get(txn, table.item.id)
        assert item is not None
        if item.dropped is not None:
            item = namespace.search(txn, namespace.parts_of(txn, item)) or lifecycle.bring_back(txn, item)
        if item.id not in restored:
            restored[item.id] = _restore(txn, item, table.version)
    return sorted(restored.values(), key=lambda one: one.table)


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
    everything = list(items.everything(txn))
    affected = [
        item
        for item in everything
        if item.id in made or seq in (item.made_by, item.dropped_by, item.moved and item.moved.transaction)
        if item.depth
        and (not within or any(namespace.parts_of(txn, item)[: len(top)] == top for top in within))
    ]
    affected.sort(key=lambda item: item.depth)
    new = [item for item in affected if item.made_by == seq]
    restored = [_unmake(txn, item) for item in new if item.is_table and item.dropped is None]
    moved = [
        item for item in affected if item.moved and item.moved.transaction == seq and item.dropped is None
    ]
    gone = [
        item
        for item in affected
        if item.dropped_by == seq and item.dropped is not None and item.made_by != seq
    ]
    for item in moved:
        _move_back(txn, item)
    for item in moved:
        back = namespace.by_id(txn, item.id)
        if sum(other.dropped is None for other in items.named(txn, back.parent, back.name)) > 1:
            raise _taken_again(txn, back)
        restored.append(Restored(namespace.full_name(txn, back), "rename", None))
    for item in reversed(new):
        if not item.is_table and item.dropped is None and not items.children(txn, item.id, limit=1):
            lifecycle.drop(txn, item)
    restored += filter(None, (_undrop(txn, item) for item in gone))
    for item in affected:
        if item.id in made and item.made_by != seq:
            table = namespace.by_id(txn, item.id)
            restored.append(_restore(txn, table, history.resolve(txn, table, Number(made[item.id] - 1))))
    if not restored:
        raise NotFound(f"transaction {seq} changed no such table that is still kept. See `clonefs log`.")
    bases = {item.id: item for item in affected}
    for clone in everything:
        if clone.base and (base := bases.get(clone.base.item)):
            publish.take_back(txn, clone.id, base, seq, made.get(base.id))
    return restored


def _taken_again(txn: Transaction, item: Item) -> Conflict:
    return Conflict(f"the name {namespace.full_name(txn, item)} is taken again. Rename that one first.")


def _unmake(txn: Transaction, item: Item) -> Restored:
    lifecycle.drop(txn, item)
    return Restored(namespace.full_name(txn, item), "drop", None)


def _move_back(txn: Transaction, item: Item) -> None:
    assert item.moved is not None
    parent = items.get(txn, item.moved.parent)
    if parent is None:
        raise NotFound(f"the schema that {namespace.full_name(txn, item)} came from is no longer kept.")
    lifecycle.move(
        txn, item, lifecycle.bring_back(txn, parent) if parent.dropped else parent, item.moved.name
    )


def _undrop(txn: Transaction, listed: Item) -> Restored | None:
    item = items.get(txn, listed.id)
    assert item is not None
    if item.dropped is not None:
        if not retention.can_return(txn, item):
            raise NotFound(
                f"{namespace.full_name(txn, item)} was dropped by it, and its retention has passed."
            )
        if items.child(txn, item.parent, item.name):
            raise _taken_again(txn, item)
        lifecycle.bring_back(txn, item)
    return Restored(namespace.full_name(txn, item), "undrop", listed.whole_version) if item.is_table else None
