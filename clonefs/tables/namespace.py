"""Finding, naming and making databases, schemas and tables."""

import stat
from collections.abc import Iterator

from msgspec.structs import replace

from clonefs.catalog import items
from clonefs.catalog.entry import Attributes, Parts
from clonefs.catalog.items import ROOT, Item
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.values import ItemId
from clonefs.errors import AlreadyExists, InvalidInput, NotFound, ReadOnly, Refused
from clonefs.tables import names, permissions
from clonefs.tables.names import LEVELS


def by_id(snap: Snapshot, item_id: ItemId) -> Item:
    item = items.get(snap, item_id)
    if item is None or item.dropped is not None:
        raise NotFound(f"{full_name(snap, item) if item else 'the table'} has been dropped.")
    return item


def search(snap: Snapshot, parts: Parts) -> Item | None:
    item = None if parts else items.get(snap, ROOT)
    for name in parts:
        if (item := items.child(snap, item.id if item else ROOT, name)) is None:
            break
    return item


def find(snap: Snapshot, parts: Parts) -> Item:
    if item := search(snap, parts):
        return item
    name = ".".join(parts)
    if dropped_as(snap, parts):
        raise NotFound(
            f"{name} has been dropped. `clonefs undrop {name}` brings it back within its retention."
        )
    raise NotFound(f"there is no {LEVELS[len(parts)]} {name}. {_suggestion(snap, parts)}")


def find_table(snap: Snapshot, parts: Parts) -> Item:
    require_table_name(parts)
    return find(snap, parts)


def require_table_name(parts: Parts) -> None:
    if len(parts) != items.TABLE_DEPTH:
        raise InvalidInput(f"{'.'.join(parts)!r} is not a table's name, which is database.schema.table.")


def _suggestion(snap: Snapshot, parts: Parts) -> str:
    from difflib import get_close_matches

    parent, found = ROOT, []
    for name in parts:
        siblings = {item.name.lower(): item for item in items.children(snap, parent, limit=2000)}
        if not (close := get_close_matches(name.lower(), siblings, n=1, cutoff=0.75)):
            return "See `clonefs ls`."
        parent = siblings[close[0]].id
        found.append(siblings[close[0]].name)
    return f"Did you mean {'.'.join(found)}?"


def dropped_as(snap: Snapshot, parts: Parts) -> list[Item]:
    """The dropped items of this name, the last dropped first."""
    parents, found = [ROOT], []
    for name in parts:
        found = [item for parent in parents for item in items.named(snap, parent, name)]
        parents = [item.id for item in found]
    return sorted((item for item in found if item.dropped is not None), key=lambda item: -(item.dropped or 0))


def lineage(snap: Snapshot, item: Item) -> list[Item]:
    """The item and its parents up to the volume's root, dropped or not."""
    chain = [item]
    while chain[-1].depth and (parent := items.get(snap, chain[-1].parent)):
        chain.append(parent)
    return chain


def has_base_elsewhere(snap: Snapshot, item: Item) -> bool:
    """In another volume. 0.1.0 marked only the top of what it cloned, and gave the rest that volume's ids."""
    links = (link.base for link in lineage(snap, item) if link.base and link.base.item == ROOT)
    return item.base is not None and any(link.time == item.base.time for link in links)


def parts_of(snap: Snapshot, item: Item) -> Parts:
    return tuple(link.name for link in reversed(lineage(snap, item)) if link.depth)


def full_name(snap: Snapshot, item: Item) -> str:
    return ".".join(parts_of(snap, item)) or "the volume"


def subtree(snap: Snapshot, item: Item, *, dropped: bool = False) -> Iterator[tuple[Parts, Item]]:
    """The item and all below it with their names, parents first; with `dropped`, those too."""

    def descend(parts: Parts, item: Item) -> Iterator[tuple[Parts, Item]]:
        yield parts, item
        if not item.is_table:
            for child in (items.children_ever if dropped else items.children)(snap, item.id):
                yield from descend((*parts, child.name), child)

    return descend(parts_of(snap, item), item)


def tables_in(snap: Snapshot, item: Item, *, dropped: bool = False) -> list[tuple[Parts, Item]]:
    return [(parts, found) for parts, found in subtree(snap, item, dropped=dropped) if found.is_table]


def new_directory(txn: Transaction, parent: Attributes) -> Attributes:
    """What `mkdir` by the transaction's user would give."""
    actor = txn.actor
    return permissions.for_new(parent, stat.S_IFDIR | 0o777, actor.uid, actor.gid, actor.umask, txn.now)


def new_item(txn: Transaction, parent: Item, name: str, attributes: Attributes | None = None) -> Item:
    """An item that is not saved yet."""
    names.check_item_name(name, parent.depth + 1)
    attributes = attributes or new_directory(txn, parent.attributes)
    return Item(ItemId(txn.new_id()), parent.id, name, parent.depth + 1, attributes, txn.now, made_by=txn.seq)


def make_parents(txn: Transaction, parts: Parts) -> Item:
    """The database or schema that would hold `parts`, made if missing."""
    parent = by_id(txn, ROOT)
    for name in parts[:-1]:
        parent = items.child(txn, parent.id, name) or items.save(txn, None, new_item(txn, parent, name))
    return parent


def require_free(snap: Snapshot, parent: Item, name: str, hint: str = "Choose another name.") -> None:
    if taken := items.child(snap, parent.id, name):
        raise AlreadyExists(f"{full_name(snap, taken)} already exists. {hint}")


def has_namesake(snap: Snapshot, item: Item) -> bool:
    """For a transaction that swaps names, and so can check them only at its end."""
    return sum(other.dropped is None for other in items.named(snap, item.parent, item.name)) > 1


def require_writable(snap: Snapshot, item: Item) -> None:
    if item.read_only:
        raise ReadOnly(
            f"{full_name(snap, item)} is a snapshot, which cannot change. Clone it to get a writable table."
        )


def protector(snap: Snapshot, item: Item) -> Item | None:
    """The item itself or the parent that makes it protected."""
    return next((link for link in lineage(snap, item) if link.protected), None)


def require_unprotected(snap: Snapshot, item: Item, verb: str) -> None:
    if guard := protector(snap, item):
        raise Refused(
            f"cannot {verb} {full_name(snap, item)}: it is protected."
            f" Lift that with `clonefs set {full_name(snap, guard)} protected=false`."
        )


def set_attributes(txn: Transaction, item: Item, attributes: Attributes) -> Item:
    txn.touch(item.parent, (item.name,))
    return items.save(txn, item, replace(item, attributes=attributes))
