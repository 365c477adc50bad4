"""What trees reach, and which tables reach an object. A shared node is read once."""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable
from functools import cache

from clonefs.catalog import items
from clonefs.catalog.connection import rows_for
from clonefs.catalog.entry import Parts
from clonefs.catalog.items import ROOT, Item
from clonefs.catalog.transaction import Snapshot
from clonefs.catalog.values import ItemId, NodeId, ObjectId
from clonefs.tables import lifecycle


def all_items(snap: Snapshot) -> list[tuple[Parts, Item]]:
    """Every database, schema and table that has a row, dropped or not, with its name. Parents come first."""
    names: dict[ItemId, Parts] = {ROOT: ()}
    found = sorted((item for item in items.everything(snap) if item.depth), key=lambda item: item.depth)
    for item in found:
        names[item.id] = (*names[item.parent], item.name)
    return [(names[item.id], item) for item in found]


def kept_tables(snap: Snapshot) -> list[tuple[Parts, Item]]:
    """The live tables, and the dropped ones that the collector has yet to end."""
    return [(name, item) for name, item in all_items(snap) if item.is_table and _is_kept(snap, item)]


def _is_kept(snap: Snapshot, item: Item) -> bool:
    return item.dropped is None or (item.due or 0) > snap.now or lifecycle.is_part_of_tag(snap, item)


def below(
    snap: Snapshot, roots: Iterable[NodeId | None], sparing: Iterable[NodeId | None] = ()
) -> set[ObjectId]:
    """The objects in these trees, but for those in nodes that the `sparing` trees share."""
    return objects_in(snap, nodes_below(snap, roots, nodes_below(snap, sparing, set())))


def objects_in(snap: Snapshot, nodes: set[NodeId]) -> set[ObjectId]:
    rows = rows_for(snap.db, "SELECT object FROM entries WHERE object IS NOT NULL AND node IN ({ids})", nodes)
    return {row[0] for row in rows}


def nodes_below(snap: Snapshot, roots: Iterable[NodeId | None], spared: set[NodeId]) -> set[NodeId]:
    found: set[NodeId] = set()
    level = {root for root in roots if root is not None and root not in spared}
    while level:
        found |= level
        rows = rows_for(snap.db, "SELECT child FROM entries WHERE node IN ({ids})", level)
        level = {child for (child,) in rows if child and child not in found and child not in spared}
    return found


def above(snap: Snapshot, wanted: Iterable[ObjectId], nodes: set[NodeId]) -> set[NodeId]:
    """These nodes, and those that lead to them or to any of these objects."""
    return set(_parents(snap, nodes | {node for _, node in _leaves(snap, wanted)}))


def _leaves(snap: Snapshot, wanted: Iterable[ObjectId]) -> list[tuple[ObjectId, NodeId]]:
    return rows_for(snap.db, "SELECT object, node FROM entries WHERE object IN ({ids})", wanted)


def _parents(snap: Snapshot, level: set[NodeId]) -> dict[NodeId, list[NodeId]]:
    """Of these nodes, and of every node above them."""
    parents: dict[NodeId, list[NodeId]] = {}
    while level:
        parents |= {node: [] for node in level}
        edges = rows_for(snap.db, "SELECT child, node FROM entries WHERE child IN ({ids})", level)
        for child, parent in edges:
            parents[child].append(parent)
        level = {parent for _, parent in edges if parent not in parents}
    return parents


def holders(
    snap: Snapshot, wanted: Collection[ObjectId], ignoring: Container[int] = ()
) -> dict[ObjectId, frozenset[ItemId]]:
    """The tables whose head, or a version whose id is not in `ignoring`, holds each object."""
    db = snap.db
    leaves = _leaves(snap, wanted)
    parents = _parents(snap, {node for _, node in leaves})
    rooted: defaultdict[NodeId, set[ItemId]] = defaultdict(set)
    for head, table, view in rows_for(db, "SELECT head, id, view FROM items WHERE head IN ({ids})", parents):
        if view == snap.view:
            rooted[head].add(table)
    for root, table, version in rows_for(
        db, "SELECT root, item, id FROM versions WHERE root IN ({ids})", parents
    ):
        if version not in ignoring:
            rooted[root].add(table)

    @cache
    def of_node(node: NodeId) -> frozenset[ItemId]:
        return _united([frozenset(rooted.get(node, ())), *map(of_node, parents[node])])

    found: dict[ObjectId, frozenset[ItemId]] = dict.fromkeys(wanted, frozenset())
    for stored, node in leaves:
        found[stored] = _united([found[stored], of_node(node)])
    return found


def _united(sets: list[frozenset[ItemId]]) -> frozenset[ItemId]:
    """Most nodes have the holders of their one parent, and then share its set."""
    filled = [one for one in sets if one]
    return filled[0] if len(filled) == 1 else frozenset().union(*filled)
