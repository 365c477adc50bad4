"""A tree built over many transactions, out of everybody's sight, to become a version in one."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Self, TypeVar

from clonefs.catalog import items, leases, nodes, tree
from clonefs.catalog.entry import Attributes, Entry, Parts
from clonefs.catalog.items import TABLE_DEPTH, Item
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.values import ItemId, NodeId
from clonefs.errors import ClonefsError, LeaseEnded
from clonefs.tables.engine import Engine

T = TypeVar("T")


class Drafts:
    """Hidden, counted heads that this process's lease owns. If it dies, the collector frees them."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._view = engine.lease.current()
        self._ids: list[ItemId] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        def discard(txn: Transaction) -> None:
            for draft in self._ids:
                if row := items.get(txn, draft):
                    items.delete(txn, row)

        if self._ids:
            with suppress(ClonefsError):
                self.write(discard)

    def write(self, work: Callable[[Transaction], T]) -> T:
        """A transaction in which `edit` may be called."""
        return self._engine.write(work, self._view)

    def start(self, *roots: NodeId | None) -> list[ItemId]:
        """Begin a draft from each of these trees, which are sealed and pinned or otherwise held."""

        def add(txn: Transaction) -> list[ItemId]:
            if not leases.is_live(txn, self._view):
                raise _lost()
            blank = (ItemId(0), "", TABLE_DEPTH, Attributes(), txn.now)
            return [items.save(txn, None, Item(ItemId(txn.new_id()), *blank, head=root)).id for root in roots]

        started = self.write(add)
        self._ids += started
        return started

    def edit(
        self,
        txn: Transaction,
        draft: ItemId,
        changes: Mapping[Parts, Entry | None],
        new_directory: Attributes,
    ) -> None:
        row = self._row(txn, draft)
        head = tree.edit(txn, row.head, changes, new_directory)
        # Step by step, so that no journal record, and no last transaction, is as large as the table.
        nodes.seal(txn, head)
        items.update(txn, row, head=head)

    def root(self, snap: Snapshot, draft: ItemId) -> NodeId | None:
        """The draft's sealed tree, in a transaction or snapshot of any view."""
        return self._row(snap, draft).head

    def _row(self, snap: Snapshot, draft: ItemId) -> Item:
        if (row := items.get(snap.in_view(self._view), draft)) is None:
            raise _lost()
        return row


def _lost() -> LeaseEnded:
    return LeaseEnded(
        "this process was paused or cut off for longer than its lease, and nothing landed. Try again."
    )
