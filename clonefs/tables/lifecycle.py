"""Dropping, bringing back, renaming and expiring databases, schemas and tables."""

from msgspec.structs import replace

from clonefs.catalog import items, versions
from clonefs.catalog.entry import Parts
from clonefs.catalog.items import Item, Move, Stay
from clonefs.catalog.transaction import SHARED, Snapshot, Transaction
from clonefs.catalog.values import ItemId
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
    gone = replace(item.headless(), dropped=txn.now, dropped_by=txn.seq, removed=removed)
    return items.save(txn, item, retention.scheduled(txn, gone))


def set_spent(txn: Transaction, clone_id: ItemId, seq: int) -> None:
    """Say which transaction has seen to a clone's drop, so that no `publish` repeats it; 0 for none."""
    if (clone := items.get(txn, clone_id)) and clone.base:
        items.update(txn, clone, base=replace(clone.base, spent_by=seq))


def revive(txn: Transaction, item: Item, parent: Item, name: str, *, overwriting: bool = False) -> Item:
    """Bring back a dropped item's row, with its history and an empty head."""
    expires = item.expires if item.expires and item.expires > txn.now else None
    back = replace(item, parent=parent.id, name=name, dropped=None, removed=False, expires=expires)
    if item.base and item.base.spent_by == item.dropped_by:
        back = replace(back, base=replace(item.base, spent_by=0))
    # To make again what `rmdir` removed is to overwrite it, and the name has stood for it all along.
    if not (overwriting and item.parent == parent.id):
        back = replace(back, stays=_stays_until_now(txn, item))
    back = items.save(txn, item, retention.scheduled(txn, back))
    if txn.view == SHARED and item.is_table:
        versions.set_ended(txn, item.id, {item.version, item.whole_version}, None, None)
    if parent.id != item.parent:
        retention.reschedule(txn, back)
    return back


def _stays_until_now(txn: Transaction, item: Item) -> tuple[Stay, ...]:
    """For an item that is about to be renamed or brought back."""
    ended = [Stay(item.dropped or txn.now, item.parent, item.name)]
    if item.dropped is not None:
        ended.append(Stay(txn.now, item.parent, ""))
    # A table may keep its history for longer than its schema does, or have left one that keeps it longer.
    concerned = [*_parents_ever(txn, item), *(one for _, one in namespace.subtree(txn, item, dropped=True))]
    horizon = txn.now - max(retention.of(txn, one) for one in concerned)
    tagged = {_stay_at(item, above.tags[tag]) for tag in item.tags for above in tagged_with(txn, item, tag)}
    stays: list[Stay] = []
    for stay in item.stays:
        if stay.until > horizon or stay in tagged:
            stays.append(stay)
        else:
            # A blank stays in its place, or the next name would seem to reach back over this one's time.
            first = stays.pop() if stays and not stays[-1].name else stay
            stays.append(Stay(stay.until, first.parent, ""))
    return (*stays, *ended)


def _parents_ever(snap: Snapshot, item: Item) -> list[Item]:
    ids = {item.parent, *(stay.parent for stay in item.stays)}
    return [parent for one in sorted(ids) if (parent := items.get(snap, one))]


def _stay_at(item: Item, instant: int) -> Stay | None:
    return next((stay for stay in item.stays if instant < stay.until), None)


def place_at(item: Item, instant: int) -> tuple[ItemId, str] | None:
    """The parent and the name that an item had, unless it was dropped or not made yet."""
    if instant < item.created:
        return None
    if stay := _stay_at(item, instant):
        return (stay.parent, stay.name) if stay.name else None
    return (item.parent, item.name) if item.dropped is None or instant < item.dropped else None


def arrival(item: Item, instant: int) -> int:
    """When an item came to the place that it had at this instant."""
    return max((stay.until for stay in item.stays if stay.until <= instant), default=item.created)


def tagged_with(snap: Snapshot, item: Item, tag: str) -> list[Item]:
    """The schemas or databases that held the item when they got this tag, and that can still be had."""
    return [
        above
        for above in _parents_ever(snap, item)
        if tag in above.tags and (place := place_at(item, above.tags[tag])) and place[0] == above.id
        if above.dropped is None or retention.can_return(snap, above) or is_part_of_tag(snap, above)
    ]


def is_part_of_tag(snap: Snapshot, item: Item) -> bool:
    """If so, a dropped item and its tagged versions outlast its retention."""
    return any(tagged_with(snap, item, tag) for tag in item.tags)


def awaits_publish(snap: Snapshot, item: Item) -> bool:
    """A dropped item's row alone tells `publish` that a cloned schema or database has lost it."""
    if item.base is None or item.base.spent_by:
        return False
    if not item.stays and not f".{item.base.name}".endswith(f".{item.name}"):
        # Made under another name, as a backup is.
        return False
    base = items.get(snap, item.base.item)
    if base is None or base.dropped is not None:
        return False
    around_base = {link.id for link in namespace.lineage(snap, base) if link.depth}
    # It may have been moved to another schema of the clone first.
    nearest_live = (
        next(link for link in namespace.lineage(snap, parent) if link.dropped is None)
        for parent in _parents_ever(snap, item)
    )
    return any(above.base and above.base.item in around_base for above in nearest_live)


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
    parent = namespace.make_parents(txn, new_parts) if new_parts else standing_for(txn, item.parent)
    new_name = (new_parts or parts)[-1]
    namespace.require_free(txn, parent, new_name, "Bring the dropped one back under another name, with --as.")
    return _bring_back_into(txn, item, parent, new_name)


def standing_for(txn: Transaction, container_id: ItemId) -> Item:
    """The container itself if it can be had, as its permissions guard what it held; else its successor."""
    container = items.get(txn, container_id)
    assert container is not None, "a parent is collected only after its children"
    if container.dropped is None:
        return container
    above = standing_for(txn, container.parent)
    return items.child(txn, above.id, container.name) or revive(txn, container, above, container.name)


def _bring_back_into(txn: Transaction, item: Item, parent: Item, name: str) -> Item:
    lost = _lost_with(txn, item)
    back = bring_back_alone(txn, item, parent, name)
    for child in lost:
        _bring_back_into(txn, child, back, child.name)
    return back


def bring_back_alone(txn: Transaction, item: Item, parent: Item, name: str) -> Item:
    """A table with its last whole version, or an empty schema or database. The caller sees to the name."""
    back = items.update(txn, revive(txn, item, parent, name), made_by=txn.seq, unfinished=None)
    if not item.is_table:
        return back
    if last := versions.get(txn, item.id, item.whole_version or item.version):
        back = items.update(txn, back, head=last.root, totals=last.totals, metadata=last.metadata)
    return history.commit(txn, back, "undrop")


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
    last, stays = Move(txn.seq, item.parent, item.name), _stays_until_now(txn, item)
    moved = items.update(txn, item, parent=parent.id, name=name, moved=last, stays=stays)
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
                for gone in below:
                    # Nobody chose to drop their bases.
                    set_spent(txn, gone.id, txn.seq)
                continue
        elif item.is_table:
            item = history.capture(txn, item)
        if item.due is not None and item.due <= txn.now:
            items.update(txn, item, due=txn.now + HOUR)
    return len(due)
