"""`du`: every byte in the store, charged once. It reads one snapshot, and each node once."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import chain, groupby, takewhile
from operator import itemgetter

from msgspec import Struct

from clonefs.catalog import objects
from clonefs.catalog.entry import Parts
from clonefs.catalog.items import Item
from clonefs.catalog.transaction import Snapshot
from clonefs.catalog.values import NodeId
from clonefs.errors import InvalidInput, KeyMissing
from clonefs.store.interface import Store
from clonefs.tables import inspection, journal, namespace, reach
from clonefs.tables.engine import Engine
from clonefs.tables.reports import ItemKind
from clonefs.tables.times import to_datetime

#: The "GB" of S3's price list.
BILLED_GB = 1 << 30
_OBJECTS_PER_PAGE = 20_000
_KEYS_PER_LISTING = 1000
_SEVERAL = -1


class TableUsage(Struct, frozen=True):
    name: str
    kind: ItemKind
    #: The size of its head, as if nothing were shared.
    logical_bytes: int
    #: In its head, and in the head of no older table.
    charged_bytes: int
    #: In no head, in its versions, and in the versions of no older table.
    history_bytes: int
    #: The part of those two that no other table holds: what dropping it would free in the end.
    exclusive_bytes: int
    foreign_bytes: int
    dropped: datetime | None
    cost: float | None


class Usage(Struct, frozen=True):
    """The totals are the whole volume's, whichever tables were asked for."""

    tables: list[TableUsage]
    #: Charged to tables that were not asked for.
    other_tables_bytes: int
    #: Held by no table: garbage until the next `gc`, unfinished uploads, and the work of running jobs.
    uncollected_bytes: int
    #: Every data object in the store: the tables' charges and history, and the two above.
    stored_bytes: int
    journal_bytes: int
    #: All that the store holds.
    total_bytes: int
    #: Imported in place, and so in somebody else's bucket.
    foreign_bytes: int
    cost: float | None


class _Holding(Struct, frozen=True, gc=False):
    """Who holds a node or an object. Tables are numbered from the oldest, and the least payer pays."""

    #: Whether only versions hold it, and the oldest table that holds it in that way.
    payer: tuple[bool, int]
    only: int

    def __or__(self, other: "_Holding | None") -> "_Holding":
        if other is None or other == self:
            return self
        return _Holding(min(self.payer, other.payer), self.only if self.only == other.only else _SEVERAL)


def report(engine: Engine, parts: Parts, price_per_gb: float | None) -> Usage:
    if price_per_gb is not None and not 0 <= price_per_gb < math.inf:
        raise InvalidInput(f"{price_per_gb} is not a price. Give a month's price of one GB, as 0.023.")

    def priced(size: int) -> float | None:
        return None if price_per_gb is None else size / BILLED_GB * price_per_gb

    with engine.catalog.snapshot() as snap:
        tables = sorted(reach.kept_tables(snap), key=lambda table: (table[1].created, table[1].id))
        if not any(name[: len(parts)] == parts for name, _ in tables):
            namespace.find(snap, parts)
        paid: Counter[tuple[bool, int]] = Counter()
        exclusive: Counter[int] = Counter()
        foreign = unheld = 0
        for holding, is_foreign, size in _sizes(snap, _holdings(snap, [table for _, table in tables])):
            if is_foreign:
                foreign += size if holding else 0
            elif holding:
                paid[holding.payer] += size
                exclusive[holding.only] += size
            else:
                unheld += size
        unsure = [
            key
            for state in ("uploading", "orphaned", "doomed")
            for (key,) in snap.db.rows(f"SELECT key FROM objects WHERE state = '{state}' AND source IS NULL")
        ]
        [(count,)] = snap.db.rows("SELECT COUNT(*) FROM objects") if unsure else [(0,)]
        emptied = snap.volume.checkpoint_record
    listed = [
        TableUsage(
            ".".join(name),
            inspection.kind_of(table),
            table.totals.bytes,
            paid[False, age],
            paid[True, age],
            exclusive[age],
            table.totals.foreign_bytes,
            None if table.dropped is None else to_datetime(table.dropped),
            priced(paid[False, age] + paid[True, age]),
        )
        for age, (name, table) in enumerate(tables)
        if name[: len(parts)] == parts
    ]
    uncollected = unheld + _size_in_store(engine.store, unsure, count)
    stored, journaled = paid.total() + uncollected, _journal_bytes(engine.store, emptied)
    return Usage(
        tables=sorted(listed, key=lambda table: table.name),
        other_tables_bytes=paid.total() - sum(table.charged_bytes + table.history_bytes for table in listed),
        uncollected_bytes=uncollected,
        stored_bytes=stored,
        journal_bytes=journaled,
        total_bytes=stored + journaled,
        foreign_bytes=foreign,
        cost=priced(stored + journaled),
    )


def _holdings(snap: Snapshot, tables: list[Item]) -> dict[NodeId, _Holding]:
    """Hand each root's holders down the trees. A node passes them on once all its parents have."""
    ages = {table.id: age for age, table in enumerate(tables)}
    roots = [(table.id, table.head, False) for table in tables if table.head is not None]
    roots += snap.db.rows(
        "SELECT item, root, 1 FROM versions WHERE root IS NOT NULL AND (expires IS NULL OR expires > ?)",
        (snap.now,),
    )
    holdings: dict[NodeId, _Holding] = {}
    for table, root, is_version in roots:
        if table in ages:
            holdings[root] = _Holding((bool(is_version), ages[table]), ages[table]) | holdings.get(root)
    children: defaultdict[NodeId, list[NodeId]] = defaultdict(list)
    waiting: Counter[NodeId] = Counter()
    for parent, child in snap.db.rows("SELECT node, child FROM entries WHERE child IS NOT NULL"):
        children[parent].append(child)
        waiting[child] += 1
    ready = [node for node in children if not waiting[node]]
    while ready:
        holding = holdings.get(node := ready.pop())
        for child in children.pop(node, ()):
            if holding:
                holdings[child] = holding | holdings.get(child)
            waiting[child] -= 1
            if not waiting[child]:
                ready.append(child)
    return holdings


def _sizes(snap: Snapshot, holdings: dict[NodeId, _Holding]) -> Iterator[tuple[_Holding | None, bool, int]]:
    """The live objects' bytes, by who holds them and whether they are foreign."""
    after = 0
    while True:
        [(last,)] = snap.db.rows(
            "SELECT MAX(id) FROM (SELECT id FROM objects WHERE id > ? ORDER BY id LIMIT ?) AS page",
            (after, _OBJECTS_PER_PAGE),
        )
        if last is None:
            return
        page = "FROM objects LEFT JOIN entries ON object = id WHERE id > ? AND id <= ? AND state = 'live'"
        # Nearly every object has one entry, and those the database can add up by node.
        for node, is_foreign, size in snap.db.rows(
            f"SELECT node, source IS NOT NULL, SUM(size) {page} AND refs <= 1 GROUP BY 1, 2", (after, last)
        ):
            yield holdings.get(node), is_foreign, int(size)
        shared = snap.db.rows(
            f"SELECT id, source IS NOT NULL, size, node {page} AND refs > 1 ORDER BY id", (after, last)
        )
        for (_, is_foreign, size), rows in groupby(shared, key=itemgetter(0, 1, 2)):
            holding = None
            for row in rows:
                if held := holdings.get(row[3]):
                    holding = held | holding
            yield holding, is_foreign, size
        after = last


def _size_in_store(store: Store, keys: list[str], objects_in_all: int) -> int:
    """Of objects that are on their way in or out, only the store knows whether they are there."""

    def size_of(key: str) -> int:
        try:
            return store.stat(key).size
        except KeyMissing:
            return 0

    if len(keys) > objects_in_all // _KEYS_PER_LISTING + 1:
        wanted = set(keys)
        return sum(listed.size for listed in store.list(objects.DATA_FOLDER) if listed.key in wanted)
    with ThreadPoolExecutor(16) as pool:
        return sum(pool.map(size_of, keys))


def _journal_bytes(store: Store, emptied: int) -> int:
    """The volume's marker and checkpoints, which sort before the data, and the records that are not empty."""
    before = takewhile(lambda listed: listed.key < objects.DATA_FOLDER, store.list())
    return sum(listed.size for listed in chain(before, store.list(after=journal.record_key(emptied))))
