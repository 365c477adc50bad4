"""Who holds an object: from it up to every head and version, by the indexes from child to parent."""

from msgspec import Struct

from clonefs.catalog import items
from clonefs.catalog.entry import Parts
from clonefs.catalog.transaction import Snapshot
from clonefs.catalog.values import ItemId, NodeId, ObjectId
from clonefs.tables import namespace

#: For a table and a path in it, the numbers of the versions. The head is 0.
_Places = dict[tuple[ItemId, Parts], set[int]]


class Holder(Struct, frozen=True):
    table: str
    dropped: bool
    path: str
    head: bool
    versions: list[int]


class Holders:
    """Climbs from each node once, however many objects are asked about."""

    def __init__(self, snap: Snapshot) -> None:
        self._snap = snap
        self._directories: dict[NodeId, _Places] = {}
        self._tables = {
            item.id: (namespace.full_name(snap, item), item.dropped is not None)
            for item in items.everything(snap)
        }

    def of(self, stored: ObjectId) -> list[Holder]:
        places: _Places = {}
        for node, name in self._snap.db.rows("SELECT node, name FROM entries WHERE object = ?", (stored,)):
            self._add(places, node, (name,))
        found = [
            Holder(*self._tables[table], "/".join(path), 0 in numbers, sorted(numbers - {0}))
            for (table, path), numbers in places.items()
            if table in self._tables
        ]
        return sorted(found, key=lambda holder: (holder.table, holder.path))

    def _add(self, places: _Places, node: NodeId, rest: Parts) -> None:
        for (table, directory), numbers in self._directories_of(node).items():
            places.setdefault((table, directory + rest), set()).update(numbers)

    def _directories_of(self, node: NodeId) -> _Places:
        if node not in self._directories:
            db, places = self._snap.db, self._directories.setdefault(node, {})
            for table, number in db.rows(
                "SELECT id, 0 FROM items WHERE head = ? AND view + 0 = 0 UNION ALL"
                " SELECT item, number FROM versions WHERE root = ? AND (expires IS NULL OR expires > ?)",
                (node, node, self._snap.now),
            ):
                places.setdefault((table, ()), set()).add(number)
            for parent, name, level in db.rows(
                "SELECT node, name, level FROM entries JOIN nodes ON id = node WHERE child = ?", (node,)
            ):
                self._add(places, parent, () if level else (name,))
        return self._directories[node]
