"""Leases as rows: who is using the volume, what they have seen, and what they use.

A lease has ended when its row is gone. Until then nobody has acted on its silence, so it may be renewed.
"""

from collections.abc import Collection

from msgspec import Struct, msgpack

from clonefs.catalog import items, objects
from clonefs.catalog.connection import rows_for, run_for
from clonefs.catalog.transaction import Actor, Snapshot, Transaction
from clonefs.catalog.values import LeaseId

DURATION_NS = 60 * 10**9


class Holder(Struct, frozen=True, omit_defaults=True):
    hostname: str
    #: Equal for processes whose ids mean the same.
    machine: str
    pid: int
    mount_point: str | None = None
    #: The name of the socket on which a mount answers commands.
    control: str | None = None
    read_only: bool = False
    #: The mount of a `run`.
    private: bool = False


class LeaseRow(Struct, frozen=True):
    id: LeaseId
    expires: int
    seen: int
    holder: Holder


def take(txn: Transaction, holder: Holder, seen: int) -> LeaseId:
    lease = LeaseId(txn.new_id())
    txn.db.run(
        "INSERT INTO leases (id, expires, seen, body) VALUES (?, ?, ?, ?)",
        (lease, txn.now + DURATION_NS, seen, msgpack.encode(holder)),
    )
    return lease


def renew(txn: Transaction, lease: LeaseId, holder: Holder, seen: int) -> bool:
    """False if the lease has ended."""
    return bool(
        txn.db.rows(
            "UPDATE leases SET expires = ?, seen = ?, body = ? WHERE id = ? RETURNING id",
            (txn.now + DURATION_NS, seen, msgpack.encode(holder), lease),
        )
    )


def is_live(snap: Snapshot, lease: LeaseId) -> bool:
    return bool(snap.db.rows("SELECT 1 FROM leases WHERE id = ?", (lease,)))


def set_pins(txn: Transaction, lease: LeaseId, pins: frozenset[int]) -> None:
    """Record the nodes and objects that a lease reads, and the tables in which it is writing."""
    recorded = {row[0] for row in txn.db.rows("SELECT id FROM pins WHERE lease = ?", (lease,))}
    run_for(txn.db, "DELETE FROM pins WHERE lease = ? AND id IN ({ids})", recorded - pins, lease)
    txn.db.run_many("INSERT INTO pins (id, lease) VALUES (?, ?)", [(pin, lease) for pin in pins - recorded])


def pinned(snap: Snapshot, actor: Actor, ids: Collection[int]) -> set[int]:
    """Those that any lease pins. The actor knows its own pins better than its last renewal does."""
    rows = rows_for(snap.db, "SELECT id FROM pins WHERE lease <> ? AND id IN ({ids})", ids, actor.lease or 0)
    return {row[0] for row in rows} | {pin for pin in ids if pin in actor.pins}


def is_pinned(txn: Transaction, pin: int) -> bool:
    return bool(pinned(txn, txn.actor, [pin]))


def everyone(snap: Snapshot) -> list[LeaseRow]:
    rows = snap.db.rows("SELECT id, expires, seen, body FROM leases ORDER BY id")
    return [
        LeaseRow(lease, expires, seen, msgpack.decode(body, type=Holder))
        for lease, expires, seen, body in rows
    ]


def seen_by_all(snap: Snapshot) -> int:
    """The last sequence number that every lease has reported."""
    [(seen,)] = snap.db.rows("SELECT MIN(seen) FROM leases")
    return snap.volume.seq if seen is None else int(seen)


def end(txn: Transaction, ended: Collection[LeaseId]) -> None:
    """End leases for good, and let go of all that they own."""
    run_for(txn.db, "DELETE FROM leases WHERE id IN ({ids})", ended)
    run_for(txn.db, "DELETE FROM pins WHERE lease IN ({ids})", ended)
    uploads = rows_for(txn.db, "SELECT id FROM objects WHERE state = 'uploading' AND lease IN ({ids})", ended)
    objects.give_up_uploads(txn, [row[0] for row in uploads])
    items.discard_views(txn, ended)
