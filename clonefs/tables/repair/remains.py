"""What is left of trees whose rows a damaged journal has not all given back."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from clonefs.catalog import btree, nodes
from clonefs.catalog.entry import Entry, Parts
from clonefs.catalog.transaction import Transaction
from clonefs.catalog.values import NodeId, ObjectId
from clonefs.tables import reach

_MISSING_NODES = (
    "SELECT root FROM (SELECT root FROM versions UNION SELECT child FROM entries) AS wanted"
    " WHERE root IS NOT NULL AND NOT EXISTS (SELECT 1 FROM nodes WHERE id = root)"
)
_MISSING_OBJECTS = (
    "SELECT object FROM entries WHERE object IS NOT NULL"
    " AND NOT EXISTS (SELECT 1 FROM objects WHERE id = object AND state = 'live')"
)


class Remains:
    def __init__(self, txn: Transaction, absent: Iterable[ObjectId] = ()) -> None:
        """`absent` are objects that have rows, and count as missing too."""
        self._txn = txn
        self._missing_nodes: set[NodeId] = {row[0] for row in txn.db.rows(_MISSING_NODES)}
        self._missing_objects: set[ObjectId] = {row[0] for row in txn.db.rows(_MISSING_OBJECTS)} | set(absent)
        self._broken = reach.above(txn, self._missing_objects, self._missing_nodes)
        self._seen_nodes: set[NodeId] = set()
        self._seen_objects = set(self._missing_objects)

    def is_whole(self, root: NodeId | None) -> bool:
        return root not in self._broken

    def of(self, root: NodeId | None, lost: list[str], above: Parts = ()) -> NodeId | None:
        """A tree of the files that can be read. `lost` gets the others, with `*` for names that are gone."""
        if root is None or self.is_whole(root):
            return root
        kept = {}
        for entry in self._entries(root):
            path = (*above, entry.name if entry else "*")
            if entry is None or entry.object in self._missing_objects:
                lost.append("/".join(path))
            elif entry.is_directory:
                kept[entry.name] = holding(self._txn, entry, self.of(entry.child, lost, path))
            else:
                kept[entry.name] = entry
        return btree.apply(self._txn, None, kept)

    def _entries(self, node_id: NodeId | None) -> Iterator[Entry | None]:
        if node_id is None or node_id in self._missing_nodes:
            yield None
        elif (node := nodes.load(self._txn, node_id)).level == 0:
            yield from node.entries
        else:
            for branch in node.entries:
                yield from self._entries(branch.child)

    def adds_files(self, root: NodeId | None) -> bool:
        """Whether the tree has a file that none of those asked about before has."""
        new = reach.nodes_below(self._txn, [root], self._seen_nodes)
        self._seen_nodes |= new
        found = reach.objects_in(self._txn, new) - self._seen_objects
        self._seen_objects |= found
        return bool(found)


def holding(txn: Transaction, directory: Entry, child: NodeId | None) -> Entry:
    return replace(directory, child=child, totals=None if child is None else btree.totals(txn, child))
