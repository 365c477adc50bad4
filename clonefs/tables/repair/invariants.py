"""What must be true of a catalog at every instant, checked on one snapshot."""

from collections.abc import Iterator
from itertools import pairwise

from msgspec import DecodeError, Struct, msgpack

from clonefs.catalog import counts, items, versions
from clonefs.catalog.entry import NOTHING, Entry, Totals, add_up
from clonefs.catalog.items import ROOT, Item
from clonefs.catalog.transaction import Snapshot
from clonefs.catalog.values import NodeId
from clonefs.tables import namespace, retention

_SHOWN = 100
_decode = msgpack.Decoder(Entry).decode

#: What is wrong with each row that a query finds.
_ROW_RULES = {
    "node {} points at node {}, which is gone": "SELECT node, child FROM entries WHERE child IS NOT NULL"
    " AND NOT EXISTS (SELECT 1 FROM nodes WHERE id = child)",
    "node {} points at object {}, which is not live": "SELECT node, object FROM entries"
    " WHERE object IS NOT NULL AND NOT EXISTS (SELECT 1 FROM objects WHERE id = object AND state = 'live')",
    "node {} is gone, but its entries are not": "SELECT DISTINCT node FROM entries"
    " WHERE NOT EXISTS (SELECT 1 FROM nodes WHERE id = node)",
    "live object {} has no checksums": "SELECT id FROM objects WHERE state = 'live'"
    " AND NOT EXISTS (SELECT 1 FROM contents WHERE contents.id = objects.id)",
    "object {} is gone, but its checksums are not": "SELECT id FROM contents"
    " WHERE NOT EXISTS (SELECT 1 FROM objects WHERE contents.id = objects.id)",
    "upload {} belongs to no lease": "SELECT id FROM objects WHERE state = 'uploading'"
    " AND NOT EXISTS (SELECT 1 FROM leases WHERE leases.id = lease)",
    "lease {} has ended, but still has pins": "SELECT DISTINCT lease FROM pins"
    " WHERE NOT EXISTS (SELECT 1 FROM leases WHERE leases.id = lease)",
    "lease {} has ended, but still has hidden heads": "SELECT DISTINCT ABS(view) FROM items WHERE view <> 0"
    " AND NOT EXISTS (SELECT 1 FROM leases WHERE leases.id = ABS(view))",
    "version {} belongs to no table": "SELECT id FROM versions"
    " WHERE NOT EXISTS (SELECT 1 FROM items WHERE view = 0 AND items.id = item)",
    "item {} has two children named {!r}": "SELECT parent, name FROM items WHERE view = 0 AND dropped IS NULL"
    " GROUP BY parent, name HAVING COUNT(*) > 1",
    "id {} would be handed out again": "SELECT id FROM ("
    + " UNION ALL ".join(
        f"SELECT MAX(id) AS id FROM {table}" for table in ("nodes", "objects", "items", "versions", "leases")
    )
    + ") AS newest WHERE id >= (SELECT next_id FROM volume)",
    "the queue does not lead from record {} to {}": "SELECT stored_record, queued_record FROM volume"
    " WHERE queued_record - stored_record <> (SELECT COUNT(*) FROM records WHERE number > stored_record)",
}


class Miscount(Struct, frozen=True):
    table: str
    row: int
    recorded: int
    found: int


def miscounts(snap: Snapshot) -> list[Miscount]:
    return [
        Miscount(table, *row)
        for table, truth in counts.TRUE_COUNT.items()
        for row in snap.db.rows(f"SELECT id, refs, {truth} FROM {table} WHERE refs <> {truth}")
    ]


def violations(snap: Snapshot) -> list[str]:
    """Everything but the counts."""
    found = [
        message.format(*row)
        for message, query in _ROW_RULES.items()
        for row in snap.db.rows(f"{query} LIMIT {_SHOWN}")
    ]
    trees = _Trees(snap)
    try:
        everything = {item.id: item for item in items.everything(snap)}
        if ROOT not in everything:
            found.append("the volume has no root")
        for item in everything.values():
            parent = everything.get(item.parent)
            if item.id != ROOT and (parent is None or parent.depth != item.depth - 1):
                found.append(f"item {item.id} ({item.name}) has no parent")
                continue
            wrong = list(_in_table(snap, item, trees)) if item.is_table else []
            if parent and parent.dropped is not None and item.dropped is None:
                wrong.append("it is live, but its parent has been dropped")
            found += [f"{namespace.full_name(snap, item)}: {what}" for what in wrong]
        for (head,) in snap.db.rows("SELECT head FROM items WHERE view <> 0 AND head IS NOT NULL"):
            trees.totals(head, shared=False)
    except DecodeError as error:
        found.append(f"a row cannot be read: {error}")
    return found + trees.wrong[:_SHOWN]


def _in_table(snap: Snapshot, table: Item, trees: "_Trees") -> Iterator[str]:
    if trees.totals(table.head, shared=False) != table.totals:
        yield "the totals of its head are not those of its files"
    history = {version.number: version for version in versions.everything(snap, table.id)}
    kept, tagged = retention.of(snap, table), set(table.tags.values())
    for number, version in history.items():
        if trees.totals(version.root, shared=True) != version.totals:
            yield f"the totals of v{number} are not those of its files"
        if version.expires != (None if version.ended is None or number in tagged else version.ended + kept):
            yield f"v{number} does not expire when its retention and tags say"
        if number > table.version:
            yield f"v{number} is newer than its newest version"
    if table.dropped is not None:
        return
    for number in {table.version, table.whole_version, *tagged} - {0} - history.keys():
        yield f"v{number} is gone, though it is tagged or the newest"
    for number in {table.version, table.whole_version} & history.keys():
        if history[number].ended is not None:
            yield f"v{number} is counted as past, though it is the newest"
    newest = history.get(table.version)
    if not table.is_dirty and table.head != (newest.root if newest else None):
        yield "its head differs from its newest version, but is not marked as changed"


class _Subtree(Struct, frozen=True, gc=False):
    level: int
    sealed: bool
    first: str
    last: str
    totals: Totals


class _Trees:
    """Reads each node once, from its rows and not from a cache."""

    def __init__(self, snap: Snapshot) -> None:
        self._snap = snap
        self._seen: dict[NodeId, _Subtree | None] = {}
        self._schemas = {row[0] for row in snap.db.rows("SELECT id FROM schemas")}
        self.wrong: list[str] = []

    def totals(self, root: NodeId | None, *, shared: bool) -> Totals | None:
        if root is None:
            return NOTHING
        found = self._visit(root, shared=shared)
        return found.totals if found else None

    def _visit(self, node: NodeId, *, shared: bool) -> _Subtree | None:
        if node in self._seen:
            shared = True
        else:
            # Noted first, so that a cycle ends here.
            self._seen[node] = None
            self._seen[node] = self._read(node)
        if (found := self._seen[node]) and shared and not found.sealed:
            self.wrong.append(f"node {node} is shared, but not sealed")
        return found

    def _read(self, node: NodeId) -> _Subtree | None:
        rows = self._snap.db.rows(
            "SELECT level, sealed, body, name, child, object, objects.size, journaled FROM nodes"
            " JOIN entries ON node = nodes.id LEFT JOIN objects ON objects.id = object WHERE nodes.id = ?"
            " ORDER BY name",
            (node,),
        )
        if not rows:
            self.wrong.append(f"node {node} is in use, but gone or empty")
            return None
        level, sealed = rows[0][0], bool(rows[0][1])
        entries = [_decode(row[2]) for row in rows]
        below = []
        for entry, (*_, name, child, stored, size, journaled) in zip(entries, rows, strict=True):
            if (entry.name, entry.child, entry.object, entry.size) != (name, child, stored, size or 0):
                self._note(node, name, "disagrees with its row or its object")
            if sealed and journaled == 0:
                self._note(node, name, "is sealed, but its object is not in the journal")
            if entry.schema is not None and entry.schema not in self._schemas:
                self._note(node, name, "has a schema that is gone")
            if child is not None and (subtree := self._visit(child, shared=sealed)):
                below.append(subtree)
                if subtree.totals != entry.totals:
                    self._note(node, name, "has totals that are not those of its files")
                if level and (subtree.level, subtree.first) != (level - 1, name):
                    self._note(node, name, "leads to the wrong node")
        if level and any(left.last >= right.first for left, right in pairwise(below)):
            self.wrong.append(f"the names below node {node} are out of order")
        last = below[-1].last if level and below else entries[-1].name
        return _Subtree(level, sealed, entries[0].name, last, add_up(entries))

    def _note(self, node: NodeId, name: str, what: str) -> None:
        self.wrong.append(f"{name!r} in node {node} {what}")
