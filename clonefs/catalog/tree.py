"""A table's files: directories within directories, addressed by path from one root."""

from collections.abc import Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from clonefs.catalog import btree
from clonefs.catalog.entry import Attributes, Entry, Parts, is_hidden
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.values import Format, NodeId
from clonefs.errors import NotADirectory


class Difference(Struct, frozen=True):
    path: Parts
    old: Entry | None
    new: Entry | None


def lookup(snap: Snapshot, root: NodeId | None, path: Parts) -> Entry | None:
    entry = None
    for name in path:
        if (entry := btree.find(snap, root, name)) is None:
            return None
        root = entry.child
    return entry


def walk(
    snap: Snapshot, root: NodeId | None, after: Parts = (), above: Parts = ()
) -> Iterator[tuple[Parts, Entry]]:
    """Everything past the path `after`, depth first in name order, each directory before what it holds."""
    start = after[0] if after else ""
    for entry in btree.scan(snap, root, start):
        path = (*above, entry.name)
        if entry.name != start:
            yield path, entry
        if entry.child is not None:
            yield from walk(snap, entry.child, after[1:] if entry.name == start else (), path)


def data_files(
    snap: Snapshot, root: NodeId | None, after: Parts = (), above: Parts = ()
) -> Iterator[tuple[Parts, Entry]]:
    """The files that count as rows, in the order of `walk`, from just after the path `after`."""
    start = after[0] if after else ""
    for entry in btree.scan(snap, root, start):
        if entry.totals is None:
            visible = not is_hidden(entry.name, directory=False)
            if entry.format is Format.PARQUET and visible and entry.name != start:
                yield (*above, entry.name), entry
        elif entry.totals.data_files and not is_hidden(entry.name, directory=True):
            rest = after[1:] if entry.name == start else ()
            yield from data_files(snap, entry.child, rest, (*above, entry.name))


def diff(snap: Snapshot, old: NodeId | None, new: NodeId | None, above: Parts = ()) -> Iterator[Difference]:
    """Every entry that differs in any way, directories included, in the order of `walk`."""
    for before, after in btree.differences(snap, old, new):
        either = before or after
        assert either is not None
        path = (*above, either.name)
        yield Difference(path, before, after)
        yield from diff(snap, before.child if before else None, after.child if after else None, path)


def edit(
    txn: Transaction, root: NodeId | None, changes: Mapping[Parts, Entry | None], new_directory: Attributes
) -> NodeId | None:
    """Set or remove paths, and return the new root, to which the caller moves its pointer.

    An entry takes its name from its path. A directory's entry brings what it holds (seal that first if
    it also stays where it was), and changes below it then apply to that. Missing parents are made with
    `new_directory`.
    """
    here: dict[str, Entry | None] = {}
    below: dict[str, dict[Parts, Entry | None]] = {}
    for path, entry in changes.items():
        if len(path) > 1:
            below.setdefault(path[0], {})[path[1:]] = entry
        else:
            here[path[0]] = entry if entry is None or entry.name == path[0] else replace(entry, name=path[0])
    for name, inner in below.items():
        directory = here[name] if name in here else btree.find(txn, root, name)
        if directory is None or not directory.is_directory:
            if not any(inner.values()):
                continue
            if directory is not None:
                raise NotADirectory(f"{name} is a file, so nothing can go inside it.")
            directory = Entry(name, new_directory)
        child = edit(txn, directory.child, inner, new_directory)
        totals = None if child is None else btree.totals(txn, child)
        here[name] = replace(directory, child=child, totals=totals)
    return btree.apply(txn, root, here) if here else root
