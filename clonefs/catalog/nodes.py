"""Nodes as rows: load, write, seal and free."""

from collections.abc import Iterable

from msgspec import msgpack, structs

from clonefs.catalog import counts
from clonefs.catalog.connection import rows_for, run_for
from clonefs.catalog.entry import Entry, Node
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.values import NodeId
from clonefs.errors import Collected

_decode = msgpack.Decoder(Entry).decode


def load(snap: Snapshot, node_id: NodeId) -> Node:
    if node := snap.cached_node(node_id):
        return node
    rows = snap.db.rows(
        "SELECT level, sealed, body FROM nodes JOIN entries ON node = id WHERE id = ? ORDER BY name",
        (node_id,),
    )
    if not rows:
        raise Collected("that version has been collected. See `clonefs log` for those that remain.")
    node = Node(node_id, rows[0][0], bool(rows[0][1]), [_decode(row[2]) for row in rows])
    snap.cache_node(node)
    return node


def write(txn: Transaction, old: Node | None, level: int, entries: list[Entry]) -> NodeId:
    """A node with these entries: `old` itself if it is unsealed, else a new one."""
    if old is None or old.sealed:
        old = Node(NodeId(txn.new_id()), level, False, [])
        txn.db.run(
            "INSERT INTO nodes (id, level, sealed, released) VALUES (?, ?, 0, ?)", (old.id, level, txn.seq)
        )
    before = {entry.name: entry for entry in old.entries}
    changed = []
    for entry in entries:
        previous = before.pop(entry.name, None)
        if previous is not entry and previous != entry:
            changed.append(entry)
            _count(txn, entry, +1)
            if previous:
                _count(txn, previous, -1)
    for removed in before.values():
        _count(txn, removed, -1)
    run_for(txn.db, "DELETE FROM entries WHERE node = ? AND name IN ({ids})", before, old.id)
    txn.db.run_many(
        "INSERT INTO entries (node, name, child, object, body) VALUES (?, ?, ?, ?, ?)"
        " ON CONFLICT (node, name) DO UPDATE"
        " SET child = excluded.child, object = excluded.object, body = excluded.body",
        [(old.id, entry.name, entry.child, entry.object, msgpack.encode(entry)) for entry in changed],
    )
    txn.cache_node(Node(old.id, level, False, entries))
    return old.id


def _count(txn: Transaction, entry: Entry, step: int) -> None:
    if entry.child is not None:
        txn.node_counts[entry.child] += step
    elif entry.object is not None:
        txn.object_counts[entry.object] += step


def seal(txn: Transaction, *roots: NodeId | None) -> None:
    """Make trees safe to share. Below a sealed node all are sealed, so the cost follows the changes."""
    level = {root for root in roots if root is not None}
    while sealed := [
        row[0]
        for row in rows_for(
            txn.db, "UPDATE nodes SET sealed = 1 WHERE sealed = 0 AND id IN ({ids}) RETURNING id", level
        )
    ]:
        for node_id in sealed:
            if node := txn.nodes.get(node_id):
                txn.cache_node(structs.replace(node, sealed=True))
        below = rows_for(txn.db, "SELECT child, object FROM entries WHERE node IN ({ids})", sealed)
        new_objects = rows_for(
            txn.db,
            "UPDATE objects SET journaled = 1 WHERE journaled = 0 AND id IN ({ids}) RETURNING id",
            {row[1] for row in below if row[1] is not None},
        )
        txn.journal("nodes", *sealed)
        txn.journal("objects", *(row[0] for row in new_objects))
        level = {row[0] for row in below if row[0] is not None}


def garbage(snap: Snapshot, seen_by_all: int, limit: int) -> list[NodeId]:
    """Nodes that nothing points at, that every lease knows so of, and that none uses."""
    # Freeing is for good, so a damaged count alone must not be enough.
    rows = snap.db.rows(
        f"SELECT id FROM nodes WHERE refs = 0 AND released <= ? AND {counts.TRUE_COUNT['nodes']} = 0"
        " AND NOT EXISTS (SELECT 1 FROM pins WHERE pins.id = nodes.id) LIMIT ?",
        (seen_by_all, limit),
    )
    return [row[0] for row in rows]


def free(txn: Transaction, node_ids: Iterable[NodeId]) -> None:
    """Delete nodes that `garbage` named, which lets go of whatever they point at."""
    node_ids = list(node_ids)
    counts.settle(txn)
    for child, stored in rows_for(
        txn.db, "DELETE FROM entries WHERE node IN ({ids}) RETURNING child, object", node_ids
    ):
        if child is not None:
            txn.node_counts[child] -= 1
        elif stored is not None:
            txn.object_counts[stored] -= 1
    counts.settle(txn, unseen=False)
    freed = rows_for(txn.db, "DELETE FROM nodes WHERE id IN ({ids}) RETURNING id, sealed", node_ids)
    txn.journal("nodes", *(node_id for node_id, sealed in freed if sealed))
