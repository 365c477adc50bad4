"""One directory: a copy-on-write B-tree of entries in name order."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from itertools import groupby
from operator import attrgetter

from clonefs.catalog import nodes
from clonefs.catalog.entry import NOTHING, Entry, Node, Totals, add_up
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.values import NodeId

FANOUT = 64
_name = attrgetter("name")
_Changes = list[tuple[str, Entry | None]]


def find(snap: Snapshot, root: NodeId | None, name: str) -> Entry | None:
    while root is not None:
        node = nodes.load(snap, root)
        entry = node.entries[_position(node, name)]
        if node.level == 0:
            return entry if entry.name == name else None
        root = entry.child
    return None


def scan(snap: Snapshot, root: NodeId | None, start: str = "") -> Iterator[Entry]:
    """The entries from the name `start` on."""
    if root is None:
        return
    node = nodes.load(snap, root)
    if node.level == 0:
        yield from node.entries[bisect_left(node.entries, start, key=_name) :]
    else:
        for branch in node.entries[_position(node, start) :]:
            yield from scan(snap, branch.child, start)


def totals(snap: Snapshot, root: NodeId | None) -> Totals:
    return NOTHING if root is None else add_up(nodes.load(snap, root).entries)


def apply(txn: Transaction, root: NodeId | None, changes: Mapping[str, Entry | None]) -> NodeId | None:
    """Set or remove entries, and return the new root, to which the caller moves its pointer."""
    node = None if root is None else nodes.load(txn, root)
    level = node.level if node else 0
    entries = _merged(txn, node, sorted(changes.items()))
    if node and entries == node.entries:
        return root
    # Nodes are dropped only when empty, never merged: a directory is never deeper than it once had to be.
    while len(entries) > 1 or (level == 0 and entries):
        entries = _written(txn, node, level, entries)
        node, level = None, level + 1
    if node:
        _written(txn, node, level, [])
    return entries[0].child if entries else None


def _position(node: Node, name: str) -> int:
    return max(bisect_right(node.entries, name, key=_name) - 1, 0)


def _merged(txn: Transaction, node: Node | None, changes: _Changes) -> list[Entry]:
    """What the node's entries become, however many. Everything below it is written."""
    if node is None or node.level == 0:
        merged: dict[str, Entry | None] = {entry.name: entry for entry in node.entries} if node else {}
        merged.update(changes)
        return sorted(filter(None, merged.values()), key=_name)
    entries: list[Entry] = []
    kept_from = 0
    for position, group in groupby(changes, key=lambda change: _position(node, change[0])):
        child_id = node.entries[position].child
        assert child_id is not None
        child = nodes.load(txn, child_id)
        child_entries = _merged(txn, child, list(group))
        if child_entries != child.entries:
            entries += node.entries[kept_from:position]
            entries += _written(txn, child, child.level, child_entries)
            kept_from = position + 1
    return entries + node.entries[kept_from:]


def _written(txn: Transaction, node: Node | None, level: int, entries: list[Entry]) -> list[Entry]:
    """Write entries into as many nodes as they need, and return the branches that lead to those."""
    if not entries and node and not node.sealed:
        nodes.write(txn, node, level, [])
    pieces = -(-len(entries) // FANOUT)
    branches = []
    for piece in range(pieces):
        part = entries[piece * len(entries) // pieces : (piece + 1) * len(entries) // pieces]
        written = nodes.write(txn, None if piece else node, level, part)
        branches.append(Entry(part[0].name, child=written, totals=add_up(part)))
    return branches


def differences(
    snap: Snapshot, old: NodeId | None, new: NodeId | None
) -> Iterator[tuple[Entry | None, Entry | None]]:
    """The entries that are not the same in both, in order. A node that both share is not read."""
    if old == new:
        return
    left, right = _Cursor(snap, old), _Cursor(snap, new)
    while left.rest or right.rest:
        before, after = left.peek(), right.peek()
        if left.height and right.height and before and after and before.child == after.child:
            left.take()
            right.take()
        elif left.height or right.height:
            (left if left.height >= right.height else right).descend()
        elif after is None or (before is not None and before.name < after.name):
            yield left.take(), None
        elif before is None or after.name < before.name:
            yield None, right.take()
        elif left.take() != right.take():
            yield before, after


class _Cursor:
    """What is left of a tree, as a stack of entries and unopened branches with their heights."""

    def __init__(self, snap: Snapshot, root: NodeId | None) -> None:
        self._snap = snap
        self.rest: list[tuple[int, Entry]] = []
        self._open(root)

    @property
    def height(self) -> int:
        return self.rest[-1][0] if self.rest else 0

    def peek(self) -> Entry | None:
        return self.rest[-1][1] if self.rest else None

    def take(self) -> Entry:
        return self.rest.pop()[1]

    def descend(self) -> None:
        self._open(self.take().child)

    def _open(self, node_id: NodeId | None) -> None:
        if node_id is not None:
            node = nodes.load(self._snap, node_id)
            self.rest += [(node.level, entry) for entry in reversed(node.entries)]
