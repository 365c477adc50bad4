"""Databases, schemas and tables as rows. Each view has its own copy of them."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, msgpack
from msgspec.structs import replace

from clonefs.catalog import counts
from clonefs.catalog.connection import rows_for
from clonefs.catalog.entry import NOTHING, Attributes, Totals
from clonefs.catalog.metadata import Metadata
from clonefs.catalog.transaction import SHARED, Snapshot, Transaction
from clonefs.catalog.values import ItemId, LeaseId, NodeId

ROOT = ItemId(1)
TABLE_DEPTH = 3
#: `Item.writer` once more than one process, or an unknown one, has written.
SEVERAL_WRITERS = -1

Unfinished = Literal["open", "scratch", "footerless", "emptied"]


class Claim(Struct, frozen=True, array_like=True):
    """Whoever made a clone owns every file whose owner was set before `time`."""

    uid: int
    time: int


class Base(Struct, frozen=True, omit_defaults=True):
    """What an item was cloned from. It holds no reference: a clone is independent."""

    item: ItemId
    name: str
    version: int
    time: int
    #: This table's version when it was cloned or last published: what `publish` measures changes from.
    fork: int = 0
    #: The base's version at that moment.
    published: int = 0
    #: The base's version that equals `fork`, if there is one.
    twin: int | None = None
    #: The first table of its line of clones, which outlives those between as a name. 0 if that is `item`.
    family: ItemId = ItemId(0)
    #: The transaction that published this item's drop. The link is void unless that is undone.
    spent_by: int = 0


class Move(Struct, frozen=True, array_like=True):
    """An item's last rename, and where it was before."""

    transaction: int
    parent: ItemId
    name: str


class Stay(Struct, frozen=True, array_like=True):
    """Where an item was until a rename or an undrop. The name is empty if it was dropped, or is forgotten."""

    until: int
    parent: ItemId
    name: str


class Item(Struct, frozen=True, omit_defaults=True):
    """The volume's root (depth 0), a database, a schema or a table (depth 3). A stored format."""

    id: ItemId
    parent: ItemId
    name: str
    depth: int
    attributes: Attributes
    created: int
    metadata: Metadata = Metadata()

    head: NodeId | None = None
    totals: Totals = NOTHING
    #: The numbers of the newest version and of the newest whole one; 0 for none.
    version: int = 0
    whole_version: int = 0
    #: When the head first and last changed, while no version holds it.
    first_change: int | None = None
    last_change: int | None = None
    #: The process that wrote what no version holds; 0 if the changes are all removals.
    writer: int = 0
    #: Why the newest version is partial.
    unfinished: Unfinished | None = None
    #: A table's name versions. A schema's or database's name the instant at which its members were tagged.
    tags: dict[str, int] = {}

    base: Base | None = None
    claim: Claim | None = None
    read_only: bool = False
    protected: bool = False
    #: Nanoseconds; `None` follows the parent.
    retention: int | None = None
    expires: int | None = None
    dropped: int | None = None
    #: Dropped by `rmdir`, so that the next table of its name continues it.
    removed: bool = False
    #: When the collector must next look at it.
    due: int | None = None

    #: The transactions that last made it (or brought it back), dropped it and renamed it, for their undoing.
    made_by: int = 0
    dropped_by: int = 0
    moved: Move | None = None
    #: Oldest first. Their names are kept as far back as its retention reaches, or a tag.
    stays: tuple[Stay, ...] = ()

    @property
    def is_table(self) -> bool:
        return self.depth == TABLE_DEPTH

    @property
    def is_dirty(self) -> bool:
        return self.last_change is not None

    def headless(self) -> "Item":
        return replace(self, head=None, totals=NOTHING, first_change=None, last_change=None, writer=0)


decode = msgpack.Decoder(Item).decode
_AS_READ = "view = ? AND id = ? AND COALESCE(head, 0) = ?"


def _select(snap: Snapshot, where: str, *params: object) -> list[Item]:
    rows = snap.db.rows(f"SELECT body FROM items WHERE view = ? AND {where}", (snap.view, *params))
    return [decode(row[0]) for row in rows]


def get(snap: Snapshot, item: ItemId) -> Item | None:
    """An item, dropped or not."""
    return next(iter(_select(snap, "id = ?", item)), None)


def named(snap: Snapshot, parent: ItemId, name: str) -> list[Item]:
    """Every item that has or had this name when it was dropped."""
    return _select(snap, "parent = ? AND name = ?", parent, name)


def child(snap: Snapshot, parent: ItemId, name: str) -> Item | None:
    return next(iter(_select(snap, "parent = ? AND name = ? AND dropped IS NULL", parent, name)), None)


def children(snap: Snapshot, parent: ItemId, start: str = "", limit: int = 1 << 62) -> list[Item]:
    where = "parent = ? AND name >= ? AND dropped IS NULL ORDER BY name LIMIT ?"
    return _select(snap, where, parent, start, limit)


def children_ever(snap: Snapshot, parent: ItemId) -> list[Item]:
    """Children, the dropped ones included."""
    return _select(snap, "parent = ? ORDER BY name, id", parent)


def everything(snap: Snapshot) -> list[Item]:
    return _select(snap, "id > 0 ORDER BY id")


def unsettled(snap: Snapshot) -> list[Item]:
    """Live tables whose head is no whole version."""
    rows = snap.db.rows("SELECT body FROM items WHERE unsettled IS NOT NULL")
    return [decode(row[0]) for row in rows]


def due(snap: Snapshot, limit: int, *, dropped: bool) -> list[Item]:
    rows = snap.db.rows(
        f"SELECT body FROM items WHERE due <= ? AND dropped IS {'NOT' if dropped else ''} NULL ORDER BY due"
        " LIMIT ?",
        (snap.now, limit),
    )
    return [decode(row[0]) for row in rows]


def logical_bytes(snap: Snapshot) -> int:
    [(size,)] = snap.db.rows("SELECT SUM(bytes) FROM items WHERE view = ? AND dropped IS NULL", (snap.view,))
    return int(size or 0)


def save(txn: Transaction, old: Item | None, new: Item) -> Item:
    """Write a row that was `old` (`None` if it is new), and count, log and journal the change."""
    counts.repoint(txn, old.head if old else None, new.head)
    # Only the shared view is ever versioned or collected.
    shared = txn.view == SHARED
    waits = shared and new.dropped is None and (new.is_dirty or new.unfinished is not None)
    columns = (new.parent, new.name, new.dropped, new.head, new.totals.bytes, 1 if waits else None)
    values = (*columns, new.due if shared else None, msgpack.encode(new), txn.view, new.id)
    if old is None:
        _change_row(
            txn,
            new,
            "INSERT INTO items (parent, name, dropped, head, bytes, unsettled, due, body, view, id)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
            *values,
        )
    else:
        assignments = (
            "parent = ?, name = ?, dropped = ?, head = ?, bytes = ?, unsettled = ?, due = ?, body = ?"
        )
        _change_row(txn, new, f"UPDATE items SET {assignments} WHERE {_AS_READ}", *values, old.head or 0)
    if shared and (old is None or _journaled(old) != _journaled(new)):
        txn.journal("items", new.id)
        txn.touch(new.id, None)
    if old is None or (old.parent, old.name, old.dropped) != (new.parent, new.name, new.dropped):
        for place in filter(None, (old, new)):
            txn.touch(place.parent, (place.name,))
    elif old.claim != new.claim:
        txn.touch(new.id)
    return new


def _change_row(txn: Transaction, item: Item, sql: str, *params: object) -> None:
    # Counts follow the head that the caller read. Were that stale, data in use could be freed.
    if not txn.db.rows(f"{sql} RETURNING id", params):
        raise AssertionError(f"the row of {item.name!r} ({item.id}) has changed since it was read")


def update(txn: Transaction, item: Item, **changes: object) -> Item:
    return save(txn, item, replace(item, **changes))


def _journaled(item: Item) -> Item:
    """What recovery needs of a row: it sets the head to the newest version."""
    return replace(item.headless(), attributes=replace(item.attributes, mtime=0, ctime=0))


def delete(txn: Transaction, item: Item) -> None:
    counts.repoint(txn, item.head, None)
    _change_row(txn, item, f"DELETE FROM items WHERE {_AS_READ}", txn.view, item.id, item.head or 0)
    if txn.view == SHARED:
        txn.journal("items", item.id)


def fork_view(txn: Transaction, view: LeaseId) -> None:
    """Give a lease its own copy of every item. The caller has sealed every head.

    A second copy, under the negated id, keeps how each began.
    """
    for copy in (view, -view):
        for (head,) in txn.db.rows(
            "INSERT INTO items (view, id, parent, name, dropped, head, bytes, body)"
            " SELECT CAST(? AS BIGINT), id, parent, name, dropped, head, bytes, body FROM items"
            " WHERE view = 0 RETURNING head",
            (copy,),
        ):
            counts.repoint(txn, None, head)


def changed_in_view(snap: Snapshot, view: LeaseId) -> list[tuple[Item | None, Item]]:
    """How each item that differs began and is now, parents first."""
    rows = snap.db.rows(
        "SELECT began.body, now.body FROM items AS now LEFT JOIN items AS began"
        " ON began.view = ? AND began.id = now.id"
        " WHERE now.view = ? AND (began.body IS NULL OR began.body <> now.body) ORDER BY now.id",
        (-view, view),
    )
    return sorted(
        ((began and decode(began), decode(now)) for began, now in rows), key=lambda pair: pair[1].depth
    )


def discard_views(txn: Transaction, views: Iterable[LeaseId]) -> None:
    copies = [copy for view in views for copy in (view, -view)]
    for (head,) in rows_for(txn.db, "DELETE FROM items WHERE view IN ({ids}) RETURNING head", copies):
        counts.repoint(txn, head, None)
