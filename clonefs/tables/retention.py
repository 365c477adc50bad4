"""How long versions and dropped tables are kept, and when the collector must next look at an item."""

from msgspec.structs import replace

from clonefs.catalog import items, versions
from clonefs.catalog.items import Item
from clonefs.catalog.transaction import SHARED, Snapshot, Transaction
from clonefs.errors import Refused
from clonefs.tables import namespace
from clonefs.tables.times import DAY, HOUR, format_duration

DEFAULT = 7 * DAY
#: An emptied table is more often a job half done than meant, so it counts as whole only after this long.
EMPTY_UNTIL_WHOLE = HOUR


def of(snap: Snapshot, item: Item) -> int:
    if item.retention is not None:
        return item.retention
    return next(
        (link.retention for link in namespace.lineage(snap, item) if link.retention is not None), DEFAULT
    )


def can_return(snap: Snapshot, item: Item) -> bool:
    """Whether a dropped item is still within its retention."""
    if item.dropped is None or item.dropped + of(snap, item) <= snap.now:
        return False
    return all(versions.get(snap, item.id, number) for number in {item.version, item.whole_version} - {0})


def scheduled(snap: Snapshot, item: Item) -> Item:
    """The item with its `due` time brought up to date."""
    if item.dropped is not None:
        return replace(item, due=item.dropped + of(snap, item))
    times = [] if item.expires is None else [item.expires]
    if item.unfinished == "emptied" and (newest := versions.get(snap, item.id, item.version)):
        times.append(newest.time + EMPTY_UNTIL_WHOLE)
    return replace(item, due=min(times, default=None))


def end_versions(txn: Transaction, item: Item, numbers: set[int]) -> None:
    """Start the retention of versions that have just stopped being current."""
    if numbers := numbers - {0}:
        tagged = numbers & set(item.tags.values())
        versions.set_ended(txn, item.id, numbers - tagged, txn.now, txn.now + of(txn, item))
        versions.set_ended(txn, item.id, tagged, txn.now, None)


def reschedule(txn: Transaction, top: Item, before: int | None = None) -> None:
    """Apply the retention that `top` has now to it and to all that follow it. `before` is what it had."""
    if txn.view != SHARED or before == (now := of(txn, top)):
        return

    def descend(item: Item) -> None:
        if before is not None and now < before and (guard := namespace.protector(txn, item)):
            raise Refused(
                f"cannot shorten the retention of {namespace.full_name(txn, item)} from"
                f" {format_duration(before)}: it is protected. Lift that with `clonefs set"
                f" {namespace.full_name(txn, guard)} protected=false`."
            )
        if item.is_table:
            versions.reschedule(txn, item.id, now, set(item.tags.values()))
            txn.touch(item.id, None)
        if item.dropped is not None:
            items.save(txn, item, scheduled(txn, item))
        for child in () if item.is_table else items.children_ever(txn, item.id):
            if child.retention is None:
                descend(child)

    descend(top)
