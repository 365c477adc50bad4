"""Which data files, and directories of them, differ between two trees."""

from collections.abc import Iterator

from msgspec import Struct

from clonefs.catalog import btree
from clonefs.catalog.entry import Entry, Parts, is_data_file, is_hidden
from clonefs.catalog.transaction import Snapshot
from clonefs.catalog.values import NodeId


class Change(Struct, frozen=True, gc=False):
    """Each side is a data file, a directory that leads to some, or `None`."""

    path: Parts
    old: Entry | None
    new: Entry | None

    @property
    def removed(self) -> Entry | None:
        return _file_only_in(self.old, self.new)

    @property
    def added(self) -> Entry | None:
        return _file_only_in(self.new, self.old)


def between(snap: Snapshot, old: NodeId | None, new: NodeId | None, above: Parts = ()) -> Iterator[Change]:
    """A directory comes before what it holds. What both trees share is not read."""
    for pair in btree.differences(snap, old, new):
        before, after = (entry if entry and _counts(entry) else None for entry in pair)
        if either := before or after:
            path = (*above, either.name)
            yield Change(path, before, after)
            below = before.child if before else None, after.child if after else None
            if below[0] != below[1]:
                yield from between(snap, *below, path)


def _counts(entry: Entry) -> bool:
    if entry.totals is None:
        return is_data_file((entry.name,), entry)
    return bool(entry.totals.data_files) and not is_hidden(entry.name, directory=True)


def _file_only_in(side: Entry | None, other: Entry | None) -> Entry | None:
    return side if side and side.object and not (other and other.object == side.object) else None
