"""Dropping, bringing back, renaming and expiring databases, schemas and tables."""

from msgspec.structs import replace

from clonefs.catalog import items, versions
from clonefs.catalog.entry import NOTHING, Parts
from clonefs.catalog.items import Item, Move
from clonefs.catalog.transaction import SHARED, Snapshot, Transaction
from clonefs.errors import InvalidInput, NotEmpty, NotFound, WrongLevel
from clonefs.tables import history, names, namespace, retention
from clonefs.tables.names import LEVELS
from clonefs.tables.times import HOUR, format_duration, format_instant


def drop(txn: Transaction, item: Item, *, recursive: bool = False) -> None:
    if not item.depth:
        raise InvalidInput("the volume itself cannot be dropped. Name a database, schema or table.")
    below = [found for _, found in namespace.subtree(txn, item)]
    if len(below) > 1 and not recursive:
        raise NotEmpty(f"{namespace.full_name(txn, item)} is not empty. Add -r to drop all that it holds.")
    for found in below:
        if found.protected or found is item:
            namespace.require_unprotected(txn, found, "drop")
    for found in below:
        mark_dropped(txn, history.capture(txn, found) if found.is_table else found)


def mark_dropped(txn: Transaction, item: Item, *, removed: bool = False) -> Item:
    """Let go of the head. The versions stay for the item's retention."""
    if txn.view == SHARED:
        retention.end_versions(txn, item, {item.version, item.whole_version})
    gone = replace(item, head=None, totals=NOTHING, first_change=None, last_change=None, writer=0)
    gone = replace(gone, dropped=txn.now, dropped_by=txn.seq, removed=removed)
    return items.save(txn, item, retention.scheduled(txn, gone))


def revive(txn: Transaction, item: Item, parent: Item, name: str) -> Item:
    """Bring back a dropped item's row, with its history and an empty head."""
    expires = item.expires if item.expires and item.expires > txn.now else None
    back = replace(item, parent=parent.id, name=name, dropped=None, removed=False, expires=expires)
    back = items.save(txn, item, retention.scheduled(txn, back))
    if txn.view == SHARED and item.is_table:
        versions.set_ended(txn, item.id, {item.version, item.whole_version}, None, None)
        if parent.id != item.parent:
            retention.reschedule(txn, back)
    return back


def predecessor(snap: Snapshot, parent: Item, name: str) -> Item | None:
    """The table that `rmdir` removed under this name, which the next one continues."""
    if parent.depth + 1 != items.TABLE_DEPTH:
        return None
    last = next(iter(namespace.dropped_as(snap, (*namespace.parts_of(snap, parent), name))), None)
    return last if last and last.removed and retention.can_return(snap, last) else None


def undrop(txn: Transaction, parts: Parts, new_parts: Parts | None = None) -> Item:
    name = ".".join(parts)
    if not (dropped := namespace.dropped_as(txn, parts)):
        state = (
            "exists and has not been dropped" if namespace.search(txn, parts) else "is not among the dropped"
        )
        raise NotFound(f"{name} {state}. See `clonefs ls --dropped`.")
    item = dropped[0]
    if not retention.can_return(txn, item) and not _lost_with(txn, item):
        raise NotFound(
            f"{name} was dropped at {format_instant(item.dropped or 0)}, and its retention of"
            f" {format_duration(retention.of(txn, item))} has passed."
        )
    _require_same_level(parts, new_parts or parts)
    return bring_back(txn, item, new_parts)


def bring_back(txn: Transaction, item: Item, new_parts: Parts | None = None) -> Item:
    parent = namespace.make_parents(txn, new_parts) if new_parts else _former_parent(txn, item)
    name = new_parts[-1] if new_parts else item.name
    namespace.require_free(txn, parent, name, "Bring the dropped one back under another name, with --as.")
    return _bring_back_into(txn, item, parent, name)


def _former_parent(txn: Transaction, item: Item) -> Item:
    """The parent itself if it can be had, since its permissions guard the item; else its successor."""
    parent = items.get(txn, item.parent)
    assert parent is not None, "a parent is collected only after its children"
    if parent.dropped is None:
        return parent
    above = _former_parent(txn, parent)
    return items.child(txn, above.id, parent.name) or revive(txn, parent, above, parent.name)


def _bring_back_into(txn: Transaction, item: Item, parent: Item, name: str) -> Item:
    lost = _lost_with(txn, item)
    back = items.update(txn, revive(txn, item, parent, name), made_by=txn.seq, unfinished=None)
    for child in lost:
        _bring_back_into(txn, child, back, child.name)
    if item.is_table:
        last = versions.get(txn, item.id, item.whole_version or item.version)
        if last:
            back = items.update(txn, back, head=last.root, totals=last.totals, metadata=last.metadata)
        back = history.commit(txn, back, "undrop")
    return back


def _lost_with(snap: Snapshot, item: Item) -> list[Item]:
    """The children that went with a dropped item: in the same `drop -r`, or just before it in an `rm -r`."""
    lost = {}
    for child in sorted(items.children_ever(snap, item.id), key=lambda child: child.dropped or 0):
        swept = item.removed and child.removed and (item.dropped or 0) - (child.dropped or 0) < HOUR
        if (swept or child.dropped == item.dropped) and (
            retention.can_return(snap, child) or _lost_with(snap, child)
        ):
            lost[child.name] = child
    return list(lost.values())


def rename(txn: Transaction, parts: Parts, new_parts: Parts) -> Item:
    item = namespace.find(txn, parts)
    _require_same_level(parts, new_parts)
    parent = namespace.make_parents(txn, new_parts)
    namespace.require_free(txn, parent, new_parts[-1])
    return move(txn, item, parent, new_parts[-1])


def swap(txn: Transaction, first: Item, second: Item) -> None:
    _require_same_level(namespace.parts_of(txn, first), namespace.parts_of(txn, second))
    if first.id != second.id:
        move(txn, first, namespace.by_id(txn, second.parent), second.name)
        move(txn, second, namespace.by_id(txn, first.parent), first.name)


def move(txn: Transaction, item: Item, parent: Item, name: str) -> Item:
    """Give an item another name, which the caller has made sure is free by the end of the transaction."""
    names.check_item_name(name, item.depth)
    before = retention.of(txn, item)
    if parent.id != item.parent and not item.protected:
        namespace.require_unprotected(txn, item, "move")
    if item.protected and item.retention is None and retention.of(txn, parent) < before:
        namespace.require_unprotected(txn, item, "shorten the retention of")
    moved = items.update(txn, item, parent=parent.id, name=name, moved=Move(txn.seq, item.parent, item.name))
    retention.reschedule(txn, moved, before)
    return moved


def _require_same_level(first: Parts, second: Parts) -> None:
    if len(first) != len(second) or not first:
        raise WrongLevel(
            f"{'.'.join(first)!r} names a {LEVELS[len(first)]} and {'.'.join(second)!r} a"
            f" {LEVELS[len(second)]}. Both must be of one kind."
        )


def attend_to_due(txn: Transaction, limit: int) -> int:
    """Drop live items that have expired, and accept tables that have stayed empty. Says how many it saw."""
    due = items.due(txn, limit, dropped=False)
    for listed in due:
        item = items.get(txn, listed.id)
        if item is None or item.dropped is not None:
            continue
        if item.expires is not None and item.expires <= txn.now:
            below = [found for _, found in namespace.subtree(txn, item)]
            if not namespace.protector(txn, item) and not any(found.protected for found in below):
                drop(txn, item, recursive=True)
                continue
        elif item.is_table:
            item = history.capture(txn, item)
        if item.due is not None and item.due <= txn.now:
            items.update(txn, item, due=txn.now + HOUR)
    return len(due)
