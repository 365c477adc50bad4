"""Reference counts. They follow rows: whoever writes or deletes a pointer says so here."""

from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

from clonefs.catalog.connection import Connection, rows_for, run_for
from clonefs.catalog.transaction import Transaction
from clonefs.catalog.values import NodeId, ObjectId
from clonefs.errors import Collected

Id = TypeVar("Id", NodeId, ObjectId)

#: For a row of each counted table, the pointers to it that there really are.
TRUE_COUNT = {
    "nodes": "(SELECT COUNT(*) FROM entries WHERE child = nodes.id)"
    " + (SELECT COUNT(*) FROM items WHERE head = nodes.id)"
    " + (SELECT COUNT(*) FROM versions WHERE root = nodes.id)",
    "objects": "(SELECT COUNT(*) FROM entries WHERE object = objects.id)",
}


def repoint(txn: Transaction, old: NodeId | None, new: NodeId | None) -> None:
    if old is not None:
        txn.node_counts[old] -= 1
    if new is not None:
        txn.node_counts[new] += 1


def settle(txn: Transaction, *, unseen: bool = True) -> None:
    """Write the transaction's count changes.

    The collector passes `unseen=False`: what it lets go of, every lease already knew to be unreachable.
    """
    released = txn.seq if unseen else None
    _apply(txn.db, "nodes", "", txn.node_counts, released)
    _apply(txn.db, "objects", "state = 'live' AND", txn.object_counts, released)


def recount(txn: Transaction, table: str, ids: Iterable[int] | None = None) -> None:
    """Set the counts of these rows, or of all, from the pointers that there are."""
    settle(txn)
    update = f"UPDATE {table} SET refs = {TRUE_COUNT[table]}, released = ?"
    if ids is None:
        txn.db.run(update, (txn.seq,))
    else:
        run_for(txn.db, f"{update} WHERE id IN ({{ids}})", ids, txn.seq)


def _apply(db: Connection, table: str, usable: str, changes: Counter[Id], released: int | None) -> None:
    by_step: dict[int, list[Id]] = {}
    for row, step in changes.items():
        by_step.setdefault(step, []).append(row)
    changes.clear()
    update = f"UPDATE {table} SET refs = refs + ?"
    for step, ids in by_step.items():
        if step > 0:
            found = rows_for(db, f"{update} WHERE {usable} id IN ({{ids}}) RETURNING id", ids, step)
            if len(found) != len(ids):
                raise Collected("the data to be shared was collected meanwhile. Try again.")
        elif step < 0 and released is None:
            run_for(db, f"{update} WHERE id IN ({{ids}})", ids, step)
        elif step < 0:
            run_for(db, f"{update}, released = ? WHERE id IN ({{ids}})", ids, step, released)
