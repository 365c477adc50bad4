"""Versions as rows. A version is a root pointer with the table's metadata."""

from collections.abc import Collection, Iterable
from typing import Literal

from msgspec import Struct, msgpack
from msgspec.structs import replace

from clonefs.catalog import counts
from clonefs.catalog.connection import rows_for, run_for
from clonefs.catalog.entry import Totals
from clonefs.catalog.metadata import Metadata
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.values import ItemId, NodeId

Kind = Literal["commit", "auto", "partial"]


class Version(Struct, frozen=True, omit_defaults=True):
    """A stored format, but for the last two fields, which are columns."""

    id: int
    item: ItemId
    number: int
    time: int
    kind: Kind
    operation: str
    message: str
    author: str
    transaction: int
    root: NodeId | None
    totals: Totals
    metadata: Metadata
    #: When it stopped being the newest version, or the newest whole one.
    ended: int | None = None
    #: When retention lets go of it.
    expires: int | None = None


_decode = msgpack.Decoder(Version).decode


def _select(snap: Snapshot, where: str, *params: object) -> list[Version]:
    rows = snap.db.rows(f"SELECT body, ended, expires FROM versions WHERE {where}", params)
    return [replace(_decode(body), ended=ended, expires=expires) for body, ended, expires in rows]


def _first(snap: Snapshot, where: str, *params: object) -> Version | None:
    return next(iter(_select(snap, f"{where} LIMIT 1", *params)), None)


def get(snap: Snapshot, item: ItemId, number: int) -> Version | None:
    """A version that has not been collected, though it may have expired."""
    return _first(snap, "item = ? AND number = ?", item, number)


def retained(snap: Snapshot, item: ItemId, newest: int, limit: int | None = None) -> list[Version]:
    """The versions up to the number `newest` that have not expired, newest first."""
    where = "item = ? AND number <= ? AND (expires IS NULL OR expires > ?) ORDER BY number DESC LIMIT ?"
    return _select(snap, where, item, newest, snap.now, 1 << 62 if limit is None else limit)


def everything(snap: Snapshot, item: ItemId) -> list[Version]:
    """Every version that has not been collected, oldest first."""
    return _select(snap, "item = ? ORDER BY number", item)


def oldest_retained(snap: Snapshot, item: ItemId) -> Version | None:
    return _first(snap, "item = ? AND (expires IS NULL OR expires > ?) ORDER BY number", item, snap.now)


def whole_at(snap: Snapshot, item: ItemId, instant: int, newest: int) -> Version | None:
    # One transaction can make two versions of a table.
    where = "item = ? AND whole = 1 AND time <= ? AND number <= ? ORDER BY time DESC, id DESC"
    return _first(snap, where, item, instant, newest)


def whole_after(snap: Snapshot, item: ItemId, instant: int) -> Version | None:
    return _first(snap, "item = ? AND whole = 1 AND time > ? ORDER BY time, id", item, instant)


def of_transaction(snap: Snapshot, seq: int) -> list[Version]:
    return _select(snap, "txn = ? ORDER BY id", seq)


def add(txn: Transaction, version: Version) -> None:
    counts.repoint(txn, None, version.root)
    whole = int(version.kind != "partial")
    columns = (version.id, version.item, version.number, version.time, whole, version.transaction)
    txn.db.run(
        "INSERT INTO versions (id, item, number, time, whole, txn, root, body) VALUES (?, ?, ?, ?, ?, ?, ?,"
        " ?)",
        (*columns, version.root, msgpack.encode(version)),
    )
    txn.journal("versions", version.id)


def set_ended(
    txn: Transaction, item: ItemId, numbers: Iterable[int], ended: int | None, expires: int | None
) -> None:
    """Note that these versions are no longer current or, with `None`, that they are again."""
    rows = rows_for(
        txn.db,
        "UPDATE versions SET ended = ?, expires = ? WHERE item = ? AND number IN ({ids}) RETURNING id",
        numbers,
        ended,
        expires,
        item,
    )
    txn.journal("versions", *(row[0] for row in rows))


def reschedule(txn: Transaction, item: ItemId, retention: int, tagged: Collection[int]) -> None:
    """Recompute when versions expire. Like the counts, that is derived and not journaled."""
    txn.db.run("UPDATE versions SET expires = ended + ? WHERE item = ?", (retention, item))
    run_for(txn.db, "UPDATE versions SET expires = NULL WHERE item = ? AND number IN ({ids})", tagged, item)


def expired(snap: Snapshot, limit: int) -> list[int]:
    return [
        row[0]
        for row in snap.db.rows("SELECT id FROM versions WHERE expires <= ? LIMIT ?", (snap.now, limit))
    ]


def ids_of(snap: Snapshot, item: ItemId, limit: int = 1 << 62) -> list[int]:
    return [row[0] for row in snap.db.rows("SELECT id FROM versions WHERE item = ? LIMIT ?", (item, limit))]


def delete(txn: Transaction, ids: Collection[int]) -> None:
    for item, root in rows_for(txn.db, "DELETE FROM versions WHERE id IN ({ids}) RETURNING item, root", ids):
        counts.repoint(txn, root, None)
        txn.touch(item, None)
    txn.journal("versions", *ids)
